"""Degrees of freedom, information criteria and the deviance."""

from dataclasses import dataclass

import numpy as np

from jaxfit.pipeline.checked import Fit
from jaxfit.pipeline.covariance import unit_spread
from jaxfit.pipeline.fits import Flag
from jaxfit.records import Lanes
from jaxfit.tolerances import UNRESOLVED


@dataclass(frozen=True)
class Criteria(Lanes):
    """From the likelihood of y itself. What was estimated of the noise counts as a parameter."""

    log_likelihood: np.ndarray
    n_parameters: np.ndarray
    n_points: np.ndarray

    @property
    def aic(self) -> np.ndarray:
        return 2 * self.n_parameters - 2 * self.log_likelihood

    @property
    def aicc(self) -> np.ndarray:
        k, spare = self.n_parameters, self.n_points - self.n_parameters - 1
        with np.errstate(all="ignore"):
            return np.where(spare <= 0, np.inf, self.aic + 2 * k * (k + 1) / spare)

    @property
    def bic(self) -> np.ndarray:
        return self.n_parameters * np.log(self.n_points) - 2 * self.log_likelihood


def rank_of(fit: Fit) -> np.ndarray:
    """How many parameters the data determine, in each lane."""
    if fit.fits.has(Flag.UNIDENTIFIABLE).any() or fit.problem.priors is not None:
        return fit.fits.used - unit_spread(fit).dof
    return np.broadcast_to(fit.problem.n_free, fit.fits.used.shape)


def squares_of(fit: Fit, rank: np.ndarray) -> np.ndarray:
    """The rss that a normal likelihood is given: under a robust loss, its robust counterpart."""
    fits = fit.fits
    rss = fits.rss if fit.problem.likelihood.loss is None else fits.dispersion * (fits.used - rank)
    return np.maximum(rss, UNRESOLVED * fits.rounding + 1e-300)  # Exact fits differ only in size.


@np.errstate(all="ignore")
def criteria(fit: Fit) -> Criteria:
    problem, fits, rank = fit.problem.on_host(), fit.fits, rank_of(fit)
    data, likelihood, live = problem.data, problem.likelihood, problem.data.live()
    extra = (not likelihood.known_variance) + fit.task.problem.likelihood.n_noise_parameters
    weight = np.ones((1, 1)) if data.weight is None else data.weight
    if data.whiten is not None:
        weight = np.diagonal(data.whiten, 0, 1, 2)
    # Only the spread of the noise depends on the curve here. The residuals' part is in the rss.
    fitted = (
        np.zeros((1, 1)) if likelihood.starts_anywhere else problem.curve.values(data.x, fits.theta)
    )
    if likelihood.is_discrete:
        densities = likelihood.log_density(fitted.clip(0), data.y, weight, np.ones(1))
        return Criteria(np.where(live, densities, 0).sum(-1), rank + extra, fits.used)
    constant = np.where(live, likelihood.log_precision(fitted, data.y, weight), 0).sum(-1)
    rss = squares_of(fit, rank)
    variance = 1 if likelihood.known_variance else rss / fits.used
    log_likelihood = constant - (fits.used * np.log(2 * np.pi * variance) + rss / variance) / 2
    return Criteria(log_likelihood, rank + extra, fits.used)


def deviance(fit: Fit) -> np.ndarray:
    """Each lane's cost, without the priors."""
    priors, fits = fit.problem.priors, fit.fits
    return fits.cost - (0 if priors is None else (priors.residuals(fits.theta) ** 2).sum(-1))
