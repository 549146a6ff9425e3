"""One robust scale, one noise power and one variance for all the curves of a joint fit."""

from dataclasses import dataclass
from typing import cast

import jax
import numpy as np

from jaxfit.fitting.joint.problem import Joint
from jaxfit.fitting.nuisance import Nuisance, estimated
from jaxfit.problem.data import Data
from jaxfit.problem.problem import Block, Problem
from jaxfit.solvers.assess import dispersion_of
from jaxfit.solvers.objective import Sums
from jaxfit.tracing.curve import Curve


@dataclass(frozen=True)
class _Fitted:
    """In place of a curve, for rows whose x is the value that was fitted to them."""

    def values(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return x[:, 0]


def pooled(joint: Joint) -> tuple[Problem, np.ndarray]:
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
    return Problem(Block(cast(Curve, _Fitted()), data, first.likelihood), theta, theta + 1), theta


def pooled_nuisance(joint: Joint, before: Nuisance | None) -> Nuisance:
    """The scale and the power, where the curves are now."""
    return estimated(*pooled(joint), before)


def under(joint: Joint, nuisance: Nuisance) -> Joint:
    """As the solver sees it."""
    parts = [part.but(problem=nuisance.applied(part.problem, part.theta)) for part in joint.parts]
    return Joint.of(parts, joint.lower.shape[1])


def robust_dispersion(joint: Joint, dof: float) -> float:
    """Huber's estimate, from all the residuals."""
    problem, theta = pooled(joint)
    loss, residuals = problem.likelihood.loss, problem.residuals(theta)[0]
    assert loss is not None and problem.data.scale is not None
    padded = np.resize(residuals, 1 << len(residuals).bit_length())  # Each length would compile.
    with jax.enable_x64(True):
        shape = jax.jit(loss.unit_shape)(padded / problem.data.scale[0])
    _, weight, curvature = (np.asarray(array)[: len(residuals)] for array in shape)
    influence = ((weight * residuals) ** 2).sum()
    sums = Sums(0, 0, weight.sum(), influence, curvature.sum())
    return float(dispersion_of(sums, len(residuals), dof))
