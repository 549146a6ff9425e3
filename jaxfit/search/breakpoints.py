"""Models that change form at a fitted point, as a threshold or a hinge does.

Their cost can have a minimum between each two rows (Hudson, 1966), and LM stays in the one that it
meets first. So each fit is tried again with the point moved past its neighbouring rows.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, reduce
from itertools import chain, pairwise, product

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.problem.problem import Independent, Problem
from jaxfit.search.structure import graph_of
from jaxfit.search.survey import is_placed
from jaxfit.solvers.assess import Outcome
from jaxfit.tolerances import STATIONARY
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import Entry, Node, evaluate, in_numpy, make, merge_nodes

Solved = Outcome[np.ndarray]
Moves = Iterator[tuple[np.ndarray, np.ndarray]]  # some lanes, each once, and a start for each

_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_MONOTONE = {"add", "sub", "mul", "neg", "max", "min", "exp", "log", "sqrt", "logistic", "tanh"}
_FOLDING = {"abs", "square", "integer_pow", "pow", "div"}  # monotone on each side of zero

# Places in each gap between rows, from the nearest gap outwards. A root that has just taken in a
# row has a minimum of its own, close beside that row.
_PLACES = ((0.03, 0.97), (0.03, 0.97), (0.5,))
_LEAPS = (0.7, 2)  # standard errors; where rows are dense, these reach past many of them
_REACH = 10  # standard errors; no move takes a fit that far
_MOST_HOPS = 20
_MOST_EDGES = 4  # of one switch
_OUTSIDE = 2.0 ** np.arange(-3, 5)  # ranges of x
_WINDOWS = (1, 3, 9, 27, np.inf)  # gaps; the best of one may need a refit to show itself
_RIDGE = 1e-9  # for edges that share all their parameters
_NEWTON_STEPS = 3
_TRIAL = Run(30, STATIONARY, rough=True)
_BETTER = 1e-2  # variances; less is the same minimum, reached from elsewhere
_SAMPLE = 8  # lanes; smoothness is a property of the formula, so a few speak for all
_FINE = 512  # steps from one row to the next, in a look for a jump
_JUMP = 30  # times the mean of those steps; a smooth curve's largest is a few times the mean
_ROUNDING = 1e-9  # of a derivative: no jump, though all its other steps are zero


@lru_cache(16)
def find_switches(curve: Curve) -> list[Graph]:
    """The expressions, in x and the parameters, at whose zeros a curve changes form."""
    if (graph := graph_of(curve)) is None:
        return []
    found = [_switch_of(node) for node in graph.nodes if node.on_x and node.parameters]
    sizes = len(graph.slopes), len(graph.columns)
    graphs = (Graph(each, *sizes) for each in found if isinstance(each, Node))
    return list({each.key: each for each in graphs}.values())


def _switch_of(node: Node) -> Entry | None:
    if node.op in (*_OPPOSITES, "max", "min"):
        return make("sub", *node.args)
    if node.op in ("floor", "ceil", "rem"):  # They jump at every whole number.
        turns = make("div", *node.args) if node.op == "rem" else node.args[0]
        return turns - make("floor", turns + 0.5)
    return node.args[0] if node.op in ("abs", "sign") else None


def breakpoint_moves(problem: Independent, outcome: Solved) -> Moves:
    """Starts at which the zero of a switch lies between other rows than it does in `outcome`."""
    if len(near := np.flatnonzero(is_near_breakpoint(problem, outcome))):
        problem, outcome = problem.take(near).on_host(), outcome.take(near)
        # Between the rows of long data the minima barely differ, but for those of a jump.
        nearby = () if problem.is_long else _move_past_rows(problem, outcome)
        for start in chain(nearby, _move_jumps(problem, outcome.theta)):
            if len(lanes := np.flatnonzero(np.isfinite(start).all(1))):
                yield near[lanes], np.clip(start, problem.lower, problem.upper)[lanes]


def cross_breakpoints(
    problem: Problem, outcome: Solved, run: Run, moves: Callable[[Problem, Solved], Moves]
) -> Solved:
    """Take each lane's best move, and solve from there by `run`, until no move helps."""
    lanes = np.flatnonzero(np.isfinite(outcome.cost))
    for _ in range(_MOST_HOPS if len(lanes) else 0):
        is_all = len(lanes) == len(outcome.cost)  # A copy of y takes time.
        part, here = (problem, outcome) if is_all else (problem.take(lanes), outcome.take(lanes))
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


def is_near_breakpoint(problem: Independent, outcome: Solved) -> np.ndarray:
    """Whether a switch may be zero among each lane's rows, as a guard against overflow never is."""
    reach = _REACH * np.sqrt(outcome.variance * outcome.dispersion[:, None])
    reach = np.where(problem.free, np.where(reach > 0, reach, np.inf), 0)
    theta = np.stack([outcome.theta.T - reach.T, outcome.theta.T + reach.T], 1)
    x = np.asarray(problem.data.x, float)
    x = np.stack([np.fmin.reduce(x, -1).T, np.fmax.reduce(x, -1).T], 1)
    is_near = np.zeros(len(reach), bool)
    for switch in find_switches(problem.curve):
        low, high = evaluate(switch.nodes, x, theta, _bound, {})[switch.value]
        is_near |= ~((low > 0) | (high < 0))
    return is_near


def _bound(node: Node, *args: np.ndarray | float) -> np.ndarray:
    """Interval arithmetic (Moore, 1966): a node's range, (2, lanes), from those of its arguments.

    It is NaN if unknown. The operations here have their extremes at the ends, or at zero.
    """
    if node.op not in _MONOTONE and node.op not in _FOLDING:
        return np.full((2, 1), np.nan)
    points = [list(arg) if isinstance(arg, np.ndarray) else [arg] for arg in args]
    if node.op in _FOLDING:
        points = [[*ends, np.clip(0, ends[0], ends[-1])] for ends in points]
    values = [in_numpy(node, *corner) for corner in product(*points)]
    ends = np.array([reduce(np.minimum, values), reduce(np.maximum, values)])
    return ends + 0 * (ends[0] + ends[1]) if node.op in _FOLDING else ends  # NaN across a pole


def _move_past_rows(problem: Independent, outcome: Solved) -> Iterator[np.ndarray]:
    """Move the zero of each switch s into each of the nearest gaps. NaN where there is none.

    To lower s by d, theta moves by `-d V g / (g'V g)`. That is the shortest step in standard
    errors, with g the gradient of s at the row that is passed, and V the diagonal of inv(J'J).
    """
    theta = outcome.theta
    variance = problem.free * np.nan_to_num(outcome.variance, nan=1, posinf=1e100)
    for switch in find_switches(problem.curve):
        if _is_continuous(switch, problem, theta).all():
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
                    yield theta - variance * slope * (side * distance / spread)[:, None]


def _move_jumps(problem: Independent, theta: np.ndarray) -> Iterator[np.ndarray]:
    """Move each jump to the best gap in each window beside it, while the other jumps stay.

    The cost has no slope there, and is a random walk from gap to gap. But each row that a jump
    passes only changes branch, so one cumulative sum gives the cost at every gap.
    """
    data, tests = problem.data, _find_tests(problem.curve)
    jumps = [test for test in tests if not _is_continuous(test[0], problem, theta)[0]]
    if not jumps or data.x.shape[1] > 1:
        return
    problem = problem.with_data(whiten=None, rho=None)  # The correlations are left to the trials.
    x = np.where(is_placed(data), data.x[:, 0], np.nan)
    low, high = np.fmin.reduce(x, -1)[:, None], np.fmax.reduce(x, -1)[:, None]
    # Further rows, with no residuals, show any jump that has left the data.
    x = np.hstack([x, low - _OUTSIDE * (high - low), high + _OUTSIDE * (high - low)])
    order, x = np.argsort(x), np.sort(x)
    middles = np.where(np.diff(x) > 0, x[:, :-1] + np.diff(x) / 2, np.nan)
    squares, edges, moves = problem.residuals(theta) ** 2, [], []
    for switch, flipped in jumps:
        change = problem.measured.but(curve=flipped).residuals(theta) ** 2 - squares
        change = np.pad(np.nan_to_num(change, posinf=0), [(0, 0), (0, 2 * len(_OUTSIDE))])
        totals = np.cumsum(np.take_along_axis(change, order, -1), -1)[:, :-1]
        crosses = np.diff(switch.values(x[:, None], theta) > 0) & np.isfinite(middles)
        passed, is_open = np.cumsum(crosses, -1), ~crosses & np.isfinite(middles)
        for number in range(1, min(int(np.max(passed)), _MOST_EDGES) + 1):
            is_here = crosses & (passed == number)
            offsets = np.arange(middles.shape[-1]) - is_here.argmax(-1)[:, None]
            for side, (near, far) in product((-1, 1), pairwise(_WINDOWS)):
                is_within = (near <= side * offsets) & (side * offsets < far)
                is_within &= is_open & (passed == number - (side < 0))  # short of the next edge
                moves.append((len(edges), _find_least(side * totals, is_within, middles)))
            edges.append((switch, _find_least(totals, is_here, middles)))
    for moved, place in moves:
        steps = [place - at if i == moved else 0 * at for i, (_, at) in enumerate(edges)]
        if (is_possible := np.isfinite(steps[moved])).any():
            yield np.where(is_possible, _shift_edges(edges, steps, theta, problem.free), np.nan)


def _find_least(costs: np.ndarray, among: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The place, (lanes, 1), of the least of those costs. NaN if there are none."""
    best = np.where(among, costs, np.inf).argmin(-1)[:, None]
    return np.where(among.any(-1)[:, None], np.take_along_axis(places, best, -1), np.nan)


def _shift_edges(
    edges: list[tuple[Graph, np.ndarray]],
    steps: list[np.ndarray],
    theta: np.ndarray,
    free: np.ndarray,
) -> np.ndarray:
    """Move each switch's zero by a step from its x, (lanes, 1), unless that is NaN.

    By Gauss-Newton, whose first step is from the old places, as the new may lie past a corner.
    """
    for turn in range(_NEWTON_STEPS):
        rows = []
        for (switch, x), step in zip(edges, steps, strict=True):
            here = (x + step * (turn > 0))[..., None]
            by_theta, by_x = switch.gradients(here, theta)
            miss = switch.values(here, theta) + by_x[:, 0] * step * (turn == 0)
            rows.append(np.where(np.isfinite(miss), np.c_[by_theta[..., 0], miss], 0))
        system = np.nan_to_num(np.stack(rows, 1), posinf=0, neginf=0)
        slopes, misses = system[..., :-1], system[..., -1:]
        sizes = np.linalg.norm(slopes, axis=1)
        scale = np.where(sizes > 0, free / sizes, 0)
        slopes = slopes * scale[:, None]
        gram = slopes @ slopes.mT + _RIDGE * np.eye(len(edges))
        theta = theta - scale * (slopes.mT @ np.linalg.solve(gram, misses))[..., 0]
    return theta


@lru_cache(16)
def _find_tests(curve: Curve) -> list[tuple[Graph, Graph]]:
    """For each test that the parameters move: its switch, and the curve if it were reversed."""
    if not isinstance(curve, Graph):
        return []
    jumps, sizes = [], (len(curve.slopes), len(curve.columns))
    for node in curve.nodes:
        if node.on_x and node.parameters and node.op in (*_OPPOSITES, "sign"):
            opposite = -node if node.op == "sign" else Node(_OPPOSITES[node.op], *node.args)
            flipped = merge_nodes([curve.value], {node: opposite})[0]
            switch = _switch_of(node) or 0.0
            switch = -switch if node.op in ("lt", "ge") else switch  # A zero counts as negative.
            jumps.append((Graph(switch, *sizes), Graph(flipped, *sizes)))
    return jumps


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


def _is_continuous(switch: Graph, problem: Independent, theta: np.ndarray) -> np.ndarray:
    """Whether the curve is, at that zero, and then each derivative, as far as a few lanes show."""
    problem, theta = problem.take(slice(_SAMPLE)), theta[:_SAMPLE]
    sides = (next(_walk_outwards(switch, problem, theta, side)) for side in (1, -1))
    (first, above), (last, below) = sides
    lanes, graph = np.flatnonzero(np.isfinite(above + below)), graph_of(problem.curve)
    if graph is None or not len(lanes):
        return np.zeros(1, bool)
    x = first[lanes] + (last - first)[lanes] * np.linspace(0, 1, _FINE)
    columns = graph.linearised(x, theta[lanes])
    steps = abs(np.diff(columns))
    return (steps.max(-1) <= _JUMP * steps.mean(-1) + _ROUNDING * abs(columns).max(-1)).all(0)
