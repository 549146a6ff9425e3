"""The lanes that a quick pass leaves in doubt, pooled from many slabs.

A closer look costs milliseconds however few lanes it is for, which is as much as a whole slab.
"""

import threading
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from jaxfit.pipeline.tasks import Task
from jaxfit.problem.problem import Block

_WORTH_A_LOOK = 1 / 32  # of a slab


class Stragglers(NamedTuple):
    task: Task
    places: np.ndarray  # (axes, lanes): where in the batch they are


class Pool:
    """Any thread may add to it."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, list[Stragglers]] = {}
        self._lock = threading.Lock()

    def add(self, some: Stragglers, slab: int) -> list[Stragglers]:
        """Gives back all those like them, once there are enough for slabs of this size."""
        problem = some.task.problem
        arrays = (a for block in problem.blocks for a in vars(block.data).values())
        kind = (id(problem.curve), *(a if a is None else a.shape[1:] for a in arrays))
        with self._lock:
            alike = self._waiting.setdefault(kind, [])
            alike.append(some)
            is_due = sum(len(each.task.start) for each in alike) >= _WORTH_A_LOOK * slab
            # Lanes can't differ in how they are whitened.
            if not is_due and not problem.measured.is_correlated:
                return []
            del self._waiting[kind]
        return [_join(alike)]

    def rest(self) -> list[Stragglers]:
        return list(map(_join, self._waiting.values()))


def _join(alike: Sequence[Stragglers]) -> Stragglers:
    if len(alike) == 1:
        return alike[0]
    problems, starts = [s.task.problem for s in alike], [s.task.start for s in alike]

    def together(arrays: Sequence[np.ndarray], may_share: bool = True) -> np.ndarray:
        if may_share and all(len(a) == 1 and np.array_equal(a, arrays[0]) for a in arrays):
            return arrays[0]
        pairs = zip(arrays, starts, strict=True)
        return np.concatenate([np.broadcast_to(a, (len(s), *a.shape[1:])) for a, s in pairs])

    def block(each: Sequence[Block]) -> Block:
        names = [name for name, array in vars(each[0].data).items() if array is not None]
        arrays = {n: together([getattr(b.data, n) for b in each], n != "y") for n in names}
        return each[0].but(data=each[0].data.but(**arrays))

    measured, *priors = map(block, zip(*(problem.blocks for problem in problems), strict=True))
    problem = problems[0].but(
        measured=measured,
        priors=priors[0] if priors else None,
        lower=together([problem.lower for problem in problems]),
        upper=together([problem.upper for problem in problems]),
    )
    task = alike[0].task.but(problem=problem, start=np.concatenate(starts))
    return Stragglers(task, np.hstack([some.places for some in alike]))
