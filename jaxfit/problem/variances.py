"""Normal noise whose size follows the curve, by generalised least squares.

No cost has the right gradient. So the solver sees weights that are held, and they are iterated.
The variance's shape is estimated by pseudo-likelihood (Carroll and Ruppert, 1988, chapter 3).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.problem.data import Data, Rows
from jaxfit.problem.estimators import Estimator, Noise, Step
from jaxfit.problem.likelihoods import Likelihood, Relative, Terms, sizes_of
from jaxfit.records import A, namespace

_LONGEST_POWER_STEP = 0.5
_NEAR = 1  # standard error, within which a step is Newton's
_LEAST_ADDITIVE = 1e-5  # its mean share of the variance; less is as good as none
_MOST_GROWTH = 100  # of the ratio in one step, which may aim at infinity


class Trend(Estimator):
    """The parameter of a variance V that leaves r**2 / V no trend with the slope of log V by it."""

    n_sums = 9  # the last three give the rss of a constant

    def variance(self, fitted: A, value: A) -> tuple[A, A]:
        """V, and that slope."""
        raise NotImplementedError

    def measure(
        self, likelihood: Likelihood, data: Data[np.ndarray], fitted: np.ndarray, noise: Noise
    ) -> Sequence[np.ndarray]:
        held, data = likelihood.hold(data, fitted, noise)
        slope = self.variance(fitted, noise[self.name][:, None])[1]
        return self.score(held.expect_squares(data, fitted), slope)

    @staticmethod
    def score(square: A, slope: A) -> tuple[A, ...]:
        """A row where y and the curve are both exactly zero tells nothing of the noise."""
        counts = namespace(square).where((square == 0) & (slope == 0), 0.0, 1.0)
        return counts, slope, slope**2, square, square * slope, square * slope**2

    def update(self, sums: Sequence[np.ndarray], value: np.ndarray) -> Step:
        rows, slopes, squared_slopes, squares, products, squared_products = sums
        mean = slopes / rows
        spread, trend = squared_slopes / rows - mean**2, products / squares - mean
        # Near the end, the curvature that is observed takes over from the one that is expected.
        observed = self.curvature(
            squared_products / squares - (products / squares) ** 2, spread, trend
        )
        error = np.sqrt(2 / (rows * spread))
        is_near = (abs(trend) < _NEAR * error * spread) & (observed > spread / 4)
        new = self.advance(value, trend / np.where(is_near, observed, spread), mean)
        return Step(new.clip(self.lower, self.upper), error)

    def curvature(self, weighted: np.ndarray, spread: np.ndarray, trend: np.ndarray) -> np.ndarray:
        """From the slopes' variance as weighted by the squares, their plain one and the trend."""
        return weighted

    def advance(self, value: np.ndarray, step: np.ndarray, mean_slope: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class Power(Trend):
    """V = |f|**(2 power). The limits are wider than any real noise; an exact fit has none."""

    name, start, lower, upper, unit = "power", 0.5, -2, 4, 1

    def variance(self, fitted: A, value: A) -> tuple[A, A]:
        xp = namespace(fitted)
        slope = 2 * xp.log(abs(fitted))
        return xp.exp(value * slope), slope

    def advance(self, value: np.ndarray, step: np.ndarray, mean_slope: np.ndarray) -> np.ndarray:
        return value + step.clip(-_LONGEST_POWER_STEP, _LONGEST_POWER_STEP)


class Ratio(Trend):
    """V = 1 + ratio f**2. A step is a weighted regression of r**2 on 1 and f**2."""

    name, start = "ratio", 0

    def variance(self, fitted: A, value: A) -> tuple[A, A]:
        square = fitted * fitted
        variance = 1 + value * square
        return variance, square * (1 / variance)

    def curvature(self, weighted: np.ndarray, spread: np.ndarray, trend: np.ndarray) -> np.ndarray:
        return 2 * weighted + trend**2 - spread

    def advance(self, value: np.ndarray, step: np.ndarray, mean_slope: np.ndarray) -> np.ndarray:
        new = value + step / np.maximum(1 - step * mean_slope, 1 / _MOST_GROWTH)
        most = value * (1 - value * mean_slope) / _LEAST_ADDITIVE
        return np.where(value > 0, np.minimum(new, most), new)


@dataclass(frozen=True)
class Reweighted(Likelihood):
    """y = f + sigma * sqrt(V(f)) * e."""

    @property
    def is_iterated(self) -> bool:
        return True

    def terms(self, fitted: Array, rows: Rows) -> Terms:
        """To be scored, its weights follow the curve."""
        if not self.n_scores or not isinstance(self.estimator, Trend) or rows.scale is None:
            return super().terms(fitted, rows)
        variance, slope = self.estimator.variance(fitted, rows.scale)
        weight = rows.weight * jnp.sqrt(1 / variance)
        terms, y = super().terms(fitted, rows._replace(weight=weight)), rows.y * weight
        scores = self.estimator.score(terms.square, slope)
        return terms._replace(scores=(*scores, weight * weight, weight * y, y * y))

    def deviation(self, fitted: np.ndarray, weight: np.ndarray, noise: Noise) -> np.ndarray:
        trend = self.estimator
        assert isinstance(trend, Trend)
        return np.sqrt(trend.variance(fitted, noise[trend.name][:, None])[0]) / weight

    def hold_variance(
        self, data: Data[np.ndarray], fitted: np.ndarray, noise: Noise
    ) -> tuple[Likelihood, Data[np.ndarray]]:
        weighted = data.reweighted(1 / self.deviation(fitted, np.ones(1), noise))
        return self.as_constant(), weighted


@dataclass(frozen=True)
class PowerOfMean(Reweighted):
    """y = f + sigma * |f|**power * e."""

    noise = "power"
    residual_name = "Residual / fit^{power:.2g}"
    range_name = "positive"
    estimator = Power()
    mean_power = None

    def surrogate(self, data: Data[np.ndarray]) -> Data[np.ndarray]:
        return data.reweighted(sizes_of(data) ** -(self.mean_power or Power.start))

    def room(self, fitted: np.ndarray) -> np.ndarray:
        return abs(fitted)


@dataclass(frozen=True)
class ReweightedRelative(PowerOfMean):
    """Relative noise that has no deviance: under a robust loss, censoring or correlation."""

    noise = "relative"
    residual_name = Relative.residual_name
    estimator = None
    mean_power = 1.0

    def deviation(self, fitted: np.ndarray, weight: np.ndarray, noise: Noise) -> np.ndarray:
        return abs(fitted) / weight


@dataclass(frozen=True)
class Combined(Reweighted):
    """The variance is additive**2 + (relative f)**2 (Rocke and Lorenzato, 1995)."""

    noise = "combined"
    residual_name = "Residual / noise's growth"
    estimator = Ratio()
    mean_power = math.nan

    def surrogate(self, data: Data[np.ndarray]) -> Data[np.ndarray]:
        sizes = sizes_of(data)
        usual = np.mean(sizes, -1, keepdims=True, where=data.live())
        return data.reweighted(1 / np.hypot(1, sizes / usual))

    def report(self, noise: Noise) -> dict[str, np.ndarray]:
        rest = super().report(noise)
        sigma, ratio = rest.pop("sigma"), rest.pop("ratio")
        return {"additive": sigma, "relative": sigma * np.sqrt(ratio), **rest}
