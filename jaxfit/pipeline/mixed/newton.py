"""Damped quasi-Newton steps on the marginal likelihood, which is no sum of squares.

Distances are in standard errors, as everywhere. The gradient has an error of quadrature that
differs from the cost's, so close to the optimum a step is judged by the gradient that it leaves.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.pipeline.mixed.information import Metric
from jaxfit.pipeline.mixed.modes import Modes
from jaxfit.solvers.assess import Stop

_FIRST_DAMPING = 1e-2
_PATIENCE = 7  # steps in a row that fail
_NEAR = 0.5  # standard errors
_FLAT = 1e-12  # an eigenvalue of a scaled metric, along which no step is taken
_PROBE = 1e-2  # standard errors, over which gradients are differenced
# Curvatures, relative to Fisher's.
_SADDLE = -0.02
_RIDGE = 0.01  # with less, a direction that moves the mean is free
_SANE = 1e3  # a parameter whose own is larger has all but dropped out, and its error is no guide
_INVOLVED = 0.05  # a smaller part in a free direction is an error of the differences


class Point(NamedTuple):
    theta: np.ndarray
    cost: float  # minus the log-likelihood, with any priors
    gradient: np.ndarray
    modes: list[Modes]  # of each cohort
    scores: np.ndarray  # each group's part in minus the gradient


class Progress(NamedTuple):
    point: Point
    metric: np.ndarray  # in place of the Hessian
    steps: int
    stop: Stop


Evaluate = Callable[[np.ndarray, Point], Point]  # at a theta, from a point near it


@dataclass(frozen=True)
class Box:
    lower: np.ndarray
    upper: np.ndarray

    def clip(self, theta: np.ndarray) -> np.ndarray:
        return np.clip(theta, self.lower, self.upper)

    def find_movable(self, theta: np.ndarray, uphill: np.ndarray) -> np.ndarray:
        is_pressed = np.where(uphill > 0, theta <= self.lower, theta >= self.upper)
        return (self.lower < self.upper) & ~is_pressed

    def measure_distance(self, point: Point, metric: np.ndarray) -> float:
        """From the optimum."""
        step = _solve(metric, point.gradient, self.find_movable(point.theta, point.gradient))
        return float(np.sqrt(abs(step @ point.gradient)))

    def propose(self, point: Point, metric: np.ndarray) -> np.ndarray:
        movable = self.find_movable(point.theta, point.gradient)
        movable &= self.find_movable(point.theta, _solve(metric, point.gradient, movable))
        return self.clip(point.theta - _solve(metric, point.gradient, movable))


def _solve(metric: np.ndarray, gradient: np.ndarray, movable: np.ndarray) -> np.ndarray:
    scales = np.where(movable & (metric.diagonal() > 0), metric.diagonal(), np.inf) ** -0.5
    scaled = np.nan_to_num(metric * np.outer(scales, scales))
    return scales * (np.linalg.pinv(scaled, _FLAT, True) @ (scales * gradient))


def is_long(squared_length: float, groups: int) -> bool:
    """Whether a move, in standard errors, is felt by each group and not only by their sum."""
    return squared_length > 1 + groups / 10


def descend(
    evaluate: Evaluate, inform: Callable[[Point], Metric], box: Box, start: Progress, run: Run
) -> Progress:
    """The metric learns by BFGS. After a long step it is Fisher's information again."""
    here, metric, first, _ = start
    damping, failures, scale = 0.0, 0, metric.diagonal()
    for steps in range(first, run.max_steps):
        if (distance := box.measure_distance(here, metric)) <= run.tol:
            return Progress(here, metric, steps, Stop.TOLERANCE)
        if failures == _PATIENCE:
            return Progress(here, metric, steps, Stop.STALLED)
        there = evaluate(box.propose(here, metric + damping * np.diag(scale)), here)
        move, turn = there.theta - here.theta, there.gradient - here.gradient
        is_near = distance < _NEAR and there.cost < here.cost + distance * _NEAR
        is_nearer = is_near and box.measure_distance(there, metric) < distance
        if not (there.cost < here.cost or is_nearer):
            if is_near:
                metric = _update(metric, move, turn)
            damping, failures = max(damping * (4 + 3 * failures), _FIRST_DAMPING), failures + 1
            continue
        is_stale = is_long(move @ metric @ move, len(here.scores))
        metric = inform(there).matrix if is_stale else _update(metric, move, turn)
        here, damping, failures = there, damping / 10, 0
        scale = np.maximum(metric.diagonal(), scale / 4)
    return Progress(here, metric, run.max_steps, Stop.MAX_STEPS)


def _update(metric: np.ndarray, move: np.ndarray, turn: np.ndarray) -> np.ndarray:
    """BFGS, with Powell's damping (1978) to keep it positive."""
    expected = metric @ move
    promised, found = move @ expected, move @ turn
    if not promised > 0:
        return metric
    if found < 0.2 * promised:
        turn = expected + 0.8 * promised / (promised - found) * (turn - expected)
    return metric - np.outer(expected, expected) / promised + np.outer(turn, turn) / (move @ turn)


def factor_hessian(
    evaluate: Evaluate, box: Box, here: Point, fisher: Metric, p: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """R, where R'R is the Hessian, and at a saddle a way down. The first p parameters are the mean.

    R has no rank where the data have none, though the differences would give it some.
    """
    root, mixture = np.zeros(fisher.matrix.shape), fisher.mixture.copy()
    while len(kept := np.flatnonzero(mixture.diagonal() == 1)):
        metric = fisher.matrix[np.ix_(kept, kept)]
        (axes, inverse), norms = _whiten(metric), np.sqrt(metric.diagonal())
        moves, turns = _probe(evaluate, box, here, axes, kept)
        # A bound may have cut a move short, or rounding swallowed it.
        hessian = np.linalg.pinv(moves @ inverse.T) @ turns @ axes
        hessian = (hessian + hessian.T) / 2
        if (free := _find_free_direction(hessian, axes, norms, kept < p)) is not None:
            last = np.flatnonzero(free * (kept < p))[-1]  # The others take over its effect.
            mixture[kept] -= np.outer(free / free[last], mixture[kept[last]])
            continue
        values, vectors = np.linalg.eigh(hessian)
        sizes = np.sqrt(np.maximum(abs(values), _SANE**-2))
        root[: len(kept)] = (vectors * sizes).T @ inverse @ mixture[kept]
        if values[0] > _SADDLE:
            break
        way_down = np.zeros(len(root))
        way_down[kept] = axes @ vectors[:, 0] / 2
        return root, way_down * (-1 if way_down @ here.gradient > 0 else 1)
    return root, None


def _find_free_direction(
    hessian: np.ndarray, axes: np.ndarray, norms: np.ndarray, is_mean: np.ndarray
) -> np.ndarray | None:
    """A move of the mean that the data don't resist, though Fisher's information has it so."""
    if (is_wild := is_mean & ~(abs(hessian.diagonal()) < _SANE)).any():
        j = int(np.argmax(is_wild))
        is_alone = abs(axes[j, j] * norms[j]) < np.sqrt(_SANE)
        direction = axes[:, j] * (np.arange(len(axes)) == j if is_alone else 1)
    else:
        values, vectors = np.linalg.eigh(hessian)
        direction = axes @ vectors[:, np.argmin(abs(values))] * (abs(values).min() < _RIDGE)
    direction = direction * (abs(direction * norms) > _INVOLVED * abs(direction * norms).max())
    return direction if direction[is_mean].any() else None


def _whiten(metric: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Triangular axes, each one standard error long and at right angles, and their inverse."""
    norms = np.sqrt(metric.diagonal())
    root = np.linalg.cholesky(metric / norms / norms[:, None] + _FLAT * np.eye(len(norms))).T
    return np.linalg.inv(root) / norms[:, None], root * norms


def _probe(
    evaluate: Evaluate, box: Box, here: Point, axes: np.ndarray, kept: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A short move of the `kept` parameters along each axis, and the changes in their gradient."""
    here, moves, turns = evaluate(here.theta, here), [], []
    for j, axis in zip(kept, _PROBE * axes.T, strict=True):
        theta = here.theta.copy()
        theta[kept] += axis if box.upper[j] - theta[j] >= theta[j] - box.lower[j] else -axis
        there = evaluate(box.clip(theta), here)
        moves.append((there.theta - here.theta)[kept])
        turns.append((there.gradient - here.gradient)[kept])
    return np.array(moves), np.array(turns)
