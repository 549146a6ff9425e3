"""Rows that are only known to lie at or past a limit (Tobin, 1958).

Such a row holds the limit as its y. If the curve is z standard deviations past that, the row has
the probability Phi(z), and costs -2 sigma**2 log Phi(z) where another costs its squared residual.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple

import numpy as np

from jaxfit.problem.data import Data
from jaxfit.problem.estimators import Estimator, Noise, Step
from jaxfit.records import A, namespace
from jaxfit.tracing.special import IN_JAX, ON_HOST

if TYPE_CHECKING:
    from jaxfit.problem.likelihoods import Likelihood

_FAR = 300  # standard deviations short of the limit, from where hazard + z is 1 / |z| to 5 digits
_LEAST_SIGMA = 1e-100  # of an exact fit


class Tail(NamedTuple, Generic[A]):
    """The normal distribution below z. Nothing here underflows, however far out that is."""

    z: A
    log_share: A  # log Phi(z)
    hazard: A  # its slope, phi(z) / Phi(z)
    margin: A  # hazard + z, the mean distance from z

    @classmethod
    def at(cls, z: A) -> "Tail[A]":
        xp = namespace(z)
        scaled = (ON_HOST if xp is np else IN_JAX)["erfcx"](abs(z) * math.sqrt(0.5)) / 2
        is_short, exponent = z < 0, -0.5 * z * z
        density = xp.exp(exponent)
        share = xp.where(is_short, scaled, 1 - scaled * density)  # if short, over the density
        hazard = xp.where(is_short, 1, density) / (share * math.sqrt(2 * math.pi))
        margin = xp.where(z < -_FAR, 1 / hazard, hazard + z)
        return cls(z, xp.log(share) + xp.where(is_short, exponent, 0), hazard, margin)

    @property
    def information(self) -> A:
        """The curvature of -log Phi(z), where a row that isn't censored has 1."""
        return self.hazard * self.margin

    @property
    def square(self) -> A:
        """The expected square of the standardised residual."""
        return 1 - self.z * self.hazard


def find_sides(y: A, lower: A, upper: A) -> A:
    """1 for a row at its upper limit, -1 for one at its lower, and 0 for the rest."""
    return namespace(y).where(y >= upper, 1, namespace(y).where(y <= lower, -1, 0 * y))


def sides_of(data: Data[np.ndarray]) -> np.ndarray:
    """On the host, where a row that doesn't count has 0."""
    assert data.limits is not None
    return find_sides(np.asarray(data.y), *data.limits.swapaxes(0, 1)) * data.live()


def as_least_squares(excess: A, side: A, sigma: A, tail: Tail[A]) -> tuple[A, A]:
    """Newton's residual for each row, and the factor on its derivatives."""
    xp = namespace(excess)
    root = xp.sqrt(tail.hazard / tail.margin)
    is_seen = side == 0
    return xp.where(is_seen, excess, -side * sigma * root), xp.where(is_seen, 1, root * tail.margin)


def find_tails(
    likelihood: "Likelihood", data: Data[np.ndarray], fitted: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Tail[np.ndarray]]:
    """Each row's residual, side and tail, for a likelihood and data that hold sigma."""
    assert data.scale is not None
    excess, side = likelihood.standardised(fitted, data.y, data.weights)[0], sides_of(data)
    return excess, side, Tail.at(side * excess / data.scale[:, None])


class Sigma(Estimator):
    """By Newton's method in 1 / sigma, in which the log-likelihood is concave (Olsen, 1978).

    The measured rows' term, n log(1 / sigma), is kept whole. So the start hardly matters.
    """

    name, start, n_sums = "sigma", 1, 3

    def measure(
        self, likelihood: "Likelihood", data: Data[np.ndarray], fitted: np.ndarray, noise: Noise
    ) -> Sequence[np.ndarray]:
        excess, side, tail = find_tails(*likelihood.hold(data, fitted, noise), fitted)
        return self.score(excess / noise[self.name][:, None], side, tail)

    @staticmethod
    def score(scaled: A, side: A, tail: Tail[A]) -> tuple[A, ...]:
        xp, is_seen = namespace(scaled), side == 0
        pull = xp.where(tail.z < -_FAR, -2, tail.z * tail.hazard * (1 + tail.z * tail.margin))
        curvature = scaled * scaled * xp.where(is_seen, 1, tail.information)
        return xp.where(is_seen, 1.0, 0.0), xp.where(is_seen, 0, pull), curvature

    def update(self, sums: Sequence[np.ndarray], value: np.ndarray) -> Step:
        seen, pull, curvature = sums
        factor = 2 * curvature / (pull + np.sqrt(pull**2 + 4 * curvature * seen))
        new = np.fmax(value * factor, _LEAST_SIGMA)
        return Step(new, new / np.sqrt(2 * seen))
