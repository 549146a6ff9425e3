"""The one owner of precision and compilation."""

import re
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import jaxprs_in_params

KERNELS_KEPT = 96
_HASTE = {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True}
# XLA's CPU runtime runs these itself, so a program that holds one can't be a single function.
_RUNTIME_CALLS = re.compile(
    "callback|print|random|threefry|sort|top_k|scatter|fft|conv_|dot_general|solve|ffi"
    "|^(qr|geqrf|svd|eig|lu|cholesky|schur)"
)


class _Tally(threading.local):
    seconds = 0.0


compile_time = _Tally()  # spent by this thread so far


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.kernel: Any = None


@lru_cache(maxsize=KERNELS_KEPT)
def _slot(key: Hashable) -> _Slot:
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


def call(
    key: Hashable,
    build: Callable[[], Callable],
    args: Sequence,
    placement: Any,
    hasty: bool = False,
) -> Any:
    """Run the function that `build` returns, compiling it unless `key` has been seen.

    `key` must determine the function, its arguments' shapes and their `placement`, which is a
    device or else a sharding for each argument. If `hasty`, compile time matters more than speed.
    """
    slot = _slot(key)
    if slot.kernel is None:
        with slot.lock, tracing():
            if slot.kernel is None:
                start = time.perf_counter()
                slot.kernel = _compile(build(), args, placement, hasty)
                compile_time.seconds += time.perf_counter() - start
    with float64():
        return slot.kernel(*args)


def _compile(function: Callable, args: Sequence, placement: Any, hasty: bool) -> Any:
    if isinstance(placement, tuple):
        return jax.jit(function, in_shardings=placement).lower(*args).compile()
    sharding = jax.sharding.SingleDeviceSharding(placement)
    options: dict[str, Any] = {}
    if placement.platform == "cpu":
        options = _cpu_options() | (_HASTE if hasty else {})
        function = _as_one_function(function, args)
    jitted = jax.jit(function, in_shardings=sharding, out_shardings=sharding)
    return jitted.lower(*args).compile(options)


def _as_one_function(function: Callable, args: Sequence) -> Callable:
    """Have LLVM compile the loops too. Otherwise XLA schedules each operation in them as a task."""

    @jax.jit
    def whole(*args: Any) -> Any:
        # XLA aborts on such a function if it leaves an argument unread.
        return function(*args), sum(leaf.ravel()[0] for leaf in jax.tree.leaves(args))

    if any(map(_RUNTIME_CALLS.search, primitives(whole.trace(*args).jaxpr))):
        return lambda *args: whole(*args)[0]
    marked = partial(set_xla_metadata, xla_cpu_small_call="true", inlineable="false")
    return lambda *args: jax.lax.optimization_barrier(marked(whole(*args)))[0]


def primitives(jaxpr: Any) -> set[str]:
    names = {eqn.primitive.name for eqn in jaxpr.eqns}
    inner = {id(sub): sub for eqn in jaxpr.eqns for sub in jaxprs_in_params(eqn.params)}
    return names.union(*map(primitives, inner.values()))


@lru_cache
def _cpu_options() -> dict[str, Any]:
    options: dict[str, Any] = {
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_experimental_ynn_fusion_type": "",
    }
    if jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    # XLA's options come and go between releases, and none of these changes a result.
    return options if jax.__version_info__ < (0, 11) or jax.__version_info__[:2] == (0, 12) else {}
