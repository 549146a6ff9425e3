import functools
import json
import math
import pickle
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.interpolate
import scipy.special
import scipy.stats
from helpers import DECAY, assert_matches, decay, noisy, scipy_fit, values
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import exp
from pytest import approx

import jaxfit as jf
from jaxfit.models.formula import Formula
from jaxfit.tracing.forms import SINGLE, Form, Region
from jaxfit.tracing.graph import Graph

X, Y = noisy(decay, [3, 0.5, 1])
EXPECTED = scipy_fit(decay, X, Y, [3, 0.5, 1])


@dataclass(frozen=True)
class Decay:
    base: float = math.e

    def __call__(self, x, a, k, c):
        return a * self.fall(k * x) + c

    def fall(self, u):
        return np.power(self.base, -u)


def filled(x, a, k, c):
    y = np.zeros(len(x))
    y += a * np.exp(-k * np.asarray(x, dtype=np.float64))
    return y + c * np.ones_like(x)


def branching(x, a, k, c):
    return decay(x, a, k, c) if k > 0 else np.full_like(x, c)


def masked(x, a, k, c):
    y = np.empty_like(x)
    y[x < 5], y[x >= 5] = decay(x[x < 5], a, k, c), decay(x[x >= 5], a, k, c)
    return y


TRACED = {
    "numpy": decay,
    "imported name": lambda x, a, k, c: a * exp(-k * x) + c,
    "jax": lambda x, a, k, c: a * jnp.exp(-k * x) + c,
    "jitted": jax.jit(lambda x, a, k, c: a * jnp.exp(-k * x) + c),
    "special": lambda x, a, k, c: a * (1 / scipy.special.expit(k * x) - 1) + c,
    "object": Decay(),
    "method": Decay().__call__,
    "partial": functools.partial(lambda x, a, k, c, base: a * base ** (-k * x) + c, base=math.e),
    "keyword only": lambda x, a, *, k, c, kind="plain": decay(x, a, k, c),
    "math": lambda x, a, k, c: a * math.exp(-k * x) + c,
    "a model inside": lambda x, a, k, c: jf.models.exponential(x, a, -k) + c,
    "filled": filled,
    "column": lambda x, a, k, c: decay(x, a, k, c)[:, None],
    "rows that mix": lambda x, a, k, c: a * np.exp(-k * np.cumsum(np.diff(x, prepend=0))) + c,
    "formula": DECAY,
    "caret": "a*2.718281828459045^(-k*x) + c",
    "built-in": "exponential_decay",
}
UNTRACED = {
    "branch": branching,
    "masks": masked,
    "vectorized": np.vectorize(lambda x, a, k, c: a * math.exp(-k * x) + c),
    "scalar": lambda x, a, k, c: a * math.exp(-k * float(x)) + c,
    "stats": lambda x, a, k, c: a * scipy.stats.weibull_min.sf(x, 1, scale=1 / k) + c,
}


@pytest.mark.parametrize("style", [*TRACED, *UNTRACED])
def test_styles_give_the_same_fit_with_no_start(style):
    result = jf.fit((TRACED | UNTRACED)[style], X, Y)
    assert_matches(result, EXPECTED)
    assert result.flags == ({"numerical_derivatives"} if style in UNTRACED else set())
    grid = np.array([0, 1.5, 20])
    assert result.predict(grid) == approx(decay(grid, *EXPECTED[0]), rel=1e-5)
    assert np.isfinite(result.band(grid)).all()


def test_variadic_and_array_parameters():
    assert_matches(jf.fit(lambda x, *p: decay(x, *p), X, Y, p0=[1, 1, 1]), EXPECTED)
    packed = jf.fit(lambda x, p: decay(x, *p), X, Y, p0=[1, 1, 1])
    assert packed.params["p"] == approx(EXPECTED[0], rel=1e-5)
    polynomial = jf.fit(lambda x, c: np.polyval(c, x), X, Y, p0={"c": np.zeros(3)})
    assert polynomial.solver == "lstsq" and polynomial.params["c"] == approx(np.polyfit(X, Y, 2))
    with pytest.raises(jf.ModelError, match="Give p0"):
        jf.fit(lambda x, *p: decay(x, *p), X, Y)


def test_forms_of_several_predictors():
    u, v = np.random.default_rng(0).uniform(1, 2, (2, 5, 6))
    y = 2 * u**1.5 + 3 * v
    for model, x in [
        (lambda x, a, b, c: a * x[0] ** b + c * x[1], (u, v)),
        (lambda x, a, b, c: a * x[0] ** b + c * x[1], np.array([u, v])),
        (lambda x, a, b, c: a * x[:, 0] ** b + c * x[:, 1], np.c_[u.ravel(), v.ravel()]),
        (lambda x, a, b, c: a * x["u"] ** b + c * x["v"], {"u": u, "v": v}),
        ("a*u**b + c*v", {"v": v, "u": u}),
        ("a*x1**b + c*x2", [u, v]),
    ]:
        result = jf.fit(model, x, y)
        assert values(result.params) == approx([2, 1.5, 3])
        assert result.predict(x).ravel() == approx(y.ravel())


@pytest.mark.parametrize(
    ("formula", "curved"),
    [("a*b*x + c", "b"), ("abs(a)*x + b", "a"), ("a*x**b", "b"), ("a*(x > b) + c", "b")],
)
def test_lstsq_names_the_nonlinear_parameter(formula, curved):
    with pytest.raises(jf.ModelError, match=rf"nonlinear in {curved}\."):
        jf.fit(formula, X, Y, solver="lstsq")


def test_a_fixed_parameter_can_make_a_model_linear():
    result = jf.fit(DECAY, X, Y, fixed={"k": 0.5})
    (a, c), *_ = np.linalg.lstsq(np.c_[np.exp(-0.5 * X), np.ones(len(X))], Y)
    assert result.solver == "lstsq" and result.params == approx({"a": a, "k": 0.5, "c": c})
    assert result.stderr["k"] == 0 and result.dof == len(X) - 2


@pytest.mark.parametrize(
    ("model", "truth"),
    [
        ("a/(1 + (x/c)**n)", [3, 2, 0.6]),
        ("a/(1 + (c/x)**n)", [3, 2, 0.6]),
        ("a*exp(-(x/t)**b)", [3, 2, 0.5]),
        ("sqrt(d*x) + c", [2, 1]),
        ("a*exp(b*log(x))", [2, 0.5]),
        ("a/(1 + exp(-k*(x - m)))", [2, 150, 5.003]),
    ],
)
def test_derivatives_survive_where_the_value_is_finite(model, truth):
    x = np.union1d(X, np.linspace(4.97, 5.03, 9))
    y = jf.Model(model)(x, *truth)
    result = jf.fit(model, x, y, p0=[1.001 * t for t in truth], search=False)
    assert result.success and values(result.params) == approx(truth)
    batch = jf.fit_batch(model, x, np.tile(y, (40, 1)), p0=[1.001 * t for t in truth], search=False)
    assert batch.success.all()


def test_a_program_survives_a_zero_dose():
    def hill(x, a, c, n):
        return a / (1 + (jnp.sort(x) / c) ** n)

    result = jf.fit(hill, X, 3 / (1 + (X / 2) ** 0.6), p0=[2, 1, 0.9])
    assert values(result.params) == approx([3, 2, 0.6])


TRUTHS = {
    "broken_power_law": [2, 4, 1.5, -0.7],
    "double_exponential": [2, 0.3, 3, 2.5, 1],
    "hill": [1, 4, 3, 2],
    "arrhenius": [5, 30],
    "voigt": [4, 5, 0.6, 0.4],
    "pseudo_voigt": [2, 0.3, 4, 1.5],
    "fano": [2, 1.5, 4, 0.7],
    "emg": [4, 3, 0.5, 1.2],
    "gaussian": [2, 4, 0.7],
    "lorentzian": [2, 4, 0.7],
    "logistic": [2, 1.5, 4],
    "gompertz": [2, 1.5, 4],
    "sine": [2, 0.7, 1, 3],
    "damped_sine": [2, 0.2, 0.7, -1, 3],
    "stretched_exponential": [2, 3, 0.6],
    "weibull": [2, 3, 1.6],
}


@pytest.mark.parametrize("name", sorted(jf.models.BUILT_IN.keys() - {"gaussian_2d"}))
def test_built_ins_recover_their_parameters_in_the_usual_signs(name):
    model = getattr(jf.models, name)
    truth = TRUTHS.get(name, [2, 0.4, 1, 3][: len(model.param_names)])
    x = np.linspace(0.2, 10, 80)
    result = jf.fit(name, x, model(x, *truth) + 1e-4 * np.random.default_rng(0).normal(size=80))
    assert not result.flags and model.doc and result.equation.startswith("y = ")
    assert values(result.params) == approx(truth, rel=0.01)


def test_voigt_matches_scipy_and_a_spot_is_found():
    assert jf.models.voigt(X, 1, 5, 0.6, 0.4) == approx(
        scipy.special.voigt_profile(X - 5, 0.6, 0.4)
    )
    u, v = np.indices((9, 11))
    image = 5 * np.exp(-((u - 2.5) ** 2 + (v - 7.2) ** 2) / 4.5) + 1
    assert values(jf.fit("gaussian_2d", (u, v), image).params) == approx([5, 2.5, 7.2, 1.5, 1])


def test_models_add_and_multiply():
    model = jf.models.gaussian + jf.models.gaussian + jf.models.linear
    assert model.param_names == ("a_1", "mu_1", "sigma_1", "a_2", "mu_2", "sigma_2", "a_3", "b_3")
    truth, x = [2, 3, 0.5, 1, 6, 0.8, 0.1, 1], np.linspace(0, 10, 100)
    assert values(jf.fit(model, x, model(x, *truth)).params) == approx(truth)
    product = jf.Model(decay) * jf.Model("sin(w*x)")
    assert product(x, a=1, k=2, c=3, w=4) == approx(decay(x, 1, 2, 3) * np.sin(4 * x))
    assert pickle.loads(pickle.dumps(product)).param_names == ("a", "k", "c", "w")


def test_emg_is_scipys_on_either_side_and_never_overflows():
    x = np.linspace(-40, 40, 81)
    for sigma, tau in [(1, 2), (0.01, 30), (2, 0.02)]:
        expected = scipy.stats.exponnorm.pdf(x, tau / sigma, 1, sigma)
        assert jf.models.emg(x, 1, 1, sigma, tau) == approx(expected, rel=1e-9)
        assert jf.models.emg(2 - x, 1, 1, sigma, -tau) == approx(expected, rel=1e-9)
    assert jf.models.emg(x, 1, 0, 1, 1e-12) == approx(scipy.stats.norm.pdf(x))


@pytest.mark.parametrize("name", [n for n, m in jf.models.BUILT_IN.items() if m.part.peak])
def test_the_closed_forms_of_peaks(name):
    model, truth = jf.models.BUILT_IN[name], TRUTHS[name]
    x = np.linspace(-5, 15, 200_001)
    y = model(x, *truth)
    measured = {"center": x[y.argmax()], "height": y.max(), "fwhm": np.ptp(x[y > y.max() / 2])}
    if "area" in model.part.peak:
        measured["area"] = scipy.integrate.quad(model, -np.inf, np.inf, tuple(truth))[0]
    for measure, formula in model.part.peak.items():
        value = Formula(formula)(dict(zip(model.param_names, truth, strict=True)))
        assert value == approx(measured[measure], rel=2e-4)


@pytest.mark.parametrize("knots", [[0, 10], [1, 4, 9], [0, 1, 5, 10], np.linspace(1, 9, 20)])
def test_a_spline_is_scipys_and_linear(knots):
    model = jf.models.spline(knots)
    reference = scipy.interpolate.make_interp_spline(knots, np.sin(knots), min(3, len(knots) - 1))
    assert model(X, *reference.c) == approx(reference(X))
    curve = traced(model).curve
    assert isinstance(curve, Graph) and all(curve.linear)
    assert curve.values(X[None], reference.c) == approx(reference(X))


@pytest.mark.parametrize("knots", [5, [1], [0, 1, 1, 2], [0, np.nan], "abc", np.arange(1000)])
def test_bad_knots_are_refused(knots):
    with pytest.raises(jf.ModelError, match="knots"):
        jf.models.spline(knots)


def traced(model, form=SINGLE, x=X[None], tied=None):
    parameters = model.parameters(form, None, tied=tied)
    sides = (np.full(parameters.size, side) for side in (np.nan, -np.inf, np.inf))
    return model.trace(form, parameters, x, Region(*sides))


def test_a_sum_keeps_its_parts_under_ties():
    peak = jf.models.gaussian
    model = peak.named("main") + peak + peak + jf.Model(decay) * jf.Model("g")
    assert model.param_names[:5] == ("a_main", "mu_main", "sigma_main", "a_1", "mu_1")
    found = traced(model, tied={"mu_1": "mu_main + 1"})
    theta = np.linspace(1, 2, found.parameters.size)
    named = found.parameters.named(found.parameters.expand(theta))
    parts = found.components(X[None], theta)
    assert list(parts) == ["main", "gaussian_1", "gaussian_2", "decay * g"]
    assert parts["gaussian_1"].peak["center"] == "mu_1" and parts["decay * g"].peak is None
    expected = peak(X, named["a_1"], named["mu_main"] + 1, named["sigma_1"])
    assert parts["gaussian_1"].curve.values(X[None], theta) == approx(expected)
    assert sum(part.curve.values(X[None], theta) for part in parts.values()) == approx(
        model(X, **named)
    )
    with pytest.raises(jf.ModelError, match="Two parts are named 'main'"):
        model + peak.named("main")


def test_a_sum_keeps_its_predictors():
    spots = jf.models.gaussian_2d + jf.models.gaussian_2d
    assert spots.param_names[:6] == ("a_1", "mu1_1", "mu2_1", "sigma_1", "c_1", "a_2")
    assert spots((X, -X), 1, 2, 3, 4, 0, 0, 1, 1, 1, 5) == approx(
        np.exp(-((X - 2) ** 2 + (X + 3) ** 2) / 32) + 5
    )
    model = jf.Model("a*t") + jf.Model("a*exp(-t) + b*u")
    found = traced(model, Form("named", ("u", "t")), np.array([X, X**2]))
    assert found.model.equation == "a_1*t + a_2*exp(-t) + b_2*u"
    assert found.curve.values(np.array([X, -X]), np.ones(3)) == approx(np.exp(X))
    with pytest.raises(jf.ModelError, match="must use its predictors"):
        traced(jf.models.gaussian + model, Form("named", ("u", "t")), np.array([X, X]))


def test_a_document_keeps_the_parts():
    model = jf.models.voigt.named("main") + jf.models.spline([0, 4, 9]) * jf.Model("exp(-k*x)")
    loaded = jf.Model.from_document(json.loads(json.dumps(model.to_document())))
    assert loaded.part == model.part and loaded(X, *range(1, 9)) == approx(model(X, *range(1, 9)))
    assert (model + decay).to_document() is None
    for damaged in ({}, {"name": "a", "sum": [3]}, {"name": "a", "formula": "open(x)"}):
        with pytest.raises(jf.ModelError):
            jf.Model.from_document(damaged)


def test_calls_keep_shapes_and_complex_values():
    grid = X.reshape(5, 8)
    impedance = 2 / (1 + 3j * grid)
    assert jf.Model("r/(1 + 1j*x*t)")(grid, 2, t=3) == approx(impedance)
    assert jf.Model("real(conj(r/(1 + 3j*x))) + imag(x*1j)")(grid, 2) == approx(
        impedance.real + grid
    )
    assert jf.Model(lambda x, a: np.c_[x, a * x])(grid, 2).shape == (5, 8, 2)
    assert jf.Model("c")(grid, 2).shape == (5, 8) and jf.models.linear(1, 2, 3) == 5
    for arguments, words in [({"a": 1}, "no value for b"), ({"a": 1, "bb": 2}, "Did you mean 'b'")]:
        with pytest.raises(jf.InputError, match=words):
            jf.models.linear(X, **arguments)


def test_guess_is_near_without_iterating():
    assert jf.guess(DECAY, X, Y)["k"] == approx(0.5, rel=0.2)


def test_equation_shows_values_with_tidy_signs():
    assert jf.fit("quadratic", X, -2 * X**2 - 3 * X + 4).equation == "y = -2*x**2 - 3*x + 4"


@pytest.mark.parametrize(
    "formula",
    [
        "x.real*a", "a*x[0]", "open('f')", "__import__('os').system('true')", "a*x if a else b",
        "lambda: 1", "a*exp(x, 2)", "a*exp(u=x)", "'a'*x", "y = a*x", "", "2x", "a*t + b", "x + 1",
        "-" * 5000 + "a*x", "(" * 300 + "a*x" + ")" * 300, "a*x" + " + 1" * 5000,
        "gausian", "1e999*a*x",
    ],
    ids=lambda text: text[:20],
)  # fmt: skip
def test_bad_formulas_are_refused(formula):
    with pytest.raises(jf.ModelError):
        jf.fit(formula, X, Y)


PIECES = [*"abxe+-*/^(),.<0129 []'", "exp(", "max(", "where(", "**", "pi", "1e308", "\0", "é"]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_is_a_model_or_our_error(text):
    try:
        model = jf.Model(text)
        result = model(X, **dict.fromkeys(model.param_names, 1.5))
    except jf.ModelError:
        return
    assert result.shape == X.shape


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda x, a: a * x[:5], r"shape \(5,\), but y has the shape \(40,\)"),
        (lambda x, a: a * x[:, None] * x, r"shape \(40, 40\)"),
        (lambda x, a: a * x * 1j, "complex"),
        (lambda x, a: None, "returned None"),
        (lambda x, a: a * undefined, "NameError"),  # noqa: F821
        (lambda x: x, "no parameters"),
        ("a*log(x) + b", r"row 0 \(x = 0\)"),
        ("sqrt(-1 - (a*x)**2)", "NaN or infinite in row 0"),
        (3, "function, a formula"),
    ],
)
def test_unusable_models_are_explained(model, words):
    with pytest.raises(jf.ModelError, match=words):
        jf.fit(model, X, Y)


def test_a_translation_that_differs_is_not_used():
    def fickle(x, a, k, c):
        return a * np.exp(-k * x) + (c if isinstance(x, np.ndarray) else 2 * c)

    assert_matches(jf.fit(fickle, X, Y, p0=[1, 1, 1]), EXPECTED)


def test_a_diffrax_ode():
    diffrax = pytest.importorskip("diffrax")

    def cooling(t, a, k, c):
        term = diffrax.ODETerm(lambda t, y, _: -k * (y - c))
        control = diffrax.PIDController(rtol=1e-9, atol=1e-9)
        options = {"saveat": diffrax.SaveAt(ts=t), "stepsize_controller": control}
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 10.0, 0.1, a + c, **options).ys

    result = jf.fit(cooling, X, Y, p0=[2, 1, 0.5])
    assert not result.flags
    assert_matches(result, EXPECTED)
