"""Models that change form at a fitted point, as a threshold or a hinge does.

Their cost can have a minimum between each two rows, and LM stays in the one that it meets first.
So each fit is tried again with the point moved past its neighbouring rows.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.problem.problem import Independent
from jaxfit.solvers.assess import Outcome
from jaxfit.tolerances import STATIONARY
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import Node, make

_COMPARING = {"lt", "le", "gt", "ge", "max", "min"}
# Places in each gap between rows, from the nearest gap outwards. A root that has just taken in a
# row has a minimum of its own, close beside that row.
_PLACES = ((0.03, 0.97), (0.03, 0.97), (0.5,))
_MOST_HOPS = 20
_TRIAL = Run(30, STATIONARY, rough=True)
_BETTER = 1e-2  # variances; less is the same minimum, reached from elsewhere
_SAMPLE = 8  # lanes; smoothness is a property of the formula, so a few speak for all
_FINE = 512  # steps from one row to the next, in a look for a jump
_JUMP = 30  # times the mean of those steps; a smooth curve's largest is a few times the mean
_ROUNDING = 1e-9  # of a derivative: no jump, though all its other steps are zero


@lru_cache(16)
def switches(curve: Curve) -> list[Graph]:
    """The expressions, in x and the parameters, at whose zeros a curve changes form."""
    if not isinstance(curve, Graph):
        return []
    moving = [node for node in curve.nodes if node.on_x and node.parameters]
    found = [make("sub", *node.args) for node in moving if node.op in _COMPARING]
    found += [node.args[0] for node in moving if node.op in ("abs", "sign")]
    sizes = len(curve.slopes), len(curve.columns)
    graphs = (Graph(each, *sizes) for each in found if isinstance(each, Node))
    return list({graph.key: graph for graph in graphs}.values())


def past_breakpoints(
    problem: Independent, outcome: Outcome[np.ndarray], run: Run
) -> Outcome[np.ndarray]:
    """Each lane at the best minimum that such moves lead to, solved there by `run`."""
    lanes = np.flatnonzero(np.isfinite(outcome.cost))
    few = problem.take(lanes[:_SAMPLE]), outcome.theta[lanes[:_SAMPLE]]
    breaks = [s for s in switches(problem.curve) if len(lanes) and not _is_smooth(s, *few)]
    for _ in range(_MOST_HOPS if breaks else 0):
        part, here = problem.take(lanes).on_host(), outcome.take(lanes)
        theta, cost = here.theta.copy(), here.cost - _BETTER * here.dispersion
        for switch in breaks:
            for some, start in _moves(switch, part, here):
                trial = solve(part.take(some), start, _TRIAL)
                better = trial.cost < cost[some]
                theta[some[better]], cost[some[better]] = trial.theta[better], trial.cost[better]
        moved = (theta != here.theta).any(1)
        if not len(lanes := lanes[moved]):
            break
        outcome = outcome.put(lanes, solve(problem.take(lanes), theta[moved], run))
    return outcome


def _outwards(
    switch: Graph, problem: Independent, theta: np.ndarray, side: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Row after row to one side of its zero: x, and the switch's size, infinite past the end."""
    x = np.asarray(problem.data.x, float)
    sizes = side * switch.values(x, theta)
    x, passed = np.broadcast_to(x, (len(sizes), *x.shape[1:])), np.zeros(len(sizes))
    sizes = np.where(problem.data.live(), sizes, np.inf)
    while True:
        sizes = np.where(sizes > passed[:, None], sizes, np.inf)
        passed = sizes.min(-1)
        yield np.take_along_axis(x, sizes.argmin(-1)[:, None, None], -1), passed


def _moves(
    switch: Graph, problem: Independent, here: Outcome[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Lanes, and starts for them at which the switch's zero lies between two other rows."""
    # The least certain parameters give way the most.
    give = problem.free * np.nan_to_num(here.variance, nan=1, posinf=1e100)
    for side in (1, -1):
        gaps = pairwise(_outwards(switch, problem, here.theta, side))
        for places, ((x, near), (_, far)) in zip(_PLACES, gaps, strict=False):
            slope = switch.gradients(x, here.theta)[0][..., 0]
            direction = side * give * slope / (give * slope**2).sum(-1, keepdims=True)
            for place in places:
                start = here.theta - direction * (near + place * (far - near))[:, None]
                if len(some := np.flatnonzero(np.isfinite(start).all(1))):
                    yield some, np.clip(start, problem.lower, problem.upper)[some]


def _is_smooth(switch: Graph, problem: Independent, theta: np.ndarray) -> bool:
    """Whether only the way of computing the curve changes there, as far as these lanes show."""
    (first, above), (last, below) = (next(_outwards(switch, problem, theta, s)) for s in (1, -1))
    lanes = np.flatnonzero(np.isfinite(above + below))
    x = first[lanes] + (last - first)[lanes] * np.linspace(0, 1, _FINE)
    assert isinstance(problem.curve, Graph)
    columns = problem.curve.linearised(x, theta[lanes])
    steps = abs(np.diff(columns))
    is_even = steps.max(-1) <= _JUMP * steps.mean(-1) + _ROUNDING * abs(columns).max(-1)
    return len(lanes) > 0 and bool(is_even.all())
