"""The search for a shared fit's start: a sample of the curves proposes, and all of them judge."""

from typing import TYPE_CHECKING

import numpy as np

from jaxfit.pipeline.lanes import complete_start
from jaxfit.pipeline.noise import needs_noise
from jaxfit.pipeline.probes import keep_inside
from jaxfit.pipeline.shared.curves import CurveSet
from jaxfit.pipeline.shared.proposals import (
    FINAL,
    PROGRESS,
    TIE,
    Optimum,
    best_of,
    median_of,
    propose,
    sample_curves,
)
from jaxfit.search.rows import make_surrogate
from jaxfit.search.search import Starts
from jaxfit.search.structure import is_periodic
from jaxfit.search.symmetry import tidy

if TYPE_CHECKING:
    from jaxfit.pipeline.shared.problem import Shared

_ROUNDS = ((8, 8, 3), (32, 48, 5), (32, 48, 5))  # curves sampled, candidates drawn, and descents
_MANY_CURVES, _FEW_CURVES = 1024, 64  # so many start from the typical fit of so few
_FAINT_COUNT = 0.01  # in an empty row, which keeps the search off the edge
_SAME = 1e-3  # relatively; the values that two runs to one optimum give differ by less


def search_shared(problem: "Shared", seed: int, incumbent: np.ndarray | None) -> Starts:
    """From ever larger samples, for as long as the best optimum is in doubt and improves."""
    rough = problem.map_members(make_surrogate) if needs_noise(problem) else problem
    if rough.likelihood.is_discrete:
        rough = keep_inside(rough, _FAINT_COUNT)
    found = [
        Optimum(*rough.at(v).descend(v, FINAL)) for v in (() if incumbent is None else incumbent)
    ]
    for turn, (size, drawn, descents) in enumerate(_ROUNDS):
        best = best_of(found) if found else None
        if best and turn and not best.is_in_doubt:
            break
        sample = sample_curves(best.problem if best else rough, size)
        known = [Optimum(*sample.descend(each.problem.values, FINAL)) for each in found]
        for optimum in propose(sample, known, drawn, descents, np.random.default_rng([seed, turn])):
            start = start_curves(rough, optimum.problem.values, optimum.problem)
            found.append(Optimum(*start.descend(start.values, FINAL)))
        if turn and best and best_of(found).cost > best.cost - PROGRESS * best.variance:
            break
    best, rival = best_of(found), np.full(problem.lower.shape, np.nan)
    if rivals := [other for other in found if _are_rivals(best, other)]:
        rival[0] = problem.remember(best_of(rivals).problem)
    if incumbent is not None and best is found[0]:
        return Starts(incumbent, rival)
    return Starts(problem.remember(_tidy(best.problem))[None], rival)


def start_curves(problem: "Shared", values: np.ndarray, sample: "Shared | None" = None) -> "Shared":
    """At these shared values. A curve starts where it is in `sample`, at its p0, or by a search."""
    values, parts = np.clip(values, problem.lower[0], problem.upper[0]), []
    for part in problem.parts:
        part, options = part.but(theta=part.start.copy()).at(values), part.plan.options
        for done in sample.parts if sample else ():
            _, ours, theirs = np.intersect1d(part.numbers, done.numbers, True, True)
            if len(ours):
                part.theta[ours] = done.theta[theirs]
        if (missing := np.isnan(part.theta)).any() and problem.n_curves > _MANY_CURVES:
            few = part.take(np.arange(len(missing))[:: -(-len(missing) // _FEW_CURVES)])
            usual = median_of(complete_start(few.held, few.theta, options)[0])
            usual = np.clip(usual, part.problem.lower, part.problem.upper)
            part = part.but(theta=np.where(missing, usual, part.theta))
        elif missing.any():
            part = part.but(theta=complete_start(part.held, part.theta, options)[0])
        parts.append(part)
    return problem.with_parts(parts)


def _are_rivals(best: Optimum, other: Optimum) -> bool:
    """Whether they fit as well, and differ by more than an alias, a sign or an order of terms."""
    if not (best.is_sound and other.is_sound and other.cost < best.cost + best.variance):
        return False
    if not best.differs_from(other):
        return False
    if other.cost > best.cost + TIE * best.variance:
        return True
    ours, theirs = (np.hstack([p.theta[0] for p in o.problem.parts]) for o in (best, other))
    rearranged = np.allclose(np.sort(abs(ours)), np.sort(abs(theirs)), _SAME, 0)
    periodic = any(is_periodic(member.curve) for member in best.problem.members)
    return not (rearranged or periodic or (theirs < 0).sum() != (ours < 0).sum())


def _tidy(problem: "Shared") -> "Shared":
    """With the values that a person would write, as far as all the curves agree on them."""

    def tidy_part(part: CurveSet, pinned: np.ndarray | bool) -> CurveSet:
        known = np.where(pinned, part.theta, part.start)
        return part.but(theta=tidy(part.problem, part.theta, known)[0])

    if problem.n_priors:
        return problem
    tidied = problem.with_parts(tidy_part(part, False) for part in problem.parts)
    if all((part.theta == part.at(tidied.values).theta).all() for part in tidied.parts):
        return tidied
    return problem.with_parts(tidy_part(part, part.shared) for part in problem.parts)
