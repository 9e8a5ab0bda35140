"""The groups' records: the busy ones in memory, all of them in the store, and their earlier versions for a rollback."""

import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from tideturn.learners.base import Ints
from tideturn.pipeline.features.schema import Schema
from tideturn.pipeline.groups.records import Group, Layout, decode_group, encode_group, pack_arrays, shared_layout
from tideturn.pipeline.migration.groups import FORMAT_1_FIRST_PIECE, take_format_1_group
from tideturn.pipeline.pending import TICKET_PREFIX, group_in
from tideturn.pipeline.spec import Spec
from tideturn.pipeline.store import Store

KEPT_GENERATIONS = 5
MEMORY_BYTES = 400e6  # For all the caches of a process together.
# What a group gets in the place of `auto`, once `max_full_groups` groups have the whole of it.
_SMALL_LEARNERS = {"classification": "linear", "regression": "compact"}
_CURRENT = b"g"  # A record's key is its version, the number of its piece, a slash, and the group.
_PIECE_BYTES = 512 * 1024  # So that each piece of a record fits in a message.

_caches: "weakref.WeakSet[GroupCache]" = weakref.WeakSet()


def partition_of(name: str, n_partitions: int) -> int:
    """Where a group, or an id, belongs."""
    return xxhash.xxh3_64_intdigest(name.encode()) % n_partitions


def group_of_entry(key: bytes) -> str:
    """The group that an entry of the store belongs to."""
    return group_in(key) if key.startswith(TICKET_PREFIX) else key.partition(b"/")[2].decode()


def is_first_piece(key: bytes) -> bool:
    """Each group has one such entry."""
    return key.startswith((_CURRENT + b"0/", FORMAT_1_FIRST_PIECE))


class GroupCounts(msgspec.Struct):
    """The part of the cache that goes into a checkpoint."""

    groups: int = 0
    served_by_own: int = 0
    generation: int = 0
    # For each rollback, the generation that it went back to, and how many rollbacks there had been by then.
    rollbacks: list[tuple[int, int]] = []


class Members(NamedTuple):
    """The groups that some rows belong to."""

    groups: list[Group]
    slots: Ints  # For each row, its group's place in that list.


class GroupCache:
    """A *generation* ends at each checkpoint that is kept for rollbacks.

    When a record is first saved in a new generation, the one that it replaces is copied to the version for the
    generation that has just ended. A rollback is only noted, and each record follows it when it is next loaded.
    """

    def __init__(self, spec: Spec, schema: Schema, store: Store) -> None:
        self._spec, self._schema, self._store = spec, schema, store
        self.counts = GroupCounts()
        self._groups: OrderedDict[str, Group] = OrderedDict()  # The one that was used longest ago comes first.
        self._changed: dict[str, Group] = {}
        self._bytes = 0
        self._latest: tuple[list[str], Members] | None = None
        _caches.add(self)

    @property
    def unsaved_bytes(self) -> int:
        """An estimate."""
        return self._bytes * len(self._changed) // max(len(self._groups), 1)

    def members(self, names: list[str], changing: bool) -> Members:
        """The groups of some rows, valid until the next call. A new one is kept only if they are `changing`."""
        if self._latest and self._latest[0] is names:
            return self._latest[1]
        self._make_room()
        cache, distinct = self._groups, list(dict.fromkeys(names))
        found: list[Any] = list(map(cache.get, distinct))
        for slot, name in enumerate(distinct):
            if found[slot] is None:
                found[slot] = self._bring_in(name, changing)
            else:
                cache.move_to_end(name)
        if changing:
            self._changed.update(zip(distinct, found, strict=True))
        if len(distinct) == len(names):
            slots = np.arange(len(names))
        else:
            slot_of = dict(zip(distinct, range(len(distinct)), strict=True))
            slots = np.fromiter(map(slot_of.__getitem__, names), np.int64, len(names))
        self._latest = names, Members(found, slots)
        return self._latest[1]

    def find(self, name: str) -> Group | None:
        return self._groups.get(name) or self._load(name)

    def measure(self, group: Group, more_bytes: int = 0) -> None:
        """To be called when a group in the cache has grown."""
        size = group.record_bytes + more_bytes
        self._bytes, group.size = self._bytes + size - group.size, size

    def note_growth(self, group: Group, n_bytes: int) -> None:
        """For a part of a group's record that grows row by row."""
        self._bytes, group.size = self._bytes + n_bytes, group.size + n_bytes

    def save_changes(self) -> Iterator[None]:
        """Put each changed record in the store, with a pause after each."""
        self._latest = None
        while self._changed:
            self._save(*self._changed.popitem())
            yield

    def roll_back(self, earlier: GroupCounts) -> None:
        """`earlier` are from a kept checkpoint, which was taken just after its generation had ended."""
        deque(self.save_changes(), maxlen=0)
        self._groups, self._bytes = OrderedDict(), 0
        self.counts.rollbacks.append((earlier.generation - 1, len(earlier.rollbacks)))

    def records(self, keys: Iterable[bytes]) -> Iterator[tuple[bytes, bytes]]:
        """Entries for the groups that have these keys, each as it stands after any rollbacks, and with no history."""
        for name in map(group_of_entry, filter(is_first_piece, keys)):
            if group := self._load(name):
                yield from _cut(_CURRENT, name, encode_group(replace(group, generation=0, n_rollbacks=0)))

    def _bring_in(self, name: str, keep_new: bool) -> Group:
        group = self._load(name)
        if group is None:
            group = self._new_group()
            if not keep_new:
                return group
            self.counts.groups += 1
        self._groups[name] = group
        self.measure(group)
        return group

    def _new_group(self) -> Group:
        spec, counts = self._spec, self.counts
        is_small = spec.learner == "auto" and counts.groups >= spec.max_full_groups
        layout = Layout(_SMALL_LEARNERS[spec.task] if is_small else spec.learner)
        return Group(shared_layout(layout), counts.generation, len(counts.rollbacks))

    def _make_room(self) -> None:
        """A cache may use what the others leave, and always its equal share."""
        others = sum(cache._bytes for cache in _caches) - self._bytes
        limit = max(MEMORY_BYTES - others, MEMORY_BYTES / len(_caches))
        while self._bytes > limit and self._groups:
            name, idle = self._groups.popitem(last=False)
            self._bytes -= idle.size
            if self._changed.pop(name, None):
                self._save(name, idle)

    def _load(self, name: str) -> Group | None:
        pieces = self._pieces(_CURRENT, name)
        if not pieces and (migrated := take_format_1_group(self._store, name, self._spec, self._schema)):
            self._write(_CURRENT, name, encode_group(migrated), 0)
            pieces = self._pieces(_CURRENT, name)
        if not pieces:
            return None
        stored, n_rollbacks = decode_group(b"".join(pieces)), len(self.counts.rollbacks)
        group = stored if stored.n_rollbacks >= n_rollbacks else self._rolled_back(name, stored)
        group.generation, group.n_rollbacks, group.n_pieces = stored.generation, n_rollbacks, len(pieces)
        return group

    def _rolled_back(self, name: str, stored: Group) -> Group:
        """The record as it was where the latest rollback went to. Its series is what really happened, and stays."""
        copies = filter(None, (self._pieces(_version(generation), name) for generation in range(KEPT_GENERATIONS)))
        versions = [stored, *(decode_group(b"".join(pieces)) for pieces in copies)]
        group, n_rollbacks = stored, len(self.counts.rollbacks)
        series: dict[str, Any] = {"series": stored.series, "dated_series": stored.dated_series}
        while group.n_rollbacks < n_rollbacks:
            generation, n_rollbacks = self.counts.rollbacks[n_rollbacks - 1]
            if not (earlier := [version for version in versions if version.generation <= generation]):
                return Group(shared_layout(Layout(stored.layout.learner)), **series)
            group = max(earlier, key=lambda version: version.generation)
        return replace(group, **series)

    def _save(self, name: str, group: Group) -> None:
        generation = self.counts.generation
        if group.generation < generation and group.n_pieces:
            version = _version(generation - 1)
            self._write(version, name, b"".join(self._pieces(_CURRENT, name)), len(self._pieces(version, name)))
        group.generation = generation
        if group.model is not None:
            group.weights = pack_arrays(group.model.state())
        group.n_pieces = self._write(_CURRENT, name, encode_group(group), group.n_pieces)

    def _pieces(self, version: bytes, name: str) -> list[bytes]:
        pieces: list[bytes] = []
        while piece := self._store.get(_key(version, len(pieces), name)):
            pieces.append(piece)
            if len(piece) < _PIECE_BYTES:
                break
        return pieces

    def _write(self, version: bytes, name: str, record: bytes, n_old_pieces: int) -> int:
        pieces = _cut(version, name, record)
        for key, piece in pieces:
            self._store.put(key, piece)
        for number in range(len(pieces), n_old_pieces):
            self._store.take(_key(version, number, name))
        return len(pieces)


def _key(version: bytes, piece: int, name: str) -> bytes:
    return b"%b%d/%b" % (version, piece, name.encode())


def _cut(version: bytes, name: str, record: bytes) -> list[tuple[bytes, bytes]]:
    starts = range(0, len(record), _PIECE_BYTES)
    return [(_key(version, piece, name), record[start : start + _PIECE_BYTES]) for piece, start in enumerate(starts)]


def _version(generation: int) -> bytes:
    """By the time that a version is used again, the checkpoint that needed it is no longer kept."""
    return b"v%d:" % (generation % KEPT_GENERATIONS)
