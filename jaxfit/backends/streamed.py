"""LM's step, driven from the host, for a sum of squares that no one kernel call can hold."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxfit.backends.backend import HAS_NATIVE, Run
from jaxfit.runtime.compile import call
from jaxfit.runtime.devices import host_device
from jaxfit.runtime.threads import stop_if_cancelled
from jaxfit.solvers import lm
from jaxfit.solvers.assess import Outcome, Stop, assess, rank_noise
from jaxfit.solvers.linalg import stable_factorisation
from jaxfit.solvers.objective import Linearisation, Moments, Space
from jaxfit.solvers.solver import Limits
from jaxfit.tolerances import WIDE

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
    theta = np.clip(theta, lower, upper)
    first = [evaluate(theta)]  # It shows whether the loss is robust.
    robust = first[0][0].sums.weight is not None

    def measured(trial: np.ndarray) -> tuple[Linearisation, Moments]:
        return first.pop() if first else evaluate(trial)

    if not HAS_NATIVE or len(theta) > WIDE:
        return _by_xla(measured, (lower, upper, linear), theta, run, robust)
    from jaxfit.backends.driven import without_rows
    from jaxfit.backends.native import backend as native

    problem = without_rows(lower, upper, tuple(map(bool, linear)), robust)
    return native.minimise(measured, problem, theta[None], run.but(detail=True))


def _by_xla(
    evaluate: Evaluate, ranges: tuple, theta: np.ndarray, run: Run, robust: bool
) -> Outcome[np.ndarray]:
    p = len(theta)

    def space(lower: Array, upper: Array, linear: Array) -> Space:
        return Space(lower, upper, linear != 0, rank_noise(False), stable_factorisation(p))

    def begin(ranges: tuple, theta: Array) -> lm.State:
        return lm.init(space(*ranges), theta, robust)

    def advance(
        state: lm.State, ranges: tuple, limits: Limits, there: Linearisation, moments: Moments
    ) -> tuple[lm.State, Outcome[Array]]:
        new = lm.step(space(*ranges), moments, limits, state, there)
        return new, assess(space(*ranges), new.theta, new.here, moments, new.memory.steps, new.stop)

    def compiled(function: Callable, *args: object) -> Any:
        key = (function.__qualname__, p, robust)
        return jax.device_get(call(key, lambda: function, args, host_device()))

    def as_lane(*trees: object) -> tuple:
        return jax.tree.map(lambda leaf: np.asarray(leaf, float)[..., None], trees)

    state, costs = compiled(begin, *as_lane(ranges, theta)), {}
    while state.stop[0] == Stop.RUNNING:
        stop_if_cancelled()
        there, moments = evaluate(state.trial[:, 0])
        rows = np.vstack([there.factor, np.zeros((p + 1, p + 1))])
        there = there._replace(factor=np.linalg.qr(rows, "r").T)
        given = as_lane(ranges, (run.max_steps, run.tol), there, moments)
        state, outcome = compiled(advance, state, given[0], Limits(*given[1]), *given[2:])
        costs[outcome.steps[0]] = outcome.cost[0]
    return outcome.map(np.transpose).but(history=np.array([list(costs.values())]))
