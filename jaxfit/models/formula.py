"""Formulas. They are parsed against a list of allowed syntax, and never executed as Python."""

import ast
import math
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from importlib import import_module
from typing import Any

import numpy as np

from jaxfit.errors import ModelError
from jaxfit.tracing.special import TWINS
from jaxfit.tracing.translate import namespace

MAX_LENGTH = 10_000
MAX_DEPTH = 200

_TRIGONOMETRY = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_UNARY = ("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "cbrt", "abs", "sign", "sinc")
_COMPLEX = ("real", "imag", "conj", "angle")


def _from_numpy(name: str) -> Callable:
    return lambda *values: getattr(namespace(*values), name)(*values)


def _from_scipy(name: str) -> Callable:
    def function(*values: object) -> Any:
        # SciPy takes long to import, and most formulas need none of it.
        plain = namespace(*values) is np
        return (getattr(import_module("scipy.special"), name) if plain else TWINS[name])(*values)

    return function


_where, _exp = _from_numpy("where"), _from_numpy("exp")
_erfcx, _voigt = _from_scipy("erfcx"), _from_scipy("voigt_profile")


def _emg(x: Any, sigma: Any, tau: Any) -> Any:
    """A Gaussian convolved with an exponential, of unit area, in a form that can't overflow."""
    u, ratio = _where(tau < 0, -x, x) / abs(sigma), abs(sigma / tau)
    z = (ratio - u) / math.sqrt(2)
    before = z >= 0
    core = _exp(-(u**2) / 2) * _erfcx(_where(before, z, -z)) / 2
    tail = _exp(_where(before, 0.0, ratio * (ratio / 2 - u)))
    return _where(before, core, tail - core) / abs(tau)


FUNCTIONS: dict[str, tuple[Callable, int]] = {
    **{name: (_from_numpy(name), 1) for name in (*_UNARY, *_TRIGONOMETRY, *_COMPLEX)},
    **{a + name: (_from_numpy(f"arc{name}"), 1) for name in _TRIGONOMETRY for a in ("a", "arc")},
    "ln": (_from_numpy("log"), 1),
    **{name: (_from_scipy(name), 1) for name in ("erf", "erfc", "erfcx", "expit", "gammaln")},
    "pow": (_from_numpy("power"), 2),
    **dict.fromkeys(("arctan2", "atan2"), (_from_numpy("arctan2"), 2)),
    **dict.fromkeys(("minimum", "min"), (_from_numpy("minimum"), 2)),
    **dict.fromkeys(("maximum", "max"), (_from_numpy("maximum"), 2)),
    "where": (_where, 3),
    "voigt": (lambda x, sigma, gamma: _voigt(x, abs(sigma), abs(gamma)), 3),
    "emg": (_emg, 3),
}
_OPERATORS: dict[type, Callable] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    **{
        kind: lambda a, b, test=test: _where(test(a, b), 1.0, 0.0)
        for kind, test in (
            (ast.Lt, operator.lt),
            (ast.LtE, operator.le),
            (ast.Gt, operator.gt),
            (ast.GtE, operator.ge),
        )
    },
}
Evaluator = Callable[[Mapping[str, Any]], Any]


class Formula:
    """It is evaluated by NumPy, or by JAX where it is being traced."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise ModelError(f"The formula is over {MAX_LENGTH} characters. Use a function.")
        self.text = " ".join(text.split())
        self._source = self.text.replace("^", "**")
        self._mentions: list[ast.Name] = []
        self._evaluate = self._compile(self._parse(), 0)
        self.names = tuple(dict.fromkeys(node.id for node in self._mentions))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __reduce__(self) -> tuple:
        return Formula, (self.text,)

    def __call__(self, values: Mapping[str, object]) -> Any:
        try:
            with np.errstate(all="ignore"):
                return self._evaluate(values)
        except (TypeError, ValueError) as error:  # such as the maximum of complex numbers
            raise self._error(str(error).partition("\n")[0].rstrip(".")[:120]) from error

    def substituted(self, replacements: Mapping[str, str]) -> str:
        """The text, with these names replaced."""
        text = self._source.encode()  # ast counts in bytes
        for node in reversed(self._mentions):
            new = replacements.get(node.id, node.id).encode()
            text = text[: node.col_offset] + new + text[node.end_col_offset :]
        return text.decode()

    def with_values(self, values: Mapping[str, str]) -> str:
        """The text, with numbers for these names."""
        text = self.substituted(
            {name: f"({v})" if v[0] == "-" else v for name, v in values.items()}
        )
        number = r"\(-([\d.]+(?:e[-+]\d+)?)\)(?!\s*\*\*)"
        for pattern, tidy in (
            (rf" ?\+ ?{number}", r" - \1"),
            (rf"(?<=[\w)]) ?- ?{number}", r" + \1"),
            (rf"(^|\()-{number}", r"\1\2"),
            (rf"(^|\(){number}", r"\1-\2"),
        ):
            text = re.sub(pattern, tidy, text)
        return text

    def _parse(self) -> ast.expr:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self._source, mode="eval").body
        except (RecursionError, MemoryError):
            raise self._error(f"it is nested over {MAX_DEPTH} deep. Use a function") from None
        except (SyntaxError, ValueError) as error:
            raise self._error(
                f"{getattr(error, 'msg', error)}. Write only the right-hand side, with * for every "
                "product and no Python keyword as a name, as in 'a*exp(-k*x) + c'"
            ) from None

    def _compile(self, node: ast.expr, depth: int) -> Evaluator:
        if depth > MAX_DEPTH:
            raise self._error(f"it is nested over {MAX_DEPTH} deep. Use a function")
        match node:
            case ast.Constant(value=int() | float() | complex() as value) if not isinstance(
                value, bool
            ):
                if not abs(value) <= 1.7e308:
                    raise self._error("it holds a number too large for float64")
                number = np.complex128(value) if isinstance(value, complex) else np.float64(value)
                return lambda values: number
            case ast.Name(id="pi"):
                return lambda values: np.float64(np.pi)
            case ast.Name(id=name):
                self._mentions.append(node)
                return operator.itemgetter(name)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                function, operands = _OPERATORS[type(op)], [left, right]
            case ast.Compare(left, [test], [right]) if type(test) in _OPERATORS:
                function, operands = _OPERATORS[type(test)], [left, right]
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                function, operands = _OPERATORS[type(sign)], [operand]
            case ast.Call(ast.Name(id=name), operands, []):
                function = self._function(name, len(operands))
            case _:
                part = ast.get_source_segment(self._source, node) or ""
                raise self._error(
                    f"{part[:40]!r} is not allowed. Use numbers, names, + - * / ^, comparisons and "
                    "plain functions such as exp(x)"
                )
        parts = [self._compile(operand, depth + 1) for operand in operands]
        return lambda values: function(*[part(values) for part in parts])

    def _function(self, name: str, n_arguments: int) -> Callable:
        if name not in FUNCTIONS:
            near = get_close_matches(name.lower(), FUNCTIONS) or sorted(FUNCTIONS)
            raise self._error(
                f"{name!r} is not a known function. For a product write {name}*(...), "
                f"or else use: {', '.join(near)}"
            )
        function, arity = FUNCTIONS[name]
        if n_arguments != arity:
            raise self._error(f"{name} takes {arity} argument(s), not {n_arguments}")
        return function

    def _error(self, reason: str) -> ModelError:
        shown = self.text if len(self.text) < 80 else self.text[:77] + "..."
        return ModelError(f"Can't use the formula {shown!r}: {reason}.")
