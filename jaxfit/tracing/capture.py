"""What a user's function reads, for the keys of caches and for frozen copies of it.

No walk sees everything that Python code can read. So nothing rests on this one: every result is
checked against the function itself.
"""

import abc
import builtins
import copy
import dis
import hashlib
import sys
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache, partial
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeVar

import jax
import numpy as np
from jax.core import Tracer

# Their modules, classes and functions are taken to be constant.
LIBRARIES = {"jax", "jaxlib", "jaxfit", "numpy", "scipy", "pandas", "optax", "diffrax", "equinox"}
LIBRARIES |= sys.stdlib_module_names - {"__main__"}
PLAIN = {type(None), bool, int, float, complex, str, bytes, slice, range, np.float64}
# Code that names one of these may read what no walk can follow.
_READS_UNSEEN = {"getattr", "globals", "vars", "eval", "exec", "__dict__", "asdict", "astuple"}
_READS_UNSEEN |= {"open", "load", "loadtxt", "read_csv", "os", "sys", "environ", "time", "random"}
_MOST_PARTS = 1000  # of a container, beyond which it is data and holds no code
DEEPEST = 60
JITTED = type(jax.jit(abs))
WRAPPERS = (staticmethod, classmethod, property, cached_property)
IMPORTS = "_jaxfit_imports"  # on a copied function: the copies of the modules that it imports
T = TypeVar("T")

# Their objects, such as tables and interpolators, hold data that is safe to copy.
_HOLD_DATA = {"builtins", "collections", "numpy", "scipy", "pandas", "xarray"}


class Holder:
    """The base of our own classes whose attributes may hold a user's code."""


class ModuleCopy:
    """Stands for a module, with copies of the attributes that are read by name."""

    def __init__(self, module: object, view: Callable[[Any], Any] | None = None) -> None:
        self._jaxfit_source = module, view

    def __getattr__(self, name: str) -> Any:
        if name == "_jaxfit_source":  # it is being unpickled
            raise AttributeError(name)
        module, view = self._jaxfit_source
        return view(getattr(module, name)) if view else getattr(module, name)


@dataclass(frozen=True)
class _Reads:
    digest: bytes  # of the code, without its place in a file
    names: frozenset[str]  # that it may read as attributes
    globals: tuple[str, ...]
    imports: tuple[str, ...]


@lru_cache(maxsize=1024)
def _reads(code: CodeType) -> _Reads:
    inner = [_reads(part) for part in code.co_consts if isinstance(part, CodeType)]
    constants = [part for part in code.co_consts if not isinstance(part, CodeType)]
    steps = list(dis.get_instructions(code))
    scope = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    imports = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    imports |= {name.partition(".")[0] for name in imports}
    signature = (code.co_argcount, code.co_kwonlyargcount, code.co_flags & 0xF, code.co_varnames)
    whole = (code.co_code, code.co_names, code.co_name, signature, constants)
    text = repr((whole, code.co_exceptiontable, [reads.digest for reads in inner]))
    names = frozenset([*code.co_names, *(part for part in constants if isinstance(part, str))])
    return _Reads(
        hashlib.sha256(text.encode()).digest(),
        names.union(*(reads.names for reads in inner)),
        tuple(sorted(scope.union(*(reads.globals for reads in inner)))),
        tuple(sorted(imports.union(*(reads.imports for reads in inner)))),
    )


def package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_library_frame(frame: FrameType) -> bool:
    return package(frame.f_globals.get("__name__")) in LIBRARIES


def _is_users_class(kind: type) -> bool:
    """Whether it is plain enough to be rebuilt from its members."""
    bases = [base for base in kind.__mro__ if base not in (object, abc.ABC)]
    return (
        type(kind) in (type, abc.ABCMeta)
        and bool(bases)
        and not any(
            package(base.__module__) in LIBRARIES
            or not base.__flags__ & 1 << 9  # Py_TPFLAGS_HEAPTYPE, which those in Python have
            or vars(base).keys() & {"__slots__", "__del__", "__init_subclass__"}
            for base in bases
        )
    )


def _is_constant(value: object) -> bool:
    """Of something that is taken whole."""
    owner = getattr(value, "__self__", None)
    if owner is not None and not isinstance(owner, ModuleType):
        return _is_constant(owner)
    if isinstance(value, np.dtype | np.generic | frozenset | Enum):
        return True
    home = package(getattr(value, "__module__", None))
    return home == "jaxfit" or (home in LIBRARIES and hasattr(value, "__name__"))


class Walk:
    """Goes through what a value reads. Of a module, class or object, that is what code names."""

    def __init__(self, root: object) -> None:
        self.names: set[str] = set()
        self._met_state = False
        # Code that is met late may name an attribute of an object that was met early.
        while True:
            self._fewest_names = sys.maxsize
            self._seen: dict[int, tuple[int, object]] = {}
            self.key = self._key(root, 0)
            if self._fewest_names >= len(self.names):
                return

    @property
    def is_complete(self) -> bool:
        """Whether it met nothing that could change without changing the key."""
        return not self._met_state and self.names.isdisjoint(_READS_UNSEEN)

    def _key(self, value: Any, depth: int) -> Hashable:
        kind = type(value)
        if kind in PLAIN:
            return repr(value)
        if kind is ModuleType and package(value.__name__) in LIBRARIES:
            return value
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value  # which keeps its id from being used again
        parts = self.parts(value) if depth < DEEPEST else None
        if parts is None:
            return self._leaf_key(value)
        if kind is FunctionType:
            tag = _reads(value.__code__).digest
        else:
            tag = kind if package(kind.__module__) in LIBRARIES else None
        return tag, *parts, *[self._key(part, depth + 1) for part in parts.values()]

    def _leaf_key(self, value: object) -> Any:
        if isinstance(value, ModuleType | np.ufunc):
            return value
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return value.dtype, value.shape, hash(value.tobytes())
        if isinstance(value, jax.Array) and not isinstance(value, Tracer):
            with suppress(TypeError):  # a random key
                return self._leaf_key(np.asarray(value))
        self._met_state |= not _is_constant(value)
        try:
            hash(value)
        except TypeError:
            return _Identity(value)
        return type(value), value

    def parts(self, value: Any) -> dict[Any, Any] | None:
        """What it holds or reads, by labels that `Copy` understands. None if it is taken whole."""
        kind = type(value)
        if kind is FunctionType:
            return self._function_parts(value)
        if isinstance(value, ModuleType):
            return None if package(value.__name__) in LIBRARIES else self._named(value)
        if kind in (tuple, list, dict) or (isinstance(value, tuple) and hasattr(kind, "_make")):
            small = len(value) < _MOST_PARTS
            return dict(value if kind is dict else enumerate(value)) if small else None
        if kind is partial:
            return {"func": value.func, "args": value.args, "keywords": value.keywords}
        if kind is MethodType and package(value.__module__) not in LIBRARIES:
            return {"function": value.__func__, "self": value.__self__}
        if kind is JITTED and package(getattr(value, "__module__", "jax")) not in LIBRARIES:
            return {"function": value.__wrapped__}
        if kind in WRAPPERS:
            inner = (getattr(value, name, None) for name in ("__func__", "fget", "func"))
            return {"function": next(filter(None, inner), None)}
        if isinstance(value, Holder | np.vectorize):
            return {name: part for name, part in vars(value).items() if name != "_ufunc"}
        if kind in (SimpleNamespace, ModuleCopy):
            return self._named(value)
        if isinstance(value, type):
            return self._class_parts(value) if _is_users_class(value) else None
        return {"__class__": kind, **self._named(value)} if _is_users_class(kind) else None

    def _named(self, owner: object, also: Iterable[str] = ()) -> dict[str, Any]:
        self._fewest_names = min(self._fewest_names, len(self.names))
        members = vars(owner)
        return {name: members[name] for name in sorted(members.keys() & {*self.names, *also})}

    def _class_parts(self, kind: type) -> dict[str, Any]:
        members = vars(kind).items()
        special = (n for n, member in members if n[:2] == "__" and type(member) is FunctionType)
        made_by_type = ("__dict__", "__weakref__", "_abc_impl")
        named = {n: v for n, v in self._named(kind, special).items() if n not in made_by_type}
        return {"__bases__": kind.__bases__, **named}

    def _function_parts(self, function: FunctionType) -> dict[Any, Any] | None:
        scope, cells = function.__globals__, function.__closure__
        parts: dict[Any, Any] = {}
        if package(scope.get("__name__")) not in LIBRARIES:
            reads = _reads(function.__code__)
            self.names |= reads.names
            parts = {name: scope[name] for name in reads.globals if name in scope}
            if reads.imports:
                modules = vars(function).get(IMPORTS, sys.modules)
                parts[".imports"] = {n: modules[n] for n in reads.imports if n in modules}
            if vars(function):
                parts[".attributes"] = self._named(function)
        elif "<locals>" not in function.__qualname__:
            return None  # A library's closure, such as `jax.vmap` makes, may hold the user's code.
        for position, cell in enumerate(cells or ()):
            with suppress(ValueError):  # an empty cell
                parts[position] = cell.cell_contents
        if function.__defaults__ or function.__kwdefaults__:
            parts[".defaults"] = function.__defaults__, function.__kwdefaults__
        return parts


class _Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


class Key:
    """Hashed once, since every fit looks it up."""

    def __init__(self, *parts: Hashable) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self._parts == other._parts


def key_of(value: object) -> Key:
    """Equal for values that behave alike, as far as can be seen."""
    return Key(Walk(value).key)


def fingerprint(value: object) -> Key | None:
    """For a cache with no check behind it: None if the value could change and keep its key."""
    walk = Walk(value)
    return Key(walk.key) if walk.is_complete else None


class Copy:
    """A copy of a value, and of what it reads."""

    scope: dict[str, Any] = vars(builtins)

    def __init__(self, root: object) -> None:
        self.walk = Walk(root)
        self._twins: dict[int, tuple[Any, Any]] = {}  # with the original, to keep its id in use
        self.unwrapped_jit = False  # whose own cache would ignore a changed global
        self.value = self.of(root)

    def of(self, value: object, depth: int = 0) -> Any:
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

    def leaf(self, value: object) -> Any:
        """The copy of something that is taken whole."""
        is_data = package(type(value).__module__) in _HOLD_DATA and not hasattr(value, "__name__")
        if is_data and not type(value).__module__.startswith("scipy.stats"):
            with suppress(Exception):  # what can't be copied is shared
                return copy.deepcopy(value)
        return value

    def module(self, original: object) -> ModuleCopy:
        return ModuleCopy(original)

    def _keep(self, original: object, twin: T) -> T:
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


def freeze(value: T) -> T:
    """A copy that later changes to globals, closures, arrays, classes and modules don't reach."""
    return Copy(value).value
