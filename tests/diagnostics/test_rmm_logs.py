"""Reading logs as people save them."""

import csv
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allocator.diagnostics import files
from allocator.diagnostics.formats import rmm_log
from allocator.diagnostics.loading import load
from tests.commands import HEADER, RMM_SAMPLE, invoke, refusal, replayed, spawn

CLEAN = RMM_SAMPLE.read_text()
ROWS = list(csv.reader(io.StringIO(CLEAN)))
FIRST = "1,10:00:00.000000,allocate,0x100,64,0\n"


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def with_cells(column, change):
    return [ROWS[0]] + [[*r[:column], change(r[column]), *r[column + 1 :]] for r in ROWS[1:]]


@pytest.fixture
def log(tmp_path):
    def write(content):
        path = tmp_path / "log.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def test_the_sample():
    result = replayed(RMM_SAMPLE)
    assert (result["peak_live"], result["recorded_failures"]) == (22_559_231, 1)
    assert result["warnings"] == []


VARIANTS = {
    "deallocate": CLEAN.replace(",free,", ",deallocate,"),
    "alloc and Dealloc": CLEAN.replace(",free,", ",Dealloc,").replace(",allocate,", ",alloc,"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": table(ROWS, delimiter="\t").encode("utf-16"),
    "UTF-16 with no BOM": CLEAN.encode("utf-16-le"),
    "UTF-16, big-endian": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "CRLF": table(ROWS),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\n" + table(with_cells(1, lambda t: t.replace(".", ",")), delimiter=";"),
    "upper case": CLEAN.upper(),
    "lower case": CLEAN.lower(),
    "reordered": table(row[::-1] for row in ROWS),
    "blank rows": "\n,,,,,\n" + CLEAN.replace("\n", "\n\n,,,,,\n"),
    "title": 'Größe, "run 3,,,,\n'.encode("cp1252") + CLEAN.encode(),
    "quoted": table(ROWS, quoting=csv.QUOTE_ALL),
    "spaces": CLEAN.replace(",", " , "),
    "more columns": table(
        [str(i or ""), *row, "a\nnote" if i else "Note", ""] for i, row in enumerate(ROWS)
    ),
    "thousands": table(with_cells(4, lambda n: f"{int(n):,}")),
    "dotted": table(with_cells(4, lambda n: f"{int(n):,}".replace(",", ".")), delimiter=";"),
    "decimals": table(with_cells(4, lambda n: f"{n}.0")),
    "short times": table(with_cells(1, lambda t: t[3:10])),
    "no last newline": CLEAN.rstrip(),
    "header again": CLEAN + HEADER,
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_same_result(log, name):
    assert replayed(log(VARIANTS[name])) == replayed(RMM_SAMPLE)


def test_a_pipe():
    assert '"peak_live": 22559231' in spawn("replay", "/dev/stdin", "--json", input=CLEAN).stdout


def test_a_start_in_mid_run(log):
    done = invoke("replay", log(HEADER + "1,10:00:00.000000,free,0x100,999,0\n" + FIRST))
    assert done.exit_code == 0
    assert "mid-run: 1 of its frees" in done.stderr
    assert "64 B" in done.stdout


def test_a_last_line_cut_anywhere(log):
    lines = CLEAN.splitlines(keepends=True)
    whole, last = "".join(lines[:20]), lines[20].rstrip()
    expected = replayed(log(whole)) | {"warnings": ["line 21 was cut off, and is left out"]}
    for length in range(1, len(last)):
        if last[:length].endswith(",0") and last[:length].count(",") == 5:
            continue  # That is a whole row, on the default stream.
        assert replayed(log(whole + last[:length])) == expected


def test_a_cut_size_in_the_last_column(log):
    start = "Action,Pointer,Size\nallocate,0x1,640\n"
    assert "line 3 was cut" in replayed(log(start + "free,0x1,64"))["warnings"][0]
    assert "cut short" in replayed(log(start + "allocate,0x2,64"))["warnings"][0]


def test_cut_gzip(log):
    result = replayed(log(gzip.compress(CLEAN.encode())[:-200]))
    assert "cut off" in result["warnings"][0]
    assert 0 < result["events"] < len(ROWS) - 1


def test_empty_arrays_take_no_memory(log):
    rows = "1,0,allocate,(nil),0,0\n" * 2 + "1,0,free,(nil),0,0\n"
    assert replayed(log(HEADER + rows + FIRST))["events"] == 1


def test_time_runs_on_past_midnight(log):
    rows = "1,23:59:59.500000,allocate,0x1,8,0\n1,00:00:00.250000,free,0x1,8,0\n"
    start, end = load(log(HEADER + rows), None, print).events["time"]
    assert end - start == 750_000


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("allocate,0x200,1.6E+06,0", "spreadsheet may have rounded"),
        ("allocate,0x200,1.234,0", "thousands or decimals"),
        ("allocate,0x200,1.5,0", "not a whole number"),
        ("allocate,0x200,-8,0", "not a whole number"),
        ("allocate,0x200,,0", "not a whole number"),
        ("allocate,0x200,99999999999999999,0", "16 TiB"),
        ("allocate,0x200,1,600,0", "7 cells"),
        ("allocate,0x200,8", "5 cells"),
        ("allocate,7.00E+12,8,0", "Pointer is '7.00E+12'"),
        ("allocate,(nil),8,0", "did not fail"),
        ("allocate,0x200,8,main", "Stream is 'main'"),
        ("resize,0x200,8,0", "Action is 'resize'"),
        ("allocate,0x100,8,0", "still live"),
        ("free,0x100,8,0", "freed as 8 bytes, but was allocated as 64"),
        ('allocate,"0x200,8,0', "cells"),
        ("allocate," + "0" * 70_000, "longer than the limit"),
    ],
    ids=lambda text: text[:30],
)
def test_what_is_ambiguous_names_the_line_and_the_cause(log, row, cause):
    message = refusal("replay", log(f"{HEADER}{FIRST}1,10:00:00.1,{row}\n\n"))
    assert "log.csv: line 3: " in message
    assert cause in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("a,b\n1,2\n", "line 1: it is not a snapshot"),
        ("title\nAction,Pointer\n", "line 2: there is no Size column"),
        ("Action,Pointer,Size,SIZE\n", "two Size columns"),
        ("Action,Pointer,Size\nfree,1,8\nfree,1,8\n", "line 3: 0x1 is freed twice"),
        (b"PK\x03\x04....", "workbook"),
        (b"\x1f\x8bnot really gzip", "gzip data is damaged"),
    ],
)
def test_a_bad_file(log, content, cause):
    assert cause in refusal("replay", log(content))


def test_a_missing_file_and_a_folder(tmp_path):
    assert "No such file" in refusal("replay", tmp_path / "none")
    assert "Is a directory" in refusal("replay", tmp_path)


def test_limits_are_checked_before_parsing(log, monkeypatch):
    monkeypatch.delattr(rmm_log, "Parser")
    with log(CLEAN).open("ab") as file:
        file.truncate(files.MOST_BYTES + 1)
    assert "limit of 2.00 GiB" in refusal("replay", file.name)
    assert "20,000,000 lines" in refusal("replay", log(gzip.compress(b"\n" * 10**6) * 10**4))
    assert "longer than" in refusal("replay", log(gzip.compress(b"x" * 10**6) * 10**4))


def test_no_damage_gives_a_traceback(log):
    @settings(max_examples=200)
    @given(st.integers(0, 400), st.integers(0, 20), st.binary(max_size=3) | st.just(b'"'))
    def damage(at, length, inserted):
        data = CLEAN.encode()[:600]
        done = invoke("replay", log(data[:at] + inserted + data[at + length :]))
        assert done.exit_code in (0, 1) or "log.csv: " in done.stderr

    damage()
