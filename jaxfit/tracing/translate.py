"""A copy of a user's function in which NumPy, SciPy and `math` hand traced values to JAX."""

import builtins
import inspect
import math
import sys
from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module
from itertools import count
from types import ModuleType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxfit.tracing import odes, special
from jaxfit.tracing.capture import Copy, ModuleCopy, package
from jaxfit.tracing.proxies import Proxy, allows_assignment, unwrap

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
_INTERPOLATORS = {"interp1d", "CubicSpline", "PchipInterpolator", "Akima1DInterpolator", "BSpline"}
_FILTERS = {"convolve1d", "correlate1d", "gaussian_filter", "gaussian_filter1d", "uniform_filter1d"}
_FILTERS |= {"convolve", "oaconvolve", "lfilter", "savgol_filter"}
_SOLVERS = ("odeint", "solve_ivp")
_BLANKS = (np.zeros, np.empty, np.ones, np.full, np.zeros_like, np.empty_like, np.full_like)
_MOST_PIECES = 128  # of a table inside a system of ODEs, where each is tested in turn
_LONGEST_FILTERED = 4096
# A solve is stopped at so many times the usual calls of its equations, within these limits.
_UNUSUAL, _MOST_CALLS = 30, (10_000, 300_000)
_PRECISE = 1e-9
_DENSITIES = ("pdf", "logpdf", "cdf", "logcdf", "sf", "logsf")


def is_traced(value: Any) -> bool:
    return isinstance(value, Tracer) or jax.export.is_symbolic_dim(value)


def namespace(*values: object) -> Any:
    """`jax.numpy` if any of them is being traced, and otherwise NumPy."""
    return jnp if any(isinstance(value, Tracer) for value in values) else np


def _polyval(coefficients: Any, x: Any) -> Any:
    """Unrolled, so that its coefficients are seen to be linear."""
    return reduce(lambda total, coefficient: total * x + coefficient, coefficients, 0 * x)


def _extreme(builtin: Callable, pairwise: Callable, *values: Any, **options: object) -> Any:
    values = tuple(value.value if isinstance(value, Proxy) else value for value in values)
    if len(values) == 1 and not options and is_traced(values[0]) and values[0].ndim == 1:
        return values[0].max() if builtin is max else values[0].min()
    if len(values) > 1 and not options and namespace(*values) is jnp:
        return reduce(pairwise, values)
    return builtin(*values, **options)


def _cumulative_trapezoid(y: Any, x: Any = None, dx: float = 1.0, *, initial: object = None) -> Any:
    areas = jnp.cumsum((dx if x is None else jnp.diff(x)) * (y[..., 1:] + y[..., :-1]) / 2, -1)
    return areas if initial is None else jnp.concatenate([0 * y[..., :1], areas], -1)


def _piecewise_polynomial(starts: Any, coefficients: Any, x: Any) -> Any:
    """Each column of coefficients is a piece's, with the highest power of x - start first."""
    rows = [jnp.asarray(row) for row in (starts, *coefficients)]
    if odes.is_in_rates.get() and len(starts) <= _MOST_PIECES:  # A graph can't look things up.
        is_past = jnp.asarray(x)[..., None] >= jnp.append(-np.inf, starts[1:])
        is_inside = is_past & (jnp.asarray(x)[..., None] < jnp.append(starts[1:], np.inf))
        start, *own = (jnp.where(is_inside, row, 0).sum(-1) for row in rows)
    else:
        piece = jnp.searchsorted(starts[1:], x, "right")
        start, *own = (row[piece] for row in rows)
    return _polyval(own, x - start)


def _interp(x: Any, xp: Any, fp: Any, *args: Any, **kwargs: object) -> Any:
    if args or kwargs or not odes.is_in_rates.get():
        return jnp.interp(x, xp, fp, *args, **kwargs)
    xp, fp = (a if is_traced(a) else np.asarray(a, float) for a in (xp, fp))
    slopes = (fp[1:] - fp[:-1]) / (xp[1:] - xp[:-1])
    return _piecewise_polynomial(xp[:-1], (slopes, fp[:-1]), jnp.clip(x, xp[0], xp[-1]))


def _interpolate(curve: Any, x: object) -> Any:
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
    values = _piecewise_polynomial(pieces.x[proper], pieces.c[:, proper], x)
    if extends:
        return values
    return jnp.where(x < pieces.x[0], outside[0], jnp.where(x > pieces.x[-1], outside[1], values))


def _as_matrix(linear_filter: Callable, *args: Any, **options: object) -> Any:
    """A fixed filter of one traced series, read off its response to each unit vector."""
    (place,) = (i for i, argument in enumerate(args) if is_traced(argument))
    (n,) = args[place].shape
    if not isinstance(n, int) or n > _LONGEST_FILTERED:
        raise NotImplementedError(f"it filters over {_LONGEST_FILTERED} values")
    calls = ((*args[:place], unit, *args[place + 1 :]) for unit in np.eye(n))
    return np.stack([linear_filter(*call, **options) for call in calls], 1) @ args[place]


_OWN_TWINS: dict[tuple[str, str], Callable] = {
    ("numpy", "polyval"): _polyval,
    ("numpy", "interp"): _interp,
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


def _interpolator_name(kind: object) -> str:
    is_scipys = isinstance(kind, type) and kind.__module__.startswith("scipy.interpolate")
    return kind.__name__ if is_scipys else ""


def _solver_name(value: object) -> str | None:
    solvers = vars(sys.modules.get("scipy.integrate", sys))
    return next((n for n in _SOLVERS if solvers.get(n, solvers) is value), None)


def _make_blank(either: Callable, *args: object, **kwargs: object) -> Any:
    """`np.zeros` and its kin, whose result is often assigned to."""
    blank = either(*args, **kwargs)
    return Proxy(blank) if allows_assignment.get() and blank.dtype.kind == "f" else blank


class _Joiner:
    """Stands for `np.r_`."""

    def __getitem__(self, parts: object) -> Any:
        parts = unwrap(parts)
        return namespace(*jax.tree.leaves(parts)).r_[parts]


def _twin(function: object, name: str) -> Callable | None:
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

    def __init__(self, root: object) -> None:
        self.has_used_twins = self.has_met_jax = False
        self.solvers: set[str] = set()  # of ODEs, that it may call
        super().__init__(root)
        self.solvers |= self.walk.names.intersection(_SOLVERS)

    def leaf(self, value: Any) -> Any:
        home = getattr(value, "__name__" if isinstance(value, ModuleType) else "__module__", "")
        self.has_met_jax |= package(home) == "jax"
        if isinstance(value, ModuleType):
            return self.module(value)
        if (solver := _solver_name(value)) is not None:
            self.solvers.add(solver)
            return partial(self._integrate, value, getattr(odes, solver))
        if value is np.r_:
            return _Joiner()
        if any(value is function for function in _BLANKS):
            return partial(_make_blank, _Either(value, getattr(jnp, value.__name__), self))
        if value is jnp.polyval:
            return _polyval
        owner = getattr(value, "__self__", value)
        if type(owner).__module__.startswith("scipy.stats"):
            return (
                _distribution(owner, self)
                if owner is value
                else getattr(self.of(owner), value.__name__)
            )
        if _interpolator_name(value) in _INTERPOLATORS - {"BSpline"}:  # whose class has other uses
            return lambda *args, **kwargs: self.leaf(value(*args, **kwargs))
        if _interpolator_name(type(value)) in _INTERPOLATORS:
            curve = super().leaf(value)
            return _Either(curve, partial(_interpolate, curve), self)
        name = getattr(value, "__name__", None)
        if callable(value) and isinstance(name, str) and (twin := _twin(value, name)):
            return _Either(value, twin, self)
        return super().leaf(value)

    def _integrate(
        self, original: Callable, twin: Callable, *args: object, **kwargs: object
    ) -> Any:
        """A parameter may reach the equations by a closure, which only their trace can show."""
        args, kwargs = unwrap((args, kwargs)) if allows_assignment.get() else (args, kwargs)
        try:
            result = twin(*args, **kwargs)
        except Exception as error:
            is_free = not any(map(is_traced, jax.tree.leaves((args, kwargs))))
            if not is_free:
                raise
            try:
                return original(*args, **kwargs)
            except Exception:
                raise error from None
        self.has_used_twins = True
        return result

    def module(self, original: object) -> ModuleCopy:
        return ModuleCopy(original, self.of)


def _distribution(original: object, translation: Translation) -> Any:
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

    def given(*args: object, **kwargs: object) -> SimpleNamespace:
        return SimpleNamespace(
            **{n: lambda x, method=m: method(x, *args, **kwargs) for n, m in methods.items()}
        )

    stand_in = _Either(original, given, translation)
    vars(stand_in).update(methods)
    return stand_in


def _within_domain(twin: Callable, *args: object, **kwargs: object) -> Any:
    """As in SciPy, NaN where a scale or a shape is not positive."""
    given = inspect.signature(twin).bind(*args, **kwargs).arguments
    values = twin(*args, **kwargs)
    for name in sorted(given.keys() - {"x", "loc"}):
        values = jnp.where(given[name] > 0, values, jnp.nan)
    return values


def _as_arrays(given: object) -> object:
    """A list as an array or, if it is as ragged as in `concatenate([[0], x])`, a list of them."""
    if not isinstance(given, list | tuple):
        return given
    try:
        return jnp.asarray(given)
    except (TypeError, ValueError):
        return [jnp.asarray(part) for part in given]


class _Either:
    """Calls the twin on traced arguments, and the original on others."""

    def __init__(self, original: Any, twin: Callable, translation: Translation) -> None:
        self._original, self._twin, self._translation = original, twin, translation
        if isinstance(original, type):
            self.dtype: Any = np.dtype(original)  # so that it still serves as `dtype=`

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if allows_assignment.get():
            args, kwargs = unwrap((args, kwargs))
        if not any(map(is_traced, jax.tree.leaves((args, kwargs)))):
            return self._original(*args, **kwargs)
        self._translation.has_used_twins = True
        try:
            return self._twin(*args, **kwargs)
        except TypeError:  # NumPy takes a list where JAX wants an array
            return self._twin(*map(_as_arrays, args), **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class Supervision(Copy):
    """A copy whose calls of `solve_ivp`, which has no limit of its own, can't go on for ever.

    If it `is_precise` they also have tight tolerances, whatever the function asks for.
    """

    def __init__(self, root: object, is_precise: bool = False) -> None:
        self._is_precise = is_precise
        self._solves = self._calls = 0  # those that ended, and their calls of the right-hand side
        super().__init__(root)

    def leaf(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and value.__name__ in ("scipy", "scipy.integrate"):
            return ModuleCopy(value, self.of)
        if _solver_name(value) == "solve_ivp":
            return partial(self._solve, value)
        return super().leaf(value)

    def _solve(self, solve_ivp: Callable, fun: Callable, *args: object, **kwargs: Any) -> Any:
        usual = self._calls / self._solves if self._solves else math.inf
        limit, calls = np.clip(_UNUSUAL * usual, *_MOST_CALLS), count(1)

        def counted(*arguments: object) -> Any:
            if next(calls) > limit:
                raise OutOfStepsError(f"solve_ivp didn't finish in {limit:.0f} calls")
            return fun(*arguments)

        if self._is_precise and len(args) <= 2:
            atol = np.multiply(
                kwargs.get("atol", 1e-6), _PRECISE / np.max(kwargs.get("rtol", 1e-3))
            )
            kwargs |= {"method": "LSODA", "rtol": _PRECISE, "atol": np.minimum(atol, _PRECISE)}
        solution = solve_ivp(counted, *args, **kwargs)
        self._solves, self._calls = self._solves + 1, self._calls + next(calls)
        return solution


class OutOfStepsError(Exception):
    """A solver inside the model has been stopped."""


def translate(function: Callable) -> Callable:
    return Translation(function).value
