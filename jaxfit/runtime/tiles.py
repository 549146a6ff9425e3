"""Lanes are sent to a device in tiles of one width, so that one kernel serves any number."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import SimpleNamespace
from typing import TypeVar

import jax
import numpy as np
from jax import Array

from jaxfit.runtime.compile import call, float64
from jaxfit.runtime.devices import Devices, is_cpu
from jaxfit.runtime.threads import in_threads, stop_if_cancelled

Arrays = TypeVar("Arrays")
Result = TypeVar("Result")

_MAPPED_LANES, _MAPPED_VALUES = 1 << 15, 1 << 22  # in a tile of `map_lanes`, at most
_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|out.of.memory", re.IGNORECASE)
_too_wide: set[tuple[jax.Device, int]] = set()  # XLA waits for seconds before it says so again


def map_tiles(
    work: Callable[[slice, int, jax.Device], Result],
    lanes: int,
    width: int,
    devices: Devices,
    workers: int,
) -> Result:
    """Join the pytrees that `work(lanes, width, device)` gives, with the lanes first.

    `width` is a power of two. Where a device runs out of memory, it is halved from then on.
    """

    def run(first: int, width: int, device: jax.Device) -> Iterator[Result]:
        stop_if_cancelled()
        end = min(first + width, lanes)
        if (device, width) not in _too_wide:
            try:
                yield work(slice(first, end), width, device)
                return
            except (RuntimeError, ValueError) as error:
                if width == 1 or not _OUT_OF_MEMORY.search(str(error)):
                    raise
                _too_wide.add((device, width))
        for start in range(first, end, width // 2):
            yield from run(start, width // 2, device)

    def run_tile(number: int) -> list[Result]:
        return list(run(number * width, width, devices[number % len(devices)]))

    tiles = -(-lanes // width)
    parts = [p for each in in_threads(run_tile, range(tiles), min(workers, tiles)) for p in each]
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: np.concatenate(a), *parts)


def map_lanes(function: Callable[[Arrays], Result], arrays: Arrays, devices: Devices) -> Result:
    """`function(arrays)` under `jit`, for pytrees whose arrays have the lanes as their first axis.

    An array of one lane is shared by all. Equal functions share kernels.
    """
    leaves = jax.tree.leaves(arrays)
    lanes = max(map(len, leaves))
    values = max(leaf[0].size for leaf in leaves if len(leaf) == lanes)
    width = min(_MAPPED_LANES, next_power_of_two(_MAPPED_VALUES // values)) if lanes > 1 else 1

    def work(some: slice, width: int, device: jax.Device) -> Result:
        tile = jax.tree.map(lambda a: a if len(a) == 1 else widen(a[some], width), arrays)
        found = call((function, signature(tile)), lambda: function, (tile,), device)
        return jax.tree.map(lambda a: fetch(a, device)[: some.stop - some.start], found)

    return map_tiles(work, lanes, width, devices, 2 * len(devices))


def signature(tree: object) -> tuple:
    """All of a kernel's argument that it is compiled for."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((leaf.shape, leaf.dtype) for leaf in leaves)


def widen(array: np.ndarray, width: int) -> np.ndarray:
    """With its lanes repeated, to fill a tile."""
    if len(array) == width:
        return array
    with float64():
        widths = [(0, width - len(array))] + [(0, 0)] * (array.ndim - 1)
        return array.__array_namespace__().pad(array, widths, mode="wrap")


def spread(array: np.ndarray, width: int, device: jax.Device) -> np.ndarray | Array:
    """Likewise in float64, even if it is shared. Then an accelerator is sent it only once."""
    if is_cpu(device) or (len(array) > 1 and array.strides[0]):
        return widen(np.asarray(array, float), width)
    return _broadcast(np.asarray(array[0], float).tobytes(), (width, *array.shape[1:]), device)


@lru_cache(16)
def _broadcast(lane: bytes, shape: tuple[int, ...], device: jax.Device) -> Array:
    with float64():
        return jax.device_put(
            np.broadcast_to(np.frombuffer(lane).reshape(shape[1:]), shape), device
        )


def fetch(array: Array, device: jax.Device) -> np.ndarray:
    """On the host, and writable. By way of pinned memory, a card sends ten times as fast."""
    if is_cpu(device) or "pinned_host" not in (m.kind for m in device.addressable_memories()):
        return np.array(array)
    with float64():
        view = np.asarray(jax.device_put(array, array.sharding.with_memory_kind("pinned_host")))
    # Nothing else has this buffer, and a copy of it would take longer than the transfer.
    writable = view.__array_interface__ | {"data": (view.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=writable, owner=view))


def next_power_of_two(size: int, least: int = 1) -> int:
    return max(least, 1 << (max(size, 1) - 1).bit_length())
