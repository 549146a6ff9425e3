"""The errors of a censored fit, whose estimates move with that of sigma.

Let C be the covariance for a known sigma, h the information on log sigma, and c that which the two
share. Block inversion gives C + C c c' C / (h - c' C c). Only the rows that were measured count
toward the degrees of freedom, so that rows far past a limit change nothing.
"""

from collections.abc import Sequence

import numpy as np

from jaxfit.pipeline.fits import Flag, where
from jaxfit.problem import censoring
from jaxfit.problem.problem import Independent, Problem


def count_censored(problem: Independent) -> np.ndarray:
    """In each lane."""
    if not problem.likelihood.is_censored:
        return np.zeros(len(problem.data.y), int)
    data = problem.data
    assert data.limits is not None
    y, lower, upper = np.asarray(data.y), *data.limits.swapaxes(0, 1)
    return (((y <= lower) | (y >= upper)) & data.live()).sum(-1)


def has_sigma_to_allow_for(problem: Independent) -> bool:
    return problem.likelihood.is_censored and not problem.likelihood.known_variance


def flag_few_measured(problem: Problem) -> np.ndarray | int:
    """The lanes whose measured rows leave nothing to estimate sigma from."""
    if not isinstance(problem, Independent) or not has_sigma_to_allow_for(problem):
        return 0
    measured = problem.data.live().sum(-1) - count_censored(problem)
    return where(measured <= problem.n_free - problem.n_priors, Flag.NO_DOF)


@np.errstate(all="ignore")
def find_sigma_columns(
    parts: Sequence[tuple[Independent, np.ndarray, np.ndarray]], n_shared: int | None = None
) -> list[np.ndarray]:
    """C c / sqrt(h - c' C c), as (lanes, p, 1), for each problem, theta and square root of C.

    If the curves share sigma, the last `n_shared` columns of the roots are common to them all.
    """
    pulls, information = [], []
    for problem, theta, root in parts:
        data, fitted = problem.data, problem.measured.values(theta)
        excess, side, tail = censoring.find_tails(problem.likelihood, data, fitted)
        assert data.scale is not None
        column = excess / data.scale[:, None] * np.sqrt(np.where(side == 0, 1, tail.information))
        column = np.where(data.live(), column, 0)
        jacobian = np.where(problem.free[..., None], problem.measured.jacobian(theta), 0)
        pulls.append(root.mT @ (jacobian @ column[..., None]))
        information.append(np.vecdot(column, column) + (data.live() & (side == 0)).sum(-1))
    if n_shared is None:
        spare = (information[0] - (pulls[0] ** 2).sum((1, 2)))[:, None, None]
    else:
        owns = [pull.shape[1] - n_shared for pull in pulls]
        common = sum(pull[:, own:].sum(0) for pull, own in zip(pulls, owns, strict=True))
        spare = sum(map(np.sum, information)) - np.sum(common**2)
        for pull, own in zip(pulls, owns, strict=True):
            spare -= np.sum(pull[:, :own] ** 2)
            pull[:, own:] = common
    pairs = zip(parts, pulls, strict=True)
    return [np.nan_to_num(root @ pull / np.sqrt(spare)) for (*_, root), pull in pairs]
