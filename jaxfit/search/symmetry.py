"""Of the parameter values that give the very same curve, the ones that a person would write.

That means positive widths and amplitudes, phases within half a turn, and like terms in order.
"""

from itertools import combinations
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from jaxfit.problem.problem import Problem
from jaxfit.search.candidates import is_periodic
from jaxfit.solvers.assess import Outcome
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import Node

_MOST_PARAMETERS = 24


class Symmetries(NamedTuple):
    phases: list[int]  # unchanged by a whole turn
    flips: list[tuple[int, np.ndarray, np.ndarray]]  # `theta @ matrix + shifts` negates a parameter
    alike: list[np.ndarray]  # (terms, parameters) that can trade places, sorted by the first column


_FOUND: WeakKeyDictionary = WeakKeyDictionary()


def conventional(problem: Problem, theta: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Tidy each row of `theta`, where that moves no `given` parameter and breaks no bound."""
    found, (lower, upper) = _symmetries(problem), (problem.lower, problem.upper)

    def adopt(new: np.ndarray, wanted: Any = True) -> np.ndarray:
        new[:, found.phases] -= 2 * np.pi * np.round(new[:, found.phases] / (2 * np.pi))
        allowed = ((new >= lower) & (new <= upper) & ~(given & (new != theta))).all(1)
        return np.where((allowed & wanted)[:, None], new, theta)

    with np.errstate(all="ignore"):
        for j, matrix, shifts in found.flips:
            if (theta[:, j] < 0).any():
                theta = adopt(theta @ matrix + shifts, theta[:, j] < 0)
        for terms in found.alike:
            ordered = theta.copy()
            ordered[:, terms] = np.take_along_axis(
                theta[:, terms], theta[:, terms[:, :1]].argsort(1), 1
            )
            theta = adopt(ordered)
        return adopt(theta.copy()) if found.phases else theta


def with_signs_of_start(problem: Problem, outcome: Outcome, start: np.ndarray) -> Outcome:
    """Undo any crossing to a mirror image, such as a peak of negative width."""
    theta = outcome.theta
    if not np.count_nonzero(np.signbit(theta) != np.signbit(start)):
        return outcome
    signs, (lower, upper) = np.ones_like(theta), (problem.lower, problem.upper)
    for j, matrix, shifts in _symmetries(problem).flips:
        if not shifts.any() and np.count_nonzero(matrix) == np.count_nonzero(np.diag(matrix)):
            flipped = signs * np.diag(matrix)
            inside = ((flipped * theta >= lower) & (flipped * theta <= upper)).all(1)
            signs = np.where(
                (inside & (signs[:, j] * theta[:, j] * start[:, j] < 0))[:, None], flipped, signs
            )
    if outcome.factor is not None:
        by_column = np.c_[signs, np.ones(len(signs))][:, None]
        outcome = outcome.but(factor=outcome.factor * by_column)
    return outcome.but(theta=signs * theta)


def _symmetries(problem: Problem) -> Symmetries:
    curve = problem.curve
    if len(curve.linear) > _MOST_PARAMETERS or not curve.pointwise:
        return Symmetries([], [], [])
    if curve not in _FOUND:
        _FOUND[curve] = _discover(curve, *problem.data.x.shape[-2:])
    return _FOUND[curve]


def _discover(curve: Any, k: int, n: int) -> Symmetries:
    random, p = np.random.default_rng(0), len(curve.linear)
    x, base = random.uniform(0.3, 2, (k, 12 if curve.pointwise else n)), random.uniform(0.7, 1.4, p)
    reference, unit = curve.values(x, base), np.eye(p)

    def same(thetas: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return (abs(curve.values(x, thetas) - reference) <= 1e-11 * abs(reference).max()).all(
                -1
            )

    matters = ~same(base + 0.1 * unit)
    phases = (
        np.flatnonzero(matters & same(base + 2 * np.pi * unit)).tolist()
        if is_periodic(curve)
        else []
    )
    order = sorted(
        set(np.flatnonzero(matters).tolist()) - set(phases), key=lambda j: curve.linear[j]
    )
    flips = []
    shifts = np.pi * np.vstack([np.zeros(p), unit[phases]])
    for position, j in enumerate(order):
        others = order[position + 1 :] + phases
        groups = [
            [j, *rest]
            for size in range(3 if isinstance(curve, Graph) else 2)
            for rest in combinations(others, size)
        ]
        signs = np.repeat([1 - 2 * unit[group].sum(0) for group in groups], len(shifts), 0)
        moves = np.tile(shifts, (len(groups), 1))
        found = [(np.diag(signs[i]), moves[i]) for i in np.flatnonzero(same(base * signs + moves))]
        if not found and not curve.linear[j] and any(curve.linear):
            matrix = _mirror(curve, x, base, j)
            found = [(matrix, np.zeros(p))] if same((base @ matrix)[None])[0] else []
        flips += [(j, *move) for move in found[:1]]

    alike = []
    for terms in _like_terms(curve):
        swapped = base.copy()
        swapped[terms] = np.roll(base[terms], 1, 0)
        if same(swapped[None])[0]:
            alike.append(terms)
    return Symmetries(phases, flips, alike)


def _mirror(curve: Any, x: np.ndarray, base: np.ndarray, j: int) -> np.ndarray:
    """Negate parameter j, and mix the linear ones to make up for it, as a sigmoid's offset can."""
    linear, matrix = np.array(curve.linear), np.eye(len(base))
    each = np.where(linear, matrix[linear], base)
    matrix[j, j] = -1
    before, after = (
        np.nan_to_num(curve.values(x, t), posinf=0, neginf=0) for t in (each, each @ matrix)
    )
    matrix[np.ix_(linear, linear)] = np.linalg.lstsq(after.T, before.T)[0].T.round().clip(-2, 2)
    return matrix


def terms_of(curve: Any) -> list[Node]:
    """The terms of a model's outermost sum."""

    def split(node: Any) -> list[Node]:
        if not isinstance(node, Node):
            return []
        return (
            [term for arg in node.args for term in split(arg)]
            if node.op in ("add", "sub")
            else [node]
        )

    return split(curve.value) if isinstance(curve, Graph) else []


def _like_terms(curve: Any) -> list[np.ndarray]:
    def shape(node: Any, met: list[int], seen: dict) -> Any:
        if not isinstance(node, Node):
            return node
        if node not in seen:
            met += node.args if node.op == "theta" else []
            seen[node] = hash(
                (node.op, *(shape(arg, met, seen) for arg in node.args if node.op != "theta"))
            )
        return seen[node]

    by_shape: dict[Any, list[list[int]]] = {}
    for term in terms_of(curve):
        met: list[int] = []
        by_shape.setdefault(shape(term, met, {}), []).append(met)
    groups = [np.array(terms) for terms in by_shape.values() if len(terms) > 1 and terms[0]]
    groups = [terms[:, terms[0] != terms[1]] for terms in groups]
    return [
        terms[:, np.argsort([curve.linear[j] for j in terms[0]], kind="stable")]
        for terms in groups
        if terms.size
    ]
