"""A simulated S 2p spectrum: two doublets with tied spacing and areas, on a spline background."""

import numpy as np
import pandas as pd

import jaxfit as jf

STATES = {"sulfide": (161.6, 9000, 0.9), "thiol": (163.7, 5000, 1.1)}  # position, height, width
SPLITTING = 1.18  # eV; the 2p1/2 line has half the area of the 2p3/2 line
KNOTS = np.linspace(158, 169, 4)

model, tied = jf.models.spline(KNOTS).named("background"), {}
for state in STATES:
    model += jf.models.pseudo_voigt.named(state) + jf.models.pseudo_voigt.named(f"{state}_half")
    tied |= {
        f"mu_{state}_half": f"mu_{state} + {SPLITTING}",
        f"a_{state}_half": f"a_{state}/2",
        f"fwhm_{state}_half": f"fwhm_{state}",
        f"eta_{state}": "eta",
        f"eta_{state}_half": "eta",
    }

energy = np.linspace(158, 169, 221)
mean = 1200 + 500 / (1 + np.exp(-(energy - 163) / 2))
for position, height, width in STATES.values():
    for shift, share in (0, 1), (SPLITTING, 0.5):
        mean += jf.models.pseudo_voigt(
            energy, a=share * height, mu=position + shift, fwhm=width, eta=0.3
        )
counts = np.random.default_rng(0).poisson(mean)

if __name__ == "__main__":
    x, y = pd.Series(energy, name="Binding energy (eV)"), pd.Series(counts, name="Counts")
    result = jf.fit(model, x, y, tied=tied, loss="poisson")
    print(result, result.peaks().to_string(float_format="{:.5g}".format), sep="\n\n")

    ax = result.plot(components=True, bands=None, label="fit")
    ax.invert_xaxis()
    ax.figure.savefig("xps_doublets.png", dpi=130)
