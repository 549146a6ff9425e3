"""Whether a fit has found more than noise, and whether it has left more than noise.

Both are asked of every fit, so the usual case is settled from the outcome alone.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.problem.problem import Problem
from jaxfit.search.structure import OFFSET, bits_of, graph_of, is_periodic, is_polynomial, parts_of
from jaxfit.search.survey import median
from jaxfit.solvers.assess import Outcome
from jaxfit.tolerances import EXACT, STATIONARY
from jaxfit.tracing.curve import Curve

_MOST_LEFT = 0.75  # of the variance; a fit that leaves more explains next to nothing
_WEAK = 25  # variances; a fit that explains less may well have settled on noise
_PATTERN = 0.2  # a correlation of adjacent residuals, of which a quarter is then not noise
_PATTERN_ERRORS = 2.75  # and its least size in standard errors
_EXCESS = 1.5  # a reduced chi-square, if it is also 4 standard errors above 1

_LEVEL = 1.96  # in normal terms: without a search, noise does better once in 40
_ROWS_PER_PLACE = 5  # each so many rows give a peak, or a wave, one more chance in noise
_OBVIOUS = 3  # times the gain that noise gives; past this, any measure of it would agree
_HUBER = 2  # robust standard deviations; a residual past this costs in proportion to its size


def leaves_signal(problem: Problem, outcome: Outcome[np.ndarray]) -> np.ndarray:
    """Whether each lane's fit leaves so much unexplained that a better one may exist."""
    arrays = (
        outcome.rss,
        outcome.total,
        outcome.cost,
        outcome.used,
        outcome.pattern,
        outcome.rounding,
    )
    lone = len(outcome.rss) == 1  # Python's numbers are quicker than arrays of one.
    rss, total, cost, used, pattern, rounding = [a.item() for a in arrays] if lone else arrays
    doubtful = (rss > _MOST_LEFT * total) | ((total - rss) * used < _WEAK * rss)
    doubtful |= (pattern > _PATTERN) & (pattern * pattern * used > _PATTERN_ERRORS**2)
    if problem.data.weight is not None or problem.likelihood.known_variance:
        doubtful |= (cost > _EXCESS * used) & (cost > used + 4 * (2 * used) ** 0.5)
    return np.array(doubtful & (rss > EXACT * rounding), ndmin=1)


@dataclass(frozen=True)
class _Signal:
    """What a model has beyond its baseline."""

    amplitudes: list[int]  # if the baseline is more than a constant: zeros here leave only that
    baseline: int  # its number of parameters, counting a constant whether or not the model has one
    places: int  # parts that can move about, to wherever the noise looks most like them


_SIGNALS: WeakKeyDictionary[Curve, _Signal] = WeakKeyDictionary()


def _signal(curve: Curve) -> _Signal:
    if (known := _SIGNALS.get(curve)) is not None:
        return known
    linear, graph = np.array(curve.linear), graph_of(curve)
    base, *parts = parts_of(curve, bits_of(~linear), bits_of(linear))
    signal = _Signal([], 1, sum(len(part.shape) > 1 or is_periodic(curve) for part in parts))
    if graph is not None and parts and not any(OFFSET in part.columns for part in parts):
        trend = [j for j in base.columns if j != OFFSET and is_polynomial(graph.columns[j])]
        if any(getattr(graph.columns[j], "on_x", False) for j in trend):
            amplitudes = [j for j in np.flatnonzero(linear).tolist() if j not in trend]
            signal = _Signal(amplitudes, len(trend), signal.places)
    return _SIGNALS.setdefault(curve, signal)


def no_signal(problem: Problem, outcome: Outcome[np.ndarray]) -> np.ndarray:
    """Whether each lane's fit beats its baseline by no more than a search would in pure noise."""
    signal = _signal(problem.curve)
    if len(outcome.rss) == 1 and not signal.amplitudes:
        spare = outcome.used.item() - outcome.theta.shape[1]
        if spare > 20 + 10 * signal.places and 4 * outcome.rss.item() < outcome.total.item():
            return np.zeros(1, bool)
    with np.errstate(all="ignore"):
        return _no_signal(problem, outcome, signal)


def _no_signal(problem: Problem, outcome: Outcome[np.ndarray], signal: _Signal) -> np.ndarray:
    likelihood, spare = problem.likelihood, outcome.used - problem.n_free
    extra = np.maximum(problem.n_free - signal.baseline, 1)
    # Chi-square's quantile, by Wilson and Hilferty, and then the look-elsewhere effect.
    by_chance = extra * (1 - 2 / (9 * extra) + _LEVEL * np.sqrt(2 / (9 * extra))) ** 3
    places = np.minimum(signal.places, (problem.free & problem.curved).sum(-1))
    by_chance = by_chance + 2 * places * np.log(np.maximum(outcome.used / _ROWS_PER_PLACE, 1))

    def gain(before: np.ndarray, after: np.ndarray, lanes: np.ndarray | slice) -> np.ndarray:
        """As a chi-square. Bartlett's factor makes it so for short curves too."""
        estimated = (spare + extra / 2 - 1)[lanes] * np.log(before / after)
        if likelihood.known_variance and likelihood.loss is None:
            return np.where(
                after < _EXCESS * spare[lanes], before - after, np.fmin(before - after, estimated)
            )
        return estimated

    testable = (spare > 0) & (problem.n_free > signal.baseline) & (outcome.total > 0)
    flat = outcome.total <= EXACT * outcome.rounding
    gains = gain(outcome.total, outcome.rss, slice(None))
    closer = np.zeros(len(gains), bool)
    if not likelihood.is_least_squares:
        closer = gains < _OBVIOUS * by_chance
        closer |= likelihood.is_discrete & (outcome.rss > outcome.total / 4)
    if signal.amplitudes:
        sizes, variances = (
            outcome.theta[:, signal.amplitudes],
            outcome.variance[:, signal.amplitudes],
        )
        closer |= ~((sizes**2 / variances).max(1) > _OBVIOUS * by_chance * outcome.dispersion)
    if len(lanes := np.flatnonzero(closer & testable & np.isfinite(outcome.cost))):
        gains[lanes] = gain(
            *_misfits(problem.take(lanes).on_host(), outcome.theta[lanes], signal), lanes
        )
    return (gains < by_chance) & testable | flat & (problem.n_free > signal.baseline)


def _misfits(problem: Problem, theta: np.ndarray, signal: _Signal) -> np.ndarray:
    """The deviances, nearly, of each lane's baseline and of its fit."""
    data, likelihood, live = problem.data, problem.likelihood, problem.data.live()
    y, weight = likelihood.decode(data.y), np.ones((1, 1)) if data.weight is None else data.weight
    if signal.amplitudes:
        off = np.isin(range(theta.shape[1]), signal.amplitudes)
        start = np.where(off, 0, theta)
        held = problem.holding(off | ~np.array(problem.curve.linear), start)
        baseline = problem.curve.values(
            data.x, solve(held, start, Run(30, STATIONARY, rough=True)).theta
        )
    elif likelihood.loss is not None:
        baseline = likelihood.decode(median(data.y, live))[:, None]
    else:
        mass = live * weight**2
        mean = np.where(live, data.y * mass, 0).sum(-1) / np.broadcast_to(mass, y.shape).sum(-1)
        baseline = likelihood.decode(mean)[:, None]
    curves = np.array(np.broadcast_arrays(baseline, problem.curve.values(data.x, theta), y)[:2])
    # Weights from a third of the way to y give a deviance that is right to third order.
    sizes = abs((curves - y) * likelihood.standardised((2 * curves + y) / 3, data.y, weight)[1])
    sizes = np.where(live & (curves != y), sizes, 0)
    if likelihood.loss is None:
        return (sizes**2).sum(-1)
    limit = _HUBER * median(sizes[1], live)[:, None] / 0.6745
    return (np.minimum(sizes, limit) ** 2).sum(-1)
