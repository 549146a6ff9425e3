"""Plots of compared models."""

from typing import TYPE_CHECKING

from matplotlib.axes import Axes

from jaxfit.plots.drawing import LINE_STYLES, axes_for, label, legend, points
from jaxfit.plots.fit import model_line, observations

if TYPE_CHECKING:
    from jaxfit.api.compare import ModelComparison


def models(
    comparison: "ModelComparison",
    ax: Axes | None,
    *,
    top: int = 5,
    logx: bool = False,
    logy: bool = False,
) -> Axes:
    """The `top` models' curves or, with several predictors, their residuals."""
    ax, table, best = axes_for(ax, logx, logy), comparison.table, comparison.best
    layout, entries = best._fit.task.observed.layout, []
    if len(layout.x) == 1:
        observations(best, ax)
    else:
        label(ax, f"Fitted {layout.y}", "Residual")
    for i, (name, gap) in enumerate(table["delta_aicc"][table["success"]].head(top).items()):
        result = comparison[name]
        if len(layout.x) == 1:
            artist, _ = model_line(
                result, ax, linestyle=LINE_STYLES[i % 4], linewidth=1.8 if i == 0 else 1.2
            )
        else:
            artist = points(
                ax,
                result.fitted,
                result.residuals,
                color=f"C{i}",
                marker="osx+^"[i % 5],
                zorder=9 - i,
            )
        entries.append((artist, f"{name} (ΔAICc {gap:.1f})"))
    if entries:
        legend(ax, entries)
    return ax
