"""How often a fit with no start is as good as one started at the truth.

    python benchmarks/random_problems.py [--seed 2] [--per-form 20] [--forms held-aside]

Each problem draws a form, its parameters, the units of x and y, a noise level and a sampling.
"""

import argparse
import time
import warnings

import numpy as np

import jaxfit as jf

# Ranges hold for x in (0, 1) and y of about 1. "~" marks a random sign.
DEVELOPMENT = {
    "a*exp(-k*x) + c": "a ~.5 2 y; k 1 20 /x; c -1 1 y",
    "a*x**b + c": "b ~.3 2.5; a .5 2 y/x^b; c -1 1 y",
    "a*exp(-(x-m)**2/(2*s**2)) + c": "a ~.5 2 y; m .1 .9 x; s .015 .2 x; c -1 1 y",
    "a/(1+((x-m)/g)**2) + b*x + c": "a ~.5 2 y; m .1 .9 x; g .015 .15 x; b -1 1 y/x; c -1 1 y",
    "a/(1+exp(-k*(x-m))) + c": "a .5 2 y; k ~6 60 /x; m .2 .8 x; c -1 1 y",
    "lo+(hi-lo)/(1+(x/e)**h)": "lo -.2 .2 y; hi .8 2 y; e .05 .6 x; h ~.8 5",
    "v*x/(k+x)": "v .5 2 y; k .02 1 x",
    "a*sin(w*x+p) + c": "a .5 2 y; w 5 70 /x; p -3 3; c -1 1 y",
    "a*exp(-x/t)*cos(2*pi*f*x+p)": "a .5 2 y; t .2 2 x; f 1.5 10 /x; p -3 3",
    "a*exp(-x/s) + b*exp(-x/t)": "a .5 2 y; s .02 .08 x; b .5 2 y; t .3 1 x",
    "a*exp(-(x/t)**b)": "a .5 2 y; t .1 .6 x; b .4 3",
    "a*exp(-b*exp(-k*x))": "a .5 2 y; b 2 30; k 4 15 /x",
    "(a+b*x)/(1+c*x+d*x**2)": "a .5 2 y; b -3 3 y/x; c -1 3 /x; d 2 20 /x^2",
    "a*exp(-((x-m)/s)**2)+b*exp(-((x-n)/t)**2)+c": (
        "a .5 2 y; m .15 .45 x; s .03 .12 x; b .5 2 y; n .55 .85 x; t .03 .12 x; c -1 1 y"
    ),
    "a*tanh((x-m)/w)+c": "a ~.5 2 y; m .2 .8 x; w .02 .3 x; c -1 1 y",
    "a*log(x+b)+c": "a ~.5 2 y; b .01 .5 x; c -1 1 y",
    "a*(exp(-k*x)-exp(-q*x))": "a 1 3 y; k 1 5 /x; q 10 40 /x",
    "a*sin(w*x+p)+b*sin(v*x+q)": "a .5 2 y; w 5 25 /x; p -3 3; b .5 2 y; v 35 70 /x; q -3 3",
    "a+b*x+c*maximum(x-k,0)": "a -1 1 y; b -1 1 y/x; c ~1 4 y/x; k .2 .8 x",
    "a/sqrt((w**2-x**2)**2+(g*x)**2)": "w .3 .8 x; g .03 .2 x; a .05 .2 y*x^2",
    "exp(a+b*x+c*x**2)": "a -1 1 +logy; b 2 8 /x; c -12 -6 /x^2",
    "a*x**n*exp(-x/t)": "n .7 4; t .05 .2 x; a 5 50 y/x^n",
}
HELD_ASIDE = {
    "a*erf((x-m)/w)+b*x": "a ~.5 2 y; m .2 .8 x; w .03 .3 x; b -1 1 y/x",
    "a*x**3/(exp(x/t)-1)": "t .05 .2 x; a 100 900 y/x^3",
    "a*exp(-log(x/m)**2/(2*s**2))": "a .5 2 y; m .1 .5 x; s .15 .8",
    "v*x/(k+x+x**2/q)": "v 1 3 y; k .03 .2 x; q .1 .8 x",
    "a/cosh((x-m)/w)**2+c": "a ~.5 2 y; m .15 .85 x; w .02 .2 x; c -1 1 y",
    "a*(1-exp(-k*(x-r)))**2+c": "a .5 2 y; k 2 5 /x; r .15 .35 x; c -1 1 y",
    "a*(q+(x-m)/g)**2/(1+((x-m)/g)**2)": "a .3 1 y; q ~.5 3; m .25 .75 x; g .02 .1 x",
    "a*arctan(k*(x-m))+c": "a .5 2 y; k 5 60 /x; m .2 .8 x; c -1 1 y",
    "a*cos(w*x)**2*exp(-(x/t)**2)+c": "a .5 2 y; w 6 30 /x; t .4 1.2 x; c -1 1 y",
    "c+(a-c)*(1+(t*x)**2)**((n-1)/2)": "c 0 .1 y; a 1 2 y; t 5 40 /x; n .1 .7",
    "a/(1+exp(-k*(x-m)))**(1/v)": "a .5 2 y; k 10 30 /x; m .3 .6 x; v .4 2.5",
    "a*x/(k+x)+b*x/(q+x)": "a .5 2 y; k .005 .02 x; b 1 3 y; q .3 1 x",
    "a*sin(w*(x-m))/(w*(x-m))+c": "a .5 2 y; w 15 60 /x; m .3 .7 x; c -1 1 y",
    "a*exp(-abs(x-m)/w)+c": "a ~.5 2 y; m .2 .8 x; w .04 .3 x; c -1 1 y",
}


def draw(formula, ranges, random):
    """x, y and the true parameters."""
    unit_x, unit_y = 10 ** random.uniform(-9, 9, 2) if random.random() < 0.7 else (10.0, 1.0)
    n = int(random.choice([40, 60, 100, 200, 500]))
    x = [np.linspace(0.01, 1, n), random.uniform(0.01, 1, n), np.linspace(0.1, 1, n) ** 2]
    x, truth = unit_x * x[random.integers(3)], {}
    for entry in ranges.split("; "):
        name, low, high, unit = [*entry.split(), ""][:4]
        sign = random.choice([-1, 1]) if low[0] == "~" else 1
        value = sign * random.uniform(float(low.lstrip("~")), float(high))
        if unit == "+logy":
            value += np.log(unit_y)
        elif unit:
            value *= jf.Model(f"one*{unit}".replace("*/", "/"))(
                {"x": unit_x, "y": unit_y, **truth}, one=1.0
            )
        truth[name] = float(value)
    clean = jf.models.as_model(formula)(x, **truth)
    return x, clean + np.std(clean) * 10 ** random.uniform(-3, -0.8) * random.normal(size=n), truth


def score(forms, per_form, seed, verbose=False):
    """The number of problems, of those solved, and of those missed while reporting success."""
    total = solved = silent = 0
    for number, (formula, ranges) in enumerate(forms.items()):
        start = time.perf_counter()
        for repeat in range(per_form):
            x, y, truth = draw(formula, ranges, np.random.default_rng([seed, number, repeat]))
            with warnings.catch_warnings(action="ignore", category=jf.FitWarning):
                target = jf.fit(formula, x, y, p0=truth, search=False)
                result = jf.fit(formula, x, y)
            reached = result.rss <= target.rss * (1 + 1e-6)
            total, solved, silent = total + 1, solved + reached, silent + (result.success > reached)
            if verbose and (not reached or result.flags != target.flags):
                print(f"  {repeat}: {result.rss / target.rss:.4g} times the RSS", set(result.flags))
        if verbose:
            print(f"{formula}: {(time.perf_counter() - start) / per_form:.3f} s each")
    return total, solved, silent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--per-form", type=int, default=20)
    parser.add_argument("--forms", choices=["development", "held-aside"], default="held-aside")
    options = parser.parse_args()
    chosen = HELD_ASIDE if options.forms == "held-aside" else DEVELOPMENT
    total, solved, silent = score(chosen, options.per_form, options.seed, verbose=True)
    print(
        f"{total} problems: {solved / total:.1%} solved, {silent / total:.1%} missed with success"
    )
