"""Fit a decay to the photon counts in every pixel of a simulated image stack."""

import numpy as np

import jaxfit as jf


def decay(t, amplitude, lifetime, background):
    return amplitude * np.exp(-t / lifetime) + background


row, column = np.indices((128, 128, 1))[:2] / 128
amplitude = 300 + 900 * np.exp(-((row - 0.5) ** 2 + (column - 0.5) ** 2) / 0.1)
lifetime = np.where((row - 0.6) ** 2 + (column - 0.35) ** 2 < 0.04, 1.2, 2 + column)
t = np.linspace(0, 12, 48)
stack = np.random.default_rng(0).poisson(decay(t, amplitude, lifetime, 20 + 10 * row))

maps = jf.fit_batch(decay, t, stack.astype(np.uint16), loss="poisson")
print(maps)
maps.plot().savefig("image_stack.png", dpi=130)
