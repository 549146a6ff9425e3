"""The course of every fit, alone, among others or joined to them: start, solve, judge, search."""

import math

import numpy as np
from jax.errors import JaxRuntimeError

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.pipeline.censored import flag_few_measured
from jaxfit.pipeline.doubts import doubt_flags
from jaxfit.pipeline.fits import FAILURES, UNSURE, Fits, Flag, pack_noise, where
from jaxfit.pipeline.noise import estimate_noise, flag_noise, hold_noise, needs_noise
from jaxfit.pipeline.optimizers import optimize
from jaxfit.pipeline.options import Options
from jaxfit.pipeline.probes import EVALUATE, Solved, has_vague_x, is_clean, past_infinity
from jaxfit.pipeline.scoring import can_score, score_lanes
from jaxfit.pipeline.verdict import are_distinct, diagnose, flag_clean, flag_rivals
from jaxfit.problem.estimators import Noise
from jaxfit.problem.problem import Independent, Nested, Problem, SomeProblem
from jaxfit.problem.variances import Reweighted
from jaxfit.records import alike, is_any, unbox
from jaxfit.search import search
from jaxfit.search.breakpoints import Moves, breakpoint_moves, cross_breakpoints, find_switches
from jaxfit.search.evidence import has_trend_as_baseline, leaves_signal, no_signal
from jaxfit.search.rows import sample_rows
from jaxfit.search.symmetry import restore_signs
from jaxfit.solvers.descent import Descent
from jaxfit.tolerances import LONG, RIDGE, STATIONARY, UNRESOLVED

_NO_LANES = np.zeros(0, int)
_QUICK_STEPS = 60  # for many lanes; one that needs more is solved as if alone
_SCORING_STEPS = 40  # counts that need more are crawling along an edge, where a barrier is quicker
_LONG_TOL = 1e-5  # each pass over long data is dear, and its standard errors are tiny
_SAMPLE = 1 << 15  # rows that get a long fit most of the way; bins would alias a fast wave
_PLAIN = 1000  # variances explained in that sample, if it is to be trusted
_LOOSE = 1e5  # a variance inflation from which further steps may take a fit to ill-conditioned
_BETTER = 1e-7  # relatively; two costs within this are of one optimum
_TIED = 1e-4  # in chi-square; a search's own runs to one optimum end this close
_NEAR = 30  # times its start: as far as a search takes a parameter of a fragile model
_CLEAR = 25  # variances of the noise; a fit that explains this much has found something


@np.errstate(all="ignore")
def fit_lanes(problem: Problem, start: np.ndarray, options: Options, detail: bool = False) -> Fits:
    """`start` is (lanes, p), and NaN where no value is given.

    With `detail`, the lanes are polished and keep their factors and histories.
    """
    problem, options = problem.in_order(), options.but(solver=options.solver_for(problem))
    theta, rivals = start, None
    if options.solver == "lstsq" or is_any(np.isnan(start)):
        theta, rivals = complete_start(problem, start, options)
    fits = _fit_from(problem, theta, options, detail)
    if len(lanes := _worth_a_search(problem, fits, start, options)):
        fits, rivals = _search_again(problem, fits, lanes, start, options, detail)
    elif options.search is False:
        fits = _check_runaways(problem, fits, start, options)
    seen = as_solved(problem, fits)
    if rivals is not None:
        fits = flag_rivals(seen, fits, rivals)
    return flag_residuals(seen, fits) if isinstance(seen, Independent) else fits


@np.errstate(all="ignore")
def fit_plain_lanes(
    problem: Independent, start: np.ndarray, options: Options
) -> tuple[Fits, np.ndarray] | None:
    """Fits that are those of `fit_lanes`, but for the lanes given beside them, which need it.

    None if they all do.
    """
    is_direct = options.solver_for(problem) == "lm" and options.search is not True
    lacks_start = math.isnan((start if start.strides[0] else start[0]).sum())  # One may serve all.
    if not is_direct or problem.is_long or lacks_start or _has_breakpoints(problem, options):
        return None
    problem, noise = problem.in_order(), {}
    if not needs_noise(problem):
        outcome, doubtful = _minimise_quickly(problem, start, options)
    elif can_score(problem) and options.max_steps is options.tol is None:
        outcome, noise = score_lanes(problem, start)
        problem = _hold_for_flags(problem, outcome.theta, noise)
        doubtful = _are_in_doubt(problem, outcome, options)
    else:
        return None
    # With no cost, a lane that is to be fitted again is spared any further work.
    outcome = outcome.but(cost=np.where(doubtful, np.nan, outcome.cost))
    fits = restore_signs(problem, Fits.of(outcome, flag_clean(problem, outcome)), start)
    if noise:
        fits = fits.but(noise=pack_noise(noise), flags=fits.flags | flag_noise(noise))
    return flag_residuals(problem, fits), np.flatnonzero(doubtful)


def _hold_for_flags(problem: Independent, theta: np.ndarray, noise: Noise) -> Independent:
    """Weights that follow the curve take long to work out, and few models' flags read them."""
    if isinstance(problem.likelihood, Reweighted) and not has_trend_as_baseline(problem.curve):
        return problem.with_likelihood(problem.likelihood.as_constant())
    return hold_noise(problem, theta, noise)


def flag_residuals(problem: Independent, fits: Fits) -> Fits:
    """With what each curve's residuals say of its signal and of its noise."""
    if problem.is_long:
        fits = _correlate_along_x(problem, fits)
    doubts, empty = doubt_flags(problem, fits), no_signal(problem, fits)
    if not is_any(doubts) and not is_any(empty):
        return fits
    flags = doubts * ~fits.has(FAILURES) | where(empty, Flag.NO_SIGNAL)
    return fits.but(flags=fits.flags | flags * np.isfinite(fits.cost))


def _correlate_along_x(problem: Independent, fits: Fits) -> Fits:
    """Long data aren't sorted, so their first rows stand for them all if they are out of order."""
    rows = problem.data.map_rows(lambda array: array[..., :LONG])
    head = problem.with_data(**vars(rows.but(count=np.minimum(rows.count, LONG))))
    if (ordered := head.in_order()) is head:
        return fits
    measured = solve(ordered, fits.theta, EVALUATE)
    return fits.but(autocorrelation=measured.autocorrelation, serial=measured.serial)


def as_solved(problem: SomeProblem, fits: Fits) -> SomeProblem:
    """With the weights and scales that were estimated along with these fits."""
    return hold_noise(problem, fits.theta, fits.noise_by_name) if needs_noise(problem) else problem


def complete_start(
    problem: Problem, start: np.ndarray, options: Options
) -> tuple[np.ndarray, np.ndarray | None]:
    """Fill in what is missing from `start`. A search gives each lane's runner-up too."""
    missing = np.isnan(start)
    zeros = np.minimum(np.maximum(np.zeros(start.shape), problem.lower), problem.upper)
    if options.solver == "lstsq":
        return zeros, None
    if not problem.curved.any() and problem.likelihood.starts_anywhere:
        return np.where(missing, zeros, start), None
    if isinstance(options.solver, Descent) and isinstance(problem, Independent):
        return np.where(missing, search.guess(problem, start, options.seed), start), None
    if options.search is False:
        return np.where(missing, np.clip(1, problem.lower, problem.upper), start), None
    theta, rivals = start.copy(), np.full(start.shape, np.nan)
    for lanes in alike(missing):
        if missing[lanes[0]].any():
            found = _search(problem.take(lanes), start[lanes], options.seed)
            theta[lanes], rivals[lanes] = found.theta, found.rival
    return theta, rivals


def _search(
    problem: Problem, known: np.ndarray, seed: int, incumbent: np.ndarray | None = None
) -> search.Starts:
    if isinstance(problem, Nested):
        return problem.search(known, seed, incumbent)
    return search.search(problem.members[0], known, seed, incumbent)


def _fit_from(problem: Problem, start: np.ndarray, options: Options, detail: bool) -> Fits:
    """Estimate the noise, solve and judge."""
    theta, noise, solver = start, {}, options.solver
    if needs_noise(problem):
        noise, found = estimate_noise(problem, start)
        problem = hold_noise(problem, found, noise)
        theta = found if solver == "lm" else start
    if solver == "lm":
        outcome = _minimise(problem, theta, options, detail)
    elif isinstance(solver, Descent):
        outcome = optimize(problem.members[0], theta, options.course(solver).but(detail=detail))
    else:
        outcome = solve(problem, theta, options.run(solver).but(detail=detail))
    fits = diagnose(problem, outcome, start, probe=solver == "lm" and options.max_steps is None)
    if solver == "lm" and isinstance(problem, Independent):
        fits = restore_signs(problem, fits, start)
    if not noise:
        return fits
    flags = fits.flags | flag_noise(noise) | flag_few_measured(problem)
    dispersion = noise.get("variance", fits.dispersion)
    return fits.but(noise=pack_noise(noise), flags=flags, dispersion=dispersion)


def _minimise(problem: Problem, theta: np.ndarray, options: Options, detail: bool) -> Solved:
    """By LM. Every lane that is in any doubt is solved as it would be alone."""
    if problem.is_long:
        return _minimise_long(problem.members[0], theta, options, detail)
    careful = _careful_run(problem, options).but(detail=detail)
    if detail:
        outcome = solve(problem, theta, careful)
    else:
        outcome, doubtful = _minimise_quickly(problem, theta, options)
        if len(lanes := np.flatnonzero(doubtful)):
            part = problem.take(lanes).map_members(lambda member: member.but(dtype="float64"))
            outcome = outcome.put(lanes, solve(part, theta[lanes], careful))
    if options.max_steps is None and problem.members[0].data.x_sigma is not None:
        outcome = past_infinity(problem, outcome, theta, careful)
    if not _has_breakpoints(problem, options):
        return outcome
    return cross_breakpoints(problem, outcome, careful, _breakpoint_moves)


def _breakpoint_moves(problem: Problem, outcome: Solved) -> Moves:
    if isinstance(problem, Nested):
        return problem.breakpoint_moves(outcome)
    return breakpoint_moves(problem.members[0], outcome)


def _minimise_long(
    problem: Independent, theta: np.ndarray, options: Options, detail: bool
) -> Solved:
    """First on a sample of the rows."""
    if options.max_steps is None:
        rough = solve(sample_rows(problem, _SAMPLE), theta, Run(200, STATIONARY, rough=True))
        is_plain = is_clean(rough) & (_explained(problem, rough) > _PLAIN)
        moved = are_distinct(rough, theta)  # Otherwise the start may be the nearer.
        theta = np.where((is_plain & moved)[:, None], rough.theta, theta)
    run = options.run("lm", _LONG_TOL).but(detail=detail)
    outcome = solve(problem, theta, run)
    if not _has_breakpoints(problem, options):
        return outcome
    return cross_breakpoints(problem, outcome, run, _breakpoint_moves)


def _has_breakpoints(problem: Problem, options: Options) -> bool:
    """And whether to try past them."""
    is_allowed = options.search is not False and options.max_steps is None
    return is_allowed and any(find_switches(member.curve) for member in problem.members)


def _careful_run(problem: Problem, options: Options) -> Run:
    is_limited = problem.likelihood.is_discrete and options.max_steps is None
    return options.run("lm").but(max_steps=_SCORING_STEPS) if is_limited else options.run("lm")


def _minimise_quickly(
    problem: Problem, theta: np.ndarray, options: Options
) -> tuple[Solved, np.ndarray]:
    """With whether each lane is in doubt. What follows from those can turn on their last digits."""
    steps = min(_careful_run(problem, options).max_steps, _QUICK_STEPS)
    tol, is_double = options.run("lm", STATIONARY).tol, problem.members[0].dtype == "float64"
    outcome = solve(problem, theta, Run(steps, tol, rough=is_double))
    return outcome, _are_in_doubt(problem, outcome, options)


def _are_in_doubt(problem: Problem, outcome: Solved, options: Options) -> np.ndarray:
    doubtful = ~is_clean(outcome) | (outcome.inflation > _LOOSE) | has_vague_x(problem)
    if options.search is not False and problem.curved.any():
        doubtful |= leaves_signal(problem, outcome)
    return doubtful


def _worth_a_search(
    problem: Problem, fits: Fits, start: np.ndarray, options: Options
) -> np.ndarray:
    """The lanes to search afresh."""
    descends = isinstance(options.solver, Descent)
    if options.search is False or options.solver == "lstsq":
        return _NO_LANES
    doubtful = True
    if options.search == "auto":
        if descends:
            return _NO_LANES
        flags, inflation = unbox(fits.flags, fits.inflation)
        doubtful = (flags & UNSURE != 0) | (inflation > RIDGE) | leaves_signal(problem, fits)
        if isinstance(problem, Nested):
            doubtful |= problem.may_hide_optima(fits)
        if options.max_steps is not None:  # The user has asked it to stop there.
            doubtful &= fits.steps < options.max_steps
        if not is_any(doubtful):
            return _NO_LANES
    curved = problem.curved
    if not curved.any():
        return np.flatnonzero(fits.has(Flag.NOT_FINITE) & ~np.isnan(start).all(1))
    was_searched = np.isnan(start[:, curved]).all(1) & (not descends)
    return np.flatnonzero(doubtful & ~was_searched)


def _search_again(
    problem: Problem,
    fits: Fits,
    lanes: np.ndarray,
    start: np.ndarray,
    options: Options,
    detail: bool,
) -> tuple[Fits, np.ndarray]:
    """Search afresh on these lanes, and keep whichever fit is the better. Gives the rivals too."""
    part, first = problem.take(lanes), fits.take(lanes)
    unknown = np.broadcast_to(np.where(part.free, np.nan, part.lower), first.theta.shape)
    is_wary = part.is_fragile and options.search == "auto"
    allowed = _keep_near_start(part, first, start[lanes]) if is_wary else part
    rivals = np.full(fits.theta.shape, np.nan)
    try:
        found = _search(allowed, unknown, options.seed, first.theta)
    except JaxRuntimeError:  # A solver in the model gave up, at values that the user never gave.
        if not is_wary:
            raise
        return fits, rivals
    rivals[lanes] = found.rival
    if not len(news := np.flatnonzero(~_is_no_news(part, first, found.theta))):
        return fits, rivals
    lanes, part, first = lanes[news], part.take(news), first.take(news)
    again = _fit_from(part, found.theta[news], options, detail)
    if not (better := _is_better(part, again, first)).any():
        return fits, rivals
    left = _is_sound(part, first) & are_distinct(again, first.theta) & (options.search == "auto")
    again = again.but(
        flags=again.flags | int(Flag.RESTARTED) | where(left, Flag.LEFT_OPTIMUM),
        rival=np.where(left[:, None], first.theta, np.nan) if left.any() else None,
    )
    return fits.put(lanes[better], again.take(np.flatnonzero(better))), rivals


def _check_runaways(problem: Problem, fits: Fits, start: np.ndarray, options: Options) -> Fits:
    """That no finite optimum exists takes a search to say, even where its fit isn't wanted."""
    if not len(lanes := np.flatnonzero(fits.has(Flag.NO_FINITE_OPTIMUM))):
        return fits
    found = _search_again(problem, fits, lanes, start, options.but(search="auto"), False)[0]
    strayed = fits.flags & ~int(Flag.NO_FINITE_OPTIMUM) | int(Flag.NOT_CONVERGED)
    exists = fits.has(Flag.NO_FINITE_OPTIMUM) & ~found.has(FAILURES)
    return fits.but(flags=np.where(exists, strayed, fits.flags))


def _is_better(problem: Problem, new: Fits, old: Fits) -> np.ndarray:
    """By its cost. An equal cost may mend a failure, and no failure beats a sound fit."""
    cost = old.cost
    if needs_noise(problem):  # Costs compare only under the same weights.
        cost = solve(as_solved(problem, new), old.theta, EVALUATE).cost
    margin = _BETTER * new.cost + UNRESOLVED * new.rounding + 2 * STATIONARY**2 * new.dispersion
    mends = old.has(FAILURES) & ~new.has(FAILURES)
    spoils = new.has(FAILURES) & _is_sound(problem, old)
    return np.isfinite(new.cost) & ~spoils & ~(cost <= new.cost + np.where(mends, -margin, margin))


def _keep_near_start(problem: Problem, fits: Fits, start: np.ndarray) -> Problem:
    """With bounds where the user gave a start and none: far from it, a solver may never return.

    Each parameter keeps its sign, and also its rough size if the start led to something real.
    """
    theta, sign = fits.theta, np.sign(np.where(start == 0, fits.theta, start))
    size = _NEAR * np.fmax(abs(start), abs(theta))
    size = np.where(_explains(problem, fits)[:, None], size, np.inf)
    wary = problem.curved & (abs(sign) == 1)
    lower = np.minimum(theta, np.where(sign > 0, 0, -size))
    upper = np.maximum(theta, np.where(sign > 0, size, 0))
    return problem.but(
        lower=np.where(wary & np.isinf(problem.lower), lower, problem.lower),
        upper=np.where(wary & np.isinf(problem.upper), upper, problem.upper),
    )


def _is_no_news(problem: Problem, fits: Fits, theta: np.ndarray) -> np.ndarray:
    """Whether theta fits just as these fits do, and mends none that has failed."""
    there = solve(as_solved(problem, fits), theta, EVALUATE)
    tied = abs(there.cost - fits.cost) * fits.used < _TIED * fits.cost
    return tied & ~(fits.has(FAILURES) & (there.inflation < RIDGE))


def _is_sound(problem: Problem, fits: Fits) -> np.ndarray:
    """Whether a fit is of something real, though it may leave something larger unexplained."""
    return ~fits.has(UNSURE) & (fits.inflation < RIDGE) & _explains(problem, fits)


def _explains(problem: Problem, fits: Fits) -> np.ndarray:
    return _explained(problem, fits) > _CLEAR * (1 - np.clip(fits.autocorrelation, 0, 1))


def _explained(problem: Problem, outcome: Solved) -> np.ndarray:
    """How much of a constant's rss the fit removes, in variances of what it leaves."""
    left = outcome.rss / outcome.used if problem.likelihood.is_discrete else outcome.dispersion
    return (outcome.total - outcome.rss) / left
