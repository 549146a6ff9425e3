"""The pass over a run of rows, which leaves the rows of [J r] in a buffer and adds to the totals.

It is two loops. The first evaluates the model, and is all that is compiled anew for each one. The
second is `KernelBlock.tally`. A processor overlaps the rows of two short loops far better than
those of a long one.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.backends.native import ir
from jaxfit.backends.native.ir import INDEX, POINTER, SCALAR, Operand, Value, where
from jaxfit.backends.native.lowering import (
    CHEAP,
    lane_array,
    lower_function,
    write_directly,
    write_node,
)
from jaxfit.backends.native.machine import WIDTH, Library, kept
from jaxfit.backends.native.vector_math import power
from jaxfit.problem.data import PER_ROW, Data
from jaxfit.problem.likelihoods import Likelihood
from jaxfit.problem.problem import Block
from jaxfit.records import record
from jaxfit.solvers.diagnostics import MOST_PREDICTORS
from jaxfit.solvers.linalg import Factorisation
from jaxfit.solvers.objective import Carry, KernelBlock, Moments, Space, SumsLayout, Tally
from jaxfit.solvers.orthogonal import find_feet
from jaxfit.tracing.curve import Columns
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import Entry, Node, evaluate, in_numpy, sort_nodes

COST, LATEST = range(2)  # the places of the cost and of the latest residual, among the totals
_AT_ONCE = 4  # rows; where each is a long chain of operations, it takes several to fill a core
_SMALL = 40  # nodes; a larger graph has work enough in one row, and copies would slow its compile
_NEGLIGIBLE = 1e-15  # of the diagonal entry above it, for an entry of W
_BY_ROW = (*PER_ROW, "predictors")
_SIGNATURE = (*[POINTER] * 5, *[INDEX] * 3)
Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # of named arrays, without the lanes and the rows


class Visit(NamedTuple):
    """The arguments of a pass."""

    theta: ir.Array
    controls: ir.Array  # each lane's own numbers, of which the first is the count of rows left
    table: ir.Array  # the address of each array of rows, and then of any covariance's W
    rows: ir.Array  # room for p + 2 vectors a row
    totals: ir.Array
    size: Operand  # of the run, in vectors
    fresh: Operand  # 1 if the moments are wanted too
    dealt: Operand  # 1 if the lanes hold consecutive rows of one curve


class Totals:
    """Where a pass adds up its sums: after `COST` and `LATEST`, and before a triangle."""

    def __init__(self, layout: SumsLayout) -> None:
        places = count(LATEST + 1)
        blank = layout.sums(np.zeros(())), layout.moments(np.zeros(()))
        self.sums, self.moments = jax.tree.map(lambda _: next(places), blank)
        self.triangle = next(places)
        self.of_sums = range(self.sums.rss, self.moments.used)
        self.of_moments = range(self.moments.used, self.triangle)

    def pool(self, totals: ir.Array, new: Moments) -> None:
        """Merge in the moments of some more rows."""
        old = jax.tree.map(totals.__getitem__, self.moments)
        jax.tree.map(totals.__setitem__, self.moments, old.pool(new, where))


MOST_TOTALS = Totals(SumsLayout(True, False, MOST_PREDICTORS)).triangle


@record
class Features(Data):
    """Data whose x holds what the pass reads of the model, in place of the predictors."""

    predictors: np.ndarray = field(kw_only=True)

    def map_rows(self, function: Callable) -> Self:
        return super().map_rows(function).but(predictors=function(self.predictors))


def compile_pass(block: Block, is_measured: bool) -> "Pass":
    """For a block whose curve is a graph."""
    given = [(name, array.shape) for name, array in vars(block.data).items() if array is not None]
    shapes = [(name, shape[1:-1] if name in _BY_ROW else ()) for name, shape in given]
    kind = (block.likelihood, tuple(shapes), is_measured)
    return kept((block.curve.key, kind), Pass, block.curve, *kind)


class Pass:
    """The compiled pass for one graph, one likelihood and data with the same arrays."""

    def __init__(
        self, graph: Graph, likelihood: Likelihood, shapes: Shapes, is_measured: bool
    ) -> None:
        self.k, self.p, given = graph.k, graph.p, dict(shapes)
        self.layout = SumsLayout.of(likelihood, given.get("predictors", (graph.k,))[0])
        self._by_row = [name for name in given if name in _BY_ROW]
        self._by_lane = [name for name in given if name not in (*_BY_ROW, "whiten")]
        controls = tuple((name, given[name]) for name in self._by_lane)
        controls += ("first_y", ()), ("first_x", (self.layout.predictors,))
        if "rho" in given:  # The last row's values, for the tally and then for the moments.
            controls += (("memory", (graph.p + 7,)),)
        arrays = tuple((name, given[name]) for name in self._by_row)
        self.whitens = "whiten" in given
        if self.whitens:  # Each row's part of W, and room for all the rows before it.
            arrays += ("band", (2,)), ("history", (graph.p + 3,))
        kind = (graph.p, likelihood, controls, arrays, is_measured)
        self._tally = kept(("tally", kind), _compile_tally, self.layout, *kind)

        is_fixed_x = graph.pointwise and not given.keys() & {"x_sigma", "whiten"}
        self.hoisted = _worth_hoisting(graph) if is_fixed_x else []
        self._nodes = sort_nodes(self.hoisted)
        if self.hoisted:
            arrays += (("hoisted", (len(self.hoisted),)),)
        self.controls, self.arrays = ([shape for _, shape in each] for each in (controls, arrays))
        self.n_controls = sum(map(math.prod, self.controls))

        module = ir.Module()
        with module.function("pass", *_SIGNATURE) as arguments:
            visit = Visit(*arguments)
            write = self._write_feet if "x_sigma" in given else self._write_model
            write(graph, visit, _reader(visit, arrays))
            ir.call(ir.typed(self._tally.address("tally"), INDEX), *visit)
        self._library = Library(str(module))
        self.address = self._library.address("pass")

    def inputs(self, data: Data, whole: Data | None = None) -> tuple[list, list]:
        """Its `controls`, and its `arrays` with any W. A slab's first row is in its `whole`."""
        own, first = vars(data), vars(whole or data)
        controls = [own[name] for name in self._by_lane]
        arrays = [own[name] for name in self._by_row]
        y, x = first["y"], first.get("predictors", first["x"])[:, -MOST_PREDICTORS:]
        controls += (y[:, 0], x[..., 0]) if y.shape[1] else (y.sum(1), x.sum(2))
        if data.rho is not None:
            controls.append(np.zeros((1, self.p + 7)))
        if data.whiten is not None:
            history = np.zeros((1, self.p + 3, data.y.shape[-1]))
            arrays += _find_band(data.whiten[0]), history, data.whiten
        if self.hoisted:
            with np.errstate(all="ignore"):
                x = np.asarray(data.x, float).swapaxes(0, 1)
                known = evaluate(self._nodes, x, (), in_numpy, {})
            arrays.append(np.array([known[node] for node in self.hoisted], float).swapaxes(0, 1))
        return controls, arrays

    def _write_model(self, graph: Graph, visit: Visit, read: Callable[[Value], dict]) -> None:
        """Leave the rows of [J f] in the buffer."""
        on_row = _row_writer([*graph.columns, graph.value], visit.theta, self.hoisted)
        nodes = [
            n for n in sort_nodes([*graph.columns, graph.value]) if n.on_x and n not in self.hoisted
        ]
        is_chain = any(node.op not in ("x", "div", *CHEAP) for node in nodes)
        for i in ir.interleave(visit.size, _AT_ONCE if is_chain and len(nodes) <= _SMALL else 1):
            row = read(i)
            for j, entry in enumerate(on_row(row["x"], row.get("hoisted", ()))):
                visit.rows.at(i * (self.p + 1))[j] = entry

    def _write_feet(self, graph: Graph, visit: Visit, read: Callable[[Value], dict]) -> None:
        """Likewise with errors in x, and after those rows leave their weights."""
        on_row = _row_writer([*graph.columns, graph.value], visit.theta)
        slopes_on_row = _row_writer([graph.value, *graph.slopes], visit.theta)

        def write_slopes(x: list[Value]) -> list[Operand]:
            rows = [slopes_on_row(x[j::_AT_ONCE]) for j in range(_AT_ONCE)]
            return [entry for output in zip(*rows, strict=True) for entry in output]

        def slopes_at(x: Array) -> tuple[Array, Array]:
            both = write_directly(write_slopes, (1 + self.k) * _AT_ONCE, x)
            both = both.reshape(1 + self.k, _AT_ONCE, 1)
            return both[0], both[1:]

        for first in ir.loop(0, visit.size, _AT_ONCE):
            places = [ir.least(first + j, visit.size - 1) for j in range(_AT_ONCE)]
            rows = [{"weight": np.array(1.0, object), **read(i)} for i in places]
            names = ("x", "y", "weight", "x_sigma")
            given = (lane_array(np.stack([row[name] for row in rows], -1)) for name in names)
            x, shift, weight = lower_function(lambda *given: find_feet(slopes_at, *given), *given)
            for j, i in enumerate(places):
                *columns, fitted = on_row(x[:, j, 0])
                for n, entry in enumerate([*columns, fitted + shift[j, 0]]):
                    visit.rows.at(i * (self.p + 1))[n] = entry
                visit.rows.at(visit.size * (self.p + 1))[i] = weight[j, 0]


def _find_band(lower: np.ndarray) -> np.ndarray:
    """Where each row's entries start in the flat triangle, and their number, past any round-off."""
    rows, diagonal = np.arange(len(lower)), abs(lower.diagonal())
    firsts = np.minimum((abs(lower) > _NEGLIGIBLE * diagonal).argmax(1), rows)
    return np.array([[rows * len(lower) + firsts, rows - firsts + 1]])


def _worth_hoisting(graph: Graph) -> list[Node]:
    """The costly nodes that depend on x alone, and so are the same at every step."""
    nodes = sort_nodes([graph.value, *graph.columns])
    return [n for n in nodes if n.on_x and not n.parameters and n.op not in ("x", *CHEAP)]


def _row_writer(outputs: list[Entry], theta: ir.Array, hoisted: Sequence[Node] = ()) -> Callable:
    """Write now what all rows share. The result writes the rest, from x and the hoisted values."""
    every = sort_nodes(outputs)
    shared = evaluate([node for node in every if not node.on_x], (), theta, write_node, {})
    nodes = [node for node in every if node.on_x]
    inverted = {node.args[1] for node in nodes if (node.op, node.args[0]) == ("div", 1)}

    def on_row(x: Sequence[Value], values: Sequence[Value] = ()) -> list[Operand]:
        given = dict(zip(hoisted, values, strict=True))
        logs = {node.args[0]: value for node, value in given.items() if node.op == "log"}

        def write(node: Node, *args: Operand) -> Operand:
            if node in given:
                return given[node]
            if node.op == "pow" and node.args[0] in logs:
                return power(args[0], args[1], logs[node.args[0]])
            if node.op == "div" and node.args[1] in inverted:  # One division serves both.
                return args[0] * (1 / args[1])
            return write_node(node, *args)

        known = evaluate(nodes, x, (), write, dict(shared))
        return [known.get(output, output) for output in outputs]

    return on_row


def _split(shapes: Shapes, entries: Iterator[Value]) -> dict[str, np.ndarray]:
    return {
        name: np.array([next(entries) for _ in range(math.prod(shape))], object).reshape(shape)
        for name, shape in shapes
    }


def _reader(visit: Visit, arrays: Shapes) -> Callable[[Value], dict[str, np.ndarray]]:
    """What loads a row of each array."""
    size = sum(math.prod(shape) for _, shape in arrays)
    starts = [ir.at_address(visit.table.viewed(INDEX)[j]) for j in range(size)]
    return lambda i: _split(arrays, (start[i] for start in starts))


@record
class _Row(Data):
    model: Array | None = None  # its row of [J f], and then any weight at its foot
    predictors: Array | None = None
    place: Array | None = None  # in the run


@dataclass(frozen=True, kw_only=True)
class _RowByRow(KernelBlock):
    """A block whose model has been evaluated into the buffer."""

    curve: Any = None
    visit: Visit
    arrays: Shapes
    size: Array  # of the run
    p: int
    is_full: bool  # every row of the run counts, in every lane
    first: tuple[Array, Array]
    memory: ir.Array  # among the controls, which last from one run of a curve to the next

    def fold(self, add: Callable[[Carry, Data[Array], Array], Carry], start: Carry) -> Carry:
        visit, stride = self.visit, self.p + 1
        shapes = (*self.arrays, ("model", (stride + 1,)))
        sizes = [math.prod(shape) for _, shape in shapes]

        def load(place: list[Value]) -> list[Value]:
            (i,) = place
            given = [
                entry for array in _reader(visit, self.arrays)(i).values() for entry in array.flat
            ]
            model = [visit.rows.at(i * stride)[j] for j in range(stride)]
            return [*given, *model, visit.rows.at(visit.size * stride)[i]]

        def add_row(i: Array, both: tuple[Carry, Array]) -> tuple[Carry, Array]:
            carry, left = both
            parts = zip(shapes, lax.split(write_directly(load, sum(sizes), i), sizes), strict=True)
            loaded = {name: part.reshape(*shape, 1, 1) for (name, shape), part in parts}
            row = self.data.but(place=i, **loaded)
            live = left > 0 if row.weight is None else (left > 0) & (row.weight != 0)
            return add(carry, row, jnp.ones((1, 1), bool) if self.is_full else live), left - 1

        return lax.fori_loop(np.int64(0), self.size, add_row, (start, self.data.count[None]))[0]

    def linearise_rows(self, space: Space, theta: Array) -> Callable:
        def read(row: _Row) -> tuple[Array, list[Array], Data[Array]]:
            assert row.model is not None
            *columns, fitted, weight = row.model
            return fitted, columns, row if row.x_sigma is None else row.but(weight=weight)

        return read

    def first_row(self) -> tuple[Array, Array]:
        return self.first

    def preceding(self, last: Array, residual: Array) -> Array:
        return write_directly(lambda last, new: [self._shift(*last, *new)], 1, last, residual)

    def whiten(
        self, rows: Data[Array], values: Array, live: Array, of_moments: bool = False
    ) -> Array:
        """A covariance's W is triangular, so a row needs only those before it."""
        if rows.whiten is None:
            return super().whiten(rows, values, live, of_moments)
        table, arrays = self.visit.table.viewed(INDEX), sum(math.prod(s) for _, s in self.arrays)
        first = arrays - 2 if of_moments else arrays - 3 - self.p

        def write(values: list[Value], band: list[Value], place: list[Value]) -> list[Value]:
            start, width = (entry.index(0) for entry in band)
            factors = ir.at_address(table[arrays], SCALAR).at(start)
            history = [ir.at_address(table[first + j]).at(*place) for j in range(len(values))]
            for past, value in zip(history, values, strict=True):
                past[0] = value
            oldest, sums = (
                [past.at(1 - width) for past in history],
                ir.variables(*[0] * len(values)),
            )
            for i in ir.loop(width):
                factor = ir.spread(factors[i])
                for j, past in enumerate(oldest):
                    sums[j] += factor * past[i]
            return [sums[j] for j in range(len(values))]

        own = vars(rows)
        return write_directly(write, len(values), values, own["band"], own["place"])[:, None]

    def predict(self, rows: Data[Array], values: Array, live: Array, of_moments: bool) -> Array:
        """A row that doesn't count passes on what was expected of it."""
        memory = self.memory.at((self.p + 3) * of_moments)

        def write(values: list[Value], live: list[Value], rho: list[Value], *series: list) -> list:
            lasts, filled = [memory[j] for j in range(len(values))], ir.variables(*values)
            for (output,) in series:
                rho = [where(self._shift(memory[len(values)], output).equals(output), rho[0], 0)]
                memory[len(values)] = output

            def expect() -> list[Value]:
                return [rho[0] * self._shift(last, filled[j]) for j, last in enumerate(lasts)]

            if rows.weight is not None:  # Each turn carries the values one lane into a gap.
                for _ in ir.loop(where((~live[0]).any(), 1 + (WIDTH - 1) * self.visit.dealt, 0)):
                    for j, expected in enumerate(expect()):
                        filled[j] = where(live[0], values[j], expected)
            for j in range(len(values)):
                memory[j] = filled[j]
            return expect()

        series = () if rows.series is None else (rows.series,)
        return write_directly(write, len(values), values, live, rows.rho, *series)[:, None]

    def _shift(self, last: Value, new: Value) -> Value:
        """The entries for the row before each of the `new`."""
        in_lane_before = ir.shuffle(last, new, range(WIDTH - 1, 2 * WIDTH - 1))
        return where(self.visit.dealt > 0, in_lane_before, last)


class _Buffer(Factorisation):
    """It only stores each row. The partial factor is where the next goes."""

    def __init__(self, rows: ir.Array) -> None:
        self.rows = rows

    def add(self, partial: Array, columns: Columns, residual: Array) -> Array:
        def write(start: list[Value], *row: list[Value]) -> list:
            for j, (entry,) in enumerate(row):
                self.rows.at(start[0])[j] = entry
            return []

        write_directly(write, 0, partial, *columns, residual)
        return partial + (len(columns) + 1)


def _compile_tally(
    layout: SumsLayout,
    p: int,
    likelihood: Likelihood,
    controls: Shapes,
    arrays: Shapes,
    is_measured: bool,
) -> Library:
    """The second loop, which turns [J f] into [J r]. It serves every model of one size."""

    def block(is_full: bool, size: Array, own: dict[str, Array]) -> KernelBlock:
        first = own.pop("first_y"), own.pop("first_x")
        own.pop("memory", None)
        if "band" in dict(arrays):
            own["whiten"] = size  # The matrix itself stays outside JAX.
        return _RowByRow(
            data=_Row(size, size, own["count"]).but(**own),  # Its rows come one at a time.
            likelihood=likelihood,
            visit=visit,
            arrays=arrays,
            size=size,
            p=p,
            is_full=is_full,
            first=first,
            memory=visit.controls.at(sum(math.prod(shape) for _, shape in controls[:-1])),
        )

    def tally(is_full: bool, size: Array, own: dict[str, Array], latest: Array) -> Tally:
        # The driver clears the columns of fixed parameters, where there are any.
        zero, theta = jnp.zeros(1), jnp.zeros((p, 1))
        space = Space(theta - np.inf, theta + np.inf, theta != 0, 0.0, _Buffer(visit.rows))
        start = Tally(jnp.zeros((), np.int64), zero, layout.sums(zero), latest)
        return block(is_full, size, own).tally(space, theta, start)

    def write(is_full: bool) -> None:
        found = lower_function(
            partial(tally, is_full), visit.size, own, lane_array(visit.totals[LATEST])
        )
        visit.totals[COST] += found.cost.item()
        if not is_measured:
            return
        visit.totals[LATEST] = found.last.item()
        for place, part in zip(totals.of_sums, jax.tree.leaves(found.sums), strict=True):
            visit.totals[place] += part.item()
        with ir.when(visit.fresh > 0):
            moments = lower_function(
                lambda *given: block(is_full, *given).moments(1), visit.size, own
            )
            totals.pool(visit.totals, jax.tree.map(np.ndarray.item, moments))

    module, totals = ir.Module(), Totals(layout)
    with module.function("tally", *_SIGNATURE) as arguments:
        visit = Visit(*arguments)
        own = jax.tree.map(lane_array, _split(controls, map(visit.controls.__getitem__, count())))
        if "weight" in dict(arrays):
            write(False)
        else:  # Mostly no row needs a mask, and then the Jacobian can stay as it is.
            has_gaps = (~(visit.controls[0] > ir.spread(visit.size - 1))).any()
            with ir.when(has_gaps):
                write(False)
            with ir.when(~has_gaps):
                write(True)
    return Library(str(module))
