"""The ways to draw a fit over its data: against x, in the complex plane, or against itself."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxfit.errors import InputError
from jaxfit.inference import prediction
from jaxfit.inference.curves import Placement
from jaxfit.plots.drawing import INK, grid_over, label, points, spans_decades
from jaxfit.plots.legends import Entries
from jaxfit.plots.sample import Predictor, Sample
from jaxfit.tracing.curve import Curve

if TYPE_CHECKING:
    from jaxfit.results.fit import FitResult

_MOST_SETTINGS = 12  # of the other predictors, for each to get a curve of its own
_WIDEST_BAND = 3  # times the data's range; a wider one runs off the axes
_MOST_OBLONG = 6  # a plane that is longer for its width would be a sliver at equal scales
_SHADES = {"confidence": 0.3, "prediction": 0.12}


@dataclass(frozen=True)
class Look:
    """What is asked of a drawing."""

    x: Predictor = None
    data: bool = True
    bands: tuple[prediction.Band, ...] = ()
    components: bool = False
    style: dict[str, Any] = field(default_factory=dict)  # of the curve
    ink: str | None = None  # of the points
    span: tuple[float, ...] = ()  # values of x that the curve must reach, beside the data's


@dataclass(frozen=True)
class Drawn:
    """What a legend may name."""

    curve: Line2D
    series: Entries = field(default_factory=list)  # where there are several curves
    parts: Entries = field(default_factory=list)
    bands: Entries = field(default_factory=list)


def draw(result: "FitResult", ax: Axes, look: Look) -> Drawn:
    sample = Sample.of(result._fit)
    along = sample.predictor(look.x)
    if along is None:
        if look.components:
            raise InputError("With several predictors, components=True needs one of them as x=.")
        return _against_fitted(result, sample, ax, look)
    if sample.layout.outputs.is_complex and look.x is None:
        return _nyquist(result, sample, ax, look)
    return _against_predictor(result, sample, along, ax, look)


def draw_unfitted(sample: Sample, ax: Axes, look: Look) -> None:
    """The points alone, in the view that their fit would have had."""
    if (along := sample.predictor(look.x)) is None:
        return
    if sample.layout.outputs.is_complex and look.x is None:
        for real, imaginary in zip(*np.split(sample.y, 2), strict=True):
            points(ax, real, -imaginary)
        return
    sample.prepare(ax, along)
    for run in range(len(sample.y)):
        sample.draw(ax, along, run, color=look.ink or colour_of(run, len(sample.y), INK))


def fitted_runs(result: "FitResult") -> np.ndarray:
    """The curve at the data, like `Sample.y`."""
    return result._curve.reshape(result._fit.plan.layout.outputs.count, -1)


def colour_of(number: int, count: int, alone: str | None = None) -> Any:
    """For one of several series."""
    if count == 1:
        return alone
    return f"C{number}" if count <= 10 else colormaps["viridis"](0.9 * number / (count - 1))


@dataclass(frozen=True)
class _Path:
    """Points along which a curve is drawn."""

    result: "FitResult"
    x: np.ndarray
    at: Placement
    order: np.ndarray

    @classmethod
    def smooth(cls, result: "FitResult", x: np.ndarray, along: int) -> "_Path":
        return cls(result, x[along], result._placer.at(x), np.arange(x.shape[1]))

    @classmethod
    def through(
        cls, result: "FitResult", sample: Sample, chosen: np.ndarray, along: int, grid: np.ndarray
    ) -> "_Path":
        """On the grid or, where the model has values only at the data's own x, on those."""
        x = np.repeat(sample.x[:, np.flatnonzero(chosen)[:1]], len(grid), 1)
        x[along] = grid
        with suppress(InputError):
            return cls.smooth(result, x, along)
        order = np.flatnonzero(chosen)[np.argsort(sample.x[along, chosen])]
        return cls(result, sample.x[along, order], result._placer.at(result._placer.own), order)

    def runs(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(self.result._fit.plan.layout.outputs.count, -1)[:, self.order]

    def values(self, curve: Curve | None = None) -> np.ndarray:
        fit = self.result._fit
        return self.runs(self.at.values(curve or fit.problem.curve, fit.fits.theta))

    def band(self, wanted: prediction.Band) -> np.ndarray:
        """(runs, 2, points), with no runs where there is no such band."""
        with suppress(InputError):  # New points have no known weight.
            found = self.result._band(self.at, wanted)
            ends = np.stack([self.runs(found.lower), self.runs(found.upper)], 1)
            if np.isfinite(ends).any():
                return ends
        return np.empty((0, 2, len(self.x)))


def _settings(sample: Sample, along: int) -> dict[str, np.ndarray] | None:
    """The points at each setting of the other predictors, if there are few settings."""
    used, others = sample.used, np.delete(np.arange(len(sample.x)), along)
    if not len(others):
        return {"": used}
    distinct = np.unique(sample.x[others][:, used], axis=1).T
    if len(distinct) > np.clip(used.sum() / 2, 1, _MOST_SETTINGS):
        return None
    axes, found = [sample.layout.x[i] for i in others], {}
    for digits in (3, 6, 17):  # as few as tell the settings apart
        names = [
            ", ".join(
                f"{a.label} = {a.describe(v, digits)}"
                for a, v, varies in zip(axes, row, np.ptp(distinct, axis=0), strict=True)
                if varies
            )
            for row in distinct
        ]
        if len(found := dict(zip(names, distinct, strict=True))) == len(distinct):
            break
    return {name: used & (row == sample.x[others].T).all(1) for name, row in found.items()}


def _against_predictor(
    result: "FitResult", sample: Sample, along: int, ax: Axes, look: Look
) -> Drawn:
    sample.prepare(ax, along)
    if (settings := _settings(sample, along)) is None:
        return _as_markers(result, sample, along, ax, look)
    restore, runs = sample.layout.x[along].restore, len(sample.y)
    count, series, parts, traced = len(settings) * runs, Entries(), Entries(), []
    for setting, chosen in settings.items():
        grid = grid_over(np.append(sample.x[along, chosen], look.span), ax.get_xscale())
        path, lines = _Path.through(result, sample, chosen, along, grid), []
        for run, y in enumerate(path.values()):
            colour = colour_of(len(series), count)
            if look.data:
                sample.draw(ax, along, run, chosen, color=look.ink or colour or INK)
            lines.append(_line(ax, restore(path.x), y, **{"color": colour} | look.style))
            words = filter(None, [sample.run_names[run] if runs > 1 else "", setting])
            series.append((lines[-1], ", ".join(words)))
        traced.append((path, lines))
        for i, (name, part) in enumerate(result._components.items() if look.components else ()):
            for y in path.values(part.curve):
                parts.append((_line(ax, restore(path.x), y, **_part_style(i + count)), name))

    ax.autoscale_view()
    low, high = ax.get_ylim()
    bands = Entries()
    for wanted in look.bands if result.success else ():
        for path, lines in traced:
            for line, ends in zip(lines, path.band(wanted), strict=False):
                shade: dict[str, Any] = {
                    "color": line.get_color(),
                    "alpha": _SHADES[wanted.kind],
                    "linewidth": 0,
                }
                x, apart = restore(path.x), (path.x == 0) & (ax.get_xscale() == "symlog")
                artist = ax.fill_between(x, ends[0], ends[1], ~apart, **shade)
                bands.append((artist, f"{wanted.level * 100:g}% {wanted.kind} band"))
    if ax.get_yscale() == "log" or np.ptp(ax.get_ylim()) > _WIDEST_BAND * abs(high - low):
        ax.set_ylim(low, high)
    return Drawn(traced[0][1][0], series * (count > 1), _once(parts), _once(bands))


def _once(entries: Entries) -> Entries:
    """The first of each name."""
    first = {name: artist for artist, name in reversed(entries)}
    return [(artist, name) for artist, name in entries if first[name] is artist]


def _part_style(number: int) -> dict[str, Any]:
    return {"color": f"C{number}", "linestyle": "--", "linewidth": 1.1, "zorder": 2}


def _line(ax: Axes, x: Any, y: np.ndarray, **style: Any) -> Line2D:
    if ax.get_yscale() == "log":
        y = np.where(y > 0, y, np.nan)
    if ax.get_xscale() == "symlog" and (zeros := np.count_nonzero(x == 0)) and x[0] == 0:
        # The axis is broken there, so the curve is too, and its value at zero is a dash.
        x, y = np.insert(x, zeros, np.nan), np.insert(y, zeros, np.nan)
        style = {"marker": "_", "markevery": [0], "markersize": 14, "mew": 1.6} | style
    style = {"linewidth": 1.6, "zorder": 3} | style
    return ax.plot(x, y, **style)[0]


def _as_markers(result: "FitResult", sample: Sample, along: int, ax: Axes, look: Look) -> Drawn:
    """Where the other predictors change from point to point, there is no curve to draw."""
    used, axis, runs = sample.used, sample.layout.x[along], len(sample.y)
    x, series, parts = sample.x[along, used], [], Entries()
    for run, (name, y) in enumerate(zip(sample.run_names, fitted_runs(result), strict=True)):
        colour = colour_of(run, runs)
        if look.data:
            sample.draw(ax, along, run, color=look.ink or colour or INK)
        style: dict[str, Any] = {"color": colour, "marker": "x", "zorder": 3}
        style |= look.style | {"linestyle": "none"}
        series.append((points(ax, x, y[used], axis, **style), name))
    for i, (name, part) in enumerate(result._components.items() if look.components else ()):
        rows = result._placer.at(sample.x).values(part.curve, result._fit.fits.theta)
        for y in rows.reshape(runs, -1):
            parts.append((points(ax, x, y[used], axis, color=f"C{i + runs}", marker="+"), name))
    return Drawn(series[0][0], series * (runs > 1), _once(parts))


def _nyquist(result: "FitResult", sample: Sample, ax: Axes, look: Look) -> Drawn:
    x, names, series, parts = sample.x[0, sample.used], sample.output_names, [], Entries()
    grid = grid_over(x, "log" if spans_decades(x) else "linear")
    path = _Path.through(result, sample, sample.used, 0, grid)
    measured, fitted = (runs.reshape(2, len(names), -1) for runs in (sample.y, path.values()))
    for i, name in enumerate(names):
        colour = colour_of(i, len(names))
        if look.data:
            points(ax, measured[0, i], -measured[1, i], color=look.ink or colour or INK)
        line = _line(ax, fitted[0, i], -fitted[1, i], **{"color": colour} | look.style)
        series.append((line, name))
    for i, (name, part) in enumerate(result._components.items() if look.components else ()):
        for real, imaginary in zip(*np.split(path.values(part.curve), 2), strict=True):
            parts.append((_line(ax, real, -imaginary, **_part_style(i + len(names))), name))
    is_linear, sides = ax.get_xscale() == ax.get_yscale() == "linear", ax.dataLim.size
    if is_linear and max(sides) < _MOST_OBLONG * min(sides):
        ax.set_aspect("equal")  # so that an arc is round
    label(ax, f"Re {sample.y_label}", f"−Im {sample.y_label}")
    return Drawn(series[0][0], Entries(series) * (len(names) > 1), _once(parts))


def _against_fitted(result: "FitResult", sample: Sample, ax: Axes, look: Look) -> Drawn:
    fitted, runs, series = fitted_runs(result), len(sample.y), Entries()
    for run, (name, y) in enumerate(zip(sample.run_names, sample.y, strict=True)):
        kept, colour = np.isfinite(y), look.ink or colour_of(run, runs, INK)
        sigma = None if sample.sigma is None else sample.sigma[run, kept]
        series.append((points(ax, fitted[run, kept], y[kept], sigma=sigma, color=colour), name))
    grid = grid_over(fitted[np.isfinite(sample.y)], ax.get_xscale())
    style = {"linewidth": 1.2, "color": None if runs == 1 else INK} | look.style
    label(ax, f"Fitted {sample.y_label}", sample.y_label)
    return Drawn(_line(ax, grid, grid, **style), series * (runs > 1))
