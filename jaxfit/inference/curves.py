"""A fitted curve at new values of x, even where its rows depend on each other."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxfit.errors import InputError, ModelError
from jaxfit.pipeline.tasks import Fit
from jaxfit.records import take
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.program import FixedProgram, Program

_SAME_CURVE = 1e-4  # of its range: how far other rows may move an adaptive solver


@dataclass(frozen=True)
class Placement:
    """The x to show a model, and the rows of its answer that are wanted."""

    x: np.ndarray
    rows: np.ndarray | slice

    def values(self, curve: Curve, theta: np.ndarray) -> np.ndarray:
        """(lanes, rows)."""
        return curve.values(self.x, theta)[..., self.rows]

    def jacobian(self, curve: Curve, theta: np.ndarray) -> np.ndarray:
        """(lanes, rows, p)."""
        return curve.gradients(self.x, theta)[0][..., self.rows].mT


@dataclass(frozen=True)
class Placer:
    """Finds how to ask a fit's model for new points. Unless it is pointwise, the lanes share x."""

    fit: Fit

    @cached_property
    def own(self) -> np.ndarray:
        """The fit's points, with those that were masked: (predictors, points)."""
        data = self.fit.problem.data
        x = np.asarray(data.x[0, :, : data.count[0]], float)
        return self.fit.plan.layout.outputs.points(x)

    @cached_property
    def is_independent(self) -> bool:
        """Whether each value depends on its own point alone. Only if no trace tells is it tried."""
        curve = self.fit.problem.curve
        if curve.pointwise or (isinstance(curve, Program) and curve.mixes_rows):
            return curve.pointwise
        return self.fit.plan.traced.rows_are_independent(self._whole(self.own).x, self._theta)

    def at(self, points: np.ndarray) -> Placement:
        """For (predictors, points), in a way that agrees with the fitted curve."""
        if self.fit.problem.curve.pointwise or np.array_equal(points, self.own):
            return self._whole(points)
        if (found := self._among(self.own, points)) is not None:
            return found
        if self.is_independent:  # A solver of differential equations wants its times in order.
            distinct, which = np.unique(points, axis=1, return_inverse=True)
            return self._some(distinct, which.ravel())
        try:
            found = self._beside_own(points)
        except (ModelError, TypeError, ValueError, IndexError):  # It takes no other number of rows.
            found = None
        if found is None:
            raise InputError(
                "The model's rows depend on each other, as in a convolution or x - x.mean(), so "
                "at these x it would draw another curve than the fitted one. Give x values from "
                "the fit, or write the model so that each value depends on its own x alone."
            )
        return found

    def _beside_own(self, points: np.ndarray) -> Placement | None:
        """With the fit's own points in view, if the model then still draws the fitted curve."""
        own, n, curve = (
            _with_covariates(self.own, points),
            self.own.shape[1],
            self.fit.problem.curve,
        )
        fitted = self._values(self._whole(own))
        # At other x a fixed program is SciPy's solution, and no longer ours.
        share = self.fit.plan.traced.slack if isinstance(curve, FixedProgram) else 0
        allowed = max(share, _SAME_CURVE) * np.ptp(fitted[np.isfinite(fitted)])

        def agree(a: np.ndarray, b: np.ndarray) -> bool:
            return a.shape == b.shape and np.allclose(a, b, 1e-12, allowed, equal_nan=True)

        is_longer = points.shape[1] > n and np.allclose(points[:, :n], own, 1e-12, 0)
        if is_longer and agree(self._values(self._some(points, np.arange(n))), fitted):
            return self._whole(points)
        # A model that reads only a landmark, such as x[0], isn't moved by points in between.
        both = np.concatenate([own, points], 1)
        ordered = _in_order(own, points)
        more = np.concatenate([(ordered[:, 1:] + ordered[:, :-1]) / 2, points], 1)
        for join in (_in_order, _between_copies):
            grid = join(own, points)
            coarse, fine = (self._values(self._among(x, both)) for x in (grid, join(own, more)))
            if agree(coarse, fine) and agree(coarse[:, :n], fitted):
                return self._among(grid, points)
        return None

    @property
    def _theta(self) -> np.ndarray:
        return self.fit.fits.theta[np.isfinite(self.fit.fits.theta).all(1).argmax()]

    def _values(self, placement: Placement | None) -> np.ndarray:
        assert placement is not None
        values = placement.values(self.fit.problem.curve, self._theta)
        return values.reshape(self.fit.plan.layout.outputs.count, -1)

    def _whole(self, points: np.ndarray) -> Placement:
        return Placement(self.fit.plan.layout.outputs.repeated(points), slice(None))

    def _some(self, grid: np.ndarray, wanted: np.ndarray) -> Placement:
        outputs = self.fit.plan.layout.outputs
        rows = wanted + grid.shape[1] * np.arange(outputs.count)[:, None]
        return Placement(outputs.repeated(grid), rows.ravel())

    def _among(self, grid: np.ndarray, points: np.ndarray) -> Placement | None:
        """If all the points are on this grid."""
        both, n = np.concatenate([grid, points], 1), grid.shape[1]
        _, first, which = np.unique(both, True, True, axis=1)
        wanted = first[which.ravel()[n:]]
        return self._some(grid, wanted) if (wanted < n).all() else None


def _with_covariates(own: np.ndarray, points: np.ndarray) -> np.ndarray:
    """A predictor that the fit held constant, such as a dose, takes the points' value."""
    is_constant = (own == own[:, :1]).all(1)
    return np.where(is_constant[:, None] & ~is_constant.all(), points[:, :1], own)


def _in_order(own: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Sorted by a predictor along which the fit's own points rise, as a solver wants its times."""
    both = np.concatenate([own, points], 1)
    rising = np.flatnonzero((np.diff(own) >= 0).all(1) & (own[:, -1] > own[:, 0]))
    if not len(rising):
        return both
    both = np.unique(both, axis=1)
    return both[:, np.argsort(both[rising[0]], kind="stable")]


def _between_copies(own: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Which keeps what a model reads at either end of x, such as the width of a bin."""
    return np.concatenate([own, points, own], 1)


def predict_lanes(fit: Fit, points: np.ndarray) -> np.ndarray:
    """Each lane's rows at (lanes or 1, predictors, points), whatever x the lanes were fitted on."""
    placer, data, theta = Placer(fit), fit.problem.data, fit.fits.theta
    if len(points) == 1 and (len(data.x) == len(data.count) == 1 or placer.is_independent):
        return placer.at(points[0]).values(fit.problem.curve, theta)
    lanes = np.arange(len(theta))[:, None]
    return np.concatenate([predict_lanes(fit.take(lane), take(points, lane)) for lane in lanes])
