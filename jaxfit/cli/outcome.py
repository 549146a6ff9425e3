"""What a fitting command found, in each form that it can be asked for."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from jaxfit.cli import documents
from jaxfit.cli.estimates import Estimates, Fitted, estimates_of
from jaxfit.cli.options import Request
from jaxfit.errors import InputError, ModelError, printable
from jaxfit.results import summary
from jaxfit.results.comparison import Comparison
from jaxfit.results.fit import FitResult

BY_GROUP = "Each model's AICc in a group, less that of the group's best."


def is_doubtful(result: Fitted | Comparison) -> bool:
    if isinstance(result, Comparison):
        return not result.table["success"].any()
    if isinstance(result, FitResult):
        return not result.success or result.dof <= 0 or "unidentifiable" in result.flags
    return (~result.success | result.flagged("unidentifiable") | result.flagged("no_dof")).any()


@dataclass
class Outcome:
    request: Request
    result: Fitted | Comparison

    @cached_property
    def best_label(self) -> str | None:
        """A comparison's first sound row."""
        if not isinstance(self.result, Comparison):
            return None
        table = self.result.table
        return next(iter(table.index[table["success"]]), None)

    @property
    def best(self) -> Fitted | None:
        if not isinstance(self.result, Comparison):
            return self.result
        return None if self.best_label is None else self.result[self.best_label]

    @cached_property
    def estimates(self) -> Estimates:
        """Those of `best`."""
        assert self.best is not None
        try:
            return estimates_of(self.best, self.request)
        except (InputError, ModelError) as error:
            whose = f"For the best fit, {self.best_label}: " if self.best_label else ""
            raise InputError(f"{whose}{error}") from error

    def text(self) -> str:
        result, best, asked = self.result, self.best, self.request.asks_for_limits
        if isinstance(result, FitResult) and asked:
            notes = "\n".join(map(printable, result._notes()))
            return f"{printable(summary.heading(result))}\n\n{self.estimates}\n{notes}"
        parts = [str(result)]
        if isinstance(result, Comparison) and best is not None and best.n_omitted:
            parts[0] += f"\n{best.n_omitted} rows were omitted for empty cells."
        if (gaps := documents.by_group(result)) is not None:
            gaps = gaps.rename(index=printable, columns=printable)
            gaps = gaps.rename_axis(index=list(map(printable, gaps.index.names)))
            parts += [BY_GROUP, gaps.to_string(float_format="{:.1f}".format, line_width=100)]
        if asked and best is not None:
            parts += [f"{printable(self.best_label)}:"] if self.best_label else []
            parts.append(str(self.estimates))
        return "\n\n".join(parts)

    def json(self) -> str:
        fit = None if self.best is None else documents.of_fit(self.best, self.estimates)
        if isinstance(self.result, Comparison):
            return documents.as_json(documents.of_comparison(self.result, self.best_label, fit))
        return documents.as_json(fit)

    def table(self) -> pd.DataFrame:
        if isinstance(self.result, Comparison):
            return self.result.table
        if self.request.asks_for_limits:
            return self.estimates.exported(self.result)
        return self.result.table() if isinstance(self.result, FitResult) else self.result.to_frame()
