"""The closed form, the host-driven loops, and the rule for solving a lane again."""

import numpy as np
import pytest
from helpers import DECAY, decay, noisy, problem_of, scipy_fit
from pytest import approx

from jaxfit.backends import choice, streamed
from jaxfit.backends.backend import Run
from jaxfit.backends.xla.backend import XLA
from jaxfit.problem.data import Data
from jaxfit.problem.problem import Block
from jaxfit.solvers import lstsq
from jaxfit.solvers.objective import Linearisation, Moments, Sums
from jaxfit.tolerances import STATIONARY

CUBIC = "a + b*x + c*x**2 + d*x**3"
X, Y = noisy(decay, [3, 0.5, 1], curves=(11,))
CORRELATED = 0.6 ** abs(np.arange(len(X)) - np.arange(len(X))[:, None])
WHITEN = np.linalg.inv(np.linalg.cholesky(CORRELATED))[None]


def closed_form(problem, detail=False):
    starts = np.zeros((len(problem.data.y), problem.lower.shape[1]))
    return choice.solve(problem, starts, Run(1, 0, lstsq.solve, detail=detail))


@pytest.mark.parametrize("seed", range(24))
def test_the_closed_form_is_numpys(seed, compilations):
    random = np.random.default_rng(seed)
    own_x, weighted, ragged, held, has_prior, detail = random.random(6) < 0.5
    lanes, rows = (2, 70_000) if seed < 3 else (random.choice([1, 7]), 30)
    x = random.uniform(-1, 2, (lanes if own_x else 1, rows))
    y, weight = 1e3 * seed + random.normal(size=(lanes, rows)), np.ones((lanes, rows))
    if weighted:
        weight = random.uniform(0.5, 2, y.shape) * (random.random(y.shape) > 0.2)
        y[weight == 0] = np.nan
    count = random.integers(rows - 9, rows, lanes) if ragged else np.array([rows])
    problem = problem_of(CUBIC + " + x**4", x, y, count=count, weight=weight if weighted else None)
    fixed = np.where(held & (random.random((lanes, 4)) < 0.3), random.normal(), np.nan)
    problem = problem.holding(~np.isnan(fixed), fixed) if held else problem
    if has_prior:  # b is 1, give or take a half
        curve = problem_of("0*a + b + 0*c + 0*d*x", [0], [0]).curve
        data = Data(np.zeros((1, 1, 1)), np.ones((1, 1)), np.ones(1), np.full((1, 1), 2.0))
        problem = problem.but(priors=Block(curve, data))
    outcome = closed_form(problem, detail)

    for lane in range(lanes):
        live = (weight[lane] > 0) & (np.arange(rows) < count[lane % len(count)])
        t, w, v = x[lane % len(x)][live], weight[lane, live], y[lane, live]
        free, theta = np.isnan(fixed[lane]), np.nan_to_num(fixed[lane])
        design = np.vstack([np.vander(t, 4, True) * w[:, None], [0, 2 * has_prior, 0, 0]])
        aim = np.append((v - t**4) * w, 2 * has_prior)
        theta[free] = np.linalg.lstsq(design[:, free], aim - design @ theta)[0]
        squares, gram = (aim - design @ theta) ** 2, design[:, free].T @ design[:, free]
        total = ((v - np.average(v, weights=w**2)) ** 2) @ w**2
        got = outcome.take(slice(lane, lane + 1))
        assert got.theta[0] == approx(theta, rel=1e-8, abs=1e-8)
        assert got.variance[0, free] == approx(np.diag(np.linalg.inv(gram)))
        assert [*got.cost, *got.rss, *got.total, *got.used] == approx(
            [squares.sum(), squares[:-1].sum(), total, live.sum()]
        )
        assert got.distance[0] <= STATIONARY
        if detail:
            assert (got.factor[0].T @ got.factor[0])[:4, :4][free][:, free] == approx(gram)
    assert not compilations


def test_the_closed_form_gives_the_shortest_of_many_solutions():
    outcome = closed_form(problem_of("a*x + 2*b*x + 1e-9*c + 0*d", X, [5 * X + 1, X * np.nan]))
    assert outcome.theta[0] == approx([1, 2, 1e9, 0]) and outcome.inflation[0] == np.inf
    assert outcome.distance.tolist() == [0, np.inf]
    few = closed_form(problem_of(CUBIC, [1, 2], [3, 5]))
    assert few.theta[0] == approx(np.linalg.pinv(np.vander([1, 2], 4, True)) @ [3, 5])


@pytest.mark.parametrize("lanes", [1, 3])
def test_coefficients_that_float64_cannot_hold_are_not_called_optimal(lanes):
    u = np.linspace(-1, 1, 200)
    y = 1 + u - u**2 + 0.5 * u**3 + np.random.default_rng(0).normal(0, 1e-3, len(u))
    best = ((np.polyval(np.polyfit(u, y, 3), u) - y) ** 2).sum()
    for days, holds in (5, False), (7, False), (60, True), (600, True):
        problem = problem_of(CUBIC, 1.7e9 + days * 43200 * u, [y] * lanes)
        outcome = closed_form(problem, detail=lanes == 1)
        assert outcome.rss == approx((problem.residuals(outcome.theta) ** 2).sum(1), rel=1e-6)
        assert (outcome.distance <= STATIONARY).tolist() == [holds] * lanes
        assert not holds or outcome.rss == approx(best, rel=1e-4)
    years = np.arange(2000.0, 2021)
    assert closed_form(problem_of("quadratic", years, (years - 2010.1) ** 2)).distance == 0


@pytest.mark.parametrize("whiten", [None, WHITEN])
def test_a_model_on_the_host_needs_no_xla(whiten, compilations):
    count = len(X) - (whiten is None) * 3

    def on_the_host(x, a, k, c):
        return decay(x, float(a), k, c) + len(x) - count  # It must not see the padding.

    problem = problem_of(on_the_host, X, Y, whiten=whiten, count=np.array([count]))
    assert problem.curve.numerical and problem.curve.linear == (True, False, True)
    outcome = choice.solve(problem, np.ones((len(Y), 3)), Run(100, 1e-6))
    assert not compilations
    sigma = None if whiten is None else CORRELATED
    for lane in (0, 10):
        params, errors = scipy_fit(decay, X[:count], Y[lane, :count], [3, 0.5, 1], sigma=sigma)
        assert outcome.theta[lane] == approx(params, rel=1e-5)
        assert (outcome.variance * outcome.dispersion[:, None])[lane] == approx(errors**2, rel=1e-4)
    if whiten is not None:
        level = closed_form(problem_of("c + 0*x", X, Y, whiten=whiten))
        assert outcome.total == approx(level.rss)


def test_only_lanes_that_are_short_of_digits_are_solved_again():
    x = np.array([X, X + 3e3])
    y = np.polyval([1e-3, 0.1, 1], x - x[:, :1]) + np.sin(7 * X) * 1e-3
    problem = problem_of("quadratic", x, y)
    rough, careful = (
        choice.solve(problem, np.zeros((2, 3)), Run(100, 1e-6, rough=rough))
        for rough in (True, False)
    )
    assert (careful.theta[0] == rough.theta[0]).all()
    assert careful.variance == approx(closed_form(problem).variance, rel=1e-7, abs=0)
    assert rough.variance[1] != approx(careful.variance[1], rel=1e-7, abs=0)


@pytest.mark.parametrize("backend", ["auto", "jax"])
def test_a_sum_of_squares_that_is_measured_elsewhere(backend):
    def evaluate(theta):
        fall = np.exp(-theta[1] * X)
        residuals = theta[0] * fall + 1 - Y[0]
        rows, rss = np.c_[fall, -theta[0] * X * fall, residuals], residuals @ residuals
        return Linearisation(rows, rss, Sums(rss, 0.0)), Moments(len(X), len(X), 1.0, 1.0)

    ranges = np.array([0, 0]), np.array([9, 9]), np.array([True, False])
    outcome = streamed.minimise(evaluate, *ranges, np.ones(2), Run(100, 1e-8), backend)
    params, errors = scipy_fit(lambda x, a, k: decay(x, a, k, 1), X, Y[0], [3, 0.5])
    assert outcome.theta[0] == approx(params)
    assert outcome.variance[0] * outcome.dispersion == approx(errors**2, rel=1e-5)


def test_the_reference_descends_to_scipys_optimum():
    run = Run(200, 0, lstsq.gauss_newton)
    outcome = choice.solve(problem_of(DECAY, X, Y[0]), np.array([[2, 1, 0.0]]), run)
    assert outcome.theta[0] == approx(scipy_fit(decay, X, Y[0], [3, 0.5, 1])[0], rel=1e-7)


def test_a_great_many_designs_get_the_answers_that_a_few_do():
    random = np.random.default_rng(0)
    x = np.tile(X, (7000, 1))
    x[1], x[2] = X + 1e6, 1.0
    problem = problem_of("quadratic", x, random.normal(size=x.shape))
    many, few = closed_form(problem).take(slice(5)), closed_form(problem.take(slice(5)))
    for name in ("theta", "variance", "rss", "total", "inflation"):
        assert getattr(many, name) == approx(getattr(few, name), rel=1e-8)


def test_xla_reads_a_long_curve_in_runs():
    x, y = noisy(decay, [3, 0.5, 1], 100_000)
    problem, run = problem_of(DECAY, x, y), Run(50, 1e-5, detail=True, stable=True)
    got, wanted = (solve(problem, np.ones((1, 3)), run) for solve in (XLA.solve, choice.solve))
    for name in ("theta", "variance", "rss", "total", "used", "autocorrelation"):
        assert getattr(got, name) == approx(getattr(wanted, name), rel=1e-4, abs=1e-9)
    assert abs(got.factor[0, :3, :3]) == approx(abs(wanted.factor[0, :3, :3]))
