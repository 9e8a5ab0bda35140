"""A partition's transactions: the outputs and the commit record land together or not at all."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import msgspec
from aiokafka import TopicPartition

from tideturn.agents.kafka.admin import describe_topics
from tideturn.agents.kafka.clients import (
    offset_range,
    open_producer,
    open_reader,
    read_range,
)
from tideturn.agents.kafka.internals import fill_batch
from tideturn.config import PipelineConfig
from tideturn.errors import StateError, TideturnError
from tideturn.pipeline.state import FORMAT_VERSION
from tideturn.security import Broker
from tideturn.topics import Commit, Topics

_BATCH_BYTES = 512 * 1024
_COMMIT_KEY = b"commit"


def first_commit(topics: Topics, epoch: int = 0) -> Commit:
    return Commit(format_version=FORMAT_VERSION, input=topics.input, epoch=epoch)


async def read_commit(reader: Any, topics: Topics, partition: int) -> Commit:
    """The latest commit record. It is final only once `open_transactions` has fenced all others."""
    record = await read_last_record(reader, topics, partition)
    return first_commit(topics) if record is None else decode_commit(record, topics)


async def read_last_record(reader: Any, topics: Topics, partition: int) -> bytes | None:
    log = TopicPartition(topics.commits, partition)
    start, end = await offset_range(reader, log)
    span, first = 16, end
    while first > start:
        first, span = max(start, end - span), span * 16
        records = [record async for record in read_range(reader, log, first, end)]
        if records:
            return bytes(records[-1].value or b"")
    if start:
        raise StateError(f"its commit records were deleted from {topics.commits}")
    return None


async def refuse_taken_name(admin: Any, config: PipelineConfig) -> None:
    """Before a worker joins the group or fences anyone, it checks that the name is not another pipeline's."""
    source, existing = config.running.input, await describe_topics(admin)
    readers = [Topics.of(config.name, source, "model"), Topics.of(config.name, source, "router")]
    for topics in (topics for topics in readers if topics.commits in existing):
        with suppress(StateError):  # The partition's owner will say what is wrong with it.
            async with open_reader(config.broker) as reader:
                other = (await read_commit(reader, topics, 0)).input
            if other != source and not other.startswith(f"tideturn.{config.name}."):
                raise TideturnError(
                    f"its name clashes with another pipeline's: on this cluster, {config.name!r} already reads "
                    f"{other!r}, and this config has it read {source!r}. Give this one another name."
                )


async def refuse_lost_commits(admin: Any, topics: Topics, partition: int) -> None:
    """For a partition with no commit record. The group's offset is written with one, so it shows if there was any."""
    place = TopicPartition(topics.input, partition)
    offset = (await admin.list_consumer_group_offsets(topics.group, partitions=[place]))[place].offset
    if offset > 0:
        raise StateError(
            f"partition {partition} had been read up to offset {offset}, but {topics.commits} is empty. "
            "Was that topic deleted? To go on would lose the model and repeat the output"
        )


def decode_commit(value: bytes, topics: Topics) -> Commit:
    try:
        commit = msgspec.json.decode(value, type=Commit)
    except msgspec.DecodeError as error:
        raise StateError(f"the last record in {topics.commits} is not a commit record ({error})") from None
    if not 1 <= commit.format_version <= FORMAT_VERSION:
        raise StateError(f"it has format version {commit.format_version}, which needs a newer tideturn")
    return msgspec.structs.replace(commit, format_version=FORMAT_VERSION)  # Format 2 only adds fields with defaults.


class Send(NamedTuple):
    topic: str
    partition: int
    keys: Sequence[bytes | None]
    values: Sequence[bytes | None]
    headers: Sequence[Any] = ()

    @classmethod
    def unkeyed(cls, topic: str, partition: int, values: Sequence[bytes]) -> "Send":
        return cls(topic, partition, [None] * len(values), values)


class Transactions:
    """Those of one partition of a stage."""

    def __init__(self, producer: Any, topics: Topics, partition: int) -> None:
        self._producer, self._topics, self._partition = producer, topics, partition
        self._batches: dict[tuple[str, int], Any] = {}
        self._deliveries: list[Any] = []

    async def write(self, send: Send) -> None:
        place, done = (send.topic, send.partition), 0
        while done < len(send.values):
            if place not in self._batches:
                self._batches[place] = self._producer.create_batch()
            done += fill_batch(self._batches[place], send.keys[done:], send.values[done:], send.headers)
            if done < len(send.values):
                await self._send(*place)

    async def commit(self, commit: Commit, *, show_lag: bool) -> None:
        await self.write(Send(self._topics.commits, self._partition, [_COMMIT_KEY], [msgspec.json.encode(commit)]))
        for place in list(self._batches):
            await self._send(*place)
        if show_lag and commit.committed_offset is not None:
            offsets = {TopicPartition(self._topics.input, self._partition): commit.committed_offset}
            await self._producer.send_offsets_to_transaction(offsets, self._topics.group)
        # aiokafka would commit even though a batch had failed.
        for delivery in self._deliveries:
            await delivery
        await self._producer.commit_transaction()
        self._deliveries.clear()

    async def _send(self, topic: str, partition: int) -> None:
        while partition not in await self._producer.partitions_for(topic):  # The topic has grown.
            await asyncio.sleep(0.1)
            await self._producer.client.force_metadata_update()
        if not self._deliveries:
            await self._producer.begin_transaction()
        batch = self._batches.pop((topic, partition))
        self._deliveries.append(await self._producer.send_batch(batch, topic, partition=partition))


@asynccontextmanager
async def open_transactions(broker: Broker, topics: Topics, partition: int) -> AsyncIterator[Transactions]:
    """Become the partition's only writer: the broker ends its last transaction and fences all others."""
    transactional_id = topics.transactional_id(partition)
    async with open_producer(broker, transactional_id=transactional_id, max_batch_size=_BATCH_BYTES) as producer:
        yield Transactions(producer, topics, partition)
