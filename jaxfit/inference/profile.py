"""Profile intervals: the cost with one value held and the rest fitted again. Each refit is a lane.

A quantity's profile height is tau(v) = sqrt((cost at v - least cost) / variance), and its interval
ends where tau reaches Student's t (Bates and Watts, Nonlinear Regression Analysis, 1988, ch. 6).
A walk goes out to one side of the estimate, and finds that crossing by a safeguarded secant.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.inference.sandwich import linearise, robust_weights
from jaxfit.pipeline.corrections import find_correction
from jaxfit.pipeline.covariance import Covariance, add_ties
from jaxfit.pipeline.probes import Solved, verify_edge
from jaxfit.pipeline.tasks import Fit
from jaxfit.problem.counts import Counts
from jaxfit.problem.data import Data
from jaxfit.problem.likelihoods import LEAST_SQUARES
from jaxfit.problem.problem import Block, Independent
from jaxfit.records import Lanes
from jaxfit.tolerances import EXACT, STATIONARY

REFIT = Run(200, STATIONARY / 10)  # which leaves the cost right to 1e-8 variances
_MOST_TURNS = 120
_TRUSTED_TURNS = 6  # after these, every other step is a bisection
_FARTHEST = 1e7  # standard errors; a profile still low there has no limit
_REACHED = 1e-4  # of the target, in standard errors; a last secant step squares this
_PARABOLIC = 0.1  # a limit this near to Wald's, relatively, is in the optimum's own valley
_JUMP = 1e-7  # the relative width of a bracket that holds a jump and no crossing
_LOWER = 1e-3  # by which another start must lower a height, to have found another valley
_STIFFNESS = 30  # a tied value is held by a prior this many times narrower than its error


@dataclass(frozen=True)
class _Refits(Lanes):
    height: np.ndarray  # tau; infinite if there is no fit
    theta: np.ndarray
    value: np.ndarray  # at which the profiled quantity came to rest


Minimiser: TypeAlias = Callable[[Independent, np.ndarray], Solved]  # from these starts
# From the numbers of some walks, the values to hold and the starts.
_Refit: TypeAlias = Callable[[np.ndarray, np.ndarray, np.ndarray], _Refits]


@dataclass(frozen=True)
class _Walks(Lanes):
    """A distance along one is in standard errors."""

    theta: np.ndarray  # (walks, p), at the optimum
    tangent: np.ndarray  # how theta moves with the distance, to first order
    value: np.ndarray
    unit: np.ndarray  # the standard error, with the sign of the side
    end: np.ndarray  # the bound on that side
    target: np.ndarray  # the height to reach

    @property
    def room(self) -> np.ndarray:
        return (self.end - self.value) / self.unit

    def value_at(self, distance: np.ndarray) -> np.ndarray:
        return np.where(distance < self.room, self.value + distance * self.unit, self.end)


@dataclass(frozen=True)
class _Brackets(Lanes):
    """How far each walk has got."""

    trial: np.ndarray  # the distance to try next
    inside: np.ndarray  # the farthest that is below the target
    theta: np.ndarray  # there
    tangent: np.ndarray
    outside: np.ndarray  # the nearest that is above it; infinite until one is found
    last: np.ndarray  # the distance that was tried last
    last_height: np.ndarray

    @property
    def is_closed(self) -> np.ndarray:
        return self.outside - self.inside < _JUMP * np.maximum(self.inside, 1e-3)


@np.errstate(all="ignore")
def _find_crossings(walks: _Walks, refit: _Refit) -> tuple[np.ndarray, np.ndarray]:
    """Where each walk reaches its target, or else its end, and its last theta inside."""
    zero, first = np.zeros(len(walks.value)), np.minimum(walks.target, walks.room)
    brackets = _Brackets(first, zero, walks.theta, walks.tangent, zero + np.inf, zero, zero)
    going, limits = np.arange(len(zero)), zero + np.nan
    for turn in range(_MOST_TURNS):
        walk, before = walks.take(going), brackets.take(going)
        ahead = before.theta + before.tangent * (before.trial - before.inside)[:, None]
        found = refit(going, walk.value_at(before.trial), ahead)
        found, before = _try_other_valleys(walk, before, found, going, refit)
        slope = (found.height - before.last_height) / (before.trial - before.last)
        secant_step = (walk.target - found.height) / slope
        after = _narrow(before, found, walk.target)
        trial = _safeguard(before.trial + secant_step, after, turn)
        brackets = brackets.put(going, after.but(trial=np.minimum(trial, walk.room)))
        limits[going], is_done = _conclude(walk, before, found, secant_step)
        if not len(going := going[~is_done]):
            break
    return limits, brackets.theta


def _try_other_valleys(
    walks: _Walks, brackets: _Brackets, found: _Refits, numbers: np.ndarray, refit: _Refit
) -> tuple[_Refits, _Brackets]:
    """A refit can only be too high. So one that would end a walk is tried from other starts."""
    is_last = brackets.is_closed | (abs(found.height - walks.target) < _REACHED)
    is_unlike_wald = abs(brackets.trial / walks.target - 1) > _PARABOLIC
    is_far_too_high = ~(found.height < 2 * walks.target)
    if not len(doubted := np.flatnonzero((is_last & is_unlike_wald) | is_far_too_high)):
        return found, brackets
    twice = np.tile(doubted, 2)
    starts = np.concatenate([brackets.theta[doubted], walks.theta[doubted]])
    others = refit(numbers[twice], walks.value_at(brackets.trial)[twice], starts)
    best = others.height.reshape(2, -1).argmin(0) * len(doubted) + np.arange(len(doubted))
    if not (is_lower := others.height[best] < found.height[doubted] - _LOWER).any():
        return found, brackets
    lowered = doubted[is_lower]
    # The far end of such a bracket was found in the higher valley, and proves nothing.
    reopens = is_last & np.isin(np.arange(len(is_last)), lowered)
    outside = np.where(reopens, np.inf, brackets.outside)
    return found.put(lowered, others.take(best[is_lower])), brackets.but(outside=outside)


def _narrow(brackets: _Brackets, found: _Refits, target: np.ndarray) -> _Brackets:
    """With each trial as one end of its bracket."""
    is_inside, trial = found.height < target, brackets.trial
    chord = np.nan_to_num(
        (found.theta - brackets.theta) / (trial - brackets.inside)[:, None], posinf=0
    )
    return brackets.but(
        inside=np.where(is_inside, trial, brackets.inside),
        theta=np.where(is_inside[:, None], found.theta, brackets.theta),
        tangent=np.where(is_inside[:, None], chord, brackets.tangent),
        outside=np.where(is_inside, brackets.outside, trial),
        last=trial,
        last_height=found.height,
    )


def _safeguard(secant: np.ndarray, brackets: _Brackets, turn: int) -> np.ndarray:
    """The secant's point, while it stays in the bracket and hasn't had too many turns."""
    inside, outside = brackets.inside, brackets.outside
    is_sound = (inside < secant) & (secant < outside) & (turn < _TRUSTED_TURNS or turn % 2 == 0)
    farthest = inside * (3 + turn)
    outward = np.where(is_sound, np.minimum(secant, farthest), farthest)
    middle = np.where(inside > 0, np.sqrt(inside * outside), outside / 4)
    return np.where(np.isinf(outside), outward, np.where(is_sound, secant, middle))


def _conclude(
    walks: _Walks, brackets: _Brackets, found: _Refits, secant_step: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each walk's limit as far as this trial shows it, and whether that is final."""
    trial, is_inside = brackets.trial, found.height < walks.target
    wanted = walks.value_at(trial)
    # A tied quantity that can't be drawn any farther is at the end of its range.
    lags = abs(found.value - wanted) > np.maximum(abs(walks.unit), abs(wanted - walks.value) / 2)
    is_open = is_inside & (trial >= np.minimum(walks.room, _FARTHEST)) & ~lags
    has_crossed = (abs(found.height - walks.target) < _REACHED) & (trial < walks.room)
    last_step = np.where(has_crossed & (abs(secant_step) < _LOWER * trial), secant_step, 0)
    limits = np.where(is_open, walks.end, found.value + last_step * walks.unit)
    return limits, has_crossed | is_open | (is_inside & lags) | brackets.is_closed


@np.errstate(all="ignore")
def cost_variance(fit: Fit) -> np.ndarray:
    """The rise in each lane's cost that is worth one standard error."""
    problem, fits = fit.problem.on_host(), fit.fits
    known = problem.likelihood.known_variance
    variance = np.ones(len(fits.cost)) if known else fits.dispersion.copy()
    if problem.likelihood.loss is not None:
        variance *= robust_weights(problem, linearise(problem, fits.theta)[0])[1]
        if (correction := find_correction(fit)) is not None:
            dispersion = 1 if known else correction.dispersion
            variance[correction.lanes] = correction.curvature * dispersion
    return variance


def rescale_priors(
    fit: Fit, problem: Independent, variance: np.ndarray
) -> tuple[Independent, np.ndarray]:
    """With priors that rise by `variance` in one width, as the data do. Also gives the added cost.

    Only a robust loss needs it. The means move so that the optimum stays where it is.
    """
    if (priors := problem.priors) is None or problem.likelihood.loss is None:
        return problem, np.zeros(1)
    theta, ratio = fit.fits.theta, variance[:, None]
    if not problem.likelihood.known_variance:
        ratio = ratio / fit.fits.noise_by_name["variance"][:, None]
    values = priors.values(theta)
    data = priors.data.reweighted(ratio**0.5).but(y=values + (priors.data.y - values) / ratio)
    added = (priors.residuals(theta) ** 2 * (1 / ratio - 1)).sum(-1)
    return problem.but(priors=priors.but(data=data)), added


def minimise_in_range(problem: Independent, starts: np.ndarray) -> Solved:
    """From starts that may lie outside the bounds, or put a count's mean out of its range."""
    starts, likelihood = np.clip(starts, problem.lower, problem.upper), problem.likelihood
    outcome = solve(problem, starts, REFIT)
    if not isinstance(likelihood, Counts):
        return outcome
    if len(lanes := np.flatnonzero(~np.isfinite(outcome.cost))):
        part = problem.take(lanes)
        inward = likelihood.surrogate(likelihood.softened(part.data, 0.5))
        plain = part.with_likelihood(LEAST_SQUARES).with_data(**vars(inward))
        starts[lanes] = solve(plain, starts[lanes], REFIT).theta
        outcome = outcome.put(lanes, solve(part, starts[lanes], REFIT))
    if len(lanes := np.flatnonzero((outcome.distance > STATIONARY) & np.isfinite(outcome.cost))):
        on_edge = verify_edge(problem.take(lanes), outcome.take(lanes), starts[lanes])[0]
        outcome = outcome.put(lanes, on_edge)
    return outcome


@np.errstate(all="ignore")
def profile(
    fit: Fit,
    covariance: Covariance,
    level: float,
    wald: np.ndarray,
    variance: np.ndarray,
    minimise: Minimiser = minimise_in_range,
) -> np.ndarray:
    """The limits of the reported parameters, like `wald`, which stays where there is no profile."""
    fits, parameters = fit.fits, fit.plan.parameters
    problem, reported = fit.problem.on_host().but(dtype="float64"), add_ties(fit, covariance)
    problem, added = rescale_priors(fit, problem, variance)
    errors, limits = reported.stderr, wald.copy()
    is_exact = (fits.cost <= EXACT * fits.rounding) & (not problem.likelihood.known_variance)
    has_profile = (errors > 0) & (errors < np.inf) & np.isfinite(wald[0]) & ~is_exact[:, None]
    side, lane, entry = np.nonzero(np.stack([has_profile] * 2))  # an entry for each walk
    if not len(side):
        return limits

    sign, error, position = 2 * side - 1, errors[lane, entry], parameters.positions[entry]
    bounds = np.broadcast_to([problem.lower, problem.upper], (2, *fits.theta.shape))
    walks = _Walks(
        theta=fits.theta[lane],
        tangent=(covariance.root @ reported.root.mT)[lane, :, entry] * (sign / error)[:, None],
        value=parameters.expand(fits.theta)[lane, entry],
        unit=sign * error,
        end=np.where(position < 0, sign * np.inf, bounds[side, lane, position]),
        target=covariance.multiplier(level)[lane, 0],
    )
    last_inside = np.tile(fits.theta[:, None], (2, 1, errors.shape[1], 1))

    def walk(chosen: np.ndarray, walks: _Walks) -> None:
        for hold, is_held in (_Pin, position >= 0), (_Spring, position < 0):
            if len(some := np.flatnonzero(chosen & is_held)):
                each = lane[some], entry[some], error[some]
                held = hold(fit, problem, minimise, fits.cost + added, variance, *each)
                where = side[some], lane[some], entry[some]
                limits[where], last_inside[where] = _find_crossings(walks.take(some), held.refit)

    walk(np.ones(len(side), bool), walks)
    # One walk may come upon a valley that lies past another's limit. That one goes on from there.
    met = np.concatenate(last_inside, 1)
    values_met = parameters.expand(met)[lane, :, entry]
    farthest = (sign[:, None] * values_met).argmax(1)
    value = values_met[np.arange(len(side)), farthest]
    is_past_limit = (value - limits[side, lane, entry]) / walks.unit > _LOWER
    walk(
        is_past_limit, walks.but(theta=met[lane, farthest], tangent=0 * walks.tangent, value=value)
    )
    return limits


@dataclass(frozen=True)
class _Pin:
    """Holds a parameter of each walk, by equal bounds."""

    fit: Fit
    problem: Independent
    minimise: Minimiser
    least: np.ndarray  # each lane's cost at its optimum
    variance: np.ndarray
    lane: np.ndarray
    entry: np.ndarray
    error: np.ndarray

    def refit(self, walks: np.ndarray, values: np.ndarray, starts: np.ndarray) -> _Refits:
        positions = self.fit.plan.parameters.positions[self.entry[walks], None]
        pinned = np.arange(starts.shape[1]) == positions
        problem = self.problem.take(self.lane[walks]).holding(pinned, values[:, None])
        outcome = self.minimise(problem, starts)
        return _Refits(self.height(walks, outcome.cost), outcome.theta, values)

    def height(self, walks: np.ndarray, cost: np.ndarray) -> np.ndarray:
        lanes = self.lane[walks]
        rise = (cost - self.least[lanes]) / self.variance[lanes]
        return np.where(np.isnan(rise), np.inf, np.sqrt(rise.clip(0)))


class _Spring(_Pin):
    """Draws a tied parameter to its value by a prior. Where it rests, the fit is on its profile."""

    def refit(self, walks: np.ndarray, values: np.ndarray, starts: np.ndarray) -> _Refits:
        plan, lanes, entry = self.fit.plan, self.lane[walks], self.entry[walks]
        parameters, problem = plan.parameters, self.problem.take(lanes)
        tied = [name for name in parameters.names if name in parameters.tied]
        curve, x, _ = parameters.prior_curve([*plan.prior_keys, *tied])
        is_drawn = np.flatnonzero(parameters.positions < 0) == entry[:, None]
        stiffness = _STIFFNESS * np.sqrt(self.variance[lanes]) / self.error[walks]
        y, weight = is_drawn * values[:, None], is_drawn * stiffness[:, None]
        if problem.priors is not None:
            given, shape = problem.priors.data, (len(walks), problem.n_priors)
            y = np.hstack([np.broadcast_to(given.y, shape), y])
            weight = np.hstack([np.broadcast_to(given.weights, shape), weight])
        priors = Block(curve, Data(x[None], y, np.array([x.shape[-1]]), weight))
        outcome = self.minimise(problem.but(priors=priors), starts)
        rests = parameters.expand(outcome.theta)[np.arange(len(walks)), entry]
        cost = outcome.cost - (stiffness * (rests - values)) ** 2
        return _Refits(self.height(walks, cost), outcome.theta, rests)


@np.errstate(all="ignore")
def profile_surface(
    fit: Fit, covariance: Covariance, positions: list[int], values: np.ndarray
) -> np.ndarray:
    """One lane's rise in cost, in variances, with these parameters held at (..., k) values."""
    theta, root = fit.fits.theta, covariance.root[0]
    held = values.reshape(-1, len(positions))
    problem, pinned = fit.problem.on_host(), np.isin(np.arange(theta.size), positions)
    plain = np.repeat(theta, len(held), 0)
    plain[:, positions] = held
    follow = np.linalg.lstsq(root[positions].T, root.T)[0]  # the others' regression on these
    ahead = theta + (held - theta[:, positions]) @ follow
    variance = cost_variance(fit)
    problem, added = rescale_priors(fit, problem.but(dtype="float64"), variance)
    problem = problem.holding(pinned, plain)
    cost = np.fmin(*(minimise_in_range(problem, starts).cost for starts in (ahead, plain)))
    rise = (cost - fit.fits.cost - added) / variance
    return rise.clip(0).reshape(values.shape[:-1])
