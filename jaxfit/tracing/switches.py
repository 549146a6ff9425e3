"""Where the equations y' = f(t, y, q) jump, as at the end of an infusion or when a tank runs dry.

A switch is a test of the sign of some g(t, y, q). If the inputs move the time tau at which it
turns, the derivatives S of y jump there by (f before - f after) dtau, where
dtau = -(dg/dy S + dg/dq) / (dg/dt + dg/dy f) (Galan, Feehery and Barton, 1999).
"""

import math
from collections.abc import Sequence

from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import Entry, Node, make, on_x, sort_nodes, where

_TESTS = ("lt", "le", "gt", "ge", "sign")
_FURTHEST = 10.0  # steps to g's zero; beyond that g has itself jumped, as `t % 12` does


def require_known_jumps(rates: Sequence[Entry]) -> None:
    """Steps that the inputs may move must come from tests."""
    if any(node.op in ("floor", "ceil", "rem") and _may_move(node) for node in sort_nodes(rates)):
        raise NotImplementedError("its equations round a state or a parameter, or take a remainder")


def find_wait(rates: Sequence[Entry]) -> Entry:
    """The time until t next meets a value that it is compared with. Here x is (t, *y)."""
    wait: Entry = math.inf
    for test in list_switches(rates):
        t, other = sorted([*test.args, 0.0][:2], key=on_x, reverse=True)
        if isinstance(t, Node) and (t.op, t.args) == ("x", (0,)) and not on_x(other):
            wait = where(make("gt", other, t), make("min", wait, other - t), wait)
    return wait


def find_jumps(rates: Sequence[Entry], by: Sequence[int], p: int) -> list[Entry]:
    """What a step adds to Z = [y S], row by row. Here x is (t, *Z.T), and then the new (t, *y)."""
    d, tests = len(rates), list_switches(rates)
    if not by or not any(map(_may_move, tests)):
        return []
    size = 1 + d * (1 + len(by))
    later: dict[Node, Entry] = {
        node: Node("x", size + node.args[0]) for node in sort_nodes(rates) if node.op == "x"
    }
    turned = dict(zip(tests, _substitute(tests, later), strict=True))

    g: Entry = 0.0  # of the innermost switch that turns
    for test in reversed(tests):
        left, right = [*test.args, 0.0][:2]
        g = where(make("ne", _as_number(test), _as_number(turned[test])), left - right, g)
    switch = Graph(g, size + 1 + d, p)
    by_t, *by_y = switch.slopes[: 1 + d]
    speed = sum((slope * rate for slope, rate in zip(by_y, rates, strict=True)), by_t)
    share = make("div", -g, speed * (Node("x", size) - Node("x", 0)))  # of the step, up to tau

    # The gap between the two branches is interpolated to tau, and so is zero at a mere corner.
    before = _substitute(rates, later | {test: test for test in tests})
    branches = rates, _substitute(rates, turned), before, _substitute(rates, later)
    weight, entries = make("min", share, 1.0), []
    for early, early_turned, late, late_turned in zip(*branches, strict=True):
        gap = (1.0 - weight) * (early - early_turned) + weight * (late - late_turned)
        entries.append(0.0)
        for column, i in enumerate(by, 1):
            terms = (slope * Node("x", column * d + j) for j, slope in enumerate(by_y, 1))
            jump = gap * make("div", -sum(terms, switch.columns[i - d - 1] if i > d else 0), speed)
            is_met = make("and", make("lt", make("abs", share), _FURTHEST), make("is_finite", jump))
            entries.append(where(is_met, jump, 0.0))
    return entries


def list_switches(rates: Sequence[Entry]) -> list[Node]:
    """The tests that can turn as time goes on."""
    return [node for node in sort_nodes(rates) if node.op in _TESTS and node.on_x]


def _may_move(node: Node) -> bool:
    """Whether it changes with time, and reads a state or q."""
    reads_state = any(n.op == "x" and n.args[0] for n in sort_nodes([node]))
    return node.on_x and bool(node.parameters or reads_state)


def _as_number(test: Entry) -> Entry:
    return test if isinstance(test, Node) and test.op == "sign" else where(test, 1.0, 0.0)


def _substitute(entries: Sequence[Entry], swaps: dict[Node, Entry]) -> list[Entry]:
    """All at once, so that a replacement is left as it is."""
    new: dict[Entry, Entry] = {}
    for node in sort_nodes(entries):
        args = (new.get(arg, arg) for arg in node.args)
        new[node] = swaps.get(node, node if node.op == "theta" else Node(node.op, *args))
    return [new.get(entry, entry) for entry in entries]
