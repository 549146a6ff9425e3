"""Errors in x: each observation's foot, the nearest point of the curve, in NumPy or in JAX.

An observation at (x, y) is u standard deviations from its foot along x, and e along y. The foot
minimises e^2 + |u|^2. The distance to the tangent there is a residual with the right gradient, so
the solvers see plain least squares (Boggs, Byrd and Schnabel, 1987).
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax

from jaxfit.problem.likelihoods import namespace
from jaxfit.problem.problem import Block
from jaxfit.solvers.diagnostics import Values

Carry = TypeVar("Carry")
_MOST_STEPS = 30  # of one descent; a secant takes a handful
_SETTLED = 1e-8  # of its distance: the error that may be left in a foot
_TOUCHING = 1e-6  # of the squared distance: by this much, a foot's tangent may be nearer
_LONGEST_STRIDE = 8  # Gauss-Newton steps
_STRAIGHT = 0.1  # of a foot's distance; a curve that keeps this near its tangent has no other
_CELLS = 12  # on each side of an observation, in the search for another foot
_PROMISING = 1.2  # times the squared distance, within which a rough estimate may yet be nearer


class _Tangent(NamedTuple):
    """A point of the curve, with its slope. The first axis of `u` and `slope` is the predictors."""

    u: Values
    e: Values
    slope: Values  # of e by u

    @property
    def distance(self) -> Values:
        """Squared."""
        return self.e * self.e + _dot(self.u, self.u)

    @property
    def step(self) -> Values:
        """To the foot on its tangent."""
        at_zero = self.e - _dot(self.slope, self.u)
        return -self.slope * (at_zero / (1 + _dot(self.slope, self.slope))) - self.u

    def along_tangent(self, u: Values) -> "_Tangent":
        return _Tangent(u, self.e + _dot(self.slope, u - self.u), self.slope)


def find_feet(
    slopes_at: Callable[[Values], tuple[Values, Values]],
    x: Values,
    y: Values,
    weight: Values,
    x_sigma: Values,
) -> tuple[Values, Values, Values]:
    """Where to evaluate the curve, what to add to its values, and the residuals' weights.

    `slopes_at` gives the curve and its derivatives by x. The first axis of those, of x and of
    `x_sigma` is the predictors, and x has the full shape. No row affects another.
    """
    xp = namespace(x)

    def measure(u: Values) -> _Tangent:
        fitted, slopes = slopes_at(x + u * x_sigma)
        slope = xp.where(x_sigma > 0, slopes * x_sigma * weight, 0)
        return _Tangent(u, (fitted - y) * weight, slope)

    near = _descend(measure, xp.zeros_like(x), xp.ones(x.shape[1:], bool))
    start, is_promising = _look_around(measure, near, x_sigma > 0)
    far = _descend(measure, start, is_promising)
    foot = measure(xp.where(is_promising & (far.distance < near.distance), far.u, near.u))
    at_zero, length = foot.e - _dot(foot.slope, foot.u), xp.sqrt(1 + _dot(foot.slope, foot.slope))
    # At a corner, or short of the foot on a curve like a wall, the tangent is too near.
    is_touching = (at_zero / length) ** 2 >= (1 - _TOUCHING) * foot.distance
    true = xp.where(at_zero < 0, -length, length) * xp.sqrt(foot.distance)
    shift = xp.where(is_touching, -_dot(foot.slope, foot.u), true - foot.e) / weight
    return x + foot.u * x_sigma, shift, weight / length


@np.errstate(all="ignore")
def at_feet(block: Block, theta: np.ndarray) -> Block:
    """On the host, a block with exact x and the same residuals and Jacobian at theta."""
    data, curve = block.data, block.curve
    assert data.x_sigma is not None

    def slopes_at(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = x.swapaxes(0, 1)
        return curve.values(x, theta), curve.gradients(x, theta)[1].swapaxes(0, 1)

    x = np.broadcast_to(data.x, (len(theta), *data.x.shape[1:])).swapaxes(0, 1)
    feet, shift, weight = find_feet(slopes_at, x, data.y, data.weights, data.x_sigma.swapaxes(0, 1))
    feet, weight = np.where(data.live(), feet, x), np.where(data.live(), weight, 0)
    return block.but(
        data=data.but(x=feet.swapaxes(0, 1), y=data.y - shift, weight=weight, x_sigma=None)
    )


def _descend(measure: Callable[[Values], _Tangent], start: Values, is_wanted: Values) -> _Tangent:
    """To a local foot by Gauss-Newton steps, whose lengths are a secant's, or halved on a rise."""
    xp, zero = namespace(start), 0 * start[0]
    settled = max(_SETTLED, 30 * float(xp.finfo(start.dtype).eps))

    def advance(carry: tuple) -> tuple:
        here, old, stride, is_going, steps = carry
        there = measure(here.u + stride * old)
        is_first, new = steps == 0, there.step
        is_nearer = is_first | (there.distance <= here.distance * (1 + 1e-12))
        secant = stride * _dot(old, old) / _dot(old, old - new)
        longer = xp.minimum(xp.where(secant > 0, secant, 2 * stride), _LONGEST_STRIDE)
        moved = there, new, xp.where(is_first, 1, longer)
        # Each secant step leaves about the square of the last one's share of the way.
        share = xp.where(is_nearer & ~is_first, xp.minimum(_dot(new, new) / _dot(old, old), 1), 1)
        here, step, stride = _select(is_nearer, moved, (here, old, stride / 2))
        is_settled = ~(_dot(step, step) * (stride * share) ** 2 > settled**2 * here.distance)
        here = _select(is_settled & (share < 1), here.along_tangent(here.u + stride * step), here)
        is_left = is_going & ~is_settled & (steps < _MOST_STEPS)
        return (*_select(is_going, (here, step, stride), carry[:3]), is_left, steps + 1)

    unknown = _Tangent(start, zero + np.nan, 0 * start)
    carry = unknown, 0 * start, zero, is_wanted, zero
    return _repeat(lambda carry: carry[3].any(), advance, carry)[0]


def _look_around(
    measure: Callable[[Values], _Tangent], foot: _Tangent, is_unsure: Values
) -> tuple[Values, Values]:
    """The most promising start for another foot, and whether it is worth a descent.

    A nearer one would have |u| below this one's distance. Where the curve bends within that reach,
    its tangents on a grid along the slope estimate the distance in each cell.
    """
    xp, zero = namespace(foot.u), 0 * foot.u[0]
    axis = xp.where(_dot(foot.slope, foot.slope) > 0, foot.slope, 1.0 * is_unsure)
    reach = xp.sqrt(foot.distance)
    end, cell = axis * (reach / xp.sqrt(_dot(axis, axis))), reach / _CELLS
    allowed = (_STRAIGHT * reach) ** 2 * (1 + _dot(foot.slope, foot.slope))

    def is_straight(u: Values) -> Values:
        return (measure(u).e - foot.along_tangent(u).e) ** 2 <= allowed

    def try_cell(carry: tuple) -> tuple:
        start, least, i = carry
        point = measure(end * (i / _CELLS))
        step, gap = point.step, point.u - foot.u
        best = point.along_tangent(
            point.u + step * xp.minimum(cell / 2 / xp.sqrt(_dot(step, step)), 1)
        )
        is_better = is_bent & (best.distance < least) & (_dot(gap, gap) > cell**2)
        return *_select(is_better, (best.u, best.distance), (start, least)), i + 1

    is_bent = (_dot(end, end) > 0) & ~(is_straight(end) & is_straight(-end))
    ceiling = _PROMISING * foot.distance
    carry = foot.u, ceiling, zero - _CELLS
    start, least, _ = _repeat(lambda carry: (is_bent & (carry[2] <= _CELLS)).any(), try_cell, carry)
    return start, least < ceiling


def _dot(a: Values, b: Values) -> Values:
    return (a * b).sum(0)


def _select(condition: Values, if_true: Carry, if_false: Carry) -> Carry:
    return jax.tree.map(lambda a, b: namespace(condition).where(condition, a, b), if_true, if_false)


def _repeat(holds: Callable, body: Callable[[Carry], Carry], carry: Carry) -> Carry:
    if namespace(jax.tree.leaves(carry)[0]) is not np:
        return lax.while_loop(holds, body, carry)
    while holds(carry):
        carry = body(carry)
    return carry
