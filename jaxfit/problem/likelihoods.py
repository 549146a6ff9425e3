"""How y scatters about the curve. A likelihood holds all that depends on that.

That is its cost, its variance, its own parameters, its whitening and the range of its mean.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator

from jaxfit.errors import InputError
from jaxfit.problem import censoring, whitening
from jaxfit.problem.data import Data, Rows
from jaxfit.problem.estimators import Autocorrelation, Estimator, Noise
from jaxfit.problem.losses import Loss, Shape
from jaxfit.records import A, Record, namespace

Rules: TypeAlias = Iterator[tuple[np.ndarray, str]]  # the wrong values, and what they must be
Encoded: TypeAlias = tuple[np.ndarray, np.ndarray | None]  # y and its weights

_LEAST_RATIO = 1e-150  # of a curve to a y of the other sign; it keeps such a row's cost positive
_WINSOR = 2.0  # scales; under a robust loss, a residual counts as at most this toward the noise
_ROOT_SIZE = 0.676  # the square of the mean of sqrt|e|, for a standard normal e


class Terms(NamedTuple):
    """Each row's part in the cost, put as least squares."""

    residual: Array  # the cost's gradient is 2 * residual * gain * (the curve's gradient)
    gain: Array
    cost: Array
    square: Array  # its part in the rss
    robust: Shape | None = None
    size: Array | None = None  # in place of the residual's, for the test of uneven noise
    scores: tuple[Array, ...] = ()  # its part in the sums of the noise's estimator
    coupling: Array | None = None  # a column for sigma, whose products with J's follow the scores


@dataclass(frozen=True)
class Likelihood(Record):
    """Normal noise of constant size, unless a subclass says otherwise: y = f + sigma * e.

    y and `weight` are as `encode` left them. Equal likelihoods share kernels. A method that takes
    `A` serves both NumPy and JAX.
    """

    loss: Loss | None = None  # a robust one, in place of the square
    known_variance: bool = False
    is_censored: bool = False  # the data's `limits` are then the lower and the upper
    is_serial: bool = False  # the noise is AR(1), with a rho that is yet to be held
    # The sums that a kernel is to make for the estimator, at the value in the data's `scale` or
    # `rho`. No step is then judged, so the cost may be any sum of squares.
    n_scores: int = 0

    # What users call it, as noise= and as loss=, and its words for plots and errors.
    noise: ClassVar[str] = "constant"
    family: ClassVar[str] = "squared"
    residual_name: ClassVar[str] = "Residual"
    y_name: ClassVar[str] = "{}"
    range_name: ClassVar[str] = "finite"

    mean_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    weights_from: ClassVar[str | None] = "sigma"  # the argument that weighs the rows
    is_discrete: ClassVar[bool] = False  # its rss is in counts, and a mean may rest on an edge
    estimator: ClassVar[Estimator | None] = None  # of a parameter that shapes the variance
    mean_power: ClassVar[float | None] = 0.0  # of f, that sigma follows; None if it is estimated

    @property
    def loss_name(self) -> str:
        return self.loss.name if self.loss else self.family

    @property
    def description(self) -> str:
        """How it departs from least squares, if it does."""
        loss = [f"{self.loss_name} loss"] * (self.loss_name != "squared")
        noise = [f"{self.noise} noise"] * (self.noise != "constant")
        more = ["AR(1) correlation"] * self.is_serial + ["censoring"] * self.is_censored
        return ", ".join(loss + noise + more)

    @property
    def is_least_squares(self) -> bool:
        """Whether a linear model has a closed form."""
        return self.starts_anywhere and self.loss is None and not self.is_serial

    @property
    def starts_anywhere(self) -> bool:
        """Whether its cost is one of y less the curve, and so finite for any finite curve."""
        return type(self) is Likelihood and not self.is_censored

    @property
    def is_iterated(self) -> bool:
        """Whether the solver needs its variance held first, by turns with the fit."""
        return False

    @property
    def estimators(self) -> list[Estimator]:
        """Of all that the solver holds. Only under censoring does the fit depend on sigma."""
        own = [self.estimator] if self.estimator else []
        has_sigma = self.is_censored and not self.known_variance
        return [*own, *[Autocorrelation()] * self.is_serial, *[censoring.Sigma()] * has_sigma]

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """What is estimated of the noise, beside sigma."""
        return tuple(each.name for each in self.estimators if each.name != "sigma")

    @property
    def noise_names(self) -> tuple[str, ...]:
        return ("sigma",) * (not self.known_variance) + self.parameter_names

    def report(self, noise: Noise) -> dict[str, np.ndarray]:
        """Its `noise_names`, as users know them."""
        return {name: noise[name] for name in self.noise_names}

    # The data.

    def require_compatible(self, given: Collection[str]) -> None:
        """`given` has those of sigma, trials, x_sigma, a covariance matrix and complex y in use."""
        if "trials" in given and self.weights_from != "trials":
            raise InputError('trials= goes with loss="binomial".')
        barred = ["x_sigma", "a covariance matrix", *["complex y"] * self.is_censored]
        clashes = [name for name in barred if name in given]
        if clashes and (self.is_censored or self.is_serial):
            argument = "censored=" if self.is_censored else "correlation="
            raise InputError(f"{argument} can't go with {clashes[0]}. Leave out one of them.")
        if type(self) is Likelihood:
            return
        if "complex y" in given:
            raise InputError(
                "Complex y takes only constant noise and no loss for counts. For noise that grows "
                "with the modulus, pass sigma=abs(y)."
            )
        if self.weights_from != "sigma" and ("sigma" in given or "x_sigma" in given):
            raise InputError(
                f"The {self.family.replace('_', ' ').title()} loss sets its own variances. "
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
        if self.is_censored:
            return _censor(residual, gain, rows, self.n_scores > 0)
        if self.loss is None or rows.scale is None:
            return Terms(residual, gain, square, square)
        factor = 1 if rows.limits is None else rows.limits[0]
        shape = self.loss.shape(residual, rows.scale * factor)
        root = jnp.sqrt(shape.weight)
        return Terms(residual * root, gain * root, shape.cost, square, shape)

    def standardised(self, fitted: A, y: A, weight: A) -> tuple[A, A]:
        """The curve less y, in standard deviations, and that residual's slope by the curve."""
        return (fitted - y) * weight, weight

    def linearise(self, data: Data[np.ndarray], fitted: np.ndarray) -> tuple[np.ndarray, ...]:
        """`standardised` on the host, but a censored row has the residual that the solver sees."""
        excess, gain = self.standardised(fitted, np.asarray(data.y), data.weights)
        if not self.is_censored or data.scale is None:
            return excess, gain
        _, side, tail = censoring.find_tails(self, data, fitted)
        residual, factor = censoring.as_least_squares(excess, side, data.scale[:, None], tail)
        return residual, gain * factor

    def scales(self, data: Data[np.ndarray]) -> np.ndarray:
        """Of a robust loss, as (lanes, rows) or (lanes, 1)."""
        assert data.scale is not None
        return data.scale[:, None] * (1 if data.limits is None else data.limits[:, 0])

    def clip_outliers(self, data: Data[np.ndarray], fitted: np.ndarray) -> np.ndarray:
        """The standardised residuals, as far as a robust loss lets them tell of the noise."""
        excess = self.standardised(fitted, data.y, data.weights)[0]
        if self.loss is None or data.scale is None:
            return excess
        most = _WINSOR * self.scales(data)
        return np.clip(excess, -most, most)

    def expect_squares(self, data: Data[np.ndarray], fitted: np.ndarray) -> np.ndarray:
        """Their squares. A censored row has the one that is to be expected."""
        if not self.is_censored or data.scale is None:
            return self.clip_outliers(data, fitted) ** 2
        excess, side, tail = censoring.find_tails(self, data, fitted)
        return np.where(side == 0, excess**2, tail.square * data.scale[:, None] ** 2)

    def observable(self, data: Data[np.ndarray], fitted: np.ndarray) -> np.ndarray:
        """The curve as it would be recorded, within any limits."""
        if not self.is_censored or data.limits is None:
            return fitted
        return np.clip(fitted, *self.decode(data.limits).swapaxes(0, 1))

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
        if self.is_censored and data.scale is not None:
            # A censored row gives back what the formula takes for its expected square.
            _, side, tail = censoring.find_tails(self, data, fitted)
            taken = (np.log(2 * np.pi * data.scale[:, None] ** 2) + tail.square) / 2
            by_row = np.where(side == 0, by_row, tail.log_share + taken)
        log_determinant = np.where(data.live(), by_row, 0).sum(-1) + self.log_determinant(data)
        variance = 1 if self.known_variance else rss / used
        return log_determinant - (used * np.log(2 * np.pi * variance) + rss / variance) / 2

    def log_density(self, data: Data[np.ndarray], fitted: np.ndarray, noise: Noise) -> np.ndarray:
        """Of each row given those before it, for these `noise_names`. It is zero if left out.

        `fitted` may have further axes before its lanes.
        """
        (held, data), live = self.hold(data, fitted, noise), data.live()
        sigma = 1 if self.known_variance else noise["sigma"][:, None]
        scaled = held.standardised(fitted, data.y, data.weights)[0] / sigma
        by_row = held.log_precision(fitted, data.y, data.weights) - np.log(2 * np.pi * sigma**2) / 2
        if data.rho is not None:
            previous, gaps = whitening.find_neighbours(data)
            phi = whitening.correlate_neighbours(data.rho, gaps)
            before = np.take_along_axis(scaled, np.broadcast_to(previous, scaled.shape), -1)
            scaled = (scaled - phi * before) / np.sqrt(1 - phi * phi)
            by_row = by_row - np.log1p(-phi * phi) / 2
        density = by_row - scaled * scaled / 2
        if self.is_censored:
            side = censoring.sides_of(data)
            density = np.where(side == 0, density, censoring.Tail.at(side * scaled).log_share)
        return np.where(live, density, 0)

    # Its own parameters.

    def hold(
        self, data: Data[np.ndarray], fitted: np.ndarray, noise: Noise
    ) -> "tuple[Likelihood, Data[np.ndarray]]":
        """What the solver sees, with these estimates as constants. Sigma and rho may be missing."""
        held, data = self.hold_variance(data, fitted, noise)
        if self.is_censored and "sigma" in noise:
            data = data.but(scale=noise["sigma"])
        if self.is_serial and "rho" in noise:
            held, data = held.but(is_serial=False), data.but(rho=noise["rho"])
        return held, data

    def hold_variance(
        self, data: Data[np.ndarray], fitted: np.ndarray, noise: Noise
    ) -> "tuple[Likelihood, Data[np.ndarray]]":
        """If it `is_iterated`, one that isn't."""
        return self, data

    def as_constant(self) -> "Likelihood":
        """Constant noise, with the same loss, censoring and correlation."""
        return Likelihood(self.loss, self.known_variance, self.is_censored, self.is_serial)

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
        return self.record(data, fitted + self.unwhiten(data, errors) / gain)

    def record(self, data: Data[np.ndarray], y: np.ndarray) -> np.ndarray:
        """An encoded y as it is held: at its limit, if it is past one."""
        if not self.is_censored or data.limits is None:
            return y
        return np.clip(y, *data.limits.swapaxes(0, 1))


def _censor(excess: Array, gain: Array, rows: Rows, is_scored: bool) -> Terms:
    """With no sigma yet, it is the limit of a small one: a row past its limit costs nothing."""
    assert rows.limits is not None
    side, square = censoring.find_sides(rows.y, rows.limits[0], rows.limits[1]), excess * excess
    if (sigma := rows.scale) is None:
        counts = ~(side * excess > 0)
        square = jnp.where(counts, square, 0)
        return Terms(jnp.where(counts, excess, 0), jnp.where(counts, gain, 0), square, square)
    scaled = excess * (1 / sigma)
    is_seen, tail = side == 0, censoring.Tail.at(side * scaled)
    residual, factor = censoring.as_least_squares(excess, side, sigma, tail)
    cost = jnp.where(is_seen, square, -2 * sigma**2 * tail.log_share)
    square = jnp.where(is_seen, square, sigma**2 * tail.square)
    size = jnp.where(is_seen, abs(excess), _ROOT_SIZE * sigma * tail.square)
    if not is_scored:
        return Terms(residual, gain * factor, cost, square, size=size)
    scores = censoring.Sigma.score(scaled, side, tail)
    return Terms(residual, gain * factor, square, square, None, size, scores, scaled * factor)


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
        limits = self.decode(data.limits) if self.is_censored and data.limits is not None else None
        return data.but(y=y, limits=limits).reweighted(1 / y)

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
        return self.record(data, np.log(fitted) + self.unwhiten(data, errors) / data.weights)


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
        return data.reweighted(1 / sizes_of(data))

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


def sizes_of(data: Data[np.ndarray]) -> np.ndarray:
    """Of y, but never zero."""
    size = np.where(data.live(), abs(np.asarray(data.y, float)), 0)
    least = np.min(size, -1, keepdims=True, where=size > 0, initial=np.inf)
    return np.maximum(size, np.where(least < np.inf, least, 1))


LEAST_SQUARES = Likelihood()
