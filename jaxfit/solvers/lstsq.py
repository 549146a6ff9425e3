"""The reference solvers, by LAPACK's Householder QR. They share no algebra with LM."""

from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.problem.problem import Independent
from jaxfit.solvers.assess import Outcome, Stop, add_scores, assess, rank_noise
from jaxfit.solvers.design import Design, moments_of, origin_of, times
from jaxfit.solvers.linalg import HOUSEHOLDER
from jaxfit.solvers.objective import Linearisation, Moments, Objective, add_up, select
from jaxfit.solvers.solver import Limits
from jaxfit.tolerances import EXACT, REFITTED, SINGULAR, UNRESOLVED

# Values of y in the lanes that are solved together, if they share a design matrix and if not.
_TOGETHER, _APART = 1 << 18, 1 << 15
_ROUNDING = (2 * np.finfo(float).eps) ** 2  # of a square, as in `assess`
_WORTH_REFINING = 1e4  # variance inflation; below it, QR alone keeps twelve digits
# Rounding the coefficients is harmless if it adds no more than this part of the cost, or of the
# total sum of squares. The second is for data that a model fits exactly.
_HARMLESS_IN_COST, _HARMLESS_IN_TOTAL = 1e-4, 1e-14
_HARMLESS_DISTANCE = 0.1  # standard errors
_HALVINGS = 40


def solve(problem: Independent, starts: np.ndarray, detail: bool) -> Outcome[np.ndarray]:
    """The closed form, of a model that is linear in its free parameters. It compiles nothing.

    Of many solutions it gives the shortest. `starts` only counts the lanes.
    """
    step = max((_TOGETHER if _shares_design(problem) else _APART) // problem.data.y.shape[-1], 1)
    with np.errstate(all="ignore"):
        if len(starts) == 1:
            return _closed_form(problem, detail)
        parts = []
        for first in range(0, len(starts), step):
            lanes = len(starts[first : first + step])
            part = _closed_form(problem.take(slice(first, first + lanes)), detail)
            parts.append(part.map(lambda a, n=lanes: a if len(a) == n else a.repeat(n, 0)))
    return Outcome.joined(parts)


def _shares_design(problem: Independent) -> bool:
    """Whether its lanes differ only in y, so that one factorisation serves them all."""
    data = problem.data
    arrays = (data.x, data.weight, data.count, data.rho, problem.lower)
    return all(array is None or len(array) == 1 for array in arrays)


class _Inverse(NamedTuple):
    root: np.ndarray  # (lanes, p, p): inv(J'J) is root root'
    variance: np.ndarray
    inflation: np.ndarray


def _closed_form(problem: Independent, detail: bool) -> Outcome[np.ndarray]:
    design, free, origin = Design(problem), problem.free, origin_of(problem)
    triangle, projected, moments = _factorise(design, free)
    squared_norms = np.vecdot(triangle.mT, triangle.mT) * free
    root, variance, inflation = _invert(triangle, squared_norms, free, problem)
    change = times(root, projected)
    rough = inflation > _WORTH_REFINING
    if detail and rough.any():
        change = np.where(rough[:, None], _refine(design, root, change), change)

    sums, powers = add_up([rows.sums(change) for rows in design.measured()])
    rss = sums.rss
    cost = sum(((rows.residuals(change) ** 2).sum(1) for rows in design.priors), rss)
    dof = np.maximum(moments.used - free.sum(1), 1)
    finite, size = np.isfinite(cost), moments.size
    outcome = Outcome(
        theta=origin + change,
        variance=variance,
        cost=cost,
        rss=rss,
        total=moments.total,
        used=moments.used,
        dispersion=rss / dof,
        distance=np.where(finite, 0, np.inf),
        rounding=_ROUNDING * (size + times(squared_norms[:, None], change**2)[:, 0]),
        inflation=inflation,
        autocorrelation=sums.neighbours / cost,
        steps=np.ones(1),
        stop=np.where(finite, float(Stop.TOLERANCE), float(Stop.NOT_FINITE)),
    )
    outcome = add_scores(outcome, sums, moments._replace(powers=powers), cost, dof)
    # Mostly the model's own arithmetic can't differ from the above by enough to matter.
    is_unsure = (outcome.rounding + _ROUNDING * inflation * size) * dof > REFITTED**2 * cost
    if is_unsure.any():
        if not detail and rough.any():
            change = np.where((is_unsure & rough)[:, None], _refine(design, root, change), change)
        outcome = _measure_again(design, root, outcome.but(theta=origin + change), size, dof)
    if not detail:
        return outcome
    factor = np.zeros((len(outcome.cost), *np.add(triangle.shape[1:], 1)))
    factor[:, :-1, :-1], factor[:, -1, -1] = triangle * free[:, None], outcome.cost**0.5
    return outcome.but(factor=factor, history=outcome.cost[:, None].repeat(2, 1))


def _factorise(design: Design, free: np.ndarray) -> tuple[np.ndarray, np.ndarray, Moments]:
    """R, of J = QR, then Q'y, and the moments of y."""
    parts, moments = [], []
    for rows in design.measured():
        parts.append(_reduce(rows.columns, rows.aim))
        moments.append(moments_of(rows.block.data, rows.y))
    parts += [(rows.columns, rows.aim) for rows in design.priors]
    p = free.shape[1]
    if not free.all() or parts[0][1].shape[1] < p:
        # A row for each fixed parameter holds it at the origin, and R comes out square.
        parts.append((np.eye(p) * ~free[:, None], np.zeros((1, p))))
    columns, aim = parts[0]
    if len(parts) > 1:
        columns, aim = _reduce(*map(_side_by_side, zip(*parts, strict=True)))
    return columns.mT, aim, reduce(Moments.pool, moments)


def _reduce(columns: np.ndarray, aim: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At most p rows with the same solution: R' and Q'y. Lanes that share J share its QR."""
    p = columns.shape[1]
    if len(columns) == 1 < len(aim):
        basis, triangle = np.linalg.qr(columns.mT)
        return triangle.mT, aim @ basis[0]
    both = np.empty((len(columns), p + 1, aim.shape[1]))
    both[:, :p], both[:, p] = columns, aim
    factor = np.linalg.qr(both.mT, "r").mT
    return factor[:, :p, :p], factor[:, p, :p]


def _side_by_side(arrays: tuple[np.ndarray, ...]) -> np.ndarray:
    lanes = max(map(len, arrays))
    return np.concatenate([np.broadcast_to(a, (lanes, *a.shape[1:])) for a in arrays], -1)


def _invert(
    triangle: np.ndarray, squared_norms: np.ndarray, free: np.ndarray, problem: Independent
) -> _Inverse:
    """R's inverse or, where its columns depend on each other, its pseudo-inverse."""
    regular = (triangle.diagonal(0, 1, 2) != 0).all(1)
    safe = triangle if regular.all() else np.where(regular[:, None, None], triangle, np.nan)
    root = np.linalg.inv(safe) * free[..., None]
    inflation = (np.vecdot(root, root) * squared_norms).max(1, initial=1)
    noise = rank_noise(problem.curve.numerical)
    sound = inflation < min(SINGULAR, 1e-4 / noise**2)
    if not sound.all():
        lanes = np.flatnonzero(~sound & np.isfinite(triangle).all((1, 2)))
        shortest, deficient = _pseudo_inverse(triangle[lanes], noise)
        root[lanes[deficient]], inflation[lanes[deficient]] = shortest[deficient], np.inf
        root *= free[..., None]
    return _Inverse(root, np.vecdot(root, root), inflation)


def _pseudo_inverse(triangle: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """It, and whether any direction is lost. Columns are scaled, so units don't set the rank."""
    norms = np.linalg.norm(triangle, axis=1, keepdims=True)
    norms[norms == 0] = 1
    left, singular, right = np.linalg.svd(triangle / norms)
    kept = singular[:, None] > noise
    inverse = (right / norms).mT * np.where(kept, 1 / singular[:, None], 0) @ left.mT
    # Rounding in a lost direction would be blown up by a small column's scale.
    null = (right * (abs(right) > noise) / norms).mT
    null *= ~kept / np.linalg.norm(null, axis=1, keepdims=True)
    return inverse - null @ (np.linalg.pinv(null) @ inverse), ~kept.all((1, 2))


def _refine(design: Design, root: np.ndarray, change: np.ndarray) -> np.ndarray:
    """With large residuals, rounding in J'r costs twice the digits that QR does. Sum it finely."""
    parts = []
    for rows in design.every():
        fitted, lost = _dot_finely(rows.columns.mT, change[:, None])
        residuals, more = _sum_finely(np.stack(np.broadcast_arrays(rows.aim, -fitted, -lost), -1))
        parts += [*_dot_finely(rows.columns, residuals[:, None]), times(rows.columns, more)]
    gradient = np.add(*_sum_finely(np.stack(parts, -1)))
    return change + times(root, times(root.mT, np.where(np.isfinite(gradient), gradient, 0)))


def _dot_finely(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like `_sum_finely(a * b)`, with what each product loses to rounding (Dekker, 1971)."""

    def split(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scaled = (2.0**27 + 1) * array
        high = scaled - (scaled - array)
        return high, array - high

    (a_high, a_low), (b_high, b_low), products = split(a), split(b), a * b
    lost = a_high * b_high - products + a_high * b_low + a_low * b_high + a_low * b_low
    total, rest = _sum_finely(products)
    return total, rest + lost.sum(-1)


def _sum_finely(terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sum along the last axis in two parts, which keep about twice float64's digits.

    Terms that are rounded to one coarse grid add up exactly (Rump, Ogita and Oishi, 2008).
    """
    grid = np.ldexp(2.0, np.frexp(abs(terms).sum(-1, keepdims=True))[1])
    coarse = (terms + grid) - grid
    exact, rest = coarse.sum(-1), (terms - coarse).sum(-1)
    total = exact + rest
    return total, rest - (total - exact)


def _measure_again(
    design: Design, root: np.ndarray, outcome: Outcome, size: np.ndarray, dof: np.ndarray
) -> Outcome[np.ndarray]:
    """Measured again as the model evaluates it: float64 may not hold the coefficients."""
    squares, gradient = [], np.zeros_like(outcome.theta)
    for rows in design.every():
        residuals = rows.block.residuals(outcome.theta)
        squares.append(np.vecdot(residuals, residuals))
        gradient += times(rows.columns, residuals)
    cost, rss = np.sum(squares, 0), np.sum(squares[: len(squares) - len(design.priors)], 0)
    gain = (times(root.mT, gradient) ** 2).sum(1)
    distance = np.sqrt(gain * dof / cost)

    rounding = outcome.rounding
    slight = (rounding <= _HARMLESS_IN_COST * cost) & (distance <= _HARMLESS_DISTANCE)
    exact = rounding <= np.maximum(_HARMLESS_IN_TOTAL * outcome.total, EXACT * _ROUNDING * size)
    distance[(gain <= UNRESOLVED * rounding) & (slight | exact)] = 0
    distance[~np.isfinite(cost)] = np.inf
    return outcome.but(cost=cost, rss=rss, dispersion=rss / dof, distance=distance)


class _LineSearch(NamedTuple):
    theta: Array
    here: Linearisation
    stride: Array  # the part of the next step to take
    gain: Array  # what the last good step promised
    steps: Array


def gauss_newton(objective: Objective, theta: Array, limits: Limits, record: int) -> Outcome[Array]:
    """Take least-squares steps, halved until the cost falls, for as long as they get anywhere."""
    space = objective.space.but(algebra=HOUSEHOLDER)
    objective = objective.but(space=space)

    def going(search: _LineSearch) -> Array:
        return (search.stride > 2.0**-_HALVINGS) & (search.steps < limits.max_steps)

    def iterate(search: _LineSearch) -> _LineSearch:
        theta, here, stride, gain, steps = search
        movable = space.movable(theta, HOUSEHOLDER.gradient(here.factor))
        newton = HOUSEHOLDER.solve(here.factor, 0 * theta, movable, space.rank_noise)
        trial = space.clip(theta + stride * newton.step)
        there = objective.linearise(trial)
        # At the end the cost no longer resolves progress, but the promised gain still does.
        polishing = (newton.gain < 1e-12 * here.cost) & (there.cost < here.cost * (1 + 1e-12))
        better = jnp.where(polishing, newton.gain < gain, there.cost < here.cost)
        better &= jnp.isfinite(there.factor).all((0, 1))
        moved = _LineSearch(trial, there, jnp.minimum(2 * stride, 1), newton.gain, steps + 1)
        stayed = search._replace(stride=jnp.where(polishing, 0, stride / 2), steps=steps + 1)
        return select(going(search), select(better, moved, stayed), search)

    one = jnp.ones_like(theta[0])
    start = _LineSearch(theta, objective.linearise(theta), one, one * np.inf, 0 * one)
    end = lax.while_loop(lambda search: going(search).any(), iterate, start)
    stop = one * jnp.where(end.steps < limits.max_steps, int(Stop.STALLED), int(Stop.MAX_STEPS))
    return assess(space, end.theta, end.here, objective.moments(len(one)), end.steps, stop)
