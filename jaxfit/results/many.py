"""What the results of batches and of groups have in common."""

import math
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from jaxfit.data.columns import Given
from jaxfit.data.predictors import Shape, new_points
from jaxfit.errors import FitWarning, InputError, printable, unknown
from jaxfit.inference.curves import predicted
from jaxfit.inference.intervals import Intervals, limits
from jaxfit.inference.prediction import Estimate, derive
from jaxfit.inference.wording import tally_doubts
from jaxfit.pipeline.covariance import Covariance, estimate_covariance, require_level
from jaxfit.pipeline.fits import FAILURES, UNFITTED, WARNED, Flag, flag_names, status_of
from jaxfit.pipeline.many import Estimates, map_slabs, restore_fits
from jaxfit.pipeline.plan import Plan
from jaxfit.pipeline.single import select_rows
from jaxfit.pipeline.sources import Index, Source
from jaxfit.pipeline.tasks import Fit
from jaxfit.records import LaneIndex, take
from jaxfit.results.core import Result, as_html, name_statuses, r_squared, read_only
from jaxfit.results.fit import FitResult

if TYPE_CHECKING:
    import pandas as pd

S = TypeVar("S", bound=Source)
Values = Any  # a NumPy array or, as Y was, a Dask or xarray one


class ManyResults(Result[Values, Values, Values], Generic[S]):
    _source: S
    _estimates: Estimates
    _noun = "curves"

    def __init__(self, plan: Plan, source: S, estimates: Estimates) -> None:
        self.__dict__.update(_plan=plan, _source=source, _estimates=estimates)
        if not self._is_lazy:
            estimates.map(read_only)

    @property
    def _is_lazy(self) -> bool:
        return hasattr(self._estimates.flags, "dask")

    @property
    def _lanes(self) -> Estimates:
        return self._estimates

    def _shaped(self, array: np.ndarray) -> Values:
        return array

    @property
    def _labels(self) -> list[str]:
        return self._plan.parameters.labels

    def _by_name(self, entries: np.ndarray) -> dict[str, Values]:
        return {name: self._shaped(a) for name, a in self._plan.parameters.split(entries).items()}

    @property
    def equation(self) -> str:
        """The model."""
        return self._plan.traced.model.equation

    @property
    def shape(self) -> Shape:
        """That of each array of results."""
        return self._estimates.flags.shape

    @property
    def params(self) -> dict[str, Values]:
        """The estimates by name. They are NaN where a curve wasn't fitted."""
        return self._by_name(self._estimates.values)

    @property
    def stderr(self) -> dict[str, Values]:
        """Their standard errors."""
        return self._by_name(self._estimates.stderr)

    def flagged(self, flag: str) -> Values:
        """Which fits have a flag, such as "at_bound" or "no_signal"."""
        if flag.upper() not in Flag.__members__:
            raise unknown("flag", flag, flag_names(~Flag(0)))
        return self._shaped(self._estimates.flags & Flag[flag.upper()].value > 0)

    def predict(self, x: Given) -> Values:
        """Each curve at new values of x: the result's shape, followed by that of x.

        An x that starts with the result's own axes, like Y, gives each curve its own points.
        """
        layout, curve, lead = self._plan.layout, self._plan.traced.curve, self.shape
        points, shape = new_points(layout, x)
        is_own = shape[: len(lead)] == lead and len(shape) == len(lead) + self._point_axes
        shape = shape[len(lead) :] if is_own else shape
        points = np.moveaxis(points.reshape(len(points), *(lead if is_own else ()), -1), 0, -2)
        if curve.pointwise:  # It needs none of the data.
            theta = self._computed.values[..., self._plan.parameters.entries]
            rows = curve.values(layout.outputs.repeated(points), theta)
            rows[self._computed.flags & UNFITTED != 0] = np.nan
        else:

            def work(index: Index) -> Iterator[tuple[LaneIndex, np.ndarray]]:
                some = points[index].reshape(-1, *points.shape[-2:]) if is_own else points[None]
                for lanes, fit in restore_fits(self._plan, self._source, self._computed, index):
                    yield lanes, predicted(fit, take(some, lanes))

            rows = self._collect(work, (points.shape[-1] * layout.outputs.count,))
        values = layout.outputs.restored(rows).reshape(lead + shape + layout.outputs.shape)
        return self._along_x(values, x, shape)

    @property
    def _point_axes(self) -> int:
        return 1

    def _along_x(self, values: np.ndarray, x: Given, shape: Shape) -> Values:
        return values

    def _derived(self, quantity: str | Callable[..., Given], level: float) -> Estimate:
        """Each field has the result's shape, followed by the quantity's."""
        require_level(level)
        parameters = self._plan.parameters
        theta = self._computed.values[..., parameters.entries].reshape(-1, parameters.size)
        wanted = parameters.quantity(quantity, theta[np.argmax(np.isfinite(theta).all(1))])

        def work(index: Index) -> Iterator[tuple[LaneIndex, np.ndarray]]:
            for lanes, fit, covariance in self._fits(index):
                yield lanes, np.stack(derive(wanted, fit.fits.theta, covariance, level)[:4], -1)

        found = self._collect(work, (math.prod(wanted.shape), 4))
        return Estimate(*np.moveaxis(found, -1, 0).reshape(4, *self.shape, *wanted.shape))

    def _limits(self, wanted: Intervals) -> np.ndarray:
        """The result's shape, followed by (parameters, 2)."""

        def work(index: Index) -> Iterator[tuple[LaneIndex, np.ndarray]]:
            for lanes, fit, covariance in self._fits(index):
                yield lanes, np.moveaxis(limits(fit, covariance, wanted), 0, -1)

        return self._collect(work, (len(self._plan.parameters.labels), 2))

    @cached_property
    def _computed(self) -> Estimates:
        if not self._is_lazy:
            return self._estimates
        import dask

        return Estimates(**dask.compute(vars(self._estimates))[0])

    def _fits(self, index: Index) -> Iterator[tuple[LaneIndex, Fit, Covariance]]:
        """Those of a slab that were fitted, with their uncertainty."""
        for lanes, fit in restore_fits(self._plan, self._source, self._computed, index):
            yield lanes, fit, estimate_covariance(fit)

    def _gather(self, function: Callable[[Fit], np.ndarray], tail: Shape = ()) -> np.ndarray:
        def work(index: Index) -> Iterator[tuple[LaneIndex, np.ndarray]]:
            for lanes, fit in restore_fits(self._plan, self._source, self._computed, index):
                yield lanes, function(fit)

        return self._collect(work, tail)

    def _collect(
        self, work: Callable[[Index], Iterator[tuple[LaneIndex, np.ndarray]]], tail: Shape
    ) -> np.ndarray:
        """An array of shape `tail` for each fit, slab by slab. It is NaN where there is no fit."""
        flags, whole = self._computed.flags, np.empty(self.shape + tail)

        def fill(index: Index) -> None:
            slab = np.full((np.size(flags[index]), *tail), np.nan)
            for lanes, found in work(index):
                slab[lanes] = found
            whole[index] = slab.reshape(np.shape(flags[index]) + tail)

        deque(map_slabs(fill, self._plan, self._source), 0)
        return whole

    def __len__(self) -> int:
        return self.shape[0]

    def _columns(self, taken: list[Any]) -> dict[str, np.ndarray]:
        """Flat, by name. A name that would clash with a parameter or a key gets a prefix."""
        estimates = self._estimates.at(())
        pairs = []
        for j, label in enumerate(self._labels):
            pairs += [(label, estimates.values[:, j]), (f"{label}_stderr", estimates.stderr[:, j])]
        codes, which = np.unique(estimates.flags, return_inverse=True)
        flags = np.array([" ".join(flag_names(int(code))) for code in codes], object)
        pairs += [
            ("rss", estimates.rss),
            ("r2", r_squared(estimates)),
            ("success", (codes & FAILURES == 0)[which]),
            ("status", name_statuses(codes)[which]),
            ("flags", flags[which]),
        ]
        columns: dict[str, np.ndarray] = {}
        for name, values in pairs:
            while name in columns or name in taken:
                name = f"fit_{name}"
            columns[name] = values
        return columns

    def to_frame(self) -> "pd.DataFrame":
        """A row for each fit."""
        raise NotImplementedError

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write `to_frame()` as .csv, .tsv or .xlsx."""
        from jaxfit.files.output import write_table

        write_table(self.to_frame(), path)

    def _one(self, index: Index) -> FitResult:
        flags = int(np.ravel(self._estimates.flags[index])[0])
        if flags & UNFITTED:
            raise InputError(
                f"This one was not fitted ({status_of(flags)}). Pass it to jaxfit.fit to see why."
            )
        ((_, fit),) = restore_fits(self._plan, self._source, self._estimates, index)
        return FitResult(fit, select_rows(self._source.read(index, self._plan)[0].problem.data))

    def _verdict(self) -> str:
        if self._is_lazy:
            return f"{np.prod(self.shape, dtype=int)} {self._noun}, not yet computed."
        counts = np.bincount(np.ravel(self._estimates.flags & (WARNED | FAILURES)))
        tally: dict[str, int] = {}
        for code in np.flatnonzero(counts):
            name = (flag_names(int(code)) or ["converged"])[0]
            tally[name] = tally.get(name, 0) + int(counts[code])
        listed = ", ".join(f"{count} {name}" for name, count in tally.items())
        return f"{counts.sum()} {self._noun}: {listed}."

    def _warn(self) -> None:
        if np.bitwise_or.reduce(self._estimates.flags, None) & WARNED:
            warnings.warn(f"{self._verdict()} See success and status.", FitWarning, stacklevel=3)

    def _notes(self) -> list[str]:
        return [self._verdict(), *(() if self._is_lazy else tally_doubts(self._estimates.flags))]

    def _preview(self) -> "pd.DataFrame":
        return self.to_frame()

    def __repr__(self) -> str:
        frame = self._preview().map(lambda cell: printable(cell) if isinstance(cell, str) else cell)
        text = frame.rename(columns=printable).to_string(
            max_rows=30, float_format="{:.6g}".format, index=bool(frame.index.name)
        )
        return "\n".join([printable(self.equation), "", text, "", *map(printable, self._notes())])

    def _repr_html_(self) -> str:
        return as_html(self.equation, self._preview(), self._notes())
