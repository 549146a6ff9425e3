"""What the rest of the package asks of a traced model."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

import numpy as np
from jax import Array

Columns = Sequence[Array] | Array  # p arrays that broadcast to (rows, lanes), or their stack


class KernelCurve(Protocol):
    """A model inside a kernel: x is (predictors, rows, lanes) and theta is (p, lanes)."""

    linear: tuple[bool, ...]
    numerical: bool  # it is called on the host, which skips rows and lanes that are NaN

    def linearised(
        self, theta: Array, lower: Array, upper: Array
    ) -> Callable[[Array], tuple[Array, Columns]]:
        """The map from x to the values and their derivatives, found within the bounds."""

    def slopes(self, x: Array, theta: Array) -> tuple[Array, Array]:
        """The values, and their derivatives by each predictor."""

    def pullback(
        self, x: Array, theta: Array, lower: Array, upper: Array
    ) -> tuple[Array, Callable[[Array], Array]]:
        """The values, and the map from r to J'r."""


class Curve(Hashable, Protocol):
    """A model on the host, with one real value for each row of x."""

    consts: tuple[np.ndarray, ...]  # passed to a kernel as arguments
    numerical: bool  # JAX couldn't trace it
    fragile: bool  # it may hang or raise at wild parameters, as an adaptive solver does
    tolerance: float  # what it asks of SciPy's solvers of ODEs, if ours stands in for them
    pointwise: bool  # its trace shows that each value depends on its own row of x alone

    @property
    def linear(self) -> tuple[bool, ...]:
        """The parameters in which it is jointly linear."""

    @property
    def key(self) -> Hashable:
        """Equal keys share kernels."""

    def in_kernel(self, consts: Sequence[Array]) -> KernelCurve: ...

    def values(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """(..., predictors, rows) and (..., p) give (..., rows)."""

    def gradients(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Likewise the derivatives by theta, (..., p, rows), and by x, (..., predictors, rows)."""

    def linearised(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """The values, and under them their derivatives by theta: (..., 1 + p, rows)."""


def with_lanes(x: np.ndarray, theta: np.ndarray) -> tuple[tuple[int, ...], np.ndarray, np.ndarray]:
    """Their leading axes, and each with those as one. An x that all lanes share keeps one lane."""
    lead, p = theta.shape[:-1], theta.shape[-1]
    if x.shape[:-2] not in ((), lead, (1,) * len(lead)):
        lead = np.broadcast_shapes(x.shape[:-2], lead)
        theta = np.broadcast_to(theta, (*lead, p))
    x = x if math.prod(x.shape[:-2]) == 1 else np.broadcast_to(x, (*lead, *x.shape[-2:]))
    x = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    theta = theta.reshape(math.prod(lead), p)
    return lead, np.asarray(x, float), np.asarray(theta, float)
