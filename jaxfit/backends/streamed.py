"""LM's step, driven from the host, for a sum of squares that no one kernel call can hold."""

from collections.abc import Callable

import jax
import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.runtime.compile import call
from jaxfit.runtime.devices import default_device
from jaxfit.runtime.threads import stop_if_cancelled
from jaxfit.solvers import lm
from jaxfit.solvers.assess import Outcome, Stop, assess, rank_noise
from jaxfit.solvers.linalg import stable_factorisation
from jaxfit.solvers.objective import Linearisation, Moments, Space
from jaxfit.solvers.solver import Limits

Evaluate = Callable[[np.ndarray], tuple[Linearisation, Moments]]


def minimise(
    evaluate: Evaluate,
    lower: np.ndarray,
    upper: np.ndarray,
    linear: np.ndarray,
    theta: np.ndarray,
    run: Run,
) -> Outcome[np.ndarray]:
    """One minimisation, whose vectors are all (p,). The outcome has one lane, with its factor.

    `evaluate` gives plain numbers but for the factor, which is any matrix with the same normal
    equations as [J r]: those rows themselves, or several triangles on top of each other.
    """
    p = len(theta)

    def advance(given: tuple, state: lm.State, there: Linearisation, moments: Moments) -> tuple:
        space = Space(*given[:2], given[2] != 0, rank_noise(False), stable_factorisation(p))
        fresh = lm.init(space, given[3], there.sums.weight is not None)
        state = jax.tree.map(lambda a, b: jax.numpy.where(given[4], a, b), fresh, state or fresh)
        state = lm.step(space, moments, Limits(*given[5:]), state, there)
        steps = state.memory.steps
        return state, assess(space, state.theta, state.here, moments, steps, state.stop)

    trial, state, costs = np.clip(theta, lower, upper), None, {}
    while state is None or state.stop[0] == Stop.RUNNING:
        stop_if_cancelled()
        there, moments = evaluate(trial)
        rows = np.vstack([there.factor, np.zeros((p + 1, p + 1))])
        there = there._replace(factor=np.linalg.qr(rows, "r").T)
        given = (lower, upper, linear, trial, state is None, run.max_steps, run.tol)
        given, there, moments = jax.tree.map(
            lambda a: np.asarray(a, float)[..., None], (given, there, moments)
        )
        if state is None:
            space = Space(*given[:2], given[2] != 0, 0.0, stable_factorisation(p))
            robust = there.sums.weight is not None
            with jax.enable_x64(True):
                like = jax.eval_shape(lambda t, s=space, r=robust: lm.init(s, t, r), given[3])
            state = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), like)
        key, args = ("step", p, jax.tree.structure(there)), (given, state, there, moments)
        state, outcome = jax.device_get(call(key, lambda: advance, args, default_device()))
        trial, costs[outcome.steps[0]] = state.trial[:, 0], outcome.cost[0]
    return outcome.map(np.transpose).but(history=np.array([list(costs.values())]))
