"""A fit of a population from start to end, and all that is kept of it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxfit.backends.choice import solve
from jaxfit.data.constraints import Constraints
from jaxfit.errors import InputError, ModelError
from jaxfit.pipeline.covariance import Covariance, invert_as_judged
from jaxfit.pipeline.fits import DOUBTS, Fits, Flag, pack_noise
from jaxfit.pipeline.groups import Groups, plan_groups
from jaxfit.pipeline.lanes import fit_lanes
from jaxfit.pipeline.mixed import verdict
from jaxfit.pipeline.mixed.cohorts import Cohort
from jaxfit.pipeline.mixed.information import Allowance, measure_information
from jaxfit.pipeline.mixed.newton import Point
from jaxfit.pipeline.mixed.population import Effects, read_random
from jaxfit.pipeline.mixed.problem import Marginal
from jaxfit.pipeline.mixed.quadrature import factor_covariance
from jaxfit.pipeline.mixed.search import start_from
from jaxfit.pipeline.noise import hold_noise
from jaxfit.pipeline.plan import ParameterSettings, Plan, Request
from jaxfit.pipeline.probes import MEASURE
from jaxfit.pipeline.shared.curves import CurveSet
from jaxfit.pipeline.shared.proposals import median_of
from jaxfit.pipeline.tasks import Fit, Task, require_match, retry_until_matched, split
from jaxfit.problem.likelihoods import Noise
from jaxfit.records import Record, alike
from jaxfit.runtime.threads import one_blas_thread
from jaxfit.search.rows import make_surrogate

_MOST_NODES = 25_000  # in one group
_ACCURACY = 0.02  # the most that the groups' estimated errors of quadrature add up to
_LEAST_NOISE = 1e-7  # of the data's size, so that an exact fit still has a likelihood
_COHORT = 1 << 15  # rows that are worked on together


@dataclass(frozen=True)
class MixedFit(Record):
    groups: Groups
    effects: Effects
    typical: Fit  # the largest group's rows at the population's mean, with that mean's covariance
    theta: np.ndarray
    covariance: Covariance  # of theta
    allowance: Allowance
    sandwich: np.ndarray | None  # a root of the mean's covariance, if the noise is in doubt
    own: np.ndarray  # (groups, p): the conditional modes
    own_root: np.ndarray  # (groups, p, any): of their covariances
    shrinkage: np.ndarray
    log_marginal: float
    nodes: tuple[int, int]  # the fewest and the most for each effect
    rss: float  # about the groups' own curves
    r2: float
    n_parameters: int
    flags: int
    steps: int
    message: str

    @property
    def noise(self) -> Noise:
        return self.effects.unpack(self.theta).noise

    def take_group(self, number: int, is_typical: bool = False) -> Fit:
        """One group's rows, at its own parameters or as if it had no random effects."""
        theta, problem = self.own[[number]], self.typical.task.problem
        is_random = np.isin(np.arange(self.effects.p), self.effects.random)
        if is_typical:
            theta = np.where(is_random, self.typical.fits.theta, theta)
        lower = np.where(is_random, -np.inf, np.where(problem.free, problem.lower, theta))
        upper = np.where(is_random, np.inf, np.where(problem.free, problem.upper, theta))
        common, root = self.typical.covariance, self.own_root[[number]]
        assert common is not None
        dof = max(self.groups.used().sum() - self.n_parameters, 0)
        own = common.but(root=root, dof=np.array([dof], float))
        limits = Constraints(theta, lower, upper)
        return _measure_group(self.typical.plan, self.groups, number, limits, self.noise, own)


def fit_population(request: Request, by: object, random: object) -> MixedFit:
    _require_likelihood(request)
    groups, [section] = plan_groups(request, by)
    groups = section.source
    assert isinstance(groups, Groups)
    # The result reads these rows later, whatever has become of the user's arrays.
    groups = groups.but(table=groups.table.map_rows(lambda array: np.array(array, float)))
    with one_blas_thread, np.errstate(all="ignore"):
        return retry_until_matched(section.plan, lambda plan: _fit(plan, groups, random))


def _require_likelihood(request: Request) -> None:
    options = request.options
    if hasattr(request.model, "keys"):
        raise InputError("A population has one model for all its groups. Pass that one.")
    if options.likelihood.loss is not None:
        raise InputError(
            f"The {options.likelihood.loss_name} loss is no likelihood, so random effects can't be "
            "integrated out of it. Leave out loss=."
        )
    if request.measurements.x_sigma is not None:
        raise InputError("A population's likelihood takes x as exact. Leave out x_sigma.")
    if options.solver not in ("auto", "lm"):
        raise InputError("A population is fitted by damped Newton steps. Leave out solver=.")


def _fit(plan: Plan, groups: Groups, random: object) -> MixedFit:
    problem, options = _pose(plan, groups, random), plan.options.but(solver="lm")
    effects, (lower, upper) = problem.effects, (problem.lower[0], problem.upper[0])
    mean = median_of(np.vstack([part.start for part in problem.parts]))
    if options.search is False:
        mean = np.where(np.isnan(mean), plan.parameters.to_theta(np.ones(effects.p)), mean)
    start = np.r_[mean, np.full(effects.size - effects.p, np.nan)]
    start = np.clip(start, lower, upper)
    if not np.isnan(mean).any():
        start = start_from(problem, start[: effects.p])
    fits = fit_lanes(problem, start[None], options, detail=True)
    if fits.has(Flag.NOT_FINITE)[0]:
        raise ModelError(
            f"The model isn't {plan.options.likelihood.range_name} in every group at any start "
            "that was tried. Check the model, or give p0 or bounds."
        )
    here = problem.begin(fits.theta[0])
    for part, modes in zip(problem.parts, here.modes, strict=True):
        require_match(part, modes.phi)
    return _conclude(plan, groups, problem, fits, here)


def _pose(plan: Plan, groups: Groups, random: object) -> Marginal:
    """Bounds are on the mean, and priors too. A value may be fixed for each group."""
    limits, parameters, likelihood = (
        groups.settings.limits,
        plan.parameters,
        plan.options.likelihood,
    )
    is_fixed, usual = (limits.lower == limits.upper).all(0), np.median(limits.lower, 0)
    lower = np.where(is_fixed, usual, limits.lower.max(0))
    upper = np.where(is_fixed, usual, limits.upper.min(0))
    for label in np.array(parameters.free_labels)[lower > upper]:
        raise InputError(f"{label} has one value in a population, but none suits all its bounds.")
    if not (tasks := list(_read(plan, groups))):
        raise InputError("No row is left to fit. Check y for missing values.")
    y = likelihood.decode(groups.table.y[groups.table.live()])
    blocks = read_random(random, parameters, ~is_fixed)
    effects = Effects(len(lower), blocks, likelihood.noise_names, float(abs(y).mean()) or 1.0)

    parts, cohorts, places = [], [], np.arange(effects.p)
    for numbers, task in tasks:
        offsets = np.where(is_fixed, task.problem.lower - usual, 0)
        cohorts.append(Cohort(task.problem.measured, numbers, offsets, effects))
        rough = make_surrogate(task.problem).but(priors=None)
        parts.append(CurveSet(task.plan, rough, task.start, numbers, places, task.start))
    if (priors := tasks[0][1].problem.priors) is not None:
        given = groups.settings.priors
        if given is not None and np.any(np.ptp(given.y, 0) + np.ptp(given.weights, 0)):
            raise InputError(
                "Priors are on the population's values, so they can't differ by group."
            )
        priors = priors.but(data=priors.data.take(slice(1)))
    more = np.full(effects.size - effects.p, np.inf)
    lower, upper = np.r_[lower, -more], np.r_[upper, more]
    if effects.has_scale:
        size = 1 if likelihood.mean_power == 1 else effects.height
        lower[effects.spreads.stop] = (
            _LEAST_NOISE * size * np.median(groups.table.weights[groups.table.weights > 0])
        )
    return Marginal(lower[None], upper[None], tuple(parts), tuple(cohorts), priors)


def _read(plan: Plan, groups: Groups) -> Iterator[tuple[np.ndarray, Task]]:
    """The groups that have any rows, with their numbers. Each node would pay for any padding."""
    is_empty = groups.used() == 0
    for index in groups.indexes(plan):
        numbers = np.arange(len(is_empty))[index]
        sizes = groups.sizes[numbers, None]
        is_worth_sorting = sizes.max() * len(sizes) > _COHORT / 4
        for alike_in_size in alike(np.ceil(np.log2(sizes)) * is_worth_sorting):
            count = min(-(-sizes[alike_in_size].sum() // _COHORT), len(alike_in_size))
            for some in np.array_split(numbers[alike_in_size], count):
                for lanes, task in split(groups.read(some, plan)[0], is_empty[some]):
                    yield some[lanes], task.but(problem=task.problem.in_order())


def _conclude(plan: Plan, groups: Groups, problem: Marginal, fits: Fits, here: Point) -> MixedFit:
    effects, p = problem.effects, problem.effects.p
    log_marginal, nodes, error = -here.cost + problem.weigh_priors(here.theta)[0], (1, 1), 0.0
    if effects.has_quadrature:
        tolerance = min(_ACCURACY, problem.allowed_error)
        ladder = problem.choose_nodes(here, tolerance, _MOST_NODES, may_sample=True)
        log_marginal, error = ladder.total, float(ladder.errors.sum())
        nodes = int(ladder.nodes.min()), int(ladder.nodes.max())
    theta, flags = verdict.judge(problem, fits, here)
    inverse = invert_as_judged(problem, fits)
    covariance = Covariance(
        inverse.root * np.sqrt(fits.dispersion),
        inverse.null * inverse.lost[..., None],
        inverse.lost,
        np.array([np.inf]),
        "joint",
    )
    common, sandwich = covariance.select(np.arange(p)), None
    if flags & DOUBTS:  # The groups are independent, whatever their noise (White, 1982).
        influences = here.scores @ covariance.root[0] @ common.root[0].T
        sandwich = np.linalg.qr(influences, "r").T

    mean, root, noise = effects.unpack(theta)
    own, own_root = _estimate_groups(problem, here, len(groups.keys), common.root[0])
    u = np.concatenate([modes.u for modes in here.modes])
    spreads, seen = np.linalg.norm(root, axis=1), (u @ root.T).std(0)
    limits = Constraints(mean[None], problem.lower[:, :p], problem.upper[:, :p])
    information = measure_information(problem.cohorts, here.theta, here.modes)
    rss, total, _ = problem.sum_squares(here)
    return MixedFit(
        groups,
        effects,
        _measure_group(plan, groups, int(np.argmax(groups.used())), limits, noise, common),
        theta,
        covariance,
        Allowance.of(information, problem.free[0, :p] & ~problem.at_bounds(fits.theta)[0, :p]),
        sandwich,
        own,
        own_root,
        np.where(spreads > 0, 1 - seen / spreads, 1).clip(0, 1)[effects.random],
        log_marginal,
        nodes,
        rss,
        1 - rss / total if total else np.nan,
        int(inverse.rank[0]),
        flags,
        int(fits.steps[0]),
        " ".join(verdict.describe(problem, fits.but(flags=np.array([flags])), theta, error)),
    )


def _estimate_groups(
    problem: Marginal, here: Point, count: int, common: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Their modes, and roots of their covariances. A group with no rows has the population's.

    With S = L C L', that is S + K V K', where the mean has V and a mode follows it by K = I - S M
    (Kass and Steffey, 1989).
    """
    mean, root, _ = problem.effects.unpack(here.theta)
    own, own_root = np.tile(mean, (count, 1)), np.tile(np.hstack([root, common]), (count, 1, 1))
    for cohort, modes in zip(problem.cohorts, here.modes, strict=True):
        width = root @ factor_covariance(modes, root)
        carried = common - width @ width.mT @ modes.curvature @ common
        own[cohort.numbers] = modes.phi
        own_root[cohort.numbers] = np.concatenate([width, carried], -1)
    return own, own_root


@np.errstate(all="ignore")
def _measure_group(
    plan: Plan, groups: Groups, number: int, limits: Constraints, noise: Noise, errors: Covariance
) -> Fit:
    """As one curve's fit, which ended at the start of these limits."""
    task = Task.of(plan, groups.gather(np.array([number])), ParameterSettings(limits))
    [(_, task)] = split(task.with_plan(plan.but(prior_keys=())), np.zeros(1, int))
    outcome = solve(hold_noise(task.problem, task.start, noise), task.start, MEASURE)
    variance = noise.get("sigma", np.ones(1)) ** 2
    fits = Fits.of(outcome, np.zeros(1, int)).but(noise=pack_noise(noise), dispersion=variance)
    return Fit(task, fits, errors)
