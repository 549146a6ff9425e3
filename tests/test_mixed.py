"""Populations, against closed forms, plain quadrature and R's nlme."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from scipy.integrate import solve_ivp

import jaxfit as jf

DECAY = "a*exp(-k*x)"
ORAL = "100*ka/(v*ka - cl)*(exp(-cl/v*x) - exp(-ka*x))"


def decays(groups=10, rows=8, spread=0.3, noise=0.1, seed=0):
    """With a spread in log k alone. `f` is the curve."""
    random = np.random.default_rng(seed)
    g = np.repeat(np.arange(groups), rows)
    x = np.concatenate([np.sort(random.uniform(0, 5, n)) for n in np.broadcast_to(rows, groups)])
    f = 5 * np.exp(-0.5 * np.exp(random.normal(0, spread, groups))[g] * x)
    return pd.DataFrame({"g": g, "x": x, "f": f, "y": random.normal(f, noise)})


def fit(table, model=DECAY, **arguments):
    usual = {"random": "k", "log": "k"} if model == DECAY else {}
    return jf.fit_mixed(model, "x", "y", data=table, by="g", **usual | arguments)


def by_trapezoids(table, log_density, a, k, spread, *noise, step=0.025):
    u = np.arange(-8, 8, step)[:, None]
    rows = log_density(
        table["y"].to_numpy(), a * np.exp(-k * np.exp(spread * u) * table["x"].to_numpy()), *noise
    )
    groups = np.add.reduceat(rows, np.flatnonzero(table["g"].diff() != 0), 1)
    return special.logsumexp(groups + stats.norm.logpdf(u), 0, b=step).sum()


def normal(y, f, sigma):
    return stats.norm.logpdf(y, f, sigma)


def autoregressive(y, f, sigma, rho):
    r, is_first = y - f, np.arange(len(y)) % 8 == 0
    later = normal(r, rho * np.roll(r, 1, 1), sigma * np.sqrt(1 - rho**2))
    return np.where(is_first, normal(r, 0, sigma), later)


NOISES = {
    "constant": ({}, lambda f, r: r.normal(f, 0.3), normal),
    "known": (
        {"sigma": 0.3, "absolute_sigma": True},
        lambda f, r: r.normal(f, 0.3),
        lambda y, f: normal(y, f, 0.3),
    ),
    "lognormal": (
        {"noise": "lognormal"},
        lambda f, r: r.lognormal(np.log(f), 0.1),
        lambda y, f, s: normal(np.log(y), np.log(f + 1e-300), s) - np.log(y),
    ),
    "combined": (
        {"noise": "combined"},
        lambda f, r: r.normal(f, np.hypot(0.1, 0.1 * f)),
        lambda y, f, a, b: normal(y, f, np.hypot(a, b * f)),
    ),
    "censored": (
        {"censored": (1, None)},
        lambda f, r: r.normal(f, 0.3).clip(1),
        lambda y, f, s: np.where(y > 1, normal(y, f, s), stats.norm.logcdf(1, f, s)),
    ),
    "ar1": (
        {"correlation": "ar1"},
        lambda f, r: f + np.convolve(r.normal(0, 0.2, 81), [1, 1], "valid"),
        autoregressive,
    ),
    "poisson": ({"loss": "poisson"}, lambda f, r: r.poisson(10 * f), stats.poisson.logpmf),
    "negative_binomial": (
        {"loss": "negative_binomial"},
        lambda f, r: r.negative_binomial(8, 8 / (8 + 20 * f)),
        lambda y, f, t: stats.nbinom.logpmf(y, t, t / (t + f)),
    ),
}


@pytest.mark.parametrize("name", NOISES)
def test_it_is_at_the_maximum_of_the_exact_likelihood_and_has_its_curvature(name):
    arguments, draw, log_density = NOISES[name]
    table = decays()
    table["y"] = draw(table["f"].to_numpy(), np.random.default_rng(1))
    found = fit(table, **arguments)
    best = np.array([*found.params.values(), found.random_sd["k"], *found.noise_params.values()])

    def cost(move):
        return -by_trapezoids(table, log_density, *best * (1 + 1e-3 * move))

    axes = np.eye(len(best))
    gradient = np.array([cost(a) - cost(-a) for a in axes]) / 2
    hessian = [[cost(a + b) - cost(a) - cost(b) + cost(0) for a in axes] for b in axes]
    inverse = np.linalg.inv(hessian)
    assert found.success and found.log_marginal == pytest.approx(-cost(0), abs=0.01)
    assert gradient @ inverse @ gradient < 1e-3
    errors = 1e-3 * (best * np.sqrt(inverse.diagonal()))[:2]
    assert list(found.stderr.values()) == pytest.approx(errors, rel=0.02)
    assert found.aic == pytest.approx(2 * (len(best) - found.log_marginal))


def test_groups_of_one_row_count_beside_long_ones():
    table = decays(60, np.r_[np.ones(50, int), np.arange(2, 11), 300])
    found = fit(table)
    values = *found.params.values(), found.random_sd["k"], found.noise_params["sigma"]
    assert found.log_marginal == pytest.approx(
        by_trapezoids(table, normal, *values, step=0.004), abs=0.02
    )
    assert values == pytest.approx([5, 0.5, 0.3, 0.1], rel=0.2)
    assert found.to_frame()["n_points"].sum() == found.n_points == len(table)


def test_like_groups_of_a_linear_model_get_the_textbook_intervals():
    random, x = np.random.default_rng(0), np.linspace(-1, 1, 5)
    y = random.normal(3, 1, (6, 1)) + 2 * x + random.normal(0, 0.05, (6, 5))
    found = jf.fit_mixed("a + b*x", np.tile(x, 6), y.ravel(), by=np.arange(30) // 5, random="a")
    means, limits = y.mean(1), found.confint()
    assert limits.loc["a"].tolist() == pytest.approx(
        stats.t.interval(0.95, 5, means.mean(), stats.sem(means)), 1e-3
    )
    within = y - means[:, None]
    slope = (within @ x).sum() / (6 * x @ x)
    error = np.sqrt(((within - slope * x) ** 2).sum() / 23 / (6 * x @ x))
    assert (limits.loc["b"] - slope).tolist() == pytest.approx(
        stats.t.interval(0.95, 23, 0, error), 1e-2
    )
    spread = np.sqrt(6 * means.var() / stats.chi2.ppf([0.975, 0.025], 5))
    assert found.spreads().loc["sd(a)", ["lower", "upper"]].tolist() == pytest.approx(spread, 1e-2)
    derived = found.derive("2*a")
    assert derived[1:4] == pytest.approx([2 * found.stderr["a"], *2 * limits.loc["a"]])
    new = stats.t.interval(0.95, 5, means.mean(), means.std(ddof=1) * np.sqrt(1 + 1 / 6))
    assert found.band(0.0, kind="prediction") == pytest.approx(new, abs=0.03)


def test_beyond_three_effects_it_is_at_the_maximum_of_laplaces_approximation():
    random, x = np.random.default_rng(0), np.linspace(0, 8, 12)

    def curve(a, log_k, c, b):
        return a * np.exp(-np.exp(log_k) * x) + c + b * x

    own = random.normal([5, 0, 1, 0.2], [1, 0.3, 0.5, 0.1], (8, 4))
    y = random.normal([curve(*each) for each in own], 0.1)
    found = jf.fit_mixed(
        f"{DECAY} + c + b*x", np.tile(x, 8), y.ravel(), by=np.arange(96) // 12, log="k"
    )

    def laplace(values):
        total, sigma = 0, values[8]
        for rows in y:

            def residuals(u, rows=rows):
                return np.r_[(rows - curve(*values[:4] + values[4:8] * u)) / sigma, u]

            mode = optimize.least_squares(residuals, np.zeros(4), "3-point", xtol=1e-12, ftol=1e-14)
            total -= mode.cost + np.linalg.slogdet(mode.jac.T @ mode.jac)[1] / 2
        return total - y.size * np.log(2 * np.pi * sigma**2) / 2

    best = np.array(
        [*found.params.values(), *found.random_sd.values(), found.noise_params["sigma"]]
    )
    best[1] = np.log(best[1])
    assert "Laplace" in str(found) and found.log_marginal == pytest.approx(laplace(best), abs=1e-3)
    move = 0.002 * np.r_[best[4:8], best[4:]] * random.choice([-1, 1], 9)
    assert abs(laplace(best + move) - laplace(best - move)) < 3e-5


def test_theophylline_needs_no_start_and_leaves_a_mirror_image(shared_data):
    table = pd.read_csv(shared_data / "populations" / "theoph.csv")
    model = "Dose*ke*ka/cl*(exp(-ke*Time) - exp(-ka*Time))/(ka - ke)", ["Dose", "Time"], "conc"
    arguments = {"data": table, "by": "Subject", "random": ["ka", "cl"], "log": ["ke", "ka", "cl"]}
    with pytest.warns(jf.FitWarning, match="another optimum"):
        mirrored = jf.fit_mixed(*model, **arguments, p0=[1.5, 0.1, 0.04])
    for found in (jf.fit_mixed(*model, **arguments), mirrored):
        assert found.log_marginal == pytest.approx(-177.7399, abs=0.01)
        assert np.log(list(found.params.values())) == pytest.approx(
            [-2.459, 0.481, -3.227], abs=2e-3
        )


def test_sparse_drug_levels_end_on_the_branch_as_written():
    random, g = np.random.default_rng(2), np.arange(120) // 3
    ka, cl, v = random.lognormal(np.log([1.2, 3, 30]), [0.4, 0.3, 0.3], (40, 3))[g].T
    x = np.exp(random.uniform(-1, 3, 120))
    y = random.normal(100 * ka / (v * ka - cl) * (np.exp(-cl / v * x) - np.exp(-ka * x)), 0.15)
    found = jf.fit_mixed(ORAL, x, y, by=g, random=["ka", ("cl", "v")], log=["ka", "cl", "v"])
    own = found.to_frame()
    assert found.success and found.params == pytest.approx({"ka": 1.2, "cl": 3, "v": 30}, rel=0.25)
    assert (own["ka"] > own["cl"] / own["v"]).all()
    assert found.random_corr.loc["ka", "v"] == 0 != found.random_corr.loc["cl", "v"]


def test_peaks_that_move_are_all_found_and_with_widths_of_one_sign():
    random, x = np.random.default_rng(1), np.linspace(0, 6, 40)
    centres = random.normal(3, 0.8, 20)
    y = random.normal(3 * np.exp(-((x - centres[:, None]) ** 2) / 0.1), 0.1)
    own = jf.fit_mixed(
        "h*exp(-(x - m)**2/(2*w**2))", np.tile(x, 20), y.ravel(), by=np.arange(800) // 40
    ).to_frame()
    assert np.allclose(own["m"], centres, atol=0.03) and np.allclose(own["w"], 0.05**0.5, 0.1)


def test_an_ode_gives_the_fit_of_its_solution():
    def model(x, a, k):
        return solve_ivp(lambda t, y: -k * y, (0, x[-1]), [a], t_eval=x, rtol=1e-8).y[0]

    table = decays(6, 6)
    found, want = fit(table, model, random="k", log="k"), fit(table)
    assert found.params == pytest.approx(want.params, 1e-3)
    assert found.log_marginal == pytest.approx(want.log_marginal, abs=0.01)


def test_no_spread_and_a_correlation_of_one_are_successes_at_a_bound():
    one = decays(1)
    same = fit(pd.concat([one.assign(g=g) for g in range(5)], ignore_index=True))
    assert same.success and "at_bound" in same.flags and same.random_sd == {"k": 0}
    assert same.params == pytest.approx(jf.fit(DECAY, one["x"], one["y"]).params, 1e-3)
    pair = fit(decays(2).eval("y = y*(1 + g/4)"), random=("a", "k"))
    assert pair.success and "perfectly correlated" in pair.message
    assert abs(pair.random_corr.loc["a", "k"]) == pytest.approx(1)


@pytest.mark.parametrize(
    "table, model, random, words",
    [
        (decays(1), DECAY, "k", "only one group"),
        (decays(40, 1), "a + b*x", "a", "random effects on a from the noise"),
        (decays(), "a*b*exp(-k*x)", "k", "can't determine a, b"),
    ],
)
def test_what_the_data_cant_tell_is_named(table, model, random, words):
    with pytest.warns(jf.FitWarning, match=words):
        assert "unidentifiable" in fit(table, model, random=random).flags


def test_the_verdict_sees_a_fit_cut_short_no_signal_and_uneven_noise():
    table, random = decays(12, 20), np.random.default_rng(0)
    with pytest.warns(jf.FitWarning, match="max_steps"):
        assert fit(table, p0=[1, 3], max_steps=2).status == "not_converged"
    assert "no_signal" in fit(table.assign(y=random.normal(size=240)), "a + b*x").flags
    uneven = fit(table.assign(y=random.normal(table["f"], 0.02 * table["f"] ** 2)))
    widths = [np.ptp(uneven.confint(method=m).to_numpy(), axis=1) for m in ("auto", "wald")]
    assert "uneven_noise" in uneven.flags and not fit(table).flags
    assert (widths[0] >= widths[1]).all() and (widths[0] > widths[1]).any()


def test_bounds_fixed_values_priors_and_covariates_act_on_the_population():
    table = decays(20)
    bound, held = fit(table, bounds={"a": (0, 4.9)}), fit(table, fixed={"a": 4.9})
    assert "At a bound: a" in bound.message and held.stderr["a"] == 0
    assert bound.log_marginal == pytest.approx(held.log_marginal, abs=0.01)
    assert fit(table, priors={"a": (4.9, 1e-5)}).params == pytest.approx(held.params, 1e-3)
    scaled = table.eval("y = y*(1 + g)").assign(s=lambda t: 1 + t["g"])
    each = fit(scaled, sigma="s", fixed={"a": {g: 4.9 * (1 + g) for g in range(20)}})
    assert each.params["k"] == pytest.approx(held.params["k"], 1e-3)
    assert each[3].params["a"] == pytest.approx(19.6)
    table["arm"] = np.where(table["g"] % 2, "B", "A")
    first = fit(table, covariates={"k": "arm"})
    second = fit(table.assign(x=table["x"] / (1 + table["g"] % 2)), covariates={"k": "arm"})
    assert second.params["k_arm_B"] - first.params["k_arm_B"] == pytest.approx(np.log(2), 1e-3)


def test_a_group_is_at_its_conditional_mode():
    table = decays(rows=3, noise=0.4)
    found, rows = fit(table), table[table["g"] == 4]
    (a, k), spread = found.params.values(), found.random_sd["k"]

    def cost(effect):
        curve = a * np.exp(-k * np.exp(effect) * rows["x"])
        return (effect / spread) ** 2 - 2 * normal(
            rows["y"], curve, found.noise_params["sigma"]
        ).sum()

    own = k * np.exp(optimize.minimize_scalar(cost).x)
    assert found[4].params == pytest.approx({"a": a, "k": own}, 1e-3)
    assert found.to_frame().loc[4, "k_stderr"] == pytest.approx(found[4].stderr["k"])
    assert found.predict(2.0, group=4) == pytest.approx(a * np.exp(-2 * own), 1e-3)
    assert found.predict(2.0) == pytest.approx(a * np.exp(-2 * k))
    assert found.shrinkage["k"] == pytest.approx(
        1 - np.log(found.to_frame()["k"]).std(ddof=0) / spread
    )


def test_it_saves_pickles_and_plots(tmp_path):
    table = decays(4).assign(
        day=lambda t: pd.Timestamp("2020-01-01") + pd.to_timedelta(t["g"], "D")
    )
    table.loc[table["g"] == 1, "y"] = np.nan
    found = jf.fit_mixed(
        DECAY, "x", "y", data=table, by=["day", "g"], log="k", nan_policy="omit", censored=(1, None)
    )
    found.save(tmp_path / "population.json")
    key = found.keys[2]
    for copy in (jf.load(tmp_path / "population.json"), pickle.loads(pickle.dumps(found))):
        assert str(copy) == str(found) and copy[key].stderr == found[key].stderr
        assert copy.to_frame().equals(found.to_frame())
        assert np.array_equal(copy.band([1, 2], "prediction"), found.band([1, 2], "prediction"))
    *_, own, typical = found.plot().axes[2].lines
    assert np.allclose(own.get_ydata(), found.predict(own.get_xdata(), group=key))
    assert np.allclose(typical.get_ydata(), found.predict(typical.get_xdata()))
    plt.close("all")


@pytest.mark.parametrize(
    "arguments, words",
    [
        ({"random": ["q"]}, "random parameter"),
        ({"random": ["k", ("a", "k")]}, "twice"),
        ({"random": []}, "No parameter is random"),
        ({"random": {"k": 1}}, "random takes names"),
        ({"loss": "huber"}, "no likelihood"),
        ({"solver": "adam"}, "solver="),
        ({"sigma": 1, "x_sigma": 1}, "x_sigma"),
    ],
)
def test_what_makes_no_sense_is_refused(arguments, words):
    with pytest.raises(jf.InputError, match=words):
        fit(decays(), **arguments)


def test_thousands_of_groups_have_their_likelihood_too():
    table = decays(6000, 1, spread=0.8, noise=0.5)
    found = fit(table, p0=[5, 0.5])
    values = *found.params.values(), found.random_sd["k"], found.noise_params["sigma"]
    assert found.log_marginal == pytest.approx(by_trapezoids(table, normal, *values), abs=0.05)
