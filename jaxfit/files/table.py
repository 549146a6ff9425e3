"""Reading a lab file into a DataFrame."""

import csv
import os
import re
import sys
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal

import pandas as pd

from jaxfit.errors import InputError, unknown
from jaxfit.files import formats
from jaxfit.files.body import read_body
from jaxfit.files.cells import Notation
from jaxfit.files.headings import HEIGHT
from jaxfit.files.layout import LAYOUT_REMEDY, Span, find_tables
from jaxfit.files.rows import HEAD_LINES, Dialect, find_dialect, scan

CENSORED = " (censored)"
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
    table: int | Literal["all"] | None = None,
    header_line: int | None = None,
    skip_footer: int | None = None,
    censored: bool = False,
) -> pd.DataFrame:
    """Read the table in a lab file (`-` is standard input) as floats, dates, durations and text.

    The file may be text, a workbook, Parquet or .npy, and may be compressed. A cell that can't be
    read with certainty is an InputError if it is in one of `columns`, which by default are all
    that are mostly numbers or dates. `labels` stay text, as written. Of several tables, `table`
    chooses one, from 1, and "all" stacks those with the same columns. `header_line` counts from 1,
    with 0 for no header. A units row goes to `attrs["units"]`. If `censored`, "<0.5" is 0.5, and a
    column such as "y (censored)" is added, with -1 for "<", 1 for ">" and otherwise 0.

        table = jf.read_table("run.csv", na_values=["<0.01"])
    """
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal= (--decimal) must be '.' or ',', not {decimal!r}.")
    notation = Notation(decimal, dayfirst, [str(value).strip() for value in _as_list(na_values)])
    try:
        raw = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"Can't read {path}: {cause}. Check the path.") from error

    raw = formats.unpack(raw)
    reader = _TextReader(notation, _as_list(labels), table, header_line, skip_footer)
    if (typed := formats.read_typed(raw)) is not None:
        if table not in (None, 1, "1", "all"):
            raise InputError(f"The file has one table, so table= (--table) can't be {table!r}.")
        parts = {1: typed.iloc[: len(typed) - _check_footer(skip_footer or 0, len(typed))]}
    elif raw.startswith((formats.ZIP, formats.OFFICE)):
        parts = reader.read(
            reader.choose_sheet(formats.read_sheets(raw, decimal or "."), sheet), "\t"
        )
    else:
        parts = reader.read(formats.decode_text(raw, encoding), sep)
    if skip_footer is None:
        for part in parts.values():
            _refuse_summary(part)

    first, *others = parts.values()
    frame = pd.concat([first, *others]) if others else first
    numbering = f"table ({frame.shape[1] + 1})" if "table" in frame else "table"
    names = [*frame, numbering] if table == "all" else frame
    as_text = {find_column(names, key) for key in reader.labels}
    used = {find_column(names, key) for key in _as_list(() if columns is None else columns)}
    read, marks = dict(frame.items()), {}
    for name in (name for name in frame if name not in as_text - used):
        cells, sides = notation.split_marks(frame[name]) if censored else (frame[name], None)
        cells = notation.read(
            cells, required=name in used, strict=columns is None and _is_data(cells)
        )
        if sides is None or cells.dtype.kind == "f":  # Labels such as "<18" keep their marks.
            read[name] = cells
            marks |= {} if sides is None else {f"{name}{CENSORED}": sides}
    result = pd.DataFrame(read | marks, copy=False).reset_index(drop=True)
    if table == "all":
        result[numbering] = pd.Index(parts).repeat([len(part) for part in parts.values()])
    result.attrs["units"] = first.attrs.get("units", {})
    return result


def find_column(names: Iterable[Hashable], name_or_position: Hashable) -> Hashable:
    """The column with this name, even in another case or spacing, or else at this position."""
    names = list(names)
    if name_or_position in names:
        return name_or_position
    wanted = _fold(name_or_position)
    alike = [label for label in names if _fold(label) == wanted]
    if len(alike) == 1 and isinstance(name_or_position, str):
        return alike[0]
    for position, label in enumerate(names, 1):
        if wanted == str(position):
            return label
    raise unknown("column", name_or_position, names)


def _fold(name: object) -> str:
    return "".join(str(name).split()).casefold()


def _as_list(values: Iterable[Hashable]) -> list[Hashable]:
    return [values] if isinstance(values, str | int | float) else list(values)


@dataclass(frozen=True)
class _TextReader:
    """Takes the tables that the caller asks for out of a text."""

    notation: Notation
    labels: list[Hashable]
    choice: int | str | None
    header_line: int | None
    skip_footer: int | None

    def choose_sheet(self, texts: dict[str, str], key: str | int | None) -> str:
        """The sheet with this name or position, or else the only one with a table of numbers."""
        if key is not None:
            by_key = {str(position): text for position, text in enumerate(texts.values(), 1)}
            if str(key) not in by_key | texts:
                raise unknown("sheet", key, texts)
            return (by_key | texts)[str(key)]
        if len(texts) > 1:
            tables = {
                name: self._find_tables(text, Dialect("\t"), None) for name, text in texts.items()
            }
            names = [name for name in texts if tables[name]]
            if any(table.is_data for name in names for table in tables[name]):
                names = [name for name in names if not all(t.is_notes for t in tables[name])]
            if len(names) > 1:
                raise InputError(f"The sheets {names} hold numbers. Choose with sheet= (--sheet).")
            return texts[names[0]] if names else ""
        return "".join(texts.values())

    def read(self, text: str, sep: str | None) -> dict[int, pd.DataFrame]:
        """The cells of the chosen tables, by their positions."""
        dialect = find_dialect(text, sep)
        if self.skip_footer and self.choice is None:
            text = _drop_footer(text, self.skip_footer, dialect)
        chosen = _choose(self._find_tables(text, dialect, self.header_line), self.choice)
        parts = {}
        for position, table in chosen.items():
            body = text[table.rows[0].start : table.rows[-1].end + 1]
            if self.skip_footer and self.choice is not None:
                body = _drop_footer(body, self.skip_footer, dialect)
            parts[position] = read_body(body, table, dialect, self.notation, self._find_labels)
        return parts

    def _find_tables(self, text: str, dialect: Dialect, header_line: int | None) -> list[Span]:
        try:
            rows = scan(text, dialect, self.notation, HEAD_LINES + max(header_line or 0, 0))
        except csv.Error as error:
            raise InputError(f"Can't split the rows: {error}. {LAYOUT_REMEDY}") from error
        return find_tables(rows, dialect.sep, header_line)

    def _find_labels(self, names: list[str]) -> set[Hashable]:
        added = ["table"] * (self.choice == "all")
        return {find_column(names + added, key) for key in self.labels} & set(names)


def _choose(tables: list[Span], choice: int | str | None) -> dict[int, Span]:
    if not tables:
        raise InputError(f"Found no rows of numbers or dates. {LAYOUT_REMEDY}")
    numbered = dict(enumerate(tables, 1))
    if choice is None and len(tables) == 1:
        return numbered
    if str(choice).isdecimal() and (position := int(str(choice))) in numbered:
        return {position: numbered[position]}
    problem = "Choose one with table= (--table), or stack those alike with 'all'."
    if choice == "all":
        alike: dict[Hashable, dict[int, Span]] = {}
        for (position, table), above in zip(numbered.items(), [tables[0], *tables], strict=False):
            if not table.heading.names and table.shape == above.shape:
                table.heading = above.heading  # The header is written once, for all.
            columns = tuple(table.heading.names) or table.shape
            alike.setdefault(columns, {})[position] = table
        most, *rest = sorted(alike.values(), key=len, reverse=True)
        if not rest or len(rest[0]) < len(most):
            return most
        problem = "Their columns differ, so choose one with table= (--table)."
    elif choice is not None:
        problem = f"Set table= (--table) to one of these numbers or 'all', not {choice!r}."
    else:
        for upper, lower in pairwise(tables):
            line, is_new = upper.rows[-1].last_line + 1, lower.heading.names != upper.heading.names
            if upper.shape == lower.shape and is_new and lower.rows[0].line - line < HEIGHT:
                problem += f" If line {line} is a damaged row, correct it."
                break
    listed = [f"  {position}: {table}\n" for position, table in numbered.items()][:20]
    count = f"{len(tables)} tables" if tables[1:] else "1 table"
    raise InputError(f"The file has {count}:\n{''.join(listed)}{problem}")


def _is_data(cells: pd.Series) -> bool:
    """False for notes beside a table: a column with no name and few cells."""
    return not re.fullmatch(r"column\d+", str(cells.name)) or 2 * cells.count() > len(cells)


def _check_footer(count: int, rows: int) -> int:
    if count and not 0 < count < rows:
        raise InputError("skip_footer= (--skip-footer) must be 0 or more, and leave some rows.")
    return count


def _drop_footer(text: str, count: int, dialect: Dialect) -> str:
    """`text` without its last `count` rows, of which empty ones and comments are none."""
    end, left = len(text), count
    while end and left > 0:
        start = text.rfind("\n", 0, end - 1) + 1
        left -= bool(dialect.strip_comments(text[start:end]).strip(f' \t\n"{dialect.sep}'))
        end = start
    _check_footer(count, count + bool(end))
    return text[:end]


def _refuse_summary(frame: pd.DataFrame) -> None:
    """Refuse to take a last row such as "Total" for data."""
    for line, row in frame.tail(6).iterrows():
        for name, cell in row.dropna().head(1).items():
            if SUMMARY.fullmatch(str(cell)) and (frame[name] == cell).sum() == 1:
                count = len(frame.loc[line:])
                raise InputError(
                    f"{frame.index.name} {line}, column {name!r}: {cell!r} looks like a summary of "
                    f"the rows above. Set skip_footer={count} (--skip-footer {count}), "
                    "or 0 if it is data."
                )
