"""The native backend: what it takes on, and how a problem is handed to the compiled loop."""

from array import array
from functools import lru_cache

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.native.driver import LOGGED, RUN, Job, compiled_driver
from jaxfit.backends.native.lowering import operation
from jaxfit.backends.native.machine import WIDTH
from jaxfit.backends.native.rows import Form, compiled_pass
from jaxfit.backends.native.triangles import compiled_triangles
from jaxfit.problem.problem import Block, Problem
from jaxfit.runtime.devices import is_cpu
from jaxfit.runtime.threads import stop_if_cancelled
from jaxfit.solvers import lm
from jaxfit.solvers.assess import Outcome
from jaxfit.tolerances import WIDE
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import needed

_ABREAST = 128  # rows; a longer curve is worth dealing out to the lanes
_ROWS_PER_CALL = 1 << 21  # before Python gets its chance to see a Ctrl-C
_HISTORY = 1 << 10  # steps
_VECTOR = 8 * WIDTH  # bytes


class Native:
    """It runs Levenberg-Marquardt on graphs, on the CPU."""

    def supports(self, problem: Problem, run: Run) -> bool:
        return (
            run.solver is lm.minimise
            and 0 < problem.lower.shape[-1] <= WIDE
            and all(map(is_cpu, problem.devices or ()))
            and all(
                block.data.whiten is None and _can_write(block.curve) for block in problem.blocks
            )
        )

    def solve(self, problem: Problem, starts: np.ndarray, run: Run) -> Outcome[np.ndarray]:
        call = _Call(problem, starts, run)
        while call.advance():
            stop_if_cancelled()
        return call.outcome()


NATIVE = Native()


@lru_cache(16)
def _can_write(curve: object) -> bool:
    if not isinstance(curve, Graph):
        return False
    nodes = needed([curve.value, *curve.columns, *curve.slopes])
    return all(node.op in ("x", "theta") or operation(node.op, len(node.args)) for node in nodes)


def _address(values: np.ndarray) -> int:
    return values.ctypes.data


class _Call:
    """A job for the driver. It holds on to all the code and memory that the job points to."""

    def __init__(self, problem: Problem, starts: np.ndarray, run: Run) -> None:
        self.lanes, p = len(starts), len(problem.curve.linear)
        self.held: list[object] = []
        self.driver = driver = compiled_driver(p, problem.likelihood.loss is not None)
        library, routines = compiled_triangles(p, run.stable)
        self.held.append(library)

        linear = problem.curve.linear
        if problem.priors is not None:
            linear = np.logical_and(linear, problem.priors.curve.linear)
        words = [*routines]
        for given in (starts, problem.lower, problem.upper):
            words += self._source(given, p)
        words += self._source([[*linear, run.max_steps, run.tol]], p + 2)
        rows, size = problem.data.y.shape[-1], driver.size
        dealt = rows > _ABREAST
        for block in problem.blocks:
            size += self._add_block(words, block, block is problem.measured, p, size, dealt)

        self.memory = np.zeros((size + 1) * WIDTH)
        address = _address(self.memory)
        self.work, self.first = address + -address % _VECTOR, -address % _VECTOR // 8
        fields = driver.root + driver.square if run.detail else driver.steps.outcome.size
        pitch = self.lanes | 8 if self.lanes > 1 else 1  # A power of two would thrash the cache.
        self.out = np.empty((fields, pitch))
        rounds = max(_ROWS_PER_CALL // (WIDTH * (rows + RUN)), 1)
        job = Job(self.lanes, len(problem.blocks), dealt, rounds, _address(self.out), fields, pitch)
        self.log = None
        if run.detail:
            self.log = np.zeros((self.lanes, min(run.max_steps + 1, _HISTORY), LOGGED))
            job = Job(*job[:7], _address(self.log), self.log.shape[1])
        self.words = array("q", [*job, *words]).tobytes()

    def _source(self, given: np.ndarray | None, *shape: int) -> tuple[int, int, int]:
        """The one way that an array reaches native code, which trusts its shape and dtype."""
        if given is None:
            return 0, 0, 0
        values = np.ascontiguousarray(given, float)
        if values.shape[1:] != shape or len(values) not in (1, self.lanes):
            raise ValueError(f"Expected {self.lanes} lanes of {shape}, but got {values.shape}.")
        self.held.append(values)
        size = values.size // len(values)
        return _address(values), size if len(values) > 1 else 0, size

    def _add_block(
        self, words: list[int], block: Block, is_measured: bool, p: int, place: int, dealt: bool
    ) -> int:
        """Returns the vectors of workspace that it needs."""
        data, curve = block.data, block.curve
        if len(curve.linear) != p:
            raise ValueError(f"Expected a curve of {p} parameters, but got {len(curve.linear)}.")
        k, rows = len(curve.slopes), data.y.shape[-1]
        has_weight, has_x_sigma = data.weight is not None, data.x_sigma is not None
        form = Form(
            curve.key,
            block.likelihood,
            k,
            has_weight,
            has_x_sigma,
            data.scale is not None,
            is_measured,
            curve,
        )
        library, visit = compiled_pass(form)
        self.held.append(library)
        words += (visit, rows, place, *self._source(data.count))
        words += self._source(data.count if data.scale is None else data.scale)
        words += self._source(data.x, k, rows) + self._source(data.y, rows)
        words += self._source(data.weight, rows) + self._source(data.x_sigma, k, rows)
        return 2 + (k + 1 + has_weight + k * has_x_sigma) * (RUN if dealt else rows)

    def advance(self) -> bool:
        """Do some of the work, and say whether any is left."""
        self.driver.run(self.words, self.work)
        tickets = self.first + self.driver.places.ticket * WIDTH
        return any(self.memory[tickets : tickets + WIDTH].tolist())

    def outcome(self) -> Outcome[np.ndarray]:
        driver, out = self.driver, self.out[:, : self.lanes]
        stored, p = driver.steps.outcome, driver.p
        fields = [
            out[at.start] if len(shape) == 1 else out[at.start : at.stop].T
            for at, shape in zip(stored.leaves, stored.shapes, strict=True)
        ]
        if self.log is None:
            return Outcome(*fields)
        factor = out[driver.root :].T.reshape(-1, p + 1, p + 1)
        return Outcome(*fields, factor, self.log[..., 0], self.log[..., 1:] if p == 2 else None)
