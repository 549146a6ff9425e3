"""Curves that are mixtures of the same few columns, as in global analysis: one QR serves all."""

from typing import NamedTuple

import numpy as np

from jaxfit.problem.problem import Independent
from jaxfit.search.structure import OFFSET, bits_of, parts_of

_WELL_SPANNED = 1e-7  # of a column, the least part that the others may leave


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


def has_one_basis(problem: Independent, own: np.ndarray) -> bool:
    """Whether least squares on the same rows and columns gives every curve's `own` parameters."""
    data = problem.data
    alike = all(a is None or len(a) == 1 for a in (data.x, data.count, data.weight, own))
    plain = problem.likelihood.is_least_squares and data.x_sigma is None
    plain &= not (problem.measured.is_correlated or problem.priors or problem.is_numerical)
    if not (alike and plain and own.any()):
        return False
    unlimited = np.isinf(problem.lower) & np.isinf(problem.upper)
    return bool((unlimited & problem.curve.linear)[own].all())


class Mixtures:
    def __init__(self, problem: Independent, own: np.ndarray, shared: np.ndarray) -> None:
        data, self.problem, self.own, self.shared = problem.data, problem, own, shared
        self.live = np.flatnonzero(data.live()[0])
        self.weight = np.ones(len(self.live)) if data.weight is None else data.weight[0, self.live]
        self.y = np.take(data.y, self.live, 1) * self.weight
        means = self.y @ self.weight / (self.weight @ self.weight)
        centred = self.y - np.outer(means, self.weight)
        self.total, self.size = np.vdot(centred, centred), np.vdot(self.y, self.y)
        parts = parts_of(problem.curve, bits_of(~own), bits_of(own))
        self.may_have_offset = any(OFFSET in part.columns for part in parts)

    def offset(self, theta: np.ndarray) -> np.ndarray:
        """What is left of the curve without its columns."""
        values = self.problem.curve.values(self.problem.data.x[0], np.where(self.own, 0, theta))
        return values[self.live] * self.weight

    def solve(self, theta: np.ndarray) -> tuple[np.ndarray, Reduced] | None:
        """Every curve's theta, at the shared values of this one. None if a column is lost."""
        problem, own = self.problem, self.own
        origin = np.where(own, 0, theta)
        corners = np.vstack([origin, origin + np.eye(len(own))[own]])
        gradients = problem.curve.gradients(problem.data.x[0], corners)[0][..., self.live]
        gradients = np.where(problem.free[0, :, None], gradients * self.weight, 0)
        basis, triangle = np.linalg.qr(gradients[0, own].T)
        lengths = np.linalg.norm(triangle, axis=0)
        is_square = len(triangle) == len(lengths)
        if not (is_square and all(abs(triangle.diagonal()) > _WELL_SPANNED * lengths)):
            return None
        aim = self.y - self.offset(theta) if self.may_have_offset else self.y
        along = aim @ basis
        residuals, amplitudes = along @ basis.T, np.linalg.solve(triangle, along.T).T
        residuals -= aim
        thetas = np.tile(theta, (len(aim), 1))
        thetas[:, own] = amplitudes

        # Each curve's Jacobian is a mixture of the same slopes, so a few curves can stand for all.
        slopes = gradients[:, self.shared]
        slopes[1:] -= slopes[0]
        turn, mixtures = np.linalg.qr(np.hstack([np.ones((len(aim), 1)), amplitudes]))
        jacobian = np.tensordot(mixtures, slopes, 1)  # (few, shared, rows)
        reach, rss = turn.T @ residuals, np.vdot(residuals, residuals)
        left = np.concatenate([jacobian - jacobian @ basis @ basis.T, reach[:, None]], 1)
        rows = np.vstack([*left.mT, np.zeros(left.shape[1])])
        rows[-1, -1] = np.sqrt(np.maximum(rss - np.vdot(reach, reach), 0))
        return thetas, Reduced(
            rows,
            (jacobian**2).sum((0, 2)),
            rss,
            rss,
            np.vecdot(residuals[:, 1:], residuals[:, :-1]).sum(),
            self.total,
            self.size + ((amplitudes * lengths) ** 2).sum(),
            aim.size - amplitudes.size,
        )
