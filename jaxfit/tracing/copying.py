"""A copy of a user's function that later changes can't reach."""

import builtins
import copy
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from jaxfit.tracing.capture import (
    DEEPEST,
    IMPORTS,
    JITTED,
    LIBRARIES,
    PLAIN,
    WRAPPERS,
    ModuleCopy,
    Walk,
    package,
)

T = TypeVar("T")

# Their objects, such as tables and interpolators, hold data that is safe to copy.
_HOLD_DATA = {"builtins", "collections", "numpy", "scipy", "pandas", "xarray"}


class Copy:
    """A copy of a value, and of what it reads."""

    scope: dict[str, Any] = vars(builtins)

    def __init__(self, root: Any) -> None:
        self.walk = Walk(root)
        self._twins: dict[int, tuple[Any, Any]] = {}  # with the original, to keep its id in use
        self.unwrapped_jit = False  # whose own cache would ignore a changed global
        self.value = self.of(root)

    def of(self, value: Any, depth: int = 0) -> Any:
        if type(value) in PLAIN:
            return value
        if id(value) not in self._twins:
            self._keep(value, value)  # which stands in, if it holds itself
            parts = self.walk.parts(value) if depth < DEEPEST else None
            copied = partial(self.of, depth=depth + 1)
            self._keep(
                value, self.leaf(value) if parts is None else self._build(value, parts, copied)
            )
        return self._twins[id(value)][0]

    def leaf(self, value: Any) -> Any:
        """The copy of something that is taken whole."""
        is_data = package(type(value).__module__) in _HOLD_DATA and not hasattr(value, "__name__")
        if is_data and not type(value).__module__.startswith("scipy.stats"):
            with suppress(Exception):  # what can't be copied is shared
                return copy.deepcopy(value)
        return value

    def module(self, original: Any) -> ModuleCopy:
        return ModuleCopy(original)

    def _keep(self, original: Any, twin: T) -> T:
        self._twins[id(original)] = twin, original
        return twin

    def _build(self, value: Any, parts: dict[Any, Any], copied: Callable[[Any], Any]) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._function(value, parts, copied)
        if isinstance(value, type):
            members = {n: v for n, v in vars(value).items() if n not in ("__dict__", "__weakref__")}
            rebuilt = self._keep(
                value, kind(value.__name__, copied(parts.pop("__bases__")), members)
            )
            for name, member in parts.items():
                setattr(rebuilt, name, copied(member))
            return rebuilt
        if isinstance(value, tuple | list):
            return getattr(kind, "_make", kind)(map(copied, parts.values()))
        if kind is dict:
            return {key: copied(part) for key, part in parts.items()}
        if kind is partial:
            return partial(copied(value.func), *copied(value.args), **copied(value.keywords))
        if kind is MethodType:
            return MethodType(*map(copied, parts.values()))
        if kind is JITTED:
            self.unwrapped_jit = True
            return copied(parts["function"])
        if kind in WRAPPERS:
            function = copied(parts["function"])
            if kind is property:
                return value.getter(function)
            return property(function) if kind is cached_property else kind(function)
        if isinstance(value, ModuleType | ModuleCopy):
            twin = self._keep(value, self.module(value))
        else:
            own_class = copied(parts.pop("__class__", kind))
            twin: Any = kind() if kind is SimpleNamespace else object.__new__(own_class)
            self._keep(value, twin).__dict__.update(vars(value))
            if kind is np.vectorize:
                twin._ufunc = {}  # its cache holds the original
        vars(twin).update({name: copied(part) for name, part in parts.items()})
        return twin

    def _function(
        self, function: FunctionType, parts: dict[Any, Any], copied: Callable[[Any], Any]
    ) -> FunctionType:
        code, source = function.__code__, function.__globals__
        imports: dict[str, Any] = {}
        scope = source
        if package(source.get("__name__")) not in LIBRARIES:
            own = self.scope | {"__import__": partial(self._import, imports)}
            # Without the other globals, which may be large, unless it can look them up.
            kept = source if {"globals", "eval"} & {*code.co_names} else ("__name__", "__package__")
            scope = {name: source.get(name) for name in kept}
            scope["__builtins__"] = own if ".imports" in parts else self.scope
        cells = tuple(CellType() for _ in function.__closure__ or ())
        twin = self._keep(function, FunctionType(code, scope, function.__name__, None, cells))
        vars(twin).update(vars(function))
        for label, part in parts.items():
            if label == ".imports":
                imports.update(copied(part))
                vars(twin)[IMPORTS] = imports
            elif label == ".attributes":
                vars(twin).update(copied(part))
            elif label == ".defaults":
                twin.__defaults__, twin.__kwdefaults__ = copied(part)
            elif isinstance(label, int):
                cells[label].cell_contents = copied(part)
            else:
                scope[label] = copied(part)
        return twin

    def _import(self, imports: dict[str, Any], *arguments: Any) -> Any:
        module = builtins.__import__(*arguments)
        return imports.get(module.__name__) or self.leaf(module)


def frozen(value: T) -> T:
    """A copy that later changes to globals, closures, arrays, classes and modules don't reach."""
    return Copy(value).value
