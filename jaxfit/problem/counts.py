"""Likelihoods of counts. The cost is the deviance, and the weights are those of Fisher scoring.

Both are as in McCullagh and Nelder, Generalized Linear Models (1989), chapter 2.
"""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator

from jaxfit.errors import InputError
from jaxfit.problem.data import Data, Rows
from jaxfit.problem.likelihoods import Encoded, Likelihood, Noise, Observed, Rules, Terms, namespace
from jaxfit.records import A

# A row with no counts would get a weight of 1 / mean, and hold the fit fast as its mean nears zero.
_LEAST_VARIANCE = 1e-4
_ROUND_OFF = 1e-12  # a mean that is negative by less than this is zero


@dataclass(frozen=True)
class Counts(Likelihood):
    """The mean has an edge, which a row with no counts may press it against.

    With `barrier`, the weights are Newton's. A small count in each empty row then keeps the mean
    inside, as in an interior-point method. A subclass gives `terms` and `standardised` for the
    solver, and the first four methods here.
    """

    known_variance: bool = True
    barrier: bool = False

    residual_name = "Pearson residual"
    mean_range, range_name = (0, math.inf), "positive"
    weights_from = None
    is_discrete = True

    def log_mass(self, fitted: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """The log-probability of each count."""
        raise NotImplementedError

    def quantile(self, fitted: np.ndarray, observed: Observed, share: float) -> np.ndarray:
        """Of an encoded y."""
        raise NotImplementedError

    def softened(self, data: Data[np.ndarray], count: float) -> Data[np.ndarray]:
        """With at least this count in each row."""
        return data.but(y=np.maximum(data.y, count, dtype=float))

    def variance(self, fitted: np.ndarray, noise: Noise) -> np.ndarray:
        """Of one trial with this mean."""
        raise NotImplementedError

    def variance_coefficients(self, rows: Rows) -> tuple[Array | float, Array | float]:
        """In a kernel, a and b of one trial's variance, a f + b f^2 (Morris, 1982)."""
        return 1.0, 0.0

    def deviation(self, fitted: np.ndarray, weight: np.ndarray, noise: Noise) -> np.ndarray:
        return np.sqrt(self.variance(fitted, noise).clip(0)) / weight

    def log_likelihood(
        self, data: Data[np.ndarray], fitted: np.ndarray, rss: np.ndarray, used: np.ndarray
    ) -> np.ndarray:
        masses = self.log_mass(fitted.clip(*self.mean_range), data.y, data.weights)
        return np.where(data.live(), masses, 0).sum(-1)

    def band(self, fitted: np.ndarray, half: np.ndarray, observed: Observed | None) -> np.ndarray:
        """The noise has its own quantiles. What the curve's error adds to it moves the mean."""
        shift = half if observed is None else half - observed.half
        means = np.clip([fitted - shift, fitted + shift], *self.mean_range)
        if observed is None:
            return means
        tails = (1 - observed.level) / 2, (1 + observed.level) / 2
        counts = [self.quantile(m, observed, tail) for m, tail in zip(means, tails, strict=True)]
        return np.where(np.isinf(means), means, counts)


@dataclass(frozen=True)
class Poisson(Counts):
    """The variance is f, and the deviance 2 (y log(y/f) - y + f)."""

    family = "poisson"

    def rules(self, y: np.ndarray, trials: np.ndarray | None) -> Rules:
        yield y < 0, "a count, zero or more, for the Poisson loss"

    def surrogate(self, data: Data[np.ndarray]) -> Data[np.ndarray]:
        return data.but(y=data.y + 0.5).reweighted(1 / np.sqrt(np.fmax(data.y, 0) + 1.0))

    def terms(self, fitted: Array, rows: Rows) -> Terms:
        y = rows.y
        if self.barrier:
            fitted = fitted + 2 * _ROUND_OFF
            gain = jnp.sqrt(y) / fitted
            residual = (fitted - y) / jnp.sqrt(y)
        else:
            residual, gain = self._score(fitted, y)
        return Terms(residual, gain, _deviance(fitted, y), (fitted - y) ** 2)

    def _score(self, fitted: A, y: A) -> tuple[A, A]:
        xp = namespace(fitted)
        mean = xp.where(y > 0, fitted, xp.maximum(fitted, _LEAST_VARIANCE))
        gain = 1 / xp.sqrt(mean)
        return (mean - y) * gain, gain

    def standardised(self, fitted: A, y: A, weight: A) -> tuple[A, A]:
        gain = self._score(fitted, y)[1]
        return (fitted - y) * gain, gain

    def variance(self, fitted: np.ndarray, noise: Noise) -> np.ndarray:
        return fitted

    def log_mass(self, fitted: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        from scipy.special import gammaln, xlogy

        return xlogy(y, fitted) - fitted - gammaln(y + 1)

    def quantile(self, fitted: np.ndarray, observed: Observed, share: float) -> np.ndarray:
        from scipy.stats import poisson

        return poisson.ppf(share, fitted)

    def simulate(
        self, data: Data[np.ndarray], fitted: np.ndarray, errors: np.ndarray, random: Generator
    ) -> np.ndarray:
        return random.poisson(np.fmax(fitted, 0), errors.shape).astype(float)


@dataclass(frozen=True)
class Binomial(Counts):
    """y is held as the share of successes, with the variance f (1 - f) / trials.

    Its weight is the square root of the trials.
    """

    family = "binomial"
    y_name = "{} / trials"
    mean_range, range_name = (0, 1), "between 0 and 1"
    weights_from = "trials"

    def rules(self, y: np.ndarray, trials: np.ndarray | None) -> Rules:
        if trials is None:
            raise InputError('loss="binomial" needs trials=, the number of tries behind each y.')
        yield (y < 0) | (y > trials), "a count of successes, from zero to the number of trials"

    def encoded(
        self, y: np.ndarray, sigma: np.ndarray | None, trials: np.ndarray | None
    ) -> Encoded:
        assert trials is not None
        return y / np.asarray(trials, float), np.sqrt(trials, dtype=float)

    def surrogate(self, data: Data[np.ndarray]) -> Data[np.ndarray]:
        trials = data.weights**2
        share = (data.y * trials + 0.5) / (trials + 1)
        return data.reweighted(1 / np.sqrt(share * (1 - share)))

    def softened(self, data: Data[np.ndarray], count: float) -> Data[np.ndarray]:
        share = count / np.maximum(data.weights**2, 1)
        return data.but(y=np.clip(data.y, share, 1 - share))

    def terms(self, fitted: Array, rows: Rows) -> Terms:
        y, weight = rows.y, rows.weight
        shift = 2 * _ROUND_OFF * self.barrier
        success, failure = fitted + shift, 1 - fitted + shift
        deviance = (_deviance(success, y) + _deviance(failure, 1 - y)) * weight**2
        slope = jnp.where(y < 1, (1 - y) / failure, 0) - jnp.where(y > 0, y / success, 0)
        gain = self.standardised(fitted, y, weight)[1]
        if self.barrier:
            gain = weight * jnp.sqrt(y / success**2 + (1 - y) / failure**2)
        return Terms(slope * weight**2 / gain, gain, deviance, ((fitted - y) * weight) ** 2)

    def standardised(self, fitted: A, y: A, weight: A) -> tuple[A, A]:
        xp, least = namespace(fitted), _LEAST_VARIANCE / weight**2
        success = xp.where(y > 0, fitted, xp.maximum(fitted, least))
        failure = xp.where(y < 1, 1 - fitted, xp.maximum(1 - fitted, least))
        gain = weight / xp.sqrt(success * failure)
        return (fitted - y) * gain, gain

    def variance(self, fitted: np.ndarray, noise: Noise) -> np.ndarray:
        return fitted * (1 - fitted)

    def variance_coefficients(self, rows: Rows) -> tuple[Array | float, Array | float]:
        return 1.0, -1.0

    def log_mass(self, fitted: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        from scipy.special import gammaln, xlog1py, xlogy

        trials = weight**2
        wins, losses = y * trials, (1 - y) * trials
        ways = gammaln(trials + 1) - gammaln(wins + 1) - gammaln(losses + 1)
        return ways + xlogy(wins, fitted) + xlog1py(losses, -fitted)

    def quantile(self, fitted: np.ndarray, observed: Observed, share: float) -> np.ndarray:
        from scipy.stats import binom

        trials = np.rint(observed.weight**2)
        return binom.ppf(share, trials, fitted) / trials

    def simulate(
        self, data: Data[np.ndarray], fitted: np.ndarray, errors: np.ndarray, random: Generator
    ) -> np.ndarray:
        trials = np.maximum(np.rint(data.weights**2), 1).astype(int)
        return random.binomial(trials, np.clip(np.nan_to_num(fitted), 0, 1), errors.shape) / trials


def _deviance(mean: Array, count: Array) -> Array:
    excess = (mean - count) / count
    deviance = 2 * jnp.where(count > 0, count * (excess - jnp.log1p(excess)), mean)
    return jnp.where(mean >= -_ROUND_OFF, deviance, np.nan)
