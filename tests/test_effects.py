"""Log scales and covariates, against SciPy on models that are written out by hand."""

import pickle

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import optimize, stats

import jaxfit as jf

RNG = np.random.default_rng(0)
MODEL = "top/(1 + ec50/dose)"
TABLE = pd.DataFrame(
    {
        "dose": np.tile(np.geomspace(0.1, 100, 12), 3),
        "drug": np.repeat(["B", "A", "C"], 12),
        "weight": RNG.uniform(50, 90, 36),
    }
)


def by_hand(table, top, log_ec50, top_weight, b, c):
    shift = b * (table["drug"] == "B") + c * (table["drug"] == "C")
    return (top + top_weight * table["weight"]) / (1 + np.exp(log_ec50 + shift) / table["dose"])


TRUTH = [60, 1, 0.5, 0.8, -1]
TABLE["y"] = by_hand(TABLE, *TRUTH) + RNG.normal(0, 3, 36)
WANT, COV = optimize.curve_fit(lambda _, *p: by_hand(TABLE, *p), None, TABLE["y"], TRUTH)
NAMES = ["top", "ec50", "top_weight", "ec50_drug_B", "ec50_drug_C"]
OWN = dict(zip(NAMES, [WANT[0], np.exp(WANT[1]), *WANT[2:]], strict=True))
EFFECTS = {"log": ["ec50"], "covariates": {"top": "weight", "ec50": ["drug"]}}
ONE = TABLE[:12]


def close(want):
    return approx(want, rel=1e-4)


@pytest.fixture(scope="module")
def result():
    return jf.fit(MODEL, "dose", "y", data=TABLE, **EFFECTS)


def test_estimates_are_in_their_own_units(result):
    stretch = np.array([1, OWN["ec50"], 1, 1, 1])
    assert list(result.params) == NAMES and result.params == close(OWN)
    assert result.cov == approx(COV * np.outer(stretch, stretch), rel=1e-3, abs=1e-7)
    assert list(result.stderr.values()) == close(np.sqrt(np.diag(result.cov)))
    limits = np.exp(WANT[1] + stats.t.ppf([0.025, 0.975], 31) * COV[1, 1] ** 0.5)
    assert list(result.confint(method="wald").loc["ec50"]) == close(limits)
    assert list(result.table().loc["ec50", ["lower", "upper"]]) == close(limits)
    assert result.derive("ec50*exp(ec50_drug_B)").value == close(np.exp(WANT[1] + WANT[3]))
    assert (
        "ec50 is given at drug = A" in str(result) and f"{OWN['ec50']:.3g}"[:3] in result.equation
    )


def test_new_points_take_the_columns(result, tmp_path):
    new = pd.DataFrame({"dose": [1.0, 5.0], "drug": ["C", "A"], "weight": [60, 70]})
    want = by_hand(new, *WANT).to_numpy()
    result.save(tmp_path / "fit.json")
    for found in (result, jf.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(result))):
        assert found.params == result.params and found.predict(new) == close(want)
        assert found.invert(want, covariates=new).value == close([1, 5])
    assert result.invert(new.assign(y=want)).value == close([1, 5])
    with pytest.raises(jf.InputError, match="level of drug: 'D'"):
        result.predict(new.assign(drug="D"))
    for call in (result.predict, result.invert):
        with pytest.raises(jf.InputError, match=r"weight.*drug"):
            call([1.0])


def test_a_log_scale_changes_only_the_intervals():
    options = {"data": ONE, "bounds": {"ec50": (0.5, 50)}, "tied": {"top": "20*ec50*gain"}}
    plain, logged = (jf.fit(MODEL, "dose", "y", log=log, **options) for log in ([], "ec50"))
    assert logged.params == close(plain.params) and logged.stderr == close(plain.stderr)
    profiles = (found.confint(method="profile").to_numpy() for found in (plain, logged))
    assert next(profiles) == approx(next(profiles), rel=1e-3)
    resampled = (found.confint(method="bootstrap", n_samples=200) for found in (plain, logged))
    assert list(next(resampled).loc["ec50"]) == approx(list(next(resampled).loc["ec50"]), rel=0.1)
    assert float(logged.log_likelihood(plain.params)) == close(
        float(plain.log_likelihood(plain.params))
    )


@pytest.mark.parametrize(
    "options",
    [
        {"fixed": {"ec50": 4.0}},
        {"bounds": {"ec50": (-1, 2)}},
        {"priors": {"ec50": (2, 0.3)}, "sigma": 3.0, "absolute_sigma": True},
        {"p0": [90, 5], "solver": "adam"},
    ],
)
def test_what_is_said_of_a_parameter_is_in_its_own_units(options):
    plain, logged = (
        jf.fit(MODEL, "dose", "y", data=ONE, log=log, **options) for log in (None, "ec50")
    )
    assert logged.params == approx(plain.params, rel=1e-3) and logged.flags == plain.flags


def test_batches_groups_and_shared_fits_agree_with_one_fit(result):
    twice = pd.concat([TABLE.assign(run=1), TABLE.assign(run=2)], ignore_index=True)
    batch = jf.fit_batch(MODEL, "dose", np.array([TABLE["y"]] * 2), data=TABLE, **EFFECTS)
    groups = jf.fit_groups(MODEL, "dose", "y", data=twice, by="run", **EFFECTS)
    for many in (batch, groups):
        assert {name: values[1] for name, values in many.params.items()} == close(OWN)
        assert many.to_frame()["ec50_stderr"][0] == close(result.stderr["ec50"])
        assert many[1].params == close(OWN)
        assert many.predict(TABLE[:3])[0] == close(result.fitted[:3])
    assert batch._preview()["median"]["ec50"] == close(OWN["ec50"])
    want = result.confint()["upper"]["ec50"]
    assert batch.confint()["ec50"].upper[0] == close(want) == groups.confint()["upper"][1]
    shared = jf.fit_groups(MODEL, "dose", "y", data=twice, by="run", shared=NAMES[1:], **EFFECTS)
    row = shared.shared.loc["ec50"]
    assert row["value"] == close(OWN["ec50"]) and row["lower"] * row["upper"] == close(
        row["value"] ** 2
    )
    assert shared.stderr["ec50"][0] == close(row["stderr"])


def test_a_ranking_applies_them_where_a_model_has_the_parameter(result):
    ranking = jf.compare_models([MODEL, "linear"], "dose", "y", data=TABLE, **EFFECTS)
    assert ranking.best.aicc == close(result.aicc)
    assert ranking["linear"].params["a"] == close(np.polyfit(TABLE["dose"], TABLE["y"], 1)[0])


def test_large_effects_are_found_with_no_start():
    x, level = np.tile(np.linspace(0, 100, 150), 3), np.repeat([0, 1, 2], 150)
    noise = np.random.default_rng(1).normal(0, 0.05, 450)
    table = pd.DataFrame({"x": x, "level": pd.Categorical(level), "kelvin": 300 + 20 * level})

    def peak(x, a, mu, s):
        return a * np.exp(-(((x - mu) / s) ** 2))

    y = peak(x, 2, np.array([20, 80, 45])[level], 2) + noise
    found = jf.fit(peak, "x", y, data=table, log=["a", "s"], covariates={"mu": "level"}).params
    assert list(found.values()) == approx([2, 20, 2, 60, 25], rel=0.03)
    y = np.sin(0.2 * 2.0**level * x) + noise
    found = jf.fit("a*sin(w*x)", "x", y, data=table, log="w", covariates={"w": "kelvin"}).params
    assert found["w_kelvin"] == approx(np.log(2) / 20, rel=0.01)


def test_counts_take_covariates():
    counts = np.random.default_rng(2).poisson(np.where(TABLE["drug"] == "B", 20, 5) * TABLE["dose"])
    options = {"loss": "poisson", "log": "a", "covariates": {"a": "drug"}}
    found = jf.fit("a*dose", "dose", counts, data=TABLE, **options).params
    b, a, _ = counts.reshape(3, 12).sum(1) / ONE["dose"].sum()
    assert [found["a"], found["a_drug_B"]] == close([a, np.log(b / a)])


def test_a_plot_overlays_the_levels():
    ax = jf.fit(MODEL, "dose", "y", data=TABLE, covariates={"ec50": "drug"}).plot()
    assert {"drug = A", "drug = B", "drug = C"} <= {
        t.get_text() for t in ax.get_legend().get_texts()
    }


def test_rows_with_no_covariate_can_be_omitted():
    holed = TABLE.assign(
        drug=TABLE["drug"].mask(TABLE.index == 3), y=TABLE["y"].mask(TABLE["drug"] == "A")
    )
    found = jf.fit(MODEL, "dose", "y", data=holed, nan_policy="omit", covariates={"ec50": "drug"})
    assert list(found.params) == ["top", "ec50", "ec50_drug_C"] and found.n_omitted == 13


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"log": ["ec5"]}, "Did you mean 'ec50'"),
        ({"log": True}, "log takes names"),
        ({"log": "ec50", "p0": {"ec50": 0}}, "start must be positive"),
        ({"log": "ec50", "fixed": {"ec50": -1}}, "must be positive"),
        ({"log": "top", "tied": {"top": "2*ec50"}}, "tied"),
        ({"covariates": ["drug"]}, "maps parameters"),
        ({"covariates": {"top": "age"}}, "Unknown column 'age'"),
        ({"covariates": {"top": "one"}}, "one is constant"),
        ({"covariates": {"top": "holed"}}, "holed is NaN in row 0"),
    ],
)
def test_bad_input_names_its_cause(options, words):
    table = TABLE.assign(one="a", holed=TABLE["weight"].shift())
    with pytest.raises(jf.InputError, match=words):
        jf.fit(MODEL, "dose", "y", data=table, **options)


def test_rows_that_depend_on_each_other_need_covariates_that_are_constant_in_a_curve(tmp_path):
    def total(x, a):
        return a * np.cumsum(x)

    table = TABLE.assign(y=np.repeat([3, 2, 5], 12) * np.tile(np.cumsum(ONE["dose"]), 3))
    options = {"data": table, "covariates": {"a": "drug"}}
    with pytest.raises(jf.ModelError, match="rows depend"):
        jf.fit(total, "dose", "y", **options)
    found = jf.fit_groups(
        total, "dose", "y", by="drug", shared=["a", "a_drug_B", "a_drug_C"], **options
    )
    assert list(found.shared["value"]) == close([2, 1, 3])
    found["C"].save(tmp_path / "c.json")
    assert jf.load(tmp_path / "c.json", total).fitted == close(table["y"][24:].to_numpy())
