"""Refusing, before any work, a path that can't be written or whose file would be missed."""

import os
from itertools import combinations
from pathlib import Path

from jaxfit.errors import InputError

_SUFFIXES = {"--plot": (".png", ".svg", ".pdf"), "--out": (".csv", ".tsv", ".xlsx")}
_OF_DATA = (*_SUFFIXES["--out"], ".xls", ".ods", ".dat", ".parquet", ".npy", ".gz")


def check_paths(source: str, outputs: dict[str, str | None]) -> None:
    given = {flag: path for flag, path in outputs.items() if path is not None}
    paths = {flag: os.path.expanduser(path) for flag, path in given.items()}
    read = "/dev/stdin" if source == "-" else os.path.expanduser(source)
    for (first, one), (second, other) in combinations({"the input file": read, **paths}.items(), 2):
        linked = os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other)
        if linked or os.path.realpath(one) == os.path.realpath(other):
            raise InputError(f"{second} {other} would overwrite {first}. Choose another path.")
    for flag, path in paths.items():
        _check(flag, path)


def _check(flag: str, path: str) -> None:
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
