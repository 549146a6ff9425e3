"""Linear fits that differ only in y: one factorisation, and two matrix products for all lanes."""

from typing import Any

import numpy as np

from jaxfit.fitting.verdict import SINGULAR, free_parameters
from jaxfit.problem.problem import Problem
from jaxfit.runtime.compile import tracing
from jaxfit.solvers.assess import Outcome, Stop

_CACHED_VALUES = 1 << 15


def project(problem: Problem, origin: np.ndarray) -> Outcome | None:
    """`origin` holds zeros and the fixed values. None, unless the columns are independent."""
    data, free, n = problem.data, free_parameters(problem), int(problem.data.count)
    weight, k = np.ones(n) if data.weight is None else data.weight, int(free.sum())
    if not weight.all():
        return None
    # With a constant and the model's offset in the basis, one pass over y gives every sum.
    with np.errstate(all="ignore"):
        columns = problem.curve.gradients(data.x, origin)[0][free]
        q, r = np.linalg.qr(
            (np.vstack([columns, np.ones(n), problem.curve.values(data.x, origin)]) * weight).T
        )
        if not (abs(np.diag(r)[:k]) > 0).all() or not np.isfinite(r).all():
            return None
        inverse = np.zeros((len(free), k))
        inverse[free] = np.linalg.inv(r[:k, :k])
        variance = (inverse**2).sum(1)
        inflation = (variance[free] * (r[:, :k] ** 2).sum(0)).max(initial=1)
        if not inflation < SINGULAR:
            return None

        along, outside = _coordinates(data.y, data.weight, q)
        unit, aim = r[:, k] / np.linalg.norm(r[:, k]), along - r[:, -1:]
        rss = outside + (aim[k:] ** 2).sum(0)
        total = outside + ((along - unit[:, None] * (unit @ along)) ** 2).sum(0)
        rounding = np.finfo(float).eps ** 2 * (outside + (along**2).sum(0))
        theta = (inverse @ aim[:k] + origin[:, None]).T
    finite, one = np.isfinite(rss), np.ones(len(rss))
    return Outcome(
        theta=theta,
        variance=(variance[:, None] * one).T,
        cost=rss,
        rss=rss,
        total=total,
        used=n * one,
        dispersion=rss / max(n - k, 1),
        distance=np.where(finite, 0, np.inf),
        rounding=rounding,
        inflation=inflation * one,
        steps=one,
        stop=np.where(finite, int(Stop.TOLERANCE), int(Stop.NOT_FINITE)),
    )


def _coordinates(y: Any, weight: Any, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each lane's coordinates in the basis, and the squared length of the rest, where y lives."""
    along, outside = np.empty((basis.shape[1], len(y))), np.empty(len(y))
    step = max(_CACHED_VALUES // y.shape[1], 64) if isinstance(y, np.ndarray) else len(y)
    with tracing():
        for lanes in (slice(i, i + step) for i in range(0, len(y), step)):
            part = y[lanes] if weight is None else y[lanes] * weight
            inside = part @ basis
            rest = inside @ np.ascontiguousarray(basis.T)
            rest -= part
            along[:, lanes], outside[lanes] = (
                inside.T,
                rest.__array_namespace__().vecdot(rest, rest),
            )
    return along, outside
