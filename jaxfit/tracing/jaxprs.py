"""Reading a traced program: what depends on what, which parameters are linear, and do rows mix?"""

import math
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from operator import or_
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxfit.tracing.operations import LINEAR_IN, PRODUCTS, ROW_BY_ROW, SUMS
from jaxfit.tracing.special import ON_HOST, PREFIX, STAND_INS

Rule = Callable[[JaxprEqn, list], Sequence]

_CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}
_KEPT_WHOLE = {*STAND_INS, "jax.searchsorted"}


class NotAGraphError(Exception):
    """The program needs more than scalar operations."""


def name_of(eqn: JaxprEqn) -> str:
    """An equation's primitive, or the function that it calls, if that is kept whole."""
    called = str(eqn.params.get("name", ""))
    if called.startswith(PREFIX) and called.removeprefix(PREFIX) in ON_HOST:
        return called.removeprefix(PREFIX)
    if "call_jaxpr" in eqn.params and _source_of(eqn).startswith("exp_neg_sq "):
        return "exp_neg_sq"  # in JAX's slope of erf, where it works on a float's bits
    if f"jax.{called}" in _KEPT_WHOLE and jax.__path__[0] + os.sep in _source_of(eqn):
        return f"jax.{called}"  # and not a namesake
    return eqn.primitive.name


def _source_of(call: JaxprEqn) -> str:
    return next(iter(jaxprs_in_params(call.params))).debug_info.func_src_info


def kind_of(var: Var | Literal) -> str:
    """That of its dtype, as NumPy has it."""
    return getattr(getattr(var.aval, "dtype", None), "kind", "")


def walk(
    closed: ClosedJaxpr | Jaxpr, inputs: Sequence, apply: Rule, inlined: Collection[str] = _CALLS
) -> list:
    """Interpret a jaxpr with `apply`, which gives an equation's outputs. Calls are inlined."""
    jaxpr: Any = getattr(closed, "jaxpr", closed)
    given = [*getattr(closed, "consts", ()), *inputs]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(variables: Sequence[Var | Literal]) -> list:
        return [var.val if isinstance(var, Literal) else known[var] for var in variables]

    for eqn in jaxpr.eqns:
        if name_of(eqn) in inlined:
            called = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
            outputs = walk(called, read(eqn.invars), apply, inlined)
        else:
            outputs = apply(eqn, read(eqn.invars))
        known.update(zip(eqn.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def bind(eqn: JaxprEqn, args: Sequence[object]) -> list[Array]:
    """Carry out one equation in JAX."""
    result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


@dataclass(frozen=True, eq=False, repr=False)
class Variable:
    """An array in a program whose calls have been inlined."""

    name: str  # a primitive's, or "x", "theta", "constant" or "surrogate"
    shape: tuple[int, ...]
    kind: str  # its dtype's
    args: tuple["Variable", ...] = ()
    on_x: bool = False
    on_theta: bool = False
    eqn: Any = None
    position: int = 0  # among its equation's outputs; or else, of its first entry in theta
    array: Any = None  # of a constant

    @property
    def size(self) -> int:
        """How many entries it has."""
        return math.prod(self.shape)

    @staticmethod
    def of(given: object) -> "Variable":
        """A value as it is, and anything else as a constant."""
        if isinstance(given, Variable):
            return given
        array = given if isinstance(given, Array) else np.asarray(given)
        return Variable("constant", array.shape, array.dtype.kind, array=array)

    @staticmethod
    def made(name: str, like: Any, args: Sequence["Variable"], **details: Any) -> "Variable":
        """From its operands. A symbolic number of rows becomes one row."""
        shape = tuple(size if isinstance(size, int) else 1 for size in like.shape)
        kind = like.kind if isinstance(like, Variable) else getattr(like.dtype, "kind", "")
        on_x, on_theta = any(a.on_x for a in args), any(a.on_theta for a in args)
        return Variable(name, shape, kind, tuple(args), on_x, on_theta, **details)


def inline_calls(
    closed: ClosedJaxpr, inputs: Sequence[Variable], rules: bool = True
) -> list[Variable]:
    """A jaxpr's outputs. With `rules`, a custom derivative is kept as a surrogate.

    That is the rule's tangent, with the arguments themselves as their own tangents, and held still
    everywhere else. So its derivatives are the rule's.
    """
    traced: dict[tuple[int, ...], ClosedJaxpr] = {}  # since a sum of peaks repeats its calls

    def held(value: Variable) -> Variable:
        return Variable.made("surrogate", value, [value, Variable.of(0.0)])

    def apply(eqn: JaxprEqn, operands: list) -> list[Variable]:
        name, args = name_of(eqn), list(map(Variable.of, operands))
        if name == "stop_gradient" and rules:
            return [held(args[0])]
        if name in STAND_INS:
            stand_in = jax.make_jaxpr(STAND_INS[name])(*(var.aval for var in eqn.invars))
            return inline_calls(stand_in, args, rules)
        if name in ("while", "scan") and any(arg.on_theta for arg in args):
            raise NotAGraphError  # at once, since a solver's rules are slow to trace
        if name != "custom_jvp_call":
            return [
                Variable.made(name, var.aval, args, eqn=eqn, position=i)
                for i, var in enumerate(eqn.outvars)
            ]
        moving = [i for i, a in enumerate(args) if a.kind in "fc" and (a.on_x or a.on_theta)]
        plain = inline_calls(eqn.params["call_jaxpr"], args, rules=False)
        if not moving:
            return plain
        if (call := (id(eqn), *moving)) not in traced:
            traced[call] = _tangents(eqn, moving)
        still = [held(arg) if i in moving else arg for i, arg in enumerate(args)]
        both = inline_calls(traced[call], still + [args[i] for i in moving], rules=False)
        pairs = zip(both[: len(eqn.outvars)], both[len(eqn.outvars) :], strict=True)
        return [Variable.made("surrogate", v, [v, t]) if v.kind in "fc" else v for v, t in pairs]

    inlined = _CALLS - {"custom_jvp_call", "custom_vjp_call"} if rules else _CALLS
    return list(map(Variable.of, walk(closed, inputs, apply, inlined)))


@dataclass(frozen=True)
class Signature:
    """What a traced function takes: x with k predictors, then parameters of these shapes."""

    k: int
    shapes: tuple[tuple[int, ...], ...]

    @property
    def starts(self) -> list[int]:
        """Where each parameter begins in theta, and last, where theta ends."""
        return list(accumulate(map(math.prod, self.shapes), initial=0))

    @property
    def size(self) -> int:
        """The length of theta."""
        return self.starts[-1]

    def traced(self, function: Callable, rows: int) -> ClosedJaxpr:
        """The function's jaxpr, for this number of rows."""
        shapes = ((self.k, rows), *self.shapes)
        return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(s, float) for s in shapes))

    def result(self, closed: ClosedJaxpr, rows: int) -> Variable:
        """The output of such a jaxpr."""
        inputs = [Variable("x", (self.k, rows), "f", on_x=True)]
        for shape, start in zip(self.shapes, self.starts, strict=False):
            inputs.append(Variable("theta", shape, "f", on_theta=True, position=start))
        return inline_calls(closed, inputs)[0]


def _tangents(eqn: JaxprEqn, moving: Sequence[int]) -> ClosedJaxpr:
    """From an equation's operands and the tangents of some, to its outputs and their tangents."""

    def jvp(args: list[Array], tangents: list[Array]) -> Any:
        def moved(*some: Array) -> list[Array]:
            replaced = dict(enumerate(args)) | dict(zip(moving, some, strict=True))
            return bind(eqn, list(replaced.values()))

        return jax.jvp(moved, [args[i] for i in moving], tangents)

    avals = [var.aval for var in eqn.invars]
    try:
        return jax.make_jaxpr(jvp)(avals, [avals[i] for i in moving])
    except Exception:  # A rule may refuse a tangent of x, which a program never asks for.
        raise NotAGraphError from None


def find_linear(steps: Iterable[tuple[str, Sequence[int]]], count: int) -> tuple[bool, ...]:
    """For each parameter, whether it is in a large set of them that enter linearly together.

    A step is an operation, and a mask for each operand, whose bit j says that parameter j moves it.
    """
    conflicts = [0] * count

    def oppose(these: int, those: int) -> None:
        for j in range(count):
            conflicts[j] |= (those if these >> j & 1 else 0) | (these if those >> j & 1 else 0)

    for op, masks in steps:
        if op in PRODUCTS:
            oppose(masks[0], masks[1])
        elif op not in SUMS:
            passed = range(1, len(masks)) if op == "select_n" else LINEAR_IN.get(op, ())
            curved = reduce(or_, (mask for i, mask in enumerate(masks) if i not in passed), 0)
            oppose(curved, reduce(or_, masks, 0))
    chosen = 0
    for j in sorted(range(count), key=lambda j: conflicts[j].bit_count()):
        if not conflicts[j] & (chosen | 1 << j):
            chosen |= 1 << j
    return tuple(bool(chosen >> j & 1) for j in range(count))


def linear_name(eqn: JaxprEqn) -> str:
    """An equation's name for `find_linear`, to which a change of precision is a copy."""
    is_copy = name_of(eqn) == "convert_element_type" and kind_of(eqn.outvars[0]) in "fc"
    return "copy" if is_copy else name_of(eqn)


def is_pointwise(jaxpr: ClosedJaxpr | Jaxpr) -> bool:
    """Whether a program traced with a symbolic number of rows keeps each row to itself."""
    return all(map(_keeps_rows, jaxpr.eqns))


def _keeps_rows(eqn: JaxprEqn) -> bool:
    def sizes(var: Var | Literal) -> tuple:
        return getattr(var.aval, "shape", ())

    def row_axes(var: Var | Literal) -> list[str]:
        return [str(size) for size in sizes(var) if not isinstance(size, int)]

    name = name_of(eqn)
    if name in _CALLS | {"scan", "while", "cond"}:
        steps = eqn.params.get("length", 0)
        return isinstance(steps, int) and all(map(is_pointwise, jaxprs_in_params(eqn.params)))
    if not any(map(row_axes, (*eqn.invars, *eqn.outvars))):
        return name != "dim_as_value"
    if name == "jax.searchsorted":
        return not row_axes(eqn.invars[0])
    if name == "cumsum":
        return isinstance(sizes(eqn.invars[0])[eqn.params["axis"]], int)
    if name not in ROW_BY_ROW or any(row_axes(var) != ["n"] for var in eqn.outvars):
        return False
    if name == "reshape":
        before, after = ([str(s) for s in sizes(v) if s != 1] for v in (*eqn.invars, *eqn.outvars))
        return before == after and eqn.params["dimensions"] is None
    if name == "gather" and row_axes(eqn.invars[0]):
        return "n" in map(str, eqn.params["slice_sizes"])
    return True
