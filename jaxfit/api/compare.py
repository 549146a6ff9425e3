"""`compare_models`."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

import numpy as np
from numpy.typing import ArrayLike

from jaxfit.api.arguments import Columns, FitArguments, ModelLike, spell_out
from jaxfit.api.many import fit_request
from jaxfit.api.mixed import Random
from jaxfit.data.columns import are_names
from jaxfit.data.curves import Measurements, match_curves
from jaxfit.data.predictors import Layout
from jaxfit.data.reading import read
from jaxfit.data.xarrays import from_xarray, is_xarray
from jaxfit.errors import FitWarning, InputError, ModelError, require_count, unknown
from jaxfit.inference import comparison
from jaxfit.inference.wording import tally_doubts
from jaxfit.models import as_model
from jaxfit.pipeline.fits import Flag, flag_names
from jaxfit.pipeline.many import fit_all
from jaxfit.pipeline.mixed.fit import fit_population
from jaxfit.pipeline.mixed.population import list_random
from jaxfit.pipeline.plan import DEFAULTS, Request
from jaxfit.pipeline.single import fit_one, plan_one, read_rows
from jaxfit.pipeline.sources import plan_batch
from jaxfit.problem.data import Data
from jaxfit.results.batch import BatchResult
from jaxfit.results.batch_comparison import BatchComparison
from jaxfit.results.comparison import ModelComparison
from jaxfit.results.fit import FitResult
from jaxfit.results.groups import GroupResult
from jaxfit.results.mixed import MixedResult
from jaxfit.runtime.threads import cores, in_threads

if TYPE_CHECKING:
    import pandas as pd

Item = TypeVar("Item")
_Result = FitResult | GroupResult | MixedResult
_Row = dict[str, object]
_SAMPLED = 16  # curves of a batch, by which to choose the built-ins that suit it
_COLUMNS = ["aicc", "delta_aicc", "weight", "bic", "rmse", "r2", "cv_rmse", "n_params"]
_COLUMNS += ["success", "flags", "message"]


@spell_out()
def compare_models(
    models: Iterable[ModelLike] | Mapping[str, ModelLike] | None,
    x: Columns | None,
    y: Columns,
    *,
    by: Columns | None = None,
    shared: str | Sequence[str] | Sequence[Sequence[str]] = (),
    random: Random | None = None,
    folds: int = 10,
    mask: ArrayLike | None = None,
    dim: str | None = None,
    **arguments: Unpack[FitArguments],
) -> ModelComparison:
    """Fit several models to the same rows, and rank them. The other arguments are those of `fit`.

    A name in `p0`, `bounds`, `fixed`, `tied`, `priors`, `log`, `covariates`, `shared` or `random`
    applies wherever a model has it.

    Args:
        models: A list, a dict by label, or None for the built-ins that suit the data.
        y: One curve, or a batch as in `fit_batch`. Each curve of that has its own best model.
        by: Groups, as in `fit_groups`. Each model is then ranked over all of them together.
        shared: The parameters that the groups share. A list of lists ranks each choice, so
            `[[], ["b"]]` tries each model with and without a shared b.
        random: As in `fit_mixed`. Each model is then ranked by its marginal likelihood.
        noise: A list ranks each model under each noise model.
        folds: For the cross-validation of one curve.
        mask: For a batch, the curves to fit.
        dim: For an xarray `DataArray`, the dimension to fit along.

    Example:
        >>> x = [1, 2, 3, 4, 5, 6]
        >>> compare_models(["linear", "power_law"], x, [1.1, 3.9, 9.2, 16, 24.8, 36]).best_label
        'power_law'
    """
    require_count("folds", folds, 2)
    given, template = {**DEFAULTS, **arguments, "x": x, "y": y, "mask": mask, "dim": dim}, None
    if is_xarray(y) and (y.ndim > 1 or x is None or isinstance(x, str)):
        template, given = from_xarray(given)
    noise = arguments.get("noise", "constant")
    noises: list[str] = [noise] if isinstance(noise, str) else list(noise)

    def request_for(kind: str) -> Request:
        own = {name: given[name] for name in arguments} | {"noise": kind}
        return Request.of(None, given["x"], given["y"], own)

    requests = {kind: request_for(kind) for kind in noises}
    if not requests:
        raise InputError("noise= is empty. Name at least one noise model.")
    if shared and by is None:
        raise InputError("shared= needs groups. Name them with by=.")
    if random is not None and (by is None or shared):
        raise InputError("random= needs by=, and no shared=: the other parameters all are.")
    # Bad data are an error, unless they are so only for some of the noise models.
    plain = requests[noises[0]] if len(requests) == 1 else request_for("constant")
    is_batch = by is None and (template.ndim if template is not None else _is_batch(plain, mask))
    if not is_batch and mask is not None:
        raise InputError("mask= chooses among the curves of a batch, and takes no by=.")
    layout, samples = _sample_batch(plain) if is_batch else _read_curve(plain)
    if models is None:
        decode = plain.options.likelihood.decode
        suitable = (comparison.find_suitable_models(s.but(y=decode(s.y))) for s in samples)
        models = {model.name: model for each in suitable for model in each}
    blocks = None if random is None else list_random(random)
    candidates = _list_candidates(
        label_each(models, label_model), requests, _list_choices(shared), layout, blocks
    )
    if is_batch:
        ranking = _compare_batch(candidates, given["mask"], template)
    else:
        attempt = partial(_fit_candidate, by=by, folds=folds)
        found = dict(zip(candidates, in_threads(attempt, candidates.items(), cores()), strict=True))
        table = rank_rows({label: row for label, (_, row) in found.items()})
        fitted = {label: result for label, (result, _) in found.items() if result is not None}
        ranking = ModelComparison(table if by is None else table.drop(columns="cv_rmse"), fitted)
    if not ranking.table["success"].any():
        message = "No model gave a sound fit. See the table's messages."
        warnings.warn(message, FitWarning, stacklevel=2)
    return ranking


def _is_batch(request: Request, mask: object) -> bool:
    """Unless y can only be one curve with several outputs, or is one image over a grid."""
    given = request.measurements
    if (
        isinstance(given.y, str)
        or getattr(given.y, "ndim", 2) < 2
        or are_names(given.y, given.data)
    ):
        return False
    try:
        curves = match_curves(Measurements(given.x, given.y, given.data), batch=True)
    except InputError:
        return False
    is_image = len(curves.x) > 1 and any(len(x.shape) > len(curves.points) for x in curves.x)
    return bool(curves.lead) and (mask is not None or not is_image)


def _read_curve(request: Request) -> tuple[Layout, list[Data[np.ndarray]]]:
    curves, rows = read_rows(request)
    return curves.layout, [rows]


def _sample_batch(request: Request) -> tuple[Layout, Iterator[Data[np.ndarray]]]:
    """Some sound curves from all over it, which are read only if they are wanted."""
    curves, options = (
        match_curves(request.measurements, True, request.fewest_points),
        request.options,
    )
    numbers = np.unique(np.linspace(0, math.prod(curves.lead) - 1, _SAMPLED).astype(int))
    indexes = (tuple(map(int, np.unravel_index(number, curves.lead))) for number in numbers)
    found = (read(curves, index, options.likelihood, omit_nan=True) for index in indexes)
    return curves.layout, (data for data, faults in found if not faults and data.live().sum() > 2)


@dataclass(frozen=True)
class _Candidate:
    request: Request
    shared: tuple[str, ...] = ()
    random: list[tuple[str, ...]] | None = None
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
    random: list[tuple[str, ...]] | None,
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
            blocks = random and [
                b for block in random if (b := tuple(n for n in block if n in names))
            ]
            for choice in choices:
                shared = tuple(name for name in choice if name in names)
                sharing = [f"shared {', '.join(shared)}"] * bool(shared and len(choices) > 1)
                candidates[_with_notes(label, notes + sharing)] = _Candidate(own, shared, blocks)
    for name in {*request.mentioned, *chain(*choices, *(random or ()))} - used:
        raise unknown("parameter", name, sorted(used))
    return candidates


def _with_notes(label: str, notes: Sequence[str]) -> str:
    return f"{label} ({'; '.join(notes)})" if notes else label


def _fit_candidate(
    labelled: tuple[str, _Candidate], by: Columns | None, folds: int
) -> tuple[_Result | None, _Row]:
    label, candidate = labelled
    if candidate.error:
        return None, _describe_failure(candidate.error)
    result, row = fit_entrant(candidate.request, by, candidate.shared, folds, candidate.random)
    for name, is_wrong in () if result is None else _find_misnomers(label, result).items():
        if row["success"] and is_wrong.any():
            reason = f"Its {name} is negative, which belies its name. To rank it, give its formula."
            row |= {"success": False, "message": reason}
    return result, row


def _find_misnomers(label: str, result: _Result | BatchResult) -> dict[str, np.ndarray]:
    model = result._plan.traced.model
    is_named = model.name in str(label)
    return comparison.find_misnomers(model, result.params, result.stderr) if is_named else {}


def _compare_batch(
    candidates: Mapping[str, _Candidate], mask: object, template: object
) -> BatchComparison:
    results, sound, errors = {}, {}, {}
    for label, candidate in candidates.items():  # Each takes all the cores.
        try:
            if candidate.error:
                raise candidate.error
            plan, batch = plan_batch(candidate.request, mask)
            plan, estimates = fit_all(plan, batch)
        except (InputError, ModelError) as error:
            errors[label] = str(error)
            continue
        results[label] = result = BatchResult(plan, batch, estimates, template)
        misnomers = list(_find_misnomers(label, result).values())
        sound[label] = np.asarray(result.success) & ~np.any(misnomers, 0)
    if not results:
        raise InputError(f"No model could be fitted. {next(iter(errors.values()))}")
    return BatchComparison(results, sound, errors)


def fit_entrant(
    request: Request,
    by: Columns | None,
    shared: Sequence[str] = (),
    folds: int | None = None,
    random: Random | None = None,
) -> tuple[_Result | None, _Row]:
    """The result, or None if the model can't be fitted, and its row of a ranking."""
    try:
        if random is not None:
            return _score_population(request, by, random)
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


def _score_population(request: Request, by: object, random: Random) -> tuple[MixedResult, _Row]:
    fit = fit_population(request, by, random)
    result, estimated = MixedResult(fit), not request.options.likelihood.known_variance
    return result, {
        name: getattr(result, name) for name in ("aicc", "bic", "success", "message")
    } | {
        "rmse": (fit.rss / result.n_points) ** 0.5,
        "r2": fit.r2,
        "n_params": fit.n_parameters - estimated,
        "flags": " ".join(flag_names(fit.flags)),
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


def label_each(items: Any, label_of: Callable[[Item], str]) -> dict[str, Item]:
    """A mapping as it is, or a list by label, with repeats numbered."""
    if isinstance(items, Mapping):
        return dict(items)
    by_label: dict[str, Item] = {}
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
