"""Finding the tables among a file's rows.

A table is a run of rows with numbers in the same columns. It takes in the damaged rows that touch
it, so that they are reported. The rest, above and below, is preamble and footer.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise, takewhile

from jaxfit.errors import InputError
from jaxfit.files.cells import READABLE
from jaxfit.files.headings import HEIGHT, UNIT, Heading, are_names, find_heading, pair_names
from jaxfit.files.rows import SEPARATORS, Row

SHORT_RUN = 5  # Fewer rows of another shape, with no header, are an instrument's settings.
LONG_RUN = 50  # A preamble has no more bare numbers, one to a line, than this.
LAYOUT_REMEDY = "Correct the file, or set sep= (--sep) or header_line= (--header-line)."


@dataclass
class Span:
    """The rows of a table, one that is typical of them, and the heading."""

    rows: list[Row]
    typical: Row
    heading: Heading

    @cached_property
    def length(self) -> int:
        """About how many rows there are."""
        return sum(row.last_line - row.line + 1 for row in self.rows)

    @property
    def weight(self) -> tuple[bool, int]:
        """How surely it is the file's data: by its count of numbers, but settings come last."""
        is_table = self.length > 1 and not _is_setting(self.typical)
        return is_table, self.length * len(self.typical.values)

    @property
    def shape(self) -> tuple[int, int]:
        """The width, and the first column of numbers."""
        return len(self.typical.cells), min(self.typical.values)

    @property
    def is_data(self) -> bool:
        """Whether this is more than a few stray numbers or a list of settings."""
        long, labelled = self.length >= SHORT_RUN, _is_labelled(self.typical)
        if len(self.typical.cells) == 1:
            return long and (self.heading.set_off or self.length > LONG_RUN)
        if not self.heading.names:
            return long and not labelled
        stands_out = long or self.heading.set_off or not labelled
        return self.length > 1 and stands_out and not _is_setting(self.typical)

    @property
    def is_notes(self) -> bool:
        """Whether this is surely no more than settings, or one row with no header."""
        return _is_setting(self.typical) or (self.length == 1 and not self.heading.names)

    def __str__(self) -> str:
        names = ", ".join(repr(name[:30]) for name in self.heading.names[:6] if name)
        columns = names or f"{len(self.typical.cells)} unnamed columns"
        return f"lines {self.rows[0].line} to {self.rows[-1].last_line} ({columns})"


def find_tables(rows: list[Row], sep: str, header_line: int | None) -> list[Span]:
    """The tables among `rows`, in order. With a `header_line`, the first is the one below it."""
    header = None
    if header_line:
        lines = (line for row in rows for line in (*row.comments, row))
        if not (header := next((row for row in lines if row.line == header_line), None)):
            raise InputError(f"Line {header_line} is empty. Check header_line= (--header-line).")
        rows = [row for row in rows if row.line > header_line]
    found = _Finder(rows, sep, named=header_line != 0).find_runs() if rows else []
    if not found:
        return []
    main = max(reversed(found), key=lambda table: table.weight)
    tables = [
        table for table in found if table is main or table.is_data or _is_possibly_data(table, main)
    ]
    if header:
        tables[0] = _apply_header(tables[0], header, rows, sep)
    return tables


def _is_possibly_data(table: Span, main: Span) -> bool:
    """Whether a run may be data all the same: a part of `main` cut off by damage, or a list of
    labelled numbers that outweighs it."""
    if table.length > main.length and (table.heading.names or not main.is_data):
        return True
    far_above = table.rows[-1].last_line < main.heading.line - 1
    unlike = _find_points(table.typical) != _find_points(main.typical)
    return table.shape == main.shape and not (table.length == 1 and far_above and unlike)


def _apply_header(table: Span, header: Row, rows: list[Row], sep: str) -> Span:
    """`table` under the `header` that the caller chose, with all the `rows` of numbers between."""
    numeric, last = table.typical.values, table.rows[-1].line
    start = next(i for i, row in enumerate(rows) if row.values & numeric or row is table.rows[0])
    names = pair_names(header, table.typical, sep) or [c for c in header.cells if c != "#"]
    units = pair_names(rows[0], table.typical, sep) if start else []
    data = [row for row in rows[start:] if row.line <= last]
    return Span(data, table.typical, Heading(names, units, header.line))


class _Finder:
    """Grows tables from runs of rows of just the same shape, the largest first."""

    def __init__(self, rows: list[Row], sep: str, *, named: bool) -> None:
        self.rows, self.sep, self.named = rows, sep, named
        self.free = set(range(len(rows)))
        self.restarts = _find_restarts(rows)

    def find_runs(self) -> list[Span]:
        """Every run, however short, in the file's order."""
        rows = self.rows
        shapes = groupby(range(len(rows)), lambda i: (rows[i].values, len(rows[i].cells)))
        runs = [list(run) for (values, _), run in shapes if values]
        runs.sort(key=lambda run: Span([rows[i] for i in run], rows[run[0]], Heading()).weight)
        tables = [self._grow(i) for run in reversed(runs) for i in run[::-1] if i in self.free]
        return sorted(tables, key=lambda table: table.rows[0].line)

    def _grow(self, seed: int) -> Span:
        """The table around the row `seed`, whose rows are then no longer free."""
        rows, typical = self.rows, self.rows[seed]
        start = end = seed
        labels = {_mask_digits(typical.cells[0])} if 0 in typical.words else set()
        while start - 1 in self.free and start not in self.restarts:
            label = _mask_digits(rows[start - 1].cells[0])
            if not self._is_part(start - 1, -1, typical, is_known=label in labels):
                break
            labels |= {label} - {""} if labels else set()
            start -= 1
        start, heading = self._find_top(start, typical)
        while end + 1 in self.free and end + 1 not in self.restarts:
            if not self._is_part(end + 1, 1, typical):
                break
            end += 1
        above = range(max(start - HEIGHT, 0), start) if heading.names else ()
        self.free -= {*range(start, end + 1), *(i for i in above if rows[i].line >= heading.line)}
        return Span(rows[start : end + 1], typical, heading)

    def _is_part(self, at: int, way: int, typical: Row, is_known: bool = False) -> bool:
        """Whether a table that grows up (-1) or down (1) takes in this row."""
        row, touches = self.rows[at], not self.rows[at + (way < 0)].after_blank
        run = range(at, at + way * SHORT_RUN, way)
        if not touches and self.free.issuperset(run):
            widths = {len(self.rows[i].cells) for i in run}
            if (
                len(widths) == 1 and len(typical.cells) not in widths
            ):  # Not just a short row or two.
                return False
        is_failed = touches and _is_failed_row(row, typical, may_be_names=way < 0)
        return is_known or is_failed or _is_continuation(row, typical, touches)

    def _find_top(self, start: int, typical: Row) -> tuple[int, Heading]:
        """The first row of data, from `start` on, and the heading over it."""
        rows, numeric, lead = self.rows, typical.values, min(typical.values)
        above = [] if start in self.restarts else rows[max(start - 2 * HEIGHT, 0) : start]
        first = replace(typical, comments=rows[start].comments)
        if len(rows[start].cells) == len(typical.cells) and rows[start].values:
            first = rows[start]
        if self.named and (heading := find_heading(above, first, numeric, self.sep)).names:
            return start, heading
        if self.named and above and self.sep != " " and _is_outgrown(above[-1], rows[start]):
            return start, Heading(above[-1].cells, [], above[-1].line)
        # With no header to vouch for them, odd first rows are preamble.
        if not _is_like_data(rows[start], typical):
            while len(rows[start].cells) != len(typical.cells) or lead in rows[start].words:
                start += 1
            return self._find_top(start, typical)
        # A header may hold numbers, as in "time,0.1,1,10" or ",400,410".
        no_corner = lead == 0 and [row for row in rows if not row.cells[0]] == [rows[start]]
        at = start if no_corner and not rows[start].words else start - 1
        is_likely = len(numeric) > 2 or (at in (0, start) and self.sep != " ")  # Else, a setting.
        if self.named and at in self.free and is_likely and lead not in rows[at].values:
            names = pair_names(rows[at], typical, self.sep)
            is_whole = at == start or are_names(names, numeric)
            if rows[at].values and len(names) == len(typical.cells) and is_whole:
                return at + 1, Heading(names, [], rows[at].line)
        return start, Heading()


def _is_continuation(row: Row, typical: Row, touches: bool) -> bool:
    """Whether `row`, sound or damaged, is of the same table. It `touches` it, or is set off."""
    same_width = len(row.cells) == len(typical.cells)
    if not row.values:  # Its numbers are all missing.
        return row.words <= typical.words and (same_width or not row.words)
    if min(typical.values) in row.values and not _is_labelled(row):
        return True
    if not row.words & typical.values:
        return same_width or not row.words or (touches and row.words <= typical.words)
    is_setting = row.cells[0].endswith((":", "="))
    return touches and same_width and bool(row.values & typical.values) and not is_setting


def _is_failed_row(row: Row, typical: Row, may_be_names: bool) -> bool:
    """Whether `row` starts as a number does, or has one word, such as "error", for each number."""
    starts = row.cells if may_be_names else row.cells[:1]  # A name may be "2theta".
    if 0 in typical.values and all(re.match(r"[-+]?\.?\d", cell) for cell in starts):
        return True
    words = {row.cells[i] for i in typical.values} if len(row.cells) == len(typical.cells) else ()
    is_word = all(any(map(str.isalpha, word)) and not UNIT.fullmatch(word) for word in words)
    return len(words) == 1 and len(typical.values if may_be_names else row.cells) > 1 and is_word


def _is_like_data(row: Row, typical: Row) -> bool:
    """Whether `row` starts as data does, and not as a setting or a count of the rows would."""
    lead, pieces = min(typical.values), re.split(f"[{SEPARATORS}]+", row.text.strip())
    if len(row.cells) == len(typical.cells):
        return lead not in row.words
    if len(row.cells) == 1 or lead not in row.values or row.words - typical.words:
        return len(pieces) == len(typical.cells) and all(map(READABLE.fullmatch, pieces))
    return _find_points(row)[lead] == _find_points(typical)[lead]


def _is_outgrown(header: Row, first: Row) -> bool:
    """Whether `header` stands although most rows are longer, which makes those rows errors.

    It does if it fits the `first` row, or if decimal commas may have been taken for separators.
    """
    names, width = sum(map(bool, header.cells)), len(first.cells)
    if header.values or first.after_blank or (names == 1 and (header.line, width) != (1, 2)):
        return False
    is_split = "," in first.text and not re.search(r"[^-\d, ]", first.text)
    return names == width or (names < width and is_split)


def _find_points(row: Row) -> list[bool]:
    """Which cells have a decimal point. Counts and sizes in a preamble have none."""
    return ["." in cell for cell in row.cells]


def _mask_digits(text: str) -> str:
    """A label or a title, whatever the numbers in it."""
    return re.sub(r"\d+", "0", text)


def _find_restarts(rows: list[Row]) -> set[int]:
    """The rows at which a new scan opens: what stood above the first one comes again."""
    preamble = takewhile(lambda row: not row.values or _is_labelled(row), rows)
    titles = {_mask_digits(row.text) for row in preamble}
    # Among labelled rows, only what comes before them all can be told for a title.
    wordy = {_mask_digits(row.text) for row in takewhile(lambda row: not row.values, rows)}
    restarts, first = set(), rows[0]
    for index, (previous, row) in enumerate(pairwise(rows), 1):
        is_odd = row.words & previous.values or len(row.cells) != len(previous.cells)
        is_title = is_odd and _mask_digits(row.text) in (
            wordy if _is_labelled(previous) else titles
        )
        if previous.values and ((row.words and is_title) or _is_new_scan(first, row)):
            restarts.add(index)
        if index in restarts or not previous.values:
            first = row
    return restarts


def _is_new_scan(first: Row, row: Row) -> bool:
    """Whether a comment above `row` repeats one above the `first`, or heads a block where x
    starts over. Other comments are only remarks, as they are for NumPy."""
    if not row.comments:
        return False
    old, new = (
        {tuple(re.findall(r"\w+", _mask_digits(comment.text))) for comment in comments} - {()}
        for comments in (first.comments, row.comments)
    )
    if row.cells[0] == first.cells[0]:
        opens_alike = {words[0] for words in old} & {words[0] for words in new}
        if opens_alike or (old and new and row.after_blank):
            return True
    return any(len(words) >= max(len(row.cells), 2) and set(words) != {"0"} for words in old & new)


def _is_labelled(row: Row) -> bool:
    return bool(row.words and row.values) and min(row.words) < min(row.values)


def _is_setting(row: Row) -> bool:
    return _is_labelled(row) and (len(row.values) == 1 or "=" in row.cells)
