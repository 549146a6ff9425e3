import jax.numpy as jnp
import lmfit
import numpy as np
import pytest
import statsmodels.api as sm
from helpers import DECAY, decay, noisy, peak, quietly, values
from iminuit import Minuit
from pytest import approx
from scipy import optimize, stats

import jaxfit as jf

X, Y = noisy(decay, [3, 0.5, 1])
CLUSTERS = np.arange(40) % 8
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
    known = jf.fit("linear", x, y, sigma=0.05, absolute_sigma=True)
    gap = (known.confint(0.9, "bootstrap") - known.confint(0.9)).to_numpy()
    assert gap / values(known.stderr)[:, None] == approx(0, abs=0.15)


def test_the_bootstrap_covers_where_wald_is_misled_by_uneven_noise():
    x = np.geomspace(1, 100, 40)
    y = 2 * x**1.5 * np.random.default_rng(0).normal(1, 0.15, (300, 40))
    batch = jf.fit_batch("power_law", x, y, p0=[2, 1.5])
    wald, drawn = (batch.confint(method=m, n_samples=199)["b"] for m in ("wald", "bootstrap"))
    assert np.mean((wald.lower < 1.5) & (wald.upper > 1.5)) < 0.7
    assert np.mean((drawn.lower < 1.5) & (drawn.upper > 1.5)) == approx(0.94, abs=0.04)
    assert np.mean(["noise is uneven" in str(batch[i]) for i in range(50)]) > 0.9
    assert "uneven" not in str(jf.fit("power_law", x, y[0], noise="relative"))


LONG = np.linspace(0, 10, 400)
MEAN, NOISE = decay(LONG, 3, 0.5, 1), np.random.default_rng(0).normal(size=(2, 400))
CORRELATION = 0.5 ** abs(np.subtract.outer(*[np.arange(400)] * 2))


def two_outputs(x, a, k, c):
    return np.stack([decay(x, a, k, c), decay(x, c, k, a)], -1)


def in_a_tree(x, p):
    return decay(x, p["a"], p["k"], p["c"])


FEATURES = {
    "plain": {},
    "known": {"sigma": 0.05, "absolute_sigma": True},
    "huber": {"loss": "huber", "y": MEAN + 0.05 * NOISE[0] / np.maximum(abs(NOISE[1]), 0.1) ** 0.5},
    "own loss": {"loss": lambda r: jnp.log(jnp.cosh(r)), "f_scale": 0.1},
    "poisson": {"loss": "poisson", "y": np.random.default_rng(0).poisson(10 * MEAN)},
    "binomial": {
        "model": "(a*exp(-k*x) + c)/5",
        "y": np.random.default_rng(0).binomial(40, MEAN / 5),
        "loss": "binomial",
        "trials": 40,
    },
    **{
        noise: {"noise": noise, "y": MEAN * (1 + 0.05 * NOISE[0])}
        for noise in ("lognormal", "relative", "power")
    },
    "tied": {"tied": {"c": "a*k/1.5"}, "p0": None},
    "priors": {"priors": {"k": (0.5, 0.004), "a/c": (3, 0.02)}},
    "pytree": {"model": in_a_tree, "p0": {"p": {"a": 3.0, "k": 0.5, "c": 1.0}}},
    "complex": {"model": "a*exp(-k*x) + 1j*c", "y": MEAN - 1 + 1j + 0.05 * ([1, 1j] @ NOISE)},
    "outputs": {"model": two_outputs, "y": two_outputs(LONG, 3, 0.5, 1) + 0.05 * NOISE.T},
    "masked": {
        "y": np.ma.array(np.where(NOISE[1] > 1, 99, MEAN + NOISE[0] / 20), mask=NOISE[1] > 1)
    },
    "x_sigma": {"x": LONG + 0.05 * NOISE[1], "sigma": 0.05, "x_sigma": 0.05},
    "covariance": {
        "y": MEAN + np.linalg.cholesky(CORRELATION) @ NOISE[0] / 20,
        "sigma": CORRELATION,
    },
    "optax": {"solver": "lbfgs"},
}


@pytest.mark.parametrize("feature", FEATURES)
def test_with_many_points_every_method_agrees_with_wald(feature, tmp_path):
    given = {"model": DECAY, "x": LONG, "y": MEAN + 0.05 * NOISE[0], "p0": [3, 0.5, 1]}
    given |= FEATURES[feature]
    result = jf.fit(**given)
    table = result.table()
    wald, errors = table[["lower", "upper"]].to_numpy(), table[["stderr"]].to_numpy()
    profile, drawn = result.confint(method="profile"), result.confint(method="bootstrap")
    assert (profile.to_numpy() - wald) / errors == approx(0, abs=0.15)
    assert (drawn.to_numpy() - wald) / errors == approx(0, abs=0.45)
    assert result.with_robust_errors().table()[["stderr"]].to_numpy() == approx(errors, rel=0.2)

    lower, upper = result.band(
        given["x"], "prediction", 0.8, **{"covariance": {"sigma": 1}}.get(feature, {})
    )
    y = given["y"] / given.get("trials", 1)
    assert np.mean((lower.real <= y.real) & (y.real <= upper.real)) == approx(0.8, abs=0.08)
    for note in "uneven", "patterned", "too small":
        assert note not in str(result)

    if feature != "own loss":
        result.save(tmp_path / "fit.json")
        model = given["model"] if callable(given["model"]) else None
        loaded = jf.load(tmp_path / "fit.json", model)
        assert loaded.confint(method="profile").to_numpy() == approx(profile.to_numpy())
        assert loaded.confint(method="bootstrap").to_numpy() == approx(drawn.to_numpy(), rel=1e-5)


def test_profiles_match_lmfit_and_minuit():
    x, y = noisy(decay, [3, 0.5, 1], 15, 0.2)
    result = jf.fit(DECAY, x, y)
    theirs = lmfit.Model(decay).fit(y, x=x, **result.params).conf_interval(sigmas=[0.95])
    limits = np.array([[row[0][1], row[2][1]] for row in theirs.values()])
    assert result.confint(method="profile").to_numpy() == approx(limits, rel=1e-3)

    counts = np.random.default_rng(0).poisson(decay(x, 20, 0.5, 2))
    result = jf.fit(DECAY, x, counts, loss="poisson", priors={"c": (2, 0.5)})

    def cost(a, k, c):
        return ((c - 2) / 0.5) ** 2 - 2 * stats.poisson.logpmf(counts, decay(x, a, k, c)).sum()

    minos = Minuit(cost, **result.params).migrad().minos(cl=0.95)
    limits = [minos.values[n] + np.array([e.lower, e.upper]) for n, e in minos.merrors.items()]
    assert result.confint(method="profile").to_numpy() == approx(np.array(limits), rel=3e-3)


def test_a_tied_parameter_has_the_profile_that_it_would_have_if_free():
    x, y = noisy(decay, [3, 0.5, 1], 15, 0.3)
    free = jf.fit(DECAY, x, y).confint(method="profile")
    tied = jf.fit(DECAY, x, y, tied={"k": "rate/a"}, p0={"a": 3, "rate": 1.5, "c": 1})
    assert tied.confint(method="profile").loc[free.index].to_numpy() == approx(free, rel=1e-4)
    gap = jf.fit(DECAY, x, y, tied={"c": "gap + 0.2"}, bounds={"gap": (0, None)})
    assert list(gap.confint(method="profile").loc["c"]) == approx([0.2, free.loc["c", "upper"]])


def test_a_profile_holds_every_valley_below_its_threshold():
    """A step at the dose 1e-7 fits well enough, though it is far from the optimum."""
    doses = np.repeat([0, *np.geomspace(1e-9, 1e-5, 7)], 2)
    y = [
        98.2,
        100.4,
        96.5,
        106.6,
        93.4,
        98.8,
        95.1,
        92.8,
        40.1,
        39.8,
        6.4,
        -0.9,
        3.5,
        -7.4,
        -2.8,
        0,
    ]
    limits = jf.fit("hill", doses, y).confint(method="profile")
    assert limits.lower["n"] == -np.inf and limits.upper["ec50"] * 1e7 == approx(1, rel=2e-3)


@pytest.mark.parametrize("bounds", [None, {"c": (0, None)}])
def test_an_empty_background_has_an_honest_upper_limit(bounds):
    x = np.linspace(0, 10, 100)
    y = np.random.default_rng(0).poisson(peak(x, 30, 5, 0.5, 0))
    options = {"p0": [20, 4.8, 0.7, 1], "bounds": bounds, "loss": "poisson"}
    result = jf.fit(peak, x, y, **options)

    def least(c):
        def cost(theta):
            return -2 * stats.poisson.logpmf(y, peak(x, *theta, c)).sum()

        return optimize.minimize(cost, [30, 5, 0.5], method="Nelder-Mead", tol=1e-6).fun

    limit = result.confint(method="profile").loc["c", "upper"]
    assert least(limit) - least(0) == approx(stats.chi2.ppf(0.95, 1), rel=1e-3)
    others = result.confint(), result.confint(method="bootstrap", n_samples=100)
    for table in *others, result.with_robust_errors().confint():
        assert limit / 1.5 < table.loc["c", "upper"] < 3 * limit
    assert jf.fit_batch(peak, x, y[None], **options).stderr["c"][0] == approx(result.stderr["c"])
    assert np.min([result.band(x), result.band(x, "prediction")]) == 0


def test_a_profile_follows_a_mean_that_touches_zero():
    x = np.linspace(0, 10, 30)
    y = np.random.default_rng(1).poisson(np.maximum(9 - x, 0))
    limits = jf.fit("a*x + b", x, y, loss="poisson").confint(method="profile")

    def least(line):
        """Over the line's height at x = 10, which can't be negative."""
        found = optimize.minimize_scalar(
            lambda end: -2 * stats.poisson.logpmf(y, line(end)).sum(), bounds=(0, 5)
        )
        return found.fun

    best = least(lambda end: end + (y.mean() - end) * (2 - x / 5))
    rises = [least(lambda end, a=a: end + a * (x - 10)) - best for a in limits.loc["a"]]
    rises += [least(lambda end, b=b: b + (end - b) * x / 10) - best for b in limits.loc["b"]]
    assert rises == approx([stats.chi2.ppf(0.95, 1)] * 4, rel=1e-3)


def test_bands_of_probabilities_stay_in_range_and_follow_the_trials():
    x, trials = np.linspace(-4, 4, 9), np.arange(5, 14)
    y = np.random.default_rng(0).binomial(trials, stats.logistic.cdf(1.5 * x))
    result = jf.fit("1/(1 + exp(-k*(x - m)))", x, y, loss="binomial", trials=trials)
    assert np.ptp(result.band(x)) == 1
    assert set(np.ravel(result.band(x, "prediction", trials=2))) == {0, 0.5, 1}
    with pytest.raises(jf.InputError, match="trials="):
        result.band(x, "prediction")


def test_lognormal_bands_are_those_of_a_line_through_the_logarithms():
    result = jf.fit("a*exp(-k*x)", X, Y, noise="lognormal")
    line = sm.OLS(np.log(Y), np.vander(X, 2)).fit().get_prediction()
    for kind in "confidence", "prediction":
        assert (
            approx(line.conf_int(kind == "prediction"))
            == np.log(result.band(X, kind, method="wald")).T
        )


@pytest.mark.parametrize(("loss", "scale"), [("cauchy", 0.1), ("huber", 0.02), ("arctan", 0.3)])
def test_a_scale_far_below_the_noise_has_no_small_errors(loss, scale):
    x, y = noisy(decay, [30, 0.5, 10], 30, 1, curves=(500,))
    with quietly():
        batch = jf.fit_batch(DECAY, x, y, p0=[30, 0.5, 10], loss=loss, f_scale=scale)
    assert np.mean(abs(batch.params["k"] - 0.5) < 2.05 * batch.stderr["k"]) > 0.9
    one = batch[int(batch.success.argmax())]
    assert "f_scale is far below the noise" in str(one)
    assert one.stderr["k"] == approx(batch.stderr["k"][batch.success.argmax()])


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


def test_sandwich_errors_match_statsmodels():
    result, reference = (
        jf.fit("quadratic", X, Y, sigma=1 + X),
        sm.WLS(Y, np.vander(X, 3), (1 + X) ** -2),
    )
    for kind in "HC0", "HC1", "HC2", "HC3":
        assert result.with_robust_errors(kind).cov == approx(
            reference.fit(cov_type=kind).cov_params()
        )
    clustered = reference.fit(cov_type="cluster", cov_kwds={"groups": CLUSTERS}, use_t=True)
    assert result.with_robust_errors(cluster=CLUSTERS).confint().to_numpy() == approx(
        clustered.conf_int()
    )


def test_clusters_follow_the_kind_and_need_labels_only_where_rows_count():
    result, design = jf.fit("quadratic", X, Y), np.vander(X, 3)
    left_out = [np.linalg.lstsq(design[c != CLUSTERS], Y[c != CLUSTERS])[0] for c in range(8)]
    jackknife = np.linalg.norm(left_out - values(result.params), axis=0)
    assert values(result.with_robust_errors("hc3", cluster=CLUSTERS).stderr) == approx(jackknife)

    labels = np.where(X > 0, CLUSTERS, np.nan)
    with pytest.raises(jf.InputError, match="labels are missing"):
        result.with_robust_errors(cluster=labels)
    masked, cut = jf.fit("linear", X, np.ma.array(Y, mask=X == 0)), jf.fit("linear", X[1:], Y[1:])
    wanted = cut.with_robust_errors(cluster=labels[1:]).cov
    assert masked.with_robust_errors(cluster=labels).cov == approx(wanted)


def test_invert_takes_one_of_several_outputs():
    result = jf.fit(two_outputs, X, two_outputs(X, 3, 0.5, 1) + Y[:, None] / 99, p0=[3, 0.5, 1])
    found = result.invert(3.5, output=1)
    assert result.predict(found.value)[1] == approx(3.5)
    assert result.band(found.upper)[1][1] == approx(3.5)
    with pytest.raises(jf.InputError, match="output="):
        result.invert(3.5)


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
