"""Candidates drawn from x alone, so that one matrix product scores them all for many curves.

An atom is one part of the model at one candidate. Its score is the fall in the sum of squares that
it brings, with all linear parameters at their best. The products are in float64, so that the
rounding in which one shape of batch differs from another is too small to decide anything.
"""

import weakref
from collections import OrderedDict
from dataclasses import dataclass
from threading import Lock

import numpy as np

from jaxfit.problem.problem import Problem
from jaxfit.records import Lanes, take
from jaxfit.search.candidates import candidates
from jaxfit.search.rows import binned
from jaxfit.search.structure import OFFSET, Part, basis, graph_of, is_periodic
from jaxfit.search.survey import Blind
from jaxfit.search.symmetry import symmetries, upright

_ATOMS = (256, 512, 1024)  # for a part with one, two, and more nonlinear parameters
_ATOMS_PER_ROW = 2.5  # that leave no place for the narrowest peak to hide in
_MOST_ROWS = 512  # longer curves are binned, as no finer feature could be covered
_MOST_VALUES = 1 << 22  # in the atoms of one part, or of all the lanes that are handled together
_SCORES = 1 << 16  # that are held at once, so that they stay in the cache
_NEGLIGIBLE = 1e-20  # of an atom's peak. Its tails are cut there, as subnormal numbers are slow.
_DEPENDENT = 1e-11  # of a column's square: with less of its own, it adds nothing but rounding
_NEARBY = 0.12  # atoms whose parameters all rank within this share of the list lead to one optimum
_REMEMBERED = 8  # dictionaries

_recent: OrderedDict[tuple, "_Dictionary"] = OrderedDict()
_lock = Lock()


@dataclass(frozen=True)
class _Atoms(Lanes):
    columns: np.ndarray  # (lanes, columns, atoms, rows), each scaled to peak at 1
    peaks: np.ndarray  # (lanes, columns, atoms): what they were divided by
    holes: np.ndarray | None  # (lanes, atoms, rows): where the model isn't finite
    ranks: np.ndarray  # (lanes, nonlinear parameters, atoms), from 0 to 100


class _Dictionary:
    def __init__(
        self, problem: Problem, known: np.ndarray, solved: np.ndarray, scanner: "Scanner"
    ) -> None:
        survey, random = Blind(problem.data, scanner.height), np.random.default_rng(scanner.seed)
        theta = candidates(problem, survey, known, random, scanner.most_atoms, plain=0)
        if problem.curve.pointwise:
            theta = _same_for_like_terms(problem, known, upright(problem, theta, known))
        self.theta, self._by_part = np.where(solved, 0, theta), dict[Part, _Atoms]()
        self._by_sample: dict[bytes, _Atoms] = {}

    def atoms(self, problem: Problem, part: Part, count: int) -> _Atoms:
        def columns(count: int) -> np.ndarray:
            x, theta = problem.data.x[:, None], self.theta[:, :count]
            return np.stack(np.broadcast_arrays(*basis(problem.curve, x, theta, part.columns)), 1)

        if part not in self._by_part:
            sample = columns(16).tobytes()  # Like terms have the same atoms.
            if sample not in self._by_sample:
                self._by_sample[sample] = _tidied(columns(count), self.theta[:, :count, part.shape])
            self._by_part[part] = self._by_sample[sample]
        return self._by_part[part]


def _same_for_like_terms(problem: Problem, known: np.ndarray, theta: np.ndarray) -> np.ndarray:
    givens = np.stack(np.broadcast_arrays(np.nan_to_num(known), problem.lower, problem.upper))
    for first, *others in symmetries(problem, theta[0, 0]).alike:
        for term in others:
            same = (givens[..., term] == givens[..., first]).all((0, 2))[:, None, None]
            theta[..., term] = np.where(same, theta[..., first], theta[..., term])
    return theta


def _tidied(columns: np.ndarray, shapes: np.ndarray) -> _Atoms:
    holes = ~np.isfinite(columns)
    columns[holes] = 0
    peaks = np.maximum(abs(columns).max(-1), np.finfo(float).tiny)
    columns /= peaks[..., None]
    columns[abs(columns) < _NEGLIGIBLE] = 0
    ranks = (shapes.mT.argsort(kind="stable").argsort() * 100 // shapes.shape[1]).astype(np.int8)
    return _Atoms(columns, peaks, holes.any(1) if holes.any() else None, ranks)


class Scanner:
    """Finds, for each lane of a problem, the atoms that best explain what other parts leave."""

    def __init__(
        self, problem: Problem, known: np.ndarray, parts: tuple[Part, ...], height: float, seed: int
    ) -> None:
        self.problem, self.height, self.seed = binned(problem, _MOST_ROWS), height, seed
        self._parts, data = parts, self.problem.data
        self._solved = problem.free[0] & problem.curve.linear
        self._known = shared(np.where(self._solved, np.nan, known))
        self.most_atoms = max(map(self._count, parts))
        design = (data.x, data.count, self._known, problem.lower, problem.upper)
        self.is_shared = all(len(array) == 1 for array in design)
        self._shared = self._remembered(design) if self.is_shared else None

    def covers(self, rows: np.ndarray) -> np.ndarray:
        """Whether, on this many rows, some atom is close to any curve that a part can draw."""
        curve, shaped = self.problem.curve, self._parts[1:]
        simple = all(
            len(part.shape) <= len(_ATOMS) and OFFSET not in part.columns for part in shaped
        )
        dense = _ATOMS_PER_ROW * rows <= min(map(self._count, shaped))
        return dense & (simple and graph_of(curve) is not None and not is_periodic(curve))

    def starts(
        self,
        lanes: np.ndarray,
        theta: np.ndarray,
        placed: list[Part],
        part: Part,
        count: int,
        margin: float,
    ) -> np.ndarray:
        """Theta, (lanes, count, p), with `part` at each of its best atoms that are far apart.

        It is NaN for an atom that is more than `margin` variances behind the best.
        """
        atoms, rows = self._count(part), self.problem.data.y.shape[-1]
        size = (
            _SCORES // atoms
            if self.is_shared
            else _MOST_VALUES // (atoms * rows * len(part.columns))
        )
        size = max(size, 1)
        starts = np.empty((len(lanes), count, theta.shape[1]))
        standing = tuple(j for other in (self._parts[0], *placed) for j in other.columns)
        for chunk in (slice(i, i + size) for i in range(0, len(lanes), size)):
            problem = self.problem.take(lanes[chunk])
            dictionary = self._shared or _Dictionary(
                problem, take(self._known, lanes[chunk]), self._solved, self
            )
            # Parts that aren't placed yet wait at the first atom.
            here = np.where(np.isnan(theta[chunk]), dictionary.theta[:, 0], theta[chunk])
            starts[chunk] = here[:, None]
            left = _Remainder(problem, np.where(self._solved, 0, here), standing)
            found = dictionary.atoms(problem, part, atoms)
            gains = left.gains(found, part)
            slack = margin * (left.squares() - gains.max(-1)) / problem.data.live().sum(-1)
            best = _leaders(gains, found.ranks, count, np.nan_to_num(abs(slack), nan=np.inf))
            shapes = np.take_along_axis(dictionary.theta[..., part.shape], best[..., None], 1)
            starts[chunk, :, part.shape] = np.where(best[..., None] < 0, np.nan, shapes)
        return starts

    def _count(self, part: Part) -> int:
        wanted = _ATOMS[min(len(part.shape), len(_ATOMS)) - 1] if part.shape else 1
        room = _MOST_VALUES // (self.problem.data.y.shape[-1] * max(len(part.columns), 1))
        return max(min(wanted, room), 1)

    def _remembered(self, design: tuple[np.ndarray, ...]) -> _Dictionary:
        curve = self.problem.curve
        if curve.numerical:  # Nothing shows whether the function is still what it was.
            return _Dictionary(self.problem, self._known, self._solved, self)
        key = (weakref.ref(curve), self.height, self.seed, *(array.tobytes() for array in design))
        with _lock:
            found = _recent.pop(key, None)
            _recent[key] = found or _Dictionary(self.problem, self._known, self._solved, self)
            if len(_recent) > _REMEMBERED:
                _recent.popitem(last=False)
            return _recent[key]


class _Remainder:
    """What is left of each lane's y, in sigmas, once some columns have been fitted to it."""

    def __init__(self, problem: Problem, theta: np.ndarray, columns: tuple[int, ...]) -> None:
        data, self._problem = problem.data, problem
        weight = 1.0 if data.weight is None else data.weight
        if data.whiten is not None:
            weight = np.linalg.norm(data.whiten, axis=1)
        self.weight = np.where(data.live(), weight, 0)
        values = basis(problem.curve, data.x, shared(theta), columns) if columns else []
        by_column = dict(zip(columns, values, strict=True))
        self.left = self._weighted(data.y - by_column.pop(OFFSET, 0))
        self.axes: list[np.ndarray] = []  # orthonormal
        for column in map(self._weighted, by_column.values()):
            own = self._less_axes(column)
            size = np.vecdot(own, own)
            independent = size > _DEPENDENT**2 * np.vecdot(column, column)
            self.axes.append(own * np.where(independent, size**-0.5, 0)[:, None])
        self.left = self._less_axes(self.left)

    def squares(self) -> np.ndarray:
        return np.vecdot(self.left, self.left)

    def gains(self, atoms: _Atoms, part: Part) -> np.ndarray:
        """(lanes, atoms), by Gaussian elimination on each pair's normal equations."""
        columns = list(atoms.columns.swapaxes(0, 1))
        pulls = [_products(self.left * self.weight, column) for column in columns]
        # Each column's coordinates along the axes, and then along the columns before it.
        along = [[_products(axis * self.weight, c) for axis in self.axes] for c in columns]
        gains: np.ndarray | float = 0.0
        for i, column in enumerate(columns):
            whole = _products(self.weight**2, column, column)
            own = whole - sum(a * a for a in along[i])
            inverse = np.where(own > _DEPENDENT * whole, 1 / own, 0)
            if i == len(columns) - 1:
                break
            root = np.sqrt(inverse)
            pull = pulls[i] * root
            gains = gains + pull * pull
            for k in range(i + 1, len(columns)):
                overlap = _products(self.weight**2, column, columns[k])
                overlap = overlap - sum(a * b for a, b in zip(along[i], along[k], strict=True))
                along[k].append(overlap * root)
                pulls[k] = pulls[k] - along[k][-1] * pull
        # The last coefficient keeps to its bounds, and that of an offset is 1.
        j, pull, size = part.columns[-1], pulls[-1], pulls[-1] * inverse
        sides = (
            [np.ones((1, 1))] * 2
            if j == OFFSET
            else [self._problem.lower[:, j, None], self._problem.upper[:, j, None]]
        )
        if np.isfinite(sides[0]).any() or np.isfinite(sides[1]).any():
            size = np.clip(size, *(side * atoms.peaks[:, -1] for side in sides))
            pull = np.nan_to_num(2 * pull - size * own, copy=False)
        size *= pull
        gains = size if len(columns) == 1 else gains + size
        if atoms.holes is not None:
            gains += np.where(_products(self.weight, atoms.holes * 1.0) > 0, -np.inf, 0)
        return gains

    def _weighted(self, values: np.ndarray) -> np.ndarray:
        values = values * self.weight
        return values if np.isfinite(values.sum()) else np.nan_to_num(values, posinf=0, neginf=0)

    def _less_axes(self, values: np.ndarray) -> np.ndarray:
        for axis in self.axes:
            values = values - axis * np.vecdot(axis, values)[:, None]
        return values


def _products(
    vectors: np.ndarray, atoms: np.ndarray, others: np.ndarray | None = None
) -> np.ndarray:
    """The sums over the rows, (lanes, atoms), of vectors times atoms and perhaps other atoms."""
    atoms = atoms if others is None else atoms * others
    return vectors @ atoms[0].T if len(atoms) == 1 else (atoms @ vectors[..., None])[..., 0]


def _leaders(gains: np.ndarray, ranks: np.ndarray, count: int, slack: np.ndarray) -> np.ndarray:
    """The best atoms, (lanes, count), each far from those before it. The rest are -1."""
    leaders, lanes = np.full((len(gains), count), -1), np.arange(len(gains))
    leaders[:, 0] = best = gains.argmax(-1)
    least = gains[lanes, best] - slack
    for place in range(1, count):
        far = np.zeros(gains.shape, bool)
        for rank in take(ranks, lanes).swapaxes(0, 1):
            far |= abs(rank - np.take_along_axis(rank, best[:, None], -1)) > int(100 * _NEARBY)
        gains = np.where(far, gains, -np.inf)
        best = gains.argmax(-1)
        close = gains[np.arange(len(lanes)), best] > least[lanes]
        lanes, best, gains = lanes[close], best[close], gains[close]
        if not len(lanes):
            break
        leaders[lanes, place] = best
    return leaders


def shared(array: np.ndarray) -> np.ndarray:
    """With one lane, if all are the same."""
    same = len(array) == 1 or np.array_equal(array[1:], array[:-1], equal_nan=True)
    return array[:1] if same else array
