"""Timing and reporting for the benchmarks."""

import os
import platform
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np


def seconds(work, repeats=5):
    """The median time of `work`, after one call to warm it."""
    work()
    return float(np.median([once(work) for _ in range(repeats)]))


def once(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def geometric_mean(ratios):
    return float(np.exp(np.mean(np.log(ratios))))


def print_machine():
    import jax

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    print(
        f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores, device "
        f"{jax.devices()[0].device_kind}, Python {platform.python_version()}, "
        f"JAX {version('jax')}, SciPy {version('scipy')}"
    )
