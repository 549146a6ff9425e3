"""The nine filter runs as a population, in which the media's size explains most of the spread.

Takes crf.csv as an argument.
"""

import filter_data
import numpy as np

import jaxfit as jf

table, title = filter_data.load()
table["size"] = np.log(table["d"] / 0.001)  # so that its slope is the power of the size in mm
print(title, end="\n\n")

runs = {"data": table, "by": ["d", "depth"], "log": ["a"]}
model = ("a*depth*(rate/36)**b", ["rate", "depth"], "loss")
alike = jf.fit_mixed(*model, **runs)
by_size = jf.fit_mixed(*model, **runs, covariates={"a": ["size"], "b": ["size"]})

print(by_size, end="\n\n")
print(f"The size cuts the spread of log(a) from {alike.random_sd['a']:.2f}", end=" ")
print(f"to {by_size.random_sd['a']:.2f}, and AIC by {alike.aic - by_size.aic:.0f}.")
by_size.plot().savefig("filter_population.png", dpi=130)
