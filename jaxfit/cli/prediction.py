"""What `jaxfit predict` prints."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import jaxfit as jf
from jaxfit.cli.inputs import find_spare_columns, read_file
from jaxfit.cli.options import Query
from jaxfit.cli.outputs import check_paths, to_json, write_and_print
from jaxfit.data.predictors import Layout
from jaxfit.data.times import Axis
from jaxfit.errors import InputError, printable
from jaxfit.files.output import write_table
from jaxfit.files.table import find_column

Columns = dict[str, pd.Series]


def deliver_predictions(asked: Query) -> int:
    """Gives the exit status."""
    if bool(asked.values) == bool(asked.data):
        raise InputError("Give values after the saved fit, or else their table with --data.")
    for source in filter(None, (asked.result, asked.data)):
        check_paths(source, out=asked.out)
    result = jf.load(asked.result)
    if asked.invert and not isinstance(result, jf.FitResult):
        raise InputError("--invert needs one curve, and this is a fit with random effects.")
    layout, kind = (
        result._plan.layout,
        asked.band or ("prediction" if asked.invert else "confidence"),
    )
    band: dict[str, Any] = {"kind": kind, "level": 0.95 if asked.level is None else asked.level}
    band |= asked.pick("sigma trials") | {"method": asked.interval}
    axes = (
        {layout.y: Axis(layout.y)}
        if asked.invert
        else dict(zip(layout.form.names, layout.x, strict=False))
    )
    axes |= {axis.label: axis for axis in layout.covariates}
    table, given = (
        _read_points(asked, asked.data, axes)
        if asked.data
        else _parse_points(asked.values or [], axes)
    )

    if asked.invert and isinstance(result, jf.FitResult):
        found = _invert(result, given, band, asked.within)
    else:
        lower, upper = result.band(given, **band)
        curves = {"predicted": result.predict(given), "lower": lower, "upper": upper}
        found = {
            name + suffix: column
            for name, curve in curves.items()
            for suffix, column in _split_columns(layout, curve).items()
        }
    added = pd.DataFrame(found).rename(
        columns=lambda name: f"fit_{name}" if name in table else name
    )
    table = pd.concat([table, added], axis=1)
    if asked.json:
        lists = {name: column.to_list() for name, column in given.items()}
        inputs = {"y" if asked.invert else "x": lists if len(lists) > 1 else lists.popitem()[1]}
        text = to_json(inputs | {name: list(column) for name, column in found.items()} | band)
    else:
        shown = table.map(lambda cell: printable(cell) if isinstance(cell, str) else cell)
        text = shown.rename(columns=printable).to_string(index=False, float_format="{:.9g}".format)
        text += _describe_unknowns(found, band) if asked.invert else ""
    write_and_print([(asked.out, partial(write_table, table))], text)
    return int(not result.success)


def _invert(
    result: "jf.FitResult", given: Columns, band: dict[str, Any], within: str | None
) -> dict[str, np.ndarray]:
    layout = result._plan.layout
    ends = None if within is None else _parse_points(within.split(":"), {"x": layout.x[0]})[1]["x"]
    found = result.invert(
        given[layout.y], within=ends, covariates=given if layout.covariates else None, **band
    )
    return dict(zip(("value", "stderr", "lower", "upper", "extrapolated"), found, strict=True))


def _describe_unknowns(found: dict[str, np.ndarray], band: dict[str, Any]) -> str:
    note = f"\n\nEach value is an x, with {band['level'] * 100:g}% {band['kind']} limits."
    if lost := np.count_nonzero(pd.isna(found["value"])):
        note += f" There is none for {lost}, whose y is empty or off the curve."
    return note


def _read_points(asked: Query, path: str, axes: dict[str, Axis]) -> tuple[pd.DataFrame, Columns]:
    """The first column is the one that is named, or that has the fit's name, or the only one."""
    first, *others = axes
    labels = [name for name in others if axes[name].levels]
    numbers = (
        [asked.column, *(name for name in others if name not in labels)] if asked.column else None
    )
    table = read_file(asked, path, numbers, labels)
    given = {name: table[find_column(table, name)] for name in others}
    try:
        key = find_column(table, asked.column or first)
    except InputError:
        (key,) = find_spare_columns(table, [column.name for column in given.values()], 1)
    return table, {first: table[key], **given}


def _parse_points(values: list[str], axes: dict[str, Axis]) -> tuple[pd.DataFrame, Columns]:
    try:
        columns = zip(*(text.split(",") for text in values), strict=True)
        given = {n: _parse_values(texts, axes[n]) for n, texts in zip(axes, columns, strict=True)}
    except ValueError:
        example = ",".join(
            a.levels[0]
            if a.levels
            else "2024-04-03"
            if a.origin
            else "1:30:00"
            if a.seconds
            else "1.5"
            for a in axes.values()
        )
        raise InputError(
            f"Can't read the values. Give each as {','.join(axes)}, such as {example}."
        ) from None
    return pd.DataFrame(given), given


def _parse_values(texts: Sequence[str], axis: Axis) -> pd.Series:
    """On an axis of times, a plain number is in the axis's unit."""
    if axis.levels:
        return pd.Series(texts)
    with suppress(ValueError):
        return pd.Series(np.array(texts, float))
    if axis.origin:
        return pd.Series(pd.to_datetime(list(texts), format="ISO8601"))
    if axis.seconds and all(":" in text for text in texts):
        return pd.Series(pd.to_timedelta(list(texts)))
    raise ValueError


def _split_columns(layout: Layout, curve: np.ndarray) -> dict[str, np.ndarray]:
    """By suffix: one for each output, and for each part of a complex one."""
    outputs = curve.reshape(len(curve), -1).T
    names = layout.output_labels or range(1, len(outputs) + 1)
    suffixes = [f"_{name}" for name in names] if layout.outputs.shape else [""]
    parts = {"_real": np.real, "_imag": np.imag} if layout.outputs.is_complex else {"": np.real}
    return {
        suffix + name: part(output)
        for suffix, output in zip(suffixes, outputs, strict=True)
        for name, part in parts.items()
    }
