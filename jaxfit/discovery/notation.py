"""A form as a scientist would write it, with plain names and positive constants."""

import keyword
import re
from collections.abc import Sequence

import numpy as np

from jaxfit.discovery.forms import (
    BRACKET,
    FREE,
    PREDICTORS,
    Factor,
    Product,
    Sum,
    as_free,
    free_of,
    is_free,
    text_of,
    unit_at,
)
from jaxfit.models.formula import FUNCTIONS

_NAMES, _EXPONENT_NAMES = "abcdfghjklrsuvw", "nmpq"
_RESERVED = {*FUNCTIONS, "pi", *"EINOQS", "beta", "gamma", "zeta", "re", "im"}  # here, or in SymPy


def name_predictors(names: Sequence[str]) -> tuple[str, ...]:
    """The user's own names, if a formula can hold them all."""
    are_plain = all(name.isascii() and name.isidentifier() for name in names)
    if are_plain and not any(name in _RESERVED or keyword.iskeyword(name) for name in names):
        return tuple(names)
    return ("x",) if len(names) == 1 else PREDICTORS[: len(names)]


def write(
    form: Sum, names: Sequence[str], origins: Sequence[float]
) -> tuple[str, dict[str, np.ndarray]]:
    """The formula, and each constant's value in each group."""
    form, predictors, values = _tidy(form), name_predictors(names), {}
    numbers = iter(free_of(form))

    def spell(symbol: re.Match[str]) -> str:
        if symbol[0] in PREDICTORS:
            place = PREDICTORS.index(symbol[0])
            name, origin = predictors[place], origins[place]
            return f"({name} - {origin:.15g})".replace("- -", "+ ") if origin else name
        is_exponent, number = symbol[0] != FREE, next(numbers)[:, 0]
        choices = _EXPONENT_NAMES * is_exponent + _NAMES
        name = next(name for name in choices if name not in values and name not in predictors)
        is_negative = _is_negative(number) and symbol.string != FREE
        values[name] = -number if is_negative else number
        return "**" * is_exponent + "-" * is_negative + name

    text = re.sub(rf"(\*\*)?{FREE}|x\d", spell, text_of(form))
    return text.replace("+ -", "- "), values


def _is_negative(number: float | np.ndarray) -> bool:
    return bool(np.all(number < 0))


def _tidy(terms: Sum) -> Sum:
    """Positive terms come first."""
    return tuple(sorted(map(_tidy_term, terms), key=lambda term: _is_negative(term.coefficient)))


def _tidy_term(term: Product) -> Product:
    coefficient, factors = term.coefficient, []
    for factor in term.factors:
        inner, power = factor.inner, factor.power
        if factor.kind == BRACKET and is_free(coefficient):
            constant, inner = _conventional(inner, power)
            coefficient = coefficient * constant
        if factor.kind == BRACKET and not is_free(power) and power % 1 == 0:
            signs, is_odd = [_is_negative(part.coefficient) for part in inner], power % 2 == 1
            leads_with_minus = any(signs) and _is_negative(coefficient)
            if all(signs) or (leads_with_minus if is_odd else signs[-1] and inner[-1].is_plain):
                inner = tuple(part.times(-1.0) for part in inner)
                coefficient = -coefficient if is_odd else coefficient
        if factor.kind == "sin" and not inner[0].factors:  # The phase goes last, within ±pi.
            phase = as_free(inner[0].coefficient)
            if is_free(coefficient) and not is_free(power) and power == 1:
                coefficient, phase = abs(coefficient), phase + np.pi * (coefficient < 0)
            inner = (*inner[1:], Product((phase + np.pi) % (2 * np.pi) - np.pi))
        factors.append(Factor(factor.kind, _tidy(inner), power))
    return Product(coefficient, _as_fraction(factors))


def _as_fraction(factors: list[Factor]) -> tuple[Factor, ...]:
    """With all the negative powers under one line."""
    above = tuple(factor for factor in factors if not _is_negative(factor.power))
    below = tuple(factor.to(-factor.power) for factor in factors if _is_negative(factor.power))
    if not below:
        return above
    divisor = below[0] if len(below) == 1 else Factor(BRACKET, (Product(1.0, below),))
    divisor.is_divisor = True
    return (*above, divisor)


def _conventional(inner: Sum, power: float | np.ndarray) -> tuple[float | np.ndarray, Sum]:
    """b + x keeps the units of x, and 1 + b*exp(c*x) gives the constant before it a meaning."""
    if sum(not is_free(term.coefficient) for term in inner) != 1:
        return 1.0, inner
    is_shaped = is_free(power) or not all(term.is_plain for term in inner)
    is_shift = len(inner) == 2 and inner[1].is_plain and _is_negative(inner[0].coefficient)
    chosen = inner[0] if is_shaped and not is_shift and not inner[0].factors else inner[-1]
    sizes = as_free(chosen.coefficient)
    if not is_free(chosen.coefficient) or sizes.min() * sizes.max() <= 0:
        return 1.0, inner
    return unit_at(inner, chosen, power)
