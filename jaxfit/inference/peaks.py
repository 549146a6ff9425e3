"""The centre, height, width and area of the parts of one fit that are peaks, with their errors."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from jaxfit.errors import InputError
from jaxfit.inference.curves import Placement, Placer
from jaxfit.inference.roots import find_roots
from jaxfit.models.traced import Component
from jaxfit.pipeline.covariance import Covariance

MEASURES = ("center", "height", "fwhm", "area")
# Of x, a row of values and then a row of derivatives for each parameter. So is each measure held.
Shape = Callable[[np.ndarray], np.ndarray]

_GRID = 4001
_REACHES = (25, 8, 3.7)  # x goes out to sinh(reach) widths, unless the model fails there
_TAIL = 0.02  # of a peak's height: the most that may be left where its domain ends
_WIDEST = 3  # ranges of x; a part that is wider at half its height is a background
_FAR_AREA = 1e-2  # of the area: with more in the outer half of the reach, it diverges
_STEP = 1e-4  # of the width, for derivatives by x
_ZOOMS, _FINER = 7, 65  # each narrows the top 32 times


@np.errstate(all="ignore")
def peaks(
    placer: Placer, covariance: Covariance, components: Mapping[str, Component]
) -> dict[str, np.ndarray]:
    """For each part that is a peak, the values and the errors of `MEASURES`, as (4, 2)."""
    fit, found = placer.fit, {}
    layout, parameters, theta = fit.plan.layout, fit.plan.parameters, fit.fits.theta[0]
    if len(layout.x) != 1 or layout.outputs.count != 1:
        raise InputError("peaks needs a model with one predictor and one real output.")
    for title, part in components.items():
        measures: np.ndarray | None = np.full((len(MEASURES), 1 + len(theta)), np.nan)
        if len(part.peak or ()) < len(MEASURES):
            outline = _Outline(_shape_of(placer, part), placer.own[0], part.peak is not None)
            # A part with several coefficients and no other parameter, as a spline, is a background.
            size = sum(math.prod(parameters.shapes.get(name, ())) for name in part.names)
            is_basis = all(part.curve.linear) and size > 2 and part.peak is None
            measures = None if is_basis else outline.measures()
        if measures is None:
            continue
        for measure, formula in (part.peak or {}).items():
            quantity = parameters.quantity(formula, theta)
            measures[MEASURES.index(measure)] = quantity.values(theta), *quantity.jacobian(theta)
        errors = covariance.propagate(measures[None, :, 1:]).stderr[0]
        found[title] = np.stack([measures[:, 0], errors + 0 * measures[:, 0]], 1)
    return dict(sorted(found.items(), key=lambda item: item[1][0, 0]))


def _shape_of(placer: Placer, part: Component) -> Shape:
    theta = placer.fit.fits.theta

    def shape(x: np.ndarray) -> np.ndarray:
        at = Placement(x[None], slice(None)) if part.curve.pointwise else placer.at(x[None])
        return np.vstack([at.values(part.curve, theta), at.jacobian(part.curve, theta)[0].T])

    if part.curve.pointwise or placer.is_independent:
        return shape
    from scipy.interpolate import CubicSpline

    x = np.unique(placer.own)
    return partial(CubicSpline(x, np.nan_to_num(shape(x)), axis=1), extrapolate=False)


@dataclass(frozen=True)
class _Outline:
    """Measures a shape numerically. It stands on the level that both of its tails tend to."""

    shape: Shape
    x: np.ndarray  # of the data
    is_known: bool  # to be a peak, whose height is from zero

    def measures(self) -> np.ndarray | None:
        low, high = np.nanmin(self.x), np.nanmax(self.x)
        # A curve of times or sizes may mean nothing below zero.
        for start in (-np.inf, 0) if low >= 0 else (-np.inf,):
            wide, _ = self._spanning((low + high) / 2, high - low, start)
            grid = np.union1d(wide, np.linspace(low, high, _GRID))
            rows = self.shape(grid)
            if not (finite := np.isfinite(rows[0])).any():
                continue
            grid, rows = grid[finite], rows[:, finite]
            is_level = abs(rows[0, 0] - rows[0, -1]) <= _TAIL**2 * np.ptp(rows[0])
            is_bounded = grid[-1] < wide[-1]
            base = rows[:, -1:] * (is_level and not is_bounded and not self.is_known)
            sizes = abs(rows[0] - base[0])
            top = int(sizes.argmax())
            halves = grid[np.flatnonzero(np.diff(sizes > sizes[top] / 2))]
            is_single = len(halves) == 2 and np.ptp(halves) < _WIDEST * (high - low)
            if self.is_known or (is_single and sizes[[0, -1]].max() < _TAIL * sizes[top]):
                return self._of_peak(grid, top, np.nan_to_num(base), start)
        return None

    def _of_peak(self, grid: np.ndarray, top: int, base: np.ndarray, start: float) -> np.ndarray:
        def at(x: np.ndarray | list[float]) -> np.ndarray:
            return self.shape(np.asarray(x)) - base

        around = grid
        for _ in range(_ZOOMS):
            around = np.linspace(around[max(top - 1, 0)], around[: top + 2][-1], _FINER)
            top = int(np.nan_to_num(abs(at(around)[0])).argmax())
        center = around[top]
        half = at([center])[0, 0] / 2

        def miss(x: np.ndarray, _: np.ndarray) -> np.ndarray:
            return at(x.ravel())[0].reshape(x.shape) - half

        left, right = (
            find_roots(miss, np.append(center, outward)[None], np.zeros(1, int), most=1).item()
            for outward in (grid[grid < center][::-1], grid[grid > center])
        )
        width = right - left if right > left else np.ptp(self.x)
        step = _STEP * width

        # Each place moves with theta so that its condition stays true.
        before, here, after = at(center + step * np.array([-1, 0, 1])).T
        moves = -step * (after - before)[1:] / (2 * (after - 2 * here + before)[0])
        height = np.append(here[0], (before + after)[1:] / 2)
        fwhm = np.full(len(height), np.nan)
        if right > left:
            edges = np.array([left, right])
            slopes = (at(edges + step)[0] - at(edges - step)[0]) / (2 * step)
            fwhm = np.append(width, np.diff((height[1:, None] / 2 - at(edges)[1:]) / slopes))

        x, lengths = self._spanning(center, width / 2, start)
        parts = np.nan_to_num(at(x), posinf=0, neginf=0) * lengths
        far = abs(parts[0, abs(x - center) > (x[-1] - center) / 2].sum())
        area = parts.sum(1) * (1 if far < _FAR_AREA * abs(parts[0].sum()) else np.nan)
        return np.array([np.append(center, moves), height, fwhm, area])

    def _spanning(self, middle: float, unit: float, start: float) -> tuple[np.ndarray, np.ndarray]:
        """Points that thin out with distance, and the length that each stands for."""
        for reach in _REACHES:
            steps = np.linspace(max(np.arcsinh((start - middle) / unit), -reach), reach, _GRID)
            x = np.maximum(middle + unit * np.sinh(steps), start)
            if np.isfinite(self.shape(x)[0]).any():
                break
        lengths = unit * np.cosh(steps) * (steps[1] - steps[0])
        lengths[[0, -1]] /= 2
        return x, lengths
