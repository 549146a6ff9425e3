"""The parameters' uncertainty, for each lane."""

from dataclasses import dataclass
from numbers import Real

import numpy as np

from jaxfit.backends.choice import solve
from jaxfit.errors import InputError
from jaxfit.pipeline.checked import Fit
from jaxfit.pipeline.edges import MEASURE
from jaxfit.pipeline.fits import Flag
from jaxfit.pipeline.nuisance import prior_share
from jaxfit.pipeline.precision import Precision, precision
from jaxfit.pipeline.support import supported
from jaxfit.records import Record
from jaxfit.tolerances import RIDGE, SINGULAR

_UNRESISTED = 1e-6  # of a quantity's change along a null direction; less is rounding
_TOO_WIDE_FOR_SVD = 200  # parameters


@dataclass(frozen=True)
class Covariance(Record):
    """As a square root, it keeps digits that a covariance loses. The lanes are the first axis."""

    root: np.ndarray  # root @ root.mT is the covariance
    null: np.ndarray  # its columns are moves that the data don't resist
    lost: np.ndarray
    dof: np.ndarray  # of Student's t; infinite where the variance is known
    kind: str = "standard"

    @property
    def stderr(self) -> np.ndarray:
        return np.where(self.lost, np.inf, np.sqrt((self.root**2).sum(-1)))

    @property
    def covariance(self) -> np.ndarray:
        return np.where(self.lost[:, None] | self.lost[..., None], np.inf, self.root @ self.root.mT)

    @np.errstate(all="ignore")
    def of(self, jacobian: np.ndarray) -> "Covariance":
        """That of quantities with these derivatives, (lanes, quantities, p): the delta method."""
        matters = (self.root != 0).any(-1) | self.lost
        jacobian = np.where(matters[:, None], jacobian, 0)
        null = jacobian @ self.null
        lost = (abs(null) > _UNRESISTED * (abs(jacobian) @ abs(self.null))).any(-1)
        return self.but(root=jacobian @ self.root, null=null * lost[..., None], lost=lost)

    def multiplier(self, level: float) -> np.ndarray:
        """The half-width of an interval, in standard errors, as (lanes, 1)."""
        from scipy.special import stdtrit

        require_level(level)
        dofs, which = np.unique(self.dof, return_inverse=True)
        each = np.where(dofs > 0, stdtrit(np.clip(dofs, 1e-3, 1e15), (1 + level) / 2), np.inf)
        return each[which, None]


def require_level(level: float) -> None:
    if not (isinstance(level, Real) and 0 < level < 1):
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")


def with_factor(fit: Fit) -> Fit:
    if fit.fits.factor is not None:
        return fit
    return Fit(fit.task, fit.fits.but(factor=solve(fit.problem, fit.fits.theta, MEASURE).factor))


def unit_spread(fit: Fit) -> Covariance:
    """For residuals of variance 1. Its `dof` is that of the residuals."""
    fit = with_factor(fit)
    problem, fits = fit.problem, fit.fits
    p, lost = fits.theta.shape[1], np.isinf(fits.variance)
    regular = (fits.inflation < (RIDGE if p < _TOO_WIDE_FOR_SVD else SINGULAR)) & ~lost.any(1)
    # A member of a joint fit has the inflation of its own parameters, and may lack a shared one.
    assert fits.factor is not None
    regular &= ((fits.factor.diagonal(0, 1, 2)[:, :-1] != 0) | ~problem.free).all(1)
    seen = _by_inverse(fit, regular)
    if len(lanes := np.flatnonzero(~regular)):
        part, some = problem.take(lanes), fits.take(lanes)
        faint = lost[lanes] & ~precision(some, part).lost
        singular = precision(some, part, faint)
        seen = seen.but(null=np.zeros_like(seen.root)).put(lanes, singular)
    dof = fits.used - seen.rank + (0 if problem.priors is None else prior_share(problem, fits))
    return Covariance(seen.root, seen.null * lost[..., None], lost, dof)


def _by_inverse(fit: Fit, regular: np.ndarray) -> Precision:
    """Right in the `regular` lanes, and far quicker than singular values."""
    factor = fit.fits.factor
    assert factor is not None
    triangle = factor[:, :-1, :-1]
    free = np.broadcast_to(fit.problem.free, triangle.shape[:2])
    if not free.all():  # A held parameter's column is zero, but its row need not be.
        held = np.eye(free.shape[1]) * ~free[:, None]
        triangle = np.linalg.qr(np.concatenate([factor[..., :-1] * free[:, None], held], 1), "r")
    root = np.linalg.inv(np.where(regular[:, None, None], triangle, np.eye(free.shape[1])))
    return Precision(
        root * free[..., None] * free[:, None], root[..., :0], ~free & False, free.sum(1)
    )


def spread_of(fit: Fit) -> Covariance:
    """Of theta."""
    fit = supported(with_factor(fit))
    unit = unit_spread(fit)
    if fit.problem.likelihood.known_variance:
        return unit.but(dof=np.full(len(unit.dof), np.inf))
    unknowable = ((unit.dof <= 0) | fit.fits.has(Flag.NO_DOF))[:, None] & fit.problem.free
    if unknowable.any():
        every = np.eye(unknowable.shape[1]) * unknowable[:, None]
        unit = unit.but(null=np.concatenate([unit.null, every], -1), lost=unit.lost | unknowable)
    with np.errstate(all="ignore"):
        return unit.but(root=unit.root * np.sqrt(fit.fits.dispersion)[:, None, None])


def reported(fit: Fit, spread: Covariance) -> Covariance:
    """Of the parameters as the user sees them, with those that are tied."""
    parameters = fit.plan.parameters
    return spread.of(parameters.jacobian(fit.fits.theta)) if parameters.tied else spread


def standard_errors(fit: Fit) -> np.ndarray:
    """The same as `reported(...).stderr`, but with no covariance unless a tie needs one."""
    return usual_errors(supported(fit))


def usual_errors(fit: Fit) -> np.ndarray:
    """From the cost's curvature, whether or not the data support it."""
    errors = fit.fits.stderr(fit.task.problem.likelihood.known_variance)
    if not fit.plan.parameters.tied:
        return errors
    jacobian = fit.plan.parameters.jacobian(fit.fits.theta)
    depends = (jacobian != 0).any(0)
    if (depends.sum(-1) > 1).any():
        return spread_of(fit).of(jacobian).stderr
    source = depends.argmax(-1)
    slopes = abs(jacobian[:, np.arange(len(source)), source])
    return np.where(slopes == 0, 0, slopes * np.where(slopes == 0, 0, errors[:, source]))
