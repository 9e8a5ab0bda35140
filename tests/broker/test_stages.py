"""A global model, a model per key, bundles and Avro, on the real broker."""

import http.server
import json
import threading

import numpy as np
import pyarrow as pa
import pytest
from confluent_kafka import Producer
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from tests.broker.offline import assert_equals_offline_replay
from tests.broker.site import wait_for
from tests.kit import Driver, command, encoded, messy_stream

RECORDS = messy_stream(9, 6000)


@pytest.mark.parametrize("options", [{"scope": "global"}, {"group_by": "colour"}], ids=["global", "group"])
def test_a_repartitioned_pipeline_survives_a_crash_and_a_reset(site, options):
    site.create_input(3)
    site.add_pipeline(site.name, **options)
    worker = site.start(fault=["after a commit", 40, "SIGKILL"])
    worker.wait_for_log("running from")
    with site.trickling(RECORDS, 3):
        worker.wait(60)
    worker = site.start("second disk")
    assert_equals_offline_replay(site)
    worker.stop()
    described = json.loads(
        command("inspect", site.config, site.name, "--json", *["--group", "c1"] * ("group_by" in options)).out
    )
    [model] = described["partitions"]
    published = site.wait_for_predictions(1, 3)
    assert model["rows"] - model["rejected"] == sum(message.get("group", "c1") == "c1" for message in published)
    assert command("reset", site.config, site.name).status == 0
    site.start("second disk")
    assert len(site.wait_for_predictions(2 * len(published), 3)) == 2 * len(published)


def test_bundles_are_answered_in_kind_under_every_codec(site):
    rows = [{"x": float(x), "label": "up" if x > 3 else "down"} for x in np.arange(500) % 7]
    site.create_input()
    for turn, codec in enumerate(["none", "gzip", "snappy", "lz4", "zstd"]):
        part, sink = rows[turn * 100 : (turn + 1) * 100], pa.BufferOutputStream()
        table = pa.Table.from_pylist(part[50:])
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write(table)
        producer = Producer(site.client | {"compression.type": codec})
        for message in encoded([part[0], [*part[1:50], {"x": "1,234"}], sink.getvalue().to_pybytes()]):
            producer.produce(site.name, message)
        producer.flush()
    site.start()
    messages = wait_for(lambda: len(found := site.read(site.topics.predictions)) == 15 and found)
    answers = []
    for single, array, arrow in zip(*[(message.value() for message in messages)] * 3, strict=True):
        assert json.loads(array)[-1] is None
        answers += [json.loads(single), *json.loads(array)[:-1], *pa.ipc.open_stream(arrow).read_all().to_pylist()]
    assert [a["prediction"] for a in answers] == [
        a["prediction"] for a in Driver(learner="vfdt").send(rows).predictions
    ]
    assert [dict(m.headers())["position"] for m in site.read(site.topics.rejected)] == [b"49"] * 5


class Registry(http.server.BaseHTTPRequestHandler):
    """The two calls of the registry's REST API that a serializer and a reader need."""

    def do_POST(self):
        self.server.schemas.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["schema"])
        self.answer(200, {"id": len(self.server.schemas), "schema": self.server.schemas[-1]})

    def do_GET(self):
        number = self.path.split("?")[0].rpartition("/")[2]
        if self.server.is_down:
            self.answer(503, {})
        elif number.isdigit() and int(number) <= len(self.server.schemas):
            self.answer(200, {"schema": self.server.schemas[int(number) - 1]})
        else:
            self.answer(404, {"error_code": 40403, "message": "not found"})

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def test_avro_with_schema_evolution_waits_out_a_registry_outage(site):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Registry) as registry:
        registry.schemas, registry.is_down = [], False
        threading.Thread(target=registry.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{registry.server_port}"
        site.create_input()
        site.add_pipeline(site.name, 600, format="avro", schema_registry=f"http://user:hush-hush@{address}")
        fields = [{"name": "x", "type": "double"}, {"name": "label", "type": "string"}]
        old = [{"x": x / 7, "label": "ab"[x % 2]} for x in range(300)]
        new = [row | {"note": None if row["x"] > 9 else "low"} for row in old]
        framed = []
        for rows, extra in ((old, []), (new, [{"name": "note", "type": ["null", "string"], "default": None}])):
            schema = json.dumps({"type": "record", "name": "Row", "fields": fields + extra})
            settings = {"subject.name.strategy": lambda context, _: f"{context.topic}-value"}
            serialize = AvroSerializer(SchemaRegistryClient({"url": f"http://{address}"}), schema, conf=settings)
            framed.append([serialize(row, SerializationContext(site.name, MessageField.VALUE)) for row in rows])
        site.send(framed[0])
        worker = site.start()
        site.wait_for_predictions(300)
        registry.is_down = True
        site.send([*framed[1], b"\0\0\0\0\x09unknown", framed[0][0][:7]])
        worker.wait_for_log("schema registry")
        assert not site.read(site.topics.rejected)
        registry.is_down = False
        site.wait_for_predictions(600)
        registry.shutdown()
    worker.crash()
    site.send([{"x": 1.0}])
    site.start("second disk")  # It replays all 600 rows with the registry gone.
    offsets = [*range(600), 602]
    assert site.wait_for_predictions(601) == Driver(learner="vfdt").send([*old, *new, {"x": 1.0}], offsets).predictions
    assert [dict(m.headers())["code"] for m in site.read(site.topics.rejected)] == [b"invalid_avro"] * 2
    assert "hush-hush" not in worker.log
