"""The native loop: measure each lane at its trial, take a step, and refill lanes that finish.

Short curves are measured abreast, one in each lane. A longer curve's rows are dealt out to all the
lanes. Either way a curve's digits depend on nothing but its own data.
"""

import ctypes
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

from jaxfit.backends.native import ir
from jaxfit.backends.native.ir import INDEX, POINTER, SCALAR, Array, Operand, Value, spread, where
from jaxfit.backends.native.machine import FEATURES, WIDTH, Library, kept
from jaxfit.backends.native.rows import COST, LATEST, TRIANGLE, Visit, pool
from jaxfit.backends.native.steps import Steps
from jaxfit.backends.native.triangles import Routines, Triangles
from jaxfit.solvers.assess import Stop

RUN = 32  # vectors of rows at a time, so that their Jacobian stays in the nearest cache
LOGGED = 3  # numbers for each step: the cost, and the first two parameters
Row = TypeVar("Row", bound=tuple)


class Job(NamedTuple):
    """Integers and addresses. In memory they are followed by `Routines`, and by the sources.

    First come the sources of `Steps`' inputs. Then, for each block, a `Block` and its sources.
    """

    lanes: Operand
    blocks: Operand
    dealt: Operand
    rounds: Operand  # before control goes back to Python
    out: Operand  # (fields, pitch)
    fields: Operand
    pitch: Operand
    log: Operand = 0  # (lanes, log_length, LOGGED); if it is given, R is wanted too
    log_length: Operand = 0
    parts: Operand = 0  # totals that were measured elsewhere, for the first lane
    part_count: Operand = 0


class Block(NamedTuple):
    visit: Operand  # the address of its pass
    rows: Operand
    place: Operand  # of its count and scale, and then its tile, in the workspace


class Source(NamedTuple):
    """An array of floats on the host."""

    address: Operand
    stride: Operand  # from one lane to the next, or zero if they share it
    size: Operand


_INPUT_SOURCES = 4  # the starts, the two bounds, and the rest
_CONTROLS, _BLOCK_SOURCES = 2, 6  # count and scale; then x, y, weight and x_sigma


class Workspace(NamedTuple):
    """What lasts from one call to the next, in vectors. It starts as zeros."""

    taken: Any  # the number of curves that have been started
    ticket: Any  # the number of each lane's curve, counted from 1; zero if the lane is vacant
    state: Any
    moments: Any
    here: Any  # the triangle at the best point
    there: Any  # the totals at the trial
    rows: Any
    inputs: Any


class Driver:
    """The compiled loop for models of `p` parameters."""

    def __init__(self, p: int, robust: bool) -> None:
        module = ir.Module()
        self.p, self.steps = p, Steps(module, p, robust)
        self.square, self.totals = (p + 1) ** 2, TRIANGLE + (p + 1) ** 2
        self.root = self.steps.outcome.size + 2 * p + 1  # where R starts among the fields
        sizes = Workspace(
            1,
            1,
            self.steps.state.size,
            COST,
            self.square,
            self.totals,
            RUN * (p + 1),
            self.steps.inputs,
        )
        *places, self.size = accumulate(sizes, initial=0)
        self.places = Workspace(*places)
        with module.function("run", POINTER, POINTER) as arguments, _without_subnormals():
            _Loop(self, *arguments).run()
        self._library = Library(str(module))
        signature = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)
        self.run = signature(self._library.address("run"))


compiled_driver = kept(Driver)


@contextmanager
def _without_subnormals() -> Iterator[None]:
    """Round tiny results to zero, as XLA does: x86 takes 100 times as long over a peak's tails."""
    if not FEATURES.get("sse"):
        yield
        return
    before, during = (ir.variables(0, kind="i32") for _ in range(2))
    ir.call("llvm.x86.sse.stmxcsr", before)
    during[0] = before[0] | 0x8000
    ir.call("llvm.x86.sse.ldmxcsr", during)
    yield
    ir.call("llvm.x86.sse.ldmxcsr", before)


def _read(kind: type[Row], words: Array) -> tuple[Row, Array]:
    """A row of the job, and the words after it."""
    size = len(kind._fields)
    return kind(*(words[i] for i in range(size))), words.at(size)


def _sources(words: Array, *limits: int) -> Iterator[Source]:
    return (_read(Source, words.at(i * len(Source._fields)))[0] for i in ir.loop(*limits))


def _lanes_where(mask: Value) -> Iterator[Value]:
    left = ir.variables(mask.cast("bitcast", f"i{WIDTH}").cast("zext", INDEX), kind=INDEX)
    with ir.as_long_as(lambda: left[0] > 0):
        yield ir.call("llvm.cttz.i64", left[0], ir.typed(1, ir.FLAG), returns=INDEX)
        left[0] &= left[0] - 1


def _index(vector: Value, lane: Operand = 0) -> Value:
    return vector.lane(lane).cast("fptosi", INDEX)


def _replace(target: Array, mask: Value, source: Array | None, size: int) -> None:
    for i in ir.loop(size):
        target[i] = where(mask, source[i] if source else 0, target[i])


class _Loop:
    """Writes the function `run`."""

    def __init__(self, driver: Driver, words: Array, memory: Array) -> None:
        self.driver, self.p, self.memory = driver, driver.p, memory
        self.job, words = _read(Job, words.viewed(INDEX))
        self.routines, self.sources = _read(Routines, words)
        self.work = Workspace(*map(memory.at, driver.places))
        self.taken = self.work.taken.viewed(INDEX)
        self.at = driver.steps.state.at

    def run(self) -> None:
        rounds = ir.variables(self.job.rounds, kind=INDEX)
        with ir.as_long_as(lambda: rounds[0] > 0):
            # Changing curves costs about as much as a step, so idle lanes wait for company.
            busy = _index(ir.across(operator.add, where(self._running(), 1, 0)))
            with ir.when(
                busy <= where(self.taken[0] < self.job.lanes, ir.typed(WIDTH // 2, INDEX), 0)
            ):
                with ir.when((self.work.ticket[0] > 0).any()):
                    self._retire()
                with ir.when(self.taken[0] < self.job.lanes):
                    self._refill()
            running = self._running()
            rounds[0] = where(running.any(), rounds[0] - 1, 0)
            with ir.when(running.any()):
                self._measure(running)
                self._step(running)

    def _state(self, places: range) -> Value:
        return self.work.state[places[0]]

    def _running(self) -> Value:
        return (self.work.ticket[0] > 0) & self._state(self.at.stop).equals(Stop.RUNNING)

    def _curve(self, lane: Value) -> Value:
        return _index(self.work.ticket[0], lane) - 1

    def _blocks(self) -> Iterator[tuple[Block, Array]]:
        """Each block, with the words of its sources."""
        size = len(Block._fields) + _BLOCK_SOURCES * len(Source._fields)
        words = self.sources.at(_INPUT_SOURCES * len(Source._fields))
        return (_read(Block, words.at(i * size)) for i in ir.loop(self.job.blocks))

    def _retire(self) -> None:
        """Assess the lanes that have finished, and hand over their outcomes."""
        job, work, driver = self.job, self.work, self.driver
        outcome = ir.variables(size=driver.root + driver.square)
        ir.call(
            "assess", work.inputs, work.state, work.moments, work.here, outcome, self.routines.solve
        )
        with ir.when(job.log.differs(0)):
            norms = [work.state[i] for i in self.at.here.factor[: self.p]]
            undamped = ir.variables(*[0] * (self.p + 1), *norms)
            ir.clear(outcome.at(driver.root), driver.square)
            solution = outcome.at(driver.steps.outcome.size)
            ir.call(self.routines.solve, work.here, work.here, undamped, solution, 2)
        running = self._running()
        for lane in _lanes_where((work.ticket[0] > 0) & ~running):
            out = ir.at_address(job.out, SCALAR).at(self._curve(lane))
            for i in ir.loop(job.fields):
                out[i * job.pitch] = outcome.lane(i, lane)[0]
        work.ticket[0] = where(running, work.ticket[0], 0)

    def _refill(self) -> None:
        job, work = self.job, self.work
        vacant = work.ticket[0].equals(0)
        for lane in _lanes_where(vacant):
            curve = self.taken[0]
            with ir.when(curve < job.lanes):
                self.taken[0] = curve + 1
                work.ticket.lane(0, lane)[0] = (curve + 1).cast("sitofp", SCALAR)
                self._load(self.sources, _INPUT_SOURCES, work.inputs, curve, lane)
                for block, words in self._blocks():
                    count = where(job.dealt > 0, ir.typed(_CONTROLS, INDEX), _BLOCK_SOURCES)
                    self._load(words, count, self.memory.at(block.place), curve, lane)
        fresh = ir.variables(size=self.driver.steps.state.size)
        ir.call("init", work.inputs, fresh)
        _replace(work.state, vacant, fresh, self.driver.steps.state.size)
        _replace(work.here, vacant, None, self.driver.square)

    def _load(self, words: Array, count: Operand, target: Array, curve: Value, lane: Value) -> None:
        """Copy a curve's part of some sources into a lane, one after another."""
        place = ir.variables(0, kind=INDEX)
        for source in _sources(words, count):
            values, first = (
                ir.at_address(source.address, SCALAR).at(curve * source.stride),
                place[0],
            )
            with ir.when((source.stride > 0) | (curve < WIDTH)):  # The rest is in place by now.
                for i in ir.loop(source.size):
                    target.lane(first + i, lane)[0] = values[i]
            place[0] = first + source.size

    def _measure(self, running: Value) -> None:
        job, work, p = self.job, self.work, self.p
        fresh = running & self._state(self.at.here.cost).equals(float("inf"))
        point = ir.variables(size=3 * p)
        ir.copy(point, work.state.at(self.at.trial[0]), p * WIDTH)
        ir.copy(point.at(p), work.inputs.at(p), 2 * p * WIDTH)
        ir.clear(work.there, self.driver.totals)
        with ir.when(job.dealt.equals(0)):
            self._measure_abreast(point, running, fresh.any().cast("zext", INDEX))
        with ir.when(job.dealt > 0):
            for lane in _lanes_where(running):
                is_fresh = fresh.lane(lane).cast("zext", INDEX)
                self._collect(self._measure_dealt(point, lane, is_fresh), lane, is_fresh)
        for i in ir.loop(job.part_count):
            part = ir.at_address(job.parts).at(i * self.driver.totals)
            self._collect(part, ir.typed(0, INDEX), ir.typed(1, INDEX))
        _replace(work.moments, fresh, work.there, COST)

    def _measure_abreast(self, point: Array, running: Value, fresh: Value) -> None:
        for block, _ in self._blocks():
            controls = self.memory.at(block.place)
            longest = _index(ir.across(ir.greatest, where(running, controls[0], 0)))
            count = ir.least(longest, block.rows)
            for first in ir.loop(0, count, RUN):
                tile, last = controls.at(_CONTROLS), ir.least(first + RUN, count)
                visit = Visit(
                    point,
                    controls,
                    tile,
                    self.work.rows,
                    self.work.there,
                    block.rows,
                    first,
                    last,
                    fresh,
                    0,
                )
                self._visit(block, visit)

    def _measure_dealt(self, points: Array, lane: Value, fresh: Value) -> Array:
        """The totals of one lane's curve, in parts."""
        point, parts = ir.variables(size=3 * self.p), ir.variables(size=self.driver.totals)
        for j in ir.loop(3 * self.p):
            point[j] = spread(points.lane(j, lane)[0])
        ir.clear(parts, self.driver.totals)
        for block, words in self._blocks():
            given = self.memory.at(block.place)
            count, tile = ir.least(_index(given[0], lane), block.rows), given.at(_CONTROLS)
            for first in ir.loop(0, count, RUN * WIDTH):
                size, place = ir.least(count - first, RUN * WIDTH), ir.variables(0, kind=INDEX)
                for source in _sources(words, _CONTROLS, _BLOCK_SOURCES):
                    values = ir.at_address(source.address, SCALAR).at(
                        self._curve(lane) * source.stride
                    )
                    for start in ir.loop(first, source.size, block.rows):
                        ir.copy(tile.at(place[0]), values.at(start), size)
                        place[0] += RUN
                each = (spread(size) - ir.LANE_NUMBERS) * (1 / WIDTH)
                controls = ir.variables(each, spread(given[1].lane(lane)))
                last = (size + WIDTH - 1) / WIDTH
                self._visit(
                    block,
                    Visit(point, controls, tile, self.work.rows, parts, RUN, 0, last, fresh, 1),
                )
        return parts

    def _visit(self, block: Block, visit: Visit) -> None:
        ir.call(block.visit, *visit)
        ir.call(
            self.routines.absorb, visit.totals.at(TRIANGLE), visit.rows, visit.last - visit.first
        )

    def _collect(self, parts: Array, lane: Value, fresh: Value) -> None:
        """Add up all the lanes of `parts` in one lane of the totals."""
        there, is_lane = self.work.there, ir.LANE_NUMBERS.equals(spread(lane))
        for i in range(COST, LATEST):
            there[i] += where(is_lane, ir.across(operator.add, parts[i]), 0)
        ir.call(self.routines.collect, there.at(TRIANGLE), parts.at(TRIANGLE), lane)
        for part in ir.loop(fresh * WIDTH):
            pool(there, [where(is_lane, spread(parts.lane(i, part)[0]), 0) for i in range(COST)])

    def _step(self, running: Value) -> None:
        job, work, there = self.job, self.work, self.work.there.at(TRIANGLE)
        measured = ir.variables(
            *(work.there[i] for i in range(COST, LATEST)), size=LATEST - COST + 2 * self.p + 1
        )
        ir.call(self.routines.summarise, there, measured.at(LATEST - COST))
        ir.call(
            "step",
            work.inputs,
            work.state,
            work.moments,
            work.here,
            there,
            measured,
            self.routines.solve,
        )
        which = self.at.here.factor[-1]
        accepted = work.state[which].differs(0)
        for i in Triangles(self.p).upper():
            work.here[i] = where(accepted, there[i], work.here[i])
        work.state[which] = 0
        for lane in _lanes_where(running & (spread(job.log_length) > 0)):
            step = ir.least(_index(self._state(self.at.memory.steps), lane), job.log_length - 1)
            entry = ir.at_address(job.log, SCALAR).at(
                (self._curve(lane) * job.log_length + step) * LOGGED
            )
            for i, place in enumerate([*self.at.here.cost, *self.at.theta][:LOGGED]):
                entry[i] = work.state.lane(place, lane)[0]
