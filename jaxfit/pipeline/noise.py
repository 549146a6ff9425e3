"""What a fit must estimate of its noise, by turns with its parameters.

That is what the likelihood's estimators find, a robust loss's "scale", and the "variance" that
weighs the data against the priors. The solver sees each as a constant. Joined curves have one of
each.
"""

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.pipeline.fits import Flag, where
from jaxfit.pipeline.probes import EVALUATE, MEASURE
from jaxfit.pipeline.rank import invert_jacobian, prior_share
from jaxfit.pipeline.scales import estimate_growth, estimate_scale, hold_scale
from jaxfit.problem.estimators import Noise, estimate
from jaxfit.problem.problem import Independent, Nested, Problem, SomeProblem
from jaxfit.tolerances import REFITTED, STATIONARY

_MOST_TURNS = 60
_SCALE_SETTLED = 1e-3  # relatively; the estimates depend on it only weakly
_VARIANCE_SETTLED = 1e-7  # the same for the priors' weights, which decide them
_SETTLED = 1e-4  # the same for the rest: a thousandth of their usual errors


def needs_noise(problem: Problem) -> bool:
    """Whether anything must be estimated before the solver can take it."""
    first = problem.members[0]
    return _needs_holding(first) or _needs_scale(first) or _needs_variance(problem)


def _needs_holding(member: Independent) -> bool:
    likelihood = member.likelihood
    needs_sigma = likelihood.is_censored and member.data.scale is None
    return likelihood.is_iterated or likelihood.is_serial or needs_sigma


def _needs_scale(member: Independent) -> bool:
    return member.likelihood.loss is not None and member.data.scale is None


def _needs_variance(problem: Problem) -> bool:
    unweighed = [m for m in problem.members if m.priors and not m.priors_are_weighed]
    return bool(unweighed) and not problem.likelihood.known_variance


def hold_noise(problem: SomeProblem, theta: np.ndarray, noise: Noise) -> SomeProblem:
    """The problem as the solver sees it, with these estimates as constants."""

    def hold(member: Independent, theta: np.ndarray) -> Independent:
        if _needs_holding(member):
            is_iterated = member.likelihood.is_iterated  # The others don't look at the curve.
            fitted = member.measured.values(theta) if is_iterated else np.zeros((1, 1))
            likelihood, data = member.likelihood.hold(member.data, fitted, noise)
            member = member.but(measured=member.measured.but(likelihood=likelihood, data=data))
        if "scale" in noise:
            member = hold_scale(member, theta, noise)
        if "variance" in noise and member.priors is not None:
            # The data's weights stay as they are, so the priors' are put in their units.
            weighed = member.priors.data.reweighted(np.sqrt(noise["variance"])[:, None])
            member = member.but(priors=member.priors.but(data=weighed), priors_are_weighed=True)
        return member

    return problem.with_members(list(map(hold, problem.members, problem.place(theta))))


def estimate_noise(problem: Problem, theta: np.ndarray) -> tuple[Noise, np.ndarray]:
    """Alternate between these estimates and the fit until both settle. Returns theta too."""
    problem, theta = problem.on_host(), theta.copy()
    only_scale = not _needs_holding(problem.members[0]) and not _needs_variance(problem)
    if not only_scale:  # Weights read from a poor start could hold the fit there.
        theta = _fit_roughly(problem, theta)
    noise = _estimate_once(problem, theta, {})
    _alternate(problem, theta, noise, np.arange(len(theta)), only_scale)
    if "scale" in noise:
        growth = estimate_growth(hold_noise(problem, theta, noise), theta)
        noise |= growth
        _alternate(problem, theta, noise, np.flatnonzero(growth["base"] != 1), only_scale=False)
    return noise, theta


def _alternate(
    problem: Problem, theta: np.ndarray, noise: Noise, lanes: np.ndarray, only_scale: bool
) -> None:
    """For these lanes, whose entries of theta and the noise are changed in place."""
    run = Run(100, STATIONARY if only_scale else REFITTED / 10, rough=only_scale)
    units = {estimator.name: estimator.unit for estimator in problem.likelihood.estimators}
    for _ in range(_MOST_TURNS):
        if not len(lanes):
            return
        part, start = problem.take(lanes), theta[lanes]
        before = {name: values[lanes] for name, values in noise.items()}
        refit = solve(hold_noise(part, start, before), start, run)
        theta[lanes] = refit.theta
        # A solver takes a step even at the optimum, so its count of steps can't tell.
        errors = np.sqrt(refit.variance * refit.dispersion[:, None])
        moving = (abs(refit.theta - start) > STATIONARY * errors).any(1) & (not only_scale)
        for name, new in _estimate_once(part, refit.theta, before).items():
            noise[name][lanes] = new
            share = _SETTLED if name in units else _SCALE_SETTLED
            share = share if name in units or not _needs_variance(problem) else _VARIANCE_SETTLED
            moving |= abs(new - before[name]) > share * np.maximum(abs(new), units.get(name, 0))
        lanes = lanes[moving]


def _fit_roughly(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """With weights from the data, with no correlation, or under the priors as they stand."""

    def simplify(member: Independent) -> Independent:
        likelihood = member.likelihood.but(is_serial=False)
        if not likelihood.is_iterated or likelihood.is_discrete:
            return member.with_likelihood(likelihood)
        plain = member.with_likelihood(likelihood.as_constant())
        return plain.with_data(**vars(likelihood.surrogate(member.data)))

    problem = problem.map_members(simplify)
    if _needs_scale(problem.members[0]) or _needs_variance(problem):
        problem = hold_noise(problem, theta, _add_scale_and_variance(problem, theta, {}, {}))
    return solve(problem, theta, Run(100, STATIONARY, rough=True)).theta


def _estimate_once(problem: Problem, theta: np.ndarray, before: Noise) -> dict[str, np.ndarray]:
    """For the curve at theta. Each estimate uses those that come before it."""
    noise = {}
    if problem.likelihood.estimators and _needs_holding(problem.members[0]):
        pairs = zip(problem.members, problem.place(theta), strict=True)
        scale = {"scale": before["scale"]} if "scale" in before else {}
        parts = [(each.data.but(**scale), each.measured.values(own)) for each, own in pairs]
        noise = estimate(problem.likelihood, parts, before, isinstance(problem, Nested))
    return _add_scale_and_variance(problem, theta, noise, before)


def _add_scale_and_variance(
    problem: Problem, theta: np.ndarray, noise: dict[str, np.ndarray], before: Noise
) -> dict[str, np.ndarray]:
    # Once a scale has grown in places, it stays as it is.
    if _needs_scale(problem.members[0]) and "base" not in before:
        noise["scale"] = estimate_scale(hold_noise(problem, theta, noise), theta)
    if _needs_variance(problem):
        weighed = hold_noise(problem, theta, {**before, **noise})
        noise["variance"] = _estimate_variance(weighed, theta, "variance" in before)
    return noise


def flag_noise(noise: Noise) -> np.ndarray | int:
    """What its estimates add to the verdict."""
    flags = where(noise["alpha"] == 0, Flag.AT_BOUND) if "alpha" in noise else 0
    if "base" in noise:
        flags |= where(noise["base"] != 1, Flag.UNEVEN_NOISE)
    return flags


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
