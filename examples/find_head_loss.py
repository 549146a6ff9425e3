"""One form for all nine filter runs, found from the data. Takes crf.csv as an argument."""

import filter_data

import jaxfit as jf

table, title = filter_data.load()
print(title, end="\n\n")

usual = {"quadratic": "quadratic", "power law": "power_law", "Forchheimer": "a*x + b*x**2"}
found = jf.discover("rate", "loss", data=table, by=["d", "depth"], include=usual)
print(found, found.best, sep="\n\n")
found.plot().figure.savefig("find_head_loss.png", dpi=130)
