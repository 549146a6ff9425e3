"""The LM step, driven from the host, for a sum of squares that no one kernel call can hold."""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from jaxfit.backends.xla.kernel import launch
from jaxfit.backends.xla.plans import exact_plan, host_devices
from jaxfit.problem.problem import LARGE, Problem
from jaxfit.runtime.compile import call
from jaxfit.runtime.outcomes import joined
from jaxfit.runtime.threads import cores, in_threads
from jaxfit.solvers import lm
from jaxfit.solvers.assess import Outcome, Stop, assess
from jaxfit.solvers.linalg import stable_factorisation
from jaxfit.solvers.objective import Data, Linearisation, Moments, Objective, map_rows

_ABREAST, _DEPTH = 64, 16  # lanes and rows in a block of a long fit
Measure = Callable[[np.ndarray], tuple[Linearisation, Moments]]


def measure(objective: Objective, theta: jax.Array, *_: Any) -> Outcome:
    """A solver that takes no step. Its `memory` holds what `totals` needs."""
    here = objective.linearise(theta)
    blank = Outcome(*[None] * 12)
    return blank._replace(
        factor=here.factor, cost=here.cost, memory=(here.sums, objective.moments(1))
    )


def measure_long(objective: Objective, theta: jax.Array, *_: Any) -> Outcome:
    """The same for one lane of many rows, which are dealt out to lanes to fill vector registers."""
    lanes = _ABREAST
    data = map_rows(lambda a: a.reshape(*a.shape[:-2], -1, lanes), objective.data)
    data = data._replace(count=jax.numpy.ceil((data.count - np.arange(lanes)) / lanes))
    dealt = replace(objective, data=data, block=_DEPTH)
    here = dealt.linearise(jax.numpy.broadcast_to(theta, (len(theta), lanes)))
    cost, memory = jax.tree.map(
        lambda a: a[:, None], (here.cost, (here.sums, dealt.moments(lanes)))
    )
    return Outcome(*[None] * 12)._replace(
        factor=dealt.factorisation.merge(here.factor), cost=cost, memory=memory
    )


def totals(parts: Outcome, factors: np.ndarray) -> tuple[Linearisation, Moments]:
    """What `measure` would give for all these lanes' rows together."""
    sums, each = jax.tree.map(np.ravel, parts.memory)
    with np.errstate(all="ignore"):
        weight = each.weight.sum()
        mean = each.weight @ each.mean / weight
        moments = Moments(
            each.used.sum(), weight, mean, each.total.sum() + each.weight @ (each.mean - mean) ** 2
        )
        factor = np.transpose(np.linalg.qr(factors.reshape(-1, factors.shape[-1]), "r"))
        return Linearisation(factor, parts.cost.sum(), tuple(s.sum() for s in sums)), moments


def minimise_large(
    problem: Problem, theta: np.ndarray, limits: lm.Limits, reference: bool
) -> Outcome:
    """One lane, whose rows are read a slab at a time on every core."""
    n = int(problem.data.count)  # A group may be padded beyond this.

    def slab(start: int) -> Problem:
        data = map_rows(lambda a: a[..., start : start + LARGE], problem.data)
        return problem._replace(data=data._replace(count=min(LARGE, n - start)))

    plan = exact_plan(slab(0), lanes=1, record=0, reference=reference)._replace(portable=False)
    slabs = [slab(start) for start in range(0, n, LARGE)]

    def evaluate(theta: np.ndarray) -> tuple[Linearisation, Moments]:
        def one(part: Problem) -> Outcome:
            return launch(measure if reference else measure_long, part, theta[None], limits, plan)

        parts = joined(list(in_threads(one, slabs, cores())))
        return totals(parts, parts.factor)

    return minimise(evaluate, problem.curve.linear, problem.loss, problem.bounds(), theta, limits)


def minimise(
    evaluate: Measure, linear: tuple, loss: str, bounds: tuple, theta: np.ndarray, limits: lm.Limits
) -> Outcome:
    def objective(bounds: Any) -> Objective:
        curve: Any = SimpleNamespace(linear=linear, numerical=False)
        data = Data(None, np.zeros(1), None, lower=bounds[0], upper=bounds[1])
        return Objective(curve, data, loss, stable_factorisation(len(linear)), None)

    def begin(bounds: Any, theta: Any) -> lm.State:
        return lm.init(objective(bounds), theta)

    def advance(bounds: Any, limits: lm.Limits, there: Any, moments: Any, state: lm.State) -> Any:
        state = lm.step(objective(bounds), moments, limits, state, there)
        return state, assess(
            objective(bounds), state.theta, state.here, moments, state.memory.steps, state.stop
        )

    def compiled(function: Callable, *args: Any) -> Any:
        result = call((function.__name__, linear, loss), lambda: function, args, host_devices()[0])
        return jax.tree.map(np.asarray, result)

    def as_lane(tree: Any) -> Any:
        return jax.tree.map(lambda a: np.asarray(a, float)[..., None], tree)

    state, history = compiled(begin, *as_lane((bounds, theta))), {}
    while state.stop[0] == Stop.RUNNING:
        arguments = as_lane((bounds, lm.Limits(*limits[:2]), *evaluate(state.trial[:, 0])))
        state, outcome = compiled(advance, *arguments, state)
        history[outcome.steps[0]] = outcome.cost[0]
    outcome = jax.tree.map(np.transpose, outcome)
    return outcome._replace(history=np.array([list(history.values())]))
