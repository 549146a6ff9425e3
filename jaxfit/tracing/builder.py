"""Turning a jaxpr's array operations into scalar nodes."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from jaxfit.tracing.jaxprs import Marked, name_of
from jaxfit.tracing.nodes import Node
from jaxfit.tracing.operations import ELEMENTWISE, IDENTITIES, REARRANGEMENTS, REDUCTIONS

MAX_NODES = 4000


class NotAGraphError(Exception):
    """The program needs more than scalar operations."""


def entries(value: Any) -> np.ndarray:
    """An array of nodes and Python floats or booleans."""
    array = np.asarray(value)
    if array.dtype == object:
        return array
    if array.size > MAX_NODES or array.dtype.kind not in "biuf":
        raise NotAGraphError
    return (array if array.dtype == bool else array.astype(float)).astype(object)


class Builder:
    """Makes each distinct node once, and simplifies as it goes."""

    def __init__(self) -> None:
        self.made: dict[tuple, Node] = {}

    def node(self, op: str, *args: Any) -> Node:
        if (op, args) not in self.made:
            if len(self.made) > MAX_NODES:
                raise NotAGraphError
            self.made[op, args] = Node(op, args, len(self.made))
        return self.made[op, args]

    def apply(self, eqn: Any, marked: list[Marked]) -> Sequence[Any]:
        name, params = name_of(eqn), eqn.params
        args = [entries(arg.value) for arg in marked]
        tangent = any(arg.marks for arg in marked)
        kinds = [var.aval.dtype.kind for var in (*eqn.invars[:1], eqn.outvars[0])]

        def each(op: str, *operands: Any) -> Any:
            return np.frompyfunc(lambda *a: self.scalar(op, a, tangent), len(operands), 1)(
                *operands
            )

        def fold(op: str, array: np.ndarray, axes: tuple) -> Any:
            return reduce(lambda a, b: each(op, a, b), _moved(array, axes))

        if name in REARRANGEMENTS:
            result = REARRANGEMENTS[name](*args, **params)
            return result if eqn.primitive.multiple_results else [result]
        if name == "iota":
            return [np.indices(params["shape"])[params["dimension"]]]
        if kinds[-1] in "iu" and (kinds[0] == "f" or name in ("div", "and", "or", "not")):
            raise NotAGraphError  # Nodes are floats, and these differ for integers.
        if name == "convert_element_type" and kinds.count("b") == 1:
            return [
                each("ne", args[0], 0.0) if kinds[1] == "b" else each("select_n", args[0], 0.0, 1.0)
            ]
        if name in IDENTITIES and kinds[-1] != "c":
            return args
        if name in REDUCTIONS and args[0].size:
            return [fold(REDUCTIONS[name], args[0], params["axes"])]
        if name == "dot_general" and not any(params["dimension_numbers"][1]) and args[0].size:
            left, right = map(_moved, args, params["dimension_numbers"][0])
            left = left.reshape(left.shape + (1,) * (right.ndim - 1))
            right = np.expand_dims(right, tuple(range(1, left.ndim - right.ndim + 1)))
            return [fold("add", each("mul", left, right), (0,))]
        if name == "integer_pow":
            return [each(name, args[0], float(params["y"]))]
        if name == "select_n" and (len(args) != 3 or kinds[0] != "b"):
            raise NotAGraphError
        if name in ELEMENTWISE or name == "add_any":
            return [each(name.removesuffix("_any"), *args)]
        raise NotAGraphError

    def scalar(self, op: str, args: tuple, tangent: bool) -> Any:
        first, last = args[0], args[-1]
        if tangent and ((op == "mul" and 0 in args) or (op == "div" and first == 0)):
            return 0.0
        if not any(isinstance(arg, Node) for arg in args):
            with np.errstate(all="ignore"):
                return np.asarray(ELEMENTWISE[op](*args)).item()
        if op in ("pow", "integer_pow") and isinstance(last, float):
            return self._power(first, last, tangent)
        if op == "select_n" and (not isinstance(first, Node) or args[1] == last):
            return last if first else args[1]
        if (op, last) in (("add", 0), ("sub", 0), ("mul", 1), ("div", 1)):
            return first
        if (op, first) in (("add", 0), ("mul", 1)):
            return last
        # A reciprocal is shared, or leaves the loop over rows, and a product is far cheaper.
        divides = op == "div" and first != 1 and isinstance(last, Node)
        if divides and (tangent or (getattr(first, "on_x", False) and not last.on_x)):
            return self.scalar("mul", (first, self.node("div", 1.0, last)), tangent)
        if op == "mul" and tangent and all(isinstance(arg, Node) for arg in args):
            op = "strong_mul" if first.unbounded or last.unbounded else op
        return self.node(op, *args)

    def _power(self, base: Node, exponent: float, tangent: bool) -> Any:
        if exponent in (0, 1):
            return base if exponent else 1.0
        if exponent < 0 and exponent.is_integer():
            return self._power(self.node("div", 1.0, base), -exponent, tangent)
        if exponent == 0.5:
            return self.node("sqrt", base)
        return self.node(
            "integer_pow" if exponent.is_integer() and exponent < 99 else "pow", base, exponent
        )


def _moved(array: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """With `axes` merged into a first one."""
    rest = [size for axis, size in enumerate(array.shape) if axis not in axes]
    return np.moveaxis(array, list(axes), range(len(axes))).reshape(-1, *rest)
