"""`Discovery`."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from jaxfit.discovery.notation import name_predictors
from jaxfit.discovery.parting import Parting, find_parting
from jaxfit.results.comparison import ModelComparison
from jaxfit.results.fit import FitResult

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_CLOSE = 3.0  # nats of description length, which are odds of 20 to 1
_CLOSE_IN_BIC = 2.0  # Within this, it is only their symbols that put two forms in order.
_MOST_GROUPS = 16  # that are looked through for where forms part, and drawn
_DOUBTS = {
    "correlated_residuals": "Even the best form leaves a pattern in its residuals: the law is none "
    "of these, or the noise is correlated. A larger effort= searches further.",
    "overdispersed": "Even the best form leaves more scatter than the declared noise allows.",
    "uneven_noise": "The noise is uneven, which can mislead the ranking. Give sigma= or noise=.",
}


class Discovery(ModelComparison):
    """Forms ranked by description length, shortest first. Each one's label is its formula."""

    @property
    def rivals(self) -> list[str]:
        """The labels of the best form, and of those that the data can't separate from it."""
        table = self._table.dropna(subset="delta_length")
        fits_as_well = table["bic"] < self._table["bic"].iloc[0] + _CLOSE_IN_BIC
        return list(table.index[(table["delta_length"] < _CLOSE) | fits_as_well])

    @property
    def measure_next(self) -> dict[str, object] | None:
        """Each predictor's value where the rivals part, beyond the data. None if they don't."""
        if len(self.rivals) < 2 or not self._parting.is_plain:
            return None
        axes, point = self._parting.layout.x, self._parting.point
        return {axis.label: axis.restore(value) for axis, value in zip(axes, point, strict=True)}

    def _fits_by_group(self, labels: list[str]) -> dict[object, list[FitResult]]:
        if isinstance(self.best, FitResult):
            return {None: [self[label] for label in labels]}
        keys = self.best.keys[:_MOST_GROUPS]
        return {key: [self[label][key] for label in labels] for key in keys}

    @cached_property
    def _parting(self) -> Parting:
        groups = self._fits_by_group(self.rivals).items()
        return find_parting({key: [result._fit for result in each] for key, each in groups})

    def _shown(self) -> "pd.DataFrame":
        table = self._table.assign(delta_bic=self._table["bic"] - self._table["bic"].iloc[0])
        shown = table[["size", "n_params", "delta_length", "weight", "delta_bic", "rmse"]]
        return shown.round({"delta_length": 1, "weight": 2, "delta_bic": 1})

    def _notes(self) -> list[str]:
        return [*self._judge(), *self._list_failures()]

    def _judge(self) -> Iterator[str]:
        if not (rivals := self.rivals):
            yield "No form gave a sound fit."
            return
        yield f"Best: {self.best.equation}"
        layout = next(iter(self._fits_by_group(rivals[:1]).values()))[0]._fit.plan.layout
        names = zip(name_predictors(layout.form.names), layout.form.names, strict=True)
        yield from (f"{name} is {given}." for name, given in names if name != given)
        yield from (f"{axis.label} is in {axis.unit}." for axis in layout.x if axis.unit)
        if self._table["size"].fillna(0).iloc[0] == 1:
            yield "No form does better than a constant."
        flags = self._table["flags"].iloc[0].split()
        yield from (doubt for flag, doubt in _DOUBTS.items() if flag in flags)
        if len(rivals) > 1:
            yield f"The data can't separate it from: {'; '.join(rivals[1:])}."
            yield self._describe_parting()
        yield "The form was chosen on these data, and its errors don't count that choice."

    def _describe_parting(self) -> str:
        parting, place = self._parting, self.measure_next
        if place is None:
            return "They stay within the noise well beyond the data, so only more rows would tell."
        where = ", ".join(
            f"{name} = {value:.4g}" if isinstance(value, float) else f"{name} = {value}"
            for name, value in place.items()
        )
        group = "" if parting.key is None else f", in the group {parting.key}"
        return (
            f"They part by {parting.gap:.2g} times the noise at {where}{group}: measure there next."
        )

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        top: int = 4,
        x: str | int | None = None,
        most: int = _MOST_GROUPS,
        logx: bool = False,
        logy: bool = False,
        residuals: bool = True,
    ) -> "Axes":
        """The `top` forms on the data, their `residuals`, and where they part beyond the data.

        The first panel is returned: use its `figure`. Given `ax`, only that panel is drawn. The
        first `most` groups are drawn together, and `x` names the predictor to draw against.
        """
        from jaxfit.plots.discovery import discovery

        return discovery(self, ax, top, x, most, (logx, logy), residuals)
