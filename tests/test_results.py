"""What a result offers beyond its intervals, alone and for batches and groups."""

import dask.array as da
import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
from helpers import DECAY, decay, noisy, peak, quietly, values
from pytest import approx
from scipy import integrate, optimize, stats

import jaxfit as jf

X, Y = noisy(decay, [3, 0.5, 1])
START = [3, 0.5, 1]
MODELS = jf.models


def measured(curve, low, high):
    """A peak's centre, height, width and area, by SciPy."""
    slope = lambda x: curve(x + 1e-4) - curve(x - 1e-4)  # noqa: E731
    grid = np.linspace(low, high, 401)
    top = grid[abs(curve(grid)).argmax()]
    center = optimize.brentq(slope, top - 0.2, top + 0.2, xtol=1e-14)
    left, right = (
        optimize.brentq(lambda x: curve(x) - curve(center) / 2, center, end, xtol=1e-14)
        for end in (low, high)
    )
    area = sum(integrate.quad(curve, *ends)[0] for ends in [(low, center), (center, np.inf)])
    return np.array([center, curve(center), right - left, area])


def uptake(x, a, k1, k2):
    return a * (np.exp(-k1 * x) - np.exp(-k2 * x))


def skewed(x, a, mu, s):
    return a * np.exp(-(np.log(x / mu) ** 2) / (2 * s**2))


def tailed(x, area, mu, sigma, tau):
    return area * stats.exponnorm.pdf(x, tau / sigma, mu, sigma)


@pytest.mark.parametrize(
    ("part", "function", "truth", "low"),
    [
        (MODELS.emg, tailed, [4, 4, 0.4, 0.8], -5),
        (jf.Model(uptake), uptake, [5, 0.5, 2], 0),
        (jf.Model(skewed), skewed, [-3, 3, 0.3], 1e-3),
    ],
)
def test_a_peak_with_no_closed_form_is_measured_with_errors(part, function, truth, low):
    x = np.linspace(0.05, 10, 120)
    y = function(x, *truth) + 1 + np.random.default_rng(0).normal(0, 0.02, 120)
    result = jf.fit(part + MODELS.constant, x, y, p0=[*truth, 1])
    theta, (row,) = values(result.params), result.peaks().to_numpy()

    def reference(theta):
        return measured(lambda x: function(x, *theta[:-1]), low, 20)

    jacobian = optimize.approx_fprime(theta, reference, 1e-5)
    assert row[::2] == approx(reference(theta), rel=1e-4)
    assert row[1::2] == approx(np.sqrt(np.diag(jacobian @ result.cov @ jacobian.T)), rel=3e-3)


def test_peaks_are_in_order_and_components_add_up():
    model = MODELS.lorentzian.named("late") + MODELS.gaussian + MODELS.spline([0, 5, 10])
    x, y = noisy(lambda x: peak(x, 3, 3, 0.4, 1) + 2 / (1 + (x - 7) ** 2 / 0.09), [], 150)
    result = jf.fit(model, x, y, p0={"mu_late": 7, "gamma_late": 0.3, "mu": 3, "sigma": 0.4})
    table, parts = result.peaks(), result.components([1.0, 7.0])
    assert list(table.index) == ["gaussian", "late"]
    area = result.derive("pi*a_late*gamma_late")
    assert list(table.loc["late", ["area", "area_stderr"]]) == approx(area[:2])
    assert list(parts) == ["late", "gaussian", "spline"]
    assert sum(parts.values()) == approx(result.predict([1.0, 7.0]))


def test_a_function_s_own_baseline_is_no_part_of_its_peak():
    x, y = noisy(peak, [3, 5, 1, 1])
    own, known = (jf.fit(m, x, y).peaks() for m in (peak, MODELS.gaussian + MODELS.constant))
    assert own.to_numpy() == approx(known.to_numpy(), rel=1e-5)
    assert all(jf.fit(m, x, y).peaks().empty for m in ("quadratic", "sine", "linear"))


def test_the_deviance_replaces_the_rss_for_counts():
    counts = np.random.default_rng(0).poisson(np.exp(3 - X / 4))
    result = jf.fit("exp(a*x + b)", X, counts, loss="poisson", priors={"b": (3, 1e4)})
    reference = sm.GLM(counts, np.vander(X, 2), sm.families.Poisson()).fit()
    assert result.deviance == approx(reference.deviance)
    assert f"Deviance {reference.deviance:.6g}" in str(result) and "R2" not in str(result)


@pytest.mark.parametrize("weighted", [False, True])
def test_lack_of_fit_is_the_analysis_of_variance(weighted):
    x = np.repeat(np.arange(6.0), [2, 3, 1, 4, 2, 3])
    random = np.random.default_rng(0)
    sigma = random.uniform(1, 3, len(x)) ** weighted
    y = random.normal(x**2 / 2, sigma)
    designs = np.vander(x, 2), np.eye(6)[x.astype(int)]
    line, means = (sm.WLS(y, design, sigma**-2).fit() for design in designs)
    test = jf.fit("linear", x, y, sigma=sigma).lack_of_fit()
    assert (test.statistic, test.p_value) == approx(means.compare_f_test(line)[:2])
    with pytest.raises(jf.InputError, match="replicates"):
        jf.fit("linear", X, Y).lack_of_fit()


COUNTS, COVARIANCE = np.round(10 * Y), 0.01 * 0.5 ** abs(np.subtract.outer(X, X) * 4)


def spread_by(power):
    """The best variance at each curve gives the same function as integrating it out."""

    def density(f, result):
        sd = np.sqrt(np.mean(((Y - f) / f ** power(result)) ** 2))
        return stats.norm.logpdf(Y, f, sd * f ** power(result))

    return density


@pytest.mark.parametrize(
    ("y", "options", "density"),
    [
        (Y, {"priors": {"k": (0.4, 0.01)}}, spread_by(lambda _: 0)),
        (Y, {"noise": "relative"}, spread_by(lambda _: 1)),
        (Y, {"noise": "power"}, spread_by(lambda result: result.noise_power)),
        (
            Y,
            {"noise": "lognormal"},
            lambda f, _: stats.lognorm.logpdf(Y, np.sqrt(np.mean(np.log(Y / f) ** 2)), scale=f),
        ),
        (COUNTS, {"loss": "poisson"}, lambda f, _: stats.poisson.logpmf(COUNTS, f)),
        (
            Y,
            {"sigma": COVARIANCE, "absolute_sigma": True},
            lambda f, _: stats.multivariate_normal.logpdf(Y, f, COVARIANCE),
        ),
    ],
)
def test_the_log_likelihood_is_that_of_y(y, options, density):
    result = jf.fit(DECAY, X, y, p0=START, **options)
    params = {name: 1.05 * value for name, value in result.params.items()}

    def reference(theta):
        return density(decay(X, *theta), result).sum()

    digits = 1e-6 if options.get("noise") == "power" else 1e-9  # A power is found by iteration.
    assert result.log_likelihood(params) == approx(reference(values(params)), rel=digits)
    gradient = jax.jit(jax.grad(result.log_likelihood))(params)
    wanted = optimize.approx_fprime(values(params), reference, 1e-8)
    assert [gradient[name] for name in params] == approx(wanted, rel=1e-3)


def test_jax_transforms_the_log_likelihood_in_either_precision():
    tied = {"c": "a/3"}
    result = jf.fit("a*x**k + c", X, 3 * X**0.5 + Y / 9, sigma=0.1, absolute_sigma=True, tied=tied)
    function = jax.jit(lambda theta: result.log_likelihood({"a": theta[0], "k": theta[1]}))
    theta = values(result.params)[:2]
    for x64 in False, True:
        with jax.enable_x64(x64):
            hessian, both = jax.hessian(function)(theta), jax.vmap(function)(np.array([theta] * 2))
        assert np.linalg.inv(-hessian) == approx(result.cov[:2, :2], rel=0.05)
        assert both.dtype == ("float64" if x64 else "float32")
        assert np.array(both) == approx(2 - result.aic / 2, rel=1e-5)


def on_the_host(x, a, k, c):
    return np.array([float(a) * np.exp(-float(k) * t) + c for t in x])


def test_a_model_on_the_host_has_no_log_likelihood():
    result = jf.fit(on_the_host, X, Y, p0=START)
    with pytest.raises(jf.ModelError, match="JAX can trace"):
        result.log_likelihood(result.params)


def test_derive_takes_vectors():
    result = jf.fit(DECAY, X, Y, p0=START)
    curve = result.derive(lambda a, k, c: decay(X[:3], a, k, c))
    assert np.array(curve[2:4]) == approx(np.array(result.band(X[:3])))


def test_the_summary_shows_ties_priors_and_the_noise():
    text = str(jf.fit(DECAY, X, Y, tied={"c": "a/3"}, priors={"k": (0.5, 0.1)}, noise="relative"))
    assert all(part in text for part in ("Tied: c = a/3", "k = 0.5 +/- 0.1", "relative noise"))


@pytest.mark.parametrize(
    "model",
    [
        lambda x, a, k, c: a * np.exp(-k * (x - x[0])) + c,
        lambda x, a, k, c: a * np.exp(-10 * k * x / x.max()) + c,
        lambda x, a, k, c: integrate.odeint(lambda y, t: k * (c - y), a + c, x, rtol=1e-10)[:, 0],
    ],
)
def test_a_model_that_reads_a_landmark_predicts_the_fitted_curve(model):
    result, plain, x = jf.fit(model, X, Y, p0=START), jf.fit(DECAY, X, Y, p0=START), [7.1, 2.2]
    assert result.predict(x) == approx(plain.predict(x), rel=1e-5)
    assert np.array(result.band(x)) == approx(np.array(plain.band(x)), rel=1e-4)
    assert result.invert(2)[:4] == approx(plain.invert(2)[:4], rel=1e-3)


def test_a_convolution_predicts_only_on_its_grid():
    def blurred(x, a, k, c):
        return np.convolve(a * np.exp(-k * x), [0.5, 0.3, 0.2])[: len(x)] + c

    result = jf.fit(blurred, X, blurred(X, *START) + Y / 99, p0=START)
    longer = np.append(X, 10 + X[1:5])
    assert result.predict(X[[9, 2]]) == approx(result.fitted[[9, 2]])
    assert result.predict(longer) == approx(blurred(longer, *result.params.values()))
    for call in lambda: result.predict(5.01), lambda: result.band(50), lambda: result.invert(2):
        with pytest.raises(jf.InputError, match="rows depend on each other"):
            call()


STACK = noisy(decay, [3, 0.5, 1], curves=(2, 2))[1]


@pytest.mark.parametrize("lazy", [False, True])
def test_a_batch_is_analysed_as_each_of_its_curves(lazy):
    y = xr.DataArray(STACK, {"well": ["p", "q"], "run": [1, 2], "t": X})
    y = y.chunk(well=1) if lazy else y
    batch = jf.fit_batch(DECAY, "t", y, p0=START, mask=np.array([[True, False], [True, True]]))
    one, at = jf.fit(DECAY, X, STACK[1, 0], p0=START), {"well": "q", "run": 1}
    assert isinstance(batch.params["a"].data, da.Array) == lazy
    assert float(batch.predict([1.0, 2.0]).sel(**at, t=2)) == approx(one.predict(2), rel=1e-4)
    derived = [float(part.sel(at)) for part in batch.derive("a/k")[:4]]
    assert derived == approx(one.derive("a/k")[:4], rel=1e-4)
    for name in "aic", "aicc", "bic", "deviance":
        assert float(getattr(batch, name).sel(at)) == approx(getattr(one, name))
        assert np.isnan(getattr(batch, name)[0, 1])
    for method in "wald", "profile", "bootstrap":
        limits, own = (each.confint(0.9, method, n_samples=99) for each in (batch, one))
        assert [float(side.sel(at)) for side in limits["k"]] == approx(list(own.loc["k"]), rel=1e-4)
        assert np.isnan(limits["k"].lower[0, 1])


def test_each_curve_of_a_batch_predicts_at_its_own_points():
    def model(x, a, k, c):
        return a * np.exp(-k * (x - x[0])) + c

    x = X + np.array([[0], [100]])
    for batch in jf.fit_batch(model, x, STACK[0]), jf.fit_batch("quadratic", x, STACK[0]):
        assert batch.predict(x[:, 5:9])[1] == approx(batch[1].fitted[5:9])


def test_groups_give_tidy_tables():
    table = pd.DataFrame({"g": ["u"] * 25 + ["v"] * 40 + ["w"], "x": [*X[:25], *X, 1]})
    table["y"] = [*STACK[0, 0, :25], *STACK[0, 1], 1]
    with quietly():
        groups = jf.fit_groups(DECAY, "x", "y", data=table, by="g", p0=START)
    one = jf.fit(DECAY, X[:25], STACK[0, 0, :25], p0=START)
    for method in "profile", "bootstrap":
        limits = groups.confint(method=method, n_samples=99).set_index(["g", "parameter"])
        own = one.confint(method=method, n_samples=99).to_numpy()
        assert limits.loc["u", ["lower", "upper"]].to_numpy() == approx(own, rel=1e-4)
        assert limits.loc["w"].isna().all(axis=None)
    assert list(groups.derive("1/k").iloc[0, 1:]) == approx(one.derive("1/k")[:4], rel=1e-4)
    assert list(groups.derive(lambda a, k: [a, k])["entry"]) == [0, 1] * 3
    assert groups.predict([1, 2])[0] == approx(one.predict([1, 2]), rel=1e-4)
    assert groups.aicc[0] == approx(one.aicc)
