"""What a solver is."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

from jax import Array

from jaxfit.solvers.assess import Outcome
from jaxfit.solvers.objective import Objective


class Limits(NamedTuple):
    """For each lane."""

    max_steps: Array
    tol: Array  # in standard errors


class Solver(Hashable, Protocol):
    """A pure JAX function. Equal solvers share kernels."""

    def __call__(
        self, objective: Objective, theta: Array, limits: Limits, record: int
    ) -> Outcome[Array]:
        """Minimise from theta, (p, lanes), and keep the history of up to `record` steps."""
