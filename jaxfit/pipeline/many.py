"""Fitting a source of many curves, a slab at a time on every core, keeping a few numbers each."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jaxfit.backends.choice import choose_devices, count_workers, most_searched, on_cpu, solve
from jaxfit.data.predictors import Shape
from jaxfit.errors import InputError
from jaxfit.pipeline.covariance import standard_errors
from jaxfit.pipeline.fits import FAILURES, UNFITTED, Fits, Flag, unpack_noise
from jaxfit.pipeline.lanes import fit_plain_lanes
from jaxfit.pipeline.noise import hold_noise
from jaxfit.pipeline.plan import Plan
from jaxfit.pipeline.probes import MEASURE, is_clean, verify_folds
from jaxfit.pipeline.sources import Index, Source, lacks_start
from jaxfit.pipeline.tasks import (
    Fit,
    Task,
    fit_task,
    flag_too_few_points,
    require_match,
    retry_until_matched,
    split,
)
from jaxfit.pipeline.verdict import diagnose
from jaxfit.records import LaneIndex, Lanes
from jaxfit.runtime.devices import host_memory, is_accelerated
from jaxfit.runtime.threads import in_threads, one_blas_thread, progress_bar
from jaxfit.tolerances import EXACT
from jaxfit.tracing.curve import Curve

Result = TypeVar("Result")
_SLABS_MAPPED = 16  # at once; releasing a memory map's pages takes time in its whole size
_WORTH_A_LOOK = 1 / 32  # of a slab: so many lanes in doubt wait for no more
_MOST_WAITING = 512  # as those that are left at the end have only one thread
_SEARCH_COST = 64  # fits from a given start
_MEMORY_SHARE = 0.8  # that results may take


@dataclass(frozen=True)
class Estimates(Lanes):
    """What is kept of each fit. Each array starts with the axes of the batch."""

    values: np.ndarray  # of the parameters, with those that are tied
    stderr: np.ndarray
    rss: np.ndarray
    total: np.ndarray
    steps: np.ndarray
    flags: np.ndarray
    noise: np.ndarray | None = None

    @classmethod
    def empty(cls, plan: Plan, shape: Shape) -> "Estimates":
        m = len(plan.parameters.labels)
        _require_memory(math.prod(shape), 8 * (2 * m + 3))
        # Each parameter's values lie together, as they are read.
        values, stderr = (np.moveaxis(np.empty((m, *shape)), 0, -1) for _ in range(2))
        rss, total, steps, flags = (np.empty(shape, t) for t in (float, float, np.int32, np.int32))
        fields = [(name, float) for name in plan.noise_names]
        return cls(
            values, stderr, rss, total, steps, flags, np.empty(shape, fields) if fields else None
        )

    @classmethod
    def of(cls, fit: Fit) -> "Estimates":
        fits, errors = fit.fits, standard_errors(fit)
        values = fit.plan.parameters.expand(fits.theta)
        return cls(values, errors, fits.rss, fits.total, fits.steps, fits.flags, fits.noise)

    def at(self, index: Index) -> "Estimates":
        """For a slab, as lanes."""
        lead = self.flags.ndim
        return self.map(lambda array: np.asarray(array[index]).reshape(-1, *array.shape[lead:]))

    def store(self, index: Index | LaneIndex, part: "Estimates") -> None:
        for name, array in vars(self).items():
            if array is not None:
                array[index] = np.reshape(vars(part)[name], np.shape(array[index]))

    def blank_unfitted(self) -> "Estimates":
        """With no numbers for the curves that have no fit."""
        if not np.bitwise_or.reduce(self.flags, None) & UNFITTED:
            return self
        copy, unfitted = self.map(np.array), self.flags & UNFITTED != 0
        for name, array in vars(copy).items():
            if array is not None and name != "flags":
                array[unfitted] = 0 if name == "steps" else np.nan
        return copy


def fit_all(
    plan: Plan, source: Source, progress: bool | None = False, workers: int | None = None
) -> tuple[Plan, Estimates]:
    """The plan that comes back has the trace that proved true to the user's function."""
    estimates = Estimates.empty(plan, source.shape)

    def work(plan: Plan) -> Plan:
        fitter = _Fitter(choose_devices_for(plan, source), source, estimates)
        with progress_bar(math.prod(source.shape), progress) as advance, one_blas_thread:
            for count in map_slabs(fitter.fit_slab, fitter.plan, source, workers):
                advance(count)
            for some in fitter.waiting.values():
                fitter.finish(some)
        return plan

    return retry_until_matched(plan, work), estimates


def choose_devices_for(plan: Plan, source: Source) -> Plan:
    """With an accelerator, if the user has named none and the whole batch would gain by one."""
    options, curve = plan.options, plan.traced.curve
    if curve.numerical or options.devices is not None:
        return plan
    values = math.prod(source.y.shape) * (_SEARCH_COST if lacks_start(source) else 1)
    devices = choose_devices(curve, source.y, values, options.backend)
    return plan.but(options=options.but(devices=devices)) if is_accelerated(devices) else plan


class _Stragglers(NamedTuple):
    """Lanes that a quick pass has left in doubt."""

    task: Task
    places: np.ndarray  # (axes, lanes): where in the batch they are


class _Fitter:
    """Fills in the estimates, from any number of threads."""

    def __init__(self, plan: Plan, source: Source, estimates: Estimates) -> None:
        self.plan, self.source, self.estimates = plan, source, estimates
        self.waiting: dict[Hashable, list[_Stragglers]] = {}  # by their trace and shapes
        self._checked: dict[Curve, np.ndarray] = {}  # the largest theta and -theta, for each trace
        self._lock = threading.Lock()

    def fit_slab(self, index: Index) -> int:
        """All but its stragglers, which may wait for those of other slabs."""
        slab, flags = self.source.read(index, self.plan)
        if is_accelerated(slab.problem.devices):
            slab = slab.but(problem=slab.problem.but(tile=_capacity(index)))
        if (flags := flag_too_few_points(slab.problem, flags)).any():
            blank = Estimates.empty(self.plan, flags.shape).but(flags=flags)
            self.estimates.store(index, blank.blank_unfitted())
        for lanes, task in split(slab, flags):
            found, doubtful = self._first_pass(task)
            is_whole = isinstance(lanes, slice) or len(lanes) == len(flags)
            where = index if is_whole else tuple(self._places(index, lanes))
            self.estimates.store(where, found.blank_unfitted())
            if len(doubtful):
                places = self._places(index, doubtful if is_whole else lanes[doubtful])
                some = _Stragglers(task.take(doubtful), places)
                self._pool(some, min(_WORTH_A_LOOK * len(flags), _MOST_WAITING))
        return len(flags)

    def _pool(self, some: _Stragglers, enough: float) -> None:
        """A closer look costs milliseconds however few lanes it is for, as much as a whole slab."""
        problem = some.task.problem
        arrays = (a for block in problem.blocks for a in vars(block.data).values())
        kind = (id(problem.curve), *(a if a is None else a.shape[1:] for a in arrays))
        with self._lock:
            alike = [*self.waiting.pop(kind, []), some]
            # Lanes can't differ in how they are whitened.
            if sum(len(each.task.start) for each in alike) < enough and problem.data.whiten is None:
                self.waiting[kind] = alike
                return
        self.finish(alike)

    def finish(self, alike: list[_Stragglers]) -> None:
        tasks, places = zip(*alike, strict=True)
        task, places = _join(tasks), np.hstack(places)
        # With a quarter of a tile, a search still fills the kernel that is on the accelerator.
        size = max(most_searched(task.problem.data.y.shape[-1]), task.problem.tile // 4)
        for lanes in np.array_split(np.arange(len(task.start)), -(-len(task.start) // size)):
            found = Estimates.of(fit_task(task.take(lanes))).blank_unfitted()
            self.estimates.store(tuple(places[:, lanes]), found)

    def _first_pass(self, task: Task) -> tuple[Estimates, np.ndarray]:
        plain = fit_plain_lanes(task.problem, task.start, task.plan.options)
        if plain is None or not self.source.shape:
            return Estimates.of(fit_task(task)), np.zeros(0, int)
        fits, doubtful = plain
        if len(lanes := self._unlike_those_checked(task, fits.theta, doubtful)):
            require_match(task.take(lanes), fits.theta[lanes])
        return Estimates.of(Fit(task, fits)), doubtful

    def _unlike_those_checked(self, task: Task, theta: np.ndarray, skip: np.ndarray) -> np.ndarray:
        """A trace gives out, if anywhere, at the extremes. Later slabs seldom have new ones."""
        if len(skip) == len(theta):
            return skip[:0]
        if len(
            skip
        ):  # They are to be fitted again, and meanwhile may as well copy the first other.
            theta[skip] = theta[np.count_nonzero(skip == np.arange(len(skip)))]
        p, before = theta.shape[1], self._checked.get(task.problem.curve, -np.inf)
        lanes = np.array([find(column) for find in (np.argmax, np.argmin) for column in theta.T])
        records = np.concatenate([theta[lanes[:p]].diagonal(), -theta[lanes[p:]].diagonal()])
        self._checked[task.problem.curve] = np.maximum(records, before)
        is_new = (records > before) | (len(task.problem.data.x) > 1)
        return np.unique(lanes[is_new])

    def _places(self, index: Index, lanes: np.ndarray) -> np.ndarray:
        if isinstance(index, np.ndarray):
            return index[None, lanes]
        corner = np.array([[cut.start if isinstance(cut, slice) else cut] for cut in index])
        return corner + np.unravel_index(lanes, self.estimates.flags[index].shape)


def _join(tasks: Sequence[Task]) -> Task:
    """All their lanes. An array stays shared if it is the same in each."""

    def join(*arrays: np.ndarray) -> np.ndarray:
        if all(len(a) == 1 and (a is arrays[0] or np.array_equal(a, arrays[0])) for a in arrays):
            return arrays[0]
        pairs = zip(arrays, tasks, strict=True)
        return np.concatenate([np.broadcast_to(a, (len(t.start), *a.shape[1:])) for a, t in pairs])

    problems, first = [task.problem for task in tasks], tasks[0].problem
    each = ((p.lower, p.upper, p.data, p.priors and p.priors.data) for p in problems)
    lower, upper, data, priors = jax.tree.map(join, *each)
    problem = first.but(
        lower=lower, upper=upper, priors=first.priors and first.priors.but(data=priors)
    )
    starts = np.concatenate([task.start for task in tasks])
    return tasks[0].but(problem=problem.with_data(**vars(data)), start=starts)


def _capacity(index: Index) -> int:
    """How many curves a slab would have, if the batch didn't end."""
    if isinstance(index, np.ndarray):
        return len(index)
    return math.prod(cut.stop - cut.start for cut in index if isinstance(cut, slice))


def map_slabs(
    function: Callable[[Index], Result], plan: Plan, source: Source, workers: int | None = None
) -> Iterator[Result]:
    """On an accelerator, the threads overlap one slab's transfers with another's work."""
    indexes, curves = source.indexes(plan), math.prod(source.shape)
    first = list(islice(indexes, 1))
    if first and not workers:
        rows, p = math.prod(source.y.shape) // curves, plan.parameters.size
        workers = count_workers(_capacity(first[0]), rows, p, plan.options.devices)
    first += islice(indexes, (workers or 1) - 1)
    workers = 1 if plan.traced.curve.numerical else len(first)  # It would only contend for the GIL.
    with one_blas_thread:
        for done, result in enumerate(in_threads(function, chain(first, indexes), workers), 1):
            yield result
            if done % _SLABS_MAPPED == 0:
                source.release()


def restore_fits(
    plan: Plan, source: Source, estimates: Estimates, index: Index
) -> Iterator[tuple[LaneIndex, Fit]]:
    """A slab's fits in full, from their estimates and their data, which are read again."""
    kept = estimates.at(index)
    for lanes, task in split(source.read(index, plan)[0], kept.flags & UNFITTED):
        own, task = kept.take(lanes), task.but(problem=on_cpu(task.problem))
        theta, noise = own.values[:, plan.parameters.entries], unpack_noise(own.noise)
        with np.errstate(all="ignore"):
            problem = hold_noise(task.problem.in_order(), theta, noise)
            measured = solve(problem, theta, MEASURE)
            fits = diagnose(problem, measured, theta, probe=False)
            on_edge = (own.flags & (FAILURES | Flag.AT_BOUND)) == Flag.AT_BOUND
            if len(some := np.flatnonzero(on_edge & ~is_clean(fits))):  # Their errors took a probe.
                part = problem.take(some)
                found = verify_folds(part, measured.take(some), theta[some] + np.inf)[0]
                again = diagnose(part, found, theta[some], probe=False)
                fits = fits.put(some, again.but(theta=theta[some]))
        _require_same(fits, own)
        fits = fits.but(flags=own.flags, steps=own.steps, history=None, path=None, noise=own.noise)
        fits = fits.but(dispersion=noise.get("variance", fits.dispersion))
        yield lanes, Fit(task.but(start=theta), fits)


def _require_same(fits: Fits, kept: Estimates) -> None:
    # The tolerance allows for a batch that was fitted in float32.
    if not np.allclose(fits.rss, kept.rss, 1e-3, 1e-9 * kept.total + EXACT * fits.rounding):
        raise InputError("The data or the model have changed since they were fitted. Fit again.")


def _require_memory(n_curves: int, bytes_each: int) -> None:
    needed = n_curves * bytes_each
    if needed > _MEMORY_SHARE * (memory := host_memory()):
        raise InputError(
            f"The results for {n_curves:,} curves need {needed / 1e9:,.1f} GB, and the memory is "
            f"{memory / 1e9:,.1f} GB. Fit the batch in parts, or pass a Dask array."
        )
