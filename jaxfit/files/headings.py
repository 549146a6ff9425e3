"""Reading the names and units above a table, where it is certain whose they are."""

import re
from dataclasses import dataclass, field
from itertools import zip_longest

from jaxfit.files.rows import Row

UNIT = re.compile(
    r"[\[(].*[\])]|[^\s(\[]*[/%°µμΩ^²³·][^\s(\[]*|-|[pnumckMG]?([smglLMVAKNJW]|mol|Pa|Hz|bar|eV)\d?"
    r"|(?i:h|hrs?|hours?|mins?|minutes|secs?|seconds?|days?|deg ?[cf]?|a\.?u\.?|pp[mb]|rpm|units?"
    r"|volts?|ohms?)"
)
LETTER = r"[^\W\d_]"
MARKER = re.compile(r"^\s*([#!]+|[%;*/]+\s)")
WORD = re.compile(r"\S+(?: ?\([^()]*\)| ?\[[^][]*\]| / \S+)?")  # With its unit, as in "t (s)".
PHRASE = re.compile(r"\S+(?: \S+)*")
HEIGHT = 4  # Names, units and up to two more lines that describe the columns.


@dataclass(frozen=True)
class Heading:
    """The names and units of a table's columns. Both may be empty."""

    names: list[str] = field(default_factory=list)
    units: list[str] = field(default_factory=list)
    line: int = 0
    set_off: bool = False  # By an empty line or the start of the file.


def find_heading(above: list[Row], first: Row, numeric: frozenset[int], sep: str) -> Heading:
    """The heading among the rows just `above` the `first` of data, or else among its comments."""
    for rows in (above, first.comments):
        heading = Heading()
        below: list[str] = []
        lines = [row for row in rows[-2 * HEIGHT :] if re.search(r"[\w%]", row.text)]  # No rules.
        for height, row in enumerate(reversed(lines[-HEIGHT:])):
            names = pair_names(row, first, sep)
            is_data = row.values & numeric if rows is above else not re.search(LETTER, row.text)
            is_title = len(names) == 1 and any(first.cells[1:])
            fits = are_names(names, numeric) and not is_data and not is_title
            if fits and (_are_units(below) or not below):
                heading = Heading(names, below, row.line, row.after_blank)
            elif fits and not _is_distinct(below, numeric):  # The lower line needs the upper.
                joined = [
                    " ".join(pair).strip() for pair in zip_longest(names, below, fillvalue="")
                ]
                parts = (names, below) if _is_distinct(names, numeric) else (joined, heading.units)
                heading = Heading(*parts, row.line, row.after_blank)
            elif height or not (
                _are_units(row.cells) or _are_units(names) or _is_marker(row, first, sep)
            ):
                break
            below = heading.names if fits else names if _are_units(names) else []
        if heading.names:
            return heading
    return Heading()


def pair_names(row: Row, first: Row, sep: str) -> list[str]:
    """The cells of `row` as names for those of `first`, or none if they can't be paired."""
    width = len(first.cells)
    lone = len(row.cells) == 1 < width and row.text.startswith(("#", "!", '"'))  # Spaced otherwise.
    if sep != " " and not lone:
        if row.cells[0] in ("#", "!"):  # A comment's mark, unless the first column needs a name.
            return row.cells[len(row.cells) > width :]
        return [row.cells[0].lstrip("#! "), *row.cells[1:]]
    are_units = all(map(UNIT.fullmatch, row.cells))
    if len(row.cells) == width and ('"' in row.text or are_units):
        return row.cells
    text = MARKER.sub(lambda marker: " " * len(marker[0]), row.text.strip('"'))
    phrases, words = PHRASE.findall(text), list(WORD.finditer(text))
    if len(phrases) == width:  # Names with spaces have wider gaps between them.
        return [phrase.rstrip(",") for phrase in phrases]
    introduced = bool(words) and words[0][0].endswith(":")  # As in "Data:  y  x".
    words, cells = words[introduced:], list(re.finditer(r"\S+", first.text))
    if are_units:  # Some columns have none, so only their places tell whose they are.
        return [next((word[0] for word in words if _is_over(word, cell)), "") for cell in cells]
    if len(words) != width or any(word[0].isdecimal() for word in words):  # As in "Scan 2".
        return []
    # Among uneven gaps, two words may be one name: each must then stand over its own column.
    even = len(phrases) == 1 and sep.isspace() and (bool(MARKER.match(row.text)) or not introduced)
    return (
        [word[0].rstrip(",") for word in words] if even or all(map(_is_over, words, cells)) else []
    )


def _is_over(word: re.Match, cell: re.Match) -> bool:
    return word.start() <= cell.end() and cell.start() <= word.end()


def are_names(names: list[str], numeric: frozenset[int]) -> bool:
    """Whether `names` cover the columns of numbers, and are neither a title nor a setting."""
    filled = [name for name in names if name]
    if len(names) <= max(numeric) or len(filled) < min(2, len(numeric)):
        return False
    is_key = [name.endswith((":", "=")) for name in filled]
    is_setting = any(is_key[:2]) and not all(is_key)
    is_setting |= len(filled) == 1 and bool(re.search(r": .*\d", filled[0]))
    return not is_setting and any(names[i] for i in numeric)


def _is_marker(row: Row, first: Row, sep: str) -> bool:
    """Whether `row` is a line such as "[Data]", under a line too wide to fit by chance."""
    return sep != " " and len(row.cells) == 1 and len(first.cells) > 2


def _are_units(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return bool(filled) and 2 * sum(bool(UNIT.fullmatch(cell)) for cell in filled) >= len(filled)


def _is_distinct(names: list[str], numeric: frozenset[int]) -> bool:
    """Whether each column of numbers has a name of its own."""
    return len({names[i] for i in numeric} - {""}) == len(numeric)
