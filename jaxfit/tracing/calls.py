"""Calling a user's function itself, on flat rows and a flat vector of parameters."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxfit.errors import ModelError
from jaxfit.records import Record
from jaxfit.runtime.compile import float64
from jaxfit.runtime.threads import Overlapping
from jaxfit.tracing.forms import Form, Outputs

Shape = tuple[int, ...]


def call_model(function: Callable, form: Form, x: np.ndarray, arguments: list) -> np.ndarray:
    """Whatever array a function gives at these points, of (predictors, points)."""
    with float64():
        try:
            values = function(form.arrange(x.astype(float)), *arguments)
        except ModelError:
            raise
        except (TypeError, ValueError) as error:
            try:  # It may take one point at a time.
                values = [function(form.arrange(point), *arguments) for point in x.astype(float).T]
            except Exception:
                raise error from None
    return np.asarray(require_values(values))


def call_back(
    function: Callable[..., np.ndarray], shape: Shape, *args: Array, method: str = "broadcast_all"
) -> Array:
    """Call a function of NumPy's floats from a kernel. `method` is how `vmap` extends it."""

    # Floats cross as their bits, since the callback's thread is outside the float64 scope.
    @np.errstate(all="ignore")
    def on_bits(*bits: np.ndarray) -> np.ndarray:
        floats = (np.ascontiguousarray(b).view(dtype)[..., 0] for b in bits)
        return np.asarray(function(*floats), dtype)[..., None].view(np.uint16)

    dtype = jnp.result_type(*args)
    bits = [lax.bitcast_convert_type(jnp.asarray(arg, dtype), np.uint16) for arg in args]
    like = jax.ShapeDtypeStruct((*shape, dtype.itemsize // 2), np.uint16)
    result = jax.pure_callback(on_bits, like, *bits, vmap_method=method)
    return lax.bitcast_convert_type(result, dtype)


def require_values(values: ArrayLike | None) -> ArrayLike:
    if values is None:
        raise ModelError("The model returned None. It must return the fitted values.")
    return values


def conform(values: Any, points: Any, outputs: Outputs) -> Any:
    """The array that a model returned, as (points, *outputs.shape)."""
    shape = (points, *outputs.shape)
    if values.dtype.kind == "c" and not outputs.is_complex:
        raise ModelError(
            "The model returns complex values, but y is real. Return .real, .imag or abs()."
        )
    values = values.astype(complex if outputs.is_complex else float, copy=False)
    if values.shape == shape:
        return values
    if values.shape in ((), outputs.shape):
        return values.__array_namespace__().broadcast_to(values, shape)
    if math.prod(values.shape) != math.prod(shape) or (outputs.shape and values.ndim > 1):
        hint = " Transpose it." if outputs.shape and values.shape == shape[::-1] else ""
        raise ModelError(
            f"The model returned the shape {values.shape}, but y has the shape {shape}.{hint}"
        )
    return values.reshape(shape)


@dataclass(frozen=True)
class Subject(Record):
    """A function of x, in its form, and then of arrays with these shapes."""

    function: Callable
    form: Form
    shapes: tuple[Shape, ...]
    outputs: Outputs
    plain: bool = False  # it is our own: pointwise, pure and traceable

    def __call__(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """(predictors, rows) and (p,) give (rows,). It raises whatever the function does."""
        outputs = self.outputs
        if outputs.count == 1:
            return self._at_points(x, theta).ravel()
        points = outputs.points(x)
        if np.array_equal(outputs.repeated(points), x, equal_nan=True):
            return outputs.flattened(self._at_points(points, theta))
        runs = outputs.flattened(self._at_points(x[:-1], theta)).reshape(outputs.count, -1)
        return runs[x[-1].astype(int), np.arange(x.shape[1])]

    def _at_points(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        values = call_model(self.function, self.form, x, self.split(theta))
        return conform(values, x.shape[1], self.outputs)

    def split(self, theta: np.ndarray) -> list:
        """theta as the arrays that the function takes."""
        if not any(self.shapes):
            return [theta[j] for j in range(len(theta))]  # which is quicker than iterating
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        parts = np.split(np.array(theta), ends[:-1])
        return [part.reshape(shape)[()] for part, shape in zip(parts, self.shapes, strict=True)]


# For a function that is tried at values that the user didn't choose. Threads that overlapped in
# plain `catch_warnings` would leave each other's filters in place for good.
quiet = Overlapping(lambda: warnings.catch_warnings(action="ignore"))
