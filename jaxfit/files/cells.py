"""Reading numbers, dates and durations as people write them, without guessing."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from jaxfit.errors import InputError

# What pandas or NumPy takes for a missing number.
MISSING = [
    *("NA", "N/A", "n/a", "#N/A", "#NA", "#N/A N/A", "<NA>", "NULL", "null", "None"),
    *(sign + nan for sign in ("", "-", "+") for nan in ("NaN", "nan", "NAN", "Nan")),
    *(sign + nan for sign in ("", "-") for nan in ("1.#IND", "1.#QNAN")),
]
INFINITY = "(?i:inf(?:inity)?)"
OTHER_MARK = {".": ",", ",": "."}
SPACERS = " '’\u00a0\u2009\u202f"
EXPONENT = "(?:[eEdD][-+−]?[0-9]+)?"
NUMBER = {
    mark: f"[-+−]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}{SPACERS}][0-9]{{3}})+)"
    f"(?:[{mark}][0-9]*)?{EXPONENT}|[{mark}][0-9]+{EXPONENT}|{INFINITY})"
    for mark, other in OTHER_MARK.items()
}
# Leading zeros, as in 007, suggest a label.
PLAIN = {mark: re.compile(rf"(?!0[0-9]+$)[-+0-9{mark}eE]*|-?inf") for mark in OTHER_MARK}
MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
YEAR_LAST = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b"
DATE = (
    rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d\d){{1,2}}"
    rf"|\d\d?[- ]{MONTH}[- ](?:\d\d){{1,2}}|{MONTH} \d\d?,? \d{{4}})"
    r"(?:,?[ T]\d\d?:\d\d[\d:.]*(?: ?[AaPp][Mm])?(?: ?(?:Z|UTC|[-+]\d\d:?\d\d))?)?"
)
DURATION = r"(?:-|\d+ days?,? )?\d+:[0-5]\d:[0-5]\d(?:[.,]\d+)?"
READABLE = re.compile("|".join([*NUMBER.values(), DATE, DURATION]))
MEASURED = re.compile(
    rf"[<>≤≥~$€£]?=? ?[-+−]?[.,]?\d[-+−\d.,:eEdD%{SPACERS}]*(?<![eEdD:])|(?i:n\.?d\.?)"
    rf"|[-+−]?{INFINITY}|{DATE}|{DURATION}"
)


@dataclass
class Notation:
    """How one file writes its values: what the caller said, and what its first rows show."""

    decimal: str | None
    dayfirst: bool | None
    na_values: list[str]
    usual_mark: str = "."

    @cached_property
    def missing(self) -> list[str]:
        """The ways to write that a value is missing, besides an empty cell."""
        return MISSING + self.na_values

    def classify(self, cells: list[str]) -> tuple[frozenset[int], frozenset[int]]:
        """The positions of the measurements among `cells`, readable or not, and of the words."""
        values = {i for i, cell in enumerate(cells) if MEASURED.fullmatch(cell)}
        words = {i for i, cell in enumerate(cells) if i not in values and cell not in self.missing}
        return frozenset(values), frozenset(i for i in words if cells[i])

    def learn(self, cells: Iterable[str]) -> None:
        """Note the decimal mark that most of `cells` need."""
        votes = sum(
            bool(re.fullmatch(NUMBER[","], cell)) - bool(re.fullmatch(NUMBER["."], cell))
            for cell in cells
        )
        self.usual_mark = self.decimal or ("," if votes > 0 else ".")

    def read(self, cells: pd.Series, *, required: bool, strict: bool) -> pd.Series:
        """`cells` as floats, dates or durations, or else unchanged.

        Failure is an error if `required`, or if `strict` and only some measurements are unreadable.
        """
        if cells.dtype.kind in "Mm":
            return cells
        if cells.dtype.kind in "iuf":
            return self._mask_sentinels(cells.astype(float))
        filled = cells.dropna().astype(str)
        filled = filled[~filled.isin(self.missing)]
        sample = filled.iloc[:: len(filled) // 200 + 1]
        measured = 2 * sum(map(bool, map(MEASURED.fullmatch, sample))) > len(sample)
        if filled.empty:
            return pd.Series(float("nan"), cells.index)
        if not required and (not measured or filled.str.fullmatch("0[0-9]+").any()):
            return cells
        try:
            for pattern, parse in ((DATE, self._parse_dates), (DURATION, _parse_durations)):
                if 2 * sample.str.fullmatch(pattern).sum() > len(sample):
                    return parse(filled).reindex(cells.index)
            return self._parse_numbers(filled).reindex(cells.index)
        except InputError:
            if required or (strict and any(map(READABLE.fullmatch, sample))):
                raise
            return cells

    def split_marks(self, cells: pd.Series) -> tuple[pd.Series, pd.Series | None]:
        """`cells` without the marks of censored values, and the side of each if there are any."""
        if cells.dtype.kind != "O":
            return cells, None
        parts = cells.astype(str).mask(cells.isin(self.missing)).str.extract("^([<≤>≥])=? ?(.+)")
        sides = parts[0].isin([">", "≥"]).astype(int) - parts[0].isin(["<", "≤"])
        return (cells.mask(sides != 0, parts[1]), sides) if sides.any() else (cells, None)

    def _mask_sentinels(self, numbers: pd.Series) -> pd.Series:
        """Without sentinels such as -999, however many decimals they are written with."""
        sentinels = [value.replace(",", ".") for value in self.na_values]
        return numbers.mask(numbers.isin(pd.to_numeric(sentinels, errors="coerce")))

    def _parse_numbers(self, cells: pd.Series) -> pd.Series:
        fits = {mark: cells.str.fullmatch(pattern) for mark, pattern in NUMBER.items()}
        lead = fits[","].sum() - fits["."].sum()
        mark = self.decimal or ("," if lead > 0 else "." if lead < 0 else self.usual_mark)
        other = OTHER_MARK[mark]
        _refuse(cells, ~(fits[mark] | fits[other]), "is not a number. " + _OMIT)
        _refuse(
            cells,
            ~fits[mark],
            f"doesn't have the decimal mark {mark!r}. Correct it, or set decimal= (--decimal).",
        )
        grouped = cells.str.contains(other, regex=False)
        if not self.decimal and fits[other][grouped].all():  # No cell such as 1,234.5 settles it.
            _refuse(
                cells,
                grouped,
                "may have a decimal mark or a thousands separator. "
                "Name the decimal mark with decimal=',' or '.' (--decimal).",
            )
        for written, meant in ((f"[{other}{SPACERS}]", ""), (",", "."), ("−", "-"), ("[dD]", "e")):
            cells = cells.str.replace(written, meant, regex=True)
        return self._mask_sentinels(cells.astype(object).astype(float))

    def _parse_dates(self, cells: pd.Series) -> pd.Series:
        _refuse(cells, ~cells.str.fullmatch(DATE), "is not a date. " + _OMIT)
        year_first = cells
        if cells.str.match(YEAR_LAST[1:]).any():
            order = r"\3-\2-\1" if self._is_dayfirst(cells) else r"\3-\1-\2"
            year_first = cells.str.replace(YEAR_LAST, order, regex=True)
            for short, full in ((r"^([0-6]\d-\d)", r"20\1"), (r"^([7-9]\d-\d)", r"19\1")):
                year_first = year_first.str.replace(short, full, regex=True)
        dates = pd.to_datetime(year_first, format="ISO8601", errors="coerce", utc=True)
        if dates.isna().any():
            dates = pd.to_datetime(year_first, format="mixed", errors="coerce", utc=True)
            # This parser would swap an impossible month with the day.
            dates = dates.mask(year_first.str.match(r"\d{4}[-/.](?:1[3-9]|[2-9]\d)"))
        _refuse(cells, dates.isna(), "is not a valid date. Correct it, or set " + _ORDER)
        return dates.dt.tz_localize(None)

    def _is_dayfirst(self, cells: pd.Series) -> bool:
        if self.dayfirst is not None:
            return self.dayfirst
        first, second, _ = (part for _, part in cells.str.extract(YEAR_LAST).astype(float).items())
        if max(first.max(), second.max()) <= 12:
            differ = (first - second).abs() > 0
            _refuse(cells, differ, "may start with the day or the month. Set " + _ORDER)
        return first.max() > 12


def _parse_durations(cells: pd.Series) -> pd.Series:
    _refuse(cells, ~cells.str.fullmatch(DURATION), "is not a time such as 1:30:00. " + _OMIT)
    times = pd.to_timedelta(cells.str.replace(r",(\d)", r".\1", regex=True), errors="coerce")
    _refuse(cells, times.isna(), "is too long a time. " + _OMIT)
    day = pd.Timedelta(days=1)
    if times.max() < day:
        wrapped = (times.diff() < -day / 2) & (times < times.iloc[0])
        _refuse(cells, wrapped, "looks like a clock that has passed midnight. Add the dates.")
    return times


_OMIT = (
    "Correct it, or leave it out with na_values= (--na) or, below the data, "
    "skip_footer= (--skip-footer)."
)
_ORDER = "dayfirst=True (--dayfirst) or dayfirst=False (--monthfirst)."


def _refuse(cells: pd.Series, bad: pd.Series, problem: str) -> None:
    if bad.any():
        line = bad.idxmax()
        place = f"{cells.index.name} {line}, column {cells.name!r}"
        raise InputError(f"{place}: {cells.loc[line][:60]!r} {problem}")
