"""`lm.init`, `lm.step` and `assess` as native routines. They serve every model of one size."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backends.native import ir
from jaxfit.backends.native.ir import INDEX, POINTER, Operand, Value, where
from jaxfit.backends.native.lowering import directly, lane_array, lowered
from jaxfit.backends.native.rows import COST, Totals
from jaxfit.backends.native.triangles import Detail
from jaxfit.solvers import lm
from jaxfit.solvers.assess import assess
from jaxfit.solvers.linalg import Factorisation, Step
from jaxfit.solvers.objective import Linearisation, Moments, Space, SumsLayout
from jaxfit.solvers.solver import Limits


class Stored:
    """Where a tree of arrays lies in memory. Booleans are kept as 0 and 1."""

    def __init__(self, like: Any) -> None:
        leaves, self.tree = jax.tree.flatten(like)
        self.masks = [_is_mask(leaf.flat[0]) for leaf in leaves]
        ends = np.cumsum([leaf.size for leaf in leaves]).tolist()
        self.leaves = [range(end - leaf.size, end) for leaf, end in zip(leaves, ends, strict=True)]
        self.shapes = [leaf.shape for leaf in leaves]
        self.at, self.size = jax.tree.unflatten(self.tree, self.leaves), ends[-1]

    def read(self, memory: ir.Array) -> Any:
        leaves = (
            np.reshape([memory[i].differs(0) if mask else memory[i] for i in leaf], shape)
            for leaf, shape, mask in zip(self.leaves, self.shapes, self.masks, strict=True)
        )
        return jax.tree.unflatten(self.tree, leaves)

    def write(self, memory: ir.Array, tree: Any) -> None:
        for i, entry in enumerate(entry for leaf in jax.tree.leaves(tree) for entry in leaf.flat):
            memory[i] = where(entry, 1, 0) if _is_mask(entry) else entry


def _is_mask(entry: Operand) -> bool:
    return entry.type == ir.MASK if isinstance(entry, Value) else isinstance(entry, bool)


class _Summaries(Factorisation):
    """The step sees only a triangle's summary, followed by 1 for the trial's or 0 for the best's.

    So its code doesn't grow with the triangles, nor depend on their kind.
    """

    def __init__(self, p: int, solve: Callable[[ir.Array, ir.Array], None] | None = None) -> None:
        self.p, self._solve = p, solve

    def empty(self, size: int, lanes: int, dtype: Any) -> Array:
        return jnp.zeros((2 * size, lanes), dtype)

    def squared_norms(self, factor: Array) -> Array:
        return factor[: self.p + 1]

    def gradient(self, factor: Array) -> Array:
        return factor[self.p + 1 : -1]

    def solve(self, factor: Array, damping: Array, free: Array, noise: Any) -> Step:
        p = self.p

        def write(factor: list[Value], damping: list[Value], free: list[Value]) -> list[Value]:
            assert self._solve is not None
            norms = [where(free[j], factor[j], np.inf) for j in range(p)]
            out = ir.variables(size=2 * p + 1)
            self._solve(ir.variables(factor[-1], *damping, *norms), out)
            return [out[i] for i in range(2 * p + 1)]

        step, gain, variance = lax.split(
            directly(write, 2 * p + 1, factor, damping, free), [p, 1, p]
        )
        return Step(step, gain[0], variance)


class Steps:
    """Writes the three routines. Each takes `inputs`, with what is given for each lane.

    Those are the start, the bounds, which parameters are linear, and the limits.
    """

    def __init__(self, module: ir.Module, p: int, layout: SumsLayout) -> None:
        self.p, self.layout, self.totals = p, layout, Totals(layout)
        with module.function("init", POINTER, POINTER) as arguments:
            self.state = self._init(*arguments)
        with module.function("step", *[POINTER] * 7, INDEX) as arguments:
            self._step(*arguments)
        with module.function("assess", *[POINTER] * 5, INDEX) as arguments:
            self.assessed = self._assess(*arguments)
        outcome = self.assessed.at[0]
        places = {name: at for name, at in vars(outcome).items() if at is not None}
        shapes = dict(zip(places, self.assessed.shapes, strict=False))
        columns = (
            at.start if len(shapes[n]) == 1 else slice(at.start, at.stop)
            for n, at in places.items()
        )
        self.names, self.read_outcome = list(places), itemgetter(*((..., c) for c in columns))
        self.fields = self.assessed.leaves[len(places)].start

    def _init(self, inputs: ir.Array, state: ir.Array) -> Stored:
        def init(space: Space, theta: Array) -> lm.State:
            return lm.begin(space, theta, self.layout)

        new = self._lowered(init, inputs, None, _read(inputs, self.p))
        stored = Stored(new)
        stored.write(state, new)
        return stored

    def _step(
        self,
        inputs: ir.Array,
        state: ir.Array,
        moments: ir.Array,
        here: ir.Array,
        there: ir.Array,
        measured: ir.Array,
        summary: ir.Array,
        solve: Value,
    ) -> None:
        """`measured` is the trial's totals, and `summary` is its triangle's."""
        sums = jax.tree.map(lambda place: lane_array(measured[place]), self.totals.sums)
        factor = np.concatenate([_read(summary, 2 * self.p + 1), lane_array([1.0])])
        new = self._lowered(
            lm.step,
            inputs,
            lambda asked, out: ir.call(solve, here, there, asked, out, Detail.STEP),
            self._moments(moments),
            Limits(*_read(inputs.at(4 * self.p), 2)),
            self.state.read(state),
            Linearisation(factor, lane_array(measured[COST]), sums),
        )
        self.state.write(state, new)

    def _assess(
        self,
        inputs: ir.Array,
        state: ir.Array,
        moments: ir.Array,
        here: ir.Array,
        outcome: ir.Array,
        solve: Value,
    ) -> Stored:
        def assessed(space: Space, state: lm.State, moments: Moments) -> tuple:
            found = assess(space, state.theta, state.here, moments, state.memory.steps, state.stop)
            return found.but(factor=None), moments, state.here.sums

        found = self._lowered(
            assessed,
            inputs,
            lambda asked, out: ir.call(solve, here, here, asked, out, Detail.VARIANCES),
            self.state.read(state),
            self._moments(moments),
        )
        stored = Stored(found)
        stored.write(outcome, found)
        return stored

    def _moments(self, memory: ir.Array) -> Moments:
        first = self.totals.of_moments.start
        return jax.tree.map(lambda place: lane_array(memory[place - first]), self.totals.moments)

    def _lowered(self, function: Callable, inputs: ir.Array, solve: Any, *args: Any) -> Any:
        def in_space(lower: Array, upper: Array, linear: Array, *args: Any) -> Any:
            return function(Space(lower, upper, linear != 0, 0.0, _Summaries(self.p, solve)), *args)

        return lowered(in_space, *_read(inputs.at(self.p), 3 * self.p).reshape(3, -1, 1), *args)


def _read(memory: ir.Array, size: int) -> np.ndarray:
    return lane_array([memory[i] for i in range(size)])
