"""Containers, Arrow's types and ARFF's forms. The oracle is the same rows as JSON messages."""

import bz2
import datetime
import decimal
import gzip
import io
import json
import lzma
import subprocess
import sys
import uuid
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import tideturn
from tests.kit import Driver, command, json_lines, model_stage, served
from tideturn.formats.bundles import arrow_message
from tideturn.formats.files import RowFile

N_ROWS = 300
RNG = np.random.default_rng(0)
X = RNG.normal(size=N_ROWS).round(3)
FRAME = pd.DataFrame({"x": X, "region": ["east"] * 150 + ["west"] * 150, "label": np.where(X > 0, "yes", "no")})


def evaluated(path, *options):
    """The predictions, and the types that the fields were given."""
    out, model = path.with_name("predictions"), path.with_name("model")
    finished = command(
        "evaluate", path, "--target", "label", "--learner", "linear", "--predictions", out, "--save", model, *options
    )
    assert finished.status == 0, finished.err
    return json_lines(out), tideturn.load(model).describe()["fields"]


def on_a_topic(records, **options):
    driver = Driver(learner="linear", **options).send(records)
    assert not driver.rejected
    return driver.predictions, driver.pipeline.describe()["fields"]


def zipped(content, *others):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("rows.csv", "__MACOSX/._rows.csv", *others):
            archive.writestr(name, content)
    return buffer.getvalue()


def as_workbook(path):
    with pd.ExcelWriter(path.with_suffix(".xlsx")) as writer:
        pd.DataFrame({"About": ["Sales by region"]}).to_excel(writer, sheet_name="Notes")
        FRAME.to_excel(writer, sheet_name="Rows", startrow=2, startcol=1, index=False)
    path.with_suffix(".xlsx").rename(path)


def as_parts(path):
    path.mkdir()
    (path / "_SUCCESS").touch()
    for number in range(3):
        FRAME[100 * number : 100 * number + 100].to_csv(path / f"part-{number}.csv", index=False)


CSV = FRAME.to_csv(index=False).encode()
CONTAINERS = {
    "bz2": lambda path: path.write_bytes(bz2.compress(CSV)),
    "xz": lambda path: path.write_bytes(lzma.compress(CSV)),
    "zst": lambda path: path.write_bytes(pa.compress(CSV, "zstd", asbytes=True)),
    "lz4": lambda path: path.write_bytes(pa.compress(CSV, "lz4", asbytes=True)),
    "zip": lambda path: path.write_bytes(zipped(CSV)),
    "gzipped parquet": lambda path: path.write_bytes(gzip.compress(FRAME.to_parquet())),
    "feather": lambda path: pyarrow.feather.write_feather(FRAME, path),
    "workbook": as_workbook,
    "folder of csv": as_parts,
    "folder of parquet": lambda path: FRAME.to_parquet(path, partition_cols=["region"]),
    "pandas' index": lambda path: FRAME.set_axis(X.argsort()).to_parquet(path),
    "pandas' named index": lambda path: FRAME.set_axis(pd.Index(X.argsort(), name="row")).to_parquet(path),
    "old line ends": lambda path: path.write_text(FRAME.to_json(orient="records", lines=True).replace("\n", "\r")),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_what_the_topic_would(tmp_path, container):
    CONTAINERS[container](tmp_path / "in")
    assert evaluated(tmp_path / "in") == on_a_topic(FRAME.to_dict("records"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (zipped(CSV, "more.csv"), "2 files"),
        (bz2.compress(CSV)[:-40], "cannot read"),
        (b"\xd0\xcf\x11\xe0?", "workbook"),
    ],
    ids=["two files", "cut short", "damaged workbook"],
)
def test_a_container_that_cannot_be_read_says_why(tmp_path, content, cause):
    (tmp_path / "in").write_bytes(content)
    finished = command("evaluate", tmp_path / "in", "--target", "label")
    assert finished.status == 2 and cause in finished.err and "--encoding" not in finished.err


def test_an_index_is_kept_if_an_option_names_it(tmp_path):
    FRAME.set_axis(pd.Index(X.argsort(), name="row")).to_parquet(tmp_path / "in")
    assert [message["id"] for message in evaluated(tmp_path / "in", "--id", "row")[0]] == X.argsort().tolist()


def arrow_and_json():
    keys, counts = [uuid.UUID(int=n % 3) for n in range(N_ROWS)], RNG.integers(1, 9, N_ROWS).tolist()
    maps = [{f"k{k}": float(k + x) for k in RNG.permutation(3)} for x in X]
    day = datetime.datetime(2024, 1, 1)
    columns = {
        "binary": (pa.array([b"north", b"south"] * 150), ["north", "south"] * 150),
        "uuid": (pa.array([key.bytes for key in keys], pa.uuid()), list(map(str, keys))),
        "duration": (pa.array([n * 10**9 + 1 for n in counts], pa.duration("ns")), counts),
        "decimal": (pa.array([decimal.Decimal(n) / 4 for n in counts]), [n / 4 for n in counts]),
        "map": (pa.array(maps, pa.map_(pa.string(), pa.float64())), maps),
        "nested": (
            pa.array([{"at": [1_704_067_200 * 10**9 + 1]}] * N_ROWS, pa.struct({"at": pa.list_(pa.timestamp("ns"))})),
            [{"at": [str(day)]}] * N_ROWS,
        ),
        "never": (pa.array([0, 2**63 - 1] * 150, pa.timestamp("us")), ["1970-01-01 00:00:00", None] * 150),
        "label": (pa.array(X > 0), (X > 0).tolist()),
    }
    rows = zip(*(values for _, values in columns.values()), strict=True)
    return pa.table({name: array for name, (array, _) in columns.items()}), [
        dict(zip(columns, r, strict=True)) for r in rows
    ]


@pytest.mark.parametrize(
    "names", [None, ["binary", "uuid", "duration", "decimal", "never", "label"]], ids=["nested", "flat"]
)
def test_arrows_types_are_read_alike_from_files_by_feed_in_bundles_and_in_python(tmp_path, names):
    table, records = arrow_and_json()
    table = table.select(names or table.schema.names)
    expected = on_a_topic([{name: record[name] for name in table.schema.names} for record in records])
    predictions = [message["prediction"] for message in expected[0]]
    pq.write_table(table, tmp_path / "in")
    assert evaluated(tmp_path / "in") == expected
    assert on_a_topic([message for part in RowFile(tmp_path / "in").messages() for message in part]) == expected
    (answer,), _ = served(model_stage(learner="linear"), [arrow_message(table)])
    assert pa.ipc.open_stream(answer).read_all()["prediction"].to_pylist() == predictions
    for data in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        model = tideturn.Classifier("linear", target="label")
        assert model.test_then_train(data, X > 0).tolist() == predictions
        assert model.describe()["fields"] == expected[1]


def test_nanoseconds_need_no_pandas():
    script = """
import sys

class NoPandas:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ImportError(name)

sys.meta_path.insert(0, NoPandas())
import pyarrow as pa
from tideturn.formats.bundles import arrow_message
from tests.kit import model_stage, served
kinds = {"at": pa.timestamp("ns"), "id": pa.time64("ns"), "took": pa.duration("ns")}
table = pa.table({name: pa.array([1_700_000_000_001], kind) for name, kind in kinds.items()})
predictions, rejected = served(model_stage(learner="vfdt", time="at", id="id"), [arrow_message(table)])
assert predictions and not rejected, rejected
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_type_that_the_data_declares_is_kept(tmp_path):
    codes = RNG.integers(5, size=N_ROWS)
    frame = pd.DataFrame({"shop": pd.Categorical(codes), "label": codes % 2})
    declared = [{"name": "shop", "type": "categorical", "values": 5}]
    frame.to_parquet(tmp_path / "in.parquet")
    header = "@relation r\n@attribute shop {0,1,2,3,4}\n@attribute label {0,1}\n@data\n"
    (tmp_path / "in.arff").write_text(header + frame.to_csv(index=False, header=False))
    assert evaluated(tmp_path / "in.parquet")[1] == evaluated(tmp_path / "in.arff")[1] == declared
    for data in (frame[["shop"]], pa.table(frame[["shop"]])):
        assert tideturn.Classifier("linear").fit(data, frame["label"]).describe()["fields"] == declared
    assert evaluated(tmp_path / "in.arff", "--numeric", "shop")[1] == [{"name": "shop", "type": "numeric"}]


ARFF_HEADER = "@relation r\n@attribute 'a note' string\n@attribute x numeric\n@attribute label {no,yes}\n@data\n"
ARFF_ROWS = {
    "spaces": "'a, b' {x}  {label}",
    "tabs": '"a, b"\t{x}\t{label}',
    "comment": "'a, b',{x},{label} % it's, checked",
    "weight": "'a, b', {x}, {label}, {{2}}",
    "sparse": "{{0 'a, b', 1 {x}, 2 {label}}}",
    "sparse with a weight": "{{0 'a, b',1 {x},2 {label}}}, {{0.5}}",
}


@pytest.mark.parametrize("form", ARFF_ROWS)
def test_every_legal_form_of_arff_is_read(tmp_path, form):
    records = [
        {"a note": "a, b", "x": max(x, 0.0), "label": y} for x, y in zip(X.tolist(), FRAME["label"], strict=True)
    ]
    text = "\n".join(ARFF_ROWS[form].format(**record) for record in records)
    (tmp_path / "in").write_text(ARFF_HEADER + text.replace(", 1 0.0, 2 no", ""))
    assert evaluated(tmp_path / "in") == on_a_topic(records)


def test_a_sparse_row_that_makes_no_sense_is_set_aside(tmp_path):
    (tmp_path / "in").write_text(ARFF_HEADER + "{1 2, 2 yes}\n{7 1}\n{1}\n{}\n")
    finished = command("evaluate", tmp_path / "in", "--target", "label", "--json")
    assert json.loads(finished.out)["rejected_by_reason"] == {"ragged_row": 2} and "line 7" in finished.err


@pytest.mark.parametrize(("header", "fields"), [(False, ["0", "1"]), (["2019", "2020"], ["2019", "2020"])])
def test_a_file_with_no_header_loses_no_row(tmp_path, header, fields):
    pd.DataFrame(RNG.normal(size=(N_ROWS, 2))).to_csv(tmp_path / "in", header=header, index=False)
    finished = command("cluster", tmp_path / "in", "--learner", "kmeans", "--json")
    report = json.loads(finished.out)
    assert (report["rows"], list(report["clusters"][0]["center"])) == (N_ROWS, fields)
    assert ("not a header" in finished.err) == (not header)


def test_a_total_that_is_one_of_the_values_is_kept(tmp_path):
    (tmp_path / "in").write_text("region,label\nTotal,a\nNorth,b\nTotal,a\n")
    assert len(evaluated(tmp_path / "in")[0]) == 3


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
@pytest.mark.parametrize("pattern", ["%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M", "%Y%m%d%H%M"])
def test_a_files_own_rows_show_how_its_times_are_written(tmp_path, pattern, kind):
    times = pd.Series(pd.date_range("2018-01-01", periods=45_000, freq="min"))
    frame = pd.DataFrame({"at": times.dt.strftime(pattern), "pad": "x" * 60, "label": times.dt.weekday // 5})
    text = frame.to_csv(index=False) if kind == "csv" else frame.to_json(orient="records", lines=True)
    (tmp_path / "in").write_text(text)
    records = frame.assign(at=times.astype(str)).to_dict("records")
    assert evaluated(tmp_path / "in", "--time", "at")[1] == on_a_topic(records, time="at")[1]
    assert (
        tideturn.load(tmp_path / "model").report()
        == Driver(learner="linear", time="at").send(records).pipeline.report()
    )


@pytest.mark.parametrize(
    ("declared", "written", "meant"),
    [
        ('"yy-MM-dd"', "24-01-02", "2024-01-02T00:00:00"),
        ("dd/MM/yyyy", "03/04/2024", "2024-04-03T00:00:00"),
        ("'MM/dd/yyyy hh:mm a' % Local time", "03/04/2024 01:30 PM", "2024-03-04T13:30:00"),
        ("\"d.M.yyyy 'um' HH:mm:ss.SSSZ\"", "3.4.2024 um 13:30:00.250+0200", "2024-04-03T13:30:00.250000+02:00"),
        ("dd/MM/yyyy", "?", "?"),
        ("HH:mm", "13:30", "13:30"),
        ("", "2024-04-03T13:30:00", "2024-04-03T13:30:00"),
    ],
)
def test_arff_dates_are_read_by_the_pattern_that_they_declare(tmp_path, declared, written, meant):
    path = tmp_path / "rows.arff"
    path.write_text(f"@relation r\n@attribute at DATE {declared}\n@attribute x real\n@data\n'{written}',1\n")
    assert [json.loads(line) for lines in RowFile(path).messages() for line in lines] == [{"at": meant, "x": 1}]


def test_parquet_that_was_converted_from_csv_reads_as_the_csv_does(tmp_path):
    FRAME.rename(columns=lambda name: f" {name}").to_csv(tmp_path / "rows.csv")
    pd.read_csv(tmp_path / "rows.csv").to_parquet(tmp_path / "rows.parquet")
    assert pq.read_schema(tmp_path / "rows.parquet").names[:2] == ["Unnamed: 0", " x"]
    assert evaluated(tmp_path / "rows.parquet") == evaluated(tmp_path / "rows.csv")


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_indented_objects_are_rows_and_a_damaged_one_is_set_aside_alone(tmp_path, line_end):
    records = [row | {"more": {"list": [{"a": 1}]}} for row in FRAME.to_dict("records")]
    texts, path = [json.dumps(record, indent=2) for record in records], tmp_path / "rows.json"
    path.write_text("\n".join(texts), newline=line_end)
    assert evaluated(path) == on_a_topic(records)
    texts[7] = texts[7][:20]
    path.write_text("\n".join(texts), newline=line_end)
    result = tideturn.backtest(path, target="label", learner="linear")
    assert [each["offset"] for each in result.rejected] == [7] and len(result.predictions) == N_ROWS - 1
