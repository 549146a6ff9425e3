"""The policy for kernels: which device, which capacities and which tiles."""

from functools import lru_cache
from typing import Any

import jax

from jaxfit.backends.xla.kernel import Plan
from jaxfit.errors import InputError
from jaxfit.problem.problem import LARGE, Problem
from jaxfit.solvers.linalg import GRAM, HOUSEHOLDER, WIDE, stable_factorisation

_SLAB_VALUES = {"cpu": 1 << 20, "gpu": 1 << 24}


def ceiling(size: float, least: int = 1) -> int:
    """The next power of two."""
    return max(least, 1 << (max(int(size), 1) - 1).bit_length())


def is_cpu(device: Any) -> bool:
    return device.platform == "cpu"


def chosen_devices(device: Any) -> tuple | None:
    """A `device=` argument: a device, several of them, or a platform's name for all of its own."""
    if device is None:
        return None
    try:
        devices = jax.devices(device) if isinstance(device, str) else device
    except RuntimeError:
        raise InputError(f"There is no {device!r} device. JAX sees: {jax.devices()}.") from None
    devices = tuple(devices) if isinstance(devices, list | tuple) else (devices,)
    if not devices or not all(isinstance(each, jax.Device) for each in devices):
        raise InputError(f"device= takes 'cpu', 'gpu' or items of jax.devices(), not {device!r}.")
    return devices


def default_devices() -> tuple:
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    device = default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    return host_devices() if device.platform == "cpu" else (device,)


@lru_cache
def host_devices() -> tuple:
    """A CPU that runs a kernel in the calling thread, which saves a small fit a third of its time.

    JAX's own switch for that is global, so this is a client of our own.
    """
    try:
        from jaxlib.xla_client import make_cpu_client

        client: Any = make_cpu_client(asynchronous=False, num_devices=1)
        return (client.devices()[0],)
    except (ImportError, TypeError):
        return (jax.local_devices()[0],)


def _rows(problem: Problem, least: int, block: int) -> tuple[int, int | None]:
    """The capacity in rows, and the block."""
    n, curve = problem.data.y.shape[-1], problem.curve
    if problem.data.whiten is not None or not (curve.pointwise or curve.numerical):
        return n, None
    if curve.numerical:
        return ceiling(n, 64), None
    rows = ceiling(n, least)
    if rows > LARGE:  # finer steps, since padding now costs real memory
        rows = -(-n // (rows // 8)) * (rows // 8)
    return rows, min(block, rows)


def exact_plan(
    problem: Problem, lanes: int = 64, record: int = 1024, reference: bool = False
) -> Plan:
    """QR in float64, one lane at a time. One kernel serves a fit, its search and its profiles."""
    n, p = problem.data.y.shape[-1], len(problem.curve.linear)
    # A small fit is all latency, which is the CPU's strength.
    devices = (problem.devices or (host_devices() if n * p < 1 << 20 else default_devices()))[:1]
    on_cpu = is_cpu(devices[0])
    block = 32 if n <= 1024 and not reference else 512
    if p > WIDE:
        block, lanes = ceiling(4 * p, 512), 1
    shared = problem.is_shared
    rows, block_or_all = _rows(
        problem, 1024 if shared and p <= WIDE else 32, block if on_cpu else LARGE
    )
    if not shared:
        lanes, record = (
            min(4 * lanes, ceiling(_SLAB_VALUES["cpu"] / 4 / rows)) if p <= WIDE else 1,
            0,
        )
    factorisation = HOUSEHOLDER if reference else stable_factorisation(p)
    return Plan(
        factorisation,
        devices,
        lanes,
        rows,
        1,
        block_or_all,
        portable=on_cpu and n <= LARGE,
        record=record,
    )


def can_tile(problem: Problem) -> bool:
    return len(problem.curve.linear) <= WIDE and problem.data.y.shape[-1] <= LARGE


def tiled_plan(problem: Problem) -> Plan:
    """The normal equations, with lanes side by side in vector registers or GPU threads."""
    devices = problem.devices or default_devices()
    on_cpu, p = is_cpu(devices[0]), len(problem.curve.linear)
    rows, block = _rows(problem, 16, 4 if on_cpu else 64)
    lanes = min(slab_size(rows, p, devices) // len(devices), problem.capacity or 1 << 30)
    width = min(lanes, 128 if p <= 8 else 32) if on_cpu else lanes
    fast = on_cpu and problem.dtype == "float64"
    return Plan(GRAM, devices, lanes * len(devices), rows, width, block, problem.dtype, fast)


def slab_size(rows: int, p: int, devices: tuple | None) -> int:
    """How many curves one kernel call takes."""
    devices = devices or default_devices()
    values, most = _SLAB_VALUES["cpu"], 1 << 13
    if not is_cpu(devices[0]):
        memory = (devices[0].memory_stats() or {}).get("bytes_limit", 1 << 33)
        values, most = min(_SLAB_VALUES["gpu"], memory // (256 * (p + 2))), 1 << 18
    return len(devices) * min(ceiling(values / max(ceiling(rows, 16), p * p), 16), most)
