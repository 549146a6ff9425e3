"""Choosing the best form that a traceable function allows: a graph, stages, or a program."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfit.runtime.compile import primitives, tracing
from jaxfit.tracing.builder import Builder
from jaxfit.tracing.calls import conform, quiet, require_values
from jaxfit.tracing.complexes import Complex
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.forms import Form, Outputs
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.jaxprs import NotAGraphError, Signature, Variable, bind, is_pointwise, walk
from jaxfit.tracing.nodes import Entry, Node, make, where
from jaxfit.tracing.program import FixedProgram, Program
from jaxfit.tracing.proxies import unwrap
from jaxfit.tracing.staged import Staged

_MOST_GRAPH_PARAMETERS = 200  # with more, matrix routines beat a column for each
_MOST_PRODUCTS = 1 << 17  # in a convolution that is done directly, and so with no round-off at zero


def trace(
    function: Callable,
    form: Form,
    shapes: Sequence[tuple[int, ...]],
    x: np.ndarray,
    outputs: Outputs,
    plain: bool = False,
    elsewhere: Curve | None = None,
) -> Curve:
    """`function` takes x in its `form`, then arrays of these shapes. `plain` says it is pointwise.

    x is (predictors, rows), as `outputs.repeated` gives it. With a curve for `elsewhere`, the
    trace is for this x alone.
    """

    def on_points(x: Array, *arguments: Array) -> Array:
        values = require_values(unwrap(function(form.arrange(x), *arguments)))
        return conform(jnp.asarray(values), x.shape[1], outputs)

    def on_rows(x: Array, *arguments: Array) -> Array:
        return outputs.flattened(on_points(outputs.points(x), *arguments))

    (k, rows), several = x.shape, outputs.count > 1
    of_points, of_rows = Signature(k - several, tuple(shapes)), Signature(k, tuple(shapes))
    with tracing(), quiet:
        if elsewhere is not None:
            return FixedProgram(on_rows, of_rows, x, elsewhere)
        any_rows = (
            of_points.traced(on_points, 1) if plain else _trace_any_rows(on_points, of_points)
        )
        is_row_by_row = any_rows is not None and (plain or is_pointwise(any_rows))
        if any_rows is not None and is_row_by_row and of_rows.size <= _MOST_GRAPH_PARAMETERS:
            with suppress(NotAGraphError, RecursionError):
                return _graph(of_points.result(any_rows, 1), of_points)
        whole = on_rows if is_row_by_row else _with_quick_convolutions(on_rows, of_rows, rows)
        program = _program(whole, of_rows, x, pointwise=is_row_by_row and not several)
        program.require_derivatives()
        program.mixes_rows = any_rows is not None and not (is_row_by_row or program.tolerance)
        return program


def _program(function: Callable, signature: Signature, x: np.ndarray, pointwise: bool) -> Program:
    if signature.size <= _MOST_GRAPH_PARAMETERS:
        with suppress(NotAGraphError):
            return Staged(function, signature, x, pointwise)
    return Program(function, signature, None if pointwise else x.shape[1])


@lru_cache
def _any_number() -> Any:
    return jax.export.symbolic_shape("n")[0]


def _trace_any_rows(function: Callable, signature: Signature) -> ClosedJaxpr | None:
    # Whatever stops this trace, one with a known number of rows works or shows the real error.
    with suppress(Exception):
        return signature.traced(function, _any_number())
    return None


def _with_quick_convolutions(function: Callable, signature: Signature, rows: int) -> Callable:
    """The same function, with any long convolution done by FFT. XLA's own is slow on a CPU."""

    def apply(eqn: JaxprEqn, args: list[Array]) -> list[Array]:
        params = eqn.params
        if eqn.primitive.name == "conv_general_dilated" and args[0].ndim == 3:
            (signal, kernel), ((before, after),) = map(jnp.ravel, args), params["padding"]
            steps = (*params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"])
            is_plain = {*steps, *args[0].shape[:2], *args[1].shape[:2]} == {1}
            if is_plain and min(before, after) >= 0 and signal.size * kernel.size > _MOST_PRODUCTS:
                padded = jnp.pad(signal, (before, after))
                return [jax.scipy.signal.fftconvolve(padded, kernel[::-1], "valid")[None, None]]
        return bind(eqn, args)

    def rewritten(*args: Array) -> Array:
        closed = jax.make_jaxpr(function)(*args)
        return walk(closed, args, apply, {"jit"})[0]

    convolves = "conv_general_dilated" in primitives(signature.traced(function, rows))
    return rewritten if convolves else function


def _graph(result: Variable, signature: Signature) -> Graph:
    """Several outputs, and the parts of complex ones, are chosen between by a last predictor."""
    builder = Builder()
    scalars = [builder.entry(result, np.array([i])) for i in range(result.size)]
    runs: list[Entry] = [s.real if isinstance(s, Complex) else s for s in scalars]
    runs += [s.imag for s in scalars if isinstance(s, Complex)]
    value, run = runs[0], Node("x", signature.k)
    for number, entry in enumerate(runs[1:], 1):
        value = where(make("gt", run, number - 0.5), entry, value)
    together = runs if len(scalars) == 1 else ()
    graph = Graph(value, signature.k + (len(runs) > 1), signature.size, together)
    _ = graph.columns  # now, since a rule of JAX's may be beyond a graph
    return graph
