"""The search: screen simple sums within links, then edit the shortest forms, round by round."""

import re
from bisect import insort
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np

from jaxfit.discovery import edits
from jaxfit.discovery.forms import Product, Sum, as_free, evaluate, fill_form, free_of, text_of
from jaxfit.discovery.interpreter import Fitted, fit_forms
from jaxfit.discovery.length import cost_of, surcharge
from jaxfit.discovery.library import Atlas
from jaxfit.discovery.sample import SearchedRows, WorkingData
from jaxfit.discovery.screen import screen
from jaxfit.discovery.sites import first_sites, sites_in
from jaxfit.errors import InputError

# For an effort of 1 and one predictor.
_SITES, _FIRST_FORMS = 120, 900  # for each link, and from all of them
_PARENTS, _CHILDREN = 12, 350  # in each round
_SIMPLIFIED = 20  # forms in each round
_ROUNDS = 4
_PILOT = 0.25  # the effort of the search that finds a curve to linearise at
_LISTED, _FAR_BEHIND = 4, 7.0  # leading forms, and the nats that they may be behind the best
_MEASURES = ("length", "rough_length")
_STARTS = 3  # for one form at a time
_RETRY = 0.8  # the share of a known form's rss that a new start must promise
_SAME = 0.01  # nats of misfit, within which two forms of one size are taken to be equivalent
_CONSTANT: Sum = (Product(as_free(0.0)),)


@dataclass(eq=False)
class FittedForm:
    """A fitted form. Its rough length counts the misfit as if there were few rows."""

    start: Sum
    fitted: Fitted
    lane: int
    n_constants: float
    rss: float
    misfit: float
    length: float
    rough_length: float
    surcharge: float | None = None  # which joins the lengths once it is known
    simpler: list[str] | None = None  # the texts of those neighbours, once they have been tried
    has_grown: bool = False

    @cached_property
    def form(self) -> Sum:
        return fill_form(self.start, iter(self.fitted.numbers(self.lane, self.start)))

    @property
    def cost(self) -> float:
        """The part of its length that a full fit doesn't give."""
        return cost_of(text_of(self.start)) + (self.surcharge or 0)

    def add_surcharge(self, sample: WorkingData) -> None:
        is_possible = sample.allows(self.form)
        self.surcharge = surcharge(self.form, *sample.probes) if is_possible else np.inf
        self.length += self.surcharge
        self.rough_length += self.surcharge

    def is_equivalent(self, other: "FittedForm") -> bool:
        return self.n_constants == other.n_constants and abs(self.misfit - other.misfit) < _SAME


class _Pool:
    """Every form that has been fitted to a sample, by its text."""

    def __init__(self, sample: WorkingData) -> None:
        self.sample, self.library = sample, Atlas(sample)
        self.candidates: dict[str, FittedForm] = {}
        self.least_rss = np.inf

    def fit(self, proposals: Iterable[tuple[Sum, float]]) -> None:
        """Each form comes with the rss that is expected of it, and holds its own start."""
        forms, texts, starts, sample = [], [], Counter(), self.sample
        for form, expected in proposals:
            known = self.candidates.get(text := text_of(form))
            starts[text] += 1
            if (known is None or expected < _RETRY * known.rss) and starts[text] <= _STARTS:
                forms.append(form)
                texts.append(text)
        if not forms:
            return
        k = np.array([len(free_of(form)) for form in forms])
        symbols = np.array([cost_of(text) for text in texts])
        fitted = fit_forms(forms, symbols, self.least_rss, sample)
        rss = fitted.rss.sum(1)
        self.least_rss = min(self.least_rss, rss.min())
        misfits = sample.misfit(sample.unexplained(rss, fitted.lagged.sum(1)))
        lengths = misfits + sample.constants_cost(k) + symbols
        rough = np.where(lengths < np.inf, sample.rough_misfit(rss) + k + symbols, np.inf)
        figures = np.column_stack([k, rss, misfits, lengths, rough]).tolist()
        for lane, (text, form) in enumerate(zip(texts, forms, strict=True)):
            known = self.candidates.get(text)
            if known is None or misfits[lane] < known.misfit - _SAME:
                self.candidates[text] = FittedForm(form, fitted, lane, *figures[lane])

    def leaders(
        self, count: int, by: str = "length", most_constants: float = np.inf
    ) -> list[FittedForm]:
        """Of the first so many, those that no equivalent form or simpler neighbour beats."""
        measure, seen, leaders = attrgetter(by), [], []
        waiting = [c for c in self.candidates.values() if c.n_constants <= most_constants]
        waiting.sort(key=measure, reverse=True)
        while waiting and len(seen) < count and measure(first := waiting.pop()) < np.inf:
            if first.surcharge is None:
                first.add_surcharge(self.sample)
                insort(waiting, first, key=lambda candidate: -measure(candidate))
            elif not any(map(first.is_equivalent, seen)):
                seen.append(first)
                simpler = (self.candidates[text] for text in first.simpler or ())
                if all(c.surcharge is None or measure(c) >= measure(first) for c in simpler):
                    leaders.append(first)
        return leaders

    def simplify(self, candidates: Iterable[FittedForm]) -> bool:
        """Try their simpler neighbours. False if that had been done."""
        proposals = []
        for candidate in candidates:
            if candidate.simpler is None:
                forms = list(edits.simpler(candidate.form))
                candidate.simpler = [text_of(form) for form in forms]
                proposals += [(form, 2 * candidate.rss) for form in forms]
        self.fit(proposals)
        return bool(proposals)

    def grow(self, n_parents: int, n_children: int) -> None:
        """From the first forms that haven't grown, by either measure of length."""
        parents: list[FittedForm] = []
        for measure in _MEASURES:
            fresh = [c for c in self.leaders(5 * n_parents, measure) if not c.has_grown]
            for candidate in fresh[: -(-n_parents // len(_MEASURES))]:
                candidate.has_grown = True
                parents.append(candidate)
        if parents:
            sites = [site for parent in parents for site in sites_in(parent.form, self.sample)]
            freed = [(form, c.rss) for c in parents for form in edits.freer(c.form)]
            self.fit([*freed, *screen(sites, self.library, self.sample, n_children)])


def _search(
    sample: WorkingData,
    curve: np.ndarray,
    known: list[Sum],
    effort: float,
    advance: Callable[[int], object],
) -> _Pool:
    pool, width = _Pool(sample), effort * len(sample.x)
    n_first, *rounds = _plan(effort, len(sample.x))
    sites = list(first_sites(curve, pool.library, sample, round(_SITES * width)))
    first = screen(sites, pool.library, sample, n_first)
    pool.fit([*((form, np.inf) for form in (_CONSTANT, *known)), *first])
    advance(n_first)
    for n_children in rounds:
        pool.simplify([c for by in _MEASURES for c in pool.leaders(round(_SIMPLIFIED * width), by)])
        pool.grow(max(round(_PARENTS * width), 1), n_children)
        advance(n_children)
    return pool


def _plan(effort: float, n_predictors: int) -> list[int]:
    """How many forms to take from the first screen, and from that of each round."""
    n_rounds, width = max(round(_ROUNDS + np.log2(effort)), 1), effort * n_predictors
    return [round(_FIRST_FORMS * width), *[round(_CHILDREN * width)] * n_rounds]


def count_fits(effort: float, n_predictors: int) -> int:
    """The total that `search` advances by."""
    return sum(_plan(_PILOT, n_predictors) + _plan(effort, n_predictors))


@np.errstate(all="ignore")
def search(rows: SearchedRows, effort: float, advance: Callable[[int], object]) -> list[FittedForm]:
    """The shortest forms. A small search comes first, for the curve that the weights need."""
    sample = rows.first_sample()
    pilot = _search(sample, sample.y, [], _PILOT, advance)
    known = [c.form for measure in _MEASURES for c in pilot.leaders(_SIMPLIFIED, measure)]
    if not known:
        raise InputError(
            "The squares of y, over sigma, are too large for float64. Rescale the data."
        )
    sample = rows.sample_at(known[0])
    pool = _search(sample, evaluate(known[0], sample.x), known, effort, advance)
    while pool.simplify(leaders := pool.leaders(2 * _SIMPLIFIED)):
        pass
    return _listed(leaders, pool)


def _listed(leaders: list[FittedForm], pool: _Pool) -> list[FittedForm]:
    """A few leaders, of which no three differ only in exponents, and what plainer forms can do."""
    best, listed, skeletons = leaders[0], [], Counter()
    for candidate in leaders:
        skeletons[skeleton := re.sub(r"\*\*(\(.*?\)|\d+)", "", text_of(candidate.start))] += 1
        if candidate.length < best.length + _FAR_BEHIND and skeletons[skeleton] < 3:
            listed.append(candidate)
    del listed[_LISTED:]
    for most in (best.n_constants, best.n_constants - 1):
        plainer = [c for c in pool.leaders(_SIMPLIFIED, most_constants=most) if c is not best]
        listed += [c for c in plainer[:1] if c not in listed]
    return listed
