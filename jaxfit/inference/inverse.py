"""The x at which one fitted curve reaches a given y.

Its interval holds each x whose band holds y (Fieller, 1954; Draper and Smith, Applied Regression
Analysis, 1998, section 3.2). Its standard error is the band's, over the curve's slope.
"""

from dataclasses import dataclass, replace

import numpy as np

from jaxfit.errors import InputError
from jaxfit.inference.curves import Placement, Placer
from jaxfit.inference.prediction import Band, Estimate, band
from jaxfit.inference.roots import find_roots
from jaxfit.pipeline.covariance import Covariance

_GRID = 2001
_AT_ONCE = 128  # unknowns, whose grids then take a few megabytes
_STEP = 1e-5  # of the range of x, for the slope of a model whose rows have none of their own
# In half-widths of the interval. A model is called far out only if the band is still open.
_REACHES = np.split(np.geomspace(1e-3, 1e6, 400), [160, 240, 320])


@dataclass(frozen=True)
class Inverse:
    """Of one of the model's outputs, for some unknowns. Methods take their numbers as `which`."""

    placer: Placer
    textbook: Covariance  # for the standard error
    covariance: Covariance  # for the interval
    wanted: Band  # whose weight has an entry for each unknown
    output: int
    y: np.ndarray
    covariates: np.ndarray  # (covariates, unknowns)
    within: np.ndarray | None

    @np.errstate(all="ignore")
    def solve(self) -> Estimate:
        """NaN where y is missing, or the curve never reaches it."""
        found, given = np.full((4, len(self.y)), np.nan), np.flatnonzero(~np.isnan(self.y))
        size = _AT_ONCE if self.placer.is_independent else 1
        for first in range(0, len(given), size):
            which = given[first : first + size]
            roots = self._find_root(which)
            which, roots = which[~np.isnan(roots)], roots[~np.isnan(roots)]
            if len(which):
                found[:, which] = roots, *self._measure(roots, which)
        low, high = self._range
        return Estimate(*found, (found[0] < low) | (found[0] > high))

    @np.errstate(all="ignore")
    def describe_miss(self, number: int) -> str:
        grid = self._grid
        values = self._curve(grid[None], np.array([number]))[0]
        return (
            f"There is no root: the curve never reaches y = {self.y[number]:g}. For x from "
            f"{self._show(grid[0])} to {self._show(grid[-1])} it spans "
            f"{np.fmin.reduce(values):g} to {np.fmax.reduce(values):g}."
        )

    @property
    def _range(self) -> tuple[float, float]:
        problem = self.placer.fit.problem
        x = np.asarray(problem.data.x)[0, 0, problem.data.live()[0]]
        return float(x.min()), float(x.max())

    @property
    def _grid(self) -> np.ndarray:
        low, high = self._range if self.within is None else self.within
        grid = np.linspace(low, high, _GRID)
        return np.union1d(grid, np.geomspace(low, high, _GRID)) if low > 0 else grid

    def _place(self, x: np.ndarray, which: np.ndarray) -> Placement:
        points = np.array(np.broadcast_arrays(x, *self.covariates[:, which, None]))
        return self.placer.at(points.reshape(len(points), -1))

    def _own_output(self, rows: np.ndarray, x: np.ndarray) -> np.ndarray:
        outputs = self.placer.fit.plan.layout.outputs.count
        return rows.reshape(outputs, -1, x.shape[1])[self.output]

    def _curve(self, x: np.ndarray, which: np.ndarray) -> np.ndarray:
        fit = self.placer.fit
        return self._own_output(self._place(x, which).values(fit.problem.curve, fit.fits.theta), x)

    def _band(self, x: np.ndarray, which: np.ndarray) -> Estimate:
        fit, wanted = self.placer.fit, self.wanted
        if wanted.weight is not None:
            weight = np.tile(wanted.weight[which].repeat(x.shape[1]), fit.plan.layout.outputs.count)
            wanted = replace(wanted, weight=weight)
        found = band(fit, self.covariance, self._place(x, which), wanted)
        return Estimate(*(self._own_output(rows, x) for rows in found[:4]))

    def _slope(self, x: np.ndarray, which: np.ndarray) -> np.ndarray:
        """At (unknowns, 1) points."""
        fit, (low, high) = self.placer.fit, self._range
        if fit.problem.curve.pointwise:
            slopes = fit.problem.curve.gradients(self._place(x, which).x, fit.fits.theta)[1]
            return self._own_output(slopes[0, 0], x)
        ends = x + _STEP * (high - low) * np.array([-1, 1])
        ends = ends.clip(np.minimum(low, x), np.maximum(high, x))
        return np.diff(self._curve(ends, which)) / np.diff(ends)

    def _find_root(self, which: np.ndarray) -> np.ndarray:
        """Among the data if there is one there, and otherwise beyond them."""

        def miss(x: np.ndarray, which: np.ndarray) -> np.ndarray:
            return self._curve(x, which) - self.y[which, None]

        roots, (low, high) = find_roots(miss, self._grid[None], which), self._range
        lacking = np.isnan(roots[:, 0])
        if lacking.any() and self.within is None and self.placer.is_independent:
            beyond = (high - low) * np.geomspace(1e-4, 100, _GRID)
            below = low - beyond if low < 0 else np.append(low * np.geomspace(1, 1e-6, _GRID), 0)
            grid = np.union1d([low, *below], [high, *(high + beyond)])
            roots[lacking] = find_roots(miss, grid[None], which[lacking])
        for number, own in zip(which, roots, strict=True):
            if not np.isnan(own[1]):
                listed = ", ".join(map(self._show, own[~np.isnan(own)]))
                raise InputError(
                    f"There are several roots: y = {self.y[number]:g} at x = {listed}. "
                    "Choose one with within=(low, high)."
                )
        return roots[:, 0]

    def _show(self, x: float) -> str:
        """As `within` takes it, which may be as a date."""
        restored = self.placer.fit.plan.layout.x[0].restore(float(x))
        return f"{x:g}" if isinstance(restored, float) else str(restored)

    def _measure(self, roots: np.ndarray, which: np.ndarray) -> list[np.ndarray]:
        """The standard errors, and the lower and upper limits."""
        plain = replace(self, covariance=self.textbook, wanted=replace(self.wanted, scatter=None))
        x, (low, high) = roots[:, None], self._range
        errors = (plain._band(x, which).stderr / abs(self._slope(x, which)))[:, 0]
        reach = errors * self.covariance.multiplier(self.wanted.level).item()
        unit = np.where((reach > 0) & (reach < np.inf), reach, high - low)
        ends = (self._find_edge(roots, side * unit, which) for side in (-1, 1))
        return [errors, *(np.where(reach == 0, roots, end) for end in ends)]

    def _find_edge(self, roots: np.ndarray, unit: np.ndarray, which: np.ndarray) -> np.ndarray:
        """Where the band leaves y, on the side of each root that its unit points to."""

        def side(x: np.ndarray, which: np.ndarray) -> np.ndarray:
            (value, _, lower, upper, _), y = self._band(x, which), self.y[which, None]
            # Where the model is undefined, as a power of a negative x is, the interval ends.
            is_outside = (y < lower) | (y > upper) | np.isnan(value)
            return np.select([is_outside, lower <= upper], [1, -1], np.nan)

        (low, high), last, edges = self._range, roots, np.full(len(roots), np.nan)
        for reaches in _REACHES:
            grid = np.column_stack([last, roots[:, None] + unit[:, None] * reaches])
            inside = grid.clip(np.minimum(low, roots)[:, None], np.maximum(high, roots)[:, None])
            may_leave = self.placer.is_independent & (inside[:, -1] != grid[:, -1])
            for x, is_allowed in (inside, True), (grid, may_leave):
                if (is_open := np.isnan(edges) & is_allowed).any():
                    edges[is_open] = find_roots(side, x[is_open], which[is_open], most=1)[:, 0]
            last = grid[:, -1]
        return np.where(np.isnan(edges), np.sign(unit) * np.inf, edges)
