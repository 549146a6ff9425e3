"""How much more search a lane's best fit calls for, judged from that fit alone."""

from dataclasses import dataclass

import numpy as np

from jaxfit.records import Lanes
from jaxfit.search.hunt import Hunt
from jaxfit.search.standings import Optima
from jaxfit.search.structure import OFFSET, basis, graph_of, is_periodic

_HINT_OF_PATTERN = 2.5  # standard errors; about one right fit in 300 shows as much
_PATTERN = 4.0  # and none shows this, unless the model is wrong
_STRONG = 40  # variances explained; LM adds only a share to an atom's gain, so less hides little
_FEW_ROWS = 25  # spare ones; with fewer, a wrong optimum shows no pattern
_ENTANGLED = 300  # a variance inflation factor; such parameters tend to have other optima
_CROWDED = 10  # one below which no two parts can be overlapping much
_OVERLAP = 0.25  # a cosine between two parts, past which they can share a feature in several ways
_CLEAR = 5  # standard errors of an amplitude; a smaller part may be fitting noise
_MOST_PATIENCE = 12  # races
DOMINANT = 3  # times the rss; a fit that explains this much leaves no room for a like signal


@dataclass(frozen=True)
class Doubt(Lanes):
    """Each has an entry for every lane."""

    parts: np.ndarray  # (lanes, parts): those to place afresh from the dictionary
    races: np.ndarray  # how many in a row may bring nothing, before the search ends

    @property
    def any(self) -> np.ndarray:
        """Whether each lane needs any further move."""
        return self.parts.any(1) | (self.races > 0)


def doubt_of(hunt: Hunt, lanes: np.ndarray) -> Doubt:
    """For these lanes' best fits so far."""
    best, rows, lone = hunt.standings.best.take(lanes), hunt.rows[lanes], len(hunt.parts) == 1
    spare, spans = rows - hunt.rough.free[0].sum(), hunt.dictionary.spans
    strong, short = (
        ~(best.explained * spare < _STRONG),
        hunt.telling[lanes] - rows + spare < _FEW_ROWS,
    )
    covered = rows <= hunt.dictionary.resolution
    long = min(2 + 2 * int(hunt.wanted.sum()), _MOST_PATIENCE)
    may_hide_more = ~covered & (best.explained < 1)
    # A fit that the dictionary reaches too, from quite another start, has had a second opinion.
    confirmed = hunt.standings.incumbent[lanes] & best.sound
    dominant = best.explained > DOMINANT
    # A wrong model leaves a pattern at its best fit too, so it mustn't cost much to rule out.
    is_plain = lone & (dominant | hunt.dictionary.is_dense)
    for_pattern = np.where(best.sound & spans, np.where(is_plain, 1, 3), long)
    reasons = [
        (best.cost == np.inf, long),
        (best.pattern > _PATTERN, for_pattern),
        (~best.sound & (strong | ~covered), np.where(short & strong, long, 3)),
        (~dominant & (not hunt.dictionary.is_dense), (best.explained < 1) | (not spans)),
        (may_hide_more, np.where(strong, 1, 2)),
        (graph_of(hunt.rough.curve) is None, 2),
        (_is_weak_wave_on_trend(hunt, best, spare), 2),  # The second race looks at the residuals.
        (hunt.sparse[lanes], 0 if spans else 1),
        ((best.pattern > _HINT_OF_PATTERN) & ~(confirmed & dominant), 1),
        (strong & (short | lone & (best.inflation > _ENTANGLED)), 0 if spans else 1),
    ]
    races = np.full(len(lanes), -1)
    for applies, patience in reasons:
        races = np.maximum(races, np.where(applies, patience, -1))
    parts = np.repeat(races[:, None] >= 0, len(hunt.parts), 1)
    if not lone:
        parts |= _weak_or_overlapping(hunt, lanes, best)
        races = np.maximum(races, parts.any(1) & (not spans))
    races = np.where(confirmed, np.minimum(races, np.where(spans & ~may_hide_more, 0, 2)), races)
    if hunt.is_wide:  # It can always be made to follow more of the noise, and each try is dear.
        is_poor = (best.pattern > _PATTERN) | ~(best.explained > 1)
        parts, races = parts & is_poor[:, None], is_poor * 1
    # Nothing can beat an exact fit, but a sound one may equal it.
    return Doubt(parts & ~best.exact[:, None], np.where(best.exact, ~best.sound, races))


def _is_weak_wave_on_trend(hunt: Hunt, best: Optima, spare: np.ndarray) -> np.ndarray | bool:
    """Whether its waves explain less than they leave, which a strong baseline would hide."""
    amplitudes = [j for part in hunt.parts for j in part.columns if j != OFFSET]
    if hunt.linear.sum() - len(amplitudes) < 2 or not is_periodic(hunt.rough.curve):
        return False
    return ((best.theta / best.errors)[:, amplitudes] ** 2).sum(1) < spare


def _weak_or_overlapping(hunt: Hunt, lanes: np.ndarray, best: Optima) -> np.ndarray:
    """Those parts may be fitting noise, or doing the work of two, and leave no pattern."""
    clear = abs(best.theta) > _CLEAR * best.errors
    weak = [OFFSET not in p.columns and ~clear[:, p.columns].any(1) for p in hunt.parts]
    suspect = np.stack(np.broadcast_arrays(*weak, lanes)[:-1], 1)
    supple = np.array([len(part.shape) > 1 for part in hunt.parts])  # as a rate alone is not
    if supple.any() and len(crowded := np.flatnonzero(best.inflation > _CROWDED)):
        problem, theta = hunt.rough.take(lanes[crowded]), best.theta[crowded]
        columns = tuple(part.columns[-1] for part in hunt.parts)
        each = basis(problem, problem.data.x, np.where(hunt.linear, 0, theta), columns)
        shapes = np.where(problem.data.live()[:, None], np.stack(each, 1), 0)
        shapes /= np.linalg.norm(shapes, axis=-1, keepdims=True)
        cosines = abs(shapes @ shapes.mT) - np.eye(len(columns))
        suspect[crowded] |= (cosines > _OVERLAP).any(-1) & supple
    return suspect
