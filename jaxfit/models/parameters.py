"""Named values, arrays and pytrees, to and from the flat vector theta."""

import graphlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from types import MappingProxyType
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.errors import InputError, unknown
from jaxfit.models.pickling import Sealed
from jaxfit.models.quantities import Arguments, Expression, Quantity, expression, shape_of
from jaxfit.models.structures import SCALAR, Structure, Tensor, is_tensor, structure_of
from jaxfit.tracing.calls import Shape
from jaxfit.tracing.capture import Key, freeze, key_of
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.forms import Form

Names = tuple[str, ...]
_NUMBERS = frozenset({float, int, np.float64, type(None)})


class ParameterMap(Sealed):
    """theta holds the parameters that aren't tied, end to end. What is reported holds them all."""

    log: tuple[str, ...] = ()  # those of which theta holds the logarithm
    covariates: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    n_covariates = 0  # rows of x, after the predictors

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
        self.tied: dict[str, Expression] = freeze(ties)
        self.arguments = Arguments(free, self.tied)
        self.names, self.free_names = tuple(structures), tuple(free)
        self.slices = _end_to_end(free)
        self.size = sum(part.size for part in free.values())
        self.is_log = np.zeros(self.size, bool)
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

    @property
    def plain(self) -> "ParameterMap":
        """With no log scales or covariates."""
        return self

    def bind(self, function: Callable, names: tuple[str, ...], form: Form) -> tuple[Callable, Form]:
        """A function of x and these parameters, as one of x and the arrays that theta is cut into.

        With it comes the form that it takes x in.
        """
        return partial(_call_by_name, function, names, self.arguments), form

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

    def pack(self, params: Mapping[str, object]) -> jax.Array:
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

    def to_own_units(self, theta: np.ndarray) -> np.ndarray:
        """(..., p), with no entry on a log scale."""
        return _apply_where(np.exp, theta, self.is_log) if self.log else theta

    def to_theta(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `to_own_units`. Zero gives minus infinity, and less gives NaN."""
        return _apply_where(np.log, values, self.is_log) if self.log else values

    def report(self, entries: np.ndarray) -> np.ndarray:
        """Values or limits, (..., m), in their own units. Until then all are on theta's scales."""
        return _apply_where(np.exp, entries, self._is_log_entry) if self.log else entries

    def report_errors(self, errors: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """Likewise the standard errors of these values, by the delta method."""
        if not self.log:
            return errors
        is_scaled = self._is_log_entry & np.isfinite(errors)
        return errors * np.where(is_scaled, self.report(entries), 1)

    def report_by_name(self, theta: np.ndarray) -> dict[str, Any]:
        """One fit's parameters."""
        return self.named(self.report(self.expand(theta)))

    @cached_property
    def _is_log_entry(self) -> np.ndarray:
        return np.append(self.is_log, False)[self.positions]

    def expand(self, theta: np.ndarray) -> np.ndarray:
        """(..., p) as the reported entries, (..., m), but with any logarithms kept."""
        if not self.tied:
            return theta
        values = theta[..., self.positions]
        values[..., self.positions < 0] = self._tied_entries.values(theta)
        return values

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        """The derivatives of `expand`, (..., m, p)."""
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


@np.errstate(all="ignore")
def _apply_where(function: np.ufunc, values: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    return np.where(chosen, function(np.where(chosen, values, 1)), values)


def _call_by_name(
    function: Callable, names: tuple[str, ...], arguments: Arguments, x: object, *leaves: object
) -> object:
    values = arguments(leaves)
    return function(x, *(values[name] for name in names))


def _end_to_end(structures: Mapping[str, Structure]) -> dict[str, slice]:
    ends = [0, *accumulate(part.size for part in structures.values())]
    return {name: slice(*ends[i : i + 2]) for i, name in enumerate(structures)}


def is_by_name(value: object) -> TypeGuard[Mapping]:
    """Whether it gives values by name, as a dict, a Series or a DataFrame does."""
    return hasattr(value, "keys")


def map_parameters(
    names: Names,
    form: Form,
    defaults: Mapping[str, object],
    p0: object,
    lead: Shape,
    tied: Mapping[str, object] | None,
) -> ParameterMap:
    """For a model with these parameters. A name that only a tie uses is a new one."""
    if tied is not None and not isinstance(tied, Mapping):
        raise InputError('tied maps names to formulas, as in {"mu_2": "mu_1 + 1.18"}.')
    tied, by_name = tied or {}, dict(p0) if is_by_name(p0) else {}
    in_order = p0 if isinstance(p0, list | tuple) else ()
    is_simple = _NUMBERS.issuperset(map(type, (*by_name.values(), *in_order, *defaults.values())))
    if is_simple and {str}.issuperset(map(type, tied.values())):
        return _map_scalars(names, form.names, tuple(tied.items()))

    ties, every = order_ties(tied, names, form.names)
    # In a list, an array holds a start for each curve.
    trees = zip((name for name in every if name not in ties), in_order, strict=False)
    starts = by_name | {name: start for name, start in trees if not is_tensor(start)}
    structures = {name: structure_of(start) for name, start in defaults.items()}
    structures |= {name: structure_of(starts[name], lead) for name in starts.keys() & set(every)}
    near = {name: start for name, start in starts.items() if isinstance(start, float | int)}
    return ParameterMap({name: structures.get(name, SCALAR) for name in every}, ties, near)


@lru_cache(maxsize=256)
def _map_scalars(
    names: Names, predictors: Names, tied: tuple[tuple[str, str], ...]
) -> ParameterMap:
    ties, every = order_ties(dict(tied), names, predictors)
    return ParameterMap(dict.fromkeys(every, SCALAR), ties)


def order_ties(
    tied: Mapping[str, object], names: Names, predictors: Names
) -> tuple[dict[str, Expression], Names]:
    """The ties, each after those that it uses, and the names with any new ones."""
    ties = {}
    for name, source in tied.items():
        if not isinstance(source, str) and not callable(source):
            raise InputError(
                f"The tie for {name} must be a formula or a function, not {source!r:.40}. "
                "To hold a parameter at a number, use fixed=."
            )
        ties[name] = expression(source, (*names, *tied), by_name=True)
    every = tuple(dict.fromkeys([*names, *(name for tie in ties.values() for name in tie.names)]))
    for name in ties.keys() - set(every):
        raise unknown("tied parameter", name, names)
    for name in {"x", *predictors}.intersection(every[len(names) :]):
        raise InputError(f"A tie can use only parameters, and {name} is a predictor.")
    try:
        sorter = graphlib.TopologicalSorter({name: tie.names for name, tie in ties.items()})
        ties = {name: ties[name] for name in sorter.static_order() if name in ties}
    except graphlib.CycleError as error:
        cycle = " -> ".join(reversed(error.args[1]))
        raise InputError(f"The ties form a cycle: {cycle}. Leave one of them free.") from None
    return ties, every


def add_variadic(names: Names, variadic: str | None, p0: object, n_tied: int = 0) -> Names:
    """With as many `*params` as p0 shows there to be."""
    if not variadic or p0 is None:
        return names
    if is_by_name(p0):
        return names + tuple(n for n in dict(p0) if n not in names and n.startswith(variadic))
    return names + tuple(f"{variadic}{i}" for i in range(_count_starts(p0) + n_tied - len(names)))


def name_packed_start(name: str, p0: object, lead: Shape) -> object:
    """By name, if p0 is the whole of a function's one parameter, as in f(x, p)."""
    length = _count_starts(p0)
    return {name: np.zeros(length)} if length > 1 and (length,) != lead and is_tensor(p0) else p0


def _count_starts(p0: object) -> int:
    return len(p0) if isinstance(p0, list | tuple) else (1, *np.asarray(p0).shape)[-1]
