"""The nodes of a scalar graph: making them, sharing them and evaluating them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any, TypeGuard

import numpy as np
from jax import Array, lax

from jaxfit.tracing.operations import ELEMENTWISE, SCALAR

_SERIAL = count()
_MOST_FACTORS = 98  # of a power that is multiplied out; each adds to its rounding error


class Node:
    """An operation on other entries. "x" and "theta" have their position as argument."""

    __slots__ = ("args", "index", "on_x", "op", "parameters")

    def __init__(self, op: str, *args: Any) -> None:
        self.op, self.args = op, args
        self.index = next(_SERIAL)  # higher than any of its arguments'
        self.on_x: bool = op == "x"
        self.parameters: int = 1 << args[0] if op == "theta" else 0  # a bit for each
        for arg in args:
            if isinstance(arg, Node):
                self.on_x |= arg.on_x
                self.parameters |= arg.parameters

    def __add__(self, other: Entry) -> Entry:
        return make("add", self, other)

    def __sub__(self, other: Entry) -> Entry:
        return make("sub", self, other)

    def __rsub__(self, other: Entry) -> Entry:
        return make("sub", other, self)

    def __mul__(self, other: Entry) -> Entry:
        return make("mul", self, other)

    def __neg__(self) -> Entry:
        return make("neg", self)

    def __radd__(self, other: Entry) -> Entry:
        return make("add", other, self)

    def __rmul__(self, other: Entry) -> Entry:
        return make("mul", other, self)


Entry = Node | float  # a constant is a Python float or bool


def make(op: str, *args: Entry) -> Entry:
    """The result of an operation, which is a new node only if nothing simpler will do."""
    if not any(isinstance(arg, Node) for arg in args):
        with np.errstate(all="ignore"):
            return np.asarray(ELEMENTWISE[op](*args)).item()
    match op, args:
        case ("mul", (0, _) | (_, 0)) | ("div", (0, _)):
            return 0.0
        case ("add" | "sub" | "or", (same, 0)) | ("mul" | "div" | "and", (same, 1)):
            return same
        case ("add" | "or", (0, same)) | ("mul" | "and", (1, same)):
            return same
        case "neg", (Node(op="neg", args=(same,)),):
            return same
        case ("sub", (0, negated)) | ("mul", (-1, negated) | (negated, -1)):
            return -negated
        case "mul", (left, right) if left is right:
            return Node("integer_pow", left, 2.0)
        case "select_n", (which, no, yes) if no == yes or not isinstance(which, Node):
            return yes if which else no
    return Node(op, *args)


def where(condition: Entry, if_true: Entry, if_false: Entry) -> Entry:
    """As in NumPy."""
    return make("select_n", condition, if_false, if_true)


def divide(top: Entry, bottom: Entry) -> Entry:
    """By a reciprocal where that leaves the loop over rows, since a product is far cheaper."""
    if on_x(top) and isinstance(bottom, Node) and not bottom.on_x:
        return top * make("div", 1.0, bottom)
    return make("div", top, bottom)


def power(base: Entry, exponent: Entry) -> Entry:
    """By products or a root, where the exponent allows."""
    if isinstance(exponent, Node) or not isinstance(base, Node):
        return make("pow", base, exponent)
    if exponent in (0, 1):
        return base if exponent else 1.0
    if exponent == 0.5:
        return make("sqrt", base)
    if exponent % 1 or abs(exponent) > _MOST_FACTORS:
        return make("pow", base, exponent)
    if exponent < 0:
        return power(make("div", 1.0, base), -exponent)
    return make("integer_pow", base, exponent)


def on_x(entry: Entry) -> TypeGuard[Node]:
    """Whether it can differ from row to row."""
    return isinstance(entry, Node) and entry.on_x


def sort_nodes(outputs: Iterable[Entry]) -> list[Node]:
    """The nodes that `outputs` depend on, each after its arguments."""
    found: set[Node] = set()
    pending = list(outputs)
    while pending:
        node = pending.pop()
        if isinstance(node, Node) and node not in found:
            found.add(node)
            pending.extend(node.args)
    return sorted(found, key=lambda node: node.index)


def rewrite(outputs: Sequence[Entry], rule: Callable[[Node], Entry]) -> list[Entry]:
    """Replace each node by what `rule` makes of it, once its arguments have been replaced."""
    new: dict[Entry, Entry] = {}
    for node in sort_nodes(outputs):
        args = tuple(new.get(arg, arg) for arg in node.args)
        rebuild = make if node.op in SCALAR else Node
        entry = node if args == node.args else rebuild(node.op, *args)
        new[node] = rule(entry) if isinstance(entry, Node) and entry not in args else entry
    return [new.get(output, output) for output in outputs]


def merge_nodes(
    outputs: Sequence[Entry],
    swaps: Mapping[Node, Entry] | None = None,
    bare: bool = False,
    among: Iterable[Node] = (),
) -> list[Entry]:
    """With each distinct node once, and those `among` some others reused.

    A "surrogate" has the value of its first argument, and the derivatives of its second. A `bare`
    graph has none.
    """

    def signature(node: Node) -> tuple:
        # By their text, since 1.0 equals True, and NaN doesn't equal itself.
        parts = [arg if isinstance(arg, Node) else repr(arg) for arg in node.args]
        return node.op, frozenset(parts) if node.op in ("add", "mul") else tuple(parts)

    def merge(node: Node) -> Entry:
        if swaps and node in swaps:
            return swaps[node]
        if bare and node.op == "surrogate":
            return node.args[0]
        return distinct.setdefault(signature(node), node)

    distinct = {signature(node): node for node in among}
    return rewrite(outputs, merge)


def evaluate(nodes: Iterable[Node], x: Any, theta: Any, apply: Callable, known: dict) -> dict:
    """Add the values of `nodes` to `known`. x and theta are indexed by predictor and parameter."""
    for node in nodes:
        if node.op in ("x", "theta"):
            known[node] = (x if node.op == "x" else theta)[node.args[0]]
        else:
            known[node] = apply(node, *map(known.get, node.args, node.args))
    return known


def hoist(outputs: Sequence[Entry], theta: object, apply: Callable) -> Callable[[Any], list]:
    """Evaluate now what all rows share. The result gives the outputs from a row's x."""
    nodes = sort_nodes(outputs)
    fixed = evaluate([node for node in nodes if not node.on_x], (), theta, apply, {})

    def on_row(x: object) -> list:
        known = evaluate([node for node in nodes if node.on_x], x, (), apply, dict(fixed))
        return [known.get(output, output) for output in outputs]

    return on_row


def in_numpy(node: Node, *args: np.ndarray | float) -> np.ndarray:
    """A node's value, from those of its arguments."""
    return ELEMENTWISE[node.op](*args)


def in_jax(node: Node, *args: Array | float, number: type = np.float64) -> Array:
    """Likewise in JAX, where constants become this type of `number`."""
    function = SCALAR[node.op].in_jax or getattr(lax, node.op)
    return function(*(number(arg) if isinstance(arg, float) else arg for arg in args))
