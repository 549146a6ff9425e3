"""What the results of batches and of groups have in common."""

import math
import os
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from jaxfit.data.predictors import Shape, read_points
from jaxfit.errors import FitWarning, InputError, printable, unknown
from jaxfit.inference.comparison import FTest
from jaxfit.inference.curves import predict_lanes
from jaxfit.inference.intervals import Delta, Intervals, choose_covariance, limits
from jaxfit.inference.prediction import Estimate, derive
from jaxfit.inference.shared_intervals import find_shared_limits
from jaxfit.inference.sharing import SIGNIFICANT, sharing_test
from jaxfit.inference.widening import widen_shared
from jaxfit.inference.wording import tally_doubts
from jaxfit.pipeline.covariance import Covariance, require_level
from jaxfit.pipeline.fits import FAILURES, UNFITTED, WARNED, Flag, flag_names, status_of
from jaxfit.pipeline.many import Estimates, map_slabs, restore_fits
from jaxfit.pipeline.plan import Plan
from jaxfit.pipeline.shared.fit import SharedFit
from jaxfit.pipeline.single import select_rows
from jaxfit.pipeline.sources import Index, Source
from jaxfit.pipeline.tasks import Fit
from jaxfit.records import LaneIndex, take
from jaxfit.results.core import Result, as_html, name_statuses, r_squared, read_only
from jaxfit.results.fit import FitResult

if TYPE_CHECKING:
    import pandas as pd

_MOST_TESTED = 64  # curves; for more, a summary doesn't wait for their separate fits
S = TypeVar("S", bound=Source)
Values = Any  # a NumPy array or, as Y was, a Dask or xarray one


class ManyResults(Result[Values, Values, Values], Generic[S]):
    _source: S
    _estimates: Estimates
    _joint: SharedFit | None
    _numbers: np.ndarray  # of its curves among those of the call, which may have other models too
    _noun = "curves"

    def __init__(
        self,
        plan: Plan,
        source: S,
        estimates: Estimates,
        joint: SharedFit | None = None,
        numbers: np.ndarray | None = None,
    ) -> None:
        if numbers is None and joint is not None:
            numbers = np.arange(estimates.flags.size)
        self.__dict__.update(
            _plan=plan, _source=source, _estimates=estimates, _joint=joint, _numbers=numbers
        )
        if not self._is_lazy:
            estimates.map(read_only)

    @property
    def _is_lazy(self) -> bool:
        return hasattr(self._estimates.flags, "dask")

    @property
    def _lanes(self) -> Estimates:
        return self._estimates

    @cached_property
    def _reported(self) -> Estimates:
        """With no parameter on a log scale."""
        own, parameters = self._estimates, self._plan.parameters
        errors = parameters.report_errors(own.stderr, own.values)
        found = own.but(values=parameters.report(own.values), stderr=errors)
        return found if self._is_lazy else found.map(read_only)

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
        return self._by_name(self._reported.values)

    @property
    def stderr(self) -> dict[str, Values]:
        """Their standard errors."""
        return self._by_name(self._reported.stderr)

    def flagged(self, flag: str) -> Values:
        """Which fits have a flag, such as "at_bound" or "no_signal"."""
        if flag.upper() not in Flag.__members__:
            raise unknown("flag", flag, flag_names(~Flag(0)))
        return self._shaped(self._estimates.flags & Flag[flag.upper()].value > 0)

    @property
    def shared(self) -> "pd.DataFrame":
        """The shared parameters, as a table like `FitResult.table()`."""
        import pandas as pd

        joint = self._require_joint()
        values, errors = joint.whole.theta[0], joint.covariance.common.stderr[0]
        widened = self._widened[0]
        half = np.where(errors > 0, widened.multiplier(0.95)[0], 0) * widened.stderr[0]
        lower, upper = np.clip(
            [values - half, values + half], joint.problem.lower, joint.problem.upper
        )
        maps = (part.plan.parameters for part in joint.problem.parts)
        is_log = np.isin(joint.labels, [n for m in maps for n in compress(m.free_labels, m.is_log)])
        with np.errstate(all="ignore"):
            values, lower, upper = (np.where(is_log, np.exp(a), a) for a in (values, lower, upper))
        errors = errors * np.where(is_log & (errors < np.inf), values, 1)
        columns = {"value": values, "stderr": errors, "lower": lower, "upper": upper}
        return pd.DataFrame(columns, pd.Index(joint.labels, name="parameter"))

    @cached_property
    def _widened(self) -> tuple[Covariance, list[Covariance]]:
        return widen_shared(self._require_joint())

    def sharing_test(self) -> FTest:
        """Compare with separate fits. A small `p_value` means that the curves really differ."""
        return self._sharing_test

    @cached_property
    def _sharing_test(self) -> FTest:
        return sharing_test(self._require_joint())

    def _require_joint(self) -> SharedFit:
        if self._joint is None:
            raise InputError(f"These {self._noun} share no parameter. Fit them with shared=[...].")
        return self._joint

    def predict(self, x: object) -> Values:
        """Each curve at new values of x: the result's shape, followed by that of x.

        An x that starts with the result's own axes, like Y, gives each curve its own points.
        """
        layout, curve, lead = self._plan.layout, self._plan.traced.curve, self.shape
        points, shape = read_points(layout, x)
        is_own = shape[: len(lead)] == lead and len(shape) == len(lead) + self._point_axes
        shape = shape[len(lead) :] if is_own else shape
        points = np.moveaxis(points.reshape(len(points), *(lead if is_own else ()), -1), 0, -2)
        if curve.pointwise:  # It needs none of the data.
            theta = self._computed.values[..., self._plan.parameters.entries]
            rows = curve.values(layout.outputs.repeated(points), theta)
            rows[self._computed.flags & UNFITTED != 0] = np.nan
        else:

            def predict(index: Index, lanes: LaneIndex, fit: Fit) -> np.ndarray:
                some = points[index].reshape(-1, *points.shape[-2:]) if is_own else points[None]
                return predict_lanes(fit, take(some, lanes))

            rows = self._collect(predict, (points.shape[-1] * layout.outputs.count,))
        values = layout.outputs.restored(rows).reshape(lead + shape + layout.outputs.shape)
        return self._along_x(values, x, shape)

    @property
    def _point_axes(self) -> int:
        return 1

    def _along_x(self, values: np.ndarray, x: object, shape: Shape) -> Values:
        return values

    def _derived(
        self, quantity: str | Callable[..., object], level: float, method: Delta
    ) -> Estimate:
        """Each field has the result's shape, followed by the quantity's."""
        require_level(level)
        parameters = self._plan.parameters
        theta = self._computed.values[..., parameters.entries].reshape(-1, parameters.size)
        wanted = parameters.quantity(quantity, theta[np.argmax(np.isfinite(theta).all(1))])

        def find(fit: Fit) -> np.ndarray:
            covariance = choose_covariance(fit, method, level)
            return np.stack(derive(wanted, fit, covariance, level)[:4], -1)

        found = self._gather(find, (math.prod(wanted.shape), 4))
        return Estimate(*np.moveaxis(found, -1, 0).reshape(4, *self.shape, *wanted.shape))

    def _report_limits(self, wanted: Intervals) -> np.ndarray:
        return self._plan.parameters.report(self._limits(wanted).mT).mT

    def _limits(self, wanted: Intervals) -> np.ndarray:
        """The result's shape, followed by (parameters, 2)."""
        tail = len(self._labels), 2
        if self._joint is None or not wanted.needs_refits:
            return self._gather(lambda fit: np.moveaxis(limits(fit, wanted), 0, -1), tail)
        found = np.full((len(self._numbers), *tail), np.nan)
        pairs = zip(self._joint.given.parts, find_shared_limits(self._joint, wanted), strict=True)
        for part, each in pairs:
            if part.numbers[0] in self._numbers:
                found[np.searchsorted(self._numbers, part.numbers)] = np.moveaxis(each, 0, -1)
        return found.reshape(self.shape + tail)

    @cached_property
    def _computed(self) -> Estimates:
        if not self._is_lazy:
            return self._estimates
        import dask

        return Estimates(**dask.compute(vars(self._estimates))[0])

    def _restore(self, estimates: Estimates, index: Index) -> Iterator[tuple[LaneIndex, Fit]]:
        """Those of a slab that were fitted, in full."""
        for lanes, fit in restore_fits(self._plan, self._source, estimates, index):
            if self._joint is not None:
                numbers = np.ravel(self._numbers.reshape(self.shape)[index])
                fit = self._joint.as_member(fit, numbers[lanes], self._widened[1])
            yield lanes, fit

    def _gather(self, function: Callable[[Fit], np.ndarray], tail: Shape = ()) -> np.ndarray:
        return self._collect(lambda index, lanes, fit: function(fit), tail)

    def _collect(
        self, function: Callable[[Index, LaneIndex, Fit], np.ndarray], tail: Shape
    ) -> np.ndarray:
        """An array of shape `tail` for each fit, slab by slab. It is NaN where there is no fit."""
        flags, whole = self._computed.flags, np.empty(self.shape + tail)

        def fill(index: Index) -> None:
            slab = np.full((np.size(flags[index]), *tail), np.nan)
            for lanes, fit in self._restore(self._computed, index):
                slab[lanes] = function(index, lanes, fit)
            whole[index] = slab.reshape(np.shape(flags[index]) + tail)

        deque(map_slabs(fill, self._plan, self._source), 0)
        return whole

    def __len__(self) -> int:
        return self.shape[0]

    def _columns(self, taken: list[Hashable]) -> dict[str, np.ndarray]:
        """Flat, by name. A name that would clash with a parameter or a key gets a prefix."""
        estimates = self._reported.at(())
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
        ((_, fit),) = self._restore(self._estimates, index)
        rows = select_rows(self._source.read(index, self._plan)[0].problem.data)
        if self._joint is None:
            return FitResult(fit, rows)
        return FitResult(fit, rows, (self._joint, self._numbers.reshape(self.shape)[index].item()))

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
        notes = [self._verdict(), *(() if self._is_lazy else tally_doubts(self._estimates.flags))]
        if self._joint is None:
            return notes
        for label, row in self.shared.head(_MOST_TESTED).iterrows():
            notes.append(f"Shared: {label} = {row.value:.6g} +/- {row.stderr:.3g}.")
        if self._joint.problem.n_curves <= _MOST_TESTED:
            with suppress(InputError):  # where the test doesn't apply
                p_value = self.sharing_test().p_value
                differ = p_value < SIGNIFICANT
                finding = f"The {self._noun} differ" if differ else "No evidence against sharing"
                notes.append(f"{finding} (p = {p_value:.2g} against separate fits).")
        return notes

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
