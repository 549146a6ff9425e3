"""The JAX primitives that a scalar graph can hold, and how to carry each out."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.tracing import special


def _special(name: str) -> Callable:
    # SciPy takes long to import, and most models need none of it.
    return lambda *args: getattr(import_module("scipy.special"), name)(*args)


def _integer_power(base: Any, exponent: float) -> Any:
    # NumPy is quick only at squares and reciprocals.
    if exponent in (3, 4):
        return np.square(base) * (base if exponent == 3 else np.square(base))
    return np.asarray(base) ** exponent


_SAME_NAME = (
    "abs sign floor ceil square sqrt cbrt exp exp2 expm1 log log1p sin cos tan asin acos atan "
    "atan2 sinh cosh tanh asinh acosh atanh pow"
)
ELEMENTWISE: dict[str, Callable] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "rem": np.fmod,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "is_finite": np.isfinite,
    "integer_pow": _integer_power,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "logistic": lambda a: 1 / (1 + np.exp(-a)),
    "select_n": lambda which, if_false, if_true: np.where(which, if_true, if_false),
    "erf": _special("erf"),
    "erfc": _special("erfc"),
    "erf_inv": _special("erfinv"),
    "lgamma": _special("gammaln"),
    "digamma": _special("digamma"),
    "bessel_i0e": _special("i0e"),
    "bessel_i1e": _special("i1e"),
    "faddeeva_real_part": lambda x, y: _special("wofz")(x + 1j * y).real,
    "faddeeva_imag_part": lambda x, y: _special("wofz")(x + 1j * y).imag,
    # A product in a derivative. Where one factor is zero, the other's overflow doesn't matter.
    "strong_mul": lambda a, b: np.where((a == 0) | (b == 0), 0.0, np.multiply(a, b)),
}
IDENTITIES = {"copy", "stop_gradient", "convert_element_type"}
REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min"}


def _broadcast(array: np.ndarray, shape: tuple, broadcast_dimensions: tuple, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, array.shape, strict=True))
    return np.broadcast_to(array.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)


def _slice(array: np.ndarray, start_indices: tuple, limit_indices: tuple, strides: Any) -> Any:
    return array[tuple(map(slice, start_indices, limit_indices, strides or [1] * array.ndim))]


# Each takes a primitive's operands and parameters.
REARRANGEMENTS: dict[str, Callable] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "squeeze": lambda a, dimensions: a.squeeze(dimensions),
    "reshape": lambda a, new_sizes, **_: a.reshape(new_sizes),
    "transpose": lambda a, permutation: a.transpose(permutation),
    "rev": lambda a, dimensions: np.flip(a, dimensions),
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "unstack": lambda a, axis: list(np.moveaxis(a, axis, 0)),
    "split": lambda a, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis),
}


def _strong_mul(a: Any, b: Any) -> Array:
    # Testing the product too keeps this differentiable where one factor is zero.
    product = lax.mul(a, b)
    return jnp.where(lax.ne(product, product) & ((a == 0) | (b == 0)), 0, product)


_IN_JAX: dict[str, Callable] = {
    "and": jnp.logical_and,
    "or": jnp.logical_or,
    "not": jnp.logical_not,
    "select_n": lambda which, if_false, if_true: jnp.where(which, if_true, if_false),
    "strong_mul": _strong_mul,
    "faddeeva_real_part": special.faddeeva_real_part,
    "faddeeva_imag_part": special.faddeeva_imag_part,
}


def in_jax(op: str) -> Callable:
    return _IN_JAX.get(op) or getattr(lax, op)
