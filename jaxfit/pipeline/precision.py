"""What the Jacobian says of the parameters: which it determines, and how well."""

from dataclasses import dataclass

import numpy as np

from jaxfit.problem.problem import Independent
from jaxfit.records import Lanes
from jaxfit.solvers.assess import Outcome, rank_noise

_INVOLVED = {False: 1e-6, True: 1e-3}  # a part in a null direction, by whether it is numerical


@dataclass(frozen=True)
class Precision(Lanes):
    root: np.ndarray  # root @ root' is the pseudo-inverse of J'J
    null: np.ndarray  # its columns, some of them zero, span the moves that change nothing
    lost: np.ndarray  # the parameters that those moves involve
    rank: np.ndarray

    @property
    def variance(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.where(self.lost, np.inf, (self.root**2).sum(-1))


def precision(
    outcome: Outcome[np.ndarray], problem: Independent, faint: np.ndarray | bool = False
) -> Precision:
    """The outcome must have its factor. `faint` parameters are taken to have no effect."""
    assert outcome.factor is not None
    return from_factor(outcome.factor, problem.free, problem.curve.numerical, faint)


def from_factor(
    factor: np.ndarray, free: np.ndarray, numerical: bool, faint: np.ndarray | bool = False
) -> Precision:
    """From R, (lanes, p + 1, p + 1), by the singular values of its scaled columns."""
    p = factor.shape[-1] - 1
    with np.errstate(all="ignore"):
        triangle = np.nan_to_num(factor[:, :p, :p], posinf=0, neginf=0)
        triangle = triangle * (free & np.logical_not(faint))[..., None, :]
        norms = np.sqrt((triangle * triangle).sum(1))
        norms = np.where(norms > 0, norms, 1)
        _, singular, right = np.linalg.svd(np.nan_to_num(triangle / norms[:, None]))
        kept = singular > rank_noise(numerical)
        directions = right.mT * free[..., None]
        involved = (abs(directions) * ~kept[:, None]).max(-1) > _INVOLVED[numerical]
        directions = directions / norms[..., None]
        root = directions * np.where(kept, 1 / singular, 0)[:, None]
    return Precision(root, directions * ~kept[:, None], involved & free, kept.sum(-1))
