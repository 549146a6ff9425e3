"""A shared fit from start to end. The pipeline takes the whole, and then each curve's own part."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jaxfit.backends.choice import solve
from jaxfit.data.columns import is_mapping
from jaxfit.errors import InputError, unknown
from jaxfit.pipeline.covariance import Covariance
from jaxfit.pipeline.doubts import pooled_doubt_flags
from jaxfit.pipeline.fits import DOUBTS, FAILURES, UNFITTED, Fits, Flag, where
from jaxfit.pipeline.lanes import as_solved, fit_lanes, flag_residuals
from jaxfit.pipeline.many import Estimates
from jaxfit.pipeline.options import Options
from jaxfit.pipeline.plan import Plan
from jaxfit.pipeline.probes import EVALUATE
from jaxfit.pipeline.shared.covariance import NO_DOF, SharedCovariance, estimate_shared_covariance
from jaxfit.pipeline.shared.curves import CurveSet
from jaxfit.pipeline.shared.problem import Shared
from jaxfit.pipeline.shared.proposals import PROGRESS, median_of
from jaxfit.pipeline.sources import Section
from jaxfit.pipeline.tasks import (
    Fit,
    TraceMismatchError,
    fit_task,
    flag_too_few_points,
    require_match,
    split,
)
from jaxfit.runtime.threads import one_blas_thread
from jaxfit.search.symmetry import find_signs
from jaxfit.solvers.descent import Descent

_MOST_TURNS = 8  # between the whole and the curves' own searches
_RESTARTS = int(Flag.RESTARTED | Flag.LEFT_OPTIMUM)


@dataclass(frozen=True)
class SharedFit:
    given: Shared  # at the optimum, with nothing estimated of the noise
    problem: Shared  # the same, as the solver saw it
    whole: Fits  # of the shared parameters
    fits: list[Fits]  # of each part's curves
    covariance: SharedCovariance
    limits: dict[Hashable, list[np.ndarray]] = field(default_factory=dict)  # found so far

    @property
    def labels(self) -> list[str]:
        """Of the shared entries."""
        labels = {}
        for part in self.given.parts:
            labels |= dict(zip(part.places, part.plan.parameters.free_labels, strict=True))
        return [labels.get(place, "") for place in range(self.whole.theta.size)]

    @cached_property
    def where(self) -> np.ndarray:
        """By a curve's number, its part and its lane in that."""
        where = np.zeros((1 + max(part.numbers.max() for part in self.given.parts), 2), int)
        for i, part in enumerate(self.given.parts):
            where[part.numbers, 0], where[part.numbers, 1] = i, np.arange(len(part.numbers))
        return where

    @cached_property
    def each(self) -> list[Fit]:
        """Each part's."""
        return list(map(Fit, self.given.parts, self.fits, self.covariance.each))

    def as_member(self, fit: Fit, numbers: np.ndarray, each: list[Covariance]) -> Fit:
        """The curves of one part with these numbers, with their errors among the parts' `each`."""
        parts, lanes = self.where[numbers].T
        covariance = each[parts[0]].take(lanes)
        variance = np.where(covariance.lost, np.inf, np.nan_to_num(fit.fits.variance, posinf=0))
        fits = fit.fits.but(dispersion=self.whole.dispersion.repeat(len(lanes)), variance=variance)
        return Fit(fit.task, fits, covariance)


@np.errstate(all="ignore")
def fit_shared(given: Shared, options: Options) -> SharedFit:
    """From the parts' starts. If a curve finds a better optimum, the whole is fitted again."""
    given = given.but(visited={})
    start = given.gather(median_of(part.start) for part in given.parts)[None]
    whole = fit_lanes(given, np.clip(start, given.lower, given.upper), options, detail=True)
    history = whole.flags & (_RESTARTS | Flag.AMBIGUOUS)
    if mirrored := _mirror_to_start(given.at(whole.theta[0])):
        whole = fit_lanes(given, given.remember(mirrored)[None], options.but(search=False), True)
    own_history: list[np.ndarray | int] = [0] * len(given.parts)
    for turn in range(_MOST_TURNS):
        problem = as_solved(given, whole).at(whole.theta[0]).refit(whole.theta[0])[0]
        own = [_fit_own(part, options, is_first=turn == 0) for part in problem.parts]
        own_history = [a | fits.flags & _RESTARTS for a, fits in zip(own_history, own, strict=True)]
        pairs = zip(problem.parts, own, strict=True)
        problem = problem.with_parts(part.but(theta=fits.theta) for part, fits in pairs)
        given.remember(problem)
        gain = whole.cost[0] - sum(fits.cost.sum() for fits in own)
        if not gain > PROGRESS * whole.dispersion[0] or turn == _MOST_TURNS - 1:
            break
        whole = fit_lanes(given, whole.theta, options.but(search=False), detail=True)
    own = [fits.but(flags=fits.flags | a) for fits, a in zip(own, own_history, strict=True)]
    return _conclude(given.at(whole.theta[0]), problem, whole.but(flags=whole.flags | history), own)


def _mirror_to_start(problem: Shared) -> Shared | None:
    """The mirror image that one fit would report, if it is another and all the curves agree."""
    if problem.n_priors or not any((part.theta * part.start < 0).any() for part in problem.parts):
        return None
    mirrored = problem.with_parts(
        part.but(theta=part.theta * find_signs(part.problem, part.theta, part.start))
        for part in problem.parts
    )
    values = mirrored.values
    agree = all((part.theta == part.at(values).theta).all() for part in mirrored.parts)
    return mirrored if agree and (values != problem.values).any() else None


def _fit_own(part: CurveSet, options: Options, is_first: bool) -> Fits:
    """With the shared parameters held. A curve with no start of its own gets the whole search."""
    held = part.held
    was_given = ~np.isnan(part.start[:, held.curved]).any(1)
    if is_first and options.search == "auto" and not was_given.all():
        options = options.but(search=True)
    fits = fit_lanes(held, part.theta, options.but(solver="lm"))
    return fits.but(flags=np.where(was_given, fits.flags, fits.flags & ~_RESTARTS))


def _conclude(given: Shared, problem: Shared, whole: Fits, own: list[Fits]) -> SharedFit:
    """Each curve's verdict is that on the whole, on its own parameters and on its residuals."""
    covariance = estimate_shared_covariance(problem, whole, own)
    flags = whole.flags & ~int(Flag.NO_DOF | Flag.NUMERICAL_DERIVATIVES)
    flags |= where(covariance.dof < NO_DOF, Flag.NO_DOF)
    if not whole.has(FAILURES)[0]:
        flags |= pooled_doubt_flags(zip((part.held for part in problem.parts), own, strict=True))
    whole = whole.but(flags=flags, dispersion=np.array([covariance.dispersion]))

    def judge(part: CurveSet, fits: Fits) -> Fits:
        # One curve needs no spare row of its own, and its signal lies in all of its parameters.
        flags = fits.flags & ~int(Flag.NO_DOF | Flag.NO_SIGNAL | DOUBTS) | whole.flags
        alone = Fits.of(solve(part.problem, part.theta, EVALUATE), flags)
        common = {name: getattr(whole, name) for name in ("dispersion", "steps", "noise")}
        common = {name: a.repeat(len(flags)) for name, a in common.items() if a is not None}
        return fits.but(flags=flag_residuals(part.problem, alone).flags, **common)

    return SharedFit(given, problem, whole, list(map(judge, problem.parts, own)), covariance)


def read_shared_names(shared: str | Sequence[str] | None) -> list[str]:
    names = [shared] if isinstance(shared, str) else () if shared is None else shared
    if (
        is_mapping(names)
        or not hasattr(names, "__iter__")
        or not all(isinstance(name, str) for name in names)
    ):
        raise InputError(f'shared takes names of parameters, as in ["k"], not {shared!r:.40}.')
    return list(dict.fromkeys(names))


def fit_sections(
    sections: Sequence[Section], shared: list[str]
) -> tuple[list[tuple[Plan, Estimates]], SharedFit | None]:
    """With these parameters in common. The shared fit is None if no curve could be fitted."""
    sections, options = list(sections), sections[0].plan.options
    if isinstance(options.solver, Descent):
        raise InputError(
            "A fit with shared parameters uses Levenberg-Marquardt. Leave out solver=."
        )
    labels, places = _place_shared(sections, shared)
    while True:
        flags = np.zeros(sum(len(section.numbers) for section in sections), int)
        parts = [p for each in zip(sections, places, strict=True) for p in _read(*each, flags)]
        try:
            with one_blas_thread:
                found = _fit_parts(parts, labels, options.but(solver="lm"), flags)
        except TraceMismatchError as mismatch:
            number = next(part.numbers[0] for part in parts if part.plan is mismatch.plan)
            i = [number in section.numbers for section in sections].index(True)
            traced = mismatch.plan.traced.fallback(mismatch.x)
            sections[i] = sections[i].but(plan=sections[i].plan.but(traced=traced))
        else:
            return [(each.plan, _collect_estimates(each, found, flags)) for each in sections], found


def _place_shared(
    sections: Sequence[Section], shared: list[str]
) -> tuple[list[str], list[np.ndarray]]:
    """Their labels, and for each section their places among those."""
    maps = [section.plan.parameters for section in sections]
    names = dict.fromkeys(name for parameters in maps for name in parameters.names)
    for name in shared:
        if name not in names:
            raise unknown("shared parameter", name, names)
        if any(name in parameters.tied for parameters in maps):
            raise InputError(f"{name} is tied, so it can't be shared. Share those of its tie.")
        if len({parameters.shapes[name] for parameters in maps if name in parameters.names}) > 1:
            raise InputError(f"{name} can't be shared, as its shape differs between the models.")
    labels: dict[str, int] = {}
    places = [np.full(parameters.size, -1) for parameters in maps]
    for parameters, each in zip(maps, places, strict=True):
        for entries in (parameters.slices[n] for n in parameters.free_names if n in shared):
            each[entries] = [
                labels.setdefault(label, len(labels)) for label in parameters.free_labels[entries]
            ]
    return list(labels), places


def _read(section: Section, places: np.ndarray, flags: np.ndarray) -> Iterator[CurveSet]:
    """The curves that can be fitted. The others are marked in `flags`."""
    plan, source = section.plan, section.source
    for index in source.indexes(plan):
        slab, faults = source.read(index, plan)
        numbers = np.ravel(section.numbers.reshape(source.shape)[index])
        held = slab.problem.holding(places >= 0, np.zeros(1))
        flags[numbers] = flag_too_few_points(held, faults, 1)
        for lanes, task in split(slab, flags[numbers]):
            # The result refits these rows later, whatever has become of the user's arrays.
            copies = task.problem.data.map_rows(lambda array: np.array(array, float))
            problem = task.problem.with_data(**vars(copies)).but(dtype="float64").in_order()
            yield CurveSet(task.plan, problem, task.start, numbers[lanes], places, task.start)


def _fit_parts(
    parts: list[CurveSet], labels: list[str], options: Options, flags: np.ndarray
) -> SharedFit | None:
    if not parts:
        return None
    problem = Shared.of(_count_priors_once(parts), len(labels))
    for label, lower, upper in zip(labels, problem.lower[0], problem.upper[0], strict=True):
        if lower > upper:
            raise InputError(f"{label} is shared, but no one value suits all its bounds or fixed=.")
    found = fit_shared(problem, options)
    for fit in found.each:
        require_match(fit.task, fit.fits.theta)
    if not found.whole.has(UNFITTED)[0]:
        return found
    # One curve on which the model is never finite mustn't spoil the others' fit.
    kept = []
    for part in parts:
        hopeless = fit_task(part).fits.has(UNFITTED)
        flags[part.numbers[hopeless]] = Flag.NOT_FINITE
        kept += [] if hopeless.all() else [part.take(np.flatnonzero(~hopeless))]
    is_same = sum(len(part.numbers) for part in kept) == problem.n_curves
    return found if is_same else _fit_parts(kept, labels, options, flags)


def _count_priors_once(parts: list[CurveSet]) -> list[CurveSet]:
    """A prior on shared parameters alone is spread thinly over the curves that have them."""
    rows, carriers = (
        [_name_shared_priors(part) for part in parts],
        Counter[tuple[str, int] | None](),
    )
    for part, names in zip(parts, rows, strict=True):
        carriers.update(dict.fromkeys(names, len(part.numbers)))
    carriers[None] = 1

    def thin(part: CurveSet, names: list[tuple[str, int] | None]) -> CurveSet:
        if (priors := part.problem.priors) is None:
            return part
        data = priors.data.reweighted(np.array([[carriers[name] ** -0.5 for name in names]]))
        assert data.weight is not None
        for name, differs in zip(names, np.ptp(data.y, 0) + np.ptp(data.weight, 0), strict=True):
            if name and differs:
                raise InputError(f"The prior on {name[0]} is shared, so it can't differ by curve.")
        return part.but(problem=part.problem.but(priors=priors.but(data=data)))

    return list(map(thin, parts, rows))


def _name_shared_priors(part: CurveSet) -> list[tuple[str, int] | None]:
    """A name for each row of the priors, or None where it bears on a curve's own parameters."""
    if (priors := part.problem.priors) is None:
        return []
    keys = part.plan.prior_keys
    shapes = part.plan.parameters.prior_curve(keys)[2]
    names = [(k, i) for k, shape in zip(keys, shapes, strict=True) for i in range(math.prod(shape))]
    slopes = priors.curve.gradients(priors.data.x[0], np.linspace(1.1, 1.7, len(part.places)))[0]
    is_own = (slopes[~part.shared] != 0).any(0)
    return [None if own else name for name, own in zip(names, is_own, strict=True)]


def _collect_estimates(section: Section, found: SharedFit | None, flags: np.ndarray) -> Estimates:
    numbers = section.numbers
    estimates = Estimates.empty(section.plan, numbers.shape).but(flags=flags[numbers])
    for part, fit in zip(found.given.parts, found.each, strict=True) if found else ():
        if part.numbers[0] in numbers:
            estimates.store(np.searchsorted(numbers, part.numbers), Estimates.of(fit))
    estimates = estimates.blank_unfitted()
    return estimates.map(lambda array: array.reshape(*section.source.shape, *array.shape[1:]))
