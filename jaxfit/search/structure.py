"""What a model's graph says of its make-up: its terms, its parts and its baseline."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxfit.problem.problem import Independent
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import Entry, Node, evaluate, in_numpy, merge_nodes, sort_nodes
from jaxfit.tracing.staged import Staged

WAVES = {"sin", "cos", "tan", "j0", "j1", "jv", "y0", "y1", "yv"}
CORNERS = {"abs", "max", "min", "select_n", "sign", "floor", "ceil", "rem"}
INVERSES: dict[str, Callable] = {"exp": np.log, "log": np.exp, "expm1": np.log1p, "log1p": np.expm1}
INVERSES |= {"neg": np.negative, "sqrt": np.square, "rsqrt": lambda y: y**-2.0}
OFFSET = -1  # in place of a linear parameter: what is left of the curve when they all are zero


class Submodel(NamedTuple):
    """A part of the model, such as one peak, that can be placed while the rest stands."""

    shape: tuple[int, ...]  # its nonlinear parameters that need a value
    columns: tuple[int, ...]  # the linear parameters that scale it, and last perhaps OFFSET


Parts = Sequence[Submodel]
Numbers: TypeAlias = np.ndarray | float


def graph_of(curve: Curve) -> Graph | None:
    """A graph that uses the parameters as the curve does, if there is one."""
    if isinstance(curve, Staged):
        return curve.sketch
    return curve if isinstance(curve, Graph) else None


def is_periodic(curve: Curve) -> bool:
    """Whether a parameter may be a frequency. It is assumed so of a model that can't be read."""
    graph = graph_of(curve)
    return graph is None or any(n.op in WAVES and n.on_x and n.parameters for n in graph.nodes)


def slipping(curve: Curve) -> int:
    """The set of parameters that move a wave along x, and its envelope too."""
    if (graph := graph_of(curve)) is None:
        return 0
    waves = [node for node in graph.nodes if node.op in WAVES and node.on_x]
    envelope = merge_nodes([graph.value], dict.fromkeys(waves, Node("x", 0)))[0] if waves else 0.0
    return parameters_in(waves) & parameters_in([envelope])


def fractions(curve: Curve) -> int:
    """The set of parameters that share something out, as f does in `f*a + (1 - f)*b`."""
    graph = graph_of(curve)
    complements = [n for n in graph.nodes if n.op == "sub" and n.args[0] == 1] if graph else []
    return sum({n.parameters for n in complements if n.args[1].op == "theta"})


def parameters_in(entries: Iterable[Entry]) -> int:
    """The set that any of them depends on."""
    return reduce(or_, (entry.parameters for entry in entries if isinstance(entry, Node)), 0)


def members(bits: int) -> tuple[int, ...]:
    """The parameters in a node's set of them."""
    return tuple(j for j in range(bits.bit_length()) if bits >> j & 1)


def bits_of(chosen: np.ndarray | tuple[bool, ...]) -> int:
    """The inverse of `members`, from a truth value for each parameter."""
    return sum(1 << int(j) for j in np.flatnonzero(chosen))


def terms_of(curve: Curve) -> list[Node]:
    """The terms of a model's outermost sum, or of each of its outputs' sums."""

    def split(node: Entry) -> list[Node]:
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


def parts_of(curve: Curve, wanted: int, solved: int) -> tuple[Submodel, ...]:
    """The baseline, which has no shape, and then the other parts, the simplest first.

    `wanted` are the nonlinear parameters that need values, and `solved` the free linear ones.
    """
    graph = graph_of(curve)
    uses = dict.fromkeys((*members(solved), OFFSET), wanted)
    if graph is not None:
        uses = {j: parameters_in([graph.columns[j]]) & wanted for j in members(solved)}
        zeros = {n: 0.0 for n in graph.nodes if n.op == "theta" and n.parameters & solved}
        if (offset := merge_nodes([graph.value], zeros)[0]) != 0:
            uses[OFFSET] = parameters_in([offset]) & wanted
    shapes = {a for a in uses.values() if a and not any(a != b == a | b for b in uses.values())}
    parts = []
    for shape in (0, *sorted(shapes, key=lambda bits: (bits.bit_count(), bits))):
        columns = tuple(j for j, bits in uses.items() if bits | shape == shape)
        uses = {j: bits for j, bits in uses.items() if j not in columns}
        parts.append(Submodel(members(shape), columns))
    return tuple(parts)


def basis(
    problem: Independent, x: np.ndarray, theta: np.ndarray, columns: tuple[int, ...]
) -> list[np.ndarray]:
    """Each of `columns`, shaped as `curve.values` would be. The free linear entries must be 0."""
    if not columns:
        return []
    if isinstance(curve := problem.curve, Graph):
        outputs = [curve.value if j == OFFSET else curve.columns[j] for j in columns]
        by_predictor, by_parameter = np.moveaxis(x, -2, 0), np.moveaxis(theta, -1, 0)[..., None]
        known = evaluate(sort_nodes(outputs), by_predictor, by_parameter, in_numpy, {})
        rows = np.zeros(x[..., 0, :].shape)
        return [rows + known.get(output, output) for output in outputs]
    origin, steps = theta, np.ones_like(theta)
    if curve.fragile:  # A user's own function is called only within its bounds.
        shape = (-1, *[1] * (theta.ndim - 2), theta.shape[-1])
        lower, upper = problem.lower.reshape(shape), problem.upper.reshape(shape)
        origin = np.clip(theta, lower, upper)
        up, down = np.minimum([upper - origin, origin - lower], 1 + abs(origin))
        steps = np.where(up >= down, up, -down)
    there, unit = curve.values(x, origin), np.eye(theta.shape[-1])
    found = {
        j: (curve.values(x, origin + steps * unit[j]) - there) / steps[..., j, None]
        for j in columns
        if j != OFFSET
    }
    found[OFFSET] = there - sum(origin[..., j, None] * column for j, column in found.items())
    return [found[j] for j in columns]


def invert(op: str, position: int, result: Numbers, other: Numbers) -> Numbers:
    """The operand at `position` that gives `result`."""
    if op in ("add", "mul"):
        return result - other if op == "add" else result / other
    if op == "sub":
        return other - result if position else result + other
    if op == "div":
        return other / result if position else result * other
    return np.log(abs(result)) / np.log(abs(other)) if position else abs(result) ** (1 / other)


def is_polynomial(column: Entry) -> bool:
    """Whether it is a polynomial in x alone, as a term of a baseline is."""
    return all(
        n.op in ("x", "add", "sub", "mul", "neg", "integer_pow") for n in sort_nodes([column])
    )
