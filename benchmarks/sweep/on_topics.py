"""Topic to topic, in rows per CPU second of the process, against a hand-written loop around River's model."""

import contextlib
import functools
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

import psutil
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from benchmarks import peer_workers
from benchmarks.sweep.rivals import RIVALS
from benchmarks.topics import cpu_seconds
from tideturn.devkafka.broker import HOST, free_port, local_broker
from tideturn.devkafka.children import tethered

_SECONDS = 1.0  # Of CPU time. A side that has not finished by then is judged on the rows that it did.
_MOST_CELLS = 2_000_000


class Topics(contextlib.ExitStack):
    """One input topic for each shape, filled once. A process is measured from its first answer on another topic."""

    def __enter__(self):
        self.folder, port = Path(self.enter_context(tempfile.TemporaryDirectory())), free_port()
        self.enter_context(local_broker(port, self.folder / "kafka"))
        self.client = {"bootstrap.servers": f"{HOST}:{port}", "log_level": 0}
        self.admin, self.producer = AdminClient(self.client), Producer(self.client | {"linger.ms": 20})
        self.names = (f"run{number}" for number in itertools.count())
        self.peer_rate = functools.cache(self._peer_rate)
        return self

    def measure(self, task, learner, shapes):
        names = [self._new_topic() for _ in shapes]
        keys = f'target = "label"\ntask = "{task}"\nlearner = "{learner}"\n'
        tables = "".join(f'[pipelines.{name}]\ninput = "{name}"\n{keys}' for name in names)
        config, log = self.folder / "config.toml", self.folder / f"{names[0]}.log"
        config.write_text(f'broker = "{self.client["bootstrap.servers"]}"\n{tables}')
        with tethered(
            [sys.executable, "-m", "tideturn", "worker", config, "--data-dir", self.folder / names[0]], log
        ) as child:
            self._wait_for(child, lambda: log.read_text().count("running from") == len(names))
            ours = [
                self._drain(child, name, shape, task, finish=True) for name, shape in zip(names, shapes, strict=True)
            ]
        return [
            (rate, self.peer_rate(RIVALS[task, learner].river, s, task)) for rate, s in zip(ours, shapes, strict=True)
        ]

    def _new_topic(self, name=None):
        name = name or next(self.names)
        self.admin.create_topics([NewTopic(name, 1)])[name].result()
        return name

    def _wait_for(self, child, condition):
        while not condition():
            assert child.poll() is None, "the process has ended"
            time.sleep(0.05)

    def _peer_rate(self, model, shape, task):
        name = self._new_topic()
        sink, log = self._new_topic(f"{name}.predictions"), self.folder / f"{name}.log"
        arguments = ["loop", self.client["bootstrap.servers"], name, sink, model, "words" * shape.categorical]
        with tethered([sys.executable, "-m", peer_workers.__name__, *arguments], log) as child:
            self._wait_for(child, lambda: "assigned" in log.read_text())
            rate = self._drain(child, name, shape, task, finish=False)
            child.kill()
        return rate

    def _drain(self, child, topic, shape, task, finish):
        """Backlogs that grow fourfold, each sent while the process is paused, until the time is spent."""
        process, messages, done, spent = psutil.Process(child.pid), _messages(shape, task), 0, 0.0
        reader = Consumer(self.client | {"group.id": "bench", "fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 20})
        reader.assign([TopicPartition(f"{topic}.predictions", 0, 0)])
        with contextlib.closing(reader):
            while spent < _SECONDS and (backlog := messages[done : done + max(1000 if finish else 20, 3 * done)]):
                process.suspend()
                for message in backlog:
                    self.producer.produce(topic, message)
                self.producer.flush()
                before, n_left = cpu_seconds(process), len(backlog)
                process.resume()
                while n_left:
                    assert child.poll() is None, "the process has ended"
                    n_left -= len(reader.consume(min(n_left, 10_000), 0.02))
                done, spent = done + len(backlog), spent + cpu_seconds(process) - before
        return done / spent


@functools.cache
def _messages(shape, task):
    pairs = shape.pairs(task, min(100_000, _MOST_CELLS // shape.n_features))
    return [json.dumps(row | {"label": target}).encode() for row, target in pairs]
