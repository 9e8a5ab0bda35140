"""JSON messages to batches."""

import functools
import json
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from tideturn.errors import BadRecordError, quoted
from tideturn.pipeline.input.batch import Batch
from tideturn.pipeline.input.cells import LARGEST_EXACT, NestedValue, may_be_rounded, packed
from tideturn.pipeline.input.columns import ColumnReader
from tideturn.pipeline.input.records import MAX_NAME_LENGTH, TOO_DEEP, RecordReader
from tideturn.pipeline.spec import Spec

MAX_RECORD_BYTES = 1 << 20

_decode, _decode_object = msgspec.json.Decoder().decode, msgspec.json.Decoder(dict).decode
_SAMPLE = 200  # Records of a batch whose keys are noted.
_MAX_SPARSENESS = 8  # Columns for each value that a record really has.


def decode(message: bytes | None) -> Any:
    """A message's JSON value, or a BadRecordError in its place."""
    if not message:
        return BadRecordError("not_an_object", "the message is empty or null")
    if type(message) is bytes and message[:1] == b"[":  # Left unparsed, since it may be a bundle of thousands of rows.
        return BadRecordError("not_an_object", f"the record is an array, not an object: {quoted(message[:60])}")
    if len(message) > MAX_RECORD_BYTES:
        return BadRecordError("too_large", f"the record has {len(message)} bytes; the limit is {MAX_RECORD_BYTES}")
    try:
        try:
            return _decode(message)
        except msgspec.DecodeError:
            # Python producers write NaN, which means missing here but is not strictly JSON.
            value = json.loads(bytes(message))
            json.dumps(value, ensure_ascii=False).encode()  # Half of a surrogate pair could never be written out.
            return value
    except RecursionError:
        return BadRecordError("too_deep", TOO_DEEP)
    except ValueError as error:
        return BadRecordError("invalid_json", f"not valid JSON: {error}")


def decode_all(messages: Sequence[Any]) -> list[Any]:
    with suppress(msgspec.DecodeError, ValueError, TypeError, RecursionError):
        if max(map(len, messages)) <= MAX_RECORD_BYTES:
            return list(map(_decode_object, messages))
    return list(map(decode, messages))


class MessageReader:
    """Flat messages that look like earlier ones are a table, and are read as one: dicts cost three times as much."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._records, self._columns = RecordReader(spec), ColumnReader(spec)
        self._keys: dict[str, bool] = {}  # Whether each has held only numbers.
        self._decode_row: Callable[[Any], Any] | None = None

    def read(self, messages: Sequence[Any]) -> Batch:
        if self._decode_row:
            with suppress(msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError, NestedValue):
                if max(map(len, messages)) <= MAX_RECORD_BYTES:
                    return self._read_table(list(map(self._decode_row, messages)))
        records = decode_all(messages)
        self._learn_keys([record for record in records[:: len(records) // _SAMPLE + 1] if type(record) is dict])
        return self._records.read(records)

    def _read_table(self, rows: list[Any]) -> Batch:
        values: list[Any] = functools.reduce(operator.iadd, map(msgspec.structs.astuple, rows), [])
        width, others, zeros = len(self._keys), {}, [0.0] * len(rows)
        for position, (key, only_numbers) in enumerate(self._keys.items()):
            if not only_numbers:
                others[key], values[position::width] = values[position::width], zeros
        numbers = packed(values)
        if may_be_rounded(numbers):
            raise OverflowError  # The other reader keeps every digit of a whole number.
        # Packed in the order in which they lie in memory, which matters where rows are wide.
        columns: dict[Any, Any] = dict(zip(self._keys, numbers.reshape(-1, width).T, strict=True)) | others
        return self._columns.read_columns(len(rows), columns, columns.get(self._spec.target))

    def _learn_keys(self, records: list[dict[str, Any]]) -> None:
        keys = dict(self._keys)
        for record in records:
            for key, value in record.items():
                is_number = type(value) in (float, int) and not abs(value) >= LARGEST_EXACT
                keys[key] = is_number and (keys[key] if key in keys else self._spec.is_feature(key))
        if keys == self._keys:
            return
        self._keys, self._decode_row = {}, None
        dense = len(keys) * len(records) <= _MAX_SPARSENESS * sum(map(len, records))
        if dense and not self._spec.nested_names and max(map(len, keys)) <= MAX_NAME_LENGTH:
            with suppress(ValueError):  # msgspec refuses a few characters in a key.
                self._decode_row = msgspec.json.Decoder(struct_with_keys(keys)).decode
                self._keys = keys


def struct_with_keys(only_numbers: Mapping[str, bool]) -> type[msgspec.Struct]:
    """A struct that is a JSON object with just these keys. ValueError if one holds a quote or the like."""
    names = {f"field{position}": key for position, key in enumerate(only_numbers)}
    fields = [(name, float, math.nan) if only_numbers[key] else (name, Any, None) for name, key in names.items()]
    return msgspec.defstruct("Row", fields, rename=names, forbid_unknown_fields=True, gc=False)
