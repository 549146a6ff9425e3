"""`curve_fit`, with SciPy's signature, return values and exceptions."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfit.analysis.statistics import spread_of
from jaxfit.analysis.wording import message
from jaxfit.errors import InputError, ModelError
from jaxfit.fitting.options import Options
from jaxfit.fitting.single import Fit, fit_one, task_from
from jaxfit.fitting.verdict import Flag
from jaxfit.problem.losses import LOSSES
from jaxfit.runtime.compile import float64

# These tune SciPy's own solvers, and have nothing to act on here.
_IGNORED = {
    "ftol",
    "xtol",
    "gtol",
    "epsfcn",
    "factor",
    "diag",
    "col_deriv",
    "Dfun",
    "x_scale",
    "diff_step",
}
_IGNORED |= {"tr_solver", "tr_options", "jac_sparsity", "verbose", "workers"}
_UNBOUNDED = (-np.inf, np.inf)
_NO_OPTIMUM = int(Flag.NOT_CONVERGED | Flag.NO_FINITE_OPTIMUM)


def curve_fit(
    f: Callable,
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = _UNBOUNDED,
    method: str | None = None,
    jac: Any = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    **kwargs: Any,
) -> tuple:
    """Fit `f(xdata, *params)` to `ydata`, and return `(popt, pcov)`, as `scipy.optimize.curve_fit`.

    With no `p0` it searches for a start. Derivatives come from JAX, so `jac` is never called.
    """
    lower, upper = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    bounded = bounds is not _UNBOUNDED and bool(
        np.isfinite(lower).any() or np.isfinite(upper).any()
    )
    options = _options(method, bounded, absolute_sigma and sigma is not None, nan_policy, kwargs)
    start = (
        np.full(_count_parameters(f), np.nan)
        if p0 is None
        else np.array(p0, float, ndmin=1).ravel()
    )
    x, y, sigma = _arrays(xdata, ydata, sigma, check_finite, nan_policy)
    if bounded and ((start < lower) | (start > upper)).any() and np.all(np.less(lower, upper)):
        raise InputError(
            "Initial guess is outside of provided bounds. Move p0, or widen the bounds."
        )
    if len(start) > y.size and (method or ("trf" if bounded else "lm")) == "lm":
        raise TypeError(
            f"The number of func parameters={len(start)} must not exceed the number of "
            f"data points={y.size}"
        )

    model = partial(_positional, f)
    if not (isinstance(x, np.ndarray) and y.ndim == 1 and x.ndim in (1, 2) and y.size in x.shape):
        model, x = partial(_with_own_x, f, x), np.arange(y.size)
    try:
        fit = fit_one(
            task_from(
                model,
                x,
                y.ravel(),
                options,
                sigma=sigma,
                p0=start,
                bounds=(lower, upper) if bounded else None,
            )
        )
    except ModelError as error:
        raise (error.__cause__ or error) from None
    if fit.flags & _NO_OPTIMUM:
        raise RuntimeError(f"Optimal parameters not found: {message(fit)}")
    popt, pcov = np.array(fit.theta), _covariance(fit, absolute_sigma)
    if not full_output:
        return popt, pcov
    infodict = {"nfev": int(fit.outcome.steps[0]) + 1, "fvec": -fit.problem.residuals(fit.theta)}
    if (method or ("trf" if bounded else "lm")) == "lm":
        factor = fit.outcome.factor[0, :-1]
        fjac = np.zeros((len(popt), max(len(infodict["fvec"]), len(popt))))  # type: ignore[arg-type]
        fjac[:, : len(popt)] = factor[:, :-1].T
        infodict |= {"fjac": fjac, "ipvt": np.arange(len(popt)), "qtf": np.array(factor[:, -1])}
    return popt, pcov, infodict, message(fit), 1


def _arrays(x: Any, y: Any, sigma: Any, check_finite: bool | None, nan_policy: str | None) -> tuple:
    """By SciPy's rules, which pass any x that isn't like an array straight to the model."""
    y = np.asarray(y, complex if np.iscomplexobj(y) else float)
    numeric = isinstance(x, list | tuple) or hasattr(x, "dtype")
    x = np.asarray(x, float) if numeric else x
    if y.size == 0:
        raise InputError("`ydata` must not be empty!")
    if y.size == 1 and numeric and x.ndim:
        y = np.full(x.shape[-1], y.item())
    checked = nan_policy is None if check_finite is None else check_finite
    if checked and not (np.isfinite(y).all() and (not numeric or np.isfinite(x).all())):
        raise InputError("array must not contain infs or NaNs. To drop NaN, set nan_policy='omit'.")
    if sigma is not None:
        sigma = np.asarray(sigma, float)
        if sigma.size != 1 and sigma.shape not in ((y.size,), (y.size, y.size)):
            raise InputError(f"`sigma` has incorrect shape: {sigma.shape}, for {y.size} points.")
        sigma = sigma.item() if sigma.size == 1 else sigma
    if nan_policy and (np.isnan(y).any() or (numeric and np.isnan(x).any())):
        if nan_policy == "raise":
            raise InputError("The input contains nan values. To drop them, set nan_policy='omit'.")
        kept = ~(np.isnan(y) | np.isnan(x).reshape(-1, y.size).any(0))
        return (
            x[..., kept],
            y[kept],
            sigma[np.ix_(*[kept] * sigma.ndim)] if np.ndim(sigma) else sigma,
        )
    return x, y, sigma


def _positional(f: Callable, x: Any, *p: Any) -> Any:
    return f(x, *p)


def _with_own_x(f: Callable, xdata: Any, rows: Any, *p: Any) -> Any:
    """SciPy hands `xdata` to the model whatever it is, so the rows are only counted."""
    values = f(xdata, *p)
    return values.ravel() if np.ndim(values) > 1 else values


def _count_parameters(f: Callable) -> int:
    arguments = inspect.signature(f).parameters.values()
    count = sum(a.kind in (a.POSITIONAL_ONLY, a.POSITIONAL_OR_KEYWORD) for a in arguments) - 1
    if count < 1:
        raise InputError("Unable to determine number of fit parameters. Give p0.")
    return count


def _options(
    method: Any, bounded: bool, absolute_sigma: bool, nan_policy: Any, kwargs: dict
) -> Options:
    if method not in (None, "lm", "trf", "dogbox"):
        raise InputError("`method` must be 'trf', 'dogbox' or 'lm'.")
    if method == "lm" and bounded:
        raise InputError(
            "Method 'lm' only works for unconstrained problems. Use 'trf' or 'dogbox' instead."
        )
    # Programs match on the start of SciPy's messages, so ours begin alike.
    if nan_policy == "propagate":
        raise InputError("`nan_policy='propagate'` is not supported by this function. Use 'omit'.")
    if nan_policy not in (None, "raise", "omit"):
        raise InputError("nan_policy must be one of {None, 'raise', 'omit'}.")
    if "args" in kwargs:
        raise InputError("'args' is not a supported keyword argument.")
    loss, f_scale = kwargs.pop("loss", "linear"), kwargs.pop("f_scale", 1.0)
    evaluations = kwargs.pop("maxfev", None) or kwargs.pop("max_nfev", None)
    for name in kwargs.keys() - _IGNORED - {"max_nfev"}:
        raise TypeError(f"curve_fit() got an unexpected keyword argument {name!r}")
    return Options(
        loss="squared" if loss == "linear" else loss,
        f_scale=None if loss == "linear" else f_scale,
        absolute_sigma=absolute_sigma,
        max_steps=None if evaluations is None else min(int(evaluations), 1 << 20) - 1,
        solver="auto" if evaluations is None else "lm",
    ).checked()


def _covariance(fit: Fit, absolute_sigma: bool) -> np.ndarray:
    problem, outcome, p = fit.problem, fit.outcome, len(fit.theta)
    dof = outcome.used[0] - p
    if fit.flags & int(Flag.UNIDENTIFIABLE) or (dof <= 0 and not absolute_sigma):
        from scipy.optimize import OptimizeWarning

        warnings.warn(
            f"Covariance of the parameters could not be estimated. {message(fit)}",
            OptimizeWarning,
            stacklevel=3,
        )
        return np.full((p, p), np.inf)
    scale = 1 if absolute_sigma else outcome.cost[0] / dof
    if problem.loss == "squared" and problem.data.lower is None:
        root = np.linalg.inv(outcome.factor[0, :p, :p])
        return root @ root.T * scale
    if not LOSSES[problem.loss].tuning:
        known = fit._replace(task=fit.task._replace(options=Options(absolute_sigma=True)))
        return spread_of(known).covariance * (1 if problem.loss == "poisson" else scale)
    # SciPy weights each row of the Jacobian by the loss's curvature there.
    data, residuals = problem.data, problem.residuals(fit.theta)
    with float64():
        curvature = np.asarray(
            LOSSES[problem.loss].terms(jnp.asarray(residuals), data.y, data.scale).curvature
        )
    jacobian = problem.curve.gradients(data.x, fit.theta)[0] * (
        1 if data.weight is None else data.weight
    )
    jacobian = (jacobian if data.whiten is None else jacobian @ data.whiten.T) * np.sqrt(
        np.maximum(curvature, 2.2e-16)
    )
    norms = np.linalg.norm(jacobian, axis=1, keepdims=True)
    root = np.linalg.pinv((jacobian / norms).T) / norms
    return root @ root.T * scale
