"""The native loop: measure each lane at its trial, take a step, and refill lanes that finish."""

import math
import operator
from ctypes import CFUNCTYPE, c_char_p, c_int64, py_object
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

from jaxfit.backends.native import ir
from jaxfit.backends.native.ir import INDEX, POINTER, SCALAR, Array, Value, spread, where
from jaxfit.backends.native.job import RUN, Job
from jaxfit.backends.native.machine import WIDTH, Library
from jaxfit.backends.native.measure import Measurer
from jaxfit.backends.native.steps import Steps
from jaxfit.backends.native.triangles import SCRATCH, Detail, Triangles
from jaxfit.solvers.assess import Stop
from jaxfit.solvers.objective import SumsLayout
from jaxfit.tolerances import WIDE

LOGGED = 3  # numbers for each step: the cost, and the first two parameters
Part = TypeVar("Part", int, Array)


class Workspace(NamedTuple, Generic[Part]):
    """What lasts from one call to the next. It starts as zeros."""

    taken: Part  # the number of curves that have been started
    ticket: Part  # the number of each lane's curve, counted from 1; zero if the lane is vacant
    state: Part  # LM's
    moments: Part
    here: Part  # the triangle at the best point
    there: Part  # the totals at the trial
    rows: Part  # the buffer of a pass
    spare: Part  # the totals of a curve that is dealt out, or the outcomes
    inputs: Part  # those of `Steps`. The job lays out all that follows.


class Driver:
    """The compiled loop for models of `p` parameters.

    `run(job, arrays, workspace, first, last, rounds)` works on that range of curves for so many
    rounds. `arrays` are the identities of NumPy arrays, which the job refers to by number. It
    sets the workspace's first float if work is left.
    """

    def __init__(self, p: int, layout: SumsLayout) -> None:
        module = ir.Module()
        self.p, self.square = p, (p + 1) ** 2
        self.steps = steps = Steps(module, p, layout)
        self.root = steps.assessed.size + 2 * p + 1  # where R starts among an outcome's fields
        self.columns = steps.assessed.columns()
        moments, totals = len(steps.totals.of_moments), steps.totals.triangle + self.square
        rows = max(RUN * (p + 2), self.square)
        here, spare = (1 + SCRATCH) * self.square, max(totals, self.root) + self.square
        sizes = (1, 1, steps.state.size, moments, here, totals, rows, spare)
        self.places = Workspace(*accumulate(sizes, initial=0))
        with (
            module.function("run", POINTER, POINTER, *[INDEX] * 4) as arguments,
            ir.without_subnormals(),
        ):
            _LaneLoop(self, Job(*arguments[:3]), *arguments[3:5]).run(arguments[5])
        # A wide fit spends little time here, and allocating its registers well would take much.
        self._library = Library(str(module), quick=p > WIDE)
        signature = CFUNCTYPE(None, c_char_p, c_char_p, py_object, c_int64, c_int64, c_int64)
        self.run = signature(self._library.address("run"))


class _LaneLoop:
    """Writes the function `run`."""

    def __init__(self, driver: Driver, job: Job, first: Value, last: Value) -> None:
        self.driver, self.job, self.first, self.curves = driver, job, first, last - first
        self.p, self.at, self.totals = driver.p, driver.steps.state.at, driver.steps.totals
        self.work = Workspace(*map(job.memory.at, driver.places))
        self.taken = self.work.taken.viewed(INDEX)
        self.triangle = self.work.there.at(self.totals.triangle)  # at the trial

    def run(self, most_rounds: Value) -> None:
        rounds = ir.variables(most_rounds, kind=INDEX)

        def is_ready() -> Value:
            self._change_curves()
            return self._is_running().any() & (rounds[0] > 0)

        with ir.as_long_as(is_ready):
            running = self._is_running()
            self._measure(running)
            self._step()
            self._log(running)
            rounds[0] -= 1
        self.job.unfinished[0] = self._is_running().any().cast("uitofp", SCALAR)

    def _state(self, field: list[int]) -> Value:
        return self.work.state[field[0]]

    def _is_occupied(self) -> Value:
        return self.work.ticket[0] > 0

    def _is_running(self) -> Value:
        return self._is_occupied() & self._state(self.at.stop).equals(Stop.RUNNING)

    def _is_fixed(self, j: Value) -> Value:
        lower, upper = self.work.inputs[self.p + j], self.work.inputs[2 * self.p + j]
        return lower >= upper

    def _curve(self, lane: Value) -> Value:
        return self.work.ticket[0].index(lane) - 1

    def _change_curves(self) -> None:
        """That costs about as much as a step, so a lane that has finished waits for company."""
        busy = ir.across(operator.add, where(self._is_running(), 1, 0))
        are_waiting = self.taken[0] < self.curves
        with ir.when((busy <= where(are_waiting, spread(self.job.header.busy), 0)).any()):
            with ir.when(self._is_occupied().any()):
                self._retire()
            with ir.when(are_waiting):
                self._refill()

    def _retire(self) -> None:
        """Assess the lanes that have finished, and hand over their outcomes."""
        header, work, driver = self.job.header, self.work, self.driver
        outcome, solve = work.spare, self.job.routines.solve
        ir.call("assess", work.inputs, work.state, work.moments, work.here, outcome, solve)
        with ir.when(header.log_length > 0):
            norms = [work.state[i] for i in self.at.here.factor[: self.p]]
            undamped = ir.variables(*[0] * (self.p + 1), *norms)
            ir.clear(outcome.at(driver.root), driver.square)
            solution = outcome.at(driver.steps.assessed.size)
            ir.call(solve, work.here, work.here, undamped, solution, Detail.ROOT)
        running = self._is_running()
        for lane in ir.lanes_where(self._is_occupied() & ~running):
            out = self.job.floats(header.out).at(self._curve(lane))
            for i in ir.loop(header.fields):
                out[i * header.pitch] = outcome.lane(i, lane)[0]
        work.ticket[0] = where(running, work.ticket[0], 0)

    def _refill(self) -> None:
        """Start the next curves in the vacant lanes."""
        work, vacant, size = self.work, ~self._is_occupied(), self.driver.steps.state.size
        for lane in ir.lanes_where(vacant):
            with ir.when(self.taken[0] < self.curves):
                self._load(lane, self.taken[0])
                self.taken[0] += 1
        start = ir.variables(size=size)
        ir.call("init", work.inputs, start)
        _replace(work.state, vacant, start, size)
        _replace(work.here, vacant, None, self.driver.square)

    def _load(self, lane: Value, taken: Value) -> None:
        """Copy a curve's part of each array into a lane."""
        job, curve = self.job, self.first + taken
        self.work.ticket.lane(0, lane)[0] = (curve + 1).cast("sitofp", SCALAR)
        for entry in job.arrays(0, job.header.loaded):
            # What all curves share stays from the lane's first.
            with ir.when((entry.stride > 0) | (taken < WIDTH)):
                values = job.floats(entry.number).at(curve * entry.stride)
                for i in ir.loop(entry.size):
                    job.memory.lane(entry.place + i, lane)[0] = values[i]

    def _measure(self, running: Value) -> None:
        """Add up the totals at each lane's trial."""
        header, work, p = self.job.header, self.work, self.p
        is_fresh = running & self._state(self.at.here.cost).equals(math.inf)
        point = ir.variables(*(work.state[i] for i in self.at.trial), size=2 * p)
        for j in ir.loop(p):
            point[p + j] = where(running & self._is_fixed(j), 1, 0)
        measurer = Measurer(self.job, p, self.totals, work.there, work.rows)
        with ir.when(header.supplied > 0):
            ir.call(self.job.routines.absorb, self.triangle, work.rows, header.supplied)
        with ir.when(header.dealt.equals(0)):
            measurer.abreast(point, running, is_fresh.any().cast("zext", INDEX))
        with ir.when(header.dealt > 0):
            for lane in ir.lanes_where(running):
                fresh = is_fresh.lane(lane).cast("zext", INDEX)
                measurer.dealt(point, lane, self._curve(lane), fresh, work.spare)
        moments = self.totals.of_moments
        _replace(work.moments, is_fresh, work.there.at(moments.start), len(moments))

    def _step(self) -> None:
        """Judge the trials, keep the triangles of those that are accepted, and clear the totals."""
        work, routines, summary = self.work, self.job.routines, ir.variables(size=2 * self.p + 1)
        ir.call(routines.summarise, self.triangle, summary)
        best = work.inputs, work.state, work.moments, work.here
        ir.call("step", *best, self.triangle, work.there, summary, routines.solve)
        is_trials = self.at.here.factor[-1]  # the place that says whose triangle the best one is
        accepted, work.state[is_trials] = work.state[is_trials].differs(0), 0
        for i in Triangles(self.p).upper():
            work.here[i], self.triangle[i] = where(accepted, self.triangle[i], work.here[i]), 0
        for i in range(self.totals.triangle):
            work.there[i] = 0

    def _log(self, running: Value) -> None:
        length = self.job.header.log_length
        for lane in ir.lanes_where(running & (spread(length) > 0)):
            step = ir.least(self._state(self.at.memory.steps).index(lane), length - 1)
            log = self.job.floats(self.job.header.log)
            entry = log.at((self._curve(lane) * length + step) * LOGGED)
            for i, place in enumerate([*self.at.here.cost, *self.at.theta][:LOGGED]):
                entry[i] = self.work.state.lane(place, lane)[0]


def _replace(target: Array, mask: Value, source: Array | None, size: int) -> None:
    """In some lanes, with the source or else with zeros."""
    for i in ir.loop(size):
        target[i] = where(mask, source[i] if source else 0, target[i])
