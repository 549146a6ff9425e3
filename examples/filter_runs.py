"""All nine filter runs: with one exponent, and by Ergun's form. Takes crf.csv as an argument."""

import filter_data

import jaxfit as jf

table, title = filter_data.load()
print(title, end="\n\n")

runs = jf.fit_groups("power_law", "rate", "loss", data=table, by=["d", "depth"], shared=["b"])
print(runs, end="\n\n")
runs.plot().savefig("filter_runs.png", dpi=130)

# The rows of a run share its quirks, so errors that take them for independent are too small.
ergun = jf.fit(filter_data.ERGUN, ["v", "L", "p", "d"], "loss", data=table)
print(ergun.with_robust_errors(cluster=table[["d", "depth"]]))
