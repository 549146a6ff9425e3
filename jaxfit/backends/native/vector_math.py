"""Float64 functions in plain arithmetic, where XLA's CPU backend calls libm value by value.

Each is as accurate as its argument allows, or else NaN, which sends a fit to the exact functions.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755")
_LARGEST_ANGLE = 2.0**26  # its quadrant count times a 26-bit piece of pi/2 is exact


def _pieces_of_half_pi() -> list[float]:
    first, second = (Fraction(int(_HALF_PI * 2**bits), 2**bits) for bits in (25, 51))
    return [float(first), float(second - first), float(_HALF_PI - second)]


def _horner(z: Array, coefficients: Sequence[float]) -> Array:
    total = z * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * z
    return total + coefficients[0]


def _sine(x: Array, quarter_turns: int) -> Array:
    half_turns = jnp.floor(x * (1 / math.pi) + (0.5 + quarter_turns / 2))
    rest = x
    for piece in _pieces_of_half_pi():
        rest = rest - (2 * half_turns - quarter_turns) * piece
    series = rest * _horner(rest * rest, [(-1) ** k / math.factorial(2 * k + 1) for k in range(11)])
    signed = jnp.where(2 * jnp.floor(half_turns / 2) == half_turns, series, -series)
    return jnp.where(jnp.abs(x) < _LARGEST_ANGLE, signed, np.nan)


def sin(x: Array) -> Array:
    return _sine(x, 0)


def cos(x: Array) -> Array:
    return _sine(x, 1)


def _log(x: Array, less_one: Array) -> Array:
    # Split x into 2**exponent times a mantissa between sqrt(1/2) and sqrt(2).
    bits = lax.bitcast_convert_type(x, np.int64)
    exponent = (bits - int(np.float64(math.sqrt(0.5)).view(np.int64))) >> 52
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), np.float64)
    offset = jnp.where(exponent == 0, less_one, mantissa - 1)
    s = offset / (2 + offset)
    series = s * _horner(s * s, [2 / (2 * k + 1) for k in range(11)])
    value = exponent.astype(np.int32).astype(np.float64) * math.log(2) + series
    special = jnp.where(x == 0, -np.inf, jnp.where(x > 0, np.inf, np.nan))
    return jnp.where((x > 0) & (x < np.inf), value, special)


def log(x: Array) -> Array:
    return _log(x, x - 1) if x.dtype == np.float64 else jnp.log(x)


def log1p(x: Array) -> Array:
    return _log(1 + x, x) if x.dtype == np.float64 else jnp.log1p(x)


def power(x: Array, y: Array) -> Array:
    size = jnp.exp(y * log(jnp.abs(x)))
    sign = jnp.where(jnp.floor(y) == y, jnp.where(2 * jnp.floor(y / 2) == y, 1, -1), np.nan)
    return jnp.where(y == 0, 1, jnp.where(x < 0, sign * size, size))


BY_PRIMITIVE: dict[str, Callable] = {
    "sin": sin,
    "cos": cos,
    "log": log,
    "log1p": log1p,
    "pow": power,
}


def computed_once(values: Any) -> Any:
    """Keep XLA from fusing the work behind `values` into each of their users."""
    if jax.__version_info__ >= (0, 11):
        return lax.optimization_barrier(values)
    return lax.platform_dependent(values, cpu=_through_a_call, default=lax.optimization_barrier)


def _through_a_call(values: Any) -> Any:
    # Older releases drop barriers before they fuse, but respect a call that can't be inlined.
    return jax.tree.map(lambda a: set_xla_metadata(_identity(a), inlineable="false"), values)


@jax.jit
def _identity(value: Array) -> Array:
    return lax.optimization_barrier(value)
