"""`compare_models`."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from jaxfit.api.arguments import Columns, FitArguments, ModelLike, spell_out
from jaxfit.api.many import fit_request
from jaxfit.data.predictors import Layout
from jaxfit.errors import FitWarning, InputError, ModelError, require_count, unknown
from jaxfit.inference import comparison
from jaxfit.inference.wording import tally_doubts
from jaxfit.models import as_model
from jaxfit.pipeline.fits import Flag, flag_names
from jaxfit.pipeline.plan import Request
from jaxfit.pipeline.single import fit_one, plan_one, read_rows
from jaxfit.results.comparison import ModelComparison
from jaxfit.results.fit import FitResult
from jaxfit.results.groups import GroupResult
from jaxfit.runtime.threads import cores, in_threads

if TYPE_CHECKING:
    import pandas as pd

_Row = dict[str, object]
_COLUMNS = ["aicc", "delta_aicc", "weight", "bic", "rmse", "r2", "cv_rmse", "n_params"]
_COLUMNS += ["success", "flags", "message"]


@spell_out()
def compare_models(
    models: Iterable[ModelLike] | Mapping[str, ModelLike] | None,
    x: Columns,
    y: Columns,
    *,
    by: Columns | None = None,
    shared: str | Sequence[str] | Sequence[Sequence[str]] = (),
    folds: int = 10,
    **arguments: Unpack[FitArguments],
) -> ModelComparison:
    """Fit several models to the same rows, and rank them. The other arguments are those of `fit`.

    A name in `p0`, `bounds`, `fixed`, `tied`, `priors`, `log`, `covariates` or `shared` applies
    wherever a model has it.

    Args:
        models: A list, a dict by label, or None for the built-ins that suit the data.
        by: Groups, as in `fit_groups`. Each model is then ranked over all of them together.
        shared: The parameters that the groups share. A list of lists ranks each choice, so
            `[[], ["b"]]` tries each model with and without a shared b.
        noise: A list ranks each model under each noise model.
        folds: For the cross-validation.

    Example:
        >>> x = [1, 2, 3, 4, 5, 6]
        >>> compare_models(["linear", "power_law"], x, [1.1, 3.9, 9.2, 16, 24.8, 36]).best_label
        'power_law'
    """
    noise = arguments.get("noise", "constant")
    require_count("folds", folds, 2)
    noises: list[str] = [noise] if isinstance(noise, str) else list(noise)
    requests = {kind: Request.of(None, x, y, arguments | {"noise": kind}) for kind in noises}
    if not requests:
        raise InputError("noise= is empty. Name at least one noise model.")
    if shared and by is None:
        raise InputError("shared= needs groups. Name them with by=.")
    # Bad data are an error, unless they are so only for some of the noise models.
    plain = (
        requests[noises[0]]
        if len(requests) == 1
        else Request.of(None, x, y, arguments | {"noise": "constant"})
    )
    curves, table = read_rows(plain)
    if models is None:
        models = comparison.suitable_models(table.but(y=plain.options.likelihood.decode(table.y)))
    candidates = _list_candidates(
        label_each(models, label_model), requests, _list_choices(shared), curves.layout
    )

    def attempt(candidate: _Candidate) -> tuple[FitResult | GroupResult | None, _Row]:
        if candidate.error:
            return None, _describe_failure(candidate.error)
        return fit_entrant(candidate.request, by, candidate.shared, folds)

    results, rows = zip(*in_threads(attempt, candidates.values(), cores()), strict=True)
    ranking = rank_rows(dict(zip(candidates, rows, strict=True)))
    if not ranking["success"].any():
        warnings.warn(
            "No model gave a sound fit. See the table's messages.", FitWarning, stacklevel=2
        )
    fitted = {label: r for label, r in zip(candidates, results, strict=True) if r is not None}
    return ModelComparison(ranking if by is None else ranking.drop(columns="cv_rmse"), fitted)


@dataclass(frozen=True)
class _Candidate:
    request: Request
    shared: tuple[str, ...] = ()
    error: ModelError | None = None


def _list_choices(shared: str | Sequence[str] | Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    shared = [shared] if isinstance(shared, str) else list(shared or ())
    if all(isinstance(name, str) for name in shared):
        return [tuple(map(str, shared))]
    return [(choice,) if isinstance(choice, str) else tuple(choice) for choice in shared]


def _list_candidates(
    models: dict[str, ModelLike],
    requests: Mapping[str, Request],
    choices: list[tuple[str, ...]],
    layout: Layout,
) -> dict[str, _Candidate]:
    """Each model, under each noise model and each choice of shared parameters that it has."""
    if not models:
        raise InputError(
            "There are no models to compare. List some, or pass None for the built-ins."
        )
    candidates, used = {}, set()
    for label, model in models.items():
        for kind, request in requests.items():
            notes = [kind] * (len(requests) > 1)
            try:
                own, names = request.for_model(as_model(model), layout)
            except ModelError as error:
                candidates[_with_notes(label, notes)] = _Candidate(request, error=error)
                continue
            used |= {*names, *own.mentioned}
            for choice in choices:
                shared = tuple(name for name in choice if name in names)
                sharing = [f"shared {', '.join(shared)}"] * bool(shared and len(choices) > 1)
                candidates[_with_notes(label, notes + sharing)] = _Candidate(own, shared)
    for name in {*request.mentioned, *(name for choice in choices for name in choice)} - used:
        raise unknown("parameter", name, sorted(used))
    return candidates


def _with_notes(label: str, notes: Sequence[str]) -> str:
    return f"{label} ({'; '.join(notes)})" if notes else label


def fit_entrant(
    request: Request, by: Columns | None, shared: Sequence[str] = (), folds: int | None = None
) -> tuple[FitResult | GroupResult | None, _Row]:
    """The result, or None if the model can't be fitted, and its row of a ranking."""
    try:
        return _score_curve(request, folds) if by is None else _score_groups(request, by, shared)
    except (InputError, ModelError) as error:
        return None, _describe_failure(error)


def _describe_failure(error: Exception) -> _Row:
    return {"success": False, "flags": "", "message": str(error)}


def _score_curve(request: Request, folds: int | None) -> tuple[FitResult, _Row]:
    task, rows = plan_one(request)
    result = FitResult(fit_one(task, rows), rows)
    row = {
        name: getattr(result, name) for name in ("aicc", "bic", "rmse", "r2", "success", "message")
    }
    row["flags"] = " ".join(flag_names(int(result._lanes.flags[0])))
    row["n_params"] = result.n_points - result.dof
    if folds and result.success:
        row["cv_rmse"] = comparison.cross_validated_rmse(result._fit, folds)
    return result, row


def _score_groups(request: Request, by: Columns, shared: Sequence[str]) -> tuple[GroupResult, _Row]:
    result = fit_request(request, by, shared)
    whole, sound = result._whole_criteria, bool(result.success.all())
    estimated = not request.options.likelihood.known_variance
    return result, {
        "aicc": float(whole.aicc[0]),
        "bic": float(whole.bic[0]),
        "rmse": (result.total_rss / whole.n_points[0]) ** 0.5,
        "r2": 1 - result.total_rss / np.nansum(result._estimates.total),
        "n_params": round(whole.n_parameters[0]) - estimated,
        "success": sound,  # Otherwise the models would be ranked on different rows.
        "flags": " ".join(flag_names(_common_flags(result._lanes.flags))),
        "message": " ".join([result._verdict(), *tally_doubts(result._lanes.flags)]),
    }


def _common_flags(flags: np.ndarray) -> int:
    """Those that too many groups have to be chance, which gives a doubt to about 1 in 100."""
    by_chance = 0.01 * flags.size + 3 * (0.01 * flags.size) ** 0.5
    return sum(flag.value for flag in Flag if np.count_nonzero(flags & flag.value) > by_chance)


def rank_rows(rows: dict[str, _Row]) -> "pd.DataFrame":
    import pandas as pd

    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="model"), _COLUMNS)
    table = table.sort_values(["success", "aicc", "bic"], ascending=[False, True, True])
    table["delta_aicc"] = table["aicc"] - table["aicc"].iloc[0]
    likelihood = np.exp(-table["delta_aicc"].where(table["success"], np.inf) / 2)
    table["weight"] = likelihood / (likelihood.sum() or np.nan)
    return table


def label_each(items: Any, label_of: Callable[[Any], str]) -> dict[str, Any]:
    """A mapping as it is, or a list by label, with repeats numbered."""
    if isinstance(items, Mapping):
        return dict(items)
    by_label: dict[str, Any] = {}
    is_list = (
        isinstance(items, Iterable) and not isinstance(items, str) and not hasattr(items, "init")
    )
    for item in items if is_list else [items]:
        label, number = label_of(item), 1
        while (numbered := label if number == 1 else f"{label} ({number})") in by_label:
            number += 1
        by_label[numbered] = item
    return by_label


def label_model(model: ModelLike) -> str:
    if isinstance(model, str):
        return model
    return str(
        getattr(model, "name", None)
        or getattr(getattr(model, "func", model), "__name__", type(model).__name__)
    )
