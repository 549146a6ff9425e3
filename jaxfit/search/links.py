"""Models of the form `g(u)`, such as the exponential of a sum, where g can be inverted.

g hides the terms of u, and its linear parameters. They show in a fit of u to `inverse(y)`, with
the weights `w / |inverse'(y)|` of the delta method. That fit is biased, but is a good start.
"""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from jaxfit.problem.problem import Independent
from jaxfit.search.structure import INVERSES, invert
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import Node

_INVERSES = INVERSES | {"tanh": np.arctanh, "logistic": lambda y: np.log(y / (1 - y))}
_STEP = 1e-6  # relatively, for the inverse's slope


def unlink(problem: Independent) -> Independent | None:
    """The problem in u, or None if that shows nothing new. Its likelihood must be a normal one."""
    data, found = problem.data, _split_link(problem.curve)
    if found is None or data.whiten is not None:
        return None
    inner, inverses, scales = found
    y, beside = data.y, data.y * (1 + _STEP)
    for inverse in inverses:
        y, beside = inverse(y), inverse(beside)
    factor = abs(_STEP * data.y / (beside - y))
    is_usable = np.isfinite(y + factor)
    data = data.but(y=np.where(is_usable, y, 0)).reweighted(np.where(is_usable, factor, 0))
    is_scale = np.isin(range(len(inner.linear)), scales)
    return problem.but(
        measured=problem.measured.but(curve=inner, data=data),
        priors=None,
        lower=np.where(is_scale, -np.inf, problem.lower),
        upper=np.where(is_scale, np.inf, problem.upper),
    )


@lru_cache(16)
def _split_link(curve: Curve) -> tuple[Graph, list[Callable], list[int]] | None:
    """u, the steps from y to it, and any linear parameter that stands for its logarithm there."""
    if not isinstance(curve, Graph) or not isinstance(node := curve.value, Node):
        return None
    inverses, scales = list[Callable](), list[Node]()
    match node.op, sorted(node.args, key=lambda arg: getattr(arg, "op", "")):
        case "mul", [Node(op="exp") as rest, Node(op="theta") as scale]:
            if not rest.parameters & scale.parameters:  # a*exp(u) is exp(u + log(a)).
                node, scales = rest, [scale]
                inverses.append(np.abs)
    while True:
        places = [i for i, arg in enumerate(node.args) if isinstance(arg, Node)]
        if node.op in _INVERSES:
            inverses.append(_INVERSES[node.op])
        elif node.op in ("add", "sub", "mul", "div", "pow", "integer_pow") and len(places) == 1:
            inverses.append(partial(invert, node.op, places[0], other=node.args[1 - places[0]]))
        else:
            break
        node = node.args[places[0]]
        if scales:
            break
    inner = Graph(sum(scales, node), len(curve.slopes), len(curve.columns)) if inverses else curve
    is_simpler = sum(inner.linear) > sum(curve.linear)
    return (inner, inverses, [scale.args[0] for scale in scales]) if is_simpler else None
