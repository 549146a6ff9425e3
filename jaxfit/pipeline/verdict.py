"""The verdict on each lane: is it at a stationary point, and is every parameter determined?"""

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.pipeline import edges
from jaxfit.pipeline.edges import MEASURE, is_clean, refit_pinned
from jaxfit.pipeline.fits import FAILURES, UNSURE, Fits, Flag, where
from jaxfit.pipeline.noisy import within_noise
from jaxfit.pipeline.precision import precision
from jaxfit.problem.likelihoods import LEAST_SQUARES
from jaxfit.problem.problem import Independent
from jaxfit.search.candidates import typical
from jaxfit.solvers.assess import Outcome, Stop
from jaxfit.tolerances import EXACT, FAINT, ILL_CONDITIONED, REFITTED, RIDGE, STATIONARY, WIDE

_FAR_FROM_ORIGIN = 20  # ranges of x
_STRETCHES = (4, 30, 1e-9)  # of a parameter, to see whether it is running away
_NO_WORSE = 1e-6  # relatively, for the cost
_DISTINCT = 3  # standard errors between optima


def judged(
    problem: Independent, outcome: Outcome[np.ndarray], start: np.ndarray, probe: bool
) -> Fits:
    """Flag each lane. With `probe`, those in doubt are tested by further fits, and may move."""
    clean = is_clean(outcome)
    fits = Fits.of(outcome, plain_flags(problem, outcome))
    if np.count_nonzero(clean) == len(clean):
        return fits
    lanes = np.flatnonzero(~clean)
    return fits.put(
        lanes, _examined(problem.take(lanes).on_host(), outcome.take(lanes), start[lanes], probe)
    )


def plain_flags(problem: Independent, outcome: Outcome[np.ndarray]) -> np.ndarray:
    """All that can be said of a clean lane."""
    flags = where(outcome.used <= problem.n_free - problem.n_priors, Flag.NO_DOF)
    if problem.is_bounded:
        flags |= where(problem.at_bounds(outcome.theta).any(-1), Flag.AT_BOUND)
    return flags | int(Flag.NUMERICAL_DERIVATIVES) if problem.curve.numerical else flags


def _examined(
    problem: Independent, outcome: Outcome[np.ndarray], start: np.ndarray, probe: bool
) -> Fits:
    if outcome.factor is None:
        outcome = outcome.but(factor=solve(problem, outcome.theta, MEASURE.but(stable=True)).factor)
    on_edge = np.zeros(len(start), bool)
    if probe:
        outcome, on_edge = _verified_on_edges(problem, outcome, start)
    stopped_short = ~(outcome.distance <= STATIONARY)
    flags = plain_flags(problem, outcome) | where(on_edge, Flag.AT_BOUND)
    flags |= where(stopped_short, Flag.NOT_CONVERGED)
    flags |= where(stopped_short & (outcome.stop == Stop.DIVERGED), Flag.DIVERGED)
    flags |= where(stopped_short & (outcome.stop == Stop.SETTLED), Flag.SETTLED)
    flags |= where(outcome.stop == Stop.NOT_FINITE, Flag.NOT_FINITE)
    fits = Fits.of(outcome, flags)
    ill = np.flatnonzero(~(outcome.inflation < ILL_CONDITIONED) & ~fits.has(Flag.NOT_FINITE))
    if len(ill):
        fits = fits.put(ill, _with_rank(problem.take(ill), fits.take(ill)))
    return _with_runaways(problem, fits) if probe else fits


def _verified_on_edges(
    problem: Independent, outcome: Outcome[np.ndarray], start: np.ndarray
) -> tuple[Outcome[np.ndarray], np.ndarray]:
    on_edge = np.zeros(len(start), bool)
    if problem.likelihood.is_discrete:
        lanes = np.flatnonzero((outcome.distance > STATIONARY) & np.isfinite(outcome.cost))
        if len(lanes):
            found, on_edge[lanes] = edges.on_edge_of_counts(
                problem.take(lanes), outcome.take(lanes), start[lanes]
            )
            outcome = outcome.put(lanes, found)
    outcome = edges.on_corners(problem, within_noise(problem, outcome))
    lanes = np.flatnonzero(~is_clean(outcome) & ~on_edge & np.isfinite(outcome.cost))
    if len(lanes) and start.shape[1] <= WIDE:
        found, on_edge[lanes] = edges.on_folds(
            problem.take(lanes), outcome.take(lanes), start[lanes]
        )
        outcome = outcome.put(lanes, found)
    return outcome, on_edge


def _with_rank(problem: Independent, fits: Fits) -> Fits:
    """Lost parameters get infinite variances, and take no degree of freedom."""
    seen = precision(fits, problem, _faint(problem, fits))
    deficit, spare = problem.n_free - seen.rank, fits.used - seen.rank
    flags = np.where(spare > 0, fits.flags & ~int(Flag.NO_DOF), fits.flags)
    flags |= where(deficit > 0, Flag.UNIDENTIFIABLE)
    if len(lanes := np.flatnonzero(deficit > 0)):
        usual = _usual_rank(problem.take(lanes), fits.theta[lanes])
        flags[lanes] |= where(seen.rank[lanes] < usual, Flag.DEGENERATE)
    dispersion = fits.dispersion * np.maximum(spare - deficit, 1) / np.maximum(spare, 1)
    return fits.but(variance=seen.variance, dispersion=dispersion, flags=flags)


def _faint(problem: Independent, fits: Fits) -> np.ndarray:
    """Parameters that have all but dropped out, like the rate of a term that has died away."""
    assert fits.factor is not None
    theta, norms = fits.theta, (fits.factor[..., :-1] ** 2).sum(1)
    faint = (theta**2 * norms < FAINT * fits.rounding[:, None]) & (norms > 0) & problem.curved
    # One that merely is near zero moves the curve as its derivative promises.
    for j in np.flatnonzero(faint.any(0)):
        lanes = np.flatnonzero(faint[:, j])
        part, promised = problem.take(lanes), 1e8 * np.sqrt(fits.rounding[lanes])
        move = (promised / np.sqrt(norms[lanes, j]))[:, None] * (np.arange(theta.shape[1]) == j)
        if problem.curve.fragile:
            move = np.clip(move, 0, np.fmax(abs(theta[lanes]), 1))
        up, down = (np.clip(theta[lanes] + step, part.lower, part.upper) for step in (move, -move))
        change = np.linalg.norm(part.residuals(up) - part.residuals(down), axis=-1)
        expected = (up - down)[:, j] * np.sqrt(norms[lanes, j])
        faint[lanes, j] = ~(abs(np.log(change / expected)) < 1.5) | (expected < promised / 1e3)
    return faint


def is_far_from_origin(problem: Independent) -> np.ndarray:
    """For each lane's x, if there is one predictor."""
    x, live = problem.data.x[:, 0], problem.data.live()
    low, high = np.where(live, x, np.inf).min(-1), np.where(live, x, -np.inf).max(-1)
    gap = np.maximum(low, -high)
    return (problem.data.x.shape[1] == 1) & (high > low) & (_FAR_FROM_ORIGIN * (high - low) < gap)


def _usual_rank(problem: Independent, theta: np.ndarray) -> np.ndarray:
    """The Jacobian's rank at typical parameters. It is below full only in a redundant model."""
    data, n_free = problem.data, np.broadcast_to(problem.n_free, len(theta))
    # Lanes with the same rows have the same usual rank, whatever their y.
    alike = len(data.x) == len(data.count) == len(problem.lower) == 1
    if alike and len(theta) > 1 and (data.weight is None or data.live().all()):
        first = _rank_at_typical(problem.take(slice(1)), theta[:1])
        if first == n_free[0]:
            return n_free
    return np.array(
        [
            _rank_at_typical(problem.take(slice(i, i + 1)), theta[i : i + 1])
            for i in range(len(theta))
        ]
    )


def _rank_at_typical(problem: Independent, theta: np.ndarray) -> int:
    x = problem.data.x
    if is_far_from_origin(problem)[0]:  # There, rounding or overflow can hide a column everywhere.
        problem = problem.with_data(x=1 + (x - x.min()) / np.ptp(x))
    elif not problem.curved.any():
        return 0  # A linear model's rank is the same everywhere.
    problem = problem.with_likelihood(LEAST_SQUARES)
    trials = np.clip(typical(problem, theta[0]), problem.lower, problem.upper)
    return int(precision(solve(problem, trials, MEASURE.but(stable=True)), problem).rank.max())


def _with_runaways(problem: Independent, fits: Fits) -> Fits:
    on_ridge = (fits.inflation > RIDGE) & ~fits.has(UNSURE)
    lanes = np.flatnonzero((fits.has(FAILURES) | on_ridge) & np.isfinite(fits.cost))
    if not len(lanes):
        return fits
    runs, flags = running_away(problem.take(lanes), fits.take(lanes)).any(1), fits.flags.copy()
    exact = fits.rss[lanes] <= EXACT * fits.rounding[lanes]  # Nothing could fit better.
    flags[lanes] |= where(runs, Flag.NO_FINITE_OPTIMUM)
    flags[lanes] &= ~where(exact & ~runs, Flag.DEGENERATE)
    return fits.but(flags=flags)


@np.errstate(all="ignore")
def running_away(problem: Independent, outcome: Outcome[np.ndarray]) -> np.ndarray:
    """The parameters that fit no worse when far larger, and worse when small."""
    if outcome.theta.shape[1] > WIDE or problem.is_long or not problem.curved.any():
        return np.zeros(outcome.theta.shape, bool)
    cost, total = outcome.cost, outcome.total
    nearly_exact = 1e-11 * total
    blur = 1e3 * np.sqrt(cost * outcome.rounding) + np.where(cost < nearly_exact, nearly_exact, 0)
    ceiling = cost * (1 + _NO_WORSE) + blur

    runs = np.broadcast_to(problem.free, outcome.theta.shape).copy()
    for stretch in _STRETCHES:
        trials = outcome.theta * stretch
        inside = (trials >= problem.lower) & (trials <= problem.upper)
        runs &= inside | (stretch < 1)
        lane, which = np.nonzero(runs & inside)
        if len(lane):
            pinned = np.arange(runs.shape[1]) == which[:, None]
            start = np.where(pinned, trials[lane], outcome.theta[lane])
            refits = refit_pinned(
                problem.take(lane), start, pinned, Run(200, REFITTED, stable=True)
            )
            runs[lane, which] = (refits.cost <= ceiling[lane]) == (stretch > 1)
    return runs


def with_rivals(problem: Independent, fits: Fits, rivals: np.ndarray) -> Fits:
    """Flag the lanes whose rival is a distinct optimum, with a chi-square within 1 of the best."""
    lanes = np.flatnonzero(np.isfinite(rivals).all(1) & ~fits.has(UNSURE | Flag.LEFT_OPTIMUM))
    if not len(lanes):
        return fits
    best, other = fits.take(lanes), solve(problem.take(lanes), rivals[lanes], Run(50, STATIONARY))
    variance = 1 if problem.likelihood.known_variance else best.dispersion
    equal = other.cost <= best.cost + variance + EXACT * best.rounding
    equal &= (other.distance <= STATIONARY) & (other.inflation < RIDGE)
    equal &= are_distinct(best, other.theta)
    if not equal.any():
        return fits
    flags, found = fits.flags.copy(), fits.rivals().copy()
    flags[lanes[equal]] |= int(Flag.AMBIGUOUS)
    found[lanes[equal]] = other.theta[equal]
    return fits.but(flags=flags, rival=found)


def are_distinct(outcome: Outcome[np.ndarray], theta: np.ndarray) -> np.ndarray:
    errors = np.sqrt(outcome.variance * outcome.dispersion[:, None])
    apart = abs(theta - outcome.theta) > _DISTINCT * errors + REFITTED * abs(outcome.theta)
    return apart.any(-1)


def draws_same_curve(
    problem: Independent, outcome: Outcome[np.ndarray], theta: np.ndarray
) -> np.ndarray:
    """To within a tenth of a standard deviation, over all the rows together."""
    change = problem.residuals(theta) - problem.residuals(outcome.theta)
    return (change**2).sum(-1) < 1e-2 * outcome.dispersion + 1e-12 * outcome.total
