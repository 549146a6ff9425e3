"""Intervals for a population: for its mean, for its spreads, and for the curve of a new group."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from jaxfit.inference.curves import Placement
from jaxfit.inference.prediction import Band, find_new_weight
from jaxfit.pipeline.covariance import Covariance, require_level
from jaxfit.pipeline.mixed.fit import MixedFit
from jaxfit.problem.data import Data

_DRAWS = 4096  # of new groups; a 95% limit is then within about 1% of the band's width
_AT_ONCE = 1 << 22  # of their values
_NUDGE = 1e-6


@dataclass(frozen=True, kw_only=True)
class Widened(Covariance):
    """Errors that give a population's interval at this level, when they are taken as normal."""

    fit: MixedFit
    level: float
    sandwich: np.ndarray | None

    @classmethod
    def of(cls, fit: MixedFit, level: float, heeds_doubts: bool) -> "Widened":
        require_level(level)
        sandwich = fit.sandwich if heeds_doubts else None
        return cls(**vars(fit.typical.covariance), fit=fit, level=level, sandwich=sandwich)

    @property
    def stderr(self) -> np.ndarray:
        return self.propagate(np.eye(self.lost.size)[None]).stderr

    @np.errstate(all="ignore")
    def propagate(self, jacobian: np.ndarray) -> Covariance:
        plain = Covariance(self.root, self.null, self.lost, self.dof).propagate(jacobian)
        slopes = np.nan_to_num(jacobian.reshape(-1, self.lost.size))
        factors = self.fit.allowance.widen(slopes, self.level)
        if self.sandwich is not None:
            ratios = np.linalg.norm(slopes @ self.sandwich, axis=1) / plain.stderr[0]
            factors = np.fmax(factors, ratios * _widen_by_groups(self.fit, self.level))
        factors /= _normal(self.level)
        is_lost = np.isinf(factors)
        root = plain.root * np.where(is_lost, 0, factors)[:, None]
        return plain.but(root=root, lost=plain.lost | is_lost)


def _normal(level: float) -> float:
    return NormalDist().inv_cdf((1 + level) / 2)


def _widen_by_groups(fit: MixedFit, level: float) -> float:
    """Student's multiplier for the mean of the groups, on an error that divides by their number."""
    from scipy.special import stdtrit

    count = np.count_nonzero(fit.groups.used())
    if count < 2:
        return np.inf
    return float(stdtrit(count - 1, (1 + level) / 2) * np.sqrt(count / (count - 1)))


def correlate_effects(fit: MixedFit, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Their standard deviations and correlations. One that has no spread has no correlation."""
    root = fit.effects.unpack(theta).root[fit.effects.random]
    spreads = np.linalg.norm(root, axis=1)
    units = root / np.where(spreads > 0, spreads, 1)[:, None]
    correlations = np.clip(units @ units.T, -1, 1)
    np.fill_diagonal(correlations, 1)
    return spreads, correlations


def report_noise(fit: MixedFit, theta: np.ndarray) -> dict[str, float]:
    noise = fit.typical.plan.options.likelihood.report(fit.effects.unpack(theta).noise)
    return {name: float(value[0]) for name, value in noise.items()}


@np.errstate(all="ignore")
def limit_spreads(fit: MixedFit, level: float) -> np.ndarray:
    """A row of value, lower and upper for each entry of L, and then for each part of the noise."""
    require_level(level)
    theta, (a, b) = fit.theta, fit.effects.pairs

    def read(theta: np.ndarray) -> np.ndarray:
        spreads, correlations = correlate_effects(fit, theta)
        entries = np.where(a == b, spreads[a], correlations[a, b])
        return np.r_[entries, list(report_noise(fit, theta).values())]

    values, nudges = read(theta), _NUDGE * (abs(theta) + 1e-100)
    slopes = np.transpose([read(theta + move) - values for move in np.diag(nudges)]) / nudges
    errors = fit.covariance.propagate(np.nan_to_num(slopes)[None]).stderr[0]
    names = [*np.where(a == b, "spread", "rho"), *report_noise(fit, theta)]
    rows, count = [], int(np.count_nonzero(fit.groups.used()))
    for j, (name, value, error) in enumerate(zip(names, values, errors, strict=True)):
        half = np.array([-1, 1]) * _normal(level) * error
        if name == "spread":
            limits = _limit_deviation(value, 2 * value * error, fit, j, level)
        elif name == "rho":  # Fisher's transform, which has three groups fewer.
            half *= np.sqrt(count / max(count - 3, 0.5)) if j < len(a) else 1
            limits = np.tanh(np.arctanh(value) + half / (1 - value**2))
            limits = limits if abs(value) < 1 - _NUDGE and error > 0 else np.array([-1, 1])
        elif name == "power":
            limits = value + half
        else:
            limits = value * np.exp(half / value) if 0 < value < np.inf else np.array([0, np.inf])
        rows.append([value, *limits])
    return np.array(rows)


def _limit_deviation(value: float, error: float, fit: MixedFit, j: int, level: float) -> np.ndarray:
    """Of a spread, whose square is variance j and has this standard error.

    In like groups the square is T less the noise's part, where count T is a chi-square that has
    lost degrees of freedom to the mean. T is read from the error, which is T sqrt(2 / count).
    """
    from scipy.special import chdtri

    count = fit.allowance.groups[fit.effects.entries[0][j]]
    error = np.fmax(error, np.sqrt(fit.allowance.scatter[j, j]))
    total = error * np.sqrt(count / 2)
    dof = count * (1 - np.clip(fit.allowance.bias[j] / total, 0, 1))
    if not (dof > 1e-3 and error < np.inf):
        return np.array([0, np.inf])
    quantiles = chdtri(dof, [(1 - level) / 2, (1 + level) / 2])
    lower, upper = value**2 + total * (count / quantiles - 1)
    return np.sqrt([np.clip(lower, 0, value**2), max(upper, value**2)])


@np.errstate(all="ignore")
def predict_new_group(fit: MixedFit, at: Placement, wanted: Band) -> np.ndarray:
    """(2, rows): quantiles of a new group's y, from seeded draws of the mean, effects and noise."""
    typical, random = fit.typical, np.random.default_rng(0)
    likelihood, (mean, root, noise) = typical.task.problem.likelihood, fit.effects.unpack(fit.theta)
    assert typical.covariance is not None
    count, stretch = (
        len(at.values(typical.problem.curve, mean)),
        _widen_by_groups(fit, wanted.level),
    )
    if stretch == np.inf or typical.covariance.lost.any():
        return np.outer(likelihood.mean_range, np.ones(count))
    root = np.hstack([root, typical.covariance.root[0]]) * stretch / _normal(wanted.level)
    draws = _draw_normal(root.shape[1] + 1)
    weight = find_new_weight(typical, count) if wanted.weight is None else wanted.weight
    y = np.empty((_DRAWS, count))
    for some in np.array_split(np.arange(_DRAWS), -(-y.size // _AT_ONCE)):
        fitted = at.values(typical.problem.curve, mean + draws[some, 1:] @ root.T)
        data = Data(at.x[None], fitted, np.array([count]), weight * np.ones((1, count)))
        held, data = likelihood.hold_variance(data, fitted, noise)
        errors = draws[some, :1] * noise.get("sigma", 1) * np.ones(count)
        y[some] = likelihood.decode(held.simulate(data, fitted, errors, random))
    tails = (1 - wanted.level) / 2, (1 + wanted.level) / 2
    return np.nanquantile(y, tails, 0, method="inverted_cdf")


def _draw_normal(size: int) -> np.ndarray:
    """Sobol's points, whose quantiles are far steadier than random ones'."""
    from scipy.special import ndtri
    from scipy.stats.qmc import Sobol

    return ndtri(Sobol(size, seed=0).random(_DRAWS).clip(1e-9, 1 - 1e-9))
