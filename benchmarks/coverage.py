"""How often 95% intervals hold the truth: for each method under each loss and noise model, and
then for the default method under noise that is not as declared.

Usage: python benchmarks/coverage.py [CURVES] [WORDS OF A CASE]...
"""

import sys
import warnings

import numpy as np
from scipy.signal import lfilter

import jaxfit as jf

X = np.linspace(0, 10, 30)
NEW = 7  # the row at which the bands are read
SIGMA = np.linspace(0.5, 2, len(X))
COVARIANCE = 0.6 ** abs(np.subtract.outer(*[np.arange(len(X))] * 2))
CAVEATS = ("are widened", "may be too small", "may not hold", "are rough")
TRUTH, MEMBERS = np.array([30, 0.5, 10]), 5  # of the undeclared cases; curves in a shared fit


def decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def normal(sigma):
    return lambda random, mean: random.normal(mean, sigma(mean))


def with_outliers(random, mean):
    return random.normal(mean, np.where(random.random(mean.shape) < 0.05, 15, 1))


def correlated(random, mean):
    return mean + random.normal(size=mean.shape) @ np.linalg.cholesky(COVARIANCE).T


def poisson(random, mean):
    return random.poisson(mean).astype(float)


def lognormal(random, mean):
    return random.lognormal(np.log(mean), 0.1)


def autoregressive(rho):
    def draw(random, mean):
        steps = random.normal(size=mean.shape) * np.sqrt(1 - rho**2)
        steps[..., 0] /= np.sqrt(1 - rho**2)
        return mean + lfilter([1], [1, -rho], steps)

    return draw


def negative_binomial(random, mean):
    return random.negative_binomial(8, 8 / (8 + mean))


def case(draw, truth=(30, 0.5, 10), band=None, points=X.size, **options):
    return draw, np.array(truth), band or {}, np.linspace(0, 10, points), options


EVEN = normal(lambda mean: 1)
CASES = {
    "squared": case(EVEN),
    "squared, `sigma`": case(normal(lambda _: SIGMA), band={"sigma": SIGMA[NEW]}, sigma=SIGMA),
    "squared, `absolute_sigma`": case(EVEN, sigma=1, absolute_sigma=True),
    "squared, a covariance matrix": case(correlated, band={"sigma": 1}, sigma=COVARIANCE),
    "lognormal": case(lognormal, noise="lognormal"),
    "relative": case(normal(lambda mean: mean / 10), noise="relative"),
    "power": case(normal(lambda mean: mean**0.7 / 8), noise="power"),
    "combined, 60 points": case(
        normal(lambda mean: np.hypot(0.5, mean / 10)), (30, 0.5, 1), points=60, noise="combined"
    ),
    "censored, a third of the rows": case(EVEN, censored=(10.5, 35)),
    "ar1, rho 0.6, 60 points": case(autoregressive(0.6), points=60, correlation="ar1"),
    "negative binomial, 60 points": case(
        negative_binomial, (300, 0.5, 10), points=60, loss="negative_binomial"
    ),
    **{
        f"{loss}, 5% outliers": case(with_outliers, loss=loss)
        for loss in ("huber", "soft_l1", "cauchy", "arctan")
    },
    "huber, lognormal": case(lognormal, loss="huber", noise="lognormal"),
    "huber, `f_scale` a tenth of the noise": case(EVEN, loss="huber", f_scale=0.1),
    "cauchy, `f_scale` a tenth of the noise": case(EVEN, loss="cauchy", f_scale=0.1),
    "poisson": case(poisson, (100, 0.5, 10), loss="poisson"),
    "poisson, almost no background": case(
        poisson, (50, 1.5, 0.1), loss="poisson", bounds={"c": (0, None)}
    ),
    "binomial, 50 trials": case(
        lambda random, mean: random.binomial(50, mean), (0.7, 0.5, 0.1), loss="binomial", trials=50
    ),
}


def share(lower, upper, truth):
    """A limit that is missing counts as a miss."""
    return 100 * np.mean((lower <= truth) & (truth <= upper))


def drifting(random, mean):
    return autoregressive(0.95)(random, mean) + random.normal(size=mean.shape)


def overdispersed(ratio):
    """Counts whose variance is this function of their mean, times that mean."""
    return lambda random, mean: random.negative_binomial(mean / (ratio(mean) - 1), 1 / ratio(mean))


UNDECLARED = {
    "as declared": (EVEN, {}),
    "uneven, as the curve": (normal(lambda mean: mean / 20), {}),
    "uneven, as its square": (normal(lambda mean: mean**2 / 500), {}),
    "uneven, as the curve, under huber": (normal(lambda mean: mean / 20), {"loss": "huber"}),
    "correlated, 0.3": (autoregressive(0.3), {}),
    "correlated, 0.7": (autoregressive(0.7), {}),
    "correlated, 0.9": (autoregressive(0.9), {}),
    "correlated, drift under white noise": (drifting, {}),
    "overdispersed, counts 4 times": (overdispersed(lambda mean: 4), {"loss": "poisson"}),
    "overdispersed, theta 10": (overdispersed(lambda mean: 1 + mean / 10), {"loss": "poisson"}),
    "overdispersed, `sigma` half the truth": (EVEN, {"sigma": 0.5, "absolute_sigma": True}),
}


def span(shares):
    return "-".join(dict.fromkeys([f"{min(shares):.0f}", f"{max(shares):.0f}"]))


def undeclared_row(curves, draw, options):
    cells, random = [], np.random.default_rng(0)
    for points in 30, 300:
        x = np.linspace(0, 10, points)
        y = draw(random, np.tile(decay(x, *TRUTH), (curves, MEMBERS, 1))).astype(float)
        alone = jf.fit_batch(decay, x, y[:, 0], p0=TRUTH, **options)
        shared = [jf.fit_batch(decay, x, each, p0=TRUTH, shared="k", **options) for each in y[::4]]
        for results, method in ([alone], "wald"), ([alone], "auto"), (shared, "auto"):
            limits = np.concatenate([[*r.confint(method=method).values()] for r in results], -1)
            cells.append(
                span([share(*ends, true) for ends, true in zip(limits, TRUTH, strict=True)])
            )
    return cells


def row(curves, draw, truth, band, x, options):
    random, mean = np.random.default_rng(0), decay(x, *truth)
    y, new = draw(random, np.tile(mean, (2, curves, 1)))
    batch = jf.fit_batch(decay, x, y, p0=truth, **options)
    cells = []
    for method in "auto", "profile", "bootstrap":
        found = batch.confint(method=method, n_samples=399).values()
        each = [share(*limits, true) for limits, true in zip(found, truth, strict=True)]
        cells.append(span(each))
    fits = [batch[i] for i in range(curves)]
    observed = new[:, NEW] / options.get("trials", 1)
    for kind, true in ("confidence", mean[NEW]), ("prediction", observed):
        ends = np.array([fit.band(x[NEW], kind, **band) for fit in fits])
        cells.append(f"{share(*ends.T, true):.0f}")
    doubted = [any(doubt in text for doubt in CAVEATS) for text in map(str, fits)]
    return [*cells, f"{100 * np.mean(doubted):.0f}"]


if __name__ == "__main__":
    warnings.simplefilter("ignore", jf.FitWarning)
    count, words = int(sys.argv[1]) if sys.argv[1:] else 1000, sys.argv[2:] or [""]
    print("| fit | auto | profile | bootstrap | confidence band | prediction band | doubted |")
    print("|---" * 7 + "|")
    for name, parts in CASES.items():
        if any(word in name for word in words):
            print(f"| {' | '.join([name, *row(count, *parts)])} |", flush=True)
    print("\n| noise | 30 points: Wald | auto | shared | 300 points: Wald | auto | shared |")
    print("|---" * 7 + "|")
    for name, parts in UNDECLARED.items():
        if any(word in name for word in words):
            print(f"| {' | '.join([name, *undeclared_row(count, *parts)])} |", flush=True)
