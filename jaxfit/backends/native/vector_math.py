"""Elementary and special functions on vectors, each as accurate as its argument allows.

A polynomial serves the usual arguments, and `_patch` gives the rare ones another way.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from jaxfit.backends.native import ir
from jaxfit.backends.native.ir import BITS, FLOATS, SCALAR, Operand, Value, intrinsic, once, where
from jaxfit.backends.native.machine import FEATURES, WIDTH, llvm

_ROUNDER = 1.5 * 2.0**52  # adding it rounds to an integer, which is left in the lowest bits
_LOG_2 = (0.6931471805599453, 2.3190468138462996e-17)  # each as a sum, to more than 53 bits
_HALF_PI = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)
_TINY = float(np.finfo(float).tiny)


def by_lane(name: str, *args: Operand) -> Value:
    """A function of the C library, called for each lane."""
    memory = ir.variables(*args)
    for lane in ir.loop(WIDTH):
        scalars = [memory.lane(i, lane)[0] for i in range(len(args))]
        memory.lane(0, lane)[0] = ir.call(name, *scalars, returns=SCALAR)
    return memory[0]


@cache
def from_scipy(name: str, arguments: int) -> str | None:
    """The C name of a function of real numbers in `scipy.special`, if it has one."""
    from scipy import LowLevelCallable
    from scipy.special import cython_special

    signature = f"double ({'double, ' * arguments}int __pyx_skip_dispatch)"
    fused = [f"__pyx_fuse_{variant}{name}" for variant in ("0", "1", "0_1", "1_0", "1_1")]
    for variant in filter(cython_special.__pyx_capi__.__contains__, [name, *fused]):
        found = LowLevelCallable.from_cython(cython_special, variant)
        if found.signature == signature:
            pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))
            llvm.add_symbol(f"scipy_{name}", address(found.function, signature.encode()))
            return f"scipy_{name}"
    return None


def _patch(value: Value, rare: Value, otherwise: Callable[[], Value]) -> Value:
    result = ir.variables(value)
    with ir.when(rare.any(), is_rare=True):
        result[0] = where(rare, otherwise(), value)
    return result[0]


def _polynomial(z: Value, coefficients: Sequence[Operand]) -> Value:
    """Lowest power first. In Estrin's scheme (1960), unlike Horner's, terms don't wait in turn."""
    first, *terms = coefficients
    power = z
    while len(terms) > 1:
        pairs = [low + high * power for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, power = pairs + terms[2 * len(pairs) :], power * power
    return first + terms[0] * z


def _reduce(x: Value, period: Sequence[float]) -> tuple[Value, Value]:
    """The nearest whole number of periods, with `_ROUNDER` added, and what is left of x.

    The period is subtracted in parts, so that the rest keeps its digits (Cody and Waite, 1980).
    """
    rounded = x * (1 / period[0]) + _ROUNDER
    for part in period:
        x = intrinsic("fma", rounded - _ROUNDER, -part, x)
    return rounded, x


def _scale(x: Value, rounded: Value) -> Value:
    """x times a power of two, which may itself be beyond the range of floats."""
    if FEATURES.get("avx512f"):
        every_lane, usual_rounding = ir.typed(-1, "i8"), ir.typed(4, "i32")
        arguments = (x, rounded - _ROUNDER, x, every_lane, usual_rounding)
        return ir.call("llvm.x86.avx512.mask.scalef.pd.512", *arguments, returns=FLOATS)
    exponent = rounded.cast("bitcast", BITS) - _bits(_ROUNDER) + 2 * 1023
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        x *= (part << 52).cast("bitcast", FLOATS)
    return x


def _bits(number: float) -> int:
    return int(np.float64(number).view(np.int64))


def _reduce_exponent(x: Value) -> tuple[Value, Value]:
    """exp(x) is exp(rest) * 2**rounded."""
    return _reduce(ir.greatest(-750.0, ir.least(710.0, x)), _LOG_2)


def exp(x: Value) -> Value:
    rounded, rest = _reduce_exponent(x)
    return _scale(_polynomial(rest, [1 / math.factorial(k) for k in range(13)]), rounded)


def expm1(x: Value) -> Value:
    rounded, rest = _reduce_exponent(x)
    rise = rest * _polynomial(rest, [1 / math.factorial(k) for k in range(1, 14)])
    return where(rounded.equals(_ROUNDER), rise, _scale(1 + rise, rounded) - 1)


def cosh(x: Value) -> Value:
    root = exp(0.5 * x)  # Its square may overflow where half of that doesn't.
    return 0.5 * root * root + 0.5 * (1 / root) * (1 / root)


def sinh(x: Value) -> Value:
    return tanh(x) * cosh(x)


def tanh(x: Value) -> Value:
    fall = expm1(-2 * abs(x))
    return intrinsic("copysign", fall / (2 + fall), x)


def _log(x: Value, lost: Operand | None = None) -> Value:
    """Of a positive normal number, plus the little that it `lost` to rounding.

    log(2^e m) = e log 2 + 2 atanh(s), with s = (m - 1) / (m + 1) and m near 1.
    """
    bits = x.cast("bitcast", BITS)
    exponent = (bits - _bits(math.sqrt(0.5))) >> 52
    offset = (bits - (exponent << 52)).cast("bitcast", FLOATS) - 1
    if lost is not None:
        offset += where(exponent.equals(0), lost, 0)
    s = offset / (2 + offset)
    series = s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(10)])
    return ((exponent + _bits(_ROUNDER)).cast("bitcast", FLOATS) - _ROUNDER) * _LOG_2[0] + series


def _is_normal(x: Value) -> Value:
    return (x >= _TINY) & (x < math.inf)


def _log_of_abnormal(x: Value) -> Value:
    subnormal = _log(x * 2.0**64) - 64 * _LOG_2[0]
    return where(x > 0, where(x < 1, subnormal, x), where(x.equals(0), -math.inf, math.nan))


@once
def log(x: Value) -> Value:
    return _patch(_log(x), ~_is_normal(x), lambda: _log_of_abnormal(x))


def log1p(x: Value) -> Value:
    whole = 1 + x
    return _patch(_log(whole, x - (whole - 1)), ~_is_normal(whole), lambda: _log_of_abnormal(whole))


def power(x: Operand, y: Operand, log_x: Value | None = None) -> Value:
    if not isinstance(x, Value) and 0 < x < math.inf and x != 1:
        return exp(y * math.log(x))
    x, y = ir.typed(x), ir.typed(y)

    def by_cases() -> Value:
        size = where(y.equals(0) | abs(x).equals(1), 1, exp(y * log(abs(x))))
        size = where(y.differs(y) & x.differs(1), y, size)
        whole, even = (intrinsic("floor", a).equals(a) for a in (y, y * 0.5))
        signed = where(whole & ~even, intrinsic("copysign", size, x), size)
        return where((x < 0) & (x > -math.inf) & ~whole, math.nan, signed)

    return _patch(exp(y * (log_x or _log(x))), ~(_is_normal(x) & (abs(y) < math.inf)), by_cases)


def _sine(x: Value, quarter_turns: int, name: str) -> Value:
    rounded, rest = _reduce(x, _HALF_PI)
    series = [[(-1) ** k / math.factorial(2 * k + odd) for k in range(9)] for odd in (0, 1)]
    cosine, sine = (_polynomial(rest * rest, coefficients) for coefficients in series)
    quadrant = rounded.cast("bitcast", BITS) + quarter_turns
    size = where((quadrant & 1).equals(0), rest * sine, cosine)
    signed = (size.cast("bitcast", BITS) ^ ((quadrant & 2) << 62)).cast("bitcast", FLOATS)
    return _patch(signed, abs(x) > 2.0**40, lambda: by_lane(name, x))


@once
def sin(x: Value) -> Value:
    return _sine(x, 0, "sin")


@once
def cos(x: Value) -> Value:
    return _sine(x, 1, "cos")


def atan(x: Value) -> Value:
    # Measure the angle from the nearest multiple of 45 degrees.
    size = abs(x)
    low, high = size < math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    rest = where(low, size, where(high, -1, size - 1)) / where(low, 1, where(high, size, size + 1))
    series = rest * _polynomial(rest * rest, [(-1) ** k / (2 * k + 1) for k in range(20)])
    return intrinsic("copysign", where(low, 0, where(high, math.pi / 2, math.pi / 4)) + series, x)


_ERFC_CENTRE = 3.5


@cache
def _erfc_series() -> list[float]:
    """Of (x + centre) * exp(x^2) * erfc(x), in (x - centre) / (x + centre)."""
    from scipy.special import erfcx

    def scaled(t: np.ndarray) -> np.ndarray:
        return 2 * _ERFC_CENTRE / (1 - t) * erfcx(_ERFC_CENTRE * (1 + t) / (1 - t))

    # A fit to what the first fit leaves wins back the digits that its own rounding lost.
    nodes, series = np.polynomial.chebyshev.chebpts1(400), np.polynomial.Chebyshev(0)
    for _ in range(2):
        series += series.fit(nodes, scaled(nodes) - series(nodes), 22, series.domain)
    return series.convert(kind=np.polynomial.Polynomial).coef.tolist()


def _erfcx_of_size(x: Value) -> Value:
    inverse = 1 / (abs(x) + _ERFC_CENTRE)
    return _polynomial(1 - 2 * _ERFC_CENTRE * inverse, _erfc_series()) * inverse


def _erfc_of_size(x: Value) -> Value:
    return _erfcx_of_size(x) * exp(-(x * x))


def erfcx(x: Value) -> Value:
    return where(x < 0, 2 * exp(x * x) - _erfcx_of_size(x), _erfcx_of_size(x))


def erfc(x: Value) -> Value:
    return where(x < 0, 2 - _erfc_of_size(x), _erfc_of_size(x))


def erf(x: Value) -> Value:
    taylor = [(-1) ** k / (math.factorial(k) * (k + 0.5) * math.sqrt(math.pi)) for k in range(12)]
    far = intrinsic("copysign", 1 - _erfc_of_size(x), x)
    return where(abs(x) < 0.5, x * _polynomial(x * x, taylor), far)


_TERMS = 40
_POLE = math.sqrt(_TERMS / math.sqrt(2))


@cache
def _faddeeva_series() -> list[float]:
    """The cosine series of (pole^2 + t^2) exp(-t^2), where t = pole tan(angle / 2)."""
    angles = np.pi * (np.arange(4 * _TERMS) + 0.5) / (4 * _TERMS)
    t = _POLE * np.tan(angles / 2)
    cosines = np.cos(np.arange(1, _TERMS + 1)[:, None] * angles)
    return (cosines * (_POLE**2 + t * t) * np.exp(-t * t)).mean(1).tolist()


def _times(a: Sequence[Operand], b: Sequence[Operand]) -> tuple[Value, Value]:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


@once
def faddeeva(x: Value, y: Value) -> tuple[Value, Value]:
    """The real and imaginary parts of w(z) at z = x + iy, by Weideman's series (1994).

    w = 1 / (sqrt(pi) d) + 2 P((L + iz) / d) / d^2, where L is the pole and d = L - iz.
    """
    depth = _POLE + abs(y)
    scale = 1 / (depth * depth + x * x)
    inverse = (depth * scale, x * scale)  # 1 / (pole - iz)
    ratio = (2 * _POLE * inverse[0] - 1, 2 * _POLE * inverse[1])  # (pole + iz) / (pole - iz)
    # A real polynomial at a complex point, by division by the point's real quadratic.
    twice, squared = 2 * ratio[0], ratio[0] * ratio[0] + ratio[1] * ratio[1]
    *rest, low, high = _faddeeva_series()
    for coefficient in reversed(rest):
        low, high = coefficient - squared * high, low + twice * high
    real, imaginary = _times((low + high * ratio[0], high * ratio[1]), inverse)
    real, imaginary = _times((2 * real + 1 / math.sqrt(math.pi), 2 * imaginary), inverse)

    # The series' error is relative to |w|, and beside the axis the real part is far smaller.
    def exact_real() -> Value:
        symbol = from_scipy("voigt_profile", 3)
        assert symbol is not None
        profile = by_lane(symbol, x, math.sqrt(0.5), abs(y))
        return math.sqrt(math.pi) * profile

    far = scale < 1e-300
    real = _patch(real, (abs(y) < 1e-3) | far, exact_real)
    imaginary = _patch(
        imaginary,
        far,
        lambda: where(abs(x) + abs(y) < math.inf, 1 / (math.sqrt(math.pi) * (x + y * (y / x))), 0),
    )

    def reflected(wave: Callable[[Value], Value]) -> Value:  # w(z) + w(-z) = 2 exp(-z^2)
        size = 2 * exp((y - x) * (y + x))
        return where(size.equals(0), 0, size * wave(-2 * x * y))

    return (
        _patch(real, y < 0, lambda: reflected(cos) - real),
        _patch(imaginary, y < 0, lambda: reflected(sin) + imaginary),
    )
