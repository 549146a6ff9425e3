"""Staged models: inner graphs on fixed nodes, then constant banded maps, then an outer graph.

Before each pass, every map leaves its values and derivatives among the outer graph's predictors.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxfit.backends.native import ir
from jaxfit.backends.native.ir import INDEX, POINTER, Operand
from jaxfit.backends.native.lowering import written
from jaxfit.backends.native.machine import Library
from jaxfit.problem.problem import Block
from jaxfit.records import Record
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import Entry, Node, evaluate, needed, shared
from jaxfit.tracing.staged import Stage, Staged


class Map(NamedTuple):
    """A stage, in the job. Places are counted in vectors from the start of the workspace."""

    routine: Operand
    nodes: Operand  # the place of (predictors, count)
    count: Operand
    scratch: Operand  # the place for (count, outputs)
    first: Operand  # as in a `Stage`
    band: Operand
    width: Operand
    mapped: Operand  # the place for (outputs, rows)
    rows: Operand


@dataclass(frozen=True)
class Chain(Record):
    """The outer graph, whose columns take in those of the stages by the chain rule.

    Its predictors are the features, and then what each stage's `Mapper` leaves.
    """

    key: Hashable
    linear: tuple[bool, ...]
    value: Entry
    columns: list[Entry]
    slopes: list[Entry]  # only their number matters
    stages: tuple[Stage, ...] = ()

    pointwise = False


def unstaged(block: Block) -> Block:
    """With a `Chain` or a plain graph in place of a staged curve, and the predictors for it."""
    if not isinstance(curve := block.curve, Staged):
        return block
    stages = curve.stages(np.asarray(block.data.x))
    assert stages is not None
    if not stages.inner:
        return block.but(curve=stages.outer, data=block.data.but(x=stages.features))
    chain = _chained(stages.outer, tuple(stage.graph for stage in stages.inner), curve.linear)
    lanes, k, rows = stages.features.shape
    x = np.concatenate([stages.features, np.zeros((lanes, len(chain.slopes) - k, rows))], 1)
    return block.but(curve=chain.but(stages=stages.inner), data=block.data.but(x=x))


@lru_cache(16)
def _chained(outer: Graph, inner: tuple[Graph, ...], linear: tuple[bool, ...]) -> Chain:
    k = features = len(outer.slopes) - len(inner)
    columns, values = list(outer.columns), {}
    for i, graph in enumerate(inner, features):
        values[i] = Node("x", k)
        moving = [j for j, column in enumerate(graph.columns) if column != 0]
        for place, j in enumerate(moving, k + 1):
            columns[j] += outer.slopes[i] * Node("x", place)
        k += 1 + len(moving)
    own = [node for node in needed([outer.value, *outer.columns, *outer.slopes]) if node.op == "x"]
    swaps = {node: values[node.args[0]] for node in own if node.args[0] in values}
    value, *columns = shared([outer.value, *columns], swaps)
    return Chain(tuple(graph.key for graph in (outer, *inner)), linear, value, columns, [0.0] * k)


class Mapper:
    """The compiled stage for one inner graph. It maps the value and the nonzero columns."""

    def __init__(self, graph: Graph) -> None:
        wanted = [graph.value, *(column for column in graph.columns if column != 0)]
        module, self.k, self.outputs = ir.Module(), len(graph.slopes), len(wanted)
        with module.function("map", POINTER, POINTER, *[INDEX] * len(Map._fields)) as arguments:
            theta, memory, stage = *arguments[:2], Map(*arguments[2:])
            self._evaluate(wanted, theta, memory, stage)
            self._multiply(memory, stage)
        self._library = Library(str(module))
        self.address = self._library.address("map")

    def _evaluate(self, wanted: list[Entry], theta: ir.Array, memory: ir.Array, stage: Map) -> None:
        every = needed(wanted)
        fixed = evaluate([node for node in every if not node.on_x], (), theta, written, {})
        for i in ir.loop(stage.count):
            x = [memory[stage.nodes + k * stage.count + i] for k in range(self.k)]
            known = evaluate([node for node in every if node.on_x], x, (), written, dict(fixed))
            for j, output in enumerate(wanted):
                memory.at(stage.scratch + i * self.outputs)[j] = known.get(output, output)

    def _multiply(self, memory: ir.Array, stage: Map) -> None:
        for i in ir.loop(stage.rows):
            weights = ir.numpy_data(stage.band).at(i * stage.width)
            first = ir.numpy_data(stage.first)[i].cast("fptosi", INDEX)
            sums = ir.variables(*[0] * self.outputs)
            for w in ir.loop(stage.width):
                weight, values = (
                    ir.spread(weights[w]),
                    memory.at(stage.scratch + (first + w) * self.outputs),
                )
                for j in range(self.outputs):
                    sums[j] += weight * values[j]
            for j in range(self.outputs):
                memory[stage.mapped + j * stage.rows + i] = sums[j]
