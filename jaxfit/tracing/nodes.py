"""The nodes of a scalar graph, and how to evaluate them."""

from collections.abc import Callable, Iterable
from typing import Any

from jaxfit.tracing.operations import ELEMENTWISE

CHEAP = {"add", "sub", "mul", "strong_mul", "neg", "abs", "square", "integer_pow", "select_n"}
CHEAP |= {"max", "min", "lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not", "is_finite"}
_BOUNDED = {"sin", "cos", "tanh", "atan", "erf", "erfc", "logistic", "sign"}


class Node:
    """An operation on other nodes and floats. "x" and "theta" have their position as argument."""

    __slots__ = ("args", "index", "on_x", "op", "parameters", "unbounded")

    def __init__(self, op: str, args: tuple, index: int) -> None:
        self.op, self.args, self.index = op, args, index
        inputs = [arg for arg in args if isinstance(arg, Node)]
        self.on_x: bool = op == "x" or any(node.on_x for node in inputs)
        self.parameters: int = 1 << args[0] if op == "theta" else 0  # a bit for each
        for node in inputs:
            self.parameters |= node.parameters
        inherited = any(node.unbounded for node in inputs)
        self.unbounded: bool = (
            self.on_x and op not in {"x", *_BOUNDED} and (inherited or op not in CHEAP)
        )


def needed(outputs: Iterable[Any]) -> list[Node]:
    """The nodes that `outputs` depend on, each after its arguments."""
    found: set[Node] = set()
    pending = list(outputs)
    while pending:
        node = pending.pop()
        if isinstance(node, Node) and node not in found:
            found.add(node)
            pending.extend(node.args)
    return sorted(found, key=lambda node: node.index)


def evaluate(nodes: Iterable[Node], x: Any, theta: Any, apply: Callable, known: dict) -> dict:
    """Add the values of `nodes` to `known`. x and theta are indexed by predictor and parameter."""
    for node in nodes:
        if node.op in ("x", "theta"):
            known[node] = (x if node.op == "x" else theta)[node.args[0]]
        else:
            known[node] = apply(node, *(known.get(arg, arg) for arg in node.args))
    return known


def in_numpy(node: Node, *args: Any) -> Any:
    return ELEMENTWISE[node.op](*args)
