"""Likelihoods of counts. The cost is the deviance, and the weights are those of Fisher scoring."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.errors import InputError
from jaxfit.problem.data import Data
from jaxfit.problem.likelihoods import Encoded, Likelihood, Rules, Terms, namespace
from jaxfit.records import A

# A row with no counts would get a weight of 1 / mean, and hold the fit fast as its mean nears zero.
LEAST_VARIANCE = 1e-4
_ROUND_OFF = 1e-12  # a mean that is negative by less than this is zero


@dataclass(frozen=True)
class Counts(Likelihood):
    """The mean has an edge, which a row with no counts may press it against.

    With `barrier`, the weights are Newton's. A small count in each empty row then keeps the mean
    inside, as in an interior-point method.
    """

    known_variance: bool = True
    barrier: bool = False

    is_discrete = True

    def softened(self, data: Data[np.ndarray], count: float) -> Data[np.ndarray]:
        """With at least this count in each row."""
        raise NotImplementedError

    def room(self, fitted: np.ndarray) -> np.ndarray:
        """How far each mean is inside the edge."""
        raise NotImplementedError

    def drawn(
        self, fitted: np.ndarray, weight: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        """New, encoded data."""
        raise NotImplementedError

    def quantile(self, fitted: np.ndarray, weight: np.ndarray, level: float) -> np.ndarray:
        """Of an encoded y."""
        raise NotImplementedError


@dataclass(frozen=True)
class Poisson(Counts):
    family = "poisson"

    def terms(self, fitted: Array, y: Array, weight: Array, scale: Array | None) -> Terms:
        if self.barrier:
            fitted = fitted + 2 * _ROUND_OFF
            gain = jnp.sqrt(y) / fitted
            residual = (fitted - y) / jnp.sqrt(y)
        else:
            residual, gain = self._scored(fitted, y)
        return Terms(residual, gain, _deviance(fitted, y), (fitted - y) ** 2)

    def _scored(self, fitted: A, y: A) -> tuple[A, A]:
        xp = namespace(fitted)
        mean = xp.where(y > 0, fitted, xp.maximum(fitted, LEAST_VARIANCE))
        gain = 1 / xp.sqrt(mean)
        return (mean - y) * gain, gain

    def standardised(self, fitted: A, y: A, weight: A) -> tuple[A, A]:
        gain = self._scored(fitted, y)[1]
        return (fitted - y) * gain, gain

    def log_density(self, fitted: A, y: A, weight: A, variance: A) -> A:
        special = _special(fitted)
        return special.xlogy(y, fitted) - fitted - special.gammaln(y + 1)

    def rules(self, y: np.ndarray, trials: np.ndarray | None) -> Rules:
        yield y < 0, "a count, zero or more, for the Poisson loss"

    def surrogate(self, data: Data[np.ndarray]) -> Data[np.ndarray]:
        return data.but(y=data.y + 0.5).reweighted(1 / np.sqrt(np.fmax(data.y, 0) + 1.0))

    def softened(self, data: Data[np.ndarray], count: float) -> Data[np.ndarray]:
        return data.but(y=np.maximum(data.y, count, dtype=float))

    def room(self, fitted: np.ndarray) -> np.ndarray:
        return fitted

    def drawn(
        self, fitted: np.ndarray, weight: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        return random.poisson(np.fmax(fitted, 0)).astype(float)

    def quantile(self, fitted: np.ndarray, weight: np.ndarray, level: float) -> np.ndarray:
        return import_module("scipy.stats").poisson.ppf(level, np.maximum(fitted, 0))


@dataclass(frozen=True)
class Binomial(Counts):
    """y is held as the share of successes, and its weight is the square root of the trials."""

    family = "binomial"

    def terms(self, fitted: Array, y: Array, weight: Array, scale: Array | None) -> Terms:
        shift = 2 * _ROUND_OFF * self.barrier
        success, failure = fitted + shift, 1 - fitted + shift
        deviance = (_deviance(success, y) + _deviance(failure, 1 - y)) * weight**2
        slope = jnp.where(y < 1, (1 - y) / failure, 0) - jnp.where(y > 0, y / success, 0)
        gain = self.standardised(fitted, y, weight)[1]
        if self.barrier:
            gain = weight * jnp.sqrt(y / success**2 + (1 - y) / failure**2)
        return Terms(slope * weight**2 / gain, gain, deviance, ((fitted - y) * weight) ** 2)

    def standardised(self, fitted: A, y: A, weight: A) -> tuple[A, A]:
        xp, least = namespace(fitted), LEAST_VARIANCE / weight**2
        success = xp.where(y > 0, fitted, xp.maximum(fitted, least))
        failure = xp.where(y < 1, 1 - fitted, xp.maximum(1 - fitted, least))
        gain = weight / xp.sqrt(success * failure)
        return (fitted - y) * gain, gain

    def log_density(self, fitted: A, y: A, weight: A, variance: A) -> A:
        special, trials = _special(fitted), weight**2
        wins, losses = y * trials, (1 - y) * trials
        ways = special.gammaln(trials + 1) - special.gammaln(wins + 1) - special.gammaln(losses + 1)
        return ways + special.xlogy(wins, fitted) + special.xlog1py(losses, -fitted)

    def rules(self, y: np.ndarray, trials: np.ndarray | None) -> Rules:
        if trials is None:
            raise InputError('loss="binomial" needs trials=, the number of tries behind each y.')
        yield (y < 0) | (y > trials), "a count of successes, from zero to the number of trials"

    def encoded(
        self, y: np.ndarray, sigma: np.ndarray | None, trials: np.ndarray | None
    ) -> Encoded:
        assert trials is not None
        return np.divide(y, trials, dtype=float), np.sqrt(trials, dtype=float)

    def surrogate(self, data: Data[np.ndarray]) -> Data[np.ndarray]:
        trials = np.square(data.weight)
        share = (data.y * trials + 0.5) / (trials + 1)
        return data.reweighted(1 / np.sqrt(share * (1 - share)))

    def softened(self, data: Data[np.ndarray], count: float) -> Data[np.ndarray]:
        share = count / np.maximum(np.square(data.weight), 1)
        return data.but(y=np.clip(data.y, share, 1 - share))

    def room(self, fitted: np.ndarray) -> np.ndarray:
        return np.minimum(fitted, 1 - fitted)

    def drawn(
        self, fitted: np.ndarray, weight: np.ndarray, random: np.random.Generator
    ) -> np.ndarray:
        trials = np.maximum(np.rint(weight**2), 1).astype(int)
        return random.binomial(trials, np.clip(np.nan_to_num(fitted), 0, 1)) / trials

    def quantile(self, fitted: np.ndarray, weight: np.ndarray, level: float) -> np.ndarray:
        trials = np.rint(weight**2)
        return import_module("scipy.stats").binom.ppf(level, trials, np.clip(fitted, 0, 1)) / trials


def _deviance(mean: Array, count: Array) -> Array:
    excess = (mean - count) / count
    deviance = 2 * jnp.where(count > 0, count * (excess - jnp.log1p(excess)), mean)
    return jnp.where(mean >= -_ROUND_OFF, deviance, np.nan)


def _special(array: np.ndarray | Array) -> ModuleType:
    return import_module("scipy.special" if namespace(array) is np else "jax.scipy.special")
