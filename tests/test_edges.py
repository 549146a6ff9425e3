"""Verdicts where the gradient doesn't vanish, or a derivative does."""

import numpy as np
import pytest
from helpers import peak, quietly, values
from pytest import approx
from scipy import optimize, special

import jaxfit as jf

X = np.linspace(1, 8, 30)
NOISE = np.random.default_rng(0).normal(0, 0.1, 30)


def relaxation(t, a, rate, spread):
    return a * np.exp(-rate * t - (spread * t) ** 2 / 2)


FOLDS = {
    "a square": ("a*x + b**2", [1, 1], 2 * X - 0.5, "a*x"),
    "two squares": (
        "a*x + b**2 + (c*x)**2",
        [1, 1, 1],
        2 * X - 0.1 - 0.03 * X**2 - 1 / X**2,
        "a*x",
    ),
    "a shifted square": ("a*x + (b - 3)**2", [1, 1], 2 * X - 0.5, "a*x"),
    "a cosine at its end": ("a*x + cos(b)", [1, 1], 2 * X - 1.7, "a*x - 1"),
    "in quadrature": ("sqrt((a*x)**2 + b**2)", [1, 1], 2 * X - 0.5, "a*x"),
    "a width": (relaxation, [9, 0.3, 0.1], 9 * np.exp(-0.4 * X**0.8), "a*exp(-k*x)"),
    "on the host": (lambda x, a, b: a * x + float(b) ** 2, [1, 1], 2 * X - 0.5, "a*x"),
}


@pytest.mark.parametrize("name", FOLDS)
def test_a_minimum_where_a_derivative_vanishes_is_a_success(name):
    model, p0, curve, reduced = FOLDS[name]
    y = curve + NOISE
    result, expected = jf.fit(model, X, y, p0=p0), jf.fit(reduced, X, y)
    assert result.success and result.rss == approx(expected.rss, rel=1e-6)
    assert np.isfinite(result.cov).all() and "at_bound" in result.flags
    assert result.stderr["a"] == approx(expected.stderr["a"], rel=0.1)
    batch = jf.fit_batch(model, X, [y, y], p0=p0)
    assert batch.success.all() and batch[0].flags == result.flags
    assert values(batch[1].stderr) == approx(values(result.stderr), rel=0.01)


def test_a_square_needs_no_start_and_curve_fit_takes_it():
    y = 9 * np.exp(-0.4 * X**0.8) + NOISE
    best = jf.fit("a*exp(-k*x)", X, y)
    assert jf.fit(relaxation, X, y).rss == approx(best.rss)
    popt, pcov = jf.curve_fit(relaxation, X, y, [9, 0.3, 0.1])
    assert popt[:2] == approx(values(best.params), rel=1e-4) and np.isfinite(pcov).all()


def test_a_start_on_a_saddle_is_no_minimum():
    result = jf.fit("a*x + b**2", X, 2 * X + 4 + NOISE, p0=[1, 0])
    assert abs(result.params["b"]) == approx(2, rel=0.02) and "at_bound" not in result.flags


def test_a_spike_on_one_point_is_no_fold():
    y = NOISE + 3 * (np.arange(30) == 12)
    y[[11, 13]] = -0.2
    with quietly():
        assert not jf.fit(peak, X, y).success


@pytest.mark.parametrize("seed", range(4))
def test_a_poisson_mean_converges_on_zero(seed):
    x = np.linspace(0, 10, 60)
    y = np.random.default_rng(seed).poisson(np.maximum(3 - 0.45 * x, 0))

    def deviance(ends):
        mean = np.interp(x, [0, 10], ends)
        return 2 * np.sum(mean - special.xlogy(y, mean))

    best = optimize.minimize(deviance, [3, 0.1], bounds=[(1e-9, None), (0, None)], tol=1e-14)
    for result in (
        jf.fit("linear", x, y, loss="poisson"),
        jf.fit_batch("linear", x, [y], loss="poisson")[0],
    ):
        assert result.success and "at_bound" in result.flags and result.n_steps < 150
        assert result.predict([0, 10]) == approx(best.x, abs=1e-4)


@pytest.mark.parametrize("model", ["v*(1 - e + e*exp(-k*(x - t0)))", "a*b*exp(-k*x) + c + d"])
def test_a_redundant_parameter_is_not_a_runaway(model):
    x = np.array([0, 0.1, 0.25, 0.5, 1, 2, 4])
    for seed in range(4):
        y = 9e4 * np.exp(-4 * x) + np.random.default_rng(seed).normal(0, 1e3, 7)
        with pytest.warns(jf.FitWarning, match="Unidentifiable"):
            assert jf.fit(model, x, y).success


def test_leaving_a_sound_optimum_is_never_silent():
    x = np.linspace(0, 100, 400)
    y = peak(x, 10, 30, 2, 0) + peak(x, 3, 70, 2, 0) + np.random.default_rng(0).normal(0, 0.05, 400)
    p0 = [3, 70, 2, 0]
    with pytest.warns(jf.FitWarning, match=r"mu = (70|69\.9).*mu = (30|29\.9)"):
        assert jf.fit(peak, x, y, p0=p0).params["mu"] == approx(30, abs=0.1)
    with pytest.warns(jf.FitWarning, match="another fits better"):
        assert jf.curve_fit(peak, x, y, p0)[0][1] == approx(70, abs=0.1)
    with pytest.warns(jf.FitWarning, match="2 left_optimum"):
        jf.fit_batch(peak, x, [y, y], p0=p0)
    assert jf.fit(peak, x, y, p0=p0, search=False).params["mu"] == approx(70, abs=0.1)


BREAKS = {
    "a root": (lambda x, at: np.sqrt(np.clip(x - at, 0, None)), 0.08),
    "an order parameter": (lambda x, at: np.where(x < at, abs(1 - x / at) ** 0.33, 0), 0.03),
    "a hinge": (lambda x, at: np.maximum(x - at, 0), 0.4),
}


@pytest.mark.parametrize("kind", BREAKS)
def test_a_breakpoint_is_found_between_the_right_rows(kind):
    (shape, noise), x, random = BREAKS[kind], np.linspace(1, 10, 40), np.random.default_rng(0)
    y = shape(x, random.uniform(5, 6, (40, 1))) + random.normal(0, noise, (40, len(x)))
    grid = shape(x, np.linspace(3, 8, 20_001)[:, None])
    least = (y * y).sum(1) - ((y @ grid.T) ** 2 / (grid * grid).sum(1)).max(1)

    def model(x, a, at):
        return a * shape(x, at)

    batch = jf.fit_batch(model, x, y, p0=[1, 5.5])
    assert batch.success.all() and (batch.rss <= least + 0.02 * noise**2).all()
    alone = [jf.fit(model, x, each).rss for each in y[:5]]
    np.testing.assert_allclose(alone, batch.rss[:5], 1e-3)


@pytest.mark.parametrize("floor", [-0.5, 0.5])
@pytest.mark.parametrize("model", ["a*x + b**2", lambda x, a, b: a * x + float(b) ** 2])
def test_a_squared_parameter_that_starts_on_its_bound(model, floor):
    x = np.linspace(1, 10, 30)
    y = 2 * x + floor + np.random.default_rng(0).normal(0, 0.05, 30)
    slope, intercept = np.polyfit(x, y, 1) if floor > 0 else (x @ y / (x @ x), 0)
    result = jf.fit(model, x, y, p0=[1, 0], bounds={"b": (0, None)}, search=False)
    assert result.success and ("at_bound" in result.flags) == (floor < 0)
    np.testing.assert_allclose(list(result.params.values()), [slope, intercept**0.5], 1e-6)
