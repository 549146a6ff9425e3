"""Each group's marginal likelihood, the integral of p(y | mean + L u) N(u) du, and its gradient.

The symbols are those of `Modes`. Both rules are as in Pinheiro and Bates (1995), with
Gauss-Newton's curvature at the mode.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxfit.pipeline.mixed.cohorts import Cohort, nudge_noise
from jaxfit.pipeline.mixed.modes import Modes, add_prior, times
from jaxfit.pipeline.mixed.population import Effects
from jaxfit.runtime.threads import stop_if_cancelled

_LADDER = np.array([2, 3, 4, 6, 9, 13, 19, 28, 42, 63, 94, 141])  # nodes for each effect
_AT_ONCE = 1 << 15  # nodes, of all the lanes that are summed together
_NUDGE = 1e-3  # of a forward difference, in standard errors of a typical group, or relatively
_LEAST_SAMPLE, _CAUTION = 400, 2
# The least share of its error that a rung is trusted to leave to the next. It grows with a group's
# largest change, as an integrand that is far from normal converges slowly and by fits and starts.
_FASTEST, _SLOWEST, _HARDNESS = 0.05, 0.7, 8


class Integrals(NamedTuple):
    logs: np.ndarray  # (groups,)
    scores: np.ndarray  # their gradients by theta


def integrate(cohort: Cohort, theta: np.ndarray, modes: Modes, nodes: np.ndarray) -> Integrals:
    """With so many nodes for each effect in each lane. One node is Laplace's approximation."""
    if (nodes == 1).all():
        return _laplace(cohort, theta, modes)
    found = Integrals(np.zeros(len(nodes)), np.zeros((len(nodes), len(theta))))
    for lanes, count in _share_out(nodes, modes.u.shape[1]):
        rule = _Rule(cohort.take(lanes), theta, modes.take(lanes), count)
        found.logs[lanes], found.scores[lanes] = rule.integrate()
    return found


def integrate_values(
    cohort: Cohort, theta: np.ndarray, modes: Modes, nodes: np.ndarray
) -> np.ndarray:
    """The same with no gradient, and zero in a lane that has no nodes."""
    logs = np.zeros(len(nodes))
    for lanes, count in _share_out(nodes, modes.u.shape[1]):
        logs[lanes] = _Rule(cohort.take(lanes), theta, modes.take(lanes), count).sum_values()
    return logs


def _share_out(nodes: np.ndarray, q: int) -> list[tuple[np.ndarray, int]]:
    shares = []
    for count in np.unique(nodes[nodes > 0]).tolist():
        lanes = np.flatnonzero(nodes == count)
        parts = min(-(-len(lanes) * count**q // _AT_ONCE), len(lanes))
        shares += [(some, count) for some in np.array_split(lanes, parts)]
    return shares


@lru_cache(32)
def _make_grid(count: int, q: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The points w = (1, z), their products w w', and the logarithms of weight / N(z)."""
    points, weights = np.polynomial.hermite_e.hermegauss(count)
    index = np.indices((count,) * q).reshape(q, -1).T
    logs = (np.log(weights / weights.sum()) + points**2 / 2)[index].sum(1)
    w = np.c_[np.ones(len(index)), points[index]]
    return w, (w[..., None] * w[:, None]).reshape(len(w), -1), logs


class _Rule:
    """Adaptive Gauss-Hermite quadrature: the nodes are u = T w, where T = [mode, chol(C)]."""

    def __init__(self, cohort: Cohort, theta: np.ndarray, modes: Modes, count: int) -> None:
        stop_if_cancelled()
        self.cohort, self.theta, self.modes = cohort, theta, modes
        _, self.root, self.noise = cohort.effects.unpack(theta)
        lanes, q = modes.u.shape
        self.w, self.products, logs = _make_grid(count, q)
        width = factor_covariance(modes, self.root)
        self.shift = np.concatenate([modes.u[..., None], width], -1)
        squares = self.products @ (self.shift.mT @ self.shift).reshape(lanes, -1).T
        self.log_weights = logs[:, None] - squares / 2 + np.log(width.diagonal(0, 1, 2)).sum(1)
        moves = np.concatenate([modes.phi[..., None], self.root @ width], -1)
        self.phi = np.tensordot(self.w, moves, (1, 2))  # (nodes, lanes, p)

    def sum_values(self) -> np.ndarray:
        return self._weigh(self.cohort.measure_values(self.phi, self.noise))[0]

    def _weigh(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The integral's logarithm, and each node's share of it."""
        terms = values + self.log_weights
        top = terms.max(0)
        shares = np.exp(terms - top)
        total = shares.sum(0)
        return top + np.log(total), shares / total

    def integrate(self) -> Integrals:
        """The gradient is E[g] by the mean and E[g u'] by L, given y (Fisher's identity).

        Where the data are strong, g is large and mostly cancels. So M L C t is taken from it,
        where t = L'g - u. For a linear model that leaves a constant, and by parts E[t] = 0 and
        E[t u'] = -I.
        """
        cohort, modes, root = self.cohort, self.modes, self.root
        measured = [
            cohort.measure(cohort.linearise(self.phi[some]), self.theta, modes.curvature)
            for some in cohort.split_nodes(len(self.phi))
        ]
        values, by_phi, by_noise = map(np.concatenate, zip(*measured, strict=True))
        logs, shares = self._weigh(values)
        if not np.isfinite(by_phi.sum() + by_noise.sum()):  # Some nodes are beyond the model.
            by_phi, by_noise = (np.where(np.isfinite(a), a, 0) for a in (by_phi, by_noise))
        g_w = np.tensordot(shares[..., None] * by_phi, self.w, (0, 0))
        u_w = self.shift @ (shares.T @ self.products).reshape(len(logs), self.w.shape[1], -1)
        gain = modes.curvature @ root @ modes.covariance
        g_w -= gain @ (root.T @ g_w - u_w)
        by_root, by_noise = g_w @ self.shift.mT - gain, np.einsum("kl,klm->lm", shares, by_noise)
        return Integrals(logs, _pack(cohort.effects, g_w[..., 0], by_root, by_noise))


def factor_covariance(modes: Modes, root: np.ndarray) -> np.ndarray:
    """A triangular square root of C. Rounding can spoil C itself, but not its inverse."""
    return np.linalg.inv(np.linalg.cholesky(add_prior(modes.curvature, root))).mT


def _laplace(cohort: Cohort, theta: np.ndarray, modes: Modes) -> Integrals:
    """The height at the mode, plus D = log det(C) / 2.

    D follows the mode, which follows theta by the implicit function theorem. The derivatives of M
    and of g that this takes are differences.
    """
    effects, curvature = cohort.effects, modes.curvature
    (_, root, noise), p = effects.unpack(theta), effects.p
    by_phi = _NUDGE / np.sqrt(curvature.diagonal(0, 1, 2).mean(0) + (1 + abs(theta[:p])) ** -2)
    nudges = np.r_[by_phi, nudge_noise(effects, theta, _NUDGE / 10)]
    spread, there, d, bend = root @ modes.covariance @ root.T, cohort.linearise(modes.phi), [], []
    for j, move in enumerate(np.diag(nudges)):
        moved = theta + np.r_[np.zeros(effects.spreads.stop), move[p:]]
        table = cohort.linearise(modes.phi + move[:p]) if j < p else there
        columns = cohort.standardise(table, noise if j < p else effects.unpack(moved).noise, root)[
            1
        ]
        d.append(np.einsum("lij,lij->l", spread, curvature - columns @ columns.mT) / 2)
        bend.append(modes.score - cohort.measure(table, moved, curvature).by_phi)
    d, bend = np.stack(d, -1) / nudges, np.stack(bend, -1) / nudges  # dD, and minus dg

    lean = (d[:, :p] @ root)[..., None]
    v = np.linalg.solve(add_prior(np.nan_to_num(bend[..., :p]), root), lean)[..., 0]
    d -= times(bend.mT, v @ root.T)
    u, g = modes.u + modes.step, modes.score - times(curvature, modes.step @ root.T)
    by_mean = g + d[:, :p]
    by_root = by_mean[..., None] * u[:, None] + g[..., None] * v[:, None]
    by_root -= curvature @ root @ modes.covariance
    logs = modes.height + np.linalg.slogdet(modes.covariance)[1] / 2
    return Integrals(logs, _pack(effects, by_mean, by_root, modes.noise_score + d[:, p:]))


def _pack(
    effects: Effects, by_mean: np.ndarray, by_root: np.ndarray, by_noise: np.ndarray
) -> np.ndarray:
    return np.hstack([by_mean, by_root[:, *effects.entries], by_noise])


class Ladder:
    """Gives each group as many nodes as it needs, at one theta.

    A rule's error is read from the last three, as if they converged geometrically.
    """

    def __init__(
        self, evaluate: Callable[[np.ndarray], np.ndarray], groups: int, q: int, most: int
    ) -> None:
        """`evaluate` is `integrate_values`, for all the groups."""
        self._evaluate, self._top = evaluate, np.flatnonzero(_LADDER**q <= most)[-1]
        self._logs = evaluate(np.full(groups, _LADDER[0]))
        self.total, self._weights = float(self._logs.sum()), np.ones(groups)
        self._rungs, self._changes = np.zeros(groups, int), np.zeros(groups)
        self.errors, self._largest = np.zeros(groups), np.zeros(groups)
        for _ in range(2):
            self._raise(np.arange(groups))

    @property
    def nodes(self) -> np.ndarray:
        return _LADDER[self._rungs]

    def refine(self, tolerance: float, may_sample: bool) -> "Ladder":
        """Until the errors of the groups that can have more nodes add up to less than this."""
        while (errors := self.errors * (self._rungs < self._top)).sum() > tolerance:
            order = np.argsort(errors)
            worst = order[np.cumsum(errors[order]) > 0.7 * tolerance]
            self._raise(self._sample(worst, tolerance) if may_sample else worst)
        return self

    def _sample(self, groups: np.ndarray, tolerance: float) -> np.ndarray:
        """Of very many tiny corrections, some stand for the rest (Horvitz and Thompson, 1952).

        They are drawn in proportion to their errors, and are enough for the sum's own standard
        error to be a small part of the tolerance.
        """
        errors = self.errors[groups]
        size = max((_CAUTION * errors.sum() / tolerance) ** 2, _LEAST_SAMPLE)
        if len(groups) <= size:
            return groups
        chances = np.minimum(size * errors / errors.sum(), 1)
        is_drawn = np.diff(np.floor(np.cumsum(np.r_[0.5, chances]))) > 0
        self._weights[groups] *= is_drawn / chances
        self.errors[groups[~is_drawn]] = 0
        return groups[is_drawn]

    def _raise(self, groups: np.ndarray) -> None:
        self._rungs[groups] += 1
        nodes = np.zeros(len(self._logs), int)
        nodes[groups] = self.nodes[groups]
        logs, before = self._evaluate(nodes)[groups], self._changes[groups]
        self.total += float(self._weights[groups] @ (logs - self._logs[groups]))
        changes = np.nan_to_num(abs(logs - self._logs[groups]), nan=1, posinf=1)
        self._largest[groups] = np.maximum(self._largest[groups], changes)
        least = np.clip(_HARDNESS * self._largest[groups], _FASTEST, _SLOWEST)
        ratio = np.clip(changes / (before + 1e-300), least, 1)
        self.errors[groups] = self._weights[groups] * np.maximum(changes * ratio, before * least**2)
        self._logs[groups], self._changes[groups] = logs, changes
