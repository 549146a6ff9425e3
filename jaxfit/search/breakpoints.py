"""Models that change form at a fitted point, as a threshold or a hinge does.

Their cost can have a minimum between each two rows (Hudson, 1966), and LM stays in the one that it
meets first. So each fit is tried again with the point moved past its neighbouring rows.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.problem.problem import Independent, Problem
from jaxfit.search.structure import graph_of
from jaxfit.solvers.assess import Outcome
from jaxfit.tolerances import STATIONARY
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import Entry, Node, make

Solved = Outcome[np.ndarray]
Moves = Iterator[tuple[np.ndarray, np.ndarray]]  # some lanes, each once, and a start for each

# Places in each gap between rows, from the nearest gap outwards. A root that has just taken in a
# row has a minimum of its own, close beside that row.
_PLACES = ((0.03, 0.97), (0.03, 0.97), (0.5,))
_LEAPS = (0.7, 2)  # standard errors; where rows are dense, these reach past many of them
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
    if (graph := graph_of(curve)) is None:
        return []
    found = [_switch_of(node) for node in graph.nodes if node.on_x and node.parameters]
    sizes = len(graph.slopes), len(graph.columns)
    graphs = (Graph(each, *sizes) for each in found if isinstance(each, Node))
    return list({each.key: each for each in graphs}.values())


def _switch_of(node: Node) -> Entry | None:
    if node.op in ("lt", "le", "gt", "ge", "max", "min"):
        return make("sub", *node.args)
    if node.op in ("floor", "ceil", "rem"):  # They jump at every whole number.
        turns = make("div", *node.args) if node.op == "rem" else node.args[0]
        return turns - make("floor", turns + 0.5)
    return node.args[0] if node.op in ("abs", "sign") else None


def breakpoint_moves(problem: Independent, outcome: Solved) -> Moves:
    """Starts at which the zero of a switch s lies between other rows than it does in `outcome`.

    To lower s by d, theta moves by `-d V g / (g'V g)`. That is the shortest step in standard
    errors, with g the gradient of s at the row that is passed, and V the diagonal of inv(J'J).
    """
    problem, theta = problem.on_host(), outcome.theta
    variance = problem.free * np.nan_to_num(outcome.variance, nan=1, posinf=1e100)
    for switch in switches(problem.curve):
        if _is_smooth(switch, problem.take(slice(_SAMPLE)), theta[:_SAMPLE]):
            continue
        for side in (1, -1):
            gaps = pairwise(_walk_outwards(switch, problem, theta, side))
            for places, ((x, near), (_, far)) in zip(_PLACES, gaps, strict=False):
                slope = switch.gradients(x, theta)[0][..., 0]
                spread = (variance * slope**2).sum(-1)
                distances = [near + place * (far - near) for place in places]
                if places is _PLACES[-1]:
                    leaps = np.outer(_LEAPS, np.sqrt(spread * outcome.dispersion))
                    distances += list(np.where(leaps > far, leaps, np.nan))
                for distance in distances:
                    start = theta - variance * slope * (side * distance / spread)[:, None]
                    if len(lanes := np.flatnonzero(np.isfinite(start).all(1))):
                        yield lanes, np.clip(start, problem.lower, problem.upper)[lanes]


def past_breakpoints(
    problem: Problem, outcome: Solved, run: Run, moves: Callable[[Problem, Solved], Moves]
) -> Solved:
    """Take each lane's best move, and solve from there by `run`, until no move helps."""
    lanes = np.flatnonzero(np.isfinite(outcome.cost))
    for _ in range(_MOST_HOPS if len(lanes) else 0):
        part, here = problem.take(lanes), outcome.take(lanes)
        theta, cost = here.theta.copy(), here.cost - _BETTER * here.dispersion
        for some, start in moves(part, here):
            trial = solve(part.take(some), start, _TRIAL)
            better = trial.cost < cost[some]
            theta[some[better]], cost[some[better]] = trial.theta[better], trial.cost[better]
        moved = (theta != here.theta).any(1)
        if not len(lanes := lanes[moved]):
            break
        outcome = outcome.put(lanes, solve(problem.take(lanes), theta[moved], run))
    return outcome


def _walk_outwards(
    switch: Graph, problem: Independent, theta: np.ndarray, side: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Row after row to one side of its zero: x, and the switch's size, infinite past the end."""
    x = problem.data.x
    sizes = side * switch.values(x, theta)
    x, passed = np.broadcast_to(x, (len(sizes), *x.shape[1:])), np.zeros(len(sizes))
    sizes = np.where(problem.data.live(), sizes, np.inf)
    while True:
        sizes = np.where(sizes > passed[:, None], sizes, np.inf)
        passed = sizes.min(-1)
        yield np.take_along_axis(x, sizes.argmin(-1)[:, None, None], -1), passed


def _is_smooth(switch: Graph, problem: Independent, theta: np.ndarray) -> bool:
    """Whether only the way of computing the curve changes there, as far as these lanes show."""
    sides = (next(_walk_outwards(switch, problem, theta, side)) for side in (1, -1))
    (first, above), (last, below) = sides
    lanes, graph = np.flatnonzero(np.isfinite(above + below)), graph_of(problem.curve)
    if graph is None or not len(lanes):
        return False
    x = first[lanes] + (last - first)[lanes] * np.linspace(0, 1, _FINE)
    columns = graph.linearised(x, theta[lanes])
    steps = abs(np.diff(columns))
    return bool((steps.max(-1) <= _JUMP * steps.mean(-1) + _ROUNDING * abs(columns).max(-1)).all())
