"""What a fitting command found, as text, JSON, a table or a figure."""

import io
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd

from jaxfit.cli.options import NAMED, Invocation
from jaxfit.errors import FitWarning, InputError, ModelError, printable
from jaxfit.inference.intervals import Delta, Intervals, Method
from jaxfit.inference.wording import align_rows, to_its_error
from jaxfit.results import summary
from jaxfit.results.comparison import Comparison, ModelComparison
from jaxfit.results.fit import FitResult
from jaxfit.results.groups import GroupResult
from jaxfit.results.mixed import MixedResult
from jaxfit.results.race import SolverComparison

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OneFit = FitResult | MixedResult
Fitted = OneFit | GroupResult
_LIMITS = {
    "auto": "confidence limits (Wald's, widened if the fit is in doubt)",
    "wald": "Wald confidence limits",
    "profile": "profile-likelihood confidence limits",
    "bootstrap": "bootstrap confidence limits",
}
MEASURES = ("value", "stderr", "lower", "upper")
BY_GROUP = "Each model's AICc in a group, less that of the group's best."
_OF_ANY = ["equation", "params", "stderr", "noise_params", "n_omitted", "n_censored"]
_OF_A_POPULATION = ["equation", "params", "stderr", "cov", "random_sd", "shrinkage", "noise_params"]
_OF_A_POPULATION += ["success", "status", "message", "log_marginal", "aic", "bic", "n_points"]
_OF_A_FIT = ["cov", "success", "status", "message", "solver", "n_steps", "rss", "rmse", "r2"]
_OF_A_FIT += ["deviance", "aic", "aicc", "bic", "dof", "n_points", "noise_power"]


@dataclass(frozen=True)
class EstimateTable:
    parameters: dict[str, np.ndarray]  # each is (groups, measures); a single fit is one group
    derived: dict[str, np.ndarray]
    keys: pd.Index | None
    level: float
    method: str
    notes: list[str]

    @property
    def caption(self) -> str:
        differ = self.derived and self.method != self.derived_method
        derived = ", and the default ones for derived quantities" if differ else ""
        return f"Lower and upper are {self.level * 100:g}% {_LIMITS[self.method]}{derived}."

    @property
    def derived_method(self) -> Delta:
        return _delta_for(self.method)

    def to_frame(self) -> pd.DataFrame:
        """A row for each group and quantity, indexed by both."""
        every = self.parameters | self.derived
        cells = np.stack(list(every.values()), 1).reshape(-1, len(MEASURES))
        names = pd.Index(list(every), name="parameter")
        if self.keys is None:
            return pd.DataFrame(cells, names, MEASURES)
        frame = pd.DataFrame(cells, self.keys.repeat(len(names)), MEASURES)
        return frame.set_index(names[np.arange(len(frame)) % len(names)], append=True)

    def round_to_errors(self) -> pd.DataFrame:
        """The same as text, with the digits that each error calls for."""
        table, percent = self.to_frame(), f"{self.level * 100:g}%"
        rows = [
            [to_its_error(value, error), f"{error:.3g}", *(to_its_error(e, error) for e in ends)]
            for value, error, *ends in table.to_numpy()
        ]
        names = ["value", "stderr", f"{percent} lower", f"{percent} upper"]
        return pd.DataFrame(rows, table.index, names)

    def __str__(self) -> str:
        table = self.round_to_errors().reset_index(allow_duplicates=True)
        rows = [list(map(printable, row)) for row in (table.columns, *table.to_numpy())]
        return "\n".join([*align_rows(rows), "", self.caption, *map(printable, self.notes)])

    def to_document(self) -> dict[str, object]:
        """For --json. Over groups, each number becomes a list."""

        def name_measures(cells: np.ndarray) -> dict[str, object]:
            return dict(zip(MEASURES, cells[0] if self.keys is None else cells.T, strict=True))

        limits = {name: name_measures(cells) for name, cells in self.parameters.items()}
        ends = {end: {name: limits[name][end] for name in limits} for end in ("lower", "upper")}
        return {
            "interval": {"method": self.method, "level": self.level, "notes": self.notes, **ends},
            "derived": {name: name_measures(cells) for name, cells in self.derived.items()},
        }

    def add_to(self, groups: pd.DataFrame) -> pd.DataFrame:
        """The groups' own table, with the limits, their kind and the derived quantities."""
        added = {
            f"{name}_{measure}".removesuffix("_value"): cells[:, j]
            for name, cells in (self.parameters | self.derived).items()
            for j, measure in enumerate(MEASURES)
            if name in self.derived or measure in ("lower", "upper")
        }
        for name, values in {**added, "level": self.level, "interval": self.method}.items():
            while name in groups:
                name = f"fit_{name}"
            groups[name] = values
        return groups


def tabulate_estimates(result: Fitted, asked: Invocation) -> EstimateTable:
    level, method, notes = asked.confidence, cast(Method, asked.interval or "auto"), []
    derived: dict[str, np.ndarray] = {}
    for text in asked.derive or ():
        name, formula = match.groups() if (match := NAMED.fullmatch(text)) else (text, text)
        if name in derived or name in result.params:
            raise InputError(f"--derive {text}: the name {name} is taken. Give it as NAME=FORMULA.")
        derived[name] = _derive(result, formula.strip(), level, _delta_for(method))
    if Intervals(level, method).needs_refits and not np.any(result.success):
        notes.append(f"A {method} interval needs a successful fit.")
        method = "auto"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FitWarning)
        if isinstance(result, MixedResult):
            limits = result.confint(level, cast(Delta, method))
        else:
            limits = result.confint(level, method, seed=asked.seed)
    notes += [str(each.message) for each in caught if each.category is FitWarning]
    ends = limits.iloc[:, -2:].to_numpy(float).reshape(-1, len(result.params), 2)
    parameters = {
        name: np.column_stack([value, result.stderr[name], ends[:, j]])
        for j, (name, value) in enumerate(result.params.items())
    }
    keys = result.keys if isinstance(result, GroupResult) else None
    return EstimateTable(parameters, derived, keys, level, method, notes)


def _delta_for(method: str) -> Delta:
    return "wald" if method == "wald" else "auto"


def _derive(result: Fitted, formula: str, level: float, method: Delta) -> np.ndarray:
    found = result.derive(formula, level, method=method)
    cells = found.iloc[:, -4:] if isinstance(found, pd.DataFrame) else np.column_stack(found[:4])
    if len(cells) > np.size(result.success):
        raise InputError(f"--derive {formula} gives an array. Derive each entry by itself.")
    return np.asarray(cells, float)


def is_doubtful(result: Fitted | Comparison) -> bool:
    if isinstance(result, Comparison):
        return not result.table["success"].any()
    if not isinstance(result, GroupResult):
        has_no_dof = isinstance(result, FitResult) and result.dof <= 0
        return not result.success or has_no_dof or "unidentifiable" in result.flags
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
        if (
            isinstance(result, Comparison)
            and best is not None
            and (omitted := _count_omitted(best))
        ):
            parts[0] += f"\n{omitted} rows were omitted for empty cells."
        if (
            best is not None
            and not isinstance(result, FitResult)
            and not isinstance(best, MixedResult)
            and np.any(best.n_censored)
        ):
            parts[0] += f"\n{np.nansum(best.n_censored):.0f} values are censored."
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
        if isinstance(result, MixedResult):
            return result.to_frame().assign(flags=" ".join(sorted(result.flags)))
        if isinstance(result, GroupResult):
            return self.estimates.add_to(result.to_frame()) if with_limits else result.to_frame()
        found = self.estimates
        methods = [found.method] * len(found.parameters)
        methods += [found.derived_method] * len(found.derived)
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
        options["x"] = self.asked.against
        if isinstance(result, ModelComparison):
            return cast("Figure", result.plot(**options).figure)
        assert not isinstance(result, Comparison)
        plot = result.plot_diagnostics if isinstance(result, FitResult) else result.plot
        return plot(level=self.asked.confidence, **options)


def _count_omitted(result: Fitted) -> int:
    return (result._source if isinstance(result, MixedResult) else result).n_omitted


def _describe(result: Fitted) -> dict[str, object]:
    if isinstance(result, MixedResult):
        return {name: getattr(result, name) for name in _OF_A_POPULATION} | {
            "model": result.model.equation,
            "flags": sorted(result.flags),
            "random_corr": result.random_corr.to_dict(),
            "groups": result.to_frame().to_dict("records"),
        }
    document = {"model": result.equation} | {name: getattr(result, name) for name in _OF_ANY}
    if isinstance(result, FitResult):
        units = {axis.label: axis.unit for axis in result._fit.plan.layout.x if axis.unit}
        document |= {name: getattr(result, name) for name in _OF_A_FIT}
        return document | {"flags": sorted(result.flags), "units": units}
    if result._joint is not None and result.success.any():
        document["shared"] = result.shared.to_dict("index")
    groups = result.to_frame().to_dict("records")
    return document | {"success": result.success.all(), "rss": result.total_rss, "groups": groups}
