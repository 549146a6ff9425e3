"""The potency ratio of two compounds, from a simulated assay with values below its limit."""

import numpy as np
import pandas as pd

import jaxfit as jf

LIMIT = 20  # of quantification; the laboratory reports anything lower as this value

dose = np.tile(np.repeat(np.geomspace(0.1, 300, 8), 3), 2)
compound = np.repeat(["A", "B"], 24)
signal = 400 / (1 + (dose / np.where(compound == "A", 2, 7)) ** 1.2)
signal += np.random.default_rng(0).normal(0, np.hypot(5, 0.06 * signal))
assay = pd.DataFrame(
    {"Dose (nM)": dose, "compound": compound, "IL-6 (pg/mL)": np.maximum(signal, LIMIT)}
)

result = jf.fit(
    "top/(1 + (x/ic50)**n)",
    "Dose (nM)",
    "IL-6 (pg/mL)",
    data=assay,
    censored=(LIMIT, None),
    noise="combined",
    log=["ic50"],
    covariates={"ic50": ["compound"]},
)
print(result, end="\n\n")

# The compounds differ by a step in log(IC50), so its limits carry over to the ratio.
ratio, lower, upper = np.exp(result.table().loc["ic50_compound_B", ["value", "lower", "upper"]])
print(f"A is {ratio:.2f} times as potent as B ({lower:.2f} to {upper:.2f}).")
result.plot(logx=True).figure.savefig("potency.png", dpi=130)
