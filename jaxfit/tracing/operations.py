"""The JAX primitives that a scalar graph can hold, and how to carry each out."""

import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfit.tracing.special import IN_JAX, ON_HOST, in_scipy


def _integer_power(base: np.ndarray, exponent: float) -> np.ndarray:
    # NumPy is quick only at squares and reciprocals.
    if exponent in (2, 3, 4):
        square = base * base
        return square if exponent == 2 else square * (base if exponent == 3 else square)
    return np.asarray(base) ** exponent


_SAME_NAME = (
    "abs sign floor ceil square sqrt cbrt exp exp2 expm1 log log1p sin cos tan asin acos atan "
    "atan2 sinh cosh tanh asinh acosh atanh pow"
)
ELEMENTWISE: dict[str, Callable] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},  # quick on scalars
    "div": np.divide,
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
    "erf": in_scipy("erf"),
    "erfc": in_scipy("erfc"),
    "erf_inv": in_scipy("erfinv"),
    "lgamma": in_scipy("gammaln"),
    "digamma": in_scipy("digamma"),
    "bessel_i0e": in_scipy("i0e"),
    "bessel_i1e": in_scipy("i1e"),
    "polygamma": in_scipy("polygamma"),
    **ON_HOST,
}
IDENTITIES = {"copy", "stop_gradient", "convert_element_type"}
REDUCTIONS = {"reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min"}
REDUCTIONS |= {"reduce_and": "and", "reduce_or": "or"}


def _broadcast(
    array: np.ndarray, shape: tuple, broadcast_dimensions: tuple, **_: Any
) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, array.shape, strict=True))
    return np.broadcast_to(array.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)


def _slice(
    array: np.ndarray, start_indices: tuple, limit_indices: tuple, strides: tuple | None
) -> np.ndarray:
    return array[tuple(map(slice, start_indices, limit_indices, strides or [1] * array.ndim))]


# Each takes a primitive's operands and parameters.
REARRANGEMENTS: dict[str, Callable] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "squeeze": lambda a, dimensions: a.squeeze(dimensions),
    "reshape": lambda a, new_sizes, **_: a.reshape(new_sizes),
    "transpose": lambda a, permutation: a.transpose(permutation),
    "tile": lambda a, reps: np.tile(a, reps),
    "rev": lambda a, dimensions: np.flip(a, dimensions),
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "unstack": lambda a, axis: list(np.moveaxis(a, axis, 0)),
    "split": lambda a, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis),
}


def _window(array: np.ndarray, *starts: int, slice_sizes: tuple) -> np.ndarray | None:
    window = array[tuple(slice(i, i + size) for i, size in zip(starts, slice_sizes, strict=True))]
    return window if window.shape == slice_sizes and min(starts, default=0) >= 0 else None


def _gather(
    array: np.ndarray, indices: np.ndarray, dimension_numbers: Any, slice_sizes: tuple, **_: Any
) -> np.ndarray | None:
    starts = np.zeros((indices[..., 0].size, array.ndim), int)
    starts[:, dimension_numbers.start_index_map] = indices.reshape(len(starts), -1)
    windows: list[Any] = [_window(array, *start, slice_sizes=slice_sizes) for start in starts]
    if dimension_numbers.operand_batching_dims or any(window is None for window in windows):
        return None
    kept, collapsed = dimension_numbers.offset_dims, dimension_numbers.collapsed_slice_dims
    stacked = np.reshape(windows, indices.shape[:-1] + windows[0].squeeze(collapsed).shape)
    return np.moveaxis(stacked, range(-len(kept), 0), kept)


# Likewise, with indices after the array. Each gives None if they leave it.
INDEXINGS: dict[str, Callable] = {"dynamic_slice": _window, "gather": _gather}

_IN_JAX: dict[str, Callable] = {
    "and": jnp.logical_and,
    "or": jnp.logical_or,
    "not": jnp.logical_not,
    "select_n": lambda which, if_false, if_true: jnp.where(which, if_true, if_false),
    **IN_JAX,
}


def in_jax(op: str) -> Callable:
    """The JAX function that carries out a node's operation."""
    return _IN_JAX.get(op) or getattr(lax, op)
