"""The parameters and derived quantities of a result, with the limits that a request asks for."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxfit.cli.options import NAMED, Request
from jaxfit.errors import FitWarning, InputError, printable
from jaxfit.inference.intervals import Intervals, Method
from jaxfit.inference.wording import aligned_rows, to_its_error
from jaxfit.results.fit import FitResult
from jaxfit.results.groups import GroupResult

Fitted = FitResult | GroupResult
MEASURES = ("value", "stderr", "lower", "upper")


@dataclass(frozen=True)
class Estimates:
    parameters: dict[str, np.ndarray]  # each is (groups, measures); a single fit is one group
    derived: dict[str, np.ndarray]
    keys: pd.Index | None
    level: float
    method: Method
    doubts: list[str]

    @property
    def caption(self) -> str:
        name = {"wald": "Wald", "profile": "profile-likelihood"}.get(self.method, self.method)
        derived = ", and Wald limits for derived quantities" * (self.method != "wald")
        return (
            f"Lower and upper are {self.level * 100:g}% {name} confidence limits"
            f"{derived if self.derived else ''}."
        )

    def table(self) -> pd.DataFrame:
        """A row for each group and quantity, indexed by both."""
        every = self.parameters | self.derived
        cells = np.stack(list(every.values()), 1).reshape(-1, len(MEASURES))
        names = pd.Index(list(every), name="parameter")
        if self.keys is None:
            return pd.DataFrame(cells, names, MEASURES)
        keys = self.keys.repeat(len(names))
        levels = [*map(keys.get_level_values, range(keys.nlevels)), np.tile(names, len(self.keys))]
        index = pd.MultiIndex.from_arrays(levels, names=[*keys.names, names.name])
        return pd.DataFrame(cells, index, MEASURES)

    def shown(self) -> pd.DataFrame:
        """The same as text, with the digits that each error calls for."""
        table, percent = self.table(), f"{self.level * 100:g}%"
        rows = [
            [to_its_error(value, error), f"{error:.3g}", *(to_its_error(e, error) for e in ends)]
            for value, error, *ends in table.to_numpy()
        ]
        names = ["value", "stderr", f"{percent} lower", f"{percent} upper"]
        return pd.DataFrame(rows, table.index, names)

    def __str__(self) -> str:
        table = self.shown().reset_index(allow_duplicates=True)
        rows = [list(map(printable, row)) for row in (table.columns, *table.to_numpy())]
        return "\n".join([*aligned_rows(rows), "", self.caption, *map(printable, self.doubts)])

    def exported(self, result: Fitted) -> pd.DataFrame:
        """The result's own table, with what was asked for and the kind of its limits."""
        methods = [self.method] * len(self.parameters) + ["wald"] * len(self.derived)
        if isinstance(result, FitResult):
            return self.table().assign(level=self.level, interval=methods)
        added = {
            f"{name}_{measure}".removesuffix("_value"): cells[:, j]
            for name, cells in (self.parameters | self.derived).items()
            for j, measure in enumerate(MEASURES)
            if name in self.derived or measure in ("lower", "upper")
        }
        frame = result.to_frame()
        for name, values in {**added, "level": self.level, "interval": self.method}.items():
            while name in frame:
                name = f"fit_{name}"
            frame[name] = values
        return frame


def estimates_of(result: Fitted, request: Request) -> Estimates:
    wanted, doubts = request.intervals(), []
    labels = (result._fit.plan if isinstance(result, FitResult) else result._plan).parameters.labels
    formulas = _formulas(request.derive or [], labels)
    derived = {name: _derived(result, text, wanted.level) for name, text in formulas.items()}
    if wanted.method != "wald" and not np.any(result.success):
        doubts.append(f"A {wanted.method} interval needs a successful fit.")
        wanted = Intervals(wanted.level)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FitWarning)
        limits = result._limits(wanted)
    doubts += [str(each.message) for each in caught if each.category is FitWarning]
    if isinstance(result, FitResult):
        cells, keys = np.array([result._values, result._errors, *limits]).T[None], None
    else:
        found = result._estimates
        cells, keys = np.dstack([found.values, found.stderr, limits]), result.keys
    parameters = dict(zip(labels, cells.swapaxes(0, 1), strict=True))
    return Estimates(parameters, derived, keys, wanted.level, wanted.method, doubts)


def _formulas(texts: list[str], parameters: list[str]) -> dict[str, str]:
    formulas: dict[str, str] = {}
    for text in texts:
        name, formula = match.groups() if (match := NAMED.fullmatch(text)) else (text, text)
        if name in formulas or name in parameters:
            raise InputError(f"--derive {text}: the name {name} is taken. Give it as NAME=FORMULA.")
        formulas[name] = formula.strip()
    return formulas


def _derived(result: Fitted, formula: str, level: float) -> np.ndarray:
    one = isinstance(result, FitResult)
    found = (result.derive if one else result._derived)(formula, level)  # type: ignore[union-attr]
    if np.ndim(found.value) > (not one):
        raise InputError(f"--derive {formula} gives an array. Derive each entry by itself.")
    return np.column_stack(found[:4])
