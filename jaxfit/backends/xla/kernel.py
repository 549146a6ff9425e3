"""One compiled call: a solver on a tile of lanes.

Arrays are padded to a kernel's capacities, so new data of a similar size compiles nothing.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit.problem.data import PER_ROW, Data
from jaxfit.problem.problem import Block, Independent
from jaxfit.records import Record
from jaxfit.runtime.compile import call, float64
from jaxfit.solvers.assess import Outcome, rank_noise
from jaxfit.solvers.descent import Descent, StageInput, StageOutput
from jaxfit.solvers.linalg import Factorisation
from jaxfit.solvers.objective import KernelBlock, Objective, Space
from jaxfit.solvers.solver import Limits, Solver
from jaxfit.tracing.host import HostCurve


@dataclass(frozen=True)
class KernelSpec(Record):
    """All that a kernel depends on, besides the problem's models and shapes."""

    solver: Solver | Descent
    algebra: Factorisation
    lanes: int  # capacity
    rows: int  # capacity, of the measured block
    stride: int | None  # rows at a time, or all of them
    dtype: str = "float64"
    has_factor: bool = False
    record: int = 0  # steps of history


class KernelInput(NamedTuple):
    """Its arrays have the lanes first."""

    consts: tuple[tuple[np.ndarray, ...], ...]  # of each block
    data: tuple[Data, ...]
    lower: np.ndarray
    upper: np.ndarray
    theta: np.ndarray
    limits: Limits | StageInput


def launch(
    spec: KernelSpec,
    problem: Independent,
    starts: np.ndarray,
    limits: Limits | StageInput,
    device: jax.Device,
) -> Outcome[np.ndarray]:
    """Solve at most `spec.lanes` lanes."""
    args = pad_input(spec, problem, starts, limits)
    leaves, tree = jax.tree.flatten(args)
    if any(isinstance(leaf, Array) for leaf in leaves):
        with float64():
            args = jax.device_put(args, device)
    models = tuple((block.curve.key, block.likelihood) for block in problem.blocks)
    key = (spec, models, tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves))
    outcome = call(key, lambda: partial(kernel, spec, problem), (args,), device)
    outcome = jax.device_get(outcome)
    if isinstance(problem.curve, HostCurve):
        problem.curve.raise_interrupt()
    return outcome.map(lambda array: array[: len(starts)].astype(float))


def pad_input(
    spec: KernelSpec, problem: Independent, starts: np.ndarray, limits: Limits | StageInput
) -> KernelInput:
    """The problem at the kernel's capacities. Spare lanes copy the last, and take no steps."""

    def widen(array: np.ndarray) -> np.ndarray:
        return _pad(np.asarray(array, float), 0, spec.lanes)

    def pad_block(data: Data, rows: int) -> Data:
        def pad_array(name: str, array: np.ndarray) -> np.ndarray:
            if name != "y":  # which may be narrower, and so quicker to send
                array = array if isinstance(array, Array) else np.asarray(array, float)
            if name in PER_ROW:
                array = _pad(array, -1, rows)
            own = len(array) > 1 or name == "count"
            return _pad(array, 0, spec.lanes) if own else array

        return data.but(
            **{name: pad_array(name, a) for name, a in vars(data).items() if a is not None}
        )

    limits = jax.tree.map(widen, limits)
    in_use = np.arange(spec.lanes) < len(starts)
    priors = [pad_block(block.data, block.data.y.shape[-1]) for block in problem.blocks[1:]]
    return KernelInput(
        tuple(block.curve.consts for block in problem.blocks),
        (pad_block(problem.data, spec.rows), *priors),
        widen(problem.lower),
        widen(problem.upper),
        widen(starts),
        limits._replace(max_steps=limits.max_steps * in_use),
    )


def _pad(array: np.ndarray, axis: int, size: int) -> np.ndarray:
    """With its last entry repeated. Reverse mode multiplies padding by zero, so NaN won't do."""
    if array.shape[axis] == size:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    with float64():
        return array.__array_namespace__().pad(array, widths, mode="edge")


def kernel(
    spec: KernelSpec, problem: Independent, args: KernelInput
) -> Outcome[Array] | StageOutput:
    """The function that is compiled. Of `problem` it reads only the curves and likelihoods."""

    def lanes_last(array: Array) -> Array:
        return jnp.moveaxis(array, 0, -1).astype(spec.dtype)

    def inside(block: Block, consts: tuple, data: Data) -> KernelBlock:
        return KernelBlock(block.curve.in_kernel(consts), data.map(lanes_last), block.likelihood)

    measured, *priors = map(inside, problem.blocks, args.consts, args.data)
    lower, upper, theta, limits = jax.tree.map(
        lanes_last, (args.lower, args.upper, args.theta, args.limits)
    )
    linear = np.all([block.curve.linear for block in problem.blocks], 0)[:, None]
    noise = rank_noise(problem.curve.numerical, spec.dtype)
    space = Space(lower, upper, linear, noise, spec.algebra)
    objective = Objective(space, measured.but(stride=spec.stride), *priors)
    outcome = spec.solver(objective, theta, limits, spec.record)
    factor = vars(outcome)["factor"].swapaxes(0, 1) if spec.has_factor else None
    outcome = outcome.but(factor=factor)
    return outcome.map(lambda array: jnp.moveaxis(array, -1, 0))
