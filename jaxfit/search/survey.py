"""The places, widths and frequencies that candidates are aimed at: of a signal, or of x alone.

Every lane gets the same random numbers, so that its candidates don't depend on the other lanes.
"""

import numpy as np
from numpy.random import Generator

from jaxfit.problem.data import Data

_PER_CYCLE = 4  # frequencies in a periodogram, for each further cycle across the range
_MOST_CELLS = 1 << 19  # of the grid that a periodogram is taken on
_REACH = 2  # further cycles in each typical gap of x, if x is at random
_ENOUGH_GAPS = 20  # with fewer, some fast wave fits any data by chance
_SHARPNESS = 8  # the power of a feature's significance by which it is drawn; noise seldom is
_AIMED = 0.7  # the share of candidates that are aimed at a feature, and not drawn blind
_RUN = 128  # candidates; any whole number of such runs is evenly spread
_WIDEST = 1.5  # ranges of x; a wider feature looks like a polynomial


class Coverage:
    """A survey of x alone, for candidates that must suit any signal of about this height."""

    def __init__(self, data: Data[np.ndarray], height: np.ndarray | float) -> None:
        placed = is_placed(data)
        self.height, self._n = height, placed.sum(-1, keepdims=True)
        self._ordered = np.sort(np.where(placed[:, None], data.x, np.inf)).swapaxes(0, 1)

    def probes(self, random: Generator, count: int) -> np.ndarray:
        """An anchor, a point one width from it, and the lowest and highest x.

        They have the shape (predictors, 4, lanes, count), and cover all places and scales evenly.
        """
        k = len(self._ordered)
        *places, scale = _spread_evenly(random, k + 1, count)
        place = np.array(places)[:, None]
        # It takes more narrow features than wide ones to cover the range.
        finest = 0.5 * np.maximum(self._n, 2) ** (-1 / k)
        step = finest * (_WIDEST / finest) ** (scale**1.5) * np.where(place < 0.5, 1, -1)
        low, high = (self._quantiles(np.full((k, 1, 1), end)) for end in (0, 1))
        # Half are placed by rank, as suits x on a log scale, and half by distance.
        by_rank = random.random(count) < 0.5
        anchor = np.where(by_rank, self._quantiles(place), low + place * (high - low))
        beside = self._quantiles(np.clip(place + step, 0, 1))
        beside = np.where(by_rank & (beside != anchor), beside, anchor + step * (high - low))
        return np.stack(np.broadcast_arrays(anchor, beside, low, high), 1)

    def cycles(self, random: Generator, count: int, along: int = 0) -> np.ndarray:
        """Numbers of cycles across the range, (lanes, count): mostly few, but up to Nyquist's."""
        return 0.25 + self._n / 2 * _spread_evenly(random, 1, count)[0] ** 2.5

    def _quantiles(self, place: np.ndarray) -> np.ndarray:
        rank = place * np.maximum(self._n - 1, 0)
        sides = np.floor(rank).astype(int), np.ceil(rank).astype(int)
        below, above = (np.take_along_axis(self._ordered, side, -1) for side in sides)
        return below + (above - below) * (rank % 1)


class Survey(Coverage):
    """A signal on the scale of y, such as some residuals, for each lane and in order of x."""

    def __init__(self, data: Data[np.ndarray], signal: np.ndarray) -> None:
        live = data.live()
        mass = np.where(live, data.weights**2, 0)
        order = np.lexsort(np.where(is_placed(data), data.x.swapaxes(0, 1), np.inf))
        self._mass = np.take_along_axis(mass, order, -1)
        self.signal = np.take_along_axis(np.where(live, signal, 0), order, -1)
        self.centred = (self.signal - self._mean(self.signal)) * (self._mass > 0)
        super().__init__(data, abs(self.signal).max(-1, keepdims=True))
        x = np.take_along_axis(data.x, order[:, None], -1)
        self._x = np.where(np.arange(x.shape[-1]) < self._n[:, None], x, x[..., :1])

    def probes(self, random: Generator, count: int) -> np.ndarray:
        """Most are at a run of rows whose mean stands out: at its middle, and at its start."""
        blind, (first, length) = super().probes(random, count), self._draw_bumps(random, count)
        edge, below, above = (
            np.take_along_axis(self._x, rows[:, None], -1).swapaxes(0, 1)
            for rows in (first, first + (length - 1) // 2, first + length // 2)
        )
        anchor = (below + above) / 2 if len(edge) == 1 else above
        has_width = (edge != anchor) & (len(anchor) == 1)
        beside = np.where(has_width, edge, anchor + blind[:, 1] - blind[:, 0])
        aimed = np.stack(np.broadcast_arrays(anchor, beside, blind[:, 2], blind[:, 3]), 1)
        return np.where(random.random(count) < _AIMED, aimed, blind)

    def cycles(self, random: Generator, count: int, along: int = 0) -> np.ndarray:
        """Most are at a peak of the periodogram, along that predictor."""
        peaks = _draw(random, self._power(along) ** (_SHARPNESS / 2), count)
        aimed = (peaks + random.uniform(-0.5, 0.5, count)) / _PER_CYCLE
        return np.where(random.random(count) < _AIMED, aimed, super().cycles(random, count))

    def has_wave(self) -> np.ndarray:
        """Whether one frequency stands out more than it would in noise."""
        power = self._power(0)
        return power.mean(-1) * (np.log(power.shape[-1]) + 2) < 1

    def _mean(self, values: np.ndarray) -> np.ndarray:
        total = np.maximum(self._mass.sum(-1, keepdims=True), np.finfo(float).tiny)
        return (values * self._mass).sum(-1, keepdims=True) / total

    def _draw_bumps(self, random: Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The first rows and the lengths of some runs, drawn by their significance."""
        n = self.signal.shape[-1]
        lengths = [1 << bit for bit in range(n.bit_length())]
        firsts = [np.arange(0, n - length + 1, max(length // 2, 1)) for length in lengths]
        first, length = np.concatenate(firsts), np.repeat(lengths, [len(f) for f in firsts])

        def in_runs(values: np.ndarray) -> np.ndarray:
            totals = np.cumsum(np.pad(values, [(0, 0), (1, 0)]), -1)
            return totals[:, first + length] - totals[:, first]

        significance = abs(in_runs(self.centred * self._mass)) / np.sqrt(in_runs(self._mass))
        significance = np.nan_to_num(significance, posinf=0) * (first + length <= self._n)
        drawn = _draw(random, (significance / significance.max(-1)[:, None]) ** _SHARPNESS, count)
        return first[drawn], length[drawn]

    @np.errstate(all="ignore")
    def _power(self, along: int) -> np.ndarray:
        """Each lane's periodogram, less any trend, and scaled to peak at 1."""
        x = self._x[:, along]
        place = np.nan_to_num((x - x.min(-1)[:, None]) / np.ptp(x, -1)[:, None])
        ramp = place - self._mean(place)
        slope = np.nan_to_num(self._mean(ramp * self.centred) / self._mean(ramp * ramp))
        values = (self.centred - slope * ramp) * self._mass
        if len(place) == 1:
            return _periodogram(place[0], values)
        each = [_periodogram(*lane)[0] for lane in zip(place, values[:, None], strict=True)]
        longest = max(map(len, each))
        return np.array([np.pad(power, (0, longest - len(power))) for power in each])


def _periodogram(place: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`|sum(values * exp(-2 pi i f place))|**2` (Schuster, 1898), by an FFT on a grid of 0 to 1."""
    gaps = np.diff(np.unique(np.r_[0, place, 1]))
    steps = gaps / gaps.min()
    # On an even grid, even one with holes, higher frequencies are aliases. Otherwise they aren't.
    even = abs(steps - steps.round()).max() < 0.02 and steps.mean() < 20
    # The more the gaps scatter, the less such a frequency resembles a lower one.
    reach = 1 + _REACH * float(scatter_of_gaps(place))
    cells = round(steps.sum()) if even else int(min(4 * reach / np.median(gaps), 32 * len(gaps)))
    cells = min(max(cells, 2), _MOST_CELLS)
    grid = sums_by_cell(np.rint(place * cells).astype(int), values, cells + 1)
    limit = _PER_CYCLE * cells // (2 if even else 4)
    power = abs(np.fft.rfft(grid, _PER_CYCLE * cells)[:, :limit]) ** 2
    power[:, 0] = 0
    return power / np.maximum(power.max(-1, keepdims=True), np.finfo(float).tiny)


@np.errstate(all="ignore")
def scatter_of_gaps(x: np.ndarray) -> np.ndarray:
    """Along the last axis: 0 for an even grid or few distinct values, and 1 for random ones."""
    gaps = np.nan_to_num(np.diff(np.sort(x)), posinf=0)
    count = np.count_nonzero(gaps, axis=-1)
    scatter = np.sqrt((count * np.vecdot(gaps, gaps) / gaps.sum(-1) ** 2).clip(1, 2) - 1)
    return np.where(count >= _ENOUGH_GAPS, scatter, 0)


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


def _spread_evenly(random: Generator, dimensions: int, count: int) -> np.ndarray:
    """Kronecker's points `(u + i * steps) % 1`, which leave smaller holes than random ones do."""
    ratio = 2.0
    for _ in range(20):  # the golden ratio's counterpart in these dimensions
        ratio = (1 + ratio) ** (1 / (dimensions + 1))
    steps = ratio ** -np.arange(1.0, dimensions + 1)[:, None]
    # Shuffled, to be independent of other draws, but in runs, so that the first ones are even too.
    order = np.argsort(np.arange(count) // _RUN + random.random(count))
    return (random.random((dimensions, 1)) + steps * order) % 1
