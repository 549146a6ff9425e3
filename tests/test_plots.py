import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import DECAY, decay, noisy
from pytest import approx

import jaxfit as jf

X, Y = noisy(decay, [3, 0.5, 1])
AWKWARD = r"_$\oops$ <b>"


@pytest.fixture(autouse=True)
def draw_and_close():
    yield
    for number in plt.get_fignums():
        plt.figure(number).savefig(io.BytesIO(), dpi=30)
    plt.close("all")


def test_a_fit_is_drawn_on_the_given_axes_with_its_names_as_text():
    table = pd.DataFrame({AWKWARD: X, "$y^$": Y})
    result, ax = jf.fit(DECAY, AWKWARD, "$y^$", data=table, sigma=0.05), plt.subplots()[1]
    assert result.plot(ax) is ax and (ax.get_xlabel(), ax.get_ylabel()) == (AWKWARD, "$y^$")
    x, y = ax.lines[-1].get_data()
    assert y == approx(result.predict(x)) and len(ax.get_legend().get_texts()) == 3
    assert len(result.plot_diagnostics().axes) == 3
    assert "<b>" not in jf.fit("linear", "$y^$", AWKWARD, data=table)._repr_html_()


def test_log_axes_keep_a_zero_and_dates_stay_dates():
    assert jf.fit(DECAY, X, Y).plot(logx=True, logy=True).get_xlim()[0] <= 0
    assert jf.fit(DECAY, X + 1, Y).plot(logx=True).get_xscale() == "log"
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(X, "D")
    assert jf.fit(DECAY, dates, Y).plot().lines[0].get_xdata().dtype.kind == "M"


def test_many_points_are_thinned_but_outliers_stay():
    x, y = noisy(decay, [3, 0.5, 1], 1_000_000)
    y[123_456] = 9
    drawn = jf.fit(DECAY, x, y, p0=[3, 0.5, 1]).plot().lines[0].get_ydata()
    assert len(drawn) < 50_000 and drawn.max() == 9


def test_several_predictors_are_drawn_against_the_fitted_values():
    result = jf.fit("a*u + b*v", {"u": X, "v": np.sqrt(X)}, Y)
    assert result.plot_diagnostics().axes[0].get_xlabel() == "Fitted y"


def test_comparisons():
    ranking = jf.compare_models({AWKWARD: "linear", "decay": DECAY}, X, Y)
    assert AWKWARD in ranking.plot().get_legend().get_texts()[1].get_text()
    assert "<b>" not in ranking._repr_html_()
    race = jf.compare_solvers("linear", X, Y, solvers=["lm", "lstsq"])
    assert [len(race.plot(kind=kind).lines) for kind in ("steps", "time", "paths")] == [2, 2, 4]


def test_groups_and_batches():
    table = pd.DataFrame({"x": X, "y": Y, "g": [AWKWARD, "b"] * 19 + ["c", "b"]})
    with pytest.warns(jf.FitWarning):
        groups = jf.fit_groups(DECAY, "x", "y", data=table, by="g")
    assert [ax.get_title("left") for ax in groups.plot().axes] == [
        f"g = {AWKWARD}",
        "g = b",
        "g = c (too few points)",
    ]
    assert (
        len(groups.plot(plt.subplots()[1]).axes[0].lines) == 4 and "<b>" not in groups._repr_html_()
    )
    batch = jf.fit_batch("linear", *noisy(decay, [3, 0.5, 1], curves=(8, 9)))
    assert np.array_equal(batch.plot().axes[0].images[0].get_array(), batch.params["a"])
    assert sum(bar.get_height() for bar in batch.plot(kind="histogram").axes[1].patches) == 72
