"""Printing a result, and writing it to the files that a request names."""

import io
import json
import math
import os
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxfit.cli.options import Request
from jaxfit.errors import InputError
from jaxfit.files.output import write_atomically, write_table
from jaxfit.results.fit import FitResult

_SUFFIXES = {"--plot": (".png", ".svg", ".pdf"), "--out": (".csv", ".tsv", ".xlsx")}


def check_paths(source: str, outputs: dict[str, str | None]) -> None:
    """Refuse, before any work, a path that can't be written or would overwrite the input."""
    paths = {flag: Path(path).expanduser() for flag, path in outputs.items() if path is not None}
    inputs = {"the input file": Path("/dev/stdin" if source == "-" else source).expanduser()}
    for (first, one), (second, other) in combinations({**inputs, **paths}.items(), 2):
        linked = one.exists() and other.exists() and one.samefile(other)
        if linked or os.path.realpath(one) == os.path.realpath(other):
            raise InputError(f"{second} {other} would overwrite {first}. Choose another path.")
    for flag, path in paths.items():
        if path.suffix.lower() not in _SUFFIXES.get(flag, [path.suffix.lower()]):
            raise InputError(f"{flag} {path} must end in one of: {', '.join(_SUFFIXES[flag])}.")
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(
                f"Can't write {flag} {path}. Give a file's name in a folder that exists."
            )


def print_json(document: Any) -> None:
    """Strict JSON has no infinity or NaN, so those are null."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, dict):
            return {str(name): plain(part) for name, part in value.items()}
        if isinstance(value, list):
            return [plain(part) for part in value]
        return (
            None
            if value is pd.NA or (isinstance(value, float) and not math.isfinite(value))
            else value
        )

    print(json.dumps(plain(document), indent=2, default=str))


def fit_document(result: FitResult) -> dict[str, Any]:
    names = "equation params stderr cov success status message solver n_steps "
    names += "rss rmse r2 aic aicc bic dof n_points n_omitted"
    origins = {axis.label: axis.unit for axis in result._fit.setup.layout.x if axis.unit}
    return {
        "model": result.model.equation,
        **{name: getattr(result, name) for name in names.split()},
        "flags": sorted(result.flags),
        "units": origins,
    }


def deliver(
    request: Request, result: Any, table: Any, document: Any, best: FitResult | None
) -> None:
    """`table` and `document` make the result's DataFrame and JSON, if those are wanted."""
    if request.json:
        print_json(document())
    else:
        print(result)
        if best is not None and best is not result and best.n_omitted:
            print(f"{best.n_omitted} rows were omitted for empty cells.")
    if request.out:
        write_table(table(), request.out)
    if request.save and best is not None:
        best.save(request.save)
    if request.plot or request.report:
        from jaxfit.cli.report import figure_of, page

        if request.plot:
            picture = io.BytesIO()
            figure_of(result, request).savefig(
                picture, format=Path(request.plot).suffix[1:].lower(), dpi=200
            )
            write_atomically(request.plot, picture.getvalue())
        if request.report:
            write_atomically(
                request.report, page(request, result, table(), best).encode(errors="replace")
            )
