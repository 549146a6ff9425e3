"""Plots of one fit."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from jaxfit.errors import InputError
from jaxfit.plots.drawing import INK, axes_for, grid_over, label, legend, panels, points, wrapped

if TYPE_CHECKING:
    from jaxfit.results.fit import FitResult


def curve(
    result: "FitResult",
    ax: Axes | None = None,
    *,
    bands: Any = ("confidence", "prediction"),
    level: float = 0.95,
    data: bool = True,
    label: str | None = None,
    logx: bool = False,
    logy: bool = False,
    **style: Any,
) -> Axes:
    """The data and the curve or, with several predictors, observed against fitted values.

    Args:
        bands: The kinds to shade, or None. Uneven weights leave out the prediction band.
        data: Whether to draw the points, which an overlay already has.
        label: The curve's name in the legend. By default it is the equation.
        style: Passed to the curve's line, such as `color`.
    """
    ax = axes_for(ax, logx, logy)
    name = result.equation.replace("**", "^").replace("*", "·") if label is None else label
    name += "" if result.success else f" ({result.status.replace('_', ' ')})"
    if len(result._fit.problem.data.x) > 1:
        return _against_fitted(result, ax, name)
    if data:
        observations(result, ax)
    line, x = model_line(result, ax, **style)
    if label is None and data and len(name) > 56:  # In the legend, it would cover the data.
        ax.set_title(wrapped(name, 84), parse_math=False, fontsize="small", loc="left")
        name = "fit"
    entries = [(line, name)]
    axis = result._fit.task.observed.layout.x[0]
    kinds = [bands] if isinstance(bands, str) else bands or ()
    ax.autoscale_view()
    low, high = ax.get_ylim()
    for kind in kinds if result.success else ():
        weighted = result._fit.problem.data.whiten is not None or np.ptp(_sigma(result, 1)) > 0
        if kind == "prediction" and weighted:
            continue
        lower, upper = result.band(x, kind, level)
        if np.isfinite(lower + upper).any():
            alpha = 0.3 if kind == "confidence" else 0.12
            shade = ax.fill_between(
                axis.restore(x), lower, upper, color=line.get_color(), alpha=alpha, linewidth=0
            )
            entries.append((shade, f"{level * 100:g}% {kind} band"))
    if ax.get_yscale() == "log" or np.ptp(ax.get_ylim()) > 3 * (high - low):
        ax.set_ylim(low, high)  # A very wide band shouldn't flatten the data.
    legend(ax, entries)
    return ax


def _sigma(result: "FitResult", default: Any = None) -> Any:
    data = result._fit.problem.data
    if data.whiten is not None:
        return np.linalg.norm(np.linalg.inv(data.whiten), axis=1)
    return default if data.weight is None else 1 / data.weight


def observations(result: "FitResult", ax: Axes, **style: Any) -> None:
    data, layout = result._fit.problem.data, result._fit.task.observed.layout
    if len(data.x) > 1:
        raise InputError("This plot needs a model with one predictor.")
    if ax.get_xscale() == "log" and data.x.min() == 0 < data.x.max():  # Keep a zero dose in view.
        ax.set_xscale(
            "symlog", linthresh=10 ** np.floor(np.log10(data.x[data.x > 0].min())), linscale=0.6
        )
    points(
        ax,
        data.x[0],
        data.y,
        layout.x[0],
        _sigma(result),
        None if data.x_sigma is None else data.x_sigma[0],
        **style,
    )
    label(ax, layout.x[0], layout.y)


def model_line(result: "FitResult", ax: Axes, **style: Any) -> tuple[Any, np.ndarray]:
    """The line, and its values of x."""
    problem, axis = result._fit.problem, result._fit.task.observed.layout.x[0]
    x = problem.data.x[0]
    # A model whose rows depend on each other may have values only at the data's own x.
    x = grid_over(ax, x) if problem.curve.pointwise else x
    y, order = result.predict(x), np.argsort(x)
    return ax.plot(axis.restore(x[order]), y[order], **{"linewidth": 1.6, "zorder": 3, **style})[
        0
    ], x


def _against_fitted(result: "FitResult", ax: Axes, title: str) -> Axes:
    y, name = result._fit.problem.data.y, result._fit.task.observed.layout.y
    points(ax, result.fitted, y, sigma=_sigma(result))
    ax.plot(*[grid_over(ax, result.fitted)] * 2, linewidth=1.2)
    label(ax, f"Fitted {name}", name, title)
    return ax


def residuals(result: "FitResult", ax: Axes | None = None) -> Axes:
    ax, problem, layout = axes_for(ax), result._fit.problem, result._fit.task.observed.layout
    plain = _sigma(result) is None and problem.loss != "poisson"
    x, axis = (problem.data.x[0], layout.x[0]) if len(layout.x) == 1 else (result.fitted, None)
    points(ax, x, problem.residuals(result._fit.theta), axis)
    ax.axhline(0, color="C0", linewidth=1)
    label(ax, axis or f"Fitted {layout.y}", "Residual" if plain else "Residual / sigma")
    return ax


def quantiles(result: "FitResult", ax: Axes | None = None) -> Axes:
    ax, ordered = axes_for(ax), np.sort(result._fit.problem.residuals(result._fit.theta))
    expected = ndtri((np.arange(len(ordered)) + 0.625) / (len(ordered) + 0.25))
    points(ax, expected, (ordered - ordered.mean()) / (ordered.std(ddof=1) or 1))
    ax.axline((0, 0), slope=1, color="C0", linewidth=1)
    label(ax, "Normal quantile", "Standardised residual")
    return ax


def history(result: "FitResult", ax: Axes | None = None) -> Axes:
    ax = axes_for(ax, logy=bool((result.history > 0).all()))
    ax.plot(result.history, marker="." if len(result.history) < 40 else None, color=INK)
    label(ax, "Step", "Loss")
    return ax


def diagnostics(result: "FitResult", **options: Any) -> Figure:
    figure, (main, left, right) = panels(3, (2.6, 6.6))
    layout = figure.add_gridspec(2, 2, height_ratios=(1.7, 1))
    for ax, place in ((main, layout[0, :]), (left, layout[1, 0]), (right, layout[1, 1])):
        ax.set_subplotspec(place)
    curve(result, main, **options)
    left.sharex(main)
    residuals(result, left)
    quantiles(result, right)
    return figure
