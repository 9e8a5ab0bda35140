"""Kafka, a worker and a drifting stream, watched through the output topics."""

import asyncio
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
from aiokafka import TopicPartition

from tideturn.agents.kafka.admin import describe_topics
from tideturn.agents.kafka.clients import offset_range, open_admin, open_reader, read_range
from tideturn.cli.display.console import err, out, percent, run_with_kafka
from tideturn.cli.display.live import LiveView
from tideturn.cli.display.summary import describe_change
from tideturn.cli.feed import ensure_input_topic, feed
from tideturn.cli.watch import follow
from tideturn.devkafka.broker import HOST, free_port, local_broker
from tideturn.devkafka.children import last_lines, tethered
from tideturn.errors import TideturnError
from tideturn.generators import Columns, Stream
from tideturn.security import Broker
from tideturn.topics import Topics

_N_CONCEPTS = 4
_ROWS_PER_CHUNK = 1000
_PATIENCE_SECONDS = 180


def run_demo(broker: Broker | None, n_rows: int, rate: float) -> None:
    period = max(1, n_rows // _N_CONCEPTS)
    columns = Stream("stagger", noise=0.05, period=period).columns(n_rows)
    # On the user's own cluster, the demo keeps out of the way of every other topic.
    name = f"demo-{secrets.token_hex(3)}" if broker else "demo"
    topics = Topics.of(name, name)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tideturn-demo-")))
        if broker is None:
            err.print("Starting Apache Kafka...")
            port = free_port()
            stack.enter_context(local_broker(port, folder / "kafka"))
            broker = Broker(f"{HOST}:{port}")
        run_with_kafka(ensure_input_topic(broker, topics.input, 1))
        stack.callback(lambda: run_with_kafka(_delete_topics(broker, topics)))
        err.print("Starting a worker. The first run compiles the learner, which takes up to a minute...")
        config, log = folder / "demo.toml", folder / "worker.log"
        config.write_text(f'broker = "{broker}"\n[pipelines.{name}]\ninput = "{name}"\ntarget = "label"\n')
        command = [
            sys.executable,
            "-m",
            "tideturn",
            "worker",
            str(config),
            "--data-dir",
            str(folder / "worker"),
        ]
        # The worker must go where the demo goes, whatever the environment says.
        security = {
            f"TIDETURN_SECURITY__{k.upper()}": v for k, v in msgspec.structs.asdict(broker.security).items() if v
        }
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TIDETURN_")}
        worker = stack.enter_context(tethered(command, log, environment | security))
        right, changes = run_with_kafka(_watch(broker, topics, columns, rate, worker, log))
    changed_at = ", ".join(f"{row:,}" for row in range(period, n_rows, period))
    out.print(f"\nRead back from {topics.predictions} and {topics.changes}:", style="bold")
    out.print(f"  {len(right):,} predictions for {n_rows:,} rows, accuracy {percent(sum(right) / n_rows)}")
    out.print(f"  5% of the labels were noise, and the concept changed at rows {changed_at}")
    for change in changes:
        out.print(f"  {describe_change(change)}")


def _messages(columns: Columns) -> Iterator[list[bytes]]:
    names = [name for name in columns if name != "concept"]
    for first in range(0, len(columns["label"]), _ROWS_PER_CHUNK):
        rows = zip(*(columns[name][first : first + _ROWS_PER_CHUNK].tolist() for name in names), strict=True)
        yield [msgspec.json.encode(dict(zip(names, row, strict=True))) for row in rows]


async def _watch(
    broker: Broker, topics: Topics, columns: Columns, rate: float, worker: "subprocess.Popen[bytes]", log: Path
) -> tuple[list[bool], list[dict[str, Any]]]:
    """Whether each published prediction was right, and the changes."""
    view, labels = LiveView(topics.input, "classification"), columns["label"].tolist()
    heard_at, heard_rows = time.monotonic(), 0

    def check_worker() -> None:
        if worker.poll() is not None or time.monotonic() - heard_at > _PATIENCE_SECONDS:
            raise TideturnError(f"the worker is not answering. Its log ends:\n{last_lines(log)}")

    def is_over() -> bool:
        nonlocal heard_at, heard_rows
        if view.rows > heard_rows:
            heard_at, heard_rows = time.monotonic(), view.rows
        check_worker()
        if feeding.done():
            feeding.result()
        return view.rows >= len(labels)

    while "running from offset" not in log.read_text(errors="replace"):
        check_worker()
        await asyncio.sleep(0.1)
    feeding = asyncio.create_task(feed(_messages(columns), broker, topics.input, 1, rate))
    await follow(broker, topics, view, is_over)
    await feeding
    async with open_reader(broker) as reader:
        right = [m["prediction"] == labels[m["offset"]] async for m in _published(reader, topics.predictions)]
        return right, [change async for change in _published(reader, topics.changes)]


async def _published(reader: Any, topic: str) -> AsyncIterator[Any]:
    place = TopicPartition(topic, 0)
    async for record in read_range(reader, place, *await offset_range(reader, place)):
        yield msgspec.json.decode(record.value)


async def _delete_topics(broker: Broker, topics: Topics) -> None:
    async with open_admin(broker) as admin:
        await admin.delete_topics(
            list(
                {topics.input, *topics.outputs(with_clusters=False), *topics.state(False)}
                & set(await describe_topics(admin))
            )
        )
