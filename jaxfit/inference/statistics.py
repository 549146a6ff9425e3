"""Degrees of freedom, information criteria and the deviance."""

from dataclasses import dataclass

import numpy as np

from jaxfit.pipeline.covariance import unscaled_covariance
from jaxfit.pipeline.fits import Flag
from jaxfit.pipeline.tasks import Fit
from jaxfit.records import Lanes
from jaxfit.solvers.orthogonal import at_feet
from jaxfit.tolerances import UNRESOLVED


@dataclass(frozen=True)
class Criteria(Lanes):
    """From the likelihood of y itself. What was estimated of the noise counts as a parameter.

    AIC is 2 k - 2 log L (Akaike, 1974), AICc adds 2 k (k + 1) / (n - k - 1) (Hurvich and Tsai,
    1989), and BIC is k log n - 2 log L (Schwarz, 1978).
    """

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
        return fit.fits.used - unscaled_covariance(fit).dof
    return np.broadcast_to(fit.problem.n_free, fit.fits.used.shape)


def squares_of(fit: Fit, rank: np.ndarray) -> np.ndarray:
    """The rss that a normal likelihood is given: under a robust loss, its robust counterpart."""
    fits = fit.fits
    if fit.problem.likelihood.is_discrete:
        return deviance(fit)
    rss = fits.rss if fit.problem.likelihood.loss is None else fits.dispersion * (fits.used - rank)
    return np.maximum(rss, UNRESOLVED * fits.rounding + 1e-300)  # Exact fits differ only in size.


@np.errstate(all="ignore")
def criteria(fit: Fit) -> Criteria:
    problem, fits, rank = fit.problem.on_host(), fit.fits, rank_of(fit)
    likelihood = problem.likelihood
    n_noise = (not likelihood.known_variance) + len(fit.task.problem.likelihood.parameter_names)
    # Where the noise doesn't depend on the curve, the rss says all that the curve would.
    fitted = np.zeros((1, 1)) if likelihood.starts_anywhere else problem.measured.values(fits.theta)
    block = problem.measured
    if problem.data.x_sigma is not None and fit.plan.options.aic_counts_x_sigma:
        block = at_feet(block, fits.theta)  # An error in x adds to y's variance, by the slope.
    value = likelihood.log_likelihood(block.data, fitted, squares_of(fit, rank), fits.used)
    return Criteria(value, rank + n_noise, fits.used)


def deviance(fit: Fit) -> np.ndarray:
    """Each lane's cost, without the priors."""
    priors, fits = fit.problem.priors, fit.fits
    return fits.cost - (0 if priors is None else (priors.residuals(fits.theta) ** 2).sum(-1))
