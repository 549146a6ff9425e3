"""Choosing the best form that a function allows: a graph, a program, or calls to the host."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.errors import ModelError
from jaxfit.runtime.compile import tracing
from jaxfit.tracing.builder import NotAGraphError
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.forms import Form
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.host import HostCurve, callable_on_arrays
from jaxfit.tracing.jaxprs import is_pointwise
from jaxfit.tracing.parameters import Parameters
from jaxfit.tracing.program import Program
from jaxfit.tracing.translate import Translation

_MOST_GRAPH_INPUTS = 64


def trace(
    function: Callable, form: Form, parameters: Parameters, x: np.ndarray, plain: bool
) -> Curve:
    """`function` takes x and then the parameters. If `plain`, it is pointwise and pure JAX."""
    translation = Translation()
    traceable = _on_matrix(function if plain else translation.of(function), form, jnp)
    original = _on_matrix(function, form, np)
    k, n = x.shape
    with tracing(), warnings.catch_warnings(action="ignore"):
        if plain:
            return _pointwise(traceable, k, parameters)
        # Whatever stops the trace, the plain call below either works or shows the real error.
        with suppress(Exception):
            if _keeps_rows_apart(traceable, k, parameters):
                curve, x_probe = _pointwise(traceable, k, parameters), x[:, :: -(-n // 64)]
            else:
                curve, x_probe = Program(traceable, k, parameters, n), x
            if not translation.used or _agrees(
                curve, original, np.array(x_probe, float), parameters
            ):
                return curve
    x = np.array(x, float)
    return HostCurve(callable_on_arrays(original, x, parameters), x, parameters)


def _on_matrix(function: Callable, form: Form, xp: Any) -> Callable:
    """As a function of (predictors, rows), with one real value for each row."""

    def flat(x: Any, *arguments: Any) -> Any:
        returned = function(form.arrange(x), *arguments)
        if returned is None:
            raise ModelError("The model returned None. It must return the fitted values.")
        values, rows = xp.asarray(returned), x.shape[1:]
        if values.dtype.kind == "c":
            raise ModelError("The model returns complex values. Return .real, .imag or abs().")
        if values.shape and math.prod(values.shape) != math.prod(rows):
            raise ModelError(
                f"The model returned the shape {values.shape}, but y has the shape {rows}."
            )
        values = values.reshape(rows) if values.shape else xp.broadcast_to(values, rows)
        return values.astype(float)

    return flat


@lru_cache
def _any_number() -> Any:
    return jax.export.symbolic_shape("n")[0]


def _shapes(k: int, rows: Any, parameters: Parameters) -> list:
    return [jax.ShapeDtypeStruct(s, float) for s in ((k, rows), *parameters.shapes.values())]


def _keeps_rows_apart(function: Callable, k: int, parameters: Parameters) -> bool:
    try:
        return is_pointwise(jax.make_jaxpr(function)(*_shapes(k, _any_number(), parameters)))
    except Exception:
        return False


def _pointwise(function: Callable, k: int, parameters: Parameters) -> Curve:
    if k + parameters.size <= _MOST_GRAPH_INPUTS:
        shapes = tuple(_shapes(k, 1, parameters))
        with suppress(NotAGraphError, TypeError):  # TypeError: it has only a reverse derivative
            jvp = jax.make_jaxpr(lambda point, step: jax.jvp(function, point, step))(shapes, shapes)
            return Graph(jvp, k, list(parameters.shapes.values()))
    return Program(function, k, parameters, None)


def _agrees(curve: Curve, original: Callable, x: np.ndarray, parameters: Parameters) -> bool:
    random, typical = np.random.default_rng(0), float(np.abs(x).mean()) or 1.0
    for size in (1.0, -1.0, typical, 1 / typical):
        theta = size * random.uniform(0.5, 1.5, parameters.size)
        with np.errstate(all="ignore"):
            wanted = original(x.copy(), *(a[()] for a in parameters.split(theta).values()))
            got = curve.values(x, theta)
            both = np.isfinite(wanted) & np.isfinite(got)
            if abs(got - wanted)[both].max(initial=0) > 1e-6 * abs(wanted)[both].max(
                initial=1e-290
            ):
                return False
    return True
