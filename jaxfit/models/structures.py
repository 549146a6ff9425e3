"""The layout of one parameter: a number, an array, or a pytree of them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from numbers import Real
from typing import Any

import jax
import numpy as np

from jaxfit.errors import InputError
from jaxfit.tracing.calls import Shape


@dataclass(frozen=True)
class Tensor:
    """A number or an array. Its leaves are the arrays that a traced function takes for it."""

    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def leaf_shapes(self) -> tuple[Shape, ...]:
        return (self.shape,)

    def labels(self, name: str) -> list[str]:
        return [f"{name}{list(index) or ''}" for index in np.ndindex(self.shape)]

    def from_leaves(self, leaves: Iterator[object]) -> Any:
        return next(leaves)

    def leaves(self, value: object) -> list[Any]:
        return [value]

    def flat(self, value: object, blank: float) -> np.ndarray:
        return np.asarray(blank if value is None else value, float)

    def built(self, entries: Any) -> Any:
        return entries.reshape(entries.shape[:-1] + self.shape)

    def owned(self, entries: np.ndarray) -> Any:
        return entries.reshape(self.shape).copy() if self.shape else entries.item()


@dataclass(frozen=True, eq=False)
class Tree:
    """A pytree, whose numeric leaves are fitted. The others, such as activations, are kept."""

    definition: Any  # JAX's description of its nodes
    paths: tuple[tuple, ...]
    slots: tuple[Any, ...]  # for each leaf, a Tensor or else the value that is kept

    def __hash__(self) -> int:
        return hash((self.paths, self.leaf_shapes))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Tree) or self.definition != other.definition:
            return False
        return all(
            a is b or np.array_equal(a, b) for a, b in zip(self.slots, other.slots, strict=True)
        )

    @property
    def _fitted(self) -> dict[tuple, Tensor]:
        pairs = zip(self.paths, self.slots, strict=True)
        return {path: slot for path, slot in pairs if isinstance(slot, Tensor)}

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.leaf_shapes))

    @property
    def shape(self) -> Shape:
        return (self.size,)

    @property
    def leaf_shapes(self) -> tuple[Shape, ...]:
        return tuple(slot.shape for slot in self.slots if isinstance(slot, Tensor))

    def labels(self, name: str) -> list[str]:
        pairs = self._fitted.items()
        return [label for path, leaf in pairs for label in leaf.labels(name + _spelt(path))]

    def from_leaves(self, leaves: Iterator[object]) -> Any:
        filled = [next(leaves) if isinstance(slot, Tensor) else slot for slot in self.slots]
        return jax.tree.unflatten(self.definition, filled)

    def leaves(self, value: object) -> list[Any]:
        """From the whole tree or a prefix of it, with None for each leaf that it leaves out."""
        fitted = self._fitted
        given = dict(
            jax.tree.leaves_with_path(
                value, lambda path, part: part is None or path in fitted, is_leaf_takes_path=True
            )
        )
        known = {path[:depth] for path in self.paths for depth in range(len(path) + 1)}
        for path, part in given.items():
            if part is not None and path not in known:
                raise InputError(f"The parameter's start has no part {_spelt(path)!r}.")
        prefixes = ([path[:depth] for depth in range(len(path) + 1)] for path in fitted)
        return [next((given[p] for p in paths if p in given), None) for paths in prefixes]

    def flat(self, value: object, blank: float) -> np.ndarray:
        if isinstance(value, np.ndarray) and value.shape[-1:] == self.shape:
            return value.astype(float)
        parts = []
        for (path, leaf), part in zip(self._fitted.items(), self.leaves(value), strict=True):
            array = leaf.flat(part, blank)
            lead = array.shape[: max(array.ndim - len(leaf.shape), 0)]
            try:
                parts.append(np.broadcast_to(array, lead + leaf.shape).reshape(*lead, leaf.size))
            except ValueError:
                raise InputError(
                    f"The part {_spelt(path)!r} has the shape {array.shape}, not {leaf.shape}."
                ) from None
        lead = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
        return np.concatenate([np.broadcast_to(a, lead + a.shape[-1:]) for a in parts], -1)

    def built(self, entries: object) -> Any:
        return self.from_leaves(leaf.built(part) for leaf, part in self._cut(entries))

    def owned(self, entries: np.ndarray) -> Any:
        return self.from_leaves(leaf.owned(part) for leaf, part in self._cut(entries))

    def _cut(self, entries: Any) -> Iterator[tuple[Tensor, Any]]:
        leaves = list(self._fitted.values())
        for leaf, end in zip(leaves, accumulate(leaf.size for leaf in leaves), strict=True):
            yield leaf, entries[..., end - leaf.size : end]


Structure = Tensor | Tree
SCALAR = Tensor(())


def structure_of(start: object, lead: Shape = ()) -> Structure:
    """That of a parameter with this start, which may have a batch's `lead` axes in front."""
    if isinstance(start, float | int | None):
        return SCALAR
    if is_tensor(start):
        shape = np.shape(start)
        return Tensor(shape[len(lead) :] if shape[: len(lead)] == lead else shape)
    leaves, definition = jax.tree.flatten_with_path(start)
    fitted = _fitted_leaves(start)
    shapes = [np.shape(leaf) for (_, leaf), fit in zip(leaves, fitted, strict=True) if fit]
    if not shapes:
        raise InputError(f"The start {start!r:.60} holds no numbers to fit.")
    skip = len(lead) if all(shape[: len(lead)] == lead for shape in shapes) else 0
    slots = (
        Tensor(np.shape(leaf)[skip:]) if fit else leaf
        for (_, leaf), fit in zip(leaves, fitted, strict=True)
    )
    return Tree(definition, tuple(path for path, _ in leaves), tuple(slots))


def is_tensor(value: Any) -> bool:
    """Whether it is a number or an array, or lists of them that make one array."""
    if type(value) not in (list, tuple):
        return jax.tree_util.all_leaves([value])
    try:
        return np.asarray(value).dtype.kind in "biuf" or all(part is None for part in value)
    except ValueError:
        return False


def _fitted_leaves(tree: object) -> list[bool]:
    """In plain containers, every number. In a module with arrays, a lone number is a setting."""

    def is_whole(node: object) -> bool:
        return not isinstance(node, Mapping | Sequence) or isinstance(node, str)

    fitted = []
    for node in jax.tree.leaves(tree, is_whole):
        leaves = jax.tree.leaves(node)
        if jax.tree_util.all_leaves([node]):
            kind = np.dtype(
                getattr(node, "dtype", float if isinstance(node, Real) else object)
            ).kind
            fitted.append(kind in "iufV" and not isinstance(node, bool))
            continue
        arrays = [
            hasattr(a, "dtype") and jax.dtypes.issubdtype(a.dtype, np.floating) for a in leaves
        ]
        fitted += arrays if any(arrays) else [isinstance(leaf, float) for leaf in leaves]
    return fitted


def _spelt(path: tuple) -> str:
    parts = (f".{key.key}" if isinstance(getattr(key, "key", 0), str) else str(key) for key in path)
    return "".join(parts)
