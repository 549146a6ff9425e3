"""How XLA's kernels are shaped, and how lanes are dealt to them."""

from typing import Any, cast

import jax
import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.xla.fused import FUSED, MOST_FUSED, TileSolver
from jaxfit.backends.xla.kernel import KernelSpec, launch
from jaxfit.errors import ModelError
from jaxfit.problem.problem import Independent
from jaxfit.records import Lanes, take
from jaxfit.runtime.devices import host_device, is_accelerated
from jaxfit.runtime.threads import cores, in_threads, stop_if_cancelled
from jaxfit.solvers import lm
from jaxfit.solvers.assess import Outcome, Stop
from jaxfit.solvers.descent import LONGEST_STAGE, StageInput
from jaxfit.solvers.linalg import GRAM, stable_factorisation
from jaxfit.solvers.solver import Limits, Solver
from jaxfit.tolerances import LONG

FEW = 32  # lanes; on a CPU, so few go one by one through the kernel that a lone fit compiles
_CPU_TILE = 1 << 18  # values in a tile's Jacobian, which should stay in the cache
_CPU_LANES = 256  # a wider tile only waits longer for its slowest lane
_GPU_TILE = 1 << 26  # values in a tile's Jacobian, at most
_GPU_IDLE = 1 << 16  # values of y; a smaller tile takes no less time, and would be another kernel
_STRAGGLERS = 16  # a GPU's tile returns when only one lane in so many is still running
_CPU_STAGE, _GPU_STAGE = (1 << 14, 64), (_GPU_TILE, 4096)  # a descent's values and lanes, at most
_HISTORY = 1 << 10  # steps


class Xla:
    """It takes any problem, on any device."""

    def supports(self, problem: Independent, run: Run) -> bool:
        return True

    def solve(self, problem: Independent, starts: np.ndarray, run: Run) -> Outcome[np.ndarray]:
        """From `starts`, (lanes, p), a tile at a time on each device."""
        return _solve_all(problem, starts, run, -(-len(starts) // len(problem.devices or [None])))


XLA = Xla()


def _solve_all(problem: Independent, starts: np.ndarray, run: Run, lanes: int) -> Outcome:
    spec = kernel_spec(problem, lanes, run)
    limits = Limits._make(np.array([[run.max_steps], [run.tol]], float))
    outcome = solve_tiles(spec, problem, starts, limits)
    if not len(left := np.flatnonzero(outcome.stop == Stop.RUNNING)):
        return outcome
    # They start afresh in a narrower tile, and so take the very steps that they would have.
    again = _solve_all(problem.take(left), starts[left], run, spec.lanes // _STRAGGLERS)
    return outcome.put(left, again)


def solve_tiles(
    spec: KernelSpec, problem: Independent, starts: np.ndarray, limits: Limits | StageInput
) -> Any:
    """What the kernel's solver returns, for all the lanes."""
    devices = problem.devices or (host_device(),)
    if problem.curve.numerical and devices[0].platform != "cpu":
        raise ModelError(
            "This fit of a model that JAX can't trace needs JAX's CPU backend. "
            "Add 'cpu' to JAX_PLATFORMS, as in 'cuda,cpu'."
        )

    def solve_tile(number: int) -> Lanes:
        stop_if_cancelled()
        lanes = slice(number * spec.lanes, (number + 1) * spec.lanes)
        own = jax.tree.map(lambda array: take(array, lanes), limits)
        return launch(spec, problem.take(lanes), starts[lanes], own, devices[number % len(devices)])

    tiles = -(-len(starts) // spec.lanes)
    # A second thread for each accelerator sends one tile while another is being solved.
    workers = 2 * len(devices) if is_accelerated(devices) else cores()
    if problem.curve.numerical:  # The user's function may not be safe in threads.
        workers = 1
    return Lanes.joined(list(in_threads(solve_tile, range(tiles), min(workers, tiles))))


def kernel_spec(problem: Independent, lanes: int, run: Run) -> KernelSpec:
    """The kernel for this many lanes on one device."""
    p, is_lm = problem.lower.shape[-1], run.solver is lm.minimise
    on_cpu = not is_accelerated(problem.devices)
    rows, stride = _row_capacity(problem, 256 if on_cpu and lanes <= FEW else 16, on_cpu)
    jacobian = max(stride or rows, p) * (p + 1)
    solver, algebra = cast(Solver, run.solver), stable_factorisation(p) if run.stable else GRAM
    if on_cpu:
        # Other solvers' lanes stop at very different steps, so they gain nothing side by side.
        alone = lanes <= FEW or not is_lm or problem.curve.numerical
        width = 1 if alone else min(next_power_of_two(_CPU_TILE // jacobian), _CPU_LANES)
    else:
        least = 1 if run.detail and lanes == 1 else next_power_of_two(_GPU_IDLE // rows)
        width = min(next_power_of_two(lanes, least), next_power_of_two(_GPU_TILE // jacobian))
        if is_lm and (width > 1 or not run.detail):
            solver = TileSolver(width // _STRAGGLERS if width > least else 0)
        if not run.stable and p <= MOST_FUSED:
            algebra = FUSED
    dtype = "float64" if run.stable else problem.dtype
    record = _HISTORY if run.detail and width == 1 else 0
    return KernelSpec(solver, algebra, width, rows, stride, dtype, run.detail, record)


def stage_spec(problem: Independent, lanes: int) -> KernelSpec:
    """Likewise for a descent, whose optimizer is yet to be put in."""
    p, on_cpu = problem.lower.shape[-1], not is_accelerated(problem.devices)
    rows, stride = _row_capacity(problem, 16, on_cpu)
    values, most = _CPU_STAGE if on_cpu else _GPU_STAGE
    width = min(next_power_of_two(lanes), next_power_of_two(values // (max(rows, p) * p)), most)
    width = 1 if problem.curve.numerical else width
    return KernelSpec(lm.minimise, GRAM, width, rows, stride, record=LONGEST_STAGE + 1)


def _row_capacity(problem: Independent, least: int, on_cpu: bool) -> tuple[int, int | None]:
    """The capacity in rows, and how many are visited at a time."""
    rows = problem.data.y.shape[-1]
    if not problem.curve.pointwise or problem.data.whiten is not None:
        return rows, None
    if rows <= LONG:
        return next_power_of_two(rows, least), None
    step = (
        next_power_of_two(rows) // 8
    )  # finer than powers of two, since padding now costs real memory
    p = problem.lower.shape[-1]
    stride = min(step, LONG // 8 if on_cpu else next_power_of_two(_GPU_TILE // (p + 1)))
    rows = -(-rows // step) * step
    return rows, stride if on_cpu or rows * (p + 1) > _GPU_TILE else None


def next_power_of_two(size: int, least: int = 1) -> int:
    return max(least, 1 << (max(size, 1) - 1).bit_length())
