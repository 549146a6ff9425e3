"""Writing LLVM IR by running Python: arithmetic on a `Value` appends an instruction.

A float is a vector with an entry for each of `WIDTH` lanes, and an index is one integer.
"""

import operator
import struct
from collections import ChainMap
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import reduce, wraps
from itertools import count
from typing import Any

from jaxfit.backends.native.machine import FEATURES, WIDTH

FLOATS, BITS, MASK = (f"<{WIDTH} x {entry}>" for entry in ("double", "i64", "i1"))
SCALAR, INDEX, FLAG, POINTER = "double", "i64", "i1", "ptr"
_ENTRY = {FLOATS: SCALAR, BITS: INDEX, MASK: FLAG}
_COPY = "?"  # in a line, it stands for the number of each copy that `interleave` writes

Operand = Any  # a Value, or a Python number that takes the type of the Value beside it


class Module:
    """The text of some functions. Within `function`, all that is written goes to that one."""

    def __init__(self) -> None:
        self.parts: dict[str, str] = {}

    @contextmanager
    def function(self, name: str, *types: str) -> Generator[list[Any], None, None]:
        """Yields the arguments. A pointer is to vectors that no other argument reaches."""
        body = _Body(self)
        arguments = [Value(f"%a{i}", kind) for i, kind in enumerate(types)]
        token = _body.set(body)
        try:
            yield [Array(a) if a.type == POINTER else a for a in arguments]
        finally:
            _body.reset(token)
        signature = ", ".join(map(str, arguments)).replace(POINTER, "ptr noalias")
        lines = "\n".join([*body.variables, *body.lines, "ret void"])
        self.parts[name] = f"define void @{name}({signature}) nounwind {{\n{lines}\n}}"

    def __str__(self) -> str:
        return "\n".join(self.parts.values())


class _Body:
    def __init__(self, module: Module) -> None:
        self.module, self.numbers, self.copies = module, count(), 1
        self.variables: list[str] = []
        self.lines: list[str] = []
        self.known: ChainMap = ChainMap()  # results so far, with a map for each open branch


_body: ContextVar[_Body] = ContextVar("body")


def write(line: str) -> None:
    _body.get().lines += _copies(line)


def _copies(text: str) -> list[str]:
    if _COPY not in text:
        return [text]
    return [text.replace(_COPY, str(copy)) for copy in range(_body.get().copies)]


def _new_name(prefix: str, *sources: object) -> str:
    """It differs among copies of the code if any of its sources does."""
    name = f"%{prefix}{next(_body.get().numbers)}"
    return f"{name}.{_COPY}" if any(_COPY in str(source) for source in sources) else name


def assign(kind: str, instruction: str) -> "Value":
    value = Value(_new_name("v", instruction), kind)
    write(f"{value.name} = {instruction}")
    return value


def once(function: Callable) -> Callable:
    """Reuse a pure function's result, where it has been computed on the way here."""

    @wraps(function)
    def remembered(*args: Operand) -> Any:
        known, key = _body.get().known, (function, *map(str, args))
        if key not in known:
            known[key] = function(*args)
        return known[key]

    return remembered


compute = once(assign)


def typed(operand: Operand, kind: str = FLOATS) -> "Value":
    """A number as a constant of this type. A Value stays as it is."""
    if isinstance(operand, Value):
        return operand
    entry = _ENTRY.get(kind, kind)
    text = f"0x{struct.pack('>d', operand).hex()}" if entry == SCALAR else str(int(operand))
    return Value(text if entry == kind else f"splat ({entry} {text})", kind)


def _alike(*operands: Operand) -> list["Value"]:
    kind = next((a.type for a in operands if isinstance(a, Value)), FLOATS)
    return [typed(a, kind) for a in operands]


def _operator(on_floats: str, on_integers: str, reflected: bool = False) -> Callable:
    def apply(self: "Value", other: Operand) -> "Value":
        a, b = _alike(other, self) if reflected else _alike(self, other)
        name = on_floats if a.type in (FLOATS, SCALAR) else on_integers
        kind = a.type if "cmp" not in name else MASK if a.type in _ENTRY else FLAG
        return compute(kind, f"{name} {a}, {b.name}")

    return apply


def _both_ways(on_floats: str, on_integers: str) -> tuple[Callable, Callable]:
    return _operator(on_floats, on_integers), _operator(on_floats, on_integers, reflected=True)


class Value:
    """The result of an instruction."""

    __slots__ = ("name", "type")

    def __init__(self, name: str, kind: str) -> None:
        self.name, self.type = name, kind

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__, __radd__ = _both_ways("fadd contract nsz", "add")
    __sub__, __rsub__ = _both_ways("fsub contract", "sub")
    __mul__, __rmul__ = _both_ways("fmul contract", "mul")
    __truediv__, __rtruediv__ = _both_ways("fdiv", "sdiv")
    __and__, __rand__ = _both_ways("", "and")
    __or__, __ror__ = _both_ways("", "or")
    __xor__ = _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr")
    __lt__, __gt__ = _both_ways("fcmp olt", "icmp slt")
    __le__, __ge__ = _both_ways("fcmp ole", "icmp sle")
    equals, differs = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __neg__(self) -> "Value":
        return compute(self.type, f"fneg {self}")

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self)

    def cast(self, how: str, kind: str) -> "Value":
        return compute(kind, f"{how} {self} to {kind}")

    def lane(self, lane: Operand) -> "Value":
        return compute(_ENTRY[self.type], f"extractelement {self}, {typed(lane, INDEX)}")

    def index(self, lane: Operand) -> "Value":
        return self.lane(lane).cast("fptosi", INDEX)

    def any(self) -> "Value":
        return self.cast("bitcast", f"i{WIDTH}").differs(0)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Operand:
    if not isinstance(condition, Value):
        return if_true if condition else if_false
    a, b = _alike(if_true, if_false)
    return compute(a.type, f"select {condition}, {a}, {b}")


def least(a: Operand, b: Operand) -> Value:
    """It is `b` if either is NaN."""
    return where(a < b, a, b)


def greatest(a: Operand, b: Operand) -> Value:
    """It is `b` if either is NaN."""
    return where(a > b, a, b)


def shuffle(a: Value, b: Value, lanes: Sequence[int]) -> Value:
    """These lanes of the two vectors, laid end to end."""
    order = ", ".join(f"i32 {lane}" for lane in lanes)
    return compute(FLOATS, f"shufflevector {a}, {b}, <{WIDTH} x i32> <{order}>")


def rotate(a: Value, by: int) -> Value:
    return shuffle(a, a, range(by, by + WIDTH))


def spread(scalar: Value) -> Value:
    """A scalar or an index, as a float in every lane."""
    scalar = scalar.cast("sitofp", SCALAR) if scalar.type == INDEX else scalar
    first = compute(FLOATS, f"insertelement {FLOATS} poison, {scalar}, i64 0")
    return shuffle(first, first, [0] * WIDTH)


HALVES = [WIDTH >> i for i in range(1, WIDTH.bit_length())]
LANE_NUMBERS = Value(f"<{', '.join(f'double {i}.0' for i in range(WIDTH))}>", FLOATS)


def across(combine: Callable[[Value, Value], Value], a: Value) -> Value:
    """In every lane, all the lanes combined."""
    for half in HALVES:
        a = combine(a, rotate(a, half))
    return a


@dataclass(frozen=True)
class Array:
    """Memory, read as values of one type."""

    pointer: Value
    type: str = FLOATS

    def at(self, i: Operand) -> "Array":
        """The part from `i` on."""
        instruction = f"getelementptr inbounds {self.type}, {self.pointer}, {typed(i, INDEX)}"
        return Array(compute(POINTER, instruction), self.type)

    def address(self) -> Value:
        return self.pointer.cast("ptrtoint", INDEX)

    def viewed(self, kind: str) -> "Array":
        return Array(self.pointer, kind)

    def lane(self, i: Operand, lane: Operand) -> "Array":
        """The scalars that start at this lane of vector `i`."""
        return self.at(i).viewed(SCALAR).at(lane)

    def __getitem__(self, i: Operand) -> Value:
        return assign(self.type, f"load {self.type}, {self.at(i).pointer}, align 4")

    def __setitem__(self, i: Operand, value: Operand) -> None:
        write(f"store {typed(value, self.type)}, {self.at(i).pointer}")


def at_address(address: Value, kind: str = FLOATS) -> Array:
    return Array(address.cast("inttoptr", POINTER), kind)


def numpy_data(identity: Value) -> Array:
    """The floats of the NumPy array with this `id`, found as the C API's PyArray_DATA does."""
    return at_address(at_address(identity + object.__basicsize__, INDEX)[0], SCALAR)


def variables(*values: Operand, size: int = 0, kind: str = FLOATS) -> Array:
    """Local memory that starts with these values. It is in registers if indices are constant."""
    array, size = Array(Value(_new_name("m", *values), POINTER), kind), size or len(values)
    _body.get().variables += _copies(f"{array.pointer.name} = alloca [{size} x {kind}]")
    for i, value in enumerate(values):
        array[i] = value
    return array


def call(function: str | Value, *args: object, returns: str = "void") -> Any:
    """Call a function by its name or its address. Python numbers are indices."""
    values = [a.pointer if isinstance(a, Array) else typed(a, INDEX) for a in args]
    if isinstance(function, Value):
        target = at_address(function).pointer.name
    else:
        target, types = f"@{function}", ", ".join(value.type for value in values)
        _body.get().module.parts.setdefault(function, f"declare {returns} {target}({types})")
    instruction = f"call {returns} {target}({', '.join(map(str, values))})"
    return write(instruction) if returns == "void" else assign(returns, instruction)


def clear(array: Array, vectors: Operand) -> None:
    call("llvm.memset.p0.i64", array, typed(0, "i8"), vectors * (8 * WIDTH), typed(0, FLAG))


def copy(target: Array, source: Array, scalars: Operand) -> None:
    call("llvm.memcpy.p0.p0.i64", target, source, scalars * 8, typed(0, FLAG))


@once
def intrinsic(name: str, *args: Operand) -> Value:
    return call(f"llvm.{name}.v{WIDTH}f64", *map(typed, args), returns=FLOATS)


@contextmanager
def when(condition: Value, is_rare: bool = False) -> Generator[None, None, None]:
    """What is written inside runs only if the condition holds."""
    body = _body.get()
    label = next(body.numbers)
    condition = reduce(operator.or_, (Value(name, FLAG) for name in _copies(condition.name)))
    odds = ', !prof !{!"branch_weights", i32 1, i32 9999}' * is_rare
    write(f"br {condition}, label %then{label}, label %after{label}{odds}\nthen{label}:")
    body.known = body.known.new_child()
    yield
    body.known = body.known.parents
    write(f"br label %after{label}\nafter{label}:")


@contextmanager
def as_long_as(holds: Callable[[], Value]) -> Generator[None, None, None]:
    label = next(_body.get().numbers)
    write(f"br label %again{label}\nagain{label}:")
    with when(holds()):
        yield
        write(f"br label %again{label}\nunreached{label}:")


def loop(*limits: Operand) -> Iterator[Value]:
    """Like `range`, but the body is written once, and repeated when the code runs."""
    start, stop, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    counter = variables(start, kind=INDEX)
    with as_long_as(lambda: counter[0] < stop):
        yield counter[0]
        counter[0] += step


def interleave(stop: Value, copies: int) -> Iterator[Value]:
    """Like `loop`, but several turns go together, instruction by instruction.

    A processor then has other work while one turn's result is on its way. Turns must be
    independent. The last may be repeated, and a branch is taken by all if by any.
    """
    _body.get().copies = copies
    for first in loop(0, stop, copies):
        yield least(first + Value(_COPY, INDEX), stop - 1)


def lanes_where(mask: Value) -> Iterator[Value]:
    """A loop over the lanes in which the mask holds."""
    left = variables(mask.cast("bitcast", f"i{WIDTH}").cast("zext", INDEX), kind=INDEX)
    with as_long_as(lambda: left[0] > 0):
        yield call("llvm.cttz.i64", left[0], typed(1, FLAG), returns=INDEX)
        left[0] &= left[0] - 1


@contextmanager
def without_subnormals() -> Generator[None, None, None]:
    """Round tiny results to zero, as XLA does: x86 takes 100 times as long over a peak's tails."""
    if not FEATURES.get("sse"):
        yield
        return
    before, during = (variables(0, kind="i32") for _ in range(2))
    call("llvm.x86.sse.stmxcsr", before)
    during[0] = before[0] | 0x8000
    call("llvm.x86.sse.ldmxcsr", during)
    yield
    call("llvm.x86.sse.ldmxcsr", before)
