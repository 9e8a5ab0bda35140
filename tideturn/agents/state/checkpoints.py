"""A partition's checkpoints, as immutable segments in the Faust table.

A key ends in its value's checksum and is written only once, by one opening of the partition. So
no stale disk can hold a wrong value, and a deposed worker's late writes and deletions are harmless.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from aiokafka import TopicPartition

from tideturn.agents.kafka.clients import offset_range, read_range
from tideturn.errors import StateError
from tideturn.pipeline.state import SEGMENT_BYTES, State, checksum, pack, unpack
from tideturn.topics import Commit, Kept

# Faust's recovery waits for the changelog's last record, so that must not be a deletion, which expires.
CLOSING_KEY, CLOSING_VALUE = b"end", b"."

_SENDS_IN_FLIGHT = 16


class _Index(msgspec.Struct):
    manifest: msgspec.Raw
    keys: list[str]


def _checksum_of(key: str) -> str:
    return key.rpartition("/")[2]


def _is_intact(key: str, value: bytes | None) -> bool:
    return value is not None and checksum(value) == _checksum_of(key)


async def _read(keys: Sequence[str], disk: Any, reader: Any, changelog: TopicPartition) -> dict[str, bytes]:
    """What `disk` lacks is read from the changelog and put there.

    It can lack much even after Faust's recovery: the previous owner is fenced only later.
    """
    found = {key: value for key in keys if _is_intact(key, value := disk.get(key.encode()))}
    wanted = {key.encode(): key for key in keys if key not in found}
    if wanted:
        async for record in read_range(reader, changelog, *await offset_range(reader, changelog)):
            if record.key in wanted and _is_intact(wanted[record.key], record.value):
                disk[record.key] = found[wanted.pop(record.key)] = record.value
    if wanted:
        raise StateError(f"{len(wanted)} of its checkpoint's segments are damaged or missing in {changelog.topic}")
    return found


async def _read_index(index_keys: Sequence[str], disk: Any, reader: Any, changelog: TopicPartition) -> _Index:
    pieces = await _read(index_keys, disk, reader, changelog)
    return msgspec.json.decode(b"".join(pieces[key] for key in index_keys), type=_Index)


async def read_checkpoint(index_keys: Sequence[str], disk: Any, reader: Any, changelog: TopicPartition) -> State:
    index = await _read_index(index_keys, disk, reader, changelog)
    segments = {_checksum_of(key): value for key, value in (await _read(index.keys, disk, reader, changelog)).items()}
    return unpack(bytes(index.manifest), segments.__getitem__)


class Changelog(NamedTuple):
    """One partition of the table."""

    place: TopicPartition
    # This gives the local copy. It is not kept, because Faust closes a database by dropping its last reference.
    disk: Callable[[], Any]
    send: Callable[[bytes, bytes | None], Awaitable[Any]]
    reserved_keys: tuple[bytes, ...] = ()  # Those on the disk that are not ours.


class Checkpoints:
    def __init__(self, table: Changelog) -> None:
        self._table, self._changelog, self._partition = table, table.place, table.place.partition
        self._committed: dict[str, str] = {}  # Keys by checksum. Only these are known to be in Kafka.
        self._keys_of: dict[tuple[str, ...], list[str]] = {}  # Of the current checkpoint, and the kept ones.
        self._written: dict[str, str] = {}
        self._obsolete: list[bytes] = []
        self.bytes_written = 0

    @property
    def _disk(self) -> Any:
        return self._table.disk()

    @property
    def is_in_kafka(self) -> bool:
        return bool(self._committed)

    async def open(self, commit: Commit, reader: Any, is_changelog_new: bool) -> None:
        """Find the keys of the checkpoints that a commit record names. A new changelog has none of them."""
        for index_keys in filter(None, {commit.checkpoint, *(kept.checkpoint for kept in commit.history)}):
            with suppress(StateError):  # It matters only if that checkpoint is loaded.
                index = await _read_index(index_keys, self._disk, reader, self._changelog)
                self._keys_of[index_keys] = [*index_keys, *index.keys]
        if not is_changelog_new:
            self._committed = {_checksum_of(key): key for key in self._keys_of.get(commit.checkpoint, ())}

    async def load(self, index_keys: Sequence[str], reader: Any) -> State:
        return await read_checkpoint(index_keys, self._disk, reader, self._changelog)

    async def write(self, state: State, history: Sequence[Kept]) -> tuple[str, ...]:
        """Store what has changed and return the index's keys, for a commit record with this history."""
        prefix = f"{self._partition}/{secrets.token_hex(8)}/"
        manifest, segments = pack(state)
        keys = {name: self._committed.get(name, prefix + name) for name in segments}
        index = msgspec.json.encode(_Index(msgspec.Raw(manifest), list(keys.values())))
        pieces = [index[i : i + SEGMENT_BYTES] for i in range(0, len(index), SEGMENT_BYTES)]
        for piece in pieces:
            name = checksum(piece)
            segments[name], keys[name] = piece, self._committed.get(name, prefix + name)
        new = [(keys[name].encode(), value) for name, value in segments.items() if name not in self._committed]
        await self._store(new)
        self._written, self.bytes_written = keys, sum(len(value) for _, value in new)
        index_keys = tuple(keys[checksum(piece)] for piece in pieces)
        self._keys_of = {kept.checkpoint: self._keys_of.get(kept.checkpoint, []) for kept in history}
        self._keys_of[index_keys] = list(keys.values())
        live = {key.encode() for each in self._keys_of.values() for key in each}
        live |= {CLOSING_KEY, *self._table.reserved_keys}
        # Listed before the commit, whose success proves that none of these is a successor's.
        self._obsolete = [key for key in self._disk.keys() if key not in live]  # noqa: SIM118
        return index_keys

    async def confirm(self) -> None:
        """The commit record now names what `write` stored, so all else can go."""
        self._committed = self._written
        if self._obsolete:
            await self._store([(key, None) for key in self._obsolete])
            await self._store([(CLOSING_KEY, CLOSING_VALUE)])

    async def _store(self, entries: Sequence[tuple[bytes, bytes | None]]) -> None:
        for first in range(0, len(entries), _SENDS_IN_FLIGHT):
            group = entries[first : first + _SENDS_IN_FLIGHT]
            for key, value in group:
                if value is not None:
                    self._disk[key] = value
            await self._send(group)
            for key, value in group:
                if value is None:
                    del self._disk[key]

    async def _send(self, entries: Iterable[tuple[bytes, bytes | None]]) -> None:
        sends = [self._table.send(key, value) for key, value in entries]
        # Faust raises if a send's future has been cancelled by the time that it is delivered.
        await asyncio.shield(asyncio.gather(*sends))
