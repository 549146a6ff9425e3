"""The fall in a sum of squares that each atom would bring, with the linear parameters free.

The products are in float64, so that the rounding by which one shape of batch differs from another
is too small to decide between atoms.
"""

from dataclasses import dataclass

import numpy as np

from jaxfit.problem.problem import Independent
from jaxfit.runtime.threads import one_blas_thread
from jaxfit.search.rows import shared
from jaxfit.search.structure import OFFSET, basis

_NEGLIGIBLE = 1e-20  # of an atom's peak. Its tails are cut there, as subnormal numbers are slow.
_DEPENDENT = 1e-11  # of a column's square: what it has of its own is lost in rounding below this
_BARRED = -1e300  # the gain of an atom that isn't finite on a row that counts


@dataclass(frozen=True)
class Atoms:
    columns: np.ndarray  # (lanes, columns, atoms, rows), each scaled to peak at 1
    squares: np.ndarray  # of those values
    peaks: np.ndarray  # (lanes, columns, atoms): what they were divided by
    holes: np.ndarray | None  # (lanes, atoms, rows): 1 where the model isn't finite

    def first(self, count: int) -> "Atoms":
        holes = None if self.holes is None else self.holes[:, :count]
        columns, squares, peaks = (
            a[:, :, :count] for a in (self.columns, self.squares, self.peaks)
        )
        return Atoms(columns, squares, peaks, holes)

    @classmethod
    def of(cls, columns: np.ndarray) -> "Atoms":
        holes = ~np.isfinite(columns)
        columns[holes] = 0
        sizes = abs(columns)
        peaks = np.maximum(sizes.max(-1, keepdims=True), np.finfo(float).tiny / _NEGLIGIBLE)
        columns[sizes < _NEGLIGIBLE * peaks] = 0
        columns /= peaks
        return cls(columns, columns**2, peaks[..., 0], holes.any(1) * 1.0 if holes.any() else None)


class Remainder:
    """What is left of each lane's y, in sigmas, once some of the model's columns are fitted."""

    def __init__(self, problem: Independent, theta: np.ndarray, columns: tuple[int, ...]) -> None:
        data, self._problem, live = problem.data, problem, problem.data.live()
        weight = 1.0 if data.weight is None else data.weight
        if data.whiten is not None:  # The correlations are left to LM.
            weight = np.linalg.norm(data.whiten, axis=1)
        self._weight, self.rows = np.where(live, weight, 0), live.sum(-1)
        values = basis(problem, data.x, shared(theta), columns) if columns else []
        by_column = dict(zip(columns, values, strict=True))
        left = self._weighted(data.y - by_column.pop(OFFSET) if OFFSET in columns else data.y)
        self._axes: list[np.ndarray] = []  # orthonormal
        for column in map(self._weighted, by_column.values()):
            own = self._less_axes(column)
            size = np.vecdot(own, own)
            independent = size > _DEPENDENT**2 * np.vecdot(column, column)
            self._axes.append(own * np.where(independent, size**-0.5, 0)[:, None])
        self._left = self._less_axes(left)
        self.squares = np.vecdot(self._left, self._left)

    def gains(self, atoms: Atoms, last: int) -> np.ndarray:
        """(lanes, atoms), by elimination on the normal equations of each pair.

        The last column's coefficient keeps to the bounds of parameter `last`, or is 1 for OFFSET.
        """
        columns, mass = list(atoms.columns.swapaxes(0, 1)), self._weight**2
        pulls = [_products(self._left * self._weight, column) for column in columns]
        # Each column's coordinates along the axes, and then along the columns before it.
        along = [[_products(axis * self._weight, c) for axis in self._axes] for c in columns]
        earlier = []
        for i, column in enumerate(columns):
            own = whole = _products(mass, atoms.squares[:, i])
            for coordinate in along[i]:
                own = own - np.square(coordinate)
            own = np.maximum(own, _DEPENDENT * whole + np.finfo(float).tiny, out=own)
            if i == len(columns) - 1:
                break
            root = own**-0.5
            earlier.append(pulls[i] * root)
            for k in range(i + 1, len(columns)):
                common = sum(a * b for a, b in zip(along[i], along[k], strict=False))
                along[k].append((_products(mass, column * columns[k]) - common) * root)
                pulls[k] = pulls[k] - along[k][-1] * earlier[-1]

        pull, size = pulls[-1], pulls[-1] / own
        lower = upper = np.ones((1, 1))
        if last != OFFSET:
            lower, upper = self._problem.lower[:, last, None], self._problem.upper[:, last, None]
        if np.isfinite(lower).any() or np.isfinite(upper).any():
            size = np.clip(size, lower * atoms.peaks[:, -1], upper * atoms.peaks[:, -1])
            pull = 2 * pull - size * own
            size = np.fmax(size * pull, _BARRED)
        else:
            size *= pull
        gains = sum((coordinate * coordinate for coordinate in earlier), size)
        if atoms.holes is None:
            return gains
        return np.where(_products(self._weight, atoms.holes) > 0, _BARRED, gains)

    def _weighted(self, values: np.ndarray) -> np.ndarray:
        values = values * self._weight
        return values if np.isfinite(values.sum()) else np.nan_to_num(values, posinf=0, neginf=0)

    def _less_axes(self, values: np.ndarray) -> np.ndarray:
        for axis in self._axes:
            values = values - axis * np.vecdot(axis, values)[:, None]
        return values


def _products(vectors: np.ndarray, atoms: np.ndarray) -> np.ndarray:
    """The sums over the rows, (lanes, atoms). Lanes may share either factor."""
    with one_blas_thread:
        return vectors @ atoms[0].T if len(atoms) == 1 else (atoms @ vectors[..., None])[..., 0]
