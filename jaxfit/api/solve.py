"""`solve`: a fit as a JAX function, for use inside `jit`, `vmap` and `grad`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.core.assess import STATIONARY, Stop
from jaxfit.core.linalg import stable_factorisation
from jaxfit.core.objective import Data, Objective
from jaxfit.errors import InputError, ModelError
from jaxfit.fitting.constraints import constraints
from jaxfit.fitting.inputs import split_predictors
from jaxfit.models import as_model
from jaxfit.runtime.compile import tracing
from jaxfit.solvers.lm import Limits, minimise


class Solution(NamedTuple):
    params: dict[str, Array]
    status: Array  # 0 converged, 1 not converged, 2 not finite at the start, 3 unidentifiable

    @property
    def success(self) -> Array:
        return self.status == 0


def solve(
    model: Any,
    x: Any,
    y: Any,
    p0: Any,
    *,
    sigma: Any = None,
    bounds: Any = None,
    fixed: Any = None,
    max_steps: int = 500,
) -> Solution:
    """Levenberg-Marquardt from `p0`, with no search.

    `x`, `y`, `sigma` and `p0` may be traced. Gradients come from the implicit function theorem. The
    work is done in float64, and the parameters come back in JAX's current precision.
    """
    y = _array(y).ravel()
    form, columns, _ = split_predictors(
        x if hasattr(x, "keys") or isinstance(x, tuple) else _array(x), None, y.shape
    )
    columns = [_array(column).ravel() for column in columns]
    if any(column.shape != y.shape for column in columns):
        raise InputError(
            f"x has length {len(columns[0])}, but y has length {len(y)}. They must match."
        )
    p0 = dict(p0) if hasattr(p0, "keys") else p0
    blank = jax.tree.map(lambda a: np.full(np.shape(a), np.nan), p0)
    with jax.ensure_compile_time_eval():
        bound = as_model(model).bind(
            form, blank, np.linspace(1, 2, len(y)) * np.ones((len(columns), 1))
        )
    if bound.curve.numerical:
        raise ModelError(
            "solve needs a model that JAX can trace, and that closes over no traced value."
        )
    default, lower, upper = constraints(bound, blank, bounds, fixed)
    parameters = bound.parameters
    if not isinstance(p0, dict):
        p0 = (
            dict(zip(parameters.names, p0, strict=True))
            if isinstance(p0, list | tuple) and len(p0) == len(parameters.names)
            else parameters.split(_array(p0))
        )
    for name, where in parameters.slices.items():
        if name not in p0 and np.isnan(default[where]).any():
            raise InputError(
                f"solve needs a start for every parameter, and p0 has none for {name}."
            )
    start = [
        _array(p0.get(name, default[where])).ravel() for name, where in parameters.slices.items()
    ]

    def objective(columns: list, y: Array, sigma: Any) -> Objective:
        limits = (
            {}
            if lower is None or upper is None
            else {"lower": lower[:, None], "upper": upper[:, None]}
        )
        weight = None if sigma is None else jnp.broadcast_to(1 / sigma, y.shape)[:, None]
        data = Data(
            jnp.stack(columns)[..., None], y[:, None], jnp.full(1, len(y), float), weight, **limits
        )
        return Objective(
            bound.curve.on_device(bound.curve.consts, False),
            data,
            "squared",
            stable_factorisation(parameters.size),
            None,
        )

    def forward(data: tuple, start: list) -> tuple[Array, Array]:
        outcome = minimise(
            objective(*data), jnp.concatenate(start)[:, None], Limits(max_steps, 1e-9), None, 0
        )
        status = jnp.where(outcome.distance <= STATIONARY, 3.0 * (outcome.inflation == np.inf), 1)
        return outcome.theta[:, 0], jnp.where(outcome.stop == Stop.NOT_FINITE, 2, status)[0]

    def backward(data: tuple, theta: Array, cotangent: Array) -> tuple:
        def gradient(data: tuple, theta: Array) -> Array:
            return objective(*data).cost_and_gradient(theta[:, None])[1][:, 0]

        moves = objective(*data).movable(theta[:, None], gradient(data, theta)[:, None])[:, 0]
        hessian = jnp.where(
            moves & moves[:, None], jax.jacrev(gradient, 1)(data, theta), jnp.eye(len(theta))
        )
        scale = jnp.sqrt(abs(jnp.diag(hessian)))
        direction = (
            jnp.linalg.solve(hessian / scale / scale[:, None], moves * cotangent / scale) / scale
        )
        return jax.vjp(partial(gradient, theta=theta), data)[1](-direction)[0]

    dtype = jnp.result_type(float)
    theta, status = _implicit(forward, backward, dtype)(
        (columns, y, None if sigma is None else _array(sigma)), start
    )
    return Solution(parameters.split(theta), status.astype(np.int32))


def _array(value: Any) -> Any:
    return jnp.asarray(value, float)


def _implicit(forward: Callable, backward: Callable, dtype: Any) -> Callable:
    solved = jax.custom_vjp(_in_float64(forward, dtype))

    def keep(data: tuple, start: list) -> tuple:
        theta, status = solved(data, start)
        return (theta, status), (data, start, theta)

    def pull(kept: tuple, cotangents: tuple) -> tuple:
        data, start, theta = kept
        return _in_float64(backward, dtype)(data, theta, cotangents[0]), jax.tree.map(
            jnp.zeros_like, start
        )

    solved.defvjp(keep, pull)
    return solved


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
