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


@pytest.mark.parametrize("start", [None, [1.0], [100.0]])
def test_a_slope_is_followed_past_the_vertical(start):
    x, y = np.array([30, 36, 53]), np.array([33.5, 79, 35.5])
    sigma, x_sigma = np.array([4.5, 6, 23]), np.array([9, 13, 25.5])
    result = jf.fit("a*x + 50", x, y, sigma=sigma, x_sigma=x_sigma, p0=start)
    slopes = np.linspace(-10, 10, 20_001)[:, None]
    costs = ((slopes * x + 50 - y) ** 2 / (sigma**2 + (slopes * x_sigma) ** 2)).sum(1)
    assert result.success and result.params["a"] == approx(slopes[costs.argmin(), 0], abs=1e-3)


def test_lines_with_vague_x_reach_the_best_of_their_minima():
    random = np.random.default_rng(0)
    t, (sigma, x_sigma) = random.uniform(0, 3, (60, 6)), random.uniform(0.2, 3, (2, 60, 6))
    x, y = random.normal(t, x_sigma), random.normal(1 + 3 * t, sigma)
    slopes = np.tan(np.linspace(-1.57, 1.57, 2001))[:, None, None]
    weights, gaps = 1 / (sigma**2 + (slopes * x_sigma) ** 2), y - slopes * x
    gaps -= np.average(gaps, -1, weights, keepdims=True)
    batch = jf.fit_batch("a*x + b", x, y, sigma=sigma, x_sigma=x_sigma, p0=[1, 1])
    assert (batch.rss < (weights * gaps**2).sum(-1).min(0) + 1e-6).all()
