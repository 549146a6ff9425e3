"""The course of every fit, alone or among others: start, solve, judge, and search again."""

import math

import numpy as np
from jax.errors import JaxRuntimeError

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.pipeline.edges import is_clean
from jaxfit.pipeline.fits import FAILURES, UNSURE, Fits, Flag, where
from jaxfit.pipeline.nuisance import Nuisance, has_nuisance, settled
from jaxfit.pipeline.optimizers import optimized
from jaxfit.pipeline.options import Options
from jaxfit.pipeline.verdict import are_distinct, judged, plain_flags, with_rivals
from jaxfit.problem.problem import Independent
from jaxfit.records import alike
from jaxfit.search import search
from jaxfit.search.breakpoints import past_breakpoints, switches
from jaxfit.search.evidence import leaves_signal, no_signal
from jaxfit.search.rows import sampled
from jaxfit.search.symmetry import with_signs_of_start
from jaxfit.solvers.assess import Outcome
from jaxfit.solvers.descent import Descent
from jaxfit.tolerances import RIDGE, STATIONARY, UNRESOLVED

_QUICK = Run(
    60, STATIONARY, rough=True
)  # for many lanes; one that needs more is solved as if alone
_SCORING_STEPS = 40  # counts that need more are crawling along an edge, where `edges` is quicker
_LONG_TOL = 1e-5  # each pass over long data is dear, and its standard errors are tiny
_SAMPLE = 1 << 15  # rows that get a long fit most of the way; bins would alias a fast wave
_PLAIN = 1000  # variances explained in that sample, if it is to be trusted
_LOOSE = 1e5  # a variance inflation from which further steps may take a fit to ill-conditioned
_BETTER = 1e-7  # relatively; two costs within this are of one optimum
_TIED = 1e-4  # in chi-square; a search's own runs to one optimum end this close
_NEAR = 30  # times its start: as far as a search takes a parameter of a fragile model
_CLEAR = 25  # variances of the noise; a fit that explains this much has found something


@np.errstate(all="ignore")
def fit_lanes(
    problem: Independent, start: np.ndarray, options: Options, detail: bool = False
) -> Fits:
    """`start` is (lanes, p), and NaN where no value is given.

    With `detail`, the lanes are polished and keep their factors and histories.
    """
    problem, options = in_order(problem), options.but(solver=options.solver_for(problem))
    theta, rivals = start, None
    if options.solver == "lstsq" or math.isnan(start.sum()):
        theta, rivals = first_start(problem, start, options)
    fits = _solved(problem, theta, options, detail)
    if len(lanes := _worth_a_search(problem, fits, start, options)):
        fits, rivals = _searched_again(problem, fits, lanes, start, options, detail)
    seen = as_solved(problem, fits)
    if rivals is not None:
        fits = with_rivals(seen, fits, rivals)
    return _with_no_signal(seen, fits)


@np.errstate(all="ignore")
def fit_plain_lanes(
    problem: Independent, start: np.ndarray, options: Options
) -> tuple[Fits, np.ndarray] | None:
    """Fits that are those of `fit_lanes`, but for the lanes given beside them, which need it.

    None if they all do.
    """
    is_direct = options.solver_for(problem) == "lm" and options.search is not True
    if not is_direct or problem.is_long or has_nuisance(problem) or math.isnan(start.sum()):
        return None
    if _has_breakpoints(problem, options):
        return None
    problem = in_order(problem)
    outcome, doubtful = _quickly(problem, start, options)
    # With no cost, a lane that is to be fitted again is spared any further work.
    outcome = outcome.but(cost=np.where(doubtful, np.nan, outcome.cost))
    fits = with_signs_of_start(problem, Fits.of(outcome, plain_flags(problem, outcome)), start)
    return _with_no_signal(problem, fits), np.flatnonzero(doubtful)


def _with_no_signal(problem: Independent, fits: Fits) -> Fits:
    if not np.count_nonzero(empty := no_signal(problem, fits)):
        return fits
    return fits.but(flags=fits.flags | where(empty & np.isfinite(fits.cost), Flag.NO_SIGNAL))


def as_solved(problem: Independent, fits: Fits) -> Independent:
    """With the weights and scales that were estimated along with these fits."""
    return Nuisance.of(fits).applied(problem, fits.theta) if has_nuisance(problem) else problem


def first_start(
    problem: Independent, start: np.ndarray, options: Options
) -> tuple[np.ndarray, np.ndarray | None]:
    """Fill in what is missing from `start`. A search gives each lane's runner-up too."""
    missing = np.isnan(start)
    zeros = np.broadcast_to(np.clip(0, problem.lower, problem.upper), start.shape)
    if options.solver == "lstsq":
        return zeros, None
    if not problem.curved.any() and problem.likelihood.starts_anywhere:
        return np.where(missing, zeros, start), None
    if isinstance(options.solver, Descent):
        return np.where(missing, search.guess(problem, start, options.seed), start), None
    if options.search is False:
        return np.where(missing, np.clip(1, problem.lower, problem.upper), start), None
    theta, rivals = start.copy(), np.full(start.shape, np.nan)
    for lanes in alike(missing):
        if missing[lanes[0]].any():
            found = search.search(problem.take(lanes), start[lanes], options.seed)
            theta[lanes], rivals[lanes] = found.theta, found.rival
    return theta, rivals


def in_order(problem: Independent) -> Independent:
    """Sorted by x where that changes nothing else, so that adjacent residuals are neighbours."""
    data, x = problem.data, problem.data.x
    if x.shape[1] > 1 or not problem.curve.pointwise or data.whiten is not None or problem.is_long:
        return problem
    falls = np.count_nonzero(x[..., 1:] < x[..., :-1])
    if falls == 0 or falls == x.size - len(x) or not isinstance(data.y, np.ndarray):
        return problem
    padding = np.arange(x.shape[-1]) >= data.count[:, None]
    order = np.argsort(np.where(padding, np.inf, x[:, 0]), -1, kind="stable")

    def ordered(array: np.ndarray) -> np.ndarray:
        return np.take_along_axis(array, order if array.ndim == 2 else order[:, None], -1)

    return problem.with_data(**vars(data.map_rows(ordered)))


def _solved(problem: Independent, start: np.ndarray, options: Options, detail: bool) -> Fits:
    theta, nuisance = start, None
    if has_nuisance(problem):
        nuisance, found = settled(problem, start)
        problem = nuisance.applied(problem, found)
        theta = found if options.solver == "lm" else start
    if options.solver == "lm":
        outcome = _minimised(problem, theta, options, detail)
        if _has_breakpoints(problem, options):
            run = _careful(problem, options).but(detail=detail)
            outcome = past_breakpoints(problem, outcome, run)
    elif isinstance(options.solver, Descent):
        outcome = optimized(problem, theta, options.course(options.solver).but(detail=detail))
    else:
        outcome = solve(problem, theta, options.run(options.solver).but(detail=detail))
    fits = judged(
        problem, outcome, start, probe=options.solver == "lm" and options.max_steps is None
    )
    if options.solver == "lm":
        fits = with_signs_of_start(problem, fits, start)
    if nuisance is None:
        return fits
    fits = fits.but(**vars(nuisance))
    return fits if nuisance.noise_variance is None else fits.but(dispersion=nuisance.noise_variance)


def _minimised(
    problem: Independent, theta: np.ndarray, options: Options, detail: bool
) -> Outcome[np.ndarray]:
    """By LM. Every lane that is in any doubt is solved as it would be alone."""
    if problem.is_long:
        if options.max_steps is None:
            rough = solve(sampled(problem, _SAMPLE), theta, _QUICK.but(max_steps=200))
            is_plain = is_clean(rough) & (_explained(problem, rough) > _PLAIN)
            moved = are_distinct(rough, theta)  # Otherwise the start may be the nearer.
            theta = np.where((is_plain & moved)[:, None], rough.theta, theta)
        return solve(problem, theta, options.run("lm", _LONG_TOL).but(detail=detail))
    careful = _careful(problem, options).but(detail=detail)
    if detail:
        return solve(problem, theta, careful)
    outcome, doubtful = _quickly(problem, theta, options)
    if not len(lanes := np.flatnonzero(doubtful)):
        return outcome
    return outcome.put(
        lanes, solve(problem.take(lanes).but(dtype="float64"), theta[lanes], careful)
    )


def _has_breakpoints(problem: Independent, options: Options) -> bool:
    """And whether to try past them. Between the rows of long data, the minima barely differ."""
    is_allowed = options.search is not False and options.max_steps is None
    return is_allowed and bool(switches(problem.curve)) and not problem.is_long


def _careful(problem: Independent, options: Options) -> Run:
    is_limited = problem.likelihood.is_discrete and options.max_steps is None
    return options.run("lm").but(max_steps=_SCORING_STEPS) if is_limited else options.run("lm")


def _quickly(
    problem: Independent, theta: np.ndarray, options: Options
) -> tuple[Outcome[np.ndarray], np.ndarray]:
    """With whether each lane is in doubt. What follows from those can turn on their last digits."""
    steps = min(_careful(problem, options).max_steps, _QUICK.max_steps)
    tol = options.run("lm", options.lane_tol).tol
    outcome = solve(problem, theta, Run(steps, tol, rough=problem.dtype == "float64"))
    doubtful = ~is_clean(outcome) | (outcome.inflation > _LOOSE)
    if options.search is not False and problem.curved.any():
        doubtful |= leaves_signal(problem, outcome)
    return outcome, doubtful


def _worth_a_search(
    problem: Independent, fits: Fits, start: np.ndarray, options: Options
) -> np.ndarray:
    descends = isinstance(options.solver, Descent)
    if (
        options.search is False
        or options.solver == "lstsq"
        or (options.search == "auto" and descends)
    ):
        return np.zeros(0, int)
    if options.search != "auto":
        doubtful = np.ones(len(start), bool)
    else:
        doubtful = fits.has(UNSURE) | (fits.inflation > RIDGE) | leaves_signal(problem, fits)
        if options.max_steps is not None:  # The user has asked it to stop there.
            doubtful &= fits.steps < options.max_steps
        if not np.count_nonzero(doubtful):
            return np.zeros(0, int)
    curved = problem.curved
    if not curved.any():
        return np.flatnonzero(fits.has(Flag.NOT_FINITE) & ~np.isnan(start).all(1))
    searched = np.isnan(start[:, curved]).all(1) & (not descends)
    return np.flatnonzero(doubtful & ~searched)


def _searched_again(
    problem: Independent,
    fits: Fits,
    lanes: np.ndarray,
    start: np.ndarray,
    options: Options,
    detail: bool,
) -> tuple[Fits, np.ndarray]:
    """Search afresh on these lanes, and keep whichever fit is the better. Gives the rivals too."""
    part, first = problem.take(lanes), fits.take(lanes)
    unknown = np.broadcast_to(np.where(part.free, np.nan, part.lower), first.theta.shape)
    is_wary = part.curve.fragile and options.search == "auto"
    allowed = _near_start(part, first, start[lanes]) if is_wary else part
    rivals = np.full(fits.theta.shape, np.nan)
    try:
        found = search.search(allowed, unknown, options.seed, incumbent=first.theta)
    except (
        JaxRuntimeError
    ):  # A solver inside the model gave up, at values that the user never gave.
        if not is_wary:
            raise
        return fits, rivals
    rivals[lanes] = found.rival
    news = np.flatnonzero(~_is_no_news(part, first, found.theta))
    if not len(news):
        return fits, rivals
    lanes, part, first = lanes[news], part.take(news), first.take(news)
    again = _solved(part, found.theta[news], options, detail)

    cost = first.cost
    if has_nuisance(part):  # Costs compare only under the same weights.
        cost = solve(as_solved(part, again), first.theta, Run(0, 0, rough=True)).cost
    margin = _BETTER * again.cost + UNRESOLVED * again.rounding
    margin += 2 * STATIONARY**2 * again.dispersion
    mended = first.has(FAILURES) & ~again.has(FAILURES)
    better = np.isfinite(again.cost) & ~(cost <= again.cost + np.where(mended, -margin, margin))
    if not better.any():
        return fits, rivals
    left = _is_sound(part, first) & are_distinct(again, first.theta) & (options.search == "auto")
    again = again.but(
        flags=again.flags | int(Flag.RESTARTED) | where(left, Flag.LEFT_OPTIMUM),
        rival=np.where(left[:, None], first.theta, np.nan) if left.any() else None,
    )
    return fits.put(lanes[better], again.take(np.flatnonzero(better))), rivals


def _near_start(problem: Independent, fits: Fits, start: np.ndarray) -> Independent:
    """With bounds where the user gave a start and none: far from it, a solver may never return.

    Each parameter keeps its sign, and also its rough size if the start led to something real.
    """
    theta, sign = fits.theta, np.sign(np.where(start == 0, fits.theta, start))
    size = np.where(
        _explains(problem, fits)[:, None], _NEAR * np.fmax(abs(start), abs(theta)), np.inf
    )
    wary = problem.curved & (abs(sign) == 1)
    lower = np.minimum(theta, np.where(sign > 0, 0, -size))
    upper = np.maximum(theta, np.where(sign > 0, size, 0))
    return problem.but(
        lower=np.where(wary & np.isinf(problem.lower), lower, problem.lower),
        upper=np.where(wary & np.isinf(problem.upper), upper, problem.upper),
    )


def _is_no_news(problem: Independent, fits: Fits, theta: np.ndarray) -> np.ndarray:
    """Whether theta fits just as these fits do, and mends none that has failed."""
    there = solve(as_solved(problem, fits), theta, Run(0, 0, rough=True))
    tied = abs(there.cost - fits.cost) * fits.used < _TIED * fits.cost
    return tied & ~(fits.has(FAILURES) & (there.inflation < RIDGE))


def _is_sound(problem: Independent, fits: Fits) -> np.ndarray:
    """Whether a fit is of something real, though it may leave something larger unexplained."""
    return ~fits.has(UNSURE) & (fits.inflation < RIDGE) & _explains(problem, fits)


def _explains(problem: Independent, fits: Fits) -> np.ndarray:
    return _explained(problem, fits) > _CLEAR * (1 - np.clip(fits.autocorrelation, 0, 1))


def _explained(problem: Independent, outcome: Outcome[np.ndarray]) -> np.ndarray:
    """How much of a constant's rss the fit removes, in variances of what it leaves."""
    left = outcome.rss / outcome.used if problem.likelihood.is_discrete else outcome.dispersion
    return (outcome.total - outcome.rss) / left
