"""The data as the search sees them: a small problem in weighted least squares.

Any likelihood is least squares near a curve, under the weights that it gives there. Many rows are
averaged in cells of x. What is averaged is their distance from that curve, so its bend is no bias.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from jaxfit.discovery.forms import Sum, evaluate, fill_form, free_of
from jaxfit.discovery.length import few_rows_cost
from jaxfit.problem.censoring import sides_of
from jaxfit.problem.data import Data
from jaxfit.problem.estimators import estimate
from jaxfit.problem.likelihoods import Likelihood
from jaxfit.records import Record

_CELLS, _FINEST = 100, 512  # for each predictor; and at most, for a curve that they don't resolve
_MOST_GROUPS, _FEWEST_CELLS = 12, 30  # that are searched on, and in each of them
_MOST_CONSTANTS = 9
_EXACT = 1e-8  # residuals below this share of y are past what the normal equations resolve
_FAR = 30  # spans from zero, past which a predictor is measured from an origin near its values
_OUTLYING = 2.4 * 1.48  # median residuals, at which Cauchy's weight is a half
_MOST_GAIN = 2  # of a weight over what y itself gives, as a curve near zero would give any
_FAINT = 1e-6  # the share of its weight that a censored row always keeps, so that no cell is empty
_MOST_RHO = 0.99
_ROUGH_ROWS = 30
_PROBES = 64


@dataclass(frozen=True)
class WorkingData(Record):
    """y and its weight are (groups, rows), and x has the predictors before those."""

    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray  # zero in a short group's padding
    likelihood: Likelihood
    n_rows: int  # that it stands for
    floor: float = 0.0  # the part of their rss that no form can lower
    most_constants: int = _MOST_CONSTANTS

    @property
    def _knows_variance(self) -> bool:
        return self.likelihood.known_variance and not self.likelihood.is_serial

    def allows(self, form: Sum) -> bool:
        """A mean of zero or less can't give a count."""
        is_counted = (self.y * self.weight > _EXACT) & self.likelihood.is_discrete
        return not is_counted.any() or bool((evaluate(form, self.x)[is_counted] > 0).all())

    def variance(self, rss: np.ndarray) -> np.ndarray:
        return np.ones_like(rss) if self._knows_variance else (rss + self.floor) / self.n_rows

    def unexplained(self, rss: np.ndarray, lagged: np.ndarray) -> np.ndarray:
        """Under AR(1) noise, only the share 1 - rho**2 of the rss counts against a form."""
        if not self.likelihood.is_serial:
            return rss
        return rss * (1 - np.nan_to_num(lagged / rss).clip(-_MOST_RHO, _MOST_RHO) ** 2)

    def misfit(self, rss: np.ndarray) -> np.ndarray:
        """Minus the log-likelihood, but for a constant."""
        return rss / 2 if self._knows_variance else self.n_rows / 2 * np.log(rss + self.floor)

    def rough_misfit(self, rss: np.ndarray) -> np.ndarray:
        """As if there were few rows, so that a short form that has only the gist can lead."""
        return _ROUGH_ROWS / 2 * np.log(rss + ((_EXACT * self.weight * self.y) ** 2).sum())

    def constants_cost(self, k: np.ndarray) -> np.ndarray:
        """For the values of k constants in each group."""
        total = k * len(self.y) + (not self._knows_variance)
        cost = total / 2 * np.log(self.n_rows) + few_rows_cost(total, self.n_rows)
        return np.where(k > self.most_constants, np.inf, cost)

    @cached_property
    def probes(self) -> tuple[np.ndarray, np.ndarray]:
        """Points among the rows, and those with others up to half their range away."""
        shares = np.linspace(0, 1, _PROBES + 1)
        between = (self.x + np.roll(self.x, 1, -1)) / 2
        inside = np.concatenate([self.x, between], -1)
        least, most = self.x.min(-1, keepdims=True), self.x.max(-1, keepdims=True)
        low, high = least - (most - least) / 2, most + (most - least) / 2
        low = np.where(least >= 0, np.fmax(low, least / 2), low)
        line = low + (high - low) * shares
        return inside, np.concatenate([inside, line], -1)


class SearchedRows:
    """The rows that are searched on: those of some groups, one group after another."""

    def __init__(
        self, data: Data[np.ndarray], likelihood: Likelihood, groups: list[np.ndarray], seed: int
    ) -> None:
        sizes, x = [len(rows) for rows in groups], np.asarray(data.x[0], float)
        self.likelihood, self.n_rows, self.n_groups = likelihood, sum(sizes), len(groups)
        self.origins = [_origin(column) for column in x[:, np.concatenate(groups)]]
        self._most_constants = min(min(sizes) - 1, _MOST_CONSTANTS)
        # Among many groups, the smaller half would tell less.
        least = np.median(sizes) if len(groups) > 2 * _MOST_GROUPS else 0
        able = np.random.default_rng(seed).permutation(np.flatnonzero(np.array(sizes) >= least))
        self._searched = sorted(able[:_MOST_GROUPS].tolist())
        members = [groups[number] for number in self._searched]
        if len(x) == 1:
            members = [rows[np.argsort(x[0, rows], kind="stable")] for rows in members]
        order, ends = np.concatenate(members), np.cumsum([0, *map(len, members)])
        self._runs = [slice(*pair) for pair in pairwise(ends)]
        self._data = data.map_rows(lambda a: a[..., order]).but(count=ends[-1:])
        self._x = x[:, order] - np.array(self.origins)[:, None]
        plain = likelihood.surrogate(self._data)
        self._y, self._weight = np.broadcast_arrays(np.asarray(plain.y[0], float), plain.weights[0])
        self._is_seen = np.ones(len(order), bool)
        if likelihood.is_censored:
            self._is_seen = sides_of(self._data)[0] == 0
        count = max(_CELLS * len(x) // len(members), _FEWEST_CELLS)
        self._cells = [_cells(self._x[:, run], self._y[run], count) for run in self._runs]

    def by_group(self, values: np.ndarray) -> np.ndarray:
        """Those of the groups that were searched, with NaN for the others."""
        spread = np.full(self.n_groups, np.nan)
        spread[self._searched] = values
        return spread

    def first_sample(self) -> WorkingData:
        """A row from each cell, weighted by y itself, since there is no curve yet."""
        parts, n_seen = [], 0
        for run, cells in zip(self._runs, self._cells, strict=True):
            chosen = run.start + np.unique(cells, return_index=True)[1]
            x, y, is_seen = self._x[:, chosen], self._y[chosen], self._is_seen[chosen]
            weight, n_seen = self._weight[chosen] * np.fmax(is_seen, _FAINT), n_seen + is_seen.sum()
            if self.likelihood.loss is not None:
                weight = weight * _trust_by_neighbours(x, y, weight)
            parts.append(np.vstack([x, y, weight]))
        # Such weights are too rough for the size of the noise to be taken as known.
        rough = self.likelihood.but(known_variance=False)
        return self._sample(parts, n_seen, 0.0).but(likelihood=rough)

    def sample_at(self, form: Sum) -> WorkingData:
        """The mean of each cell, weighted as the likelihood weighs it at this form's curve."""

        def curve_of(group: int, x: np.ndarray) -> np.ndarray:
            own = fill_form(form, (number[group, None] for number in free_of(form)))
            return np.nan_to_num(evaluate(own, x[:, None])[0], posinf=0, neginf=0)

        curve = np.concatenate([curve_of(i, self._x[:, run]) for i, run in enumerate(self._runs)])
        excesses, weights = self._linearise(curve)
        parts, within = [], 0.0
        for group, (run, cells) in enumerate(zip(self._runs, self._cells, strict=True)):
            excess, weight = excesses[run], weights[run]
            squares = np.bincount(cells, weight**2)
            centres = (
                np.array([np.bincount(cells, weight**2 * x) for x in self._x[:, run]]) / squares
            )
            means = np.bincount(cells, weight * excess) / squares
            within += ((excess - weight * means[cells]) ** 2).sum()
            parts.append(np.vstack([centres, curve_of(group, centres) - means, np.sqrt(squares)]))
        if self.likelihood.is_serial:  # The scatter within a cell then says little of its mean's.
            return self._sample(parts, sum(part.shape[1] for part in parts), 0.0)
        return self._sample(parts, int(self._is_seen.sum()), within)

    def _linearise(self, curve: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's standardised residual and its weight, with the noise as this curve has it."""
        plain, fitted = self.likelihood.but(loss=None, is_serial=False), curve[None]
        noise = {"sigma": np.ones(1)} | estimate(plain, [(self._data, fitted)], {})
        held, data = plain.hold(self._data, fitted, noise)
        excess, weight = (a[0] for a in np.broadcast_arrays(*held.linearise(data, fitted)))
        if not np.isfinite(excess * weight).all():  # The likelihood doesn't allow this curve.
            excess, weight = (curve - self._y) * self._weight, self._weight
        trust = np.fmin(_MOST_GAIN * self._weight / weight, 1) if plain.is_discrete else 1.0
        if self.likelihood.loss is not None:
            trust = trust * _trust(excess, np.median(abs(excess)))
        return excess * trust, np.where(
            self._is_seen, weight, weight + _FAINT * self._weight
        ) * trust

    def _sample(self, parts: list[np.ndarray], n_rows: int, within: float) -> WorkingData:
        sizes = np.array([part.shape[1] for part in parts])
        rows = np.arange(sizes.max())
        table = np.stack([part[:, rows % part.shape[1]] for part in parts], 1)
        x, y, weight = table[:-2], table[-2], table[-1] * (rows < sizes[:, None])
        floor = within + ((_EXACT * weight * y) ** 2).sum() + np.finfo(float).tiny
        return WorkingData(
            x, y, weight, self.likelihood, max(n_rows, 2), floor, self._most_constants
        )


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
        count = _resolving(y, count)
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
