"""LM's step, driven from the host, for a sum of squares that no one kernel call can hold."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import is_native_allowed
from jaxfit.runtime.compile import call
from jaxfit.runtime.devices import host_device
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
    backend: str = "auto",
) -> Outcome[np.ndarray]:
    """One minimisation, whose vectors are all (p,). The outcome has one lane, with its factor.

    `evaluate` gives plain numbers but for the factor, which is any matrix with the same normal
    equations as [J r]: those rows themselves, or several triangles on top of each other.
    """
    theta = np.clip(theta, lower, upper)
    first = [evaluate(theta)]  # It shows whether the loss is robust.
    robust = first[0][0].sums.weight is not None

    def measure(trial: np.ndarray) -> tuple[Linearisation, Moments]:
        return first.pop() if first else evaluate(trial)

    if not is_native_allowed(backend, len(theta)):
        return _minimise_by_xla(measure, np.array([lower, upper, linear]), theta, run, robust)
    from jaxfit.backends.driven import without_rows
    from jaxfit.backends.native import backend as native

    problem = without_rows(lower, upper, tuple(map(bool, linear)), robust)
    return native.minimise(measure, problem, theta[None], run.but(detail=True))


def _minimise_by_xla(
    evaluate: Evaluate, ranges: np.ndarray, theta: np.ndarray, run: Run, robust: bool
) -> Outcome[np.ndarray]:
    p, device, limits, costs = len(theta), host_device(), np.array([run.max_steps, run.tol]), {}

    def space(lower: Array, upper: Array, linear: Array) -> Space:
        return Space(lower, upper, linear != 0, rank_noise(False), stable_factorisation(p))

    def begin(ranges: Array, theta: Array) -> lm.State:
        return lm.init(space(*ranges), theta, robust)

    def advance(
        state: lm.State, ranges: Array, limits: Array, there: Linearisation, moments: Moments
    ) -> tuple[lm.State, Outcome[Array]]:
        new = lm.step(space(*ranges), moments, Limits(*limits), state, there)
        return new, assess(space(*ranges), new.theta, new.here, moments, new.memory.steps, new.stop)

    def as_lane(*trees: object) -> tuple:
        return jax.tree.map(lambda leaf: np.asarray(leaf, float)[..., None], trees)

    state = jax.device_get(call(("init", p, robust), lambda: begin, as_lane(ranges, theta), device))
    while state.stop[0] == Stop.RUNNING:
        stop_if_cancelled()
        there, moments = evaluate(state.trial[:, 0])
        triangle = np.linalg.qr(np.vstack([there.factor, np.zeros((p + 1, p + 1))]), "r")
        args = (
            state,
            *as_lane(ranges, limits, Linearisation._make([triangle.T, *there[1:]]), moments),
        )
        state, outcome = jax.device_get(call(("step", p, robust), lambda: advance, args, device))
        costs[outcome.steps[0]] = outcome.cost[0]
    return outcome.map(np.transpose).but(history=np.array([list(costs.values())]))
