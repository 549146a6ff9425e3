"""Derivatives by differences, with a step that suits the function and stays within bounds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_EPSILON = np.finfo(float).eps
_FIRST_STEP = 6e-6  # the cube root of epsilon, which balances rounding against curvature
_MOST_BEND = 3e-4  # over a step, as a share of the rise: its square is the slope's error
_LEAST_RISE = 1e8  # in roundings of the values, so that the slope keeps eight digits
_MOST_TRIES = 8


@dataclass(frozen=True)
class Difference:
    slope: np.ndarray
    doubt: np.ndarray  # how far the slopes on either side disagree, as they do at a corner


def difference(
    function: Callable[[float], np.ndarray],
    here: np.ndarray,
    at: float,
    lower: float = -np.inf,
    upper: float = np.inf,
) -> Difference:
    """The derivative of `function`, whose values are `here` where its argument is `at`."""
    step, has_shrunk = _FIRST_STEP * (abs(at) or 1.0), False
    widest = max(upper - at, at - lower) / 2
    rounding = _EPSILON * _largest(here)
    with np.errstate(all="ignore"):
        for _ in range(_MOST_TRIES):
            step = (at + min(step, widest)) - at
            rise, bend = _rise_and_bend(function, here, at, step, lower, upper)
            found = Difference(rise / (2 * step), (abs(bend) + 4 * rounding) / step)
            is_straight = _largest(bend) <= _MOST_BEND * _largest(rise) + 100 * rounding
            is_lost = not np.isfinite(rise[np.isfinite(here)]).all()
            if (is_lost or not is_straight) and step > 1e4 * _EPSILON * abs(at):
                step, has_shrunk = step / 30, True
            elif has_shrunk or step >= widest or _largest(rise) > _LEAST_RISE * rounding:
                break
            elif _largest(rise) or step < 1e-3:
                step *= 100
            else:
                break  # It has no effect.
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
    if lower <= at - step and at + step <= upper:
        up, down = function(at + step) - here, here - function(at - step)
        # Where the function is undefined on one side, the other serves for both.
        up, down = np.where(np.isfinite(up), up, down), np.where(np.isfinite(down), down, up)
        return up + down, up - down
    side = 1 if upper - at > at - lower else -1
    near, far = (function(min(max(at + n * side * step, lower), upper)) - here for n in (1, 2))
    return side * (4 * near - far), far - 2 * near


def _largest(values: np.ndarray) -> float:
    return float(np.fmax.reduce(abs(values), initial=0))
