"""The moves of a search. Each proposes starts for some lanes, and polishes them by LM."""

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.problem.likelihoods import PowerOfMean
from jaxfit.problem.problem import Problem
from jaxfit.records import take
from jaxfit.search.candidates import candidates
from jaxfit.search.dictionary import Dictionary, Entry
from jaxfit.search.rows import despiked
from jaxfit.search.standings import Optima, Standings
from jaxfit.search.structure import OFFSET, Part, bits_of, members, parts_of, terms_of
from jaxfit.search.survey import Survey
from jaxfit.search.symmetry import conventional, symmetries
from jaxfit.solvers.assess import Outcome

_TOL = 3e-3  # standard errors
_LINEAR = Run(4, 0.1, rough=True)  # one step solves linear parameters, but for bounds or a loss
_HEAT = Run(25, _TOL, rough=True)
_FINAL = Run(200, _TOL, rough=True)
_WITHIN_REACH = 10  # variances behind the leader
_MOST_VALUES = 1 << 21  # of y, counting a copy for each candidate, in one race
_BY_TERM = 0.85  # of the candidates that keep part of a fit, the share that redraw one whole term
_LIFTS = (0.03, 0.3, 3)  # of y's mean; a baseline is raised by these until the mean is allowed


class Hunt:
    """A search on lanes that all lack the same parameters.

    `rough` is a stand-in for `problem`, perhaps with fewer rows.
    """

    def __init__(
        self, problem: Problem, rough: Problem, known: np.ndarray, height: float, seed: int
    ) -> None:
        self.rough, self.known, self.seed = rough, known, seed
        self.smooth = despiked(rough)
        self.rows = np.broadcast_to(rough.data.live().sum(-1), len(known))
        # Optima are ranked by the true likelihood, if it has a cost and no rows were merged.
        likelihood = problem.likelihood
        differs = not likelihood.starts_anywhere and not isinstance(likelihood, PowerOfMean)
        self.true = None
        if differs and rough.data.y.shape[-1] == problem.data.y.shape[-1]:
            self.true = rough.but(measured=problem.measured).with_data(scale=rough.data.scale)
        self.linear = rough.free[0] & rough.curve.linear
        self.wanted = np.isnan(known[0]) & ~self.linear
        every = parts_of(rough.curve, bits_of(self.wanted), bits_of(self.linear))
        self.parts = list(every[1:])
        self.dictionary = Dictionary(self.smooth, known, every, height, seed)
        self.standings = Standings(self.true or rough, known)
        # From amplitudes of zero, LM's first step solves for them and can move nothing else.
        zero_allowed = (rough.lower <= 0) & (rough.upper >= 0) | ~self.linear
        self._starts_at_zero = zero_allowed.all(1) & all(
            OFFSET not in p.columns for p in self.parts
        )

    def rebuild(self, lanes: np.ndarray, parts: list[Part], entries: list[Entry]) -> np.ndarray:
        """Take `parts` out of the best fit, and put them back one by one from the dictionary.

        Each has its entry. Like every move, this gives the lanes that made progress.
        """
        placed = [part for part in self.parts if part not in parts]
        theta = (self.standings.best.theta if placed else self.known)[lanes]
        for step, (part, entry) in enumerate(zip(parts, entries, strict=True)):
            # Of just two, the first needs no polish: it leaves too little to mislead the second.
            if placed and (step == 0 or len(parts) > 2):
                theta = self._fitted_alone(lanes, theta, placed)
            lanes, theta = _entrants(
                lanes, self.dictionary.starts(lanes, theta, placed, part, entry)
            )
            placed.append(part)
        theta = np.where(self.linear, 0, theta)
        unsolved = np.broadcast_to(~take(self._starts_at_zero, lanes), len(lanes))
        if unsolved.any() and self.linear.any():
            theta[unsolved] = self._run(
                lanes[unsolved], theta[unsolved], _LINEAR, ~self.linear
            ).theta
        return self.polish(lanes, theta)

    def _fitted_alone(self, lanes: np.ndarray, theta: np.ndarray, placed: list[Part]) -> np.ndarray:
        absent = [part for part in self.parts if part not in placed]
        if any(OFFSET in part.columns for part in absent):  # No amplitude can switch it off.
            return theta
        held = np.zeros(len(self.linear), bool)
        held[[j for part in absent for j in part.shape + part.columns]] = True
        held[[j for part in placed for j in part.shape]] = False
        start = self._run(
            lanes, np.where(self.linear, 0, theta), _LINEAR, held | ~self.linear
        ).theta
        return self._run(lanes, start, _HEAT, held).theta

    def race(
        self, lanes: np.ndarray, turn: int, drawn: int, raced: int, finished: int
    ) -> np.ndarray:
        """Draw candidates from the data, run the most promising a little way, and finish the best.

        On odd turns they keep part of the best fit, and aim the rest at its residuals.
        """
        size, progress = max(_MOST_VALUES // (drawn * self.rough.data.y.shape[-1]), 1), []
        for chunk in np.split(lanes, range(size, len(lanes), size)):
            ranked = self.drawn(chunk, turn, drawn)
            # The leaders tend to share a valley, so some from further down join them.
            others = np.linspace(raced // 2, drawn // 2, raced - raced // 2).astype(int)
            entrants = ranked[:, [*range(raced // 2), *others]]
            if raced > finished:
                entrants = self._ranked(chunk, entrants, _HEAT)
            progress.append(self.polish(*_entrants(chunk, entrants[:, :finished])))
        return np.concatenate(progress)

    def drawn(self, lanes: np.ndarray, turn: int, count: int) -> np.ndarray:
        """Candidates, (lanes, count, p), best first, with their linear parameters solved."""
        problem, random = self.smooth.take(lanes), np.random.default_rng([self.seed, turn])
        signal, keeps = problem.data.y, turn % 2 == 1 and self.wanted.sum() > 1
        if keeps:
            best = self.standings.best.theta[lanes]
            left = signal - problem.curve.values(problem.data.x, best)
            signal = np.where(np.isfinite(left), left, signal)
        theta = candidates(problem, Survey(problem.data, signal), self.known[lanes], random, count)
        if keeps:
            theta = np.where(self._kept(random, count), best[:, None], theta)
        return self._ranked(lanes, np.where(self.linear, 0, theta), _LINEAR, ~self.linear)

    def _kept(self, random: np.random.Generator, count: int) -> np.ndarray:
        """Which parameters each candidate keeps: all but one term's, or else a random half."""
        p, wanted = len(self.wanted), bits_of(self.wanted)
        terms = sorted({term.parameters for term in terms_of(self.rough.curve)})
        outside = [~np.isin(range(p), members(term)) for term in terms if term & wanted]
        kept = random.random((count, p)) < 0.5
        if len(outside) > 1:
            by_term = np.array(outside)[random.integers(len(outside), size=count)]
            kept = np.where(random.random((count, 1)) < _BY_TERM, by_term, kept)
        one = random.choice(np.flatnonzero(self.wanted), count)
        kept[np.arange(count), one] &= ~kept[:, self.wanted].all(1)
        return kept

    def mirror(self, lanes: np.ndarray) -> None:
        """Try each pair of parameters that can trade places the other way round."""
        for i, j in symmetries(self.rough, self.standings.best.theta[0]).swaps:
            theta, pair = self.standings.best.theta[lanes], np.isin(range(len(self.linear)), (i, j))
            theta[:, [i, j]] = theta[:, [j, i]]
            self.polish(lanes, self._ranked(lanes, theta[:, None], _HEAT, pair)[:, 0])

    def polish(self, lanes: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Run LM from a start for each of `lanes`, which are in order and may repeat."""
        rough = self.rough.take(lanes)
        found = Optima.of(solve(rough, np.clip(starts, rough.lower, rough.upper), _HEAT))
        # Most runs that take longer are lost, and only those near the lead are worth finishing.
        lead = self.standings.costs() if self.true is None else np.full(len(self.known), np.inf)
        np.minimum.at(lead, lanes, found.cost)
        slow = np.flatnonzero(
            found.unfinished & (found.cost <= lead[lanes] + _WITHIN_REACH * found.variance)
        )
        if len(slow):
            found = found.put(slow, Optima.of(solve(rough.take(slow), found.theta[slow], _FINAL)))
        if self.true is not None:
            true = self.true.take(lanes)
            outcome = allowed(true, rough, found.theta, _FINAL)
            # On the edge of its domain a likelihood has optima that don't look like any.
            inflation = np.fmin(found.inflation, Optima.of(outcome).inflation)
            found = Optima.of(outcome, true.likelihood.is_discrete).but(inflation=inflation)
        found = found.but(theta=conventional(rough, found.theta[:, None], self.known[lanes])[:, 0])
        turns = np.arange(len(lanes)) - np.searchsorted(lanes, lanes)
        each = (np.flatnonzero(turns == turn) for turn in range(turns.max() + 1))
        return np.concatenate(
            [self.standings.offer(lanes[rows], found.take(rows)) for rows in each]
        )

    def _ranked(
        self, lanes: np.ndarray, starts: np.ndarray, run: Run, pinned: np.ndarray | None = None
    ) -> np.ndarray:
        """Where each of the starts, (lanes, count, p), gets to, the best first."""
        count, p = starts.shape[1:]
        rows = np.repeat(lanes, count) if len(lanes) > 1 else lanes
        outcome = self._run(rows, starts.reshape(-1, p), run, pinned)
        order = outcome.cost.reshape(-1, count, 1).argsort(1, kind="stable")
        return np.take_along_axis(outcome.theta.reshape(starts.shape), order, 1)

    def _run(
        self, lanes: np.ndarray, starts: np.ndarray, run: Run, pinned: np.ndarray | None
    ) -> Outcome[np.ndarray]:
        problem = self.rough.take(lanes)
        starts = np.clip(starts, problem.lower, problem.upper)
        return solve(problem if pinned is None else problem.holding(pinned, starts), starts, run)


def _entrants(lanes: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Starts of shape (lanes, count, p) as a list, each with its lane, less those that are NaN."""
    row, slot = (~np.isnan(starts).any(-1) | (np.arange(starts.shape[1]) == 0)).nonzero()
    return lanes[row], starts[row, slot]


def allowed(problem: Problem, rough: Problem, theta: np.ndarray, run: Run) -> Outcome[np.ndarray]:
    """Solve from a least-squares fit, first moving it if the likelihood forbids its mean."""
    outcome, linear = solve(problem, theta, run), np.array(problem.curve.linear)
    for lift in (*_LIFTS, 0) if linear.any() else ():
        if not len(lanes := np.flatnonzero(~np.isfinite(outcome.cost))):
            break
        part, start = rough.take(lanes), theta[lanes]
        if lift:
            live = part.data.live()
            mean = np.where(live, part.data.y, 0).sum(-1, keepdims=True) / live.sum(
                -1, keepdims=True
            )
            part = part.with_data(y=(part.data.y + lift * mean) / (1 + lift))
            start = solve(part.holding(~linear, start), start, _LINEAR).theta
        else:
            start = np.clip(np.where(linear, abs(start), start), part.lower, part.upper)
        outcome = outcome.put(lanes, solve(problem.take(lanes), start, run))
    return outcome
