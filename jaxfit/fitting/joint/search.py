"""The search for a joint optimum: a few curves propose shared values, and all judge them."""

import operator
from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.fitting.edges import MEASURE
from jaxfit.fitting.fits import Flag
from jaxfit.fitting.joint.parts import REFIT, Part
from jaxfit.fitting.joint.problem import Joint
from jaxfit.fitting.options import Options
from jaxfit.fitting.pipeline import first_start
from jaxfit.fitting.verdict import are_distinct, is_clean
from jaxfit.search.candidates import candidates
from jaxfit.search.evidence import leaves_signal
from jaxfit.search.rows import binned, stand_in
from jaxfit.search.search import search
from jaxfit.search.structure import is_periodic
from jaxfit.search.survey import Survey
from jaxfit.search.symmetry import conventional, symmetries
from jaxfit.solvers.assess import Outcome
from jaxfit.tolerances import EXACT, STATIONARY

_HEAT, _FINAL = Run(25, 1e-2, rough=True), Run(60, STATIONARY / 10, rough=True)
_ROUNDS = ((8, 8, 3), (32, 48, 5), (32, 48, 5))  # curves sampled, candidates drawn, and descents
_SAMPLE_ROWS = 2048  # of a long curve
_SINGULAR_VECTORS = 3  # later ones are mostly noise
_FEW_CURVES = 64  # so few that each is searched again, whether or not it is in doubt
_FEW_ROWS = 25  # spare ones in a curve; with fewer, a wrong optimum shows no pattern
_MOST_TURNS = 8
_SAME = 1e-3  # relatively; two runs to one optimum differ by less
_EXCESS = 3  # standard deviations of chi-square, by which a curve may fit worse than the rest
_HOPELESS = 3  # times as far from the best optimum, in cost, as the best start was
_MANY_CURVES = 1024  # with more, they start from a typical fit, and those in doubt are searched
# In variances of the noise.
_TIE, _PROGRESS, _RIVAL, _IN_THE_RUNNING, _CLEAR = 1e-4, 0.05, 1, 25, 25


class Optimum(NamedTuple):
    joint: Joint
    outcome: Outcome[np.ndarray]

    @property
    def cost(self) -> float:
        return float(np.nan_to_num(self.outcome.cost[0], nan=np.inf, posinf=np.inf))

    @property
    def variance(self) -> float:
        outcome = self.outcome
        spare = np.maximum(outcome.used - self.joint.n_free, 1)
        return float(np.nan_to_num(outcome.cost / spare + EXACT * outcome.rounding / _TIE)[0])

    @property
    def is_sound(self) -> bool:
        return bool(is_clean(self.outcome)[0])


def searched(joint: Joint, options: Options) -> tuple[Joint, Flag]:
    """The joint at its best start, and what the search has to say of that."""
    given = joint.gathered(_typical(part.start) for part in joint.parts)
    if options.search is False or all(joint.curve.linear):
        blank = 0 if all(joint.curve.linear) and joint.likelihood.starts_anywhere else 1
        joint = _started(joint, np.where(np.isnan(given), blank, given), options)
        if options.search is False or joint.likelihood.starts_anywhere:
            return joint, Flag(0)
    found: list[Optimum] = []
    if is_given := not np.isnan(given).any():
        start = _started(joint, given, options)
        if options.max_steps is not None and options.search == "auto":
            return start, Flag(0)  # The user has asked to see where so many steps lead.
        found.append(_climbed(start, options.seed, own_first=False))
    for turn, (size, drawn, descents) in enumerate(_ROUNDS):
        best = _best(found) if found else None
        must = best is None or (turn == 0 and (options.search is True or _may_hide_more(best)))
        if best and not must and not _is_in_doubt(best):
            break
        sample = _sample(best.joint if best else joint, size)
        tried = [(sample.descended(o.joint.values, _FINAL)) for o in found]
        known = [Optimum(*pair) for pair in tried]
        random = np.random.default_rng([options.seed, turn])
        for optimum in _proposed(sample, known, drawn, descents, random):
            start = _started(joint, optimum.joint.values, options, optimum.joint)
            found.append(_climbed(start, options.seed, own_first=True))
        if turn and best and _best(found).cost > best.cost - _PROGRESS * best.variance:
            break
    best = _best(found)
    flags = Flag.AMBIGUOUS * any(_are_rivals(best, other) for other in found)
    if is_given and best is not (first := found[0]):
        explained = (first.outcome.total - first.outcome.rss)[0]
        left = first.is_sound and explained > _CLEAR * first.variance and options.search == "auto"
        left = left and are_distinct(best.outcome, first.outcome.theta)[0]
        flags |= Flag.RESTARTED | Flag.LEFT_OPTIMUM * bool(left)
    return (best.joint if is_given and best is found[0] else _tidied(best.joint)), Flag(flags)


def _typical(thetas: np.ndarray) -> np.ndarray:
    """Each column's median, or NaN if it has no number."""
    middle = np.maximum((~np.isnan(thetas)).sum(0) - 1, 0) // 2
    return np.sort(thetas, 0)[middle, np.arange(thetas.shape[1])]


def _best(found: list[Optimum]) -> Optimum:
    """Of equals, the first that is sound."""
    least = min(found, key=lambda optimum: optimum.cost)
    equals = [o for o in found if o.cost <= least.cost + _TIE * least.variance]
    return next((optimum for optimum in equals if optimum.is_sound), equals[0])


def _is_in_doubt(best: Optimum) -> bool:
    return not best.is_sound or bool(leaves_signal(best.joint.parts[0].problem, best.outcome)[0])


def _may_hide_more(best: Optimum) -> bool:
    """Whether a wrong optimum might fit so well, or on so few rows, that it raises no doubt."""
    has_mirrors = any(len(_with_mirrors(part, part.theta[:1])) > 1 for part in best.joint.parts)
    return has_mirrors or bool(best.outcome.used[0] < _FEW_ROWS * best.joint.n_curves)


def _are_rivals(best: Optimum, other: Optimum) -> bool:
    """Whether they fit as well, and differ by more than an alias, a sign or an order of terms."""
    if not (best.is_sound and other.is_sound and other.cost < best.cost + _RIVAL * best.variance):
        return False
    if not are_distinct(best.outcome, other.outcome.theta)[0]:
        return False
    if other.cost > best.cost + _TIE * best.variance:
        return True
    ours, theirs = (np.hstack([p.theta[0] for p in o.joint.parts]) for o in (best, other))
    rearranged = np.allclose(np.sort(abs(ours)), np.sort(abs(theirs)), _SAME, 0)
    periodic = any(is_periodic(part.problem.curve) for part in best.joint.parts)
    return not (rearranged or periodic or (theirs < 0).sum() != (ours < 0).sum())


def _tidied(joint: Joint) -> Joint:
    """With the values that a person would write, as far as all the curves agree on them."""

    def tidy(part: Part, pinned: np.ndarray | bool) -> Part:
        known = np.where(pinned, part.theta, part.start)
        return part.but(theta=conventional(part.problem, part.theta[:, None], known)[:, 0])

    if joint.n_priors:
        return joint
    tidied = joint.with_parts(tidy(part, False) for part in joint.parts)
    if all((part.theta == part.at(tidied.values).theta).all() for part in tidied.parts):
        return tidied
    return joint.with_parts(tidy(part, part.shared) for part in joint.parts)


def _started(
    joint: Joint, values: np.ndarray, options: Options, sample: Joint | None = None
) -> Joint:
    """At these shared values. A curve starts where it is in `sample`, at its p0, or by a search."""
    values, parts = np.clip(values, joint.lower[0], joint.upper[0]), []
    for part in joint.parts:
        part = part.but(theta=part.start).at(values)
        for done in sample.parts if sample else ():
            _, ours, theirs = np.intersect1d(part.numbers, done.numbers, True, True)
            if len(ours):
                part.theta[ours] = done.theta[theirs]
        if (missing := np.isnan(part.theta)).any() and joint.n_curves > _MANY_CURVES:
            few = part.take(np.arange(len(missing))[:: -(-len(missing) // _FEW_CURVES)])
            usual = _typical(first_start(few.held, few.theta, options)[0])
            usual = np.clip(usual, part.problem.lower, part.problem.upper)
            part = part.but(theta=np.where(missing, usual, part.theta))
        elif missing.any():
            part = part.but(theta=first_start(part.held, part.theta, options)[0])
        parts.append(part)
    return joint.with_parts(parts)


def _climbed(joint: Joint, seed: int, own_first: bool) -> Optimum:
    """Descend, and search the curves' own parameters again, until that finds nothing better."""
    for turn in range(_MOST_TURNS):
        stays = own_first and turn == 0
        here = Optimum(*joint.descended(joint.values, MEASURE if stays else _FINAL))
        everyone = stays and joint.n_curves <= _FEW_CURVES
        joint = joint.with_parts(_own_searched(p, here, seed, everyone) for p in here.joint.parts)
        if not stays and all(map(operator.is_, joint.parts, here.joint.parts)):
            break
    return here


def _own_searched(part: Part, optimum: Optimum, seed: int, everyone: bool) -> Part:
    """The same part, unless a search with the shared values held does better for some curve."""
    held, values, variance = part.held, optimum.joint.values, optimum.variance
    if not part.own.any() or (not held.curved.any() and held.likelihood.starts_anywhere):
        return part
    here = solve(held, part.theta, Run(0, 0, rough=True))
    excess = here.cost > variance * (here.used + _EXCESS * np.sqrt(2 * here.used))
    doubtful = everyone | excess | ~is_clean(here) | leaves_signal(held, here)
    if not len(lanes := np.flatnonzero(doubtful)):
        return part
    some, theta = part.take(lanes), part.theta.copy()
    held, unknown = some.held, np.where(some.own, np.nan, some.theta)
    found = search(held, unknown, seed, incumbent=some.theta).theta
    variants = np.concatenate([_lone_fits(some, seed), _with_mirrors(some, found)])
    again = solve(held, _scored(some, variants, values[None])[1][0], REFIT)
    better = np.isfinite(again.cost) & ~(here.cost[lanes] <= again.cost + _PROGRESS * variance)
    theta[lanes[better]] = again.theta[better]
    return part.but(theta=theta) if better.any() else part


def _sample(joint: Joint, size: int) -> Joint:
    """The curves that vary most, and as many from among the rest. Each model has a share."""
    models: dict[int, list[Part]] = {}
    for part in joint.parts:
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
                sample.append(_singular_vectors(part) or _shortened(part.take(mine.nonzero()[0])))
    return joint.with_parts(sample)


def _variation(part: Part) -> np.ndarray:
    data, live = part.problem.data, part.problem.data.live()
    y = np.where(live, data.y, 0)
    y = (y - y.sum(-1, keepdims=True) / live.sum(-1, keepdims=True)) * live
    y = y if data.weight is None else y * data.weight
    return np.broadcast_to(np.vecdot(y, y), len(part.numbers))


def _shortened(part: Part) -> Part:
    if part.problem.data.count.max() <= _SAMPLE_ROWS:
        return part
    return part.but(problem=binned(stand_in(part.problem), _SAMPLE_ROWS))


def _singular_vectors(part: Part) -> Part | None:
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


def _proposed(
    sample: Joint, known: list[Optimum], drawn: int, descents: int, random: np.random.Generator
) -> list[Optimum]:
    """New optima of the sample that are about as good as its best."""
    seed, base = int(random.integers(1 << 30)), _best(known).joint if known else None
    fits = [_lone_fits(part, seed, from_start=not known) for part in sample.parts]
    usual = sample.gathered(_typical(each[0]) for each in fits)
    usual = usual if base is None else np.where(np.isnan(base.values), usual, base.values)
    proposals = []
    for part, each in zip(sample.parts, fits, strict=True):
        for thetas in (each, _draws(part, drawn // len(fits) + 1, random)):
            values = np.tile(usual, (thetas[..., 0].size, 1))
            values[:, part.places[part.shared]] = thetas[..., part.shared].reshape(len(values), -1)
            proposals.append(values)
            if known and len(usual) > 1:  # Part of the best may be right.
                proposals.append(np.where(random.random(values.shape) < 0.5, usual, values))
    values = np.clip(np.vstack([*proposals, usual]), sample.lower, sample.upper)
    values = values[np.sort(np.unique(values, axis=0, return_index=True)[1])]
    values = values[~np.isnan(values).any(1)]

    scored = [_scored(part, each, values) for part, each in zip(sample.parts, fits, strict=True)]
    costs, found = sum(cost for cost, _ in scored), {}
    for i in np.argsort(costs, kind="stable"):
        if len(found) == descents or (
            found and _is_hopeless(costs[i], costs.min(), found.values())
        ):
            break
        if not any(_drains_to(o, values[i], costs[i]) for o in (*known, *found.values())):
            parts = (p.but(theta=t[i]) for p, (_, t) in zip(sample.parts, scored, strict=True))
            found[i] = Optimum(*sample.with_parts(parts).descended(values[i], _FINAL))
    best, seen = _best([*known, *found.values()]), list(known)
    for _, new in sorted(found.items()):  # Lone fits come first, with the branch that they prefer.
        if new.cost <= best.cost + _IN_THE_RUNNING * best.variance:
            seen += [] if any(_adds_nothing(new, old) for old in seen) else [new]
    return seen[len(known) :]


def _is_hopeless(cost: float, least: float, found: Iterable[Optimum]) -> bool:
    """Whether a start is far worse than the first, which has led to a fit that is in no doubt."""
    best = _best(list(found))
    behind = _HOPELESS * (least - best.cost + _IN_THE_RUNNING * best.variance)
    return cost > best.cost + behind and not (_is_in_doubt(best) or _may_hide_more(best))


def _lone_fits(part: Part, seed: int, from_start: bool = False) -> np.ndarray:
    """(variants, lanes, p): each curve's own best fit, then its mirror images and its rival."""
    is_known = from_start & ~np.isnan(part.start).any(0)
    found = search(part.problem, np.where(is_known, part.start, np.nan), seed)
    return np.concatenate([_with_mirrors(part, found.theta), found.rival[None]])


def _with_mirrors(part: Part, theta: np.ndarray) -> np.ndarray:
    """(variants, lanes, p): theta, and its images that only the sharing tells from it."""
    found, variants = symmetries(part.problem, theta[0]), [theta]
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


def _draws(part: Part, count: int, random: np.random.Generator) -> np.ndarray:
    problem = stand_in(part.problem.take(slice(1)))
    known = np.where(problem.free, np.nan, problem.lower)
    return candidates(problem, Survey(problem.data, problem.data.y), known, random, count)


def _scored(part: Part, fits: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cost of each row of shared values, and the thetas, (rows, lanes, p), that give it."""
    # A curve that is too faint or short for a fit of its own may do better from the others'.
    others = [part.theta, np.broadcast_to(_typical(fits[0]), part.theta.shape)]
    variants = (
        np.concatenate([fits, others]) if (part.problem.curved & part.own).any() else fits[:1]
    )
    starts = np.where(part.shared, values[:, None, None, part.places], variants)
    usable = ~np.isnan(starts).any(-1)
    usable[:, 0] = True
    problem = part.problem.take(usable.nonzero()[2])
    clipped = np.clip(starts[usable], problem.lower, problem.upper)
    outcome = solve(problem.holding(part.shared, clipped), clipped, _HEAT)
    costs = np.full(usable.shape, np.inf)
    costs[usable], starts[usable] = np.nan_to_num(outcome.cost, nan=np.inf), outcome.theta
    best = costs.argmin(1)[:, None, :, None]
    return costs.min(1).sum(-1), np.take_along_axis(starts, best, 1)[:, 0]


def _drains_to(optimum: Optimum, values: np.ndarray, cost: float) -> bool:
    """Whether the cost at these values is about what the optimum's own valley would have."""
    assert optimum.outcome.factor is not None
    move = optimum.outcome.factor[0, :, :-1] @ (values - optimum.outcome.theta[0])
    rise, promised = cost - optimum.cost, move @ move
    return optimum.is_sound and bool(abs(rise - promised) < promised / 2 + optimum.variance / 10)


def _adds_nothing(new: Optimum, old: Optimum) -> bool:
    if new.cost < old.cost - _PROGRESS * new.variance or new.is_sound > old.is_sound:
        return False
    return not new.is_sound or not are_distinct(old.outcome, new.outcome.theta)[0]
