"""The forms that x may take, in a fit and afterwards."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from jaxfit.data.columns import (
    NamedColumn,
    Table,
    are_names,
    as_array,
    as_numbers,
    as_predictor,
    from_arrow,
    is_mapping,
    look_up,
)
from jaxfit.data.times import Axis
from jaxfit.data.units import find_unit
from jaxfit.errors import InputError
from jaxfit.tracing.calls import Shape
from jaxfit.tracing.forms import ONE_OUTPUT, SINGLE, Form, Outputs


@dataclass(frozen=True)
class Layout:
    """How the columns were given, and what they are called."""

    form: Form
    x: tuple[Axis, ...]  # the form's predictors, and then any covariates
    y: str
    outputs: Outputs = ONE_OUTPUT
    output_labels: tuple[str, ...] = ()  # where y is a table
    y_unit: str | None = None  # where it is a quantity

    @property
    def covariates(self) -> tuple[Axis, ...]:
        return self.x[len(self.form.names) :]

    @property
    def levels(self) -> dict[str, tuple[str, ...]]:
        """Those of each covariate. One of numbers has none."""
        return {axis.label: axis.levels for axis in self.covariates}


def split_predictors(
    x: object, table: Table | None, y_shape: Shape
) -> tuple[Form, list[NamedColumn]]:
    """The form of x, and its columns."""
    if type(x) is np.ndarray and x.ndim == 1:
        return SINGLE, [NamedColumn(x, "x")]
    x = {name: name for name in x} if are_names(x, table) else from_arrow(x)
    if is_mapping(x):
        columns = [look_up(x[key], table, str(key)) for key in x.keys()]  # noqa: SIM118
        if not columns:
            raise InputError("x holds no predictors.")
        return Form("named", tuple(map(str, x.keys()))), columns

    listed = isinstance(x, tuple | list) and len(x) > 0 and np.ndim(x[0]) > 0
    if listed and (isinstance(x, tuple) or np.shape(x[0]) == y_shape):
        return _number_predictors("tuple" if isinstance(x, tuple) else "rows", list(x))
    column = look_up(x, table, "x")
    x = column.values if hasattr(column.values, "shape") else as_array(column.values, "x")
    if _is_one_predictor(x.shape, y_shape):
        return Form("single", (column.label,)), [
            column if find_unit(column.values) else NamedColumn(x, column.label)
        ]
    if _is_of_points(x.shape[1:], y_shape):
        return _number_predictors("rows", [x[i] for i in range(len(x))])
    return _number_predictors("columns", _split_last_axis(x))


def _number_predictors(
    kind: Literal["tuple", "rows", "columns"], columns: list
) -> tuple[Form, list[NamedColumn]]:
    names = tuple(f"x{i + 1}" for i in range(len(columns)))
    found = [look_up(column, None, name) for column, name in zip(columns, names, strict=True)]
    return Form(kind, names), found


def _split_last_axis(x: Any) -> list:
    return list(np.moveaxis(x if find_unit(x) else as_array(x, "x"), -1, 0))


def _is_one_predictor(x: Shape, y: Shape) -> bool:
    like_y = len(x) == len(y) and all(a in (1, b) for a, b in zip(x, y, strict=True))
    return len(x) < 2 or like_y or not (_is_of_points(x[1:], y) or _is_of_points(x[:-1], y))


def _is_of_points(shape: Shape, y: Shape) -> bool:
    """Whether it has a value for each of y's, or each point of a batch, image or outputs."""
    of_outputs = len(y) > 1 and shape == y[-2:-1]
    return math.prod(shape) in (math.prod(y), y[-1]) or shape == y[-len(shape) :] or of_outputs


def read_points(layout: Layout, x: object) -> tuple[np.ndarray, Shape]:
    """New values of x as (predictors, points), and the shape that results for them should take."""
    form, k, x = layout.form, len(layout.x), from_arrow(x)
    if layout.covariates and not (is_mapping(x) and all(name in x for name in layout.levels)):
        listed = ", ".join(map(repr, [*form.names, *layout.levels]))
        raise InputError(f"The fit has covariates, so give a table or a dict with {listed}.")
    if is_mapping(x):
        names = (*(["x"] if len(form.names) == 1 and "x" in x else form.names), *layout.levels)
        keys = [name if name in x else a.label for name, a in zip(names, layout.x, strict=True)]
        columns = [look_up(key, x, "x").values for key in keys]
    elif form.kind == "single" or (k == 1 and np.ndim(x) < 2):
        columns = [x]
    elif np.iterable(x):
        columns = _split_last_axis(x) if form.kind == "columns" else list(x)
    else:
        columns = []
    if len(columns) != k:
        raise InputError(f"The model has {k} predictors. Give them as in the fit, or as a mapping.")
    pairs = zip(columns, layout.x, strict=True)
    stacked = _stack([as_predictor(column, axis, fitted=True)[0] for column, axis in pairs])
    return stacked.reshape(k, -1), stacked.shape[1:]


def read_unknowns(
    layout: Layout, y: object, covariates: Table | None
) -> tuple[np.ndarray, np.ndarray]:
    """Values of y to invert, and the covariates of each as (covariates, values)."""
    if layout.covariates and covariates is None and is_mapping(table := from_arrow(y)):
        covariates, y = table, look_up("y" if "y" in table else layout.y, table, "y").values
    if (covariates is None) == bool(layout.covariates):
        listed = ", ".join(layout.levels) or "which has none"
        raise InputError(f"covariates= takes the values of the fit's covariates: {listed}.")
    columns = [as_numbers(y, "y", unit=layout.y_unit)]
    for axis in layout.covariates:
        columns.append(as_predictor(look_up(axis.label, covariates, "x").values, axis, True)[0])
    stacked = _stack(columns)
    return stacked[0, ...], stacked.reshape(len(columns), -1)[1:]


def _stack(columns: list[np.ndarray]) -> np.ndarray:
    if common_shape(*(a.shape for a in columns)) is None:
        raise InputError(f"The columns have different shapes: {[a.shape for a in columns]}.")
    return np.array(np.broadcast_arrays(*(np.ma.filled(a, np.nan) for a in columns)), float)


def common_shape(*shapes: Shape) -> Shape | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None
