"""Minima at which the gradient doesn't vanish, or at which Gauss-Newton can't see that it does.

Each function takes lanes that seem not to have converged, moves on those that can do better, and
gives a distance of zero to those that it has verified.
"""

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.problem.counts import Counts
from jaxfit.problem.problem import Independent
from jaxfit.search.structure import CORNERS
from jaxfit.solvers.assess import Outcome, Stop
from jaxfit.tolerances import EXACT, ILL_CONDITIONED, POLISHED, REFITTED, RIDGE, STATIONARY, WIDE
from jaxfit.tracing.graph import Graph

Result = Outcome[np.ndarray]
MEASURE = Run(0, 0, detail=True)
_REFIT = Run(200, REFITTED)
_POLISH = Run(200, POLISHED, detail=True)
_MOST_MOVES = 8
BARRIERS = 10.0 ** -np.arange(2, 8)  # the counts that stand in for none
_FLAT = 30  # a derivative that promises this many times too little change has vanished
_RUNG, _RUNGS = 4.0, 40  # a ladder of offsets, which spans 24 decades
_LOWEST_RUNG = 1e-6  # of the parameter
_STEEPEST = (
    5  # near a fold the cost rises as the offset's square, and farther out as its fourth power
)
_NEAR = 30  # times its size or its start; a model on the host isn't called farther out


def is_clean(outcome: Result) -> np.ndarray:
    """The lanes that need no closer look."""
    return (outcome.distance <= STATIONARY) & (outcome.inflation < ILL_CONDITIONED)


def refit_pinned(
    problem: Independent, theta: np.ndarray, pinned: np.ndarray, run: Run = _REFIT
) -> Result:
    """Fit again from `theta`, holding the `pinned` parameters where they are."""
    theta = np.clip(theta, problem.lower, problem.upper)
    return solve(problem.holding(pinned, theta), theta, run)


def on_edge_of_counts(
    problem: Independent, outcome: Result, start: np.ndarray
) -> tuple[Result, np.ndarray]:
    """Converge with every mean kept inside its range. Also says which lanes press on the edge."""
    likelihood = problem.likelihood
    assert isinstance(likelihood, Counts)
    barrier, steps = problem.with_likelihood(likelihood.but(barrier=True)), outcome.steps
    theta, before = outcome.theta, 2 * outcome.theta - start  # The first move is back off the edge.
    for count in BARRIERS:
        softened = barrier.with_data(y=likelihood.softened(problem.data, count).y)
        # The optimum moves in proportion to the count, which Newton's step would overshoot.
        ahead = theta + (theta - before) * BARRIERS[1] / BARRIERS[0]
        costs = [solve(softened, point, Run(0, 0, rough=True)).cost for point in (ahead, theta)]
        run = barrier_run(count)
        inner = solve(softened, np.where((costs[0] < costs[1])[:, None], ahead, theta), run)
        before, theta, steps = theta, inner.theta, steps + inner.steps
    found = solve(problem, theta, MEASURE)
    pressed = (inner.distance <= 10 * run.tol) & (found.distance > STATIONARY)
    found = found.but(
        distance=np.where(pressed, 0, found.distance), steps=steps, history=None, path=None
    )
    better = np.flatnonzero(found.cost <= outcome.cost + STATIONARY**2)
    pressed &= found.cost <= outcome.cost + STATIONARY**2
    return (outcome.put(better, found.take(better)) if len(better) else outcome), pressed


def barrier_run(count: float) -> Run:
    """The solver reads its standard errors from residuals that grow as 1 / sqrt(count)."""
    return Run(100, max(STATIONARY * count**0.5 / 10, count / 100), stable=True)


def on_corners(problem: Independent, outcome: Result) -> Result:
    """Minima on a corner of the cost, as `abs` makes.

    Each parameter in turn is held just below, at and just above its value while the others are
    fitted. If nothing lowers the cost it is a minimum. If something does, that is the new point.
    """
    curve, p = problem.curve, outcome.theta.shape[1]
    smooth = isinstance(curve, Graph) and not any(
        n.op in CORNERS and n.parameters for n in curve.nodes
    )
    if smooth or p > WIDE or not problem.curved.any():
        return outcome
    pinned = np.repeat(np.eye(p, dtype=bool)[problem.curved], 3, 0)
    offsets = pinned * np.resize([-STATIONARY, 0, STATIONARY], len(pinned))[:, None]
    for _ in range(_MOST_MOVES):
        stalled = (outcome.stop == Stop.STALLED) & (outcome.distance > STATIONARY)
        stuck = np.flatnonzero(stalled & (outcome.inflation < 100 * RIDGE))
        if not len(stuck):
            break
        here, each = outcome.take(stuck), np.repeat(stuck, len(pinned))
        errors = np.sqrt(here.variance * here.dispersion[:, None])
        trials = (here.theta[:, None] + offsets * errors[:, None]).reshape(-1, p)
        refits = refit_pinned(problem.take(each), trials, np.tile(pinned, (len(stuck), 1)))
        costs = refits.cost.reshape(len(stuck), -1)
        best = np.nan_to_num(costs, nan=np.inf).argmin(1) + len(pinned) * np.arange(len(stuck))
        settled = (costs >= (here.cost - STATIONARY**2 * here.dispersion)[:, None]).all(1)
        start = np.where(settled[:, None], here.theta, refits.theta[best])
        onward = solve(problem.take(stuck), start, _POLISH)
        distance = np.where(settled, 0, onward.distance)
        outcome = outcome.put(
            stuck, onward.but(distance=distance, steps=here.steps, history=here.history)
        )
    return outcome


def on_folds(problem: Independent, outcome: Result, start: np.ndarray) -> tuple[Result, np.ndarray]:
    """Minima where a parameter's derivative vanishes, as that of b**2 does at zero.

    Such a parameter is held while the others are fitted, and the cost must rise on both sides of
    it. Its error is the distance at which the cost has risen by one variance.
    """
    verified = np.zeros(len(start), bool)
    theta, folded = outcome.theta.copy(), _vanished(problem, outcome)
    lanes = np.flatnonzero(folded.any(1))
    for _ in range(_MOST_MOVES):
        if not len(lanes):
            break
        part = problem.take(lanes)
        rest = refit_pinned(part, theta[lanes], folded[lanes], _POLISH)
        widths, theta[lanes] = _ladder(part, rest, folded[lanes], start[lanes])
        moved = (theta[lanes] != rest.theta).any(1)
        rises = np.isfinite(np.where(folded[lanes], widths, 0)).all(1)
        promised = _promised_widths(outcome.take(lanes))
        folds = np.where(folded[lanes], promised > _FLAT * widths, True).all(1)
        sound = (rest.distance <= STATIONARY) & (rest.inflation < RIDGE) & rises & folds
        if len(done := np.flatnonzero(sound & ~moved)):
            found = _with_widths(rest.take(done), folded[lanes[done]], widths[done])
            outcome = outcome.put(
                lanes[done], found.but(steps=outcome.steps[lanes[done]], history=None)
            )
            verified[lanes[done]] = True
        was_bound = (folded[lanes] & part.at_bounds(rest.theta)).any(1)
        if len(off := np.flatnonzero(moved & was_bound)):  # A step had landed on a ridge there.
            beyond = solve(part.take(off), theta[lanes[off]], _POLISH)
            if len(clear := np.flatnonzero(is_clean(beyond))):
                outcome = outcome.put(lanes[off[clear]], beyond.take(clear))
                sound[off[clear]] = False
        lanes = lanes[moved & sound]
    return outcome, verified


def _promised_widths(outcome: Result) -> np.ndarray:
    """How far each parameter alone must move, by its derivative, to add a variance to the cost."""
    assert outcome.factor is not None
    return np.sqrt(_variance(outcome)[:, None] / (outcome.factor[..., :-1] ** 2).sum(1))


def _variance(outcome: Result) -> np.ndarray:
    return np.maximum(outcome.cost / outcome.used, EXACT * outcome.rounding)


def _vanished(problem: Independent, outcome: Result) -> np.ndarray:
    promised = _promised_widths(outcome)
    is_bound = problem.at_bounds(outcome.theta)
    flat = np.where(is_bound, promised == np.inf, promised > _FLAT * abs(outcome.theta))
    return flat & problem.curved & problem.free


def _ladder(
    problem: Independent, here: Result, folded: np.ndarray, start: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How far each folded parameter can go for one variance, and the best point met on the way.

    The width is infinite if a side never rises, or is a plateau up to a wall.
    """
    lane, which = np.repeat(np.nonzero(folded), 2, 1)  # a walk for each side
    side, origin = np.resize([-1, 1], len(lane)), here.theta[lane, which]
    farthest = np.full(len(lane), np.inf)
    if problem.curve.fragile:
        size = np.fmax(abs(origin), abs(start[lane, which]))
        farthest = _NEAR * np.where(size > 0, size, 1)
    offset, variance = np.fmax(_LOWEST_RUNG * abs(origin), _LOWEST_RUNG**2), _variance(here)
    best, lowest = here.theta.copy(), here.cost - STATIONARY**2 * variance
    lower, upper = (np.broadcast_to(b, folded.shape) for b in (problem.lower, problem.upper))
    has_room = origin != np.where(side < 0, lower[lane, which], upper[lane, which])
    rises, reach = np.zeros((3, len(lane))), np.where(has_room, np.inf, 0)
    going = np.flatnonzero(has_room)
    for _ in range(_RUNGS):
        own = lane[going]
        trials, part = here.theta[own], problem.take(own)
        trials[np.arange(len(going)), which[going]] += (side * offset)[going]
        trial = solve(part, np.clip(trials, part.lower, part.upper), Run(0, 0, rough=True))
        np.fmin.at(lowest, own, trial.cost)
        best[own[trial.cost == lowest[own]]] = trial.theta[trial.cost == lowest[own]]

        rise = (trial.cost - here.cost[own]) / variance[own]
        rises[:, going] = rises[1, going], rises[2, going], rise
        arrived = going[(rise >= 1) & (rises[0, going] > rise * _RUNG ** (-2 * _STEEPEST))]
        exponent = np.log(rises[2, arrived] / rises[1, arrived]) / np.log(_RUNG)
        reach[arrived] = offset[arrived] * rises[2, arrived] ** (-1 / exponent)
        offset[going] *= _RUNG
        if not len(going := going[(rise < 1) & (offset[going] <= farthest[going])]):
            break
    widths = np.zeros(folded.shape)
    np.maximum.at(widths, (lane, which), reach)
    return widths, best


def _with_widths(rest: Result, folded: np.ndarray, widths: np.ndarray) -> Result:
    """As if each folded parameter had been measured apart, to within its width."""
    assert rest.factor is not None
    variance = widths**2 / _variance(rest)[:, None]
    rows = np.where(folded, variance**-0.5, 0)[:, None] * np.eye(*rest.factor.shape[1:])[:, :-1]
    rows = np.pad(rows, [(0, 0), (0, 0), (0, 1)])
    factor = np.linalg.qr(np.concatenate([rest.factor, rows], 1), mode="r")
    spare = rest.used - (~folded & (rest.variance > 0)).sum(1)
    return rest.but(
        factor=factor,
        variance=np.where(folded, variance, rest.variance),
        dispersion=rest.dispersion * np.maximum(spare, 1) / np.maximum(spare - folded.sum(1), 1),
    )
