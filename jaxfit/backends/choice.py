"""The one place that chooses how to run: on which device, by which backend, to how many digits."""

import math
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import jax
import numpy as np

from jaxfit.backends.backend import Backend, Run
from jaxfit.backends.xla.backend import FEW, XLA, lanes_with_room, solve_tiles, stage_spec
from jaxfit.problem.logarithms import are_lost_in_a_tail, can_take_logarithms, in_logarithms
from jaxfit.problem.problem import Independent, Nested, Problem
from jaxfit.runtime.devices import HOST, Devices, default_device, host_memory, is_accelerated
from jaxfit.runtime.threads import cores
from jaxfit.runtime.tiles import next_power_of_two
from jaxfit.solvers import lm, lstsq
from jaxfit.solvers.assess import Outcome, Stop
from jaxfit.solvers.descent import Descent, StageInput, StageOutput
from jaxfit.tolerances import ILL_CONDITIONED, POLISHED, STATIONARY, WIDE
from jaxfit.tracing import odes
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.integrator import System
from jaxfit.tracing.staged import Staged

# Values of Jacobians, for each core, on which a card saves the seconds that it takes to start.
_WORTH_COMPILING = 1 << 31
_XLA_SLOWER, _LOOPS_SLOWER = 32, 1024  # times as much is saved without native code, and on an ODE
_LEAST_SHARE = 1 / 8  # of a batch's tile; fewer lanes are done sooner on the CPU
_TILES_AT_ONCE = 4  # on a card, so that sending, solving and the host's own work overlap
_MANY_VALUES = 1 << 18  # of y; a batch that fills slabs like this repays a compile
_CPU_SLAB, _CPU_SLAB_LANES = 1 << 20, 1 << 14  # values of y, and curves
_GPU_SLAB, _GPU_SLAB_LANES = 1 << 24, 1 << 19
_MOST_GROWTH = 8  # of a slab, on many cores
_SEARCH_BYTES = 1600  # to allow for each value of y: eight times what a search holds
_LEAST_SLAB = 1 / 8  # of a full one; with fewer curves, its overhead would show
_MOST_WORKERS = 32  # more would only wait for the GIL
_LINEAR_STEPS = 3  # one to solve, and the rest to win back what the normal equations lost
_SINGLE_INFLATION = 1e3  # past this, float32's normal equations keep under four digits
_SINGLE_ROUNDING = 1e-5  # of a variance: the most that float32's rounding may add to the rss


def is_native_allowed(backend: str, p: int) -> bool:
    """Whether a call with this `backend=` may run a problem in p parameters in native code."""
    return backend != "jax" and p <= WIDE and bool(_load_native_backends())


@cache
def _load_native_backends() -> tuple[Backend, ...]:
    """In order of preference. Nothing imports llvmlite before this."""
    if find_spec("llvmlite") is None:
        return ()
    try:
        import_module("jaxfit.backends.native.machine").check_execution()
    except Exception as error:  # A library that won't load may raise anything.
        message = f"llvmlite doesn't work here ({error!r:.200}), so fits run on JAX alone, which "
        message += 'is slower on a CPU. Reinstall llvmlite, or pass backend="jax".'
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return ()
    from jaxfit.backends.driven import DRIVEN
    from jaxfit.backends.native.backend import NATIVE

    return NATIVE, DRIVEN


def _compile_odes(system: System, backend: str) -> odes.Routine | None:
    if not is_native_allowed(backend, 0):
        return None
    return import_module("jaxfit.backends.native.odes").compile_system(system)


odes.COMPILERS.append(_compile_odes)


def solve(problem: Problem, starts: np.ndarray, run: Run) -> Outcome[np.ndarray]:
    """Minimise from each row of `starts`, as quickly as gives the right answer."""
    if isinstance(problem, Nested):
        return problem.minimise(starts, run)
    assert isinstance(problem, Independent)
    if problem.data.rho is not None:
        problem = problem.in_order()
    if run.solver is lstsq.solve:
        return _solve_linear(problem, starts, run)
    # A batch has one kernel on its accelerator, which is for plain LM.
    is_special = problem.tile and (run.stable or run.detail)
    placed = on_cpu(problem) if is_special else place(problem, len(starts))
    backend, run = _choose_backend(placed, run)
    outcome = backend.solve(placed, starts, run)
    if is_accelerated(placed.devices) and len(slow := np.flatnonzero(outcome.stop == Stop.RUNNING)):
        # They start afresh, and so take the very steps that they would have.
        outcome = outcome.put(slow, solve(on_cpu(problem.take(slow)), starts[slow], run))
    if problem.likelihood.is_discrete:  # Their rss is in counts, and their cost in variances.
        outcome = outcome.but(dispersion=np.ones(len(outcome.cost)))
        outcome = _rescue_tails(problem, outcome, run)
    if run.stable or run.rough:
        return outcome
    if placed.dtype == "float64":
        lanes, run = _lanes_needing_qr(outcome, run), run.but(stable=True)
    else:
        lanes, problem = _lanes_needing_float64(outcome, run), problem.but(dtype="float64")
    if not len(lanes):
        return outcome
    return outcome.put(lanes, solve(problem.take(lanes), starts[lanes], run))


def _rescue_tails(
    problem: Independent, outcome: Outcome[np.ndarray], run: Run
) -> Outcome[np.ndarray]:
    """Go on in logarithms, in the lanes that an underflow has stopped."""
    is_stuck = ~np.isfinite(outcome.cost) | (run.max_steps > 0) & ~(outcome.distance <= STATIONARY)
    if not can_take_logarithms(problem) or not len(lanes := np.flatnonzero(is_stuck)):
        return outcome
    lanes = lanes[are_lost_in_a_tail(problem.take(lanes), outcome.theta[lanes])]
    if not len(lanes):
        return outcome
    again = solve(in_logarithms(problem.take(lanes)), outcome.theta[lanes], run)
    mended = np.flatnonzero(np.isfinite(again.cost))
    return outcome.put(lanes[mended], again.take(mended)) if len(mended) else outcome


class Tiles:
    """Runs the stages of a descent, for up to this many lanes of a problem, in one kernel."""

    def __init__(self, problem: Independent, lanes: int) -> None:
        problem = place(problem, lanes)
        self._devices, self._spec = problem.devices, stage_spec(problem, lanes)
        self.width = self._spec.lanes

    def run(
        self, solver: Descent, problem: Independent, theta: np.ndarray, stage: StageInput
    ) -> StageOutput:
        """One stage. Its arrays have the lanes first."""
        problem = problem.but(devices=self._devices)
        if is_native_allowed(problem.backend, theta.shape[1]):
            from jaxfit.backends.native.descent import run_stage

            if output := run_stage(solver, problem, theta, stage):
                return output
        return solve_tiles(self._spec.but(solver=solver), problem, theta, stage)


def choose_devices(curve: Curve, y: object, values: int, backend: str) -> Devices | None:
    """The default, for so many values of y. It is the host until a card would repay its compile."""
    if isinstance(y, jax.Array):
        return tuple(sorted(y.devices(), key=lambda device: device.id))
    p = len(curve.linear)
    work = values * (p + 1) / _WORTH_COMPILING
    if work * _LOOPS_SLOWER > 1 and not all(curve.linear):
        is_native = isinstance(curve, Graph | Staged) and is_native_allowed(backend, p)
        if work * (_LOOPS_SLOWER if curve.fragile else 1 if is_native else _XLA_SLOWER) > cores():
            return (default_device(),)
    return None if jax.default_device.value is None else (default_device(),)


def place(problem: Independent, lanes: int) -> Independent:
    """With the devices that so many of its lanes run on. Only an accelerator gains by float32."""
    devices, curve, y = problem.devices, problem.curve, problem.data.y
    if curve.numerical or lanes < _LEAST_SHARE * problem.tile:
        return on_cpu(problem)
    if devices is None:
        devices = choose_devices(curve, y, lanes * y.shape[-1], problem.backend)
    dtype = problem.dtype if is_accelerated(devices) else "float64"
    if devices is problem.devices and dtype == problem.dtype:
        return problem
    return problem.but(devices=devices, dtype=dtype)


def on_cpu(problem: Independent) -> Independent:
    """To be solved there, with any data that are on an accelerator brought back."""
    if isinstance(problem.data.y, jax.Array):
        problem = problem.on_host()
    return problem.but(devices=HOST, dtype="float64", tile=0)


def _choose_backend(problem: Independent, run: Run) -> tuple[Backend, Run]:
    """With QR at once, where a second solve would cost more than the normal equations save."""
    p, is_lm = problem.lower.shape[-1], run.solver is lm.minimise
    if is_lm and is_native_allowed(problem.backend, 0):
        native, driven = _load_native_backends()
        if native.supports(problem, run):
            return native, run
        if driven.supports(problem, run):  # Here the model takes all the time.
            return driven, run.but(stable=True)
    wants_qr = run.detail or p > WIDE or problem.curve.numerical or not is_lm
    return XLA, run.but(stable=True) if wants_qr else run


def _solve_linear(problem: Independent, starts: np.ndarray, run: Run) -> Outcome[np.ndarray]:
    """For very many lanes, LM's first step in native code is quicker than NumPy."""
    is_many = len(starts) > FEW and len(starts) * problem.data.y.shape[-1] >= _MANY_VALUES
    suits_lm = is_many and isinstance(problem.curve, Graph)
    if run.detail or not (suits_lm and is_native_allowed(problem.backend, starts.shape[1])):
        return lstsq.solve(problem, starts, run.detail)
    problem = problem.but(dtype="float64")
    outcome = solve(problem, starts, Run(_LINEAR_STEPS, POLISHED, rough=True))
    is_sound = (outcome.stop == Stop.TOLERANCE) & (outcome.inflation < ILL_CONDITIONED)
    if not len(lanes := np.flatnonzero(~is_sound)):
        return outcome
    return outcome.put(lanes, lstsq.solve(problem.take(lanes), starts[lanes], False))


def _lanes_needing_qr(outcome: Outcome[np.ndarray], run: Run) -> np.ndarray:
    """Those that the normal equations leave ill-conditioned, or stalled short of stationary."""
    near = max(run.tol, STATIONARY)
    if len(outcome.cost) == 1 and outcome.distance[0] <= near:  # Arrays would slow a small fit.
        return np.arange(0 if outcome.inflation[0] < ILL_CONDITIONED else 1)
    stalled = ~(outcome.distance <= near) & (outcome.stop != Stop.MAX_STEPS)
    doubtful = stalled | ~(outcome.inflation < ILL_CONDITIONED)
    return np.flatnonzero(doubtful & (outcome.stop != Stop.NOT_FINITE))


def _lanes_needing_float64(outcome: Outcome[np.ndarray], run: Run) -> np.ndarray:
    is_near = outcome.distance <= max(run.tol, STATIONARY)
    is_resolved = outcome.rounding * outcome.used <= _SINGLE_ROUNDING * outcome.rss
    return np.flatnonzero(~(is_near & is_resolved & (outcome.inflation < _SINGLE_INFLATION)))


def slab_size(rows: int, p: int, devices: Devices | None, total: int = 0) -> int:
    """How many curves of a `total` to read at once.

    A slab takes some hundreds of NumPy's calls, for which the threads queue at the GIL. So the
    sooner the others are done with theirs, the larger it has to be.
    """
    each, count = max(next_power_of_two(rows, 16), p * p), len(devices or [None])
    if devices and is_accelerated(devices):
        room = lanes_with_room(rows, p, devices) // (2 * _TILES_AT_ONCE)
        share = max(total // (cores() * count), 2 * _CPU_SLAB_LANES) if total else room
        return count * next_power_of_two(min(_GPU_SLAB // each, _GPU_SLAB_LANES, room, share))
    size = min(next_power_of_two(_CPU_SLAB // each, 16), _CPU_SLAB_LANES)
    if not total or count > 1:
        return size * count
    largest = size * min(max(cores() // 2, 1), _MOST_GROWTH)
    slabs = cores() * math.ceil(total / (largest * cores()))  # The cores get even shares.
    return max(math.ceil(total / slabs), int(size * _LEAST_SLAB))


def most_searched(rows: int) -> int:
    """How many curves one thread may search at once, for all to keep within the memory."""
    room = host_memory() / (_SEARCH_BYTES * min(cores(), _MOST_WORKERS))
    values = int(min(max(room, _CPU_SLAB), _MOST_GROWTH * _CPU_SLAB))
    return next_power_of_two(values // next_power_of_two(rows, 16), 16)


def count_workers(slab: int, rows: int, p: int, devices: Devices | None) -> int:
    """How many slabs of so many curves to work on at once. A card must have room for them all."""
    workers = min(cores(), _MOST_WORKERS)
    if devices and is_accelerated(devices):
        return max(min(workers, len(devices) * lanes_with_room(rows, p, devices) // slab), 1)
    return workers
