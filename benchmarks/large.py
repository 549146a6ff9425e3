"""One fit of ten million points, and batches from a memory map. Reads memory use from Linux."""

import tempfile
from pathlib import Path

import numpy as np
from common import once, print_machine, seconds
from scipy.optimize import curve_fit

import jaxfit as jf

START = [2.5, 0.6, 0.8]
RESULT_MB = 72e-6  # for each curve: 8 floats and 2 small integers


def decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def with_extra_memory(work):
    """The seconds that `work` takes, and how far it raises the resident memory, in MB."""

    def status(field):
        return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) / 1e3

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS:")
    return once(work), status("VmHWM:") - before


def one_large_fit(random):
    x = np.linspace(0, 10, 10_000_000)
    y = decay(x, 3, 0.5, 1) + 0.05 * random.normal(size=len(x))
    assert np.allclose(
        list(jf.fit(decay, x, y, p0=START).params.values()), curve_fit(decay, x, y, START)[0]
    )
    scipy = seconds(lambda: curve_fit(decay, x, y, START), 3)
    for label, p0 in ("from a start", START), ("with no start", None):
        work = lambda p0=p0: jf.fit(decay, x, y, p0=p0).stderr  # noqa: E731
        ratio, extra = scipy / seconds(work, 3), with_extra_memory(work)[1]
        print(f"10 million points (160 MB) {label}: {ratio:.1f}x SciPy, {extra:.0f} MB extra")


def mapped_batches(random, folder):
    x = np.linspace(0, 10, 32)
    block = (decay(x, 3, 0.5, 1) + 0.05 * random.normal(size=(100_000, 32))).astype(np.float32)
    for count in (1_000_000, 10_000_000):
        with open(f"{folder}/y", "wb") as file:
            file.writelines([block.tobytes()] * (count // len(block)))
        y = np.memmap(f"{folder}/y", np.float32, "r", shape=(count, 32))
        work = lambda y=y: jf.fit_batch(decay, x, y, p0=START)  # noqa: E731
        time, extra = seconds(work, 3), with_extra_memory(work)[1]
        print(
            f"{count:,} curves: {time:.2f} s, {extra - count * RESULT_MB:.0f} MB beyond the results"
        )


if __name__ == "__main__":
    print_machine()
    one_large_fit(np.random.default_rng(0))
    with tempfile.TemporaryDirectory() as scratch:
        mapped_batches(np.random.default_rng(1), scratch)
