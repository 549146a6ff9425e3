"""What must hold on a GPU. benchmarks/gpu.py runs these too, so they import no pytest."""

import sys
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from helpers import DECAY, decay, noisy, quietly, scipy_fit, values
from numpy.testing import assert_allclose

import jaxfit as jf
from jaxfit.backends.xla import backend
from jaxfit.pipeline.fits import Flag
from jaxfit.runtime.devices import is_cpu

TRUTH, START = [3, 0.5, 1], [2.5, 0.6, 0.8]
X, Y = noisy(decay, TRUTH, curves=(400,))


@contextmanager
def pretending():
    """A device that is named gets a GPU's plans, though it is the CPU."""
    assert jf.fit and jf.fit_batch  # Their modules are loaded by now.
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("jaxfit.") and getattr(module, "is_cpu", None) is is_cpu:
                stack.enter_context(patch.object(module, "is_cpu", lambda device: False))
        yield


def agrees_with_scipy(batch, lanes, rtol=1e-3):
    for lane in lanes:
        params, errors = scipy_fit(decay, X, Y[lane], TRUTH)
        assert (abs(values(batch.params)[:, lane] - params) < 2e-3 * errors).all()
        assert_allclose(values(batch.stderr)[:, lane], errors, rtol)


def have_same_flags(one, other):
    return all((one.flagged(flag.name) == other.flagged(flag.name)).all() for flag in Flag)


def a_batch(device):
    batch = jf.fit_batch(DECAY, X, Y, p0=START, device=device)
    assert batch.success.all()
    agrees_with_scipy(batch, (0, 150, 299))


def float32_on_the_device(device):
    y = Y.astype(np.float32)
    y[5, 5] = np.nan
    with quietly():
        batch = jf.fit_batch(
            DECAY, X, jax.device_put(y, device), p0=START, dtype="float32", device=device
        )
    assert np.flatnonzero(~batch.success).tolist() == [5] and batch.status[5] == "invalid_data"
    agrees_with_scipy(batch, (0, 299))


def no_start(device):
    agrees_with_scipy(jf.fit_batch(DECAY, X, Y, device=device), (0, 299))


def counts_and_bounds(device):
    y = np.random.default_rng(0).poisson(decay(X, 30, 0.5, 2), (300, len(X)))
    options = {"p0": [25, 0.4, 3], "bounds": {"k": (0, 0.5)}, "loss": "poisson"}
    with quietly():
        there, here = (jf.fit_batch(DECAY, X, y, device=d, **options) for d in (device, None))
    assert_allclose(values(there.params), values(here.params), 2e-3)


def one_fit_and_a_long_one(device):
    for n in (40, 70_000):
        x, y = noisy(decay, TRUTH, n)
        result = jf.fit(DECAY, x, y, p0=START, device=device)
        assert_allclose(values(result.params), scipy_fit(decay, x, y, TRUTH)[0], 1e-6)


def many_parameters(device):
    """Their sums are too many for a card's shared memory."""

    def lines(x, a, m, g, b, n, h, c, d):
        return a / (1 + ((x - m) / g) ** 2) + b / (1 + ((x - n) / h) ** 2) + c + d * x

    truth = [4, 3, 0.6, 3, 7, 0.8, 1, 0.1]
    x, y = noisy(lines, truth, 200, curves=(300,))
    batch = jf.fit_batch(lines, x, y, p0=truth, device=device)
    params, errors = scipy_fit(lines, x, y[7], truth)
    assert (abs(values(batch.params)[:, 7] - params) < 2e-3 * errors).all()


def counts_with_gaps_stay_on_the_device(device):
    order = np.random.default_rng(0).permutation(len(X))
    y = np.random.default_rng(0).poisson(decay(X[order], 300, 0.5, 20), (400, len(X))).astype("f4")
    y[::7, 3] = np.nan
    options = {"p0": [250, 0.4, 30], "loss": "poisson", "nan_policy": "omit"}
    with quietly(), patch.object(backend, "launch", wraps=backend.launch) as launch:
        there = jf.fit_batch(DECAY, X[order], jax.device_put(y, device), **options)
    with quietly():
        here = jf.fit_batch(DECAY, X[order], y, **options)
    sent = launch.call_args_list[0].args[1].data
    assert isinstance(sent.y, jax.Array) and isinstance(sent.weight, jax.Array)
    assert have_same_flags(there, here)
    assert_allclose(values(there.params), values(here.params), 1e-5)


def models_that_are_not_graphs(device):
    def sorting(x, a, k, c):
        return -jnp.sort(-a * jnp.exp(-k * x)) + c

    def on_the_host(x, a, k, c):
        return decay(x, float(a), k, c)

    agrees_with_scipy(jf.fit_batch(sorting, X, Y, p0=START, device=device), (0, 299))
    agrees_with_scipy(jf.fit_batch(on_the_host, X, Y[:3], p0=START, device=device), (0, 2))


def gradient_descent(device):
    agrees_with_scipy(jf.fit_batch(DECAY, X, Y[:8], p0=START, solver="sgd", device=device), (0, 7))


CHECKS = [a_batch, float32_on_the_device, no_start, counts_and_bounds, one_fit_and_a_long_one]
CHECKS += [many_parameters, counts_with_gaps_stay_on_the_device]
CHECKS += [models_that_are_not_graphs] + [gradient_descent] * bool(find_spec("optax"))
