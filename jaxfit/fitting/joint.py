"""A joint fit of groups with some parameters in common, by variable projection.

The outer LM loop moves the shared parameters. At each trial every group refits its own, and their
columns are projected out of its factor. So time and memory grow linearly with the groups.
"""

from typing import NamedTuple

import numpy as np

from jaxfit.analysis.statistics import Spread, variance_is_known
from jaxfit.backends.xla.lanes import run
from jaxfit.backends.xla.plans import exact_plan
from jaxfit.fitting.options import Options
from jaxfit.fitting.solving import limits_of
from jaxfit.fitting.verdict import (
    Flag,
    Precision,
    at_bounds,
    free_parameters,
    precision,
    refit_pinned,
)
from jaxfit.problem.problem import Problem
from jaxfit.runtime import stepwise
from jaxfit.runtime.outcomes import joined
from jaxfit.solvers.assess import STATIONARY, Outcome
from jaxfit.solvers.lm import Limits
from jaxfit.solvers.objective import Linearisation, Moments

Parts = list[tuple[np.ndarray, Problem]]  # groups of like sizes, by their numbers


class Joint(NamedTuple):
    """Each array has a row for each group."""

    own: Outcome  # of the refits
    flags: np.ndarray
    roots: np.ndarray  # of each group's covariance
    lost: np.ndarray
    cost: float
    dof: float
    known_variance: bool

    def spread(self, group: int) -> Spread:
        lost = self.lost[group]
        return Spread(
            self.roots[group],
            np.diag(lost * 1.0),
            lost,
            np.inf if self.known_variance else self.dof,
            "joint",
        )


class _Trial(NamedTuple):
    own: Outcome
    seen: Precision  # of each group's own parameters
    coupling: np.ndarray  # how they follow the shared ones
    norms: np.ndarray  # of the Jacobian's columns


def fit_jointly(parts: Parts, theta: np.ndarray, shared: np.ndarray, options: Options) -> Joint:
    """`theta` has a start for each group, in the order of `parts`, with like shared values."""
    first, p = parts[0][1].take(0), len(shared)
    pieces = np.split(np.arange(len(theta)), np.cumsum([len(groups) for groups, _ in parts])[:-1])
    free = np.concatenate(
        [np.broadcast_to(free_parameters(part), (len(groups), p)) for groups, part in parts]
    )
    best: list = [np.inf, theta]

    def refit(values: np.ndarray) -> tuple[_Trial, Linearisation, Moments]:
        start = best[1].copy()
        start[:, shared] = values
        fits, measured, pressed = [], [], []
        for lanes, (_, part) in zip(pieces, parts, strict=True):
            fits.append(refit_pinned(part, start[lanes], shared))
            plan = exact_plan(part, record=0)
            measured.append(
                run(stepwise.measure, part.bounded(), fits[-1].theta, Limits(0, 0), plan)
            )
            pressed.append(at_bounds(part, fits[-1].theta))
        own, rows = joined(fits), joined(measured)
        factor = np.nan_to_num(rows.factor, posinf=0, neginf=0)
        seen = precision(factor, free & ~shared & ~np.concatenate(pressed), first.curve.numerical)
        basis, rest = factor[..., :p] @ seen.root, factor[..., [*np.flatnonzero(shared), p]]
        along = basis.swapaxes(1, 2) @ rest
        left = rest - basis @ along
        # A shared parameter that the groups' own can stand in for leaves only rounding error.
        left[..., :-1] *= ((left**2).sum((0, 1)) > 1e-24 * (rest**2).sum((0, 1)))[:-1]
        here, moments = stepwise.totals(rows, left)
        if not np.isfinite(rows.factor).all():
            here = here._replace(cost=here.cost * np.nan)
        if here.cost < best[0]:
            best[:] = here.cost, np.array(own.theta)
        trial = _Trial(
            own, seen, -seen.root @ along[..., :-1], np.linalg.norm(factor[..., :p], axis=1)
        )
        return trial, here, moments._replace(used=moments.used - seen.rank.sum())

    bounds = tuple(side[shared] for side in first.bounds())
    limits, n_shared = limits_of(options, 200, 1e-7), int(shared.sum())
    outer = stepwise.minimise(
        lambda values: refit(values)[1:],
        (False,) * n_shared,
        first.loss,
        bounds,
        theta[0, shared],
        limits,
    )
    (own, seen, coupling, norms), _, moments = refit(outer.theta[0])

    common = precision(outer.factor, free[0, shared], first.curve.numerical)
    coupling[:, shared] = np.eye(n_shared)
    follows = abs(coupling) * norms[..., None] > 1e-6 * norms[:, None, shared]
    dof, known = float(moments.used - common.rank[0]), variance_is_known(options)
    roots = np.concatenate([seen.root, coupling @ common.root], axis=2) * (
        1 if known else np.sqrt(outer.dispersion[0])
    )
    lost = seen.lost | (follows @ common.lost[0]) | (free & (dof <= 0 and not known))
    converged = (own.distance <= STATIONARY) & (outer.distance[0] <= STATIONARY)
    flags = ~converged * int(Flag.NOT_CONVERGED) | lost.any(1) * int(
        Flag.UNIDENTIFIABLE if dof > 0 else Flag.NO_DOF
    )
    pressed = np.concatenate(
        [
            at_bounds(part, own.theta[lanes]).any(1)
            for lanes, (_, part) in zip(pieces, parts, strict=True)
        ]
    )
    return Joint(
        own, flags | pressed * int(Flag.AT_BOUND), roots, lost, float(outer.cost[0]), dof, known
    )
