"""A population with three random effects: against R's nlme, and growth with the subjects.

The comparison needs Rscript with nlme, which is Debian's r-cran-nlme.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import once, print_machine, seconds

import jaxfit as jf

ORAL = "4.5*ke*ka/cl*(exp(-ke*time) - exp(-ka*time))/(ka - ke)"
TIMES = np.array([0.25, 0.5, 1, 2, 3.5, 5, 8, 12, 24])
LOG_TRUTH, SPREADS, LOG_START = [-2.45, 0.45, -3.2], [0.2, 0.5, 0.25], [-2.3, 0.3, -3.0]
NLME = f"""
library(nlme)
table <- read.csv(commandArgs(TRUE))
work <- function() nlme(
    conc ~ 4.5*exp(ke + ka - cl)*(exp(-exp(ke)*time) - exp(-exp(ka)*time))/(exp(ka) - exp(ke)),
    table, fixed = ke + ka + cl ~ 1, random = pdDiag(ke + ka + cl ~ 1), groups = ~subject,
    start = c{tuple(LOG_START)}
)
invisible(work())
cat(median(replicate(3, system.time(work())[["elapsed"]])))
"""


def simulate(subjects):
    random = np.random.default_rng(0)
    ke, ka, cl = np.exp(random.normal(LOG_TRUTH, SPREADS, (subjects, 3))).T[..., None]
    clean = 4.5 * ke * ka / cl * (np.exp(-ke * TIMES) - np.exp(-ka * TIMES)) / (ka - ke)
    conc = random.normal(clean, 0.5).ravel()
    subject = np.repeat(np.arange(subjects), len(TIMES))
    return pd.DataFrame({"subject": subject, "time": np.tile(TIMES, subjects), "conc": conc})


def fit(table, p0):
    names = ["ke", "ka", "cl"]
    found = jf.fit_mixed(ORAL, "time", "conc", data=table, by="subject", log=names, p0=p0)
    assert found.success and np.allclose(list(found.random_sd.values()), SPREADS, 0.1)


def time_nlme(table):
    with tempfile.TemporaryDirectory() as folder:
        script, data = Path(folder, "fit.R"), Path(folder, "data.csv")
        script.write_text(NLME)
        table.to_csv(data, index=False)
        return float(subprocess.check_output(["Rscript", script, data]))


if __name__ == "__main__":
    print_machine()
    table, more, start = simulate(2_000), simulate(20_000), np.exp(LOG_START)
    time = seconds(lambda: fit(table, start), 3)
    print(f"2,000 subjects of 9 rows, from a start: {time:.2f} s")
    if shutil.which("Rscript"):
        reference = time_nlme(table)
        print(f"nlme from the same start: {reference:.2f} s, so {time / reference:.2f} of it")
    print(f"With no start: {seconds(lambda: fit(table, None), 3):.2f} s")
    longer = once(lambda: fit(more, start))
    print(f"20,000 subjects: {longer:.2f} s, {longer / time:.1f} times as long")
