"""A linear model's weighted design matrix, on the host, a slab of rows at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from jaxfit.problem.data import Data
from jaxfit.problem.problem import Block, Problem
from jaxfit.records import take
from jaxfit.solvers.objective import Moments
from jaxfit.tolerances import LONG

_SLAB = 1 << 14  # rows of a long curve that are held at once
_CACHED = 1 << 15  # values; a larger temporary array costs more than the arithmetic on it
_CANCELLED = 1e-4  # a difference of sums that is a smaller part of them has lost too many digits


class Rows:
    """Some rows of a block. As in `Data`, an array has one lane if they all share it."""

    def __init__(self, block: Block, origin: np.ndarray, free: np.ndarray, span: slice) -> None:
        data = block.data.map_rows(lambda array: np.asarray(array[..., span], float))
        data = data.but(count=data.count - span.start)
        if block.curve.numerical:  # It skips the rows that are NaN, and must not see padding.
            is_real = np.arange(data.y.shape[-1]) < data.count[:, None, None]
            data = data if is_real.all() else data.but(x=np.where(is_real, data.x, np.nan))
        self._curve, self._data = block.curve, data
        columns = block.curve.gradients(data.x, origin)[0]
        if not free.all():
            columns = np.where(free[..., None], columns, 0)
        self.columns = weighted(data, columns)  # (lanes, p, rows)
        y = weighted(data, data.y[:, None])[:, 0]
        offset = weighted(data, block.curve.values(data.x, origin)[:, None])[:, 0]
        self.aim = y - offset if offset.any() else y  # what the columns must explain
        self.moments = partial(moments_of, data, y)

    def misfit(self, change: np.ndarray) -> np.ndarray:
        """The sum of squares, this far from the origin."""
        return _misfit(self.columns, change, self.aim)

    def residuals(self, theta: np.ndarray) -> np.ndarray:
        """y less the curve, as the model's own arithmetic gives it."""
        misses = self._data.y - self._curve.values(self._data.x, theta)
        return weighted(self._data, misses[:, None])[:, 0]


@dataclass(frozen=True)
class Design:
    """The rows of a problem whose model is linear in its free parameters."""

    problem: Problem

    @cached_property
    def free(self) -> np.ndarray:
        return self.problem.free

    @cached_property
    def origin(self) -> np.ndarray:
        """Zeros, and the fixed values."""
        return np.where(self.free, 0.0, self.problem.lower)

    @cached_property
    def priors(self) -> list[Rows]:
        blocks = self.problem.blocks[1:]
        return [Rows(block, self.origin, self.free, slice(0, None)) for block in blocks]

    @cached_property
    def _whole(self) -> Rows:
        return Rows(self.problem.measured, self.origin, self.free, slice(0, None))

    def measured(self) -> Iterator[Rows]:
        """Slabs of a long curve are made anew for each pass, so that memory stays level."""
        data = self.problem.data
        if data.y.shape[-1] <= LONG or not self.problem.curve.pointwise or data.whiten is not None:
            yield self._whole
            return
        for start in range(0, int(data.count.max()), _SLAB):
            yield Rows(self.problem.measured, self.origin, self.free, slice(start, start + _SLAB))

    def every(self) -> Iterator[Rows]:
        """The measured rows, and then the priors'."""
        yield from self.measured()
        yield from self.priors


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
    mean = times(unit, y) / np.where(weight > 0, weight, 1)[:, None]
    total = size - weight * mean[:, 0] ** 2
    if (total < _CANCELLED * size).any():
        total = _misfit(unit, mean, y)
    return Moments(data.live().sum(-1, float), weight, mean[:, 0], total)


def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each lane's matrix times its vector: one matrix product, if they share the matrix."""
    if len(matrices) == 1:
        return vectors @ np.ascontiguousarray(matrices[0].T)
    return (matrices @ vectors[..., None])[..., 0]


def _misfit(columns: np.ndarray, coefficients: np.ndarray, aim: np.ndarray) -> np.ndarray:
    squares, step = np.empty(len(coefficients)), max(_CACHED // aim.shape[1], 1)
    for first in range(0, len(squares), step):
        lanes = slice(first, first + step)
        residuals = times(take(columns, lanes).mT, coefficients[lanes])
        residuals -= take(aim, lanes)
        np.vecdot(residuals, residuals, out=squares[lanes])
    return squares


def pooled(parts: Sequence[Moments]) -> Moments:
    """The moments of all these slabs' rows together."""
    if len(parts) == 1:
        return parts[0]
    used, weights, means, totals = map(np.array, zip(*parts, strict=True))
    weight = weights.sum(0)
    mean = (weights * means).sum(0) / np.where(weight > 0, weight, 1)
    return Moments(used.sum(0), weight, mean, (totals + weights * (means - mean) ** 2).sum(0))
