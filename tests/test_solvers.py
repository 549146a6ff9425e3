import numpy as np
import optax
import pytest
from helpers import DECAY, assert_matches, decay, noisy, scipy_fit, values
from pytest import approx
from scipy.optimize import least_squares, minimize

import jaxfit as jf

X, Y = noisy(decay, [3, 0.5, 1])
START = [2, 1, 0.5]
SIGMA = np.linspace(0.02, 0.2, len(X))
COVARIANCE = np.outer(SIGMA, SIGMA) * 0.6 ** abs(np.subtract.outer(*[np.arange(len(X))] * 2))


@pytest.mark.parametrize("solver", ["lm", "adam"])
@pytest.mark.parametrize(
    "options",
    [
        {"sigma": SIGMA},
        {"sigma": SIGMA, "absolute_sigma": True},
        {"sigma": COVARIANCE},
        {"bounds": ([0, 0.6, 0], [9, 9, 9])},
    ],
    ids=["sigma", "absolute", "covariance", "bounds"],
)
def test_weights_and_bounds_match_scipy(solver, options):
    result = jf.fit(DECAY, X, Y, p0=START, solver=solver, **options)
    assert_matches(result, scipy_fit(decay, X, Y, START, **options))
    doubts = {"uneven_noise", "correlated_residuals"}  # These options don't suit the data.
    assert result.flags - doubts == ({"at_bound"} if "bounds" in options else set())


@pytest.mark.parametrize(
    ("loss", "solver"),
    [("huber", "lm"), ("soft_l1", "lm"), ("cauchy", "lm"), ("arctan", "lm"), ("huber", "sgd")],
)
def test_robust_losses_match_scipy(loss, solver):
    y = Y + 3 * (np.arange(len(X)) % 9 == 4)
    p0 = [3, 0.5, 1]
    expected = least_squares(
        lambda p: decay(X, *p) - y, p0, loss=loss, f_scale=0.1, ftol=1e-15, xtol=1e-15
    )
    result = jf.fit(DECAY, X, y, p0=p0, loss=loss, f_scale=0.1, solver=solver)
    assert values(result.params) == approx(expected.x, rel=1e-5)


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy"])
def test_a_robust_scale_follows_the_units(loss):
    y = Y + 300 * (np.arange(len(X)) % 9 == 4)
    plain, tiny = (jf.fit(DECAY, X, unit * y, loss=loss) for unit in (1, 1e-12))
    assert values(plain.params) == approx([3, 0.5, 1], rel=0.05)
    assert values(tiny.params) == approx(values(plain.params) * [1e-12, 1, 1e-12], rel=1e-4, abs=0)
    assert values(plain.stderr) == approx(scipy_fit(decay, X, Y, START)[1], rel=0.6)


@pytest.mark.parametrize("solver", ["lm", "adam"])
def test_poisson_is_maximum_likelihood(solver):
    counts = np.random.default_rng(0).poisson(decay(X, 30, 0.5, 1))
    assert (counts == 0).any()

    def minus_log_likelihood(p):
        return np.sum(decay(X, *p) - counts * np.log(decay(X, *p)))

    options = {"xatol": 1e-9, "fatol": 1e-12}
    a, k, c = best = minimize(
        minus_log_likelihood, [30, 0.5, 1], method="Nelder-Mead", options=options
    ).x
    jacobian = np.array([np.exp(-k * X), -a * X * np.exp(-k * X), np.ones(len(X))])
    errors = np.sqrt(np.diag(np.linalg.inv(jacobian / decay(X, a, k, c) @ jacobian.T)))
    assert_matches(jf.fit(DECAY, X, counts, loss="poisson", solver=solver), (best, errors))


def test_errors_in_x_reproduce_yorks_line():
    # Pearson's points with York's weights, as solved by York et al., Am. J. Phys. 72 (2004).
    x = [0.0, 0.9, 1.8, 2.6, 3.3, 4.4, 5.2, 6.1, 6.5, 7.4]
    y = [5.9, 5.4, 4.4, 4.6, 3.5, 3.7, 2.8, 2.8, 2.4, 1.5]
    x_sigma = np.array([1000, 1000, 500, 800, 200, 80, 60, 20, 1.8, 1]) ** -0.5
    sigma = np.array([1, 1.8, 4, 8, 20, 20, 70, 70, 100, 500]) ** -0.5
    result = jf.fit("linear", x, y, sigma=sigma, x_sigma=x_sigma, absolute_sigma=True)
    assert values(result.params) == approx([-0.4805, 5.4799], abs=1e-4)
    assert values(result.stderr) == approx([0.0580, 0.2950], abs=1e-4)
    assert result.rss / result.dof == approx(1.4833, abs=1e-4)


def test_errors_in_x_match_the_full_problem():
    def residuals(p):
        return np.append((decay(X + p[3:], *p[:3]) - Y) / 0.05, p[3:] / 0.1)

    expected = least_squares(residuals, np.append([3, 0.5, 1], 0 * X), ftol=1e-15, xtol=1e-15)
    assert values(jf.fit(DECAY, X, Y, sigma=0.05, x_sigma=0.1).params) == approx(
        expected.x[:3], rel=1e-5
    )


@pytest.mark.parametrize("rows", [2, 40])
def test_lstsq_gives_the_minimum_norm_solution(rows):
    x, y = X[-rows:], Y[-rows:]
    with pytest.warns(jf.FitWarning, match="minimum-norm"):
        result = jf.fit("a*x + 3*b*x + c", x, y, solver="lstsq")
    assert values(result.params) == approx(np.linalg.pinv(np.c_[x, 3 * x, x**0]) @ y)
    assert "unidentifiable" in result.flags and result.stderr["a"] == np.inf


def test_chains_schedules_and_minibatches():
    schedule = optax.cosine_decay_schedule(0.1, 2000, 0.1)
    for solver in (
        optax.chain(optax.clip(1.0), optax.adam(schedule)),
        jf.Optax("sgd", batch_size=8),
    ):
        result = jf.fit(DECAY, X, Y, p0=START, solver=solver)
        assert result.success and result.check().agrees


def test_divergence_is_reported_and_the_best_point_kept():
    with pytest.warns(jf.FitWarning, match="Diverged"):
        result = jf.fit("quadratic", X, Y, solver=jf.Optax(optax.sgd(1.0), precondition=False))
    assert result.status == "diverged" and result.rss == approx(Y @ Y)


@pytest.mark.parametrize("solver", ["lstsq", jf.Optax("sgd", batch_size=128)], ids=str)
def test_a_wide_linear_model(solver):
    random = np.random.default_rng(0)
    design = random.normal(size=(1500, 300))
    y = design @ random.normal(size=300) + random.normal(size=1500)
    result = jf.fit(lambda x, w: x @ w, design, y, p0={"w": np.zeros(300)}, solver=solver)
    expected, (rss,), *_ = np.linalg.lstsq(design, y)
    assert result.params["w"] == approx(expected, abs=1e-5)
    assert result.cov == approx(np.linalg.inv(design.T @ design) * rss / 1200)


@pytest.mark.parametrize(
    ("model", "function"), [(DECAY, decay), ("quadratic", lambda x, *p: np.polyval(p, x))]
)
def test_a_fit_in_slabs_matches_scipy(model, function):
    x, y = noisy(decay, [3, 0.5, 1], 150_001)
    result = jf.fit(model, x, y.astype(np.float32))
    assert_matches(result, scipy_fit(function, x, y.astype(np.float32), START))
    assert result.r2 == approx(1 - result.rss / (y.var() * len(y)))


def test_max_steps_is_respected():
    with pytest.warns(jf.FitWarning, match="Raise max_steps"):
        result = jf.fit(DECAY, X, Y, p0=[1, 3, 0], max_steps=2)
    assert result.n_steps == 2 and len(result.history) == 3 and not result.check().agrees


def test_compare_solvers():
    wild = jf.Optax(optax.sgd(1.0), precondition=False)
    race = jf.compare_solvers(
        "quadratic", X, Y, solvers={"sgd": "sgd", "exact": "lstsq", "wild": wild}
    )
    assert list(race.table["success"]) == [True, True, False]
    assert (
        list(race.table["rss_ratio"][:2]) == approx([1, 1])
        and (race.table["run_seconds"] > 0).all()
    )
    assert race["sgd"].history[0] == race["wild"].history[0]
    refused = jf.compare_solvers(DECAY, X, Y, solvers=["lm", "lstsq"]).table.loc["lstsq"]
    assert not refused["success"] and "nonlinear in k" in refused["message"]


def test_a_sweep_matches_separate_runs():
    textbook = jf.Optax("sgd", precondition=False)
    options = {"max_steps": 100, "learning_rates": [1e-4, 3e-4, 1.0], "solvers": [textbook]}
    sweep = jf.compare_solvers("quadratic", X, Y, p0=[0, 0, 0], **options)
    design, theta = np.vander(X, 3), np.zeros(3)
    for _ in range(100):
        theta -= 3e-4 * design.T @ (design @ theta - Y) / len(Y)
    assert values(sweep["sgd, unscaled"].params) == approx(theta)
    assert list(sweep.runs["status"]) == ["max_steps", "max_steps", "diverged"]


def test_large_residuals_cost_the_closed_form_no_digits():
    """Sixth differences are orthogonal to every quintic, so the coefficients are exactly 1."""
    x = np.arange(21.0)
    y = np.polyval(np.ones(6), x) + 1e6 * np.tile([1, -6, 15, -20, 15, -6, 1], 3)
    found = jf.fit(jf.models.polynomial(5), x, y).params
    assert list(found.values()) == approx(np.ones(6), rel=1e-11)
