"""Every use of a private name of Faust or aiokafka. This is why both are pinned, and checked when a worker starts.

Most of it makes Faust deliver one event per fetch, and leave the input offsets to us. Faust spends some 70
microseconds on an event, twenty times the budget for a row.
"""

import functools
import logging
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import count, islice, repeat, takewhile
from operator import attrgetter
from typing import Any

import faust
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.consumer.fetcher import Fetcher, FetchResult, PartitionRecords
from aiokafka.producer.message_accumulator import BatchBuilder
from faust.stores import rocksdb
from faust.transport.drivers import aiokafka as driver
from faust.types import TP
from faust.types.tuples import ConsumerMessage

from tideturn.agents.kafka.fetches import ROWS_PER_FETCH, Fetch
from tideturn.errors import TideturnError

# aiokafka keeps one request in flight per broker, so this bounds how long a seek waits for data.
_FETCH_WAIT_MS = 200
# Faust drops an event whose offset is under the last one's, as it would be after a seek.
_STAND_IN_OFFSET = 1 << 62


_PRIVATE_NAMES: dict[Any, tuple[str, ...]] = {
    AIOKafkaAdminClient: ("_send_request",),
    AIOKafkaConsumer: ("_isolation_level", "_fetch_max_wait_ms", "_fetcher"),
    AIOKafkaProducer: ("_sender",),
    BatchBuilder: ("_builder", "_relative_offset"),
    Fetcher: ("_proc_fetch_request", "_records"),
    FetchResult: ("_partition_records", "_assignment"),
    PartitionRecords: ("_consumer_record", "_records", "_records_iterator"),
    driver.AIOKafkaConsumerThread: ("_create_worker_consumer", "_ensure_consumer"),
    driver.Consumer: ("_new_consumer_thread", "_to_message"),
    driver.Producer: ("_producer",),
    rocksdb.Store: ("_db_for_partition",),
}


def check_internals() -> None:
    """To set an attribute that has been renamed would not fail, and could mean reading aborted records."""
    for kind, names in _PRIVATE_NAMES.items():
        set_by_constructor = getattr(getattr(kind.__init__, "__code__", None), "co_names", ())
        for name in names:
            if not hasattr(kind, name) and name not in set_by_constructor:
                raise TideturnError(
                    f"{kind.__module__}.{kind.__name__} has no {name}: install the versions of faust-streaming and "
                    "aiokafka that tideturn requires"
                )


def database_of(table: Any, partition: int) -> Any:
    """The table's own methods find the partition from the current event, and a timer has none."""
    return table.data._db_for_partition(partition)


async def refresh_metadata(app: Any) -> None:
    await app.producer._producer.client.force_metadata_update()


async def send_request(admin: Any, request: Any) -> Any:
    return await admin._send_request(request)


def fill_batch(
    batch: Any, keys: Iterable[bytes | None], values: Iterable[bytes | None], headers: Iterable[Any] = ()
) -> int:
    """Append messages until the batch is full, and return how many went in. An empty one takes any message."""
    # The batch's own `append` is a Python wrapper that takes longer than the compiled one inside it.
    now, offsets = repeat(int(time.time() * 1000)), count(batch._relative_offset)
    appended = takewhile(bool, map(batch._builder.append, offsets, now, keys, values, repeat(list(headers))))
    n_appended = len(list(appended))
    batch._relative_offset += n_appended
    return n_appended


def abandon_sends(producer: Any) -> None:
    producer._sender.sender_task.cancel()


class _Batches:
    """Stands in for aiokafka's `MemoryRecords`, and notes the offsets of each batch that belongs to a transaction."""

    def __init__(self, batches: Any) -> None:
        self.has_next, self._next_batch = batches.has_next, batches.next_batch
        self._spans: list[tuple[int, int]] = []

    def next_batch(self) -> Any:
        batch = self._next_batch()
        if batch.is_transactional or batch.is_control_batch:
            self._spans.append((batch.base_offset, batch.next_offset))
        return batch

    def n_hidden(self, first: int, end: int, records: list[Any]) -> int:
        """The offsets in a range that went to markers and aborted batches: those batches that gave no record."""
        spans = [(max(low, first), min(high, end)) for low, high in self._spans]
        self._spans = [span for span in self._spans if span[1] > end]
        place = functools.partial(bisect_left, records, key=attrgetter("offset"))
        return sum(high - low for low, high in spans if low < high and place(low) == place(high))


class _Fetches:
    """Stands in for aiokafka's `PartitionRecords`, and yields a `Fetch` where that yields a record."""

    def __init__(self, partition: int, records: Any, log_end: int) -> None:
        self._partition, self._records, self._log_end = partition, records, log_end
        # The parser's own record has all that we need; wrapping it costs as much as decoding its JSON.
        records._consumer_record = lambda _, record: record
        records._records = self._batches = _Batches(records._records)

    @property
    def next_fetch_offset(self) -> int:
        return int(self._records.next_fetch_offset)

    def __iter__(self) -> Iterator[Fetch]:
        while True:
            first = self.next_fetch_offset
            records = list(islice(self._records._records_iterator, ROWS_PER_FETCH))
            end = self.next_fetch_offset
            if end == first:
                return
            n_compacted = end - first - len(records) - self._batches.n_hidden(first, end, records)
            yield Fetch(self._partition, first, end, records, time.monotonic(), self._log_end - end, n_compacted)


class _ConsumerThread(driver.AIOKafkaConsumerThread):
    logger = logging.getLogger("faust.bulk")

    def _create_worker_consumer(self, transport: Any) -> Any:
        consumer = super()._create_worker_consumer(transport)
        consumer._isolation_level = "read_committed"
        consumer._fetch_max_wait_ms = _FETCH_WAIT_MS
        return consumer

    async def on_start(self) -> None:
        await super().on_start()
        fetcher = self._ensure_consumer()._fetcher
        fetch, changelogs = fetcher._proc_fetch_request, self.app.tables.changelog_topics

        async def fetch_in_bulk(*arguments: Any) -> Any:
            arrived = await fetch(*arguments)
            for tp, result in fetcher._records.items():
                is_input = isinstance(result, FetchResult) and tp.topic not in changelogs
                if is_input and not isinstance(result._partition_records, _Fetches):
                    log_end = result._assignment.state_value(tp).lso
                    result._partition_records = _Fetches(tp.partition, result._partition_records, log_end)
            return arrived

        fetcher._proc_fetch_request = fetch_in_bulk

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust's check for a slow stream goes by acks, which we do not send."""


class _Consumer(driver.Consumer):
    logger = logging.getLogger("faust.bulk")

    def _new_consumer_thread(self) -> _ConsumerThread:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)

    def _to_message(self, tp: TP, record: Any) -> ConsumerMessage:
        if not isinstance(record, Fetch):
            return super()._to_message(tp, record)
        generation = self.app.consumer_generation_id
        value: Any = record
        return ConsumerMessage(
            *tp, _STAND_IN_OFFSET, 0.0, 0, None, None, value, None, 0, 0, tp, generation_id=generation
        )

    async def perform_seek(self) -> None:
        """Group offsets only show lag. Each partition seeks for itself, by its commit record."""

    def on_buffer_full(self, tp: TP) -> None:
        """A full queue already holds the fetcher back; pausing the partition too would idle it for a second."""

    def on_buffer_drop(self, tp: TP) -> None:
        """See `on_buffer_full`."""


class BulkTransport(driver.Transport):
    Consumer = _Consumer


class FetchSchema(faust.Schema[Any, Any]):
    def loads_value(self, app: Any, message: Any, **_: Any) -> Any:
        return message.value
