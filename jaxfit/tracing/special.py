"""SciPy's special functions, for traced models.

Each is one operation in a graph, and SciPy itself gives its values, so that it is right over its
whole domain. Only its derivatives are written here.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from importlib import import_module
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxfit.tracing.calls import call_back

PREFIX = "jaxfit_"  # of the named calls that a graph keeps whole
ON_HOST: dict[str, Callable] = {}  # by operation, on NumPy arrays
IN_JAX: dict[str, Callable] = {}

_ROOT_PI, _ROOT_2 = math.sqrt(math.pi), math.sqrt(2)
_STEP = 1e-5  # of a central difference, which is then good to about ten digits
# In sigmas from a Voigt profile's pole. Farther out, the Lorentzian's slopes are nearer the truth
# than the Faddeeva function's, which cancel: those by x and gamma, and sooner that by sigma.
_FAR, _FAR_BY_SIGMA = 1e4, 400


def in_scipy(name: str) -> Callable:
    """A function of scipy.special, which takes long to import, and which few models need."""
    return lambda *args: getattr(import_module("scipy.special"), name)(*args)


def _real(*args: ArrayLike) -> Sequence[Array]:
    if any(map(jnp.iscomplexobj, args)):
        raise TypeError("this special function is traced only for real arguments")
    dtype = jnp.result_type(*args, 0.0)
    return jnp.broadcast_arrays(*(jnp.asarray(arg, dtype) for arg in args))


def _operation(op: str, on_host: Callable, in_xla: Callable | None = None) -> Callable:
    """The named call for a real function, which has no derivative yet."""

    def named(*args: Array) -> Array:
        return in_xla(*args) if in_xla else call_back(on_host, args[0].shape, *args)

    named.__name__ = PREFIX + op
    ON_HOST[op] = on_host
    return jax.jit(named)


def _real_function(op: str, on_host: Callable, in_xla: Callable | None = None) -> Callable:
    function = jax.custom_jvp(_operation(op, on_host, in_xla))

    def slope(value: Array, args: Sequence[Array], i: int) -> Array:
        if i == len(args) - 1 and op in _SLOPES:
            return _SLOPES[op](value, *args)
        step = _STEP * jnp.maximum(abs(args[i]), 0.01)
        above, below = (function(*args[:i], args[i] + s, *args[i + 1 :]) for s in (step, -step))
        return (above - below) / (2 * step)

    @partial(function.defjvp, symbolic_zeros=True)
    def _(args: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        value = function(*args)
        moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not SymbolicZero]
        return value, reduce(jnp.add, (slope(value, args, i) * tangents[i] for i in moving))

    IN_JAX[op] = lambda *args: function(*_real(*args))
    return IN_JAX[op]


def _holomorphic(
    name: str, on_host: Callable, slope: Callable, in_xla: Callable | None = None
) -> Callable:
    """A complex function of (z, *constants), as an operation for each of its parts."""

    def operation(part: str) -> Callable:
        op = f"{name}_{part}_part"
        IN_JAX[op] = lambda x, y, *rest: getattr(whole(*_real(x, y, *rest)), part)
        return _operation(
            op,
            lambda x, y, *rest: getattr(on_host(x + 1j * y, *rest), part),
            in_xla and (lambda x, y: getattr(in_xla(lax.complex(x, y)), part)),
        )

    real, imag = operation("real"), operation("imag")
    whole = jax.custom_jvp(lambda *args: lax.complex(real(*args), imag(*args)))

    @whole.defjvp
    def _(args: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        value = whole(*args)
        return value, slope(value, lax.complex(*args[:2])) * lax.complex(*tangents[:2])

    return lambda z, *rest: whole(*_real(jnp.real(z), jnp.imag(z), *rest))


def _over(top: Array, x: Array, limit: float) -> Array:
    """top / x, with its limit at x = 0."""
    return jnp.where(x == 0, limit, top / jnp.where(x == 0, 1, x))


def _gamma_density(a: Array, x: Array) -> Array:
    return jnp.exp(jax.scipy.special.xlogy(a - 1, x) - x - lax.lgamma(a))


def _beta_density(a: Array, b: Array, x: Array) -> Array:
    logs = jax.scipy.special.xlogy(a - 1, x) + jax.scipy.special.xlog1py(b - 1, -x)
    return jnp.exp(logs - f.betaln(a, b))


# The slope by the last argument, from the value and the arguments. Any other slope, such as that
# by a Bessel function's order, has no closed form and is a central difference.
_SLOPES: dict[str, Callable] = {
    "j0": lambda _, x: -f.j1(x),
    "j1": lambda j1, x: f.j0(x) - _over(j1, x, 0.5),
    "y0": lambda _, x: -f.y1(x),
    "y1": lambda y1, x: f.y0(x) - y1 / x,
    "i0": lambda _, x: f.i1(x),
    "i1": lambda i1, x: f.i0(x) - _over(i1, x, 0.5),
    "k0": lambda _, x: -f.k1(x),
    "k1": lambda k1, x: -f.k0(x) - k1 / x,
    "k0e": lambda k0e, x: k0e - f.k1e(x),
    "k1e": lambda k1e, x: k1e - f.k0e(x) - k1e / x,
    "jv": lambda _, v, x: (f.jv(v - 1, x) - f.jv(v + 1, x)) / 2,
    "yv": lambda _, v, x: (f.yv(v - 1, x) - f.yv(v + 1, x)) / 2,
    "iv": lambda _, v, x: (f.iv(v - 1, x) + f.iv(v + 1, x)) / 2,
    "kv": lambda _, v, x: -(f.kv(v - 1, x) + f.kv(v + 1, x)) / 2,
    "ive": lambda ive, v, x: (f.ive(v - 1, x) + f.ive(v + 1, x)) / 2 - jnp.where(x < 0, -ive, ive),
    "kve": lambda kve, v, x: kve - (f.kve(v - 1, x) + f.kve(v + 1, x)) / 2,
    "spherical_jn": lambda _, n, x: _spherical_slope(f.spherical_jn, n, x, -1),
    "spherical_yn": lambda _, n, x: _spherical_slope(f.spherical_yn, n, x, -1),
    "spherical_in": lambda _, n, x: _spherical_slope(f.spherical_in, n, x, 1),
    "spherical_kn": lambda _, n, x: -_spherical_slope(f.spherical_kn, n, x, 1),
    "erfcx": lambda erfcx, x: 2 * (x * erfcx - 1 / _ROOT_PI),
    "erfi": lambda _, x: 2 / _ROOT_PI * jnp.exp(x * x),
    "erfcinv": lambda inverse, _: -_ROOT_PI / 2 * jnp.exp(inverse * inverse),
    "dawsn": lambda dawsn, x: 1 - 2 * x * dawsn,
    "log_ndtr": lambda _, x: _ROOT_2 / _ROOT_PI / f.erfcx(-x / _ROOT_2),
    "ndtri": lambda z, _: _ROOT_2 * _ROOT_PI * jnp.exp(z * z / 2),
    "gamma": lambda gamma, x: gamma * lax.digamma(x),
    "gammainc": lambda _, a, x: _gamma_density(a, x),
    "gammaincc": lambda _, a, x: -_gamma_density(a, x),
    "gammaincinv": lambda x, a, _: 1 / _gamma_density(a, x),
    "gammainccinv": lambda x, a, _: -1 / _gamma_density(a, x),
    "betainc": lambda _, a, b, x: _beta_density(a, b, x),
    "exp1": lambda _, x: -jnp.exp(-x) / x,
    "expi": lambda _, x: jnp.exp(x) / x,
    "expn": lambda _, n, x: jnp.where(n == 0, -jnp.exp(-x) * (1 + x) / x**2, -f.expn(n - 1, x)),
    "wrightomega": lambda omega, _: omega / (1 + omega),
    "spence": lambda _, x: _over(jnp.log(x), 1 - x, -1),
    "ellipk": lambda k, m: _over(f.ellipe(m) / (1 - m) - k, m, math.pi / 4) / 2,
    "ellipe": lambda e, m: _over(e - f.ellipk(m), m, -math.pi / 4) / 2,
    "hyp0f1": lambda _, b, x: f.hyp0f1(b + 1, x) / b,
    "hyp1f1": lambda _, a, b, x: a / b * f.hyp1f1(a + 1, b + 1, x),
    "hyperu": lambda _, a, b, x: -a * f.hyperu(a + 1, b + 1, x),
    "hyp2f1": lambda _, a, b, c, x: a * b / c * f.hyp2f1(a + 1, b + 1, c + 1, x),
    # Of functions with several outputs.
    "sici_0": lambda _, x: _over(jnp.sin(x), x, 1),
    "sici_1": lambda _, x: jnp.cos(x) / x,
    "shichi_0": lambda _, x: _over(jnp.sinh(x), x, 1),
    "shichi_1": lambda _, x: jnp.cosh(x) / x,
    "fresnel_0": lambda _, x: jnp.sin(math.pi / 2 * x * x),
    "fresnel_1": lambda _, x: jnp.cos(math.pi / 2 * x * x),
    "airy_0": lambda _, x: f.airy(x)[1],
    "airy_1": lambda _, x: x * f.airy(x)[0],
    "airy_2": lambda _, x: f.airy(x)[3],
    "airy_3": lambda _, x: x * f.airy(x)[2],
}
_SEVERAL_OUTPUTS = {"sici": 2, "shichi": 2, "fresnel": 2, "airy": 4}
_BY_DIFFERENCES = ("beta", "betaln", "binom", "exprel", "owens_t", "poch", "rgamma", "struve")


def _spherical_slope(function: Callable, n: Array, x: Array, sign: int) -> Array:
    below, above = function(jnp.maximum(n - 1, 0), x), function(n + 1, x)
    return (n * below + sign * (n + 1) * above) / (2 * n + 1)


def _twin(name: str) -> Callable:
    function = in_scipy(name)
    if name in _SEVERAL_OUTPUTS:
        parts = [
            _real_function(f"{name}_{i}", partial(lambda i, x: function(x)[i], i))
            for i in range(_SEVERAL_OUTPUTS[name])
        ]
        return lambda x: tuple(part(x) for part in parts)
    if name.startswith("spherical") or name == "expn":  # their orders are integers
        return _real_function(name, lambda n, x: function(np.asarray(n, np.int64), x))
    if name in ("erfcx", "dawsn"):  # JAX's are faithful, and spare a GPU the trip to the host
        return _real_function(name, function, lambda x: getattr(jax.scipy.special, name)(x))
    return _real_function(name, function)


_NAMES = [op for op in _SLOPES if op[:-2] not in _SEVERAL_OUTPUTS]
# Every function above, traceable, under the short name that the slopes call it by.
f: SimpleNamespace = SimpleNamespace(
    **{n: _twin(n) for n in (*_NAMES, *_SEVERAL_OUTPUTS, *_BY_DIFFERENCES)}
)

wofz = _holomorphic(
    "faddeeva",
    in_scipy("wofz"),
    lambda w, z: 2j / _ROOT_PI - 2 * z * w,
    lambda z: jax.scipy.special.wofz(z),
)
_lambertw = _holomorphic(
    "lambertw",
    lambda z, k: in_scipy("lambertw")(z, np.asarray(k, np.int64)),
    lambda w, z: _over(w / (1 + w), z, 1),
)


def _faddeeva_terms(x: Array, sigma: Array, gamma: Array) -> tuple[Array, Array, Array]:
    """A Voigt profile, and its slopes by x and gamma."""
    scale = 1 / (_ROOT_2 * sigma)
    z = lax.complex(*_real(x * scale, gamma * scale))
    w = wofz(z)
    product, height = z * w, scale / _ROOT_PI
    steepness = 2 * scale * height
    return height * w.real, -steepness * product.real, steepness * (product.imag - 1 / _ROOT_PI)


def _nonzero(sigma: Array, gamma: Array) -> Array:
    """For a sigma of zero, one so small that it changes no digit."""
    return jnp.where(sigma == 0, 1e-9 * gamma + 1e-100, sigma)


@jax.custom_jvp
def _voigt(x: Array, sigma: Array, gamma: Array) -> Array:
    return _faddeeva_terms(x, _nonzero(sigma, gamma), gamma)[0]


@_voigt.defjvp
def _voigt_jvp(args: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    (x, sigma, gamma), (dx, dsigma, dgamma) = args, tangents
    value, by_x, by_gamma = _faddeeva_terms(x, _nonzero(sigma, gamma), gamma)
    by_sigma = (value + x * by_x + gamma * by_gamma) * (-1 / sigma)  # as its area is fixed

    distance = x * x + gamma * gamma
    variance = jnp.where(sigma * gamma < 0, np.inf, sigma * sigma)  # opposite signs have no tail
    inverse = 1 / distance
    square = inverse * inverse * (1 / math.pi)
    far, far_by_sigma = distance > _FAR**2 * variance, distance > _FAR_BY_SIGMA**2 * variance
    by_x = jnp.where(far, -2 * gamma * x * square, by_x)
    by_gamma = jnp.where(far, (x * x - gamma * gamma) * square, by_gamma)
    curvature = (3 * (x * x) - gamma * gamma) * square * inverse
    by_sigma = jnp.where(far_by_sigma, 2 * sigma * gamma * curvature, by_sigma)
    return value, by_x * dx + by_sigma * dsigma + by_gamma * dgamma


# Jitted, so that a sum of peaks traces each once.
_of_any_sigma = jax.jit(_voigt)
_of_fixed_sigma = jax.jit(lambda *args: _faddeeva_terms(*args)[0])


def _signed_voigt(x: ArrayLike, sigma: ArrayLike, gamma: ArrayLike) -> Array:
    is_fixed = not isinstance(sigma, Tracer) and np.all(sigma)
    return (_of_fixed_sigma if is_fixed else _of_any_sigma)(*_real(x, sigma, gamma))


def voigt_profile(x: ArrayLike, sigma: ArrayLike, gamma: ArrayLike) -> Array:
    """A Gaussian convolved with a Lorentzian, of unit area. The widths' signs are ignored."""
    return _signed_voigt(
        x, *(jnp.abs(w) if isinstance(w, Array) else np.abs(w) for w in (sigma, gamma))
    )


def _primitive(function: Callable) -> Callable:
    return lambda *args: function(*_real(*args))


# By SciPy's name. These come before JAX's functions, some of which are wrong in places.
TWINS: dict[str, Callable] = {
    **vars(f),
    "jn": f.jv,
    "yn": f.yv,
    "kn": f.kv,
    "wofz": wofz,
    "voigt_profile": _signed_voigt,
    "lambertw": lambda z, k=0, tol=None: _lambertw(z, k),
    "ndtr": _primitive(lambda x: lax.erfc(x * -math.sqrt(0.5)) * 0.5),
    "factorial": _primitive(lambda n: jnp.where(n < 0, 0, f.gamma(n + 1))),
    "erf": _primitive(lax.erf),
    "erfc": _primitive(lax.erfc),
    "erfinv": _primitive(lax.erf_inv),
    "expit": _primitive(lax.logistic),
    "gammaln": _primitive(lax.lgamma),
    "digamma": _primitive(lax.digamma),
    "psi": _primitive(lax.digamma),
    "i0e": _primitive(lax.bessel_i0e),
    "i1e": _primitive(lax.bessel_i1e),
    "sinc": _primitive(lambda x: _over(jnp.sin(math.pi * x), math.pi * x, 1)),
}
# JAX's own calls and primitives that a graph can't hold, or only at great length.
STAND_INS = {f"jax.{name}": TWINS[name] for name in ("ndtr", "log_ndtr", "ndtri", "sinc")}
STAND_INS |= {"igamma": f.gammainc, "igammac": f.gammaincc}
STAND_INS |= {"regularized_incomplete_beta": f.betainc}
