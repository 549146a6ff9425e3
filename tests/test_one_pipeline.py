"""A curve gets one answer and one verdict, whichever call fits it and whatever lies beside it."""

import dask.array
import numpy as np
import pytest
from helpers import decay, peak, quietly, values
from scipy.signal import lfilter

import jaxfit as jf


def saturation(x, v, k):
    return v * x / (k + x)


def sigmoid(x, a, k, m, c):
    return a / (1 + np.exp(-k * (x - m))) + c


def blurred(x, a, k, c):
    return np.convolve(a * np.exp(-k * x), [0.25, 0.5, 0.25])[: len(x)] + c


def line(x, a, b):
    return a * x + b


def hinge(x, a, b, c):
    return a * np.maximum(x - b, 0) + c


def vee(x, a, b, c):
    return a * np.abs(x - b) + c


MODELS = [
    (decay, [30, 0.5, 10]),
    (peak, [30, 5, 0.8, 10]),
    (saturation, [40, 2]),
    (sigmoid, [30, 2, 5, 10]),
    (blurred, [30, 0.5, 10]),
    (line, [3, 10]),
    (hinge, [6, 5.2, 10]),
    (vee, [5, 4.1, 10]),
]
LOSSES = [{}, {}, {"loss": "huber"}, {"loss": "cauchy", "f_scale": 2}, {"loss": "poisson"}]
LOSSES += [{"noise": "lognormal"}, {"noise": "relative"}]
CURVES = 48
DOUBTS = {"correlated_residuals", "uneven_noise", "overdispersed"}


def random_problem(seed, n=40):
    """Strong, faint and empty curves side by side, some with correlated or uneven noise."""
    random = np.random.default_rng(seed)
    model, typical = MODELS[seed % len(MODELS)]
    options = dict(LOSSES[random.integers(len(LOSSES))])
    x = np.linspace(0.2, 10, n)
    truth = typical * random.uniform(0.7, 1.3, (CURVES, len(typical)))
    truth[:, 0] *= random.choice([1, 1, 0.1, 1e-3 if model is not saturation else 1], CURVES)
    mean = np.array([model(x, *row) for row in truth])
    sigma, errors = random.uniform(0.5, 2, mean.shape), random.normal(size=mean.shape)
    errors[1::4] = lfilter([0.5], [1, -0.85], errors[1::4])
    errors[2::4] *= np.linspace(0.1, 2.5, n)
    y = abs(mean + sigma * errors)
    if options.get("loss") == "poisson":
        y = random.poisson(mean).astype(float)
    elif random.random() < 0.5:
        options["sigma"] = sigma
    if random.random() < 0.5:
        y[random.random(y.shape) < 0.1], options["nan_policy"] = np.nan, "omit"
    if random.random() < 0.5:
        options["bounds"] = ([0] * len(typical), [1.2 * value for value in typical])
    if random.random() < 0.6:
        options["p0"] = [float(value) for value in typical]
    return model, x, y, options


def of_curves(options, index):
    return {**options, "sigma": options["sigma"][index]} if "sigma" in options else options


def assert_same(result, alone):
    assert (result.status, result.flags) == (alone.status, alone.flags)
    errors = values(alone.stderr)
    if alone.success and np.isfinite(errors).all():
        assert (abs(values(result.params) - values(alone.params)) <= 0.01 * errors).all()
        np.testing.assert_allclose(values(result.stderr), errors, 0.02)


@pytest.mark.parametrize("seed", range(16))
def test_every_call_agrees(seed):
    model, x, y, options = random_problem(seed)
    rows = of_curves(options, slice(None)) | (
        {"sigma": options["sigma"].ravel()} if "sigma" in options else {}
    )
    with quietly():
        batch = jf.fit_batch(model, x, y, **options)
        lazy = jf.fit_batch(model, x, dask.array.from_array(y, (13, -1)), **options).compute()
        few = jf.fit_batch(model, x, y[:-6:-1], **of_curves(options, slice(None, -6, -1)))
        by = np.repeat(np.arange(CURVES), len(x))
        groups = jf.fit_groups(model, np.tile(x, CURVES), y.ravel(), by=by, **rows)
        alone = [jf.fit(model, x, y[i], **of_curves(options, i)) for i in range(0, CURVES, 3)]

    frame = batch.to_frame()
    for other in (
        lazy.to_frame(),
        groups.to_frame(),
        few.to_frame().set_axis(range(CURVES)[:-6:-1]),
    ):
        assert list(other["flags"]) == list(frame["flags"][other.index])
        np.testing.assert_allclose(other["rss"], frame["rss"][other.index], 1e-3)
    for i, expected in zip(range(0, CURVES, 3), alone, strict=True):
        assert_same(batch[i], expected)
        np.testing.assert_allclose(values(batch[i].stderr), values(batch.stderr)[:, i], 1e-3)


@pytest.mark.parametrize("seed", range(16))
def test_copies_of_a_curve_that_share_parameters_give_its_fit(seed):
    model, x, y, options = random_problem(seed)
    names, random = jf.Model(model).param_names, np.random.default_rng(seed)
    with quietly():
        for i in range(4):
            if "no_signal" in (alone := jf.fit(model, x, y[i], **of_curves(options, i))).flags:
                continue  # Two copies of it are twice the evidence.
            shared = list(random.choice(names, random.integers(1, len(names) + 1), replace=False))
            twice = jf.fit_batch(model, x, y[[i, i]], shared=shared, **of_curves(options, i))
            assert list(twice.status) == [alone.status] * 2
            if alone.success and "loss" not in options:
                np.testing.assert_allclose(twice.rss, alone.rss, 1e-5)
                assert twice[1].flags & DOUBTS == alone.flags & DOUBTS
            if alone.success:
                gaps = abs(values(twice[1].params) - values(alone.params))
                assert (gaps <= 0.2 * values(alone.stderr)).all()


@pytest.mark.parametrize("shared", ["b", "a", ["a", "c"], ["a", "b", "c"]])
def test_a_threshold_is_tried_past_its_rows_whatever_is_shared(shared):
    x, p0 = np.linspace(0, 10, 40), [0.3, 4, 1]
    for y in hinge(x, 0.3, 5.2, 1) + np.random.default_rng(0).normal(0, 0.3, (8, 40)):
        twice = jf.fit_batch(hinge, x, [y, y], p0=p0, shared=shared)
        np.testing.assert_allclose(twice.rss, jf.fit(hinge, x, y, p0=p0).rss, 1e-6)


@pytest.mark.parametrize("seed", [6, 8])
def test_both_backends_agree(seed):
    model, x, y, options = random_problem(seed)
    with quietly():
        native, alone = (jf.fit_batch(model, x, y, backend=b, **options) for b in ("auto", "jax"))
    assert list(alone.to_frame()["flags"]) == list(native.to_frame()["flags"])
    np.testing.assert_allclose(alone.rss, native.rss, 1e-3)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_long_data_keep_their_doubts(is_shuffled):
    random, x = np.random.default_rng(0), np.linspace(0, 10, 70_000)
    order = random.permutation(len(x)) if is_shuffled else slice(None)
    errors = random.normal(0, 0.1, len(x))

    def doubts(errors):
        return jf.fit(decay, x[order], (decay(x, 3, 0.5, 1) + errors)[order], p0=[3, 1, 1]).flags

    assert doubts(errors) == set()
    assert doubts(lfilter([1], [1, -0.2], errors)) == {"correlated_residuals"}
    assert doubts(errors * (1 + x / 10)) == {"uneven_noise"}


def test_summaries_tables_and_rankings_carry_doubts():
    x, random = np.linspace(0, 10, 100), np.random.default_rng(0)
    y = decay(x, 3, 0.5, 1) + lfilter([0.03], [1, -0.8], random.normal(size=(6, 100)))
    table = {"x": np.tile(x, 6), "y": y.ravel(), "by": np.arange(600) // 100}
    for many in (
        jf.fit_batch(decay, x, y),
        jf.fit_batch(decay, x, y, shared="k"),
        jf.fit_groups(decay, **table),
    ):
        assert many.success.all() and "6 flagged correlated_residuals" in str(many)
        assert many.to_frame()["flags"].str.contains("correlated_residuals").all()
        assert "patterned" in many[0].message
    for ranking in jf.compare_models([decay], x, y[0]), jf.compare_models([decay], **table):
        assert "correlated_residuals" in ranking.table["flags"].iloc[0]
        assert "even the best leaves residuals" in str(ranking)


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 8])
def test_long_data_agree_with_short(seed, monkeypatch):
    model, x, y, options = random_problem(seed, 3000)
    with quietly():
        short = [jf.fit(model, x, y[i], **of_curves(options, i)) for i in range(2)]
        monkeypatch.setattr("jaxfit.problem.problem.LONG", 1000)
        batch = jf.fit_batch(model, x, y[:2], **of_curves(options, slice(2)))
        for i, expected in enumerate(short):
            assert_same(jf.fit(model, x, y[i], **of_curves(options, i)), expected)
            assert_same(batch[i], expected)


@pytest.mark.parametrize("seed", [0, 1, 4, 7])
def test_doubtful_curves_of_many_slabs_are_pooled(seed, monkeypatch):
    model, x, y, options = random_problem(seed)
    starts = MODELS[seed % len(MODELS)][1] * np.linspace(0.9, 1.1, CURVES).reshape(6, 8, 1)
    options = {k: np.reshape(v, (6, 8, -1)) if k == "sigma" else v for k, v in options.items()}
    with quietly():
        whole = jf.fit_batch(model, x, y.reshape(6, 8, -1), **options | {"p0": starts})
        monkeypatch.setattr("jaxfit.pipeline.sources.slab_size", lambda *_: 4)
        monkeypatch.setattr("jaxfit.pipeline.many._WORTH_A_LOOK", 2)
        pooled = jf.fit_batch(model, x, y.reshape(6, 8, -1), **options | {"p0": starts})
    assert pooled.to_frame().equals(whole.to_frame())
