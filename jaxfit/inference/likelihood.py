"""One fit's log-likelihood as a pure JAX function, for samplers and for users' own derivatives."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.errors import InputError, ModelError
from jaxfit.inference.profile import cost_variance
from jaxfit.inference.statistics import criteria, rank_of, squares_of
from jaxfit.pipeline.covariance import with_factor
from jaxfit.pipeline.tasks import Fit
from jaxfit.problem.data import Rows
from jaxfit.problem.likelihoods import Likelihood, Terms
from jaxfit.problem.logarithms import are_lost_in_a_tail, can_take_logarithms, in_logarithms
from jaxfit.problem.problem import Independent
from jaxfit.runtime.compile import claim_xla, tracing
from jaxfit.solvers.assess import rank_noise
from jaxfit.solvers.linalg import stable_factorisation
from jaxfit.solvers.objective import KernelBlock, Space

Function = Callable[[Array], Array]


_COARSEST = (
    0.05  # of a parameter's width, or of the log-likelihood itself: rounding that would show
)


@dataclass(frozen=True)
class _Following(Likelihood):
    """Normal noise that follows a power of the curve: its squares, or else its log variances."""

    power: float = 1
    is_squares: bool = True

    def terms(self, fitted: Array, rows: Rows) -> Terms:
        def cost(fitted: Array) -> Array:
            size = abs(fitted) ** self.power
            residuals = (fitted - rows.y) * rows.weight / size
            return residuals**2 if self.is_squares else 2 * jnp.log(size)

        value, slope = jax.jvp(cost, (fitted,), (jnp.ones_like(fitted),))
        return Terms(slope / 2, jnp.ones_like(fitted), value, value)


def log_likelihood(fit: Fit) -> Function:
    """Of theta, in its precision. At the estimates, it is what the information criteria use.

    A variance that was estimated is integrated out, under the prior 1 / sigma. That leaves
    -n/2 log(rss) (Box and Tiao, Bayesian Inference in Statistical Analysis, 1973, section 2.7).
    """
    if fit.problem.curve.numerical:
        raise ModelError(
            f"log_likelihood needs a model that JAX can trace, and it can't trace this one: "
            f"{fit.plan.traced.obstacle.rstrip('.')}. Write the model in jax.numpy."
        )
    claim_xla()
    problem, given = fit.problem.on_host().in_order(), fit.task.problem.likelihood
    theta, used = fit.fits.theta[0], float(fit.fits.used[0])
    likelihood, variance, log_variances = problem.likelihood, float(cost_variance(fit)[0]), None
    is_known = likelihood.known_variance
    if likelihood.loss is None and not is_known:
        variance = float(squares_of(fit, rank_of(fit))[0]) / used
    if given.as_constant().is_least_squares and given.noise in ("relative", "power"):
        power = float(fit.fits.noise_by_name.get("power", [1.0])[0])
        problem, likelihood = fit.task.problem.on_host(), _Following(power=power)
        log_variances = _rise_of(problem, likelihood.but(is_squares=False), theta)
    if can_take_logarithms(problem) and are_lost_in_a_tail(problem, theta[None])[0]:
        problem = in_logarithms(problem)
        likelihood = problem.likelihood
    squares, peak = _rise_of(problem, likelihood, theta), float(criteria(fit).log_likelihood[0])

    @jax.jit
    def value_and_gradient(theta: Array) -> tuple[Array, Array]:
        fall, slope = (part / variance for part in squares(theta))
        if not is_known:
            fall, slope = used * jnp.log1p(fall / used), slope / (1 + fall / used)
        if log_variances is not None:
            fall, slope = jax.tree.map(jnp.add, (fall, slope), log_variances(theta))
        return jnp.where(jnp.isnan(fall), -np.inf, peak - fall / 2), -slope / 2

    precise = _in_float64(
        lambda at: value_and_gradient(at)[0], lambda at: value_and_gradient(at)[1]
    )

    def function(theta: Array) -> Array:
        _require_precision(fit, np.dtype(theta.dtype), variance, peak)
        return precise(theta)

    return function


def _rise_of(
    problem: Independent, likelihood: Likelihood, origin: np.ndarray
) -> Callable[[Array], tuple[Array, Array]]:
    """How far the cost at theta is above that at the origin, and its gradient."""

    @jax.jit
    def measure(theta: Array) -> tuple[Array, Array]:
        curve = problem.curve.in_kernel([jnp.asarray(const) for const in problem.curve.consts])
        data = jax.tree.map(lambda a: jnp.moveaxis(jnp.asarray(a, float), 0, -1), problem.data)
        anywhere = jnp.full((len(origin), 1), np.inf)
        space = Space(-anywhere, anywhere, anywhere < 0, rank_noise(False), stable_factorisation(1))
        block = KernelBlock(curve, data, likelihood)
        cost, half_slope = block.cost_and_gradient(space, theta[:, None])
        return cost[0], 2 * half_slope[:, 0]

    with tracing(), jax.ensure_compile_time_eval():
        least = float(measure(origin)[0])

    def rise(theta: Array) -> tuple[Array, Array]:
        cost, slope = measure(theta)
        return cost - least, slope

    return rise


def _require_precision(fit: Fit, dtype: np.dtype, variance: float, peak: float) -> None:
    """JAX has rounded a traced value before it comes here, so that can only be refused."""
    if dtype == np.float64 or (factor := with_factor(fit).fits.factor) is None:
        return
    sizes = abs(fit.fits.theta[0]) * np.linalg.norm(factor[0, :, :-1], axis=0) / variance**0.5
    if max(*sizes, abs(peak)) * float(jnp.finfo(dtype).eps) > 2 * _COARSEST:
        raise InputError(
            f"{dtype} is too coarse for this fit's log-likelihood: rounding would show in it. "
            'Call jax.config.update("jax_enable_x64", True) first, or centre and scale x and y.'
        )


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
