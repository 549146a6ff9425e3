"""`GroupResult`."""

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.analysis.statistics import Criteria
from jaxfit.errors import unknown
from jaxfit.fitting.checked import Fit
from jaxfit.fitting.many import fits_at
from jaxfit.fitting.sources import Groups
from jaxfit.results.fit import FitResult
from jaxfit.results.sharing import Sharing

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class GroupResult(Sharing[Groups]):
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
        from jaxfit.analysis.sharing import whole_criteria

        return whole_criteria(self._joint.lanes() if self._joint else self._lanes(), self._joint)

    def _lanes(self) -> Iterator[Fit]:
        for index in self._source.indexes(self._setup):
            yield from (
                fit for _, fit in fits_at(self._setup, self._source, self._estimates, index)
            )

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.keys)

    def __getitem__(self, key: Hashable) -> FitResult:
        key = key[0] if isinstance(key, tuple) and len(key) == 1 else key
        number = self.keys.get_loc(key) if key in self.keys else None
        if not isinstance(number, int | np.integer):
            raise unknown("group", key, self.keys)
        return self._one(np.array([number]))

    def to_frame(self) -> "pd.DataFrame":
        """A row for each group: its keys, parameters, errors and verdict."""
        frame = self.keys.to_frame(index=False)
        columns = self._columns(list(frame.columns))
        columns["n_points" if "n_points" not in frame else "fit_n_points"] = self._source.used()
        return frame.assign(**columns)

    def _notes(self) -> list[str]:
        omitted = [f"{self.n_omitted} rows were omitted."] if self.n_omitted else []
        units = [f"{axis.label} is in {axis.unit}." for axis in self._setup.layout.x if axis.unit]
        return [*super()._notes(), *omitted, *units]

    def plot(self, ax: Any = None, **options: Any) -> "Figure":
        """Small multiples or, given one `ax`, all groups together."""
        from jaxfit.plots.many import groups

        return groups(self, ax, **options)
