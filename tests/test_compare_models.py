"""Ranking forms, noise models and choices of shared parameters over groups."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from pytest import approx
from scipy import stats

import jaxfit as jf

FORMS = ["quadratic", "forchheimer", "power_law"]
X, RUN = np.tile(np.linspace(1, 9, 15), 4), np.repeat([1, 2, 3, 4], 15)
NOISE = np.random.default_rng(1).normal(size=60)


def test_forms_are_ranked_over_the_nine_runs(crf):
    options = {"data": crf, "by": ["d", "depth"]}
    ranking = jf.compare_models(FORMS, "rate", "loss", shared=[[], ["b"]], **options)
    assert set(ranking) == {*FORMS, *(f"{form} (shared b)" for form in FORMS)}
    for label, k in ("quadratic", 28), ("power_law", 19), ("power_law (shared b)", 11):
        rss = ranking[label].total_rss
        aic = 171 * (np.log(2 * np.pi * rss / 171) + 1) + 2 * k
        assert ranking.table.loc[label, "aicc"] == approx(aic + 2 * k * (k + 1) / (170 - k))
        assert ranking.table.loc[label, "n_params"] == k - 1
    assert ranking["power_law (shared b)"].total_rss == approx(0.02745406410732)
    first = ranking.by_group.iloc[0]
    assert len(ranking.by_group) == 9 and first["quadratic"] - first["power_law"] == approx(
        7.7202, abs=1e-3
    )


def test_the_true_form_sharing_and_noise_come_first():
    y = RUN * X**1.6 * np.exp(0.05 * NOISE)
    options = {"by": RUN, "shared": [[], ["b"]], "noise": ["constant", "lognormal"]}
    ranking = jf.compare_models(["linear", "power_law"], X, y, **options)
    assert ranking.best_label == "power_law (lognormal; shared b)" and len(ranking) == 8
    best = ranking.best
    fitted = best.params["a"][RUN - 1] * X ** best.params["b"][RUN - 1]
    density = stats.lognorm.logpdf(y, np.sqrt(best.total_rss / 60), scale=fitted)
    assert ranking.table["bic"].iloc[0] == approx(6 * np.log(60) - 2 * density.sum())


def test_a_noise_model_that_the_data_rule_out_is_a_row():
    ranking = jf.compare_models(["linear"], X, X - 3 + NOISE, noise=["lognormal", "constant"])
    assert list(ranking.table["success"]) == [True, False] and "positive" in str(ranking)


def test_a_constraint_applies_to_each_model_that_has_it():
    y = X**2 + NOISE
    ranking = jf.compare_models(
        ["linear", "quadratic"], X, y, tied={"c": "2*b"}, priors={"c + a": (1, 9)}
    )
    assert ranking["quadratic"].params["c"] == approx(2 * ranking["quadratic"].params["b"])
    assert ranking["linear"].params == approx(jf.fit("linear", X, y).params)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shared": ["b"]}, "needs groups"),
        ({"by": RUN, "shared": ["z"]}, "'z'"),
        ({"noise": []}, "empty"),
    ],
)
def test_mistakes_get_a_message(options, words):
    with pytest.raises(jf.InputError, match=words):
        jf.compare_models(FORMS, X, X + NOISE, **options)


def test_a_wave_is_among_the_forms_that_are_chosen_for_one():
    x = np.linspace(0, 10, 80)
    y = 2 * np.sin(3 * x + 1) + np.random.default_rng(0).normal(0, 0.1, 80)
    assert jf.compare_models(None, x, y).best.params["f"] == pytest.approx(3 / (2 * np.pi), 1e-2)


@pytest.mark.parametrize("options", [{"loss": "poisson"}, {"loss": "huber"}, {"noise": "relative"}])
def test_a_faint_trend_is_cross_validated(options):
    x = np.linspace(0, 10, 50)
    y = np.random.default_rng(0).poisson(50 + 0.3 * x)
    ranking = jf.compare_models(["constant", "linear"], x, y, **options)
    assert list(ranking.table["cv_rmse"]) == approx(list(ranking.table["rmse"]), rel=0.1)


def test_each_curve_of_a_batch_has_its_own_best_form():
    xarray = pytest.importorskip("xarray")
    x, forms = np.linspace(1, 5, 12), ["linear", "power_law", "exponential_decay"]
    shapes = np.array([[2 * x + 3, x**3, 9 * np.exp(-x)], [x**0.5, np.exp(x) / 9 + 5, x * np.nan]])
    curves = shapes + np.random.default_rng(0).normal(0, 0.01, shapes.shape)
    coords = {"well": ["A", "B"], "depth": [10.0, 20, 40], "t": x}
    found = jf.compare_models(forms, "t", xarray.DataArray(curves, coords))
    alone = [jf.compare_models(forms, x, y) for y in curves.reshape(-1, 12)[:5]]
    assert list(found.best_label.values.flat) == [*(each.best_label for each in alone), ""]
    assert found.best_label.sel(well="A", depth=40) == "exponential_decay"
    assert found.delta_aicc["linear"][0, 1] == approx(alone[1].table["delta_aicc"]["linear"])
    assert found["power_law"].params["b"][0, 1] == approx(3, rel=0.01)
    assert found.table["wins"].sum() == 5 and "1 have no sound fit" in str(found)
    for ax in (found.plot(), found["linear"].plot().axes[0]):
        assert ax.get_xlim() == (5, 50) and [t.get_text() for t in ax.get_yticklabels()] == [
            "A",
            "B",
        ]
    plain = jf.compare_models(forms, x, curves[0], mask=[True, True, False])
    assert list(plain.best_label) == ["linear", "power_law", ""] and plain.plot().images
    plt.close("all")


def test_a_built_in_does_not_win_under_a_name_that_its_fit_belies():
    x = np.linspace(0, 3, 30)
    y = 2 * np.expm1(x) + np.random.default_rng(0).normal(0, 0.1, 30)
    formula = jf.models.saturating_exponential.equation
    ranking = jf.compare_models(["saturating_exponential", "exponential_growth", formula], x, y)
    assert list(ranking) == [formula, "exponential_growth", "saturating_exponential"]
    assert "belies its name" in str(ranking)
    upper, lower = ranking.plot().figure.axes
    assert lower.lines[0].get_ydata() == approx(ranking.best.residuals) and not upper.get_xlabel()
    plt.close("all")
