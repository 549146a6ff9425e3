"""What each option costs a batch: its time over that of a plain one, warm, from a start."""

import warnings

import numpy as np
from common import print_machine, seconds
from scipy.signal import lfilter

import jaxfit as jf

X, SHAPE, START = np.linspace(0, 10, 64), (20_000, 64), [27, 0.6, 11]


def decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def cases():
    """By name: Y, drawn as the options declare it, and those options."""
    random, mean = np.random.default_rng(0), decay(X, 30, 0.5, 10)
    noise = random.normal(0, 0.5, SHAPE)
    covariance = 0.6 ** abs(np.subtract.outer(range(len(X)), range(len(X))))
    correlated = mean + lfilter([1], [1, -0.6], noise)
    return {
        "plain": (mean + noise, {}),
        "`log`": (mean + noise, {"log": ["k"]}),
        "a covariance matrix": (correlated, {"sigma": covariance}),
        "`x_sigma`": (mean + noise, {"sigma": 0.5, "x_sigma": 0.01}),
        '`correlation="ar1"`': (correlated, {"correlation": "ar1"}),
        "`censored`": (np.maximum(mean + noise, 10.5), {"censored": (10.5, None)}),
        '`noise="power"`': (mean + noise * mean**0.7 / 7, {"noise": "power"}),
        '`noise="combined"`': (mean + noise * np.hypot(1, mean / 15), {"noise": "combined"}),
        '`loss="poisson"`': (random.poisson(mean, SHAPE), {"loss": "poisson"}),
        '`loss="negative_binomial"`': (
            random.negative_binomial(20, 20 / (20 + mean), SHAPE),
            {"loss": "negative_binomial"},
        ),
        "curves of pure noise": (noise, {}),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", jf.FitWarning)
    print_machine()
    times = {
        name: seconds(lambda y=y, options=options: jf.fit_batch(decay, X, y, p0=START, **options))
        for name, (y, options) in cases().items()
    }
    plain = times.pop("plain")
    print("| option | time |\n|---|---|")
    for name, time in times.items():
        print(f"| {name} | {time / plain:.1f} |")
