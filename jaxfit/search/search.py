"""The search for a start: cheap moves for every curve, and dearer ones while a curve is in doubt.

What is done for a lane depends on that lane alone, so it fares the same alone as in any batch.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.problem.problem import Independent
from jaxfit.records import alike
from jaxfit.search.doubt import DOMINANT, is_in_doubt, measure_doubt, measure_strengths
from jaxfit.search.effects import from_plain, start_with_covariates, to_plain, untransform
from jaxfit.search.evidence import no_signal
from jaxfit.search.links import unlink
from jaxfit.search.multistart import Halving, Multistart, Optima, solve_in_range
from jaxfit.search.rows import bin_rows, collapse_lanes, make_surrogate
from jaxfit.search.scoring import Shortlist
from jaxfit.search.structure import OFFSET, bits_of, is_periodic, parts_of
from jaxfit.search.symmetry import find_symmetries

_MEASURE = Run(0, 0, rough=True)
_BINS = (1 << 12, 1 << 16, 1 << 20)  # for long data; the next is tried if these show nothing
_HEIGHT_STEP = 4.0  # curves whose heights are within this factor share a dictionary

_CLOSE = Shortlist(4, margin=6)  # LM seldom makes up more variances than that
_COARSE = Shortlist(4, margin=40)  # but it does where atoms are far apart
_GLANCE = Shortlist(1, share=0.5, narrowness=0.3)  # for each of several parts; none should take two
_BEST, _WIDER, _TWO = Shortlist(1), Shortlist(5), Shortlist(2)
_NARROW = Shortlist(3, narrowness=0.3)  # for one among many
_SPLITTING = Shortlist(5, narrowness=0.6)  # for the first of a pair, to take half of a feature
_MOST_FAILURES = 4  # moves in a row, among many parts
_WORTH_MOVING = 10  # variances; a part that is moved to a spike of noise gains less
_TRIAL, _SMALL, _FULL = Halving(24, 2, 1), Halving(48, 6, 2), Halving(192, 16, 3)
_MOST_ROUNDS, _MOST_SWEEPS, _MOST_SLIPS = 40, 4, 4


class Starts(NamedTuple):
    theta: np.ndarray  # (lanes, p)
    rival: np.ndarray  # NaN, or a distinct optimum that fits about as well


@np.errstate(all="ignore")
def search(
    problem: Independent, known: np.ndarray, seed: int, incumbent: np.ndarray | None = None
) -> Starts:
    """The best start for each lane. `known` is (lanes, p), and NaN where a value is wanted."""
    problem, known = _prepare(problem, known)
    if problem.origin is not None:
        if not problem.origin.traced.parameters.n_covariates:
            best = None if incumbent is None else to_plain(problem, incumbent)
            found = search(untransform(problem), to_plain(problem, known), seed, best)
            return Starts(*(from_plain(problem, values, known) for values in found))
        incumbent = start_with_covariates(
            problem, known, incumbent, lambda part, given: search(part, given, seed).theta
        )
    whole, lanes = make_surrogate(problem), np.arange(len(known))
    theta, rival = known.copy(), np.full(known.shape, np.nan)
    for bins in _BINS:
        for group, multistart in _group_lanes(problem, whole, known, lanes, bins, seed):
            _explore(multistart, None if incumbent is None else incumbent[group])
            theta[group], rival[group] = multistart.best.theta, multistart.incumbents.find_rivals()
        if not len(lanes := _find_hidden_by_bins(whole, theta, lanes, bins)):
            break
        incumbent = theta.copy()
    is_binned = problem.data.y.shape[-1] > _BINS[0]
    return Starts(_move_into_range(problem, whole, theta) if is_binned else theta, rival)


@np.errstate(all="ignore")
def guess(problem: Independent, known: np.ndarray, seed: int) -> np.ndarray:
    """The best candidates as they are drawn, unpolished but for their linear parameters."""
    problem, known = _prepare(problem, known)
    if problem.origin is not None:
        return from_plain(
            problem, guess(untransform(problem), to_plain(problem, known), seed), known
        )
    whole, theta, lanes = make_surrogate(problem), known.copy(), np.arange(len(known))
    for group, multistart in _group_lanes(problem, whole, known, lanes, _BINS[0], seed):
        theta[group] = multistart.draw(np.arange(len(group)), 0, _FULL.drawn)[:, 0]
    return _move_into_range(problem, whole, theta)


def _move_into_range(problem: Independent, whole: Independent, theta: np.ndarray) -> np.ndarray:
    if problem.likelihood.starts_anywhere:
        return theta
    if problem.likelihood.loss is not None and problem.data.scale is None:
        problem = problem.with_data(scale=np.ones(1))  # Any scale tells whether the cost is finite.
    return solve_in_range(problem, whole, theta, _MEASURE).theta


def _prepare(problem: Independent, known: np.ndarray) -> tuple[Independent, np.ndarray]:
    """On the host, with one copy of what all lanes have alike, and the fixed values known."""
    problem = problem.on_host()
    data = problem.data
    weight = None if data.weight is None else collapse_lanes(data.weight)
    problem = problem.with_data(
        x=collapse_lanes(data.x), count=collapse_lanes(data.count), weight=weight
    )
    problem = problem.but(lower=collapse_lanes(problem.lower), upper=collapse_lanes(problem.upper))
    return problem, np.where(problem.free, known, problem.lower)


def _group_lanes(
    problem: Independent,
    whole: Independent,
    known: np.ndarray,
    lanes: np.ndarray,
    bins: int,
    seed: int,
) -> Iterator[tuple[np.ndarray, Multistart]]:
    """A search for each set of these lanes that can share a dictionary's layout."""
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
        yield group, Multistart(true, bin_rows(rough, bins), known[group], height, seed)


def _find_hidden_by_bins(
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


def _explore(multistart: Multistart, incumbent: np.ndarray | None) -> None:
    """Make each move in turn, for the lanes that are still in doubt."""
    every, dictionary = np.arange(len(multistart.known)), multistart.dictionary
    lanes, count = _screen(multistart, every, incumbent), len(multistart.parts)
    # Lanes that pay for their own dictionaries take a longer list, and so pay only once.
    is_once = count == 1 and dictionary.is_dense and not dictionary.is_shared
    first = _WIDER if is_once else _GLANCE if count > 1 else _CLOSE
    if len(lanes):
        shortlist = _COARSE if first is _CLOSE and not dictionary.is_dense else first
        multistart.place(lanes, dict.fromkeys(range(count), shortlist))
    multistart.incumbents.is_given &= multistart.incumbents.is_seconded
    if not count:
        return
    if len(lanes) and len(lanes := lanes[is_in_doubt(multistart, lanes)]):
        _try_without_link(multistart, lanes)
        _resolve_doubts(multistart, lanes, backfits=not is_once)
    lanes = every
    for _ in range(0 if multistart.is_wide else _MOST_SLIPS):
        lanes = multistart.slip(lanes)
    multistart.mirror(every)


def _screen(multistart: Multistart, lanes: np.ndarray, incumbent: np.ndarray | None) -> np.ndarray:
    """The lanes that need the dictionary. Where it is dear, a fit beyond doubt goes without."""
    if incumbent is not None:
        multistart.polish(lanes, incumbent)
        multistart.incumbents.is_given[:] = True
        if multistart.is_wide and multistart.parts:
            lanes = lanes[is_in_doubt(multistart, lanes)]
    elif len(multistart.parts) == 1 and not multistart.dictionary.is_shared:
        multistart.halve(lanes, 0, _TRIAL)
        lanes = lanes[is_in_doubt(multistart, lanes) | ~(multistart.best.explained > DOMINANT)]
        multistart.incumbents.forget(lanes)
    return lanes


def _try_without_link(multistart: Multistart, lanes: np.ndarray) -> None:
    """Where the dictionary can't span a model, search what lies inside its outermost function."""
    if not multistart.dictionary.spans and (inner := unlink(multistart.rough.take(lanes))):
        known = np.where(multistart.linear, np.nan, multistart.known[lanes])
        multistart.polish_shapes(lanes, search(inner, known, multistart.seed).theta)


def _resolve_doubts(multistart: Multistart, lanes: np.ndarray, backfits: bool) -> None:
    """Alternate backfitting and successive halving, until each lane's patience runs out."""
    changed, idle = lanes, np.zeros(len(multistart.known), int)  # rounds that brought nothing
    for turn in range(_MOST_ROUNDS):
        if len(changed) and backfits and (turn == 0 or len(multistart.parts) > 1):
            (_replace_weakest if multistart.is_wide else _backfit)(multistart, changed)
        if not len(lanes := lanes[idle[lanes] < measure_doubt(multistart, lanes).patience]):
            break
        changed = np.unique(multistart.halve(lanes, turn, _FULL if turn else _SMALL))
        idle[lanes] += 1
        idle[changed] = 0


def _replace_weakest(multistart: Multistart, lanes: np.ndarray) -> None:
    """Backfitting for many parts: place the least needed afresh, alone or with a neighbour."""
    count, failures = len(multistart.parts), np.zeros(len(multistart.known), int)  # in a row
    for _ in range(3 * count):
        lanes = lanes[failures[lanes] < min(_MOST_FAILURES, 2 * count - 1)]
        if not len(lanes) or not len(lanes := lanes[is_in_doubt(multistart, lanes)]):
            break
        before = multistart.best.take(lanes).map(np.array)
        # A failed fit may lack errors. Those of its linear parameters alone are a lower bound.
        linear = Optima.of(multistart.solve_linear(lanes, before.theta))
        errors = np.fmax(np.nan_to_num(before.errors, posinf=0), linear.errors)
        strengths = measure_strengths(multistart, before.but(errors=errors))
        each, (rank, is_paired) = np.arange(len(lanes)), np.divmod(failures[lanes], 2)
        weakest = np.argsort(strengths, kind="stable")[each, rank]
        is_beside = abs(np.arange(count) - weakest[:, None]) == 1
        partner = np.where(is_paired, np.where(is_beside, strengths, np.inf).argmin(1), weakest)
        for same in alike(np.c_[weakest, partner]):
            i, j = int(weakest[same[0]]), int(partner[same[0]])
            multistart.place(lanes[same], {i: _NARROW} if i == j else {i: _SPLITTING, j: _BEST})
        has_gained = before.cost - multistart.best.cost[lanes] > _WORTH_MOVING * before.variance
        failures[lanes] = np.where(has_gained, 0, failures[lanes] + 1)


def _backfit(multistart: Multistart, lanes: np.ndarray) -> None:
    """Place each suspect part afresh on what the others leave (Friedman and Stuetzle, 1981)."""
    count, can_move = len(multistart.parts), any(len(part.shape) > 1 for part in multistart.parts)
    several = _WIDER if can_move or count == 1 else _TWO
    moves = [{i: several} for i in range(count)]
    # Neighbours may have to change places, or to share a feature differently.
    for i, j in pairwise(range(count * can_move)):
        moves += [{i: _SPLITTING, j: _BEST}, {j: several, i: _BEST}, {i: several, j: _BEST}]
    if not can_move and not find_symmetries(multistart.rough, multistart.best.theta[0]).alike:
        moves += [{j: _WIDER, i: _BEST} for i, j in pairwise(range(count))]  # or to trade roles
    idle, suspect = np.zeros(len(multistart.known), int), measure_doubt(multistart, lanes).parts
    # Most often two parts have taken one feature, which a single start mends.
    quick = [{0: _BEST}] if count > 1 and can_move else []
    for move in quick + (moves if count == 1 else moves * _MOST_SWEEPS):
        going = (idle[lanes] < len(moves)) & suspect.any(1)
        lanes, suspect = lanes[going], suspect[going]
        idle[lanes] += move not in quick
        chosen = lanes[suspect[:, list(move)].any(1)]
        if len(chosen) and len(helped := multistart.place(chosen, move)):
            idle[helped], suspect = 0, measure_doubt(multistart, lanes).parts
