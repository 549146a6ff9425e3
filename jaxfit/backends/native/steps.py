"""`lm.init`, `lm.step` and `assess` as native routines. They serve every model of one size."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backends.native import ir
from jaxfit.backends.native.ir import INDEX, POINTER, Operand, Value, where
from jaxfit.backends.native.lowering import lane_array, lower_function, write_directly
from jaxfit.backends.native.rows import COST, Totals
from jaxfit.backends.native.triangles import Detail
from jaxfit.solvers import lm
from jaxfit.solvers.assess import Outcome, assess
from jaxfit.solvers.linalg import DampedStep, Factorisation
from jaxfit.solvers.objective import Linearisation, Moments, Space, SumsLayout
from jaxfit.solvers.solver import Limits


class StoredTree:
    """Where a tree of arrays lies in memory, once it is written. Booleans are kept as 0 and 1.

    `at` is the same tree, with a list of each array's places.
    """

    def __init__(self, tree: object, memory: ir.Array) -> None:
        places = count()
        self._like = tree
        self.at = jax.tree.map(lambda leaf: [next(places) for _ in leaf.flat], tree)
        self.size = next(places)
        self.write(memory, tree)

    def read(self, memory: ir.Array) -> Any:
        def load(like: np.ndarray, places: list[int]) -> np.ndarray:
            values = [memory[i].differs(0) if _is_mask(like.flat[0]) else memory[i] for i in places]
            return np.reshape(values, like.shape)

        return jax.tree.map(load, self._like, self.at)

    def write(self, memory: ir.Array, tree: object) -> None:
        for i, entry in enumerate(entry for leaf in jax.tree.leaves(tree) for entry in leaf.flat):
            memory[i] = where(entry, 1, 0) if _is_mask(entry) else entry

    def columns(self) -> dict[str, int | slice]:
        """Where each field of a record lies among the columns of its lanes."""
        arrays = ((name, a, getattr(self.at, name)) for name, a in vars(self._like).items())
        return {
            name: at[0] if array.ndim == 1 else slice(at[0], at[-1] + 1)
            for name, array, at in arrays
            if array is not None
        }


def _is_mask(entry: Operand) -> bool:
    return entry.type == ir.MASK if isinstance(entry, Value) else isinstance(entry, bool)


class _Summaries(Factorisation):
    """The step sees only a triangle's summary, followed by 1 for the trial's or 0 for the best's.

    So its code doesn't grow with the triangles, nor depend on their kind.
    """

    def __init__(self, p: int, solve: Callable[[ir.Array, ir.Array], None] | None = None) -> None:
        self.p, self._solve = p, solve

    def empty(self, size: int, lanes: int, dtype: np.dtype) -> Array:
        return jnp.zeros((2 * size, lanes), dtype)

    def squared_norms(self, factor: Array) -> Array:
        return factor[: self.p + 1]

    def gradient(self, factor: Array) -> Array:
        return factor[self.p + 1 : -1]

    def solve(self, factor: Array, damping: Array, free: Array, noise: Array | float) -> DampedStep:
        p = self.p

        def write(factor: list[Value], damping: list[Value], free: list[Value]) -> list[Value]:
            assert self._solve is not None
            norms = [where(free[j], factor[j], np.inf) for j in range(p)]
            out = ir.variables(size=2 * p + 1)
            self._solve(ir.variables(factor[-1], *damping, *norms), out)
            return [out[i] for i in range(2 * p + 1)]

        step, gain, variance = lax.split(
            write_directly(write, 2 * p + 1, factor, damping, free), [p, 1, p]
        )
        return DampedStep(step, gain[0], variance)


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

    def _init(self, inputs: ir.Array, state: ir.Array) -> StoredTree:
        begin = partial(lm.begin, layout=self.layout)
        return StoredTree(self._lower(begin, inputs, None, _read(inputs, self.p)), state)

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
        new = self._lower(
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
    ) -> StoredTree:
        def assess_state(space: Space, state: lm.State, moments: Moments) -> Outcome[Array]:
            found = assess(space, state.theta, state.here, moments, state.memory.steps, state.stop)
            return found.but(factor=None)

        def solve_here(asked: ir.Array, out: ir.Array) -> None:
            ir.call(solve, here, here, asked, out, Detail.VARIANCES)

        given = self.state.read(state), self._moments(moments)
        return StoredTree(self._lower(assess_state, inputs, solve_here, *given), outcome)

    def _moments(self, memory: ir.Array) -> Moments:
        first = self.totals.of_moments.start
        return jax.tree.map(lambda place: lane_array(memory[place - first]), self.totals.moments)

    def _lower(
        self, function: Callable, inputs: ir.Array, solve: Callable | None, *args: object
    ) -> Any:
        def in_space(lower: Array, upper: Array, linear: Array, *args: object) -> Any:
            return function(Space(lower, upper, linear != 0, 0.0, _Summaries(self.p, solve)), *args)

        return lower_function(
            in_space, *_read(inputs.at(self.p), 3 * self.p).reshape(3, -1, 1), *args
        )


def _read(memory: ir.Array, size: int) -> np.ndarray:
    return lane_array([memory[i] for i in range(size)])
