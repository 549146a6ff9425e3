"""The covariance behind method="auto": the textbook's, widened where a fit's flags call for it.

With B the Jacobian in coordinates that make it orthonormal, and V the residuals' covariance, the
estimates have the covariance M = B V B'. The textbook takes V = s**2 I. Under a doubt, V is
D R D, for standard deviations D and correlations R[i, j] = rho**|i - j|. Only the positive part of
M - s**2 I is added, so that no interval gets narrower.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxfit.inference.autoregression import Autoregression, correlate, fit_autoregression
from jaxfit.inference.sandwich import Influence, measure_influence
from jaxfit.pipeline.covariance import Covariance, estimate_covariance, student_t
from jaxfit.pipeline.fits import DOUBTS, Flag
from jaxfit.pipeline.shared.fit import SharedFit
from jaxfit.pipeline.tasks import Fit
from jaxfit.search.evidence import find_baseline

_UNEVEN = int(Flag.UNEVEN_NOISE | Flag.OVERDISPERSED)
_LEAST_SMOOTHING = 0.8  # a rho that averages the squares of about ten neighbours
_MOST_NEIGHBOURS = 100  # that many squares already give a variance to 7%
_LEAST_DOF = 3
_MOST_BIAS = 2 / 3  # of the way from an estimate of rho to 1; past that its formula fails
_MATTERS = 1.05  # times the width; with less, an interval still covers 94%
_MARGIN = 1 + 1e-9  # so that a limit which should hold a value does so in spite of rounding


def is_widened(fit: Fit) -> bool:
    """In any lane. Sandwich errors that the user chose are taken to answer the doubts."""
    is_textbook = fit.covariance is None or fit.covariance.kind == "joint"
    is_doubted = fit.fits.has(DOUBTS) | (_allow_for_rho(fit) > 1)
    return bool((is_doubted & is_textbook | _has_searched_noise(fit)).any())


def _allow_for_rho(fit: Fit, shared: SharedFit | None = None) -> np.ndarray:
    """The factor on the covariance of a fit under AR(1) noise, which takes its rho as known.

    The variance of a smooth term goes as 1 / (1 - rho)**2. The estimate of rho is low by about
    (p (1 + rho) + 2 rho) / n, and its own error leaves n (1 - rho**2) / (3 - rho**2) degrees of
    freedom, by Satterthwaite's rule.
    """
    if not fit.task.problem.likelihood.is_serial:
        return np.ones(1)
    if fit.covariance is not None and shared is None:  # A member brings its own.
        return np.array([1 + np.any(fit.covariance.excess)])
    rho, rows, fitted = fit.fits.noise_by_name["rho"], fit.fits.used, fit.problem.n_free
    if shared is not None:
        rows = sum(fits.used.sum() for fits in shared.fits)
        rho, fitted = rho[:1], rows - shared.covariance.dof
    bias = (fitted * (1 + rho) + 2 * rho) / rows
    unbiased = rho + np.minimum(bias, _MOST_BIAS * (1 - rho))
    dof = (rows - fitted) * (1 - unbiased**2) / (3 - unbiased**2)
    ratio = _compare_quantiles(dof, np.fmax(rows - fitted, 1)) * (1 - rho) / (1 - unbiased)
    return np.where(ratio > _MATTERS, ratio**2, 1)


def _has_searched_noise(fit: Fit) -> np.ndarray:
    """A linear model can't move to where the noise is, so its intervals hold without a signal."""
    return fit.fits.has(Flag.NO_SIGNAL) & fit.task.problem.curved.any()


@np.errstate(all="ignore")
def widen(fit: Fit, level: float, unbound: bool = True) -> Covariance:
    """Of theta. With `unbound`, what a fit with no signal can't place has an infinite error."""
    covariance, fits = estimate_covariance(fit), fit.fits
    if covariance.kind == "standard" and len(lanes := np.flatnonzero(fits.has(DOUBTS))):
        doubted = fit.take(lanes)
        rows = measure_influence(doubted, in_order=True)
        meat, dof = _estimate_meat([rows], [doubted.fits.flags], pooled=False)[0]
        excess = np.zeros((*fits.theta.shape, meat.shape[-1]))
        excess[lanes] = _excess(rows, meat * _allow_for_dof(dof, doubted)[:, None, None])
        covariance = covariance.but(excess=excess)
    if covariance.kind == "standard":
        covariance = _inflate(covariance, _allow_for_rho(fit))
    if covariance.excess is not None:
        covariance = covariance.with_error(covariance.excess)
    if len(lanes := np.flatnonzero(_has_searched_noise(fit))):
        covariance = _allow_for_no_signal(fit, covariance, lanes, level, unbound)
    return covariance


@np.errstate(all="ignore")
def widen_shared(found: SharedFit) -> tuple[Covariance, list[Covariance]]:
    """The common covariance, widened, and each part's with its `excess`."""
    common, each = _widen_for_doubts(found)
    factor = _allow_for_rho(found.each[0], found)
    if factor[0] > 1:
        common = common.with_error(found.covariance.common.root * np.sqrt(factor - 1))
    return common, [_inflate(covariance, factor) for covariance in each]


def _inflate(covariance: Covariance, factor: np.ndarray) -> Covariance:
    """With the `excess` that multiplies it by this factor, beside any that it has."""
    if not (factor > 1).any():
        return covariance
    more = covariance.root * np.sqrt(factor - 1)[:, None, None]
    excess = [] if covariance.excess is None else [covariance.excess]
    return covariance.but(excess=np.concatenate([*excess, more], -1))


def _widen_for_doubts(found: SharedFit) -> tuple[Covariance, list[Covariance]]:
    common, each = found.covariance.common, found.covariance.each
    flags = [fits.flags for fits in found.fits]
    if not any((own & DOUBTS).any() for own in flags):
        return common, each
    parts, size = list(map(measure_influence, found.each)), common.root.shape[-1]
    estimates = _estimate_meat(parts, flags, pooled=found.whole.has(DOUBTS)[0])
    # Every curve's rows bear on the shared parameters, whose columns come last.
    total = np.sum([meat[:, -size:, -size:].sum(0) for meat, _ in estimates], 0)
    total_dof = np.array([sum(dof.sum() for _, dof in estimates)])
    total = total * _allow_for_dof(total_dof, found.each[0])
    widened = []
    for rows, (meat, dof), fit, covariance in zip(parts, estimates, found.each, each, strict=True):
        inflation = np.ones(meat.shape[:2])
        inflation[:, :-size] = np.sqrt(_allow_for_dof(dof, fit))[:, None]
        meat = meat * inflation[:, None] * inflation[..., None]
        meat[:, -size:, -size:] = total
        # The shared parameters' excess is taken apart, so that all the curves agree on it.
        own = _excess(rows, meat, slice(-size))
        excess = np.concatenate([own, _excess(rows, meat, slice(-size, None))], -1)
        widened.append(covariance.but(excess=excess * fit.fits.has(DOUBTS)[:, None, None]))
    if found.whole.has(DOUBTS)[0]:
        variance = parts[0].variance[:1, None, None]
        common = common.with_error(common.root @ _positive_root(total / variance - np.eye(size)))
    return common, widened


def _excess(rows: Influence, meat: np.ndarray, block: slice = slice(None)) -> np.ndarray:
    """A root of what theta's covariance gains, from a block of M."""
    meat = meat[:, block, block]
    textbook = rows.variance[:, None, None] * np.eye(meat.shape[-1])
    return rows.unit.root[..., block] @ _positive_root(meat - textbook)


def _positive_root(matrix: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(np.nan_to_num(matrix, posinf=0, neginf=0))
    return vectors * np.sqrt(values.clip(0))[..., None, :]


def _allow_for_dof(dof: np.ndarray, fit: Fit) -> np.ndarray:
    """M rests on fewer degrees of freedom than s**2. This factor gives it their t at 95%."""
    usual = np.full(1, np.inf) if fit.problem.likelihood.known_variance else fit.fits.used.sum()
    if fit.covariance is None and not fit.problem.likelihood.known_variance:
        usual = fit.fits.used - fit.problem.n_free
    return _compare_quantiles(dof, usual) ** 2


def _compare_quantiles(dof: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Student's t at 95% with these degrees of freedom, over that with the usual: at least 1."""
    ratio = student_t(np.fmax(dof, _LEAST_DOF), 0.95) / student_t(np.atleast_1d(usual), 0.95)
    return np.maximum(ratio, 1)


def _estimate_meat(
    parts: Sequence[Influence], flags: Sequence[np.ndarray], pooled: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each part, M and its degrees of freedom. `pooled` curves have one correlation."""
    meats, correlated = [], [np.flatnonzero(own & Flag.CORRELATED_RESIDUALS) for own in flags]
    series = [rows.take(lanes) for rows, lanes in zip(parts, correlated, strict=True)]
    for rows, own, lanes, some, noise in zip(
        parts, flags, correlated, series, fit_autoregression(series, pooled), strict=True
    ):
        meat, dof = _meat_if_independent(rows, own & _UNEVEN != 0)
        if len(lanes):
            is_uneven = own[lanes] & _UNEVEN != 0
            meat[lanes], dof[lanes] = _meat_if_correlated(some, noise, is_uneven)
        meats.append((meat + rows.prior_meat, dof))
    return meats


def _meat_if_independent(rows: Influence, is_uneven: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """HC3, with Satterthwaite's (1946) degrees of freedom for the parameter that has fewest."""
    hc3 = rows.scores / rows.one_less_leverage
    scores = rows.basis * np.where(is_uneven[:, None], hc3, rows.variance[:, None] ** 0.5)[:, None]
    squares = (rows.unit.root @ scores) ** 2
    # A normal residual's fourth power has the mean 3, in variances.
    dof = np.fmin.reduce(3 * squares.sum(-1) ** 2 / (squares**2).sum(-1) - 2, 1)
    return scores @ scores.mT, np.where(is_uneven & (dof > 0), dof, rows.live.sum(-1))


def _meat_if_correlated(
    rows: Influence, noise: Autoregression, is_uneven: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    basis = rows.basis
    if is_uneven.any():
        squares = np.stack([rows.scores**2, 1.0 * rows.live], 1)
        near = correlate(squares, np.maximum(noise.rho, _LEAST_SMOOTHING))
        everywhere = squares.sum(-1, keepdims=True)
        shape = near[:, 0] / near[:, 1] * everywhere[:, 1] / everywhere[:, 0]
        basis = basis * np.where(is_uneven[:, None], np.nan_to_num(shape) ** 0.5, 1)[:, None]
    return basis @ correlate(basis, noise.rho).mT * noise.variance[:, None, None], noise.dof


def _allow_for_no_signal(
    fit: Fit, covariance: Covariance, lanes: np.ndarray, level: float, unbound: bool
) -> Covariance:
    """The intervals then hold the model's baseline, and leave the signal's shape open."""
    problem, theta = fit.problem.take(lanes).on_host(), fit.fits.theta[lanes]
    shape, p = fit.fits.theta.shape, theta.shape[1]
    is_own = (covariance.root[lanes, :, :p] != 0).any(-1)  # neither fixed nor shared
    needed = (
        _MARGIN * abs(theta - find_baseline(problem, theta)) / covariance.multiplier(level)[lanes]
    )
    lacking, unplaced = np.zeros(shape), np.zeros(shape, bool)
    lacking[lanes] = is_own * np.nan_to_num(needed**2 - covariance.stderr[lanes] ** 2, neginf=0)
    unplaced[lanes] = is_own & problem.curved & unbound
    if problem.priors is not None:
        unplaced[lanes] &= (problem.priors.jacobian(theta) == 0).all(-1)
    return covariance.with_error(np.eye(p) * np.sqrt(lacking.clip(0))[:, None]).without(unplaced)


@dataclass(frozen=True)
class Scatter:
    """How many times the assumed noise one lane's residuals show, from place to place."""

    has_one_x: bool  # Otherwise a place is a fitted value.
    places: list[np.ndarray]  # for each output, in order
    variances: list[np.ndarray]

    @classmethod
    def of(cls, fit: Fit) -> "Scatter | None":
        """By a moving average of the squares. None unless the fit is in such a doubt."""
        from scipy.ndimage import gaussian_filter1d

        if not fit.fits.has(_UNEVEN)[0]:
            return None
        rows, data, layout = measure_influence(fit), fit.problem.on_host().data, fit.plan.layout
        squares = rows.scores[0] ** 2 / rows.one_less_leverage[0] / rows.variance[0]
        has_one_x, places, variances = len(layout.x) == 1, [], []
        along = data.x[0, 0] if has_one_x else fit.problem.measured.values(fit.fits.theta)[0]
        output = data.x[0, -1] * (layout.outputs.count > 1)
        for number in range(layout.outputs.count):
            own = np.flatnonzero(rows.live[0] & (output == number))
            own = own[np.argsort(along[own], kind="stable")]
            places.append(along[own])
            reach = np.clip(np.sqrt(len(own)) / 2, 1, _MOST_NEIGHBOURS)
            variances.append(gaussian_filter1d(squares[own], reach))
        return cls(has_one_x, places, variances)

    def at(self, x: np.ndarray, fitted: np.ndarray) -> np.ndarray:
        """At new rows, with their first predictor and their values. It is never below 1."""
        new = np.reshape(x if self.has_one_x else fitted, (len(self.places), -1))
        each = zip(new, self.places, self.variances, strict=True)
        ratios = [np.interp(*run) if len(run[1]) else 0 * run[0] for run in each]
        return np.sqrt(np.fmax(np.concatenate(ratios), 1))
