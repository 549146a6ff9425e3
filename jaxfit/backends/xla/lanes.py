"""Running any number of lanes through a kernel of fixed capacity."""

from typing import Any

import numpy as np

from jaxfit.backends.streamed import minimise_large
from jaxfit.backends.xla.kernel import Plan, Solver, launch
from jaxfit.backends.xla.plans import can_tile, ceiling, exact_plan, tiled_plan
from jaxfit.problem.problem import Problem
from jaxfit.runtime.outcomes import joined, put, take
from jaxfit.solvers.assess import Outcome, Stop
from jaxfit.solvers.lm import FRESH, Limits, minimise

ALONE = 32  # curves; so few are fitted one by one


def run(
    solver: Solver,
    problem: Problem,
    theta: np.ndarray,
    limits: Limits,
    plan: Plan,
    memory: Any = None,
) -> Outcome:
    if len(theta) <= plan.lanes:
        return launch(solver, problem, theta, limits, plan, memory)
    parts = []
    for start in range(0, len(theta), plan.lanes):
        lanes = slice(start, start + plan.lanes)
        own_limits, own_memory = take((limits, memory), lanes)
        part = launch(solver, problem.take(lanes), theta[lanes], own_limits, plan, own_memory)
        parts.append(part)
    return joined(parts)


def run_tiled(problem: Problem, theta: np.ndarray, limits: Limits) -> Outcome:
    """LM in tiles. A tile leaves its slowest lanes behind, to go on together in a later one."""
    plan = tiled_plan(problem)

    def advance(problem: Problem, theta: np.ndarray, memory: Any) -> Outcome:
        many = len(theta) > 8 * min(plan.width, 128)
        stragglers = min(plan.width, len(theta)) // 8 if many else 0
        own = limits._replace(stragglers=stragglers)
        outcome = run(minimise, problem, theta, own, plan, memory)
        left = np.flatnonzero(outcome.stop == Stop.RUNNING)
        if len(left):
            rest = advance(problem.take(left), outcome.theta[left], take(outcome.memory, left))
            return put(outcome._replace(memory=None), left, rest)
        return outcome._replace(memory=None)

    return advance(problem, theta, FRESH)


def run_exact(problem: Problem, theta: np.ndarray, limits: Limits) -> Outcome:
    """LM by QR in float64, with the same digits for a lane among others as for one alone."""
    if not problem.is_shared and len(theta) <= ALONE:  # too few to be worth another kernel
        parts = [run_exact(problem.take(i), theta[i : i + 1], limits) for i in range(len(theta))]
        return joined(parts)
    problem = problem.bounded()
    if problem.is_large:
        parts = [
            minimise_large(problem.take(i), theta[i], limits, False) for i in range(len(theta))
        ]
        return parts[0] if len(parts) == 1 else joined(parts)
    return run(
        minimise,
        problem,
        theta,
        limits,
        exact_plan(problem, record=ceiling(limits.max_steps + 1, 1024)),
    )


def explore(problem: Problem, theta: np.ndarray, steps: int) -> Outcome:
    """LM to a loose tolerance, by the quickest kernel that is likely to be compiled already."""
    limits = Limits(steps, 1e-3)
    if problem.is_shared or not can_tile(problem):
        return run_exact(problem, theta, limits)
    return run_tiled(problem._replace(dtype="float64").bounded(), theta, limits)
