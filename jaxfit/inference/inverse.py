"""The x at which one fitted curve reaches a given y."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from jaxfit.errors import InputError
from jaxfit.inference.curves import Placement, Placer
from jaxfit.inference.prediction import Band, Estimate, band
from jaxfit.pipeline.covariance import Covariance

_GRID = 2001
_MOST_ROOTS = 9
_REFINEMENTS, _FINER = 9, 65  # each narrows a root 64 times
_STEP = 1e-5  # of the range of x, for the slope of a model whose rows have none of their own
# In half-widths of the interval. A model is called far out only if the band is still open.
_REACHES = np.split(np.geomspace(1e-3, 1e6, 400), [160, 240, 320])


class NoRootError(InputError):
    """The curve never reaches a y."""


@dataclass(frozen=True)
class Inverse:
    """Of one of the model's outputs."""

    placer: Placer
    textbook: Covariance  # for the standard error
    covariance: Covariance  # for the interval
    wanted: Band
    output: int = 0
    covariates: tuple[float, ...] = ()

    @np.errstate(all="ignore")
    def of(self, y: float, within: np.ndarray | None) -> Estimate:
        """The interval runs to where the band leaves y."""
        root, (low, high) = self._root(y, within), self._range
        plain = replace(self, covariance=self.textbook, wanted=replace(self.wanted, scatter=None))
        error = plain._band(np.array([root])).stderr[0] / abs(self._slope(root))
        reach = error * self.covariance.multiplier(self.wanted.level).item()
        unit = reach if 0 < reach < np.inf else high - low
        lower, upper = (self._edge(y, root, side * unit) if reach else root for side in (-1, 1))
        return Estimate(root, float(error), lower, upper, not low <= root <= high)

    @property
    def _range(self) -> tuple[float, float]:
        problem = self.placer.fit.problem
        x = np.asarray(problem.data.x)[0, 0, problem.data.live()[0]]
        return float(x.min()), float(x.max())

    def _place(self, x: np.ndarray) -> Placement:
        return self.placer.at(np.array(np.broadcast_arrays(x, *self.covariates)))

    def _own_output(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(self.placer.fit.plan.layout.outputs.count, -1)[self.output]

    def _curve(self, x: np.ndarray) -> np.ndarray:
        fit = self.placer.fit
        return self._own_output(self._place(x).values(fit.problem.curve, fit.fits.theta))

    def _band(self, x: np.ndarray) -> Estimate:
        found = band(self.placer.fit, self.covariance, self._place(x), self.wanted)
        return Estimate(*map(self._own_output, found[:4]))

    def _slope(self, x: float) -> float:
        fit, (low, high) = self.placer.fit, self._range
        if fit.problem.curve.pointwise:
            slopes = fit.problem.curve.gradients(self._place(np.array([x])).x, fit.fits.theta)
            return slopes[1][0, 0, self.output]
        ends = x + _STEP * (high - low) * np.array([-1, 1])
        ends = ends.clip(min(low, x), max(high, x))
        return np.diff(self._curve(ends)).item() / np.diff(ends)[0]

    def _root(self, y: float, within: np.ndarray | None) -> float:
        def miss(x: np.ndarray) -> np.ndarray:
            return self._curve(x) - y

        low, high = self._range if within is None else within
        grid = np.linspace(low, high, _GRID)
        if low > 0:
            grid = np.union1d(grid, np.geomspace(low, high, _GRID))
        found = roots(miss, grid)
        if not found and within is None and self.placer.is_independent:
            beyond = (high - low) * np.geomspace(1e-4, 100, _GRID)
            below = low - beyond if low < 0 else np.append(low * np.geomspace(1, 1e-6, _GRID), 0)
            found = roots(miss, np.union1d([low, *below], [high, *(high + beyond)]))
        if not found:
            values = self._curve(grid)
            raise NoRootError(
                f"There is no root: the curve never reaches y = {y:g}. For x from "
                f"{self._shown(low)} to {self._shown(high)} it spans "
                f"{np.fmin.reduce(values):g} to {np.fmax.reduce(values):g}."
            )
        if len(found) > 1:
            listed = ", ".join(map(self._shown, found))
            raise InputError(
                f"There are several roots: y = {y:g} at x = {listed}. "
                "Choose one with within=(low, high)."
            )
        return found[0]

    def _shown(self, x: float) -> str:
        """As `within` takes it, which may be as a date."""
        restored = self.placer.fit.plan.layout.x[0].restore(x)
        return f"{x:g}" if isinstance(restored, float) else str(restored)

    def _edge(self, y: float, root: float, unit: float) -> float:
        def side(x: np.ndarray) -> np.ndarray:
            value, _, lower, upper, _ = self._band(x)
            # Where the model is undefined, as a power of a negative x is, the interval ends.
            is_outside = (y < lower) | (y > upper) | np.isnan(value)
            return np.select([is_outside, lower <= upper], [1, -1], np.nan)

        (low, high), last = self._range, root
        for reaches in _REACHES:
            grid = np.append(last, root + unit * reaches)
            inside = grid.clip(min(low, root), max(high, root))
            may_leave = self.placer.is_independent and inside[-1] != grid[-1]
            for x in [inside, grid] if may_leave else [inside]:
                if found := roots(side, x, most=1):
                    return found[0]
            last = grid[-1]
        return np.sign(unit) * np.inf


def roots(
    function: Callable[[np.ndarray], np.ndarray], grid: np.ndarray, most: int = _MOST_ROOTS
) -> list[float]:
    """In the grid's order. A pole, where the sign changes too, is left out."""
    values = function(grid)
    signs, found = np.sign(values), []
    changes = (signs == 0) | np.append(signs[:-1] * signs[1:] < 0, False)
    for i in np.flatnonzero(changes)[: 4 * most]:
        left, right, remaining = grid[i], grid[: i + 2][-1], 0.0
        for _ in range(_REFINEMENTS if values[i] else 0):
            finer = np.linspace(left, right, _FINER)
            heights = function(finer)
            j = max(int((np.sign(heights) != signs[i]).argmax()), 1)
            left, right, remaining = finer[j - 1], finer[j], abs(heights[j - 1 : j + 1]).min()
        if remaining <= abs(values[i : i + 2]).min():
            found.append(float(left))
        if len(found) == most:
            break
    return found
