"""A robust loss's scale, from the residuals.

One scale serves all the rows, unless some are plainly noisier than the rest. Those would all be
taken for outliers, so their scale is raised by the factor base + by_curve * |f| + by_x * x.
"""

from collections.abc import Callable

import numpy as np

from jaxfit.problem.estimators import Noise
from jaxfit.problem.problem import Independent, Problem
from jaxfit.search.survey import median

SCALE_NAMES = ("scale", "base", "by_curve", "by_x")
_NORMAL_MEDIAN = 0.6745  # of an absolute value, in standard deviations
_LEAST_SCALE = 1e-10  # of the data's size, so that an exact fit still has one
_FEWEST_ROWS = 8  # whose median can stand a few outliers
_MEDIAN_ERROR = 1.17  # of the logarithm of the median of n absolute residuals, times sqrt(n)
_PLAIN = 3.5  # such errors, which even noise passes in about one fit of 1,000
_MATTERS = 2  # times the noise; with less, a loss of 95% efficiency still has most of that


def estimate_scale(problem: Problem, theta: np.ndarray) -> np.ndarray:
    loss = problem.likelihood.loss
    assert loss is not None
    sizes, live = pool(problem, theta, lambda member, _: abs(member.data.y * member.data.weights))
    least = _LEAST_SCALE * np.max(sizes, -1, where=live, initial=1e-140)
    residuals = pool(problem, theta, Independent.residuals)[0]
    return loss.tuning * np.fmax(robust_deviation(residuals, live, problem.n_fitted), least)


def robust_deviation(residuals: np.ndarray, live: np.ndarray, n_fitted: int) -> np.ndarray:
    """median|r| / 0.6745, but for the p - 1 least, which the fit used (Hill and Holland, 1977)."""
    return median(abs(residuals), live, max(n_fitted - 1, 0)) / _NORMAL_MEDIAN


def estimate_growth(problem: Problem, theta: np.ndarray) -> dict[str, np.ndarray]:
    """From one held scale: a line through the noise in the two halves of |f|, or of x."""
    first, lanes = problem.members[0], len(theta)
    growth = {"base": np.ones(lanes), "by_curve": np.zeros(lanes), "by_x": np.zeros(lanes)}
    if first.measured.is_correlated or first.data.x_sigma is not None:
        return growth
    assert first.likelihood.loss is not None and first.data.scale is not None
    residuals, live = pool(problem, theta, Independent.residuals)
    usual = first.data.scale / first.likelihood.loss.tuning * _NORMAL_MEDIAN
    sizes, live, strongest = abs(residuals), np.broadcast_to(live, residuals.shape), _PLAIN
    # A misfit, or a run of outliers to one side, leaves the steps between neighbours as they were.
    steps = abs(np.diff(residuals, prepend=residuals[:, 1:2])) / 2**0.5
    for name, read in (("by_curve", _read_curve), ("by_x", _read_x)):
        key = np.broadcast_to(pool(problem, theta, read)[0], live.shape)
        is_high = _split(key, live)
        halves = live & ~is_high, live & is_high
        counts = np.array([half.sum(-1) for half in halves])
        noises = np.array([np.fmin(median(sizes, half), median(steps, half)) for half in halves])
        ratio = noises.max(0) / np.fmin(*(median(sizes, half) for half in halves))
        evidence = np.log(ratio) / (_MEDIAN_ERROR * np.sqrt((1 / counts).sum(0)))
        is_best = (evidence > strongest) & (ratio > _MATTERS) & (counts >= _FEWEST_ROWS).all(0)
        if not (is_best := is_best & (noises.max(0) > usual)).any():
            continue
        places = np.array([median(key, half) for half in halves])
        slope = (noises[1] - noises[0]) / (places[1] - places[0]) / usual
        line = dict.fromkeys(growth, 0) | {"base": noises[0] / usual - slope * places[0]}
        growth = {k: np.where(is_best, a, growth[k]) for k, a in (line | {name: slope}).items()}
        strongest = np.where(is_best, evidence, strongest)
    return growth


def _split(key: np.ndarray, live: np.ndarray) -> np.ndarray:
    """The rows in the upper half of the key's range, as long as each half has a few."""
    ordered, last = np.sort(np.where(live, key, np.inf)), live.sum(-1, keepdims=True) - 1

    def at(rank: np.ndarray) -> np.ndarray:
        return np.take_along_axis(ordered, np.clip(rank, 0, last.clip(0)), -1)

    lowest, highest = at(0 * last + _FEWEST_ROWS - 1), at(last - _FEWEST_ROWS + 1)
    middle = np.minimum((ordered[:, :1] + at(last)) / 2, highest)
    return (key >= middle) & (key > lowest)


def _read_curve(member: Independent, theta: np.ndarray) -> np.ndarray:
    return abs(member.measured.values(theta))


def _read_x(member: Independent, theta: np.ndarray) -> np.ndarray:
    return member.data.x[:, 0]


def hold_scale(member: Independent, theta: np.ndarray, noise: Noise) -> Independent:
    member = member.with_data(scale=noise["scale"])
    if "base" not in noise or not ((noise["base"] != 1) & np.isfinite(noise["base"])).any():
        return member
    base, by_curve, by_x = (noise[name][:, None] for name in SCALE_NAMES[1:])
    factors = base + by_curve * _read_curve(member, theta) + by_x * _read_x(member, theta)
    return member.with_data(limits=np.fmax(factors, 1)[:, None])


def pool(
    problem: Problem, theta: np.ndarray, read: Callable[[Independent, np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """A value for each row, and whether it counts. Joined curves lie end to end in one lane."""
    if isinstance(problem, Independent):
        return read(problem, theta), problem.data.live()
    each = []
    for member, own in zip(problem.members, problem.place(theta), strict=True):
        values, live, _ = np.broadcast_arrays(read(member, own), member.data.live(), own[:, :1])
        each.append(values[live])
    pooled = np.concatenate(each)[None]
    return pooled, np.ones(pooled.shape, bool)
