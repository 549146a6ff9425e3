"""The losses. Each is minimised by least squares on reweighted residuals."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.core.fastmath import log1p


class Terms(NamedTuple):
    """A loss at each point."""

    cost: Array  # about r^2 for a small residual r
    weight: Array | float  # the cost's slope is 2 * weight * r
    curvature: Array | float = 1.0  # half its second derivative


class Loss(NamedTuple):
    terms: Callable[[Array, Array, Array], Terms]  # of the residual, the data and the scale
    tuning: float = 0.0  # a robust loss's scale, in standard deviations, for 95% efficiency


def _robust(shape: Callable[[Array], Terms], tuning: float) -> Loss:
    """A loss from its terms as functions of (r / scale)^2."""

    def terms(residual: Array, y: Array, scale: Array) -> Terms:
        unit = shape((residual / scale) ** 2)
        return unit._replace(cost=unit.cost * scale**2)

    return Loss(terms, tuning)


def _huber(z: Array) -> Terms:
    size = jnp.sqrt(jnp.maximum(z, 1))
    return Terms(jnp.where(z <= 1, z, 2 * size - 1), 1 / size, (z <= 1).astype(z.dtype))


def _soft_l1(z: Array) -> Terms:
    size = jnp.sqrt(1 + z)
    return Terms(2 * z / (size + 1), 1 / size, size**-3)


def _cauchy(z: Array) -> Terms:
    return Terms(log1p(z), 1 / (1 + z), (1 - z) / (1 + z) ** 2)


def _arctan(z: Array) -> Terms:
    return Terms(jnp.arctan(z), 1 / (1 + z * z), (1 - 3 * z * z) / (1 + z * z) ** 2)


def _poisson(residual: Array, counts: Array, scale: Array) -> Terms:
    """The deviance, with the weights of Fisher scoring."""
    mean, excess = counts + residual, residual / counts
    deviance = 2 * jnp.where(counts > 0, counts * (excess - log1p(excess)), mean)
    return Terms(jnp.where(mean >= 0, deviance, np.nan), jnp.where(mean > 1e-30, 1 / mean, 0))


LOSSES = {
    "squared": Loss(lambda residual, y, scale: Terms(residual * residual, 1.0)),
    "huber": _robust(_huber, 1.345),
    "soft_l1": _robust(_soft_l1, 1.287),
    "cauchy": _robust(_cauchy, 2.385),
    "arctan": _robust(_arctan, 2.571),
    "poisson": Loss(_poisson),
}
