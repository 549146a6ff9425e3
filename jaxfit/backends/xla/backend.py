"""How XLA's kernels are shaped, and how lanes are dealt to them."""

from typing import Any, cast

import jax
import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.xla.fused import FUSED, MOST_FUSED, Tile
from jaxfit.backends.xla.kernel import KernelSpec, launch
from jaxfit.errors import ModelError
from jaxfit.problem.problem import Independent
from jaxfit.records import Lanes, take
from jaxfit.runtime.devices import Devices, host_device, is_cpu
from jaxfit.runtime.threads import cores, in_threads, stop_if_cancelled
from jaxfit.solvers import lm
from jaxfit.solvers.assess import Outcome, Stop
from jaxfit.solvers.descent import Stage
from jaxfit.solvers.linalg import GRAM, stable_factorisation
from jaxfit.solvers.solver import Limits, Solver
from jaxfit.tolerances import LONG

FEW = 32  # lanes; on a CPU, so few go one by one through the kernel that a lone fit compiles
_CPU_TILE = 1 << 18  # values in a tile's Jacobian, which should stay in the cache
_CPU_LANES = 256  # a wider tile only waits longer for its slowest lane
_GPU_TILE = 1 << 26  # values in a tile's Jacobian, at most
_GPU_IDLE = 1 << 16  # values of y; a smaller tile takes no less time, and would be another kernel
_STRAGGLERS = 16  # a GPU's tile returns when only one lane in so many is still running
_HISTORY = 1 << 10  # steps


class Xla:
    """It takes any problem, on any device."""

    def supports(self, problem: Independent, run: Run) -> bool:
        """It is the last resort."""
        return True

    def solve(self, problem: Independent, starts: np.ndarray, run: Run) -> Outcome[np.ndarray]:
        """From `starts`, (lanes, p), a tile at a time on each device."""
        devices = problem.devices or (host_device(),)
        plan = planned(problem, -(-len(starts) // len(devices)), run, is_cpu(devices[0]))
        return _to_the_end(plan, problem, starts, run, devices)


XLA = Xla()


def _to_the_end(
    plan: KernelSpec, problem: Independent, starts: np.ndarray, run: Run, devices: Devices
) -> Outcome[np.ndarray]:
    limits = Limits(*np.array([[run.max_steps], [run.tol]], float))
    outcome = in_tiles(plan, problem, starts, limits, devices)
    left = np.flatnonzero(outcome.stop == Stop.RUNNING)
    if not len(left):
        return outcome
    # They start afresh in a narrower tile, and so take the very steps that they would have.
    narrower = planned(problem, plan.lanes // _STRAGGLERS, run, on_cpu=False)
    return outcome.put(left, _to_the_end(narrower, problem.take(left), starts[left], run, devices))


def in_tiles(
    plan: KernelSpec,
    problem: Independent,
    starts: np.ndarray,
    limits: Limits | Stage,
    devices: Devices,
) -> Any:
    """What the plan's solver returns, for all the lanes."""
    if problem.curve.numerical and devices[0].platform != "cpu":
        raise ModelError(
            "This fit of a model that JAX can't trace needs JAX's CPU backend. "
            "Add 'cpu' to JAX_PLATFORMS, as in 'cuda,cpu'."
        )

    def solve_tile(number: int) -> Lanes:
        stop_if_cancelled()
        lanes = slice(number * plan.lanes, (number + 1) * plan.lanes)
        own = jax.tree.map(lambda array: take(array, lanes), limits)
        return launch(plan, problem.take(lanes), starts[lanes], own, devices[number % len(devices)])

    tiles = -(-len(starts) // plan.lanes)
    # A second thread for each accelerator sends one tile while another is being solved.
    workers = cores() if is_cpu(devices[0]) else 2 * len(devices)
    if problem.curve.numerical:  # The user's function may not be safe in threads.
        workers = 1
    return Lanes.joined(list(in_threads(solve_tile, range(tiles), min(workers, tiles))))


def planned(problem: Independent, lanes: int, run: Run, on_cpu: bool) -> KernelSpec:
    """The kernel for this many lanes on one device."""
    p, is_lm = problem.lower.shape[-1], run.solver is lm.minimise
    rows, stride = row_capacity(problem, 256 if on_cpu and lanes <= FEW else 16, on_cpu)
    jacobian = max(stride or rows, p) * (p + 1)
    solver, algebra = cast(Solver, run.solver), stable_factorisation(p) if run.stable else GRAM
    if on_cpu:
        # Other solvers' lanes stop at very different steps, so they gain nothing side by side.
        alone = lanes <= FEW or not is_lm or problem.curve.numerical
        width = 1 if alone else min(ceiling(_CPU_TILE // jacobian), _CPU_LANES)
    else:
        least = 1 if run.detail and lanes == 1 else ceiling(_GPU_IDLE // rows)
        width = min(ceiling(lanes, least), ceiling(_GPU_TILE // jacobian))
        if is_lm and (width > 1 or not run.detail):
            solver = Tile(width // _STRAGGLERS if width > least else 0)
        if not run.stable and p <= MOST_FUSED:
            algebra = FUSED
    return KernelSpec(
        solver=solver,
        algebra=algebra,
        lanes=width,
        rows=rows,
        stride=stride,
        dtype="float64" if run.stable else problem.dtype,
        has_factor=run.detail,
        record=_HISTORY if run.detail and width == 1 else 0,
    )


def row_capacity(problem: Independent, least: int, on_cpu: bool) -> tuple[int, int | None]:
    """The capacity in rows, and how many are visited at a time."""
    rows = problem.data.y.shape[-1]
    if not problem.curve.pointwise or problem.data.whiten is not None:
        return rows, None
    if rows <= LONG:
        return ceiling(rows, least), None
    step = ceiling(rows) // 8  # finer than powers of two, since padding now costs real memory
    p = problem.lower.shape[-1]
    stride = min(step, LONG // 8 if on_cpu else ceiling(_GPU_TILE // (p + 1)))
    rows = -(-rows // step) * step
    return rows, stride if on_cpu or rows * (p + 1) > _GPU_TILE else None


def ceiling(size: int, least: int = 1) -> int:
    """The next power of two."""
    return max(least, 1 << (max(size, 1) - 1).bit_length())
