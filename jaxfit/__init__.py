"""Curve fitting on JAX: no starting values, honest verdicts and fast batches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxfit.errors import FitWarning, InputError, ModelError

__version__ = "0.3.0"

if TYPE_CHECKING:
    from jaxfit import models
    from jaxfit.api.compare import compare_models
    from jaxfit.api.discover import discover
    from jaxfit.api.fit import fit, guess, load
    from jaxfit.api.many import fit_batch, fit_groups
    from jaxfit.api.mixed import fit_mixed
    from jaxfit.api.race import compare_solvers, performance_profile
    from jaxfit.api.scipy_compatible import curve_fit
    from jaxfit.api.solve import Solution, solve
    from jaxfit.files.table import read_table
    from jaxfit.inference.prediction import Estimate
    from jaxfit.models.model import Model
    from jaxfit.pipeline.optimizers import Optax
    from jaxfit.results.batch import BatchResult
    from jaxfit.results.comparison import ModelComparison
    from jaxfit.results.discovery import Discovery
    from jaxfit.results.fit import FitResult
    from jaxfit.results.groups import GroupResult
    from jaxfit.results.mixed import MixedResult
    from jaxfit.results.race import PerformanceProfile, SolverComparison

# Each loads on first use, so that the command line's help doesn't wait for JAX.
_HOMES = {
    "api.compare": ("compare_models",),
    "api.discover": ("discover",),
    "api.fit": ("fit", "guess", "load"),
    "api.many": ("fit_batch", "fit_groups"),
    "api.mixed": ("fit_mixed",),
    "api.race": ("compare_solvers", "performance_profile"),
    "api.scipy_compatible": ("curve_fit",),
    "api.solve": ("Solution", "solve"),
    "files.table": ("read_table",),
    "inference.prediction": ("Estimate",),
    "models.model": ("Model",),
    "pipeline.optimizers": ("Optax",),
    "results.batch": ("BatchResult",),
    "results.comparison": ("ModelComparison",),
    "results.discovery": ("Discovery",),
    "results.fit": ("FitResult",),
    "results.groups": ("GroupResult",),
    "results.mixed": ("MixedResult",),
    "results.race": ("PerformanceProfile", "SolverComparison"),
}
__all__ = [
    "BatchResult", "Discovery", "Estimate", "FitResult", "FitWarning", "GroupResult", "InputError",
    "MixedResult", "Model", "ModelComparison", "ModelError", "Optax", "PerformanceProfile",
    "Solution", "SolverComparison", "compare_models", "compare_solvers", "curve_fit", "discover",
    "fit", "fit_batch", "fit_groups", "fit_mixed", "guess", "load", "models", "performance_profile",
    "read_table", "solve",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "models":
        return import_module("jaxfit.models")
    for module, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"jaxfit.{module}"), name))
    raise AttributeError(f"module 'jaxfit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
