"""A model's second input. Faust gives a partition only one, so this is read by a consumer of its own."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from aiokafka import TopicPartition

from tideturn.agents.kafka.clients import offset_range, read_range
from tideturn.errors import InputLostError
from tideturn.topics import Commit

_MOST_WAITING_BYTES = 2 << 20
Cut = tuple[int, list[Any]]  # An input offset, and the lessons that were taken there.


class LessonFeed:
    def __init__(self, reader: Any, place: TopicPartition, on_arrival: Callable[[], None]) -> None:
        self._reader, self._place, self._on_arrival = reader, place, on_arrival
        self._records: list[Any] = []
        # Transactions' markers move these on too, or the retention could seem to have deleted unread lessons.
        self._taken_to = self._read_to = 0
        self._has_room = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def has_lessons(self) -> bool:
        if self._task and self._task.done():
            self._task.result()
        return self._taken_to < self._read_to

    async def start(self, commit: Commit) -> list[Cut]:
        """Go on from where the commit record stands, and return what was taken since its checkpoint."""
        start, end = await offset_range(self._reader, self._place)
        first = start if commit.lessons_from is None else commit.lessons_from
        position = commit.cuts[-1][1] if commit.cuts else first
        if first < start or end < position:
            raise InputLostError(f"records of {self._place.topic} were deleted before use. Is the retention too short?")
        taken, cuts = [record async for record in read_range(self._reader, self._place, first, position)], []
        for offset, stop in commit.cuts:
            n_taken = bisect_left(taken, stop, key=lambda record: record.offset)
            cuts.append((offset, taken[:n_taken]))
            del taken[:n_taken]
        self._reader.assign([self._place])
        self._reader.seek(self._place, position)
        self._taken_to = self._read_to = position
        self._has_room.set()
        self._task = asyncio.create_task(self._read())
        self._task.add_done_callback(lambda _: self._on_arrival())
        return cuts

    def take(self, n_bytes: int) -> tuple[list[Any], int]:
        """The next records, at least one if there is any, and the offset that follows them."""
        n_records = 1 + bisect_left(list(accumulate(record.serialized_value_size for record in self._records)), n_bytes)
        records, self._records = self._records[:n_records], self._records[n_records:]
        self._taken_to = self._records[0].offset if self._records else self._read_to
        if size_of(self._records) < _MOST_WAITING_BYTES:
            self._has_room.set()
        return records, self._taken_to

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    async def _read(self) -> None:
        while await self._has_room.wait():
            records = (await self._reader.getmany(timeout_ms=2000)).get(self._place, [])
            if (position := await self._reader.position(self._place)) > self._read_to:
                self._records, self._read_to = self._records + records, position
                if size_of(self._records) >= _MOST_WAITING_BYTES:
                    self._has_room.clear()
                self._on_arrival()


def size_of(records: list[Any]) -> int:
    return sum(record.serialized_value_size for record in records)
