"""`p0`, `bounds` and `fixed` as arrays over theta."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxfit.errors import InputError, unknown
from jaxfit.models.model import Bound
from jaxfit.tracing.parameters import Parameters


class Constraints(NamedTuple):
    """Each is (p,) or, where it differs between curves, (lanes, p)."""

    start: np.ndarray  # NaN where none is given
    lower: np.ndarray | None  # equal to `upper` for a fixed parameter
    upper: np.ndarray | None


def constraints(
    bound: Bound, p0: Any, bounds: Any, fixed: Any, lead: tuple[int, ...] = ()
) -> Constraints:
    """`lead` is the shape of a batch."""
    parameters, defaults = bound.parameters, bound.model.defaults
    given = start = _vector(parameters, p0, "p0", np.nan, lead)
    if defaults:
        start = np.where(np.isnan(given), _vector(parameters, defaults, "p0", np.nan, ()), given)
    if np.count_nonzero(np.isinf(start)):
        raise InputError(
            f"p0 for {_first(parameters, np.isinf(start))} is infinite. Give a finite start."
        )
    if bounds is None and fixed is None:
        return Constraints(start, None, None)

    lower, upper = (
        _vector(parameters, side, "bounds", limit, lead)
        for side, limit in zip(_sides(bounds), (-np.inf, np.inf), strict=True)
    )
    if fixed is not None and not hasattr(fixed, "keys"):
        raise InputError('fixed maps names to values, as in {"c": 0.0}.')
    held = _vector(parameters, fixed, "fixed", np.nan, lead)
    named = (
        _vector(parameters, dict.fromkeys({} if fixed is None else fixed.keys(), 1), "fixed", 0, ())
        == 1
    )
    swapped = ~(lower <= upper) | (lower == np.inf) | (upper == -np.inf)
    outside = ((given < lower) | (given > upper)) & ~named & (lower < upper)
    for wrong, message in (
        (
            swapped,
            "The bounds of {} are swapped or NaN. Give (lower, upper), with None for no limit.",
        ),
        (named & ~np.isfinite(held), "The fixed value of {} must be a finite number."),
        ((held < lower) | (held > upper), "The fixed value of {} is outside its bounds."),
        (outside, "The start of {} is outside its bounds. Move the start or widen the bounds."),
    ):
        if wrong.any():
            raise InputError(message.format(_first(parameters, wrong)))
    lower, upper = np.broadcast_arrays(np.where(named, held, lower), np.where(named, held, upper))
    start = np.where((start < lower) | (start > upper), np.nan, start)
    return Constraints(np.where(lower == upper, lower, start), lower, upper)


def _sides(bounds: Any) -> tuple[Any, Any]:
    if bounds is None:
        return None, None
    if hasattr(bounds, "lb"):  # SciPy's Bounds
        return tuple(side.item() if side.size == 1 else side for side in (bounds.lb, bounds.ub))
    pairs = list(bounds.values()) if isinstance(bounds, Mapping) else [bounds]
    if not all(hasattr(pair, "__len__") and len(pair) == 2 for pair in pairs):
        raise InputError('bounds is a mapping such as {"b": (0, None)}, or a pair (lower, upper).')
    if isinstance(bounds, Mapping):
        return {n: pair[0] for n, pair in bounds.items()}, {
            n: pair[1] for n, pair in bounds.items()
        }
    return bounds[0], bounds[1]


def _vector(
    parameters: Parameters, given: Any, role: str, blank: float, lead: tuple[int, ...]
) -> np.ndarray:
    p = parameters.size
    if given is None:
        return np.full(p, blank, float)
    if not hasattr(given, "keys"):
        if isinstance(given, list | tuple) and len(given) == len(parameters.names):
            if parameters.all_scalar and {float, int}.issuperset(map(type, given)):
                return np.array(given, float)
            given = dict(zip(parameters.names, given, strict=True))
        else:
            array = _numbers(given, role)
            if array.shape == (p,) or (array.size == 1 and (role == "bounds" or p == 1)):
                return np.full(p, array.ravel())
            if array.shape == (*lead, p) or (p == 1 and array.shape == lead):
                return array.reshape(-1, p)
            raise InputError(
                f"{role} has the shape {array.shape}, but the model has {p} parameters: "
                f"{', '.join(parameters.names[:20])}."
            )

    vector = np.full(p, blank, float)
    for name, value in given.items():
        if name not in parameters.shapes:
            raise unknown(f"parameter in {role}:", name, parameters.names)
        shape, where = parameters.shapes[name], parameters.slices[name]
        if isinstance(value, float | int):
            vector[..., where] = value
        elif value is not None:
            array = _numbers(value, f"{role} for {name}")
            own = lead if array.ndim > len(shape) else ()
            try:
                array = np.broadcast_to(array, own + shape).reshape(-1, where.stop - where.start)
            except ValueError:
                wanted = f"{shape} or, for each curve, {lead + shape}" if lead else shape
                raise InputError(
                    f"{role} for {name} has the shape {array.shape}, not {wanted}."
                ) from None
            if own and vector.ndim == 1:
                vector = np.tile(vector, (len(array), 1))
            vector[..., where] = array
    return vector


def _numbers(value: Any, role: str) -> np.ndarray:
    try:
        return np.asarray(value, float)
    except (TypeError, ValueError):
        raise InputError(f"{role} must hold real numbers, not {value!r:.60}.") from None


def _first(parameters: Parameters, wrong: np.ndarray) -> str:
    return parameters.labels[int(wrong.reshape(-1, parameters.size).any(0).argmax())]
