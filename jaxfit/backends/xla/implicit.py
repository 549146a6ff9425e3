"""A fit as a differentiable JAX function, by the implicit function theorem."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.problem.problem import Traced
from jaxfit.runtime.compile import tracing
from jaxfit.solvers.assess import STATIONARY, Stop
from jaxfit.solvers.linalg import stable_factorisation
from jaxfit.solvers.lm import Limits, minimise
from jaxfit.solvers.objective import Data, Objective


@lru_cache(maxsize=32)
def differentiable_fit(curve: Traced, bounds: tuple, max_steps: int, dtype: Any) -> Callable:
    """The map from ((x, y, sigma), start) to theta and a status. `bounds` is two tuples."""
    lower, upper = np.array(bounds)[..., None]

    def objective(x: Array, y: Array, sigma: Array | None) -> Objective:
        weight = None if sigma is None else jnp.broadcast_to(1 / sigma, y.shape)[:, None]
        count = jnp.full(1, len(y), float)
        data = Data(x[..., None], y[:, None], count, weight, lower=lower, upper=upper)
        algebra = stable_factorisation(len(lower))
        return Objective(curve.on_device(curve.consts, False), data, "squared", algebra, None)

    def forward(data: tuple, start: Array) -> tuple[Array, Array]:
        outcome = minimise(objective(*data), start[:, None], Limits(max_steps, 1e-9), None, 0)
        status = jnp.where(outcome.distance <= STATIONARY, 3.0 * (outcome.inflation == np.inf), 1)
        return outcome.theta[:, 0], jnp.where(outcome.stop == Stop.NOT_FINITE, 2, status)[0]

    def gradient(data: tuple, theta: Array) -> Array:
        return objective(*data).cost_and_gradient(theta[:, None])[1][:, 0]

    def backward(data: tuple, theta: Array, cotangent: Array) -> tuple:
        moves = objective(*data).movable(theta[:, None], gradient(data, theta)[:, None])[:, 0]
        hessian = jax.jacrev(gradient, 1)(data, theta)
        hessian = jnp.where(moves & moves[:, None], hessian, jnp.eye(len(theta)))
        scale = jnp.sqrt(abs(jnp.diag(hessian)))
        direction = jnp.linalg.solve(hessian / scale / scale[:, None], moves * cotangent / scale)
        return jax.vjp(partial(gradient, theta=theta), data)[1](-direction / scale)[0]

    solved = jax.custom_vjp(_in_float64(forward, dtype))

    def keep(data: tuple, start: Array) -> tuple:
        theta, status = solved(data, start)
        return (theta, status), (data, theta)

    def pull(kept: tuple, cotangents: tuple) -> tuple:
        return _in_float64(backward, dtype)(*kept, cotangents[0]), jnp.zeros_like(kept[1])

    solved.defvjp(keep, pull)
    return jax.jit(solved)


def _in_float64(function: Callable, dtype: Any) -> Callable:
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
