"""A fit as a differentiable JAX function, by the implicit function theorem."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.problem.data import Data
from jaxfit.problem.likelihoods import LEAST_SQUARES
from jaxfit.runtime.compile import tracing
from jaxfit.solvers import lm
from jaxfit.solvers.assess import Stop, rank_noise
from jaxfit.solvers.linalg import stable_factorisation
from jaxfit.solvers.objective import KernelBlock, Objective, Space
from jaxfit.solvers.solver import Limits
from jaxfit.tolerances import POLISHED, STATIONARY
from jaxfit.tracing.curve import Curve

CONVERGED, NOT_CONVERGED, NOT_FINITE, UNIDENTIFIABLE = range(4)


class Sample(NamedTuple):
    """What a fit can be differentiated by."""

    x: Array  # (predictors, rows)
    y: Array
    sigma: Array | None


@lru_cache(maxsize=32)
def differentiable_fit(
    curve: Curve, lower: tuple, upper: tuple, max_steps: int, dtype: np.dtype
) -> Callable[[Sample, Array], tuple[Array, Array]]:
    """The map from a sample and a start to theta and a status."""
    below, above, linear = (np.array(each)[:, None] for each in (lower, upper, curve.linear))
    space = Space(below, above, linear, rank_noise(False), stable_factorisation(len(lower)))

    def objective(sample: Sample) -> Objective:
        x, y, sigma = sample
        weight = None if sigma is None else jnp.broadcast_to(1 / sigma, y.shape)[:, None]
        data = Data(x[..., None], y[:, None], jnp.full(1, len(y), float), weight)
        return Objective(space, KernelBlock(curve.in_kernel(curve.consts), data, LEAST_SQUARES))

    def forward(sample: Sample, start: Array) -> tuple[Array, Array]:
        limits = Limits(jnp.full(1, max_steps, float), jnp.full(1, POLISHED))
        outcome = lm.minimise(objective(sample), start[:, None], limits, 0)
        status = jnp.where(outcome.inflation == np.inf, UNIDENTIFIABLE, CONVERGED)
        status = jnp.where(outcome.distance <= STATIONARY, status, NOT_CONVERGED)
        status = jnp.where(outcome.stop == Stop.NOT_FINITE, NOT_FINITE, status)
        return outcome.theta[:, 0], status[0]

    def gradient(sample: Sample, theta: Array) -> Array:
        return objective(sample).cost_and_gradient(theta[:, None])[1][:, 0]

    def backward(sample: Sample, theta: Array, cotangent: Array) -> Sample:
        """The gradient stays zero as the sample moves, which says how theta must follow."""
        moves = space.movable(theta[:, None], gradient(sample, theta)[:, None])[:, 0]
        hessian = jax.jacrev(gradient, 1)(sample, theta)
        hessian = jnp.where(moves & moves[:, None], hessian, jnp.eye(len(theta)))
        scale = jnp.sqrt(abs(jnp.diag(hessian)))
        direction = jnp.linalg.solve(hessian / scale / scale[:, None], moves * cotangent / scale)
        return jax.vjp(partial(gradient, theta=theta), sample)[1](-direction / scale)[0]

    solved = jax.custom_vjp(_in_float64(forward, dtype))

    def keep(sample: Sample, start: Array) -> tuple:
        theta, status = solved(sample, start)
        return (theta, status), (sample, theta)

    def pull(kept: tuple, cotangents: tuple) -> tuple:
        return _in_float64(backward, dtype)(*kept, cotangents[0]), jnp.zeros_like(kept[1])

    solved.defvjp(keep, pull)
    return jax.jit(solved)


def _in_float64(function: Callable, dtype: np.dtype) -> Callable:
    """`vmap` traces a function again outside any scope, so its rule has to enter this one anew."""

    @jax.custom_batching.custom_vmap
    def scoped(*args: Any) -> Any:
        with tracing():
            result = function(*jax.tree.map(lambda a: a.astype(np.float64), args))
            return jax.tree.map(lambda a: a.astype(dtype), result)

    @scoped.def_vmap
    def _(size: int, batched: Any, *args: Any) -> tuple:
        axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
        result = _in_float64(jax.vmap(function, axes), dtype)(*args)
        return result, jax.tree.map(lambda _: True, result)

    return lambda *args: scoped(*args)
