"""Likelihoods of counts. The cost is the deviance, and the weights are those of Fisher scoring.

Both are as in McCullagh and Nelder, Generalized Linear Models (1989), chapter 2.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.random import Generator

from jaxfit.errors import InputError
from jaxfit.problem.data import Data, Rows
from jaxfit.problem.estimators import Estimator, Noise, Step
from jaxfit.problem.likelihoods import Encoded, Likelihood, Observed, Rules, Terms
from jaxfit.records import A, namespace

# A row with no counts would get a weight of 1 / mean, and hold the fit fast as its mean nears zero.
_LEAST_VARIANCE = 1e-4
_ROUND_OFF = 1e-12  # a mean that is negative by less than this is zero
# Of a count, the least mean that its weight is taken from. The residual would grow without limit,
# and the solver, which reads the noise from the residuals, would think itself near the optimum.
_STRAY = 1e-4
_MOST_THETA = 1e18  # that a kernel holds; it stands for infinity
_LONGEST_STEP = 4  # the factor by which theta may change at once
_LARGE_THETA = 100  # from here Stirling's series has 7 digits, and differences lose them
_NEAR = 1e-4  # of log(1 + u) to zero, where three terms of its series have 12 digits


@dataclass(frozen=True)
class Counts(Likelihood):
    """The mean has an edge, which a row with no counts may press it against.

    With `barrier`, the weights are Newton's. A small count in each empty row then keeps the mean
    inside, as in an interior-point method. A subclass gives `terms` and `standardised` for the
    solver, and the first four methods here.
    """

    known_variance: bool = True
    barrier: bool = False
    is_linked: bool = False  # the curve is the mean's logarithm, or a probability's logit

    residual_name = "Pearson residual"
    mean_range, range_name = (0, math.inf), "positive"
    weights_from = None
    is_discrete = True

    def mean_of(self, fitted: Array) -> Array:
        """In a kernel."""
        return jnp.exp(fitted) if self.is_linked else fitted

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

    def count_trials(self, data: Data[np.ndarray]) -> np.ndarray:
        return np.ones((1, 1))

    def variance_coefficients(self, rows: Rows) -> tuple[Array | float, Array | float]:
        """In a kernel, a and b of one trial's variance, a f + b f^2 (Morris, 1982)."""
        return 1.0, 0.0

    def deviation(self, fitted: np.ndarray, weight: np.ndarray, noise: Noise) -> np.ndarray:
        return np.sqrt(self.variance(fitted, noise).clip(0)) / weight

    def log_likelihood(
        self, data: Data[np.ndarray], fitted: np.ndarray, rss: np.ndarray, used: np.ndarray
    ) -> np.ndarray:
        """`rss` is the deviance, which is finite even where a mean has underflowed."""
        return self.log_density(data, np.asarray(data.y, float), {}).sum(-1) - rss / 2

    def log_density(self, data: Data[np.ndarray], fitted: np.ndarray, noise: Noise) -> np.ndarray:
        data = self.hold(data, fitted, noise)[1]
        masses = self.log_mass(fitted.clip(*self.mean_range), data.y, data.weights)
        return np.where(data.live(), masses, 0)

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
        yield y < 0, f"a count, zero or more, for the {self.family.replace('_', ' ').title()} loss"

    def surrogate(self, data: Data[np.ndarray]) -> Data[np.ndarray]:
        return data.but(y=data.y + 0.5).reweighted(1 / np.sqrt(np.fmax(data.y, 0) + 1.0))

    def terms(self, fitted: Array, rows: Rows) -> Terms:
        y, mean = rows.y, self.mean_of(fitted) + 2 * _ROUND_OFF * self.barrier
        if self.is_linked:
            gain = jnp.sqrt(jnp.maximum(mean, _STRAY * y))
            deviance = 2 * (jnp.where(y > 0, y * (jnp.log(y) - fitted), 0) + (mean - y))
            return Terms(jnp.where(gain > 0, (mean - y) / gain, 0), gain, deviance, (mean - y) ** 2)
        if self.barrier:
            residual, gain = (mean - y) / jnp.sqrt(y), jnp.sqrt(y) / mean
        else:
            weighed = jnp.maximum(mean, jnp.where(y > 0, _STRAY * y, _LEAST_VARIANCE))
            root, inside = jnp.sqrt(weighed), jnp.where(y > 0, mean, weighed)
            residual, gain = (inside - y) / root, root / inside
        return Terms(residual, gain, _deviance(mean, y), (mean - y) ** 2)

    def standardised(self, fitted: A, y: A, weight: A) -> tuple[A, A]:
        xp = namespace(fitted)
        gain = 1 / xp.sqrt(xp.maximum(fitted, xp.where(y > 0, _STRAY * y, _LEAST_VARIANCE)))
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


class Overdispersion(Estimator):
    """alpha = 1 / theta, by maximum likelihood (Lawless, 1987). Zero is the Poisson limit."""

    name, start, n_sums = "alpha", 0, 2

    def measure(
        self, likelihood: Likelihood, data: Data[np.ndarray], fitted: np.ndarray, noise: Noise
    ) -> Sequence[np.ndarray]:
        mean, alpha = fitted.clip(0), noise[self.name][:, None]
        return self.score(mean, np.asarray(data.y, float), alpha, 1 / (1 + alpha * mean))

    @staticmethod
    def score(mean: A, y: A, alpha: A, shrink: A) -> tuple[A, ...]:
        """The score is theta**2 (u - log(1 + u) + R(y + theta) - R(theta)).

        Here u = (y - f) / (theta + f), R is the logarithm less the digamma function, and `shrink`
        is 1 / (1 + alpha f).
        """
        xp, alpha = namespace(mean), namespace(mean).maximum(alpha, 1 / _MOST_THETA)
        theta, excess = 1 / alpha, (y - mean) * shrink
        rest, ratio, inverse = _split_digamma(y + theta)
        first, first_ratio, _ = _split_digamma(theta)
        u, is_large, share = alpha * excess, theta > _LARGE_THETA, theta * inverse
        logarithm = xp.log((1 + alpha * y) * shrink * xp.where(is_large, 1, ratio))
        exact = theta**2 * (u - logarithm + rest - (first - xp.log(first_ratio)))
        series = excess**2 * (1 / 2 - u * (1 / 3 - u * 0.25))
        bend = xp.where(abs(u) < _NEAR, series, theta**2 * (u - logarithm))
        stirling = -y * share * (1 / 2 + alpha * (1 + share) * (1 / 12))
        return xp.where(is_large, bend + stirling, exact), (mean * shrink) ** 2 / 2

    def update(self, sums: Sequence[np.ndarray], value: np.ndarray) -> Step:
        score, information = sums
        # The information is that of a normal approximation, which falls short where theta is small.
        information = information * (1 + value / 3)
        error = information**-0.5
        least = np.where(value > np.minimum(error, 1), value / _LONGEST_STEP, 0)
        most = np.maximum(value * _LONGEST_STEP, 1)
        return Step(np.clip(value + score / information, least, most), error)


def _split_digamma(z: A) -> tuple[A, A, A]:
    """a, b and 1 / z, where log z - digamma(z) = a - log b, by Stirling's series at z + 6."""
    # The six reciprocals pair off, as z (z + 5) is 4 less than (z + 1) (z + 4), and so on.
    outer, far = z * (z + 5), z + 6
    others = (outer + 4) * (outer + 6)
    common = 1 / (outer * others * far)  # One division serves for all.
    near, inverse = common * others * far * (z + 5), common * outer * others
    reciprocals = (2 * z + 5) * (others + outer * (2 * outer + 10)) * far * common
    square = inverse * inverse
    series = inverse / 2 + square * (1 / 12 - square * (1 / 120 - square * (1 / 252)))
    return series + reciprocals, far * near, near


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    """The variance is f + f**2 / theta. Once that is held, each row's weight is sqrt(theta).

    Till then theta is 1, which suits a search.
    """

    is_held: bool = False

    family = "negative_binomial"
    estimator = Overdispersion()

    @property
    def is_iterated(self) -> bool:
        return not self.is_held

    @property
    def estimators(self) -> list[Estimator]:
        return [] if self.is_held else super().estimators

    def report(self, noise: Noise) -> dict[str, np.ndarray]:
        with np.errstate(divide="ignore"):
            return {"theta": 1 / noise["alpha"]}

    def hold_variance(
        self, data: Data[np.ndarray], fitted: np.ndarray, noise: Noise
    ) -> tuple[Likelihood, Data[np.ndarray]]:
        if self.is_held:
            return self, data
        root = np.fmax(noise["alpha"], 1 / _MOST_THETA) ** -0.5
        by_row = np.broadcast_to(root[:, None], (len(root), data.y.shape[-1]))
        return self.but(is_held=True), data.reweighted(by_row)

    def surrogate(self, data: Data[np.ndarray]) -> Data[np.ndarray]:
        return super().surrogate(data.but(weight=data.live() * 1.0) if self.is_held else data)

    def terms(self, fitted: Array, rows: Rows) -> Terms:
        """Its score is Poisson's, over 1 + f / theta."""
        theta, poisson = self._theta(rows), super().terms(fitted, rows)
        y, mean = rows.y, self.mean_of(fitted) + 2 * _ROUND_OFF * self.barrier
        root = lax.rsqrt(1 + mean * (1 / theta))
        residual, gain = poisson.residual * root, poisson.gain * root
        if self.n_scores:
            cost = jnp.where(mean >= -_ROUND_OFF, residual**2, np.nan)
            scores = Overdispersion.score(mean, y, 1 / theta, root * root)
            return Terms(residual, gain, cost, poisson.square, scores=scores)
        shifted = _log_ratio(y + theta, mean + theta, y - mean)
        if self.is_linked:
            of_count = jnp.log(y) - fitted - shifted
        else:
            of_count = _log_ratio(y * (mean + theta), mean * (y + theta), theta * (y - mean))
        cost = 2 * (jnp.where(y > 0, y * of_count, 0) - theta * shifted)
        return Terms(residual, gain, jnp.where(mean >= -_ROUND_OFF, cost, np.nan), poisson.square)

    def _theta(self, rows: Rows) -> Array:
        if rows.scale is None:
            return rows.weight**2
        return 1 / jnp.maximum(rows.scale, 1 / _MOST_THETA)

    def standardised(self, fitted: A, y: A, weight: A) -> tuple[A, A]:
        excess, gain = super().standardised(fitted, y, weight)
        root = (1 + fitted / weight**2) ** -0.5
        return excess * root, gain * root

    def level_weight(self, y: Array, weight: Array) -> Array:
        return jnp.ones_like(weight)

    def deviation(self, fitted: np.ndarray, weight: np.ndarray, noise: Noise) -> np.ndarray:
        alpha = weight**-2 if self.is_held else noise["alpha"][:, None]
        return np.sqrt(fitted.clip(0) * (1 + alpha * fitted))

    def variance_coefficients(self, rows: Rows) -> tuple[Array | float, Array | float]:
        return rows.weight**2, rows.weight**2 / self._theta(rows)

    def log_mass(self, fitted: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        from scipy.special import gammaln, xlogy

        # log(Gamma(y + theta) / Gamma(theta) / theta**y), which vanishes in the Poisson limit.
        theta = weight**2
        stirling = (y + theta - 0.5) * np.log1p(y / theta) - y - y / (12 * theta * (y + theta))
        exact = gammaln(y + theta) - gammaln(theta) - y * np.log(theta)
        rising = np.where(theta > _LARGE_THETA, stirling, exact)
        return rising + xlogy(y, fitted) - gammaln(y + 1) - (y + theta) * np.log1p(fitted / theta)

    def quantile(self, fitted: np.ndarray, observed: Observed, share: float) -> np.ndarray:
        from scipy.stats import nbinom

        # Any nearer the Poisson limit, the probability would round to 1.
        theta = np.minimum(1 / observed.noise["alpha"][:, None], 1e8 * (1 + fitted))
        return nbinom.ppf(share, theta, theta / (theta + fitted))

    def simulate(
        self, data: Data[np.ndarray], fitted: np.ndarray, errors: np.ndarray, random: Generator
    ) -> np.ndarray:
        theta = np.where(data.live(), data.weights**2, 1)
        factors = random.gamma(theta, 1 / theta, errors.shape)
        return super().simulate(data, fitted * factors, errors, random)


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
        if self.is_linked:
            return self._terms_of_logit(fitted, y, weight)
        shift = 2 * _ROUND_OFF * self.barrier
        success, failure = fitted + shift, 1 - fitted + shift
        deviance = (_deviance(success, y) + _deviance(failure, 1 - y)) * weight**2
        slope = jnp.where(y < 1, (1 - y) / failure, 0) - jnp.where(y > 0, y / success, 0)
        gain = self.standardised(fitted, y, weight)[1]
        if self.barrier:
            gain = weight * jnp.sqrt(y / success**2 + (1 - y) / failure**2)
        else:  # A stray count's gain grows, so that its residual needn't.
            is_stray = (success < _STRAY * y) | (failure < _STRAY * (1 - y))
            gain = jnp.where(is_stray, weight**2 / (success * failure * gain), gain)
        return Terms(slope * weight**2 / gain, gain, deviance, ((fitted - y) * weight) ** 2)

    def mean_of(self, fitted: Array) -> Array:
        return lax.logistic(fitted) if self.is_linked else fitted

    def _terms_of_logit(self, logit: Array, y: Array, weight: Array) -> Terms:
        def compare(share: Array, logit: Array) -> Array:
            log_probability = jnp.minimum(logit, 0) - jnp.log1p(jnp.exp(-abs(logit)))
            return jnp.where(share > 0, share * (jnp.log(share) - log_probability), 0)

        success, failure = lax.logistic(logit), lax.logistic(-logit)
        excess = (success * (1 - y) - failure * y) * weight
        root = jnp.sqrt(jnp.maximum(success, _STRAY * y) * jnp.maximum(failure, _STRAY * (1 - y)))
        deviance = 2 * (compare(y, logit) + compare(1 - y, -logit)) * weight**2
        return Terms(jnp.where(root > 0, excess / root, 0), root * weight, deviance, excess**2)

    def standardised(self, fitted: A, y: A, weight: A) -> tuple[A, A]:
        xp, least = namespace(fitted), _LEAST_VARIANCE / weight**2
        success = xp.maximum(fitted, xp.where(y > 0, _STRAY * y, least))
        failure = xp.maximum(1 - fitted, xp.where(y < 1, _STRAY * (1 - y), least))
        gain = weight / xp.sqrt(success * failure)
        return (fitted - y) * gain, gain

    def variance(self, fitted: np.ndarray, noise: Noise) -> np.ndarray:
        return fitted * (1 - fitted)

    def count_trials(self, data: Data[np.ndarray]) -> np.ndarray:
        return data.weights**2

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


def _log_ratio(top: Array, bottom: Array, difference: Array) -> Array:
    """With all its digits, whether the two are close or far apart."""
    is_above = difference > 0
    size = jnp.log1p(
        jnp.where(is_above, difference, -difference) / jnp.where(is_above, bottom, top)
    )
    return jnp.where(is_above, size, -size)


def _deviance(mean: Array, count: Array) -> Array:
    of_count = count * _log_ratio(count, mean, count - mean)
    deviance = 2 * (jnp.where(count > 0, of_count, 0) + (mean - count))
    return jnp.where(mean >= -_ROUND_OFF, deviance, np.nan)
