"""Seeded random faults against three brokers and three workers. The long run is `python -m tests.broker.faults`."""

import argparse
import base64
import collections
import contextlib
import itertools
import json
import random
import shutil
import signal
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource
from rocksdict import Options, Rdict

from tests.broker.offline import assert_each_label_was_learned_once
from tests.broker.site import Site, wait_for
from tests.kit import Driver, command, encoded, records_of
from tideturn.devkafka.broker import HOST, free_port, local_broker
from tideturn.generators import Stream

N_STEPS = 9  # Between faults.
START, WAIT_STEPS = 1_700_000_000, 2
SESSION_SECONDS = 6


class Cluster(contextlib.AbstractContextManager):
    def __init__(self, folder):
        self.folder, self.stacks, self.processes = folder, {}, {}
        self.ports, self.controllers = ({node: free_port() for node in (1, 2, 3)} for _ in range(2))
        self.id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        self.address = ",".join(f"{HOST}:{port}" for port in self.ports.values())

    def __enter__(self):
        with ThreadPoolExecutor() as pool:  # None is ready until a quorum is.
            list(pool.map(self.start, self.ports))
        return self

    def __exit__(self, *_):
        for node in self.ports:
            self.kill(node)

    def start(self, node):
        properties = {
            "node.id": node,
            "listeners": f"PLAINTEXT://{HOST}:{self.ports[node]},CONTROLLER://{HOST}:{self.controllers[node]}",
            "controller.quorum.voters": ",".join(f"{n}@{HOST}:{port}" for n, port in self.controllers.items()),
            "offsets.topic.replication.factor": 3,
            "transaction.state.log.replication.factor": 3,
            "transaction.state.log.min.isr": 2,
            "min.insync.replicas": 2,
            "log.cleaner.backoff.ms": 2000,
        }
        self.stacks[node] = stack = contextlib.ExitStack()
        self.processes[node] = stack.enter_context(
            local_broker(self.ports[node], self.folder / str(node), properties, self.id)
        )

    def kill(self, node):
        self.processes[node].kill()
        self.stacks[node].close()


class Faults:
    """Each method named in KINDS injects one fault."""

    KINDS = (
        "kill",
        "kill",
        "lost_disk",
        "stale_disk",
        "freeze",
        "stop",
        "damaged_chunk",
        "lost_offsets",
        "broker_restart",
        "outage",
    )

    def __init__(self, site, cluster, seed):
        self.site, self.cluster, self.rng = site, cluster, random.Random(seed)
        self.workers = {disk: site.start(disk) for disk in "abc"}
        self.injected, self.pending, self.is_out = collections.Counter(), [], False
        self._n_recoveries_before = -1

    def inject(self, kind):
        for disk, worker in self.workers.items():  # A supervisor's job.
            if worker.poll() is not None:
                assert worker.returncode != 2, worker.log
                self.injected["(a worker ended by itself)"] += not self.is_out
                self.workers[disk] = self.site.start(disk)
        self.is_out = False
        getattr(self, kind)(self.rng.choice("abc"))
        self.injected[kind] += 1

    def wait_for_work(self):
        """A fault proves little if it only hits workers that are still starting, so they get a while to recover."""
        deadline = time.monotonic() + (0 if self.is_out else 7)
        while time.monotonic() < deadline and self.n_recoveries == self._n_recoveries_before:
            time.sleep(0.1)
        self._n_recoveries_before = self.n_recoveries

    @property
    def n_recoveries(self):
        return sum(worker.log.count("with a checkpoint") for worker in self.site.workers)

    def kill(self, disk, then=lambda path: None):
        self.workers[disk].crash()
        then(self.site.folder / disk)
        self.workers[disk] = self.site.start(disk)

    def lost_disk(self, disk):
        self.kill(disk, lambda path: shutil.rmtree(path, ignore_errors=True))

    def stale_disk(self, disk):
        def swap(path):  # For the disk as it was at the last such fault, of whichever worker.
            old, spare = path.with_name("old"), path.with_name("spare")
            for source, target in ((path, spare), (old, path), (spare, old)):
                if source.exists():
                    source.rename(target)

        self.kill(disk, swap)

    def freeze(self, disk):
        self.workers[disk].send_signal(signal.SIGSTOP)
        self.later(SESSION_SECONDS + self.rng.uniform(1, 6), self.workers[disk].send_signal, signal.SIGCONT)

    def stop(self, disk):
        self.workers[disk].terminate()
        self.later(30, self.workers[disk].crash)
        self.workers[disk] = self.site.start(disk)

    def damaged_chunk(self, disk):
        """In a worker's own copy of the checkpoints."""

        def damage(path):
            for database in path.glob(f"*/{self.site.name}/**/*.db"):
                with (
                    contextlib.suppress(Exception),
                    contextlib.closing(Rdict(str(database), Options(raw_mode=True))) as table,
                ):
                    for key in [key for key in table.keys() if b"/" in key][:2]:  # noqa: SIM118
                        table[key] = b"damaged"

        self.kill(disk, damage)

    def lost_offsets(self, _):
        """The group's offsets can go only while it is empty, as when they expire."""
        for worker in self.workers.values():
            worker.crash()
        group, deadline = self.site.topics.group, time.monotonic() + 30
        while time.monotonic() < deadline:
            with contextlib.suppress(KafkaException):
                self.site.admin.delete_consumer_groups([group])[group].result()
                break
            time.sleep(0.5)
        self.workers = {disk: self.site.start(disk) for disk in self.workers}

    def outage(self, _):
        """No worker runs until the next fault, which is several times `label_wait` away."""
        for worker in self.workers.values():
            worker.crash()
        self.is_out = True

    def broker_restart(self, _):
        node = self.rng.choice([1, 2, 3])
        self.cluster.kill(node)
        self.cluster.start(node)

    def later(self, seconds, action, *arguments):
        self.pending.append(threading.Timer(seconds, action, arguments))
        self.pending[-1].start()


def compact_often(site):
    settings = {"segment.ms": "3000", "min.cleanable.dirty.ratio": "0.01", "delete.retention.ms": "30000"}
    entries = [ConfigEntry(key, value, incremental_operation=AlterConfigOpType.SET) for key, value in settings.items()]
    for topic in site.topics.state(False):
        resource = ConfigResource("topic", topic, incremental_configs=entries)
        site.admin.incremental_alter_configs([resource])[resource].result()


def assert_unbroken_in_bulk(site, sent):
    """`Site.assert_unbroken`, a slice at a time."""
    for partition, messages in sent.items():
        wait_for(lambda: site.last_commit(partition)["watermark"] == len(messages), 900)  # noqa: B023
        driver, published = Driver(partition, learner="vfdt", id="id"), site.read(site.topics.predictions, partition)
        assert len(published) == len(messages)
        for first in range(0, len(messages), 20_000):
            driver.predictions.clear()
            driver.send(messages[first : first + 20_000])
            assert [json.loads(message.value()) for message in published[first : first + 20_000]] == driver.predictions
        assert site.values(site.topics.changes, partition) == driver.changes


def assert_joined_whole(site, truths):
    """Returns the joiners' counts."""
    unlabelled, _ = assert_each_label_was_learned_once(site, truths)
    assert set(unlabelled.values()) <= {None}

    def settled():
        described = json.loads(command("inspect", site.config, site.name, "--json").out)
        n_learned = sum(part["labelled"] for part in described["partitions"])
        assert n_learned <= len(truths)
        return n_learned == described["labels"]["joined"] == len(truths) and described["labels"]

    counts = wait_for(settled, 300)
    assert counts["expired"] and counts["orphan_labels"] == counts["duplicate_labels"] == counts["duplicate_rows"] == 0
    return counts


def run(folder, n_faults, n_rows, seed, pause, staged, n_partitions=3):
    """Returns the faults injected, and how often a partition was recovered.

    If `staged`, there are groups and late labels. A step of rows spans a second of their own time, and nine in ten
    get their labels one step later, in another partition.
    """
    pool, truths, due = records_of(Stream("sea", seed).columns(100_000)), {}, []
    labels = [row.pop("label") for row in pool] if staged else None
    bodies = enumerate(itertools.cycle(encoded(pool)))
    with Cluster(folder / "kafka") as cluster, contextlib.closing(Site(cluster.address, folder)) as site:
        site.create_input(n_partitions, n_replicas=3)
        late = {"labels": f"{site.name}-labels", "label_wait": f"{WAIT_STEPS}s", "time": "at", "calendar": False}
        if staged:
            site.create_input(n_partitions, late["labels"], n_replicas=3)
        site.add_pipeline(site.name, 1, id="id", **late | {"group_by": "shop"} if staged else {})
        faults, step_rows = Faults(site, cluster, seed), -(-n_rows // n_faults // N_STEPS)
        wait_for(lambda: site.last_commit()["watermark"] >= 0, 300)
        compact_often(site)
        kinds = [kind for _ in range(n_faults) for kind in faults.rng.sample(Faults.KINDS, len(Faults.KINDS))]
        for step in range(n_faults * N_STEPS):  # Rows keep coming right up to each fault.
            rows, extra = list(itertools.islice(bodies, step_rows)), b'"at":%d,"shop":%%d,' % (START + step)
            if staged:
                site.send(
                    [{"id": n, "at": START + step, "label": truths[n]} for n in due],
                    step * 3 % n_partitions,
                    late["labels"],
                )
                due = [n for n, _ in rows if n % 10 and step + 1 < n_faults * N_STEPS]
                truths |= {n: labels[n % len(labels)] for n in due}
            site.send(
                [b'{"id":%d,%b%b' % (n, extra % (n % 50) * staged, row[1:]) for n, row in rows], step % n_partitions
            )
            time.sleep(faults.rng.uniform(0, 2 * pause / N_STEPS))
            if step % N_STEPS == N_STEPS - 1:
                faults.wait_for_work()
                faults.inject(kinds[step // N_STEPS])
        for timer in faults.pending:
            timer.join() if timer.interval < 30 else timer.cancel()
        faults.inject("kill")
        print(assert_joined_whole(site, truths)) if staged else assert_unbroken_in_bulk(site, site.sent)
        assert not any("other predictions" in worker.log or "has stopped" in worker.log for worker in site.workers)
        return +faults.injected, faults.n_recoveries


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--pause", type=float, default=3, help="mean seconds between faults")
    parser.add_argument("--staged", action="store_true", help="with group_by and a labels topic")
    parser.add_argument("--partitions", type=int, default=3, help="of the input, and of the labels")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        injected, n_recoveries = run(
            Path(folder), options.faults, options.rows, options.seed, options.pause, options.staged, options.partitions
        )
    print(f"Nothing was lost, doubled or changed. Faults: {dict(injected)}. Recoveries: {n_recoveries}.")
