"""A slab of curves: mark those that can't be fitted, fit the rest, and keep a few numbers each."""

import numpy as np

from jaxfit.fitting.options import Options
from jaxfit.fitting.procedure import Fitted, fit_lanes
from jaxfit.fitting.verdict import Flag, free_parameters
from jaxfit.runtime.lanes import ALONE
from jaxfit.runtime.problem import Problem


def unusable(problem: Problem, invalid: np.ndarray, fewest: int = 0) -> np.ndarray:
    """Flags for the lanes that are `invalid` or have too few rows."""
    data = problem.data
    used = data.count if data.weight is None else problem.live().sum(-1)
    too_few = used < np.maximum(fewest, free_parameters(problem).sum(-1))
    return np.where(invalid, int(Flag.INVALID_DATA), too_few * int(Flag.TOO_FEW_POINTS))


def fit_usable(
    problem: Problem, start: np.ndarray, flags: np.ndarray, options: Options
) -> list[tuple[np.ndarray | slice, Fitted]]:
    """Fits, each with the lanes that it is of. A few curves get all the care of a lone one."""
    lanes = np.flatnonzero(flags == 0)
    if len(lanes) <= ALONE:
        return [
            (slice(i, i + 1), fit_lanes(problem.take(i).on_host(), start[i : i + 1], options))
            for i in lanes
        ]
    if len(lanes) == len(flags):
        return [(slice(None), fit_lanes(problem, start, options))]
    return [(lanes, fit_lanes(problem.take(lanes), start[lanes], options))]
