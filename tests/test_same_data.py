"""The same data mean the same thing to every call: masks, labels, images, dates and tables."""

import pickle

import dask.array
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray
from helpers import DECAY, assert_matches, decay, noisy, scipy_fit, values
from pytest import approx
from scipy.optimize import least_squares

import jaxfit as jf

X, Y = noisy(decay, [3, 0.5, 1], curves=(6,))
START = [3, 0.5, 1]
OUT = (X > 1) & (X < 2)
RESPONSE = np.array([0.1, 0.2, 0.4, 0.2, 0.1])
NAMES = list("fbdace")


def blurred(x, a, k, c):
    return np.convolve(a * np.exp(-k * x), RESPONSE)[: len(x)] + c


def blurred_on_host(x, a, k, c):
    return blurred(x, a, k if k > 0 else 0.0, c)


@pytest.mark.parametrize("model", [blurred, blurred_on_host])
def test_a_row_that_is_left_out_stays_in_the_models_x(model):
    y = blurred(X, *START) + Y[0] - decay(X, *START)
    expected = least_squares(lambda p: (blurred(X, *p) - y)[~OUT], START, xtol=1e-14).x
    masked, holed = np.ma.array(y, mask=OUT), np.where(OUT, np.nan, y)
    results = [
        jf.fit(model, X, masked, p0=START),
        jf.fit(model, np.ma.array(X, mask=OUT), y, p0=START),
        jf.fit(model, X, y, sigma=np.where(OUT, np.inf, 1), p0=START),
        jf.fit_batch(model, X, [masked, masked], p0=START)[1],
        jf.fit_groups(model, X, holed, by=0 * X, p0=START, nan_policy="omit")[0],
    ]
    for result in results:
        assert values(result.params) == approx(expected, rel=1e-4) and result.n_omitted == OUT.sum()
        assert result.fitted == approx(blurred(X, *expected)[~OUT], rel=1e-4)


def test_a_missing_x_is_refused_only_where_the_model_needs_it():
    options = {"p0": START, "nan_policy": "omit"}
    with pytest.raises(jf.InputError, match="x is missing in row 4"):
        jf.fit(blurred, np.where(OUT, np.nan, X), Y[0], **options)
    y = Y[:2] + blurred(X, *START) - decay(X, *START)
    padded = jf.fit_batch(blurred, [X, np.where(X > 9, np.nan, X)], y, **options)
    assert padded.rss[1] == approx(jf.fit(blurred, X[X <= 9], y[1, X <= 9], p0=START).rss)
    on_host = jf.fit(
        lambda x, a, k, c: decay(x, a, float(k), c), np.where(OUT, np.nan, X), Y[0], **options
    )
    assert_matches(on_host, scipy_fit(decay, X[~OUT], Y[0, ~OUT], START))


def test_a_covariance_loses_the_rows_that_are_left_out():
    covariance = 0.6 ** abs(np.subtract.outer(*[np.arange(40)] * 2))
    y = np.ma.array(Y[:2], mask=[OUT, ~OUT & False])
    expected = scipy_fit(decay, X[~OUT], Y[0, ~OUT], START, sigma=covariance[~OUT][:, ~OUT])
    assert_matches(jf.fit(DECAY, X, y[0], sigma=covariance), expected)
    assert_matches(jf.fit_batch(DECAY, X, y, sigma=covariance)[0], expected, 1e-4)
    shuffled = pd.DataFrame(covariance).sample(frac=1, random_state=0).iloc[:, ::-1]
    assert_matches(
        jf.fit(DECAY, X, pd.Series(Y[0]).mask(OUT), sigma=shuffled, nan_policy="omit"), expected
    )


def test_masks_survive_in_lists():
    spoilt = np.ma.array(np.where(OUT, 1e9, Y[0]), mask=OUT)
    expected = jf.fit(DECAY, X[~OUT], Y[0, ~OUT]).rss
    assert jf.fit(DECAY, X, list(spoilt)).rss == approx(expected)
    assert jf.fit_batch(DECAY, X, [[spoilt] * 2] * 3).rss == approx(expected)
    assert jf.fit_batch(
        DECAY, X, dask.array.from_array(np.ma.stack([spoilt] * 2))
    ).compute().rss == approx(expected)


def test_labels_are_matched_for_each_curve_and_group():
    level = pd.Series(np.arange(6.0), NAMES)
    wide = pd.DataFrame(Y + level.to_numpy()[:, None], NAMES)
    sigma = (level + 1).sort_index()
    long = wide.stack().rename_axis(["g", "i"]).reset_index(name="y").assign(x=np.tile(X, 6))
    expected = jf.fit_batch(DECAY, X, Y, fixed={"c": 1}).params["k"]
    held = (level + 1).sort_values(ascending=False)
    for options in (
        {"fixed": {"c": held}},
        {"fixed": {"c": held.to_dict()}},
        {"fixed": held.to_frame("c")},
        {"bounds": {"c": (held, held)}, "p0": {"a": 3 + 0 * held}},
        {"priors": {"c": (held, 1e-9)}},
    ):
        batch = jf.fit_batch(DECAY, pd.Series(X)[::-1], wide, sigma=sigma, **options)
        groups = jf.fit_groups(DECAY, "x", "y", data=long, by="g", **options).to_frame()
        assert list(batch.to_frame()["k"][NAMES]) == approx(expected, rel=1e-4)
        assert list(groups.set_index("g")["k"][NAMES]) == approx(expected, rel=1e-4)
        assert batch.rss == approx(
            jf.fit_batch(DECAY, X, Y, fixed={"c": 1}).rss / (level + 1).to_numpy() ** 2, rel=1e-4
        )
    with pytest.raises(jf.InputError, match="other labels"):
        jf.fit_batch(DECAY, X, wide, fixed={"c": held.rename({"a": "z"})})


def test_a_stack_is_fitted_image_by_image():
    u, v = grid = np.indices((7, 9))
    images = jf.models.gaussian_2d((u, v), 9, 3, 4, 1.3, 1) + np.random.default_rng(0).normal(
        0, 0.1, (3, 2, 7, 9)
    )
    alone = jf.fit("gaussian_2d", (u, v), images[2, 1])
    stack = xarray.DataArray(images, dims=["i", "j", "u", "v"])
    for x, y in (
        ((u, v), images),
        (grid, images),
        (np.indices((7, 9), sparse=True), images),
        ((u, v), dask.array.from_array(images, 2)),
        (("u", "v"), stack.transpose("v", "i", "u", "j")),
    ):
        batch = jf.fit_batch("gaussian_2d", x, y).compute()
        assert batch.shape == (3, 2) and batch[2, 1].rss == approx(alone.rss)


def test_a_mask_skips_curves_with_no_warning():
    wanted, y = np.arange(6) % 2 == 0, np.where(np.arange(6)[:, None] == 1, np.nan, Y)
    for array in (y, dask.array.from_array(y, (4, -1))):
        batch = jf.fit_batch(DECAY, X, array, mask=wanted, p0={"a": Y[:, 0]}).compute()
        assert list(batch.status) == ["converged", "skipped"] * 3 and "3 skipped" in str(batch)
        assert np.isnan(batch.params["k"][~wanted]).all() and batch.rss[2] == approx(
            jf.fit(DECAY, X, Y[2]).rss
        )
    with pytest.raises(jf.InputError, match="masked array"):
        jf.fit_batch(DECAY, X, Y, mask=Y > 0)


def test_naive_dates_are_in_the_datas_zone():
    times = pd.Series(pd.date_range("2024-03-30", periods=40, freq="3h", tz="Europe/Berlin"))
    result = jf.fit("linear", times, 2 * X)
    naive = times[20].tz_localize(None)
    for when in (
        times[20],
        naive,
        str(naive),
        naive.to_datetime64(),
        times[20].tz_convert("UTC").isoformat(),
    ):
        assert result.predict(when) == approx(2 * X[20])
    assert abs(result.invert(2 * X[20]).value - times[20]) < pd.Timedelta("1ms")
    with pytest.raises(jf.InputError, match="no time zone"):
        jf.fit("linear", times.dt.tz_localize(None), X).predict(times[3])


@pytest.mark.parametrize("kind", [pl.DataFrame, pa.table])
def test_polars_and_arrow_tables_are_like_pandas(kind):
    columns = {
        "g": np.repeat(["p", "q"], 40).tolist(),
        "t": np.tile(X, 2),
        "u": [None, *Y[:2].ravel()[1:]],
    }
    table, frame, options = kind(columns), pd.DataFrame(columns), {"nan_policy": "omit"}
    expected = jf.fit(DECAY, "t", "u", data=frame, **options)
    for result in (
        jf.fit(DECAY, "t", "u", data=table, **options),
        jf.fit(DECAY, table.select(["t"]), table["u"], **options),
    ):
        assert result.params == expected.params and result.predict(table.select(["t"])) == approx(
            expected.predict(frame)
        )
    groups, like = (
        jf.fit_groups(DECAY, "t", "u", data=t, by="g", **options) for t in (table, frame)
    )
    assert groups.to_frame().equals(like.to_frame())
    wide = kind({str(i): column for i, column in enumerate(Y.T)})
    assert jf.fit_batch(DECAY, X, wide).rss == approx(jf.fit_batch(DECAY, X, Y).rss)


def test_stored_arrays_are_read_along_their_chunks():
    class Stored:
        shape, ndim, dtype, chunks = (4, 6000, 40), 3, Y.dtype, (4, 1000, 40)

        def __init__(self):
            self.touched = []

        def __getitem__(self, index):
            chunk = np.broadcast_to(np.arange(6000) // 1000, (4, 6000))[index]
            self.touched += np.unique(chunk).tolist()
            return np.broadcast_to(Y[0], self.shape)[index]

    stored = Stored()
    assert jf.fit_batch(DECAY, X, stored, p0=START).success.all()
    assert sorted(stored.touched) == list(range(6))


def test_an_xarray_on_disk_is_not_loaded(tmp_path):
    xarray.Dataset({"y": (("i", "t"), Y)}, {"t": X}).to_zarr(
        tmp_path / "y.zarr", consolidated=False
    )
    stack = xarray.open_zarr(tmp_path / "y.zarr", chunks=None, consolidated=False)["y"]
    assert jf.fit_batch(DECAY, "t", stack).rss.values == approx(jf.fit_batch(DECAY, X, Y).rss)
    assert not stack._in_memory


def test_every_result_pickles_even_from_a_lambda():
    def model(x, a, k, c):
        return decay(x, a, k, c)

    options = {"priors": {"k": (0.5, 1)}, "tied": {"c": lambda a: a / 3}}
    batch = jf.fit_batch(model, X, Y, **options)
    groups = jf.fit_groups(model, X, Y[0], by=X > 3, **options)
    for result in (batch[0], batch, groups, jf.compare_models([model], X, Y[0])):
        assert str(pickle.loads(pickle.dumps(result))) == str(result)
    assert pickle.loads(pickle.dumps(batch))[2].band(1.0) == approx(batch[2].band(1.0))


def test_a_missing_complex_value_loses_both_parts():
    x, model = np.linspace(0.3, 9, 20), "a/(1 + 1j*x*t)"
    y = 5 / (1 + 0.7j * x) + np.random.default_rng(0).normal(0, 0.05, (20, 2)) @ [1, 1j]
    expected = jf.fit(model, x[1:], y[1:])
    y[0] = np.nan
    result = jf.fit(model, x, y, nan_policy="omit")
    assert result.n_points == 38 and result.params == pytest.approx(expected.params)
