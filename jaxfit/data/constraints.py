"""`p0`, `bounds`, `fixed` and `priors`, as arrays over theta."""

from collections.abc import Mapping, Set, Sized
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.data.columns import from_arrow, is_pandas
from jaxfit.data.labels import align_to
from jaxfit.data.predictors import Shape
from jaxfit.data.reading import SlabIndex
from jaxfit.data.units import convert
from jaxfit.errors import InputError, unknown
from jaxfit.models.parameters import ParameterMap, is_by_name
from jaxfit.models.structures import is_tensor
from jaxfit.problem.data import Data
from jaxfit.problem.problem import unbounded
from jaxfit.records import Lanes, record
from jaxfit.tracing.forms import Region

if TYPE_CHECKING:
    import pandas as pd


@record
class Constraints(Lanes):
    """Each is (1, p) or, where it differs between curves, (*lead, p)."""

    start: np.ndarray  # NaN where none is given
    lower: np.ndarray  # equal to `upper` for a fixed parameter
    upper: np.ndarray

    def at(self, index: SlabIndex | np.ndarray) -> "Constraints":
        """For a slab, as lanes."""
        p = self.start.shape[-1]
        return self.map(lambda a: a if a.shape == (1, p) else a[index].reshape(-1, p))

    @property
    def region(self) -> Region:
        """The first curve's start, and bounds that hold all the curves'."""
        p = self.start.shape[-1]
        start = self.start.reshape(-1, p)[0]
        if self.lower.size == p:
            return Region(start, self.lower.reshape(p), self.upper.reshape(p))
        return Region(start, self.lower.reshape(-1, p).min(0), self.upper.reshape(-1, p).max(0))


def align_to_curves(given: object, labels: "pd.Index | None", role: str) -> object:
    """A `p0`, `bounds` or `fixed` whose values for each curve are in the order of `labels`."""
    given = from_arrow(given)
    if labels is None or given is None:
        return given
    if isinstance(given, list | tuple):
        return type(given)(_align_part(part, labels, role) for part in given)
    if is_pandas(given) and given.ndim == 2 and given.columns.dtype.kind == "i":
        return align_to(given, labels, role).to_numpy()
    if not is_by_name(given):
        return given
    return {name: _align_part(value, labels, f"{role} for {name}") for name, value in given.items()}


def _align_part(value: object, labels: "pd.Index", role: str) -> object:
    if isinstance(value, list | tuple):
        return type(value)(_align_part(part, labels, role) for part in value)
    if isinstance(value, Mapping) and value and all(key in value for key in labels):
        return np.array([value[key] for key in labels], float).T
    return align_to(value, labels, role)


def read_constraints(
    parameters: ParameterMap,
    defaults: Mapping[str, object],
    p0: object,
    bounds: object,
    fixed: object,
    lead: Shape = (),
) -> Constraints:
    """`lead` is the shape of a batch. They are given in each parameter's own units."""
    given = start = _read_vector(parameters, p0, "p0", np.nan, lead)
    if defaults:
        start = np.where(
            np.isnan(given), _read_vector(parameters, defaults, "p0", np.nan, ()), given
        )
    if np.count_nonzero(np.isinf(start)):
        name = _name_first(parameters, np.isinf(start))
        raise InputError(f"p0 for {name} is infinite. Give a finite start.")
    if bounds is None and fixed is None:
        return _transform(parameters, Constraints(start, *unbounded(parameters.size)), given)

    if fixed is not None and not is_by_name(fixed):
        raise InputError('fixed maps names to values, as in {"c": 0.0}.')
    below, above = _split_bounds(bounds)
    lower = _read_vector(parameters, below, "bounds", -np.inf, lead)
    upper = _read_vector(parameters, above, "bounds", np.inf, lead)
    held = _read_vector(parameters, fixed, "fixed", np.nan, lead)
    named = np.zeros(parameters.size, bool)
    for name in () if fixed is None else fixed.keys():
        named[parameters.slices[name]] = True
    swapped = ~(lower <= upper) | (lower == np.inf) | (upper == -np.inf)
    outside = ((given < lower) | (given > upper)) & ~named & (lower < upper)
    for wrong, message in (
        (swapped, "The bounds of {} are swapped or NaN. Give (lower, upper). None is no limit."),
        (named & ~np.isfinite(held), "The fixed value of {} must be a finite number."),
        ((held < lower) | (held > upper), "The fixed value of {} is outside its bounds."),
        (outside, "The start of {} is outside its bounds. Move the start or widen the bounds."),
    ):
        if wrong.any():
            raise InputError(message.format(_name_first(parameters, wrong)))
    lower, upper = np.broadcast_arrays(np.where(named, held, lower), np.where(named, held, upper))
    start = np.where((start < lower) | (start > upper), np.nan, start)
    limits = Constraints(np.where(lower == upper, lower, start), lower, upper)
    return _transform(parameters, limits, given)


def _transform(parameters: ParameterMap, limits: Constraints, given: np.ndarray) -> Constraints:
    """On theta's scales. A slope with no start has one of zero, which is no effect."""
    if parameters.plain is parameters:
        return limits
    for wrong, what in ((given <= 0, "start"), (limits.upper <= 0, "fixed value or upper bound")):
        if (wrong := wrong & parameters.is_log).any():
            name = _name_first(parameters, wrong)
            raise InputError(f"{name} is in log, so its {what} must be positive.")
    floor = np.where(parameters.is_log, np.maximum(limits.lower, 0), limits.lower)
    start, lower, upper = map(parameters.to_theta, (limits.start, floor, limits.upper))
    is_slope = np.arange(parameters.size) >= parameters.plain.size
    blank = np.where(is_slope, np.minimum(np.maximum(lower, 0), upper), np.nan)
    start = np.where(np.isfinite(start), start, blank)
    is_unbounded = lower.size == parameters.size and np.isinf(lower).all() and np.isinf(upper).all()
    return Constraints(start, *(unbounded(parameters.size) if is_unbounded else (lower, upper)))


def _split_bounds(bounds: Any) -> tuple[object, object]:
    if bounds is None:
        return None, None
    if hasattr(bounds, "lb") and not is_by_name(bounds):  # SciPy's Bounds
        return tuple(side.item() if side.size == 1 else side for side in (bounds.lb, bounds.ub))
    pairs = dict(bounds.items()) if is_by_name(bounds) else {None: bounds}
    if not all(map(_is_pair, pairs.values())):
        raise InputError('bounds is a mapping such as {"b": (0, None)}, or a pair (lower, upper).')
    lower, upper = ({name: list(pair)[side] for name, pair in pairs.items()} for side in (0, 1))
    return (lower[None], upper[None]) if None in pairs else (lower, upper)


def _read_vector(
    parameters: ParameterMap, given: object, role: str, blank: float, lead: Shape
) -> np.ndarray:
    p, names = parameters.size, parameters.free_names
    if given is None:
        return np.full((1, p), blank)
    own = parameters.plain
    if own.size < p and not is_by_name(given) and _count(given) in (own.size, len(own.names)):
        vector = _read_vector(own, given, role, blank, lead)  # It leaves out the slopes.
        return np.concatenate([vector, np.full((*vector.shape[:-1], p - own.size), blank)], -1)
    if type(given) is np.ndarray and given.shape == (p,) and given.dtype == float:
        return np.array(given, ndmin=2)
    if isinstance(given, list | tuple) and len(given) in (len(names), len(parameters.names)):
        if len(given) == p and parameters.all_scalar and {float, int}.issuperset(map(type, given)):
            return np.array([given], float)
        if lead == (p,) != (1,) and all(type(v) in (list, tuple) and len(v) == p for v in given):
            raise InputError(
                f"With {p} curves and {p} parameters, each list in {role} may be a curve's or a "
                "parameter's. Give them by name, or as an array with a row for each curve."
            )
        names = names if len(given) == len(names) else parameters.names
        given = {n: v for n, v in zip(names, given, strict=True) if n not in parameters.tied}
    if not is_by_name(given):
        array = _as_floats(given, role)
        if array.shape == (p,) or (array.size == 1 and (role == "bounds" or p == 1)):
            return np.full((1, p), array.ravel())
        if array.shape == (*lead, p) or (p == 1 and array.shape == lead):
            return array.reshape(*lead, p).copy()
        raise InputError(
            f"{role} has the shape {array.shape}, but the model has {p} parameters: "
            f"{', '.join(names[:20])}."
        )

    vector = np.full((1, p), blank)
    for name, value in given.items():
        if name in parameters.tied and role != "p0":
            raise InputError(
                f"{name} is tied, so it can't be in {role}. Limit a parameter of its tie."
            )
        if name not in parameters.names:
            raise unknown(f"parameter in {role}:", name, parameters.names)
        if value is not None and name not in parameters.tied:
            value = value if is_tensor(value) else parameters.flat(name, value, blank)
            entries = _read_entries(value, f"{role} for {name}", parameters.shapes[name], lead)
            if entries.ndim > 1 and vector.shape != (*lead, p):
                vector = np.broadcast_to(vector[0], (*lead, p)).copy()
            vector[..., parameters.slices[name]] = entries
    return vector


def _count(given: object) -> int | None:
    return len(given) if isinstance(given, list | tuple) else (None, *np.shape(given))[-1]


def _read_entries(value: object, role: str, shape: Shape, lead: Shape) -> np.ndarray:
    """One quantity's, flat, after the batch's axes if they differ between curves."""
    if type(value) in (float, int) and not shape:
        return np.array([value], float)
    array = _as_floats(value, role)
    own = lead if array.ndim > len(shape) else ()
    try:
        return np.broadcast_to(array, own + shape).reshape(*own, -1)
    except ValueError:
        wanted = f"{shape} or, for each curve, {lead + shape}" if lead else shape
        raise InputError(f"{role} has the shape {array.shape}, not {wanted}.") from None


def _as_floats(value: object, role: str) -> np.ndarray:
    """NumPy would read True, as in lmfit's and iminuit's `fixed`, as the value 1."""
    value = convert(value, None, role)
    with suppress(TypeError, ValueError):
        if np.asanyarray(value).dtype.kind not in "bcSUMm":
            return np.ma.filled(np.asanyarray(value, float), np.nan)
    raise InputError(f"{role} must hold real numbers, not {value!r:.60}.")


def _is_pair(value: object) -> bool:
    """Of two things in an order."""
    is_ordered = not isinstance(value, str | Set | Mapping) and getattr(value, "ndim", 1) > 0
    return is_ordered and isinstance(value, Sized) and len(value) == 2


def _name_first(parameters: ParameterMap, wrong: np.ndarray) -> str:
    return parameters.free_labels[min(np.nonzero(wrong)[-1])]


def read_priors(parameters: ParameterMap, priors: object, lead: Shape = ()) -> Data[np.ndarray]:
    """A row for each entry of each prior. Its data have the batch's axes, where they need them."""
    if not is_by_name(priors) or not all(_is_pair(pair) for _, pair in priors.items()):
        raise InputError('priors maps names or formulas to (mean, sd), as in {"k": (0.5, 0.1)}.')
    _, x, shapes = parameters.prior_curve(list(priors.keys()))
    means, deviations = [], []
    for (key, pair), shape in zip(priors.items(), shapes, strict=True):
        if key in parameters.shapes:
            pair = [part if is_tensor(part) else parameters.flat(key, part) for part in pair]
        mean, sd = (_read_entries(part, f"The prior on {key}", shape, lead) for part in pair)
        if not np.isfinite(mean).all() or not ((sd > 0) & (sd < np.inf)).all():
            raise InputError(
                f"The prior on {key} needs a finite mean and a positive, finite width. To hold a "
                "parameter at a value, use fixed=."
            )
        means.append(mean)
        deviations.append(sd)
    y, sd = map(_concatenate, (means, deviations))
    return Data(x[None], y, np.array([y.shape[-1]]), 1 / sd)


def _concatenate(parts: list[np.ndarray]) -> np.ndarray:
    lead = np.broadcast_shapes((1,), *(part.shape[:-1] for part in parts))
    return np.concatenate([np.broadcast_to(part, (*lead, part.shape[-1])) for part in parts], -1)
