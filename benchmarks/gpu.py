"""Check and time jaxfit on a GPU: `python3 benchmarks/gpu.py`, from a plain checkout.

First comes the host's share of a batch's time, which limits what any card can gain, and needs none
to measure. What needs Optax or Optimistix is left out if they are missing. `--pretend` runs a GPU's
plans on the CPU, to try the script itself.
"""

import argparse
import sys
import time
import traceback
import warnings
from contextlib import ExitStack, nullcontext
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from accelerator import CHECKS, pretending  # noqa: E402
from common import once, print_machine, seconds  # noqa: E402
from scipy.optimize import curve_fit  # noqa: E402

import jaxfit as jf  # noqa: E402

SAMPLE = 200  # curves that SciPy fits
GRID, SPOT = tuple(np.indices((5, 5)).reshape(2, -1) * 1.0), (10, 2, 2, 1, 1)
PEAK = (3.0, 5.0, 0.8, 1.0)


def spot_in(xp):
    def spot(x, a, x0, y0, s, c):
        return a * xp.exp(-((x[0] - x0) ** 2 + (x[1] - y0) ** 2) / (2 * s**2)) + c

    return spot


def peak_in(xp):
    return lambda x, a, mu, s, c: a * xp.exp(-0.5 * ((x - mu) / s) ** 2) + c


def simulate(model, x, typical, curves, noise=0.05):
    """Each parameter is within 10% of its typical value. A large batch repeats a smaller one."""
    random, different = np.random.default_rng(0), min(curves, 1 << 16)
    clean = model(x, *(typical * random.uniform(0.9, 1.1, (different, len(typical)))).T[..., None])
    return np.resize(clean + noise * random.normal(size=clean.shape), (curves, clean.shape[1]))


def print_host_share(curves):
    """In processor time, over all threads. The kernels are those that a card would take over."""
    from jaxfit.backends.native.call import Call
    from jaxfit.search.scoring import Shortlist

    def timed(function):
        def wrapper(*args):
            start = time.thread_time()
            result = function(*args)
            inside.append(time.thread_time() - start)
            return result

        return wrapper

    spot, inside = spot_in(np), []
    print("5x5 spots on the CPU: microseconds a fit in the kernels and on the host, and its share")
    for label, count, noise, p0 in (
        ("with p0", curves, 0.05, SPOT),
        ("no start", curves // 16, 0.05, None),
        ("faint, with p0", curves // 16, 2.5, SPOT),
    ):
        y = simulate(spot, GRID, SPOT, count, noise)
        jf.fit_batch(spot, GRID, y, p0=p0, device="cpu")
        with ExitStack() as stack:
            for owner, name in (Call, "finish"), (Shortlist, "__call__"):
                stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
            inside.clear()
            start = time.process_time()
            jf.fit_batch(spot, GRID, y, p0=p0, device="cpu")
            whole = time.process_time() - start
        kernels, host = 1e6 * sum(inside) / count, 1e6 * (whole - sum(inside)) / count
        print(f"  {label:24}{kernels:8.2f}{host:8.2f}{host / (kernels + host):8.0%}", flush=True)


def passes(device):
    failures = 0
    for check in CHECKS:
        try:
            print(f"ok      {check.__name__} ({once(lambda c=check: c(device)):.1f} s)", flush=True)
        except Exception:
            failures += 1
            print(f"FAILED  {check.__name__}\n{traceback.format_exc()}", flush=True)
    return not failures


def by_optimistix(model, x, y, start, device):
    import optimistix

    def fit(y):
        solver = optimistix.LevenbergMarquardt(1e-6, 1e-6)
        return optimistix.least_squares(
            lambda theta, _: model(x, *theta) - y, solver, jnp.array(start, float), throw=False
        ).value

    solve = jax.jit(jax.vmap(fit))
    with jax.enable_x64(True), jax.default_device(device):
        return seconds(lambda: np.asarray(solve(y)), 3)


def time_a_batch(title, model_in, x, typical, values, device):
    """From NumPy to NumPy, with errors and verdicts."""
    model = model_in(np)
    curves = max(values // len(model(x, *typical)), 1)
    y = simulate(model, x, typical, curves)
    loop = once(lambda: [curve_fit(model, x, each, typical) for each in y[:SAMPLE]])
    loop /= len(y[:SAMPLE])

    def show(label, rate, note=""):
        print(f"  {label:24}{rate:14,.0f} fits/s {loop * rate:10,.0f}x SciPy{note}", flush=True)

    def ours(label, y, **options):
        def work():
            jf.fit_batch(model, x, y, **{"p0": typical, "device": device} | options)

        first = once(work)
        show(label, len(y) / np.median([once(work) for _ in range(3)]), f"; first {first:.1f} s")

    print(f"{curves:,} {title}")
    single, some = y.astype(np.float32), y[: curves // 16 or 1]
    ours("float64", y)
    ours("float32", single, dtype="float32")
    ours("float32, already there", jax.device_put(single, device), dtype="float32")
    ours("on the CPU", y, device="cpu")
    if x is GRID:
        ours("no start", y[: 4 * len(some)], p0=None)
        ours("no start, on the CPU", some, p0=None, device="cpu")
        faint = simulate(model, x, typical, len(some) // 2 or 1, noise=2.5)
        ours("faint", faint)
        ours("faint, on the CPU", faint, device="cpu")
    if find_spec("optimistix"):
        took = by_optimistix(model_in(jnp), x, some, typical, device)
        show("Optimistix under vmap", len(some) / took)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=int, default=25 << 24, help="of y, in each batch")
    parser.add_argument("--rows", type=int, nargs="*", default=[1024], help="of a peak")
    parser.add_argument("--no-checks", action="store_true")
    parser.add_argument("--pretend", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", jf.FitWarning)
    print_machine()
    print_host_share(1 << 19)
    device = jax.devices()[0]
    if device.platform == "cpu" and not options.pretend:
        print("JAX sees no GPU, so that is all.")
        sys.exit()
    with pretending() if options.pretend else nullcontext():
        passed = options.no_checks or passes(device)
        time_a_batch("5x5 spots", spot_in, GRID, SPOT, options.values, device)
        for rows in options.rows:
            x = np.linspace(0, 10, rows)
            time_a_batch(f"peaks of {rows:,} points", peak_in, x, PEAK, options.values, device)
    sys.exit(not passed)
