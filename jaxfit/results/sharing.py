"""What the result of a batch or of groups gains when its curves share parameters."""

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from jaxfit.errors import InputError
from jaxfit.fitting.joint.fit import JointFit
from jaxfit.fitting.many import Estimates
from jaxfit.fitting.request import Setup
from jaxfit.fitting.sources import Index
from jaxfit.results.fit import FitResult
from jaxfit.results.many import ManyResults, S

if TYPE_CHECKING:
    import pandas as pd

    from jaxfit.analysis.comparison import FTest

_MOST_TESTED = 64  # curves; for more, a summary doesn't wait for their separate fits


class Sharing(ManyResults[S]):
    _joint: JointFit | None
    _numbers: np.ndarray | None  # of its curves in the joint fit, if that has others too

    def __init__(
        self,
        setup: Setup,
        source: S,
        estimates: Estimates,
        joint: JointFit | None = None,
        numbers: np.ndarray | None = None,
    ) -> None:
        super().__init__(setup, source, estimates)
        vars(self).update(_joint=joint, _numbers=numbers)

    @property
    def shared(self) -> "pd.DataFrame":
        """The shared parameters, as a table like `FitResult.table()`."""
        import pandas as pd

        joint = self._require_joint()
        values, errors = joint.whole.theta[0], joint.common.stderr[0]
        half = np.where(errors > 0, joint.common.multiplier(0.95)[0], 0) * errors
        lower, upper = np.clip([values - half, values + half], joint.joint.lower, joint.joint.upper)
        columns = {"value": values, "stderr": errors, "lower": lower, "upper": upper}
        return pd.DataFrame(columns, pd.Index(joint.labels, name="parameter"))

    def sharing_test(self) -> "FTest":
        """Compare with separate fits. A small `p_value` means that the curves really differ."""
        return self._sharing_test

    @cached_property
    def _sharing_test(self) -> "FTest":
        from jaxfit.analysis.sharing import sharing_test

        return sharing_test(self._require_joint())

    def _require_joint(self) -> JointFit:
        if self._joint is None:
            raise InputError(f"These {self._noun} share no parameter. Fit them with shared=[...].")
        return self._joint

    def _in_joint(self, index: Index) -> np.ndarray:
        numbers = np.ravel(np.arange(self._estimates.flags.size).reshape(self.shape)[index])
        return numbers if self._numbers is None else self._numbers[numbers]

    def _one(self, index: Index) -> FitResult:
        one = super()._one(index)
        if self._joint is None:
            return one
        return FitResult(one._fit, one._rows, self._joint.spread_at(self._in_joint(index)))

    def _notes(self) -> list[str]:
        notes = super()._notes()
        if self._joint is None:
            return notes
        from jaxfit.analysis.sharing import SIGNIFICANT

        for label, row in self.shared.head(_MOST_TESTED).iterrows():
            notes.append(f"Shared: {label} = {row.value:.6g} +/- {row.stderr:.3g}.")
        if len(self._joint.where) <= _MOST_TESTED:
            with suppress(InputError):  # where the test doesn't apply
                p_value = self.sharing_test().p_value
                differ = p_value < SIGNIFICANT
                finding = f"The {self._noun} differ" if differ else "No evidence against sharing"
                notes.append(f"{finding} (p = {p_value:.2g} against separate fits).")
        return notes
