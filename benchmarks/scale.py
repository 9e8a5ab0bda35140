"""A worker at scale, on a real broker: bundles, many partitions, many waiting rows, a large model."""

import contextlib
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from benchmarks.streams import load, stream_parser
from benchmarks.topics import Bench, cpu_seconds, peak_megabytes, read
from tideturn.devkafka.broker import HOST, free_port, local_broker
from tideturn.devkafka.children import tethered
from tideturn.formats.bundles import arrow_message

LATE = 'id = "id"\nlabel_wait = "1d"\nlearner = "vfdt"'


class Scale(Bench):
    def produce(self, topic, messages):
        size = 0
        for count, message in enumerate(messages):
            self.producer.produce(topic, message)
            size += len(message)
            if count % 50_000 == 0 or size > 20e6:
                size = self.producer.flush()
        self.producer.flush()

    @contextlib.contextmanager
    def pipeline(self, name, keys, disk="disk"):
        """A running worker, and a reader of the predictions that it will make from now on."""
        admin = AdminClient({"bootstrap.servers": self.broker})
        if name not in admin.list_topics().topics:
            admin.create_topics([NewTopic(name, 1)])[name].result()
        config, log = self.folder / f"{name}.toml", self.folder / f"{name}-{disk}.log"
        config.write_text(f'broker = "{self.broker}"\n[pipelines.{name}]\ninput = "{name}"\ntarget = "label"\n{keys}')
        command = [
            sys.executable,
            "-m",
            "tideturn",
            "worker",
            config,
            "--data-dir",
            self.folder / name / disk,
            "--verbose",
        ]
        with tethered(command, log) as child:
            self.wait_for_log(log, "Executing _on_partitions_assigned")
            assigned_at = time.monotonic()
            self.wait_for_log(log, f"{name}[0]: running from")
            self.opening_seconds = time.monotonic() - assigned_at
            reader = Consumer({"bootstrap.servers": self.broker, "group.id": "bench", "fetch.queue.backoff.ms": 10})
            sink = TopicPartition(f"{name}.predictions", 0)
            reader.assign([TopicPartition(sink.topic, 0, reader.get_watermark_offsets(sink)[1])])
            with contextlib.closing(reader):
                yield psutil.Process(child.pid), reader

    def wait_for_log(self, log, text):
        deadline = time.monotonic() + 900
        while text not in log.read_text():
            if time.monotonic() > deadline:
                raise SystemExit(f"the worker never said {text!r}")
            time.sleep(0.05)

    def rate(self, keys, messages, n_answers, n_rows):
        """The first message warms the worker up, as the loop is warmed up."""
        name = next(self.names)
        with self.pipeline(name, keys) as (process, reader):
            self.produce(name, [next(messages)])
            read(reader, 1)
            process.suspend()
            self.produce(name, messages)
            before = cpu_seconds(process)
            process.resume()
            read(reader, n_answers - 1)
            return n_rows / (cpu_seconds(process) - before)

    def rows(self, n_rows):
        return itertools.islice(itertools.cycle(self.records), n_rows)

    def unlabelled(self, n_rows):
        bodies = [json.dumps({k: v for k, v in row.items() if k != "label"}).encode()[1:] for row in self.records]
        return (b'{"id":%d,%b' % pair for pair in zip(range(n_rows), itertools.cycle(bodies), strict=False))

    def bundles(self, n_rows):
        with self.worker("loop") as worker:
            loop = n_rows / 2 / self.drain_backlog(*worker, n_rows // 2)
        parts = [self.records[first : first + 1000] for first in range(0, len(self.records) - 1000, 1000)]
        for kind, encode in (
            ("JSON", lambda part: json.dumps(part).encode()),
            ("Arrow", lambda part: arrow_message(pa.Table.from_pylist(part))),
        ):
            n_messages = 5 * n_rows // 1000
            messages = itertools.islice(itertools.cycle(map(encode, parts)), n_messages)
            rate = self.rate('learner = "vfdt"', messages, n_messages, 1000 * n_messages)
            print(f"{kind}, bundles: {rate:,.0f} rows per CPU second, {rate / loop:.1f}x the loop's {loop:,.0f}")

    def held(self, subject, keys, messages, n_rows, last):
        """Memory while taking in the messages, and again after recovering onto an empty disk."""
        name = next(self.names)
        with self.pipeline(name, keys) as (process, reader):
            self.produce(name, messages)
            for first in range(0, n_rows, 100_000):
                read(reader, min(100_000, n_rows - first))
            print(f"{subject}: peak {peak_megabytes(process):.0f} MB, {n_rows / cpu_seconds(process):,.0f} rows/CPU s")
        stored = sum(path.stat().st_size for path in (self.folder / name).rglob("*") if path.is_file())
        with self.pipeline(name, keys, "empty disk") as (process, reader):
            ends = self.state_ends(name)
            self.produce(name, [json.dumps(last).encode()])
            read(reader, 1)
            print(
                f"  {stored / 1e6:.0f} MB on disk; restored in {self.opening_seconds:.1f} s, "
                f"peak {peak_megabytes(process):.0f} MB"
            )
        print(f"  the checkpoint after one more row wrote {self.bytes_since(ends) / 1e3:.0f} kB")

    def consumer(self):
        return contextlib.closing(Consumer({"bootstrap.servers": self.broker, "group.id": "bench"}))

    def state_ends(self, name):
        with self.consumer() as reader:
            names = [
                t for t in reader.list_topics().topics if re.fullmatch(rf"tideturn\.{name}\..*(changelog|store)", t)
            ]
            return [TopicPartition(t, 0, reader.get_watermark_offsets(TopicPartition(t, 0))[1]) for t in names]

    def bytes_since(self, ends):
        with self.consumer() as reader:
            reader.assign(ends)
            return sum(len(m.key()) + len(m.value() or b"") for m in reader.consume(1_000_000, 10))

    def waiting(self, n_rows):
        self.held(f"{5 * n_rows:,} waiting rows", LATE, self.unlabelled(5 * n_rows), 5 * n_rows, {"id": -1, "x": 1})

    def takeover(self, _):
        rng, n_rows = np.random.default_rng(1), 130_000
        rows = ({"v": rng.random(60).round(3).tolist(), "label": int(rng.integers(10))} for _ in range(n_rows))
        keys = 'learner = "vfdt"\nsettings = { grace_period = 10, tau = 1, delta = 0.5, max_megabytes = 66 }'
        self.held("a large tree", keys, (json.dumps(row).encode() for row in rows), n_rows, {})
        config = sorted(self.folder.glob("*.toml"), key=lambda path: path.stat().st_mtime)[-1]
        described = json.loads(subprocess.check_output([sys.executable, "-m", "tideturn", "inspect", config, "--json"]))
        print(f"  its state is {described['partitions'][0]['state_bytes'] / 1e6:.0f} MB")


def run(kind, description, measures):
    """The measures that the command line names, on a broker of their own."""
    parser = stream_parser(description)
    parser.add_argument("measures", nargs="*", default=measures)
    parser.add_argument("--rows", type=int, default=1_000_000, help="every size is in proportion to this")
    arguments = parser.parse_args()
    frame, labels = load("electricity" if arguments.data else "hyperplane", arguments.data)
    records, port = frame.assign(label=labels.astype(str)).to_dict("records"), free_port()
    with tempfile.TemporaryDirectory() as folder, local_broker(port, Path(folder, "kafka")):
        bench = kind(f"{HOST}:{port}", Path(folder), [json.dumps(row).encode() for row in records], "vfdt")
        bench.records = records
        for measure in arguments.measures:
            getattr(bench, measure)(arguments.rows)
            sys.stdout.flush()


if __name__ == "__main__":
    run(Scale, __doc__, ["bundles", "partitions", "takeover", "waiting"])
