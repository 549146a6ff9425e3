"""Where to try atoms: first in simple sums within links, and then within fitted forms."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from jaxfit.discovery import forms
from jaxfit.discovery.forms import (
    BRACKET,
    Factor,
    Place,
    Product,
    Sum,
    evaluate,
    free_of,
    product_of,
)
from jaxfit.discovery.length import cost_of
from jaxfit.discovery.library import Atlas, Family, cost_of_term
from jaxfit.discovery.sample import WorkingData
from jaxfit.discovery.screen import Site, best_atoms

# Each is a function of a sum, with its power, and its share of the first sites.
_LINKS = (("exp", 1.0, 0.5), (BRACKET, -1.0, 1), (BRACKET, 0.5, 0.2), (BRACKET, -0.5, 0.3))
_LINKS += ((BRACKET, 2.0, 0.1), (BRACKET, -2.0, 0.1))
_COMMON, _COMMONEST = 24, 8  # plain terms: to pair or be a prefix, and to stand beside a prefix
_KEPT_ATOMS = 16  # of a family's grid
_TOP = Place(())
_VARIES = cost_of("x1")  # as a term's cost is counted from it


def first_sites(
    curve: np.ndarray, library: Atlas, sample: WorkingData, count: int
) -> Iterator[Site]:
    """The simplest sums, alone and within each link, linearised at a `curve` that is near y."""
    y, weight = sample.y, sample.weight
    plain = sorted(np.flatnonzero(library.n_constants == 1).tolist(), key=library.costs.item)
    values = {i: library.atoms[..., library.runs[i].start] for i in plain}

    def sites(place: Place, slope: np.ndarray, target: np.ndarray, share: float) -> Iterator[Site]:
        usable = [i for i in plain if place.above or library.is_finite[i]]
        is_exponent = bool(place.above and place.above[2].kind == "exp")
        link = cost_of(place.above[1].text) if place.above else _VARIES
        for cost, prefix, kept in _simplest(usable, library.costs, is_exponent, share * count):
            columns = [slope * values[i] for i in (prefix, *kept)]
            families = [library.families[i] for i in kept]
            prefix = library.families[prefix]
            yield Site(place, families, prefix, target, columns, link + cost, len(kept))

    yield from sites(_TOP, weight, weight * y, 1)
    n_families = max(count // (_KEPT_ATOMS - 1), 1)
    yield from _with_cheap_atoms(library, sample, n_families)
    yield from _with_best_atoms(library, sample, 4 * n_families)
    # The working response of a generalised linear model (McCullagh and Nelder, 1989).
    sign = np.sign(np.vecdot(weight, weight * curve))[:, None]
    is_usable = (sign * curve > 0) & ~library.on_axis
    size = np.where(is_usable, abs(curve), 1)
    for kind, power, share in _LINKS:
        inner = np.log(size) if kind else size ** (1 / power)
        slope = is_usable * weight * (size if kind else power * size / inner)
        target = slope * inner + weight * (sign * y - is_usable * size) * ~library.on_axis
        link = Factor(kind, (Product(1.0, (Factor("x1"),)),), power)
        term = Product(1.0, (link,))
        yield from sites(Place((), (Place((term,)), term, link)), slope, target, share)


def _with_cheap_atoms(library: Atlas, sample: WorkingData, n_families: int) -> Iterator[Site]:
    """Beside and times the atoms of the cheapest families, as one of two may fit badly alone."""
    shaped = np.flatnonzero((library.n_constants == 2) & library.is_finite)
    weight, y = sample.weight, sample.weight * sample.y
    for family in sorted(shaped.tolist(), key=library.costs.item)[:n_families]:
        atoms = weight * np.moveaxis(library.atoms[..., library.runs[family]], -1, 0)
        cost, series = _VARIES + library.costs[family], 3 * family + 1
        for point in np.linspace(0, len(atoms) - 2, _KEPT_ATOMS, dtype=int):
            atom = library.atom(family, np.full(len(weight), point))
            pair = atoms[point : point + 2]  # With its neighbour, it spans those that are near it.
            yield Site(_TOP, [atom], (), y, [weight, *pair], cost, 2, series)
            yield Site(_TOP, [], atom, y, [pair[0]], cost - cost_of_term(()), 1, series + 1)
            yield Site(_TOP, [()], atom, y, [pair[0], weight], cost, 2, series + 2)


def _with_best_atoms(library: Atlas, sample: WorkingData, n_families: int) -> Iterator[Site]:
    """Beside the atoms that fit best alone, since each may be one part, as one of two peaks is."""
    weight, y = sample.weight, sample.weight * sample.y
    alone = Site(_TOP, [()], (), y, [weight, weight], 0, 1)
    (rss,), _, (points,) = best_atoms([alone], library)
    lengths = np.where(library.is_finite, sample.rough_misfit(rss) + library.costs, np.inf)
    for family in np.argsort(lengths, kind="stable")[:n_families].tolist():
        atom, cost = library.atom(family, points[family]), _VARIES + library.costs[family]
        columns, k = [weight, weight * product_of(atom, sample.x)], library.n_constants[family]
        yield Site(_TOP, [atom], (), y, columns, cost, k)
        yield Site(_TOP, [atom, ()], (), y, [*columns, weight], cost + cost_of_term(()), k + 1)


def _simplest(
    plain: Sequence[int], costs: np.ndarray, is_exponent: bool, count: float
) -> list[tuple[float, int, tuple[int, ...]]]:
    """The cheapest choices of a prefix and kept terms, among plain families in order of cost."""
    one, *others = plain
    cost = costs.tolist()
    sets = [(), *combinations(others, 1), *combinations(others[:_COMMON], 2)]
    sets = [(one, *kept) for kept in sets] + ([] if is_exponent else sets)
    choices = [(sum(cost[i] for i in kept), one, kept) for kept in sets]
    for prefix in others[: 0 if is_exponent else _COMMON]:
        own = cost[prefix] - cost[one]
        choices += [(own + 1, prefix, ()), (cost[prefix] + 1, prefix, (prefix,))]
        choices += [(own + cost[i] + 1, prefix, (i,)) for i in plain[:_COMMONEST] if i != prefix]
    return sorted(choices)[: max(int(count), 2)]


def sites_in(form: Sum, sample: WorkingData) -> Iterator[Site]:
    """Where a fitted form can gain a term or a factor, or have one exchanged."""
    x, jacobian = sample.x, {}  # Its columns are by the identity of their numbers.
    slopes = [(place, sample.weight * _slope(place, x)) for place in forms.places(Place(form))]
    for place, slope in slopes:
        for term in place.terms:
            column = slope * product_of(term.factors, x)
            if forms.is_free(term.coefficient):
                jacobian[id(term.coefficient)] = column
            for factor in (factor for factor in term.factors if forms.is_free(factor.power)):
                jacobian[id(factor.power)] = column * np.log(factor.base(x))
    residuals = sample.weight * (sample.y - evaluate(form, x))
    cost, n_constants = cost_of(forms.text_of(form)), len(free_of(form))
    for place, slope in slopes:
        target = residuals + np.nan_to_num(slope * evaluate(place.terms, x), posinf=0, neginf=0)
        columns = {term: slope * product_of(term.factors, x) for term in place.terms}
        for kept, prefix in _exchanges(place):
            gone = [term for term in place.terms if term not in kept]
            unfitted = {id(n) for n in (*free_of(tuple(gone)), *(t.coefficient for t in kept))}
            unfitted -= {id(number) for factor in prefix for number in factor.free}
            others = [column for key, column in jacobian.items() if key not in unfitted]
            own = [slope * product_of(prefix, x), *(columns[term] for term in kept), *others]
            saved = sum(cost_of_term(term.factors) for term in gone)
            rest = cost - saved + cost_of_term(prefix) - cost_of_term(())
            k = n_constants - len(free_of(tuple(gone))) + len(Product(1.0, prefix).free)
            yield Site(place, [term.factors for term in kept], prefix, target, own, rest, k)


def _slope(place: Place, x: np.ndarray) -> forms.Number:
    """Of the whole form by the sum at this place, by the chain rule."""
    if place.above is None:
        return 1.0
    outer, term, factor = place.above
    base, others = factor.base(x), product_of(forms.without(term.factors, factor), x)
    by_base = term.coefficient * others * factor.power * base ** (factor.power - 1)
    by_sum = forms.FUNCTIONS[factor.kind].slope(evaluate(place.terms, x), base)
    return _slope(outer, x) * by_base * by_sum


def _exchanges(place: Place) -> Iterator[tuple[Sum, Family]]:
    """The terms to keep, and the prefix of the new one."""
    terms = place.terms
    yield terms, ()
    if len(terms) > 1 and not place.above:
        yield (), forms.multiply(1.0, [Factor(BRACKET, terms)]).factors
    for term in terms:
        fewer = (forms.without(term.factors, factor) for factor in term.factors)
        for prefix in dict.fromkeys([term.factors, (), *fewer]):
            if prefix or len(terms) > 1 or place.above:
                yield forms.without(terms, term), prefix
