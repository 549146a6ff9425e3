"""SciPy's `odeint` and `solve_ivp`, traced to one primitive whose right-hand side is a graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray, Tracer, eval_jaxpr
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from jaxfit.runtime.compile import equations, float64, tracing
from jaxfit.runtime.devices import host_device
from jaxfit.tracing.builder import Builder
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.integrator import System, integrate
from jaxfit.tracing.jaxprs import NotAGraphError, Signature, bind, walk
from jaxfit.tracing.nodes import hoist, in_jax
from jaxfit.tracing.proxies import Proxy, allows_assignment, follow_paths, setting, unwrap
from jaxfit.tracing.switches import require_known_jumps

MOST_STATES = 24  # the code for an implicit step grows with their cube
_MOST_SOLVES = 40  # in a row; each has kernels of its own to compile
_LOOSEST = 1e-7  # our own relative tolerance; with a looser one, noise would stall the fit
_ODEINT_TOLERANCE = 1.49012e-8  # SciPy's default

Routine = Callable[[np.ndarray, np.ndarray], np.ndarray]  # `integrate`, with lanes, in NumPy
# The backends put here what gives a system's routine in machine code, where there can be one.
COMPILERS: list[Callable[[System, str], Routine | None]] = []
is_in_rates: ContextVar[bool] = ContextVar("is_in_rates", default=False)  # the code being traced


class NothingTracedError(Exception):
    """No parameter or x reaches a problem, so SciPy may as well solve it."""


class _UnsolvedError(Exception):
    """Ends a walk at a solve, with its inputs and its times."""


def odeint(
    func: Callable,
    y0: ArrayLike,
    t: ArrayLike,
    args: tuple = (),
    Dfun: Callable | None = None,
    *,
    full_output: bool = False,
    rtol: float | None = None,
    atol: ArrayLike | None = None,
    hmax: float = 0.0,
    tfirst: bool = False,
    **hints: object,
) -> Array:
    """(times, states)."""
    if full_output:
        raise NotImplementedError("it asks odeint for its full_output")

    def rates(t: Array, y: Array) -> object:
        return func(t, y, *args) if tfirst else func(y, t, *args)

    tolerances = (_ODEINT_TOLERANCE if given is None else given for given in (rtol, atol))
    start = t[0] if isinstance(t, Sequence | np.ndarray) else jnp.asarray(t)[0]
    return _pose(rates, start, y0, t, hmax or np.inf, *tolerances)(t)


def solve_ivp(
    fun: Callable,
    t_span: Sequence[ArrayLike],
    y0: ArrayLike,
    method: object = None,
    t_eval: ArrayLike | None = None,
    dense_output: bool = False,
    events: object = None,
    vectorized: bool = False,
    args: Sequence | None = None,
    rtol: float = 1e-3,
    atol: ArrayLike = 1e-6,
    max_step: float = np.inf,
    **hints: object,
) -> SimpleNamespace:
    """With the attributes of SciPy's result that a model may read."""
    if events is not None:
        raise NotImplementedError("it gives solve_ivp events")

    def rates(t: Array, y: Array) -> object:
        return fun(t, y[:, None] if vectorized else y, *(() if args is None else args))

    times = t_span if t_eval is None else t_eval
    solution = _pose(rates, t_span[0], y0, times, max_step, rtol, atol)

    def at(t: ArrayLike) -> Array:
        return solution(jnp.ravel(jnp.asarray(t))).T.reshape(-1, *np.shape(t))

    times = jnp.asarray(times, float)
    t, y = (_LastStep(a) if t_eval is None else a for a in (times, at(times)))
    return SimpleNamespace(t=t, y=y, sol=at, success=True, status=0, message="")


class _LastStep:
    """An array whose last axis is SciPy's own steps. Of those, only the last is ours too."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __iter__(self) -> Iterator["Array | _LastStep"]:
        return (self[i] for i in range(len(self._array)))

    def __getitem__(self, key: object) -> "Array | _LastStep":
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) < self._array.ndim:
            return _LastStep(self._array[key])
        if keys[-1] != -1:
            raise NotImplementedError(
                "it reads solve_ivp's own steps, where t_eval could be traced"
            )
        return self._array[key]


def _pose(
    rates: Callable, t0: object, y0: object, times: object, longest: float, rtol: Any, atol: Any
) -> Callable[[ArrayLike], Array]:
    """The solution of y' = rates(t, y), as a function from times to (times, states)."""
    start = _entries([t0, y0])
    if (d := len(start) - 1) > MOST_STATES or any(map(jnp.iscomplexobj, start)):
        raise NotImplementedError(f"its equations are complex, or over {MOST_STATES}")
    graphs, constants = _trace_rates(rates, d)
    inputs = start + _entries(constants)
    if not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves([inputs, times])):
        raise NothingTracedError
    rtol, asked = float(np.min(rtol)) or _LOOSEST, float(max(np.max(rtol), np.max(atol)))
    ours = min(rtol, _LOOSEST)
    atol = np.maximum(np.ravel(atol) * ours / rtol, 1e-300)
    key = tuple(graph.key for graph in graphs)
    system = System(key, graphs, ours, tuple(atol.tolist()), float(longest))
    inputs = [jnp.asarray(entry, float) for entry in inputs]
    return lambda t: _ode.bind(jnp.asarray(t, float), *inputs, system=system, asked=asked)[..., 0]


def _entries(tree: object) -> list:
    """Each number apart, so that JAX sees which of them no parameter moves."""
    parts = (leaf.ravel() if np.ndim(leaf) else [leaf] for leaf in jax.tree.leaves(tree))
    return [entry for part in parts for entry in part]


def _trace_rates(rates: Callable, d: int) -> tuple[tuple[Graph, ...], list[Array]]:
    """A graph for each equation, and the traced arrays that they read as their theta."""

    def as_vector(t: object, y: object) -> Array:
        parts = jax.tree.leaves(unwrap(rates(t, y)))
        if any(map(jnp.iscomplexobj, parts)):
            raise NotImplementedError("its equations are complex")
        return jnp.concatenate([jnp.ravel(part) for part in parts]).astype(float).reshape(d)

    def on_one_row(x: Array) -> Array:
        t, y = x[0, 0], x[1:, 0]
        with suppress(jax.errors.TracerBoolConversionError):
            return as_vector(t, y)
        return follow_paths(lambda: as_vector(Proxy(t), Proxy(y)))

    with setting(is_in_rates, True), setting(allows_assignment, True):
        closed = Signature(1 + d, ()).traced(on_one_row, 1)
    traced = {i: const for i, const in enumerate(closed.consts) if isinstance(const, Tracer)}

    def explicit(x: Array, *given: Array) -> Array:
        consts = dict(enumerate(closed.consts))
        consts.update((i, a.astype(traced[i].dtype)) for i, a in zip(traced, given, strict=True))
        return eval_jaxpr(closed.jaxpr, list(consts.values()), x)[0]

    signature, builder = Signature(1 + d, tuple(a.shape for a in traced.values())), Builder()
    try:
        result = signature.result(signature.traced(explicit, 1), 1)
        entries: list = [builder.entry(result, np.array([i])) for i in range(d)]
    except NotAGraphError:
        raise NotImplementedError("its equations need more than scalar operations") from None
    require_known_jumps(entries)
    return tuple(Graph(entry, 1 + d, signature.size) for entry in entries), list(traced.values())


def find_tolerance(closed: ClosedJaxpr) -> float:
    """The loosest that a program asks of SciPy's solvers, or zero if it calls none."""
    asked = [eqn.params["asked"] for eqn in equations(closed) if eqn.primitive is _ode]
    if len(asked) > _MOST_SOLVES:
        raise NotImplementedError(f"it calls a solver over {_MOST_SOLVES} times")
    return max(asked, default=0.0)


class SplitKernel:
    """A function of which XLA runs only what lies between its solves, which are in machine code.

    That spares XLA a long compile. A callback from within one kernel would cost more than a solve.
    """

    def __init__(self, function: Callable, args: Sequence[np.ndarray], backend: str) -> None:
        with tracing(), jax.default_device(host_device()):
            closed = jax.make_jaxpr(function)(*args)
            solves = _list_solves(closed)
            systems = (eqn.params["system"] for eqn in solves)
            routines = [next((find(s, backend) for find in COMPILERS), None) for s in systems]
            self._routines = list(filter(None, routines)) if all(routines) else []
            solutions = [eqn.outvars[0].aval for eqn in solves][: len(self._routines)]
            run = jax.jit(partial(self._run_on, closed))
            known = (solutions[:i] for i in range(len(solutions) + 1))
            self._kernels = [run.lower(args, each).compile() for each in known]

    def _run_on(self, closed: ClosedJaxpr, args: Sequence[Array], known: list[Array]) -> Any:
        """With the first solutions known, on to the operands of the next solve, or to the end."""
        solutions = iter(known)

        def apply(eqn: JaxprEqn, operands: list) -> list[Array]:
            if eqn.primitive is not _ode or not self._routines:
                return bind(eqn, operands)
            if (solution := next(solutions, None)) is None:
                raise _UnsolvedError(jnp.stack(operands[1:], -1), operands[0])
            return [solution]

        try:
            return walk(closed, args, apply)[0]
        except _UnsolvedError as unsolved:
            return unsolved.args

    def __call__(self, args: Sequence[np.ndarray]) -> np.ndarray:
        solutions: list[np.ndarray] = []
        with float64(), jax.disable_jit(False):
            for kernel, routine in zip(self._kernels, self._routines, strict=False):
                solutions.append(routine(*kernel(args, solutions)))
            return np.asarray(self._kernels[-1](args, solutions))


def _list_solves(closed: ClosedJaxpr) -> list[JaxprEqn]:
    """In order, but for any inside a loop or a branch of JAX's."""
    solves = []

    def note(eqn: JaxprEqn, _: list) -> list[None]:
        solves.extend([eqn] * (eqn.primitive is _ode))
        return [None] * len(eqn.outvars)

    walk(closed, [None] * len(closed.in_avals), note)
    return solves


# Its operands are the times and a system's inputs, and lanes are their leading axes.
_ode = Primitive("ode")


@_ode.def_abstract_eval
def _shape(times: ShapedArray, *_: ShapedArray, system: System, asked: float) -> ShapedArray:
    return ShapedArray((*times.shape, len(system.rates), 1 + len(system.by)), times.dtype)


def _solve(times: Array, *inputs: Array, system: System, asked: float) -> Array:
    each = jnp.vectorize(partial(integrate, system), signature="(i),(n)->(n,d,m)")
    with tracing():  # A caller's own `jit` lowers this outside our scope.
        return each(jnp.stack(inputs, -1), times)


def _differentiate(
    primals: Sequence[Array], tangents: Sequence[Array], *, system: System, asked: float
) -> tuple[Array, Array]:
    """dy = S d(inputs) + f(t, y) dt, where S solves the sensitivity equations."""
    if system.by:
        return _differentiate_again(primals, tangents, partial(_solve, system=system, asked=asked))
    (times, *inputs), (dt, *moves) = primals, tangents
    by = tuple(i for i, move in enumerate(moves) if type(move) is not ad.Zero)
    z = _ode.bind(*primals, system=replace(system, by=by), asked=asked)
    terms = [z[..., column] * moves[i][..., None, None] for column, i in enumerate(by, 1)]
    if type(dt) is not ad.Zero:
        q = [entry[..., None] for entry in inputs[1 + len(system.rates) :]]
        rates = hoist([f.value for f in system.rates], q, partial(in_jax, number=z.dtype.type))
        slopes = rates([times, *jnp.unstack(z[..., 0], axis=-1)])
        terms.append(jnp.stack([slope * dt for slope in slopes], -1))
    return z[..., :1], sum(terms[1:], terms[0])[..., None]


def _differentiate_again(
    primals: Sequence[Array], tangents: Sequence[Array], solve: Callable
) -> tuple[Array, Array]:
    """Through the solver's loops. JAX can't reverse those, so it takes the whole Jacobian."""
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def shifted(shifts: Array) -> tuple[Array, Array]:
        moves = dict(zip(moving, shifts, strict=True))
        return (solve(*(a + moves.get(i, 0) for i, a in enumerate(primals))),) * 2

    jacobian, z = jax.jacfwd(shifted, has_aux=True)(jnp.zeros(len(moving), primals[0].dtype))
    moves = (jnp.expand_dims(tangents[i], range(tangents[i].ndim, z.ndim)) for i in moving)
    first, *others = (jacobian[..., j] * move for j, move in enumerate(moves))
    return z, sum(others, first)


def _add_lanes(args: Sequence[Array], axes: Sequence[int | None], **params: object) -> tuple:
    lanes = next(a.shape[axis] for a, axis in zip(args, axes, strict=True) if axis is not None)
    leading = (
        jnp.broadcast_to(a, (lanes, *a.shape)) if axis is None else jnp.moveaxis(a, axis, 0)
        for a, axis in zip(args, axes, strict=True)
    )
    return _ode.bind(*leading, **params), 0


_ode.def_impl(jax.jit(_solve, static_argnames=("system", "asked")))
mlir.register_lowering(_ode, mlir.lower_fun(_solve, multiple_results=False))
ad.primitive_jvps[_ode] = _differentiate
batching.primitive_batchers[_ode] = _add_lanes
