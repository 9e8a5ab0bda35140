"""Parquet and Arrow files, and folders of Parquet parts."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from tideturn.formats.layout import SAVED_INDEX

PARQUET, ARROW_FILE, ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"

_BUFFER_BYTES = 1 << 20
_CELLS_PER_BATCH = 200_000


def read_parquet(stream: IO[bytes]) -> Iterator[Any]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    yield from file.iter_batches(_rows_per_batch(file.metadata.num_columns), use_threads=False)


def read_parquet_parts(folder: Path, parts: list[Path]) -> Iterator[Any]:
    """A folder named like `region=north` gives its parts that column. A part may lack columns that others have."""
    import pyarrow.dataset

    dataset = pyarrow.dataset.dataset(list(map(str, parts)), partitioning="hive", partition_base_dir=str(folder))
    schemas = [dataset.schema, *(fragment.physical_schema for fragment in dataset.get_fragments())]
    dataset = dataset.replace_schema(pa.unify_schemas(schemas, promote_options="permissive"))
    n_rows = _rows_per_batch(len(dataset.schema))
    yield from dataset.to_batches(batch_size=n_rows, batch_readahead=1, fragment_readahead=1)


def read_arrow(stream: IO[bytes], is_file: bool) -> Iterator[Any]:
    reader = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        batch.validate(full=True)
        n_rows = _rows_per_batch(batch.num_columns)
        yield from (batch.slice(first, n_rows) for first in range(0, len(batch), n_rows))


def with_tidy_names(batch: Any, wanted: Collection[str]) -> Any:
    """A table that was converted from CSV gets the headings that the CSV would: trimmed, and with no saved index.

    A column that the options or the model already name is left as it is.
    """
    if indexes := [name for name in batch.schema.names if SAVED_INDEX.fullmatch(name) and name not in wanted]:
        batch = batch.drop_columns(indexes)
    names = [name if name in wanted else name.strip() for name in batch.schema.names]
    return renamed(batch, names) if len(set(names)) == len(names) else batch


def renamed(batch: Any, names: list[str]) -> Any:
    """The types that the schema's metadata declares are kept."""
    if names == batch.schema.names:
        return batch
    fields = [field.with_name(name) for field, name in zip(batch.schema, names, strict=True)]
    return pa.record_batch(batch.columns, pa.schema(fields, batch.schema.metadata))


def _rows_per_batch(n_columns: int) -> int:
    return max(1, _CELLS_PER_BATCH // max(1, n_columns))
