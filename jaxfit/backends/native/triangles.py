"""The linear algebra of the native solver: the rows of [J r], compressed into a triangle.

A triangle is the upper half of a square, stored row by row. Decomposed, it has the pivots D on its
diagonal and the rest of a unit triangle U above, such that [J r]'[J r] = U'DU.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from functools import cache
from itertools import product
from typing import NamedTuple

from jaxfit.backends.native import ir
from jaxfit.backends.native.ir import INDEX, POINTER, Array, Operand, Value, where
from jaxfit.backends.native.machine import WIDTH, Library
from jaxfit.solvers.assess import rank_noise

SCRATCH = 4  # squares of room that must follow `here` in `solve`. One follows `parts` in `collect`
_UNDERFLOWING = 1e-290  # a smaller sum of squares may have lost some of them
_UNROLLED = 8  # columns; with more, loops over them stay rolled, to compile quickly
_UNROLLED_TILES = 16  # the same for the tiles of the normal equations
_SUMS_AT_ONCE = 24 if WIDTH == 8 else 10  # they stay in registers


class Detail(IntEnum):
    """How much `solve` gives, beside the step and its gain."""

    STEP = 0
    VARIANCES = 1
    ROOT = 2  # the variances, and then R


class Routines(NamedTuple):
    """The addresses of a `Triangles`' compiled methods."""

    absorb: Operand
    collect: Operand
    summarise: Operand
    solve: Operand


class Triangles:
    """Each public method writes the body of a routine."""

    noise: float  # the share of a column's squared norm below which its own part is lost

    def __init__(self, p: int) -> None:
        self.p, self.size = p, p + 1
        self.each: Callable[..., Iterable] = range if self.size <= _UNROLLED else ir.loop

    def absorb(self, triangle: Array, rows: Array, count: Operand) -> None:
        """Take in some more rows, which may be overwritten."""
        raise NotImplementedError

    def collect(self, triangle: Array, parts: Array, lane: Value) -> None:
        """Take all the lanes of `parts`, which may be overwritten, into one lane."""
        raise NotImplementedError

    def summarise(self, triangle: Array, out: Array) -> None:
        """The squared norms of all the columns, and then J'r."""
        raise NotImplementedError

    def decompose(self, triangle: Array, damping: Array, floor: Array) -> Array:
        """With damping added, and less each column whose pivot doesn't exceed its floor."""
        raise NotImplementedError

    def solve(self, here: Array, there: Array, asked: Array, out: Array, detail: Value) -> None:
        """`asked` is which triangle to use, the damping, and the norms of the columns to move.

        `out` is the step and its gain, and then any more `Detail`.
        """
        p, size = self.p, self.size
        chosen, floor = self._scratch(here, 1), ir.variables(size=size)
        for i in self.upper():
            chosen[i] = where(asked[0].differs(0), there[i], here[i])
        for k in self.each(p):
            floor[k] = self.noise * asked[size + k] + _UNDERFLOWING
        floor[p] = _UNDERFLOWING
        unit = self.decompose(chosen, asked.at(1), floor)
        step, gain = ir.variables(size=p), ir.variables(0)
        for back in self.each(p):
            k = p - 1 - back
            step[k] = -unit[k * size + p]
            gain[0] += unit[k * size + k] * step[k] * step[k]
            for later in self.each(back):
                step[k] -= unit[k * size + p - 1 - later] * step[p - 1 - later]
            out[k] = step[k]
        out[p] = gain[0]
        with ir.when(detail >= Detail.VARIANCES):
            self._variances(unit, out.at(size))
        with ir.when(detail >= Detail.ROOT):
            self._root(unit, out.at(size + p))

    def _variances(self, unit: Array, out: Array) -> None:
        p, size = self.p, self.size
        row, inverses = ir.variables(size=p), ir.variables(size=p)  # of inv(U), and of D
        for k in self.each(p):
            inverses[k] = _inverse(unit[k * size + k], 0)
        for j in self.each(p):
            total = ir.variables(inverses[j])
            for k in self.each(j + 1, p):
                row[k] = -unit[j * size + k]
                for i in self.each(j + 1, k):
                    row[k] -= row[i] * unit[i * size + k]
                total[0] += row[k] * row[k] * inverses[k]
            out[j] = total[0]

    def _root(self, unit: Array, out: Array) -> None:
        """The upper half of R, which is sqrt(D) U."""
        for k in self.each(self.size):
            diagonal = k * self.size + k
            out[diagonal] = root = ir.intrinsic("sqrt", unit[diagonal])
            for j in self.each(1, self.size - k):
                out[diagonal + j] = root * unit[diagonal + j]

    def _scratch(self, square: Array, squares: int) -> Array:
        """Room in the registers, or else after this square: a thread's stack may be small."""
        area = self.size**2
        return ir.variables(size=squares * area) if self.size <= _UNROLLED else square.at(area)

    def upper(self) -> Iterator[Operand]:
        for k in self.each(self.size):
            for j in self.each(k, self.size):
                yield k * self.size + j


class NormalEquations(Triangles):
    """The triangle is [J r]'[J r], which Cholesky's method decomposes with no square roots."""

    noise = rank_noise(numerical=False)

    def absorb(self, triangle: Array, rows: Array, count: Operand) -> None:
        for left, right, pairs in self._tiles():
            places = [left[a] * self.size + right[b] for a, b in pairs]
            sums = ir.variables(*[0] * len(pairs))
            for start in ir.loop(0, count * self.size, self.size):
                row = cache(rows.at(start).__getitem__)
                for n, (a, b) in enumerate(pairs):
                    sums[n] += row(left[a]) * row(right[b])
            totals = [triangle[place] + sums[n] for n, place in enumerate(places)]
            for place, total in zip(places, totals, strict=True):
                triangle[place] = total

    def _tiles(self) -> Iterator[tuple[Sequence, Sequence, list[tuple[int, int]]]]:
        """Two lists of columns, and the pairs of them whose sums fit in the registers together."""
        every = range(self.size)
        if self.size <= _UNROLLED_TILES:
            pairs = [(i, j) for i in every for j in every[i:]]
            pairs.sort(key=lambda pair: (pair[0] // 4, pair[1]))  # Neighbours share columns.
            for first in range(0, len(pairs), _SUMS_AT_ONCE):
                yield every, every, pairs[first : first + _SUMS_AT_ONCE]
            return
        side = range(math.isqrt(_SUMS_AT_ONCE))
        for i in ir.loop(0, self.size, len(side)):
            for j in ir.loop(
                i, self.size, len(side)
            ):  # A tile at the edge repeats the last column.
                left, right = ([ir.least(k + a, self.p) for a in side] for k in (i, j))
                yield left, right, list(product(side, side))

    def collect(self, triangle: Array, parts: Array, lane: Value) -> None:
        is_lane = ir.LANE_NUMBERS.equals(ir.spread(lane))
        for i in self.upper():
            triangle[i] += where(is_lane, ir.across(operator.add, parts[i]), 0)

    def summarise(self, triangle: Array, out: Array) -> None:
        for k in self.each(self.size):
            out[k] = triangle[k * self.size + k]
        for k in self.each(self.p):
            out[self.size + k] = triangle[k * self.size + self.p]

    def decompose(self, triangle: Array, damping: Array, floor: Array) -> Array:
        size = self.size
        for k in self.each(self.p):
            triangle[k * size + k] += damping[k]
        for k in self.each(size):
            row = triangle.at(k * size)
            inverse = _inverse(row[k], floor[k])
            row[k] = where(row[k] > floor[k], row[k], 0)
            for i in self.each(k + 1, size):
                share = row[i] * inverse
                for j in self.each(i, size):
                    triangle[i * size + j] -= share * row[j]
                row[i] = share
        return triangle


class Reflections(Triangles):
    """The triangle is kept decomposed, which doesn't square the condition number.

    Each column of the new rows is folded into the diagonal by one reflection (Householder, 1958).
    Damping is p more rows, sqrt(damping) times the identity, as in Moré (1978).
    """

    noise = rank_noise(numerical=False) ** 2

    def absorb(
        self, triangle: Array, rows: Array, count: Operand, floor: Array | None = None
    ) -> None:
        size, shares = self.size, ir.variables(size=self.size)

        def each_row() -> Iterable[Array]:
            return (rows.at(start) for start in ir.loop(0, count * size, size))

        for k in self.each(size):
            for j in self.each(k, size):
                shares[j] = 0
            for row in each_row():
                for j in self.each(k, size):
                    shares[j] += row[k] * row[j]
            unit = triangle.at(k * size)
            old, least = unit[k], _UNDERFLOWING if floor is None else floor[k]
            pivot = old + shares[k]
            inverse = _inverse(pivot, least)
            before, after = ir.intrinsic("sqrt", old), ir.intrinsic("sqrt", pivot)
            both = where(pivot <= least, 0, 1 / (before + after))
            kept = where(shares[k].equals(0), 1, old * inverse)  # Padding changes no digit.
            unit[k] = where(pivot <= least, 0, pivot)
            # Means, and not corrections: after a peak's far tail, the old entry can be 1e100.
            for j in self.each(k + 1, size):
                new = kept * unit[j] + shares[j] * inverse
                shares[j], unit[j] = (before * unit[j] + after * new) * both, new
            for row in each_row():
                lead = row[k]
                for j in self.each(k + 1, size):
                    row[j] -= shares[j] * lead

    def collect(self, triangle: Array, parts: Array, lane: Value) -> None:
        is_lane = ir.LANE_NUMBERS.equals(ir.spread(lane))
        for half in [*ir.HALVES, 0]:
            rows = self._scratch(parts, 1)
            ir.clear(rows, self.size**2)
            self._root(parts, rows)
            for i in ir.loop(self.size**2):
                whole = where(is_lane, ir.spread(rows[i].lane(0)), 0)
                rows[i] = ir.rotate(rows[i], half) if half else whole
            ir.call("absorb", parts if half else triangle, rows, self.size)

    def summarise(self, triangle: Array, out: Array) -> None:
        p, size = self.p, self.size
        ir.clear(out, size + p)
        for k in self.each(size):
            unit = triangle.at(k * size)
            out[k] += unit[k]
            for j in self.each(k + 1, size):
                out[j] += unit[k] * unit[j] * unit[j]
        for k in self.each(p):
            unit = triangle.at(k * size)
            out[size + k] += unit[k] * unit[p]
            for j in self.each(k + 1, p):
                out[size + j] += unit[k] * unit[p] * unit[j]

    def decompose(self, triangle: Array, damping: Array, floor: Array) -> Array:
        p, size = self.p, self.size
        unit = self._scratch(triangle, 1)
        rows = self._scratch(unit, 2)
        ir.clear(rows, (size + p) * size)
        ir.clear(unit, size * size)
        self._root(triangle, rows)
        for k in self.each(p):
            rows[(size + k) * size + k] = ir.intrinsic("sqrt", damping[k])
        self.absorb(unit, rows, size + p, floor)
        return unit


def _inverse(pivot: Value, floor: Operand) -> Value:
    return where(pivot <= floor, 0, 1 / pivot)


def compile_triangles(p: int, stable: bool) -> tuple[Library, Routines]:
    triangles, module = (Reflections if stable else NormalEquations)(p), ir.Module()
    signatures = Routines(
        absorb=(POINTER, POINTER, INDEX),
        collect=(POINTER, POINTER, INDEX),
        summarise=(POINTER, POINTER),
        solve=(POINTER, POINTER, POINTER, POINTER, INDEX),
    )
    for name, types in signatures._asdict().items():
        with module.function(name, *types) as arguments:
            getattr(triangles, name)(*arguments)
    library = Library(str(module))
    return library, Routines(*map(library.address, Routines._fields))
