"""Streaming a file's rows, as batches for a pipeline or as messages for a topic."""

import codecs
import gzip
import io
import math
import re
import sys
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow as pa
from rich.progress import Progress

from tideturn.cli.console import err
from tideturn.errors import BadRecordError, TideturnError, unknown_name
from tideturn.pipeline.batch import Batch
from tideturn.pipeline.columns import ColumnReader, as_numbers, is_flat
from tideturn.pipeline.decoding import MAX_RECORD_BYTES, MessageReader
from tideturn.pipeline.records import RecordReader
from tideturn.pipeline.spec import Spec

_SAMPLE_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 20
_JSON_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*\{")
_ARFF = re.compile(rb"(\xef\xbb\xbf)?(\s*+%[^\r\n]*+)*+\s*+@relation", re.IGNORECASE)
_MAX_ARRAY_BYTES = 256 << 20  # Unlike the other formats, it is read whole.
_CELLS_PER_PARQUET_BATCH = 200_000
# Only text that loses nothing as a number becomes one: not "007", nor an id such as "12e45".
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]{0,300})(\.[0-9]+([eE][+-]?[0-9]{1,2})?|[eE][+-][0-9]{1,2})?")


def as_sent(text: str) -> Any:
    """A cell of a text file, as the JSON value that a producer would send for it."""
    text = text.strip()
    return msgspec.json.decode(text) if _JSON_SCALAR.fullmatch(text) else text


class RowFile:
    """CSV, TSV, ARFF, JSON Lines or Parquet, perhaps gzipped, told apart by content. "-" is standard input."""

    def __init__(self, path: Path, encoding: str | None = None, decimal: str | None = None) -> None:
        if decimal not in (None, ".", ","):
            raise TideturnError("--decimal takes . or ,")
        self._path, self._encoding, self._decimal = path, encoding, decimal
        self._is_text = False
        _keep_pandas_out()
        self.name = "standard input" if str(path) == "-" else path.name

    def batches(self, spec: Spec, known_fields: Collection[str] = ()) -> Iterator[Batch]:
        records, columns, messages = RecordReader(spec), ColumnReader(spec), MessageReader(spec)
        for chunk in self._chunks(spec):
            if isinstance(chunk, BadRecordError):
                yield records.read([chunk])
            elif isinstance(chunk, list):
                yield messages.read(chunk)
            elif all(map(is_flat, chunk.schema.types)):
                yield self._column_batch(_respelled(chunk, spec, known_fields), spec, columns)
            else:
                yield records.read(_python_values(chunk))

    def messages(self, spec: Spec | None = None) -> Iterator[list[bytes]]:
        """JSON for each row. A row that is not one stays bad, for the worker to set aside."""
        encode = msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode
        for chunk in self._chunks(spec or Spec()):
            if isinstance(chunk, BadRecordError):
                err.print(f"Passed on as a bad record: {chunk}")
                yield [encode(chunk.detail)]
            elif isinstance(chunk, list):
                yield chunk
            else:
                values = [self._values(column) for column in chunk.columns]
                yield [encode(dict(zip(chunk.schema.names, row, strict=True))) for row in zip(*values, strict=True)]

    def _values(self, column: Any) -> list[Any]:
        if self._is_text:
            coded = column.dictionary_encode()
            distinct = list(map(as_sent, coded.dictionary.to_pylist()))
            return list(map(distinct.__getitem__, coded.indices.to_numpy().tolist()))
        values = _python_values(column)
        if pa.types.is_floating(column.type):  # The encoder would write null, which means missing.
            return [str(value) if value in (math.inf, -math.inf) else value for value in values]
        return values

    def _column_batch(self, chunk: Any, spec: Spec, reader: ColumnReader) -> Batch:
        columns = dict(zip(chunk.schema.names, chunk.columns, strict=True))
        labels, ids = columns.get(spec.target), columns.get(spec.id)
        if self._is_text:
            columns = {
                name: _numbers_if_all(column)
                for name, column in columns.items()
                if spec.is_feature(name) or name in (spec.time, *spec.features)
            }
        batch = reader.read_columns(len(chunk), columns, labels)
        if self._is_text and labels is not None:
            batch.label_of = lambda row: as_sent(labels[row].as_py())
        batch.ids = None if ids is None else self._values(ids)
        return batch

    def _chunks(self, spec: Spec) -> Iterator[Any]:
        """Lists of JSON lines, Arrow batches, and errors that stand for one row each."""
        try:
            with ExitStack() as stack:
                yield from self._read(self._open(stack), spec)
        except (
            pa.ArrowException,
            gzip.BadGzipFile,
            zlib.error,
            EOFError,
            UnicodeError,
            msgspec.DecodeError,
            TideturnError,
        ) as error:
            undecodable = isinstance(error, UnicodeError) or "invalid UTF8" in str(error)
            hint = ". Name the file's encoding with --encoding, such as cp1252 or utf-16" if undecodable else ""
            raise TideturnError(f"cannot read {self._path}: {error}{hint}") from None

    def _open(self, stack: ExitStack) -> "io.BufferedReader[Any]":
        source: Any = sys.stdin.buffer if str(self._path) == "-" else stack.enter_context(self._path.open("rb"))
        if err.is_terminal and self._path.is_file():
            progress = stack.enter_context(Progress(console=err, transient=True))
            source = progress.wrap_file(source, self._path.stat().st_size, description="Reading")
        stream = io.BufferedReader(source, _SAMPLE_BYTES)
        if stream.peek().startswith(b"\x1f\x8b"):
            stream = io.BufferedReader(gzip.GzipFile(fileobj=stream), _SAMPLE_BYTES)
        if self._encoding:
            try:
                stream = io.BufferedReader(
                    pa.transcoding_input_stream(pa.PythonFile(stream, "r"), self._encoding, "utf-8"), _SAMPLE_BYTES
                )
            except LookupError:
                raise TideturnError(f"unknown encoding {self._encoding!r}") from None
        return stream

    def _read(self, stream: "io.BufferedReader[Any]", spec: Spec) -> Iterator[Any]:
        sample = stream.peek()
        if sample.startswith(b"PAR1"):
            import pyarrow.parquet

            file = pyarrow.parquet.ParquetFile(stream, buffer_size=_CHUNK_BYTES, pre_buffer=False)
            n_rows = max(1, _CELLS_PER_PARQUET_BATCH // file.metadata.num_columns)
            return map(_in_microseconds, file.iter_batches(n_rows, use_threads=False))
        if b"\0" in sample[:1000]:
            raise UnicodeError("it is not UTF-8 text or Parquet")
        first_lines = sample.removeprefix(codecs.BOM_UTF8).lstrip().splitlines()[:3]
        if _JSON_ARRAY.match(sample):
            return _json_array(stream)
        if {".jsonl", ".ndjson", ".json"} & set(self._path.suffixes) or any(x.startswith(b"{") for x in first_lines):
            return _json_lines(stream)
        from tideturn.cli.delimited import find_layout, read_delimited

        self._is_text = True
        if _ARFF.match(sample):
            from tideturn.cli.arff import TightLines, find_arff_layout

            layout = find_arff_layout(sample, spec)
            stream = pa.TransformInputStream(pa.PythonFile(stream, "r"), TightLines())
        else:
            layout = find_layout(sample, spec.target, self._decimal)
        return read_delimited(stream, layout, lambda name: name == spec.target or spec.is_feature(name))


class _NoPandas:
    def find_spec(self, name: str, *_: Any) -> None:
        if name == "pandas":
            raise ImportError(name)


def _keep_pandas_out() -> None:
    """pyarrow tries once to import pandas, which takes longer than all else that a small file needs."""
    finder: Any = _NoPandas()
    sys.meta_path.insert(0, finder)
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)


def _in_microseconds(batch: Any) -> Any:
    """Python's times hold no more."""
    kinds = [pa.timestamp("us", k.tz) if pa.types.is_timestamp(k) and k.unit == "ns" else k for k in batch.schema.types]
    return batch.cast(pa.schema(zip(batch.schema.names, kinds, strict=True)), safe=False)


def _json_array(stream: IO[bytes]) -> Iterator[Any]:
    content = stream.read(_MAX_ARRAY_BYTES + 4).removeprefix(codecs.BOM_UTF8)
    if len(content) > _MAX_ARRAY_BYTES:
        raise TideturnError(f"a JSON array of over {_MAX_ARRAY_BYTES >> 20} MiB is too large; save it as JSON Lines")
    rows = msgspec.json.decode(content, type=list[msgspec.Raw])
    return (list(map(bytes, rows[first : first + 2000])) for first in range(0, len(rows), 2000))


def _json_lines(stream: IO[bytes]) -> Iterator[Any]:
    lines, size = [], 0
    while line := stream.readline(MAX_RECORD_BYTES + 2):
        size += len(line)
        if len(line) > MAX_RECORD_BYTES:
            rest = line
            while rest and not rest.endswith(b"\n"):
                rest = stream.readline(_CHUNK_BYTES)
        if line := line.strip():
            lines.append(line)
        if size >= _CHUNK_BYTES // 2:
            yield lines
            lines, size = [], 0
    yield lines


def _python_values(part: Any) -> list[Any]:
    try:
        return list(part.to_pylist())
    except (OverflowError, ValueError) as error:
        raise TideturnError(f"the file holds a date or time that Python cannot ({error})") from None


def _numbers_if_all(column: Any) -> Any:
    with suppress(pa.ArrowInvalid):
        return as_numbers(column)
    return column


def _respelled(chunk: Any, spec: Spec, known_fields: Collection[str]) -> Any:
    """Headings take the letter case of the fields that the options and the model already name."""
    roles = (
        {role for role in (spec.target, spec.id, spec.time) if role}
        | spec.ignore
        | spec.numeric
        | spec.categorical
        | spec.features.keys()
    )
    names = chunk.schema.names
    spellings = {name.lower(): name for name in (*known_fields, *roles) if name not in names}
    wanted = {*known_fields, *roles}
    names = [name if name in wanted else spellings.pop(name.lower(), name) for name in names]
    for role in sorted(roles - set(names) - set(known_fields)):
        if not any(name.startswith(f"{role}.") for name in names):
            raise unknown_name("column", role, names)
    return chunk.rename_columns(names)
