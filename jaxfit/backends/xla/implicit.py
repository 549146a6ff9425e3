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


class Measurements(NamedTuple):
    """What a fit can be differentiated by."""

    x: Array  # (predictors, rows)
    y: Array
    sigma: Array | None


@lru_cache(maxsize=32)
def differentiable_fit(
    curve: Curve, lower: tuple, upper: tuple, max_steps: int, dtype: np.dtype
) -> Callable[[Measurements, Array], tuple[Array, Array]]:
    """The map from the data and a start to theta and a status."""
    linear, algebra = np.array(curve.linear)[:, None], stable_factorisation(len(lower))

    def objective(observed: Measurements) -> Objective:
        x, y, sigma = observed
        weight = None if sigma is None else jnp.broadcast_to(1 / sigma, y.shape)[:, None]
        data = Data(x[..., None], y[:, None], jnp.full(1, len(y), float), weight)
        below, above = jnp.array([lower, upper])[..., None]
        block = KernelBlock(curve.in_kernel([*map(jnp.asarray, curve.consts)]), data, LEAST_SQUARES)
        return Objective(Space(below, above, linear, rank_noise(False), algebra), block)

    def forward(observed: Measurements, start: Array) -> tuple[Array, Array]:
        limits = Limits(jnp.full(1, max_steps, float), jnp.full(1, POLISHED))
        outcome = lm.minimise(objective(observed), start[:, None], limits, 0)
        status = jnp.where(outcome.inflation == np.inf, UNIDENTIFIABLE, CONVERGED)
        status = jnp.where(outcome.distance <= STATIONARY, status, NOT_CONVERGED)
        status = jnp.where(outcome.stop == Stop.NOT_FINITE, NOT_FINITE, status)
        return outcome.theta[:, 0], status[0]

    def gradient(observed: Measurements, theta: Array) -> Array:
        return objective(observed).cost_and_gradient(theta[:, None])[1][:, 0]

    def backward(observed: Measurements, theta: Array, cotangent: Array) -> Measurements:
        """The gradient g stays zero as the data d move, so dtheta/dd = -inv(dg/dtheta) dg/dd."""
        space = objective(observed).space
        moves = space.movable(theta[:, None], gradient(observed, theta)[:, None])[:, 0]
        hessian = jax.jacrev(gradient, 1)(observed, theta)
        moves &= jnp.diag(hessian) != 0  # A parameter with no effect stays where it started.
        hessian = jnp.where(moves & moves[:, None], hessian, jnp.eye(len(theta)))
        scale = jnp.sqrt(abs(jnp.diag(hessian)))
        direction = jnp.linalg.solve(hessian / scale / scale[:, None], moves * cotangent / scale)
        pulled = jax.vjp(partial(gradient, theta=theta), observed)[1](-direction / scale)[0]
        # A failed fit that the caller has masked out must not spread its NaN to the others.
        return jax.tree.map(lambda array: jnp.where((cotangent == 0).all(), 0, array), pulled)

    solved = jax.custom_vjp(_in_float64(forward, dtype))

    def keep(observed: Measurements, start: Array) -> tuple:
        theta, status = solved(observed, start)
        return (theta, status), (observed, theta)

    def pull(kept: tuple, cotangents: tuple) -> tuple:
        return _in_float64(backward, dtype)(*kept, cotangents[0]), jnp.zeros_like(kept[1])

    solved.defvjp(keep, pull)
    return jax.jit(solved)


def _in_float64(function: Callable, dtype: np.dtype) -> Callable:
    """`vmap` traces a function again outside any scope, so its rule has to enter this one anew."""

    @jax.custom_batching.custom_vmap
    def scoped(*args: object) -> Any:
        with tracing():
            result = function(*jax.tree.map(lambda a: a.astype(np.float64), args))
            return jax.tree.map(lambda a: a.astype(dtype), result)

    @scoped.def_vmap
    def _(size: int, batched: Any, *args: object) -> tuple:
        axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
        result = _in_float64(jax.vmap(function, axes), dtype)(*args)
        return result, jax.tree.map(lambda _: True, result)

    return lambda *args: scoped(*args)
