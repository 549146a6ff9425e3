"""`curve_fit`, with SciPy's signature, return values and exceptions."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxfit.data.columns import is_pandas
from jaxfit.data.reading import is_finite
from jaxfit.errors import FitWarning, InputError, ModelError
from jaxfit.inference.wording import message, values_of
from jaxfit.pipeline.covariance import unscaled_covariance
from jaxfit.pipeline.fits import Flag
from jaxfit.pipeline.plan import Request
from jaxfit.pipeline.single import fit_one, plan_one
from jaxfit.pipeline.tasks import Fit
from jaxfit.problem.losses import shape_of

# These tune SciPy's own solvers, and have nothing to act on here.
_IGNORED = {"ftol", "xtol", "gtol", "epsfcn", "factor", "diag", "col_deriv", "Dfun", "x_scale"}
_IGNORED |= {"diff_step", "tr_solver", "tr_options", "jac_sparsity", "verbose", "workers"}
_UNBOUNDED = (-np.inf, np.inf)
_NO_OPTIMUM = int(Flag.NOT_CONVERGED | Flag.NO_FINITE_OPTIMUM)


def curve_fit(
    f: Callable,
    xdata: object,
    ydata: ArrayLike,
    p0: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = _UNBOUNDED,
    method: str | None = None,
    jac: object = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    **kwargs: object,
) -> tuple:
    """Fit `f(xdata, *params)` to `ydata`, and return `(popt, pcov)`, as `scipy.optimize.curve_fit`.

    With no `p0` it searches for a start. Derivatives come from JAX, so `jac` is never called.
    It also takes `fit`'s `backend`.

    Example:
        >>> popt, pcov = curve_fit(lambda x, a: a * x, [1, 2, 3], [2, 4, 6.1])
        >>> popt.round()
        array([2.])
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

    model, x = _as_model(f, x, y, len(start))
    options |= {"sigma": sigma, "p0": start, "bounds": (lower, upper) if bounded else None}
    fit = _fit(Request.of(model, x, y.ravel(), options))
    popt, pcov = np.array(fit.fits.theta[0]), _covariance(fit, absolute_sigma)
    if not full_output:
        return popt, pcov
    residuals = -fit.problem.residuals(fit.fits.theta)[0]
    infodict: dict[str, Any] = {"nfev": int(fit.fits.steps[0]) + 1, "fvec": residuals}
    if (method or ("trf" if bounded else "lm")) == "lm" and fit.fits.factor is not None:
        factor, fjac = fit.fits.factor[0, :-1], np.zeros((len(popt), max(y.size, len(popt))))
        fjac[:, : len(popt)] = factor[:, :-1].T
        infodict |= {"fjac": fjac, "ipvt": np.arange(len(popt)), "qtf": np.array(factor[:, -1])}
    return popt, pcov, infodict, message(fit), 1


def _fit(request: Request) -> Fit:
    """A sound optimum that p0 leads to is kept, as SciPy keeps it."""
    try:
        task, rows = plan_one(request)
        fit = best = fit_one(task, rows)
        if best.fits.flags.item() & int(Flag.LEFT_OPTIMUM):
            local = task.plan.but(options=task.plan.options.but(search=False))
            fit = fit_one(task.with_plan(local), rows)
            warnings.warn(
                f"p0 led to a local optimum ({values_of(fit, fit.fits.theta)}), and another fits "
                f"better ({values_of(best, best.fits.theta)}). To get that one, leave out p0.",
                FitWarning,
                stacklevel=3,
            )
    except ModelError as error:
        raise (error.__cause__ or error) from None
    if fit.fits.flags.item() & _NO_OPTIMUM:
        raise RuntimeError(f"Optimal parameters not found: {message(fit)}")
    return fit


def _arrays(
    x: Any, y: object, sigma: Any, check_finite: bool | None, nan_policy: str | None
) -> tuple:
    """By SciPy's rules, which pass any x that isn't like an array straight to the model."""
    if np.iscomplexobj(y):
        raise InputError("`ydata` is complex, which curve_fit doesn't take. Use jaxfit.fit.")
    y = np.asarray(y, float)
    numeric = isinstance(x, list | tuple | np.ndarray)
    x = np.asarray(x, float) if numeric else x
    if y.size == 0:
        raise InputError("`ydata` must not be empty!")
    if y.size == 1 and numeric and x.ndim:
        y = np.full(x.shape[-1], y.item())
    checked = nan_policy is None if check_finite is None else check_finite
    if checked and not (is_finite(y) and (not numeric or is_finite(x))):
        raise InputError("array must not contain infs or NaNs. To drop NaN, set nan_policy='omit'.")
    if sigma is not None:
        sigma = np.asarray(sigma, float)
        if sigma.size != 1 and sigma.shape not in ((y.size,), (y.size, y.size)):
            raise InputError(f"`sigma` has incorrect shape: {sigma.shape}, for {y.size} points.")
        sigma = sigma.item() if sigma.size == 1 else sigma
    if nan_policy and hasattr(x, "dtype") and np.isnan(y + np.asarray(x, float)).any():
        if nan_policy == "raise":
            raise InputError("The input contains nan values. To drop them, set nan_policy='omit'.")
        kept = ~(np.isnan(y) | np.isnan(np.asarray(x, float)).reshape(-1, y.size).any(0))
        return (
            x[kept] if is_pandas(x) else x[..., kept],
            y[kept],
            sigma[np.ix_(*[kept] * np.ndim(sigma))] if np.ndim(sigma) else sigma,
        )
    return x, y, sigma


def _as_model(f: Callable, x: object, y: np.ndarray, p: int) -> tuple[Callable, np.ndarray]:
    """The model and its predictors. `f` gets `xdata` as it was given, whatever that is."""
    if isinstance(x, np.ndarray) and y.ndim == 1 and x.ndim in (1, 2) and y.size in x.shape:
        return f if x.ndim == 1 and _takes_just(f, p) else partial(_positional, f), x
    if (
        is_pandas(x)
        and x.shape == y.shape == (y.size,)
        and x.dtype == float
        and np.isfinite(np.asarray(x, float)).all()
    ):
        labels = None if x.index.equals(type(x)(y).index) else x.index
        return partial(_with_series, f, type(x), labels, x.name), x.to_numpy()
    return partial(_with_own_x, f, x), np.arange(y.size)


def _with_series(
    f: Callable, kind: type, labels: Any, name: object, x: object, *p: object
) -> object:
    """Most functions take an array as well, which traces. The check of that trace gets a Series."""
    if isinstance(x, np.ndarray):
        x = kind(x, labels if labels is not None and len(labels) == len(x) else None, name=name)
    return f(x, *p)


def _positional(f: Callable, x: object, *p: object) -> object:
    return f(x, *p)


def _takes_just(f: Callable, p: int) -> bool:
    """Whether its signature is x and p parameters, so that `fit` would call it as SciPy does."""
    if not inspect.isfunction(f) or f.__defaults__ or vars(f):
        return False
    code = f.__code__
    takes_more = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    return code.co_argcount == p + 1 > 2 and not takes_more and not code.co_kwonlyargcount


def _with_own_x(f: Callable, xdata: object, rows: object, *p: object) -> object:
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
    method: str | None, bounded: bool, absolute_sigma: bool, nan_policy: str | None, kwargs: dict
) -> dict[str, object]:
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
    options: dict[str, object] = {"backend": kwargs.pop("backend")} if "backend" in kwargs else {}
    for name in kwargs.keys() - _IGNORED - {"max_nfev"}:
        raise TypeError(f"curve_fit() got an unexpected keyword argument {name!r}")
    if callable(loss):
        raise InputError("curve_fit takes a loss by name. For one of your own, use jaxfit.fit.")
    if absolute_sigma:
        options["absolute_sigma"] = True
    if loss != "linear":
        options |= {"loss": loss, "f_scale": f_scale}
    if evaluations is not None:
        options |= {"max_steps": min(int(evaluations), 2**31) - 1, "solver": "lm"}
    return options


def _covariance(fit: Fit, absolute_sigma: bool) -> np.ndarray:
    problem, fits, p = fit.task.problem, fit.fits, fit.fits.theta.shape[1]
    dof, likelihood = fits.used.item() - p, problem.likelihood
    if fits.flags.item() & int(Flag.UNIDENTIFIABLE) or (dof <= 0 and not absolute_sigma):
        from scipy.optimize import OptimizeWarning

        warnings.warn(
            f"Covariance of the parameters could not be estimated. {message(fit)}",
            OptimizeWarning,
            stacklevel=3,
        )
        return np.full((p, p), np.inf)
    scale = 1 if absolute_sigma or likelihood.is_discrete else fits.cost.item() / dof
    if likelihood.loss is not None:
        return _by_curvature(fit) * scale
    if problem.is_bounded or fits.factor is None:
        return unscaled_covariance(fit).matrix[0] * scale
    root = np.linalg.inv(fits.factor[0, :p, :p])
    return root.dot(root.T) * scale


def _by_curvature(fit: Fit) -> np.ndarray:
    """Under a robust loss, SciPy weights each row of the Jacobian by the loss's curvature there."""
    problem, theta = fit.problem, fit.fits.theta
    loss, scale = problem.likelihood.loss, problem.data.scale
    assert loss is not None and scale is not None
    curvature = shape_of(loss, problem.residuals(theta) / scale).curvature
    jacobian = problem.measured.jacobian(theta)[0] * np.sqrt(curvature.clip(np.finfo(float).eps))
    norms = np.linalg.norm(jacobian, axis=1, keepdims=True)
    root = np.linalg.pinv((jacobian / norms).T) / norms
    return root @ root.T
