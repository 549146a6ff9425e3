"""Race optimizers on head loss, then over five problems. Takes crf.csv as an argument."""

import filter_data
import matplotlib.pyplot as plt
import numpy as np

import jaxfit as jf

run, x = filter_data.load()[0][:19], np.linspace(0, 10, 50)
noise = np.random.default_rng(0).normal(0, 0.05, x.size)
problems = {
    "forchheimer": (run["rate"], run["loss"]),
    "quadratic": (run["rate"], run["loss"]),
    "power_law": (run["rate"], run["loss"]),
    "exponential_decay": (x, 3 * np.exp(-x / 2) + 1 + noise),
    "michaelis_menten": (x, 2 * x / (2 + x) + noise),
}
races = {
    model: jf.compare_solvers(model, *data, solvers=["sgd", "adam", "lion", "lm"])
    for model, data in problems.items()
}
profile = jf.performance_profile(races)
print(races["forchheimer"], "Steps to the target, over the best solver's:", profile, sep="\n\n")

figure, axes = plt.subplots(2, 2, figsize=(10, 7.5), layout="constrained")
for ax, kind in zip(axes.flat, ("steps", "rates", "paths"), strict=False):
    races["forchheimer"].plot(ax, kind).set_title("Head loss as a·x + b·x²", loc="left")
profile.plot(axes[1, 1]).set_title("All five problems", loc="left")
figure.savefig("compare_optimizers.png", dpi=130)
