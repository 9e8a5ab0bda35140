"""Many rows in one message: a JSON array of objects, or an Arrow IPC stream."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from tideturn.formats.arrow_sizes import expanded_bytes
from tideturn.pipeline.input.batch import Coded
from tideturn.pipeline.messages import encode_lines

MAX_BUNDLE_BYTES = 16 << 20
MAX_BUNDLE_ROWS = 10_000
_MAX_ANSWER_BYTES = 900_000  # Under Kafka's default limit on a message.
_MAX_EXPANDED_BYTES = 64 << 20

_ARROW_START = b"\xff\xff\xff\xff"
_ARRAY_OF_OBJECTS = re.compile(rb"\s*\[\s*\{")
_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


def json_rows(message: bytes | None) -> list[Any] | None:
    """The rows of an array, each as JSON. None if the message is not one, or is past the limits."""
    if not message or len(message) > MAX_BUNDLE_BYTES or not _ARRAY_OF_OBJECTS.match(message):
        return None
    try:
        rows: list[Any] = _split_array(message)
    except (ValueError, RecursionError, msgspec.DecodeError):
        try:  # It may hold NaN.
            rows = [json.dumps(value).encode() for value in json.loads(message)]
        except (ValueError, RecursionError):
            return None
    return rows if len(rows) <= MAX_BUNDLE_ROWS else None


def arrow_table(message: bytes | None, named_fields: Collection[str]) -> Any:
    """None if the message is not a sound Arrow stream within the limits."""
    if not message or len(message) > MAX_BUNDLE_BYTES or not message.startswith(_ARROW_START):
        return None
    import pyarrow as pa

    from tideturn.pipeline.input.arrow import columns_of, json_values, without_index

    try:
        if expanded_bytes(message) > _MAX_EXPANDED_BYTES:
            return None
        batches, n_rows, size = [], 0, 0
        for batch in pa.ipc.open_stream(message):
            batch.validate(full=True)
            batches.append(batch)
            # Each row may repeat the longest value of a dictionary.
            repeated = [column.dictionary for column in batch.columns if isinstance(column, pa.DictionaryArray)]
            longest = sum(max(map(len, map(str, json_values(values))), default=0) for values in repeated)
            n_rows, size = n_rows + len(batch), size + batch.get_total_buffer_size() + len(batch) * longest
            if n_rows > MAX_BUNDLE_ROWS or size > _MAX_EXPANDED_BYTES:
                return None
        table = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
        table = without_index(table, named_fields)
        columns_of(table)  # This fails on a value that Python cannot hold, deep inside a nested one.
    except (pa.ArrowException, OSError, ValueError, OverflowError):
        return None
    return table if n_rows and len(set(table.schema.names)) == table.num_columns > 0 else None


def read_bundle(message: bytes | None, named_fields: Collection[str]) -> Any:
    """A list of JSON rows, an Arrow record batch, or None if the message is neither."""
    return rows if (rows := json_rows(message)) is not None else arrow_table(message, named_fields)


def as_messages(bundle: Any) -> list[bytes]:
    """Either kind, as a JSON message for each row."""
    if isinstance(bundle, list):
        return list(map(bytes, bundle))
    from tideturn.pipeline.input.arrow import json_of_table

    return json_of_table(bundle)


def json_answers(messages: list[Any]) -> list[bytes]:
    return _in_parts(messages, lambda part: encode_lines([part])[:-1])


def _in_parts(rows: Any, encode: Callable[[Any], bytes]) -> list[bytes]:
    """One message or, if that would be too large, several."""
    if len(whole := encode(rows)) <= _MAX_ANSWER_BYTES or len(rows) == 1:
        return [whole]
    return _in_parts(rows[: len(rows) // 2], encode) + _in_parts(rows[len(rows) // 2 :], encode)


def arrow_answers(n_rows: int, runs: list[tuple[int, dict[str, Any]]], ids: Any) -> list[bytes]:
    """A table with a row for each of the bundle's, from runs of columns. A rejected row's cells are null."""
    import pyarrow as pa

    tables, done = [], 0
    for first, columns in [*runs, (n_rows, {})]:
        if first > done:
            tables.append(pa.table({"prediction": pa.nulls(first - done)}))
        if columns:
            tables.append(pa.Table.from_arrays(list(map(_arrow_column, columns.values())), list(columns)))
            done = first + tables[-1].num_rows
    if len(tables) > 1:
        if len({table["prediction"].type for table in tables} - {pa.null()}) > 1:  # Labels of several types.
            tables = [table.set_column(0, "prediction", table["prediction"].cast(pa.string())) for table in tables]
        tables = [pa.concat_tables(tables, promote_options="permissive").combine_chunks()]
    answer = tables[0]
    return _in_parts(answer if ids is None else answer.add_column(0, "id", ids), arrow_message)


def _arrow_column(column: Any) -> Any:
    import pyarrow as pa

    if isinstance(column, Coded):
        return pa.array(column.values).take(pa.array(column.codes, mask=column.codes < 0))
    return pa.array(column, from_pandas=True)


def arrow_message(answer: Any) -> bytes:
    import pyarrow as pa

    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, answer.schema) as writer:
        writer.write(answer)
    return bytes(sink.getvalue().to_pybytes())
