"""The covariance of a shared fit, with no matrix larger than one curve's.

Curve i has the Jacobian [A B], by its own and the shared parameters. J'J is then an arrowhead
matrix, which block elimination inverts (Golub and Van Loan, Matrix Computations, section 3.2):

    C = inv(sum of B'(I - A pinv(A)) B)      for the shared parameters,
    inv(A'A) + G C G', with G = -pinv(A) B   for a curve's own, which follow the shared ones by G.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxfit.backends.choice import solve
from jaxfit.pipeline.censored import count_censored, find_sigma_columns, has_sigma_to_allow_for
from jaxfit.pipeline.corrections import correct, expect_under_normal_noise, rests_on_few_rows
from jaxfit.pipeline.covariance import (
    Covariance,
    invert_as_judged,
    scale_covariance,
    unscaled_covariance,
)
from jaxfit.pipeline.fits import Fits, Flag
from jaxfit.pipeline.probes import MEASURE
from jaxfit.pipeline.rank import prior_share
from jaxfit.pipeline.scales import pool, robust_deviation
from jaxfit.pipeline.shared.curves import CurveSet
from jaxfit.pipeline.tasks import Fit
from jaxfit.problem.losses import shape_of
from jaxfit.problem.problem import Independent
from jaxfit.solvers.assess import dispersion_of
from jaxfit.solvers.objective import Sums

if TYPE_CHECKING:
    from jaxfit.pipeline.shared.problem import Shared

NO_DOF = 0.01  # priors leave fractions
_ROUNDING = 1e-7  # of a shared parameter's effect; an own one that takes up less is independent


@dataclass(frozen=True)
class SharedCovariance:
    common: Covariance  # of the shared parameters
    each: list[Covariance]  # of each part's theta; the last columns of its root are the common ones
    dof: float  # of the residuals
    dispersion: float
    rise: float  # in the cost, that is worth one standard error


@dataclass(frozen=True)
class _Elimination:
    """One part's own parameters, taken out of its rows. It is for residuals of variance 1."""

    own: Covariance  # inv(A'A)
    coupling: np.ndarray  # G, with the identity for the shared parameters themselves
    rows: np.ndarray  # (I - A pinv(A)) [B r], of all its curves
    squared_norms: np.ndarray  # of B's columns


def estimate_shared_covariance(
    problem: "Shared", whole: Fits, own: Sequence[Fits]
) -> SharedCovariance:
    """At the optimum. `own` has each part's fits with the shared parameters held."""
    pairs = zip(problem.parts, own, strict=True)
    eliminated = [_eliminate(part, fits, whole) for part, fits in pairs]
    # Unlike a step, the errors allow for own parameters that are at their bounds.
    if problem.likelihood.is_discrete or any(fits.has(Flag.AT_BOUND).any() for fits in own):
        triangle = problem.triangulate([(e.rows, e.squared_norms) for e in eliminated])[0]
        whole = whole.but(factor=triangle[None])
    inverse = invert_as_judged(problem, whole)
    common = Covariance(
        inverse.root, inverse.null * inverse.lost[..., None], inverse.lost, whole.used
    )

    each, dof = [], -float(inverse.rank[0])
    for part, elimination in zip(problem.parts, eliminated, strict=True):
        carried = common.select(part.places[part.shared]).propagate(elimination.coupling)
        each.append(elimination.own.plus(carried))
        dof += elimination.own.dof.sum() + prior_share(part.problem, part.theta, carried.root).sum()

    squares, t_dof = whole.rss[0], dof
    if has_sigma_to_allow_for(problem.members[0]):
        triples = [(p.problem, p.theta, c.root) for p, c in zip(problem.parts, each, strict=True)]
        columns = find_sigma_columns(triples, common.root.shape[-1])
        each = [own.with_sigma(column, 0) for own, column in zip(each, columns, strict=True)]
        censored = sum(count_censored(member).sum() for member in problem.members)
        rows = sum(fits.used.sum() for fits in own)
        squares, t_dof = squares * (1 - censored / rows), dof - censored
    dispersion = squares / max(t_dof, 0.5)
    rise = 1.0 if problem.likelihood.known_variance else dispersion
    if problem.likelihood.loss is not None:
        dispersion, rise = _pool_robustly(problem, max(dof, 1))

    def scale(problem: "Shared | Independent", unscaled: Covariance) -> Covariance:
        unscaled = unscaled.but(dof=np.full(len(unscaled.root), t_dof), kind="joint")
        return scale_covariance(
            problem, unscaled, np.array([dispersion]), np.array([t_dof < NO_DOF])
        )

    each = list(map(scale, problem.members, each))
    return SharedCovariance(scale(problem, common), each, dof, dispersion, rise)


def _eliminate(part: CurveSet, fits: Fits, whole: Fits) -> _Elimination:
    measured = solve(part.problem, part.theta, MEASURE.but(stable=True))
    if part.problem.likelihood.is_discrete:  # On an edge, counts claim more than they can support.
        measured = correct(Fit(part, Fits.of(measured, fits.flags | whole.flags))).fits
    assert measured.factor is not None
    factor = np.nan_to_num(measured.factor, posinf=0, neginf=0)
    held_factor = factor * np.c_[part.own, np.ones(len(part.own))][:, None]
    held = fits.but(factor=np.linalg.qr(held_factor, "r"))
    own = unscaled_covariance(Fit(part.but(problem=part.held), held))

    basis = factor[..., :-1] @ own.root  # orthonormal, and spanning A
    rest = factor[..., np.append(part.shared, True)]
    along = basis.mT @ rest
    coupling = np.eye(len(part.shared))[:, part.shared] - own.root @ along[..., :-1]
    norms = np.linalg.norm(factor[..., :-1], axis=1)
    follows = abs(coupling) * norms[..., None] >= _ROUNDING * norms[:, None, part.shared]
    rows = (rest - basis @ along).reshape(-1, rest.shape[-1])
    return _Elimination(own, coupling * follows, rows, (norms[:, part.shared] ** 2).sum(0))


def _pool_robustly(problem: "Shared", dof: float) -> tuple[float, float]:
    """The dispersion and the rise, as for one curve that had all the residuals."""
    likelihood, data = problem.likelihood, problem.members[0].data
    loss, scale, known = likelihood.loss, data.scale, likelihood.known_variance
    assert loss is not None and scale is not None
    residuals, live = pool(problem, problem.values[None], Independent.residuals)
    scales = pool(problem, problem.values[None], lambda each, _: likelihood.scales(each.data))[0]
    _, weight, curvature = shape_of(loss, residuals / scales)
    is_given = problem.parts[0].plan.options.f_scale is not None and data.x_sigma is None
    if is_given and rests_on_few_rows(loss, residuals / scale, live, problem.n_fitted)[0]:
        deviation = robust_deviation(residuals, live, problem.n_fitted)
        expected, efficiency = expect_under_normal_noise(loss, deviation / scale)
        variance = deviation.item() ** 2
        rise = (expected / efficiency).item() * (1 if known else variance)
        return variance * weight.mean() / efficiency.item(), rise
    sums = Sums(
        0,
        0,
        weight=weight.sum(),
        influence=((weight * residuals) ** 2).sum(),
        curvature=curvature.sum(),
    )
    dispersion = float(dispersion_of(sums, *np.array([residuals.size, dof])))
    return dispersion, (1 if known else dispersion) * float(curvature.sum() / weight.sum())
