"""Printing a result, and writing it to the files that were named."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jaxfit.cli.options import Invocation
from jaxfit.errors import InputError, printable
from jaxfit.files.output import write_atomically, write_table

if TYPE_CHECKING:
    from jaxfit.cli.findings import Fitted
    from jaxfit.results.comparison import Comparison

_SUFFIXES = {"--plot": (".png", ".svg", ".pdf"), "--out": (".csv", ".tsv", ".xlsx")}
_OF_DATA = (*_SUFFIXES["--out"], ".xls", ".ods", ".dat", ".parquet", ".npy", ".gz")


def check_paths(source: str, **outputs: str | None) -> None:
    """Refuse, before any work, a path that can't be written or whose file would be missed."""
    paths = {f"--{k}": os.path.expanduser(path) for k, path in outputs.items() if path is not None}
    read = "/dev/stdin" if source == "-" else os.path.expanduser(source)
    for (first, one), (second, other) in combinations({"the input file": read, **paths}.items(), 2):
        linked = os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other)
        if linked or os.path.realpath(one) == os.path.realpath(other):
            raise InputError(f"{second} {other} would overwrite {first}. Choose another path.")
    for flag, path in paths.items():
        _check_path(flag, path)


def _check_path(flag: str, path: str) -> None:
    suffix, exists, folder = Path(path).suffix.lower(), os.path.exists(path), Path(path).parent
    if path.startswith("-"):
        raise InputError(f"{flag} needs a file's name, not {path}.")
    if suffix not in _SUFFIXES.get(flag, [suffix]):
        raise InputError(f"{flag} {path} must end in one of: {', '.join(_SUFFIXES[flag])}.")
    if exists and flag != "--out" and suffix in _OF_DATA:
        raise InputError(f"{flag} {path} would overwrite a table. Choose another path.")
    if not path or os.path.isdir(path) or not os.path.isdir(folder):
        raise InputError(f"Can't write {flag} {path}. Give a file's name in a folder that exists.")
    if not os.access(folder, os.W_OK) or (exists and not os.access(path, os.W_OK)):
        raise InputError(f"Can't write {flag} {path}, which is read-only. Choose another path.")


def deliver(asked: Invocation, result: "Fitted | Comparison") -> int:
    """Gives the exit status."""
    from jaxfit.cli.findings import Findings, OneFit, is_doubtful  # Bad paths don't load JAX.

    findings = Findings(asked, result)

    def save(path: str) -> None:
        if isinstance(findings.best, OneFit):
            findings.best.save(path)
        else:
            print(f"jaxfit: No fit is sound, so {printable(path)} is unwritten.", file=sys.stderr)

    def plot(path: str) -> None:
        write_atomically(path, findings.draw(result, Path(path).suffix[1:].lower(), dpi=200))

    def report(path: str) -> None:
        from jaxfit.cli.report import render_page

        write_atomically(path, render_page(findings).encode(errors="replace"))

    writers = [
        (asked.out, lambda path: write_table(findings.to_frame(), path)),
        (asked.save, save),
        (asked.plot, plot),
        (asked.report, report),
    ]
    write_and_print(writers, to_json(findings.to_document()) if asked.json else str(findings))
    return int(is_doubtful(result))


def write_and_print(writers: Iterable[tuple[str | None, Callable[[str], None]]], text: str) -> None:
    """One failure costs no other output. Files come first, as a closed pipe ends the program."""
    failures = []
    for path, write in writers:
        try:
            if path:
                write(path)
        except InputError as error:
            failures.append(
                f"{error}" if f"{path}" in str(error) else f"Can't make {path}. {error}"
            )
        except Exception as error:  # such as Matplotlib's, for values that an axis can't show
            failures.append(f"Can't make {path} ({type(error).__name__}: {error}).")
    print(text)
    if failures:
        raise InputError(" ".join(failures))


def to_json(document: object) -> str:
    return json.dumps(_to_plain(document), indent=2, default=str)


def _to_plain(value: object) -> object:
    """Strict JSON has no infinity or NaN, so those are null."""
    if isinstance(value, np.ndarray | np.generic):
        value = np.asarray(value).tolist()
    if isinstance(value, dict):
        return {str(name): _to_plain(part) for name, part in value.items()}
    if isinstance(value, list):
        return [_to_plain(part) for part in value]
    undefined = isinstance(value, float) and not math.isfinite(value)
    return None if undefined or value is pd.NA or value is pd.NaT else value
