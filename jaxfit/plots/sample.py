"""One curve's measurements, and what they are drawn against."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxfit.data.predictors import Layout
from jaxfit.errors import unknown
from jaxfit.pipeline.single import require_unchanged
from jaxfit.pipeline.tasks import Fit
from jaxfit.plots.drawing import keep_zero, label, mark_censored, points
from jaxfit.problem.censoring import sides_of
from jaxfit.problem.data import Data
from jaxfit.problem.likelihoods import Likelihood

Predictor = str | int | None


@dataclass(frozen=True)
class Sample:
    """A run is one output, or one part of a complex one."""

    layout: Layout
    x: np.ndarray  # (predictors, points)
    y: np.ndarray  # (runs, points), on the curve's scale, and NaN where it was left out
    sigma: np.ndarray | None  # like y
    x_sigma: np.ndarray | None
    y_label: str
    sides: np.ndarray  # like y: -1 or 1 where it is censored, and otherwise 0

    @classmethod
    def of(cls, fit: Fit) -> "Sample":
        require_unchanged(fit)
        return cls.read(fit.task.problem.data, fit.task.problem.likelihood, fit.plan.layout)

    @classmethod
    def read(cls, data: Data[np.ndarray], likelihood: Likelihood, layout: Layout) -> "Sample":
        """From the first lane."""
        rows, outputs = slice(data.count[0]), layout.outputs
        live = data.live()[0, rows]

        def runs(values: np.ndarray) -> np.ndarray:
            return np.where(live, values[rows], np.nan).reshape(outputs.count, -1)

        def per_point(values: np.ndarray) -> np.ndarray:
            return outputs.points(np.asarray(values[0, :, rows], float))

        sigma = None
        with np.errstate(all="ignore"):
            y = runs(likelihood.decode(np.asarray(data.y[0], float)))
            if data.whiten is not None:
                sigma = runs(np.linalg.norm(np.linalg.pinv(data.whiten[0]), axis=1))
            elif (
                has_sigma(data)
                and likelihood.weights_from == "sigma"
                and likelihood.mean_power == 0
            ):
                sigma = runs(1 / np.asarray(data.weight)[0])
        x_sigma = None if data.x_sigma is None else per_point(data.x_sigma)
        name = likelihood.y_name.format(layout.y)
        sides = runs(sides_of(data)[0]) if likelihood.is_censored else np.zeros(y.shape)
        return cls(layout, per_point(data.x), y, sigma, x_sigma, name, sides)

    @property
    def used(self) -> np.ndarray:
        """The points at which any run counts."""
        return np.isfinite(self.y).any(0)

    @property
    def output_names(self) -> list[str]:
        layout = self.layout
        numbered = [f"{layout.y}[{i}]" for i in range(np.prod(layout.outputs.shape, dtype=int))]
        return list(layout.output_labels) or (numbered if layout.outputs.shape else [layout.y])

    @property
    def run_names(self) -> list[str]:
        parts = ("Re ", "Im ") if self.layout.outputs.is_complex else ("",)
        return [part + name for part in parts for name in self.output_names]

    def predictor(self, wanted: Predictor) -> int | None:
        """The place of the one with this name or number or, by default, of the only one."""
        labels, names = [axis.label for axis in self.layout.x], list(self.layout.form.names)
        if wanted is None or (wanted == "x" and len(names) == 1):
            return 0 if len(names) == 1 else None
        for known in (labels, names, range(len(labels))):
            if isinstance(wanted, str | int | np.integer) and wanted in known:
                return list(known).index(wanted)
        raise unknown("predictor", wanted, labels)

    def prepare(self, ax: Axes, along: int) -> None:
        """Set up the axes for y against this predictor."""
        shown = self.y > 0 if ax.get_yscale() == "log" else np.isfinite(self.y)
        keep_zero(ax, self.x[along, shown.any(0)])
        label(ax, self.layout.x[along], self.y_label)

    def draw(
        self, ax: Axes, along: int, run: int, chosen: np.ndarray | bool = True, **style: object
    ) -> Any:
        """One run's points against a predictor."""
        kept, axis = np.isfinite(self.y[run]) & chosen, self.layout.x[along]
        mark_censored(ax, self.x[along], self.y[run], self.sides[run] * kept, axis, **style)
        kept &= self.sides[run] == 0
        sigma = None if self.sigma is None else self.sigma[run, kept]
        x_sigma = None if self.x_sigma is None else self.x_sigma[along, kept]
        return points(ax, self.x[along, kept], self.y[run, kept], axis, sigma, x_sigma, **style)


def has_sigma(data: Data[np.ndarray]) -> bool:
    """Whether its weights do more than leave rows out."""
    return data.whiten is not None or not (
        data.weight is None or np.isin(data.weight, (0, 1)).all()
    )
