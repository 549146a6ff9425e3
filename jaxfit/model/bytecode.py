"""A graph as data, for an interpreter inside the kernel.

Compiling the solver takes far longer than compiling a model. With the model passed as an argument,
all models with as many parameters share one kernel, so trying a new one compiles nothing. An
instruction works on a whole block of rows, so interpreting costs little beside the factorisation.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.core.linalg import at_index
from jaxfit.model.nodes import Node, needed
from jaxfit.model.operations import in_jax

# Every kernel has these. A model that needs others gets a kernel with them too.
_USUAL = (
    "add",
    "sub",
    "mul",
    "strong_mul",
    "div",
    "exp",
    "log",
    "sqrt",
    "pow",
    "sin",
    "cos",
    "eq",
    "select_n",
)
_ARITY = {"select_n": 3} | dict.fromkeys(("exp", "log", "sqrt", "sin", "cos"), 1)


class Bytecode:
    """An instruction is an operation, the register that it writes, and three that it may read."""

    def __init__(
        self, outputs: Sequence[Any], n_first: int, k: int, linear: tuple[bool, ...]
    ) -> None:
        """The first `n_first` outputs, the value and Jacobian, are computed before the rest."""
        first = _steps(outputs[:n_first], set())
        steps = first + _steps(outputs[n_first:], {target for target, _, _ in first})
        self.arity = {op: _ARITY.get(op, 2) for op in _USUAL}
        self.arity |= sorted(
            {(op, len(args)) for _, op, args in steps if op not in ("x", "scalar", *_USUAL)}
        )
        operations = ["x", "scalar", *self.arity]
        last_use = {arg: i for i, (_, _, args) in enumerate(steps) for arg in args} | dict.fromkeys(
            outputs, len(steps)
        )

        register: dict[Any, int] = {}
        numbers: list[float] = []
        spare: list[int] = []
        code, used = [], 0
        for i, (target, op, args) in enumerate(steps):
            reads = [register[arg] for arg in args]
            if isinstance(target, Node) and not args:
                reads = [target.args[0]]
            elif not args:
                reads = [len(linear) + len(numbers)]
                numbers.append(float(target))
            spare += {register[arg] for arg in args if last_use[arg] == i}
            register[target], used = (spare.pop(), used) if spare else (used, used + 1)
            code.append([operations.index(op), register[target], *(reads * 3)[:3]])

        p, self.n_first = len(linear), n_first
        self.registers, self.length = _capacity(used, 16), _capacity(len(steps), 96)
        header = [len(first), len(steps), *linear, *(register[output] for output in outputs)]
        padded = np.pad(code, [(0, self.length - len(code)), (0, 0)])
        self.consts = (
            np.concatenate([header, padded.ravel(), numbers, np.zeros(self.length - len(numbers))]),
        )
        self.p, self.k = p, k
        self.key = ("bytecode", p, k, self.registers, self.length, *self.arity)

    def on_device(self, consts: Any, fast: bool) -> "_Interpreter":
        return _Interpreter(self, consts[0])


def _capacity(size: int, least: int) -> int:
    return least if size <= least else 4 * _capacity(-(-size // 4), least)


def _steps(outputs: Sequence[Any], done: set) -> list[tuple[Any, str, tuple]]:
    """What to compute, in order, as (target, operation, arguments). Numbers are loaded first."""
    steps = []

    def add(target: Any, op: str, *args: Any) -> Any:
        for arg in args:
            if isinstance(arg, float | bool):
                add(arg, "scalar")
        if target not in done:
            done.add(target)
            steps.append((target, op, args))
        return target

    def power(target: Any, base: Node, exponent: int) -> Any:
        half = base if exponent < 4 else power((base, exponent // 2), base, exponent // 2)
        if exponent % 2:
            return add(target, "mul", add((base, exponent - 1), "mul", half, half), base)
        return add(target, "mul", half, half)

    for node in needed(outputs):
        if node.op in ("x", "theta"):
            add(node, "x" if node.op == "x" else "scalar")
        elif node.op in ("integer_pow", "square"):
            power(node, node.args[0], int((*node.args, 2)[1]))
        elif node.op == "neg":
            add(node, "mul", node.args[0], -1.0)
        else:
            add(node, node.op, *node.args)
    for output in outputs:
        if not isinstance(output, Node):
            add(output, "scalar")
    return steps


class _Interpreter:
    numerical = False

    def __init__(self, program: Bytecode, packed: Array) -> None:
        ends = np.cumsum([2, program.p, program.n_first + program.k, 5 * program.length])
        self.program, self.numbers = program, packed[ends[-1] :, None]
        self.lengths, linear, self.outputs, self.code = jnp.split(
            packed[: ends[-1]].astype(np.int32), ends[:-1]
        )
        self.linear: Any = linear != 0

    def _run(self, x: Array, scalars: Array, length: Array, wanted: Sequence[int]) -> Array:
        shape = (x.shape[1], scalars.shape[1])

        def branch(op: str, arity: int) -> Callable:
            def apply(registers: Array, start: Array) -> Array:
                reads = [at_index(self.code, start + 2 + i) for i in range(arity)]
                if op in ("x", "scalar"):
                    return jnp.broadcast_to(at_index(x if op == "x" else scalars, reads[0]), shape)
                return in_jax(op)(*(at_index(registers, read) for read in reads)).astype(x.dtype)

            return apply

        branches = [branch(*pair) for pair in ({"x": 1, "scalar": 1} | self.program.arity).items()]

        def execute(i: Array, registers: Array) -> Array:
            value = lax.switch(at_index(self.code, 5 * i), branches, registers, 5 * i)
            return lax.dynamic_update_index_in_dim(
                registers, value, at_index(self.code, 5 * i + 1), 0, allow_negative_indices=False
            )

        registers = lax.fori_loop(
            np.int32(0), length, execute, jnp.zeros((self.program.registers, *shape), x.dtype)
        )
        return registers.at[self.outputs[np.array(wanted)]].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )

    def _scalars(self, theta: Array) -> Array:
        return jnp.concatenate(
            [theta, jnp.broadcast_to(self.numbers, (len(self.numbers), theta.shape[1]))]
        )

    def linearised(self, theta: Array, free: Any) -> Callable[[Array], tuple[Array, Array]]:
        scalars = self._scalars(theta)

        def at(x: Array) -> tuple[Array, Array]:
            outputs = self._run(x, scalars, self.lengths[0], range(self.program.n_first))
            return outputs[0], outputs[1:]

        return at

    def slopes(self, x: Array, theta: Array) -> tuple[Array, Array]:
        wanted = [0, *range(self.program.n_first, len(self.outputs))]
        outputs = self._run(x, self._scalars(theta), self.lengths[1], wanted)
        return outputs[0], outputs[1:]

    def pullback(self, x: Array, theta: Array) -> tuple[Array, Callable[[Array], Array]]:
        value, columns = self.linearised(theta, True)(x)
        return value, lambda r: jnp.where(r == 0, 0, columns * r).sum(1)
