"""Topic to topic on a real broker, with the default config: throughput, latency, idle cost and memory."""

import contextlib
import itertools
import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from benchmarks.streams import load, stream_parser
from benchmarks.timing import PEERS
from tideturn.devkafka.broker import HOST, free_port, local_broker
from tideturn.devkafka.children import tethered

_WARM_UP_ROWS = 1000
_ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}


class Bench:
    def __init__(self, broker, folder, messages, learner):
        self.broker, self.folder, self.messages, self.learner = broker, folder, messages, learner
        self.producer = Producer({"bootstrap.servers": broker, "linger.ms": 2, "log_level": 0})
        self.names = (f"run{number}" for number in itertools.count())

    def send(self, topic, n_rows, n_partitions=1):
        for row, message in enumerate(itertools.islice(itertools.cycle(self.messages), n_rows)):
            self.producer.produce(topic, message, partition=row // 1000 % n_partitions)
            if row % 50_000 == 0:
                self.producer.flush()
        self.producer.flush()

    @contextlib.contextmanager
    def worker(self, kind, n_partitions=1):
        """A started worker that has answered a few rows, its input topic, and a reader of its output."""
        name = next(self.names)
        sink = f"{name}.predictions"
        admin = AdminClient({"bootstrap.servers": self.broker})
        topics = [name] if kind == "tideturn" else [name, sink]
        for created in admin.create_topics([NewTopic(topic, n_partitions) for topic in topics]).values():
            created.result()
        if kind == "tideturn":
            config = self.folder / f"{name}.toml"
            keys = f'input = "{name}"\ntarget = "label"\nlearner = "{self.learner}"\n'
            config.write_text(f'broker = "{self.broker}"\n[pipelines.{name}]\n{keys}')
            command = [sys.executable, "-m", "tideturn", "worker", config, "--data-dir", self.folder / name]
        else:
            command = [PEERS / "bin/python", "-m", "benchmarks.peer_workers", kind, self.broker, name, sink]
        with contextlib.chdir(self.folder), tethered(command, self.folder / f"{name}.log", _ENVIRONMENT) as child:
            self.send(name, _WARM_UP_ROWS * n_partitions, n_partitions)
            while sink not in admin.list_topics().topics:
                time.sleep(0.2)
            reader = Consumer({"bootstrap.servers": self.broker, "group.id": "bench", "fetch.queue.backoff.ms": 10})
            reader.assign([TopicPartition(sink, partition, 0) for partition in range(n_partitions)])
            read(reader, _WARM_UP_ROWS * n_partitions)
            yield psutil.Process(child.pid), name, reader
            reader.close()

    def drain_backlog(self, process, topic, reader, n_rows, n_partitions=1):
        """The worker's CPU seconds for a backlog that builds up while it is paused."""
        spent = 0.0
        for first in range(0, n_rows, 1_000_000):
            size = min(1_000_000, n_rows - first)
            process.suspend()
            self.send(topic, size, n_partitions)
            before = cpu_seconds(process)
            process.resume()
            read(reader, size)
            spent += cpu_seconds(process) - before
        return spent

    def throughput(self, n_rows):
        rates = {}
        for kind in ("tideturn", "loop", "quix") * 2:
            with self.worker(kind) as worker:
                rates[kind] = max(rates.get(kind, 0), n_rows / self.drain_backlog(*worker, n_rows))
        for kind, rate in rates.items():
            print(f"{kind}: {rate:,.0f} rows per CPU second; tideturn is {rates['tideturn'] / rate:.1f}x")

    def partitions(self, n_rows):
        for n_partitions in (1, 64):
            with self.worker("tideturn", n_partitions) as worker:
                rate = n_rows / self.drain_backlog(*worker, n_rows, n_partitions)
                print(f"{n_partitions} partitions: {rate:,.0f} rows per CPU second, {peak_megabytes(worker[0]):.0f} MB")

    def latency(self, _, rate=5000, seconds=30):
        sent_at, latencies = [], []

        def produce(topic):
            started = time.monotonic()
            for row, message in enumerate(itertools.islice(itertools.cycle(self.messages), rate * seconds)):
                if row % 10 == 0:
                    time.sleep(max(0, started + row / rate - time.monotonic()))
                    self.producer.poll(0)
                sent_at.append(time.monotonic())
                self.producer.produce(topic, message)

        with self.worker("tideturn") as (process, topic, reader):
            self.drain_backlog(process, topic, reader, 200_000)  # Lets the broker's JIT compiler settle.
            before, sender = cpu_seconds(process), threading.Thread(target=produce, args=[topic])
            sender.start()
            while len(latencies) < rate * seconds:
                if reader.poll(1):
                    latencies.append(time.monotonic() - sent_at[len(latencies)])
            sender.join()
            busy = (cpu_seconds(process) - before) / seconds
            median, tail, worst = np.percentile(latencies, [50, 99, 100]) * 1000
            print(
                f"{rate} rows/s: median {median:.0f} ms, 99% {tail:.0f} ms, worst {worst:.0f} ms, {busy:.0%} of a core"
            )
            time.sleep(12)  # The last checkpoint.
            before = cpu_seconds(process)
            time.sleep(seconds)
            print(f"idle: {(cpu_seconds(process) - before) / seconds:.1%} of a core")

    def memory(self, n_rows):
        with self.worker("tideturn") as worker:
            for added, total in ((n_rows, n_rows), (9 * n_rows, 10 * n_rows)):
                self.drain_backlog(*worker, added)
                now = worker[0].memory_info().rss / 1e6
                print(f"after {total:,} rows: {now:.0f} MB resident, peak {peak_megabytes(worker[0]):.0f} MB")


def read(reader, n_messages):
    deadline = time.monotonic() + 300
    while n_messages > 0:
        n_messages -= len(reader.consume(min(n_messages, 10_000), 0.05))
        if time.monotonic() > deadline:
            raise SystemExit("the worker stopped answering")


def cpu_seconds(process):
    return time.clock_gettime(~process.pid << 3 | 2)  # Linux's clock for a process, which is finer than its ticks.


def peak_megabytes(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def main():
    parser = stream_parser(__doc__)
    parser.add_argument("measures", nargs="*", default=["throughput", "latency", "memory"])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--learner", default="vfdt")
    arguments = parser.parse_args()
    frame, labels = load("electricity" if arguments.data else "hyperplane", arguments.data)
    messages = [json.dumps(row).encode() for row in frame.assign(label=labels.astype(str)).to_dict("records")]
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, local_broker(port, Path(folder, "kafka")):
        bench = Bench(f"{HOST}:{port}", Path(folder), messages, arguments.learner)
        for measure in arguments.measures:
            getattr(bench, measure)(arguments.rows)


if __name__ == "__main__":
    main()
