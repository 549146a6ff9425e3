"""The quick way for many curves whose noise has one parameter: Fisher scoring of both at once.

Each pass of the kernel gives the factor of [J r], and the sums of the noise's estimator. No step is
checked against a cost. So a lane that doesn't soon come to rest is left to `pipeline.noise`, which
solves the same equations by turns.
"""

from typing import NamedTuple

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.pipeline.probes import Solved
from jaxfit.problem.counts import Poisson
from jaxfit.problem.estimators import Estimator, Noise, Step
from jaxfit.problem.problem import Independent
from jaxfit.problem.variances import Reweighted
from jaxfit.tolerances import FAINT, STATIONARY

_APPROACH = Run(60, 1.0, rough=True)  # to within a standard error
_PASS = Run(0, 0, detail=True, rough=True)
_MOST_PASSES = 16
_WORTH_A_COPY = 0.8  # the share of the lanes still going, below which the rest are left out
_SETTLED = 3e-3  # of the noise parameter's error, which moves theta by less than STATIONARY
_POWER_PER_SCORE = 0.25  # of the trend with the curve; a rough guess, which spares a pass
_NEAR_ZERO = 1e-9  # in place of a rho of zero, by which the kernel divides


class _Move(NamedTuple):
    """What a pass says to do."""

    step: np.ndarray  # of theta, as (p, lanes)
    noise: Step
    outcome: Solved


def can_score(problem: Independent) -> bool:
    likelihood = problem.likelihood
    if len(likelihood.estimators) != 1 or likelihood.loss or problem.priors:
        return False
    return likelihood.is_iterated + likelihood.is_serial + likelihood.is_censored == 1


def score_lanes(problem: Independent, start: np.ndarray) -> tuple[Solved, Noise]:
    """A lane that hasn't come to rest is at a distance of infinity."""
    likelihood, (estimator,) = problem.likelihood, problem.likelihood.estimators
    simple = Poisson() if likelihood.is_discrete else likelihood.but(is_serial=False)
    near = solve(problem.with_likelihood(simple), start, _APPROACH)
    n_scores = estimator.n_sums + start.shape[1] * likelihood.is_censored
    problem = problem.with_likelihood(likelihood.but(n_scores=n_scores))
    theta, value = near.theta, _guess(estimator, near)
    lanes, is_going = np.arange(len(theta)), np.ones(len(theta), bool)
    for turn in range(_MOST_PASSES):
        step, (new, error), outcome = _measure(problem, theta, value)
        is_at_rest = (outcome.distance <= STATIONARY) & (abs(new - value) <= _SETTLED * error)
        is_at_rest &= is_going & (outcome.rss > FAINT * outcome.rounding)
        distance = np.where(is_at_rest, outcome.distance, np.inf)
        outcome = outcome.but(distance=distance, steps=outcome.steps + turn, factor=None)
        if turn == 0:
            found, values = outcome.map(lambda array: array.copy("K")), value.copy()
        elif len(resting := np.flatnonzero(is_at_rest)):
            _store(found, lanes[resting], outcome.take(resting))
            values[lanes[resting]] = value[resting]
        is_going &= ~is_at_rest & np.isfinite(new + outcome.cost)
        theta, value = np.clip(theta + step.T, problem.lower, problem.upper), new
        if not len(going := np.flatnonzero(is_going)):
            break
        if len(going) < _WORTH_A_COPY * len(lanes):
            problem = problem.take(going)
            lanes, theta, value, is_going = (a[going] for a in (lanes, theta, value, is_going))
    return found.but(steps=found.steps + near.steps), {estimator.name: values}


def _store(whole: Solved, lanes: np.ndarray, part: Solved) -> None:
    """As `put`, but in place."""
    for name, array in vars(whole).items():
        if array is not None:
            array[lanes] = getattr(part, name)


def _guess(estimator: Estimator, near: Solved) -> np.ndarray:
    """From the residuals of a plain fit."""
    guesses = {"rho": near.autocorrelation, "sigma": np.sqrt(near.dispersion)}
    if near.trends is not None:
        guesses["power"] = np.clip(_POWER_PER_SCORE * near.trends[:, 0], -1, 1)
    return guesses.get(estimator.name, np.full(len(near.cost), float(estimator.start)))


def _measure(problem: Independent, theta: np.ndarray, value: np.ndarray) -> _Move:
    likelihood, (estimator,) = problem.likelihood, problem.likelihood.estimators
    held = {"rho": np.where(value == 0, _NEAR_ZERO, value)} if likelihood.is_serial else {}
    outcome = solve(problem.with_data(**held or {"scale": value}), theta, _PASS)
    assert outcome.factor is not None and outcome.scores is not None
    outcome, factor, sums = outcome.but(history=None, path=None), outcome.factor, outcome.scores.T
    if not problem.free.all():  # A held parameter's column is zero, but its row need not be.
        rows = (
            np.eye(*factor.shape[1:]) * np.c_[~problem.free, np.zeros(len(problem.free))][:, None]
        )
        factor = np.linalg.qr(np.concatenate(np.broadcast_arrays(factor, rows), 1), "r")
    triangle = np.moveaxis(factor, 0, -1)
    triangle, misfit = triangle[:-1, :-1], triangle[:-1, -1]
    if likelihood.is_censored:
        return _move_with_sigma(estimator, outcome, triangle, misfit, value)
    if isinstance(likelihood, Reweighted):  # The moments know nothing of the curve's weights.
        *sums, weight, first, second = sums
        outcome = outcome.but(total=second - first**2 / weight)
    return _Move(-_back_substitute(triangle, misfit), estimator.update(list(sums), value), outcome)


def _move_with_sigma(
    estimator: Estimator,
    outcome: Solved,
    triangle: np.ndarray,
    misfit: np.ndarray,
    sigma: np.ndarray,
) -> _Move:
    """Theta is eliminated from Newton's equations. The errors are those of `pipeline.censored`."""
    assert outcome.scores is not None
    seen, pull, curvature, *coupling = outcome.scores.T
    backward = triangle.swapaxes(0, 1)[::-1, ::-1]
    shared = _back_substitute(backward, np.array(coupling[::-1]))[::-1]
    overlap = (shared * shared).sum(0)
    pull = pull + (shared * misfit).sum(0) / sigma - overlap
    new = estimator.update([seen, pull, curvature - overlap], sigma)
    drift = _back_substitute(triangle, shared)
    step = -_back_substitute(triangle, misfit) * new.value / sigma - drift * (sigma - new.value)
    dof = seen - np.count_nonzero(outcome.variance > 0, 1)
    outcome = outcome.but(
        variance=outcome.variance + (drift**2 / (seen + curvature - overlap)).T,
        dispersion=np.where(dof > 0, new.value**2 * seen / dof, np.nan),
        distance=np.where(dof > 0, outcome.distance, np.inf),
    )
    return _Move(step, new, outcome)


def _back_substitute(triangle: np.ndarray, right: np.ndarray) -> np.ndarray:
    """With the lanes last. LAPACK would take ten times as long over so many small systems."""
    solution = np.zeros(right.shape)
    for j in reversed(range(len(right))):
        known = sum(triangle[j, k] * solution[k] for k in range(j + 1, len(right)))
        solution[j] = (right[j] - known) / triangle[j, j]
    return solution
