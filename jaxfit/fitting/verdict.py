"""The verdict on each lane: is it at a stationary point, and is every parameter determined?"""

from enum import IntFlag, auto
from typing import Any, NamedTuple

import numpy as np

from jaxfit.backends.xla.lanes import run_exact
from jaxfit.problem.problem import Problem
from jaxfit.runtime.outcomes import put, take
from jaxfit.search.candidates import candidates
from jaxfit.search.survey import Survey
from jaxfit.solvers.assess import STATIONARY, Outcome, Stop
from jaxfit.solvers.lm import Limits
from jaxfit.tracing.graph import Graph

# Variance inflation factors.
ILL_CONDITIONED = 1e8  # the normal equations of a tile have lost half their digits
RIDGE = 1e10  # a nonlinear fit may only have slowed down, on its way to infinity
SINGULAR = 1e18  # only the singular values can tell
_KINKS = {"abs", "max", "min", "select_n", "sign", "floor", "ceil", "rem"}


class Flag(IntFlag):
    """A lane's status is the name of the first failure in this order, or else "converged"."""

    INVALID_DATA = auto()
    TOO_FEW_POINTS = auto()
    NOT_FINITE = auto()
    DIVERGED = auto()
    NO_FINITE_OPTIMUM = auto()
    NOT_CONVERGED = auto()
    DEGENERATE = auto()  # the fit has lost a parameter that the model has elsewhere
    UNIDENTIFIABLE = auto()
    NO_DOF = auto()
    AMBIGUOUS = auto()
    AT_BOUND = auto()
    RESTARTED = auto()
    NUMERICAL_DERIVATIVES = auto()


FAILURES = int(Flag.UNIDENTIFIABLE) - 1
UNSURE = FAILURES | int(Flag.UNIDENTIFIABLE)


def flag_names(flags: int) -> list[str]:
    return [str(flag.name).lower() for flag in Flag(flags)]


def status_of(flags: int) -> str:
    return flag_names(flags)[0] if flags & FAILURES else "converged"


class Precision(NamedTuple):
    """What the Jacobian says of each lane's parameters."""

    root: np.ndarray  # root @ root' is the pseudo-inverse of J'J
    null: np.ndarray  # its columns, some of them zero, span the moves that change nothing
    lost: np.ndarray  # the parameters that those moves involve
    rank: np.ndarray

    @property
    def variance(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.where(self.lost, np.inf, (self.root**2).sum(-1))


def precision(
    factor: np.ndarray, free: np.ndarray, numerical: bool, faint: Any = False
) -> Precision:
    """From R, by the singular values of its scaled columns."""
    p = factor.shape[-1] - 1
    with np.errstate(all="ignore"):
        r = (
            np.nan_to_num(factor[:, :p, :p], posinf=0, neginf=0)
            * (free & ~np.asarray(faint))[..., None, :]
        )
        norms = np.sqrt((r * r).sum(1))
        norms = np.where(norms > 0, norms, 1)
        _, singular, right = np.linalg.svd(r / norms[:, None])
        kept = singular > (1e-7 if numerical else 4e-14)
        directions = right.swapaxes(1, 2) * free[..., None]
        involved = (abs(directions) * ~kept[:, None]).max(-1) > (1e-3 if numerical else 1e-6)
        directions = directions / norms[..., None]
        root = directions * np.where(kept, 1 / singular, 0)[:, None]
    return Precision(root, directions * ~kept[:, None], involved & free, kept.sum(-1))


def is_clean(outcome: Outcome, worst: float = SINGULAR) -> np.ndarray:
    return (outcome.distance <= STATIONARY) & (outcome.inflation < worst)


def is_plain(problem: Problem, outcome: Outcome) -> bool:
    """Whether it is one fit with no flags: the usual case, which array operations would slow."""
    lanes, p = outcome.theta.shape
    simple = lanes == 1 and problem.data.lower is None and not problem.curve.numerical
    return (
        simple
        and outcome.distance[0] <= STATIONARY
        and outcome.inflation[0] < ILL_CONDITIONED
        and outcome.used[0] > p
    )


def basic_flags(problem: Problem, outcome: Outcome) -> np.ndarray:
    """All that can be said without the Jacobian."""
    flags = np.where(outcome.distance <= STATIONARY, 0, int(Flag.NOT_CONVERGED))
    if flags.any():
        flags |= np.where((flags > 0) & (outcome.stop == Stop.DIVERGED), int(Flag.DIVERGED), 0)
        flags |= np.where(outcome.stop == Stop.NOT_FINITE, int(Flag.NOT_FINITE), 0)
    n_free = outcome.theta.shape[1]
    if problem.data.lower is not None:
        n_free = free_parameters(problem).sum(-1)
        flags |= at_bounds(problem, outcome.theta).any(-1) * int(Flag.AT_BOUND)
    flags |= (outcome.used <= n_free) * int(Flag.NO_DOF)
    return flags | int(Flag.NUMERICAL_DERIVATIVES) if problem.curve.numerical else flags


def free_parameters(problem: Problem) -> np.ndarray:
    return np.less(*problem.bounds())


def at_bounds(problem: Problem, theta: np.ndarray) -> np.ndarray:
    lower, upper = problem.bounds()
    return (lower < upper) & ((theta <= lower) | (theta >= upper))


def examine(problem: Problem, outcome: Outcome) -> tuple[Outcome, np.ndarray]:
    """Judge lanes that aren't plainly sound. Lost parameters get infinite variances."""
    flags, free = basic_flags(problem, outcome), free_parameters(problem)
    seen = precision(outcome.factor, free, problem.curve.numerical, _faint(problem, outcome))
    deficit = free.sum(-1) - seen.rank
    spare = outcome.used - seen.rank
    flags = np.where(spare > 0, flags & ~int(Flag.NO_DOF), flags) | (deficit > 0) * int(
        Flag.UNIDENTIFIABLE
    )
    if (deficit > 0).any():
        first = int((deficit > 0).argmax())
        usual = _usual_rank(problem.take(first), outcome.theta[first])
        flags |= (seen.rank < usual) * int(Flag.DEGENERATE)
    with np.errstate(all="ignore"):
        dispersion = outcome.dispersion * np.maximum(spare - deficit, 1) / np.maximum(spare, 1)
    return outcome._replace(variance=seen.variance, dispersion=dispersion), flags


def is_far_from_origin(problem: Problem) -> bool:
    x = problem.data.x
    return len(x) == 1 and bool(0 < 20 * (float(x.max()) - float(x.min())) < abs(x).min())


def _faint(problem: Problem, outcome: Outcome) -> np.ndarray:
    """Parameters that have all but dropped out, like the rate of a term that has died away."""
    theta, norms = outcome.theta, (outcome.factor[..., :-1] ** 2).sum(1)
    with np.errstate(all="ignore"):
        faint = (theta**2 * norms < 1e6 * outcome.rounding[:, None]) & (norms > 0)
        faint &= ~np.array(problem.curve.linear)
        # One that merely is near zero moves the curve as its derivative promises.
        for j in np.flatnonzero(faint.any(0)):
            promised = 1e8 * np.sqrt(outcome.rounding)
            move = (promised / np.sqrt(norms[:, j]))[:, None] * (np.arange(theta.shape[1]) == j)
            change = problem.residuals(theta + move) - problem.residuals(theta - move)
            faint[:, j] &= ~(abs(np.log(np.sqrt((change**2).sum(-1)) / (2 * promised))) < 1.5)
    return faint


def _usual_rank(problem: Problem, theta: np.ndarray) -> int:
    """The Jacobian's rank at typical parameters. It is below full only in a redundant model."""
    random, problem = np.random.default_rng(0), problem.on_host()
    free, x = free_parameters(problem), problem.data.x
    if is_far_from_origin(problem):  # There, rounding or overflow can hide a column everywhere.
        problem = problem.with_data(x=1 + (x - x.min()) / np.ptp(x))
    elif np.array(problem.curve.linear)[free].all():
        return 0  # A linear model's rank is the same everywhere.
    known = np.where(free, np.nan, theta)[None]
    trials = candidates(
        problem.curve, Survey(problem, problem.data.y), known, problem.bounds(), random, 16, 3
    )[0]
    trials = np.vstack([trials, theta * (1 + 0.1 * free * random.standard_normal((4, len(theta))))])
    probed = run_exact(problem._replace(loss="squared"), trials, Limits(0, 0))
    return int(precision(probed.factor, free, problem.curve.numerical).rank.max())


def refit_pinned(
    problem: Problem, theta: np.ndarray, pinned: np.ndarray, steps: int = 200
) -> Outcome:
    """Fit again from `theta`, holding the `pinned` parameters where they are."""
    lower, upper = problem.bounds()
    theta = np.clip(theta, lower, upper)
    held = problem.with_data(
        lower=np.where(pinned, theta, lower), upper=np.where(pinned, theta, upper)
    )
    return run_exact(held, theta, Limits(steps, 1e-6))


@np.errstate(all="ignore")
def running_away(problem: Problem, outcome: Outcome) -> np.ndarray:
    """The parameters of one lane that fit no worse when far larger, and worse when small."""
    theta, cost = outcome.theta[0], outcome.cost[0]
    p = len(theta)
    if p > 32 or problem.is_large or not np.isfinite(cost):
        return np.zeros(p, bool)
    pinned = np.tile(np.eye(p, dtype=bool), (3, 1))
    trials = np.where(pinned, theta * np.repeat([4, 30, 1e-9], p)[:, None], theta)
    refits = refit_pinned(problem, trials, pinned)
    costs = np.where(refits.theta[pinned] == trials[pinned], refits.cost, np.inf).reshape(3, p)
    blur = 1e3 * np.sqrt(cost * outcome.rounding[0]) + 1e-11 * outcome.total[0] * (
        cost < 1e-11 * outcome.total[0]
    )
    no_worse = costs <= cost * (1 + 1e-6) + blur
    return no_worse[0] & no_worse[1] & ~no_worse[2]


def settle_kinks(problem: Problem, outcome: Outcome) -> Outcome:
    """Verify minima that lie on a corner of the cost, where no gradient vanishes.

    Each parameter in turn is held just below, at and just above its value while the others are
    fitted. If nothing lowers the cost it is a minimum. If something does, that is the new point.
    """
    curve = problem.curve
    if isinstance(curve, Graph) and not any(
        node.op in _KINKS and node.parameters for node in curve.nodes
    ):
        return outcome
    p = len(curve.linear)
    pinned = np.repeat(np.eye(p, dtype=bool)[~np.array(curve.linear)], 3, 0)
    offsets = pinned * np.resize([-STATIONARY, 0, STATIONARY], len(pinned))[:, None]
    for _ in range(8 if 0 < len(pinned) < 100 else 0):
        stuck = np.flatnonzero(
            (outcome.stop == Stop.STALLED)
            & (outcome.distance > STATIONARY)
            & (outcome.inflation < 1e12)
        )
        if not len(stuck):
            break
        here, part = take(outcome, stuck), problem.take(stuck)
        errors = np.sqrt(here.variance * here.dispersion[:, None])
        trials = (here.theta[:, None] + offsets * errors[:, None]).reshape(-1, p)
        refits = refit_pinned(part.repeated(len(pinned)), trials, np.tile(pinned, (len(stuck), 1)))
        costs = refits.cost.reshape(len(stuck), -1)
        best = np.nan_to_num(costs, nan=np.inf).argmin(1) + len(pinned) * np.arange(len(stuck))
        settled = (costs >= (here.cost - STATIONARY**2 * here.dispersion)[:, None]).all(1)
        onward = run_exact(
            part, np.where(settled[:, None], here.theta, refits.theta[best]), Limits(200, 1e-8)
        )
        onward = onward._replace(
            distance=np.where(settled, 0, onward.distance),
            steps=here.steps,
            history=here.history,
            path=None,
        )
        outcome = put(outcome, stuck, onward)
    return outcome
