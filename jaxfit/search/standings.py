"""The best optimum that each lane has reached, and its nearest rival."""

from dataclasses import dataclass

import numpy as np

from jaxfit.problem.problem import Independent
from jaxfit.records import Lanes
from jaxfit.search.structure import is_periodic
from jaxfit.solvers.assess import Outcome, Stop
from jaxfit.tolerances import EXACT

_CONVERGED = 0.03  # standard errors from an optimum
_TIE = 1e-4  # variances; the costs of two runs to one optimum differ by less
_PROGRESS = 0.05  # variances; a smaller fall in cost is only a further creep along a ridge
_RIVAL = 2  # variances; twice what the verdict allows, as a stand-in's costs are rough
_SAME_CURVE = 1e-2  # variances, summed over all the rows
_SAME_VALUE = 1e-6  # relatively, where there is no noise to give errors


@dataclass(frozen=True)
class Optima(Lanes):
    """Where some runs of LM ended."""

    theta: np.ndarray
    errors: np.ndarray
    cost: np.ndarray
    variance: np.ndarray  # the rise in cost that is one in chi-square
    inflation: np.ndarray  # infinite unless it converged with every parameter determined
    pattern: np.ndarray  # the correlation of adjacent residuals, in standard errors
    explained: np.ndarray  # the fall in the rss from a constant's, over the rss
    exact: np.ndarray
    unfinished: np.ndarray  # it ran out of steps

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
            pattern=outcome.autocorrelation * np.sqrt(outcome.used),
            explained=outcome.total / outcome.rss - 1,
            unfinished=outcome.stop == Stop.MAX_STEPS,
            exact=outcome.rss <= np.minimum(floor, _SAME_VALUE**2 * outcome.total),
        )

    @property
    def sound(self) -> np.ndarray:
        return self.inflation < np.inf


class Standings:
    """Each lane's best so far, which at first is `known` at an infinite cost."""

    def __init__(self, problem: Independent, known: np.ndarray) -> None:
        self._problem, self._known = problem, known
        self._periodic, self._curved = is_periodic(problem.curve), ~np.array(problem.curve.linear)
        none, no = np.full(len(known), np.inf), np.zeros(len(known), bool)
        self.best = Optima(known, known, none, none, none, none, none, no, no).map(np.array)
        self.incumbent = no  # whether the best is still the fit that was to be beaten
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
        wins = np.where(tied, new.sound & ~old.sound, fall > 0) | (old.cost == np.inf)
        blur = np.fmin(old.errors, new.errors) + _SAME_VALUE * abs(old.theta)
        apart = abs(new.theta - old.theta) > blur
        close = apart.any(1) & (abs(fall) < _RIVAL * variance) & old.sound & new.sound
        if close.any():
            preferred = self._is_preferred(lanes, new.theta, old.theta, apart)
            wins = np.where(tied & close, preferred & ~self.incumbent[lanes], wins)
            loser = np.where(wins[:, None], old.theta, new.theta)
            cost = np.where(wins, old.cost, new.cost)
            close &= cost < self._rival_cost[lanes] + wins * _TIE * variance
            self._rival[lanes[close]], self._rival_cost[lanes[close]] = loser[close], cost[close]
        winners = np.flatnonzero(wins)
        for name, array in vars(self.best).items():
            array[lanes[winners]] = getattr(new, name)[winners]
        progress = lanes[fall > _PROGRESS * variance]
        self.incumbent[progress], self.is_seconded[lanes[tied]] = False, True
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
        larger = (abs(new) - abs(old)) * (apart & self._curved) * (-1 if self._periodic else 1)
        reasons = np.c_[nearer, fewer, larger]
        return reasons[np.arange(len(lanes)), (reasons != 0).argmax(1)] > 0

    def rivals(self) -> np.ndarray:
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
