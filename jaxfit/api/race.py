"""`compare_solvers`."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.analysis.reference import cost_ratio, reference
from jaxfit.api.compare import Comparison, labelled
from jaxfit.errors import InputError, ModelError
from jaxfit.fitting.options import OPTIMIZERS, Optax, options_from
from jaxfit.fitting.pipeline import fit_lanes
from jaxfit.fitting.single import Fit, Task, conclude, fit_one, task_from
from jaxfit.fitting.solving import descend
from jaxfit.fitting.starts import first_start, with_solver
from jaxfit.fitting.verdict import basic_flags
from jaxfit.problem.losses import LOSSES
from jaxfit.results.fit import FitResult
from jaxfit.runtime.compile import compile_time
from jaxfit.runtime.outcomes import take
from jaxfit.solvers.assess import Outcome
from jaxfit.solvers.descent import Descent
from jaxfit.tracing.capture import fingerprint

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLUMNS = ["rss", "rss_ratio", "n_steps", "compile_seconds", "run_seconds"]
_COLUMNS += ["success", "status", "message"]


class SolverComparison(Comparison):
    """Solvers run from one start, each beside the reference optimum."""

    _reference: Outcome
    _task: Task

    @property
    def start(self) -> dict[str, Any]:
        return self._task.bound.parameters.named(self._task.start)

    @property
    def reference(self) -> dict[str, Any]:
        return self._task.bound.parameters.named(self._reference.theta[0])

    def plot(self, ax: "Axes | None" = None, kind: str = "steps") -> "Axes":
        """The gap to the reference by "steps" or "time" or, for two parameters, the "paths"."""
        from jaxfit.plots.comparisons import solvers

        return solvers(self, ax, kind)


def compare_solvers(
    model: Any,
    x: Any,
    y: Any,
    *,
    solvers: Any = None,
    learning_rates: Any = None,
    data: Any = None,
    sigma: Any = None,
    x_sigma: Any = None,
    p0: Any = None,
    bounds: Any = None,
    fixed: Any = None,
    **options: Any,
) -> SolverComparison:
    """Run each solver from one start, with no restart. It takes the keyword arguments of `fit`.

    `solvers` is a list or a dict by label. With `learning_rates`, each named optimizer, and each
    function of a rate such as `optax.adam`, runs at all of those rates in one batched call.
    """
    import pandas as pd

    checked = options_from(options)
    task = task_from(
        model, x, y, checked._replace(solver="auto"), data, sigma, x_sigma, p0, bounds, fixed
    )
    if solvers is None and learning_rates is not None:
        solvers = ["sgd", "adam"]
    elif solvers is None:
        solvers = dict.fromkeys([*OPTIMIZERS, "lm", task.options.solver]).keys()
    rates = None if learning_rates is None else np.atleast_1d(np.asarray(learning_rates, float))
    if rates is not None and not (rates.ndim == 1 and len(rates) and (rates > 0).all()):
        raise InputError("learning_rates must be a list of positive numbers.")
    entrants = {
        label: _entrant(solver, rates) for label, solver in labelled(solvers, _label).items()
    }
    if not entrants:
        raise InputError("There are no solvers to compare. List some, or leave out solvers=.")

    optimum = fit_one(task._replace(options=task.options._replace(max_steps=None, tol=None)))
    best, _ = reference(optimum)
    problem = optimum.problem if LOSSES[checked.loss].tuning else task.problem
    start = task.start[None]
    if np.isnan(start).any():
        start = first_start(problem, start, checked._replace(solver=Optax("sgd").solver()))[0]
    task = task._replace(problem=problem, start=start[0], options=checked._replace(search=False))

    results, rows = {}, {}
    for label, (solver, swept) in entrants.items():
        try:
            settled = with_solver(task.options._replace(solver=solver), task.bound, problem)
            own = task._replace(options=settled)
            fits, compiling, running = _timed(lambda: _run(own, rates if swept else None))  # noqa: B023
        except (InputError, ModelError) as error:
            rows[label] = {"success": False, "status": "not_applicable", "message": str(error)}
            continue
        names = [f"{label} {rate:g}" for rate in rates] if swept and rates is not None else [label]
        for name, fit in zip(names, fits, strict=True):
            results[name] = result = FitResult(fit)
            rows[name] = {key: getattr(result, key, None) for key in _COLUMNS} | {
                "rss_ratio": cost_ratio(fit.outcome.cost[0], best),
                "compile_seconds": compiling / len(fits),
                "run_seconds": running / len(fits),
            }
    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="solver"), _COLUMNS)
    return SolverComparison(table, results, _reference=best, _task=task)


def _entrant(solver: Any, rates: np.ndarray | None) -> tuple[Any, bool]:
    """The solver, checked, and whether it takes the sweep's rates."""
    if callable(solver) and rates is not None:
        return Descent(fingerprint(solver) or object(), solver, True, None), True
    checked = options_from({"solver": solver}).solver
    return checked, rates is not None and isinstance(checked, Descent) and checked.key in OPTIMIZERS


def _run(task: Task, rates: np.ndarray | None) -> list[Fit]:
    if rates is None:
        return [conclude(task, fit_lanes(task.problem, task.start[None], task.options))]
    outcome = descend(task.problem, np.tile(task.start, (len(rates), 1)), task.options, rates)
    flags = basic_flags(task.problem, outcome)
    return [Fit(task, take(outcome, slice(i, i + 1)), int(flags[i])) for i in range(len(rates))]


def _timed(work: Callable[[], list[Fit]]) -> tuple[list[Fit], float, float]:
    before, start = compile_time.seconds, time.perf_counter()
    fits = work()
    running, compiling = time.perf_counter() - start, compile_time.seconds - before
    if compiling and running < compiling + 1:  # A first run also pays for loading the kernel.
        running = compiling + _timed(work)[2]
    return fits, compiling, running - compiling


def _label(solver: Any) -> str:
    solver = getattr(solver, "transformation", solver)
    return solver if isinstance(solver, str) else getattr(solver, "__name__", "optax")
