"""A count's mean in logarithms, for rows where it underflows, or a probability rounds to 1.

One count far out in a tail has a finite cost, but only if the tail is never formed. So each node
of the graph is split as limit + mantissa * exp(exponent), where the limit is what it saturates at.
Then log f and log(1 - f) follow from the mantissa and the exponent, with all their digits.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxfit.problem.counts import Counts
from jaxfit.problem.problem import Independent
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import Entry, Node, make, where

_UNDERFLOWING = 1e-280  # a mean whose derivatives over it may already overflow
_ROUNDED = 1e-10  # a probability's distance from 1, at which it has six digits left


class _Split(NamedTuple):
    limit: Entry
    mantissa: Entry = 0.0
    exponent: Entry = 0.0

    def plus(self, other: "_Split") -> "_Split":
        limit = self.limit + other.limit
        if self.mantissa == 0 or other.mantissa == 0:
            return (other if self.mantissa == 0 else self)._replace(limit=limit)
        exponent = make("max", self.exponent, other.exponent)
        first, second = (a.mantissa * make("exp", a.exponent - exponent) for a in (self, other))
        return _Split(limit, first + second, exponent)

    def scaled(self, factor: Entry) -> "_Split":
        return _Split(self.limit * factor, self.mantissa * factor, self.exponent)

    def times(self, other: "_Split") -> "_Split":
        both = _Split(0.0, self.mantissa * other.mantissa, self.exponent + other.exponent)
        return (
            self.scaled(other.limit).plus(other._replace(limit=0.0).scaled(self.limit)).plus(both)
        )

    def log(self) -> Entry:
        is_tail = make("eq", self.limit, 0.0)
        whole = self.limit + self.mantissa * make("exp", self.exponent)
        return make("log", where(is_tail, self.mantissa, whole)) + where(
            is_tail, self.exponent, 0.0
        )


def _split_logistic(z: Entry) -> _Split:
    is_high = make("gt", z, 0.0)
    exponent = where(is_high, -z, z)
    mantissa = where(is_high, -1.0, 1.0) * make("logistic", -exponent)
    return _Split(where(is_high, 1.0, 0.0), mantissa, exponent)


def _split_erfc(z: Entry) -> _Split:
    is_high = make("lt", z, 0.0)
    mantissa = where(is_high, -1.0, 1.0) * make("erfcx", where(is_high, -z, z))
    return _Split(where(is_high, 2.0, 0.0), mantissa, -(z * z))


def _split_exp(z: Entry) -> _Split:
    is_near = make("lt", make("abs", z), 1.0)
    mantissa = where(is_near, make("expm1", where(is_near, z, 0.0)), 1.0)
    return _Split(where(is_near, 1.0, 0.0), mantissa, where(is_near, 0.0, z))


def _find_log(entry: Entry) -> Entry | None:
    match entry:
        case float() if entry > 0:
            return math.log(entry)
        case Node(op="exp", args=(exponent,)):
            return exponent
        case Node(op="pow", args=(base, exponent)):
            return exponent * make("log", base)
    return None


def _split_quotient(top: Entry, bottom: Entry, known: dict[Entry, _Split]) -> _Split:
    """a / (a + b) is the logistic function of log a - log b."""
    numerator = known.get(top, _Split(top))
    if isinstance(bottom, Node) and bottom.op == "add":
        for a, b in (bottom.args, bottom.args[::-1]):
            log_a, log_b = _find_log(a), _find_log(b)
            if log_a is None or log_b is None or (top is b and isinstance(b, Node)):
                continue
            if top is a:
                return _split_logistic(log_a - log_b)
            if isinstance(a, float):
                return numerator.times(_split_logistic(log_a - log_b)).scaled(1 / a)
    return numerator.scaled(make("div", 1.0, bottom))


def _split_node(node: Node, known: dict[Entry, _Split]) -> _Split:
    first, last = node.args[0], node.args[-1]
    parts = [known.get(arg, _Split(arg)) for arg in node.args]
    match node.op:
        case "add" | "sub":
            return parts[0].plus(parts[1].scaled(1.0 if node.op == "add" else -1.0))
        case "neg":
            return parts[0].scaled(-1.0)
        case "mul":
            return parts[0].times(parts[1])
        case "div":
            return _split_quotient(first, last, known)
        case "select_n":
            return _Split(*(where(first, yes, no) for no, yes in zip(*parts[1:], strict=True)))
        case "exp" | "expm1":
            return _split_exp(first).plus(_Split(-1.0 if node.op == "expm1" else 0.0))
        case "logistic":
            return _split_logistic(first)
        case "tanh":
            return _split_logistic(2.0 * first).scaled(2.0).plus(_Split(-1.0))
        case "erfc":
            return _split_erfc(first)
        case "erf":
            return _split_erfc(-first).plus(_Split(-1.0))
    return _Split(node)


@lru_cache(16)
def _link(graph: Graph, is_probability: bool) -> Graph:
    """Of log f, or of log f - log(1 - f)."""
    known: dict[Entry, _Split] = {}
    for node in graph.nodes:
        known[node] = _split_node(node, known)
    mean = known.get(graph.value, _Split(graph.value))
    rest = mean.scaled(-1.0).plus(_Split(1.0))
    return Graph(mean.log() - rest.log() if is_probability else mean.log(), graph.k, graph.p)


def in_logarithms(problem: Independent) -> Independent:
    """With the same costs and derivatives, but another curve. It is for the lanes found below."""
    curve, likelihood = problem.curve, problem.likelihood
    assert isinstance(curve, Graph)
    linked = _link(curve, likelihood.mean_range[1] == 1)
    measured = problem.measured.but(curve=linked, likelihood=likelihood.but(is_linked=True))
    return problem.but(measured=measured)


def can_take_logarithms(problem: Independent) -> bool:
    likelihood = problem.likelihood
    is_plain = isinstance(likelihood, Counts) and not (likelihood.barrier or likelihood.is_linked)
    return is_plain and type(problem.curve) is Graph


def are_lost_in_a_tail(problem: Independent, theta: np.ndarray) -> np.ndarray:
    """Whether each lane has a count that its mean, though in range, is too near an edge for."""
    data, top = problem.on_host().data, problem.likelihood.mean_range[1]
    mean, live = problem.measured.values(theta), data.live()
    is_lost = (mean < _UNDERFLOWING) & (data.y > 0) | (top - mean < _ROUNDED) & (data.y < top)
    return (is_lost & live).any(-1) & ~(((mean < 0) | (mean > top)) & live).any(-1)
