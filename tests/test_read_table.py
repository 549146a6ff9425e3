import io
import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxfit import InputError
from jaxfit.files.table import find_column, read_table

LONG = "x,y\n" + "1.5,2.5\n" * 600  # Longer than the part that is inspected.


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table"

    def read(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return read


def workbook(**sheets):
    buffer = io.BytesIO()
    with pd.ExcelWriter(buffer) as writer:
        for name, rows in sheets.items():
            pd.DataFrame(rows).to_excel(writer, sheet_name=name, header=False, index=False)
    return buffer.getvalue()


def cells(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("list")


FORMS = {
    "clean": lambda text: text,
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", "   ").replace("\n", "\n  "),
    "semicolons": lambda text: text.replace(",", ";").replace(".", ","),
    "spaces, decimal commas": lambda text: text.replace(",", " ").replace(".", ","),
    "quoted decimal commas": lambda text: re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', text),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows-1252": lambda text: f"At 20 °C\n{text}".encode("cp1252"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "title": lambda text: f"Filter 3, first run\nOperator,Kim\nTemperature,20\n\n{text}",
    "comments": lambda text: f'# rig 2, 5" pipe\n# 1.0,"2\n{text}# end, at last\n',
    "commented header": lambda text: "# " + text.replace(",", " "),
    "units": lambda text: text.replace("\n", "\nm/h,m\n", 1),
    "no header": lambda text: text.partition("\n")[2],
    "empty rows": lambda text: text.replace("\n", "\n\n,\n"),
    "trailing separators": lambda text: text.replace("\n", ",,\n"),
    "stray spaces": lambda text: text.replace(",", " , ").replace("\n", " \n"),
    "upper case": str.upper,
    "Excel": lambda text: workbook(
        a=[["Run 1", None], [None, None], ["rate", "loss"], *parsed(text).to_numpy()]
    ),
    "Parquet": lambda text: parsed(text).to_parquet(),
}


def parsed(text):
    return pd.read_csv(io.StringIO(text), converters={"rate": float, "loss": float})


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_run_1_gives_the_same_numbers(read, run1, form):
    text = "rate,loss\n" + "".join(f"{x:.15g},{y:.15g}\n" for x, y in zip(*run1, strict=True))
    frame = read(FORMS[form](text), columns=[1, 2] if form == "no header" else ["rate", "loss"])
    assert frame.to_numpy().tolist() == parsed(text).to_numpy().tolist()
    assert frame.attrs["units"] == ({"rate": "m/h", "loss": "m"} if form == "units" else {})


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("x;y\n1,234;1\n", {"decimal": ","}, {"x": [1.234], "y": [1]}),
        ("x;y\n1,234;1\n", {"decimal": "."}, {"x": [1234], "y": [1]}),
        ("x;y\n1,234;0,5\n", {}, {"x": [1.234], "y": [0.5]}),
        ("x\ty\n1,234\t−1\n2,000.5\t1D2\n", {}, {"x": [1234, 2000.5], "y": [-1, 100]}),
        ("x,y\n1,<0.01\n2,-999.0\n", {"na_values": ["<0.01", -999], "columns": ["y"]},
         {"x": [1, 2], "y": [None, None]}),
        ("x,y\n,1\n2,\n3,NA\n4,5\n", {}, {"x": [None, 2, 3, 4], "y": [1, None, None, 5]}),
        ("x y\n1 nan\n2 3\n", {}, {"x": [1, 2], "y": [None, 3]}),
        ("x,y\n1,<0.01\n2,3\n", {"columns": ["x"]}, {"x": [1, 2], "y": ["<0.01", "3"]}),
        ("g,y\n007,1\n7,2\nNA,3\n", {}, {"g": ["007", "7", "NA"], "y": [1, 2, 3]}),
        ("g,y\n1.1,1\n1.10,2\n", {"labels": ["G"]}, {"g": ["1.1", "1.10"], "y": [1, 2]}),
        ("g,y\n#1,1\n#2,2\n", {}, {"g": ["#1", "#2"], "y": [1, 2]}),
        ("#\tx\ty\n1\t2\n", {}, {"x": [1], "y": [2]}),
        ("# t y\n# s m\n1 2\n", {}, {"t": [1], "y": [2]}),
        ("My first run\n1 2\n", {"header_line": 0}, {"column1": [1], "column2": [2]}),
        ("#,y\n1,2\n", {}, {"#": [1], "y": [2]}),
        ("y,y,\n1,2,3\n", {}, {"y (1)": [1], "y (2)": [2], "column3": [3]}),
        ("t,0.1\n1,2\n3,4\n", {}, {"t": [1, 3], "0.1": [2, 4]}),
        ("400,410\n1,2\n", {"header_line": 1}, {"400": [1], "410": [2]}),
        ("x,y\nfathom,ell\n1,2\n", {"header_line": 1}, {"x": [1], "y": [2]}),
        ("flow rate  head loss\n1  2\n", {}, {"flow rate": [1], "head loss": [2]}),
        ('"t\n(s)",y\n1,2\n', {}, {"t (s)": [1], "y": [2]}),
        ("x,y\n1,2\nTotal,2\n", {"skip_footer": 1}, {"x": [1], "y": [2]}),
        ("x:y\n1:2\n", {"sep": ":"}, {"x": [1], "y": [2]}),
        ("т,y\n1,2\n".encode("cp1251"), {"encoding": "cp1251"}, {"т": [1], "y": [2]}),
        ("µm,°C\n1,2\n".encode("cp1252"), {}, {"µm": [1], "°C": [2]}),
        ("t,R (Ω)\n1,2\n", {}, {"t": [1], "R (Ω)": [2]}),
    ],
)  # fmt: skip
def test_reads(read, text, options, expected):
    assert cells(read(text, **options)) == expected


@pytest.mark.parametrize(
    ("written", "dayfirst", "expected"),
    [
        (["2024-04-03", "2024-04-03T12:00+02:00"], None, ["2024-04-03", "2024-04-03 10:00"]),
        (["03/04/2024", "13/04/2024"], None, ["2024-04-03", "2024-04-13"]),
        (["3/4/24 1:30 PM", "4/13/99 1:30 AM"], None, ["2024-03-04 13:30", "1999-04-13 01:30"]),
        (["03.04.2024"], True, ["2024-04-03"]),
        (["03/04/2024"], False, ["2024-03-04"]),
        (["3 Apr 2024", "04-Apr-24"], None, ["2024-04-03", "2024-04-04"]),
    ],
)
def test_dates(read, written, dayfirst, expected):
    frame = read("t,y\n" + "".join(f"{date},1\n" for date in written), dayfirst=dayfirst)
    assert list(frame["t"]) == list(map(pd.Timestamp, expected))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x;y\n1;1,234\n", {}, "Line 2, column 'y': '1,234' .*decimal=.*--decimal"),
        ("x;y\n0,5;1.234\n", {}, "Line 2, column 'y': '1.234' .*--decimal"),
        ("x;y\n1;0.5\n2;1.5\n3;2,5\n", {}, "Line 4, column 'y': '2,5'"),
        ("t,y\n03/04/2024,1\n", {}, "Line 2, column 't': '03/04/2024' .*--dayfirst.*--monthfirst"),
        ("t,y\n13/04/2024,1\n", {"dayfirst": False}, "'13/04/2024' is not a valid date"),
        ("t,y\n13/04/2024,1\n04/13/2024,1\n", {}, "Line 3.* not a valid date"),
        ("Title\n\nx,y\n1,<0.01\n\n2,3\n", {}, "Line 4, column 'y': '<0.01' .*na_values=.*--na"),
        ("x,y\n#DIV/0!,1\n2,3\n4,5\n", {}, "Line 2, column 'x': '#DIV/0!'"),
        ("x,y\nblank,1\n2,3\n4,5\n", {}, "Line 2, column 'x': 'blank'"),
        ("g,y\nA,failed\nA,1\nC,2\n", {"columns": [2]}, "Line 2, column 'y': 'failed'"),
        ('x,y,z\n1,2,"a\nb"\n2,?,c\n', {"columns": "y"}, "Line 4, column 'y'"),
        ("x,y\n1,2\nx,y\n3,4\n", {}, "Line 3, column 'x'"),
        ("g,y\na,1\n", {"columns": ["g"]}, "'a' is not a number"),
        (LONG + "1,oops\n", {}, "Line 602, column 'y': 'oops'"),
        (LONG + "1,2,5\n", {}, "Line 602"),
        (LONG + "1,2,5,6\n", {}, "line 602"),
        ("x,y\n1,5,2,5\n", {}, "Line 2 .* 2 columns"),
        ("x y z\n1 2 3\n4   6\n", {}, "Line 3 .* 3 columns"),
        ('x,y,z\n1,2,"\n3,4,"\n5,6,a\n', {}, "Line 2 .* quote"),
        ("g,x,y\na,1,2\nb,3,4\nTotal,4,6\n", {"columns": [2, 3]}, "Line 4.*--skip-footer 1"),
        ("y,y\n1,2\n", {"columns": ["y"]}, r"Choose from: 'y \(1\)', 'y \(2\)'"),
        ("", {}, "no rows"),
        ("x,y\n", {}, "no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0\0", {}, "--encoding"),
        (b"\xb5,y\n1,2\n", {"encoding": "utf-8"}, "--encoding"),
        ("x,y\n1,2\n", {"sep": "ab"}, "--sep"),
        (b"PK\x03\x04 cut short", {}, "workbook"),
        (b"PAR1 cut short", {}, "Parquet"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_refuses(read, text, options, message):
    with pytest.raises(InputError, match=message):
        read(text, **options)


def test_sheets(read):
    book = workbook(a=[["x"], [1.234], ["2,5"]], b=[[None, None], ["t", "y"], [1, "<1"]], empty=[])
    assert cells(read(book, sheet=1, decimal=",")) == {"x": [1.234, 2.5]}
    for sheet, message in [(None, "--sheet"), ("c", "Unknown sheet"), ("b", "Line 3, column 'y'")]:
        with pytest.raises(InputError, match=message):
            read(book, sheet=sheet)


def test_standard_input_and_a_missing_file(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"1 2\n")))
    assert cells(read_table("-")) == {"column1": [1], "column2": [2]}
    with pytest.raises(InputError, match="Can't read"):
        read_table(tmp_path / "absent.csv")


def test_find_column():
    frame = pd.DataFrame(columns=["Head loss", "1", "t", "T"])
    keys = ["T", " head  LOSS", "1", 1, "3"]
    assert [find_column(frame, key) for key in keys] == ["T", "Head loss", "1", "Head loss", "t"]
    for key in ["head los", 0, 5, " t"]:
        with pytest.raises(InputError, match="Unknown column"):
            find_column(frame, key)


seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
finite = st.floats(allow_nan=False, allow_infinity=False)
PIECES = [*'\n\n\n,,;\t "#.-07eµ', "1.5", "1,234", "NA", "x", "3/4/2024", "2024-01-01", "Total"]


@seeded
@given(
    st.lists(st.tuples(finite, finite), min_size=1), st.sampled_from(";\t "), st.sampled_from(".,")
)
def test_floats_come_back_exactly(read, rows, sep, decimal):
    text = pd.DataFrame(rows, columns=["x", "y"]).to_csv(sep=sep, decimal=decimal, index=False)
    np.testing.assert_array_equal(read(text, decimal=decimal), rows)


@settings(seeded, max_examples=300)
@given(
    st.binary() | st.lists(st.sampled_from(PIECES), min_size=8, max_size=40).map("".join),
    st.sampled_from([{}, {"columns": [1]}, {"labels": [1]}, {"header_line": 1}, {"decimal": ","}]),
)
def test_any_input_gives_a_table_or_an_input_error(read, content, options):
    with suppress(InputError):
        assert read(content, **options).columns.is_unique
