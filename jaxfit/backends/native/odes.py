"""The solver of differential equations in machine code, with a problem in each lane of a vector."""

import ctypes

import jax
import numpy as np

from jaxfit.backends.native import ir
from jaxfit.backends.native.ir import INDEX, POINTER, SCALAR, Operand
from jaxfit.backends.native.lowering import lower_function, operation
from jaxfit.backends.native.machine import WIDTH, Library, kept
from jaxfit.tracing.integrator import Integration, Integrator, System
from jaxfit.tracing.nodes import sort_nodes

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 2)


class CompiledSystem:
    """Takes (..., inputs) and (..., times) to (..., times, d, 1 + directions)."""

    def __init__(self, system: System) -> None:
        d = len(system.rates)
        self._shape, self._inputs = (d, 1 + len(system.by)), 1 + d + system.rates[0].p
        module = ir.Module()
        with module.function("solve", *[POINTER] * 3, INDEX, INDEX) as (*arrays, lanes, n):
            for first in ir.loop(0, lanes, WIDTH):
                with ir.without_subnormals():
                    self._write(system, [a.viewed(SCALAR) for a in arrays], first, lanes - 1, n)
        self._library = Library(str(module))
        self._run = _SIGNATURE(self._library.address("solve"))

    def _write(
        self, system: System, arrays: list[ir.Array], first: Operand, last: Operand, n: Operand
    ) -> None:
        """For the lanes from `first`. Any beyond the `last` repeat that one."""
        (all_inputs, times, out), size = arrays, self._shape[0] * self._shape[1]

        def gather(array: ir.Array, stride: Operand, count: int) -> np.ndarray:
            vectors = ir.variables(size=count)
            for lane in ir.loop(WIDTH):
                for i in range(count):
                    vectors.lane(i, lane)[0] = array[ir.least(first + lane, last) * stride + i]
            return np.array([vectors[i] for i in range(count)])

        inputs = gather(all_inputs, self._inputs, self._inputs)
        start = lower_function(lambda inputs: Integrator(system, inputs).start(), inputs)
        carried = [ir.variables(*part.flat) for part in start]

        def advance(inputs: jax.Array, here: Integration, target: jax.Array) -> tuple:
            return Integrator(system, inputs).advance(here, target[0])

        for row in ir.loop(n):
            here = Integration._make(
                np.reshape([memory[i] for i in range(part.size)], part.shape)
                for memory, part in zip(carried, start, strict=True)
            )
            there, z = lower_function(advance, inputs, here, gather(times.at(row), n, 1))
            for memory, part in zip(carried, there, strict=True):
                for i, value in enumerate(part.flat):
                    memory[i] = value
            vectors = ir.variables(*z.flat)
            for lane in ir.loop(WIDTH):
                target = out.at((ir.least(first + lane, last) * n + row) * size)
                for i in ir.loop(size):
                    target[i] = vectors.lane(i, lane)[0]

    def __call__(self, inputs: np.ndarray, times: np.ndarray) -> np.ndarray:
        inputs, times = np.ascontiguousarray(inputs, float), np.ascontiguousarray(times, float)
        if inputs.shape != (*times.shape[:-1], self._inputs):  # Native code trusts them.
            raise ValueError(f"Inputs of {inputs.shape} don't suit times of {times.shape}.")
        out = np.empty((*times.shape, *self._shape))
        addresses = (array.ctypes.data for array in (inputs, times, out))
        self._run(*addresses, inputs.size // self._inputs, times.shape[-1])
        return out


def compile_system(system: System) -> CompiledSystem | None:
    """None if one of its operations has no machine code."""

    def build() -> CompiledSystem | None:
        slopes = [slope for graph in system.rates for slope in graph.slopes]
        nodes = sort_nodes([*system.augment(), *slopes, *system.at_switches[1]])
        is_known = (n.op in ("x", "theta") or operation(n.op, len(n.args)) for n in nodes)
        return CompiledSystem(system) if all(is_known) else None

    return kept(system, build)
