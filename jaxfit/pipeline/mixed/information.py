"""Fisher's information of the model linearised at the modes, and what follows from it.

There a group's y has the covariance V = I + J'L L'J, in standard deviations. The mean has the
information Q = J inv(V) J', and two variances a and b have tr(inv(V) V_a inv(V) V_b) / 2. The
variances are the entries of L L', and the logarithm of the noise's scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxfit.pipeline.mixed.cohorts import Cohort
from jaxfit.pipeline.mixed.modes import Modes

_NUDGE = 1e-2
_DEPENDENT = 1e-11  # the share of a column's squared norm that is its own, if only by rounding
_INVOLVED = 1e-4  # relatively, the least part in a dependence that is more than rounding


@dataclass(frozen=True)
class Information:
    mean: np.ndarray  # (p, p)
    variances: np.ndarray  # (k, k)
    losses: np.ndarray  # (k, p, p): how fast the mean's information falls with each variance
    groups: np.ndarray  # (p,): their effective number (Kish, 1965), by their shares in the diagonal


def measure_information(
    cohorts: Sequence[Cohort], theta: np.ndarray, modes: Sequence[Modes]
) -> Information:
    effects = cohorts[0].effects
    root, p, q = effects.unpack(theta).root, effects.p, len(effects.random)
    columns = np.concatenate([_eliminate(each, root) for each in modes], 1)
    within, each = columns[0], columns.sum(0)  # J inv(V)**2 J', and Q
    a, b = (effects.random[side] for side in effects.pairs)
    twice = np.where(a == b, 1, 2)  # An entry off the diagonal has a twin.
    flat = each.reshape(len(each), -1)
    products = (flat.T @ flat).reshape(p, p, p, p)[:, a, b]
    losses = (products + products.transpose(2, 1, 0)).swapaxes(0, 1) * twice[:, None, None] / 2
    if effects.has_scale:
        losses = np.concatenate([losses, 2 * within.sum(0)[None]])
    variances = np.zeros((len(losses), len(losses)))
    variances[: len(a)] = (losses[:, a, b] * twice / 2).T
    if effects.has_scale:
        variances[-1] = variances[:, -1]
        spare = sum((cohort.used - q).sum() for cohort in cohorts)
        variances[-1, -1] = 2 * (spare + sum((each.covariance**2).sum() for each in modes))
    shares = each.diagonal(0, 1, 2) / (each.sum(0).diagonal() + 1e-300)
    return Information(
        each.sum(0), variances, losses, 1 / np.fmax((shares**2).sum(0), 1 / len(each))
    )


def _eliminate(modes: Modes, root: np.ndarray) -> np.ndarray:
    """The two parts of Q, as sums of squares: from within each group, and from between them."""
    along = modes.curvature @ root @ modes.covariance
    rest = modes.columns - along @ (root.T @ modes.columns)
    return np.array([rest @ rest.mT, along @ along.mT])


class Metric(NamedTuple):
    """Fisher's information of theta."""

    matrix: np.ndarray
    mixture: np.ndarray  # as `_find_dependence` gives it


def make_metric(
    cohorts: Sequence[Cohort],
    theta: np.ndarray,
    modes: Sequence[Modes],
    prior: np.ndarray,
    free: np.ndarray,
) -> Metric:
    """`prior` is the Jacobian of any priors' rows."""
    effects, information = cohorts[0].effects, measure_information(cohorts, theta, modes)
    matrix = np.diag(_inform_shapes(cohorts, theta, modes))
    matrix[: effects.p, : effects.p] = information.mean + prior @ prior.T

    def with_variances(theta: np.ndarray) -> np.ndarray:
        chain, whole = effects.differentiate_variances(theta), matrix.copy()
        whole[effects.variances, effects.variances] = chain.T @ information.variances @ chain
        return whole

    # An entry of L has no information at zero, though it is known as the root of a variance is.
    rows, columns = effects.pairs
    floor = np.sqrt(information.variances.diagonal()[np.flatnonzero(rows == columns)])[rows]
    off_zero, metric = theta.copy(), with_variances(theta)
    off_zero[effects.spreads] = np.linspace(1, 2, len(rows)) / np.sqrt(floor + 1e-300)
    metric[effects.spreads, effects.spreads] += np.diag(floor)
    free = free & np.isfinite(metric.diagonal())
    return Metric(
        np.nan_to_num(metric, posinf=0, neginf=0), _find_dependence(with_variances(off_zero), free)
    )


def _inform_shapes(
    cohorts: Sequence[Cohort], theta: np.ndarray, modes: Sequence[Modes]
) -> np.ndarray:
    """Roughly, for what shapes the noise: by second differences at the modes."""
    effects, bends = cohorts[0].effects, np.zeros(len(theta))
    for j in range(effects.variances.stop, effects.size):
        move, rows = _NUDGE * (np.arange(len(theta)) == j), 0
        for cohort, own in zip(cohorts, modes, strict=True):
            fitted, rows = cohort.block.values(own.phi), rows + cohort.used.sum()
            for way, weight in ((-1, 1), (0, -2), (1, 1)):
                noise = effects.unpack(theta + way * move).noise
                bends[j] += weight * cohort.log_density(fitted, noise).sum() / _NUDGE**2
        bends[j] = np.fmax(abs(bends[j]), np.sqrt(rows))
    return bends


def _find_dependence(matrix: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Of an information matrix: each free parameter's effect, as a mixture of independent ones'.

    So the independent ones have 1 on the diagonal, and the others 0.
    """
    norms = np.sqrt(matrix.diagonal().clip(1e-300))
    scaled, mixture, kept = matrix / norms / norms[:, None], np.zeros(matrix.shape), []
    for j in np.flatnonzero(free):
        parts = np.linalg.solve(scaled[np.ix_(kept, kept)], scaled[kept, j])
        if scaled[j, j] - parts @ scaled[kept, j] > _DEPENDENT:
            mixture[j, j] = 1
            kept.append(j)
        else:
            mixture[kept, j] = parts * (abs(parts) > _INVOLVED) * norms[j] / norms[kept]
    return mixture


@dataclass(frozen=True)
class Allowance:
    """What intervals allow for the variances having been estimated, perhaps from few groups.

    Maximum likelihood makes them too small, by the step that REML would take from there. Their
    scatter gives Satterthwaite's degrees of freedom (1946). For G like groups of a linear model,
    the two make the exact interval: Student's, with G - 1.
    """

    covariance: np.ndarray  # of the mean
    slopes: np.ndarray  # (k, p, p): of that, by each variance
    scatter: np.ndarray  # the variances' own covariance
    bias: np.ndarray  # by which they fall short
    groups: np.ndarray  # (p,): how many like ones would tell as much of a parameter's spread

    @classmethod
    def of(cls, information: Information, free: np.ndarray) -> "Allowance":
        covariance = _invert(information.mean * np.outer(free, free))
        scatter = _invert(information.variances)
        bias = scatter @ np.einsum("ij,kij", covariance, information.losses) / 2
        slopes = covariance @ information.losses @ covariance
        return cls(covariance, slopes, scatter, bias, information.groups)

    @np.errstate(all="ignore")
    def widen(self, jacobian: np.ndarray, level: float) -> np.ndarray:
        """The half-width of an interval in standard errors, for quantities with these slopes."""
        from scipy.special import stdtrit

        variance = np.vecdot(jacobian @ self.covariance, jacobian)
        slopes = np.einsum("ni,kij,nj->nk", jacobian, self.slopes, jacobian) / variance[:, None]
        slopes = np.nan_to_num(slopes)
        left = np.minimum(1 - slopes @ self.bias, 1)
        dof = 2 * left / np.vecdot(slopes @ self.scatter, slopes)
        multiplier = stdtrit(dof.clip(1e-3, 1e15), (1 + level) / 2) / np.sqrt(left)
        return np.where(left > 1e-6, multiplier, np.inf)


def _invert(matrix: np.ndarray) -> np.ndarray:
    """A pseudo-inverse that units don't affect."""
    norms = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), np.inf))
    scales = np.outer(norms, norms)
    return np.linalg.pinv(np.nan_to_num(matrix / scales), _DEPENDENT, True) / scales
