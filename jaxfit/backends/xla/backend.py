"""How XLA's kernels are shaped, and how lanes are dealt to them."""

from typing import cast

import jax
import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.xla.fused import FUSED, MOST_FUSED
from jaxfit.backends.xla.kernel import Plan, launch
from jaxfit.problem.problem import Problem
from jaxfit.records import take
from jaxfit.runtime.devices import default_device, is_cpu
from jaxfit.runtime.threads import cores, in_threads, stop_if_cancelled
from jaxfit.solvers import lm
from jaxfit.solvers.assess import Outcome
from jaxfit.solvers.linalg import GRAM, stable_factorisation
from jaxfit.solvers.solver import Limits, Solver
from jaxfit.tolerances import LONG

_FEW = 32  # lanes; on a CPU, so few go one by one through the kernel that a lone fit compiles
_CPU_TILE = 1 << 18  # values in a tile's Jacobian, which should stay in the cache
_CPU_LANES = 256  # a wider tile only waits longer for its slowest lane
_GPU_TILE = 1 << 26  # values in a tile's Jacobian
_LM_HISTORY, _DESCENT_HISTORY = 1 << 10, 1 << 15  # steps


class Xla:
    """It takes any problem that JAX can trace, on any device."""

    def supports(self, problem: Problem, run: Run) -> bool:
        return True

    def solve(self, problem: Problem, starts: np.ndarray, run: Run) -> Outcome[np.ndarray]:
        devices = problem.devices or (default_device(),)
        plan = planned(problem, -(-len(starts) // len(devices)), run, is_cpu(devices[0]))
        limits = Limits(*np.array([[run.max_steps], [run.tol], [run.seed]], float), run.rates)

        def solve_tile(number: int) -> Outcome[np.ndarray]:
            stop_if_cancelled()
            lanes = slice(number * plan.lanes, (number + 1) * plan.lanes)
            own = jax.tree.map(lambda array: take(array, lanes), limits)
            device = devices[number % len(devices)]
            return launch(plan, problem.take(lanes), starts[lanes], own, device)

        tiles = -(-len(starts) // plan.lanes)
        # A second thread for each accelerator sends one tile while another is being solved.
        workers = cores() if is_cpu(devices[0]) else 2 * len(devices)
        return Outcome.joined(list(in_threads(solve_tile, range(tiles), min(workers, tiles))))


XLA = Xla()


def planned(problem: Problem, lanes: int, run: Run, on_cpu: bool) -> Plan:
    """The kernel for this many lanes on one device."""
    rows, p = problem.data.y.shape[-1], problem.lower.shape[-1]
    stride = None
    if problem.curve.pointwise and problem.data.whiten is None:
        rows = ceiling(rows, 256 if on_cpu and lanes <= _FEW else 16)
        if rows > LONG:  # Finer steps, since padding now costs real memory.
            rows = -(-problem.data.y.shape[-1] // (rows // 8)) * (rows // 8)
            stride = LONG // 8 if on_cpu else None
    if on_cpu:
        # Other solvers' lanes stop at very different steps, so they gain nothing side by side.
        alone = lanes <= _FEW or run.solver is not lm.minimise
        width = 1 if alone else min(ceiling(_CPU_TILE // (rows * p)), _CPU_LANES)
    else:
        width = min(ceiling(lanes), ceiling(_GPU_TILE // (max(rows, p) * (p + 1))))
    stable = run.stable or run.detail
    history = _LM_HISTORY if run.solver is lm.minimise else _DESCENT_HISTORY
    return Plan(
        solver=cast(Solver, run.solver),
        algebra=stable_factorisation(p) if stable else GRAM if on_cpu or p > MOST_FUSED else FUSED,
        lanes=width,
        rows=rows,
        stride=stride,
        dtype="float64" if stable else problem.dtype,
        record=history if run.detail else 0,
    )


def ceiling(size: int, least: int = 1) -> int:
    """The next power of two."""
    return max(least, 1 << (max(size, 1) - 1).bit_length())
