"""Late labels and a model per key, topic to topic on a real broker."""

import contextlib
import itertools
import json
import sys
import threading
import time

import numpy as np
import psutil
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from benchmarks.scale import Scale, run
from benchmarks.topics import cpu_seconds, peak_megabytes, read
from tideturn.devkafka.children import tethered

_DELAY_ROWS = 1000


class Stages(Scale):
    def configure(self, keys, n_partitions=1, is_late=False):
        self.name, self.n_partitions = next(self.names), n_partitions
        topics = [NewTopic(self.name + suffix, n_partitions) for suffix in ("", "-labels")]
        admin = AdminClient({"bootstrap.servers": self.broker})
        for created in admin.create_topics(topics).values():
            created.result()
        keys += f'\nid = "id"\nlabels = "{self.name}-labels"' * is_late
        lines = f'broker = "{self.broker}"\n[pipelines.{self.name}]\ninput = "{self.name}"\ntarget = "label"\n{keys}'
        (self.folder / "config.toml").write_text(lines)

    @contextlib.contextmanager
    def started(self, *options):
        log = self.folder / f"{next(self.names)}.log"
        command = [sys.executable, "-m", "tideturn", "worker", self.folder / "config.toml", "--data-dir", self.folder]
        with tethered([*command, *options], log) as child:
            self.wait_for_log(log, "running from")
            time.sleep(3)  # Its other partitions open too.
            yield psutil.Process(child.pid), log

    def follow(self, topic, from_end=False):
        reader = Consumer({"bootstrap.servers": self.broker, "group.id": "bench", "fetch.queue.backoff.ms": 10})
        places = [TopicPartition(topic, partition) for partition in range(self.n_partitions)]
        starts = [reader.get_watermark_offsets(place)[from_end] for place in places]
        reader.assign([TopicPartition(topic, partition, start) for partition, start in enumerate(starts)])
        if from_end:
            reader.poll(1)  # It connects before anything is timed.
        return contextlib.closing(reader)

    def wait_until_scored(self, n_rows):
        scored, deadline = {}, time.monotonic() + 600
        with self.follow(f"tideturn.{self.name}.commits") as reader:
            while sum(scored.values()) < n_rows:
                if time.monotonic() > deadline:
                    raise SystemExit(f"only {sum(scored.values())} of {n_rows} rows were scored")
                if commit := reader.poll(0.1):
                    scored[commit.partition()] = json.loads(commit.value())["progress"].get("scored", 0)

    def cost_of(self, process, backlog, n_scored):
        """The worker's CPU seconds for topics' messages that came while it was paused."""
        process.suspend()
        for suffix, messages in backlog.items():
            self.produce(self.name + suffix, messages)
        before = cpu_seconds(process)
        process.resume()
        self.wait_until_scored(n_scored)
        return cpu_seconds(process) - before

    def late_labels(self, n_rows):
        return (b'{"id":%d,"label":"%b"}' % (n, row["label"].encode()) for n, row in enumerate(self.rows(n_rows)))

    def late(self, n_rows):
        n_rows, rates = n_rows // 2, []
        inline = [json.dumps(row).encode() for row in self.records]
        for is_late in (False, True):
            self.configure('learner = "vfdt"', is_late=is_late)
            with self.started() as (process, _):
                self.produce(self.name, inline[:_DELAY_ROWS])  # From now on, every row has an answer to score.
                time.sleep(3)
                backlog = {"": itertools.islice(itertools.cycle(inline), n_rows)}
                backlog = {"": self.unlabelled(n_rows), "-labels": self.late_labels(n_rows)} if is_late else backlog
                rates.append(n_rows / self.cost_of(process, backlog, n_rows))
        print(f"inline labels {rates[0]:,.0f} rows per CPU second; late {rates[1]:,.0f}, or {rates[1] / rates[0]:.2f}")

    def flow(self, seconds, first_id, rate=5000):
        """The median and 99th percentile of the predictions' latency in milliseconds, while labels follow the rows."""
        rows, labels = (itertools.islice(each(10**9), first_id, None) for each in (self.unlabelled, self.late_labels))
        sent_at, latencies = {}, []

        def produce():
            started = time.monotonic()
            for n, row in enumerate(itertools.islice(rows, rate * seconds)):
                if n % 10 == 0:
                    time.sleep(max(0, started + n / rate - time.monotonic()))
                    self.producer.poll(0)
                sent_at[first_id + n] = time.monotonic()
                self.producer.produce(self.name, row, partition=n % self.n_partitions)
                if n >= _DELAY_ROWS:
                    self.producer.produce(f"{self.name}-labels", next(labels))

        with self.follow(f"{self.name}.predictions", from_end=True) as reader:
            (sender := threading.Thread(target=produce)).start()
            while len(latencies) < rate * seconds:
                if (message := reader.poll(1)) and (n := int(message.value()[6:].partition(b",")[0])) in sent_at:
                    latencies.append(time.monotonic() - sent_at[n])
            sender.join()
        return "median {:.0f} ms, 99% {:.0f} ms".format(*np.percentile(latencies, [50, 99]) * 1000)

    def latency(self, _):
        for subject, options in (("all stages", ()), ("no joiner", ("--stage", "model", "--stage", "labels"))):
            self.configure('learner = "vfdt"', is_late=True)
            with self.started(*options):
                self.flow(10, 0)  # The broker's own code is compiled meanwhile.
                print(f"late labels at 5,000 rows a second, {subject}: {self.flow(30, 100_000)}")

    def sharing(self, n_rows):
        n_rows //= 4
        self.configure('learner = "vfdt"', 4, is_late=True)
        with (
            self.started("--stage", "model", "--stage", "labels"),
            self.started("--stage", "joiner") as (first, _),
            self.started("--stage", "joiner") as (second, _),
        ):
            before = [cpu_seconds(first), cpu_seconds(second)]
            self.produce(self.name, self.unlabelled(n_rows))
            self.produce(f"{self.name}-labels", self.late_labels(n_rows))
            with self.follow(f"{self.name}.predictions") as reader:
                read(reader, n_rows)
            time.sleep(5)
            spent = np.subtract([cpu_seconds(first), cpu_seconds(second)], before)
        print("two workers' shares of the join's CPU time: {:.0%} and {:.0%}".format(*spent / spent.sum()))

    def keys(self, n_rows, n_rounds=15):
        n_keys, rng = n_rows // 10, np.random.default_rng(1)
        bodies = [b'"x":%.3f,"y":%.3f,"label":%.3f}' % (x, y, x - y) for x, y in rng.normal(size=(1009, 2))]
        for learner in ("auto", "linear"):
            self.configure(f'task = "regression"\nlearner = "{learner}"\ngroup_by = "meter"\nignore = ["meter"]')
            numbered = zip(range(n_rounds * n_keys), itertools.cycle(bodies), strict=False)
            messages = (b'{"meter":%d,%b' % (n % n_keys, body) for n, body in numbered)
            with self.started() as (process, _):
                rate = n_rounds * n_keys / self.cost_of(process, {"": messages}, n_rounds * n_keys - 1)
                peak = peak_megabytes(process)
            print(f"{n_keys:,} keys in turn, {learner}: {rate:,.0f} rows per CPU second, peak {peak:.0f} MB")


if __name__ == "__main__":
    run(Stages, __doc__, ["late", "latency", "sharing", "keys"])
