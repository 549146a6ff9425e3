"""What every call builds: blocks of residuals in one vector of parameters, for some lanes."""

from dataclasses import dataclass
from functools import lru_cache

import jax
import numpy as np

from jaxfit.problem.data import Data
from jaxfit.problem.likelihoods import LEAST_SQUARES, Likelihood
from jaxfit.records import LaneIndex, Record, take
from jaxfit.tolerances import LONG, WIDE
from jaxfit.tracing.curve import Curve


@dataclass(frozen=True)
class Block(Record):
    curve: Curve
    data: Data[np.ndarray]
    likelihood: Likelihood = LEAST_SQUARES

    def residuals(self, theta: np.ndarray) -> np.ndarray:
        """y less the curve, in standard deviations, and zero in rows that don't count."""
        data, live = self.data, self.data.live()
        fitted = self.curve.values(np.asarray(data.x, float), theta)
        weight = np.ones(1) if data.weight is None else data.weight
        with np.errstate(all="ignore"):
            residuals = -self.likelihood.standardised(fitted, np.asarray(data.y), weight)[0]
            residuals = np.where(live, residuals, 0)
            return residuals if data.whiten is None else residuals @ data.whiten[0].T


@dataclass(frozen=True)
class Independent(Record):
    """Every array has a first axis for the lanes, of length 1 where they all share it.

    The starts that it is solved from say how many lanes there are. So one curve with many starts
    is the same kind of thing as a batch.
    """

    measured: Block
    lower: np.ndarray  # (lanes, p); equal bounds fix a parameter
    upper: np.ndarray
    priors: Block | None = None  # it adds to the cost, but not to the rss or the count of rows
    dtype: str = "float64"  # a backend may use float32 if this allows it
    devices: tuple[jax.Device, ...] | None = None
    backend: str = "auto"  # "jax" rules out the native kernel

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.measured,) if self.priors is None else (self.measured, self.priors)

    @property
    def curve(self) -> Curve:
        return self.measured.curve

    @property
    def data(self) -> Data[np.ndarray]:
        return self.measured.data

    @property
    def likelihood(self) -> Likelihood:
        return self.measured.likelihood

    @property
    def free(self) -> np.ndarray:
        return self.lower < self.upper

    @property
    def is_bounded(self) -> bool:
        return self.lower is not unbounded(self.lower.shape[-1])[0]

    @property
    def n_free(self) -> np.ndarray | int:
        return self.free.sum(-1) if self.is_bounded else self.lower.shape[-1]

    @property
    def n_priors(self) -> int:
        return 0 if self.priors is None else self.priors.data.y.shape[-1]

    @property
    def curved(self) -> np.ndarray:
        """The parameters, (p,), that are free in any lane and that no closed form gives."""
        curved = np.logical_not(self.curve.linear)
        if self.priors is not None:
            curved |= np.logical_not(self.priors.curve.linear)
        return curved & self.free.any(0) if self.is_bounded else curved

    @property
    def is_long(self) -> bool:
        """Whether to read its rows in slabs."""
        separable = self.curve.pointwise and self.data.whiten is None
        return self.data.y.shape[-1] > LONG and separable and self.lower.shape[-1] <= WIDE

    def with_data(self, **changes: np.ndarray | None) -> "Independent":
        return self.but(measured=self.measured.but(data=self.data.but(**changes)))

    def with_likelihood(self, likelihood: Likelihood) -> "Independent":
        return self.but(measured=self.measured.but(likelihood=likelihood))

    def holding(self, pinned: np.ndarray, theta: np.ndarray) -> "Independent":
        """With the `pinned` parameters fixed at `theta`, which must be within the bounds."""
        lower, upper = (np.where(pinned, theta, side) for side in (self.lower, self.upper))
        return self.but(lower=lower, upper=upper)

    def take(self, lanes: LaneIndex) -> "Independent":
        """These lanes, which may repeat."""
        return self.but(
            measured=self.measured.but(data=self.data.take(lanes)),
            priors=self.priors and self.priors.but(data=self.priors.data.take(lanes)),
            lower=take(self.lower, lanes),
            upper=take(self.upper, lanes),
        )

    def on_host(self) -> "Independent":
        """With its data as float64 NumPy arrays."""
        data = self.data.map_rows(lambda array: np.asarray(array, float))
        return self.but(measured=self.measured.but(data=data))

    def at_bounds(self, theta: np.ndarray) -> np.ndarray:
        return self.free & ((theta <= self.lower) | (theta >= self.upper))

    def residuals(self, theta: np.ndarray) -> np.ndarray:
        return self.measured.residuals(theta)


@lru_cache
def unbounded(p: int) -> tuple[np.ndarray, np.ndarray]:
    """No bounds. A problem that has these very arrays can skip its work on bounds."""
    lower, upper = np.full((1, p), -np.inf), np.full((1, p), np.inf)
    lower.flags.writeable = upper.flags.writeable = False
    return lower, upper
