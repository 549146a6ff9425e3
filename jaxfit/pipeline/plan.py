"""From a call's arguments to its plan: all that its model, options and shapes fix."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import lru_cache
from operator import itemgetter
from weakref import WeakSet

import numpy as np

from jaxfit.data.columns import Given
from jaxfit.data.constraints import Constraints, constraints, labelled, prior_data
from jaxfit.data.curves import Curves, Measurements
from jaxfit.data.predictors import Layout, Shape
from jaxfit.errors import InputError, unknown
from jaxfit.models import Model, as_model
from jaxfit.models.parameters import ParameterMap, ordered_ties
from jaxfit.models.quantities import expression
from jaxfit.models.traced import TracedModel
from jaxfit.pipeline.optimizers import on_parameters
from jaxfit.pipeline.options import Options, checked_options
from jaxfit.problem.data import Data
from jaxfit.records import Record
from jaxfit.solvers.descent import Descent
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.forms import Form, Region

_MEASUREMENTS = tuple(field.name for field in fields(Measurements))
_KNOWN_COMPLEX: WeakSet[Curve] = WeakSet()
_CONSTRAINTS = ("p0", "bounds", "fixed", "tied", "priors")
_OPTIONS = tuple(checked_options.__kwdefaults__ or ())


@dataclass(frozen=True)
class Request(Record):
    """The arguments that every fitting call takes. Only the options have been checked."""

    model: Given
    measurements: Measurements
    options: Options
    p0: Given = None
    bounds: Given = None
    fixed: Given = None
    tied: Given = None
    priors: Given = None

    @classmethod
    def of(cls, model: Given, arguments: Mapping[str, Given]) -> "Request":
        """From a public call's `locals()`."""
        for name in arguments.get("others", ()):
            hint = " Give standard deviations as sigma=." if name == "weights" else ""
            raise InputError(f"{unknown('argument', name, arguments.keys() - {'others'})}{hint}")
        settings = _option_values(arguments)
        plain = _SIMPLE.issuperset(map(type, settings))
        options = (_simple_options if plain else _options)(*settings)
        measurements = Measurements(*_measurement_values(arguments))
        return cls(model, measurements, options, *_constraint_values(arguments))

    @property
    def mentioned(self) -> set[str]:
        """The names and formulas that its constraints are on."""
        return {key for part in self._by_name().values() for key in part.keys()}  # noqa: SIM118

    def for_model(self, model: Model, form: Form) -> tuple["Request", tuple[str, ...]]:
        """With only those constraints that concern one model of several. Gives its names too."""
        names, tied = model.for_form(form).param_names, dict(self.tied or {})
        own_ties: dict[str, Given] = {}
        while fresh := {name: tied.pop(name) for name in names if name in tied}:
            own_ties |= fresh
            names = ordered_ties(own_ties, names, form.names)[1]

        def concerns(key: Given) -> bool:
            variadic = model.variadic and str(key).startswith(model.variadic)
            return bool(variadic) or set(expression(key, names).names) <= set(names)

        own = {
            role: {key: value for key, value in part.items() if concerns(key)} or None
            for role, part in self._by_name().items()
        }
        return self.but(model=model, **(own | {"tied": own_ties or None})), names

    def _by_name(self) -> dict[str, Given]:
        parts = {role: getattr(self, role) for role in _CONSTRAINTS}
        return {role: part for role, part in parts.items() if hasattr(part, "keys")}


def _options(*settings: Given) -> Options:
    return checked_options(**dict(zip(_OPTIONS, settings, strict=True)))


_SIMPLE = {str, bool, int, float, type(None)}
_simple_options = lru_cache(typed=True)(_options)
_option_values, _measurement_values = itemgetter(*_OPTIONS), itemgetter(*_MEASUREMENTS)
_constraint_values = itemgetter(*_CONSTRAINTS)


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
    def noise_names(self) -> list[str]:
        """What `pipeline.noise` estimates in its fits, in order."""
        likelihood = self.options.likelihood
        has_scale = likelihood.loss is not None and self.options.f_scale is None
        has_variance = bool(self.prior_keys) and not likelihood.known_variance
        return [*likelihood.parameter_names, *["scale"] * has_scale, *["variance"] * has_variance]


@dataclass(frozen=True)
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
    labels: Given = None,
) -> tuple[Plan, ParameterSettings]:
    """Trace the model on the `first` curve. `lead` and `labels` are the batch's or groups'."""
    options, layout = request.options, curves.layout
    _require_sensible(request, curves)
    given = [request.p0, request.bounds, request.fixed, request.priors]
    if lead:
        roles = ("p0", "bounds", "fixed", "priors")
        given = [labelled(value, labels, role) for value, role in zip(given, roles, strict=True)]
    p0, bounds, fixed, priors = given
    model = as_model(request.model)
    parameters = model.parameters(layout.form, p0, lead, request.tied)
    limits = constraints(parameters, model.for_form(layout.form).defaults, p0, bounds, fixed, lead)
    traced = model.trace(layout.form, parameters, _known_rows(first), limits.region, layout.outputs)
    if isinstance(options.solver, Descent):
        options = options.but(solver=on_parameters(options.solver, parameters, limits))
    if layout.outputs.is_complex and traced.curve not in _KNOWN_COMPLEX:
        _require_complex(traced, _known_rows(first), limits.region)
    if priors is None or not len(priors):
        return Plan(traced, layout, options, curves.covariance), ParameterSettings(limits)
    settings = ParameterSettings(limits, prior_data(parameters, priors, lead))
    return Plan(traced, layout, options, curves.covariance, tuple(priors.keys())), settings


def _require_complex(traced: TracedModel, x: np.ndarray, region: Region) -> None:
    theta = np.nan_to_num(region.start, nan=1.0) * 1.001 + 1e-9  # not at a special value
    values = traced.curve.values(x, np.clip(theta, region.lower, region.upper))
    if not traced.outputs.restored(values).imag.any():
        raise InputError(
            "y is complex, but the model is real. Fit y.real, y.imag or abs(y), or return complex "
            "values from the model."
        )
    _KNOWN_COMPLEX.add(traced.curve)


def _known_rows(data: Data[np.ndarray]) -> np.ndarray:
    x = data.x[0, :, : data.count[0]]
    if data.weight is None:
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
