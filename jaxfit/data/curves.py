"""The one way in for data: a user's arguments, matched by label and shape, but not yet read."""

import math
from dataclasses import dataclass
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
from jaxfit.data.predictors import Layout, Shape, common_shape, split_predictors
from jaxfit.data.times import Axis
from jaxfit.errors import InputError
from jaxfit.records import Record
from jaxfit.tracing.forms import SINGLE, Form, Outputs

if TYPE_CHECKING:
    import pandas as pd

_PLAIN = Layout(SINGLE, (Axis("x"),), "y")


@dataclass(frozen=True)
class Measurements(Record):
    """The arguments that hold data, as they were given."""

    x: object
    y: object
    data: Table | None = None
    sigma: object = None
    x_sigma: object = None
    trials: object = None


@dataclass(frozen=True)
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
    covariance: np.ndarray | None = None
    sigma_label: str = "sigma"
    row_labels: "pd.Index | None" = None
    curve_labels: "pd.Index | None" = None


def match_curves(given: Measurements, batch: bool = False) -> Curves:
    """A batch's arrays are left where they are. One curve's are copied, unless they are large."""
    if not batch and (plain := _match_plain(given)):
        return plain
    y, output_labels = _find_response(given.y, given.data, "Y" if batch else "y")
    values = _store(y, batch, complex_too=True)
    shape = tuple(values.shape)
    _require_points(y.label, shape, batch)
    form, x = split_predictors(given.x, given.data, shape)
    lead, points, outputs = _split_shape(shape, [np.shape(c.values) for c in x], batch)
    match = _Matcher(y, lead, points, outputs, batch)

    predictors, axes = zip(*map(match.predictor, x), strict=True)
    kind = Outputs(outputs, values.dtype.kind == "c")
    layout = Layout(form, axes, "y" if batch else y.label, kind, output_labels if outputs else ())
    curves = Curves(layout, lead, points, values, predictors)
    if given.sigma is not None:
        curves = _add_sigma(curves, look_up(given.sigma, given.data, "sigma"), match)
    if given.trials is not None:
        curves = curves.but(trials=match.like_y(look_up(given.trials, given.data, "trials")))
    if given.x_sigma is not None:
        each = (look_up(s, given.data, "x_sigma") for s in _split_by_predictor(given.x_sigma, form))
        curves = curves.but(x_sigma=tuple(map(match.like_x, each)))
    if match.rows is None:
        return curves
    return curves.but(row_labels=match.rows, curve_labels=match.curves)


def _match_plain(given: Measurements) -> Curves | None:
    """Two real vectors and nothing else. The general way adds a tenth to a small fit's time."""
    x, y = given.x, given.y
    if type(x) is not np.ndarray or type(y) is not np.ndarray:
        return None
    is_plain = (
        x.shape == y.shape == (y.size,)
        and 2 <= y.size <= COPY_LIMIT
        and x.dtype.kind in "fiu"
        and y.dtype.kind in "fiu"
        and given.sigma is given.x_sigma is given.trials is None
    )
    return Curves(_PLAIN, (), y.shape, y.astype(float), (x.astype(float),)) if is_plain else None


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


def _store(column: NamedColumn, batch: bool, complex_too: bool = False) -> Stored:
    array = leave_in_place(column.values) if batch else None
    if array is None or (array.dtype.kind == "c" and not complex_too):
        return as_numbers(column.values, column.label, complex_too)
    return array


def _require_points(label: str, shape: Shape, batch: bool) -> None:
    if batch and (not shape or shape[-1] < 2 or 0 in shape):
        raise InputError(
            f"Y has the shape {shape}. Its last axis must hold curves of two or more points."
        )
    if (n := math.prod(shape)) < 2:
        raise InputError(
            f"{label} {'has only one value' if n else 'is empty'}. A fit needs at least two."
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

    def predictor(self, column: NamedColumn) -> tuple[Stored, Axis]:
        values, axis = self._reorder(column), Axis(column.label)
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
        array = _store(NamedColumn(self._reorder(column), column.label), self.batch, complex_too)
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

    def _reorder(self, column: NamedColumn) -> object:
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


def _add_sigma(curves: Curves, sigma: NamedColumn, match: _Matcher) -> Curves:
    n = math.prod(curves.points + match.outputs)
    if np.shape(sigma.values) != (n, n) or tuple(curves.y.shape) == (n, n):
        values = match.like_y(sigma, curves.layout.outputs.is_complex)
        return curves.but(sigma=values, sigma_label=sigma.label)
    if curves.layout.outputs.count > 1:
        raise InputError("A covariance matrix needs one real output. Give standard deviations.")
    matrix = labels.align_to(
        labels.align_to(sigma.values, match.rows, "sigma"), match.rows, "sigma", 1
    )
    return curves.but(covariance=as_numbers(matrix, sigma.label))


def _split_by_predictor(x_sigma: Any, form: Form) -> list[object]:
    if is_mapping(x_sigma) and set(x_sigma.keys()) <= set(form.names):
        return [x_sigma.get(name, 0.0) for name in form.names]
    if len(form.names) == 1 and not (is_mapping(x_sigma) and not is_pandas(x_sigma)):
        return [x_sigma]
    if is_mapping(x_sigma) or not hasattr(x_sigma, "__len__") or len(x_sigma) != len(form.names):
        raise InputError(f"x_sigma needs an entry for each predictor: {', '.join(form.names)}.")
    return list(x_sigma)
