"""One curve, from the user's arguments to a judged `Fit`."""

from typing import Any, NamedTuple

import numpy as np

from jaxfit.backends.xla.lanes import explore
from jaxfit.data.columns import COPY_LIMIT
from jaxfit.data.constraints import constraints
from jaxfit.data.inputs import Observations, observations
from jaxfit.errors import InputError, ModelError
from jaxfit.fitting.options import Options
from jaxfit.fitting.pipeline import Fitted, fit_lanes
from jaxfit.fitting.starts import nonlinear_parameters, with_solver
from jaxfit.fitting.verdict import (
    FAILURES,
    RIDGE,
    UNSURE,
    Flag,
    free_parameters,
    is_clean,
    running_away,
)
from jaxfit.models import as_model
from jaxfit.models.model import Bound
from jaxfit.problem.problem import Problem
from jaxfit.search.candidates import is_periodic
from jaxfit.solvers.assess import Outcome


class Task(NamedTuple):
    """A checked request."""

    bound: Bound
    observed: Observations
    problem: Problem
    start: np.ndarray  # NaN where none is given
    options: Options


class Fit(NamedTuple):
    """All that is known of one fit. The outcome keeps its axis of lanes, of length 1."""

    task: Task
    outcome: Outcome
    flags: int
    runaway: np.ndarray | None = None  # parameters with no finite optimum
    rival: np.ndarray | None = None  # another solution that fits as well

    @property
    def problem(self) -> Problem:
        return self.task.problem

    @property
    def theta(self) -> np.ndarray:
        return self.outcome.theta[0]


def task_from(
    model: Any,
    x: Any,
    y: Any,
    options: Options,
    data: Any = None,
    sigma: Any = None,
    x_sigma: Any = None,
    p0: Any = None,
    bounds: Any = None,
    fixed: Any = None,
) -> Task:
    return make_task(
        model, observations(x, y, data, sigma, x_sigma, options), p0, bounds, fixed, options
    )


def make_task(
    model: Any, observed: Observations, p0: Any, bounds: Any, fixed: Any, options: Options
) -> Task:
    data = observed.data
    bound = as_model(model).bind(observed.layout.form, p0, data.x)
    start, lower, upper = constraints(bound, p0, bounds, fixed)
    if lower is not None or options.f_scale is not None:
        data = data._replace(lower=lower, upper=upper, scale=options.f_scale)
    problem = Problem(bound.curve, data, options.loss, options.dtype, options.device)
    return Task(bound, observed, problem, start, with_solver(options, bound, problem))


def fit_one(task: Task) -> Fit:
    problem = task.problem
    if problem.data.count < len(task.start):
        n_free = free_parameters(problem).sum()
        if problem.data.count < n_free and nonlinear_parameters(problem).any():
            raise InputError(
                f"There are fewer points ({problem.data.count}) than parameters ({n_free}). "
                "Add data, or hold some parameters with fixed=."
            )
    fit = conclude(task, fit_lanes(problem, task.start[None], task.options))
    if fit.flags and fit.flags & Flag.NOT_FINITE:
        raise _not_finite(fit)
    if fit.outcome.total[0] < 1e-270 and np.ptp(problem.data.y) > 0:
        raise InputError(
            "The squares of y, over sigma, are too small for float64. Rescale the data."
        )
    return fit


def conclude(task: Task, fitted: Fitted) -> Fit:
    """Add the findings that are too slow to seek for every curve of a batch."""
    problem, outcome, flags = fitted.problem, fitted.outcome, int(fitted.flags[0])
    if problem is not task.problem:
        task = task._replace(problem=problem)
    runaway = rival = None
    adrift = flags & FAILURES or (outcome.inflation[0] > RIDGE and not flags & UNSURE)
    if adrift and task.options.solver == "lm" and task.options.max_steps is None:
        runaway = running_away(problem, outcome)
        flags |= int(Flag.NO_FINITE_OPTIMUM) * bool(runaway.any())
        if outcome.rss[0] <= 1e4 * outcome.rounding[0]:  # Nothing could fit better.
            flags &= ~int(Flag.DEGENERATE) if not runaway.any() else flags
    if (
        fitted.rivals is not None
        and len(fitted.rivals)
        and not flags & UNSURE
        and not problem.is_large
    ):
        rival = _equal_rival(problem, outcome, fitted.rivals)
        flags |= int(Flag.AMBIGUOUS) * (rival is not None)
    return Fit(task, outcome, flags, runaway, rival)


@np.errstate(all="ignore")
def _equal_rival(problem: Problem, outcome: Outcome, rivals: np.ndarray) -> np.ndarray | None:
    """A distinct optimum whose chi-square is within 1 of the best."""
    theta, errors = outcome.theta[0], np.sqrt(outcome.variance[0] * outcome.dispersion[0])

    def distinct(others: np.ndarray) -> np.ndarray:
        return (abs(others - theta) > 3 * errors + 1e-6 * abs(theta)).any(-1)

    rivals = rivals[distinct(rivals)]
    if not len(rivals):
        return None
    others = explore(problem, rivals, 50)
    equal = others.cost <= outcome.cost + outcome.dispersion + 1e4 * outcome.rounding
    equal &= is_clean(others) & distinct(others.theta)
    if not equal.any():
        return None
    # The same curve is no rival if it is shifted by whole periods, or has more negative parameters.
    alike = draws_same_curve(problem, outcome, others.theta)
    equal &= ~alike | ((others.theta < 0).sum(1) <= (theta < 0).sum()) & (
        not is_periodic(problem.curve)
    )
    return np.array(others.theta[(equal * (2 - alike)).argmax()]) if equal.any() else None


def draws_same_curve(problem: Problem, outcome: Outcome, theta: np.ndarray) -> np.ndarray:
    change = problem.residuals(theta) - problem.residuals(outcome.theta)
    return (change**2).sum(-1) < 1e-2 * outcome.dispersion + 1e-12 * outcome.total


def require_unchanged(fit: Fit) -> None:
    """Large arrays aren't copied, so their owner may have written to them since."""
    problem = fit.problem
    if problem.data.y.size > COPY_LIMIT and not np.isclose(
        explore(problem, fit.theta[None], 0).cost,
        fit.outcome.cost,
        1e-9,
        1e4 * fit.outcome.rounding,
    ):
        raise InputError("The data have changed since they were fitted. Fit them again.")


def _not_finite(fit: Fit) -> ModelError:
    problem, layout = fit.problem.on_host(), fit.task.observed.layout
    values = problem.curve.values(problem.data.x, fit.theta)
    wrong = ~np.isfinite(values) | ((values <= 0) & (problem.loss == "poisson"))
    what = "The model is"
    if not wrong.any():
        wrong = ~np.isfinite(problem.curve.gradients(problem.data.x, fit.theta)[0]).all(0)
        what = "The model's derivative is"
    if not wrong.any():
        return ModelError(
            "The sum of squares overflows at every start tried. Rescale the data, or give p0."
        )
    row, kept = int(wrong.argmax()), fit.task.observed.kept
    point = ", ".join(
        f"{a.label} = {v:g}" for a, v in zip(layout.x[:4], problem.data.x[:, row], strict=False)
    )
    state = (
        "not positive" if np.isfinite(values[row]) and what == "The model is" else "NaN or infinite"
    )
    error = getattr(problem.curve, "error", None)
    raised = f" It raised {type(error).__name__}: {error}." if error else ""
    return ModelError(
        f"{what} {state} in row {row if kept is None else np.flatnonzero(kept)[row]} "
        f"({point}) at every "
        f"start tried.{raised} Check the model's domain, leave the row out, or give another p0."
    )
