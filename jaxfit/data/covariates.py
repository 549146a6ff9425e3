"""The columns that parameters depend on. Each becomes one more predictor."""

import numpy as np

from jaxfit.data.columns import NamedColumn, as_predictor, is_pandas
from jaxfit.data.times import Axis, number_levels
from jaxfit.data.units import find_unit
from jaxfit.errors import InputError

_MOST_LEVELS = 200  # each is a parameter; more are groups, with shared or random parameters


def encode_covariate(column: NamedColumn, used: np.ndarray | None) -> tuple[NamedColumn, Axis]:
    """As numbers. Labels are numbered in order: that of their categories, or else sorted.

    `used` marks the rows that have a y, if that is known. A level that is in none is left out.
    """
    import pandas as pd

    values, name = column.values, column.label
    axis = Axis(name, given_unit=find_unit(values))
    if np.shape(used) != np.shape(values):
        used = np.ones(np.shape(values), bool)
    cells = (
        values if is_pandas(values) else pd.Series(np.ravel(column.in_unit(axis.given_unit).values))
    )
    if pd.api.types.infer_dtype(cells) in ("string", "categorical"):
        seen = pd.Categorical(cells[np.ravel(used)]).remove_unused_categories().categories
        axis = axis.but(levels=tuple(map(str, seen)))
        numbers = number_levels(cells, axis).reshape(np.shape(values))
        numbers[numbers < 0] = 0
    else:
        numbers, axis = as_predictor(values, axis)
    if len(axis.levels) > _MOST_LEVELS:
        raise InputError(
            f"The covariate {name} has {len(axis.levels)} levels, and the most is {_MOST_LEVELS}. "
            "Convert it to numbers, or fit its levels as groups."
        )
    known = np.ma.filled(numbers, np.nan)[used]
    known = known[np.isfinite(known)]
    if not known.size or known.min() == known.max():
        raise InputError(
            f"The covariate {name} is {'constant' if known.size else 'missing in every row'}, so "
            "its effect can't be estimated. Leave it out."
        )
    return NamedColumn(
        pd.Series(numbers, values.index) if is_pandas(values) else numbers, name
    ), axis
