"""Sending rows to a topic."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable
from itertools import chain, cycle, repeat
from typing import Any

from tideturn.agents.kafka.admin import describe_topics, ensure_topics
from tideturn.agents.kafka.clients import open_admin, open_producer
from tideturn.agents.kafka.internals import fill_batch
from tideturn.errors import TideturnError
from tideturn.security import Broker

_BATCH_BYTES = 256 * 1024
_ROWS_PER_SEND = 1000
_SENDS_PER_SECOND = 100
_DELIVERY_SECONDS = 120  # An idempotent producer would retry for ever.


async def ensure_input_topic(broker: Broker, topic: str, n_partitions: int) -> int:
    """Create the topic if it is missing. Returns how many partitions it has."""
    async with open_admin(broker) as admin:
        if topic not in await describe_topics(admin):
            n_brokers = len((await admin.describe_cluster())["brokers"])
            await ensure_topics(admin, {topic: {}}, n_partitions, min(3, n_brokers))
        return len((await describe_topics(admin))[topic])


async def feed(chunks: Iterable[list[bytes]], broker: Broker, topic: str, n_partitions: int, rate: float | None) -> int:
    """Send runs of messages to each partition in turn. Returns how many the broker acknowledged."""
    chunks = iter(chunks)
    first = next(chunks, [])  # A file that cannot be read should leave no topic behind.
    partitions = cycle(range(await ensure_input_topic(broker, topic, n_partitions)))
    step = _ROWS_PER_SEND if rate is None else min(_ROWS_PER_SEND, max(1, int(rate / _SENDS_PER_SECOND)))
    deliveries: deque[Any] = deque()
    sent, started = 0, time.monotonic()
    async with open_producer(broker, max_batch_size=_BATCH_BYTES) as producer:
        try:
            for messages in chain([first], chunks):
                for start in range(0, len(messages), step):
                    if rate:
                        await asyncio.sleep(started + sent / rate - time.monotonic())
                    run = messages[start : start + step]
                    deliveries += await _send(producer, topic, next(partitions), run)
                    sent += len(run)
                    while deliveries and deliveries[0].done():
                        await deliveries.popleft()
        except TideturnError:  # The rows before a fault in the file are still sent.
            await asyncio.wait_for(asyncio.gather(*deliveries), _DELIVERY_SECONDS)
            raise
        await asyncio.wait_for(asyncio.gather(*deliveries), _DELIVERY_SECONDS)
    return sent


async def _send(producer: Any, topic: str, partition: int, messages: list[bytes]) -> list[Any]:
    deliveries = []
    while messages:
        batch = producer.create_batch()
        messages = messages[fill_batch(batch, repeat(None), messages) :]
        deliveries.append(await producer.send_batch(batch, topic, partition=partition))
    return deliveries
