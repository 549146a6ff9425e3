"""Noise models, losses, ties, priors and outputs, each against an independent reference."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from helpers import DECAY, assert_matches, decay, noisy, peak, scipy_fit, values
from pytest import approx
from scipy import optimize, special, stats

import jaxfit as jf

X = np.geomspace(1, 100, 60)
NORMAL = np.random.default_rng(0).normal(size=(40, 60))
SCATTERED = 2 * X**1.5 * np.exp(0.15 * NORMAL)
T, DECAYED = noisy(decay, [3, 0.5, 1])


def by_scipy(residuals, start, n=None, **options):
    """Estimates and errors from hand-written residuals. With no `n`, their variance is known."""
    found = optimize.least_squares(
        residuals, start, "3-point", xtol=1e-15, ftol=1e-15, gtol=1e-15, **options
    )
    scale = 1 if n is None else 2 * found.cost / (n - len(start))
    return found.x, np.sqrt(np.diag(np.linalg.inv(found.jac.T @ found.jac)) * scale)


def test_lognormal_noise_is_a_line_through_the_logarithms():
    y = SCATTERED[0]
    result, line = (
        jf.fit("power_law", X, y, noise="lognormal"),
        stats.linregress(np.log(X), np.log(y)),
    )
    a = np.exp(line.intercept)
    assert_matches(result, ([a, line.slope], [a * line.intercept_stderr, line.stderr]))
    density = stats.lognorm.logpdf(y, result.rmse, scale=result.fitted)
    assert result.aic == approx(6 - 2 * density.sum()) and result.r2 == approx(line.rvalue**2)
    assert result.residuals == approx(y - result.fitted)


@pytest.mark.parametrize("sign", [1, -1])
def test_relative_noise_is_a_gamma_regression(sign):
    y, family = SCATTERED[0], sm.families.Gamma(sm.families.links.Log())
    expected = sm.GLM(y, np.c_[X**0, np.log(X)], family).fit(tol=1e-13)
    result = jf.fit(f"{sign}*exp(c)*x**b", X, sign * y, noise="relative")
    assert_matches(result, (expected.params, expected.bse))
    density = stats.norm.logpdf(sign * y, result.fitted, result.rmse * abs(result.fitted))
    assert result.aic == approx(6 - 2 * density.sum())


@pytest.mark.parametrize("loss", ["squared", "huber"])
def test_relative_noise_solves_its_equation_with_any_sign_of_y(loss):
    y = 2 * X**1.5 * (1 + 0.5 * NORMAL[1])
    y[7] = 0
    assert (y < 0).any()
    result = jf.fit("power_law", X, y, noise="relative", loss=loss, f_scale=0.6)
    relative = y / result.fitted - 1
    pull = relative if loss == "squared" else relative.clip(-0.6, 0.6)
    assert result.success and [pull.sum(), pull @ np.log(X)] == approx([0, 0], abs=1e-4)


def test_the_power_of_the_noise_maximises_the_pseudo_likelihood():
    y = 2 * X**1.5 + 0.1 * (2 * X**1.5) ** 0.7 * NORMAL[0]
    result = jf.fit("power_law", X, y, noise="power")

    def minus_log_likelihood(power):
        sd = result.fitted**power
        sd = sd * np.sqrt(np.mean((result.residuals / sd) ** 2))
        return -stats.norm.logpdf(result.residuals, 0, sd).sum()

    best = optimize.minimize_scalar(minus_log_likelihood, (0, 1), tol=1e-10)
    assert result.noise_power == approx(best.x, abs=1e-5) and result.aic == approx(8 + 2 * best.fun)
    sigma = result.fitted**result.noise_power
    assert_matches(result, scipy_fit(lambda x, a, b: a * x**b, X, y, [2, 1.5], sigma=sigma))


def test_aicc_picks_the_true_noise_model():
    noises = ["constant", "lognormal"]
    for y, best in (SCATTERED[0], "lognormal"), (50 + 2 * X**1.5 + 9 * NORMAL[0], "constant"):
        ranking = jf.compare_models(["power_law_offset"], X, y, noise=noises)
        assert ranking.best_label == f"power_law_offset ({best})"


def test_huber_on_logarithms_matches_scipy():
    y = SCATTERED[0] * np.where(np.arange(60) % 11 == 3, 5, 1)
    expected = by_scipy(lambda p: np.log(p[0] * X ** p[1] / y), [2, 1.5], loss="huber", f_scale=0.2)
    result = jf.fit("power_law", X, y, noise="lognormal", loss="huber", f_scale=0.2)
    assert values(result.params) == approx(expected[0], rel=1e-6)


@pytest.mark.parametrize("trials", [1, np.arange(40) % 7 + 5])
def test_the_binomial_loss_is_logistic_regression(trials):
    wins = np.random.default_rng(1).binomial(trials, special.expit(0.9 * T - 4))
    family = sm.families.Binomial()
    expected = sm.GLM(np.c_[wins, trials - wins], np.c_[T, T**0], family).fit(tol=1e-13)
    result = jf.fit("expit(a*x + b)", T, wins, loss="binomial", trials=trials)
    assert_matches(result, (expected.params, expected.bse))
    assert result.aic == approx(expected.aic)


def test_a_probability_stays_in_its_range():
    wins = np.random.default_rng(0).binomial(8, np.clip(0.13 * T - 0.1, 0, 1))
    result = jf.fit("linear", T, wins, loss="binomial", trials=8)

    def cost(ends):
        chance = np.interp(T, [0, 10], ends)
        return -stats.binom.logpmf(wins, 8, chance).sum()

    best = optimize.minimize(cost, [0.1, 0.9], bounds=[(0, 1)] * 2, tol=1e-14)
    assert result.success and "at_bound" in result.flags
    assert result.predict([0, 10]) == approx(best.x, abs=1e-5)


def test_a_loss_of_ones_own_is_like_the_built_in():
    y = DECAYED + 3 * (np.arange(40) % 9 == 4)
    own = jf.fit(DECAY, T, y, loss=lambda r: 7 + 3 * jnp.log1p(r**2), f_scale=0.1)
    built_in = jf.fit(DECAY, T, y, loss="cauchy", f_scale=0.1)
    assert_matches(own, (values(built_in.params), values(built_in.stderr)))
    assert pickle.loads(pickle.dumps(own)).params == own.params


def test_ties_match_the_reduced_model():
    x, y = noisy(lambda x: peak(x, 3, 4, 0.5, 1) + peak(x, 1.5, 5.18, 0.5, 0), [], 80)
    tied = {"mu_2": "mu_1 + 1.18", "sigma_2": lambda sigma_1: sigma_1, "a_2": "ratio*a_1"}
    result = jf.fit("gaussian + gaussian + constant", x, y, tied=tied)
    best, cov = optimize.curve_fit(
        lambda x, a, mu, s, c, b: peak(x, a, mu, s, c) + peak(x, b, mu + 1.18, s, 0),
        x,
        y,
        [3, 4, 0.5, 1, 1.5],
    )
    names = ["a_1", "mu_1", "sigma_1", "c", "a_2"]
    assert [result.params[n] for n in names] == approx(best, rel=1e-5) and result.dof == 75
    assert [result.stderr[n] for n in names] == approx(np.sqrt(np.diag(cov)), rel=1e-4)
    assert result.stderr["mu_2"] == approx(result.stderr["mu_1"])


def test_priors_are_extra_residuals():
    def residuals(p):
        return np.r_[
            (decay(T, *p) - DECAYED) / 0.05, (p[1] - 0.45) / 0.01, (p[0] + p[2] - 4.1) / 0.02
        ]

    priors = {"k": (0.45, 0.01), "a + c": (4.1, 0.02)}
    for solver in ("lm", "adam"):
        result = jf.fit(
            DECAY, T, DECAYED, sigma=0.05, absolute_sigma=True, priors=priors, solver=solver
        )
        assert_matches(result, by_scipy(residuals, [3, 0.5, 1]))
        assert result.rss == approx(np.sum((result.residuals / 0.05) ** 2))


def test_priors_run_from_no_effect_to_fixing_a_parameter():
    for sd, like in (1e6, {}), (1e-9, {"fixed": {"k": 0.45}}):
        result, expected = (
            jf.fit(DECAY, T, DECAYED, priors={"k": (0.45, sd)}),
            jf.fit(DECAY, T, DECAYED, **like),
        )
        assert (
            values(result.params) == approx(values(expected.params)) and result.dof == expected.dof
        )
        assert result.stderr["a"] == approx(expected.stderr["a"], rel=1e-5)


def test_a_prior_on_an_array_is_ridge_regression():
    design = np.random.default_rng(0).normal(size=(8, 12))
    y, p0 = design @ np.arange(12.0), {"w": np.zeros(12)}
    result = jf.fit(
        lambda x, w: x @ w, design, y, p0=p0, sigma=1, absolute_sigma=True, priors={"w": (0, 2)}
    )
    covariance = np.linalg.inv(design.T @ design + np.eye(12) / 4)
    assert result.params["w"] == approx(covariance @ design.T @ y) and result.cov == approx(
        covariance
    )


def impedance(w, rs, r, c):
    return rs + r / (1 + 1j * w * r * c)


def test_complex_parts_are_separate_residuals():
    w = np.geomspace(1, 1e6, 60)
    z = impedance(w, 20, 300, 1e-5) + NORMAL[0] + 1j * NORMAL[1]
    sigma = np.sqrt(abs(z))
    expected = by_scipy(
        lambda p: ((impedance(w, *p * [1, 1, 1e-5]) - z) / sigma).view(float),
        np.r_[20, 300, 1.0],
        120,
    )
    for model in (impedance, "rs + r/(1 + 1j*x*r*c)"):
        result = jf.fit(model, w, z, sigma=sigma)
        assert_matches(result, np.multiply(expected, [1, 1, 1e-5]))
        assert result.n_points == 120 and result.residuals == approx(z - result.predict(w))


def species(t, a, k):
    return np.stack([a * np.exp(-k * t), a * (1 - np.exp(-k * t))], -1)


def test_several_outputs_keep_their_shape():
    y = species(T, 3, 0.5) + [0.02, 0.1] * NORMAL[:, :2]
    y[5, 1] = np.nan
    expected = by_scipy(lambda p: np.delete((species(T, *p) - y) / [0.02, 0.1], 11), [3, 0.5], 79)
    result = jf.fit(species, T, y, sigma=[0.02, 0.1], nan_policy="omit")
    assert_matches(result, expected)
    np.testing.assert_allclose(result.residuals, y - species(T, *expected[0]), atol=1e-6)
    batch = jf.fit_batch(species, T, [y, y], sigma=[0.02, 0.1], nan_policy="omit")
    assert batch.params["k"] == approx(expected[0][1], rel=1e-5)
    groups = jf.fit_groups(
        species,
        np.tile(T, 2),
        np.r_[y, y],
        by=np.repeat([1, 2], 40),
        sigma=[0.02, 0.1],
        nan_policy="omit",
    )
    assert groups.stderr["k"] == approx(expected[1][1], rel=1e-4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tied": {"a": "k", "k": "a"}}, "cycle"),
        ({"tied": {"z": "k"}}, "'z'"),
        ({"tied": {"a": "k"}, "bounds": {"a": (0, 1)}}, "a is tied"),
        ({"priors": {"k": (1, 0)}}, "positive, finite width"),
        ({"priors": {"k": 1}}, "mean, sd"),
        ({"priors": {"z": (1, 1)}}, "'z'"),
        ({"noise": "lognormal", "y": DECAYED - 1.2}, r"in row \d+.*positive"),
        ({"noise": "log"}, "Unknown noise"),
        ({"noise": "relative", "loss": "poisson"}, "own variances"),
        ({"noise": "lognormal", "y": DECAYED + 1j}, "Complex y"),
        ({"noise": "lognormal", "solver": "lstsq", "fixed": {"k": 1}}, "lognormal noise"),
        ({"loss": "binomial"}, "needs trials"),
        ({"loss": "binomial", "trials": 3}, "row 0.*number of trials"),
        ({"trials": 3}, "binomial"),
        ({"loss": jnp.abs}, "rounded minimum"),
        ({"loss": lambda r: np.log1p(r**2)}, "jax.numpy"),
        ({"y": np.c_[DECAYED, DECAYED]}, r"\(40, 2\)"),
        ({"y": DECAYED + 1j}, "complex"),
    ],
)
def test_what_makes_no_sense_is_refused(options, words):
    with pytest.raises((jf.InputError, jf.ModelError), match=words):
        jf.fit(DECAY, T, **{"y": DECAYED, **options})


@pytest.mark.parametrize(("rows", "solver"), [(50, "adam"), (5000, "auto")])
def test_robust_lognormal_noise_needs_no_start(rows, solver):
    x = np.linspace(0, 9, rows)
    y = (20 * np.exp(-0.6 * x) + 2) * np.random.default_rng(0).lognormal(0, 0.05, rows)
    options = {"noise": "lognormal", "loss": "huber"}
    expected = jf.fit("a*exp(-k*x) + c", x, y, p0=[20, 0.6, 2], **options).params
    result = jf.fit("a*exp(-k*x) + c", x, y, solver=solver, **options)
    assert result.params == pytest.approx(expected, rel=1e-3)


def test_large_counts_name_the_peak_that_was_left():
    x = np.linspace(0, 10, 200)
    mean = 1e9 * (1 + 0.5 * np.exp(-8 * (x - 3) ** 2) + np.exp(-8 * (x - 7) ** 2))
    y, model = np.random.default_rng(0).poisson(mean), "a*exp(-8*(x - mu)**2) + c"
    with pytest.warns(jf.FitWarning, match="mu"):
        result = jf.fit(model, x, y, p0=[5e8, 3, 1e9], loss="poisson")
    assert "left_optimum" in result.flags and result.params["mu"] == pytest.approx(7, abs=0.01)
