"""`discover`."""

import warnings
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Unpack

import numpy as np

from jaxfit.api.arguments import Columns, FitArguments, ModelLike, spell_out
from jaxfit.api.compare import fit_entrant, label_each, label_model, rank_rows
from jaxfit.data.curves import Curves
from jaxfit.discovery import length, notation
from jaxfit.discovery.forms import PREDICTORS
from jaxfit.discovery.sample import SearchedRows
from jaxfit.discovery.search import count_fits, search
from jaxfit.errors import FitWarning, InputError
from jaxfit.models import Model, as_model
from jaxfit.models.definitions import predictors_of
from jaxfit.pipeline.groups import read_groups
from jaxfit.pipeline.plan import Request
from jaxfit.pipeline.single import read_rows
from jaxfit.results.discovery import Discovery
from jaxfit.runtime.threads import cores, in_threads, one_blas_thread, progress_bar
from jaxfit.tracing.forms import Form

if TYPE_CHECKING:
    import pandas as pd

_FEWEST_ROWS = 4
_LEAST_EFFORT, _MOST_EFFORT = 0.1, 30
_SAME_BIC = 1e-3  # within which two fits with as many constants are of one form
_ON_PARAMETERS = ("p0", "bounds", "fixed", "tied", "priors", "log", "covariates")


@spell_out(*_ON_PARAMETERS)
def discover(
    x: Columns,
    y: Columns,
    *,
    by: Columns | None = None,
    include: Iterable[ModelLike] | Mapping[str, ModelLike] | None = None,
    effort: float = 1,
    progress: bool | None = None,
    **arguments: Unpack[FitArguments],
) -> Discovery:
    """Find equations for y in one to three predictors. The other arguments are those of `fit`.

    Args:
        by: Groups, as in `fit_groups`. One form then serves them all, each with its own constants.
        include: Models of your own to rank with the rest, as a list or a dict by label.
        effort: From 0.1 to 30. The time grows about in proportion.
        progress: Turns the progress bar on or off.

    Example:
        >>> radii = [0.39, 0.72, 1, 1.52, 5.2, 9.54, 19.2, 30.1]
        >>> years = [0.24, 0.62, 1, 1.88, 11.9, 29.5, 84, 165]
        >>> discover(radii, years, noise="relative").best_label
        'a*x**(3/2)'
    """
    for name in (name for name in _ON_PARAMETERS if arguments.get(name) is not None):
        raise InputError(f"{name}= needs known parameters. Find a form first, and then fit it.")
    if not isinstance(effort, Real) or not _LEAST_EFFORT <= effort <= _MOST_EFFORT:
        raise InputError(f"effort must be from {_LEAST_EFFORT} to {_MOST_EFFORT}, not {effort!r}.")
    request = Request.of(None, x, y, arguments)
    curves, rows = _read(request, by, arguments.get("seed", 0))
    form, given = curves.layout.form, label_each(() if include is None else include, label_model)
    own = {label: as_model(model).for_form(form) for label, model in given.items()}

    with one_blas_thread, progress_bar(count_fits(effort, len(curves.x)), progress) as advance:
        candidates = search(rows, effort, advance)
    requests, symbols = {}, {}
    for candidate in candidates:
        text, values = notation.write(candidate.form, form.names, rows.origins)
        p0 = {name: each[0] if by is None else rows.by_group(each) for name, each in values.items()}
        requests[text] = request.but(model=text, parameters=request.parameters._replace(p0=p0))
        symbols[text] = length.size_of(text), candidate.cost
    for label, model in own.items():
        requests[label], symbols[label] = request.but(model=model), _measure(model, form)

    attempts = in_threads(lambda each: fit_entrant(each, by), requests.values(), cores())
    results, entries = (
        dict(zip(requests, part, strict=True)) for part in zip(*attempts, strict=True)
    )
    table = rank_rows(entries).drop(columns="cv_rmse")
    table[["size", "cost"]] = [symbols[label] for label in table.index]
    table = _rank_by_length(_merge_equivalents(table, list(own)), list(own), rows, by is not None)
    if not table["success"].iloc[0]:
        message = f"The best form's fit isn't sound. {table['message'].iloc[0]}"
        warnings.warn(message, FitWarning, stacklevel=2)
    return Discovery(table, {k: results[k] for k in table.index if results[k] is not None})


def _read(request: Request, by: Columns | None, seed: int) -> tuple[Curves, SearchedRows]:
    if by is None:
        curves, data = read_rows(request)
        members, names = [np.arange(data.count[0])], ["The table"]
    else:
        curves, groups = read_groups(request, by)
        data, members = groups.table, np.split(groups.order, groups.sizes.cumsum()[:-1])
        names = (f"The group {key!r}" for key in groups.keys)
    if len(curves.x) > len(PREDICTORS):
        raise InputError(
            f"discover takes one to three predictors, and x has {len(curves.x)}. Leave some out, "
            "or combine them into ratios with no units."
        )
    if curves.layout.outputs.count > 1:
        raise InputError("discover takes one real y. Search for each output or part by itself.")
    if curves.covariance is not None:
        raise InputError("discover takes sigma as standard deviations, not as a covariance matrix.")
    live = data.live()[0]
    members = [rows[live[rows]] for rows in members]
    for name, rows in zip(names, members, strict=True):
        if len(rows) < _FEWEST_ROWS:
            raise InputError(
                f"{name} has {len(rows)} usable rows, and a form needs {_FEWEST_ROWS} to be told "
                f"from others. {'Add rows' if by is None else 'Leave the group out'}."
            )
    for axis, column in zip(curves.layout.x, data.x[0], strict=True):
        if np.ptp(column[live]) == 0:
            raise InputError(f"{axis.label} has only one value, so nothing shows how y follows it.")
    return curves, SearchedRows(data, request.options.likelihood, members, seed)


def _measure(model: Model, form: Form) -> tuple[float, float]:
    """The size of a user's model, and the cost of its symbols."""
    if model.formula is None:
        return np.nan, length.typical_cost(len(model.param_names))
    text = model.formula.text.replace("^", "**")
    return length.size_of(text), length.cost_of(text, tuple(predictors_of(model.formula, form)))


def _merge_equivalents(table: "pd.DataFrame", own: list[str]) -> "pd.DataFrame":
    """A form stands once, at its least cost, and under the user's label if it has one."""
    for label in [*own, *table["cost"].sort_values().index]:
        if label in table.index:
            is_same = abs(table["bic"] - table["bic"][label]) < _SAME_BIC
            is_same &= table["n_params"] == table["n_params"][label]
            table.loc[label, "cost"] = table["cost"][is_same].min()
            table = table.drop(table.index[is_same].difference([label, *own]))
    return table


def _rank_by_length(
    table: "pd.DataFrame", own: list[str], rows: SearchedRows, has_groups: bool
) -> "pd.DataFrame":
    """Without the found forms that failed, unless all did."""
    n_estimated = table["n_params"].to_numpy(float) + (not rows.likelihood.known_variance)
    lengths = table["bic"] / 2 + length.few_rows_cost(n_estimated, rows.n_rows) + table.pop("cost")
    # One group's failure, as where it has no signal, doesn't rule out a form for all the others.
    is_ranked = lengths.notna() if has_groups else table["success"]
    gaps = (lengths - lengths[is_ranked].min()).where(is_ranked)
    odds = np.exp(-gaps).fillna(0)
    table = table.assign(
        size=table["size"].astype("Int64"),
        description_length=lengths,
        delta_length=gaps,
        weight=odds / (odds.sum() or np.nan),
    )
    first = ["size", "n_params", "description_length", "delta_length", "weight"]
    is_listed = is_ranked | table.index.isin(own) | (not is_ranked.any())
    table = table.loc[is_listed, [*first, *table.columns.drop(first)]]
    return table.sort_values(["delta_length", "description_length"])
