"""`FitResult`."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.core import Tracer
from numpy.typing import ArrayLike

from jaxfit.data.columns import Table
from jaxfit.data.predictors import Shape, read_points, read_unknowns
from jaxfit.errors import FitWarning, InputError
from jaxfit.inference import intervals, prediction, reference
from jaxfit.inference.comparison import FTest, lack_of_fit
from jaxfit.inference.curves import Placement, Placer
from jaxfit.inference.intervals import Delta, Intervals, Method
from jaxfit.inference.inverse import Inverse
from jaxfit.inference.likelihood import log_likelihood
from jaxfit.inference.peaks import MEASURES, peaks
from jaxfit.inference.prediction import Band, Estimate
from jaxfit.inference.sandwich import sandwich_covariance
from jaxfit.inference.shared_intervals import find_member_limits
from jaxfit.inference.widening import Scatter
from jaxfit.models.traced import Component
from jaxfit.pipeline.covariance import Covariance
from jaxfit.pipeline.plan import Plan
from jaxfit.pipeline.single import RowSelection, require_unchanged
from jaxfit.pipeline.tasks import Fit
from jaxfit.results import summary
from jaxfit.results.arguments import cluster_numbers, new_weights, output_to_invert
from jaxfit.results.core import as_html
from jaxfit.results.statistics import FitStatistics
from jaxfit.runtime.compile import tracing
from jaxfit.tracing.forms import ONE_OUTPUT

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class FitResult(FitStatistics):
    """The estimates, their uncertainty and the verdict of one fit. Print it for a summary."""

    @cached_property
    def _placer(self) -> Placer:
        return Placer(self._fit)

    def _placed(self, x: object) -> tuple[Placement, Shape]:
        require_unchanged(self._fit)
        points, shape = read_points(self._plan.layout, x)
        return self._placer.at(points), shape

    def _like_y(self, rows: np.ndarray, shape: Shape) -> np.ndarray:
        outputs = self._plan.layout.outputs
        return outputs.restored(rows[0]).reshape(shape + outputs.shape)

    def predict(self, x: object) -> np.ndarray:
        """The curve at new values of x, given as in the fit or as a mapping."""
        at, shape = self._placed(x)
        return self._like_y(at.values(self._fit.problem.curve, self._fit.fits.theta), shape)

    @cached_property
    def _components(self) -> dict[str, Component]:
        x = self._plan.layout.outputs.repeated(self._placer.own)
        return self._plan.traced.components(x, self._fit.fits.theta[0])

    def components(self, x: object) -> dict[str, np.ndarray]:
        """The curve of each part of a sum of models, by name. Any other model is one part."""
        (at, shape), theta = self._placed(x), self._fit.fits.theta
        parts = self._components.items()
        return {name: self._like_y(at.values(part.curve, theta), shape) for name, part in parts}

    def peaks(self) -> "pd.DataFrame":
        """The `center`, `height`, `fwhm` and `area` of each peak-shaped part, with their errors.

        The rows are in order of position. A dip has a negative height and area.
        """
        import pandas as pd

        require_unchanged(self._fit)
        found = peaks(self._placer, self._covariance, self._components)
        columns = [name + suffix for name in MEASURES for suffix in ("", "_stderr")]
        cells = np.reshape(list(found.values()), (-1, len(columns)))
        table = dict(zip(columns, cells.T, strict=True))
        table["center"] = self._plan.layout.x[0].restore(table["center"])
        return pd.DataFrame(table, pd.Index(list(found), name="peak"))

    def band(
        self,
        x: object,
        kind: str = "confidence",
        level: float = 0.95,
        sigma: ArrayLike | None = None,
        *,
        trials: ArrayLike | None = None,
        method: Delta = "auto",
    ) -> tuple[np.ndarray, np.ndarray]:
        """`(lower, upper)`, on the scale of `predict`.

        A "prediction" band needs the new points' `sigma` or `trials`, if those of the fit vary.
        """
        at, shape = self._placed(x)
        wanted = Band(kind, level, new_weights(self._plan, sigma, trials, shape))
        found = self._band(at, wanted, method)
        return self._like_y(found.lower, shape)[()], self._like_y(found.upper, shape)[()]

    def _band(self, at: Placement, wanted: Band, method: Delta = "auto") -> Estimate:
        covariance, scatter = self._band_errors(method, wanted.level)
        return prediction.band(self._fit, covariance, at, replace(wanted, scatter=scatter))

    def _band_errors(self, method: Delta, level: float) -> tuple[Covariance, Scatter | None]:
        covariance = self._choose_covariance(method, level, unbound=False)
        return covariance, self._scatter if method == "auto" else None

    @cached_property
    def _scatter(self) -> Scatter | None:
        return Scatter.of(self._fit)

    def confint(
        self, level: float = 0.95, method: Method = "auto", *, n_samples: int = 2000, seed: int = 0
    ) -> "pd.DataFrame":
        """Intervals by parameter. `method` is "auto", "wald", "profile" or "bootstrap".

        "auto" is Wald's interval, widened if the fit's flags doubt its noise or its signal.
        """
        found = self._limits(Intervals(level, method, n_samples, seed))
        lower, upper = self._plan.parameters.report(found)
        return self._by_parameter(lower=lower, upper=upper)

    def _limits(self, wanted: Intervals) -> np.ndarray:
        """(2, parameters), on theta's scales."""
        if wanted.method == "auto" or wanted.method == "wald":
            covariance = self._choose_covariance(wanted.method, wanted.level)
            return intervals.wald(self._fit, covariance, wanted.level)[:, 0]
        if self._member and self.success:
            return find_member_limits(*self._member, wanted)
        if self._covariance.kind != "standard" or not self.success:
            raise InputError(
                f"A {wanted.method} interval needs a successful fit with its standard errors. "
                "Use 'auto' or 'wald'."
            )
        require_unchanged(self._fit)
        return intervals.limits(self._fit, wanted)[:, 0]

    def _by_parameter(self, **columns: np.ndarray) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(columns, pd.Index(self._plan.parameters.labels, name="parameter"))

    def invert(
        self,
        y: ArrayLike | Table,
        level: float = 0.95,
        *,
        within: object = None,
        kind: str = "confidence",
        sigma: ArrayLike | None = None,
        trials: ArrayLike | None = None,
        output: int | str | None = None,
        covariates: Table | None = None,
        method: Delta = "auto",
    ) -> Estimate:
        """The x at which the curve reaches `y`. Among several, choose with `within=(low, high)`.

        `kind`, `sigma`, `trials` and `method` are those of the band that gives the interval. A
        model with several outputs needs the number or name of one as `output`. A fit with
        covariates needs their values: as `covariates={"drug": "B"}`, or as columns of `y` beside
        its own. In an array, a y that the curve never reaches gives NaN.
        """
        require_unchanged(self._fit)
        layout = self._plan.layout
        run, (targets, settings) = (
            output_to_invert(layout, output),
            read_unknowns(layout, y, covariates),
        )
        if within is not None:
            within = np.sort(read_points(replace(layout, x=layout.x[:1]), within)[0][0])
            if len(within) != 2 or not np.isfinite(within).all():
                raise InputError("within is a pair of finite values of x: (low, high).")
        one_output = self._plan.but(layout=replace(layout, outputs=ONE_OUTPUT))
        weights = new_weights(one_output, sigma, trials, targets.shape)
        covariance, scatter = self._band_errors(method, level)
        errors, wanted = (self._covariance, covariance), Band(kind, level, weights, scatter)
        inverse = Inverse(self._placer, *errors, wanted, run, targets.ravel(), settings, within)
        found = inverse.solve()
        if len(missed := np.flatnonzero(np.isnan(found.value) & ~np.isnan(inverse.y))):
            if not targets.ndim:
                raise InputError(inverse.describe_miss(0))
            reason = inverse.describe_miss(int(missed[0]))
            message = f"{len(missed)} of {targets.size} values of y give NaN. {reason}"
            warnings.warn(message, FitWarning, stacklevel=2)
        shaped = (a.reshape(targets.shape) if targets.ndim else a.item() for a in found)
        value, error, lower, upper, outside = shaped
        restore = layout.x[0].restore
        return Estimate(restore(value), error, restore(lower), restore(upper), outside)

    def derive(
        self, quantity: str | Callable[..., object], level: float = 0.95, *, method: Delta = "auto"
    ) -> Estimate:
        """A formula in the parameters, or a function of them by name, such as `"log(2)/k"`.

        If that gives an array, each field of the estimate is one.
        """
        wanted = self._plan.parameters.quantity(quantity, self._fit.fits.theta[0])
        covariance = self._choose_covariance(method, level)
        found = prediction.derive(wanted, self._fit, covariance, level)[:4]
        return Estimate(*(a.reshape(wanted.shape) if wanted.shape else a.item() for a in found))

    def with_robust_errors(self, kind: str | None = None, *, cluster: object = None) -> "FitResult":
        """This fit with sandwich errors, of the `kind` "hc0" to "hc3".

        `cluster` has a label for each row. The default is "hc3", or with clusters "hc1".
        """
        if self._covariance.kind == "joint":
            raise InputError("With shared parameters, use confint(method='bootstrap') for this.")
        require_unchanged(self._fit)
        numbers = None if cluster is None else cluster_numbers(self._fit, self._rows, cluster)
        covariance = sandwich_covariance(self._fit, kind and str(kind).lower(), numbers)
        return FitResult(Fit(self._fit.task, self._fit.fits, covariance), self._rows)

    def lack_of_fit(self) -> FTest:
        """The F-test against the scatter of replicates. A small `p_value` blames the model."""
        require_unchanged(self._fit)
        return lack_of_fit(self._fit)

    @cached_property
    def _log_likelihood(self) -> Callable[[jax.Array], jax.Array]:
        require_unchanged(self._fit)
        return log_likelihood(self._fit)

    def log_likelihood(self, params: Mapping[str, object]) -> jax.Array | float:
        """Of y, at a dict like `params`, without any priors. JAX can transform this function.

        An estimated variance is integrated out, and the rest of the noise's model is held. The work
        is done in float64. Traced float32 values are refused if their rounding would show.
        """
        parameters, function = self._plan.parameters, self._log_likelihood
        if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(dict(params))):
            return function(parameters.pack(params))
        with tracing():
            return float(function(parameters.pack(params)))

    def check(self) -> reference.Check:
        """Compare with `lstsq` or, for a nonlinear model, with Gauss-Newton steps made of it."""
        require_unchanged(fit := self._fit)
        if self._member:  # The shared parameters are held.
            joint, number = self._member
            shared = joint.given.parts[joint.where[number, 0]].shared
            fit = Fit(
                fit.task.but(problem=fit.task.problem.holding(shared, fit.fits.theta)), fit.fits
            )
        elif self._covariance.kind == "joint":
            raise InputError("This curve was fitted with others. Check it in their result.")
        return reference.check(fit)

    def table(self, level: float = 0.95, method: Method = "auto") -> "pd.DataFrame":
        """Each parameter's value, standard error and interval, as `confint` gives it."""
        lower, upper = self._plan.parameters.report(self._limits(Intervals(level, method)))
        return self._by_parameter(value=self._values, stderr=self._errors, lower=lower, upper=upper)

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        x: str | int | None = None,
        bands: str | Iterable[str] | None = ("confidence", "prediction"),
        level: float = 0.95,
        components: bool = False,
        data: bool = True,
        label: str | None = None,
        logx: bool = False,
        logy: bool = False,
        **style: object,
    ) -> "Axes":
        """The data, curve, bands and equation.

        Args:
            x: The predictor to draw against, by name or number. Without it, several predictors
                give y against the fitted values, and complex y gives a Nyquist plot.
            bands: The kinds to shade, or None. Uneven weights leave out the prediction band.
            components: Whether to draw each part of a sum too.
            data: Whether to draw the points, which an overlay already has.
            label: The curve's name in the legend. By default it is the equation.
            style: Passed to the curve's line, such as `color`.
        """
        from jaxfit.plots.drawing import axes_for
        from jaxfit.plots.fit import curve, look_of

        look = look_of(x=x, bands=bands, level=level, components=components, data=data, **style)
        return curve(self, axes_for(ax, logx, logy), label, look)

    def plot_residuals(
        self, ax: "Axes | None" = None, *, x: str | int | None = None, logx: bool = False
    ) -> "Axes":
        """The residuals, scaled as the fit weighs them, against x or else the fitted values."""
        from jaxfit.plots.drawing import axes_for
        from jaxfit.plots.fit import residuals

        return residuals(self, axes_for(ax, logx), x)

    def plot_qq(self, ax: "Axes | None" = None) -> "Axes":
        """The sorted residuals against those of a normal distribution."""
        from jaxfit.plots.drawing import axes_for
        from jaxfit.plots.fit import quantiles

        return quantiles(self, axes_for(ax))

    def plot_history(self, ax: "Axes | None" = None) -> "Axes":
        """The loss at each step."""
        from jaxfit.plots.fit import history

        return history(self, ax)

    def plot_diagnostics(self, **options: object) -> "Figure":
        """The fit, its residuals and their Q-Q plot in one figure. It takes `plot`'s options."""
        from jaxfit.plots.fit import diagnostics

        return diagnostics(self, **options)

    def plot_contour(
        self, a: str, b: str, ax: "Axes | None" = None, *, levels: Iterable[float] = (0.68, 0.95)
    ) -> "Axes":
        """The joint confidence regions of two parameters, with the others fitted again."""
        from jaxfit.plots.contour import contour

        require_unchanged(self._fit)
        return contour(self, (a, b), ax, levels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit and its data as JSON, for `jaxfit.load`."""
        from jaxfit.files.saved import save

        save(self._fit, self._rows, path)

    def _notes(self) -> list[str]:
        return summary.notes(self)

    def __repr__(self) -> str:
        return summary.text(self, self._notes())

    def _repr_html_(self) -> str:
        return as_html(summary.heading(self), self.table(), self._notes())

    def __reduce__(self) -> tuple:
        from jaxfit.files.saved import encode

        document = encode(self._fit, self._rows)
        return _unpickle, (document, self._plan.but(traced=self._plan.traced.frozen()), self._rows)


def _unpickle(document: dict[str, Any], plan: Plan, rows: RowSelection) -> FitResult:
    from jaxfit.files.saved import restore

    return FitResult(restore(document, plan)[0], rows)
