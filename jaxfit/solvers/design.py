"""A linear model's weighted design matrix, on the host, a slab of rows at a time."""

from collections.abc import Iterable
from itertools import chain

import jax
import numpy as np

from jaxfit.problem.data import Data
from jaxfit.problem.problem import Block, Independent
from jaxfit.records import take
from jaxfit.solvers.diagnostics import MOST_PREDICTORS, sum_powers, sum_scatter
from jaxfit.solvers.objective import Moments, Sums
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.host import HostCurve
from jaxfit.tracing.program import Program

_SLAB, _KEPT = 1 << 15, 1 << 23  # values of the design: in a slab, and in all if it is to be kept
_CACHED = 1 << 15  # values; a larger temporary array costs more than the arithmetic on it
_CANCELLED = 1e-4  # a difference of sums that is a smaller part of them has lost too many digits


class Rows:
    """Some rows of a block. As in `Data`, an array has one lane if they all share it."""

    def __init__(self, block: Block, problem: Independent, span: slice = slice(0, None)) -> None:
        data = block.data.map_rows(lambda array: np.asarray(array[..., span], float))
        data, free = data.but(count=data.count - span.start), problem.free
        self.block = block.but(data=data)
        both = linearised(self.block, origin_of(problem), problem.lower, problem.upper)
        if not free.all():
            both = np.where(np.insert(free, 0, True, 1)[..., None], both, 0)
        both = weighted(data, both)
        offset, self.columns = both[:, 0], both[:, 1:]  # (lanes, p, rows)
        self.y = weighted(data, data.y[:, None])[:, 0]
        self.aim = self.y - offset if offset.any() else self.y  # what the columns must explain


class Design:
    """The rows of a problem whose model is linear in its free parameters."""

    def __init__(self, problem: Independent) -> None:
        self._problem, data, p = problem, problem.data, problem.lower.shape[1]
        self.priors = [Rows(block, problem) for block in problem.blocks[1:]]
        self.first_row = data.map_rows(lambda array: _finite(np.asarray(array[..., :1], float)))
        self._spans = [slice(0, None)]
        if problem.curve.pointwise and data.whiten is None:
            size = 1 << max(_SLAB // p, 8 * p).bit_length()
            self._spans = [slice(i, i + size) for i in range(0, int(data.count.max()) or 1, size)]
        self._kept: list[Rows] = []
        if len(self._spans) == 1 or data.y.size * p <= _KEPT:
            self._kept = list(self.measured())

    def measured(self) -> Iterable[Rows]:
        """Slabs of a long curve are made anew for each pass, so that memory stays level."""
        problem = self._problem
        return self._kept or (Rows(problem.measured, problem, span) for span in self._spans)

    def every(self) -> Iterable[Rows]:
        """The measured rows, and then the priors'."""
        return chain(self.measured(), self.priors)


def _finite(array: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(array), array, 0)


def origin_of(problem: Independent) -> np.ndarray:
    """Zeros, and the fixed values."""
    return np.where(problem.free, 0.0, problem.lower)


def linearised(block: Block, theta: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """(lanes, 1 + p, rows): the curve's values, and under them its derivatives."""
    curve, x = block.curve, block.data.x
    if isinstance(curve, Graph | Program):
        return curve.linearised(x, theta)
    assert isinstance(curve, HostCurve)
    x = np.where(np.arange(x.shape[-1]) < block.data.count[:, None, None], x, np.nan)  # padding
    given = (x, theta, lower, upper)
    lanes = range(max(map(len, given)))
    return np.array([curve.by_theta(*(a[lane % len(a)] for a in given)) for lane in lanes])


def weighted(data: Data[np.ndarray], values: np.ndarray) -> np.ndarray:
    """(lanes, any, rows) in standard deviations, and zero in the rows that don't count."""
    if data.weight is not None:
        values = values * data.weight[:, None]
    if data.weight is not None or data.count.min() < values.shape[-1]:
        live = data.live()
        values = values if live.all() else np.where(live[:, None], values, 0)
    return values if data.whiten is None else values @ data.whiten.mT


def moments_of(data: Data[np.ndarray], y: np.ndarray) -> Moments:
    """Those of y, which has been `weighted`."""
    unit = weighted(data, np.ones((1, 1, y.shape[1])))
    weight, size = np.vecdot(unit, unit)[:, 0], np.vecdot(y, y)
    mean = (np.vecdot(unit[:, 0], y) / np.where(weight > 0, weight, 1))[:, None]
    total = size - weight * mean[:, 0] ** 2
    if (total < _CANCELLED * size).any():
        total = misfit(unit, mean, y)
    return Moments(data.live().sum(-1, float), weight, mean[:, 0], total)


def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each lane's matrix times its vector: one matrix product, if they share the matrix."""
    if len(matrices) == 1:
        return vectors @ np.ascontiguousarray(matrices[0].T)
    return (matrices @ vectors[..., None])[..., 0]


def misfit(columns: np.ndarray, coefficients: np.ndarray, aim: np.ndarray) -> np.ndarray:
    """The sum of squares that a mix of the columns leaves."""
    squares, step = np.empty(len(coefficients)), max(_CACHED // aim.shape[1], 1)
    for first in range(0, len(squares), step):
        lanes = slice(first, first + step)
        residuals = times(take(columns, lanes).mT, coefficients[lanes])
        residuals -= take(aim, lanes)
        np.vecdot(residuals, residuals, out=squares[lanes])
    return squares


def sum_residuals(design: Design, change: np.ndarray) -> tuple[Sums, tuple]:
    """The kernels' sums over the measured rows, and the powers of their predictors."""

    def end_to_end(*parts: np.ndarray) -> np.ndarray:
        is_shared = sum(map(len, parts)) < len(change)
        return parts[0] if is_shared else np.concatenate(parts)

    slabs = []
    for rows in design.measured():
        step = max(_CACHED // rows.aim.shape[1], 2)
        parts = (slice(first, first + step) for first in range(0, len(change), step))
        sums = [_sum_lanes(rows, design.first_row, lanes, change[lanes]) for lanes in parts]
        slabs.append(sums[0] if len(sums) == 1 else jax.tree.map(end_to_end, *sums))
    return slabs[0] if len(slabs) == 1 else jax.tree.map(lambda *parts: sum(parts), *slabs)


def _sum_lanes(rows: Rows, first: Data, lanes: slice, change: np.ndarray) -> tuple[Sums, tuple]:
    """Here the lanes are last, as in a kernel: NumPy is slow to sum along a short axis."""
    data, first = rows.block.data.take(lanes), first.take(lanes)
    residuals = times(take(rows.columns, lanes).mT, change) - take(rows.aim, lanes)
    residuals = np.ascontiguousarray(residuals.T)
    fitted = data.y.T + (residuals if data.weight is None else residuals / data.weight.T)
    level = abs(fitted) - abs(first.y.T)
    offsets = (data.x - first.x)[:, -MOST_PREDICTORS:].transpose(1, 2, 0)
    if not (live := data.live().T).all():
        level, offsets = np.where(live, level, 0), np.where(live, offsets, 0)
    products = residuals[1:] * residuals[:-1]
    scatter = sum_scatter(np.sqrt(abs(residuals)), level, offsets, _total)
    sums = Sums(_total(residuals, residuals), _total(products), pairs=_total(products, products))
    return sums._replace(scatter=scatter), sum_powers(offsets, _total)


def _total(a: np.ndarray, b: np.ndarray | None = None) -> np.ndarray:
    if b is None:
        return np.add.reduce(a)
    return b[:, 0] @ a if b.shape[1] == 1 else np.einsum("rl,rl->l", a, b)
