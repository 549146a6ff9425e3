"""One small fit, warm and first call, beside the fastest peer.

    python benchmarks/latency.py [warm] [first] [memory] [command]

Each ratio is jaxfit's time over the peer's, so lower is better.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import lmfit
import numpy as np
import optax
import pandas as pd
from common import once, print_machine, seconds
from scipy.optimize import curve_fit

import jaxfit as jf


def decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def peak(x, a, mu, s, c):
    return a * np.exp(-((x - mu) ** 2) / (2 * s**2)) + c


def saturation(x, v, k):
    return v * x / (k + x)


CASES = [
    (saturation, "v*x/(k + x)", [3, 2]),
    (decay, "a*exp(-k*x) + c", [3, 0.5, 1]),
    (peak, "a*exp(-(x - mu)**2/(2*s**2)) + c", [3, 5, 1, 1]),
]


def simulate(function, truth, n):
    x = np.linspace(0.1, 10, n)
    return x, function(x, *truth) + 0.05 * np.random.default_rng(n).normal(size=n)


def warm_case(function, formula, truth, n):
    x, y = simulate(function, truth, n)
    p0, model, peer = [1.15 * value for value in truth], jf.Model(function), lmfit.Model(function)
    params = peer.make_params(**dict(zip(peer.param_names, p0, strict=True)))
    scipy = seconds(lambda: np.sqrt(np.diag(curve_fit(function, x, y, p0)[1])), 500)
    calls = {
        "Model": lambda: jf.fit(model, x, y, p0=p0).stderr,
        "function": lambda: jf.fit(function, x, y, p0=p0).stderr,
        "formula": lambda: jf.fit(formula, x, y, p0=p0).stderr,
        "curve_fit": lambda: jf.curve_fit(function, x, y, p0),
    }
    ratios = ", ".join(f"{name} {seconds(call, 500) / scipy:.2f}" for name, call in calls.items())
    search = seconds(lambda: jf.fit(function, x, y), 20) / seconds(
        lambda: peer.fit(y, params, x=x), 50
    )
    print(
        f"{function.__name__}, {n} points, over SciPy's {scipy * 1e6:.0f} us: {ratios}; "
        f"no start, over lmfit: {search:.1f}"
    )


def warm():
    for case in CASES:
        for n in (10, 200):
            warm_case(*case, n)

    x = np.linspace(0, 1, 19)
    y, design = 2 * x**2 + x + 0.1 * np.sin(40 * x), np.vander(x, 3)

    def by_hand():
        theta, history = np.zeros(3), []
        for _ in range(2000):
            residuals = design @ theta - y
            history.append(np.mean(residuals**2) / 2)
            theta -= 0.01 * design.T @ residuals / len(y)
        return theta

    def ours():
        solver = jf.Optax(optax.sgd(0.01), precondition=False)
        return jf.fit("quadratic", x, y, solver=solver, max_steps=2000)

    with warnings.catch_warnings(action="ignore", category=jf.FitWarning):
        assert np.allclose(list(ours().params.values()), by_hand())
        print(f"2,000 Optax steps: {seconds(by_hand, 20) / seconds(ours, 100):.0f}x NumPy's speed")


PRELUDE = """
import time, jax, jax.numpy as jnp, numpy as np, optimistix, pandas, jaxfit as jf
jf.fit, jf.compare_models, jax.jit(abs)(1.0)
x = np.linspace(0.1, 10, 50); y = 3*np.exp(-x/2) + 1 + 0.05*np.random.default_rng(0).normal(size=50)
f = lambda x, a, k, c: a*jnp.exp(-k*x) + c
def peer():
    with jax.enable_x64(True):
        solver = optimistix.LevenbergMarquardt(1e-8, 1e-8)
        start = jnp.array([2.0, 1, 1])
        solution = optimistix.least_squares(lambda p, y: f(x, *p) - y, solver, start, y)
        solution.value.block_until_ready()
def others():
    for model in "a/x+b a/x+b*x+c a/(x+b) a/(x+b)+c a*exp(-x/b)+c+d*x".split():
        jf.fit(model, x, y)
eight = "linear quadratic power_law exponential_decay logistic hill logarithmic gompertz".split()
"""


def in_fresh_process(statement, before=""):
    code = (
        f"{PRELUDE}\n{before}\nt = time.perf_counter()\n{statement}\nprint(time.perf_counter() - t)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", code]) for _ in range(3)]
    return float(np.median([float(run) for run in runs]))


def process_seconds(*arguments):
    return seconds(lambda: subprocess.check_output([sys.executable, *arguments]))


def first():
    peer = in_fresh_process("peer()")
    calls = ("jf.fit(f, x, y, p0=[2, 1, 1])", "jf.fit(f, x, y)", "jf.compare_models(eight, x, y)")
    for call in calls:
        fresh, later = (in_fresh_process(call, before) / peer for before in ("", "others()"))
        print(f"{call}, over Optimistix ({peer:.2f} s): {fresh:.2f} in a new process,")
        print(f"  {later:.2f} after other models with as many parameters")
    for statement in ("import jaxfit", "from jaxfit import fit"):
        ratio = process_seconds("-c", statement) / process_seconds("-c", "import jax")
        print(f"{statement}, over import jax: {ratio:.2f}")


def memory():
    x, y = simulate(decay, [3, 0.5, 1], 30)
    for i in range(1, 501):
        jf.fit(f"a*exp(-k*x) + c + {i}e-6*x", x, y, p0=[3, 0.5, 1])
        if i % 100 == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(f"after {i} models: {pages * os.sysconf('SC_PAGE_SIZE') / 1e6:.0f} MB")


def command():
    with tempfile.TemporaryDirectory() as folder:
        times = []
        for n in (30, 1_000_000):
            path = f"{folder}/{n}.csv"
            pd.DataFrame(dict(zip("xy", simulate(decay, [3, 0.5, 1], n), strict=True))).to_csv(
                path, index=False
            )
            times.append(
                process_seconds("-m", "jaxfit", "fit", path, "--model", "exponential_decay")
            )
        imports = process_seconds("-c", "import jax, pandas, scipy.optimize")
        peer = once(lambda: curve_fit(decay, *pd.read_csv(path).to_numpy().T))
    print(
        f"second jaxfit fit, over importing JAX, pandas and SciPy ({imports:.2f} s): "
        f"{times[0] / imports:.2f}"
    )
    print(
        f"a million rows add, over read_csv and curve_fit ({peer:.2f} s): "
        f"{(times[1] - times[0]) / peer:.2f}"
    )


if __name__ == "__main__":
    print_machine()
    for name in sys.argv[1:] or ["warm", "first", "memory", "command"]:
        {"warm": warm, "first": first, "memory": memory, "command": command}[name]()
