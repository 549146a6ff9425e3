"""Profiles: the cost with some values held and the rest fitted again. Each refit is a lane."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.inference.sandwich import linearised, robust_weights
from jaxfit.pipeline.checked import Fit
from jaxfit.pipeline.covariance import Covariance, reported
from jaxfit.pipeline.edges import on_edge_of_counts
from jaxfit.pipeline.support import fair_weights
from jaxfit.problem.counts import Counts
from jaxfit.problem.data import Data
from jaxfit.problem.likelihoods import LEAST_SQUARES
from jaxfit.problem.problem import Block, Independent
from jaxfit.records import Lanes
from jaxfit.solvers.assess import Outcome
from jaxfit.tolerances import EXACT, STATIONARY

_REFIT = Run(200, STATIONARY / 10)  # which leaves the cost right to 1e-8 variances
_MOST_TURNS = 120
_FARTHEST = 1e7  # standard errors; a profile still low there has no limit
_REACHED = 1e-4  # of the target, in standard errors; a last secant step squares this
_PARABOLIC = 0.1  # a limit this near to Wald's, relatively, is in the optimum's own valley
_JUMP = 1e-7  # the relative width of a bracket that holds a jump and no crossing
_LOWER = 1e-3  # by which another start must lower a height, to have found another valley
_STIFFNESS = 30  # a tied value is held by a prior this many times narrower than its error


@dataclass(frozen=True)
class Refits(Lanes):
    height: np.ndarray  # the root of the cost's rise, in variances; infinite if there is no fit
    theta: np.ndarray
    value: np.ndarray  # at which the profiled quantity came to rest


# From the numbers of some walks, the values to hold and the starts.
Refit = Callable[[np.ndarray, np.ndarray, np.ndarray], Refits]


@dataclass(frozen=True)
class Walks(Lanes):
    """Each goes along one quantity's profile, to one side."""

    theta: np.ndarray  # (walks, p), at the optimum
    tangent: np.ndarray  # how theta moves with each unit, to first order
    value: np.ndarray
    unit: np.ndarray  # the standard error, with the sign of the side
    end: np.ndarray  # the bound on that side
    target: np.ndarray  # the height to reach


@np.errstate(all="ignore")
def crossings(walks: Walks, refit: Refit) -> tuple[np.ndarray, np.ndarray]:
    """The value at which each walk reaches its target, or else its end, and its last theta inside.

    A refit can only be too high. So a point below the target is surely inside, while one that ends
    a walk is first tried from other starts.
    """
    count, room = len(walks.value), (walks.end - walks.value) / walks.unit
    # Distances are in units. Each walk has a point inside, and one outside once it has found one.
    near, near_height, near_theta = np.zeros(count), np.zeros(count), walks.theta.copy()
    far, far_height = np.full(count, np.inf), np.full(count, np.inf)
    last, last_height, tangent = near.copy(), near.copy(), walks.tangent.copy()
    at, going, limits = np.minimum(walks.target, room), np.arange(count), np.full(count, np.nan)
    for turn in range(_MOST_TURNS):
        own, here = walks.take(going), at[going]
        values = np.where(here < room[going], own.value + here * own.unit, own.end)
        ahead = near_theta[going] + tangent[going] * (here - near[going])[:, None]
        found = refit(going, values, ahead)
        narrow = (far - near < _JUMP * np.maximum(near, 1e-3))[going]
        final = narrow | (abs(found.height - own.target) < _REACHED)
        is_odd = abs(here / own.target - 1) > _PARABOLIC
        if len(doubted := np.flatnonzero((final & is_odd) | ~(found.height < 2 * own.target))):
            starts = np.concatenate([near_theta[going[doubted]], own.theta[doubted]])
            others = refit(np.tile(going[doubted], 2), np.tile(values[doubted], 2), starts)
            best = others.height.reshape(2, -1).argmin(0) * len(doubted) + np.arange(len(doubted))
            lower = others.height[best] < found.height[doubted] - _LOWER
            if lower.any():
                found = found.put(doubted[lower], others.take(best[lower]))
                far[going[doubted[lower & final[doubted]]]] = np.inf

        inside = found.height < own.target
        low, high = going[inside], going[~inside]
        stride = (here - near[going])[inside, None]
        tangent[low] = np.nan_to_num((found.theta[inside] - near_theta[low]) / stride, posinf=0)
        near[low], near_height[low] = here[inside], found.height[inside]
        near_theta[low] = found.theta[inside]
        far[high], far_height[high] = here[~inside], found.height[~inside]

        lags = abs(found.value - values) > np.maximum(abs(own.unit), abs(values - own.value) / 2)
        is_open = inside & (here >= np.minimum(room[going], _FARTHEST)) & ~lags
        slope = (found.height - last_height[going]) / (here - last[going])
        last[going], last_height[going] = here, found.height
        stride = (own.target - found.height) / slope
        at[going] = np.minimum(_next(here + stride, near[going], far[going], turn), room[going])

        done = (abs(found.height - own.target) < _REACHED) & (here < room[going])
        rest = np.where(done & (abs(stride) < _LOWER * here), stride, 0)
        limits[going] = np.where(is_open, own.end, found.value + rest * own.unit)
        done |= is_open | (inside & lags) | (narrow & np.isfinite(far[going]))
        if not len(going := going[~done]):
            break
    return limits, near_theta


def _next(secant: np.ndarray, near: np.ndarray, far: np.ndarray, turn: int) -> np.ndarray:
    """The secant's point, while it stays in the bracket and hasn't had too many turns."""
    is_sound = (near < secant) & (secant < far) & (turn < 6 or turn % 2 == 0)
    farthest = near * (3 + turn)
    outward = np.where(is_sound, np.minimum(secant, farthest), farthest)
    middle = np.where(near > 0, np.sqrt(near * far), far / 4)
    return np.where(np.isinf(far), outward, np.where(is_sound, secant, middle))


@np.errstate(all="ignore")
def cost_variance(fit: Fit) -> np.ndarray:
    """The rise in each lane's cost that is worth one standard error."""
    problem, fits = fit.problem.on_host(), fit.fits
    known = problem.likelihood.known_variance
    variance = np.ones(len(fits.cost)) if known else fits.dispersion.copy()
    if problem.likelihood.loss is not None:
        variance *= robust_weights(problem, linearised(problem, fits.theta)[0])[1]
        if (fair := fair_weights(fit)) is not None:
            variance[fair.lanes] = fair.curvature * (1 if known else fair.dispersion)
    return variance


def refitted(problem: Independent, starts: np.ndarray) -> Outcome[np.ndarray]:
    """From starts that may lie outside the bounds, or put a count's mean out of its range."""
    starts, likelihood = np.clip(starts, problem.lower, problem.upper), problem.likelihood
    outcome = solve(problem, starts, _REFIT)
    if not isinstance(likelihood, Counts):
        return outcome
    if len(lanes := np.flatnonzero(~np.isfinite(outcome.cost))):
        part = problem.take(lanes)
        inward = likelihood.surrogate(likelihood.softened(part.data, 0.5))
        plain = part.with_likelihood(LEAST_SQUARES).with_data(**vars(inward))
        starts[lanes] = solve(plain, starts[lanes], _REFIT).theta
        outcome = outcome.put(lanes, solve(part, starts[lanes], _REFIT))
    if len(lanes := np.flatnonzero((outcome.distance > STATIONARY) & np.isfinite(outcome.cost))):
        on_edge = on_edge_of_counts(problem.take(lanes), outcome.take(lanes), starts[lanes])[0]
        outcome = outcome.put(lanes, on_edge)
    return outcome


@np.errstate(all="ignore")
def profile(
    fit: Fit, spread: Covariance, level: float, wald: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """The limits of the reported parameters, like `wald`, which stays where there is no profile."""
    fits, parameters = fit.fits, fit.plan.parameters
    problem, seen = fit.problem.on_host().but(dtype="float64"), reported(fit, spread)
    errors, limits = seen.stderr, wald.copy()
    is_exact = (fits.cost <= EXACT * fits.rounding) & (not problem.likelihood.known_variance)
    walkable = (errors > 0) & (errors < np.inf) & (np.isfinite(wald[0]) & ~is_exact[:, None])
    values, targets = parameters.expanded(fits.theta), spread.multiplier(level)[:, 0]

    side, lane, entry = np.nonzero(np.stack([walkable] * 2))
    if not len(side):
        return limits
    sign, error, position = 2 * side - 1, errors[lane, entry], parameters.positions[entry]
    ends = np.broadcast_to([problem.lower, problem.upper], (2, *fits.theta.shape))
    end = np.where(position < 0, sign * np.inf, ends[side, lane, position])
    tangent = (spread.root @ seen.root.mT)[lane, :, entry] * (sign / error)[:, None]
    walks = Walks(fits.theta[lane], tangent, values[lane, entry], sign * error, end, targets[lane])
    inside = np.tile(fits.theta[:, None], (2, 1, values.shape[1], 1))

    def walk(chosen: np.ndarray, walks: Walks) -> None:
        for hold, is_held in (_Pinned, position >= 0), (_Drawn, position < 0):
            if len(some := np.flatnonzero(chosen & is_held)):
                held = hold(fit, problem, variance, lane[some], entry[some], error[some])
                where = side[some], lane[some], entry[some]
                limits[where], inside[where] = crossings(walks.take(some), held.refit)

    walk(np.ones(len(side), bool), walks)
    # One walk may come upon a valley that lies past another's limit. That one goes on from there.
    met = np.concatenate(inside, 1)
    reached = parameters.expanded(met)[lane, :, entry]
    farthest = (sign[:, None] * reached).argmax(1)
    value = reached[np.arange(len(side)), farthest]
    onward = walks.but(theta=met[lane, farthest], tangent=0 * tangent, value=value)
    walk((value - limits[side, lane, entry]) / walks.unit > _LOWER, onward)
    return limits


@dataclass(frozen=True)
class _Pinned:
    """Holds a parameter of each walk, by equal bounds."""

    fit: Fit
    problem: Independent
    variance: np.ndarray
    lane: np.ndarray
    entry: np.ndarray
    error: np.ndarray

    def refit(self, walks: np.ndarray, values: np.ndarray, starts: np.ndarray) -> Refits:
        positions = self.fit.plan.parameters.positions[self.entry[walks], None]
        pinned = np.arange(starts.shape[1]) == positions
        problem = self.problem.take(self.lane[walks]).holding(pinned, values[:, None])
        outcome = refitted(problem, starts)
        return Refits(self.height(walks, outcome.cost), outcome.theta, values)

    def height(self, walks: np.ndarray, cost: np.ndarray) -> np.ndarray:
        lanes = self.lane[walks]
        rise = (cost - self.fit.fits.cost[lanes]) / self.variance[lanes]
        return np.where(np.isnan(rise), np.inf, np.sqrt(rise.clip(0)))


class _Drawn(_Pinned):
    """Draws a tied parameter to its value by a prior. Where it rests, the fit is on its profile."""

    def refit(self, walks: np.ndarray, values: np.ndarray, starts: np.ndarray) -> Refits:
        plan, lanes, entry = self.fit.plan, self.lane[walks], self.entry[walks]
        parameters, problem = plan.parameters, self.problem.take(lanes)
        tied = [name for name in parameters.names if name in parameters.tied]
        curve, x, _ = parameters.prior_curve([*plan.prior_keys, *tied])
        own = np.flatnonzero(parameters.positions < 0) == entry[:, None]
        stiffness = _STIFFNESS * np.sqrt(self.variance[lanes]) / self.error[walks]
        y, weight = own * values[:, None], own * stiffness[:, None]
        if problem.priors is not None:
            given, shape = problem.priors.data, (len(walks), problem.n_priors)
            assert given.weight is not None
            y = np.hstack([np.broadcast_to(given.y, shape), y])
            weight = np.hstack([np.broadcast_to(given.weight, shape), weight])
        priors = Block(curve, Data(x[None], y, np.array([x.shape[-1]]), weight))
        outcome = refitted(problem.but(priors=priors), starts)
        rests = parameters.expanded(outcome.theta)[np.arange(len(walks)), entry]
        cost = outcome.cost - (stiffness * (rests - values)) ** 2
        return Refits(self.height(walks, cost), outcome.theta, rests)


@np.errstate(all="ignore")
def surface(fit: Fit, spread: Covariance, positions: list[int], values: np.ndarray) -> np.ndarray:
    """One lane's rise in cost, in variances, with these parameters held at (..., k) values."""
    theta, root = fit.fits.theta, spread.root[0]
    held = values.reshape(-1, len(positions))
    problem, pinned = fit.problem.on_host(), np.isin(np.arange(theta.size), positions)
    plain = np.repeat(theta, len(held), 0)
    plain[:, positions] = held
    follow = np.linalg.lstsq(root[positions].T, root.T)[0]  # the others' regression on these
    ahead = theta + (held - theta[:, positions]) @ follow
    problem = problem.but(dtype="float64").holding(pinned, plain)
    cost = np.fmin(refitted(problem, ahead).cost, refitted(problem, plain).cost)
    rise = (cost - fit.fits.cost) / cost_variance(fit)
    return rise.clip(0).reshape(values.shape[:-1])
