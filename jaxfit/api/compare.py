"""`compare_models`."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.analysis import comparison
from jaxfit.analysis.statistics import variance_is_known
from jaxfit.data.inputs import observations
from jaxfit.errors import FitWarning, InputError, ModelError, printable, unknown
from jaxfit.fitting.options import options_from, require_count
from jaxfit.fitting.single import fit_one, make_task
from jaxfit.models import as_model
from jaxfit.results.fit import FitResult, Immutable, as_html
from jaxfit.runtime.threads import cores, in_threads

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_CLOSE = 2.0  # a difference in AICc that the data can't be said to support


def labelled(items: Any, label_of: Any) -> dict[str, Any]:
    """A mapping as it is, or a list by label, with repeats numbered."""
    if isinstance(items, Mapping):
        return dict(items)
    by_label: dict[str, Any] = {}
    for item in (
        items
        if isinstance(items, Iterable) and not isinstance(items, str) and not hasattr(items, "init")
        else [items]
    ):
        label, number = label_of(item), 1
        while (numbered := label if number == 1 else f"{label} ({number})") in by_label:
            number += 1
        by_label[numbered] = item
    return by_label


class Comparison(Immutable):
    """A table with a row for each label, and the `FitResult` behind each row."""

    _table: "pd.DataFrame"
    _results: dict[str, FitResult]

    def __init__(self, table: "pd.DataFrame", results: dict[str, FitResult], **extras: Any) -> None:
        vars(self).update(_table=table, _results=results, **extras)

    @property
    def table(self) -> "pd.DataFrame":
        return self._table.copy()

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.index)

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, label: str) -> FitResult:
        if label not in self._table.index:
            raise unknown("label", label, self._table.index)
        if label not in self._results:
            raise InputError(f"{label} has no result: {self._table['message'][label]}")
        return self._results[label]

    def _notes(self) -> list[str]:
        return [
            f"{label}: {text}"
            for label, text in self._table["message"][~self._table["success"]].items()
        ]

    def __repr__(self) -> str:
        table = self._table.drop(columns="message").rename(index=printable)
        return "\n".join(
            [table.to_string(float_format="{:.5g}".format), "", *map(printable, self._notes())]
        ).rstrip()

    def _repr_html_(self) -> str:
        return as_html("", self._table.drop(columns="message"), self._notes())


class ModelComparison(Comparison):
    """Models ranked by AICc, best first. Those that failed come last."""

    @property
    def best_label(self) -> str:
        return self._table.index[0]

    @property
    def best(self) -> FitResult:
        return self[self.best_label]

    def f_test(self, first: str, second: str) -> comparison.FTest:
        """Test a model against one that contains it. A small `p_value` favours the larger."""
        simple, larger = sorted((self[first], self[second]), key=lambda result: -result.dof)
        options = larger._fit.task.options
        if options.loss not in ("squared", "poisson"):
            raise InputError("The F-test needs the squared or the Poisson loss.")
        if simple.dof == larger.dof or not comparison.is_nested(simple._fit, larger._fit):
            raise InputError(
                f"{first} and {second} are not nested, so the F-test doesn't apply. Use AICc."
            )
        costs = [float(result._fit.outcome.cost[0]) for result in (simple, larger)]
        return comparison.f_test(
            costs[0], simple.dof, costs[1], larger.dof, variance_is_known(options)
        )

    def _notes(self) -> list[str]:
        table = self._table
        leaders = list(map(str, table.index[table["success"] & ~(table["delta_aicc"] >= _CLOSE)]))
        if len(leaders) > 1:
            verdict = f"The data can't separate {', '.join(leaders[:-1])} and {leaders[-1]}: "
            verdict += f"they are within {_CLOSE:g} in AICc."
        else:
            verdict = (
                f"Best: {leaders[0]}, with an Akaike weight of {table['weight'].iloc[0]:.2f}."
                if leaders
                else "No model gave a sound fit."
            )
        return [verdict, *super()._notes()]

    def plot(self, ax: "Axes | None" = None, **options: Any) -> "Axes":
        """The data, with the leading models' curves."""
        from jaxfit.plots.comparisons import models

        return models(self, ax, **options)


def compare_models(
    models: Any,
    x: Any,
    y: Any,
    *,
    data: Any = None,
    sigma: Any = None,
    x_sigma: Any = None,
    p0: Any = None,
    bounds: Any = None,
    fixed: Any = None,
    folds: int = 10,
    **options: Any,
) -> ModelComparison:
    """Fit several models to the same rows, and rank them. It takes the keyword arguments of `fit`.

    `models` is a list, a dict by label, or None for the built-ins that suit the data. A name in
    `p0`, `bounds` or `fixed` applies to each model that has it. `folds` is for the cross-
    validation.
    """
    import pandas as pd

    checked = options_from(options)
    require_count("folds", folds, 2)
    observed = observations(x, y, data, sigma, x_sigma, checked)
    by_label = labelled(comparison.suitable_models(observed) if models is None else models, _label)
    if not by_label:
        raise InputError(
            "There are no models to compare. List some, or pass None for the built-ins."
        )
    used: set[str] = set()

    def attempt(model: Any) -> tuple[FitResult | None, dict[str, Any]]:
        try:
            model = as_model(model)
            used.update(names := model.names_for(observed.layout.form))
            start, limits, held = [
                {n: v for n, v in a.items() if n in names} or None if isinstance(a, Mapping) else a
                for a in (p0, bounds, fixed)
            ]
            result = FitResult(fit_one(make_task(model, observed, start, limits, held, checked)))
        except (InputError, ModelError) as error:
            return None, {"success": False, "message": str(error)}
        row = {
            name: getattr(result, name)
            for name in ("aicc", "bic", "rmse", "r2", "success", "message")
        }
        row |= {"n_params": result.n_points - result.dof}
        return result, {
            **row,
            "cv_rmse": comparison.cross_validated_rmse(result._fit, folds)
            if result.success
            else np.nan,
        }

    results, rows = zip(*in_threads(attempt, by_label.values(), cores()), strict=True)
    for name in {n for a in (p0, bounds, fixed) if isinstance(a, Mapping) for n in a} - used:
        raise unknown("parameter", name, sorted(used))
    columns = [
        "aicc",
        "delta_aicc",
        "weight",
        "bic",
        "rmse",
        "r2",
        "cv_rmse",
        "n_params",
        "success",
        "message",
    ]
    table = pd.DataFrame(list(rows), pd.Index(list(by_label), name="model"), columns)
    table = table.sort_values(["success", "aicc", "bic"], ascending=[False, True, True])
    table["delta_aicc"] = table["aicc"] - table["aicc"].iloc[0]
    likelihood = np.exp(-table["delta_aicc"].where(table["success"], np.inf) / 2)
    table["weight"] = likelihood / (likelihood.sum() or np.nan)
    if not table["success"].any():
        warnings.warn(
            "No model gave a sound fit. See the table's messages.", FitWarning, stacklevel=2
        )
    return ModelComparison(
        table, {label: r for label, r in zip(by_label, results, strict=True) if r is not None}
    )


def _label(model: Any) -> str:
    if isinstance(model, str):
        return model
    return str(
        getattr(model, "name", None)
        or getattr(getattr(model, "func", model), "__name__", type(model).__name__)
    )
