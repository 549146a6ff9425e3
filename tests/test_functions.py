"""From a user's function to a curve that is checked against it."""

import cmath
import collections
import dataclasses
import functools
import math
import os
import pickle
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import integrate, interpolate, ndimage, optimize, signal, stats

import jaxfit as jf
from jaxfit.errors import ModelError
from jaxfit.models import Model, as_model
from jaxfit.tracing.capture import freeze
from jaxfit.tracing.forms import ONE_OUTPUT, SINGLE, Outputs, Region
from jaxfit.tracing.translate import translate

X = np.linspace(0.5, 10, 24)
RESPONSE = np.array([0.2, 0.5, 0.3])


def traced(function, theta, lower=-np.inf, upper=np.inf, outputs=ONE_OUTPUT, x=X, start=None):
    """As a fit would leave it, with its solution at theta."""
    theta, rows, model = np.array(theta, float), outputs.repeated(x[None]), as_model(function)
    sides = (theta if start is None else start, lower, upper)
    region = Region(*(np.broadcast_to(np.array(side, float), theta.shape) for side in sides))
    found = model.trace(SINGLE, model.parameters(SINGLE, list(theta)), rows, region, outputs)
    return settled(found, theta, rows)


def settled(found, theta, rows=X[None]):
    while not found.matches(rows[None], np.array([theta], float)):
        found = found.fallback(rows)
    return found


def values(found, *theta):
    return found.curve.values(X[None], np.array(theta, float))


def slopes(function, theta):
    steps = 1e-6 * np.eye(len(theta))
    return np.array([function(X, *(theta + h)) - function(X, *(theta - h)) for h in steps]) / 2e-6


def changing_models(monkeypatch):
    """Each is a*gain*x, with a way to set the gain."""
    module = types.ModuleType("fitted_settings")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    space, array, nested = types.SimpleNamespace(), np.ones(1), {"inner": [1.0]}
    series, ordered = pd.Series([1.0]), collections.OrderedDict()
    line = interpolate.interp1d([0, 1], [1.0, 1.0])

    class Settings:
        gain = 1.0

    class Pipe:
        def __init__(self, a):
            self.k = a * module.gain

    class Base:
        def __call__(self, x, a):
            return a * self.gain * x / 2

    class Doubled(Base):
        def __call__(self, x, a):
            return 2 * super().__call__(x, a)

        @property
        def gain(self):
            return self.state["gain"]

    def importing(x, a):
        from fitted_settings import gain

        return a * gain * x

    def given(x, a, settings):
        return a * settings.gain * x

    doubled = Doubled()
    doubled.state = {}

    def on(owner):
        return functools.partial(setattr, owner, "gain")

    return {
        "class": (lambda x, a: a * Settings.gain * x, on(Settings)),
        "__init__": (lambda x, a: Pipe(a).k * x, on(module)),
        "argument": (functools.partial(given, settings=module), on(module)),
        "import": (importing, on(module)),
        "getattr": (lambda x, a: a * vars(space)["ga" + "in"] * x, on(space)),
        "array": (lambda x, a: a * array[0] * x, array.fill),
        "nested": (lambda x, a: a * nested["inner"][0] * x, lambda g: nested.update(inner=[g])),
        "series": (lambda x, a: a * series.iloc[0] * x, lambda g: series.update({0: g})),
        "ordered": (lambda x, a: a * ordered["g"] * x, lambda g: ordered.update(g=g)),
        "interpolator": (lambda x, a: a * line(0.5) * x, lambda g: line.y.fill(g)),
        "super": (doubled, lambda g: doubled.state.update(gain=g)),
        "jitted": (jax.jit(lambda x, a: a * module.gain * x), on(module)),
        "host": (lambda x, a: a * Settings.gain * x if a > 0 else x, on(Settings)),
    }


KINDS = "class __init__ argument import getattr array nested series ordered interpolator super"


@pytest.mark.parametrize("kind", [*KINDS.split(), "jitted", "host"])
def test_a_change_reaches_the_next_curve_and_no_earlier_one(kind, monkeypatch):
    function, set_gain = changing_models(monkeypatch)[kind]
    set_gain(1.0)
    first, held = traced(function, [3]), Model(function)
    lazy = first.frozen()
    sent = pickle.dumps(lazy)
    for gain in (2.0, 2 + 2e-9):
        set_gain(gain)
        later = traced(function, [3])
        assert values(later, 3) == approx(3 * gain * X, rel=1e-13)
        assert later.model(X, 3) == approx(3 * gain * X, rel=1e-13)
        assert later.curve.numerical == (kind == "host")
    assert later.frozen().token != lazy.token
    for earlier in (first, settled(lazy, [3]), settled(pickle.loads(sent), [3]), traced(held, [3])):
        assert values(earlier, 3) == approx(3 * X)
        assert earlier.model(X, 3) == approx(3 * X)


def test_state_that_no_copy_can_hold_is_found_by_the_check(monkeypatch):
    def model(x, a):
        return a * float(os.environ["FITTED_GAIN"]) * x + 1e3

    for gain in (1, 2, 2.00000001):
        monkeypatch.setenv("FITTED_GAIN", str(gain))
        found = traced(model, [3])
        assert not found.curve.numerical
        assert values(found, 3) == approx(3 * gain * X + 1e3, rel=1e-14)
        assert traced(model, [3]).curve is found.curve


def test_equal_functions_and_unpickled_copies_share_a_trace():
    first, second = (traced(lambda x, a: a * np.sqrt(x) + 7, [1]) for _ in range(2))
    assert first.curve is second.curve
    sent = pickle.dumps(first.frozen())
    assert pickle.loads(sent).curve is pickle.loads(sent).curve


def in_place(x, a, b):
    total = alias = a * x
    alias += b
    return total + 0.1 * b


def guarded(x, a, b):
    try:
        root = float(b) ** 0.5
    except TypeError:
        root = 0.0
    return a * x + root * x**2 + b


@jax.custom_jvp
def miscoded(u):
    return jnp.sin(u)


miscoded.defjvp(lambda u, du: (jnp.sin(u[0]), 1.002 * jnp.cos(u[0]) * du[0]))

UNFAITHFUL = {
    "in place": in_place,
    "caught exception": guarded,
    "stopped gradient": lambda x, a, b: a * jax.lax.stop_gradient(a) * x + b,
    "wholly stopped": lambda x, a, b: a * x + jax.lax.stop_gradient(b),
    "wrong rule": lambda x, a, b: a * miscoded(b * x),
    "type test": lambda x, a, b: 1e6 + a * x + (b if isinstance(x, np.ndarray) else 2 * b),
}


@pytest.mark.parametrize("kind", UNFAITHFUL)
def test_an_unfaithful_trace_gives_way_to_the_function(kind):
    function, theta = UNFAITHFUL[kind], np.array([2.0, 0.3])
    found = traced(function, theta)
    assert found.curve.numerical and found.obstacle
    with jax.enable_x64(True):
        assert values(found, *theta) == approx(np.asarray(function(X, *theta)), rel=1e-14)
        expected = slopes(function, theta)
    assert found.curve.gradients(X[None], theta)[0] == approx(expected, rel=1e-3, abs=1e-6)


def imports_inside(x, a, b):
    import numpy
    from scipy.special import erf

    return a * erf(numpy.log(b * x))


ORDINARY = {
    "namespace default": lambda x, a, b, xp=np: a * xp.exp(-b * x),
    "imports": imports_inside,
    "math": lambda x, a, b: math.exp(-b) * math.sqrt(a) * x + math.log(a, 3) + max(b, 0.1),
    "one point at a time": lambda x, a, b: a * math.erf(b * x) + cmath.sqrt(b - x).imag,
    "convolve": lambda x, a, b: np.convolve(a * np.exp(-b * x), RESPONSE)[: len(x)],
    "fftconvolve": lambda x, a, b: signal.fftconvolve(a * np.exp(-9 * b * x), RESPONSE, "same"),
    "filter": lambda x, a, b: a * ndimage.gaussian_filter1d(np.exp(-b * x), 1.5),
    "fft": lambda x, a, b: np.fft.irfft(np.fft.rfft(np.exp(-b * x)) * a, len(x)),
    "interp": lambda x, a, b: a * np.interp(x - b, X, np.sin(X)),
    "trapezoid": lambda x, a, b: a * np.trapezoid(np.exp(-b * x[:, None] * X), X),
    "cumulative": lambda x, a, b: a * integrate.cumulative_trapezoid(x**b, x, initial=0),
    "complex": lambda x, a, b: np.abs(a / (1 + 1j * b * x)),
    "spline template": lambda x, a, b: a * TEMPLATE(x - b),
    "interp1d template": lambda x, a, b: a * POLYGON(x - b),
    "norm": lambda x, a, b: stats.norm.pdf(x, a, b) + stats.norm(loc=a, scale=2).cdf(x),
    "float32": lambda x, a, b: np.float32(0.1) * a * np.exp(-b * x.astype(np.float32)),
    "corners": lambda x, a, b: abs(x - X[3] * a / 2) + np.where(x > X[5] * b / 0.3, 1.0, 0.0) * a,
    "cancellation": lambda x, a, b: 1e9 * a * np.exp(-1e-9 * x / b) - 1e9 * a,
}
TEMPLATE = interpolate.CubicSpline(X, np.sin(X))
POLYGON = interpolate.interp1d(X, np.sin(X), fill_value="extrapolate")


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_functions_are_traced(kind):
    found = traced(ORDINARY[kind], [2, 0.3])
    assert (found.obstacle, found.curve.numerical) == ("", False)
    assert values(found, 1.5, 0.4) == approx(found.model(X, 1.5, 0.4), rel=1e-5, abs=1e-12)


@pytest.mark.parametrize(
    "name", ["norm", "cauchy", "expon", "laplace", "logistic", "gamma", "chi2", "uniform"]
)
def test_distributions_agree_with_scipy_in_and_out_of_their_domains(name):
    x, scales = np.linspace(-3, 6, 10) + 0.1, np.array([[1.7], [-1.0]])
    shapes = (2.5,) * getattr(stats, name).numargs

    def every_method(x, scale):
        distribution = getattr(stats, name)
        return [distribution.pdf(x, *shapes, 0.5, scale), distribution.cdf(x, *shapes, 0.5, scale)]

    with jax.enable_x64(True):
        got = jax.jit(translate(every_method))(x, scales)
    np.testing.assert_allclose(got, every_method(x, scales), rtol=1e-10)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, a: a * x if a > 0 else x, "an `if`"),
        (lambda x, a: stats.skewnorm.pdf(x, a), "scipy.stats"),
        (lambda x, a: integrate.quad(np.exp, 0, a)[0] * x, "scipy.integrate's quad"),
        (lambda x, a: a * x[x > 0], "parts of an array"),
        (lambda x, a: float(a) * x, "plain numbers"),
    ],
)
def test_the_obstacle_is_named_with_its_line(function, words):
    obstacle = traced(function, [1]).obstacle
    assert words in obstacle and f"line {function.__code__.co_firstlineno}" in obstacle


class Seen:
    """Copies share it, as it has slots."""

    __slots__ = ("calls",)

    def __init__(self):
        self.calls = []


@pytest.mark.parametrize("start", [[2, 0.5], [np.nan, np.nan]])
@pytest.mark.parametrize("theta", [[2, 0.5], [2, 0.25], [1, 0.75]])
def test_the_function_is_called_only_within_its_bounds(theta, start):
    seen = Seen()

    def model(x, a, k):
        seen.calls.append((float(a), float(k), np.isnan(x).any()))
        return a * np.exp(-k * x)

    lower, upper = np.array([1, 0.25]), np.array([np.inf, 0.75])
    curve = traced(model, theta, lower, upper, start=start).curve
    assert curve.linear == (True, False)
    if not np.isnan(start).any():
        assert np.array(seen.calls)[-8:, :2] == approx(np.tile(start, (8, 1)), rel=0.2)
    theta, x = np.array(theta, float), np.append(X, np.nan)[None]
    columns = curve.gradients(x, np.array([theta, theta]))[0][1, :, :-1]
    assert columns == approx(slopes(lambda x, a, k: a * np.exp(-k * x), theta), rel=1e-6)
    assert np.isnan(curve.values(x, np.array([0.0, 0.5]))).all()
    calls = np.array(seen.calls)
    assert ((lower <= calls[:, :2]) & (calls[:, :2] <= upper)).all() and not calls[:, 2].any()


@pytest.mark.parametrize("on_host", [False, True])
def test_several_complex_outputs(on_host):
    def model(x, a, b):
        b = float(b) if on_host else b
        return np.stack([a * x + 1j * b, np.exp(1j * b * x)], -1)

    outputs = Outputs((2,), True)
    found = traced(model, [2, 0.3], outputs=outputs)
    rows = found.curve.values(outputs.repeated(X[None]), np.array([1, 0.5]))
    assert found.curve.numerical == on_host
    assert outputs.restored(rows) == approx(model(X, 1, 0.5))
    assert found.model(X, 1, 0.5) == approx(model(X, 1, 0.5))
    with pytest.raises(ModelError, match=r"shape \(2, 24\), but y has .* \(24, 2\). Transpose"):
        traced(lambda x, a, b: model(x, a, b).T, [2, 0.3], outputs=outputs)


def decayed(t, k):
    return integrate.solve_ivp(lambda _, y: -k * y, (0, t[-1]), [1.0], t_eval=t).y[0]


@pytest.mark.parametrize(
    ("function", "independent"),
    [
        (lambda x, a: a * x, True),
        (lambda x, a: stats.skewnorm.pdf(x, a), True),
        (decayed, True),
        (lambda x, a: a * (x - x[0]), False),
        (lambda x, a: a * x / x.max(), False),
        (lambda x, a: float(a) * x * np.diff(x).min(), False),
        (lambda x, a: float(a) * np.convolve(x, RESPONSE, "same"), False),
        (lambda x, a: a * X + x, False),
    ],
)
def test_rows_that_depend_on_each_other_are_noticed(function, independent):
    assert traced(function, [0.4]).rows_are_independent(X[None], np.array([0.4])) == independent


def test_a_long_curve_and_a_large_batch_are_sampled_with_their_extremes():
    seen = Seen()

    def model(x, a):
        if isinstance(x, np.ndarray):
            seen.calls.append(len(x))
            return a * x + (a > 90)
        return a * x

    x, theta = np.linspace(0, 1, 100_000), np.ones((5000, 1))
    found = traced(model, [1], x=x)
    assert found.matches(x[None, None], theta) and sum(seen.calls) < len(x) / 4
    theta[1234] = 99
    assert not found.matches(x[None, None], theta)


def test_a_random_function_is_refused():
    with pytest.raises(ModelError, match="different values each time"):
        traced(lambda x, a: a * x + np.random.normal(size=len(x)), [1])


def test_a_function_whose_copy_differs_runs_as_it_is():
    class Marker:
        pass

    registry = collections.deque([marker := Marker()])
    found = traced(lambda x, a: a * x * (2 if registry[0] is marker else 3), [1])
    assert values(found, 1) == approx(2 * X)


def test_a_copy_keeps_recursion_dataclasses_and_decorators():
    @dataclasses.dataclass(frozen=True)
    class Scale:
        by: float

        @functools.cached_property
        def twice(self):
            return 2 * self.by

        @staticmethod
        def of(value):
            return Scale(value)

    def logged(function):
        return functools.wraps(function)(lambda *args: function(*args))

    @logged
    def power(x, n):
        return x * power(x, n - 1) if n else dataclasses.replace(Scale.of(1), by=offset[0]).twice

    offset = [1.5]
    offset.append(offset)
    copy = freeze(power)
    offset[0] = 0
    assert copy(2, 3) == 24


def kinetics(t, k1, k2, **tolerances):
    def rates(_, c):
        return [-float(k1) * c[0] ** 2, k1 * c[0] ** 2 - k2 * c[1]]

    return integrate.solve_ivp(rates, (0, 10), [1, 0], t_eval=t, **tolerances).y[1]


def decay_in(dtype, x, k, c):
    return np.exp(-dtype(float(k)) * x.astype(dtype)) + dtype(c)


def jagged(size, x, k, c):
    """Like a solver whose number of steps changes every few thousandths of k."""
    return np.exp(-k * x) + c + size * np.sin(x * int(400 * k))


@pytest.mark.parametrize(
    ("noisy", "exact"),
    [
        (functools.partial(kinetics, method="LSODA"), functools.partial(kinetics, rtol=1e-9)),
        (functools.partial(decay_in, np.float32), functools.partial(decay_in, np.float64)),
        (functools.partial(jagged, 1e-4), functools.partial(jagged, 0)),
    ],
)
def test_a_noisy_function_converges(noisy, exact):
    y = exact(X, 0.6, 0.15) + np.random.default_rng(0).normal(0, 0.005, len(X))
    result = jf.fit(noisy, X, y, p0=[0.5, 0.2], search=False)
    best, covariance = optimize.curve_fit(lambda x, *p: exact(x, *p), X, y, [0.6, 0.15])
    errors = np.sqrt(np.diag(covariance))
    assert result.success and (abs(list(result.params.values()) - best) < 0.15 * errors).all()
    assert list(result.stderr.values()) == approx(errors, rel=0.03)


def test_a_second_search_stays_near_the_start_of_a_host_model():
    seen = Seen()

    def model(x, a, k):
        seen.calls.append(float(k))
        return a * np.exp(-k * x)

    y = 2 * np.exp(-X / 2) + 0.1 * np.sin(X)  # whose residuals' pattern sets off the search
    result = jf.fit(model, X, y, p0=[2, 0.5])
    assert 0 <= min(seen.calls) < 0.1 and max(seen.calls) < 20
    assert list(result.params.values()) == approx(optimize.curve_fit(model, X, y)[0], rel=1e-4)


@pytest.mark.parametrize("number", [lambda n: n, float], ids=["traced", "in Python"])
def test_a_model_that_reads_its_grid_draws_the_fitted_curve_or_none(number):
    def histogram(x, n, mu):
        return number(n) * (x[1] - x[0]) * np.exp(-((x - mu) ** 2))

    def pulse(x, a, mu):
        return number(a) * (shape := np.exp(-((x - mu) ** 2))) / shape.max()

    x, new = np.linspace(0, 10, 41), np.array([6.1, 6.6])
    for model, height in (histogram, 25), (pulse, 100):
        result = jf.fit(model, x, model(x, 100, 5), p0=[90, 5.05], search=False)
        assert result.predict(new) == approx(height * np.exp(-((new - 5) ** 2)), rel=1e-4)
    result = jf.fit(pulse, x, pulse(x, 100, 5.1), p0=[90, 5.05], search=False)
    with pytest.raises(jf.InputError, match="rows depend on each other"):
        result.predict([5.1])  # which would raise the maximum


def test_rounding_at_wild_parameters_does_not_refute_a_trace():
    def weibull(x, b, c, d, e):
        return c + (d - c) * np.exp(-np.exp(b * (np.log(x) - np.log(e))))

    for theta in [3.83, 8.8e7, 0.021, 1845.5], [3.83, 8.8e12, 0.021, 38000]:
        assert not traced(weibull, theta).curve.numerical
