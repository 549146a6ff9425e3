"""Special functions that SciPy's users expect and JAX lacks."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


# Each is a named call, which a model's graph keeps as one real-valued operation.
@jax.jit
def faddeeva_real_part(x: Array, y: Array) -> Array:
    return jax.scipy.special.wofz(lax.complex(*jnp.broadcast_arrays(x, y))).real


@jax.jit
def faddeeva_imag_part(x: Array, y: Array) -> Array:
    return jax.scipy.special.wofz(lax.complex(*jnp.broadcast_arrays(x, y))).imag


@jax.custom_jvp
def _faddeeva(x: Array, y: Array) -> tuple[Array, Array]:
    return faddeeva_real_part(x, y), faddeeva_imag_part(x, y)


@_faddeeva.defjvp
def _faddeeva_jvp(primals: Any, tangents: Any) -> Any:
    (x, y), (dx, dy) = primals, tangents
    real, imaginary = _faddeeva(x, y)
    # w'(z) = 2i / sqrt(pi) - 2 z w(z)
    u = -2 * (x * real - y * imaginary)
    v = 2 / math.sqrt(math.pi) - 2 * (x * imaginary + y * real)
    return (real, imaginary), (u * dx - v * dy, v * dx + u * dy)


def voigt_profile(x: ArrayLike, sigma: ArrayLike, gamma: ArrayLike) -> Array:
    """A Gaussian convolved with a Lorentzian, of unit area. The widths' signs are ignored."""
    width = jnp.abs(sigma) * math.sqrt(2)
    real, _ = _faddeeva(x / width, jnp.abs(gamma) / width)
    return real / (width * math.sqrt(math.pi))


# By SciPy's name. None: JAX's function of that name is wrong somewhere, so never use it.
TWINS: dict[str, Callable | None] = {
    "voigt_profile": voigt_profile,
    "erfinv": lax.erf_inv,
    "hyp1f1": None,
    "hyp2f1": None,
}
