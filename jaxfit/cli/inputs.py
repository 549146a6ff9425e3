"""From a command's options and file to the arguments of a fit."""

import re
from collections.abc import Callable, Hashable
from itertools import chain
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd

from jaxfit.cli.options import NAMED, Invocation, ReadingOptions, Texts
from jaxfit.cli.outputs import check_paths
from jaxfit.errors import InputError
from jaxfit.files.cells import MISSING
from jaxfit.files.table import CENSORED, find_column, read_table

T = TypeVar("T")
_AMOUNT = re.compile(r"-?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)")


def read_arguments(
    asked: Invocation,
    by: Texts = None,
    shared: Texts = None,
    random: Texts = None,
    several_noises: bool = False,
) -> dict[str, Any]:
    """The keyword arguments of a fitting call."""
    if by and asked.save and not random:
        raise InputError("--save takes one fit. For groups, write their table with --out.")
    if shared and not by:
        raise InputError("Sharing a parameter needs groups. Name their column with --by.")
    if random and (shared or not by):
        raise InputError("--random needs --by, and no --shared: the other parameters all are.")
    check_paths(asked.file, **asked.pick("plot report save out"))
    noises = split_commas(asked.noise) or ["constant"]
    if noises[1:] and not several_noises:
        raise InputError("A fit has one --noise. To rank several, use jaxfit compare.")
    arguments = {
        "p0": _parse_assignments("--p0", split_commas(asked.p0), float, "a=1.5"),
        "fixed": _parse_assignments("--fixed", split_commas(asked.fixed), float, "c=0"),
        "bounds": _parse_assignments(
            "--bounds", split_commas(asked.bounds), _parse_limits, "b=0:5"
        ),
        "tied": _parse_assignments("--tied", split_commas(asked.tied), str.strip, "'k2=2*k1'"),
        "priors": _parse_assignments("--prior", asked.prior or [], _parse_prior, "k=0.5,0.1"),
        "log": split_commas(asked.log) or None,
        "noise": noises if noises[1:] else noises[0],
        "nan_policy": "omit",
        **asked.pick("absolute_sigma loss correlation max_steps seed backend"),
        **_read_data(asked, by or []),
    }
    if random:
        arguments["random"] = [split_commas([names.strip("()")]) for names in split_commas(random)]
    from jaxfit.inference.intervals import Intervals, Method

    # A misspelt method shouldn't cost a fit.
    Intervals(asked.confidence, cast(Method, asked.interval or "auto"), seed=asked.seed)
    return arguments


def read_file(
    asked: ReadingOptions,
    path: str,
    columns: list[str] | None,
    labels: list[str],
    censored: bool = False,
) -> pd.DataFrame:
    options = asked.pick("decimal dayfirst encoding sep sheet table header_line skip_footer")
    options |= {"na_values": asked.na or (), "censored": censored}
    return read_table(path, columns=columns, labels=labels, **options)


def _read_data(asked: Invocation, by: list[str]) -> dict[str, Any]:
    predictors = [
        match.groups() if (match := NAMED.fullmatch(text)) else (None, text)
        for text in asked.x or ()
    ]
    given = asked.pick("sigma x_sigma trials")
    amounts = {role: float(text) for role, text in given.items() if text and _is_amount(role, text)}
    columns = {role: text for role, text in given.items() if text and role not in amounts}
    covariates = _parse_covariates(asked.covariate or [])
    named = [key for _, key in predictors] + [key for key in (asked.y, *columns.values()) if key]
    labels = asked.labels or []
    table = read_file(
        asked, asked.file, named if predictors and asked.y else None, by + labels, censored=True
    )
    if (count := asked.trials or "").isdecimal() and 0 < int(count) <= table.shape[1]:
        raise InputError(
            f"--trials {count} could be a number or a position. Write {count}.0 for the number, "
            f"or {table.columns[int(count) - 1]!r} for the column."
        )
    keys = list(dict.fromkeys(find_column(table, key) for key in by))
    covariates = {k: [find_column(table, key) for key in each] for k, each in covariates.items()}
    taken = [*keys, *(find_column(table, key) for key in named), *chain(*covariates.values())]
    spare = find_spare_columns(table, taken, (not predictors) + (not asked.y))
    table, units = _choose_rows(table, asked.rows), table.attrs["units"]

    response = find_column(table, asked.y or spare[-1])

    def get_column(key: Hashable) -> pd.Series:
        name = find_column(table, key)
        if (
            name != response
            and (marks := table.get(f"{name}{CENSORED}")) is not None
            and marks.any()
        ):
            raise InputError(
                f"{name} has a limit, with < or >, in data row {marks.abs().idxmax()}. Only y may "
                "be censored. Correct it, or leave it out with --na."
            )
        return table[name].rename(f"{name} ({units[name]})" if units.get(name) else name)

    x = {
        name or find_column(table, key): get_column(key)
        for name, key in predictors or [(None, spare[0])]
    }
    if len(x) < len(predictors):
        raise InputError("Two -x have the same name. Give each its own, as in -x v=speed.")
    y = get_column(response)
    if y.dtype.kind == "m":
        y = y.dt.total_seconds().rename(f"{y.name} (s)")
    others: dict[str, object] = amounts | {role: get_column(key) for role, key in columns.items()}
    sides = table.get(f"{response}{CENSORED}", pd.Series(0, table.index))
    if asked.censored or sides.any():
        others["censored"] = _read_limits(asked.censored or ":", y, sides)
    if covariates:
        as_labels = [*keys, *(find_column(table, key) for key in labels)]
        used = {
            name: _read_covariate(get_column(name).rename(name), name in as_labels)
            for name in chain(*covariates.values())
        }
        others |= {"covariates": covariates, "data": used}
    return {"x": x, "y": y, **others} | ({"by": table[keys].apply(_order_labels)} if by else {})


def _read_limits(text: str, y: pd.Series, sides: pd.Series) -> tuple[pd.Series, pd.Series]:
    """A cell such as <0.5 is its own limit. The others have those of --censored."""
    try:
        lower, upper = _parse_limits(text)
    except ValueError:
        raise InputError(
            f"Can't read --censored {text}. Write it as 0.5:4, or 0.5: for one side."
        ) from None
    return (
        y.where(sides < 0, -np.inf if lower is None else lower).rename("lower limit"),
        y.where(sides > 0, np.inf if upper is None else upper).rename("upper limit"),
    )


def _parse_covariates(texts: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for text in texts:
        if not (match := NAMED.fullmatch(text)):
            raise InputError(f"Can't read --covariate {text}. Write it as ec50=drug.")
        found.setdefault(match[1], []).extend(split_commas([match[2]]))
    return found


def _read_covariate(cells: pd.Series, is_labels: bool) -> pd.Series:
    if not is_labels and _is_partly_numbers(cells):
        raise InputError(
            f"The covariate {cells.name} has both numbers and text. Correct it or, if they are "
            f"labels, add --labels {cells.name}."
        )
    return _order_labels(cells if is_labels else cells.mask(cells.isin(MISSING)))


def _order_labels(cells: pd.Series) -> pd.Series:
    """As written, but in the order of their numbers: 2 before 10, and S2 before S10."""

    def rank(label: str) -> tuple[float, str]:
        number = pd.to_numeric(label, errors="coerce")
        padded = re.sub(r"\d+", lambda digits: digits[0].zfill(30), label)
        return np.inf if pd.isna(number) else number, padded

    if cells.dtype.kind != "O":
        return cells
    levels = sorted(cells.dropna().unique(), key=lambda label: rank(str(label)))
    return cells.astype(pd.CategoricalDtype(levels))


def _is_amount(role: str, text: str) -> bool:
    return bool(_AMOUNT.fullmatch(text)) or (role == "trials" and text.isdecimal())


def find_spare_columns(table: pd.DataFrame, taken: list[Hashable], wanted: int) -> list[Hashable]:
    """Those that stand in for a missing -x and -y. Text, and then clock times, may be labels."""
    if not wanted:
        return []
    kinds = {
        name: "f" if _is_partly_numbers(cells) else cells.dtype.kind
        for name, cells in table.items()
        if name not in taken
        and cells.count()
        and cells.dtype.kind != "i"  # Integers number stacked tables, or mark censored cells.
    }
    for allowed in (set(kinds.values()), set("fMm"), set("fM")):
        if len(spare := [name for name in kinds if kinds[name] in allowed]) == wanted:
            return spare
    listed = ", ".join(map(repr, table))
    raise InputError(f"Choose the columns with -x and -y. The file has: {listed}.")


def _is_partly_numbers(cells: pd.Series) -> bool:
    """Such a column of text may be a damaged x or y, so it can't be passed over as labels."""
    if cells.dtype.kind != "O":
        return False
    return 0 < pd.to_numeric(cells, errors="coerce").count() < cells.count()


def _choose_rows(table: pd.DataFrame, rows: str | None) -> pd.DataFrame:
    table = table.rename_axis("data row")
    if rows is None:
        return table
    match = re.fullmatch(r"(-?\d{1,12})?:(-?\d{1,12})?", rows)
    chosen = table.iloc[slice(*(end and int(end) for end in match.groups()))] if match else ()
    if not len(chosen):
        raise InputError(
            f"--rows {rows} chooses none of the {len(table)} rows. Give a range such as 0:19."
        )
    return chosen


def split_commas(texts: Texts) -> list[str]:
    """Those in a formula's parentheses stay."""
    parts: list[str] = []
    for text in texts or ():
        depth = 0
        for piece in text.split(","):
            parts.append(f"{parts.pop()},{piece}" if depth > 0 else piece)
            depth += piece.count("(") - piece.count(")")
    return [part.strip() for part in parts]


def _parse_assignments(
    flag: str, texts: list[str], read: Callable[[str], T], example: str
) -> dict[str, T] | None:
    found: dict[str, T] = {}
    for text in texts:
        try:
            name, value = map(str.strip, text.split("=", 1))
            wanted = read(value)
        except ValueError:
            raise InputError(f"Can't read {flag} {text}. Write it as {example}.") from None
        if name in found and found[name] != wanted:
            raise InputError(f"{flag} has {name} twice. Give it once.")
        found[name] = wanted
    return found or None


def _parse_limits(text: str) -> tuple[float | None, float | None]:
    lower, upper = (float(side) if side.strip() else None for side in text.split(":"))
    return lower, upper


def _parse_prior(text: str) -> tuple[float, float]:
    mean, sd = map(float, re.split(r"[,:±]|\+/?-", text.strip("()")))
    return mean, sd
