import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DECAY, decay, noisy, scipy_fit, values
from pytest import approx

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


def test_every_parameter_needs_a_start():
    with pytest.raises(jf.InputError, match="none for c"):
        jf.solve(DECAY, X, Y[0], {"a": 1.0, "k": 1.0})
