"""`compare_solvers` and `performance_profile`."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike

from jaxfit.api.arguments import Columns, FitArguments, ModelLike, Solver, spell_out
from jaxfit.api.compare import label_each
from jaxfit.data.constraints import Constraints
from jaxfit.errors import InputError, ModelError, require_count, unknown
from jaxfit.inference.race import SolverRuns, Track, draw_starts, run_solver
from jaxfit.pipeline.optimizers import (
    Optax,
    Precondition,
    descent_of,
    label_of,
    on_parameters,
    require_precondition,
)
from jaxfit.pipeline.options import SOLVERS
from jaxfit.pipeline.plan import Request
from jaxfit.pipeline.single import fit_one, plan_one
from jaxfit.pipeline.tasks import Fit
from jaxfit.results.race import PerformanceProfile, SolverComparison
from jaxfit.runtime.threads import cores, in_threads
from jaxfit.solvers.descent import Descent

_STARTS = 20


@spell_out("solver", "search")
def compare_solvers(
    model: ModelLike,
    x: Columns,
    y: Columns,
    *,
    solvers: Iterable[Solver] | Mapping[str, Solver] | None = None,
    learning_rates: ArrayLike | None = None,
    starts: int | ArrayLike | Iterable[Mapping[str, object]] | None = None,
    precondition: Precondition | None = None,
    target: float = 1e-6,
    budget: int | None = None,
    **arguments: Unpack[FitArguments],
) -> SolverComparison:
    """Race solvers from the same starts, with no restart. The other arguments are those of `fit`.

    Args:
        solvers: A list, or a dict by label. Each is "lm", "lstsq", the name of an optimizer in
            Optax, a transformation, a function from a learning rate to one, or an `Optax`.
        learning_rates: For those that take a rate. By default, a wide grid that suits the units.
        starts: How many to draw, far from the optimum; or a row or dict for each. By default
            `p0` alone, if it is complete, and otherwise 20.
        precondition: As in `Optax`, for each optimizer that doesn't set its own. By default a
            transformation runs as written, and the others get "diagonal".
        target: A run is solved once its cost stays within this of the optimum's, relatively.
        budget: Gives every run this many steps, and ranks the solvers by their final costs.
        max_steps: For each run. By default 10,000, and 1,000 for "lm".

    Example:
        >>> x, y = [1, 2, 3, 4, 5], [2.9, 5.2, 6.8, 9.1, 11.0]
        >>> compare_solvers("linear", x, y, solvers=["sgd", "lm"]).table["solved"].tolist()
        [1.0, 1.0]
    """
    if "solver" in arguments or "search" in arguments:
        raise InputError("A race has no search, and takes its solvers as solvers=[...].")
    if budget is not None:
        require_count("budget", budget, 1)
        if arguments.get("max_steps") is not None:
            raise InputError("budget= is the number of steps for each run. Leave out max_steps.")
        arguments["max_steps"] = int(budget)
    request = Request.of(model, x, y, arguments)
    rates = _check_rates(learning_rates)
    require_precondition(precondition)
    if not (isinstance(target, Real) and 0 < target < np.inf):
        raise InputError(f"target is a relative gap in cost, above 0, not {target!r}.")

    unlimited = request.but(options=request.options.but(max_steps=None, tol=None))
    task, rows = plan_one(unlimited)
    plan, optimum = task.plan, fit_one(task, rows)
    chosen = _read_starts(starts, optimum, plan.options.seed)
    track = Track(optimum, rows, chosen, float(target), request.options, budget is not None)
    closed = plan.options.solver_for(optimum.task.problem)
    if solvers is None:
        solvers = dict.fromkeys(["sgd", "adam", "lbfgs", "lm", str(closed)]).keys()

    def entrant(given: Solver) -> str | Descent:
        if isinstance(given, str) and given in ("auto", *SOLVERS):
            return closed if given == "auto" else given
        solver = descent_of(
            given if isinstance(given, Optax) else Optax(given), precondition, "diagonal"
        )
        return on_parameters(
            solver, plan.parameters, Constraints(task.start, task.problem.lower, task.problem.upper)
        )

    def attempt(solver: str | Descent) -> SolverRuns | Exception:
        try:
            return run_solver(track, solver, rates)
        except (InputError, ModelError) as error:
            return error

    entrants = {label: entrant(given) for label, given in label_each(solvers, label_of).items()}
    if not entrants:
        raise InputError("There are no solvers to compare. List some, or leave out solvers=.")
    workers = 1 if optimum.problem.curve.numerical else min(cores(), len(entrants))
    entries = list(in_threads(attempt, entrants.values(), workers))
    return SolverComparison(track, dict(zip(entrants, entries, strict=True)))


def _check_rates(given: ArrayLike | None) -> np.ndarray | None:
    if given is None:
        return None
    rates = np.atleast_1d(given)
    is_numbers = rates.ndim == 1 and rates.size and rates.dtype.kind in "iuf"
    if not (is_numbers and ((rates > 0) & (rates < np.inf)).all()):
        raise InputError(f"learning_rates must be a list of positive numbers, not {given!r:.60}.")
    return np.unique(rates.astype(float))


def _read_starts(given: Any, optimum: Fit, seed: int) -> np.ndarray:
    problem, known = optimum.problem, optimum.task.start[0]
    if given is None and not np.isnan(known[problem.free[0]]).any():
        return np.where(problem.free, known, problem.lower)
    if given is None or isinstance(given, Real | str):
        count: Any = _STARTS if given is None else given
        require_count("starts", count, 1)
        return draw_starts(optimum, known, int(count), seed)
    listed = optimum.plan.parameters.to_theta(_read_listed_starts(given, optimum))
    starts = np.where(problem.free, listed, problem.lower)
    allowed = (np.isfinite(starts) & (starts >= problem.lower) & (starts <= problem.upper)).all(1)
    if not allowed.all():
        raise InputError(
            f"Start {allowed.argmin()} needs a finite value within the bounds for each parameter."
        )
    return starts


def _read_listed_starts(given: Any, optimum: Fit) -> np.ndarray:
    """From rows, dicts or a table, with or without the fixed parameters."""
    parameters, free = optimum.plan.parameters, optimum.problem.free[0]
    labels = np.array(parameters.free_labels)

    def row(start: object) -> np.ndarray:
        theta = np.full(len(free), np.nan)
        if not isinstance(start, Mapping):
            theta[free | (np.size(start) == len(free))] = np.reshape(start, -1)
            return theta[: None if np.size(start) in (len(free), free.sum()) else 0]
        for name, where in parameters.slices.items():
            theta[where] = parameters.flat(name, start.get(name)).ravel()
        return theta

    try:
        if hasattr(given, "columns"):
            given = np.column_stack([given[label] for label in labels[free]])
        given = [given] if isinstance(given, Mapping) else list(given)
        given = [given] if free.sum() > 1 and isinstance(given[0], Real) else given
        return np.array([row(start) for start in given]).reshape(len(given), len(free))
    except (IndexError, KeyError, TypeError, ValueError):
        raise InputError(
            "starts is a number, or a row or dict for each start with "
            f"{', '.join(labels[free][:12])}."
        ) from None


def performance_profile(
    races: Mapping[str, SolverComparison] | Iterable[SolverComparison],
    by: Literal["steps", "time"] = "steps",
) -> PerformanceProfile:
    """Dolan and Moré's summary of races on several problems, by the steps or time to the target.

    A solver has failed on a problem if it solved fewer than half of the starts, or wasn't entered.
    """
    import pandas as pd

    columns = {"steps": "steps_to_target", "time": "seconds_to_target"}
    if by not in columns:
        raise unknown("measure", by, columns)
    named = dict(races.items() if isinstance(races, Mapping) else enumerate(races, 1))
    if not named or not all(isinstance(race, SolverComparison) for race in named.values()):
        raise InputError("performance_profile takes results of compare_solvers, by problem.")
    tables = {name: race.table for name, race in named.items()}
    work = pd.concat(
        {k: t[columns[by]].where(t["solved"] >= 0.5) for k, t in tables.items()}, axis=1
    )
    ratios = (work / work.min()).mask(work == work.min(), 1.0).fillna(np.inf)
    return PerformanceProfile(ratios.rename_axis(index="solver", columns="problem"), by)
