"""Errors where the cost's curvature at the optimum claims more than the data can support.

That happens where a count's mean is at zero, and where a robust scale is so far below the noise
that the fit rests on a few rows. Such lanes are measured again, as least squares with fair weights.
"""

from dataclasses import dataclass

import numpy as np

from jaxfit.backends.choice import solve
from jaxfit.pipeline.checked import Fit
from jaxfit.pipeline.edges import MEASURE
from jaxfit.pipeline.fits import Flag
from jaxfit.problem.counts import Binomial, Counts
from jaxfit.problem.likelihoods import Likelihood
from jaxfit.problem.losses import Loss, Shape
from jaxfit.problem.problem import Independent
from jaxfit.records import Lanes
from jaxfit.runtime.compile import call
from jaxfit.runtime.devices import host_device
from jaxfit.search.survey import median

_NORMAL_MEDIAN = 0.6745  # of an absolute value, in standard deviations
_FEW = 0.45  # of the rows, within a robust scale: it is then under 0.6 standard deviations
_VAGUE = 0.15  # the relative error of a loss's mean curvature, past which it is of no use
_NORMAL = np.geomspace(1e-4, 6, 64)  # residuals for a normal expectation, which may be narrow
_NORMAL_SHARES = _NORMAL * np.exp(-(_NORMAL**2) / 2) / (_NORMAL @ np.exp(-(_NORMAL**2) / 2))
_LEAST_SIZE = 1 << 12  # of an array for a loss's kernel, so that few are compiled


@dataclass(frozen=True)
class Fair(Lanes):
    """Weights under which least squares has the errors that these lanes deserve."""

    lanes: np.ndarray
    weight: np.ndarray
    dispersion: np.ndarray
    curvature: np.ndarray  # of the cost, over that of those least squares


def supported(fit: Fit) -> Fit:
    """With the factors, variances and dispersions that its errors should come from."""
    if (fair := fair_weights(fit)) is None:
        return fit
    fits, own = fit.fits, fit.fits.take(fair.lanes)
    plain = fit.problem.take(fair.lanes).with_likelihood(Likelihood())
    again = solve(plain.with_data(weight=fair.weight, scale=None), own.theta, MEASURE)
    variance = np.where(np.isinf(own.variance), np.inf, again.variance)
    own = own.but(variance=variance, factor=again.factor, dispersion=fair.dispersion)
    return Fit(fit.task, fits.put(fair.lanes, own))


def fair_weights(fit: Fit) -> Fair | None:
    """For the lanes that need them, if any do."""
    problem = fit.task.problem
    if problem.likelihood.is_discrete:
        return _with_one_more_count(fit)
    if problem.data.scale is not None and problem.data.x_sigma is None:
        return _under_normal_noise(fit)
    return None


@np.errstate(all="ignore")
def _with_one_more_count(fit: Fit) -> Fair | None:
    """Rows with no counts can't tell their means from ones that add up to a count.

    So one count is poured into the emptiest rows, and their variances follow. An empty background
    then has the upper limit that its profile gives.
    """
    fits, likelihood = fit.fits, fit.problem.likelihood
    assert isinstance(likelihood, Counts)
    margin = abs(fits.theta)
    if isinstance(likelihood, Binomial):
        margin = np.minimum(margin, abs(1 - fits.theta))
    may_vanish = (margin**2 < fits.variance) & fit.problem.curve.linear
    lanes = np.flatnonzero(fits.has(Flag.AT_BOUND) | may_vanish.any(1))
    if not len(lanes):
        return None
    data = fit.problem.data.take(lanes)
    live, trials = data.live(), 1.0 if data.weight is None else data.weight**2
    room = likelihood.room(fit.problem.curve.values(np.asarray(data.x, float), fits.theta[lanes]))
    counts = np.where(live, room.clip(0) * trials, np.inf)
    levels = (1 + np.sort(counts).cumsum(-1)) / np.arange(1, counts.shape[-1] + 1)
    level = levels.min(-1, keepdims=True)
    variance = np.maximum(counts, level) / trials**2
    if isinstance(likelihood, Binomial):
        variance *= 1 - room
    weight = np.where(live, variance**-0.5, 0)
    fair = Fair(lanes, weight, fits.dispersion[lanes], np.ones(len(lanes)))
    # A count that fills a single row changes little, and is no sign of an edge.
    matters = (counts < level / 2).any(-1)
    return fair.take(np.flatnonzero(matters)) if matters.any() else None


@np.errstate(all="ignore")
def _under_normal_noise(fit: Fit) -> Fair | None:
    """The few residuals within a small scale can't give the loss's mean curvature.

    The fit has made some of them small. So it is found for normal noise of the residuals' size.
    """
    problem, fits = fit.problem.on_host(), fit.fits
    loss, scale, live = problem.likelihood.loss, problem.data.scale, problem.data.live()
    assert loss is not None and scale is not None
    residuals = problem.residuals(fits.theta)
    inside = ((abs(residuals) < scale) & live).sum(-1)
    if not (few := inside - problem.n_free < _FEW * (fits.used - problem.n_free)).any():
        return None
    curvature = shape_of(loss, residuals / scale).curvature * live
    mean = curvature.sum(-1) / fits.used
    doubt = np.sqrt((curvature**2).sum(-1) - fits.used * mean**2)
    left = fits.used * mean - problem.n_free * (1 - mean)
    if not len(lanes := np.flatnonzero(few & (doubt >= _VAGUE * left))):
        return None
    part = problem.take(lanes)
    size = typical_residual(part, residuals[lanes])
    slope = shape_of(loss, size[:, None] * _NORMAL / scale).weight * _NORMAL
    expected = (slope * _NORMAL) @ _NORMAL_SHARES  # the curvature, by Stein's identity
    efficiency = expected**2 / (slope**2 @ _NORMAL_SHARES)
    data = part.data
    given = np.ones(1) if data.weight is None else data.weight
    fitted = part.curve.values(data.x, fits.theta[lanes])
    gain = np.where(data.live(), part.likelihood.standardised(fitted, data.y, given)[1], 0)
    weight = np.broadcast_to(gain * np.sqrt(efficiency)[:, None], fitted.shape)
    return Fair(lanes, weight, size**2, expected / efficiency)


def typical_residual(problem: Independent, residuals: np.ndarray) -> np.ndarray:
    """Their standard deviation but for outliers, leaving out the least, which the fit has used."""
    used_up = max(int(problem.free.sum(-1).max()) - 1, 0)
    return median(abs(residuals), problem.data.live(), used_up) / _NORMAL_MEDIAN


def shape_of(loss: Loss, scaled: np.ndarray) -> Shape:
    """A loss at these scaled residuals, as NumPy arrays."""
    padded = np.zeros(max(1 << (scaled.size - 1).bit_length(), _LEAST_SIZE))
    padded[: scaled.size] = scaled.ravel()
    parts = call((loss, padded.size), lambda: loss.unit_shape, [padded], host_device())
    return Shape(*(np.asarray(part)[: scaled.size].reshape(scaled.shape) for part in parts))
