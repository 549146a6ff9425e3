"""How y scatters about the curve. All that differs between losses and noise models is here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Likelihood(Record):
    """Normal noise of constant size, unless a subclass says otherwise.

    `weight` is 1 / sigma, and y is as `encode` left it. Equal likelihoods share kernels.
    """

    loss: Loss | None = None  # a robust one, in place of the square
    known_variance: bool = False

    noise: ClassVar[str] = "constant"
    family: ClassVar[str] = "squared"
    is_discrete: ClassVar[bool] = False

    @property
    def loss_name(self) -> str:
        return self.loss.name if self.loss else self.family

    @property
    def is_least_squares(self) -> bool:
        """Whether a linear model has a closed form."""
        return type(self) is Likelihood and self.loss is None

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

    def rules(self, y: np.ndarray, trials: np.ndarray) -> Iterator[tuple[np.ndarray, str]]:
        """Which values of y, as given, are wrong, and what they must be."""
        yield from ()

    def encode(self, y: np.ndarray) -> np.ndarray:
        """y as the solver holds it."""
        return y

    def decode(self, y: np.ndarray) -> np.ndarray:
        """On the scale of the curve."""
        return y

    def surrogate(self, data: Data[np.ndarray]) -> Data[np.ndarray]:
        """Data whose plain least-squares optimum is near this one's, for the search."""
        return data


@dataclass(frozen=True)
class LogNormal(Likelihood):
    noise = "lognormal"

    def standardised(self, fitted: A, y: A, weight: A) -> tuple[A, A]:
        return (fitted.__array_namespace__().log(fitted) - y) * weight, weight / fitted

    def rules(self, y: np.ndarray, trials: np.ndarray) -> Iterator[tuple[np.ndarray, str]]:
        yield y <= 0, "positive, for lognormal noise"

    def encode(self, y: np.ndarray) -> np.ndarray:
        return np.log(y, dtype=float)

    def decode(self, y: np.ndarray) -> np.ndarray:
        return np.exp(y)

    def surrogate(self, data: Data[np.ndarray]) -> Data[np.ndarray]:
        y = np.exp(data.y)
        return _reweighted(data.but(y=y), 1 / y)


@dataclass(frozen=True)
class Poisson(Likelihood):
    """The deviance, with the weights of Fisher scoring."""

    known_variance: bool = True
    family = "poisson"
    is_discrete = True

    def terms(self, fitted: Array, y: Array, weight: Array, scale: Array | None) -> Terms:
        residual, gain = self.standardised(fitted, y, weight)
        excess = (fitted - y) / y
        deviance = 2 * jnp.where(y > 0, y * (excess - jnp.log1p(excess)), fitted)
        return Terms(residual, gain, jnp.where(fitted >= 0, deviance, np.nan), (fitted - y) ** 2)

    def standardised(self, fitted: A, y: A, weight: A) -> tuple[A, A]:
        xp = fitted.__array_namespace__()
        gain = xp.where(fitted > 1e-30, 1 / xp.sqrt(fitted), 0)
        return (fitted - y) * gain, gain

    def rules(self, y: np.ndarray, trials: np.ndarray) -> Iterator[tuple[np.ndarray, str]]:
        yield y < 0, "a count, zero or more, for the Poisson loss"

    def surrogate(self, data: Data[np.ndarray]) -> Data[np.ndarray]:
        return _reweighted(data.but(y=data.y + 0.5), 1 / np.sqrt(np.fmax(data.y, 0) + 1.0))


def _reweighted(data: Data[np.ndarray], factor: np.ndarray) -> Data[np.ndarray]:
    weight = data.weight
    return data.but(weight=factor if weight is None else np.where(weight == 0, 0, weight * factor))


LEAST_SQUARES = Likelihood()
NOISES: dict[str, Callable[..., Likelihood]] = {"constant": Likelihood, "lognormal": LogNormal}
COUNTS: dict[str, Callable[..., Likelihood]] = {"poisson": Poisson}
