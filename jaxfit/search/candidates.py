"""Candidate starts, from the data's own scales and from how the model uses each parameter.

A model is read from the top down. Each function asks for an argument that suits it: `exp` for one
that changes by about 1 across a feature of the data, `sin` for one that turns at a frequency seen
in it, a sum for terms of like size. The request travels down until a parameter can meet it. So
candidates have the right units, whatever the parameters are called or however they are combined.
"""

from enum import Enum, auto

import numpy as np
from numpy.random import Generator

from jaxfit.problem.problem import Independent
from jaxfit.search import structure
from jaxfit.search.structure import (
    INVERSES,
    WAVES,
    Numbers,
    bits_of,
    invert,
    members,
    parameters_in,
)
from jaxfit.search.survey import Coverage
from jaxfit.tracing.nodes import Entry, Node, in_numpy, on_x

# No reading of a model is right for all. These shares of the candidates take another.
_OTHER_SIZE = 0.2  # an expression's level is taken for its change, or the reverse
_OTHER_SHIFT = 0.1  # a sum is made to cross zero where it needn't, or not to where it should
_POLE_OUTSIDE = 0.4  # a sum that keeps its sign comes close to zero, just past an end of the data
_NEGATIVE = 0.3  # a parameter whose sign is open is negative
_WILD = 0.04  # a parameter's part in the model is ignored
_SPREADS = np.array([0.4, 1, 2])  # of the logarithm of a size, about the one that was asked for
_POLE_DISTANCES = (-2.5, 0.7)  # powers of ten, in ranges of the sum
_ANY_SIZE = (-4, 4)  # powers of ten, where nothing suggests a size
_ZERO = 1e-3  # of its value one width away; an expression this small has its zero at the anchor
_SECANT_STEPS = 3
_TYPICAL = 24  # candidates; enough that in one of them every part of a model shows

_STEPS = {"exp", "exp2", "expm1", "tanh", "sinh", "cosh", "logistic", "erf", "erfc", "erfcx"}
_STEPS |= {"sign", "atan", "asinh", "faddeeva_real_part", "faddeeva_imag_part"}
_SUMS = {"add", "sub", "max", "min", "lt", "le", "gt", "ge", "eq", "ne", "atan2"}
_POWERS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3, "abs": 1.0}


class Need(Enum):
    """What an expression is wanted for."""

    LEVEL = auto()  # to have a given size
    POSITIVE = auto()  # the same, and to keep one sign: a denominator or a logarithm's argument
    CHANGE = auto()  # to change by a given amount, near a point where it is about zero
    WAVE = auto()  # to change by a given amount across the whole range


@np.errstate(all="ignore")
def draw_candidates(
    problem: Independent, survey: Coverage, known: np.ndarray, random: Generator, count: int
) -> np.ndarray:
    """Starts of shape (lanes, count, p). `known` is (lanes, p), and NaN where a value is wanted."""
    sampler = _Sampler(problem, survey, known, random, count)
    if (graph := structure.graph_of(problem.curve)) is not None:
        sampler.settle(graph.value, survey.height, Need.LEVEL, top=True)
    for j in members(sampler.open):
        sampler.assign(j, sampler.draw_blind())
    return np.stack(np.broadcast_arrays(sampler.x[0, 0], *sampler.theta)[1:], -1)


def draw_typical(problem: Independent, theta: np.ndarray) -> np.ndarray:
    """Some parameter vectors, (count, p), that suit one lane's data. `theta` has the fixed ones."""
    data = problem.on_host().data
    height = abs(problem.likelihood.decode(data.y[data.live()])).max(initial=0) or 1.0
    known = np.where(problem.free, np.nan, theta)
    return draw_candidates(
        problem, Coverage(data, height), known, np.random.default_rng(0), _TYPICAL
    )[0]


class _Sampler:
    def __init__(
        self,
        problem: Independent,
        survey: Coverage,
        known: np.ndarray,
        random: Generator,
        count: int,
    ) -> None:
        self.survey, self.random, self.count = survey, random, count
        self.theta = list(known.T[..., None])
        self.lower, self.upper = problem.lower.T[..., None], problem.upper.T[..., None]
        self.open, self.linear = bits_of(np.isnan(known).any(0)), bits_of(problem.curve.linear)
        self.periodic = structure.is_periodic(problem.curve)
        self.fractions = structure.fractions(problem.curve)
        self.look_elsewhere()

    def look_elsewhere(self) -> None:
        self.x = self.survey.probes(self.random, self.count)
        self.values: dict[Node, np.ndarray] = {}

    def value(self, node: Entry) -> Numbers:
        """At each probe. All its parameters must have been assigned."""
        if not isinstance(node, Node):
            return np.float64(node)
        if node.op in ("x", "theta"):
            return (self.x if node.op == "x" else self.theta)[node.args[0]]
        if node not in self.values:
            self.values[node] = in_numpy(node, *map(self.value, node.args))
        return self.values[node]

    def size(self, node: Entry, need: Need) -> Numbers:
        if not on_x(node):
            return abs(self.value(node))
        anchor, beside, low, high = self.value(node) + 0 * self.x[0]
        if need is Need.WAVE:
            return abs(high - low)
        level = np.where(abs(anchor) > _ZERO * abs(beside), abs(anchor), abs(beside))
        change = np.where(np.isfinite(beside - anchor), abs(beside - anchor), abs(beside))
        return np.where(self.chance(_OTHER_SIZE) == (need is Need.CHANGE), level, change)

    def is_open(self, node: Entry) -> bool:
        return isinstance(node, Node) and bool(node.parameters & self.open)

    def settle(
        self, node: Entry, size: Numbers, need: Need, top: bool = False, level: Numbers = 0.0
    ) -> None:
        """Assign the open parameters under `node`.

        With `top`, only sums and factors stand between it and y. `level` is where it should cross.
        """
        if not isinstance(node, Node) or not self.is_open(node):
            return
        op, args = node.op, node.args
        if not node.on_x:
            self.aim(node, size * self.jitter(), signed=False)
        elif op in _SUMS:
            was_open = self.open & node.parameters & ~self.linear
            self._settle_sum(node, size, need, top, level)
            is_shifted = any(not on_x(arg) and was_open & parameters_in([arg]) for arg in args)
            if need is Need.CHANGE and op in ("add", "sub") and was_open and not is_shifted:
                self._balance(node, members(was_open)[-1])
        elif op in ("mul", "div"):
            self._settle_product(node, size, need, top)
        elif op in WAVES:
            turns = (
                2 * np.pi * self.survey.cycles(self.random, self.count, _find_predictor(args[-1]))
            )
            self.settle(args[-1], turns, Need.WAVE, level=self.uniform(-np.pi, np.pi))
        elif op in _STEPS:
            self.settle(args[0], 1.0, Need.CHANGE, level=np.log(size) if op == "exp" and top else 0)
            if not on_x(args[-1]):  # Faddeeva's function blows up if its second is negative.
                self.aim(args[-1], self.jitter(), signed=True)
        elif op in ("pow", "integer_pow", *_POWERS):
            self._settle_power(node, size, need)
        elif op == "neg":
            self.settle(args[0], size, need, top, -level)
        elif op == "select_n":  # Its branches say more of a parameter than its condition does.
            for arg in (*args[1:], args[0]):
                self.settle(arg, size, need, top, level)
        for arg in args:  # any other function, and any argument that is left
            self.settle(arg, 1.0, Need.POSITIVE)

    def _settle_sum(self, node: Node, size: Numbers, need: Need, top: bool, level: Numbers) -> None:
        first, second = sorted(node.args, key=lambda arg: (not on_x(arg), self.is_open(arg)))
        if not on_x(second) and not self.is_open(second):
            first, second = second, first
        adds, changes = node.op in ("add", "sub"), need in (Need.CHANGE, Need.WAVE)
        if not adds and not on_x(first):  # max(u, 0) bends where u crosses that number
            return self.settle(second, 1.0, Need.CHANGE)
        self.settle(first, size, need, top and adds)
        if not self.is_open(second):
            return None
        if top and adds:
            if on_x(first) and on_x(second) and first.parameters & ~self.linear:
                self.look_elsewhere()
            return self.settle(second, size, need, top)
        if on_x(second):
            like = size if changes else self.size(first, need)
            return self.settle(second, np.where(like > 0, like, 1), need, level=level)
        sign = 1 if node.op == "add" else -1
        level = -level if sign < 0 and node.args[0] is not first else level
        shift = self._shift(first, level, need, crosses=changes or not adds, keeps_off=sign < 0)
        return self.aim(second, sign * shift, signed=True)

    def _balance(self, node: Node, j: int) -> None:
        """Rescale parameter j until a sum's two terms cancel at the anchor, as in `x/f - 1`.

        Far from the origin, no other value lets such a sum change much. The logarithm of the terms'
        ratio is nearly linear in that of the parameter, so the secant method needs few steps.
        """

        def imbalance(theta: np.ndarray) -> np.ndarray:
            self.theta[j], self.values = theta, {}
            first, second = (self.value(arg) + 0 * self.x[0] for arg in node.args)
            return np.log(first[0] / second[0] * (1 if node.op == "sub" else -1))

        drawn, (_, _, low, high) = self.theta[j], self.x[_find_predictor(node)]
        is_meant = (high - low < abs(high + low) / 2) & ~self.chance(_OTHER_SHIFT)
        if not is_meant.any():
            return
        theta = np.where(np.isnan(imbalance(drawn)), -drawn, drawn)
        for _ in range(_SECANT_STEPS):
            here, there = imbalance(theta), imbalance(2 * theta)
            theta = theta * 2 ** (here / (here - there))
        is_allowed = np.isfinite(theta) & (theta >= self.lower[j]) & (theta <= self.upper[j])
        self.theta[j], self.values = np.where(is_meant & is_allowed, theta, drawn), {}

    def _shift(
        self, node: Node, level: Numbers, need: Need, crosses: bool, keeps_off: bool
    ) -> np.ndarray:
        """A constant to add to `node`: to cross `level`, to stay off zero, or to be like it."""
        anchor, _, low, high = self.value(node) + 0 * self.x[0]
        alike = self.size(node, Need.LEVEL) * self.jitter() * np.where(low + high < 0, -1, 1)
        gap = abs(high - low) * 10 ** self.uniform(*_POLE_DISTANCES)
        below, above = -np.maximum(low, high) - gap, gap - np.minimum(low, high)
        outside = np.where(self.chance(_NEGATIVE), below, above)
        # One that another parameter has already made cross there needs something else.
        is_idle = (anchor == level) & (need is Need.POSITIVE or bool(node.parameters))
        crossing = (crosses ^ self.chance(_OTHER_SHIFT)) & ~is_idle
        stays_off = self.chance(_POLE_OUTSIDE) & ~(is_idle & crosses) | (keeps_off & ~is_idle)
        return np.where(crossing, level - anchor, np.where(stays_off, outside, alike))

    def _settle_product(self, node: Node, size: Numbers, need: Need, top: bool) -> None:
        """The factor that is best able to set the size goes last, and makes up for the others."""
        factors = _split_factors(node)

        def rank(factor: tuple[Entry, int]) -> tuple[int, bool]:
            varying = (each for each, _ in factors if each is not factor[0] and on_x(each))
            return self._reach(factor[0], self.open & ~parameters_in(varying)), not on_x(factor[0])

        def need_of(factor: Entry, power: int) -> Need:
            return Need.POSITIVE if power < 0 and on_x(factor) else need

        *others, (last, last_power) = sorted(factors, key=rank)
        for factor, power in sorted(others, key=lambda each: not on_x(each[0])):
            if self.is_open(factor) and not on_x(factor):
                self.aim(factor, self.draw_blind(), signed=False)
            self.settle(factor, 1.0, need_of(factor, power))
            size = size / self.size(factor, need_of(factor, power)) ** power
        size = np.where(np.isfinite(size) & (size > 0), size, 1) ** last_power
        if need is Need.WAVE and not on_x(last):
            self.aim(last, size, signed=False)  # A frequency must be just so.
        self.settle(last, size, need_of(last, last_power), top and last_power > 0)

    def _settle_power(self, node: Node, size: Numbers, need: Need) -> None:
        base, exponent = node.args if len(node.args) == 2 else (node.args[0], _POWERS[node.op])
        if not on_x(base):
            if self.is_open(base):
                self.settle(exponent, 1.0, Need.CHANGE)
                rate = self.sign() * self.jitter() / self.size(exponent, Need.CHANGE)
                self.aim(base, np.exp(rate), signed=True)
            self.settle(exponent, 1 / abs(np.log(abs(self.value(base)))), Need.CHANGE)
        elif isinstance(exponent, Node):
            self.settle(base, 1.0, Need.POSITIVE)
            self.settle(exponent, 1.0, Need.LEVEL)
        else:
            folds = (node.op == "abs" or exponent % 2 == 0) and base.op != "div"
            need = Need.CHANGE if folds else need if exponent >= 1 else Need.POSITIVE
            self.settle(base, size ** (1 / exponent), need)

    def _reach(self, node: Entry, among: int) -> int:
        """How freely these parameters can scale `node`: 0 if not at all, and 3 if linearly."""
        if not isinstance(node, Node) or not node.parameters & among:
            return 0
        if not node.on_x:
            return 3 if node.parameters & among & self.linear else 2
        reaches = [self._reach(arg, among) for arg in node.args]
        if node.op in ("mul", "div", "neg", "integer_pow", *_POWERS):
            return max(reaches)
        return min(reaches) if node.op in ("add", "sub") else int(node.op == "exp")

    def aim(self, node: Entry, target: Numbers, signed: bool) -> None:
        """Make an expression of parameters equal `target` or, if not `signed`, be of that size."""
        if not isinstance(node, Node) or not self.is_open(node):
            return
        op, args, adds = node.op, node.args, node.op in ("add", "sub")
        if op == "theta":
            self.assign(args[0], target if signed else abs(target) * self.sign())
        elif adds or op in ("mul", "div", "pow", "integer_pow"):
            other, last = sorted(range(2), key=lambda i: self._reach(args[i], self.open))
            self.aim(args[other], (target if adds else 1) * self.jitter(), signed=False)
            exact = signed or adds or (op == "pow" and last == 1)
            self.aim(args[last], invert(op, last, target, self.value(args[other])), exact)
        elif op in _POWERS:
            self.aim(args[0], abs(target) ** (1 / _POWERS[op]), signed=op != "abs")
        elif op in INVERSES:
            argument = INVERSES[op](abs(target) if op == "exp" else target)
            self.aim(args[0], argument, signed or op != "neg")
        elif op in ("select_n", "max", "min"):  # The other branch is often a guard, in like units.
            self.aim(args[-2] if self.is_open(args[-2]) else args[-1], target, signed=True)
            for j in members(self.open & node.parameters):
                self.assign(j, target * self.jitter())
        for j in members(self.open & node.parameters):  # A comparison tells nothing of units.
            self.assign(j, self.draw_blind() if op in _SUMS else self.jitter() * self.sign())

    def assign(self, j: int, value: Numbers) -> None:
        lower, upper = self.lower[j], self.upper[j]
        value = np.where(np.isfinite(value), value, self.jitter())
        if self.fractions >> j & 1:
            value = np.where(self.chance(_OTHER_SIZE), value, self.uniform(0, 1))
        if not self.linear >> j & 1:
            value = np.where(self.chance(_WILD), self.draw_blind(), value)
        # Drawn whether or not they are needed, so that no lane changes another's numbers.
        share, by_ratio = self.uniform(0.01, 0.99), self.chance(0.5)
        if np.isfinite(lower).any() or np.isfinite(upper).any():
            geometric = lower * (upper / lower) ** share
            between = np.where((lower > 0) & by_ratio, geometric, lower + share * (upper - lower))
            mirrored = np.where(value < lower, 2 * lower - value, 2 * upper - value)
            inside = np.where((mirrored >= lower) & (mirrored <= upper), mirrored, between)
            value = np.where((value < lower) | (value > upper), inside, value)
        self.theta[j] = np.where(np.isnan(self.theta[j]), value, self.theta[j])
        self.open &= ~(1 << j)

    def draw_blind(self) -> np.ndarray:
        """Values for a parameter whose part in the model is unknown."""
        anchor, beside, low, high = self.x[self.random.integers(len(self.x))]
        cycles = self.survey.cycles(self.random, self.count) if self.periodic else 1
        width, frequency = abs(beside - anchor), cycles / (high - low)
        likely = [self.jitter(), anchor, width, 1 / width]
        rare = [frequency, 2 * np.pi * frequency, self.survey.height * self.jitter()]
        pool = [*likely, *likely, *rare, 10 ** self.uniform(*_ANY_SIZE)]
        pool = np.broadcast_arrays(*pool)
        chosen, value = self.random.integers(len(pool), size=self.count), np.empty(pool[0].shape)
        for i, each in enumerate(pool):
            value[:, chosen == i] = each[:, chosen == i]
        return np.where(np.isfinite(value), value, 1) * self.sign(_NEGATIVE / 2)

    def uniform(self, low: float, high: float) -> np.ndarray:
        return self.random.uniform(low, high, self.count)

    def chance(self, probability: Numbers) -> np.ndarray:
        return self.random.random(self.count) < probability

    def jitter(self) -> np.ndarray:
        return self.random.lognormal(0, _SPREADS[self.random.integers(3, size=self.count)])

    def sign(self, negative: float = _NEGATIVE) -> np.ndarray:
        return np.where(self.chance(negative), -1, 1)


def _split_factors(node: Entry, power: int = 1) -> list[tuple[Entry, int]]:
    """A product's factors, each with its power of 1 or -1. What is constant in x stays whole."""
    if not isinstance(node, Node) or not node.on_x or node.op not in ("mul", "div"):
        return [(node, power)]
    first, second = node.args
    sign = 1 if node.op == "mul" else -1
    return _split_factors(first, power) + _split_factors(second, sign * power)


def _find_predictor(node: Node) -> int:
    """The first that it reads."""
    while node.op != "x":
        node = next(filter(on_x, node.args))
    return node.args[0]
