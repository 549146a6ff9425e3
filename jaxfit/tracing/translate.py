"""Copies of a user's function: one that later changes can't reach, and one that JAX can trace."""

import builtins
import copy
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit.tracing import special
from jaxfit.tracing.fingerprint import JITTED, in_library, names_used

_TWINS = {"numpy": "jax.numpy", "numpy.linalg": "jax.numpy.linalg"}
_TWINS |= {"numpy.fft": "jax.numpy.fft", "scipy.special": "jax.scipy.special"}


def _polyval(coefficients: Any, x: Any) -> Any:
    total = 0 * x
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


_OWN: dict[str, Callable] = {
    "polyval": _polyval,  # unrolled, so that its coefficients are seen to be linear
    "voigt_profile": special.voigt_profile,
    "erfinv": jax.lax.erf_inv,
    "asanyarray": jnp.asarray,
    "ascontiguousarray": jnp.asarray,
    "float64": partial(jnp.asarray, dtype="float64"),
}


class Snapshot:
    """Copies a function with the globals, closures and arrays that it reads."""

    scope: dict[str, Any] = vars(builtins)

    def __init__(self) -> None:
        self.copies: dict[int, Any] = {}

    def of(self, value: Any, attributes: tuple[str, ...] = ()) -> Any:
        if id(value) in self.copies:
            return self.copies[id(value)]
        kind = type(value)
        if kind is FunctionType and not in_library(value.__globals__.get("__name__")):
            return self._function(value)
        if isinstance(value, np.ndarray):
            return value.copy()
        if kind in (tuple, list) and len(value) < 1000:
            self.copies[id(value)] = value  # in case it holds itself
            self.copies[id(value)] = kind(self.of(part, attributes) for part in value)
            return self.copies[id(value)]
        if kind is dict and len(value) < 1000:
            twin = self.copies[id(value)] = {}
            twin.update((key, self.of(part, attributes)) for key, part in value.items())
            return twin
        if kind is partial:
            return partial(self.of(value.func), *self.of(value.args), **self.of(value.keywords))
        if kind is MethodType and not in_library(value.__func__.__module__):
            return MethodType(self.of(value.__func__), self.of(value.__self__))
        if kind is JITTED and not in_library(getattr(value, "__module__", "jax")):
            return self.of(value.__wrapped__)  # JAX's own cache ignores a changed global
        if kind is SimpleNamespace or _is_plain_object(value):
            return self._object(value)
        return self.leaf(value)

    def leaf(self, value: Any) -> Any:
        return value

    def _function(self, function: FunctionType) -> FunctionType:
        names, source = names_used(function.__code__), function.__globals__
        scope = {**source, "__builtins__": self.scope} if "globals" in names else {}
        scope |= {"__builtins__": self.scope, "__name__": source.get("__name__")}
        scope |= {"__package__": source.get("__package__")}
        cells = tuple(CellType() for _ in function.__closure__ or ())
        twin = FunctionType(function.__code__, scope, function.__name__, None, cells)
        self.copies[id(function)] = twin
        scope.update((name, self.of(source[name], names)) for name in names if name in source)
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # an empty cell
                cell.cell_contents = self.of(original.cell_contents, names)
        twin.__defaults__ = self.of(function.__defaults__)
        twin.__kwdefaults__ = self.of(function.__kwdefaults__)
        twin.__dict__.update(function.__dict__)
        return twin

    def _object(self, value: Any) -> Any:
        twin = self.copies[id(value)] = value
        with suppress(TypeError, AttributeError):  # one that can't be copied is used as it is
            twin = self.copies[id(value)] = copy.copy(value)
            vars(twin).update({name: self.of(part) for name, part in vars(value).items()})
            methods = {
                name: self.of(member)
                for base in reversed(type(value).__mro__)
                for name, member in vars(base).items()
                if isinstance(member, FunctionType) and (name[:2] != "__" or name == "__call__")
            }
            kind = type(
                type(value).__name__,
                (type(value),),
                methods | {"__module__": type(value).__module__},
            )
            object.__setattr__(twin, "__class__", kind)
        return twin


def _is_plain_object(value: Any) -> bool:
    """An instance of the user's own class."""
    bases = type(value).__mro__[:-1]
    files = (getattr(sys.modules.get(base.__module__), "__file__", None) or "" for base in bases)
    installed = any("-packages" in file for file in files)
    own = bool(bases) and not any(in_library(base.__module__) for base in bases)
    return own and not installed and hasattr(value, "__dict__")


class Translation(Snapshot):
    """Has NumPy's and SciPy's functions hand traced values to their twins in JAX."""

    scope = vars(builtins) | {"len": lambda a: a.shape[0] if _is_traced(a) else len(a)}

    def __init__(self) -> None:
        super().__init__()
        self.used = False

    def leaf(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return _Module(value, self)
        name = getattr(value, "__name__", None)
        if value is jnp.polyval:
            return _polyval
        if not callable(value) or not isinstance(name, str):
            return value
        for source, target in _TWINS.items():
            if getattr(sys.modules.get(source), name, None) is value:
                twin = _OWN.get(name) or getattr(import_module(target), name, None)
                if twin and (name in _OWN or not isinstance(value, type)):
                    return _Either(value, twin, self)
        return value


class _Module:
    def __init__(self, module: ModuleType, translation: Translation) -> None:
        self._module, self._translation = module, translation

    def __getattr__(self, name: str) -> Any:
        return self._translation.of(getattr(self._module, name))


class _Either:
    def __init__(self, original: Any, twin: Callable, translation: Translation) -> None:
        self._original, self._twin, self._translation = original, twin, translation
        if isinstance(original, type):
            self.dtype: Any = np.dtype(original)  # so that it still serves as `dtype=`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not any(map(_is_traced, jax.tree.leaves((args, kwargs)))):
            return self._original(*args, **kwargs)
        self._translation.used = True
        try:
            return self._twin(*args, **kwargs)
        except TypeError:  # NumPy takes a list where JAX wants an array
            arrays = (jnp.asarray(a) if isinstance(a, list | tuple) else a for a in args)
            return self._twin(*arrays, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) or jax.export.is_symbolic_dim(value)
