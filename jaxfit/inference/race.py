"""A race of solvers: equal starts, each optimizer at its best rate, and exact steps to a goal."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import Tiles, solve
from jaxfit.errors import InputError
from jaxfit.inference.reference import cost_ratio
from jaxfit.pipeline.optimizers import driven
from jaxfit.pipeline.options import Options, require_suitable
from jaxfit.pipeline.single import RowSelection
from jaxfit.pipeline.stages import MEASURE, column_norms, feature_scales
from jaxfit.pipeline.tasks import Fit, Task
from jaxfit.pipeline.verdict import diagnose
from jaxfit.runtime.compile import compile_time
from jaxfit.solvers.assess import Outcome, Stop
from jaxfit.solvers.descent import Descent
from jaxfit.tolerances import EXACT

_STEPS = 10_000  # for each run, unless the user says
_TIMED_STEPS = 500
_DRAWN = 4  # candidates for each start
_REACH = 1.5  # a start's parameter may move the curve by up to this many times the data's spread
_MOST_FOLDS = 1.1  # factors of e between a nonlinear parameter's start and its optimum


@dataclass(frozen=True)
class Track:
    """What all the solvers have in common."""

    optimum: Fit
    rows: RowSelection
    starts: np.ndarray  # (starts, p)
    target: float
    options: Options
    has_budget: bool = False  # runs are judged by their last costs, and not by their steps

    @property
    def goal(self) -> float:
        """The cost at which a run is solved. Exact data have no optimum above rounding error."""
        best = self.optimum.fits
        return max(best.cost[0], EXACT * best.rounding[0]) * (1 + self.target)

    def ratio(self, cost: np.ndarray) -> np.ndarray:
        return cost_ratio(cost, self.optimum.fits)


@dataclass(frozen=True)
class SolverRuns:
    """One solver's runs."""

    solver: str | Descent
    rates: np.ndarray  # NaN for one that takes none
    sweep: Outcome[
        np.ndarray
    ]  # each rate from each start, with the steps to the goal where it stayed there
    reached: np.ndarray  # (rates, starts): the steps from which it stayed at the goal, or NaN
    best: int  # of the rates
    runs: list[Outcome[np.ndarray]]  # at that rate from each start, to the end and with histories
    timed: Callable[[], Outcome[np.ndarray]] | None  # a sample of its work, which isn't pickled
    compile_seconds: float

    @property
    def final_costs(self) -> np.ndarray:
        """Like `reached`. One that diverged has no bound, whatever it saw on the way."""
        return _find_final_costs(self.sweep).reshape(self.reached.shape)

    @property
    def diverged(self) -> np.ndarray:
        return (self.sweep.stop == Stop.DIVERGED).reshape(self.reached.shape)

    def first_fit(self, track: Track) -> Fit:
        """Its run from the first start."""
        optimum, start = track.optimum, track.starts[:1]
        fits = diagnose(optimum.problem, self.runs[0], start, probe=False)
        plan = optimum.plan.but(options=track.options.but(solver=self.solver))
        task = Task(plan, optimum.task.problem, start)
        return Fit(task, fits.but(noise=optimum.fits.noise))

    def seconds_per_step(self) -> float:
        """Of one run, with the starts side by side. A compiled loop has no clock of its own."""
        assert self.timed is not None
        times = []
        for _ in range(2):  # The first may pay for compiling.
            start = time.perf_counter()
            steps = self.timed().steps
            times.append(time.perf_counter() - start)
        return min(times) / np.maximum(steps, 1).sum()


@np.errstate(all="ignore")
def run_solver(track: Track, solver: str | Descent, rates: np.ndarray | None) -> SolverRuns:
    """Run a solver from every start and, if it takes a rate, at each of them."""
    require_suitable(track.optimum.problem, solver, track.optimum.plan.parameters.free_labels)
    if not isinstance(solver, Descent):
        return _run_classical(track, track.options.run(solver), solver)
    if not solver.takes_rate:
        rates = np.full(1, np.nan)
    return _sweep(track, solver, _choose_rates(track, solver) if rates is None else rates)


def _run_classical(track: Track, run: Run, name: str) -> SolverRuns:
    problem, starts, clock = track.optimum.problem, track.starts, compile_time.seconds
    runs = [solve(problem, start[None], run.but(detail=True)) for start in starts]
    if name == "lstsq":  # It takes one step, from anywhere.
        pairs = zip(solve(problem, starts, MEASURE).cost, runs, strict=True)
        runs = [r.but(history=np.append(c, r.cost)[None], steps=np.ones(1)) for c, r in pairs]
    hits = [np.flatnonzero(history_of(own) <= track.goal) for own in runs]
    reached = np.array([[hit[0] if len(hit) else np.nan for hit in hits]])

    def timed() -> Outcome[np.ndarray]:
        return solve(problem, starts, run)

    rates, compiling = np.full(1, np.nan), compile_time.seconds - clock
    return SolverRuns(name, rates, Outcome.joined(runs), reached, 0, runs, timed, compiling)


def history_of(run: Outcome[np.ndarray]) -> np.ndarray:
    assert run.history is not None
    return run.history[0, : int(run.steps[0]) + 1]


def _sweep(track: Track, solver: Descent, rates: np.ndarray) -> SolverRuns:
    """Rates and starts are lanes of one kernel. Each start has its own seed for minibatches."""
    problem, starts, options = track.optimum.problem, track.starts, track.options
    clock, seeds = compile_time.seconds, options.seed + np.arange(len(starts))
    tiles = Tiles(problem, len(rates) * len(starts))
    course = options.course(solver).but(every=1, tiles=tiles)
    if options.max_steps is None:
        course = course.but(max_steps=_STEPS)
    if options.tol is None:
        course = course.but(tol=0 if track.has_budget else min(course.tol, track.target**0.5 / 10))

    rate, start = np.divmod(np.arange(len(rates) * len(starts)), len(starts))
    to_goal = course.but(rate=rates[rate], seed=seeds[start], goal=track.goal)
    sweep = driven(problem, starts[start], to_goal)
    is_solved = (sweep.cost <= track.goal) & (sweep.stop == Stop.TOLERANCE)
    reached = np.where(is_solved, sweep.steps, np.nan).reshape(len(rates), -1)
    costs = np.median(_find_final_costs(sweep).reshape(reached.shape), 1)
    steps = np.nan_to_num([median_steps(row) for row in reached])
    keys = [costs, steps, np.isnan(reached).sum(1)]  # the last counts the most
    best = int(np.lexsort(keys + [np.maximum(costs, track.goal)] * track.has_budget)[0])

    course = course.but(rate=rates[best])
    whole = driven(problem, starts, course.but(seed=seeds, detail=True))
    runs = [whole.take(slice(i, i + 1)) for i in range(len(starts))]

    def timed() -> Outcome[np.ndarray]:
        """At the width of the starts alone, and without a minibatch run's extra looks."""
        length = int(min(steps[best] or course.max_steps, _TIMED_STEPS))
        sample = course.but(max_steps=length, every=_TIMED_STEPS, tiles=None)
        return driven(problem, starts, sample)

    return SolverRuns(
        solver, rates, sweep, reached, best, runs, timed, compile_time.seconds - clock
    )


def _find_final_costs(runs: Outcome[np.ndarray]) -> np.ndarray:
    return np.where((runs.stop == Stop.DIVERGED) | np.isnan(runs.cost), np.inf, runs.cost)


def median_steps(reached: np.ndarray) -> float:
    """Of the runs that were solved."""
    return np.nan if np.isnan(reached).all() else float(np.nanmedian(reached))


def _choose_rates(track: Track, solver: Descent) -> np.ndarray:
    """1, 2, 5, 10 and so on, about the natural rates of both kinds of optimizer, in any units.

    One like SGD needs a rate near the inverse curvature. One like Adam moves about one rate in a
    step, so it needs a share of the distance to go.
    """
    curvature = distance = 1.0
    if not solver.whitens:
        there = solve(track.optimum.problem, track.starts, MEASURE)
        sizes = feature_scales(column_norms(there), there.used)
        gaps = abs(track.starts - track.optimum.fits.theta) * (sizes if solver.precondition else 1)
        curvature = 1.0 if solver.precondition else np.median(sizes.max(1)) ** 2
        distance = np.median(gaps.max(1)) or 1.0
    ends = np.log10([[0.01 / curvature, 5 / curvature], [1e-4 * distance, 3 * distance]])
    thirds = np.concatenate([np.arange(low, high + 1) for low, high in np.round(3 * ends)])
    decades, places = np.divmod(np.unique(thirds).astype(int), 3)
    return np.array(
        [f"{'125'[i]}e{power}" for i, power in zip(places, decades, strict=True)], float
    )


@np.errstate(all="ignore")
def draw_starts(optimum: Fit, known: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Every parameter is far from its optimum. The first has the `known` values, if those are."""
    problem, random = optimum.problem, np.random.default_rng(seed)
    drawn = _scatter(optimum, random, max(_DRAWN * count, 40))
    drawn[0] = np.where(np.isnan(known), drawn[0], known)
    there = solve(problem, drawn, Run(0, 0, rough=True))
    usable = np.flatnonzero(np.isfinite(there.cost + there.rounding))
    if not len(usable):
        raise InputError("The model isn't finite at any start that was drawn. Give starts=.")
    # Errors can cancel, which leaves some near the optimum in cost.
    is_far = there.cost >= np.quantile(there.cost[usable], 0.25)
    is_far[0] |= not np.isnan(known).all() and there.cost[0] > 2 * optimum.fits.cost[0]
    return drawn[np.resize(usable[is_far[usable]], count)]


def _scatter(optimum: Fit, random: np.random.Generator, count: int) -> np.ndarray:
    best, problem = optimum.fits, optimum.problem
    theta, lower, upper = best.theta, problem.lower, problem.upper
    reach = _REACH * np.sqrt(best.total) / column_norms(best)
    reach = np.where((reach > 0) & (reach < np.inf), reach, np.fmax(abs(theta), 1))
    shape = (count, theta.shape[1])
    share = random.uniform(0.3, 1, shape) * random.choice([-1, 1], shape)
    share = np.where(theta <= lower, abs(share), np.where(theta >= upper, -abs(share), share))
    # A width or a rate keeps its sign, unless it is zero to within its error.
    error = 3 * best.stderr(known_variance=False)
    keeps_sign = problem.curved & (theta != 0) & ((abs(theta) > error) | (error > reach))
    by_factor = theta * np.exp(share * np.clip(reach / theta, -_MOST_FOLDS, _MOST_FOLDS))
    drawn = np.where(keeps_sign, by_factor, theta + share * np.fmax(reach, abs(theta)))
    inside = theta + abs(share) * (np.clip(drawn, lower, upper) - theta)
    return np.where((drawn <= lower) | (drawn >= upper), inside, drawn)
