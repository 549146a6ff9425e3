"""How often a fit with no start, or a rough one, is as good as one started at the truth.

    python benchmarks/random_problems.py [MODE]... [--seed 4] [--per-form 20] [--forms held-aside]

Each problem draws a form, its parameters, the units of x and y, a noise level and a sampling. It is
solved if its chi-square is within 0.01 of the other fit's. The search is tuned on the development
forms alone.
"""

import argparse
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
    "a*(q+(x-m)/g)**2/(1+((x-m)/g)**2)": "a .3 1 y; q ~.5 3; m .25 .75 x; g .02 .1 x",
    "a*cos(w*x)**2*exp(-(x/t)**2)+c": "a .5 2 y; w 6 30 /x; t .4 1.2 x; c -1 1 y",
    "a*sin(w*(x-m))/(w*(x-m))+c": "a .5 2 y; w 15 60 /x; m .3 .7 x; c -1 1 y",
    "a*exp(-abs(x-m)/w)+c": "a ~.5 2 y; m .2 .8 x; w .04 .3 x; c -1 1 y",
    "a*exp(-((x-m)/s)**2)*cos(w*(x-m))+c": "a .5 2 y; m .3 .7 x; s .1 .3 x; w 15 50 /x; c -1 1 y",
}
HELD_ASIDE = {
    "a*erf((x-m)/w)+b*x": "a ~.5 2 y; m .2 .8 x; w .03 .3 x; b -1 1 y/x",
    "a*x**3/(exp(x/t)-1)": "t .05 .2 x; a 100 900 y/x^3",
    "a*exp(-log(x/m)**2/(2*s**2))": "a .5 2 y; m .1 .5 x; s .15 .8",
    "v*x/(k+x+x**2/q)": "v 1 3 y; k .03 .2 x; q .1 .8 x",
    "a/cosh((x-m)/w)**2+c": "a ~.5 2 y; m .15 .85 x; w .02 .2 x; c -1 1 y",
    "a*(1-exp(-k*(x-r)))**2+c": "a .5 2 y; k 2 5 /x; r .15 .35 x; c -1 1 y",
    "a*arctan(k*(x-m))+c": "a .5 2 y; k 5 60 /x; m .2 .8 x; c -1 1 y",
    "c+(a-c)*(1+(t*x)**2)**((n-1)/2)": "c 0 .1 y; a 1 2 y; t 5 40 /x; n .1 .7",
    "a/(1+exp(-k*(x-m)))**(1/v)": "a .5 2 y; k 10 30 /x; m .3 .6 x; v .4 2.5",
    "a*x/(k+x)+b*x/(q+x)": "a .5 2 y; k .005 .02 x; b 1 3 y; q .3 1 x",
    "a*maximum(1-abs(x-m)/w,0)+c": "a ~.5 2 y; m .25 .75 x; w .1 .3 x; c -1 1 y",
    "a*cos(w*(x-m))/cosh((x-m)/s)": "a .5 2 y; m .3 .7 x; s .06 .2 x; w 15 50 /x",
    "a*(1-b*(x-m)/g)/(1+((x-m)/g)**2)+c": "a .5 2 y; b ~.3 2; m .25 .75 x; g .02 .1 x; c -1 1 y",
    "a/(1+f*sin(w*x)**2)": "a .5 2 y; f 1 8; w 6 25 /x",
}


MODES = {
    "clean": "noise of 0.1 to 16% of the signal",
    "faint": "a whole signal of 6 to 30 standard errors",
    "weights": "most points 30 times as noisy as the rest, and a signal of 6 to 200 errors",
    "counts": "Poisson counts that peak at 10 to 3,000",
    "rough": "a full start, with each value off by a factor of about 1.6",
    "batch": "8 curves on one x, with signals of 6 to 1,000 errors",
    "shared": "4 groups that share a nonlinear parameter, with signals of 10 to 300 errors",
}
STRENGTHS = {"faint": (6, 30), "weights": (6, 200), "batch": (6, 1000), "shared": (10, 300)}
CURVES = {"batch": 8, "shared": 4}


def log_uniform(random, low, high, size=None):
    return np.exp(random.uniform(np.log(low), np.log(high), size))


def true_values(ranges, units, random, given):
    """Drawn in the order of `ranges`, since a unit may depend on an earlier value."""
    truth = {}
    for entry in ranges.split("; "):
        name, low, high, unit = [*entry.split(), ""][:4]
        sign = random.choice([-1, 1]) if low[0] == "~" else 1
        value = sign * random.uniform(float(low.lstrip("~")), float(high))
        if unit == "+logy":
            value += np.log(units["y"])
        elif unit:
            scale = jf.models.as_model(f"one*{unit}".replace("*/", "/"))
            value *= scale({**units, **truth}, one=1.0)
        truth[name] = given.get(name, float(value))
    return truth


def draw(formula, ranges, mode, random):
    """x, a y and true parameters for each curve, and the fit's options. None if impossible."""
    unit_x, unit_y = 10 ** random.uniform(-9, 9, 2) if random.random() < 0.7 else (10.0, 1.0)
    units = {"x": unit_x, "y": log_uniform(random, 10, 1000) if mode == "counts" else unit_y}
    n = int(random.choice([40, 60, 100, 200, 500]))
    x = [np.linspace(0.01, 1, n), random.uniform(0.01, 1, n), np.linspace(0.1, 1, n) ** 2]
    x, model = unit_x * x[random.integers(3)], jf.models.as_model(formula)
    shared = [e.split()[0] for e in ranges.split("; ") if "y" not in e][:1] * (mode == "shared")
    truths, clean = [], []
    for _ in range(100):
        given = {name: truths[0][name] for name in shared if truths}
        truth = true_values(ranges, units, random, given)
        curve = model(x, **truth)
        if mode != "counts" or curve.min() > 0:
            truths.append(truth), clean.append(curve)
        if len(truths) == CURVES.get(mode, 1):
            break
    else:
        return None
    if mode == "counts":
        return x, random.poisson(clean).astype(float), truths, {"loss": "poisson"}

    sigma = np.where(random.random(n) < 0.6, 30.0, 1.0) if mode == "weights" else np.ones(n)
    level = np.average(clean, 1, sigma**-2, keepdims=True)
    signal = np.linalg.norm((clean - level) / sigma, axis=1, keepdims=True)
    strengths = STRENGTHS.get(mode, (6.3 * n**0.5, 1000 * n**0.5))
    noise = signal / log_uniform(random, *strengths, signal.shape)
    sigma = sigma * (noise.min() if shared else noise)
    y = clean + sigma * random.normal(size=(len(clean), n))
    return (
        x,
        y,
        truths,
        {"sigma": sigma[0]} if mode == "weights" else {"shared": shared} if shared else {},
    )


def attempt(formula, mode, x, y, truths, options, random):
    """For each fit: its chi-square less that from the truth, and whether it is a plain success."""
    truth = {name: np.array([each[name] for each in truths]) for name in truths[0]}
    if mode in CURVES:
        truth |= {name: truths[0][name] for name in options.get("shared", [])}
        target = jf.fit_batch(formula, x, y, p0=truth, search=False, **options)
        result = jf.fit_batch(formula, x, y, **options)
        plain = result.success & ~result.flagged("ambiguous") & ~result.flagged("no_signal")
        if mode == "shared":
            return [(y.size * (result.rss.sum() / target.rss.sum() - 1), plain.all())]
        return list(zip(len(x) * (result.rss / target.rss - 1), plain, strict=True))
    rough = {name: value * random.lognormal(0, 0.5) for name, value in truths[0].items()}
    target = jf.fit(formula, x, y[0], p0=truths[0], search=False, **options)
    result = jf.fit(formula, x, y[0], p0=rough if mode == "rough" else None, **options)
    counts = mode == "counts"
    gap = result.deviance - target.deviance if counts else len(x) * (result.rss / target.rss - 1)
    return [(gap, result.success and not result.flags - {"restarted"})]


def score(forms, per_form, seed, mode="clean", verbose=False):
    """The number of fits, of those solved, and of those missed with success and no flag."""
    total = solved = silent = 0
    for number, (formula, ranges) in enumerate(forms.items()):
        for repeat in range(per_form):
            random = np.random.default_rng([seed, number, repeat])
            if (problem := draw(formula, ranges, mode, random)) is None:
                continue
            with warnings.catch_warnings(action="ignore", category=jf.FitWarning):
                fits = attempt(formula, mode, *problem, random)
            for gap, plain in fits:
                missed = not gap <= 0.01
                total, solved, silent = (
                    total + 1,
                    solved + (not missed),
                    silent + (missed and plain),
                )
                if verbose and missed:
                    print(f"  {formula}, {repeat}: {gap:.3g} above", "in silence" * bool(plain))
    return total, solved, silent


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", help=f"any of {', '.join(MODES)} (default: all)")
    parser.add_argument("--seed", type=int, default=4)
    parser.add_argument("--per-form", type=int, default=20)
    parser.add_argument("--forms", choices=["development", "held-aside"], default="held-aside")
    parser.add_argument("--verbose", action="store_true", help="list the misses")
    args = parser.parse_args()
    chosen = HELD_ASIDE if args.forms == "held-aside" else DEVELOPMENT
    for mode in args.modes or MODES:
        total, solved, silent = score(chosen, args.per_form, args.seed, mode, args.verbose)
        print(
            f"{mode:8}{total:5} fits: {solved / total:6.1%} solved, "
            f"{silent / total:.1%} missed with success and no flag ({MODES[mode]})",
            flush=True,
        )
