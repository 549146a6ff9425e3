"""A copy of a user's function in which NumPy, SciPy and `math` hand traced values to JAX."""

import builtins
import inspect
import math
import sys
from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxfit.tracing import special
from jaxfit.tracing.capture import Copy, ModuleCopy, package

_TWIN_MODULES = {
    "numpy": "jax.numpy",
    "numpy.linalg": "jax.numpy.linalg",
    "numpy.fft": "jax.numpy.fft",
    "numpy.polynomial.polynomial": None,
    "scipy.ndimage": None,
    "math": "jax.numpy",
    "cmath": "jax.numpy",
    "scipy.special": "jax.scipy.special",
    "scipy.signal": "jax.scipy.signal",
    "scipy.linalg": "jax.scipy.linalg",
    "scipy.fft": "jax.numpy.fft",
    "scipy.integrate": "jax.scipy.integrate",
}
# In these, JAX's functions are right for all real arguments, derivatives included.
_DISTRIBUTIONS = ("norm", "cauchy", "expon", "laplace", "logistic", "gamma", "chi2", "uniform")
_INTERPOLATORS = ("interp1d", "CubicSpline", "PchipInterpolator", "Akima1DInterpolator", "BSpline")
_FILTERS = {"convolve1d", "correlate1d", "gaussian_filter", "gaussian_filter1d", "uniform_filter1d"}
_FILTERS |= {"convolve", "oaconvolve", "lfilter", "savgol_filter"}
_LONGEST_FILTERED = 4096
_DENSITIES = ("pdf", "logpdf", "cdf", "logcdf", "sf", "logsf")


def is_traced(value: Any) -> bool:
    return isinstance(value, Tracer) or jax.export.is_symbolic_dim(value)


def namespace(*values: object) -> Any:
    """`jax.numpy` if any of them is being traced, and otherwise NumPy."""
    return jnp if any(isinstance(value, Tracer) for value in values) else np


def _polyval(coefficients: Any, x: Any) -> Any:
    """Unrolled, so that its coefficients are seen to be linear."""
    return reduce(lambda total, coefficient: total * x + coefficient, coefficients, 0 * x)


def _extreme(builtin: Callable, pairwise: Callable, *values: Any, **options: Any) -> Any:
    if len(values) > 1 and not options and namespace(*values) is jnp:
        return reduce(pairwise, values)
    return builtin(*values, **options)


def _cumulative_trapezoid(y: Any, x: Any = None, dx: float = 1.0, *, initial: Any = None) -> Any:
    areas = jnp.cumsum((dx if x is None else jnp.diff(x)) * (y[..., 1:] + y[..., :-1]) / 2, -1)
    return areas if initial is None else jnp.concatenate([0 * y[..., :1], areas], -1)


def _interpolate(curve: Any, x: Any) -> Any:
    """One of SciPy's interpolators, as a template that is shifted or stretched."""
    scipy = import_module("scipy.interpolate")
    outside = np.full(2, np.nan)
    if isinstance(curve, scipy.interp1d):
        pieces = scipy.PPoly.from_spline(scipy.make_interp_spline(curve.x, curve.y, 1))
        between = curve.x[1:] - np.diff(curve.x) / 3
        if not np.allclose(pieces(between), curve(between), 1e-12, 0):  # It doesn't tell its kind.
            pieces = scipy.PPoly.from_spline(scipy.make_interp_spline(curve.x, curve.y, 3))
        extends = isinstance(curve.fill_value, str)
        outside[:] = np.nan if extends else curve.fill_value
    else:
        pieces, extends = curve, curve.extrapolate
        if isinstance(curve, scipy.BSpline):
            pieces = scipy.PPoly.from_spline(curve)
    proper = np.flatnonzero(np.diff(pieces.x))
    starts = pieces.x[proper]
    piece = jnp.searchsorted(starts[1:], x, "right")
    coefficients = [jnp.asarray(row)[piece] for row in pieces.c[:, proper]]
    values = _polyval(coefficients, x - jnp.asarray(starts)[piece])
    if extends:
        return values
    return jnp.where(x < pieces.x[0], outside[0], jnp.where(x > pieces.x[-1], outside[1], values))


def _as_matrix(linear_filter: Callable, *args: Any, **options: Any) -> Any:
    """A fixed filter of one traced series, read off its response to each unit vector."""
    (place,) = (i for i, argument in enumerate(args) if is_traced(argument))
    (n,) = args[place].shape
    if not isinstance(n, int) or n > _LONGEST_FILTERED:
        raise NotImplementedError(f"it filters over {_LONGEST_FILTERED} values")
    calls = ((*args[:place], unit, *args[place + 1 :]) for unit in np.eye(n))
    return np.stack([linear_filter(*call, **options) for call in calls], 1) @ args[place]


_OWN_TWINS: dict[tuple[str, str], Callable] = {
    ("numpy", "polyval"): _polyval,
    ("numpy", "asanyarray"): jnp.asarray,
    ("numpy", "ascontiguousarray"): jnp.asarray,
    ("numpy", "float64"): partial(jnp.asarray, dtype="float64"),
    ("numpy.polynomial.polynomial", "polyval"): lambda x, c: _polyval(c[::-1], x),
    ("scipy.integrate", "cumulative_trapezoid"): _cumulative_trapezoid,
    ("math", "erf"): jax.lax.erf,
    ("math", "erfc"): jax.lax.erfc,
    ("math", "lgamma"): jax.lax.lgamma,
    ("math", "log"): lambda u, base=math.e: jnp.log(u) / jnp.log(base),
    ("cmath", "sqrt"): lambda u: jnp.sqrt(u + 0j),
    ("cmath", "log"): lambda u: jnp.log(u + 0j),
}


def _twin(function: Any, name: str) -> Callable | None:
    for source, target in _TWIN_MODULES.items():
        if source in sys.modules and vars(sys.modules[source]).get(name) is function:
            twin = _OWN_TWINS.get((source, name))
            if source == "scipy.special":
                twin = special.TWINS.get(name)
            if not twin and target and not isinstance(function, type):
                twin = getattr(import_module(target), name, None)
            if not twin and name in _FILTERS and callable(function):
                return partial(_as_matrix, function)
            return twin
    return None


class Translation(Copy):
    scope = vars(builtins) | {
        "len": lambda a: a.shape[0] if is_traced(a) else len(a),
        "max": partial(_extreme, max, jnp.maximum),
        "min": partial(_extreme, min, jnp.minimum),
    }

    def __init__(self, root: Any) -> None:
        self.has_used_twins = self.has_met_jax = False
        super().__init__(root)

    def leaf(self, value: Any) -> Any:
        home = getattr(value, "__name__" if isinstance(value, ModuleType) else "__module__", "")
        self.has_met_jax |= package(home) == "jax"
        if isinstance(value, ModuleType):
            return self.module(value)
        if value is jnp.polyval:
            return _polyval
        owner = getattr(value, "__self__", value)
        if type(owner).__module__.startswith("scipy.stats"):
            return (
                _distribution(owner, self)
                if owner is value
                else getattr(self.of(owner), value.__name__)
            )
        if (
            type(value).__module__.startswith("scipy.interpolate")
            and type(value).__name__ in _INTERPOLATORS
        ):
            curve = super().leaf(value)
            return _Either(curve, partial(_interpolate, curve), self)
        name = getattr(value, "__name__", None)
        if callable(value) and isinstance(name, str) and (twin := _twin(value, name)):
            return _Either(value, twin, self)
        return super().leaf(value)

    def module(self, original: Any) -> ModuleCopy:
        return ModuleCopy(original, self.of)


def _distribution(original: Any, translation: Translation) -> Any:
    """One of `scipy.stats`, to be given its parameters in each call or once and for all."""
    name = getattr(original, "name", None)
    if name not in _DISTRIBUTIONS:
        return original
    twins = import_module(f"jax.scipy.stats.{name}")
    methods = {
        method: _Either(getattr(original, method), partial(_within_domain, twin), translation)
        for method in _DENSITIES
        if (twin := getattr(twins, method, None))
    }

    def given(*args: Any, **kwargs: Any) -> SimpleNamespace:
        return SimpleNamespace(
            **{n: lambda x, method=m: method(x, *args, **kwargs) for n, m in methods.items()}
        )

    stand_in = _Either(original, given, translation)
    vars(stand_in).update(methods)
    return stand_in


def _within_domain(twin: Callable, *args: Any, **kwargs: Any) -> Any:
    """As in SciPy, NaN where a scale or a shape is not positive."""
    given = inspect.signature(twin).bind(*args, **kwargs).arguments
    values = twin(*args, **kwargs)
    for name in sorted(given.keys() - {"x", "loc"}):
        values = jnp.where(given[name] > 0, values, jnp.nan)
    return values


class _Either:
    """Calls the twin on traced arguments, and the original on others."""

    def __init__(self, original: Any, twin: Callable, translation: Translation) -> None:
        self._original, self._twin, self._translation = original, twin, translation
        if isinstance(original, type):
            self.dtype: Any = np.dtype(original)  # so that it still serves as `dtype=`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not any(map(is_traced, jax.tree.leaves((args, kwargs)))):
            return self._original(*args, **kwargs)
        self._translation.has_used_twins = True
        try:
            return self._twin(*args, **kwargs)
        except TypeError:  # NumPy takes a list where JAX wants an array
            arrays = (jnp.asarray(a) if isinstance(a, list | tuple) else a for a in args)
            return self._twin(*arrays, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def translated(function: Callable) -> Callable:
    return Translation(function).value
