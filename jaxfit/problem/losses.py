"""What a scaled residual costs. Each loss is minimised by least squares on reweighted residuals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Shape(NamedTuple):
    """A loss at each residual r."""

    cost: Array  # about r^2 where r is small
    weight: Array  # the cost's slope is 2 * weight * r
    curvature: Array  # half its second derivative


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


def own_loss(cost: Callable[[Array], Array], name: str) -> Loss:
    """From a user's cost of the scaled residual. Any multiple of it, plus a constant, is the same."""

    def with_slope(function: Callable[[Array], Array]) -> Callable[[Array], tuple[Array, Array]]:
        return lambda r: jax.jvp(function, (r,), (jnp.ones_like(r),))

    def unit_shape(r: Array) -> Shape:
        # At zero the weight is 0 / 0, and a cost written with abs or sqrt may have no slope.
        r = jnp.where(abs(r) < _NEAR_ZERO, _NEAR_ZERO, r)
        least = cost(jnp.zeros((), r.dtype))
        unit = with_slope(cost)(jnp.full((), _NEAR_ZERO, r.dtype))[1] / _NEAR_ZERO
        slope, curvature = with_slope(lambda r: with_slope(cost)(r)[1])(r)
        return Shape(
            2 * (cost(r) - least) / unit, jnp.maximum(slope / r, 0) / unit, curvature / unit
        )

    return Loss(name, unit_shape, 1.0)


_NEAR_ZERO = 1e-9  # scales; a residual that small is as good as none
