"""What the plots share. A user's text is always drawn as plain text."""

import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from jaxfit.data.columns import Axis
from jaxfit.errors import printable

INK = "0.2"
MANY_POINTS = 2000
LINE_STYLES = ("-", "--", "-.", ":")


def axes_for(ax: Axes | None, logx: bool = False, logy: bool = False) -> Axes:
    if ax is None:
        ax = panels(1, (6.4, 4.2))[1][0]
    if logx:
        ax.set_xscale("log")
    if logy:
        ax.set_yscale("log")
    return ax


def panels(
    count: int, size: tuple[float, float], columns: int | None = None, **options: Any
) -> tuple[Figure, list[Axes]]:
    """A grid of `count` axes, each of about this size in inches."""
    columns = columns or (count if count <= 3 else int(np.ceil(count**0.5)))
    rows = -(-count // columns)
    figure, grid = plt.subplots(
        rows,
        columns,
        figsize=(size[0] * columns, size[1] * rows),
        squeeze=False,
        layout="constrained",
        **options,
    )
    for spare in grid.flat[count:]:
        spare.remove()
    for ax in grid.flat[:count]:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, list(grid.flat[:count])


def label(ax: Axes, x: Axis | str, y: str, title: str = "") -> None:
    if isinstance(x, Axis) and x.origin:
        ax.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))
    name = x if isinstance(x, str) else f"{x.label} (s)" if x.seconds else x.label
    ax.set_xlabel(printable(name), parse_math=False)
    ax.set_ylabel(printable(y), parse_math=False)
    if title:
        ax.set_title(wrapped(title, 70), parse_math=False, fontsize="medium", loc="left")


def wrapped(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=4, placeholder=" ...")


def legend(ax: Axes, entries: Sequence[tuple[Any, str]] = ()) -> None:
    """Name these artists, and those that were named before."""
    for artist, name in entries:
        # Matplotlib hides a label that starts with an underscore.
        artist.set_label(wrapped(f" {name}" if name.startswith("_") else name, 56))
    place: Any = (
        "best"
        if max((len(np.atleast_1d(line.get_xdata())) for line in ax.lines), default=0) < 50_000
        else "upper right"
    )
    for text in ax.legend(
        framealpha=0.85, edgecolor="none", fontsize="small", loc=place
    ).get_texts():
        text.set_parse_math(False)


def points(
    ax: Axes,
    x: Any,
    y: Any,
    axis: Axis | None = None,
    sigma: Any = None,
    x_sigma: Any = None,
    **style: Any,
) -> Any:
    """Markers with error bars. Of a great many, only those that would show are drawn."""
    restore: Any = axis.restore if axis else np.asarray
    style = {
        "color": INK,
        "marker": "o",
        "linestyle": "none",
        "markersize": 4 if len(x) < 200 else 2.2,
        **style,
    }
    if len(x) > MANY_POINTS:
        shown = _one_per_cell(ax, x, y)
        style |= {
            "markersize": 1.2,
            "markeredgewidth": 0,
            "rasterized": True,
            "zorder": 1,
            "alpha": 0.5,
        }
        return ax.plot(restore(x[shown]), y[shown], **style)[0]
    if sigma is None:
        return ax.plot(restore(x), y, **style)[0]
    return ax.errorbar(
        restore(x), y, sigma, None if axis and axis.origin else x_sigma, elinewidth=0.8, **style
    )


def _one_per_cell(ax: Axes, x: np.ndarray, y: np.ndarray, cells: int = 500) -> np.ndarray:
    place = np.zeros(len(x), int)
    for values, scale in ((x, ax.get_xscale()), (y, ax.get_yscale())):
        with np.errstate(all="ignore"):
            values = np.log(values) if scale == "log" else np.asarray(values, float)
            known = values[np.isfinite(values)]
            share = (values - known.min(initial=np.inf)) / (np.ptp(known) if known.size else 1)
        place = place * cells + (np.nan_to_num(share, posinf=0, neginf=0) * (cells - 1)).astype(int)
    chosen = np.full(cells * cells, -1)
    chosen[place] = np.arange(len(x))
    return chosen[chosen >= 0]


def grid_over(ax: Axes, x: np.ndarray) -> np.ndarray:
    """Values of x for a smooth curve on these axes."""
    size = int(np.clip(4 * len(x), 400, 4000))
    if ax.get_xscale() in ("log", "symlog") and (x > 0).any():
        least = x[x > 0].min()
        near_zero: Any = np.linspace(0, least, 20) if ax.get_xscale() == "symlog" else []
        return np.append(near_zero, np.geomspace(least, x.max(), size))
    return np.linspace(x.min(), x.max(), size)
