"""A slab of curves: mark those that can't be fitted, fit the rest, and keep a few numbers each."""

from typing import Any

import numpy as np

from jaxfit.backends.xla.lanes import ALONE
from jaxfit.fitting.options import Options
from jaxfit.fitting.pipeline import Fitted, fit_lanes
from jaxfit.fitting.verdict import RIDGE, UNSURE, Flag, free_parameters, running_away
from jaxfit.problem.problem import Problem
from jaxfit.runtime.outcomes import take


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
    parts: list[tuple[Any, Problem]]
    if len(lanes) <= ALONE:
        parts = [(slice(i, i + 1), problem.take(i).on_host()) for i in lanes]
    else:
        parts = [
            (slice(None), problem) if len(lanes) == len(flags) else (lanes, problem.take(lanes))
        ]
    return [
        (where, _with_runaways(fit_lanes(part, start[where], options), options))
        for where, part in parts
    ]


def _with_runaways(fitted: Fitted, options: Options) -> Fitted:
    """Probe the lanes that seem to have converged on a ridge, worst first, while that finds any."""
    problem, outcome, flags, _ = fitted
    suspects = np.flatnonzero((outcome.inflation > RIDGE) & (flags & UNSURE == 0))
    if options.solver != "lm" or not len(suspects):
        return fitted
    flags, cleared = flags.copy(), 0
    for i in suspects[np.argsort(-outcome.inflation[suspects])]:
        runs = running_away(problem.take(i).on_host(), take(outcome, slice(i, i + 1))).any()
        flags[i] |= int(Flag.NO_FINITE_OPTIMUM) * runs
        cleared = 0 if runs else cleared + 1
        if cleared == 8:
            break
    return fitted._replace(flags=flags)
