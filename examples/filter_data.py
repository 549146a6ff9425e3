"""Head loss through a granular filter, for the examples: from a file, or else simulated."""

import sys

import numpy as np
import pandas as pd

COLUMNS = ["rate", "v", "depth", "L", "p", "d", "loss"]  # m/h, m/s, m, m, porosity, m, m
ERGUN = "k1*1.004e-6*L*v*(1-p)**2/(9.81*p**3*d**2) + k2*L*v**2*(1-p)/(9.81*p**3*d)"


def load():
    """Nine runs of 19 rows from the file or URL on the command line, and a title for them."""
    if len(sys.argv) > 1:
        return pd.read_csv(sys.argv[1], header=0, names=COLUMNS), "Measured head loss"
    grid = pd.MultiIndex.from_product(
        [[0.00066, 0.0012, 0.0019], [0.6, 0.9, 1.2], np.linspace(0, 72, 19)],
        names=["d", "depth", "rate"],
    )
    table = grid.to_frame(index=False).assign(
        v=lambda t: t.rate / 3600, L=lambda t: t.depth, p=0.45
    )
    ergun = table.eval(ERGUN.replace("k1", "150").replace("k2", "1.75"))
    table["loss"] = ergun + np.random.default_rng(0).normal(0, 0.01, len(table))
    return table, "Simulated head loss (Ergun's equation with noise)"
