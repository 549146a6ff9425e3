import _thread
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DECAY, decay, noisy, peak, quietly, scipy_fit, values
from pytest import approx

import jaxfit as jf

START = [2.5, 0.6, 0.8]
X, Y = noisy(decay, [3, 0.5, 1], curves=(200,))


def assert_like_alone(batch, alone, index):
    errors = values(alone.stderr)
    assert (abs(values(batch.params).T[index] - values(alone.params)) <= 5e-3 * errors).all()
    assert values(batch.stderr).T[index] == approx(errors, rel=5e-3)
    assert batch.status[index] == alone.status


def test_a_batch_matches_scipy_and_keeps_its_shape():
    batch = jf.fit_batch(decay, X, Y.reshape(10, 20, -1), p0=START)
    params, errors = scipy_fit(decay, X, Y[45], START)
    assert batch.success.shape == (10, 20) and batch.success.all()
    assert (abs(values(batch.params)[:, 2, 5] - params) < 1e-3 * errors).all()
    assert values(batch.stderr)[:, 2, 5] == approx(errors, rel=1e-3)
    one = batch[2, 5]
    assert one.params["k"] == batch.params["k"][2, 5] and one.check().agrees
    assert batch.to_frame().loc[(2, 5), "k_stderr"] == approx(one.stderr["k"])
    assert "200 converged" in str(batch)


@pytest.mark.parametrize(
    "options",
    [
        {"sigma": 0.1 + X / 10, "absolute_sigma": True},
        {"sigma": 0.01 * (np.eye(len(X)) + 0.3)},
        {"bounds": {"c": (None, 1.0)}, "fixed": {"a": 3.0}},
        {"loss": "cauchy"},
        {"loss": "poisson"},
        {"solver": "adam"},
        {"dtype": "float32"},
        {"sigma": 0.05, "x_sigma": 0.1},
        {"p0": None},
        {"p0": {"k": 0.4}},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_mean_the_same_as_for_one_fit(options):
    options = {"p0": START, **options}
    batch = jf.fit_batch(DECAY, X, Y, **options)
    assert batch.success.all()
    for i in (0, 199):
        assert_like_alone(batch, jf.fit(DECAY, X, Y[i], **options), i)
        assert batch[i].stderr["k"] == approx(batch.stderr["k"][i], rel=1e-3)


def test_arguments_for_each_curve():
    random = np.random.default_rng(0)
    x, sigma, held = (
        X * random.uniform(1, 2, (200, 1)),
        random.uniform(1, 2, Y.shape),
        random.normal(1, 0.01, 200),
    )
    top = random.uniform(0.3, 0.5, 200)
    batch = jf.fit_batch(
        DECAY,
        x,
        Y,
        sigma=sigma,
        p0={"a": Y[:, 0], "k": 0.2},
        fixed={"c": held},
        bounds={"k": (0, top)},
    )
    for i in range(0, 200, 20):
        alone = jf.fit(
            DECAY, x[i], Y[i], sigma=sigma[i], fixed={"c": held[i]}, bounds={"k": (0, top[i])}
        )
        assert_like_alone(batch, alone, i)
        assert batch.flagged("at_bound")[i] == ("at_bound" in alone.flags)


@pytest.mark.parametrize("options", [{}, {"sigma": 1 + X, "fixed": {"b": 2.0}}])
@pytest.mark.parametrize("x", [X, X + 2000])
def test_linear_fits_that_share_x(x, options):
    batch, alone = (
        jf.fit_batch("quadratic", x, Y, **options),
        jf.fit("quadratic", x, Y[7], **options),
    )
    assert_like_alone(batch, alone, 7)
    assert (batch.rss[7], batch.r2[7]) == approx((alone.rss, alone.r2))


def test_bad_curves_are_marked_and_change_no_other():
    y = Y.copy()
    y[3, 5], y[4], y[5], y[6] = np.nan, np.inf, 1.0, np.random.default_rng(0).normal(size=len(X))
    with pytest.warns(jf.FitWarning, match="2 invalid_data") as warned:
        batch = jf.fit_batch(DECAY, X, y, p0=START)
    assert len(warned) == 1 and np.isnan(batch.params["k"][3]) and not batch.success[4]
    assert np.array_equal(
        batch.params["k"][7:], jf.fit_batch(DECAY, X, Y, p0=START).params["k"][7:]
    )
    with pytest.raises(jf.InputError, match="invalid_data"):
        batch[3]


def test_masks_and_omitted_values():
    y = Y.copy()
    y[3, 5], y[4, 2:] = np.nan, np.nan
    alone = jf.fit(DECAY, X, y[3], nan_policy="omit")
    with quietly():
        for batch in (
            jf.fit_batch(DECAY, X, y, nan_policy="omit"),
            jf.fit_batch(DECAY, X, np.ma.masked_invalid(y), p0=START),
        ):
            assert_like_alone(batch, alone, 3)
            assert batch.status[4] == "too_few_points" and batch[3].dof == alone.dof


def test_an_ill_conditioned_curve_gets_the_same_answer_as_alone():
    model, start = "a*exp(-k*x) + b*(x + 1e5) + c", [3, 0.5, 0, 1]
    batch = jf.fit_batch(model, X, Y, p0=start)
    assert values(batch.params)[:, 9] == approx(
        values(jf.fit(model, X, Y[9], p0=start).params), rel=1e-9
    )


def test_ill_conditioned_lines_with_no_trend_are_sound():
    random = np.random.default_rng(0)
    x, y = 1.7e9 + X * random.uniform(1, 2, (50, 1)), random.normal(size=(50, len(X)))
    assert_like_alone(jf.fit_batch("linear", x, y), jf.fit("linear", x[9], y[9]), 9)


def test_widely_different_peaks_need_no_start():
    random, x = np.random.default_rng(0), np.linspace(0, 100, 128)
    truth = random.uniform([1, 3, 0.7, -5], [10, 97, 10, 5], (3000, 4))
    truth[::2, 0] *= -1
    y = peak(x, *truth.T[..., None]) + 0.1 * random.normal(size=(3000, 128))
    found, best = jf.fit_batch(peak, x, y), jf.fit_batch(peak, x, y, p0=truth)
    assert np.mean(found.rss <= best.rss * (1 + 1e-6)) >= 0.999 and (found.params["s"] > 0).all()
    rescued = jf.fit_batch(peak, x, y[:300], p0=[1, -500, 1, 0])
    assert rescued.flagged("restarted").all() and rescued.rss == approx(best.rss[:300])


def test_programs_and_untraceable_models():
    for model in (
        lambda x, a, k, c: decay(jnp.sort(x), a, k, c),
        lambda x, a, k, c: decay(x, a, float(k), c),
    ):
        assert_like_alone(jf.fit_batch(model, X, Y[:50], p0=START), jf.fit(DECAY, X, Y[49]), 49)


@pytest.mark.parametrize("store", ["memmap", "h5py", "zarr", "jax"])
def test_arrays_are_read_where_they_are(tmp_path, store):
    counts = np.tile(np.round(1000 * Y).astype(np.uint16), (90, 1)).reshape(3, 6000, -1)
    if store == "memmap":
        np.save(tmp_path / "y.npy", counts)
        stored = np.load(tmp_path / "y.npy", mmap_mode="r")
    elif store == "h5py":
        stored = (
            pytest.importorskip("h5py")
            .File(tmp_path / "y.h5", "w")
            .create_dataset("y", data=counts)
        )
    elif store == "zarr":
        stored = pytest.importorskip("zarr").create_array(tmp_path / "y.zarr", data=counts)
    else:
        stored = jnp.asarray(counts)
    batch = jf.fit_batch(DECAY, X, stored, p0=[2500, 0.6, 800])
    assert batch.params["k"][2, -200:] == approx(
        jf.fit_batch(DECAY, X, Y, p0=START).params["k"], rel=1e-3
    )
    assert batch[2, 17].rss == approx(batch.rss[2, 17])


def test_a_small_batch_keeps_its_data_and_a_large_one_notices_a_change():
    small, large = Y.copy(), np.tile(Y, (100, 1))
    kept, in_place = (jf.fit_batch(DECAY, X, y, p0=START) for y in (small, large))
    small += 1
    large += 1
    assert kept[0].fitted + kept[0].residuals == approx(Y[0])
    with pytest.raises(jf.InputError, match="changed"):
        in_place[0]


def test_a_batch_too_large_for_memory_is_refused_at_once():
    with pytest.raises(jf.InputError, match=r"need 72,000\.0 GB"):
        jf.fit_batch(DECAY, X, np.broadcast_to(Y[0], (10**12, len(X))), p0=START)


def test_ctrl_c_stops_the_workers():
    class Endless:
        shape, ndim, dtype, reads = (10**7, len(X)), 2, Y.dtype, 0

        def __getitem__(self, index):
            Endless.reads += 1
            if Endless.reads == 3:
                _thread.interrupt_main()
            return np.broadcast_to(Y[0], self.shape)[index]

    with pytest.raises(KeyboardInterrupt):
        jf.fit_batch(DECAY, X, Endless(), p0=START)
    assert Endless.reads < 100
    assert not any(thread.name.startswith("jaxfit") for thread in threading.enumerate())


def test_progress_bar(capsys):
    jf.fit_batch(DECAY, X, Y, p0=START)
    assert capsys.readouterr() == ("", "")
    jf.fit_batch(DECAY, X, Y, p0=START, progress=True)
    assert "fits" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"x": X[1:]}, r"x has the shape \(39,\)"),
        ({"p0": {"k": np.ones(7)}}, "p0 for k"),
        ({"weights": 1}, "sigma="),
        ({"Y": Y[:0]}, "shape"),
    ],
)
def test_bad_arguments(changes, words):
    with pytest.raises(jf.InputError, match=words):
        jf.fit_batch(DECAY, **{"x": X, "Y": Y, **changes})
