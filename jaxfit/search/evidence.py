"""Whether a fit has found more than noise, and whether it has left more than noise.

Both are asked of every fit, so the usual case is settled from the outcome alone.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.problem.problem import Independent, Problem
from jaxfit.records import unbox
from jaxfit.search.rows import collapse_lanes
from jaxfit.search.structure import (
    OFFSET,
    bits_of,
    graph_of,
    is_periodic,
    is_polynomial,
    members,
    parts_of,
)
from jaxfit.search.survey import median, scatter_of_gaps
from jaxfit.solvers.assess import Outcome
from jaxfit.solvers.diagnostics import Values
from jaxfit.tolerances import EXACT, STATIONARY
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.nodes import Node

_MOST_LEFT = 0.75  # of the variance; a fit that leaves more explains next to nothing
_WEAK = 8  # variances for each parameter; what explains less may well have settled on noise
_PATTERN = 0.2  # a correlation of adjacent residuals; they are then a quarter above the noise
_PATTERN_ERRORS = 2.75  # and its least size in standard errors

_LEVEL = 2.1  # in normal terms: with no search, noise does better once in 55
_PEAK_ROWS, _WAVE_ROWS = 5, 1.5  # each so many give a peak, or a wave, one more chance in noise
_FASTER_WAVES = 7  # further chances for each of those, where x is at random and so has no aliases
_OBVIOUS = 3  # times the gain that noise gives; past this, any measure of it would agree
_PLAIN_SHARE = 0.25  # of the variance of counts; noise never leaves so little
_OUTLYING = 3  # median residuals, or 2 standard deviations; a robust fit counts no more than this
_CONSTANT = 1e-6  # how nearly a sum of columns must equal 1, to be a baseline
_TREND = Run(30, STATIONARY, rough=True)


def leaves_signal(problem: Problem, outcome: Outcome[np.ndarray]) -> np.ndarray:
    """Whether each lane's fit leaves so much unexplained that a better one may exist. Unboxed."""
    rss, total, cost, rounding = unbox(outcome.rss, outcome.total, outcome.cost, outcome.rounding)
    lag, dispersion, used = unbox(outcome.autocorrelation, outcome.dispersion, outcome.used)
    p = outcome.theta.shape[1]
    doubtful = (rss > _MOST_LEFT * total) | ((total - rss) * used < _WEAK * p * rss)
    doubtful |= (lag > _PATTERN) & (lag * lag * used > _PATTERN_ERRORS**2)
    if problem.members[0].data.weight is not None or problem.likelihood.known_variance:
        doubtful |= _is_excessive(cost, used)
    # One of several peaks or waves may have missed its own, and leave no pattern that shows it.
    for j, size in _signal_of(problem.curve).features if isinstance(problem, Independent) else ():
        height, variance = unbox(outcome.theta[:, j], outcome.variance[:, j])
        doubtful |= height * height < _WEAK * size * variance * dispersion
    return doubtful & (rss > EXACT * rounding)


def _is_excessive(chi_square: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Whether it is half as much again as it should be, and 4 standard errors too."""
    return (chi_square > 1.5 * rows) & (chi_square > rows + 4 * (2 * rows) ** 0.5)


@dataclass(frozen=True, eq=False)
class _Signal:
    """What a model has beyond its baseline."""

    amplitudes: list[int]  # if the baseline is more than a constant: zeros here leave only that
    baseline: int  # its number of parameters, counting a constant whether or not the model has one
    places: int  # parts that can move about, to wherever the noise looks most like them
    rows_per_place: float
    features: list[tuple[int, int]]  # among several parts: its amplitude and parameter count


_SIGNALS: WeakKeyDictionary[Curve, _Signal] = WeakKeyDictionary()


def _signal_of(curve: Curve) -> _Signal:
    return _SIGNALS.get(curve) or _SIGNALS.setdefault(curve, _read(curve))


def _read(curve: Curve) -> _Signal:
    linear, graph, waves = np.array(curve.linear), graph_of(curve), is_periodic(curve)
    base, *parts = parts_of(curve, bits_of(~linear), bits_of(linear))
    mobile = [part for part in parts if len(part.shape) > 1 or waves]
    scaled = [
        p for p in mobile if len(parts) > 1 and len(p.columns) == 1 and OFFSET not in p.columns
    ]
    places, features = len(mobile), [(part.columns[0], len(part.shape) + 1) for part in scaled]
    rows = _WAVE_ROWS if waves and graph is not None else _PEAK_ROWS
    if graph is not None and parts and not any(OFFSET in part.columns for part in parts):
        trend = [j for j in base.columns if j != OFFSET and is_polynomial(graph.columns[j])]
        if any(isinstance(graph.columns[j], Node) for j in trend):
            amplitudes = [j for j in members(bits_of(linear)) if j not in trend]
            return _Signal(amplitudes, len(trend), places, rows, features)
    return _Signal([], 1, places, rows, features)


def has_trend_as_baseline(curve: Curve) -> bool:
    """If not, a fit's sums tell `no_signal` all that it needs of least squares."""
    return bool(_signal_of(curve).amplitudes)


def no_signal(problem: Independent, outcome: Outcome[np.ndarray]) -> np.ndarray:
    """Whether each lane's fit beats its baseline by no more than a search would in pure noise."""
    signal = _signal_of(problem.curve)
    if len(outcome.rss) == 1 and _is_plain_signal(problem, outcome, signal):
        return np.zeros(1, bool)
    return _no_signal(problem, outcome, signal)


def _is_plain_signal(problem: Independent, outcome: Outcome[np.ndarray], signal: _Signal) -> bool:
    """Whether a lone lane passes `_no_signal`, whatever its x and its bounds."""
    rss, total, used, rounding = unbox(outcome.rss, outcome.total, outcome.used, outcome.rounding)
    likelihood, p = problem.likelihood, outcome.theta.shape[1]
    if signal.amplitudes or not used > p or not total > EXACT * rounding:
        return False
    needed, share = _most_by_chance(signal, int(used), p), 1
    if not likelihood.is_least_squares:
        needed, share = _OBVIOUS * needed, _PLAIN_SHARE
    if likelihood.known_variance and total - rss < needed:
        return False
    return bool(rss < total * min(share, math.exp(-needed / (used - p - 0.5))))


@lru_cache
def _most_by_chance(signal: _Signal, used: int, p: int) -> float:
    return float(_gain_by_chance(signal, used, max(p - signal.baseline, 1), signal.places, 1))


def _gain_by_chance(
    signal: _Signal, used: Values, extra: Values, places: Values, scatter: Values
) -> np.ndarray:
    """Chi-square's quantile, by Wilson and Hilferty, and then the look-elsewhere effect."""
    quantile = extra * (1 - 2 / (9 * extra) + _LEVEL * np.sqrt(2 / (9 * extra))) ** 3
    chances = used / signal.rows_per_place
    if signal.rows_per_place == _WAVE_ROWS:
        chances = chances * (1 + _FASTER_WAVES * scatter)
    return quantile + 2 * places * np.log(np.maximum(chances, 1))


@np.errstate(all="ignore")
def _no_signal(problem: Independent, outcome: Outcome[np.ndarray], signal: _Signal) -> np.ndarray:
    likelihood, used = problem.likelihood, collapse_lanes(outcome.used)
    spare = used - problem.n_free
    extra = np.maximum(problem.n_free - signal.baseline, 1)
    places = np.minimum(signal.places, (problem.free & problem.curved).sum(-1))
    may_alias = signal.rows_per_place == _WAVE_ROWS and not problem.is_long
    scatter = scatter_of_gaps(np.asarray(problem.data.x)[:, 0]) if may_alias else 0
    by_chance = _gain_by_chance(signal, used, extra, places, scatter)

    def gain(before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """As a chi-square. Bartlett's factor makes it so for short curves too."""
        estimated = (spare + extra / 2 - 1) * np.log(before / after)
        if not likelihood.known_variance or likelihood.loss is not None:
            return estimated
        return np.where(_is_excessive(after, spare), estimated, before - after)

    before, after = outcome.total, outcome.rss
    # Those sums tell it only for least squares and a constant, or where the answer is obvious.
    gains = gain(before, after)
    unclear = (gains < _OBVIOUS * by_chance) & (not likelihood.is_least_squares)
    unclear |= likelihood.is_discrete & (after > _PLAIN_SHARE * before)
    if signal.amplitudes:
        sizes = (outcome.theta**2 / outcome.variance)[:, signal.amplitudes].max(1)
        unclear |= ~(sizes > _OBVIOUS * by_chance * outcome.dispersion)
    if len(lanes := np.flatnonzero(unclear & np.isfinite(outcome.cost))):
        part, before, after = problem.take(lanes).on_host(), before.copy(), after.copy()
        before[lanes], after[lanes] = _deviances(part, outcome.theta[lanes], signal)
        gains = gain(before, after)
    is_flat = outcome.total <= EXACT * outcome.rounding
    is_weak = (gains < by_chance) & (spare > 0)
    return (is_weak | is_flat) & (problem.n_free > signal.baseline)


def find_baseline(problem: Independent, theta: np.ndarray) -> np.ndarray:
    """Each lane's parameters with the signal taken away, as far as the linear ones can do that."""
    signal, linear = _signal_of(problem.curve), np.array(problem.curve.linear)
    if signal.amplitudes:
        return np.where(np.isin(range(theta.shape[1]), signal.amplitudes), 0, theta)
    live = problem.data.live()[:, None]
    values, columns = (
        problem.curve.values(problem.data.x, theta),
        problem.curve.gradients(problem.data.x, theta)[0],
    )
    columns = np.nan_to_num(columns[:, linear] * live, posinf=0, neginf=0)
    ones = (np.linalg.pinv(columns.mT) @ (1.0 * live).mT)[..., 0]  # the mix that makes a constant
    is_constant = abs(ones[:, None] @ columns - live).max(-1) < _CONSTANT
    level = np.where(live[:, 0], values, 0).sum(-1, keepdims=True) / live.sum(-1)
    baseline = theta.copy()
    baseline[:, linear] = np.where(is_constant, ones * level, 0)
    return baseline


def _deviances(problem: Independent, theta: np.ndarray, signal: _Signal) -> np.ndarray:
    """Of each lane's baseline, and of its fit, nearly."""
    shape, likelihood = (len(theta), problem.data.y.shape[-1]), problem.likelihood
    data = problem.data.but(y=np.broadcast_to(problem.data.y, shape))  # Folds share one y.
    live = np.broadcast_to(data.live(), shape)
    y, weight = likelihood.decode(data.y), np.ones((1, 1)) if data.weight is None else data.weight
    if signal.amplitudes:
        off = np.isin(range(theta.shape[1]), signal.amplitudes)
        start = np.where(off, 0, theta)
        trend = solve(problem.holding(off | ~np.array(problem.curve.linear), start), start, _TREND)
        baseline = problem.curve.values(data.x, trend.theta)
    elif likelihood.loss is not None:
        baseline = likelihood.decode(median(data.y, live))[:, None]
    else:
        mass = live * weight**2
        baseline = likelihood.decode(np.average(np.where(live, data.y, 0), -1, mass, keepdims=True))
    curves = np.array(np.broadcast_arrays(baseline, problem.curve.values(data.x, theta)))
    curves = likelihood.observable(data, curves)
    # Weights from a third of the way to y give a deviance that is right to third order.
    sizes = abs((curves - y) * likelihood.standardised((2 * curves + y) / 3, data.y, weight)[1])
    sizes = np.where(live & (curves != y), sizes, 0)
    if likelihood.loss is not None:
        sizes = np.minimum(sizes, _OUTLYING * median(sizes[1], live)[:, None])
    return (sizes**2).sum(-1)
