"""Levenberg-Marquardt on lanes: the one loop behind fits, batches, searches and resamples.

Each iteration evaluates one trial point, theta + s, where (J'J + damping D) s = -J'r (Marquardt,
1963). D holds the squared norms of J's columns, so units don't matter, and falls only slowly, much
as in Moré (1978). Near the optimum, steps are undamped (Gauss-Newton) for as long as that works.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.solvers.assess import Outcome, Stop, assess, degrees_of_freedom, rounding_error
from jaxfit.solvers.objective import (
    Linearisation,
    Moments,
    Objective,
    Space,
    Sums,
    SumsLayout,
    select,
)
from jaxfit.solvers.solver import Limits
from jaxfit.tolerances import EXACT

_FIRST_DAMPING = 1e-3  # of a column's squared norm
_LEAST_DAMPING = 1e-30  # so that a product can still raise it
_PATIENCE = 24  # steps with no progress; enough to raise the damping through its whole range
_NEAR = 1e-4  # in variances: a step this small is within the reach of Gauss-Newton
_WITHIN_SIGHT = 1e2  # and so is one this small, if it went as predicted
_LIGHT_DAMPING = 1e-2  # it hardly bends a step
_SLOW = 1e-3  # a gain that is more than this share of the last shows linear convergence
_MOST_STRETCH = 10  # by which a secant may lengthen or shorten a step
_NEARER = 0.9  # the share of the last promised gain that shows Gauss-Newton to be converging
_MOST_RISE = 1e-3  # the share of a cost that a step may add and put down to rounding
_FADED = 1e-6  # the share of its column's squared norm at which a parameter is all but lost
_MOST_LEAP = 1e3  # by which one such trial may shorten that parameter's next step
_CREEPING = 20, 150  # the steps at which to try that; later tries only slow a long valley
_SCALE_DECAY = 1.4  # the most by which a column's scale falls in a step
_FREE = 0.1  # the share of a predicted fall that may be due to damping, if it is to show the way
_SUMMING_ERROR = 16  # in a cost, as a multiple of the dtype's epsilon

# A step's gain ratio is the fall in cost, as a share of the fall that was predicted.
_ACCEPTABLE, _FAIR, _GOOD = 1e-4, 0.25, 0.75

Log = tuple[Array | None, Array | None]  # the cost at each step, and theta


class Memory(NamedTuple):
    """What a lane has learnt from its steps so far."""

    scale: Array  # squared column norms, which may fall only slowly
    damping: Array
    undamped: Array  # the next step ignores the damping
    nearest: Array  # the least gain that an undamped step has promised
    idle: Array  # steps since the last progress
    steps: Array


class Proposal(NamedTuple):
    """The next point to evaluate."""

    trial: Array
    predicted: Array  # fall in cost
    clipped: Array  # parameters that it took to a bound
    step: Array  # as the linearisation alone would have it
    is_retry: Array  # it is a second chance for the trial before
    penalty: Array  # the damping's part in the predicted fall


class State(NamedTuple):
    """The best point so far, and where to go from there."""

    theta: Array
    here: Linearisation
    proposal: Proposal
    memory: Memory
    stop: Array

    @property
    def trial(self) -> Array:
        """The point whose linearisation the next `step` takes."""
        return self.proposal.trial


class Judgement(NamedTuple):
    """How a trial turned out."""

    is_first: Array  # it was the start itself
    is_finite: Array
    accepted: Array
    retry: Array  # it was rejected, but a correction may save it
    ratio: Array  # the gain ratio
    fell: Array  # the cost did, by more than its round-off
    roundoff: Array  # the change in cost that rounding could cause
    leap: Array  # from `measure_leaps`


def init(space: Space, theta: Array, robust: bool) -> State:
    """The state before the first evaluation, which is of `theta` itself."""
    theta, zero, no = space.clip(theta), jnp.zeros_like(theta[0]), jnp.zeros(theta.shape, bool)
    still = jnp.zeros_like(theta)
    factor = space.algebra.finish(space.algebra.empty(len(theta) + 1, len(zero), theta.dtype))
    of_loss = zero if robust else None
    here = Linearisation(factor, zero + np.inf, Sums(zero, zero, of_loss, of_loss, of_loss))
    # An undamped first step is exact for linear parameters, but can throw others across a pole.
    is_linear = (no | ~space.free | space.linear).all(0)
    memory = Memory(still, zero + _FIRST_DAMPING, is_linear, here.cost, zero, zero)
    return State(theta, here, Proposal(theta, zero, no, still, no[0], zero), memory, zero)


def begin(space: Space, theta: Array, layout: SumsLayout) -> State:
    """`init`, with room for all the sums of a block."""
    state = init(space, theta, layout.is_robust)
    return state._replace(here=state.here._replace(sums=layout.sums(state.here.sums.rss)))


def step(
    space: Space, moments: Moments, limits: Limits, state: State, there: Linearisation
) -> State:
    """Judge the trial, whose linearisation is `there`, and propose the next."""
    dof = degrees_of_freedom(space, moments)
    judgement = judge(space, moments, state, there)
    memory = adapt(state, judgement, space.algebra.squared_norms(there.factor)[:-1], dof)
    theta, here = select(judgement.accepted, (state.trial, there), (state.theta, state.here))
    origin = select(judgement.retry, (state.trial, there.factor), (theta, here.factor))
    proposal = propose(space, *origin, memory, judgement.retry, state.proposal)
    variance = space.algebra.squared_norms(here.factor)[-1] / dof
    is_local = judgement.accepted & ~judgement.is_first & (state.proposal.predicted < variance)
    is_local &= memory.undamped | (memory.damping < _LIGHT_DAMPING)
    proposal = accelerate(space, state, theta, here.factor, proposal, is_local)
    stop = reason_to_stop(limits, judgement, memory, proposal, variance)
    stop = jnp.where(state.stop == Stop.RUNNING, stop, state.stop)
    return State(theta, here, proposal, memory, stop)


def judge(space: Space, moments: Moments, state: State, there: Linearisation) -> Judgement:
    """Compare the trial with the best point, and with what was predicted for it."""
    cost, proposal = state.here.cost, state.proposal
    is_first = cost == np.inf
    is_finite = jnp.isfinite(there.cost + space.algebra.squared_norms(there.factor).sum(0))
    leap = jnp.where(is_first, 1, measure_leaps(space, state, there))
    is_valid = is_finite & (state.stop == Stop.RUNNING) & (leap == 1).all(0)

    # Near the optimum the cost stops resolving progress long before the parameters do.
    rounding = rounding_error(state.theta, space.algebra.squared_norms(state.here.factor), moments)
    epsilon = float(jnp.finfo(cost.dtype).eps)
    roundoff = jnp.sqrt(rounding * cost) + rounding + _SUMMING_ERROR * epsilon * cost
    fall, unresolved = cost - there.cost, proposal.predicted <= roundoff
    # Terms that cancel widen the round-off as they grow, and would otherwise climb it without end.
    most_rise = jnp.minimum(roundoff, _MOST_RISE * cost + EXACT * epsilon**2 * moments.size)
    least_fall = jnp.where(unresolved, -most_rise, _ACCEPTABLE * proposal.predicted)
    accepted = is_valid & (is_first | (fall > least_fall))

    # A rejected trial may be right but for its linear parameters, or but for a bound that cut it
    # short. Solving for the rest from there follows curved valleys as variable projection does.
    was_cut = proposal.clipped.any(0)
    retry = is_valid & ~accepted & ~proposal.is_retry & (was_cut | space.linear.any(0))
    ratio = jnp.where(was_cut, (_FAIR + _GOOD) / 2, fall / proposal.predicted)
    ratio = jnp.where(unresolved, 1, ratio)
    return Judgement(is_first, is_finite, accepted, retry, ratio, fall > roundoff, roundoff, leap)


def measure_leaps(space: Space, state: State, there: Linearisation) -> Array:
    """For each parameter that evaporates at the trial, its move over its size. Otherwise 1.

    A rate with little effect can be thrown to where it has none, and no step brings it back
    (Transtrum, Machta and Sethna, 2011). Such a trial is refused, even if the cost falls.
    """
    before, after = (space.algebra.squared_norms(each.factor)[:-1] for each in (state.here, there))
    move, size = abs(state.trial - state.theta), abs(state.theta)
    has_faded = (after < _FADED * before) & ~space.linear & ~state.proposal.clipped
    return jnp.where(
        has_faded & (move > size) & (size > 0), jnp.minimum(move / size, _MOST_LEAP), 1
    )


def adapt(state: State, judgement: Judgement, norms: Array, dof: Array) -> Memory:
    """Learn from a trial, whose columns have these squared norms, unless it is to be retried."""
    old, predicted = state.memory, state.proposal.predicted
    accepted, ratio = judgement.accepted, judgement.ratio
    eased = jnp.where(ratio > _GOOD, 0.1, jnp.where(ratio > _FAIR, 0.7, 2))
    raised = jnp.minimum(3 + 3 * old.idle, 20)
    change = jnp.where(old.undamped, 1, jnp.where(accepted, eased, raised))
    is_near = predicted * dof < _NEAR * state.here.cost
    is_on_course = (abs(ratio - 1) < 1 - _GOOD) & (old.damping <= _FIRST_DAMPING)
    is_on_course &= predicted * jnp.maximum(dof / _WITHIN_SIGHT, 1 / _NEARER) < state.here.cost
    # A step that is short only for its damping says nothing of where the optimum is.
    is_free = state.proposal.penalty <= _FREE * predicted
    # Yet a valley may creep towards a pole, as of a rate at zero, which only a full step crosses.
    is_free |= (old.steps >= _CREEPING[0]) & (old.steps < _CREEPING[1])
    may_undamp = (predicted <= judgement.roundoff) | (is_free & (is_near | is_on_course))
    is_nearer = old.undamped & accepted & (predicted < _NEARER * old.nearest)
    new = old._replace(
        damping=jnp.maximum(old.damping * change, _LEAST_DAMPING),
        undamped=accepted & jnp.where(old.undamped, ratio > _FAIR, may_undamp),
        nearest=jnp.where(is_nearer, predicted, old.nearest),
        idle=jnp.where(accepted & (judgement.fell | is_nearer), 0, old.idle + 1),
        steps=old.steps + 1,
    )
    counts = (state.stop == Stop.RUNNING) & ~judgement.is_first & ~judgement.retry
    scale = jnp.where(accepted, jnp.maximum(norms, old.scale / _SCALE_DECAY), old.scale)
    scale *= jnp.where(old.undamped, 1, judgement.leap)
    return select(counts, new, old)._replace(scale=scale)


def propose(
    space: Space, origin: Array, factor: Array, memory: Memory, retry: Array, last: Proposal
) -> Proposal:
    """A damped step from `origin`. A retry moves only what could save the `last` trial."""
    movable = space.movable(origin, space.algebra.gradient(factor))
    movable &= ~retry | jnp.where(last.clipped.any(0), ~last.clipped, space.linear)
    damping = jnp.where(memory.undamped, 0, memory.damping)
    # Linear parameters can't overshoot by themselves, so they are damped far less.
    if_linear = jnp.where(retry, 0, damping * jnp.minimum(damping, 1))
    damping = jnp.where(space.linear, if_linear, damping) * memory.scale
    solution = space.algebra.solve(factor, damping, movable, space.rank_noise)
    aim = origin + solution.step
    trial, penalty = space.clip(aim), (damping * solution.step**2).sum(0)
    new = solution.gain + penalty, trial != aim, penalty
    predicted, clipped, penalty = select(retry, (last.predicted, last.clipped, last.penalty), new)
    return Proposal(trial, predicted, clipped, solution.step, retry, penalty)


def accelerate(
    space: Space, before: State, theta: Array, factor: Array, proposal: Proposal, allowed: Array
) -> Proposal:
    """Correct a step for the curvature that the last one met, by one update of BFGS.

    J'J leaves out the curvature of large residuals and of a robust loss. Without it, the steps
    shrink by a constant factor, and no faster. With the last move s, the change y in the gradient
    g, and H = inv(J'J), the step is -((I - s y'/y's) H (I - y s'/y's) + s s'/y's) g (Nocedal and
    Wright, 2006, chapter 6).
    """

    def dot(a: Array, b: Array) -> Array:
        return (a * b).sum(0)

    last, gradient = before.proposal, space.algebra.gradient(factor)
    moved, turned = theta - before.theta, gradient - space.algebra.gradient(before.here.factor)
    inverse_curvature = 1 / dot(moved, turned)
    overshoot = dot(moved, gradient) * inverse_curvature
    # The step that would have been proposed from the lowest point along the last one.
    onward = proposal.step + overshoot * (last.step - proposal.step)
    step = onward - (overshoot + dot(turned, onward) * inverse_curvature) * moved

    slope, aim = -dot(step, gradient), theta + step
    allowed &= (proposal.predicted > _SLOW * last.predicted) & (inverse_curvature > 0)
    allowed &= slope < _MOST_STRETCH * proposal.predicted
    allowed &= slope * _MOST_STRETCH > proposal.predicted
    same_ones_move = (proposal.step == 0) == (last.step == 0)
    is_inside = (space.clip(aim) == aim) & ~proposal.clipped
    allowed &= (same_ones_move & is_inside).all(0) & ~last.is_retry
    return proposal._replace(trial=jnp.where(allowed, aim, proposal.trial))


def reason_to_stop(
    limits: Limits, judgement: Judgement, memory: Memory, proposal: Proposal, variance: Array
) -> Array:
    """A `Stop`. Only an undamped step shows how far away the optimum is."""
    is_newton, predicted = memory.undamped & ~proposal.is_retry, proposal.predicted
    is_at_floor = (predicted <= judgement.roundoff) & (predicted >= _NEARER * memory.nearest)
    stop = jnp.zeros_like(predicted)
    for reason, holds in (
        (Stop.MAX_STEPS, memory.steps >= limits.max_steps),
        (Stop.STALLED, (memory.idle >= _PATIENCE) | (is_newton & is_at_floor)),
        (Stop.TOLERANCE, is_newton & (predicted <= limits.tol**2 * variance)),
        (Stop.NOT_FINITE, judgement.is_first & ~judgement.is_finite),
    ):
        stop = jnp.where(holds, int(reason), stop)
    return stop


def minimise(objective: Objective, theta: Array, limits: Limits, record: int) -> Outcome:
    """Run the loop. With `record` above zero, keep that many steps of one lane's history."""
    moments = objective.moments(theta.shape[1])

    def iterate(carry: tuple[State, Log]) -> tuple[State, Log]:
        state, log = carry
        # NaN tells a curve on the host to skip a lane that has finished.
        trial = jnp.where(state.stop == Stop.RUNNING, state.trial, np.nan)
        state = step(objective.space, moments, limits, state, objective.linearise(trial))
        return state, write_log(log, state.memory.steps[0], state.here.cost, state.theta)

    def unfinished(carry: tuple[State, Log]) -> Array:
        return (carry[0].stop == Stop.RUNNING).any()

    start = begin(objective.space, theta, objective.measured.layout), empty_log(theta, record)
    state, (history, path) = lax.while_loop(unfinished, iterate, start)
    outcome = assess(
        objective.space, state.theta, state.here, moments, state.memory.steps, state.stop
    )
    return outcome.but(history=history, path=path)


def empty_log(theta: Array, length: int) -> Log:
    """Room for the cost at each step and, where it can be drawn in a plane, the path."""
    if not length:
        return None, None
    path = jnp.zeros((length, *theta.shape), theta.dtype) if len(theta) == 2 else None
    return jnp.zeros((length, theta.shape[1]), theta.dtype), path


def write_log(log: Log, steps: Array, cost: Array, theta: Array) -> Log:
    """Note where a lane is after so many steps."""

    def write(buffer: Array | None, value: Array) -> Array | None:
        if buffer is None:
            return None
        index = steps.astype(np.int32)
        return lax.dynamic_update_index_in_dim(
            buffer, value, index, 0, allow_negative_indices=False
        )

    return jax.tree.map(write, log, (cost, theta), is_leaf=lambda leaf: leaf is None)
