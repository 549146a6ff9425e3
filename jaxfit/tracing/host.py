"""A model that JAX can't trace. The solver calls back to it, and differences give derivatives."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxfit.errors import ModelError
from jaxfit.runtime.compile import float64
from jaxfit.tracing.curve import KernelCurve
from jaxfit.tracing.parameters import Parameters

_EPSILON = np.finfo(float).eps
_BY_NUMBER: "weakref.WeakValueDictionary[int, HostCurve]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class HostCurve:
    numerical = True
    pointwise = False
    key: Hashable
    consts: tuple[np.ndarray, ...]

    def __init__(self, function: Callable, x: np.ndarray, parameters: Parameters) -> None:
        self._function, self._parameters = function, parameters
        self.error: BaseException | None = None  # the last that the function raised
        number = next(_numbers)
        _BY_NUMBER[number] = self
        self.consts = (np.array(number, np.int32),)  # so that all such models share kernels
        self.linear = self._seem_linear(x)
        self.key = ("host", self.linear)

    def evaluate(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """NaN where the function refuses its arguments."""
        arguments = [a[()] for a in self._parameters.split(np.array(theta)).values()]
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"), float64():
                return np.array(self._function(np.array(x, float), *arguments), float)
        except Exception as error:
            self.error = error
            return np.full(x.shape[-1], np.nan)

    def values(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        def on_real_rows(x: np.ndarray, theta: np.ndarray) -> np.ndarray:
            values, live = np.full(x.shape[1], np.nan), ~np.isnan(x).any(0)
            values[live] = self.evaluate(x[:, live], theta)
            return values

        with np.errstate(all="ignore"):
            return np.vectorize(on_real_rows, [float], signature="(k,n),(p)->(n)")(x, theta)

    def gradients(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.by_theta(x, theta, np.ones(len(theta)))[1:], self.by_x(x, theta, None)[1:]

    def by_theta(self, x: np.ndarray, theta: np.ndarray, free: np.ndarray) -> np.ndarray:
        """The values, and under them each derivative."""
        values, axes = self.evaluate(x, theta), np.eye(len(theta))
        rows = [
            _derivative(lambda h, j=j: self.evaluate(x, theta + h * axes[j]), values, theta[j])  # type: ignore[misc]
            if free[j] and np.isfinite(values).all()
            else np.zeros_like(values)
            for j in range(len(theta))
        ]
        return np.array([values, *rows])

    def by_x(self, x: np.ndarray, theta: np.ndarray, free: Any) -> np.ndarray:
        values, axes = self.evaluate(x, theta), np.eye(len(x))[..., None]
        rows = [
            _derivative(
                lambda h, i=i: self.evaluate(x + h * axes[i], theta), values, abs(x[i]).max()
            )  # type: ignore[misc]
            for i in range(len(x))
        ]
        return np.array([values, *rows])

    def _seem_linear(self, x: np.ndarray) -> tuple[bool, ...]:
        """A hint from a few probes. It guides the solver, and no answer rests on it."""
        random, p = np.random.default_rng(0), self._parameters.size
        spans = (1.0, float(np.abs(x).mean()) or 1.0, 1 / (float(np.abs(x).mean()) or 1.0))
        bases = [span * random.uniform(0.5, 1.5, p) for span in spans]
        chosen = np.zeros(p, bool)
        for j in range(p):
            chosen[j] = True
            verdicts = []
            for base in bases:
                move = np.where(chosen, base * random.uniform(2, 4, p), 0)
                low, mid, high = (self.evaluate(x, base + t * move) for t in (-1, 0, 1))
                alone = self.evaluate(x, base + move * (np.arange(p) == j))
                with np.errstate(all="ignore"):
                    if np.isfinite(mid).all() and not np.array_equal(alone, mid):
                        bend, rise = abs(high - 2 * mid + low).max(), abs(high - low).max()
                        verdicts.append(bend < 1e-9 * rise)
            chosen[j] = bool(verdicts) and all(verdicts)
        return tuple(chosen.tolist())

    def in_kernel(self, consts: Any) -> KernelCurve:
        return _Callback(consts[0], self.linear)

    def raise_interrupt(self) -> None:
        """Raise what a callback couldn't."""
        if not isinstance(self.error, Exception | None):
            error, self.error = self.error, None
            raise error


def _derivative(moved: Callable, here: np.ndarray, size: float) -> np.ndarray:
    """A central difference, with a step adjusted to lie between rounding and curvature."""
    step, shrunk = 6e-6 * (abs(size) or 1.0), False
    with np.errstate(all="ignore"):
        for _ in range(8):
            step = (size + step) - size
            up, down = moved(step), moved(-step)
            up, down = (
                np.where(np.isfinite(a), a, 2 * here - b) for a, b in ((up, down), (down, up))
            )
            slope, rise = (up - down) / (2 * step), abs(up - down).max()
            bend, noise = abs(up - 2 * here + down).max(), _EPSILON * abs(here).max()
            if not bend <= 3e-4 * rise + 100 * noise and step > 1e4 * _EPSILON * abs(size):
                step, shrunk = step / 30, True
            elif rise <= 1e8 * noise and not shrunk and (rise or step < 1e-3):
                step *= 100
            else:
                break
    return slope


class _Callback:
    numerical = True

    def __init__(self, number: Array, linear: tuple[bool, ...]) -> None:
        self.number, self.linear = number, linear

    def _call(
        self, method: str, count: int, x: Array, theta: Array, free: Any
    ) -> tuple[Array, Array]:
        # Floats cross as their bits, since the callback's thread is outside the float64 scope.
        free = jax.numpy.broadcast_to(free, theta.shape)
        bits = (lax.bitcast_convert_type(a.astype(float), np.uint32) for a in (x, theta))
        shape = jax.ShapeDtypeStruct((count + 1, x.shape[1], theta.shape[1], 2), np.uint32)
        run = partial(_on_host, method, count)
        result = jax.pure_callback(run, shape, self.number, *bits, free, vmap_method="sequential")
        stacked = lax.bitcast_convert_type(result, np.float64).astype(theta.dtype)
        return stacked[0], stacked[1:]

    def linearised(
        self, theta: Array, lower: Array, upper: Array
    ) -> Callable[[Array], tuple[Array, Array]]:
        return lambda x: self._call("by_theta", len(theta), x, theta, lower < upper)

    def slopes(self, x: Array, theta: Array) -> tuple[Array, Array]:
        return self._call("by_x", len(x), x, theta, True)

    def pullback(
        self, x: Array, theta: Array, lower: Array, upper: Array
    ) -> tuple[Array, Callable[[Array], Array]]:
        values, columns = self.linearised(theta, lower, upper)(x)
        return values, lambda r: jax.numpy.where(r == 0, 0, columns * r).sum(1)


def _on_host(method: str, count: int, number: Any, x: Any, theta: Any, free: Any) -> np.ndarray:
    curve = _BY_NUMBER[int(number)]
    x, theta = (np.array(bits).view(float)[..., 0] for bits in (x, theta))
    result, free = np.full((count + 1, x.shape[1], theta.shape[1]), np.nan), np.asarray(free)
    for lane in np.flatnonzero(~np.isnan(theta).any(0)):
        rows = x[..., min(lane, x.shape[-1] - 1)]
        live = ~np.isnan(rows).any(0)
        try:
            if live.any() and isinstance(curve.error, Exception | None):
                result[:, live, lane] = getattr(curve, method)(
                    rows[:, live], theta[:, lane], free[:, lane]
                )
        except KeyboardInterrupt as interrupt:
            curve.error = interrupt
    return result[..., None].view(np.uint32)


def callable_on_arrays(function: Callable, x: np.ndarray, parameters: Parameters) -> Callable:
    """The function itself or, if it takes only one point at a time, a loop over it."""

    def point_by_point(x: np.ndarray, *arguments: Any) -> np.ndarray:
        return np.array([function(row, *arguments) for row in x.T]).reshape(-1)

    errors = []
    for candidate in (function, point_by_point):
        for value in (1.0, 0.1, 10.0, -1.0, float(x.mean())):
            theta = value * np.linspace(1, 1.5, parameters.size)
            try:
                with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"), float64():
                    candidate(x.copy(), *(a[()] for a in parameters.split(theta).values()))
                return candidate
            except Exception as error:
                if isinstance(error, ModelError) and candidate is function:
                    raise
                errors.append(error)
    if len({(type(error), str(error)) for error in errors}) > 2 or "math " in str(errors[0]):
        return function  # It depends on the values, so others may do.
    raise ModelError(f"The model raised {type(errors[0]).__name__}: {errors[0]}") from errors[0]
