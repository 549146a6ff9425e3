"""Rank model forms on one filter run, then use the best. Takes crf.csv as an argument."""

import filter_data
import matplotlib.pyplot as plt

import jaxfit as jf

run = filter_data.load()[0][:19]
models = ["linear", "quadratic", "power_law", "a*x + b*x**2", "a*(exp(b*x) - 1)"]
ranking = jf.compare_models(models, "rate", "loss", data=run)
print(ranking)
test = ranking.f_test("linear", "quadratic")
print(f"\nThe quadratic term is worth F = {test.statistic:.0f} (p = {test.p_value:.1g}).")

rate = ranking.best.invert(0.5)
print(f"The loss reaches 0.5 m at {rate.value:.2f} m/h ({rate.lower:.2f} to {rate.upper:.2f}).")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
ranking.plot(left)
for label in ranking:
    right.plot(run["rate"], ranking[label].residuals, marker=".", linewidth=1)
right.set(xlabel="rate", ylabel="Residual")
figure.savefig("swap_models.png", dpi=130)
