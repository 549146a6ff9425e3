"""Reading a traced program: what depends on what, which parameters are linear, and do rows mix?"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from jax.extend.core import Literal, jaxprs_in_params

from jaxfit.tracing.operations import ELEMENTWISE, IDENTITIES, REARRANGEMENTS, REDUCTIONS

_CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}
_SUMS = {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "pad", "copy", *REARRANGEMENTS}
_PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
_INDEXING = {"gather": [0], "dynamic_slice": [0], "dynamic_update_slice": [0, 1], "div": [0]}
_INDEXING |= {"scatter": [0, 2], "scatter-add": [0, 2]}
_ROW_BY_ROW = {*ELEMENTWISE, *IDENTITIES, *REARRANGEMENTS, *REDUCTIONS} - {"rev"}
_ROW_BY_ROW |= {"dot_general", "gather", "clamp", "complex", "real", "imag", "conj", "polynomial"}


class Marked(NamedTuple):
    value: Any
    marks: int  # a bit for each marked input that it depends on


def name_of(eqn: Any) -> str:
    """An equation's primitive, or the special function that it calls."""
    called = eqn.params.get("name", "")
    return called if str(called).startswith("faddeeva_") else eqn.primitive.name


def walk(
    closed: Any, inputs: Sequence[Marked], apply: Callable[[Any, list[Marked]], Sequence[Any]]
) -> list[Marked]:
    """Interpret a jaxpr with `apply`, which gives an equation's outputs. Calls are inlined."""
    jaxpr = getattr(closed, "jaxpr", closed)
    constants = [Marked(value, 0) for value in getattr(closed, "consts", ())]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(var: Any) -> Marked:
        return Marked(var.val, 0) if isinstance(var, Literal) else known[var]

    for eqn in jaxpr.eqns:
        args = [read(var) for var in eqn.invars]
        if name_of(eqn) in _CALLS:
            outputs = walk(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], args, apply)
        else:
            marks = reduce(or_, (arg.marks for arg in args), 0)
            outputs = [Marked(value, marks) for value in apply(eqn, args)]
        known.update(zip(eqn.outvars, outputs, strict=True))
    return [read(var) for var in jaxpr.outvars]


class Linearity:
    """Which parameters can't enter linearly together. Bit j of a mask stands for parameter j."""

    def __init__(self, n_parameters: int) -> None:
        self.conflicts = [0] * n_parameters

    def note(self, operation: str, masks: Sequence[int]) -> None:
        """Take in one operation, given the parameters that each of its operands depends on."""
        if operation in _PRODUCTS:
            self._oppose(masks[0], masks[1])
            self._oppose(masks[1], masks[0])
        elif operation not in _SUMS:
            passed = (
                range(1, len(masks)) if operation == "select_n" else _INDEXING.get(operation, ())
            )
            curved = reduce(or_, (mask for i, mask in enumerate(masks) if i not in passed), 0)
            for i in passed:
                self.note("mul", (masks[i], curved))
            for j in range(len(self.conflicts)):
                self.conflicts[j] |= curved & 1 << j

    def _oppose(self, these: int, those: int) -> None:
        for j in range(len(self.conflicts)):
            if these >> j & 1:
                self.conflicts[j] |= those

    def largest_linear_set(self) -> list[bool]:
        chosen = 0
        for j in sorted(range(len(self.conflicts)), key=lambda j: self.conflicts[j].bit_count()):
            if not self.conflicts[j] & (chosen | 1 << j):
                chosen |= 1 << j
        return [bool(chosen >> j & 1) for j in range(len(self.conflicts))]


def is_pointwise(jaxpr: Any) -> bool:
    """Whether a program traced with a symbolic number of rows keeps each row to itself."""
    return all(map(_keeps_rows, jaxpr.eqns))


def _keeps_rows(eqn: Any) -> bool:
    def row_axes(var: Any) -> list[str]:
        return [str(size) for size in getattr(var.aval, "shape", ()) if not isinstance(size, int)]

    name = name_of(eqn)
    if name in _CALLS | {"scan", "while", "cond"}:
        steps = eqn.params.get("length", 0)
        return isinstance(steps, int) and all(map(is_pointwise, jaxprs_in_params(eqn.params)))
    if not any(map(row_axes, (*eqn.invars, *eqn.outvars))):
        return name != "dim_as_value"
    if name not in _ROW_BY_ROW or any(row_axes(var) != ["n"] for var in eqn.outvars):
        return False
    if name == "reshape":
        before, after = (
            [str(s) for s in v.aval.shape if s != 1] for v in (*eqn.invars, *eqn.outvars)
        )
        return before == after
    if name == "gather" and row_axes(eqn.invars[0]):
        return "n" in map(str, eqn.params["slice_sizes"])
    return True
