"""The plot of a population."""

from dataclasses import replace
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from jaxfit.plots.drawing import axes_for
from jaxfit.plots.legends import Entries
from jaxfit.plots.many import GroupPanels, Where
from jaxfit.plots.views import Look, colour_of, draw

if TYPE_CHECKING:
    from jaxfit.results.mixed import MixedResult

_TYPICAL = {"color": "0.45", "linestyle": "--", "linewidth": 1.2, "zorder": 2}


def draw_population(
    result: "MixedResult", where: Where, most: int, scales: tuple[bool, bool], look: Look
) -> Figure:
    grid, entries, used = GroupPanels(result, where, most), Entries(), result._source.used()
    for number, ax in enumerate(grid.axes):
        axes_for(ax, *scales)
        if not used[number]:
            continue
        own, typical = result._one(number), result._one(number, is_typical=True)
        colour = colour_of(number, len(grid.axes), "C0")
        alone = replace(look, ink=colour, style={"color": colour} | look.style)
        drawn = draw(own, ax, alone if grid.is_overlaid else look)
        name = grid.titles[number] if grid.is_overlaid else "the group's own curve"
        entries += drawn.series if drawn.series and not grid.is_overlaid else [(drawn.curve, name)]
        # Against the fitted values, the population's curve would be the same diagonal.
        if grid.sample(number).predictor(look.x) is not None:
            usual = draw(typical, ax, Look(look.x, data=False, style=_TYPICAL))
            entries.append((usual.curve, "the population's"))
    return grid.finished(entries)
