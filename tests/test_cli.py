import io
import json
import os
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import DECAY, decay, noisy, scipy_fit
from pytest import approx

from jaxfit.cli.commands import run

X, Y = noisy(decay, [3, 0.5, 1])
EXPECTED = dict(zip("akc", scipy_fit(decay, X, Y, [3, 0.5, 1])[0], strict=True))


@pytest.fixture
def jaxfit(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, in a folder that holds run.csv and runs.csv."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXFIT_CACHE", "")
    table = pd.DataFrame({"time": X, "signal": Y})
    table.to_csv("run.csv", index=False)
    table.assign(group=["=1+1", "[red]<i>$"] * 20, error=0.1).to_csv("runs.csv", index=False)

    def command(*arguments, status=0):
        with warnings.catch_warnings(action="ignore"):
            code = run(list(arguments))
        out, err = capsys.readouterr()
        assert code == status, err
        if status == 2:
            assert not out and err.count("\n") == 1
            return err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else out

    return command


def test_fit_save_and_predict(jaxfit):
    fitted = jaxfit(
        "fit", "run.csv", "--model", DECAY, "--json", "--save", "fit.json", "--out", "t.csv"
    )
    assert fitted["success"] and fitted["params"] == approx(EXPECTED)
    assert list(pd.read_csv("t.csv")["stderr"]) == approx(list(fitted["stderr"].values()))
    predicted = jaxfit("predict", "fit.json", "2", "-1", "--json")
    assert predicted["predicted"] == approx(decay(np.array([2, -1]), **EXPECTED))
    assert "lower" in jaxfit("predict", "fit.json", "2")


def test_columns_rows_and_constraints(jaxfit, monkeypatch):
    named = jaxfit(
        "fit",
        "runs.csv",
        "-x",
        "t=TIME",
        "-y",
        "2",
        "--sigma",
        "error",
        "-m",
        "a*exp(-k*t)+c",
        "--json",
    )
    assert named["params"] == approx(EXPECTED)
    options = [
        "--rows",
        "5:30",
        "--fixed",
        "c=1",
        "--bounds",
        "k=0.7:",
        "--p0",
        "a=1,k=1",
        "--json",
    ]
    held = jaxfit("fit", "run.csv", "-m", DECAY, *options)
    assert (held["params"]["k"], held["params"]["c"], held["n_points"]) == (0.7, 1, 25)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"x,y\n1,2\n2,\n3,6.1\n4,8\n")))
    assert "3 points (1 omitted)" in jaxfit("fit", "-", "-m", "linear")


def test_groups_keep_their_names_as_text(jaxfit, tmp_path):
    options = ["-x", "time", "-y", "signal", "-m", DECAY, "--by", "group", "--shared", "k"]
    assert "[red]<i>$" in jaxfit(
        "fit", "runs.csv", *options, "--out", "t.csv", "--report", "r.html", "--plot", "p.svg"
    )
    page = (tmp_path / "r.html").read_text()
    assert (
        "&lt;i&gt;" in page
        and "<i>" not in page
        and "http" not in page.replace("http-equiv", "").split("base64")[0]
    )
    assert pd.read_csv("t.csv")["group"][0] == "'=1+1"
    assert jaxfit("fit", "runs.csv", *options, "--json")["shared"]["k"]["value"] == approx(
        0.5, rel=0.05
    )


def test_compare_solvers_and_models(jaxfit, tmp_path):
    assert (
        jaxfit("compare", "run.csv", "-m", "linear", "-m", DECAY, "--json", "--report", "r.html")[
            "best"
        ]
        == DECAY
    )
    assert all(
        word in (tmp_path / "r.html").read_text()
        for word in ("delta_aicc", "Converged", "jaxfit 0.")
    )
    rows = jaxfit(
        "solvers", "run.csv", "-m", "linear", "--solver", "lm,lstsq", "--json", "--plot", "p.png"
    )["solvers"]
    assert [row["rss_ratio"] for row in rows] == approx([1, 1]) and (
        tmp_path / "p.png"
    ).stat().st_size
    assert "a*x**b" in jaxfit("models") and "jaxfit 0." in jaxfit("--version")


def test_an_untrustworthy_fit_exits_with_1(jaxfit):
    assert jaxfit("fit", "run.csv", "-m", "a*x + b*x", "--json", status=1)["stderr"] == {
        "a": None,
        "b": None,
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("fit nowhere.csv -m linear", "Can't read nowhere.csv"),
        ("fit run.csv", "--model"),
        ("fit run.csv -m linear --bogus", "--bogus"),
        ("fit runs.csv -m linear", "-x and -y"),
        ("fit run.csv -m linear -x tim", "Did you mean 'time'"),
        ("fit run.csv -m lineer", "Did you mean 'linear'"),
        ("fit run.csv -m linear --rows 90:99", "--rows"),
        ("fit run.csv -m linear --p0 a", "a=1.5"),
        ("fit run.csv -m linear --out ./run.csv", "would overwrite the input"),
        ("fit run.csv -m linear --save a.csv --out a.csv", "would overwrite --save"),
        ("fit run.csv -m linear --plot no/p.png", "folder that exists"),
        ("predict run.csv 1", "not a saved result"),
    ],
)
def test_bad_input_is_one_line(jaxfit, arguments, words):
    assert words in jaxfit(*arguments.split(), status=2)


def test_a_link_to_the_input_is_not_overwritten(jaxfit):
    os.link("run.csv", "same.csv")
    assert "overwrite" in jaxfit("fit", "run.csv", "-m", "linear", "--out", "same.csv", status=2)


def test_lab_files_give_the_same_power_law(jaxfit, tmp_path, run1):
    table = pd.DataFrame(dict(zip(["Rate", "Loss"], run1, strict=True)))
    text = table.to_csv(index=False)
    table.to_excel("run.xlsx", index=False)
    forms = [
        table.to_csv(index=False, sep=";", decimal=",").encode("utf-8-sig"),
        table.to_csv(index=False, sep="\t", lineterminator="\r\n").encode("utf-16"),
        table.to_csv(index=False, header=False, sep=" ").encode(),
        ("Filter at 20 °C\n# run 1\n\n" + text.replace("\n", "\nm/h,m\n", 1)).encode("cp1252"),
        text.replace(",", " , ").replace("\n", ",\n\n").encode(),
        (tmp_path / "run.xlsx").read_bytes(),
        table.to_parquet(),
    ]
    for form in forms:
        (tmp_path / "lab").write_bytes(form)
        assert jaxfit("fit", "lab", "-m", "power_law", "--json")["params"]["b"] == approx(
            1.656130753
        )
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(run1[0], "D")
    table.assign(Rate=dates).to_csv("lab", index=False)
    assert jaxfit("fit", "lab", "-m", "power_law", "--json", "--save", "f.json")["params"][
        "b"
    ] == approx(1.656130753)
    assert jaxfit("predict", "f.json", "2024-02-20", "--json")["predicted"] == approx([0.416988519])


def test_the_cache_may_be_damaged_or_unusable(jaxfit, tmp_path):
    def fit_with(cache):
        command = [sys.executable, "-m", "jaxfit", "fit", "run.csv", "-m", DECAY, "--json"]
        done = subprocess.run(
            command, capture_output=True, env=os.environ | {"JAXFIT_CACHE": cache}, check=True
        )
        assert not done.stderr and json.loads(done.stdout)["params"] == approx(EXPECTED)

    fit_with("cache")
    entries = list((tmp_path / "cache").iterdir())
    assert entries
    fit_with("cache")
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:99])
    fit_with("cache")
    fit_with("run.csv/cache")


def test_help_has_examples_and_needs_no_jax():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "jaxfit", "fit", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Examples" in done.stdout and "jaxlib" not in done.stderr and "pandas" not in done.stderr
