"""A problem, laid out for the compiled loop."""

import math
from array import array

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.native.driver import LOGGED, RUN, VECTOR, Driver
from jaxfit.backends.native.machine import WIDTH, kept
from jaxfit.backends.native.maps import Chain, Map, compile_map, outputs
from jaxfit.backends.native.rows import COST, Pass
from jaxfit.backends.native.triangles import compile_triangles
from jaxfit.problem.problem import Block, Problem
from jaxfit.runtime.threads import stop_if_cancelled
from jaxfit.solvers.assess import Outcome, Stop
from jaxfit.solvers.objective import Linearisation, Moments, Sums

# A curve with more rows is worth dealing out to the lanes. One that is fitted in detail is
# usually alone, and would leave the other lanes idle.
_ABREAST, _ABREAST_IN_DETAIL = 512, 24
_ROWS_PER_CALL = 1 << 21  # before Python gets its chance to see a Ctrl-C
_HISTORY = 1 << 10  # steps


class Call:
    """It holds on to all the code and memory that the loop's job points to.

    Either `finish` it, or make it `stepwise` and `advance` it while it has `trials`. Its arrays of
    rows are then read afresh in each round. If `supplied`, each round needs a `supply` first.
    """

    def __init__(
        self,
        problem: Problem,
        starts: np.ndarray,
        run: Run,
        stepwise: bool = False,
        supplied: bool = False,
    ) -> None:
        linear, blocks, rows = problem.curve.linear, problem.blocks, problem.data.y.shape[-1]
        if problem.priors is not None:
            linear = tuple(np.logical_and(linear, problem.priors.curve.linear))
        self.lanes, p, robust = len(starts), len(linear), problem.likelihood.loss is not None
        self._driver = driver = kept(("driver", p, robust), Driver, p, robust)
        library, routines = kept(("triangles", p, run.stable), compile_triangles, p, run.stable)
        is_mapped = isinstance(problem.curve, Chain)
        most_abreast = _ABREAST_IN_DETAIL if run.detail else _ABREAST
        self._dealt = stepwise or (rows > most_abreast and not is_mapped)
        self._work = WIDTH * (rows + RUN)  # in a round

        self._held: list[object] = [library]
        self._sources: list[int] = []
        self._size = driver.places.inputs
        for given in (starts, problem.lower, problem.upper):
            self._add(given, (p,))
        self._add([(*linear, run.max_steps, run.tol)], (p + 2,))
        controls = [self._add_controls(block) for block in blocks]
        resident = len(self._sources) // 4
        words = [*routines]
        for block, place in zip(blocks, controls, strict=True):
            words += self._add_rows(block, place, block is problem.measured)
        maps = (
            self._add_maps(problem.curve, self._sources[resident * 4 + 3], rows)
            if is_mapped
            else []
        )

        fields = driver.root + driver.square if run.detail else driver.steps.outcome[-1][0].stop
        pitch = self.lanes | 8 if self.lanes > 1 else 1  # A power of two would thrash the cache.
        length = min(run.max_steps + 1, _HISTORY) if run.detail else 0
        self._out, self._log = np.empty((fields, pitch)), np.zeros((self.lanes, length, LOGGED))
        loaded = resident if self._dealt else len(self._sources) // 4
        job = [len(blocks), len(maps), loaded, self._dealt, supplied * (p + 1)]
        job += (id(self._out), fields, pitch, id(self._log), length)
        self._job = array("q", sum(maps, job + words) + self._sources).tobytes()
        if stepwise:
            self._memory = np.zeros((self._size + 1) * WIDTH)
            start = (VECTOR - self._memory.ctypes.data % VECTOR) // 8
            self._vectors = self._memory[start : start + self._size * WIDTH].reshape(-1, WIDTH)
            self.advance(rounds=0)

    def _add(self, given: object, shape: tuple[int, ...], room: int | None = None) -> None:
        """The one way that an array reaches native code, which trusts its shape and dtype."""
        values = np.ascontiguousarray(given, float)
        if values.shape[1:] != shape or len(values) not in (1, self.lanes):
            raise ValueError(f"Expected {self.lanes} lanes of {shape}, but got {values.shape}.")
        size = math.prod(shape)
        self._held.append(values)
        self._sources += (id(values), size if len(values) > 1 else 0, size, self._size)
        self._size += size if room is None else room

    def _add_controls(self, block: Block) -> int:
        place, data = self._size, block.data
        self._add(data.count, (), 1 + (data.scale is None))
        if data.scale is not None:
            self._add(data.scale, ())
        return place

    def _add_rows(self, block: Block, controls: int, is_measured: bool) -> tuple[int, ...]:
        curve, data, p = block.curve, block.data, self._driver.p
        if len(curve.linear) != p:
            raise ValueError(f"Expected a curve of {p} parameters, but got {len(curve.linear)}.")
        given = (data.weight is not None, data.x_sigma is not None, data.scale is not None)
        key = (curve.key, block.likelihood, *given, is_measured)
        compiled = kept(key, Pass, curve, *key[1:])
        self._held.append(compiled)
        k, rows, first = len(curve.slopes), data.y.shape[-1], len(self._sources) // 4
        room = RUN if self._dealt else rows
        arrays = [
            (data.x, (k, rows)),
            (data.y, (rows,)),
            (data.weight, (rows,)),
            (data.x_sigma, (k, rows)),
        ]
        if compiled.hoisted:
            arrays.append((compiled.features(data.x), (len(compiled.hoisted), rows)))
        for values, shape in arrays:
            if values is not None:
                self._add(values, shape, room * math.prod(shape[:-1]))
        table = self._size
        self._size += (2 * k + 2 + len(compiled.hoisted)) // WIDTH + 1
        return compiled.address, rows, controls, table, first, len(self._sources) // 4

    def _add_maps(self, chain: Chain, x: int, rows: int) -> list[list[int]]:
        """`x` is the place of the predictors, of which the last are for the maps to fill."""
        mapped = x + rows * (len(chain.slopes) - sum(len(outputs(s.graph)) for s in chain.stages))
        maps = []
        for stage in chain.stages:
            library, routine = kept(("map", stage.graph.key), compile_map, stage.graph)
            nodes, count, size = self._size, stage.nodes.shape[-1], len(outputs(stage.graph))
            self._add(stage.nodes, (len(stage.graph.slopes), count))
            first, band = (
                np.ascontiguousarray(stage.first, np.int64),
                np.ascontiguousarray(stage.band, float),
            )
            width = band.shape[1]
            if (
                not len(first) == len(band) == rows
                or first.min() < 0
                or first.max() + width > count
            ):
                raise ValueError("A stage's band doesn't fit its rows and nodes.")
            self._held += (library, first, band)
            maps.append(
                [*Map(routine, nodes, count, self._size, id(first), id(band), width, mapped, rows)]
            )
            self._size += count * size
            self._work += WIDTH * count + band.size
            mapped += rows * size
        return maps

    def finish(self, lanes: range) -> None:
        """Solve these lanes. Other threads may solve others meanwhile."""
        memory = np.zeros((self._size + 1) * WIDTH)
        while True:
            self._driver.run(
                self._job, memory, lanes.start, lanes.stop, 1 + _ROWS_PER_CALL // self._work
            )
            if not memory[0]:
                return
            stop_if_cancelled()

    def advance(self, rounds: int = 1) -> bool:
        """Measure the trials and take a step. Returns whether any work is left."""
        self._driver.run(self._job, self._memory, 0, self.lanes, rounds)
        return bool(self._memory[0])

    def trials(self) -> tuple[np.ndarray, np.ndarray]:
        """The lanes that the next round will measure, and where: (m,) and (m, p)."""
        places, at = self._driver.places, self._driver.steps.state.at
        tickets, state = self._vectors[places.ticket], self._vectors[places.state :]
        running = (tickets > 0) & (state[at.stop.start] == Stop.RUNNING)
        return tickets[running].astype(int) - 1, state[
            at.proposal.trial.start : at.proposal.trial.stop, running
        ].T

    def supply(self, there: Linearisation, moments: Moments) -> None:
        """For a lone lane, the totals of more rows at its trial. Their factor is R."""
        places, sums = self._driver.places, [s for s in there.sums if s is not None]
        self._vectors[places.there :, 0][: COST + 1 + len(sums)] = *moments, there.cost, *sums
        self._vectors[places.rows :, 0][: self._driver.square] = there.factor.ravel()

    def outcome(self) -> Outcome[np.ndarray]:
        driver, p, out = self._driver, self._driver.p, self._out[:, : self.lanes]
        fields = [
            out[at.start] if len(shape) == 1 else out[at.start : at.stop].T
            for at, shape in driver.steps.outcome
        ]
        if not self._log.shape[1]:
            return Outcome(*fields)
        factor = out[driver.root :].T.reshape(-1, p + 1, p + 1)
        return Outcome(*fields, factor, self._log[..., 0], self._log[..., 1:] if p == 2 else None)

    def totals(self) -> tuple[Moments, Sums]:
        """Where each lane stopped, if it was solved in detail."""
        _, *places = self._driver.steps.assessed.at
        out = self._out[:, : self.lanes]
        return tuple(type(part)(*(at and out[at.start] for at in part)) for part in places)
