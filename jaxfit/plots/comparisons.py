"""Plots of compared models."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from jaxfit.errors import InputError, require_count
from jaxfit.plots.drawing import INK, LINE_STYLES, axes_for, label, points, wrap_text
from jaxfit.plots.legends import Entries, legend
from jaxfit.plots.many import NO_FIT, GroupPanels, Where, draw_map
from jaxfit.plots.sample import Predictor, Sample
from jaxfit.plots.views import Look, colour_of, draw, draw_unfitted, fitted_runs

if TYPE_CHECKING:
    from jaxfit.results.batch_comparison import BatchComparison
    from jaxfit.results.comparison import ModelComparison
    from jaxfit.results.fit import FitResult
    from jaxfit.results.groups import GroupResult
    from jaxfit.results.mixed import MixedResult


def _leaders(comparison: "ModelComparison", top: int) -> dict[str, str]:
    """By label, each one's name in the legend."""
    require_count("top", top, 1)
    gaps = comparison.table.query("success")["delta_aicc"].head(top)
    return {name: f"{name} (ΔAICc {gap:.1f})" for name, gap in gaps.items()}


def models(
    comparison: "ModelComparison", ax: Axes, top: int, x: Predictor, with_residuals: bool
) -> Axes:
    fits = {name: comparison[label] for label, name in _leaders(comparison, top).items()}
    sample = Sample.of(comparison.best._fit)
    entries = _overlay(sample, fits, ax, x)
    if with_residuals:
        _add_residuals(sample, fits.values(), ax, x)
    legend(ax, entries)
    return ax


def models_by_group(
    comparison: "ModelComparison",
    where: Where,
    top: int,
    x: Predictor,
    most: int,
    scales: tuple[bool, bool],
    with_residuals: bool,
) -> Axes:
    best, leaders = comparison.best, _leaders(comparison, top)
    grid, entries, drawn = GroupPanels(best, where, most), Entries(), []
    for number, ax in enumerate(grid.axes):
        fits = {name: _take_group(comparison[label], number) for label, name in leaders.items()}
        drawn.append((sample := grid.sample(number), fits.values(), ax))
        entries += _overlay(sample, fits, axes_for(ax, *scales), x)
    grid.finished(entries)
    for sample, each, ax in drawn if with_residuals and not grid.is_overlaid else ():
        _add_residuals(sample, each, ax, x)
    return grid.axes[0]


def _take_group(result: "GroupResult | MixedResult", number: int) -> "FitResult | None":
    with suppress(InputError):  # It wasn't fitted.
        return result[result.keys[number]]
    return None


def _add_residuals(
    sample: Sample, fits: Iterable["FitResult | None"], ax: Axes, x: Predictor
) -> None:
    """In the lowest part of the axes' own place. Good models' curves overlap, but these part."""
    along, place = sample.predictor(x), ax.get_subplotspec()
    if along is None or place is None or (sample.layout.outputs.is_complex and x is None):
        return
    upper, lower = place.subgridspec(2, 1, height_ratios=(5, 2), hspace=0.05)
    ax.set_subplotspec(upper)
    below, kept = ax.figure.add_subplot(lower, sharex=ax), np.isfinite(sample.y)
    places = np.broadcast_to(sample.x[along], kept.shape)[kept]
    for i, fit in enumerate(fits):
        if fit is not None:
            residuals = (sample.y - fitted_runs(fit))[kept]
            points(below, places, residuals, sample.layout.x[along], **_mark(i), markersize=3)
    below.axhline(0, color=INK, linewidth=0.8)
    below.spines[["top", "right"]].set_visible(False)
    below.set_xlabel(ax.get_xlabel(), parse_math=False)
    below.set_ylabel("Residual" if ax.get_ylabel() else "")
    ax.set_xlabel("")
    ax.tick_params("x", which="both", labelbottom=False)


def _mark(rank: int) -> dict[str, Any]:
    return {"color": f"C{rank}", "marker": "osx+^"[rank % 5], "zorder": 2 + 1 / (rank + 1)}


def map_winners(comparison: "BatchComparison", ax: Axes | None) -> Axes:
    winners, places = comparison._winners, {name: i for i, name in enumerate(comparison._results)}
    if winners.ndim > 2:
        raise InputError(f"A map has one or two axes, and the batch has the shape {winners.shape}.")
    names = list(comparison.table.query("wins > 0").index)
    ranks = np.full(len(places) + 1, np.nan)  # The last is for a curve with no sound fit.
    ranks[[places[name] for name in names]] = np.arange(len(names))
    colours = [colour_of(i, len(names), "C0") for i in range(len(names))] or [NO_FIT]
    ax, shades = axes_for(ax), ListedColormap(colours).with_extremes(bad=NO_FIT)
    draw_map(ax, comparison.best, ranks[winners], cmap=shades, vmin=-0.5, vmax=len(colours) - 0.5)
    keys = dict(zip(names, colours, strict=False)) | (
        {"no fit": NO_FIT} if (winners < 0).any() else {}
    )
    patches = [Patch(color=colour, label=wrap_text(name, 30)) for name, colour in keys.items()]
    box = ax.legend(handles=patches, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text in box.get_texts():
        text.set_parse_math(False)
    return ax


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
            fitted = fitted_runs(fit)[kept]
            entries.append((points(ax, fitted, sample.y[kept] - fitted, **_mark(i)), name))
            label(ax, f"Fitted {sample.y_label}", "Residual")
    return entries
