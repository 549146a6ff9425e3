"""LM's native loop, a round at a time, on a model that is evaluated outside it.

So a model on the host, a lone JAX program and correlated errors need no loop of their own compiled.
"""

from functools import lru_cache

import numpy as np

from jaxfit.backends.backend import Run
from jaxfit.backends.native.backend import NATIVE
from jaxfit.backends.native.call import Call
from jaxfit.backends.native.rows import Features
from jaxfit.backends.xla.backend import FEW
from jaxfit.problem.data import Data
from jaxfit.problem.likelihoods import Likelihood
from jaxfit.problem.losses import ROBUST
from jaxfit.problem.problem import Block, Independent
from jaxfit.runtime.threads import stop_if_cancelled
from jaxfit.solvers.assess import Outcome
from jaxfit.solvers.design import linearise, moments_of, weigh
from jaxfit.tolerances import WIDE
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.nodes import Node

_TABLE = 1 << 22  # values, for all the lanes that are solved together


class Driven:
    """Many curves, or a long one, repay XLA's compile. A Python model or an ODE never does."""

    def supports(self, problem: Independent, run: Run) -> bool:
        """Whether it can solve this problem in this way, and should."""
        data, curve = problem.data, problem.curve
        is_small = len(data.y) <= FEW and not problem.is_long
        if data.x_sigma is not None or not (is_small or curve.numerical or curve.tolerance):
            return False
        if problem.lower.shape[1] > WIDE:  # XLA's matrix routines are the quicker.
            return False
        stand_in = Block(_table_reader(curve.linear), data.but(whiten=None))
        return NATIVE.supports(problem.but(measured=stand_in), run)

    def solve(self, problem: Independent, starts: np.ndarray, run: Run) -> Outcome[np.ndarray]:
        """From `starts`, (lanes, p). A lane's outcome doesn't depend on the other lanes."""
        step = max(_TABLE // ((starts.shape[1] + 1) * problem.data.y.shape[-1]), 1)
        parts = (slice(first, first + step) for first in range(0, len(starts), step))
        return Outcome.joined([_drive(problem.take(i).on_host(), starts[i], run) for i in parts])


DRIVEN = Driven()


def without_rows(
    lower: np.ndarray, upper: np.ndarray, linear: tuple[bool, ...], robust: bool
) -> Independent:
    """A problem for the native loop whose rows are all measured elsewhere."""
    x, y = np.zeros((1, len(linear) + 1, 0)), np.zeros((1, 0))
    data = Data(x, y, np.zeros(1), scale=np.ones(1) if robust else None)
    likelihood = Likelihood(ROBUST["huber"] if robust else None)
    return Independent(Block(_table_reader(linear), data, likelihood), lower[None], upper[None])


@lru_cache(64)
def _table_reader(linear: tuple[bool, ...]) -> Graph:
    """A curve whose first predictor is its value, and whose others are its derivatives."""
    p = len(linear)
    tangent = sum(Node("x", j + 1) * Node("theta", j) for j in range(p))
    reader = Graph(Node("surrogate", Node("x", 0), tangent), p + 1, p)
    reader.linear = linear
    return reader


@np.errstate(all="ignore")
def _drive(problem: Independent, starts: np.ndarray, run: Run) -> Outcome[np.ndarray]:
    data, is_whitened = problem.data, problem.data.whiten is not None
    table = np.zeros((len(starts), starts.shape[1] + 1, data.y.shape[-1]))
    read = Features(**vars(data.but(x=table, whiten=None)), predictors=data.x)
    if is_whitened:
        weight = None if data.weight is None else 1.0 * (data.weight != 0)
        read = read.but(y=weigh(data, data.y[:, None])[:, 0], weight=weight)
    reader = Block(_table_reader(problem.curve.linear), read, problem.likelihood)
    call = Call(problem.but(measured=reader), starts, run, stepwise=True)
    while len((trials := call.trials())[0]):
        stop_if_cancelled()
        lanes, theta = trials
        part = problem.take(lanes)
        entries = linearise(part.measured, theta, part.lower, part.upper)
        table[lanes] = weigh(part.data, entries) if is_whitened else entries
        call.advance()
    outcome = call.outcome()
    if is_whitened:  # A constant is no longer one, once it is whitened.
        return outcome.but(total=np.resize(moments_of(data, read.y).total, len(starts)))
    return outcome
