"""One column of a user's data as numbers: arrays, Series, masks, dates and durations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard, cast

import jax
import numpy as np

from jaxfit.data.times import Axis, copy_mask, from_times, is_zoned, number_levels
from jaxfit.data.units import convert, find_unit
from jaxfit.errors import InputError, unknown
from jaxfit.runtime.devices import is_cpu

if TYPE_CHECKING:
    import narwhals
    import pandas as pd

COPY_LIMIT = 1 << 22  # values; a larger array is read in place
_BATCH_COPY_LIMIT = 1 << 19  # a batch is fitted so quickly that a larger copy would be felt


class Table(Protocol):
    """A pandas, Polars or Arrow table, a dict of columns, or a structured array."""

    def __getitem__(self, name: Any, /) -> Any: ...


class Stored(Protocol):
    """An array in memory, on a device or on disk, which can be read a part at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, index: Any, /) -> Any: ...


@dataclass(frozen=True)
class NamedColumn:
    """A column that has been found, and not yet read."""

    values: Any  # of any library, and unchecked
    label: str

    def in_unit(self, unit: str | None, spread: int = 0) -> "NamedColumn":
        """With plain numbers, if it is a quantity."""
        return NamedColumn(convert(self.values, unit, self.label, spread), self.label)


def is_pandas(value: object) -> TypeGuard["pd.Series | pd.DataFrame"]:
    return hasattr(value, "iloc")


def is_mapping(value: object) -> TypeGuard[Mapping]:
    """A DataFrame is one, and a Series is not."""
    return hasattr(value, "keys") and not hasattr(value, "dtype")


def from_arrow(value: object) -> Any:
    """A Polars or Arrow column as a pandas Index, with no row labels, and a table as a dict."""
    if not hasattr(value, "__arrow_c_stream__") or is_pandas(value):
        return value
    import narwhals

    found = narwhals.from_native(cast(Any, value), eager_only=True, allow_series=True)
    if isinstance(found, narwhals.DataFrame):
        return {name: _from_narwhals(found[name]) for name in found.columns}
    return _from_narwhals(found)


def _from_narwhals(series: "narwhals.Series") -> "pd.Index":
    import pandas as pd

    zone = getattr(series.dtype, "time_zone", None)
    if zone:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    index = pd.Index(series.to_numpy(), name=series.name or None)
    return pd.DatetimeIndex(index, tz="UTC").tz_convert(zone) if zone else index


def look_up(value: object, table: Table | None, role: str) -> NamedColumn:
    """The column of `table` that `value` names, or else `value` itself."""
    if type(value) is np.ndarray or value is None:
        return NamedColumn(value, role)
    if not isinstance(value, str):
        value = from_arrow(value)
        name = (
            None if hasattr(value, "chunks") or is_mapping(value) else getattr(value, "name", None)
        )
        return NamedColumn(value, name if isinstance(name, str) else role)
    if table is None or isinstance(table, str | list | tuple) or not hasattr(table, "__getitem__"):
        raise InputError(
            f"{role} is the text {value!r}. To name a column, pass its table as data=."
        )
    fields = getattr(getattr(table, "dtype", None), "names", None)
    columns = getattr(table, "columns", table)
    names: Any = fields or getattr(table, "column_names", None) or columns
    if value not in names:
        raise unknown("column", value, names)
    column = from_arrow(table[value])
    if is_mapping(column):
        raise InputError(f"The table has several columns called {value!r}. Rename all but one.")
    return NamedColumn(column, value)


def are_names(value: object, table: Table | None) -> TypeGuard[Sequence[str]]:
    """Whether it is a list of columns of `table`."""
    listed = isinstance(value, list | tuple) and table is not None
    return listed and bool(value) and all(isinstance(name, str) for name in value)


def as_numbers(
    value: object, label: str, complex_too: bool = False, unit: str | None = None, spread: int = 0
) -> np.ndarray:
    """With NaN for missing values, and any mask kept. A large array is not copied.

    A quantity is converted to the `unit`, as `units.convert` does it.
    """
    return _to_float(as_array(convert(value, unit, label, spread), label), label, complex_too)


def as_predictor(value: object, axis: Axis, fitted: bool = False) -> tuple[np.ndarray, Axis]:
    """The same, for x, which may hold times. If `fitted`, it must suit the axis as it is."""
    if axis.levels:
        numbers = number_levels(value, axis)
        for label in np.asarray(value, object)[numbers < 0]:
            raise unknown(f"level of {axis.label}:", label, axis.levels)
        return numbers, axis
    if not is_zoned(value):
        unit = "s" if axis.seconds else axis.given_unit
        value = as_array(convert(value, unit, axis.label), axis.label)
        if value.dtype.kind not in "MmO" and not (value.dtype.kind == "U" and axis.origin):
            return _to_float(value, axis.label, False), axis
    return from_times(value, axis, fitted)


def leave_in_place(value: Any) -> Stored | None:
    """An array of numbers to read a part at a time, or else None. A small one is copied."""
    if isinstance(value, jax.Array) and all(map(is_cpu, value.devices())):
        value = np.asarray(value)
    elif isinstance(value, np.ndarray) and value.size <= _BATCH_COPY_LIMIT:
        value = value.copy()
    numeric = getattr(getattr(value, "dtype", None), "kind", "?") in "fiubc"
    return value if numeric and value.shape and not hasattr(value, "to_numpy") else None


def load(part: Any) -> np.ndarray:
    """Part of a stored array, in memory, with any mask."""
    return np.asanyarray(part.compute() if hasattr(part, "dask") else part)


def as_array(value: object, label: str) -> np.ndarray:
    """Of any dtype. Only dates and durations stay objects."""
    value = convert(value, find_unit(value), label)
    if not isinstance(value, np.ndarray) or type(value) is np.matrix:
        try:
            value = _keep_masks(value)
        except ValueError:
            raise InputError(
                f"{label} has rows of different lengths. For such data, use fit_groups."
            ) from None
    return _from_objects(value, label) if value.dtype == object else value


def _keep_masks(value: object) -> np.ndarray:
    """NumPy would drop the masks of a list's items."""
    if isinstance(value, list | tuple) and _holds_mask(value):
        return np.ma.stack([_keep_masks(item) for item in value])
    return value if isinstance(value, np.ma.MaskedArray) else np.asarray(value)


def _holds_mask(value: object) -> bool:
    if not isinstance(value, list | tuple):
        return np.ma.isMaskedArray(value)
    return not {float, int}.issuperset(map(type, value)) and any(map(_holds_mask, value))


def _to_float(array: np.ndarray, label: str, complex_too: bool) -> np.ndarray:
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
    return copy_mask(numbers.to_numpy(na_value=np.nan).reshape(array.shape), array)
