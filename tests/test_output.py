import os

import numpy as np
import openpyxl
import pandas as pd
import pytest

from jaxfit import InputError, read_table
from jaxfit.files.output import write_atomically, write_table


@pytest.fixture
def frame():
    groups = pd.Index(["=1+1", "@home", "-dox", "-20"], name="+group")
    return pd.DataFrame({"=a": [-1.5, 0.25, np.nan, 2], "note": ["µ", "#N/A", "+x", None]}, groups)


def test_a_new_file_has_ordinary_permissions_and_a_replaced_one_keeps_its_own(tmp_path):
    path, ordinary = tmp_path / "out", tmp_path / "ordinary"
    ordinary.touch()
    write_atomically(path, b"one")
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o600)
    private = path.stat().st_mode
    write_atomically(path, b"two")
    assert (path.read_bytes(), path.stat().st_mode) == (b"two", private)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "out"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        write_atomically(path, b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("name", "cause"), [("no/a.csv", "folder exists"), ("a.doc", ".xlsx"), ("dir.csv", "regular")]
)
def test_unusable_paths(tmp_path, frame, name, cause):
    (tmp_path / "dir.csv").mkdir()
    with pytest.raises(InputError, match=cause):
        write_table(frame, tmp_path / name)


@pytest.mark.parametrize(("name", "sep"), [("a.csv", ","), ("a.TSV", "\t")])
def test_text_files_hold_no_formulas(tmp_path, frame, name, sep):
    before = frame.copy()
    write_table(frame, tmp_path / name)
    expected = ["'+group,'=a,note", "'=1+1,-1.5,µ", "'@home,0.25,#N/A", "'-dox,,'+x", "-20,2.0,"]
    lines = (tmp_path / name).read_text("utf-8-sig").splitlines()
    assert lines == [line.replace(",", sep) for line in expected]
    pd.testing.assert_frame_equal(frame, before)


def test_workbooks_hold_no_formulas(tmp_path, frame):
    write_table(frame, tmp_path / "a.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "a.xlsx").active
    assert list(sheet.values)[:2] == [("+group", "=a", "note"), ("=1+1", -1.5, "µ")]
    assert {cell.data_type for row in sheet for cell in row if cell.value} == {"s", "n"}


def test_row_numbers_are_left_out_and_floats_are_exact(tmp_path):
    write_table(pd.DataFrame({"a": [0.1 + 0.2]}), tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().split() == ["a", "0.30000000000000004"]


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_large_integer_keys_stay_distinct(tmp_path, name):
    keys = [2**60, 2**60 + 1, 7]
    gappy = np.array([*keys[:2], None], object)
    write_table(pd.DataFrame({"b": gappy}, pd.Index(keys, name="a")), tmp_path / name)
    back = read_table(tmp_path / name, labels=["a", "b"])
    assert list(back["a"]) == list(map(str, keys))
    assert list(back["b"].dropna()) == list(map(str, keys[:2]))


@pytest.mark.parametrize(
    ("name", "cell"), [("a\0.csv", 1), ("a" * 300 + ".csv", 1), ("a.csv", "\udc80")], ids=range(3)
)
def test_any_failed_write_is_an_input_error(tmp_path, name, cell):
    with pytest.raises(InputError, match="Can't write"):
        write_table(pd.DataFrame({"a": [cell]}, dtype=object), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_what_excel_cannot_hold_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match=r"\.csv"):
        write_table(pd.DataFrame({"a": ["\x01"]}), tmp_path / "a.xlsx")
