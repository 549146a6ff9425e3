"""Spreading slabs of work over the cores, with a progress bar and a prompt Ctrl-C."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

import jax

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Worker(threading.local):
    cancelled: threading.Event | None = None


_worker = _Worker()


@lru_cache(1)
def _find_libraries(modules: int) -> "ThreadpoolController | None":
    """The search takes a millisecond, so it is done again only once more has been imported."""
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError:  # A checkout runs on a machine that has only JAX.
        return None
    return ThreadpoolController()


class Overlapping:
    """A setting of the whole process, which the first thread in makes and the last out undoes.

    It is made again on top if `version()` has changed meanwhile.
    """

    def __init__(
        self, setting: Callable[[], AbstractContextManager], version: Callable[[], int] = int
    ) -> None:
        self._setting, self._version, self._held = setting, version, ExitStack()
        self._inside, self._made, self._lock = 0, 0, threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))

    def __enter__(self) -> None:
        with self._lock:
            if (version := self._version()) != self._made or not self._inside:
                self._held.enter_context(self._setting())
            self._inside, self._made = self._inside + 1, version

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._held.close()


def _limit_blas() -> AbstractContextManager:
    """BLAS's own threads spin between small products, and so take the cores from ours."""
    libraries = _find_libraries(len(sys.modules))
    return libraries.limit(limits=1, user_api="blas") if libraries else nullcontext()


# SciPy brings a BLAS of its own, which any import may load.
one_blas_thread = Overlapping(_limit_blas, lambda: len(sys.modules))


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def stop_if_cancelled() -> None:
    """In a worker, raise if its caller has stopped waiting, as after a Ctrl-C."""
    if _worker.cancelled is not None and _worker.cancelled.is_set():
        raise CancelledError


def in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """Like `map`. Only a few items are under way at once, so memory stays level."""
    if workers <= 1 or _worker.cancelled is not None:
        yield from map(function, items)
        return
    cancelled, device = threading.Event(), jax.default_device.value

    def on_device(item: Item) -> Result:
        with jax.default_device(device):  # JAX's settings are each thread's own.
            return function(item)

    name = f"jaxfit-{id(cancelled):x}"
    pool = ThreadPoolExecutor(workers, name, setattr, (_worker, "cancelled", cancelled))
    pending: deque[Future] = deque()
    try:
        for item in items:
            pending.append(pool.submit(on_device, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)
        for thread in threading.enumerate():  # A Ctrl-C can hide a starting thread from its pool.
            if thread.name.startswith(name) and thread.is_alive():
                thread.join()


@contextmanager
def progress_bar(total: int, wanted: bool | None) -> Generator[Callable[[int], object]]:
    """Yields the function that advances it. By default it shows only for long, watched work."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if wanted is None else wanted):
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(
        total=total, unit=" fits", unit_scale=True, delay=0 if wanted else 2, leave=False
    ) as bar:
        yield bar.update
