"""What the user passed is what is fitted: units, sizes that agree by chance, and wrong types."""

import numpy as np
import pandas as pd
import pytest
from helpers import DECAY, decay, noisy
from pytest import approx
from scipy import optimize

import jaxfit as jf

X, Y = noisy(decay, [3, 0.5, 1])
START = [3, 0.5, 1]


@pytest.fixture(scope="module", params=["pint", "astropy.units"])
def quantity(request):
    library = pytest.importorskip(request.param)
    return (library.UnitRegistry() if request.param == "pint" else library).Quantity


def test_quantities_are_converted_to_the_datas_units(quantity, tmp_path):
    options = {"p0": START, "absolute_sigma": True}
    plain = jf.fit(DECAY, X, Y, sigma=0.05, x_sigma=0.1, **options)
    x, y, sigma = quantity(X, "s"), quantity(Y, "V"), quantity(50, "mV")
    jf.fit(DECAY, x, y, sigma=sigma, x_sigma=quantity(100, "ms"), **options).save(tmp_path / "f")
    found = jf.load(tmp_path / "f")
    assert found.stderr == approx(plain.stderr)
    assert found.predict([quantity(2000, "ms"), quantity(0.05, "min")]) == approx(
        plain.predict([2, 3])
    )
    within = quantity(0, "s"), quantity(9000, "ms")
    assert found.invert(quantity(2000, "mV"), within=within).value == approx(plain.invert(2).value)
    band = found.band(2, "prediction", sigma=sigma)
    assert band == approx(plain.band(2, "prediction", sigma=0.05))

    plain = jf.fit(DECAY, X, Y, sigma=0.05, **options)
    batch = jf.fit_batch(DECAY, x, quantity([Y, Y], "V"), sigma=sigma, **options)
    assert batch.stderr["k"] == approx([plain.stderr["k"]] * 2, rel=1e-4)
    assert batch.predict(quantity(2000, "ms")) == approx(plain.predict([2, 2]), rel=1e-4)
    covariance = quantity(2500 * np.eye(len(X)), "mV**2")
    assert jf.fit(DECAY, x, y, sigma=covariance, **options).stderr == approx(plain.stderr)


def test_a_parameters_unit_follows_from_the_datas(quantity):
    x, y = quantity(X, "s"), quantity(Y, "V")
    fixed, bounds = {"c": quantity(900, "mV")}, {"k": (quantity(42, "1/min"), None)}
    found = jf.fit(DECAY, x, y, fixed=fixed, bounds=bounds).params
    assert (found["k"], found["c"]) == approx((0.7, 0.9))
    with pytest.raises(jf.InputError, match="don't settle"):
        jf.fit(DECAY, x, quantity(Y, "ms"), fixed={"c": quantity(1, "s")})


def test_a_spread_ignores_the_zero_of_its_scale():
    quantity = pytest.importorskip("pint").UnitRegistry().Quantity
    options = {"sigma": quantity(0.9, "delta_degF"), "absolute_sigma": True}
    found = jf.fit("constant", X, quantity(Y, "degC"), **options)
    assert found.stderr["c"] == approx(0.5 / len(X) ** 0.5)


def test_units_that_do_not_match_are_refused(quantity):
    with pytest.raises(jf.InputError, match="doesn't convert"):
        jf.fit(DECAY, X, quantity(Y, "V"), sigma=quantity(1, "s"))
    for options in ({"sigma": quantity(1, "mV")}, {"p0": {"k": quantity(1, "1/s")}}):
        with pytest.raises(jf.InputError, match="no unit"):
            jf.fit(DECAY, X, Y, **options)


def peaks(x, heights, width):
    return (heights * np.exp(-(((x[:, None] - np.array([2, 5, 8])) / width) ** 2))).sum(1)


def test_an_array_as_long_as_the_batch_is_not_guessed_at():
    curves = np.tile(peaks(X, np.array([1, 2, 3]), 0.8) + Y - decay(X, *START), (3, 1))
    want = jf.fit(peaks, X, curves[0], p0={"heights": np.ones(3), "width": 1}).params["heights"]
    with pytest.raises(jf.InputError, match="heights as a number or as an array"):
        jf.fit_batch(peaks, X, curves, p0={"heights": np.ones(3), "width": 1})
    tiled = jf.fit_batch(peaks, X, curves, p0={"heights": np.ones((3, 3)), "width": 1})
    assert tiled.params["heights"][1] == approx(want, rel=1e-4)
    for p0 in ([np.ones(3), 1], {"heights": pd.Series(np.ones(3)), "width": 1}):
        assert jf.fit_batch(peaks, X, curves, p0=p0).params["heights"].shape == (3,)


def test_the_model_settles_what_a_start_as_long_as_the_batch_is():
    curves, want = np.tile(Y, (3, 1)), optimize.curve_fit(decay, X, Y, START)[0]
    for p0 in (np.array(START), {"p": START}):
        assert jf.fit_batch(lambda x, p: decay(x, *p), X, curves, p0=p0).params["p"][2] == approx(
            want, rel=1e-4
        )

    def of_first(x, a, k, c):
        return decay(x[:, None], a, k, c)[:, 0]

    for model in (decay, of_first):
        each = jf.fit_batch(model, X, curves, p0={"a": 3, "k": np.array([0.4, 0.5, 0.6]), "c": 1})
        assert each.params["k"] == approx([want[1]] * 3, rel=1e-4)


def test_a_square_sigma_in_a_square_batch():
    n = len(X)
    curves, lags = np.tile(Y, (n, 1)), abs(np.arange(n)[:, None] - np.arange(n))

    def error(y, sigma):
        return np.ravel(
            jf.fit_batch("constant", X, y, sigma=sigma, absolute_sigma=True).stderr["c"]
        )[0]

    covariance = 0.01 * 0.8**lags
    with pytest.raises(jf.InputError, match="covariance matrix or standard deviations"):
        error(curves, covariance)
    assert error(curves[:, None], covariance) == approx(np.linalg.inv(covariance).sum() ** -0.5)
    assert error(curves[:, None], covariance[:, None]) == approx(
        (covariance[0] ** -2).sum() ** -0.5
    )
    for sigma in (0.01 * np.eye(n), np.full((n, n), 0.1)):
        assert error(curves, sigma) == approx(0.1 / n**0.5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fixed": {"c": True}}, "real numbers"),
        ({"p0": {"k": "1"}}, "real numbers"),
        ({"p0": [[3, 1, 1]] * 3}, "a curve's or a parameter's"),
        ({"bounds": {"k": {0, 5}}}, "bounds is a mapping"),
        ({"priors": {"k": {"mean": 1, "sd": 2}}}, "priors maps"),
        ({"priors": 1.0}, "priors maps"),
        ({"sigma": True}, "not True"),
        ({"sigma": "s", "data": "table.csv"}, "pass its table"),
        ({"shared": {"k": False}}, "shared takes names"),
        ({"absolute_sigma": "False", "sigma": 0.1}, "absolute_sigma"),
    ],
)
def test_an_argument_of_the_wrong_type_is_an_error(options, words):
    with pytest.raises(jf.InputError, match=words):
        jf.fit_batch(DECAY, X, [Y] * 3, **options)


def test_one_point_with_priors_is_a_fit():
    # The conjugate normal: precisions add.
    options = {"priors": {"a": (1, 0.5)}, "sigma": 2.0, "absolute_sigma": True}
    precision = 1 / 0.5**2 + 3**2 / 2**2
    want = (1 / 0.5**2 + 3 * 6 / 2**2) / precision
    one = jf.fit("a*x", [3], [6], **options)
    assert (one.params["a"], one.stderr["a"]) == approx((want, precision**-0.5))
    assert jf.fit_batch("a*x", [3], [[6], [6]], **options).params["a"] == approx([want] * 2)
    groups = jf.fit_groups("a*x", [3, 1, 2], [6, 1, 2], by=["p", "q", "q"], **options)
    assert groups.params["a"][0] == approx(want)
    with pytest.raises(jf.InputError, match="only one value"):
        jf.fit("a*x", [3], [6])


def test_limits_follow_the_datas_units_and_coordinates(quantity):
    xarray = pytest.importorskip("xarray")
    y = Y.clip(1.2)
    want = [jf.fit("constant", X, y, censored=(limit, None)).params["c"] for limit in (1.2, 1.5)]
    found = jf.fit("constant", X, quantity(y, "V"), censored=(quantity(1500, "mV"), None))
    assert found.params["c"] == approx(want[1])
    curves = xarray.DataArray([y, y], {"well": ["a", "b"], "t": X})
    limits = xarray.DataArray([1.5, 1.2], {"well": ["b", "a"]})
    found = jf.fit_batch("constant", "t", curves, censored=(limits, None))
    assert found.params["c"].values == approx(want, rel=1e-3)
