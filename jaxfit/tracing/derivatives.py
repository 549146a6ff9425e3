"""A scalar graph's derivatives, by the chain rule from its value down to its inputs.

The slope of each function is JAX's. Arithmetic, powers and kinks are taken here, since it is in
them that a derivative is lost at a limit which the value survives. There, as in `x**b` or
`exp(-a/x)` at x = 0, the chain is zero times infinity, and the zero always wins.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce

from jaxfit.tracing.builder import slope_from_jax
from jaxfit.tracing.nodes import Entry, Node, make, needed, on_x, power, where

_SUMS = {"add", "sub", "neg", "surrogate"}
_KINKS = {"select_n", "max", "min", "abs"}
_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3}
# Finite where their arguments are.
_TAME = {*_SUMS, *_KINKS, "x", "theta", "mul", "integer_pow", "sin", "cos", "tanh", "atan"}
_TAME |= {"erf", "erfc", "logistic", "sign", "floor", "ceil"}
# Finite only where their arguments are.
_STRICT = {"add", "sub", "neg", "mul", "integer_pow", "abs", "sqrt", "log", "log1p", "sin", "cos"}
# Their slopes are finite where their arguments and values are.
_SMOOTH = {*_TAME, "exp", "exp2", "expm1", "log", "log1p", "tan", "sinh", "cosh", "asinh"}


class _Risk(IntEnum):
    """Where a product may hold zero times infinity."""

    NONE = 0
    SCALE = 1
    ANYWHERE = 2


@dataclass(frozen=True)
class _Chain:
    """A product of slopes. Those that all rows share are multiplied apart, and so only once."""

    scale: Entry = 1.0
    row: Entry = 1.0
    risk: _Risk = _Risk.NONE

    def times(self, factor: Entry) -> "_Chain":
        if not isinstance(factor, Node) or not factor.on_x:
            return _Chain(self.scale * factor, self.row, self.risk)
        if factor.op == "neg":
            return self.times(-1.0).times(factor.args[0])
        if factor.op == "mul" and not all(map(on_x, factor.args)):
            return self.times(factor.args[0]).times(factor.args[1])
        return _Chain(self.scale, self.row * factor, self.risk)

    def gated(self, condition: Entry, if_true: float, if_false: float) -> "_Chain":
        def gate(part: Entry) -> Entry:
            return where(condition, part * if_true, part * if_false)

        if on_x(condition):
            return _Chain(self.scale, gate(self.row), self.risk)
        return _Chain(gate(self.scale), self.row, self.risk)

    def product(self) -> Entry:
        if self.risk is _Risk.SCALE:
            return _nan_as_zero(self.scale) * self.row
        return _nan_as_zero(self.scale * self.row) if self.risk else self.scale * self.row


def _nan_as_zero(entry: Entry) -> Entry:
    return where(make("ne", entry, entry), 0.0, entry)


def gradient(value: Entry, parts: Sequence[Entry]) -> dict[tuple[str, int], Entry]:
    """By each ("x", i) and ("theta", j). Only rows where all of `parts` are finite matter."""
    nodes = needed([value])
    active: set[Entry] = set()
    for node in nodes:
        if node.op in ("x", "theta") or any(node.args[i] in active for i in _moving(node)):
            active.add(node)
    safety = _Safety(parts)
    chains: dict[Entry, list[_Chain]] = defaultdict(list, {value: [_Chain()]})
    found = {}
    for node in reversed(nodes):
        if node not in active or not (arrived := chains[node]):
            continue
        risk = max(chain.risk for chain in arrived)
        if len(arrived) > 1 or node.op in ("x", "theta"):
            total = sum((chain.product() for chain in arrived), 0.0)
            arrived = [_Chain(risk=risk and _Risk.ANYWHERE).times(total)]
        if node.op == "theta":
            found[node.op, node.args[0]] = total
        elif node.op == "x":  # a vertical tangent would only make a row's weight NaN
            found[node.op, node.args[0]] = (
                where(make("is_finite", total), total, 0.0) if risk else total
            )
        for i in _moving(node):
            if node.args[i] in active:
                chains[node.args[i]].append(_extended(arrived[0], node, i, safety))
    return found


def _moving(node: Node) -> range:
    """The positions of the arguments whose derivatives reach a node."""
    if node.op in ("x", "theta", "sign", "floor", "ceil"):
        return range(0)
    return range(node.op in ("select_n", "surrogate"), len(node.args))


class _Safety:
    """What can be taken as finite, so that most products need no guard."""

    def __init__(self, parts: Sequence[Entry]) -> None:
        nodes = needed(parts)
        self.branches = any(node.op == "select_n" for node in nodes)
        self.finite: set[Entry] = set(parts)
        for node in reversed(nodes):
            if node in self.finite and node.op in _STRICT:
                self.finite.update(node.args)
            elif node in self.finite and node.op in ("div", "surrogate"):
                self.finite.add(node.args[0])
        for node in nodes:
            # Unless a branch hides it, a pole in the parameters alone is no place to end a fit.
            if not (node.on_x or self.branches) or (node.op in _TAME and self.holds(node.args)):
                self.finite.add(node)

    def holds(self, entries: Sequence[Entry]) -> bool:
        return all(e in self.finite if isinstance(e, Node) else math.isfinite(e) for e in entries)

    def risk(self, node: Node, i: int) -> _Risk:
        if node.op == "mul":
            safe = self.holds([node.args[1 - i]])
        elif node.op in ("div", "exp"):
            safe = self.holds([node])
        elif node.op == "pow" and not isinstance(base := node.args[0], Node):
            safe = base > 0 and self.holds([node])
        else:
            safe = node.op in _SUMS or (node.op in _SMOOTH and self.holds([node, *node.args]))
        return _Risk.NONE if safe else _Risk.ANYWHERE if node.on_x or self.branches else _Risk.SCALE


def _extended(chain: _Chain, node: Node, i: int, safety: _Safety) -> _Chain:
    """The chain that has reached a node, taken on to one of its arguments."""
    first, last = node.args[0], node.args[-1]
    if node.op == "abs":
        return chain.gated(make("lt", first, 0.0), -1.0, 1.0)
    if node.op == "select_n":
        return chain.gated(first, i - 1.0, 2.0 - i)
    if node.op in _KINKS:
        # A tie goes to the first argument that can move, so that a start at the kink can leave it.
        tests = ("ge", "gt") if node.op == "max" else ("le", "lt")
        return chain.gated(make(tests[not isinstance(first, Node)], first, last), 1.0 - i, i * 1.0)
    chain = _Chain(chain.scale, chain.row, max(chain.risk, safety.risk(node, i)))
    return reduce(_Chain.times, _factors(node, i), chain)


def _factors(node: Node, i: int) -> list[Entry]:
    """Of the slope by one argument."""
    first, last = node.args[0], node.args[-1]
    match node.op, i:
        case ("neg", _) | ("sub", 1):
            return [-1.0]
        case "add" | "sub" | "surrogate", _:
            return []
        case "mul", _:
            return [node.args[1 - i]]
        case "div", 0:
            return [make("div", 1.0, last)]
        case "div", 1:  # and not -top / bottom**2, whose square overflows first
            return [-1.0, node, make("div", 1.0, last)]
        case "exp", _:
            return [node]
        case "erf" | "erfc", _:
            sign = 1 if node.op == "erf" else -1
            return [sign * 2 / math.sqrt(math.pi), make("exp", -(first * first))]
        case "integer_pow", _:
            return [last, power(first, last - 1)]
        case "pow", 1:
            return [node, make("log", first)]
        case "pow" | "sqrt" | "rsqrt" | "cbrt", _:
            exponent = _ROOTS.get(node.op, last)
            return [exponent, _lowered(node, first, exponent)]
    return [slope_from_jax(node, i)]


def _lowered(node: Node, base: Node, exponent: Entry) -> Entry:
    """base**(exponent - 1), from `node`, which is base**exponent."""
    # A product vanishes on every row at once, and a finite slope would make that look like a
    # minimum. Anything else has a cusp on a row or two, which mustn't stop the fit.
    is_cusp = base.on_x and base.op not in ("mul", "div")
    if is_cusp:
        at_zero = where(make("eq", exponent, 1.0), 1.0, 0.0)
    else:
        at_zero = make("pow", 0.0, exponent - 1.0)
    ratio = make("div", node, base)  # NaN at zero, which the guard makes 0
    return ratio if at_zero == 0 else where(make("eq", base, 0.0), at_zero, ratio)
