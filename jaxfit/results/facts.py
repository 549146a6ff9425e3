"""What a `FitResult` holds: the estimates, the verdict and the statistics."""

from functools import cached_property
from typing import Any

import numpy as np

from jaxfit.inference import statistics, wording
from jaxfit.models.model import Model
from jaxfit.pipeline.checked import Fit
from jaxfit.pipeline.covariance import Covariance, reported, spread_of, standard_errors
from jaxfit.pipeline.fits import FAILURES, flag_names, status_of
from jaxfit.pipeline.options import solver_name
from jaxfit.pipeline.single import Rows, require_unchanged
from jaxfit.results.common import Immutable, read_only


class Facts(Immutable):
    _fit: Fit
    _rows: Rows
    _given_spread: Covariance | None  # of theta, where it isn't the fit's own

    def __init__(self, fit: Fit, rows: Rows, spread: Covariance | None = None) -> None:
        vars(self).update(_fit=fit, _rows=rows, _given_spread=spread)

    @cached_property
    def _spread(self) -> Covariance:
        return self._given_spread or spread_of(self._fit)

    @cached_property
    def _criteria(self) -> statistics.Criteria:
        require_unchanged(self._fit)
        return statistics.criteria(self._fit)

    @property
    def _values(self) -> np.ndarray:
        return self._fit.plan.parameters.expanded(self._fit.fits.theta[0])

    @property
    def _errors(self) -> np.ndarray:
        if self._given_spread:
            return reported(self._fit, self._given_spread).stderr[0]
        return standard_errors(self._fit)[0]

    @property
    def _flags(self) -> int:
        return int(self._fit.fits.flags[0])

    @property
    def model(self) -> Model:
        """The model, frozen as it was when it was fitted."""
        return self._fit.plan.traced.model

    @property
    def solver(self) -> str:
        """The name of the solver that ran."""
        return solver_name(self._fit.plan.options.solver_for(self._fit.task.problem))

    @property
    def params(self) -> dict[str, Any]:
        """The estimates by name, in the model's order: floats, arrays or pytrees."""
        return self._fit.plan.parameters.named(self._values)

    @property
    def stderr(self) -> dict[str, Any]:
        """Zero for a fixed parameter, and infinite for one that the data can't determine."""
        return self._fit.plan.parameters.named(self._errors)

    @cached_property
    def cov(self) -> np.ndarray:
        """The covariance of the estimates, in the order of `table()`."""
        return read_only(reported(self._fit, self._spread).covariance[0])

    @cached_property
    def corr(self) -> np.ndarray:
        """Their correlations."""
        errors = np.sqrt(np.diag(self.cov))
        with np.errstate(invalid="ignore"):
            corr = np.where(np.outer(errors, errors) == 0, 0, self.cov / errors / errors[:, None])
        np.fill_diagonal(corr, 1)
        return read_only(np.clip(corr, -1, 1))

    @property
    def noise_power(self) -> float:
        """The power of the curve that the noise follows: estimated, 1 or 0, as `noise` says."""
        power, noise = self._fit.fits.power, self._fit.task.problem.likelihood.noise
        return float(noise != "constant" if power is None else power[0])

    @property
    def success(self) -> bool:
        """True only at a verified stationary point."""
        return not self._flags & FAILURES

    @property
    def status(self) -> str:
        """Either "converged" or the name of the first failure."""
        return status_of(self._flags)

    @property
    def flags(self) -> frozenset[str]:
        """All that the verdict found, such as "at_bound"."""
        return frozenset(flag_names(self._flags))

    @cached_property
    def message(self) -> str:
        """The verdict in words, with what to do about it."""
        return wording.message(self._fit)

    @property
    def equation(self) -> str:
        """The model with its fitted values."""
        return wording.equation(self._fit)

    @property
    def rss(self) -> float:
        """The sum of the squared residuals, each over its sigma. It leaves out any priors."""
        return float(self._fit.fits.rss[0])

    @property
    def rmse(self) -> float:
        """The square root of `rss / n_points`."""
        return (self.rss / self.n_points) ** 0.5

    @property
    def r2(self) -> float:
        """The share of a constant's `rss` that the model removes."""
        total = float(self._fit.fits.total[0])
        return 1 - self.rss / total if total > 0 else np.nan

    @property
    def deviance(self) -> float:
        """For counts, twice the log-likelihood that the fit falls short of a perfect one.

        In general it is the cost that was minimised, without any priors.
        """
        return float(statistics.deviance(self._fit)[0])

    @property
    def aic(self) -> float:
        """Akaike's criterion, from the full likelihood of y."""
        return float(self._criteria.aic[0])

    @property
    def aicc(self) -> float:
        """Akaike's criterion, corrected for a small sample."""
        return float(self._criteria.aicc[0])

    @property
    def bic(self) -> float:
        """The Bayesian information criterion."""
        return float(self._criteria.bic[0])

    @property
    def n_points(self) -> int:
        """The number of residuals. Each output, and each part of a complex value, is one."""
        return int(self._fit.fits.used[0])

    @property
    def n_omitted(self) -> int:
        """The number of residuals that were masked or left out."""
        return self._rows.n_omitted

    @property
    def dof(self) -> int:
        """`n_points`, less the parameters that the data determine."""
        return self.n_points - round(float(statistics.rank_of(self._fit)[0]))

    @property
    def n_steps(self) -> int:
        """The steps of the solver's last run."""
        return int(self._fit.fits.steps[0])

    @cached_property
    def _curve(self) -> np.ndarray:
        require_unchanged(self._fit)
        problem = self._fit.problem
        x = np.asarray(problem.data.x[0, :, : problem.data.count[0]], float)
        return problem.curve.values(x, self._fit.fits.theta[0])

    def _at_used_points(self, rows: np.ndarray) -> np.ndarray:
        outputs, live = (
            self._fit.plan.layout.outputs,
            self._fit.problem.data.live()[0, : len(rows)],
        )
        return read_only(outputs.restored(rows)[live.reshape(outputs.count, -1).any(0)])

    @cached_property
    def fitted(self) -> np.ndarray:
        """The curve at each point that was used."""
        return self._at_used_points(self._curve)

    @cached_property
    def residuals(self) -> np.ndarray:
        """`y - fitted`. Under the binomial loss, y is the share of successes."""
        problem, rows = self._fit.problem, slice(len(self._curve))
        y = problem.likelihood.decode(np.asarray(problem.data.y[0, rows], float))
        return self._at_used_points(np.where(problem.data.live()[0, rows], y, np.nan) - self._curve)

    @cached_property
    def history(self) -> np.ndarray:
        """The mean of half the loss, at the start and after each step."""
        fits = self._fit.fits
        costs = fits.cost if fits.history is None else fits.history[0, : self.n_steps + 1]
        return read_only(costs / (2 * self.n_points))
