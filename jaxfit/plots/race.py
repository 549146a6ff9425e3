"""Plots of a race of solvers. A solver has the same colour and dashes in all of them."""

from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.errors import InputError, unknown
from jaxfit.inference.race import history_of
from jaxfit.inference.reference import cost_ratio
from jaxfit.plots.drawing import INK, LINE_STYLES, axes_for, label
from jaxfit.plots.legends import legend
from jaxfit.solvers.assess import Stop

if TYPE_CHECKING:
    import pandas as pd

    from jaxfit.results.race import SolverComparison

_QUARTILES = (0.25, 0.5, 0.75)
_POINTS = 400  # of a curve, evenly spaced on its log axis
_LONG_PATH = 50  # steps; a longer one is drawn thin, or its zigzag would hide the others
_WIDEST_GAP = 1e30
_GRID = 80  # points along each side of the contours


def race(race: "SolverComparison", ax: Axes | None, kind: str) -> Axes:
    if kind not in (kinds := ("steps", "time", "rates", "paths")):
        raise unknown("kind of plot", kind, kinds)
    if not race._entries:
        raise InputError("No solver could run, so there is nothing to draw.")
    if kind in ("steps", "time"):
        return _gaps(race, axes_for(ax, logx=True, logy=True), by_time=kind == "time")
    return _rates(race, ax) if kind == "rates" else _paths(race, ax)


def _style(labels: "pd.Index", name: str) -> dict[str, Any]:
    i = list(labels).index(name)
    return {"color": f"C{i}", "linestyle": LINE_STYLES[i % len(LINE_STYLES)], "linewidth": 1.5}


def _with_rate(race: "SolverComparison", name: str) -> str:
    rate = race._table["learning_rate"][name]
    return str(name) if np.isnan(rate) else f"{name}, rate {rate:.3g}"


def _gaps(race: "SolverComparison", ax: Axes, by_time: bool) -> Axes:
    track, table, entries = race._track, race._table, []
    floor, highest = track.target / 100, 1.0
    for name, entry in race._entries.items():
        is_solved, steps = np.isfinite(entry.reached[entry.best]), table["steps_to_target"][name]
        by_steps = is_solved.any() and not track.has_budget  # as the table's median is
        runs = compress(entry.runs, is_solved) if by_steps else entry.runs
        histories = list(map(history_of, runs))
        if by_steps:  # The worst cost from each step on crosses the target where a run is solved.
            histories = [np.maximum.accumulate(history[::-1])[::-1] for history in histories]
        counts = np.geomspace(1, max(map(len, histories)), _POINTS).round()
        counts = np.unique(np.r_[counts, [steps, steps + 1] if by_steps else []].clip(1)).astype(
            int
        )
        costs = np.array([history.take(counts - 1, mode="clip") for history in histories])
        low, median, high = np.quantile(_measure_gaps(race, costs), _QUARTILES, axis=0)
        pace = table["run_seconds"][name] / max(table["n_steps"][name], 1) if by_time else 1
        style, words = _style(table.index, name), _with_rate(race, name)
        if by_steps:
            ax.scatter((steps + 1) * pace, track.target, 18, style["color"], zorder=3)
            words += f", {is_solved.mean():.0%} solved" * (not is_solved.all())
        ax.fill_between(counts * pace, low, high, color=style["color"], alpha=0.18, linewidth=0)
        entries.append((ax.plot(counts * pace, median, **style)[0], words))
        highest = max(highest, min(high[0], _WIDEST_GAP))
    ax.hlines(track.target, 0, 1, INK, ":", transform=ax.get_yaxis_transform(), linewidth=0.8)
    ax.set_ylim(floor, 30 * highest)
    label(ax, "Time for one run (s)" if by_time else "Step + 1", "Cost / optimal cost − 1")
    legend(ax, entries)
    return ax


def _measure_gaps(race: "SolverComparison", costs: np.ndarray) -> np.ndarray:
    track = race._track
    ratios = cost_ratio(costs, race._best_known) if track.has_budget else track.ratio(costs)
    return np.clip(np.nan_to_num(ratios - 1, nan=np.inf), track.target / 200, _WIDEST_GAP)


def _rates(race: "SolverComparison", ax: Axes | None) -> Axes:
    """The table's medians at each rate. A hollow marker's is of only some of the starts."""
    swept = {name: entry for name, entry in race._entries.items() if entry.rates[0] > 0}
    if not swept:
        raise InputError("No solver in this race takes a learning rate.")
    ax, entries, has_budget = axes_for(ax, logx=True, logy=True), [], race._track.has_budget
    scores = {
        name: _measure_gaps(race, entry.final_costs) if has_budget else entry.reached.clip(1)
        for name, entry in swept.items()
    }
    known = np.concatenate([each[each < _WIDEST_GAP] for each in scores.values()])
    failed = 4 * np.max(known, initial=1)  # where the rates that fail are drawn
    for name, entry in swept.items():
        own, style = np.minimum(scores[name], failed), _style(race._table.index, name)
        own[np.isnan(own).all(1)] = failed
        low, median, high = np.nanquantile(own, _QUARTILES, axis=1)
        ax.fill_between(entry.rates, low, high, color=style["color"], alpha=0.18, linewidth=0)
        entries.append((ax.plot(entry.rates, median, **style)[0], str(name)))
        faces = ["white" if np.isnan(row).any() else style["color"] for row in own]
        ax.scatter(entry.rates, median, 14, faces, edgecolors=style["color"], zorder=3)
    above: dict[str, Any] = {"xycoords": ax.get_yaxis_transform(), "textcoords": "offset points"}
    words = "diverged" if has_budget else "not solved"
    ax.annotate(words, (0, failed), (4, 5), fontsize="small", color=INK, **above)
    ax.set_ylim(top=2 * failed)
    label(
        ax, "Learning rate", "Final cost / best cost − 1" if has_budget else "Steps to the target"
    )
    legend(ax, entries)
    return ax


def _paths(race: "SolverComparison", ax: Axes | None) -> Axes:
    track, optimum = race._track, race._track.optimum
    start, best, free = track.starts[0], optimum.fits.theta[0], optimum.problem.free[0]
    if free.sum() != 2:
        raise InputError(f"Paths can be drawn for two parameters, and this fit has {free.sum()}.")
    ax, entries, seen = axes_for(ax), [], [start[None, free], best[None, free]]
    for name, entry in race._entries.items():
        run, style = entry.runs[0], _style(race._table.index, name)
        ends = np.array([start, run.theta[0]])[:, free]
        path = ends if run.path is None else run.path[0, : int(run.steps[0]) + 1]
        seen += [] if run.stop[0] == Stop.DIVERGED else [path[np.isfinite(path).all(1)]]
        style |= {"linewidth": 1.3, "zorder": 3} if len(path) < _LONG_PATH else {"linewidth": 0.3}
        line = ax.plot(*path.T, marker=".", markersize=2.5, **style)[0]
        entries.append((line, _with_rate(race, name)))

    low, high = np.vstack(seen).min(0), np.vstack(seen).max(0)
    margin = np.fmax(0.15 * (high - low), 1e-3 * abs(best[free]) + 1e-300)
    sides = np.linspace(low - margin, high + margin, _GRID).T
    mesh = np.tile(best, (_GRID**2, 1))
    mesh[:, free] = np.stack(np.meshgrid(*sides), -1).reshape(-1, 2)
    everywhere = optimum.problem.but(lower=mesh, upper=mesh)
    costs = solve(everywhere, mesh, Run(0, 0, rough=True)).cost.reshape(_GRID, _GRID)
    heights = np.ma.masked_invalid(np.log10(track.ratio(costs)))
    ax.contour(*sides, heights, 12, colors="0.75", linewidths=0.6, zorder=0)
    entries.append((ax.plot(*start[free], "s", color=INK, markersize=5)[0], "start"))
    entries.append((ax.plot(*best[free], "*", color=INK, markersize=11, zorder=4)[0], "optimum"))
    ax.set(xlim=sides[0, [0, -1]], ylim=sides[1, [0, -1]])
    ax.locator_params(nbins=5)
    parameters = optimum.plan.parameters
    label(ax, *(np.where(parameters.is_log, "log ", "") + parameters.free_labels)[free])
    legend(ax, entries)
    return ax


def profile(ratios: "pd.DataFrame", by: str, ax: Axes | None) -> Axes:
    ax, entries = axes_for(ax, logx=True), []
    end = 2 * np.max(ratios.to_numpy(), where=np.isfinite(ratios.to_numpy()), initial=1)
    for name, own in zip(ratios.index, ratios.to_numpy(), strict=True):
        factors = np.unique([1, *own[np.isfinite(own)], end])
        shares = (own <= factors[:, None]).mean(1)
        line = ax.step(factors, shares, where="post", **_style(ratios.index, name))[0]
        entries.append((line, str(name)))
    ax.set(xlim=(1, end), ylim=(-0.03, 1.03))
    label(ax, f"{by.title()} to the target, over the best solver's", "Share of problems solved")
    legend(ax, entries)
    return ax
