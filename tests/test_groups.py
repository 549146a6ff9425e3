import numpy as np
import pandas as pd
import pytest
from helpers import DECAY, assert_matches, decay, scipy_fit
from pytest import approx
from scipy import stats

import jaxfit as jf


def uneven(sizes, seed=0):
    random = np.random.default_rng(seed)
    group = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x = random.uniform(0, 10, len(group))
    y = decay(x, 3 + group % 3, 0.5, 1) + 0.03 * random.normal(size=len(x))
    return pd.DataFrame({"g": group, "x": x, "y": y})


def test_uneven_groups_match_separate_fits():
    table = uneven([*range(15, 115), 3000])
    groups = jf.fit_groups(DECAY, "x", "y", data=table, by="g")
    frame = groups.to_frame()
    assert list(frame.columns[:3]) == ["g", "a", "a_stderr"] and frame["success"].all()
    for key in (0, 60, 100):
        rows = table[table["g"] == key]
        expected = scipy_fit(decay, rows["x"], rows["y"], [3, 0.5, 1])
        assert (frame.loc[key, "k"], frame.loc[key, "k_stderr"]) == approx(
            (expected[0][1], expected[1][1]), rel=1e-3
        )
        assert_matches(groups[key], expected, 1e-4)


def test_small_groups_are_marked_and_missing_keys_kept():
    table = uneven([20, 2, 20, 20])
    table["g"] = table["g"].map({0: "a", 1: "b", 2: None, 3: "d"})
    table.loc[table["g"] == "d", "y"] = np.nan
    with pytest.warns(jf.FitWarning, match="2 too_few_points"):
        groups = jf.fit_groups(DECAY, "x", "y", data=table, by="g", nan_policy="omit")
    frame = groups.to_frame()
    assert list(frame["success"]) == [True, False, False, True] and pd.isna(frame["g"][3])
    assert list(frame["n_points"]) == [20, 2, 0, 20] and "20 rows were omitted" in str(groups)


@pytest.mark.parametrize("count", [3, 40])
def test_shared_parameters_match_one_big_fit(count):
    table = uneven([2, *range(12, 11 + count)])
    g = table["g"].to_numpy()

    def joint(x, k, c, *a):
        return decay(x, np.array(a)[g], k, c)

    params, errors = scipy_fit(joint, table["x"], table["y"], [0.5, 1, *[3] * count])
    groups = jf.fit_groups(DECAY, "x", "y", data=table, by="g", shared=["k", "c"])
    assert list(groups.shared["value"]) == approx(params[:2])
    assert list(groups.shared["stderr"]) == approx(errors[:2], rel=1e-5)
    assert groups.params["a"] == approx(params[2:]) and groups.stderr["a"] == approx(
        errors[2:], rel=1e-5
    )
    assert groups[1].stderr["a"] == approx(errors[3], rel=1e-5)


def test_the_sharing_test_is_an_f_test():
    table = uneven([20, 25, 30])
    apart = jf.fit_groups(DECAY, "x", "y", data=table, by="g").total_rss
    same = jf.fit_groups(DECAY, "x", "y", data=table, by="g", shared="k")
    statistic = (same.total_rss - apart) / 2 / (apart / 66)
    assert same.sharing_test()[:2] == approx((statistic, stats.f.sf(statistic, 2, 66)))
    assert "groups differ" in str(jf.fit_groups(DECAY, "x", "y", data=table, by="g", shared="a"))


def test_a_shared_parameter_that_the_groups_absorb_is_flagged():
    with pytest.warns(jf.FitWarning, match="unidentifiable"):
        groups = jf.fit_groups("a*x + b + c", "x", "y", data=uneven([9, 9]), by="g", shared="c")
    assert np.isinf(groups.stderr["b"]).all() and np.isfinite(groups.stderr["a"]).all()


def test_labels_as_an_array_and_a_key_named_like_a_parameter():
    table = uneven([9, 9]).rename(columns={"g": "a"})
    by_name = jf.fit_groups("linear", "x", "y", data=table, by="a").to_frame()
    by_array = jf.fit_groups("linear", table["x"], table["y"], by=table["a"].to_numpy()).to_frame()
    assert list(by_name["a"]) == [0, 1] and list(by_name["fit_a"]) == list(by_array["a"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"by": "gg"}, "Did you mean 'g'"), ({"shared": ["q"]}, "shared parameter 'q'")],
)
def test_mistakes_get_a_message(changes, words):
    with pytest.raises(jf.InputError, match=words):
        jf.fit_groups(DECAY, "x", "y", **{"data": uneven([9, 9]), "by": "g", **changes})


def test_padding_does_not_count_in_groups_that_are_read_in_slabs():
    table = uneven([70_000, 100_000])
    rows = table[table["g"] == 0]
    groups, alone = (
        jf.fit_groups(DECAY, "x", "y", data=table, by="g"),
        jf.fit(DECAY, rows.x, rows.y),
    )
    assert (groups.rss[0], groups.params["k"][0]) == approx((alone.rss, alone.params["k"]))


MODELS = {"fall": DECAY, "rise": "b*(1 - exp(-k*x))", "slow": DECAY}


def rise_and_fall():
    table = uneven([20, 25, 30])
    rising = table["g"] == 1
    table.loc[rising, "y"] = 5 - table["y"]
    return table.assign(g=table["g"].map(dict(enumerate(MODELS))))


def test_a_model_for_each_group():
    table = rise_and_fall()
    limits = {"bounds": {"b": (0, 3.9)}, "fixed": {"c": {"fall": 1.0, "slow": 1.01}}}
    groups = jf.fit_groups(MODELS, "x", "y", data=table, by="g", **limits)
    rows = table[table["g"] == "slow"]
    alone = jf.fit(DECAY, rows.x, rows.y, fixed={"c": 1.01})
    assert groups["slow"].params == approx(alone.params) and groups.aicc[2] == approx(alone.aicc)
    assert groups.params["b"] == approx([np.nan, 3.9, np.nan], nan_ok=True)
    assert list(groups.to_frame()["a_stderr"].isna()) == [False, True, False]
    assert groups.predict([0, 1])[1] == approx(groups["rise"].predict([0, 1]))
    assert list(groups.confint()["parameter"]) == list("akcbkakc")
    assert list(groups.derive("2*a")["g"]) == ["fall", "slow"] and "3 converged" in str(groups)


def test_models_that_share_a_parameter_and_its_prior():
    table = rise_and_fall()
    g = table["g"].to_numpy()

    def joint(x, k, a, c, b, other_a, other_c):
        x = x[:-1]
        falls = np.where(g == "fall", decay(x, a, k, c), decay(x, other_a, k, other_c))
        return np.append(np.where(g == "rise", b * (1 - np.exp(-k * x)), falls), k)

    known = {"sigma": np.append(np.full(75, 0.03), 0.005), "absolute_sigma": True}
    x, y = np.append(table["x"], 0), np.append(table["y"], 0.48)
    params, errors = scipy_fit(joint, x, y, [0.5, 3, 1, 4, 5, 1], **known)
    options = known | {"sigma": 0.03, "priors": {"k": (0.48, 0.005)}}
    groups = jf.fit_groups(MODELS, "x", "y", data=table, by="g", shared="k", **options)
    assert (groups.params["k"][1], groups["rise"].params["b"]) == approx(params[[0, 3]])
    assert (groups["rise"].stderr["b"], groups.stderr["a"][2]) == approx(errors[3:5], rel=1e-5)
    profiles, usual = groups.confint(method="profile"), groups.confint()
    assert list(profiles["upper"]) == approx(list(usual["upper"]), rel=1e-3)


@pytest.mark.parametrize(
    ("models", "changes", "words"),
    [
        ({"fall": DECAY, "rise": DECAY}, {}, "'slow' has no model"),
        (MODELS | {"slw": DECAY}, {}, "group 'slw'"),
        (MODELS, {"p0": {"q": 1}}, "parameter 'q'"),
        (MODELS, {"p0": [1, 1, 1]}, "by name"),
    ],
)
def test_mistakes_in_the_models_get_a_message(models, changes, words):
    with pytest.raises(jf.InputError, match=words):
        jf.fit_groups(models, "x", "y", data=rise_and_fall(), by="g", **changes)
