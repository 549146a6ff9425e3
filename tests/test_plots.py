import io

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import DECAY, decay, noisy, quietly
from pytest import approx
from scipy import stats

import jaxfit as jf

X, Y = noisy(decay, [3, 0.5, 1])
AWKWARD = r"_$\oops$ <b>"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def render(artist):
    artist.figure.savefig(io.BytesIO(), format="raw", dpi=30)


def named(ax):
    return {line.get_label(): line for line in ax.lines}


def test_a_fit_is_drawn_on_the_given_axes_with_its_names_as_text():
    table = pd.DataFrame({AWKWARD: X, "$y^$": Y})
    result, ax = jf.fit(DECAY, AWKWARD, "$y^$", data=table, sigma=0.05), plt.subplots()[1]
    assert result.plot(ax) is ax and (ax.get_xlabel(), ax.get_ylabel()) == (AWKWARD, "$y^$")
    x, y = ax.lines[-1].get_data()
    assert y == approx(result.predict(x)) and len(ax.get_legend().get_texts()) == 3
    render(result.plot_diagnostics())
    assert "<b>" not in jf.fit("linear", "$y^$", AWKWARD, data=table)._repr_html_()


def test_a_log_axis_is_broken_to_keep_a_zero():
    figure = jf.fit(DECAY, X, Y).plot_diagnostics(logx=True)
    figure.draw_without_rendering()
    main, residuals, _ = figure.axes
    x = main.lines[-1].get_xdata()
    assert x[0] == 0 and np.isnan(x[1]) and np.diff(np.log(x[2:]), 2) == approx(0)
    ticks = [text.get_window_extent() for text in residuals.get_xticklabels()]
    assert residuals.get_xlim()[0] < 0 and all(t.count_overlaps(ticks) == 1 for t in ticks)
    assert jf.fit(DECAY, X + 1, Y).plot(logx=True, logy=True).get_xscale() == "log"


def test_dates_stay_dates():
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(X, "D")
    assert jf.fit(DECAY, dates, Y).plot().lines[0].get_xdata().dtype.kind == "M"


def test_a_legend_makes_room_for_itself():
    x, y = np.random.default_rng(0).uniform(size=(2, 500))
    ax = jf.fit("linear", x, y).plot()
    ax.figure.draw_without_rendering()
    assert (
        not ax.get_legend().get_window_extent().count_contains(ax.transData.transform(np.c_[x, y]))
    )


def test_many_points_are_thinned_but_outliers_stay():
    x, y = noisy(decay, [3, 0.5, 1], 200_000)
    y[123_456] = 9
    drawn = jf.fit(DECAY, x, y, p0=[3, 0.5, 1]).plot().lines[0].get_ydata()
    assert len(drawn) < 50_000 and drawn.max() == 9


def test_masked_rows_are_left_out():
    result = jf.fit(DECAY, X, np.ma.masked_less(np.where(X < 2, -999, Y), -1))
    main, residuals, quantiles = result.plot_diagnostics().axes
    assert main.lines[0].get_ydata() == approx(Y[X >= 2]) and not main.containers
    assert residuals.lines[0].get_ydata() == approx(result.residuals)
    assert len(quantiles.lines[0].get_ydata()) == result.n_points


def test_data_are_drawn_on_the_scale_of_the_curve():
    result = jf.fit(DECAY, X, Y, p0=[3, 0.5, 1], noise="lognormal")
    assert result.plot().lines[0].get_ydata() == approx(Y)
    assert result.plot_residuals().lines[0].get_ydata() == approx(np.log(Y / result.fitted))
    trials = np.arange(20, 60)
    wins = np.random.default_rng(0).binomial(trials, 0.3 + X / 25)
    ax = jf.fit("linear", X, wins, loss="binomial", trials=trials).plot()
    assert ax.lines[0].get_ydata() == approx(wins / trials) and len(ax.collections) == 1


def test_several_predictors():
    result = jf.fit("a*u + b*v", {"u": X, "v": np.sqrt(X)}, Y)
    assert result.plot().get_xlabel() == "Fitted y"
    assert result.plot(x="v").lines[1].get_xydata() == approx(np.c_[np.sqrt(X), result.fitted])
    with pytest.raises(jf.InputError, match="predictor"):
        result.plot(x="w")
    result = jf.fit("a*u + b*v", {"u": X, "v": np.tile([1, 2], 20)}, Y)
    u, y = named(result.plot(x="u"))["v = 2"].get_data()
    assert y == approx(result.params["a"] * u + 2 * result.params["b"])


def test_components_add_up_to_the_curve():
    result = jf.fit(jf.models.linear.named("slope") + jf.Model("k*sqrt(x)").named("root"), X, Y)
    lines = named(result.plot(components=True, label="sum"))
    assert lines["slope"].get_ydata() + lines["root"].get_ydata() == approx(
        lines["sum"].get_ydata()
    )


def test_complex_values_and_several_outputs():
    z = Y * np.exp(-1j * X / 5)
    result = jf.fit("a*exp(-1j*x/5)", X, z)
    assert result.plot().lines[0].get_xydata() == approx(np.c_[z.real, -z.imag])
    x, y = named(result.plot(x="x"))["Im y"].get_data()
    assert y == approx(result.predict(x).imag)
    table = pd.DataFrame({"x": X, "one": Y, AWKWARD: Y * X})
    result = jf.fit(lambda x, a: jnp.stack([a + x, a * x], 1), "x", ["one", AWKWARD], data=table)
    x, y = named(ax := result.plot())[f" {AWKWARD}"].get_data()
    assert y == approx(result.params["a"] * x)
    render(ax)


def test_rows_that_depend_on_each_other_are_drawn_at_their_own_x():
    result = jf.fit(lambda x, a, b: a * jnp.cumsum(x) + b, X, Y)
    assert result.plot().lines[-1].get_xydata() == approx(np.c_[X, result.fitted])


def test_the_regions_of_a_linear_model_are_the_textbook_ellipses():
    result = jf.fit("quadratic", X, Y)
    outlines = result.plot_contour("c", "a", levels=[0.5, 0.9]).collections[1].get_paths()
    precision = np.linalg.inv(np.polyfit(X, Y, 2, cov=True)[1][::-2, ::-2])
    for outline, level in zip(outlines, (0.5, 0.9), strict=True):
        d = outline.vertices - np.polyfit(X, Y, 2)[::-2]
        assert (d @ precision * d).sum(1) == approx(2 * stats.f.ppf(level, 2, 37), rel=0.01)
    for names, words in [("az", "Unknown"), ("aa", "different"), ("ab", "fixed")]:
        with pytest.raises(jf.InputError, match=words):
            jf.fit("quadratic", X, Y, fixed={"b": 0}).plot_contour(*names)


def test_comparisons():
    models = {AWKWARD: "linear", "decay": DECAY}
    ranking = jf.compare_models(models, X, Y)
    assert AWKWARD in ranking.plot().get_legend().get_texts()[1].get_text()
    assert "<b>" not in ranking._repr_html_()
    ranking = jf.compare_models(models, X, Y, by=np.tile([1, 2], 20))
    figure = ranking.plot().figure
    x, y = figure.axes[1].lines[1].get_data()
    assert y == approx(ranking.best[2].predict(x)) and len(figure.legends[0].get_texts()) == 2
    render(figure)
    race = jf.compare_solvers("linear", X, Y, solvers=["lm", "lstsq"])
    assert [len(race.plot(kind=kind).lines) for kind in ("steps", "time", "paths")] == [2, 2, 4]


def test_groups_and_batches():
    table = pd.DataFrame({"x": X + 1, "y": Y, "g": [AWKWARD, "b"] * 19 + ["c", "b"]})
    with quietly():
        groups = jf.fit_groups(DECAY, "x", "y", data=table, by="g")
    render(figure := groups.plot(logx=True))
    titles = [f"g = {AWKWARD}", "g = b", "g = c (too few points)"]
    assert [ax.get_title("left") for ax in figure.axes] == titles
    assert {ax.get_xscale() for ax in figure.axes} == {"log"}
    assert len(groups.plot(plt.subplots()[1]).axes[0].lines) == 4
    assert "<b>" not in groups._repr_html_()
    batch = jf.fit_batch("linear", *noisy(decay, [3, 0.5, 1], curves=(8, 9)))
    assert np.array_equal(batch.plot().axes[0].images[0].get_array(), batch.params["a"])
    assert sum(bar.get_height() for bar in batch.plot(kind="histogram").axes[1].patches) == 72
