"""What a scaled residual costs. Each loss is minimised by least squares on reweighted residuals."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.errors import InputError
from jaxfit.records import A
from jaxfit.runtime.compile import call, tracing
from jaxfit.runtime.devices import host_device
from jaxfit.tracing.capture import fingerprint, freeze

_NEAR_ZERO = 1e-9  # scales; a residual that small is as good as none
_LEAST_SIZE = 1 << 12  # of an array for a loss's kernel, so that few are compiled
_PROBES = (-7.3, -1.1, 0.0, 0.3, 1.1, 7.3)  # residuals at which a user's loss is tried


class Shape(NamedTuple, Generic[A]):
    """A loss at each residual r."""

    cost: A  # about r^2 where r is small
    weight: A  # the cost's slope is 2 * weight * r
    curvature: A  # half its second derivative


@dataclass(frozen=True)
class Loss:
    name: str
    unit_shape: Callable[[Array], Shape]  # of the residual over the scale
    tuning: float  # the default scale, in standard deviations; for a built-in, 95% efficient

    def shape(self, residual: Array, scale: Array) -> Shape:
        cost, weight, curvature = self.unit_shape(residual * (1 / scale))
        return Shape(cost * scale**2, weight, curvature)


def _huber(r: Array) -> Shape:
    inside = abs(r) <= 1
    cost = jnp.where(inside, r * r, 2 * abs(r) - 1)
    return Shape(cost, 1 / jnp.maximum(abs(r), 1), inside.astype(r.dtype))


def _soft_l1(r: Array) -> Shape:
    size = jnp.sqrt(1 + r * r)
    return Shape(2 * r * r / (size + 1), 1 / size, (1 / size) ** 3)


def _cauchy(r: Array) -> Shape:
    weight = 1 / (1 + r * r)
    return Shape(jnp.log1p(r * r), weight, (1 - r * r) * weight**2)


def _arctan(r: Array) -> Shape:
    weight = 1 / (1 + r**4)
    return Shape(jnp.arctan(r * r), weight, (1 - 3 * r**4) * weight**2)


ROBUST = {
    loss.name: loss
    for loss in (
        Loss("huber", _huber, 1.345),
        Loss("soft_l1", _soft_l1, 1.287),
        Loss("cauchy", _cauchy, 2.385),
        Loss("arctan", _arctan, 2.571),
    )
}


def shape_of(loss: Loss, scaled: np.ndarray) -> Shape[np.ndarray]:
    """A loss at these scaled residuals, on the host."""
    padded = np.zeros(max(1 << (scaled.size - 1).bit_length(), _LEAST_SIZE))
    padded[: scaled.size] = scaled.ravel()
    parts = call((loss, padded.size), lambda: loss.unit_shape, [padded], host_device())
    return Shape(*(np.asarray(part)[: scaled.size].reshape(scaled.shape) for part in parts))


def own_loss(cost: Callable[[Array], Array]) -> Loss:
    """From a user's cost of the scaled residual. Its multiples, plus a constant, are alike."""
    name = getattr(cost, "__name__", type(cost).__name__)
    try:
        with tracing():
            costs = np.asarray(jax.vmap(cost)(jnp.array(_PROBES)), float).reshape(len(_PROBES))
            held = _seen(fingerprint(cost) or object(), costs.tobytes())
            if not held:
                loss = Loss(name, partial(_derived_shape, jnp.vectorize(freeze(cost))), 1.0)
                unit = np.asarray(loss.unit_shape(jnp.array([-0.3, 0.3])).cost) / 0.3**2
                held += [loss] * bool(((unit > 1e-3) & (unit < 1e3)).all())
    except Exception as error:
        raise InputError(
            f"The loss {name} raised {type(error).__name__}: {str(error).splitlines()[:1]}. "
            "Write it in jax.numpy, as a function of one residual."
        ) from error
    if not held or costs.min() < costs[_PROBES.index(0)]:
        raise InputError(
            f"The loss {name} must have a rounded minimum at zero, as r**2 has. For one with a "
            'corner, use "huber" with a small f_scale.'
        )
    return held[0]


@lru_cache(maxsize=16)
def _seen(key: Hashable, costs: bytes) -> list[Loss]:
    """The same function gives the same Loss, which keeps its kernels."""
    return []


def _derived_shape(cost: Callable[[Array], Array], r: Array) -> Shape:
    def slope(r: Array) -> Array:
        return jax.jvp(cost, (r,), (jnp.ones_like(r),))[1]

    # At zero the weight is 0 / 0, and a cost written with abs or sqrt may have no slope.
    r = jnp.where(abs(r) < _NEAR_ZERO, _NEAR_ZERO, r)
    unit = slope(jnp.full((), _NEAR_ZERO, r.dtype)) / _NEAR_ZERO
    pull, curvature = jax.jvp(slope, (r,), (jnp.ones_like(r),))
    excess = cost(r) - cost(jnp.zeros((), r.dtype))
    return Shape(2 * excess / unit, jnp.maximum(pull / r / unit, 0), curvature / unit)
