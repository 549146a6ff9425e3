"""Quantities that follow from the parameters, by the delta method: bands and derived values."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxfit.errors import InputError, unknown
from jaxfit.inference.curves import Placement
from jaxfit.models.quantities import Quantity
from jaxfit.pipeline.checked import Fit
from jaxfit.pipeline.covariance import Covariance
from jaxfit.pipeline.support import typical_residual
from jaxfit.problem.counts import Binomial, Counts
from jaxfit.problem.likelihoods import LogNormal

_KINDS = ("confidence", "prediction")


class Estimate(NamedTuple):
    """A value, its standard error and its confidence interval: numbers, dates or arrays."""

    value: Any
    stderr: Any
    lower: Any
    upper: Any
    extrapolated: Any = False  # an inverse that lies outside the data


@dataclass(frozen=True)
class Band:
    """What is asked of a band. `weight` is that of the new rows, as the likelihood encodes it."""

    kind: str
    level: float
    weight: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise unknown("kind of band", self.kind, _KINDS)


@np.errstate(all="ignore")
def band(fit: Fit, spread: Covariance, at: Placement, wanted: Band) -> Estimate:
    """The curve and its band, each as (lanes, rows)."""
    curve, likelihood, theta = fit.problem.curve, fit.problem.likelihood, fit.fits.theta
    multiplier, fitted = spread.multiplier(wanted.level), at.values(curve, theta)
    errors, noise = spread.of(at.jacobian(curve, theta)).stderr, np.zeros(1)
    if wanted.kind == "prediction":
        weight = _new_weight(fit, fitted.shape[-1]) if wanted.weight is None else wanted.weight
        noise = _noise(fit, fitted, weight)
        errors = np.hypot(errors, noise)
    half = multiplier * np.where(np.isinf(multiplier), 1, errors)
    if isinstance(likelihood, LogNormal):
        factor = np.exp(half / fitted)
        return Estimate(fitted, errors, fitted / factor, fitted * factor)
    if not isinstance(likelihood, Counts):
        return Estimate(fitted, errors, fitted - half, fitted + half)
    # The noise has its own quantiles. What the curve's error adds to the width moves the mean.
    shift, most = half - multiplier * noise, 1 if isinstance(likelihood, Binomial) else np.inf
    ends = np.clip([fitted - shift, fitted + shift], 0, most)
    if wanted.kind == "prediction":
        tails = (1 - wanted.level) / 2, (1 + wanted.level) / 2
        counts = [likelihood.quantile(e, weight, tail) for e, tail in zip(ends, tails, strict=True)]
        ends = np.where(np.isinf(ends), ends, counts)
    return Estimate(fitted, errors, *ends)


def _new_weight(fit: Fit, rows: int) -> np.ndarray:
    """That of the data, where each output has but one."""
    data, runs = fit.task.problem.data, fit.plan.layout.outputs.count
    if data.weight is None and data.whiten is None:
        return np.ones(1)
    if data.weight is not None and data.whiten is None:
        weight = np.where(data.live(), data.weight, np.nan)[:, : data.count[0]]
        weight = weight.reshape(len(weight), runs, -1)
        most, least = np.fmax.reduce(weight, -1), np.fmin.reduce(weight, -1)
        if not (most > least).any():
            return np.repeat(most, rows // runs, -1)
    if fit.problem.likelihood.is_discrete:
        raise InputError("The trials vary, so a prediction band needs trials= of the new points.")
    raise InputError(
        "This fit is weighted, so a prediction band needs the sigma= of the new points."
    )


def _noise(fit: Fit, fitted: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The standard deviation of a new observation, which is no outlier."""
    likelihood, fits = fit.problem.likelihood, fit.fits
    if isinstance(likelihood, Counts):
        variance = fitted * (1 - fitted) if isinstance(likelihood, Binomial) else fitted
        return np.sqrt(variance.clip(0)) / weight
    unit = 1 / abs(likelihood.standardised(fitted, fitted, weight)[1])
    if fits.power is not None:  # The solver had this among its weights.
        unit = unit * abs(fitted) ** fits.power[:, None]
    if likelihood.known_variance:
        return unit
    if likelihood.loss is None or fit.problem.data.x_sigma is not None:
        return unit * np.sqrt(fits.dispersion)[:, None]
    return unit * typical_residual(fit.problem, fit.problem.residuals(fits.theta))[:, None]


def derive(quantity: Quantity, theta: np.ndarray, spread: Covariance, level: float) -> Estimate:
    """Each field is (lanes, entries)."""
    lanes, p = theta.shape
    values = quantity.values(theta).reshape(lanes, -1)
    return estimate(values, quantity.jacobian(theta).reshape(lanes, -1, p), spread, level)


def estimate(
    values: np.ndarray, jacobian: np.ndarray, spread: Covariance, level: float
) -> Estimate:
    """Of (lanes, entries) values with these derivatives by theta."""
    errors = spread.of(jacobian).stderr
    half = np.where(errors > 0, spread.multiplier(level), 0) * errors
    with np.errstate(invalid="ignore"):
        return Estimate(values, errors, values - half, values + half)
