"""A scaling law for simulated training runs: Huber's loss on log residuals, and the bootstrap."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxfit as jf

LAW = "E + A/N**a + B/D**b"

random = np.random.default_rng(0)
grid = pd.MultiIndex.from_product([10.0 ** np.arange(7, 12), np.geomspace(1e8, 1e12, 24)])
runs = grid.to_frame(index=False, name=["N", "D"])  # parameters and tokens
runs["Loss"] = runs.eval("1.69 + 406/N**0.34 + 411/D**0.28") * random.lognormal(0, 0.01, len(runs))
runs.loc[10::21, "Loss"] *= 1.15  # runs that went wrong

if __name__ == "__main__":
    result = jf.fit(LAW, ["N", "D"], "Loss", data=runs, noise="lognormal", loss="huber")
    print(result, result.confint(method="bootstrap"), sep="\n\n")
    power = result.derive("b/(a + b)")
    print(f"The best N grows as compute to the power {power.value:.3f} +/- {power.stderr:.3f}.")

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    result.plot(left, x="D", logx=True, bands=None)
    result.plot_contour("E", "b", right)
    figure.savefig("scaling_law.png", dpi=130)
