"""Where a partition keeps state that may be too large for memory: pending rows, groups' models, and the join."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np

from tideturn.learners.base import Arrays
from tideturn.pipeline.pace import finished

FLUSH_BYTES = 48 << 20
_ENTRY_OVERHEAD = 100
_CHANGES_PER_STEP = 2000
_VERSION_KEY = b"\0version"


class Store:
    """Bytes by key, in memory. Its entries are saved as a part of the pipeline's state."""

    def __init__(self) -> None:
        self.changes: dict[bytes, bytes | None] = {}  # Since the last flush. None is a deletion.
        self._stored: set[bytes] = set()  # The changed keys of which the disk may have an older value.
        self._changed_bytes = 0

    def get(self, key: bytes) -> bytes | None:
        return self.changes[key] if key in self.changes else self._read([key])[0]

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        changes = self.changes
        if not (unchanged := [key for key in keys if key not in changes]):
            return list(map(changes.__getitem__, keys))
        if len(unchanged) == len(keys):
            return self._read(unchanged)
        on_disk = iter(self._read(unchanged))
        return [changes[key] if key in changes else next(on_disk) for key in keys]

    def put(self, key: bytes, value: bytes) -> None:
        self.changes[key] = value
        self._changed_bytes += len(value) + _ENTRY_OVERHEAD
        self._may_be_stored([key])

    def put_many(self, entries: dict[bytes, bytes], stored: Sequence[bytes] = ()) -> None:
        """Only the `stored` keys may have had a value before. Any other costs nothing if it goes before a flush."""
        self._may_be_stored([key for key in stored if key not in self.changes])
        self.changes.update(entries)
        self._changed_bytes += sum(map(len, entries.values())) + len(entries) * _ENTRY_OVERHEAD

    def take_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """Get and delete. A key that is named twice has no value the second time."""
        changes, stored, taken, freed = self.changes, self._stored, [], 0
        unchanged = [key for key in keys if key not in changes]
        on_disk = {key: value for key, value in zip(unchanged, self._read(unchanged), strict=True) if value}
        changes.update(dict.fromkeys(on_disk))
        stored.update(on_disk)
        for key in keys:
            if key in stored:
                value, changes[key] = on_disk.pop(key, None) or changes[key], None
                freed -= _ENTRY_OVERHEAD
            elif value := changes.pop(key, None):
                freed += len(value) + _ENTRY_OVERHEAD
            taken.append(value)
        self._changed_bytes -= freed
        return taken

    def take(self, key: bytes) -> bytes | None:
        return self.take_many([key])[0]

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        return ((key, value) for key, value in self.changes.items() if value is not None)

    def state(self) -> Arrays:
        return entries_as_arrays(self.items())

    def _read(self, keys: list[bytes]) -> list[bytes | None]:
        return [None] * len(keys)

    def _may_be_stored(self, keys: Sequence[bytes]) -> None:
        """With no disk, no key is."""


class DiskStore(Store):
    """In RocksDB. Changes stay in memory until `flush`, so that the disk holds the state of a checkpoint."""

    def __init__(self, folder: Path) -> None:
        import rocksdict

        super().__init__()
        self._rocksdict, self._folder = rocksdict, str(folder)
        self._options, tables = rocksdict.Options(raw_mode=True), rocksdict.BlockBasedOptions()
        tables.set_bloom_filter(10, False)  # Most ids that are looked up are new.
        tables.set_block_cache(rocksdict.Cache(8 << 20))
        self._options.set_block_based_table_factory(tables)
        self._options.set_write_buffer_size(16 << 20)
        self._options.set_memtable_prefix_bloom_ratio(0.1)
        self._options.set_memtable_whole_key_filtering(True)
        self._options.set_compression_type(rocksdict.DBCompressionType.lz4())
        folder.mkdir(parents=True, exist_ok=True)
        self._disk = rocksdict.Rdict(self._folder, self._options)

    @property
    def version(self) -> str:
        """What the last `flush` was given."""
        return bytes(self._disk.get(_VERSION_KEY) or b"").decode()

    @property
    def is_full(self) -> bool:
        return self._changed_bytes >= FLUSH_BYTES

    def is_full_for(self, limit_bytes: int) -> bool:
        """By a limit that may be higher."""
        return self._changed_bytes >= max(FLUSH_BYTES, limit_bytes)

    def delete(self, key: bytes) -> None:
        self.changes[key] = None
        self._stored.add(key)
        self._changed_bytes += _ENTRY_OVERHEAD

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        yield from super().items()
        for key, value in cast(Iterator[tuple[bytes, bytes]], self._disk.items()):
            if key not in self.changes and key != _VERSION_KEY:
                yield key, value

    def state(self) -> Arrays:
        """Nothing, since the entries are saved by a log of their own."""
        return {}

    def flush(self, version: str = "") -> None:
        finished(self.flush_in_steps(version))

    def flush_in_steps(self, version: str = "") -> Generator[None, None, None]:
        """The changes and the version reach the disk together. The store must not be changed meanwhile."""
        # RocksDB takes keys three times as fast if they are in order.
        batch, keys = self._rocksdict.WriteBatch(raw_mode=True), sorted(self.changes)
        for first in range(0, len(keys), _CHANGES_PER_STEP):
            for key in keys[first : first + _CHANGES_PER_STEP]:
                if (value := self.changes[key]) is None:
                    batch.delete(key)
                else:
                    batch.put(key, value)
            yield
        batch.put(_VERSION_KEY, version.encode())
        self._disk.write(batch)
        self.changes, self._stored, self._changed_bytes = {}, set(), 0

    def clear(self) -> None:
        self._disk.close()
        self._rocksdict.Rdict.destroy(self._folder, self._options)
        self._disk = self._rocksdict.Rdict(self._folder, self._options)

    def close(self) -> None:
        self._disk.close()

    def _read(self, keys: list[bytes]) -> list[bytes | None]:
        return cast(list[bytes | None], self._disk.get(cast(Any, keys))) if keys else []

    def _may_be_stored(self, keys: Sequence[bytes]) -> None:
        self._stored.update(keys)


def entries_as_arrays(entries: Iterable[tuple[bytes, bytes]]) -> Arrays:
    """A store's entries in the form that a model file holds."""
    listed = sorted(entries)
    return {"entries": np.frombuffer(msgspec.msgpack.encode(listed), np.uint8)} if listed else {}


def entries_in(arrays: Arrays) -> list[tuple[bytes, bytes]]:
    return msgspec.msgpack.decode(arrays["entries"].data, type=list[tuple[bytes, bytes]]) if arrays else []
