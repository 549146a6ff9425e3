"""A graph's gradient: `jax.vjp` differentiates it, and JAX's backward pass becomes more nodes.

The chain rule and every slope are JAX's. Reading them back, we hoist the factors that all rows
share, reuse the values that the graph has, and guard against zero times infinity. That arises at a
limit which the value survives, as in `x**b` or `exp(-a/x)` at x = 0, and there the zero wins.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfit.runtime.compile import tracing
from jaxfit.tracing.builder import apply_equation
from jaxfit.tracing.jaxprs import walk
from jaxfit.tracing.nodes import (
    Entry,
    Node,
    in_jax,
    make,
    merge_nodes,
    on_x,
    rewrite,
    sort_nodes,
    where,
)
from jaxfit.tracing.operations import Trait, has


def gradient(value: Entry, by: str, count: int, finite: Sequence[Entry]) -> list[Entry]:
    """By each entry of "x" or "theta". Only the rows where all of `finite` are finite matter."""
    (value,) = rewrite([value], _restate)
    varying = _find_varying(value, by)
    if value not in varying:
        return [0.0] * count
    held = [arg for node in varying for arg in _operands(node) if isinstance(arg, Node)]
    held = [node for node in dict.fromkeys(held) if node not in varying]
    closed = _trace_pullback(list(varying), held, count)

    # JAX's forward pass is dropped, since the graph has those values already.
    operands = [*(Node(by, j) for j in range(count)), *held]
    every = [*varying, *operands, *finite]
    bare = dict(zip(every, merge_nodes(every, bare=True), strict=True))
    results = zip(closed.jaxpr.outvars[count:], varying, strict=True)
    reader = _Reader({id(variable): bare[node] for variable, node in results})
    outputs = walk(closed, [_Cotangent(), *map(bare.get, operands)], reader.read)
    derivatives = [_multiply_out(output) for output in outputs[:count]]
    if by == "x":  # A vertical tangent would only make a row's weight NaN.
        derivatives = [_guard(entry, infinity=True) for entry in derivatives]
    return _place_guards(derivatives, [bare[entry] for entry in finite])


def _restate(node: Node) -> Entry:
    """The same value, in the form that JAX is to differentiate."""
    first, last = node.args[0], node.args[-1]
    if node.op in ("max", "min"):
        # A tie goes to the first argument that can move, so that a start at the kink can leave it.
        tests = ("ge", "gt") if node.op == "max" else ("le", "lt")
        is_first = make(tests[not isinstance(first, Node)], first, last)
        return Node("surrogate", node, where(is_first, first, last))
    if node.op == "div" and on_x(first) and isinstance(last, Node):
        return Node("surrogate", node, first * make("div", 1.0, last))  # last**2 may overflow
    if node.op in ("pow", "sqrt", "cbrt") and on_x(first) and first.op not in ("x", "mul", "div"):
        # A cusp on a row or two mustn't stop the fit. A product vanishes on every row at once,
        # and there a slope of zero would look like a minimum.
        is_cusp = make("and", make("eq", first, 0.0), node.op != "pow" or make("ne", last, 1.0))
        return Node(node.op, Node("surrogate", first, where(is_cusp, 0.0, first)), *node.args[1:])
    return node


def _operands(node: Node) -> tuple[Entry, ...]:
    return node.args[1:] if node.op == "surrogate" else node.args


def _find_varying(value: Entry, by: str) -> dict[Node, None]:
    """In order, the nodes on a path from the variables to the value that a derivative can take."""
    varying: dict[Node, None] = {}
    for node in (nodes := sort_nodes([value])):
        is_reached = any(arg in varying for arg in _operands(node))
        if node.op == by or (is_reached and not has(node.op, Trait.FLAT)):
            varying[node] = None
    used = {value}
    for node in reversed(nodes):
        if node in used and node in varying:
            used.update(_operands(node))
    return {node: None for node in varying if node in used}


def _trace_pullback(varying: list[Node], held: list[Node], count: int) -> ClosedJaxpr:
    """From a seed, the variables and the `held` values, to the gradient and `varying`'s values."""

    def forward(variables: list[Array], constants: list[Array]) -> tuple[Array, list[Array]]:
        known = dict(zip(held, constants, strict=True))
        for node in varying:
            if node.op in ("x", "theta"):
                known[node] = variables[node.args[0]]
            elif node.op == "surrogate":  # a new variable, which will stand for the true value
                known[node] = lax.add(known[node.args[1]], np.float64(0))
            else:
                known[node] = in_jax(node, *(known.get(arg, arg) for arg in node.args))
        return known[varying[-1]], [known[node] for node in varying]

    def backward(seed: Array, variables: list[Array], constants: list[Array]) -> tuple:
        _, pullback, values = jax.vjp(lambda v: forward(v, constants), variables, has_aux=True)
        return pullback(seed), values

    conditions = {node.args[0] for node in varying if node.op == "select_n"}
    real, constants = np.float64(0), [np.False_ if n in conditions else np.float64(0) for n in held]
    with tracing():
        return jax.make_jaxpr(backward)(real, [real] * count, constants)


@dataclass(frozen=True)
class _Cotangent:
    """A product in the backward pass. What all rows share is multiplied apart, and so only once."""

    scale: Entry = 1.0
    row: Entry = 1.0

    def times(self, factor: Entry) -> "_Cotangent":
        match factor:
            case Node(op="neg", args=(negated,)):
                return self.times(-1.0).times(negated)
            case Node(op="mul", args=(left, right)) if on_x(left) != on_x(right):
                return self.times(left).times(right)
            case Node(op="integer_pow", args=(Node(op="div") as reciprocal, 2)):
                return self.times(reciprocal).times(reciprocal)  # in turn, lest it underflow
            case Node(on_x=True):
                return _Cotangent(self.scale, self.row * factor)
        return _Cotangent(self.scale * factor, self.row)


def _multiply_out(value: _Cotangent | Entry) -> Entry:
    if isinstance(value, _Cotangent):
        return _guard(value.scale * value.row)
    return value if isinstance(value, Node) else float(value)


def _guard(entry: Entry, infinity: bool = False) -> Entry:
    """Mark an entry to be zero where it is NaN, or infinite too. A sum's terms have been marked."""
    is_marked = not isinstance(entry, Node) or (entry.op == "add" and not infinity)
    return entry if is_marked else Node("guard", entry, infinity)


class _Reader:
    """Turns the equations of a backward pass into nodes."""

    def __init__(self, values: dict[int, Entry]) -> None:
        self.values = values  # of the forward pass, by the ids of its variables
        self.powers = [v for v in values.values() if isinstance(v, Node) and v.op == "pow"]

    def read(self, eqn: JaxprEqn, operands: list) -> list[_Cotangent | Entry]:
        args = [a if isinstance(a, _Cotangent) else _multiply_out(a) for a in operands]
        if id(eqn.outvars[0]) in self.values:
            return [self.values[id(eqn.outvars[0])]]
        match eqn.primitive.name, args:
            case "mul", [_Cotangent() as product, factor] | [factor, _Cotangent() as product]:
                return [product.times(factor)]
            case "div", [_Cotangent() as product, divisor]:
                return [product.times(make("div", 1.0, divisor))]
            case "neg", [_Cotangent() as product]:
                return [product.times(-1.0)]
            case "select_n", [which, _Cotangent() as p, 0] | [which, 0, _Cotangent() as p]:
                gated, other = (p.row, p.scale) if on_x(which) else (p.scale, p.row)
                options = (_guard(gated) if arg is p else 0.0 for arg in args[1:])
                return [_Cotangent().times(other).times(make("select_n", which, *options))]
            case "add_any", [_Cotangent() as a, _Cotangent() as b] if a.row is b.row:
                return [_Cotangent(_guard(a.scale) + _guard(b.scale), a.row)]
        result = self._reuse(apply_equation(eqn, [_multiply_out(arg) for arg in args]))
        is_linear = any(isinstance(arg, _Cotangent) for arg in args)
        return [_Cotangent().times(result) if is_linear else result]

    def _reuse(self, entry: Entry) -> Entry:
        """JAX's slopes of a power, in terms of that power and of the logarithm that it needs."""
        match entry:
            case Node(op="log", args=(Node(op="select_n", args=(_, base, 1)),)):
                return make("log", base)  # JAX's own guard, which ours replaces
            case Node(op="pow", args=(base, exponent)):
                for power in self.powers:
                    if power.args[0] is base and _is_one_less(exponent, power.args[1]):
                        at_zero = make("pow", 0.0, exponent)
                        return where(make("eq", base, 0.0), at_zero, make("div", power, base))
        return entry


def _is_one_less(lower: Entry, higher: Entry) -> bool:
    if isinstance(lower, Node):
        return lower.op == "sub" and lower.args == (higher, 1)
    return lower + 1 == higher


def _place_guards(derivatives: list[Entry], values: list[Entry]) -> list[Entry]:
    """Keep only the guards on entries that can fail to be finite where all these `values` are."""
    nodes, finite, nonzero = sort_nodes(values), set(values), set()
    if not any(node.op == "select_n" for node in nodes):
        # Unless a branch hides it, a pole in the parameters alone is no place to end a fit.
        finite.update(node for node in nodes if not node.on_x)
    for node in reversed(nodes):
        if node in finite and (node.op == "div" or has(node.op, Trait.STRICT)):
            finite.update(node.args[:1] if node.op == "div" else node.args)
        if node in finite and node.op in ("div", "log"):
            nonzero.add(node.args[-1])

    def is_finite(entry: Entry) -> bool:
        return entry in finite if isinstance(entry, Node) else math.isfinite(entry)

    def place(node: Node) -> Entry:
        first, last = node.args[0], node.args[-1]
        if node.op == "guard":
            is_sound = make("is_finite", first) if last else make("eq", first, first)
            return first if is_finite(first) else where(is_sound, first, 0.0)
        is_tame = has(node.op, Trait.TAME) and all(map(is_finite, node.args))
        is_quotient = node.op == "div" and is_finite(first) and last in nonzero
        if is_tame or is_quotient or has(node.op, Trait.FLAT):
            finite.add(node)
        return node

    return rewrite(derivatives, place)
