"""Minima of a model whose values are noisy, as an adaptive solver's and float32's are.

Such noise makes the cost jagged, so LM stalls short of the optimum, where no step seems to help.
"""

import numpy as np

from jaxfit.backends.backend import Nested, Run
from jaxfit.backends.choice import solve
from jaxfit.problem.problem import Independent
from jaxfit.solvers.assess import Outcome, Stop
from jaxfit.tolerances import ILL_CONDITIONED, STATIONARY
from jaxfit.tracing.graph import Graph

_MEASURE = Run(0, 0, detail=True)
_BLIND_STEPS = 4
_MARGIN = 3  # times the noise in the cost


def within_noise(problem: Independent, outcome: Outcome[np.ndarray]) -> Outcome[np.ndarray]:
    """Move stalled lanes on by the gradient alone, and verify those with no more to gain."""
    if isinstance(problem.curve, Graph) or isinstance(problem, Nested):
        return outcome
    stalled = (outcome.stop == Stop.STALLED) & (outcome.distance > STATIONARY)
    for lane in np.flatnonzero(stalled & (outcome.inflation < ILL_CONDITIONED))[:, None]:
        one, first = problem.take(lane), outcome.take(lane)
        if not (blur := _blur(one, first)) > 0:
            continue
        best = here = first
        for _ in range(_BLIND_STEPS):
            here = solve(
                one, np.clip(here.theta + _step(one, here), one.lower, one.upper), _MEASURE
            )
            if not here.cost <= first.cost + blur * first.dispersion:
                break
            best = here if here.distance < best.distance else best
            if here.distance <= STATIONARY:
                break
        if best.distance**2 <= blur:
            verified = best.but(distance=np.zeros(1), steps=first.steps, stop=first.stop)
            outcome = outcome.put(lane, verified.but(history=first.history, path=first.path))
    return outcome


def _step(problem: Independent, outcome: Outcome[np.ndarray]) -> np.ndarray:
    """Gauss-Newton's, in the parameters that are neither fixed nor at a bound."""
    assert outcome.factor is not None
    movable = problem.free & ~problem.at_bounds(outcome.theta)
    columns, residuals = outcome.factor[0, :, :-1] * movable, outcome.factor[0, :, -1]
    norms = np.linalg.norm(columns, axis=0)
    norms[norms == 0] = 1
    return -movable.astype(float) * np.linalg.lstsq(columns / norms, residuals)[0] / norms


def _blur(problem: Independent, outcome: Outcome[np.ndarray]) -> float:
    """The change in one lane's cost, in variances, that the model's noise could hide."""
    # Too short for a corner to show, unless JAX traced a solver, whose error varies more slowly.
    reach = 1 if problem.curve.fragile and not problem.curve.numerical else STATIONARY
    offsets = np.linspace(-reach, reach, 7)[:, None] * _step(problem, outcome) / outcome.distance
    residuals = problem.residuals(np.clip(outcome.theta + offsets, problem.lower, problem.upper))
    jumps = abs(np.diff(residuals, 3, axis=0)).max(0)[problem.data.live()[0]] / 2
    # Noise reaches many rows, where a step in the model itself reaches only a few.
    noise = np.quantile(jumps, 0.75) * np.sqrt(len(jumps) / outcome.dispersion[0]) - STATIONARY
    return _MARGIN * noise * (2 + noise)
