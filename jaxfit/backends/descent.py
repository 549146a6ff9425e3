"""Where a stage of descent runs: in native code if it can, and otherwise in one kernel of XLA's."""

import numpy as np

from jaxfit.backends.backend import HAS_NATIVE
from jaxfit.backends.xla.backend import ceiling, in_tiles, row_capacity
from jaxfit.backends.xla.kernel import KernelSpec
from jaxfit.problem.problem import Independent
from jaxfit.runtime.devices import Devices, host_device, is_cpu, placement
from jaxfit.solvers.descent import Descent, Leg, Stage
from jaxfit.solvers.linalg import GRAM

if HAS_NATIVE:
    from jaxfit.backends.native.descent import native_stage

LONGEST_STAGE = 2048  # steps; so a history's buffer is small, and Ctrl-C is heard
_CPU_TILE, _CPU_LANES = 1 << 14, 64  # values in a tile's Jacobian, and its lanes
_GPU_TILE, _GPU_LANES = 1 << 26, 4096


class Tiles:
    """For up to this many lanes of a problem."""

    def __init__(self, problem: Independent, lanes: int) -> None:
        p, numerical = problem.lower.shape[-1], problem.curve.numerical
        placed = placement(problem.devices, lanes * p * problem.data.y.shape[-1])
        self._devices: Devices = placed if placed and not numerical else (host_device(),)
        self._on_cpu = is_cpu(self._devices[0])
        self._rows, self._stride = row_capacity(problem, 16, self._on_cpu)
        values, most = (_CPU_TILE, _CPU_LANES) if self._on_cpu else (_GPU_TILE, _GPU_LANES)
        room = ceiling(values // (max(self._rows, p) * p))
        self.width = 1 if numerical else min(ceiling(lanes), room, most)

    def run(self, solver: Descent, problem: Independent, theta: np.ndarray, stage: Stage) -> Leg:
        """One stage. Its arrays have the lanes first."""
        if HAS_NATIVE and self._on_cpu and (leg := native_stage(solver, problem, theta, stage)):
            return leg
        rows, record = (self._rows, self._stride), LONGEST_STAGE + 1
        plan = KernelSpec(
            solver, GRAM, self.width, *rows, "float64", has_factor=False, record=record
        )
        return in_tiles(plan, problem, theta, stage, self._devices)
