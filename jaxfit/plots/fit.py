"""Plots of one fit."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import cbook
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.special import ndtri

from jaxfit.inference.prediction import Band
from jaxfit.pipeline.covariance import require_level
from jaxfit.plots.drawing import (
    INK,
    axes_for,
    keep_zero,
    label,
    mark_censored,
    panels,
    points,
    spans_decades,
    wrap_text,
)
from jaxfit.plots.legends import legend
from jaxfit.plots.sample import Predictor, Sample, has_sigma
from jaxfit.plots.views import Look, colour_of, draw, fitted_runs

if TYPE_CHECKING:
    from jaxfit.results.fit import FitResult

_LONGEST_ENTRY = 56  # characters; a longer equation is the title
_LETTERS_PER_INCH = 15


def look_of(
    *,
    bands: str | Iterable[str] | None = None,
    level: float = 0.95,
    x: Predictor = None,
    data: bool = True,
    components: bool = False,
    **style: object,
) -> Look:
    require_level(level)
    kinds = [bands] if isinstance(bands, str) else bands or ()
    wanted = tuple(Band(kind, level) for kind in kinds)
    return Look(x, data, wanted, components, cbook.normalize_kwargs(style, Line2D))


def curve(result: "FitResult", ax: Axes, name: str | None, look: Look) -> Axes:
    drawn = draw(result, ax, look)
    text = result.equation.replace("**", "^").replace("*", "·") if name is None else name
    status = "" if result.success else f" ({result.status.replace('_', ' ')})"
    is_title = name is None and look.data and len(text) > _LONGEST_ENTRY
    if is_title or drawn.series:
        width = int(_LETTERS_PER_INCH * ax.bbox.width / ax.figure.dpi)
        title = wrap_text(text, max(width, 20), lines=2) + status
        ax.set_title(title, parse_math=False, fontsize="small", loc="left")
    own = drawn.series or [(drawn.curve, "fit" if is_title else text + status)]
    legend(ax, [*own, *drawn.parts, *drawn.bands])
    return ax


def scaled_residuals(result: "FitResult", sample: Sample) -> tuple[np.ndarray, str]:
    """Those that the fit takes to be alike, in the shape of `sample.y`, and their name."""
    fit, given = result._fit, result._fit.task.problem
    rows = fit.problem.residuals(fit.fits.theta)[0, : sample.y.size].reshape(sample.y.shape)
    name = given.likelihood.residual_name.format(power=result.noise_power)
    if has_sigma(given.data) and given.likelihood.weights_from == "sigma":
        name += " / sigma"
    name += ", whitened" * given.likelihood.is_serial
    return np.where(np.isfinite(sample.y), rows, np.nan), name


def residuals(result: "FitResult", ax: Axes, x: Predictor = None, named: bool = True) -> Axes:
    sample = Sample.of(result._fit)
    along, (runs, name) = sample.predictor(x), scaled_residuals(result, sample)
    axis = None if along is None else sample.layout.x[along]
    places = fitted_runs(result) if along is None else np.broadcast_to(sample.x[along], runs.shape)
    kept, entries = np.isfinite(runs), []
    if axis and sample.layout.outputs.is_complex and x is None and spans_decades(places[kept]):
        axes_for(ax, logx=True)
    keep_zero(ax, places[kept])
    for i, run in enumerate(sample.run_names):
        colour = colour_of(i, len(runs), INK)
        mark_censored(ax, places[i], runs[i], sample.sides[i], axis, color=colour)
        seen = kept[i] & (sample.sides[i] == 0)
        entries.append((points(ax, places[i, seen], runs[i, seen], axis, color=colour), run))
    ax.axhline(0, color="C0" if len(runs) == 1 else INK, linewidth=1)
    label(ax, axis or f"Fitted {sample.y_label}", name)
    if named and len(runs) > 1:
        legend(ax, entries)
    return ax


def quantiles(result: "FitResult", ax: Axes) -> Axes:
    sample = Sample.of(result._fit)
    runs = scaled_residuals(result, sample)[0]
    ordered = np.sort(runs[np.isfinite(runs) & (sample.sides == 0)])
    expected = ndtri((np.arange(len(ordered)) + 0.625) / (len(ordered) + 0.25))
    if len(ordered) > 1:
        points(ax, expected, (ordered - ordered.mean()) / (ordered.std(ddof=1) or 1))
    ax.axline((0, 0), slope=1, color="C0", linewidth=1)
    label(ax, "Normal quantile", "Standardised residual")
    return ax


def history(result: "FitResult", ax: Axes | None) -> Axes:
    ax = axes_for(ax, logy=bool((result.history > 0).all()))
    ax.plot(result.history, marker="." if len(result.history) < 40 else None, color=INK)
    label(ax, "Step", "Loss")
    return ax


def diagnostics(result: "FitResult", **options: Any) -> Figure:
    figure, (main, left, right) = panels(3, (2.6, 6.6))
    layout = figure.add_gridspec(2, 2, height_ratios=(1.7, 1))
    for ax, place in ((main, layout[0, :]), (left, layout[1, 0]), (right, layout[1, 1])):
        ax.set_subplotspec(place)
    result.plot(main, **options)
    is_nyquist = result._fit.plan.layout.outputs.is_complex and options.get("x") is None
    residuals(result, axes_for(left, options.get("logx", False)), options.get("x"), is_nyquist)
    quantiles(result, right)
    return figure
