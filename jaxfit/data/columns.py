"""One column of a user's data as numbers: arrays, Series, masks, dates and durations."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxfit.data.times import Axis, from_times, is_zoned, like_masked
from jaxfit.errors import InputError, unknown

Given: TypeAlias = Any  # whatever a user has passed, before it is checked
COPY_LIMIT = 1 << 22  # values; a larger array is read in place
_BATCH_COPY_LIMIT = 1 << 19  # a batch is fitted so quickly that a larger copy would be felt


@dataclass(frozen=True)
class Column:
    """A column that has been found, and not yet read."""

    values: Given
    label: str


def is_pandas(value: object) -> bool:
    return hasattr(value, "iloc")


def is_mapping(value: object) -> bool:
    return hasattr(value, "keys") and not hasattr(value, "dtype")


def is_arrow(value: object) -> bool:
    """Whether it is a Polars or Arrow table or column."""
    return hasattr(value, "__arrow_c_stream__") and not is_pandas(value)


def from_arrow(value: Given) -> Given:
    """A Polars or Arrow column as a pandas Index, with no row labels, and a table as a dict."""
    if not is_arrow(value):
        return value
    import narwhals

    value = narwhals.from_native(value, eager_only=True, allow_series=True)
    if isinstance(value, narwhals.DataFrame):
        return {name: _from_narwhals(value[name]) for name in value.columns}
    return _from_narwhals(value)


def _from_narwhals(series: Given) -> Given:
    import pandas as pd

    zone = getattr(series.dtype, "time_zone", None)
    if zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    index = pd.Index(series.to_numpy(), name=series.name or None)
    return index.tz_localize("UTC").tz_convert(zone) if zone else index


def look_up(value: Given, table: Given, role: str) -> Column:
    """The column of `table` that `value` names, or else `value` itself."""
    if type(value) is np.ndarray or value is None:
        return Column(value, role)
    if not isinstance(value, str):
        value = from_arrow(value)
        name = (
            None if hasattr(value, "chunks") or is_mapping(value) else getattr(value, "name", None)
        )
        return Column(value, name if isinstance(name, str) else role)
    if table is None:
        raise InputError(
            f"{role} is the text {value!r}. To name a column, pass its table as data=."
        )
    fields = getattr(getattr(table, "dtype", None), "names", None)
    columns = getattr(table, "columns", table)
    names: Given = fields or getattr(table, "column_names", None) or columns
    if value not in names:
        raise unknown("column", value, names)
    column = from_arrow(table[value])
    if is_mapping(column):
        raise InputError(f"The table has several columns called {value!r}. Rename all but one.")
    return Column(column, value)


def are_names(value: Given, table: object) -> bool:
    """Whether it is a list of columns of `table`."""
    listed = isinstance(value, list | tuple) and table is not None
    return listed and bool(value) and all(isinstance(name, str) for name in value)


def as_numbers(value: Given, label: str, complex_too: bool = False) -> np.ndarray:
    """With NaN for missing values, and any mask kept. A large array is not copied."""
    return _numeric(as_array(value, label), label, complex_too)


def as_predictor(value: Given, axis: Axis, fitted: bool = False) -> tuple[np.ndarray, Axis]:
    """The same, for x, which may hold times. If `fitted`, it must suit the axis as it is."""
    if not is_zoned(value):
        value = as_array(value, axis.label)
        if value.dtype.kind not in "MmO" and not (value.dtype.kind == "U" and axis.origin):
            return _numeric(value, axis.label, False), axis
    return from_times(value, axis, fitted)


def left_in_place(value: Given) -> Given | None:
    """An array of numbers to read a part at a time, or else None. A small one is copied."""
    if isinstance(value, jax.Array) and all(each.platform == "cpu" for each in value.devices()):
        value = np.asarray(value)
    elif isinstance(value, np.ndarray) and value.size <= _BATCH_COPY_LIMIT:
        value = value.copy()
    numeric = getattr(getattr(value, "dtype", None), "kind", "?") in "fiubc"
    return value if numeric and value.shape and not hasattr(value, "to_numpy") else None


def as_array(value: Given, label: str) -> np.ndarray:
    """Of any dtype. Only dates and durations stay objects."""
    if not isinstance(value, np.ndarray) or type(value) is np.matrix:
        try:
            value = _with_masks(value)
        except ValueError:
            raise InputError(
                f"{label} has rows of different lengths. For such data, use fit_groups."
            ) from None
    return _from_objects(value, label) if value.dtype == object else value


def _with_masks(value: Given) -> np.ndarray:
    """NumPy would drop the masks of a list's items."""
    if not _holds_mask(value):
        return np.asarray(value)
    return value if np.ma.isMaskedArray(value) else np.ma.stack([_with_masks(v) for v in value])


def _holds_mask(value: object) -> bool:
    if not isinstance(value, list | tuple):
        return np.ma.isMaskedArray(value)
    return not {float, int}.issuperset(map(type, value)) and any(map(_holds_mask, value))


def _numeric(array: np.ndarray, label: str, complex_too: bool) -> np.ndarray:
    kind = array.dtype.kind
    if kind == "c" and not complex_too:
        raise InputError(f"{label} is complex. Only y and sigma may be.")
    if kind not in "fiubc":
        what = "dates or durations" if kind in "MmO" else "text"
        example = f", such as {array.flat[0]!r}" if array.size else ""
        raise InputError(f"{label} holds {what}{example}. Convert it to numbers.")
    return array if array.size > COPY_LIMIT else array.astype(complex if kind == "c" else float)


def _from_objects(array: np.ndarray, label: str) -> np.ndarray:
    import pandas as pd

    cells = pd.Series(np.ma.filled(array.ravel(), np.nan), dtype=object)
    if pd.api.types.infer_dtype(cells).startswith(("date", "timedelta")):
        return array
    numbers = pd.to_numeric(cells, errors="coerce")
    wrong = cells.notna() & (numbers.isna() | cells.map(lambda cell: isinstance(cell, str)))
    if wrong.any():
        row = int(np.argmax(cells.notna() & numbers.isna()) or wrong.argmax())
        raise InputError(
            f"{label} holds text or objects: {cells[row]!r} in row {row}. Convert it to numbers."
        )
    return like_masked(numbers.to_numpy(na_value=np.nan).reshape(array.shape), array)
