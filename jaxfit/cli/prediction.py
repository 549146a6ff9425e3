"""What `jaxfit predict` prints."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxfit.cli.outputs import to_json, write_and_print
from jaxfit.data.predictors import Layout
from jaxfit.data.times import Axis
from jaxfit.errors import InputError, printable
from jaxfit.files.output import write_table
from jaxfit.results.fit import FitResult


def deliver_predictions(
    result: FitResult, values: list[str], band: dict[str, Any], json: bool, out: str | None
) -> None:
    layout = result._fit.plan.layout
    x = _parse_points(layout, values)
    lower, upper = result.band(x, **band)
    curves = {"predicted": result.predict(x), "lower": lower, "upper": upper}
    found = {
        name + suffix: column
        for name, curve in curves.items()
        for suffix, column in _split_columns(layout, curve).items()
    }
    table = pd.concat([pd.DataFrame(x), pd.DataFrame(found)], axis=1)
    if json:
        given = {name: column.to_list() for name, column in x.items()}
        text = to_json({"x": given if len(x) > 1 else given.popitem()[1], **found, **band})
    else:
        text = table.rename(columns=printable).to_string(index=False, float_format="{:.9g}".format)
    write_and_print([(out, partial(write_table, table))], text)


def _parse_points(layout: Layout, values: list[str]) -> dict[str, pd.Series]:
    names = layout.form.names
    try:
        columns = zip(*(text.split(",") for text in values), strict=True)
        return {
            n: _parse_values(t, axis) for n, t, axis in zip(names, columns, layout.x, strict=True)
        }
    except ValueError:
        example = ",".join(
            "2024-04-03" if axis.origin else "1:30:00" if axis.seconds else "1.5"
            for axis in layout.x
        )
        raise InputError(
            f"Can't read the values. Give each as {','.join(names)}, such as {example}."
        ) from None


def _parse_values(texts: Sequence[str], axis: Axis) -> pd.Series:
    """On an axis of times, a plain number is in the axis's unit."""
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
