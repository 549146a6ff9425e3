"""Levenberg-Marquardt on lanes: the one loop behind fits, batches, searches and resamples.

Each iteration evaluates one trial point. Near the optimum, steps are undamped (Gauss-Newton) for
as long as that works. Damping is scaled by the Jacobian's columns, so units don't matter.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.solvers.assess import Outcome, Stop, assess, degrees_of_freedom, rounding_error
from jaxfit.solvers.objective import Linearisation, Moments, Objective, Space, Sums, select
from jaxfit.solvers.solver import Limits

_PATIENCE = 24  # steps with no progress; enough to raise the damping through its whole range


class Memory(NamedTuple):
    """With theta, all that a lane needs to go on exactly as if it had never been paused."""

    scale: Any  # squared column norms, which may fall only slowly
    damping: Any
    undamped: Any  # 1 if the next step ignores the damping
    nearest: Any  # the least gain that an undamped step has promised
    idle: Any
    steps: Any


FRESH = Memory(scale=0.0, damping=1e-3, undamped=0.0, nearest=np.inf, idle=0.0, steps=0.0)


class State(NamedTuple):
    theta: Array
    here: Linearisation
    trial: Array
    predicted: Array  # fall in cost at the trial
    clipped: Array  # parameters that the trial took to a bound
    correcting: Array  # the trial is a second chance for the one before
    memory: Memory
    stop: Array


def init(space: Space, theta: Array, robust: bool) -> State:
    """The state before the first evaluation, which is of `theta` itself."""
    theta, zero = space.clip(theta), jnp.zeros_like(theta[0])
    factor = space.algebra.finish(space.algebra.empty(len(theta) + 1, len(zero), theta.dtype))
    here = Linearisation(factor, zero + np.inf, Sums(*[zero] * (5 if robust else 2)))
    memory = Memory(jnp.zeros_like(theta), *(zero + value for value in FRESH[1:]))
    no = jnp.zeros(theta.shape, bool)
    # An undamped first step is exact for linear parameters, but can throw others across a pole.
    curved = (no | (space.free & ~space.linear)).any(0)
    memory = memory._replace(undamped=jnp.where((memory.steps == 0) & ~curved, 1, memory.undamped))
    return State(theta, here, theta, zero, no, no[0], memory, zero)


def step(
    space: Space, moments: Moments, limits: Limits, state: State, there: Linearisation
) -> State:
    """Judge the trial, whose linearisation is `there`, and propose the next."""
    algebra, memory = space.algebra, state.memory
    linear = space.linear
    running = state.stop == Stop.RUNNING
    first = state.here.cost == np.inf
    norms = algebra.squared_norms(there.factor)
    finite = jnp.isfinite(there.cost + norms.sum(0))

    # Near the optimum the cost stops resolving progress long before the parameters do.
    rounding = rounding_error(state.theta, algebra.squared_norms(state.here.factor), moments)
    blur = jnp.sqrt(rounding * state.here.cost) + rounding
    blur += 16 * float(jnp.finfo(blur.dtype).eps) * state.here.cost
    fall = state.here.cost - there.cost
    unresolved = state.predicted <= blur
    accept = (
        running & finite & (first | (fall > jnp.where(unresolved, -blur, 1e-4 * state.predicted)))
    )

    # A rejected trial may be right but for its linear parameters, or but for a bound that cut it
    # short. Solving for the rest from there follows curved valleys as variable projection does.
    at_bound = state.clipped.any(0)
    correct = running & finite & ~accept & ~state.correcting & (at_bound | linear.any())
    quality = jnp.where(unresolved, 1, jnp.where(at_bound, 0.5, fall / state.predicted))
    dof = degrees_of_freedom(space, moments)
    close = unresolved | (state.predicted * dof < 1e-4 * state.here.cost)
    adapted = _adapt(memory, state.predicted, accept, quality, close, fall > blur)
    memory = select(running & ~first & ~correct, adapted, memory)
    scale = jnp.maximum(norms[:-1], jnp.where(first, 1, 0.5) * memory.scale)
    memory = memory._replace(scale=jnp.where(accept, scale, memory.scale))
    theta, here = select(accept, (state.trial, there), (state.theta, state.here))

    origin, factor = select(correct, (state.trial, there.factor), (theta, here.factor))
    movable = space.movable(origin, algebra.gradient(factor))
    movable &= ~correct | jnp.where(at_bound, ~state.clipped, linear)
    damping = memory.damping * (1 - memory.undamped)
    damping *= jnp.where(linear, jnp.where(correct, 0, jnp.minimum(damping, 1)), 1) * memory.scale
    solution = algebra.solve(factor, damping, movable, space.rank_noise)
    predicted = solution.gain + (damping * solution.step**2).sum(0)
    trial = space.clip(origin + solution.step)

    newton = ~correct & (memory.undamped == 1)
    enough = limits.tol**2 * algebra.squared_norms(here.factor)[-1] / dof
    at_floor = ~first & (predicted <= blur) & (predicted >= 0.9 * memory.nearest)
    stop = state.stop
    for reason, holds in (
        (Stop.MAX_STEPS, memory.steps >= limits.max_steps),
        (Stop.STALLED, (memory.idle >= _PATIENCE) | (newton & at_floor)),
        (Stop.TOLERANCE, newton & (predicted <= enough)),
        (Stop.NOT_FINITE, first & ~finite),
    ):
        stop = jnp.where(running & holds, int(reason), stop)
    predicted = jnp.where(correct, state.predicted, predicted)
    clipped = jnp.where(correct, state.clipped, trial != origin + solution.step)
    return State(theta, here, trial, predicted, clipped, correct, memory, stop)


def _adapt(
    memory: Memory, predicted: Array, accept: Array, quality: Array, close: Array, fell: Array
) -> Memory:
    undamped = memory.undamped == 1
    eased = jnp.where(quality > 0.75, 0.1, jnp.where(quality > 0.25, 0.7, 2))
    raised = jnp.minimum(3 + 3 * memory.idle, 20)
    change = jnp.where(undamped, 1, jnp.where(accept, eased, raised))
    nearer = undamped & accept & (predicted < 0.9 * memory.nearest)
    return memory._replace(
        damping=jnp.maximum(memory.damping * change, 1e-30),
        undamped=(accept & jnp.where(undamped, quality > 0.25, close)).astype(predicted.dtype),
        nearest=jnp.where(nearer, predicted, memory.nearest),
        idle=jnp.where(accept & (fell | nearer), 0, memory.idle + 1),
        steps=memory.steps + 1,
    )


def minimise(objective: Objective, theta: Array, limits: Limits, record: int) -> Outcome:
    """Run the loop. With `record` above zero, keep that many steps of one lane's history."""
    moments = objective.moments(theta.shape[1])

    def iterate(carry: tuple[State, Any]) -> tuple[State, Any]:
        state, log = carry
        # NaN tells a curve on the host to skip a lane that has finished.
        trial = jnp.where(state.stop == Stop.RUNNING, state.trial, np.nan)
        state = step(objective.space, moments, limits, state, objective.linearise(trial))
        return state, write_log(log, state.memory.steps[0], state.here.cost, state.theta)

    def unfinished(carry: tuple[State, Any]) -> Array:
        return (carry[0].stop == Stop.RUNNING).any()

    start = (
        init(objective.space, theta, objective.measured.likelihood.loss is not None),
        empty_log(theta, record),
    )
    state, (history, path) = lax.while_loop(unfinished, iterate, start)
    outcome = assess(
        objective.space, state.theta, state.here, moments, state.memory.steps, state.stop
    )
    return outcome.but(history=history, path=path)


def empty_log(theta: Array, length: int) -> tuple[Array | None, Array | None]:
    """Room for the cost at each step and, where it can be drawn in a plane, the path."""
    if not length:
        return None, None
    path = jnp.zeros((length, *theta.shape), theta.dtype) if len(theta) == 2 else None
    return jnp.zeros((length, theta.shape[1]), theta.dtype), path


def write_log(log: Any, steps: Array, cost: Array, theta: Array) -> Any:
    def write(buffer: Array | None, value: Array) -> Array | None:
        if buffer is None:
            return None
        index = steps.astype(np.int32)
        return lax.dynamic_update_index_in_dim(
            buffer, value, index, 0, allow_negative_indices=False
        )

    return jax.tree.map(write, log, (cost, theta), is_leaf=lambda leaf: leaf is None)
