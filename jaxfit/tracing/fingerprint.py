"""A key for everything that a function's result can depend on, so that no cache goes stale."""

import hashlib
import sys
from collections.abc import Hashable
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

# Their modules and functions are taken to be constant.
_LIBRARIES = {"jax", "jaxlib", "numpy", "scipy", "optax", "diffrax", "equinox", "jaxfit"}
_LIBRARIES |= sys.stdlib_module_names - {"__main__", "os", "sys", "random", "time"}
_PLAIN = {type(None), bool, int, float, complex, str, bytes, slice, range, type(...)}
_MAX_PARTS = 2000
JITTED = type(jax.jit(abs))


class _OpaqueError(Exception):
    pass


def fingerprint(value: Any) -> Hashable | None:
    """Equal for values that behave alike. None where that can't be told."""
    try:
        return _key(value, (), {})
    except (_OpaqueError, RecursionError):
        return None


def in_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


@lru_cache(maxsize=1024)
def names_used(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that some code may read."""
    inner = (names_used(part) for part in code.co_consts if isinstance(part, CodeType))
    return tuple(sorted(set(code.co_names).union(*inner)))


@lru_cache(maxsize=1024)
def _code_key(code: CodeType) -> Hashable:
    consts = tuple(_code_key(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts)
    arguments = (code.co_argcount, code.co_kwonlyargcount, code.co_flags & 0xF, code.co_varnames)
    return code.co_code, consts, code.co_names, arguments, code.co_name


def _key(value: Any, attributes: tuple[str, ...], seen: dict) -> Hashable:
    kind: Any = type(value)
    if kind in _PLAIN:
        return repr(value)
    if kind is np.ufunc or (kind is ModuleType and in_library(value.__name__)):
        return value
    visit = (id(value), attributes if kind is ModuleType else None)
    if visit in seen:
        return seen[visit][0]
    if len(seen) > _MAX_PARTS:
        raise _OpaqueError
    seen[visit] = len(seen), value  # holding the value keeps its id from being used again
    if kind is FunctionType:
        return _function_key(value, seen)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _array_key(value)
    if isinstance(value, tuple | list | dict):
        if len(value) > _MAX_PARTS:
            raise _OpaqueError
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        return kind, *(_key(part, attributes, seen) for part in parts)
    if _is_library_member(value):
        return value
    return kind, _key(_parts(value, attributes), attributes, seen)


def _function_key(function: FunctionType, seen: dict) -> Hashable:
    code, scope = function.__code__, function.__globals__
    names = names_used(code)
    try:
        parts = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        raise _OpaqueError from None
    if not in_library(scope.get("__name__")):
        if {"globals", "getattr", "eval", "open"}.intersection(names):
            raise _OpaqueError
        parts += [scope[name] for name in names if name in scope]
        parts.append(function.__dict__ or None)
    parts += function.__defaults__, function.__kwdefaults__
    return _code_key(code), *[_key(part, names, seen) for part in parts]


def _array_key(value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer | np.ma.MaskedArray) or str(value.dtype)[0] in "ok":
        raise _OpaqueError  # objects, or a random key
    array = np.asarray(value)
    return array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).digest()


def _is_library_member(value: Any) -> bool:
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType) and in_library(value.__module__)
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if isinstance(value, type | np.dtype):
        return in_library(module or "numpy")
    home = sys.modules.get(str(module))
    return in_library(module) and getattr(home, str(name), None) is value


def _parts(value: Any, attributes: tuple[str, ...]) -> Any:
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, JITTED | staticmethod | classmethod):
        return value.__wrapped__  # type: ignore[union-attr]
    if isinstance(value, property):
        return value.fget
    if isinstance(value, ModuleType) and value.__name__ not in sys.stdlib_module_names:
        return [vars(value).get(name) for name in attributes]
    if isinstance(value, type):
        members = [(k, v) for k, v in vars(value).items() if k[:2] != "__" or k == "__call__"]
        return members, value.__bases__
    bases = type(value).__mro__[:-1]
    if hasattr(value, "__dict__") and not any(
        in_library(base.__module__) or "__slots__" in vars(base) or not base.__flags__ & 1 << 9
        for base in bases  # bit 9 marks a class written in Python
    ):
        return vars(value), type(value)
    raise _OpaqueError
