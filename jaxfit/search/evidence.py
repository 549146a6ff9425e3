"""Whether a fit has found more than noise, and whether it has left more than noise."""

import numpy as np

from jaxfit.problem.problem import Problem
from jaxfit.solvers.assess import Outcome
from jaxfit.tolerances import EXACT

_MOST_LEFT = 0.75  # of the variance; a fit that leaves more explains next to nothing


def leaves_signal(problem: Problem, outcome: Outcome) -> np.ndarray:
    """Whether each lane's fit leaves so much unexplained that a better one may exist."""
    patterned = outcome.pattern * np.sqrt(outcome.used) > 4
    doubtful = patterned | (outcome.rss > _MOST_LEFT * outcome.total)
    return doubtful & (outcome.rss > EXACT * outcome.rounding)


@np.errstate(all="ignore")
def no_signal(problem: Problem, outcome: Outcome) -> np.ndarray:
    """Whether each lane's fit is no better than a search would find in pure noise."""
    extra = problem.free.sum(-1) - 1
    gain = (outcome.used - extra / 2 - 2) * np.log(outcome.total / outcome.rss)
    by_chance = 3 + 2 * extra + extra * np.log1p(outcome.used / 10) * problem.curved.any()
    return (gain < by_chance) & (extra > 0) & (outcome.used > extra + 1)
