"""A model's pass over a run of rows: the only code that is compiled anew for each model.

It leaves the rows of [J r] in a buffer, and adds to the totals.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backends.native import ir
from jaxfit.backends.native.ir import INDEX, POINTER, Operand, Value, where
from jaxfit.backends.native.lowering import CHEAP, directly, lane_array, lowered, written
from jaxfit.backends.native.machine import WIDTH, Library, kept
from jaxfit.backends.native.maps import Chain
from jaxfit.backends.native.vector_math import power
from jaxfit.problem.data import Data
from jaxfit.problem.likelihoods import Likelihood
from jaxfit.problem.problem import Block
from jaxfit.solvers.linalg import Factorisation
from jaxfit.solvers.objective import Carry, KernelBlock, Moments, Space, Sums, Tally
from jaxfit.tracing.curve import Columns
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import Node, evaluate, in_numpy, needed

# The totals are vectors: the moments, the cost, the sums, the latest residual and a triangle.
COST = len(Moments._fields)
LATEST = COST + 1 + len(Sums._fields)
TRIANGLE = LATEST + 1


class Visit(NamedTuple):
    """The arguments of a pass."""

    theta: ir.Array
    controls: ir.Array  # the number of rows left in each lane, and the likelihood's scale
    table: ir.Array  # addresses of rows: x, y, any weights, any x_sigma, and any hoisted nodes
    rows: ir.Array
    totals: ir.Array
    size: Operand  # of the run, in vectors
    fresh: Operand  # 1 if the moments are wanted too
    dealt: Operand  # 1 if the lanes hold consecutive rows of one curve


class _Curve:
    """A graph, whose nodes are written as they are, with no trip through JAX.

    After its predictors, x has the values of the hoisted nodes.
    """

    numerical = False

    def __init__(self, graph: Graph | Chain, hoisted: list[Node], theta: ir.Array) -> None:
        self.graph, self.hoisted, self.linear = graph, hoisted, graph.linear
        every = needed([graph.value, *graph.columns, *graph.slopes])
        self.fixed = evaluate([node for node in every if not node.on_x], (), theta, written, {})

    def linearised(self, *_: Array) -> Callable[[Array], tuple[Array, Columns]]:
        return lambda x: self._at(x, self.graph.columns)

    def slopes(self, x: Array, theta: Array) -> tuple[Array, Array]:
        value, slopes = self._at(x, self.graph.slopes)
        return value, jnp.stack(slopes)

    def pullback(self, *_: Array) -> Any:
        raise NotImplementedError

    def _at(self, x: Array, derivatives: list) -> tuple[Array, list[Array]]:
        outputs = [self.graph.value, *derivatives]

        def write(x: list[Value]) -> list[Operand]:
            nodes = [node for node in needed(outputs) if node.on_x]
            inverted = {node.args[1] for node in nodes if (node.op, node.args[0]) == ("div", 1)}
            given = dict(zip(self.hoisted, x[len(self.graph.slopes) :], strict=True))
            logs = {node.args[0]: value for node, value in given.items() if node.op == "log"}

            def given_or_written(node: Node, *args: Operand) -> Operand:
                if node in given:
                    return given[node]
                if node.op == "pow" and node.args[0] in logs:
                    return power(args[0], args[1], logs[node.args[0]])
                if node.op == "div" and node.args[1] in inverted:  # One division serves both.
                    return args[0] * (1 / args[1])
                return written(node, *args)

            known = evaluate(nodes, x, (), given_or_written, dict(self.fixed))
            return [known.get(output, output) for output in outputs]

        value, *rest = lax.split(directly(write, len(outputs), x), [1] * len(outputs))
        return value, rest


def _worth_hoisting(graph: Graph) -> list[Node]:
    """The costly nodes that depend on x alone, and so are the same at every step."""
    nodes = needed([graph.value, *graph.columns])
    return [n for n in nodes if n.on_x and not n.parameters and n.op not in ("x", *CHEAP)]


class _Buffer(Factorisation):
    """It only stores each row. The partial factor is where the next goes."""

    def __init__(self, rows: ir.Array) -> None:
        self.rows = rows

    def add(self, partial: Array, columns: Columns, residual: Array) -> Array:
        def write(start: list[Value], *row: list[Value]) -> list:
            for j, (entry,) in enumerate(row):
                self.rows.at(start[0])[j] = entry
            return []

        directly(write, 0, partial, *columns, residual)
        return partial + (len(columns) + 1)


@dataclass(frozen=True)
class _RowByRow(KernelBlock):
    read: Callable[[Array], Data[Array]] = field(kw_only=True)
    size: Array = field(kw_only=True)

    def fold(self, add: Callable[[Carry, Data[Array], Array], Carry], start: Carry) -> Carry:
        def visit(i: Array, both: tuple[Carry, Array]) -> tuple[Carry, Array]:
            (carry, left), row = both, self.read(i)
            live = left > 0 if row.weight is None else (left > 0) & (row.weight != 0)
            return add(carry, row, live), left - 1

        return lax.fori_loop(np.int64(0), self.size, visit, (start, self.data.count[None]))[0]


class Pass:
    """The compiled pass for one graph, one likelihood and one kind of data."""

    def __init__(
        self,
        graph: Graph | Chain,
        likelihood: Likelihood,
        has_weight: bool,
        has_x_sigma: bool,
        has_scale: bool,
        is_measured: bool,
    ) -> None:
        self.hoisted = [] if has_x_sigma or isinstance(graph, Chain) else _worth_hoisting(graph)
        self._nodes = needed(self.hoisted)
        k, p = len(graph.slopes), len(graph.linear)
        self.k, self.p, self.robust, self.has_scale = k, p, likelihood.loss is not None, has_scale
        # The shapes of the arrays of rows, without the rows. One that is absent has no size.
        self.arrays = [
            (k,),
            (),
            () if has_weight else (0,),
            (k * has_x_sigma,),
            (len(self.hoisted),),
        ]
        sizes = [math.prod(shape) for shape in self.arrays]

        def block(count: Array, scale: Array, size: Array) -> KernelBlock:
            def read(i: Array) -> Data[Array]:
                row = directly(lambda i: [array[i[0]] for array in arrays], len(arrays), i)
                x, y, weight, x_sigma, hoisted = lax.split(row, sizes)
                return Data(
                    x=lax.concatenate([x, hoisted], 0)[:, None],
                    y=y,
                    count=count,
                    weight=weight if has_weight else None,
                    x_sigma=x_sigma[:, None] if has_x_sigma else None,
                    scale=scale if has_scale else None,
                )

            return _RowByRow(curve, read(np.int64(0)), likelihood, read=read, size=size)

        def tallied(rows: tuple, latest: Array) -> Tally:
            # The driver clears the columns of fixed parameters, where there are any.
            zero, no_bound = np.zeros(1), np.full((p, 1), np.inf)
            space = Space(-no_bound, no_bound, np.zeros((p, 1), bool), 0.0, _Buffer(visit.rows))
            sums = Sums(*[zero] * (2 if likelihood.loss is None else 5))
            start = Tally(np.int64(0), zero, sums, latest)
            return block(*rows).tallied(space, np.zeros((p, 1)), start)

        module = ir.Module()
        with module.function("pass", *[POINTER] * 5, *[INDEX] * 3) as arguments:
            visit = Visit(*arguments)
            curve = _Curve(graph, self.hoisted, visit.theta)
            arrays = [ir.at_address(visit.table.viewed(INDEX)[a]) for a in range(sum(sizes))]
            rows = (*lane_array([visit.controls[0], visit.controls[1]]), visit.size)
            tally = lowered(tallied, rows, lane_array(visit.totals[LATEST]))
            visit.totals[COST] += tally.cost.item()
            if is_measured:
                _add_sums(visit, tally, p)
                with ir.when(visit.fresh > 0):
                    moments = lowered(lambda *rows: block(*rows).moments(1), *rows)
                    pool(visit.totals, [moment.item() for moment in moments])
        self._library = Library(str(module))
        self.address = self._library.address("pass")

    def features(self, x: np.ndarray) -> np.ndarray | None:
        """The hoisted nodes' values, as (lanes, nodes, rows)."""
        if not self.hoisted:
            return None
        with np.errstate(all="ignore"):
            known = evaluate(self._nodes, np.asarray(x, float).swapaxes(0, 1), (), in_numpy, {})
        return np.array([known[node] for node in self.hoisted], float).swapaxes(0, 1)


def compiled_pass(block: Block, is_measured: bool) -> Pass:
    """For a block whose curve is a graph or a chain."""
    data = block.data
    given = (data.weight is not None, data.x_sigma is not None, data.scale is not None)
    kind = (block.likelihood, *given, is_measured)
    return kept((block.curve.key, kind), Pass, block.curve, *kind)


def _add_sums(visit: Visit, tally: Tally, p: int) -> None:
    neighbours = ir.variables(tally.sums.neighbours.item())
    with ir.when(visit.dealt > 0):
        neighbours[0] = _neighbours_in_turn(visit, p)
    for i, part in enumerate(tally.sums._replace(neighbours=lane_array(neighbours[0]))):
        if part is not None:
            visit.totals[COST + 1 + i] += part.item()
    visit.totals[LATEST] = tally.last.item()


def _neighbours_in_turn(visit: Visit, p: int) -> Value:
    """The products of adjacent residuals, where a row's neighbour is in the lane before."""
    total, before = ir.variables(0), ir.variables(visit.totals[LATEST])
    for i in ir.loop(visit.size):
        residual = visit.rows[i * (p + 1) + p]
        total[0] += residual * ir.shuffled(before[0], residual, range(WIDTH - 1, 2 * WIDTH - 1))
        before[0] = residual
    return total[0]


def pool(totals: ir.Array, moments: Sequence[Value]) -> None:
    """Merge in the moments of some more rows."""
    old, new = Moments._make(totals[i] for i in range(COST)), Moments._make(moments)
    weight, gap = old.weight + new.weight, where(new.weight > 0, new.mean - old.mean, 0)
    share = where(new.weight > 0, new.weight / weight, 0)
    between = (gap * share) * (gap * old.weight)
    pooled = Moments(
        old.used + new.used, weight, old.mean + gap * share, old.total + new.total + between
    )
    for i, moment in enumerate(pooled):
        totals[i] = moment
