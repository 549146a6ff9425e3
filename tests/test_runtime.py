import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import DECAY, decay, noisy, values
from pytest import approx

import jaxfit as jf

X, Y = noisy(decay, [3, 0.5, 1])
FACTOR = 1.0


def test_similar_work_compiles_nothing(compilations):
    def work(n, start):
        x, y = noisy(decay, [3, 0.5, 1], n, curves=(2 * n,))
        jf.fit(lambda x, a, k, c: a * jnp.exp(-k * x) + c, x, y[0], p0=[start, 1, 1])
        jf.fit(DECAY, x, y[0], p0=[start, 1, 1], solver=optax.adam(1e-2))
        jf.fit_batch(lambda x, a, k, c: decay(x, a, k, c), x, y, p0=[start, 0.5, 1])
        jf.fit("quadratic", x, y[0]).band(x)

    work(40, 2)
    compilations.clear()
    work(47, 2.5)
    jf.fit("a/(1 + (k*x)**2) + c", X, Y)  # a new model, with a search
    assert not compilations
    jax.jit(lambda a: a + 1)(1.0)
    assert compilations


def test_nothing_goes_stale(monkeypatch):
    array, table, holder, cell = np.ones(1), {"f": 1.0}, SimpleNamespace(f=1.0), 1.0
    per_row = np.ones(len(X))

    def helper(x):
        return FACTOR * x

    models = [
        lambda x, a: a * FACTOR * x,
        lambda x, a: a * helper(x),
        jax.jit(lambda x, a: a * FACTOR * x),
        lambda x, a: a * cell * x,
        lambda x, a: a * array[0] * x,
        lambda x, a: a * per_row * x,
        lambda x, a: a * table["f"] * x,
        lambda x, a: a * holder.f * x,
        lambda x, a: float(a) * FACTOR * x,
    ]
    frozen = jf.Model(models[0])
    before = [jf.fit(model, X, 6 * X) for model in models]
    monkeypatch.setitem(globals(), "FACTOR", 2.0)
    array[0] = per_row[:] = table["f"] = holder.f = cell = 2.0
    for model, old in zip(models, before, strict=True):
        assert jf.fit(model, X, 6 * X).params["a"] == approx(3)
        assert old.params["a"] == approx(6) and old.predict(X) == approx(6 * X)
    assert jf.fit(frozen, X, 6 * X).params["a"] == approx(6)


def test_optimizers_with_other_settings_are_not_confused():
    for rate in (1e-3, 2e-3):
        with pytest.warns(jf.FitWarning):
            result = jf.fit("a*x", X, X, solver=jf.Optax(optax.sgd(rate), False), max_steps=1)
        assert result.params["a"] == approx(rate * np.mean(X**2))


@pytest.mark.parametrize("x64", [False, True])
def test_global_settings_and_captured_arrays_are_untouched(x64):
    basis = np.sin(X) + 1e-10
    users = jax.jit(lambda a: a * basis)
    with (
        jax.enable_x64(x64),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        settings, before = dict(jax.config.values), users(1.0)
        result = jf.fit(lambda x, a, b: a * basis + b * x, X, 2 * basis + X)
        assert values(result.params) == approx([2, 1], rel=1e-13)
        assert jax.config.values == settings and users(1.0).dtype == before.dtype
        assert jnp.ones(1).dtype == (np.float64 if x64 else np.float32)


def test_a_model_may_ignore_x():
    batch = jf.fit_batch(lambda x, c: np.exp(c), X, np.tile(Y, (40, 1)), p0=[1], search=False)
    assert batch.params["c"] == approx(np.log(Y.mean()), rel=1e-3)


def test_threads_give_the_same_answers_as_in_turn():
    def work(seed):
        x, y = noisy(decay, [3, 0.5, 1], seed=seed)
        return jf.fit(lambda x, a, k, c: decay(x, a, k, c + seed % 3), x, y).params

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == list(map(work, range(12)))


def test_fitting_loads_no_edge_library():
    code = (
        "import sys, jaxfit as jf; assert 'jax' not in sys.modules;"
        "jf.fit('a*x**b', [1, 2, 3], [1, 4, 9.1], p0=[1, 1]).stderr;"
        "print(*{'pandas', 'matplotlib', 'optax', 'typer'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""


def test_a_blas_that_loads_later_is_limited_too():
    pytest.importorskip("threadpoolctl")
    code = """
from threadpoolctl import threadpool_info
from jaxfit.runtime.threads import one_blas_thread
def threads():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}
usual = threads()
with one_blas_thread:
    import scipy.linalg
    with one_blas_thread:
        assert threads() <= {1}
assert threads() == usual
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)


def test_disable_jit_and_a_huge_step_limit():
    expected = jf.fit(DECAY, X, Y, p0=[2, 1, 1]).params
    with jax.disable_jit():
        for solver in ("lm", optax.adam(1e-2)):
            result = jf.fit(DECAY, X, Y, p0=[2, 1, 1], solver=solver, max_steps=2**31 - 1)
            assert result.params == approx(expected, rel=1e-4)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_answers_or_raises():
    def in_jax(x, a, k, c):
        return a * jnp.exp(-k * x) + c

    def work(pipe):
        pipe.send(jf.fit("a/(1 + k*x) + c", X, 2 / (1 + X), p0=[1, 2, 1]).params["a"])
        for model, solver in (DECAY, "sgd"), (lambda x, a: jnp.sort(a * x), "lm"):
            try:
                pipe.send(jf.fit(model, X[:33], Y[:33], solver=solver).success)
            except Exception as error:
                pipe.send(str(error))

    jf.fit(in_jax, X, Y, p0=[2, 1, 1])
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(target=work, args=(theirs,))
    worker.start()
    answers = [ours.recv() for _ in range(3) if ours.poll(60)]
    worker.kill()
    assert len(answers) == 3 and answers[0] == approx(2)
    assert all(answer is True or "spawn" in answer for answer in answers[1:])
