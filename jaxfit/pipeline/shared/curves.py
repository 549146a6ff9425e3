"""A shared fit's curves, and what is left of their problem once their own parameters are solved."""

from functools import cached_property
from typing import Self

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.pipeline.probes import MEASURE
from jaxfit.pipeline.shared.basis import Mixtures, Reduced, has_one_basis
from jaxfit.pipeline.tasks import Task
from jaxfit.problem.problem import Independent
from jaxfit.records import record
from jaxfit.search.multistart import solve_in_range
from jaxfit.search.rows import make_surrogate
from jaxfit.solvers.assess import rank_noise
from jaxfit.tolerances import REFITTED, STATIONARY

REFIT = Run(200, REFITTED / 10)
_BRIEF = Run(
    25, STATIONARY / 100, rough=True
)  # in a search, a slow curve goes on at the next trial


@record
class CurveSet(Task):
    """Those of the curves that are the lanes of one problem."""

    numbers: np.ndarray  # of the curves, among all those of the call
    places: np.ndarray  # (p,): each parameter's among the shared ones, or -1
    theta: np.ndarray  # where they are now
    reduced: Reduced | None = None  # there, if they have just been refitted

    @property
    def shared(self) -> np.ndarray:
        return self.places >= 0

    @property
    def own(self) -> np.ndarray:
        """(lanes or 1, p): the parameters that each curve fits for itself."""
        return self.problem.free & ~self.shared

    @property
    def held(self) -> Independent:
        return self.problem.holding(self.shared, self.theta[:1])

    @cached_property
    def mixtures(self) -> Mixtures | None:
        if not has_one_basis(self.problem, self.own):
            return None
        return Mixtures(self.problem, self.own[0], self.shared)

    def but(self, **changes: object) -> Self:
        """Without what was worked out from the fields that change."""
        copy = super().but(**{"reduced": None} | changes)
        if "problem" in changes:
            vars(copy).pop("mixtures", None)
        return copy

    def take(self, lanes: np.ndarray) -> Self:
        arrays = {name: getattr(self, name)[lanes] for name in ("numbers", "start", "theta")}
        return self.but(problem=self.problem.take(lanes), **arrays)

    def at(self, values: np.ndarray) -> Self:
        """With these shared values."""
        if (self.theta[0] == values[self.places])[self.shared].all() and self.reduced:
            return self
        return self.but(theta=np.where(self.shared, values[self.places], self.theta))

    def refit(self, values: np.ndarray, rough: bool) -> Self:
        """With each curve's own parameters at their best for these shared values, and reduced."""
        is_there = self.reduced and (self.theta[0] == values[self.places])[self.shared].all()
        if is_there and (rough or self.mixtures):
            return self
        mixtures, part = self.mixtures, self.at(values)
        found = None if mixtures is None else mixtures.solve(part.theta[0])
        theta, reduced = found or part._solve(_BRIEF if rough else REFIT)
        return part.but(theta=theta, reduced=reduced)

    def _solve(self, run: Run) -> tuple[np.ndarray, Reduced]:
        problem, own = self.problem, self.own
        held, run = self.held, run if own.any() else run.but(max_steps=0)
        refit = solve(held, self.theta, run)
        if not (held.likelihood.starts_anywhere or np.isfinite(refit.cost).all()):
            refit = solve_in_range(held, make_surrogate(held), refit.theta, run)
        theta = refit.theta
        here = solve(problem, theta, MEASURE.but(stable=True))
        assert here.factor is not None
        columns = here.factor.T.copy()  # (columns, rows, lanes)
        squares = (columns**2).sum(1)
        movable = own & ~problem.at_bounds(theta)
        # Where a curve rests on a corner or a fold, its cost rises in a direction in which the
        # Jacobian promises a fall. Projecting that out would falsify the shared gradient.
        promised = np.where(refit.distance > STATIONARY, STATIONARY**2 * refit.dispersion, np.inf)
        rank = _project_out(columns, movable, rank_noise(problem.curve.numerical), promised)
        rank += (own & ~movable).sum()
        return theta, Reduced(
            columns[np.append(self.shared, True)].reshape(self.shared.sum() + 1, -1).T,
            squares[:-1][self.shared].sum(-1),
            here.cost.sum(),
            here.rss.sum(),
            np.nansum(here.autocorrelation * squares[-1]),
            here.total.sum(),
            here.rounding.sum() / (2 * np.finfo(float).eps) ** 2,
            here.used.sum() - rank,
        )


def _project_out(columns: np.ndarray, chosen: np.ndarray, noise: float, most: np.ndarray) -> int:
    """Gram-Schmidt in place, on all lanes at once. Returns the rank of the `chosen` columns.

    One that would take more than `most` from the squares of the last is left in.
    """
    floors, rank = noise**2 * (columns**2).sum(1), 0
    for j in np.flatnonzero(chosen.any(0)):
        square = (columns[j] ** 2).sum(0)
        kept = chosen[:, j] & (square > floors[j])
        unit = columns[j] * np.where(kept, square**-0.5, 0)
        along = (unit * columns).sum(1, keepdims=True)
        columns -= unit * along * (along[-1] ** 2 <= most)
        rank += int(kept.sum())
    return rank
