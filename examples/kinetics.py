"""The rates of A + A -> B <-> C from all three simulated species."""

import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp

import jaxfit as jf


def change(t, amounts, rates):
    (a, b, c), (k1, k2, k3) = amounts, rates
    return -2 * k1 * a**2, k1 * a**2 - k2 * b + k3 * c, k2 * b - k3 * c


def species(t, a0, k1, k2, k3):
    options = {"t_eval": t, "args": [(k1, k2, k3)], "rtol": 1e-8, "atol": 1e-10}
    return solve_ivp(change, (0, t[-1]), (a0, 0, 0), **options).y.T


time = np.linspace(0, 20, 31)
amounts = species(time, 1, 0.35, 0.3, 0.08)
amounts += np.random.default_rng(0).normal(0, 0.012, amounts.shape)

if __name__ == "__main__":
    table = pd.DataFrame(amounts, columns=["A", "B", "C"]).assign(**{"Time (min)": time})
    result = jf.fit(species, "Time (min)", ["A", "B", "C"], data=table)
    print(result, end="\n\n")
    ratio = result.derive("k2/k3")
    print(f"At equilibrium, C/B is {ratio.value:.2f} ({ratio.lower:.2f} to {ratio.upper:.2f}).")

    ax = result.plot()
    ax.set_ylabel("Concentration (mM)")
    ax.figure.savefig("kinetics.png", dpi=130)
