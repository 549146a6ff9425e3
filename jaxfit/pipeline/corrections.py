"""Errors where the cost's curvature at the optimum claims more than the data can support.

That happens where a count's mean is at zero, and where a robust scale is so far below the noise
that the fit rests on a few rows. Such a lane's covariance is taken as dispersion * inv(J'W W J),
for the weights W of an equivalent least-squares fit.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxfit.backends.choice import solve
from jaxfit.pipeline.fits import Fits, Flag
from jaxfit.pipeline.probes import MEASURE
from jaxfit.pipeline.scales import robust_deviation
from jaxfit.pipeline.tasks import Fit
from jaxfit.problem.counts import Counts
from jaxfit.problem.likelihoods import LEAST_SQUARES
from jaxfit.problem.losses import Loss, shape_of
from jaxfit.problem.problem import Independent
from jaxfit.records import Lanes, take

_FEW = 0.45  # of the rows, within a robust scale: it is then under 0.6 standard deviations
_VAGUE = 0.15  # the relative error of a loss's mean curvature, past which it is of no use
# A quadrature for the expectation of an even function of a normal residual, which may be narrow.
_NODES = np.geomspace(1e-4, 6, 64)
_SHARES = _NODES * np.exp(-(_NODES**2) / 2) / (_NODES @ np.exp(-(_NODES**2) / 2))


@dataclass(frozen=True)
class Correction(Lanes):
    """The equivalent least-squares fits of some lanes."""

    lanes: np.ndarray
    weight: np.ndarray
    dispersion: np.ndarray
    curvature: np.ndarray  # of the cost, over that of those least squares


def correct(fit: Fit) -> Fit:
    """With the factors, variances and dispersions that its errors should come from."""
    if (correction := find_correction(fit)) is None:
        return fit
    lanes = correction.lanes
    own, plain = fit.fits.take(lanes), fit.problem.take(lanes).with_likelihood(LEAST_SQUARES)
    again = solve(plain.with_data(weight=correction.weight, scale=None), own.theta, MEASURE)
    variance = np.where(np.isinf(own.variance), np.inf, again.variance)
    own = own.but(variance=variance, factor=again.factor, dispersion=correction.dispersion)
    return Fit(fit.task, fit.fits.put(lanes, own))


def find_correction(fit: Fit) -> Correction | None:
    """For the lanes that need one, if any do."""
    given = fit.task.problem
    if given.likelihood.is_discrete:
        return _add_one_count(fit.problem, fit.fits)
    if given.likelihood.loss and given.data.scale is not None and given.data.x_sigma is None:
        return _assume_normal_noise(fit.problem.on_host(), fit.fits)
    return None


@np.errstate(all="ignore")
def _add_one_count(problem: Independent, fits: Fits) -> Correction | None:
    """Rows with no counts can't tell their means from ones that add up to a count.

    So the expected counts m are raised to the level L at which sum(max(L - m, 0)) = 1, and their
    variances follow. An empty background then has the upper limit that its profile gives.
    """
    likelihood = problem.likelihood
    assert isinstance(likelihood, Counts)
    to_edge = np.abs([fits.theta - edge for edge in likelihood.mean_range]).min(0)
    may_vanish = (to_edge**2 < fits.variance) & problem.curve.linear
    is_poisson = fits.noise_by_name.get("alpha", np.ones(1)) == 0  # That bound is no edge.
    on_edge = fits.has(Flag.AT_BOUND) & (~is_poisson | problem.at_bounds(fits.theta).any(1))
    if not len(lanes := np.flatnonzero(on_edge | may_vanish.any(1))):
        return None
    part, own = problem.take(lanes), fits.take(lanes)
    live, trials = part.data.live(), likelihood.count_trials(part.data)
    room = likelihood.room(part.measured.values(own.theta)).clip(0)
    counts = np.where(live, room * trials, np.inf)
    # Filling the k emptiest rows gives the k-th of these levels, and the least is the true one.
    levels = (1 + np.sort(counts).cumsum(-1)) / np.arange(1, counts.shape[-1] + 1)
    level = levels.min(-1, keepdims=True)
    raised = np.maximum(counts, np.minimum(level, trials * np.ptp(likelihood.mean_range) / 2))
    deviation = likelihood.deviation(raised / trials, part.data.weights, own.noise_by_name)
    found = Correction(lanes, np.where(live, 1 / deviation, 0), own.dispersion, np.ones(len(lanes)))
    # A count that fills a single row changes little, and is no sign of an edge.
    matters = (counts < level / 2).any(-1)
    return found.take(np.flatnonzero(matters)) if matters.any() else None


@np.errstate(all="ignore")
def _assume_normal_noise(problem: Independent, fits: Fits) -> Correction | None:
    likelihood, data = problem.likelihood, problem.data
    assert likelihood.loss is not None and data.scale is not None
    residuals, live = problem.residuals(fits.theta), data.live()
    vague = rests_on_few_rows(likelihood.loss, residuals / data.scale, live, problem.n_free)
    if not len(lanes := np.flatnonzero(vague)):
        return None
    part = problem.take(lanes)
    deviation = robust_deviation(residuals[lanes], part.data.live(), part.n_fitted)
    curvature, efficiency = expect_under_normal_noise(likelihood.loss, deviation / data.scale)
    fitted = part.measured.values(fits.theta[lanes])
    gain = likelihood.standardised(fitted, part.data.y, part.data.weights)[1]
    weight = np.where(part.data.live(), gain, 0) * np.sqrt(efficiency)[:, None]
    return Correction(
        lanes, np.broadcast_to(weight, fitted.shape), deviation**2, curvature / efficiency
    )


def rests_on_few_rows(
    loss: Loss, scaled: np.ndarray, live: np.ndarray, n_free: np.ndarray | int
) -> np.ndarray:
    """Whether too few residuals lie within the scale to give the loss's mean curvature."""
    used, inside = live.sum(-1), ((abs(scaled) < 1) & live).sum(-1)
    if not (are_few := inside - n_free < _FEW * (used - n_free)).any():
        return are_few
    lanes = np.flatnonzero(are_few)
    live, used, n_free = (take(np.atleast_1d(a), lanes) for a in (live, used, n_free))
    curvature = shape_of(loss, scaled[lanes]).curvature * live
    mean = curvature.sum(-1) / used
    error_of_sum = np.sqrt((curvature**2).sum(-1) - used * mean**2)
    unspent_sum = used * mean - n_free * (1 - mean)  # The fit has made n_free residuals small.
    are_few[lanes] = error_of_sum >= _VAGUE * unspent_sum
    return are_few


class Expectations(NamedTuple):
    curvature: np.ndarray
    efficiency: np.ndarray  # against least squares


def expect_under_normal_noise(loss: Loss, deviation: np.ndarray) -> Expectations:
    """For residuals r of this standard deviation, in scales, and a loss with the slope 2 psi(r).

    The curvature is E psi' = E[r psi] / E[r**2], by Stein's identity. The efficiency is
    E[r**2] (E psi')**2 / E[psi**2] (Huber, 1964).
    """
    psi = shape_of(loss, deviation[:, None] * _NODES).weight * _NODES
    curvature = (psi * _NODES) @ _SHARES
    return Expectations(curvature, curvature**2 / (psi**2 @ _SHARES))
