"""`Model`: a function, formula or sum of them, frozen as it is now."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, Self

import jax
import numpy as np

from jaxfit.errors import InputError, ModelError, unknown
from jaxfit.models.definitions import (
    Coded,
    Combination,
    ModelPart,
    Written,
    document_of,
    numbered,
    part_from,
)
from jaxfit.models.formula import Formula
from jaxfit.models.parameters import ParameterMap, add_variadic, map_parameters, name_packed_start
from jaxfit.models.pickling import Sealed
from jaxfit.models.structures import is_tensor
from jaxfit.models.traced import TracedModel
from jaxfit.tracing.calls import Shape, Subject, call_model
from jaxfit.tracing.capture import Key, freeze, key_of
from jaxfit.tracing.checked import find_curve
from jaxfit.tracing.forms import ONE_OUTPUT, Form, Outputs, Region
from jaxfit.tracing.translate import namespace, translate


class Model(Sealed):
    """A function or formula, frozen as it is now and traced once.

    Models add and multiply. A name that two parts share gets the suffixes `_1`, `_2` and so on.
    """

    is_live = False

    def __init__(self, source: object, *, name: str | None = None, doc: str = "") -> None:
        part = _part_for(source)
        key = key_of(part.definition.code)
        definition = freeze(part.definition)
        self._set(part.but(definition=definition, name=name or part.name, doc=doc or part.doc), key)

    def _set(self, part: ModelPart, key: Key, form: Form | None = None) -> Self:
        self._part, self._key, self._form = part, key, form or part.definition.usual_form
        self._others: dict[Form, Model] = {}
        self._last: tuple[ParameterMap, Subject, Key] | None = None  # which a small fit would feel
        return self

    def frozen(self) -> "Model":
        """As it is now, whatever changes later."""
        return self

    def ingredients(self) -> tuple:
        """What it is pickled as."""
        return self._part, self._form

    @classmethod
    def assembled(cls, *ingredients: Any) -> "Model":
        """From what it was pickled as."""
        part, form = ingredients
        return Model(part).for_form(form)

    def to_document(self) -> dict[str, Any] | None:
        """As JSON's types, with its parts. None if any of it is a function."""
        return document_of(self._part)

    @classmethod
    def from_document(cls, document: Mapping[str, object]) -> "Model":
        """The inverse of `to_document`."""
        return cls(part_from(document))

    def __repr__(self) -> str:
        return f"Model({self.equation!r})"

    @property
    def part(self) -> ModelPart:
        """Its definition, with what is said of it."""
        return self._part

    @property
    def name(self) -> str:
        """That of the built-in or function, or else the formula."""
        return self._part.name

    @property
    def doc(self) -> str:
        """A line on what it is for."""
        return self._part.doc

    @cached_property
    def param_names(self) -> tuple[str, ...]:
        """The parameters. Until there are data, the predictors are taken to be x, or x1, x2, ..."""
        return self._part.definition.names(self._form)

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        """Starts, from the function's signature."""
        return self._part.definition.defaults(self._form)

    @property
    def variadic(self) -> str | None:
        """The name of the function's `*params`."""
        return self._part.definition.variadic

    @cached_property
    def formula(self) -> Formula | None:
        """None if any part of it is not a formula."""
        try:
            return self._part.definition.formula(self._form)
        except ModelError:  # The parts together are too long for one.
            return None

    @property
    def equation(self) -> str:
        """Its right-hand side, as text."""
        if self.formula:
            return self.formula.text
        name = f"({self.name})" if isinstance(self._part.definition, Combination) else self.name
        return f"{name}(x, {', '.join(self.param_names)})"

    def named(self, label: str) -> "Model":
        """The same model, whose parameters end in `_label` when it is part of a sum or product."""
        if not isinstance(label, str) or not label or not f"_{label}".isidentifier():
            raise ModelError(f"A part's name is letters, digits and underscores, not {label!r}.")
        return Model(self._part.but(label=label))

    def __add__(self, other: object) -> "Model":
        return combine("+", [self, other])

    def __mul__(self, other: object) -> "Model":
        return combine("*", [self, other])

    def __radd__(self, other: object) -> "Model":
        return self if isinstance(other, int) and other == 0 else combine("+", [other, self])

    def __rmul__(self, other: object) -> "Model":
        return combine("*", [other, self])

    @np.errstate(all="ignore")
    def __call__(self, x: object, *args: object, **kwargs: object) -> Any:
        """The values at x, which is an array, or a mapping or tuple of them."""
        form, columns = self._predictors(x)
        model = self.for_form(form)
        names = add_variadic(model.param_names, self.variadic, kwargs or args)
        if len(args) > len(names):
            raise InputError(f"{self.name} has {len(names)} parameters, but got {len(args)}.")
        for name in kwargs.keys() - set(names):
            raise unknown("parameter", name, names)
        given = {**model.defaults, **dict(zip(names, args, strict=False)), **kwargs}
        if missing := [name for name in names if name not in given]:
            raise InputError(f"There is no value for {', '.join(missing)}.")

        xp = namespace(*jax.tree.leaves((columns, given)))
        values = [xp.asarray(v, float)[()] if is_tensor(v) else v for v in map(given.get, names)]
        columns = xp.broadcast_arrays(*(xp.asarray(column, float) for column in columns))
        points = xp.stack([column.ravel() for column in columns])
        if xp is np:
            found = call_model(model._function, form, points, values)
        else:
            found = xp.asarray(translate(model._function)(form.arrange(points), *values))
        each = found.shape[1:] if found.size > points.shape[1] else ()
        found = found.reshape(-1, *each) + xp.zeros((points.shape[1], *each))
        return found.reshape(columns[0].shape + each)[()]

    def _predictors(self, x: Any) -> tuple[Form, list]:
        if hasattr(x, "keys") and not hasattr(x, "dtype"):
            return Form("named", tuple(x)), [x[name] for name in x]
        if len(self._form.names) > 1 or (isinstance(x, tuple) and x and np.ndim(x[0])):
            columns = list(x.T if self._form.kind == "columns" else x)
            is_usual = len(self._form.names) == len(columns)
            return self._form if is_usual else numbered(len(columns)), columns
        return self._form, [x]

    def for_form(self, form: Form) -> "Model":
        """With its `param_names`, `defaults` and `formula` for this form of x."""
        if (other := self._others.get(form)) is None:
            self._part.definition.require_predictors(form)
            other = object.__new__(type(self))._set(self._part, self._key, form)
            if len(set(other.param_names)) < len(other.param_names):
                raise ModelError(f"Two parts of {self.name} have the same name. Rename one.")
            other._others, self._others[form] = self._others, other
        return other

    @cached_property
    def _function(self) -> Callable:
        return self._part.definition.function(self._form)

    def parameters(
        self, form: Form, p0: object, lead: Shape = (), tied: Mapping[str, object] | None = None
    ) -> ParameterMap:
        """`p0` gives the shapes, after any `lead` axes of a batch."""
        model = self.for_form(form)
        names = add_variadic(model.param_names, self.variadic, p0, len(tied or ()))
        if not names:
            hint = f" Give p0, to show how many *{self.variadic} holds." if self.variadic else ""
            raise ModelError(f"The model {self.name} has no parameters to fit.{hint}")
        is_packed = len(names) == 1 and not self.variadic and not self._part.definition.is_plain
        if is_packed and not tied and p0 is not None and not hasattr(p0, "keys"):
            p0 = name_packed_start(names[0], p0, lead)
        return map_parameters(names, form, model.defaults, p0, lead, tied)

    def trace(
        self,
        form: Form,
        parameters: ParameterMap,
        x: np.ndarray,
        region: Region,
        outputs: Outputs = ONE_OUTPUT,
    ) -> TracedModel:
        """Its curve in theta, traced unless that has been done. x is one lane's."""
        model = self.for_form(form)
        last = model._last
        if not last or last[0] is not parameters or last[1].outputs != outputs:
            key = Key(self._key, form, parameters.key, outputs)
            last = model._last = parameters, model.subject(parameters, outputs), key
        subject, key = last[1], last[2] if region.backend == "auto" else (last[2], region.backend)
        try:
            return TracedModel(model, parameters, find_curve(subject, key, x, region))
        except ModelError as error:
            for name, shape in parameters.shapes.items():
                if shape and parameters.arguments.is_plain and outputs.count == 1:
                    raise InputError(
                        f"p0 for {name} has the shape {shape}, which makes it an array, and that "
                        f"failed: {error} A start for each curve of a batch has the batch's shape."
                    ) from error
            raise

    def subject(self, parameters: ParameterMap, outputs: Outputs) -> Subject:
        """As a function of x and the arrays that theta is cut into, with any ties folded in."""
        function, form, own = self._function, self._form, parameters.plain
        if parameters.tied or not parameters.arguments.is_plain or own is not parameters:
            names = add_variadic(self.param_names, self.variadic, dict.fromkeys(own.names))
            function, form = parameters.bind(function, names, form)
        plain = self._part.definition.is_plain and parameters.is_plain
        return Subject(function, form, parameters.arguments.shapes, outputs, plain)


class LiveModel(Model):
    """It isn't frozen: every fit reads its function again, and is checked against that."""

    is_live = True

    @classmethod
    def of(cls, function: object) -> Model:
        """The same object as last time, if the function seems not to have changed."""
        key = key_of(function)
        seen = _seen(key)
        if not seen:
            seen.append(object.__new__(cls)._set(_part_for(function), key))
        last = seen[0]
        if last.part.definition.code is function:
            return last
        part = last.part.but(definition=last.part.definition.but(written=function))
        seen[0] = model = object.__new__(cls)._set(part, last._key)
        return model

    def frozen(self) -> Model:
        """As it is now, whatever changes later."""
        return object.__new__(Model)._set(freeze(self._part), self._key, self._form)

    def __reduce__(self) -> tuple:
        return self.frozen().__reduce__()


@lru_cache(maxsize=128)
def _seen(key: Hashable) -> list[Model]:
    """Holds the last live model whose function had this key."""
    return []


def _part_for(source: object) -> ModelPart:
    if isinstance(source, ModelPart | Model):
        return source if isinstance(source, ModelPart) else source.part
    if isinstance(source, str):
        formula = Formula(source)
        return ModelPart(Written(formula), formula.text)
    if not callable(source):
        raise ModelError(
            f"A model is a function, a formula or a built-in, not {type(source).__name__}."
        )
    name = getattr(getattr(source, "func", source), "__name__", type(source).__name__)
    return ModelPart(Coded.of(source), name)


def combine(sign: str, sources: Sequence[object]) -> Model:
    """Their sum or product. A sum within a sum is spread out, unless it has been named."""
    parts: list[ModelPart] = []
    for part in map(_part_for, sources):
        inner = part.definition
        if inner.variadic:
            raise ModelError(f"{part.name} takes *{inner.variadic}, so it can't be combined.")
        spreads = isinstance(inner, Combination) and inner.sign == sign and not part.label
        parts += inner.parts if spreads and isinstance(inner, Combination) else [part]
    labels = [part.label for part in parts if part.label]
    if len(set(labels)) < len(labels):
        raise ModelError(f"Two parts are named {max(labels, key=labels.count)!r}. Rename one.")
    names = (f"({p.name})" if isinstance(p.definition, Combination) else p.name for p in parts)
    return Model(ModelPart(Combination(sign, tuple(parts)), f" {sign} ".join(names)))
