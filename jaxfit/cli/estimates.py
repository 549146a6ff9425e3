"""The parameters and derived quantities of a result, with the limits that were asked for."""

import warnings
from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd

from jaxfit.cli.options import NAMED, Invocation
from jaxfit.errors import FitWarning, InputError, printable
from jaxfit.inference.intervals import Method
from jaxfit.inference.wording import aligned_rows, to_its_error
from jaxfit.results.fit import FitResult
from jaxfit.results.groups import GroupResult

Fitted = FitResult | GroupResult
MEASURES = ("value", "stderr", "lower", "upper")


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
        name = {"wald": "Wald", "profile": "profile-likelihood"}.get(self.method, self.method)
        differ = self.derived and self.method != "wald"
        derived = ", and Wald limits for derived quantities" if differ else ""
        return f"Lower and upper are {self.level * 100:g}% {name} confidence limits{derived}."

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
        return "\n".join([*aligned_rows(rows), "", self.caption, *map(printable, self.notes)])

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
    level, method, notes = asked.confidence, cast(Method, asked.interval or "wald"), []
    derived: dict[str, np.ndarray] = {}
    for text in asked.derive or ():
        name, formula = match.groups() if (match := NAMED.fullmatch(text)) else (text, text)
        if name in derived or name in result.params:
            raise InputError(f"--derive {text}: the name {name} is taken. Give it as NAME=FORMULA.")
        derived[name] = _derive(result, formula.strip(), level)
    if method != "wald" and not np.any(result.success):
        notes.append(f"A {method} interval needs a successful fit.")
        method = "wald"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FitWarning)
        limits = result.confint(level, method, seed=asked.seed)
    notes += [str(each.message) for each in caught if each.category is FitWarning]
    ends = limits.iloc[:, -2:].to_numpy(float).reshape(-1, len(result.params), 2)
    parameters = {
        name: np.column_stack([value, result.stderr[name], ends[:, j]])
        for j, (name, value) in enumerate(result.params.items())
    }
    keys = result.keys if isinstance(result, GroupResult) else None
    return EstimateTable(parameters, derived, keys, level, method, notes)


def _derive(result: Fitted, formula: str, level: float) -> np.ndarray:
    found = result.derive(formula, level)
    cells = found.iloc[:, -4:] if isinstance(found, pd.DataFrame) else np.column_stack(found[:4])
    if len(cells) > np.size(result.success):
        raise InputError(f"--derive {formula} gives an array. Derive each entry by itself.")
    return np.asarray(cells, float)
