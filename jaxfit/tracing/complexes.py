"""Complex arithmetic on pairs of real entries. A part that is exactly zero costs nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from jaxfit.tracing.nodes import Entry, Node, divide, make, power, where


@dataclass(frozen=True)
class Complex:
    """A complex number in a scalar graph."""

    real: Entry
    imag: Entry = 0.0

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "Complex") -> "Complex":
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: "Complex") -> "Complex":
        if other.imag == 0:
            return Complex(divide(self.real, other.real), divide(self.imag, other.real))
        if other.real == 0:
            return Complex(self.imag, -self.real) / Complex(other.imag)
        scale = make("div", 1.0, other.real * other.real + other.imag * other.imag)
        return self * Complex(other.real * scale, -(other.imag * scale))


_ONE, _I = Complex(1.0), Complex(0.0, 1.0)


def _size(z: Complex) -> Entry:
    if 0 in (z.real, z.imag):
        return make("abs", z.real + z.imag)
    return make("sqrt", z.real * z.real + z.imag * z.imag)


def _turn(angle: Entry) -> Complex:
    return Complex(make("cos", angle), make("sin", angle))


def _exp(z: Complex) -> Complex:
    return Complex(make("exp", z.real)) * _turn(z.imag)


def _log(z: Complex) -> Complex:
    return Complex(make("log", _size(z)), make("atan2", z.imag, z.real))


def _signed(size: Entry, like: Entry) -> Entry:
    return where(make("lt", like, 0.0), -size, size)


def _sqrt(z: Complex) -> Complex:
    if z.real == 0:
        root = make("sqrt", make("abs", z.imag) * 0.5)
        return Complex(root, _signed(root, z.imag))
    # The larger part comes from a sum, and the smaller from that, so neither cancels.
    large = make("sqrt", (_size(z) + make("abs", z.real)) * 0.5)
    small = where(make("eq", large, 0.0), 0.0, make("div", z.imag * 0.5, large))
    left = make("lt", z.real, 0.0)
    return Complex(
        where(left, _signed(small, z.imag), large), where(left, _signed(large, z.imag), small)
    )


def _pow(z: Complex, exponent: Complex) -> Complex:
    a = exponent.real
    if exponent.imag != 0:
        return _exp(exponent * _log(z))
    if a == 0.5:
        return _sqrt(z)
    if not isinstance(a, Node) and a % 1 == 0:
        return _whole_power(z, int(a))
    if z.real == 0:  # as in (1j*w)**a, where all rows share the angle
        turn = _turn(a * (math.pi / 2))
        turn = Complex(turn.real, _signed(turn.imag, z.imag))
    else:
        turn = _turn(a * make("atan2", z.imag, z.real))
    return Complex(power(_size(z), a)) * turn


def _whole_power(z: Complex, n: int) -> Complex:
    if n <= 0:
        return _ONE / _whole_power(z, -n) if n else _ONE
    half = _whole_power(z, n // 2)
    return half * half * (z if n % 2 else _ONE)


def _sinh(z: Complex) -> Complex:
    turn = _turn(z.imag)
    return Complex(make("sinh", z.real) * turn.real, make("cosh", z.real) * turn.imag)


def _cosh(z: Complex) -> Complex:
    turn = _turn(z.imag)
    return Complex(make("cosh", z.real) * turn.real, make("sinh", z.real) * turn.imag)


def _tanh(z: Complex) -> Complex:
    # The ratio of sinh to cosh, with both divided by cosh(z.real), which would overflow.
    level, turn = make("tanh", z.real), _turn(z.imag)
    return Complex(level * turn.real, turn.imag) / Complex(turn.real, level * turn.imag)


def _expm1(z: Complex) -> Complex:
    turn, half = _turn(z.imag), make("sin", z.imag * 0.5)
    growth = Complex(make("expm1", z.real))
    return growth * turn + Complex(-2.0 * (half * half), turn.imag)


def _equal(a: Complex, b: Complex) -> Entry:
    return make("and", make("eq", a.real, b.real), make("eq", a.imag, b.imag))


# By JAX's primitive. Each takes complex operands.
COMPLEX: dict[str, Callable[..., Complex | Entry]] = {
    "add": Complex.__add__,
    "add_any": Complex.__add__,
    "sub": Complex.__sub__,
    "mul": Complex.__mul__,
    "div": Complex.__truediv__,
    "neg": Complex.__neg__,
    "complex": lambda real, imag: Complex(real.real, imag.real),
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "conj": lambda z: Complex(z.real, -z.imag),
    "abs": _size,
    "square": lambda z: z * z,
    "sqrt": _sqrt,
    "rsqrt": lambda z: _ONE / _sqrt(z),
    "pow": _pow,
    "integer_pow": _pow,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda z: -_I * _sinh(_I * z),
    "cos": lambda z: _cosh(_I * z),
    "tan": lambda z: -_I * _tanh(_I * z),
    "eq": _equal,
    "ne": lambda a, b: make("not", _equal(a, b)),
}
