"""The search's stopping rule: how much more a lane's best fit calls for, from that fit alone."""

from typing import NamedTuple

import numpy as np

from jaxfit.search.multistart import Multistart, Optima
from jaxfit.search.structure import OFFSET, basis, graph_of, is_periodic

_HINT_OF_PATTERN = 2.5  # standard errors; about one right fit in 300 shows as much
_PATTERN = 4.0  # and none shows this, unless the model is wrong
_STRONG = 40  # variances explained; LM adds only a share to an atom's gain, so less hides little
_FEW_ROWS = 25  # spare ones; with fewer, a wrong optimum shows no pattern
_EVIDENT, _FEWER_ROWS = 10, 12  # times the rss; and the spare rows that then suffice
_ENTANGLED = 300  # a variance inflation factor; such parameters tend to have other optima
_CROWDED = 10  # one below which no two parts can be overlapping much
_OVERLAP = 0.25  # a cosine between two parts, past which they can share a feature in several ways
_CLEAR = 5  # standard errors of an amplitude; a smaller part may be fitting noise
_MOST_PATIENCE = 12  # rounds
DOMINANT = 3  # times the rss; a fit that explains this much leaves no room for a like signal


class Doubt(NamedTuple):
    parts: np.ndarray  # (lanes, parts): those to place afresh from the dictionary
    patience: np.ndarray  # rounds of halving in a row that may bring nothing, before the end


def is_in_doubt(search: Multistart, lanes: np.ndarray) -> np.ndarray:
    parts, patience = measure_doubt(search, lanes)
    return parts.any(1) | (patience > 0)


def measure_doubt(search: Multistart, lanes: np.ndarray) -> Doubt:
    """Any cause for doubt has every part placed afresh. The gravest cause sets the patience."""
    best, dictionary, is_lone = search.best.take(lanes), search.dictionary, len(search.parts) == 1
    p, spans = search.rough.free[0].sum(), dictionary.spans
    spare = search.rows[lanes] - p
    is_strong, is_dominant = ~(best.explained * spare < _STRONG), best.explained > DOMINANT
    # A lone part that leaves so little has few other ways to fit, and would show them sooner.
    is_evident = is_lone & spans & (best.explained > _EVIDENT)
    is_short = search.effective_rows[lanes] - p < np.where(is_evident, _FEWER_ROWS, _FEW_ROWS)
    is_covered = search.rows[lanes] <= dictionary.resolution
    # A fit that the dictionary reaches too, from quite another start, has had a second opinion.
    is_confirmed = search.incumbents.is_given[lanes] & best.is_sound

    has_pattern = best.autocorrelation > _PATTERN
    hints_at_pattern = (best.autocorrelation > _HINT_OF_PATTERN) & ~(is_confirmed & is_dominant)
    has_failed = ~best.is_sound & (is_strong | ~is_covered)
    may_lie_between_atoms = ~is_dominant & (not dictionary.is_dense)
    may_hide_narrow_feature = ~is_covered & (best.explained < 1)
    may_be_wrong_unseen = is_strong & (is_short | is_lone & (best.inflation > _ENTANGLED))

    long = min(2 + 2 * int(search.wanted.sum()), _MOST_PATIENCE)
    # A wrong model leaves a pattern at its best fit too, so it mustn't cost much to rule out.
    is_plain = is_lone & (is_dominant | dictionary.is_dense)
    patience_by_cause = [
        (best.cost == np.inf, long),
        (has_pattern, np.where(best.is_sound & spans, np.where(is_plain, 1, 3), long)),
        (hints_at_pattern, 1),
        (has_failed, np.where(is_short & is_strong, long, 3)),
        (may_lie_between_atoms, (best.explained < 1) | (not spans)),
        (may_hide_narrow_feature, np.where(is_strong, 1, 2)),
        (may_be_wrong_unseen | search.is_sparse[lanes], 0 if spans else 1),
        (graph_of(search.rough.curve) is None, 2),  # Its candidates are drawn blind.
        (_is_weak_wave_on_trend(search, best, spare), 2),  # The second looks at the residuals.
    ]
    patience = np.full(len(lanes), -1)
    for applies, rounds in patience_by_cause:
        patience = np.maximum(patience, np.where(applies, rounds, -1))
    parts = np.repeat(patience[:, None] >= 0, len(search.parts), 1)
    is_suspect = not is_lone and _is_weak_or_overlapping(search, lanes, best)
    if not is_lone:
        parts |= is_suspect
        patience = np.maximum(patience, parts.any(1) & (not spans))
    if_confirmed = np.where(spans & ~may_hide_narrow_feature, 0, 2)
    patience = np.where(is_confirmed, np.minimum(patience, if_confirmed), patience)
    if search.is_wide:  # It can always be made to follow more of the noise, and each try is dear.
        is_poor = has_pattern | ~(best.explained > 1)
        parts = parts & is_poor[:, None] | is_suspect & dictionary.is_dense
        patience = np.where(is_poor & (not spans), 1, 0)
    # Nothing can beat an exact fit, but a sound one may equal it.
    return Doubt(parts & ~best.is_exact[:, None], np.where(best.is_exact, ~best.is_sound, patience))


def _is_weak_wave_on_trend(search: Multistart, best: Optima, spare: np.ndarray) -> np.ndarray:
    """Whether its waves explain less than they leave, which a strong baseline would hide."""
    amplitudes = [j for part in search.parts for j in part.columns if j != OFFSET]
    has_both = search.linear.sum() - len(amplitudes) >= 2 and is_periodic(search.rough.curve)
    return has_both & (((best.theta / best.errors)[:, amplitudes] ** 2).sum(1) < spare)


def measure_strengths(search: Multistart, best: Optima) -> np.ndarray:
    """(lanes, parts): the largest of each one's amplitudes, in standard errors."""
    sizes = np.nan_to_num(abs(best.theta) / best.errors, posinf=0)
    sizes = np.c_[sizes, np.full(len(sizes), np.inf)]  # for OFFSET, which nothing switches off
    return np.stack([sizes[:, part.columns].max(1) for part in search.parts], 1)


def _is_weak_or_overlapping(search: Multistart, lanes: np.ndarray, best: Optima) -> np.ndarray:
    """Those parts may be fitting noise, or doing the work of two, and leave no pattern."""
    suspect = measure_strengths(search, best) <= _CLEAR
    can_move = np.array([len(part.shape) > 1 for part in search.parts])  # as a rate alone is not
    if can_move.any() and len(crowded := np.flatnonzero(best.inflation > _CROWDED)):
        problem, theta = search.rough.take(lanes[crowded]), best.theta[crowded]
        columns = tuple(part.columns[-1] for part in search.parts)
        each = basis(problem, problem.data.x, np.where(search.linear, 0, theta), columns)
        shapes = np.where(problem.data.live()[:, None], np.stack(each, 1), 0)
        shapes /= np.linalg.norm(shapes, axis=-1, keepdims=True)
        cosines = abs(shapes @ shapes.mT) - np.eye(len(columns))
        suspect[crowded] |= (cosines > _OVERLAP).any(-1) & can_move
    return suspect
