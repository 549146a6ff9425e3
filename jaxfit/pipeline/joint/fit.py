"""The course of a joint fit: read the curves, search, solve, judge, and check the trace."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.errors import InputError, unknown
from jaxfit.pipeline.checked import Fit, TraceMismatchError, fit_task, require_match
from jaxfit.pipeline.covariance import Covariance, reported
from jaxfit.pipeline.fits import UNFITTED, Flag
from jaxfit.pipeline.joint.counts import converged, kept_inside
from jaxfit.pipeline.joint.noise import pooled_nuisance, under
from jaxfit.pipeline.joint.parts import Part
from jaxfit.pipeline.joint.problem import Joint
from jaxfit.pipeline.joint.search import searched
from jaxfit.pipeline.joint.verdict import Judged, judged_jointly
from jaxfit.pipeline.lanes import in_order
from jaxfit.pipeline.many import Estimates
from jaxfit.pipeline.nuisance import Nuisance, has_nuisance
from jaxfit.pipeline.options import Options
from jaxfit.pipeline.request import Plan
from jaxfit.pipeline.sections import Section
from jaxfit.pipeline.tasks import Task, tasks, too_few_points
from jaxfit.runtime.threads import one_blas_thread
from jaxfit.search.rows import stand_in
from jaxfit.solvers.descent import Descent
from jaxfit.tolerances import REFITTED

_RUN = Run(200, REFITTED / 10)
_FAINT_COUNT = 0.01  # in an empty row, during the search
_MOST_TURNS = 60
_SETTLED = 1e-6  # relatively, for what is estimated of the noise


@dataclass(frozen=True, kw_only=True)
class JointFit(Judged):
    labels: list[str]  # of the shared entries
    given: Joint  # at the same place, with nothing estimated of the noise
    nuisance: Nuisance
    limits: dict[Hashable, list[np.ndarray]] = field(default_factory=dict)  # found so far

    @cached_property
    def where(self) -> np.ndarray:
        """By a curve's number, its part and its lane in that."""
        where = np.zeros((1 + max(part.numbers.max() for part in self.joint.parts), 2), int)
        for i, part in enumerate(self.joint.parts):
            where[part.numbers, 0], where[part.numbers, 1] = i, np.arange(len(part.numbers))
        return where

    def spread_at(self, numbers: np.ndarray) -> Covariance:
        """Of some curves of one part."""
        parts, lanes = self.where[numbers].T
        spread = self.spreads[parts[0]]
        return spread.but(**{k: a[lanes] for k, a in vars(spread).items() if k != "kind"})

    def lanes(self) -> Iterator[Fit]:
        """Each part's."""
        for part, fits in zip(self.given.parts, self.fits, strict=True):
            each = self.nuisance.map(partial(np.repeat, repeats=len(part.numbers)))
            yield Fit(Task(part.plan, part.problem, part.theta), fits.but(**vars(each)))


def shared_names(shared: str | Sequence[str] | None) -> list[str]:
    names = [shared] if isinstance(shared, str) else () if shared is None else shared
    if not hasattr(names, "__iter__") or not all(isinstance(name, str) for name in names):
        raise InputError(f'shared takes names of parameters, as in ["k"], not {shared!r:.40}.')
    return list(dict.fromkeys(names))


def fit_jointly(
    sections: Sequence[Section], shared: list[str]
) -> tuple[list[tuple[Plan, Estimates]], JointFit | None]:
    """The joint fit is None if no curve could be fitted."""
    sections, options = list(sections), sections[0].plan.options
    if isinstance(options.solver, Descent):
        raise InputError(
            "A fit with shared parameters uses Levenberg-Marquardt. Leave out solver=."
        )
    labels, places = _shared_entries(sections, shared)
    while True:
        flags = np.zeros(sum(len(section.numbers) for section in sections), int)
        parts = [p for each in zip(sections, places, strict=True) for p in _read(*each, flags)]
        try:
            found = _fitted(parts, labels, options.but(solver="lm"), flags)
        except TraceMismatchError as mismatch:
            number = next(part.numbers[0] for part in parts if part.plan is mismatch.plan)
            i = [number in section.numbers for section in sections].index(True)
            traced = mismatch.plan.traced.fallback(mismatch.x)
            sections[i] = sections[i].but(plan=sections[i].plan.but(traced=traced))
        else:
            return [(each.plan, _estimates(each, found, flags)) for each in sections], found


def _shared_entries(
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


def _read(section: Section, places: np.ndarray, flags: np.ndarray) -> Iterator[Part]:
    """The curves that can be fitted. The others are marked in `flags`."""
    plan, source = section.plan, section.source
    for index in source.indexes(plan):
        slab, numbers = source.slab(index, plan), section.numbers.reshape(source.shape)[index]
        limits, numbers = slab.beliefs.limits, np.ravel(numbers)
        own = limits.but(upper=np.where(places >= 0, limits.lower, limits.upper))
        flags[numbers] = too_few_points(slab.but(beliefs=slab.beliefs.but(limits=own)), 1)
        for lanes, task in tasks(plan, slab.but(flags=flags[numbers])):
            # The result refits these rows later, whatever has become of the user's arrays.
            copies = task.problem.data.map_rows(lambda array: np.array(array, float))
            problem = in_order(task.problem.with_data(**vars(copies)).but(dtype="float64"))
            yield Part(task.plan, problem, numbers[lanes], places, task.start, task.start)


def _fitted(
    parts: list[Part], labels: list[str], options: Options, flags: np.ndarray
) -> JointFit | None:
    if not parts:
        return None
    joint = Joint.of(_with_priors_counted_once(parts), len(labels))
    for label, lower, upper in zip(labels, joint.lower[0], joint.upper[0], strict=True):
        if lower > upper:
            raise InputError(f"{label} is shared, but no one value suits all its bounds or fixed=.")
    with np.errstate(all="ignore"), one_blas_thread:
        found = solved(joint, labels, options)
        for fit in found.lanes():
            require_match(fit.task, fit.fits.theta)
        if not found.whole.has(UNFITTED)[0]:
            return found
        # One curve on which the model is never finite mustn't spoil the others' fit.
        lone = [fit_task(Task(p.plan, p.problem, p.start)).fits.has(UNFITTED) for p in parts]
    if not any(hopeless.any() for hopeless in lone):
        return found
    for part, hopeless in zip(parts, lone, strict=True):
        flags[part.numbers[hopeless]] = Flag.NOT_FINITE
    kept = [
        p.take(np.flatnonzero(~bad)) for p, bad in zip(parts, lone, strict=True) if not all(bad)
    ]
    return _fitted(kept, labels, options, flags)


def solved(joint: Joint, labels: list[str], options: Options) -> JointFit:
    """From the parts' starts to the verdict."""
    has_noise = any(has_nuisance(part.problem) for part in joint.parts)
    is_patient, run = options.max_steps is None, options.run("lm", _RUN.tol)
    run = run.but(max_steps=_RUN.max_steps) if is_patient else run
    rough = joint.with_problems(stand_in) if has_noise else joint
    if joint.likelihood.is_discrete:
        rough = kept_inside(joint, _FAINT_COUNT)
    start, flags = searched(rough, options)
    joint, nuisance = start if rough is joint else joint.moved_to(start), Nuisance()
    if has_noise:
        joint, nuisance = _settled(joint, run)
    seen = under(joint, nuisance) if has_noise else joint
    if is_patient:
        seen, outcome, on_edge = converged(seen, run)
    else:
        (seen, outcome), on_edge = seen.descended(seen.values, run), Flag(0)
    found = judged_jointly(seen, outcome, flags | on_edge, probe=is_patient)
    given = joint.moved_to(found.joint)
    return JointFit(**vars(found), labels=labels, given=given, nuisance=nuisance)


def _settled(joint: Joint, run: Run) -> tuple[Joint, Nuisance]:
    """Alternate between the fit and what is estimated of its noise."""
    nuisance = pooled_nuisance(joint, None)
    weighs_priors = joint.n_priors and not joint.likelihood.known_variance
    for _ in range(_MOST_TURNS):
        before = nuisance
        seen, outcome = under(joint, before).descended(joint.values, run)
        joint = joint.moved_to(seen)
        nuisance = pooled_nuisance(joint, before)
        if weighs_priors:
            variance = judged_jointly(seen, outcome, Flag(0), probe=False).whole.dispersion
            floor = outcome.rounding / outcome.used + 1e-300
            nuisance = nuisance.but(noise_variance=np.fmax(variance, floor))
        pairs = zip(vars(before).values(), vars(nuisance).values(), strict=True)
        if all(b is None or (a is not None and np.allclose(a, b, _SETTLED, 0)) for a, b in pairs):
            break
    return joint, nuisance


def _with_priors_counted_once(parts: list[Part]) -> list[Part]:
    """A prior on shared parameters alone is spread thinly over the curves that have them."""
    rows, carriers = [_shared_priors(part) for part in parts], Counter[tuple[str, int] | None]()
    for part, names in zip(parts, rows, strict=True):
        carriers.update(dict.fromkeys(names, len(part.numbers)))
    carriers[None] = 1

    def thinned(part: Part, names: list[tuple[str, int] | None]) -> Part:
        if (priors := part.problem.priors) is None:
            return part
        data = priors.data.reweighted(np.array([[carriers[name] ** -0.5 for name in names]]))
        assert data.weight is not None
        for name, differs in zip(names, np.ptp(data.y, 0) + np.ptp(data.weight, 0), strict=True):
            if name and differs:
                raise InputError(f"The prior on {name[0]} is shared, so it can't differ by curve.")
        return part.but(problem=part.problem.but(priors=priors.but(data=data)))

    return list(map(thinned, parts, rows))


def _shared_priors(part: Part) -> list[tuple[str, int] | None]:
    """A name for each row of the priors, or None where it bears on a curve's own parameters."""
    if (priors := part.problem.priors) is None:
        return []
    keys = part.plan.prior_keys
    shapes = part.plan.parameters.prior_curve(keys)[2]
    names = [(k, i) for k, shape in zip(keys, shapes, strict=True) for i in range(math.prod(shape))]
    slopes = priors.curve.gradients(priors.data.x[0], np.linspace(1.1, 1.7, len(part.places)))[0]
    is_own = (slopes[~part.shared] != 0).any(0)
    return [None if own else name for name, own in zip(names, is_own, strict=True)]


def _estimates(section: Section, found: JointFit | None, flags: np.ndarray) -> Estimates:
    numbers = section.numbers
    estimates = Estimates.empty(section.plan, numbers.shape).but(flags=flags[numbers])
    if found:
        for part, fit, spread in zip(found.joint.parts, found.lanes(), found.spreads, strict=True):
            if part.numbers[0] in numbers:
                own = Estimates.of(fit, reported(fit, spread).stderr)
                estimates.store(np.searchsorted(numbers, part.numbers), own)
    estimates = estimates.blanked()
    return estimates.map(lambda array: array.reshape(*section.source.shape, *array.shape[1:]))
