"""The search for a start: cheap moves for every curve, and dearer ones while a curve is in doubt.

What is done for a lane depends on that lane alone, so it fares the same alone as in any batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.problem.problem import Independent
from jaxfit.records import Lanes, alike
from jaxfit.search.dictionary import Entry
from jaxfit.search.doubt import DOMINANT, doubt_of
from jaxfit.search.evidence import no_signal
from jaxfit.search.hunt import Hunt, Move, Race, allowed
from jaxfit.search.rows import binned, shared, stand_in
from jaxfit.search.structure import OFFSET, bits_of, is_periodic, parts_of

_MEASURE = Run(0, 0, rough=True)
_BINS = (1 << 12, 1 << 16, 1 << 20)  # for long data; the next is tried if these show nothing
_HEIGHT_STEP = 4.0  # curves whose heights are within this factor share a dictionary

_FIRST_ENTRY = Entry(4, margin=6)  # LM seldom makes up more variances than that
_COARSE_ENTRY = Entry(4, margin=40)  # but it does where atoms are far apart
_GLANCE = Entry(1, share=0.5, narrowness=0.3)  # for each of several parts; none should take two
_WIDER_ENTRY, _SECOND_TRY = Entry(5), Entry(2)  # the second where each part is only a rate
_SPLITTING = Entry(5, narrowness=0.6)  # for the first of a pair, to take just half of a feature
_MOST_SWEEPS = 4  # through all the parts
_TRIAL, _SMALL_RACE, _FULL_RACE = Race(24, 2, 1), Race(48, 6, 2), Race(192, 16, 3)
_MOST_RACES, _MOST_HOPS = 40, 4


@dataclass(frozen=True)
class Found(Lanes):
    """Each is (lanes, p)."""

    theta: np.ndarray
    rival: np.ndarray  # NaN, or a distinct optimum that fits about as well


@np.errstate(all="ignore")
def search(
    problem: Independent, known: np.ndarray, seed: int, incumbent: np.ndarray | None = None
) -> Found:
    """The best start for each lane. `known` is (lanes, p), and NaN where a value is wanted."""
    problem, known = _prepared(problem, known)
    whole = stand_in(problem)
    found, lanes = Found(known.copy(), np.full(known.shape, np.nan)), np.arange(len(known))
    for bins in _BINS:
        for group, hunt in _hunts(problem, whole, known, lanes, bins, seed):
            _pursue(hunt, None if incumbent is None else incumbent[group])
            found.theta[group] = hunt.standings.best.theta
            found.rival[group] = hunt.standings.rivals()
        if not len(lanes := _hidden_by_bins(whole, found.theta, lanes, bins)):
            break
        incumbent = found.theta.copy()
    if problem.data.y.shape[-1] > _BINS[0] and not problem.likelihood.starts_anywhere:
        found = found.but(theta=_allowed(problem, whole, found.theta))
    return found


@np.errstate(all="ignore")
def guess(problem: Independent, known: np.ndarray, seed: int) -> np.ndarray:
    """The best candidates as they are drawn, unpolished but for their linear parameters."""
    problem, known = _prepared(problem, known)
    whole, theta = stand_in(problem), known.copy()
    for group, hunt in _hunts(problem, whole, known, np.arange(len(known)), _BINS[0], seed):
        theta[group] = hunt.drawn(np.arange(len(group)), 0, _FULL_RACE.drawn)[:, 0]
    return theta if problem.likelihood.starts_anywhere else _allowed(problem, whole, theta)


def _allowed(problem: Independent, whole: Independent, theta: np.ndarray) -> np.ndarray:
    if problem.likelihood.loss is not None and problem.data.scale is None:
        problem = problem.with_data(scale=np.ones(1))  # Any scale tells whether the cost is finite.
    return allowed(problem, whole, theta, _MEASURE).theta


def _prepared(problem: Independent, known: np.ndarray) -> tuple[Independent, np.ndarray]:
    """On the host, with one copy of what all lanes have alike, and the fixed values known."""
    problem = problem.on_host()
    data = problem.data
    weight = None if data.weight is None else shared(data.weight)
    problem = problem.with_data(x=shared(data.x), count=shared(data.count), weight=weight)
    problem = problem.but(lower=shared(problem.lower), upper=shared(problem.upper))
    return problem, np.where(problem.free, known, problem.lower)


def _hunts(
    problem: Independent,
    whole: Independent,
    known: np.ndarray,
    lanes: np.ndarray,
    bins: int,
    seed: int,
) -> Iterator[tuple[np.ndarray, Hunt]]:
    """One for each set of these lanes that can share a dictionary's layout."""
    wanted, free = np.isnan(known[lanes]), np.broadcast_to(problem.free, known.shape)[lanes]
    linear = free[0] & problem.curve.linear
    parts = parts_of(problem.curve, bits_of(wanted.any(0) & ~linear), bits_of(linear))
    octaves = np.zeros(len(lanes))
    if any(OFFSET in part.columns for part in parts[1:]):  # No linear parameter sets its size.
        data = whole.data.take(lanes)
        heights = np.where(data.live(), abs(data.y), 0).max(-1)
        octaves += np.nan_to_num(np.log(heights) / np.log(_HEIGHT_STEP), neginf=0).round()
    for members in alike(np.c_[octaves, wanted, free]):
        group, height = lanes[members], _HEIGHT_STEP ** octaves[members[0]]
        true, rough = (p if len(group) == len(known) else p.take(group) for p in (problem, whole))
        yield group, Hunt(true, binned(rough, bins), known[group], height, seed)


def _hidden_by_bins(
    whole: Independent, theta: np.ndarray, lanes: np.ndarray, bins: int
) -> np.ndarray:
    """Those of the lanes in which a narrow peak or a fast wave may have been averaged away."""
    if whole.data.y.shape[-1] <= bins or not whole.curve.pointwise or not whole.curved.any():
        return lanes[:0]
    part = whole.take(lanes)
    outcome = solve(part, theta[lanes], _MEASURE)
    doubtful = no_signal(part, outcome) | ~(outcome.inflation < np.inf)
    doubtful |= is_periodic(whole.curve) & (outcome.rss > outcome.total / 2)
    return lanes[doubtful & (part.data.count > bins)]


def _pursue(hunt: Hunt, incumbent: np.ndarray | None) -> None:
    """Make each move for the lanes that are still in doubt."""
    lanes, parts = np.arange(len(hunt.known)), hunt.parts
    if incumbent is not None:
        hunt.polish(lanes, incumbent)
        hunt.standings.incumbent[:] = True
        lanes = lanes[doubt_of(hunt, lanes).any] if hunt.is_wide and parts else lanes
    elif len(parts) == 1 and not hunt.dictionary.is_shared:
        # A dictionary for each lane is dear. It can't change a fit that is beyond all doubt.
        hunt.race(lanes, 0, _TRIAL)
        lanes = lanes[doubt_of(hunt, lanes).any | ~(hunt.standings.best.explained > DOMINANT)]
        hunt.standings.forget(lanes)
    # Such lanes take the wider entry at once, and so pay for their dictionaries only once.
    is_once = len(parts) == 1 and hunt.dictionary.is_dense and not hunt.dictionary.is_shared
    if len(lanes):
        entry = _WIDER_ENTRY if is_once else _first_entry(hunt)
        hunt.rebuild(lanes, dict.fromkeys(range(len(parts)), entry))
    hunt.standings.incumbent &= hunt.standings.is_seconded
    if not parts:
        return
    changed = lanes = lanes[doubt_of(hunt, lanes).any] if len(lanes) else lanes
    idle = np.zeros(len(hunt.known), int)  # races in a row that have brought nothing
    for turn in range(_MOST_RACES if len(lanes) else 0):
        if len(changed) and not is_once and (turn == 0 or len(parts) > 1):
            _backfit(hunt, changed)
        if not len(lanes := lanes[idle[lanes] < doubt_of(hunt, lanes).races]):
            break
        changed = np.unique(hunt.race(lanes, turn, _FULL_RACE if turn else _SMALL_RACE))
        idle[lanes] += 1
        idle[changed] = 0
    lanes = np.arange(len(hunt.known))
    for _ in range(0 if hunt.is_wide else _MOST_HOPS):
        lanes = hunt.hop(lanes)
    hunt.mirror()


def _first_entry(hunt: Hunt) -> Entry:
    if len(hunt.parts) > 1:
        return _GLANCE
    return _FIRST_ENTRY if hunt.dictionary.is_dense else _COARSE_ENTRY


def _backfit(hunt: Hunt, lanes: np.ndarray) -> None:
    """Place each suspect part afresh in turn, for as long as that helps and doubt is left."""
    count, supple = len(hunt.parts), any(len(part.shape) > 1 for part in hunt.parts)
    entry = _WIDER_ENTRY if supple or count == 1 else _SECOND_TRY
    moves: list[Move] = [{i: entry} for i in range(count)]
    # Neighbours may have to change places, or to share a feature differently.
    for i, j in pairwise(range(count * supple)):
        moves += [{i: _SPLITTING, j: Entry(1)}, {j: entry, i: Entry(1)}, {i: entry, j: Entry(1)}]
    idle, suspect = np.zeros(len(hunt.known), int), doubt_of(hunt, lanes).parts
    for move in moves[:count] if count == 1 or hunt.is_wide else moves * _MOST_SWEEPS:
        going = (idle[lanes] < len(moves)) & suspect.any(1)
        lanes, suspect = lanes[going], suspect[going]
        idle[lanes] += 1
        chosen = lanes[suspect[:, list(move)].any(1)]
        if len(chosen) and len(helped := hunt.rebuild(chosen, move)):
            idle[helped], suspect = 0, doubt_of(hunt, lanes).parts
