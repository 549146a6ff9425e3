"""Named values, pytrees and ties, to and from theta."""

import pickle
from typing import NamedTuple

import jax
import numpy as np
import pytest
from pytest import approx
from scipy import optimize

from jaxfit.errors import InputError, ModelError
from jaxfit.models import Model, as_model
from jaxfit.tracing.forms import SINGLE, Region
from jaxfit.tracing.graph import Graph

X = np.linspace(0.5, 10, 12)[None]
CUBIC = as_model("cubic")


def curve_of(model, parameters):
    sides = (np.full(parameters.size, side) for side in (1.0, -np.inf, np.inf))
    found = model.trace(SINGLE, parameters, X, Region(*sides))
    assert found.matches(X[None], np.linspace(1, 2, parameters.size)[None])
    return found.curve


def test_ties_in_any_order_with_new_names():
    spacing = [2.0]
    tied = {"a": "c*b", "c": lambda d, gap: d + spacing[0] * np.exp(gap)}
    parameters = CUBIC.parameters(SINGLE, None, tied=tied)
    spacing[0] = 0.0
    assert (parameters.names, parameters.free_names) == ((*"abcd", "gap"), ("b", "d", "gap"))
    assert parameters.positions.tolist() == [-1, 0, -1, 1, 2]
    theta = np.tile([3.0, 5.0, 0.0], (4, 2, 1))
    for each in (parameters, pickle.loads(pickle.dumps(parameters))):
        assert each.expand(theta)[3, 1] == approx([21, 3, 7, 5, 0])
        assert each.jacobian(theta)[3, 1, [0, 2]] == approx(np.array([[7, 3, 6], [0, 1, 2]]))
    curve = curve_of(CUBIC, parameters)
    assert isinstance(curve, Graph)
    assert curve.values(X, theta[0, 0]) == approx(np.polyval([21, 3, 7, 5], X[0]))
    changed = curve_of(CUBIC, CUBIC.parameters(SINGLE, None, tied=tied))
    assert changed.values(X, theta[0, 0]) == approx(np.polyval([15, 3, 5, 5], X[0]))


def test_a_tie_may_be_an_array():
    model = Model(lambda x, w, c: np.polyval(w, x) + c)
    parameters = model.parameters(SINGLE, None, tied={"w": lambda u: [u, 2 * u]})
    assert parameters.labels == ["w[0]", "w[1]", "c", "u"]
    assert parameters.named(parameters.expand(np.array([1.0, 3])))["w"] == approx([3, 6])
    assert curve_of(model, parameters).linear == (True, True)


@pytest.mark.parametrize(
    ("tied", "words"),
    [
        ({"a": "b + 1", "b": "c", "c": "2*a"}, "cycle: [abc] -> [abc] -> [abc] -> "),
        ({"a": "2*a"}, "cycle: a -> a"),
        ({"aa": "b"}, "Unknown tied parameter 'aa'. Did you mean 'a'"),
        ({"a": "b*x"}, "x is a predictor"),
        ({"a": 3}, "use fixed="),
        (dict.fromkeys("abcd", "1"), "none to fit"),
        (["a"], "maps names to formulas"),
    ],
)
def test_bad_ties_are_explained(tied, words):
    with pytest.raises(InputError, match=words):
        CUBIC.parameters(SINGLE, None, tied=tied)


class Pair(NamedTuple):
    slope: float
    weights: np.ndarray


def test_a_nested_start_comes_back_in_its_structure():
    model = Model(lambda x, p, c: p["pair"].slope * x + np.polyval(p["pair"].weights, x**2) * c)
    start = {"pair": Pair(1, np.zeros(2)), "rest": [0.5, None], "kind": "plain"}
    parameters = model.parameters(SINGLE, {"p": start})
    assert parameters.labels == [
        "p.pair.slope", "p.pair.weights[0]", "p.pair.weights[1]", "p.rest[0]", "c"
    ]  # fmt: skip
    theta = np.arange(1.0, 6)
    named = parameters.named(theta)
    assert named["p"]["kind"] == "plain" and named["p"]["rest"] == [4, None]
    assert np.asarray(parameters.pack(named)) == approx(theta)
    assert parameters.split(np.tile(theta, (7, 1)))["p"]["pair"].weights.shape == (7, 2)
    assert parameters.flat("p", start) == approx([1, 0, 0, 0.5])
    assert parameters.flat("p", {"pair": 2}, -np.inf) == approx([2, 2, 2, -np.inf])
    assert curve_of(model, parameters).values(X, theta) == approx(X[0] + 5 * (2 * X[0] ** 2 + 3))
    with pytest.raises(InputError, match=r"no part '\.par'"):
        parameters.flat("p", {"par": 2})
    with pytest.raises(InputError, match="no value for c"):
        parameters.pack({"p": start})


def test_an_equinox_module_keeps_its_settings():
    equinox = pytest.importorskip("equinox")
    net = equinox.nn.MLP("scalar", "scalar", 2, 1, jax.nn.tanh, key=jax.random.key(0))
    model = as_model(lambda x, net: jax.vmap(net)(x))
    parameters = model.parameters(SINGLE, {"net": net})
    theta = parameters.flat("net", net)
    assert parameters.size == 7 and parameters.labels[0] == "net.layers[0].weight[0, 0]"
    assert parameters.named(theta)["net"].activation is jax.nn.tanh
    curve = curve_of(model, parameters)
    assert curve.values(X, theta) == approx(np.asarray(jax.vmap(net)(X[0])), rel=1e-5)
    assert curve_of(model, model.parameters(SINGLE, {"net": net})) is curve
    assert parameters.prior_curve(["net"])[2] == [(7,)]


def test_priors_are_one_curve():
    model = Model(lambda x, w, k: np.polyval(w, x) ** k)
    parameters = model.parameters(SINGLE, {"w": np.ones(2)})
    curve, x, shapes = parameters.prior_curve(["w", "log(k)"])
    assert shapes == [(2,), ()] and curve.linear == (True, True, False)
    assert curve.values(x, np.array([[1, 2, np.e]])) == approx(np.array([[1, 2, 1]]))
    with pytest.raises(InputError, match="Unknown parameter 'kk'"):
        parameters.prior_curve(["kk"])


@pytest.mark.parametrize(
    ("quantity", "value", "gradient"),
    [
        ("a/c", 0.5, [0.5, -0.25, 0]),
        (lambda p: p["a"] * p["b"], 2, [4, 0, 0]),
        (lambda **p: p["d"], 3, [0, 0, 1]),
        (lambda a, c: np.array([a, c**2]), [1, 4], [[1, 0, 0], [0, 4, 0]]),
        (lambda c: optimize.brentq(lambda u: u**2 - 2 * c, 0, 9), 2, [0, 0.5, 0]),
        (lambda c: c * jax.lax.stop_gradient(c), 4, [0, 4, 0]),
    ],
)
def test_quantities_and_their_derivatives(quantity, value, gradient):
    parameters, theta = CUBIC.parameters(SINGLE, None, tied={"b": "2*a"}), np.array([1.0, 2, 3])
    found = parameters.quantity(quantity, theta)
    assert found.shape == np.shape(value) and found.values(theta) == approx(value)
    assert found.jacobian(theta) == approx(np.array(gradient), abs=1e-6)


def test_a_quantity_that_fails_says_why():
    parameters = CUBIC.parameters(SINGLE, None)
    with pytest.raises(ModelError, match="KeyError"):
        parameters.quantity(lambda p: p["q"]).values(np.ones(4))
    with pytest.raises(ModelError, match="complex"):
        parameters.quantity("a*1j").values(np.ones(4))
