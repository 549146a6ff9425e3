"""pandas labels. Wherever two things both have them, they are matched by label."""

from typing import TYPE_CHECKING, TypeVar

import numpy as np

from jaxfit.data.columns import Table, from_arrow, is_mapping, is_pandas, look_up
from jaxfit.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")


def align_rows(value: T, rows: "pd.Index | None", label: str) -> "T | pd.Series | pd.DataFrame":
    """A Series or DataFrame in the order of one table's `rows`."""
    if rows is None or not is_pandas(value) or value.index.equals(rows) or len(value) != len(rows):
        return value
    if not _covers(value.index, rows):
        raise _unmatched(label, "that of y")
    return value.reindex(rows)


def align_to(
    value: T, labels: "pd.Index | None", label: str, axis: int = 0
) -> "T | pd.Series | pd.DataFrame":
    """A Series or DataFrame in the order of `labels`, which are curves, groups or Y's columns.

    Labels that are plainly of another kind, such as a Series' own 0, 1, 2, are taken by position.
    """
    if labels is None or not is_pandas(value) or (own := value.axes[axis]).equals(labels):
        return value
    if _covers(own, labels):
        return value.take(own.get_indexer(labels), axis=axis)
    if _is_default_index(own) or _is_default_index(labels) or not any(key in labels for key in own):
        return value
    raise _unmatched(label, "the curves or their columns")


def _covers(own: "pd.Index", wanted: "pd.Index") -> bool:
    alike = own.nlevels == wanted.nlevels and own.is_unique
    return alike and (wanted.is_unique or len(own) != len(wanted)) and bool(wanted.isin(own).all())


def _is_default_index(labels: "pd.Index") -> bool:
    return labels.dtype.kind == "i" and np.array_equal(labels, np.arange(len(labels)))


def _unmatched(label: str, other: str) -> InputError:
    return InputError(
        f"The index of {label} has other labels than {other}, or repeats some, so they can't be "
        "matched. To match them by position, pass .to_numpy()."
    )


def number_groups(
    by: object, table: Table | None, rows: "pd.Index | None", count: int, role: str
) -> tuple["pd.Index", np.ndarray]:
    """The distinct keys, in order, and the number of each of `count` rows' keys."""
    import pandas as pd

    def to_frame(key: object) -> pd.DataFrame:
        values = align_rows(look_up(key, table, role).values, rows, role)
        frame = pd.DataFrame(values if is_mapping(values) or np.ndim(values) > 1 else {0: values})
        if len(frame) != count:
            raise InputError(f"{role} has {len(frame)} labels, but there are {count} rows.")
        if list(frame.columns) == [0]:
            frame.columns = [look_up(key, table, "group").label]
        return frame.reset_index(drop=True)

    by = from_arrow(by)
    several = isinstance(by, list | tuple) and len(by) < count
    if several and not by:
        raise InputError(f"{role}= is empty. Name at least one column to group by.")
    frame = pd.concat(map(to_frame, by if several else [by]), axis=1)
    if frame.columns.has_duplicates:
        raise InputError(f"The keys in {role}= need distinct names. Pass named columns, each once.")
    grouped = frame.groupby(list(frame.columns), dropna=False, observed=True)
    return grouped.size().index, grouped.ngroup().to_numpy()
