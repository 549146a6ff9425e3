"""A curve gets one answer and one verdict, whichever call fits it and whatever lies beside it."""

import dask.array
import numpy as np
import pytest
from helpers import decay, peak, quietly, values

import jaxfit as jf


def saturation(x, v, k):
    return v * x / (k + x)


def sigmoid(x, a, k, m, c):
    return a / (1 + np.exp(-k * (x - m))) + c


def blurred(x, a, k, c):
    return np.convolve(a * np.exp(-k * x), [0.25, 0.5, 0.25])[: len(x)] + c


def line(x, a, b):
    return a * x + b


MODELS = [
    (decay, [30, 0.5, 10]),
    (peak, [30, 5, 0.8, 10]),
    (saturation, [40, 2]),
    (sigmoid, [30, 2, 5, 10]),
    (blurred, [30, 0.5, 10]),
    (line, [3, 10]),
]
LOSSES = [{}, {}, {"loss": "huber"}, {"loss": "cauchy", "f_scale": 2}, {"loss": "poisson"}]
LOSSES += [{"noise": "lognormal"}, {"noise": "relative"}]
CURVES = 48


def random_problem(seed, n=40):
    """Strong, faint and empty curves side by side."""
    random = np.random.default_rng(seed)
    model, typical = MODELS[seed % len(MODELS)]
    options = dict(LOSSES[random.integers(len(LOSSES))])
    x = np.linspace(0.2, 10, n)
    truth = typical * random.uniform(0.7, 1.3, (CURVES, len(typical)))
    truth[:, 0] *= random.choice([1, 1, 0.1, 1e-3 if model is not saturation else 1], CURVES)
    mean = np.array([model(x, *row) for row in truth])
    sigma = random.uniform(0.5, 2, mean.shape)
    y = abs(mean + sigma * random.normal(size=mean.shape))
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


@pytest.mark.parametrize("seed", range(18))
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


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 5, 6])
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
