"""Errors that hold when the noise is uneven, or correlated within clusters.

The covariance is inv(J'J) (sum of s s') inv(J'J), over the scores s = J'r of the rows or clusters
(White, 1980). HC2 and HC3 divide each residual by a power of one less its leverage (MacKinnon and
White, 1985).
"""

from dataclasses import dataclass

import numpy as np

from jaxfit.errors import InputError, unknown
from jaxfit.pipeline.corrections import find_correction
from jaxfit.pipeline.covariance import Covariance, estimate_covariance, unscaled_covariance
from jaxfit.pipeline.tasks import Fit
from jaxfit.problem.losses import shape_of
from jaxfit.problem.problem import Independent
from jaxfit.solvers.orthogonal import at_feet

_LEVERAGE_POWERS = {"hc0": 0, "hc1": 0, "hc2": 0.5, "hc3": 1}
_LEAST_SPARE = 1e-12  # of one less a row's leverage


@dataclass(frozen=True)
class Influence:
    """How each row bears on each lane's estimates. A row that doesn't count has zeros.

    The basis is the weighted Jacobian in the coordinates of `unit.root`, where it is orthonormal.
    A covariance in those coordinates is called a meat, as it is the middle of the sandwich.
    """

    unit: Covariance  # of theta, for residuals of variance 1
    variance: np.ndarray  # (lanes,): that which the textbook's errors take a residual to have
    live: np.ndarray  # (lanes, rows)
    residuals: np.ndarray  # the same: y less the curve, in standard deviations
    scores: np.ndarray  # the same, as a robust loss feels them
    basis: np.ndarray  # (lanes, p, rows)
    prior_scores: np.ndarray  # (lanes, p, priors), whose widths are taken at their word

    @property
    def one_less_leverage(self) -> np.ndarray:
        return np.maximum(1 - np.einsum("lpr,lpr->lr", self.basis, self.basis), _LEAST_SPARE)

    @property
    def prior_meat(self) -> np.ndarray:
        return self.prior_scores @ self.prior_scores.mT

    def take(self, lanes: np.ndarray) -> "Influence":
        unit, *arrays = vars(self).values()
        return Influence(unit.take(lanes), *(array[lanes] for array in arrays))


@np.errstate(all="ignore")
def measure_influence(fit: Fit, in_order: bool = False) -> Influence:
    """With `in_order`, the rows are sorted as they were when the fit was judged."""
    problem, theta = fit.problem.on_host(), fit.fits.theta
    problem = problem.in_order() if in_order else problem
    variance = np.ones(len(theta)) if problem.likelihood.known_variance else fit.fits.dispersion
    if (joint := fit.covariance) is not None and joint.kind == "joint":
        unit = joint.but(root=joint.root / np.sqrt(variance)[:, None, None], excess=None)
    else:
        unit = unscaled_covariance(fit)
    residuals, columns = linearise(problem, theta)
    scores, basis = residuals, unit.root.mT @ columns
    if problem.likelihood.loss is not None:
        weight, stiffness = robust_weights(problem, residuals)
        if unit.kind == "joint":  # One curve may be too short to tell it.
            stiffness = np.nanmean(stiffness, keepdims=True)
        scores = residuals * np.sqrt(weight) / stiffness[:, None]
        basis = basis * np.sqrt(weight)[:, None]
    slopes = columns[..., :0] if problem.priors is None else problem.priors.jacobian(theta)
    prior_scores = unit.root.mT @ slopes * np.sqrt(variance)[:, None, None]
    live = np.broadcast_to(problem.data.live(), residuals.shape)
    return Influence(unit, variance, live, residuals, scores, basis, prior_scores)


def apply_loss_weights(problem: Independent, residuals: np.ndarray) -> np.ndarray:
    """As the loss feels them, so that under a robust one an outlier counts for little."""
    if problem.likelihood.loss is None:
        return residuals
    return residuals * robust_weights(problem, residuals)[0]


def robust_weights(problem: Independent, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's weight, and the cost's curvature over that of least squares with those weights."""
    loss, live = problem.likelihood.loss, problem.data.live()
    assert loss is not None
    _, weight, curvature = shape_of(loss, residuals / problem.likelihood.scales(problem.data))
    return weight, (curvature * live).sum(-1) / (weight * live).sum(-1)


@np.errstate(all="ignore")
def linearise(problem: Independent, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The residuals and the Jacobian, (lanes, p, rows), in standard deviations."""
    block = problem.measured
    if block.data.x_sigma is not None:
        block = at_feet(block, theta)
    return block.residuals(theta), np.where(problem.free[..., None], block.jacobian(theta), 0)


def _weigh_scores(fit: Fit, rows: Influence, kind: str) -> np.ndarray:
    """(lanes, p, rows), whose squares add up to the covariance in the coordinates of the basis."""
    scores = (
        rows.scores / rows.one_less_leverage**power
        if (power := _LEVERAGE_POWERS[kind])
        else rows.scores
    )
    if kind == "hc1":
        scores = scores * np.sqrt(fit.fits.used / rows.unit.dof)[:, None]
    return rows.basis * scores[:, None]


def sandwich_covariance(fit: Fit, kind: str | None, clusters: np.ndarray | None) -> Covariance:
    """Of one lane. `clusters` numbers each row's, from zero."""
    kind = kind or ("hc3" if clusters is None else "hc1")
    if kind not in _LEVERAGE_POWERS:
        raise unknown("kind", kind, _LEVERAGE_POWERS)
    rows, usual = measure_influence(fit), estimate_covariance(fit)
    unit = rows.unit
    if unit.dof[0] <= 0:
        return usual
    if clusters is None:
        measured = _weigh_scores(fit, rows, kind)
    else:
        measured = _by_cluster(fit, rows, kind, clusters)
        unit, kind = unit.but(dof=np.array([measured.shape[-1] - 1])), f"clustered ({kind})"
    root = unit.root @ np.concatenate([measured, rows.prior_scores], -1)
    if find_correction(fit) is not None:  # Residuals that are all but zero show none of that doubt.
        variance = 1 if fit.problem.likelihood.known_variance else fit.fits.dispersion[:, None]
        lacking = (usual.root**2).sum(-1) - variance * (unit.root**2).sum(-1)
        root = np.concatenate([root, np.diag(np.sqrt(lacking[0].clip(0)))[None]], -1)
    square = np.pad(root, [(0, 0), (0, 0), (0, root.shape[1])])
    return unit.but(root=np.linalg.qr(square.mT, "r").mT, kind=kind)


def _by_cluster(fit: Fit, rows: Influence, kind: str, clusters: np.ndarray) -> np.ndarray:
    """A score for each cluster. A cluster's leverage is a matrix (Bell and McCaffrey, 2002)."""
    if fit.problem.measured.is_correlated:
        raise InputError(
            "The declared correlation already ties the rows together. Leave out cluster."
        )
    used = np.flatnonzero(fit.problem.data.live()[0])
    used = used[np.argsort(clusters[used], kind="stable")]
    firsts = np.unique(clusters[used], return_index=True)[1]
    if (count := len(firsts)) < 2:
        raise InputError("Clustered errors need at least two clusters.")
    basis = rows.basis[0][:, used].T
    sums = np.add.reduceat(basis * rows.scores[0, used, None], firsts)
    if kind == "hc1":
        sums *= np.sqrt(count / (count - 1) * (len(used) - 1) / rows.unit.dof[0])
    if power := _LEVERAGE_POWERS[kind]:
        leverages, axes = np.linalg.eigh([part.T @ part for part in np.split(basis, firsts[1:])])
        along = (sums[:, None] @ axes) / np.maximum(1 - leverages[:, None], _LEAST_SPARE) ** power
        sums = (along @ axes.mT)[:, 0]
    return sums.T[None]
