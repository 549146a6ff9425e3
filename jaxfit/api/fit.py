"""`fit` and `guess`."""

import warnings
from typing import Any

import numpy as np

from jaxfit.analysis.wording import deserves_warning, message
from jaxfit.errors import FitWarning
from jaxfit.fitting import search
from jaxfit.fitting.options import Options
from jaxfit.fitting.single import fit_one, task_from
from jaxfit.results.fit import FitResult


def fit(
    model: Any,
    x: Any,
    y: Any,
    *,
    data: Any = None,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    bounds: Any = None,
    fixed: Any = None,
    loss: str = "squared",
    solver: Any = "auto",
    search: bool | str = "auto",
    nan_policy: str = "raise",
    max_steps: int | None = None,
    tol: float | None = None,
    dtype: Any = "float64",
    seed: int = 0,
    x_sigma: Any = None,
    f_scale: float | None = None,
    device: Any = None,
) -> FitResult:
    """Fit a model to one curve.

    Args:
        model: A function `f(x, a, b, ...)`, a formula, a built-in or its name, or a `Model`.
        x: An array, a mapping of named predictors, or a tuple or `(k, n)` array of them.
        y: The observations.
        data: A table, whose columns `x`, `y`, `sigma` and `x_sigma` may name.
        p0: Starting values, by name or in order. Those left out are searched for.
        sigma: The standard deviations of y, or their covariance matrix.
        absolute_sigma: Take `sigma` as it is, and don't scale the errors by the residuals.
        bounds: `{"b": (0, None)}`, or `(lower, upper)`.
        fixed: `{"c": 0.0}`
        loss: "squared", "huber", "soft_l1", "cauchy", "arctan" or "poisson".
        solver: "auto", "lstsq", "lm", "sgd", "adam", "lbfgs", an Optax transformation or `Optax`.
        search: "auto" looks for a start if one is missing or leads nowhere. Or True, or False.
        nan_policy: "raise", or "omit" to leave out rows that hold NaN.
        max_steps: The most steps that the solver may take.
        tol: The solver stops within this many standard errors of the optimum.
        dtype: "float32" speeds up a batch. One curve is always fitted in float64.
        seed: For the search and for minibatches.
        x_sigma: The standard deviations of x, for a fit by orthogonal distance.
        f_scale: The scale of a robust loss. By default it comes from the residuals.
        device: A JAX device, or a platform such as "gpu".
    """
    options = Options(
        solver,
        search,
        loss,
        f_scale,
        absolute_sigma,
        nan_policy,
        max_steps,
        tol,
        dtype,
        seed,
        device,
    )
    fitted = fit_one(
        task_from(model, x, y, options.checked(), data, sigma, x_sigma, p0, bounds, fixed)
    )
    if deserves_warning(fitted):
        warnings.warn(message(fitted), FitWarning, stacklevel=2)
    return FitResult(fitted)


def guess(model: Any, x: Any, y: Any, *, seed: int = 0, **arguments: Any) -> dict[str, Any]:
    """Starting values read from the data, with no iteration. It takes `data`, `p0` and `bounds`."""
    task = task_from(model, x, y, Options(), **arguments)
    theta = search.guess(task.problem, task.start[None], seed)[0]
    return task.bound.parameters.named(np.where(np.isnan(task.start), theta, task.start))
