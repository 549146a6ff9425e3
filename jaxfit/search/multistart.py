"""Multistart: moves that propose starts for some lanes, run LM from them, and keep the best.

Each move gives back the lanes in which it made progress.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.problem.problem import Independent
from jaxfit.problem.variances import Reweighted
from jaxfit.records import Lanes
from jaxfit.search import structure
from jaxfit.search.candidates import draw_candidates
from jaxfit.search.dictionary import Dictionary
from jaxfit.search.rows import despike
from jaxfit.search.scoring import Shortlist
from jaxfit.search.structure import OFFSET, Parts, bits_of, members
from jaxfit.search.survey import Survey
from jaxfit.search.symmetry import find_symmetries, tidy
from jaxfit.solvers.assess import Outcome, Stop
from jaxfit.tolerances import EXACT, WIDE

_LINEAR = Run(4, 0.1, rough=True)  # one step solves linear parameters, but for bounds or a loss
_BRIEF = Run(25, 3e-3, rough=True)  # most runs that take longer are lost
_FINAL = _BRIEF.but(max_steps=200)
_WITHIN_REACH = 10  # variances behind the leader, for a slow run to be worth finishing
_MOST_VALUES = 1 << 21  # of y, counting a copy for each candidate, in one round
_MOST_REFITS = 8  # while many parts are placed; most of them lie too far apart to interfere
_BY_TERM = 0.85  # of the candidates that keep part of a fit, the share that redraw one whole term
_SPARSE = 0.25  # of the rows with no count; least squares is then far from the likelihood
_SLIPS = np.pi * np.array([-2, -1, -0.5, 0.5, 1, 2])  # radians
_LIFTS = (0.03, 0.3, 3)  # how far y is drawn towards its mean, until the fit's mean is allowed

_CONVERGED = 0.03  # standard errors from an optimum
_TIE = 1e-4  # variances; the costs of two runs to one optimum differ by less
_PROGRESS = 0.05  # variances; a smaller fall in cost is only a further creep along a ridge
_RIVAL = 2  # variances; twice what the verdict allows, as a stand-in's costs are rough
_SAME_CURVE = 1e-2  # variances, summed over all the rows
_SAME_VALUE = 1e-6  # relatively, where there is no noise to give errors


class Halving(NamedTuple):
    """How many candidates are drawn, run a little way, and finished."""

    drawn: int
    tried: int
    finished: int


class Multistart:
    """A search on lanes that all lack the same parameters. `rough` stands in for `problem`."""

    def __init__(
        self, problem: Independent, rough: Independent, known: np.ndarray, height: float, seed: int
    ) -> None:
        self.rough, self.known, self.seed, self._smooth = rough, known, seed, despike(rough)
        live = rough.data.live()
        weight = live * (1.0 if rough.data.weight is None else rough.data.weight)
        self.rows = np.broadcast_to(live.sum(-1), len(known))
        effective = weight.sum(-1) ** 2 / np.vecdot(weight, weight)  # as in Kish (1965)
        self.effective_rows = np.broadcast_to(effective, len(known))
        self.linear, self.is_wide = rough.free[0] & rough.curve.linear, known.shape[1] > WIDE
        self.wanted = np.isnan(known[0]) & ~self.linear
        parts = structure.parts_of(rough.curve, bits_of(self.wanted), bits_of(self.linear))
        self.parts = parts[1:]
        self.dictionary = Dictionary(self._smooth, known, parts, height, seed)
        # Optima are ranked by the true likelihood, if it has a cost and no rows were merged.
        self._true, likelihood = None, problem.likelihood
        has_own_cost = not likelihood.starts_anywhere and not isinstance(likelihood, Reweighted)
        if has_own_cost and rough.data.y.shape[-1] == problem.data.y.shape[-1]:
            self._true = rough.but(measured=problem.measured).with_data(scale=rough.data.scale)
        self.is_sparse = np.zeros(len(known), bool)
        if self._true is not None and likelihood.is_discrete:
            self.is_sparse |= np.mean(problem.data.y == 0, -1, where=live) > _SPARSE
        self.incumbents = Incumbents(self._true or rough, known)
        self.best = self.incumbents.best

    def place(self, lanes: np.ndarray, move: dict[int, Shortlist]) -> np.ndarray:
        """Take these parts out of the best fit, and put them back in turn from the dictionary."""
        placed = [part for i, part in enumerate(self.parts) if i not in move]
        theta = (self.best.theta if placed else self.known)[lanes]
        stride = 1 + len(move) // _MOST_REFITS
        for i, shortlist in move.items():
            # Without two parts the rest would go astray, and one alone can't mislead the other.
            if placed and len(move) != 2 and (len(move) == 1 or len(placed) % stride == 0):
                theta = self._fit_alone(lanes, theta, placed)
            starts = self.dictionary.propose(lanes, theta, placed, self.parts[i], shortlist)
            row, slot = (~np.isnan(starts).any(-1) | (np.arange(shortlist.count) == 0)).nonzero()
            lanes, theta, placed = lanes[row], starts[row, slot], [*placed, self.parts[i]]
        return self.polish_shapes(lanes, theta)

    def _fit_alone(self, lanes: np.ndarray, theta: np.ndarray, parts: Parts) -> np.ndarray:
        absent = [part for part in self.parts if part not in parts]
        if any(OFFSET in part.columns for part in absent):  # No amplitude can switch it off.
            return theta
        held = np.zeros(len(self.linear), bool)
        held[[j for part in absent for j in part.shape + part.columns]] = True
        held[[j for part in parts for j in part.shape]] = False
        return self._run(lanes, self.solve_linear(lanes, theta, held).theta, _BRIEF, held).theta

    def halve(self, lanes: np.ndarray, turn: int, counts: Halving) -> np.ndarray:
        """A round of successive halving (Jamieson and Talwalkar, 2016), with LM's steps as budget.

        On odd turns the candidates keep part of the best fit, and aim the rest at its residuals.
        """
        drawn, tried, finished = counts
        size, progress = max(_MOST_VALUES // (drawn * self.rough.data.y.shape[-1]), 1), []
        # The leaders tend to share a valley, so as many from further down join them.
        half = tried // 2
        places = [*range(half), *np.linspace(half, drawn // 2, tried - half, dtype=int)]
        for chunk in np.split(lanes, range(size, len(lanes), size)):
            starts = np.concatenate(self.draw(chunk, turn, drawn)[:, places])
            trials = self._run(np.repeat(chunk, tried), starts, _BRIEF)
            survivors = np.concatenate(_sort_by_cost(trials, tried)[:, :finished])
            progress.append(self.polish(np.repeat(chunk, finished), survivors))
        return np.concatenate(progress)

    def draw(self, lanes: np.ndarray, turn: int, count: int) -> np.ndarray:
        """Candidates, (lanes, count, p), best first, with their linear parameters solved."""
        problem, random = self._smooth.take(lanes), np.random.default_rng([self.seed, turn])
        signal, keeps = problem.data.y, turn % 2 == 1 and self.wanted.sum() > 1
        if keeps:
            left = signal - problem.curve.values(problem.data.x, self.best.theta[lanes])
            signal = np.where(np.isfinite(left), left, signal)
        theta = draw_candidates(
            problem, Survey(problem.data, signal), self.known[lanes], random, count
        )
        if keeps:
            theta = np.where(self._choose_kept(random, count), self.best.theta[lanes, None], theta)
        return _sort_by_cost(self.solve_linear(lanes.repeat(count), np.concatenate(theta)), count)

    def _choose_kept(self, random: np.random.Generator, count: int) -> np.ndarray:
        """Which parameters each candidate keeps: all but one term's, or else a random half."""
        p, wanted = len(self.wanted), bits_of(self.wanted)
        terms = sorted({term.parameters for term in structure.terms_of(self.rough.curve)})
        outside = [~np.isin(range(p), members(term)) for term in terms if term & wanted]
        kept = random.random((count, p)) < 0.5
        if len(outside) > 1:
            by_term = np.array(outside)[random.integers(len(outside), size=count)]
            kept = np.where(random.random((count, 1)) < _BY_TERM, by_term, kept)
        return kept & ~kept[:, self.wanted].all(1, keepdims=True)

    def slip(self, lanes: np.ndarray) -> np.ndarray:
        """Try the dips next to the best, which come each time a wave slips under its envelope."""
        best, lanes, progress = self.best, lanes[~self.best.is_exact[lanes]], [lanes[:0]]
        for j in members(structure.slipping(self.rough.curve) & bits_of(self.wanted)):
            # A turn of one radian changes a wave by about its own size.
            radian = best.errors[:, j] * np.sqrt(best.explained * self.rows)
            if len(each := lanes[np.isfinite(radian[lanes])].repeat(len(_SLIPS))):
                theta = best.theta[each]
                theta[:, j] += radian[each] * np.resize(_SLIPS, len(each))
                progress.append(self.polish_shapes(each, theta))
        return np.unique(np.concatenate(progress))

    def mirror(self, lanes: np.ndarray) -> None:
        """Try each pair of parameters that can trade places the other way round."""
        for i, j in find_symmetries(self.rough, self.best.theta[0]).swaps:
            theta, pair = self.best.theta[lanes], np.isin(range(len(self.linear)), (i, j))
            theta[:, [i, j]] = theta[:, [j, i]]
            self.polish(lanes, self._run(lanes, theta, _BRIEF, pair).theta)

    def polish_shapes(self, lanes: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """`polish`, from starts whose linear parameters are yet to be solved."""
        return self.polish(lanes, self.solve_linear(lanes, theta).theta)

    def polish(self, lanes: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Run LM from a start for each of `lanes`, which are in order and may repeat."""
        found = Optima.of(self._run(lanes, starts, _BRIEF))
        lead = self.best.cost + (0 if self._true is None else np.inf)
        np.minimum.at(lead, lanes, found.cost)
        is_hopeful = found.cost <= lead[lanes] + _WITHIN_REACH * found.variance
        if len(slow := np.flatnonzero(found.is_unfinished & is_hopeful)):
            found = found.put(slow, Optima.of(self._run(lanes[slow], found.theta[slow], _FINAL)))
        if self._true is not None:
            true = self._maximise_likelihood(self._true, lanes, found.theta)
            # Least squares takes a few counts for spikes, so the likelihood starts afresh too.
            if len(few := np.flatnonzero(self.is_sparse[lanes])):
                direct = self._maximise_likelihood(self._true, lanes[few], starts[few])
                better = np.flatnonzero(direct.cost < true.cost[few])
                true = true.put(few[better], direct.take(better))
            # On the edge of its domain, a likelihood has optima that don't look like any.
            found = true.but(inflation=np.fmin(found.inflation, true.inflation))
        limits = self.rough.with_data(y=self.rough.data.y[:1], weight=None).take(lanes)
        theta, places = tidy(limits, found.theta, self.known[lanes])
        found = found.but(theta=theta, errors=np.take_along_axis(found.errors, places, 1))
        turns = np.arange(len(lanes)) - np.searchsorted(lanes, lanes)
        rounds = (np.flatnonzero(turns == turn) for turn in np.unique(turns))
        return np.concatenate([self.incumbents.offer(lanes[i], found.take(i)) for i in rounds])

    def _maximise_likelihood(
        self, true: Independent, lanes: np.ndarray, starts: np.ndarray
    ) -> "Optima":
        outcome = solve_in_range(true.take(lanes), self.rough.take(lanes), starts, _FINAL)
        return Optima.of(outcome, true.likelihood.is_discrete)

    def solve_linear(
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


def _sort_by_cost(outcome: Outcome[np.ndarray], count: int) -> np.ndarray:
    """Its parameters as (lanes, count, p), where each lane had `count` runs."""
    order = np.argsort(outcome.cost.reshape(-1, count, 1), 1, kind="stable")
    return np.take_along_axis(outcome.theta.reshape(len(order), count, -1), order, 1)


def solve_in_range(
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


@dataclass(frozen=True)
class Optima(Lanes):
    """Where some runs of LM ended."""

    theta: np.ndarray
    errors: np.ndarray
    cost: np.ndarray
    variance: np.ndarray  # the rise in cost that is one in chi-square
    inflation: np.ndarray  # infinite unless it converged with every parameter determined
    autocorrelation: np.ndarray  # of the residuals at lag 1, in standard errors
    explained: np.ndarray  # the fall in the rss from a constant's, over the rss
    is_exact: np.ndarray
    is_unfinished: np.ndarray  # it ran out of steps

    @classmethod
    def of(cls, outcome: Outcome[np.ndarray], counts: bool = False) -> "Optima":
        floor = EXACT * outcome.rounding
        variance = np.ones(len(floor)) if counts else outcome.dispersion + floor / _TIE
        return cls(
            theta=outcome.theta,
            errors=np.sqrt(outcome.variance * variance[:, None]),
            cost=np.where(np.isfinite(outcome.cost), outcome.cost, np.inf),
            variance=variance,
            inflation=np.where(outcome.distance < _CONVERGED, outcome.inflation, np.inf),
            autocorrelation=outcome.autocorrelation * np.sqrt(outcome.used),
            explained=outcome.total / outcome.rss - 1,
            is_unfinished=outcome.stop == Stop.MAX_STEPS,
            is_exact=outcome.rss <= np.minimum(floor, _SAME_VALUE**2 * outcome.total),
        )

    @property
    def is_sound(self) -> np.ndarray:
        return self.inflation < np.inf


class Incumbents:
    """Each lane's best optimum so far, at first `known` at an infinite cost, and its runner-up."""

    def __init__(self, problem: Independent, known: np.ndarray) -> None:
        self._problem, self._known = problem, known
        self._periodic = structure.is_periodic(problem.curve)
        none, no = np.full(len(known), np.inf), np.zeros(len(known), bool)
        self.best = Optima(known, known, none, none, none, none, none, no, no).map(np.array)
        self.is_given = no  # whether the best is still the fit that was to be beaten
        self.is_seconded = no.copy()  # whether two runs have ever tied
        self._rival, self._rival_cost = np.full(known.shape, np.nan), none

    def forget(self, lanes: np.ndarray) -> None:
        """As if these lanes had had no offer."""
        self.best.cost[lanes] = self._rival_cost[lanes] = np.inf

    def offer(self, lanes: np.ndarray, new: Optima) -> np.ndarray:
        """Keep what is better, or a rival. Gives the lanes that made progress."""
        old = self.best.take(lanes)
        variance, fall = np.fmin(old.variance, new.variance), old.cost - new.cost
        tied = abs(fall) <= _TIE * variance
        wins = np.where(tied, new.is_sound & ~old.is_sound, fall > 0) | (old.cost == np.inf)
        resolution = np.fmin(old.errors, new.errors) + _SAME_VALUE * abs(old.theta)
        apart = abs(new.theta - old.theta) > resolution
        close = apart.any(1) & (abs(fall) < _RIVAL * variance) & old.is_sound & new.is_sound
        if close.any():
            preferred = self._is_preferred(lanes, new.theta, old.theta, apart)
            wins = np.where(tied & close, preferred & ~self.is_given[lanes], wins)
            loser = np.where(wins[:, None], old.theta, new.theta)
            cost = np.where(wins, old.cost, new.cost)
            close &= cost < self._rival_cost[lanes] + wins * _TIE * variance
            self._rival[lanes[close]], self._rival_cost[lanes[close]] = loser[close], cost[close]
        winners = np.flatnonzero(wins)
        for name, array in vars(self.best).items():
            array[lanes[winners]] = getattr(new, name)[winners]
        progress = lanes[fall > _PROGRESS * variance]
        self.is_given[progress], self.is_seconded[lanes[tied]] = False, True
        return progress

    def _is_preferred(
        self, lanes: np.ndarray, new: np.ndarray, old: np.ndarray, apart: np.ndarray
    ) -> np.ndarray:
        """A fixed rule between equal fits, so that all curves take the same branch.

        The first that tells them apart decides: nearness to a given start, fewer negative values,
        and a larger first nonlinear parameter, or a smaller one where that may be an alias.
        """
        known = self._known[lanes]
        nearer = np.nan_to_num(abs(old - known) - abs(new - known)) * apart
        fewer = (old < 0).sum(1) - (new < 0).sum(1)
        larger = np.where(self._problem.curve.linear, 0, (abs(new) - abs(old)) * apart)
        reasons = np.c_[nearer, fewer, -larger if self._periodic else larger]
        return reasons[np.arange(len(lanes)), (reasons != 0).argmax(1)] > 0

    def find_rivals(self) -> np.ndarray:
        """NaN where there is none. The same curve is none if by aliasing or a change of signs."""
        best, rivals = self.best, np.full(self._rival.shape, np.nan)
        lanes = np.flatnonzero(self._rival_cost < best.cost + _RIVAL * best.variance)
        if len(lanes):
            problem, theta, rival = self._problem.take(lanes), best.theta[lanes], self._rival[lanes]
            change = problem.residuals(rival) - problem.residuals(theta)
            same = np.vecdot(change, change) < _SAME_CURVE * best.variance[lanes]
            trivial = same & (((rival < 0).sum(1) > (theta < 0).sum(1)) | self._periodic)
            rivals[lanes[~trivial]] = rival[~trivial]
        return rivals
