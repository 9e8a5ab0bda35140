"""A user's side of a real broker: an independent client, a config, and worker processes."""

import contextlib
import json
import secrets
import subprocess
import sys
import threading
import time
from pathlib import Path

from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from tests.kit import Driver, encoded
from tideturn.topics import Topics


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {as_toml(inner)}" for key, inner in value.items()) + "}"
    return json.dumps(value)


class Worker(subprocess.Popen):
    def __init__(self, arguments, log):
        self.log_path = log
        with log.open("wb") as output:
            super().__init__([sys.executable, *map(str, arguments)], stdout=output, stderr=output)

    @property
    def log(self):
        return self.log_path.read_text()

    def wait_for_log(self, text):
        wait_for(lambda: self.poll() is not None or text in self.log)
        assert text in self.log

    def stop(self):
        self.terminate()
        assert self.wait(60) == 0, self.log

    def crash(self):
        self.kill()
        self.wait()


class Site:
    def __init__(self, broker, folder, client=None):
        self.folder, self.name = folder, f"t{secrets.token_hex(4)}"
        self.topics, self.config = Topics.of(self.name, self.name), folder / "config.toml"
        self.broker, self.client = broker, {"bootstrap.servers": broker, "log_level": 0} | (client or {})
        self.security = {}
        self.admin, self.producer = (
            AdminClient(self.client),
            Producer(self.client | {"enable.idempotence": True}),
        )
        self.workers, self.pipelines, self.sent = [], {}, {}
        self.add_pipeline(self.name)

    def add_pipeline(self, name, checkpoint_interval=0.5, **options):
        options = {"learner": "vfdt", "target": "label"} | options
        self.pipelines[name] = (options, checkpoint_interval)
        lines = [f'broker = "{self.broker}"', "session_timeout = 6"]
        lines += [f"security.{key} = {json.dumps(str(value))}" for key, value in self.security.items()]
        for each, (keys, interval) in self.pipelines.items():
            lines += [f"[pipelines.{each}]", f"checkpoint_interval = {interval}"]
            lines += [f"{key} = {as_toml(value)}" for key, value in ({"input": self.name} | keys).items()]
        self.config.write_text("\n".join(lines))

    def create_input(self, n_partitions=1, topic=None, n_replicas=1, **settings):
        topic = topic or self.name
        self.admin.create_topics([NewTopic(topic, n_partitions, n_replicas, config=settings)])[topic].result()

    def send(self, records, partition=0, topic=None):
        if not topic:
            self.sent.setdefault(partition, []).extend(records)
        for message in encoded(records):
            self.producer.produce(topic or self.name, message, partition=partition)
        assert self.producer.flush(90) == 0

    @contextlib.contextmanager
    def trickling(self, records, n_partitions=1):
        """Keep rows arriving while the body runs."""
        done = threading.Event()

        def trickle():
            for step, first in enumerate(range(0, len(records), 20)):
                self.send(records[first : first + 20], step % n_partitions)
                done.wait(0.02)

        thread = threading.Thread(target=trickle)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def start(self, disk="disk", fault=(), options=()):
        program = [Path(__file__).with_name("faulty_worker.py"), *fault] if fault else ["-m", "tideturn"]
        arguments = [*program, "worker", self.config, "--data-dir", self.folder / disk, *options]
        self.workers.append(Worker(arguments, self.folder / f"worker{len(self.workers)}.log"))
        return self.workers[-1]

    def read(self, topic, partition=0, isolation="read_committed"):
        """All that a reader can see now."""
        known = self.admin.list_topics(timeout=30).topics
        if topic not in known or partition not in known[topic].partitions:
            return []
        settings = {
            "group.id": "test",
            "enable.partition.eof": True,
            "fetch.wait.max.ms": 10,
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",  # Asking for the first offset up front would take half a second.
        }
        consumer, messages = Consumer(self.client | settings | {"isolation.level": isolation}), []
        consumer.assign([TopicPartition(topic, partition, 0)])
        with contextlib.closing(consumer):
            while (message := consumer.poll(30)) is not None:
                if not message.error():
                    messages.append(message)
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    break
        return messages

    def values(self, topic, partition=0):
        return [json.loads(message.value()) for message in self.read(topic, partition)]

    def last_commit(self, partition=0, name=None):
        commits = self.read(Topics.of(name or self.name, self.name).commits, partition)
        return json.loads(commits[-1].value()) if commits else {"watermark": -1, "replay_from": -1}

    def wait_until_caught_up(self, name=None, key="watermark"):
        for partition in self.sent:
            end = self.read(self.name, partition)[-1].offset() + 1
            wait_for(lambda: self.last_commit(partition, name)[key] >= end)  # noqa: B023

    def wait_for_predictions(self, count, n_partitions=1):
        def read():
            found = [message for p in range(n_partitions) for message in self.values(self.topics.predictions, p)]
            return len(found) >= count and found

        return wait_for(read)

    def assert_unbroken(self, name=None):
        """Each output equals that of one broker-free run over what was sent."""
        name = name or self.name
        self.wait_until_caught_up(name)
        for partition, records in self.sent.items():
            offsets = [message.offset() for message in self.read(self.name, partition)]
            expected = Driver(partition, **self.pipelines[name][0]).send(records, offsets)
            assert self.values(f"{name}.predictions", partition) == expected.predictions
            assert self.values(f"{name}.changes", partition) == expected.changes
            assert self.values(f"{name}.clusters", partition) == expected.clusters
            rejected = [int(dict(m.headers())["offset"]) for m in self.read(f"{name}.rejected", partition)]
            assert rejected == [offset for offset, _, _ in expected.rejected]
        assert not any("other predictions" in worker.log for worker in self.workers)

    def close(self):
        for worker in self.workers:
            worker.crash()
            print(worker.log)
