"""Models with a constant linear map between row-by-row parts."""

import jax.scipy.signal
import numpy as np
import pytest
import scipy.optimize
import scipy.signal
from numpy.testing import assert_allclose
from test_tracing import COMPLEX, JAX, NUMPY, check, reference, traced

import jaxfit as jf
from jaxfit.tracing.program import Program
from jaxfit.tracing.staged import Staged

T = np.arange(80) * 0.1
RESPONSE = np.exp(-(((T[:12] - 0.5) / 0.2) ** 2))
MATRIX = np.random.default_rng(0).random((80, 80))
BASIS = np.cos(np.outer(T, np.arange(20)))
NODES, WEIGHTS = np.polynomial.legendre.leggauss(700)
THETA = [3, 1.5, 0.2]


def decay(m, t, a, tau):
    return a * m.exp(-t / tau)


def direct(m, t, a, tau, c):
    return m.convolve(decay(m, t, a, tau), RESPONSE)[: len(t)] + c


def by_fft(m, t, a, tau, c, size=256):
    spectrum = m.fft.rfft(decay(m, t, a, tau), size) * np.fft.rfft(RESPONSE, size)
    return m.fft.irfft(spectrum, size)[: len(t)] + c


def by_signal(m, t, a, tau, c):
    convolve = (jax.scipy if m is JAX else scipy).signal.fftconvolve
    return m.log(convolve(decay(m, t, a, tau), RESPONSE, "same") + c)


def circular(m, t, a, tau, c):
    spectrum = m.fft.fft(decay(m, t, a, tau)) * np.fft.fft(RESPONSE, len(t))
    return m.fft.ifft(spectrum).real + c


def integral(m, t, a, tau, c):
    rate = decay(m, t, a, tau)
    return m.concatenate([m.zeros(1), m.cumsum((rate[1:] + rate[:-1]) * m.diff(t) / 2)]) + c


def response_from_x(m, t, a, tau, c):
    return m.convolve(decay(m, t, a, tau), m.exp(-((t[:9] - 0.4) ** 2)), "same") + c


ANY_X = {
    "direct": direct,
    "fft": by_fft,
    "signal": by_signal,
    "circular": circular,
    "integral": integral,
    "response from x": response_from_x,
    "two": lambda m, t, a, tau, c: a * direct(m, t, 1, tau, 0) + direct(m, t, 2, c, 0) * t,
    "twice": lambda m, t, a, tau, c: m.cumsum(direct(m, t, a, tau, 0)[::-1]) + c,
    "normalised": lambda m, t, a, tau, c: a * (d := decay(m, t, 1, tau)) / d.sum() + c,
    "peaked": lambda m, t, a, tau, c: a * (d := t * decay(m, t, 1, tau)) / d.max() + (c - d).min(),
    "shifted": lambda m, t, a, tau, c: decay(m, t - t[0], a, tau) + c * (t - t.mean()) / len(t),
    "table": lambda m, t, a, tau, c: a * m.interp(t, T, T**2) ** tau + c,
    "quadrature": lambda m, t, a, tau, c: decay(m, t[:, None], a, tau + NODES) @ WEIGHTS + c,
    "components": lambda m, t, a, tau, c: m.convolve(
        m.exp(-t[:, None] / m.array([tau, c])) @ m.array([a, 1.0]), RESPONSE, "same"
    ),
}
THIS_X = {
    "matrix": lambda m, t, a, tau, c: MATRIX @ decay(m, t, a, tau) + c,
    "array": lambda m, t, a, tau, c: a * MATRIX[0] + t / tau + c * (MATRIX[1] > 0.5),
    "basis": lambda m, t, a, tau, c: BASIS @ (a * m.exp(-np.arange(20) / tau)) + c,
    "grid": lambda m, t, a, tau, c: direct(m, T, a, tau, c),
    "groups": lambda m, t, a, tau, c: m.array([a, tau, c])[np.arange(80) % 3] * t,
    "padded": lambda m, t, a, tau, c: (
        m.convolve(m.pad(decay(m, t, a, tau), 2, "edge"), RESPONSE[:5], "valid") + c
    ),
}


@pytest.mark.parametrize("name", ANY_X | THIS_X)
def test_stages_give_the_model_and_its_derivatives(name):
    curve = check((ANY_X | THIS_X)[name], THETA, T, kind=Staged, kernel=name == "fft")
    for stage in curve.stages(T[None, None]).inner if name != "peaked" else ():
        values = np.random.default_rng(0).random(stage.nodes.shape[-1])
        windows = values[stage.first[:, None] + np.arange(stage.band.shape[1])]
        assert_allclose((stage.band * windows).sum(1), stage.mapped(values))


@pytest.mark.parametrize("name", ["direct", "integral", "response from x", "shifted", "table"])
def test_another_x_for_each_lane(name):
    model, random = ANY_X[name], np.random.default_rng(0)
    curve = traced(model, THETA, T)
    for lanes, rows in ((1, 80), (3, 50)):
        x = np.sort(random.uniform(0, 5, (lanes, 1, rows)))
        theta = THETA * random.uniform(0.5, 1, (lanes, 3))
        wanted = [model(NUMPY, x[i, 0], *theta[i]) for i in range(lanes)]
        assert_allclose(curve.values(x, theta), wanted)


@pytest.mark.parametrize("model", [direct, by_fft, circular])
def test_the_band_is_the_response_with_no_round_off(model):
    curve = traced(model, THETA, T)
    (stage,) = curve.stages(T[None, None]).inner
    assert stage.band.shape == (80, 12) and (stage.band >= 0).all()
    assert curve.linear == (True, False, True)


@pytest.mark.parametrize("mode", ["full", "same"])
def test_a_long_convolution_has_only_the_band_that_matters(mode):
    t = np.arange(500) * 0.02
    response = np.exp(-(((t[:400] - 0.5) / 0.1) ** 2))

    def model(m, t, a, tau, c):
        return m.convolve(decay(m, t, a, tau), response, mode)[: len(t)] + c

    (stage,) = check(model, THETA, t, kind=Staged).stages(t[None, None]).inner
    assert stage.band.shape[1] < 60


def test_a_batch_that_is_divided_by_its_maximum_fits_as_in_scipy():
    def pulse(t, a, mu, s):
        shape = np.exp(-(((t - mu) / s) ** 2))
        return a * shape / np.max(shape)

    y = pulse(T, 2, 3.03, 1) + np.random.default_rng(0).normal(0, 0.02, (10, len(T)))
    batch = jf.fit_batch(pulse, T, y)
    wanted, covariance = scipy.optimize.curve_fit(pulse, T, y[7], [2, 3.03, 1])
    assert_allclose(list(batch[7].params.values()), wanted, 1e-6)
    assert_allclose(list(batch[7].stderr.values()), np.sqrt(np.diag(covariance)), 1e-4)


def test_it_runs_with_no_compiling(compilations):
    curve, theta = traced(direct, THETA, T), np.tile(THETA, (4000, 1))
    compilations.clear()
    assert_allclose(curve.values(T[None] + 1, theta)[-1], direct(NUMPY, T + 1, *THETA))
    assert_allclose(curve.gradients(T[None], theta)[0][-1], reference(direct, THETA, T)[1])
    assert not compilations


def test_the_sketch_leaves_out_the_map():
    sketch = traced(direct, THETA, T).sketch
    wanted = decay(NUMPY, T, *THETA[:2]) * RESPONSE.sum() + THETA[2]
    assert_allclose(sketch.values(T[None], np.array(THETA)), wanted, rtol=0.1)


def test_complex_values_after_a_map():
    def model(m, t, a, tau, c):
        return m.fft.fft(decay(m, t, a, tau)) + c / (1j + t)

    check(model, THETA, T, COMPLEX, kind=Staged)


@pytest.mark.parametrize(
    "model",
    [
        lambda m, t, a, tau, c: m.convolve(decay(m, t, a, tau), m.exp(-t[:9] / c), "same"),
        lambda m, t, a, tau, c: m.cumsum(m.sin(m.cumsum(decay(m, t, a, tau)) * c)),
        lambda m, t, a, tau, c: m.cumsum(m.cumsum(decay(m, t, a, tau)) + t) * c,
    ],
)
def test_a_map_that_is_not_constant_and_linear_stays_a_program(model):
    assert type(traced(model, THETA, T)) is Program
