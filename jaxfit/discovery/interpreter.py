"""Fits thousands of different forms side by side, with nothing compiled.

Each form is a lane. The nodes of all their trees are sorted by height and operation, so that one
NumPy call carries out an operation for every lane that has it at that height. The solvers can't
serve here, as their lanes share one curve.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxfit.discovery.forms import FUNCTIONS, Factor, Number, Product, Sum, is_free, product_of
from jaxfit.discovery.sample import WorkingData
from jaxfit.records import Lanes

_RIDGE = 1e-13  # keeps the normal equations of a redundant form solvable
_SETTLED = 1e-3  # variances that a step may still gain
_STAGES = ((3, 1), (4, 0.4), (7, 0.2), (20, 0.08))  # the steps, and the share that takes them
_CONTENDING = 1.1  # times the least rss, within which a lane always goes on
_VALUES = 1 << 16  # lanes times rows that are evaluated together, so that they stay in the cache


class _Instruction(NamedTuple):
    """The second operand b is a node, a free number or a fixed one. A slope also gets the value."""

    value: Callable[..., np.ndarray]
    by_a: Callable[..., Number]
    by_b: Callable[..., Number] | None = None
    takes_node: bool = False


def _unary(name: str) -> _Instruction:
    value, slope = FUNCTIONS[name]
    return _Instruction(lambda a, b: value(a), lambda a, b, v: slope(a, v))


_OPERATIONS = {
    "add": _Instruction(np.add, lambda a, b, v: 1.0, lambda a, b, v: 1.0, takes_node=True),
    "multiply": _Instruction(np.multiply, lambda a, b, v: b, lambda a, b, v: a, takes_node=True),
    "scale": _Instruction(np.multiply, lambda a, b, v: b, lambda a, b, v: a),
    "negate": _Instruction(lambda a, b: -a, lambda a, b, v: -1.0),
    "invert": _Instruction(lambda a, b: 1 / a, lambda a, b, v: -v * v),
    "square": _Instruction(lambda a, b: a * a, lambda a, b, v: 2 * a),
    "raise": _Instruction(np.power, lambda a, b, v: b * v / a),
    "power": _Instruction(np.power, lambda a, b, v: b * v / a, lambda a, b, v: v * np.log(a)),
    **{name: _unary(name) for name in FUNCTIONS if name},
}
_CODES, _BY_CODE = {name: i for i, name in enumerate(_OPERATIONS)}, list(_OPERATIONS.values())


@dataclass(frozen=True)
class Fitted(Lanes):
    """Each array is (lanes, groups, ...). Forms with fewer numbers are padded with zeros."""

    coefficients: np.ndarray  # of the form's own terms, in which it is linear
    theta: np.ndarray  # the numbers within those terms
    rss: np.ndarray
    lagged: np.ndarray  # the sum of the products of neighbouring residuals
    curvature: np.ndarray  # J'J and J'r for theta, with the coefficients eliminated
    gradient: np.ndarray

    def numbers(self, lane: int, form: Sum) -> list[np.ndarray]:
        """In the order of the form's text."""
        numbers, within = [], iter(self.theta[lane].T)
        for term, coefficient in zip(form, self.coefficients[lane].T, strict=False):
            numbers += [coefficient, *(next(within) for _ in term.free[1:])]
        return [number[:, None] for number in numbers]


class _Forest:
    """The trees of many forms. A node is its place in `nodes` or, if negative, a leaf of x."""

    def __init__(self, forms: Sequence[Sum], sample: WorkingData) -> None:
        self._sample, self._leaf_numbers = sample, {}
        self._leaves = [np.zeros_like(sample.y)]  # The first pads a form that has few terms.
        self._nodes: list[tuple[int, int, int, float, int]] = []  # height, code, a, b and lane
        width = max(max(sum(len(t.free) - 1 for t in form) for form in forms), 1)
        self.start = np.zeros((len(forms), len(sample.y), width))
        self.is_geometric = np.zeros((len(forms), 1, width), bool)
        self._owners = np.zeros((len(forms), 1, width), int)  # the term that each number is in
        self._roots = np.full((len(forms), max(map(len, forms))), -1)
        for self._lane, form in enumerate(forms):
            self._slot = 0
            for i, term in enumerate(form):
                self._owners[self._lane, 0, self._slot :] = i
                self._roots[self._lane, i] = self._product(term)
        self._table = np.array(self._nodes).reshape(-1, 5).T
        self._leaf_values = np.array(self._leaves[::-1])

    def _node(self, name: str, a: int, b: float = 0) -> int:
        height = self._nodes[a][0] if a >= 0 else 0
        if b >= 0 and _OPERATIONS[name].takes_node:
            height = max(height, self._nodes[int(b)][0])
        self._nodes.append((height + 1, _CODES[name], a, b, self._lane))
        return len(self._nodes) - 1

    def _number(self, number: Number, is_geometric: bool = False) -> int:
        self.start[self._lane, :, self._slot, None] = number
        self.is_geometric[self._lane, 0, self._slot] = is_geometric
        self._slot += 1
        return self._slot - 1

    def _leaf(self, factors: Sequence[Factor]) -> int:
        key = tuple([(factor.text, factor.is_divisor) for factor in factors])
        if key not in self._leaf_numbers:
            self._leaves.append(product_of(factors, self._sample.x))
            self._leaf_numbers[key] = -len(self._leaves)
        return self._leaf_numbers[key]

    def _product(self, term: Product) -> int:
        plain = [factor for factor in term.factors if not factor.free]
        nodes = [self._factor(factor) for factor in term.factors if factor.free]
        product = self._leaf(plain) if plain or not nodes else nodes.pop()
        for node in nodes:
            product = self._node("multiply", product, node)
        return product

    def _factor(self, factor: Factor) -> int:
        power = factor.power
        if len(factor.free) == is_free(power):
            node = self._leaf([factor.to(1.0)])
        else:
            node = self._sum(factor.inner)
            node = self._node(factor.kind, node) if factor.kind else node
        if isinstance(power, np.ndarray):
            return self._node("power", node, self._number(power))
        if abs(power) not in (1, 2):
            return self._node("raise", node, power)
        node = self._node("square", node) if abs(power) == 2 else node
        return self._node("invert", node) if power < 0 else node

    def _sum(self, terms: Sum) -> int:
        # Beside a rate or an exponent, a coefficient's valley is straight in its logarithm.
        is_geometric, nodes = not all(term.is_plain for term in terms), []
        for term in terms:
            if is_free(term.coefficient):
                slot = self._number(term.coefficient, is_geometric)
                nodes.append(self._node("scale", self._product(term), slot))
            else:
                node = self._product(term)
                nodes.append(node if term.coefficient > 0 else self._node("negate", node))
        total = nodes.pop(0)
        for node in nodes:
            total = self._node("add", total, node)
        return total

    def program(self, lanes: np.ndarray) -> Callable[[np.ndarray], Fitted]:
        """The function that fits these lanes' coefficients at a theta. The lanes ascend."""
        chosen = np.flatnonzero(np.isin(self._table[-1], lanes))
        chosen = chosen[np.lexsort(self._table[1::-1, chosen])]
        heights, codes, first, second, owner = self._table[:, chosen]
        n_leaves, lane_of = len(self._leaves), np.searchsorted(lanes, owner)
        row_of = np.arange(len(self._nodes) + n_leaves) - len(self._nodes) - n_leaves  # of `values`
        row_of[chosen] = np.arange(len(chosen))
        edges = np.flatnonzero(np.diff(heights * len(_CODES) + codes, prepend=-1, append=-1))
        steps = []
        for run in (slice(*pair) for pair in pairwise(edges)):
            operation, b = _BY_CODE[int(codes[run.start])], second[run]
            if operation.takes_node:
                b = row_of[b.astype(int)]
            elif operation.by_b:
                b = lane_of[run], slice(None), b.astype(int)
            else:
                b = b[:, None, None]
            steps.append((operation, run, row_of[first[run].astype(int)], b))
        roots, owners, sample = row_of[self._roots[lanes]], self._owners[lanes], self._sample
        values = np.empty((len(chosen) + n_leaves, *sample.y.shape))
        values[len(chosen) :], adjoints = self._leaf_values, np.empty_like(values)

        def fit_at(theta: np.ndarray) -> Fitted:
            operands = []
            for operation, run, a, b in steps:
                if operation.takes_node:
                    operands.append((values[a], values[b]))
                else:
                    number = theta[b][..., None] if operation.by_b else b
                    operands.append((values[a], number))
                values[run] = operation.value(*operands[-1])
            slopes = np.zeros((*theta.shape, sample.y.shape[-1]))
            adjoints[roots] = sample.weight
            for operation, run, a, b in reversed(steps):
                known = *operands.pop(), values[run]
                adjoints[a] = adjoints[run] * operation.by_a(*known)
                if operation.by_b:
                    into = adjoints if operation.takes_node else slopes
                    into[b] = adjoints[run] * operation.by_b(*known)
            slopes[np.isnan(slopes)] = 0  # as that of x**n by n is at x = 0
            basis = (values[roots] * sample.weight).swapaxes(1, 2)
            return _project(basis, slopes, owners, sample.y * sample.weight, theta)

        return fit_at


def _project(
    basis: np.ndarray, slopes: np.ndarray, owners: np.ndarray, y: np.ndarray, theta: np.ndarray
) -> Fitted:
    """Variable projection, with Kaufman's Jacobian (Golub and Pereyra, 1973; Kaufman, 1975)."""
    cross = basis @ slopes.mT
    solution = solve(basis @ basis.mT, np.concatenate([basis @ y[..., None], cross], -1))
    coefficients = solution[..., 0]
    residuals = y - (coefficients[..., None, :] @ basis)[..., 0, :]
    rss = np.fmin(np.vecdot(residuals, residuals), np.inf)
    lagged = np.vecdot(residuals[..., 1:], residuals[..., :-1])
    sizes = np.take_along_axis(coefficients, owners, -1)[..., None]
    curvature = (1 + _RIDGE) * (slopes @ slopes.mT) - cross.mT @ solution[..., 1:]
    gradient = sizes * (slopes @ residuals[..., None])
    return Fitted(coefficients, theta, rss, lagged, sizes * curvature * sizes.mT, gradient)


def solve(matrix: np.ndarray, right: np.ndarray, damping: Number = _RIDGE) -> np.ndarray:
    """Normal equations, scaled to a unit diagonal. An unknown with no sound column is zero."""
    diagonal = np.diagonal(matrix, 0, -2, -1)[..., None]
    scale = np.where(diagonal > 0, diagonal, np.inf) ** -0.5
    scaled = scale * matrix * scale.mT
    scaled[~(abs(scaled) < 2)] = 0
    ones = np.eye(matrix.shape[-1], dtype=bool)
    return scale * np.linalg.solve(np.where(ones, 1 + damping, scaled), scale * right)


def fit_forms(forms: Sequence[Sum], costs: np.ndarray, least: float, sample: WorkingData) -> Fitted:
    """From the numbers that they hold. Those far behind are given up, in stages.

    `costs` are those of their symbols, and `least` is the least rss of any earlier form.
    """
    forest, lanes = _Forest(forms, sample), np.arange(len(forms))
    theta, damping = forest.start, np.full((*forest.start.shape[:2], 1, 1), 1e-4)
    fitted, size = None, max(_VALUES // sample.y.size, 1)
    for n_steps, share in _STAGES:
        if fitted is not None:
            rss, theta = fitted.rss.sum(1), fitted.theta
            lanes = lanes[(damping[lanes] < np.inf).any((1, 2, 3)) & (rss[lanes] < np.inf)]
            lanes = lanes[(sample.rough_misfit(rss) + costs)[lanes].argsort(kind="stable")]
            contends = rss[lanes] < _CONTENDING * min(least, rss.min())
            lanes = np.union1d(lanes[: int(share * len(forms)) + 1], lanes[contends])
        parts = []
        for part in (lanes[i : i + size] for i in range(0, len(lanes), size)):
            fit_at, is_geometric = forest.program(part), forest.is_geometric[part]
            here = fit_at(theta[part]) if fitted is None else fitted.take(part)
            here, damping[part] = _descend(
                fit_at, here, damping[part], is_geometric, n_steps, sample
            )
            parts.append(here)
        if fitted is None:
            fitted = Fitted.joined(parts)
        elif parts:
            for name, array in vars(Fitted.joined(parts)).items():
                getattr(fitted, name)[lanes] = array
    assert fitted is not None
    return fitted


def _descend(
    fit_at: Callable[[np.ndarray], Fitted],
    here: Fitted,
    damping: np.ndarray,
    is_geometric: np.ndarray,
    n_steps: int,
    sample: WorkingData,
) -> tuple[Fitted, np.ndarray]:
    """Marquardt's steps (1963). The damping of a lane that has stopped is infinite."""
    for _ in range(n_steps):
        step = solve(here.curvature, here.gradient, damping)[..., 0]
        gain = np.vecdot(step, here.gradient[..., 0])
        damping[~(gain > _SETTLED * sample.variance(here.rss.sum(1))[:, None])] = np.inf
        if np.isinf(damping).all():
            break
        stretched = here.theta * np.exp(step / here.theta)
        trial = fit_at(np.where(is_geometric, stretched, here.theta + step))
        is_better = trial.rss < here.rss
        for name, array in vars(trial).items():
            getattr(here, name)[is_better] = array[is_better]
        is_better = is_better[..., None, None]
        damping = np.where(is_better, damping / 10 + _RIDGE, np.maximum(damping * 10, 1e-3))
    return here, damping
