"""`SolverComparison` and `PerformanceProfile`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxfit.errors import printable
from jaxfit.inference.race import SolverRuns, Track, median_steps
from jaxfit.inference.reference import cost_ratio
from jaxfit.results.comparison import Comparison
from jaxfit.results.core import Immutable, as_html
from jaxfit.results.fit import FitResult
from jaxfit.solvers.assess import Outcome, Stop

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_SHOWN = ["precondition", "learning_rate", "solved", "diverged", "steps_to_target"]
_SHOWN += ["seconds_to_target", "cost_ratio"]
_OF_ONE_RUN = ["rss", "rss_ratio", "n_steps", "compile_seconds", "run_seconds"]
_OF_ONE_RUN += ["success", "status", "message"]


class SolverComparison(Comparison[FitResult]):
    """Solvers that ran from the same starts, each at its best learning rate.

    `race[label]` is the run from the first start, which the table's columns from `rss` on describe.
    """

    _track: Track
    _best_known: Outcome[np.ndarray]  # the optimum, with any lower cost that a run has found
    _entries: Mapping[str, SolverRuns]

    def __init__(self, track: Track, entries: Mapping[str, SolverRuns | Exception]) -> None:
        import pandas as pd

        ran = {label: entry for label, entry in entries.items() if isinstance(entry, SolverRuns)}
        results = {label: FitResult(e.first_fit(track), track.rows) for label, e in ran.items()}
        least = min([track.optimum.fits.cost[0], *(np.min(e.final_costs) for e in ran.values())])
        best_known = track.optimum.fits.but(cost=np.array([least]))
        rows = [
            _make_row(track, entry, results[label], best_known)
            if isinstance(entry, SolverRuns)
            else {
                "solved": 0.0,
                "success": False,
                "status": "not_applicable",
                "message": str(entry),
            }
            for label, entry in entries.items()
        ]
        table = pd.DataFrame(rows, pd.Index(list(entries), name="solver"), _SHOWN + _OF_ONE_RUN)
        if track.has_budget:  # Those that reach the target tie, and then the quickest leads.
            ratios = table["cost_ratio"].clip(1 + track.target)
            table = table.iloc[np.lexsort([table["steps_to_target"], ratios])]
        super().__init__(table, results, _track=track, _entries=ran, _best_known=best_known)

    @property
    def runs(self) -> "pd.DataFrame":
        """A row for each solver, rate and start."""
        import pandas as pd

        frames = []
        for label, entry in self._entries.items():
            reached, sweep = entry.reached.ravel(), entry.sweep
            rate, start = np.divmod(np.arange(len(reached)), len(self._track.starts))
            stops = [
                Stop(stop).name.lower().replace("tolerance", "elsewhere") for stop in sweep.stop
            ]
            columns = {
                "solver": label,
                "learning_rate": entry.rates[rate],
                "start": start,
                "solved": ~np.isnan(reached),
                "steps_to_target": reached,
                "rss_ratio": self._track.ratio(sweep.cost),
                "status": np.where(np.isnan(reached), stops, "solved"),
            }
            frames.append(pd.DataFrame(columns))
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()

    @property
    def starts(self) -> "pd.DataFrame":
        """A row for each start, and a column for each parameter that isn't tied."""
        import pandas as pd

        parameters = self._track.optimum.plan.parameters
        starts = np.array(parameters.to_own_units(self._track.starts))
        return pd.DataFrame(starts, columns=parameters.free_labels).rename_axis("start")

    @property
    def start(self) -> dict[str, Any]:
        """The first start, by name."""
        return self._named(self._track.starts[0])

    @property
    def reference(self) -> dict[str, Any]:
        """The optimum that runs are measured against, by name."""
        return self._named(self._track.optimum.fits.theta[0])

    def _named(self, theta: np.ndarray) -> dict[str, Any]:
        return self._track.optimum.plan.parameters.report_by_name(theta)

    def plot(
        self, ax: "Axes | None" = None, kind: Literal["steps", "time", "rates", "paths"] = "steps"
    ) -> "Axes":
        """Draw the race.

        Args:
            kind: "steps" or "time": the gap to the optimum, as the median and the middle half of
                the runs in the table. "rates": the steps to the target or, with a budget, the
                final gap, at each learning rate. "paths": the first start's runs over the cost's
                contours, for two free parameters.
        """
        from jaxfit.plots.race import race

        return race(self, ax, kind)

    def __getstate__(self) -> dict[str, Any]:
        """Without the means to run a solver again. The optimum pickles as a result does."""
        entries = {
            label: replace(entry, solver=label, timed=None)
            for label, entry in self._entries.items()
        }
        track = vars(self._track) | {"optimum": FitResult(self._track.optimum, self._track.rows)}
        return vars(self) | {"_entries": entries, "_track": track}

    def __setstate__(self, state: dict[str, Any]) -> None:
        track = state["_track"] | {"optimum": state["_track"]["optimum"]._fit}
        self.__dict__.update(state, _track=Track(**track))

    def _notes(self) -> list[str]:
        track, messages = self._track, self._table["message"]
        notes = [
            f"Solved: the cost stayed within {track.target:g} of the optimum, from "
            f"{len(track.starts)} start{'s' * (len(track.starts) > 1)}."
        ]
        if track.has_budget:
            notes.insert(0, f"Ranked by the median cost after {track.options.max_steps} steps.")
        for label in self:
            entry = self._entries.get(label)
            if entry is not None and (share := entry.diverged[entry.best].mean()):
                notes.append(f"{label}: It diverged from {share:.0%} of the starts.")
            if entry is None or (
                np.isnan(entry.reached[entry.best]).all() and not track.has_budget
            ):
                notes.append(f"{label}: {messages[label]}")
            elif len(entry.rates) > 1 and entry.best in (0, len(entry.rates) - 1):
                notes.append(f"{label}: Its best rate is at an end of those tried.")
        return notes

    def _shown(self) -> "pd.DataFrame":
        table = self._table[_SHOWN]
        return table.assign(precondition=table["precondition"].astype("string").fillna(""))


def _make_row(
    track: Track, entry: SolverRuns, result: FitResult, best_known: Outcome[np.ndarray]
) -> dict[str, object]:
    reached, pace = entry.reached[entry.best], entry.seconds_per_step()
    return {name: getattr(result, name, None) for name in _OF_ONE_RUN} | {
        "precondition": getattr(entry.solver, "precondition", None),
        "learning_rate": entry.rates[entry.best],
        "solved": np.isfinite(reached).mean(),
        "diverged": entry.diverged[entry.best].mean(),
        "cost_ratio": cost_ratio(np.median(entry.final_costs[entry.best]), best_known),
        "steps_to_target": median_steps(reached),
        "seconds_to_target": median_steps(reached) * pace,
        "rss_ratio": track.ratio(entry.runs[0].cost[0]),
        "compile_seconds": entry.compile_seconds,
        "run_seconds": max(result.n_steps, 1) * pace,
    }


class PerformanceProfile(Immutable):
    """How solvers fare over several problems, each against the best on that problem."""

    _table: "pd.DataFrame"
    _by: str

    def __init__(self, table: "pd.DataFrame", by: str) -> None:
        self.__dict__.update(_table=table, _by=by)

    @property
    def table(self) -> "pd.DataFrame":
        """Each solver's steps or time over the least, by problem. Infinite where it failed."""
        return self._table.copy()

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The share of the problems that each solver solves within a factor of the best."""
        from jaxfit.plots.race import profile

        return profile(self._table, self._by, ax)

    def __repr__(self) -> str:
        table = self._table.rename(index=printable, columns=printable)
        return table.to_string(float_format="{:.3g}".format)

    def _repr_html_(self) -> str:
        return as_html(f"{self._by.title()} over the best solver's", self._table, [])
