"""From curves that have been read to their fits, checked against the user's own function."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np

from jaxfit.data.reading import invert_cholesky
from jaxfit.errors import InputError
from jaxfit.pipeline.censored import count_censored
from jaxfit.pipeline.fits import Fits, Flag, where
from jaxfit.pipeline.lanes import as_solved, fit_lanes
from jaxfit.pipeline.options import require_suitable
from jaxfit.pipeline.plan import ParameterSettings, Plan, forget_plans
from jaxfit.problem.data import Data
from jaxfit.problem.problem import Block, Independent
from jaxfit.records import LaneIndex, Record, alike, is_any, record, take

if TYPE_CHECKING:
    from jaxfit.pipeline.covariance import Covariance

Result = TypeVar("Result")


def make_block(plan: Plan, data: Data[np.ndarray]) -> Block:
    """Of the measured rows."""
    if plan.options.likelihood.is_serial and plan.layout.outputs.count > 1:
        data = data.but(series=data.x[:, -1])
    return Block(plan.traced.curve, data, plan.options.likelihood)


@record
class Task(Record):
    """Some curves that have been read, with their plan."""

    plan: Plan
    problem: Independent
    start: np.ndarray  # (lanes, p), and NaN where none is given

    @classmethod
    def of(cls, plan: Plan, data: Data[np.ndarray], settings: ParameterSettings) -> "Task":
        """Of all the lanes of the data. It is `split` before it is solved."""
        options, limits, priors = plan.options, settings.limits, settings.priors
        if options.f_scale is not None and options.likelihood.loss is not None:
            data = data.but(scale=np.array([float(options.f_scale)]))
        if options.likelihood.is_censored and options.likelihood.known_variance:
            data = data.but(scale=np.ones(1))
        problem = Independent(
            make_block(plan, data),
            limits.lower,
            limits.upper,
            None
            if priors is None
            else Block(plan.parameters.prior_curve(plan.prior_keys)[0], priors),
            options.dtype,
            options.devices,
            options.backend,
            origin=plan.origin,
        )
        start = limits.start
        if len(start) != len(data.y):
            start = np.broadcast_to(start, (len(data.y), start.shape[1]))
        return cls(plan, problem, start)

    def take(self, lanes: np.ndarray) -> Self:
        return self.but(problem=self.problem.take(lanes), start=self.start[lanes])

    def with_plan(self, plan: Plan) -> Self:
        """And with that plan's trace."""
        measured = self.problem.measured.but(curve=plan.traced.curve)
        return self.but(plan=plan, problem=self.problem.but(measured=measured, origin=plan.origin))


@record
class Fit:
    """All that is known of some lanes: often one."""

    task: Task
    fits: Fits
    covariance: "Covariance | None" = None  # of theta, where it isn't the curvature's own

    @property
    def plan(self) -> Plan:
        return self.task.plan

    @cached_property
    def problem(self) -> Independent:
        """As the solver saw it. For a fresh fit, use the task's."""
        with np.errstate(all="ignore"):
            return as_solved(self.task.problem, self.fits)

    def take(self, lanes: np.ndarray) -> "Fit":
        """Some of its lanes."""
        covariance = self.covariance and self.covariance.take(lanes)
        return Fit(self.task.take(lanes), self.fits.take(lanes), covariance)

    def alone(self, lane: int) -> "Fit":
        """One lane, without the padding that longer ones gave it."""
        fit = self.take(np.array([lane]))
        problem = fit.task.problem
        data = problem.data.map_rows(lambda array: array[..., : problem.data.count[0]])
        return Fit(fit.task.but(problem=problem.with_data(**vars(data))), fit.fits)


def flag_too_few_points(problem: Independent, flags: np.ndarray, fewest: int = 2) -> np.ndarray:
    """With this flag added where there is no other."""
    data = problem.data
    used = data.count if data.weight is None else data.live().sum(-1)
    if problem.likelihood.is_censored:  # With no row measured, nothing of its own can be found.
        used = used * ((count_censored(problem) < used) | (problem.n_free == 0))
    needed = np.maximum(problem.n_free - problem.n_priors, 1 if problem.n_priors else fewest)
    if not np.count_nonzero(is_short := used < needed):
        return flags
    return flags | where(is_short & (flags == 0), Flag.TOO_FEW_POINTS)


def split(task: Task, flags: np.ndarray) -> Iterator[tuple[LaneIndex, Task]]:
    """The lanes that have no flag, ready to solve, in as few problems as they allow."""
    is_whole = task.problem.data.is_all_weighed and task.plan.covariance is None
    if is_whole and not is_any(flags):
        yield slice(None), _trace_for_its_rows(task)
    elif len(usable := np.flatnonzero(flags == 0)):
        for lanes in _group_by_rows(task, usable):
            part = task if len(lanes) == len(flags) else task.take(lanes)
            yield lanes, _trace_for_its_rows(_close_gaps(part))


def _group_by_rows(task: Task, lanes: np.ndarray) -> list[np.ndarray]:
    """Split the lanes, where the rows that they lack need a trace or a whitening of their own."""
    data = task.problem.data
    if task.plan.covariance is not None:
        pattern = take(data.live(), lanes)
    elif not task.problem.curve.pointwise:
        pattern = np.isfinite(take(data.x, lanes)).all(1)
    else:
        return [lanes]
    return [lanes] if len(pattern) == 1 else [lanes[some] for some in alike(pattern)]


def _close_gaps(task: Task) -> Task:
    """With a covariance factored, and with no x that is missing."""
    problem, data = task.problem, task.problem.data
    if task.plan.covariance is not None:
        data = data.but(whiten=invert_cholesky(task.plan.covariance, data.live()[0])[None])
    known = np.isfinite(data.x).all(1, keepdims=True)
    if not known.all() and problem.curve.pointwise:
        stand_in = np.take_along_axis(data.x, known.argmax(-1, keepdims=True), -1)
        data = data.but(x=np.where(known, data.x, stand_in))
    elif not known.all():
        data = _drop_rows(task, data, known[0, 0])
    return task.but(problem=problem.with_data(**vars(data)))


def _drop_rows(task: Task, data: Data[np.ndarray], known: np.ndarray) -> Data[np.ndarray]:
    """The model can't be shown rows with no x. So it must not need them, unless they come last."""
    count = np.cumsum(np.r_[0, known])[data.count]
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
            f"x is missing in row {np.argmin(points)}, and the model's rows depend on each other. "
            "Fill in x there, and leave only y missing."
        )
    return data


def _trace_for_its_rows(task: Task) -> Task:
    plan, problem = task.plan, task.problem
    if not problem.curve.pointwise:
        traced = plan.traced.on(problem.data.x[0, :, : problem.data.count[0]])
        task = task.with_plan(plan.but(traced=traced))
    has_demands = problem.data.x_sigma is not None or problem.likelihood.is_serial
    if plan.options.solver != "auto" or has_demands:
        require_suitable(task.problem, plan.options.solver, plan.parameters.free_labels)
    return task


class TraceMismatchError(Exception):
    """A trace differs from the user's function at a solution."""

    def __init__(self, plan: Plan, x: np.ndarray) -> None:
        self.plan, self.x = plan, x


def fit_task(task: Task, detail: bool = False) -> Fit:
    fits = fit_lanes(task.problem, task.start, task.plan.options, detail)
    require_match(task, fits.theta)
    return Fit(task, fits)


def require_match(task: Task, theta: np.ndarray) -> None:
    """On a sample of the lanes and their rows."""
    data, traced = task.problem.data, task.plan.traced
    if traced.curve.numerical and len(data.count) > 1:  # The function mustn't see the padding.
        data, theta = data.take(slice(1)), theta[:1]
    rows = data.count.item() if len(data.count) == 1 else data.count.max()
    x = data.x if rows == data.x.shape[-1] else data.x[..., :rows]
    live = None if len(data.count) == 1 and data.is_all_weighed else data.live()[:, :rows]
    if not traced.matches(x, theta, live):
        forget_plans()
        raise TraceMismatchError(task.plan, x[0])


def retry_until_matched(plan: Plan, work: Callable[[Plan], Result]) -> Result:
    """Do the work and, if it finds that the trace is wrong, again with a safer one."""
    while True:
        try:
            return work(plan)
        except TraceMismatchError as mismatch:
            plan = plan.but(traced=mismatch.plan.traced.fallback(mismatch.x))
