"""How often the first-ranked equation is the law: `discover`, pyoperon and the true form.

Usage: python benchmarks/discovery.py {jaxfit,operon,truth} [--seeds N] [--laws FILE]

It needs SymPy, and each finder needs only its own package. These laws were written down after the
search had been tuned, so don't tune on them. FILE is a Python file with other `LAWS`.

An equation matches where its RMS distance from the true curve is within the noise: `inside` the
data, and `beyond`, over the next half of their range. It is `simple` if it matches beyond and its
SymPy tree has at most 2 nodes more than the truth's.
"""

# ruff: noqa: C408, E501

import argparse
import re
import runpy
import time
import warnings

import numpy as np
import sympy
from scipy.optimize import least_squares

LOG = True

# The formula, its constants, each predictor's range, the rows, and the noise. That is a share of
# the value or, if it is negative, of the curve's span.
LAWS = {
    "sips_offset": ("c + a*sqrt(x1)/(k + sqrt(x1))", dict(c=2, a=14, k=3), [(0.05, 400, LOG)], 70, 0.015),
    "casson": ("(a + b*sqrt(x1))**2", dict(a=2.1, b=0.35), [(0.5, 500, LOG)], 40, 0.02),
    "paschen": ("a*x1/(log(x1) + b)", dict(a=365, b=1.2), [(0.45, 20, LOG)], 60, 0.02),
    "kondo": ("r + a*x1**2 - b*log(x1)", dict(r=4, a=0.002, b=0.3), [(0.5, 30)], 70, 0.005),
    "skin_depth": ("a*sqrt(1 + b/x1)", dict(a=0.8, b=2500), [(20, 1e5, LOG)], 50, 0.02),
    "makeham": ("c + a*exp(b*x1)", dict(c=6e-4, a=3e-5, b=0.095), [(15, 85)], 70, 0.05),
    "wood": ("a*x1**n*exp(b*x1)", dict(a=15, n=0.27, b=-0.0042), [(3, 300)], 80, 0.02),
    "rayleigh": ("a*x1*exp(b*x1**2)", dict(a=0.04, b=-0.02), [(0.2, 18)], 60, -0.02),
    "schottky": ("a*exp(b*sqrt(x1))", dict(a=3e-7, b=0.0021), [(1e5, 6e6)], 50, 0.03),
    "tait": ("v - c*log(1 + x1/b)", dict(v=1, c=0.137, b=300), [(0, 1500)], 50, -0.005),
    "terminal_speed": ("v*tanh(k*x1)", dict(v=54, k=0.18), [(0, 14)], 60, -0.015),
    "ringing": ("c + a*exp(k*x1)*cos(w*x1)", dict(c=5, a=-5, k=-900, w=9000), [(0, 0.003)], 120, -0.015),
    "emmons": ("a/x1 + b*x1**2", dict(a=1400, b=0.012), [(15, 90)], 40, 0.02),
    "nameless_1": ("a*log(x1)/(b + x1)", dict(a=7, b=3), [(0.5, 30)], 70, -0.015),
    "nameless_2": ("a*sqrt(x1)*sin(w*x1) + c", dict(a=1.3, w=2.6, c=4), [(0, 9)], 110, -0.02),
    "nameless_3": ("a/(b + x1**2) + c*x1", dict(a=12, b=1.5, c=0.35), [(0, 8)], 70, 0.02),
    "taylor": ("a*x1**n*exp(b*x2)", dict(a=4e5, n=-2.6, b=-1.1), [(20, 200, LOG), (0.1, 2)], 100, 0.04),
    "hinshelwood": ("k*x1*x2/(1 + a*x1 + b*x2)**2", dict(k=6, a=0.8, b=0.3), [(0.1, 6), (0.1, 8)], 150, 0.02),
    "plume": ("a*exp(b*x2**2/x1**2)/x1**2", dict(a=900, b=-4), [(2, 8), (0, 2)], 150, 0.03),
    "nameless_4": ("a*x2/(b + x1) + c*sqrt(x1)", dict(a=5, b=1.2, c=0.9), [(0.2, 9), (0.5, 4)], 130, 0.02),
}  # fmt: skip


def points(ranges, rows, random, shares=(0, 1)):
    x = {}
    for number, (low, high, *is_log) in enumerate(ranges, 1):
        u = random.uniform(*shares, rows) if ranges[1:] else np.linspace(*shares, rows)
        x[f"x{number}"] = low * (high / low) ** u if is_log else low + (high - low) * u
    return x


def values(formula, constants, x):
    return eval(formula, vars(np) | constants | x) + 0 * x["x1"]


def nodes(formula, constants):
    numbers = {name: sympy.Float(float(value)) for name, value in constants.items()}
    return len(list(sympy.preorder_traversal(sympy.sympify(formula, numbers))))


def refit(formula, constants, x, y, sigma):
    """The chi-square and the constants, by SciPy."""

    def residuals(theta):
        fitted = values(formula, dict(zip(constants, theta, strict=True)), x)
        return np.nan_to_num((fitted - y) / sigma, nan=1e9).clip(-1e9, 1e9)

    best = least_squares(residuals, list(constants.values()), x_scale="jac", max_nfev=50)
    return 2 * best.cost, dict(zip(constants, best.x, strict=True))


def by_jaxfit(law, x, y, sigma):
    import jaxfit as jf

    best = jf.discover(x, y, sigma=sigma).best
    return best.model.equation, best.params


def by_truth(law, x, y, sigma):
    return law[0], refit(*law[:2], x, y, sigma)[1]


def by_operon(law, x, y, sigma):
    """Its whole front is fitted again with the weights, and ranked by BIC and a nat for each node."""
    from pyoperon.sklearn import SymbolicRegressor

    search = SymbolicRegressor(
        allowed_symbols="add,sub,mul,div,pow,square,sqrt,exp,log,sin,tanh,constant,variable",
        objectives=["r2", "length"],
        max_length=20,
        optimizer_iterations=5,
        max_evaluations=1_000_000,
        n_threads=1,
        random_state=0,
    )
    search.fit(np.column_stack(list(x.values())), y)
    ranked = []
    for member in search.pareto_front_:
        text = search.get_model_string(member["tree"], 30, list(x)).replace("^", "**")
        numbers, constants = re.compile(r"\d+\.\d+"), {}
        text = str(sympy.sympify(text))  # which folds constants together
        for number in numbers.findall(text := re.sub(r"(\d\.\d+)e", r"\1*10.**", text)):
            constants[f"c{len(constants)}"] = float(number)
        names = iter(constants)
        formula = numbers.sub(lambda _, names=names: next(names), text)
        if constants and "I" not in formula and "zoo" not in formula:
            chi_square, constants = refit(formula, constants, x, y, sigma)
            bic = len(y) * np.log(chi_square) + len(constants) * np.log(len(y))
            ranked.append((bic / 2 + nodes(formula, constants), formula, constants))
    return min(ranked, key=lambda each: each[0])[1:]


def trial(law, find, random):
    formula, constants, ranges, rows, level = law
    x = points(ranges, rows, random)
    curve = values(formula, constants, x)

    def noise(true):
        return level * abs(true) if level > 0 else np.full(len(true), -level * np.ptp(curve))

    def matches(shares):
        new = points(ranges, 300, random, shares)
        true = values(formula, constants, new)
        return np.mean(((values(*found, new) - true) / noise(true)) ** 2) <= 1

    y = curve + noise(curve) * random.standard_normal(rows)
    start = time.process_time()
    found = find(law, x, y, noise(curve))
    seconds = time.process_time() - start
    inside = matches((0, 1))
    beyond = inside and matches((1, 1.5))
    return found[0], seconds, [inside, beyond, beyond and nodes(*found) <= nodes(*law[:2]) + 2]


if __name__ == "__main__":
    finders = {"jaxfit": by_jaxfit, "operon": by_operon, "truth": by_truth}
    parser = argparse.ArgumentParser()
    parser.add_argument("finder", choices=finders)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--laws")
    given = parser.parse_args()
    laws = runpy.run_path(given.laws)["LAWS"] if given.laws else LAWS
    warnings.simplefilter("ignore")
    grades, scores, times = ["none", "inside", "beyond", "simple"], [], {}
    for seed in range(given.seeds):
        for number, (name, law) in enumerate(laws.items()):
            random = np.random.default_rng([seed, number])
            text, seconds, score = trial(law, finders[given.finder], random)
            print(f"{name:24}{seconds:5.1f} s  {grades[sum(score)]:8}{text[:70]}", flush=True)
            scores.append(score)
            times.setdefault(len(law[2]), []).append(seconds)
    for grade, share in zip(grades[1:], np.mean(scores, 0), strict=True):
        print(f"{grade}: {share:.0%}")
    for count, each in sorted(times.items()):
        print(f"median CPU time with {count} predictor(s): {np.median(each):.1f} s")
