import io
import json
import os
import re
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import DECAY, decay, noisy, scipy_fit
from pytest import approx
from scipy import optimize, special, stats

import jaxfit as jf
from jaxfit.cli.commands import run

X, Y = noisy(decay, [3, 0.5, 1])
EXPECTED = dict(zip("akc", scipy_fit(decay, X, Y, [3, 0.5, 1])[0], strict=True))


@pytest.fixture
def jaxfit(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, in a folder that holds run.csv and runs.csv."""
    monkeypatch.chdir(tmp_path)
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


def test_ties_priors_and_noise(jaxfit):
    tied = jaxfit("fit", "run.csv", "-m", DECAY, "--tied", "c=maximum(a,0)/3", "--json")["params"]
    expected = scipy_fit(lambda x, a, k: decay(x, a, k, a / 3), X, Y, [3, 0.5])[0]
    assert [tied["a"], tied["k"], 3 * tied["c"]] == approx([*expected, expected[0]])

    options = ["--sigma", "1.0", "--absolute-sigma", "--prior", "c=-5,0.1", "--json"]
    pulled = jaxfit("fit", "run.csv", "-m", "constant", *options)
    assert pulled["params"]["c"] == approx((Y.sum() - 500) / (len(Y) + 100))

    median = jaxfit("fit", "run.csv", "-m", "constant", "--noise", "lognormal", "--json")
    assert median["params"]["c"] == approx(stats.gmean(Y))


@pytest.mark.parametrize("trials", ["20", "tries"])
def test_a_binomial_fit_and_its_profile(jaxfit, trials):
    hits = np.array([1, 0, 3, 2])
    pd.DataFrame({"x": range(4), "y": hits, "tries": 20}).to_csv("hits.csv", index=False)
    options = ["--loss", "binomial", "--trials", trials, "--interval", "profile", "--level", "0.9"]
    found = jaxfit("fit", "hits.csv", "-y", "y", "-x", "x", "-m", "constant", *options, "--json")

    def excess(p):
        gap = special.rel_entr([6, 74], [80 * p, 80 * (1 - p)]).sum()
        return 2 * gap - stats.chi2.ppf(0.9, 1)

    ends = [found["interval"][end]["c"] for end in ("lower", "upper")]
    expected = optimize.brentq(excess, 1e-3, 0.075), optimize.brentq(excess, 0.075, 0.5)
    assert ends == approx(expected, rel=1e-3)


def test_every_output_names_its_limits(jaxfit, tmp_path):
    options = ["--interval", "bootstrap", "--level", "0.9", "--derive", "half=log(2)/k"]
    printed = jaxfit(
        "fit", "run.csv", "-m", DECAY, *options, "--out", "t.csv", "--report", "r.html"
    )
    for text in (printed, (tmp_path / "r.html").read_text()):
        assert "90% bootstrap confidence limits" in text and "95% lower" not in text
    table = pd.read_csv("t.csv", index_col=0)
    assert list(table["interval"]) == ["bootstrap"] * 3 + ["auto"]
    assert table["value"]["half"] == approx(np.log(2) / EXPECTED["k"])
    slope = np.log(2) / EXPECTED["k"] ** 2
    assert table["stderr"]["half"] == approx(slope * table["stderr"]["k"])
    limits = jf.fit(DECAY, X, Y).confint(0.9, "bootstrap")
    assert list(table["lower"][:3]) == approx(list(limits["lower"]))


def test_stacked_tables_as_groups(jaxfit, tmp_path):
    (tmp_path / "two.csv").write_text("x,y\n1,2\n2,4.1\n3,6\n\nx,y\n1,3\n2,6.1\n3,9\n")
    message = jaxfit("fit", "two.csv", "-m", "linear", status=2)
    assert "--table" in message and "\\n" not in message
    assert jaxfit("fit", "two.csv", "-m", "linear", "--table", "2", "--json")["params"][
        "a"
    ] == approx(3)
    options = ["--table", "all", "--by", "table", "--derive", "run=1/a", "--out", "t.csv"]
    jaxfit("fit", "two.csv", "-m", "linear", *options)
    table, line = pd.read_csv("t.csv"), stats.linregress([1, 2, 3], [2, 4.1, 6])
    assert list(table["run"]) == approx([1 / 2, 1 / 3])
    assert table["a_upper"][0] == approx(2 + stats.t.ppf(0.975, 1) * line.stderr)


def test_one_command_ranks_forms_over_the_nine_runs(jaxfit, tmp_path, shared_data, crf):
    command = "-x 1 -y 7 --by 3 --by 6 -m quadratic -m forchheimer -m power_law --try-shared b"
    found = jaxfit(
        "compare", str(shared_data / "crf.csv"), *command.split(), "--json", "--report", "r.html"
    )
    rmse = {row["model"]: row["rmse"] for row in found["models"]}
    assert len(rmse) == 6 and len(found["by_group"]) == 9
    runs = [run for _, run in crf.groupby(["depth", "d"])]
    rss = sum(np.polyfit(run["rate"], run["loss"], 2, full=True)[1][0] for run in runs)
    assert rmse["quadratic"] == approx((rss / len(crf)) ** 0.5)
    assert rmse["power_law (shared b)"] > rmse["power_law"]
    page = (tmp_path / "r.html").read_text()
    assert all(text in page for text in ("AICc in a group", "95% confidence", "--try-shared b"))


def test_elapsed_times_and_empty_columns(jaxfit, tmp_path):
    (tmp_path / "log.csv").write_text("0:00:00,,1\n0:30:00,,2.1\n1:00:00,,3\n")
    found = jaxfit("fit", "log.csv", "-m", "linear", "--json", "--save", "f.json")
    assert found["params"]["a"] == approx(2 / 3600)
    for value in ("2:00:00", "7200"):
        assert jaxfit("predict", "f.json", value, "--json")["predicted"] == approx([5 + 0.1 / 3])


def test_predicting_from_fits_saved_in_python(jaxfit):
    jf.fit("a*x + 1j*b", [1, 2, 3], [2 + 1j, 4 + 1.1j, 6 + 0.9j]).save("complex.json")
    found = jaxfit("predict", "complex.json", "5", "--json")
    assert found["predicted_real"] + found["predicted_imag"] == approx([10, 1])
    dates = pd.date_range("2024-01-01", periods=3, tz="Asia/Tokyo")
    jf.fit("linear", dates, [0, 1.03, 2]).save("dates.json")
    for value in ("2024-01-02", "2024-01-01T15:00Z"):
        found = jaxfit("predict", "dates.json", value, "--json", "--out", "t.xlsx")
        assert found["predicted"] == approx([1.01])


def test_long_keys_stay_distinct(jaxfit):
    keys = [2**62, 2**62 + 1]
    pd.DataFrame({"id": keys * 20, "x": X, "y": Y}).to_csv("ids.csv", index=False)
    jaxfit("fit", "ids.csv", "-m", "linear", "--by", "id", "--out", "t.xlsx")
    assert list(pd.read_excel("t.xlsx", dtype=str, engine="openpyxl")["id"]) == list(map(str, keys))


@pytest.mark.parametrize(
    "names", [["-1", "1.10", "1.5", "2", "10"], ["S1", "S2", "S10", "T1", "U"]]
)
def test_groups_are_in_the_order_of_their_numbers(jaxfit, names):
    pd.DataFrame({"id": names[::-1] * 8, "x": X, "y": Y}).to_csv("ids.csv", index=False)
    options = ["-m", "linear", "--by", "id", "--level", "0.9", "--json", "--out", "t.csv"]
    assert [row["id"] for row in jaxfit("fit", "ids.csv", *options)["groups"]] == names
    assert list(pd.read_csv("t.csv", dtype=str)["id"]) == names


def test_a_damaged_column_is_not_passed_over_as_labels(jaxfit, tmp_path):
    (tmp_path / "ports.csv").write_text("f,re,im\n" + "1.5,2,3\nPort,50,0\n" * 5)
    assert "-x and -y" in jaxfit("fit", "ports.csv", "-m", "linear", status=2)


def test_a_log_scale_and_a_covariate_from_fit_to_unknowns(jaxfit):
    plate = np.tile([10, 2], 20)
    y = np.where(plate == 2, 1, 3) * X + Y - decay(X, 3, 0.5, 1)
    pd.DataFrame({"t": X, "plate": plate, "od": y}).to_csv("std.csv", index=False)
    options = "-m a*t --log a --covariate a=plate --labels plate --save f.json --plot p.png --json"
    found = jaxfit("fit", "std.csv", *options.split())["params"]
    low, high = (X[plate == p] @ y[plate == p] / np.sum(X[plate == p] ** 2) for p in (2, 10))
    assert found == approx({"a": low, "a_plate_10": np.log(high / low)})
    assert jaxfit("predict", "f.json", "2,10", "--json")["predicted"] == approx([2 * high])

    unknowns = {"well": ["A1", "A2", "A3"], "plate": [2, 10, 2], "signal": [4, 9, np.nan]}
    pd.DataFrame(unknowns).to_csv("new.csv", index=False)
    printed = jaxfit("predict", "f.json", "--invert", "--data", "new.csv", "--out", "t.csv")
    table = pd.read_csv("t.csv", index_col="well")
    assert list(table["value"]) == approx([4 / low, 9 / high, np.nan], nan_ok=True)
    upper = jf.load("f.json").band({"t": table["lower"]["A1"], "plate": "2"}, "prediction")[1]
    assert upper == approx(4) and "none for 1" in printed
    assert jaxfit("predict", "f.json", "--invert", "4,2", "--json")["value"] == approx([4 / low])


@pytest.mark.parametrize("command", ["fit", "fit --level 0.9", "fit --by half", "compare"])
def test_every_output_carries_the_doubts(jaxfit, tmp_path, command):
    pd.DataFrame({"x": X, "y": Y, "half": [1, 2] * 20}).to_csv("bent.csv", index=False)
    arguments = [*command.split(), "bent.csv", "-x", "x", "-y", "y", "-m", "linear"]
    printed = jaxfit(*arguments, "--out", "t.csv", "--report", "r.html")
    document = json.dumps(jaxfit(*arguments, "--json"))
    for text in (document, (tmp_path / "t.csv").read_text()):
        assert "correlated_residuals" in text
    for text in (printed, (tmp_path / "r.html").read_text()):
        assert "correlated" in text.lower()


def test_censored_cells_are_fitted_by_their_likelihood(jaxfit, tmp_path):
    cells = ["<1.2" if y < 1.2 else ">3" if y > 3 else str(y) for y in Y]
    pd.DataFrame({"x": X, "y": cells, "well": list("pq") * 20}).to_csv("cut.csv", index=False)
    pd.DataFrame({"x": X, "y": Y.clip(1.2, 3)}).to_csv("clipped.csv", index=False)
    inside, sides = (
        Y[(Y > 1.2) & (Y < 3)],
        {"left": [1.2] * sum(Y < 1.2), "right": [3] * sum(Y > 3)},
    )
    mean, sd = stats.norm.fit(stats.CensoredData(inside, **sides))
    for source in (["cut.csv"], ["clipped.csv", "--censored", "1.2:3"]):
        found = jaxfit("fit", *source, "-m", "constant", "--json")
        assert [found["params"]["c"], found["noise_params"]["sigma"]] == approx(
            [mean, sd], rel=1e-3
        )
    for command in ("fit", "fit --by well", "compare"):
        printed = jaxfit(*command.split(), "cut.csv", "-m", "constant")
        assert re.search(rf"{len(Y) - len(inside)} (\w+ )*censored", printed)
    assert "Only y" in jaxfit("fit", "cut.csv", "-x", "y", "-y", "x", "-m", "linear", status=2)


def test_the_noise_can_be_combined_or_correlated(jaxfit):
    for name, value in (("noise", "combined"), ("correlation", "ar1")):
        found = jaxfit("fit", "run.csv", "-m", DECAY, f"--{name}", value, "--json")
        with warnings.catch_warnings(action="ignore"):
            assert found["noise_params"] == approx(
                jf.fit(DECAY, X, Y, **{name: value}).noise_params
            )


def test_random_effects(jaxfit, tmp_path):
    """A balanced one-way layout, whose maximum likelihood has a closed form."""
    y = np.random.default_rng(0).normal(size=(8, 5)) + 2 * np.arange(8)[:, None]
    table = pd.DataFrame({"id": np.arange(40) // 5, "x": X, "y": y.ravel()})
    table.to_csv("pop.csv", index=False)
    options = "-m constant --by id --random c --out t.csv --save f.json --report r.html --json"
    found = jaxfit("fit", "pop.csv", *options.split())
    spread = (y.mean(1).var() - y.var(1, ddof=1).mean() / 5) ** 0.5
    assert [found["params"]["c"], found["random_sd"]["c"]] == approx([y.mean(), spread], rel=1e-3)
    assert len(pd.read_csv("t.csv")) == 8 and "sd(c)" in (tmp_path / "r.html").read_text()
    assert jaxfit("predict", "f.json", "1", "--json")["predicted"] == approx([y.mean()], rel=1e-3)
    options = "-m linear --by id --random (a,b) --derive 2*a"
    assert "corr(a, b)" in jaxfit("fit", "pop.csv", *options.split())
    options = "-m constant -m linear --by id --random c,b --report r.html --json"
    rows = {row["model"]: row for row in jaxfit("compare", "pop.csv", *options.split())["models"]}
    assert rows["constant"]["bic"] == approx(found["bic"]) and rows["linear"]["n_params"] == 3


def test_a_plot_against_one_of_several_predictors(jaxfit, tmp_path):
    options = "-x t=time -x error -y signal -m a*exp(-k*t)+c*error --plot p.svg --against"
    jaxfit("fit", "runs.csv", *options.split(), "t")
    assert "<!-- time -->" in (tmp_path / "p.svg").read_text()


def test_discover_and_a_budget(jaxfit):
    pd.DataFrame({"x": X, "y": 2 * X + Y - decay(X, 3, 0.5, 1)}).to_csv("line.csv", index=False)
    found = jaxfit("discover", "line.csv", "--effort", "0.1", "--json", "--report", "r.html")
    assert list(found["fit"]["params"].values()) == approx([2], rel=0.01)
    options = ["-m", "linear", "--solver", "sgd,lm", "--budget", "2", "--json"]
    assert jaxfit("solvers", "line.csv", *options)["solvers"][0]["solver"] == "lm"


def test_a_failed_write_costs_no_other_output(jaxfit, tmp_path, capsys):
    (tmp_path / "t.csv").symlink_to("missing/t.csv")
    assert run(["fit", "run.csv", "-m", "linear", "--out", "t.csv", "--save", "f.json"]) == 2
    out, err = capsys.readouterr()
    assert "Solved" in out and "Can't write t.csv" in err and jf.load("f.json").success


def test_jax_alone_gives_the_same_fit(jaxfit):
    options = ["-m", DECAY, "--p0", "a=3,k=1,c=1", "--backend", "jax", "--json"]
    assert jaxfit("fit", "run.csv", *options)["params"] == approx(EXPECTED)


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
        ("fit run.csv -m linear --report runs.csv", "would overwrite a table"),
        ("fit run.csv -m linear --report --json", "needs a file's name"),
        ("fit run.csv -m linear --noise lognormal,power", "jaxfit compare"),
        ("fit run.csv -m linear --interval profil", "Did you mean 'profile'"),
        ("fit run.csv -m linear --level 95", "level"),
        ("fit run.csv -m linear --prior a=1", "k=0.5,0.1"),
        ("fit run.csv -m linear --tied a", "k2=2*k1"),
        ("fit run.csv -m linear --tied a=b,b=a", "cycle"),
        ("fit run.csv -m linear --fixed a=1,a=2", "twice"),
        ("fit run.csv -m linear --trials 20", "binomial"),
        ("fit run.csv -m linear --trials 2 --loss binomial", "number or a position"),
        ("fit run.csv -m linear --derive a=2*b", "is taken"),
        ("compare run.csv -m linear --derive 1/k", "best fit, linear"),
        ("compare run.csv --try-shared b", "--by"),
        ("compare runs.csv --by group --save f.json", "one fit"),
        ("fit run.csv -m linear --backend xla", "backend"),
        ("fit run.csv -m linear --covariate time", "ec50=drug"),
        ("predict run.csv", "--data"),
        ("fit run.csv -m linear --random a", "--by"),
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


def test_help_has_examples_and_needs_no_jax():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "jaxfit", "fit", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Examples" in done.stdout and "jaxlib" not in done.stderr and "pandas" not in done.stderr


def test_a_bad_column_is_found_without_jax(jaxfit):
    command = "-X importtime -m jaxfit fit run.csv -m linear -x tim"
    done = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True)
    assert done.returncode == 2 and "Did you mean" in done.stderr and "jaxlib" not in done.stderr
