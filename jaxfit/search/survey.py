"""Features of the data that starts are drawn from, and tests for what a fit has left behind."""

from functools import cached_property
from typing import Any

import numpy as np

from jaxfit.problem.problem import Problem

N_PROBES = 4  # an anchor, a point one width from it, and the lowest and highest x
_MOST_FREQUENCIES = 1 << 19


class Survey:
    """A signal, such as y or some residuals, for each lane and in order of x."""

    def __init__(self, problem: Problem, signal: np.ndarray) -> None:
        x, live = problem.data.x, np.atleast_2d(problem.live())
        x, signal = np.asarray(x if x.ndim == 3 else x[None], float), np.atleast_2d(signal)
        live = np.broadcast_to(live, signal.shape) if len(live) > 1 else live
        self.n = live.sum(-1, keepdims=True)
        if not live.all():  # rows that don't count go to the end
            x = np.where(live[:, None], x, np.inf)
        if (x[:, 0, 1:] < x[:, 0, :-1]).any():
            order = np.lexsort(x.swapaxes(0, 1)[::-1])
            x, signal = (
                np.take_along_axis(x, order[:, None], -1),
                np.take_along_axis(signal, order, -1),
            )
        self.live = np.arange(x.shape[-1]) < self.n
        if not live.all():
            x, signal = np.where(self.live[:, None], x, x[..., :1]), np.where(self.live, signal, 0)
        self.x, self.signal = x, signal
        self.centred = (signal - signal.sum(-1, keepdims=True) / np.maximum(self.n, 1)) * self.live

    @cached_property
    def correlation(self) -> np.ndarray:
        """Between neighbours, in standard errors. It is near zero for noise."""
        d = self.centred
        with np.errstate(all="ignore"):
            ratio = np.einsum("ij,ij->i", d[:, 1:], d[:, :-1]) / np.einsum("ij,ij->i", d, d)
        return np.nan_to_num(ratio) * np.sqrt(self.n[:, 0])

    @cached_property
    def deviation(self) -> np.ndarray:
        """The distance from the median."""
        return abs(self.signal - median(self.signal, self.live)[:, None]) * self.live

    @cached_property
    def spike(self) -> np.ndarray:
        """The largest deviation, in robust standard deviations."""
        with np.errstate(all="ignore"):
            return np.nan_to_num(
                self.deviation.max(-1) / (1.4826 * median(self.deviation, self.live))
            )

    @cached_property
    def noise(self) -> np.ndarray:
        """A robust standard deviation, from the differences between neighbours."""
        return 1.05 * median(abs(np.diff(self.signal)), self.live[:, 1:])

    def probes(self, random: np.random.Generator, count: int, plain: int) -> np.ndarray:
        """Points of shape (predictors, N_PROBES, lanes, count). The first `plain` aren't random."""
        lanes, k = len(self.signal), self.x.shape[1]
        low, high = (end.T[..., None] for end in (self.x.min(-1), self.x.max(-1)))
        peak, extent, middle, shoulder = self._landmarks
        style = np.where(
            np.arange(count) < plain, np.arange(count) % 3, random.integers(0, 6, count)
        )

        anywhere = (random.random((2, lanes, count)) * self.n).astype(int)
        choices: list[Any] = [peak, middle, 0, anywhere[0], anywhere[0], anywhere[0]]
        if count > plain:
            choices[3] = choices[4] = _draw(random, self.deviation**2, count)
        anchor = self._points(np.choose(style, choices))
        finest = np.log(0.5 * np.maximum(self.n, 2) ** (-1 / k))
        share = np.exp(finest * (1.15 * random.random((lanes, count)) - 0.15))
        share = np.where(style == 0, extent, np.where(style == 2, 1 / 3, share))
        beside = anchor + share * (high - low) * np.where(anchor - low < high - anchor, 1, -1)
        row = self._points(np.where(style == 1, shoulder, anywhere[1]))
        beside = np.where(((style == 1) | (style == 5)) & (row != anchor), row, beside)
        return np.stack(np.broadcast_arrays(anchor, beside, low, high), 1)

    @cached_property
    def _landmarks(self) -> tuple[np.ndarray, ...]:
        """The highest peak's row and its share of the range; rows half and 3/4 way up a step."""
        deviation, signal = self.deviation, self.centred
        above = (deviation > deviation.max(-1, keepdims=True) / 2).sum(-1, keepdims=True)
        extent = 0.6 * (np.maximum(above, 1) / np.maximum(self.n, 1)) ** (1 / self.x.shape[1])
        low, high = signal.min(-1, keepdims=True), signal.max(-1, keepdims=True)
        rising = signal[:, :1] < np.take_along_axis(signal, np.maximum(self.n - 1, 0), -1)
        steps = [
            np.minimum(
                (((signal < low + level * (high - low)) == rising) & self.live).sum(
                    -1, keepdims=True
                ),
                self.n - 1,
            )
            for level in (0.5, 0.75)
        ]
        return deviation.argmax(-1)[:, None], extent, *steps

    def _points(self, rows: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self.x, rows[:, None], -1).swapaxes(0, 1)

    def cycles(self, random: np.random.Generator, count: int, plain: int) -> np.ndarray:
        """Likely numbers of cycles across the range of x, of shape (lanes, count)."""
        power = self._power
        strongest = power.argmax(-1)[:, None]
        if count <= plain:
            return np.broadcast_to(strongest / 4, (len(power), count))
        drawn = _draw(random, power**1.5, count) + random.uniform(-0.5, 0.5, (len(power), count))
        blind = np.exp(random.uniform(0, 1, drawn.shape) * np.log(2 * self.n))
        return (
            np.where(
                np.arange(count) < plain,
                strongest,
                np.where(random.random(count) < 0.2, blind, drawn),
            )
            / 4
        )

    def has_signal(self, waves: bool, leniency: float = 1) -> np.ndarray:
        """Whether each lane can be told from noise. A very short one is taken on trust."""
        n = self.n[:, 0]
        signal = (
            (leniency * self.correlation > np.minimum(4, n**0.5 / 2))
            | (leniency * self.spike > 8)
            | (n < 12)
        )
        return signal | self.has_wave if waves else signal

    @property
    def has_wave(self) -> np.ndarray:
        """Whether one frequency stands out more than it would in noise."""
        return self._power.mean(-1) * (np.log(self._power.shape[-1]) + 2) < 1

    @cached_property
    def _power(self) -> np.ndarray:
        """A periodogram, at four frequencies to each cycle across the range."""
        x, lanes = self.x[:, 0], len(self.signal)
        with np.errstate(all="ignore"):
            place = np.nan_to_num((x - x[:, :1]) / (x.max(-1, keepdims=True) - x[:, :1]))
            centred = (place - (place * self.live).sum(-1, keepdims=True) / self.n) * self.live
            trend = (centred * self.centred).sum(-1, keepdims=True) / (centred**2).sum(
                -1, keepdims=True
            )
        gaps = np.diff(place[0])
        gaps = gaps[gaps > 0] if (gaps > 0).any() else np.ones(1)
        # On an even grid, higher frequencies are aliases. Uneven samples can tell them apart.
        even = (
            np.allclose(gaps / gaps.min(), np.round(gaps / gaps.min()), atol=0.02)
            and gaps.min() * len(gaps) > 0.05
        )
        bins = round(1 / gaps.min()) if even else int(min(4 / np.median(gaps), 32 * len(gaps)))
        bins = min(max(bins, 2), _MOST_FREQUENCIES)
        cell = np.rint(place * bins).astype(int) + (bins + 1) * np.arange(lanes)[:, None]
        values = self.centred - np.nan_to_num(trend) * centred
        grid = np.bincount(cell.ravel(), values.ravel(), lanes * (bins + 1)).reshape(lanes, -1)
        power = abs(np.fft.rfft(grid, 4 * bins)[:, : 2 * bins if even else bins]) ** 2
        power[:, 0] = 0
        return power / np.maximum(power.max(-1, keepdims=True), 1e-300)


def median(values: np.ndarray, live: Any, skip: int = 0) -> np.ndarray:
    """Of the live values along the last axis, but for the `skip` smallest."""
    ordered = np.sort(values if live.all() else np.where(live, values, np.inf))
    twice = np.broadcast_to(np.clip(live.sum(-1) + skip - 1, 0, 2 * live.sum(-1) - 2), len(ordered))
    lanes = np.arange(len(ordered))
    return (ordered[lanes, twice // 2] + ordered[lanes, (twice + 1) // 2]) / 2


def _draw(random: np.random.Generator, weights: np.ndarray, count: int) -> np.ndarray:
    """Column numbers for each row of `weights`, in proportion to them."""
    lanes, n = weights.shape
    offset = np.arange(lanes)[:, None]
    totals = np.cumsum(np.nan_to_num(weights, posinf=0), -1)
    totals = totals / np.maximum(totals[:, -1:], 1e-300) + offset
    drawn = np.searchsorted(totals.ravel(), random.random((lanes, count)) + offset)
    return np.clip(drawn - n * offset, 0, n - 1)


def binned(problem: Problem, rows: int) -> Problem:
    """On the host, with neighbouring rows averaged so that about `rows` are left."""
    problem = problem.on_host()
    data = problem.data
    if data.y.shape[-1] <= rows or not problem.curve.pointwise or data.whiten is not None:
        return problem
    order = np.lexsort(data.x[0])
    starts = np.arange(rows) * len(order) // rows
    mass = data.live() * (1.0 if data.weight is None else data.weight**2)
    total = np.add.reduceat(mass[:, order], starts, -1)

    def mean(values: np.ndarray) -> np.ndarray:
        sums = np.add.reduceat(np.where(mass > 0, values * mass, 0)[:, order], starts, -1)
        return sums / np.where(total > 0, total, 1)

    x = np.stack([mean(predictor) for predictor in data.x.swapaxes(0, 1)], 1)
    count = np.array([rows])
    return problem.with_data(x=x, y=mean(data.y), weight=total**0.5, count=count, x_sigma=None)
