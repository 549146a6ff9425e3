"""The ways to define a model: a formula, a function, a spline, or a sum or product of others."""

import inspect
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial, reduce
from numbers import Real
from typing import Any

import numpy as np

from jaxfit.errors import ModelError
from jaxfit.models.formula import Formula
from jaxfit.models.structures import is_tensor
from jaxfit.records import Record
from jaxfit.tracing.capture import Holder
from jaxfit.tracing.forms import SINGLE, Form
from jaxfit.tracing.translate import namespace

MOST_KNOTS = 300
_SIGNS = {"sum": "+", "product": "*"}


class Definition(Holder, Record):
    """How a model's values follow from x and its parameters, whose names may depend on x's form."""

    is_plain = True  # it runs no code of the user's
    usual_form = SINGLE  # the form of x that is assumed until there are data

    @property
    def code(self) -> object:
        """All that its values depend on."""
        return self

    @property
    def variadic(self) -> str | None:
        """The name of its `*params`."""
        return None

    def names(self, form: Form) -> tuple[str, ...]:
        raise NotImplementedError

    def defaults(self, form: Form) -> Mapping[str, Any]:
        return {}

    def formula(self, form: Form) -> Formula | None:
        return None

    def function(self, form: Form) -> Callable:
        """It takes x in this form, and then the parameters in the order of `names`."""
        return partial(self._evaluate, form)

    def _evaluate(self, form: Form, x: object, *values: object) -> Any:
        raise NotImplementedError

    def mentions(self, form: Form) -> bool:
        """Whether it may use a predictor."""
        return True

    def require_predictors(self, form: Form) -> None:
        """Raise if a name that was surely meant as a predictor would be taken for a parameter."""
        names = self.names(form)
        has_stray_x = self.is_plain and "x" in names
        if has_stray_x or (len(names) > 1 and not self.mentions(form)):
            also = " (or x)" if "x" not in form.names and len(form.names) == 1 else ""
            raise ModelError(
                f"The formula must use its predictors, called: {', '.join(form.names[:8])}{also}. "
                f"It has only {', '.join(names[:8])}. To choose the names, pass x as a mapping."
            )


@dataclass(frozen=True)
class Written(Definition):
    text: Formula

    @property
    def usual_form(self) -> Form:
        count = next(k for k in itertools.count() if f"x{k + 1}" not in self.text.names)
        return numbered(count) if count > 1 and "x" not in self.text.names else SINGLE

    def names(self, form: Form) -> tuple[str, ...]:
        predictors = predictors_of(self.text, form)
        return tuple(name for name in self.text.names if name not in predictors)

    def mentions(self, form: Form) -> bool:
        return bool(predictors_of(self.text, form))

    def formula(self, form: Form) -> Formula:
        return self.text

    def _evaluate(self, form: Form, x: object, *values: object) -> Any:
        columns = _columns(form, x)
        predictors = {name: columns[i] for name, i in predictors_of(self.text, form).items()}
        return self.text(predictors | dict(zip(self.names(form), values, strict=True)))


@lru_cache(maxsize=1024)
def predictors_of(formula: Formula, form: Form) -> dict[str, int]:
    """The names in a formula that stand for predictors, with the position of each."""
    if len(form.names) == 1 and "x" in formula.names:
        return {"x": 0}
    names, by_number, used = form.names, numbered(len(form.names)).names, set(formula.names)
    if used.isdisjoint(names) and not used.isdisjoint(by_number):
        names = by_number
    return {name: i for i, name in enumerate(names) if name in formula.names}


def numbered(count: int) -> Form:
    """That of a tuple of predictors."""
    return Form("tuple", tuple(f"x{i + 1}" for i in range(count)))


def _columns(form: Form, x: Any) -> Any:
    if form.kind == "named":
        return list(x.values())
    return [x] if form.kind == "single" else x.T if form.kind == "columns" else x


@dataclass(frozen=True)
class Coded(Definition):
    """A user's function."""

    written: Callable
    arguments: tuple[str, ...]
    keywords: tuple[str, ...]  # the last of the arguments, which must be passed by name
    starts: dict[str, Any]
    rest: str | None

    is_plain = False

    @property
    def code(self) -> Callable:
        return self.written

    @property
    def variadic(self) -> str | None:
        return self.rest

    @classmethod
    def of(cls, function: Callable) -> "Coded":
        try:
            signature = inspect.signature(getattr(function, "pyfunc", function))
            first, *arguments = signature.parameters.values()
        except (TypeError, ValueError):
            raise ModelError(
                "A model function takes x and then its parameters: f(x, a, b)."
            ) from None
        if first.kind == first.VAR_POSITIONAL:  # a wrapper, which passes x along with the rest
            arguments.insert(0, first)
        held = function.keywords if isinstance(function, partial) else {}
        names, keywords, starts, variadic = [], [], {}, None
        follows_an_option = False  # such as `kind="linear"`
        for argument in arguments:
            is_start = _is_numeric(argument.default)
            if argument.kind == argument.VAR_POSITIONAL:
                variadic = argument.name
            elif argument.kind == argument.VAR_KEYWORD or argument.name in held:
                continue
            elif is_start or argument.default is argument.empty:
                names.append(argument.name)
                if follows_an_option or argument.kind == argument.KEYWORD_ONLY:
                    keywords.append(argument.name)
                if is_start:
                    starts[argument.name] = argument.default
            else:
                follows_an_option = True
        return cls(function, tuple(names), tuple(keywords), starts, variadic)

    def names(self, form: Form) -> tuple[str, ...]:
        return self.arguments

    def defaults(self, form: Form) -> Mapping[str, Any]:
        return self.starts

    def function(self, form: Form) -> Callable:
        return (
            partial(_with_keywords, self.written, self.keywords) if self.keywords else self.written
        )


def _is_numeric(default: object) -> bool:
    is_array = isinstance(default, list | tuple) or hasattr(default, "__array__")
    if is_array and not isinstance(default, type) and is_tensor(default):
        return np.asarray(default).dtype.kind in "iuf"
    return isinstance(default, Real) and not isinstance(default, bool)


def _with_keywords(
    function: Callable, keywords: tuple[str, ...], x: object, *values: object
) -> Any:
    split = len(values) - len(keywords)
    return function(x, *values[:split], **dict(zip(keywords, values[split:], strict=True)))


@dataclass(frozen=True)
class Spline(Definition):
    """A cubic with a B-spline coefficient for each knot, whose end pieces carry on outside them.

    The basis follows from B[i, k] = w[i, k] B[i, k - 1] + (1 - w[i + 1, k]) B[i + 1, k - 1], where
    w[i, k] = (x - t[i]) / (t[i + k] - t[i]) (Cox, 1972; de Boor, 1972).
    """

    knots: tuple[float, ...]

    @classmethod
    def through(cls, knots: object) -> "Spline":
        try:
            values = np.asarray(knots, float)
        except (TypeError, ValueError):
            values = np.empty(0)
        is_list = values.ndim == 1 and 2 <= len(values) <= MOST_KNOTS and np.isfinite(values).all()
        if not is_list or len(np.unique(values)) < len(values):
            raise ModelError(
                f"A spline's knots are 2 to {MOST_KNOTS} different, finite values of x, as in "
                f"np.linspace(x.min(), x.max(), 6), not {knots!r:.60}."
            )
        return cls(tuple(np.sort(values).tolist()))

    def names(self, form: Form) -> tuple[str, ...]:
        if len(form.names) != 1:
            raise ModelError(f"A spline has one predictor, but there are {len(form.names)}.")
        return tuple(f"s{i}" for i in range(len(self.knots)))

    def _evaluate(self, form: Form, x: object, *values: Any) -> Any:
        x, degree = _columns(form, x)[0], min(3, len(self.knots) - 1)
        # The second knot and the last but one are no joints, which leaves an unknown for each knot.
        joints = [self.knots[0], *self.knots[2:-2], self.knots[-1]]
        t = joints[:1] * degree + joints + joints[-1:] * degree
        beyond = [1.0, *(namespace(x).where(x >= joint, 1.0, 0.0) for joint in joints[1:-1]), 0.0]
        basis = {i + degree: beyond[i] - beyond[i + 1] for i in range(len(joints) - 1)}
        for order in range(1, degree + 1):
            higher: dict[int, Any] = {}
            for i, function in basis.items():
                rising = function * ((x - t[i]) * (1 / (t[i + order] - t[i])))
                higher[i - 1] = higher.get(i - 1, 0.0) + (function - rising)
                higher[i] = rising
            basis = higher
        return sum(coefficient * basis[i] for i, coefficient in enumerate(values))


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


def _fold(
    combine: Callable, functions: list[tuple[Callable, int]], x: object, *values: object
) -> Any:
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
