"""Candidates drawn from x alone, so that one matrix product scores them all for many curves.

An atom is one part of the model at one candidate.
"""

import weakref
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np

from jaxfit.problem.problem import Independent
from jaxfit.records import take
from jaxfit.search.candidates import candidates
from jaxfit.search.projection import Atoms, Remainder
from jaxfit.search.rows import binned, shared
from jaxfit.search.structure import OFFSET, Part, basis, graph_of, is_periodic
from jaxfit.search.survey import Blind
from jaxfit.search.symmetry import symmetries

_ATOMS = (256, 512, 1024)  # for a part with one, two, and more nonlinear parameters
_ATOMS_PER_ROW = 2.5  # so that some atom is close to any peak, however narrow
_MOST_ROWS = 512  # longer curves are binned, as no finer feature could be covered
_MOST_VALUES = 1 << 21  # in the atoms of one part, or of all the lanes that are handled together
_SCORES = 1 << 17  # are held at once, so that they stay in the cache
_NEARBY = 12  # atoms whose parameters are all within so many percentiles lead to one optimum


class _Drawn:
    """The candidates for some lanes, and each part's atoms once they have been needed."""

    def __init__(self, theta: np.ndarray) -> None:
        self.theta = theta  # (lanes, candidates, p), with the free linear parameters at zero
        self._by_part: dict[Part, tuple[Atoms, np.ndarray]] = {}
        self._by_sample: dict[bytes, Atoms] = {}

    def atoms(self, problem: Independent, part: Part, count: int) -> tuple[Atoms, np.ndarray]:
        """With the percentiles of their parameters, (lanes, parameters, atoms)."""

        def columns(theta: np.ndarray) -> np.ndarray:
            each = basis(problem, problem.data.x[:, None], theta, part.columns)
            return np.stack(np.broadcast_arrays(*each), 1)

        if part not in self._by_part:
            theta = self.theta[:, :count]
            sample = columns(theta[:, :16]).tobytes()  # Like terms have the same atoms.
            if sample not in self._by_sample:
                self._by_sample[sample] = Atoms.of(columns(theta))
            ranks = theta[..., part.shape].mT.argsort(kind="stable").argsort()
            self._by_part[part] = self._by_sample[sample], (100 * ranks // count).astype("i1", "C")
        return self._by_part[part]


@lru_cache(8)
def _remembered(*key: object) -> list[_Drawn]:
    return []


@dataclass(frozen=True)
class Entry:
    """How many atoms a lane may go on with."""

    count: int
    margin: float = np.inf  # variances that they may be behind the best
    share: float = 1  # of the dictionary, to look through
    narrowness: float = 0  # the power of an atom's width that its gain is divided by


class Dictionary:
    """Finds, for each lane of a problem, the atoms that best explain what other parts leave."""

    def __init__(
        self,
        problem: Independent,
        known: np.ndarray,
        parts: tuple[Part, ...],
        height: float,
        seed: int,
    ) -> None:
        self._problem, self._height, self._seed = binned(problem, _MOST_ROWS), height, seed
        self._baseline, *self._parts = parts
        self._linear = problem.free[0] & problem.curve.linear
        self._known = shared(np.where(self._linear, np.nan, known))
        data = self._problem.data
        design = (data.x, data.count, self._known, problem.lower, problem.upper)
        self._shared: list[_Drawn] | None = None  # It is filled when it is first needed.
        if all(len(array) == 1 for array in design):
            key = (weakref.ref(problem.curve), height, seed, *(a.tobytes() for a in design))
            # Nothing shows that a function on the host is still what it was.
            self._shared = [] if problem.curve.fragile else _remembered(*key)

    @property
    def is_shared(self) -> bool:
        """Whether all lanes have the same atoms. Otherwise each pays for its own."""
        return self._shared is not None

    @property
    def spans(self) -> bool:
        """Whether its atoms take about every shape that each part can."""
        curve = self._problem.curve
        simple = all(len(p.shape) <= len(_ATOMS) and OFFSET not in p.columns for p in self._parts)
        return simple and graph_of(curve) is not None and not is_periodic(curve)

    @property
    def is_dense(self) -> bool:
        """Whether one of them is also close to each shape, as is affordable in two dimensions."""
        return self.spans and all(len(part.shape) <= 2 for part in self._parts)

    @property
    def resolution(self) -> float:
        """The most rows on which they also leave the narrowest feature no place to hide."""
        return self.spans * min(map(self._count, self._parts)) / _ATOMS_PER_ROW

    def starts(
        self, lanes: np.ndarray, theta: np.ndarray, placed: list[Part], part: Part, entry: Entry
    ) -> np.ndarray:
        """Theta, (lanes, count, p), with `part` at its best atoms that are far apart, or NaN."""
        count, rows = self._count(part), self._problem.data.y.shape[-1]
        looked_at = max(int(entry.share * count), 1)
        own = _MOST_VALUES // (count * rows * len(part.columns))
        size = max(_SCORES // looked_at if self.is_shared else own, 1)
        starts = np.empty((len(lanes), entry.count, theta.shape[1]))
        standing = tuple(j for other in (self._baseline, *placed) for j in other.columns)
        for chunk in (slice(i, i + size) for i in range(0, len(lanes), size)):
            problem = self._problem.take(lanes[chunk])
            drawn = self._drawn(problem, take(self._known, lanes[chunk]))
            # Parts that aren't placed yet wait at the first candidate.
            here = np.where(np.isnan(theta[chunk]), drawn.theta[:, 0], theta[chunk])
            left = Remainder(problem, np.where(self._linear, 0, here), standing)
            atoms, percentiles = drawn.atoms(problem, part, count)
            atoms = atoms.first(looked_at)
            gains = left.gains(atoms, part.columns[-1])
            if entry.narrowness and OFFSET not in part.columns:
                gains *= (atoms.squares[:, -1].sum(-1) + 1) ** -entry.narrowness
            best = _leaders(gains, percentiles[..., :looked_at], left, entry)[..., None]
            shapes = np.take_along_axis(drawn.theta[..., part.shape], best, 1)
            starts[chunk] = here[:, None]
            starts[chunk, :, part.shape] = np.where(best < 0, np.nan, shapes)
        return starts

    def _count(self, part: Part) -> int:
        room = _MOST_VALUES // (self._problem.data.y.shape[-1] * len(part.columns))
        return max(min(_ATOMS[min(len(part.shape), len(_ATOMS)) - 1], room), 1)

    def _drawn(self, problem: Independent, known: np.ndarray) -> _Drawn:
        if self._shared:
            return self._shared[0]
        survey, random = Blind(problem.data, self._height), np.random.default_rng(self._seed)
        theta = candidates(problem, survey, known, random, max(map(self._count, self._parts)))
        if problem.curve.pointwise:
            theta = _same_for_like_terms(problem, known, theta)
        drawn = _Drawn(np.where(self._linear, 0, theta))
        if self._shared is not None:
            self._shared.append(drawn)
        return drawn


def _same_for_like_terms(problem: Independent, known: np.ndarray, theta: np.ndarray) -> np.ndarray:
    givens = np.stack(np.broadcast_arrays(np.nan_to_num(known), problem.lower, problem.upper))
    for first, *others in symmetries(problem, theta[0, 0]).alike:
        for term in others:
            same = (givens[..., term] == givens[..., first]).all((0, 2))[:, None, None]
            theta[..., term] = np.where(same, theta[..., first], theta[..., term])
    return theta


def _leaders(
    gains: np.ndarray, percentiles: np.ndarray, left: Remainder, entry: Entry
) -> np.ndarray:
    """The best atoms, (lanes, count), each far from those before it. The rest are -1."""
    leaders, lanes = np.full((len(gains), entry.count), -1), np.arange(len(gains))
    leaders[:, 0] = best = gains.argmax(-1)
    if entry.count == 1:
        return leaders
    top = gains[lanes, best]
    unexplained = abs(left.squares - top)
    close = gains > (top - np.minimum(entry.margin / left.rows, 1e3) * unexplained)[:, None]
    for place in range(1, entry.count):
        close &= _far_from(take(percentiles, lanes), best)
        if not len(some := np.flatnonzero(close.any(-1))):
            break
        lanes, close = lanes[some], close[some]
        leaders[lanes, place] = best = np.where(close, gains[lanes], -np.inf).argmax(-1)
    return leaders


def _far_from(percentiles: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """(lanes, atoms): whether each atom is far from the lane's `chosen` one."""
    own = percentiles[np.arange(len(chosen)) % len(percentiles), :, chosen].T[..., None]
    each = (abs(a - b) > _NEARBY for a, b in zip(percentiles.swapaxes(0, 1), own, strict=True))
    return reduce(np.logical_or, each)
