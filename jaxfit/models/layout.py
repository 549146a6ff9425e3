"""Which parameters a fit has, and their shapes, as `p0` and `tied` show them."""

import graphlib
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeGuard

import numpy as np

from jaxfit.errors import InputError, unknown
from jaxfit.models.parameters import ParameterMap
from jaxfit.models.quantities import Expression, expression
from jaxfit.models.structures import SCALAR, is_tensor, structure_of
from jaxfit.tracing.calls import Shape
from jaxfit.tracing.forms import Form

Names = tuple[str, ...]
_NUMBERS = frozenset({float, int, np.float64, type(None)})


def is_by_name(value: object) -> TypeGuard[Mapping]:
    """Whether it gives values by name, as a dict, a Series or a DataFrame does."""
    return hasattr(value, "keys")


def parameter_map(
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

    ties, every = ordered_ties(tied, names, form.names)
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
    ties, every = ordered_ties(dict(tied), names, predictors)
    return ParameterMap(dict.fromkeys(every, SCALAR), ties)


def ordered_ties(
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


def with_variadic(names: Names, variadic: str | None, p0: object, n_tied: int = 0) -> Names:
    """With as many `*params` as p0 shows there to be."""
    if not variadic or p0 is None:
        return names
    if is_by_name(p0):
        return names + tuple(n for n in dict(p0) if n not in names and n.startswith(variadic))
    return names + tuple(f"{variadic}{i}" for i in range(_count_starts(p0) + n_tied - len(names)))


def packed_start(name: str, p0: object, lead: Shape) -> object:
    """By name, if p0 is the whole of a function's one parameter, as in f(x, p)."""
    length = _count_starts(p0)
    return {name: np.zeros(length)} if length > 1 and (length,) != lead and is_tensor(p0) else p0


def _count_starts(p0: object) -> int:
    return len(p0) if isinstance(p0, list | tuple) else (1, *np.asarray(p0).shape)[-1]
