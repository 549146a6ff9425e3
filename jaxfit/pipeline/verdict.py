"""The verdict on each lane: is it at a stationary point, and is every parameter determined?"""

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.pipeline import probes
from jaxfit.pipeline.fits import FAILURES, UNSURE, Fits, Flag, where
from jaxfit.pipeline.probes import MEASURE, Solved, is_clean
from jaxfit.pipeline.rank import invert_jacobian
from jaxfit.problem.likelihoods import LEAST_SQUARES
from jaxfit.problem.problem import Independent, Nested, Problem
from jaxfit.records import box, unbox
from jaxfit.search.candidates import draw_typical
from jaxfit.solvers.assess import Stop
from jaxfit.tolerances import EXACT, FAINT, ILL_CONDITIONED, REFITTED, RIDGE, STATIONARY, WIDE

_FAR_FROM_ORIGIN = 20  # ranges of x
_DISTINCT = 3  # standard errors between optima
_WITNESSES = 4  # lanes that must agree on a rank below full, which bad luck could give one
_VISIBLE = 1e8  # roundings: a change in the curve that a faint parameter is asked to make
_AS_PROMISED = 1.5  # in logarithms, how far that change may be from what its derivative gives


def diagnose(problem: Problem, outcome: Solved, start: np.ndarray, probe: bool) -> Fits:
    """Flag each lane. With `probe`, those in doubt are tested by further fits, and may move."""
    clean = is_clean(outcome)
    fits = Fits.of(outcome, flag_clean(problem, outcome))
    if np.count_nonzero(clean) == len(clean):
        return fits
    lanes = np.flatnonzero(~clean)
    examined = _examine(problem.take(lanes).on_host(), outcome.take(lanes), start[lanes], probe)
    return fits.put(lanes, examined)


def flag_clean(problem: Problem, outcome: Solved) -> np.ndarray:
    """All that can be said of a clean lane's parameters."""
    (used,) = unbox(outcome.used)
    flags = where(used <= problem.n_free - problem.n_priors, Flag.NO_DOF)
    if problem.is_bounded:
        flags |= where(problem.at_bounds(outcome.theta).any(-1), Flag.AT_BOUND)
    return box(flags | int(Flag.NUMERICAL_DERIVATIVES) if problem.is_numerical else flags)


def _examine(problem: Problem, outcome: Solved, start: np.ndarray, probe: bool) -> Fits:
    if outcome.factor is None:
        outcome = outcome.but(factor=solve(problem, outcome.theta, MEASURE.but(stable=True)).factor)
    on_edge = np.zeros(len(start), bool)
    if probe:
        outcome, on_edge = _verify(problem, outcome, start)
    stopped_short = ~(outcome.distance <= STATIONARY)
    flags = flag_clean(problem, outcome) | where(on_edge, Flag.AT_BOUND)
    flags |= where(stopped_short, Flag.NOT_CONVERGED)
    flags |= where(stopped_short & (outcome.stop == Stop.DIVERGED), Flag.DIVERGED)
    flags |= where(stopped_short & (outcome.stop == Stop.SETTLED), Flag.SETTLED)
    flags |= where(outcome.stop == Stop.NOT_FINITE, Flag.NOT_FINITE)
    fits = Fits.of(outcome, flags)
    ill = np.flatnonzero(~(outcome.inflation < ILL_CONDITIONED) & ~fits.has(Flag.NOT_FINITE))
    if len(ill):
        fits = fits.put(ill, _flag_rank(problem.take(ill), fits.take(ill)))
    return _flag_runaways(problem, fits) if probe else fits


def _verify(problem: Problem, outcome: Solved, start: np.ndarray) -> tuple[Solved, np.ndarray]:
    """Where no gradient shows a minimum. Also says which lanes are on an edge or a fold."""
    on_edge = np.zeros(len(start), bool)
    lanes = np.flatnonzero((outcome.distance > STATIONARY) & np.isfinite(outcome.cost))
    if len(lanes) and problem.likelihood.is_discrete:
        part = problem.take(lanes), outcome.take(lanes), start[lanes]
        found, on_edge[lanes] = probes.verify_edge(*part)
        outcome = outcome.put(lanes, found)
    outcome = probes.verify_corners(problem, probes.verify_within_noise(problem, outcome))
    lanes = np.flatnonzero(~is_clean(outcome) & ~on_edge & np.isfinite(outcome.cost))
    if len(lanes) and start.shape[1] <= WIDE:
        part = problem.take(lanes), outcome.take(lanes), start[lanes]
        found, on_edge[lanes] = probes.verify_folds(*part)
        outcome = outcome.put(lanes, found)
    return outcome, on_edge


def _flag_rank(problem: Problem, fits: Fits) -> Fits:
    """Lost parameters get infinite variances, and take no degree of freedom."""
    inverse = invert_jacobian(problem, fits, _are_faint(problem, fits))
    deficit, dof = problem.n_free - inverse.rank, fits.used - inverse.rank
    flags = np.where(dof > 0, fits.flags & ~int(Flag.NO_DOF), fits.flags)
    flags |= where(deficit > 0, Flag.UNIDENTIFIABLE)
    if len(lanes := np.flatnonzero(deficit > 0)):
        usual = _usual_rank(problem.take(lanes), fits.theta[lanes])
        flags[lanes] |= where(inverse.rank[lanes] < usual, Flag.DEGENERATE)
    # Along a redundant model's null directions, the gradient is only round-off.
    is_redundant = (deficit > 0) & (flags & Flag.DEGENERATE == 0) & (fits.stop == Stop.STALLED)
    is_stationary = is_redundant & (_measure_distance(fits, inverse.root, dof) <= STATIONARY)
    flags &= ~where(is_stationary, Flag.NOT_CONVERGED)
    dispersion = fits.dispersion * np.maximum(dof - deficit, 1) / np.maximum(dof, 1)
    return fits.but(variance=inverse.variance, dispersion=dispersion, flags=flags)


def _measure_distance(fits: Fits, root: np.ndarray, dof: np.ndarray) -> np.ndarray:
    """To the optimum, in standard errors, along the directions that `root` spans."""
    assert fits.factor is not None
    residuals = fits.factor[..., -1]
    step = (residuals[:, None] @ fits.factor[..., :-1] @ root)[:, 0]
    return np.sqrt(np.vecdot(step, step) * np.maximum(dof, 1) / np.vecdot(residuals, residuals))


def _are_faint(problem: Problem, fits: Fits) -> np.ndarray:
    """Parameters that have all but dropped out, like the rate of a term that has died away."""
    assert fits.factor is not None
    theta, norms = fits.theta, np.linalg.norm(fits.factor[..., :-1], axis=1)
    faint = ((theta * norms) ** 2 < FAINT * fits.rounding[:, None]) & (norms > 0) & problem.curved
    # One that merely is near zero moves the curve as its derivative promises.
    for j in np.flatnonzero(faint.any(0)):
        lanes = np.flatnonzero(faint[:, j])
        part, asked = problem.take(lanes), _VISIBLE * np.sqrt(fits.rounding[lanes])
        move = (asked / norms[lanes, j])[:, None] * (np.arange(theta.shape[1]) == j)
        if problem.is_fragile:
            move = np.clip(move, 0, np.fmax(abs(theta[lanes]), 1))
        up, down = (np.clip(theta[lanes] + step, part.lower, part.upper) for step in (move, -move))
        change = np.linalg.norm(part.residuals(up) - part.residuals(down), axis=-1)
        promised = (up - down)[:, j] * norms[lanes, j]
        is_as_promised = abs(np.log(change / promised)) < _AS_PROMISED
        faint[lanes, j] = ~is_as_promised | (promised < asked / 1e3)
    return faint


def is_far_from_origin(problem: Independent) -> np.ndarray:
    """For each lane's x, if there is one predictor."""
    x, live = problem.data.x[:, 0], problem.data.live()
    low, high = np.where(live, x, np.inf).min(-1), np.where(live, x, -np.inf).max(-1)
    gap = np.maximum(low, -high)
    return (problem.data.x.shape[1] == 1) & (high > low) & (_FAR_FROM_ORIGIN * (high - low) < gap)


def _usual_rank(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """The Jacobian's rank at typical parameters. It is below full only in a redundant model."""
    n_free = np.broadcast_to(problem.n_free, len(theta))

    def rank_in(lane: int) -> int:
        return _rank_at_typical(problem.take(slice(lane, lane + 1)), theta[lane])

    # Lanes with the same rows have the same usual rank, whatever their y.
    data = problem.members[0].data
    alike = len(data.x) == len(data.count) == len(problem.lower) == 1
    if alike and data.live().all():
        first, others = rank_in(0), range(1, min(len(theta), _WITNESSES))
        if first == n_free[0] or all(rank_in(lane) == first for lane in others):
            return np.full(len(theta), first)
    return np.array([rank_in(lane) for lane in range(len(theta))])


def _rank_at_typical(problem: Problem, theta: np.ndarray) -> int:
    problem = problem.map_members(lambda member: member.with_likelihood(LEAST_SQUARES))
    if isinstance(problem, Independent) and is_far_from_origin(problem)[0]:
        x = problem.data.x  # There, rounding or overflow can hide a column everywhere.
        problem = problem.with_data(x=1 + (x - x.min()) / np.ptp(x))
    elif not problem.curved.any():
        return 0  # A linear model's rank is the same everywhere.
    trials = (
        problem.typical()
        if isinstance(problem, Nested)
        else draw_typical(problem.members[0], theta)
    )
    there = solve(problem, np.clip(trials, problem.lower, problem.upper), MEASURE.but(stable=True))
    return int(invert_jacobian(problem, there).rank.max())


def _flag_runaways(problem: Problem, fits: Fits) -> Fits:
    on_ridge = (fits.inflation > RIDGE) & ~fits.has(UNSURE)
    lanes = np.flatnonzero((fits.has(FAILURES) | on_ridge) & np.isfinite(fits.cost))
    if not len(lanes):
        return fits
    runs = probes.find_runaways(problem.take(lanes), fits.take(lanes)).any(1)
    exact = fits.rss[lanes] <= EXACT * fits.rounding[lanes]  # Nothing could fit better.
    flags = fits.flags.copy()
    flags[lanes] |= where(runs, Flag.NO_FINITE_OPTIMUM)
    flags[lanes] &= ~where(exact & ~runs, Flag.DEGENERATE)
    return fits.but(flags=flags)


def flag_rivals(problem: Problem, fits: Fits, rivals: np.ndarray) -> Fits:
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


def are_distinct(outcome: Solved, theta: np.ndarray) -> np.ndarray:
    errors = np.sqrt(outcome.variance * outcome.dispersion[:, None])
    apart = abs(theta - outcome.theta) > _DISTINCT * errors + REFITTED * abs(outcome.theta)
    return apart.any(-1)


def draws_same_curve(problem: Problem, outcome: Solved, theta: np.ndarray) -> np.ndarray:
    """To within a tenth of a standard deviation, over all the rows together."""
    change = problem.residuals(theta) - problem.residuals(outcome.theta)
    return (change**2).sum(-1) < 1e-2 * outcome.dispersion + 1e-12 * outcome.total
