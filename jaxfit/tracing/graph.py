"""A pointwise model and its derivatives, as one graph of scalar operations.

Most models fit this form. It shares work between the Jacobian's columns, makes small kernels, runs
in NumPy with no compiling, and shows the start search how each parameter is used.
"""

import hashlib
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.tracing.derivatives import gradient
from jaxfit.tracing.jaxprs import Linearity
from jaxfit.tracing.nodes import Entry, Node, evaluate, needed, shared
from jaxfit.tracing.operations import ELEMENTWISE, in_jax

_IN_CACHE = 1 << 14  # values of each node that NumPy works on at once
# On NumPy's scalars, these take a tenth of the time of its functions.
_OPERATORS: dict[str, Callable] = {op: getattr(operator, op) for op in ("add", "sub", "mul")}
_OPERATORS |= {"neg": operator.neg, "div": operator.truediv}


class Graph:
    """A `Curve` whose value, `columns` (by theta) and `slopes` (by x) are scalar expressions."""

    key: Hashable
    consts: tuple[np.ndarray, ...] = ()
    numerical = False
    pointwise = True

    def __init__(self, value: Entry, k: int, p: int, parts: Sequence[Entry] = ()) -> None:
        """For k predictors and p parameters. `parts` of the value are finite all together."""
        value, *parts = shared([value, *parts])
        found = gradient(value, parts or [value])
        inputs = [*(("theta", j) for j in range(p)), *(("x", i) for i in range(k))]
        outputs = shared([value, *(found.get(each, 0.0) for each in inputs)], bare=True)
        self.value, self.columns, self.slopes = outputs[0], outputs[1 : p + 1], outputs[p + 1 :]
        self.nodes = needed([self.value])

        self.linearity = linearity_of(self.nodes, p)
        self.linear = self.linearity.largest_linear_set()
        places: dict[Entry, int] = {node: i for i, node in enumerate(needed(outputs))}
        steps = [*((node.op, node.args) for node in needed(outputs)), ("outputs", outputs)]
        text = repr([(op, [places.get(arg, [arg]) for arg in args]) for op, args in steps])
        self.key = (k, hashlib.sha256(text.encode()).hexdigest())

    def values(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """(..., predictors, rows) and (..., p) give (..., rows)."""
        return self._values(x, theta)[..., 0, :]

    def gradients(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Likewise the derivatives by theta, (..., p, rows), and by x, (..., predictors, rows)."""
        every = self._derivatives(x, theta)
        return every[..., : len(self.columns), :], every[..., len(self.columns) :, :]

    def linearised(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """The values, and under them their derivatives by theta: (..., 1 + p, rows)."""
        return self._with_columns(x, theta)

    @cached_property
    def _with_columns(self) -> "_InNumPy":
        return _InNumPy([self.value, *self.columns])

    @cached_property
    def _values(self) -> "_InNumPy":
        return _InNumPy([self.value])

    @cached_property
    def _derivatives(self) -> "_InNumPy":
        return _InNumPy([*self.columns, *self.slopes])

    def in_kernel(self, consts: Sequence[Array]) -> "DeviceGraph":
        """The same curve, on JAX arrays."""
        return DeviceGraph(self)


def linearity_of(nodes: Sequence[Node], p: int) -> Linearity:
    """How p parameters enter these nodes."""
    linearity = Linearity(p)
    for node in nodes:
        linearity.note(node.op, [getattr(arg, "parameters", 0) for arg in node.args])
    return linearity


class _InNumPy:
    """Some entries of a graph, as steps on numbered slots. Every fit's check runs these."""

    def __init__(self, outputs: Sequence[Entry]) -> None:
        nodes = needed(outputs)
        places: dict[Entry, int] = {node: i for i, node in enumerate(nodes)}
        self.slots: list[np.ndarray | float] = [0.0] * len(nodes)

        def slot(entry: Entry) -> int:
            if isinstance(entry, Node):
                return places[entry]
            self.slots.append(entry)
            return len(self.slots) - 1

        self.x, self.theta = (
            [(places[node], node.args[0]) for node in nodes if node.op == op]
            for op in ("x", "theta")
        )
        self.steps = [
            (places[node], _OPERATORS.get(node.op) or ELEMENTWISE[node.op], [*map(slot, node.args)])
            for node in nodes
            if node.op not in ("x", "theta")
        ]
        self.outputs = [*map(slot, outputs)]

    @np.errstate(all="ignore")
    def __call__(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """(..., outputs, rows)."""
        lead, other = theta.shape[:-1], x.shape[:-2]
        lead = lead if other in ((), lead) else np.broadcast_shapes(lead, other)
        result = np.empty((*lead, len(self.outputs), x.shape[-1]))
        self._fill(result, np.asarray(x, float), np.asarray(theta, float)[..., None])
        return result

    def _fill(self, result: np.ndarray, x: np.ndarray, theta: np.ndarray) -> None:
        if result.size > _IN_CACHE * len(self.outputs):
            for half in _halves(result, x, theta):
                self._fill(*half)
            return
        slots, one_lane = self.slots.copy(), theta.size == theta.shape[-2]
        for place, i in self.x:
            slots[place] = x[..., i, :]
        for place, j in self.theta:
            slots[place] = theta.flat[j] if one_lane else theta[..., j, :]
        for place, function, args in self.steps:
            slots[place] = function(*map(slots.__getitem__, args))
        for i, place in enumerate(self.outputs):
            result[..., i, :] = slots[place]


def _halves(result: np.ndarray, *inputs: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Of the lanes, or else of the rows. An input that is broadcast along them stays whole."""
    axis = next(axis for axis in (*range(-result.ndim, -2), -1) if result.shape[axis] > 1)
    middle = result.shape[axis] // 2
    for half in (slice(middle), slice(middle, None)):
        cut = (..., half, *[slice(None)] * (-axis - 1))
        yield [a[cut] if a.ndim >= -axis and a.shape[axis] > 1 else a for a in (result, *inputs)]


class DeviceGraph:
    """A graph as a `KernelCurve`."""

    numerical = False

    def __init__(self, graph: Graph) -> None:
        self.graph, self.linear = graph, graph.linear

    def linearised(
        self, theta: Array, lower: Array, upper: Array
    ) -> Callable[[Array], tuple[Array, list[Array]]]:
        return self._with_derivatives(self.graph.columns, theta)

    def slopes(self, x: Array, theta: Array) -> tuple[Array, Array]:
        value, slopes = self._with_derivatives(self.graph.slopes, theta)(x)
        return value, jnp.stack(jnp.broadcast_arrays(value, *slopes)[1:])

    def pullback(
        self, x: Array, theta: Array, lower: Array, upper: Array
    ) -> tuple[Array, Callable[[Array], Array]]:
        value, columns = self.linearised(theta, lower, upper)(x)
        return value, lambda r: jnp.stack([(column * r).sum(0) for column in columns])

    def _with_derivatives(self, derivatives: list[Entry], theta: Array) -> Callable:
        outputs = [self.graph.value, *derivatives]
        nodes, number = needed(outputs), theta.dtype.type

        def apply(node: Node, *args: Array | float) -> Array:
            if node.op == "integer_pow":
                return lax.integer_pow(args[0], int(node.args[1]))
            return in_jax(node.op)(*(number(a) if isinstance(a, float) else a for a in args))

        # What doesn't depend on x is computed here, outside the loop over rows.
        by_parameter = [lax.slice_in_dim(theta, j, j + 1) for j in range(len(theta))]
        fixed = evaluate([node for node in nodes if not node.on_x], (), by_parameter, apply, {})

        def at(x: Array) -> tuple[Array | np.ndarray, list]:
            by_predictor = [lax.index_in_dim(x, i, keepdims=False) for i in range(len(x))]
            known = evaluate(
                [node for node in nodes if node.on_x], by_predictor, (), apply, {**fixed}
            )
            value, *rest = (
                known[out] if out in known else np.full((1, 1), number(out)) for out in outputs
            )
            return value, rest

        return at
