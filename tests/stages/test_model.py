import contextlib
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.kit import Driver, command, encoded, json_lines, messy_stream
from tideturn.formats.bundles import arrow_message
from tideturn.pipeline.state import from_bytes, to_bytes
from tideturn.pipeline.store import Store
from tideturn.stages import fleet
from tideturn.stages.messages import Lesson, Parcel
from tideturn.stages.model import Server

OPTIONS = {"target": "label", "learner": "vfdt"}


def parcel(records, first=0, **fields):
    return Parcel(0, list(range(first, first + len(records))), [None] * len(records), encoded(records), **fields)


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(Store(tmp_path / "store")) as store:
        yield store


def test_late_lessons_teach_the_same_model_and_score_what_was_said_at_the_time(store):
    records = [r for r in messy_stream(1, 3000) if isinstance(r, dict) and r.get("x") != "oops" and "label" in r]
    labels = [record.pop("label") for record in records]
    for record in records:
        record.pop("token", None)  # The oracle sees each row twice, which would change a full dictionary.
    server, oracle, said = (
        Server.create(OPTIONS | {"id": "id", "late_labels": True}, 0, store),
        Driver(learner="vfdt"),
        [],
    )
    for first in range(0, len(records), 100):
        rows, due = range(first, min(first + 100, len(records))), range(max(0, first - 300), max(0, first - 200))
        lessons = [Lesson(row, labels[row], 0, row) for row in due]
        served = server.serve(parcel(records[first : rows.stop], first, tickets=list(rows), lessons=lessons))
        said += [json.loads(line)["prediction"] for line in served.predictions]
        oracle.predictions.clear()
        assert said[first:] == [p["prediction"] for p in oracle.send(records[first : rows.stop]).predictions]
        oracle.send([records[row] | {"label": labels[row]} for row in due])
        store.flush()
        server = Server.restore(from_bytes(to_bytes(server.state())), {}, store)
    assert server.pipeline.report()["accuracy"] == np.mean([said[row] == labels[row] for row in range(400, due.stop)])


def test_a_large_answer_is_split_and_an_odd_arrow_message_is_set_aside():
    rows, server = [{"x": row, "label": f"class {row % 40}"} for row in range(3000)], Server.create(OPTIONS, 0, None)
    never = arrow_message(pa.table({"at": pa.array([[2**63 - 1]], pa.list_(pa.timestamp("us")))}))
    served = server.serve(parcel([rows, never]))
    assert max(map(len, served.predictions)) < 1e6 and sum(len(json.loads(part)) for part in served.predictions) == 3000
    assert [rejection.value for rejection in served.rejected] == [never]


def test_a_rejected_row_that_is_sent_again_is_learned(tmp_path):
    rows = [
        {"o": {"id": 0}, "x": 1},
        {"o": {"id": 1}, "x": "oops"},
        {"o": {"id": 1}, "x": 2},
        {"o": {"id": "1"}, "label": 1},
    ]
    (tmp_path / "in.jsonl").write_bytes(b"\n".join(encoded([row | {"at": 1e9} for row in rows])))
    options = ["--learner", "vfdt", "--id", "o.id", "--time", "at", "--set", "label_wait=1d", "--json"]
    report = json.loads(command("evaluate", tmp_path / "in.jsonl", "--target", "label", *options).out)
    assert (report["rows"], report["rejected"], report["labelled"]) == (3, 1, 1)


def meters(n_rows, n_meters):
    rng = np.random.default_rng(0)
    rows = zip(rng.integers(n_meters, size=n_rows).tolist(), rng.normal(size=n_rows).tolist(), strict=True)
    return [{"meter": f"m{meter}", "x": x, "label": (x > 0) ^ (meter % 3 == 0)} for meter, x in rows]


def test_paging_batching_and_restarts_change_no_answer_of_a_fleet(tmp_path, monkeypatch):
    records, runs = meters(1200, 6), []
    for step, memory in ((1200, 1e9), (37, 5e5)):
        monkeypatch.setattr(fleet, "_MEMORY_BYTES", memory)
        with contextlib.closing(Store(tmp_path / str(step))) as store:
            server, lines = Server.create(OPTIONS | {"group_by": "meter", "ignore": ["meter"]}, 0, store), []
            for first in range(0, len(records), step):
                part = records[first : first + step]
                lines += server.serve(parcel(part, first, groups=[record["meter"] for record in part])).predictions
                if first % 5 == 0:
                    server = Server.restore(from_bytes(to_bytes(server.state())), {}, store)
            runs.append((lines, server.fleet.counts))
    assert runs[0] == runs[1]


def test_a_new_group_is_served_by_the_shared_model_until_its_own_is_better(tmp_path):
    records = [*meters(3000, 6), {"meter": "new", "x": 2.0, "label": True}, {"x": 1}]
    pd.DataFrame(records).to_json(tmp_path / "in.jsonl", orient="records", lines=True)
    options = ["--learner", "vfdt", "--set", "group_by=meter", "--ignore", "meter", "--predictions", tmp_path / "p"]
    report = json.loads(command("evaluate", tmp_path / "in.jsonl", "--target", "label", *options, "--json").out)
    messages = json_lines(tmp_path / "p")
    right = [message["prediction"] == record["label"] for message, record in zip(messages, records, strict=False)]
    assert (messages[-1]["group"], messages[-1]["prediction"]) == ("new", True)
    assert report["served_accuracy"] == pytest.approx(np.mean(right)) and np.mean(right) > 0.9 > report["accuracy"]
    assert (report["groups"], report["rejected"]) == (7, 1)
