"""Bootstrap, profile intervals and groups, warm, beside what a researcher would otherwise write."""

import resource

import lmfit
import numpy as np
import pandas as pd
from common import once, print_machine, seconds
from scipy.optimize import curve_fit

import jaxfit as jf

START = [2.5, 0.6, 0.8]


def decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def intervals(random):
    x = np.linspace(0, 10, 40)
    y = decay(x, 3, 0.5, 1) + 0.05 * random.normal(size=40)
    result = jf.fit(decay, x, y)
    best, errors = (np.array(list(d.values())) for d in (result.params, result.stderr))

    def loop():
        resamples = result.fitted + random.choice(result.residuals, (2000, 40))
        return np.quantile(
            [curve_fit(decay, x, y, best)[0] for y in resamples], [0.025, 0.975], 0
        ).T

    assert (abs(loop() - result.confint(method="bootstrap")).T < 0.4 * errors[:, None].T).all(
        axis=None
    )
    ratio = seconds(loop, 3) / seconds(lambda: result.confint(method="bootstrap"), 20)
    print(f"bootstrap of 2,000: {ratio:.0f}x a SciPy loop")

    peer = lmfit.Model(decay).fit(y, x=x, **result.params)
    theirs = [[row[0][1], row[2][1]] for row in peer.conf_interval(sigmas=[0.95]).values()]
    assert np.allclose(theirs, result.confint(method="profile"), rtol=1e-3)
    ratio = seconds(lambda: peer.conf_interval(sigmas=[0.95])) / seconds(
        lambda: result.confint(method="profile"), 20
    )
    print(f"profile intervals: {ratio:.0f}x lmfit")


def uneven_groups(random):
    group = np.repeat(np.arange(10_000), random.integers(10, 61, 10_000))
    x = random.uniform(0, 10, len(group))
    y = decay(x, random.uniform(2, 4, 10_000)[group], 0.5, 1) + 0.02 * random.normal(size=len(x))
    return pd.DataFrame({"g": group, "x": x, "y": y})


def fit_groups(table, **options):
    return jf.fit_groups(decay, "x", "y", data=table, by="g", **options).to_frame()


def shared(table):
    time = seconds(lambda: fit_groups(table, p0=START, shared=["k"]), 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"a rate shared by 10,000 groups: {time:.1f} s, and {peak:.2f} GB for the whole process")


def apart(table):
    def loop():
        return [curve_fit(decay, rows["x"], rows["y"], START)[0] for _, rows in table.groupby("g")]

    ours = fit_groups(table, p0=START)[["a", "k", "c"]]
    assert np.isclose(ours, loop(), rtol=1e-3).all(1).mean() > 0.995
    peer = once(loop)
    for label, p0 in ("from a start", START), ("with no start", None):
        ratio = peer / seconds(lambda p0=p0: fit_groups(table, p0=p0))
        print(f"10,000 uneven groups {label}: {ratio:.0f}x groupby with curve_fit")


if __name__ == "__main__":
    print_machine()
    groups = uneven_groups(np.random.default_rng(1))
    shared(groups)  # first, since it reads the process's peak memory
    apart(groups)
    intervals(np.random.default_rng(0))
