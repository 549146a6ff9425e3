"""One curve. What would mark a curve of a batch is here an error that explains itself."""

from typing import TYPE_CHECKING

import numpy as np

from jaxfit.backends.choice import solve
from jaxfit.data.columns import COPY_LIMIT
from jaxfit.data.curves import Curves, match_curves
from jaxfit.data.reading import read
from jaxfit.errors import InputError, ModelError
from jaxfit.pipeline.fits import Flag
from jaxfit.pipeline.plan import Plan, Request, make_plan
from jaxfit.pipeline.probes import EVALUATE
from jaxfit.pipeline.tasks import Fit, Task, fit_task, retry_until_matched, split
from jaxfit.problem.censoring import sides_of
from jaxfit.problem.data import Data
from jaxfit.records import record
from jaxfit.tolerances import EXACT

if TYPE_CHECKING:
    import pandas as pd

_NO_FLAGS = np.zeros(1, int)
_LEAST_TOTAL = 1e-270  # below this sum of squares, that of the residuals would underflow


@record
class RowSelection:
    """How one fit's rows stand to those that were given."""

    kept: np.ndarray | None = None  # which were used, if not all; an entry for each residual
    labels: "pd.Index | None" = None  # of the points, if they came from pandas

    @property
    def n_omitted(self) -> int:
        return 0 if self.kept is None else int((~self.kept).sum())


def read_rows(request: Request) -> tuple[Curves, Data[np.ndarray]]:
    """All the rows of a call as one lane, with an error for any bad value."""
    curves, options = (
        match_curves(request.measurements, False, request.fewest_points),
        request.options,
    )
    data, faults = read(curves, (), options.likelihood, options.omit_nan)
    if faults:
        raise faults[0].error(curves)
    if not data.is_all_weighed and (used := int(data.live().sum())) < request.fewest_points:
        names = ", ".join(axis.label for axis in curves.layout.x)
        raise InputError(
            f"Only {used} of the {data.count[0]} rows have values for all of {names} and "
            f"{curves.layout.y}. A fit needs two."
        )
    if data.limits is not None and (sides_of(data) != 0)[data.live()].all():
        raise InputError(
            f"Every value of {curves.layout.y} is at or past a limit of censored=, so none has "
            "been measured. Check the limits."
        )
    return curves, data


def plan_one(request: Request) -> tuple[Task, RowSelection]:
    curves, data = read_rows(request)
    plan, settings = make_plan(request, curves, data)
    return Task.of(plan, data, settings), select_rows(data, curves.row_labels)


def select_rows(data: Data[np.ndarray], labels: "pd.Index | None" = None) -> RowSelection:
    if data.is_all_weighed or (kept := data.live()[0, : data.count[0]]).all():
        return RowSelection(None, labels)
    return RowSelection(kept, labels)


def make_ready(task: Task) -> Task:
    """One lane, as `split` would leave it."""
    return next(split(task, _NO_FLAGS))[1]


def fit_one(task: Task, rows: RowSelection) -> Fit:
    def work(plan: Plan) -> Fit:
        ready = make_ready(task if plan is task.plan else task.with_plan(plan))
        _require_enough_points(ready, rows)
        return fit_task(ready, detail=True)

    fit = retry_until_matched(task.plan, work)
    if fit.fits.flags.item() & int(Flag.NOT_FINITE):
        raise _not_finite(fit)
    data = task.problem.data
    if fit.fits.total[0] < _LEAST_TOTAL and np.ptp(data.y[data.live()]) > 0:
        raise InputError(
            "The squares of y, over sigma, are too small for float64. Rescale the data."
        )
    return fit


def _require_enough_points(task: Task, rows: RowSelection) -> None:
    problem = task.problem
    used = problem.data.y.shape[-1] if rows.kept is None else rows.kept.sum()
    if used < task.start.size and used + problem.n_priors < problem.n_free and problem.curved.any():
        raise InputError(
            f"There are fewer points ({used}) than parameters ({problem.free.sum()}). "
            "Add data, or hold some parameters with fixed=."
        )


def require_unchanged(fit: Fit) -> None:
    """Large arrays aren't copied, and no copy of a function holds all that it may read."""
    problem, fits = fit.problem, fit.fits
    if problem.data.y.size <= COPY_LIMIT and not problem.curve.numerical:
        return
    if (
        problem.is_numerical
        and problem.likelihood.is_least_squares
        and problem.data.x_sigma is None
    ):
        rss = (problem.residuals(fits.theta) ** 2).sum(-1)
    else:
        rss = solve(problem, fits.theta, EVALUATE).rss
    if not np.allclose(rss, fits.rss, 1e-6, EXACT * fits.rounding, equal_nan=True):
        changed = (
            "The model gives other values than"
            if problem.curve.numerical
            else "The data have changed since"
        )
        raise InputError(f"{changed} when the fit was made. Fit again.")


def _not_finite(fit: Fit) -> ModelError:
    problem, theta = fit.task.problem.on_host(), fit.fits.theta[0]
    x, live, likelihood = problem.data.x[0], problem.data.live()[0], problem.likelihood
    values = problem.curve.values(x, theta)
    what, wrong = "is NaN or infinite", ~np.isfinite(values) & live
    if not wrong.any():
        what, wrong = f"is not {likelihood.range_name}", (likelihood.room(values) <= 0) & live
    if not wrong.any():
        derivatives = problem.curve.gradients(x, theta)[0][problem.free[0]]
        what, wrong = (
            "has a derivative that is NaN or infinite",
            ~np.isfinite(derivatives).all(0) & live,
        )
    if not wrong.any():
        return ModelError(
            "The sum of squares overflows at every start tried. Rescale the data, or give p0."
        )
    layout = fit.plan.layout
    row = int(wrong.argmax()) % (len(values) // layout.outputs.count)
    point = ", ".join(
        f"{a.label} = {a.describe(v)}" for a, v in zip(layout.x[:4], x[:, row], strict=False)
    )
    error = getattr(problem.curve, "error", None)
    raised = f" It raised {type(error).__name__}: {error}." if error else ""
    return ModelError(
        f"The model {what} in row {row} ({point}) at every start tried.{raised} "
        "Check the model's domain, leave the row out, or give another p0."
    )
