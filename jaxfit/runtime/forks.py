"""A forked process inherits XLA without its threads, and would wait on them for ever."""

import os

import jax

_COMPILING = "/jax/core/compile/backend_compile_duration"
_owner: list[int] = []  # the process that XLA's threads are in, once there is one


def claim_xla() -> None:
    """Call before XLA is used. It raises where XLA would hang."""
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
