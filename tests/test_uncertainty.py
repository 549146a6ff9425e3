import numpy as np
import pytest
from helpers import DECAY, decay, noisy, peak, quietly, values
from pytest import approx
from scipy import stats

import jaxfit as jf

X, Y = noisy(decay, [3, 0.5, 1])
SIGMA = np.linspace(0.02, 0.1, 15)


@pytest.mark.parametrize(
    ("model", "truth", "noise"),
    [
        ("quadratic", [0.1, 1, 2], "even"),
        ("quadratic", [0.1, 1, 2], "weighted"),
        (DECAY, [3, 0.5, 1], "even"),
        (DECAY, [3, 0.5, 1], "weighted"),
        (DECAY, [300, 0.5, 40], "poisson"),
    ],
)
def test_intervals_and_bands_cover_95_percent(model, truth, noise):
    random, x = np.random.default_rng(0), np.linspace(0, 10, 15)
    mean, sigma = jf.models.as_model(model)(x, *truth), SIGMA if noise == "weighted" else 0.05
    options = {"even": {}, "weighted": {"sigma": 7 * SIGMA}, "poisson": {"loss": "poisson"}}[noise]
    new_sigma = 7 * SIGMA[3] if noise == "weighted" else None
    hits = []
    for _ in range(2000):
        y, new = (
            random.poisson(mean, (2, 15))
            if noise == "poisson"
            else random.normal(mean, sigma, (2, 15))
        )
        result = jf.fit(model, x, y, p0=truth, **options)
        ends = [
            *result.confint().to_numpy(),
            result.band(x[3]),
            result.band(x[3], "prediction", sigma=new_sigma),
        ]
        hits.append(
            [
                low <= true <= high
                for (low, high), true in zip(ends, [*truth, mean[3], new[3]], strict=True)
            ]
        )
    assert np.mean(hits, 0) == approx(0.95, abs=0.02)


def test_robust_errors_cover_95_percent():
    x, y = noisy(decay, [3, 0.5, 1], 60, curves=(2000,))
    y += (np.random.default_rng(1).random(y.shape) < 0.05) * np.random.default_rng(2).normal(
        0, 2, y.shape
    )
    batch = jf.fit_batch(DECAY, x, y, p0=[3, 0.5, 1], loss="huber")
    assert np.mean(abs(batch.params["c"] - 1) < 2 * batch.stderr["c"]) == approx(0.95, abs=0.02)


def test_on_a_linear_model_all_intervals_agree():
    x, y = noisy(lambda x: 2 * x, [], 30)
    result, line = jf.fit("linear", x, y), stats.linregress(x, y)
    wald = result.confint(0.9)
    assert list(wald.loc["a"]) == approx(stats.t.interval(0.9, 28, line.slope, line.stderr))
    assert result.confint(0.9, "profile").to_numpy() == approx(wald.to_numpy(), rel=1e-5)
    errors = values(result.stderr)[:, None]
    assert (result.confint(0.9, "bootstrap") - wald).to_numpy() / errors == approx(0, abs=0.15)


@pytest.mark.parametrize(
    "options", [{}, {"loss": "poisson"}, {"sigma": 2, "absolute_sigma": True}, {"loss": "huber"}]
)
def test_the_bootstrap_is_seeded_and_near_the_profile(options):
    result = jf.fit(DECAY, X, np.random.default_rng(0).poisson(decay(X, 90, 0.5, 60)), **options)
    first = result.confint(method="bootstrap", n_samples=1000)
    assert first.equals(result.confint(method="bootstrap", n_samples=1000))
    gap = (first - result.confint(method="profile")).to_numpy() / values(result.stderr)[:, None]
    assert gap == approx(0, abs=0.6)


def test_a_profile_can_be_open_or_stop_at_a_bound():
    x, y = noisy(lambda x: 10 * x / (100 + x), [], 12, 0.03, seed=1)
    assert jf.fit("v*x/(k + x)", x, y).confint(method="profile").loc["k", "upper"] == np.inf
    assert (
        jf.fit(DECAY, X, Y, bounds={"c": (0.999, None)}).confint(method="profile").loc["c", "lower"]
        == 0.999
    )


def test_bands_keep_their_digits_far_from_the_origin():
    near, far = jf.fit("linear", X, Y), jf.fit("linear", X + 1.7e9, Y)
    assert np.ptp(far.band(1.7e9 + 5)) == approx(np.ptp(near.band(5.0)), rel=1e-5)


def test_a_weighted_prediction_band_needs_sigma():
    with pytest.raises(jf.InputError, match="sigma= of the new points"):
        jf.fit(DECAY, X, Y, sigma=1 + X).band(1.0, "prediction")


def test_invert_with_no_root_or_several():
    result = jf.fit(peak, *noisy(peak, [3, 5, 1, 1]))
    with pytest.raises(jf.InputError, match="no root"):
        result.invert(9)
    with pytest.raises(jf.InputError, match=r"several roots.*3\.8.*6\.1"):
        result.invert(2.5)
    assert result.predict(result.invert([2, 2.5], within=(5, 10)).value) == approx([2, 2.5])
    beyond = jf.fit("linear", X, 2 * X + Y / 99).invert(50)
    assert beyond.extrapolated and beyond.value == approx(25, rel=0.01)
    with pytest.raises(jf.InputError, match="no root"):
        jf.fit("a/(x - m)", X, 1 / (X - 5.05)).invert(0)


def test_derive_uses_the_delta_method():
    result = jf.fit(DECAY, X, Y)
    a, k, _ = result.params.values()
    gradient = np.array([1 / k, -a / k**2, 0])
    for quantity in (
        "a/k",
        lambda a, k: a / k,
        lambda p: np.exp(np.log(p["a"] / p["k"])),
        lambda k, a: float(a / k),
    ):
        assert result.derive(quantity)[:2] == approx(
            (a / k, np.sqrt(gradient @ result.cov @ gradient))
        )
    with pytest.raises(jf.InputError, match="Unknown parameter 'z'"):
        result.derive("a/z")


def test_sandwich_errors_match_the_textbook_formula():
    result, design = jf.fit("quadratic", X, Y), np.vander(X, 3)
    solver = np.linalg.pinv(design)
    scaled = result.residuals / (1 - np.diag(design @ solver))
    assert result.with_robust_errors("hc3").cov == approx(solver * scaled**2 @ solver.T)


@pytest.mark.parametrize("level", [0, 1, 95, "high"])
def test_a_bad_level_is_refused(level):
    result = jf.fit(DECAY, X, Y)
    for call in (
        lambda: result.confint(level),
        lambda: result.band(1, level=level),
        lambda: result.invert(2, level),
    ):
        with pytest.raises(jf.InputError, match="level must lie between 0 and 1"):
            call()


def test_criteria_use_the_full_likelihood():
    sigma = 0.02 + X / 100
    known = jf.fit(DECAY, X, Y, sigma=sigma, absolute_sigma=True)
    assert known.aic == approx(6 - 2 * stats.norm.logpdf(Y, known.fitted, sigma).sum())
    counts = np.round(20 * Y)
    poisson = jf.fit(DECAY, X, counts, loss="poisson")
    assert poisson.bic == approx(
        3 * np.log(40) - 2 * stats.poisson.logpmf(counts, poisson.fitted).sum()
    )


def test_compare_models():
    ranking = jf.compare_models(
        ["linear", "quadratic", "logarithmic", decay, "a*x +"], X, Y, folds=40
    )
    table = ranking.table
    assert table.index[0] == "decay" and table["weight"].sum() == approx(1)
    assert (
        "row 0" in table.loc["logarithmic", "message"]
        and list(table["success"][-2:]) == [False] * 2
    )
    leverage = np.diag(np.vander(X, 2) @ np.linalg.pinv(np.vander(X, 2)))
    assert table.loc["linear", "cv_rmse"] == approx(
        np.sqrt(np.mean((ranking["linear"].residuals / (1 - leverage)) ** 2))
    )
    quadratic = ranking["quadratic"]
    t = quadratic.params["a"] / quadratic.stderr["a"]
    assert ranking.f_test("quadratic", "linear")[:2] == approx((t**2, 2 * stats.t.sf(abs(t), 37)))
    with pytest.raises(jf.InputError, match="not nested"):
        jf.compare_models(["exponential", "quadratic"], X, Y).f_test("exponential", "quadratic")


def test_compare_models_chooses_candidates_and_admits_ties():
    assert "gaussian" in jf.compare_models(None, *noisy(peak, [3, 5, 1, 1])).best_label
    assert "can't separate" in str(jf.compare_models([DECAY, "a*exp(-x/t) + c"], X, Y))
    with quietly(), pytest.raises(jf.InputError, match="'z'"):
        jf.compare_models(["linear"], X, Y, p0={"z": 1})
