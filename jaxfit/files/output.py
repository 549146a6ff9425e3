"""Writing files whole or not at all, and tables that are safe to open in a spreadsheet."""

import io
import os
import re
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

import pandas as pd

from jaxfit.errors import InputError

SEPARATORS = {".csv": ",", ".tsv": "\t"}
FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
NUMERAL = re.compile(r"[-+]\d+(\.\d+)?([eE][-+]?\d+)?")


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write `content` to `path`. If that fails, a file already there stays as it was."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    draft = target.parent / f".jaxfit-{secrets.token_hex(8)}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"Can't write {path}: it is not a regular file. Choose another path.")
        with draft.open("xb") as file:  # Unlike tempfile's, its permissions follow the umask.
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise InputError(
            f"Can't write {path}: {error.strerror}. Check that the folder exists and is writable, "
            "and that no other program has the file open."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_table(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write `frame` as .csv, .tsv or .xlsx, with its index unless that only numbers the rows."""
    if any(frame.index.names) or frame.index.dtype.kind not in "iu":
        frame = frame.reset_index(allow_duplicates=True)
    suffix = Path(path).suffix.lower()
    if suffix == ".xlsx":
        content = _workbook(frame)
    elif suffix in SEPARATORS:
        content = _delimited(frame, SEPARATORS[suffix])
    else:
        raise InputError(f"Can't write a table to {path}. End the name in .csv, .tsv or .xlsx.")
    write_atomically(path, content)


def _delimited(frame: pd.DataFrame, sep: str) -> bytes:
    def as_text(cell: object) -> object:
        risky = isinstance(cell, str) and FORMULA.match(cell) and not NUMERAL.fullmatch(cell)
        return f"'{cell}" if risky else cell

    frame = frame.rename(columns=as_text)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind in "OU":
            frame.isetitem(position, frame.iloc[:, position].map(as_text))
    text = frame.to_csv(sep=sep, index=False, lineterminator="\r\n")
    # Without a byte-order mark, Excel garbles µ and °.
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")


def _workbook(frame: pd.DataFrame) -> bytes:
    from openpyxl.utils.exceptions import IllegalCharacterError

    buffer = io.BytesIO()
    writer = pd.ExcelWriter(buffer, engine="openpyxl")
    try:
        frame.to_excel(writer, index=False)
    except (ValueError, IllegalCharacterError) as error:
        raise InputError(f"Excel can't hold this table ({error!r}). Write it as .csv.") from error
    for row in writer.book.active.iter_rows():
        for cell in row:
            if isinstance(cell.value, str):  # openpyxl takes "=A1" for a formula.
                cell.data_type = "s"
    writer.close()
    return buffer.getvalue()
