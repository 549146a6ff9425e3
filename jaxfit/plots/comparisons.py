"""Plots of compared models."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from jaxfit.errors import require_count
from jaxfit.plots.drawing import INK, LINE_STYLES, axes_for, label, points
from jaxfit.plots.legends import Entries, legend
from jaxfit.plots.many import GroupPanels, Where, fit_of
from jaxfit.plots.sample import Predictor, Sample
from jaxfit.plots.views import Look, draw, draw_unfitted, fitted_runs

if TYPE_CHECKING:
    from jaxfit.results.comparison import ModelComparison
    from jaxfit.results.fit import FitResult


def _leaders(comparison: "ModelComparison", top: int) -> dict[str, str]:
    """By label, each one's name in the legend."""
    require_count("top", top, 1)
    gaps = comparison.table.query("success")["delta_aicc"].head(top)
    return {name: f"{name} (ΔAICc {gap:.1f})" for name, gap in gaps.items()}


def models(comparison: "ModelComparison", ax: Axes, top: int, x: Predictor) -> Axes:
    fits = {name: comparison[label] for label, name in _leaders(comparison, top).items()}
    legend(ax, _overlay(Sample.of(comparison.best._fit), fits, ax, x))
    return ax


def models_by_group(
    comparison: "ModelComparison",
    where: Where,
    top: int,
    x: Predictor,
    most: int,
    scales: tuple[bool, bool],
) -> Axes:
    best, leaders = comparison.best, _leaders(comparison, top)
    grid, entries = GroupPanels(best, where, most), Entries()
    for number, ax in enumerate(grid.axes):
        fits = {name: fit_of(comparison[label], number) for label, name in leaders.items()}
        entries += _overlay(grid.sample(number), fits, axes_for(ax, *scales), x)
    grid.finished(entries)
    return grid.axes[0]


def _overlay(
    sample: Sample, fits: dict[str, "FitResult | None"], ax: Axes, x: Predictor
) -> Entries:
    """The data with each model's curve or, with no predictor to follow, their residuals."""
    entries, has_curves = Entries(), sample.predictor(x) is not None
    draw_unfitted(sample, ax, Look(x, ink=INK))
    for i, (name, fit) in enumerate(fits.items()):
        if fit is not None and has_curves:
            style = {"linestyle": LINE_STYLES[i % 4], "linewidth": 1.2 if i else 1.8}
            look = Look(x, data=False, style=style | {"color": f"C{i}"})
            entries.append((draw(fit, ax, look).curve, name))
        elif fit is not None:
            kept = np.isfinite(sample.y)
            fitted, marker = fitted_runs(fit)[kept], "osx+^"[i % 5]
            residuals, order = sample.y[kept] - fitted, 2 + 1 / (i + 1)
            drawn = points(ax, fitted, residuals, color=f"C{i}", marker=marker, zorder=order)
            entries.append((drawn, name))
            label(ax, f"Fitted {sample.y_label}", "Residual")
    return entries
