"""Finding the table in a text file: its separator, header, units and rows."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from itertools import zip_longest
from statistics import mode
from typing import NamedTuple

import pandas as pd

from jaxfit.errors import InputError
from jaxfit.files.cells import PLAIN, Notation

HEAD_LINES = 500
SEPARATORS = "\t;|, "  # In order of preference: a comma may be a decimal mark.
COMMENT = re.compile(r"(?m)^ *#+( .*)?$")  # Not #1 or #N/A, which are cells.
SPACED_NUMBERS = re.compile(r"[-+\d.eE]+(,[-+\deE]+)?( +[-+\d.eE]+(,[-+\deE]+)?)+")
UNIT = re.compile(
    r"[\[(].*[\])]|[^\s(\[]*[/%°µμΩ^²³·][^\s(\[]*|-|[pnumckMG]?([smglLMVAKNJW]|mol|Pa|Hz|bar|eV)\d?"
    r"|(?i:h|hrs?|hours?|mins?|minutes|secs?|seconds|days?|deg ?[cf]?|a\.?u\.?|pp[mb]|rpm|units?)"
)
# From 3.1, pandas reads floats exactly by default and deprecates the option.
PANDAS_VERSION = tuple(map(int, pd.__version__.split(".")[:2]))
EXACT_FLOATS = {"float_precision": "round_trip"} if PANDAS_VERSION < (3, 1) else {}
LAYOUT_REMEDY = "Correct the file, or set sep= (--sep) or header_line= (--header-line)."


class Row(NamedTuple):
    line: int
    cells: list[str]
    is_comment: bool


def split_table(
    text: str, notation: Notation, sep: str | None, header_line: int | None, *, all_text: bool
) -> pd.DataFrame:
    """The cells under their column names, by line number: floats where plain, else text."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    lines = text.split("\n", HEAD_LINES + max(header_line or 0, 0))
    head = [line + "\n" for line in lines[:-1] + lines[-1].split("\n", 1)[:1]]
    sep = {"\\t": "\t", "tab": "\t", "space": " "}.get(sep or "", sep) or _sniff(head)
    if len(sep.encode()) != 1 or sep in '"\r\n':
        raise InputError(f"sep= (--sep) must be one character, 'tab' or 'space', not {sep!r}.")
    try:
        header, units, data = _find_header(_rows(head, sep), notation, header_line)
        notation.learn(cell for row in data for cell in row.cells)
        body = "\n".join(lines[data[0].line - 1 :])
        frame = _read_body(body, data, sep, None if all_text else notation.usual_mark)
    except (csv.Error, pd.errors.ParserError) as error:
        cause = str(error).split("C error:")[-1].strip()
        raise InputError(f"Can't split the file into columns: {cause}. {LAYOUT_REMEDY}") from error

    width = mode(len(row.cells) for row in data)
    names = _uncommented(header.cells, width) if header else []
    if header and sep == " " and len(names) > width:  # Names with spaces have wider gaps between.
        spaced = re.split(r"\s{2,}|\t", head[header.line - 1].strip("# \n"))
        names = spaced if len(spaced) == width else names
    width = len(names) or width
    ragged = frame.iloc[:, width:].notna().any(axis=1)
    if sep == " ":  # Nothing marks an empty cell, so the others would move over.
        ragged |= frame[width - 1].isna() if width - 1 in frame else True
    if ragged.any():
        raise InputError(
            f"Line {ragged.idxmax()} doesn't have the table's {width} columns. {LAYOUT_REMEDY}"
        )
    return _named(frame, names, _uncommented(units, width))


def _sniff(head: list[str]) -> str:
    """The separator of the last lines, sniffed one by one so that a title can't mislead."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    votes: Counter[str] = Counter()
    lines = [line[:300].strip(" \n") for line in head if re.match(r"(?!#).*\d", line)]
    for line in reversed(lines[-15:]):
        with suppress(csv.Error):
            bare = re.sub('"[^"]*"|["\']', "_", line)
            spaced = SPACED_NUMBERS.fullmatch(line)
            votes[" " if spaced else sniffer.sniff(bare, SEPARATORS).delimiter] += 1
    return max(votes, key=votes.__getitem__, default=",")


def _rows(head: list[str], sep: str) -> list[Row]:
    if sep == " ":
        head = [line.replace("\t", " ").strip() + "\n" for line in head]
    # A stray quote in a comment must not swallow the lines after it.
    head = [line.replace('"', "") if COMMENT.match(line) else line for line in head]
    reader = csv.reader(head, delimiter=sep, skipinitialspace=True)
    rows, line = [], 1
    for cells in reader:
        tidy = [" ".join(cell.split()) for cell in cells]
        rows.append(Row(line, tidy, bool(COMMENT.match(head[line - 1]))))
        line = reader.line_num + 1
    return [row for row in rows if any(row.cells)]


def _find_header(
    rows: list[Row], notation: Notation, header_line: int | None
) -> tuple[Row | None, list[str], list[Row]]:
    """The header, the units and the rows of data. What lies above them is a title."""
    comments = [row for row in rows if row.is_comment]
    rows = [row for row in rows if not row.is_comment or row.line == header_line]
    values = [{i for i, cell in enumerate(row.cells) if notation.is_value(cell)} for row in rows]
    last = [found for found in values if found][-9:]
    numeric = {i for i in set().union(*last) if 2 * sum(i in found for found in last) >= len(last)}
    words = [
        {i for i, cell in enumerate(row.cells) if cell} & (numeric - found)
        for row, found in zip(rows, values, strict=True)
    ]

    above: list[Row] = []
    start = len(rows)
    if header_line:
        start = sum(row.line <= header_line for row in rows)
        above = [row for row in rows if row.line == header_line]
        if not above:
            raise InputError(f"Line {header_line} is empty. Check header_line= (--header-line).")
        if start < len(rows) and words[start] and not values[start] & numeric:
            above, start = [*above, rows[start]], start + 1
    elif numeric:
        enough = min(2, len(numeric))
        clean = (i for i, found in enumerate(values) if len(found) >= enough and not words[i])
        start = next(clean, 0)
        labels = {row.cells[0] for row in rows[start:]} - {""} if 0 not in numeric else set()
        while start and (values[start - 1] & numeric or rows[start - 1].cells[0] in labels):
            start -= 1  # Flawed first rows are still data.
        if header_line is None:
            above = _heading(rows[:start], comments, rows[start], numeric)
            if not above and min(numeric) in words[start]:  # As in "time,0.1,1,10".
                above, start = [rows[start]], start + 1
    if start == len(rows):
        raise InputError(f"Found no rows of numbers or dates. {LAYOUT_REMEDY}")
    return above[0] if above else None, above[1].cells if above[1:] else [], rows[start:]


def _heading(above: list[Row], comments: list[Row], first: Row, numeric: set[int]) -> list[Row]:
    """Of the rows above the `first` of data, the header and the units, as far as there are any."""
    width = len(first.cells)
    wide = [row for row in above if sum(map(bool, row.cells)) >= min(2, len(numeric))]
    if not wide:  # NumPy and gnuplot write the header as a comment.
        nearest = [row for row in comments if row.line < first.line][-2:]
        wide = [row for row in nearest if len(_uncommented(row.cells, width)) == width]
    last = max(wide[-1:] + above[-1:], default=first)
    earlier = [row for row in wide if row.line < last.line and len(row.cells) > max(numeric)]
    filled = [cell for cell in _uncommented(last.cells, width) if cell]
    if earlier and 2 * sum(bool(UNIT.fullmatch(cell)) for cell in filled) >= len(filled):
        return [earlier[-1], last]
    return wide[-1:]


def _uncommented(cells: list[str], width: int) -> list[str]:
    """Names without the # before them, unless that is the first column's whole name."""
    if cells[:1] == ["#"]:
        return cells[1:] if len(cells) > width else cells
    return [cell.lstrip("# ") for cell in cells[:1]] + cells[1:]


def _read_body(body: str, sample: list[Row], sep: str, mark: str | None) -> pd.DataFrame:
    """Parse all rows in C, as floats in the columns where `sample` has only plain numbers."""
    if "#" in body:
        body = COMMENT.sub("", body)
    first = sample[0].line
    # One spare column catches the cells of a row that is too long.
    sampled = [*zip_longest(*(row.cells for row in sample), fillvalue=""), ()]

    def parse(floats: list[bool]) -> pd.DataFrame:
        return pd.read_csv(
            io.BytesIO(b"\n" * (first - 1) + body.encode()),  # Keeps pandas' line numbers true.
            sep=r"\s+" if sep == " " else sep,
            skiprows=first - 1,
            names=range(len(floats)),
            dtype={i: float if plain else str for i, plain in enumerate(floats)},
            decimal=mark or ".",
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            na_values=[""],
            **EXACT_FLOATS,
        )

    try:
        frame = parse([bool(mark and all(map(PLAIN[mark].fullmatch, cells))) for cells in sampled])
    except ValueError:
        frame = parse([False] * len(sampled))
    frame.index = pd.RangeIndex(first, first + len(frame), name="Line")
    for name in frame.columns[frame.dtypes != "float64"]:
        cells = frame[name]
        if '"' in body and (breaks := cells.str.count("\n").fillna(0).astype(int)).any():
            # Two ditto marks turn the rows between them into one cell.
            swallowed = cells.str.contains(f"(?m)\n.*[0-9]{re.escape(sep)}(?:[-0-9]|$)", na=False)
            if swallowed.any():
                raise InputError(f"Line {swallowed.idxmax()} leaves a quote open. Remove it.")
            frame.index = pd.Index(frame.index + (breaks.cumsum() - breaks), name="Line")
        frame[name] = frame[name].str.strip().mask(lambda stripped: stripped == "")
    return frame.dropna(how="all")


def _named(frame: pd.DataFrame, header: list[str], units: list[str]) -> pd.DataFrame:
    """Name the columns, and drop those with neither a name nor a cell."""
    given = dict(enumerate(header))
    kept = [i for i in range(max(len(header), frame.shape[1])) if given.get(i) or _holds(frame, i)]
    names = [given.get(i) or f"column{position}" for position, i in enumerate(kept, 1)]
    while repeated := {name for name, count in Counter(names).items() if count > 1}:
        names = [f"{name} ({n})" if name in repeated else name for n, name in enumerate(names, 1)]
    frame = frame.reindex(columns=kept).set_axis(names, axis=1)
    unit = dict(enumerate(units))
    frame.attrs["units"] = {n: unit[i] for n, i in zip(names, kept, strict=True) if unit.get(i)}
    return frame


def _holds(frame: pd.DataFrame, position: int) -> bool:
    return position in frame and frame[position].notna().any()
