"""Batches held by xarray or Dask. Neither is imported unless the user's array is one of theirs."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import jax
import numpy as np

from jaxfit.data.curves import Curves, Setup
from jaxfit.errors import InputError, unknown
from jaxfit.models import shared_copy
from jaxfit.models.model import Bound
from jaxfit.results.many import N_EXTRAS


def is_xarray(value: Any) -> bool:
    return hasattr(value, "dims") and hasattr(value, "coords")


def from_xarray(x: Any, y: Any, dim: Any, others: tuple) -> tuple[Any, Any, Any, tuple]:
    """An array that holds the results' coordinates, and the arguments as plain arrays."""
    import xarray

    def coordinate(name: Any) -> Any:
        if isinstance(name, str) and name not in y.coords and name not in y.dims:
            raise unknown("coordinate", name, dict.fromkeys([*y.coords, *y.dims]))
        return y[name] if isinstance(name, str) else name

    x = coordinate(dim if x is None else x)
    if dim is None:
        dim = x.dims[0] if is_xarray(x) and x.ndim == 1 else None
    if dim not in y.dims:
        raise InputError(
            f"Name the dimension to fit along, as x or dim=. Y has: {', '.join(map(str, y.dims))}."
        )
    y = y.transpose(..., dim)
    template = y.isel({dim: 0}, drop=True)

    def plain(value: Any, like: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: plain(part, like) for name, part in value.items()}
        if isinstance(value, tuple):
            return tuple(plain(part, like) for part in value)
        if not is_xarray(value := coordinate(value)):
            return value
        try:
            value = xarray.align(like, value, join="exact")[1]
        except ValueError as error:
            raise InputError(
                f"The coordinates of {value.name or 'an argument'} differ from Y's: {error}"
            ) from None
        return (
            value.data
            if value.dims in ((), (dim,))
            else value.broadcast_like(like).transpose(*like.dims).data
        )

    return template, plain(x, y), y.data, (*plain(others[:2], y), *plain(others[2:], template))


def lazy_table(fit_curves: Callable, setup: Setup, curves: Curves) -> Any:
    """A Dask array of results, with a task for each chunk of curves."""
    import dask.array as da

    y = curves.y.rechunk({-1: -1})
    leaves, tree = jax.tree.flatten(curves._replace(y=y))
    lead = tuple(range(y.ndim - 1))
    arguments: list[Any] = []
    for i, leaf in enumerate(leaves):
        chunks = (*y.chunks[:-1], -1) if leaf.ndim > 1 else (-1,)
        array = leaf.rechunk(chunks) if hasattr(leaf, "dask") else da.from_array(leaf, chunks)
        arguments += [array, (*lead[: leaf.ndim - 1], y.ndim + i)]

    # Traces and devices stay behind. Each worker traces and compiles once, and keeps the kernel.
    model, parameters, _ = setup.bound
    portable = setup._replace(
        bound=Bound(model, parameters, cast(Any, None)), options=setup.options._replace(device=None)
    )
    task = partial(_fit_chunk, fit_curves, portable, tree)
    rows = {-1: 2 * parameters.size + N_EXTRAS}
    meta = np.empty((0,) * y.ndim)
    return da.blockwise(
        task, (-1, *lead), *arguments, new_axes=rows, concatenate=True, meta=meta, token="jaxfit"
    )


def _fit_chunk(fit_curves: Callable, setup: Setup, tree: Any, *leaves: np.ndarray) -> np.ndarray:
    curves = tree.unflatten(leaves)
    model, parameters, _ = setup.bound
    if not curves.y.size:
        return np.empty((2 * parameters.size + N_EXTRAS, *curves.y.shape[:-1]))
    first = np.nan_to_num(np.array([x[(0,) * (x.ndim - 1)] for x in curves.x], float))
    bound = shared_copy(model).bind(
        setup.layout.form, parameters.named(np.zeros(parameters.size)), first
    )
    return fit_curves(setup._replace(bound=bound), curves, workers=1)
