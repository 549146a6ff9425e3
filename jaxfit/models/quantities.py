"""Formulas and functions of the parameters, for ties, priors and derived values alike."""

import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from jaxfit.errors import InputError, ModelError
from jaxfit.models.formula import Formula
from jaxfit.models.structures import Structure, Tensor, is_tensor
from jaxfit.runtime.compile import float64
from jaxfit.tracing.calls import Shape, Subject, quiet
from jaxfit.tracing.capture import Holder, key_of
from jaxfit.tracing.checked import Checked, find_curve
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.forms import SINGLE, Outputs, Region
from jaxfit.tracing.translate import namespace


@dataclass(frozen=True)
class Expression(Holder):
    """A value that follows from the parameters with these names."""

    source: Callable
    names: tuple[str, ...]
    takes_mapping: bool

    @property
    def formula(self) -> Formula | None:
        return self.source if isinstance(self.source, Formula) else None

    def __str__(self) -> str:
        name = getattr(self.source, "__name__", "function")
        return self.formula.text if self.formula else f"{name}({', '.join(self.names)})"

    def __call__(self, values: Mapping[str, object]) -> Any:
        wanted = {name: values[name] for name in self.names}
        return self.source(wanted) if self.takes_mapping else self.source(**wanted)


def expression(source: object, known: tuple[str, ...], by_name: bool = False) -> Expression:
    """Unless `by_name`, a function whose one argument isn't `known` gets a dict of them all."""
    if isinstance(source, str):
        formula = _formula(source)
        return Expression(formula, formula.names, True)
    if not callable(source):
        raise InputError(f"Give a formula or a function of the parameters, not {source!r:.40}.")
    arguments = inspect.signature(source).parameters.values()
    ordinary = [a for a in arguments if a.kind not in (a.VAR_KEYWORD, a.VAR_POSITIONAL)]
    names = tuple(a.name for a in ordinary if a.name in known or a.default is a.empty)
    if any(a.kind == a.VAR_KEYWORD for a in arguments) and not by_name:
        return Expression(source, tuple(dict.fromkeys(names + known)), False)
    if len(names) == 1 and names[0] not in known and not by_name:
        return Expression(source, known, True)
    return Expression(source, names, False)


_formula = lru_cache(maxsize=256)(Formula)


@dataclass(frozen=True)
class Arguments(Holder):
    """Gives every parameter's value, from the arrays that theta is cut into."""

    free: dict[str, Structure]
    ties: dict[str, Expression]

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(shape for part in self.free.values() for shape in part.leaf_shapes)

    @property
    def is_plain(self) -> bool:
        """Whether it runs no code of the user's."""
        no_trees = all(isinstance(part, Tensor) for part in self.free.values())
        return no_trees and all(tie.formula for tie in self.ties.values())

    def __call__(self, leaves: Sequence[object]) -> dict[str, Any]:
        remaining = iter(leaves)
        values = {name: part.from_leaves(remaining) for name, part in self.free.items()}
        for name, tie in self.ties.items():
            values[name] = tie(values)
        return values


def _as_array(value: object) -> Any:
    """A pytree's fitted leaves are laid end to end."""
    leaves = jax.tree.leaves(value)
    xp = namespace(*leaves)
    if leaves and (xp is not np or not is_tensor(value)):
        if len({np.shape(leaf) for leaf in leaves}) == 1 and type(value) in (list, tuple):
            return xp.asarray(value)
        if leaves[0] is not value:
            numbers = [a for a in leaves if getattr(a, "dtype", None) == np.float64]
            return xp.concatenate([xp.ravel(a) for a in numbers or leaves])
    return xp.asarray(value)


def _end_to_end(arguments: Arguments, wanted: list[Expression], x: object, *leaves: object) -> Any:
    values = arguments(leaves)
    parts = [_as_array(part(values)).ravel() for part in wanted]
    entries = namespace(*parts).concatenate(parts)
    if entries.dtype.kind == "c":
        raise ModelError(f"{wanted[0]} is complex. Take its real(), imag() or abs().")
    return entries[0] if len(entries) == 1 else entries


def shape_of(wanted: Expression, arguments: Arguments, theta: np.ndarray) -> Shape:
    """Found by trying it. One that fails at these values is taken to be a number."""
    leaves = Subject(wanted, SINGLE, arguments.shapes, Outputs()).split(theta)
    try:
        with quiet, np.errstate(all="ignore"), float64():
            return _as_array(wanted(arguments(leaves))).shape
    except Exception:
        return ()


class Quantity:
    """Some expressions as a curve with a row for each entry, checked wherever it is used."""

    def __init__(
        self, arguments: Arguments, wanted: list[Expression], shape: Shape, key: Hashable
    ) -> None:
        self.shape = shape
        size = math.prod(shape)
        outputs = Outputs((size,) if size > 1 else ())
        plain = arguments.is_plain and all(part.formula for part in wanted)
        function = partial(_end_to_end, arguments, wanted)
        self.x = outputs.repeated(np.zeros((1, 1)))
        self._subject = Subject(function, SINGLE, arguments.shapes, outputs, plain)
        self._key = key, key_of(wanted), outputs
        self._checked: Checked | None = None

    def values(self, theta: np.ndarray) -> np.ndarray:
        """(..., p) gives (..., *shape)."""
        return self.curve_at(theta).values(self.x, theta).reshape(theta.shape[:-1] + self.shape)

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        """(..., p) gives (..., *shape, p)."""
        columns = self.curve_at(theta).gradients(self.x, theta)[0]
        return columns.swapaxes(-1, -2).reshape(*theta.shape[:-1], *self.shape, theta.shape[-1])

    def curve_at(self, theta: np.ndarray) -> Curve:
        """A curve that agrees with the expressions at theta."""
        lanes = theta.reshape(-1, theta.shape[-1])
        if self._checked is None:
            solved = lanes[np.isfinite(lanes).all(1)]
            start = solved[0] if len(solved) else np.full(lanes.shape[1], np.nan)
            everywhere = Region(start, np.full_like(start, -np.inf), np.full_like(start, np.inf))
            self._checked = find_curve(self._subject, self._key, self.x, everywhere)
        self._checked = self._checked.verify(self.x, lanes)
        return self._checked.curve
