"""`fit_batch` beside a SciPy loop and Optimistix under `jit(vmap)`, on JAX's default device.

    python benchmarks/batch.py [--curves 100000] [--models tuned] [--quick]

All start from the same values, up to 10% off. The peers are timed on the first few thousand curves.
"""

import argparse
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from common import geometric_mean, once, print_machine, seconds
from scipy.optimize import curve_fit

import jaxfit as jf


def cases(xp):
    """By name: the model, written for this array library, then x and typical parameters."""

    def spot(x, a, x0, y0, s, c):
        return a * xp.exp(-((x[0] - x0) ** 2 + (x[1] - y0) ** 2) / (2 * s**2)) + c

    def peak(x, a, mu, s, c):
        return a * xp.exp(-((x - mu) ** 2) / (2 * s**2)) + c

    def power(x, a, b, c):
        return a * x**b + c

    def ringing(x, a, k, w, phi):
        return a * xp.exp(-k * x) * xp.cos(w * x + phi)

    def rational(x, a, b, c, d):
        return (a + b * x) / (1 + c * x + d * x**2)

    def hill(x, low, high, ec50, n):
        return low + (high - low) / (1 + (ec50 / x) ** n)

    def two_lines(x, a, m, g, b, n, h, c):
        return a / (1 + ((x - m) / g) ** 2) + b / (1 + ((x - n) / h) ** 2) + c

    def edge(x, a, m, w, b):
        return a * xp.tanh((x - m) / w) + b * xp.log(x)

    tuned = {
        "5x5 2-D Gaussian": (spot, np.indices((5, 5)).reshape(2, -1) * 1.0, [10, 2, 2, 1, 1]),
        "64-point Gaussian": (peak, np.linspace(0, 10, 64), [5, 5, 1, 1]),
        "19-point power law": (power, np.linspace(0.5, 9.5, 19), [2, 1.5, 3]),
        "90-point damped cosine": (ringing, np.linspace(0, 6, 90), [3, 0.4, 3, 0.5]),
        "40-point rational": (rational, np.linspace(0, 5, 40), [1, 4, 0.5, 1]),
    }
    untuned = {
        "12-point Hill": (hill, np.geomspace(0.01, 100, 12), [1, 5, 1, 1.2]),
        "200-point two Lorentzians": (
            two_lines,
            np.linspace(0, 10, 200),
            [4, 3, 0.6, 3, 7, 0.8, 1],
        ),
        "30-point tanh and log": (edge, np.linspace(1, 10, 30), [2, 5, 1, 1]),
    }
    return {"tuned": tuned, "untuned": untuned}


def simulate(model, x, typical, count, seed=0):
    random = np.random.default_rng(seed)
    truth = typical * random.uniform(0.9, 1.1, (count, len(typical)))
    clean = model(x, *truth.T[..., None])
    y = clean + 0.02 * clean.std() * random.normal(size=clean.shape)
    return y, truth * random.uniform(0.9, 1.1, truth.shape)


def optimistix_rate(model, x, y, starts, expected):
    import optimistix

    solver = optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8)

    def one(y, start):
        residuals = lambda theta, y: model(x, *theta) - y  # noqa: E731
        return optimistix.least_squares(residuals, solver, start, y, throw=False).value

    with jax.enable_x64(True):
        solve = jax.jit(jax.vmap(one))
        assert np.isclose(solve(y, starts), expected, rtol=1e-3).all(1).mean() > 0.98
        return len(y) / seconds(lambda: np.asarray(solve(y, starts)), 3)


def compare(name, group, count, quick):
    model, x, typical = cases(np)[group][name]
    y, starts = simulate(model, x, typical, count)

    def ours():
        return jf.fit_batch(model, x, y, p0=starts)

    first = once(ours)
    result, few = ours(), 300 if quick else 2000
    theta, errors = (np.array(list(d.values())).T for d in (result.params, result.stderr))
    theirs = []
    scipy_rate = few / once(
        lambda: theirs.extend(curve_fit(model, x, y[i], starts[i]) for i in range(few))
    )
    agree = (abs([p for p, _ in theirs] - theta[:few]) < 0.02 * errors[:few]).all(1)
    agree &= np.isclose([np.sqrt(np.diag(cov)) for _, cov in theirs], errors[:few], 1e-2, 0).all(1)
    assert agree.mean() > 0.995 and result.success.mean() > 0.999, (agree.mean(), result)

    rate, peer = count / seconds(ours), np.nan
    if not quick:
        size = 2000 if jax.default_backend() == "cpu" else count
        peer = optimistix_rate(cases(jnp)[group][name][0], x, y[:size], starts[:size], theta[:size])
    print(
        f"{name:26} {rate:11,.0f} fits/s {rate / scipy_rate:6.0f}x SciPy {rate / peer:6.0f}x "
        f"Optimistix  (first call {first:.1f} s, {result.n_steps.mean():.1f} steps)"
    )
    return rate / scipy_rate, rate / peer


def special_cases(count):
    model, x, typical = cases(np)["tuned"]["64-point Gaussian"]
    y, starts = simulate(model, x, typical, count)
    clean = jf.fit_batch(model, x, y, p0=starts)
    usual = seconds(lambda: jf.fit_batch(model, x, y, p0=starts))
    random = np.random.default_rng(1)
    bad = random.random(count) < 0.01
    for label, values in ("noise", random.normal(size=(bad.sum(), len(x)))), ("NaN", np.nan):
        spoilt = y.copy()
        spoilt[bad] = values
        work = lambda spoilt=spoilt: jf.fit_batch(model, x, spoilt, p0=starts)  # noqa: E731
        assert np.array_equal(work().params["mu"][~bad], clean.params["mu"][~bad])
        print(f"1% of curves are {label}: {seconds(work) / usual:.2f} times the time")
    single = seconds(lambda: jf.fit_batch(model, x, y, p0=starts, dtype="float32"))
    print(f"float32: {single / usual:.2f} times the time")

    truth = random.uniform([2, 0.5, 0.15, -1], [10, 9.5, 1, 1], (count, 4))
    y = model(x, *truth.T[..., None]) + 0.1 * random.normal(size=y.shape)
    best = jf.fit_batch(model, x, y, p0=truth)
    found = (jf.fit_batch(model, x, y).rss <= best.rss * (1 + 1e-6)).mean()
    loop = once(lambda: [curve_fit(model, x, y[i], truth[i]) for i in range(2000)]) / 2000
    ratio = loop * count / seconds(lambda: jf.fit_batch(model, x, y), 3)
    print(f"peaks with no start: {found:.3%} at the optimum, {ratio:.0f}x SciPy from the truth")

    x = np.linspace(0, 1, 19)
    y = random.normal(size=(10 * count, 3)) @ np.vander(x, 3).T
    y += 0.01 * random.normal(size=y.shape)
    assert np.allclose(jf.fit_batch("quadratic", x, y).params["a"], np.polyfit(x, y.T, 2)[0])
    ratio = seconds(lambda: np.polyfit(x, y.T, 2)) / seconds(
        lambda: jf.fit_batch("quadratic", x, y)
    )
    print(f"{len(y):,} quadratics that share x: {ratio:.1f}x numpy.polyfit")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--curves", type=int, default=100_000)
    parser.add_argument("--models", nargs="+", default=["tuned", "untuned", "special"])
    parser.add_argument("--quick", action="store_true", help="leave out Optimistix")
    options = parser.parse_args()
    warnings.simplefilter("ignore", jf.FitWarning)
    print_machine()
    over_scipy = []
    for group in options.models:
        if group == "special":
            special_cases(options.curves)
            continue
        ratios = [compare(name, group, options.curves, options.quick) for name in cases(np)[group]]
        over_scipy += [ratio for ratio, _ in ratios]
        scipy, optimistix = map(geometric_mean, zip(*ratios, strict=True))
        print(f"geometric mean, {group}: {scipy:.0f}x SciPy, {optimistix:.0f}x Optimistix")
    if over_scipy:
        print(f"all models: {geometric_mean(over_scipy):.0f}x SciPy, worst {min(over_scipy):.0f}x")
