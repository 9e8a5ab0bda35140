"""Deciding where each source record goes. A router keeps no state."""

import functools
from collections.abc import Iterator, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

from tideturn.errors import BadRecordError, quoted
from tideturn.formats.bundles import as_messages, read_bundle
from tideturn.formats.decoder import Record
from tideturn.pipeline.input.cells import is_missing
from tideturn.pipeline.input.decoding import decode_all
from tideturn.pipeline.input.records import field_of
from tideturn.pipeline.spec import Spec
from tideturn.stages.fleet import partition_of_group
from tideturn.stages.messages import Arrival, Entry, Parcel, Routing, as_text

# A parcel's rows are all predicted before its lessons are learned, so parcels are kept short.
_ROWS_PER_PARCEL = 250
_BYTES_PER_PARCEL = 500_000
_MAX_NAME_LENGTH = 1000
_key, _value = attrgetter("key"), attrgetter("value")
Rejected = list[tuple[Any, BadRecordError]]


class Router:
    """For one partition of the input or, if `from_labels`, of the labels topic."""

    def __init__(
        self, spec: Spec, routing: Routing, from_labels: bool, partition: int, n_partitions: int, n_models: int
    ) -> None:
        self._spec, self._routing, self._from_labels = spec, routing, from_labels
        self._partition, self._n_partitions, self._n_models = partition, n_partitions, n_models
        self._owner = 0 if routing.scope == "global" else partition
        self._makers, self._times = spec.cell_makers(), spec.time_reader()
        self._is_feature = functools.lru_cache(maxsize=256)(spec.is_feature)
        self._known_label = functools.lru_cache(maxsize=256, typed=True)(self._label)

    def route(self, records: Sequence[Any], behind: bool) -> tuple[list[tuple[int, Any]], Rejected]:
        """Parcels or arrivals, each with the partition that it goes to; and the records that go nowhere."""
        records, rows, rejected = _objects(records, self._spec)
        if not self._routing.joins:
            routed = self._parcels(records, rows, rejected)
        else:
            # Even with no records, the joiner is told that this partition has caught up.
            runs = list(_runs(self._entries(records, rows, behind, rejected))) or [[]]
            routed = [(0, self._arrival(run, behind or run is not runs[-1])) for run in runs]
        return routed, sorted(rejected, key=lambda pair: pair[0].offset)

    def _parcels(self, records: Sequence[Any], rows: list[Any], rejected: Rejected) -> list[tuple[int, Any]]:
        field, by_owner = self._spec.group_by, dict[int, list[_Row]]()
        for record, group in zip(records, _names(rows, field), strict=True):
            if field and (group is None or len(group) > _MAX_NAME_LENGTH):
                rejected.append((record, _unnamed(field, "missing_group")))
            else:
                owner = self._owner if group is None else partition_of_group(group, self._n_models)
                by_owner.setdefault(owner, []).append(_Row(record.offset, record.key, record.value, group))
        return [(owner, self._parcel(run)) for owner, items in by_owner.items() for run in _runs(items)]

    def _parcel(self, rows: list["_Row"]) -> Parcel:
        offsets, keys, values, groups = map(list, zip(*rows, strict=True))
        return Parcel(self._partition, offsets, keys, values, groups if self._spec.group_by else [])

    def _arrival(self, entries: list[Entry], behind: bool) -> Arrival:
        return Arrival(
            self._from_labels, self._partition, self._n_partitions, behind, self._owner, self._routing, entries
        )

    def _entries(self, records: Sequence[Any], rows: list[Any], behind: bool, rejected: Rejected) -> list[Entry]:
        spec, routing, from_labels, entries = self._spec, self._routing, self._from_labels, []
        id_field = (from_labels and routing.label_id) or spec.id
        label_field = (from_labels and routing.label_field) or spec.target
        is_implied = from_labels and routing.label_value is not None
        labels = repeat(routing.label_value) if is_implied else _column(rows, label_field)
        for record, row, row_id, label in zip(records, rows, _names(rows, id_field), labels, strict=False):
            try:
                if label is not None and not is_implied:
                    label = self._usable_label(label, record, rejected)
                if from_labels and label is None:
                    raise BadRecordError("missing_label", f"the label record has no {label_field!r}")
                if from_labels and (row_id is None or len(row_id) > _MAX_NAME_LENGTH):
                    raise _unnamed(id_field, "missing_id")
                if row_id and len(row_id) > _MAX_NAME_LENGTH:
                    raise BadRecordError("too_large", f"the id is over {_MAX_NAME_LENGTH} characters")
                if from_labels or (label is not None and row_id and not self._has_feature(row)):
                    entry = Entry(row_id, record.timestamp / 1000, record.offset, None, None, label)
                else:
                    entry = Entry(row_id, record.timestamp / 1000, record.offset, record.key, record.value, label)
                entries.append(self._timed(entry, row, behind) if spec.time else entry)
            except BadRecordError as fault:
                rejected.append((record, fault))
        return entries

    def _timed(self, entry: Entry, row: dict[str, Any], behind: bool) -> Entry:
        time = self._times.read(field_of(row, self._spec.time))
        if time == time:
            entry.time = time
        else:
            # Kafka's timestamp may be far from the rows' times. It shows only that no label is outstanding.
            entry.is_timed = self._from_labels and not behind
        return entry

    def _has_feature(self, row: dict[str, Any], prefix: str = "") -> bool:
        for key, value in row.items():
            if self._is_feature(name := prefix + key):
                holds_a_role = type(value) is dict and any(role.startswith(f"{name}.") for role in self._spec.roles)
                if not holds_a_role or self._has_feature(value, f"{name}."):
                    return True
        return False

    def _usable_label(self, value: Any, record: Any, rejected: Rejected) -> Any:
        try:
            return self._label(value) if type(value) in (dict, list) else self._known_label(value)
        except BadRecordError as fault:
            if self._from_labels:
                raise
            rejected.append((record, fault))  # The row itself goes on, and is predicted.
            return None

    def _label(self, value: Any) -> Any:
        if type(value) is int and abs(value) >> 63:  # Too long for MessagePack. As text it is the same label.
            value = str(value)
        if isinstance(value, dict | list) or len(str(value)) > _MAX_NAME_LENGTH:
            raise BadRecordError("unsupported_value", f"the label {quoted(value)} is not a short, single value")
        if is_missing(self._makers.cell(value)):
            return None
        return value.encode(errors="replace").decode() if type(value) is str else value


class _Row(NamedTuple):
    offset: int
    key: bytes | None
    value: bytes | None
    group: str | None


def _objects(records: Sequence[Any], spec: Spec) -> tuple[Sequence[Any], list[Any], Rejected]:
    """The records that are objects, and those decoded. A bundle's rows each get the bundle's offset and key."""
    rows = decode_all(list(map(_value, records)))
    if set(map(type, rows)) <= {dict}:
        return records, rows, []
    pairs: list[tuple[Any, Any]] = []
    for record, row in zip(records, rows, strict=True):
        if type(row) is not dict and (bundle := read_bundle(record.value, spec.named_fields)) is not None:
            values = as_messages(bundle)
            sources = [Record(record.offset, record.timestamp, record.key, value) for value in values]
            pairs += zip(sources, decode_all(values), strict=True)
        else:
            pairs.append((record, row))
    objects = [pair for pair in pairs if type(pair[1]) is dict]
    rejected = [
        (record, row if isinstance(row, BadRecordError) else BadRecordError("not_an_object", "not an object"))
        for record, row in pairs
        if type(row) is not dict
    ]
    return [record for record, _ in objects], [row for _, row in objects], rejected


def _column(rows: list[Any], name: str | None) -> list[Any]:
    return list(map(field_of if name and "." in name else dict.get, rows, repeat(name)))


def _names(rows: list[Any], name: str | None) -> list[str | None]:
    return [str(value) if type(value) is int else as_text(value) for value in _column(rows, name)]


def _unnamed(field: str | None, code: str) -> BadRecordError:
    return BadRecordError(code, f"{field!r} is missing, or is not a short, single value")


def _runs(items: list[Any]) -> Iterator[list[Any]]:
    first = 0
    while run := items[first : first + _ROWS_PER_PARCEL]:
        while len(run) > 1 and sum(map(len, filter(None, [*map(_key, run), *map(_value, run)]))) > _BYTES_PER_PARCEL:
            run = run[: len(run) // 2]
        first += len(run)
        yield run
