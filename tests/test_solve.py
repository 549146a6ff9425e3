from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DECAY, decay, noisy, scipy_fit, values
from pytest import approx
from scipy.signal import lfilter

import jaxfit as jf

X, Y = noisy(decay, [3, 0.5, 1], 20, curves=(4,))
START = {"a": 2.0, "k": 1.0, "c": 0.0}


@pytest.mark.parametrize("x64", [False, True])
def test_solve_inside_jit_vmap_and_grad(x64):
    def rate(x, y):
        return jf.solve(decay, x, y, START).params["k"]

    def expected(x, y):
        return scipy_fit(decay, x, y, [3, 0.5, 1])[0][1]

    with jax.enable_x64(x64):
        both = jax.vmap(jax.jit(jax.value_and_grad(rate, (0, 1))), (None, 0))
        rates, (by_x, by_y) = jax.tree.map(np.asarray, jax.jit(both)(X, Y))
    assert rates.dtype == (np.float64 if x64 else np.float32)
    assert rates == approx([expected(X, y) for y in Y], rel=1e-5)
    step = 1e-3 * np.random.default_rng(0).normal(size=len(X))
    assert by_y[1] @ step == approx(
        (expected(X, Y[1] + step) - expected(X, Y[1] - step)) / 2, rel=1e-3
    )
    assert by_x[1] @ step == approx(
        (expected(X + step, Y[1]) - expected(X - step, Y[1])) / 2, rel=1e-3
    )


def test_status_bounds_and_traced_starts():
    def solve(y, start):
        return jf.solve(DECAY, X, y, start, bounds={"k": (0.7, None)})

    solution = jax.vmap(solve)(jnp.array([Y[0], Y[0] * np.nan]), jnp.ones((2, 3)))
    assert list(solution.status) == [0, 2] and list(solution.success) == [True, False]
    assert [solution.params[name][0] for name in "akc"] == approx(
        values(jf.fit(DECAY, X, Y[0], fixed={"k": 0.7}).params), rel=1e-5
    )


def test_fits_that_failed_and_are_masked_add_nothing_to_a_gradient():
    y = np.array([Y[0] - 1, 0 * X, np.where(X < 5, Y[1], np.nan)])

    def total(stretch):
        found = jax.vmap(lambda y: jf.solve("a*exp(-k*x)", X * stretch, y, [0.0, 1.0]))(y)
        return jnp.where(found.success, found.params["k"], 0).sum()

    rate, slope = map(float, jax.value_and_grad(total)(1.0))
    assert rate == approx(0.5, rel=0.1) and slope == approx(-rate, rel=1e-4)  # k goes as 1/stretch


def test_every_parameter_needs_a_start():
    with pytest.raises(jf.InputError, match="none for c"):
        jf.solve(DECAY, X, Y[0], {"a": 1.0, "k": 1.0})


def test_rows_that_mix_and_fixed_values():
    def filtered(x, a, k, c):
        return jax.lax.scan(lambda s, v: (s / 2 + v,) * 2, 0.0, a * jnp.exp(-k * x))[1] + c

    y = lfilter([1], [1, -0.5], 3 * np.exp(-0.5 * X)) + 1
    fit = jax.jit(lambda y: jf.solve(filtered, X, y, {"a": 2.0, "k": 1.0}, fixed={"c": 1}))
    assert list(fit(y).params.values()) == approx([3, 1, 0.5], rel=1e-5)


def test_the_function_is_the_one_that_is_there_now():
    class Line:
        def __call__(self, x, a):
            return a * x * units.factor

    units = ModuleType("units")
    for units.factor in (1.0, 2.0):
        assert jf.solve(Line(), X, 6 * X, [1.0]).params["a"] == approx(6 / units.factor)


def test_what_solve_cannot_do_is_refused():
    with pytest.raises(jf.ModelError, match="JAX can trace"):
        jf.solve(lambda x, a: x * (a if a > 0 else 0), X, Y[0], [1.0])
    with pytest.raises(jf.ModelError, match="closure"):
        jax.jit(lambda b: jf.solve(lambda x, a: a * x + b, X, Y[0], [1.0]))(1.0)
    with pytest.raises(jf.InputError, match="can't be traced"):
        jax.jit(lambda c: jf.solve(DECAY, X, Y[0], START, fixed={"c": c}))(1.0)
    with pytest.raises(jf.InputError, match="sigma has 2"):
        jf.solve(DECAY, X, Y[0], START, sigma=[1, 2])
