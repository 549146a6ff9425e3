"""A fit's covariance, degrees of freedom and information criteria."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from jaxfit.errors import InputError, unknown
from jaxfit.fitting.options import Options
from jaxfit.fitting.single import Fit
from jaxfit.fitting.verdict import SINGULAR, Flag, free_parameters, precision
from jaxfit.problem.losses import LOSSES
from jaxfit.search.survey import Survey
from jaxfit.solvers.assess import Outcome


class Spread(NamedTuple):
    """The parameters' uncertainty. As a square root, it keeps digits that a covariance loses."""

    root: np.ndarray  # root @ root.T is the covariance
    null: np.ndarray  # its columns are moves that the data don't resist
    lost: np.ndarray
    dof: float  # of Student's t; infinite where the variance is known
    kind: str = "standard"

    @property
    def stderr(self) -> np.ndarray:
        return np.where(self.lost, np.inf, np.sqrt((self.root**2).sum(1)))

    @property
    def covariance(self) -> np.ndarray:
        return np.where(self.lost | self.lost[:, None], np.inf, self.root @ self.root.T)

    def of(self, gradients: np.ndarray) -> np.ndarray:
        """The standard errors of quantities with these derivatives, of shape (p, quantities)."""
        with np.errstate(all="ignore"):
            used = (self.root != 0).any(1) | self.lost
            gradients = np.where(used[:, None], gradients, 0)
            unresisted = abs(self.null.T @ gradients) > 1e-6 * (abs(self.null.T) @ abs(gradients))
            return np.where(
                unresisted.any(0), np.inf, np.linalg.norm(self.root.T @ gradients, axis=0)
            )

    def multiplier(self, level: float) -> float:
        """The half-width of an interval, in standard errors."""
        from scipy.special import stdtrit

        if not (isinstance(level, Real) and 0 < float(level) < 1):
            raise InputError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
        return float(stdtrit(min(self.dof, 1e15), (1 + level) / 2)) if self.dof > 0 else np.inf


def variance_is_known(options: Options) -> bool:
    return bool(options.absolute_sigma) or options.loss == "poisson"


def standard_errors(outcome: Outcome, flags: Any, options: Options) -> np.ndarray:
    """For each lane. They are infinite where there is nothing to estimate a variance from."""
    variance = outcome.variance
    if variance_is_known(options):
        return np.sqrt(variance)
    if not np.count_nonzero(flags):
        return np.sqrt(variance * outcome.dispersion[:, None])
    with np.errstate(all="ignore"):
        errors = np.sqrt(variance * outcome.dispersion[:, None])
    unknowable = (np.asarray(flags & int(Flag.NO_DOF))[..., None] > 0) & (variance > 0)
    return np.where(unknowable | (variance == np.inf), np.inf, errors)


def unit_spread(fit: Fit) -> Spread:
    """For residuals of variance 1. Its `dof` is that of the residuals."""
    problem, outcome = fit.problem, fit.outcome
    free, p = free_parameters(problem), len(fit.theta)
    if p > 200 and free.all() and outcome.inflation[0] < SINGULAR:  # an SVD would take too long
        from scipy.linalg import solve_triangular

        root = solve_triangular(outcome.factor[0, :p, :p], np.eye(p))
        return Spread(root, root[:, :0], ~free, outcome.used[0] - p)
    lost = np.isinf(outcome.variance[0])
    seen = precision(outcome.factor, free, problem.curve.numerical)
    if (lost & ~seen.lost[0]).any():
        seen = precision(outcome.factor, free, problem.curve.numerical, lost & ~seen.lost[0])
    return Spread(seen.root[0], seen.null[0] * lost[:, None], lost, outcome.used[0] - seen.rank[0])


def spread_of(fit: Fit) -> Spread:
    unit = unit_spread(fit)
    if variance_is_known(fit.task.options):
        return unit._replace(dof=np.inf)
    if unit.dof <= 0:
        free = free_parameters(fit.problem)
        return unit._replace(null=np.diag(free * 1.0), lost=free)
    return unit._replace(root=unit.root * np.sqrt(fit.outcome.dispersion[0]))


def rank_of(fit: Fit) -> int:
    """How many parameters the data determine."""
    if fit.flags & Flag.UNIDENTIFIABLE:
        return int(fit.outcome.used[0] - unit_spread(fit).dof)
    return int(free_parameters(fit.problem).sum())


def information_criteria(fit: Fit) -> tuple[float, float, float]:
    """AIC, AICc and BIC, from the full log-likelihood. An estimated variance is a parameter."""
    data, outcome, known = fit.problem.data, fit.outcome, variance_is_known(fit.task.options)
    n, k = float(outcome.used[0]), rank_of(fit) + (not known)
    if fit.problem.loss == "poisson":
        from scipy.special import gammaln, xlogy

        y = np.asarray(data.y, float)
        deviance = outcome.cost[0] - 2 * (xlogy(y, y) - y - gammaln(y + 1)).sum()
    else:
        rss = outcome.rss[0]
        if LOSSES[fit.problem.loss].tuning:
            rss = outcome.dispersion[0] * (n - rank_of(fit))
        rss = max(rss, 100 * outcome.rounding[0], 1e-300)  # exact fits differ only in their size
        deviance = n * np.log(2 * np.pi) + (rss if known else n * (np.log(rss / n) + 1))
        weights = data.weight if data.whiten is None else np.diag(data.whiten)
        deviance -= 0 if weights is None else 2 * np.log(weights).sum()
    aic = float(deviance + 2 * k)
    return (
        aic,
        aic + 2 * k * (k + 1) / (n - k - 1) if n > k + 1 else np.inf,
        float(deviance + k * np.log(n)),
    )


def residual_pattern(fit: Fit) -> float | None:
    """The Durbin-Watson statistic, if neighbouring residuals are clearly alike."""
    problem, outcome = fit.problem, fit.outcome
    if not outcome.rss[0] > 1e6 * outcome.rounding[0] or problem.is_large:
        return None
    residuals = problem.residuals(fit.theta)
    orders = [Survey(problem, residuals).signal[0], residuals]
    statistic = min((np.diff(r) ** 2).sum() / (r @ r) for r in orders)
    return float(statistic) if statistic < min(1, 2 - 6.2 / np.sqrt(len(residuals))) else None


def sandwich_spread(fit: Fit, kind: str, clusters: np.ndarray | None) -> Spread:
    """Errors that hold when the noise is uneven or, with `clusters`, correlated within each."""
    problem, unit = fit.problem.on_host(), unit_spread(fit)
    data, n = problem.data, int(problem.data.count)
    if kind not in (kinds := ("hc0", "hc1", "hc2", "hc3")):
        raise unknown("kind", kind, kinds)
    if (
        problem.loss not in ("squared", "poisson")
        or data.x_sigma is not None
        or data.whiten is not None
    ):
        raise InputError(
            "Robust errors need the squared or Poisson loss, with no x_sigma or covariance matrix."
        )
    if unit.dof <= 0:
        return spread_of(fit)
    fitted = problem.curve.values(data.x, fit.theta)
    weight = (
        np.maximum(fitted, 1e-30) ** -0.5
        if problem.loss == "poisson"
        else 1
        if data.weight is None
        else data.weight
    )
    jacobian = np.where(
        free_parameters(problem), problem.curve.gradients(data.x, fit.theta)[0].T, 0
    )
    basis = (jacobian.T * weight).T @ unit.root
    scores, dof = basis * ((data.y - fitted) * weight)[:, None], unit.dof
    if clusters is not None:
        count = int(clusters.max()) + 1
        if count < 2:
            raise InputError("Clustered errors need at least two clusters.")
        scores = np.array([np.bincount(clusters, column) for column in scores.T]).T
        scores, dof, kind = (
            scores * np.sqrt(count / (count - 1) * (n - 1) / dof),
            count - 1,
            "clustered",
        )
    elif kind == "hc1":
        scores *= np.sqrt(n / dof)
    elif kind != "hc0":
        spare = np.maximum(1 - (basis**2).sum(1, keepdims=True), 1e-12)
        scores /= spare if kind == "hc3" else np.sqrt(spare)
    return unit._replace(
        root=unit.root @ np.transpose(np.linalg.qr(scores, "r")), dof=dof, kind=kind
    )
