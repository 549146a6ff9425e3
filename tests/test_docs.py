"""Runs every example, and every Python and jaxfit block in the manual."""

import os
import re
import runpy
import shlex
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jaxfit as jf
from jaxfit.cli.commands import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(set(ROOT.glob("examples/*.py")) - {ROOT / "examples/filter_data.py"})


@pytest.fixture(autouse=True)
def scratch_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    yield
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_page_runs_and_its_links_lead_somewhere(page):
    text, scope = page.read_text("utf-8"), {"__name__": "manual"}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(compile(code, page.name, "exec"), scope)
        for line in re.findall(r"^jaxfit (.*)", code, re.MULTILINE) if language == "sh" else ():
            with warnings.catch_warnings(action="ignore"):
                assert run(shlex.split(line)) == 0, line
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        target = page.parent / link if link else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (link, anchor)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_manual_lists_every_public_name_and_built_in():
    reference, models = (
        (ROOT / "docs" / name).read_text("utf-8") for name in ("api.md", "models.md")
    )
    results = [name for name in jf.__all__ if name.endswith(("Result", "Comparison", "Profile"))]
    members = [*jf.__all__, *(member for name in results for member in dir(getattr(jf, name)))]
    assert [name for name in members if name[0] != "_" and f"`{name}" not in reference] == []
    assert all(
        f"| `{name}` | `{model.equation}` |" in models for name, model in jf.models.BUILT_IN.items()
    )


def test_the_architecture_names_files_that_exist():
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    paths = re.findall(r"`(?!tests)(\w+/[\w/.]+)`", text)
    assert paths and [path for path in paths if not (ROOT / "jaxfit" / path).exists()] == []


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_draws_its_figure(example, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    assert os.path.getsize(f"{example.stem}.png") > 10_000


def test_the_founding_example_on_the_real_data(shared_data, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["head_loss.py", str(shared_data / "crf.csv")])
    runpy.run_path(str(ROOT / "examples/head_loss.py"))
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("descent: 2.4254", "sgd: 1.0000", "adam: 1.0000"))
