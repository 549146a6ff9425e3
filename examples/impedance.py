"""A simulated impedance spectrum, fitted by a Randles circuit with a constant-phase element."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxfit as jf


def randles(f, r_solution, r_transfer, q, alpha, warburg):
    s = 2j * np.pi * f
    return r_solution + 1 / (q * s**alpha + 1 / (r_transfer + warburg / np.sqrt(s)))


frequency = np.geomspace(0.05, 1e5, 60)
z = randles(frequency, 20, 250, 2e-5, 0.88, 90)
sigma = 0.01 * abs(z)
z += sigma * (np.random.default_rng(0).normal(size=(60, 2)) @ [1, 1j])

if __name__ == "__main__":
    x, y = pd.Series(frequency, name="Frequency (Hz)"), pd.Series(z, name="Z (Ω)")
    result = jf.fit(randles, x, y, sigma=sigma)
    print(result)

    figure, (left, right) = plt.subplots(
        1, 2, figsize=(10, 3.2), width_ratios=(3, 2), layout="constrained"
    )
    result.plot(left, label="Randles circuit")
    result.plot(right, x="Frequency (Hz)", logx=True, bands=None, label="")
    figure.savefig("impedance.png", dpi=130)
