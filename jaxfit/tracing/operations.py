"""The JAX primitives that a graph can hold: how to carry each out, and what is known of it."""

import operator
from collections.abc import Callable
from enum import IntFlag, auto
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.tracing.special import IN_JAX, ON_HOST, STAND_INS, in_scipy


class Trait(IntFlag):
    TAME = auto()  # it is finite where its arguments are
    STRICT = auto()  # it is finite only where they are
    FLAT = auto()  # its derivative is zero
    CHEAP = auto()  # to compute it again costs no more than to load it


class Operation(NamedTuple):
    in_numpy: Callable
    traits: int = 0
    in_jax: Callable | None = None  # unless it is `lax`'s function of the same name
    scipy_name: str = ""  # in `scipy.special`, where that differs


def _select(which: Array, if_false: Array, if_true: Array) -> Array:
    is_alike = np.shape(which) == np.shape(if_false) == np.shape(if_true)  # and so quick to trace
    return (lax.select if is_alike else jnp.where)(which, if_true, if_false)


def _integer_power(base: np.ndarray, exponent: float) -> np.ndarray:
    # NumPy is quick only at squares and reciprocals.
    if exponent in (2, 3, 4):
        square = base * base
        return square if exponent == 2 else square * (base if exponent == 3 else square)
    return np.asarray(base) ** exponent


_TAME, _STRICT, _FLAT, _CHEAP = Trait
_ARITHMETIC, _TEST = _TAME | _STRICT | _CHEAP, _FLAT | _CHEAP
_PLAIN = "cbrt exp exp2 expm1 tan asin acos atan2 sinh cosh asinh acosh atanh pow"
_SCIPY = {"erf_inv": "erfinv", "lgamma": "gammaln", "digamma": "psi", "polygamma": "polygamma"}
_SCIPY |= {"bessel_i0e": "i0e", "bessel_i1e": "i1e"}

SCALAR: dict[str, Operation] = {
    **{op: Operation(getattr(operator, op), _ARITHMETIC) for op in ("add", "sub", "mul", "neg")},
    "abs": Operation(np.abs, _ARITHMETIC),
    "square": Operation(np.square, _ARITHMETIC),
    "integer_pow": Operation(_integer_power, _ARITHMETIC, lambda a, n: lax.integer_pow(a, int(n))),
    "div": Operation(np.divide),
    "rem": Operation(np.fmod),
    "max": Operation(np.maximum, _TAME | _CHEAP),
    "min": Operation(np.minimum, _TAME | _CHEAP),
    "select_n": Operation(lambda c, a, b: np.where(c, b, a), _TAME | _CHEAP, _select),
    **{op: Operation(getattr(operator, op), _TEST) for op in ("lt", "le", "gt", "ge", "eq", "ne")},
    "and": Operation(np.logical_and, _TEST, jnp.logical_and),
    "or": Operation(np.logical_or, _TEST, jnp.logical_or),
    "not": Operation(np.logical_not, _TEST, jnp.logical_not),
    "is_finite": Operation(np.isfinite, _TEST),
    **{op: Operation(getattr(np, op), _FLAT) for op in ("sign", "floor", "ceil")},
    **{op: Operation(getattr(np, op), _STRICT) for op in ("sqrt", "log", "log1p")},
    **{op: Operation(getattr(np, op), _TAME | _STRICT) for op in ("sin", "cos")},
    **{op: Operation(getattr(np, op), _TAME) for op in ("tanh", "atan")},
    **{op: Operation(getattr(np, op)) for op in _PLAIN.split()},
    "rsqrt": Operation(lambda a: 1 / np.sqrt(a)),
    "logistic": Operation(lambda a: 1 / (1 + np.exp(-a)), _TAME),
    **{op: Operation(in_scipy(op), _TAME) for op in ("erf", "erfc")},
    **{op: Operation(in_scipy(name), scipy_name=name) for op, name in _SCIPY.items()},
    **{op: Operation(function, 0, IN_JAX[op]) for op, function in ON_HOST.items()},
}
ELEMENTWISE = {op: operation.in_numpy for op, operation in SCALAR.items()}
IDENTITIES = {"copy", "stop_gradient", "convert_element_type"}
REDUCTIONS = {f"reduce_{op}": op for op in ("max", "min", "and", "or")}
REDUCTIONS |= {"reduce_sum": "add", "reduce_prod": "mul"}


def has(op: str, trait: Trait) -> bool:
    """Whether a node's operation has a trait. An input is tame."""
    return bool(SCALAR[op].traits & trait) if op in SCALAR else trait is _TAME


def _broadcast(
    array: np.ndarray, shape: tuple, broadcast_dimensions: tuple, **_: object
) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, array.shape, strict=True))
    return np.broadcast_to(array.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)


def _slice(
    array: np.ndarray, start_indices: tuple, limit_indices: tuple, strides: tuple | None
) -> np.ndarray:
    return array[tuple(map(slice, start_indices, limit_indices, strides or [1] * array.ndim))]


def _reshape(a: np.ndarray, new_sizes: tuple, dimensions: tuple | None, **_: object) -> np.ndarray:
    return (a.transpose(dimensions) if dimensions else a).reshape(new_sizes)


# Each takes a primitive's operands and parameters.
REARRANGEMENTS: dict[str, Callable] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "squeeze": lambda a, dimensions: a.squeeze(dimensions),
    "reshape": _reshape,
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
    array: np.ndarray,
    indices: np.ndarray,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: tuple,
    **_: object,
) -> np.ndarray | None:
    starts = np.zeros((indices[..., 0].size, array.ndim), int)
    starts[:, dimension_numbers.start_index_map] = indices.reshape(len(starts), -1)
    windows: list = [_window(array, *start, slice_sizes=slice_sizes) for start in starts]
    if dimension_numbers.operand_batching_dims or any(window is None for window in windows):
        return None
    kept, collapsed = dimension_numbers.offset_dims, dimension_numbers.collapsed_slice_dims
    stacked = np.reshape(windows, indices.shape[:-1] + windows[0].squeeze(collapsed).shape)
    return np.moveaxis(stacked, range(-len(kept), 0), kept)


# Likewise, with indices after the array. Each gives None if they leave it.
INDEXINGS: dict[str, Callable] = {"dynamic_slice": _window, "gather": _gather}

# Primitives on arrays, by the operands in which each is linear: all of them together, either of
# the first two, or those that are listed.
SUMS = {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "pad", "copy", *REARRANGEMENTS}
SUMS |= {"fft", "reduce_window_sum", "complex", "real", "imag", "conj"}
PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
LINEAR_IN = {"gather": [0], "dynamic_slice": [0], "dynamic_update_slice": [0, 1], "div": [0]}
LINEAR_IN |= {"scatter": [0, 2], "scatter-add": [0, 2]}
# Those that keep each row to itself, as long as their result has an axis of all the rows.
ROW_BY_ROW = {*SCALAR, *IDENTITIES, *REARRANGEMENTS, *REDUCTIONS, *STAND_INS} - {"rev"}
ROW_BY_ROW |= {"dot_general", "gather", "clamp", "complex", "real", "imag", "conj", "polynomial"}
ROW_BY_ROW |= {"add_any", "round", "log2", "one_minus_square", "xor", "bitcast_convert_type"}
ROW_BY_ROW |= {"shift_right_arithmetic", "argmax", "argmin"}
