"""What a worker left in Kafka, for every released learner and for each kind of stage. Never rewrite these files.

`python -m tests.released.snapshots` adds one for each pipeline that has none.
"""

import contextlib
import gzip
import tempfile
from pathlib import Path

import msgspec

from tests.broker.site import Site, wait_for
from tests.released import RELEASED_LEARNERS
from tideturn.config import load_config
from tideturn.devkafka.broker import HOST, free_port, local_broker

FOLDER = Path(__file__).with_name("topics-format-1")
N_ROWS = 150
PIPELINES = {
    f"{task}-{learner}": {"task": task, "learner": learner}
    for task, names in RELEASED_LEARNERS.items()
    for learner in names
} | {
    "late": {"learner": "vfdt", "label_wait": "36500d"},
    "groups": {"task": "regression", "learner": "linear", "group_by": "count"},
}


def rows_for(name, first=0):
    """Those that a snapshot has seen; or, from `first` on, more."""
    numbers = {n: (n * 37 + 2) % 11 for n in range(first, first + N_ROWS)}
    rows = [{"id": n, "x": x, "colour": "ab"[n % 2], "count": n % 3, "label": int(x > 4)} for n, x in numbers.items()]
    if name != "late":
        return rows
    labels = [{"id": row["id"] - N_ROWS, "label": row["label"]} for row in rows if first]
    return [row | {"label": None} for row in rows] + labels


def configure(site, names):
    """Each pipeline reads a topic of its own name."""
    lines = [f'broker = "{site.broker}"']
    for name in names:
        keys = PIPELINES[name] | {"input": f"stored-{name}", "target": "label", "id": "id"}
        lines += [f"[pipelines.stored-{name}]", *(f'{key} = "{value}"' for key, value in keys.items())]
        lines += ["settings = { warm_up = 100 }"] * name.startswith("clustering")
    site.config.write_text("\n".join(lines))
    return load_config(site.config)


def state_topics(config):
    return [topic for stage in config.stages() for topic in stage.topics.state(stage.stage.has_store)]


def read_snapshot(name):
    """By topic, the live keys and values; and the predictions that were to come next."""
    return msgspec.msgpack.decode(gzip.decompress((FOLDER / f"{name}.snapshot").read_bytes()))


def main():
    names, port = [name for name in PIPELINES if not (FOLDER / f"{name}.snapshot").exists()], free_port()
    with (
        tempfile.TemporaryDirectory() as folder,
        local_broker(port, Path(folder, "kafka")),
        contextlib.closing(Site(f"{HOST}:{port}", Path(folder))) as site,
    ):
        configs, kept = configure(site, names), {}
        for name in names:
            site.create_input(1, f"stored-{name}")
        for first in (0, N_ROWS):
            for name in names:
                site.send(rows_for(name, first), topic=f"stored-{name}")
            worker = site.start()
            for name in names:
                wait_for(lambda: len(site.read(f"stored-{name}.predictions")) == first + N_ROWS, 600)  # noqa: B023
            worker.stop()
            for name in names if not first else ():
                tables = {
                    t: {m.key(): m.value() for m in site.read(t)} for t in state_topics(configs[f"stored-{name}"])
                }
                kept[name] = {t: [pair for pair in table.items() if pair[1]] for t, table in tables.items()}
        for name in names:
            following = [message["prediction"] for message in site.values(f"stored-{name}.predictions")[N_ROWS:]]
            (FOLDER / f"{name}.snapshot").write_bytes(gzip.compress(msgspec.msgpack.encode([kept[name], following])))


if __name__ == "__main__":
    main()
