"""The data as the search sees them: a small problem in weighted least squares.

Any likelihood is least squares near a curve, under the weights that it gives there. Many rows are
averaged in cells of x. What is averaged is their distance from that curve, so its bend is no bias.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxfit.discovery.forms import Sum, evaluate, filled, free_of
from jaxfit.discovery.length import few_rows_cost
from jaxfit.problem.data import Data
from jaxfit.problem.likelihoods import Likelihood

_CELLS, _FINEST = 100, 512  # for each predictor; and at most, for a curve that they don't resolve
_MOST_GROUPS, _FEWEST_CELLS = 12, 30  # that are searched on, and in each of them
_MOST_CONSTANTS = 9
_EXACT = 1e-8  # residuals below this share of y are past what the normal equations resolve
_FAR = 30  # spans from zero, past which a predictor is measured from an origin near its values
_OUTLYING = 2.4 * 1.48  # median residuals, at which Cauchy's weight is a half
_MOST_GAIN = 2  # of a weight over what y itself gives, as a curve near zero would give any
_ROUGH_ROWS = 30
_PROBES = 64


@dataclass(frozen=True)
class Sample:
    """y and its weight are (groups, rows), and x has the predictors before those."""

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray  # zero in a short group's padding
    n_rows: int  # that it stands for
    floor: float  # the part of their rss that no form can lower
    known_variance: bool
    most_constants: int
    are_counts: bool = False

    def allows(self, form: Sum) -> bool:
        """A mean of zero or less can't give a count."""
        is_counted = self.y * self.weight > _EXACT
        return not self.are_counts or bool((evaluate(form, self.x)[is_counted] > 0).all())

    def variance(self, rss: np.ndarray) -> np.ndarray:
        return np.ones_like(rss) if self.known_variance else (rss + self.floor) / self.n_rows

    def misfit(self, rss: np.ndarray) -> np.ndarray:
        """Minus the log-likelihood, but for a constant."""
        return rss / 2 if self.known_variance else self.n_rows / 2 * np.log(rss + self.floor)

    def rough_misfit(self, rss: np.ndarray) -> np.ndarray:
        """As if there were few rows, so that a short form that has only the gist can lead."""
        return _ROUGH_ROWS / 2 * np.log(rss + ((_EXACT * self.weight * self.y) ** 2).sum())

    def constants_cost(self, k: np.ndarray) -> np.ndarray:
        """For the values of k constants in each group."""
        total = k * len(self.y) + (not self.known_variance)
        cost = total / 2 * np.log(self.n_rows) + few_rows_cost(total, self.n_rows)
        return np.where(k > self.most_constants, np.inf, cost)

    @cached_property
    def probes(self) -> tuple[np.ndarray, np.ndarray]:
        """Points among the rows, and those with others up to half their range away."""
        shares = np.linspace(0, 1, _PROBES + 1)
        between = (self.x + np.roll(self.x, 1, -1)) / 2
        inside = np.concatenate([self.x, between], -1)
        least, most = self.x.min(-1, keepdims=True), self.x.max(-1, keepdims=True)
        low = np.where(
            least >= 0, np.fmax(least / 2, 1.5 * least - most / 2), 1.5 * least - most / 2
        )
        line = low + (1.5 * most - least / 2 - low) * shares
        return inside, np.concatenate([inside, line], -1)


class Rows:
    """All the rows that count, in each of some groups."""

    def __init__(
        self,
        data: Data[np.ndarray],
        likelihood: Likelihood,
        groups: Sequence[np.ndarray],
        seed: int,
    ) -> None:
        random, live = np.random.default_rng(seed), np.concatenate(groups)
        self._likelihood, self._data = likelihood, data
        sizes = np.array([len(rows) for rows in groups])
        self.n_rows, self.n_groups = len(live), len(groups)
        self.known_variance = likelihood.known_variance
        self._most_constants = min(min(map(len, groups)) - 1, _MOST_CONSTANTS)
        # Among many groups, the smaller half would tell less.
        able = np.flatnonzero(sizes >= (np.median(sizes) if len(sizes) > 2 * _MOST_GROUPS else 1))
        self._searched = np.sort(random.permutation(able)[:_MOST_GROUPS])
        self._rows = [groups[i] for i in self._searched.tolist()]
        x = np.asarray(data.x[0], float)
        self.origins = [_origin(column[live]) for column in x]
        self._x = x - np.array(self.origins)[:, None]
        plain = likelihood.surrogate(data)
        self._y, self._weight = np.asarray(plain.y[0], float), _weight_of(plain)
        count = max(_CELLS * len(x) // len(self._rows), _FEWEST_CELLS)
        self._cells = [_cells(self._x[:, rows], self._y[rows], count) for rows in self._rows]

    def by_group(self, values: np.ndarray) -> np.ndarray:
        """Those of the groups that were searched, with NaN for the others."""
        spread = np.full(self.n_groups, np.nan)
        spread[self._searched] = values
        return spread

    def first_sample(self) -> Sample:
        """A row from each cell, weighted by y itself, since there is no curve yet."""
        parts = []
        for rows, cells in zip(self._rows, self._cells, strict=True):
            chosen = np.empty(cells.max() + 1, int)
            chosen[cells] = rows
            x, y, weight = self._x[:, chosen], self._y[chosen], self._weight[chosen]
            if self._likelihood.loss is not None:
                weight = weight * _trust_by_neighbours(x, y, weight)
            parts.append(np.vstack([x, y, weight]))
        return self._sample(parts, sum(part.shape[1] for part in parts), 0.0)

    def sample_at(self, form: Sum) -> Sample:
        """The mean of each cell, weighted as the likelihood weighs it at this form's curve."""
        parts, within = [], 0.0
        y, declared = np.asarray(self._data.y[0], float), _weight_of(self._data)
        for group, (rows, cells) in enumerate(zip(self._rows, self._cells, strict=True)):
            own = filled(form, (number[group, None] for number in free_of(form)))
            x = self._x[:, rows]
            curve = evaluate(own, x[:, None])[0]
            excess, weight = self._likelihood.standardised(curve, y[rows], declared[rows])
            if not np.isfinite(excess * weight).all():  # The likelihood doesn't allow this curve.
                curve, weight = np.nan_to_num(curve, posinf=0, neginf=0), self._weight[rows]
                excess = (curve - self._y[rows]) * weight
            trust = np.fmin(_MOST_GAIN * self._weight[rows] / abs(weight), 1)
            if self._likelihood.loss is not None:
                trust *= _trust(excess, np.median(abs(excess)))
            excess, weight = excess * trust, weight * trust
            squares = np.bincount(cells, weight**2)
            centres = np.array([np.bincount(cells, weight**2 * column) for column in x]) / squares
            means = np.bincount(cells, weight * excess) / squares
            within += ((excess - weight * means[cells]) ** 2).sum()
            at_centres = np.nan_to_num(evaluate(own, centres[:, None])[0], posinf=0, neginf=0)
            parts.append(np.vstack([centres, at_centres - means, np.sqrt(squares)]))
        return self._sample(parts, sum(map(len, self._rows)), within)

    def _sample(self, parts: list[np.ndarray], n_rows: int, within: float) -> Sample:
        sizes = np.array([part.shape[1] for part in parts])
        rows = np.arange(sizes.max())
        table = np.stack([part[:, rows % part.shape[1]] for part in parts], 1)
        y, weight = table[-2], table[-1] * (rows < sizes[:, None])
        floor = within + ((_EXACT * weight * y) ** 2).sum() + np.finfo(float).tiny
        return Sample(
            table[:-2],
            y,
            weight,
            n_rows,
            floor,
            self.known_variance,
            self._most_constants,
            self._likelihood.is_discrete,
        )


def _weight_of(data: Data[np.ndarray]) -> np.ndarray:
    return np.broadcast_to(1.0 if data.weight is None else data.weight[0], data.y[0].shape)


def _origin(x: np.ndarray) -> float:
    """Zero, unless x is like a year or a time stamp, whose exponential would overflow."""
    if not (span := np.ptp(x)) or abs(x).min() < _FAR * span:
        return 0.0
    digits = -int(np.floor(np.log10(span)))
    return round(float(np.floor(x.min() * 10.0**digits) / 10.0**digits), digits)


def _cells(x: np.ndarray, y: np.ndarray, count: int) -> np.ndarray:
    """The number of each row's cell. They are even in a mean of x's rank and of its logarithm."""
    if len(y) <= 1.5 * count:
        return np.arange(len(y))
    shares = []
    for column in x:
        levels, level_of = np.unique(column, return_inverse=True)
        scale = np.log(levels) if levels[0] > 0 else levels
        share = np.arange(len(levels)) / len(levels) + (scale - scale[0]) / (np.ptp(scale) or 1)
        shares.append(share[level_of] / 2)
    if len(x) == 1:
        count = _resolving(y[shares[0].argsort()], count)
    side = int(np.ceil(count ** (1 / len(x))))
    boxes = np.ravel_multi_index(tuple((np.array(shares) * side).astype(int)), (side,) * len(x))
    return (np.cumsum(np.bincount(boxes) > 0) - 1)[boxes]


def _resolving(y: np.ndarray, count: int) -> int:
    """Enough cells to follow a curve whose rows are in order, as a wave of many cycles needs."""
    noise = (np.diff(y, 2) ** 2).mean() / 6
    while count < _FINEST and (signal := y.var() - noise) > noise:
        step = max(len(y) // count, 1)
        if (
            (y[2 * step :] - 2 * y[step:-step] + y[: -2 * step]) ** 2
        ).mean() / 6 < noise + signal / 8:
            break
        count = min(2 * count, _FINEST)
    return count


def _trust(residuals: np.ndarray, typical: np.ndarray | float) -> np.ndarray:
    """The root of Cauchy's weight, which stands for every robust loss until the final fits."""
    return np.where(typical > 0, 1 / np.hypot(1, residuals / (_OUTLYING * typical)), 1)


def _trust_by_neighbours(x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Less for a row that is far from its four nearest, unless those are as far from each other."""
    ranks = np.argsort(np.argsort(x, kind="stable"))
    nearest = ((ranks[:, :, None] - ranks[:, None]) ** 2).sum(0).argsort(kind="stable")[:, 1:5]
    centre = np.median(y[nearest], 1)
    residuals, spread = (y - centre) * weight, np.median(abs(y[nearest].T - centre), 0) * weight
    return _trust(residuals, np.fmax(np.median(abs(residuals)), spread))
