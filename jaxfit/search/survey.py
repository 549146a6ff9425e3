"""The places, widths and frequencies that candidates are aimed at: of a signal, or of x alone.

Every lane gets the same random numbers, so that its candidates don't depend on the other lanes.
"""

from functools import cached_property

import numpy as np
from numpy.random import Generator

from jaxfit.problem.data import Data

N_PROBES = 4  # an anchor, a point one width from it, and the lowest and highest x
_PER_CYCLE = 4  # frequencies in a periodogram, for each further cycle across the range
_MOST_CELLS = 1 << 19  # of the grid that a periodogram is taken on
_BUMP_POWER = 8  # of a bump's significance: one of 6 sigma then outweighs thousands of noise's
_UNPROMPTED = 0.2  # the share of frequencies that are drawn with no regard to the periodogram
_RUN = 128  # candidates
_WIDEST = 1.5  # ranges of x; a wider feature looks like a polynomial


class Blind:
    """A survey of x alone, for candidates that must suit any signal of about this height."""

    def __init__(self, data: Data[np.ndarray], height: float) -> None:
        usable = is_placed(data)
        self.height, self.n = np.full((1, 1), height), usable.sum(-1, keepdims=True)
        self.x = np.sort(np.where(usable[:, None], data.x, np.inf)).swapaxes(0, 1)

    def probes(self, random: Generator, count: int, plain: int) -> np.ndarray:
        """Points of shape (predictors, N_PROBES, lanes, count), spread evenly over all scales."""
        k = len(self.x)
        *places, scale = _evenly_spread(random, k + 1, count)
        place = np.array(places)[:, None]
        # It takes more narrow features than wide ones to cover the range.
        finest = 0.5 * np.maximum(self.n, 2) ** (-1 / k)
        share = finest * (_WIDEST / finest) ** (scale**1.5)
        step = share * np.where(place < 0.5, 1, -1)
        low, high = self._quantiles(np.zeros((k, 1, 1))), self._quantiles(np.ones((k, 1, 1)))
        # Half are placed by rank, as suits x on a log scale, and half by distance.
        by_rank = random.random(count) < 0.5
        anchor = np.where(by_rank, self._quantiles(place), low + place * (high - low))
        beside = self._quantiles(np.clip(place + step, 0, 1))
        beside = np.where(by_rank & (beside != anchor), beside, anchor + step * (high - low))
        return np.stack(np.broadcast_arrays(anchor, beside, low, high), 1)

    def cycles(self, random: Generator, count: int, plain: int) -> np.ndarray:
        """Numbers of cycles across the range, up to Nyquist's limit, and mostly low."""
        return 0.25 + self.n / 2 * _evenly_spread(random, 1, count)[0] ** 2.5

    def _quantiles(self, place: np.ndarray) -> np.ndarray:
        rank = place * np.maximum(self.n - 1, 0)
        below, above = (
            np.take_along_axis(self.x, side(rank).astype(int), -1) for side in (np.floor, np.ceil)
        )
        return below + (above - below) * (rank % 1)


class Survey:
    """A signal on the scale of y, such as some residuals, for each lane and in order of x."""

    def __init__(self, data: Data[np.ndarray], signal: np.ndarray) -> None:
        live, signal = data.live(), np.atleast_2d(signal)
        x = np.where(live[:, None], data.x, np.inf)  # Rows that don't count go to the end.
        order = np.lexsort(x.swapaxes(0, 1))
        mass = np.where(live, 1.0 if data.weight is None else data.weight**2, 0)
        self._mass, self.signal = (
            np.take_along_axis(np.where(live, a, 0), order, -1) for a in (mass, signal)
        )
        self.n, self.live = live.sum(-1, keepdims=True), self._mass > 0
        x = np.take_along_axis(x, order[:, None], -1)
        self.x = np.where(self.live[:, None], x, x[..., :1])
        self.centred = (self.signal - self._mean(self.signal)) * self.live
        self.height = abs(self.signal).max(-1, keepdims=True)

    def probes(self, random: Generator, count: int, plain: int) -> np.ndarray:
        """Points of shape (predictors, N_PROBES, lanes, count). The first `plain` aren't random."""
        low, high = (end.T[..., None] for end in (self.x.min(-1), self.x.max(-1)))
        deviation = abs(self.signal - median(self.signal, self.live)[:, None]) * self.live
        k, peak = len(low), deviation.argmax(-1)[:, None]
        upper_half = (deviation > deviation.max(-1, keepdims=True) / 2).sum(-1, keepdims=True)
        anywhere, elsewhere = (random.random((2, 1, count)) * self.n).astype(int)
        finest = 0.5 * np.maximum(self.n, 2) ** (-1 / k)
        any_share = finest * (_WIDEST / finest) ** random.random(count)
        bump, bump_rows = self._bumps(random, count)
        # Each style has an anchor's row, and a second row or else a share of the range.
        styles: list[tuple] = [
            (peak, peak, 0.6 * (np.maximum(upper_half, 1) / self.n) ** (1 / k)),
            (self._way_up(0.5), self._way_up(0.75), any_share),
            (0, 0, 1 / 3),
            (bump + bump_rows // 2, bump if k == 1 else bump + bump_rows // 2, any_share),
            (outlying := _draw(random, deviation**2 * self._mass, count), outlying, any_share),
            (anywhere, elsewhere, any_share),
        ]
        style = random.integers(0, len(styles), count)
        style[:plain] = np.arange(plain) % 3
        first, second, share = (np.choose(style, each) for each in zip(*styles, strict=True))
        anchor, beside = (
            np.take_along_axis(self.x, rows[:, None], -1).swapaxes(0, 1) for rows in (first, second)
        )
        inwards = np.where(anchor - low < high - anchor, high - low, low - high)
        beside = np.where(beside != anchor, beside, anchor + share * inwards)
        return np.stack(np.broadcast_arrays(anchor, beside, low, high), 1)

    def cycles(self, random: Generator, count: int, plain: int) -> np.ndarray:
        """Likely numbers of cycles across the range of x, of shape (lanes, count)."""
        drawn = _draw(random, self._power**1.5, count) + random.uniform(-0.5, 0.5, count)
        unprompted = (_PER_CYCLE * self.n / 2) ** random.random(count)
        drawn = np.where(random.random(count) < _UNPROMPTED, unprompted, drawn)
        drawn[:, :plain] = self._power.argmax(-1)[:, None]
        return drawn / _PER_CYCLE

    @property
    def has_wave(self) -> np.ndarray:
        """Whether one frequency stands out more than it would in noise."""
        return self._power.mean(-1) * (np.log(self._power.shape[-1]) + 2) < 1

    def _mean(self, values: np.ndarray) -> np.ndarray:
        total = np.maximum(self._mass.sum(-1, keepdims=True), np.finfo(float).tiny)
        return (values * self._mass).sum(-1, keepdims=True) / total

    def _way_up(self, level: float) -> np.ndarray:
        """The row at which the signal, if it is a step, has gone this share of the way up."""
        signal = self.centred
        low, high = signal.min(-1, keepdims=True), signal.max(-1, keepdims=True)
        rising = signal[:, :1] < np.take_along_axis(signal, np.maximum(self.n - 1, 0), -1)
        before = ((signal < low + level * (high - low)) == rising) & self.live
        return np.minimum(before.sum(-1, keepdims=True), self.n - 1)

    def _bumps(self, random: Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The first rows and the lengths of some runs whose means stand out from the noise."""
        n = self.signal.shape[-1]
        lengths = 1 << np.arange(n.bit_length())
        firsts = [np.arange(0, n - length + 1, max(length // 2, 1)) for length in lengths]
        first, length = np.concatenate(firsts), np.repeat(lengths, [len(f) for f in firsts])
        totals = (
            np.cumsum(np.pad(a, [(0, 0), (1, 0)]), -1)
            for a in (self.centred * self._mass, self._mass)
        )
        excess, mass = (total[:, first + length] - total[:, first] for total in totals)
        significance = np.where((first + length <= self.n) & (mass > 0), abs(excess) / mass**0.5, 0)
        significance /= significance.max(-1, keepdims=True)
        drawn = _draw(random, significance**_BUMP_POWER, count)
        return first[drawn], length[drawn]

    @cached_property
    def _power(self) -> np.ndarray:
        """Each lane's periodogram, less any trend, and scaled to peak at 1."""
        x = self.x[:, 0]
        with np.errstate(all="ignore"):
            low = x.min(-1, keepdims=True)
            place = np.nan_to_num((x - low) / (x.max(-1, keepdims=True) - low))
            ramp = place - self._mean(place)
            slope = np.nan_to_num(self._mean(ramp * self.centred) / self._mean(ramp * ramp))
        values = (self.centred - slope * ramp) * self._mass
        if len(place) == 1:
            return _periodogram(place[0], values)
        each = [_periodogram(*lane)[0] for lane in zip(place, values[:, None], strict=True)]
        return np.array([np.pad(power, (0, max(map(len, each)) - len(power))) for power in each])


def _periodogram(place: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Of values (lanes, rows) at places from 0 to 1."""
    gaps = np.diff(np.unique(np.r_[0, place, 1]))
    steps = gaps / gaps.min()
    # On an even grid, even one with holes, higher frequencies are aliases. Otherwise they aren't.
    even = abs(steps - steps.round()).max() < 0.02 and steps.mean() < 20
    cells = round(steps.sum()) if even else int(min(4 / np.median(gaps), 32 * len(gaps)))
    cells = min(max(cells, 2), _MOST_CELLS)
    grid = sums_by_cell(np.rint(place * cells).astype(int), values, cells + 1)
    limit = _PER_CYCLE * cells // (2 if even else 4)
    power = abs(np.fft.rfft(grid, _PER_CYCLE * cells)[:, :limit]) ** 2
    power[:, 0] = 0
    return power / np.maximum(power.max(-1, keepdims=True), np.finfo(float).tiny)


def sums_by_cell(cells: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Each lane's values added up in `count` cells. Lanes may share either array."""
    cells, values = np.broadcast_arrays(cells, values)
    flat = cells + count * np.arange(len(cells))[:, None] if len(cells) > 1 else cells
    return np.bincount(flat.ravel(), values.ravel(), len(cells) * count).reshape(-1, count)


def is_placed(data: Data[np.ndarray]) -> np.ndarray:
    """The rows that have an x, whatever their weights."""
    return np.isfinite(data.x).all(1) & (np.arange(data.x.shape[-1]) < data.count[:, None])


def median(values: np.ndarray, live: np.ndarray, skip: int | np.ndarray = 0) -> np.ndarray:
    """Of the live values along the last axis, but for the `skip` smallest."""
    ordered = np.sort(values if live.all() else np.where(live, values, np.inf))
    twice = np.broadcast_to(np.clip(live.sum(-1) + skip - 1, 0, 2 * live.sum(-1) - 2), len(ordered))
    lanes = np.arange(len(ordered))
    return (ordered[lanes, twice // 2] + ordered[lanes, (twice + 1) // 2]) / 2


def _draw(random: Generator, weights: np.ndarray, count: int) -> np.ndarray:
    """Column numbers for each row of `weights`, in proportion to them."""
    lanes, n = weights.shape
    lane = np.arange(lanes)[:, None]
    totals = np.cumsum(np.nan_to_num(weights, posinf=0), -1)
    shares = np.where(totals[:, -1:] > 0, totals / totals[:, -1:], 1)
    drawn = np.searchsorted((shares + lane).ravel(), random.random(count) + lane, "right")
    return np.clip(drawn - n * lane, 0, n - 1)


def _evenly_spread(random: Generator, dimensions: int, count: int) -> np.ndarray:
    """Points in the unit cube that leave smaller holes than random ones: a Kronecker sequence."""
    ratio = 2.0
    for _ in range(20):  # the golden ratio's counterpart in these dimensions
        ratio = (1 + ratio) ** (1 / (dimensions + 1))
    steps = ratio ** -np.arange(1.0, dimensions + 1)[:, None]
    # Shuffled, to be independent of other draws, but in runs, so that the first ones are even too.
    order = np.argsort(np.arange(count) // _RUN + random.random(count))
    return (random.random((dimensions, 1)) + steps * order) % 1
