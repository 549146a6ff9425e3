"""Staged models: inner graphs on fixed nodes, then constant banded maps, then an outer graph.

Before each pass, every map leaves its values and derivatives among the outer graph's predictors.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxfit.backends.native import ir
from jaxfit.backends.native.ir import INDEX, POINTER, Operand
from jaxfit.backends.native.lowering import write_node
from jaxfit.backends.native.machine import Library
from jaxfit.problem.problem import Block
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import Entry, hoist
from jaxfit.tracing.staged import MappedGraph, Staged, stage_outputs


class Map(NamedTuple):
    """A stage, in the job. Places are counted in vectors from the start of the workspace."""

    routine: Operand
    nodes: Operand  # the place of (predictors, count)
    count: Operand
    scratch: Operand  # the place for (count, outputs)
    first: Operand  # as in a `MappedGraph`
    band: Operand
    width: Operand
    mapped: Operand  # the place for (outputs, rows)
    rows: Operand


class Chain(Graph):
    """A staged model's outer graph, with the stages that fill the last of its predictors."""

    pointwise = False

    def __init__(self, outer: Graph, stages: tuple[MappedGraph, ...]) -> None:
        vars(self).update(vars(outer), key=("chain", outer.key), columns=outer.columns)
        self.stages = stages


def unstage(block: Block) -> Block:
    """With a `Chain` or a plain graph in place of a staged curve, and the predictors for it."""
    if not isinstance(curve := block.curve, Staged):
        return block
    stages = curve.stages(np.asarray(block.data.x))
    assert stages is not None
    if not stages.inner:
        return block.but(curve=stages.outer, data=block.data.but(x=stages.features))
    lanes, k, rows = stages.features.shape
    x = np.concatenate([stages.features, np.zeros((lanes, stages.outer.k - k, rows))], 1)
    return block.but(curve=Chain(stages.outer, stages.inner), data=block.data.but(x=x))


class Mapper:
    """The compiled stage for one inner graph. It maps the value and the nonzero columns."""

    def __init__(self, graph: Graph, is_maximum: bool) -> None:
        wanted = stage_outputs(graph)
        module, self.k, self.outputs = ir.Module(), graph.k, len(wanted)
        with module.function("map", POINTER, POINTER, *[INDEX] * len(Map._fields)) as arguments:
            theta, memory, stage = *arguments[:2], Map(*arguments[2:])
            self._evaluate(wanted, theta, memory, stage)
            (self._maximise if is_maximum else self._multiply)(memory, stage)
        self._library = Library(str(module))
        self.address = self._library.address("map")

    def _evaluate(self, wanted: list[Entry], theta: ir.Array, memory: ir.Array, stage: Map) -> None:
        on_row = hoist(wanted, theta, write_node)
        for i in ir.loop(stage.count):
            x = [memory[stage.nodes + k * stage.count + i] for k in range(self.k)]
            for j, output in enumerate(on_row(x)):
                memory.at(stage.scratch + i * self.outputs)[j] = output

    def _maximise(self, memory: ir.Array, stage: Map) -> None:
        best = ir.variables(*[-math.inf] * self.outputs)
        for i in ir.loop(stage.count):
            values = memory.at(stage.scratch + i * self.outputs)
            is_better = (values[0] > best[0]) | values[0].differs(values[0])
            for j in range(self.outputs):
                best[j] = ir.where(is_better, values[j], best[j])
        for i in ir.loop(stage.rows):
            for j in range(self.outputs):
                memory[stage.mapped + j * stage.rows + i] = best[j]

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
