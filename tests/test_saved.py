import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import DECAY, decay, noisy, quietly
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import jaxfit as jf

X, Y = noisy(decay, [3, 0.5, 1])
FIXTURE = Path(__file__).parent / "fixtures/format_1.json"
FITS = {
    "plain": lambda: jf.fit("exponential_decay", X, Y),
    "weighted": lambda: jf.fit(DECAY, X, Y, sigma=1 + X, bounds={"k": (0.6, None)}, fixed={"c": 1}),
    "robust": lambda: jf.fit(
        DECAY, X, np.where(X == 0, np.nan, Y), loss="huber", nan_policy="omit"
    ),
    "optax": lambda: jf.fit("quadratic", X, Y, solver="sgd"),
    "sandwich": lambda: jf.fit("linear", X, Y).with_robust_errors(),
    "dates": lambda: jf.fit(DECAY, pd.Timestamp("2024-01-01") + pd.to_timedelta(X, "D"), Y),
    "redundant": lambda: jf.fit("a*exp(b - k*x)", X, Y),
    "failed": lambda: jf.fit(DECAY, X, -X),
}


@pytest.mark.parametrize("kind", FITS)
def test_a_result_comes_back_whole(tmp_path, kind):
    with quietly():
        result = FITS[kind]()
    result.save(tmp_path / "fit.json")
    json.loads((tmp_path / "fit.json").read_text(), parse_constant=pytest.fail)
    for loaded in (jf.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(result))):
        assert str(loaded) == str(result) and (loaded.params, loaded.stderr) == (
            result.params,
            result.stderr,
        )
        for name in ("cov", "residuals", "history"):
            np.testing.assert_array_equal(getattr(loaded, name), getattr(result, name))
        np.testing.assert_array_equal(loaded.band(X), result.band(X))


def test_format_1_opens_in_a_fresh_process():
    code = f"import jaxfit as jf; r = jf.load({str(FIXTURE)!r});"
    code += "print(*r.band(2.0), r.confint(method='profile').upper.k)"
    result = jf.fit(DECAY, X[::4], Y[::4])
    printed = list(map(float, subprocess.check_output([sys.executable, "-c", code]).split()))
    assert printed == approx([*result.band(2.0), result.confint(method="profile").upper.k])


def test_format_2_opens():
    options = {"noise": "lognormal", "tied": {"c": "a/3"}, "priors": {"k": (0.5, 0.05)}}
    result = jf.fit(DECAY, X[::4], Y[::4], **options)
    loaded = jf.load(FIXTURE.with_name("format_2.json"))
    assert loaded.params == approx(result.params) and loaded.aicc == approx(result.aicc)
    profiles = (each.confint(method="profile") for each in (loaded, result))
    np.testing.assert_allclose(*profiles, 1e-4)


def test_a_function_is_handed_back_and_checked(tmp_path):
    result, path = jf.fit(decay, X, Y), tmp_path / "fit.json"
    result.save(path)
    assert jf.load(path, model=decay).predict(3.0) == result.predict(3.0)
    with pytest.raises(jf.InputError, match=r"function decay\. Pass it as model="):
        jf.load(path)
    for other in (lambda x, a, k, c: decay(x, a, k, c) * 1.001, lambda x, a, b: a * x + b):
        with pytest.raises(jf.ModelError):
            jf.load(path, model=other)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: text.replace('"a": 3', '"a": 4').replace('"a": 2', '"a": 4'), "damaged"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 99'), "Upgrade"),
        (lambda text: "[1]", "not a saved"),
        (lambda text: "[" * 100_000, "damaged"),
    ],
)
def test_damaged_and_newer_files_are_explained(tmp_path, change, words):
    (tmp_path / "fit.json").write_text(change(FIXTURE.read_text()))
    with pytest.raises(jf.InputError, match=words):
        jf.load(tmp_path / "fit.json")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.floats(0, 1), st.integers(0, 20), st.binary(max_size=4))
def test_any_change_loads_the_same_or_is_our_error(tmp_path_factory, where, cut, added):
    raw, path = FIXTURE.read_bytes(), tmp_path_factory.getbasetemp() / "mutant.json"
    at = int(where * len(raw))
    path.write_bytes(raw[:at] + added + raw[at + cut :])
    try:
        loaded = jf.load(path)
    except jf.InputError:
        return
    assert loaded.params == jf.load(FIXTURE).params


def test_a_batch_exports_a_table(tmp_path):
    batch = jf.fit_batch("linear", X, [Y, 2 * Y])
    batch.export(tmp_path / "fits.csv")
    assert list(pd.read_csv(tmp_path / "fits.csv")["a"]) == approx(batch.params["a"])


def test_an_old_fit_with_errors_in_x_keeps_its_criteria(shared_data, tmp_path):
    folder = shared_data / "saved-format-1"
    expected = json.loads((folder / "expected.json").read_text())["errors_in_x"]["aicc"]
    jf.load(folder / "errors_in_x.json").save(tmp_path / "again.json")
    assert jf.load(tmp_path / "again.json").aicc == pytest.approx(expected)
