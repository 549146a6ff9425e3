"""Fits with shared parameters: global analysis against SciPy, and growth with the groups."""

import numpy as np
from common import print_machine, seconds
from scipy.optimize import least_squares
from scipy.special import erfc

import jaxfit as jf

TRUTH = {"k1": 2.0, "k2": 0.4, "k3": 0.05, "t0": 0.3, "width": 0.12}
START = {"k1": 3.0, "k2": 0.25, "k3": 0.08, "t0": 0.2, "width": 0.2}
TIMES = np.r_[np.linspace(-1, 2, 80, endpoint=False), np.geomspace(2, 60, 120)]


def decay(t, k, t0, width):
    """An exponential, seen through a Gaussian instrument response."""
    rise = erfc((k * width - (t - t0) / width) / np.sqrt(2)) / 2
    return np.exp(k * (k * width**2 / 2 - (t - t0))) * rise


def kinetics(t, a1, a2, a3, k1, k2, k3, t0, width):
    return sum(a * decay(t, k, t0, width) for a, k in ((a1, k1), (a2, k2), (a3, k3)))


def spectra(count):
    place = np.linspace(0, 1, count)[:, None]
    bands = [np.exp(-(((place - centre) / 0.2) ** 2)) for centre in (0.25, 0.5, 0.75)]
    clean = kinetics(TIMES, *bands, **TRUTH)
    return clean + 0.01 * np.random.default_rng(0).normal(size=clean.shape)


def by_scipy(Y):
    def residuals(shared):
        basis = decay(TIMES[:, None], shared[:3], *shared[3:])
        return (basis @ np.linalg.lstsq(basis, Y.T)[0] - Y.T).ravel()

    return least_squares(residuals, list(START.values()))


def global_analysis(count):
    Y = spectra(count)
    reference, rss = seconds(lambda: by_scipy(Y)), 2 * by_scipy(Y).cost
    for name, p0 in (("from a start", START), ("with no start", None)):

        def work(p0=p0):
            return jf.fit_batch(kinetics, TIMES, Y, shared=list(TRUTH), p0=p0)

        assert work().rss.sum() < rss * (1 + 1e-8)
        time = seconds(work)
        print(
            f"{count} x {len(TIMES)}, 5 shared, {name}: {time:.3f} s, "
            f"{time / reference:.2f} of SciPy's variable projection from the start"
        )


def uneven_groups(count):
    random = np.random.default_rng(0)
    group = np.repeat(np.arange(count), random.integers(8, 40, count))
    x = random.uniform(0, 10, len(group))
    y = (2 + group % 3) * np.exp(-0.5 * x) + 1 + 0.05 * random.normal(size=len(x))
    time = seconds(lambda: jf.fit_groups("a*exp(-k*x) + c", x, y, by=group, shared="k"), 3)
    print(f"{count:,} uneven groups, 1 shared, no start: {time:.3f} s")


if __name__ == "__main__":
    print_machine()
    for count in (120, 1200):
        global_analysis(count)
    for count in (1_000, 10_000, 100_000):
        uneven_groups(count)
