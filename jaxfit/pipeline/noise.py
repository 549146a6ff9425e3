"""What a fit must estimate of its noise, by turns with its parameters.

That is the likelihood's own parameters, a robust loss's "scale", and the "variance" that weighs the
data against the priors. The solver sees each as a constant. Joined curves have one of each.
"""

from collections.abc import Callable

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.pipeline.probes import EVALUATE, MEASURE
from jaxfit.pipeline.rank import invert_jacobian, prior_share
from jaxfit.problem.data import Data
from jaxfit.problem.likelihoods import Likelihood, Noise
from jaxfit.problem.problem import Independent, Nested, Problem, SomeProblem
from jaxfit.search.survey import median
from jaxfit.tolerances import REFITTED, STATIONARY

_MOST_TURNS = 60
_SCALE_SETTLED = 1e-3  # relatively; the estimates depend on it only weakly
_VARIANCE_SETTLED = 1e-7  # the same for the priors' weights, which decide them
_SETTLED = 1e-4  # the same for the rest: a thousandth of their usual errors
_NORMAL_MEDIAN = 0.6745  # of an absolute value, in standard deviations
_LEAST_SCALE = 1e-10  # of the data's size, so that an exact fit still has one


def needs_noise(problem: Problem) -> bool:
    """Whether anything must be estimated before the solver can take it."""
    first = problem.members[0]
    return first.likelihood.is_iterated or _needs_scale(first) or _needs_variance(problem)


def _needs_scale(member: Independent) -> bool:
    return member.likelihood.loss is not None and member.data.scale is None


def _needs_variance(problem: Problem) -> bool:
    is_known = problem.likelihood.known_variance
    return not is_known and any(m.priors and not m.priors_are_weighed for m in problem.members)


def hold_noise(problem: SomeProblem, theta: np.ndarray, noise: Noise) -> SomeProblem:
    """The problem as the solver sees it, with these estimates as constants."""

    def hold(member: Independent, theta: np.ndarray) -> Independent:
        if member.likelihood.is_iterated:
            likelihood, data = member.likelihood.hold(
                member.data, member.measured.values(theta), noise
            )
            member = member.but(measured=member.measured.but(likelihood=likelihood, data=data))
        if "scale" in noise:
            member = member.with_data(scale=noise["scale"])
        if "variance" in noise and member.priors is not None:
            # The data's weights stay as they are, so the priors' are put in their units.
            weighed = member.priors.data.reweighted(np.sqrt(noise["variance"])[:, None])
            member = member.but(priors=member.priors.but(data=weighed), priors_are_weighed=True)
        return member

    return problem.with_members(list(map(hold, problem.members, problem.place(theta))))


def estimate_noise(problem: Problem, theta: np.ndarray) -> tuple[Noise, np.ndarray]:
    """Alternate between these estimates and the fit until both settle. Returns theta too."""
    problem, theta = problem.on_host(), theta.copy()
    only_scale = not problem.likelihood.is_iterated and not _needs_variance(problem)
    run = Run(100, STATIONARY if only_scale else REFITTED / 10, rough=only_scale)
    if not only_scale:  # Weights read from a poor start could hold the fit there.
        theta = _fit_roughly(problem, theta)
    noise, lanes = _estimate_once(problem, theta, {}), np.arange(len(theta))
    for _ in range(_MOST_TURNS):
        part, start = problem.take(lanes), theta[lanes]
        before = {name: values[lanes] for name, values in noise.items()}
        refit = solve(hold_noise(part, start, before), start, run)
        theta[lanes] = refit.theta
        # A solver takes a step even at the optimum, so its count of steps can't tell.
        errors = np.sqrt(refit.variance * refit.dispersion[:, None])
        moving = (abs(refit.theta - start) > STATIONARY * errors).any(1) & (not only_scale)
        for name, new in _estimate_once(part, refit.theta, before).items():
            noise[name][lanes] = new
            moving |= abs(new - before[name]) > _tolerance(name, new, only_scale)
        if not len(lanes := lanes[moving]):
            break
    return noise, theta


def _tolerance(name: str, value: np.ndarray, only_scale: bool) -> np.ndarray | float:
    if name in ("scale", "variance"):
        return value * (_SCALE_SETTLED if only_scale else _VARIANCE_SETTLED)
    return _SETTLED * np.maximum(abs(value), 1)


def _fit_roughly(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """With weights from the data, or under the priors as they stand."""

    def weigh_by_data(member: Independent) -> Independent:
        plain = member.with_likelihood(Likelihood(member.likelihood.loss))
        return plain.with_data(**vars(member.likelihood.surrogate(member.data)))

    if problem.likelihood.is_iterated:
        problem = problem.map_members(weigh_by_data)
    rough = hold_noise(problem, theta, _estimate_once(problem, theta, {}))
    return solve(rough, theta, Run(100, STATIONARY, rough=True)).theta


def _estimate_once(problem: Problem, theta: np.ndarray, before: Noise) -> dict[str, np.ndarray]:
    """For the curve at theta. Each estimate uses those that come before it."""
    likelihood, noise = problem.likelihood, {}
    if likelihood.parameter_names:
        data, fitted = pool_rows(problem, theta)
        noise = likelihood.estimate(data.but(scale=before.get("scale", data.scale)), fitted, before)
    if _needs_scale(problem.members[0]):
        noise["scale"] = _estimate_scale(hold_noise(problem, theta, noise), theta)
    if _needs_variance(problem):
        weighed = hold_noise(problem, theta, {**before, **noise})
        noise["variance"] = _estimate_variance(weighed, theta, "variance" in before)
    return noise


def _estimate_scale(problem: Problem, theta: np.ndarray) -> np.ndarray:
    loss = problem.likelihood.loss
    assert loss is not None
    sizes, live = pool(problem, theta, lambda member, _: abs(member.data.y * member.data.weights))
    least = _LEAST_SCALE * np.max(sizes, -1, where=live, initial=1e-140)
    residuals = pool(problem, theta, Independent.residuals)[0]
    return loss.tuning * np.fmax(robust_deviation(residuals, live, problem.n_fitted), least)


def robust_deviation(residuals: np.ndarray, live: np.ndarray, n_fitted: int) -> np.ndarray:
    """median|r| / 0.6745, but for the p - 1 least, which the fit used (Hill and Holland, 1977)."""
    return median(abs(residuals), live, max(n_fitted - 1, 0)) / _NORMAL_MEDIAN


def _estimate_variance(problem: Problem, theta: np.ndarray, is_weighed: bool) -> np.ndarray:
    """From the data's residuals alone. A parameter counts as far as the data determine it."""
    outcome = solve(problem, theta, MEASURE if is_weighed else EVALUATE)
    dof = counted = np.maximum(outcome.used - problem.n_free, 1)
    if is_weighed and isinstance(problem, Nested):
        dof = problem.residual_dof(outcome)
    elif is_weighed and isinstance(problem, Independent):
        root = invert_jacobian(problem, outcome).root
        dof = outcome.used - problem.n_free + prior_share(problem, theta, root)
    variance = outcome.dispersion * counted / np.maximum(dof, 0.5)
    return np.fmax(variance, outcome.rounding / counted + 1e-300)


def pool(
    problem: Problem, theta: np.ndarray, read: Callable[[Independent, np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """A value for each row, and whether it counts. Joined curves lie end to end in one lane."""
    if isinstance(problem, Independent):
        return read(problem, theta), problem.data.live()
    each = []
    for member, own in zip(problem.members, problem.place(theta), strict=True):
        values, live, _ = np.broadcast_arrays(read(member, own), member.data.live(), own[:, :1])
        each.append(values[live])
    pooled = np.concatenate(each)[None]
    return pooled, np.ones(pooled.shape, bool)


def pool_rows(problem: Problem, theta: np.ndarray) -> tuple[Data[np.ndarray], np.ndarray]:
    """The data and the fitted values, in the same way."""
    fitted = pool(problem, theta, lambda member, own: member.measured.values(own))[0]
    if isinstance(problem, Independent):
        return problem.data, fitted
    y = pool(problem, theta, lambda member, _: member.data.y)[0]
    weight = pool(problem, theta, lambda member, _: member.data.weights)[0]
    scale = problem.members[0].data.scale
    return Data(fitted[None], y, np.array([y.size]), weight, scale=scale), fitted
