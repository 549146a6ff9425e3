"""Named values, arrays and pytrees, to and from the flat vector theta."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.errors import InputError, unknown
from jaxfit.models.pickling import Sealed
from jaxfit.models.quantities import Arguments, Expression, Quantity, expression, shape_of
from jaxfit.models.structures import SCALAR, Structure, Tensor
from jaxfit.tracing.calls import Shape
from jaxfit.tracing.capture import Key, key_of
from jaxfit.tracing.copying import frozen
from jaxfit.tracing.curve import Curve


class ParameterMap(Sealed):
    """theta holds the parameters that aren't tied, end to end. What is reported holds them all."""

    def __init__(
        self,
        structures: Mapping[str, Structure],
        ties: Mapping[str, Expression] | None = None,
        near: Mapping[str, float] | None = None,
    ) -> None:
        """Each tie comes after those that it uses. `near` has values to try them at."""
        ties, self._near = dict(ties or {}), dict(near or {})
        free = {name: part for name, part in structures.items() if name not in ties}
        if not free:
            raise InputError("Every parameter is tied, which leaves none to fit.")
        self.key: Hashable = Key(*structures.items(), key_of(ties))
        self.tied: dict[str, Expression] = frozen(ties)
        self.arguments = Arguments(free, self.tied)
        self.names, self.free_names = tuple(structures), tuple(free)
        self.slices = _end_to_end(free)
        self.size = sum(part.size for part in free.values())
        self.shapes = {name: part.shape for name, part in free.items()}
        self._given, self._structures = dict(structures), dict(structures)
        for name, tie in self.tied.items():
            if tie.formula is None or any(self._structures[n] != SCALAR for n in tie.names):
                self._structures[name] = Tensor(self._shape_of(tie, self._start()))
        self._reported = _end_to_end(self._structures)
        self.all_scalar = all(part == SCALAR for part in self._structures.values())
        self.is_plain = self.all_scalar and self.arguments.is_plain

    def ingredients(self) -> tuple:
        return self._given, self.tied, self._near

    @cached_property
    def labels(self) -> list[str]:
        """A name for each reported entry."""
        return [label for name, part in self._structures.items() for label in part.labels(name)]

    @cached_property
    def free_labels(self) -> list[str]:
        """A name for each entry of theta."""
        return [label for name in self.free_names for label in self._structures[name].labels(name)]

    @cached_property
    def positions(self) -> np.ndarray:
        """For each reported entry, its place in theta, or -1 if it is tied."""
        positions = np.full(sum(part.size for part in self._structures.values()), -1)
        for name, where in self.slices.items():
            positions[self._reported[name]] = np.arange(where.start, where.stop)
        return positions

    @cached_property
    def entries(self) -> np.ndarray:
        """For each entry of theta, its place among those that are reported."""
        return np.flatnonzero(self.positions >= 0)

    def flat(self, name: str, value: object, blank: float = np.nan) -> np.ndarray:
        """A user's value as an array. A pytree's is flat, and `blank` in what it leaves out."""
        return self._structures[name].flat(value, blank)

    def split(self, values: np.ndarray | jax.Array) -> dict[str, Any]:
        """Reported entries by name. Any leading axes stay in front."""
        pairs = self._structures.items()
        return {name: part.built(values[..., self._reported[name]]) for name, part in pairs}

    def named(self, values: np.ndarray) -> dict[str, Any]:
        """One fit's reported entries by name, as Python floats and arrays of their own."""
        if self.all_scalar:
            return dict(zip(self.names, values.tolist(), strict=True))
        pairs = self._structures.items()
        return {name: part.owned(values[self._reported[name]]) for name, part in pairs}

    def packed(self, params: Mapping[str, object]) -> jax.Array:
        """theta, from a dict like `named` gives. JAX can trace this."""
        for name in params.keys() - set(self.names):
            raise unknown("parameter", name, self.names)
        if missing := [name for name in self.free_names if name not in params]:
            raise InputError(f"There is no value for {', '.join(missing)}.")
        leaves = [leaf for n in self.free_names for leaf in self._structures[n].leaves(params[n])]
        pairs = zip(leaves, self.arguments.shapes, strict=True)
        return jnp.concatenate(
            [jnp.broadcast_to(jnp.asarray(a, float), s).ravel() for a, s in pairs]
        )

    def expanded(self, theta: np.ndarray) -> np.ndarray:
        """(..., p) as the reported entries, (..., m)."""
        if not self.tied:
            return theta
        values = theta[..., self.positions]
        values[..., self.positions < 0] = self._tied_entries.values(theta)
        return values

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        """The derivatives of `expanded`, (..., m, p)."""
        rows = np.zeros((*theta.shape[:-1], len(self.positions), self.size))
        rows[..., self.positions >= 0, :] = np.eye(self.size)
        if self.tied:
            rows[..., self.positions < 0, :] = self._tied_entries.jacobian(theta)
        return rows

    def quantity(self, source: object, near: np.ndarray | None = None) -> Quantity:
        """A formula or function of the parameters. Its shape is found by trying it at `near`."""
        wanted = self._expression(source)
        theta = self._start() if near is None else near
        return self._quantity([wanted], self._shape_of(wanted, theta))

    def prior_curve(self, keys: Sequence[object]) -> tuple[Curve, np.ndarray, list[Shape]]:
        """One curve whose rows are these quantities end to end, its x, and the shape of each."""
        wanted = [self._expression(key) for key in keys]
        shapes = [self._shape_of(part, self._start()) for part in wanted]
        quantity = self._quantity(wanted, (sum(map(math.prod, shapes)),))
        return quantity.curve_at(self._start()), quantity.x, shapes

    @cached_property
    def _tied_entries(self) -> Quantity:
        wanted = [self._expression(name) for name in self.names if name in self.tied]
        return self._quantity(wanted, (int((self.positions < 0).sum()),))

    def _quantity(self, wanted: list[Expression], shape: Shape) -> Quantity:
        return Quantity(self.arguments, wanted, shape, self.key)

    def _expression(self, source: object) -> Expression:
        wanted = expression(source, self.names)
        for name in wanted.names:
            if name not in self.names:
                raise unknown("parameter", name, self.names)
        return wanted

    def _shape_of(self, wanted: Expression, theta: np.ndarray) -> Shape:
        if wanted.formula and all(self._structures[name] == SCALAR for name in wanted.names):
            return ()
        return shape_of(wanted, self.arguments, theta)

    def _start(self) -> np.ndarray:
        theta = np.linspace(1, 1.5, self.size)
        for name in self._near.keys() & self.slices.keys():
            theta[self.slices[name]] = self._near[name]
        return theta


def _end_to_end(structures: Mapping[str, Structure]) -> dict[str, slice]:
    ends = [0, *accumulate(part.size for part in structures.values())]
    return {name: slice(*ends[i : i + 2]) for i, name in enumerate(structures)}
