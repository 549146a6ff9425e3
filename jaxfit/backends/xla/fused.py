"""LM on a tile of lanes, in a form that a GPU's compiler fuses into a few launches a step."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.solvers import lm
from jaxfit.solvers.assess import Outcome, Stop, assess
from jaxfit.solvers.linalg import DampedStep, Gram
from jaxfit.solvers.objective import Objective
from jaxfit.solvers.solver import Limits
from jaxfit.tracing.curve import Columns

MOST_FUSED = 8  # parameters; the sums of more don't fit in one launch
_STRAGGLERS = 256  # with under one lane in so many still running, the CPU finishes them sooner
_RUN = 31  # rows; one thread adds up so few, with no shared memory, of which many sums run out


def minimise_tile(
    objective: Objective, theta: Array, limits: Limits, record: int
) -> Outcome[Array]:
    """A solver. It returns while the slowest few lanes are still running."""
    lanes = theta.shape[1]
    space, moments = objective.space, objective.moments(lanes)
    blocks = [block for block in (objective.measured, objective.priors) if block]
    start = lm.init(space, theta, objective.measured.likelihood.loss is not None)

    def iterate(state: lm.State) -> lm.State:
        there = objective.linearise(state.trial)
        if all(block.likelihood.is_least_squares for block in blocks):  # One sum the fewer.
            there = there._replace(cost=space.algebra.squared_norms(there.factor)[-1])
        # The sum over adjacent residuals would have them all stored, and no step reads it.
        return lm.step(space, moments, limits, state, there._replace(sums=state.here.sums))

    def is_unfinished(state: lm.State) -> Array:
        return (state.stop == Stop.RUNNING).sum() > lanes // _STRAGGLERS

    end = lax.while_loop(is_unfinished, iterate, start)
    here = end.here._replace(sums=objective.linearise(end.theta).sums)
    return assess(space, end.theta, here, moments, end.memory.steps, end.stop)


class Fused(Gram):
    """Each entry of the matrix is an array of its own, and there are no loops."""

    def empty(self, size: int, lanes: int, dtype: np.dtype) -> list[Array]:
        return [jnp.zeros(lanes, dtype)] * (size * (size + 1) // 2)

    def add(self, partial: Sequence[Array], columns: Columns, residual: Array) -> list[Array]:
        # One reduction of all the products reads y once, and stores no Jacobian.
        every = [_in_runs(column) for column in jnp.broadcast_arrays(*columns, residual)]
        sums = _sum_together([a * b for i, a in enumerate(every) for b in every[: i + 1]])
        while len(sums[0]) > 1:
            sums = _sum_together([_in_runs(each) for each in sums])
        return _add(partial, [each[0] for each in sums])

    def finish(self, partial: Sequence[Array]) -> Array:
        size = int((2 * len(partial)) ** 0.5)
        below = [partial[i * (i + 1) // 2 :] for i in range(size)]
        return jnp.array([[below[max(i, j)][min(i, j)] for j in range(size)] for i in range(size)])

    def solve(self, factor: Array, damping: Array, free: Array, noise: Array | float) -> DampedStep:
        """By J'J + diag(damping) = L D L', with a column left out where its pivot is lost."""
        p = len(damping)
        rows = [[factor[i, j] for j in range(i + 1)] for i in range(p + 1)]
        inverses = []
        for k in range(p):
            pivot = rows[k][k] + damping[k]
            inverses.append(jnp.where(free[k] & (pivot > noise * factor[k, k]), 1 / pivot, 0))
            for i in range(k + 1, p + 1):
                for j in range(k + 1, i + 1):
                    rows[i][j] -= rows[i][k] * inverses[k] * rows[j][k]

        def back_substitute(last: int) -> list[Array]:
            """The mix of the columns before `last` that, added to it, leaves only its own part."""
            mix = {last: jnp.ones_like(factor[0, 0])}
            for k in reversed(range(last)):
                mix[k] = -inverses[k] * sum(rows[i][k] * share for i, share in mix.items())
            return [mix[k] for k in range(last + 1)]

        mixes = [back_substitute(last) for last in range(p + 1)]
        variance = [sum(mixes[i][k] ** 2 * inverses[i] for i in range(k, p)) for k in range(p)]
        gain = sum(rows[p][k] ** 2 * inverses[k] for k in range(p))
        return DampedStep(jnp.array(mixes[p][:p]), jnp.asarray(gain), jnp.array(variance))


FUSED = Fused()


def _in_runs(rows: Array) -> Array:
    """(rows, lanes) as (rows in a run, runs, lanes), filled out with zeros."""
    runs = -(-len(rows) // _RUN)
    return jnp.pad(rows, [(0, -len(rows) % runs), (0, 0)]).reshape(-1, runs, rows.shape[1])


def _sum_together(arrays: list[Array]) -> list[Array]:
    return lax.reduce(arrays, [arrays[0].dtype.type(0)] * len(arrays), _add, (0,))


def _add(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    return [a + b for a, b in zip(first, second, strict=True)]
