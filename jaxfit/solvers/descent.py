"""One stage of descent by an Optax transformation, for each lane by itself.

This is all that is compiled for an optimizer, and it is little more than the loop that one would
write by hand. Whatever needs the Jacobian is done between stages, by `pipeline.stages`.
"""

from collections.abc import Callable, Generator, Hashable
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Generic, NamedTuple, Self, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jax.tree_util import PyTreeDef

from jaxfit.errors import InputError
from jaxfit.records import A, Lanes, Record
from jaxfit.runtime.compile import tracing
from jaxfit.solvers.lm import Log, empty_log, write_log
from jaxfit.solvers.objective import Objective, select
from jaxfit.solvers.transformations import SOME_RATE, Maker, describe

PyTree: TypeAlias = Any  # JAX has no type for one
LONGEST_STAGE = 2048  # steps; so a history's buffer is small, and Ctrl-C is heard
_STEPS_AT_REST = 10  # steps at the optimum; weight decay or momentum may only be passing through it


@dataclass(frozen=True)
class ParameterTree:
    """The pytree that an optimizer sees in place of a vector."""

    definition: PyTreeDef
    leaves: tuple[tuple[int, tuple[int, ...]], ...]  # where each starts, and its shape

    def tree(self, vector: Array) -> PyTree:
        parts = (vector[at : at + int(np.prod(shape))].reshape(shape) for at, shape in self.leaves)
        return jax.tree.unflatten(self.definition, parts)

    def vector(self, tree: PyTree, rest: Array) -> Array:
        """What the tree leaves out is taken from `rest`."""
        parts, end = [], 0
        leaves = zip(self.leaves, self.definition.flatten_up_to(tree), strict=True)
        for (at, shape), leaf in sorted(leaves, key=lambda pair: pair[0]):
            parts += [rest[end:at], jnp.reshape(leaf, shape).ravel()]
            end = at + len(parts[-1])
        return jnp.concatenate([part for part in [*parts, rest[end:]] if len(part)])


class StageInput(NamedTuple, Generic[A]):
    """What each lane is to do."""

    max_steps: A
    steps: A  # before this stage
    optimizer: A  # its state then, as a vector
    rate: A
    seed: A  # of minibatches
    every: A  # steps between looks at all the rows, where the optimizer sees only some
    basis: A  # theta is the position times this: a vector or, if whitened, a matrix
    unit: A  # the optimizer sees cost / (2 * unit)
    gradient: A  # half the cost's, at the start
    root: A  # of the inverse Hessian, so the cost can fall by about |root @ gradient|^2
    tolerance: A  # the lane stops once that is less than this share of the cost
    rounding: A  # plus this
    ceiling: A  # or once its cost is above this


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StageOutput(Lanes, Generic[A]):
    """What each lane did in a stage."""

    theta: A
    best: A
    least: A  # the cost there
    steps: A
    optimizer: A
    history: A  # the cost of all the rows at each step
    path: A | None


class _Point(NamedTuple):
    theta: Array
    cost: Array
    gradient: Array


class _Iterate(NamedTuple):
    tick: Array
    running: Array
    steps: Array
    position: Array
    optimizer: Array
    seen: _Point  # at the latest look
    best: _Point
    at_rest: Array  # looks in a row at the optimum
    log: Log


@dataclass(frozen=True)
class Descent(Record):
    """An optimizer. Those with equal keys and settings share kernels."""

    key: Hashable
    make: Maker = field(compare=False)
    precondition: bool | str
    batch_size: int | None
    takes_rate: bool = False
    layouts: tuple[ParameterTree, ...] = ()  # the first that it accepts is used

    @property
    def whitens(self) -> bool:
        return self.precondition is True

    def __call__(
        self, objective: Objective, theta: Array, stage: StageInput, record: int
    ) -> StageOutput:
        """Run a stage from theta, (p, lanes), and log up to `record` points."""
        scaled = _Preconditioned(self.whitens, objective, theta, stage)
        lanes = jnp.arange(theta.shape[1])

        def advance(loop: _Iterate) -> _Iterate:
            loop = self._monitor(scaled, loop)
            own = (lanes, loop.steps, loop.position, loop.optimizer, loop.seen)
            moved = _each_lane(partial(self._update, scaled), *own)
            position, optimizer = select(loop.running, moved, (loop.position, loop.optimizer))
            loop = loop._replace(position=position, optimizer=optimizer)
            return loop._replace(tick=loop.tick + 1, steps=loop.steps + loop.running)

        zero, position = jnp.zeros_like(theta[0]), scaled.first_position()
        optimizer = _each_lane(self._resume, position, stage.rate, stage.steps, stage.optimizer)
        first, log = _Point(theta, zero + np.inf, stage.gradient), empty_log(theta, record)
        loop = _Iterate(
            jnp.zeros(()), zero == 0, zero, position, optimizer, first, first, zero, log
        )
        end = lax.while_loop(lambda loop: loop.running.any(), advance, loop)
        log = cast("tuple[Array, Array | None]", end.log)  # Only native code keeps its own.
        return StageOutput(end.seen.theta, *end.best[:2], end.steps, end.optimizer, *log)

    def _monitor(self, scaled: "_Preconditioned", loop: _Iterate) -> _Iterate:
        """Measure each lane on all its rows, and see whether it should go on."""
        stage, is_last = scaled.stage, loop.steps >= scaled.stage.max_steps
        if self.batch_size:
            due = loop.running & (is_last | (loop.steps % stage.every == 0))
            seen = lax.cond(due.any(), scaled.point, lambda _: loop.seen, loop.position)
            seen = select(due, seen, loop.seen)
        else:
            due, seen = loop.running, scaled.point(loop.position)
        # Among costs that differ only by rounding, the later point is the nearer.
        is_best = seen.cost <= loop.best.cost + jnp.sqrt(stage.rounding * seen.cost)
        best = select(is_best & jnp.isfinite(seen.gradient.sum(0)), seen, loop.best)

        gain = (_matvec(stage.root, seen.gradient) ** 2).sum(0)
        at_rest = jnp.where(
            gain < stage.tolerance * seen.cost + stage.rounding, loop.at_rest + 1, 0
        )
        is_done = is_last | (at_rest >= (1 if self.whitens else _STEPS_AT_REST))
        is_done |= ~(seen.cost <= stage.ceiling)
        log = write_log(loop.log, loop.tick, seen.cost, seen.theta)
        running = loop.running & ~(is_done & due)
        return loop._replace(running=running, seen=seen, best=best, at_rest=at_rest, log=log)

    def _update(
        self,
        scaled: "_Preconditioned",
        lane: Array,
        steps: Array,
        position: Array,
        saved: Array,
        seen: _Point,
    ) -> tuple[Array, Array]:
        """One step of one lane's optimizer."""
        import optax

        scaled, layout = scaled.of_lane(lane), self.layouts[0]
        if self.batch_size:
            scaled = scaled.minibatch(self.batch_size, scaled.stage.steps[0] + steps)
            value, slope = scaled.loss_at(position)
        else:
            value, slope = scaled.loss(jax.tree.map(lambda array: array[..., None], seen))

        def loss(params: PyTree, obj_fn: object = None, grad_fn: object = None) -> Array:
            """A line search hands it the extra arguments that it has no use for."""
            return scaled.differentiable_loss(layout.vector(params, position))

        params, gradient, rate = layout.tree(position), layout.tree(slope), scaled.stage.rate[0]
        extras = {"value": value, "grad": gradient, "value_fn": loss, "obj_fn": loss}
        extras["grad_fn"] = lambda params, _=None: jax.grad(loss)(params)
        with self._explain_failure():
            state = _unpack(saved, self._init(position, rate))
            transformation = optax.with_extra_args_support(self.make(rate))
            updates, state = transformation.update(gradient, state, params, **extras)
            position = layout.vector(optax.apply_updates(params, updates), position)
            return scaled.within_bounds(position), _pack(state).reshape(saved.shape)

    def _init(self, position: Array, rate: Array) -> PyTree:
        import optax

        with self._explain_failure():
            state = self.make(rate).init(self.layouts[0].tree(position))
            private = optax.contrib.DifferentiallyPrivateAggregateState
            if private in map(type, jax.tree.leaves(state, lambda node: type(node) is private)):
                raise ValueError("it needs a gradient for each row")
            return state

    def _resume(self, position: Array, rate: Array, steps: Array, saved: Array) -> Array:
        """The state to go on from. In new coordinates, only a schedule's clock still holds."""

        def is_clock(node: object) -> bool:
            return type(node).__name__.endswith("ScheduleState")

        fresh = self._init(position, rate)
        if not self.whitens:
            return jnp.where(steps == 0, _pack(fresh), saved)
        both = fresh, _unpack(saved, fresh)
        return _pack(jax.tree.map(lambda a, b: b if is_clock(a) else a, *both, is_leaf=is_clock))

    @contextmanager
    def _explain_failure(self) -> Generator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise InputError(
                f"jaxfit can't drive {describe(self.make(SOME_RATE), not self.takes_rate)}: "
                f"{reason:.300}. An optimizer must run under jit, on a dict of the parameters by "
                "name and the gradient of the whole loss."
            ) from error


@dataclass(frozen=True)
class _Preconditioned(Record):
    """The problem in an optimizer's coordinates z: theta = origin + B z if whitened, else b z."""

    whitened: bool
    objective: Objective
    origin: Array  # theta at the stage's start
    stage: StageInput
    share: Array | float = 1.0  # the rows, over those in the sample
    offset: Array | None = None  # of a sample's gradient

    def first_position(self) -> Array:
        return jnp.zeros_like(self.origin) if self.whitened else self.origin / self.stage.basis

    def point(self, position: Array) -> _Point:
        """(p, lanes) in, and the cost and half its gradient by theta out."""
        basis = self.stage.basis
        theta = position * basis if not self.whitened else self.origin + _matvec(basis, position)
        theta = self.objective.space.clip(theta)
        cost, gradient = self.objective.cost_and_gradient(theta)
        return _Point(theta, cost * self.share, gradient * self.share)

    def of_lane(self, lane: Array) -> Self:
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
        slope = _matvec(basis.swapaxes(0, 1), gradient) if self.whitened else gradient * basis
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

    def minibatch(self, size: int, step: Array) -> Self:
        """On this step's random rows."""
        measured, priors = self.objective.measured, self.objective.priors
        count, seed = measured.data.count, self.stage.seed[0].astype(np.uint32)
        key = random.fold_in(random.key(seed), step.astype(np.uint32))
        chosen = (random.uniform(key, (size,)) * count[0]).astype(np.int32)
        rows = measured.data.map_rows(lambda a: jnp.take(a, chosen, a.ndim - 2, mode="clip"))
        measured = measured.but(data=rows.but(count=jnp.full_like(count, size)), stride=None)
        share = count[0] / size
        if priors and (weight := priors.data.weight) is not None:  # They aren't to be scaled up.
            priors = priors.but(data=priors.data.but(weight=weight / jnp.sqrt(share)))
        sample = self.but(objective=Objective(self.objective.space, measured, priors), share=share)
        if not self.whitened:
            return sample
        # Without a control variate, sampling noise never lets the run converge. So the gradient
        # is g_sample(theta) - g_sample(origin) + g(origin) (SVRG; Johnson and Zhang, 2013).
        return sample.but(offset=self.stage.gradient - sample.point(self.first_position()).gradient)


def _each_lane(function: Callable, *args: PyTree) -> PyTree:
    """`vmap` over the last axis. One lane does without, so that its branches stay branches."""
    if jax.tree.leaves(args)[0].shape[-1] > 1:
        return jax.vmap(function, -1, -1)(*args)
    result = function(*jax.tree.map(lambda array: array[..., 0], args))
    return jax.tree.map(lambda array: array[..., None], result)


def _matvec(matrix: Array, vector: Array) -> Array:
    return (matrix * vector).sum(1)


@lru_cache(maxsize=64)
def state_size(solver: Descent, p: int) -> int:
    """The length of `StageInput.optimizer`."""
    with tracing():
        return jax.eval_shape(lambda *a: _pack(solver._init(*a)), np.zeros(p), np.zeros(())).size


def _pack(state: PyTree) -> Array:
    """An optimizer's state as one vector, never empty. Floats hold its integers exactly."""
    parts = (_numbers(leaf).ravel().astype(float) for leaf in jax.tree.leaves(state))
    return jnp.concatenate([*parts, np.zeros(1)])


def _unpack(vector: Array, like: PyTree) -> PyTree:
    def take(leaf: Array) -> Array:
        nonlocal vector
        old = _numbers(leaf)
        new, vector = vector[: old.size].reshape(old.shape).astype(old.dtype), vector[old.size :]
        return random.wrap_key_data(new, impl=random.key_impl(leaf)) if _is_key(leaf) else new

    return jax.tree.map(take, like)


def _numbers(leaf: Array) -> Array:
    return random.key_data(leaf) if _is_key(leaf) else jnp.asarray(leaf)


def _is_key(leaf: Array) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
