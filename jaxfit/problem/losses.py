"""What a scaled residual costs. Each loss is minimised by least squares on reweighted residuals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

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
    tuning: float  # the scale, in standard deviations, that gives 95% efficiency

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
