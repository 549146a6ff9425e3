"""Fits that have been checked against the user's own function, at their solutions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from jaxfit.fitting.fits import FAILURES, Fits, Flag
from jaxfit.fitting.pipeline import as_solved, fit_lanes
from jaxfit.fitting.request import Setup
from jaxfit.fitting.tasks import Task
from jaxfit.problem.problem import Problem

Result = TypeVar("Result")
_FEW = 4  # lanes; so few are all checked
_MOST_EXTREMES = 16  # parameters whose extremes are checked


@dataclass(frozen=True)
class Fit:
    """All that is known of some lanes: often one."""

    task: Task
    fits: Fits

    @property
    def setup(self) -> Setup:
        return self.task.setup

    @cached_property
    def problem(self) -> Problem:
        """As the solver saw it. For a fresh fit, use the task's."""
        with np.errstate(all="ignore"):
            return as_solved(self.task.problem, self.fits)


class TraceMismatchError(Exception):
    """A trace differs from the user's function at a solution."""

    def __init__(self, setup: Setup, x: np.ndarray) -> None:
        self.setup, self.x = setup, x


def fit_task(task: Task, detail: bool = False) -> Fit:
    fits = fit_lanes(task.problem, task.start, task.setup.options, detail)
    require_match(task, fits.theta, fits.flags)
    return Fit(task, fits)


def require_match(task: Task, theta: np.ndarray, flags: np.ndarray) -> None:
    """Check the trace where it is likeliest to fail: at the extremes, and where fits went wrong."""
    data = task.problem.data
    if len(theta) == 1 and data.weight is None and data.count[0] == data.y.shape[-1]:
        if not task.setup.traced.matches(data.x, theta):
            raise TraceMismatchError(task.setup, data.x[0])
        return
    lanes = np.arange(len(theta))
    if len(theta) > _FEW:
        some = theta[:, :_MOST_EXTREMES]
        wrong = [(flags & kind).argmax() for kind in (FAILURES, int(Flag.NOT_FINITE))]
        lanes = np.unique([0, *wrong, *some.argmin(0), *some.argmax(0)])
    for lane in lanes:
        one = data.take(slice(lane, lane + 1))
        x, live = one.x[..., : one.count[0]], one.live()[:, : one.count[0]]
        if not task.setup.traced.matches(x, theta[lane : lane + 1], live):
            raise TraceMismatchError(task.setup, x[0])


def until_it_matches(setup: Setup, work: Callable[[Setup], Result]) -> Result:
    """Do the work and, if it finds that the trace is wrong, again with a safer one."""
    while True:
        try:
            return work(setup)
        except TraceMismatchError as mismatch:
            setup = setup.but(traced=mismatch.setup.traced.fallback(mismatch.x))
