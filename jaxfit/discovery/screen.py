"""Tries every atom at many sites in many forms, by a few matrix products.

Near the data, a form is linear in any sum within it: f + s (new sum - old sum), where s is the
slope of f by that sum. So the best new term there is the answer of a linear regression, and the
atom g lowers the residual sum of squares by (t.g)**2 / (g.g), once the columns that are fitted
beside it have been projected out of g and the target t.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from jaxfit.discovery.dictionary import Dictionary, Family, cost_of_term
from jaxfit.discovery.forms import (
    BRACKET,
    FUNCTIONS,
    Factor,
    Place,
    Sum,
    Term,
    evaluate,
    free_of,
    is_free,
    multiply,
    places,
    product_of,
    text_of,
    without,
)
from jaxfit.discovery.interpreter import solve
from jaxfit.discovery.length import cost_of
from jaxfit.discovery.sample import Sample
from jaxfit.runtime.threads import cores, in_threads

# Each is a function of a sum, with its power, and its share of the first sites.
_LINKS = (("exp", 1.0, 0.5), (BRACKET, -1.0, 1), (BRACKET, 0.5, 0.2), (BRACKET, -0.5, 0.3))
_LINKS += ((BRACKET, 2.0, 0.1), (BRACKET, -2.0, 0.1))
_INDEPENDENT = 1e-11  # the least share of a column's square that the others must leave
_GRID_ERROR = 3e-3  # the share of the rss that the right family may leave, between grid points
_PER_SITE = 3  # families of each size that may go on from one site
_SITES_PER_FAMILY, _KEPT_ATOMS = 15, 16
_THREADS = 4  # More would wait for the interpreter's lock.
_SCORES = 1 << 21  # that a thread holds at once


class Site(NamedTuple):
    """The sum at `place` is to be the `kept` terms, and a new one: `prefix` times an atom."""

    place: Place
    kept: Sequence[Family]
    prefix: Family
    target: np.ndarray  # what the sum should be, times the weighted slope
    columns: Sequence[np.ndarray]  # that slope times the prefix, each kept term, and any others
    cost: float  # of the rest of the form
    n_constants: int
    series: int = 0  # Sites of one series differ only in a grid point, and their best counts.


def first_sites(
    curve: np.ndarray, dictionary: Dictionary, sample: Sample, count: int
) -> Iterator[Site]:
    """The simplest sums, alone and within each link, linearised at a `curve` that is near y."""
    y, weight = sample.y, sample.weight
    plain = np.flatnonzero(dictionary.n_constants == 1)
    plain = plain[np.argsort(dictionary.costs[plain], kind="stable")].tolist()
    values = {i: dictionary.atoms[..., dictionary.runs[i].start] for i in plain}

    def sites(place: Place, slope: np.ndarray, target: np.ndarray, share: float) -> Iterator[Site]:
        usable = [i for i in plain if place.above or dictionary.is_finite[i]]
        is_exponent = bool(place.above and place.above[2].kind == "exp")
        link = cost_of(place.above[1].text) if place.above else cost_of("x1")
        for cost, prefix, kept in _simplest(usable, dictionary.costs, is_exponent, share * count):
            columns = [slope * values[i] for i in (prefix, *kept)]
            families = [dictionary.families[i] for i in kept]
            prefix = dictionary.families[prefix]
            yield Site(place, families, prefix, target, columns, link + cost, len(kept))

    yield from sites(Place(()), weight, weight * y, 1)
    yield from _with_atoms(dictionary, sample, max(count // _SITES_PER_FAMILY, 1))
    sign = np.sign(np.vecdot(weight, weight * curve))[:, None]
    is_usable = (sign * curve > 0) & ~dictionary.on_axis
    size = np.where(is_usable, abs(curve), 1)
    for kind, power, share in _LINKS:
        inner = np.log(size) if kind else size ** (1 / power)
        slope = is_usable * weight * (size if kind else power * size / inner)
        target = slope * inner + weight * (sign * y - is_usable * size) * ~dictionary.on_axis
        link = Factor(kind, (Term(1.0, (Factor("x1"),)),), power)
        term = Term(1.0, (link,))
        yield from sites(Place((), (Place((term,)), term, link)), slope, target, share)


def _with_atoms(dictionary: Dictionary, sample: Sample, count: int) -> Iterator[Site]:
    """Beside and times the atoms of the cheapest families, as one of two may fit badly alone."""
    shaped = np.flatnonzero((dictionary.n_constants == 2) & dictionary.is_finite)
    top, weight, target = Place(()), sample.weight, sample.weight * sample.y
    for family in shaped[np.argsort(dictionary.costs[shaped], kind="stable")[:count]].tolist():
        atoms = weight * np.moveaxis(dictionary.atoms[..., dictionary.runs[family]], -1, 0)
        cost = cost_of("x1") + dictionary.costs[family]
        for point in np.linspace(0, len(atoms) - 2, _KEPT_ATOMS, dtype=int):
            atom = dictionary.atom(family, np.full(len(weight), point))
            pair = atoms[point : point + 2]  # With its neighbour, it spans those that are near it.
            yield Site(top, [atom], (), target, [weight, *pair], cost, 2, 2 * family + 1)
            yield Site(top, [], atom, target, [pair[0]], cost - cost_of_term(()), 1, 2 * family + 2)
    # The best atom of a family may be one part of the curve, as one of two peaks is.
    (rss,), _, (points,) = _best_atoms(
        [Site(top, [()], (), target, [weight] * 2, 0, 1)], dictionary
    )
    lengths = np.where(dictionary.is_finite, sample.rough_misfit(rss) + dictionary.costs, np.inf)
    for family in np.argsort(lengths, kind="stable")[: 4 * count].tolist():
        atom, cost = dictionary.atom(family, points[family]), dictionary.costs[family]
        columns, k = [weight, weight * product_of(atom, sample.x)], dictionary.n_constants[family]
        yield Site(top, [atom], (), target, columns, cost_of("x1") + cost, k)
        yield Site(top, [atom, ()], (), target, [*columns, weight], cost_of("x1 + #") + cost, k + 1)


def _simplest(
    plain: Sequence[int], costs: np.ndarray, is_exponent: bool, count: float
) -> list[tuple[float, int, tuple[int, ...]]]:
    """The cheapest choices of a prefix and kept terms, among plain families in order of cost."""
    one, *others = plain
    cost = costs.tolist()
    sets = [(), *combinations(others, 1), *combinations(others[:24], 2)]
    sets = [(one, *kept) for kept in sets] + ([] if is_exponent else sets)
    choices = [(sum(cost[i] for i in kept), one, kept) for kept in sets]
    for prefix in others[: 0 if is_exponent else 24]:
        own = cost[prefix] - cost[one]
        choices += [(own + 1, prefix, ()), (cost[prefix] + 1, prefix, (prefix,))]
        choices += [(own + cost[i] + 1, prefix, (i,)) for i in plain[:8] if i != prefix]
    return sorted(choices)[: max(int(count), 2)]


def sites_in(form: Sum, sample: Sample) -> Iterator[Site]:
    """Where a fitted form can gain a term or a factor, or have one exchanged."""
    x, slopes, jacobian = sample.x, {}, {}
    within = list(places(Place(form)))
    for place in within:
        slope = sample.weight
        if place.above:
            outer, term, factor = place.above
            argument, base = evaluate(place.terms, x), factor.base(x)
            slope = (
                slopes[id(outer)] * term.coefficient * FUNCTIONS[factor.kind].slope(argument, base)
            )
            slope = slope * factor.power * base ** (factor.power - 1)
            slope = slope * product_of(without(term.factors, factor), x)
        slopes[id(place)] = slope
        for term in place.terms:
            column = slope * product_of(term.factors, x)
            if is_free(term.coefficient):
                jacobian[id(term.coefficient)] = column
            jacobian |= {
                id(f.power): column * np.log(f.base(x)) for f in term.factors if is_free(f.power)
            }
    residuals = sample.weight * (sample.y - evaluate(form, x))
    cost, n_constants = cost_of(text_of(form)), len(free_of(form))
    for place in within:
        slope = slopes[id(place)]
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
            k = n_constants - len(free_of(tuple(gone))) + len(Term(1.0, prefix).free)
            yield Site(place, [term.factors for term in kept], prefix, target, own, rest, k)


def _exchanges(place: Place) -> Iterator[tuple[Sum, Family]]:
    """The terms to keep, and the prefix of the new one."""
    terms = place.terms
    yield terms, ()
    if len(terms) > 1 and not place.above:
        yield (), multiply(1.0, [Factor(BRACKET, terms)]).factors
    for term in terms:
        fewer = (without(term.factors, factor) for factor in term.factors)
        for prefix in dict.fromkeys([term.factors, (), *fewer]):
            if prefix or len(terms) > 1 or place.above:
                yield without(terms, term), prefix


def screen(
    sites: Sequence[Site], dictionary: Dictionary, sample: Sample, count: int
) -> Iterator[tuple[Sum, float]]:
    """About so many of the most promising forms, each with the rss that is predicted of it."""
    sites = sorted(sites, key=lambda site: len(site.columns))
    size = max(_SCORES // (4 * dictionary.atoms[:, 0].size), 1)
    chunks = [sites[i : i + size] for i in range(0, len(sites), size)]
    scores = in_threads(
        lambda chunk: _best_atoms(chunk, dictionary), chunks, min(cores(), _THREADS)
    )
    rss, before, points = map(np.concatenate, zip(*scores, strict=True))
    k = np.add.outer([site.n_constants for site in sites], dictionary.n_constants)
    costs = np.add.outer([site.cost for site in sites], dictionary.costs) + k
    costs[np.outer([not site.place.above for site in sites], ~dictionary.is_finite)] = np.inf
    costs[k > sample.most_constants] = np.inf
    lengths = sample.rough_misfit(rss + _GRID_ERROR * before[:, None]) + costs
    is_leader = _leaders(lengths, dictionary.n_constants)
    lengths = np.where(is_leader, sample.rough_misfit(rss) / 2 + costs, np.inf)
    series = np.array([site.series for site in sites])
    for alike in (series == number for number in np.unique(series[series > 0])):
        lengths[alike] = np.where(lengths[alike] > lengths[alike].min(0), np.inf, lengths[alike])
    chosen = list(zip(*_shortlist(lengths, k, count), strict=True))
    groups, columns = np.arange(len(sample.y)), []
    for i, family in chosen:
        atom = dictionary.atoms[groups, :, dictionary.runs[family].start + points[i, family]]
        slope, *kept = sites[i].columns[: 1 + len(sites[i].kept)]
        columns.append([sites[i].target, slope * atom, *kept])
    if not chosen:
        return
    table = _padded(columns)
    normal = table[:, :, 1:] @ table.mT
    coefficients = solve(normal[..., 1:], normal[..., :1]).transpose(1, 2, 0, 3)
    for (i, family), (new, *others) in zip(chosen, coefficients, strict=True):
        site = sites[i]
        term = multiply(new, site.prefix + dictionary.atom(family, points[i, family]))
        yield site.place.replaced([term, *map(multiply, others, site.kept)]), rss[i, family]


def _leaders(lengths: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Which families are among the best of their size at each site."""
    is_leader = np.zeros(lengths.shape, bool)
    for alike in (sizes == size for size in np.unique(sizes)):
        place = min(_PER_SITE, alike.sum()) - 1
        last = np.partition(lengths[:, alike], place, axis=1)[:, place, None]
        is_leader[:, alike] = lengths[:, alike] <= last
    return is_leader


def _shortlist(lengths: np.ndarray, k: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """The best of each size. A form with more constants hides the grid's coarseness better."""
    sites, families = np.nonzero(lengths < np.inf)
    order = lengths[sites, families].argsort(kind="stable")
    sites, families = sites[order], families[order]
    sizes, places_in_size = k[sites, families], np.zeros(len(sites))
    for size in np.unique(sizes):
        places_in_size[sizes == size] = np.arange((sizes == size).sum())
    chosen = np.minimum(np.arange(len(sites)), 4 * places_in_size).argsort(kind="stable")[:count]
    return sites[chosen], families[chosen]


@np.errstate(all="ignore")
def _best_atoms(sites: Sequence[Site], dictionary: Dictionary) -> tuple[np.ndarray, ...]:
    """For each site: each family's least rss, that with no atom, and the grid points by group."""
    columns = _padded([site.columns for site in sites])  # (groups, sites, columns, rows)
    slope, target = columns[:, :, 0].copy(), np.stack([site.target for site in sites], 1)
    slope /= abs(slope).max(-1, keepdims=True)
    basis = _orthonormal(columns[:, :, 1:])
    target -= ((basis @ target[..., None]).mT @ basis)[:, :, 0]
    columns[:, :, 0] = target
    columns *= slope[:, :, None]
    dots = columns.reshape(len(columns), -1, columns.shape[-1]) @ dictionary.atoms
    dots = np.square(dots, out=dots).reshape(*columns.shape[:3], -1)
    whole = slope**2 @ dictionary.squares
    gains = dots[:, :, 0] / ((1 + _INDEPENDENT) * whole - dots[:, :, 1:].sum(2) + 1e-300)
    points = np.zeros((*gains.shape[:2], len(dictionary.runs)), int)
    for family in np.flatnonzero(dictionary.n_constants > 1):
        points[..., family] = gains[..., dictionary.runs[family]].argmax(-1)
    gains = np.take_along_axis(gains, points + [run.start for run in dictionary.runs], -1)
    before = np.vecdot(target, target)
    rss = abs(before[..., None] - gains).sum(0)
    return np.fmin(rss, np.inf), before.sum(0), points.transpose(1, 2, 0)


def _padded(columns: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    groups, rows = columns[0][0].shape
    table = np.zeros((len(columns), max(map(len, columns)), groups, rows))
    for i, own in enumerate(columns):
        table[i, : len(own)] = own
    table[~np.isfinite(table)] = 0
    return np.ascontiguousarray(table.transpose(2, 0, 1, 3))


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    """In place, by Gram and Schmidt. A column that depends on those before it becomes zero."""
    for j in range(columns.shape[2]):
        column, before = columns[:, :, j, None], columns[:, :, :j]
        whole = np.vecdot(column, column)
        for _ in range(2):  # The second pass removes the first one's rounding.
            column -= column @ before.mT @ before
        left = np.vecdot(column, column)
        column *= np.where(left > _INDEPENDENT * whole, left**-0.5, 0)[..., None]
    return columns
