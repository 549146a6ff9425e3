"""A model's pass over a run of rows: the only code that is compiled anew for each model.

It leaves the rows of [J r] in a buffer, and adds to the totals.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backends.native import ir
from jaxfit.backends.native.ir import INDEX, POINTER, Operand, Value, where
from jaxfit.backends.native.lowering import apply, directly, lane_array, lowered
from jaxfit.backends.native.machine import WIDTH, Library, kept
from jaxfit.problem.data import Data
from jaxfit.problem.likelihoods import Likelihood
from jaxfit.solvers.linalg import Factorisation
from jaxfit.solvers.objective import Carry, KernelBlock, Moments, Space, Sums, Tally
from jaxfit.tracing.curve import Columns
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import evaluate, needed

# The totals are vectors: the moments, the cost, the sums, the latest residual and a triangle.
COST = len(Moments._fields)
NEIGHBOURS = COST + 1 + Sums._fields.index("neighbours")
LATEST = COST + 1 + len(Sums._fields)
TRIANGLE = LATEST + 1


class Visit(NamedTuple):
    """The arguments of a pass."""

    point: ir.Array  # theta, then its lower and upper bounds
    controls: ir.Array  # the count of rows, and the likelihood's scale
    tile: ir.Array  # the rows of each predictor, of y, and of the weights and x_sigma if any
    rows: ir.Array
    totals: ir.Array
    pitch: Operand  # from one of the tile's arrays to the next
    first: Operand
    last: Operand
    fresh: Operand  # 1 if the moments are wanted too
    dealt: Operand  # 1 if the lanes hold consecutive rows of one curve


@dataclass(frozen=True)
class Form:
    """All that decides a pass's code."""

    key: object
    likelihood: Likelihood
    predictors: int
    has_weight: bool
    has_x_sigma: bool
    has_scale: bool
    is_measured: bool
    graph: Graph = field(compare=False)


class _Curve:
    """A graph, whose nodes are written as they are, with no trip through JAX."""

    numerical = False

    def __init__(self, graph: Graph, theta: list[Value]) -> None:
        self.graph, self.linear = graph, graph.linear
        every = needed([graph.value, *graph.columns, *graph.slopes])
        self.fixed = evaluate([node for node in every if not node.on_x], (), theta, _apply, {})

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
            known = evaluate(nodes, x, (), _apply, dict(self.fixed))
            return [known.get(output, output) for output in outputs]

        value, *rest = lax.split(directly(write, len(outputs), x), [1] * len(outputs))
        return value, rest


def _apply(node: Any, *args: Operand) -> Operand:
    return apply(node.op, *args)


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
    first: Array = field(kw_only=True)
    last: Array = field(kw_only=True)

    def fold(self, add: Callable[[Carry, Data[Array], Array], Carry], start: Carry) -> Carry:
        def visit(i: Array, both: tuple[Carry, Array]) -> tuple[Carry, Array]:
            (carry, left), row = both, self.read(i)
            live = left > 0 if row.weight is None else (left > 0) & (row.weight != 0)
            return add(carry, row, live), left - 1

        return lax.fori_loop(self.first, self.last, visit, (start, self.data.count[None]))[0]


def _write_pass(form: Form, visit: Visit) -> None:
    k, p = form.predictors, len(form.graph.linear)
    point = [visit.point[j] for j in range(3 * p)]
    curve = _Curve(form.graph, point[:p])
    sizes = [k, 1, form.has_weight, k * form.has_x_sigma]

    def block(count: Array, scale: Array, first: Array, last: Array) -> KernelBlock:
        def write(i: list[Value]) -> list[Value]:
            return [visit.tile.at(a * visit.pitch)[i[0]] for a in range(sum(sizes))]

        def read(i: Array) -> Data[Array]:
            x, y, weight, x_sigma = lax.split(directly(write, sum(sizes), i), sizes)
            return Data(
                x=x[:, None],
                y=y,
                count=count,
                weight=weight if form.has_weight else None,
                x_sigma=x_sigma[:, None] if form.has_x_sigma else None,
                scale=scale if form.has_scale else None,
            )

        return _RowByRow(curve, read(first), form.likelihood, read=read, first=first, last=last)

    def tallied(rows: tuple, theta: Array, lower: Array, upper: Array, latest: Array) -> Tally:
        space = Space(lower, upper, np.array(curve.linear)[:, None], 0.0, _Buffer(visit.rows))
        zero = np.zeros(1)
        sums = Sums(*[zero] * (2 if form.likelihood.loss is None else 5))
        return block(*rows).tallied(space, theta, Tally(np.int64(0), zero, sums, latest))

    totals = visit.totals
    count = visit.controls[0] - ir.spread(visit.first)
    rows = (*lane_array([count, visit.controls[1]]), visit.first, visit.last)
    tally = lowered(tallied, rows, *lane_array(point).reshape(3, p, 1), lane_array(totals[LATEST]))
    totals[COST] += tally.cost.item()
    if not form.is_measured:
        return
    neighbours = ir.variables(tally.sums.neighbours.item())
    with ir.when(visit.dealt > 0):
        neighbours[0] = _neighbours_in_turn(visit, p)
    for i, part in enumerate(tally.sums._replace(neighbours=lane_array(neighbours[0]))):
        if part is not None:
            totals[COST + 1 + i] += part.item()
    totals[LATEST] = tally.last.item()
    with ir.when(visit.fresh > 0):
        moments = lowered(lambda *rows: block(*rows).moments(1), *rows)
        pool(totals, [moment.item() for moment in moments])


def _neighbours_in_turn(visit: Visit, p: int) -> Value:
    """The products of adjacent residuals, where a row's neighbour is in the lane before."""
    total, before = ir.variables(0), ir.variables(visit.totals[LATEST])
    for i in ir.loop(visit.last):
        residual = visit.rows[i * (p + 1) + p]
        total[0] += residual * ir.shuffled(before[0], residual, range(WIDTH - 1, 2 * WIDTH - 1))
        before[0] = residual
    return total[0]


def pool(totals: ir.Array, moments: Sequence[Value]) -> None:
    """Merge in the moments of some more rows."""
    old, new = Moments(*(totals[i] for i in range(COST))), Moments(*moments)
    weight, gap = old.weight + new.weight, new.mean - old.mean
    share = where(new.weight > 0, new.weight / weight, 0)
    between = (gap * share) * (gap * old.weight)
    pooled = Moments(
        old.used + new.used, weight, old.mean + gap * share, old.total + new.total + between
    )
    for i, moment in enumerate(pooled):
        totals[i] = moment


@kept
def compiled_pass(form: Form) -> tuple[Library, int]:
    module = ir.Module()
    with module.function("pass", *[POINTER] * 5, *[INDEX] * 5) as arguments:
        _write_pass(form, Visit(*arguments))
    library = Library(str(module))
    return library, library.address("pass")
