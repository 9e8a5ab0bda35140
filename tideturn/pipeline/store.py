"""State too large for memory: waiting rows and idle models, in RocksDB."""

from pathlib import Path

import rocksdict

FLUSH_BYTES = 16 << 20
_ENTRY_OVERHEAD = 100
_VERSION_KEY = b"\0version"


class Store:
    """Changes stay in memory until `flush`, so the disk holds only what a checkpoint has committed."""

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        self._disk = rocksdict.Rdict(self._folder, _options())
        self.changes: dict[bytes, bytes | None] = {}  # None is a deletion.
        self._new: set[bytes] = set()
        self._changed_bytes = 0

    @property
    def version(self) -> str:
        """What the last `flush` was given."""
        return bytes(self._disk.get(_VERSION_KEY) or b"").decode()

    @property
    def is_full(self) -> bool:
        return self._changed_bytes >= FLUSH_BYTES

    def get(self, key: bytes) -> bytes | None:
        return self.changes[key] if key in self.changes else self._disk.get(key)

    def put(self, key: bytes, value: bytes, is_new: bool = False) -> None:
        """A key that `is_new` to the disk costs nothing if it is deleted before the next flush."""
        if is_new and key not in self.changes:
            self._new.add(key)
        self.changes[key] = value
        self._changed_bytes += len(value) + _ENTRY_OVERHEAD

    def put_new(self, items: dict[bytes, bytes]) -> None:
        """`put` for many keys that have never been used."""
        self._new.update(items)
        self.changes.update(items)
        self._changed_bytes += sum(map(len, items.values())) + len(items) * _ENTRY_OVERHEAD

    def take(self, key: bytes) -> bytes | None:
        """Get and delete."""
        if key in self._new:
            self._new.remove(key)
            value = self.changes.pop(key)
            self._changed_bytes -= len(value or b"") + _ENTRY_OVERHEAD
        elif value := self.get(key):
            self.delete(key)
        return value

    def delete(self, key: bytes) -> None:
        if key in self._new:
            self._new.remove(key)
            del self.changes[key]
        else:
            self.changes[key] = None
            self._changed_bytes += _ENTRY_OVERHEAD

    def flush(self, version: str = "") -> None:
        """Write the changes and the version in one step."""
        batch = rocksdict.WriteBatch(raw_mode=True)
        for key, value in self.changes.items():
            if value is None:
                batch.delete(key)
            else:
                batch.put(key, value)
        batch.put(_VERSION_KEY, version.encode())
        self._disk.write(batch)
        self.changes, self._new, self._changed_bytes = {}, set(), 0

    def clear(self) -> None:
        self._disk.close()
        rocksdict.Rdict.destroy(self._folder, _options())
        self._disk = rocksdict.Rdict(self._folder, _options())

    def close(self) -> None:
        self._disk.close()


def _options() -> rocksdict.Options:
    options, tables = rocksdict.Options(raw_mode=True), rocksdict.BlockBasedOptions()
    tables.set_bloom_filter(10, False)  # Most ids that are looked up are new.
    tables.set_block_cache(rocksdict.Cache(8 << 20))
    options.set_block_based_table_factory(tables)
    options.set_write_buffer_size(16 << 20)
    options.set_compression_type(rocksdict.DBCompressionType.lz4())
    return options
