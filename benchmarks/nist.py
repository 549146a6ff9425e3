"""Accuracy on the nonlinear problems of the NIST Statistical Reference Datasets.

    python benchmarks/nist.py FOLDER

FOLDER holds the .dat files from https://www.itl.nist.gov/div898/strd/nls/nls_main.shtml.
"""

import re
import sys
import warnings
from pathlib import Path

import numpy as np

import jaxfit as jf


def problem(path):
    """The formula, x and y, a row for each parameter, and the certified sum of squares.

    A parameter's row is its two starts, its certified value and its standard error.
    """
    text = path.read_text()
    response, formula = re.search(r"(?ms)^\s*(y|log\[y\])\s*=(.*?)\+\s*e\s*$", text).groups()
    formula = " ".join(formula.translate(str.maketrans("[]", "()")).split())
    rows = {name: cells.split() for name, cells in re.findall(r"(?m)^\s*(b\d+) =(.*)", text)}
    header, *lines = text.rpartition("Data:")[2].splitlines()
    x = dict(zip(header.split(), np.loadtxt(lines).T, strict=True))
    y = x.pop("y") if response == "y" else np.log(x.pop("y"))
    rss = float(re.search(r"Residual Sum of Squares:(.*)", text)[1])
    return formula, x, y, {name: np.array(row, float) for name, row in rows.items()}, rss


def digits(found, rows, column):
    """Those that are right in the worst parameter. NIST gives 11."""
    worst = max(abs(found[name] / row[column] - 1) for name, row in rows.items())
    return -np.log10(max(worst, 1e-11))


def main(folder):
    runs, solved = [], []
    for path in sorted(Path(folder).glob("*.dat")):
        formula, x, y, rows, rss = problem(path)
        for start in (0, 1):
            result = jf.fit(formula, x, y, p0={name: row[start] for name, row in rows.items()})
            runs.append([digits(result.params, rows, 2), digits(result.stderr, rows, 3)])
        searched = jf.fit(formula, x, y)
        solved.append(searched.success and searched.rss <= rss * (1 + 1e-6) + 1e-26 * y @ y)
        params, errors = np.min(runs[-2:], 0)
        print(
            f"{path.stem:10} digits {params:4.1f}, of errors {errors:4.1f}; no start: {solved[-1]}"
        )
    params, errors = np.transpose(runs)
    print(f"Of {len(runs)} runs, {sum(params >= 8)} reach 8 digits, and {sum(errors >= 6)} have")
    print(f"errors to 6. With no start, {sum(solved)} of {len(solved)} are solved.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with warnings.catch_warnings(action="ignore", category=jf.FitWarning):
        main(sys.argv[1])
