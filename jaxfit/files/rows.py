"""Splitting text into rows of cells, without a look at every row of a long table."""

import csv
import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from jaxfit.errors import InputError
from jaxfit.files.cells import READABLE, Notation

HEAD_LINES = 500  # All of these are looked at,
STREAK = 5  # and after them, this many rows of numbers vouch for those that follow.
SEPARATORS = "\t;|, "  # In order of preference: a comma may be a decimal mark.
COMMENT = re.compile(r"(?m)^ *(#+( .*)?|(!|//).*)$")  # Not #1 or #N/A, which are cells.
SPACED_COMMENT = re.compile(rf"{COMMENT.pattern}|^ *[%;]+( .*)?$|[ \t]!.*")  # "% wt" may be a name.
NUMPY_COMMENT = re.compile("#.*")
TWO_NUMBERS = re.compile(r"[-+.\d][-+.\deE]*\s+[-+]?\.?\d[-+.\deE]*(\s|$)")
SETTING = re.compile(r"=|:\s")


@dataclass
class Row:
    """A line that isn't empty. It may stand for unseen rows like it, up to `last_line`."""

    line: int
    last_line: int
    start: int  # Offsets into the text.
    end: int
    text: str
    cells: list[str]
    values: frozenset[int]  # The columns with a measurement,
    words: frozenset[int]  # and those with other text. A missing value is neither.
    after_blank: bool
    comments: list["Row"] = field(default_factory=list)  # Those just above.


@dataclass(frozen=True)
class Dialect:
    """What separates the cells (a space stands for any run of blanks), and what a comment is."""

    sep: str
    comment: re.Pattern[str] = COMMENT

    def strip_comments(self, text: str) -> str:
        marks = ("#", "!", "//", *("%;" if self.sep == " " else ""))  # A search for these is quick.
        return self.comment.sub("", text) if any(mark in text for mark in marks) else text

    def split(self, line: str) -> list[str]:
        """The cells of one row, each with its spacing tidied."""
        if self.sep == " ":
            line = line.replace("\t", " ").strip()
        if '"' in line:
            cells = next(csv.reader([line], delimiter=self.sep, skipinitialspace=True))
        else:
            cells = [cell for cell in line.split(self.sep) if cell or self.sep != " "]
        return [" ".join(cell.split()) for cell in cells]


def find_dialect(text: str, sep: str | None) -> Dialect:
    """The dialect of lines from all over `text`, with the separator `sep` if that is given."""
    sep = {"\\t": "\t", "tab": "\t", "space": " "}.get(sep or "", sep)
    if sep and (len(sep.encode()) != 1 or sep in '"\r\n'):
        raise InputError(f"sep= (--sep) must be one character, 'tab' or 'space', not {sep!r}.")
    starts = {text.rfind("\n", 0, at) + 1 for at in range(0, len(text), len(text) // 300 + 1)}
    lines = [text[start : text.find("\n", start)] for start in sorted(starts)]
    head = text[:50_000].split("\n")[:-1][:HEAD_LINES]
    if sep in (None, " ") and (plain := _find_numpy_rows(head + lines)):
        # Tabs, where they alone separate the cells, allow for empty ones further down.
        tabbed = all("\t" in line and line.split("\t") == line.split() for line in plain)
        return Dialect(sep or ("\t" if tabbed else " "), NUMPY_COMMENT)
    votes: dict[str, float] = defaultdict(float)
    for choice, weight in (_vote(line[:300]) for line in lines if not COMMENT.match(line)):
        votes[choice] += weight
    sep = sep or max(votes, key=votes.__getitem__, default=",")
    return Dialect(sep, SPACED_COMMENT if sep == " " else COMMENT)


def _find_numpy_rows(lines: list[str]) -> list[str]:
    """The lines of numbers, if `numpy.loadtxt` reads all of `lines`."""
    rows = [row for line in lines if (row := line.partition("#")[0]).strip()]
    try:
        return rows if rows and np.loadtxt(rows).size else []
    except ValueError:
        return []


def _vote(line: str) -> tuple[str, float]:
    """The first separator that sets a number apart, and how much `line` then looks like data."""
    for sep in SEPARATORS:
        cells = Dialect(sep).split(line)
        others = [cell for cell in cells if not READABLE.fullmatch(cell.lstrip("<>≤≥ "))]
        numbers = len(cells) - len(others)
        if len(cells) > 1 and numbers and not any(map(TWO_NUMBERS.match, others)):
            weight = numbers**2 / sum(map(bool, cells))
            return sep, weight / 100 if SETTING.search(line) else weight
    return ",", bool(READABLE.fullmatch(line.strip()))


def scan(text: str, dialect: Dialect, notation: Notation, head: int) -> list[Row]:
    """The rows of `text`, which ends in a line break. Past line `head`, runs are folded."""
    sep = re.escape(dialect.sep)
    quoted = rf'(?<![^{sep}\n]) *+"(?:[^"]|""){{0,5000}}+" *(?=[{sep}\n])'  # May span lines.
    record = re.compile(rf"(?:{quoted}|[^\n{sep}]++|{sep})*+")
    rows: list[Row] = []
    comments: list[Row] = []
    start, line, after_blank, streak = 0, 1, True, 0
    while start < len(text):
        end = text.index("\n", start)
        written = text[start:end]
        bare = dialect.strip_comments(written)
        is_comment = bare != written and not bare.strip()
        if '"' in bare and (match := record.match(text, start)):
            bare = written = match[0]
            end = match.end()
        cells = dialect.split(written if is_comment else bare)
        values, words = notation.classify(cells)
        last_line = line + written.count("\n")
        row = Row(line, last_line, start, end, written, cells, values, words, after_blank)
        if is_comment:
            comments.append(row)
        elif any(cells):
            row.comments, comments, after_blank = comments, [], False
            rows.append(row)
            streak = streak + 1 if values else 0
            if line > head and streak >= STREAK:
                row.end = _find_end_of_run(text, rows[-STREAK:], dialect, notation)
                row.last_line += text.count("\n", end, row.end)
                streak = 0
        else:
            after_blank = True
        start, line = row.end + 1, row.last_line + 1
    return rows


def _find_end_of_run(text: str, seen: list[Row], dialect: Dialect, notation: Notation) -> int:
    """Where the last but one of the rows that go on like those `seen` ends.

    It is enough that no word comes in their first column of numbers: the parser checks the rest.
    """
    column = min(min(row.values) for row in seen)
    sep = re.escape(dialect.sep)
    cell = r"[ \t]*+[^ \t\n]++" if sep == r"\ " else rf'(?: *"[^"\n]*")?[^{sep}\n]*+{sep}'
    blanks = r"[ \t]*+" if sep == r"\ " else " *+"
    missing = "|".join(map(re.escape, [*notation.missing, "inf", "-inf"]))
    number = rf'{blanks}"?(?:[-+−<>.]*[0-9]|(?:{missing})(?!\w)|{sep}(?!{sep}*\n))'
    further = rf"(?! *(?:[#%;]+[ \n]|!|//))(?:{cell}){{{column}}}(?:{number}|\n)"
    alike = further if column else f"[0-9]|{number}"  # A first digit settles it at once.
    empty = rf"|[ {sep}]*\n" if any(row.after_blank for row in seen[1:]) else ""
    start, stop = seen[-1].end, re.compile(rf"\n(?!{alike}{empty})")
    found = stop.search(text, start)
    end = found.start() if found else start
    while end > start and text[end - 1] in " \t\n" + dialect.sep:
        end -= 1
    return max(start, text.rfind("\n", start, end))
