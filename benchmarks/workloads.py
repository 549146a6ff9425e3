"""Batches as they come from instruments, against a SciPy loop, and many peaks against lmfit.

    python benchmarks/workloads.py [NAME]... [--size 1.0] [--seed 0]

All data are simulated. SciPy's `least_squares` fits the first few hundred curves, from the same
start or, where jaxfit gets none, from the true values. A curve is at the optimum if its chi-square
is within 0.01 of the least that SciPy reaches from either.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from common import geometric_mean, once, print_machine, seconds
from scipy.optimize import least_squares
from scipy.signal import fftconvolve
from scipy.special import kl_div, voigt_profile

import jaxfit as jf

PEERS = 200  # curves


def star(xy, flux, x0, y0, width, sky):
    """A Moffat profile."""
    return flux / width**2 * (1 + ((xy[0] - x0) ** 2 + (xy[1] - y0) ** 2) / width**2) ** -2.5 + sky


MINUTES = np.arange(90) / 15
PLASMA = 60 * MINUTES * np.exp(-6 * MINUTES) + (1 - np.exp(-3 * MINUTES)) * np.exp(-MINUTES / 8)


def uptake(t, transfer, washout, blood):
    """Tofts's extended model of a contrast agent."""
    return transfer * np.convolve(PLASMA, np.exp(-washout * t))[: len(t)] / 15 + blood * PLASMA


RESOLUTION = np.exp(-0.5 * (np.arange(-15, 16) / 4) ** 2) / 10


def broadened(e, area, center, width, flat):
    """A quasi-elastic line through a spectrometer's resolution."""
    return fftconvolve(area * width / ((e - center) ** 2 + width**2), RESOLUTION, "same") + flat


NODES, SHARES = np.polynomial.hermite_e.hermegauss(12)


def polydisperse(t, contrast, rate, spread):
    """Light scattered by particles whose decay rates are lognormal."""
    decays = np.exp(-np.outer(t, rate * np.exp(spread * NODES)))
    return 1 + contrast * (decays @ SHARES / SHARES.sum()) ** 2


def diffraction(angle, first, second, place, gap, sigma, gamma, slope, level):
    lines = first * voigt_profile(angle - place, sigma, gamma)
    return lines + second * voigt_profile(angle - place - gap, sigma, gamma) + slope * angle + level


def dip(f, depth, center, width, level):
    return level - depth / (1 + ((f - center) / width) ** 2)


def melting(t, low, high, middle, width):
    return low + (high - low) / (1 + np.exp((middle - t) / width))


def two_dips(f, a, center_a, width_a, b, center_b, width_b, level):
    return dip(f, a, center_a, width_a, level) + dip(f, b, center_b, width_b, 0)


@dataclass
class Workload:
    kind: str
    model: Callable
    x: np.ndarray
    low: list  # the true parameters lie between these
    high: list
    noise: float | None  # None for Poisson counts
    curves: int
    has_start: bool = True  # one for all, in the middle of the range
    positive: bool = False  # bounds of zero

    def simulate(self, count, random):
        truth = random.uniform(self.low, self.high, (count, len(self.low)))
        mean = np.array([self.model(self.x, *theta) for theta in truth])
        return truth, random.normal(mean, self.noise) if self.noise else 1.0 * random.poisson(mean)

    def residuals(self, theta, y):
        mean = self.model(self.x, *theta)
        if self.noise:
            return (mean - y) / self.noise
        return np.copysign(np.sqrt(2 * abs(kl_div(y, mean))), mean - y)

    def by_scipy(self, y, start):
        options = {"bounds": (0, np.inf)} if self.positive else {"method": "lm"}
        return least_squares(self.residuals, start, args=(y,), x_scale="jac", **options)


WORKLOADS = {
    "stars": Workload(
        "counts", star, np.indices((9, 9)).reshape(2, -1) * 1.0,
        [200, 3.3, 3.3, 1.5, 2], [4000, 4.7, 4.7, 2.5, 15], None, 40_000, positive=True,
    ),
    "uptake": Workload(
        "convolution", uptake, MINUTES, [0.05, 0.2, 0.01], [0.6, 1.5, 0.1], 0.02, 40_000,
        positive=True,
    ),
    "neutrons": Workload(
        "convolution, counts", broadened, np.linspace(-2, 2, 200),
        [10, -0.05, 0.08, 1], [60, 0.05, 0.3, 5], None, 10_000,
    ),
    "particles": Workload(
        "quadrature", polydisperse, np.geomspace(1e-3, 30, 80),
        [0.5, 0.5, 0.3], [0.9, 3, 0.7], 0.002, 20_000,
    ),
    "powder": Workload(
        "long spectra", diffraction, np.linspace(-2, 2, 2000),
        [50, 25, -0.25, 0.35, 0.04, 0.03, -3, 20], [150, 75, -0.15, 0.45, 0.07, 0.06, 3, 40],
        4.0, 2_000,
    ),
    "faint": Workload(
        "faint peaks, no start", dip, np.linspace(2820, 2920, 120),
        [0.008, 2835, 2, 0.98], [0.025, 2905, 6, 1.02], 0.005, 20_000, has_start=False,
    ),
    "melting": Workload(
        "no start", melting, np.linspace(25, 95, 48),
        [100, 2000, 40, 1], [600, 9000, 80, 4], 120.0, 40_000, has_start=False,
    ),
    "splitting": Workload(
        "two peaks, no start", two_dips, np.linspace(2800, 2940, 160),
        [0.02, 2815, 2, 0.02, 2880, 2, 0.98], [0.05, 2860, 5, 0.05, 2925, 5, 1.02],
        0.002, 10_000, has_start=False,
    ),
}  # fmt: skip


def against_scipy(name, size, random):
    """Prints a line, and returns the ratio of the rates."""
    work = WORKLOADS[name]
    truth, y = work.simulate(max(int(size * work.curves), PEERS), random)
    p0 = np.add(work.low, work.high) / 2 if work.has_start else None
    options = {"p0": p0, "loss": "squared" if work.noise else "poisson"}
    options |= {"bounds": (0, np.inf)} if work.positive else {}
    result = jf.fit_batch(work.model, work.x, y, **options)
    rate = len(y) / seconds(lambda: jf.fit_batch(work.model, work.x, y, **options), 3)

    starts, peers = truth if p0 is None else [p0] * PEERS, []
    ratio = rate * once(lambda: peers.extend(map(work.by_scipy, y[:PEERS], starts))) / PEERS
    least = [2 * min(a.cost, work.by_scipy(*b).cost) for a, *b in zip(peers, y, truth)]  # noqa: B905
    theta = np.column_stack(list(result.params.values()))
    ours = np.square(list(map(work.residuals, theta[:PEERS], y))).sum(1)
    print(
        f"{name:10}{work.kind:22}{rate:10,.0f} fits/s {ratio:6.0f}x SciPy "
        f"{np.mean(ours < np.add(least, 0.01)):7.1%} at the optimum",
        flush=True,
    )
    return ratio


def five_voigts(random):
    """With no start, and with all that a new model costs. lmfit starts near each peak."""
    from lmfit.models import LinearModel, VoigtModel

    x, centers = np.linspace(0, 120, 1200), np.arange(20, 120, 20) + random.uniform(-7, 7, 5)
    areas, sigmas, gammas = random.uniform([10, 0.6, 0.4], [40, 1.8, 1.5], (5, 3)).T
    y = voigt_profile(x[:, None] - centers, sigmas, gammas) @ areas + random.normal(x / 99, 0.05)

    ours, theirs = jf.models.linear, LinearModel()
    start = theirs.make_params(slope=0, intercept=0)
    for i, (area, center) in enumerate(zip(areas, centers, strict=True)):
        peak = VoigtModel(prefix=f"v{i}_")
        ours, theirs = ours + jf.models.voigt, theirs + peak
        start.update(peak.make_params(amplitude=1.2 * area, center=center + 0.3, sigma=1.2))
        start[f"v{i}_gamma"].set(1.0, vary=True, expr="")
    first, warm = once(lambda: jf.fit(ours, x, y)), seconds(lambda: jf.fit(ours, x, y))
    peer = seconds(lambda: theirs.fit(y, start, x=x), 3)
    assert jf.fit(ours, x, y).rss < theirs.fit(y, start, x=x).chisqr * (1 + 1e-6)
    print(
        f"five Voigt peaks, no start: {first:.2f} s at first and {warm:.3f} s warm, which is "
        f"{first / peer:.2f} and {warm / peer:.2f} times lmfit's time from good starts"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(WORKLOADS)}, voigts")
    parser.add_argument("--size", type=float, default=1.0, help="scales the number of curves")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if unknown := set(args.names) - {*WORKLOADS, "voigts"}:
        parser.error(f"there is no workload {', '.join(unknown)}")
    warnings.simplefilter("ignore", jf.FitWarning)
    np.seterr(over="ignore")  # in SciPy's wilder trials
    print_machine()
    if "voigts" in args.names or not args.names:
        five_voigts(np.random.default_rng(args.seed))
    if names := [name for name in args.names or WORKLOADS if name in WORKLOADS]:
        ratios = [against_scipy(n, args.size, np.random.default_rng(args.seed)) for n in names]
        print(f"geometric mean {geometric_mean(ratios):.0f}x SciPy, worst {min(ratios):.0f}x")
