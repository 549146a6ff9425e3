"""Splitting a program into scalar graphs, and the constant linear maps between them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import TYPE_CHECKING, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.runtime.compile import call
from jaxfit.runtime.devices import host_device
from jaxfit.tracing.builder import Builder, Places, Scalar, apply_scalar, index_terms
from jaxfit.tracing.complexes import Complex
from jaxfit.tracing.jaxprs import NotAGraphError, Variable, bind, find_linear, linear_name
from jaxfit.tracing.nodes import Entry, Node, make

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MOST_WEIGHTS = 1 << 20  # of a map; with more, XLA's FFT or matrix product is quicker
_MOST_RESPONSES = 1 << 24  # values computed to find them
_IMPULSES = 256  # whose responses are found at once
_MOST_COEFFICIENTS = 64  # of a basis whose product with them is written out
# Weights this far below the largest are zeros: an FFT's round-off, or the far tail of a response.
_NEGLIGIBLE = {"fft": 16 * np.finfo(float).eps, "conv_general_dilated": np.finfo(float).eps ** 2}
_SUMS = ("reduce_sum", "dot_general")
_EXTREMES = {"reduce_max": 1.0, "reduce_min": -1.0}
# These mix rows, or else add ones that aren't worth computing.
_MIXING = {"conv_general_dilated", "fft", "cumsum", "reduce_window_sum", "pad", "concatenate"}

Projection = Literal["real", "imag"]


@dataclass(frozen=True, eq=False)
class Feature:
    """Entries of an array that no parameter affects."""

    value: Variable
    places: Places
    part: Projection = "real"


@dataclass(frozen=True, eq=False)
class Mapped:
    """A linear map of an expression's values on some nodes."""

    inner: Entry
    size: int  # the number of nodes
    matrix: "Callable[[np.ndarray], csr_array]"  # for one lane's x
    on_x: bool  # the matrix depends on x
    is_maximum: bool = False  # every row takes the largest value instead


class Splitter(Builder):
    """Where scalar operations end, it makes a new predictor, and notes in `leaves` what that is."""

    most_terms = 16

    def __init__(self, outer: "Splitter | None" = None) -> None:
        super().__init__()
        self.is_inner = outer is not None
        self.leaves: dict[Node, Feature | Mapped] = outer.leaves if outer else {}
        self._numbers: Iterator[int] = outer._numbers if outer else count()
        self._mixes = cache(self._mixes_rows)

    def leaf(self, source: Feature | Mapped) -> Node:
        """A new predictor."""
        self.leaves[node := Node("x", next(self._numbers))] = source
        return node

    def choice(self, which: np.ndarray, option: Callable[[int], Scalar]) -> Scalar:
        """On each row, the option with that row's number."""
        first, *others = np.unique(which).tolist()
        chosen = option(first)
        number = self.leaf(Feature(Variable.of(which), np.arange(len(which))))
        for other in others:
            is_other = make("eq", number, float(other))
            chosen = apply_scalar("select_n", is_other, chosen, option(other))
        return chosen

    def beyond(self, value: Variable, places: Places) -> Scalar:
        """A feature if no parameter affects it, and otherwise a sum of linear maps."""
        parts: list[Projection] = ["real", "imag"] if value.kind == "c" else ["real"]
        found: list[Entry]
        if not value.on_theta and value.kind in ("b", "i", "u", "f", "c"):
            found = [self.leaf(Feature(value, places, part)) for part in parts]
            return make("ne", found[0], 0.0) if value.kind == "b" else _join(found)
        if value.name in _SUMS and (summed := self._sum(value, places)) is not None:
            return summed
        if value.name in _EXTREMES and value.size == 1 and not self.is_inner:
            return self._extreme(value, len(places))
        if self.is_inner or not _is_linear(value):
            raise NotAGraphError
        sources = self._sources_of(value)
        found = [0.0] * len(parts)
        for source in sources:
            inner = Splitter(self).entry(source, np.arange(source.size))
            if isinstance(inner, Complex) or source.size * value.size > _MOST_RESPONSES:
                raise NotAGraphError
            for i, part in enumerate(parts):
                response = _Response(Feature(value, places, part), source, sources)
                found[i] += self.leaf(Mapped(inner, source.size, response.matrix, response.on_x))
        return _join(found)

    def _extreme(self, value: Variable, rows: int) -> Entry:
        """The largest or smallest entry of an array, by which a model is often normalised."""
        (source,), sign = value.args, _EXTREMES[value.name]
        inner = Splitter(self).entry(source, np.arange(source.size))
        if isinstance(inner, Complex) or source.size > _MOST_RESPONSES:
            raise NotAGraphError
        first = _sparse((np.ones(rows), np.zeros(rows, int), np.arange(rows + 1)))
        return sign * self.leaf(Mapped(sign * inner, source.size, lambda x: first, False, True))

    def _sum(self, value: Variable, places: Places) -> Scalar | None:
        """A long sum, unless it is a matrix times values that many of its rows share."""
        distinct, rows = np.unique(places, return_inverse=True)
        terms = index_terms(value, distinct)
        moving = [t for t, arg in zip(terms, value.args, strict=True) if arg.on_theta]
        width = terms[0].shape[1]
        if not width or len(places) * width > MOST_WEIGHTS:
            raise NotAGraphError
        of_coefficients = all((t == t[0]).all() for t in moving) and not any(
            arg.on_x and arg.on_theta for arg in value.args
        )
        if of_coefficients and (self.is_inner or width <= _MOST_COEFFICIENTS):
            return self.fold(value, [t[rows] for t in terms])
        is_reused = len(moving) == 1 and len(np.unique(moving[0])) < moving[0].size
        if self.is_inner or is_reused or any(map(self._mixes, value.args)):
            return None
        inner = Splitter(self).term(value, [t.ravel() for t in terms])
        columns = rows[:, None] * width + np.arange(width)
        starts = np.arange(len(rows) + 1) * width
        ones = _sparse((np.ones(columns.size), columns.ravel(), starts))
        parts = [inner.real, inner.imag] if isinstance(inner, Complex) else [inner]
        return _join([self.leaf(Mapped(p, terms[0].size, lambda x: ones, False)) for p in parts])

    def _mixes_rows(self, value: Variable) -> bool:
        """Whether it is a linear function of something that belongs inside a map."""
        if not value.on_theta or not _is_linear(value):
            return False
        if value.name in _SUMS and index_terms(value, np.zeros(1, int))[0].size > self.most_terms:
            return True
        becomes_complex = value.kind == "c" and value.args[0].kind != "c"
        is_long = value.size > self.most_terms or value.name != "concatenate"
        mixes = (value.name in _MIXING and is_long) or becomes_complex
        return mixes or any(map(self._mixes, value.args))

    def _sources_of(self, value: Variable) -> list[Variable]:
        """The arrays that a linear map starts from."""
        moving = (arg for arg in value.args if arg.on_theta)
        each = (self._sources_of(arg) if self._mixes(arg) else [arg] for arg in moving)
        return list(dict.fromkeys(source for sources in each for source in sources))


def _join(parts: list[Entry]) -> Scalar:
    return Complex(*parts) if len(parts) == 2 else parts[0]


def _is_linear(value: Variable) -> bool:
    if not value.eqn or value.kind not in ("f", "c"):
        return False
    return find_linear([(linear_name(value.eqn), [arg.on_theta for arg in value.args])], 1)[0]


def _sparse(parts: tuple, shape: tuple[int, int] | None = None) -> "csr_array":
    from scipy.sparse import csr_array  # which few models need

    return csr_array(parts, shape)


class _Response:
    """The matrix of a linear part of a program, from its response to an impulse at each node."""

    def __init__(self, result: Feature, source: Variable, sources: list[Variable]) -> None:
        self.result, self.source, self.sources = result, source, sources
        steps, pending = set(), [result.value]
        while pending:
            if (value := pending.pop()) not in sources and value not in steps:
                steps.add(value)
                pending.extend(value.args if value.on_theta else ())
        self.on_x = any(step.on_x and not step.on_theta for step in steps)
        self.noise = max(_NEGLIGIBLE.get(step.name, 0) for step in steps)

    def matrix(self, x: np.ndarray) -> "csr_array":
        size, found, largest = self.source.size, [], 0.0
        for first in range(0, size, _IMPULSES):
            impulses = np.r_[-1, first : first + _IMPULSES]  # the first is at no node
            responses = call(self, lambda: self._kernel, (x, impulses), host_device())
            offset, weights = np.split(np.asarray(responses), [1])
            largest = max(largest, abs(weights).max())
            # Round-off would otherwise fill the band, and make a mean of zero negative.
            nodes, rows = np.nonzero(abs(weights) > self.noise * largest)
            found.append((weights[nodes, rows], rows, first + nodes))
            is_dense = sum(len(rows) for _, rows, _ in found) > MOST_WEIGHTS
            if offset.any() or is_dense or not np.isfinite(weights).all():
                raise NotAGraphError
        weights, rows, nodes = map(np.concatenate, zip(*found, strict=True))
        return _sparse((weights, (rows, nodes)), (len(self.result.places), size))

    def _kernel(self, x: Array, impulses: Array) -> Array:
        def response(node: Array) -> Array:
            known = {source: jnp.zeros(source.shape) for source in self.sources}
            impulse = jnp.arange(self.source.size) == node
            known[self.source] = impulse.astype(float).reshape(self.source.shape)
            return compute_feature(self.result, x, known)

        return jax.vmap(response)(impulses)


def compute_feature(feature: Feature, x: Array, known: dict[Variable, Array]) -> Array:
    """Run the program in JAX, from one lane's x and the `known` values, as far as a feature."""

    def array(value: Variable) -> Array:
        if value.name in ("x", "constant"):
            return x if value.name == "x" else value.array
        if value.name == "surrogate" and value not in known:
            return array(value.args[0])
        if value not in known:
            pairs = zip(value.args, value.eqn.invars, strict=True)
            operands = [jnp.asarray(array(arg), var.aval.dtype) for arg, var in pairs]
            known[value] = bind(value.eqn, operands)[value.position]
        return known[value]

    return getattr(array(feature.value).ravel()[feature.places], feature.part).astype(float)
