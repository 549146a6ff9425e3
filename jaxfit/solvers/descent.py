"""One stage of descent by an Optax transformation, for each lane by itself.

This is all that is compiled for an optimizer, and it is little more than the loop that one would
write by hand. Whatever needs the Jacobian is done between stages, by `pipeline.stages`.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.errors import InputError
from jaxfit.records import Lanes, Record
from jaxfit.runtime.compile import tracing
from jaxfit.solvers.lm import Log, empty_log, write_log
from jaxfit.solvers.objective import Objective, select
from jaxfit.solvers.transformations import SOME_RATE, Maker, described

_CALM = 10  # steps at the optimum; weight decay or momentum may only be passing through it


@dataclass(frozen=True)
class Layout:
    """The pytree that an optimizer sees in place of a vector."""

    definition: Any
    leaves: tuple[tuple[int, tuple[int, ...]], ...]  # where each starts, and its shape

    def tree(self, vector: Array) -> Any:
        parts = (vector[at : at + int(np.prod(shape))].reshape(shape) for at, shape in self.leaves)
        return jax.tree.unflatten(self.definition, parts)

    def vector(self, tree: Any, rest: Array) -> Array:
        """What the tree leaves out is taken from `rest`."""
        parts, end = [], 0
        leaves = zip(self.leaves, self.definition.flatten_up_to(tree), strict=True)
        for (at, shape), leaf in sorted(leaves, key=lambda pair: pair[0]):
            parts += [rest[end:at], jnp.reshape(leaf, shape).ravel()]
            end = at + len(parts[-1])
        return jnp.concatenate([part for part in [*parts, rest[end:]] if len(part)])


class Stage(NamedTuple):
    """What each lane is to do."""

    max_steps: Any
    steps: Any  # before this stage
    optimizer: Any  # its state then, as a vector
    rate: Any
    seed: Any  # of minibatches
    every: Any  # steps between looks at all the rows, where the optimizer sees only some
    basis: Any  # theta is the position times this: a vector or, if whitened, a matrix
    unit: Any  # the optimizer sees cost / (2 * unit)
    gradient: Any  # half the cost's, at the start
    root: Any  # of the inverse Hessian, so the cost can fall by about |root @ gradient|^2
    tolerance: Any  # the lane stops once that is less than this share of the cost
    rounding: Any  # plus this
    goal: Any  # or once its cost is below this
    ceiling: Any  # or above this


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Leg(Lanes):
    """What each lane did in a stage."""

    theta: Any
    best: Any
    least: Any  # the cost there
    steps: Any
    optimizer: Any
    history: Any  # the cost of all the rows at each step
    path: Any


class _Point(NamedTuple):
    theta: Array
    cost: Array
    gradient: Array


class _Loop(NamedTuple):
    tick: Array
    going: Array
    steps: Array
    position: Array
    optimizer: Array
    seen: _Point  # at the latest look
    best: _Point
    calm: Array  # looks in a row at the optimum
    log: Log


@dataclass(frozen=True)
class Descent(Record):
    """An optimizer. Those with equal keys and settings share kernels."""

    key: Hashable
    make: Maker = field(compare=False)
    precondition: bool | str
    batch_size: int | None
    takes_rate: bool = False
    layouts: tuple[Layout, ...] = ()  # the first that it accepts is used

    @property
    def whitens(self) -> bool:
        return self.precondition is True

    def __call__(self, objective: Objective, theta: Array, stage: Stage, record: int) -> Leg:
        """Run a stage from theta, (p, lanes), and log up to `record` points."""
        frame = _Frame(self.whitens, objective, theta, stage)

        def advance(loop: _Loop) -> _Loop:
            loop = self._looked(frame, loop)
            own = (frame.lanes, loop.steps, loop.position, loop.optimizer, loop.seen)
            moved = _each_lane(partial(self._moved, frame), *own)
            position, optimizer = select(loop.going, moved, (loop.position, loop.optimizer))
            loop = loop._replace(position=position, optimizer=optimizer)
            return loop._replace(tick=loop.tick + 1, steps=loop.steps + loop.going)

        zero, position = jnp.zeros_like(theta[0]), frame.first_position()
        optimizer = _each_lane(self._resumed, position, stage.rate, stage.steps, stage.optimizer)
        first, log = _Point(theta, zero + np.inf, stage.gradient), empty_log(theta, record)
        loop = _Loop(jnp.zeros(()), zero == 0, zero, position, optimizer, first, first, zero, log)
        end = lax.while_loop(lambda loop: loop.going.any(), advance, loop)
        return Leg(
            end.seen.theta, end.best.theta, end.best.cost, end.steps, end.optimizer, *end.log
        )

    def _looked(self, frame: "_Frame", loop: _Loop) -> _Loop:
        """Measure each lane on all its rows, and see whether it should go on."""
        stage, is_last = frame.stage, loop.steps >= frame.stage.max_steps
        if self.batch_size:
            due = loop.going & (is_last | (loop.steps % stage.every == 0))
            seen = lax.cond(due.any(), frame.point, lambda _: loop.seen, loop.position)
            seen = select(due, seen, loop.seen)
        else:
            due, seen = loop.going, frame.point(loop.position)
        # Among costs that differ only by rounding, the later point is the nearer.
        is_best = seen.cost <= loop.best.cost + jnp.sqrt(stage.rounding * seen.cost)
        best = select(is_best & jnp.isfinite(seen.gradient.sum(0)), seen, loop.best)

        gain = (_times(stage.root, seen.gradient) ** 2).sum(0)
        calm = jnp.where(gain < stage.tolerance * seen.cost + stage.rounding, loop.calm + 1, 0)
        is_done = is_last | (calm >= (1 if self.whitens else _CALM))
        is_done |= ~(seen.cost <= stage.ceiling) | (seen.cost <= stage.goal)
        log = write_log(loop.log, loop.tick, seen.cost, seen.theta)
        going = loop.going & ~(is_done & due)
        return loop._replace(going=going, seen=seen, best=best, calm=calm, log=log)

    def _moved(
        self,
        frame: "_Frame",
        lane: Array,
        steps: Array,
        position: Array,
        saved: Array,
        seen: _Point,
    ) -> tuple[Array, Array]:
        """One step of one lane's optimizer."""
        import optax

        frame, layout = frame.of_lane(lane), self.layouts[0]
        if self.batch_size:
            frame = frame.sampled(self.batch_size, frame.stage.steps[0] + steps)
            value, slope = frame.loss_at(position)
        else:
            value, slope = frame.loss(jax.tree.map(lambda array: array[..., None], seen))

        def loss(params: Any, obj_fn: object = None, grad_fn: object = None) -> Array:
            """A line search hands it the extra arguments that it has no use for."""
            return frame.differentiable_loss(layout.vector(params, position))

        params, gradient, rate = layout.tree(position), layout.tree(slope), frame.stage.rate[0]
        extras = {"value": value, "grad": gradient, "value_fn": loss, "obj_fn": loss}
        extras["grad_fn"] = lambda params, _=None: jax.grad(loss)(params)
        with self._refusing():
            state = _unpacked(saved, self._fresh(position, rate))
            transformation = optax.with_extra_args_support(self.make(rate))
            updates, state = transformation.update(gradient, state, params, **extras)
            position = layout.vector(optax.apply_updates(params, updates), position)
            return frame.within_bounds(position), _packed(state).reshape(saved.shape)

    def _fresh(self, position: Array, rate: Array) -> Any:
        import optax

        with self._refusing():
            state = self.make(rate).init(self.layouts[0].tree(position))
            private = optax.contrib.DifferentiallyPrivateAggregateState
            if private in map(type, jax.tree.leaves(state, lambda node: type(node) is private)):
                raise ValueError("it needs a gradient for each row")
            return state

    def _resumed(self, position: Array, rate: Array, steps: Array, saved: Array) -> Array:
        """The state to go on from. In new coordinates, only a schedule's clock still holds."""

        def is_clock(node: Any) -> bool:
            return type(node).__name__.endswith("ScheduleState")

        fresh = self._fresh(position, rate)
        if not self.whitens:
            return jnp.where(steps == 0, _packed(fresh), saved)
        both = fresh, _unpacked(saved, fresh)
        return _packed(jax.tree.map(lambda a, b: b if is_clock(a) else a, *both, is_leaf=is_clock))

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise InputError(
                f"jaxfit can't drive {described(self.make(SOME_RATE), not self.takes_rate)}: "
                f"{reason:.300}. An optimizer must run under jit, on a dict of the parameters by "
                "name and the gradient of the whole loss."
            ) from error


@dataclass(frozen=True)
class _Frame(Record):
    """The problem as an optimizer sees it, in its own coordinates."""

    whitened: bool
    objective: Objective
    origin: Array  # theta at the stage's start
    stage: Stage
    share: Array | float = 1.0  # the rows, over those in the sample
    offset: Array | None = None  # of a sample's gradient

    @property
    def lanes(self) -> Array:
        return jnp.arange(self.origin.shape[1])

    def first_position(self) -> Array:
        return jnp.zeros_like(self.origin) if self.whitened else self.origin / self.stage.basis

    def point(self, position: Array) -> _Point:
        """(p, lanes) in, and the cost and half its gradient by theta out."""
        basis = self.stage.basis
        theta = position * basis if not self.whitened else self.origin + _times(basis, position)
        theta = self.objective.space.clip(theta)
        cost, gradient = self.objective.cost_and_gradient(theta)
        return _Point(theta, cost * self.share, gradient * self.share)

    def of_lane(self, lane: Array) -> "_Frame":
        """One lane's, which the methods below are for."""

        def own(array: Array) -> Array:
            return array if array.shape[-1] == 1 else array[..., lane, None]

        if self.origin.shape[1] == 1:
            return self
        whole = self.objective
        space = whole.space.but(lower=own(whole.space.lower), upper=own(whole.space.upper))
        blocks = (b.but(data=b.data.map(own)) for b in (whole.measured, whole.priors) if b)
        objective, stage = Objective(space, *blocks), jax.tree.map(own, self.stage)
        return self.but(objective=objective, origin=own(self.origin), stage=stage)

    def loss(self, point: _Point) -> tuple[Array, Array]:
        """The mean of half the cost or, if whitened, a multiple of it. And its slope."""
        (theta, cost, gradient), basis, unit = point, self.stage.basis, self.stage.unit[0]
        if self.offset is not None:
            cost += 2 * (self.offset * (theta - self.origin)).sum()
            gradient += self.offset
        if self.whitened:
            gradient = jnp.where(self.objective.space.movable(theta, gradient), gradient, 0)
        slope = _times(basis.swapaxes(0, 1), gradient) if self.whitened else gradient * basis
        return cost[0] / (2 * unit), slope[:, 0] / unit

    def loss_at(self, position: Array) -> tuple[Array, Array]:
        return self.loss(self.point(position[:, None]))

    def differentiable_loss(self, position: Array) -> Array:
        """JAX can't differentiate the objective, which has its own gradient."""

        def with_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
            value, slope = self.loss_at(*primals)
            inside = self.within_bounds(*primals) == primals[0]
            return value, (jnp.where(inside, slope, 0) * tangents[0]).sum()

        loss = jax.custom_jvp(lambda position: self.loss_at(position)[0])
        loss.defjvp(with_tangent)
        return loss(position)

    def within_bounds(self, position: Array) -> Array:
        if self.whitened:
            return position
        space, basis = self.objective.space, self.stage.basis
        return jnp.clip(position, (space.lower / basis)[:, 0], (space.upper / basis)[:, 0])

    def sampled(self, size: int, step: Array) -> "_Frame":
        """On this step's random rows."""
        measured, priors = self.objective.measured, self.objective.priors
        count, seed = measured.data.count, self.stage.seed[0].astype(np.uint32)
        key = jax.random.fold_in(jax.random.key(seed), step.astype(np.uint32))
        chosen = (jax.random.uniform(key, (size,)) * count[0]).astype(np.int32)
        rows = measured.data.map_rows(lambda a: jnp.take(a, chosen, a.ndim - 2, mode="clip"))
        measured = measured.but(data=rows.but(count=jnp.full_like(count, size)), stride=None)
        share = count[0] / size
        if priors is not None:  # `share` multiplies the sample's cost, and must not theirs.
            priors = priors.but(data=priors.data.but(weight=priors.data.weight / jnp.sqrt(share)))
        sample = self.but(objective=Objective(self.objective.space, measured, priors), share=share)
        if not self.whitened:
            return sample
        # A control variate (SVRG): without it, sampling noise never lets the run converge.
        return sample.but(offset=self.stage.gradient - sample.point(self.first_position()).gradient)


def _each_lane(function: Callable, *args: Any) -> Any:
    """`vmap` over the last axis. One lane does without, so that its branches stay branches."""
    if jax.tree.leaves(args)[0].shape[-1] > 1:
        return jax.vmap(function, -1, -1)(*args)
    result = function(*jax.tree.map(lambda array: array[..., 0], args))
    return jax.tree.map(lambda array: array[..., None], result)


def _times(matrix: Array, vector: Array) -> Array:
    return (matrix * vector).sum(1)


@lru_cache(maxsize=64)
def state_size(solver: Descent, p: int) -> int:
    """The length of `Stage.optimizer`."""
    with tracing():
        return jax.eval_shape(lambda *a: _packed(solver._fresh(*a)), np.zeros(p), np.zeros(())).size


def _packed(state: Any) -> Array:
    """An optimizer's state as one vector, never empty. Floats hold its integers exactly."""
    plain = (jax.random.key_data(a) if _is_key(a) else a for a in jax.tree.leaves(state))
    return jnp.concatenate([*(jnp.ravel(a).astype(float) for a in plain), np.zeros(1)])


def _unpacked(vector: Array, like: Any) -> Any:
    def taken(leaf: Any) -> Array:
        nonlocal vector
        plain = jax.random.key_data(leaf) if _is_key(leaf) else jnp.asarray(leaf)
        part, vector = vector[: plain.size], vector[plain.size :]
        part = part.reshape(plain.shape).astype(plain.dtype)
        return (
            jax.random.wrap_key_data(part, impl=jax.random.key_impl(leaf))
            if _is_key(leaf)
            else part
        )

    return jax.tree.map(taken, like)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
