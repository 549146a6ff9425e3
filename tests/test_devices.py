"""GPUs, several devices and several machines. The tests on a GPU skip where there is none."""

import os
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DECAY, decay, noisy, values
from pytest import approx

import jaxfit as jf
from jaxfit.runtime import compile as compiler

START = [2.5, 0.6, 0.8]
X, Y = noisy(decay, [3, 0.5, 1], curves=(400,))
on_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="there is no GPU")


def every_kind_of_fit(**options):
    x, y = noisy(decay, [3, 0.5, 1], 70_000)
    results = [
        jf.fit(DECAY, X, Y[0], **options),
        jf.fit("quadratic", X, Y[0], **options),
        jf.fit(DECAY, X, Y[0], solver=jf.Optax("adam", batch_size=16), **options),
        jf.fit(DECAY, x, y, p0=START, **options),
        jf.fit_batch(DECAY, X, Y, loss="poisson", **options),
        jf.fit_batch(DECAY, X, Y, p0=START, dtype="float32", **options),
        jf.fit_batch(DECAY, X, Y, p0=START, solver="sgd", **options),
    ]
    return np.concatenate([values(result.params).ravel() for result in results])


def test_every_kernel_lowers_for_cuda(monkeypatch):
    compile_here, lowered = compiler._compile, []

    def lower_too(function, args, *rest):
        lowered.append(
            jax.export.export(
                jax.jit(lambda *a: jax.tree.leaves(function(*a))), platforms=["cuda"]
            )(*args)
        )
        return compile_here(function, args, *rest)

    # Plan as for an accelerator, and run those plans on the CPU.
    monkeypatch.setattr("jaxfit.backends.xla.plans.is_cpu", lambda device: False)
    monkeypatch.setattr("jaxfit.backends.xla.plans._SLAB_VALUES", {"cpu": 1 << 20, "gpu": 1 << 16})
    monkeypatch.setattr(compiler, "_compile", lower_too)
    result = every_kind_of_fit()
    assert len(lowered) >= 7 and result[:3] == approx(
        values(jf.fit(DECAY, X, Y[0], p0=START).params)
    )
    assert np.median(result[-800:-400]) == approx(0.5, abs=0.01)


def test_several_devices_share_a_batch():
    code = """
import jax, numpy as np, jaxfit as jf
jax.config.update("jax_num_cpu_devices", 3)
from helpers import DECAY, decay, noisy
x, y = noisy(decay, [3, 0.5, 1], curves=(30_000,))
one = jf.fit_batch(DECAY, x, y, p0=[2, 1, 1], device=jax.devices("cpu")[2])
every = jf.fit_batch(DECAY, x, y, p0=[2, 1, 1], device="cpu")
assert every.success.all() and np.allclose(one.params["k"], every.params["k"], 1e-10)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=os.path.dirname(__file__))


def test_an_array_on_a_device_is_fitted_there(monkeypatch):
    monkeypatch.setattr("jaxfit.data.curves.is_cpu", lambda device: False)
    y = np.tile(Y, (3, 1)).astype(np.float32)
    y[5, 5] = np.nan
    for model, p0 in (DECAY, START), (DECAY, None), ("quadratic", None):
        with pytest.warns(jf.FitWarning):
            there, here = (jf.fit_batch(model, X, array, p0=p0) for array in (jnp.asarray(y), y))
        assert list(there.success) == list(here.success) and there[7].success
        np.testing.assert_allclose(there.rss, here.rss, 1e-6)


@on_gpu
def test_a_gpu_agrees_with_the_cpu():
    assert every_kind_of_fit(device="gpu") == approx(every_kind_of_fit(device="cpu"), rel=1e-3)


def test_xarray_keeps_its_coordinates():
    xarray = pytest.importorskip("xarray")
    coords = {"time": X, "row": np.arange(20) * 0.5, "column": list("abcdefghijklmnopqrst")}
    stack = xarray.DataArray(Y.T.reshape(-1, 20, 20), coords)
    expected = jf.fit_batch(DECAY, X, Y, p0=START).params["k"][45]
    for array in (stack, stack.chunk(row=10)):
        batch = jf.fit_batch(DECAY, "time", array, p0={"a": stack[0].T, "k": 0.6, "c": 0.8})
        assert float(batch.params["k"].sel(row=1.0, column="f")) == approx(expected, rel=1e-4)
        assert batch.to_frame().loc[(1.0, "f"), "success"] and batch.status.dims == (
            "row",
            "column",
        )


def test_dask_is_lazy_and_survives_a_lost_worker():
    distributed, da = pytest.importorskip("distributed"), pytest.importorskip("dask.array")

    def slowly(block):
        time.sleep(0.1)
        return block

    y = np.tile(Y, (10, 1))
    lazy = da.from_array(y, (100, 20)).map_blocks(slowly, dtype=float)
    batch = jf.fit_batch(
        lambda x, a, k, c: a * np.exp(-k * x) + c, X, lazy, p0=np.tile(START, (4000, 1))
    )
    assert isinstance(batch.params["k"], da.Array) and "not yet computed" in str(batch)
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        pids = client.run(os.getpid)
        future = client.compute(batch.params["k"])
        time.sleep(1.5)
        assert not future.done()
        os.kill(next(iter(pids.values())), signal.SIGKILL)
        assert future.result() == approx(jf.fit_batch(DECAY, X, y, p0=START).params["k"])
        compiled = client.run(
            lambda: (
                sys.modules["jaxfit.runtime.compile"]._slot.cache_info().misses
                if "jaxfit.runtime.compile" in sys.modules
                else 0
            )
        )
        assert max(compiled.values()) == 1
