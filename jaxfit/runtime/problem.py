"""A curve, data and a loss on the host: one fit, or many that differ in their data."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxfit.core.linalg import WIDE
from jaxfit.core.objective import Curve, Data, map_rows
from jaxfit.runtime.compile import float64

LARGE = 1 << 16  # rows; a fit with more is read in slabs
RANKS = Data(x=2, y=1, count=0, weight=1, x_sigma=2, whiten=2, scale=0, lower=1, upper=1)


class Traced(Hashable, Protocol):
    """A model in a form that can be compiled."""

    key: Hashable  # equal keys share kernels
    consts: tuple[np.ndarray, ...]  # passed to a kernel as arguments
    linear: tuple[bool, ...]
    numerical: bool
    pointwise: bool  # each value depends on its own row of x alone

    def on_device(self, consts: Any, fast: bool) -> Curve:
        """The curve inside a kernel. If `fast`, it may give NaN at extreme arguments."""

    def values(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """(..., predictors, rows) and (..., p) give (..., rows)."""

    def gradients(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For one lane, the derivatives by theta, (p, rows), and by x, (predictors, rows)."""


class Problem(NamedTuple):
    curve: Traced
    data: Data
    loss: str = "squared"
    dtype: str = "float64"  # of the tiled kernel
    devices: tuple | None = None
    capacity: int | None = None  # of the tiled kernel, if it is known to need less than usual

    def with_data(self, **changes: Any) -> "Problem":
        return Problem(self.curve, self.data._replace(**changes), *self[2:])

    def take(self, lanes: Any) -> "Problem":
        """Some of the lanes, or with an integer, that one alone."""
        pairs = zip(self.data, RANKS, strict=True)
        return self._replace(
            data=Data(*(_take(a, lanes) if np.ndim(a) > rank else a for a, rank in pairs))
        )

    def repeated(self, count: int) -> "Problem":
        """Each lane `count` times over."""
        pairs = zip(self.data, RANKS, strict=True)
        return self._replace(
            data=Data(*(np.repeat(a, count, 0) if np.ndim(a) > rank else a for a, rank in pairs))
        )

    def bounded(self) -> "Problem":
        """With bounds, even if infinite, so that one kernel serves with and without them."""
        if self.data.lower is not None:
            return self
        lower, upper = self.bounds()
        return self.with_data(lower=lower, upper=upper)

    @property
    def is_large(self) -> bool:
        """Whether to read its rows in slabs."""
        data, curve = self.data, self.curve
        return (
            data.y.shape[-1] > LARGE
            and curve.pointwise
            and data.whiten is None
            and len(curve.linear) <= WIDE
        )

    def on_host(self) -> "Problem":
        """With its data as float64 NumPy arrays."""
        return self._replace(data=map_rows(lambda a: np.asarray(a, float), self.data))

    @property
    def is_shared(self) -> bool:
        """Whether all lanes have the same rows."""
        x, y, _, weight, x_sigma = self.data[:5]
        shared_y = (y is None or y.ndim == 1) and (weight is None or weight.ndim == 1)
        return shared_y and x.ndim == 2 and (x_sigma is None or x_sigma.ndim == 2)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        if self.data.lower is None:
            return _no_bounds(len(self.curve.linear))
        return self.data.lower, self.data.upper

    def live(self) -> np.ndarray:
        """Which rows count."""
        live = np.arange(self.data.y.shape[-1]) < np.asarray(self.data.count)[..., None]
        return live if self.data.weight is None else live & (self.data.weight != 0)

    def residuals(self, theta: np.ndarray) -> np.ndarray:
        """y less the curve, in standard deviations, and zero in rows that don't count."""
        data = self.data
        fitted = self.curve.values(np.asarray(data.x, float), theta)
        with np.errstate(all="ignore"):
            residuals = data.y - fitted
            if data.weight is not None:
                residuals = residuals * data.weight
            if data.whiten is not None:
                residuals = residuals @ data.whiten.T
            if self.loss == "poisson":
                residuals = residuals / np.sqrt(np.maximum(fitted, 0.1))
        return np.where(self.live(), residuals, 0)


@lru_cache
def _no_bounds(p: int) -> tuple[np.ndarray, np.ndarray]:
    return np.broadcast_to(-np.inf, p), np.broadcast_to(np.inf, p)


def _take(array: Any, lanes: Any) -> Any:
    if not isinstance(array, jax.Array) or not isinstance(lanes, np.ndarray):
        return array[lanes]
    # Only these lanes leave the device. Their number is rounded up, as each would compile a gather.
    with float64():
        return np.asarray(array[np.resize(lanes, 1 << len(lanes).bit_length())])[: len(lanes)]
