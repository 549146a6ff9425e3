"""The reference check, by code that shares no factorisation with Levenberg-Marquardt."""

from typing import Any, NamedTuple

import numpy as np

from jaxfit.backends.xla.lanes import run
from jaxfit.backends.xla.plans import exact_plan
from jaxfit.fitting.single import Fit
from jaxfit.fitting.solving import closed_form
from jaxfit.fitting.starts import with_solver
from jaxfit.solvers.assess import Outcome
from jaxfit.solvers.lm import Limits
from jaxfit.solvers.lstsq import gauss_newton


class Check(NamedTuple):
    agrees: bool
    rss_ratio: float  # this fit over the reference; with another loss, the ratio of that loss
    params: dict[str, Any]  # the reference's
    rss: float
    method: str


def reference(fit: Fit) -> tuple[Outcome, str]:
    task, problem = fit.task, fit.problem.bounded()
    if with_solver(task.options._replace(solver="auto"), task.bound, problem).solver == "lstsq":
        return closed_form(
            problem, np.clip(np.zeros_like(fit.theta), *problem.bounds())[None]
        ), "lstsq"
    plan = exact_plan(problem, lanes=1, record=0, reference=True)
    return run(gauss_newton, problem, fit.theta[None], Limits(2000, 0), plan), "gauss-newton"


def cost_ratio(cost: Any, best: Outcome) -> Any:
    """Over the best cost. It is 1 where both are within rounding error of zero."""
    floor = max(1e4 * best.rounding[0], 1e-300)
    with np.errstate(all="ignore"):
        return np.maximum(cost, floor) / max(best.cost[0], floor)


def check(fit: Fit) -> Check:
    best, method = reference(fit)
    ratio = float(cost_ratio(fit.outcome.cost[0], best))
    blur = 10 * np.sqrt(best.rounding[0] / max(best.cost[0], best.rounding[0], 1e-300))
    params = fit.task.bound.parameters.named(best.theta[0])
    return Check(bool(ratio <= 1 + 1e-6 + blur), ratio, params, float(best.rss[0]), method)
