"""The one place that chooses a backend, and that decides when a lane needs more digits."""

import numpy as np

from jaxfit.backends.backend import Backend, Run
from jaxfit.backends.native.backend import NATIVE
from jaxfit.backends.xla.backend import XLA, ceiling
from jaxfit.problem.problem import Problem
from jaxfit.runtime.devices import Devices, chosen_devices, default_device, is_cpu
from jaxfit.solvers import lm, lstsq
from jaxfit.solvers.assess import Outcome, Stop
from jaxfit.tolerances import ILL_CONDITIONED, STATIONARY, WIDE

__all__ = ["chosen_devices", "slab_size", "solve"]

BACKENDS: list[Backend] = [NATIVE, XLA]  # the first that supports a problem solves it

_SINGLE_INFLATION = 1e3  # past this, float32's normal equations keep under four digits
_SINGLE_BLUR = 1e-5  # of a variance: the most that float32's rounding may add to the rss


def solve(problem: Problem, starts: np.ndarray, run: Run) -> Outcome[np.ndarray]:
    """Minimise from each row of `starts`, as quickly as gives the right answer."""
    if run.solver is lstsq.solve:
        return lstsq.solve(problem, starts, run.detail)
    backend = next(backend for backend in BACKENDS if backend.supports(problem, run))
    if backend is XLA and (run.detail or starts.shape[1] > WIDE or run.solver is not lm.minimise):
        run = run.but(stable=True)
    outcome = backend.solve(problem, starts, run)
    if run.stable or run.rough:
        return outcome
    lanes = _short_of_digits(outcome, run, problem.dtype).nonzero()[0]
    if not len(lanes):
        return outcome
    again = solve(problem.take(lanes), starts[lanes], run.but(stable=True))
    return outcome.put(lanes, again)


def _short_of_digits(outcome: Outcome[np.ndarray], run: Run, dtype: str) -> np.ndarray:
    """The lanes that the normal equations, or float32, may have let down."""
    near = outcome.distance <= max(run.tol, STATIONARY)
    sound = outcome.inflation < (ILL_CONDITIONED if dtype == "float64" else _SINGLE_INFLATION)
    if dtype != "float64":
        return ~(near & sound & (outcome.rounding * outcome.used <= _SINGLE_BLUR * outcome.rss))
    doubtful = ~(near & sound)
    if not doubtful.any():
        return doubtful
    out_of_steps = sound & (outcome.stop == Stop.MAX_STEPS)
    return doubtful & ~out_of_steps & (outcome.stop != Stop.NOT_FINITE)


def slab_size(rows: int, p: int, devices: Devices | None) -> int:
    """How many curves to read at once."""
    devices = devices or (default_device(),)
    values, most = (1 << 20, 1 << 13) if is_cpu(devices[0]) else (1 << 24, 1 << 18)
    return len(devices) * min(ceiling(values // max(ceiling(rows, 16), p * p), 16), most)
