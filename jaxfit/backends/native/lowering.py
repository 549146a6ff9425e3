"""From JAX to LLVM IR. A function is traced for one lane, and each scalar becomes a vector.

Here an array is a NumPy array of objects, which are Values or Python numbers.
"""

import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive

from jaxfit.backends.native import ir, vector_math
from jaxfit.backends.native.ir import Operand, Value, where
from jaxfit.runtime.compile import tracing
from jaxfit.tracing.jaxprs import kind_of, name_of, walk
from jaxfit.tracing.nodes import Node
from jaxfit.tracing.operations import IDENTITIES, REARRANGEMENTS, REDUCTIONS, SCALAR, Trait, has


def _extreme(pick: Callable[[Operand, Operand], Value], a: Operand, b: Operand) -> Value:
    if isinstance(a, Value) and isinstance(b, Value):
        return where(a.differs(a), a, pick(a, b))
    return pick(b, a) if isinstance(a, Value) else pick(a, b)


def _integer_power(base: Value, exponent: float) -> Operand:
    if exponent < 0:
        return 1 / _integer_power(base, -exponent)
    if exponent <= 1:
        return base if exponent else 1.0
    even = _integer_power(base * base, exponent // 2)
    return even * base if exponent % 2 else even


def _logical(combine: Callable, neutral: bool, a: Operand, b: Operand) -> Operand:
    value, other = (a, b) if isinstance(a, Value) else (b, a)
    return combine(a, b) if isinstance(other, Value) else value if other == neutral else other


_OPERATORS = "add sub mul neg abs lt le gt ge"
_IN_VECTORS = "exp expm1 log log1p sin cos atan sinh cosh tanh erf erfc erfcx"
_IN_C = "cbrt asin acos atan2 asinh acosh atanh"
OPERATIONS: dict[str, Callable] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(vector_math, name) for name in _IN_VECTORS.split()},
    **{name: partial(vector_math.by_lane, name) for name in _IN_C.split()},
    **{name: partial(ir.intrinsic, name) for name in ("sqrt", "floor", "ceil")},
    "div": operator.truediv,
    "rem": partial(vector_math.by_lane, "fmod"),
    "max": partial(_extreme, ir.greatest),
    "min": partial(_extreme, ir.least),
    "eq": lambda a, b: a.equals(b) if isinstance(a, Value) else b.equals(a),
    "ne": lambda a, b: a.differs(b) if isinstance(a, Value) else b.differs(a),
    "and": partial(_logical, operator.and_, True),
    "or": partial(_logical, operator.or_, False),
    "not": operator.invert,
    "is_finite": lambda a: abs(a) < math.inf,
    "select_n": lambda which, if_false, if_true: where(which, if_true, if_false),
    "sign": lambda a: where(a > 0, 1, where(a < 0, -1, a)),
    "square": lambda a: a * a,
    "integer_pow": _integer_power,
    "pow": vector_math.power,
    "exp2": partial(vector_math.power, 2.0),
    "rsqrt": lambda a: 1 / ir.intrinsic("sqrt", a),
    "tan": lambda a: vector_math.sin(a) / vector_math.cos(a),
    "logistic": lambda a: 1 / (1 + vector_math.exp(-a)),
    "faddeeva_real_part": lambda *z: vector_math.faddeeva(*map(ir.typed, z))[0],
    "faddeeva_imag_part": lambda *z: vector_math.faddeeva(*map(ir.typed, z))[1],
}
CHEAP = [op for op in OPERATIONS if has(op, Trait.CHEAP)]


def operation(name: str, arguments: int) -> Callable | None:
    """What writes a graph's operation, if anything does."""
    if name in OPERATIONS:
        return OPERATIONS[name]
    symbol = vector_math.from_scipy(SCALAR[name].scipy_name or name, arguments)
    return partial(vector_math.by_lane, symbol) if symbol else None


def apply(name: str, *args: Operand) -> Operand:
    if not any(isinstance(arg, Value) for arg in args):
        with np.errstate(all="ignore"):
            return np.asarray(SCALAR[name].in_numpy(*args)).item()
    writer = operation(name, len(args))
    assert writer is not None, name
    return writer(*args)


def write_node(node: Node, *args: Operand) -> Operand:
    """The value of a graph's node, from those of its arguments."""
    return apply(node.op, *args)


def lane_array(values: Sequence[Operand] | Operand) -> np.ndarray:
    """With a last axis for the one lane that JAX sees."""
    return np.array(values, object)[..., None]


def lower_function(function: Callable, *args: object) -> Any:
    """Write the code of a JAX function of trees of arrays, and return its results."""
    leaves, tree = jax.tree.flatten(args)
    leaves = [np.asarray(leaf, object) for leaf in leaves]
    shapes = [jax.ShapeDtypeStruct(a.shape, _DTYPES[ir.typed(a.flat[0]).type]) for a in leaves]
    token = _writers.set([])
    try:
        with tracing():
            closed, like = jax.make_jaxpr(function, return_shape=True)(
                *jax.tree.unflatten(tree, shapes)
            )
        return jax.tree.unflatten(jax.tree.structure(like), _written(closed, leaves))
    finally:
        _writers.reset(token)


def can_lower(function: Callable[[jax.Array], object]) -> bool:
    """Whether a user's function of floats keeps to the operations on floats that are known here."""
    known, seen = {*OPERATIONS, *IDENTITIES, *REARRANGEMENTS, "add_any"}, list[bool]()

    def note(eqn: JaxprEqn, _: list) -> list[None]:
        seen.extend(eqn.primitive.name in known and kind_of(v) in "fb" for v in eqn.outvars)
        return [None] * len(eqn.outvars)

    with tracing():
        walk(jax.make_jaxpr(function)(np.ones((1, 1))), [None], note)
    return all(seen)


_DTYPES = {ir.FLOATS: np.float64, ir.MASK: np.bool_, ir.INDEX: np.int64}
_writers: ContextVar[list[Callable]] = ContextVar("writers")  # not in jaxprs, which JAX keeps
_direct = Primitive("direct")
_direct.def_abstract_eval(lambda *_, writer, size: ShapedArray((size, 1), np.float64))


def write_directly(writer: Callable[..., Sequence[Operand]], size: int, *args: object) -> jax.Array:
    """Within a lowered function, let `writer` write the code for an array of (size, 1) floats.

    It is given each argument as a flat list.
    """
    _writers.get().append(writer)
    return _direct.bind(*args, writer=len(_writers.get()) - 1, size=size)


def _written(closed: ClosedJaxpr, args: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [_objects(output) for output in walk(closed, args, _equation)]


def _objects(value: object) -> np.ndarray:
    return np.asarray(value).astype(object)


def _each(function: Callable, *arrays: object) -> np.ndarray:
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def _equation(eqn: JaxprEqn, operands: list) -> Sequence[np.ndarray]:
    name, params = name_of(eqn), eqn.params
    args = [_objects(operand) for operand in operands]
    if name in ("while", "scan"):
        return _loop(eqn, args)
    if name in REARRANGEMENTS:
        result = REARRANGEMENTS[name](*args, **params)
        return result if eqn.primitive.multiple_results else [result]
    if name == "direct":
        return [lane_array(_writers.get()[params["writer"]](*(a.ravel().tolist() for a in args)))]
    if name == "iota":
        return [np.indices(params["shape"])[params["dimension"]]]
    kinds = kind_of(eqn.invars[0]) + kind_of(eqn.outvars[0])
    if name == "convert_element_type" and kinds in ("bf", "bi", "fb"):
        return [_each(lambda a: where(a, 1.0, 0.0) if kinds != "fb" else apply("ne", a, 0), *args)]
    if name == "convert_element_type" and kinds == "fi":  # A lane's own integer stays a float.
        return [_each(lambda a: apply("sign", a) * apply("floor", abs(a)), *args)]
    if name in IDENTITIES:
        return args
    if combine := REDUCTIONS.get(name):
        moved = np.moveaxis(args[0], params["axes"], range(len(params["axes"])))
        parts = moved.reshape(-1, *moved.shape[len(params["axes"]) :])
        return [reduce(partial(_each, partial(apply, combine)), parts)]
    if name == "select_n" and kinds == "bb":
        return [_each(lambda c, a, b: where(c, *(ir.typed(v, ir.MASK) for v in (b, a))), *args)]
    exponent = [params["y"]] if name == "integer_pow" else []
    return [_each(partial(apply, name.removesuffix("_any")), *args, *exponent)]


def _loop(eqn: JaxprEqn, args: list[np.ndarray]) -> list[np.ndarray]:
    """All lanes go round as long as any has to, so the body must leave a finished one as it is."""
    constants, start = args[: -len(eqn.outvars)], args[-len(eqn.outvars) :]
    kinds = [{"f": ir.FLOATS, "b": ir.MASK}.get(kind_of(v), ir.INDEX) for v in eqn.outvars]
    carried = [ir.variables(*a.flat, kind=kind) for a, kind in zip(start, kinds, strict=True)]

    def read() -> list[np.ndarray]:
        pairs = zip(carried, start, strict=True)
        return [np.reshape([memory[i] for i in range(a.size)], a.shape) for memory, a in pairs]

    def advance(body: ClosedJaxpr, constants: list[np.ndarray]) -> None:
        for memory, array in zip(carried, _written(body, constants + read()), strict=True):
            for i, value in enumerate(array.flat):
                memory[i] = value

    if eqn.primitive.name == "scan":
        for _ in ir.loop(eqn.params["length"]):
            advance(eqn.params["jaxpr"], constants)
    else:
        test, split = eqn.params["cond_jaxpr"], eqn.params["cond_nconsts"]

        def holds() -> Value:
            result = _written(test, constants[:split] + read())[0].item()
            return result.any() if result.type == ir.MASK else result

        with ir.as_long_as(holds):
            advance(eqn.params["body_jaxpr"], constants[split:])
    return read()
