import gzip
import json
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from tests.kit import Driver, command, json_lines, records_of
from tideturn import Classifier
from tideturn.formats.files import RowFile
from tideturn.generators import Stream

N_ROWS = 1500


@pytest.fixture(scope="module")
def records():
    numbers, words = Stream("sea").columns(N_ROWS), Stream("stagger", period=700).columns(N_ROWS)
    rows = records_of({"x1": numbers["x1"], "x2": numbers["x2"] * 1000} | words)
    return [row | {"x1": None} if position % 11 == 5 else row for position, row in enumerate(rows)]


@pytest.fixture(scope="module")
def clean(records):
    return pd.DataFrame(records).to_csv(index=False)


def predictions_for(path, *options):
    finished = command("evaluate", path, "--target", "label", "--predictions", path.with_name("out"), *options)
    assert finished.status == 0, finished.err
    return json_lines(path.with_name("out"))


def with_lines(text, change):
    header, *rows = text.splitlines()
    return "\n".join(change(header, rows)) + "\n"


def as_arff(header, rows, separator=",", end=""):
    names = header.split(",")
    kinds = ["numeric", "REAL", "{small,medium,large}", "{red, blue, green}", "string", "{0,1}"]
    declared = [f"@attribute '{name}' {kind}" for name, kind in zip(names, kinds, strict=True)]
    cells = [[f"'{cell}'" if cell.isalpha() else cell or "?" for cell in row.split(",")] for row in rows]
    lines = [separator.join(row) + end for row in cells]
    comments = ["% it's, a, comment", "%" + "," * (len(names) - 1 + len(end))]
    return ["% About", "", "@RELATION 'made -i 1'", "", *declared, "", "@data", "", *lines[:9], *comments, *lines[9:]]


SPELLINGS = {
    "arff from weka": lambda text: with_lines(text, lambda header, rows: as_arff(header, rows, separator=", ")),
    "arff from moa": lambda text: with_lines(text, lambda header, rows: as_arff(header, rows, end=",")),
    "clean": lambda text: text,
    "tabs": lambda text: text.replace(",", "\t"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "mark and windows line ends": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "title": lambda text: "Sales, by region\n\n" + text,
    "padded title": lambda text: "Sales,,,,,\n,,,,,\n" + text,
    "upper-case header": lambda text: with_lines(text, lambda header, rows: [header.upper(), *rows]),
    "empty rows": lambda text: with_lines(
        text, lambda header, rows: [header, "", *rows[:9], ",,,,,", " ", *rows[9:], ""]
    ),
    "repeated header": lambda text: with_lines(text, lambda header, rows: [header, *rows[:99], header, *rows[99:]]),
    "index column": lambda text: with_lines(text, lambda h, rows: [f",{h}", *(f"{i},{r}" for i, r in enumerate(rows))]),
    "trailing delimiters": lambda text: with_lines(text, lambda header, rows: [header, *(f"{r}," for r in rows)]),
    "lower-case markers": lambda text: text.replace("\n,", "\nn/a,"),
    "spaces": lambda text: text.replace(",", ", "),
    "spreadsheet errors": lambda text: text.replace("\n,", "\n#DIV/0!,"),
    "database nulls": lambda text: text.replace("\n,", "\n\\N,"),
    "python's none": lambda text: text.replace("\n,", "\nNone,"),
    "units": lambda text: with_lines(text, lambda header, rows: [header, "kg,-,,,,", *rows]),
    "totals": lambda text: text + "Total,123456,,,,750\n",
    "dollars": lambda text: re.sub(r"(?m)^([\d.]*),([\d.]+),", lambda m: f'{m[1]},"${float(m[2]):,}",', text),
    "pandas' saved index": lambda text: with_lines(
        text, lambda header, rows: [f"Unnamed: 0,{header}", *(f"{i},{row}" for i, row in enumerate(rows))]
    ),
    "question marks": lambda text: text.replace("\n,", "\n?,"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_as_people_save_it_gives_what_the_topic_would(tmp_path, records, clean, spelling):
    (tmp_path / "in.csv").write_bytes(SPELLINGS[spelling](clean).encode())
    assert predictions_for(tmp_path / "in.csv") == Driver().send(records).predictions


@pytest.mark.parametrize("name", ["in.jsonl", "in.jsonl.gz", "in.csv.gz", "in.parquet", "utf-16"])
def test_every_format_gives_what_the_topic_would(tmp_path, records, clean, name):
    text = "\n".join(map(json.dumps, records)) if "json" in name else clean
    content = (
        pd.DataFrame(records).to_parquet() if "parquet" in name else text.encode(name if name == "utf-16" else "utf-8")
    )
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    options = ["--encoding", name] * (name == "utf-16")
    assert predictions_for(tmp_path / name, *options) == Driver().send(records).predictions


def test_standard_input(clean):
    arguments = [sys.executable, "-m", "tideturn", "evaluate", "-", "--target", "label", "--json"]
    assert json.loads(subprocess.check_output(arguments, input=gzip.compress(clean.encode())))["rows"] == N_ROWS


def test_bad_rows_keep_their_places_across_blocks(tmp_path):
    lines, bad = (
        [f"{row}.5,{row % 2}" for row in range(300_000)],
        {0: "1,2,3", 7: "1", 150_000: "word,1", 299_999: "1"},
    )
    (tmp_path / "in.csv").write_text("x,label\n" + "\n".join(bad.get(row, line) for row, line in enumerate(lines)))
    options = ["--learner", "vfdt", "--set", "numeric=['x']"]
    offsets = {message["offset"] for message in predictions_for(tmp_path / "in.csv", *options)}
    assert set(range(300_000)) - offsets == set(bad)


def test_a_column_that_changes_after_a_million_rows_loses_nothing_silently(tmp_path):
    late = "".join(f"0.{2 + 6 * (row % 2)},{'ab'[row % 2]}\n" for row in range(2000))
    (tmp_path / "in.csv").write_text("x,label\n" + "0,a\n1,b\n" * 500_000 + late + "unknown,a\n0.8,b\n")
    options = ["--target", "label", "--learner", "linear", "--set", "numeric=['x']", "--json"]
    finished = command("evaluate", tmp_path / "in.csv", *options)
    report, x = json.loads(finished.out), np.array([0, 1] * 500_000 + [0.2, 0.8] * 1000 + [0.8])
    expected = Classifier("linear").partial_fit(x[:, None], np.where(x > 0.5, "b", "a")).report()
    assert (report["rows"], report["rejected"], report["recent"]) == (1_002_002, 1, expected["recent"])
    assert "Row 1002000 is set aside: 'x' is numeric, but holds 'unknown'" in finished.err


def test_save_and_load_continue_a_run(tmp_path, records):
    for name, part in (("first", records[:600]), ("second", records[600:])):
        pd.DataFrame(part).to_csv(tmp_path / name, index=False)
    first = predictions_for(tmp_path / "first", "--save", tmp_path / "model")
    assert (
        first + predictions_for(tmp_path / "second", "--load", tmp_path / "model") == Driver().send(records).predictions
    )


def test_a_config_is_backtested_and_the_report_agrees_with_the_files(tmp_path, records, clean):
    (tmp_path / "in.csv").write_text(clean)
    (tmp_path / "c.toml").write_text('[pipelines.p]\ninput = "t"\ntarget = "label"\nid = "x2"\nignore = ["x1"]\n')
    files = ["--predictions", tmp_path / "p", "--changes", tmp_path / "c"]
    report = json.loads(
        command(
            "evaluate",
            tmp_path / "in.csv",
            "--config",
            tmp_path / "c.toml",
            "--pipeline",
            "p",
            "--json",
            *files,
        ).out
    )
    expected = Driver(id="x2", ignore=["x1"]).send(records)
    assert (json_lines(tmp_path / "p"), json_lines(tmp_path / "c")) == (
        expected.predictions,
        expected.changes,
    )
    right = sum(p["prediction"] == r["label"] for p, r in zip(expected.predictions, records, strict=True))
    assert (report["rows"], report["rejected"], report["accuracy"]) == (N_ROWS, 0, right / N_ROWS)
    assert report["changes"] == len(expected.changes) > 0


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (b"x,lable\n1,a\n", [], "did you mean 'lable'"),
        (b'{"x": 1, "lable": 2}', [], "no record has had the target"),
        (b"x,label\n" + b"".join(b"1,%d.37\n" % n for n in range(99)), [], "continuous"),
        (b"x,label\n" + b"".join(b"1,%d\n" % n for n in range(99)), [], "continuous"),
        (b"", [], "empty"),
        (b"@relation r\n@attribute x relational\n@data\n", [], "relational"),
        (b"at,label\n01/02/2018,a\n02/02/2018,b\n", ["--time", "at"], "time_format"),
        (b"at,label\n45292.5,a\n", ["--time", "at"], "time_format"),
        (b"at,label\n1,a\n", ["--time", "at", "--set", "time_format=%H"], "with a year"),
        (b"PK\x03\x04 cut short", [], "cannot read"),
        (b"@relation r\n@attribute x numeric\n", [], "no @data"),
        (b"x,label\n", [], "no rows"),
        (b"x,x,label\n1,2,a\n", [], "two columns"),
        (b"x,label\ncaf\xe9,a\n", [], "--encoding"),
        (b'x,label\n"1,234",a\n', [], "--decimal"),
        (gzip.compress(b"x,label\n" + b"1,a\n" * 999)[:-9], [], "cannot read"),
        (b"x,label\n1,a\n", ["--ignore", "xx"], "did you mean 'x'"),
        (b"x,label\n1,a\n", ["--set", "grace"], "KEY=VALUE"),
        (b"x,label\n1,a\n", ["--learner", "vfdt", "--set", "tau=lots"], "tau"),
        (b"x,label\n1,a\n", ["--load", "in"], "as a tideturn model"),
        (b"x,label\n1,a\n", ["--predictions", "in"], "different files"),
        (b"x,label\n1,a\n", ["--load", "m", "--report", "m"], "only --save"),
        (None, [], "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_a_plain_message_and_status_2(tmp_path, monkeypatch, content, options, cause):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / "in").write_bytes(content)
    finished = command("evaluate", "in", "--target", "label", *options)
    assert finished.status == 2
    assert cause in finished.err


def test_a_row_of_units_is_pointed_out(tmp_path, clean):
    (tmp_path / "in.csv").write_text(with_lines(clean, lambda header, rows: [header, "kg,,,,,", *rows]))
    assert "line 2 holds units" in command("evaluate", tmp_path / "in.csv", "--target", "label").err


def test_a_quoted_arff_value_may_hold_commas_and_quotes(tmp_path):
    rows = "1, 'r, s',\t'it\\'s'\n" * 90_000 + "2,'a, b', c"
    (tmp_path / "in").write_text(
        "@relation r\n@attribute x real\n@attribute 'a b' string\n@attribute y string\n@data\n" + rows
    )
    found = Counter(message for part in RowFile(tmp_path / "in").messages() for message in part)
    assert found == {b'{"x":1,"a b":"r, s","y":"it\'s"}': 90_000, b'{"x":2,"a b":"a, b","y":"c"}': 1}


def test_a_json_array_is_read_too(tmp_path, records):
    (tmp_path / "in.json").write_text(json.dumps(records, indent=1))
    assert predictions_for(tmp_path / "in.json") == Driver().send(records).predictions


def test_one_decimal_comma_does_not_turn_other_columns_into_thousands(tmp_path):
    (tmp_path / "in.csv").write_text('x,note,label\n1.234,"3,5",a\n2.500,,b\n')
    assert [json.loads(m)["x"] for part in RowFile(tmp_path / "in.csv").messages() for m in part] == [1.234, 2.5]


def test_every_kind_of_event_is_shown(tmp_path):
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, 16_000))
    z[6000:] += 3
    pd.DataFrame({"x": x, "z": z, "label": x * np.repeat([1, -1], [12_000, 4000])}).to_csv(tmp_path / "in", index=False)
    shown = command("evaluate", tmp_path / "in", "--target", "label", "--task", "regression", "--learner", "linear").out
    assert "sampling at row 6," in shown and "shift at row 12," in shown and "always the mean" in shown


def test_a_label_is_shown_as_text(tmp_path):
    (tmp_path / "in.csv").write_text("x,label\n1,[bold]\n2,\x1b[31m\n")
    shown = command("evaluate", tmp_path / "in.csv", "--target", "label").out
    assert "[bold]" in shown and "\\x1b[31m" in shown


def test_generate_feeds_evaluate_and_learners_lists_settings(tmp_path):
    (tmp_path / "in.csv").write_text(command("generate", "sea", "--rows", 12_000, "--seed", 3).out)
    assert (
        predictions_for(tmp_path / "in.csv") == Driver().send(records_of(Stream("sea", 3).columns(12_000))).predictions
    )
    assert "grace_period" in command("learners").out
