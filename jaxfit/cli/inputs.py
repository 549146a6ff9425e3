"""From a request's text and file to the arguments of a fit."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import pandas as pd
from platformdirs import user_cache_path

from jaxfit.cli.options import Request
from jaxfit.errors import InputError
from jaxfit.files.table import find_column, read_table

_NAMED = re.compile(r"([^\W\d]\w*)=(.+)")
_AMOUNT = re.compile(r"(\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+")


def use_compile_cache() -> None:
    """JAX compiles afresh if it can't read or write an entry, so the folder may be in any state."""
    folder = os.environ.get("JAXFIT_CACHE", user_cache_path("jaxfit"))
    if folder:
        try:
            Path(folder).mkdir(0o700, parents=True, exist_ok=True)
        except OSError:
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def fit_arguments(request: Request, by: list[str]) -> tuple[dict[str, Any], list]:
    """The keyword arguments that all fitting calls take, and the columns to group by."""
    predictors = [
        match.groups() if (match := _NAMED.fullmatch(text)) else (None, text)
        for text in request.x or ()
    ]
    spreads = {"sigma": request.sigma, "x_sigma": request.x_sigma}
    spread_columns = [text for text in spreads.values() if text and not _AMOUNT.fullmatch(text)]
    named = (
        [column for _, column in predictors] + ([request.y] if request.y else []) + spread_columns
    )
    table = read_table(
        request.file,
        columns=named if predictors and request.y else None,
        labels=by,
        na_values=request.na or (),
        **{
            name: getattr(request, name)
            for name in (
                "decimal",
                "dayfirst",
                "encoding",
                "sep",
                "sheet",
                "header_line",
                "skip_footer",
            )
        },
    )
    keys = [find_column(table, name) for name in by]
    taken = [*keys, *(find_column(table, name) for name in named)]
    spare = [name for name in table if name not in taken]
    if len(spare) > (wanted := (not predictors) + (not request.y)):
        spare = [name for name in spare if table[name].dtype.kind in "fMm"]
    if wanted and len(spare) != wanted:
        raise InputError(
            f"Choose the columns with -x and -y. The file has: {', '.join(map(repr, table))}."
        )
    table, units = _chosen_rows(table, request.rows), table.attrs["units"]

    def column(key: Any) -> pd.Series:
        name = find_column(table, key)
        return table[name].rename(f"{name} ({units[name]})" if units.get(name) else name)

    x = {
        name or find_column(table, key): column(key)
        for name, key in predictors or [(None, spare[0])]
    }
    arguments = {"x": x, "y": column(request.y or spare[-1]), "nan_policy": "omit"}
    arguments |= {
        role: column(text) if text in spread_columns else float(text)
        for role, text in spreads.items()
        if text
    }
    arguments |= {
        name: getattr(request, name) for name in ("absolute_sigma", "loss", "max_steps", "seed")
    }
    arguments["p0"] = _assignments("--p0", request.p0, float, "a=1.5")
    arguments["fixed"] = _assignments("--fixed", request.fixed, float, "c=0")
    arguments["bounds"] = _assignments("--bounds", request.bounds, _limits, "b=0:5")
    return arguments, table[keys]


def _chosen_rows(table: pd.DataFrame, rows: str | None) -> pd.DataFrame:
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


def split_commas(texts: list[str] | None) -> list[str]:
    return [part.strip() for text in texts or () for part in text.split(",")]


def _assignments(flag: str, texts: list[str] | None, read: Callable, example: str) -> dict | None:
    pairs = [part.partition("=")[::2] for part in split_commas(texts)]
    try:
        return {name.strip(): read(value) for name, value in pairs} or None
    except ValueError:
        raise InputError(
            f"Can't read {flag} {' '.join(texts or ())}. Write it as {example}."
        ) from None


def _limits(text: str) -> tuple[float | None, float | None]:
    lower, upper = (float(side) if side.strip() else None for side in text.split(":"))
    return lower, upper
