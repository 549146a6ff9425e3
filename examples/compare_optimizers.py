"""Race optimizers on a power law, and sweep a learning rate. Takes crf.csv as an argument."""

import filter_data
import matplotlib.pyplot as plt
import optax

import jaxfit as jf

run = filter_data.load()[0][:19]
x, y = run["rate"] / run["rate"].max(), run["loss"]
start = {"a": 0.2, "b": 0.5}
solvers = {
    "lm": "lm",
    "adam": "adam",
    "textbook sgd": jf.Optax(optax.sgd(0.3), precondition=False),
    "textbook momentum": jf.Optax(optax.sgd(0.3, momentum=0.9), precondition=False),
}
race = jf.compare_solvers("power_law", x, y, p0=start, solvers=solvers)
print(race, end="\n\n")

textbook = jf.Optax("sgd", precondition=False)
print(jf.compare_solvers("quadratic", x, y, solvers=[textbook], learning_rates=[0.01, 0.1, 1, 10]))

figure, axes = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
for ax, kind in zip(axes, ("steps", "time", "paths"), strict=True):
    race.plot(ax, kind)
figure.savefig("compare_optimizers.png", dpi=130)
