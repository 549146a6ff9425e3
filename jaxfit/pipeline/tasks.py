"""From curves that have been read to the problems that fit them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxfit.data.reading import whitening
from jaxfit.errors import InputError
from jaxfit.pipeline.fits import Flag, where
from jaxfit.pipeline.options import require_suitable
from jaxfit.pipeline.request import Beliefs, Plan
from jaxfit.problem.data import Data
from jaxfit.problem.problem import Block, Independent
from jaxfit.records import LaneIndex, Record, alike, take


@dataclass(frozen=True)
class Slab(Record):
    """Some curves that have been read."""

    data: Data[np.ndarray]
    beliefs: Beliefs
    flags: np.ndarray  # of those that aren't to be fitted, and otherwise zero


@dataclass(frozen=True)
class Task(Record):
    """Some lanes, ready to fit."""

    plan: Plan
    problem: Independent
    start: np.ndarray  # (lanes, p), and NaN where none is given

    def take(self, lanes: np.ndarray) -> "Task":
        return Task(self.plan, self.problem.take(lanes), self.start[lanes])


def too_few_points(slab: Slab, fewest: int = 2) -> np.ndarray:
    """The slab's flags, with this one added where there is no other."""
    data, limits, priors = slab.data, slab.beliefs.limits, slab.beliefs.priors
    used = data.count if data.weight is None else data.live().sum(-1)
    needed = (limits.lower < limits.upper).sum(-1) - (priors.y.shape[-1] if priors else 0)
    return slab.flags | where(
        (used < np.maximum(needed, fewest)) & (slab.flags == 0), Flag.TOO_FEW_POINTS
    )


def tasks(plan: Plan, slab: Slab) -> Iterator[tuple[LaneIndex, Task]]:
    """The lanes that have no flag, in as few problems as they allow."""
    options, limits, data = plan.options, slab.beliefs.limits, slab.data
    if options.f_scale is not None and options.likelihood.loss is not None:
        data = data.but(scale=np.array([float(options.f_scale)]))
    measured = Block(plan.traced.curve, data, options.likelihood)
    problem = Independent(
        measured,
        limits.lower,
        limits.upper,
        plan.prior_block(slab.beliefs.priors),
        options.dtype,
        options.devices,
        options.backend,
    )
    start, count = limits.start, len(slab.flags)
    task = Task(
        plan,
        problem,
        start if len(start) == count else np.broadcast_to(start, (count, start.shape[1])),
    )
    usable = np.flatnonzero(slab.flags == 0) if np.count_nonzero(slab.flags) else None
    if usable is not None and not len(usable):
        return
    if data.weight is None and plan.covariance is None and usable is None:
        yield slice(None), _traced_for_its_rows(task)
        return
    usable = np.arange(count) if usable is None else usable
    for lanes in _with_the_same_rows(task, usable):
        part = task if len(lanes) == count else task.take(lanes)
        yield lanes, _traced_for_its_rows(_without_gaps(part))


def _with_the_same_rows(task: Task, lanes: np.ndarray) -> list[np.ndarray]:
    """Split the lanes, where the rows that they lack need a trace or a whitening of their own."""
    data = task.problem.data
    if task.plan.covariance is not None:
        pattern = take(data.live(), lanes)
    elif not task.problem.curve.pointwise:
        pattern = np.isfinite(take(data.x, lanes)).all(1)
    else:
        return [lanes]
    return [lanes] if len(pattern) == 1 else [lanes[some] for some in alike(pattern)]


def _without_gaps(task: Task) -> Task:
    """With a covariance factored, and with no x that is missing."""
    problem, data = task.problem, task.problem.data
    if task.plan.covariance is not None:
        data = data.but(whiten=whitening(task.plan.covariance, data.live()[0])[None])
    known = np.isfinite(data.x).all(1, keepdims=True)
    if not known.all() and problem.curve.pointwise:
        stand_in = np.take_along_axis(data.x, known.argmax(-1, keepdims=True), -1)
        data = data.but(x=np.where(known, data.x, stand_in))
    elif not known.all():
        data = _with_only(task, data, known[0, 0])
    return task.but(problem=problem.with_data(**vars(data)))


def _with_only(task: Task, data: Data[np.ndarray], known: np.ndarray) -> Data[np.ndarray]:
    """The model can't be shown rows with no x. So it must not need them, unless they come last."""
    count = np.cumsum(np.append(0, known))[data.count]
    whiten = None if data.whiten is None else data.whiten[:, known][..., known]
    data = data.map_rows(lambda array: np.asarray(array)[..., known]).but(
        count=count, whiten=whiten
    )
    x, points = data.x[0, :, : count[0]], known[: len(known) // task.plan.layout.outputs.count]
    probe = np.clip(
        np.nan_to_num(task.start[0], nan=1.0), task.problem.lower[0], task.problem.upper[0]
    )
    if not points[: points.sum()].all() and not task.plan.traced.on(x).rows_are_independent(
        x, probe
    ):
        raise InputError(
            f"x is missing in row {points.argmin()}, and the model's rows depend on each other. "
            "Fill in x there, and leave only y missing."
        )
    return data


def _traced_for_its_rows(task: Task) -> Task:
    plan, problem = task.plan, task.problem
    if not problem.curve.pointwise:
        traced = plan.traced.on(problem.data.x[0, :, : problem.data.count[0]])
        measured = problem.measured.but(curve=traced.curve)
        task = Task(plan.but(traced=traced), problem.but(measured=measured), task.start)
    if plan.options.solver != "auto" or problem.data.x_sigma is not None:
        require_suitable(task.problem, plan.options.solver, plan.parameters.free_labels)
    return task
