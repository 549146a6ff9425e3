"""A model that JAX can't trace. It runs in Python, and differences give its derivatives."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.errors import ModelError
from jaxfit.records import Record
from jaxfit.tracing.calls import Subject, call_back, quiet
from jaxfit.tracing.curve import KernelCurve, with_lanes
from jaxfit.tracing.forms import Region

_EPSILON = np.finfo(float).eps
_TINY = 1e-300
_FIRST_STEP = 6e-6  # the cube root of epsilon, which balances rounding against curvature
_MOST_BEND = 3e-4  # over a step, as a share of the rise: its square is the slope's error
_LEAST_RISE = 1e8  # in roundings of the values, so that the slope keeps eight digits
_LOPSIDED = 10  # times the change on one side: that on the other has crossed a jump
_SMOOTH = 0.3  # a bend that is less than a jump would make
_TURNING = 0.01  # of the bend: a rise this small from a bound is that of a square from zero
_MOST_TRIES = 7

_NEAR = 0.1  # how far a probe moves from a start, as a share of it
_STRAIGHT = 1e-9  # the bend, as a share of the rise, that rounding alone could explain
_BY_NUMBER: "weakref.WeakValueDictionary[int, HostCurve]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class HostCurve:
    """The function is never called outside `region`, nor on a row whose x is NaN."""

    numerical = fragile = True
    pointwise, tolerance = False, 0.0

    def __init__(self, subject: Subject, x: np.ndarray, region: Region) -> None:
        self.subject, self.region = subject, region
        self._x = np.array(x, float)
        self.error: BaseException | None = None  # the last that the function raised
        number = next(_numbers)
        _BY_NUMBER[number] = self
        self.consts: tuple[np.ndarray, ...] = (np.array(number, np.int32),)

    @property
    def key(self) -> Hashable:
        return "host", self.linear  # so all such models share kernels

    def evaluate(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """One lane's values, which are NaN where the function can't be called or refuses."""
        values, real = np.full(x.shape[-1], np.nan), ~np.isnan(x).any(0)
        if real.any() and ((self.region.lower <= theta) & (theta <= self.region.upper)).all():
            try:
                with quiet, np.errstate(all="ignore"):
                    values[real] = self.subject(x[:, real], theta)
            except Exception as error:
                self.error = error
        return values

    def values(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return _over_lanes(self.evaluate, x, theta, ())

    def gradients(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        by_x = _over_lanes(self.by_x, x, theta, (x.shape[-2] + 1,))
        return self.linearised(x, theta)[..., 1:, :], by_x[..., 1:, :]

    def linearised(self, x: np.ndarray, theta: np.ndarray) -> np.ndarray:
        by_theta = partial(self.by_theta, lower=self.region.lower, upper=self.region.upper)
        return _over_lanes(by_theta, x, theta, (theta.shape[-1] + 1,))

    def by_theta(
        self, x: np.ndarray, theta: np.ndarray, lower: np.ndarray, upper: np.ndarray
    ) -> np.ndarray:
        """One lane's values, and under them each derivative: zero for a fixed parameter."""
        lower, upper = np.fmax(lower, self.region.lower), np.fmin(upper, self.region.upper)
        found = np.zeros((len(theta) + 1, x.shape[-1]))
        here = found[0] = self.evaluate(x, theta)
        for j in np.flatnonzero(lower < upper).tolist() if np.isfinite(here).any() else ():
            moved = along(partial(self.evaluate, x), theta, j)
            found[j + 1] = difference(moved, here, theta[j], lower[j], upper[j]).slope
        return found

    def by_x(self, x: np.ndarray, theta: np.ndarray, *bounds: np.ndarray) -> np.ndarray:
        """One lane's values, and under them the derivative by each predictor."""
        found = np.zeros((len(x) + 1, x.shape[-1]))
        here = found[0] = self.evaluate(x, theta)

        def shifted(axis: np.ndarray, size: float, to: float) -> np.ndarray:
            return self.evaluate(x + (to - size) * axis[:, None], theta)

        for i in range(len(self.subject.form.names)):
            size = np.fmax.reduce(abs(x[i]), initial=0)
            found[i + 1] = difference(partial(shifted, np.eye(len(x))[i], size), here, size).slope
        return found

    def require_an_answer(self) -> None:
        """Raise a ModelError if the function fails whatever its parameters are."""
        errors: list[BaseException] = []
        for theta in self._probes():
            self.error = None
            self.evaluate(self._x, theta)
            if self.error is None:
                return
            if isinstance(self.error, ModelError):
                raise self.error
            errors.append(self.error)
        is_alike = len({(type(error), str(error)) for error in errors}) == 1
        if (
            is_alike
            and not isinstance(errors[0], ArithmeticError)
            and "math " not in str(errors[0])
        ):
            raise ModelError(
                f"The model raised {type(errors[0]).__name__}: {errors[0]}"
            ) from errors[0]

    def _probes(self) -> list[np.ndarray]:
        """The start, with a few guesses for whatever it lacks."""
        start, lower, upper = self.region.start, self.region.lower, self.region.upper
        if not np.isnan(start).any():
            return [np.clip(start, lower, upper)]
        known = abs(self._x[np.isfinite(self._x)])
        typical = known.mean() if known.any() else 1.0
        shares = np.linspace(0.4, 0.6, len(start))  # unequal, since two equal rates are singular
        probes = []
        with np.errstate(all="ignore"):
            width = upper - lower
            for size in (1.0, typical, 1 / typical, 0.1, -1.0):
                guess = 2 * size * shares
                inward = np.fmin(abs(guess), width * shares)
                guess = np.where(guess <= lower, lower + inward, guess)
                guess = np.where(guess >= upper, upper - inward, guess)
                probes.append(np.clip(np.where(np.isnan(start), guess, start), lower, upper))
        return probes

    @cached_property
    def linear(self) -> tuple[bool, ...]:
        """A hint from a few probes. It guides the solver, and no answer rests on it."""
        random, region = np.random.default_rng(0), self.region
        # Off the start itself, where a zero amplitude would hide the other parameters.
        bases = [base + self._reach(base, random) / 2 for base in self._probes()[:3]]
        chosen = np.zeros(len(region.start), bool)
        for j in np.flatnonzero(region.lower < region.upper).tolist():
            chosen[j] = True
            moves = (np.where(chosen, self._reach(base, random) / 2, 0) for base in bases)
            verdicts = [self._is_straight(*probe, j) for probe in zip(bases, moves, strict=True)]
            chosen[j] = True in verdicts and False not in verdicts
        return tuple(chosen.tolist())

    def _reach(self, base: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """A move towards the farther bound: a small one if there is a start."""
        above, below = self.region.upper - base, base - self.region.lower
        size = np.where(np.isnan(self.region.start), 4, _NEAR) * np.where(base, abs(base), 1)
        size = np.minimum(size, np.maximum(above, below)) * random.uniform(0.5, 1, len(base))
        return np.where(above > below, size, -size)

    def _is_straight(self, base: np.ndarray, move: np.ndarray, j: int) -> bool | None:
        """None if parameter j has no effect here."""
        here, half, whole = (self.evaluate(self._x, base + t * move) for t in (0, 1, 2))
        alone = along(partial(self.evaluate, self._x), base, j)(base[j] + move[j])
        rows = np.isfinite(here)
        if np.array_equal(alone[rows], here[rows]):
            return None
        with np.errstate(all="ignore"):
            bend, rise = whole - 2 * half + here, alone - here
            return bool(abs(bend[rows]).max() < _STRAIGHT * abs(rise[rows]).max())

    def in_kernel(self, consts: Sequence[Array]) -> KernelCurve:
        return _Callback(consts[0], self.linear)

    def raise_interrupt(self) -> None:
        """Raise what a callback couldn't."""
        if not isinstance(self.error, Exception | None):
            error, self.error = self.error, None
            raise error


def _over_lanes(
    function: Callable, x: np.ndarray, theta: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    lead, x, theta = with_lanes(x, theta)
    each = [function(x[lane % len(x)], at) for lane, at in enumerate(theta)]
    return np.reshape(each, (*lead, *shape, x.shape[-1]))


class _Callback:
    numerical = True

    def __init__(self, number: Array, linear: tuple[bool, ...]) -> None:
        self.number, self.linear = number, linear

    def _call(
        self, method: str, count: int, x: Array, theta: Array, *bounds: Array
    ) -> tuple[Array, Array]:
        arrays = (self.number, x, theta, *(jnp.broadcast_to(side, theta.shape) for side in bounds))
        run, shape = partial(_on_host, method, count), (count + 1, x.shape[1], theta.shape[1])
        stacked = call_back(run, shape, *(a.astype(float) for a in arrays), method="sequential")
        stacked = stacked.astype(theta.dtype)
        return stacked[0], stacked[1:]

    def linearised(
        self, theta: Array, lower: Array, upper: Array
    ) -> Callable[[Array], tuple[Array, Array]]:
        return lambda x: self._call("by_theta", len(theta), x, theta, lower, upper)

    def slopes(self, x: Array, theta: Array) -> tuple[Array, Array]:
        return self._call("by_x", len(x), x, theta)

    def pullback(
        self, x: Array, theta: Array, lower: Array, upper: Array
    ) -> tuple[Array, Callable[[Array], Array]]:
        values, columns = self.linearised(theta, lower, upper)(x)
        return values, lambda r: jnp.where(r == 0, 0, columns * r).sum(1)


def _on_host(method: str, count: int, number: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
    curve = _BY_NUMBER[int(number)]
    x, theta, *bounds = map(np.array, arrays)
    result = np.full((count + 1, x.shape[1], theta.shape[1]), np.nan)
    for lane in np.flatnonzero(~np.isnan(theta).any(0)):
        try:
            if isinstance(curve.error, Exception | None):
                result[..., lane] = getattr(curve, method)(
                    x[..., min(lane, x.shape[-1] - 1)], *(a[:, lane] for a in (theta, *bounds))
                )
        except KeyboardInterrupt as interrupt:
            curve.error = interrupt
    return result


@dataclass(frozen=True)
class Difference(Record):
    """A derivative, estimated with one step."""

    slope: np.ndarray
    doubt: np.ndarray  # how far the slopes on either side disagree, as they do at a corner
    step: float
    rise: float  # the largest change in a value
    bend: float  # the largest second difference, as a share of the rise


def along(function: Callable, theta: np.ndarray, j: int) -> Callable[[float], np.ndarray]:
    """A function of theta, as one of its entry j alone."""
    return lambda value: function(np.where(np.arange(len(theta)) == j, value, theta))


@np.errstate(all="ignore")
def difference(
    function: Callable[[float], np.ndarray],
    here: np.ndarray,
    at: float,
    lower: float = -np.inf,
    upper: float = np.inf,
) -> Difference:
    """The derivative of `function`, whose values are `here` where its argument is `at`.

    It is (f(a + h) - f(a - h)) / 2h, or beside a bound (4 f(a + h) - f(a + 2h) - 3 f(a)) / 2h.
    """
    widest, rounding = max(upper - at, at - lower) / 2, _EPSILON * _largest(here)

    def tried(step: float) -> Difference:
        step = (at + min(step, widest)) - at
        rise, bend = _rise_and_bend(function, here, at, step, lower, upper)
        share = max(_largest(bend) - 100 * rounding, 0) / (_largest(rise) or _TINY)
        if not np.isfinite(rise[np.isfinite(here)]).all():
            share = np.inf
        doubt = (abs(bend) + 4 * rounding) / step
        if at in (lower, upper) and _largest(rise) < _TURNING * _largest(bend):
            return Difference(0 * here, doubt, step, _largest(bend), 0)
        return Difference(rise / (2 * step), doubt, step, _largest(rise), share)

    found = tried(_FIRST_STEP * (abs(at) or 1.0))
    for _ in range(_MOST_TRIES):  # A small effect needs a long step, to rise above the rounding.
        is_faint = found.rise <= _LEAST_RISE * rounding and (found.rise or found.step < 1e-3)
        if not is_faint or found.bend > _MOST_BEND or found.step >= widest:
            break
        found = tried(100 * found.step)
    if found.bend <= _MOST_BEND:
        return found

    first = found
    for _ in range(_MOST_TRIES):  # Curvature and corners fade as the step shrinks.
        if found.bend <= _MOST_BEND or found.step <= 1e4 * _EPSILON * abs(at):
            break
        found = tried(found.step / 30)
        if first.bend < _SMOOTH and (found.bend > 3 * first.bend or not found.rise):
            return _above_noise(tried, first)
    return found


def _above_noise(tried: Callable[[float], Difference], found: Difference) -> Difference:
    """Noise fades as the step grows, until curvature takes over."""
    for _ in range(_MOST_TRIES):
        longer = tried(10 * found.step)
        if not longer.bend < found.bend / 2:
            return longer if longer.bend**2 < found.bend / 10 else found
        found = longer
    return found


def _rise_and_bend(
    function: Callable[[float], np.ndarray],
    here: np.ndarray,
    at: float,
    step: float,
    lower: float,
    upper: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Twice the step times the slope, and the second difference."""
    side = 1 if upper - at > at - lower else -1
    if lower <= at - step and at + step <= upper:
        up, down = function(at + step) - here, here - function(at - step)
        # Where the function is undefined on one side, the other serves for both.
        up, down = np.where(np.isfinite(up), up, down), np.where(np.isfinite(down), down, up)
        least, most = sorted((_largest(up), _largest(down)))
        side = 1 if _largest(up) == least else -1
        if not 0 < _LOPSIDED * least < most or not lower <= at + 2 * side * step <= upper:
            return up + down, up - down
    near, far = (function(min(max(at + n * side * step, lower), upper)) - here for n in (1, 2))
    return side * (4 * near - far), far - 2 * near


def _largest(values: np.ndarray) -> float:
    return float(np.fmax.reduce(abs(values), initial=0))
