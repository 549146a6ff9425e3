"""`FitResult`."""

import html
import os
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.analysis import intervals, prediction, reference, statistics, wording
from jaxfit.analysis.prediction import Estimate
from jaxfit.analysis.statistics import Spread
from jaxfit.data.columns import Axis, as_numbers
from jaxfit.data.inputs import cluster_codes, new_points
from jaxfit.errors import InputError, printable, unknown
from jaxfit.fitting.options import require_count
from jaxfit.fitting.single import Fit, require_unchanged
from jaxfit.fitting.verdict import FAILURES, flag_names, free_parameters, status_of
from jaxfit.models.model import Model

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Immutable:
    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A {type(self).__name__} is immutable.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)


def read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def as_html(heading: str, table: "pd.DataFrame", notes: list[str]) -> str:
    """For a notebook. MathJax is told to leave a user's dollar signs alone."""
    cells = table.to_html(max_rows=40, float_format="{:.7g}".format)
    text = "<br>".join(map(html.escape, notes))
    body = f"<p><strong>{html.escape(heading)}</strong></p>{cells}<p>{text}</p>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


class FitResult(Immutable):
    """The estimates, their uncertainty and the verdict of one fit. Print it for a summary."""

    _fit: Fit
    _given_spread: Spread | None

    def __init__(self, fit: Fit, spread: Spread | None = None) -> None:
        vars(self).update(_fit=fit, _given_spread=spread)

    @cached_property
    def _spread(self) -> Spread:
        return self._given_spread or statistics.spread_of(self._fit)

    @cached_property
    def _criteria(self) -> tuple[float, float, float]:
        return statistics.information_criteria(self._fit)

    @property
    def _errors(self) -> np.ndarray:
        if self._given_spread:
            return self._given_spread.stderr
        return statistics.standard_errors(
            self._fit.outcome, self._fit.flags, self._fit.task.options
        )[0]

    @property
    def model(self) -> Model:
        return self._fit.task.bound.model

    @property
    def solver(self) -> str:
        return self._fit.task.options.solver_name

    @property
    def params(self) -> dict[str, Any]:
        return self._fit.task.bound.parameters.named(self._fit.theta)

    @property
    def stderr(self) -> dict[str, Any]:
        """Zero for a fixed parameter, and infinite for one that the data can't determine."""
        return self._fit.task.bound.parameters.named(self._errors)

    @cached_property
    def cov(self) -> np.ndarray:
        return read_only(self._spread.covariance)

    @cached_property
    def corr(self) -> np.ndarray:
        errors = self._spread.stderr
        with np.errstate(invalid="ignore"):
            corr = np.where(np.outer(errors, errors) == 0, 0, self.cov / errors / errors[:, None])
        np.fill_diagonal(corr, 1)
        return read_only(np.clip(corr, -1, 1))

    @property
    def success(self) -> bool:
        """True only at a verified stationary point."""
        return not self._fit.flags & FAILURES

    @property
    def status(self) -> str:
        return status_of(self._fit.flags)

    @property
    def flags(self) -> frozenset[str]:
        return frozenset(flag_names(self._fit.flags))

    @property
    def message(self) -> str:
        return wording.message(self._fit)

    @property
    def equation(self) -> str:
        return wording.equation(self._fit)

    @property
    def rss(self) -> float:
        return float(self._fit.outcome.rss[0])

    @property
    def rmse(self) -> float:
        """The square root of `rss / n_points`."""
        return (self.rss / self.n_points) ** 0.5

    @property
    def r2(self) -> float:
        total = float(self._fit.outcome.total[0])
        return 1 - self.rss / total if total > 0 else np.nan

    @property
    def aic(self) -> float:
        return self._criteria[0]

    @property
    def aicc(self) -> float:
        return self._criteria[1]

    @property
    def bic(self) -> float:
        return self._criteria[2]

    @property
    def n_points(self) -> int:
        return int(self._fit.outcome.used[0])

    @property
    def n_omitted(self) -> int:
        return self._fit.task.observed.n_omitted

    @property
    def dof(self) -> int:
        return self.n_points - statistics.rank_of(self._fit)

    @property
    def n_steps(self) -> int:
        return int(self._fit.outcome.steps[0])

    @cached_property
    def fitted(self) -> np.ndarray:
        """The curve at each row that was used."""
        require_unchanged(self._fit)
        problem = self._fit.problem
        return read_only(problem.curve.values(np.asarray(problem.data.x, float), self._fit.theta))

    @cached_property
    def residuals(self) -> np.ndarray:
        """`y - fitted`"""
        return read_only(self._fit.problem.data.y - self.fitted)

    @cached_property
    def history(self) -> np.ndarray:
        """The mean of half the loss, at the start and after each step."""
        outcome = self._fit.outcome
        costs = outcome.cost if outcome.history is None else outcome.history[0, : self.n_steps + 1]
        return read_only(costs / (2 * self.n_points))

    def predict(self, x: Any) -> np.ndarray:
        points, shape = new_points(self._fit.task.observed.layout, x)
        return self._fit.problem.curve.values(points, self._fit.theta).reshape(shape)

    def band(
        self, x: Any, kind: str = "confidence", level: float = 0.95, sigma: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """`(lower, upper)`. A weighted fit's "prediction" band needs the new points' `sigma`."""
        points, shape = new_points(self._fit.task.observed.layout, x)
        half = prediction.half_width(
            self._fit, self._spread, points, kind, level, _new_sigma(sigma, shape)
        )
        centre = self.predict(x)
        return centre - half.reshape(shape), centre + half.reshape(shape)

    def confint(
        self, level: float = 0.95, method: str = "wald", *, n_samples: int = 2000, seed: int = 0
    ) -> "pd.DataFrame":
        """Intervals by parameter. `method` is "wald", "profile" or "bootstrap"."""
        if method not in (methods := ("wald", "profile", "bootstrap")):
            raise unknown("method", method, methods)
        if method == "wald":
            return self._by_parameter(lower=self._wald(level)[0], upper=self._wald(level)[1])
        if self._spread.kind != "standard" or not self.success:
            raise InputError(
                f"A {method} interval needs a successful fit with its standard errors. Use 'wald'."
            )
        require_count("n_samples", n_samples, 2)
        require_unchanged(self._fit)
        if method == "profile":
            lower, upper = intervals.profile(self._fit, self._spread, level)
        else:
            lower, upper = intervals.bootstrap(self._fit, self._spread, level, int(n_samples), seed)
        return self._by_parameter(lower=lower, upper=upper)

    def _wald(self, level: float) -> np.ndarray:
        half = np.where(self._errors > 0, self._spread.multiplier(level), 0) * self._errors
        return np.clip(
            [self._fit.theta - half, self._fit.theta + half], *self._fit.problem.bounds()
        )

    def _by_parameter(self, **columns: np.ndarray) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            columns, pd.Index(self._fit.task.bound.parameters.labels, name="parameter")
        )

    def invert(
        self,
        y: Any,
        level: float = 0.95,
        *,
        within: Any = None,
        kind: str = "confidence",
        sigma: Any = None,
    ) -> Estimate:
        """The x at which the curve reaches `y`. Among several, choose with `within=(low, high)`."""
        layout = self._fit.task.observed.layout
        if within is not None:
            within = np.sort(new_points(layout, within)[0][0])
            if len(within) != 2 or not np.isfinite(within).all():
                raise InputError("within is a pair of finite values of x: (low, high).")
        targets = as_numbers(y, Axis("y"))[0]
        each = [
            prediction.invert(self._fit, self._spread, float(t), level, kind, sigma, within)
            for t in targets.flat
        ]
        found = (
            Estimate(*(np.reshape(part, targets.shape) for part in zip(*each, strict=True)))
            if targets.ndim
            else each[0]
        )
        restore = layout.x[0].restore
        return found._replace(
            value=restore(found.value), lower=restore(found.lower), upper=restore(found.upper)
        )

    def derive(self, quantity: Any, level: float = 0.95) -> Estimate:
        """A formula in the parameters, or a function of them by name, such as `"log(2)/k"`."""
        return prediction.derive(self._fit, self._spread, quantity, level)

    def with_robust_errors(self, kind: str = "hc3", *, cluster: Any = None) -> "FitResult":
        """This fit with sandwich errors: "hc0" to "hc3", or clustered by a label for each row."""
        require_unchanged(self._fit)
        codes = None if cluster is None else cluster_codes(cluster, self._fit.task.observed)
        return FitResult(self._fit, statistics.sandwich_spread(self._fit, kind.lower(), codes))

    def check(self) -> reference.Check:
        """Compare with `lstsq` or, for a nonlinear model, with Gauss-Newton steps made of it."""
        require_unchanged(self._fit)
        return reference.check(self._fit)

    def table(self, level: float = 0.95) -> "pd.DataFrame":
        lower, upper = self._wald(level)
        return self._by_parameter(
            value=self._fit.theta, stderr=self._errors, lower=lower, upper=upper
        )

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
        from jaxfit.files.saved import save

        save(self._fit, self._given_spread, path)

    def _notes(self) -> list[str]:
        fit = self._fit
        loss = "" if fit.problem.loss == "squared" else f", {fit.problem.loss} loss"
        omitted = f" ({self.n_omitted} omitted)" if self.n_omitted else ""
        notes = [
            f"{self.n_points} points{omitted}, {self.dof} degrees of freedom, "
            f"solver {self.solver}{loss}",
            f"RSS {self.rss:.6g}, RMSE {self.rmse:.4g}, R2 {self.r2:.6g}, AICc {self.aicc:.6g}",
            *(
                f"{axis.label} is in {axis.unit}."
                for axis in fit.task.observed.layout.x
                if axis.unit
            ),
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
        return f"{name}{self._fit.task.observed.layout.y} = {self.model.equation}"

    def __repr__(self) -> str:
        fit, rows = self._fit, [["", "value", "stderr", "95% lower", "95% upper"]]
        labels, free = fit.task.bound.parameters.labels, free_parameters(fit.problem)
        for label, value, error, ends, is_free in zip(
            labels[:40], fit.theta, self._errors, self._wald(0.95).T, free, strict=False
        ):
            value, *ends = (wording.to_its_error(number, error) for number in (value, *ends))
            rows.append(
                [label, value, f"{error:.3g}", *ends]
                if is_free
                else [label, value, "fixed", "", ""]
            )
        more = [f"... and {len(labels) - 40} more: see table()"] if len(labels) > 40 else []
        lines = [self._heading(), "", *wording.aligned_rows(rows), *more, "", *self._notes()]
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        return as_html(self._heading(), self.table(), self._notes())

    def __reduce__(self) -> tuple:
        from jaxfit.files.saved import encode

        return _restored, (encode(self._fit, self._given_spread), self.model)


def _restored(document: dict, model: Model) -> FitResult:
    from jaxfit.files.saved import decode

    return FitResult(*decode(document, model))


def load(path: str | os.PathLike[str], model: Any = None) -> FitResult:
    """Read a saved result. One fitted with a Python function needs it again, as `model`."""
    from jaxfit.files.saved import read

    return FitResult(*read(path, model))


def _new_sigma(sigma: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    if sigma is None:
        return None
    sigma = as_numbers(sigma, Axis("sigma"))[0]
    if sigma.shape not in ((), shape) or not (sigma > 0).all():
        raise InputError(
            f"sigma must be positive, and one number or of the new points' shape, {shape}."
        )
    return np.broadcast_to(sigma, shape).ravel()
