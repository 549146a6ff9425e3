"""From a call's arguments to its plan: all that its model, options and shapes fix."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from types import NoneType
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.data.constraints import Constraints, read_constraints
from jaxfit.data.curves import Curves, Measurements
from jaxfit.data.parameters import ParameterArguments, read_parameters
from jaxfit.data.predictors import Layout, Shape
from jaxfit.errors import InputError, unknown
from jaxfit.models import Model, as_model
from jaxfit.models.effects import list_covariates, list_names, name_slopes, trace_effects
from jaxfit.models.parameters import ParameterMap, order_ties
from jaxfit.models.quantities import expression
from jaxfit.models.traced import TracedModel
from jaxfit.pipeline.optimizers import on_parameters
from jaxfit.pipeline.options import Options, check_options
from jaxfit.pipeline.scales import SCALE_NAMES
from jaxfit.problem.data import Data
from jaxfit.problem.problem import Provenance
from jaxfit.records import Record, record
from jaxfit.solvers.descent import Descent
from jaxfit.tracing.forms import Region

if TYPE_CHECKING:
    import pandas as pd

_ROLES = ParameterArguments._fields
_MEASURED = tuple(field.name for field in fields(Measurements))[2:]  # after x and y
_OPTIONS = check_options.__kwdefaults__ or {}
DEFAULTS = dict.fromkeys(_MEASURED + _ROLES) | _OPTIONS  # of every argument that the calls share
_SIMPLE = {str, bool, int, float, type(None)}
_simple_options = lru_cache(typed=True)(check_options)


@record
class Request(Record):
    """A call's arguments. Only the options have been checked."""

    model: object
    measurements: Measurements
    options: Options
    parameters: ParameterArguments

    @classmethod
    def of(cls, model: object, x: object, y: object, arguments: Mapping[str, Any]) -> "Request":
        for name in arguments.keys() - DEFAULTS.keys():
            hint = " Give standard deviations as sigma=." if name == "weights" else ""
            raise InputError(f"{unknown('argument', name, DEFAULTS)}{hint}")
        settings = {name: value for name, value in arguments.items() if name in _OPTIONS}
        is_simple = _SIMPLE.issuperset(map(type, settings.values()))
        is_censored = arguments.get("censored") is not None
        options = (_simple_options if is_simple else check_options)(is_censored, **settings)
        measurements = Measurements(x, y, *map(arguments.get, _MEASURED))
        return cls(model, measurements, options, ParameterArguments(*map(arguments.get, _ROLES)))

    @property
    def fewest_points(self) -> int:
        """That a curve needs."""
        return 2 if self.parameters.priors is None else 1

    @property
    def start_form(self) -> tuple[type, Shape] | None:
        """p0's type and shape, if it is plain numbers and is all that is said of the parameters."""
        p0, *constraints = self.parameters
        if set(map(type, constraints)) != {NoneType}:
            return None
        if type(p0) is np.ndarray and p0.dtype == float:
            return np.ndarray, p0.shape
        is_flat = type(p0) in (list, tuple) and {float, int}.issuperset(map(type, p0))
        return (list, (len(p0),)) if is_flat else None

    @property
    def mentioned(self) -> set[str]:
        """The names and formulas that its constraints are on."""
        keys = {key for part in self._by_name().values() for key in part.keys()}  # noqa: SIM118
        return keys.union(list_names(self.parameters.log, "log"))

    def for_model(self, model: Model, layout: Layout) -> tuple["Request", tuple[str, ...]]:
        """With only those constraints that concern one model of several. Gives its names too."""
        form, given = layout.form, self.parameters
        names, tied = model.for_form(form).param_names, dict(given.tied or {})
        own_ties: dict[str, object] = {}
        while fresh := {name: tied.pop(name) for name in names if name in tied}:
            own_ties |= fresh
            names = order_ties(own_ties, names, form.names)[1]
        for name, columns in list_covariates(given.covariates).items():
            for column in columns if name in names else ():
                names += tuple(name_slopes(name, column, layout.levels[column]))

        def concerns(key: str) -> bool:
            variadic = model.variadic and str(key).startswith(model.variadic)
            return bool(variadic) or set(expression(key, names).names) <= set(names)

        own = {
            role: {key: value for key, value in part.items() if concerns(key)} or None
            for role, part in self._by_name().items()
        }
        log = [name for name in list_names(given.log, "log") if concerns(name)]
        given = given._replace(**own)._replace(tied=own_ties or None, log=log)
        return self.but(model=model, parameters=given), names

    def _by_name(self) -> dict[str, Mapping]:
        parts = self.parameters._asdict()
        return {role: part for role, part in parts.items() if hasattr(part, "keys")}


@dataclass(frozen=True)
class Plan(Record):
    """What all the curves of a call have in common."""

    traced: TracedModel
    layout: Layout
    options: Options
    covariance: np.ndarray | None = None
    prior_keys: tuple[str, ...] = ()

    @property
    def parameters(self) -> ParameterMap:
        return self.traced.parameters

    @property
    def origin(self) -> Provenance | None:
        parameters = self.traced.parameters
        return None if parameters.plain is parameters else Provenance(self.traced, self.prior_keys)

    @property
    def noise_names(self) -> list[str]:
        """What `pipeline.noise` estimates in its fits, in order."""
        likelihood = self.options.likelihood
        has_scale = likelihood.loss is not None and self.options.f_scale is None
        has_variance = bool(self.prior_keys) and not likelihood.known_variance
        own = [estimator.name for estimator in likelihood.estimators]
        return [*own, *SCALE_NAMES * has_scale, *["variance"] * has_variance]


@record
class ParameterSettings(Record):
    """What the user has said of each curve's parameters."""

    limits: Constraints
    priors: Data[np.ndarray] | None = None

    def at(self, index: tuple[int | slice, ...] | np.ndarray) -> "ParameterSettings":
        """For a slab, as lanes."""
        priors = self.priors
        if priors is not None:
            n = priors.y.shape[-1]
            own = {name: getattr(priors, name) for name in ("y", "weight")}
            priors = priors.but(
                **{k: a[index].reshape(-1, n) for k, a in own.items() if a.shape != (1, n)}
            )
        return ParameterSettings(self.limits.at(index), priors)


def make_plan(
    request: Request,
    curves: Curves,
    first: Data[np.ndarray],
    lead: Shape = (),
    labels: "pd.Index | None" = None,
) -> tuple[Plan, ParameterSettings]:
    """Trace the model on the `first` curve. `lead` and `labels` are the batch's or groups'."""
    _require_sensible(request, curves)
    layout, options = curves.layout, request.options
    model = as_model(request.model).for_form(layout.form)
    # With a start and no other constraint, the plan can be found before the parameters are read.
    key = None if lead or isinstance(options.solver, Descent) else request.start_form
    if key and len(made := _plans(model, layout, options, key)) == 2:
        plan, priors = made[1], None
        limits = read_constraints(
            plan.parameters, model.defaults, request.parameters.p0, None, None
        )
    else:
        given, x = request.parameters, _known_rows(first)
        parameters, limits, priors = read_parameters(model, given, layout, x, lead, labels)
        if isinstance(options.solver, Descent):
            options = options.but(solver=on_parameters(options.solver, parameters, limits))
        plan = _find_plan(model, parameters, layout, options, x, limits.region, key)
    if curves.covariance is not None:
        plan = plan.but(covariance=curves.covariance)
    if priors is not None:
        plan = plan.but(prior_keys=tuple(request.parameters.priors.keys()))
    return plan, ParameterSettings(limits, priors)


@lru_cache(maxsize=128)
def _plans(*key: Hashable) -> list[Plan]:
    return []


forget_plans = _plans.cache_clear  # once a trace has proved wrong


def _find_plan(
    model: Model,
    parameters: ParameterMap,
    layout: Layout,
    options: Options,
    x: np.ndarray,
    region: Region,
    key: Hashable | None,
) -> Plan:
    """A row-by-row trace serves any data. So it is kept, once two calls have got it."""
    key = key or (parameters, region.lower.tobytes(), region.upper.tobytes())
    if len(made := _plans(model, layout, options, key)) == 2:
        return made[1]
    region = replace(region, backend=options.backend)
    traced = trace_effects(model, layout.form, parameters, x, region, layout.outputs)
    if layout.outputs.is_complex:
        _require_complex(traced, x, region)
    plan = Plan(traced, layout, options)
    if traced.curve.pointwise:
        made[:] = [*(old for old in made[:1] if old.traced.curve is traced.curve), plan]
    return plan


def _require_complex(traced: TracedModel, x: np.ndarray, region: Region) -> None:
    theta = np.nan_to_num(region.start, nan=1.0) * 1.001 + 1e-9  # not at a special value
    values = traced.curve.values(x, np.clip(theta, region.lower, region.upper))
    if not traced.outputs.restored(values).imag.any():
        raise InputError(
            "y is complex, but the model is real. Fit y.real, y.imag or abs(y), or return complex "
            "values from the model."
        )


def _known_rows(data: Data[np.ndarray]) -> np.ndarray:
    x = data.x[0, :, : data.count[0]]
    if data.is_all_weighed:
        return x
    known = np.isfinite(x).all(0)
    return x if known.all() or not known.any() else x[:, known]


def _require_sensible(request: Request, curves: Curves) -> None:
    given, likelihood, outputs = (
        request.measurements,
        request.options.likelihood,
        curves.layout.outputs,
    )
    in_use = {
        "sigma": given.sigma is not None,
        "trials": given.trials is not None,
        "x_sigma": given.x_sigma is not None,
        "a covariance matrix": curves.covariance is not None,
        "complex y": outputs.is_complex,
    }
    likelihood.require_compatible([name for name, is_used in in_use.items() if is_used])
    if likelihood.known_variance and likelihood.weights_from == "sigma" and not in_use["sigma"]:
        raise InputError("absolute_sigma=True needs sigma, the standard deviations of y.")
    if in_use["x_sigma"] and (not in_use["sigma"] or in_use["a covariance matrix"]):
        raise InputError(
            "x_sigma needs sigma too, as one standard deviation of y or one for each row."
        )
    if in_use["x_sigma"] and outputs.count > 1:
        raise InputError("x_sigma needs one real output, as each would move the point its own way.")
