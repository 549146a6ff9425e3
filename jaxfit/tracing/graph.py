"""A pointwise model and its derivatives, as one graph of scalar operations.

Most models fit this form. It shares work between the Jacobian's columns, makes small kernels, runs
in NumPy with no compiling, and shows the start search how each parameter is used.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.tracing.gradient import gradient
from jaxfit.tracing.jaxprs import find_linear
from jaxfit.tracing.nodes import (
    Entry,
    Node,
    evaluate,
    hoist,
    in_jax,
    in_numpy,
    merge_nodes,
    sort_nodes,
)

_IN_CACHE = 1 << 14  # values of each node that NumPy works on at once


class Graph:
    """A `Curve` whose value, `columns` (by theta) and `slopes` (by x) are scalar expressions.

    Making one takes no JAX. The derivatives come from JAX, when they are first asked for.
    """

    consts: tuple[np.ndarray, ...] = ()
    numerical = fragile = False
    pointwise, tolerance = True, 0.0

    def __init__(self, value: Entry, k: int, p: int, parts: Sequence[Entry] = ()) -> None:
        """For k predictors and p parameters. `parts` of the value are finite all together."""
        self.k, self.p, self._given = k, p, merge_nodes([value, *parts])
        (self.value,) = merge_nodes(self._given[:1], bare=True)
        self.nodes = sort_nodes([self.value])
        self.linear = linear_set(self.nodes, p)
        self._steps: dict[tuple[Entry, ...], list[tuple[list[Node], list[Node]]]] = {}

    @cached_property
    def key(self) -> Hashable:
        nodes = sort_nodes(self._given)
        places: dict[Entry, int] = {node: i for i, node in enumerate(nodes)}
        steps = [*((node.op, node.args) for node in nodes), ("outputs", self._given)]
        text = repr([(op, [places.get(arg, [arg]) for arg in args]) for op, args in steps])
        return self.k, self.p, hashlib.sha256(text.encode()).hexdigest()

    @cached_property
    def columns(self) -> list[Entry]:
        return self._differentiate("theta", self.p, self.nodes)

    @cached_property
    def slopes(self) -> list[Entry]:
        return self._differentiate("x", self.k, sort_nodes([self.value, *self.columns]))

    def _differentiate(self, by: str, count: int, known: list[Node]) -> list[Entry]:
        value, *parts = self._given
        return merge_nodes(gradient(value, by, count, parts or [value]), among=known)

    def values(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        is_small = theta.ndim == 1 and x.ndim == 2 and x.shape[1] <= _IN_CACHE
        if is_small and isinstance(self.value, Node) and self.value.on_x and self.value.op != "x":
            with np.errstate(all="ignore"):  # Every fit's check comes this way.
                x, theta = np.asarray(x, float), np.asarray(theta, float)
                return evaluate(self.nodes, x, theta, in_numpy, {})[self.value]
        return self.evaluate([self.value], x, theta)[..., 0, :]

    def gradients(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        every = self.evaluate([*self.columns, *self.slopes], x, theta)
        return every[..., : self.p, :], every[..., self.p :, :]

    def linearised(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return self.evaluate([self.value, *self.columns], x, theta)

    @np.errstate(all="ignore")
    def evaluate(self, outputs: Sequence[Entry], x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """Some of its entries, in NumPy: (..., outputs, rows)."""
        if (steps := self._steps.get(tuple(outputs))) is None:
            steps = self._steps[tuple(outputs)] = _schedule(outputs)

        def fill(result: np.ndarray, x: np.ndarray, theta: np.ndarray) -> None:
            if result.size > _IN_CACHE * len(outputs):
                for half in _halves(result, x, theta):
                    fill(*half)
                return
            by_parameter = theta.ravel() if theta.size == self.p else np.moveaxis(theta, -2, 0)
            by_predictor = [x[..., i, :] for i in range(x.shape[-2])]
            known = {}
            for nodes, spent in steps:
                evaluate(nodes, by_predictor, by_parameter, in_numpy, known)
                for node in spent:
                    del known[node]
            for i, output in enumerate(outputs):
                result[..., i, :] = known.get(output, output)

        lead, other = theta.shape[:-1], x.shape[:-2]
        lead = lead if other in ((), lead) else np.broadcast_shapes(lead, other)
        result = np.empty((*lead, len(outputs), x.shape[-1]))
        fill(result, np.asarray(x, float), np.asarray(theta, float)[..., None])
        return result

    def in_kernel(self, consts: Sequence[Array]) -> "DeviceGraph":
        return DeviceGraph(self)


def linear_set(nodes: Sequence[Node], p: int) -> tuple[bool, ...]:
    """The parameters in which these nodes are jointly linear."""
    return find_linear(((n.op, [getattr(a, "parameters", 0) for a in n.args]) for n in nodes), p)


def _schedule(outputs: Sequence[Entry]) -> list[tuple[list[Node], list[Node]]]:
    """Runs of nodes, each with the rows that it is the last to read, which can then be freed."""
    nodes, steps = sort_nodes(outputs), [([], [])]
    last = {arg: node for node in nodes for arg in node.args if isinstance(arg, Node) and arg.on_x}
    for node in nodes:
        steps[-1][0].append(node)
        steps[-1][1].extend({a for a in node.args if last.get(a) is node and a not in outputs})
        steps += [([], [])] * bool(steps[-1][1])
    return steps


def _halves(result: np.ndarray, *inputs: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Of the lanes, or else of the rows. An input that is broadcast along them stays whole."""
    axis = next(axis for axis in (*range(-result.ndim, -2), -1) if result.shape[axis] > 1)
    middle = result.shape[axis] // 2
    for half in (slice(middle), slice(middle, None)):
        cut: tuple = (..., half, *[slice(None)] * (-axis - 1))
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
        outputs, number = [self.graph.value, *derivatives], theta.dtype.type
        by_parameter = [lax.slice_in_dim(theta, j, j + 1) for j in range(len(theta))]
        on_rows = hoist(outputs, by_parameter, partial(in_jax, number=number))

        def at(x: Array) -> tuple[Array | np.ndarray, list]:
            found = on_rows([lax.index_in_dim(x, i, keepdims=False) for i in range(len(x))])
            value, *rest = (np.full((1, 1), number(a)) if type(a) is float else a for a in found)
            return value, rest

        return at
