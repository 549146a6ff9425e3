"""The one owner of precision and of XLA's compiled kernels."""

import os
import threading
import time
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

Built = TypeVar("Built")
KERNELS_KEPT = 96  # for each of XLA and the native backend
_COMPILING = "/jax/core/compile/backend_compile_duration"
_owner: list[int] = []  # the process that XLA's threads are in, once there is one


class _Tally(threading.local):
    seconds = 0.0


compile_time = _Tally()  # spent by this thread so far


class _Slot:
    def __init__(self) -> None:
        self.lock, self.built = threading.Lock(), []


@lru_cache(2 * KERNELS_KEPT)
def _slot(key: Hashable) -> _Slot:
    return _Slot()


def kept(
    key: Hashable, build: Callable[..., Built], *args: object, lock: "threading.RLock | None" = None
) -> Built:
    """Keep the latest kernels, and build each one once however many threads ask for it."""
    if not (slot := _slot(key)).built:
        slot = _slot(key)  # Threads that all missed it were each given their own.
        with lock or slot.lock:
            if not slot.built:
                start = time.perf_counter()
                slot.built.append(build(*args))
                compile_time.seconds += time.perf_counter() - start
    return slot.built[0]


def float64() -> AbstractContextManager:
    """Double precision, for this thread only."""
    return jax.enable_x64(True)


@contextmanager
def tracing() -> Generator[None]:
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

    def compile_kernel() -> jax.stages.Compiled:
        with tracing(), jax.default_device(device):
            return jax.jit(build()).lower(*args).compile()

    claim_xla()
    kernel = kept((key, device), compile_kernel)
    with float64(), jax.disable_jit(False):
        return kernel(*args)


def claim_xla() -> None:
    """Call before XLA is used. A fork inherits it without its threads, and would hang."""
    if not _owner:
        _owner.append(os.getpid())
    if _owner[0] != os.getpid():
        raise RuntimeError(
            "This needs XLA, which can't run in a process that was forked after XLA had started. "
            'Start the workers with multiprocessing.get_context("spawn"), or use threads.'
        )


def _on_event(event: str, value: float, **_: str | int) -> None:
    if event == _COMPILING:
        claim_xla()


# A user's function is called outside any kernel too, where JAX compiles its operations one by one.
jax.monitoring.register_scalar_listener(_on_event)


def equations(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[JaxprEqn]:
    """Those of a jaxpr, and of each different jaxpr within it."""
    yield from jaxpr.eqns
    inner = {id(sub): sub for eqn in jaxpr.eqns for sub in jaxprs_in_params(eqn.params)}
    for sub in inner.values():
        yield from equations(sub)


def primitives(jaxpr: Jaxpr | ClosedJaxpr) -> set[str]:
    """The names of all that a jaxpr calls, at any depth."""
    return {eqn.primitive.name for eqn in equations(jaxpr)}
