"""The course of a fit, for one curve or a slab of them: start, solve, judge, and try again."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxfit.backends.xla.lanes import explore
from jaxfit.fitting.options import Options
from jaxfit.fitting.solving import shares_factor, solve_exactly, solve_quickly, with_robust_scale
from jaxfit.fitting.starts import feasible, first_start, nonlinear_parameters
from jaxfit.fitting.verdict import (
    FAILURES,
    ILL_CONDITIONED,
    RIDGE,
    SINGULAR,
    UNSURE,
    Flag,
    basic_flags,
    examine,
    is_clean,
    is_plain,
)
from jaxfit.problem.losses import LOSSES
from jaxfit.problem.problem import Problem
from jaxfit.runtime.outcomes import put, take
from jaxfit.search.candidates import is_periodic
from jaxfit.search.search import search
from jaxfit.search.survey import Survey
from jaxfit.search.symmetry import with_signs_of_start
from jaxfit.solvers.assess import Outcome
from jaxfit.solvers.descent import Descent

_MOST_LEFT = 0.75  # of the variance; a fit that leaves more explains next to nothing
_NO_FLAGS, _NO_LANES = np.zeros(1, int), np.zeros(0, int)


class Fitted(NamedTuple):
    problem: Problem  # with the scale of a robust loss
    outcome: Outcome
    flags: np.ndarray
    rivals: np.ndarray | None = None  # other optima that a search found for a lone curve


@np.errstate(all="ignore")
def fit_lanes(problem: Problem, start: np.ndarray, options: Options) -> Fitted:
    """`start` is (lanes, p), and NaN where no value is given."""
    theta, rivals = start, None
    if options.solver == "lstsq" or math.isnan(start.sum()):
        theta, rivals = first_start(problem, start, options)
    fitted = _solve(problem, theta, options, rivals)
    lanes = _worth_a_search(fitted, start, options)
    return _restart(problem, fitted, lanes, options) if len(lanes) else fitted


def _solve(problem: Problem, theta: np.ndarray, options: Options, rivals: Any = None) -> Fitted:
    if problem.data.scale is None and LOSSES[problem.loss].tuning:
        problem, settled = with_robust_scale(problem, theta)
        theta = theta if isinstance(options.solver, Descent) else settled
    outcome = (solve_exactly if problem.is_shared else solve_quickly)(problem, theta, options)
    flags = _NO_FLAGS
    if not is_plain(problem, outcome):
        outcome, flags = _judge(problem, theta, outcome, options)
    if options.solver == "lm":
        outcome = with_signs_of_start(problem, outcome, theta)
    return Fitted(problem, outcome, flags, rivals)


def _judge(
    problem: Problem, start: np.ndarray, outcome: Outcome, options: Options
) -> tuple[Outcome, np.ndarray]:
    """Flag each lane. One that a tile couldn't settle is first solved again, as if alone."""
    flags, quick = basic_flags(problem, outcome), outcome.factor is None
    tiled = quick and not shares_factor(problem, options)
    lanes = np.flatnonzero(~is_clean(outcome, ILL_CONDITIONED if tiled else SINGULAR))
    ill = lanes[~(outcome.inflation[lanes] < ILL_CONDITIONED)]
    flags[ill] |= int(Flag.DEGENERATE | Flag.UNIDENTIFIABLE)  # unless a closer look clears them
    if not quick:
        lanes = ill
    elif len(lanes) and nonlinear_parameters(problem).any():
        lanes = _promising(problem, outcome, lanes)
    if not len(lanes):
        return outcome, flags
    part = problem.take(lanes)
    careful = solve_exactly(part, start[lanes], options) if quick else take(outcome, lanes)
    careful, flags[lanes] = examine(part, careful)
    return put(outcome, lanes, careful), flags


def _worth_a_search(fitted: Fitted, start: np.ndarray, options: Options) -> np.ndarray:
    problem, outcome, flags, _ = fitted
    descends, automatic = isinstance(options.solver, Descent), options.search == "auto"
    good = flags is _NO_FLAGS and outcome.rss[0] <= _MOST_LEFT * outcome.total[0]
    if options.search is False or (automatic and (good or descends)):
        return _NO_LANES
    curved = nonlinear_parameters(problem)
    if not curved.any() and not (flags & int(Flag.NOT_FINITE)).any():
        return _NO_LANES
    if curved.any() and np.isnan(start[:, curved]).all() and not descends:
        return _NO_LANES  # They have had one.
    if not automatic:
        return np.arange(len(start))

    doubtful = (flags & UNSURE > 0) | (outcome.inflation > RIDGE)
    doubtful |= ~(outcome.rss <= _MOST_LEFT * outcome.total)
    if options.max_steps is not None:  # The user has asked it to stop there.
        doubtful &= outcome.steps < options.max_steps
    return _promising(problem, outcome, np.flatnonzero(doubtful))


def _promising(problem: Problem, outcome: Outcome, lanes: np.ndarray) -> np.ndarray:
    """Less those curves of a batch that can't be told from noise, on which effort is wasted."""
    if problem.is_shared or not len(lanes):
        return lanes
    part = problem.take(lanes).on_host()
    signal = Survey(part, part.data.y).has_signal(is_periodic(problem.curve))
    return lanes[signal | (outcome.rss[lanes] <= 0.3 * outcome.total[lanes])]


def _restart(problem: Problem, fitted: Fitted, lanes: np.ndarray, options: Options) -> Fitted:
    """Search afresh on these lanes, and keep whichever fit is the better."""
    part = problem.take(lanes)
    lower, upper = part.bounds()
    unknown = np.broadcast_to(np.where(lower < upper, np.nan, lower), (len(lanes), lower.shape[-1]))
    found = search(part, unknown, options.seed)
    again = _solve(part, feasible(part, found[:, 0]), options)

    before, flags = fitted.outcome.cost[lanes], fitted.flags.copy()
    if part.data.scale is None and LOSSES[problem.loss].tuning:  # compare at one scale
        before = explore(again.problem, fitted.outcome.theta[lanes], 0).cost
    margin = 1e-7 * again.outcome.cost + 100 * again.outcome.rounding
    mended = (again.flags & FAILURES == 0) & (flags[lanes] & FAILURES > 0)
    kept = before <= again.outcome.cost + np.where(mended, -margin, margin)
    better = np.isfinite(again.outcome.cost) & ~kept
    rivals = found[0] if problem.is_shared else None
    if not better.any():
        return fitted._replace(rivals=rivals)
    chosen = lanes[better]
    flags[chosen] = again.flags[better] | int(Flag.RESTARTED)
    if problem.is_shared:
        return Fitted(again.problem, again.outcome, flags, rivals)
    if part.data.scale is None and again.problem.data.scale is not None:
        fitted.problem.data.scale[chosen] = again.problem.data.scale[better]
    return Fitted(fitted.problem, put(fitted.outcome, chosen, take(again.outcome, better)), flags)
