"""The studentised bootstrap, which unlike the percentile one holds its level on small data.

The limits are estimate - error * t, at the quantiles of t = (refit - estimate) / the refit's error
(Efron and Tibshirani, An Introduction to the Bootstrap, 1993, chapter 12).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxfit.backends.choice import slab_size
from jaxfit.inference import sandwich
from jaxfit.inference.sandwich import apply_loss_weights
from jaxfit.pipeline.corrections import find_correction
from jaxfit.pipeline.covariance import add_ties, standard_errors, uncorrected_errors
from jaxfit.pipeline.fits import FAILURES, Flag
from jaxfit.pipeline.lanes import fit_lanes
from jaxfit.pipeline.noise import hold_noise
from jaxfit.pipeline.tasks import Fit
from jaxfit.problem.problem import Independent
from jaxfit.runtime.threads import cores, in_threads
from jaxfit.solvers.orthogonal import at_feet

_NEIGHBOURS = 2.5  # rows to either side, as a standard deviation, that share a size of noise
_ESTIMATED_AFRESH = ("variance", "sigma", "rho")
_WORTH_THREADS = 200_000  # values in all the resamples


@dataclass(frozen=True)
class Resampler:
    """Makes data like one lane's. Noise that is known is drawn afresh.

    Otherwise it is a wild bootstrap (Wu, 1986), which holds where the noise is uneven: each row's
    noise is its own size times a random multiplier. The size is that of the residuals around the
    row, as one residual that is small by chance would hide how much rests on it.
    """

    fit: Fit

    @property
    def is_wild(self) -> bool:
        likelihood = self.fit.problem.likelihood
        is_known = likelihood.known_variance and likelihood.loss is None
        return not is_known and not likelihood.is_censored and self.fit.problem.data.x_sigma is None

    @cached_property
    def _problem(self) -> Independent:
        return self.fit.problem.on_host()

    @cached_property
    def _x(self) -> np.ndarray:
        if self._problem.data.x_sigma is None:
            return self._problem.data.x
        return at_feet(self._problem.measured, self.fit.fits.theta).data.x

    @cached_property
    def _rows(self) -> sandwich.Influence:
        return sandwich.measure_influence(self.fit)

    @property
    def _residuals(self) -> np.ndarray:
        """As large as the noise that they stand for."""
        return self._rows.residuals / np.sqrt(self._rows.one_less_leverage)

    @cached_property
    def _sizes_and_multipliers(self) -> tuple[np.ndarray, np.ndarray]:
        """The multipliers are the residuals over their sizes, with either sign."""
        from scipy.ndimage import gaussian_filter1d

        data, layout, residuals = self._problem.data, self.fit.plan.layout, self._residuals
        squares, sizes = (
            apply_loss_weights(self._problem, residuals) ** 2,
            np.zeros(residuals.shape),
        )
        along = data.x[:, 0] if len(layout.x) == 1 else self._fitted
        runs = data.x[:, -1] * (layout.outputs.count > 1)
        live, along, runs, _ = np.broadcast_arrays(data.live(), along, runs, sizes)
        for lane, run in np.ndindex(len(sizes), layout.outputs.count):
            rows = np.flatnonzero(live[lane] & (runs[lane] == run))
            rows = rows[along[lane, rows].argsort(kind="stable")]
            sizes[lane, rows] = np.sqrt(gaussian_filter1d(squares[lane, rows], _NEIGHBOURS))
        multipliers = np.nan_to_num(residuals / sizes, posinf=0, neginf=0)[live > 0]
        return sizes, np.concatenate([multipliers, -multipliers])

    @cached_property
    def _fitted(self) -> np.ndarray:
        return self._problem.curve.values(self._x, self.fit.fits.theta)

    @cached_property
    def _shares(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's part in each parameter's variance, as HC3 counts it, and the priors' part."""
        root = add_ties(self.fit, self._rows.unit).root[0]
        shares = (root @ self._rows.basis[0]) ** 2 / (root**2).sum(-1, keepdims=True)
        return shares / self._rows.one_less_leverage**2, (1 - shares.sum(-1)).clip(0)

    @np.errstate(all="ignore")
    def draw(self, count: int, random: np.random.Generator) -> Independent:
        """`count` lanes, to be fitted afresh. A variance's shape and a robust scale are held."""
        problem, fits = self._problem, self.fit.fits
        data, likelihood = problem.data, problem.likelihood
        fitted, shape = self._fitted, (count, data.y.shape[-1])
        size = 1 if likelihood.known_variance else np.sqrt(fits.dispersion[0])
        if self.is_wild:
            sizes, multipliers = self._sizes_and_multipliers
            errors = sizes * random.choice(multipliers, shape)
        else:
            errors = size * random.standard_normal(shape)
        y = likelihood.simulate(data, fitted, errors, random)
        x = data.x
        if data.x_sigma is not None:
            x = self._x + size * data.x_sigma * random.standard_normal((count, *x.shape[1:]))
        fresh = self.fit.task.problem.on_host().but(dtype="float64")
        held = {name: a for name, a in fits.noise_by_name.items() if name not in _ESTIMATED_AFRESH}
        fresh = hold_noise(fresh, fits.theta, held).with_data(x=x, y=y)
        if (priors := fresh.priors) is None:
            return fresh
        centres = priors.curve.values(priors.data.x, fits.theta)
        means = centres + random.standard_normal((count, centres.shape[-1])) / priors.data.weights
        return fresh.but(priors=priors.but(data=priors.data.but(y=means)))

    @np.errstate(all="ignore")
    def errors(self, fit: Fit) -> np.ndarray:
        """Of the reported parameters of the fit or its resamples, by which to studentise.

        For the wild bootstrap, they are sandwich errors in which each row keeps the share that it
        has in the fit. That spares a Jacobian for each resample.
        """
        if not self.is_wild:
            return standard_errors(fit)
        scores = apply_loss_weights(fit.problem, fit.problem.residuals(fit.fits.theta))
        (shares, of_priors), squares = self._shares, scores * scores
        uneven = squares @ shares.T * (self._rows.unit.dof / squares.sum(-1))[:, None]
        return uncorrected_errors(fit) * np.sqrt(uneven + of_priors)


@np.errstate(all="ignore")
def bootstrap(
    fit: Fit, level: float, wald: np.ndarray, samples: int, seed: int
) -> tuple[np.ndarray, float]:
    """One lane's limits, like `wald`, (2, parameters), and the share of resamples that failed."""
    resampler, plan, theta = Resampler(fit), fit.plan, fit.fits.theta
    values, rows = plan.parameters.expand(theta), fit.problem.data.y.shape[-1]
    solver = "lstsq" if plan.options.solver == "lstsq" else "auto"
    options = plan.options.but(solver=solver, search=False, max_steps=None, tol=None)
    size = slab_size(rows, theta.size, None)

    @np.errstate(all="ignore")
    def resample(first: int) -> tuple[np.ndarray, np.ndarray]:
        count = min(size, samples - first)
        problem = resampler.draw(count, np.random.default_rng([seed, first]))
        start = np.repeat(theta, count, 0)
        again = Fit(fit.task.but(problem=problem, start=start), fit_lanes(problem, start, options))
        moves = plan.parameters.expand(again.fits.theta) - values
        pivots = moves / resampler.errors(again)
        sound = ~again.fits.has(FAILURES)
        return np.nan_to_num(pivots[sound]), again.fits.has(Flag.AT_BOUND)[sound]

    threads = samples * rows > _WORTH_THREADS and not fit.problem.curve.numerical
    parts = in_threads(resample, range(0, samples, size), cores() if threads else 1)
    pivots, at_bound = map(np.concatenate, zip(*parts, strict=True))
    failed = 1 - len(pivots) / samples
    if not len(pivots):
        return np.full(wald.shape, np.nan), failed
    limits = studentise(values[0], resampler.errors(fit)[0], pivots, level)
    # Resamples can't hold an outlier that a robust fit has bent to, as at the end of a curve.
    is_rough = fit.problem.likelihood.loss is not None or find_correction(fit) is not None
    return widen_to_wald(limits, wald, level, at_bound.mean(), is_rough), failed


def widen_to_wald(
    limits: np.ndarray, wald: np.ndarray, level: float, at_bound: float, is_rough: np.ndarray | bool
) -> np.ndarray:
    """Where the resamples are `is_rough`, or too large a share of them ended `at_bound`.

    Those that a bound has stopped say nothing of how far the truth may lie on the other side.
    """
    limits = np.where(is_rough | (at_bound > (1 - level) / 2), span(limits, wald), limits)
    return np.where((wald[0] < wald[1]) & np.isfinite(wald).all(0), limits, wald)


def span(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The limits that hold both pairs."""
    return np.array([np.fmin(one[0], other[0]), np.fmax(one[1], other[1])])


def studentise(
    values: np.ndarray, errors: np.ndarray, pivots: np.ndarray, level: float
) -> np.ndarray:
    """The limits, from each resample's (estimate - value) / its own error."""
    tails = [(1 + level) / 2, (1 - level) / 2]
    return values - errors * np.quantile(pivots, tails, axis=0, method="weibull")
