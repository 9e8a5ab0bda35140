"""The one conversion of Arrow's types, for files, bundles, `feed` and data frames.

Each value comes out as what a producer of JSON would send for it, so that all of them teach a model the same.
"""

import math
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa
from pyarrow import types

from tideturn.pipeline.input.cells import as_json_value

NOMINAL = {b"tideturn": b"nominal"}  # The metadata of a column of text that its file declares to be names.

_FIRST_SECOND, _LAST_SECOND = -62_135_510_400, 253_402_214_400  # A day inside the years 1 to 9999.
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6}
_NATIVE = (
    types.is_integer,
    types.is_float32,
    types.is_float64,
    types.is_boolean,
    types.is_string,
    types.is_large_string,
)
_encode = msgspec.json.Encoder().encode


def columns_of(table: Any) -> dict[str, Any]:
    """Each column as `ColumnReader` takes it: as it is if its type allows, and otherwise as a list."""
    return {
        name: column if _is_native(column.type) else json_values(column)
        for name, column in zip(table.schema.names, table.columns, strict=True)
    }


def json_values(column: Any) -> list[Any]:
    if types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if _is_native(column.type) and not types.is_floating(column.type):
        return list(column.to_pylist())
    if (kind := _in_microseconds(column.type)) != column.type:
        column = column.cast(kind, safe=False)
    if types.is_timestamp(kind) or types.is_date(kind):
        column = _without_endless_times(column)
    return list(map(_json_value, column.to_pylist(maps_as_pydicts="lossy")))


def json_messages(names: list[str], columns: list[list[Any]]) -> list[bytes]:
    """A JSON object for each row, from the columns' `json_values`."""
    return [_encode(dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]


def json_of_table(table: Any) -> list[bytes]:
    return json_messages(table.schema.names, list(map(json_values, table.columns)))


def declared_categories(schema: Any) -> set[str]:
    """The columns that are declared to hold names, though they may look like numbers."""
    # Parquet keeps only text as a dictionary, so pandas' own note must speak for its other categories.
    noted = _from_pandas(schema, "columns", lambda column: column["pandas_type"] == "categorical" and column["name"])
    return noted | {field.name for field in schema if types.is_dictionary(field.type) or field.metadata == NOMINAL}


def without_index(table: Any, wanted: Collection[str] | None) -> Any:
    """Without pandas' index, which numbers the rows and is not about them. None for `wanted` keeps any named index."""
    index = _from_pandas(table.schema, "index_columns", lambda entry: entry)
    unwanted = [
        name
        for name in table.schema.names
        if name.startswith("__index_level_") or (name in index and wanted is not None and name not in wanted)
    ]
    return table.drop_columns(unwanted) if unwanted else table


def _from_pandas(schema: Any, key: str, name_of: Any) -> set[str]:
    with suppress(LookupError, TypeError, ValueError, RecursionError):  # Any program may have written the metadata.
        return {name for name in map(name_of, schema.pandas_metadata[key]) if type(name) is str}
    return set()


def _is_native(kind: Any) -> bool:
    return any(test(kind.value_type if types.is_dictionary(kind) else kind) for test in _NATIVE)


def _in_microseconds(kind: Any) -> Any:
    """Python's times hold no finer unit, and pyarrow refuses to round unless pandas is installed."""
    if getattr(kind, "unit", None) == "ns":
        if types.is_timestamp(kind):
            return pa.timestamp("us", kind.tz)
        return pa.duration("us") if types.is_duration(kind) else pa.time64("us")
    if types.is_struct(kind):
        return pa.struct([field.with_type(_in_microseconds(field.type)) for field in kind])
    if types.is_map(kind):
        key, item = _in_microseconds(kind.key_type), _in_microseconds(kind.item_type)
        return kind if (key, item) == (kind.key_type, kind.item_type) else pa.map_(key, item)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        value = _in_microseconds(kind.value_type)
        return kind if value == kind.value_type else pa.large_list(value)
    return kind


def _without_endless_times(column: Any) -> Any:
    """Programs write the largest value of a type for "never", and Python cannot hold it."""
    import pyarrow.compute as pc

    if types.is_date32(column.type):
        ticks, per_second = column.cast(pa.int32()), 1 / 86_400
    else:
        ticks, per_second = column.cast(pa.int64()), _PER_SECOND[getattr(column.type, "unit", "ms")]
    low, high = int(_FIRST_SECOND * per_second), int(_LAST_SECOND * per_second)
    return pc.if_else(pc.and_(pc.greater(ticks, low), pc.less(ticks, high)), column, None)


def _json_value(value: Any) -> Any:
    if isinstance(value, float):
        return str(value) if math.isinf(value) else value  # JSON would have null for it, which means missing.
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(_json_value(key)): _json_value(inner) for key, inner in value.items()}
    return list(map(_json_value, value)) if isinstance(value, list | tuple) else as_json_value(value)
