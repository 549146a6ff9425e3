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
from accelerator import (
    CHECKS,
    START,
    X,
    Y,
    agrees_with_scipy,
    counts_with_gaps_stay_on_the_device,
    have_same_flags,
    pretending,
)
from helpers import DECAY, decay, problem_of, quietly
from pytest import approx

import jaxfit as jf
from jaxfit.backends import choice
from jaxfit.backends.backend import Run
from jaxfit.backends.xla import backend, kernel
from jaxfit.runtime import tiles
from jaxfit.runtime.compile import primitives, tracing
from jaxfit.runtime.threads import cores, in_threads
from jaxfit.solvers.assess import Stop
from jaxfit.solvers.solver import Limits


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="there is no GPU")
@pytest.mark.parametrize("check", CHECKS)
def test_on_a_gpu(check):
    check(jax.devices()[0])


@pytest.fixture
def card(monkeypatch):
    """A pretended one. Its `kernels` are those that have been launched, in order."""
    card = SimpleNamespace(device=jax.devices("cpu")[0], kernels=[], room=np.inf)

    def call(key, *args, call=kernel.call):
        if key[0].lanes > card.room:
            card.refusals += 1
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        card.kernels.append(key)
        return call(key, *args)

    monkeypatch.setattr(kernel, "call", call)
    monkeypatch.setattr(backend, "_GPU_IDLE", 1 << 10)
    monkeypatch.setattr(choice, "_GPU_SLAB_LANES", 256)
    monkeypatch.setattr(tiles, "_too_wide", set())
    with pretending():
        yield card


def test_a_gpus_tiles_take_the_steps_that_the_cpu_does(card, monkeypatch):
    monkeypatch.setattr(backend, "_GPU_TILE", 1 << 16)
    problem = problem_of(DECAY, X, Y).but(upper=np.array([[np.inf, 0.5, np.inf]]))
    starts = np.tile([2.5, 0.4, 0.8], (len(Y), 1))
    starts[0, 1] = -4  # a straggler
    here = choice.solve(problem, starts, Run(200, 1e-4))
    problem = problem.but(devices=(card.device,))
    assert backend.XLA.solve(problem, starts, Run(200, 1e-4)).stop[0] == Stop.RUNNING
    there = choice.solve(problem, starts, Run(200, 1e-4))
    assert {key[0].lanes for key in card.kernels} == {256}
    for name in ("theta", "variance", "rss", "total", "autocorrelation", "used", "stop"):
        assert getattr(there, name) == approx(getattr(here, name), rel=1e-5, abs=1e-6), name
    assert np.mean(there.steps == here.steps) > 0.95


@pytest.mark.parametrize("p0", [START, None])
def test_a_batch_has_one_solver_on_a_card_whatever_its_doubts(card, p0):
    y = np.tile(Y, (2, 1))[:600]
    y[::5] -= decay(X, 2.95, 0.5, 0)  # faint
    with quietly():
        there, here = (jf.fit_batch(DECAY, X, y, p0=p0, device=d) for d in (card.device, None))
    assert len(card.kernels) >= 3 and len(set(card.kernels)) == 1
    assert have_same_flags(there, here) and there.rss == approx(here.rss, rel=1e-5)


def test_tiles_are_halved_where_memory_runs_out(card, monkeypatch):
    monkeypatch.setattr(choice, "_GPU_SLAB_LANES", 1024)
    card.room, card.refusals = 256, 0
    batch = jf.fit_batch(DECAY, X, np.tile(Y, (10, 1)), p0=START, device=card.device)
    assert {key[0].lanes for key in card.kernels} == {256} and 2 <= card.refusals <= 2 * cores()
    agrees_with_scipy(batch, (0, 200, 399))


def test_other_errors_are_not_taken_for_a_lack_of_memory():
    def work(lanes, width, device):
        raise jax.errors.JaxRuntimeError(f"INTERNAL: at {width}")

    with pytest.raises(jax.errors.JaxRuntimeError, match="at 8"):
        tiles.map_tiles(work, 20, 8, tuple(jax.devices()[:1]), 1)


@pytest.mark.parametrize("free", [1 << 27, 1 << 31, 1 << 36])
def test_the_slabs_under_way_fit_in_what_is_free(free, monkeypatch):
    monkeypatch.setattr(choice, "cores", lambda: 64)
    stats = {"bytes_limit": 1 << 37, "bytes_in_use": (1 << 37) - free}
    cards = (SimpleNamespace(platform="gpu", memory_stats=lambda: stats),)
    slab = choice.slab_size(200, 7, cards)
    workers = choice.count_workers(slab, 200, 7, cards)
    jacobians = workers * slab * 200 * 8 * 8  # bytes
    assert workers >= 4 and free / 32 < jacobians < free / 2


def test_by_default_a_card_gets_only_work_that_repays_its_compile(card, monkeypatch):
    jf.fit_batch(DECAY, X, Y, p0=START)
    assert not card.kernels
    monkeypatch.setattr(choice, "_WORTH_COMPILING", Y.size // cores())
    jf.fit_batch(DECAY, X, Y, p0=START)
    assert len(card.kernels) == 2


def test_data_on_a_card_stay_there(card):
    counts_with_gaps_stay_on_the_device(card.device)


@pytest.mark.parametrize("rows", [64, 16_384])
def test_a_gpus_kernel_has_one_loop_and_is_sized_to_the_batch(rows):
    cpu = jax.devices("cpu")[0]
    problem = problem_of(DECAY, np.arange(rows), np.zeros((40, rows), np.float32))
    with pretending():
        spec = backend.kernel_spec(problem.but(devices=(cpu,)), 40, Run(60, 1e-3))
    args = kernel.pad_input(spec, problem, np.ones((40, 3)), Limits(np.ones(1), np.ones(1)), cpu)
    assert args.data[0].y.nbytes <= max(2 * problem.data.y.nbytes, 1 << 18)
    with tracing():
        traced = jax.jit(partial(kernel.kernel, spec, problem)).trace(args)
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
    used.update(outcome.rows.devices())
    return outcome
kernel.call = noted
batch = jf.fit_batch("exp(-k*x)", x, y, p0=[1], search=False, device="cpu")
assert np.allclose(batch.params["k"], 0.5, 0.01) and len(used) == 2
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=os.path.dirname(__file__))


def test_xarray_keeps_its_coordinates():
    xarray, _ = pytest.importorskip("xarray"), pytest.importorskip("dask")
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
