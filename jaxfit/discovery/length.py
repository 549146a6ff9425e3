"""The description length of a form: the nats that it takes to state it, and then the data.

    length = -log(likelihood) + k/2 log(n) + k (k + 1)/(n - k - 1) + the cost of its symbols

for k constants and n rows (Rissanen, 1978; the third term is Hurvich and Tsai's, 1989, for few
rows). A symbol costs about minus the log of how often laws use it, so exp(-length) is in
proportion to the form's posterior probability. Bartlett, Desmond and Ferreira (2023) rank likewise.
"""

import math
import re
from collections.abc import Collection, Iterator
from fractions import Fraction
from functools import lru_cache

import numpy as np

from jaxfit.discovery.forms import (
    BRACKET,
    PREDICTORS,
    Factor,
    Product,
    Sum,
    evaluate,
    free_of,
    is_free,
)

# In nats. They were chosen, and then adjusted on about a hundred laws from several sciences.
COSTS = {
    "varies": 5.0,  # for using x at all: among so many forms, one always beats a constant
    "constant": 2.4,  # beside the cost of its value
    "free exponent": 0.8,
    "predictor": 1.4,
    "in brackets": 0.7,  # for a predictor, and each bracket or function that it is within
    "+": 0.8,
    "inner +": 0.4,
    "/": 0.2,
    "**": 1.1,
    "power of a sum": 1.2,
    "whole number": 1.5,  # times about its logarithm
    "fraction": 1.1,
    "sqrt": 1.7,
    "exp": 1.6,
    "log": 2.2,
    "wave": 2.8,
    "other function": 3.1,
    "in a function": 1.0,
    "nested fraction": 2.0,  # as in 1/(a + 1/(b + x))
    "repeated": -1.0,  # A law with one exponential often has another.
    "equal coefficients": 0.8,  # as in 1 - exp(a*x)
    "coincidence": 4.0,  # as in 1 - x, which holds in only one choice of units
    "off centre": 0.9,  # for (x - a)**2, if a is outside the data
    "mixed signs": 1.0,  # times the entropy of a constant's sign over the groups
    "pole near": 1.3,
    "pole inside": 20.0,
}
_NUMBER = r"\d+\.?\d*(?:e[-+]?\d+)?"
_SYMBOLS = re.compile(rf"\(-?\d+/[1-9]\d*\)|{_NUMBER}|\w+\(?|\*\*|\+ -|(?<=[\w)#]) ?-|[#+/*()]")
_KINDS = {"sqrt(": "sqrt", "exp(": "exp", "log(": "log", "sin(": "wave", "cos(": "wave"}


@lru_cache(1 << 15)
def cost_of(text: str, predictors: Collection[str] = PREDICTORS) -> float:
    """Of a formula's symbols."""
    return sum(COSTS[name] * count for name, count in _charges(text, predictors))


def _charges(text: str, predictors: Collection[str]) -> Iterator[tuple[str, float]]:
    opened: list[str] = []  # the brackets and functions that a symbol is within
    used, last = set(), ""
    for symbol in _SYMBOLS.findall(text):
        if symbol in predictors:
            yield from (("predictor", 1), ("in brackets", len(opened)))
            yield "varies", used.isdisjoint(predictors)
        elif symbol == ")":
            opened.pop()
        elif symbol[-1] == "(":
            if symbol != "(":
                yield _KINDS.get(symbol, "other function"), 1
                yield "in a function", sum(outer not in ("(", "sqrt(") for outer in opened)
                yield "repeated", symbol in used and symbol not in opened
            yield "nested fraction", symbol == "(" and last == "/" and "(" in opened
            opened.append(symbol)
        elif symbol[-1] in "+-":
            yield from (("+", 1), ("inner +", bool(opened)))
        elif symbol in ("/", "**"):
            yield from ((symbol, 1), ("power of a sum", symbol == "**" and last == ")"))
        elif symbol[0] == "(" or symbol[0].isdigit():
            yield from _number_charges(symbol)
        elif symbol != "*":
            yield from (("constant", 1), ("free exponent", last == "**"))
        used.add(last := symbol)


@lru_cache(256)
def _number_charges(symbol: str) -> list[tuple[str, float]]:
    """Small whole numbers are cheap, and their ratios. Any other is charged as a constant is."""
    number = abs(Fraction(symbol.strip("()")))
    if (largest := max(number.numerator, number.denominator)) > 12:
        return [("constant", 3)]
    digits = min(math.log(max(largest - 0.7, 1)), 2)
    return [("whole number", digits), ("fraction", number.denominator > 1)]


def size_of(text: str) -> int:
    """The nodes of a formula's tree: its operations, functions, names and numbers."""
    return sum(symbol not in "()" for symbol in _SYMBOLS.findall(text))


def typical_cost(n_constants: int) -> float:
    """For a function, whose symbols can't be read: that of a sum with so many terms."""
    return cost_of(" + ".join(["#*x1"] * n_constants))


def few_rows_cost(k: np.ndarray, n: int) -> np.ndarray:
    """What k constants cost beyond k/2 log(n). It stays finite, so that any forms can be ranked."""
    return k * (k + 1) / np.maximum(n - k - 1, 0.1)


def surcharge(form: Sum, inside: np.ndarray, near: np.ndarray) -> float:
    """For what a fitted form's symbols don't show. The points are `inside` and `near` the data."""
    return sum(COSTS[name] * count for name, count in _surcharges(form, inside, near))


def _surcharges(form: Sum, inside: np.ndarray, near: np.ndarray) -> Iterator[tuple[str, float]]:
    if _has_pole(form, near):
        yield "pole inside" if _has_pole(form, inside) else "pole near", 1
    for number in free_of(form):
        counts = np.unique(number > 0, return_counts=True)[1]
        yield "mixed signs", float(counts @ np.log(len(number) / counts))
    for factor in (factor for factor in _factors(form) if factor.inner):
        fixed = [term for term in factor.inner if not is_free(term.coefficient)]
        n_equal = len(fixed) - (factor.kind in (BRACKET, "log"))
        if n_equal > 0:
            yield "coincidence" if any(map(_has_units, fixed)) else "equal coefficients", n_equal
        if not (factor.kind or is_free(factor.power)) and abs(factor.power) == 2:
            base = factor.base(inside)
            yield "off centre", bool((base.min(-1) * base.max(-1) > 0).all())


def _has_units(term: Product) -> bool:
    """Whether it changes with the units of x, whatever the free numbers do."""
    return any(
        not factor.inner or any(_has_units(t) for t in factor.inner if not is_free(t.coefficient))
        for factor in term.factors
    )


def _has_pole(form: Sum, x: np.ndarray) -> bool:
    bases = (factor.base(x) for factor in _factors(form) if np.any(factor.power < 0))
    crosses_zero = any(((base.min(-1) < 0) & (base.max(-1) > 0)).any() for base in bases)
    return crosses_zero or bool(np.isnan(evaluate(form, x)).any())


def _factors(terms: Sum) -> Iterator[Factor]:
    """At every depth."""
    for factor in (factor for term in terms for factor in term.factors):
        yield factor
        yield from _factors(factor.inner)
