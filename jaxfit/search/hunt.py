"""The moves of a search. Each proposes starts for some lanes, and polishes them by LM.

Each gives back the lanes in which it made progress.
"""

from dataclasses import dataclass

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.problem.likelihoods import PowerOfMean
from jaxfit.problem.problem import Independent
from jaxfit.search.candidates import candidates
from jaxfit.search.dictionary import Dictionary, Entry
from jaxfit.search.rows import despiked
from jaxfit.search.standings import Optima, Standings
from jaxfit.search.structure import (
    OFFSET,
    WAVES,
    Part,
    bits_of,
    inside,
    members,
    outside_waves,
    parts_of,
    terms_of,
)
from jaxfit.search.survey import Survey
from jaxfit.search.symmetry import conventional, symmetries
from jaxfit.solvers.assess import Outcome
from jaxfit.tolerances import WIDE

Move = dict[int, Entry]  # the numbers of some parts, in the order that they are to be placed

_LINEAR = Run(4, 0.1, rough=True)  # one step solves linear parameters, but for bounds or a loss
_HEAT = Run(25, 3e-3, rough=True)  # most runs that take longer are lost
_FINAL = _HEAT.but(max_steps=200)
_WITHIN_REACH = 10  # variances behind the leader, for a slow run to be worth finishing
_MOST_VALUES = 1 << 21  # of y, counting a copy for each candidate, in one race
_BY_TERM = 0.85  # of the candidates that keep part of a fit, the share that redraw one whole term
_SPARSE = 0.25  # of the rows with no count; least squares is then far from the likelihood
_SLIPS = np.pi * np.array([-2, -1, -0.5, 0.5, 1, 2])  # radians
_LIFTS = (0.03, 0.3, 3)  # how far y is drawn towards its mean, until the fit's mean is allowed


@dataclass(frozen=True)
class Race:
    """How many candidates are drawn, run a little way, and finished."""

    drawn: int
    raced: int
    finished: int


class Hunt:
    """A search on lanes that all lack the same parameters. `rough` stands in for `problem`."""

    def __init__(
        self, problem: Independent, rough: Independent, known: np.ndarray, height: float, seed: int
    ) -> None:
        self.rough, self.known, self._seed, self._smooth = rough, known, seed, despiked(rough)
        live = rough.data.live()
        weight = live * (1.0 if rough.data.weight is None else rough.data.weight)
        self.rows = np.broadcast_to(live.sum(-1), len(known))
        # As many rows of equal weight would tell about as much.
        self.telling = np.broadcast_to(weight.sum(-1) ** 2 / np.vecdot(weight, weight), len(known))
        self.linear = rough.free[0] & rough.curve.linear
        self.is_wide = known.shape[1] > WIDE
        self.wanted = np.isnan(known[0]) & ~self.linear
        parts = parts_of(rough.curve, bits_of(self.wanted), bits_of(self.linear))
        self.parts = list(parts[1:])
        self.dictionary = Dictionary(self._smooth, known, parts, height, seed)
        # Optima are ranked by the true likelihood, if it has a cost and no rows were merged.
        self._true, likelihood = None, problem.likelihood
        has_own_cost = not likelihood.starts_anywhere and not isinstance(likelihood, PowerOfMean)
        if has_own_cost and rough.data.y.shape[-1] == problem.data.y.shape[-1]:
            self._true = rough.but(measured=problem.measured).with_data(scale=rough.data.scale)
        self.sparse = np.zeros(len(known), bool)
        if self._true is not None and likelihood.is_discrete:
            self.sparse |= np.mean(problem.data.y == 0, -1, where=live) > _SPARSE
        self.standings = Standings(self._true or rough, known)

    def rebuild(self, lanes: np.ndarray, move: Move) -> np.ndarray:
        """Take some parts out of the best fit, and put them back one by one from the dictionary."""
        placed = [part for i, part in enumerate(self.parts) if i not in move]
        theta = (self.standings.best.theta if placed else self.known)[lanes]
        for i, entry in move.items():
            # Without two parts the rest would go astray, and one alone can't mislead the other.
            if placed and len(move) != 2:
                theta = self._fitted_alone(lanes, theta, placed)
            starts = self.dictionary.starts(lanes, theta, placed, self.parts[i], entry)
            row, slot = (~np.isnan(starts).any(-1) | (np.arange(entry.count) == 0)).nonzero()
            lanes, theta, placed = lanes[row], starts[row, slot], [*placed, self.parts[i]]
        return self.polish(lanes, self._with_linear(lanes, theta).theta)

    def _fitted_alone(self, lanes: np.ndarray, theta: np.ndarray, placed: list[Part]) -> np.ndarray:
        absent = [part for part in self.parts if part not in placed]
        if any(OFFSET in part.columns for part in absent):  # No amplitude can switch it off.
            return theta
        held = np.zeros(len(self.linear), bool)
        held[[j for part in absent for j in part.shape + part.columns]] = True
        held[[j for part in placed for j in part.shape]] = False
        return self._run(lanes, self._with_linear(lanes, theta, held).theta, _HEAT, held).theta

    def race(self, lanes: np.ndarray, turn: int, race: Race) -> np.ndarray:
        """Draw candidates from the data, run the most promising a little way, and finish the best.

        On odd turns they keep part of the best fit, and aim the rest at its residuals.
        """
        size, progress = max(_MOST_VALUES // (race.drawn * self.rough.data.y.shape[-1]), 1), []
        # The leaders tend to share a valley, so as many from further down join them.
        half = race.raced // 2
        places = [*range(half), *np.linspace(half, race.drawn // 2, race.raced - half, dtype=int)]
        for chunk in np.split(lanes, range(size, len(lanes), size)):
            entrants = np.concatenate(self.drawn(chunk, turn, race.drawn)[:, places])
            heats = self._run(np.repeat(chunk, race.raced), entrants, _HEAT)
            finalists = np.concatenate(_best_first(heats, race.raced)[:, : race.finished])
            progress.append(self.polish(np.repeat(chunk, race.finished), finalists))
        return np.concatenate(progress)

    def drawn(self, lanes: np.ndarray, turn: int, count: int) -> np.ndarray:
        """Candidates, (lanes, count, p), best first, with their linear parameters solved."""
        problem, random = self._smooth.take(lanes), np.random.default_rng([self._seed, turn])
        signal, keeps = problem.data.y, turn % 2 == 1 and self.wanted.sum() > 1
        if keeps:
            best = self.standings.best.theta[lanes]
            left = signal - problem.curve.values(problem.data.x, best)
            signal = np.where(np.isfinite(left), left, signal)
        theta = candidates(problem, Survey(problem.data, signal), self.known[lanes], random, count)
        if keeps:
            theta = np.where(self._kept(random, count), best[:, None], theta)
        return _best_first(self._with_linear(np.repeat(lanes, count), np.concatenate(theta)), count)

    def _kept(self, random: np.random.Generator, count: int) -> np.ndarray:
        """Which parameters each candidate keeps: all but one term's, or else a random half."""
        p, wanted = len(self.wanted), bits_of(self.wanted)
        terms = sorted({term.parameters for term in terms_of(self.rough.curve)})
        outside = [~np.isin(range(p), members(term)) for term in terms if term & wanted]
        kept = random.random((count, p)) < 0.5
        if len(outside) > 1:
            by_term = np.array(outside)[random.integers(len(outside), size=count)]
            kept = np.where(random.random((count, 1)) < _BY_TERM, by_term, kept)
        return kept & ~kept[:, self.wanted].all(1, keepdims=True)

    def hop(self, lanes: np.ndarray) -> np.ndarray:
        """Try the dips next to the best, in a cost that ripples.

        It does so each time that a wave slips under its envelope.
        """
        curve, best, wanted = self.rough.curve, self.standings.best, bits_of(self.wanted)
        lanes, progress = lanes[~best.exact[lanes]], [lanes[:0]]
        for j in members(inside(curve, WAVES) & outside_waves(curve) & wanted):
            # A turn of one radian changes a wave by about its own size.
            radian = best.errors[lanes, j] * np.sqrt(best.explained[lanes] * self.rows[lanes])
            progress.append(self._moved(lanes, j, radian[:, None] * _SLIPS))
        return np.unique(np.concatenate(progress))

    def _moved(self, lanes: np.ndarray, j: int, steps: np.ndarray) -> np.ndarray:
        row, slot = np.isfinite(steps).nonzero()
        if not len(lanes := lanes[row]):
            return lanes
        theta = self.standings.best.theta[lanes]
        theta[:, j] += steps[row, slot]
        return self.polish(lanes, self._with_linear(lanes, theta).theta)

    def mirror(self) -> None:
        """Try each pair of parameters that can trade places the other way round, in every lane."""
        lanes = np.arange(len(self.known))
        for i, j in symmetries(self.rough, self.standings.best.theta[0]).swaps:
            theta, pair = self.standings.best.theta.copy(), np.isin(range(len(self.linear)), (i, j))
            theta[:, [i, j]] = theta[:, [j, i]]
            self.polish(lanes, self._run(lanes, theta, _HEAT, pair).theta)

    def polish(self, lanes: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Run LM from a start for each of `lanes`, which are in order and may repeat."""
        found = Optima.of(self._run(lanes, starts, _HEAT))
        lead = self.standings.best.cost + (0 if self._true is None else np.inf)
        np.minimum.at(lead, lanes, found.cost)
        hopeful = found.cost <= lead[lanes] + _WITHIN_REACH * found.variance
        if len(slow := np.flatnonzero(found.unfinished & hopeful)):
            found = found.put(slow, Optima.of(self._run(lanes[slow], found.theta[slow], _FINAL)))
        if self._true is not None:
            true = self._truly(lanes, found.theta)
            # Least squares takes a few counts for spikes, so the likelihood starts afresh too.
            if len(few := np.flatnonzero(self.sparse[lanes])):
                direct = self._truly(lanes[few], starts[few])
                better = np.flatnonzero(direct.cost < true.cost[few])
                true = true.put(few[better], direct.take(better))
            # On the edge of its domain, a likelihood has optima that don't look like any.
            found = true.but(inflation=np.fmin(found.inflation, true.inflation))
        limits = self.rough.with_data(y=self.rough.data.y[:1], weight=None).take(lanes)
        found = found.but(theta=conventional(limits, found.theta[:, None], self.known[lanes])[:, 0])
        turns = np.arange(len(lanes)) - np.searchsorted(lanes, lanes)
        rounds = (np.flatnonzero(turns == turn) for turn in range(turns.max() + 1))
        return np.concatenate([self.standings.offer(lanes[i], found.take(i)) for i in rounds])

    def _truly(self, lanes: np.ndarray, starts: np.ndarray) -> Optima:
        assert self._true is not None
        outcome = allowed(self._true.take(lanes), self.rough.take(lanes), starts, _FINAL)
        return Optima.of(outcome, self._true.likelihood.is_discrete)

    def _with_linear(
        self, lanes: np.ndarray, theta: np.ndarray, zero: np.ndarray | bool = False
    ) -> Outcome[np.ndarray]:
        return self._run(lanes, np.where(self.linear, 0, theta), _LINEAR, zero | ~self.linear)

    def _run(
        self, lanes: np.ndarray, starts: np.ndarray, run: Run, pinned: np.ndarray | None = None
    ) -> Outcome[np.ndarray]:
        problem = self.rough
        if not np.array_equal(lanes, np.arange(len(self.known))):  # A copy of y takes time.
            problem = problem.take(lanes[:1] if lanes[0] == lanes[-1] else lanes)
        starts = np.clip(starts, problem.lower, problem.upper)
        return solve(problem if pinned is None else problem.holding(pinned, starts), starts, run)


def _best_first(outcome: Outcome[np.ndarray], count: int) -> np.ndarray:
    """Its parameters as (lanes, count, p), where each lane had `count` runs."""
    order = outcome.cost.reshape(-1, count, 1).argsort(1, kind="stable")
    return np.take_along_axis(outcome.theta.reshape(len(order), count, -1), order, 1)


def allowed(
    problem: Independent, rough: Independent, theta: np.ndarray, run: Run
) -> Outcome[np.ndarray]:
    """Solve from a least-squares fit, first moving it if the likelihood forbids its mean."""
    outcome, linear = solve(problem, theta, run), np.array(problem.curve.linear)
    for lift in (*_LIFTS, None) if linear.any() else ():
        if not len(lanes := np.flatnonzero(~np.isfinite(outcome.cost))):
            break
        part, start = rough.take(lanes), theta[lanes]
        if lift is None:  # With no baseline to raise, only positive amplitudes can help.
            start = np.clip(np.where(linear, abs(start), start), part.lower, part.upper)
        else:
            mean = np.mean(part.data.y, -1, keepdims=True, where=part.data.live())
            part = part.with_data(y=(part.data.y + lift * mean) / (1 + lift))
            start = solve(part.holding(~linear, start), start, _LINEAR).theta
        outcome = outcome.put(lanes, solve(problem.take(lanes), start, run))
    return outcome
