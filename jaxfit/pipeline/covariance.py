"""The parameters' covariance, for each lane."""

from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np

from jaxfit.backends.choice import solve
from jaxfit.errors import InputError
from jaxfit.pipeline.censored import count_censored, find_sigma_columns, has_sigma_to_allow_for
from jaxfit.pipeline.corrections import correct
from jaxfit.pipeline.fits import Fits, Flag
from jaxfit.pipeline.probes import MEASURE
from jaxfit.pipeline.rank import PseudoInverse, invert_jacobian, prior_share
from jaxfit.pipeline.tasks import Fit
from jaxfit.problem.problem import Problem
from jaxfit.records import LaneIndex, Lanes
from jaxfit.tolerances import RIDGE, SINGULAR

_UNRESISTED = 1e-6  # of a quantity's change along a null direction; less is rounding
_TOO_WIDE_FOR_SVD = 200  # parameters


@dataclass(frozen=True)
class Covariance(Lanes):
    """As a square root, it keeps digits that the matrix loses. The lanes are the first axis."""

    root: np.ndarray  # root @ root.mT is the covariance
    null: np.ndarray  # its columns are moves that the data don't resist
    lost: np.ndarray
    dof: np.ndarray  # of Student's t; infinite where the variance is known
    kind: str = "standard"
    excess: np.ndarray | None = None  # a root that method="auto" adds, for a member of a shared fit

    @property
    def stderr(self) -> np.ndarray:
        return np.where(self.lost, np.inf, np.sqrt((self.root**2).sum(-1)))

    @property
    def matrix(self) -> np.ndarray:
        return np.where(self.lost[:, None] | self.lost[..., None], np.inf, self.root @ self.root.mT)

    @np.errstate(all="ignore")
    def propagate(self, jacobian: np.ndarray) -> "Covariance":
        """G C G', for quantities with the derivatives G, (lanes, any, p): the delta method."""
        matters = (self.root != 0).any(-1) | self.lost
        jacobian = np.where(matters[:, None], jacobian, 0)
        null = jacobian @ self.null
        lost = (abs(null) > _UNRESISTED * (abs(jacobian) @ abs(self.null))).any(-1)
        return self.but(root=jacobian @ self.root, null=null * lost[..., None], lost=lost)

    def take(self, lanes: LaneIndex) -> Self:
        return self.but(kind=None).map(lambda array: array[lanes]).but(kind=self.kind)

    def select(self, entries: np.ndarray) -> "Covariance":
        """Of some of the parameters."""
        arrays = {name: getattr(self, name)[:, entries] for name in ("root", "null", "lost")}
        return self.but(**arrays)

    def plus(self, other: "Covariance") -> "Covariance":
        """With another, independent source of error."""
        root, null = (np.concatenate([vars(self)[k], vars(other)[k]], -1) for k in ("root", "null"))
        return self.but(root=root, null=null, lost=self.lost | other.lost)

    def with_error(self, root: np.ndarray) -> "Covariance":
        """With root @ root.mT added."""
        return self.but(root=np.concatenate([self.root, root], -1), excess=None)

    def without(self, unknown: np.ndarray) -> "Covariance":
        """With nothing known of these (lanes, p) parameters."""
        if not unknown.any():
            return self
        null = np.concatenate([self.null, np.eye(unknown.shape[1]) * unknown[:, None]], -1)
        return self.but(null=null, lost=self.lost | unknown)

    def with_sigma(self, column: np.ndarray, spent: np.ndarray | int) -> "Covariance":
        """With a censored fit's error from sigma, before any common columns, less `spent` dof."""
        own, common = np.split(self.root, [self.root.shape[1]], -1)
        return self.but(root=np.concatenate([own, column, common], -1), dof=self.dof - spent)

    def multiplier(self, level: float) -> np.ndarray:
        """The half-width of an interval, in standard errors, as (lanes, 1)."""
        require_level(level)
        return student_t(self.dof, level)[:, None]


def student_t(dof: np.ndarray, level: float) -> np.ndarray:
    """The two-sided quantile. It is slow to find, so each distinct `dof` is done once."""
    from scipy.special import stdtrit

    dofs, which = np.unique(dof, return_inverse=True)
    return np.where(dofs > 0, stdtrit(np.clip(dofs, 1e-3, 1e15), (1 + level) / 2), np.inf)[which]


def require_level(level: float) -> None:
    if not (isinstance(level, Real) and 0 < level < 1):
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")


def with_factor(fit: Fit) -> Fit:
    if fit.fits.factor is not None:
        return fit
    return Fit(fit.task, fit.fits.but(factor=solve(fit.problem, fit.fits.theta, MEASURE).factor))


def estimate_covariance(fit: Fit) -> Covariance:
    """Of theta: s**2 inv(J'J), as in Bates and Watts, Nonlinear Regression Analysis (1988)."""
    if fit.covariance is not None:
        return fit.covariance
    fit = correct(with_factor(fit))
    unscaled, dispersion = unscaled_covariance(fit), fit.fits.dispersion
    if has_sigma_to_allow_for(fit.problem):
        (column,) = find_sigma_columns([(fit.problem.on_host(), fit.fits.theta, unscaled.root)])
        censored = count_censored(fit.problem)
        unscaled = unscaled.with_sigma(column, censored)
        dispersion = fit.fits.rss * (1 - censored / fit.fits.used) / np.maximum(unscaled.dof, 1)
    has_no_dof = (unscaled.dof <= 0) | fit.fits.has(Flag.NO_DOF)
    return scale_covariance(fit.problem, unscaled, dispersion, has_no_dof)


def scale_covariance(
    problem: Problem, unscaled: Covariance, dispersion: np.ndarray, has_no_dof: np.ndarray
) -> Covariance:
    """By the estimated variance, unless that is known, or there is nothing to estimate it from."""
    if problem.likelihood.known_variance:
        return unscaled.but(dof=np.full(len(unscaled.dof), np.inf))
    unscaled = unscaled.without(has_no_dof[:, None] & problem.free)
    with np.errstate(all="ignore"):
        return unscaled.but(root=unscaled.root * np.sqrt(dispersion)[:, None, None])


def unscaled_covariance(fit: Fit) -> Covariance:
    """inv(J'J), for residuals of variance 1. Its `dof` is that of the residuals."""
    fit = with_factor(fit)
    problem, fits = fit.problem, fit.fits
    p, lost = fits.theta.shape[1], np.isinf(fits.variance)
    regular = (fits.inflation < (RIDGE if p < _TOO_WIDE_FOR_SVD else SINGULAR)) & ~lost.any(1)
    # A member of a shared fit has the inflation of its own parameters, and may lack a shared one.
    assert fits.factor is not None
    regular &= ((fits.factor.diagonal(0, 1, 2)[:, :-1] != 0) | ~problem.free).all(1)
    inverse = _invert_triangle(problem, fits.factor, regular)
    if len(lanes := np.flatnonzero(~regular)):
        singular = invert_as_judged(problem.take(lanes), fits.take(lanes))
        inverse = inverse.but(null=np.zeros_like(inverse.root)).put(lanes, singular)
    dof = fits.used - inverse.rank + prior_share(problem, fits.theta, inverse.root)
    return Covariance(inverse.root, inverse.null * lost[..., None], lost, dof)


def invert_as_judged(problem: Problem, fits: Fits) -> PseudoInverse:
    """Without the parameters that the verdict found to be faint, though their columns are not."""
    inverse = invert_jacobian(problem, fits)
    faint = np.isinf(fits.variance) & ~inverse.lost
    return invert_jacobian(problem, fits, faint) if faint.any() else inverse


def _invert_triangle(problem: Problem, factor: np.ndarray, regular: np.ndarray) -> PseudoInverse:
    """Right in the `regular` lanes, and far quicker than singular values."""
    triangle = factor[:, :-1, :-1]
    free = np.broadcast_to(problem.free, triangle.shape[:2])
    if not free.all():  # A held parameter's column is zero, but its row need not be.
        held = np.eye(free.shape[1]) * ~free[:, None]
        triangle = np.linalg.qr(np.concatenate([factor[..., :-1] * free[:, None], held], 1), "r")
    root = np.linalg.inv(np.where(regular[:, None, None], triangle, np.eye(free.shape[1])))
    root = root * free[..., None] * free[:, None]
    return PseudoInverse(root, root[..., :0], np.zeros(free.shape, bool), free.sum(1))


def add_ties(fit: Fit, covariance: Covariance) -> Covariance:
    """Of the parameters as the user sees them, with those that are tied."""
    parameters = fit.plan.parameters
    return (
        covariance.propagate(parameters.jacobian(fit.fits.theta)) if parameters.tied else covariance
    )


def standard_errors(fit: Fit) -> np.ndarray:
    """The same as `add_ties(...).stderr`, but with no covariance unless a tie needs one."""
    if fit.covariance is not None:
        return add_ties(fit, fit.covariance).stderr
    if has_sigma_to_allow_for(fit.task.problem) and fit.fits.scores is None:  # Those allow for it.
        return add_ties(fit, estimate_covariance(fit)).stderr
    return uncorrected_errors(correct(fit))


def uncorrected_errors(fit: Fit) -> np.ndarray:
    """From the cost's curvature, whether or not the data support it."""
    errors = fit.fits.stderr(fit.task.problem.likelihood.known_variance)
    if not fit.plan.parameters.tied:
        return errors
    jacobian = fit.plan.parameters.jacobian(fit.fits.theta)
    depends = (jacobian != 0).any(0)
    if (depends.sum(-1) > 1).any():
        return estimate_covariance(fit).propagate(jacobian).stderr
    source = depends.argmax(-1)
    slopes = abs(jacobian[:, np.arange(len(source)), source])
    return np.where(slopes == 0, 0, slopes * np.where(slopes == 0, 0, errors[:, source]))
