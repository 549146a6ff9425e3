"""What a backend is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from jaxfit.problem.problem import Independent
from jaxfit.records import Record
from jaxfit.solvers import lm
from jaxfit.solvers.assess import Outcome
from jaxfit.solvers.solver import Solver

ClosedForm = Callable[[Independent, np.ndarray, bool], Outcome[np.ndarray]]  # `lstsq.solve`


@dataclass(frozen=True)
class Run(Record):
    """How to solve. With no steps, it only measures the problem at the starts."""

    max_steps: int
    tol: float  # in standard errors
    solver: Solver | ClosedForm = lm.minimise
    detail: bool = False  # the outcome must have its factor and, for one lane, history and path
    rough: bool = False  # for a search: an ill-conditioned lane isn't worth solving again
    stable: bool = False  # by QR in float64, and not by the normal equations


class Backend(Protocol):
    def supports(self, problem: Independent, run: Run) -> bool: ...

    def solve(self, problem: Independent, starts: np.ndarray, run: Run) -> Outcome[np.ndarray]:
        """From `starts`, (lanes, p). A lane's outcome doesn't depend on the other lanes."""
