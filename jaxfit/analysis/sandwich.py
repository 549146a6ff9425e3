"""Errors that hold when the noise is uneven, or correlated within clusters."""

import numpy as np

from jaxfit.fitting.checked import Fit
from jaxfit.fitting.spread import Spread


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
