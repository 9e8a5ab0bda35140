"""Keeping a partition's store safe: its changes go to a compacted topic, in the checkpoint's transaction."""

from collections.abc import Callable
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from aiokafka import TopicPartition

from tideturn.agents.kafka.clients import offset_range, read_range
from tideturn.agents.kafka.transactions import Send, Transactions
from tideturn.agents.turns import SHORT_TURN_SECONDS, give_way, in_turns
from tideturn.pipeline.store import DiskStore
from tideturn.topics import Commit

_RECORDS_PER_STEP = 2000


def epoch_prefix(epoch: int) -> bytes:
    return b"%d:" % epoch


class StoreLog:
    def __init__(self, topic: str, partition: int, epoch: int, data_dir: Path) -> None:
        self._log, self._prefix = TopicPartition(topic, partition), epoch_prefix(epoch)
        self.store = DiskStore(Path(data_dir, f"store-{partition}"))
        self._outdated: set[bytes] = set()  # Keys from before a reset, to be deleted.

    async def recover(self, commit: Commit, reader: Any, on_progress: Callable[[], None]) -> None:
        """Rebuild the store, unless the disk is at exactly the committed checkpoint."""
        if commit.checkpoint and self.store.version == _version(commit):
            return
        self.store.clear()
        async for record in read_range(reader, self._log, *await offset_range(reader, self._log)):
            if not record.key.startswith(self._prefix):
                (self._outdated.discard if record.value is None else self._outdated.add)(record.key)
            elif record.value is None:
                self.store.delete(record.key.removeprefix(self._prefix))
            else:
                self.store.put(record.key.removeprefix(self._prefix), record.value)
            if self.store.is_full:
                self.store.flush()
                on_progress()
                await give_way()
        await self.confirm(commit)

    async def write_changes(self, transactions: Transactions) -> None:
        changes = chain(
            ((self._prefix + key, value) for key, value in self.store.changes.items()),
            zip(self._outdated, repeat(None)),
        )
        while part := list(islice(changes, _RECORDS_PER_STEP)):
            await transactions.write(Send(*self._log, *zip(*part, strict=True)))
            await give_way(SHORT_TURN_SECONDS)
        self._outdated.clear()

    async def write_early(self, transactions: Transactions) -> None:
        """For a checkpoint too large for memory. Until it is committed, the disk then counts as that of none."""
        await self.write_changes(transactions)
        await in_turns(self.store.flush_in_steps())

    async def confirm(self, commit: Commit) -> None:
        await in_turns(self.store.flush_in_steps(_version(commit)), SHORT_TURN_SECONDS)


def _version(commit: Commit) -> str:
    return f"{commit.epoch} {commit.replay_from} {commit.checkpoint}"
