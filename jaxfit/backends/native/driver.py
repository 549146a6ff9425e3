"""The native loop: measure each lane at its trial, take a step, and refill lanes that finish.

Short curves are measured abreast, one in each lane. A longer curve's rows are dealt out to all the
lanes. Either way a curve's digits depend on nothing but its own data.
"""

import math
import operator
from collections.abc import Iterator
from ctypes import CFUNCTYPE, c_char_p, c_int64, py_object
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import jax

from jaxfit.backends.native import ir
from jaxfit.backends.native.ir import INDEX, POINTER, SCALAR, Array, Operand, Value, spread, where
from jaxfit.backends.native.machine import WIDTH, Library
from jaxfit.backends.native.maps import Map
from jaxfit.backends.native.rows import COST, MOST_CONTROLS, Visit
from jaxfit.backends.native.steps import Steps
from jaxfit.backends.native.triangles import Routines, Triangles
from jaxfit.solvers.assess import Stop
from jaxfit.solvers.objective import SumsLayout

RUN = 32  # vectors of rows at a time, so that their Jacobian stays in the nearest cache
LOGGED = 3  # numbers for each step: the cost, and the first two parameters
VECTOR = 8 * WIDTH  # bytes
Words = TypeVar("Words", "Job", "Block", "Source", Map, Routines)


class Job(NamedTuple):
    """In memory it is followed by `Routines`, each `Block`, each `Map` and each `Source`."""

    blocks: Operand
    maps: Operand
    loaded: Operand  # how many of the sources are copied into a curve's lane
    dealt: Operand
    supplied: Operand  # rows of [J r] that Python leaves in the workspace before each round
    out: Operand  # an array of (fields, pitch)
    fields: Operand
    pitch: Operand
    log: Operand  # an array of (curves, log_length, LOGGED)
    log_length: Operand  # if it isn't zero, R is wanted too


class Block(NamedTuple):
    """Places are counted in vectors from the start of the workspace."""

    visit: Operand  # the address of its pass
    rows: Operand
    controls: Operand  # the place of its count and scale
    table: Operand  # the place for the addresses of its arrays of rows
    first_source: Operand  # of those arrays
    last_source: Operand


class Source(NamedTuple):
    """A C-contiguous array of floats, with a part for each curve."""

    array: Operand
    stride: Operand  # zero if they all share one part
    size: Operand
    place: Operand


class Workspace(NamedTuple):
    """What lasts from one call to the next. It starts as zeros."""

    taken: Any  # the number of curves that have been started
    ticket: Any  # the number of each lane's curve, counted from 1; zero if the lane is vacant
    state: Any
    moments: Any
    here: Any  # the triangle at the best point
    there: Any  # the totals at the trial
    rows: Any
    inputs: Any


class Driver:
    """The compiled loop for models of `p` parameters.

    `run(job, arrays, workspace, first, last, rounds)` works on that range of curves for so many
    rounds. `arrays` are the identities of NumPy arrays, which the job refers to by number. It
    sets the workspace's first float, which lies before the first whole vector, if work is left.
    """

    def __init__(self, p: int, layout: SumsLayout) -> None:
        module = ir.Module()
        self.p, self.steps, self.square = p, Steps(module, p, layout), (p + 1) ** 2
        self.root = self.steps.assessed.size + 2 * p + 1  # where R starts among the fields
        self.totals = self.steps.totals
        state, rows = self.steps.state.size, (RUN + 1) * (p + 1)
        moments, totals = len(self.totals.of_moments), self.totals.triangle + self.square
        sizes = Workspace(1, 1, state, moments, self.square, totals, rows, self.steps.inputs)
        *places, self.size = accumulate(sizes, initial=0)
        self.places = Workspace(*places)
        with (
            module.function("run", POINTER, POINTER, *[INDEX] * 4) as arguments,
            ir.without_subnormals(),
        ):
            _Loop(self, *arguments).run()
        self._library = Library(str(module))
        signature = CFUNCTYPE(None, c_char_p, c_char_p, py_object, c_int64, c_int64, c_int64)
        self.run = signature(self._library.address("run"))


def _read(kind: type[Words], words: Array, i: Operand = 0) -> Words:
    size = len(kind._fields)
    return kind(*(words.at(i * size)[j] for j in range(size)))


def _replace(target: Array, mask: Value, source: Array | None, size: int) -> None:
    for i in ir.loop(size):
        target[i] = where(mask, source[i] if source else 0, target[i])


def _total(vector: Value) -> Value:
    return ir.across(operator.add, vector)


class _Loop:
    """Writes the function `run`."""

    def __init__(self, driver: Driver, words: Array, arrays: Array, *integers: Value) -> None:
        workspace, self.first, last, self.rounds = integers
        self.driver, self.p, self.at = driver, driver.p, driver.steps.state.at
        self.totals = driver.totals
        words, self.arrays, self.curves = (
            words.viewed(INDEX),
            arrays.viewed(INDEX),
            last - self.first,
        )
        self.job, self.routines = _read(Job, words), _read(Routines, words.at(len(Job._fields)))
        self.blocks = words.at(len(Job._fields) + len(Routines._fields))
        self.maps = self.blocks.at(self.job.blocks * len(Block._fields))
        self.sources = self.maps.at(self.job.maps * len(Map._fields))
        self.unfinished = ir.numpy_data(workspace)
        self.memory = ir.at_address((self.unfinished.address() + VECTOR) & -VECTOR)
        self.work = Workspace(*map(self.memory.at, driver.places))
        self.taken = self.work.taken.viewed(INDEX)

    def run(self) -> None:
        rounds = ir.variables(self.rounds, kind=INDEX)

        def is_ready() -> Value:
            # Changing curves costs about as much as a step, so idle lanes wait for company.
            busy, waiting = _total(where(self._running(), 1, 0)), self.taken[0] < self.curves
            with ir.when((busy <= where(waiting, WIDTH // 2, 0)).any()):
                with ir.when((self.work.ticket[0] > 0).any()):
                    self._retire()
                with ir.when(waiting):
                    self._refill()
            return self._running().any() & (rounds[0] > 0)

        with ir.as_long_as(is_ready):
            running = self._running()
            self._measure(running)
            self._step()
            self._log(running)
            rounds[0] -= 1
        self.unfinished[0] = self._running().any().cast("uitofp", SCALAR)

    def _array(self, number: Value) -> Array:
        return ir.numpy_data(self.arrays[number])

    def _state(self, places: range) -> Value:
        return self.work.state[places[0]]

    def _running(self) -> Value:
        return (self.work.ticket[0] > 0) & self._state(self.at.stop).equals(Stop.RUNNING)

    def _curve(self, lane: Value) -> Value:
        return self.work.ticket[0].index(lane) - 1

    def _each_block(self) -> Iterator[Block]:
        return (_read(Block, self.blocks, i) for i in ir.loop(self.job.blocks))

    def _each_source(self, first: Operand, last: Value) -> Iterator[Source]:
        return (_read(Source, self.sources, i) for i in ir.loop(first, last))

    def _retire(self) -> None:
        """Assess the lanes that have finished, and hand over their outcomes."""
        job, work, driver, solve = self.job, self.work, self.driver, self.routines.solve
        outcome = ir.variables(size=driver.root + driver.square)
        ir.call("assess", work.inputs, work.state, work.moments, work.here, outcome, solve)
        with ir.when(job.log_length > 0):
            norms = [work.state[i] for i in self.at.here.factor[: self.p]]
            undamped = ir.variables(*[0] * (self.p + 1), *norms)
            ir.clear(outcome.at(driver.root), driver.square)
            ir.call(
                solve, work.here, work.here, undamped, outcome.at(driver.steps.assessed.size), 2
            )
        running = self._running()
        for lane in ir.lanes_where((work.ticket[0] > 0) & ~running):
            out = self._array(job.out).at(self._curve(lane))
            for i in ir.loop(job.fields):
                out[i * job.pitch] = outcome.lane(i, lane)[0]
        work.ticket[0] = where(running, work.ticket[0], 0)

    def _refill(self) -> None:
        """Start the next curves in the vacant lanes."""
        work, vacant = self.work, self.work.ticket[0].equals(0)
        for lane in ir.lanes_where(vacant):
            taken = self.taken[0]
            with ir.when(taken < self.curves):
                self.taken[0], curve = taken + 1, self.first + taken
                work.ticket.lane(0, lane)[0] = (curve + 1).cast("sitofp", SCALAR)
                for source in self._each_source(0, self.job.loaded):
                    with ir.when((source.stride > 0) | (taken < WIDTH)):  # or it is there already
                        values = self._array(source.array).at(curve * source.stride)
                        for i in ir.loop(source.size):
                            self.memory.lane(source.place + i, lane)[0] = values[i]
        fresh = ir.variables(size=self.driver.steps.state.size)
        ir.call("init", work.inputs, fresh)
        _replace(work.state, vacant, fresh, self.driver.steps.state.size)
        _replace(work.here, vacant, None, self.driver.square)

    def _measure(self, running: Value) -> None:
        """Add up the totals at each lane's trial."""
        job, work, p = self.job, self.work, self.p
        fresh = running & self._state(self.at.here.cost).equals(math.inf)
        with ir.when(job.supplied > 0):
            ir.call(
                self.routines.absorb, work.there.at(self.totals.triangle), work.rows, job.supplied
            )
        # Each parameter's value, and then whether it is fixed.
        point = ir.variables(*(work.state[i] for i in self.at.trial), size=2 * p)
        for j in ir.loop(p):
            point[p + j] = where(running & (work.inputs[p + j] >= work.inputs[2 * p + j]), 1, 0)
        with ir.when(job.dealt.equals(0)):
            self._measure_abreast(point, running, fresh.any().cast("zext", INDEX))
        with ir.when(job.dealt > 0):
            for lane in ir.lanes_where(running):
                is_fresh = fresh.lane(lane).cast("zext", INDEX)
                self._collect(self._measure_dealt(point, lane, is_fresh), lane, is_fresh)
        moments = self.totals.of_moments
        _replace(work.moments, fresh, work.there.at(moments.start), len(moments))

    def _measure_abreast(self, point: Array, running: Value, fresh: Value) -> None:
        for i in ir.loop(self.job.maps):
            stage = _read(Map, self.maps, i)
            found = stage._replace(first=self.arrays[stage.first], band=self.arrays[stage.band])
            ir.call(stage.routine, point, self.memory, *found)
        for block in self._each_block():
            controls = self.memory.at(block.controls)
            longest = ir.across(ir.greatest, where(running & (controls[0] > 0), controls[0], 0))
            count = ir.least(longest, spread(block.rows)).index(0)
            left = ir.variables(size=MOST_CONTROLS)
            ir.copy(left, controls, MOST_CONTROLS * WIDTH)
            for first in ir.loop(0, count, RUN):
                for entry, source, _, start in self._each_array(block):
                    entry[0] = self.memory.at(source.place + start + first).address()
                left[0] = controls[0] - spread(first)
                size = ir.least(count - first, RUN)
                self._visit(block, point, left, self.work.there, size, fresh, 0)

    def _measure_dealt(self, points: Array, lane: Value, fresh: Value) -> Array:
        """The totals of one lane's curve, in a part for each lane."""
        point = ir.variables(size=2 * self.p)
        parts = ir.variables(size=self.totals.triangle + self.driver.square)
        for j in ir.loop(2 * self.p):
            point[j] = spread(points.lane(j, lane)[0])
        ir.clear(parts, self.totals.triangle + self.driver.square)
        for block in self._each_block():
            controls = self.memory.at(block.controls)
            count = ir.least(ir.greatest(controls[0], 0), spread(block.rows)).index(lane)
            left = ir.variables(*(spread(controls.lane(i, lane)[0]) for i in range(MOST_CONTROLS)))
            for first in ir.loop(0, count, RUN * WIDTH):
                size = ir.least(count - first, RUN * WIDTH)
                for entry, source, part, start in self._each_array(block):
                    values = self._array(source.array).at(self._curve(lane) * source.stride)
                    entry[0] = values.at(start + first).address()
                    with ir.when((size & (WIDTH - 1)) > 0):  # Its last vector would overrun.
                        spare = self.memory.at(source.place + part * RUN)
                        ir.copy(spare, values.at(start + first), size)
                        entry[0] = spare.address()
                left[0] = (spread(size) - ir.LANE_NUMBERS) * (1 / WIDTH)
                self._visit(block, point, left, parts, (size + WIDTH - 1) / WIDTH, fresh, 1)
        return parts

    def _each_array(self, block: Block) -> Iterator[tuple[Array, Source, Value, Value]]:
        """Each array of rows: its entry in the table, its source, and its number and start."""
        table, done = self.memory.at(block.table).viewed(INDEX), ir.variables(0, kind=INDEX)
        for source in self._each_source(block.first_source, block.last_source):
            before = done[0]
            for start in ir.loop(0, source.size, block.rows):
                yield table.at(done[0]), source, done[0] - before, start
                done[0] += 1

    def _visit(
        self, block: Block, point: Array, left: Array, totals: Array, *rest: Operand
    ) -> None:
        p, rows = self.p, self.work.rows
        visit = Visit(point, left, self.memory.at(block.table), rows, totals, *rest)
        ir.call(block.visit, *visit)
        for j in ir.loop(p):
            fixed = point[p + j] > 0
            with ir.when(fixed.any()):
                for i in ir.loop(j, visit.size * (p + 1), p + 1):
                    rows[i] = where(fixed, 0, rows[i])
        ir.call(self.routines.absorb, totals.at(self.totals.triangle), rows, visit.size)

    def _collect(self, parts: Array, lane: Value, fresh: Value) -> None:
        """Add up all the lanes of `parts` in one lane of the totals."""
        there, is_lane = self.work.there, ir.LANE_NUMBERS.equals(spread(lane))
        for i in (COST, *self.totals.of_sums):
            there[i] += where(is_lane, _total(parts[i]), 0)
        ir.call(
            self.routines.collect,
            there.at(self.totals.triangle),
            parts.at(self.totals.triangle),
            lane,
        )
        for part in ir.loop(fresh * WIDTH):
            entries = jax.tree.map(lambda i, j=part: parts.lane(i, j)[0], self.totals.moments)
            self.totals.pool(there, jax.tree.map(lambda a: where(is_lane, spread(a), 0), entries))

    def _step(self) -> None:
        work, there, solve = (
            self.work,
            self.work.there.at(self.totals.triangle),
            self.routines.solve,
        )
        summary = ir.variables(size=2 * self.p + 1)
        ir.call(self.routines.summarise, there, summary)
        known = work.inputs, work.state, work.moments, work.here
        ir.call("step", *known, there, work.there, summary, solve)
        which = self.at.here.factor[-1]
        accepted, work.state[which] = work.state[which].differs(0), 0
        for i in Triangles(self.p).upper():
            work.here[i], there[i] = where(accepted, there[i], work.here[i]), 0
        for i in range(self.totals.triangle):
            work.there[i] = 0

    def _log(self, running: Value) -> None:
        job = self.job
        for lane in ir.lanes_where(running & (spread(job.log_length) > 0)):
            step = ir.least(self._state(self.at.memory.steps).index(lane), job.log_length - 1)
            entry = self._array(job.log).at((self._curve(lane) * job.log_length + step) * LOGGED)
            for i, place in enumerate([*self.at.here.cost, *self.at.theta][:LOGGED]):
                entry[i] = self.work.state.lane(place, lane)[0]
