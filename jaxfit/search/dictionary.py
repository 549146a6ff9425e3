"""A dictionary of a model's shapes. An atom is one part of the model at one candidate.

The candidates are drawn from x alone, so that one matrix product scores them all for many curves.
"""

import weakref
from dataclasses import replace
from functools import lru_cache

import jax
import numpy as np

from jaxfit.backends.choice import place
from jaxfit.problem.problem import Independent
from jaxfit.records import take
from jaxfit.runtime.devices import is_accelerated
from jaxfit.runtime.threads import cores, one_blas_thread
from jaxfit.runtime.tiles import map_lanes
from jaxfit.search.candidates import draw_candidates
from jaxfit.search.rows import bin_rows, collapse_lanes
from jaxfit.search.scoring import Atoms, Shortlist, Target
from jaxfit.search.structure import OFFSET, Parts, Submodel, basis, graph_of, is_periodic
from jaxfit.search.survey import Coverage
from jaxfit.search.symmetry import find_symmetries

_ATOMS = (256, 512, 1024)  # for a part with one, two, and more nonlinear parameters
_ATOMS_PER_ROW = 2.5  # so that some atom is close to any peak, however narrow
_MOST_ROWS = 512  # longer curves are binned, as no finer feature could be covered
_MOST_VALUES = 1 << 21  # in the atoms of one part, or of all the lanes that are handled together
_MOST_KEPT = 1 << 23  # in the atoms of all the parts
_CROWD = 8  # parts; more are each the narrower, so rows and atoms grow in proportion
_FEW_MISSING = 3  # parts; a constant stands for more, or an atom would be spent on their mean
_FINEST = 8  # up to so many times
_SENT_VALUES = 1 << 23  # of y, in one call to an accelerator
_LONGEST = 5  # of the shortlists that the search asks for
_MOST_PLACED = 3  # parts; it compiles a kernel for each number of them
_SCORES = 1 << 17  # are held at once, so that they stay in the cache


class Dictionary:
    """Finds, for each lane of a problem, the atoms that best explain what other parts leave."""

    def __init__(
        self, problem: Independent, known: np.ndarray, parts: Parts, height: float, seed: int
    ) -> None:
        self._baseline, *self._parts = parts
        self._fineness = float(np.clip(len(self._parts) / _CROWD, 1, _FINEST))
        self._problem = bin_rows(problem, int(self._fineness * _MOST_ROWS))
        self._height, self._seed = height, seed
        self._linear = problem.free[0] & problem.curve.linear
        self._known = collapse_lanes(np.where(self._linear, np.nan, known))
        data = self._problem.data
        design = (data.x, data.count, self._known, problem.lower, problem.upper)
        self.is_shared = all(len(array) == 1 for array in design)  # Otherwise each lane pays.
        self._store: dict = {}
        # Nothing shows that a function on the host is still what it was.
        if self.is_shared and not problem.curve.fragile:
            arrays = (array.tobytes() for array in design)
            self._store = _get_store(weakref.ref(problem.curve), height, seed, *arrays)

        # Like parts share their atoms, unless each has bounds or a given value of its own.
        limits = np.stack([problem.lower[0], problem.upper[0]])
        given = self._known[0, np.isfinite(self._known[0])]
        bounded = {limits[:, part.shape].tobytes() for part in self._parts}
        kinds = max(len(bounded), len(set(given)), 1)
        self._room = min(self._fineness * _MOST_VALUES, _MOST_KEPT / kinds)

        most = max((len(part.shape) for part in self._parts), default=0)
        is_scaled = not any(OFFSET in part.columns for part in self._parts)
        is_readable = graph_of(problem.curve) is not None and not is_periodic(problem.curve)
        # Whether the atoms take about every shape that each part can, and come close to each.
        self.spans = is_scaled and is_readable and most <= len(_ATOMS)
        self.is_dense = self.spans and most <= 2
        # The most rows on which they also leave the narrowest feature no place to hide.
        fewest = min(map(self._count, self._parts), default=0)
        self.resolution = self.spans * fewest / _ATOMS_PER_ROW

    def propose(
        self, lanes: np.ndarray, theta: np.ndarray, placed: Parts, part: Submodel, wanted: Shortlist
    ) -> np.ndarray:
        """Theta, (lanes, count, p), with `part` at its best atoms that are far apart, or NaN."""
        count, rows = self._count(part), self._problem.data.y.shape[-1]
        standing = tuple(j for other in (self._baseline, *placed) for j in other.columns)
        devices = place(self._problem, len(lanes)).devices
        if not (self.is_shared and is_accelerated(devices) and len(placed) <= _MOST_PLACED):
            devices = None
        values = rows * (1 + len(standing) if self.is_shared else count * len(part.columns))
        size = max((_SENT_VALUES if devices else _MOST_VALUES) // values, 1)
        if OFFSET in part.columns:  # Its gain may be negative.
            wanted = replace(wanted, narrowness=0)
        # A shorter list is the start of a longer, so one kernel serves for both.
        sent = replace(wanted, count=max(wanted.count, _LONGEST)) if wanted.count > 1 else wanted
        starts = np.empty((len(lanes), wanted.count, theta.shape[1]))
        for block in (slice(i, i + size) for i in range(0, len(lanes), size)):
            problem = self._problem.take(lanes[block])
            store = self._store if self.is_shared else {}
            if "candidates" not in store:
                store["candidates"] = self._draw(problem, take(self._known, lanes[block]))
            drawn = store["candidates"]
            if part not in store:
                store[part] = _make_atoms(problem, drawn[:, :count], part, store)
            # Parts that aren't placed yet wait at the first candidate.
            here = np.where(np.isnan(theta[block]), drawn[:, 0], theta[block])
            target = _make_target(problem, np.where(self._linear, 0, here), standing, part, wanted)
            if len(self._parts) - len(placed) > _FEW_MISSING:
                target = target._replace(standing=(target.weight, *target.standing))
            arrays = store[part].first(max(int(wanted.share * count), 1)), target
            best = map_lanes(sent, arrays, devices) if devices else _choose(wanted, *arrays)
            best = best[:, : wanted.count]
            shapes = np.take_along_axis(drawn[..., part.shape], best[..., None], 1)
            starts[block] = here[:, None]
            starts[block, :, part.shape] = np.where(best[..., None] < 0, np.nan, shapes)
        return starts

    def _count(self, part: Submodel) -> int:
        room = self._room // (self._problem.data.y.shape[-1] * len(part.columns))
        enough = self._fineness * _ATOMS[min(len(part.shape), len(_ATOMS)) - 1]
        return max(int(min(enough, room)), 1)

    def _draw(self, problem: Independent, known: np.ndarray) -> np.ndarray:
        """(lanes, candidates, p), with the free linear parameters at zero."""
        survey, random = Coverage(problem.data, self._height), np.random.default_rng(self._seed)
        theta = draw_candidates(problem, survey, known, random, max(map(self._count, self._parts)))
        givens = np.stack(np.broadcast_arrays(np.nan_to_num(known), problem.lower, problem.upper))
        alike = find_symmetries(problem, theta[0, 0]).alike if problem.curve.pointwise else []
        for first, *others in alike:  # Like terms can then share their atoms.
            for term in others:
                same = (givens[..., term] == givens[..., first]).all((0, 2))[:, None, None]
                theta[..., term] = np.where(same, theta[..., first], theta[..., term])
        return np.where(self._linear, 0, theta)


@lru_cache(8)
def _get_store(*key: object) -> dict:
    """Where a dictionary's candidates and atoms are kept from call to call."""
    return {}


def _choose(wanted: Shortlist, atoms: Atoms, target: Target) -> np.ndarray:
    """On the host, a few lanes at a time. With many threads, each call waits long for the GIL."""
    lanes = max(map(len, jax.tree.leaves((atoms, target))))
    size = max(_SCORES * int(np.clip(cores() // 2, 1, 16)) // atoms.peaks.shape[-1], 1)

    def choose(first: int) -> np.ndarray:
        some = slice(first, first + size)
        return wanted(jax.tree.map(lambda array: take(array, some), (atoms, target)))

    with one_blas_thread:
        return np.concatenate([choose(first) for first in range(0, lanes, size)])


def _make_atoms(problem: Independent, theta: np.ndarray, part: Submodel, store: dict) -> Atoms:
    def evaluate(theta: np.ndarray) -> np.ndarray:
        each = basis(problem, problem.data.x[:, None], theta, part.columns)
        return np.stack(np.broadcast_arrays(*each), 1)

    if (sample := evaluate(theta[:, :16]).tobytes()) not in store:  # Like terms have like atoms.
        store[sample] = Atoms.of(evaluate(theta), theta[..., part.shape].mT)
    return store[sample]


def _make_target(
    problem: Independent,
    theta: np.ndarray,
    standing: tuple[int, ...],
    part: Submodel,
    wanted: Shortlist,
) -> Target:
    data, last = problem.data, part.columns[-1]
    weight = 1.0 if data.weight is None else data.weight
    if data.whiten is not None:  # The correlations are left to LM.
        weight = np.linalg.norm(data.whiten, axis=1)
    weight = np.where(data.live(), weight, 0)

    def weigh(values: np.ndarray) -> np.ndarray:
        values = values * weight
        return values if np.isfinite(values.sum()) else np.nan_to_num(values, posinf=0, neginf=0)

    columns = dict(
        zip(standing, basis(problem, data.x, collapse_lanes(theta), standing), strict=True)
    )
    y = data.y - columns.pop(OFFSET) if OFFSET in columns else data.y
    limits = np.ones((1, 1)), np.ones((1, 1))
    if last != OFFSET:
        limits = problem.lower[:, last, None], problem.upper[:, last, None]
    is_limited = np.isfinite(limits[0]).any() or np.isfinite(limits[1]).any()
    return Target(
        weigh(y),
        weight,
        tuple(map(weigh, columns.values())),
        limits if is_limited else None,
        np.full(1, wanted.margin, float),
    )
