"""Two habits of code for SciPy's solvers that JAX's tracers refuse: `a[i] = b`, and `if`."""

import operator
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

_MOST_TESTS = 300  # on all the paths through a function, each of which is traced and computed

allows_assignment: ContextVar[bool] = ContextVar("allows_assignment", default=False)
_decide: ContextVar[Callable[[Array], bool]] = ContextVar("decide")


class Proxy:
    """Stands for an array, plain or traced. It can be assigned to, and tested by `follow_paths`."""

    __array_ufunc__ = None  # so that NumPy leaves arithmetic with it to us

    def __init__(self, value: Any) -> None:
        self.value = value

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)

    def __array__(self, *args: Any, **kwargs: object) -> np.ndarray:
        return self.value.__array__(*args, **kwargs)

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator["Proxy"]:
        return map(Proxy, self.value)

    def __bool__(self) -> bool:
        decide = _decide.get(bool) if isinstance(self.value, Tracer) else bool
        return decide(self.value)

    def __setitem__(self, key: object, new: object) -> None:
        """As a choice among the old and new entries, which a graph can follow."""
        key, new = unwrap((key, new))
        xp = jnp if any(isinstance(a, Tracer) for a in jax.tree.leaves((self.value, new))) else np
        old, new = self.value, xp.asarray(new)
        sources = np.arange(old.size).reshape(old.shape)
        sources[key] = old.size + np.arange(new.size).reshape(new.shape)
        self.value = xp.concatenate([old.ravel(), new.ravel().astype(old.dtype)])[sources]


def _forward(function: Callable) -> Callable:
    return lambda *operands: Proxy(function(*unwrap(operands)))


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
for _name in (*_ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert", "getitem"):
    _function = getattr(operator, f"__{_name}__")
    setattr(Proxy, f"__{_name}__", _forward(_function))
    if _name in _ARITHMETIC:
        setattr(Proxy, f"__r{_name}__", _forward(lambda a, b, f=_function: f(b, a)))


def unwrap(tree: object) -> Any:
    """With each proxy's array in its place."""
    return jax.tree.map(lambda leaf: leaf.value if isinstance(leaf, Proxy) else leaf, tree)


def follow_paths(function: Callable[[], Array]) -> Array:
    """Call a function once for each way through its tests of proxies, and join the results."""
    decisions = count()

    def follow(taken: tuple[bool, ...]) -> Array:
        """`taken` are the outcomes of the first tests. Any further ones come out false."""
        tests: list[Array] = []

        def decide(test: Array) -> bool:
            if next(decisions) > _MOST_TESTS:
                raise NotImplementedError("its equations have too many branches")
            tests.append(test)
            return len(tests) <= len(taken) and taken[len(tests) - 1]

        with setting(_decide, decide):
            result = function()
        for depth in reversed(range(len(taken), len(tests))):
            other = follow((*taken, *[False] * (depth - len(taken)), True))
            result = jnp.where(tests[depth], other, result)
        return result

    return follow(())


@contextmanager
def setting(variable: ContextVar, value: object) -> Generator[None, None, None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
