"""Log scales and covariates, as one transform between theta and a model's own parameters.

In row i a parameter has the value

    h(theta_0 + theta_1 z_i1 + theta_2 z_i2 + ...)

where h is exp on a log scale, and otherwise the identity. Each z is a covariate, or else is 1 at
one of a covariate's levels and 0 at the others (Pinheiro and Bates, 2000). theta holds each
parameter's theta_0, and then all the slopes. What is reported is h(theta_0), and the slopes.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.errors import InputError, ModelError, unknown
from jaxfit.models.parameters import ParameterMap
from jaxfit.models.quantities import Arguments
from jaxfit.models.structures import SCALAR, Tensor
from jaxfit.tracing.capture import Key
from jaxfit.tracing.forms import Form, Outputs, Region
from jaxfit.tracing.translate import namespace

if TYPE_CHECKING:
    from jaxfit.models.model import Model
    from jaxfit.models.traced import TracedModel

Levels = Mapping[str, tuple[str, ...]]  # each covariate's, or none for one of numbers


class Slope(NamedTuple):
    name: str
    parameter: str
    covariate: int  # its place among the covariates, which follow the predictors in x
    level: int | None

    def design(self, covariates: Any) -> Any:
        """Its z, from the covariates' rows of x, which hold each level's number."""
        values = covariates[self.covariate]
        if self.level is None:
            return values
        return namespace(values).where(values == self.level, 1.0, 0.0)


@dataclass(frozen=True)
class _Transformed(Arguments):
    log: tuple[str, ...]
    slopes: tuple[Slope, ...]

    def __call__(self, leaves: Sequence[object], covariates: object = None) -> dict[str, Any]:
        """With no `covariates`, where every z is zero."""
        remaining = iter(leaves)
        values = {name: part.from_leaves(remaining) for name, part in self.free.items()}
        for slope in () if covariates is None else self.slopes:
            effect = values[slope.name] * slope.design(covariates)
            values[slope.parameter] = values[slope.parameter] + effect
        for name in self.log:
            values[name] = namespace(values[name]).exp(values[name])
        for name, tie in self.ties.items():
            values[name] = tie(values)
        return values


class TransformedMap(ParameterMap):
    """The `plain` map, with some parameters on a log scale and some that depend on covariates."""

    def __init__(
        self,
        plain: ParameterMap,
        log: tuple[str, ...],
        covariates: Mapping[str, tuple[str, ...]],
        levels: Levels,
        by_curve: bool = False,
    ) -> None:
        """If `by_curve`, the model gets one value of such a parameter, and not one for each row."""
        self._by_curve = by_curve
        self._plain, self.covariates, self._levels = plain, covariates, levels
        self.slopes = _list_slopes(plain, covariates, levels)
        structures, ties, near = plain.ingredients()
        super().__init__(structures | {slope.name: SCALAR for slope in self.slopes}, ties, near)
        self.key = Key(plain.key, log, self.slopes, len(levels), by_curve)
        self.arguments = _Transformed(self.arguments.free, self.tied, log, self.slopes)
        self.log, self.n_covariates = log, len(levels)
        for name in log:
            self.is_log[self.slices[name]] = True

    def ingredients(self) -> tuple:
        return self._plain, self.log, self.covariates, self._levels, self._by_curve

    @property
    def plain(self) -> ParameterMap:
        return self._plain

    def bind(self, function: Callable, names: tuple[str, ...], form: Form) -> tuple[Callable, Form]:
        if not self._levels:
            return super().bind(function, names, form)
        whole = Form("rows", (*form.names, *self._levels))
        call = partial(_call_with_covariates, function, names, self.arguments, form, self._by_curve)
        return call, whole

    def pack(self, params: Mapping[str, object]) -> jax.Array:
        values = super().pack(params)
        return jnp.where(self.is_log, jnp.log(jnp.where(self.is_log, values, 1)), values)

    def _start(self) -> np.ndarray:
        theta = self.to_theta(super()._start())
        return np.where(np.isfinite(theta), theta, 0)


def _call_with_covariates(
    function: Callable,
    names: tuple[str, ...],
    arguments: Callable,
    form: Form,
    by_curve: bool,
    x: Any,
    *leaves: object,
) -> Any:
    k = len(form.names)
    values = arguments(leaves, [x[i].ravel()[0] if by_curve else x[i] for i in range(k, len(x))])
    curve = function(form.arrange(x[:k]), *(values[name] for name in names))
    if not by_curve:
        return curve
    settings = x[k:].reshape(len(x) - k, -1)  # A curve in which they change has no value.
    return curve + namespace(x).where((settings == settings[:, :1]).all(), 0.0, np.nan)


def trace_effects(
    model: "Model",
    form: Form,
    parameters: ParameterMap,
    x: np.ndarray,
    region: Region,
    outputs: Outputs,
) -> "TracedModel":
    """As `Model.trace`. An ODE and its kind can take covariates only if those are constant in x."""
    if not parameters.covariates:
        return model.trace(form, parameters, x, region, outputs)
    try:
        traced, probe = (
            model.trace(form, parameters, x, region, outputs),
            np.nan_to_num(region.start, nan=1.0),
        )
        if traced.rows_are_independent(x, np.clip(probe, region.lower, region.upper)):
            return traced
        obstacle = "This model's rows depend on each other."
    except ModelError as error:
        obstacle = str(error)
    if np.ptp(x[len(form.names) :][: parameters.n_covariates], axis=1).any():
        raise ModelError(
            f"Covariates make {', '.join(parameters.covariates)} an array, which failed. "
            f"{obstacle} Fit groups in which they are constant, and share the parameters."
        )
    return model.trace(
        form, TransformedMap(*parameters.ingredients()[:-1], by_curve=True), x, region, outputs
    )


def add_effects(
    plain: ParameterMap, log: object, covariates: object, levels: Levels
) -> ParameterMap:
    """The map for `log=` and `covariates=`. x holds a row for each of `levels`, used or not."""
    if log is None and not levels:
        return plain
    logged, columns = list_names(log, "log"), list_covariates(covariates)
    for role, names in (("log", logged), ("covariates", columns)):
        for name in names:
            if name not in plain.names:
                raise unknown(f"parameter in {role}:", name, plain.names)
            if name in plain.tied:
                raise InputError(f"{name} is tied, so it can't be in {role}. Use those of its tie.")
            part = plain.arguments.free[name]
            if part != (SCALAR if role == "covariates" else Tensor(part.shape)):
                kinds = "a number" if role == "covariates" else "a number or an array"
                raise InputError(f"A parameter in {role} must be {kinds}, and {name} is not.")
    if not logged and not levels:
        return plain
    return _transform(plain, logged, tuple(columns.items()), tuple(levels.items()))


@lru_cache(maxsize=128)  # A plan is kept for as long as its map is the same object.
def _transform(plain: ParameterMap, log: tuple, covariates: tuple, levels: tuple) -> TransformedMap:
    return TransformedMap(plain, log, dict(covariates), dict(levels))


def list_names(given: object, role: str) -> tuple[str, ...]:
    """One name, or a list of them."""
    names = () if given is None else [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
        raise InputError(f'{role} takes names, as in ["k"], not {given!r:.40}.')
    return tuple(dict.fromkeys(sorted(names) if isinstance(names, set) else names))


def list_covariates(given: object) -> dict[str, tuple[str, ...]]:
    """The columns that each parameter depends on."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError('covariates maps parameters to columns of data, as in {"k": ["drug"]}.')
    return {str(name): list_names(names, "covariates") for name, names in given.items()}


def name_slopes(parameter: str, column: str, levels: Sequence[str]) -> list[str]:
    """As identifiers, so that formulas can use them."""
    names = [f"{parameter}_{column}_{level}" for level in levels[1:]] or [f"{parameter}_{column}"]
    return [re.sub(r"\W", "_", name) for name in names]


def _list_slopes(
    plain: ParameterMap, covariates: Mapping[str, tuple[str, ...]], levels: Levels
) -> tuple[Slope, ...]:
    slopes, places = {}, {column: i for i, column in enumerate(levels)}
    for parameter, columns in covariates.items():
        for column in columns:
            for level, name in enumerate(name_slopes(parameter, column, levels[column]), 1):
                if name in slopes or name in plain.names:
                    raise InputError(
                        f"Two parameters would be called {name}. Rename {column}, or its level."
                    )
                slopes[name] = Slope(
                    name, parameter, places[column], level if levels[column] else None
                )
    return tuple(slopes.values())
