"""A fit with shared parameters as a problem in those alone, by variable projection.

LM moves the shared parameters. At each trial every curve refits its own, whose columns are then
projected out (Golub and Pereyra, 1973, with the Jacobian of Kaufman, 1975). So time and memory
grow linearly with the curves, and the whole pipeline works on it as on one curve.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Self

import numpy as np

from jaxfit.backends import streamed
from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.pipeline.lanes import fit_lanes
from jaxfit.pipeline.probes import EVALUATE, MEASURE, Solved
from jaxfit.pipeline.shared import search
from jaxfit.pipeline.shared.basis import Reduced
from jaxfit.pipeline.shared.covariance import estimate_shared_covariance
from jaxfit.pipeline.shared.curves import CurveSet
from jaxfit.pipeline.shared.proposals import FINAL, Optimum, median_of
from jaxfit.pipeline.verdict import diagnose
from jaxfit.problem.problem import Independent, Nested
from jaxfit.search.breakpoints import breakpoint_moves
from jaxfit.search.candidates import draw_typical
from jaxfit.search.search import Starts
from jaxfit.solvers.assess import Outcome, rank_noise
from jaxfit.solvers.objective import Linearisation, Moments, Sums
from jaxfit.tolerances import REFITTED

_LEAST_TOL = REFITTED / 10  # that of the curves' own refits, which the whole can't improve on
_MOST_STEPS = 200  # each refits every curve


@dataclass(frozen=True)
class Shared(Nested):
    """The curves' own parameters may have several optima for the same shared values.

    So `visited` keeps them for each point at which a search or a minimisation has ended, and the
    next starts from the nearest of those. Versions of one problem have one such memory.
    """

    lower: np.ndarray
    upper: np.ndarray
    parts: tuple[CurveSet, ...]
    visited: dict[bytes, tuple[CurveSet, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, parts: Sequence[CurveSet], size: int) -> "Shared":
        """Each of so many shared parameters is within every curve's bounds."""
        lower, upper = np.full((1, size), -np.inf), np.full((1, size), np.inf)
        for part in parts:
            places, problem = part.places[part.shared], part.problem
            lower[0, places] = np.maximum(lower[0, places], problem.lower.max(0)[part.shared])
            upper[0, places] = np.minimum(upper[0, places], problem.upper.min(0)[part.shared])
        return cls(lower, upper, tuple(parts))

    @property
    def members(self) -> list[Independent]:
        return [part.problem for part in self.parts]

    def with_members(self, members: Sequence[Independent]) -> Self:
        pairs = zip(self.parts, members, strict=True)
        return self.with_parts(part.but(problem=member) for part, member in pairs)

    def with_parts(self, parts: Iterable[CurveSet]) -> Self:
        return self.but(parts=tuple(parts))

    def holding(self, pinned: np.ndarray, theta: np.ndarray) -> Self:
        """A probe may go anywhere, so it gets a memory of its own."""
        return super().holding(pinned, theta).but(visited=dict(self.visited))

    @property
    def curved(self) -> np.ndarray:
        return self.free.any(0) & any(member.curved.any() for member in self.members)

    @property
    def n_curves(self) -> int:
        return sum(len(part.numbers) for part in self.parts)

    @property
    def n_priors(self) -> int:
        return sum(part.problem.n_priors * len(part.numbers) for part in self.parts)

    @property
    def n_fitted(self) -> int:
        own = (np.broadcast_to(part.own, part.theta.shape).sum() for part in self.parts)
        return super().n_fitted + int(sum(own))

    @property
    def values(self) -> np.ndarray:
        """Of the shared parameters, where the curves are now."""
        return self.gather(part.theta[0] for part in self.parts)

    def gather(self, thetas: Iterable[np.ndarray]) -> np.ndarray:
        """The shared entries of a vector for each part, passing over any NaN."""
        values = np.full(self.lower.shape[1], np.nan)
        for part, theta in zip(self.parts, thetas, strict=True):
            known = part.shared & ~np.isnan(theta)
            values[part.places[known]] = theta[known]
        return values

    def remember(self, other: "Shared") -> np.ndarray:
        """Where another version of the same curves is. Returns its shared values."""
        self.visited.pop(key := other.values.tobytes(), None)
        self.visited[key] = other.parts
        return other.values

    def at(self, values: np.ndarray) -> Self:
        """With these shared values, and the own ones that were found nearest to them."""
        if not self.visited:
            self.remember(search.start_curves(self, values))
        points = np.array([np.frombuffer(key) for key in reversed(self.visited)])
        gaps = abs(points - values) / (abs(points) + abs(values) + 1e-300)
        nearest = self.visited[points[gaps.sum(1).argmin()].tobytes()]
        return self.with_parts(
            (old if old.problem is new.problem else new.but(theta=old.theta)).at(values)
            for old, new in zip(nearest, self.parts, strict=True)
        )

    def place(self, theta: np.ndarray) -> list[np.ndarray]:
        return [part.theta for part in self.at(theta[0]).parts]

    def residuals(self, theta: np.ndarray) -> np.ndarray:
        def end_to_end(values: np.ndarray) -> np.ndarray:
            parts = self.at(values).refit(values)[0].parts
            return np.concatenate([part.problem.residuals(part.theta).ravel() for part in parts])

        return np.array([end_to_end(values) for values in theta])

    def minimise(self, starts: np.ndarray, run: Run) -> Solved:
        run = run.but(max_steps=min(run.max_steps, _MOST_STEPS), tol=max(run.tol, _LEAST_TOL))
        outcomes = []
        for i, start in enumerate(starts):
            there, outcome = self.take(slice(i, i + 1)).at(start).descend(start, run)
            if run.max_steps and np.isfinite(outcome.cost[0]):
                self.visited.pop(start.tobytes(), None)
                self.remember(there)
            if self.likelihood.is_discrete and not run.rough:
                # A curve whose mean presses on its edge hides that from the shared gradient.
                own = (solve(part.held, part.theta, EVALUATE).distance for part in there.parts)
                outcome = outcome.but(distance=np.fmax(outcome.distance, max(map(np.max, own))))
            outcomes.append(outcome)
        return Outcome.joined(outcomes)

    @np.errstate(all="ignore")
    def descend(self, values: np.ndarray, run: Run) -> tuple[Self, Solved]:
        """By LM from these shared values. The problem that comes back is where that ended."""
        best, last, lowest = self, self, np.inf

        def evaluate(trial: np.ndarray) -> tuple[Linearisation, Moments]:
            nonlocal best, last, lowest
            last, here = best.refit(trial, run.rough)
            if here.cost < lowest:
                best, lowest = last, here.cost
            level = np.sqrt(np.maximum(here.size - here.total, 0))
            cost, rss, neighbours = np.array([here.cost, here.rss, here.neighbours])
            there = Linearisation(here.rows, cost, Sums(rss, neighbours))
            return there, Moments(here.spare, 1.0, level, here.total)

        ranges = self.lower[0], self.upper[0], ~self.curved
        outcome = streamed.minimise(evaluate, *ranges, values, run, self.members[0].backend)
        if self.likelihood.is_discrete:
            outcome = outcome.but(dispersion=np.ones(1))
        for there in (last, best):
            if np.array_equal(there.values, outcome.theta[0]):
                return there, outcome
        return best.refit(outcome.theta[0])[0], outcome

    def refit(self, values: np.ndarray, rough: bool = False) -> tuple[Self, Reduced]:
        """With each curve's own parameters at their best for these shared values."""
        parts = [part.refit(values, rough) for part in self.parts]
        each = [part.reduced for part in parts if part.reduced]
        rows, squared_norms = self.triangulate([(r.rows, r.squared_norms) for r in each])
        sums = np.sum([reduced[2:] for reduced in each], 0)
        return self.with_parts(parts), Reduced(rows, squared_norms, *sums)

    def triangulate(
        self, each: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> tuple[np.ndarray, np.ndarray]:
        """R and the squared norms of J, from each part's rows and norms as `Reduced` has them.

        A move that the curves' own parameters can undo is zero in R.
        """
        size = self.lower.shape[1]
        stack, squared_norms = [np.zeros((size + 1, size + 1))], np.zeros(size)
        for part, (rows, squares) in zip(self.parts, each, strict=True):
            stack.append(np.zeros((len(rows), size + 1)))
            stack[-1][:, [*part.places[part.shared], size]] = rows
            squared_norms[part.places[part.shared]] += squares
        triangle = np.linalg.qr(np.vstack(stack), "r")
        if not np.isfinite(triangle).all():
            return triangle, squared_norms
        # What the projection leaves of such a move is rounding error, on the scale of the whole.
        noise, norms = rank_noise(self.is_numerical), np.sqrt(squared_norms + 1e-300)
        left, singular, right = np.linalg.svd(triangle[:, :-1] / norms, full_matrices=False)
        if singular[-1] > noise:
            return triangle, squared_norms
        cleaned = left * np.where(singular > noise, singular, 0) @ right
        triangle[:, :-1] = cleaned * norms * (np.linalg.norm(cleaned, axis=0) > noise)
        return np.linalg.qr(triangle, "r"), squared_norms

    def search(self, known: np.ndarray, seed: int, incumbent: np.ndarray | None) -> Starts:
        return search.search_shared(self, seed, incumbent)

    def may_hide_optima(self, outcome: Solved) -> bool:
        return Optimum(self.at(outcome.theta[0]), outcome).may_hide_more

    def breakpoint_moves(self, outcome: Solved) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Where it leads if the curves all go to their fits alone, or all make one move."""
        here = self.at(outcome.theta[0])
        for i, part in enumerate(here.parts):
            alone = solve(part.problem, part.theta, MEASURE)
            start = np.where(np.isnan(part.start), part.theta, part.start)
            apart = fit_lanes(part.problem, start, part.plan.options).theta
            moves = breakpoint_moves(part.problem, alone)
            for lanes, starts in chain([(slice(None), apart)], moves):
                theta, parts = part.theta.copy(), list(here.parts)
                theta[lanes], values = starts, here.values
                values[part.places[part.shared]] = median_of(starts)[part.shared]
                parts[i] = part.but(theta=theta)
                there, trial = here.with_parts(parts).descend(values, FINAL)
                if trial.cost[0] < outcome.cost[0]:
                    yield np.zeros(1, int), self.remember(there)[None]

    def typical(self) -> np.ndarray:
        each = (draw_typical(part.problem.take(slice(1)), part.theta[0]) for part in self.parts)
        return np.array([self.gather(thetas) for thetas in zip(*each, strict=True)])

    def residual_dof(self, outcome: Solved) -> np.ndarray:
        here = self.at(outcome.theta[0])
        measured = (solve(part.held, part.theta, MEASURE) for part in here.parts)
        pairs = zip(here.parts, measured, strict=True)
        own = [diagnose(part.held, each, part.theta, probe=False) for part, each in pairs]
        whole = diagnose(here, outcome, outcome.theta, probe=False)
        return np.array([estimate_shared_covariance(here, whole, own).dof])
