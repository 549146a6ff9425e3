"""Frozen dataclasses, and those whose arrays have an entry for each lane.

A lane is one minimisation: a curve of a batch, a group, a candidate start or a resample.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Self, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

A = TypeVar("A", np.ndarray, Array)  # on the host, or inside a kernel
Kind = TypeVar("Kind")
LaneIndex: TypeAlias = np.ndarray | slice
_GATHERED = 4096  # lanes; fewer leave a device no sooner
_item: Callable = np.ndarray.item


def namespace(array: np.ndarray | Array) -> ModuleType:
    return np if isinstance(array, np.ndarray | np.generic) else jnp


def unbox(*arrays: np.ndarray) -> Iterable[np.ndarray]:
    """Arrays with a number for each lane. A lone lane's become Python's, which are far quicker.

    Comparisons, `&`, `|` and `*` serve both alike. `~` and division by zero do not.
    """
    return map(_item, arrays) if len(arrays[0]) == 1 else arrays


def box(values: np.ndarray | float) -> np.ndarray:
    """The inverse of `unbox`."""
    return np.array(values, ndmin=1, copy=None)


def is_any(marks: np.ndarray | int) -> bool:
    """Whether any lane is marked, boxed or not."""
    return bool(marks if getattr(marks, "size", 1) == 1 else np.count_nonzero(marks))


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(kind: type[Kind]) -> type[Kind]:
    """A dataclass that every fit makes. Only the type checker holds it frozen, which is free."""
    return dataclass(unsafe_hash=True)(kind)


class Record:
    """The base of a frozen dataclass."""

    def but(self, **changes: object) -> Self:
        """`dataclasses.replace` at a tenth of its cost, which a small fit would feel."""
        copy = object.__new__(type(self))
        object.__setattr__(copy, "__dict__", self.__dict__ | changes)
        return copy


class Lanes(Record):
    """Each field is None, or has the lanes as its first axis: one entry, if they all share it."""

    def map(self, function: Callable) -> Self:
        return self.but(**{name: function(a) for name, a in vars(self).items() if a is not None})

    def take(self, lanes: LaneIndex) -> Self:
        return self.map(lambda array: take(array, lanes))

    def put(self, lanes: np.ndarray, part: Self) -> Self:
        """With these lanes replaced. A field is kept only if both have it, in the same shape."""

        def merged(whole: np.ndarray | None, some: np.ndarray | None) -> np.ndarray | None:
            if whole is not None and len(whole) == len(lanes) == 1:
                return some
            if whole is None or some is None or whole.shape[1:] != some.shape[1:]:
                return None
            whole = whole.astype(np.result_type(whole, some))
            whole[lanes] = some
            return whole

        return self.but(**{name: merged(a, vars(part)[name]) for name, a in vars(self).items()})

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """All their lanes, in order. A field is kept only if all have it, in the same shape."""

        def together(arrays: list[np.ndarray]) -> np.ndarray | None:
            alike = all(a is not None and a.shape[1:] == arrays[0].shape[1:] for a in arrays)
            return np.concatenate(arrays) if alike else None

        if len(parts) == 1:
            return parts[0]
        fields = {name: together([vars(part)[name] for part in parts]) for name in vars(parts[0])}
        return parts[0].but(**fields)


def alike(keys: np.ndarray) -> list[np.ndarray]:
    """The lanes, in sets that have equal rows of `keys`."""
    if (keys == keys[0]).all():
        return [np.arange(len(keys))]
    kinds = np.unique(keys, axis=0, return_inverse=True)[1]
    return [np.flatnonzero(kinds == kind) for kind in range(int(np.max(kinds)) + 1)]


def take(array: np.ndarray, lanes: LaneIndex) -> np.ndarray:
    """Some lanes of an array, which stays as it is if they all share it."""
    if len(array) == 1:
        return array
    if isinstance(lanes, slice):
        return array[lanes]
    if type(array) is type(lanes) is np.ndarray and array.flags.c_contiguous and lanes.dtype == int:
        return array.take(lanes, 0)  # several times as fast as indexing, for short rows
    if isinstance(array, np.ndarray):
        return array[lanes]
    # Only these lanes leave a device. Their number is rounded up, as each would compile a gather.
    with jax.enable_x64(True):
        padded = np.resize(lanes, max(1 << len(lanes).bit_length(), min(len(array), _GATHERED)))
        return np.asarray(array[padded])[: len(lanes)]
