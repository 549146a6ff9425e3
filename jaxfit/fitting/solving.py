"""Running the chosen solver from given starts, on one lane or on many."""

import numpy as np

from jaxfit.backends.projection import project
from jaxfit.backends.streamed import minimise_large
from jaxfit.backends.xla.lanes import explore, run, run_exact, run_tiled
from jaxfit.backends.xla.plans import can_tile, ceiling, exact_plan, tiled_plan
from jaxfit.fitting.options import Options
from jaxfit.fitting.verdict import SINGULAR, free_parameters, is_clean, precision, settle_kinks
from jaxfit.problem.losses import LOSSES
from jaxfit.problem.problem import Problem
from jaxfit.runtime.outcomes import joined, put
from jaxfit.search.survey import median, sampled
from jaxfit.solvers import lstsq
from jaxfit.solvers.assess import STATIONARY, Outcome
from jaxfit.solvers.descent import Descent
from jaxfit.solvers.lm import Limits

MOST_RECORDED = 1 << 20  # steps of history
_TILED_STEPS = 60  # a lane that needs more goes to the exact kernel


def limits_of(options: Options, max_steps: int, tol: float) -> Limits:
    """The user's limits, or else these."""
    return Limits(
        max_steps if options.max_steps is None else int(options.max_steps),
        tol if options.tol is None else options.tol,
    )


def solve_exactly(problem: Problem, theta: np.ndarray, options: Options) -> Outcome:
    """In float64 and by QR, so that the outcome has a factor."""
    if isinstance(options.solver, Descent):
        return descend(problem, theta, options)
    if options.solver == "lstsq":
        return closed_form(problem, theta)
    large = problem.is_large and problem.is_shared
    if large and options.max_steps is None:  # A sample gets most of the way, for little.
        rough = explore(sampled(problem, 30_000, np.random.default_rng(0)).on_host(), theta, 200)
        theta = rough.theta if is_clean(rough).all() else theta
    outcome = run_exact(problem, theta, limits_of(options, 1000, 1e-5 if large else 5e-10))
    return (
        outcome if max(outcome.distance.tolist()) <= STATIONARY else settle_kinks(problem, outcome)
    )


def solve_quickly(problem: Problem, theta: np.ndarray, options: Options) -> Outcome:
    """Many curves. Lanes that aren't clean afterwards are for `solve_exactly`."""
    if isinstance(options.solver, Descent) or not can_tile(problem):
        return solve_exactly(problem, theta, options)
    if shares_factor(problem, options):
        return project(problem, theta[0]) or closed_form(problem, theta)
    limits = limits_of(options, _TILED_STEPS, STATIONARY)
    outcome = run_tiled(problem, theta, limits)
    if problem.dtype == "float32":
        blurred = outcome.rounding * outcome.used > 1e-5 * outcome.rss
        again = np.flatnonzero(
            blurred | ~(outcome.inflation < 1e3) | ~(outcome.distance <= STATIONARY)
        )
        if len(again):
            return put(
                outcome,
                again,
                run_tiled(problem.take(again)._replace(dtype="float64"), theta[again], limits),
            )
    return outcome


def shares_factor(problem: Problem, options: Options) -> bool:
    """Whether these are linear fits that differ only in y."""
    data = problem.data
    if options.solver != "lstsq" or problem.curve.numerical or data.whiten is not None:
        return False
    return (
        problem.with_data(y=None).is_shared and np.ndim(data.count) == 0 and np.ndim(data.lower) < 2
    )


def closed_form(problem: Problem, theta: np.ndarray) -> Outcome:
    """`theta` holds zeros and the fixed values. Of many solutions, this gives the shortest."""
    problem = problem.bounded()
    if problem.is_large:
        outcome = joined(
            [minimise_large(problem.take(i), t, Limits(5, 1e-6), True) for i, t in enumerate(theta)]
        )
    else:
        outcome = run(
            lstsq.solve, problem, theta, Limits(1, 0), exact_plan(problem, 1, 0, reference=True)
        )
    if (outcome.inflation < SINGULAR).all():
        return (
            _refined(problem, outcome)
            if problem.is_shared and outcome.inflation[0] > 1e4
            else outcome
        )
    null = precision(outcome.factor, free_parameters(problem), problem.curve.numerical).null
    lengths = np.linalg.norm(null, axis=1, keepdims=True)
    null = null / np.where(lengths > 0, lengths, 1)
    along = null @ (np.linalg.pinv(null) @ np.nan_to_num(outcome.theta)[..., None])
    return outcome._replace(theta=outcome.theta - along[..., 0])


def _refined(problem: Problem, outcome: Outcome) -> Outcome:
    """With large residuals, rounding in J'r costs twice the digits that QR does. Sum it finely."""
    data, free, theta = problem.data, free_parameters(problem), outcome.theta[0]
    if len(data.y) * len(theta) > 1 << 20 or data.whiten is not None or data.count < len(data.y):
        return outcome
    weight = np.longdouble(1 if data.weight is None else data.weight)
    columns = problem.curve.gradients(data.x, theta)[0][free].astype(np.longdouble)
    residuals = data.y - (theta[free] @ columns + problem.curve.values(data.x, theta * ~free))
    root = precision(outcome.factor, free, problem.curve.numerical).root[0]
    step = root @ (root[free].T @ (columns @ (residuals * weight**2)))
    return outcome._replace(theta=(theta + step).astype(float)[None])


def descend(
    problem: Problem, theta: np.ndarray, options: Options, rates: np.ndarray | None = None
) -> Outcome:
    """Optax, on each lane. With `rates`, the lanes are a sweep of learning rates."""
    limits = limits_of(options, 20_000, 1e-5)._replace(seed=options.seed, rate=rates)
    problem = problem._replace(dtype="float64")
    plan = exact_plan(problem)._replace(portable=False)
    if problem.is_shared:
        record, lanes = (
            min(ceiling(limits.max_steps + 1, 1 << 12), MOST_RECORDED),
            ceiling(len(theta)),
        )
        plan = plan._replace(lanes=lanes, logged=lanes, record=record)
    elif can_tile(problem):
        tiled = tiled_plan(problem)
        # Lanes stop at very different steps, so side by side they pay only on an accelerator.
        width = 1 if tiled.fast else tiled.width
        plan = plan._replace(devices=tiled.devices, lanes=tiled.lanes, width=width, mapped=True)
    return run(options.solver, problem, theta, limits, plan)


def with_robust_scale(problem: Problem, theta: np.ndarray) -> tuple[Problem, np.ndarray]:
    """Alternate between the fit and the median absolute residual. Returns the last fit too."""
    theta, scale = theta.copy(), np.full(len(theta), np.inf)
    lanes, n_free = (
        np.arange(len(theta)),
        int(np.atleast_2d(free_parameters(problem)).sum(-1).max()),
    )
    for _ in range(50):
        part = problem.take(lanes)
        residuals, live = abs(part.residuals(theta[lanes])), np.atleast_2d(part.live())
        floor = 1e-10 * np.max(
            abs(part.data.y * (1 if part.data.weight is None else part.data.weight)),
            -1,
            where=part.live(),
            initial=1e-140,
        )
        # Leaving out the smallest residuals, which the fit has used up, is due to Hill and Holland.
        spread = median(residuals, live, max(n_free - 1, 0)) / 0.6745
        new = LOSSES[problem.loss].tuning * np.fmax(spread, floor)
        moving = ~(abs(new / scale[lanes] - 1) < 1e-3)
        scale[lanes], lanes = new, lanes[moving]
        if not len(lanes):
            break
        part = problem.take(lanes).with_data(scale=scale[lanes])
        theta[lanes] = explore(part, theta[lanes], 100).theta
    return problem.with_data(scale=scale[0] if problem.is_shared else scale), theta
