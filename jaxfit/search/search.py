"""The start search: draw candidates, solve their linear parameters, and race the best as lanes."""

from typing import Any, NamedTuple

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.problem.likelihoods import Likelihood
from jaxfit.problem.problem import Block, Problem
from jaxfit.search.candidates import PLAIN, candidates, is_periodic
from jaxfit.search.evidence import leaves_signal, no_signal
from jaxfit.search.survey import Survey, binned
from jaxfit.search.symmetry import conventional, terms_of
from jaxfit.tracing.graph import Graph

__all__ = ["Found", "guess", "leaves_signal", "no_signal", "search"]

_SAMPLE = 1000  # rows that candidates are judged on
_SURVEYED = 60_000  # rows that features are read from
_MOST_ROUNDS = 40


class Effort(NamedTuple):
    """How many candidates a curve gets, how many of them race, and how many finish."""

    drawn: int
    raced: int
    finished: int


_THOROUGH = Effort(192, 16, 3)
_RISING = (
    Effort(32, 4, 1),
    Effort(128, 12, 2),
    Effort(256, 24, 3),
)  # for a batch's doubtful curves


class Found(NamedTuple):
    """Each is (lanes, p)."""

    theta: np.ndarray
    rival: np.ndarray  # NaN, or a distinct optimum that fits about as well


class Pool(NamedTuple):
    theta: np.ndarray  # (lanes, candidates, p), best first
    cost: np.ndarray
    sound: np.ndarray  # it converged, with every parameter determined


@np.errstate(all="ignore")
def guess(problem: Problem, known: np.ndarray, seed: int) -> np.ndarray:
    """The best candidates as they are drawn, unpolished but for their linear parameters."""
    hunt = _Hunt(problem, known, np.random.default_rng(seed))
    return hunt.round(Effort(_THOROUGH.drawn if len(known) == 1 else 32, 0, 0)).theta[:, 0]


@np.errstate(all="ignore")
def search(
    problem: Problem, known: np.ndarray, seed: int, incumbent: np.ndarray | None = None
) -> Found:
    """Starts for each lane. `known` is (lanes, p), and NaN where a value is wanted."""
    random = np.random.default_rng(seed)
    found = (_search_one if len(known) == 1 else _search_many)(problem, known, random)
    theta = conventional(problem, found[:, 0], ~np.isnan(known).any(0))
    if problem.likelihood.is_discrete:
        means = problem.curve.values(np.asarray(problem.data.x, float), theta)
        raised = (means <= 0).any(-1, keepdims=True) & np.array(problem.curve.linear)
        theta = np.clip(np.where(raised, abs(theta), theta), problem.lower, problem.upper)
    return Found(theta, np.full_like(theta, np.nan))


def _search_one(problem: Problem, known: np.ndarray, random: np.random.Generator) -> np.ndarray:
    hunt = _Hunt(problem, known, random)
    q = int(hunt.nonlinear.sum())
    effort = _THOROUGH if isinstance(problem.curve, Graph) else Effort(min(64 * 3**q, 1024), 16, 3)
    pool, calm = hunt.round(effort), 0
    for turn in range(_MOST_ROUNDS if q else 0):
        best = Pool(*(a[:, 0] for a in pool))
        exact = best.cost[0] <= 1e-24 * hunt.size[0]
        doubt = not exact and hunt.doubt(best)[0] > 2.5
        if calm >= (2 + 2 * q if doubt else 0 if exact and best.sound[0] else max(1, 2 * q - 4)):
            break
        found = hunt.round(
            effort, best.theta if turn % 2 == 0 and q > 1 and np.isfinite(best.cost[0]) else None
        )
        calm = 0 if found.cost[0, 0] < best.cost[0] * (1 - 1e-4) and not exact else calm + 1
        pool = _best(_together(pool, found), 48)
    close = (
        pool.cost[0]
        <= pool.cost[0, 0] * (1 + 4 / hunt.problem.data.y.shape[-1]) + 1e-20 * hunt.size[0]
    )
    return pool.theta[:, close | (np.arange(len(close)) == 0)]


def _search_many(problem: Problem, known: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Little work for each curve, and then more for the most doubtful, for as long as it pays."""
    hunt = _Hunt(problem, known, random)
    best = Pool(*(a[:, 0] for a in hunt.round(Effort(PLAIN, 1, 1))))
    if not hunt.nonlinear.any():
        return best.theta[:, None]
    doubt, n = hunt.doubt(best), problem.data.y.shape[-1]
    hopeful = np.flatnonzero(hunt.survey.has_signal(is_periodic(problem.curve), leniency=1.8))
    for level, effort in enumerate((*_RISING, *_RISING[-1:] * (2 * int(hunt.nonlinear.sum())))):
        size, gained = max(4096 // effort.drawn, 1), False
        order = hopeful[np.argsort(-doubt[hopeful])]
        for lanes in (order[i : i + size] for i in range(0, len(order), size)):
            part = _Hunt(problem.take(lanes), known[lanes], random)
            redraw = level % 2 and part.nonlinear.sum() > 1
            found = Pool(
                *(a[:, 0] for a in part.round(effort, best.theta[lanes] if redraw else None))
            )
            gain = np.nan_to_num(
                best.cost[lanes] - found.cost * (1 + 1e-4) - 1e-20 * part.size, nan=-1
            )
            mended = (
                found.sound & ~best.sound[lanes] & (found.cost <= best.cost[lanes] * (1 + 1e-4))
            )
            better = (gain > 0) | mended
            for whole, some in zip((*best, doubt), (*found, part.doubt(found)), strict=True):
                whole[lanes[better]] = some[better]
            paid = (gain * n > 2 * found.cost).any()
            gained |= paid
            if not paid and (level or doubt[lanes[-1]] < 4):
                break
        if level and not gained and (level > 1 or doubt[hopeful].max(initial=0) < 4):
            break
    return best.theta[:, None]


class _Hunt:
    """A search on some lanes."""

    def __init__(self, problem: Problem, known: np.ndarray, random: np.random.Generator) -> None:
        self.whole = binned(_surrogate(problem), _SURVEYED)
        self.survey = Survey(self.whole, self.whole.data.y)
        self.problem = binned(self.whole, _SAMPLE)
        self.known, self.random = known, random
        lower, upper = (problem.lower, problem.upper)
        self.linear = np.array(problem.curve.linear)
        self.nonlinear = ~self.linear & np.atleast_2d(lower < upper).any(0)
        weight = self.problem.data.weight
        self.size = (self.survey.signal**2).sum(-1) * (
            1 if weight is None else (weight**2).mean(-1)
        )

    def round(self, effort: Effort, incumbent: np.ndarray | None = None) -> Pool:
        """With an incumbent, candidates keep part of it and aim the rest at its residuals."""
        survey, problem = self.survey, self.problem
        if incumbent is not None:
            survey = Survey(
                self.whole, np.nan_to_num(self.whole.residuals(incumbent), posinf=0, neginf=0)
            )
        theta = candidates(
            problem.curve,
            survey,
            self.known,
            (problem.lower, problem.upper),
            self.random,
            effort.drawn,
            PLAIN,
        )
        if incumbent is not None:
            theta = np.where(self._kept(effort.drawn), incumbent[:, None], theta)
        found = self._race(
            np.where(self.linear, 0, theta), 4 if self.linear.any() else 0, pinned=~self.linear
        )
        if not effort.raced:
            return _best(found, 1)
        if effort.raced == effort.finished:
            return self._race(_best(found, effort.finished).theta, 200)
        raced = _best(self._race(self._entrants(found, effort.raced), 25), effort.raced)
        finished = self._race(raced.theta[:, : effort.finished], 200)
        return _best(
            _together(finished, Pool(*(a[:, effort.finished :] for a in raced))), effort.raced
        )

    def _entrants(self, found: Pool, count: int) -> np.ndarray:
        """The leaders, and some from further down, since the leaders tend to share a valley."""
        ranked = _best(found, found.cost.shape[1]).theta
        spread = np.linspace(count // 2, ranked.shape[1] * 0.5, count - count // 2).astype(int)
        return ranked[:, np.concatenate([np.arange(count // 2), spread])]

    def _kept(self, count: int) -> np.ndarray:
        """Which parameters each candidate keeps: all but one term's, or else a random half."""
        p = len(self.linear)
        terms = [
            [term.parameters >> j & 1 == 0 for j in range(p)]
            for term in terms_of(self.problem.curve)
        ]
        terms = [term for term in terms if (self.nonlinear & ~np.array(term)).any()]
        kept = self.random.random((count, p)) < 0.5
        if len(terms) > 1:
            by_term = np.array(terms)[self.random.integers(len(terms), size=count)]
            kept = np.where(self.random.random((count, 1)) < 0.85, by_term, kept)
        kept[np.arange(count), self.random.choice(np.flatnonzero(self.nonlinear), count)] &= ~kept[
            :, self.nonlinear
        ].all(1)
        return kept

    def _race(self, theta: np.ndarray, steps: int, pinned: Any = False) -> Pool:
        lanes, count, p = theta.shape
        problem = (
            self.problem.take(np.repeat(np.arange(lanes), count)) if count > 1 else self.problem
        )
        theta, (lower, upper) = theta.reshape(-1, p), (problem.lower, problem.upper)
        theta = np.clip(theta, lower, upper)
        problem = problem.but(
            lower=np.where(pinned, theta, lower), upper=np.where(pinned, theta, upper)
        )
        outcome = solve(problem, theta, Run(steps, 1e-4, rough=True))
        cost = np.where(np.isfinite(outcome.cost), outcome.cost, np.inf)
        sound = (outcome.distance < 1e-2) & (outcome.inflation < np.inf)
        return Pool(
            np.array(outcome.theta, float).reshape(lanes, count, p),
            cost.reshape(lanes, count),
            sound.reshape(lanes, count),
        )

    def doubt(self, best: Pool) -> np.ndarray:
        """Above about 3 where a better fit seems likely."""
        with np.errstate(all="ignore"):
            residuals = np.nan_to_num(self.problem.residuals(best.theta), posinf=0, neginf=0)
            left = Survey(self.problem, residuals)
            spike = abs(residuals).max(-1) / np.sqrt((residuals**2).sum(-1) / left.n[:, 0])
            doubt = np.fmax(
                left.correlation, spike - 1.5 if self.problem.likelihood.loss is None else 0
            )
            if is_periodic(self.problem.curve):  # A missed wave can look like noise.
                unexplained = (
                    best.cost
                    / (self.survey.centred**2).sum(-1)
                    * (self.survey.signal**2).sum(-1)
                    / self.size
                )
                doubt = np.fmax(doubt, 8 * np.minimum(unexplained, 1))
        return np.where(best.sound, doubt, np.maximum(doubt, 5))


def _together(*parts: Pool) -> Pool:
    return Pool(*(np.concatenate(arrays, 1) for arrays in zip(*parts, strict=True)))


def _best(found: Pool, count: int) -> Pool:
    # Among equals, prefer a sound one, and then the one with the fewest negative parameters.
    handicap = np.where(found.sound, 1, 1 + 1e-5) + 3e-7 * (found.theta < 0).sum(-1)
    order = np.argsort(found.cost * handicap, 1, kind="stable")[:, :count]
    lanes = np.arange(len(order))[:, None]
    return Pool(*(a[lanes, order] for a in found))


def _surrogate(problem: Problem) -> Problem:
    """A problem with nearly the same optimum, and a cost that is finite almost everywhere."""
    problem, loss = problem.on_host(), problem.likelihood.loss
    data = problem.likelihood.surrogate(problem.data)
    problem = problem.but(measured=Block(problem.curve, data, Likelihood(loss)), priors=None)
    if loss and data.scale is None:
        survey = Survey(problem, data.y if data.weight is None else data.y * data.weight)
        scale = 3 * np.maximum(survey.noise, 1e-3 * survey.deviation.mean(-1)) + 1e-150
        return problem.with_data(scale=scale)
    return problem
