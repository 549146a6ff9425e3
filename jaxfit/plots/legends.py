"""Legends that cover nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.container import Container
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.path import Path

from jaxfit.plots.drawing import figure_of, wrap_text

Entries = list[tuple[Artist | Container, str]]

_STYLE: dict[str, Any] = {"edgecolor": "0.88", "fontsize": "small"}
# How far along the free room each place lies, across and up.
_PLACES: dict[Any, tuple[float, float]] = {
    "upper right": (1, 1),
    "upper left": (0, 1),
    "lower right": (1, 0),
    "lower left": (0, 0),
    "upper center": (0.5, 1),
    "lower center": (0.5, 0),
    "center right": (1, 0.5),
    "center left": (0, 0.5),
}
_MARGIN = 0.05  # of the axes, for the legend's own gap and the size of a marker
_MOST_STRETCH = 1.45  # of the y axis, to make room; past this, the legend goes beside the axes
_PROBES = 200  # along each line, at the least


def legend(ax: Axes, entries: Sequence[tuple[Artist | Container, str]] = ()) -> None:
    """Name these artists and those named before, where there is room or it can be made."""
    for artist, name in entries:
        artist.set_label(_shown(name))
    if not ax.get_legend_handles_labels()[0]:
        return
    box = _as_text(ax.legend(loc="upper right", **_STYLE))
    box.set_in_layout(False)
    ax.autoscale_view()
    name, stretch = _best_place(ax, box)
    if stretch > 1 and (engine := figure_of(ax).get_layout_engine()):
        engine.execute(figure_of(ax))  # It takes a while, and mostly gives the axes more room.
        name, stretch = _best_place(ax, box)
    if stretch > _MOST_STRETCH:
        box.set_loc("upper left")
        box.set_bbox_to_anchor((1, 1))
        box.set_in_layout(True)
        return
    box.set_loc(name)
    if stretch > 1:
        ends = (0, stretch) if _PLACES[name][1] else (1 - stretch, 1)
        limits = (ax.transAxes + ax.transData.inverted()).transform([(0, end) for end in ends])
        ax.set_ylim(*limits[:, 1], auto=None)


def above_panels(figure: Figure, entries: Entries, title: str) -> None:
    """One legend for all of a figure's panels. Each name stands once."""
    named = {_shown(name): artist for artist, name in entries}
    if not named:
        if title:
            figure.suptitle(title, fontsize="medium")
        return
    inches = 0.6 + 0.07 * max(map(len, named))  # that an entry takes
    place: Any = "outside upper center" if figure.get_constrained_layout() else "upper center"
    columns = max(int(figure.get_figwidth() / inches), 1)
    handles: Any = list(named.values())
    _as_text(figure.legend(handles, list(named), loc=place, ncols=columns, title=title, **_STYLE))


def _shown(name: str) -> str:
    """Matplotlib hides a label that starts with an underscore."""
    return wrap_text(f" {name}" if name.startswith("_") else name, 56)


def _as_text(box: Legend) -> Legend:
    for text in box.get_texts():
        text.set_parse_math(False)
    return box


def _best_place(ax: Axes, box: Legend) -> tuple[Any, float]:
    """Its name, and the stretch that it needs."""
    ax.apply_aspect()
    size = np.divide(box.get_window_extent().size, ax.bbox.size) + _MARGIN
    size[0], ink = min(size[0], 1), _ink(ax)
    return min(((n, _stretch(ink, size, at)) for n, at in _PLACES.items()), key=lambda p: p[1])


def _ink(ax: Axes) -> np.ndarray:
    """Points of all that is in view, but for the background, as shares of the axes."""
    paths: list[tuple[Artist, Path, bool]]
    paths = [(line, line.get_path(), line.get_linestyle() != "None") for line in ax.lines]
    paths += [(c, path, True) for c in ax.collections if c.zorder > 0 for path in c.get_paths()]
    found = [np.empty((0, 2))]
    with np.errstate(all="ignore"):
        for artist, path, is_joined in paths:
            shown = (artist.get_transform() - ax.transAxes).transform_path(path)
            steps = -(-_PROBES // len(path)) if is_joined and len(path) else 1
            found.append(np.asarray(shown.interpolated(steps).vertices))
    ink = np.concatenate(found)
    return ink[((ink >= 0) & (ink <= 1)).all(1)]


def _stretch(ink: np.ndarray, size: np.ndarray, place: tuple[float, float]) -> float:
    """The factor by which the y axis must grow, for a legend of this size to be clear there."""
    if size[1] >= 1:
        return np.inf
    corner = place * (1 - size)
    within = (ink >= corner) & (ink <= corner + size)
    if not within.all(1).any():
        return 1
    heights = ink[within[:, 0], 1]
    reach = {1: heights.max(), 0: 1 - heights.min(), 0.5: np.inf}[place[1]]
    return float(reach / (1 - size[1]))
