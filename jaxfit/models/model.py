"""`Model`: a function, formula or sum of them, frozen as it is now."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import numpy as np

from jaxfit.errors import InputError, ModelError, unknown
from jaxfit.models.definitions import Coded, Combination, Part, Written
from jaxfit.models.documents import document_of, part_from
from jaxfit.models.formula import Formula
from jaxfit.models.parameters import ParameterMap, ordered_ties, scalar_map, with_new_names
from jaxfit.models.pickling import Sealed
from jaxfit.models.structures import SCALAR, is_tensor, structure_of
from jaxfit.models.traced import TracedModel, of_leaves
from jaxfit.tracing.calls import Shape, Subject
from jaxfit.tracing.capture import Key, key_of
from jaxfit.tracing.checked import checked
from jaxfit.tracing.copying import frozen
from jaxfit.tracing.forms import ONE_OUTPUT, SINGLE, Form, Outputs, Region
from jaxfit.tracing.translate import namespace, translated


@dataclass
class _InForm:
    """What a definition comes to for one form of x."""

    names: tuple[str, ...]
    defaults: Mapping[str, Any]
    function: Callable
    is_plain: bool
    # The rest is kept from earlier calls, to make a small fit quick.
    model: "Model | None" = None
    scalars: ParameterMap | None = None
    last: tuple[ParameterMap, Subject, Key] | None = None


class Model(Sealed):
    """A function or formula, frozen as it is now and traced once.

    Models add and multiply. A name that two parts share gets the suffixes `_1`, `_2` and so on.
    """

    def __init__(self, source: Any, *, name: str | None = None, doc: str = "") -> None:
        part = _part_for(source)
        code = part.definition.code if isinstance(part.definition, Coded) else part.definition
        self._key = key_of(code)
        self._part = part.but(
            definition=frozen(part.definition), name=name or part.name, doc=doc or part.doc
        )
        self._form = source._form if isinstance(source, Model) else part.definition.usual_form
        self._is_live = False
        self._in_forms: dict[Form, _InForm] = {}

    @classmethod
    def following(cls, function: Any) -> "Model":
        """Not frozen: every fit reads the function again, and is checked against it."""
        key = key_of(function)
        seen = _seen(key)
        if not seen or seen[0]._code is not function:
            model = object.__new__(cls)
            if seen:
                model._part = seen[0]._part.but(
                    definition=seen[0]._part.definition.but(code=function)
                )
            else:
                model._part = _part_for(function)
            model._key = seen[0]._key if seen else key
            model._form, model._is_live, model._in_forms = SINGLE, True, {}
            seen[:] = [model]
            return model
        return seen[0]

    @property
    def _code(self) -> Callable | None:
        return getattr(self._part.definition, "code", None)

    @property
    def is_live(self) -> bool:
        """Whether it follows a function, in place of holding a frozen copy."""
        return self._is_live

    def frozen(self) -> "Model":
        """Itself or, if it follows a function, a copy of that as it is now."""
        if not self._is_live:
            return self
        model = Model(self)
        model._key = self._key
        return model

    def ingredients(self) -> tuple:
        """What it is pickled as."""
        return self._part, self._form

    def __reduce__(self) -> tuple:
        return Sealed.__reduce__(self.frozen())

    @classmethod
    def assembled(cls, *ingredients: Any) -> "Model":
        """From what it was pickled as."""
        part, form = ingredients
        return cls(part)._in_terms_of(form)

    def to_document(self) -> dict[str, Any] | None:
        """As JSON's types, with its parts. None if any of it is a function."""
        return document_of(self._part)

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> "Model":
        """The inverse of `to_document`."""
        return cls(part_from(document))

    def __repr__(self) -> str:
        return f"Model({self.equation!r})"

    @property
    def part(self) -> Part:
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

    @property
    def param_names(self) -> tuple[str, ...]:
        """The parameters, where the predictors are called x, or x1, x2 and so on."""
        return self._part.definition.names(self._form)

    @property
    def defaults(self) -> Mapping[str, Any]:
        """Starts, from the function's signature."""
        return self._in_form(self._form).defaults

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

    def __add__(self, other: Any) -> "Model":
        return combined("+", [self, other])

    def __mul__(self, other: Any) -> "Model":
        return combined("*", [self, other])

    def __radd__(self, other: Any) -> "Model":
        return self if isinstance(other, int) and other == 0 else combined("+", [other, self])

    def __rmul__(self, other: Any) -> "Model":
        return combined("*", [other, self])

    @np.errstate(all="ignore")
    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """The values at x, which is an array, or a mapping or tuple of them."""
        form, columns = self._predictors(x)
        names = self.names_for(form)
        if self.variadic:
            names = self._with_variadic(names, kwargs or args, 0)
        if len(args) > len(names):
            raise InputError(f"{self.name} has {len(names)} parameters, but got {len(args)}.")
        for name in kwargs.keys() - set(names):
            raise unknown("parameter", name, names)
        given = {**self._in_form(form).defaults, **dict(zip(names, args, strict=False)), **kwargs}
        if missing := [name for name in names if name not in given]:
            raise InputError(f"There is no value for {', '.join(missing)}.")

        function = self._in_form(form).function
        xp = namespace(*jax.tree.leaves((columns, given)))
        values = [xp.asarray(v, float)[()] if is_tensor(v) else v for v in map(given.get, names)]
        columns = xp.broadcast_arrays(*(xp.asarray(column, float) for column in columns))
        points, shape = xp.stack([column.ravel() for column in columns]), columns[0].shape
        if xp is np:
            returned = Subject(function, form, (), ONE_OUTPUT).returned(points, values)
        else:
            returned = xp.asarray(translated(function)(form.arrange(points), *values))
        if returned.shape[:1] != points.shape[1:]:
            returned = xp.broadcast_to(returned, points.shape[1:] + returned.shape[1:])
        several = returned.shape[1:] if returned.size > points.shape[1] else ()
        return returned.reshape(shape + several) + 0.0

    def _predictors(self, x: Any) -> tuple[Form, list]:
        if hasattr(x, "keys") and not hasattr(x, "dtype"):
            return Form("named", tuple(x.keys())), [x[name] for name in x.keys()]  # noqa: SIM118
        if len(self._form.names) > 1 or (isinstance(x, tuple) and x and np.ndim(x[0])):
            columns = list(x.T if self._form.kind == "columns" else x)
            numbered = Form("tuple", tuple(f"x{i + 1}" for i in range(len(columns))))
            return self._form if len(self._form.names) == len(columns) else numbered, columns
        return self._form if len(self._form.names) == 1 else SINGLE, [x]

    def defaults_for(self, form: Form) -> Mapping[str, Any]:
        """The starts in its signature, with this form of x."""
        return self._in_form(form).defaults

    def names_for(self, form: Form) -> tuple[str, ...]:
        """The parameters, where x has this form."""
        return self._in_form(form).names

    def _in_form(self, form: Form) -> _InForm:
        if (known := self._in_forms.get(form)) is None:
            definition = self._part.definition
            names = definition.names(form)
            definition.require_predictors(form)
            if len(set(names)) < len(names):
                raise ModelError(f"Two parts of {self.name} have the same name. Rename one.")
            known = self._in_forms[form] = _InForm(
                names, definition.defaults(form), definition.function(form), definition.is_plain
            )
        return known

    def parameters(
        self, form: Form, p0: Any, lead: Shape = (), tied: Mapping[str, Any] | None = None
    ) -> ParameterMap:
        """`p0` gives the shapes, after any `lead` axes of a batch."""
        known = self._in_form(form)
        if known.scalars and tied is None and _holds_only_numbers(p0, len(known.names)):
            return known.scalars
        if tied is not None and not isinstance(tied, Mapping):
            raise InputError('tied maps names to formulas, as in {"mu_2": "mu_1 + 1.18"}.')
        tied = tied or {}
        names = self._with_variadic(known.names, p0, len(tied)) if self.variadic else known.names
        if not names:
            hint = f" Give p0, to show how many *{self.variadic} holds." if self.variadic else ""
            raise ModelError(f"The model {self.name} has no parameters to fit.{hint}")
        if all(isinstance(tie, str) for tie in tied.values()):
            parameters = scalar_map(names, tuple(tied.items()))
            ties, every = parameters.tied, parameters.names
        else:
            parameters, ties = None, ordered_ties(tied, names)
            every = with_new_names(names, ties)
        if ties:
            _require_sound_ties(names, every, ties, form)

        starts = self._starts(tuple(n for n in every if n not in ties) if ties else every, p0, lead)
        structures = {name: structure_of(start) for name, start in known.defaults.items()}
        structures |= {name: structure_of(start, lead) for name, start in starts.items()}
        if parameters and all(part is SCALAR or part == SCALAR for part in structures.values()):
            if not tied and not self.variadic and not any(map(np.ndim, known.defaults.values())):
                known.scalars = parameters
            return parameters
        near = {name: start for name, start in starts.items() if isinstance(start, float | int)}
        return ParameterMap({name: structures.get(name, SCALAR) for name in every}, ties, near)

    def _starts(self, free: tuple[str, ...], p0: Any, lead: Shape) -> dict[str, Any]:
        """Those that may be arrays or pytrees, by name."""
        if p0 is None:
            return {}
        if hasattr(p0, "keys"):
            return {name: p0[name] for name in free if name in p0 and p0[name] is not None}
        length = _length(p0)
        if len(free) == 1 and isinstance(self._part.definition, Coded) and not self.variadic:
            if length > 1 and (length,) != lead and is_tensor(p0):
                return {free[0]: np.zeros(length)}
            if not is_tensor(p0) and length != 1:
                return {free[0]: p0}
        if isinstance(p0, list | tuple) and length == len(free):
            pairs = zip(free, p0, strict=True)
            return {n: v for n, v in pairs if not isinstance(v, float | int) and not is_tensor(v)}
        return {}

    def _with_variadic(self, names: tuple[str, ...], p0: Any, n_tied: int) -> tuple[str, ...]:
        prefix = self.variadic or ""
        if p0 is None or hasattr(p0, "keys"):
            given = () if p0 is None else p0.keys()
            return names + tuple(n for n in given if n not in names and n.startswith(prefix))
        return names + tuple(f"{prefix}{i}" for i in range(_length(p0) + n_tied - len(names)))

    def trace(
        self,
        form: Form,
        parameters: ParameterMap,
        x: np.ndarray,
        region: Region,
        outputs: Outputs = ONE_OUTPUT,
    ) -> TracedModel:
        """Its curve in theta, traced unless that has been done. x is one lane's."""
        known = self._in_form(form)
        last = known.last
        if not last or last[0] is not parameters or last[1].outputs is not outputs:
            key = Key(self._key, form, parameters.key, outputs)
            last = known.last = parameters, self.subject(form, parameters, outputs), key
        try:
            found = checked(last[1], last[2], x, region)
        except ModelError as error:
            for name, shape in parameters.shapes.items():
                if shape and parameters.arguments.is_plain and outputs.count == 1:
                    raise InputError(
                        f"p0 for {name} has the shape {shape}, which makes it an array, and that "
                        f"failed: {error} A start for each curve of a batch has the batch's shape."
                    ) from error
            raise
        return TracedModel(self._in_terms_of(form), parameters, found)

    def _in_terms_of(self, form: Form) -> "Model":
        """With `param_names`, `formula` and calls in terms of this form of x."""
        if form is self._form or form == self._form:
            return self
        known = self._in_form(form)
        if known.model is None:
            known.model = object.__new__(Model)
            known.model._key, known.model._part = self._key, self._part
            known.model._is_live, known.model._in_forms = self._is_live, self._in_forms
            known.model._form = form
        return known.model

    def subject(self, form: Form, parameters: ParameterMap, outputs: Outputs) -> Subject:
        """As a function of x and the arrays that theta is cut into, with any ties folded in."""
        known = self._in_form(form)
        function, names = known.function, known.names
        if not parameters.is_direct:
            if self.variadic:
                names = self._with_variadic(names, dict.fromkeys(parameters.names), 0)
            function = partial(of_leaves, function, names, parameters.arguments)
        plain = known.is_plain and parameters.is_plain
        return Subject(function, form, parameters.leaf_shapes, outputs, plain)


@lru_cache(maxsize=128)
def _seen(key: Hashable) -> list[Model]:
    """The last model that followed a function with this key."""
    return []


def _part_for(source: Any) -> Part:
    if isinstance(source, Part | Model):
        return source if isinstance(source, Part) else source.part
    if isinstance(source, str):
        formula = Formula(source)
        return Part(Written(formula), formula.text)
    if not callable(source):
        raise ModelError(
            f"A model is a function, a formula or a built-in, not {type(source).__name__}."
        )
    name = getattr(getattr(source, "func", source), "__name__", type(source).__name__)
    return Part(Coded.of(source), name)


def combined(sign: str, sources: Sequence[Any]) -> Model:
    """Their sum or product. A sum within a sum is spread out, unless it has been named."""
    parts: list[Part] = []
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
    return Model(Part(Combination(sign, tuple(parts)), f" {sign} ".join(names)))


def _holds_only_numbers(p0: Any, count: int) -> bool:
    if type(p0) is dict:
        return {float, int}.issuperset(map(type, p0.values()))
    is_list = type(p0) in (list, tuple) and {float, int}.issuperset(map(type, p0))
    return p0 is None or (is_list and len(p0) == count)


def _length(p0: Any) -> int:
    return len(p0) if isinstance(p0, list | tuple) else (1, *np.shape(p0))[-1]


def _require_sound_ties(
    own: tuple[str, ...], every: tuple[str, ...], ties: Mapping[str, Any], form: Form
) -> None:
    for name in every[len(own) :]:
        if name in ("x", *form.names):
            raise InputError(f"A tie can use only parameters, and {name} is a predictor.")
    if len(ties) == len(every):
        raise InputError("Every parameter is tied, which leaves none to fit.")
