"""`GroupResult`."""

from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.inference.intervals import Delta, Intervals, Method
from jaxfit.inference.sharing import whole_criteria
from jaxfit.inference.statistics import Criteria
from jaxfit.inference.wording import describe_scales
from jaxfit.pipeline.groups import Groups, find_group
from jaxfit.pipeline.tasks import Fit
from jaxfit.results.fit import FitResult
from jaxfit.results.many import ManyResults

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from jaxfit.plots.many import Where


class GroupResult(ManyResults[Groups]):
    """Arrays with an entry for each of `keys`. `result[key]` is one group's `FitResult`."""

    _noun = "groups"

    @property
    def keys(self) -> "pd.Index":
        """The groups, in order."""
        return self._source.keys

    @property
    def n_omitted(self) -> int:
        """The number of residuals that were masked or left out."""
        return self._source.n_omitted

    @property
    def total_rss(self) -> float:
        """Over all the groups that were fitted."""
        return float(np.nansum(self.rss))

    @property
    def _whole_criteria(self) -> Criteria:
        return whole_criteria(self._joint.each if self._joint else self._each_fit(), self._joint)

    def _each_fit(self) -> Iterator[Fit]:
        for index in self._source.indexes(self._plan):
            yield from (fit for _, fit in self._restore(self._estimates, index))

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.keys)

    def __getitem__(self, key: Hashable) -> FitResult:
        return self._one(np.array([find_group(key, self.keys)]))

    def to_frame(self) -> "pd.DataFrame":
        """A row for each group: its keys, parameters, errors and verdict."""
        frame = self.keys.to_frame(index=False)
        columns = self._columns(list(frame.columns))
        columns["n_points" if "n_points" not in frame else "fit_n_points"] = self._source.used()
        return frame.assign(**columns)

    def confint(
        self, level: float = 0.95, method: Method = "auto", *, n_samples: int = 2000, seed: int = 0
    ) -> "pd.DataFrame":
        """A row for each group and parameter. A failed group has no profile or bootstrap limits."""
        found = self._report_limits(Intervals(level, method, n_samples, seed))
        labels = np.array(self._plan.parameters.labels, object)
        return self._tidy(
            parameter=labels, value=self._reported.values, lower=found[..., 0], upper=found[..., 1]
        )

    def derive(
        self, quantity: str | Callable[..., object], level: float = 0.95, *, method: Delta = "auto"
    ) -> "pd.DataFrame":
        """A formula or function of the parameters: a row for each group, and entry of an array."""
        found = self._derived(quantity, level, method)
        entry = {"entry": np.arange(found.value[0].size)} if found.value.ndim > 1 else {}
        arrays = (array.reshape(len(self), -1) for array in found[:4])
        return self._tidy(**entry, **dict(zip(found._fields, arrays, strict=False)))

    def _tidy(self, **columns: np.ndarray) -> "pd.DataFrame":
        """From arrays that broadcast to (groups, rows for each)."""
        arrays = np.broadcast_arrays(*columns.values())
        frame = self.keys.repeat(arrays[0].shape[1]).to_frame(index=False)
        names = (f"fit_{name}" if name in frame else name for name in columns)
        return frame.assign(**{name: a.ravel() for name, a in zip(names, arrays, strict=True)})

    def _notes(self) -> list[str]:
        omitted = [f"{self.n_omitted} rows were omitted."] if self.n_omitted else []
        return [*super()._notes(), *omitted, *describe_scales(self._plan)]

    def plot(
        self,
        ax: "Where" = None,
        *,
        most: int = 16,
        logx: bool = False,
        logy: bool = False,
        **options: Any,
    ) -> "Figure":
        """A panel for each of the first `most` groups or, given one `ax`, all of them together.

        The options are those of `FitResult.plot`.
        """
        from jaxfit.plots.fit import look_of
        from jaxfit.plots.many import groups

        options.setdefault("bands", None if hasattr(ax, "plot") else "confidence")
        return groups(self, ax, most, (logx, logy), look_of(**options))
