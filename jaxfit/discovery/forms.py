"""FittedForm forms: sums of products of powers, kept in a normal form so that each has one text.

    sum    = term + term + ...
    term   = coefficient * factor * factor * ...
    factor = base ** power
    base   = a predictor, a sum in brackets, or a function of a sum

A number is a float if it is fixed. A free one is a column, with a row for each group of the data
or for each point of a grid. `Product` and `Factor` take what they are given, and `add` and
`multiply` put it in the normal form.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

Number: TypeAlias = float | np.ndarray
Sum: TypeAlias = "tuple[Product, ...]"


class Function(NamedTuple):
    value: Callable[[np.ndarray], np.ndarray]
    slope: Callable[[np.ndarray, np.ndarray], Number]  # from its argument and its value


BRACKET = ""
FUNCTIONS = {
    BRACKET: Function(lambda u: u, lambda u, value: 1.0),
    "exp": Function(np.exp, lambda u, value: value),
    "log": Function(np.log, lambda u, value: 1 / u),
    "sin": Function(np.sin, lambda u, value: np.cos(u)),
    "cos": Function(np.cos, lambda u, value: -np.sin(u)),
    "tanh": Function(np.tanh, lambda u, value: 1 - value * value),
}
PREDICTORS = ("x1", "x2", "x3")
FREE = "#"  # stands for a free number in a form's text


def is_free(number: Number) -> bool:
    return type(number) is np.ndarray


def as_free(number: Number) -> np.ndarray:
    return number if isinstance(number, np.ndarray) else np.full((1, 1), number)


class Factor:
    """`kind` is a predictor, or else the function of the `inner` sum."""

    __slots__ = ("free", "inner", "is_divisor", "kind", "power", "text")

    def __init__(self, kind: str, inner: Sum = (), power: Number = 1.0) -> None:
        self.kind, self.inner, self.power = kind, inner, power
        self.free, self.is_divisor = free_of(inner), False
        self.text = f"{kind}({text_of(inner)})" if inner else kind
        if isinstance(power, np.ndarray):
            self.free += (power,)
            self.text += f"**{FREE}"
        elif power != 1:
            self.is_divisor = power < 0
            self.text = _raise(self.text, abs(power))

    def to(self, power: Number) -> Factor:
        return Factor(self.kind, self.inner, power)

    def base(self, x: np.ndarray) -> np.ndarray:
        """x is (predictors, groups, rows), here and below."""
        if self.inner:
            return FUNCTIONS[self.kind].value(evaluate(self.inner, x))
        return x[PREDICTORS.index(self.kind)]

    def filled(self, numbers: Iterator[np.ndarray]) -> Factor:
        if not self.free:
            return self
        inner = fill_form(self.inner, numbers)
        return Factor(self.kind, inner, next(numbers) if is_free(self.power) else self.power)


def _raise(base: str, power: float) -> str:
    if power == 0.5:
        return f"sqrt{base}" if base[0] == "(" else f"sqrt({base})"
    return base + _exponent(power)


@cache
def _exponent(power: float) -> str:
    ratio = Fraction(power).limit_denominator(100)
    return "" if ratio == 1 else f"**{ratio}" if ratio.denominator == 1 else f"**({ratio})"


class Product:
    """A fixed coefficient is 1 or -1."""

    __slots__ = ("coefficient", "factors", "free", "shape", "text")

    def __init__(self, coefficient: Number, factors: tuple[Factor, ...] = ()) -> None:
        self.coefficient, self.factors = coefficient, factors
        self.shape = "".join([("/" if f.is_divisor else "*") + f.text for f in factors])
        self.free = tuple([number for factor in factors for number in factor.free])
        if isinstance(coefficient, np.ndarray):
            self.free, self.text = (coefficient, *self.free), FREE + self.shape
        else:
            self.text = "-" * (coefficient < 0) + f"1{self.shape}".removeprefix("1*")

    @property
    def is_plain(self) -> bool:
        """Whether its factors have no free number."""
        return FREE not in self.shape

    def times(self, number: Number) -> Product:
        return Product(_coefficient(self.coefficient * number), self.factors)


def _coefficient(number: Number) -> Number:
    return number if is_free(number) or abs(number) == 1 else as_free(number)


def text_of(terms: Sum) -> str:
    return " + ".join([term.text for term in terms])


def free_of(terms: Sum) -> tuple[np.ndarray, ...]:
    """The free numbers, in the order of the text."""
    return tuple([number for term in terms for number in term.free])


def fill_form(terms: Sum, numbers: Iterator[np.ndarray]) -> Sum:
    """With new values for the free numbers."""
    return tuple(
        Product(
            next(numbers) if is_free(term.coefficient) else term.coefficient,
            tuple(factor.filled(numbers) for factor in term.factors),
        )
        for term in terms
    )


def product_of(factors: Iterable[Factor], x: np.ndarray) -> np.ndarray:
    values = np.ones_like(x[0])
    for factor in factors:
        values = values * factor.base(x) ** factor.power
    return values


def evaluate(terms: Sum, x: np.ndarray) -> np.ndarray:
    first, *others = (term.coefficient * product_of(term.factors, x) for term in terms)
    return sum(others, first)


def add(terms: Iterable[Product]) -> Sum:
    """Like terms are collected, and a bracket is opened if it stands alone or holds only powers."""
    collected: dict[object, Product] = {}
    for term in terms:
        for part in _open(term):
            key = part.shape if part.is_plain else len(collected)
            if key in collected:
                part = Product(as_free(collected[key].coefficient + part.coefficient), part.factors)
            collected[key] = part
    return tuple(sorted(collected.values(), key=lambda term: (len(term.shape), term.shape)))


def _open(term: Product) -> Iterable[Product]:
    if not term.factors or (last := max(term.factors, key=lambda f: bool(f.inner))).kind:
        return [term]
    others = without(term.factors, last)
    n_fixed = sum(not is_free(part.coefficient) for part in last.inner)
    if is_free(last.power) or last.power != 1 or (n_fixed > 1 and is_free(term.coefficient)):
        return [term]
    if others and any(f.inner or f.free for t in last.inner for f in (*t.factors, *others)):
        return [term]
    return [multiply(term.coefficient * t.coefficient, others + t.factors) for t in last.inner]


def multiply(coefficient: Number, factors: Iterable[Factor]) -> Product:
    """Powers of one base are collected, as are exponentials, and constants join the coefficient."""
    pending, exponent = list(factors), []
    collected: dict[object, Factor] = {}
    while pending:
        constant, parts = _split(factor := pending.pop())
        if parts is not None:
            coefficient = coefficient * constant
            pending += parts
        elif factor.kind == "exp":
            exponent += factor.inner
        else:
            is_plain = not free_of(factor.inner)
            key = (factor.kind, text_of(factor.inner)) if is_plain else len(collected)
            like = collected.get(key)
            collected[key] = factor.to(like.power + factor.power) if like else factor
    kept = [f for f in collected.values() if is_free(f.power) or abs(f.power) > 1e-9]
    if exponent:
        kept.append(Factor("exp", add(exponent)))
    kept.sort(key=lambda f: (f.is_divisor, bool(f.inner), f.kind, f.text))
    return Product(_coefficient(coefficient), tuple(kept))


def _split(factor: Factor) -> tuple[Number, list[Factor] | None]:
    """A factor as a constant and simpler factors. Those are None if it is in the normal form."""
    kind, inner, power = factor.kind, factor.inner, factor.power
    if not inner:
        return 1.0, None
    if len(inner) == 1 and not inner[0].factors:
        return FUNCTIONS[kind].value(as_free(inner[0].coefficient)) ** power, []
    if kind == BRACKET:
        return _split_bracket(inner, power)
    if kind != "exp":
        return 1.0, None
    if is_free(power) or power != 1:
        return 1.0, [Factor("exp", tuple(term.times(power) for term in inner))]
    for term in inner:
        others = tuple(other for other in inner if other is not term)
        rest = [Factor("exp", others)] if others else []
        match term.factors:
            case ():
                return np.exp(as_free(term.coefficient)), rest
            case (Factor(kind="log", inner=base, power=float(1.0)),):
                return 1.0, [Factor(BRACKET, base, term.coefficient), *rest]
    return 1.0, None


def _split_bracket(inner: Sum, power: Number) -> tuple[Number, list[Factor] | None]:
    is_whole = not is_free(power) and power % 1 == 0
    if len(inner) == 1:
        coefficient = inner[0].coefficient if is_whole else abs(inner[0].coefficient)
        is_one = not is_free(coefficient) and coefficient == 1
        return 1.0 if is_one else coefficient**power, [
            factor.to(factor.power * power) for factor in inner[0].factors
        ]
    if all(is_free(term.coefficient) for term in inner):  # One is redundant, so it is taken out.
        constant, inner = unit_at(inner, inner[-1], power)
        return constant, [Factor(BRACKET, inner, power)]
    if not is_free(power) and (common := _common_powers(inner, clears_fractions=bool(power < 0))):
        inverse = [factor.to(-factor.power) for factor in common]
        inner = add(multiply(term.coefficient, [*term.factors, *inverse]) for term in inner)
        return 1.0, [Factor(BRACKET, inner, power), *(f.to(f.power * power) for f in common)]
    return 1.0, None


def unit_at(inner: Sum, chosen: Product, power: Number) -> tuple[Number, Sum]:
    """`inner ** power` as a constant times that power of a sum, where one coefficient is ±1."""
    is_whole = not is_free(power) and power % 1 == 0
    sign = 1.0 if is_whole or as_free(chosen.coefficient).sum() > 0 else -1.0
    size = chosen.coefficient if is_whole else abs(chosen.coefficient)
    terms = (Product(sign, t.factors) if t is chosen else t.times(1 / size) for t in inner)
    return size**power, tuple(terms)


def _common_powers(terms: Sum, clears_fractions: bool) -> list[Factor]:
    """The powers of predictors to take out of a sum, so that 1/(a + b/x) is x/(b + a*x)."""
    each = [{f.kind: f.power for f in term.factors if not f.inner} for term in terms]
    common = []
    for name in sorted(set().union(*each)):
        powers = [own.get(name, 0.0) for own in each]
        if any(map(is_free, powers)):
            continue
        if min(powers) > 0 or max(powers) < 0 or (min(powers) < 0 and clears_fractions):
            common.append(Factor(name, (), min(powers)))
    return common


class Place(NamedTuple):
    """A sum within a form, and the way to it: the factor of a term of the place above."""

    terms: Sum
    above: tuple[Place, Product, Factor] | None = None

    def replaced(self, terms: Iterable[Product]) -> Sum:
        """The whole form, with other terms here. Its own coefficients are all free."""
        inner = add(terms)
        if self.above is None:
            return tuple(Product(as_free(term.coefficient), term.factors) for term in inner)
        place, term, factor = self.above
        return place.with_factor(term, factor, Factor(factor.kind, inner, factor.power))

    def with_factor(self, term: Product, old: Factor, *new: Factor) -> Sum:
        changed = multiply(term.coefficient, [*without(term.factors, old), *new])
        return self.replaced([*without(self.terms, term), changed])


def places(place: Place) -> Iterator[Place]:
    """This one, and all within it."""
    yield place
    for term in place.terms:
        for factor in term.factors:
            if factor.inner:
                yield from places(Place(factor.inner, (place, term, factor)))


def without(parts: tuple, part: object) -> tuple:
    i = parts.index(part)
    return parts[:i] + parts[i + 1 :]
