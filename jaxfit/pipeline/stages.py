"""A descent from start to stop: compiled stages, and between them whatever needs the Jacobian.

Whitening gives each stage coordinates in which the damped Gauss-Newton Hessian is the identity and
the optimum is about one unit away along each, so that one learning rate suits all models and units.
"""

from dataclasses import dataclass

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import Tiles, solve
from jaxfit.problem.problem import Independent
from jaxfit.records import Lanes, Record
from jaxfit.solvers.assess import Outcome, Stop
from jaxfit.solvers.descent import LONGEST_STAGE, Descent, StageInput, StageOutput, state_size

MEASURE = Run(0, 0, detail=True)
_SHORT_STAGE = 50  # steps; a whitened stage has so many, and fewer show no trend
_SHORTEST_STAY = 9  # steps under a goal: one fewer than a run spends at rest before it stops
_BLOW_UP = 1e12  # times the first cost
_OVERSHOOT = 1e3  # the same for a whitened stage, which is cheap to try again
_PATIENCE = 40  # whitened stages with no progress
_FIRST_DAMPING, _LEAST_DAMPING = 1e-2, 1e-24  # relative to the Hessian's diagonal
_WATCHED_ROWS = 1024  # for each step of a minibatch run: what its history may cost
_STEADY = 0.05  # of the gap to the optimum: how far a settled run's cost may still wander
_FROZEN = 1e-14  # of the cost: the same for a run that there is no point in going on with


@dataclass(frozen=True)
class Course(Record):
    """How to descend. An array has an entry for each lane."""

    solver: Descent
    max_steps: int
    tol: float
    seed: np.ndarray | int = 0
    rate: np.ndarray | float = np.nan
    detail: bool = False  # keep the histories and paths, filled out with their last entries
    keep_best: bool = False  # end at the best point seen, and not at the last
    goal: float | None = None  # a cost; a lane that stays under it reports its steps to there
    every: int | None = None  # steps between a minibatch run's looks at all its rows
    tiles: Tiles | None = None  # so that several descents share a kernel


@dataclass(frozen=True)
class _Progress(Lanes):
    steps: np.ndarray
    stop: np.ndarray
    optimizer: np.ndarray
    rate: np.ndarray
    seed: np.ndarray
    first: np.ndarray  # the cost at the start
    least: np.ndarray  # the least so far
    best: np.ndarray  # theta there
    norms: np.ndarray  # of the Jacobian's columns: at the start or, if whitened, the largest yet
    damping: np.ndarray
    idle: np.ndarray  # stages with no progress
    arrival: np.ndarray  # the step after the last whose cost was above the goal


@np.errstate(all="ignore")
def descend(problem: Independent, starts: np.ndarray, course: Course) -> Outcome[np.ndarray]:
    """From each row of `starts`, until it arrives, settles, diverges or runs out of steps."""
    tiles = course.tiles or Tiles(problem, len(starts))
    here = _measure(problem, np.clip(starts, problem.lower, problem.upper))
    progress = _begin(problem, here, course)
    logs = _Logs(here) if course.detail else None
    while len(lanes := np.flatnonzero(progress.stop == Stop.RUNNING)):
        part, before, so_far = problem.take(lanes), here.take(lanes), progress.take(lanes)
        leg = tiles.run(
            course.solver, part, before.theta, _plan_stage(part, before, so_far, course)
        )
        after, so_far = _conclude(part, before, leg, so_far, course)
        here, progress = here.put(lanes, after), progress.put(lanes, so_far)
        if logs:
            logs.extend(lanes, leg, after, so_far.stop != Stop.DIVERGED)
    here = here.but(steps=progress.steps, stop=progress.stop)
    if course.goal is not None:
        here = _count_to_goal(here, progress.arrival, course)
    return logs.add_to(here) if logs else here


def _count_to_goal(
    end: Outcome[np.ndarray], arrival: np.ndarray, course: Course
) -> Outcome[np.ndarray]:
    """A lane that has stayed under the goal stops with TOLERANCE. A short stay may be a passing."""
    needed = 0 if course.solver.whitens else np.minimum(_SHORTEST_STAY, end.steps // 2)
    is_under = (end.cost <= course.goal) & (end.stop != Stop.DIVERGED)
    has_stayed = is_under & (end.steps - arrival >= needed)
    stop = np.where(has_stayed, Stop.TOLERANCE, np.where(is_under, Stop.MAX_STEPS, end.stop))
    return end.but(steps=np.where(has_stayed, arrival, end.steps), stop=stop)


def _find_arrival(
    leg: StageOutput, so_far: _Progress, ending: np.ndarray, goal: float
) -> np.ndarray:
    """`ending` is the cost that the next stage starts from, which may be at an earlier point."""
    ticks, last = np.arange(leg.history.shape[1]), leg.steps[:, None]
    is_above = ~(np.where(ticks == last, ending[:, None], leg.history) <= goal) & (ticks <= last)
    after = np.max(np.where(is_above, ticks + 1, 0), 1)
    return np.where(after > 0, so_far.steps + after, so_far.arrival)


def column_norms(outcome: Outcome[np.ndarray]) -> np.ndarray:
    """The Jacobian's, (lanes, p). The outcome must have its factor."""
    assert outcome.factor is not None
    return np.linalg.norm(outcome.factor[..., :-1], axis=1)


def feature_scales(norms: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Each column's root mean square, or 1 for one that has none."""
    return np.where((norms > 0) & (norms < np.inf), norms / np.sqrt(used[:, None]), 1)


def _measure(problem: Independent, theta: np.ndarray) -> Outcome[np.ndarray]:
    return solve(problem, theta, MEASURE).but(history=None, path=None)


def _begin(problem: Independent, here: Outcome[np.ndarray], course: Course) -> _Progress:
    (lanes, p), zero = here.theta.shape, np.zeros(len(here.cost))
    stop = np.where((here.distance <= course.tol) & course.solver.whitens, Stop.TOLERANCE, zero)
    is_quadratic = problem.likelihood.is_least_squares and not problem.curved.any()
    return _Progress(
        steps=zero,
        stop=np.where(here.stop == Stop.NOT_FINITE, here.stop, stop),
        optimizer=np.zeros((lanes, state_size(course.solver, p))),
        rate=zero + course.rate,
        seed=zero + course.seed,
        first=here.cost,
        least=here.cost,
        best=here.theta,
        norms=column_norms(here),
        damping=zero + (0 if is_quadratic or not course.solver.whitens else _FIRST_DAMPING),
        idle=zero,
        arrival=zero,
    )


def _plan_stage(
    problem: Independent, here: Outcome[np.ndarray], so_far: _Progress, course: Course
) -> StageInput:
    solver, p, one = course.solver, here.theta.shape[1], np.ones(len(here.cost))
    gradient, root = _expand_cost(problem, here, so_far)
    left = course.max_steps - so_far.steps
    # Stages of equal length, so that the last is long enough to show whether the run has settled.
    length, unit = np.ceil(left / np.maximum(np.ceil(left / LONGEST_STAGE), 1)), here.used
    basis, ceiling = np.ones_like(gradient), _BLOW_UP * np.fmax(so_far.first, here.total)
    if solver.whitens:
        # Enough steps to repay a factorisation, and for minibatches to see each row once.
        enough = np.maximum(max(_SHORT_STAGE, p), here.used // (solver.batch_size or np.inf))
        length, ceiling = np.minimum(length, enough), _OVERSHOOT * here.cost
        basis, unit = _whiten(root, gradient, solver.batch_size)
    elif solver.precondition:
        basis = 1 / feature_scales(so_far.norms, here.used)
    is_tested = (course.tol > 0) & (so_far.idle == 0)  # or false alarms could end every stage
    return StageInput(
        max_steps=length,
        steps=so_far.steps,
        optimizer=so_far.optimizer,
        rate=so_far.rate,
        seed=so_far.seed,
        every=one * (course.every or np.ceil(here.used / _WATCHED_ROWS)),
        basis=basis,
        unit=unit,
        gradient=gradient,
        root=root,
        tolerance=np.where(is_tested, course.tol**2 / 2 / here.used, -np.inf),
        rounding=here.rounding,
        ceiling=ceiling,
    )


def _expand_cost(
    problem: Independent, here: Outcome[np.ndarray], so_far: _Progress
) -> tuple[np.ndarray, np.ndarray]:
    """Half the gradient, and a root of the damped inverse Hessian in the movable parameters."""
    assert here.factor is not None
    factor, theta = np.nan_to_num(here.factor, posinf=0, neginf=0), here.theta
    gradient = (factor[..., :-1] * factor[..., -1:]).sum(1)
    movable = problem.free & ~np.where(gradient > 0, theta <= problem.lower, theta >= problem.upper)
    scale = (movable / feature_scales(so_far.norms, np.ones(1)))[:, None]
    ridge = np.sqrt(so_far.damping + _LEAST_DAMPING)[:, None, None] * np.eye(theta.shape[1])
    triangle = np.linalg.qr(np.concatenate([factor[..., :-1] * scale, ridge], 1), "r")
    return gradient, np.linalg.inv(triangle).mT * scale


def _whiten(
    root: np.ndarray, gradient: np.ndarray, batch_size: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """A stage's basis and unit."""
    p = gradient.shape[1]
    if batch_size:  # A minibatch's Hessian exceeds the mean by about this much.
        root = root * (batch_size / (batch_size + 2 * p)) ** 0.5
    unit = np.fmax(((root @ gradient[..., None]) ** 2).mean((1, 2)), np.finfo(float).tiny)
    return root.mT * np.sqrt(unit)[:, None, None], unit


def _conclude(
    problem: Independent,
    before: Outcome[np.ndarray],
    leg: StageOutput,
    so_far: _Progress,
    course: Course,
) -> tuple[Outcome[np.ndarray], _Progress]:
    """Where each lane stands after a stage, and whether it stops there."""
    whitens, steps = course.solver.whitens, so_far.steps + leg.steps
    last = leg.history[np.arange(len(steps)), leg.steps.astype(int)]
    diverged = ~(last <= _BLOW_UP * np.fmax(so_far.first, before.total)) & (not whitens)
    is_better = (leg.least <= so_far.least) | whitens
    best = np.where(is_better[:, None], leg.best, so_far.best)
    goes_back = diverged | whitens | (course.keep_best & (steps >= course.max_steps))
    after = _measure(problem, np.where(goes_back[:, None], best, leg.theta))

    if course.goal is not None:
        so_far = so_far.but(arrival=_find_arrival(leg, so_far, after.cost, course.goal))
    stop = np.where(steps >= course.max_steps, Stop.MAX_STEPS, Stop.RUNNING)
    if whitens:
        so_far = _adapt(so_far, before, after, last)
        stop = np.where(so_far.idle >= _PATIENCE, Stop.STALLED, stop)
    else:
        so_far = so_far.but(idle=leg.steps < _SHORT_STAGE)
        is_settled = _has_settled(leg, after, stop == Stop.MAX_STEPS) & (not course.keep_best)
        stop = np.where(is_settled, Stop.SETTLED, stop)
    has_arrived = (after.distance <= course.tol) & (course.tol > 0)
    stop = np.where(diverged, Stop.DIVERGED, np.where(has_arrived, Stop.TOLERANCE, stop))
    least = np.fmin(leg.least, so_far.least)
    return after, so_far.but(
        steps=steps, stop=stop, optimizer=leg.optimizer, least=least, best=best
    )


def _adapt(
    so_far: _Progress, before: Outcome[np.ndarray], after: Outcome[np.ndarray], last: np.ndarray
) -> _Progress:
    """With more damping if the stage ended well above its best point, and otherwise less."""
    fall = before.cost - after.cost
    is_blurred = abs(before.cost - last) < 10 * np.sqrt(before.rounding * before.cost)
    went_well = (fall > 0) & (before.cost - last > fall / 2) | is_blurred
    damping = np.where(went_well, so_far.damping / 30, np.maximum(10 * so_far.damping, 1e-8))
    has_gained = (fall > 0) & ~is_blurred | (after.distance < before.distance / 2)
    return so_far.but(
        damping=damping,
        idle=np.where(has_gained, 0, so_far.idle + 1),
        norms=np.fmax(so_far.norms, column_norms(after)),
    )


def _has_settled(leg: StageOutput, after: Outcome[np.ndarray], is_over: np.ndarray) -> np.ndarray:
    """Whether the cost has levelled off over the stage's second half, and isn't merely crawling."""
    steps = leg.steps.astype(int)[:, None]
    costs = np.take_along_axis(leg.history, steps - np.arange(33) * (steps // 2) // 32, 1)
    spread, gap = np.ptp(costs, axis=1), after.distance**2 * after.cost / after.used
    early, late = costs[:, 32] - costs[:, 16], costs[:, 16] - costs[:, 0]
    is_frozen = spread <= _FROZEN * after.cost
    is_crawling = (late > early / 2) & (np.diff(costs) >= 0).all(1)
    is_steady = is_frozen | (spread < _STEADY * gap) & ~is_crawling
    is_long = leg.steps >= np.where(is_over, _SHORT_STAGE, LONGEST_STAGE / 2)
    return is_long & np.where(is_over, is_steady, is_frozen)


class _Logs:
    """Each lane's cost and, for two parameters, theta, at the start and after each step."""

    def __init__(self, start: Outcome[np.ndarray]) -> None:
        self._width = 3 if start.theta.shape[1] == 2 else 1
        self._pieces = [[row[None]] for row in self._rows(start)]

    def _rows(self, outcome: Outcome[np.ndarray]) -> np.ndarray:
        return np.column_stack([outcome.cost, outcome.theta])[:, : self._width]

    def extend(
        self, lanes: np.ndarray, leg: StageOutput, after: Outcome[np.ndarray], amend: np.ndarray
    ) -> None:
        """With `amend`, a lane's last step is shown as ending where the next one will start."""
        log = leg.history[..., None] if leg.path is None else np.dstack([leg.history, leg.path])
        steps = leg.steps.astype(int)
        log[amend, steps[amend]] = self._rows(after)[amend]
        for lane, own, count in zip(lanes, log, steps, strict=True):
            self._pieces[lane].append(own[1 : count + 1].copy())

    def add_to(self, outcome: Outcome[np.ndarray]) -> Outcome[np.ndarray]:
        every = np.arange(int(outcome.steps.max()) + 1)
        log = np.stack([np.concatenate(own).take(every, 0, mode="clip") for own in self._pieces])
        return outcome.but(history=log[..., 0], path=log[..., 1:] if self._width > 1 else None)
