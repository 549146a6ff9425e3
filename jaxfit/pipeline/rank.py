"""What the Jacobian says of the parameters: which it determines, and how well."""

from dataclasses import dataclass

import numpy as np

from jaxfit.problem.problem import Independent, Problem
from jaxfit.records import Lanes
from jaxfit.solvers.assess import Outcome, rank_noise

_INVOLVED = {False: 1e-6, True: 1e-3}  # a part in a null direction, by whether it is numerical


@dataclass(frozen=True)
class PseudoInverse(Lanes):
    root: np.ndarray  # root @ root' is the pseudo-inverse of J'J
    null: np.ndarray  # its columns, some of them zero, span the moves that change nothing
    lost: np.ndarray  # the parameters that those moves involve
    rank: np.ndarray

    @property
    def variance(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.where(self.lost, np.inf, (self.root**2).sum(-1))


@np.errstate(all="ignore")
def invert_jacobian(
    problem: Problem, outcome: Outcome[np.ndarray], faint: np.ndarray | bool = False
) -> PseudoInverse:
    """From the outcome's factor R. `faint` parameters are taken to have no effect.

    With R's columns scaled to unit length by D, R / D = U S V', and the root is V / S / D over the
    singular values above rounding error (Golub and Van Loan, Matrix Computations, section 5.5).
    """
    assert outcome.factor is not None
    free, numerical = problem.free, problem.is_numerical
    triangle = np.nan_to_num(outcome.factor[:, :-1, :-1], posinf=0, neginf=0)
    triangle = triangle * (free & np.logical_not(faint))[..., None, :]
    norms = np.sqrt((triangle * triangle).sum(1))
    norms = np.where(norms > 0, norms, 1)
    _, singular, right = np.linalg.svd(np.nan_to_num(triangle / norms[:, None]))
    kept = singular > rank_noise(numerical)
    directions = right.mT * free[..., None]
    involved = (abs(directions) * ~kept[:, None]).max(-1) > _INVOLVED[numerical]
    directions = directions / norms[..., None]
    root = directions * np.where(kept, 1 / singular, 0)[:, None]
    return PseudoInverse(root, directions * ~kept[:, None], involved & free, kept.sum(-1))


def prior_share(problem: Independent, theta: np.ndarray, root: np.ndarray) -> np.ndarray:
    """How many of the parameters the priors determine: their rows' leverages, |root' J'|**2."""
    if problem.priors is None:
        return np.zeros(len(theta))
    return ((root.mT @ problem.priors.jacobian(theta)) ** 2).sum((1, 2))
