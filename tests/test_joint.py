"""Shared parameters, against one big hand-written SciPy fit."""

import pickle

import numpy as np
import pytest
from helpers import DECAY, decay
from pytest import approx
from scipy import optimize, stats

import jaxfit as jf

TIME = np.linspace(0, 10, 30)
X, BY = np.tile(TIME, 4), np.repeat(range(4), 30)
HEIGHTS, LEVELS = np.array([3.0, 5, 8, 4]), np.array([1.0, 2, 1.5, 3])
CLEAN = decay(X, HEIGHTS[BY], 0.5, LEVELS[BY])
START = np.r_[0.5, HEIGHTS, LEVELS]


def noise(size, sd=1.0, seed=0):
    return sd * np.random.default_rng(seed).normal(size=size)


Y = CLEAN + noise(120, 0.1)


def curves(v):
    """From k, then each group's a, then each group's c."""
    return decay(X, v[1:5][BY], v[0], v[5:][BY])


def big_fit(residuals, start=START, variance=None, **options):
    """The estimates and their errors."""
    fit = optimize.least_squares(
        residuals, start, "3-point", xtol=1e-14, ftol=1e-14, gtol=1e-14, **options
    )
    variance = variance or 2 * fit.cost / (len(fit.fun) - len(start))
    return fit.x, np.sqrt(variance * np.diag(np.linalg.inv(fit.jac.T @ fit.jac)))


def flat(by_name):
    return np.r_[by_name["k"][0], by_name["a"], by_name["c"]]


def assert_agrees(result, expected, flatten=flat, rel=1e-4):
    assert result.success.all()
    assert (flatten(result.params) - expected[0]) / expected[1] == approx(0, abs=rel * 10)
    assert flatten(result.stderr) == approx(expected[1], rel=rel)


def shared_rate(y=Y, model=DECAY, **options):
    return jf.fit_groups(model, X, y, by=BY, shared="k", **options)


def on_the_host(x, a, k, c):
    return decay(x, a, float(k), c)


@pytest.mark.parametrize(("model", "p0"), [(DECAY, None), (on_the_host, [1, 1, 1])])
def test_a_batch_and_groups_agree_with_one_big_fit(model, p0):
    expected = big_fit(lambda v: curves(v) - Y)
    assert_agrees(shared_rate(model=model, p0=p0), expected)
    assert_agrees(jf.fit_batch(model, TIME, Y.reshape(4, 30), shared=["k"], p0=p0), expected)


def test_masked_points_and_skipped_curves():
    hidden = np.arange(120) % 7 == 0
    stack = np.ma.array(np.r_[Y, TIME], mask=np.r_[hidden, TIME < 0])
    batch = jf.fit_batch(DECAY, TIME, stack.reshape(5, 30), shared="k", mask=np.arange(5) < 4)
    values, errors = big_fit(lambda v: (curves(v) - Y)[~hidden])
    assert batch.status[4] == "skipped" and np.isnan(batch.params["k"][4])
    assert batch.params["a"][:4] == approx(values[1:5])
    assert batch.stderr["c"][:4] == approx(errors[5:], rel=1e-4)
    assert batch.sharing_test().dof == (3, (~hidden).sum() - 12)


def test_known_sigma_and_errors_in_x():
    sigma = 0.05 + X / 100
    expected = big_fit(lambda v: (curves(v) - Y) / sigma, variance=1)
    assert_agrees(shared_rate(sigma=sigma, absolute_sigma=True), expected)

    def orthogonal(v):
        moved = decay(X + v[9:], v[1:5][BY], v[0], v[5:9][BY])
        return np.r_[(moved - Y) / 0.1, v[9:] / 0.05]

    values, errors = big_fit(orthogonal, np.r_[START, 0 * X])
    assert_agrees(shared_rate(sigma=0.1, x_sigma=0.05), (values[:9], errors[:9]), rel=1e-3)


def test_counts():
    y = np.random.default_rng(0).poisson(10 * CLEAN)
    values = 10 * START
    values[0] = 0.5
    for _ in range(12):
        sd = np.sqrt(curves(values))
        values, errors = big_fit(lambda v, sd=sd: (curves(v) - y) / sd, values, 1)
    assert_agrees(shared_rate(y, loss="poisson"), (values, errors))


def test_counts_with_no_background_converge_on_the_edge():
    y = np.random.default_rng(0).poisson(10 * HEIGHTS[BY] * np.exp(-1.2 * X))

    def with_last_means(v):
        """The reference has bounds in their place."""
        return np.r_[v[:5], v[5:] - v[1:5] * np.exp(-10 * v[0])]

    def cost(v):
        return -stats.poisson.logpmf(y, curves(v).clip(1e-300)).sum()

    best = optimize.minimize(
        lambda v: cost(with_last_means(v)),
        np.r_[1.2, 10 * HEIGHTS, [0.05] * 4],
        bounds=[(0.5, 2)] + [(0, None)] * 8,
        tol=1e-13,
    )
    result = shared_rate(y, loss="poisson")
    assert result.success.all() and result.flagged("at_bound").all()
    assert cost(flat(result.params)) == approx(best.fun, abs=1e-4)


def test_noise_that_grows_with_the_curve():
    y = CLEAN * np.exp(noise(120, 0.05))
    assert_agrees(shared_rate(y, noise="lognormal"), big_fit(lambda v: np.log(curves(v) / y)))
    for kind in ("relative", "power"):
        result = shared_rate(y, noise=kind)
        fitted, power = curves(flat(result.params)), result.noise_power
        assert_agrees(result, big_fit(lambda v, f=fitted ** power[0]: (curves(v) - y) / f))
        assert (power == power[0]).all()

    def pseudo_likelihood(power):
        return (
            60 * np.log(np.mean(((y - fitted) / fitted**power) ** 2)) + power * np.log(fitted).sum()
        )

    assert power[0] == approx(optimize.minimize_scalar(pseudo_likelihood).x, abs=1e-4)


def test_one_robust_scale_serves_all_the_groups():
    y = Y + 3 * (np.arange(120) % 13 == 5)
    given = shared_rate(y, loss="huber", f_scale=0.15)
    expected = big_fit(lambda v: curves(v) - y, loss="huber", f_scale=0.15)[0]
    assert flat(given.params) == approx(expected, rel=1e-6)

    def as_one_curve(x, k, a0, a1, a2, a3, c0, c1, c2, c3):
        own = ((a0, c0), (a1, c1), (a2, c2), (a3, c3))
        return sum((x[1] == i) * decay(x[0], a, k, c) for i, (a, c) in enumerate(own))

    lone = jf.fit(as_one_curve, (X, BY), y, p0=START, loss="cauchy").table()
    expected = lone["value"].to_numpy(), lone["stderr"].to_numpy()
    assert_agrees(shared_rate(y, loss="cauchy"), expected, rel=1e-3)


def test_bounds_and_values_fixed_for_each_group():
    result = shared_rate(bounds={"k": (0, 0.45), "a": (0, 7)})
    upper = np.r_[0.45, [7] * 4, [np.inf] * 4]
    expected = big_fit(lambda v: curves(v) - Y, np.minimum(START, upper), bounds=(0, upper))
    assert_agrees(result, expected)
    assert result.flagged("at_bound").all()
    values, errors = big_fit(lambda v: curves(np.r_[v, LEVELS]) - Y, START[:5])
    held = shared_rate(fixed={"c": LEVELS})
    assert_agrees(held, (values, errors), lambda by_name: flat(by_name)[:5])


def test_a_tie_to_a_shared_parameter():
    y = decay(X, HEIGHTS[BY], 0.5, 0.3 * HEIGHTS[BY]) + noise(120, 0.1)
    result = jf.fit_groups(DECAY, X, y, by=BY, shared=["k", "r"], tied={"c": "r*a"})
    expected = big_fit(lambda v: curves(np.r_[v[:5], v[5] * v[1:5]]) - y, np.r_[START[:5], 0.3])
    assert_agrees(result, expected, lambda p: np.r_[p["k"][0], p["a"], p["r"][0]])
    errors = big_fit(lambda v: curves(np.r_[v, v[5] * v[2:5] / v[1]]) - y, START[:6])[1]
    assert result.stderr["c"][0] == approx(errors[5], rel=1e-4)


def test_a_prior_on_a_shared_parameter_counts_once():
    priors = {"k": (0.45, 0.01), "c": (2, 0.1)}

    def residuals(v, sd=0.1):
        return np.r_[(curves(v) - Y) / sd, (v[0] - 0.45) / 0.01, (v[5:] - 2) / 0.1]

    known = shared_rate(priors=priors, sigma=0.1, absolute_sigma=True)
    assert_agrees(known, big_fit(residuals, variance=1))
    result = shared_rate(priors=priors)
    sd = np.sqrt(result.total_rss / result._joint.covariance.dof)
    assert 111 < result._joint.covariance.dof < 112.5
    assert_agrees(result, big_fit(lambda v: residuals(v, sd), variance=1))


def test_complex_data_and_several_outputs():
    clean = HEIGHTS[BY] / (1 + 0.5j * X) + LEVELS[BY]
    y = clean + noise(120, 0.1) + 1j * noise(120, 0.1, 1)
    expected = big_fit(lambda v: (v[1:5][BY] / (1 + 1j * v[0] * X) + v[5:][BY] - y).view(float))
    assert_agrees(shared_rate(y, "a/(1 + 1j*k*x) + c"), expected)

    def two_outputs(x, a, k, c):
        return np.stack([a / (1 + (k * x) ** 2) + c, -a * k * x / (1 + (k * x) ** 2)], -1)

    assert_agrees(shared_rate(np.c_[y.real, y.imag], two_outputs), expected)


def test_global_analysis_of_a_convolution_with_array_parameters():
    response = np.exp(-(np.arange(-4, 5.0) ** 2) / 4)

    def model(t, heights, rates):
        return np.convolve(heights @ np.exp(-rates[:, None] * t), response)[: len(t)]

    def every(v):
        return np.array([model(TIME, heights, v[:2]) for heights in v[2:].reshape(-1, 2)])

    truth = np.r_[0.2, 1.5, 2 + noise(12)]
    stack = every(truth) + noise((6, 30), 0.05)
    p0 = {"heights": np.ones(2), "rates": np.array([0.1, 1.0])}
    batch = jf.fit_batch(model, TIME, stack, shared="rates", p0=p0)
    expected = big_fit(lambda v: (every(v) - stack).ravel(), truth)
    assert_agrees(batch, expected, lambda p: np.r_[p["rates"][0], p["heights"].ravel()])
    assert list(batch.shared.index) == ["rates[0]", "rates[1]"]


def test_three_rates_are_found_with_no_start():
    t, rates = np.geomspace(0.02, 60, 80), np.array([0.05, 0.4, 2])
    stack = noise((40, 3)) @ np.exp(-rates[:, None] * t) + noise((40, 80), 0.05, 1)
    model = "a1*exp(-k1*x) + a2*exp(-k2*x) + a3*exp(-k3*x)"
    batch = jf.fit_batch(model, t, stack.reshape(5, 8, 80), shared=["k1", "k2", "k3"])
    assert np.sort(batch.shared["value"]) == approx(rates, rel=0.05)
    assert batch.success.shape == (5, 8) and not batch.flagged("ambiguous").any()


@pytest.mark.parametrize("seed", range(3))
def test_a_frequency_that_half_the_groups_barely_show(seed):
    x, by, phases = np.tile(np.linspace(0, 10, 40), 6), np.repeat(range(6), 40), noise(6, 2, seed)
    y = np.where(by < 3, 3, 0.3) * np.sin(0.8 * np.pi * x + phases[by]) + noise(240, 1, seed + 9)

    def joint(**options):
        return jf.fit_groups("a*sin(2*pi*f*x + p)", x, y, by=by, shared="f", **options)

    best, poor = joint(p0={"a": 1, "f": 0.4, "p": phases}), {"a": 1, "f": 1, "p": 0}
    assert [joint().total_rss, joint(p0=poor).total_rss] == approx([best.total_rss] * 2)
    assert best.sharing_test().p_value > 1e-3
    assert joint(p0=poor, search=False).sharing_test().p_value > 1e-3


def test_two_peaks_of_which_one_stays_in_place():
    model, x = "a*exp(-((x-m)/0.3)**2) + b*exp(-((x-n)/w)**2)", np.linspace(0, 10, 200)
    truth = {"a": HEIGHTS, "m": 4.0, "b": LEVELS, "n": 5 + HEIGHTS / 2, "w": LEVELS / 8}
    columns = {name: np.reshape(value, (-1, 1)) for name, value in truth.items()}
    y = HEIGHTS[:, None] * np.exp(-(((x - 4) / 0.3) ** 2)) + noise((4, 200), 0.05)
    y += columns["b"] * np.exp(-(((x - columns["n"]) / columns["w"]) ** 2))
    result = jf.fit_batch(model, x, y, shared="m")
    assert result.success.all()
    for name, value in truth.items():
        assert (abs(result.params[name] - value) < 4 * result.stderr[name]).all()


def test_mirror_solutions():
    model = "ka/(v*(ka - ke))*(exp(-ke*x) - exp(-ka*x))"
    t, by = np.tile([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24], 8), np.repeat(range(8), 10)

    def levels(ka):
        return 10 * ka / (ka - 0.08) * (np.exp(-0.08 * t) - np.exp(-ka * t)) + noise(80, 0.3)

    one_way = jf.fit_groups(model, t, levels(np.geomspace(0.6, 4, 8)[by]), by=by, shared="ke")
    assert one_way.params["ke"] == approx(0.08, rel=0.1) and not one_way.flagged("ambiguous").any()
    either = jf.fit_groups(model, t, levels(1.5), by=by, shared=["ka", "ke"])
    assert either.flagged("ambiguous").all() and either.params["ka"] == approx(1.5, rel=0.1)


def test_verdicts_on_shared_parameters():
    line = HEIGHTS[BY] * X * (1 + X / 100) + noise(120, 0.1)
    with pytest.warns(jf.FitWarning, match="4 no_finite_optimum"):
        jf.fit_groups("v*x/(k + x)", X, line, by=BY, shared="k", bounds={"k": (0, None)})
    with pytest.warns(jf.FitWarning, match="4 unidentifiable"):
        redundant = jf.fit_groups("a*b*exp(-k*x) + c", X, Y, by=BY, shared=["k", "b"])
    assert redundant.success.all() and np.isinf(redundant.stderr["a"]).all()
    assert redundant.stderr["k"] == approx(shared_rate().stderr["k"], rel=1e-4)
    falling = HEIGHTS[BY] * np.exp(-X / 2) - 0.1 + noise(120, 0.05)
    square = jf.fit_groups("a*exp(-k*x) + b**2", X, falling, by=BY, shared=["k", "b"])
    assert square.success.all() and square.params["b"] == approx(0, abs=1e-3)


def test_a_group_outside_the_domain_spoils_no_other():
    x = np.where(BY == 2, -1 - X, 1 + X)
    with pytest.warns(jf.FitWarning, match="3 converged, 1 not_finite"):
        result = jf.fit_groups("a*log(x) + c", x, Y, by=BY, shared="a")
    rest = jf.fit_groups("a*log(x) + c", x[BY != 2], Y[BY != 2], by=BY[BY != 2], shared="a")
    assert result.params["a"][0] == approx(rest.params["a"][0])


def test_the_users_function_has_the_last_word():
    def model(x, a, k, c):
        return decay(x, a, k * next(iter(speed)), c)

    for speed in ({1.0}, {2.0}):
        assert shared_rate(model=model).params["k"] == approx(0.5 / min(speed), rel=0.05)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tied": {"k": "a/10"}}, "k is tied, so it can't be shared"),
        ({"solver": "adam"}, "Levenberg-Marquardt"),
        ({"fixed": {"k": LEVELS}}, "k is shared, but"),
        ({"priors": {"k": (LEVELS, 1)}}, "can't differ"),
    ],
)
def test_what_cannot_be_shared(changes, words):
    with pytest.raises(jf.InputError, match=words):
        shared_rate(**changes)


def rise(pinned, value):
    """Of the big fit's cost, in variances, with one parameter held."""
    best = big_fit(lambda v: curves(v) - Y)[0]
    rest = big_fit(lambda v: curves(np.insert(v, pinned, value)) - Y, np.delete(best, pinned))[0]
    least, held = (((curves(v) - Y) ** 2).sum() for v in (best, np.insert(rest, pinned, value)))
    return (held - least) / (least / 111)


def test_profiles_move_all_the_groups():
    result, target = shared_rate(), stats.t.ppf(0.975, 111) ** 2
    every = result.confint(method="profile").set_index(["group", "parameter"])
    one = result[1].confint(method="profile")
    for name, position in (("k", 0), ("a", 2)):
        assert [rise(position, limit) for limit in one.loc[name]] == approx([target] * 2, rel=1e-4)
    assert every.loc[1, ["lower", "upper"]].to_numpy() == approx(one.to_numpy())


def test_profiles_of_many_curves_agree_with_one_of_them():
    stack = decay(TIME, 3 + noise((30, 1)), 0.5, 1) + noise((30, 30), 0.2)
    batch = jf.fit_batch(DECAY, TIME, stack, shared="k", tied={"c": "2*half"})
    every, one = batch.confint(method="profile"), batch[7].confint(method="profile")
    for name, (lower, upper) in every.items():
        error = batch.stderr[name][7]
        assert (lower[7], upper[7]) == approx(tuple(one.loc[name]), abs=0.02 * error)


def test_the_bootstrap_follows_uneven_noise():
    sd = np.where(BY == 2, 0.3, 0.05)
    result = shared_rate(y := CLEAN + sd * noise(120))
    jacobian = optimize.approx_fprime(best := flat(result.params), curves)
    inverse = np.linalg.pinv(jacobian)
    expected = np.linalg.norm(
        inverse * (y - curves(best)) / (1 - np.diag(jacobian @ inverse)), axis=1
    )
    limits = result.confint(method="bootstrap", n_samples=200)
    widths = {
        name: (part.upper - part.lower).to_numpy() for name, part in limits.groupby("parameter")
    }
    # The quiet groups' heights and their errors both follow k, so their pivots aren't normal.
    assert np.delete(np.log(flat(widths) / (4 * expected)), [1, 2]) == approx(0, abs=0.3)
    one = result[2].confint(method="bootstrap", n_samples=200)
    assert one.loc["c", "upper"] - one.loc["c", "lower"] == widths["c"][2]


def test_one_group_keeps_the_joint_errors_when_saved(tmp_path):
    result = shared_rate()
    result[1].save(tmp_path / "one.json")
    again = pickle.loads(pickle.dumps(result))
    for one in (result[1], jf.load(tmp_path / "one.json"), again[1]):
        assert one.stderr["a"] == approx(result.stderr["a"][1])
        band = one.band([0.0], kind="prediction")
        variance = one.derive("a + c").stderr ** 2 + result.total_rss / 111
        assert np.ptp(np.array(band)[-2:]) == approx(2 * stats.t.ppf(0.975, 111) * variance**0.5)
    assert result.derive("a + c")["stderr"][1] == approx(one.derive("a + c").stderr)


def test_shared_and_separate_fits_have_one_likelihood():
    for shared, count in (((), 13), ("k", 10)):
        result = jf.fit_groups(DECAY, X, Y, by=BY, shared=shared)
        whole = result._whole_criteria
        expected = -60 * (np.log(2 * np.pi * result.total_rss / 120) + 1)
        assert (whole.log_likelihood[0], whole.n_parameters[0]) == approx((expected, count))


@pytest.mark.parametrize("curves", [2, 60])
def test_the_summary_says_when_one_variance_cannot_serve_all_curves(curves):
    x, sizes = np.linspace(0, 10, 30), np.resize([[0.02], [0.1]], (curves, 1))
    clean, noise = 3 * np.exp(-x / 2), np.random.default_rng(0).normal(size=(curves, 30))

    def is_said(y, **options):
        batch = jf.fit_batch("a*exp(-k*x)", x, y, shared="k", **options)
        return f"{curves} flagged uneven_noise" in str(batch)

    assert is_said(clean + sizes * noise)
    assert not is_said(clean + sizes * noise, sigma=sizes + 0 * x)
    assert not is_said(clean + 0.05 * noise) and not is_said(clean + 0 * noise)
