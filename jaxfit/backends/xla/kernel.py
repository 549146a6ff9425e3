"""One compiled call: a solver over a slab of lanes, a tile at a time.

Shapes are padded to a plan's capacities, while the loops cover only the lanes and rows in use. So
new data of a similar size compiles nothing, and padding changes no digit.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfit.problem.problem import RANKS, Problem, Traced
from jaxfit.runtime.compile import call, float64
from jaxfit.runtime.threads import stop_if_cancelled
from jaxfit.solvers.assess import Outcome
from jaxfit.solvers.linalg import Factorisation, stack_rows
from jaxfit.solvers.lm import Limits, Memory
from jaxfit.solvers.objective import Data, Objective

Solver = Callable[[Objective, Array, Limits, Any, int], Outcome]
_ARRAYS = ("x", "y", "weight", "x_sigma", "whiten")  # the rest of the data goes in the controls


class Plan(NamedTuple):
    """The shape of a kernel."""

    factorisation: Factorisation
    devices: tuple
    lanes: int  # capacity
    rows: int  # capacity
    width: int  # lanes in a tile
    block: int | None  # rows at a time
    dtype: str = "float64"
    fast: bool = False
    portable: bool = False  # the model is an argument, where it can be
    record: int = 0  # steps of history
    logged: int = 1  # lanes whose history is kept
    mapped: bool = False  # the solver takes one lane, so a tile needs vmap


class _Layout(NamedTuple):
    """Where small arrays lie in one of (values, lanes). Each argument costs dispatch time."""

    tree: Any
    shapes: tuple[tuple[int, ...], ...]  # without the lanes

    def split(self, packed: Any, lanes_first: bool) -> Any:
        leaves, at = [], 0
        for shape in self.shapes:
            if shape:
                size = math.prod(shape)
                leaf = packed[at : at + size].reshape(*shape, -1)
                leaves.append(leaf.T if lanes_first else leaf)
            else:
                size = 1
                leaves.append(packed[at])
            at += size
        return self.tree.unflatten(leaves)


class _Packed:
    """A kernel's output. As a pytree, it carries its own layout out of the compiled call."""

    def __init__(self, layout: _Layout, values: Any, logs: Any) -> None:
        self.layout, self.values, self.logs = layout, values, logs


jax.tree_util.register_pytree_node(
    _Packed, lambda p: ((p.values, p.logs), p.layout), lambda layout, parts: _Packed(layout, *parts)
)


def launch(
    solver: Solver,
    problem: Problem,
    theta: np.ndarray,
    limits: Limits,
    plan: Plan,
    memory: Memory | None = None,
) -> Outcome:
    """Solve from each row of `theta`. The outcome has the lanes first, and `factor` is R."""
    stop_if_cancelled()
    key, build, args, placement = prepare(solver, problem, theta, limits, plan, memory)
    packed = call(key, build, args, placement, hasty=plan.portable)
    outcome = packed.layout.split(np.asarray(packed.values)[:, : len(theta)], lanes_first=True)
    if problem.curve.numerical:
        problem.curve.raise_interrupt()  # type: ignore[attr-defined]
    history, path = (log if log is None else np.asarray(log)[: len(theta)] for log in packed.logs)
    return outcome._replace(history=history, path=path) if plan.record else outcome


def prepare(
    solver: Solver, problem: Problem, theta: np.ndarray, limits: Limits, plan: Plan, memory: Any
) -> tuple[Any, Callable[[], Callable], tuple, Any]:
    """A launch's cache key, a builder of its function, its arguments and where they go."""
    data, curve = problem.data, problem.curve
    curve = getattr(curve, "portable", curve) if plan.portable else curve
    lanes, p = theta.shape
    scalars = (data.count, data.scale, limits, memory and memory[1:])
    vectors = (theta, data.lower, data.upper, memory and memory.scale)
    leaves, tree = jax.tree_util.tree_flatten((vectors, scalars))
    n_vectors = 1 + 2 * (data.lower is not None) + (memory is not None)
    controls = np.zeros((len(leaves) + n_vectors * (p - 1), plan.lanes))
    by_lane = controls.T[:lanes]
    for i in range(n_vectors):
        by_lane[:, i * p : (i + 1) * p] = leaves[i]
    for i in range(n_vectors, len(leaves)):
        by_lane[:, i + n_vectors * (p - 1)] = leaves[i]

    arrays = tuple(_padded(getattr(data, name), name, plan) for name in _ARRAYS)
    shapes = tuple(a if a is None else a.shape for a in arrays)
    placement = plan.devices[0] if len(plan.devices) == 1 else _shardings(plan, arrays)
    if isinstance(data.y, jax.Array) or isinstance(data.x, jax.Array):
        with float64():
            arrays = jax.device_put(arrays, placement[1] if len(plan.devices) > 1 else placement)

    def build() -> Callable:
        layout = _Layout(tree, ((p,),) * n_vectors + ((),) * (len(leaves) - n_vectors))
        kernel = partial(_slab, solver, curve, problem.loss, plan, layout)
        if len(plan.devices) == 1:
            return kernel
        specs = jax.tree.map(lambda sharding: sharding.spec, placement)
        mesh, by_lanes = placement[2].mesh, specs[2]
        return jax.shard_map(kernel, mesh=mesh, in_specs=specs, out_specs=by_lanes, check_vma=False)

    key = (solver, curve.key, problem.loss, plan, tree, shapes)
    return key, build, (curve.consts, arrays, controls), placement


def _padded(array: Any, name: str, plan: Plan) -> Any:
    if array is None:
        return None
    shape = (*array.shape[:-1], plan.rows)
    if array.ndim > getattr(RANKS, name):
        shape = (plan.lanes, *shape[1:])
    if isinstance(array, jax.Array):
        with float64():
            padding = [(0, size - have) for size, have in zip(shape, array.shape, strict=True)]
            return jnp.pad(array.astype(plan.dtype), padding, mode="edge")
    padded = _aligned(shape, plan.dtype)
    used = padded[: len(array)] if array.ndim > 1 else padded
    used[..., : array.shape[-1]] = array
    if name == "x":  # A reverse-mode derivative multiplies padding by zero, so it can't be NaN.
        used[..., array.shape[-1] :] = array[..., :1]
    return padded


def _aligned(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """An array that XLA's CPU runtime can use in place, if copying it would take time."""
    size = math.prod(shape)
    if size < 4096:
        return np.zeros(shape, dtype)
    spare = np.empty(size + 16, dtype)
    start = -spare.ctypes.data % 64 // spare.itemsize
    return spare[start : start + size].reshape(shape)


def _shardings(plan: Plan, arrays: tuple) -> tuple:
    mesh = Mesh(np.array(plan.devices), "lanes")
    whole, split = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("lanes",)))
    by_array = tuple(
        a if a is None else split if a.ndim > getattr(RANKS, name) else whole
        for name, a in zip(_ARRAYS, arrays, strict=True)
    )
    return whole, by_array, NamedSharding(mesh, PartitionSpec(None, "lanes"))


def _slab(
    solver: Solver,
    traced: Traced,
    loss: str,
    plan: Plan,
    layout: _Layout,
    consts: Any,
    arrays: tuple,
    controls: Array,
) -> _Packed:
    curve = traced.on_device(consts, plan.fast)

    def solve(own: dict, common: dict, controls: Array) -> Outcome:
        (theta, lower, upper, norms), scalars = layout.split(controls, lanes_first=False)
        count, scale, limits, rest = scalars
        data = Data(**own, **common, count=count, scale=scale, lower=lower, upper=upper)
        objective = Objective(curve, data, loss, plan.factorisation, plan.block)
        return solver(objective, theta, limits, rest and Memory(norms, *rest), plan.record)

    def solve_each(own: dict, common: dict, controls: Array) -> Outcome:
        own, controls = jax.tree.map(lambda a: a[..., None], (own, controls))
        outcome = jax.vmap(solve, (-2, None, -2), -2)(own, common, controls)
        return jax.tree.map(lambda a: a[..., 0], outcome)

    named = {name: a for name, a in zip(_ARRAYS, arrays, strict=True) if a is not None}
    common = {name: a[..., None] for name, a in named.items() if a.ndim == getattr(RANKS, name)}

    @jax.jit  # so that it is traced once, for its shapes and for the loop
    def tile(start: Array) -> _Packed:
        def cut(array: Array, axis: int) -> Array:
            return lax.dynamic_slice_in_dim(
                array, start, plan.width, axis, allow_negative_indices=False
            )

        own = {
            name: jnp.moveaxis(cut(a, 0), 0, -1) for name, a in named.items() if name not in common
        }
        run = solve_each if plan.mapped and plan.width > 1 else solve
        outcome = run(own, common, cut(controls, 1).astype(plan.dtype))
        logs = jax.tree.map(lambda log: jnp.moveaxis(log, -1, 0), (outcome.history, outcome.path))
        leaves, tree = jax.tree.flatten(outcome._replace(history=None, path=None))
        shapes = tuple(leaf.shape[:-1] for leaf in leaves)
        return _Packed(_Layout(tree, shapes), stack_rows(leaves, plan.width), logs)

    capacity = controls.shape[1]
    if capacity == plan.width:
        return tile(np.int32(0))

    def add_tile(i: Array, out: _Packed) -> _Packed:
        start = i * plan.width
        new = tile(start)
        put = partial(
            lax.dynamic_update_slice_in_dim, start_index=start, allow_negative_indices=False
        )
        logs = jax.tree.map(partial(put, axis=0), out.logs, new.logs)
        return _Packed(out.layout, put(out.values, new.values, axis=1), logs)

    like = tile.eval_shape(np.int32(0))
    logs = jax.tree.map(lambda a: jnp.zeros((plan.logged, *a.shape[1:]), a.dtype), like.logs)
    empty = _Packed(like.layout, jnp.zeros((len(like.values), capacity), plan.dtype), logs)
    count = layout.split(controls, lanes_first=False)[1][0]
    tiles = (count[:: plan.width] > 0).sum(dtype=np.int32)
    return lax.fori_loop(np.int32(0), tiles, add_tile, empty)
