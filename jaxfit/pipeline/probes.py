"""Minima at which the gradient doesn't vanish, or at which Gauss-Newton can't see that it does.

Each `verify_` function takes lanes that seem not to have converged, moves on those that can do
better, and gives a distance of zero to those that it has verified.
"""

from typing import TypeAlias

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.pipeline.rank import invert_jacobian
from jaxfit.problem.counts import Counts
from jaxfit.problem.problem import Independent, Problem, SomeProblem
from jaxfit.records import box, unbox
from jaxfit.search.structure import CORNERS
from jaxfit.solvers.assess import Outcome, Stop
from jaxfit.tolerances import EXACT, ILL_CONDITIONED, POLISHED, REFITTED, RIDGE, STATIONARY, WIDE
from jaxfit.tracing.curve import Curve
from jaxfit.tracing.graph import Graph

Solved: TypeAlias = Outcome[np.ndarray]

EVALUATE = Run(0, 0, rough=True)  # for the cost alone
MEASURE = Run(0, 0, detail=True)  # for the factor too
_REFIT = Run(200, REFITTED)
_POLISH = Run(200, POLISHED, detail=True)
_MOST_MOVES = 8

_BARRIERS = 10.0 ** -np.arange(2, 8)  # the counts that stand in for none
_BLIND_STEPS = 4  # of Gauss-Newton, where the cost is too noisy to judge them
_NOISE_MARGIN = 3  # times the noise in the cost
_FLAT = 30  # a derivative that promises this many times too little change has vanished
_RUNG, _RUNGS = 4.0, 40  # a ladder of offsets, which spans 24 decades
_LOWEST_RUNG = 1e-6  # of the parameter
_STEEPEST = 5  # near a fold the cost rises as the offset's square, and then as its fourth power
_NEAR = 30  # times its size or its start; a fragile model isn't called farther out
_STRETCHES = (4, 30, 1e-9)  # of a parameter, to see whether it is running away
_VAGUE = 0.15  # of the range of x; an error in x this large may give the cost several minima
_MIRRORED = (-3, -30, 3, 30)  # times its start: how far a fit with such errors is moved
_NO_WORSE = 1e-6  # relatively, for the cost
_NEARLY_EXACT = 1e-11  # of a constant's rss; a smaller cost tells no two fits apart


def is_clean(outcome: Solved) -> np.ndarray:
    """The lanes that need no closer look."""
    distance, inflation = unbox(outcome.distance, outcome.inflation)
    return box((distance <= STATIONARY) & (inflation < ILL_CONDITIONED))


def probe(
    problem: Problem,
    theta: np.ndarray,
    lane: np.ndarray,
    which: np.ndarray,
    value: np.ndarray,
    run: Run = _REFIT,
) -> Solved:
    """For each i, refit `lane[i]` from theta with the parameter `which[i]` held at `value[i]`."""
    part, pinned = problem.take(lane), np.arange(theta.shape[1]) == which[:, None]
    start = np.clip(np.where(pinned, value[:, None], theta[lane]), part.lower, part.upper)
    return solve(part.holding(pinned, start), start, run)


def keep_inside(problem: SomeProblem, count: float) -> SomeProblem:
    """With this count in each empty row, which keeps the optimum off the edge."""

    def soften(member: Independent) -> Independent:
        likelihood = member.likelihood
        assert isinstance(likelihood, Counts)
        softened = member.with_data(y=likelihood.softened(member.data, count).y)
        return softened.with_likelihood(likelihood.but(barrier=True))

    return problem.map_members(soften)


def verify_edge(problem: Problem, outcome: Solved, start: np.ndarray) -> tuple[Solved, np.ndarray]:
    """Converge with every count's mean kept in its range. Also says which press on the edge.

    A count c in an empty row adds -2 c log f to the deviance. That is a logarithmic barrier, which
    is lowered step by step (Fiacco and McCormick, 1968).
    """
    theta, steps = outcome.theta, outcome.steps
    before = 2 * theta - start  # The first move is back off the edge.
    for count in _BARRIERS:
        inside = keep_inside(problem, count)
        # The optimum moves in proportion to the count, which Newton's step would overshoot.
        ahead = theta + (theta - before) * _BARRIERS[1] / _BARRIERS[0]
        is_better = solve(inside, ahead, EVALUATE).cost < solve(inside, theta, EVALUATE).cost
        # The solver reads its standard errors from residuals that grow as 1 / sqrt(count).
        run = Run(100, max(STATIONARY * count**0.5 / 10, count / 100), stable=True)
        inner = solve(inside, np.where(is_better[:, None], ahead, theta), run)
        before, theta, steps = theta, inner.theta, steps + inner.steps
    found = solve(problem, theta, MEASURE)
    is_no_worse = found.cost <= outcome.cost + STATIONARY**2
    pressed = (inner.distance <= 10 * run.tol) & (found.distance > STATIONARY) & is_no_worse
    found = found.but(
        distance=np.where(pressed, 0, found.distance), steps=steps, history=None, path=None
    )
    lanes = np.flatnonzero(is_no_worse)
    return (outcome.put(lanes, found.take(lanes)) if len(lanes) else outcome), pressed


def verify_within_noise(problem: Problem, outcome: Solved) -> Solved:
    """Minima of a model whose values are noisy, as an adaptive solver's and float32's are.

    The cost is then jagged, so LM stalls where no step seems to help. Such lanes move on by the
    gradient alone, and are verified once the gain that it promises is below the cost's noise.
    """
    if not isinstance(problem, Independent) or isinstance(problem.curve, Graph):
        return outcome
    for lane in np.flatnonzero(_has_stalled(outcome, ILL_CONDITIONED))[:, None]:
        one, first = problem.take(lane), outcome.take(lane)
        if not (noise := _noise_in_cost(one, first)) > 0:
            continue
        best = here = first
        for _ in range(_BLIND_STEPS):
            trial = np.clip(here.theta + _gauss_newton_step(one, here), one.lower, one.upper)
            here = solve(one, trial, MEASURE)
            if not here.cost <= first.cost + noise * first.dispersion:
                break
            best = here if here.distance < best.distance else best
            if here.distance <= STATIONARY:
                break
        if best.distance**2 <= noise:
            verified = best.but(distance=np.zeros(1), steps=first.steps, stop=first.stop)
            outcome = outcome.put(lane, verified.but(history=first.history, path=first.path))
    return outcome


def _has_stalled(outcome: Solved, most_inflation: float) -> np.ndarray:
    is_short = (outcome.stop == Stop.STALLED) & (outcome.distance > STATIONARY)
    return is_short & (outcome.inflation < most_inflation)


def _gauss_newton_step(problem: Independent, outcome: Solved) -> np.ndarray:
    """Of one lane, in the parameters that are neither fixed nor at a bound."""
    assert outcome.factor is not None
    root = invert_jacobian(problem, outcome, problem.at_bounds(outcome.theta)).root[0]
    return -(outcome.factor[..., -1] @ outcome.factor[0, :, :-1]) @ root @ root.T


def _noise_in_cost(problem: Independent, outcome: Solved) -> float:
    """In one lane's variances, from the residuals' third differences (Moré and Wild, 2011)."""
    # Too short for a corner to show, unless JAX traced a solver, whose error varies more slowly.
    reach = 1 if problem.is_fragile and not problem.is_numerical else STATIONARY
    unit_step = _gauss_newton_step(problem, outcome) / outcome.distance
    thetas = outcome.theta + np.linspace(-reach, reach, 7)[:, None] * unit_step
    residuals = problem.residuals(np.clip(thetas, problem.lower, problem.upper))
    jumps = abs(np.diff(residuals, 3, axis=0)).max(0)[problem.data.live()[0]] / 2
    # Noise reaches many rows, where a step in the model itself reaches only a few.
    noise = np.quantile(jumps, 0.75) * np.sqrt(len(jumps) / outcome.dispersion[0]) - STATIONARY
    return _NOISE_MARGIN * noise * (2 + noise)


def verify_corners(problem: Problem, outcome: Solved) -> Solved:
    """Minima on a corner of the cost, as `abs` makes.

    Each parameter in turn is held just below, at and just above its value while the others are
    fitted. If nothing lowers the cost it is a minimum. If something does, that is the new point.
    """
    has_corners = any(_may_have_corners(member.curve) for member in problem.members)
    if not has_corners or outcome.theta.shape[1] > WIDE or not problem.curved.any():
        return outcome
    which = np.repeat(np.flatnonzero(problem.curved), 3)
    offsets = np.resize([-STATIONARY, 0, STATIONARY], len(which))
    for _ in range(_MOST_MOVES):
        if not len(stuck := np.flatnonzero(_has_stalled(outcome, 100 * RIDGE))):
            break
        here, lane = outcome.take(stuck), np.repeat(stuck, len(which))
        errors = np.sqrt(here.variance * here.dispersion[:, None])
        values = here.theta[:, which] + offsets * errors[:, which]
        refits = probe(problem, outcome.theta, lane, np.tile(which, len(stuck)), values.ravel())
        costs = refits.cost.reshape(values.shape)
        best = np.nan_to_num(costs, nan=np.inf).argmin(1) + len(which) * np.arange(len(stuck))
        is_minimum = (costs >= (here.cost - STATIONARY**2 * here.dispersion)[:, None]).all(1)
        start = np.where(is_minimum[:, None], here.theta, refits.theta[best])
        onward = solve(problem.take(stuck), start, _POLISH)
        distance = np.where(is_minimum, 0, onward.distance)
        outcome = outcome.put(
            stuck, onward.but(distance=distance, steps=here.steps, history=here.history)
        )
    return outcome


def _may_have_corners(curve: Curve) -> bool:
    return not isinstance(curve, Graph) or any(
        n.op in CORNERS and n.parameters for n in curve.nodes
    )


def verify_folds(problem: Problem, outcome: Solved, start: np.ndarray) -> tuple[Solved, np.ndarray]:
    """Minima where a parameter's derivative vanishes, as that of b**2 does at zero.

    Such a parameter is held while the others are fitted, and the cost must rise on both sides of
    it. Its error is the distance at which the cost has risen by one variance.
    """
    verified = np.zeros(len(start), bool)
    theta, folded = outcome.theta.copy(), _has_vanished(problem, outcome)
    lanes = np.flatnonzero(folded.any(1))
    for _ in range(_MOST_MOVES):
        if not len(lanes):
            break
        part, pinned = problem.take(lanes), folded[lanes]
        rest = solve(part.holding(pinned, theta[lanes]), theta[lanes], _POLISH)
        widths, theta[lanes] = _climb_ladder(part, rest, pinned, start[lanes])
        moved = (theta[lanes] != rest.theta).any(1)
        is_fold = np.isfinite(widths) & (_promised_widths(outcome.take(lanes)) > _FLAT * widths)
        sound = (
            (rest.distance <= STATIONARY) & (rest.inflation < RIDGE) & (is_fold | ~pinned).all(1)
        )
        if len(done := np.flatnonzero(sound & ~moved)):
            found = _with_widths(rest.take(done), pinned[done], widths[done])
            found = found.but(steps=outcome.steps[lanes[done]], history=None)
            outcome, verified[lanes[done]] = outcome.put(lanes[done], found), True
        was_bound = (pinned & part.at_bounds(rest.theta)).any(1)
        if len(off := np.flatnonzero(moved & was_bound)):  # A step had landed on a ridge there.
            beyond = solve(part.take(off), theta[lanes[off]], _POLISH)
            if len(clear := np.flatnonzero(is_clean(beyond))):
                outcome = outcome.put(lanes[off[clear]], beyond.take(clear))
                sound[off[clear]] = False
        lanes = lanes[moved & sound]
    return outcome, verified


def _promised_widths(outcome: Solved) -> np.ndarray:
    """How far each parameter alone must move, by its derivative, to add a variance to the cost."""
    assert outcome.factor is not None
    return np.sqrt(_variance(outcome)[:, None] / (outcome.factor[..., :-1] ** 2).sum(1))


def _variance(outcome: Solved) -> np.ndarray:
    return np.maximum(outcome.cost / outcome.used, EXACT * outcome.rounding)


def _has_vanished(problem: Problem, outcome: Solved) -> np.ndarray:
    promised = _promised_widths(outcome)
    is_bound = problem.at_bounds(outcome.theta)
    is_flat = np.where(is_bound, promised == np.inf, promised > _FLAT * abs(outcome.theta))
    return is_flat & problem.curved & problem.free


def _climb_ladder(
    problem: Problem, here: Solved, folded: np.ndarray, start: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How far each folded parameter can go for one variance, and the best point met on the way.

    The width is infinite if a side never rises, or is a plateau up to a wall.
    """
    lane, which = np.repeat(np.nonzero(folded), 2, 1)  # a walk for each side
    side, origin = np.resize([-1, 1], len(lane)), here.theta[lane, which]
    farthest = np.full(len(lane), np.inf)
    if problem.is_fragile:
        size = np.fmax(abs(origin), abs(start[lane, which]))
        farthest = _NEAR * np.where(size > 0, size, 1)
    offset, variance = np.fmax(_LOWEST_RUNG * abs(origin), _LOWEST_RUNG**2), _variance(here)
    best, lowest = here.theta.copy(), here.cost - STATIONARY**2 * variance
    lower, upper = (np.broadcast_to(b, folded.shape) for b in (problem.lower, problem.upper))
    has_room = origin != np.where(side < 0, lower[lane, which], upper[lane, which])
    rises, reach = np.zeros((3, len(lane))), np.where(has_room, np.inf, 0)  # the last three rungs'
    going = np.flatnonzero(has_room)
    for _ in range(_RUNGS):
        own = lane[going]
        trials, part = here.theta[own], problem.take(own)
        trials[np.arange(len(going)), which[going]] += (side * offset)[going]
        trial = solve(part, np.clip(trials, part.lower, part.upper), EVALUATE)
        np.fmin.at(lowest, own, trial.cost)
        is_lowest = trial.cost == lowest[own]
        best[own[is_lowest]] = trial.theta[is_lowest]

        rise = (trial.cost - here.cost[own]) / variance[own]
        rises[:, going] = rises[1, going], rises[2, going], rise
        is_gradual = rises[0, going] > rise * _RUNG ** (-2 * _STEEPEST)
        arrived = going[(rise >= 1) & is_gradual]
        exponent = np.log(rises[2, arrived] / rises[1, arrived]) / np.log(_RUNG)
        reach[arrived] = offset[arrived] * rises[2, arrived] ** (-1 / exponent)
        offset[going] *= _RUNG
        is_inside = (trial.theta == trials).all(1)  # Past a bound, every rung is the same.
        if not len(going := going[(rise < 1) & is_inside & (offset[going] <= farthest[going])]):
            break
    widths = np.zeros(folded.shape)
    np.maximum.at(widths, (lane, which), reach)
    return widths, best


def _with_widths(rest: Solved, folded: np.ndarray, widths: np.ndarray) -> Solved:
    """As if each folded parameter had been measured apart, to within its width."""
    assert rest.factor is not None
    variance = widths**2 / _variance(rest)[:, None]
    rows = np.where(folded, variance**-0.5, 0)[:, None] * np.eye(*rest.factor.shape[1:])[:, :-1]
    rows = np.pad(rows, [(0, 0), (0, 0), (0, 1)])
    dof = rest.used - (~folded & (rest.variance > 0)).sum(1)
    return rest.but(
        factor=np.linalg.qr(np.concatenate([rest.factor, rows], 1), mode="r"),
        variance=np.where(folded, variance, rest.variance),
        dispersion=rest.dispersion * np.maximum(dof, 1) / np.maximum(dof - folded.sum(1), 1),
    )


@np.errstate(all="ignore")
def find_runaways(problem: Problem, outcome: Solved) -> np.ndarray:
    """The parameters that fit no worse when far larger, and worse when small."""
    if outcome.theta.shape[1] > WIDE or problem.is_long or not problem.curved.any():
        return np.zeros(outcome.theta.shape, bool)
    cost, nearly_exact = outcome.cost, _NEARLY_EXACT * outcome.total
    round_off = 1e3 * np.sqrt(cost * outcome.rounding)
    ceiling = cost * (1 + _NO_WORSE) + round_off + np.where(cost < nearly_exact, nearly_exact, 0)

    runs = np.broadcast_to(problem.free, outcome.theta.shape).copy()
    for stretch in _STRETCHES:
        trials = outcome.theta * stretch
        trials = trials if stretch > 1 else trials.clip(-1, 1)  # It may have run as far as 1e80.
        inside = (trials >= problem.lower) & (trials <= problem.upper)
        runs &= inside | (stretch < 1)
        lane, which = np.nonzero(runs & inside)
        if len(lane):
            run = _REFIT.but(stable=True)
            refits = probe(problem, outcome.theta, lane, which, trials[lane, which], run)
            runs[lane, which] = (refits.cost <= ceiling[lane]) == (stretch > 1)
    return runs


def has_vague_x(problem: Problem) -> np.ndarray | bool:
    """For each curve, whether an error in x rivals the range of x."""
    if not isinstance(problem, Independent) or (data := problem.data).x_sigma is None:
        return False
    x, errors = (np.where(data.live()[:, None], a, np.nan) for a in (data.x, data.x_sigma))
    span = np.fmax.reduce(x, -1) - np.fmin.reduce(x, -1)
    return (np.fmax.reduce(errors, -1) > _VAGUE * span).any(1)


def past_infinity(problem: Problem, outcome: Solved, start: np.ndarray, run: Run) -> Solved:
    """With errors in x, a line can steepen for ever, and go on improving beyond the vertical.

    So a lane that hasn't converged starts again on each side of its start. So does one with
    a vague x, as its cost may have several minima.
    """
    is_unsure = has_vague_x(problem) | ~is_clean(outcome)
    if not len(lanes := np.flatnonzero(is_unsure & np.isfinite(outcome.cost))):
        return outcome
    part, best, start = problem.take(lanes), outcome.take(lanes), start[lanes]
    move = best.theta - start
    reach = (abs(move) / np.where(start == 0, 1, abs(start))).max(1, keepdims=True)
    for sizes in _MIRRORED:
        mirrored = np.clip(start + move * (sizes / reach), part.lower, part.upper)
        again = solve(part, mirrored, run)
        if len(
            better := np.flatnonzero(is_clean(again) & (again.cost < best.cost * (1 - _NO_WORSE)))
        ):
            best = best.put(better, again.take(better))
    return outcome.put(lanes, best)
