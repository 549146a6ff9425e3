"""Check and time jaxfit on a GPU: `python3 benchmarks/gpu.py`, from a plain checkout.

It needs only JAX, with the NumPy and SciPy that come with it. What needs Optax or Optimistix is
left out if they are missing. `--pretend` runs a GPU's plans on the CPU, to try the script itself.
"""

import argparse
import sys
import traceback
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from accelerator import CHECKS, pretending  # noqa: E402
from common import once, print_machine, seconds  # noqa: E402
from scipy.optimize import curve_fit  # noqa: E402

import jaxfit as jf  # noqa: E402

TRUTH, START = (3.0, 5.0, 0.8, 1.0), (2.5, 4.8, 1.0, 0.8)
SAMPLE = 200  # curves that SciPy fits


def peak(x, a, mu, s, c, xp=np):
    return a * xp.exp(-0.5 * ((x - mu) / s) ** 2) + c


def model(x, a, mu, s, c):
    return peak(x, a, mu, s, c)


def passes(device):
    failures = 0
    for check in CHECKS:
        try:
            print(f"ok      {check.__name__} ({once(lambda c=check: c(device)):.1f} s)", flush=True)
        except Exception:
            failures += 1
            print(f"FAILED  {check.__name__}\n{traceback.format_exc()}", flush=True)
    return not failures


def by_optimistix(x, y, device):
    import optimistix

    def fit(y):
        solver = optimistix.LevenbergMarquardt(1e-6, 1e-6)
        return optimistix.least_squares(
            lambda theta, _: peak(x, *theta, jnp) - y, solver, jnp.array(START), throw=False
        ).value

    solve = jax.jit(jax.vmap(fit))
    with jax.enable_x64(True), jax.default_device(device):
        return seconds(lambda: np.asarray(solve(y)), 3)


def time_a_batch(curves, rows, device):
    x = np.linspace(0, 10, rows)
    y = peak(x, *TRUTH) + 0.05 * np.random.default_rng(0).normal(size=(curves, rows))
    single = y.astype(np.float32)

    def ours(y, **options):
        return seconds(lambda: jf.fit_batch(model, x, y, p0=START, **options), 3)

    first = once(lambda: jf.fit_batch(model, x, y, p0=START, device=device))
    sample = y[:SAMPLE]
    loop = once(lambda: [curve_fit(model, x, each, START) for each in sample]) / len(sample)
    times = {
        "float64": ours(y, device=device),
        "float32": ours(single, device=device, dtype="float32"),
        "float32, already there": ours(
            jax.device_put(single, device), device=device, dtype="float32"
        ),
        "on the CPU": ours(y, device="cpu"),
    }
    if find_spec("optimistix"):
        times["Optimistix under vmap"] = by_optimistix(x, y, device)
    print(f"{curves:,} curves of {rows:,} points; the first call took {first:.1f} s")
    for label, time in times.items():
        print(f"  {label:24}{curves / time:14,.0f} fits/s {loop * curves / time:10,.0f}x SciPy")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=int, default=1 << 26, help="of y, in each batch")
    parser.add_argument("--rows", type=int, nargs="*", default=[64, 1024, 16_384])
    parser.add_argument("--no-checks", action="store_true")
    parser.add_argument("--pretend", action="store_true")
    options = parser.parse_args()
    device = jax.devices()[0]
    if device.platform == "cpu" and not options.pretend:
        sys.exit("JAX sees no GPU. Try --pretend.")
    print_machine()
    with pretending() if options.pretend else nullcontext():
        passed = options.no_checks or passes(device)
        for rows in options.rows:
            time_a_batch(max(options.values // rows, 1), rows, device)
    sys.exit(not passed)
