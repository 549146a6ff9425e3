"""What a `FitResult` holds: the estimates, the verdict and the statistics."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from jaxfit.data.predictors import Shape
from jaxfit.inference import statistics, wording
from jaxfit.inference.intervals import Delta, choose_covariance
from jaxfit.inference.widening import is_widened
from jaxfit.models.model import Model
from jaxfit.pipeline.covariance import (
    Covariance,
    add_ties,
    estimate_covariance,
    require_level,
    standard_errors,
)
from jaxfit.pipeline.fits import Fits, flag_names
from jaxfit.pipeline.options import solver_name
from jaxfit.pipeline.shared.fit import SharedFit
from jaxfit.pipeline.single import RowSelection, require_unchanged
from jaxfit.pipeline.tasks import Fit
from jaxfit.results.core import Result, read_only


class FitStatistics(Result[float, bool, str]):
    _fit: Fit
    _rows: RowSelection
    _member: tuple[SharedFit, int] | None  # a shared fit, and this curve's number in it

    def __init__(
        self, fit: Fit, rows: RowSelection, member: tuple[SharedFit, int] | None = None
    ) -> None:
        self.__dict__.update(_fit=fit, _plan=fit.plan, _rows=rows, _member=member)

    @cached_property
    def _covariance(self) -> Covariance:
        return estimate_covariance(self._fit)

    @cached_property
    def _covariances(self) -> dict[tuple[Delta, float, bool], Covariance]:
        return {}

    def _choose_covariance(self, method: Delta, level: float, unbound: bool = True) -> Covariance:
        require_level(level)
        if method == "auto" and not is_widened(self._fit):
            return self._covariance
        if (key := (method, level, unbound)) not in self._covariances:
            if method == "auto":
                require_unchanged(self._fit)
            self._covariances[key] = choose_covariance(self._fit, *key)
        return self._covariances[key]

    @property
    def _lanes(self) -> Fits:
        return self._fit.fits

    def _shaped(self, array: np.ndarray) -> float | bool | str:
        return array.item()

    def _gather(self, function: Callable[[Fit], np.ndarray], tail: Shape = ()) -> np.ndarray:
        require_unchanged(self._fit)
        return function(self._fit)

    @property
    def _values(self) -> np.ndarray:
        return self._plan.parameters.report(self._entries)

    @property
    def _entries(self) -> np.ndarray:
        return self._plan.parameters.expand(self._fit.fits.theta[0])

    @property
    def _errors(self) -> np.ndarray:
        return self._plan.parameters.report_errors(standard_errors(self._fit)[0], self._entries)

    @property
    def model(self) -> Model:
        """The model, frozen as it was when it was fitted."""
        return self._plan.traced.model

    @property
    def solver(self) -> str:
        """The name of the solver that ran."""
        return solver_name(self._plan.options.solver_for(self._fit.task.problem))

    @property
    def params(self) -> dict[str, Any]:
        """The estimates by name, in the model's order: floats, arrays or pytrees."""
        return self._plan.parameters.named(self._values)

    @property
    def stderr(self) -> dict[str, Any]:
        """Zero for a fixed parameter, and infinite for one that the data can't determine."""
        return self._plan.parameters.named(self._errors)

    @cached_property
    def cov(self) -> np.ndarray:
        """The covariance of the estimates, in the order of `table()`."""
        found = add_ties(self._fit, self._covariance)
        stretch = self._plan.parameters.report_errors(np.ones(len(self._entries)), self._entries)
        return read_only(found.but(root=found.root * stretch[:, None]).matrix[0])

    @cached_property
    def corr(self) -> np.ndarray:
        """Their correlations."""
        errors = np.sqrt(np.diag(self.cov))
        with np.errstate(invalid="ignore"):
            corr = np.where(np.outer(errors, errors) == 0, 0, self.cov / errors / errors[:, None])
        np.fill_diagonal(corr, 1)
        return read_only(np.clip(corr, -1, 1))

    @property
    def flags(self) -> frozenset[str]:
        """All that the verdict found, such as "at_bound"."""
        return frozenset(flag_names(int(self._lanes.flags[0])))

    @cached_property
    def message(self) -> str:
        """The verdict in words, with what to do about it."""
        return wording.message(self._fit)

    @property
    def equation(self) -> str:
        """The model with its fitted values."""
        return wording.equation(self._fit)

    @property
    def rmse(self) -> float:
        """The square root of `rss / n_points`."""
        return (self.rss / self.n_points) ** 0.5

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

    @cached_property
    def _curve(self) -> np.ndarray:
        require_unchanged(self._fit)
        problem = self._fit.problem
        x = np.asarray(problem.data.x[0, :, : problem.data.count[0]], float)
        return problem.curve.values(x, self._fit.fits.theta[0])

    def _at_used_points(self, rows: np.ndarray) -> np.ndarray:
        outputs, live = (self._plan.layout.outputs, self._fit.problem.data.live()[0, : len(rows)])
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
        costs = fits.cost if fits.history is None else fits.history[0, : int(fits.steps[0]) + 1]
        return read_only(costs / (2 * self.n_points))
