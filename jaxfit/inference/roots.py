"""The roots of several functions of one variable, which are evaluated together."""

from collections.abc import Callable

import numpy as np

_MOST_ROOTS = 9
_REFINEMENTS, _FINER = 11, 33  # each narrows a bracket 32 times
_POLES = 3  # changes of sign to try for each root, beyond its own

# From x as (functions or 1, points), and the numbers of those functions.
Functions = Callable[[np.ndarray, np.ndarray], np.ndarray]


def find_roots(
    functions: Functions, grid: np.ndarray, which: np.ndarray, most: int = _MOST_ROOTS
) -> np.ndarray:
    """(functions, most), in the grid's order and then NaN.

    Each change of sign is narrowed on finer grids. A pole, which has one too, is left out.
    """
    values = functions(grid, which)
    grid, signs = np.broadcast_to(grid, values.shape), np.sign(values)
    changes = signs == 0
    changes[:, :-1] |= signs[:, :-1] * signs[:, 1:] < 0
    row, first = np.nonzero(changes & (changes.cumsum(1) <= most * (1 + _POLES)))
    found = np.full((len(values), most), np.nan)
    if not len(row):
        return found

    last = first + (signs[row, first] != 0)
    left, right, each = grid[row, first], grid[row, last], np.arange(len(row))
    at_start = np.minimum(abs(values[row, first]), abs(values[row, last]))
    for _ in range(_REFINEMENTS):
        finer = np.linspace(left, right, _FINER, axis=1)
        heights = functions(finer, which[row])
        j = np.maximum((np.sign(heights) != signs[row, first, None]).argmax(1), 1)
        left, right = finer[each, j - 1], finer[each, j]
    remaining = np.minimum(abs(heights[each, j - 1]), abs(heights[each, j]))
    is_root = (remaining <= at_start) | (first == last)
    row, left = row[is_root], left[is_root]
    rank = np.arange(len(row)) - np.searchsorted(row, row)
    found[row[rank < most], rank[rank < most]] = left[rank < most]
    return found
