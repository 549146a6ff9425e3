"""Turning a program's array operations into scalar nodes."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxfit.tracing.complexes import COMPLEX, Complex
from jaxfit.tracing.jaxprs import NotAGraphError, Variable, kind_of, name_of
from jaxfit.tracing.nodes import Entry, Node, divide, make, power, where
from jaxfit.tracing.operations import ELEMENTWISE, IDENTITIES, INDEXINGS, REARRANGEMENTS, REDUCTIONS

Scalar = Entry | Complex
Places: TypeAlias = np.ndarray  # for each row of a graph, the flat index of one entry of an array
_MOST_ENTRIES = 6000  # about 3,000 nodes; a larger graph would take too long to compile
_MOST_INDICES = 256


def _round(x: Entry, to_even: bool) -> Entry:
    low = make("floor", x)
    is_odd = make("ne", make("floor", low * 0.5), low * 0.5)
    tie_rises = is_odd if to_even else make("gt", x, 0.0)
    is_tie, rises = make("eq", x - low, 0.5), make("gt", x - low, 0.5)
    return where(make("or", rises, make("and", is_tie, tie_rises)), low + 1.0, low)


# Primitives that aren't nodes as they stand.
_COMPOSITES: dict[str, Callable[..., Entry]] = {
    "div": divide,
    "pow": power,
    "integer_pow": power,
    "square": lambda a: a * a,
    "one_minus_square": lambda a: (1.0 - a) * (1.0 + a),
    "add_any": lambda a, b: a + b,
    "log2": lambda a: make("log", a) * (1 / np.log(2).item()),
    "clamp": lambda low, a, high: make("min", make("max", a, low), high),
    "xor": lambda a, b: make("and", make("or", a, b), make("not", make("and", a, b))),
    "round": _round,
    "exp_neg_sq": lambda a: make("exp", -(a * a)),
    "polynomial": lambda x, *terms: reduce(lambda total, term: total * x + term, terms[::-1]),
}
_LAST_OPERAND = {"integer_pow": "y", "round": "rounding_method"}  # is this parameter
_BETTER = {"argmax": "gt", "argmin": "lt"}


class Builder:
    """Finds the scalar expression for some entries of an array, working back from the result.

    This one serves a program of one row. Whatever it can't express goes to `beyond`.
    """

    most_terms = 128  # of a sum that is written out

    def __init__(self) -> None:
        self._found: dict[tuple[Variable, bytes], Scalar] = {}
        self._sources: dict[Variable, np.ndarray] = {}

    def entry(self, value: Variable, places: Places) -> Scalar:
        """The expression that gives these entries, one on each row."""
        if (key := (value, places.tobytes())) not in self._found:
            if len(self._found) > _MOST_ENTRIES:
                raise NotAGraphError
            found = self._expression(value, places)
            self._found[key] = self.beyond(value, places) if found is None else found
        return self._found[key]

    def beyond(self, value: Variable, places: Places) -> Scalar:
        """An entry that no scalar operation gives."""
        if value.name != "x":
            raise NotAGraphError
        return Node("x", places.item())

    def choice(self, which: np.ndarray, option: Callable[[int], Scalar]) -> Scalar:
        """On each row, the option with that row's number."""
        return option(which.item())

    def _expression(self, value: Variable, places: Places) -> Scalar | None:
        name, args = value.name, value.args
        if name == "theta":
            return self.choice(places, lambda i: Node("theta", value.position + i))
        if name == "constant" and value.kind in "biufc":
            return _constant(np.asarray(value.array).flat[places])
        if name == "iota":
            return _constant(np.unravel_index(places, value.shape)[value.eqn.params["dimension"]])
        if name in REARRANGEMENTS or name in INDEXINGS:
            return self._rearrange(value, places)
        if name == "cumsum":
            return self._running_sum(value, places)
        if name in REDUCTIONS or name in ("dot_general", *_BETTER):
            terms = index_terms(value, places)
            count = terms[0].shape[1]
            return self.fold(value, terms) if 0 < count <= self.most_terms else None
        if not _is_scalar_operation(value):
            return None
        operands = [self.entry(arg, _broadcast(arg, value, places)) for arg in args]
        if name == "surrogate":
            return apply_scalar(name, *operands)
        return apply_equation(value.eqn, operands)

    def _rearrange(self, value: Variable, places: Places) -> Scalar | None:
        arrays = value.args[:1] if value.name in INDEXINGS else value.args
        starts = np.cumsum([0, *(array.size for array in arrays)])
        if value not in self._sources:
            numbered = [_places_in(a) + start for a, start in zip(arrays, starts, strict=False)]
            indices = [self._integers(arg) for arg in value.args[len(arrays) :]]
            if any(index is None for index in indices):
                return None
            params = {name: _on_one_row(param) for name, param in value.eqn.params.items()}
            result = (REARRANGEMENTS | INDEXINGS)[value.name](*numbered, *indices, **params)
            if result is None:
                return None
            several = value.eqn.primitive.multiple_results
            self._sources[value] = result[value.position] if several else result
        sources = self._sources[value].flat[places]
        if len(arrays) == 1:
            return self.entry(arrays[0], sources)
        which = np.searchsorted(starts, sources, "right") - 1

        def option(i: int) -> Scalar:  # other rows repeat one of its own
            own = np.where(which == i, sources, sources[np.argmax(which == i)])
            return self.entry(value.args[i], own - starts[i])

        return self.choice(which, option)

    def _integers(self, value: Variable) -> np.ndarray | None:
        """A small constant array."""
        if value.on_x or value.on_theta or value.size > _MOST_INDICES:
            return None
        numbers = [self.entry(value, np.array([i])) for i in range(value.size)]
        if not all(isinstance(number, float) for number in numbers):
            return None
        return np.array(numbers, int).reshape(value.shape)

    def term(self, value: Variable, places: Sequence[Places]) -> Scalar:
        """One term of a reduction or a matrix product, from its places in each operand."""
        first, *others = map(self.entry, value.args, places)
        return apply_scalar("mul", first, *others) if others else first

    def fold(self, value: Variable, terms: list[np.ndarray]) -> Scalar:
        """A reduction or a matrix product, written out term by term."""
        each = (self.term(value, places) for places in zip(*(t.T for t in terms), strict=True))
        if value.name not in _BETTER:
            return reduce(partial(apply_scalar, REDUCTIONS.get(value.name, "add")), each)
        best, *others = (_convert(term, value.args[0].kind, "f") for term in each)
        index: Entry = 0.0
        for i, term in enumerate(others, 1):
            is_better = apply_scalar(_BETTER[value.name], term, best)
            index = where(is_better, float(i), index)
            best = apply_scalar("select_n", is_better, best, term)
        return index

    def _running_sum(self, value: Variable, places: Places) -> Scalar | None:
        axis = value.eqn.params["axis"]
        length, stride = value.shape[axis], math.prod(value.shape[axis + 1 :])
        along = places // stride % length

        def up_to(last: int) -> Scalar:
            span = range(last, length) if value.eqn.params["reverse"] else range(last + 1)
            terms = (self.entry(value.args[0], places + (i - along) * stride) for i in span)
            return reduce(partial(apply_scalar, "add"), terms)

        return self.choice(along, up_to) if length <= self.most_terms else None


def index_terms(value: Variable, places: Places) -> list[np.ndarray]:
    """For each operand of a reduction or a matrix product, the places of the (rows, terms)."""

    def grouped(arg: Variable, batch: Sequence[int], summed: Sequence[int]) -> np.ndarray:
        free = [axis for axis in range(len(arg.shape)) if axis not in (*batch, *summed)]
        sizes = [int(np.prod([arg.shape[a] for a in axes])) for axes in (batch, free, summed)]
        return _places_in(arg).transpose(*batch, *free, *summed).reshape(sizes)

    if value.name != "dot_general":
        return [grouped(value.args[0], (), value.eqn.params["axes"])[0, places]]
    summed, batch = value.eqn.params["dimension_numbers"]
    left, right = map(grouped, value.args, batch, summed)
    layer, row, column = np.unravel_index(places, (*left.shape[:2], right.shape[1]))
    return [left[layer, row], right[layer, column]]


def apply_equation(eqn: JaxprEqn, operands: list) -> Any:
    """An elementwise equation, on real or complex scalars."""
    name, before, after = name_of(eqn), kind_of(eqn.invars[0]), kind_of(eqn.outvars[0])
    if name in _LAST_OPERAND:
        return apply_scalar(name, *operands, float(eqn.params[_LAST_OPERAND[name]]))
    if name == "select_n" and before != "b":
        which, chosen, *others = operands
        for i, other in enumerate(others, 1):
            chosen = apply_scalar(name, apply_scalar("eq", which, float(i)), chosen, other)
        return chosen
    if name in IDENTITIES or name in REARRANGEMENTS:
        return _convert(operands[0], before, after)
    return apply_scalar(name, *operands)


def apply_scalar(name: str, *operands: Any) -> Any:
    """A primitive, on real or complex scalars."""
    if not any(isinstance(operand, Complex) for operand in operands) and name != "complex":
        if name == "surrogate":
            return Node(name, *operands) if any(type(o) is Node for o in operands) else operands[0]
        if name in _COMPOSITES:
            return _COMPOSITES[name](*operands)
        if name in ELEMENTWISE:
            return make(name, *operands)
        raise NotAGraphError
    pairs = [o if isinstance(o, Complex) else Complex(o) for o in operands]
    if name in COMPLEX:
        return COMPLEX[name](*pairs)
    if name not in ("select_n", "surrogate"):
        raise NotAGraphError
    condition, pairs = (operands[:1], pairs[1:]) if name == "select_n" else ((), pairs)
    real = apply_scalar(name, *condition, *(pair.real for pair in pairs))
    return Complex(real, apply_scalar(name, *condition, *(pair.imag for pair in pairs)))


def _is_scalar_operation(value: Variable) -> bool:
    name, kinds = value.name, [arg.kind for arg in value.args]
    if value.kind in "iu" and ("f" in kinds or name in ("div", "and", "or", "xor", "not")):
        return False  # Nodes are floats, and these differ for integers.
    if name in IDENTITIES or name in ("select_n", "surrogate"):
        return True
    return name in COMPLEX if "c" in (value.kind, *kinds) else name in {*ELEMENTWISE, *_COMPOSITES}


def _convert(scalar: Scalar, before: str, after: str) -> Scalar:
    if after == "b" and before != "b":
        return apply_scalar("ne", scalar, 0.0)
    if isinstance(scalar, Complex):
        return scalar if after == "c" else scalar.real
    number = where(scalar, 1.0, 0.0) if before == "b" != after else scalar
    return Complex(number) if after == "c" else number


def _constant(numbers: np.ndarray) -> Scalar | None:
    """The number that all rows have, if they do."""
    number = numbers[0].item()
    if len(numbers) > 1 and not np.array_equal(numbers[1:], numbers[:-1], equal_nan=True):
        return None
    if isinstance(number, complex):
        return Complex(number.real, number.imag)
    return number if isinstance(number, bool) else float(number)


def _places_in(value: Variable) -> np.ndarray:
    return np.arange(value.size).reshape(value.shape)


def _broadcast(operand: Variable, result: Variable, places: Places) -> Places:
    if operand.shape == result.shape:
        return places
    if operand.size == 1:
        return np.zeros_like(places)
    return np.broadcast_to(_places_in(operand), result.shape).flat[places]


def _on_one_row(param: Any) -> object:
    if type(param) is tuple:
        return tuple(map(_on_one_row, param))
    return 1 if jax.export.is_symbolic_dim(param) else param
