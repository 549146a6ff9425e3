"""The one owner of precision and of XLA's compiled kernels."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jaxfit.runtime.forks import claim_xla

KERNELS_KEPT = 96


class _Tally(threading.local):
    seconds = 0.0


compile_time = _Tally()  # spent by this thread so far


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    kernel: jax.stages.Compiled | None = None


@lru_cache(maxsize=KERNELS_KEPT)
def _slot(key: Hashable, device: jax.Device) -> _Slot:
    return _Slot()


def float64() -> AbstractContextManager:
    """Double precision, for this thread only."""
    return jax.enable_x64(True)


@contextmanager
def tracing() -> Iterator[None]:
    """The settings that models and kernels are traced under, whatever the user's are."""
    with (
        float64(),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
        jax.disable_jit(False),
    ):
        yield


def call(key: Hashable, build: Callable[[], Callable], args: Sequence, device: jax.Device) -> Any:
    """Run the function that `build` returns, compiling it unless `key` has been seen.

    `key` must determine the function and its arguments' shapes.
    """
    claim_xla()
    slot = _slot(key, device)
    with slot.lock:
        if slot.kernel is None:
            start = time.perf_counter()
            with tracing(), jax.default_device(device):
                slot.kernel = jax.jit(build()).lower(*args).compile()
            compile_time.seconds += time.perf_counter() - start
    with float64(), jax.disable_jit(False):
        return slot.kernel(*args)


def primitives(jaxpr: Any) -> set[str]:
    """The names of all that a jaxpr calls, at any depth."""
    names = {eqn.primitive.name for eqn in jaxpr.eqns}
    inner = {id(sub): sub for eqn in jaxpr.eqns for sub in jaxprs_in_params(eqn.params)}
    return names.union(*map(primitives, inner.values()))
