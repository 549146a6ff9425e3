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


def groups(random):
    group = np.repeat(np.arange(10_000), random.integers(10, 61, 10_000))
    x = random.uniform(0, 10, len(group))
    y = decay(x, random.uniform(2, 4, 10_000)[group], 0.5, 1) + 0.02 * random.normal(size=len(x))
    table = pd.DataFrame({"g": group, "x": x, "y": y})

    def ours(**options):
        return jf.fit_groups(decay, "x", "y", data=table, by="g", **options).to_frame()

    theirs = []
    loop = once(
        lambda: theirs.extend(
            curve_fit(decay, g["x"], g["y"], START)[0] for _, g in table.groupby("g")
        )
    )
    assert np.isclose(ours(p0=START)[["a", "k", "c"]], theirs, rtol=1e-3).all(1).mean() > 0.995
    print(
        f"10,000 uneven groups: {loop / seconds(lambda: ours(p0=START)):.0f}x groupby "
        "with curve_fit"
    )
    print(f"  with no start: {loop / seconds(ours):.0f}x")
    shared = seconds(lambda: ours(p0=START, shared=["k"]), 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"  with a shared rate: {shared:.1f} s, and {peak:.2f} GB at most for this whole process")


if __name__ == "__main__":
    print_machine()
    intervals(np.random.default_rng(0))
    groups(np.random.default_rng(1))
