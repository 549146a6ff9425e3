"""`solve`: a fit as a JAX function, for use inside `jit`, `vmap` and `grad`."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from numpy.typing import ArrayLike

from jaxfit.api.arguments import Bounds, Columns, ModelLike, Values
from jaxfit.backends.xla.implicit import CONVERGED, Measurements, differentiable_fit
from jaxfit.data.constraints import read_constraints
from jaxfit.data.predictors import split_predictors
from jaxfit.errors import InputError, ModelError, require_count
from jaxfit.models import as_model
from jaxfit.models.parameters import ParameterMap
from jaxfit.runtime.compile import claim_xla

_NO_CLOSURE = "The model has a traced value in its closure. Pass that value as a predictor."


class Solution(NamedTuple):
    """What `solve` returns: a pytree of JAX arrays."""

    params: dict[str, Any]
    status: Array  # 0 converged, 1 not converged, 2 not finite at the start, 3 unidentifiable

    @property
    def success(self) -> Array:
        """Whether it converged, to parameters that the data determine."""
        return self.status == CONVERGED


def solve(
    model: ModelLike,
    x: Columns,
    y: ArrayLike,
    p0: Values | None,
    *,
    sigma: ArrayLike | None = None,
    bounds: Bounds | None = None,
    fixed: Mapping[str, object] | None = None,
    max_steps: int = 500,
) -> Solution:
    """Levenberg-Marquardt from `p0`, with no search.

    `x`, `y`, `sigma` and `p0` may be traced. Gradients come from the implicit function theorem. The
    work is done in float64, and the parameters come back in JAX's current precision.
    """
    claim_xla()
    require_count("max_steps", max_steps, 0)
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves((bounds, fixed))):
        raise InputError("bounds and fixed can't be traced. Pass such a value as a predictor.")
    y = _as_array(y, "y")
    is_bare = not (hasattr(x, "keys") or hasattr(x, "shape") or isinstance(x, tuple))
    form, columns = split_predictors(_as_array(x, "x") if is_bare else x, None, y.shape)
    given = [column.values for column in columns]
    observed = _observe(given, y, sigma)

    model = as_model(model)
    p0 = dict(cast(Mapping, p0)) if hasattr(p0, "keys") else p0  # A Series is no Mapping.
    known_p0 = jax.tree.map(lambda leaf: _concrete(leaf, np.nan), p0)
    parameters = model.parameters(form, known_p0)
    limits = read_constraints(parameters, model.defaults, known_p0, bounds, fixed)
    start = _start(parameters, p0, limits.start[0])
    lower, upper = limits.lower[0], limits.upper[0]

    # The trace is checked at the solution, or as near to it as traced values allow.
    points = np.array([_concrete(each, np.linspace(1, 2, y.size)).ravel() for each in given])
    guess = np.where(np.isnan(limits.start[0]), np.linspace(1, 1.5, len(lower)), limits.start[0])
    try:
        with jax.ensure_compile_time_eval():
            traced = model.trace(form, parameters, points, limits.region)
    except ModelError as error:
        if isinstance(error.__cause__, jax.errors.TracerArrayConversionError):
            raise ModelError(_NO_CLOSURE) from error
        raise
    while True:
        if traced.curve.numerical:
            raise ModelError(
                f"solve needs a model that JAX can trace, but {traced.obstacle}. Use fit."
            )
        fit = differentiable_fit(traced.curve, tuple(lower), tuple(upper), max_steps, y.dtype)
        with jax.disable_jit(False):
            theta, status = fit(observed, start)
        with jax.ensure_compile_time_eval():
            if traced.matches(points[None], np.clip(_concrete(theta, guess), lower, upper)[None]):
                return Solution(parameters.split(theta), status.astype(np.int32))
            traced = traced.fallback(points)


def _observe(columns: list[ArrayLike], y: Array, sigma: ArrayLike | None) -> Measurements:
    x = [_as_array(column, "x").ravel() for column in columns]
    for length in {len(column) for column in x} - {y.size}:
        raise InputError(f"x has length {length}, but y has length {y.size}. They must match.")
    if sigma is not None:
        sigma = _as_array(sigma, "sigma").ravel()
        if sigma.size not in (1, y.size):
            raise InputError(f"sigma has {sigma.size} values. Give one, or one for each of y's.")
    return Measurements(jnp.stack(x), y.ravel(), sigma)


def _start(parameters: ParameterMap, p0: Values | None, default: np.ndarray) -> Array:
    if isinstance(p0, list | tuple) and len(p0) == len(parameters.names):
        p0 = dict(zip(parameters.names, p0, strict=True))
    if p0 is not None and not isinstance(p0, dict):
        return jnp.concatenate([_as_array(leaf, "p0").ravel() for leaf in jax.tree.leaves(p0)])
    given = {name: value for name, value in (p0 or {}).items() if value is not None}
    for name, where in parameters.slices.items():
        if name not in given and np.isnan(default[where]).any():
            raise InputError(f"solve needs every start, and p0 has none for {name}.")
    return parameters.pack(parameters.named(default) | given)


def _concrete(value: object, stand_in: np.ndarray | float) -> np.ndarray:
    """Its numbers or, while it is being traced, the stand-in's."""
    if isinstance(value, Tracer):
        return np.resize(stand_in, value.shape)
    return np.asarray(value, float)


def _as_array(value: object, role: str) -> Array:
    if np.ma.is_masked(value) or any(map(np.iscomplexobj, jax.tree.leaves(value))):
        raise InputError(f"solve takes only real {role}, with no mask. Use fit.")
    return jnp.asarray(value, float)
