"""The plot of a population."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from jaxfit.plots.drawing import axes_for
from jaxfit.plots.legends import Entries
from jaxfit.plots.many import GroupPanels, Where
from jaxfit.plots.sample import Sample
from jaxfit.plots.views import Look, colour_of, draw

if TYPE_CHECKING:
    from jaxfit.results.mixed import MixedResult

_TYPICAL = {"color": "0.45", "linestyle": "--", "linewidth": 1.2, "zorder": 4}


def draw_population(
    result: "MixedResult", where: Where, most: int, scales: tuple[bool, bool], look: Look
) -> Figure:
    grid, entries, used = GroupPanels(result, where, most), Entries(), result._source.used()
    samples = [grid.sample(number) for number in range(len(grid.axes))]
    look = _choose_predictor([each for each in samples if each.used.any()], look)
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
        if samples[number].predictor(look.x) is not None:
            usual = draw(typical, ax, Look(look.x, data=False, style=_TYPICAL, span=look.span))
            entries.append((usual.curve, "the population's"))
    return grid.finished(entries)


def _choose_predictor(samples: list[Sample], look: Look) -> Look:
    """By default the only one that varies within groups. Short groups' curves span all their x."""
    if not samples or samples[0].layout.outputs.is_complex:
        return look
    each = [sample.x[:, sample.used] for sample in samples]
    varying = np.flatnonzero(np.any([np.ptp(x, axis=1) for x in each], 0))
    if look.x is None and len(varying) == 1:
        look = replace(look, x=int(varying[0]))
    if (along := samples[0].predictor(look.x)) is None:
        return look
    x = np.hstack(each)[along]
    return replace(look, span=(x.min(), x.max()))
