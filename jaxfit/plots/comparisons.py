"""Plots of compared models and compared solvers."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes

from jaxfit.analysis.reference import cost_ratio
from jaxfit.backends.xla.lanes import explore
from jaxfit.errors import InputError, unknown
from jaxfit.plots.drawing import INK, LINE_STYLES, axes_for, label, legend, points
from jaxfit.plots.fit import model_line, observations

if TYPE_CHECKING:
    from jaxfit.api.compare import ModelComparison
    from jaxfit.api.race import SolverComparison

_SMALLEST_GAP = 1e-15


def models(
    comparison: "ModelComparison",
    ax: Axes | None,
    *,
    top: int = 5,
    logx: bool = False,
    logy: bool = False,
) -> Axes:
    """The `top` models' curves or, with several predictors, their residuals."""
    ax, table, best = axes_for(ax, logx, logy), comparison.table, comparison.best
    layout, entries = best._fit.task.observed.layout, []
    if len(layout.x) == 1:
        observations(best, ax)
    else:
        label(ax, f"Fitted {layout.y}", "Residual")
    for i, (name, gap) in enumerate(table["delta_aicc"][table["success"]].head(top).items()):
        result = comparison[name]
        if len(layout.x) == 1:
            artist, _ = model_line(
                result, ax, linestyle=LINE_STYLES[i % 4], linewidth=1.8 if i == 0 else 1.2
            )
        else:
            artist = points(
                ax,
                result.fitted,
                result.residuals,
                color=f"C{i}",
                marker="osx+^"[i % 5],
                zorder=9 - i,
            )
        entries.append((artist, f"{name} (ΔAICc {gap:.1f})"))
    if entries:
        legend(ax, entries)
    return ax


def solvers(comparison: "SolverComparison", ax: Axes | None, kind: str) -> Axes:
    if kind not in (kinds := ("steps", "time", "paths")):
        raise unknown("kind of plot", kind, kinds)
    if kind == "paths":
        return _paths(comparison, ax)
    ax, entries, highest = axes_for(ax, logx=True, logy=True), [], 1.0
    for i, (name, result) in enumerate(comparison._results.items()):
        gap = np.maximum(
            cost_ratio(result.history * 2 * result.n_points, comparison._reference) - 1,
            _SMALLEST_GAP,
        )
        along = np.arange(len(gap)) + 1.0
        if kind == "time":  # A compiled loop has no clock, so its time is spread evenly.
            along *= comparison._table["run_seconds"][name] / len(gap)
        (line,) = ax.plot(
            along,
            gap,
            linestyle=LINE_STYLES[i % 4],
            linewidth=1.4,
            marker="o",
            markevery=[-1],
            markersize=4,
        )
        entries.append(
            (
                line,
                f"{name}{'' if result.success else ' (' + result.status.replace('_', ' ') + ')'}",
            )
        )
        highest = max(highest, gap[0])
    ax.set_ylim(_SMALLEST_GAP / 5, 300 * highest)
    label(ax, "Step + 1" if kind == "steps" else "Run time (s)", "Loss / optimal loss − 1")
    legend(ax, entries)
    return ax


def _paths(comparison: "SolverComparison", ax: Axes | None) -> Axes:
    task, best = comparison._task, comparison._reference
    if len(task.start) != 2:
        raise InputError(
            f"Paths can be drawn for two parameters, and this model has {len(task.start)}."
        )
    ax, entries = axes_for(ax), []
    seen = [task.start[None], best.theta]
    for i, (name, result) in enumerate(comparison._results.items()):
        outcome: Any = result._fit.outcome
        path = (
            np.array([task.start, outcome.theta[0]])
            if outcome.path is None
            else outcome.path[0, : result.n_steps + 1]
        )
        seen += [path] if result.status != "diverged" else []
        entries.append(
            (
                ax.plot(
                    *path.T, linestyle=LINE_STYLES[i % 4], linewidth=1.3, marker=".", markersize=3
                )[0],
                str(name),
            )
        )

    corners = np.array([np.nanmin(np.vstack(seen), 0), np.nanmax(np.vstack(seen), 0)])
    margin = np.maximum(
        0.15 * np.ptp(corners, axis=0),
        np.nan_to_num(np.sqrt(best.variance * best.dispersion)[0]) + 1e-12,
    )
    sides = np.linspace(corners[0] - margin, corners[1] + margin, 70).T
    mesh = np.stack(np.meshgrid(*sides), -1)
    costs = explore(task.problem.with_data(lower=None, upper=None), mesh.reshape(-1, 2), 0).cost
    heights = np.ma.masked_invalid(np.log10(cost_ratio(costs, best))).reshape(mesh.shape[:2])
    ax.contour(*sides, heights, 12, colors="0.75", linewidths=0.6, zorder=0)
    entries.append((ax.plot(*task.start, "s", color=INK, markersize=5)[0], "start"))
    entries.append((ax.plot(*best.theta[0], "*", color=INK, markersize=11)[0], "optimum"))
    ax.set(xlim=sides[0, [0, -1]], ylim=sides[1, [0, -1]])
    label(ax, *task.bound.parameters.labels)
    legend(ax, entries)
    return ax
