"""One compiled call: a solver on a tile of lanes.

Arrays are padded to a kernel's capacities, so new data of a similar size compiles nothing.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from jaxfit.problem.data import PER_ROW, Data
from jaxfit.problem.problem import Block, Independent
from jaxfit.records import Lanes, Record
from jaxfit.runtime.compile import call, float64
from jaxfit.runtime.tiles import fetch, signature, spread, widen
from jaxfit.solvers.assess import rank_noise
from jaxfit.solvers.descent import Descent, StageInput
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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KernelOutput:
    """All that the solver returns, as one array: each transfer from a device has its own delay."""

    rows: Array  # (values, lanes)
    structure: PyTreeDef = field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = field(metadata={"static": True})  # in one lane

    def unpack(self, lanes: int, device: jax.Device) -> Lanes:
        """Its first lanes, on the host."""
        rows = fetch(self.rows, device)[:, :lanes]
        parts = np.split(rows, np.cumsum([math.prod(shape) for shape in self.shapes[:-1]]))
        pairs = zip(parts, self.shapes, strict=True)
        return self.structure.unflatten(part.T.reshape(lanes, *shape) for part, shape in pairs)


def launch(
    spec: KernelSpec,
    problem: Independent,
    starts: np.ndarray,
    limits: Limits | StageInput,
    device: jax.Device,
) -> Lanes:
    """Solve at most `spec.lanes` lanes."""
    args = pad_input(spec, problem, starts, limits, device)
    if any(isinstance(a, Array) and a.devices() != {device} for a in jax.tree.leaves(args)):
        with float64():
            args = jax.device_put(args, device)
    models = tuple((block.curve.key, block.likelihood) for block in problem.blocks)
    key = (spec, models, signature(args))
    output = call(key, lambda: partial(kernel, spec, problem), (args,), device)
    found = output.unpack(len(starts), device)
    if isinstance(problem.curve, HostCurve):
        problem.curve.raise_interrupt()
    return found


def pad_input(
    spec: KernelSpec,
    problem: Independent,
    starts: np.ndarray,
    limits: Limits | StageInput,
    device: jax.Device,
) -> KernelInput:
    """The problem at the kernel's capacities. Spare lanes repeat the others."""

    def pad_array(name: str, array: np.ndarray, rows: int) -> np.ndarray | Array:
        if name == "count":
            return spread(array, spec.lanes, device)
        if name != "y" and not isinstance(array, Array):  # y may be narrower, and so quicker sent.
            array = np.asarray(array, float)
        if name in PER_ROW:
            array = _pad_rows(array, rows)
        return widen(array, spec.lanes) if len(array) > 1 else array

    def pad_block(data: Data, rows: int) -> Data:
        arrays = ((name, array) for name, array in vars(data).items() if array is not None)
        return data.but(**{name: pad_array(name, array, rows) for name, array in arrays})

    priors = [pad_block(block.data, block.data.y.shape[-1]) for block in problem.blocks[1:]]
    by_lane = problem.lower, problem.upper, starts, limits
    return KernelInput(
        tuple(block.curve.consts for block in problem.blocks),
        (pad_block(problem.data, spec.rows), *priors),
        *jax.tree.map(lambda array: spread(array, spec.lanes, device), by_lane),
    )


def _pad_rows(array: np.ndarray, rows: int) -> np.ndarray:
    """With the last repeated. Reverse mode multiplies padding by zero, so NaN won't do."""
    if array.shape[-1] == rows:
        return array
    widths = [(0, 0)] * (array.ndim - 1) + [(0, rows - array.shape[-1])]
    with float64():
        return array.__array_namespace__().pad(array, widths, mode="edge")


def kernel(spec: KernelSpec, problem: Independent, args: KernelInput) -> KernelOutput:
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
    leaves, structure = jax.tree.flatten(outcome.but(factor=factor))
    rows = jnp.concatenate([leaf.reshape(-1, spec.lanes) for leaf in leaves], dtype=float)
    return KernelOutput(rows, structure, tuple(leaf.shape[:-1] for leaf in leaves))
