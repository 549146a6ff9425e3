"""Handing a problem's arrays to the compiled loop, and taking back its outcome."""

from dataclasses import fields
from functools import lru_cache
from operator import itemgetter
from struct import Struct

import jax
import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.native.driver import LOGGED, Driver
from jaxfit.backends.native.job import VECTOR, JobLayout
from jaxfit.backends.native.machine import WIDTH, kept
from jaxfit.backends.native.maps import Chain, Mapper
from jaxfit.backends.native.rows import COST, Pass, compile_pass
from jaxfit.backends.native.triangles import compile_triangles
from jaxfit.problem.data import Data
from jaxfit.problem.problem import Independent
from jaxfit.runtime.threads import stop_if_cancelled
from jaxfit.solvers.assess import Outcome, Stop
from jaxfit.solvers.objective import Linearisation, Moments, Sums

ABREAST = 256  # rows; a curve with more is worth dealing out to the lanes
_MOST_WORKSPACES = 64  # of a stepwise call, each of which has a vector of lanes under way
_HISTORY = 1 << 10  # steps
_NONE = dict.fromkeys(field.name for field in fields(Outcome))
_BLANK = object.__new__(Outcome).but(**_NONE)


@lru_cache(32)
class _Prepared:
    """All that a call's kernels and shapes fix. It holds on to the code that its job points to."""

    def __init__(
        self,
        passes: tuple[Pass, ...],
        mappers: tuple[Mapper, ...],
        shapes: tuple[tuple[int, ...], ...],
        stable: bool,
        dealt: bool,
        supplied: bool,
        log_length: int,
    ) -> None:
        p, sums = passes[0].p, passes[0].layout
        self.driver = driver = kept(("driver", p, sums), Driver, p, sums)
        self.layout = JobLayout(passes, mappers, shapes, driver.places.inputs, dealt)
        self._triangles, routines = kept(("triangles", p, stable), compile_triangles, p, stable)
        self.fields = driver.root + driver.square if log_length else driver.steps.assessed.size
        self.pack = Struct(f"{len(shapes) + 2}q").pack  # the arrays' identities
        self.cut = itemgetter(*[(..., at) for at in driver.columns.values()])  # into those fields
        self.job = self.layout.encode(routines, supplied * (p + 1), self.fields, log_length)


class Call:
    """One solve of some lanes.

    Either `finish` it, or make it `stepwise` and `advance` it while it has `trials`. Its arrays of
    rows are then read afresh in each round. If `supplied`, each round needs a `supply` first.
    If its rows are a slab of a curve, that curve is `whole`.
    """

    def __init__(
        self,
        problem: Independent,
        starts: np.ndarray,
        run: Run,
        stepwise: bool = False,
        supplied: bool = False,
        whole: Data[np.ndarray] | None = None,
    ) -> None:
        measured, linear = problem.measured, problem.curve.linear
        if problem.priors is not None:
            linear = tuple(np.logical_and(linear, problem.priors.curve.linear))
        given = [starts, problem.lower, problem.upper, [(*linear, run.max_steps, run.tol)]]
        passes, rows = [], []
        for block in problem.blocks:
            passes.append(visit := compile_pass(block, block is measured))
            controls, by_row = visit.inputs(block.data, whole if block is measured else None)
            given += controls
            rows += by_row
        # Native code trusts their dtypes, and the shapes that the layout has checked.
        arrays = [np.ascontiguousarray(a, float) for a in given + rows]
        mappers = []
        for stage in measured.curve.stages if isinstance(measured.curve, Chain) else ():
            key = "map", stage.graph.key, stage.is_maximum
            mappers.append(kept(key, Mapper, stage.graph, stage.is_maximum))
            first = np.clip(stage.first, 0, stage.nodes.shape[-1] - stage.band.shape[-1])
            arrays += [np.ascontiguousarray(a, float) for a in (stage.nodes, first, stage.band)]

        shapes = tuple([a.shape for a in arrays])
        is_by_row = not mappers and measured.data.whiten is None
        dealt = is_by_row and (stepwise or measured.data.y.shape[-1] > ABREAST)
        length = min(run.max_steps + 1, _HISTORY) if run.detail else 0
        self._ready = _Prepared(
            tuple(passes), tuple(mappers), shapes, run.stable, dealt, supplied, length
        )
        self._layout, self._driver = self._ready.layout, self._ready.driver
        self._out = np.empty((self._ready.fields, self._layout.pitch))
        self._log = np.zeros((self._layout.lanes, length, LOGGED))
        self._arrays = (*arrays, self._out, self._log)
        self._identities = self._ready.pack(*map(id, self._arrays))
        if stepwise:
            lanes, size = self._layout.lanes, self._layout.size * WIDTH
            count = min(-(-lanes // WIDTH), _MOST_WORKSPACES)
            ends = [lanes * i // count for i in range(count + 1)]
            memory = np.zeros((count, size + WIDTH))
            self._shares = list(zip(memory, map(range, ends, ends[1:]), strict=True))
            start = (VECTOR - memory.ctypes.data % VECTOR) // 8
            self._vectors = memory[:, start : start + size].reshape(count, -1, WIDTH)
            self.advance(rounds=0)

    def finish(self, lanes: range) -> None:
        """Solve these lanes. Other threads may solve others meanwhile."""
        memory = np.zeros((self._layout.size + 1) * WIDTH)
        while self._run(memory, lanes, self._layout.rounds):
            stop_if_cancelled()

    def advance(self, rounds: int = 1) -> bool:
        """Measure the trials and take a step. Returns whether any work is left."""
        self._shares = [(m, lanes) for m, lanes in self._shares if self._run(m, lanes, rounds)]
        return bool(self._shares)

    def _run(self, memory: np.ndarray, lanes: range, rounds: int) -> bool:
        first, last = max(lanes.start, 0), min(lanes.stop, self._layout.lanes)
        self._driver.run(self._ready.job, self._identities, memory, first, last, rounds)
        return bool(memory[0])

    def trials(self) -> tuple[np.ndarray, np.ndarray]:
        """The lanes that the next round will measure, and where: (m,) and (m, p)."""
        places, at = self._driver.places, self._driver.steps.state.at
        tickets, state = self._vectors[:, places.ticket], self._vectors[:, places.state :]
        running = (tickets > 0) & (state[:, at.stop[0]] == Stop.RUNNING)
        return tickets[running].astype(int) - 1, state[:, at.trial].mT[running]

    def supply(self, there: Linearisation, moments: Moments) -> None:
        """For a lone lane, the totals of more rows at its trial. Their factor is R."""
        places, totals = self._driver.places, self._driver.steps.totals
        lane = self._vectors[0, places.there :, 0]
        lane[COST] = there.cost
        for place, part in (totals.of_sums, there.sums), (totals.of_moments, moments):
            values = jax.tree.leaves(part)  # It may lack the last ones, which test the residuals.
            lane[place.start :][: len(values)] = values
        self._vectors[0, places.rows :, 0][: self._driver.square] = there.factor.ravel()

    def outcome(self) -> Outcome[np.ndarray]:
        """Once all the lanes are solved."""
        driver, p, out = self._driver, self._driver.p, self._out[:, : self._layout.lanes].T
        outcome = _BLANK.but()
        found = vars(outcome)
        found.update(zip(driver.columns, self._ready.cut(out), strict=True))
        if self._log.shape[1]:
            found["factor"] = out[:, driver.root :].reshape(-1, p + 1, p + 1)
            found["history"] = self._log[..., 0]
            found["path"] = self._log[..., 1:] if p == 2 else None
        return outcome

    def totals(self) -> tuple[Moments, Sums]:
        """At a lone lane's best point, after a round."""
        places, steps, lane = self._driver.places, self._driver.steps, self._vectors[0, :, 0]
        moments = lane[places.moments : places.here]
        sums = lane[places.state :][jax.tree.leaves(steps.state.at.here.sums)]
        like = steps.totals.moments, steps.totals.sums
        return jax.tree.unflatten(jax.tree.structure(like), [*moments, *sums])
