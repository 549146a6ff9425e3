"""backend="jax" gives the native kernel's fits with no native code, and stands in for it."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DECAY, decay, noisy, quietly, values
from pytest import approx
from scipy.integrate import odeint

import jaxfit as jf
from jaxfit.backends import choice

X, Y = noisy(decay, [30, 0.5, 10], 32, noise=1, curves=(4,))
START = [25, 0.6, 9]
CORRELATED = 0.5 ** abs(np.arange(len(X)) - np.arange(len(X))[:, None])


def on_both(call):
    """What it returns by default, and on JAX with the way to native code barred."""
    with quietly(), pytest.MonkeyPatch.context() as patch:
        native = call("auto")
        patch.setattr(choice, "_load_native_backends", lambda: pytest.fail("it ran natively"))
        return native, call("jax")


def assert_same(native, alone):
    errors = values(native.stderr)
    assert np.all(native.success) and np.array_equal(alone.flags, native.flags)
    assert (abs(values(alone.params) - values(native.params)) <= 3e-3 * errors).all()
    assert values(alone.stderr) == approx(errors, rel=1e-3)


def blurred(x, a, k, c):
    return np.convolve(a * np.exp(-k * x), [0.7, 0.3])[: len(x)] + c


def by_odeint(x, a, k, c):
    return odeint(lambda u, _: -k * u, [a], x)[:, 0] + c


KINDS = {
    "a search": {"p0": None},
    "bounds and fixed values": {"bounds": {"k": (0.6, 1)}, "fixed": {"c": 10.5}},
    "a robust loss and a prior": {"loss": "huber", "priors": {"k": (0.5, 0.02)}},
    "counts": {"y": Y[0].round(), "loss": "poisson"},
    "errors in x": {"sigma": 1, "x_sigma": 0.02},
    "a covariance matrix": {"sigma": CORRELATED},
    "a convolution": {"model": blurred},
    "a program": {"model": lambda x, a, k, c: c - jnp.sort(-a * jnp.exp(-k * x))},
    "a model on the host": {"model": lambda x, a, k, c: decay(x, a, float(k), c)},
    "an ODE": {"model": by_odeint},
    "a linear model": {"model": "quadratic"},
    "Optax": {"solver": "sgd"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_one_fit(kind):
    given = {"model": DECAY, "x": X, "y": Y[0], "p0": START} | KINDS[kind]
    assert_same(*on_both(lambda backend: jf.fit(**given, backend=backend)))


@pytest.mark.parametrize("shared", [None, "k"])
def test_batches_and_groups(shared):
    def batch(backend):
        return jf.fit_batch(DECAY, X, Y, p0=START, shared=shared, backend=backend).to_frame()

    def groups(backend):
        rows = {"x": np.tile(X, len(Y)), "y": Y.ravel(), "by": np.arange(Y.size) // len(X)}
        return jf.fit_groups(DECAY, **rows, p0=START, shared=shared, backend=backend).to_frame()

    for native, alone in on_both(batch), on_both(groups):
        assert list(alone["flags"]) == list(native["flags"])
        for name in "a", "k", "c", "k_stderr", "rss":
            assert alone[name].to_numpy() == approx(native[name].to_numpy(), rel=2e-4)


@pytest.mark.parametrize("shared", [None, "k"])
@pytest.mark.parametrize("method", ["profile", "bootstrap"])
def test_intervals(method, shared):
    def interval(backend):
        found = jf.fit_batch(DECAY, X, Y[:2], p0=START, shared=shared, backend=backend)
        options = {"n_samples": 30} if method == "bootstrap" else {}
        return np.array(found[1].confint(method=method, **options), float)

    native, alone = on_both(interval)
    assert alone == approx(native, rel=1e-3)


def test_a_ranking_and_a_race():
    def ranking(backend):
        return jf.compare_models([DECAY, "quadratic"], X, Y[0], backend=backend).table["aicc"]

    def race(backend):
        options = {"solvers": ["lm", "sgd"], "p0": START, "starts": 1, "backend": backend}
        options["learning_rates"] = [0.1]
        return jf.compare_solvers(DECAY, X, Y[0], **options).table["steps_to_target"].sort_index()

    for native, alone in on_both(ranking), on_both(race):
        assert alone.to_numpy() == approx(native.to_numpy(), rel=1e-6)


def test_a_library_that_will_not_load_gives_one_warning():
    code = """
import ctypes, sys, warnings
import numpy as np, jaxfit as jf
x = np.arange(9.0)
def fit(**options):
    assert abs(jf.fit("exp(-k*x)", x, np.exp(-x), p0=[2], **options).params["k"] - 1) < 1e-9
fit(backend="jax")
assert "llvmlite" not in sys.modules
def refuse(*_, **__):
    raise OSError("cannot load")
ctypes.CDLL.__init__ = refuse
with warnings.catch_warnings(record=True, action="always") as caught:
    fit(), fit()
assert ["llvmlite doesn't work" in str(each.message) for each in caught] == [True]
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("step", ["check_jit_execution", "create_mcjit_compiler"])
def test_code_that_will_not_run_is_found_before_a_fit_needs_it(step, monkeypatch):
    def refuse(*_):
        raise OSError("no executable memory")

    monkeypatch.setattr(f"llvmlite.binding.{step}", refuse)
    with pytest.warns(RuntimeWarning, match="no executable memory"):
        assert choice._load_native_backends.__wrapped__() == ()
