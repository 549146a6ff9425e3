"""A joint fit's curves, and what is left of their problem once their own parameters are solved."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.fitting.edges import MEASURE
from jaxfit.fitting.request import Setup
from jaxfit.problem.problem import Problem
from jaxfit.records import Record
from jaxfit.solvers.assess import rank_noise
from jaxfit.tolerances import REFITTED

REFIT = Run(200, REFITTED / 10)
_WELL_SPANNED = 1e-7  # of a basis column, the least part that the others may leave


class Reduced(NamedTuple):
    """Some curves, linearised in the shared parameters alone. The numbers are sums over them."""

    rows: np.ndarray  # any matrix with the normal equations of [J r], less the own columns
    squared_norms: np.ndarray  # of J's columns, before that
    cost: float
    rss: float
    neighbours: float  # the products of adjacent residuals
    total: float
    size: float  # the squares of all that is rounded
    spare: float  # rows, less the own parameters that they determine


@dataclass(frozen=True)
class Part(Record):
    """Curves that are the lanes of one problem."""

    setup: Setup
    problem: Problem
    numbers: np.ndarray  # of the curves, among all those of the call
    places: np.ndarray  # (p,): each parameter's among the shared ones, or -1
    start: np.ndarray  # (lanes, p), as the user gave it
    theta: np.ndarray  # where they are now

    @property
    def shared(self) -> np.ndarray:
        return self.places >= 0

    @property
    def own(self) -> np.ndarray:
        """(lanes or 1, p): the parameters that each curve fits for itself."""
        return self.problem.free & ~self.shared

    @property
    def held(self) -> Problem:
        return self.problem.holding(self.shared, self.theta[:1])

    @property
    def has_one_basis(self) -> bool:
        """Whether all the curves are least-squares combinations of the same few columns."""
        problem, data, own = self.problem, self.problem.data, self.own
        arrays = (data.x, data.count, data.weight, own)
        alike = all(array is None or len(array) == 1 for array in arrays)
        plain = problem.likelihood.is_least_squares and data.x_sigma is data.whiten is None
        if not (alike and plain and own.any()) or problem.priors or problem.curve.numerical:
            return False
        unlimited = np.isinf(problem.lower) & np.isinf(problem.upper)
        return bool((unlimited & problem.curve.linear)[own].all())

    def take(self, lanes: np.ndarray) -> "Part":
        arrays = {name: getattr(self, name)[lanes] for name in ("numbers", "start", "theta")}
        return self.but(problem=self.problem.take(lanes), **arrays)

    def at(self, values: np.ndarray) -> "Part":
        """With these shared values."""
        return self.but(theta=np.where(self.shared, values[self.places], self.theta))

    def refitted(self) -> tuple["Part", Reduced]:
        """With each curve's own parameters at their best for its shared values."""
        if self.has_one_basis and (found := self._by_one_basis()):
            return found
        problem, own = self.problem, self.own
        theta = solve(self.held, self.theta, REFIT).theta if own.any() else self.theta
        here = solve(problem, theta, MEASURE.but(stable=True))
        assert here.factor is not None
        columns = here.factor.T.copy()  # (columns, rows, lanes)
        squares = (columns**2).sum(1)
        movable = own & ~problem.at_bounds(theta)
        rank = _project_out(columns, movable, rank_noise(problem.curve.numerical))
        rank += (own & ~movable).sum()
        return self.but(theta=theta), Reduced(
            columns[np.append(self.shared, True)].reshape(self.shared.sum() + 1, -1).T,
            squares[:-1][self.shared].sum(-1),
            here.cost.sum(),
            here.rss.sum(),
            np.nansum(here.pattern * squares[-1]),
            here.total.sum(),
            here.rounding.sum() / (2 * np.finfo(float).eps) ** 2,
            here.used.sum() - rank,
        )

    def _by_one_basis(self) -> tuple["Part", Reduced] | None:
        """Variable projection with one QR for all the curves, unless their basis is deficient."""
        curve, data, own = self.problem.curve, self.problem.data, self.own[0]
        live = data.live()[0]
        weight = np.ones(live.sum()) if data.weight is None else data.weight[0, live]
        origin, x = np.where(own, 0, self.theta[0]), data.x[0]
        corners = np.vstack([origin, origin + np.eye(len(own))[own]])
        gradients = curve.gradients(x, corners)[0][..., live] * weight
        gradients = np.where(self.problem.free[0, :, None], gradients, 0)
        basis, triangle = np.linalg.qr(gradients[0, own].T)
        lengths = np.linalg.norm(triangle, axis=0)
        if len(triangle) < len(lengths) or not all(
            abs(triangle.diagonal()) > _WELL_SPANNED * lengths
        ):
            return None
        y = data.y[:, live] * weight
        aim = y - curve.values(x, origin)[live] * weight
        along = aim @ basis
        residuals, amplitudes = along @ basis.T - aim, np.linalg.solve(triangle, along.T).T
        theta = self.theta.copy()
        theta[:, own] = amplitudes

        # Each curve's Jacobian is a mixture of the same slopes, so a few curves can stand for all.
        slopes = gradients[:, self.shared]
        slopes[1:] -= slopes[0]
        turn, mixtures = np.linalg.qr(np.c_[np.ones(len(y)), amplitudes])
        jacobian = np.tensordot(mixtures, slopes, 1)  # (few, shared, rows)
        reach, rss = turn.T @ residuals, np.vdot(residuals, residuals)
        left = np.concatenate([jacobian - jacobian @ basis @ basis.T, reach[:, None]], 1)
        rows = np.vstack([*left.mT, np.zeros(left.shape[1])])
        rows[-1, -1] = np.sqrt(np.maximum(rss - np.vdot(reach, reach), 0))
        centred = y - np.outer(y @ weight / (weight @ weight), weight)
        return self.but(theta=theta), Reduced(
            rows,
            (jacobian**2).sum((0, 2)),
            rss,
            rss,
            np.vecdot(residuals[:, 1:], residuals[:, :-1]).sum(),
            np.vdot(centred, centred),
            np.vdot(y, y) + ((amplitudes * lengths) ** 2).sum(),
            y.size - amplitudes.size,
        )


def _project_out(columns: np.ndarray, chosen: np.ndarray, noise: float) -> int:
    """Gram-Schmidt in place, on all lanes at once. Returns the rank of the `chosen` columns."""
    floors, rank = noise**2 * (columns**2).sum(1), 0
    for j in np.flatnonzero(chosen.any(0)):
        square = (columns[j] ** 2).sum(0)
        kept = chosen[:, j] & (square > floors[j])
        unit = columns[j] * np.where(kept, square**-0.5, 0)
        columns -= unit * (unit * columns).sum(1, keepdims=True)
        rank += np.count_nonzero(kept)
    return rank
