"""`FitResult`."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.analysis import intervals, prediction, reference, statistics, wording
from jaxfit.analysis.curves import Placement, Placer
from jaxfit.analysis.intervals import Intervals, Method
from jaxfit.analysis.inverse import Inverse
from jaxfit.analysis.prediction import Band, Estimate
from jaxfit.analysis.sandwich import sandwich_spread
from jaxfit.data.columns import Given, as_numbers
from jaxfit.data.predictors import Shape, new_points
from jaxfit.errors import InputError, printable
from jaxfit.fitting.checked import Fit
from jaxfit.fitting.fits import FAILURES, flag_names, status_of
from jaxfit.fitting.options import solver_name
from jaxfit.fitting.request import Setup
from jaxfit.fitting.single import Rows, require_unchanged
from jaxfit.fitting.spread import Spread, reported, spread_of, standard_errors
from jaxfit.models.model import Model
from jaxfit.results.arguments import cluster_numbers, new_weights, output_to_invert
from jaxfit.results.common import Immutable, as_html, read_only
from jaxfit.tracing.forms import ONE_OUTPUT

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PRINTED = 40  # parameters


class FitResult(Immutable):
    """The estimates, their uncertainty and the verdict of one fit. Print it for a summary."""

    _fit: Fit
    _rows: Rows
    _given_spread: Spread | None  # of theta, where it isn't the fit's own

    def __init__(self, fit: Fit, rows: Rows, spread: Spread | None = None) -> None:
        vars(self).update(_fit=fit, _rows=rows, _given_spread=spread)

    @cached_property
    def _spread(self) -> Spread:
        return self._given_spread or spread_of(self._fit)

    @cached_property
    def _criteria(self) -> statistics.Criteria:
        require_unchanged(self._fit)
        return statistics.criteria(self._fit)

    @property
    def _values(self) -> np.ndarray:
        return self._fit.setup.parameters.expanded(self._fit.fits.theta[0])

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
        return self._fit.setup.traced.model

    @property
    def solver(self) -> str:
        """The name of the solver that ran."""
        return solver_name(self._fit.setup.options.solver_for(self._fit.task.problem))

    @property
    def params(self) -> dict[str, Any]:
        """The estimates by name, in the model's order: floats, arrays or pytrees."""
        return self._fit.setup.parameters.named(self._values)

    @property
    def stderr(self) -> dict[str, Any]:
        """Zero for a fixed parameter, and infinite for one that the data can't determine."""
        return self._fit.setup.parameters.named(self._errors)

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
            self._fit.setup.layout.outputs,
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

    @cached_property
    def _placer(self) -> Placer:
        return Placer(self._fit)

    def _placed(self, x: Given) -> tuple[Placement, Shape]:
        require_unchanged(self._fit)
        points, shape = new_points(self._fit.setup.layout, x)
        return self._placer.at(points), shape

    def _like_y(self, rows: np.ndarray, shape: Shape) -> np.ndarray:
        outputs = self._fit.setup.layout.outputs
        return outputs.restored(rows[0]).reshape(shape + outputs.shape)

    def predict(self, x: Given) -> np.ndarray:
        """The curve at new values of x, given as in the fit or as a mapping."""
        at, shape = self._placed(x)
        return self._like_y(at.values(self._fit.problem.curve, self._fit.fits.theta), shape)

    def band(
        self,
        x: Given,
        kind: str = "confidence",
        level: float = 0.95,
        sigma: Given = None,
        *,
        trials: Given = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """`(lower, upper)`, on the scale of `predict`.

        A "prediction" band needs the new points' `sigma` or `trials`, if those of the fit vary.
        """
        at, shape = self._placed(x)
        wanted = Band(kind, level, new_weights(self._fit.setup, sigma, trials, shape))
        found = prediction.band(self._fit, self._spread, at, wanted)
        return self._like_y(found.lower, shape)[()], self._like_y(found.upper, shape)[()]

    def confint(
        self, level: float = 0.95, method: Method = "wald", *, n_samples: int = 2000, seed: int = 0
    ) -> "pd.DataFrame":
        """Intervals by parameter. `method` is "wald", "profile" or "bootstrap"."""
        lower, upper = self._limits(Intervals(level, method, n_samples, seed))
        return self._by_parameter(lower=lower, upper=upper)

    def _limits(self, wanted: Intervals) -> np.ndarray:
        """(2, parameters)."""
        if wanted.method != "wald":
            if self._spread.kind != "standard" or not self.success:
                raise InputError(
                    f"A {wanted.method} interval needs a successful fit with its standard errors. "
                    "Use 'wald'."
                )
            require_unchanged(self._fit)
        return intervals.limits(self._fit, self._spread, wanted)[:, 0]

    def _wald(self, level: float) -> np.ndarray:
        return intervals.wald(self._fit, self._spread, level)[:, 0]

    def _by_parameter(self, **columns: np.ndarray) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(columns, pd.Index(self._fit.setup.parameters.labels, name="parameter"))

    def invert(
        self,
        y: Given,
        level: float = 0.95,
        *,
        within: Given = None,
        kind: str = "confidence",
        sigma: Given = None,
        trials: Given = None,
        output: int | str | None = None,
    ) -> Estimate:
        """The x at which the curve reaches `y`. Among several, choose with `within=(low, high)`.

        `kind`, `sigma` and `trials` are those of the band that gives the interval. A model with
        several outputs needs the number or name of one as `output`.
        """
        require_unchanged(self._fit)
        layout, targets = self._fit.setup.layout, np.ma.filled(as_numbers(y, "y"), np.nan)
        run = output_to_invert(layout, output)
        if within is not None:
            within = np.sort(new_points(layout, within)[0][0])
            if len(within) != 2 or not np.isfinite(within).all():
                raise InputError("within is a pair of finite values of x: (low, high).")
        one_output = self._fit.setup.but(layout=replace(layout, outputs=ONE_OUTPUT))
        weights = new_weights(one_output, sigma, trials, targets.shape)
        parts = np.empty((5, targets.size))
        for i, target in enumerate(targets.flat):
            wanted = Band(kind, level, None if weights is None else weights[i])
            parts[:, i] = Inverse(self._placer, self._spread, wanted, run).of(target, within)
        value, error, lower, upper, outside = parts.reshape(5, *targets.shape)
        found = [value, error, lower, upper, outside > 0]
        value, error, lower, upper, outside = (a if a.ndim else a.item() for a in found)
        restore = layout.x[0].restore
        return Estimate(restore(value), error, restore(lower), restore(upper), outside)

    def derive(self, quantity: str | Callable[..., Given], level: float = 0.95) -> Estimate:
        """A formula in the parameters, or a function of them by name, such as `"log(2)/k"`.

        If that gives an array, each field of the estimate is one.
        """
        theta = self._fit.fits.theta
        wanted = self._fit.setup.parameters.quantity(quantity, theta[0])
        found = prediction.derive(wanted, theta, self._spread, level)[:4]
        return Estimate(*(a.reshape(wanted.shape) if wanted.shape else a.item() for a in found))

    def with_robust_errors(self, kind: str | None = None, *, cluster: Given = None) -> "FitResult":
        """This fit with sandwich errors, of the `kind` "hc0" to "hc3".

        `cluster` has a label for each row. The default is "hc3", or with clusters "hc1".
        """
        require_unchanged(self._fit)
        numbers = None if cluster is None else cluster_numbers(self._fit, self._rows, cluster)
        spread = sandwich_spread(self._fit, kind and str(kind).lower(), numbers)
        return FitResult(self._fit, self._rows, spread)

    def check(self) -> reference.Check:
        """Compare with `lstsq` or, for a nonlinear model, with Gauss-Newton steps made of it."""
        require_unchanged(self._fit)
        return reference.check(self._fit)

    def table(self, level: float = 0.95) -> "pd.DataFrame":
        lower, upper = self._wald(level)
        return self._by_parameter(value=self._values, stderr=self._errors, lower=lower, upper=upper)

    def plot(self, ax: "Axes | None" = None, **options: Any) -> "Axes":
        """The data, curve, bands and equation. See `jaxfit.plots.fit.curve` for the options."""
        from jaxfit.plots.fit import curve

        return curve(self, ax, **options)

    def plot_residuals(self, ax: "Axes | None" = None) -> "Axes":
        from jaxfit.plots.fit import residuals

        return residuals(self, ax)

    def plot_qq(self, ax: "Axes | None" = None) -> "Axes":
        from jaxfit.plots.fit import quantiles

        return quantiles(self, ax)

    def plot_history(self, ax: "Axes | None" = None) -> "Axes":
        from jaxfit.plots.fit import history

        return history(self, ax)

    def plot_diagnostics(self, **options: Any) -> "Figure":
        """The fit, its residuals and their Q-Q plot in one figure."""
        from jaxfit.plots.fit import diagnostics

        return diagnostics(self, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit and its data as JSON, for `jaxfit.load`."""
        from jaxfit.files.saved import Saved, save

        save(Saved(self._fit, self._rows, self._given_spread), path)

    def _notes(self) -> list[str]:
        fit = self._fit
        likelihood = fit.task.problem.likelihood
        loss = "" if likelihood.loss_name == "squared" else f", {likelihood.loss_name} loss"
        loss += "" if likelihood.noise == "constant" else f", {likelihood.noise} noise"
        omitted = f" ({self.n_omitted} omitted)" if self.n_omitted else ""
        notes = [
            f"{self.n_points} points{omitted}, {self.dof} degrees of freedom, "
            f"solver {self.solver}{loss}",
            f"RSS {self.rss:.6g}, RMSE {self.rmse:.4g}, R2 {self.r2:.6g}, AICc {self.aicc:.6g}",
            *(f"{axis.label} is in {axis.unit}." for axis in fit.setup.layout.x if axis.unit),
        ]
        if self._spread.kind != "standard":
            notes.append(f"The standard errors are {self._spread.kind}.")
        if self.success and (pattern := statistics.residual_pattern(fit)) is not None:
            notes.append(
                f"The residuals are strongly patterned (Durbin-Watson {pattern:.2g}): the model "
                "may be missing something, and the errors may be too small."
            )
        return [*notes, self.message]

    def _heading(self) -> str:
        name = (
            f"{self.model.name}: "
            if self.model.formula and self.model.name != self.model.equation
            else ""
        )
        return f"{name}{self._fit.setup.layout.y} = {self.model.equation}"

    def __repr__(self) -> str:
        fit, rows = self._fit, [["", "value", "stderr", "95% lower", "95% upper"]]
        parameters = fit.setup.parameters
        labels, free = parameters.labels, np.append(fit.problem.free[0], True)[parameters.positions]
        for label, value, error, ends, is_free in zip(
            labels[:_MOST_PRINTED],
            self._values,
            self._errors,
            self._wald(0.95).T,
            free,
            strict=False,
        ):
            value, *ends = (wording.to_its_error(number, error) for number in (value, *ends))
            rows.append(
                [label, value, f"{error:.3g}", *ends]
                if is_free
                else [label, value, "fixed", "", ""]
            )
        more = (
            [f"... and {len(labels) - _MOST_PRINTED} more: see table()"]
            if len(labels) > _MOST_PRINTED
            else []
        )
        lines = [self._heading(), "", *wording.aligned_rows(rows), *more, "", *self._notes()]
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        return as_html(self._heading(), self.table(), self._notes())

    def __reduce__(self) -> tuple:
        from jaxfit.files.saved import Saved, encode

        document = encode(Saved(self._fit, self._rows, self._given_spread))
        return _unpickled, (
            document,
            self._fit.setup.but(traced=self._fit.setup.traced.frozen()),
            self._rows,
        )


def _unpickled(document: dict[str, Any], setup: Setup, rows: Rows) -> FitResult:
    from jaxfit.files.saved import restored

    saved = restored(document, setup)
    return FitResult(saved.fit, rows, saved.spread)
