"""What --json prints."""

import json
import math

import numpy as np
import pandas as pd

from jaxfit.cli.estimates import MEASURES, Estimates, Fitted
from jaxfit.results.comparison import Comparison, ModelComparison
from jaxfit.results.fit import FitResult
from jaxfit.results.groups import GroupResult

Document = dict[str, object]
_OF_A_FIT = ["equation", "params", "stderr", "cov", "success", "status", "message", "solver"]
_OF_A_FIT += ["n_steps", "rss", "rmse", "r2", "deviance", "aic", "aicc", "bic", "dof", "n_points"]
_OF_A_FIT += ["n_omitted", "noise_power"]


def as_json(document: object) -> str:
    return json.dumps(_plain(document), indent=2, default=str)


def _plain(value: object) -> object:
    """Strict JSON has no infinity or NaN, so those are null."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(name): _plain(part) for name, part in value.items()}
    if isinstance(value, list):
        return [_plain(part) for part in value]
    undefined = isinstance(value, float) and not math.isfinite(value)
    return None if undefined or value is pd.NA or value is pd.NaT else value


def of_fit(result: Fitted, estimates: Estimates) -> Document:
    """Over groups, each number of an estimate becomes a list."""
    one = isinstance(result, FitResult)

    def measures(cells: np.ndarray) -> Document:
        return dict(zip(MEASURES, cells[0] if one else cells.T, strict=True))

    limits = {name: measures(cells) for name, cells in estimates.parameters.items()}
    interval = {"method": estimates.method, "level": estimates.level, "notes": estimates.doubts}
    ends = {end: {name: limits[name][end] for name in limits} for end in ("lower", "upper")}
    return (_of_one(result) if isinstance(result, FitResult) else _of_groups(result)) | {
        "interval": interval | ends,
        "derived": {name: measures(cells) for name, cells in estimates.derived.items()},
    }


def _of_one(result: FitResult) -> Document:
    return {
        "model": result.model.equation,
        **{name: getattr(result, name) for name in _OF_A_FIT},
        "flags": sorted(result.flags),
        "units": {axis.label: axis.unit for axis in result._fit.plan.layout.x if axis.unit},
    }


def _of_groups(result: GroupResult) -> Document:
    shares = result._joint is not None and result.success.any()
    return {
        "model": result.equation,
        "success": result.success.all(),
        "rss": result.total_rss,
        **{name: getattr(result, name) for name in ("params", "stderr", "n_omitted")},
        "groups": result.to_frame().to_dict("records"),
        **({"shared": result.shared.to_dict("index")} if shares else {}),
    }


def of_comparison(comparison: Comparison, best: str | None, fit: Document | None) -> Document:
    name = "models" if isinstance(comparison, ModelComparison) else "solvers"
    rows = comparison.table.reset_index().to_dict("records")
    document: Document = {"success": best is not None, "best": best, name: rows, "fit": fit}
    if (gaps := by_group(comparison)) is not None:
        keys = gaps.index.to_frame().to_dict("records")
        pairs = zip(keys, gaps.to_dict("records"), strict=True)
        document["by_group"] = [{"group": key, "delta_aicc": row} for key, row in pairs]
    return document


def by_group(result: object) -> pd.DataFrame | None:
    return result.by_group if isinstance(result, ModelComparison) and result._is_of_groups else None
