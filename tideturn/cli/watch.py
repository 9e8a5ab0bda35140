"""Following a pipeline through Kafka alone, so that it works from any machine and disturbs no worker."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from aiokafka import TopicPartition
from rich.live import Live

from tideturn.agents.kafka.admin import describe_topics
from tideturn.agents.kafka.clients import open_admin, open_reader
from tideturn.agents.kafka.transactions import decode_commit, read_commit
from tideturn.cli.display.console import out, run_with_kafka
from tideturn.cli.display.live import LiveView
from tideturn.config import PipelineConfig
from tideturn.errors import TideturnError
from tideturn.security import Broker
from tideturn.topics import Topics

_EARLIER_OFFSETS = 20  # Of events. Transaction markers take offsets too.
_REDRAW_SECONDS = 0.125


def run_watch(config: PipelineConfig, seconds: float | None) -> None:
    view, deadline = (
        LiveView(config.name, config.spec.task),
        time.monotonic() + (math.inf if seconds is None else seconds),
    )
    with suppress(KeyboardInterrupt):
        run_with_kafka(follow(config.broker, config.topics, view, lambda: time.monotonic() >= deadline))


async def follow(broker: Broker, topics: Topics, view: LiveView, is_over: Callable[[], bool]) -> None:
    async with open_admin(broker) as admin:
        known = await describe_topics(admin)
    if topics.commits not in known:
        raise TideturnError(f"there is no topic {topics.commits}: has a worker run this pipeline?")
    names = (topics.commits, topics.changes, topics.clusters)
    places = [TopicPartition(name, number) for name in names for number in range(len(known.get(name, ())))]
    async with open_reader(broker) as reader:
        numbers = range(len(known[topics.commits]))
        view.take_commits({n: (await read_commit(reader, topics, n)).progress for n in numbers}, 0.0)
        starts, ends = await reader.beginning_offsets(places), await reader.end_offsets(places)
        reader.assign(places)
        for place in places:
            reader.seek(place, max(starts[place], ends[place] - _EARLIER_OFFSETS))
        # Drawn on this thread, so that the view is never seen half updated.
        with Live(view, console=out, auto_refresh=False) as live:
            drawn_at = 0.0
            while not is_over() or await _has_more(reader, [p for p in places if p.topic == topics.changes]):
                _take(await reader.getmany(timeout_ms=200), topics, view)
                if time.monotonic() - drawn_at > _REDRAW_SECONDS:
                    live.refresh()
                    drawn_at = time.monotonic()


def _take(fetched: dict[TopicPartition, list[Any]], topics: Topics, view: LiveView) -> None:
    for place, records in fetched.items():
        if place.topic == topics.commits:
            progress = decode_commit(records[-1].value, topics).progress
            view.take_commits({place.partition: progress}, records[-1].timestamp / 1000)
        elif place.topic == topics.changes:
            view.changes.extend(msgspec.json.decode(record.value) for record in records)
        else:
            view.take_clusters(place.partition, msgspec.json.decode(records[-1].value)["clusters"])


async def _has_more(reader: Any, places: list[TopicPartition]) -> bool:
    ends = await reader.end_offsets(places)
    return any([await reader.position(place) < ends[place] for place in places])
