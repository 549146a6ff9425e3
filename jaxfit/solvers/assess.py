"""The evidence for a verdict, measured where a solver stopped and in the same way for all."""

from dataclasses import dataclass
from enum import IntEnum
from operator import itemgetter
from typing import Generic

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.problem.likelihoods import namespace
from jaxfit.records import A, Lanes
from jaxfit.solvers.diagnostics import Values, score_serial, score_trends
from jaxfit.solvers.objective import Linearisation, Moments, Space, Sums
from jaxfit.tolerances import FAINT, NUMERICAL_RANK_NOISE, RANK_NOISE, UNRESOLVED

_FEWEST_DOF = 4  # with fewer, the model shapes the residuals more than the noise does


class Stop(IntEnum):
    """Why a solver stopped. Whether it succeeded is judged apart."""

    RUNNING = 0
    TOLERANCE = 1
    STALLED = 2
    MAX_STEPS = 3
    NOT_FINITE = 4
    DIVERGED = 5
    SETTLED = 6  # an optimizer came to rest, wherever that may be


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Outcome(Lanes, Generic[A]):
    """As in `Data`, the lanes are the first axis on the host and the last in a kernel."""

    theta: A
    variance: A  # the diagonal of inv(J'J)
    cost: A
    rss: A
    total: A  # the rss of a constant
    used: A  # rows
    dispersion: A  # inv(J'J) times this estimates the covariance
    distance: A  # to the optimum, in standard errors; zero within rounding error
    rounding: A  # the rss that rounding error alone would give
    inflation: A  # the worst variance inflation factor; infinite if a column is lost
    autocorrelation: A  # the correlation of adjacent residuals
    steps: A
    stop: A
    # The scores of `diagnostics`. A fit that was saved without them has none.
    serial: A | None = None
    trends: A | None = None  # (keys,), for any noise but counts
    pearson: A | None = None  # for counts
    pearson_dof: A | None = None
    scores: A | None = None  # (any,): the sums of the noise's estimator, where they were asked for
    factor: A | None = None  # on the host, the upper triangle R of [J r] = QR
    history: A | None = None  # the cost at each step; entries past `steps` mean nothing
    path: A | None = None  # theta at each step, where there are two parameters


def rank_noise(numerical: bool, dtype: np.dtype | str = "float64") -> float:
    return NUMERICAL_RANK_NOISE if numerical else RANK_NOISE * float(np.finfo(dtype).eps)


def rounding_error(theta: Array, squared_norms: Array, moments: Moments) -> Array:
    """The rss from rounding the data and the parameters: (2 eps)^2 (y'y + sum |theta_j J_j|^2)."""
    size = moments.size + (theta * theta * squared_norms[:-1]).sum(0)
    return (2 * float(jnp.finfo(theta.dtype).eps)) ** 2 * size


def degrees_of_freedom(space: Space, moments: Moments) -> Array:
    """At least 1, so that it can divide."""
    return jnp.maximum(moments.used - space.free.astype(moments.used.dtype).sum(0), 1)


def assess(
    space: Space, theta: Array, here: Linearisation, moments: Moments, steps: Array, stop: Array
) -> Outcome[Array]:
    """Measure a point, whatever brought the solver there.

    A Gauss-Newton step would lower the cost by g = r'J inv(J'J) J'r, so the optimum is
    sqrt(g dof / r'r) standard errors away. That is the relative offset of Bates and Watts (1981),
    less their division by p. Column j's variance inflation is (J'J)_jj inv(J'J)_jj.
    """
    algebra, undamped = space.algebra, jnp.zeros_like(theta)
    free = jnp.broadcast_to(space.free, theta.shape)
    norms = algebra.squared_norms(here.factor)
    variance = algebra.solve(here.factor, undamped, free, space.rank_noise).variance
    movable = space.movable(theta, algebra.gradient(here.factor))
    gain = algebra.solve(here.factor, undamped, movable, space.rank_noise).gain

    dof = degrees_of_freedom(space, moments)
    rounding = rounding_error(theta, norms, moments)
    distance = jnp.where(gain <= UNRESOLVED * rounding, 0, jnp.sqrt(gain * dof / norms[-1]))
    inflation = jnp.where(variance > 0, variance * norms[:-1], np.inf)
    faint = (theta != 0) & ~space.linear & (theta * theta * norms[:-1] < FAINT * rounding)
    outcome = Outcome(
        theta=theta,
        variance=variance,
        cost=here.cost,
        rss=here.sums.rss,
        total=moments.total,
        used=moments.used,
        dispersion=dispersion_of(here.sums, moments.used, dof),
        distance=jnp.where(jnp.isfinite(here.cost + norms.sum(0)), distance, np.inf),
        rounding=rounding,
        inflation=jnp.where(free, jnp.where(faint, np.inf, inflation), 1).max(0),
        autocorrelation=here.sums.neighbours / norms[-1],
        steps=steps,
        stop=stop,
        factor=here.factor,
    )
    if here.sums.scores:
        outcome = outcome.but(scores=jnp.stack(here.sums.scores))
    return add_scores(outcome, here.sums, moments, norms[-1], dof)


def add_scores(outcome: Outcome[A], sums: Sums, moments: Moments, square: A, dof: A) -> Outcome[A]:
    """Test the residuals, whose squares add up to `square`. Round-off passes every test."""
    if sums.pairs is None:
        return outcome
    xp, rows = namespace(square), moments.used
    is_readable = (outcome.rss > FAINT * outcome.rounding) & (dof >= _FEWEST_DOF)
    correlation, powers = outcome.autocorrelation, moments.powers
    pairs, scatter, is_sorted = sums.pairs / square / square, sums.scatter, len(powers) == 1
    if xp is np and square.shape == (1,):  # A lone lane's scalars are far quicker than arrays.
        given = scatter, powers, rows, dof, pairs, correlation
        scatter, powers, rows, dof, pairs, correlation = jax.tree.map(itemgetter(0), given)

    def readable(score: A) -> A:
        return xp.where(is_readable & xp.isfinite(score), score, 0)

    serial = readable(score_serial(correlation, pairs, rows, dof, is_sorted))
    if sums.pearson is not None:
        chi_square, count = sums.pearson
        return outcome.but(serial=serial, pearson=chi_square, pearson_dof=count * dof / rows)
    assert scatter is not None
    trends = score_trends(scatter, powers, rows, dof, correlation)
    stacked = xp.stack(xp.broadcast_arrays(*trends)) if pairs.ndim else xp.array(trends)[:, None]
    trends = readable(stacked)
    return outcome.but(serial=serial, trends=trends.T if xp is np else trends)


def dispersion_of(sums: Sums, used: Values, dof: Values) -> Values:
    """The variance that multiplies inv(J'J): rss / dof, or a robust loss's counterpart.

    That is K sum(psi^2) / dof * mean(w) / mean(psi')^2, for a Hessian that already holds the
    weights w, with K = 1 + (p / n) (1 - mean(psi')) / mean(psi') (Huber, 1981, section 7.6).
    """
    if sums.weight is None or sums.influence is None or sums.curvature is None:
        return sums.rss / dof
    curvature = sums.curvature / used
    correction = 1 + (1 - dof / used) * (1 - curvature) / curvature
    return correction * sums.influence / dof * (sums.weight / used) / curvature**2
