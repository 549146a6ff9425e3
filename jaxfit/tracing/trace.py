"""Choosing the best form that a traceable function allows: a graph, or else a program."""

import math
import warnings
from collections.abc import Callable, Sequence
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
from jaxfit.tracing.forms import Form, Outputs
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.jaxprs import is_pointwise
from jaxfit.tracing.program import Program

_MOST_GRAPH_INPUTS = 64


def trace(
    function: Callable,
    form: Form,
    shapes: Sequence[tuple[int, ...]],
    x: np.ndarray,
    outputs: Outputs,
    plain: bool = False,
) -> Curve:
    """`function` takes x in its `form`, then arrays of these shapes. If `plain`, it is pointwise."""
    k, n = x.shape

    def flat(x: Any, *arguments: Any) -> Any:
        x = outputs.points(x)
        return outputs.flattened(
            checked(function(form.arrange(x), *arguments), x.shape[1], outputs)
        )

    with tracing(), warnings.catch_warnings(action="ignore"):
        if outputs.count == 1 and (plain or _keeps_rows_apart(flat, k, shapes)):
            return _pointwise(flat, k, shapes)
        return Program(flat, k, shapes, n)


def checked(returned: Any, points: int, outputs: Outputs) -> Any:
    if returned is None:
        raise ModelError("The model returned None. It must return the fitted values.")
    values, shape = jnp.asarray(returned), (points, *outputs.shape)
    if values.dtype.kind == "c" and not outputs.is_complex:
        raise ModelError(
            "The model returns complex values, but y is real. Return .real, .imag or abs()."
        )
    values = values.astype(complex if outputs.is_complex else float)
    if values.shape in (shape, (), outputs.shape):
        return jnp.broadcast_to(values, shape)
    if math.prod(values.shape) != math.prod(shape) or (outputs.shape and values.ndim > 1):
        raise ModelError(
            f"The model returned the shape {values.shape}, but y has the shape {shape}."
        )
    return values.reshape(shape)


@lru_cache
def _any_number() -> Any:
    return jax.export.symbolic_shape("n")[0]


def _shapes(k: int, rows: Any, shapes: Sequence[tuple[int, ...]]) -> list:
    return [jax.ShapeDtypeStruct(s, float) for s in ((k, rows), *shapes)]


def _keeps_rows_apart(function: Callable, k: int, shapes: Sequence[tuple[int, ...]]) -> bool:
    try:
        return is_pointwise(jax.make_jaxpr(function)(*_shapes(k, _any_number(), shapes)))
    except Exception:
        return False


def _pointwise(function: Callable, k: int, shapes: Sequence[tuple[int, ...]]) -> Curve:
    if k + sum(map(math.prod, shapes)) <= _MOST_GRAPH_INPUTS:
        inputs = tuple(_shapes(k, 1, shapes))
        with suppress(NotAGraphError, TypeError):  # TypeError: it has only a reverse derivative
            jvp = jax.make_jaxpr(lambda point, step: jax.jvp(function, point, step))(inputs, inputs)
            return Graph(jvp, k, shapes)
    return Program(function, k, shapes, None)
