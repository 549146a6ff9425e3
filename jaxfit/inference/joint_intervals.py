"""Profile and bootstrap intervals in a joint fit, where each refit moves all the curves."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxfit.backends.backend import Nested, Run
from jaxfit.inference.bootstrap import Resampler, studentised
from jaxfit.inference.intervals import Intervals, wald, warn_of_failures, within_bounds
from jaxfit.inference.profile import profile
from jaxfit.inference.sandwich import Influence, linearised, robust_weights
from jaxfit.pipeline.checked import Fit
from jaxfit.pipeline.covariance import reported
from jaxfit.pipeline.fits import FAILURES, Flag
from jaxfit.pipeline.joint.counts import converged
from jaxfit.pipeline.joint.fit import JointFit
from jaxfit.pipeline.joint.noise import under
from jaxfit.pipeline.joint.parts import Part
from jaxfit.pipeline.joint.problem import Joint
from jaxfit.pipeline.joint.verdict import Judged, judged_jointly
from jaxfit.problem.problem import Independent
from jaxfit.solvers.assess import Outcome
from jaxfit.tolerances import STATIONARY

_FEW_CURVES = 16  # with more, refitting them all for each one's profile would take quadratic time
_FEW_ROWS = 10  # with fewer, a curve's own residuals say too little of its noise
_RESAMPLED = Run(100, STATIONARY / 10)


@dataclass(frozen=True, kw_only=True)
class _Member(Nested):
    """One curve's problem, whose cost is that of the whole fit."""

    part: Part
    joint: Joint  # of the others

    def minimised(self, starts: np.ndarray, run: Run) -> Outcome[np.ndarray]:
        outcomes = []
        for i, start in enumerate(starts):
            lane = self.take(slice(i, i + 1))
            problem = Independent(lane.measured, lane.lower, lane.upper, lane.priors)
            parts = [*self.joint.parts, self.part.but(problem=problem, theta=start[None])]
            joint = Joint.of(parts, self.joint.lower.shape[1])
            joint, outcome, _ = converged(joint, run)
            outcomes.append(outcome.but(theta=joint.parts[-1].theta, distance=np.zeros(1)))
        return Outcome.joined(outcomes)


@np.errstate(all="ignore")
def member_profile(
    found: JointFit, number: int, level: float, entries: np.ndarray | bool = True
) -> np.ndarray:
    """One curve's limits, (2, parameters), for the chosen entries."""
    (i, lane), spread = found.where[number], found.spread_at(np.array([number]))
    parts, fit = list(found.joint.parts), found.as_solved(i).take(np.array([lane]))
    others = np.flatnonzero(parts[i].numbers != number)
    part, parts[i : i + 1] = parts[i].take(np.array([lane])), [parts[i].take(others)][: len(others)]
    member = _Member(**vars(part.problem), part=part, joint=found.joint.with_parts(parts))
    whole = fit.fits.but(cost=found.whole.cost, rounding=found.whole.rounding)
    usual = np.where(entries & ~fit.fits.has(FAILURES), wald(fit, spread, level), np.nan)
    as_member = Fit(fit.task.but(problem=member), whole)
    return profile(as_member, spread, level, usual, np.array([found.rise]))[:, 0]


@np.errstate(all="ignore")
def profiles(found: JointFit, level: float) -> list[np.ndarray]:
    """For each part, (2, lanes, parameters)."""
    limits, known = [], dict[int, np.ndarray]()
    for i, (part, spread) in enumerate(zip(found.joint.parts, found.spreads, strict=True)):
        fit, positions = found.as_solved(i), part.plan.parameters.positions
        is_shared, failed = (positions >= 0) & part.shared[positions], fit.fits.has(FAILURES)
        if found.joint.n_curves <= _FEW_CURVES:
            each = np.stack([member_profile(found, n, level, ~is_shared) for n in part.numbers], 1)
        else:
            # Each is profiled with the shared parameters held, and their part is added by Wald.
            p, held = len(part.shared), Fit(fit.task.but(problem=part.held), fit.fits)
            own, carried = (spread.but(root=root) for root in np.split(spread.root, [p], -1))
            usual = np.where(failed[:, None], np.nan, wald(held, own, level))
            values = part.plan.parameters.expanded(part.theta)
            reach = profile(held, own, level, usual, np.full(len(values), found.rise)) - values
            reach = np.hypot(reach, spread.multiplier(level) * reported(fit, carried).stderr)
            each = within_bounds(fit, values + reach * [[[-1]], [[1]]])
        if not failed.all():
            if (model := id(part.places)) not in known:
                known[model] = member_profile(
                    found, part.numbers[failed.argmin()], level, is_shared
                )
            each = np.where(is_shared & ~failed[:, None], known[model][:, None], each)
        limits.append(each)
    return limits


@dataclass(frozen=True)
class _JointResampler(Resampler):
    """For all of a part's lanes, whose leverages are those of the joint fit."""

    rows: Influence

    @cached_property
    def _rows(self) -> Influence:
        return self.rows


@np.errstate(all="ignore")
def bootstraps(found: JointFit, wanted: Intervals) -> list[np.ndarray]:
    """For each part, (2, lanes, parameters). What was estimated of the noise is held."""
    fits, random = list(found.lanes()), np.random.default_rng(wanted.seed)
    is_wild = Resampler(fits[0]).is_wild
    errors, rows = _errors(found, is_wild)
    resamplers = list(map(_JointResampler, fits, rows))
    values = [fit.plan.parameters.expanded(fit.fits.theta) for fit in fits]
    pivots, stopped = [], 0.0
    for _ in range(wanted.n_samples):
        parts = zip(found.given.parts, resamplers, strict=True)
        drawn = (p.but(problem=each.drawn(len(p.numbers), random)) for p, each in parts)
        joint = under(found.given.with_parts(drawn), found.nuisance)
        again = judged_jointly(*converged(joint, _RESAMPLED), probe=False)
        if not again.whole.has(FAILURES)[0]:
            moved = (p.plan.parameters.expanded(p.theta) for p in again.joint.parts)
            each = zip(moved, values, _errors(again, is_wild)[0], strict=True)
            pivots.append([np.nan_to_num((new - old) / error) for new, old, error in each])
            stopped += any(own.has(Flag.AT_BOUND).any() for own in again.fits)
    warn_of_failures(1 - len(pivots) / wanted.n_samples)

    limits = []
    for i, fit in enumerate(fits):
        usual = wald(fit, found.spreads[i], wanted.level)
        drawn_pivots = np.array([each[i] for each in pivots] or [values[i] * np.nan])
        each = studentised(values[i], errors[i], drawn_pivots, wanted.level)
        if is_wild:  # Where a few rows decide an estimate, their signs can't reach its tails.
            half = found.spreads[i].multiplier(wanted.level) * errors[i]
            each = _spanning(each, np.array([values[i] - half, values[i] + half]))
        is_own = (values[i] != values[i][0]).any(0) | (len(values[i]) == 1)
        cautious = (fit.fits.used < _FEW_ROWS)[:, None] & is_own
        cautious |= stopped > len(pivots) * (1 - wanted.level) / 2
        each = np.where(cautious, _spanning(each, usual), each)
        each = np.where((usual[0] < usual[1]) & np.isfinite(usual).all(0), each, usual)
        limits.append(np.where(fit.fits.has(FAILURES)[:, None], np.nan, within_bounds(fit, each)))
    return limits


def _spanning(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.array([np.minimum(one[0], other[0]), np.maximum(one[1], other[1])])


def _errors(found: Judged, is_wild: bool) -> tuple[list[np.ndarray], list[Influence]]:
    """For each part, the errors to studentise by, which are HC3's if `is_wild`, and its rows."""
    variance = 1 if found.joint.likelihood.known_variance else found.whole.dispersion[0]
    size, roots, meats, rows = found.common.root.shape[-1], [], [], []
    for i, (part, spread) in enumerate(zip(found.joint.parts, found.spreads, strict=True)):
        problem, unit = part.problem, spread.root.mT / np.sqrt(variance)
        residuals, columns = linearised(problem, part.theta)
        weight = robust_weights(problem, residuals)[0] if problem.likelihood.loss else np.ones(1)
        pulls, basis = residuals * np.sqrt(weight), unit @ columns * np.sqrt(weight)[:, None]
        rows.append(Influence(spread, residuals, pulls, basis))
        scores = basis * (pulls / rows[-1].spare)[:, None]
        meat = scores @ scores.mT / variance
        if (priors := problem.priors) is not None:
            scores = unit @ linearised(problem.but(measured=priors), part.theta)[1]
            meat += scores @ scores.mT
        roots.append(reported(found.as_solved(i), spread).root)
        meats.append(meat if is_wild else np.eye(meat.shape[-1]))
    if is_wild:  # Every curve's rows pull on the shared parameters, whose columns come last.
        common = sum(meat[:, -size:, -size:].sum(0) for meat in meats)
        for meat in meats:
            meat[:, -size:, -size:] = common
    return [np.sqrt(np.vecdot(r @ meat, r)) for r, meat in zip(roots, meats, strict=True)], rows
