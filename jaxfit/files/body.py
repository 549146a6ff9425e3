"""Parsing all the rows of a table that has been found, in C."""

import io
import re
from collections import Counter
from collections.abc import Callable, Container, Hashable
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd

from jaxfit.errors import InputError
from jaxfit.files.cells import MISSING, PLAIN, Notation
from jaxfit.files.layout import LAYOUT_REMEDY, Span
from jaxfit.files.rows import HEAD_LINES, Dialect

# From 3.1, pandas reads floats exactly by default and deprecates the option.
PANDAS_VERSION = tuple(map(int, pd.__version__.split(".")[:2]))
EXACT_FLOATS: dict[str, Any] = {"float_precision": "round_trip"} if PANDAS_VERSION < (3, 1) else {}


def read_body(
    body: str,
    table: Span,
    dialect: Dialect,
    notation: Notation,
    as_text: Callable[[list[str]], Container[Hashable]],
) -> pd.DataFrame:
    """The cells under their names, by line number: floats where plain, else text.

    Given the names, `as_text` says which columns must stay as they are written.
    """
    sample = [row.cells for row in table.rows[:HEAD_LINES]]
    notation.learn(cell for cells in sample for cell in cells)
    given = table.heading.names
    width = len(given) or len(table.typical.cells)
    # One spare column catches the cells of a row that is too long.
    sampled = [*zip_longest(*sample, [""] * (width + 1), fillvalue="")]
    names = _make_unique([*given, *[""] * (len(sampled) - len(given))])
    labels = as_text(names[:width])
    plain = PLAIN[notation.usual_mark]
    floats = [
        name not in labels and all(map(plain.fullmatch, set(cells).difference(MISSING)))
        for name, cells in zip(names, sampled, strict=True)
    ]
    body, first = dialect.strip_comments(body), table.rows[0].line
    frame = _parse(body, first, floats, dialect.sep, notation)
    frame = _require_whole_rows(frame, body, first, width, dialect.sep)
    while not (given[width - 1 : width] or [""])[0] and frame[width - 1].isna().all():
        if any(cells[width - 1 : width] not in ([], [""]) for cells in sample):
            break
        width -= 1  # Separators at the ends of the lines.
    frame = frame.iloc[:, :width].set_axis(names[:width], axis=1)
    units = zip(frame.columns, table.heading.units, strict=False)
    frame.attrs["units"] = {name: unit for name, unit in units if unit}
    return frame


def _make_unique(given: list[str]) -> list[str]:
    names = [name or f"column{position}" for position, name in enumerate(given, 1)]
    while repeated := {name for name, count in Counter(names).items() if count > 1}:
        names = [f"{name} ({n})" if name in repeated else name for n, name in enumerate(names, 1)]
    return names


def _parse(body: str, first: int, floats: list[bool], sep: str, notation: Notation) -> pd.DataFrame:
    """A row for each line of `body`, which starts at line `first`."""
    try:
        frame = pd.read_csv(
            io.BytesIO(body.encode()),
            sep=r"\s+" if sep == " " else sep,
            names=range(len(floats)),
            dtype={i: float if plain else str for i, plain in enumerate(floats)},
            na_values={i: ["", *MISSING] if plain else [""] for i, plain in enumerate(floats)},
            decimal=notation.usual_mark,
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            **EXACT_FLOATS,
        )
    except pd.errors.ParserError as error:
        cause = str(error).split("C error:")[-1].strip()
        cause = re.sub(r"(?<=line )\d+", lambda line: str(int(line[0]) + first - 1), cause)
        raise InputError(f"Can't split the file into columns: {cause}. {LAYOUT_REMEDY}") from error
    except ValueError:
        if not any(floats):
            raise
        return _parse(body, first, [False] * len(floats), sep, notation)

    frame.index = pd.RangeIndex(first, first + len(frame), name="Line")
    for name in frame.columns[frame.dtypes != "float64"]:
        cells = frame[name]
        if '"' in body and (breaks := cells.astype("string").str.count("\n").fillna(0)).any():
            # Two ditto marks turn the rows between them into one cell.
            swallowed = cells.str.contains(f"(?m)\n.*[0-9]{re.escape(sep)}(?:[-0-9]|$)", na=False)
            if swallowed.any():
                raise InputError(f"Line {swallowed.idxmax()} leaves a quote open. Remove it.")
            above = (breaks.cumsum() - breaks).astype(int)
            frame.index = pd.Index(frame.index + above, name="Line")
        frame[name] = frame[name].str.strip().mask(lambda stripped: stripped == "")
    return frame


def _require_whole_rows(
    frame: pd.DataFrame, body: str, first: int, width: int, sep: str
) -> pd.DataFrame:
    """`frame` without its empty rows. A row of the wrong width is an error."""
    absent = frame.isna().to_numpy()
    ragged, empty = ~absent[:, width:].all(axis=1), absent.all(axis=1)
    # Spaces don't mark an empty cell, so the others would move over.
    doubtful = absent[:, width - 1] if sep == " " else empty
    if doubtful.any():  # Only the text tells an absent cell from a NaN.
        lines = pd.Series(np.array(body.split("\n"), object)[frame.index[doubtful] - first])
        counts = lines.str.count(rf'[^\s"{re.escape(sep)}]+').to_numpy()
        ragged[doubtful] |= (sep == " ") & (counts > 0) & (counts < width)
        empty[doubtful] = counts == 0
    if ragged.any():
        line = frame.index[ragged.argmax()]
        hint = " A decimal comma needs quotes, or another separator." if sep == "," else ""
        problem = f"Line {line} doesn't have the table's {width} columns.{hint}"
        raise InputError(f"{problem} {LAYOUT_REMEDY}")
    return frame[~empty] if empty.any() else frame
