"""The atoms that forms are built from: functions of functions of x, on grids that suit the data.

A family is one product of factors, and its atoms are that product at each point of a grid of its
free numbers. Every grid comes from the values that the function is applied to, so it has no units.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np

from jaxfit.discovery.forms import BRACKET, PREDICTORS, Factor, Product, multiply, product_of
from jaxfit.discovery.length import cost_of
from jaxfit.discovery.sample import WorkingData

_POWERS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 3.0, -3.0, 1.5, -1.5, 4.0)
_EXPONENTS = np.r_[0.1:1:0.15, 1.15:3:0.3, 3.4, 4.2, 5, 6, 8, 12]
_FEW_ZEROS = 0.3  # the share of rows at x = 0 that a screen can do without
_MOST_MONOMIALS = 110
_MIXED_ARGUMENTS = 10  # the simplest monomials in several predictors, to apply functions to
# Points of a grid: for a function of x, one of a plain argument, and each of two numbers.
_FINEST, _FINE, _COARSE = 26, 12, 7

Family = tuple[Factor, ...]


def cost_of_term(factors: Family) -> float:
    """What a term adds to a sum, at the top of a form."""
    return cost_of(f"x1 + #{Product(1.0, factors).shape}") - cost_of("x1")


class Atlas:
    """`atoms` is (groups, rows, atoms), in which each of the `families` has a run."""

    def __init__(self, sample: WorkingData) -> None:
        x = sample.x.reshape(len(sample.x), 1, -1)
        # A form such as x/(a + x) is built from atoms that are infinite where it isn't.
        is_edge = (x >= 0).all(-1, keepdims=True) & ((x == 0).mean(-1, keepdims=True) < _FEW_ZEROS)
        self.on_axis = ((sample.x == 0) & is_edge).any(0)
        off_axis = ~self.on_axis.ravel()
        self.families: list[Family] = []
        self.runs: list[slice] = []
        columns, is_finite, end = [], [], 0
        for family in _families(x[..., off_axis], sample.y.shape[-1]):
            values = product_of(family, x)
            sizes = abs(values[:, off_axis]).max(-1)
            if (sound := (sizes > 1e-150) & (sizes < 1e150)).any():
                self.families.append(tuple(_at(factor, sound) for factor in family))
                self.runs.append(slice(end, end := end + sound.sum()))
                columns.append(np.nan_to_num(values[sound], posinf=0, neginf=0))
                is_finite.append(np.isfinite(values[sound]).all(-1).any())
        self.atoms = np.concatenate(columns).T.reshape(*sample.y.shape, -1)
        self.squares = self.atoms**2
        self.is_finite = np.array(is_finite)
        self.costs = np.array([cost_of_term(family) for family in self.families])
        self.n_constants = np.array(
            [1 + len(Product(1.0, family).free) for family in self.families]
        )

    def atom(self, family: int, points: np.ndarray) -> Family:
        """At a point of its grid for each group."""
        return tuple(_at(factor, points) for factor in self.families[family])


def _at(factor: Factor, points: np.ndarray) -> Factor:
    return factor.filled(number[points] for number in factor.free)


def _families(x: np.ndarray, n_rows: int) -> Iterator[Family]:
    names = PREDICTORS[: len(x)]
    monomials = [
        multiply(1.0, map(Factor, names, [()] * len(x), powers)).factors
        for powers in product(_POWERS, repeat=len(x))
    ]
    monomials = sorted(monomials, key=cost_of_term)[:_MOST_MONOMIALS]
    yield from monomials
    for mixed in [monomial for monomial in monomials if len(monomial) > 1][:_MIXED_ARGUMENTS]:
        yield from _functions_of(mixed, x)
    for name in names:
        own = (Factor(name),)
        log = Factor("log", (Product(1.0, own),))
        yield from ((log.to(power),) for power in (1.0, 2.0, 3.0, -1.0))
        yield from ((Factor(other), log) for other in names)
        yield (Factor(name, (), np.r_[_EXPONENTS, -_EXPONENTS][:, None]),)
        for argument in (*(Factor(name, (), power) for power in (1.0, 2.0, -1.0, 0.5)), log):
            yield from _functions_of((argument,), x)
        for argument in _shaped_arguments(own, (log,), x):
            yield from _functions_of(argument, x)
        yield from _waves(own, x, min(n_rows, len(np.unique(product_of(own, x)))) / 2 / len(x))
        for argument in (Factor(name, (), 2.0), log):
            yield from _waves((argument,), x, 6)


def _shaped_arguments(own: Family, log: Family, x: np.ndarray) -> Iterator[Family]:
    """A power, an exponential and the distance from a centre, each with one free number."""
    yield (own[0].to(np.r_[_EXPONENTS[1::2], -_EXPONENTS[1:12:3]][:, None]),)
    yield (Factor("exp", (Product(_rates(product_of(own, x), _COARSE).T, own),)),)
    for argument, count in ((own, 24), (log, 10)):
        centres = np.quantile(product_of(argument, x), np.linspace(0, 1, count))[:, None]
        yield (Factor(BRACKET, (Product(-centres), Product(1.0, argument)), 2.0),)


def _functions_of(argument: Family, x: np.ndarray) -> Iterator[Family]:
    """Each function, over a grid of one new number for each point of the argument's own grid."""
    u, is_plain = product_of(argument, x), Product(1.0, argument).is_plain
    if not np.isfinite(u).all(-1).any():
        return
    count = (
        _COARSE if not is_plain else _FINEST if Product(1.0, argument).text in PREDICTORS else _FINE
    )

    def spread(grid: np.ndarray) -> tuple[np.ndarray, Family]:
        points = np.arange(len(grid)).repeat(grid.shape[1])
        return grid.reshape(-1, 1), tuple(_at(factor, points) for factor in argument)

    def shifted(offsets: np.ndarray, power: float, sign: float = 1.0) -> Family:
        offset, factors = spread(offsets)
        return (Factor(BRACKET, (Product(offset), Product(sign, factors)), power),)

    rates, (under, over) = _rates(u, count), _offsets(u, count + 2)
    crossings = -np.quantile(u, np.linspace(0.02, 0.98, count + 4), axis=-1).T
    exponential = (Factor("exp", (Product(*spread(rates)),)),)
    outside = np.hstack([under, -over[:, ::2]])
    yield exponential
    yield shifted(outside, -1.0)
    yield (Factor("log", (Product(1.0), Product(*spread(1 / outside)))),)
    if argument[0].kind != BRACKET:
        yield shifted(np.hstack([crossings, outside[:, ::3]]), 2.0)
    rise = (Product(1.0), Product(-1.0, (Factor("exp", (Product(*spread(rates[:, :count])),)),)))
    if is_plain or not argument[0].inner:
        yield (Factor(BRACKET, rise),)
    if is_plain:
        yield shifted(np.hstack([crossings, outside]), 1.0)
        yield from (shifted(under, power) for power in (0.5, -0.5, -2.0))
        yield from (shifted(over, power, -1.0) for power in (0.5, -0.5))
        yield (Factor(BRACKET, (Product(1.0), Product(-1.0, exponential)), -1.0),)
        yield (Factor("log", shifted(under, 1.0)[0].inner),)
        yield (Factor("log", rise),)
        yield (Factor("tanh", (Product(*spread(-rates[:, :count])),)),)


def _scales(u: np.ndarray) -> tuple[np.ndarray, ...]:
    """The least and most of each row of u, and the width of the few values at either end."""
    least, low, high, most = np.quantile(u, [0, 0.07, 0.93, 1], axis=-1)
    span = most - least
    return least, most, *(np.where(gap > 0, gap, span / 20) for gap in (low - least, most - high))


def _rates(u: np.ndarray, count: int) -> np.ndarray:
    """Values of b, for which exp(b*u) falls and then rises, from barely to within a few rows."""
    least, most, low, high = _scales(u)
    ends = (_geometric(0.3 / (most - least), 2 / gap, count) for gap in (low, high))
    return np.hstack([-next(ends), next(ends)])


def _offsets(u: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Values of c for which c + u is positive, and those for which c - u is."""
    least, most, low, high = _scales(u)
    below, above = (_geometric(gap / 3, 4 * (most - least), count) for gap in (low, high))
    return below - least[:, None], above + most[:, None]


def _geometric(first: np.ndarray, last: np.ndarray, count: int) -> np.ndarray:
    return first[:, None] * (last / first)[:, None] ** np.linspace(0, 1, count)


def _waves(argument: Family, x: np.ndarray, most_cycles: float) -> Iterator[Family]:
    """Frequencies a quarter of a cycle apart over the data, each at four phases."""
    u = product_of(argument, x)
    cycles, phases = np.meshgrid(np.arange(0.5, most_cycles, 0.25), np.arange(4) * np.pi / 4)
    frequencies = 2 * np.pi * cycles.reshape(-1, 1) / np.ptp(u)
    phase = Product(phases.reshape(-1, 1) - frequencies * u.mean())
    yield (Factor("sin", (phase, Product(frequencies, argument))),)
