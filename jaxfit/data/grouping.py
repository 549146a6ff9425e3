"""Rows split into groups, and groups of like sizes packed side by side as lanes."""

from typing import Any, NamedTuple

import numpy as np

from jaxfit.backends.xla.lanes import explore
from jaxfit.backends.xla.plans import slab_size
from jaxfit.data.columns import look_up
from jaxfit.data.constraints import constraints
from jaxfit.data.curves import Setup
from jaxfit.data.inputs import observations, row_labels
from jaxfit.errors import InputError
from jaxfit.fitting.options import Options
from jaxfit.fitting.starts import first_start, with_solver
from jaxfit.fitting.verdict import free_parameters
from jaxfit.models import as_model
from jaxfit.problem.problem import Problem
from jaxfit.solvers.objective import Data, map_rows


class Groups(NamedTuple):
    setup: Setup
    keys: Any  # a pandas Index
    sizes: np.ndarray
    parts: list[tuple[np.ndarray, Problem]]  # group numbers, and those groups as lanes
    start: np.ndarray
    n_omitted: int

    def problem(self, number: int) -> Problem:
        numbers, part = next(pair for pair in self.parts if number in pair[0])
        return part.take(int((numbers == number).argmax()))

    def pooled_start(self) -> np.ndarray:
        """A start from the largest group, for when none can be fitted alone."""
        number = int(self.sizes.argmax())
        return first_start(self.problem(number), self.start[number][None], self.setup.options)[0][0]

    def cost_and_dof(self, theta: np.ndarray, chosen: np.ndarray) -> tuple[float, float]:
        """Of separate fits to the `chosen` groups. One too small to fit adds to neither."""
        cost = dof = 0.0
        for numbers, part in self.parts:
            lanes = np.flatnonzero(np.isin(numbers, chosen) & np.isfinite(theta[numbers]).all(1))
            if len(lanes):
                part = part.take(lanes)
                cost += explore(part, theta[numbers[lanes]], 0).cost.sum()
                dof += (part.data.count - free_parameters(part).sum(-1)).sum()
        return cost, dof


def groups_from(
    model: Any,
    x: Any,
    y: Any,
    by: Any,
    options: Options,
    table: Any,
    sigma: Any,
    x_sigma: Any,
    p0: Any,
    bounds: Any,
    fixed: Any,
) -> Groups:
    observed = observations(x, y, table, sigma, x_sigma, options)
    data, layout = observed.data, observed.layout
    if data.whiten is not None:
        raise InputError(
            "fit_groups takes sigma as standard deviations, not as a covariance matrix."
        )
    keys, codes = _keys(by, table, observed)
    codes = codes if observed.kept is None else codes[observed.kept]
    sizes, rows = np.bincount(codes, minlength=len(keys)), np.argsort(codes, kind="stable")
    firsts = np.minimum(np.cumsum(sizes) - sizes, len(rows) - 1)

    def bind(group: int) -> Any:
        own = rows[firsts[group] : firsts[group] + max(int(sizes[group]), 1)]
        return model.bind(layout.form, p0, data.x[:, own], (len(keys),))

    model = as_model(model)
    bound = bind(int(sizes.argmax()))
    start, lower, upper = constraints(bound, p0, bounds, fixed, (len(keys),))
    data = data._replace(lower=lower, upper=upper, scale=options.f_scale)
    whole = Problem(bound.curve, data, options.loss, options.dtype, options.device)
    options = with_solver(options, bound, whole)

    # Each capacity is a kernel to compile, so they lie far apart. Loops skip the padding.
    padded = bound.curve.pointwise or bound.curve.numerical
    capacities = (
        64 * 8 ** np.ceil(np.log2(np.maximum(sizes / 64, 1)) / 3).astype(int)
        if padded
        else np.maximum(sizes, 1)
    )
    parts = []
    for capacity in np.unique(capacities).tolist():
        alike = np.flatnonzero(capacities == capacity)
        alike = alike[np.argsort(sizes[alike], kind="stable")]
        most = min(
            slab_size(capacity, bound.parameters.size, options.device), max(len(alike) // 2, 2048)
        )
        for numbers in np.array_split(alike, -(-len(alike) // most)):
            width = capacity if len(alike) > 32 else max(sizes[numbers].max(), 2 * padded)
            offsets = np.minimum(np.arange(width), np.maximum(sizes[numbers, None] - 1, 0))
            own = _gathered(data, numbers, rows[firsts[numbers, None] + offsets])
            own = own._replace(count=sizes[numbers])
            parts.append(
                (
                    numbers,
                    whole._replace(
                        curve=bound.curve if padded else bind(int(numbers[0])).curve, data=own
                    ),
                )
            )
    start = np.broadcast_to(start, (len(keys), bound.parameters.size))
    return Groups(
        Setup(bound, layout, options, None), keys, sizes, parts, start, observed.n_omitted
    )


def _gathered(data: Data, numbers: np.ndarray, rows: np.ndarray) -> Data:
    """As lanes, with a row of `rows` for each of these groups."""
    if np.ndim(data.lower) > 1:
        data = data._replace(lower=data.lower[numbers], upper=data.upper[numbers])
    return map_rows(lambda a: np.moveaxis(a[..., rows], -2, 0), data)


def _keys(by: Any, table: Any, observed: Any) -> tuple[Any, np.ndarray]:
    """The distinct keys, in order, and the number of each row's."""
    import pandas as pd

    def column(key: Any) -> pd.DataFrame:
        labels = look_up(key, table, "by")
        frame = row_labels(labels, observed, "by")
        if isinstance(key, str) or list(frame.columns) == [0]:
            frame.columns = [key if isinstance(key, str) else "group"]
        return frame

    several = isinstance(by, list | tuple) and len(by) < observed.data.count + observed.n_omitted
    if several and not by:
        raise InputError("by= is empty. Name at least one column to group by.")
    frame = pd.concat(map(column, by if several else [by]), axis=1)
    if frame.columns.has_duplicates:
        raise InputError("The keys in by= need distinct names. Pass named columns, each once.")
    grouped = frame.groupby(list(frame.columns), dropna=False, observed=True)
    return grouped.size().index, grouped.ngroup().to_numpy()
