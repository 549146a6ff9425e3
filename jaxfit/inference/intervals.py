"""Confidence intervals for the reported parameters of each lane, by any method."""

import warnings
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from jaxfit.errors import FitWarning, require_count, unknown
from jaxfit.inference.bootstrap import bootstrap
from jaxfit.inference.profile import cost_variance, profile
from jaxfit.inference.widening import widen
from jaxfit.pipeline.covariance import Covariance, add_ties, estimate_covariance, require_level
from jaxfit.pipeline.fits import FAILURES
from jaxfit.pipeline.tasks import Fit

Delta = Literal["auto", "wald"]  # the methods that need only a covariance
Method = Literal[Delta, "profile", "bootstrap"]
_MOST_FAILED = 0.05  # of the resamples, without a warning


@dataclass(frozen=True)
class Intervals:
    """What is asked of them."""

    level: float
    method: Method = "auto"
    n_samples: int = 2000
    seed: int = 0

    def __post_init__(self) -> None:
        require_level(self.level)
        if self.method not in get_args(Method):
            raise unknown("method", self.method, get_args(Method))
        require_count("n_samples", self.n_samples, 2)
        require_count("seed", self.seed, 0)

    @property
    def needs_refits(self) -> bool:
        return self.method not in get_args(Delta)


def choose_covariance(fit: Fit, method: Delta, level: float, unbound: bool = True) -> Covariance:
    """Of theta. `unbound` is as for `widen`."""
    require_level(level)
    if method not in get_args(Delta):
        raise unknown("method", method, get_args(Delta))
    return widen(fit, level, unbound) if method == "auto" else estimate_covariance(fit)


def limits(fit: Fit, wanted: Intervals) -> np.ndarray:
    """(2, lanes, parameters). A lane that failed has only Wald's, and otherwise NaN."""
    if wanted.method == "auto" or wanted.method == "wald":
        return wald(fit, choose_covariance(fit, wanted.method, wanted.level), wanted.level)
    usual = wald(fit, covariance := estimate_covariance(fit), wanted.level)
    failed = fit.fits.has(FAILURES)
    found = np.where(failed[:, None], np.nan, usual)
    if wanted.method == "profile":
        return profile(fit, covariance, wanted.level, found, cost_variance(fit))
    lost = 0.0
    for lane in np.flatnonzero(~failed).tolist():
        found[:, lane], share = bootstrap(
            fit.alone(lane), wanted.level, usual[:, lane], int(wanted.n_samples), int(wanted.seed)
        )
        lost = max(lost, share)
    warn_of_failures(lost)
    return within_bounds(fit, found)


def warn_of_failures(share: float) -> None:
    if share > _MOST_FAILED:
        message = f"{share:.0%} of a fit's resamples failed. Prefer method='profile'."
        warnings.warn(message, FitWarning, stacklevel=4)


def wald(fit: Fit, covariance: Covariance, level: float) -> np.ndarray:
    """(2, lanes, parameters)."""
    values, errors = fit.plan.parameters.expand(fit.fits.theta), add_ties(fit, covariance).stderr
    half = np.where(errors > 0, covariance.multiplier(level), 0) * errors
    return within_bounds(fit, np.array([values - half, values + half]))


def within_bounds(fit: Fit, limits: np.ndarray) -> np.ndarray:
    """A tied parameter has none of its own."""
    problem, positions = fit.task.problem, fit.plan.parameters.positions
    lower = np.where(positions < 0, -np.inf, problem.lower[:, positions])
    return np.clip(limits, lower, np.where(positions < 0, np.inf, problem.upper[:, positions]))
