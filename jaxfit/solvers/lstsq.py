"""The closed form, by Householder QR. It is the reference, so it shares no algebra with LM."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxfit.solvers.assess import Outcome, Stop, assess, rank_noise
from jaxfit.solvers.objective import Objective, select

_HALVINGS = 40


def solve(objective: Objective, theta: Array, *unused: Any) -> Outcome:
    """Solve a linear model, given zeros for its free parameters."""
    free = jnp.broadcast_to(objective.free, theta.shape)
    here = objective.linearise(theta)
    newton = objective.factorisation.solve(here.factor, 0 * theta, free, rank_noise(objective))
    theta += newton.step

    # One round of refinement recovers what cancelled in the residuals of zeros.
    _, gradient = objective.cost_and_gradient(theta)
    theta -= (newton.root * (newton.root * gradient).sum(1, keepdims=True)).sum(0)
    cost, gradient = objective.cost_and_gradient(theta)
    projected = (newton.root * gradient).sum(1)

    # J hasn't changed, so its factor serves again, with the new residual's column.
    reach = (here.factor[:-1] * (newton.root * projected[:, None]).sum(0)[:, None]).sum(0)
    rest = jnp.sqrt(jnp.maximum(cost - (reach**2).sum(0), 0))
    here = here._replace(factor=here.factor.at[-1].set(reach.at[-1].add(rest)), cost=cost)
    one = jnp.ones_like(cost)
    stop = one * jnp.where(
        jnp.isfinite(here.factor).all(), int(Stop.TOLERANCE), int(Stop.NOT_FINITE)
    )
    return assess(objective, theta, here, objective.moments(1), one, stop)


def gauss_newton(objective: Objective, theta: Array, limits: Any, *unused: Any) -> Outcome:
    """Take `lstsq` steps, halved until the cost falls, for as long as they get anywhere."""
    algebra = objective.factorisation

    def iterate(carry: tuple) -> tuple:
        theta, here, stride, gain, steps = carry
        movable = objective.movable(theta, algebra.gradient(here.factor))
        newton = algebra.solve(here.factor, 0 * theta, movable, rank_noise(objective))
        trial = objective.clip(theta + stride * newton.step)
        there = objective.linearise(trial)
        polishing = (newton.gain < 1e-12 * here.cost) & (there.cost < here.cost * (1 + 1e-12))
        better = jnp.where(polishing, newton.gain < gain, there.cost < here.cost)
        better &= jnp.isfinite(there.factor).all((0, 1))
        theta, here, gain = select(better, (trial, there, newton.gain), (theta, here, gain))
        stride = jnp.where(better, jnp.minimum(2 * stride, 1), jnp.where(polishing, 0, stride / 2))
        return theta, here, stride, gain, steps + 1

    def unfinished(carry: tuple) -> Array:
        return ((carry[2] > 2.0**-_HALVINGS) & (carry[4] < limits.max_steps)).any()

    one = jnp.ones_like(theta[0])
    start = (theta, objective.linearise(theta), one, one * jnp.inf, 0 * one)
    theta, here, _, _, steps = lax.while_loop(unfinished, iterate, start)
    return assess(objective, theta, here, objective.moments(1), steps, one * int(Stop.STALLED))
