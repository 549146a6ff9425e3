"""The course of a fit, for one curve or a slab of them: start, solve, judge, and try again."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxfit.core.assess import Outcome
from jaxfit.core.losses import LOSSES
from jaxfit.errors import InputError, ModelError
from jaxfit.fitting.candidates import is_periodic
from jaxfit.fitting.options import Options
from jaxfit.fitting.search import guess, search
from jaxfit.fitting.solving import shares_factor, solve_exactly, solve_quickly, with_robust_scale
from jaxfit.fitting.survey import Survey
from jaxfit.fitting.symmetry import signs_of_start
from jaxfit.fitting.verdict import (
    FAILURES,
    RIDGE,
    SINGULAR,
    UNSURE,
    Flag,
    basic_flags,
    examine,
    free_parameters,
    is_clean,
    is_plain,
)
from jaxfit.model.model import Bound
from jaxfit.runtime.lanes import explore
from jaxfit.runtime.outcomes import put, take
from jaxfit.runtime.problem import Problem
from jaxfit.solvers.descent import Descent

_MOST_LEFT = 0.75  # of the variance; a fit that leaves more explains next to nothing
_NO_FLAGS = np.zeros(1, int)


class Fitted(NamedTuple):
    problem: Problem  # with the scale of a robust loss
    outcome: Outcome
    flags: np.ndarray
    rivals: np.ndarray | None = None  # other optima that a search found for a lone curve


def with_solver(options: Options, bound: Bound, problem: Problem) -> Options:
    """Settle what "auto" means for this problem, and check that `lstsq` can solve it."""
    data, curve = problem.data, problem.curve
    if data.x_sigma is not None and not (curve.pointwise or curve.numerical):
        raise ModelError("x_sigma needs a model whose value in each row depends on that row alone.")
    if getattr(options.solver, "batch_size", None) and (
        not curve.pointwise or data.whiten is not None
    ):
        raise InputError("batch_size needs a traced, row-by-row model and no covariance matrix.")
    if options.solver not in ("auto", "lstsq"):
        return options
    if options.solver == "auto" and data.lower is None and not all(curve.linear):
        return options._replace(solver="lm")
    curved = nonlinear_parameters(problem)
    obstacle = None
    if problem.loss != "squared" or data.x_sigma is not None:
        obstacle = "x_sigma" if problem.loss == "squared" else f"the {problem.loss} loss"
    elif (
        data.lower is not None
        and ((data.lower < data.upper) & np.isfinite([data.lower, data.upper])).any()
    ):
        obstacle = "bounds"
    if options.solver == "auto":
        return options._replace(
            solver="lm" if curved.any() or obstacle or curve.numerical else "lstsq"
        )
    if curved.any():
        names = ", ".join(np.array(bound.parameters.labels)[curved][:10])
        raise ModelError(
            "lstsq needs a model that is linear in its parameters, and this one is "
            f'nonlinear in {names}. Use solver="lm".'
        )
    if obstacle:
        raise InputError(f'lstsq can\'t honour {obstacle}. Use solver="lm".')
    return options


def nonlinear_parameters(problem: Problem) -> np.ndarray:
    curved = np.logical_not(problem.curve.linear)
    return (
        curved
        if problem.data.lower is None
        else curved & np.atleast_2d(free_parameters(problem)).any(0)
    )


@np.errstate(all="ignore")
def fit_lanes(problem: Problem, start: np.ndarray, options: Options) -> Fitted:
    """`start` is (lanes, p), and NaN where no value is given."""
    theta, rivals = start, None
    if options.solver == "lstsq" or math.isnan(start.sum()):
        theta, rivals = first_start(problem, start, options)
    fitted = _solve(problem, theta, options, rivals)
    outcome, descends = fitted.outcome, isinstance(options.solver, Descent)
    if options.solver == "lm" and np.count_nonzero(np.signbit(outcome.theta) != np.signbit(theta)):
        signs = signs_of_start(problem, outcome.theta, theta)
        outcome = outcome._replace(theta=signs * outcome.theta)
        if outcome.factor is not None:
            outcome = outcome._replace(
                factor=outcome.factor * np.c_[signs, np.ones(len(signs))][:, None]
            )
        fitted = fitted._replace(outcome=outcome)
    if options.search is False or (options.search == "auto" and descends):
        return fitted
    if (
        fitted.flags is _NO_FLAGS
        and options.search == "auto"
        and outcome.rss[0] <= _MOST_LEFT * outcome.total[0]
    ):
        return fitted
    doubtful = (fitted.flags & UNSURE > 0) | ~(outcome.rss <= _MOST_LEFT * outcome.total)
    doubtful |= outcome.inflation > RIDGE
    if options.search is True:
        doubtful[:] = True
    elif options.max_steps is not None:  # The user has asked it to stop there.
        doubtful &= outcome.steps < options.max_steps
    if not doubtful.any():
        return fitted
    curved = nonlinear_parameters(problem)
    if not curved.any() and not (fitted.flags & Flag.NOT_FINITE).any():
        return fitted
    if (
        np.isnan(start[:, curved]).all()
        and curved.any()
        and not isinstance(options.solver, Descent)
    ):
        return fitted  # It has been searched for already.
    lanes = np.flatnonzero(doubtful)
    if options.search == "auto":
        lanes = _promising(problem, outcome, lanes)
    return _restart(problem, fitted, lanes, options) if len(lanes) else fitted


def first_start(
    problem: Problem, start: np.ndarray, options: Options
) -> tuple[np.ndarray, np.ndarray | None]:
    """Fill in what is missing from `start`. A search's runners-up come too."""
    lower, upper = problem.bounds()
    zeros = np.broadcast_to(np.clip(0, lower, upper), start.shape)
    if options.solver == "lstsq":
        return zeros, None
    if not nonlinear_parameters(problem).any() and problem.loss != "poisson":
        return np.where(np.isnan(start), zeros, start), None
    if options.search is False and not isinstance(options.solver, Descent):
        return np.where(np.isnan(start), np.clip(1, lower, upper), start), None
    if isinstance(options.solver, Descent):
        return _feasible(
            problem, np.where(np.isnan(start), guess(problem, start, options.seed), start)
        ), None
    found = search(problem, start, options.seed)
    return _feasible(problem, found[:, 0]), found[0, 1:]


def _feasible(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """Where a least-squares start gives a negative Poisson mean, raise its linear parameters."""
    if problem.loss != "poisson":
        return theta
    negative = (problem.curve.values(np.asarray(problem.data.x, float), theta) <= 0).any(
        -1, keepdims=True
    )
    return np.clip(
        np.where(negative & np.array(problem.curve.linear), abs(theta), theta), *problem.bounds()
    )


def _solve(problem: Problem, theta: np.ndarray, options: Options, rivals: Any = None) -> Fitted:
    if problem.data.scale is None and LOSSES[problem.loss].tuning:
        problem, settled = with_robust_scale(problem, theta)
        theta = theta if isinstance(options.solver, Descent) else settled
    outcome = (solve_exactly if problem.is_shared else solve_quickly)(problem, theta, options)
    if is_plain(problem, outcome):
        return Fitted(problem, outcome, _NO_FLAGS, rivals)
    flags, quick = basic_flags(problem, outcome), outcome.factor is None
    # The normal equations of a tile lose twice the digits that QR does.
    clean = is_clean(outcome, 1e8 if quick and not shares_factor(problem, options) else SINGULAR)
    if clean.all():
        return Fitted(problem, outcome, flags, rivals)

    lanes = np.flatnonzero(~clean)
    flags[lanes] |= np.where(
        outcome.inflation[lanes] < 1e8, 0, int(Flag.DEGENERATE | Flag.UNIDENTIFIABLE)
    )
    lanes = (
        _promising(problem, outcome, lanes) if quick else lanes[~(outcome.inflation[lanes] < 1e8)]
    )
    if len(lanes):
        part = problem.take(lanes)
        careful = solve_exactly(part, theta[lanes], options) if quick else take(outcome, lanes)
        careful, flags[lanes] = examine(part, careful)
        outcome = put(outcome, lanes, careful)
    return Fitted(problem, outcome, flags, rivals)


def _promising(problem: Problem, outcome: Outcome, lanes: np.ndarray) -> np.ndarray:
    """Less those curves of a batch that can't be told from noise, on which effort is wasted."""
    if problem.is_shared:
        return lanes
    part = problem.take(lanes).on_host()
    signal = Survey(part, part.data.y).has_signal(is_periodic(problem.curve))
    return lanes[signal | (outcome.rss[lanes] <= 0.3 * outcome.total[lanes])]


def _restart(problem: Problem, fitted: Fitted, lanes: np.ndarray, options: Options) -> Fitted:
    """Search afresh on these lanes, and keep whichever fit is the better."""
    part, (lower, upper) = problem.take(lanes), problem.take(lanes).bounds()
    unknown = np.broadcast_to(np.where(lower < upper, np.nan, lower), (len(lanes), lower.shape[-1]))
    found = search(part, unknown, options.seed)
    again = _solve(part, _feasible(part, found[:, 0]), options)

    before, flags = fitted.outcome.cost[lanes], fitted.flags.copy()
    if part.data.scale is None and LOSSES[problem.loss].tuning:  # compare at one scale
        before = explore(again.problem, fitted.outcome.theta[lanes], 0).cost
    margin = 1e-7 * again.outcome.cost + 100 * again.outcome.rounding
    mended = (again.flags & FAILURES == 0) & (flags[lanes] & FAILURES > 0)
    better = np.isfinite(again.outcome.cost) & ~(
        before <= again.outcome.cost + np.where(mended, -margin, margin)
    )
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
