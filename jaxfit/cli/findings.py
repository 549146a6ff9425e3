"""What a fitting command found, as text, JSON, a table or a figure."""

import io
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, cast

import pandas as pd

from jaxfit.cli.estimates import EstimateTable, Fitted, tabulate_estimates
from jaxfit.cli.options import Invocation
from jaxfit.errors import InputError, ModelError, printable
from jaxfit.results import summary
from jaxfit.results.comparison import Comparison, ModelComparison
from jaxfit.results.fit import FitResult
from jaxfit.results.race import SolverComparison

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BY_GROUP = "Each model's AICc in a group, less that of the group's best."
_OF_A_FIT = ["cov", "success", "status", "message", "solver", "n_steps", "rss", "rmse", "r2"]
_OF_A_FIT += ["deviance", "aic", "aicc", "bic", "dof", "n_points", "noise_power"]


def is_doubtful(result: Fitted | Comparison) -> bool:
    if isinstance(result, Comparison):
        return not result.table["success"].any()
    if isinstance(result, FitResult):
        return not result.success or result.dof <= 0 or "unidentifiable" in result.flags
    return (~result.success | result.flagged("unidentifiable") | result.flagged("no_dof")).any()


@dataclass
class Findings:
    asked: Invocation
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

    @property
    def by_group(self) -> pd.DataFrame | None:
        result = self.result
        has_groups = isinstance(result, ModelComparison) and result._is_of_groups
        return result.by_group if has_groups else None

    @cached_property
    def estimates(self) -> EstimateTable:
        """Those of `best`."""
        assert self.best is not None
        try:
            return tabulate_estimates(self.best, self.asked)
        except (InputError, ModelError) as error:
            whose = f"For the best fit, {self.best_label}: " if self.best_label else ""
            raise InputError(f"{whose}{error}") from error

    def __str__(self) -> str:
        result, best, with_limits = self.result, self.best, self.asked.asks_for_limits
        if isinstance(result, FitResult) and with_limits:
            notes = "\n".join(map(printable, result._notes()))
            return f"{printable(summary.heading(result))}\n\n{self.estimates}\n{notes}"
        parts = [str(result)]
        if isinstance(result, Comparison) and best is not None and best.n_omitted:
            parts[0] += f"\n{best.n_omitted} rows were omitted for empty cells."
        if (gaps := self.by_group) is not None:
            gaps = gaps.rename(index=printable, columns=printable)
            gaps = gaps.rename_axis(index=list(map(printable, gaps.index.names)))
            parts += [BY_GROUP, gaps.to_string(float_format="{:.1f}".format, line_width=100)]
        if with_limits and best is not None:
            parts += [f"{printable(self.best_label)}:"] if self.best_label else []
            parts.append(str(self.estimates))
        return "\n\n".join(parts)

    def to_document(self) -> dict[str, object] | None:
        result, best = self.result, self.best
        fit = None if best is None else _describe(best) | self.estimates.to_document()
        if not isinstance(result, Comparison):
            return fit
        name = "models" if isinstance(result, ModelComparison) else "solvers"
        rows = result.table.reset_index().to_dict("records")
        document = {"success": best is not None, "best": self.best_label, name: rows, "fit": fit}
        if (gaps := self.by_group) is None:
            return document
        pairs = zip(gaps.index.to_frame().to_dict("records"), gaps.to_dict("records"), strict=True)
        return document | {"by_group": [{"group": key, "delta_aicc": row} for key, row in pairs]}

    def to_frame(self) -> pd.DataFrame:
        result, with_limits = self.result, self.asked.asks_for_limits
        if isinstance(result, Comparison):
            return result.table
        if not isinstance(result, FitResult):
            return self.estimates.add_to(result.to_frame()) if with_limits else result.to_frame()
        found = self.estimates
        methods = [found.method] * len(found.parameters) + ["wald"] * len(found.derived)
        kinds = {"level": found.level, "interval": methods} if with_limits else {}
        return found.to_frame().assign(**kinds, flags=" ".join(sorted(result.flags)))

    def draw(self, result: Fitted | Comparison, kind: str, dpi: int) -> bytes:
        """The picture of its result, or of that result's best fit."""
        import matplotlib.pyplot as plt

        plt.switch_backend("Agg")
        figure, file = self._plot(result), io.BytesIO()
        figure.savefig(file, format=kind, dpi=dpi)
        plt.close(figure)
        return file.getvalue()

    def _plot(self, result: Fitted | Comparison) -> "Figure":
        from jaxfit.plots.drawing import panels

        options = self.asked.pick("logx logy")
        if isinstance(result, SolverComparison):
            has_paths = result._track.optimum.problem.free[0].sum() == 2
            figure, axes = panels(2 + has_paths, (4.4, 3.8))
            for ax, kind in zip(axes, ("steps", "time", "paths"), strict=False):
                result.plot(ax, kind)
            return figure
        if isinstance(result, ModelComparison):
            return cast("Figure", result.plot(**options).figure)
        assert not isinstance(result, Comparison)
        plot = result.plot_diagnostics if isinstance(result, FitResult) else result.plot
        return plot(level=self.asked.confidence, **options)


def _describe(result: Fitted) -> dict[str, object]:
    document = {name: getattr(result, name) for name in ("equation", "params", "stderr")}
    document = {"model": result.equation, **document, "n_omitted": result.n_omitted}
    if isinstance(result, FitResult):
        units = {axis.label: axis.unit for axis in result._fit.plan.layout.x if axis.unit}
        document |= {name: getattr(result, name) for name in _OF_A_FIT}
        return document | {"flags": sorted(result.flags), "units": units}
    if result._joint is not None and result.success.any():
        document["shared"] = result.shared.to_dict("index")
    groups = result.to_frame().to_dict("records")
    return document | {"success": result.success.all(), "rss": result.total_rss, "groups": groups}
