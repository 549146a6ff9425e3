"""All that a call says of its parameters, read against the model and the data."""

import math
from collections.abc import Mapping
from itertools import combinations
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxfit.data.columns import is_pandas
from jaxfit.data.constraints import Constraints, align_to_curves, read_constraints, read_priors
from jaxfit.data.predictors import Layout, Shape
from jaxfit.data.units import convert_parameters
from jaxfit.errors import InputError
from jaxfit.models import Model
from jaxfit.models.effects import add_effects
from jaxfit.models.parameters import ParameterMap, is_by_name
from jaxfit.models.structures import structure_of
from jaxfit.problem.data import Data
from jaxfit.runtime.compile import float64
from jaxfit.tracing.calls import conform, quiet

if TYPE_CHECKING:
    import pandas as pd

_BY_CURVE = ("p0", "bounds", "fixed", "priors")
_MOST_MIXED = 6  # starts; of more, all are taken to be arrays or none is
_NUDGE = 1e-3  # of a parameter, to see whether the curve depends on it


class ParameterArguments(NamedTuple):
    """As they were given."""

    p0: Any = None
    bounds: Any = None
    fixed: Any = None
    tied: Any = None
    priors: Any = None
    log: Any = None
    covariates: Any = None


def read_parameters(
    model: Model,
    given: ParameterArguments,
    layout: Layout,
    x: np.ndarray,
    lead: Shape = (),
    labels: "pd.Index | None" = None,
) -> tuple[ParameterMap, Constraints, Data[np.ndarray] | None]:
    """With the priors. x is one curve's, and `lead` and `labels` are the batch's or groups'."""
    units = [axis.given_unit for axis in layout.x]
    has_units = layout.y_unit or any(units)
    for role in _BY_CURVE if lead or has_units else ():
        value = getattr(given, role)
        value = convert_parameters(value, units, layout.y_unit, role) if has_units else value
        given = given._replace(**{role: align_to_curves(value, labels, role)})
    if math.prod(lead) > 1 and not model.part.definition.is_plain:
        given = _settle_arrays(model, given, layout, x, lead)
    parameters, limits = _read(model, given, layout, lead)
    has_priors = given.priors is not None and (not is_by_name(given.priors) or len(given.priors))
    return parameters, limits, read_priors(parameters, given.priors, lead) if has_priors else None


def _read(
    model: Model, given: ParameterArguments, layout: Layout, lead: Shape
) -> tuple[ParameterMap, Constraints]:
    parameters = model.parameters(layout.form, given.p0, lead, given.tied)
    parameters = add_effects(parameters, given.log, given.covariates, layout.levels)
    limits = read_constraints(parameters, model.defaults, given.p0, given.bounds, given.fixed, lead)
    return parameters, limits


def _settle_arrays(
    model: Model, given: ParameterArguments, layout: Layout, x: np.ndarray, lead: Shape
) -> ParameterArguments:
    """A start as long as the batch holds a number for each curve, or is one array for them all.

    The model is tried both ways. An array that it takes is given again for each curve.
    """
    p0, names = given.p0, model.param_names
    if len(names) == 1 and getattr(p0, "shape", None) == lead and not is_by_name(p0):
        p0 = {names[0]: p0}
    if p0 is not None and not isinstance(p0, Mapping):
        return given
    starts = {**(given.fixed if isinstance(given.fixed, Mapping) else {}), **(p0 or {})}
    doubtful = [name for name in names if _may_be_array(starts.get(name), lead, x.shape[1])]
    if not doubtful:
        return given

    def take_as_arrays(chosen: tuple[str, ...]) -> ParameterArguments:
        arrays = {name: _repeat_for_curves(starts[name], lead) for name in chosen}
        return given._replace(p0={**(p0 or {}), **arrays})

    sizes = range(len(doubtful) + 1) if len(doubtful) <= _MOST_MIXED else (0, len(doubtful))
    readings = [
        chosen
        for size in sizes
        for chosen in combinations(doubtful, size)
        if _is_plausible(model, take_as_arrays(chosen), chosen, layout, x, lead)
    ]
    if len(readings) > 1:
        name = min(set(readings[0]) ^ set(readings[1]), key=names.index)
        raise InputError(
            f"The value of {name} is as long as the batch, and the model takes {name} as a number "
            f"or as an array. For an array, put the batch's axes {lead} in front of its start, as "
            "np.tile does. For a number in each curve, give p0 as a list in the parameters' order."
        )
    return take_as_arrays(readings[0]) if readings else given


def _may_be_array(start: object, lead: Shape, rows: int) -> bool:
    if start is None or is_pandas(start):
        return False
    whole = structure_of(start)
    return whole.size < rows and whole != structure_of(start, lead) and not _is_tiled(start, lead)


def _is_tiled(start: object, lead: Shape) -> bool:
    """Whether it has the batch's axes twice, which is how an array of their shape is given."""
    return all(shape[: 2 * len(lead)] == 2 * lead for shape in structure_of(start).leaf_shapes)


def _repeat_for_curves(start: object, lead: Shape) -> object:
    structure = structure_of(start)
    entries = structure.flat(start, np.nan).ravel()
    return structure.built(np.broadcast_to(entries, (*lead, structure.size)))


@np.errstate(all="ignore")
def _is_plausible(
    model: Model,
    given: ParameterArguments,
    arrays: tuple[str, ...],
    layout: Layout,
    x: np.ndarray,
    lead: Shape,
) -> bool:
    """Whether the model gives a curve this way, and from more than the arrays' first entries."""
    points = layout.outputs.points(x)

    def evaluate(nudged: int | slice) -> np.ndarray:
        start, lower, upper, _ = vars(limits.region).values()
        theta = np.nan_to_num(start, nan=1.0)
        theta[nudged] += _NUDGE * (abs(theta[nudged]) + _NUDGE)
        leaves = subject.split(np.clip(theta, lower, upper))
        values = np.asarray(subject.function(subject.form.arrange(points), *leaves))
        return conform(values, points.shape[1], layout.outputs)

    try:
        parameters, limits = _read(model, given, layout, lead)
        subject = model.subject(parameters, layout.outputs)
        with quiet, float64():
            curve = evaluate(slice(0))
            for where in (parameters.slices[name] for name in arrays):
                first, rest = evaluate(where.start), evaluate(slice(where.start + 1, where.stop))
                if (first != curve).any() and (rest == curve).all():
                    return False
    except Exception:  # A user's function may raise anything at arguments of the wrong shape.
        return False
    return True
