"""What the plots share. A user's text is always drawn as plain text."""

import textwrap
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, LogFormatterMathtext, LogLocator

from jaxfit.data.times import Axis
from jaxfit.errors import printable

INK = "0.2"
MANY_POINTS = 2000
LINE_STYLES = ("-", "--", "-.", ":")
_FEW_DECADES = 1.7  # with fewer, 2 and 5 get ticks too
_MOST_TICKS = 6  # of a broken axis, so that they fit under a small panel


def axes_for(ax: Axes | None, logx: bool = False, logy: bool = False) -> Axes:
    if ax is None:
        ax = panels(1, (6.4, 4.2))[1][0]
    if logx and ax.get_xscale() != "symlog":
        ax.set_xscale("log")
    if logy and ax.get_yscale() != "log":
        ax.set_yscale("log")
    return ax


def figure_of(ax: Axes) -> Figure:
    """The whole one, even from within a subfigure."""
    return ax.figure.figure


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
        zone = getattr(x.restore(0.0), "tz", None)
        ax.xaxis.set_major_locator(dates := AutoDateLocator(zone, minticks=3, maxticks=8))
        ax.xaxis.set_major_formatter(ConciseDateFormatter(dates, zone))
    name = x if isinstance(x, str) else f"{x.label} (s)" if x.seconds else x.label
    ax.set_xlabel(printable(name), parse_math=False)
    ax.set_ylabel(printable(y), parse_math=False)
    if title:
        ax.set_title(wrap_text(title, 70), parse_math=False, fontsize="medium", loc="left")


def wrap_text(text: str, width: int, lines: int = 4) -> str:
    return textwrap.fill(printable(text), width, max_lines=lines, placeholder=" ...")


def keep_zero(ax: Axes, x: np.ndarray) -> None:
    """Give x = 0, such as a control dose, a place to the left of a break in a log axis."""
    if ax.get_xscale() != "log" or not (x == 0).any() or not (x > 0).any():
        return
    least, most = float(x[x > 0].min()), float(x.max())
    decades = max(np.log10(most / least), 0.3)
    ax.set_xscale("symlog", linthresh=least, linscale=decades / 7)

    def inside(locator: LogLocator) -> list[float]:
        ticks = np.asarray(locator.tick_values(least, 1.01 * most))
        return ticks[(ticks >= 0.99 * least) & (ticks <= 1.01 * most)].tolist()

    ticks = inside(
        LogLocator(subs=(1, 2, 5) if decades < _FEW_DECADES else (1,), numticks=_MOST_TICKS)
    )
    ax.xaxis.set_major_locator(FixedLocator([0, *(ticks or [least])]))
    ax.xaxis.set_minor_locator(FixedLocator(inside(LogLocator(subs="all", numticks=12))))
    as_powers = decades >= _FEW_DECADES and not (least >= 1e-3 and most < 1e5)
    ax.xaxis.set_major_formatter(LogFormatterMathtext() if as_powers else "{x:.5g}")
    gap = {"facecolor": ax.get_facecolor(), "edgecolor": "none", "pad": 0}
    ax.text(
        least / 2, 0, "//", transform=ax.get_xaxis_transform(), bbox=gap, ha="center", va="center"
    )


def spans_decades(x: np.ndarray) -> bool:
    """Whether x looks like a sweep of frequencies, which belongs on a log axis."""
    return bool(x.min() > 0 and x.max() > 10 * np.median(x))


def points(
    ax: Axes,
    x: np.ndarray,
    y: np.ndarray,
    axis: Axis | None = None,
    sigma: np.ndarray | None = None,
    x_sigma: np.ndarray | None = None,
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
    if sigma is None and x_sigma is None:
        return ax.plot(restore(x), y, **style)[0]
    return ax.errorbar(
        restore(x), y, sigma, None if axis and axis.origin else x_sigma, elinewidth=0.8, **style
    )


def mark_censored(
    ax: Axes, x: np.ndarray, y: np.ndarray, sides: np.ndarray, axis: Axis | None, **style: Any
) -> None:
    """Open triangles, which point to the side where each value lies."""
    for side, marker in ((-1, "v"), (1, "^")):
        if (chosen := sides == side).any():
            style.update(marker=marker, markerfacecolor="none", markersize=6, label=None)
            points(ax, x[chosen], y[chosen], axis, **style)


def _one_per_cell(ax: Axes, x: np.ndarray, y: np.ndarray, cells: int = 500) -> np.ndarray:
    place: np.ndarray = np.zeros(len(x), int)
    for values, scale in ((x, ax.get_xscale()), (y, ax.get_yscale())):
        with np.errstate(all="ignore"):
            values = np.log(values) if scale == "log" else np.asarray(values, float)
            known = values[np.isfinite(values)]
            share = (values - known.min(initial=np.inf)) / (np.ptp(known) if known.size else 1)
        place = place * cells + (np.nan_to_num(share, posinf=0, neginf=0) * (cells - 1)).astype(int)
    chosen = np.full(cells * cells, -1)
    chosen[place] = np.arange(len(x))
    return chosen[chosen >= 0]


def grid_over(x: np.ndarray, scale: str) -> np.ndarray:
    """Values of x for a smooth curve on an axis with this scale."""
    size = int(np.clip(4 * len(x), 400, 4000))
    if scale == "linear" or not (x > 0).any() or (scale != "log" and x.min() < 0):
        return np.linspace(x.min(), x.max(), size)
    zero = [0.0] * bool(scale == "symlog" and x.min() == 0)
    return np.append(zero, np.geomspace(x[x > 0].min(), x.max(), size))
