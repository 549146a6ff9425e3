"""Writing files whole or not at all, and tables that are safe to open in a spreadsheet."""

import io
import os
import re
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral
from pathlib import Path

import pandas as pd

from jaxfit.errors import InputError

SEPARATORS = {".csv": ",", ".tsv": "\t"}
EXCEL_LIMIT = 10**15  # Excel rounds a longer integer, so that two keys may become one.
FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
NUMERAL = re.compile(r"[-+]\d+(\.\d+)?([eE][-+]?\d+)?")


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write `content` to `path`. If that fails, a file already there stays as it was."""
    try:
        target = Path(os.path.realpath(os.path.expanduser(path)))
        if target.exists() and not target.is_file():
            raise OSError("it is not a regular file")
        _replace(target, content)
    except (OSError, ValueError, TypeError) as error:  # The last two if `path` is no path.
        raise InputError(
            f"Can't write {path}: {getattr(error, 'strerror', None) or error}. Check that the "
            "folder exists and is writable, and that no other program has the file open."
        ) from error


def _replace(target: Path, content: bytes) -> None:
    draft = target.parent / f".jaxfit-{secrets.token_hex(8)}.tmp"
    try:
        with draft.open("xb") as file:  # Unlike tempfile's, its permissions follow the umask.
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_table(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write `frame` as .csv, .tsv or .xlsx, with its index unless that only numbers the rows."""
    if any(frame.index.names) or frame.index.dtype.kind not in "iu":
        frame = frame.reset_index(allow_duplicates=True)
    suffix = Path(str(path)).suffix.lower()
    if suffix not in (".xlsx", *SEPARATORS):
        raise InputError(f"Can't write a table to {path}. End the name in .csv, .tsv or .xlsx.")
    try:
        content = (
            _encode_workbook(frame)
            if suffix == ".xlsx"
            else _encode_delimited(frame, SEPARATORS[suffix])
        )
    except Exception as error:  # The writers have errors of their own, and use temporary files.
        remedy = "Write it as .csv." if suffix == ".xlsx" else "Correct the text in it."
        raise InputError(f"Can't write this table to {path} ({error!r}). {remedy}") from error
    write_atomically(path, content)


def _respell(frame: pd.DataFrame, kinds: str, spell: Callable[[object], object]) -> pd.DataFrame:
    """`frame` with `spell` applied to its names, and to the cells of columns of these `kinds`."""
    frame = frame.rename(columns=spell)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind in kinds:  # Not by `map`, which turns integers beside a gap into floats.
            cells = [spell(cell) for cell in frame.iloc[:, position]]
            frame.isetitem(position, pd.Series(cells, frame.index, object))
    return frame


def _encode_delimited(frame: pd.DataFrame, sep: str) -> bytes:
    def as_text(cell: object) -> object:
        risky = isinstance(cell, str) and FORMULA.match(cell) and not NUMERAL.fullmatch(cell)
        return f"'{cell}" if risky else cell

    text = _respell(frame, "OU", as_text).to_csv(sep=sep, index=False, lineterminator="\r\n")
    # Without a byte-order mark, Excel garbles µ and °.
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")


def _encode_workbook(frame: pd.DataFrame) -> bytes:
    def in_full(cell: object) -> object:
        is_long = isinstance(cell, Integral) and abs(int(cell)) >= EXCEL_LIMIT
        return str(cell) if is_long or getattr(cell, "tz", None) else cell  # Excel has no zones.

    buffer = io.BytesIO()
    writer = pd.ExcelWriter(buffer, engine="openpyxl")
    _respell(frame, "OiuM", in_full).to_excel(writer, index=False)
    for row in writer.book.active.iter_rows():
        for cell in row:
            if isinstance(cell.value, str):  # openpyxl takes "=A1" for a formula.
                cell.data_type = "s"
    writer.close()
    return buffer.getvalue()
