"""A stage of descent in native code, which compiles in a fraction of XLA's time.

The kernel calls the models' own passes over the rows, so it serves every model of one size.
"""

import ctypes
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from jaxfit.backends.backend import Run
from jaxfit.backends.native import ir
from jaxfit.backends.native.backend import NATIVE
from jaxfit.backends.native.ir import INDEX, POINTER, Value
from jaxfit.backends.native.lowering import OPERATIONS, lane_array, lower_function, write_directly
from jaxfit.backends.native.machine import WIDTH, Library, kept
from jaxfit.backends.native.rows import COST, MOST_TOTALS, compile_pass
from jaxfit.problem.problem import Block, Independent
from jaxfit.records import take
from jaxfit.runtime.compile import equations
from jaxfit.solvers.descent import Descent, StageInput, StageOutput
from jaxfit.solvers.linalg import GRAM
from jaxfit.solvers.objective import Space
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.operations import IDENTITIES, REARRANGEMENTS, REDUCTIONS

_MOST_ROWS = 2048  # past this, a lone fit loses more by its idle lanes than a compile would take
_KNOWN = {*OPERATIONS, *IDENTITIES, *REARRANGEMENTS, *REDUCTIONS}
_KNOWN |= {"reduce_or", "reduce_and", "iota", "add_any", "jit"}


def run_stage(
    solver: Descent, problem: Independent, theta: np.ndarray, stage: StageInput
) -> StageOutput | None:
    """None if the problem or the optimizer is beyond native code."""
    is_small = (
        isinstance(problem.curve, Graph)
        and problem.is_rowwise
        and problem.data.y.shape[-1] <= _MOST_ROWS
    )
    if solver.batch_size or not (is_small and NATIVE.supports(problem, Run(0, 0))):
        return None
    (lanes, p), steps = theta.shape, int(stage.max_steps.max()) + 1
    arrays = [theta, problem.lower, problem.upper, *stage]
    kernel = kept(("descent", solver, p), _StageKernel, solver, [a.shape[1:] for a in arrays])
    if kernel.function is None:
        return None

    logged, blocks = (
        3 if p == 2 else 1,
        [_PassInput(b, b is problem.measured) for b in problem.blocks],
    )
    given = _concatenate(arrays)
    found = np.empty((lanes, kernel.ends[-1] + steps * logged))
    sizes = given.shape[1], found.shape[1], (p + 2) * max(rows.size for rows in blocks)
    inputs, outputs, buffer = map(_allocate, sizes)
    jobs = np.array([rows.job for rows in blocks], np.int64)
    addresses = [array.ctypes.data for array in (inputs, outputs, buffer, jobs)]
    for first in range(0, lanes, WIDTH):
        tile = np.minimum(first + np.arange(WIDTH), lanes - 1)
        for vectors, values in [(inputs, given), *((rows.vectors, rows.values) for rows in blocks)]:
            vectors[:] = take(values, tile).T
        kernel.function(*addresses, len(blocks))
        found[first : first + WIDTH] = outputs.T[: lanes - first]
    theta, best, least, taken, optimizer, log = np.split(found, kernel.ends, 1)
    log = log.reshape(lanes, steps, logged)
    path = log[..., 1:] if p == 2 else None
    return StageOutput(theta, best, least[:, 0], taken[:, 0], optimizer, log[..., 0], path)


class _PassInput:
    """A block, laid out as its pass reads it."""

    def __init__(self, block: Block, is_measured: bool) -> None:
        data, self.size = block.data, block.data.y.shape[-1]
        visit = self._visit = compile_pass(block, is_measured)
        controls, rows = visit.inputs(data)
        self.values = _concatenate(controls + rows)
        self.vectors = _allocate(self.values.shape[1])
        firsts = np.arange(visit.n_controls, len(self.vectors), self.size)
        self._table = self.vectors.ctypes.data + self.vectors.strides[0] * firsts
        self.job = visit.address, self.size, self.vectors.ctypes.data, self._table.ctypes.data


def _concatenate(arrays: list[np.ndarray]) -> np.ndarray:
    """A row for each lane, or one if they share them all."""
    lanes = max(map(len, arrays))
    flat = (np.asarray(array, float).reshape(len(array), -1) for array in arrays)
    return np.hstack([a if len(a) == lanes else a.repeat(lanes, 0) for a in flat])


def _allocate(count: int) -> np.ndarray:
    """This many vectors, aligned as the processor wants them."""
    memory = np.zeros((count + 1) * WIDTH)
    return memory[-memory.ctypes.data // 8 % WIDTH :][: count * WIDTH].reshape(count, WIDTH)


@dataclass(frozen=True)
class _Passes:
    """Stands in for an `Objective`."""

    space: Space
    write: Callable[[list[Value]], list[Value]]

    def cost_and_gradient(self, theta: Array) -> tuple[Array, Array]:
        both = write_directly(self.write, 1 + len(theta), theta)
        return both[0], jnp.where(self.space.free, both[1:], 0)


class _StageKernel:
    def __init__(self, solver: Descent, shapes: list[tuple[int, ...]]) -> None:
        module, self.function = ir.Module(), None
        with module.function("stage", *[POINTER] * 4, INDEX) as (inputs, outputs, *job):
            places = iter(range(sum(int(np.prod(shape)) for shape in shapes)))
            theta, lower, upper, *stage = (
                lane_array([inputs[next(places)] for _ in np.ndindex(s)]).reshape(*s, 1)
                for s in shapes
            )
            self.ends = np.cumsum([theta.size, theta.size, 1, 1, StageInput(*stage).optimizer.size])
            write = partial(_evaluate, outputs, ir.variables(self.ends[-1], kind=INDEX), *job)

            @jax.jit
            def run(theta: Array, lower: Array, upper: Array, stage: StageInput) -> StageOutput:
                passes: Any = _Passes(Space(lower, upper, np.zeros(1), 0.0, GRAM), write)
                return solver(passes, theta, stage, 0)

            def if_known(*args: object) -> StageOutput | None:
                return run(*args) if _can_lower(run.trace(*args).jaxpr) else None

            with ir.without_subnormals():
                output = lower_function(if_known, theta, lower, upper, StageInput(*stage))
                for i, entry in enumerate(e for leaf in jax.tree.leaves(output) for e in leaf.flat):
                    outputs[i] = entry
        if output is not None:
            self._library = Library(str(module))
            signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)
            self.function = signature(self._library.address("stage"))


def _evaluate(
    log: ir.Array,
    end: ir.Array,
    buffer: ir.Array,
    jobs: ir.Array,
    blocks: Value,
    theta: list[Value],
) -> list[Value]:
    """The cost and half its gradient. A stage asks once at each step, so this logs the point."""
    p, totals = len(theta), ir.variables(*[0] * MOST_TOTALS)
    point, gradient = ir.variables(*theta), ir.variables(*[0] * p)
    for block in ir.loop(blocks):
        visit, size, controls, table = (jobs.viewed(INDEX).at(4 * block)[i] for i in range(4))
        ir.call(visit, point, *map(ir.at_address, (controls, table)), buffer, totals, size, 0, 0)
        for i in ir.loop(size):
            row = buffer.at(i * (p + 1))
            for j in range(p):
                gradient[j] += row[j] * row[p]
    for entry in [totals[COST], *theta * (p == 2)]:
        log[end[0]] = entry
        end[0] += 1
    return [totals[COST], *(gradient[j] for j in range(p))]


def _can_lower(jaxpr: ClosedJaxpr) -> bool:
    """Whether the optimizer adds only arithmetic that is exact in float64 to the stage's loop."""
    others: Counter[str] = Counter()
    for eqn in equations(jaxpr):
        name = eqn.primitive.name
        kinds = {str(getattr(v.aval, "dtype", None)) for v in [*eqn.invars, *eqn.outvars]}
        on_integers = name in ("div", "and", "or", "not") and not kinds <= {"float64", "bool"}
        if name not in _KNOWN or on_integers or not kinds <= {"float64", "bool", "int32", "int64"}:
            others[name] += 1
    return others == {"while": 1, "direct": 1}
