"""Reading a lab file into a DataFrame."""

import io
import os
import re
import sys
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd
from charset_normalizer import from_bytes

from jaxfit.errors import InputError, unknown
from jaxfit.files.cells import Notation
from jaxfit.files.layout import split_table

# A table has too little prose to judge by language (a lone µ passes for Chinese), so these
# settings ask only which of the usual encodings is valid.
DETECTION: dict[str, Any] = {
    "cp_isolation": ["ascii", "utf_8", "utf_16", "utf_32", "cp1252"],
    "steps": 1,
    "chunk_size": 1,
    "threshold": 100,
}
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
SUMMARY = re.compile(r"(?i)((grand )?totals?|sum|mean|average|avg|median|sd|std ?(dev)?)[ .:]*")


def read_table(
    path: str | os.PathLike[str],
    *,
    columns: Iterable[str | int] | None = None,
    labels: Iterable[str | int] = (),
    decimal: str | None = None,
    dayfirst: bool | None = None,
    na_values: Iterable[str | float] = (),
    encoding: str | None = None,
    sep: str | None = None,
    sheet: str | int | None = None,
    header_line: int | None = None,
    skip_footer: int | None = None,
) -> pd.DataFrame:
    """Read a text, Excel or Parquet table (`-` is standard input) as floats, dates and text.

    A cell that can't be read with certainty is an InputError if it is in one of `columns`,
    which by default are all that are mostly numbers or dates. `labels` stay text, as written.
    `header_line` counts from 1, with 0 for no header. A units row goes to `attrs["units"]`.
    """
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal= (--decimal) must be '.' or ',', not {decimal!r}.")
    notation = Notation(decimal, dayfirst, [str(value).strip() for value in _listed(na_values)])
    try:
        raw = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check the path.") from error

    if raw.startswith(b"PAR1"):
        frame = _parquet_cells(raw)
    else:
        if raw.startswith(WORKBOOK_SIGNATURES):
            text, sep = _sheet_text(raw, sheet, decimal or "."), "\t"
        else:
            text = _decode(raw, encoding)
        frame = split_table(text, notation, sep, header_line, all_text=False)
        if any(frame[find_column(frame, key)].dtype == float for key in _listed(labels)):
            frame = split_table(text, notation, sep, header_line, all_text=True)
    frame = _without_footer(frame, skip_footer)

    as_text = {find_column(frame, key) for key in _listed(labels)}
    used = {find_column(frame, key) for key in _listed(columns or ())}
    typed = {
        name: cells
        if name in as_text - used
        else notation.read(cells, required=name in used, strict=columns is None)
        for name, cells in frame.items()
    }
    table = pd.DataFrame(typed, copy=False).reset_index(drop=True)
    table.attrs["units"] = frame.attrs.get("units", {})
    return table


def find_column(frame: pd.DataFrame, name_or_position: Hashable) -> Hashable:
    """The column with this name, even in another case or spacing, or else at this position."""
    if name_or_position in list(frame.columns):
        return name_or_position
    wanted = _folded(name_or_position)
    alike = [label for label in frame.columns if _folded(label) == wanted]
    if len(alike) == 1 and isinstance(name_or_position, str):
        return alike[0]
    for position, label in enumerate(frame.columns, 1):
        if wanted == str(position):
            return label
    raise unknown("column", name_or_position, frame.columns)


def _folded(name: object) -> str:
    return "".join(str(name).split()).casefold()


def _listed(values: Iterable[Hashable]) -> list[Hashable]:
    return [values] if isinstance(values, str | int | float) else list(values)


def _decode(raw: bytes, encoding: str | None) -> str:
    try:
        text = raw.decode(encoding) if encoding else from_bytes(raw, **DETECTION).best()
    except (UnicodeError, LookupError) as error:
        raise InputError(f"Can't decode the file: {error}. Set encoding= (--encoding).") from error
    if text is None or "\0" in str(text):
        raise InputError("The file doesn't look like text. If it is, set encoding= (--encoding).")
    return str(text).removeprefix("\ufeff")


def _sheet_text(raw: bytes, sheet: str | int | None, decimal: str) -> str:
    """One worksheet as tab-separated text, a line a row, since it needs the same tidying."""
    try:
        sheets = pd.read_excel(io.BytesIO(raw), None, header=None, dtype=object, na_filter=False)
    except Exception as error:  # A damaged workbook raises nearly anything.
        raise InputError(f"Can't open the workbook ({error}). Save it as .xlsx or CSV.") from error
    filled = [name for name, cells in sheets.items() if not cells.empty] or list(sheets)
    if sheet is None and len(filled) != 1:
        raise InputError(f"The workbook has the sheets {filled}. Choose with sheet= (--sheet).")
    by_key = {str(position): cells for position, cells in enumerate(sheets.values(), 1)} | sheets
    key = filled[0] if sheet is None else str(sheet)
    if key not in by_key:
        raise unknown("sheet", sheet, sheets)

    def spelled(cell: object) -> str:
        text = " ".join(str(cell).splitlines())
        return text.replace(".", decimal) if isinstance(cell, float) else text

    return by_key[key].map(spelled).to_csv(sep="\t", header=False, index=False)


def _parquet_cells(raw: bytes) -> pd.DataFrame:
    try:
        frame = pd.read_parquet(io.BytesIO(raw))
        frame = frame.reset_index(drop=not any(frame.index.names)).rename(columns=str)
    except ImportError as error:
        raise InputError("Reading Parquet needs pyarrow. Run: pip install pyarrow") from error
    except Exception as error:  # So does a damaged Parquet file.
        raise InputError(f"Can't open the Parquet file ({error}). Export it again.") from error
    frame.index = pd.RangeIndex(1, len(frame) + 1, name="Row")
    return frame


def _without_footer(frame: pd.DataFrame, skip_footer: int | None) -> pd.DataFrame:
    """Leave out the last `skip_footer` rows. Unasked, refuse to take a "Total" row for data."""
    if skip_footer is not None:
        if not 0 <= skip_footer < len(frame):
            raise InputError(f"skip_footer= (--skip-footer) must be from 0 to {len(frame) - 1}.")
        return frame.iloc[: len(frame) - skip_footer]
    for line, row in frame.tail(6).iterrows():
        for name, cell in row.dropna().head(1).items():
            if SUMMARY.fullmatch(str(cell)) and (frame[name] == cell).sum() == 1:
                count = len(frame.loc[line:])
                raise InputError(
                    f"{frame.index.name} {line}, column {name!r}: {cell!r} looks like a summary of "
                    f"the rows above. Set skip_footer={count} (--skip-footer {count}), "
                    "or 0 if it is data."
                )
    return frame
