"""A joint fit as a problem in the shared parameters alone, by variable projection.

LM moves the shared parameters. At each trial every curve refits its own, whose columns are then
projected out. So time and memory grow linearly with the curves, and whatever works through `solve`,
as the verdict and profiles do, works on the whole.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from jaxfit.backends import streamed
from jaxfit.backends.backend import Nested, Run
from jaxfit.pipeline.joint.basis import Reduced
from jaxfit.pipeline.joint.parts import Part
from jaxfit.problem.likelihoods import Likelihood
from jaxfit.problem.problem import Independent
from jaxfit.solvers.assess import Outcome, rank_noise
from jaxfit.solvers.objective import Linearisation, Moments, Sums
from jaxfit.tracing.curve import Curve


@dataclass(frozen=True)
class _Outline:
    """In place of a curve: as much as can be said of the shared parameters' part in them all."""

    linear: tuple[bool, ...]
    numerical: bool
    fragile: bool
    pointwise: bool = False


@dataclass(frozen=True)
class Joint(Nested):
    parts: tuple[Part, ...] = ()

    @classmethod
    def of(cls, parts: Sequence[Part], size: int) -> "Joint":
        """A shared parameter is within every curve's bounds."""
        lower, upper = np.full((1, size), -np.inf), np.full((1, size), np.inf)
        for part in parts:
            places, problem = part.places[part.shared], part.problem
            lower[0, places] = np.maximum(lower[0, places], problem.lower.max(0)[part.shared])
            upper[0, places] = np.minimum(upper[0, places], problem.upper.min(0)[part.shared])
        problems = [part.problem for part in parts]
        outline = _Outline(
            (not any(problem.curved.any() for problem in problems),) * size,
            any(problem.curve.numerical for problem in problems),
            any(problem.curve.fragile for problem in problems),
        )
        first = problems[0].take(slice(1)).measured.but(curve=cast(Curve, outline))
        return cls(first, lower, upper, parts=tuple(parts))

    @property
    def values(self) -> np.ndarray:
        """Of the shared parameters, where the curves are now."""
        return self.gathered(part.theta[0] for part in self.parts)

    @property
    def n_curves(self) -> int:
        return sum(len(part.numbers) for part in self.parts)

    @property
    def n_priors(self) -> int:
        return sum(part.problem.n_priors * len(part.numbers) for part in self.parts)

    def gathered(self, thetas: Iterable[np.ndarray]) -> np.ndarray:
        """The shared entries of a vector for each part, passing over any NaN."""
        values = np.full(self.lower.shape[1], np.nan)
        for part, theta in zip(self.parts, thetas, strict=True):
            known = part.shared & ~np.isnan(theta)
            values[part.places[known]] = theta[known]
        return values

    def with_parts(self, parts: Iterable[Part]) -> "Joint":
        return self.but(parts=tuple(parts))

    def moved_to(self, other: "Joint") -> "Joint":
        """With the parameters of another version of the same curves."""
        pairs = zip(self.parts, other.parts, strict=True)
        return self.with_parts(ours.but(theta=theirs.theta) for ours, theirs in pairs)

    def with_problems(self, change: Callable[[Independent], Independent]) -> "Joint":
        return self.with_parts(part.but(problem=change(part.problem)) for part in self.parts)

    def with_likelihood(self, likelihood: Likelihood) -> "Joint":
        changed = self.with_problems(lambda problem: problem.with_likelihood(likelihood))
        return changed.but(measured=self.measured.but(likelihood=likelihood))

    def minimised(self, starts: np.ndarray, run: Run) -> Outcome[np.ndarray]:
        lanes = (self.take(slice(i, i + 1)) for i in range(len(starts)))
        each = zip(cast(Iterable[Joint], lanes), starts, strict=True)
        return Outcome.joined([lane.descended(start, run)[1] for lane, start in each])

    @np.errstate(all="ignore")
    def descended(self, values: np.ndarray, run: Run) -> tuple["Joint", Outcome[np.ndarray]]:
        """By LM from these shared values. The joint that comes back is where that ended."""
        best, last, lowest = self, self, np.inf

        def evaluate(trial: np.ndarray) -> tuple[Linearisation, Moments]:
            nonlocal best, last, lowest
            last, here = best.refitted(trial, run.rough)
            if here.cost < lowest:
                best, lowest = last, here.cost
            level = np.sqrt(np.maximum(here.size - here.total, 0))
            cost, rss, neighbours = np.array([here.cost, here.rss, here.neighbours])
            there = Linearisation(here.rows, cost, Sums(rss, neighbours))
            return there, Moments(*np.array([here.spare, 1.0, level, here.total]))

        linear = np.array(self.curve.linear)
        outcome = streamed.minimise(evaluate, self.lower[0], self.upper[0], linear, values, run)
        for there in (last, best):
            if np.array_equal(there.values, outcome.theta[0]):
                return there, outcome
        return best.refitted(outcome.theta[0])[0], outcome

    def refitted(self, values: np.ndarray, rough: bool = False) -> tuple["Joint", Reduced]:
        parts = [part.refitted(values, rough) for part in self.parts]
        each = [cast(Reduced, part.reduced) for part in parts]
        squared_norms = np.zeros(len(values))
        for part, reduced in zip(parts, each, strict=True):
            squared_norms[part.places[part.shared]] += reduced.squared_norms
        rows = self.triangle([reduced.rows for reduced in each], squared_norms)
        sums = np.sum([reduced[2:] for reduced in each], 0)
        return self.with_parts(parts), Reduced(rows, squared_norms, *sums)

    def triangle(self, rows: Sequence[np.ndarray], squared_norms: np.ndarray) -> np.ndarray:
        """R, from each part's rows. A move that own parameters can undo is zero in it."""
        size = len(squared_norms)
        stack = [np.zeros((size + 1, size + 1))]
        for part, own in zip(self.parts, rows, strict=True):
            stack.append(np.zeros((len(own), size + 1)))
            stack[-1][:, [*part.places[part.shared], size]] = own
        triangle = np.linalg.qr(np.vstack(stack), "r")
        if not np.isfinite(triangle).all():
            return triangle
        # What the projection leaves of such a move is rounding error, on the scale of the whole.
        noise, norms = rank_noise(self.curve.numerical), np.sqrt(squared_norms + 1e-300)
        left, singular, right = np.linalg.svd(triangle[:, :-1] / norms, full_matrices=False)
        if singular[-1] > noise:
            return triangle
        cleaned = left * np.where(singular > noise, singular, 0) @ right
        triangle[:, :-1] = cleaned * norms * (np.linalg.norm(cleaned, axis=0) > noise)
        return np.linalg.qr(triangle, "r")

    def residuals(self, theta: np.ndarray) -> np.ndarray:
        def end_to_end(values: np.ndarray) -> np.ndarray:
            parts = self.refitted(values)[0].parts
            return np.concatenate([part.problem.residuals(part.theta).ravel() for part in parts])

        return np.array([end_to_end(values) for values in theta])
