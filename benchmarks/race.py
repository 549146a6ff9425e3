"""A race of optimizers, and a new optimizer's first fit, against hand-written Optax loops.

Usage: python benchmarks/race.py [crf.csv]

Each side runs in a fresh process, and its time includes compiling, but not imports. With the file
of head losses, it prints the manual's table of steps instead.
"""

import itertools
import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import once, print_machine

import jaxfit as jf
from jaxfit import compare_solvers, fit

OPTIMIZERS = ["sgd", "adam", "rmsprop", "adagrad", "lion", "adabelief"]
RATES = np.geomspace(1e-4, 0.5, 12)
STARTS = np.random.default_rng(1).uniform([0.1, 0.3], [2, 4], (20, 2))
STEPS, TARGET, FIRST_RATE = 10_000, 1e-6, 0.01
X = np.linspace(0.05, 1, 20)
Y = 0.7 * X**1.65 + np.random.default_rng(0).normal(0, 0.01, len(X))


def power_law(x, a, b):
    return a * x**b


def cost(theta):
    return jnp.mean((power_law(X, *theta) - Y) ** 2) / 2


def descend(optimizer, theta, goal):
    """The steps to the goal, or NaN. The whole loop is for `jax.jit`."""

    def step(carry):
        steps, theta, state, _, gradient = carry
        updates, state = optimizer.update(gradient, state, theta)
        theta = optax.apply_updates(theta, updates)
        return steps + 1, theta, state, *jax.value_and_grad(cost)(theta)

    first = 0, theta, optimizer.init(theta), *jax.value_and_grad(cost)(theta)
    steps, _, _, last, _ = jax.lax.while_loop(lambda c: (c[0] < STEPS) & (c[3] > goal), step, first)
    return jnp.where(last <= goal, steps, np.nan)


def compiled_for_each_rate(make):
    loops = {rate: jax.jit(lambda *run, r=rate: descend(make(r), *run)) for rate in RATES}
    return lambda rate, *run: loops[rate](*run)


def compiled_once(make):
    return jax.jit(lambda rate, *run: descend(make(rate), *run))


def race_by_hand(compiled, goal):
    with jax.enable_x64(True):
        loops = [compiled(getattr(optax, name)) for name in OPTIMIZERS]
        return [
            float(loop(rate, start, goal)) for loop in loops for rate in RATES for start in STARTS
        ]


def race_by_jaxfit():
    options = {"learning_rates": RATES, "starts": STARTS, "max_steps": STEPS, "target": TARGET}
    race = compare_solvers(power_law, X, Y, solvers=OPTIMIZERS, precondition=False, **options)
    return race.runs["steps_to_target"].tolist()


def first_by_hand(optimizer):
    with jax.enable_x64(True):
        jax.jit(lambda theta: descend(optimizer, theta, 0.0))(STARTS[0]).block_until_ready()


def first_by_jaxfit(optimizer):
    with warnings.catch_warnings(action="ignore", category=jf.FitWarning):
        fit(power_law, X, Y, p0=STARTS[0], solver=optimizer, max_steps=STEPS, tol=0)


def first_calls(run):
    return [once(lambda n=name: run(getattr(optax, n)(FIRST_RATE))) for name in OPTIMIZERS]


def timed(work, *arguments):
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def in_fresh_process(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(timed, work, *arguments).result()


def print_steps(path):
    x, y = jf.read_table(path).iloc[:19, [0, -1]].to_numpy().T
    solvers = ["sgd", "adam", "lbfgs", "lm"]
    print(f"| model | `precondition` | {' | '.join(solvers)} |\n" + "|---" * 6 + "|")
    for model, scaling in itertools.product(["quadratic", "power_law"], [False, "diagonal", True]):
        table = compare_solvers(model, x, y, solvers=solvers, precondition=scaling).table
        cells = [
            f"{steps:,.0f}" + f" ({solved:.0%})" * (solved < 1) if solved else "never"
            for steps, solved in zip(table["steps_to_target"], table["solved"], strict=True)
        ]
        print(f"| `{model}` | {scaling} | {' | '.join(cells)} |")


def print_race():
    goal = fit(power_law, X, Y).rss / (2 * len(X)) * (1 + TARGET)
    reached, ours = in_fresh_process(race_by_jaxfit)
    print(f"{len(OPTIMIZERS)} optimizers x {len(RATES)} rates x {len(STARTS)} starts: {ours:.2f} s")
    for compiled in compiled_for_each_rate, compiled_once:
        expected, theirs = in_fresh_process(race_by_hand, compiled, goal)
        # A loop stops when it first reaches the goal, and a race when a run stays there.
        same = np.isclose(reached, expected, equal_nan=True).mean()
        print(
            f"  loops {compiled.__name__.replace('_', ' ')}: {theirs:.2f} s, {theirs / ours:.1f} "
            f"times as long; {same:.0%} of the runs take the very same steps"
        )


def print_first_calls():
    ours, theirs = (
        np.array(in_fresh_process(first_calls, run)[0]) for run in (first_by_jaxfit, first_by_hand)
    )
    print(f"A new optimizer's first {STEPS:,} steps, against a loop's first call")
    for label, part in ("first in a process", slice(1)), ("after another", slice(1, None)):
        a, b = np.median(ours[part]), np.median(theirs[part])
        print(f"  {label}: {a:.2f} s against {b:.2f} s, {a / b:.1f} times as long")


if __name__ == "__main__":
    if sys.argv[1:]:
        print_steps(sys.argv[1])
    else:
        print_machine()
        print_first_calls()
        print_race()
