"""The forms that a search found: on the data, their residuals, and beyond the data."""

from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from jaxfit.discovery.parting import Parting, values_along
from jaxfit.errors import InputError, require_count
from jaxfit.plots.drawing import (
    LINE_STYLES,
    axes_for,
    figure_of,
    grid_over,
    label,
    points,
    spans_decades,
)
from jaxfit.plots.fit import scaled_residuals
from jaxfit.plots.legends import Entries, above_panels, legend
from jaxfit.plots.sample import Predictor, Sample

if TYPE_CHECKING:
    from jaxfit.results.discovery import Discovery
    from jaxfit.results.fit import FitResult


def discovery(
    found: "Discovery",
    ax: Axes | None,
    top: int,
    x: Predictor,
    most: int,
    logs: tuple[bool, bool],
    residuals: bool,
) -> Axes:
    require_count("top", top, 1)
    require_count("most", most, 1)
    weights = found.table.dropna(subset="delta_length")["weight"].head(top)
    if weights.empty:
        raise InputError("No form gave a sound fit, so there is nothing to plot.")
    labels = list(weights.index)
    below = beyond = None
    if ax is None:
        figure = plt.figure(figsize=(10.5, 5.4), layout="constrained")
        panels = figure.subplot_mosaic("ac;ac;bc" if residuals else "ac")
        ax, below, beyond = panels["a"], panels.get("b"), panels["c"]
        for panel in panels.values():
            panel.spines[["top", "right"]].set_visible(False)
    if below is not None:
        below.sharex(ax)
        below.axhline(0, color="0.6", linewidth=0.8)
    groups = found._fits_by_group(labels)
    for fits in list(groups.values())[:most]:
        artists = _draw_group(fits, axes_for(ax, *logs), below, x)
    names = [f"{name} ({weight:.0%})" for name, weight in weights.items()]
    entries: Entries = list(zip(artists, names, strict=True))
    if beyond is None:
        legend(ax, entries)
        return ax
    if below is not None:
        ax.set_xlabel("")
    _draw_parting(found._parting, groups, axes_for(beyond, *logs), bool(found.measure_next))
    above_panels(figure_of(ax), entries, "")
    return ax


def _style(rank: int) -> dict:
    width = 1.2 if rank else 1.8
    return {"color": f"C{rank}", "linestyle": LINE_STYLES[rank % 4], "linewidth": width}


def _draw_group(fits: list["FitResult"], ax: Axes, below: Axes | None, x: Predictor) -> list:
    """Against a predictor or, where there are several, against the best form's values."""
    sample, artists = Sample.of(fits[0]._fit), []
    along, used = sample.predictor(x), sample.used
    if along is None:
        places, axis, name = fits[0].fitted, None, f"Fitted {sample.y_label}"
    else:
        places, axis = sample.x[along, used], sample.layout.x[along]
        name = axis
    if spans_decades(places):
        ax.set_xscale("log")
    sigma = None if sample.sigma is None else sample.sigma[0, used]
    points(ax, places, sample.y[0, used], axis, sigma, markersize=3)
    label(ax, name, sample.y_label)
    for rank, result in enumerate(fits):
        marks: dict[str, Any] = {"color": f"C{rank}", "marker": "o+x1"[rank % 4], "markersize": 3}
        if axis is not None and len(sample.x) == 1:
            grid = grid_over(places, ax.get_xscale())
            artists += ax.plot(axis.restore(grid), result.predict(grid), **_style(rank))
        else:
            artists.append(points(ax, places, result.fitted, axis, **marks))
        if below is not None:
            residuals, scale = scaled_residuals(result, sample)
            points(below, places, residuals[0, used], axis, zorder=2 + 1 / (rank + 1), **marks)
            label(below, name, scale)
    return artists


def _draw_parting(
    parting: Parting, groups: dict[object, list["FitResult"]], ax: Axes, is_marked: bool
) -> None:
    sample, axis = Sample.of(groups[parting.key][0]._fit), parting.layout.x[parting.along]
    path, known = parting.x[parting.along], sample.x[parting.along, sample.used]
    if spans_decades(known):
        ax.set_xscale("log")
    curves = [values_along(result._fit, parting.x) for result in groups[parting.key]]
    for rank, curve in enumerate(curves):
        ax.plot(axis.restore(path), curve, **_style(rank))
    if len(sample.x) == 1:
        sample.draw(ax, 0, 0, markersize=3)
    low, high = np.nanquantile(curves[0], [0.01, 0.99])
    if ax.get_yscale() == "linear" and high > low:  # A rival's pole would flatten all the rest.
        ax.set_ylim(*np.clip(ax.get_ylim(), 2 * low - high, 2 * high - low))
    marked = [known.min(), known.max(), parting.point[parting.along]]
    first, last, next_ = np.asarray(axis.restore(marked))
    ax.axvspan(first, last, color="0.9", zorder=0)
    notes = [f"{a.label} = {v:.4g}" for a, v in zip(parting.layout.x, parting.point, strict=True)]
    notes = notes[: parting.along] + notes[parting.along + 1 :]
    notes += [f"group {parting.key}"] * (parting.key is not None)
    label(ax, axis, sample.y_label, ", ".join(["Beyond the data", *notes]))
    if is_marked:
        line = ax.axvline(next_, color="0.4", linewidth=0.8)
        legend(ax, [(line, "Measure here next")])
