"""`Model`: a function or formula, frozen, with its traces."""

import inspect
import operator
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from jaxfit.errors import InputError, ModelError
from jaxfit.models.formula import Formula
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.forms import SINGLE, Form
from jaxfit.tracing.parameters import Parameters
from jaxfit.tracing.trace import trace
from jaxfit.tracing.translate import Snapshot

Shapes = dict[str, tuple[int, ...]]


class Bound(NamedTuple):
    """A model traced for one form of x and one shape of each parameter."""

    model: "Model"
    parameters: Parameters
    curve: Curve


class Model:
    """A function or formula, frozen as it is now and traced once.

    Models add and multiply. A name that two parts share gets the suffixes `_1`, `_2` and so on.
    """

    name: str
    doc: str
    formula: Formula | None
    defaults: Mapping[str, Any]  # starts, from the function's signature
    variadic: str | None  # the name of its `*params`

    def __init__(self, source: Any, *, name: str | None = None, doc: str = "") -> None:
        if isinstance(source, Model):
            state = {**vars(source), "name": name or source.name, "_traces": {}}
        elif isinstance(source, str):
            formula = Formula(source)
            state = {"formula": formula, "name": name or formula.text, "_names": formula.names}
        elif callable(source):
            name = name or getattr(
                getattr(source, "func", source), "__name__", type(source).__name__
            )
            state = {"name": name, **_signature(source)}
            state["_function"] = partial(_call, Snapshot().of(source), state.pop("keywords"))
        else:
            raise ModelError(
                f"A model is a function, a formula or a built-in, not {type(source).__name__}."
            )
        blank: dict[str, Any] = {
            "formula": None,
            "defaults": {},
            "variadic": None,
            "_traces": {},
            "_terms": None,
        }
        vars(self).update(blank, doc=doc, _source=source)
        vars(self).update(state)

    _names: tuple[str, ...]
    _function: Callable
    _traces: dict
    _terms: Any
    _source: Any

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A Model is immutable.")

    def __reduce__(self) -> tuple:
        if self._terms:
            return _combined, self._terms
        return partial(Model, name=self.name, doc=self.doc), (self._source,)

    def __repr__(self) -> str:
        return f"Model({self.equation!r})"

    @property
    def param_names(self) -> tuple[str, ...]:
        """The parameters, where the predictor is called x."""
        return tuple(name for name in self._names if not self.formula or name != "x")

    @property
    def equation(self) -> str:
        return self.formula.text if self.formula else f"{self.name}(x, {', '.join(self._names)})"

    def __call__(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """The values at x, which is one array or a mapping of them."""
        named = hasattr(x, "keys") and not hasattr(x, "dtype")
        form = Form("named", tuple(x.keys())) if named else SINGLE
        columns = np.broadcast_arrays(*([x[name] for name in form.names] if named else [x]))
        values = dict(zip(self.names_for(form), args, strict=False)) | kwargs
        matrix = np.array(columns, float).reshape(len(columns), -1)
        bound = self.bind(form, values, matrix)
        theta = np.concatenate(
            [np.ravel({**self.defaults, **values}[n]) for n in bound.parameters.names]
        )
        return bound.curve.values(matrix, theta.astype(float)).reshape(columns[0].shape)

    def names_for(self, form: Form) -> tuple[str, ...]:
        if not self.formula:
            return self._names
        predictors = self._predictors(form)
        return tuple(name for name in self._names if name not in predictors)

    def bind(self, form: Form, p0: Any, x: np.ndarray, lead: tuple[int, ...] = ()) -> Bound:
        """Trace, unless already done. `p0` gives the shapes, after any `lead` axes of a batch."""
        names = self.names_for(form)
        shapes = self._shapes(names, p0, lead)
        key = (form, *shapes.items())
        bound = self._traces.get(key) or self._traces.get((key, x.shape[-1]))
        if bound is None:
            if not shapes:
                hint = (
                    f" Give p0, to show how many *{self.variadic} holds." if self.variadic else ""
                )
                raise ModelError(f"The model {self.name} has no parameters to fit.{hint}")
            parameters, function = Parameters(shapes), self.function_of(form)
            plain = bool(self.formula) and parameters.all_scalar
            try:
                curve = trace(function, form, parameters, x if x.ndim == 2 else x[0], plain)
            except ModelError as error:
                for name in (name for name, shape in shapes.items() if shape):
                    each = f" For a start for each curve, give it the shape {lead}." if lead else ""
                    raise InputError(
                        f"p0 for {name} has the shape {shapes[name]}, which makes it an array, "
                        f"and that failed: {error}{each}"
                    ) from error
                raise
            bound = Bound(self, parameters, curve)
            self._traces[key if curve.pointwise else (key, x.shape[-1])] = bound
        return bound

    def function_of(self, form: Form) -> Callable:
        """The model as a function of x, in this form, and then each parameter."""
        if not self.formula:
            return self._function
        formula, names, predictors = self.formula, self.names_for(form), self._predictors(form)

        def function(x: Any, *arguments: Any) -> Any:
            columns = {"single": [x], "named": None, "columns": getattr(x, "T", x)}.get(
                form.kind, x
            )
            columns = list(x.values()) if columns is None else columns
            values = {name: columns[i] for name, i in predictors.items() if name in formula.names}
            return formula(values | dict(zip(names, arguments, strict=True)))

        return function

    def _predictors(self, form: Form) -> dict[str, int]:
        """The position of the predictor that each name in a formula stands for."""
        if len(form.names) == 1 and "x" in self._names:
            return {"x": 0}
        predictors = {name: i for i, name in enumerate(form.names)}
        if predictors.keys().isdisjoint(self._names) and f"x{len(predictors)}" in self._names:
            predictors = {f"x{i + 1}": i for i in predictors.values()}
        unnamed = "x" in self._names and "x" not in predictors
        if unnamed or (predictors.keys().isdisjoint(self._names) and len(self._names) > 1):
            called = ", ".join(form.names[:8]) + " (or x)" * (
                "x" not in predictors and len(predictors) == 1
            )
            raise ModelError(
                f"The formula {self.equation!r} must use its predictors, called: {called}. "
                "To choose the names, pass x as a mapping."
            )
        return predictors

    def _shapes(self, names: tuple[str, ...], p0: Any, lead: tuple[int, ...]) -> Shapes:
        if p0 is None or hasattr(p0, "keys"):
            given = {**self.defaults, **({} if p0 is None else p0)}
            if self.variadic:
                names += tuple(n for n in given if n not in names and n.startswith(self.variadic))
            shapes = {n: np.shape(given[n]) if n in given else () for n in names}
            return {n: s[len(lead) :] if s[: len(lead)] == lead else s for n, s in shapes.items()}
        length = len(p0) if isinstance(p0, list | tuple) else (1, *np.shape(p0))[-1]
        if self.variadic:
            names += tuple(f"{self.variadic}{i}" for i in range(length - len(names)))
        elif len(names) == 1 and length > 1 and not self.formula and (length,) != lead:
            return {names[0]: (length,)}
        return {n: np.shape(self.defaults[n]) if n in self.defaults else () for n in names}

    def __add__(self, other: Any) -> "Model":
        return _combined("+", self._parts("+") + Model(other)._parts("+"))

    def __mul__(self, other: Any) -> "Model":
        return _combined("*", self._parts("*") + Model(other)._parts("*"))

    def _parts(self, sign: str) -> tuple["Model", ...]:
        return self._terms[1] if self._terms and self._terms[0] == sign else (self,)


def _call(function: Callable, keywords: tuple[str, ...], x: Any, *arguments: Any) -> Any:
    split = len(arguments) - len(keywords)
    return function(x, *arguments[:split], **dict(zip(keywords, arguments[split:], strict=True)))


def _signature(function: Callable) -> dict[str, Any]:
    try:
        first, *arguments = inspect.signature(
            getattr(function, "pyfunc", function)
        ).parameters.values()
    except (TypeError, ValueError):
        raise ModelError("A model function takes x and then its parameters: f(x, a, b).") from None
    if first.kind == first.VAR_POSITIONAL:  # a wrapper, which passes x along with the rest
        arguments.insert(0, first)
    held = function.keywords if isinstance(function, partial) else {}
    names, keywords, defaults, variadic = [], [], {}, None
    skipped = False
    for argument in arguments:
        default = argument.default
        numeric = isinstance(default, Real) or np.ndim(default) > 0
        if argument.kind == argument.VAR_POSITIONAL:
            variadic = argument.name
        elif argument.kind == argument.VAR_KEYWORD or argument.name in held:
            continue
        elif default is argument.empty or (numeric and not isinstance(default, bool)):
            names.append(argument.name)
            if skipped or argument.kind == argument.KEYWORD_ONLY:
                keywords.append(argument.name)
            if numeric:
                defaults[argument.name] = default
        else:
            skipped = True  # an option, such as `kind="linear"`
    return {
        "_names": tuple(names),
        "keywords": tuple(keywords),
        "defaults": defaults,
        "variadic": variadic,
    }


def _combined(sign: str, parts: tuple[Model, ...]) -> Model:
    every = [name for part in parts for name in part.param_names]
    shared = [any(every.count(name) > 1 for name in part.param_names) for part in parts]
    renamed, taken = [], set(every)
    for i, part in enumerate(parts):
        number = sum(shared[: i + 1])
        while shared[i] and any(f"{name}_{number}" in taken for name in part.param_names):
            number += 1
        renamed.append({n: f"{n}_{number}" if shared[i] else n for n in part.param_names})
        taken.update(renamed[-1].values())

    pairs = list(zip(parts, renamed, strict=True))
    name = f" {sign} ".join(f"({p.name})" if p._terms else p.name for p in parts)
    texts = [part.formula.substituted(names) for part, names in pairs if part.formula]
    if len(texts) == len(parts):
        model = Model(
            " + ".join(texts) if sign == "+" else "*".join(f"({t})" for t in texts), name=name
        )
    else:
        functions = [(part.function_of(SINGLE), len(names)) for part, names in pairs]
        model = Model(lambda x, _: x, name=name)
        vars(model).update(
            _function=partial(_fold, operator.add if sign == "+" else operator.mul, functions),
            _names=tuple(new for names in renamed for new in names.values()),
            defaults={
                names[n]: value for part, names in pairs for n, value in part.defaults.items()
            },
        )
    vars(model)["_terms"] = (sign, parts)
    return model


def _fold(combine: Callable, functions: list[tuple[Callable, int]], x: Any, *arguments: Any) -> Any:
    (function, count), *rest = functions
    value = function(x, *arguments[:count])
    return combine(value, _fold(combine, rest, x, *arguments[count:])) if rest else value
