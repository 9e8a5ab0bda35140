"""From Kafka records to batches. A format is a `Decoder`."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import msgspec

from tideturn.formats.bundles import as_messages, read_bundle
from tideturn.pipeline.input.batch import Batch
from tideturn.pipeline.input.columns import ColumnReader
from tideturn.pipeline.input.decoding import MessageReader
from tideturn.pipeline.spec import Spec

_PARTS = tuple(map(attrgetter, ("offset", "key", "value", "timestamp")))


class Record(NamedTuple):
    offset: int
    timestamp: int  # Milliseconds.
    key: bytes | None
    value: bytes | None


class Records(msgspec.Struct):
    """Records of one partition of a source, as columns. A router sends these to the models, as MessagePack."""

    partition: int
    offsets: list[int] = []
    keys: list[bytes | None] = []
    values: list[bytes | None] = []
    timestamps: list[int] = []  # Only where late labels need them.

    @classmethod
    def of(cls, partition: int, records: Sequence[Any], with_timestamps: bool) -> "Records":
        return cls(partition, *(list(map(part, records)) for part in _PARTS[: 3 + with_timestamps]))

    def take(self, rows: Sequence[int]) -> "Records":
        """A file's rows have no keys or values, and those lists stay empty."""
        columns: tuple[list[Any], ...] = self.offsets, self.keys, self.values, self.timestamps
        return Records(self.partition, *(column and list(map(column.__getitem__, rows)) for column in columns))

    def replacing(self, values: dict[int, list[bytes]]) -> "Records":
        """With each of some records replaced by several, which keep its offset and key."""
        parts = [values.get(row, [value]) for row, value in enumerate(self.values)]
        result = self.take([row for row, part in enumerate(parts) for _ in part])
        result.values = [value for part in parts for value in part]
        return result


class Decoded(NamedTuple):
    batch: Batch
    records: Records  # One for each row.
    bundle: Any = None  # If the rows came in one record: a list of JSON rows, or an Arrow record batch.

    def take(self, rows: Sequence[int]) -> "Decoded":
        return Decoded(self.batch.take(rows), self.records.take(rows))


class Decoder(Protocol):
    def decode(self, records: Records) -> Iterator[Decoded]:
        """The rows in order. A record that cannot be read is among its batch's `unreadable` rows."""


class JsonDecoder:
    """JSON objects, and bundles of them. Unless bundles are kept, their rows count as records of their own."""

    def __init__(self, spec: Spec, keep_bundles: bool) -> None:
        self._spec, self._keep_bundles = spec, keep_bundles
        self._messages, self._columns = MessageReader(spec), ColumnReader(spec)

    def decode(self, records: Records) -> Iterator[Decoded]:
        if not records.values:
            return
        whole = Decoded(self._messages.read(records.values), records)
        # Looking for bundles only among the records that are not one object costs the usual ones nothing.
        if not (bundles := bundles_among(records, list(whole.batch.unreadable), self._spec)):
            yield whole
        elif not self._keep_bundles:
            rows = records.replacing({row: as_messages(bundle) for row, bundle in bundles.items()})
            yield Decoded(self._messages.read(rows.values), rows)
        else:
            first = 0
            for row in [*sorted(bundles), len(records.values)]:
                if first < row:
                    yield whole.take(range(first, row))
                if (bundle := bundles.get(row)) is not None:
                    batch = (
                        self._messages.read(bundle) if isinstance(bundle, list) else self._columns.read_arrow(bundle)
                    )
                    yield Decoded(batch, records.take([row] * len(batch)), bundle)
                first = row + 1


def bundles_among(records: Records, rows: Sequence[int], spec: Spec) -> dict[int, Any]:
    found = {row: read_bundle(records.values[row], spec.named_fields) for row in rows}
    return {row: bundle for row, bundle in found.items() if bundle is not None}
