"""`ModelComparison`, and what it shares with a comparison of solvers."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from jaxfit.errors import InputError, printable, unknown
from jaxfit.inference import comparison
from jaxfit.pipeline.fits import DOUBTS, flag_names
from jaxfit.results.core import Immutable, as_html
from jaxfit.results.fit import FitResult
from jaxfit.results.groups import GroupResult

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

Result = TypeVar("Result")
CLOSE = 2.0  # a difference in AICc that the data can't be said to support


class Comparison(Immutable, Generic[Result]):
    """A table with a row for each label, and the result behind each row."""

    _table: "pd.DataFrame"
    _results: Mapping[str, Result]

    def __init__(
        self, table: "pd.DataFrame", results: Mapping[str, Result], **extras: object
    ) -> None:
        self.__dict__.update(_table=table, _results=results, **extras)

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each label."""
        return self._table.copy()

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.index)

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, label: str) -> Result:
        if label not in self._table.index:
            raise unknown("label", label, self._table.index)
        if label not in self._results:
            raise InputError(f"{label} has no result: {self._table['message'][label]}")
        return self._results[label]

    def _notes(self) -> list[str]:
        return self._list_failures()

    def _list_failures(self) -> list[str]:
        return [
            f"{label}: {text}"
            for label, text in self._table["message"][~self._table["success"]].items()
        ]

    def _shown(self) -> "pd.DataFrame":
        return self._table.drop(columns="message")

    def __repr__(self) -> str:
        table = self._shown().rename(index=printable)
        return "\n".join(
            [table.to_string(float_format="{:.5g}".format), "", *map(printable, self._notes())]
        ).rstrip()

    def _repr_html_(self) -> str:
        return as_html("", self._shown(), self._notes())


class ModelComparison(Comparison[Any]):
    """Models ranked by AICc, best first. Those that failed come last.

    `ranking[label]` is a `FitResult` or, over groups, a `GroupResult` or `MixedResult`.
    """

    @property
    def best_label(self) -> str:
        """The label of the first row."""
        return self._table.index[0]

    @property
    def best(self) -> Any:
        """The result of the first row."""
        return self[self.best_label]

    @property
    def by_group(self) -> "pd.DataFrame":
        """A row for each group, with each form's AICc there over that of the group's best."""
        import pandas as pd

        if not self._is_of_groups:
            raise InputError("This comparison has no groups. Make one with by=, and no random=.")
        fitted = {label: self._results[label] for label in self if label in self._results}
        each = {label: pd.Series(r.aicc, r.keys).where(r.success) for label, r in fitted.items()}
        frame = pd.DataFrame(each).reindex(columns=list(self))
        return frame.sub(frame.min(axis=1), axis=0)

    @property
    def _is_of_groups(self) -> bool:
        return any(isinstance(result, GroupResult) for result in self._results.values())

    def f_test(self, first: str, second: str) -> comparison.FTest:
        """Test a model against one that contains it. A small `p_value` favours the larger."""
        if not isinstance(self[first], FitResult):
            raise InputError("f_test is for one curve. Over groups, use AICc or sharing_test().")
        simple, larger = sorted((self[first], self[second]), key=lambda result: -result.dof)
        likelihood, other = (result._fit.task.problem.likelihood for result in (larger, simple))
        if likelihood.loss or likelihood != other or likelihood.parameter_names:
            raise InputError("The F-test needs one fixed noise model, and no robust loss.")
        if simple._fit.problem.priors or larger._fit.problem.priors:
            raise InputError("The F-test doesn't apply to fits with priors. Use AICc.")
        if simple.dof == larger.dof or not comparison.is_nested(simple._fit, larger._fit):
            raise InputError(
                f"{first} and {second} are not nested, so the F-test doesn't apply. Use AICc."
            )
        costs = [float(result._fit.fits.cost[0]) for result in (simple, larger)]
        return comparison.f_test(
            costs[0], simple.dof, costs[1], larger.dof, likelihood.known_variance
        )

    def _notes(self) -> list[str]:
        table = self._table
        leaders = list(map(str, table.index[table["success"] & ~(table["delta_aicc"] >= CLOSE)]))
        if len(leaders) > 1:
            verdict = f"The data can't separate {', '.join(leaders[:-1])} and {leaders[-1]}: "
            verdict += f"they are within {CLOSE:g} in AICc."
        else:
            verdict = (
                f"Best: {leaders[0]}, with an Akaike weight of {table['weight'].iloc[0]:.2f}."
                if leaders
                else "No model gave a sound fit."
            )
        doubts = [name for name in flag_names(DOUBTS) if name in table["flags"].iloc[0].split()]
        if leaders and doubts:
            verdict += (
                f" But even the best leaves residuals that are flagged {' and '.join(doubts)}:"
                " its form, or the declared noise, may be wrong."
            )
        return [verdict, *self._list_failures()]

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        top: int = 5,
        x: str | int | None = None,
        most: int = 16,
        logx: bool = False,
        logy: bool = False,
        residuals: bool = True,
    ) -> "Axes":
        """The data with the `top` models' curves, and under them their `residuals`.

        With several predictors and no `x`, there are only residuals, against the fitted values.
        Over groups, each of the first `most` has a panel. The first is returned: use its `figure`.
        """
        from jaxfit.plots.comparisons import models, models_by_group
        from jaxfit.plots.drawing import axes_for

        if not isinstance(self.best, FitResult):
            return models_by_group(self, ax, top, x, most, (logx, logy), residuals)
        return models(self, axes_for(ax, logx, logy), top, x, residuals)
