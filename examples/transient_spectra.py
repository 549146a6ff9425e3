"""Global analysis of simulated time-resolved spectra: two lifetimes that all wavelengths share."""

import matplotlib.pyplot as plt
import numpy as np

import jaxfit as jf

DECAYS = "a1*exp(-t/tau1) + a2*exp(-t/tau2)"

wavelength, delay = np.linspace(420, 700, 100), np.geomspace(0.1, 300, 80)
bands = np.exp(-(((wavelength[:, None] - [480, 560, 620]) / 35) ** 2))
spectra = bands @ [[8, 2], [-6, 0], [0, 5]] @ np.exp(-delay / [[2.5], [40]])
spectra += np.random.default_rng(0).normal(0, 0.15, spectra.shape)

if __name__ == "__main__":
    result = jf.fit_batch(DECAYS, {"t": delay}, spectra, shared=["tau1", "tau2"])
    print(result.shared)

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    for i in (21, 50, 71):
        left.plot(delay, spectra[i], ".", color="0.5", markersize=3)
        result[i].plot(left, data=False, bands=None, logx=True, label=f"{wavelength[i]:.0f} nm")
    left.set(xlabel="Delay (ps)", ylabel="ΔA (mOD)")
    limits = result.confint()
    for amplitude, lifetime in ("a1", "tau1"), ("a2", "tau2"):
        name = f"{result.shared['value'][lifetime]:.3g} ps"
        right.plot(wavelength, result.params[amplitude], label=name)
        right.fill_between(wavelength, *limits[amplitude], alpha=0.3)
    right.set(xlabel="Wavelength (nm)", ylabel="Decay-associated spectrum (mOD)")
    right.legend(frameon=False)
    figure.savefig("transient_spectra.png", dpi=130)
