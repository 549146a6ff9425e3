"""How XLA's kernels are shaped, and how lanes are dealt to them."""

from typing import Any, cast

import jax
import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.xla.fused import FUSED, MOST_FUSED, minimise_tile
from jaxfit.backends.xla.kernel import KernelSpec, launch
from jaxfit.errors import ModelError
from jaxfit.problem.problem import Independent
from jaxfit.records import Lanes, take
from jaxfit.runtime.devices import Devices, free_memory, host_device, is_accelerated
from jaxfit.runtime.threads import cores
from jaxfit.runtime.tiles import map_tiles, next_power_of_two
from jaxfit.solvers import lm
from jaxfit.solvers.assess import Outcome
from jaxfit.solvers.descent import LONGEST_STAGE, StageInput
from jaxfit.solvers.linalg import GRAM, stable_factorisation
from jaxfit.solvers.solver import Limits, Solver
from jaxfit.tolerances import LONG

FEW = 32  # lanes; on a CPU, so few go one by one through the kernel that a lone fit compiles
_CPU_TILE = 1 << 18  # values in a tile's Jacobian, which should stay in the cache
_CPU_LANES = 256  # a wider tile only waits longer for its slowest lane
_GPU_TILE = 1 << 26  # values in a tile's Jacobian, at most
_GPU_IDLE = 1 << 16  # values of y; a smaller tile takes no less time, and would be another kernel
_WORTH_A_KERNEL = 1 << 20  # values of y; a tile of so many gets its own rows, with no padding
_MEMORY_SHARE = 0.5  # of what is free on a card; the rest is for fragments, and for its owner
_CPU_STAGE, _CPU_STAGE_LANES, _GPU_STAGE_LANES = 1 << 14, 64, 4096  # likewise for a descent
_HISTORY = 1 << 10  # steps


class Xla:
    """It takes any problem, on any device."""

    def supports(self, problem: Independent, run: Run) -> bool:
        return True

    def solve(self, problem: Independent, starts: np.ndarray, run: Run) -> Outcome[np.ndarray]:
        """From `starts`, (lanes, p). An accelerator leaves its few slowest lanes running."""
        limits = Limits._make(np.array([[run.max_steps], [run.tol]], float))
        return solve_tiles(kernel_spec(problem, len(starts), run), problem, starts, limits)


XLA = Xla()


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

    def solve_tile(lanes: slice, width: int, device: jax.Device) -> Lanes:
        own = jax.tree.map(lambda array: take(array, lanes), limits)
        part = problem if len(starts) <= width else problem.take(lanes)
        return launch(spec.but(lanes=width), part, starts[lanes], own, device)

    # A second thread for each accelerator sends one tile while another is being solved.
    workers = 2 * len(devices) if is_accelerated(devices) else cores()
    if problem.curve.numerical:  # The user's function may not be safe in threads.
        workers = 1
    return map_tiles(solve_tile, len(starts), spec.lanes, devices, workers)


def kernel_spec(problem: Independent, lanes: int, run: Run) -> KernelSpec:
    """The kernel for this many lanes."""
    p, is_lm = problem.lower.shape[-1], run.solver is lm.minimise
    solver, algebra = cast(Solver, run.solver), stable_factorisation(p) if run.stable else GRAM
    if problem.devices and is_accelerated(problem.devices):
        width, rows, stride = _shape_for_accelerator(problem, problem.devices, lanes)
        width = 1 if run.detail and lanes == 1 else width
        if is_lm and (width > 1 or not run.detail):
            solver = minimise_tile
        if not run.stable and p <= MOST_FUSED:
            algebra = FUSED
    else:
        is_few = lanes <= FEW * len(problem.devices or [None])
        rows, stride = _row_capacity(problem, 256 if is_few else 16, on_cpu=True)
        room = next_power_of_two(_CPU_TILE // (max(stride or rows, p) * (p + 1)))
        # Other solvers' lanes stop at very different steps, so they gain nothing side by side.
        width = 1 if is_few or not is_lm or problem.curve.numerical else min(room, _CPU_LANES)
    dtype = "float64" if run.stable else problem.dtype
    record = _HISTORY if run.detail and width == 1 else 0
    return KernelSpec(solver, algebra, width, rows, stride, dtype, run.detail, record)


def stage_spec(problem: Independent, lanes: int) -> KernelSpec:
    """Likewise for a descent, whose optimizer is yet to be put in."""
    p = problem.lower.shape[-1]
    if problem.devices and is_accelerated(problem.devices):
        room, rows, stride = _shape_for_accelerator(problem, problem.devices, lanes)
        width = min(next_power_of_two(problem.tile or lanes), room, _GPU_STAGE_LANES)
    else:
        rows, stride = _row_capacity(problem, 16, on_cpu=True)
        room = next_power_of_two(_CPU_STAGE // (max(rows, p) * p))
        width = (
            1 if problem.curve.numerical else min(next_power_of_two(lanes), room, _CPU_STAGE_LANES)
        )
    return KernelSpec(lm.minimise, GRAM, width, rows, stride, record=LONGEST_STAGE + 1)


def lanes_with_room(rows: int, p: int, devices: Devices) -> int:
    """How many lanes each of these accelerators has the memory to work on now."""
    # A kernel may hold two copies of the Jacobian, and several of its factor.
    return int(_MEMORY_SHARE * free_memory(devices)) // (8 * (p + 1) * (2 * rows + 8 * (p + 1)))


def _shape_for_accelerator(
    problem: Independent, devices: Devices, lanes: int
) -> tuple[int, int, int | None]:
    """A tile's lanes and rows, and how many rows are visited at a time."""
    data, p = problem.data, problem.lower.shape[-1]
    rows, stride = _row_capacity(problem, 16, on_cpu=False)
    width = -(-(problem.tile or lanes) // len(devices))
    width = next_power_of_two(width, next_power_of_two(_GPU_IDLE // rows))
    width = min(width, next_power_of_two(_GPU_TILE // (max(stride or rows, p) * (p + 1))))
    if not problem.tile:  # A batch has allowed for the memory, and its width mustn't change.
        width = min(width, next_power_of_two(lanes_with_room(rows, p, devices) // 4))
    if width * rows >= _WORTH_A_KERNEL and len(data.count) == 1 and stride is None:
        rows = data.y.shape[-1]
    return width, rows, stride


def _row_capacity(problem: Independent, least: int, on_cpu: bool) -> tuple[int, int | None]:
    """The capacity in rows, and how many are visited at a time."""
    rows = problem.data.y.shape[-1]
    if not problem.curve.pointwise or problem.data.whiten is not None:
        return rows, None
    if rows <= LONG or not problem.is_rowwise:
        return next_power_of_two(rows, least), None
    step = next_power_of_two(rows) // 8  # finer, since padding now costs real memory
    p = problem.lower.shape[-1]
    stride = min(step, LONG // 8 if on_cpu else next_power_of_two(_GPU_TILE // (p + 1)))
    rows = -(-rows // step) * step
    return rows, stride if on_cpu or rows * (p + 1) > _GPU_TILE else None
