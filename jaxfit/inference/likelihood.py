"""One fit's log-likelihood as a pure JAX function, for samplers and for users' own derivatives."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.errors import ModelError
from jaxfit.inference.profile import cost_variance
from jaxfit.inference.statistics import criteria, rank_of, squares_of
from jaxfit.pipeline.tasks import Fit
from jaxfit.problem.data import Rows
from jaxfit.problem.likelihoods import Likelihood, Terms
from jaxfit.runtime.compile import claim_xla, tracing
from jaxfit.solvers.assess import rank_noise
from jaxfit.solvers.linalg import stable_factorisation
from jaxfit.solvers.objective import KernelBlock, Space

Function = Callable[[Array], Array]


@dataclass(frozen=True)
class _Following(Likelihood):
    """Normal noise that follows a power of the curve. The cost is -2 variances of log density."""

    power: float = 1
    variance: float = 1

    def terms(self, fitted: Array, rows: Rows) -> Terms:
        def cost(fitted: Array) -> Array:
            size = abs(fitted) ** self.power
            return ((fitted - rows.y) * rows.weight / size) ** 2 + 2 * self.variance * jnp.log(size)

        value, slope = jax.jvp(cost, (fitted,), (jnp.ones_like(fitted),))
        return Terms(slope / 2, jnp.ones_like(fitted), value, value)


def log_likelihood(fit: Fit) -> Function:
    """Of theta, in its precision. At the estimates, it is what the information criteria use."""
    if fit.problem.curve.numerical:
        raise ModelError(
            f"log_likelihood needs a model that JAX can trace, and it can't trace this one: "
            f"{fit.plan.traced.obstacle.rstrip('.')}. Write the model in jax.numpy."
        )
    claim_xla()
    problem, theta = fit.problem.on_host(), fit.fits.theta[0]
    likelihood, variance = problem.likelihood, float(cost_variance(fit)[0])
    if likelihood.loss is None and not likelihood.known_variance:
        variance = float(squares_of(fit, rank_of(fit))[0] / fit.fits.used[0])
    if likelihood.loss is None and fit.task.problem.likelihood.noise in ("relative", "power"):
        power = float(fit.fits.noise_by_name.get("power", [1.0])[0])
        likelihood = _Following(power=power, variance=variance)
        problem = fit.task.problem.on_host()
    data = problem.data.map(lambda array: np.moveaxis(np.asarray(array, float), 0, -1))
    anywhere = np.full((len(theta), 1), np.inf)
    space = Space(-anywhere, anywhere, anywhere < 0, rank_noise(False), stable_factorisation(1))

    @jax.jit
    def cost_and_gradient(theta: Array) -> tuple[Array, Array]:
        curve = problem.curve.in_kernel([jnp.asarray(const) for const in problem.curve.consts])
        block = KernelBlock(curve, data.map(jnp.asarray), likelihood)
        return block.cost_and_gradient(space, theta[:, None])

    with tracing(), jax.ensure_compile_time_eval():
        least = float(cost_and_gradient(theta)[0][0])
    peak = float(criteria(fit).log_likelihood[0])

    @jax.jit
    def value(theta: Array) -> Array:
        rise = cost_and_gradient(theta)[0][0] - least
        return jnp.where(jnp.isnan(rise), -np.inf, peak - rise / (2 * variance))

    return _in_float64(value, lambda theta: -cost_and_gradient(theta)[1][:, 0] / variance)


def _in_float64(function: Function, derivative: Function) -> Function:
    """JAX differentiates outside any `with` block. So each derivative has a block of its own."""

    @jax.custom_jvp
    def precise(theta: Array) -> Array:
        with tracing():
            return function(jnp.asarray(theta, float)).astype(theta.dtype)

    @precise.defjvp
    def rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        slopes = _in_float64(derivative, jax.jacfwd(derivative))(*primals)
        return precise(*primals), jnp.dot(slopes, *tangents, precision="highest")

    return precise
