"""Any model that JAX can trace, kept as a program: ODEs, convolutions, wide matrix products."""

import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.runtime.compile import call, primitives, tracing
from jaxfit.tolerances import WIDE
from jaxfit.tracing.jaxprs import Linearity, Marked, name_of, walk


class Program:
    key: Hashable
    numerical = False

    def __init__(
        self, function: Callable, k: int, parameters: Sequence[tuple[int, ...]], rows: int | None
    ) -> None:
        """`function` takes x, of shape (k, rows), and the parameters. No `rows` means pointwise."""
        self.pointwise = rows is None
        self._function, self._k, self._parameters, self._rows = function, k, parameters, rows
        shapes, self._sizes = [(k, rows or 1), *parameters], [*map(math.prod, parameters)]
        closed = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(s, float) for s in shapes))
        self._jaxpr = closed.jaxpr
        self.consts = tuple(np.array(const) for const in closed.consts)
        self.linear = _linear_entries(closed, self._sizes)

        used = primitives(closed)
        wide = self.pointwise and sum(self._sizes) > WIDE
        self.reverse = wide or any("custom_vjp" in name for name in used)
        # Unlike a jaxpr's text, this one holds nested constants and custom derivative rules.
        example = (self.consts, np.ones(shapes[0]), np.ones(sum(self._sizes)))
        text = jax.jit(self.jacobian).lower(*example).as_text()
        calls_python = any("callback" in name for name in used)
        self.key = self if calls_python else (rows, hashlib.sha256(text.encode()).hexdigest())

    def evaluate(self, consts: Any, x: Array, theta: Array) -> Array:
        """One lane, on the traced number of rows."""
        parts = jnp.split(theta.astype(float), np.cumsum(self._sizes)[:-1])
        arguments = map(jnp.reshape, parts, self._parameters)
        (values,) = jax.core.eval_jaxpr(self._jaxpr, consts, x.astype(float), *arguments)
        return values.astype(theta.dtype)

    def jacobian(self, consts: Any, x: Array, theta: Array, by: int = 1) -> tuple[Array, Array]:
        """The values, and their derivatives by x (0) or theta (1), with the rows first."""
        differentiate = jax.jacrev if self.reverse else jax.jacfwd
        twice = differentiate(lambda *a: (self.evaluate(consts, *a),) * 2, by, has_aux=True)
        derivatives, values = twice(x, theta)
        return values, derivatives

    def over_rows(self, function: Callable) -> Callable:
        """Extend a function of the traced rows to any number."""
        if not self.pointwise:
            return function

        def one(row: Array, theta: Array) -> Any:
            return jax.tree.map(lambda a: a[0], function(row[:, None], theta))

        return jax.vmap(one, (1, None))

    def in_kernel(self, consts: Any) -> "DeviceProgram":
        return DeviceProgram(self, consts)

    def values(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        lead = np.broadcast_shapes(x.shape[:-2], theta.shape[:-1])
        x, theta = (
            np.broadcast_to(x, lead + x.shape[-2:]),
            np.broadcast_to(theta, (*lead, theta.shape[-1])),
        )
        each = [self._on_host("evaluate", x[i], theta[i]) for i in np.ndindex(lead)]
        return np.reshape(each, (*lead, x.shape[-1]))

    def gradients(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lead = np.broadcast_shapes(x.shape[:-2], theta.shape[:-1])
        x = np.broadcast_to(x, lead + x.shape[-2:])
        theta = np.broadcast_to(theta, (*lead, theta.shape[-1]))
        each = [self._on_host("_gradients", x[i], theta[i]) for i in np.ndindex(lead)]
        by_theta, by_x = (np.reshape(a, lead + a[0].shape).mT for a in zip(*each, strict=True))
        return by_theta, by_x

    def _gradients(self, consts: Any, x: Array, theta: Array) -> tuple[Array, Array]:
        return self.mended_jacobian(consts, x, theta)[1], self.slopes(consts, x, theta)[1]

    def slopes(self, consts: Any, x: Array, theta: Array) -> tuple[Array, Array]:
        if not self.pointwise:  # a row has no slope of its own
            return self.evaluate(consts, x, theta), jnp.full(x.T.shape, np.nan)
        values, by_x = self.jacobian(consts, x, theta, 0)
        return values, by_x[..., 0]

    def mended_jacobian(self, consts: Any, x: Array, theta: Array) -> tuple[Array, Array]:
        """With a difference quotient where a finite value has no finite derivative."""
        values, derivatives = self.jacobian(consts, x, theta)
        if all(self.linear) or self.reverse:
            return values, derivatives
        step = 1e-7 * jnp.where(theta == 0, 1, theta)
        moved = jax.vmap(partial(self.evaluate, consts, x), 0, 1)(theta + jnp.diag(step))
        quotient = (moved - values[:, None]) / step
        return values, jnp.where(jnp.isfinite(derivatives), derivatives, quotient)

    def _on_host(self, method: str, x: np.ndarray, theta: np.ndarray) -> Any:
        n, program = x.shape[-1], self
        if self.pointwise:
            x = np.pad(x, [(0, 0), (0, max(256, 1 << (n - 1).bit_length()) - n)], "edge")
        elif n != self._rows:
            with tracing():
                program = Program(self._function, self._k, self._parameters, n)

        def kernel(consts: Any, x: Array, theta: Array) -> Any:
            return program.over_rows(partial(getattr(program, method), consts))(x, theta)

        args = (program.consts, np.array(x, float), np.array(theta, float))
        result = call((method, program.key, x.shape), lambda: kernel, args, jax.devices()[0])
        return jax.tree.map(lambda a: np.asarray(a)[:n], result)


class DeviceProgram:
    numerical = False

    def __init__(self, program: Program, consts: Any) -> None:
        self.program, self.consts, self.linear = program, consts, program.linear

    def _on_lanes(self, method: Callable, x: Array, theta: Array) -> Any:
        one = self.program.over_rows(partial(method, self.consts))
        if theta.shape[1] == 1:
            return jax.tree.map(lambda a: a[..., None], one(x[..., 0], theta[:, 0]))
        if x.shape[-1] == 1:
            return jax.vmap(one, (None, 1), -1)(x[..., 0], theta)
        return jax.vmap(one, -1, -1)(x, theta)

    def linearised(
        self, theta: Array, lower: Array, upper: Array
    ) -> Callable[[Array], tuple[Array, Array]]:
        # A finished lane is NaN, at which an adaptive solver inside the model might never stop.
        theta = jnp.where(jnp.isnan(theta), 1, theta)

        def at(x: Array) -> tuple[Array, Array]:
            values, derivatives = self._on_lanes(self.program.mended_jacobian, x, theta)
            return values, derivatives.swapaxes(0, 1)

        return at

    def slopes(self, x: Array, theta: Array) -> tuple[Array, Array]:
        values, slopes = self._on_lanes(self.program.slopes, x, theta)
        return values, slopes.swapaxes(0, 1)

    def pullback(
        self, x: Array, theta: Array, lower: Array, upper: Array
    ) -> tuple[Array, Callable[[Array], Array]]:
        if not (self.program.reverse or all(self.linear)):
            values, columns = self.linearised(theta, lower, upper)(x)
            return values, lambda r: (columns * r).sum(1)
        values, pull = jax.vjp(partial(self._on_lanes, self.program.evaluate, x), theta)
        return values, lambda r: pull(lax.broadcast_in_dim(r, values.shape, (0, 1)))[0]


def _linear_entries(closed: Any, sizes: Sequence[int]) -> tuple[bool, ...]:
    linearity = Linearity(len(sizes))

    def note(eqn: Any, args: list[Marked]) -> Sequence[None]:
        name = name_of(eqn)
        if name == "convert_element_type" and eqn.params["new_dtype"].kind == "f":
            name = "copy"
        linearity.note(name, [arg.marks for arg in args])
        return [None] * len(eqn.outvars)

    inputs = [Marked(None, 1 << j) for j in range(len(sizes))]
    walk(closed, [Marked(None, 0), *inputs], note)
    return tuple(np.repeat(linearity.largest_linear_set(), sizes).tolist())
