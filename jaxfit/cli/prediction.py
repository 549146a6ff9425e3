"""The table that `jaxfit predict` prints."""

from typing import Any

import numpy as np
import pandas as pd

from jaxfit.cli.outputs import print_json
from jaxfit.errors import InputError, printable
from jaxfit.files.output import write_table
from jaxfit.results.fit import FitResult


def print_predictions(
    result: FitResult, values: list[str], band: dict[str, Any], json: bool, out: str | None
) -> None:
    layout = result._fit.setup.layout
    try:
        columns = zip(
            layout.form.names,
            layout.x,
            zip(*(text.split(",") for text in values), strict=True),
            strict=True,
        )
        x = {
            name: np.array(texts, "M8[s]" if axis.origin else float)
            for name, axis, texts in columns
        }
    except ValueError:
        example = ",".join("2024-04-03" if axis.origin else "1.5" for axis in layout.x)
        raise InputError(
            f"Can't read the values. Give each as {','.join(layout.form.names)}, such as {example}."
        ) from None
    lower, upper = result.band(x, **band)
    found = {"predicted": result.predict(x), "lower": lower, "upper": upper}
    table = pd.concat([pd.DataFrame(x), pd.DataFrame(found)], axis=1)
    if json:
        print_json({"x": x if len(x) > 1 else next(iter(x.values())), **found, **band})
    else:
        print(table.rename(columns=printable).to_string(index=False, float_format="{:.9g}".format))
    if out:
        write_table(table, out)
