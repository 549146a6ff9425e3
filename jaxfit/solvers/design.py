"""A linear model's weighted design matrix, on the host, a slab of rows at a time."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from jaxfit.problem.data import Data
from jaxfit.problem.problem import Block, Independent
from jaxfit.problem.whitening import unwhiten, whiten
from jaxfit.solvers.diagnostics import MOST_PREDICTORS, finite_or_zero, sum_powers, sum_scatter
from jaxfit.solvers.objective import Moments, Sums
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.host import HostCurve
from jaxfit.tracing.program import Program

_SLAB, _KEPT = 1 << 15, 1 << 23  # values of the design: in a slab, and in all if it is to be kept


class DesignRows:
    """Some rows of a block. As in `Data`, an array has one lane if they all share it."""

    def __init__(self, block: Block, problem: Independent, span: slice = slice(0, None)) -> None:
        data = block.data.map_rows(lambda array: np.asarray(array[..., span], float))
        data, free = data.but(count=data.count - span.start), problem.free
        self.block, self._whole = block.but(data=data), block.data
        both = linearise(self.block, origin_of(problem), problem.lower, problem.upper)
        if not free.all():
            both = np.where(np.insert(free, 0, True, 1)[..., None], both, 0)
        both = weigh(data, both)
        offset, self.columns = both[:, 0], both[:, 1:]  # (lanes, p, rows)
        self.y = weigh(data, data.y[:, None])[:, 0]
        self.aim = self.y - offset if offset.any() else self.y  # what the columns must explain

    def residuals(self, change: np.ndarray) -> np.ndarray:
        return times(self.columns.mT, change) - self.aim

    def sums(self, change: np.ndarray) -> tuple[Sums, tuple]:
        """Those of a kernel's pass, and the powers of the predictors."""
        data, first_y, first_x = self.block.data, self._whole.y[:, 0], self._whole.x[..., :1]
        # The lanes go last, as NumPy is slow to sum along a short axis.
        residuals = np.ascontiguousarray(self.residuals(change).T)
        excess = residuals if data.rho is None else unwhiten(data, residuals.T).T
        level = abs(data.y.T + (excess if data.weight is None else excess / data.weight.T))
        level -= abs(finite_or_zero(np.asarray(first_y)))
        offsets = (data.x - finite_or_zero(first_x))[:, -MOST_PREDICTORS:].transpose(1, 2, 0)
        if (live := _find_live(data)) is not None:
            level, offsets = np.where(live.T, level, 0), np.where(live.T, offsets, 0)
        products = residuals[1:] * residuals[:-1]
        scatter = sum_scatter(np.sqrt(abs(residuals)), level, list(offsets), _total)
        rss, pairs = _total(residuals, residuals), _total(products, products)
        sums = Sums(rss, _total(products), pairs=pairs, scatter=scatter)
        return sums, sum_powers(list(offsets), _total)


class Design:
    """The rows of a problem whose model is linear in its free parameters."""

    def __init__(self, problem: Independent) -> None:
        self._problem, data, p = problem, problem.data, problem.lower.shape[1]
        self.priors = [DesignRows(block, problem) for block in problem.blocks[1:]]
        self._spans = [slice(0, None)]
        if problem.is_rowwise:
            size = 1 << max(_SLAB // p, 8 * p).bit_length()
            self._spans = [slice(i, i + size) for i in range(0, int(data.count.max()) or 1, size)]
        self._kept: list[DesignRows] = []
        if len(self._spans) == 1 or data.y.size * p <= _KEPT:
            self._kept = list(self.measured())

    def measured(self) -> Iterable[DesignRows]:
        """Slabs of a long curve are made anew for each pass, so that memory stays level."""
        problem = self._problem
        return self._kept or (DesignRows(problem.measured, problem, span) for span in self._spans)

    def every(self) -> Iterable[DesignRows]:
        """The measured rows, and then the priors'."""
        return chain(self.measured(), self.priors)


def origin_of(problem: Independent) -> np.ndarray:
    """Zeros, and the fixed values."""
    return np.where(problem.free, 0.0, problem.lower)


def linearise(block: Block, theta: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """(lanes, 1 + p, rows): the curve's values, and under them its derivatives."""
    curve, x = block.curve, block.data.x
    if isinstance(curve, Graph | Program):
        return curve.linearised(x, theta)
    assert isinstance(curve, HostCurve)
    x = np.where(np.arange(x.shape[-1]) < block.data.count[:, None, None], x, np.nan)  # padding
    given = (x, theta, lower, upper)
    lanes = range(max(map(len, given)))
    return np.array([curve.by_theta(*(a[lane % len(a)] for a in given)) for lane in lanes])


def weigh(data: Data[np.ndarray], values: np.ndarray) -> np.ndarray:
    """(lanes, any, rows) in standard deviations, and zero in the rows that don't count."""
    if data.weight is not None:
        values = values * data.weight[:, None]
    live = _find_live(data)
    return whiten(data, values if live is None else np.where(live[:, None], values, 0))


def _find_live(data: Data[np.ndarray]) -> np.ndarray | None:
    """Which rows count, unless they all do."""
    is_full = data.is_all_weighed and data.count.min() >= data.y.shape[-1]
    return None if is_full else data.live()


def moments_of(data: Data[np.ndarray], y: np.ndarray) -> Moments:
    """Those of y, which has been weighed."""
    unit = weigh(data, np.ones((1, 1, y.shape[1])))[:, 0]
    weight = np.vecdot(unit, unit)
    mean = np.vecdot(unit, y) / np.where(weight > 0, weight, 1)
    deviations = y - mean[:, None] * unit
    return Moments(data.live().sum(-1, float), weight, mean, np.vecdot(deviations, deviations))


def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each lane's matrix times its vector: one matrix product, if they share the matrix."""
    if len(matrices) == 1:
        return vectors @ np.ascontiguousarray(matrices[0].T)
    return (matrices @ vectors[..., None])[..., 0]


def _total(a: np.ndarray, b: np.ndarray | None = None) -> np.ndarray:
    if b is None:
        return np.add.reduce(a)
    return b[:, 0] @ a if b.shape[1] == 1 else np.einsum("rl,rl->l", a, b)
