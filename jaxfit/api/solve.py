"""`solve`: a fit as a JAX function, for use inside `jit`, `vmap` and `grad`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.backends.xla.implicit import differentiable_fit
from jaxfit.data.constraints import constraints
from jaxfit.data.inputs import split_predictors
from jaxfit.errors import InputError, ModelError
from jaxfit.models import as_model
from jaxfit.tracing.parameters import Parameters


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
    x = x if hasattr(x, "keys") or isinstance(x, tuple) else _array(x)
    form, columns, _ = split_predictors(x, None, y.shape)
    columns = [_array(column).ravel() for column in columns]
    for length in {len(column) for column in columns} - {len(y)}:
        raise InputError(f"x has length {length}, but y has length {len(y)}. They must match.")

    # The real values may be traced, so stand-ins of their shapes serve for the checks.
    p0 = dict(p0) if hasattr(p0, "keys") else p0
    blank = jax.tree.map(lambda a: np.full(np.shape(a), np.nan), p0)
    stand_in = np.tile(np.linspace(1, 2, len(y)), (len(columns), 1))
    with jax.ensure_compile_time_eval():
        bound = as_model(model).bind(form, blank, stand_in)
    if bound.curve.numerical:
        raise ModelError("solve needs a model that JAX can trace, with no traced closure.")
    default, lower, upper = constraints(bound, blank, bounds, fixed)
    if lower is None or upper is None:
        lower, upper = np.full((2, len(default)), [[-np.inf], [np.inf]])

    fit = differentiable_fit(bound.curve, (tuple(lower), tuple(upper)), max_steps, y.dtype)
    data = (jnp.stack(columns), y, None if sigma is None else _array(sigma))
    theta, status = fit(data, _start(bound.parameters, p0, default))
    return Solution(bound.parameters.split(theta), status.astype(np.int32))


def _start(parameters: Parameters, p0: Any, default: np.ndarray) -> Array:
    if isinstance(p0, list | tuple) and len(p0) == len(parameters.names):
        p0 = dict(zip(parameters.names, p0, strict=True))
    if not isinstance(p0, dict):
        return _array(p0).ravel()
    parts = []
    for name, where in parameters.slices.items():
        if name not in p0 and np.isnan(default[where]).any():
            raise InputError(f"solve needs every start, and p0 has none for {name}.")
        parts.append(_array(p0.get(name, default[where])).ravel())
    return jnp.concatenate(parts)


def _array(value: Any) -> Any:
    return jnp.asarray(value, float)
