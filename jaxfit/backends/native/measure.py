"""How the native loop measures its lanes: each block's pass is called on one run after another.

Short curves are measured abreast, one in each lane. A longer curve's rows are dealt out to all the
lanes. Either way a curve's digits depend on nothing but its own data.
"""

import operator
from collections.abc import Iterator

import jax

from jaxfit.backends.native import ir
from jaxfit.backends.native.ir import INDEX, Array, Operand, Value, spread, where
from jaxfit.backends.native.job import RUN, ArrayEntry, BlockEntry, Job
from jaxfit.backends.native.machine import WIDTH
from jaxfit.backends.native.rows import COST, Totals, Visit


class Measurer:
    """Writes the code that adds each lane's rows to `totals`, by way of a buffer of `rows`.

    A `point` has each parameter's value, and then 1 for each that is fixed. `fresh` is 1 where a
    curve is measured for the first time, so that its moments are wanted too.
    """

    def __init__(self, job: Job, p: int, places: Totals, totals: Array, rows: Array) -> None:
        self.job, self.p, self.places, self.totals, self.rows = job, p, places, totals, rows

    def abreast(self, point: Array, running: Value, fresh: Value) -> None:
        """All the lanes at once, on the rows that were loaded into the workspace."""
        job, memory = self.job, self.job.memory
        for stage in job.maps():
            found = stage._replace(
                first=job.identities[stage.first], band=job.identities[stage.band]
            )
            ir.call(stage.routine, point, memory, *found)
        for block in job.blocks():
            controls, copy = self._controls(block)
            for i in ir.loop(block.n_controls):
                copy[i] = controls[i]
            counts = where(running & (controls[0] > 0), controls[0], 0)
            longest = ir.least(ir.across(ir.greatest, counts), spread(block.rows)).index(0)
            for first in ir.loop(0, longest, RUN):
                for address, entry, _, start in self._each_array(block):
                    address[0] = memory.at(entry.place + start + first).address()
                copy[0] = controls[0] - spread(first)
                self._visit(block, point, self.totals, ir.least(longest - first, RUN), fresh, 0)

    def dealt(self, points: Array, lane: Value, curve: Value, fresh: Value, parts: Array) -> None:
        """One lane, on its curve's rows where they lie. Each lane adds up its own `parts`."""
        point, size = ir.variables(size=2 * self.p), self.places.triangle + (self.p + 1) ** 2
        for j in ir.loop(2 * self.p):
            point[j] = spread(points.lane(j, lane)[0])
        ir.clear(parts, size)
        for block in self.job.blocks():
            controls, copy = self._controls(block)
            for i in ir.loop(block.n_controls):
                copy[i] = spread(controls.lane(i, lane)[0])
            count = ir.least(ir.greatest(controls[0], 0), spread(block.rows)).index(lane)
            for first in ir.loop(0, count, RUN * WIDTH):
                rows = ir.least(count - first, RUN * WIDTH)
                self._point_at(block, curve, first, rows)
                copy[0] = (spread(rows) - ir.LANE_NUMBERS) * (1 / WIDTH)
                self._visit(block, point, parts, (rows + WIDTH - 1) / WIDTH, fresh, 1)
        self._collect(parts, lane, fresh)

    def _controls(self, block: BlockEntry) -> tuple[Array, Array]:
        """As they were loaded, and the copy that the pass reads."""
        controls = self.job.memory.at(block.controls)
        return controls, controls.at(block.n_controls)

    def _each_array(self, block: BlockEntry) -> Iterator[tuple[Array, ArrayEntry, Value, Value]]:
        """Each array of rows: where its address goes, its entry, and its number and start there."""
        table, done = self.job.memory.at(block.table).viewed(INDEX), ir.variables(0, kind=INDEX)
        for entry in self.job.arrays(block.first_array, block.last_array):
            before = done[0]
            for start in ir.loop(0, entry.size, block.rows):
                yield table.at(done[0]), entry, done[0] - before, start
                done[0] += 1
        table[done[0]] = self.job.floats(block.whiten).address()

    def _point_at(self, block: BlockEntry, curve: Value, first: Value, rows: Value) -> None:
        """Fill the table with the addresses of these rows of a curve."""
        for address, entry, number, start in self._each_array(block):
            values = self.job.floats(entry.number).at(curve * entry.stride + start + first)
            address[0] = values.address()
            with ir.when((rows & (WIDTH - 1)) > 0):  # Its last vector would overrun the array.
                spare = self.job.memory.at(entry.place + number * RUN)
                ir.copy(spare, values, rows)
                address[0] = spare.address()

    def _visit(self, block: BlockEntry, point: Array, totals: Array, *rest: Operand) -> None:
        """Run the pass, clear the columns of fixed parameters, and take in the rows."""
        p, rows, table = self.p, self.rows, self.job.memory.at(block.table)
        visit = Visit(point, self._controls(block)[1], table, rows, totals, *rest)
        ir.call(block.visit, *visit)
        for j in ir.loop(p):
            is_fixed = point[p + j] > 0
            with ir.when(is_fixed.any()):
                for i in ir.loop(j, visit.size * (p + 1), p + 1):
                    rows[i] = where(is_fixed, 0, rows[i])
        ir.call(self.job.routines.absorb, totals.at(self.places.triangle), rows, visit.size)

    def _collect(self, parts: Array, lane: Value, fresh: Value) -> None:
        """Add up all the lanes of `parts` in one lane of the totals."""
        totals, places, is_lane = self.totals, self.places, ir.LANE_NUMBERS.equals(spread(lane))
        for i in (COST, *places.of_sums):
            totals[i] += where(is_lane, ir.across(operator.add, parts[i]), 0)
        triangles = totals.at(places.triangle), parts.at(places.triangle)
        ir.call(self.job.routines.collect, *triangles, lane)
        for part in ir.loop(fresh * WIDTH):
            moments = jax.tree.map(lambda i, part=part: parts.lane(i, part)[0], places.moments)
            places.pool(totals, jax.tree.map(lambda a: where(is_lane, spread(a), 0), moments))
