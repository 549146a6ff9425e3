"""One stage of descent by an Optax transformation, for each lane by itself.

This is all that is compiled for an optimizer, and it is little more than the loop that one would
write by hand. Whatever needs the Jacobian is done between stages, by `fitting.stages`.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxfit.errors import InputError
from jaxfit.records import Lanes, Record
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

    def vector(self, tree: Any, size: int) -> Array:
        """With zeros for what the tree leaves out."""
        parts, end = [], 0
        leaves = zip(self.leaves, self.definition.flatten_up_to(tree), strict=True)
        for (at, shape), leaf in sorted(leaves, key=lambda pair: pair[0]):
            parts += [np.zeros(at - end), jnp.broadcast_to(leaf, shape).ravel()]
            end = at + len(parts[-1])
        return jnp.concatenate([part for part in [*parts, np.zeros(size - end)] if len(part)])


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
    optimizer: Any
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

    def state_size(self, p: int) -> int:
        """The length of `Stage.optimizer`."""

        def packed(position: Array, rate: Array) -> Array:
            return ravel_pytree((self._fresh(position, rate)[0], rate))[0]

        return jax.eval_shape(packed, np.zeros(p), np.zeros(())).size

    def __call__(self, objective: Objective, theta: Array, stage: Stage, record: int) -> Leg:
        """Run a stage from theta, (p, lanes). It has at most `record` - 1 steps."""
        frame = _Frame(self.whitens, objective, theta, stage)

        def advance(loop: _Loop) -> _Loop:
            loop = self._looked(frame, loop)
            moved = _each_lane(partial(self._moved, frame), frame.lanes, *loop[2:6])
            position, optimizer = select(loop.going, moved, (loop.position, loop.optimizer))
            steps = loop.steps + loop.going
            return loop._replace(
                tick=loop.tick + 1, steps=steps, position=position, optimizer=optimizer
            )

        zero, position = jnp.zeros_like(theta[0]), frame.first_position()
        optimizer = _each_lane(self._resumed, position, stage.rate, stage.steps, stage.optimizer)
        first, log = _Point(theta, zero + np.inf, stage.gradient), empty_log(theta, record)
        loop = _Loop(jnp.zeros(()), zero == 0, zero, position, optimizer, first, first, zero, log)
        loop = lax.while_loop(lambda loop: loop.going.any(), advance, loop)
        packed = _each_lane(lambda *state: ravel_pytree(state)[0], loop.optimizer, stage.rate)
        return Leg(loop.seen.theta, loop.best.theta, loop.best.cost, loop.steps, packed, *loop.log)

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
        self, frame: "_Frame", lane: Array, steps: Array, position: Array, state: Any, seen: _Point
    ) -> tuple[Array, Any]:
        """One step of one lane's optimizer."""
        import optax

        frame, layout, p = frame.of_lane(lane), self.layouts[0], len(position)
        rate = frame.stage.rate[0]
        if self.batch_size:
            frame = frame.sampled(self.batch_size, frame.stage.steps[0] + steps)
            value, slope = frame.loss_at(position)
        else:
            value, slope = frame.loss(jax.tree.map(lambda array: array[..., None], seen))

        def loss(params: Any, obj_fn: object = None, grad_fn: object = None) -> Array:
            """For curvature estimates, and line searches, which hand it the extras they don't use."""
            return frame.differentiable_loss(
                position + layout.vector(params, p) - layout.vector(layout.tree(position), p)
            )

        params, gradient = layout.tree(position), layout.tree(slope)
        extras = {"value": value, "grad": gradient, "value_fn": loss, "obj_fn": loss}
        extras["grad_fn"] = lambda params, _=None: jax.grad(loss)(params)
        with self._refusing():
            transformation = optax.with_extra_args_support(self.make(rate))
            restored = self._fresh(position, rate)[1]
            updates, after = transformation.update(gradient, restored(state), params, **extras)
            after = jax.tree.map(lambda new, old: _plain(new).astype(old.dtype), after, state)
            return frame.within_bounds(position + layout.vector(updates, p)), after

    def _fresh(self, position: Array, rate: Array) -> tuple[Any, Callable[[Any], Any]]:
        """A new state in plain arrays, and the function that gives such a state its keys back."""
        import optax

        def restored(new: Any, plain: Array) -> Array:
            is_key = jnp.issubdtype(jnp.result_type(new), jax.dtypes.prng_key)
            return (
                jax.random.wrap_key_data(plain, impl=jax.random.key_impl(new)) if is_key else plain
            )

        with self._refusing():
            state = self.make(rate).init(self.layouts[0].tree(position))
            if _holds(state, optax.contrib.DifferentiallyPrivateAggregateState):
                raise ValueError("it needs a gradient for each row")
            return jax.tree.map(_plain, state), partial(jax.tree.map, restored, state)

    def _resumed(self, position: Array, rate: Array, steps: Array, packed: Array) -> Any:
        """The state to go on from. In new coordinates, only a schedule's clock still holds."""

        def is_clock(node: Any) -> bool:
            return type(node).__name__.endswith("ScheduleState")

        fresh = self._fresh(position, rate)[0]
        saved = ravel_pytree((fresh, rate))[1](packed)[0]
        if not self.whitens:
            return select(steps == 0, fresh, saved)
        return jax.tree.map(lambda a, b: b if is_clock(a) else a, fresh, saved, is_leaf=is_clock)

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

        whole = self.objective
        space = whole.space.but(lower=own(whole.space.lower), upper=own(whole.space.upper))
        blocks = (b and b.but(data=b.data.map(own)) for b in (whole.measured, whole.priors))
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
        if (
            priors is not None
        ):  # The sample's cost is multiplied by `share`, and theirs must not be.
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


def _plain(leaf: Any) -> Array:
    leaf = jnp.asarray(leaf)
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf.astype(leaf.dtype)


def _holds(tree: Any, kind: type) -> bool:
    return any(isinstance(n, kind) for n in jax.tree.leaves(tree, lambda n: isinstance(n, kind)))
