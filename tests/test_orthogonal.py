"""Errors in x: the foot is the nearest point of the whole curve."""

import numpy as np
import pytest
from pytest import approx

import jaxfit as jf
from jaxfit.solvers.orthogonal import find_feet

CURVES = {
    "cubic": lambda x: (6 * x - 3 * x**3, 6 - 9 * x**2),
    "wave": lambda x: (8 * np.sin(3 * x), 24 * np.cos(3 * x)),
    "vertex": lambda x: (5 * x**2, 10 * x),
    "corner": lambda x: (4 * abs(x), 4 * np.sign(x)),
}


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
@pytest.mark.parametrize("name", CURVES)
def test_the_foot_is_as_near_as_any_on_a_fine_grid(name, scale):
    curve, random, t = CURVES[name], np.random.default_rng(0), np.linspace(-2, 2, 200)
    x, y = t + random.normal(0, 0.4, 200), curve(t)[0] + random.normal(size=200)
    x[0], y[0] = 0, 4  # A descent from here starts at a stationary point.

    def slopes_at(x):
        return curve(x[0])[0], curve(x)[1]

    with np.errstate(all="ignore"):
        feet, shift, weight = find_feet(slopes_at, x[None], y, scale, np.full((1, 1), 0.4 / scale))
    found = ((curve(feet[0])[0] + shift - y) * weight / scale) ** 2
    moves = np.linspace(-2, 2, 8001)[:, None]
    best = ((moves / 0.4) ** 2 + (curve(x + moves)[0] - y) ** 2).min(0)
    assert found == approx(best, abs=2e-3, rel=1e-3)


def test_a_curve_too_steep_to_measure_has_no_small_cost():
    x = np.linspace(1, 5, 20)
    with pytest.raises(jf.ModelError, match="overflows"):
        jf.fit("a*x", x, 2 * x, sigma=1, x_sigma=0.1, p0=[1e184], search=False)
