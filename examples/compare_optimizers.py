"""Race optimizers on head loss, then over four problems. Takes crf.csv as an argument."""

import filter_data
import matplotlib.pyplot as plt
import numpy as np

import jaxfit as jf

RULES = {"solvers": ["sgd", "momentum", "adam", "lm"], "starts": 10, "max_steps": 3000}

run = filter_data.load()[0][:19]
races = {
    form: jf.compare_solvers(form, "rate", "loss", data=run, **RULES)
    for form in ("power_law", "quadratic")
}
x = np.linspace(0, 10, 50)
noise = np.random.default_rng(0).normal(0, 0.05, x.size)
for form, y in {
    "exponential_decay": 3 * np.exp(-x / 2) + 1,
    "logistic": 2 / (1 + np.exp(4 - x)),
}.items():
    races[form] = jf.compare_solvers(form, x, y + noise, **RULES)

profile = jf.performance_profile(races)
print(races["power_law"], "Steps to the target, over the best solver's:", profile, sep="\n\n")

figure, axes = plt.subplots(2, 2, figsize=(10, 7.5), layout="constrained")
for ax, kind in zip(axes.flat, ("steps", "rates", "paths"), strict=False):
    races["power_law"].plot(ax, kind).set_title("Head loss as a power law", loc="left")
profile.plot(axes[1, 1]).set_title("All four problems", loc="left")
figure.savefig("compare_optimizers.png", dpi=130)
