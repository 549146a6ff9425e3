"""Orthogonal least squares (Chen, Billings and Luo, 1989) over a dictionary of a model's shapes.

An atom is one part of the model at one candidate. The candidates are drawn from x alone, so that
one matrix product scores them all for many curves. It is in float64, so that the rounding by which
one shape of batch differs from another is too small to decide between atoms.
"""

import weakref
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxfit.problem.problem import Independent
from jaxfit.records import take
from jaxfit.runtime.threads import one_blas_thread
from jaxfit.search.candidates import candidates
from jaxfit.search.rows import binned, shared
from jaxfit.search.structure import OFFSET, Parts, Submodel, basis, graph_of, is_periodic
from jaxfit.search.survey import Coverage
from jaxfit.search.symmetry import symmetries

_ATOMS = (256, 512, 1024)  # for a part with one, two, and more nonlinear parameters
_ATOMS_PER_ROW = 2.5  # so that some atom is close to any peak, however narrow
_MOST_ROWS = 512  # longer curves are binned, as no finer feature could be covered
_MOST_VALUES = 1 << 21  # in the atoms of one part, or of all the lanes that are handled together
_SCORES = 1 << 17  # are held at once, so that they stay in the cache
_NEARBY = 12  # atoms whose parameters are all within so many percentiles lead to one optimum
_NEGLIGIBLE = 1e-20  # of an atom's peak. Its tails are cut there, as subnormal numbers are slow.
_DEPENDENT = 1e-11  # of a column's square: what it has of its own is lost in rounding below this
_BARRED = -1e300  # the gain of an atom that isn't finite on a row that counts


class Shortlist(NamedTuple):
    """How many atoms a lane may go on with."""

    count: int
    margin: float = np.inf  # variances that they may be behind the best
    share: float = 1  # of the dictionary, to look through
    narrowness: float = 0  # the power of an atom's width that its gain is divided by


class Dictionary:
    """Finds, for each lane of a problem, the atoms that best explain what other parts leave."""

    def __init__(
        self, problem: Independent, known: np.ndarray, parts: Parts, height: float, seed: int
    ) -> None:
        self._problem, self._height, self._seed = binned(problem, _MOST_ROWS), height, seed
        self._baseline, *self._parts = parts
        self._linear = problem.free[0] & problem.curve.linear
        self._known = shared(np.where(self._linear, np.nan, known))
        data = self._problem.data
        design = (data.x, data.count, self._known, problem.lower, problem.upper)
        self.is_shared = all(len(array) == 1 for array in design)  # Otherwise each lane pays.
        self._store: dict = {}
        # Nothing shows that a function on the host is still what it was.
        if self.is_shared and not problem.curve.fragile:
            arrays = (array.tobytes() for array in design)
            self._store = _get_store(weakref.ref(problem.curve), height, seed, *arrays)

        most = max((len(part.shape) for part in self._parts), default=0)
        is_scaled = not any(OFFSET in part.columns for part in self._parts)
        is_readable = graph_of(problem.curve) is not None and not is_periodic(problem.curve)
        # Whether the atoms take about every shape that each part can, and come close to each.
        self.spans = is_scaled and is_readable and most <= len(_ATOMS)
        self.is_dense = self.spans and most <= 2
        # The most rows on which they also leave the narrowest feature no place to hide.
        self.resolution = (
            self.spans * min(map(self._count, self._parts), default=0) / _ATOMS_PER_ROW
        )

    def propose(
        self, lanes: np.ndarray, theta: np.ndarray, placed: Parts, part: Submodel, wanted: Shortlist
    ) -> np.ndarray:
        """Theta, (lanes, count, p), with `part` at its best atoms that are far apart, or NaN."""
        count, rows = self._count(part), self._problem.data.y.shape[-1]
        looked_at = max(int(wanted.share * count), 1)
        own = _MOST_VALUES // (count * rows * len(part.columns))
        size = max(_SCORES // looked_at if self.is_shared else own, 1)
        starts = np.empty((len(lanes), wanted.count, theta.shape[1]))
        standing = tuple(j for other in (self._baseline, *placed) for j in other.columns)
        for chunk in (slice(i, i + size) for i in range(0, len(lanes), size)):
            problem = self._problem.take(lanes[chunk])
            store = self._store if self.is_shared else {}
            if "candidates" not in store:
                store["candidates"] = self._draw(problem, take(self._known, lanes[chunk]))
            drawn = store["candidates"]
            # Parts that aren't placed yet wait at the first candidate.
            here = np.where(np.isnan(theta[chunk]), drawn[:, 0], theta[chunk])
            left = Remainder(problem, np.where(self._linear, 0, here), standing)
            if part not in store:
                store[part] = _make_atoms(problem, drawn[:, :count], part, store)
            atoms = store[part].first(looked_at)
            gains = left.gains(atoms, part.columns[-1])
            if wanted.narrowness and OFFSET not in part.columns:
                gains *= (atoms.squares[:, -1].sum(-1) + 1) ** -wanted.narrowness
            best = _pick(gains, atoms, left, wanted)[..., None]
            shapes = np.take_along_axis(drawn[..., part.shape], best, 1)
            starts[chunk] = here[:, None]
            starts[chunk, :, part.shape] = np.where(best < 0, np.nan, shapes)
        return starts

    def _count(self, part: Submodel) -> int:
        room = _MOST_VALUES // (self._problem.data.y.shape[-1] * len(part.columns))
        return max(min(_ATOMS[min(len(part.shape), len(_ATOMS)) - 1], room), 1)

    def _draw(self, problem: Independent, known: np.ndarray) -> np.ndarray:
        """(lanes, candidates, p), with the free linear parameters at zero."""
        survey, random = Coverage(problem.data, self._height), np.random.default_rng(self._seed)
        theta = candidates(problem, survey, known, random, max(map(self._count, self._parts)))
        givens = np.stack(np.broadcast_arrays(np.nan_to_num(known), problem.lower, problem.upper))
        alike = symmetries(problem, theta[0, 0]).alike if problem.curve.pointwise else []
        for first, *others in alike:  # Like terms can then share their atoms.
            for term in others:
                same = (givens[..., term] == givens[..., first]).all((0, 2))[:, None, None]
                theta[..., term] = np.where(same, theta[..., first], theta[..., term])
        return np.where(self._linear, 0, theta)


@lru_cache(8)
def _get_store(*key: object) -> dict:
    """Where a dictionary's candidates and atoms are kept from call to call."""
    return {}


class Atoms(NamedTuple):
    columns: np.ndarray  # (lanes, columns, atoms, rows), each scaled to peak at 1
    squares: np.ndarray  # of those values
    peaks: np.ndarray  # (lanes, columns, atoms): what they were divided by
    holes: np.ndarray | None  # (lanes, 1, atoms, rows): 1 where the model isn't finite
    percentiles: np.ndarray  # (lanes, parameters, atoms)

    def first(self, count: int) -> "Atoms":
        return Atoms._make(None if array is None else array[:, :, :count] for array in self)

    @classmethod
    def of(cls, columns: np.ndarray, percentiles: np.ndarray) -> "Atoms":
        holes = ~np.isfinite(columns)
        columns[holes] = 0
        sizes = abs(columns)
        peaks = np.maximum(sizes.max(-1, keepdims=True), np.finfo(float).tiny / _NEGLIGIBLE)
        columns[sizes < _NEGLIGIBLE * peaks] = 0
        columns /= peaks
        holes = holes.any(1, keepdims=True) * 1.0 if holes.any() else None
        return cls(columns, columns**2, peaks[..., 0], holes, percentiles)


def _make_atoms(problem: Independent, theta: np.ndarray, part: Submodel, store: dict) -> Atoms:
    def evaluate(theta: np.ndarray) -> np.ndarray:
        each = basis(problem, problem.data.x[:, None], theta, part.columns)
        return np.stack(np.broadcast_arrays(*each), 1)

    if (sample := evaluate(theta[:, :16]).tobytes()) not in store:  # Like terms have like atoms.
        ranks = np.argsort(np.argsort(theta[..., part.shape].mT, kind="stable"))
        store[sample] = Atoms.of(evaluate(theta), (100 * ranks // theta.shape[1]).astype("i1", "C"))
    return store[sample]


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
        left = self._weigh(data.y - by_column.pop(OFFSET) if OFFSET in columns else data.y)
        self._axes: list[np.ndarray] = []  # orthonormal
        for column in map(self._weigh, by_column.values()):
            own = self._project_out(column)
            size = np.vecdot(own, own)
            independent = size > _DEPENDENT**2 * np.vecdot(column, column)
            self._axes.append(own * np.where(independent, size**-0.5, 0)[:, None])
        self._left = self._project_out(left)
        self.squares = np.vecdot(self._left, self._left)

    def gains(self, atoms: Atoms, last: int) -> np.ndarray:
        """(lanes, atoms): the fall in the rss, `(r'a)**2 / (a'a - |Q'a|**2)` for a lone column a.

        Here r is what is left, and Q has the axes. Further columns are eliminated in turn.
        The last column's coefficient keeps to the bounds of parameter `last`, or is 1 for OFFSET.
        """
        columns, mass = list(atoms.columns.swapaxes(0, 1)), self._weight**2
        scores = [_multiply(self._left * self._weight, column) for column in columns]
        # Each column's coordinates along the axes, and then along the columns before it.
        along = [[_multiply(axis * self._weight, c) for axis in self._axes] for c in columns]
        earlier = []
        for i, column in enumerate(columns):
            own = whole = _multiply(mass, atoms.squares[:, i])
            for coordinate in along[i]:
                own = own - np.square(coordinate)
            own = np.maximum(own, _DEPENDENT * whole + np.finfo(float).tiny, out=own)
            if i == len(columns) - 1:
                break
            root = own**-0.5
            earlier.append(scores[i] * root)
            for k in range(i + 1, len(columns)):
                common = sum(a * b for a, b in zip(along[i], along[k], strict=False))
                along[k].append((_multiply(mass, column * columns[k]) - common) * root)
                scores[k] = scores[k] - along[k][-1] * earlier[-1]

        score, size = scores[-1], scores[-1] / own
        lower = upper = np.ones((1, 1))
        if last != OFFSET:
            lower, upper = self._problem.lower[:, last, None], self._problem.upper[:, last, None]
        if np.isfinite(lower).any() or np.isfinite(upper).any():
            size = np.clip(size, lower * atoms.peaks[:, -1], upper * atoms.peaks[:, -1])
            score = 2 * score - size * own
            size = np.fmax(size * score, _BARRED)
        else:
            size *= score
        gains = sum((coordinate * coordinate for coordinate in earlier), size)
        if atoms.holes is None:
            return gains
        return np.where(_multiply(self._weight, atoms.holes[:, 0]) > 0, _BARRED, gains)

    def _weigh(self, values: np.ndarray) -> np.ndarray:
        values = values * self._weight
        return values if np.isfinite(values.sum()) else np.nan_to_num(values, posinf=0, neginf=0)

    def _project_out(self, values: np.ndarray) -> np.ndarray:
        for axis in self._axes:
            values = values - axis * np.vecdot(axis, values)[:, None]
        return values


def _multiply(vectors: np.ndarray, atoms: np.ndarray) -> np.ndarray:
    """The sums over the rows, (lanes, atoms). Lanes may share either factor."""
    with one_blas_thread:
        return vectors @ atoms[0].T if len(atoms) == 1 else (atoms @ vectors[..., None])[..., 0]


def _pick(gains: np.ndarray, atoms: Atoms, left: Remainder, wanted: Shortlist) -> np.ndarray:
    """The best atoms, (lanes, count), each far from those before it. The rest are -1."""
    leaders, lanes = np.full((len(gains), wanted.count), -1), np.arange(len(gains))
    leaders[:, 0] = best = gains.argmax(-1)
    if wanted.count == 1:
        return leaders
    top, percentiles = gains[lanes, best], atoms.percentiles
    unexplained = abs(left.squares - top)
    close = gains > (top - np.minimum(wanted.margin / left.rows, 1e3) * unexplained)[:, None]
    for place in range(1, wanted.count):
        chosen = percentiles[lanes % len(percentiles), :, best, None]
        close &= (abs(take(percentiles, lanes) - chosen) > _NEARBY).any(1)
        if not len(some := np.flatnonzero(close.any(-1))):
            break
        lanes, close = lanes[some], close[some]
        leaders[lanes, place] = best = np.where(close, gains[lanes], -np.inf).argmax(-1)
    return leaders
