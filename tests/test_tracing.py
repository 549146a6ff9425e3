"""From a traceable function to a curve: values against NumPy and SciPy, slopes by differences."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from jaxfit.errors import ModelError
from jaxfit.runtime.compile import tracing
from jaxfit.tracing.forms import ONE_OUTPUT, SINGLE, Outputs
from jaxfit.tracing.graph import Graph
from jaxfit.tracing.jaxprs import Signature
from jaxfit.tracing.nodes import sort_nodes
from jaxfit.tracing.program import Program
from jaxfit.tracing.special import TWINS
from jaxfit.tracing.trace import trace

X = np.linspace(0.3, 6, 24)
COMPLEX = Outputs((), True)
JAX = SimpleNamespace(**vars(jnp) | TWINS)
NUMPY = SimpleNamespace(**vars(special) | {name: getattr(np, name) for name in dir(np)})
NUMPY.i0 = special.i0


def traced(model, theta, x=X, outputs=ONE_OUTPUT):
    """`model` takes a namespace, x and scalar parameters."""
    rows = outputs.repeated(x[None])
    return trace(lambda *a: model(JAX, *a), SINGLE, [()] * len(theta), rows, outputs)


def reference(model, theta, x=X, outputs=ONE_OUTPUT):
    """The values, and fourth-order differences by each parameter."""

    def at(theta):
        with np.errstate(all="ignore"):
            return outputs.flattened(np.asarray(model(NUMPY, x, *theta)))

    theta = np.array(theta, float)
    steps = np.diag(1e-4 * np.where(theta == 0, 1, theta))
    near = [8 * (at(theta + h) - at(theta - h)) for h in steps]
    far = [at(theta + 2 * h) - at(theta - 2 * h) for h in steps]
    return at(theta), (np.array(near) - far) / (12 * steps.sum(1, keepdims=True))


def in_a_kernel(curve, x, theta):
    def kernel(consts, x, theta):
        values, columns = curve.in_kernel(consts).linearised(theta, theta - 1, theta + 1)(x)
        return values[:, 0], jnp.stack(jnp.broadcast_arrays(values, *columns)[1:])[..., 0]

    with tracing():
        return jax.device_get(jax.jit(kernel)(curve.consts, x[..., None], theta[:, None]))


def check(model, theta, x=X, outputs=ONE_OUTPUT, kind=Graph, curve=None, kernel=False, rtol=1e-7):
    curve = curve or traced(model, theta, x, outputs)
    assert type(curve) is kind
    values, columns = reference(model, theta, x, outputs)
    rows, theta = outputs.repeated(x[None]), np.array(theta, float)
    results = [(curve.values(rows, theta), curve.gradients(rows, theta)[0])]
    results += [((both := curve.linearised(rows, theta))[0], both[1:])]
    results += [in_a_kernel(curve, rows, theta)] if kernel else []
    size = abs(values).max()
    for got, derivatives in results:
        assert_allclose(got, values, rtol=1e-11, atol=1e-13 * size, equal_nan=False)
        for j, wanted in enumerate(columns):
            noise = 1e-10 * size / (abs(theta[j]) or 1) + rtol * abs(wanted).max()
            assert_allclose(derivatives[j], wanted, rtol=rtol, atol=noise, equal_nan=False)
    return curve


UNARY = "sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh exp exp2 expm1 log log2"
UNARY += " log10 log1p sqrt cbrt square abs reciprocal sinc erf erfc erfinv expit gammaln digamma"


@pytest.mark.parametrize("name", [*UNARY.split(), "i0e", "i1e"])
def test_elementary_functions(name):
    check(lambda m, x, a, b: a * getattr(m, name)(b * x), [2, 0.15])


@pytest.mark.parametrize(
    "model",
    [
        lambda m, x, a, b: m.arctan2(a, b - x) + m.hypot(a, b * x) + m.logaddexp(a, b * x),
        lambda m, x, a, b: m.maximum(a, b * x) + m.minimum(2.0, a * x) + m.clip(x * b, 1, a),
        lambda m, x, a, b: (x + b) % a + m.floor(x / a) * b + m.sign(x - a) + abs(x - a),
        lambda m, x, a, b: a * m.round(x * 2) + b * (x > 2) + m.heaviside(x - a, 0.5),
        lambda m, x, a, b: a**x + x**b + (a * x) ** -b + 10 ** (b * x) + (x + a) ** -3,
        lambda m, x, a, b: m.exp(-x[:, None] * m.array([a, b])) @ m.array([b, 2.0]),
        lambda m, x, a, b: m.prod(m.stack([x + a, x - b, x]), 0) + m.stack([a * x, x]).max(0),
        lambda m, x, a, b: m.select([x < a, x < 4], [b * x, m.sqrt(x - a)], b),
        lambda m, x, a, b: m.piecewise(x, [x < a], [lambda u: b * u, lambda u: m.log(u - a)]),
        lambda m, x, a, b: m.cumsum(m.tile(m.stack([a * x, b + x]), (2, 1)), 0)[np.r_[2, 3]].sum(0),
        lambda m, x, a, b: m.trapezoid(m.exp(-a * x[:, None] * X[:9] ** b), X[:9], axis=1),
        lambda m, x, a, b: m.array([[a, b], [2.0, a * b]]).ravel(order="F")[1] * x + b,
    ],
)
def test_arrays_and_kinks_become_graphs(model):
    check(model, [1.7, 0.6])


def test_slopes_by_x():
    curve = traced(lambda m, x, a, b: a * m.sin(b * x) + m.sqrt(x), [2, 3])
    x = np.r_[0, X]
    slopes = curve.gradients(x[None], np.array([2.0, 3]))[1][0]
    assert_allclose(slopes[1:], 6 * np.cos(3 * X) + 0.5 / np.sqrt(X))
    assert np.isfinite(slopes[0])


def test_a_custom_rule_is_followed():
    @jax.custom_jvp
    def cube_root(u):
        return jax.lax.stop_gradient(jnp.cbrt(u))

    cube_root.defjvps(lambda du, root, u: du / (3 * root**2))
    check(lambda m, x, a, b: a * (cube_root if m is JAX else np.cbrt)(b * x), [2, 3])


ZERO = np.r_[0, X]
LIMITS = {
    "rising hill": (lambda m, x, a, e, n: a / (1 + (e / x) ** n), [5, 2, 1.3]),
    "falling hill": (lambda m, x, a, e, n: a / (1 + (e / x) ** n), [5, 2, -1.3]),
    "shallow hill": (lambda m, x, a, e, n: a / (1 + (x / e) ** n), [5, 2, 0.6]),
    "inverse hill": (lambda m, x, a, e, n: a / (1 + (x / e) ** n), [5, 2, -0.6]),
    "hill ratio": (lambda m, x, a, e, n: a * x**n / (e**n + x**n), [5, 2, 0.7]),
    "power": (lambda m, x, a, b: a * x**b + b, [2, 0.4]),
    "power log": (lambda m, x, a, b: a * m.where(x > 0, x**b * m.log(x), 0) + b, [2, 0.4]),
    "arrhenius": (lambda m, x, a, b: a * m.exp(-b / x), [2, 3]),
    "root": (lambda m, x, a, b: a * m.sqrt(b * x) + m.cbrt(a * x), [2, 3]),
    "log-logistic": (lambda m, x, e, n: 1 / (1 + m.exp(n * (m.log(x) - m.log(e)))), [2, -1.5]),
    "log dose": (lambda m, x, e, n: 1 / (1 + 10 ** (n * (e - m.log10(x)))), [0.3, 1.5]),
    "weibull": (lambda m, x, s, k: 1 - m.exp(-((x / s) ** k)), [2, 0.5]),
    "lognormal": (lambda m, x, a, s: m.erfc(-m.log(x / a) / s) + m.tanh(s / x), [2, 0.5]),
    "overflow": (lambda m, x, k, c: 1 / (1 + m.exp(-k * (x - c))), [400, 3.02]),
    "overflowing square": (lambda m, x, k, c: m.exp(k * x) / (c + m.exp(k * x)), [100, 1e14]),
    "threshold": (lambda m, x, c, b: m.maximum(x - c, 0) ** b, [2.1, 0.5]),
    "branch": (lambda m, x, c, b: m.where(x > c, m.sqrt(x - c) * b, m.log(c - x)), [2.1, 3]),
    "damping": (
        lambda m, x, z: m.where(z < 1, m.cos(m.sqrt(1 - z) * x), m.cosh(m.sqrt(z - 1) * x)),
        [0.4],
    ),
    "gamma": (lambda m, x, a, k: m.gammainc(a, k * x), [0.6, 2]),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_derivative_survives_where_the_value_does(name):
    check(*LIMITS[name], ZERO, kernel=True, rtol=1e-5)


@pytest.mark.parametrize("name", ["falling hill", "overflow"])
def test_and_so_in_a_program(name):
    model, theta = LIMITS[name]
    with tracing():
        signature = Signature(1, ((),) * len(theta))
        program = Program(lambda x, *a: model(JAX, x[0], *a), signature, None)
    check(model, theta, ZERO, kind=Program, curve=program, rtol=1e-4)


def random_model(random, depth):
    """An expression in x and three parameters, as text."""
    if depth == 0:
        return random.choice(["x", "x", "a", "b", "c", "(a * x)", "(b / x)", "(x - c)", "2.0"])
    forms = ["{} + {}", "{} - {}", "{} * {}", "{} / {}", "abs({}) ** {}", "m.exp(-{})", "{} ** 2"]
    forms += ["m.log({})", "m.sqrt({})", "m.tanh({})", "m.arctan({})", "m.erf({})", "m.expit({})"]
    forms += ["m.maximum({}, {})", "m.where(x > 1, {}, {})", "m.where(a > b, {}, {})"]
    parts = (random_model(random, random.integers(depth)) for _ in range(2))
    return f"({random.choice(forms).format(*parts)})"


def test_random_models_have_their_derivatives_wherever_they_have_values(seeds=range(60)):
    x, theta, compared = ZERO[::4], np.array([1.3, 0.7, 1.9]), 0
    for seed in seeds:
        text = random_model(np.random.default_rng(seed), 5).replace("2.0", "(2 + 0 * a)")
        model = eval(f"lambda m, x, a, b, c: {text} + 0 * x")
        with np.errstate(all="ignore"):
            values, columns = reference(model, theta, x)
            got = traced(model, theta, x).linearised(x[None], theta)
            rows = np.isfinite(columns).all(0) & (abs(columns) < 1e4).all(0) & (abs(values) < 1e4)
        assert_allclose(got[0, rows], values[rows], 1e-9, 1e-12, err_msg=text)
        assert_allclose(got[1:, rows], columns[:, rows], 1e-4, 1e-6, err_msg=text)
        compared += rows[0]
    assert compared > len(seeds) / 3


def test_a_cusp_on_one_row_is_finite_but_a_vertical_start_is_not():
    cusp = traced(lambda m, x, c, b: abs(x - c) ** b + m.sqrt(m.maximum(x - c, 0)), [0, 0.5])
    assert np.isfinite(cusp.gradients(ZERO[None], np.array([0, 0.5]))[0]).all()
    root = traced(lambda m, x, d: m.sqrt(d * x), [0])
    assert (root.gradients(X[None], np.zeros(1))[0] == np.inf).all()


def test_a_peak_has_a_lean_graph():
    curve = traced(lambda m, x, a, c, s, b: a * m.exp(-((x - c) ** 2) / (2 * s**2)) + b, [1] * 4)
    each_row = [node.op for node in sort_nodes([curve.value, *curve.columns]) if node.on_x]
    assert len(each_row) <= 13 and each_row.count("exp") == 1
    assert not {"div", "select_n"} & set(each_row)
    assert curve.linear == (True, False, False, True)


def test_lanes_broadcast_however_many():
    curve, random = traced(lambda m, x, a, b: a * m.sin(b * x), [1, 1]), np.random.default_rng(0)
    for of_x, of_theta in [((), (3,)), ((3, 1), (3, 4)), ((1,), (900,)), ((70, 1), (1, 9))]:
        x, theta = random.random((*of_x, 1, 50)), random.random((*of_theta, 2))
        a, b = theta[..., :1], theta[..., 1:]
        assert_allclose(curve.values(x, theta), a * np.sin(b * x[..., 0, :]))
        assert_allclose(curve.gradients(x, theta)[1][..., 0, :], a * b * np.cos(b * x[..., 0, :]))
    long = random.random((1, 50_001))
    assert_allclose(curve.values(long, np.ones(2)), np.sin(long[0]))


ONE = "j0 j1 y0 y1 i0 i1 k0 k1 k0e k1e erfcx erfi dawsn ndtr log_ndtr gamma rgamma exp1 expi"
ONE += " wrightomega spence exprel factorial"
TWO = "jv yv iv kv ive kve gammainc gammaincc beta betaln binom poch struve owens_t hyp0f1"
SPECIAL = {
    **{n: lambda m, x, a, b, n=n: a * getattr(m, n)(b * x) for n in ONE.split()},
    **{n: lambda m, x, a, b, n=n: getattr(m, n)(a, b * x) for n in TWO.split()},
    **{
        n: lambda m, x, a, b, n=n: a * getattr(m, n)(b * x / 9)
        for n in ("ndtri", "erfcinv", "ellipk", "ellipe")
    },
    **{
        n: lambda m, x, a, b, n=n: getattr(m, n)(0, a * x) + getattr(m, n)(2, b * x)
        for n in ("jn", "yn", "kn", "expn", *(f"spherical_{c}n" for c in "jyik"))
    },
    **{
        n: lambda m, x, a, b, n=n: sum(a**i * part for i, part in enumerate(getattr(m, n)(b * x)))
        for n in ("sici", "shichi", "fresnel", "airy")
    },
    "inverses": lambda m, x, a, b: m.gammaincinv(a, b * x / 9) - m.gammainccinv(a, b * x / 9),
    "betainc": lambda m, x, a, b: m.betainc(a, b, b * x / 9),
    "hyp2f1": lambda m, x, a, b: m.hyp2f1(0.5, a, 1.5, -40 * b * x),
    "hyp1f1": lambda m, x, a, b: m.hyp1f1(a, 2.5, -40 * b * x),
    "hyperu": lambda m, x, a, b: a * m.hyperu(0.5, 1, b * x),
    "lambertw": lambda m, x, a, b: m.lambertw(b * x - a).real + m.lambertw(-x * b / 30, -1).real,
    "wofz": lambda m, x, a, b: m.wofz(x - a + 1j * b).real + m.wofz(a - 0.3j * x).imag,
    "negative": lambda m, x, a, b: m.j1(-a * x) + m.ive(1, -b * x) + m.log_ndtr(-9 * a * x),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_are_scipys(name):
    check(SPECIAL[name], [1.7, 1.3], kernel=name in ("jv", "lambertw", "wofz", "erfcx", "dawsn"))


def test_jaxs_own_special_functions_become_graphs_but_not_their_namesakes():
    @jax.jit
    def sinc(u):
        return jnp.sin(u) / u

    def model(m, x, a, b):
        if m is NUMPY:
            return m.ndtr(a - x) + m.gammainc(a, b * x) + np.sin(b * x) / (b * x)
        return jax.scipy.stats.norm.cdf(a - x) + jax.lax.igamma(a, b * x) + sinc(b * x)

    check(model, [1.7, 1.3])


def test_special_functions_at_zero():
    def model(m, x, a):
        return m.j1(a * x) + m.sici(a * x)[0] + m.lambertw(a * x).real + m.spherical_jn(1, a * x)

    curve = check(model, [1.3], ZERO)
    slope = curve.gradients(ZERO[None], np.array([1.3]))[1][0, 0]
    assert slope == pytest.approx(1.3 * (1 / 2 + 1 + 1 + 1 / 3))


@pytest.mark.parametrize(
    "widths", [(0.4, 0.2), (0.02, 1), (0.005, 1), (0.5, 0), (-1, 0.3), (1, -1)]
)
def test_voigt_profile_of_any_widths(widths):
    check(
        lambda m, x, c, s, g: m.voigt_profile(x - c, s, g),
        [3, *widths],
        rtol=1e-4 if 0 < widths[0] < 0.01 else 1e-6,
    )


@pytest.mark.parametrize("sigma", [0, 1e-7])
def test_voigt_profile_becomes_a_lorentzian(sigma):
    curve = traced(lambda m, x, s, g: m.voigt_profile(x, s, g), [1, 1])
    theta = np.array([sigma, 1.0])
    by_sigma, by_gamma = curve.gradients(X[None], theta)[0]
    assert_allclose(curve.values(X[None], theta), 1 / (np.pi * (1 + X**2)))
    assert_allclose(by_gamma, (X**2 - 1) / (np.pi * (1 + X**2) ** 2))
    assert_allclose(by_sigma, sigma * (6 * X**2 - 2) / (np.pi * (1 + X**2) ** 3), rtol=1e-9)


CIRCUITS = [
    lambda m, w, r, c, a: r / (1 + 1j * w * r * c) + a + 1 / (1j * w * c),
    lambda m, w, r, c, a: 1 / (1 / r + c * (1j * w) ** a) + (-1j * w * c) ** -a,
    lambda m, w, r, c, a: r * m.tanh(m.sqrt(1j * w * c * 1e6)) / m.sqrt(1j * w * a),
    lambda m, w, r, c, a: r / (1 + (1j * w * c) ** a) ** 0.6 + (c + 1j * w) ** (a + 1j),
    lambda m, w, r, c, a: m.sqrt(r - w - 1j * c) + m.log(a - w + 1j) + m.exp((1j * r - c) * w),
    lambda m, w, r, c, a: m.sinh(r + 1j * w) / m.cosh(c * w - 1j) + m.expm1(a * w * (1j - 1)),
    lambda m, w, r, c, a: m.sin(r + 1j * w) + m.cos(c + 1j * w) * m.tan(a * w + 1j),
    lambda m, w, r, c, a: abs(r + 1j * w) + 1j * m.angle(c - 1j * w) + m.conj(a + 1j * w) ** -3,
    lambda m, w, r, c, a: m.where(w > 2, m.wofz(r * w + 1j * c), a * w),
    lambda m, w, r, c, a: (r / (1 + 1j * w[:, None] * m.array([c, a]))).sum(1),
]


@pytest.mark.parametrize("model", CIRCUITS)
def test_complex_models_become_one_graph(model):
    check(model, [2.1, 0.4, 0.8], outputs=COMPLEX)


def test_a_constant_phase_needs_no_angle_on_each_row():
    curve = traced(lambda m, w, r, q, a: r + q / (1j * w) ** a, [1] * 3, outputs=COMPLEX)
    assert not {"sin", "cos", "atan2"} & {node.op for node in curve.nodes if node.on_x}
    assert curve.linear == (True, True, False)


def test_several_outputs_become_one_graph():
    def model(m, t, a, k, b):
        return m.stack([a * m.exp(-k * t), a * (1 - m.exp(-k * t)), b + 0 * t], 1)

    curve = check(model, [2, 0.5, 1], outputs=Outputs((3,)), kernel=True)
    assert curve.linear == (True, False, True)
    pair = Outputs((2,), True)
    check(lambda m, t, a, k: m.stack([a + 1j * t, 1 / (k + 1j * t)], 1), [2, 0.5], outputs=pair)


def test_an_output_that_is_nan_spoils_no_other():
    outputs, theta = Outputs((2,)), np.array([2.0, -1])
    x = np.zeros(1)
    curve = traced(lambda m, x, a, b: m.array([a * b, a * m.sqrt(b)]), theta, x, outputs)
    rows = outputs.repeated(x[None])
    assert_allclose(curve.values(rows, theta), [-2, np.nan])
    assert_allclose(curve.gradients(rows, theta)[0][:, 0], [-1, 2])


def stepped(m, x, a, k):
    if m is NUMPY:
        return a * (1 - k) ** np.arange(1, len(x) + 1) + x
    return jax.lax.scan(lambda y, _: (y * (1 - k),) * 2, a, x)[1] + x


def test_a_program_takes_lanes_and_other_rows():
    curve = check(stepped, [2, 0.1], kind=Program)
    theta = np.random.default_rng(0).random((3, 7, 2))
    x = X[None, None, :9] + np.arange(7)[:, None, None]
    wanted = [[stepped(NUMPY, x[j, 0], *each[j]) for j in range(7)] for each in theta]
    assert_allclose(curve.values(x, theta), wanted)


def test_programs_share_a_key_only_if_they_compute_the_same():
    def key(scale, offsets):
        return traced(lambda m, x, a, k: stepped(m, x + offsets, a * scale, k), [1, 1]).key

    assert key(2.0, X) == key(2.0, X + 1) != key(3.0, X)


@pytest.mark.parametrize(
    ("model", "outputs", "message"),
    [
        (lambda m, x, a: None, ONE_OUTPUT, "returned None"),
        (lambda m, x, a: a * x[1:], ONE_OUTPUT, r"shape \(23,\)"),
        (lambda m, x, a: 1j * a * x, ONE_OUTPUT, "complex values"),
        (lambda m, x, a: m.stack([a * x, x]), Outputs((2,)), r"\(2, 24\), but y has .*\(24, 2\)"),
    ],
)
def test_a_wrong_result_is_named(model, outputs, message):
    with pytest.raises(ModelError, match=message):
        traced(model, [1], outputs=outputs)
