"""Derivatives by differences, with a step that suits the function and stays within bounds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxfit.records import Record

_EPSILON = np.finfo(float).eps
_TINY = 1e-300
_FIRST_STEP = 6e-6  # the cube root of epsilon, which balances rounding against curvature
_MOST_BEND = 3e-4  # over a step, as a share of the rise: its square is the slope's error
_LEAST_RISE = 1e8  # in roundings of the values, so that the slope keeps eight digits
_LOPSIDED = 10  # times the change on one side: that on the other has crossed a jump
_SMOOTH = 0.3  # a bend that is less than a jump would make
_TURNING = 0.01  # of the bend: a rise this small from a bound is that of a square from zero
_MOST_TRIES = 7


@dataclass(frozen=True)
class Difference(Record):
    """A derivative, estimated with one step."""

    slope: np.ndarray
    doubt: np.ndarray  # how far the slopes on either side disagree, as they do at a corner
    step: float
    rise: float  # the largest change in a value
    bend: float  # the largest second difference, as a share of the rise


def along(function: Callable, theta: np.ndarray, j: int) -> Callable[[float], np.ndarray]:
    """A function of theta, as one of its entry j alone."""
    return lambda value: function(np.where(np.arange(len(theta)) == j, value, theta))


@np.errstate(all="ignore")
def difference(
    function: Callable[[float], np.ndarray],
    here: np.ndarray,
    at: float,
    lower: float = -np.inf,
    upper: float = np.inf,
) -> Difference:
    """The derivative of `function`, whose values are `here` where its argument is `at`.

    It is (f(a + h) - f(a - h)) / 2h, or beside a bound (4 f(a + h) - f(a + 2h) - 3 f(a)) / 2h.
    """
    widest, rounding = max(upper - at, at - lower) / 2, _EPSILON * _largest(here)

    def tried(step: float) -> Difference:
        step = (at + min(step, widest)) - at
        rise, bend = _rise_and_bend(function, here, at, step, lower, upper)
        share = max(_largest(bend) - 100 * rounding, 0) / (_largest(rise) or _TINY)
        if not np.isfinite(rise[np.isfinite(here)]).all():
            share = np.inf
        doubt = (abs(bend) + 4 * rounding) / step
        if at in (lower, upper) and _largest(rise) < _TURNING * _largest(bend):
            return Difference(0 * here, doubt, step, _largest(bend), 0)
        return Difference(rise / (2 * step), doubt, step, _largest(rise), share)

    found = tried(_FIRST_STEP * (abs(at) or 1.0))
    for _ in range(_MOST_TRIES):  # A small effect needs a long step, to rise above the rounding.
        is_faint = found.rise <= _LEAST_RISE * rounding and (found.rise or found.step < 1e-3)
        if not is_faint or found.bend > _MOST_BEND or found.step >= widest:
            break
        found = tried(100 * found.step)
    if found.bend <= _MOST_BEND:
        return found

    first = found
    for _ in range(_MOST_TRIES):  # Curvature and corners fade as the step shrinks.
        if found.bend <= _MOST_BEND or found.step <= 1e4 * _EPSILON * abs(at):
            break
        found = tried(found.step / 30)
        if first.bend < _SMOOTH and (found.bend > 3 * first.bend or not found.rise):
            return _above_noise(tried, first)
    return found


def _above_noise(tried: Callable[[float], Difference], found: Difference) -> Difference:
    """Noise fades as the step grows, until curvature takes over."""
    for _ in range(_MOST_TRIES):
        longer = tried(10 * found.step)
        if not longer.bend < found.bend / 2:
            return longer if longer.bend**2 < found.bend / 10 else found
        found = longer
    return found


def _rise_and_bend(
    function: Callable[[float], np.ndarray],
    here: np.ndarray,
    at: float,
    step: float,
    lower: float,
    upper: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Twice the step times the slope, and the second difference."""
    side = 1 if upper - at > at - lower else -1
    if lower <= at - step and at + step <= upper:
        up, down = function(at + step) - here, here - function(at - step)
        # Where the function is undefined on one side, the other serves for both.
        up, down = np.where(np.isfinite(up), up, down), np.where(np.isfinite(down), down, up)
        least, most = sorted((_largest(up), _largest(down)))
        side = 1 if _largest(up) == least else -1
        if not 0 < _LOPSIDED * least < most or not lower <= at + 2 * side * step <= upper:
            return up + down, up - down
    near, far = (function(min(max(at + n * side * step, lower), upper)) - here for n in (1, 2))
    return side * (4 * near - far), far - 2 * near


def _largest(values: np.ndarray) -> float:
    return float(np.fmax.reduce(abs(values), initial=0))
