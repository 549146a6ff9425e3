"""Plots of groups and of batches."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from jaxfit.errors import InputError, printable, unknown
from jaxfit.plots.drawing import axes_for, label, legend, panels, points, wrapped
from jaxfit.plots.fit import curve, model_line, observations

if TYPE_CHECKING:
    from jaxfit.api.batch import BatchResult
    from jaxfit.api.groups import GroupResult


def groups(
    result: "GroupResult",
    ax: Any,
    *,
    most: int = 16,
    logx: bool = False,
    logy: bool = False,
    **options: Any,
) -> Any:
    """The first `most` groups. `ax` is one Axes for all of them, or one for each."""
    keys = result.keys.to_frame().head(most)
    titles = [
        ", ".join(f"{name} = {value}" for name, value in zip(keys, row, strict=True))
        for row in keys.itertuples(index=False)
    ]
    fits = [result._numbered(i) if np.isfinite(result.rss[i]) else None for i in range(len(titles))]
    if isinstance(ax, Axes):
        entries = []
        for i, (fit, title) in enumerate(zip(fits, titles, strict=True)):
            if fit is not None:
                observations(fit, axes_for(ax, logx, logy), color=f"C{i}")
                entries.append((model_line(fit, ax, color=f"C{i}")[0], title))
        legend(ax, entries)
        return ax.figure

    layout = result._setup.layout
    axes = panels(len(titles), (3.0, 2.3))[1] if ax is None else list(np.ravel(ax))
    for each, fit, title, number in zip(axes, fits, titles, range(most), strict=False):
        if fit is None:
            problem = result._groups.problem(number)
            points(
                each, problem.data.x[0, problem.live()], problem.data.y[problem.live()], layout.x[0]
            )
        else:
            curve(fit, each, logx=logx, logy=logy, **{"bands": "confidence", **options})
            each.legend([], []).remove()
        title += "" if result.success[number] else f" ({result.status[number].replace('_', ' ')})"
        each.set(xlabel="", ylabel="")
        each.set_title(
            "\n".join(
                wrapped(part, 38) for part in (title.split(", ") if len(title) > 38 else [title])
            ),
            parse_math=False,
            fontsize="small",
            loc="left",
        )
    figure = axes[0].figure
    figure.supxlabel(
        printable(layout.x[0].label if len(layout.x) == 1 else f"Fitted {layout.y}"),
        parse_math=False,
        fontsize="medium",
    )
    figure.supylabel(printable(layout.y), parse_math=False, fontsize="medium")
    if len(result) > most:
        figure.suptitle(f"The first {most} of {len(result)} groups", fontsize="medium")
    return figure


def batch(
    result: "BatchResult", ax: Any, *, parameters: Any = None, kind: str | None = None
) -> Any:
    """`kind` is "map" or "histogram". `ax` has one for each parameter. Failures are left out."""
    labels = result._setup.bound.parameters.labels
    chosen = (
        labels[:16]
        if parameters is None
        else [parameters]
        if isinstance(parameters, str)
        else parameters
    )
    kind = kind or ("map" if len(result.shape) == 2 else "histogram")
    if kind not in (kinds := ("map", "histogram")):
        raise unknown("kind of plot", kind, kinds)
    if kind == "map" and len(result.shape) != 2:
        raise InputError(
            f"A map needs a batch with two axes, and this one has the shape {result.shape}."
        )
    for name in set(chosen) - set(labels):
        raise unknown("parameter", name, labels)
    axes = panels(len(chosen), (3.7, 3.0))[1] if ax is None else list(np.ravel(ax))
    good = np.asarray(result.success)
    for each, name in zip(axes, chosen, strict=False):
        values = result._table[labels.index(name)]
        low, high = np.quantile(values[good], [0.005, 0.995]) if good.any() else (0, 1)
        if kind == "histogram":
            margin = 0.3 * (high - low) + 1e-9 * abs(high) or 1
            each.hist(
                values[good],
                int(np.clip(good.sum() ** 0.5, 8, 80)),
                range=(low - margin, high + margin),
            )
            label(each, name, "Curves")
            continue
        colours = colormaps["viridis"].with_extremes(bad="0.8")
        image = each.imshow(
            np.where(good, values, np.nan),
            colours,
            vmin=low,
            vmax=high,
            origin="lower",
            aspect="auto" if max(values.shape) > 4 * min(values.shape) else "equal",
        )
        each.figure.colorbar(image, ax=each, shrink=0.85)
        rows, columns = (
            ("Row", "Column")
            if result._template is None
            else (f"{dim} index" for dim in result._template.dims)
        )
        label(each, columns, rows, name)
    return axes[0].figure
