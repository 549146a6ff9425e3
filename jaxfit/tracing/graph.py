"""A pointwise model and its JAX derivatives, as one graph of scalar operations.

Most models fit this form. It shares work between the Jacobian's columns, makes small kernels, runs
in NumPy with no compiling, and shows the start search how each parameter is used.
"""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.tracing.builder import Builder, entries
from jaxfit.tracing.jaxprs import Linearity, Marked, walk
from jaxfit.tracing.nodes import Node, evaluate, in_numpy, needed
from jaxfit.tracing.operations import in_jax


class Graph:
    key: Hashable
    consts: tuple[np.ndarray, ...] = ()
    numerical = False
    pointwise = True

    def __init__(self, jvp: Any, n_predictors: int, shapes: Sequence[tuple[int, ...]]) -> None:
        """From the jaxpr of `jax.jvp` on one row. It takes (x, *parameters), then the tangents."""
        builder = Builder()
        p = sum(int(np.prod(shape)) for shape in shapes)
        inputs = [builder.node("x", i) for i in range(n_predictors)]
        inputs += [builder.node("theta", j) for j in range(p)]
        ends = np.cumsum([n_predictors, *(int(np.prod(shape)) for shape in shapes)])[:-1]

        def arranged(flat: Sequence[Any], mark: int) -> list[Marked]:
            parts = np.split(np.array(flat, object), ends)
            pairs = zip(parts, [(n_predictors, 1), *shapes], strict=True)
            return [Marked(part.reshape(shape), mark) for part, shape in pairs]

        derivatives = []
        for direction in np.eye(len(inputs)).tolist():
            outputs = walk(jvp, arranged(inputs, 0) + arranged(direction, 1), builder.apply)
            self.value, derivative = (entries(output.value).item() for output in outputs)
            derivatives.append(derivative)
        self.slopes, self.columns = derivatives[:n_predictors], derivatives[n_predictors:]
        self.nodes = needed([self.value])

        self.linearity = Linearity(p)
        for node in self.nodes:
            self.linearity.note(node.op, [getattr(arg, "parameters", 0) for arg in node.args])
        self.linear = tuple(self.linearity.largest_linear_set())
        steps = [(node.op, node.args) for node in needed([self.value, *derivatives])]
        steps.append(("outputs", (self.value, *derivatives)))
        text = repr([(op, [getattr(arg, "index", [arg]) for arg in args]) for op, args in steps])
        self.key = (n_predictors, hashlib.sha256(text.encode()).hexdigest())

    def values(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return self._in_numpy(self.nodes, [self.value], x, theta)[0]

    def gradients(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs = [*self.columns, *self.slopes]
        every = np.stack(self._in_numpy(needed(outputs), outputs, x, theta), -2)
        return every[..., : len(self.columns), :], every[..., len(self.columns) :, :]

    def _in_numpy(self, nodes: list[Node], outputs: list, x: np.ndarray, theta: np.ndarray) -> list:
        with np.errstate(all="ignore"):
            known = evaluate(nodes, x.swapaxes(0, -2), theta.T[..., None], in_numpy, {})
        zeros = np.zeros(np.broadcast_shapes(x[..., 0, :].shape, theta[..., :1].shape))
        return [zeros + known.get(output, output) for output in outputs]

    def in_kernel(self, consts: Any) -> "DeviceGraph":
        return DeviceGraph(self)


class DeviceGraph:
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

    def _with_derivatives(self, derivatives: list, theta: Array) -> Callable:
        outputs = [self.graph.value, *derivatives]
        nodes, number = needed(outputs), theta.dtype.type

        def apply(node: Node, *args: Any) -> Array:
            if node.op == "integer_pow":
                return lax.integer_pow(args[0], int(args[1]))
            return in_jax(node.op)(*(number(a) if isinstance(a, float) else a for a in args))

        # What doesn't depend on x is computed here, outside the loop over rows.
        by_parameter = [lax.slice_in_dim(theta, j, j + 1) for j in range(len(theta))]
        fixed = evaluate([node for node in nodes if not node.on_x], (), by_parameter, apply, {})

        def at(x: Array) -> tuple[Any, list]:
            by_predictor = [lax.index_in_dim(x, i, keepdims=False) for i in range(len(x))]
            known = evaluate(
                [node for node in nodes if node.on_x], by_predictor, (), apply, {**fixed}
            )
            value, *rest = (
                known[out] if out in known else np.full((1, 1), number(out)) for out in outputs
            )
            return value, rest

        return at
