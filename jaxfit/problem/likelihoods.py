"""How y scatters about the curve. A likelihood holds all that depends on that.

That is its cost, its variance, its own parameters, its whitening and the range of its mean.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator

from jaxfit.errors import InputError
from jaxfit.problem import whitening
from jaxfit.problem.data import Data, Rows
from jaxfit.problem.losses import Loss, Shape
from jaxfit.records import A, Record

Rules: TypeAlias = Iterator[tuple[np.ndarray, str]]  # the wrong values, and what they must be
Encoded: TypeAlias = tuple[np.ndarray, np.ndarray | None]  # y and its weights
Noise: TypeAlias = Mapping[str, np.ndarray]  # estimated properties by name, each with its lanes

_LEAST_RATIO = 1e-150  # of a curve to a y of the other sign; it keeps such a row's cost positive
_POWERS = (-2.0, 4.0)  # wider than any real noise; an exact fit would have no limit
_POWER_STEPS, _LONGEST_POWER_STEP = 8, 0.25
_LAST_POWER_STEP = 1e-2  # the error that Newton's method then leaves is its square
_WINSOR = 2.0  # scales; under a robust loss, a residual counts as at most this toward the power


class Terms(NamedTuple):
    """Each row's part in the cost, put as least squares."""

    residual: Array  # the cost's gradient is 2 * residual * gain * (the curve's gradient)
    gain: Array
    cost: Array
    square: Array  # its part in the rss
    robust: Shape | None = None


@dataclass(frozen=True)
class Likelihood(Record):
    """Normal noise of constant size, unless a subclass says otherwise: y = f + sigma * e.

    y and `weight` are as `encode` left them. Equal likelihoods share kernels. A method that takes
    `A` serves both NumPy and JAX.
    """

    loss: Loss | None = None  # a robust one, in place of the square
    known_variance: bool = False

    # What users call it, as noise= and as loss=, and its words for plots and errors.
    noise: ClassVar[str] = "constant"
    family: ClassVar[str] = "squared"
    residual_name: ClassVar[str] = "Residual"
    y_name: ClassVar[str] = "{}"
    range_name: ClassVar[str] = "finite"

    mean_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    weights_from: ClassVar[str | None] = "sigma"  # the argument that weighs the rows
    is_discrete: ClassVar[bool] = False  # its rss is in counts, and a mean may rest on an edge
    parameter_names: ClassVar[tuple[str, ...]] = ()  # what `estimate` finds, beside the variance
    mean_power: ClassVar[float | None] = 0.0  # of f, that sigma follows; None if it is estimated

    @property
    def loss_name(self) -> str:
        return self.loss.name if self.loss else self.family

    @property
    def description(self) -> str:
        """How it departs from least squares, if it does."""
        loss = [f"{self.loss_name} loss"] * (self.loss_name != "squared")
        return ", ".join(loss + [f"{self.noise} noise"] * (self.noise != "constant"))

    @property
    def is_least_squares(self) -> bool:
        """Whether a linear model has a closed form."""
        return type(self) is Likelihood and self.loss is None

    @property
    def starts_anywhere(self) -> bool:
        """Whether its cost is finite for any finite curve."""
        return type(self) is Likelihood

    @property
    def is_iterated(self) -> bool:
        """Whether the solver needs it `hold` first, by turns with `estimate`."""
        return bool(self.parameter_names)

    # The data.

    def require_compatible(self, given: Collection[str]) -> None:
        """`given` has those of sigma, trials, x_sigma, a covariance matrix and complex y in use."""
        if "trials" in given and self.weights_from != "trials":
            raise InputError('trials= goes with loss="binomial".')
        if self.starts_anywhere:
            return
        if "complex y" in given:
            raise InputError(
                "Complex y takes only constant noise and no loss for counts. For noise that grows "
                "with the modulus, pass sigma=abs(y)."
            )
        if self.weights_from != "sigma" and ("sigma" in given or "x_sigma" in given):
            raise InputError(
                f"The {self.family.title()} loss sets its own variances. "
                "Leave out sigma and x_sigma."
            )
        if "x_sigma" in given or "a covariance matrix" in given:
            raise InputError(
                f"{self.noise.title()} noise can't go with x_sigma or a covariance matrix."
            )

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

    # The cost and the variance.

    def terms(self, fitted: Array, rows: Rows) -> Terms:
        """A robust loss is minimised by reweighting (Holland and Welsch, 1977)."""
        residual, gain = self.standardised(fitted, rows.y, rows.weight)
        square = residual * residual
        if self.loss is None or rows.scale is None:
            return Terms(residual, gain, square, square)
        shape = self.loss.shape(residual, rows.scale)
        root = jnp.sqrt(shape.weight)
        return Terms(residual * root, gain * root, shape.cost, square, shape)

    def standardised(self, fitted: A, y: A, weight: A) -> tuple[A, A]:
        """The curve less y, in standard deviations, and that residual's slope by the curve."""
        return (fitted - y) * weight, weight

    def deviation(self, fitted: np.ndarray, weight: np.ndarray, noise: Noise) -> np.ndarray:
        """The standard deviation of y, where the standardised residuals have a variance of 1."""
        return 1 / abs(self.standardised(fitted, fitted, weight)[1])

    def level_weight(self, y: Array, weight: Array) -> Array:
        """The weights under which y is compared with a constant, for R2."""
        return weight

    def log_precision(self, fitted: A, y: A, weight: A) -> A:
        """The logarithm of the residual's slope by y as the user gave it."""
        return namespace(fitted).log(self.standardised(fitted, y, weight)[1])

    def log_likelihood(
        self, data: Data[np.ndarray], fitted: np.ndarray, rss: np.ndarray, used: np.ndarray
    ) -> np.ndarray:
        """Of each lane's y as the user gave it, so that any two likelihoods can be ranked.

        It is log|det dr/dy| - (n log(2 pi v) + rss / v) / 2, with v = rss / n unless it is known.
        """
        by_row = self.log_precision(fitted, data.y, data.weights)
        log_determinant = np.where(data.live(), by_row, 0).sum(-1) + self.log_determinant(data)
        variance = 1 if self.known_variance else rss / used
        return log_determinant - (used * np.log(2 * np.pi * variance) + rss / variance) / 2

    # Its own parameters.

    def estimate(
        self, data: Data[np.ndarray], fitted: np.ndarray, before: Noise
    ) -> dict[str, np.ndarray]:
        """Those of `parameter_names`, for this curve. `before` has any earlier estimates."""
        return {}

    def hold(
        self, data: Data[np.ndarray], fitted: np.ndarray, noise: Noise
    ) -> "tuple[Likelihood, Data[np.ndarray]]":
        """What the solver sees, with those estimates as constants."""
        return self, data

    # Whitening: the operator W that makes the standardised residuals independent.

    def couples_rows(self, data: Data) -> bool:
        """Whether W is more than the identity."""
        return whitening.couples_rows(data)

    def whiten(self, data: Data[np.ndarray], values: np.ndarray) -> np.ndarray:
        """W times (lanes, ..., rows) values, which are zero in the rows that don't count."""
        return whitening.whiten(data, values)

    def unwhiten(self, data: Data[np.ndarray], values: np.ndarray) -> np.ndarray:
        """The inverse of `whiten`, in the rows that count."""
        return whitening.unwhiten(data, values)

    def log_determinant(self, data: Data[np.ndarray]) -> np.ndarray | float:
        """Of W, for each lane."""
        return whitening.log_determinant(data)

    # The range, and new observations.

    def room(self, fitted: np.ndarray) -> np.ndarray:
        """How far each mean is inside its range."""
        return np.minimum(fitted - self.mean_range[0], self.mean_range[1] - fitted)

    def band(self, fitted: np.ndarray, half: np.ndarray, observed: "Observed | None") -> np.ndarray:
        """The lower and upper limits, from the half-width that a normal band would have."""
        return np.array([fitted - half, fitted + half])

    def simulate(
        self, data: Data[np.ndarray], fitted: np.ndarray, errors: np.ndarray, random: Generator
    ) -> np.ndarray:
        """New, encoded y, with these independent errors in standard deviations, if it uses any."""
        gain = self.standardised(fitted, fitted, data.weights)[1]
        return fitted + self.unwhiten(data, errors) / gain


class Observed(NamedTuple):
    """New observations, for a prediction band."""

    weight: np.ndarray
    half: np.ndarray  # their noise's own part in the band's half-width
    level: float
    noise: Noise


@dataclass(frozen=True)
class LogNormal(Likelihood):
    """log y = log f + sigma * e. y is held as its logarithm."""

    noise = "lognormal"
    residual_name = "Log residual"
    mean_range, range_name = (0, math.inf), "positive"
    mean_power = 1.0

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

    def standardised(self, fitted: A, y: A, weight: A) -> tuple[A, A]:
        return (namespace(fitted).log(fitted) - y) * weight, weight / fitted

    def log_precision(self, fitted: A, y: A, weight: A) -> A:
        return namespace(fitted).log(weight) - y

    def band(self, fitted: np.ndarray, half: np.ndarray, observed: Observed | None) -> np.ndarray:
        factor = np.exp(half / fitted)
        return np.array([fitted / factor, fitted * factor])

    def simulate(
        self, data: Data[np.ndarray], fitted: np.ndarray, errors: np.ndarray, random: Generator
    ) -> np.ndarray:
        return np.log(fitted) + self.unwhiten(data, errors) / data.weights


@dataclass(frozen=True)
class Relative(Likelihood):
    """y = f + sigma * |f| * e.

    The cost is the gamma deviance, 2 (y/f - 1 - log(y/f)), whose gradient is the equation that
    iterated weighting solves (Wedderburn, 1974).
    """

    noise = "relative"
    residual_name = "Residual / fit"
    range_name = "positive"
    mean_power = 1.0

    def surrogate(self, data: Data[np.ndarray]) -> Data[np.ndarray]:
        return data.reweighted(1 / _sizes(data))

    def terms(self, fitted: Array, rows: Rows) -> Terms:
        y, weight = rows.y, rows.weight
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

    def room(self, fitted: np.ndarray) -> np.ndarray:
        return abs(fitted)


@dataclass(frozen=True)
class PowerOfMean(Likelihood):
    """y = f + sigma * |f|**power * e, by generalised least squares (Carroll and Ruppert, 1988).

    No cost has the right gradient. So the solver sees weights that are held, and they are iterated.
    """

    noise = "power"
    residual_name = "Residual / fit^{power:.2g}"
    range_name = "positive"
    parameter_names = ("power",)
    mean_power = None

    @property
    def is_iterated(self) -> bool:
        return True

    def surrogate(self, data: Data[np.ndarray]) -> Data[np.ndarray]:
        return data.reweighted(_sizes(data) ** -(self.mean_power or 0.5))

    def deviation(self, fitted: np.ndarray, weight: np.ndarray, noise: Noise) -> np.ndarray:
        return abs(fitted) ** (self.mean_power or noise["power"][:, None]) / weight

    def estimate(
        self, data: Data[np.ndarray], fitted: np.ndarray, before: Noise
    ) -> dict[str, np.ndarray]:
        """By pseudo-likelihood: the power that leaves the residuals' size no trend with f.

        It minimises the sum of r**2 exp(-2 power u), where u is log|f| less its mean.
        """
        if self.mean_power is not None:
            return {}
        live, power = data.live(), before.get("power", np.full(len(fitted), 0.5))
        residuals, level = (data.y - fitted) * data.weights, np.log(abs(fitted))
        if not live.all():
            residuals, level = np.where(live, residuals, 0), np.where(live, level, 0)
        squares = (residuals * np.exp(-power[:, None] * level)) ** 2
        if data.scale is not None:
            squares = np.minimum(squares, (_WINSOR * data.scale[:, None]) ** 2)
        level -= level.sum(-1, keepdims=True) / live.sum(-1, keepdims=True)
        change, shares = np.zeros(len(fitted)), squares
        for _ in range(_POWER_STEPS):  # Newton's, on the sum's logarithm, which is convex
            total, moments = shares.sum(-1), shares * level
            trend = moments.sum(-1) / total
            step = trend / (2 * (np.vecdot(moments, level) / total - trend**2))
            change += np.clip(np.nan_to_num(step), -_LONGEST_POWER_STEP, _LONGEST_POWER_STEP)
            if not (abs(step) > _LAST_POWER_STEP).any():
                break
            shares = squares * np.exp(-2 * change[:, None] * level)
        return {"power": np.clip(power + change, *_POWERS)}

    def hold(
        self, data: Data[np.ndarray], fitted: np.ndarray, noise: Noise
    ) -> tuple[Likelihood, Data[np.ndarray]]:
        weighted = data.reweighted(1 / self.deviation(fitted, np.ones(1), noise))
        return Likelihood(self.loss, self.known_variance), weighted

    def room(self, fitted: np.ndarray) -> np.ndarray:
        return abs(fitted)


@dataclass(frozen=True)
class RobustRelative(PowerOfMean):
    """Relative noise under a robust loss, which has no deviance."""

    noise = "relative"
    residual_name = Relative.residual_name
    parameter_names = ()
    mean_power = 1.0


def namespace(array: np.ndarray | Array) -> ModuleType:
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def _sizes(data: Data[np.ndarray]) -> np.ndarray:
    """Of y, but never zero."""
    size = np.where(data.live(), abs(np.asarray(data.y, float)), 0)
    least = np.min(size, -1, keepdims=True, where=size > 0, initial=np.inf)
    return np.maximum(size, np.where(least < np.inf, least, 1))


LEAST_SQUARES = Likelihood()
