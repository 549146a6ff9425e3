"""The neighbours of a fitted form that take no new atom."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from jaxfit.discovery.forms import (
    BRACKET,
    Factor,
    Place,
    Product,
    Sum,
    add,
    as_free,
    is_free,
    multiply,
    places,
    without,
)

_FRACTIONS = np.array([1 / 4, 1 / 3, 1 / 2, 2 / 3, 3 / 4, 3 / 2, 5 / 2])
# How unlike two coefficients may be, to try them as one. With units, a match is a coincidence.
_ALIKE, _ALIKE_WITH_UNITS = 3.0, 1.05


def simpler(form: Sum) -> Iterator[Sum]:
    """With a part dropped, an exponent rounded, two coefficients made one, or rearranged."""
    for place in places(Place(form)):
        terms = place.terms
        for term in terms:
            if len(terms) > 1:
                yield place.replaced(without(terms, term))
            for factor in term.factors:
                yield place.with_factor(term, factor)
                for new in _simpler_factors(factor):
                    yield place.with_factor(term, factor, new)
        for first, second in combinations(terms, 2):
            for new in (*_equate(first, second), *_square(first, second, terms)):
                yield place.replaced([*without(without(terms, first), second), *new])


def _simpler_factors(factor: Factor) -> Iterator[Factor]:
    kind, inner, power = factor.kind, factor.inner, factor.power
    if is_free(power) and np.isfinite(typical := float(np.median(power))):
        simple = np.r_[np.floor(typical), np.ceil(typical), np.sign(typical) * _FRACTIONS]
        nearest = simple[abs(simple - typical).argsort()[:2]].tolist()
        yield from (factor.to(p) for p in {*nearest, float(round(typical))} if 0 < abs(p) < 20)
    if kind == "sin" and len(inner) > 1 and not inner[0].factors:
        yield Factor("cos", inner[1:], power)


def _equate(first: Product, second: Product) -> Iterator[list[Product]]:
    """a*u + b*v as a*(u ± v), where a and b are alike."""
    if not (is_free(first.coefficient) or is_free(second.coefficient)):
        return
    ratio = float(np.median(as_free(second.coefficient) / first.coefficient))
    units = [[f.text for f in term.factors if not f.inner] for term in (first, second)]
    most = _ALIKE if units[0] == units[1] else _ALIKE_WITH_UNITS
    if 1 / most < abs(ratio) < most:
        if is_free(first.coefficient):
            first, second = second, first
        pair = (Product(1.0, first.factors), Product(float(np.sign(ratio)), second.factors))
        yield [multiply(first.coefficient, [Factor(BRACKET, add(pair))])]


def _square(first: Product, second: Product, terms: Sum) -> Iterator[list[Product]]:
    """b*u + c*u**2 as c*(u + b/2c)**2, less a constant."""
    if not (first.factors and first.is_plain and second.is_plain):
        return
    if multiply(1.0, 2 * first.factors).shape == second.shape:
        shift = as_free(first.coefficient) / (2 * second.coefficient)
        square = Factor(BRACKET, (Product(shift), Product(1.0, first.factors)), 2.0)
        yield [Product(second.coefficient, (square,)), Product(-second.coefficient * shift**2)]


def freer(form: Sum) -> Iterator[Sum]:
    """With one more free number, at the value that changes nothing: an exponent or an origin."""
    top = Place(form)
    if len(form) > 1:
        yield top.replaced([multiply(1.0, [Factor(BRACKET, form, as_free(1.0))])])
    for place in places(top):
        for term in place.terms:
            for factor in term.factors:
                if not is_free(factor.power) and factor.kind != "exp":
                    yield place.with_factor(term, factor, factor.to(as_free(factor.power)))
                if not factor.inner:
                    shifted = (Product(as_free(0.0)), Product(1.0, (factor.to(1.0),)))
                    yield place.with_factor(term, factor, Factor(BRACKET, shifted, factor.power))
