"""Default intervals under noise that is not as declared."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from pytest import approx
from scipy import signal, stats

import jaxfit as jf

DECAY, TRUTH = "a*exp(-k*x) + c", {"a": 30, "k": 0.5, "c": 10}
X = np.linspace(0, 10, 200)
MEAN = 30 * np.exp(-X / 2) + 10


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def autoregressive(rho, *shape, seed=0):
    steps = normal(*shape[:-1], shape[-1] + 100, seed=seed)
    return signal.lfilter([1], [1, -rho], steps)[..., 100:] * np.sqrt(1 - rho**2)


def draw(kind, *shape):
    if kind == "overdispersed":
        counts = np.random.default_rng(0).negative_binomial(MEAN / 3, 1 / 4, (*shape, len(X)))
        return counts, {"loss": "poisson"}
    if kind == "uneven":
        return MEAN + MEAN**2 / 500 * normal(*shape, len(X)), {}
    return MEAN + autoregressive(0.7, *shape, len(X)), {}


def holds(limits, truth):
    return np.mean((limits.lower < truth) & (truth < limits.upper))


KINDS = ["uneven", "correlated", "overdispersed"]


@pytest.mark.parametrize("kind", KINDS)
def test_default_intervals_cover_where_walds_do_not(kind):
    y, options = draw(kind, 400)
    batch = jf.fit_batch(DECAY, X, y, p0=TRUTH, **options)
    auto, wald = batch.confint(), batch.confint(method="wald")
    assert all(holds(auto[name], true) > 0.9 for name, true in TRUTH.items())
    assert holds(auto["a"], 30) < 0.99 and holds(wald["a"], 30) < 0.75
    assert all((auto[name].lower <= wald[name].lower).all() for name in TRUTH)
    half_life = batch.derive("log(2)/k")
    assert holds(half_life, 2 * np.log(2)) > 0.9
    assert half_life.stderr == approx(batch.derive("log(2)/k", method="wald").stderr)


@pytest.mark.parametrize("kind", KINDS)
def test_one_fit_a_batch_a_group_and_a_saved_fit_are_widened_alike(kind, tmp_path):
    y, options = draw(kind, 3)
    order = np.random.default_rng(0).permutation(len(X))
    one = jf.fit(DECAY, X[order], y[0, order], p0=TRUTH, **options)
    batch = jf.fit_batch(DECAY, X, y, p0=TRUTH, **options)
    by = np.repeat([0, 1, 2], len(X))[:-7]
    groups = jf.fit_groups(DECAY, np.tile(X, 3)[:-7], y.ravel()[:-7], by=by, p0=TRUTH, **options)
    one.save(tmp_path / "fit.json")
    expected = approx(one.confint().lower.to_numpy(), rel=1e-4)
    assert [each.lower[0] for each in batch.confint().values()] == expected
    assert groups.confint().lower[:3].to_numpy() == expected
    assert jf.load(tmp_path / "fit.json").table().lower.to_numpy() == expected
    assert "widened" in str(one) and one.table().stderr.to_numpy() == approx([*one.stderr.values()])


@pytest.mark.parametrize("kind", KINDS)
def test_shared_intervals_match_the_scatter_of_their_estimates(kind):
    y, options = draw(kind, 24, 4)
    fits = [jf.fit_batch(DECAY, X, each, p0=TRUTH, shared="k", **options) for each in y]
    rows = [fit.shared.loc["k"] for fit in fits]
    width = np.median([row.upper - row.lower for row in rows]) / (2 * 1.96)
    assert width == approx(np.std([row.value for row in rows]), rel=0.4)
    assert np.mean([holds(fit.confint()["a"], 30) for fit in fits]) > 0.88
    assert fits[0].confint()["k"].lower == approx(rows[0].lower)
    assert fits[0][1].confint().lower["a"] == approx(fits[0].confint()["a"].lower[1])


def test_uneven_errors_are_hc3s():
    y = 1 + X + (0.1 + X**2) * normal(len(X))
    result, reference = jf.fit("linear", X, y), sm.OLS(y, np.vander(X, 2)).fit(cov_type="HC3")
    half = (result.confint().upper - result.table().value)["a"]
    assert 1.96 < half / reference.bse[0] < 2.25


def test_correlated_errors_are_those_of_the_true_process():
    x = np.linspace(0, 1, 20_000)
    result = jf.fit("linear", x, x + autoregressive(0.6, len(x)))
    auto, wald = (np.ptp(result.confint(method=m).to_numpy(), 1) for m in ("auto", "wald"))
    assert auto / wald == approx(np.sqrt(1.6 / 0.4), rel=0.15)


def test_drift_under_white_noise_widens_more_than_its_lag_one_correlation_would():
    y = MEAN + autoregressive(0.9, 400, len(X)) + normal(400, len(X), seed=1)
    assert holds(jf.fit_batch(DECAY, X, y, p0=TRUTH).confint()["c"], 10) > 0.8


def test_a_fit_in_no_doubt_keeps_walds_intervals():
    result = jf.fit(DECAY, X, MEAN + normal(len(X)))
    assert not result.flags and result.confint().equals(result.confint(method="wald"))
    assert result.band(2.0, "prediction") == result.band(2.0, "prediction", method="wald")


@pytest.mark.parametrize("kind", KINDS)
def test_bands_and_inverses_are_widened(kind):
    (y, new), options = draw(kind, 2)
    result = jf.fit(DECAY, X, y, p0=TRUTH, **options)
    auto, wald = (np.subtract(*result.band(0.2, method=m)) for m in ("auto", "wald"))
    assert auto / wald > 1.4
    auto, wald = (result.invert(35, method=m) for m in ("auto", "wald"))
    assert auto.lower < wald.lower and auto.upper > wald.upper and auto.stderr == wald.stderr
    lower, upper = result.band(X, "prediction")
    assert np.mean(((lower <= new) & (new <= upper))[:40]) > 0.8
    with pytest.raises(jf.InputError, match="auto"):
        result.band(1.0, method="profile")


@pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")
def test_pure_noise_has_no_significant_peak():
    model = jf.models.gaussian + jf.models.constant
    batch = jf.fit_batch(model, X[::2], normal(100, 100))
    empty, limits = batch.flagged("no_signal") & batch.success, batch.confint()
    assert empty.sum() > 40 and (limits["a"].lower[empty] * limits["a"].upper[empty] <= 0).all()
    assert np.isinf(limits["mu"].upper[empty]).all()


@pytest.mark.parametrize("shared", [None, "c"])
def test_a_robust_profile_takes_a_prior_at_its_word(shared):
    options = {"priors": {"k": (0.5, 1e-4)}, "loss": "cauchy", "f_scale": 1, "shared": shared}
    batch = jf.fit_batch(DECAY, X[::5], MEAN[::5] + normal(2, 40), **options)
    limits = batch.confint(method="profile")["k"]
    assert limits.upper - limits.lower == approx(2 * 2.0 * 1e-4, rel=0.03)


def test_an_estimated_variance_is_integrated_out():
    y = 2 + normal(8)
    result = jf.fit("a + 0*x", X[:8], y)
    posterior = stats.t(7, y.mean(), stats.sem(y)).logpdf
    fall = result.log_likelihood({"a": 2.0}) - result.log_likelihood({"a": 4.0})
    assert fall == approx(posterior(2) - posterior(4))


def test_float32_is_refused_where_it_would_round():
    result = jf.fit("gaussian", 6e6 + X, np.exp(-((X - 5) ** 2)) + 0.02 * normal(len(X)))
    with pytest.raises(jf.InputError, match="jax_enable_x64"):
        jax.jit(result.log_likelihood)(result.params)


def test_aic_with_errors_in_x_is_that_of_y():
    y = 1 + 2 * X + normal(len(X))
    result = jf.fit("linear", X, y, sigma=0.6, x_sigma=0.4, absolute_sigma=True)
    deviation = np.hypot(0.6, 0.4 * result.params["a"])
    assert result.aic == approx(4 - 2 * stats.norm.logpdf(y, result.predict(X), deviation).sum())


def test_an_unknown_off_the_curve_spoils_no_other():
    x = np.repeat(np.geomspace(0.05, 12.5, 8), 2)
    result = jf.fit("hill", x, 2.4 / (1 + 4.5 / x) + 0.02 * normal(16))
    with pytest.warns(jf.FitWarning, match="2 of 4") as caught:
        found = result.invert([0.5, 9, np.nan, -9])
    assert len(caught) == 1 and np.isnan(found.value).tolist() == [False, True, True, True]
    assert found.value[0] == result.invert(0.5).value
    assert result.invert(0.04, kind="prediction").lower >= 0


def test_a_sound_fit_from_p0_is_not_swapped_for_a_failure():
    x = np.linspace(0, 20, 300)
    y = np.exp(-((x - 12) ** 2) / 0.18) + 3 / (1 + 2 * x) + 0.5 + 0.02 * normal(300)
    result = jf.fit(jf.models.gaussian + jf.models.constant, x, y, p0=[1, 12, 0.3, 0.5])
    assert result.success and result.params["mu"] == approx(12, abs=0.05)


@pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")
def test_a_runaway_is_named_however_far_it_has_run():
    x = np.repeat(10.0 ** np.arange(-4, 6), 3)
    batch = jf.fit_batch("hill", x, 900 - 70 * x**0.2 + 60 * normal(12, 30))
    far = batch.params["ec50"] > 1e15
    assert far.any() and set(batch.status[far]) == {"no_finite_optimum"}


@pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")
def test_a_start_that_strays_is_not_told_that_there_is_no_optimum():
    x = np.arange(0, 330, 10.0)
    y = 0.375 + 1.94 * np.exp(-0.0129 * x) - 1.46 * np.exp(-0.0221 * x) + 1e-3 * normal(33)
    starts = dict(
        zip("abcde", np.exp(normal(5, 30)) * [[50], [150], [-100], [1], [2]], strict=True)
    )
    model = "a + b*exp(-x*d) + c*exp(-x*e)"
    batch = jf.fit_batch(model, x, np.tile(y, (30, 1)), p0=starts, search=False)
    assert not batch.success.all() and "no_finite_optimum" not in batch.status
