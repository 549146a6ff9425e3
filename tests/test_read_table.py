import bz2
import gzip
import io
import json
import lzma
import re
import zipfile
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import xlwt
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jaxfit import InputError
from jaxfit.files import formats
from jaxfit.files import rows as rows_module
from jaxfit.files.table import find_column, read_table

LONG = "x,y\n" + "1.5,2.5\n" * 600  # Longer than the part that is inspected.


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table"

    def read(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return read


def workbook(engine="openpyxl", **sheets):
    buffer = io.BytesIO()
    with pd.ExcelWriter(buffer, engine=engine) as writer:
        for name, rows in sheets.items():
            pd.DataFrame(rows).to_excel(writer, sheet_name=name, header=False, index=False)
    return buffer.getvalue()


def old_workbook(rows):
    book, buffer = xlwt.Workbook(), io.BytesIO()
    sheet = book.add_sheet("a")
    for i, row in enumerate(rows):
        for j, cell in enumerate(row):
            sheet.write(i, j, cell)
    book.save(buffer)
    return buffer.getvalue()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def zipped(**files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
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
    "old Excel": lambda text: old_workbook([["rate", "loss"], *parsed(text).to_numpy()]),
    "OpenDocument": lambda text: workbook("odf", a=[["rate", "loss"], *parsed(text).to_numpy()]),
    "footer": lambda text: f"{text}>>> End of run 1 <<<\nPoints,19\n",
    "NUL padding": lambda text: f"Rig 2\0\0\0\n{text}\x1a",
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode("utf-16")),
    "zip": lambda text: zipped(run=text),
    "npy": lambda text: npy(parsed(text).to_records(index=False)),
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
        ("x,y\n1,2\nEnd\n", {"skip_footer": 1}, {"x": [1], "y": [2]}),
        ("x,y\n1,2\n3,4\n\nGain,2\n", {}, {"x": [1, 3], "y": [2, 4]}),
        ("x,,y,\n1,,2,\n", {}, {"x": [1], "column2": [None], "y": [2]}),
        (",0,1\n0,2,3\n1,4,5\n", {}, {"column1": [0, 1], "0": [2, 4], "1": [3, 5]}),
        ("t (s) y (m)\n--- ---\n1 2\n", {}, {"t (s)": [1], "y (m)": [2]}),
        ("Gain: 2\n1\n2\n", {}, {"column1": [1, 2]}),
        ("Slits\n5\n5\n\nData\n1 2\n3 4\n", {}, {"column1": [1, 3], "column2": [2, 4]}),
        ("g,y\nA,NA\nA,1\nA,NA\nA,2\n", {}, {"g": ["A"] * 4, "y": [None, 1, None, 2]}),
        ("Title\n1,a\n2,b\n", {}, {"column1": [1, 2], "column2": ["a", "b"]}),
        ("# Scan 2\n1 2\n", {}, {"column1": [1], "column2": [2]}),
        ("% x y\n1 2\n", {}, {"x": [1], "y": [2]}),
        ("Pixels: 1\n1 2\n", {}, {"column1": [1], "column2": [2]}),
        ("By: Kim Lee\n1.500 2\n", {}, {"column1": [1.5], "column2": [2]}),
        ("#    t   wet mass\n1  0.50   3.25\n", {},
         {"column1": [1], "column2": [0.5], "column3": [3.25]}),
        ("1\n0.5 2\n", {}, {"column1": [0.5], "column2": [2]}),
        ("x,y,z\n[Data]\n1,2,3\n", {}, {"x": [1], "y": [2], "z": [3]}),
        ("".join(f"key{i},{i}\n" for i in range(30)) + "x,y\n1,2\n3,4\n", {},
         {"x": [1, 3], "y": [2, 4]}),
        ("t,y\n12:30,1\n12:31,2\n", {}, {"t": ["12:30", "12:31"], "y": [1, 2]}),
        (",254.0\n1,2\n3,4\n", {}, {"column1": [1, 3], "254.0": [2, 4]}),
        ("Run 1\n,400,410\n1,2,3\n", {}, {"column1": [1], "400": [2], "410": [3]}),
        ("t,in,in\n,mass,flow\ns,g,L/s\n1,2,3\n", {}, {"t": [1], "in mass": [2], "in flow": [3]}),
        ("Run,Kim\n2theta,y\n1,2\n", {}, {"2theta": [1], "y": [2]}),
        ("% wt,y\n1,2\n", {}, {"% wt": [1], "y": [2]}),
        ("x;y\n1;2\n; 3\n", {}, {"x": [1, None], "y": [2, 3]}),
        ("!f re\n1 2 ! first\n3 4\n", {}, {"f": [1, 3], "re": [2, 4]}),
        ("g;y\n<18;<0,5\nold;2,5\nold;≥ 4\n", {"censored": True},
         {"g": ["<18", "old", "old"], "y": [0.5, 2.5, 4], "y (censored)": [-1, 0, 1]}),
        ("x,y\n1,<1\n2,3\n", {"censored": True, "na_values": "<1"}, {"x": [1, 2], "y": [None, 3]}),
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
        ("x,y\n1,2\nx,y\n3,4\n", {}, "2 tables:\n.*lines 2 to 2 .*\n.*lines 4 to 4"),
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
        ("x\n1,5\n2,5\n", {}, "Line 2 .* decimal comma"),
        ("x,y\n1.5,2\n3.5,4,5\n6.5,7,8\n", {}, "Line 3 .* 2 columns"),
        ("g,y\nS1,failed\nS2,1\nS3,2\n", {}, "Line 2, column 'y': 'failed'"),
        ("g,y\nA,1\nB,2\nC,failed\n", {}, "Line 4, column 'y': 'failed'"),
        ("x,y\n1,2\n3,4\n5;6\n", {}, "Line 4, column 'x'"),
        ("0;0.5\n1,2\n3,4\n", {}, "Line 1, column 'column1': '0;0.5'"),
        ("t,y\n23:59:59,1\n00:00:01,2\n", {}, "Line 3.* midnight"),
        ("t,y\n12:30,1\n12:31,2\n", {"columns": ["t"]}, "Line 2, column 't'"),
        ("# up\n1 2\n2 3\n\n# again\n1 4\n2 5\n", {}, "2 tables"),
        ("1,2,3\n4,5,6\nPlate\ng,y\na,1\nb,2\nc,3\n", {}, "2 tables"),
        ("x,y\n1,2\n", {"table": 2}, "has 1 table"),
        (gzip.compress(b"x,y\n1,2\n")[:-9], {}, "archive"),
        ("x,y\n", {}, "no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0\0", {}, "image format"),
        ("x,y\n1,2\n".encode("utf-16-le"), {}, "--encoding"),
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
            read(book, sheet=sheet, columns=[2])


def test_the_only_sheet_with_a_table_of_numbers_is_taken(read):
    notes = [["Setting", "Value"], ["Gain", 2], ["Offset", 0.5]]
    book = workbook(about=[["Run 1"]], notes=notes, data=[[None, "t", "y"], *[[None, 1, 2]] * 2])
    assert cells(read(book)) == {"column1": [None, None], "t": [1, 1], "y": [2, 2]}


def test_durations(read):
    frame = read("t;y\n0:00:01,5;1\n100:30:00;2\n-0:00:03;3\n;4\n1 day, 2:00:00;5\n")
    np.testing.assert_array_equal(frame["t"].dt.total_seconds(), [1.5, 361800, -3, np.nan, 93600])


def test_arrays(read):
    assert cells(read(npy(np.array([[1, 2]], ">i4")))) == {"column1": [1], "column2": [2]}
    assert cells(read(npy(np.array([0.5, 2])))) == {"column1": [0.5, 2]}
    for array in (np.zeros((2, 2, 2)), np.array([{}])):
        with pytest.raises(InputError, match="npy file as a table"):
            read(npy(array))


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"\x89HDF\r\n\x1a\n\0\0", "HDF5"),
        (b"MATLAB 5.0 MAT-file\0\1", "MATLAB"),
        (b"[\n 1.5,\n 2.5\n]", "JSON"),
        (b'<?xml version="1.0"?>\n1 2\n', "XML"),
        (np.arange(50.0).tobytes(), "binary"),
        (zipped(a="1", b="2"), r"archive has the files \['a', 'b'\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_named(read, content, name):
    with pytest.raises(InputError, match=name) as error:
        read(content)
    assert "encoding" not in str(error.value)


@pytest.mark.parametrize("packed", [gzip.compress(LONG.encode(), mtime=0), zipped(a=LONG)], ids=len)
def test_unpacking_has_a_limit(read, monkeypatch, packed):
    monkeypatch.setattr(formats, "MAX_UNPACKED", 100)
    with pytest.raises(InputError, match="unpacks to more"):
        read(packed)


@pytest.mark.parametrize("length", [2, 600])
@pytest.mark.parametrize("heading", ["x y\n", "Scan {}\nx y\n", "# Scan {}\n# x y\n"])
def test_several_tables(read, heading, length):
    scans = [[[x + n, n] for x in range(length)] for n in (1, 2, 3)]
    text = "".join(
        heading.format(n) + "".join(f"{x} {y}\n" for x, y in scan) for n, scan in enumerate(scans)
    )
    with pytest.raises(InputError, match=r"(?s)3 tables.*3: lines .*'x', 'y'.*--table"):
        read(text)
    assert read(text, table=2).to_numpy().tolist() == scans[1]
    stacked = read(text + "\na b c\n1 2 3\n4 5 6\n", table="all", labels=["table"])
    assert list(stacked) == ["x", "y", "table"]
    assert stacked.to_numpy().tolist() == [[x, y, y] for scan in scans for x, y in scan]


def test_unlike_tables_are_not_stacked(read):
    with pytest.raises(InputError, match="columns differ"):
        read("x,y\n1,2\n3,4\n\nt,u\n1,2\n3,4\n", table="all")


@pytest.mark.parametrize("sep", [",", " "])
@pytest.mark.parametrize("damage", ["oops", "ERR,ERR", "no,signal", "5,6,7", "5,?", "?,5", "-----"])
def test_a_damaged_row_is_never_the_edge_of_the_table(read, sep, damage):
    lines = ["x,y", *(f"{i}.5,{i}" for i in range(520))]
    for at in (2, 510, 520):
        text = "\n".join([*lines[:at], damage, *lines[at:]]).replace(",", sep)
        with pytest.raises(InputError, match=f"(?i)line {at + 1}\\b"):
            read(text)


@pytest.mark.parametrize("damage", ["0;0.5", "0 0.5", "0.1x,5y", "ERR,ERR", "5,6,7", "?,5"])
def test_a_damaged_first_row_is_not_dropped(read, damage):
    with pytest.raises(InputError, match=r"(?i)line 2\b"):
        read(f"x,y\n{damage}\n" + "1.5,2\n" * 9)


@pytest.mark.parametrize("length", [3, 600])
@pytest.mark.parametrize(("mark", "sep"), ["!\t", "! ", "!,", "% ", "; ", ("//", ",")])
def test_a_comment_after_each_row_is_no_row(read, mark, sep, length):
    rows = "".join(f"{i},0.5,-1\n{mark} Port,50,0\n" for i in range(length))
    frame = read("# GHz S RI R 50\n" + f"f,re,im\n{rows}".replace(",", sep))
    assert cells(frame) == {"f": [*range(length)], "re": [0.5] * length, "im": [-1] * length}


def test_units_stand_under_their_own_columns(read):
    frame = read("  Row  Time  Mass\n        [s]  [mg]\n    1   0.5  2.25\n")
    assert list(frame) == ["Row", "Time", "Mass"]
    assert frame.attrs["units"] == {"Time": "[s]", "Mass": "[mg]"}


def test_lab_files(shared_data):
    folder = shared_data / "lab-files"
    for name, case in json.loads((folder / "expected.json").read_text()).items():
        if "table" in case:
            with pytest.raises(InputError, match="2 tables"):
                read_table(folder / name)
        frame = read_table(folder / name, table=case.get("table"))
        chosen = [frame[find_column(frame, key)] for key in case["columns"]]
        sums = [(c.dt.total_seconds() if c.dtype.kind == "m" else c).sum() for c in chosen]
        assert (len(frame), sums) == (case["rows"], pytest.approx(case["sums"])), name
        for wrong, position in case.get("wrong_names", {}).items():
            assert frame.columns[position - 1] != wrong


@pytest.mark.parametrize("row", ["1.5,2", "1.5,NA\n,2\nNA,3", "a b,,1", "  1  2", "1;2\n", "a 1"])
def test_a_long_table_is_not_split_row_by_row_in_python(read, monkeypatch, row):
    calls, split = [], rows_module.Dialect.split
    monkeypatch.setattr(rows_module.Dialect, "split", lambda *a: calls.append(1) or split(*a))
    assert len(read(f"{row}\n" * 20_000)) == 20_000 * len(row.strip().splitlines())
    assert len(calls) < 2500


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


@st.composite
def grids(draw, gaps):
    """Rows of numbers in many spellings, some of them `gaps`."""
    spelled = st.builds(format, st.floats(-1e9, 1e9), st.sampled_from(["", ".3f", "+.2E", "g"]))
    odd = st.sampled_from([".5", "5.", "-0", "inf", "-Infinity", "1e-320", *gaps])
    cell = spelled | st.integers(-999, 99999).map(str) | odd
    width = draw(st.integers(1, 4))
    rows = draw(st.lists(st.lists(cell, min_size=width, max_size=width), min_size=1, max_size=8))
    assume(any(cell not in gaps for row in rows for cell in row))
    return rows


@settings(seeded, max_examples=80)
@given(grids(["nan", "NaN", "-nan"]), st.randoms(use_true_random=True))
def test_reads_as_loadtxt_does(read, rows, random):
    def some(*texts):
        return random.choice(texts)

    gaps = random.sample([" ", "\t", "   ", "\t\t", " \t"], some(1, 1, 3))
    indent, ending = some("", " ", "\t"), some("\n", "\n", " \n", "\t\n", "\r\n")
    lines = [indent + some(*gaps).join(row) + some(*[""] * 9, " # 5, ok") for row in rows]
    lines *= some(*[1] * 14, 150)
    for extra in random.sample(["", "  ", "# note 1", "#1 2", '#"', "#"], some(0, 1, 3)):
        lines.insert(random.randint(1, len(lines)), extra)
    # Under a comment, a block whose x starts over is a second scan.
    may_restart = "" in lines or "  " in lines
    text = ("" if may_restart else some("", "# Run 1, at 20 C\n", "#x y\n")) + ending.join(lines)
    np.testing.assert_array_equal(read(text), np.loadtxt(io.StringIO(text), ndmin=2))


@settings(seeded, max_examples=80)
@given(grids(["", "NA", "nan", "null", "None", "#N/A"]), st.randoms(use_true_random=True))
def test_reads_as_read_csv_does(read, rows, random):
    choices = ["x", "m", "V", "t (s)", "head loss", "1/T", "2theta", "a;b", '"a,b"', "%", "2D"]
    lines = [random.sample(choices, len(rows[0]))]
    for row in rows:
        cut = random.choice([len(row)] * 9 + [1])  # A short row.
        quoted = [random.choice(["{}", "{}", '"{}"']).format(cell) for cell in row[:cut]]
        lines += [quoted, *[[]] * (random.random() < 0.1)] if any(row[:cut]) else []
    lines += lines[1:] * random.choice([0] * 14 + [150])
    text = "".join(",".join(line) + "\n" for line in lines)
    expected = pd.read_csv(io.StringIO(text))
    assume(expected.notna().any(axis=None))
    pd.testing.assert_frame_equal(read(text), expected.astype(float), rtol=1e-12, atol=1e-300)


@settings(seeded, max_examples=300)
@given(
    st.binary() | st.lists(st.sampled_from(PIECES), min_size=8, max_size=40).map("".join),
    st.sampled_from(
        [
            {},
            {"columns": [1]},
            {"labels": [1]},
            {"header_line": 1},
            {"table": "all"},
            {"decimal": ","},
        ]
    ),
)
def test_any_input_gives_a_table_or_an_input_error(read, content, options):
    with suppress(InputError):
        assert read(content, **options).columns.is_unique
