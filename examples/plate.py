"""A simulated dose-response plate: a profile interval for each EC50, and the inactive compounds."""

import warnings

import numpy as np
import pandas as pd

import jaxfit as jf

random = np.random.default_rng(0)
dose = np.repeat([0, *np.geomspace(0.003, 100, 10)], 2)
ec50, slope = 10 ** random.uniform(-1.5, 0.7, (12, 1)), random.uniform(0.8, 1.6, (12, 1))
top = np.where(np.isin(np.arange(12), [2, 7, 9]), 0, random.uniform(60, 100, 12))[:, None]
response = top * dose**slope / (ec50**slope + dose**slope) + random.normal(0, 4, (12, dose.size))
plate = pd.DataFrame(
    {
        "Compound": np.repeat(list("ABCDEFGHIJKL"), dose.size),
        "Dose (µM)": np.tile(dose, 12),
        "Response (%)": response.ravel(),
    }
)

if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore", category=jf.FitWarning):  # They are marked below.
        fits = jf.fit_groups("hill", "Dose (µM)", "Response (%)", data=plate, by="Compound")
    table = fits.confint(method="profile").query("parameter == 'ec50'").set_index("Compound")
    active = ~fits.flagged("no_signal")
    print(table[["value", "lower", "upper"]][active].add_prefix("EC50 "))
    print("Inactive:", *fits.keys[~active])

    figure = fits.plot(logx=True)
    for ax, row, is_active in zip(figure.axes, table.itertuples(), active, strict=True):
        ax.set_ylim(-15, 115)
        if is_active:
            ax.axvspan(row.lower, row.upper, color="C1", alpha=0.3, linewidth=0)
    figure.savefig("plate.png", dpi=130)
