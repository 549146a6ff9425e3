"""What the results of batches and of groups have in common."""

import os
import warnings
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.analysis.statistics import Spread, standard_errors
from jaxfit.analysis.wording import WARNED
from jaxfit.data.curves import Setup
from jaxfit.data.inputs import Observations
from jaxfit.errors import FitWarning, InputError, printable, unknown
from jaxfit.fitting.many import fit_usable
from jaxfit.fitting.options import Options
from jaxfit.fitting.pipeline import fit_lanes
from jaxfit.fitting.single import Task, conclude
from jaxfit.fitting.verdict import FAILURES, Flag, flag_names, status_of
from jaxfit.problem.problem import Problem
from jaxfit.results.fit import FitResult, Immutable, as_html
from jaxfit.solvers.objective import map_rows

if TYPE_CHECKING:
    import pandas as pd

# A table of results has a row for each parameter, one for each error, and then these.
RSS, TOTAL, STEPS, SCALE, FLAGS = range(-5, 0)
N_EXTRAS = 5
_UNFITTED = int(Flag.INVALID_DATA | Flag.TOO_FEW_POINTS | Flag.NOT_FINITE)


def fit_slab(
    problem: Problem, start: np.ndarray, flags: np.ndarray, options: Options
) -> np.ndarray:
    """The table of results, with a column for each lane."""
    lanes, p = start.shape
    table = np.full((2 * p + N_EXTRAS, lanes), np.nan)
    table[FLAGS], table[STEPS] = flags, 0
    for where, (solved, outcome, found, _) in fit_usable(problem, start, flags, options):
        table[:p, where], table[p : 2 * p, where] = (
            outcome.theta.T,
            standard_errors(outcome, found, options).T,
        )
        table[RSS, where], table[TOTAL, where] = outcome.rss, outcome.total
        table[STEPS, where], table[FLAGS, where] = outcome.steps, found
        if solved.data.scale is not None:
            table[SCALE, where] = solved.data.scale
    table[:STEPS, np.flatnonzero(table[FLAGS].astype(int) & _UNFITTED)] = np.nan
    return table


@lru_cache
def _statuses() -> np.ndarray:
    return np.array([status_of(flags) for flags in range(FAILURES + 1)], object)


class ManyResults(Immutable):
    _setup: Setup
    _table: Any
    _noun = "curves"

    def _shaped(self, array: Any) -> Any:
        return array

    def _by_name(self, offset: int) -> dict[str, Any]:
        parameters = self._setup.bound.parameters
        values = np.moveaxis(self._table[offset : offset + parameters.size], 0, -1)
        return {name: self._shaped(array) for name, array in parameters.split(values).items()}

    @property
    def _flags(self) -> Any:
        return self._table[FLAGS].astype(np.int16)

    @property
    def equation(self) -> str:
        return self._setup.bound.model.equation

    @property
    def shape(self) -> tuple[int, ...]:
        return self._table.shape[1:]

    @property
    def params(self) -> dict[str, Any]:
        return self._by_name(0)

    @property
    def stderr(self) -> dict[str, Any]:
        return self._by_name(self._setup.bound.parameters.size)

    @property
    def success(self) -> Any:
        return self._shaped(self._flags & FAILURES == 0)

    @property
    def status(self) -> Any:
        """Each is "converged" or the name of a failure."""
        codes = self._flags & FAILURES
        lazy = hasattr(codes, "map_blocks")
        return self._shaped(
            codes.map_blocks(_statuses().take, dtype=object) if lazy else _statuses()[codes]
        )

    def flagged(self, flag: str) -> Any:
        """Which fits have a flag, such as "at_bound"."""
        if flag.upper() not in Flag.__members__:
            raise unknown("flag", flag, flag_names(~Flag(0)))
        return self._shaped(self._flags & int(Flag[flag.upper()]) > 0)

    @property
    def rss(self) -> Any:
        return self._shaped(self._table[RSS])

    @property
    def r2(self) -> Any:
        return self._shaped(
            1 - self._table[RSS] / np.where(self._table[TOTAL] > 0, self._table[TOTAL], np.nan)
        )

    @property
    def n_steps(self) -> Any:
        return self._shaped(self._table[STEPS].astype(int))

    def __len__(self) -> int:
        return self.shape[0]

    def _columns(self, taken: Any = ()) -> dict[str, Any]:
        """Flat, by name. A name that would clash with a parameter or a key gets a prefix."""
        labels = self._setup.bound.parameters.labels
        table, p = np.asarray(self._table).reshape(len(self._table), -1), len(labels)
        codes, which = np.unique(table[FLAGS].astype(int), return_inverse=True)
        pairs = [
            (name, table[j + p * i])
            for j, label in enumerate(labels)
            for i, name in enumerate((label, f"{label}_stderr"))
        ]
        with np.errstate(all="ignore"):
            pairs += [("rss", table[RSS]), ("r2", 1 - table[RSS] / table[TOTAL])]
        pairs += [
            ("success", (codes & FAILURES == 0)[which]),
            ("status", _statuses()[codes & FAILURES][which]),
        ]
        pairs += [
            ("flags", np.array([" ".join(flag_names(int(code))) for code in codes], object)[which])
        ]
        columns: dict[str, Any] = {}
        for name, values in pairs:
            while name in columns or name in taken:
                name = f"fit_{name}"
            columns[name] = values
        return columns

    def to_frame(self) -> "pd.DataFrame":
        raise NotImplementedError

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write `to_frame()` as .csv, .tsv or .xlsx."""
        from jaxfit.files.output import write_table

        write_table(self.to_frame(), path)

    def _one(self, problem: Problem, column: np.ndarray, spread: Spread | None = None) -> FitResult:
        """A full result for one lane, given its problem and its column of the table."""
        bound, layout, options, _ = self._setup
        flags, theta = int(column[FLAGS]), np.array(column[: bound.parameters.size])
        if flags & _UNFITTED:
            raise InputError(
                f"This one was not fitted ({status_of(flags)}). Pass it to jaxfit.fit to see why."
            )
        live, problem = problem.live(), problem.on_host()
        data = map_rows(lambda a: a[..., live], problem.data)._replace(count=int(live.sum()))
        problem = problem._replace(
            data=data._replace(scale=None if np.isnan(column[SCALE]) else column[SCALE])
        )
        fitted = fit_lanes(
            problem, theta[None], options._replace(solver="lm", max_steps=0, search=False)
        )
        outcome = fitted.outcome._replace(steps=column[STEPS, None], history=None, path=None)
        if not np.isclose(
            outcome.rss[0], column[RSS], 1e-3, 1e-9 * column[TOTAL] + 1e4 * outcome.rounding[0]
        ):
            raise InputError("The data have changed since they were fitted. Fit them again.")
        task = Task(bound, Observations(layout, problem.data), problem, theta, options)
        return FitResult(
            conclude(task, fitted._replace(outcome=outcome, flags=np.array([flags]))), spread
        )

    def _verdict(self) -> str:
        if hasattr(self._table, "dask"):
            return f"{np.prod(self.shape, dtype=int)} {self._noun}, not yet computed."
        counts = np.bincount(np.ravel(self._flags & WARNED))
        tally: dict[str, int] = {}
        for code in np.flatnonzero(counts):
            name = (flag_names(int(code)) or ["converged"])[0]
            tally[name] = tally.get(name, 0) + int(counts[code])
        listed = ", ".join(f"{count} {name}" for name, count in tally.items())
        return f"{counts.sum()} {self._noun}: {listed}."

    def _warn(self) -> None:
        if not hasattr(self._table, "dask") and (self._flags & WARNED).any():
            warnings.warn(f"{self._verdict()} See success and status.", FitWarning, stacklevel=3)

    def _notes(self) -> list[str]:
        return [self._verdict()]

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
