"""The installed SciPy's own tests of `curve_fit`, run against ours."""

import os
import re
import subprocess
import sys

PLUGIN = """
import jaxfit, pytest

@pytest.fixture(autouse=True)
def swap(request, monkeypatch):
    monkeypatch.setattr(request.module, "curve_fit", jaxfit.curve_fit)
    monkeypatch.setattr("scipy.optimize.curve_fit", jaxfit.curve_fit)
"""
DIFFERENCES = {"test_gh4555b", "test_gh13670"}  # docs/migrating.md says why


def test_scipys_tests_pass_but_for_the_listed_differences(tmp_path):
    (tmp_path / "swap.py").write_text(PLUGIN)
    target = "scipy.optimize.tests.test_minpack::TestCurveFit"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "swap",
        "-p",
        "no:cacheprovider",
        "--pyargs",
        target,
    ]
    output = subprocess.run(
        command,
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"PYTEST_ADDOPTS": ""},
    ).stdout
    failed = re.findall(r"^FAILED \S+::(\w+)", output, re.MULTILINE)
    passed = int(re.search(r"(\d+) passed", output)[1])
    assert set(failed) <= DIFFERENCES and passed >= 9 * len(failed), output
