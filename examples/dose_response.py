"""A simulated dose-response curve, with its EC50 and EC90."""

import numpy as np
import pandas as pd

import jaxfit as jf

dose = np.repeat([0, *np.geomspace(0.01, 100, 9)], 3)
response = jf.models.hill(dose, bottom=5, top=98, ec50=1.8, n=1.2)
response += np.random.default_rng(1).normal(0, 3, dose.size)
assay = pd.DataFrame({"Dose (µM)": dose, "Response (%)": response})

result = jf.fit("hill", "Dose (µM)", "Response (%)", data=assay)
print(result, end="\n\n")
print(result.confint(method="profile").loc[["ec50"]])
ec90 = result.derive("ec50 * 9**(1/n)")
print(f"EC90: {ec90.value:.1f} µM ({ec90.lower:.1f} to {ec90.upper:.1f})")
result.plot(logx=True).figure.savefig("dose_response.png", dpi=130)
