"""What the result of a batch or of groups gains when its curves share parameters."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from jaxfit.errors import InputError
from jaxfit.inference import reference
from jaxfit.inference.comparison import FTest
from jaxfit.inference.intervals import Intervals
from jaxfit.inference.shared_intervals import find_shared_limits, profile_member
from jaxfit.inference.sharing import SIGNIFICANT, sharing_test
from jaxfit.pipeline.covariance import Covariance
from jaxfit.pipeline.many import Estimates, restore_fits
from jaxfit.pipeline.plan import Plan
from jaxfit.pipeline.shared.fit import SharedFit
from jaxfit.pipeline.sources import Index
from jaxfit.pipeline.tasks import Fit
from jaxfit.records import LaneIndex
from jaxfit.results.fit import FitResult
from jaxfit.results.many import ManyResults, S

if TYPE_CHECKING:
    import pandas as pd

_MOST_TESTED = 64  # curves; for more, a summary doesn't wait for their separate fits


class Sharing(ManyResults[S]):
    _joint: SharedFit | None
    _numbers: np.ndarray  # of its curves among those of the call, which may have other models too

    def __init__(
        self,
        plan: Plan,
        source: S,
        estimates: Estimates,
        joint: SharedFit | None = None,
        numbers: np.ndarray | None = None,
    ) -> None:
        super().__init__(plan, source, estimates)
        if numbers is None and joint is not None:
            numbers = np.arange(estimates.flags.size)
        self.__dict__.update(_joint=joint, _numbers=numbers)

    @property
    def shared(self) -> "pd.DataFrame":
        """The shared parameters, as a table like `FitResult.table()`."""
        import pandas as pd

        joint = self._require_joint()
        values, errors = joint.whole.theta[0], joint.covariance.common.stderr[0]
        half = np.where(errors > 0, joint.covariance.common.multiplier(0.95)[0], 0) * errors
        lower, upper = np.clip(
            [values - half, values + half], joint.problem.lower, joint.problem.upper
        )
        columns = {"value": values, "stderr": errors, "lower": lower, "upper": upper}
        return pd.DataFrame(columns, pd.Index(joint.labels, name="parameter"))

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

    def _fits(self, index: Index) -> Iterator[tuple[LaneIndex, Fit, Covariance]]:
        if (joint := self._joint) is None:
            yield from super()._fits(index)
            return
        numbers = np.ravel(self._numbers.reshape(self.shape)[index])
        for lanes, fit in restore_fits(self._plan, self._source, self._estimates, index):
            covariance = joint.covariance_of(numbers[lanes])
            dispersion = joint.whole.dispersion.repeat(len(covariance.dof))
            variance = np.where(covariance.lost, np.inf, np.nan_to_num(fit.fits.variance, posinf=0))
            yield (
                lanes,
                Fit(fit.task, fit.fits.but(dispersion=dispersion, variance=variance)),
                covariance,
            )

    def _limits(self, wanted: Intervals) -> np.ndarray:
        if self._joint is None or wanted.method == "wald":
            return super()._limits(wanted)
        found = find_shared_limits(self._joint, wanted)
        limits = np.full((len(self._numbers), len(self._labels), 2), np.nan)
        for part, each in zip(self._joint.problem.parts, found, strict=True):
            if part.numbers[0] in self._numbers:
                limits[np.searchsorted(self._numbers, part.numbers)] = np.moveaxis(each, 0, -1)
        return limits.reshape(*self.shape, -1, 2)

    def _one(self, index: Index) -> FitResult:
        one = super()._one(index)
        if self._joint is None:
            return one
        ((_, fit, covariance),) = self._fits(index)
        member = _MemberResult(fit, one._rows, covariance)
        number = self._numbers.reshape(self.shape)[index].item()
        member.__dict__.update(_joint=self._joint, _number=number)
        return member

    def _notes(self) -> list[str]:
        notes = super()._notes()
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


class _MemberResult(FitResult):
    """One curve of a joint fit."""

    _joint: SharedFit
    _number: int

    def check(self) -> reference.Check:
        """As for one fit, with the shared parameters held."""
        part = self._joint.given.parts[self._joint.where[self._number, 0]]
        held = self._fit.task.problem.holding(part.shared, self._fit.fits.theta)
        return reference.check(Fit(self._fit.task.but(problem=held), self._fit.fits))

    def _limits(self, wanted: Intervals) -> np.ndarray:
        if wanted.method == "wald" or not self.success:
            return super()._limits(wanted)
        if wanted.method == "profile":
            return profile_member(self._joint, self._number, wanted.level)
        part, lane = self._joint.where[self._number]
        return find_shared_limits(self._joint, wanted)[part][:, lane]
