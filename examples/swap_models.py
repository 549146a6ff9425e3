"""Rank model forms on one filter run, then use the best. Takes crf.csv as an argument."""

import filter_data

import jaxfit as jf

run = filter_data.load()[0][:19]
models = ["linear", "quadratic", "power_law", "a*x + b*x**2", "a*(exp(b*x) - 1)"]
ranking = jf.compare_models(models, "rate", "loss", data=run)
print(ranking)
print("\nIs the quadratic term needed?", ranking.f_test("linear", "quadratic"))

rate = ranking.best.invert(0.5)
print(f"The loss reaches 0.5 m at {rate.value:.2f} m/h ({rate.lower:.2f} to {rate.upper:.2f}).")
ranking.plot().figure.savefig("swap_models.png", dpi=130)
