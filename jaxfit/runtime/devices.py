"""Which devices a fit runs on."""

import math
import os
from functools import cache
from pathlib import Path

import jax

from jaxfit.errors import InputError

Devices = tuple[jax.Device, ...]

HOST: Devices = ()  # the CPU, without starting JAX on any card; None leaves the choice open
_SMALL_CARD = 4 << 30  # bytes


def chosen_devices(device: object) -> Devices | None:
    """A `device=` argument: a device, several of them, or a platform's name for all of its own."""
    if device is None:
        return None
    try:
        given = jax.devices(device) if isinstance(device, str) else device
    except RuntimeError:
        raise InputError(f"There is no {device!r} device. JAX sees: {jax.devices()}.") from None
    devices = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not devices or not all(isinstance(each, jax.Device) for each in devices):
        raise InputError(f"device= takes 'cpu', 'gpu' or items of jax.devices(), not {device!r}.")
    return devices


def default_device() -> jax.Device:
    """Where JAX would put a new array, in this thread."""
    default = jax.default_device.value
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def host_device() -> jax.Device:
    """The CPU, unless JAX has been told to leave it out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return default_device()


def free_memory(devices: Devices) -> float:
    """In bytes, on the one that has least. One that doesn't say is taken to be a small card."""
    each = (device.memory_stats() or {} for device in devices)
    return min(s.get("bytes_limit", _SMALL_CARD) - s.get("bytes_in_use", 0) for s in each)


@cache
def host_memory() -> float:
    """In bytes, within any container's limit. It is infinite where the system doesn't say."""
    if not hasattr(os, "sysconf"):
        return math.inf
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    return min(memory, int(limit)) if limit.isdigit() else memory


def is_cpu(device: jax.Device) -> bool:
    """Whether it shares the host's cores and memory."""
    return device.platform == "cpu"


def is_accelerated(devices: Devices | None) -> bool:
    return bool(devices) and not all(map(is_cpu, devices or HOST))
