import numpy as np
import pytest
from helpers import DECAY, assert_matches, decay, noisy, peak, quietly, scipy_fit, values
from pytest import approx

import jaxfit as jf

X, Y = noisy(decay, [3, 0.5, 1])


@pytest.mark.parametrize("seed", range(12))
def test_units_and_row_order_change_only_what_they_must(seed):
    random = np.random.default_rng(seed)
    x, y = noisy(peak, [3, random.uniform(1, 9), random.uniform(0.2, 1), 1], 80, seed=seed)
    x_unit, y_unit = 10 ** random.uniform(-15, 15, 2)
    origin, order = random.choice([0, 2000, 1.7e8]), random.permutation(len(x))
    tidy, odd = jf.fit(peak, x, y), jf.fit(peak, (x[order] + origin) * x_unit, y[order] * y_unit)
    units = np.array([y_unit, x_unit, x_unit, y_unit])
    assert values(odd.params) / units - [0, origin, 0, 0] == approx(values(tidy.params), rel=1e-5)
    assert values(odd.stderr) / units == approx(values(tidy.stderr), rel=1e-5)
    assert not odd.flags


def test_the_search_is_repeatable_and_respects_what_it_is_given():
    x, y = noisy(lambda x: peak(x, 3, 2, 0.4, 0) + peak(x, 2, 7, 0.4, 0), [], 100)
    assert jf.fit(peak, x, y).params == jf.fit(peak, x, y).params
    assert jf.fit(peak, x, y).params["mu"] == approx(2, abs=0.05)
    assert jf.fit(peak, x, y, bounds={"mu": (5, 9)}).params["mu"] == approx(7, abs=0.05)
    assert jf.fit("gaussian", x, y, p0={"mu": 6.8}, search=True).params["mu"] == approx(2, abs=0.05)


def test_a_narrow_peak_in_many_rows_is_found():
    x, y = noisy(peak, [3, 6.1234, 0.004, 1], 60_000)
    assert values(jf.fit(peak, x, y).params) == approx([3, 6.1234, 0.004, 1], rel=0.02)


def test_a_dead_start_is_restarted_or_reported():
    x, y = noisy(peak, [3, 4, 0.5, 1])
    restarted = jf.fit(peak, x, y, p0=[1, 500, 1, 0])
    assert restarted.flags == {"restarted"}
    assert_matches(restarted, scipy_fit(peak, x, y, [3, 4, 0.5, 1]))
    with pytest.warns(jf.FitWarning):
        assert not jf.fit(peak, x, y, p0=[1, 500, 1, 0], search=False).success


def test_steps_outside_the_domain_are_rejected():
    result = jf.fit("a*log(x - b)", X, 2 * np.log(X + 0.01), p0=[1, -3], search=False)
    assert values(result.params) == approx([2, -0.01])


@pytest.mark.parametrize(
    ("model", "lost"),
    [
        ("a*exp(-k*x + b) + c", {"a", "b"}),
        (lambda x, a, k, unused, c: decay(x, a, k, c), {"unused"}),
    ],
)
def test_redundant_parameters_have_infinite_errors(model, lost):
    with pytest.warns(jf.FitWarning, match="Unidentifiable") as warned:
        result = jf.fit(model, X, Y)
    sound = jf.fit(DECAY, X, Y)
    assert len(warned) == 1 and result.success and all(name in result.message for name in lost)
    assert {name for name, error in result.stderr.items() if error == np.inf} == lost
    assert result.stderr["k"] == approx(sound.stderr["k"]) and result.dof == sound.dof
    assert result.band(2.0) == approx(sound.band(2.0))


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (DECAY, 2 - 0.3 * X),
        ("v*x/(k + x)", 0.3 * X),
        ("a*(1 - exp(-k*x))", 0.3 * X),
        (
            "a/(1 + exp(-k*(x - m)))",
            (X > 5.1) * (1 + 0.05 * np.cos(12.25 * (X - 5.13))) - 0.05 * (abs(X - 4.87) < 0.1),
        ),
    ],
)
def test_no_finite_optimum_is_no_success(model, y):
    with pytest.warns(jf.FitWarning, match="No finite optimum"):
        result = jf.fit(model, X, y)
    assert not result.success and "no_finite_optimum" in result.flags


def test_a_fit_that_float64_cannot_hold_is_no_success():
    for model in ("quadratic", DECAY):
        with pytest.warns(jf.FitWarning, match="Subtract an origin"):
            assert not jf.fit(model, 1.7e9 + X, Y).success
    with pytest.raises(jf.InputError, match="Rescale"):
        jf.fit(DECAY, X, 1e-170 * Y)


def test_no_degrees_of_freedom():
    with pytest.warns(jf.FitWarning, match="No degrees of freedom"):
        result = jf.fit("linear", [1, 2], [3, 5])
    assert result.params == approx({"a": 2, "b": 1}) and result.stderr["a"] == np.inf
    assert "no_dof" in result.flags and "inf" in str(result)


def test_an_equally_good_solution_is_flagged():
    x = np.linspace(-5, 5, 101)
    with pytest.warns(jf.FitWarning, match="Ambiguous"):
        result = jf.fit("gaussian", x, peak(x, 1, -3, 0.3, 0) + peak(x, 1, 3, 0.3, 0))
    assert result.success and abs(result.params["mu"]) == approx(3)


def test_exact_data_and_a_parameter_at_zero_raise_no_flag():
    x = np.linspace(-5, 5, 41)
    result = jf.fit(peak, x, peak(x, 2, 0, 1, 0), p0=[1, 0.3, 2, 0.1])
    assert not result.flags and values(result.params) == approx([2, 0, 1, 0], abs=1e-12)


@pytest.mark.parametrize("seed", range(20))
def test_a_minimum_on_a_corner_is_verified(seed):
    x, y = noisy(lambda x: abs(x - 4.1), [], 40, 0.4, seed)
    result = jf.fit("a*abs(x - m) + c", x, y)
    corners = np.union1d(x[1:-1], np.linspace(3, 5, 2001))
    best = min(np.linalg.lstsq(np.c_[abs(x - m), x**0], y)[1][0] for m in corners)
    assert result.success and result.rss <= best * (1 + 1e-7)


def test_a_loose_tolerance_is_not_a_success():
    with quietly():
        result = jf.fit(DECAY, X, Y, p0=[1, 2, 0], solver="sgd", tol=100)
    assert result.status == "not_converged"


def test_patterned_residuals_are_mentioned():
    assert "patterned" in str(jf.fit("linear", X, Y))
    assert "patterned" not in str(jf.fit(DECAY, X, Y))


@pytest.mark.filterwarnings("ignore::jaxfit.FitWarning")
def test_round_off_along_a_redundant_direction_is_no_failure():
    x = np.array([0, 0.1, 0.25, 0.5, 1, 2, 4])
    y = 9e4 * np.exp(-4 * x) + np.random.default_rng(0).normal(0, 1e3, (100, 7))
    redundant = jf.fit_batch("v*(1 - e + e*exp(-k*(x - t0)))", x, y)
    assert redundant.success.mean() > 0.95 and not redundant.flagged("no_finite_optimum").any()
    assert np.allclose(redundant.rss, jf.fit_batch("exponential_decay", x, y).rss, rtol=1e-3)
