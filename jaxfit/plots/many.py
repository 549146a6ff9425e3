"""Plots of groups and of batches."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxfit.errors import InputError, printable, require_count, unknown
from jaxfit.pipeline.fits import UNFITTED
from jaxfit.plots.drawing import axes_for, figure_of, keep_zero, label, panels, wrap_text
from jaxfit.plots.legends import Entries, above_panels, legend
from jaxfit.plots.sample import Sample
from jaxfit.plots.views import Look, colour_of, draw, draw_unfitted

if TYPE_CHECKING:
    from jaxfit.results.batch import BatchResult
    from jaxfit.results.fit import FitResult
    from jaxfit.results.groups import GroupResult
    from jaxfit.results.mixed import MixedResult

Where: TypeAlias = Axes | Sequence[Axes] | np.ndarray | None
_TITLE_WIDTH = 38  # characters, over a small panel
NO_FIT = "0.8"  # the colour of its cell in a map
_MOST_TICKS = 12  # on an axis of labels
_MOST_PARAMETERS = 16  # that a batch shows unasked


def _axes(where: Where, count: int, size: tuple[float, float]) -> list[Axes]:
    return panels(count, size)[1] if where is None else list(np.array(where).flat)[:count]


def fit_of(result: "GroupResult", number: int) -> "FitResult | None":
    return None if result._estimates.flags[number] & UNFITTED else result._one(np.array([number]))


class GroupPanels:
    """A panel for each of the first `most` groups."""

    def __init__(self, result: "GroupResult | MixedResult", where: Where, most: int) -> None:
        require_count("most", most, 1)
        self.result, self.is_own = result, where is None
        keys = result.keys[:most].to_frame()
        self.titles = [
            ", ".join(f"{name} = {value}" for name, value in zip(keys, row, strict=True))
            for row in keys.itertuples(index=False)
        ]
        self.is_overlaid = isinstance(where, Axes)
        self.axes = _axes(where, len(keys), (3.0, 2.3)) * (len(keys) if self.is_overlaid else 1)

    def sample(self, number: int) -> Sample:
        plan, data = self.result._plan, self.result._source.gather(np.array([number]))
        return Sample.read(data, plan.options.likelihood, plan.layout)

    def finished(self, entries: Entries) -> Figure:
        """With titles, labels and a legend."""
        figure, count = figure_of(self.axes[0]), len(self.axes)
        if self.is_overlaid:
            legend(self.axes[0], [(a, n) for n, a in {n: a for a, n in entries}.items()])
            return figure
        for ax, title in zip(self.axes, self.titles, strict=False):
            parts = (
                re.split(r", | (?=\([a-z; ]+\)$)", title) if len(title) > _TITLE_WIDTH else [title]
            )
            lines = "\n".join(wrap_text(part, _TITLE_WIDTH) for part in parts)
            ax.set_title(lines, parse_math=False, fontsize="small", loc="left")
        if not self.is_own:
            if entries:
                legend(self.axes[0], [(a, n) for a, n in entries if a in self.axes[0].lines])
            return figure
        labelled = max(self.axes, key=lambda ax: len(ax.get_xlabel()))
        figure.supxlabel(printable(labelled.get_xlabel()), parse_math=False, fontsize="medium")
        figure.supylabel(printable(labelled.get_ylabel()), parse_math=False, fontsize="medium")
        for ax in self.axes:
            ax.set(xlabel="", ylabel="")
        total = len(self.result)
        above_panels(figure, entries, f"The first {count} of {total} groups" * (total > count))
        return figure


def groups(
    result: "GroupResult", where: Where, most: int, scales: tuple[bool, bool], look: Look
) -> Figure:
    grid, entries = GroupPanels(result, where, most), Entries()
    samples = [grid.sample(number) for number in range(len(grid.axes))]
    if grid.is_overlaid and (along := samples[0].predictor(look.x)) is not None:
        x = np.concatenate([sample.x[along, sample.used] for sample in samples])
        keep_zero(axes_for(grid.axes[0], *scales), x)
    no_signal = result.flagged("no_signal")
    for number, (ax, sample) in enumerate(zip(grid.axes, samples, strict=True)):
        verdicts = [] if result.success[number] else [result.status[number].replace("_", " ")]
        if verdicts := verdicts + ["no signal"] * bool(no_signal[number]):
            grid.titles[number] += f" ({'; '.join(verdicts)})"
        own = replace(look, bands=()) if no_signal[number] else look
        if grid.is_overlaid:
            colour = colour_of(number, len(samples), "C0")
            own = replace(own, ink=colour, style={"color": colour} | look.style)
        axes_for(ax, *scales)
        if (fit := fit_of(result, number)) is None:
            if look.data and not grid.is_overlaid:
                draw_unfitted(sample, ax, own)
            continue
        drawn = draw(fit, ax, own)
        entries += [(drawn.curve, grid.titles[number])] if grid.is_overlaid else drawn.series
        entries += drawn.parts
    return grid.finished(entries)


def batch(
    result: "BatchResult", where: Where, parameters: str | Iterable[str] | None, kind: str | None
) -> Figure:
    labels = result._labels
    parameters = labels[:_MOST_PARAMETERS] if parameters is None else parameters
    chosen = [parameters] if isinstance(parameters, str) else list(parameters)
    kind = kind or ("map" if len(result.shape) == 2 else "histogram")
    if kind not in (kinds := ("map", "histogram")):
        raise unknown("kind of plot", kind, kinds)
    if kind == "map" and len(result.shape) != 2:
        raise InputError(
            f"A map needs a batch with two axes, and this one has the shape {result.shape}."
        )
    for name in set(chosen) - set(labels):
        raise unknown("parameter", name, labels)
    axes = _axes(where, len(chosen), (3.7, 3.0))
    good = np.asarray(result.success)
    for each, name in zip(axes, chosen, strict=False):
        values = result._reported.values[..., labels.index(name)]
        low, high = (np.quantile(values[good], q) if good.any() else q for q in (0.005, 0.995))
        if kind == "histogram":
            margin = 0.3 * (high - low) + 1e-9 * abs(high) or 1
            each.hist(
                values[good],
                int(np.clip(good.sum() ** 0.5, 8, 80)),
                range=(low - margin, high + margin),
            )
            label(each, name, "Curves")
            continue
        colours = colormaps["viridis"].with_extremes(bad=NO_FIT)
        shown = np.where(good, values, np.nan)
        image = draw_map(each, result, shown, name, cmap=colours, vmin=low, vmax=high)
        each.figure.colorbar(image, ax=each, shrink=0.85)
    return figure_of(axes[0])


def draw_map(
    ax: Axes, result: "BatchResult", values: np.ndarray, title: str = "", **style: Any
) -> ScalarMappable:
    """A cell for each curve of a batch with one or two axes, at its coordinates if it has any."""
    like, grid = result._template, np.atleast_2d(values)
    names = (["Row", "Column"] if values.ndim == 2 else ["Curve"]) if like is None else like.dims
    axes = [ax.yaxis, ax.xaxis][-values.ndim :]
    places, words = [np.arange(size) for size in grid.shape], ["", ""]
    for i, (axis, name) in enumerate(zip(axes, names, strict=True), 2 - values.ndim):
        words[i] = str(name)
        if like is None or name not in like.indexes:
            axis.set_major_locator(MaxNLocator(integer=True))
            continue
        index, unit = like.indexes[name], like[name].attrs.get("units")
        words[i] += f" ({unit})" if unit else ""
        is_ordered = index.is_monotonic_increasing or index.is_monotonic_decreasing
        if index.dtype.kind in "fiuM" and is_ordered and index.is_unique and len(index) > 1:
            places[i] = index.to_numpy()
            if index.dtype.kind == "M":
                axis.set_major_locator(dates := AutoDateLocator(minticks=3, maxticks=8))
                axis.set_major_formatter(ConciseDateFormatter(dates))
        else:
            ticks = places[i][:: -(-len(index) // _MOST_TICKS)]
            axis.set_ticks(ticks, [printable(index[at]) for at in ticks], parse_math=False)
    if values.ndim == 1:
        ax.set_yticks([])
    if like is None:
        aspect = "auto" if max(grid.shape) > 4 * min(grid.shape) else "equal"
        image = ax.imshow(grid, origin="lower", aspect=aspect, interpolation="nearest", **style)
    else:
        edges = [_find_edges(centres) for centres in reversed(places)]
        image = ax.pcolormesh(*edges, np.ma.masked_invalid(grid), rasterized=True, **style)
    label(ax, words[1], words[0], title)
    return image


def _find_edges(centres: np.ndarray) -> np.ndarray:
    """Half way between them, and as far again past the ends."""
    halves = np.diff(centres) / 2 if len(centres) > 1 else np.array([0.5])
    return np.append(
        centres[0] - halves[0], centres + np.append(halves, halves[-1])[: len(centres)]
    )
