"""Sums and products of models, which keep their parts, and a model's parts as JSON."""

import operator
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

from jaxfit.errors import ModelError
from jaxfit.models.definitions import Definition, Spline, Written
from jaxfit.models.formula import Formula
from jaxfit.records import Record
from jaxfit.tracing.capture import Holder
from jaxfit.tracing.forms import Form

_SIGNS = {"sum": "+", "product": "*"}


@dataclass(frozen=True)
class ModelPart(Holder, Record):
    """A definition, with what is said of it."""

    definition: Definition
    name: str
    doc: str = ""
    label: str | None = None  # from `Model.named`
    peak: Mapping[str, str] | None = field(default=None, hash=False)  # formulas for its measures


@dataclass(frozen=True)
class Term:
    """A part, as it appears in a sum or product."""

    part: ModelPart
    title: str
    names: dict[str, str]  # for each of its own parameters, the name in the whole


@dataclass(frozen=True)
class Combination(Definition):
    sign: str  # + or *
    parts: tuple[ModelPart, ...]

    @property
    def is_plain(self) -> bool:
        return all(part.definition.is_plain for part in self.parts)

    @property
    def usual_form(self) -> Form:
        forms = (part.definition.usual_form for part in self.parts)
        return max(forms, key=lambda form: len(form.names))

    def terms(self, form: Form) -> list[Term]:
        """A labelled part's names end in its label. Others that clash are numbered."""
        own = [part.definition.names(form) for part in self.parts]
        suffixes = [f"_{part.label}" if part.label else "" for part in self.parts]
        counts = Counter(n + suffix for ns, suffix in zip(own, suffixes, strict=True) for n in ns)
        titles = Counter(part.label or part.name for part in self.parts)
        terms: list[Term] = []
        taken, clashes = set(counts), 0
        for part, names, suffix in zip(self.parts, own, suffixes, strict=True):
            if not suffix and any(counts[name] > 1 for name in names):
                number = clashes = clashes + 1
                while any(f"{name}_{number}" in taken for name in names):
                    number += 1
                suffix = f"_{number}"
            title = part.label or part.name
            if titles[title] > 1 and not part.label:
                title += suffix or f"_{len(terms) + 1}"
            terms.append(Term(part, title, {name: name + suffix for name in names}))
            taken.update(terms[-1].names.values())
        return terms

    def names(self, form: Form) -> tuple[str, ...]:
        return tuple(name for term in self.terms(form) for name in term.names.values())

    def mentions(self, form: Form) -> bool:
        return any(part.definition.mentions(form) for part in self.parts)

    def require_predictors(self, form: Form) -> None:
        super().require_predictors(form)
        for part in self.parts:
            if part.definition.mentions(part.definition.usual_form):
                part.definition.require_predictors(form)

    def defaults(self, form: Form) -> Mapping[str, Any]:
        return {
            term.names[name]: value
            for term in self.terms(form)
            for name, value in term.part.definition.defaults(form).items()
        }

    def formula(self, form: Form) -> Formula | None:
        texts = []
        for term in self.terms(form):
            if (formula := term.part.definition.formula(form)) is None:
                return None
            texts.append(formula.substituted(term.names))
        return Formula(" + ".join(texts) if self.sign == "+" else "*".join(f"({t})" for t in texts))

    def function(self, form: Form) -> Callable:
        definitions = [part.definition for part in self.parts]
        functions = [(each.function(form), len(each.names(form))) for each in definitions]
        return partial(_fold, operator.add if self.sign == "+" else operator.mul, functions)


def _fold(combine: Callable, functions: list[tuple[Callable, int]], x: Any, *values: Any) -> Any:
    remaining = iter(values)
    return reduce(combine, (f(x, *(next(remaining) for _ in range(n))) for f, n in functions))


def document_of(part: ModelPart) -> dict[str, Any] | None:
    """As JSON's types. Code is never saved, so it is None if any of it is a function."""
    definition = part.definition
    body: dict[str, Any]
    if isinstance(definition, Written):
        body = {"formula": definition.text.text}
    elif isinstance(definition, Spline):
        body = {"knots": list(definition.knots)}
    elif isinstance(definition, Combination) and definition.is_plain:
        body = {
            "sum" if definition.sign == "+" else "product": [*map(document_of, definition.parts)]
        }
    else:
        return None
    notes = {"doc": part.doc, "label": part.label, "peak": part.peak and dict(part.peak)}
    return {"name": part.name, **body, **{key: note for key, note in notes.items() if note}}


def part_from(document: Mapping[str, Any]) -> ModelPart:
    try:
        label, peak = document.get("label"), document.get("peak")
        return ModelPart(
            _definition(document),
            str(document["name"]),
            str(document.get("doc", "")),
            label and str(label),
            peak and {str(measure): Formula(text).text for measure, text in peak.items()},
        )
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ModelError(f"The saved model is damaged ({error!r:.80}).") from None


def _definition(document: Mapping[str, Any]) -> Definition:
    for key, sign in _SIGNS.items():
        if document.get(key):
            return Combination(sign, tuple(map(part_from, document[key])))
    if "knots" in document:
        return Spline.through(document["knots"])
    return Written(Formula(document["formula"]))
