"""Profile and bootstrap intervals in a shared fit, where each refit moves all the curves."""

import numpy as np

from jaxfit.backends.choice import solve
from jaxfit.inference.bootstrap import Resampler, span, studentise, widen_to_wald
from jaxfit.inference.intervals import Intervals, wald, warn_of_failures, within_bounds
from jaxfit.inference.profile import REFIT, profile, rescale_priors
from jaxfit.inference.sandwich import measure_influence
from jaxfit.pipeline.covariance import add_ties, standard_errors
from jaxfit.pipeline.fits import FAILURES, Flag
from jaxfit.pipeline.noise import hold_noise
from jaxfit.pipeline.probes import Solved, verify_edge
from jaxfit.pipeline.shared.fit import SharedFit, fit_shared
from jaxfit.pipeline.shared.problem import Shared
from jaxfit.pipeline.tasks import Fit
from jaxfit.problem.problem import Independent
from jaxfit.solvers.assess import Outcome
from jaxfit.tolerances import STATIONARY

_FEW_CURVES = 16  # with more, refitting them all for each one's profile would take quadratic time
_FEW_ROWS = 10  # with fewer, a curve's own residuals say too little of its noise


def find_shared_limits(found: SharedFit, wanted: Intervals) -> list[np.ndarray]:
    """For each part, (2, lanes, parameters). They are kept, as all come of the same refits."""
    if wanted not in found.limits:
        is_profile = wanted.method == "profile"
        limits = _profile_all(found, wanted.level) if is_profile else _bootstrap(found, wanted)
        found.limits[wanted] = limits
    return found.limits[wanted]


def find_member_limits(found: SharedFit, number: int, wanted: Intervals) -> np.ndarray:
    """One curve's, (2, parameters)."""
    if wanted.method == "profile":
        return _profile_member(found, number, wanted.level)
    part, lane = found.where[number]
    return find_shared_limits(found, wanted)[part][:, lane]


@np.errstate(all="ignore")
def _profile_member(
    found: SharedFit, number: int, level: float, entries: np.ndarray | bool = True
) -> np.ndarray:
    """One curve's limits, (2, parameters), for the chosen entries."""
    i, lane = found.where[number]
    covariance = found.covariance.each[i].take(np.array([lane]))
    rise, least, others = np.array([found.covariance.rise]), found.whole.cost, []
    for part, fits in zip(found.problem.parts, found.fits, strict=True):
        if len(rest := np.flatnonzero(part.numbers != number)):
            other = part.take(rest)
            problem, added = rescale_priors(Fit(other, fits.take(rest)), other.problem, rise)
            others.append(other.but(problem=problem))
            least = least + added.sum()
    part = found.problem.parts[i]
    part, fits = part.take(np.array([lane])), found.fits[i].take(np.array([lane]))

    def minimise_one(problem: Independent, start: np.ndarray) -> Solved:
        theta = np.clip(start, problem.lower, problem.upper)
        parts = [*others, part.but(problem=problem, start=theta, theta=theta)]
        whole = Shared.of(parts, found.whole.theta.size)
        values = np.clip(whole.remember(whole), whole.lower, whole.upper)
        outcome = solve(whole, values, REFIT)
        if whole.likelihood.is_discrete and outcome.distance[0] > STATIONARY:
            outcome = verify_edge(whole, outcome, values)[0]
        return outcome.but(theta=whole.place(outcome.theta)[-1])

    def minimise(problem: Independent, starts: np.ndarray) -> Solved:
        """The cost is that of the whole fit."""
        lanes = (slice(i, i + 1) for i in range(len(starts)))
        return Outcome.joined([minimise_one(problem.take(one), starts[one]) for one in lanes])

    fit = Fit(part, fits.but(cost=least, rounding=found.whole.rounding))
    usual = np.where(entries & ~fits.has(FAILURES), wald(fit, covariance, level), np.nan)
    return profile(fit, covariance, level, usual, rise, minimise)[:, 0]


@np.errstate(all="ignore")
def _profile_all(found: SharedFit, level: float) -> list[np.ndarray]:
    limits, known = [], dict[int, np.ndarray]()
    for i, (part, covariance) in enumerate(
        zip(found.problem.parts, found.covariance.each, strict=True)
    ):
        fit, positions = Fit(part, found.fits[i]), part.plan.parameters.positions
        is_shared, failed = (positions >= 0) & part.shared[positions], fit.fits.has(FAILURES)
        if found.problem.n_curves <= _FEW_CURVES:
            each = np.stack([_profile_member(found, n, level, ~is_shared) for n in part.numbers], 1)
        else:
            # Each is profiled with the shared parameters held, and their part is added by Wald.
            p, held = len(part.shared), Fit(fit.task.but(problem=part.held), fit.fits)
            own, carried = (
                covariance.but(root=root) for root in np.split(covariance.root, [p], -1)
            )
            usual = np.where(failed[:, None], np.nan, wald(held, own, level))
            values = part.plan.parameters.expand(part.theta)
            reach = (
                profile(held, own, level, usual, np.full(len(values), found.covariance.rise))
                - values
            )
            reach = np.hypot(reach, covariance.multiplier(level) * add_ties(fit, carried).stderr)
            each = within_bounds(fit, values + reach * [[[-1]], [[1]]])
        if not failed.all():
            if (model := id(part.places)) not in known:
                known[model] = _profile_member(
                    found, part.numbers[np.argmin(failed)], level, is_shared
                )
            each = np.where(is_shared & ~failed[:, None], known[model][:, None], each)
        limits.append(each)
    return limits


@np.errstate(all="ignore")
def _bootstrap(found: SharedFit, wanted: Intervals) -> list[np.ndarray]:
    """What was estimated of the noise is held."""
    fits, random = found.each, np.random.default_rng(wanted.seed)
    is_wild = Resampler(fits[0]).is_wild
    errors, resamplers = _errors(found, is_wild), list(map(Resampler, fits))
    values = [fit.plan.parameters.expand(fit.fits.theta) for fit in fits]
    pivots, stopped = [], 0.0
    options = fits[0].plan.options.but(
        solver="lm", search=False, max_steps=None, tol=STATIONARY / 10
    )
    for _ in range(wanted.n_samples):
        parts = zip(found.given.parts, resamplers, strict=True)
        drawn = found.given.with_parts(
            part.but(problem=each.draw(len(part.numbers), random), start=part.theta)
            for part, each in parts
        )
        again = fit_shared(hold_noise(drawn, found.whole.theta, found.whole.noise_by_name), options)
        if not again.whole.has(FAILURES)[0]:
            moved = (p.plan.parameters.expand(p.theta) for p in again.problem.parts)
            each = zip(moved, values, _errors(again, is_wild), strict=True)
            pivots.append([np.nan_to_num((new - old) / error) for new, old, error in each])
            stopped += any(own.has(Flag.AT_BOUND).any() for own in again.fits)
    warn_of_failures(1 - len(pivots) / wanted.n_samples)

    limits = []
    for i, fit in enumerate(fits):
        usual = wald(fit, found.covariance.each[i], wanted.level)
        drawn_pivots = np.array([each[i] for each in pivots] or [values[i] * np.nan])
        each = studentise(values[i], errors[i], drawn_pivots, wanted.level)
        if is_wild:  # Where a few rows decide an estimate, their signs can't reach its tails.
            half = found.covariance.each[i].multiplier(wanted.level) * errors[i]
            each = span(each, np.array([values[i] - half, values[i] + half]))
        is_own = (values[i] != values[i][0]).any(0) | (len(values[i]) == 1)
        is_short = (fit.fits.used < _FEW_ROWS)[:, None] & is_own
        each = widen_to_wald(each, usual, wanted.level, stopped / max(len(pivots), 1), is_short)
        limits.append(np.where(fit.fits.has(FAILURES)[:, None], np.nan, within_bounds(fit, each)))
    return limits


def _errors(found: SharedFit, is_wild: bool) -> list[np.ndarray]:
    """For each part, the errors to studentise by, which are HC3's if `is_wild`."""
    if not is_wild:
        return [standard_errors(fit) for fit in found.each]
    parts, size = list(map(measure_influence, found.each)), found.covariance.common.root.shape[-1]
    scores = [rows.basis * (rows.scores / rows.one_less_leverage)[:, None] for rows in parts]
    meats = [each @ each.mT + rows.prior_meat for each, rows in zip(scores, parts, strict=True)]
    # Every curve's rows pull on the shared parameters, whose columns come last.
    common, errors = sum(meat[:, -size:, -size:].sum(0) for meat in meats), []
    for fit, rows, meat in zip(found.each, parts, meats, strict=True):
        meat[:, -size:, -size:] = common
        root = add_ties(fit, rows.unit).root
        errors.append(np.sqrt(np.vecdot(root @ meat, root)))
    return errors
