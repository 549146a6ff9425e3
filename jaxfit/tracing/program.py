"""Any model that JAX can trace, kept as a program: ODEs, loops, wide matrix products."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial, reduce
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import eval_jaxpr
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxfit.runtime.compile import KERNELS_KEPT, claim_xla, kept, primitives, tracing
from jaxfit.runtime.threads import cores, in_threads
from jaxfit.tolerances import WIDE
from jaxfit.tracing import odes
from jaxfit.tracing.curve import Curve, with_lanes
from jaxfit.tracing.jaxprs import Signature, find_linear, linear_name, walk
from jaxfit.tracing.proxies import allows_assignment, setting

_STEP = 1e-7  # relative, of the difference quotient that stands in for a lost derivative
_FEWEST_ROWS = 256  # that a host's kernel is compiled for, so that one serves most calls
# For up to so many lanes, the width of a host's kernel. Each width takes long to compile.
_WIDTHS, _ODE_WIDTHS = ((8, 1), (np.inf, 32)), ((1, 1), (32, 16), (np.inf, 128))
_MOST_VALUES = 1 << 18  # that it computes at once, unless one lane has more


class Program:
    """A `Curve` that XLA compiles from its jaxpr."""

    numerical = False
    backend = "auto"  # for its ODEs, on the host
    mixes_rows = False  # its trace for any number of rows shows that they depend on each other

    def __init__(self, function: Callable, signature: Signature, rows: int | None) -> None:
        """`function` takes x, of shape (k, rows), and the parameters. No `rows` means pointwise."""
        self.function, self.signature, self.rows = function, signature, rows
        self.pointwise = rows is None
        self.closed = signature.traced(function, rows or 1)
        self.consts = tuple(np.array(const) for const in self.closed.consts)
        self.linear = _linear_entries(self.closed, signature)
        wide = self.pointwise and signature.size > WIDE
        self.reverse = wide or any("custom_vjp" in name for name in primitives(self.closed))
        self.tolerance = odes.find_tolerance(self.closed)
        self.fragile = "while" in primitives(self.closed) or self.tolerance > 0
        self._resized = lru_cache(8)(partial(Program, function, signature))

    @cached_property
    def key(self) -> Hashable:
        """Equal for programs that differ only in their constant arrays."""
        with suppress(TypeError):  # a primitive's parameter has no hash
            return _token((self.rows, _structure(self.closed.jaxpr, with_constants=False)))
        return self

    def require_derivatives(self) -> None:
        """Raise now what a custom rule would, since it is traced only once it is used."""
        if "custom_vjp_call" in primitives(self.closed):
            x, theta = (
                np.ones((self.signature.k, self.rows or 1, 1)),
                np.ones((len(self.linear), 1)),
            )
            jax.eval_shape(
                lambda c, *args: self.in_kernel(c).by_theta(*args), self.consts, x, theta
            )

    def in_kernel(self, consts: Sequence[Array]) -> "DeviceProgram":
        return DeviceProgram(self, consts)

    def values(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return self._on_host(DeviceProgram.values, x, theta)

    def gradients(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        columns = self.linearised(x, theta)[..., 1:, :]
        if not self.pointwise:  # a row has no slope of its own
            return columns, np.full((*columns.shape[:-2], *x.shape[-2:]), np.nan)
        return columns, self._on_host(DeviceProgram.by_x, x, theta)

    @np.errstate(all="ignore")
    def linearised(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        both = self._on_host(DeviceProgram.by_theta, x, theta)
        if np.isfinite(both).all() or not _is_lost(both[..., :1, :], both).any():
            return both
        steps = _STEP * np.where(theta == 0, 1, theta)[..., None]
        moved = self.values(
            x[..., None, :, :], theta[..., None, :] + steps * np.eye(theta.shape[-1])
        )
        both[..., 1:, :] = _mend(both[..., :1, :], both[..., 1:, :], moved, steps)
        return both

    def _on_host(self, method: Callable, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """Run a method of the device's program, in few enough shapes that it is seldom compiled."""
        lead, x, theta = with_lanes(x, theta)
        lanes, n, program = len(theta), x.shape[-1], self
        if self.pointwise:
            padding = max(_FEWEST_ROWS, 1 << (n - 1).bit_length()) - n
            last = x[..., -1:] if n else np.zeros((*x.shape[:2], 1))
            x = np.concatenate([x, last.repeat(padding, -1)], -1)
        elif n != self.rows:
            with tracing():
                program = self._resized(n)

        def kernel(x: Array, theta: Array, *consts: Array) -> Array:
            result = method(program.in_kernel(consts), jnp.moveaxis(x, 0, -1), theta.T)
            return jnp.moveaxis(result, -1, 0)

        claim_xla()
        backend = self.backend if self.tolerance else "auto"  # Otherwise one kernel serves both.
        widths = _ODE_WIDTHS if self.tolerance else _WIDTHS
        width = next(width for most, width in widths if lanes <= most)
        width = min(width, max(_MOST_VALUES // x.shape[-1], 1))

        def run(x: np.ndarray, theta: np.ndarray) -> np.ndarray:
            key, args = (method, program.key, x.shape, width), (x, theta, *program.consts)
            return kept((key, backend), odes.SplitKernel, kernel, args, backend)(args)[..., :n]

        def run_from(first: int) -> np.ndarray:
            some = np.arange(first, first + width)
            own = theta.take(some, 0, mode="clip")
            if self.tolerance:  # Our solver spends nothing on a lane of NaN.
                own[lanes - first :] = np.nan
            return run(x.take(some, 0, mode="clip") if len(x) > 1 else x, own)

        if lanes == width:
            result = run(x, theta).copy()
        else:
            workers = cores() if self.tolerance and lanes > width else 1
            result = np.concatenate([*in_threads(run_from, range(0, lanes, width), workers)])
        return result[:lanes].reshape(*lead, *result.shape[1:])


class FixedProgram(Program):
    """A program whose course depends on the values of x, as where a mask picks each dose's times.

    It is traced with one x as a constant. In a kernel it is NaN at any other, and on the host
    another curve serves `elsewhere`.
    """

    def __init__(
        self, function: Callable, signature: Signature, x: np.ndarray, elsewhere: Curve
    ) -> None:
        self.x, self.elsewhere = np.array(x, float), elsewhere

        def at_x(given: Array, *parameters: Array) -> Array:
            with setting(allows_assignment, True):
                values = function(self.x.copy(), *parameters)
            return jnp.where((given == self.x).all(), values, np.nan)

        super().__init__(at_x, signature, x.shape[1])

    def _on_host(self, method: Callable, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        if holds_at(self, x):
            return super()._on_host(method, x, theta)
        other = self.elsewhere
        return (other.values if method is DeviceProgram.values else other.linearised)(x, theta)


def holds_at(curve: Curve | None, x: np.ndarray) -> bool:
    """Whether a curve's trace is good for the values of every lane's x."""
    if not isinstance(curve, FixedProgram):
        return True
    return x.shape[-2:] == curve.x.shape and bool((x == curve.x).all())


class DeviceProgram:
    """A program as a `KernelCurve`."""

    numerical = False

    def __init__(self, program: Program, consts: Sequence[Array]) -> None:
        self.program, self.consts, self.linear = program, consts, program.linear

    def values(self, x: Array, theta: Array) -> Array:
        """(rows, lanes)."""
        return self._on_lanes(self._one_lane, x, theta)

    def by_theta(self, x: Array, theta: Array) -> Array:
        """The values, and under them their derivatives: (1 + p, rows, lanes)."""
        columns, values = self._on_lanes(partial(self._jacobian, 1), x, theta)
        return jnp.concatenate([values[None], columns.swapaxes(0, 1)])

    def by_x(self, x: Array, theta: Array) -> Array:
        return self.slopes(x, theta)[1]

    def linearised(
        self, theta: Array, lower: Array, upper: Array
    ) -> Callable[[Array], tuple[Array, Array]]:
        # A finished lane is NaN, at which an adaptive solver inside the model might never stop.
        return partial(self._with_columns, theta=jnp.where(jnp.isnan(theta), 1, theta))

    def slopes(self, x: Array, theta: Array) -> tuple[Array, Array]:
        if not self.program.pointwise:  # a row has no slope of its own
            values = self.values(x, theta)
            return values, jnp.full((len(x), *values.shape), np.nan, values.dtype)
        slopes, values = self._on_lanes(partial(self._jacobian, 0), x, theta)
        slopes = slopes[:, :, 0].swapaxes(0, 1)
        return values, jnp.where(jnp.isfinite(slopes), slopes, 0)

    def pullback(
        self, x: Array, theta: Array, lower: Array, upper: Array
    ) -> tuple[Array, Callable[[Array], Array]]:
        if not (self.program.reverse or all(self.linear)):
            values, columns = self.linearised(theta, lower, upper)(x)
            return values, lambda r: (columns * r).sum(1)
        values, pull = jax.vjp(partial(self.values, x), theta)
        return values, lambda r: pull(lax.broadcast_in_dim(r, values.shape, (0, 1)))[0]

    def _with_columns(self, x: Array, theta: Array) -> tuple[Array, Array]:
        both = self.by_theta(x, theta)
        values, columns, steps = both[0], both[1:], _STEP * jnp.where(theta == 0, 1, theta)
        if all(self.linear):
            return values, columns

        def mended() -> Array:
            moves = np.eye(len(theta), dtype=theta.dtype)[..., None] * steps
            moved = lax.map(lambda move: self.values(x, theta + move), moves)
            return _mend(values, columns, moved, steps[:, None])

        return values, lax.cond(_is_lost(values, columns).any(), mended, lambda: columns)

    def _one_lane(self, x: Array, theta: Array) -> Array:
        signature, jaxpr = self.program.signature, self.program.closed.jaxpr
        parts = jnp.split(theta.astype(float), signature.starts[1:-1])
        arguments = map(jnp.reshape, parts, signature.shapes)
        (values,) = eval_jaxpr(jaxpr, self.consts, x.astype(float), *arguments)
        return values.astype(theta.dtype)

    def _jacobian(self, by: int, x: Array, theta: Array) -> tuple[Array, Array]:
        """One lane's derivatives by x (0) or theta (1), with the rows first, and its values."""
        differentiate = jax.jacrev if self.program.reverse else jax.jacfwd
        return differentiate(lambda *a: (self._one_lane(*a),) * 2, by, has_aux=True)(x, theta)

    def _on_lanes(self, function: Callable, x: Array, theta: Array) -> Any:
        """Extend a function of one lane, and of the traced rows, to all of both."""

        def one_row(row: Array, theta: Array) -> Any:
            return jax.tree.map(lambda a: a[0], function(row[:, None], theta))

        one = jax.vmap(one_row, (1, None)) if self.program.pointwise else function
        if theta.shape[1] == 1:
            return jax.tree.map(lambda a: a[..., None], one(x[..., 0], theta[:, 0]))
        if x.shape[-1] == 1:
            return jax.vmap(one, (None, 1), -1)(x[..., 0], theta)
        return jax.vmap(one, -1, -1)(x, theta)


def _is_lost(values: object, columns: Any) -> Any:
    xp = columns.__array_namespace__()
    return xp.isfinite(values) & ~xp.isfinite(columns)


def _mend(values: object, columns: Any, moved: Any, steps: object) -> Any:
    """With a difference quotient where a finite value has no finite derivative."""
    xp, quotients = columns.__array_namespace__(), (moved - values) / steps
    # NaN is a step past the edge of the domain, as in sqrt(x - c) where x is c.
    return xp.where(_is_lost(values, columns), xp.where(xp.isnan(quotients), 0, quotients), columns)


@lru_cache(KERNELS_KEPT)
def _token(structure: Hashable) -> Hashable:
    """The same object for equal structures, which is quicker to compare than they are."""
    return object()


def _structure(part: object, with_constants: bool = True) -> Hashable:
    """Equal only for jaxprs that compute the same. A function in one, such as a custom rule for
    its derivative, is equal only to itself."""
    if isinstance(part, tuple | list):
        return tuple(map(_structure, part))
    if isinstance(part, Literal):
        return part.aval, _structure(np.asarray(part.val))
    if isinstance(part, np.ndarray | Array):
        return part.shape, part.dtype, hashlib.sha256(np.asarray(part).tobytes()).digest()
    if not isinstance(part, Jaxpr | ClosedJaxpr):
        return part
    jaxpr: Any = getattr(part, "jaxpr", part)
    made = [var for eqn in jaxpr.eqns for var in eqn.outvars]
    numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars, *made])}

    def named(variables: Sequence) -> list:
        return [var if isinstance(var, Literal) else numbers[var] for var in variables]

    steps = [(eqn.primitive, named(eqn.invars), [*eqn.params.items()]) for eqn in jaxpr.eqns]
    avals = [var.aval for var in numbers]
    constants = getattr(part, "consts", ()) if with_constants else ()
    return _structure((avals, steps, named(jaxpr.outvars), constants))


class _Mask(int):
    """A bit for each parameter that an array depends on."""


def _linear_entries(closed: ClosedJaxpr, signature: Signature) -> tuple[bool, ...]:
    steps, count = [], len(signature.shapes)

    def note(eqn: JaxprEqn, args: list) -> list[_Mask]:
        steps.append((linear_name(eqn), masks := [a if type(a) is _Mask else 0 for a in args]))
        return [_Mask(reduce(or_, masks, 0))] * len(eqn.outvars)

    walk(closed, [0, *(_Mask(1 << j) for j in range(count))], note)
    return tuple(np.repeat(find_linear(steps, count), np.diff(signature.starts)).tolist())
