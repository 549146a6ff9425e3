"""Models that call SciPy's solvers of differential equations, against tight solves by SciPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pytest import approx
from scipy import interpolate
from scipy.integrate import odeint, solve_ivp

import jaxfit as jf
from jaxfit.tracing.forms import ONE_OUTPUT, SINGLE
from jaxfit.tracing.trace import trace
from jaxfit.tracing.translate import OutOfStepsError, Supervision, translate

T = np.linspace(0, 12, 25)
TIGHT = {"rtol": 1e-10, "atol": 1e-13}
KNOTS = np.linspace(-1, 15, 17)
INFLOW = 1 + np.sin(KNOTS)


def prey(t, birth, hunting, first, **tolerances):
    def rates(_, y, birth, hunting):
        change = np.zeros_like(y)
        change[0] = y[0] * (birth - hunting * y[1])
        change[1] = y[1] * (0.5 * y[0] - 1)
        return change

    span, args = (min(t), max(t)), (birth, hunting)
    return solve_ivp(rates, span, [first, 1], t_eval=t, args=args, **tolerances).y[0]


def robertson(t, slow, fast, **tolerances):
    def rates(y, _):
        a, b, c = slow * y[0], 3e7 * y[1] ** 2, 1e4 * fast * y[1] * y[2]
        return [c - a, a - b - c, b]

    times = np.r_[0, 10 ** (t / 2 - 2)]
    y = odeint(rates, [1, 0, 0], times, mxstep=10_000, **tolerances)[1:]
    return y[:, 0] + 1e4 * y[:, 1]


def doses(t, ka, ke, **tolerances):
    flows, state, total = np.array([[-ka, 0], [ka, -ke]]), np.zeros(2), 0
    for start in (0, 4, 8):
        given = state + np.array([1.0, 0])
        leg = solve_ivp(
            lambda _, y: flows @ y, (start, start + 4), given, dense_output=True, **tolerances
        )
        inside = (t > start) & (t <= start + 4)
        total += np.where(inside, leg.sol(np.clip(t, start, start + 4))[1], 0)
        state = leg.y[:, -1]
    return total


def masked_doses(t, ka, ke, **tolerances):
    state, out = [0.0, 0.0], np.zeros_like(t)
    for start in (0, 4, 8):
        inside = (t > start) & (t <= start + 4)
        times = np.concatenate([[start], t[inside], [start + 4]])
        rates = lambda y, _: (-ka * y[0], ka * y[0] - ke * y[1])  # noqa: E731
        leg = odeint(rates, [state[0] + 1, state[1]], times, **tolerances)
        out[inside], state = leg[1:-1, 1], leg[-1]
    return out


def lagged(t, lag, k, n, **tolerances):
    def rates(y, time):
        return 1 + np.where(time < 5.2, np.cos(time), 0) - k * y**n

    return np.sqrt(odeint(rates, 0, np.append(-lag, t + lag), **tolerances)[1:, 0])


def forced(t, gain, tau, **tolerances):
    spline = interpolate.CubicSpline(KNOTS, INFLOW)

    def rates(time, y):
        return (gain * np.interp(time, KNOTS, INFLOW) + spline(time) - y) / tau

    grid = np.linspace(0, 12, 49)
    return np.interp(t, grid, odeint(rates, [0.0], grid, tfirst=True, **tolerances).ravel())


def infusion(t, rate, k, **tolerances):
    def rates(time, y):
        if 1 < time % 6 < 3 or y[0] < 0:
            return rate - k * y
        return -k * y if time < 9 else -2 * k * y

    return solve_ivp(rates, (0, 12), [0.5], t_eval=t, **tolerances | {"max_step": 1}).y[0]


MODELS = {
    infusion: [2, 0.4],
    prey: [1.1, 0.4, 3],
    robertson: [0.04, 1],
    doses: [1.5, 0.3],
    masked_doses: [1.5, 0.3],
    lagged: [0.3, 0.6, 1.4],
    forced: [2, 1.5],
}


def observed(model, truth, curves=()):
    clean = model(T, *truth, **TIGHT)
    return clean + 0.02 * clean.std() * np.random.default_rng(0).normal(size=(*curves, len(T)))


def assert_as_scipy(result, model, y):
    """The estimates are stationary by a tight solve's Jacobian, which also gives the errors."""
    theta = np.array(list(result.params.values()))
    fitted = model(T, *theta, **TIGHT)
    moved = [model(T, *(theta + h), **TIGHT) - fitted for h in np.diag(1e-4 * theta)]
    jacobian = np.transpose(moved) / (1e-4 * theta)
    step, rss = np.linalg.lstsq(jacobian, y - fitted)[:2]
    errors = np.sqrt(np.diag(np.linalg.inv(jacobian.T @ jacobian)) * rss / (len(T) - len(theta)))
    assert result.success and "numerical_derivatives" not in result.flags, result
    assert_allclose(result.fitted, fitted, 1e-5, 1e-6)
    assert_allclose(step / errors, 0, atol=5e-3)
    assert_allclose(list(result.stderr.values()), errors, 5e-3)


@pytest.mark.parametrize("model", MODELS)
def test_estimates_and_errors_are_those_of_a_tight_solve(model):
    y = observed(model, truth := MODELS[model])
    assert_as_scipy(jf.fit(model, T, y, p0=np.multiply(truth, 1.05)), model, y)


def test_a_batch_and_xla_give_each_curve_its_own_fit():
    y = observed(robertson, truth := MODELS[robertson], [70])
    batch = jf.fit_batch(robertson, T, y, p0=truth)
    assert batch.success.all()
    for backend in ("auto", "jax"):
        one = jf.fit(robertson, T, y[69], p0=truth, backend=backend)
        assert batch[69].params == approx(one.params, rel=1e-5)
        assert batch[69].stderr == approx(one.stderr, rel=1e-4)


def test_masks_that_differ_between_curves_are_each_curves_own():
    x = np.array([T, T * 0.9])
    y = np.array([masked_doses(t, 1.5, 0.3) for t in x])
    batch = jf.fit_batch(masked_doses, x, y, p0=[1.4, 0.33], search=False)
    assert_allclose([batch.params["ka"], batch.params["ke"]], [[1.5, 1.5], [0.3, 0.3]], 1e-5)
    result = jf.fit(masked_doses, T, y[0], p0=[1.4, 0.33], search=False)
    assert_allclose(result.predict(x[1]), y[1], 1e-5)


def explosion(t, k, **options):
    return solve_ivp(lambda _, y: k * y**2, (0, 12), [1.0], t_eval=t, **options).y[0]


def test_a_lane_with_no_solution_is_nan_and_spoils_no_other():
    curve = trace(translate(explosion), SINGLE, [()], T[None], ONE_OUTPUT)
    k = np.array([[-1], [0.3], [np.nan], [-1e4]])
    wanted = np.where(k * T < 1, 1 / (1 - k * T), np.nan)
    assert_allclose(curve.values(T[None], k)[:, 1:], wanted[:, 1:], 1e-5, 1e-9)


def test_events_run_in_python_where_an_endless_solve_is_stopped():
    def model(t, k):
        events = lambda _, y: y[0] + 1  # noqa: E731
        return solve_ivp(lambda _, y: -k * (y - 1), (0, 12), [2], t_eval=t, events=events).y[0]

    result = jf.fit(model, T, 1 + np.exp(-T), p0=[0.8], search=False)
    assert "events" in str(result) and result.params["k"] == approx(1, rel=0.01)
    supervised = Supervision(model).value
    supervised(T, 1.0)
    with pytest.raises(OutOfStepsError):
        supervised(T, 1e12)


def test_a_loose_tolerance_hides_no_fault_in_the_trace():
    def model(t, k):
        y = alias = solve_ivp(lambda _, y: -k * y, (0, 12), [1], t_eval=t).y[0]
        alias *= 1.01  # which changes y in NumPy, but not in JAX
        return y

    def stepped(t, k):
        solution = solve_ivp(lambda _, y: -k * y, (0, 12), [1], max_step=0.5)
        return np.interp(t, solution.t, solution.y[0])

    for each in model, stepped:
        result = jf.fit(each, T, each(T, 0.05), p0=[0.06], search=False)
        assert result.params["k"] == approx(0.05, rel=1e-4)


def test_second_derivatives_pass_through_the_solver():
    model = jf.Model(lambda t, k: odeint(lambda y, _: -k * y, 1.0, t)[:, 0])
    with jax.enable_x64(True):
        found = jax.jit(jax.grad(jax.grad(lambda k: model(T, k).sum())))(0.3)
    assert found == approx((T**2 * np.exp(-0.3 * T)).sum(), rel=1e-5)


def infused(t, rate, k, start, end):
    return rate / k * (np.exp(-k * (t - end).clip(0)) - np.exp(-k * (t - start).clip(0)))


SWITCHES = {  # the rate, its solution from y = 0, and the parameters
    "a fitted time": (
        lambda y, t, k, end: np.where(t < end, 1, 0) - k * y,
        lambda t, k, end: infused(t, 1, k, 0, end),
        [0.4, 5.2],
    ),
    "a fitted part of each period": (
        lambda y, t, k, end: (1 if t % 5 < end else 0) - k * y,
        lambda t, k, end: sum(infused(t, 1, k, start, start + end) for start in (0, 5, 10)),
        [0.4, 1.7],
    ),
    "a level": (
        lambda y, t, a, b: a if y[0] < 3 else b,
        lambda t, a, b: np.minimum(a * t, 3 + b * (t - 3 / a)),
        [0.7, 0.1],
    ),
    "a narrow, huge pulse": (
        lambda y, t, a, k: (1e12 * a if 3.1 < t < 3.11 else 0) - k * y,
        lambda t, a, k: infused(t, 1e12 * a, k, 3.1, 3.11),
        [2, 0.4],
    ),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_derivatives_are_right_across_a_jump(name):
    rate, exact, theta = SWITCHES[name]
    model = translate(lambda t, a, b: odeint(rate, [0], t, (a, b))[:, 0])
    found = trace(model, SINGLE, [(), ()], T[None], ONE_OUTPUT).linearised(T[None], np.array(theta))
    slopes = [(exact(T, *(theta + h)) - exact(T, *(theta - h))) / 2e-6 for h in 1e-6 * np.eye(2)]
    for ours, wanted in zip(found, [exact(T, *theta), *slopes], strict=True):
        assert_allclose(ours, wanted, atol=1e-4 * abs(wanted).max())


def test_derivatives_survive_the_jump_of_a_relaxation_oscillator():
    def model(t, mu, tolerance=None):
        rates = lambda y, _: [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]  # noqa: E731
        return odeint(rates, [2, 0], t, rtol=tolerance, atol=tolerance, mxstep=10**5)[:, 0]

    t = np.array([0, 500, 1000, 2000.0])
    curve = trace(translate(model), SINGLE, [()], t[None], ONE_OUTPUT)
    wanted = (model(t, 1000.1, 1e-12) - model(t, 999.9, 1e-12)) / 0.2
    assert_allclose(curve.linearised(t[None], np.array([1e3]))[1], wanted, 2e-3)


def test_a_new_grid_keeps_the_initial_time_and_takes_a_new_dose():
    def model(x, k):
        return odeint(lambda y, _: -k * y, x["dose"][0], x["time"])[:, 0]

    x = {"dose": np.full(len(T), 4.0), "time": T}
    result = jf.fit(model, x, 4 * np.exp(-T / 3), p0=[0.3], search=False)
    times = np.array([13, 2.2, 7])
    found = result.predict({"dose": np.full(3, 8.0), "time": times})
    assert_allclose(found, 8 * np.exp(-times / 3), 1e-5)
