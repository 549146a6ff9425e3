"""Fits that have been checked against the user's own function, at their solutions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from jaxfit.pipeline.fits import Fits
from jaxfit.pipeline.lanes import as_solved, fit_lanes
from jaxfit.pipeline.request import Plan
from jaxfit.pipeline.tasks import Task
from jaxfit.problem.problem import Independent

Result = TypeVar("Result")


@dataclass(frozen=True)
class Fit:
    """All that is known of some lanes: often one."""

    task: Task
    fits: Fits

    @property
    def plan(self) -> Plan:
        return self.task.plan

    @cached_property
    def problem(self) -> Independent:
        """As the solver saw it. For a fresh fit, use the task's."""
        with np.errstate(all="ignore"):
            return as_solved(self.task.problem, self.fits)

    def take(self, lanes: np.ndarray) -> "Fit":
        """Some of its lanes."""
        return Fit(self.task.take(lanes), self.fits.take(lanes))

    def alone(self, lane: int) -> "Fit":
        """One lane, without the padding that longer ones gave it."""
        fit = self.take(np.array([lane]))
        problem = fit.task.problem
        data = problem.data.map_rows(lambda array: array[..., : problem.data.count[0]])
        return Fit(fit.task.but(problem=problem.with_data(**vars(data))), fit.fits)


class TraceMismatchError(Exception):
    """A trace differs from the user's function at a solution."""

    def __init__(self, plan: Plan, x: np.ndarray) -> None:
        self.plan, self.x = plan, x


def fit_task(task: Task, detail: bool = False) -> Fit:
    fits = fit_lanes(task.problem, task.start, task.plan.options, detail)
    require_match(task, fits.theta)
    return Fit(task, fits)


def require_match(task: Task, theta: np.ndarray) -> None:
    """On a sample of the lanes and their rows."""
    data, traced = task.problem.data, task.plan.traced
    if traced.curve.numerical and len(data.count) > 1:  # The function mustn't see the padding.
        data, theta = data.take(slice(1)), theta[:1]
    rows = data.count.max()
    x = data.x if rows == data.x.shape[-1] else data.x[..., :rows]
    live = None if data.weight is None and len(data.count) == 1 else data.live()[:, :rows]
    if not traced.matches(x, theta, live):
        raise TraceMismatchError(task.plan, x[0])


def until_it_matches(plan: Plan, work: Callable[[Plan], Result]) -> Result:
    """Do the work and, if it finds that the trace is wrong, again with a safer one."""
    while True:
        try:
            return work(plan)
        except TraceMismatchError as mismatch:
            plan = plan.but(traced=mismatch.plan.traced.fallback(mismatch.x))
