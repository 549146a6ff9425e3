"""The search for a start: cheap moves for every curve, and dearer ones while a curve is in doubt.

What is done for a lane depends on that lane alone, so it fares the same alone as in any batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.problem.problem import Problem
from jaxfit.records import Lanes
from jaxfit.search.dictionary import Entry
from jaxfit.search.evidence import no_signal
from jaxfit.search.hunt import Hunt, allowed
from jaxfit.search.rows import binned, shared, stand_in
from jaxfit.search.structure import OFFSET, bits_of, graph_of, is_periodic, parts_of

_MEASURE = Run(0, 0, rough=True)
_BINS = (1 << 12, 1 << 16, 1 << 20)  # for long data; the next is tried if these show nothing
_HEIGHT_STEP = 4.0  # curves whose heights are within this factor share a dictionary

_FIRST_ENTRY = Entry(4, margin=6)  # LM seldom makes up more variances than that
_GLANCE = Entry(1, share=0.5)  # for each of several parts; a faint one gets a closer look later
_WIDER_ENTRY = Entry(5)
_MOST_SWEEPS = 4  # through all the parts
_RACES = ((48, 6, 2), (192, 16, 3))  # candidates drawn, raced and finished; the last is repeated
_MOST_RACES = 40

_HINT_OF_PATTERN = 2.5  # standard errors; one sound fit in 300 shows as much
_PATTERN = 4.0
_STRONG = 40  # variances explained; a smaller gain can't hide much that an atom would miss
_ENTANGLED = 300.0  # a variance inflation factor; such parameters tend to have other optima
_OVERLAPPING = 30.0  # the same for a sum of parts, which can share a feature out in several ways
_CLEAR = 6  # standard errors of an amplitude
_FEW_ROWS = 25  # spare ones; with fewer, a wrong optimum shows no pattern

_SETTLED, _DICTIONARY_ONLY = -1, 0  # patience; any more is a number of fruitless races


@dataclass(frozen=True)
class Found(Lanes):
    """Each is (lanes, p)."""

    theta: np.ndarray
    rival: np.ndarray  # NaN, or a distinct optimum that fits about as well


@np.errstate(all="ignore")
def search(
    problem: Problem, known: np.ndarray, seed: int, incumbent: np.ndarray | None = None
) -> Found:
    """The best start for each lane. `known` is (lanes, p), and NaN where a value is wanted."""
    problem, known = _prepared(problem, known)
    whole = stand_in(problem)
    found, lanes = Found(known.copy(), np.full(known.shape, np.nan)), np.arange(len(known))
    for bins in _BINS:
        for group, hunt in _hunts(problem, whole, known, lanes, bins, seed):
            _pursue(hunt, None if incumbent is None else incumbent[group])
            found.theta[group], found.rival[group] = (
                hunt.standings.best.theta,
                hunt.standings.rivals(),
            )
        if not len(lanes := _hidden_by_bins(whole, found.theta, lanes, bins)):
            break
        incumbent = found.theta.copy()
    if problem.data.y.shape[-1] > _BINS[0] and not problem.likelihood.starts_anywhere:
        found = found.but(theta=allowed(problem, whole, found.theta, _MEASURE).theta)
    return found


@np.errstate(all="ignore")
def guess(problem: Problem, known: np.ndarray, seed: int) -> np.ndarray:
    """The best candidates as they are drawn, unpolished but for their linear parameters."""
    problem, known = _prepared(problem, known)
    whole, theta = stand_in(problem), known.copy()
    for group, hunt in _hunts(problem, whole, known, np.arange(len(known)), _BINS[0], seed):
        theta[group] = hunt.drawn(np.arange(len(group)), 0, _RACES[-1][0])[:, 0]
    return (
        theta
        if problem.likelihood.starts_anywhere
        else allowed(problem, whole, theta, _MEASURE).theta
    )


def _prepared(problem: Problem, known: np.ndarray) -> tuple[Problem, np.ndarray]:
    """On the host, with one copy of what all lanes have alike, and the fixed values known."""
    problem = problem.on_host()
    data = problem.data
    weight = None if data.weight is None else shared(data.weight)
    problem = problem.with_data(x=shared(data.x), count=shared(data.count), weight=weight)
    problem = problem.but(lower=shared(problem.lower), upper=shared(problem.upper))
    return problem, np.where(problem.free, known, problem.lower)


def _hunts(
    problem: Problem, whole: Problem, known: np.ndarray, lanes: np.ndarray, bins: int, seed: int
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
    kinds, members = shared(np.c_[octaves, wanted, free]), np.zeros(len(lanes), int)
    if len(kinds) > 1:
        kinds, members = np.unique(kinds, axis=0, return_inverse=True)
    for number, kind in enumerate(kinds):
        group = lanes[members == number]
        true, rough = (p if len(group) == len(known) else p.take(group) for p in (problem, whole))
        yield group, Hunt(true, binned(rough, bins), known[group], _HEIGHT_STEP ** kind[0], seed)


def _hidden_by_bins(whole: Problem, theta: np.ndarray, lanes: np.ndarray, bins: int) -> np.ndarray:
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
    everyone = lanes = np.arange(len(hunt.known))
    parts, standings = hunt.parts, hunt.standings
    if incumbent is not None:
        hunt.polish(everyone, incumbent)
        standings.incumbent[:] = True
    hunt.rebuild(everyone, parts, [_FIRST_ENTRY if len(parts) == 1 else _GLANCE] * len(parts))
    if not parts:
        return
    changed, idle = everyone, np.zeros(len(everyone), int)  # races that have brought nothing
    for turn in range(_MOST_RACES):
        if turn == 0 or len(parts) > 1:
            _backfit(hunt, changed)
        lanes = lanes[idle[lanes] < _patience(hunt, lanes)]
        if not len(lanes):
            break
        changed = np.unique(hunt.race(lanes, turn, *_RACES[min(turn, len(_RACES) - 1)]))
        idle[lanes] += 1
        idle[changed] = 0
    hunt.mirror(everyone)


def _backfit(hunt: Hunt, lanes: np.ndarray) -> None:
    """Place each part afresh in turn, for as long as that helps and doubt is left."""
    parts = hunt.parts
    moves = [[part] for part in parts]
    if len(parts) > 1:  # Neighbours may have to change places, or to share a feature differently.
        moves += [[parts[i], parts[i - 1]] for i in range(1, len(parts))] + [parts[:2]]
    idle = np.zeros(len(hunt.known), int)
    for move in moves * (_MOST_SWEEPS if len(parts) > 1 else 1):
        lanes = lanes[(idle[lanes] < len(moves)) & (_patience(hunt, lanes) > _SETTLED)]
        if not len(lanes):
            break
        idle[lanes] += 1
        idle[hunt.rebuild(lanes, move, [_WIDER_ENTRY, Entry(1)][: len(move)])] = 0


def _patience(hunt: Hunt, lanes: np.ndarray) -> np.ndarray:
    """How long to go on looking for something better than each lane's best."""
    if not len(lanes):
        return lanes
    best, rows = hunt.standings.best.take(lanes), hunt.rows[lanes]
    spare, q = rows - hunt.rough.free[0].sum(), int(hunt.wanted.sum())
    strong, short = ~(best.explained * spare < _STRONG), spare < _FEW_ROWS
    covered, long = hunt.dictionary.covers(rows), 2 + 2 * min(q, 8)
    entangled = best.inflation > (_ENTANGLED if len(hunt.parts) == 1 else _OVERLAPPING)
    if len(hunt.parts) > 1:  # One may be fitting noise, while another does the work of two.
        clear = abs(best.theta) > _CLEAR * best.errors
        entangled |= ~np.all(
            [clear[:, part.columns].any(1) for part in hunt.parts if OFFSET not in part.columns], 0
        )
    # The first reason that applies decides.
    reasons = [
        (best.cost == np.inf, long),
        (best.exact, np.where(best.sound, _SETTLED, 1)),
        (best.pattern > _PATTERN, long),
        (~best.sound & (strong | ~covered), np.where(short & strong, long, 3)),
        (
            ~covered & (best.explained < 1),
            np.where(strong, 1, 2),
        ),  # What is left could hold a larger signal.
        (graph_of(hunt.rough.curve) is None, 2),
        (best.pattern > _HINT_OF_PATTERN, 1),
        (
            (strong | (len(hunt.parts) > 1)) & (short | entangled),
            np.where(covered, _DICTIONARY_ONLY, 1),
        ),
    ]
    patience = np.full(len(lanes), _SETTLED)
    for applies, value in reversed(reasons):
        patience = np.where(applies, value, patience)
    # A sound fit that the dictionary can't beat, from quite another start, has a second opinion.
    confirmed = hunt.standings.incumbent[lanes] & best.sound & (best.cost < np.inf)
    return np.minimum(patience, np.where(confirmed, np.where(covered, _DICTIONARY_ONLY, 2), long))
