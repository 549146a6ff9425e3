"""Quantities that follow from the parameters, by the delta method: bands and derived values."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxfit.errors import InputError, unknown
from jaxfit.inference.curves import Placement
from jaxfit.inference.widening import Scatter, is_widened
from jaxfit.models.quantities import Quantity
from jaxfit.pipeline.covariance import Covariance, estimate_covariance
from jaxfit.pipeline.scales import robust_deviation
from jaxfit.pipeline.tasks import Fit
from jaxfit.problem.likelihoods import Observed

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
    scatter: Scatter | None = None

    def __post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise unknown("kind of band", self.kind, _KINDS)


@np.errstate(all="ignore")
def band(fit: Fit, covariance: Covariance, at: Placement, wanted: Band) -> Estimate:
    """The curve and its band, each as (lanes, rows): f +/- t sqrt(g'C g + a new y's variance)."""
    curve, likelihood, theta = fit.problem.curve, fit.task.problem.likelihood, fit.fits.theta
    multiplier, fitted = covariance.multiplier(wanted.level), at.values(curve, theta)
    errors, observed = covariance.propagate(at.jacobian(curve, theta)).stderr, None
    if wanted.kind == "prediction":
        weight = find_new_weight(fit, fitted.shape[-1]) if wanted.weight is None else wanted.weight
        noise = fit.fits.noise_by_name
        deviation = likelihood.deviation(fitted, weight, noise) * estimate_sigma(fit)[:, None]
        ratio = 1 if wanted.scatter is None else wanted.scatter.at(at.x[..., 0, at.rows], fitted)
        errors = np.hypot(errors, ratio * deviation)
        observed = Observed(weight, multiplier * deviation, wanted.level, noise)
    half = multiplier * np.where(np.isinf(multiplier), 1, errors)
    return Estimate(fitted, errors, *likelihood.band(fitted, half, observed))


def find_new_weight(fit: Fit, rows: int) -> np.ndarray:
    """That of the data, where each output has but one."""
    data, runs = fit.task.problem.data, fit.plan.layout.outputs.count
    is_correlated = data.whiten is not None
    if data.weight is None and not is_correlated:
        return np.ones(1)
    if not is_correlated:
        weight = np.where(data.live(), data.weight, np.nan)[:, : data.count[0]]
        weight = weight.reshape(len(weight), runs, -1)
        most, least = np.fmax.reduce(weight, -1), np.fmin.reduce(weight, -1)
        if not (most > least).any():
            return np.repeat(most, rows // runs, -1)
    if fit.problem.likelihood.weights_from == "trials":
        raise InputError("The trials vary, so a prediction band needs trials= of the new points.")
    raise InputError(
        "This fit is weighted, so a prediction band needs the sigma= of the new points."
    )


def estimate_sigma(fit: Fit) -> np.ndarray:
    """Of a new standardised residual, which is no outlier."""
    problem, fits = fit.problem, fit.fits
    if problem.likelihood.known_variance:
        return np.ones(1)
    if problem.likelihood.loss is None or problem.data.x_sigma is not None:
        return np.sqrt(fits.dispersion)
    return robust_deviation(problem.residuals(fits.theta), problem.data.live(), problem.n_fitted)


def derive(quantity: Quantity, fit: Fit, covariance: Covariance, level: float) -> Estimate:
    """Each field is (lanes, entries). `covariance` gives the limits, but not `stderr`."""
    lanes, p = (theta := fit.fits.theta).shape
    values, jacobian = quantity.values(theta), quantity.jacobian(theta).reshape(lanes, -1, p)
    found = estimate(values.reshape(lanes, -1), jacobian, covariance, level)
    if not is_widened(fit):
        return found
    return found._replace(stderr=estimate_covariance(fit).propagate(jacobian).stderr)


def estimate(
    values: np.ndarray, jacobian: np.ndarray, covariance: Covariance, level: float
) -> Estimate:
    """Of (lanes, entries) values with these derivatives by theta."""
    errors = covariance.propagate(jacobian).stderr
    half = np.where(errors > 0, covariance.multiplier(level), 0) * errors
    with np.errstate(invalid="ignore"):
        return Estimate(values, errors, values - half, values + half)
