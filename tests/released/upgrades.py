"""All the topics of pipelines that release 0.2.0 was running when it was killed. Never rewrite this file's snapshot.

Its stages were stopped one by one, so that each has a backlog, and work that it published but never checkpointed.
`python -m tests.released.upgrades CHECKOUT` made the snapshot, given a checkout of that release.
"""

import bisect
import contextlib
import gzip
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import numpy as np

from tests.broker.site import Site, Worker, wait_for
from tideturn.devkafka.broker import HOST, free_port, local_broker

PATH = Path(__file__).with_name("topics-format-1") / "killed.snapshot"
N_STEPS, ROWS_PER_STEP, N_PARTITIONS, START = 6, 700, 2, 1_700_000_000
_SERIES = {"task": "regression", "target": "amount", "ignore": ["label", "shop"]}
_LATE = {"ignore": ["amount"], "labels": "killed-labels", "label_wait": "2000s", "target": "late"}
PIPELINES = {
    "plain": _SERIES | {"learner": "linear", "horizon": 2, "lags": 2},
    "groups": _SERIES | {"learner": "auto", "group_by": "shop", "lags": 2, "features": {"x": "zscore"}},
    "forecasts": _SERIES | {"learner": "linear", "group_by": "shop", "horizon": 2, "lags": 2},
    "classes": {"learner": "linear", "group_by": "shop", "ignore": ["amount"]},
    "clusters": {"task": "clustering", "learner": "kmeans", "group_by": "shop", "settings": {"warm_up": 100}},
    "late": _LATE | {"ignore": ["amount", "label"]},
    "defaults": _LATE | {"ignore": ["amount", "label"], "default_label": "none", "scope": "global"},
}
# The worker of 0.2.0, with only some of its stages.
_SOME_STAGES = """
import sys
from tideturn.cli.main import main
from tideturn.config import PipelineConfig
roles, stages = sys.argv.pop(1).split(), PipelineConfig.stages
PipelineConfig.stages = lambda self: [stage for stage in stages(self) if stage.role in roles] or [self]
main()
"""


def rows_of(step):
    rng, rows = np.random.default_rng(step), []
    for n in range(step * ROWS_PER_STEP, (step + 1) * ROWS_PER_STEP):
        shop, x, colour = n // 2 % 3, round(float(rng.normal()), 3), str(rng.choice(["red", "green", "blue"]))
        amount = round(10 * shop + (shop - 1) * 3 * x + (colour == "red") * shop + np.sin(n / 50), 3)
        row = {"id": n, "at": START + n, "shop": f"s{shop}", "colour": colour, "x": x, "amount": amount}
        rows.append(row | {"label": "up" if (x > 0) ^ (shop == 1) else "down"} | ({"extra": x} if shop == 2 else {}))
    return rows


def labels_of(step):
    """For the rows of the step before, but for every tenth, and for a few of the step after."""
    rows = [row for row in rows_of(step - 1) if row["id"] % 10 > 1] if step else []
    rows += [row for row in rows_of(step + 1) if row["id"] % 10 == 1] if step + 1 < N_STEPS else []
    return [{"id": row["id"], "at": START + step * ROWS_PER_STEP, "late": truth_of(row)} for row in rows]


def truth_of(row):
    return "high" if row["x"] > 0 else "low"


def configure(site, checkpoint_interval):
    site.pipelines.clear()
    for name, keys in PIPELINES.items():
        common = {"input": "killed", "id": "id", "time": "at", "calendar": False}
        site.add_pipeline(f"killed-{name}", checkpoint_interval, **common | keys)


def send_step(site, step):
    site.send(labels_of(step), step % N_PARTITIONS, "killed-labels")
    for partition in range(N_PARTITIONS):
        site.send(rows_of(step)[partition::N_PARTITIONS], partition, "killed")


def predictions_of(site, name):
    return [message for p in range(N_PARTITIONS) for message in site.values(f"killed-{name}.predictions", p)]


def read_snapshot():
    """Each topic's records by partition; and, by pipeline and id, what 0.2.0 went on to predict."""
    return msgspec.msgpack.decode(gzip.decompress(PATH.read_bytes()))


def _is_drained(site, roles):
    for topic, known in site.admin.list_topics(timeout=30).topics.items():
        role = topic.removesuffix(".commits").split(".")[2:] or ["model"]
        for partition in known.partitions if topic.endswith(".commits") and role[0] in roles else ():
            commits = site.values(topic, partition)
            records = site.read(commits[-1]["input"], partition) if commits else None
            if records is None or (records and records[-1].offset() >= commits[-1]["watermark"]):
                return False
    return True


def _dumped(site):
    """Transactions leave gaps among the offsets. The records are numbered anew, and the commit records follow."""
    topics = {name: known.partitions for name, known in site.admin.list_topics(timeout=30).topics.items()}
    read = {name: [site.read(name, p) for p in range(len(topics[name]))] for name in topics if "killed" in name}
    dumped = {}
    for name, partitions in read.items():
        dumped[name] = [[(m.key(), m.value()) for m in messages] for messages in partitions]
        if name.endswith((".commits", ".changelog", ".store")):
            dumped[name] = [[pair for pair in dict(pairs).items() if pair[1]] for pairs in dumped[name]]
        for partition, ((key, value),) in enumerate(dumped[name]) if name.endswith(".commits") else ():
            commit = json.loads(value)
            offsets = [message.offset() for message in read[commit["input"]][partition]]
            commit |= {field: bisect.bisect_left(offsets, commit[field]) for field in ("replay_from", "watermark")}
            dumped[name][partition] = [(key, json.dumps(commit).encode())]
    return dumped


def main(checkout):
    port, everything = free_port(), "router labels joiner model"
    with (
        tempfile.TemporaryDirectory() as folder,
        local_broker(port, Path(folder, "kafka")),
        contextlib.closing(Site(f"{HOST}:{port}", Path(folder))) as site,
    ):
        os.chdir(checkout)
        os.environ["PYTHONPATH"] = checkout
        configure(site, 600)
        for topic in ("killed", "killed-labels"):
            site.create_input(N_PARTITIONS, topic)
        runs = [([0, 1], everything), ([2], everything), ([3], "router labels joiner"), ([4], "router labels")]
        for number, (steps, roles) in enumerate([*runs, ([], everything)]):
            if not steps:
                send_step(site, N_STEPS - 1)
                topics = _dumped(site)
            arguments = ["-c", _SOME_STAGES, roles, "worker", site.config, "--data-dir", Path(folder, "disk")]
            site.workers.append(worker := Worker(arguments, Path(folder, f"{number}.log")))
            worker.wait_for_log("running from")
            for step in steps:
                send_step(site, step)
            time.sleep(10)
            wait_for(lambda: _is_drained(site, roles.split()), 300)  # noqa: B023
            worker.crash() if number else worker.stop()
        following = {name: {m["id"]: m["prediction"] for m in predictions_of(site, name)} for name in PIPELINES}
        PATH.write_bytes(gzip.compress(msgspec.msgpack.encode([topics, following])))


if __name__ == "__main__":
    main(sys.argv[1])
