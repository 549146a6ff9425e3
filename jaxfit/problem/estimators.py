"""Estimating the noise's own parameters for a given curve, by Fisher scoring.

Each estimator needs only a few sums over the rows. So curves that share a parameter add up their
sums, and a kernel can make them in its own pass.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeAlias

import numpy as np

from jaxfit.problem import whitening
from jaxfit.problem.data import Data
from jaxfit.records import A

if TYPE_CHECKING:
    from jaxfit.problem.likelihoods import Likelihood

Noise: TypeAlias = Mapping[str, np.ndarray]  # estimated properties by name, each with its lanes
Part: TypeAlias = tuple[Data[np.ndarray], np.ndarray]  # some curves' data and fitted values

_MOST_STEPS = 8  # for one curve; the fit then has its turn
_SETTLED = 1e-4  # of an estimate's standard error
_MOST_STRETCH = 3  # of a step by its secant; more shows that the score is far from linear


class Step(NamedTuple):
    value: np.ndarray
    error: np.ndarray  # roughly its standard error


class Estimator:
    """Of one parameter."""

    name: ClassVar[str]
    start: ClassVar[float]
    n_sums: ClassVar[int]  # that a kernel makes for it
    lower: ClassVar[float] = 0
    upper: ClassVar[float] = math.inf
    unit: ClassVar[float] = 0  # a size beside which a change is small, even at zero

    def measure(
        self, likelihood: "Likelihood", data: Data[np.ndarray], fitted: np.ndarray, noise: Noise
    ) -> Sequence[np.ndarray]:
        """Each row's part in the sums. `noise` has every estimate so far."""
        raise NotImplementedError

    def update(self, sums: Sequence[np.ndarray], value: np.ndarray) -> Step:
        """From the sums at this value."""
        raise NotImplementedError

    def extrapolate(
        self, value: np.ndarray, step: np.ndarray, last_value: np.ndarray, last_step: np.ndarray
    ) -> np.ndarray:
        """Where the secant through two steps says that they vanish, if it can be trusted."""
        stretch = (value - last_value) / (last_step - step)
        aim = value + stretch * step
        is_trusted = (stretch > 0) & (stretch < _MOST_STRETCH)
        is_trusted &= (aim > self.lower) & (aim < self.upper) & (value + step > self.lower)
        return np.where(is_trusted, aim, value + step)


@np.errstate(all="ignore")
def estimate(
    likelihood: "Likelihood", parts: Sequence[Part], before: Noise, is_pooled: bool = False
) -> dict[str, np.ndarray]:
    """For each lane of one part, or else for all the curves together. `before` has any starts."""
    estimators, lanes = likelihood.estimators, 1 if is_pooled else len(parts[0][1])
    noise = {each.name: np.full(lanes, float(each.start)) for each in estimators} | dict(before)
    last = dict.fromkeys(noise, (np.full(1, np.nan),) * 2)

    def add_up(estimator: Estimator, data: Data[np.ndarray], fitted: np.ndarray) -> np.ndarray:
        live, by_row = data.live(), estimator.measure(likelihood, data, fitted, noise)
        counted = True if live.all() else live
        sums = np.array([np.broadcast_to(a, fitted.shape).sum(-1, where=counted) for a in by_row])
        return sums.sum(-1, keepdims=True) if is_pooled else sums

    # A robust loss clips the residuals at a scale that must follow each step.
    is_moving = np.ones(lanes, bool)
    for _ in range(1 if likelihood.loss else _MOST_STEPS):
        is_far = np.zeros(lanes, bool)
        for estimator in estimators:
            name, value = estimator.name, noise[estimator.name]
            sums = np.sum([add_up(estimator, *part) for part in parts], 0)
            new, error = estimator.update(sums, value)
            step = np.where(np.isfinite(new) & is_moving, new - value, 0)
            noise[name], last[name] = estimator.extrapolate(value, step, *last[name]), (value, step)
            is_far |= abs(step) > _SETTLED * error
        if not (is_moving := is_far).any():
            break
    return {each.name: noise[each.name] for each in estimators}


class Autocorrelation(Estimator):
    """rho of AR(1) noise, by its exact likelihood (Beach and MacKinnon, 1978).

    It minimises n log(sum of e**2) + sum of log(1 - phi**2), for the e and phi of `whitening`.
    """

    name, start, lower, upper, unit = "rho", 0, -0.9999, 0.9999, 1
    n_sums = 5

    def measure(
        self, likelihood: "Likelihood", data: Data[np.ndarray], fitted: np.ndarray, noise: Noise
    ) -> Sequence[np.ndarray]:
        held, data = likelihood.hold(data, fitted, noise)
        residuals = np.where(data.live(), held.clip_outliers(data, fitted), 0)
        previous, gaps = whitening.find_neighbours(data)
        before = np.take_along_axis(residuals, previous, -1)
        rho = noise[self.name][:, None]
        lower_power = (gaps > 0) * rho ** np.maximum(gaps - 1, 0) if gaps.max() > 1 else gaps
        return self.score(residuals, before, rho * lower_power, gaps * lower_power)

    @staticmethod
    def score(residual: A, before: A, phi: A, slope: A) -> tuple[A, ...]:
        """`slope` is that of phi by rho."""
        inflation, innovation = 1 / (1 - phi * phi), residual - phi * before
        square, pull = innovation**2 * inflation, slope * inflation
        change = pull * (phi * square - innovation * before)  # half the slope of the square
        return phi * 0 + 1, square, change, phi * pull, slope * pull * before**2

    def update(self, sums: Sequence[np.ndarray], value: np.ndarray) -> Step:
        rows, squares, change, of_determinant, lagged = sums
        of_first_row = (1 + value**2) / (1 - value**2) ** 2
        information = rows * lagged / squares + of_first_row
        aim = value + (of_determinant - rows * change / squares) / information
        inside = np.clip(aim, value - 0.9 * (1 + value), value + 0.9 * (1 - value))
        return Step(inside.clip(self.lower, self.upper), information**-0.5)
