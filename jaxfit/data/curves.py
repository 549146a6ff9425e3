"""The one way in for data: a user's arguments, matched by label and shape, but not yet read."""

import math
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.data import labels
from jaxfit.data.columns import (
    COPY_LIMIT,
    NamedColumn,
    Stored,
    Table,
    are_names,
    as_numbers,
    as_predictor,
    is_mapping,
    is_pandas,
    leave_in_place,
    load,
    look_up,
)
from jaxfit.data.covariates import encode_covariate
from jaxfit.data.predictors import Layout, Shape, common_shape, split_predictors
from jaxfit.data.times import Axis
from jaxfit.data.units import find_unit
from jaxfit.errors import InputError
from jaxfit.models.effects import list_covariates
from jaxfit.records import Record, record
from jaxfit.tracing.forms import SINGLE, Form, Outputs

if TYPE_CHECKING:
    import pandas as pd

_CORNER = 8  # rows and columns
_NUMBERS = {float, int, np.float64}
_PLAIN = Layout(SINGLE, (Axis("x"),), "y")


@record
class Measurements(Record):
    """The arguments that hold data, as they were given."""

    x: object
    y: object
    data: Table | None = None
    sigma: object = None
    x_sigma: object = None
    trials: object = None
    covariates: object = None
    censored: object = None


@record
class Curves(Record):
    """One curve, or a batch of them, in arrays that may be on disk or on a device.

    y has the shape (*lead, *points, *outputs). Each other array has the shape of one curve, if all
    curves share it, or else has the `lead` axes too. Those of x have no axis of outputs.
    """

    layout: Layout
    lead: Shape
    points: Shape
    y: Stored
    x: tuple[Stored, ...]
    sigma: Stored | None = None
    x_sigma: tuple[Stored, ...] | None = None
    trials: Stored | None = None
    limits: tuple[Stored, ...] | None = None  # of censoring: the lower and the upper
    covariance: np.ndarray | None = None
    sigma_label: str = "sigma"
    row_labels: "pd.Index | None" = None
    curve_labels: "pd.Index | None" = None


def match_curves(given: Measurements, batch: bool = False, fewest: int = 2) -> Curves:
    """A batch's arrays are left where they are. One curve's are copied, unless they are large.

    A curve needs the `fewest` points.
    """
    if not batch and (plain := _match_plain(given)):
        return plain
    y, output_labels = _find_response(given.y, given.data, "Y" if batch else "y")
    unit = find_unit(y.values)
    values = _store(y.in_unit(unit), batch, complex_too=True)
    shape = tuple(values.shape)
    _require_points(y.label, shape, batch, fewest)
    form, x = split_predictors(given.x, given.data, shape)
    axes = [Axis(column.label, given_unit=find_unit(column.values)) for column in x]
    x = [column.in_unit(axis.given_unit) for column, axis in zip(x, axes, strict=True)]
    lead, points, outputs = _split_shape(shape, [np.shape(c.values) for c in x], batch)
    match = _Matcher(y, lead, points, outputs, batch)

    predictors, axes = zip(*map(match.predictor, x, axes), strict=True)
    kind = Outputs(outputs, values.dtype.kind == "c")
    output_labels = output_labels if outputs else ()
    layout = Layout(form, axes, "y" if batch else y.label, kind, output_labels, unit)
    curves = Curves(layout, lead, points, values, predictors)
    if given.sigma is not None:
        curves = _add_sigma(curves, _find_amount(given.sigma, given.data, "sigma"), match)
    if given.trials is not None:
        curves = curves.but(trials=match.like_y(_find_amount(given.trials, given.data, "trials")))
    if given.x_sigma is not None:
        each = (
            _find_amount(spread, given.data, "x_sigma").in_unit(axis.given_unit, spread=1)
            for spread, axis in zip(_split_by_predictor(given.x_sigma, form), axes, strict=True)
        )
        curves = curves.but(x_sigma=tuple(map(match.like_x, each)))
    if given.censored is not None:
        limits = _find_limits(given.censored, given.data)
        curves = curves.but(limits=tuple(match.like_y(limit.in_unit(unit)) for limit in limits))
    if given.covariates is not None:
        curves = _add_covariates(curves, given, match)
    if match.rows is None:
        return curves
    return curves.but(row_labels=match.rows, curve_labels=match.curves)


def _match_plain(given: Measurements) -> Curves | None:
    """Real vectors for x, y and any sigma. The general way would double a small fit's time."""
    if not given.x_sigma is given.trials is given.covariates is given.censored is None:
        return None
    x, y, sigma = _copy_vector(given.x), _copy_vector(given.y), _copy_vector(given.sigma)
    if x is None or y is None or len(x) != len(y):
        return None
    if given.sigma is not None and (sigma is None or len(sigma) != len(y)):
        return None
    return Curves(_PLAIN, (), y.shape, y, (x,), sigma)


def _copy_vector(value: object) -> np.ndarray | None:
    if type(value) is list and len(value) <= COPY_LIMIT and _NUMBERS.issuperset(map(type, value)):
        value = np.array(value)
    if type(value) is not np.ndarray or value.ndim != 1 or value.dtype.kind not in "fiu":
        return None
    return value.astype(float) if 2 <= value.size <= COPY_LIMIT else None


def _find_response(
    y: object, table: Table | None, role: str
) -> tuple[NamedColumn, tuple[str, ...]]:
    """y, and the names of its columns if it has several."""
    if are_names(y, table):
        y = {name: name for name in y}
    column = look_up(y, table, role)
    if not is_mapping(y := column.values):
        return column, ()
    names = tuple(map(str, y.keys()))
    if not is_pandas(y):
        import pandas as pd

        parts = {key: look_up(y[key], table, str(key)).values for key in y}
        frame = pd.DataFrame(parts)
        y = frame if any(map(is_pandas, parts.values())) else frame.to_numpy()
    return NamedColumn(y, names[0] if len(names) == 1 else role), names


def _find_amount(value: object, table: Table | None, role: str) -> NamedColumn:
    if isinstance(value, bool | np.bool_):
        raise InputError(f"{role} takes numbers, or the name of a column, and not {value}.")
    return look_up(value, table, role)


def _find_limits(censored: object, table: Table | None) -> list[NamedColumn]:
    if not isinstance(censored, tuple | list) or len(censored) != 2:
        raise InputError(
            "censored takes the limits of y, as (lower, upper). Each is a number, an array or "
            "None, as in censored=(0.5, None)."
        )
    return [
        _find_amount(np.nan if limit is None else limit, table, f"The {side} limit")
        for limit, side in zip(censored, ("lower", "upper"), strict=True)
    ]


def _store(column: NamedColumn, batch: bool, complex_too: bool = False) -> Stored:
    array = leave_in_place(column.in_unit(None).values) if batch else None
    if array is None or (array.dtype.kind == "c" and not complex_too):
        return as_numbers(column.values, column.label, complex_too)
    return array


def _require_points(label: str, shape: Shape, batch: bool, fewest: int) -> None:
    if batch and (not shape or shape[-1] < fewest or 0 in shape):
        raise InputError(
            f"Y has the shape {shape}. Its last axis must hold curves of two or more points."
        )
    if (n := math.prod(shape)) < fewest or not shape:
        raise InputError(
            f"{label} {'has only one value' if n else 'is empty'}. A fit needs at least two, "
            "or a list of one and priors."
        )


def _split_shape(y: Shape, x: list[Shape], batch: bool) -> tuple[Shape, Shape, Shape]:
    """The axes of y: those of the batch, of one curve's points, and of each point's outputs."""
    if len(y) == 1:
        return (), y, ()
    grid = common_shape(*x) or x[0]
    if not batch:
        has_outputs = grid == y[:-1] and y[-1] > 1
        return ((), grid, y[-1:]) if has_outputs else ((), y, ())
    if len(x) > 1 and 1 < len(grid) < len(y) and grid == y[-len(grid) :]:  # a stack of images
        return y[: -len(grid)], grid, ()
    if len(y) > 2 and grid[-1:] != y[-1:] and grid[-1:] == y[-2:-1]:
        return y[:-2], y[-2:-1], y[-1:]
    return y[:-1], y[-1:], ()


class _Matcher:
    """Gives each other argument the order of y's labels, and y's shape."""

    def __init__(
        self, y: NamedColumn, lead: Shape, points: Shape, outputs: Shape, batch: bool
    ) -> None:
        self.y, self.lead, self.points, self.outputs, self.batch = y, lead, points, outputs, batch
        self.rows = self.curves = self.columns = None
        if is_pandas(y.values):
            axes = y.values.axes
            self.curves = axes[0] if lead else None
            self.rows, self.columns = (*axes[len(lead) :], None)[:2]

    def predictor(self, column: NamedColumn, axis: Axis) -> tuple[Stored, Axis]:
        values = self.reorder(column)
        stored = leave_in_place(values) if self.batch else None
        if stored is None or stored.dtype.kind == "c":
            stored, axis = as_predictor(values, axis)
        shape = tuple(stored.shape)
        if not shape or (len(self.points) == 1 and self.batch and shape[-1:] != self.points):
            raise self._mismatch(column.label, shape)
        return self._reshape(stored, column.label, self.points), axis

    def like_x(self, column: NamedColumn) -> Stored:
        return self._expand(column, self.points)

    def like_y(self, column: NamedColumn, complex_too: bool = False) -> Stored:
        return self._expand(column, self.points + self.outputs, complex_too)

    def _expand(self, column: NamedColumn, one: Shape, complex_too: bool = False) -> Stored:
        array = _store(NamedColumn(self.reorder(column), column.label), self.batch, complex_too)
        shape = tuple(array.shape)
        is_by_curve = shape == self.lead and shape not in ((), one, self.outputs)
        if is_by_curve:
            array = array[(..., *[None] * len(one))]
        elif len(one) > len(self.points) and shape in (self.points, self.lead + self.points):
            array = array if shape == self.outputs else array[..., None]  # one for each point
        return self._reshape(array, column.label, one)

    def _reshape(self, array: Stored, label: str, one: Shape) -> Stored:
        shape, whole = tuple(array.shape), self.lead + one
        if shape == whole:
            return array
        is_flat = min(sum(size > 1 for size in each) for each in (shape, one)) < 2
        if not self.batch and is_flat and math.prod(shape) == math.prod(one):
            return array[...].reshape(one)
        partial_row = not self.batch and 0 < len(shape) < len(self.points) and math.prod(shape) > 1
        if partial_row or common_shape(shape, whole) != whole:
            raise self._mismatch(label, shape)
        shared = math.prod(shape[: -len(one)]) == 1
        if shared:
            return _broadcast(load(array[...]).reshape(shape[-len(one) :]), one)
        return _broadcast(array[...] if hasattr(array, "dask") else load(array[...]), whole)

    def reorder(self, column: NamedColumn) -> object:
        values, label = column.values, column.label
        if not is_pandas(values):
            return values
        if not self.lead:
            if values.ndim == 1 and self.outputs and len(values) != self.points[0]:
                return labels.align_to(values, self.columns, label)
            if self.rows is None and len(values) == self.points[0]:
                self.rows = values.index
            values = labels.align_rows(values, self.rows, label)
            return values if values.ndim == 1 else labels.align_to(values, self.columns, label, 1)
        if values.ndim == 2:
            return labels.align_to(labels.align_to(values, self.curves, label), self.rows, label, 1)
        if self.lead == self.points and self.curves is not None and self.rows is not None:
            of_curves, of_rows = (values.index.isin(own).all() for own in (self.curves, self.rows))
            if of_curves and not of_rows:
                return labels.align_to(values, self.curves, label).to_frame()
        is_by_row = len(values) == self.points[0]
        return labels.align_to(values, self.rows if is_by_row else self.curves, label)

    def _mismatch(self, label: str, shape: Shape) -> InputError:
        def size(shape: Shape) -> str:
            return f"length {shape[0]}" if len(shape) == 1 else f"the shape {shape}"

        y = self.lead + self.points + self.outputs
        if self.batch:
            return InputError(
                f"{label} has the shape {shape}. It must be {self.points}, or {y} like Y."
            )
        hint = " For many curves, use fit_batch." if len(y) > 1 else ""
        return InputError(
            f"{label} has {size(shape)}, but {self.y.label} has {size(y)}. They must match.{hint}"
        )


def _broadcast(array: np.ndarray, shape: Shape) -> np.ndarray:
    if not isinstance(array, np.ma.MaskedArray):
        return np.broadcast_to(array, shape)
    mask = np.broadcast_to(np.ma.getmaskarray(array), shape)
    return np.ma.array(np.broadcast_to(array.data, shape), mask=mask)


def _add_covariates(curves: Curves, given: Measurements, match: _Matcher) -> Curves:
    table = given.x if given.data is None and is_mapping(given.x) else given.data
    used = None if curves.lead else ~np.isnan(np.ma.filled(curves.y[...], np.nan))
    for name in dict.fromkeys(chain(*list_covariates(given.covariates).values())):
        column = look_up(name, table, "A covariate")
        column, axis = encode_covariate(NamedColumn(match.reorder(column), name), used)
        values, layout = match.like_x(column), curves.layout
        exact = None if curves.x_sigma is None else (*curves.x_sigma, np.zeros(curves.points))
        layout = replace(layout, x=(*layout.x, axis))
        curves = curves.but(layout=layout, x=(*curves.x, values), x_sigma=exact)
    return curves


def _add_sigma(curves: Curves, sigma: NamedColumn, match: _Matcher) -> Curves:
    n, unit = math.prod(curves.points + match.outputs), curves.layout.y_unit
    if not _is_covariance(sigma.in_unit(find_unit(sigma.values)), n, tuple(curves.y.shape)):
        values = match.like_y(sigma.in_unit(unit, spread=1), curves.layout.outputs.is_complex)
        return curves.but(sigma=values, sigma_label=sigma.label)
    if curves.layout.outputs.count > 1:
        raise InputError("A covariance matrix needs one real output. Give standard deviations.")
    matrix = labels.align_to(
        labels.align_to(sigma.values, match.rows, "sigma"), match.rows, "sigma", 1
    )
    return curves.but(covariance=as_numbers(matrix, sigma.label, unit=unit, spread=2))


def _is_covariance(sigma: NamedColumn, n: int, y: Shape) -> bool:
    """For curves of n points. If there are n curves too, only its values can tell."""
    if np.shape(sigma.values) != (n, n) or n == 1:
        return False
    if y != (n, n):
        return True
    stored = _store(sigma, batch=True, complex_too=True)
    for size in (_CORNER, n):  # Most arrays show at once that they are not.
        matrix = np.ma.filled(load(stored[:size, :size]), np.nan)
        if not np.isfinite(matrix).all() or abs(matrix - matrix.T).max() > 1e-6 * abs(matrix).max():
            return False
        smallest, *_, largest = np.linalg.eigvalsh(matrix)
        if smallest <= n * np.finfo(float).eps * largest:
            return False
    if (matrix > 0).all():
        raise InputError(
            f"With {n} curves of {n} points, sigma may be a covariance matrix or standard "
            "deviations like Y. For the first pass Y[:, None], and else sigma[:, None] too."
        )
    return True


def _split_by_predictor(x_sigma: Any, form: Form) -> list[object]:
    if is_mapping(x_sigma) and set(x_sigma.keys()) <= set(form.names):
        return [x_sigma.get(name, 0.0) for name in form.names]
    if len(form.names) == 1 and not (is_mapping(x_sigma) and not is_pandas(x_sigma)):
        return [x_sigma]
    if is_mapping(x_sigma) or not hasattr(x_sigma, "__len__") or len(x_sigma) != len(form.names):
        raise InputError(f"x_sigma needs an entry for each predictor: {', '.join(form.names)}.")
    return list(x_sigma)
