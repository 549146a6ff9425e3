"""Censoring, combined noise, AR(1) and the negative binomial, against direct maximisation."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import linalg, optimize, stats
from statsmodels.tools.numdiff import approx_hess

import jaxfit as jf

FORM = "a*exp(-k*x)"
X = np.linspace(0, 10, 60)
MEAN = 10 * np.exp(-0.4 * X)
NORMAL = np.random.default_rng(0).normal(size=(6, 60))
LAGS = abs(np.subtract.outer(np.arange(60), np.arange(60)))
SERIAL = NORMAL @ linalg.cholesky(0.6**LAGS)
COUNTS = np.random.default_rng(1).negative_binomial(4, 4 / (4 + 20 * MEAN), (6, 60))
CASES = {
    "censored": (MEAN + 0.5 * NORMAL, {"censored": (1.5, 8)}),
    "combined": (MEAN + np.hypot(0.1, 0.1 * MEAN) * NORMAL, {"noise": "combined"}),
    "power": (MEAN + 0.1 * MEAN**0.7 * NORMAL, {"noise": "power"}),
    "ar1": (MEAN + 0.3 * SERIAL, {"correlation": "ar1"}),
    "negative_binomial": (COUNTS, {"loss": "negative_binomial"}),
}
each_case = pytest.mark.parametrize(("y", "options"), CASES.values(), ids=CASES)


def maximise(log_likelihood, start):
    limits = {"xatol": 1e-9, "fatol": 1e-11, "maxfev": 5000}
    found = optimize.minimize(
        lambda p: -log_likelihood(p), start, method="Nelder-Mead", options=limits
    )
    return found.x, 2 * found.fun + 2 * len(start)


def censored_density(y, mean, sigma, lower, upper=np.inf):
    cases = [stats.norm.logcdf(lower, mean, sigma), stats.norm.logsf(upper, mean, sigma)]
    return np.select([y <= lower, y >= upper], cases, stats.norm.logpdf(y, mean, sigma)).sum()


def everything(result):
    return [*result.params.values(), *result.noise_params.values()]


def test_a_censored_fit_has_the_errors_of_the_full_information():
    y = MEAN + NORMAL[0]

    def log_likelihood(p):
        return censored_density(y, p[0] * np.exp(-p[1] * X), abs(p[2]), 3, 9)

    (best, aic), result = (
        maximise(log_likelihood, [10, 0.4, 1]),
        jf.fit(FORM, X, y, censored=(3, 9)),
    )
    measured = ((y > 3) & (y < 9)).sum()
    slopes = np.exp(-best[1] * X) * [np.ones(60), -best[0] * X]  # Errors are of the tangent plane.
    hessian = approx_hess(
        np.array([0, 0, best[2]]),
        lambda p: censored_density(y, result.fitted + p[:2] @ slopes, p[2], 3, 9),
    )
    variances = np.diag(np.linalg.inv(-hessian))[:2]
    assert everything(result) == approx(best, rel=1e-4)
    assert (result.aic, result.n_censored) == (approx(aic), 60 - measured)
    errors = np.sqrt(variances * measured / (measured - 2))
    assert list(result.stderr.values()) == approx(errors, rel=1e-3)


def test_the_errors_of_a_censored_mean_allow_for_sigma():
    """Here three quarters are censored, and a known sigma would nearly halve the error."""
    y = NORMAL.ravel()
    result = jf.fit("m + 0*x", np.arange(360), y, censored=(0.7, None))
    shared = jf.fit_batch("m + 0*x", X, NORMAL, censored=(0.7, None), shared="m")
    hessian = approx_hess(np.array(everything(result)), lambda p: censored_density(y, *p, 0.7))
    measured = (y > 0.7).sum()
    error = np.sqrt(np.linalg.inv(-hessian)[0, 0] * measured / (measured - 1))
    assert (result.stderr["m"], shared.stderr["m"][0]) == approx((error, error), rel=1e-3)


def test_limits_that_never_act_change_nothing():
    y = MEAN + 0.3 * NORMAL[0]
    plain, censored = jf.fit(FORM, X, y), jf.fit(FORM, X, y, censored=(-5, None))
    assert censored.params == approx(plain.params) and censored.aic == approx(plain.aic)
    assert censored.stderr == approx(plain.stderr)
    assert plain.noise_params == approx({"sigma": (plain.rss / 58) ** 0.5})


def test_a_censored_row_far_in_the_tail_still_counts():
    y = MEAN + 0.01 * NORMAL[0]
    y[5] = 0
    given = {"sigma": 0.01, "absolute_sigma": True, "censored": (0.1, None)}
    best, aic = maximise(
        lambda p: censored_density(y, p[0] * np.exp(-p[1] * X), 0.01, 0.1), [9, 0.4]
    )
    result = jf.fit(FORM, X, y, **given)
    assert everything(result) == approx(best) and result.aic == approx(aic)


def test_lognormal_values_below_a_limit_may_be_zero():
    y = MEAN * np.exp(0.3 * NORMAL[0])
    table = pd.DataFrame({"x": X, "y": y * (y > 1), "limit": np.where(y > 1, np.nan, 1)})
    result = jf.fit(FORM, "x", "y", data=table, noise="lognormal", censored=("limit", None))
    best, aic = maximise(
        lambda p: censored_density(np.log(y), p[0] - p[1] * X, abs(p[2]), 0), [2, 0.4, 0.3]
    )
    assert everything(result) == approx([np.exp(best[0]), *best[1:]], rel=1e-4)
    assert result.aic == approx(aic + 2 * np.log(y[y > 1]).sum())


@pytest.mark.parametrize("lower", [-np.inf, 0.4])
def test_combined_noise_maximises_the_pseudo_likelihood(lower):
    y = CASES["combined"][0][0]
    result = jf.fit(FORM, X, y, noise="combined", censored=(lower, None) if lower > 0 else None)
    fitted, noise = result.fitted, list(result.noise_params.values())
    best, aic = maximise(
        lambda p: censored_density(y, fitted, np.hypot(p[0], p[1] * fitted), lower), noise
    )
    assert noise == approx(best * (1 if lower > 0 else (60 / 58) ** 0.5), rel=2e-3)
    assert result.aic == approx(aic + 4, abs=1e-3)
    sigma = np.hypot(best[0], best[1] * fitted)
    weighted = jf.fit(FORM, X, y, sigma=sigma, censored=(lower, None))
    assert result.params == approx(weighted.params, rel=1e-4)


def test_combined_noise_reaches_both_of_its_limits():
    shape, mean = "a*x*exp(-k*x)", X * MEAN  # Its first row is exactly zero.
    relative = jf.fit(
        shape, X, mean * (1 + 0.1 * NORMAL[1] * np.linspace(1, 0.5, 60)), noise="combined"
    )
    assert relative.success and relative.noise_params["additive"] < 0.01
    y = mean + NORMAL[1] / (1 + mean)
    even = jf.fit(shape, X, y, noise="combined")
    assert even.noise_params["relative"] == 0 and even.params == approx(jf.fit(shape, X, y).params)


@pytest.mark.parametrize("noise", ["constant", "lognormal"])
def test_ar1_matches_the_dense_likelihood_in_any_order_and_with_gaps(noise):
    link = np.log if noise == "lognormal" else np.asarray
    y, kept = MEAN * np.exp(0.1 * SERIAL[0]), np.arange(60) % 7 != 3

    def log_likelihood(p):
        covariance = p[2] ** 2 * np.tanh(p[3]) ** LAGS[np.ix_(kept, kept)]
        residuals = link(y) - link(abs(p[0]) * np.exp(-p[1] * X))
        root = linalg.cholesky(covariance, lower=True)
        white = linalg.solve_triangular(root, residuals[kept], lower=True)
        return -(white @ white + kept.sum() * np.log(2 * np.pi)) / 2 - np.log(root.diagonal()).sum()

    order = np.random.default_rng(0).permutation(60)
    given = np.ma.array(y, mask=~kept)[order]
    result = jf.fit(FORM, X[order], given, correlation="ar1", noise=noise)
    found = everything(result)
    best = optimize.minimize(lambda p: -log_likelihood(p), [*found[:3], 0.3], tol=1e-7)
    assert [*found[:2], found[3]] == approx([*best.x[:2], np.tanh(best.x[3])], rel=1e-4)
    jacobian = np.log(y[kept]).sum() * (noise == "lognormal")
    assert result.aic == approx(2 * (best.fun + jacobian) + 8)


@pytest.mark.parametrize(
    ("kind", "rows", "backend"),
    [("pair", 30, "auto"), ("pair", 30, "jax"), ("complex", 301, "auto"), ("summed", 30, "auto")],
)
def test_ar1_starts_afresh_at_each_output(kind, rows, backend, tmp_path):
    def model(x, a, k):
        first = a * np.exp(-k * x)
        second = np.cumsum(first) / rows if kind == "summed" else a - first
        return first + 1j * second if kind == "complex" else np.stack([first, second], 1)

    def parts(y):
        return np.array([y.real, y.imag]) if kind == "complex" else y.T

    random, x, lags = (
        np.random.default_rng(0),
        np.linspace(0, 8, rows),
        linalg.toeplitz(range(rows)),
    )
    noise = np.linalg.cholesky(0.7**lags) @ random.normal(0, 0.1, (rows, 2))
    y = model(x, 10, 0.4) + (noise @ [1, 1j] if kind == "complex" else noise)
    kept, order = np.arange(rows) % 7 != 0, np.arange(rows)
    order = order if kind == "summed" else random.permutation(rows)

    def deviance(p):
        root = np.linalg.cholesky(p[2] ** lags[np.ix_(kept, kept)])
        white = linalg.solve_triangular(root, parts(y - model(x, *p[:2])).T[kept], lower=True)
        return white.size * np.log((white**2).sum()) + 4 * np.log(root.diagonal()).sum()

    y[~kept] = np.nan
    options = {"p0": [10, 0.4], "correlation": "ar1", "backend": backend, "nan_policy": "omit"}
    result = jf.fit(model, x[order], y[order], **options)
    found = [*result.params.values(), result.noise_params["rho"]]
    assert found == approx(optimize.minimize(deviance, found, tol=1e-7).x, rel=1e-5)
    batch = jf.fit_batch(model, x[order], np.array([y[order]] * 9), **options)
    assert batch[8].noise_params == approx(result.noise_params, rel=1e-3)
    result.save(tmp_path / "fit.json")
    assert jf.load(tmp_path / "fit.json", model=model).aic == approx(result.aic)


def test_curves_that_share_parameters_share_rho(shared_data):
    """The reference is gnls of R's nlme 3.1, with corAR1 within each mare."""
    mares = pd.read_csv(shared_data / "populations" / "ovary.csv")
    start = {"A": 12, "B": -3, "C": -1, "w": 1}
    wave = "A + B*sin(2*pi*w*Time) + C*cos(2*pi*w*Time)"
    fits = jf.fit_groups(
        wave,
        "Time",
        "follicles",
        data=mares,
        by="Mare",
        shared=list(start),
        p0=start,
        correlation="ar1",
    )
    assert fits[1].params == approx(
        {"A": 12.23265, "B": -2.73689, "C": -1.52043, "w": 0.93488}, 1e-4
    )
    assert fits[1].noise_params["rho"] == approx(0.73885, 1e-4)


@pytest.mark.parametrize("theta", [0.2, 4, 300])
def test_the_negative_binomial_is_by_maximum_likelihood(theta):
    y = np.random.default_rng(2).negative_binomial(theta, theta / (theta + 200 * MEAN))

    def log_likelihood(p):
        a, size = np.exp(p[[0, 2]])
        return stats.nbinom.logpmf(y, size, size / (size + a * np.exp(-p[1] * X))).sum()

    best, aic = maximise(log_likelihood, [7.6, 0.4, np.log(theta)])
    result = jf.fit(FORM, X, y, loss="negative_binomial")
    assert everything(result) == approx([np.exp(best[0]), best[1], np.exp(best[2])], rel=1e-3)
    assert result.aic == approx(aic) and "at_bound" not in result.flags


def test_sparse_overdispersed_counts_have_a_bootstrap():
    y = np.random.default_rng(3).negative_binomial(2, 2 / (2 + 10 * np.exp(-X)))
    result = jf.fit(f"{FORM} + c", X, y, loss="negative_binomial", bounds={"c": (0, None)})
    limits = result.confint(method="bootstrap", n_samples=99)
    assert limits.loc["k", "lower"] < 1 < limits.loc["k", "upper"] and limits.loc["c", "upper"] > 0


def test_counts_with_no_overdispersion_give_the_poisson_fit():
    y = np.random.default_rng(0).binomial(400, MEAN / 11)
    result, poisson = (jf.fit(FORM, X, y, loss=loss) for loss in ("negative_binomial", "poisson"))
    assert result.flags == {"at_bound"} and result.noise_params == {"theta": np.inf}
    assert result.params == approx(poisson.params) and result.stderr == approx(poisson.stderr)
    assert result.aic == approx(poisson.aic + 2) and "Poisson" in result.message
    assert np.allclose(*(each.band(X, kind="prediction") for each in (result, poisson)))


@each_case
def test_every_path_gives_the_same_fit(y, options, tmp_path):
    alone = jf.fit(FORM, X, y[1], **options)
    alone.save(tmp_path / "fit.json")
    start = {"p0": [1.1 * alone.params["a"], 0.35]}
    batch = jf.fit_batch(FORM, X, y, **start, **options)
    groups = jf.fit_groups(
        FORM, np.tile(X, 2)[5:], y[:2].ravel()[5:], by=np.arange(5, 120) // 60, **options
    )
    for other in (batch[1], groups[1], jf.load(tmp_path / "fit.json")):
        assert everything(other) == approx(everything(alone), rel=1e-3)
        assert other.stderr == approx(alone.stderr, rel=1e-3)
        assert other.flags == alone.flags and other.aic == approx(alone.aic, abs=1e-2)
    assert {k: v[1] for k, v in batch.noise_params.items()} == approx(alone.noise_params, 1e-3)
    assert {k: v[1] for k, v in batch.stderr.items()} == approx(alone.stderr, 1e-3)
    twice = jf.fit_batch(FORM, X, y[[1, 1]], shared="k", **start, **options)
    assert everything(twice[0]) == approx(everything(alone), rel=1e-2)


@each_case
def test_every_kind_of_interval_agrees(y, options):
    result = jf.fit(FORM, X, y[3], **options)
    wald = result.confint(method="wald")[["lower", "upper"]].to_numpy()
    for method in ("profile", "bootstrap"):
        limits = result.confint(method=method, n_samples=399)[["lower", "upper"]].to_numpy()
        assert (abs(limits - wald) < 0.35 * np.diff(wald)).all()
    lower, upper = result.band(X, kind="prediction")
    assert np.mean((lower <= y[3]) & (y[3] <= upper)) > 0.9


def test_default_intervals_allow_for_the_bias_of_rho():
    noise = np.random.default_rng(1).normal(size=(600, 60)) @ linalg.cholesky(0.7**LAGS)
    batch = jf.fit_batch(f"{FORM} + c", X, MEAN + 0.3 * noise, p0=[10, 0.4, 0], correlation="ar1")
    lower, upper = batch.confint()["c"]
    assert 0.92 < np.mean((lower < 0) & (upper > 0)) < 0.98
    assert batch[0].confint().loc["c", "upper"] == approx(upper[0])


def test_a_limit_is_reached_as_float32_rounds_it():
    y = np.maximum(CASES["censored"][0][0], 1.1)
    assert jf.fit(FORM, X, y.astype("f4"), censored=(1.1, None)).n_censored == (y == 1.1).sum()


def test_aic_ranks_the_new_noise_with_the_rest():
    ranking = jf.compare_models([FORM], X, CASES["combined"][0][0], noise=["constant", "combined"])
    assert list(ranking.best.noise_params) == ["additive", "relative"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"censored": (20, None)}, "Every value"),
        ({"censored": (3, 2)}, "below the upper"),
        ({"censored": 0.5}, r"\(lower, upper\)"),
        ({"censored": (np.ones(7), None)}, "lower limit has length 7"),
        ({"censored": (1, None), "loss": "huber"}, "robust loss"),
        ({"censored": (1, None), "correlation": "ar1"}, "censored row"),
        ({"censored": (1, None), "sigma": 1, "x_sigma": 1}, "x_sigma"),
        ({"correlation": "ar2"}, "ar1"),
        ({"correlation": "ar1", "loss": "poisson"}, "for counts"),
        ({"correlation": "ar1", "sigma": np.eye(60)}, "covariance matrix"),
        ({"loss": "negative_binomial", "sigma": 1}, "Negative Binomial"),
    ],
)
def test_what_makes_no_sense_is_refused(options, words):
    with pytest.raises(jf.InputError, match=words):
        jf.fit(FORM, X, MEAN, **options)


def test_a_wholly_censored_curve_of_a_batch_is_marked():
    with pytest.warns(jf.FitWarning):
        batch = jf.fit_batch(FORM, X, [MEAN + NORMAL[0], 0 * X], censored=(1, None))
    assert list(batch.status) == ["converged", "too_few_points"]


def test_each_doubt_names_its_remedy():
    assert 'correlation="ar1"' in jf.fit(FORM, X, CASES["ar1"][0][0]).message
    assert 'noise="combined"' in jf.fit(FORM, X, CASES["combined"][0][0]).message
    assert 'loss="negative_binomial"' in jf.fit(FORM, X, COUNTS[0], loss="poisson").message


def test_a_plot_marks_censored_values():
    y, options = CASES["censored"]
    lines = jf.fit(FORM, X, y[0], **options).plot().lines
    marked = {line.get_marker(): line.get_ydata() for line in lines}
    assert list(marked["v"]) == [1.5] * (y[0] <= 1.5).sum() and set(marked["^"]) == {8}


def test_a_robust_scale_follows_uneven_noise():
    x, model = np.linspace(-20, 20, 201), "a*exp(-x**2/(2*s**2)) + c"
    y = np.random.default_rng(0).poisson(1000 * np.exp(-(x**2) / 2) + 2, (100, 201)) * 1.0
    clean = jf.fit_batch(model, x, y, p0=[900, 1.1, 2]).params["a"]
    y[:, [30, 99]] += 500
    robust = jf.fit_batch(model, x, y, loss="cauchy", p0=[900, 1.1, 2])
    assert robust.params["a"].std() < 1.25 * clean.std()
    assert robust.params["a"].mean() == approx(1000, abs=4) and "uneven_noise" in robust[0].flags


def test_a_robust_scale_takes_no_run_of_outliers_for_noise():
    y = MEAN + 0.05 * NORMAL[0] + 3 * (X > 8.5)
    found = jf.fit(FORM, X, y, loss="cauchy")
    scale = 2.385 * np.median(np.sort(abs(found.residuals))[1:]) / 0.6745
    assert found.params == approx(jf.fit(FORM, X, y, loss="cauchy", f_scale=scale).params, 1e-5)


def test_format_3_opens():
    y = np.clip(MEAN + np.hypot(0.2, 0.1 * MEAN) * NORMAL[0], 1, 9)[::3]
    result = jf.fit(FORM, X[::3], y, censored=(1, 9), noise="combined", log=["k"])
    loaded = jf.load(Path(__file__).parent / "fixtures/format_3.json")
    assert everything(loaded) == approx(everything(result), rel=1e-3)
    assert loaded.stderr == approx(result.stderr, rel=1e-3) and loaded.aic == approx(result.aic)
    assert loaded.n_censored == result.n_censored > 0
