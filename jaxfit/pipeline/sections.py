"""The curves of a call by their models: one section, or several if each group has its own."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxfit.data.columns import Given, is_pandas
from jaxfit.errors import InputError, unknown
from jaxfit.models import as_model
from jaxfit.pipeline.request import Plan, Request
from jaxfit.pipeline.sources import Groups, Source, prepared_groups, read_groups
from jaxfit.records import Record

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Section(Record):
    """The curves that have one model."""

    plan: Plan
    source: Source
    numbers: np.ndarray  # of its curves, flat and ascending, among all those of the call

    @classmethod
    def whole(cls, plan: Plan, source: Source) -> "Section":
        return cls(plan, source, np.arange(math.prod(source.shape)))


def sections_from(request: Request, by: Given) -> tuple[Groups, list[Section]]:
    """For a request whose model is a mapping from the groups' keys."""
    curves, groups = read_groups(request, by)
    if any(
        not hasattr(given, "keys") for given in (request.p0, request.bounds) if given is not None
    ):
        raise InputError('With a model for each group, give p0 and bounds by name: {"k": ...}.')
    sections, used, names = [], set[str](), dict[str, None]()
    for model, numbers in _by_model(request.model, groups.keys):
        own, own_names = request.for_model(as_model(model), curves.layout.form)
        used, names = used | own.mentioned, names | dict.fromkeys(own_names)
        for role in ("p0", "bounds", "fixed", "priors"):
            if (given := getattr(own, role)) is not None:
                keys = groups.keys[numbers]
                own = own.but(
                    **{role: {k: _filled(v, keys, groups.keys) for k, v in given.items()}}
                )
        plan, every = prepared_groups(own, curves, groups, numbers)
        sections.append(Section(plan, every.only(numbers), numbers))
    for name in request.mentioned - used:
        raise unknown("parameter", name, names)
    return groups, sections


def _by_model(models: Mapping[Given, Given], keys: "pd.Index") -> list[tuple[Given, np.ndarray]]:
    """Each distinct model, with the numbers of its groups."""
    numbers: dict[str | int, list[int]] = {}
    distinct, is_missing = {}, np.ones(len(keys), bool)
    for key, model in models.items():
        number, identity = number_of(key, keys), model if isinstance(model, str) else id(model)
        numbers.setdefault(identity, []).append(number)
        distinct[identity], is_missing[number] = model, False
    if is_missing.any():
        key = keys[is_missing].tolist()[0]
        raise InputError(f"The group {key!r} has no model. Give it one, or leave out its rows.")
    pairs = [(distinct[identity], np.unique(each)) for identity, each in numbers.items()]
    return sorted(pairs, key=lambda pair: pair[1][0])


def number_of(key: Given, keys: "pd.Index") -> int:
    key = key[0] if isinstance(key, tuple) and len(key) == 1 else key
    key = np.nan if key is None else key
    number = keys.get_loc(key) if key in keys else None
    if not isinstance(number, int | np.integer):
        raise unknown("group", key, keys)
    return int(number)


def _filled(value: Given, own: "pd.Index", keys: "pd.Index") -> Given:
    """Values by key need only cover the groups that have the parameter. The rest get stand-ins."""
    if isinstance(value, list | tuple):
        return type(value)(_filled(part, own, keys) for part in value)
    is_by_key = isinstance(value, Mapping) or (is_pandas(value) and value.ndim == 1)
    if not is_by_key or not all(key in value for key in own):
        return value
    return {key: value[key if key in own else own[0]] for key in keys}
