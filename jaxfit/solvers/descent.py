"""Gradient descent by any Optax transformation, for each lane by itself.

The run is cut into stages, and convergence is tested between them. With preconditioning, each stage
starts from the best point so far, in coordinates where the Gauss-Newton Hessian is the identity
and the optimum is one unit away, so that one learning rate suits all models and units.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.solvers.assess import Outcome, Stop, assess, degrees_of_freedom, rounding_error
from jaxfit.solvers.lm import empty_log, write_log
from jaxfit.solvers.objective import Objective, select
from jaxfit.solvers.solver import Limits
from jaxfit.tolerances import WIDE

_STAGE = 50  # steps
_BLOW_UP = 1e12  # times the first cost
_PATIENCE = 40  # stages with no progress


class Point(NamedTuple):
    theta: Array
    cost: Array
    gradient: Array


class Run(NamedTuple):
    now: Point
    best: Point
    position: Array  # in the optimizer's coordinates
    optimizer: Any
    steps: Array
    log: Any


@dataclass(frozen=True)
class Descent:
    """A solver. Those with equal keys and settings share kernels."""

    key: Hashable
    make: Callable[[Any], Any] = field(compare=False)  # the transformation, from a sweep's rate
    precondition: bool
    batch_size: int | None

    def __call__(self, objective: Objective, theta: Array, limits: Limits, record: int) -> Outcome:
        if theta.shape[1] == 1:
            return self._alone(objective, theta, limits, record)

        def solve(lane: Array) -> Outcome:
            def own(array: Array) -> Array:
                return array if array.shape[-1] == 1 else array[..., lane, None]

            space, measured, priors = objective.space, objective.measured, objective.priors
            one = Objective(
                space.but(lower=own(space.lower), upper=own(space.upper)),
                measured.but(data=measured.data.map(own)),
                priors and priors.but(data=priors.data.map(own)),
            )
            outcome = self._alone(one, own(theta), jax.tree.map(own, limits), record)
            return outcome.map(lambda array: array[..., 0])

        return jax.vmap(solve, out_axes=-1)(jnp.arange(theta.shape[1]))

    def _alone(self, objective: Objective, theta: Array, limits: Limits, record: int) -> Outcome:
        import optax

        rate = None if limits.rate is None else limits.rate[0]
        return descend(
            objective,
            theta,
            limits,
            optax.with_extra_args_support(self.make(rate)),
            precondition=self.precondition,
            batch_size=self.batch_size,
            key=jax.random.key(limits.seed[0].astype(np.uint32)) if self.batch_size else None,
            record=record,
            trusted=isinstance(self.key, str) and rate is None,
        )


def descend(
    objective: Objective,
    theta: Array,
    limits: Limits,
    transformation: Any,
    *,
    precondition: bool,
    batch_size: int | None,
    key: Array | None,
    record: int,
    trusted: bool,
) -> Outcome:
    """A `trusted` optimizer is known to converge on a quadratic, so only the model can upset it."""
    space, measured, moments = objective.space, objective.measured, objective.moments(1)
    algebra = space.algebra
    n = moments.used[0]
    dof = degrees_of_freedom(space, moments)
    theta = objective.space.clip(theta)
    first = _evaluate(objective, theta)
    constant = bool(space.linear.all()) and measured.likelihood.is_least_squares
    constant &= measured.data.x_sigma is None
    initial = objective.linearise(theta) if constant else None
    stage_length = jnp.maximum(_STAGE, jnp.ceil(n / batch_size)) if batch_size else _STAGE

    def whitening(factor: Array, point: Point, damping: Array) -> Array:
        movable = objective.space.movable(point.theta, point.gradient)
        damping = damping * algebra.squared_norms(factor)[:-1]
        return algebra.solve(factor, damping, movable, space.rank_noise).root[..., 0]

    # A linear model has one Hessian, and for a wide one its factor is most of the work.
    first_root = whitening(initial.factor, first, 0 * n) if initial else None

    def stage(carry: tuple) -> tuple:
        run, damping, idle, _ = carry
        anchor = run.best
        factor = (initial or objective.linearise(anchor.theta)).factor
        if first_root is None:
            root = whitening(factor, anchor, 0 * n)
        else:
            same = space.movable(anchor.theta, anchor.gradient) == space.movable(*first[::2])
            root = lax.cond(
                same.all(), lambda: first_root, lambda: whitening(factor, anchor, 0 * n)
            )
        gain = (_apply(root, anchor.gradient[:, 0]) ** 2).sum()
        rounding = rounding_error(anchor.theta, algebra.squared_norms(factor), moments)[0]
        arrived = gain <= jnp.maximum(limits.tol**2 * anchor.cost / dof, rounding)[0]
        end = jnp.where(
            arrived, run.steps, jnp.minimum(run.steps + stage_length, limits.max_steps[0])
        )

        if precondition:
            if not constant:
                root = whitening(factor, anchor, damping)
            if batch_size:  # a minibatch's Hessian exceeds the mean by about this much
                root *= (batch_size / (batch_size + 2 * len(theta))) ** 0.5
            slope = _apply(root, anchor.gradient[:, 0])
            unit = (slope**2).sum()
            frame = _Frame(anchor.theta, run.position, root * jnp.sqrt(unit), unit)
            run, ceiling = run._replace(now=anchor), 1e3 * anchor.cost[0]
        else:
            frame, ceiling = _Frame(None, None, None, n), _BLOW_UP * first.cost[0]

        def advance(run: Run) -> Run:
            return _advance(objective, transformation, frame, run, anchor, batch_size, key)

        run = lax.while_loop(lambda r: (r.steps < end) & (r.now.cost[0] <= ceiling), advance, run)
        if batch_size:
            now = _evaluate(objective, run.now.theta)
            run = run._replace(now=now, best=select(now.cost < anchor.cost, now, anchor))

        blown = diverged = ~(run.now.cost[0] <= ceiling)
        improved = run.best.cost[0] < anchor.cost[0]
        if precondition:
            # Blame the optimizer only if it also ran away on the quadratic that it was promised.
            miss = run.position - frame.position + slope / jnp.sqrt(unit)
            diverged &= (
                ~((miss**2).sum() < 25) & (constant | (damping == 0) | ~improved) & (not trusted)
            )
            poor = blown | (anchor.cost[0] - run.best.cost[0] < 0.1 * _promised(frame, run, slope))
            poor |= ~improved
            damping = jnp.where(poor, jnp.maximum(10 * damping, 1e-8), damping / 30)
            fresh = _restarted(transformation, run)
            position = jnp.where(blown | ~((miss**2).sum() < 25), frame.position, run.position)
            run = run._replace(optimizer=select(blown, fresh, run.optimizer), position=position)
        idle = jnp.where(improved, 0, idle + 1)
        stop = jnp.zeros_like(n)
        for reason, holds in (
            (Stop.STALLED, precondition & (idle >= _PATIENCE)),
            (Stop.MAX_STEPS, run.steps >= limits.max_steps[0]),
            (Stop.DIVERGED, diverged),
            (Stop.TOLERANCE, arrived),
            (Stop.NOT_FINITE, ~jnp.isfinite(first.cost[0])),
        ):
            stop = jnp.where(holds, int(reason), stop)
        return run, damping, idle, stop

    position = jnp.zeros_like(theta[:, 0]) if precondition else theta[:, 0]
    zero = jnp.zeros_like(n)
    log = write_log(empty_log(theta, record), zero, first.cost, theta)
    run = Run(first, first, position, _strong(transformation.init(position)), zero, log)
    run, _, _, stop = lax.while_loop(lambda c: c[3] == Stop.RUNNING, stage, (run, zero, zero, zero))
    best = run.best.theta
    outcome = assess(space, best, objective.linearise(best), moments, run.steps[None], stop[None])
    return outcome.but(history=run.log[0], path=run.log[1])


class _Frame(NamedTuple):
    """The optimizer's coordinates. With no basis, they are the user's own parameters."""

    origin: Any
    position: Any
    basis: Any
    unit: Array  # the optimizer sees cost / (2 * unit)

    def theta(self, position: Array) -> Array:
        if self.basis is None:
            return position[:, None]
        return self.origin + _apply(self.basis.T, position - self.position)[:, None]

    def slope(self, gradient: Array) -> Array:
        slope = gradient[:, 0] / self.unit
        return slope if self.basis is None else _apply(self.basis, slope)


def _advance(
    objective: Objective,
    transformation: Any,
    frame: _Frame,
    run: Run,
    anchor: Point,
    batch_size: int | None,
    key: Array | None,
) -> Run:
    """One step of the optimizer."""
    sample = objective
    share: Any = 1.0
    offset: Any = 0.0
    if batch_size:
        sample, share = _minibatch(objective, batch_size, key, run.steps)
        if frame.basis is not None:
            # A control variate (SVRG): without it, sampling noise never lets the run converge.
            offset = anchor.gradient - share * sample.cost_and_gradient(anchor.theta)[1]

    def visit(position: Array) -> Point:
        wanted = frame.theta(position)
        theta, cost, gradient = _evaluate(sample, objective.space.clip(wanted))
        return Point(theta, cost * share, gradient * share + offset)

    def seen(point: Point) -> tuple[Array, Array]:
        inside = objective.space.movable(point.theta, point.gradient)
        cost = point.cost[0] / 2 + (offset * (point.theta - anchor.theta)).sum()
        return cost / frame.unit, frame.slope(jnp.where(inside, point.gradient, 0))

    @jax.custom_jvp
    def value_fn(position: Array) -> Array:
        return seen(visit(position))[0]

    @value_fn.defjvp
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        value, slope = seen(visit(*primals))
        return value, (slope * tangents[0]).sum()

    here = visit(run.position) if batch_size else run.now
    value, slope = seen(here)
    update, optimizer = transformation.update(
        slope, run.optimizer, run.position, value=value, grad=slope, value_fn=value_fn
    )
    position = run.position + update.astype(run.position.dtype)
    if frame.basis is None:
        position = objective.space.clip(position[:, None])[:, 0]
    if batch_size:
        now, best = here._replace(theta=objective.space.clip(frame.theta(position))), run.best
    else:
        now = visit(position)
        # Among costs that differ only by rounding, the later point is the nearer.
        usable = jnp.isfinite(now.gradient).all()
        best = select(usable & (now.cost <= run.best.cost), now, run.best)
    log = write_log(run.log, run.steps + 1, now.cost, now.theta)
    optimizer = jax.tree.map(
        lambda new, old: new.astype(old.dtype), _strong(optimizer), run.optimizer
    )
    return Run(now, best, position, optimizer, run.steps + 1, log)


def _evaluate(objective: Objective, theta: Array) -> Point:
    return Point(theta, *objective.cost_and_gradient(theta))


def _minibatch(objective: Objective, size: int, key: Any, step: Array) -> tuple[Objective, Array]:
    count = objective.measured.data.count
    key = jax.random.fold_in(key, step.astype(np.uint32))
    chosen = jax.random.randint(key, (size,), 0, count[0].astype(np.int32))
    rows = objective.measured.data.map_rows(
        lambda array: jnp.take(array, chosen, array.ndim - 2, mode="clip")
    )
    measured = objective.measured.but(data=rows.but(count=jnp.full_like(count, size)), stride=None)
    share, priors = (count[0] / size).astype(step.dtype), objective.priors
    if priors is not None:  # The sample's cost is multiplied by `share`, and theirs must not be.
        weight = jnp.ones_like(priors.data.y) if priors.data.weight is None else priors.data.weight
        priors = priors.but(data=priors.data.but(weight=weight / jnp.sqrt(share)))
    return objective.but(measured=measured, priors=priors), share


def _promised(frame: _Frame, run: Run, slope: Array) -> Array:
    """The fall in cost that the quadratic model gives for the stage's whole move."""
    move = (run.position - frame.position) * jnp.sqrt(frame.unit)
    return -(move * (2 * slope + move)).sum()


def _restarted(transformation: Any, run: Run) -> Any:
    """A fresh optimizer state, but for its step counts, which schedules read."""
    fresh = _strong(transformation.init(jnp.zeros_like(run.position)))
    return jax.tree.map(
        lambda new, old: new if jnp.issubdtype(old.dtype, jnp.floating) else old,
        fresh,
        run.optimizer,
    )


def _strong(state: Any) -> Any:
    return jax.tree.map(jnp.asarray, state)


def _apply(matrix: Array, vector: Array) -> Array:
    return matrix @ vector if len(vector) > WIDE else (matrix * vector).sum(1)
