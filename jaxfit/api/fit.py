"""`fit`, `guess` and `load`."""

import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from jaxfit.api.arguments import Columns, FitArguments, Loss, ModelLike, Ties, spell_out
from jaxfit.errors import FitWarning
from jaxfit.inference.wording import deserves_warning
from jaxfit.pipeline.plan import Request
from jaxfit.pipeline.single import fit_one, make_ready, plan_one
from jaxfit.results.fit import FitResult
from jaxfit.search.search import guess as guess_start

if TYPE_CHECKING:
    from jaxfit.results.mixed import MixedResult


@spell_out()
def fit(model: ModelLike, x: Columns, y: Columns, **arguments: Unpack[FitArguments]) -> FitResult:
    """Fit a model to one curve.

    Args:
        model: A function `f(x, a, b, ...)`, a formula, a built-in or its name, or a `Model`.
        x: An array, a mapping of named predictors, or a tuple or `(k, n)` array of them.
        y: The observations: real or complex, and of the shape `(n, k)` for several outputs.
        data: A table, whose columns `x`, `y`, `sigma` and `x_sigma` may name.
        p0: Starting values, by name or in order. Those left out are searched for.
        sigma: The standard deviations of y, or their covariance matrix.
        absolute_sigma: Take `sigma` as it is, and don't scale the errors by the residuals.
        bounds: `{"b": (0, None)}`, or `(lower, upper)`.
        fixed: `{"c": 0.0}`
        tied: Parameters that follow from others: `{"mu_2": "mu_1 + 1.18"}`.
        priors: Normal priors on parameters or formulas of them: `{"k": (mean, sd)}`.
        log: The parameters that are positive, and are estimated as their logarithms.
        covariates: The columns of `data` that each parameter depends on: `{"k": ["drug"]}`.
        loss: "squared", "huber", "soft_l1", "cauchy", "arctan", "poisson", "binomial",
            "negative_binomial", or a function of the scaled residual.
        noise: How the scatter grows with the curve: "constant", "lognormal", "relative", "power",
            or "combined", which is additive plus relative.
        correlation: "ar1", for noise that is correlated between neighbours in the order of x.
        censored: `(lower, upper)`. A y at or past a limit is only known to lie there. Each is a
            number, an array like y, a column's name or None.
        trials: For the binomial loss, the number of tries behind each y.
        solver: "auto", "lstsq", "lm", "sgd", "adam", "lbfgs", an Optax transformation or `Optax`.
        search: "auto" looks for a start if one is missing or leads nowhere. Or True, or False.
        nan_policy: "raise", or "omit" to leave out rows that hold NaN.
        max_steps: The most steps that the solver may take.
        tol: The solver stops within this many standard errors of the optimum.
        dtype: "float32" lets a batch on a GPU use it, where it gives the same answer.
        seed: For the search and for minibatches.
        x_sigma: The standard deviations of x, for a fit by orthogonal distance.
        f_scale: The scale of a robust loss. By default it comes from the residuals.
        device: A JAX device, or a platform such as "gpu".
        backend: "jax" runs on JAX alone. "auto" may take the native kernel on a CPU.

    Example:
        >>> result = fit("a*x**b", [1, 2, 3, 4], [2.1, 7.9, 18.2, 31.8])
        >>> round(result.params["b"], 1)
        2.0
    """
    task, rows = plan_one(Request.of(model, x, y, arguments))
    result = FitResult(fit_one(task, rows), rows)
    if deserves_warning(result._fit):
        warnings.warn(result.message, FitWarning, stacklevel=2)
    return result


@spell_out("absolute_sigma", "priors", "solver", "search", "max_steps", "tol", "dtype")
def guess(
    model: ModelLike, x: Columns, y: Columns, **arguments: Unpack[FitArguments]
) -> dict[str, Any]:
    """Starting values read from the data, by name, with no iteration. The arguments are `fit`'s."""
    task = make_ready(plan_one(Request.of(model, x, y, arguments))[0])
    guessed = guess_start(task.problem, task.start, task.plan.options.seed)
    theta = np.where(np.isnan(task.start), guessed, task.start)
    return task.plan.parameters.report_by_name(theta[0])


def load(
    path: str | os.PathLike[str],
    model: ModelLike | None = None,
    *,
    tied: Ties | None = None,
    loss: Loss | None = None,
    p0: Mapping[str, object] | None = None,
) -> "FitResult | MixedResult":
    """Read a result that `save` wrote. A file holds no code, so hand back any it used.

    Args:
        model: The model, if it was a Python function. It is checked against saved values.
        tied: The ties that were Python functions.
        loss: A loss of your own. Only profiles and the bootstrap need it.
        p0: For a parameter that was an object, such as an Equinox module, one shaped like it.
    """
    from jaxfit.files.mixed import decode_any
    from jaxfit.files.saved import Code, read
    from jaxfit.results.mixed import MixedResult

    found = read(path, Code(model, tied, loss, p0), decode_any)
    return FitResult(*found) if isinstance(found, tuple) else MixedResult(found)
