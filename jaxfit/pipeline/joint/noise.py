"""One robust scale, one noise power and one variance for all the curves of a joint fit."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from jaxfit.pipeline.checked import Fit
from jaxfit.pipeline.fits import Fits
from jaxfit.pipeline.joint.problem import Joint
from jaxfit.pipeline.nuisance import Nuisance, estimated
from jaxfit.pipeline.support import fair_weights, shape_of
from jaxfit.pipeline.tasks import Task
from jaxfit.problem.data import Data
from jaxfit.problem.problem import Block, Independent
from jaxfit.solvers.assess import dispersion_of
from jaxfit.solvers.objective import Sums
from jaxfit.tracing.curve import Curve


@dataclass(frozen=True)
class _Fitted:
    """In place of a curve, for rows whose x is the value that was fitted to them."""

    def values(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return x[:, 0]


def pooled(joint: Joint) -> tuple[Independent, np.ndarray]:
    """All the rows that count, as one lane with as many free parameters, and a theta for it."""
    rows, count = [], joint.free.sum()
    for part in joint.parts:
        data = part.problem.data
        fitted = part.problem.curve.values(data.x, part.theta)
        weight = 1.0 if data.weight is None else data.weight
        *columns, live = np.broadcast_arrays(fitted, data.y, weight, data.live())
        rows.append([column[live] for column in columns])
        count += np.broadcast_to(part.own, part.theta.shape).sum()
    fitted, y, weight = np.hstack(rows)[:, None]
    first, theta = joint.parts[0].problem, np.zeros((1, count))
    data = Data(fitted[None], y, np.array([y.size]), weight, scale=first.data.scale)
    return Independent(
        Block(cast(Curve, _Fitted()), data, first.likelihood), theta, theta + 1
    ), theta


def pooled_nuisance(joint: Joint, before: Nuisance | None) -> Nuisance:
    """The scale and the power, where the curves are now."""
    return estimated(*pooled(joint), before)


def under(joint: Joint, nuisance: Nuisance) -> Joint:
    """As the solver sees it."""
    parts = [part.but(problem=nuisance.applied(part.problem, part.theta)) for part in joint.parts]
    return Joint.of(parts, joint.lower.shape[1])


def robust_variances(joint: Joint, whole: Fits, dof: float) -> tuple[float, float]:
    """The dispersion, from all the residuals, and the rise in cost for one standard error."""
    problem, theta = pooled(joint)
    data, loss, residuals = problem.data, problem.likelihood.loss, problem.residuals(theta)[0]
    assert loss is not None and data.scale is not None and data.weight is not None
    _, weight, curvature = shape_of(loss, residuals / data.scale[0])
    known = problem.likelihood.known_variance
    fit = Fit(Task(joint.parts[0].plan, problem, theta), whole.but(theta=theta, used=data.count))
    if (fair := fair_weights(fit)) is not None:
        gain = problem.likelihood.standardised(data.x[0], data.y, data.weight)[1]
        dispersion = fair.dispersion[0] * weight.mean() / np.mean((fair.weight / gain) ** 2)
        return dispersion, fair.curvature[0] * (1 if known else fair.dispersion[0])
    sums = Sums(*[0, 0, weight.sum(), ((weight * residuals) ** 2).sum(), curvature.sum()])
    dispersion = float(dispersion_of(sums, *np.array([len(residuals), dof])))
    return dispersion, (1 if known else dispersion) * float(curvature.sum() / weight.sum())
