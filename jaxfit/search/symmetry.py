"""Of the parameter values that give the very same curve, the ones that a person would write.

That means positive widths and amplitudes, phases within half a turn, like terms in order, and a
sigmoid's top above its bottom. A model's symmetries are found by trying them.
"""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from jaxfit.problem.problem import Independent
from jaxfit.search.structure import graph_of, members, parameters_in, terms_of
from jaxfit.solvers.assess import Outcome
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.nodes import Entry, Node

Solved = TypeVar("Solved", bound=Outcome)

_MOST_PARAMETERS = 16  # in one term; the trials grow as their cube
_SAME = 1e-11  # relatively; curves this close differ only by rounding
_TELLING = 100  # times that, for a move of 1% that is no symmetry


class Flip(NamedTuple):
    """`theta @ matrix + shifts` negates a parameter, and leaves the curve as it is."""

    parameter: int
    positive: np.ndarray  # the mixture of the parameters that is usually above zero
    matrix: np.ndarray
    shifts: np.ndarray


class Symmetries(NamedTuple):
    phases: list[int]  # unchanged by a whole turn
    flips: list[Flip]
    alike: list[np.ndarray]  # (terms, parameters) that can trade places, sorted by the first column
    swaps: list[tuple[int, int]]  # pairs in one term that can trade places, if the others adjust


_FOUND: WeakKeyDictionary[Curve, dict[bytes, Symmetries]] = WeakKeyDictionary()


def find_symmetries(problem: Independent, theta: np.ndarray) -> Symmetries:
    """A curve that can't be tried just anywhere is tried about `theta`, the first lane's fit."""
    curve = problem.curve
    known = _FOUND.setdefault(curve, {})
    key = problem.lower[0].tobytes() + problem.upper[0].tobytes() if curve.fragile else b""
    if key in known:
        return known[key]
    with np.errstate(all="ignore"):
        found = (trials := _Trials(problem, theta)).find_symmetries()
    if curve.pointwise or trials.matters.all():  # A degenerate fit hides some.
        known.clear()
        known[key] = found
    return found


def tidy(
    problem: Independent, theta: np.ndarray, known: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The usual theta, where that moves no `known` value and breaks no bound.

    With it comes the place that each parameter had before like terms were put in order.
    """
    found, places = find_symmetries(problem, theta[0]), np.indices(theta.shape)[1]

    def adopt(new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        new[:, found.phases] -= 2 * np.pi * np.round(new[:, found.phases] / (2 * np.pi))
        allowed = (
            (new >= problem.lower) & (new <= problem.upper) & (np.isnan(known) | (new == theta))
        )
        allowed = allowed.all(-1, keepdims=True)
        return np.where(allowed, new, theta), allowed

    for flip in found.flips:
        if (negative := theta @ flip.positive[:, None] < 0).any():
            theta = adopt(np.where(negative, theta @ flip.matrix + flip.shifts, theta))[0]
    for terms in found.alike:
        order = np.indices(theta.shape)[1]
        order[:, terms] = terms[theta[:, terms[:, 0]].argsort(1)]
        theta, allowed = adopt(np.take_along_axis(theta, order, 1))
        places = np.where(allowed, np.take_along_axis(places, order, 1), places)
    return adopt(theta.copy())[0] if found.phases else theta, places


def restore_signs(problem: Independent, outcome: Solved, start: np.ndarray) -> Solved:
    """Undo any crossing to a mirror image: a peak of negative width, or like terms traded."""
    if not np.count_nonzero(outcome.theta * start < 0):
        return outcome
    signs = find_signs(problem, outcome.theta, start)
    if outcome.factor is not None:
        by_column = np.c_[signs, np.ones(len(signs))][:, None]
        outcome = outcome.but(factor=outcome.factor * by_column)
    outcome = outcome.but(theta=signs * outcome.theta)
    return outcome if problem.priors is not None else _restore_order(problem, outcome, start)


def _restore_order(problem: Independent, outcome: Solved, start: np.ndarray) -> Solved:
    """Put like terms in the start's order, where that gives them more of its signs."""
    theta, start = outcome.theta, np.broadcast_to(start, outcome.theta.shape)
    order = unmoved = np.indices(theta.shape)[1]
    for terms in find_symmetries(problem, theta[0]).alike:
        ranks = np.argsort(np.argsort(start[:, terms[:, 0]], axis=1), axis=1)
        trial = order.copy()
        trial[:, terms] = terms[np.take_along_axis(theta[:, terms[:, 0]].argsort(1), ranks, 1)]
        old, new = (np.take_along_axis(theta, each, 1) for each in (order, trial))
        is_better = (new * start < 0).sum(1) < (old * start < 0).sum(1)
        is_better &= ((new >= problem.lower) & (new <= problem.upper)).all(1)
        order = np.where(is_better[:, None], trial, order)
    if np.array_equal(order, unmoved):
        return outcome
    if outcome.factor is not None:
        columns = np.c_[order, np.full(len(order), order.shape[1])][:, None]
        factor = np.linalg.qr(np.take_along_axis(outcome.factor, columns, 2), "r")
        has_moved = (order != unmoved).any(1)[:, None, None]
        outcome = outcome.but(factor=np.where(has_moved, factor, outcome.factor))
    theta, variance = (np.take_along_axis(a, order, 1) for a in (theta, outcome.variance))
    return outcome.but(theta=theta, variance=variance)


def find_signs(problem: Independent, theta: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Those that give the mirror image with the start's signs, or the usual one if neither has."""
    signs = np.ones_like(theta)
    for flip in find_symmetries(problem, theta[0]).flips:
        diagonal = np.diag(flip.matrix)
        if not flip.shifts.any() and np.count_nonzero(flip.matrix) == np.count_nonzero(diagonal):
            flipped = signs * diagonal * theta
            inside = ((flipped >= problem.lower) & (flipped <= problem.upper)).all(1)
            agreement = (flipped * start)[:, diagonal < 0]
            gains, loses = (agreement > 0).any(1), (agreement < 0).any(1)
            signs[inside & gains & (~loses | (flipped @ flip.positive > 0))] *= diagonal
    return signs


class _Trials:
    """Tries moves from one point, at which nothing is special."""

    def __init__(self, problem: Independent, theta: np.ndarray) -> None:
        self.curve, random, p = problem.curve, np.random.default_rng(0), len(theta)
        self.lower, self.upper = problem.lower[0], problem.upper[0]
        if self.curve.pointwise:
            self.x, self.base = _draw_rows(problem, random), random.uniform(0.7, 1.4, p)
        else:
            self.x = np.asarray(problem.data.x[0], float)
            self.base = np.clip(theta * random.uniform(0.99, 1.01, p), self.lower, self.upper)
        self.linear, self.unit = np.array(self.curve.linear), np.eye(p)
        self.reference = self.values(self.base[None])[0]
        terms = [members(term.parameters) for term in terms_of(self.curve)] or [tuple(range(p))]
        self.terms = [term for term in terms if len(term) <= _MOST_PARAMETERS]
        self.matters = np.zeros(p, bool)
        tried = sorted(set().union(*self.terms))
        self.matters[tried] = ~self.is_same(self.base * (1 + 0.01 * self.unit[tried]))

    def values(self, thetas: np.ndarray) -> np.ndarray:
        """NaN for a user's own function outside the bounds, where it may not be called."""
        inside = ((thetas >= self.lower) & (thetas <= self.upper)).all(1) | (not self.curve.fragile)
        values = np.full((len(thetas), self.x.shape[-1]), np.nan)
        if inside.any():
            values[inside] = self.curve.values(self.x, thetas[inside])
        return values

    def is_same(self, thetas: np.ndarray) -> np.ndarray:
        rows = np.isfinite(self.reference)
        gaps = abs(self.values(thetas) - self.reference)[:, rows]
        return (gaps <= _SAME * abs(self.reference[rows]).max(initial=0)).all(1) & rows.any()

    def find_symmetries(self) -> Symmetries:
        tried = np.flatnonzero(self.matters)
        phases = tried[self.is_same(self.base + 2 * np.pi * self.unit[tried])].tolist()
        alike = [each for each in _group_terms(self.curve) if self.is_same(self._roll(each))[0]]
        pairs = {pair for term in self.terms for pair in combinations(term, 2)}
        swaps = [pair for pair in sorted(pairs) if self._can_swap(*pair)]
        return Symmetries(phases, list(self._find_flips(phases)), alike, swaps)

    def _roll(self, terms: np.ndarray) -> np.ndarray:
        rolled = self.base.copy()
        rolled[terms] = np.roll(self.base[terms], 1, 0)
        return rolled[None]

    def _find_flips(self, phases: list[int]) -> Iterator[Flip]:
        """A parameter may flip along with up to two that come later: the linear ones come last."""
        signed = [j for j in np.flatnonzero(self.matters).tolist() if j not in phases]
        order = sorted(signed, key=lambda j: self.linear[j])
        for position, j in enumerate(order):
            near = {k for term in self.terms if j in term for k in term}
            others = [k for k in order[position + 1 :] + phases if k in near][:_MOST_PARAMETERS]
            sizes = range(2 if graph_of(self.curve) is None else 3)
            groups = [[j, *rest] for size in sizes for rest in combinations(others, size)]
            turns = np.vstack([0 * self.base, np.pi * self.unit[[k for k in phases if k in near]]])
            signs = np.repeat([1 - 2 * self.unit[group].sum(0) for group in groups], len(turns), 0)
            shifts = np.tile(turns, (len(groups), 1))
            if len(found := np.flatnonzero(self.is_same(self.base * signs + shifts))):
                yield Flip(j, self.unit[j], np.diag(signs[found[0]]), shifts[found[0]])
            elif not self.linear[j] and 0 < self.linear.sum() <= _MOST_PARAMETERS:
                matrix = self._mix(j)
                if self.is_same(self.base[None] @ matrix)[0]:
                    yield Flip(j, self._choose_positive(j, matrix), matrix, turns[0])

    def _columns(self, theta: np.ndarray) -> np.ndarray:
        """(rows, linear parameters): the curve with each of them alone."""
        each = np.where(self.linear, self.unit[self.linear], theta)
        return np.nan_to_num(self.values(each), posinf=0, neginf=0).T

    def _mix(self, j: int) -> np.ndarray:
        """Negate parameter j, and mix the linear ones to make up for it, as in a sigmoid."""
        matrix = self.unit.copy()
        matrix[j, j] = -1
        mix = np.linalg.lstsq(self._columns(self.base @ matrix), self._columns(self.base))[0]
        matrix[np.ix_(self.linear, self.linear)] = mix.T.round().clip(-2, 2)
        return matrix

    def _choose_positive(self, j: int, matrix: np.ndarray) -> np.ndarray:
        """Parameter j, unless it is the slope of a sigmoid `low + (high - low) * rise(x)`.

        Then `high - low` is positive, and the slope's sign says whether the curve rises or falls.
        """
        traded = np.flatnonzero(self.linear & (np.diag(matrix) == 0))
        nodes = graph.nodes if (graph := graph_of(self.curve)) else []
        uses = [(node.op, *(parameters_in([arg]) for arg in node.args)) for node in nodes]
        is_width = any(use[0] == "div" and use[2] == 1 << j for use in uses)
        if len(traded) != 2 or is_width:
            return self.unit[j]
        step = self.unit[traded[0]] - self.unit[traded[1]]
        values = self.values(np.where(self.linear, step, self.base)[None])[0]
        is_rising = values[self.x[0].argmax()] > values[self.x[0].argmin()]
        high, low = traded.tolist() if is_rising else traded[::-1].tolist()
        has_span = ("sub", 1 << high, 1 << low) in uses
        return self.unit[high] - self.unit[low] if has_span else self.unit[j]

    def _can_swap(self, i: int, j: int) -> bool:
        """Whether they can trade places at the price of a scale, as two rates in series can."""
        if self.linear[[i, j]].any() or not self.matters[[i, j]].all():
            return False
        swapped = self._roll(np.array([i, j]))
        if not self._misfit(swapped) < _SAME:
            return False
        # A few smooth columns can match a wide peak wherever it is.
        return self._misfit(swapped * (1 + 0.01 * self.unit[i])) > _TELLING * _SAME

    def _misfit(self, thetas: np.ndarray) -> float:
        """Of the reference, by the best mixture of one theta's columns, relatively."""
        target = np.nan_to_num(self.reference, posinf=0, neginf=0)
        whole = np.nan_to_num(self.values(thetas), posinf=0, neginf=0).T
        span = np.c_[whole, self._columns(thetas[0])]
        left = target - span @ np.linalg.lstsq(span, target)[0]
        return abs(left).max() / abs(target).max()


def _draw_rows(problem: Independent, random: np.random.Generator) -> np.ndarray:
    """Values of x near 1. A last predictor that may number the outputs takes whole numbers too."""
    x = random.uniform(0.3, 2, (problem.data.x.shape[1], 24))
    if len(x) > 1:
        x[-1, ::2] = np.arange(12) % 6
    return x


def _group_terms(curve: Curve) -> list[np.ndarray]:
    """For each set of terms of one form, the parameters that they don't share."""

    def shape(node: Entry, met: list[int], seen: dict[Node, int]) -> float:
        if not isinstance(node, Node):
            return node
        if node not in seen:
            met += node.args if node.op == "theta" else []
            inputs = (shape(arg, met, seen) for arg in node.args if node.op != "theta")
            seen[node] = hash((node.op, *inputs))
        return seen[node]

    by_shape: dict[float, list[list[int]]] = {}
    for term in terms_of(curve):
        met: list[int] = []
        by_shape.setdefault(shape(term, met, {}), []).append(met)
    groups = [np.array(terms) for terms in by_shape.values() if len(terms) > 1]
    groups = [terms[:, terms[0] != terms[1]] for terms in groups]
    linear = np.array(curve.linear)
    return [terms[:, np.lexsort((terms[0], linear[terms[0]]))] for terms in groups if terms.size]
