"""What a fit must estimate beside its parameters, by turns with them.

That is a robust loss's scale, the power of the curve that the noise follows, and the variance that
weighs the data against the priors. The solver sees each as a constant.
"""

from dataclasses import dataclass

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.pipeline.fits import Fits
from jaxfit.pipeline.precision import precision
from jaxfit.problem.likelihoods import Likelihood, PowerOfMean
from jaxfit.problem.problem import Independent
from jaxfit.records import Lanes
from jaxfit.search.survey import median
from jaxfit.solvers.assess import Outcome
from jaxfit.tolerances import REFITTED, STATIONARY

_MOST_TURNS = 60
_SCALE_SETTLED = 1e-3  # relatively; the estimates depend on it only weakly
_SETTLED = 1e-7  # the same for the weights, which decide them
_POWER_SETTLED = 1e-4  # a thousandth of its usual error, and each turn gains two digits
_NORMAL_MEDIAN = 0.6745  # of an absolute value, in standard deviations
_LEAST_SPREAD = 1e-10  # of the data's size, so that an exact fit still has a scale
_POWERS = (-2.0, 4.0)  # wider than any real noise; an exact fit would have no limit
_WINSOR = 2.0  # scales; under a robust loss, a residual counts as at most this toward the power


@dataclass(frozen=True)
class Nuisance(Lanes):
    scale: np.ndarray | None = None
    power: np.ndarray | None = None
    noise_variance: np.ndarray | None = None

    @classmethod
    def of(cls, fits: Fits) -> "Nuisance":
        return cls(fits.scale, fits.power, fits.noise_variance)

    def applied(self, problem: Independent, theta: np.ndarray) -> Independent:
        """The problem as the solver sees it."""
        if self.power is not None:
            size = abs(problem.curve.values(np.asarray(problem.data.x, float), theta))
            weight = problem.data.reweighted(size ** -self.power[:, None]).weight
            problem = problem.with_likelihood(Likelihood(**vars(problem.likelihood)))
            problem = problem.with_data(weight=weight)
        if self.scale is not None:
            problem = problem.with_data(scale=self.scale)
        if self.noise_variance is not None and problem.priors is not None:
            # The data's weights stay as they are, so the priors' are put in their units.
            weighed = problem.priors.data.reweighted(np.sqrt(self.noise_variance)[:, None])
            problem = problem.but(priors=problem.priors.but(data=weighed))
        return problem


def has_nuisance(problem: Independent) -> bool:
    return (
        isinstance(problem.likelihood, PowerOfMean)
        or _wants_scale(problem)
        or _wants_variance(problem)
    )


def _wants_scale(problem: Independent) -> bool:
    return problem.likelihood.loss is not None and problem.data.scale is None


def _wants_variance(problem: Independent) -> bool:
    return problem.priors is not None and not problem.likelihood.known_variance


def settled(problem: Independent, theta: np.ndarray) -> tuple[Nuisance, np.ndarray]:
    """Alternate between these estimates and the fit. Returns the last fit too."""
    problem, theta = problem.on_host(), theta.copy()
    only_scale = not isinstance(problem.likelihood, PowerOfMean) and not _wants_variance(problem)
    run = Run(100, STATIONARY if only_scale else REFITTED / 10, rough=only_scale)
    if not only_scale:  # Weights read from a poor start could hold the fit there.
        theta = _first_fit(problem, theta)
    estimates, lanes = estimated(problem, theta, None), np.arange(len(theta))
    for _ in range(_MOST_TURNS):
        part, before, start = problem.take(lanes), estimates.take(lanes), theta[lanes]
        refit = solve(before.applied(part, start), start, run)
        theta[lanes] = refit.theta
        after = estimated(part, refit.theta, before)
        estimates = estimates.put(lanes, after)
        # A solver takes a step even at the optimum, so its count of steps can't tell.
        errors = np.sqrt(refit.variance * refit.dispersion[:, None])
        moving = (abs(refit.theta - start) > STATIONARY * errors).any(1) & (not only_scale)
        for name, new in vars(after).items():
            if new is not None:
                relative = _SCALE_SETTLED if only_scale else _SETTLED
                allowed = _POWER_SETTLED if name == "power" else relative * new
                moving |= abs(new - getattr(before, name)) > allowed
        if not len(lanes := lanes[moving]):
            break
    return estimates, theta


def _first_fit(problem: Independent, theta: np.ndarray) -> np.ndarray:
    """With weights from the data, or under the priors as they stand."""
    likelihood = problem.likelihood
    if isinstance(likelihood, PowerOfMean):
        plain = problem.with_likelihood(Likelihood(likelihood.loss))
        problem = plain.with_data(**vars(likelihood.surrogate(problem.data)))
    rough = estimated(problem, theta, None)
    return solve(rough.applied(problem, theta), theta, Run(100, STATIONARY, rough=True)).theta


def estimated(problem: Independent, theta: np.ndarray, before: Nuisance | None) -> Nuisance:
    likelihood, estimates = problem.likelihood, Nuisance()
    if isinstance(likelihood, PowerOfMean):
        known = likelihood.power
        power = _power(problem, theta, before) if known is None else np.full(len(theta), known)
        estimates = Nuisance(power=power)
    if _wants_scale(problem):
        estimates = estimates.but(scale=_scale(estimates.applied(problem, theta), theta))
    if _wants_variance(problem):
        held = estimates.but(noise_variance=before and before.noise_variance)
        variance = _variance(held.applied(problem, theta), theta, before is not None)
        estimates = estimates.but(noise_variance=variance)
    return estimates


def _scale(problem: Independent, theta: np.ndarray) -> np.ndarray:
    data, live, loss = problem.data, problem.data.live(), problem.likelihood.loss
    assert loss is not None
    size = abs(data.y if data.weight is None else data.y * data.weight)
    least = _LEAST_SPREAD * np.max(size, -1, where=live, initial=1e-140)
    # Leaving out the smallest residuals, which the fit has used up, is due to Hill and Holland.
    used_up = max(int(problem.free.sum(-1).max()) - 1, 0)
    spread = median(abs(problem.residuals(theta)), live, used_up) / _NORMAL_MEDIAN
    return loss.tuning * np.fmax(spread, least)


def _power(problem: Independent, theta: np.ndarray, before: Nuisance | None) -> np.ndarray:
    """By pseudo-likelihood: the power that leaves the squared residuals no trend with the curve."""
    data, live = problem.data, problem.data.live()
    power = np.full(len(theta), 0.5) if before is None or before.power is None else before.power
    fitted = problem.curve.values(data.x, theta)
    residuals = data.y - fitted if data.weight is None else (data.y - fitted) * data.weight
    level = np.log(abs(fitted))
    if not live.all():
        residuals, level = np.where(live, residuals, 0), np.where(live, level, 0)
    squares = (residuals * np.exp(-power[:, None] * level)) ** 2
    if problem.likelihood.loss is not None:
        scale = _scale(Nuisance(power=power).applied(problem, theta), theta)
        squares = np.minimum(squares, (_WINSOR * scale[:, None]) ** 2)
    level -= level.sum(-1, keepdims=True) / live.sum(-1, keepdims=True)
    change, shares = np.zeros(len(theta)), squares
    for _ in range(8):  # Newton's steps on a convex function
        total, moments = shares.sum(-1), shares * level
        trend = moments.sum(-1) / total
        step = trend / (2 * (np.vecdot(moments, level) / total - trend**2))
        change += np.clip(np.nan_to_num(step), -0.25, 0.25)
        if not (abs(step) > _POWER_SETTLED**0.5).any():  # The error left is the step's square.
            break
        shares = squares * np.exp(-2 * change[:, None] * level)
    return np.clip(power + change, *_POWERS)


def _variance(problem: Independent, theta: np.ndarray, weighed: bool) -> np.ndarray:
    """From the data's residuals alone. A parameter counts as far as the data determine it."""
    outcome = solve(problem, theta, Run(0, 0, detail=True))
    counted = np.maximum(outcome.used - problem.free.sum(-1), 1)
    spare = (
        outcome.used - problem.free.sum(-1) + prior_share(problem, outcome) if weighed else counted
    )
    variance = outcome.dispersion * counted / np.maximum(spare, 0.5)
    return np.fmax(variance, outcome.rounding / counted + 1e-300)


def prior_share(problem: Independent, outcome: Outcome[np.ndarray]) -> np.ndarray:
    """How many of the parameters the priors determine. The outcome must have its factor."""
    priors = problem.priors
    assert priors is not None and priors.data.weight is not None
    gradients = (
        priors.curve.gradients(priors.data.x, outcome.theta)[0] * priors.data.weight[:, None]
    )
    root = precision(outcome, problem).root
    return ((root.mT @ gradients) ** 2).sum((1, 2))
