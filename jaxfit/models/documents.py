"""Models as JSON. A function's code is never saved."""

from collections.abc import Mapping
from typing import Any

from jaxfit.errors import ModelError
from jaxfit.models.definitions import Definition, Spline, Written
from jaxfit.models.formula import Formula
from jaxfit.models.sums import Combination, Part

_SIGNS = {"sum": "+", "product": "*"}


def document_of(part: Part) -> dict[str, Any] | None:
    """None if any of it is a function."""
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


def part_from(document: Mapping[str, Any]) -> Part:
    try:
        label, peak = document.get("label"), document.get("peak")
        return Part(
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
