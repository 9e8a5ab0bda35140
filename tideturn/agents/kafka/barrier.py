"""Finding out when stages have dealt with all that was in Kafka at some moment."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any, Self

from aiokafka import TopicPartition

from tideturn.agents.kafka.admin import topic_sizes
from tideturn.agents.kafka.clients import open_admin, open_reader
from tideturn.security import Broker
from tideturn.topics import Topics


class Offsets(AsyncExitStack):
    """Its clients are opened when they are first needed."""

    def __init__(self, broker: Broker) -> None:
        super().__init__()
        self._broker = broker
        self._admin: Any = None
        self._reader: Any = None

    async def ends(self, topic: str) -> dict[TopicPartition, int]:
        """Records in open transactions count, since committed ones may lie behind them."""
        if not self._reader:
            self._admin = await self.enter_async_context(open_admin(self._broker))
            self._reader = await self.enter_async_context(open_reader(self._broker, isolation_level="read_uncommitted"))
        places = [TopicPartition(topic, number) for number in range((await topic_sizes(self._admin)).get(topic, 0))]
        return {place: end for place, end in (await self._reader.end_offsets(places)).items() if end}

    async def have_passed(self, group: str, ends: dict[TopicPartition, int]) -> bool:
        """A group's offsets are committed in the same transactions as its outputs, at least once a second."""
        committed = await self._admin.list_consumer_group_offsets(group, partitions=list(ends)) if ends else {}
        return all(place in committed and committed[place].offset >= end for place, end in ends.items())


class Barrier:
    """It passes through stages in turn, since each has more input by the time that the one before it has passed."""

    def __init__(self, offsets: Offsets, stages: Sequence[Topics], ends: dict[TopicPartition, int]) -> None:
        self._offsets, self._stages, self._ends = offsets, list(stages), ends

    @classmethod
    async def set_up(cls, offsets: Offsets, stages: Sequence[Topics]) -> Self:
        return cls(offsets, stages, await offsets.ends(stages[0].input))

    async def is_passed(self) -> bool:
        while self._stages and await self._offsets.have_passed(self._stages[0].group, self._ends):
            self._stages.pop(0)
            self._ends = await self._offsets.ends(self._stages[0].input) if self._stages else {}
        return not self._stages
