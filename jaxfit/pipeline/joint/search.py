"""The search for a joint optimum: shared values and the curves' own parameters, by turns."""

import operator

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.choice import solve
from jaxfit.pipeline.edges import MEASURE, is_clean
from jaxfit.pipeline.fits import Flag
from jaxfit.pipeline.joint.parts import REFIT, Part
from jaxfit.pipeline.joint.problem import Joint
from jaxfit.pipeline.joint.proposals import (
    CLEAR,
    FINAL,
    PROGRESS,
    TIE,
    Optimum,
    best_of,
    lone_fits,
    median_of,
    proposed,
    sample_of,
    scored,
    with_mirrors,
)
from jaxfit.pipeline.lanes import first_start
from jaxfit.pipeline.options import Options
from jaxfit.search.evidence import leaves_signal
from jaxfit.search.search import search
from jaxfit.search.structure import is_periodic
from jaxfit.search.symmetry import conventional

_ROUNDS = ((8, 8, 3), (32, 48, 5), (32, 48, 5))  # curves sampled, candidates drawn, and descents
_MOST_TURNS = 8
_FEW_CURVES = 64  # so few that each is searched again, whether or not it is in doubt
_MANY_CURVES = 1024  # with more, they start from a typical fit, and those in doubt are searched
_EXCESS = 3  # standard deviations of chi-square, by which a curve may fit worse than the rest
_SAME = 1e-3  # relatively; the values that two runs to one optimum give differ by less


def searched(joint: Joint, options: Options) -> tuple[Joint, Flag]:
    """The joint at its best start, and what the search has to say of that."""
    given = joint.gathered(median_of(part.start) for part in joint.parts)
    is_given, is_convex = not np.isnan(given).any(), all(joint.curve.linear)
    is_convex &= joint.likelihood.starts_anywhere
    is_watched = is_given and options.max_steps is not None and options.search == "auto"
    if is_convex or is_watched or options.search is False:
        values = np.where(np.isnan(given), 0 if is_convex else 1, given)
        return _started(joint, values, options), Flag(0)
    found = [_climbed(_started(joint, given, options), options.seed, False)] if is_given else []
    found += _explored(joint, found, options)
    first, best = found[0], best_of(found)
    flags = Flag.AMBIGUOUS if any(_are_rivals(best, other) for other in found) else Flag(0)
    if is_given and best is first:
        return best.joint, flags
    if is_given:
        is_real = (
            first.is_sound and first.outcome.total > first.outcome.rss + CLEAR * first.variance
        )
        has_left = is_real and options.search == "auto" and best.differs_from(first)
        flags |= Flag.RESTARTED | (Flag.LEFT_OPTIMUM if has_left else Flag(0))
    return _tidied(best.joint), flags


def _explored(joint: Joint, given: list[Optimum], options: Options) -> list[Optimum]:
    """More optima, from ever larger samples for as long as the best is in doubt and improves."""
    found = list(given)
    for turn, (size, drawn, descents) in enumerate(_ROUNDS):
        best = best_of(found) if found else None
        is_due = not best or (turn == 0 and (options.search is True or best.may_hide_more))
        if best and not (is_due or best.is_in_doubt):
            break
        sample = sample_of(best.joint if best else joint, size)
        known = [Optimum(*sample.descended(each.joint.values, FINAL)) for each in found]
        random = np.random.default_rng([options.seed, turn])
        for optimum in proposed(sample, known, drawn, descents, random):
            start = _started(joint, optimum.joint.values, options, optimum.joint)
            found.append(_climbed(start, options.seed, own_first=True))
        if turn and best and best_of(found).cost > best.cost - PROGRESS * best.variance:
            break
    return found[len(given) :]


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
            usual = median_of(first_start(few.held, few.theta, options)[0])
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
        here = Optimum(*joint.descended(joint.values, MEASURE if stays else FINAL))
        everyone = stays and joint.n_curves <= _FEW_CURVES and here.may_hide_more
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
    variants = np.concatenate([lone_fits(some, seed), with_mirrors(some, found)])
    again = solve(held, scored(some, variants, values[None])[1][0], REFIT)
    better = np.isfinite(again.cost) & ~(here.cost[lanes] <= again.cost + PROGRESS * variance)
    theta[lanes[better]] = again.theta[better]
    return part.but(theta=theta) if better.any() else part


def _are_rivals(best: Optimum, other: Optimum) -> bool:
    """Whether they fit as well, and differ by more than an alias, a sign or an order of terms."""
    if not (best.is_sound and other.is_sound and other.cost < best.cost + best.variance):
        return False
    if not best.differs_from(other):
        return False
    if other.cost > best.cost + TIE * best.variance:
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
