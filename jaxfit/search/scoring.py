"""Orthogonal least squares (Chen, Billings and Luo, 1989): which atoms best explain some curves.

It is matrix products and arithmetic of fixed shapes, so it runs alike in NumPy and on a device.
Each array's first axis is the lanes, or has length 1 if they share it. All is in float64, so that
the rounding by which one shape of batch differs from another is too small to decide between atoms.
"""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

_NEGLIGIBLE = 1e-20  # of an atom's peak. Its tails are cut there, as subnormal numbers are slow.
_DEPENDENT = 1e-11  # of a column's square: what it has of its own is lost in rounding below this
_BARRED = -1e300  # the gain of an atom that isn't finite on a row that counts
_NEARBY = 12  # atoms whose parameters are all within so many percentiles lead to one optimum
_WIDEST_MARGIN = 1e3  # times the rss
_TINY = np.finfo(float).tiny


class Atoms(NamedTuple):
    """One part of a model, at each of many candidates."""

    columns: np.ndarray  # (lanes, columns, atoms, rows), each scaled to peak at 1
    squares: np.ndarray  # of those values
    peaks: np.ndarray  # (lanes, columns, atoms): what they were divided by
    widths: np.ndarray  # likewise: 1 more than the sum of the squares
    holes: np.ndarray | None  # (lanes, 1, atoms, rows): 1 where the model isn't finite
    percentiles: np.ndarray  # (lanes, parameters, atoms)

    @classmethod
    def of(cls, columns: np.ndarray, shapes: np.ndarray) -> "Atoms":
        """`shapes` has their nonlinear parameters, as (lanes, parameters, atoms)."""
        holes = ~np.isfinite(columns)
        columns[holes] = 0
        sizes = abs(columns)
        peaks = np.maximum(sizes.max(-1, keepdims=True), _TINY / _NEGLIGIBLE)
        columns[sizes < _NEGLIGIBLE * peaks] = 0
        columns /= peaks
        squares, ranks = columns**2, np.argsort(np.argsort(shapes, kind="stable"))
        percentiles = (100 * ranks // shapes.shape[-1]).astype(np.uint8, "C")
        holes = holes.any(1, keepdims=True) * 1.0 if holes.any() else None
        return cls(columns, squares, peaks[..., 0], squares.sum(-1) + 1, holes, percentiles)

    def first(self, count: int) -> "Atoms":
        return Atoms._make(None if array is None else array[:, :, :count] for array in self)


class Target(NamedTuple):
    """What the atoms are to explain. Its rows are already weighted, and finite."""

    y: np.ndarray
    weight: np.ndarray
    standing: tuple[np.ndarray, ...]  # columns that are fitted along with each atom
    limits: tuple[np.ndarray, np.ndarray] | None  # (lanes, 1), of the last column's coefficient
    margin: np.ndarray  # (1,): variances that a chosen atom may be behind the best


@dataclass(frozen=True)
class Shortlist:
    """A rule for choosing the atoms that a lane goes on with."""

    count: int
    margin: float = field(default=np.inf, compare=False)  # reaches a kernel through the target
    share: float = 1  # of the dictionary, to look through
    narrowness: float = 0  # the power of an atom's width that its gain is divided by

    def __call__(self, arrays: tuple[Atoms, Target]) -> np.ndarray:
        """The best atoms, (lanes, count), each far from those before it. The rest are -1."""
        atoms, target = arrays
        xp, (gains, rss) = target.y.__array_namespace__(), score_atoms(atoms, target)
        if self.narrowness:
            gains *= atoms.widths[:, -1] ** -self.narrowness
        chosen, lanes = [best := gains.argmax(-1)], xp.arange(len(gains))
        if self.count > 1:
            top, rows = gains[lanes, best], (target.weight != 0).sum(-1)
            margin = xp.minimum(target.margin / rows, _WIDEST_MARGIN) * abs(rss - top)
            gains -= (top - margin)[:, None]  # Only those above zero are now in the running.
        for _ in range(1, self.count):
            gains *= _is_far(atoms.percentiles, best)
            best = gains.argmax(-1)
            chosen.append(xp.where(gains[lanes, best] > 0, best, -1))
            if xp is np and chosen[-1].max() < 0:
                break
        return xp.stack(chosen + chosen[-1:] * (self.count - len(chosen)), 1)


def score_atoms(atoms: Atoms, target: Target) -> tuple[np.ndarray, np.ndarray]:
    """The fall in the rss that each atom brings, (lanes, atoms), and the rss before it.

    With Q an orthonormal basis of the standing columns, and r what they leave of y, a column a
    gains `z**2`, where `z = r'a / sqrt(a'a - |Q'a|**2)`. It then joins Q for the atom's next one.
    If limits hold its coordinate to c, it gains `c (2 z - c)`.
    """
    xp, weight = target.y.__array_namespace__(), target.weight
    left, axes = _orthonormalise(target)
    vectors, mass = [each * weight for each in (left, *axes)], weight**2
    columns, gains = list(atoms.columns.swapaxes(0, 1)), []
    products = [_multiply(vectors, column) for column in columns]  # r'a, and then each of Q'a
    for i, column in enumerate(columns):
        z, *along = products[i]
        own = whole = _multiply([mass], atoms.squares[:, i])[0]
        for coordinate in along:
            own = own - coordinate * coordinate
        length = xp.sqrt(xp.maximum(own, _DEPENDENT * whole + _TINY))
        z /= length
        for k in range(i + 1, len(columns)):
            common = sum(a * b for a, b in zip(along, products[k][1:], strict=True))
            coordinate = (_multiply([mass], column * columns[k])[0] - common) / length
            products[k] = [products[k][0] - coordinate * z, *products[k][1:], coordinate]
        if i < len(columns) - 1 or target.limits is None:
            z *= z
        else:
            lower, upper = (limit * atoms.peaks[:, i] * length for limit in target.limits)
            held = xp.minimum(xp.maximum(z, lower), upper)
            z += z
            z -= held
            z *= held
            z = xp.fmax(z, _BARRED)
        gains.append(z)
    total = sum(gains[1:], gains[0])
    if atoms.holes is not None:
        total = xp.where(_multiply([weight], atoms.holes[:, 0])[0] > 0, _BARRED, total)
    return total, xp.vecdot(left, left)


def _orthonormalise(target: Target) -> tuple[np.ndarray, list[np.ndarray]]:
    """r and the columns of Q, by modified Gram-Schmidt. One that adds nothing is zero."""
    xp, axes = target.y.__array_namespace__(), []

    def project_out(values: np.ndarray) -> np.ndarray:
        for axis in axes:
            values = values - axis * xp.vecdot(axis, values)[:, None]
        return values

    for column in target.standing:
        own = project_out(column)
        size = xp.vecdot(own, own)
        is_new = size > _DEPENDENT**2 * xp.vecdot(column, column)
        axes.append(own * xp.where(is_new, size**-0.5, 0)[:, None])
    return project_out(target.y), axes


def _multiply(vectors: list[np.ndarray], atoms: np.ndarray) -> list[np.ndarray]:
    """Each one's sums over the rows, (lanes, atoms). Shared atoms take one product for all."""
    if len(atoms) > 1:
        return [(atoms @ each[..., None])[..., 0] for each in vectors]
    products = atoms.__array_namespace__().concat(vectors) @ atoms[0].T
    return [products[a:b] for a, b in pairwise(accumulate(map(len, vectors), initial=0))]


def _is_far(percentiles: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """(lanes, atoms): whether each atom is far from the lane's `chosen` one."""
    lanes = chosen.__array_namespace__().arange(len(chosen)) % len(percentiles)
    # Bytes wrap round, so that what is below a window comes out far above it.
    first, *others = (
        each - (each[lanes, chosen, None] - _NEARBY) > 2 * _NEARBY
        for each in percentiles.swapaxes(0, 1)
    )
    for other in others:
        first |= other
    return first
