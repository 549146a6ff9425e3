"""GPUs, several devices and several machines. The tests on a GPU skip where there is none."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from accelerator import CHECKS, START, X, Y, pretending
from helpers import DECAY, problem_of
from pytest import approx

import jaxfit as jf
from jaxfit.backends import choice
from jaxfit.backends.backend import Run
from jaxfit.backends.xla import backend, kernel
from jaxfit.runtime.compile import primitives, tracing
from jaxfit.runtime.threads import in_threads
from jaxfit.solvers.solver import Limits


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="there is no GPU")
@pytest.mark.parametrize("check", CHECKS)
def test_on_a_gpu(check):
    check(jax.devices()[0])


def test_a_gpus_tiles_take_the_steps_that_the_cpu_does(monkeypatch):
    monkeypatch.setattr(backend, "_GPU_IDLE", 1 << 10)
    monkeypatch.setattr(backend, "_GPU_TILE", 1 << 16)
    widths, launch = [], backend.launch
    monkeypatch.setattr(backend, "launch", lambda *a: widths.append(a[0].lanes) or launch(*a))
    random = np.random.default_rng(0)
    weight = random.uniform(0.5, 2, Y.shape) * (random.random(Y.shape) > 0.1)
    problem = problem_of(DECAY, X, Y, weight=weight).but(upper=np.array([[np.inf, 0.5, np.inf]]))
    starts = np.tile([2.5, 0.4, 0.8], (len(Y), 1))
    starts[::50, 1] = -1  # stragglers
    here = choice.solve(problem, starts, Run(200, 1e-4))
    with pretending():
        there = choice.solve(problem.but(devices=(jax.devices()[0],)), starts, Run(200, 1e-4))
    assert widths[:2] == [256, 256] and set(widths[2:]) == {16}
    for name in ("theta", "variance", "rss", "total", "autocorrelation", "used", "stop"):
        assert getattr(there, name) == approx(getattr(here, name), rel=1e-5, abs=1e-6), name
    assert np.mean(there.steps == here.steps) > 0.95


@pytest.mark.parametrize("rows", [64, 16_384])
def test_a_gpus_kernel_has_one_loop_and_is_sized_to_the_batch(rows):
    problem = problem_of(DECAY, np.arange(rows), np.zeros((40, rows), np.float32))
    plan = backend.kernel_spec(
        problem.but(devices=(SimpleNamespace(platform="gpu"),)), 40, Run(60, 1e-3)
    )
    args = kernel.pad_input(plan, problem, np.ones((40, 3)), Limits(np.ones(1), np.ones(1)))
    assert args.data[0].y.nbytes <= max(2 * problem.data.y.nbytes, 1 << 18)
    with tracing():
        traced = jax.jit(partial(kernel.kernel, plan, problem)).trace(args)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("stablehlo.while") == 1 and "cond" not in primitives(traced.jaxpr)


def test_the_default_device_reaches_worker_threads():
    with jax.default_device(device := jax.devices()[0]):
        assert set(in_threads(lambda _: jax.default_device.value, range(4), 2)) == {device}


def test_several_devices_share_a_batch_with_only_jax_installed():
    code = """
import sys
sys.modules.update(dict.fromkeys("llvmlite pandas optax matplotlib cloudpickle tqdm".split()))
sys.modules["threadpoolctl"] = None
import jax, numpy as np, jaxfit as jf
from jaxfit.backends.xla import kernel
jax.config.update("jax_num_cpu_devices", 2)
from helpers import noisy
x, y = noisy(lambda x, k: np.exp(-k * x), [0.5], 16, 1e-3, curves=(512,))
used, call = set(), kernel.call
def noted(*args):
    outcome = call(*args)
    used.update(outcome.theta.devices())
    return outcome
kernel.call = noted
batch = jf.fit_batch("exp(-k*x)", x, y, p0=[1], search=False, device="cpu")
assert np.allclose(batch.params["k"], 0.5, 0.01) and len(used) == 2
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=os.path.dirname(__file__))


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

    def kernels_built():
        compile = sys.modules.get("jaxfit.runtime.compile")
        return compile._slot.cache_info().misses if compile else 0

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
        assert max(client.run(kernels_built).values()) == 4  # loop, algebra, sums, model
