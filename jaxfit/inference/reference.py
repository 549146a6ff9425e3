"""The reference check, by code that shares no factorisation with Levenberg-Marquardt."""

from typing import Any, NamedTuple

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.pipeline.options import SOLVERS, Options
from jaxfit.pipeline.tasks import Fit
from jaxfit.solvers.assess import Outcome
from jaxfit.solvers.lstsq import gauss_newton
from jaxfit.tolerances import EXACT, REFITTED


class Check(NamedTuple):
    """A fit beside the reference optimum."""

    agrees: bool
    rss_ratio: float  # this fit over the reference; with another loss, the ratio of that loss
    params: dict[str, Any]  # the reference's
    rss: float
    method: str


def reference(fit: Fit) -> tuple[Outcome[np.ndarray], str]:
    if Options().solver_for(fit.problem) == "lstsq":
        return solve(fit.problem, fit.fits.theta, SOLVERS["lstsq"].but(detail=True)), "lstsq"
    return solve(
        fit.problem, fit.fits.theta, Run(2000, 0, gauss_newton, detail=True)
    ), "gauss-newton"


def cost_ratio(cost: np.ndarray, best: Outcome[np.ndarray]) -> np.ndarray:
    """Over the best cost. It is 1 where both are within rounding error of zero."""
    floor = max(EXACT * best.rounding[0], 1e-300)
    with np.errstate(all="ignore"):
        return np.maximum(cost, floor) / max(best.cost[0], floor)


def check(fit: Fit) -> Check:
    best, method = reference(fit)
    ratio, parameters = float(cost_ratio(fit.fits.cost[0], best)), fit.plan.parameters
    blur = 10 * np.sqrt(best.rounding[0] / max(best.cost[0], best.rounding[0], 1e-300))
    params = parameters.report_by_name(best.theta[0])
    return Check(bool(ratio <= 1 + REFITTED + blur), ratio, params, float(best.rss[0]), method)
