"""`discover`: its algebra against NumPy, its fits against SciPy, and laws that it must find."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import least_squares
from scipy.signal import lfilter

import jaxfit as jf
from jaxfit.discovery import edits, notation
from jaxfit.discovery.forms import Factor, Product, add, evaluate, free_of, multiply, text_of
from jaxfit.discovery.interpreter import fit_forms
from jaxfit.discovery.length import cost_of, size_of, surcharge
from jaxfit.discovery.sample import WorkingData
from jaxfit.problem.likelihoods import LEAST_SQUARES

X = np.linspace(0.5, 6, 50)
POINTS = X[None, None]
x1 = Factor("x1")


def free(value):
    return np.full((1, 1), float(value))


def noise(size=50, seed=0):
    return np.random.default_rng(seed).standard_normal(size)


def quick(*data, **options):
    return jf.discover(*data, effort=0.3, **options)


def random_sum(random, depth):
    """Positive wherever x is, and not in the normal form."""

    def factor():
        power = [1.0, -1.0, 2.0, 0.5, free(random.uniform(-1, 1))][random.integers(5)]
        if not depth or random.random() < 0.5:
            return x1.to(power)
        inner = random_sum(random, depth - 1)
        if random.random() < 0.7:
            return Factor("", inner, power)
        return Factor(
            "exp", (Product(free(-0.3), (Factor("tanh", inner),)), Product(free(0.2))), power
        )

    terms = ([factor() for _ in range(random.integers(3))] for _ in range(random.integers(1, 3)))
    return tuple(Product(free(random.uniform(0.5, 2)), tuple(factors)) for factors in terms)


def normal(terms):
    return add(
        multiply(t.coefficient, [Factor(f.kind, normal(f.inner), f.power) for f in t.factors])
        for t in terms
    )


def test_the_normal_form_and_the_written_formula_keep_a_forms_values():
    random = np.random.default_rng(0)
    for _ in range(150):
        raw = random_sum(random, 2)
        form = normal(raw)
        text, values = notation.write(form, ["t"], [0.0])
        written = eval(text, vars(np) | values | {"t": X})
        np.testing.assert_allclose(written + 0 * X, evaluate(raw, POINTS)[0], 1e-10, err_msg=text)
        assert len(free_of(form)) <= len(free_of(raw))


def test_equivalent_quotients_have_one_text():
    reciprocal = add([Product(free(2)), Product(free(3), (x1.to(-1.0),))])
    line = add([Product(free(3)), Product(free(2), (x1,))])
    forms = [[Factor("", reciprocal, -1.0)], [x1, Factor("", line, -1.0)]]
    written = [notation.write((multiply(free(1), form),), ["s"], [0.0]) for form in forms]
    assert [text for text, _ in written] == ["a*s/(b + s)"] * 2
    for _, values in written:
        np.testing.assert_allclose(list(values.values()), [[1 / 2], [3 / 2]])


def test_unlike_forms_side_by_side_reach_scipys_optima():
    y = 3 * X / (1.5 + X) + 0.02 * noise()
    sample = WorkingData(POINTS, y[None], np.ones((1, 50)), LEAST_SQUARES, 50)
    decay = Factor("exp", (Product(free(-0.5), (x1.to(free(1)),)),))
    saturation = Factor("", (Product(free(1)), Product(1.0, (x1,))), -1.0)
    forms = [
        (Product(free(1), (x1, saturation)),),
        (Product(free(1)), Product(free(1), (x1.to(-0.5),)), Product(free(1), (x1,))),
        (Product(free(2.5)), Product(free(-2), (decay,))),
    ]
    with np.errstate(all="ignore"):
        fitted = fit_forms(forms, np.zeros(3), np.inf, sample)
    for form, rss in zip(forms, fitted.rss[:, 0], strict=True):
        text = text_of(form).replace("#", "next(p)")
        reference = least_squares(
            lambda p, text=text: eval(text, vars(np) | {"p": iter(p), "x1": X}) - y,
            np.ravel(free_of(form)),
        )
        assert rss == pytest.approx(2 * reference.cost, 1e-4)


def test_an_exponent_is_rounded_and_a_term_dropped():
    form = (Product(free(0.1)), Product(free(2), (x1.to(free(1.48)),)))
    assert {"# + #*x1**(3/2)", "#*x1**#"} <= set(map(text_of, edits.simpler(form)))


def test_a_pole_costs_more_the_nearer_it_is():
    probes = WorkingData(POINTS, POINTS[0], POINTS[0], LEAST_SQUARES, 50).probes
    bases = ((Product(free(-pole)), Product(1.0, (x1,))) for pole in (-2, 7, 3.3))
    far, near, inside = (
        surcharge((Product(free(1), (Factor("", b, -1.0),)),), *probes) for b in bases
    )
    assert 0 == far < near < inside - 10


def test_a_formula_is_measured_alike_however_it_is_written():
    assert size_of("a*x/(b + x)") == 7
    assert cost_of("v*s/(k+s)", ("s",)) == pytest.approx(cost_of("#*x1/(# + x1)"))
    assert cost_of("a-b*exp(-k*t)", ("t",)) == pytest.approx(cost_of("# + #*exp(#*x1)"))


def test_a_law_is_found_in_any_units():
    unit = 1e-9
    y = 4 * X**2 / np.expm1(0.9 * X) * (1 + 0.003 * noise()) / unit
    found = quick(X * unit, y, noise="relative")
    assert found.best_label == found.best.model.equation == "a*x**2/(exp(b*x) - 1)"
    assert found.best.params["b"] * unit == pytest.approx(0.9, 0.01)
    assert found.table["description_length"].is_monotonic_increasing
    assert "errors don't count that choice" in str(found)


def test_two_predictors_keep_their_names_and_bad_rows_are_left_out():
    random = np.random.default_rng(1)
    table = pd.DataFrame(random.uniform(0.5, 4, (60, 2)), columns=["load", "gap"])
    table["y"] = 2 * table.load / (1 + table.gap**2 / 3) + 0.01 * noise(60)
    table.loc[3, "gap"] = np.nan
    found = jf.discover(["load", "gap"], "y", data=table, nan_policy="omit", effort=0.15)
    assert (found.best_label, found.best.n_omitted) == ("a*load/(b + gap**2)", 1)
    below = next(ax for ax in found.plot().figure.axes if ax.get_ylabel() == "Residual")
    np.testing.assert_allclose(below.lines[1].get_ydata(), found.best.residuals, atol=1e-12)
    plt.close("all")


def test_two_peaks_are_found_though_neither_fits_alone():
    y = 3 * np.exp(-4 * (X - 2) ** 2) + 2 * np.exp(-3 * (X - 4.5) ** 2) + 0.02 * noise()
    assert jf.discover(X, y).best_label == "a*exp(-b*(x - c)**2) + d*exp(-f*(x - g)**2)"


def test_predictors_that_are_varied_one_at_a_time():
    u, v = X * (np.arange(50) % 2), X * (1 - np.arange(50) % 2)
    found = jf.discover({"u": u, "v": v}, 2 * u + 3 * v**2 + 0.1 * noise(seed=1), effort=0.1)
    assert found.best_label == "a*u + b*v**2"


def test_pure_noise_gives_a_constant():
    found = quick(X, noise())
    assert found.best_label == "a"
    assert "better than a constant" in str(found)


def test_a_pattern_that_no_form_explains_is_told():
    walk = np.cumsum(noise(140))
    assert "leaves a pattern" in str(jf.discover(np.arange(140.0), walk, effort=0.1))


def test_rivals_are_named_with_a_place_where_they_part_and_all_repeats():
    x = np.linspace(1, 3, 25)
    y = 5 * x / (2 + x) + 0.02 * noise(25)
    own = {"mine": "1/(p + q/x)", "line": "linear", "broken": "a*log(-x*x*b*b)"}
    found = quick(x, y, include=own)
    assert "mine" in found.rivals and "a*x/(b + x)" not in found.table.index
    assert list(found)[-1] == "broken" and "line" not in found.rivals
    place = found.measure_next["x"]
    gap = max(
        abs(found[label].predict(place) - found.best.predict(place)) for label in found.rivals
    )
    assert gap / np.sqrt(found.best.rss / found.best.dof) == pytest.approx(3.05, abs=0.05)
    assert not 1 <= place <= 3 and "measure there next" in str(found)
    pd.testing.assert_frame_equal(found.table, quick(x, y, include=own).table, check_exact=True)


def test_outliers_under_a_robust_loss_do_not_shape_the_form():
    y = 1 + 6 * np.exp(-0.8 * X) + 0.02 * noise()
    y[[7, 23, 24, 41]] += [3, -2, -2.5, 4]
    assert quick(X, y, loss="cauchy").best_label == "a + b*exp(-c*x)"


def test_a_limit_of_detection_is_not_taken_for_a_plateau():
    y = np.minimum(2 * X**2 + 0.5 * noise(), 40)
    assert quick(X, y, censored=(None, 40)).best_label == "a*x**2"


def test_declared_correlation_is_not_taken_for_a_wave():
    drift = lfilter([1], [1, -0.8], noise(seed=2))
    found = quick(X, 9 * np.exp(-0.6 * X) + 0.1 * drift, correlation="ar1")
    assert found.best_label == "a*exp(-b*x)"


def test_many_rows_of_counts_at_far_off_times():
    x = 1.7e9 + np.linspace(0, 900, 20_000)
    found = quick(
        x, np.random.default_rng(0).poisson(40 * np.exp((x[0] - x) / 200)), loss="poisson"
    )
    assert found.best_label == "a*exp(-b*(x - 1700000000))"
    assert found.best.params == pytest.approx({"a": 40, "b": 1 / 200}, 0.01)


def test_one_form_beats_the_usual_three_on_the_head_loss_runs(shared_data):
    names = ["rate", "v", "depth", "L", "p", "d", "loss"]
    runs = {
        "data": pd.read_csv(shared_data / "crf.csv", header=0, names=names),
        "by": ["d", "depth"],
    }
    found = quick("rate", "loss", **runs)
    usual = jf.compare_models(["quadratic", "power_law", "a*x + b*x**2"], "rate", "loss", **runs)
    assert found.table["bic"].iloc[0] <= usual.table["bic"].min() + 1e-6  # It may be one of them.
    assert isinstance(found.best, jf.GroupResult) and found.best.success.sum() == 9


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ((X, X**2, X**3, X**4), {}, "one to three predictors"),
        (np.ones(50), {}, "only one value"),
        (X, {"effort": 0}, "effort must be"),
        (X, {"p0": {"a": 1}}, "Find a form first"),
        (X, {"by": X < 0.7}, "has 2 usable rows"),
        (X, {"sigma": 1e-200}, "Rescale the data"),
        (X, {"sigma": np.eye(50)}, "not as a covariance"),
    ],
)
def test_what_cannot_be_searched_is_refused(x, options, message):
    with pytest.raises(jf.InputError, match=message):
        jf.discover(x, noise(), **options)
