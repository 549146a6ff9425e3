"""Models that are row by row before and after a constant linear map, such as a convolution.

They are graphs in all but that map, so they run in NumPy with no compiling, and in the native
kernel. So do those that only read more than their own row of x, or an array with a value for each.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array

from jaxfit.runtime.compile import call, tracing
from jaxfit.runtime.devices import host_device
from jaxfit.tracing.complexes import Complex
from jaxfit.tracing.curve import with_lanes
from jaxfit.tracing.graph import Graph, linear_set
from jaxfit.tracing.jaxprs import NotAGraphError, Signature, Variable
from jaxfit.tracing.nodes import Entry, Node, make, merge_nodes, sort_nodes
from jaxfit.tracing.program import DeviceProgram, Program
from jaxfit.tracing.splitting import MOST_WEIGHTS, Feature, Mapped, Splitter, compute_feature

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MOST_ROWS = 1 << 20  # every one has an index in each step of the split
_MOST_FEATURES = 1 << 26  # values in all, where each lane has its own x
_AT_ONCE = 1 << 18  # values of an inner graph that NumPy holds


@dataclass(frozen=True)
class MappedGraph:
    """A graph on fixed nodes, and the map from its values there to the rows.

    Row i is the sum over w of `band[i, w]` times the value at node `first[i] + w`.
    """

    graph: Graph
    nodes: np.ndarray  # (lanes, predictors, nodes), with one lane if all share x
    first: np.ndarray
    band: np.ndarray
    matrix: "csr_array"  # the same map
    is_maximum: bool  # in place of that sum, every row takes the node with the largest value

    def mapped(self, values: np.ndarray) -> np.ndarray:
        """(..., outputs, nodes) as what broadcasts to (..., outputs, rows)."""
        if self.is_maximum:
            return np.take_along_axis(values, values[..., :1, :].argmax(-1, keepdims=True), -1)
        flat = values.reshape(-1, values.shape[-1])
        return (self.matrix @ flat.T).T.reshape(*values.shape[:-1], len(self.band))


@dataclass(frozen=True)
class Stages:
    """A model at some x. The outer graph reads the features, then each stage's outputs."""

    outer: Graph
    features: np.ndarray  # (lanes, features, rows), with one lane if all share x
    inner: tuple[MappedGraph, ...]

    def evaluate(self, theta: np.ndarray, lanes: slice, columns: bool) -> np.ndarray:
        """The values, (lanes, rows), or with their `columns`, (lanes, 1 + p, rows)."""

        def own(array: np.ndarray) -> np.ndarray:
            return array[lanes] if len(array) > 1 else array

        theta, (_, k, n) = theta[lanes], self.features.shape
        predictors = np.empty((len(theta), self.outer.k, n))
        predictors[:, :k] = own(self.features)
        for stage in self.inner:
            outputs = stage_outputs(stage.graph)
            values = stage.graph.evaluate(
                outputs if columns else outputs[:1], own(stage.nodes), theta
            )
            predictors[:, k : k + values.shape[1]] = stage.mapped(values)
            k += len(outputs)
        return (self.outer.linearised if columns else self.outer.values)(predictors, theta)


def stage_outputs(graph: Graph) -> list[Entry]:
    """What a stage maps: its graph's value, and the columns that aren't zero."""
    return [graph.value, *(column for column in graph.columns if column != 0)]


class Staged(Program):
    """A program that also has `stages`. In XLA, it runs as any program does."""

    def __init__(
        self, function: Callable, signature: Signature, x: np.ndarray, pointwise: bool
    ) -> None:
        """x is (k, rows). Raises NotAGraphError if the function can't be split."""
        super().__init__(function, signature, None if pointwise else x.shape[1])
        self._layout = lru_cache(8)(self._lay_out)
        layout, x = self._layout(x.shape[1]), np.array(x, float)[None]
        if layout is None or (stages := layout.at(x)) is None:
            raise NotAGraphError
        self._first = layout, x
        self._latest: tuple[np.ndarray, Stages | None] = x, stages
        self.linear = layout.linear

    @cached_property
    def sketch(self) -> Graph:
        """A graph of x that uses the parameters as the model does, with the maps left out."""
        layout, x = self._first
        with tracing():
            return layout.sketch(x)

    def stages(self, x: np.ndarray) -> Stages | None:
        """For x of shape (lanes, k, rows). None if only XLA can serve it."""
        if len(x) > 1 and (x == x[0]).all():
            x = x[:1]
        seen, stages = self._latest
        if not np.array_equal(seen, x):
            layout, x = self._layout(x.shape[-1]), np.array(x, float)
            stages = layout.at(x) if layout else None
            self._latest = x, stages
        return stages

    def _on_host(self, method: Callable, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        lead, by_lane, flat = with_lanes(x, theta)
        if method is DeviceProgram.by_x or (stages := self.stages(by_lane)) is None:
            return super()._on_host(method, x, theta)
        longest = max([x.shape[-1], *(stage.nodes.shape[-1] for stage in stages.inner)])
        step, columns = max(_AT_ONCE // longest, 1), method is DeviceProgram.by_theta
        runs = (slice(first, first + step) for first in range(0, len(flat) or 1, step))
        result = np.concatenate([stages.evaluate(flat, run, columns) for run in runs])
        return result.reshape(lead + result.shape[1:])

    def _lay_out(self, rows: int) -> "_Layout | None":
        if 0 < rows <= _MOST_ROWS:
            with tracing(), suppress(NotAGraphError, RecursionError):
                is_traced = rows == self.rows
                closed = self.closed if is_traced else self.signature.traced(self.function, rows)
                return _Layout(self.signature.result(closed, rows), self.signature)
        return None


class _Layout:
    """The graphs of a model with some number of rows, and where their predictors come from."""

    def __init__(self, result: Variable, signature: Signature) -> None:
        splitter, self.signature = Splitter(), signature
        value = splitter.entry(result, np.arange(result.size))
        assert not isinstance(value, Complex)
        self.value, self.leaves = value, splitter.leaves
        self.maps = {
            n: m for n in sort_nodes([value]) if isinstance(m := self.leaves.get(n), Mapped)
        }
        self.inner = [self._graph(each.inner, each.size, {}) for each in self.maps.values()]
        graphs = (graph for graph, _ in self.inner)
        self.outer = self._graph(value, result.size, dict(zip(self.maps, graphs, strict=True)))
        inners = {
            n: make("abs", m.inner) if m.is_maximum else m.inner for n, m in self.maps.items()
        }
        whole = merge_nodes([value], inners)
        self.linear = linear_set(sort_nodes(merge_nodes(whole, bare=True)), signature.size)
        self.outer[0].linear, _ = self.linear, self.outer[0].columns  # which may be beyond a graph
        self._bands: dict[Mapped, _Band] = {}

    def _graph(
        self, value: Entry, rows: int, stages: dict[Node, Graph]
    ) -> tuple[Graph, list[Feature]]:
        features = {
            n: f for n in sort_nodes([value]) if isinstance(f := self.leaves.get(n), Feature)
        }
        if not features:  # a graph learns the number of rows from its predictors
            features = {Node("x", -1): Feature(Variable.of(0.0), np.zeros(rows, int))}
        predictors = (Node("x", i) for i in count())
        swaps: dict[Node, Entry] = {node: next(predictors) for node in features}
        for node, graph in stages.items():  # Its derivatives are given, as further predictors.
            mapped, moving = next(predictors), (j for j, c in enumerate(graph.columns) if c != 0)
            tangent = sum((next(predictors) * Node("theta", j) for j in moving), 0.0)
            swaps[node] = Node("surrogate", mapped, tangent)
        k = next(predictors).args[0]
        return Graph(merge_nodes([value], swaps)[0], k, self.signature.size), list(
            features.values()
        )

    def at(self, x: np.ndarray) -> Stages | None:
        """For x of shape (lanes, k, rows)."""
        graphs, maps = [self.outer, *self.inner], self.maps.values()
        size = sum(len(feature.places) for _, features in graphs for feature in features)
        if len(x) * size > _MOST_FEATURES or (len(x) > 1 and any(each.on_x for each in maps)):
            return None
        stages = []
        for each, (graph, features) in zip(maps, self.inner, strict=True):
            try:
                band = self._bands.get(each) or _to_band(each.matrix(x[0]), each.size)
            except NotAGraphError:
                return None
            if not each.on_x:
                self._bands[each] = band
            nodes = _table(features, x).take(range(band[-1].shape[1]), -1, mode="wrap")
            stages.append(MappedGraph(graph, nodes, *band, each.is_maximum))
        return Stages(self.outer[0], _table(self.outer[1], x), tuple(stages))

    def sketch(self, x: np.ndarray) -> Graph:
        """A map becomes its mean gain, a maximum one, and a feature but for x a typical value."""
        swaps: dict[Node, Entry] = {}
        for node in sort_nodes([self.value, *(each.inner for each in self.maps.values())]):
            if not isinstance(feature := self.leaves.get(node), Feature):
                continue
            if feature.value.name == "x" and np.ptp(feature.places):
                swaps[node] = Node("x", int(feature.places[0]) // x.shape[-1])
            else:
                values = _table([feature], x)
                swaps[node] = float(np.copysign(abs(values).mean(), values.sum()))
        for node, each in self.maps.items():
            matrix = self._bands[each][-1] if each in self._bands else each.matrix(x[0])
            gain = float(abs(matrix).sum()) / matrix.shape[0]
            swaps[node] = 1.0 if each.is_maximum else merge_nodes([each.inner], swaps)[0] * gain
        return Graph(merge_nodes([self.value], swaps)[0], self.signature.k, self.signature.size)


_Band = tuple[np.ndarray, np.ndarray, "csr_array"]  # as a stage has them


def _to_band(matrix: "csr_array", size: int) -> _Band:
    """A circular convolution has a narrow band too, if its first nodes are repeated at the end."""
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))

    def ends(nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first, last = np.full(matrix.shape[0], 2 * size), np.zeros(matrix.shape[0], int)
        np.minimum.at(first, rows, nodes)
        np.maximum.at(last, rows, nodes)
        return np.minimum(first, last), last

    plain = matrix.indices.astype(int)
    wrapped = plain + size * (plain < ends(plain)[1][rows] - size // 2)
    nodes = min(plain, wrapped, key=lambda nodes: -np.subtract(*ends(nodes)).min())
    first, last = ends(nodes)
    width, total = (last - first).max() + 1, max(size, last.max() + 1)
    if len(first) * width > MOST_WEIGHTS:
        raise NotAGraphError
    first, band = np.minimum(first, total - width), np.zeros((len(first), width))
    band[rows, nodes - first[rows]] = matrix.data
    return first, band, type(matrix)((matrix.data, nodes, matrix.indptr), (len(first), total))


def _table(features: Sequence[Feature], x: np.ndarray) -> np.ndarray:
    """(lanes, features, rows). JAX computes those that aren't entries of x or of a constant."""
    x = x if any(feature.value.on_x for feature in features) else x[:1]
    table = np.empty((len(x), len(features), len(features[0].places)))
    derived = {}
    for i, feature in enumerate(features):
        if feature.value.name == "x":
            table[:, i] = x.reshape(len(x), -1)[:, feature.places]
        elif feature.value.name == "constant":
            table[:, i] = getattr(np.ravel(feature.value.array)[feature.places], feature.part)
        else:
            derived[i] = feature

    def one_lane(x: Array) -> list[Array]:
        known: dict[Variable, Array] = {}
        return [compute_feature(feature, x, known) for feature in derived.values()]

    if derived:
        lanes = 1 << (len(table) - 1).bit_length()  # so that few sizes are compiled
        padded, key = np.resize(x, (lanes, *x.shape[1:])), (*derived.values(), lanes)
        columns = call(key, lambda: jax.vmap(one_lane), [padded], host_device())
        table[:, list(derived)] = np.stack(columns, 1)[: len(table)]
    return table
