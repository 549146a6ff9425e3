"""What a model's graph says of its make-up: its terms, its parts and its baseline."""

from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np

from jaxfit.problem.problem import Independent
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import Node, evaluate, in_numpy, needed
from jaxfit.tracing.staged import Staged

WAVES = {"sin", "cos", "tan", "j0", "j1", "jv", "y0", "y1", "yv"}
CORNERS = {"abs", "max", "min", "select_n", "sign", "floor", "ceil", "rem"}
OFFSET = -1  # in place of a linear parameter: what is left of the curve when they all are zero


@dataclass(frozen=True)
class Part:
    """A share of the model, such as one peak, that can be placed while the rest stands."""

    shape: tuple[int, ...]  # its nonlinear parameters that need a value
    columns: tuple[int, ...]  # the linear parameters that scale it, and last perhaps OFFSET


def graph_of(curve: Curve) -> Graph | None:
    """A graph that uses the parameters as the curve does, if there is one."""
    if isinstance(curve, Staged):
        return curve.sketch
    return curve if isinstance(curve, Graph) else None


def is_periodic(curve: Curve) -> bool:
    """Whether a parameter may be a frequency. It is assumed so of a model that can't be read."""
    graph = graph_of(curve)
    return graph is None or any(n.op in WAVES and n.on_x and n.parameters for n in graph.nodes)


def inside(curve: Curve, operations: set[str]) -> int:
    """The set of parameters that move any of these operations along x."""
    nodes = graph.nodes if (graph := graph_of(curve)) else []
    return reduce(or_, (n.parameters for n in nodes if n.op in operations and n.on_x), 0)


def outside_waves(curve: Curve) -> int:
    """The set of parameters that also reach the curve by a way with no wave on it."""
    graph, reach = graph_of(curve), dict[Node | float, int]()
    for node in graph.nodes if graph else []:
        below = reduce(or_, (reach.get(arg, 0) for arg in node.args), 0)
        reach[node] = below * (node.op not in WAVES) if node.on_x else node.parameters
    return reach.get(graph.value, 0) if graph else 0


def fractions(curve: Curve) -> int:
    """The set of parameters that share something out, as f does in `f*a + (1 - f)*b`."""
    graph = graph_of(curve)
    complements = [n for n in graph.nodes if n.op == "sub" and n.args[0] == 1] if graph else []
    return sum({n.parameters for n in complements if n.args[1].op == "theta"})


def members(bits: int) -> tuple[int, ...]:
    """The parameters in a node's set of them."""
    return tuple(j for j in range(bits.bit_length()) if bits >> j & 1)


def bits_of(chosen: np.ndarray | tuple[bool, ...]) -> int:
    """The inverse of `members`, from a truth value for each parameter."""
    return sum(1 << int(j) for j in np.flatnonzero(chosen))


def terms_of(curve: Curve) -> list[Node]:
    """The terms of a model's outermost sum, or of each of its outputs' sums."""

    def split(node: Node | float) -> list[Node]:
        if not isinstance(node, Node) or not node.parameters:
            return []
        if node.op == "select_n" and not node.args[0].parameters:
            return split(node.args[1]) + split(node.args[2])
        is_scaled = node.op == "mul" and not all(getattr(a, "parameters", 0) for a in node.args)
        if is_scaled or node.op in ("add", "sub"):
            return split(node.args[0]) + split(node.args[1])
        return [node]

    graph = graph_of(curve)
    return [] if graph is None else split(graph.value)


def parts_of(curve: Curve, wanted: int, solved: int) -> tuple[Part, ...]:
    """The baseline, which has no shape, and then the other parts, the simplest first.

    `wanted` are the nonlinear parameters that need values, and `solved` the free linear ones.
    """
    graph = graph_of(curve)
    uses = dict.fromkeys((*members(solved), OFFSET), wanted)
    if graph is not None:
        uses = {j: getattr(graph.columns[j], "parameters", 0) & wanted for j in members(solved)}
        if (offset := _offset_parameters(graph, solved)) is not None:
            uses[OFFSET] = offset & wanted
    shapes = {a for a in uses.values() if a and not any(a != b == a | b for b in uses.values())}
    parts = []
    for shape in (0, *sorted(shapes, key=lambda bits: (bits.bit_count(), bits))):
        columns = tuple(j for j, bits in uses.items() if bits | shape == shape)
        uses = {j: bits for j, bits in uses.items() if j not in columns}
        parts.append(Part(members(shape), columns))
    return tuple(parts)


def _offset_parameters(graph: Graph, solved: int) -> int | None:
    """Those that the curve still depends on where `solved` are zero. None, if it vanishes there."""
    left: dict[Node | float, int | None] = {0.0: None}
    for node in graph.nodes:
        if node.op in ("x", "theta"):
            left[node] = None if node.parameters & solved else node.parameters
            continue
        args = [left.get(arg, 0) for arg in node.args]
        gone = [bits is None for bits in args]
        rules = {"mul": any(gone), "div": gone[0], "select_n": all(gone[1:])}
        vanishes = rules.get(node.op, all(gone))
        left[node] = None if vanishes else int(np.bitwise_or.reduce([b or 0 for b in args], 0, "O"))
    return left.get(graph.value, 0)


def basis(
    problem: Independent, x: np.ndarray, theta: np.ndarray, columns: tuple[int, ...]
) -> list[np.ndarray]:
    """Each of `columns`, shaped as `curve.values` would be. The free linear entries must be 0."""
    curve = problem.curve
    if isinstance(curve, Graph):
        outputs = [curve.value if j == OFFSET else curve.columns[j] for j in columns]
        by_predictor, by_parameter = np.moveaxis(x, -2, 0), np.moveaxis(theta, -1, 0)[..., None]
        known = evaluate(needed(outputs), by_predictor, by_parameter, in_numpy, {})
        rows = np.zeros(x[..., 0, :].shape)
        return [rows + known.get(output, output) for output in outputs]
    # A user's own function is called only within its bounds.
    lower, upper = (
        side.reshape(-1, *[1] * (theta.ndim - 2), side.shape[1])
        for side in (problem.lower, problem.upper)
    )
    origin = np.clip(theta, lower, upper) if curve.fragile else theta
    up, down = (
        np.minimum(upper - origin, 1 + abs(origin)),
        np.minimum(origin - lower, 1 + abs(origin)),
    )
    steps = np.where(up >= down, up, -down) if curve.fragile else np.ones_like(theta)
    there, unit = curve.values(x, origin), np.eye(theta.shape[-1])
    found = {
        j: (curve.values(x, origin + steps * unit[j]) - there) / steps[..., j, None]
        for j in columns
        if j != OFFSET
    }
    found[OFFSET] = there - sum(origin[..., j, None] * column for j, column in found.items())
    return [found[j] for j in columns]


def is_polynomial(column: Node | float) -> bool:
    """Whether it is a polynomial in x alone, as a term of a baseline is."""
    return all(n.op in ("x", "add", "sub", "mul", "neg", "integer_pow") for n in needed([column]))
