import numpy as np
import pandas as pd
import pytest
from helpers import DECAY, assert_matches, decay, noisy, scipy_fit, values
from pytest import approx

import jaxfit as jf

X, Y = noisy(decay, [3, 0.5, 1])
CLEAN = scipy_fit(decay, X, Y, [3, 0.5, 1])


def spoilt(array, value):
    return np.where(np.arange(len(array)) == 7, value, array)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"x": X[:-1]}, "x has length 39, but y has length 40"),
        ({"x": [], "y": []}, "empty"),
        ({"x": [1], "y": [1]}, "only one value"),
        ({"x": X[:2], "y": Y[:2]}, r"fewer points \(2\) than parameters \(3\)"),
        ({"y": spoilt(Y, np.nan)}, "y is NaN in row 7.*nan_policy"),
        ({"x": spoilt(X, np.inf), "nan_policy": "omit"}, "x is inf in row 7"),
        (
            {"x": "t", "y": "u", "data": pd.DataFrame({"t": X, "u": spoilt(Y, np.nan)})},
            "u is NaN in row 7",
        ),
        ({"x": "tme", "y": "u", "data": pd.DataFrame({"time": X, "u": Y})}, "Did you mean 'time'"),
        ({"x": "t"}, "data="),
        ({"y": Y + 1j}, "complex"),
        ({"y": ["1"] * 40}, "text"),
        ({"y": pd.Series([*Y[1:], "<0.01"])}, "'<0.01' in row 39"),
        ({"y": np.tile(Y, (3, 1))}, "fit_batch"),
        ({"x": pd.Series(X), "y": pd.Series(Y, range(1, 41))}, "other labels"),
        ({"sigma": spoilt(np.ones(40), 0)}, "sigma is 0 in row 7"),
        ({"sigma": -1}, "positive"),
        ({"sigma": np.ones(3)}, "sigma has length 3"),
        ({"sigma": -np.eye(40)}, "positive definite"),
        ({"absolute_sigma": True}, "absolute_sigma=True needs sigma"),
        ({"x_sigma": 0.1}, "x_sigma needs sigma"),
        ({"loss": "poisson", "y": spoilt(Y, -1)}, "-1 in row 7"),
        ({"loss": "hubber"}, "Did you mean 'huber'"),
        ({"solver": "adamm"}, "Unknown solver 'adamm'"),
        ({"solver": 3}, "Optax transformation"),
        ({"p0": {"kk": 1}}, "'kk'"),
        ({"p0": [1, 2]}, "3 parameters"),
        ({"p0": {"k": np.inf}}, "k is infinite"),
        ({"p0": {"k": "fast"}}, "real numbers"),
        ({"fixed": {"z": 1}}, "'z'"),
        ({"fixed": {"c": np.nan}}, "fixed value of c"),
        ({"bounds": {"k": (2, 1)}}, "bounds of k are swapped"),
        ({"bounds": {"k": 2}}, "mapping such as"),
        ({"bounds": {"k": (1, 2)}, "p0": {"k": 3}}, "start of k is outside"),
        ({"max_steps": -1}, "max_steps"),
        ({"dtype": "int8"}, "dtype"),
        ({"device": "abacus"}, "no 'abacus' device"),
    ],
)
def test_bad_input_names_its_cause(changes, words):
    with pytest.raises(jf.InputError, match=words):
        jf.fit(DECAY, **{"x": X, "y": Y, **changes})


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (list(X), list(Y)),
        (tuple(X), tuple(Y)),
        (X, Y[:, None]),
        (X[:, None], Y[:, None]),
        (X[:, None], Y),
        (pd.Series(X)[::-1], pd.Series(Y)),
        (pd.DataFrame({"t": X}), pd.DataFrame({"u": Y})),
        (X.astype(">f8"), Y.astype(object)),
    ],
)
def test_containers_give_the_same_fit(x, y):
    assert_matches(jf.fit(DECAY, x, y), CLEAN)


@pytest.mark.parametrize(
    ("y", "nan_policy"),
    [
        (spoilt(Y, np.nan), "omit"),
        (np.ma.masked_equal(spoilt(Y, 99), 99), "raise"),
        (np.ma.masked_invalid(spoilt(Y, np.inf)), "raise"),
        (pd.Series(spoilt(Y, np.nan), dtype="Float64"), "omit"),
        ([*Y[:7], None, *Y[8:]], "omit"),
    ],
)
def test_missing_rows_are_left_out_and_counted(y, nan_policy):
    result = jf.fit(DECAY, X, y, nan_policy=nan_policy)
    assert_matches(result, scipy_fit(decay, np.delete(X, 7), np.delete(Y, 7), [3, 0.5, 1]))
    assert result.n_omitted == 1 and "1 omitted" in str(result)


def test_a_formula_may_call_its_predictor_by_its_column():
    result = jf.fit("a*exp(-k*t) + c", "t", "u", data={"t": X, "u": Y})
    assert_matches(result, CLEAN)
    assert result.predict({"t": 1.0}) == result.predict(1.0)


def test_small_integers_do_not_overflow():
    x = np.arange(100, 250, dtype=np.uint8)
    assert values(jf.fit("quadratic", x, x.astype(np.int32) ** 2).params) == approx(
        [1, 0, 0], abs=1e-7
    )


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_dates_are_days_since_the_earliest(zone):
    dates = pd.Series(pd.Timestamp("2024-03-01", tz=zone) + pd.to_timedelta(X, "D"))
    result = jf.fit(DECAY, dates, Y)
    assert_matches(result, CLEAN)
    assert "days since 2024-0" in str(result)
    assert result.predict(dates[5:7]) == approx(decay(X[5:7], *CLEAN[0]))
    assert result.predict(result.invert(2.0).value) == approx(2)


def test_durations_are_seconds():
    result = jf.fit(DECAY, pd.to_timedelta(X, "s"), Y)
    assert_matches(result, CLEAN)
    assert result.predict(pd.Timedelta("1min")) == approx(result.predict(60))
    with pytest.raises(jf.InputError, match="not fitted as dates"):
        result.predict(np.datetime64("2024-01-01"))


def test_a_result_is_immutable_and_keeps_its_own_data():
    x, y = X.copy(), Y.copy()
    result = jf.fit(DECAY, x, y)
    x[:], y[:] = 0, 0
    result.params["a"] = 0
    assert result.residuals == approx(Y - decay(X, **result.params))
    assert type(result.params["a"]) is type(result.rss) is float
    with pytest.raises(AttributeError):
        result.rss = 0
    with pytest.raises(ValueError, match="read-only"):
        result.cov[0, 0] = 0
