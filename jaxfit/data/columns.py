"""One column of a user's data as numbers: arrays, Series, masks, dates and durations."""

from typing import Any, NamedTuple

import numpy as np

from jaxfit.errors import InputError, unknown

_DAY, _SECOND = np.timedelta64(1, "D"), np.timedelta64(1, "s")
COPY_LIMIT = 1 << 22  # values; a larger array is read in place


class Axis(NamedTuple):
    """What a column is called and, if it holds times, how they became numbers."""

    label: str
    origin: str | None = None  # dates are days since this moment, in UTC if they have a zone
    seconds: bool = False  # durations are seconds

    @property
    def unit(self) -> str:
        return f"days since {self.origin}" if self.origin else "seconds" if self.seconds else ""

    def restore(self, values: Any) -> Any:
        """Numbers as dates, if this is an axis of dates."""
        if self.origin is None:
            return values
        return np.datetime64(self.origin) + (np.asarray(values) * 86400e6).astype("m8[us]")


def is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def is_mapping(value: Any) -> bool:
    return hasattr(value, "keys") and not hasattr(value, "dtype")


def look_up(value: Any, table: Any, role: str) -> Any:
    """The column of `table` that `value` names, or else `value` itself."""
    if not isinstance(value, str):
        return value
    if table is None:
        raise InputError(
            f"{role} is the text {value!r}. To name a column, pass its table as data=."
        )
    names = getattr(getattr(table, "dtype", None), "names", None) or getattr(
        table, "columns", table
    )
    if value not in names:
        raise unknown("column", value, names)
    column = table[value]
    if is_mapping(column):
        raise InputError(f"The table has several columns called {value!r}. Rename all but one.")
    return column


def label_of(value: Any, default: str) -> str:
    name = value if isinstance(value, str) else getattr(value, "name", None)
    return name if isinstance(name, str) and not hasattr(value, "chunks") else default


def aligned(value: Any, index: Any, label: str) -> Any:
    """A Series in the order of `index`."""
    if (
        index is None
        or not is_pandas(value)
        or value.index.equals(index)
        or len(value) != len(index)
    ):
        return value
    if not (index.is_unique and value.index.is_unique and value.index.isin(index).all()):
        raise InputError(
            f"The index of {label} has other labels than that of y, or repeats some, so rows can't "
            "be matched. To match them by position, pass .to_numpy()."
        )
    return value.reindex(index)


def as_numbers(value: Any, axis: Axis, times: bool = False) -> tuple[np.ndarray, Axis]:
    """A real array, with NaN for missing values. A large one keeps its dtype and isn't copied."""
    label = axis.label
    array = _as_array(value, label)
    kind = array.dtype.kind
    if kind in "Mm" and times:
        return _from_times(array, axis)
    if kind == "c":
        raise InputError(f"{label} is complex. Fit its real part, imaginary part or magnitude.")
    if kind not in "fiub":
        what = "dates or durations" if kind in "Mm" else "text"
        example = f", such as {array.flat[0]!r}" if array.size else ""
        raise InputError(f"{label} holds {what}{example}. Convert it to numbers.")
    return (array if array.size > COPY_LIMIT else array.astype(float)), axis


def _as_array(value: Any, label: str) -> np.ndarray:
    if type(value) is np.ndarray and value.dtype != object:
        return value
    if getattr(getattr(value, "dtype", None), "tz", None) is not None:
        return np.asarray(value, "M8[us]")
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(
            f"{label} has rows of different lengths. For such data, use fit_groups."
        ) from None
    return _from_objects(array, label) if array.dtype == object else array


def _from_objects(array: np.ndarray, label: str) -> np.ndarray:
    import pandas as pd

    cells = pd.Series(array.ravel(), dtype=object)
    kind = pd.api.types.infer_dtype(cells)
    if kind.startswith("date"):
        return np.asarray(pd.to_datetime(cells, utc=True), "M8[us]").reshape(array.shape)
    if kind.startswith("timedelta"):
        return pd.to_timedelta(cells).to_numpy().reshape(array.shape)
    numbers = pd.to_numeric(cells, errors="coerce")
    wrong = cells.notna() & (numbers.isna() | cells.map(lambda cell: isinstance(cell, str)))
    if wrong.any():
        row = int(np.argmax(cells.notna() & numbers.isna()) or wrong.argmax())
        raise InputError(
            f"{label} holds text or objects: {cells[row]!r} in row {row}. Convert it to numbers."
        )
    return numbers.to_numpy(na_value=np.nan).reshape(array.shape)


def _from_times(array: np.ndarray, axis: Axis) -> tuple[np.ndarray, Axis]:
    if array.dtype.kind == "m":
        return array / _SECOND, axis._replace(seconds=True)
    array = array.astype(np.promote_types(array.dtype, "M8[s]"))
    known = array[~np.isnat(array)]
    origin = axis.origin or (
        str(known.min().astype("M8[us]")).removesuffix(".000000") if known.size else "1970"
    )
    return (array - np.datetime64(origin)) / _DAY, axis._replace(origin=origin)
