"""A batch held by xarray, which isn't imported unless the user's array is one of its own."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from jaxfit.errors import InputError, unknown

if TYPE_CHECKING:
    from xarray import DataArray

_BY_POINT = ("x", "sigma", "x_sigma", "trials", "censored")
_BY_CURVE = ("p0", "bounds", "fixed", "priors", "mask")


def is_xarray(value: object) -> TypeGuard["DataArray"]:
    return hasattr(value, "dims") and hasattr(value, "coords")


class _Unread:
    """A DataArray as a plain array that is read a slab at a time, so one on disk stays there."""

    def __init__(self, array: "DataArray") -> None:
        self._variable = array.variable
        self.shape, self.ndim, self.dtype = array.shape, array.ndim, array.dtype
        stored = array.encoding.get("preferred_chunks", {})
        self.chunks = tuple(stored.get(dim, 1) for dim in array.dims)

    def __getitem__(self, index: tuple) -> np.ndarray:
        return self._variable[index].values


def from_xarray(arguments: Mapping[str, Any]) -> tuple["DataArray", dict[str, Any]]:
    """An array that holds the results' coordinates, and the arguments as plain arrays."""
    y, x, dim = arguments["y"], arguments["x"], arguments["dim"]
    if x is None:
        x = dim if isinstance(dim, str) or dim is None else tuple(dim)
    dims = _find_dimensions(y, x) if dim is None else [dim] if isinstance(dim, str) else list(dim)
    if not dims or not set(dims) <= set(y.dims):
        raise InputError(
            f"Name the dimension to fit along, as x or dim=. Y has: {', '.join(map(str, y.dims))}."
        )
    y = y.transpose(..., *dims)
    template = y.isel(dict.fromkeys(dims, 0), drop=True)
    template.attrs = {"along": dims}
    one = y.isel(dict.fromkeys(template.dims, 0), drop=True)
    plain = {**arguments, "x": x, "y": _Unread(y) if y.chunks is None and y.encoding else y.data}
    plain |= {name: _to_plain(plain[name], y, one, y) for name in _BY_POINT}
    plain |= {name: _to_plain(plain[name], y, None, template) for name in _BY_CURVE}
    return template, plain


def _find_dimensions(y: "DataArray", x: object) -> list[Hashable]:
    """Those that the predictors lie along."""
    parts = x.values() if isinstance(x, Mapping) else x if isinstance(x, tuple) else [x]
    arrays = [part for part in (_get_coordinate(y, part) for part in parts) if is_xarray(part)]
    dims = list(dict.fromkeys(dim for array in arrays for dim in array.dims))
    return dims if len(dims) <= len(arrays) else []


def _get_coordinate(y: "DataArray", name: object) -> object:
    if isinstance(name, str) and name not in y.coords and name not in y.dims:
        raise unknown("coordinate", name, dict.fromkeys([*y.coords, *y.dims]))
    return y[name] if isinstance(name, str) else name


def _to_plain(
    value: object, y: "DataArray", shared: "DataArray | None", whole: "DataArray"
) -> object:
    """With the dimensions of `shared`, if it has no others, or else those of `whole`."""
    import xarray

    if isinstance(value, Mapping):
        return {name: _to_plain(part, y, shared, whole) for name, part in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(_to_plain(part, y, shared, whole) for part in value)
    if not is_xarray(value := _get_coordinate(y, value)):
        return value
    if not value.dims:
        return value.data
    like = shared if shared is not None and set(value.dims) <= set(shared.dims) else whole
    try:
        own = value.indexes
        moved = {dim: at for dim, at in like.indexes.items() if not own.get(dim, at).equals(at)}
        value = xarray.align(like, value.sel(moved), join="exact", copy=False)[1]
        return value.broadcast_like(like).transpose(*like.dims).data
    except (KeyError, ValueError) as error:
        raise InputError(
            f"The coordinates of {value.name or 'an argument'} differ from Y's: {error}"
        ) from None
