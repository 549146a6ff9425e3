"""The one place that chooses a backend, and that decides when a lane needs more digits."""

import math

import numpy as np

from jaxfit.backends.backend import HAS_NATIVE, Backend, Nested, Run
from jaxfit.backends.xla.backend import FEW, XLA, ceiling
from jaxfit.problem.problem import Independent
from jaxfit.runtime.devices import Devices, chosen_devices, default_device, is_cpu, placement
from jaxfit.runtime.threads import cores
from jaxfit.solvers import lm, lstsq
from jaxfit.solvers.assess import Outcome, Stop
from jaxfit.tolerances import ILL_CONDITIONED, POLISHED, STATIONARY, WIDE
from jaxfit.tracing.graph import Graph

__all__ = ["chosen_devices", "slab_size", "solve"]

BACKENDS: list[Backend] = [XLA]  # the first that supports a problem solves it
if HAS_NATIVE:
    from jaxfit.backends.driven import DRIVEN
    from jaxfit.backends.native.backend import NATIVE

    BACKENDS[:0] = [NATIVE, DRIVEN]

_MANY_VALUES = 1 << 18  # of y; a batch that fills slabs like this repays a compile
_LEAST_SLAB = 1 / 8  # of a full one; with fewer curves, its overhead would show
_LINEAR_STEPS = 3  # one to solve, and the rest to win back what the normal equations lost
_SINGLE_INFLATION = 1e3  # past this, float32's normal equations keep under four digits
_SINGLE_BLUR = 1e-5  # of a variance: the most that float32's rounding may add to the rss


def solve(problem: Independent, starts: np.ndarray, run: Run) -> Outcome[np.ndarray]:
    """Minimise from each row of `starts`, as quickly as gives the right answer."""
    if isinstance(problem, Nested):
        return problem.minimised(starts, run)
    if run.solver is lstsq.solve:
        return _linear(problem, starts, run)
    placed = _placed(problem, starts)
    for backend in BACKENDS:
        if backend.supports(placed, run):
            break
    if _wants_qr(backend, placed, run):
        run = run.but(stable=True)
    outcome = backend.solve(placed, starts, run)
    if problem.likelihood.is_discrete:  # Their rss is in counts, and their cost in variances.
        outcome = outcome.but(dispersion=np.ones(len(outcome.cost)))
    if run.stable or run.rough:
        return outcome
    if placed.dtype == "float64":
        lanes, run = _short_of_digits(outcome, run), run.but(stable=True)
    else:
        lanes, problem = _blurred(outcome, run), problem.but(dtype="float64")
    if not len(lanes):
        return outcome
    return outcome.put(lanes, solve(problem.take(lanes), starts[lanes], run))


def _linear(problem: Independent, starts: np.ndarray, run: Run) -> Outcome[np.ndarray]:
    """Where very many lanes each need a factorisation, LM's first step is the quicker way."""
    is_few = len(starts) * problem.data.y.shape[-1] < _MANY_VALUES or len(starts) <= FEW
    is_graph = isinstance(problem.curve, Graph) and starts.shape[1] <= WIDE
    if is_few or run.detail or lstsq.shares_design(problem) or not (is_graph and HAS_NATIVE):
        return lstsq.solve(problem, starts, run.detail)
    problem, run = problem.but(dtype="float64"), Run(_LINEAR_STEPS, POLISHED, rough=True)
    outcome = solve(problem, starts, run)
    lanes = np.flatnonzero(
        (outcome.stop != Stop.TOLERANCE) | ~(outcome.inflation < ILL_CONDITIONED)
    )
    if not len(lanes):
        return outcome
    return outcome.put(lanes, lstsq.solve(problem.take(lanes), starts[lanes], False))


def _placed(problem: Independent, starts: np.ndarray) -> Independent:
    """On its devices. Only an accelerator gains by float32."""
    values = starts.size * problem.data.y.shape[-1]
    devices = None if problem.curve.numerical else placement(problem.devices, values)
    dtype = "float64" if devices is None or is_cpu(devices[0]) else problem.dtype
    if devices is problem.devices and dtype == problem.dtype:
        return problem
    return problem.but(devices=devices, dtype=dtype)


def _wants_qr(backend: Backend, problem: Independent, run: Run) -> bool:
    """Whether a second solve would cost more than the normal equations could save."""
    if backend is not XLA:
        return backend is not BACKENDS[0]  # Where the host drives, the model takes all the time.
    wide = problem.lower.shape[1] > WIDE
    return run.detail or wide or problem.curve.numerical or run.solver is not lm.minimise


def _short_of_digits(outcome: Outcome[np.ndarray], run: Run) -> np.ndarray:
    """The lanes that the normal equations leave ill-conditioned, or stalled short of stationary."""
    near = max(run.tol, STATIONARY)
    if len(outcome.cost) == 1 and outcome.distance[0] <= near:  # Arrays would slow a small fit.
        return np.arange(0 if outcome.inflation[0] < ILL_CONDITIONED else 1)
    stalled = ~(outcome.distance <= near) & (outcome.stop != Stop.MAX_STEPS)
    doubtful = stalled | ~(outcome.inflation < ILL_CONDITIONED)
    return np.flatnonzero(doubtful & (outcome.stop != Stop.NOT_FINITE))


def _blurred(outcome: Outcome[np.ndarray], run: Run) -> np.ndarray:
    """The lanes that float32 may have let down."""
    sound = (outcome.distance <= max(run.tol, STATIONARY)) & (outcome.inflation < _SINGLE_INFLATION)
    return np.flatnonzero(
        ~(sound & (outcome.rounding * outcome.used <= _SINGLE_BLUR * outcome.rss))
    )


def slab_size(rows: int, p: int, devices: Devices | None, total: int = 0) -> int:
    """How many curves to read at once. The cores get even shares of a `total`."""
    devices = devices or (default_device(),)
    values, most = (1 << 20, 1 << 14) if is_cpu(devices[0]) else (1 << 24, 1 << 18)
    size = len(devices) * min(ceiling(values // max(ceiling(rows, 16), p * p), 16), most)
    if not total or len(devices) > 1 or not is_cpu(devices[0]):
        return size
    slabs = cores() * math.ceil(total / (size * cores()))
    return max(math.ceil(total / slabs), int(size * _LEAST_SLAB))
