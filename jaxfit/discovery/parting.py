"""Where forms that agree on the data part beyond them, which is where a new row tells most."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxfit.data.predictors import Layout
from jaxfit.pipeline.tasks import Fit

_PLAIN = 3.0  # standard deviations of the noise, at which one row tells two curves apart
_STEPS = 200


@dataclass(frozen=True)
class Parting:
    """A path that follows one predictor across the data and as far again beyond."""

    layout: Layout
    key: object  # of the group
    along: int  # the predictor
    x: np.ndarray  # (predictors, points)
    gaps: np.ndarray  # of the furthest curve from the first, over the noise

    @property
    def _step(self) -> int:
        """The first beyond the data at which the gap is plain, or else the one where it is most."""
        return _STEPS + int(np.argmax(np.minimum(self.gaps[_STEPS:], _PLAIN)))

    @property
    def point(self) -> list[float]:
        return self.x[:, self._step].tolist()

    @property
    def gap(self) -> float:
        return float(self.gaps[self._step])

    @property
    def is_plain(self) -> bool:
        return self.gap >= _PLAIN


def find_parting(groups: Mapping[object, Sequence[Fit]]) -> Parting:
    """Of all the groups, predictors and directions, the one where the curves part soonest."""
    paths = (path for key, fits in groups.items() for path in _paths(key, fits))
    return min(paths, key=lambda path: (-min(path.gap, _PLAIN), path._step))


def _paths(key: object, fits: Sequence[Fit]) -> Iterator[Parting]:
    problem, best = fits[0].problem, fits[0].fits
    data, likelihood, rows = (
        problem.data,
        problem.likelihood,
        np.flatnonzero(problem.data.live()[0]),
    )
    dof = max(len(rows) - int(problem.free.sum()), 1)
    variance = 1 if likelihood.known_variance else best.rss[0] / dof
    for along, column in enumerate(np.asarray(data.x[0], float)[:, rows]):
        for start, edge in ((column.argmin(), column.argmax()), (column.argmax(), column.argmin())):
            x = np.repeat(np.asarray(data.x[0, :, rows[edge], None], float), 2 * _STEPS, 1)
            x[along] = _extend(column[start], column[edge], np.median(column))
            weight = 1.0 if data.weight is None else data.weight[0, rows[edge]]
            with np.errstate(all="ignore"):
                curves = np.array([values_along(fit, x) for fit in fits])
                gain = likelihood.standardised(curves[0], curves[0], np.full(2 * _STEPS, weight))[1]
                gaps = np.fmax.reduce(abs(curves - curves[0])) * abs(gain) / np.sqrt(variance)
            yield Parting(fits[0].plan.layout, key, along, x, np.nan_to_num(gaps))


@np.errstate(all="ignore")
def values_along(fit: Fit, x: np.ndarray) -> np.ndarray:
    return fit.problem.curve.values(x, fit.fits.theta[0])


def _extend(start: float, edge: float, median: float) -> np.ndarray:
    """From `start` to `edge` and on, evenly or by factors as the data lie, never across zero."""
    if min(start, edge) > 0 and max(start, edge) > 10 * median:
        return np.geomspace(start, edge * edge / start, 2 * _STEPS)
    end = 2 * edge - start
    if start > edge >= 0:
        end = max(end, edge / 2)
    return np.r_[np.linspace(start, edge, _STEPS), np.linspace(edge, end, _STEPS)]
