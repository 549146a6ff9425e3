"""The built-in models, and `as_model`, which reads any `model` argument."""

from functools import lru_cache
from typing import Any

from jaxfit.errors import ModelError, unknown
from jaxfit.models.built_in import BUILT_IN, SUITS, polynomial, spline
from jaxfit.models.model import LiveModel, Model, combine

__all__ = ["BUILT_IN", "SUITS", "Model", "as_model", "polynomial", "spline"]


def __getattr__(name: str) -> Model:
    if name not in BUILT_IN:
        raise AttributeError(str(unknown("model", name, BUILT_IN)))
    return BUILT_IN[name]


def __dir__() -> list[str]:
    return [*__all__, *BUILT_IN]


def as_model(model: Any) -> Model:
    """Any `model` argument as a Model. That of a function follows it, and isn't frozen."""
    if isinstance(model, Model):
        return model
    return _from_text(model.strip()) if isinstance(model, str) else LiveModel.of(model)


@lru_cache(maxsize=128)
def _from_text(text: str) -> Model:
    terms = [term.strip() for term in text.split("+", 20)]
    named = [model for term in terms if (model := _by_name(term))]
    if len(named) == len(terms):
        return combine("+", named) if len(named) > 1 else named[0]
    if text.isidentifier() and len(text) > 3:
        raise ModelError(str(unknown("model", text, BUILT_IN)))
    return Model(text)


def _by_name(text: str) -> Model | None:
    degree = text.removeprefix("polynomial(").removesuffix(")")
    if degree.isdecimal() and len(degree) < 9 and text == f"polynomial({degree})":
        return polynomial(int(degree))
    return BUILT_IN.get(text)
