"""The evidence for a verdict, measured where a solver stopped and in the same way for all."""

from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.core.linalg import GRAM
from jaxfit.core.losses import LOSSES
from jaxfit.core.objective import Linearisation, Moments, Objective

STATIONARY = 1e-3  # standard errors from the optimum, at most


class Stop(IntEnum):
    """Why a solver stopped. Whether it succeeded is judged apart."""

    RUNNING = 0
    TOLERANCE = 1
    STALLED = 2
    MAX_STEPS = 3
    NOT_FINITE = 4
    DIVERGED = 5


class Outcome(NamedTuple):
    """As in `Data`, the lanes are the last axis in a kernel and the first on the host."""

    theta: Any
    variance: Any  # the diagonal of inv(J'J)
    cost: Any
    rss: Any
    total: Any  # the rss of a constant
    used: Any  # rows
    dispersion: Any  # inv(J'J) times this estimates the covariance
    distance: Any  # to the optimum, in standard errors; zero within rounding error
    rounding: Any  # the rss that rounding error alone would give
    inflation: Any  # the worst variance inflation factor; infinite if a column is lost
    steps: Any
    stop: Any
    factor: Any = None
    history: Any = None  # the cost at each step
    path: Any = None  # theta at each step
    memory: Any = None  # what the solver needs to go on


def rank_noise(objective: Objective) -> float:
    """The relative size below which a column's own part is lost in error."""
    return 1e-7 if objective.curve.numerical else 200 * float(jnp.finfo(objective.data.y.dtype).eps)


def rounding_error(theta: Array, squared_norms: Array, moments: Moments) -> Array:
    """The sum of squares that comes of rounding the data and the parameters."""
    size = moments.size + (theta * theta * squared_norms[:-1]).sum(0)
    return (2 * float(jnp.finfo(theta.dtype).eps)) ** 2 * size


def degrees_of_freedom(objective: Objective, theta: Array, moments: Moments) -> Array:
    """At least 1, so that it can divide."""
    n_free = len(theta) if objective.free is True else objective.free.sum(0).astype(theta.dtype)
    return jnp.maximum(moments.used - n_free, 1)


def assess(
    objective: Objective, theta: Array, here: Linearisation, moments: Moments, steps: Any, stop: Any
) -> Outcome:
    algebra, undamped = objective.factorisation, jnp.zeros_like(theta)
    free = jnp.broadcast_to(objective.free, theta.shape)
    norms = algebra.squared_norms(here.factor)
    errors = newton = algebra.solve(here.factor, undamped, free, rank_noise(objective))
    if objective.data.lower is not None:
        movable = objective.movable(theta, algebra.gradient(here.factor))
        newton = algebra.solve(here.factor, undamped, movable, rank_noise(objective))

    dof = degrees_of_freedom(objective, theta, moments)
    rounding = rounding_error(theta, norms, moments)
    distance = jnp.where(newton.gain <= 100 * rounding, 0, jnp.sqrt(newton.gain * dof / norms[-1]))
    rss = here.sums[0] if here.sums else here.cost
    dispersion = rss / dof
    if LOSSES[objective.loss].tuning:
        # Huber's sandwich, for a Hessian that already holds the weights.
        _, weight, influence, curvature = here.sums
        mean = curvature / moments.used
        correction = 1 + (1 - dof / moments.used) * (1 - mean) / mean
        dispersion = correction * influence / dof * (weight / moments.used) / mean**2
    inflation = jnp.where(errors.variance > 0, errors.variance * norms[:-1], np.inf)
    faint = (theta != 0) & ~objective.linear
    inflation = jnp.where(faint & (theta * theta * norms[:-1] < 1e6 * rounding), np.inf, inflation)
    return Outcome(
        theta=theta,
        variance=errors.variance,
        cost=here.cost,
        rss=rss,
        total=moments.total,
        used=moments.used,
        dispersion=dispersion,
        distance=jnp.where(jnp.isfinite(here.cost + norms.sum(0)), distance, np.inf),
        rounding=rounding,
        inflation=jnp.where(free, inflation, 1).max(0),
        steps=steps,
        stop=stop,
        factor=None if algebra is GRAM else here.factor,
    )
