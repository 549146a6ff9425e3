"""The tests of the residuals: their sums against NumPy's, their level and their power."""

import numpy as np
import pytest
from pytest import approx
from scipy import signal

import jaxfit as jf

DECAY = "a*exp(-k*x) + c"
DOUBTS = ("correlated_residuals", "uneven_noise", "overdispersed")


def rates(model, x, y, **options):
    batch = jf.fit_batch(model, x, y, **options)
    return np.array([batch.flagged(flag).mean() for flag in DOUBTS])


def decays(rows, lanes=2000):
    x = np.linspace(0, 10, rows)
    return x, 3 * np.exp(-x / 2) + 0.1, np.random.default_rng(rows).normal(size=(lanes, rows))


@pytest.mark.parametrize("rows", [10, 30, 300])
def test_declared_noise_seldom_raises_a_doubt(rows):
    x, mean, noise = decays(rows)
    known = {"sigma": 0.02 * mean, "absolute_sigma": True}
    found = rates(DECAY, x, mean * (1 + 0.02 * noise), p0=[3, 0.5, 0.1], **known)
    assert (found < [0.03, 0.02, 0.02]).all() and (rows == 10 or (found > 0.003).all())
    assert (rates("quadratic", x, x**2 + noise, sigma=1, absolute_sigma=True) < 0.03).all()


@pytest.mark.parametrize("period", [2.5, 4])
def test_a_coarsely_sampled_wave_is_doubted_only_if_its_noise_is_correlated(period):
    x, noise, turn = np.arange(30.0), decays(30)[2] / 20, 2 * np.pi / period
    wave, options = "a*sin(w*x + b) + c", {"p0": [1, turn, 0.3, 0], "search": False}
    assert rates(wave, x, np.sin(turn * x + 0.3) + noise, **options)[0] < 0.025
    drift = signal.lfilter([1], [1, -0.7], noise)
    assert rates(wave, x, np.sin(turn * x + 0.3) + drift, **options)[0] > 0.7


def test_each_fault_raises_its_own_doubt():
    x, mean, noise = decays(30, 400)
    assert rates(DECAY, x, mean * (1 + 0.02 * noise), p0=[3, 0.5, 0.1])[1] > 0.85
    x, mean, noise = decays(600, 200)
    correlated = mean + 0.02 * signal.lfilter([1], [1, -0.2], noise)
    assert rates(DECAY, x, correlated, p0=[3, 0.5, 0.1]) == approx([1, 0, 0], abs=0.04)
    assert rates("linear", x, 20 + x + noise * (1 + abs(x - 5))) == approx([0, 1, 0], abs=0.04)
    too_wide = rates("linear", x, x + 1.2 * noise, sigma=1, absolute_sigma=True)
    assert too_wide == approx([0, 0, 1], abs=0.04)


def test_sparse_counts_are_overdispersed_only_if_they_clump():
    x, random = np.linspace(0, 1, 1000), np.random.default_rng(0)
    options = {"p0": [0.1], "loss": "poisson"}
    assert (rates("a + 0*x", x, random.poisson(0.1, (500, 1000)), **options) < 0.025).all()
    clumped = random.negative_binomial(0.1, 0.5, (100, 1000))
    assert rates("a + 0*x", x, clumped, **options)[2] > 0.95


@pytest.mark.parametrize("rows", [40, 300_000])
def test_the_closed_form_and_the_kernel_give_the_same_scores(rows):
    random = np.random.default_rng(0)
    x = 1e6 + random.uniform(0, 1, (2, rows))
    y = 1e7 + 3 * (x[0] - 1e6) + random.normal(size=rows) * (x[1] - 1e6 + 1)

    def plane(x, a, b):
        return a + b * (x[0] - 1e6)

    closed, iterated = (jf.fit(plane, x, y, solver=name)._fit.fits for name in ("lstsq", "lm"))
    assert closed.trends == approx(iterated.trends, abs=1e-3, rel=1e-4)
    assert closed.serial == approx(iterated.serial, abs=0.03)
    roots = abs(y - plane(x, *closed.theta[0])) ** 0.5
    expected = np.corrcoef(roots, x[1])[0, 1] * rows**0.5
    assert closed.trends[0, 3] == approx(expected, rel=0.1, abs=0.05)


def test_an_exact_fit_has_no_doubts():
    x = np.linspace(0, 10, 200)
    assert not jf.fit(DECAY, x, 3 * np.exp(-x / 2) + 1, p0=[2, 1, 0]).flags
    assert not jf.fit("cubic", x, x**3 / 7).flags
