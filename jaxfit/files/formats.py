"""Telling a file's format by its content, and opening it through a library."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes
from python_calamine import CalamineWorkbook

from jaxfit.errors import InputError

# A table has too little prose to judge by language (a lone µ passes for Chinese), so these
# settings ask only which of the usual encodings is valid.
DECODING: dict[str, Any] = {
    "cp_isolation": ["ascii", "utf_8", "utf_16", "utf_32", "cp1252"],
    "steps": 1,
    "chunk_size": 1,
    "threshold": 100,
}
MAX_UNPACKED = 2**30
ZIP, OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
COMPRESSED = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
UNREAD = {
    "HDF5": rb"\x89HDF",
    "NetCDF": rb"CDF[\x01-\x05]",
    "MATLAB": rb"MATLAB \d\.\d MAT",
    "TDMS": rb"TDSm",
    "FITS": rb"SIMPLE  =",
    "Arrow": rb"ARROW1",
    "SQLite": rb"SQLite format",
    "PDF": rb"%PDF",
    "RTF": rb"\{\\rtf",
    "image": rb"\x89PNG|\xff\xd8\xff|II\*\0|MM\0\*|GIF8",
    "tar, 7z, RAR or Zstandard": rb"(?s:.{257})ustar|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd",
    "JSON": rb'(\xef\xbb\xbf)?\s*(\{\s*"|\[\s*[\[{]|\[\s*[-\d.]+\s*,)',
    "XML or HTML": rb"(\xef\xbb\xbf)?\s*<(?i:\?xml|!doctype|html|table)",
}
PADDING = re.compile(r'[\0\x1a]++(?![^\s,;"])')  # What fills a field, or ends a DOS file.
EXPORT = "Export the table as CSV."


def unpack(raw: bytes) -> bytes:
    """What a compressed file holds. Any other, a workbook too, is returned as it is."""
    with _opening("the archive or workbook"):
        if raw.startswith(ZIP):
            archive = zipfile.ZipFile(io.BytesIO(raw))
            names = [name for name in archive.namelist() if not re.search("/$|^__MACOSX", name)]
            _require_size(sum(member.file_size for member in archive.infolist()))
            if {"[Content_Types].xml", "mimetype"}.intersection(names):
                return raw
            if len(names) != 1:
                raise InputError(f"The archive has the files {names[:10]}. Unpack the one to read.")
            return archive.read(names[0])
        for signature, reader in COMPRESSED.items():
            if raw.startswith(signature):
                raw = reader(io.BytesIO(raw)).read(MAX_UNPACKED + 1)
                _require_size(len(raw))
                break
    return raw


def _require_size(size: int) -> None:
    if size > MAX_UNPACKED:
        raise InputError("The file unpacks to more than 1 GiB. Unpack it first, or split it.")


def read_typed(raw: bytes) -> pd.DataFrame | None:
    """The table of a Parquet or .npy file, by row number. None for another format."""
    if raw.startswith(b"PAR1"):
        with _opening("the Parquet file"):
            frame = pd.read_parquet(io.BytesIO(raw))
        frame = frame.reset_index(drop=not any(frame.index.names)).rename(columns=str)
    elif raw.startswith(b"\x93NUMPY"):
        with _opening("the .npy file as a table"):
            array = np.load(io.BytesIO(raw), allow_pickle=False)
            frame = pd.DataFrame(array.astype(array.dtype.newbyteorder("="), copy=False))
        if not array.dtype.names:
            frame.columns = pd.Index([f"column{position + 1}" for position in frame.columns])
    else:
        return None
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="Row"))


def read_sheets(raw: bytes, decimal: str) -> dict[str, str]:
    """Each worksheet as tab-separated text, a line a row, since it needs the same tidying."""

    def spell(cell: object) -> str:
        if isinstance(cell, float):
            return str(cell).removesuffix(".0").replace(".", decimal)
        return " ".join(str(cell).splitlines())

    texts = {}
    with _opening("the file as an Excel or OpenDocument workbook"):
        book = CalamineWorkbook.from_filelike(io.BytesIO(raw))
        for name in book.sheet_names:
            sheet = book.get_sheet_by_name(name, load_merged_cells=False)
            text = io.StringIO()
            rows = (map(spell, row) for row in sheet.to_python(skip_empty_area=False))
            csv.writer(text, delimiter="\t", lineterminator="\n").writerows(rows)
            texts[name] = text.getvalue()
    return texts


def decode_text(raw: bytes, encoding: str | None) -> str:
    """The text of `raw`, each line ending in a line feed. A format that we don't read is named."""
    for name, signature in UNREAD.items():
        if re.match(signature, raw):
            raise InputError(f"The file is in {name} format, which jaxfit doesn't read. {EXPORT}")
    try:
        decoded = raw.decode(encoding) if encoding else from_bytes(raw, **DECODING).best()
    except (UnicodeError, LookupError) as error:
        raise InputError(f"Can't decode the file: {error}. Set encoding= (--encoding).") from error
    text = str(decoded).removeprefix("\ufeff")
    if "\0" in text or "\x1a" in text:
        text = PADDING.sub("", text)
    if decoded is None or "\0" in text:
        if re.search(rb"\0\0|[\x01-\x08]", raw):
            raise InputError(f"The file is in a binary format that jaxfit doesn't read. {EXPORT}")
        raise InputError("Can't decode the file. Set encoding= (--encoding).")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text if text.endswith("\n") else text + "\n"


@contextmanager
def _opening(what: str) -> Generator[None]:
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"Reading {what} needs a package that is missing: {error}") from error
    except Exception as error:  # A damaged file raises nearly anything.
        raise InputError(f"Can't open {what} ({error}). {EXPORT}") from error
