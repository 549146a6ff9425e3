"""Joint fits of counts whose mean presses on its edge, as an empty background does."""

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.pipeline.edges import BARRIERS, barrier_run
from jaxfit.pipeline.fits import Flag
from jaxfit.pipeline.joint.problem import Joint
from jaxfit.problem.counts import Counts
from jaxfit.problem.problem import Independent
from jaxfit.solvers.assess import Outcome
from jaxfit.tolerances import STATIONARY

_BEFORE_BARRIERS = 15  # steps; from a search's start, a fit that needs more has met the edge
_MEASURE = Run(0, 0, rough=True)


def kept_inside(joint: Joint, count: float) -> Joint:
    """With this count in each empty row, which keeps the optimum off the edge."""
    likelihood = joint.likelihood
    assert isinstance(likelihood, Counts)

    def softened(problem: Independent) -> Independent:
        return problem.with_data(y=likelihood.softened(problem.data, count).y)

    return joint.with_likelihood(likelihood.but(barrier=True)).with_problems(softened)


def converged(start: Joint, run: Run) -> tuple[Joint, Outcome[np.ndarray], Flag]:
    """As `descended`, but with the mean of any counts kept in its range. The flag is for that."""
    if not start.likelihood.is_discrete:
        joint, outcome = start.descended(start.values, run)
        return joint, outcome, Flag(0)
    joint, outcome = start.descended(start.values, run.but(max_steps=_BEFORE_BARRIERS))
    each = [outcome, *(solve(part.held, part.theta, _MEASURE) for part in joint.parts)]
    if all((found.distance <= STATIONARY).all() for found in each):
        return joint, outcome, Flag(0)
    inside = start
    for count in BARRIERS:
        tried = kept_inside(start.moved_to(inside), count)
        inside, inner = tried.descended(inside.values, barrier_run(count))
    edge = start.moved_to(inside)
    cost = np.array([sum(solve(p.problem, p.theta, _MEASURE).cost.sum() for p in edge.parts)])
    if not (inner.distance[0] <= 10 * barrier_run(count).tol and cost <= outcome.cost + STATIONARY):
        return joint, outcome, Flag(0)
    return edge, inner.but(cost=cost, distance=np.zeros(1), inflation=np.ones(1)), Flag.AT_BOUND
