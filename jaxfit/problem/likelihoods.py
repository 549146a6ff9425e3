"""How y scatters about the curve. A likelihood holds all that depends on that."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.problem.data import Data
from jaxfit.problem.losses import Loss, Shape
from jaxfit.records import A, Record


class Terms(NamedTuple):
    """Each row's part in the cost, put as least squares."""

    residual: Array  # the cost's gradient is 2 * residual * gain * (the curve's gradient)
    gain: Array
    cost: Array
    square: Array  # its part in the rss
    robust: Shape | None = None


Rules = Iterator[tuple[np.ndarray, str]]  # the values that are wrong, and what they must be
Encoded = tuple[np.ndarray, np.ndarray | None]  # y and its weights


@dataclass(frozen=True)
class Likelihood(Record):
    """Normal noise of constant size, unless a subclass says otherwise.

    y and `weight` are as `encoded` left them. Equal likelihoods share kernels. A method that takes
    `A` serves both NumPy and JAX.
    """

    loss: Loss | None = None  # a robust one, in place of the square
    known_variance: bool = False

    noise: ClassVar[str] = "constant"
    family: ClassVar[str] = "squared"
    is_discrete: ClassVar[bool] = False
    n_noise_parameters: ClassVar[int] = 0  # beside the variance

    @property
    def loss_name(self) -> str:
        return self.loss.name if self.loss else self.family

    @property
    def is_least_squares(self) -> bool:
        """Whether a linear model has a closed form."""
        return type(self) is Likelihood and self.loss is None

    @property
    def starts_anywhere(self) -> bool:
        """Whether its cost is finite for any finite curve."""
        return type(self) is Likelihood

    def terms(self, fitted: Array, y: Array, weight: Array, scale: Array | None) -> Terms:
        residual, gain = self.standardised(fitted, y, weight)
        square = residual * residual
        if self.loss is None or scale is None:
            return Terms(residual, gain, square, square)
        shape = self.loss.shape(residual, scale)
        root = jnp.sqrt(shape.weight)
        return Terms(residual * root, gain * root, shape.cost, square, shape)

    def standardised(self, fitted: A, y: A, weight: A) -> tuple[A, A]:
        """The curve less y, in standard deviations, and that residual's slope by the curve."""
        return (fitted - y) * weight, weight

    def level_weight(self, y: Array, weight: Array) -> Array:
        """The weights under which y is compared with a constant, for R2."""
        return weight

    def log_density(self, fitted: A, y: A, weight: A, variance: A) -> A:
        """Of each y as the user gave it, so that any two likelihoods can be ranked."""
        residual, log = self.standardised(fitted, y, weight)[0], namespace(fitted).log
        normal = -(residual * residual / variance + log(2 * math.pi * variance)) / 2
        return normal + self.log_precision(fitted, y, weight)

    def log_precision(self, fitted: A, y: A, weight: A) -> A:
        """The logarithm of the residual's slope by y as the user gave it."""
        return namespace(fitted).log(self.standardised(fitted, y, weight)[1])

    def perturbed(self, fitted: np.ndarray, weight: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The encoded y that lies `noise` standard deviations above the curve."""
        return fitted + noise / self.standardised(fitted, fitted, weight)[1]

    def rules(self, y: np.ndarray, trials: np.ndarray | None) -> Rules:
        """For y as the user gave it."""
        yield from ()

    def encoded(
        self, y: np.ndarray, sigma: np.ndarray | None, trials: np.ndarray | None
    ) -> Encoded:
        """y and its weights as the solver holds them."""
        return y, None if sigma is None else np.divide(1, sigma, dtype=float)

    def decode(self, y: np.ndarray) -> np.ndarray:
        """An encoded y on the scale of the curve."""
        return y

    def surrogate(self, data: Data[np.ndarray]) -> Data[np.ndarray]:
        """Data whose plain least-squares optimum is near this one's, for the search."""
        return data


@dataclass(frozen=True)
class LogNormal(Likelihood):
    """y is held as its logarithm."""

    noise = "lognormal"

    def standardised(self, fitted: A, y: A, weight: A) -> tuple[A, A]:
        return (namespace(fitted).log(fitted) - y) * weight, weight / fitted

    def log_precision(self, fitted: A, y: A, weight: A) -> A:
        return namespace(fitted).log(weight) - y

    def perturbed(self, fitted: np.ndarray, weight: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return np.log(fitted) + noise / weight

    def rules(self, y: np.ndarray, trials: np.ndarray | None) -> Rules:
        yield y <= 0, "positive, for lognormal noise"

    def encoded(
        self, y: np.ndarray, sigma: np.ndarray | None, trials: np.ndarray | None
    ) -> Encoded:
        return super().encoded(np.log(y, dtype=float), sigma, trials)

    def decode(self, y: np.ndarray) -> np.ndarray:
        return np.exp(y)

    def surrogate(self, data: Data[np.ndarray]) -> Data[np.ndarray]:
        y = np.exp(data.y)
        return data.but(y=y).reweighted(1 / y)


@dataclass(frozen=True)
class Relative(Likelihood):
    """The standard deviation is proportional to the curve.

    The cost is the gamma deviance, whose gradient is the equation that iterated weighting solves.
    """

    noise = "relative"

    def terms(self, fitted: Array, y: Array, weight: Array, scale: Array | None) -> Terms:
        residual, gain = self.standardised(fitted, y, weight)
        ratio = y * (1 / fitted)
        # A y that is zero, or of the other sign, gets the same slope and a positive cost.
        logarithm = jnp.log(jnp.where(ratio > 0, ratio, abs(1 / fitted) * _LEAST_RATIO))
        deviance = 2 * (ratio - 1 - logarithm) * weight**2
        deviance = jnp.where((ratio > 0) | (deviance > 0), deviance, np.nan)
        return Terms(residual, gain, deviance, residual**2)

    def standardised(self, fitted: A, y: A, weight: A) -> tuple[A, A]:
        gain = weight * abs(1 / fitted)
        return (fitted - y) * gain, gain

    def level_weight(self, y: Array, weight: Array) -> Array:
        return jnp.where(y == 0, 0, weight / abs(y))

    def surrogate(self, data: Data[np.ndarray]) -> Data[np.ndarray]:
        return data.reweighted(1 / _sizes(data))


_LEAST_RATIO = 1e-150  # of a curve to a y of the other sign; it keeps such a row's cost positive


@dataclass(frozen=True)
class PowerOfMean(Likelihood):
    """The standard deviation is a power of the curve, which `pipeline.nuisance` estimates.

    No cost has the right gradient. So the solver sees weights that are held, and they are iterated.
    """

    noise = "power"
    n_noise_parameters = 1
    power: ClassVar[float | None] = None

    def surrogate(self, data: Data[np.ndarray]) -> Data[np.ndarray]:
        return data.reweighted(_sizes(data) ** -(self.power or 0.5))


@dataclass(frozen=True)
class RobustRelative(PowerOfMean):
    noise = "relative"
    n_noise_parameters = 0
    power = 1.0


def namespace(array: np.ndarray | Array) -> ModuleType:
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def _sizes(data: Data[np.ndarray]) -> np.ndarray:
    """Of y, but never zero."""
    size = np.where(data.live(), abs(np.asarray(data.y, float)), 0)
    least = np.min(size, -1, keepdims=True, where=size > 0, initial=np.inf)
    return np.maximum(size, np.where(least < np.inf, least, 1))


LEAST_SQUARES = Likelihood()
