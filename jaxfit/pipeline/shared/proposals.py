"""Where a shared fit might start: shared values that a sample of its curves proposes and judges."""

from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.pipeline.probes import is_clean
from jaxfit.pipeline.shared.curves import CurveSet
from jaxfit.pipeline.verdict import are_distinct
from jaxfit.search.candidates import draw_candidates
from jaxfit.search.evidence import leaves_signal
from jaxfit.search.rows import bin_rows, make_surrogate
from jaxfit.search.search import search
from jaxfit.search.survey import Survey
from jaxfit.search.symmetry import find_symmetries
from jaxfit.solvers.assess import Outcome
from jaxfit.tolerances import EXACT, STATIONARY

if TYPE_CHECKING:
    from jaxfit.pipeline.shared.problem import Shared

FINAL = Run(60, STATIONARY / 10, rough=True)
_TRIAL = Run(25, 1e-2, rough=True)
_SAMPLE_ROWS = 2048  # of a long curve
_SINGULAR_VECTORS = 3  # later ones are mostly noise
_FEW_ROWS = 25  # spare ones in a curve; with fewer, a wrong optimum shows no pattern
_HOPELESS = 3  # times as far above the best optimum as the best start was
# Differences in cost, in variances of the noise.
TIE = 1e-4  # two runs to one optimum differ by less
PROGRESS = 0.05  # a smaller fall is only a further creep along a ridge
CLEAR = 25  # a sample that prefers one optimum by this much speaks for all the curves


class Optimum(NamedTuple):
    problem: "Shared"
    outcome: Outcome[np.ndarray]

    @property
    def cost(self) -> float:
        return float(np.nan_to_num(self.outcome.cost[0], nan=np.inf, posinf=np.inf))

    @property
    def variance(self) -> float:
        outcome = self.outcome
        spare = np.maximum(outcome.used - self.problem.n_free, 1)
        return float(np.nan_to_num(outcome.cost / spare + EXACT * outcome.rounding / TIE)[0])

    @property
    def is_sound(self) -> bool:
        return bool(is_clean(self.outcome)[0])

    @property
    def is_in_doubt(self) -> bool:
        return not self.is_sound or bool(leaves_signal(self.problem, self.outcome))

    @property
    def may_hide_more(self) -> bool:
        """Whether a wrong optimum might fit so well, or on so few rows, that it raises no doubt."""
        has_mirrors = any(
            len(_add_mirrors(part, part.theta[:1])) > 1 for part in self.problem.parts
        )
        return has_mirrors or bool(self.outcome.used[0] < _FEW_ROWS * self.problem.n_curves)

    def differs_from(self, other: "Optimum") -> bool:
        return bool(are_distinct(self.outcome, other.outcome.theta)[0])

    def drains(self, values: np.ndarray, cost: float) -> bool:
        """Whether the cost at these shared values is about what its own valley would have."""
        assert self.outcome.factor is not None
        move = self.outcome.factor[0, :, :-1] @ (values - self.outcome.theta[0])
        rise, promised = cost - self.cost, move @ move
        return self.is_sound and bool(abs(rise - promised) < promised / 2 + self.variance / 10)

    def adds_to(self, old: "Optimum") -> bool:
        is_better = self.cost < old.cost - PROGRESS * self.variance or self.is_sound > old.is_sound
        return is_better or (self.is_sound and old.differs_from(self))


def best_of(found: list[Optimum]) -> Optimum:
    """Of equals, the first that is sound."""
    least = min(found, key=lambda optimum: optimum.cost)
    equals = [o for o in found if o.cost <= least.cost + TIE * least.variance]
    return next((optimum for optimum in equals if optimum.is_sound), equals[0])


def median_of(thetas: np.ndarray) -> np.ndarray:
    """Each column's median, or NaN if it has no number."""
    middle = np.maximum((~np.isnan(thetas)).sum(0) - 1, 0) // 2
    return np.sort(thetas, 0)[middle, np.arange(thetas.shape[1])]


def sample_curves(problem: "Shared", size: int) -> "Shared":
    """The curves that vary most, and as many from among the rest. Each model has a share."""
    models: dict[int, list[CurveSet]] = {}
    for part in problem.parts:
        models.setdefault(id(part.places), []).append(part)
    sample = []
    for parts in models.values():
        lengths = [len(part.numbers) for part in parts]
        count = min(max(size // len(models), 2), sum(lengths))
        order = np.argsort(-np.concatenate([_variation(part) for part in parts]), kind="stable")
        others = np.linspace(count // 2, len(order) - 1, count - count // 2).astype(int)
        chosen = np.isin(np.arange(len(order)), order[[*range(count // 2), *others]])
        for part, mine in zip(parts, np.split(chosen, np.cumsum(lengths)[:-1]), strict=True):
            if mine.any():
                sample.append(_singular_vectors(part) or _shorten(part.take(mine.nonzero()[0])))
    return problem.with_parts(sample)


def _variation(part: CurveSet) -> np.ndarray:
    data, live = part.problem.data, part.problem.data.live()
    y = np.where(live, data.y, 0)
    y = (y - y.sum(-1, keepdims=True) / live.sum(-1, keepdims=True)) * live
    y = y if data.weight is None else y * data.weight
    return np.broadcast_to(np.vecdot(y, y), len(part.numbers))


def _shorten(part: CurveSet) -> CurveSet:
    if part.problem.data.count.max() <= _SAMPLE_ROWS:
        return part
    return part.but(problem=bin_rows(make_surrogate(part.problem), _SAMPLE_ROWS))


def _singular_vectors(part: CurveSet) -> CurveSet | None:
    """Where any mixture of the curves is a curve of the model too, those with the most signal."""
    own, mixtures = part.own[0], part.mixtures
    if mixtures is None or len(part.numbers) <= own.sum() + 1:
        return None
    if np.nan_to_num(mixtures.offset(np.where(part.shared, 1.1, part.problem.lower[0]))).any():
        return None
    shares = np.linalg.svd(mixtures.y, False)[0][:, : min(own.sum(), _SINGULAR_VECTORS)].T
    few = part.take(np.arange(len(shares)))
    return few.but(
        problem=few.problem.with_data(y=shares @ part.problem.data.y),
        numbers=-1 - few.numbers,
        start=np.where(own, np.nan, few.start),
    )


def propose(
    sample: "Shared", known: list[Optimum], drawn: int, descents: int, random: np.random.Generator
) -> list[Optimum]:
    """Optima of the sample that aren't `known`, and that are about as good as its best."""
    seed = int(random.integers(1 << 30))
    fits = [_fit_alone(part, seed, from_start=not known) for part in sample.parts]
    values = _candidates(sample, fits, best_of(known) if known else None, drawn, random)
    each = [_score(part, own, values) for part, own in zip(sample.parts, fits, strict=True)]
    costs, found = np.sum([cost for cost, _ in each], 0), dict[int, Optimum]()
    for i in np.argsort(costs, kind="stable"):
        if any(optimum.drains(values[i], costs[i]) for optimum in (*known, *found.values())):
            continue
        if found:
            best = best_of([*found.values()])
            hope = best.cost + _HOPELESS * (costs.min() - best.cost + CLEAR * best.variance)
            is_settled = costs[i] > hope and not (best.is_in_doubt or best.may_hide_more)
            if is_settled or len(found) == descents:
                break
        parts = (p.but(theta=theta[i]) for p, (_, theta) in zip(sample.parts, each, strict=True))
        found[i] = Optimum(*sample.with_parts(parts).descend(values[i], FINAL))
    best, seen = best_of([*known, *found.values()]), list(known)
    for _, new in sorted(found.items()):  # Lone fits come first, with the branch that they prefer.
        if new.cost <= best.cost + CLEAR * best.variance and all(map(new.adds_to, seen)):
            seen.append(new)
    return seen[len(known) :]


def _candidates(
    sample: "Shared",
    fits: list[np.ndarray],
    best: Optimum | None,
    drawn: int,
    random: np.random.Generator,
) -> np.ndarray:
    """Rows of shared values: those of the curves' lone fits, and some drawn from the data."""
    usual = best.problem.values if best else sample.gather(median_of(each[0]) for each in fits)
    proposals = []
    for part, each in zip(sample.parts, fits, strict=True):
        first = make_surrogate(part.problem.take(slice(1)))
        survey, fixed = Survey(first.data, first.data.y), np.where(first.free, np.nan, first.lower)
        for thetas in (each, draw_candidates(first, survey, fixed, random, drawn // len(fits) + 1)):
            values = np.tile(usual, (thetas[..., 0].size, 1))
            values[:, part.places[part.shared]] = thetas[..., part.shared].reshape(len(values), -1)
            proposals.append(values)
            if best:  # Part of it may be right.
                proposals.append(np.where(random.random(values.shape) < 0.5, usual, values))
    values = np.clip(np.vstack([*proposals, usual]), sample.lower, sample.upper)
    values = values[np.sort(np.unique(values, axis=0, return_index=True)[1])]
    return values[~np.isnan(values).any(1)]


def _fit_alone(part: CurveSet, seed: int, from_start: bool = False) -> np.ndarray:
    """(variants, lanes, p): each curve's own best fit, then its mirror images and its rival."""
    is_known = from_start & ~np.isnan(part.start).any(0)
    found = search(part.problem, np.where(is_known, part.start, np.nan), seed)
    return np.concatenate([_add_mirrors(part, found.theta), found.rival[None]])


def _add_mirrors(part: CurveSet, theta: np.ndarray) -> np.ndarray:
    """(variants, lanes, p): theta, and its images that only the sharing tells from it."""
    found, variants = find_symmetries(part.problem, theta[0]), [theta]
    shared, own_curved = part.shared, part.own.any(0) & part.problem.curved
    for terms in [*found.alike, *(np.array(pair)[:, None] for pair in found.swaps)]:
        for one, other in combinations(terms, 2):
            both = [*one, *other]
            mixed = shared[both].any() and own_curved[both].any()
            if mixed or (shared[one] != shared[other]).any():
                variants.append(theta.copy())
                variants[-1][:, both] = theta[:, [*other, *one]]
    for flip in found.flips:
        image = theta @ flip.matrix + flip.shifts
        if (image != theta)[:, shared].any() and (image != theta)[:, own_curved].any():
            variants.append(image)
    return np.array(variants)


def _score(part: CurveSet, fits: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cost of each row of shared values, and the thetas, (rows, lanes, p), that give it."""
    # A curve that is too faint or short for a fit of its own may do better from the others'.
    others = [part.theta, np.broadcast_to(median_of(fits[0]), part.theta.shape)]
    variants = (
        np.concatenate([fits, others]) if (part.problem.curved & part.own).any() else fits[:1]
    )
    starts = np.where(part.shared, values[:, None, None, part.places], variants)
    usable = ~np.isnan(starts).any(-1)
    usable[:, 0] = True
    problem = part.problem.take(usable.nonzero()[2])
    clipped = np.clip(starts[usable], problem.lower, problem.upper)
    outcome = solve(problem.holding(part.shared, clipped), clipped, _TRIAL)
    costs = np.full(usable.shape, np.inf)
    costs[usable], starts[usable] = np.nan_to_num(outcome.cost, nan=np.inf), outcome.theta
    best = costs.argmin(1)[:, None, :, None]
    return costs.min(1).sum(-1), np.take_along_axis(starts, best, 1)[:, 0]
