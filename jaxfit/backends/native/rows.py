"""A model's pass over a run of rows: the only code that is compiled anew for each model.

It leaves the rows of [J r] in a buffer, and adds to the totals.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, Self

import jax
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
from jaxfit.solvers.diagnostics import MOST_PREDICTORS
from jaxfit.solvers.linalg import Factorisation
from jaxfit.solvers.objective import Carry, KernelBlock, Moments, Space, SumsLayout, Tally
from jaxfit.tracing.curve import Columns
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import Node, evaluate, in_numpy, needed

COST, LATEST = range(2)  # the places of the cost and of the latest residual, among the totals


class Totals:
    """Where a pass adds up its sums: after `COST` and `LATEST`, and before a triangle."""

    def __init__(self, layout: SumsLayout) -> None:
        places = count(LATEST + 1)
        blank = layout.sums(0), layout.moments(0)
        self.sums, self.moments = jax.tree.map(lambda _: next(places), blank)
        self.triangle = next(places)
        self.of_sums = range(self.sums.rss, self.moments.used)
        self.of_moments = range(self.moments.used, self.triangle)

    def pool(self, totals: ir.Array, new: Moments) -> None:
        """Merge in the moments of some more rows (Chan, Golub and LeVeque, 1983)."""
        old = jax.tree.map(totals.__getitem__, self.moments)
        pooled = jax.tree.map(operator.add, old, new)
        gap = where(new.weight > 0, new.mean - old.mean, 0)
        shift = gap * where(new.weight > 0, new.weight / pooled.weight, 0)
        total = pooled.total + shift * (gap * old.weight)
        pooled = pooled._replace(mean=old.mean + shift, total=total)
        jax.tree.map(totals.__setitem__, self.moments, pooled)


MOST_TOTALS = Totals(SumsLayout(True, False, MOST_PREDICTORS)).triangle
MOST_CONTROLS = 3 + MOST_PREDICTORS


@dataclass(frozen=True)
class Features(Data):
    """Data whose x holds what the pass reads of the model, in place of the predictors."""

    predictors: np.ndarray = field(kw_only=True)

    def map_rows(self, function: Callable) -> Self:
        return super().map_rows(function).but(predictors=function(self.predictors))


class Visit(NamedTuple):
    """The arguments of a pass."""

    theta: ir.Array
    controls: ir.Array  # the number of rows left in each lane, any scale, and the first row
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

    def __init__(
        self, graph: Graph | Chain, hoisted: list[Node], theta: ir.Array, slides: bool
    ) -> None:
        self.graph, self.hoisted, self.linear = graph, hoisted, graph.linear
        every = needed([graph.value, *graph.columns, *(graph.slopes if slides else ())])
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
            given = dict(zip(self.hoisted, x[self.graph.k :], strict=True))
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


@dataclass(frozen=True, kw_only=True)
class _RowByRow(KernelBlock):
    read: Callable[[Array], Features]
    size: Array
    first: Array  # the curve's first y, and then its first predictors
    dealt: Value

    def fold(self, add: Callable[[Carry, Data[Array], Array], Carry], start: Carry) -> Carry:
        def visit(i: Array, both: tuple[Carry, Array]) -> tuple[Carry, Array]:
            (carry, left), row = both, self.read(i)
            live = left > 0 if row.weight is None else (left > 0) & (row.weight != 0)
            return add(carry, row, live), left - 1

        return lax.fori_loop(np.int64(0), self.size, visit, (start, self.data.count[None]))[0]

    def predictors(self, rows: Data[Array]) -> Array:
        return vars(rows)["predictors"]

    def first_row(self) -> tuple[Array, Array]:
        return self.first[0], self.first[1:]

    def preceding(self, last: Array, residual: Array) -> Array:
        def write(last: list[Value], residual: list[Value]) -> list[Value]:
            in_lane_before = ir.shuffled(*last, *residual, range(WIDTH - 1, 2 * WIDTH - 1))
            return [where(self.dealt > 0, in_lane_before, *last)]

        return directly(write, 1, last, residual)


class Pass:
    """The compiled pass for one graph, one likelihood and one kind of data.

    `predictors` is their number if x holds features, and zero if x holds the predictors.
    """

    def __init__(
        self,
        graph: Graph | Chain,
        likelihood: Likelihood,
        has_weight: bool,
        has_x_sigma: bool,
        has_scale: bool,
        predictors: int,
        is_measured: bool,
    ) -> None:
        self.hoisted = [] if has_x_sigma or isinstance(graph, Chain) else _worth_hoisting(graph)
        self._nodes = needed(self.hoisted)
        k, p = graph.k, len(graph.linear)
        self.k, self.p, self.layout = k, p, SumsLayout.of(likelihood, predictors or k)
        # The shapes of the arrays for each lane, and of those of rows. One that is absent has a 0.
        self.controls = [(), () if has_scale else (0,), (), (self.layout.predictors,)]
        self.arrays = [
            (k,),
            (),
            () if has_weight else (0,),
            (k * has_x_sigma,),
            (len(self.hoisted),),
            (predictors,),
        ]
        sizes = [math.prod(shape) for shape in self.arrays]
        self.n_controls = sum(map(math.prod, self.controls))

        def block(controls: Array, size: Array) -> KernelBlock:
            def read(i: Array) -> Features:
                row = directly(lambda i: [array[i[0]] for array in arrays], len(arrays), i)
                x, y, weight, x_sigma, hoisted, given = lax.split(row, sizes)
                return Features(
                    x=lax.concatenate([x, hoisted], 0)[:, None],
                    y=y,
                    count=controls[0],
                    weight=weight if has_weight else None,
                    x_sigma=x_sigma[:, None] if has_x_sigma else None,
                    scale=controls[1] if has_scale else None,
                    predictors=(given if predictors else x)[-MOST_PREDICTORS:, None],
                )

            own = {"size": size, "first": controls[1 + has_scale :], "dealt": visit.dealt}
            return _RowByRow(curve, read(np.int64(0)), likelihood, read=read, **own)

        def tallied(rows: tuple, latest: Array) -> Tally:
            # The driver clears the columns of fixed parameters, where there are any.
            zero, no_bound = np.zeros(1), np.full((p, 1), np.inf)
            space = Space(-no_bound, no_bound, np.zeros((p, 1), bool), 0.0, _Buffer(visit.rows))
            start = Tally(np.int64(0), zero, self.layout.sums(zero), latest)
            return block(*rows).tallied(space, np.zeros((p, 1)), start)

        module, totals = ir.Module(), Totals(self.layout)
        with module.function("pass", *[POINTER] * 5, *[INDEX] * 3) as arguments:
            visit = Visit(*arguments)
            curve = _Curve(graph, self.hoisted, visit.theta, has_x_sigma)
            arrays = [ir.at_address(visit.table.viewed(INDEX)[a]) for a in range(sum(sizes))]
            rows = lane_array([visit.controls[i] for i in range(self.n_controls)]), visit.size
            tally = lowered(tallied, rows, lane_array(visit.totals[LATEST]))
            visit.totals[COST] += tally.cost.item()
            if is_measured:
                visit.totals[LATEST] = tally.last.item()
                for place, part in zip(totals.of_sums, jax.tree.leaves(tally.sums), strict=True):
                    visit.totals[place] += part.item()
                with ir.when(visit.fresh > 0):
                    moments = lowered(lambda *rows: block(*rows).moments(1), *rows)
                    totals.pool(visit.totals, jax.tree.map(np.ndarray.item, moments))
        self._library = Library(str(module))
        self.address = self._library.address("pass")

    def inputs(
        self, data: Data[np.ndarray], whole: Data[np.ndarray] | None = None
    ) -> tuple[list, list]:
        """Its `controls` and its `arrays`. If the rows are a slab, `whole` has the first row."""
        whole = whole or data
        y, x = whole.y, vars(whole).get("predictors", whole.x)[:, -MOST_PREDICTORS:]
        first = (y[:, 0], x[..., 0]) if y.shape[1] else (np.zeros(1), np.zeros((1, x.shape[1])))
        features, predictors = self.features(data.x), vars(data).get("predictors")
        arrays = [data.x, data.y, data.weight, data.x_sigma, features, predictors]
        return [data.count, data.scale, *first], arrays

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
    predictors = data.predictors.shape[1] if isinstance(data, Features) else 0
    kind = (block.likelihood, *given, predictors, is_measured)
    return kept((block.curve.key, kind), Pass, block.curve, *kind)
