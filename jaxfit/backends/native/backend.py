"""The native backend: what it takes on, and how it shares the work among the cores."""

from collections.abc import Callable
from functools import lru_cache, reduce

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.native.call import ABREAST, Call
from jaxfit.backends.native.lowering import can_lower, operation
from jaxfit.backends.native.machine import WIDTH
from jaxfit.backends.native.maps import unstage
from jaxfit.backends.native.rows import Features
from jaxfit.problem.problem import Independent
from jaxfit.records import is_any
from jaxfit.runtime.devices import is_cpu
from jaxfit.runtime.threads import cores, in_threads, stop_if_cancelled
from jaxfit.solvers import lm
from jaxfit.solvers.assess import Outcome
from jaxfit.solvers.objective import Linearisation, Moments, add_up
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import sort_nodes
from jaxfit.tracing.staged import Staged

_WIDEST = 200  # parameters; with more, a step is quicker in LAPACK than in each lane
_MOST_WHITENED = 512  # rows; past this, BLAS applies a covariance matrix the quicker
_SHARE = 1 << 18  # entries of a Jacobian that are worth a thread's while
_SLAB = 1 << 18  # rows of a long curve that a thread takes at once


class Native:
    """It runs Levenberg-Marquardt on graphs, on the CPU."""

    def supports(self, problem: Independent, run: Run) -> bool:
        """Whether it can solve this problem in this way."""
        if run.solver is not lm.minimise or not 0 < problem.lower.shape[-1] <= _WIDEST:
            return False
        if problem.devices and not all(map(is_cpu, problem.devices)):
            return False
        if (loss := problem.likelihood.loss) and not _can_lower(loss.unit_shape):
            return False
        if problem.priors is not None and not _can_write(problem.priors.curve):
            return False
        if problem.data.whiten is not None and problem.data.y.shape[-1] > _MOST_WHITENED:
            return False
        return _can_write(problem.curve) or _can_stage(problem)

    def solve(self, problem: Independent, starts: np.ndarray, run: Run) -> Outcome[np.ndarray]:
        """From `starts`, (lanes, p). A lane's outcome doesn't depend on the other lanes."""
        lanes, rows = len(starts), problem.data.y.shape[-1]
        if isinstance(problem.curve, Staged):
            block = unstage(problem.measured)
            features = Features(**vars(block.data), predictors=problem.data.x)
            problem = problem.but(measured=block.but(data=features))
        can_shorten = problem.curve.pointwise and problem.data.whiten is None
        if rows > ABREAST and can_shorten and is_any(problem.data.count <= ABREAST):
            return self._solve_padded(problem, starts, run)
        if rows > _SLAB and problem.data.rho is None:
            each = (slice(i, i + 1) for i in range(lanes))
            return Outcome.joined([_solve_long(problem.take(i), starts[i], run) for i in each])
        call = Call(problem, starts, run)
        if lanes == 1 or (shares := min(starts.size * rows // _SHARE, lanes // WIDTH)) < 2:
            call.finish(range(lanes))
        else:
            size = -(-lanes // min(shares, 2 * cores()))
            parts = [range(lanes)[i : i + size] for i in range(0, lanes, size)]
            list(in_threads(call.finish, parts, cores()))
        return call.outcome()

    def _solve_padded(
        self, problem: Independent, starts: np.ndarray, run: Run
    ) -> Outcome[np.ndarray]:
        """Short curves go abreast however far they are padded, for the digits they'd have alone."""
        short = problem.data.map_rows(lambda array: array[..., :ABREAST])
        outcome = self.solve(problem.with_data(**vars(short)), starts, run)
        if len(lanes := np.flatnonzero(problem.data.count > ABREAST)):
            return outcome.put(lanes, self.solve(problem.take(lanes), starts[lanes], run))
        return outcome


NATIVE = Native()
_can_lower = lru_cache(16)(can_lower)


@lru_cache(16)
def _can_write(curve: Curve) -> bool:
    if not isinstance(curve, Graph):
        return False
    nodes = sort_nodes([curve.value, *curve.columns])
    return all(node.op in ("x", "theta") or operation(node.op, len(node.args)) for node in nodes)


def _can_stage(problem: Independent) -> bool:
    curve, data = problem.curve, problem.data
    if not isinstance(curve, Staged) or data.x_sigma is not None:
        return False
    if (stages := curve.stages(np.asarray(data.x))) is None:
        return False
    sizes = [max(stage.nodes.shape[-1], len(stage.band)) for stage in stages.inner]
    graphs = [stages.outer, *(stage.graph for stage in stages.inner)]
    return sum(sizes) <= _SLAB and all(map(_can_write, graphs))


def minimise(
    evaluate: Callable[[np.ndarray], tuple[Linearisation, Moments]],
    problem: Independent,
    start: np.ndarray,
    run: Run,
) -> Outcome[np.ndarray]:
    """One lane, from (1, p), with more rows than the problem's own: those that `evaluate` sums.

    It gives plain numbers but for the factor, which is any matrix with the normal equations of
    those rows of [J r], such as several triangles on top of each other.
    """
    call = Call(problem, start, run.but(stable=True), stepwise=True, supplied=True)
    padding = np.zeros((start.size + 1,) * 2)
    while len(trials := call.trials()[1]):
        stop_if_cancelled()
        there, moments = evaluate(trials[0])
        triangle = np.linalg.qr(np.vstack([there.factor, padding]), "r")
        call.supply(there._replace(factor=triangle), moments)
        call.advance()
    return call.outcome()


def _solve_long(problem: Independent, start: np.ndarray, run: Run) -> Outcome[np.ndarray]:
    """One lane, whose rows are measured a slab at a time on every core."""
    data, count, once = problem.data, int(problem.data.count[0]), run.but(max_steps=0, detail=True)

    def slab(first: int, size: int) -> Independent:
        rows = data.map_rows(lambda array: array[..., first : first + size])
        return problem.with_data(**vars(rows.but(count=np.array([count - first]))))

    slabs = [slab(first, _SLAB).but(priors=None) for first in range(0, count or 1, _SLAB)]

    def evaluate(theta: np.ndarray) -> tuple[Linearisation, Moments]:
        def measure(slab: Independent) -> tuple:
            call = Call(slab, theta[None], once, stepwise=True, whole=data)
            call.advance()
            outcome = call.outcome()
            return outcome.factor, outcome.cost, *call.totals()

        factors, costs, moments, sums = zip(*in_threads(measure, slabs, cores()), strict=True)
        there = Linearisation(np.hstack(factors)[0], np.sum(costs), add_up(sums))
        with np.errstate(all="ignore"):
            return there, reduce(Moments.pool, moments)

    return minimise(evaluate, slab(0, 0), start, run)
