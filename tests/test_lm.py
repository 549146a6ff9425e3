"""The factorisations and each named part of LM's step, against NumPy and by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx

import jaxfit as jf
from jaxfit.runtime.compile import tracing
from jaxfit.solvers import lm
from jaxfit.solvers.assess import Stop, rank_noise
from jaxfit.solvers.linalg import GRAM, GRAM_SCHMIDT, HOUSEHOLDER
from jaxfit.solvers.objective import Linearisation, Moments, Space, Sums
from jaxfit.solvers.solver import Limits

ROWS = 12
MOMENTS = Moments(*np.array([[ROWS], [ROWS], [0.0], [1.0]]))


@pytest.fixture(autouse=True)
def _in_float64():
    with tracing():
        yield


def normal_equations(jacobian, residual, damping):
    """The step, its gain and the variances."""
    inverse = np.linalg.inv(jacobian.T @ jacobian + np.diag(damping))
    gradient = jacobian.T @ residual
    return -inverse @ gradient, gradient @ inverse @ gradient, np.diag(inverse)


@pytest.mark.parametrize(
    "algebra", [GRAM, GRAM_SCHMIDT, HOUSEHOLDER], ids=lambda algebra: type(algebra).__name__
)
def test_a_factorisation_solves_each_lane(algebra):
    random = np.random.default_rng(0)
    rows = random.normal(size=(5, ROWS, 5)) * [1e-6, 1, 1e6, 1, 1]
    damping, free = np.zeros((5, 4)), np.ones((5, 4), bool)
    damping[1] = [1e-12, 3, 0, 0.5]
    free[2, 1] = False
    rows[3, :, 3] = 2 * rows[3, :, 1]  # a column that depends on an earlier one is left out
    rows[4, :, 0] = 0
    kept = free.copy()
    kept[3, 3] = kept[4, 0] = False

    @jax.jit
    def solve(rows):
        partial = algebra.empty(5, 5, float)
        for some in (rows[:, :7], rows[:, 7:]):
            partial = algebra.add(partial, list(some[:-1]), some[-1])
        factor = algebra.finish(partial)
        solution = algebra.solve(factor, damping.T, free.T, rank_noise(numerical=False))
        return algebra.squared_norms(factor), algebra.gradient(factor), *solution[:3]

    for lane, found in enumerate(
        zip(*map(np.transpose, jax.device_get(solve(rows.T))), strict=True)
    ):
        norms, gradient, step, gain, variance = found
        jacobian, residual, keep = rows[lane, :, :-1], rows[lane, :, -1], kept[lane]
        assert_allclose(norms, (rows[lane] ** 2).sum(0))
        assert_allclose(gradient, jacobian.T @ residual)
        wanted = normal_equations(jacobian[:, keep], residual, damping[lane, keep])
        for got, want in zip((step[keep], gain, variance[keep]), wanted, strict=True):
            assert_allclose(got, want, rtol=1e-10)
        assert not step[~keep].any() and not variance[~keep].any()


def space(lower=-np.inf, upper=np.inf, linear=(False, False)):
    lower, upper = (np.broadcast_to(side, 2).astype(float)[:, None] for side in (lower, upper))
    return Space(lower, upper, np.array(linear)[:, None], rank_noise(numerical=False), GRAM)


JACOBIAN = np.vander(np.linspace(0, 1, ROWS), 2)
Y = JACOBIAN @ [2, 1] + np.cos(np.arange(ROWS) * 2.0)
BEST = np.linalg.lstsq(JACOBIAN, Y)[0]


def linearised(theta, cost=None):
    """Of a straight line, with another cost if one is given."""
    rows = np.column_stack([JACOBIAN, JACOBIAN @ np.ravel(theta) - Y])
    gram = (rows.T @ rows)[..., None]
    cost = gram[-1, -1] if cost is None else np.reshape(cost, 1)
    return Linearisation(gram, cost, Sums(gram[-1, -1], np.zeros(1)))


def started(space, theta=(0.0, 0.0), max_steps=100):
    """The state once the start has been evaluated."""
    state = lm.init(space, jnp.array(theta)[:, None], robust=False)
    return lm.step(space, MOMENTS, Limits(max_steps, 1e-6), state, linearised(state.trial))


def judged(space, state, ratio):
    cost = state.here.cost - ratio * state.proposal.predicted
    return lm.judge(space, MOMENTS, state, linearised(state.trial, cost))


def test_the_start_is_clipped_and_only_a_linear_model_begins_undamped():
    state = lm.init(space(0, 1), jnp.array([[-3.0], [0.5]]), robust=False)
    assert np.ravel(state.trial).tolist() == [0, 0.5] and not state.memory.undamped
    assert np.ravel(started(space(linear=(True, True))).trial) == approx(BEST)
    assert started(space([-np.inf, 1], [np.inf, 1], linear=(True, False))).memory.undamped


@pytest.mark.parametrize(
    ("ratio", "accepted", "damping"),
    [
        (1, True, 1e-4),
        (0.5, True, 7e-4),
        (0.1, True, 2e-3),
        (-1, False, 3e-3),
        (np.nan, False, 3e-3),
    ],
)
def test_damping_follows_the_gain_ratio_of_a_step(ratio, accepted, damping):
    state = started(space())
    judgement = judged(space(), state, ratio)
    assert judgement.accepted == accepted and not judgement.retry
    assert judgement.ratio.item() == approx(ratio, nan_ok=True)
    memory = lm.adapt(state, judgement, state.memory.scale, np.array([ROWS - 2.0]))
    assert memory.damping.item() == approx(damping)
    assert (memory.steps, memory.idle, memory.undamped) == (1, not accepted, ratio == 1)


def test_a_rise_within_rounding_is_accepted():
    state = started(space(), BEST)
    there = linearised(state.trial, state.here.cost * (1 + 4e-16))
    judgement = lm.judge(space(), MOMENTS, state, there)
    assert judgement.accepted and not judgement.fell


def test_terms_that_cancel_excuse_no_real_rise():
    state = started(space(), BEST)
    state = state._replace(theta=state.theta * 1e17)
    judgement = lm.judge(space(), MOMENTS, state, linearised(BEST, 1.01 * state.here.cost))
    assert judgement.roundoff > state.here.cost and not judgement.accepted


def test_a_proposal_is_the_damped_step_and_predicts_its_fall():
    state = started(space())
    damping = 1e-3 * (JACOBIAN**2).sum(0)
    assert np.ravel(state.trial) == approx(normal_equations(JACOBIAN, -Y, damping)[0])
    assert state.proposal.predicted == approx(state.here.cost - linearised(state.trial).cost)


def test_a_parameter_that_is_pressed_against_a_bound_stays_there():
    state = started(space(upper=[0, np.inf], linear=(True, True)))
    assert np.ravel(state.trial) == approx([0, Y.mean()])


@pytest.mark.parametrize("given", [space(linear=(False, True)), space(upper=[1, np.inf])])
def test_a_rejected_trial_is_retried_once_with_the_rest_solved_for(given):
    before = started(given)
    worse = linearised(before.trial, 2 * before.here.cost)
    state = lm.step(given, MOMENTS, Limits(100, 1e-6), before, worse)
    slope, level = np.ravel(state.trial)
    assert slope == before.trial[0] and state.memory.steps == 0 and not state.theta.any()
    assert level == approx((Y - slope * JACOBIAN[:, 0]).mean(), rel=1e-3)
    assert not judged(given, state, -1).retry


def test_the_secant_finds_curvature_that_the_linearisation_lacks():
    # The true Hessian is 1.5 times J'J, so Gauss-Newton overshoots by half each time.
    def curved(theta):
        offset = JACOBIAN @ (np.ravel(theta) - BEST)
        there = linearised(BEST + 1.5 * (np.ravel(theta) - BEST))
        return there._replace(cost=linearised(BEST).cost + 1.5 * offset @ offset)

    given = space(linear=(True, True))
    state = lm.init(given, jnp.array(BEST + 0.01)[:, None], robust=False)
    state = lm.step(given, MOMENTS, Limits(100, 1e-6), state, curved(state.trial))
    assert np.ravel(state.trial) == approx(BEST - 0.005)
    state = lm.step(given, MOMENTS, Limits(100, 1e-6), state, curved(state.trial))
    assert np.ravel(state.trial) == approx(BEST, rel=1e-12)


def test_each_reason_to_stop():
    linear, limits = space(linear=(True, True)), Limits(100, 1e-6)
    assert started(space()).stop == Stop.RUNNING
    assert started(space(), max_steps=0).stop == Stop.MAX_STEPS
    assert started(linear, BEST).stop == Stop.TOLERANCE
    assert started(space(), BEST).stop == Stop.RUNNING  # a damped step proves nothing
    assert started(space(), (np.nan, 0)).stop == Stop.NOT_FINITE

    state, step = started(space()), jax.jit(lambda *args: lm.step(space(), MOMENTS, limits, *args))
    for _ in range(30):
        state = step(state, linearised(state.trial, np.inf))
    assert state.stop == Stop.STALLED and state.memory.steps == 24 and not state.theta.any()


def test_a_far_start_loses_no_rate():
    """NIST's BoxBOD, from its far start. The first full step throws the rate to 100 or more."""
    x, y = [1, 2, 3, 5, 7, 10], [109, 149, 149, 191, 213, 224]
    for start in ([1, 1], [0.5, 2], [3, 1.5]):
        result = jf.fit("a*(1 - exp(-k*x))", x, y, p0=start, search=False)
        assert result.success and result.rss == approx(1168.0088766)


def test_a_rate_that_has_crossed_zero_comes_back():
    x = np.linspace(0, 8, 60)
    y = 5 * np.exp(-0.4 * x) + 0.4 + np.random.default_rng(0).normal(0, 0.05, (20, 60))
    batch = jf.fit_batch("a*exp(-k*x) + c", x, y, p0=[-4.7, -0.1, 9.5], search=False)
    assert batch.success.all() and np.allclose(batch.params["k"], 0.4, atol=0.03)


def test_like_terms_that_trade_places_on_the_way_keep_the_starts_names():
    x = np.arange(0, 330, 10.0)
    y = 0.375 + 1.94 * np.exp(-0.0129 * x) - 1.46 * np.exp(-0.0221 * x)
    y += np.random.default_rng(0).normal(0, 1e-3, 33)
    model, truth = "c + a*exp(-x*k) + b*exp(-x*m)", [0.375, 1.94, 0.0129, -1.46, 0.0221]
    near = jf.fit(model, x, y, p0=truth)
    starts = np.array([50, 150, 1, -100, 2]) * np.random.default_rng(0).lognormal(0, 0.1, (12, 5))
    batch = jf.fit_batch(model, x, np.tile(y, (12, 1)), p0=starts)
    for fit in [jf.fit(model, x, y, p0=start) for start in starts] + [batch[0]]:
        assert np.allclose(fit.table(), near.table(), rtol=1e-3)
        assert np.allclose(fit.cov, near.cov, rtol=1e-3)
