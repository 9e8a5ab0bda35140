"""Streaming a file's rows, as batches for a pipeline or as messages for a topic."""

import codecs
import functools
import io
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow as pa

from tideturn.errors import BadRecordError, TideturnError
from tideturn.formats import columnar
from tideturn.formats.arff import ARFF, open_arff
from tideturn.formats.containers import DAMAGE, SAMPLE_BYTES, Stream, parts_of, seekable, unwrapped
from tideturn.formats.json_files import INDENTED_JSON, JSON_ARRAY, read_json_array, read_json_lines
from tideturn.formats.layout import find_layout
from tideturn.pipeline.input.arrow import columns_of, declared_categories, json_messages, json_values, without_index
from tideturn.pipeline.input.batch import Batch
from tideturn.pipeline.input.columns import ColumnReader, as_numbers
from tideturn.pipeline.input.decoding import MessageReader, decode_all
from tideturn.pipeline.input.records import RecordReader, field_of
from tideturn.pipeline.input.times import FormatSurvey
from tideturn.pipeline.spec import Spec

_MAX_SURVEYED_CHUNKS = 256  # Each is about a megabyte, and is kept in memory until the survey ends.
# Only text that loses nothing as a number becomes one: not "007", nor an id such as "12e45".
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]{0,300})(\.[0-9]+([eE][+-]?[0-9]{1,2})?|[eE][+-][0-9]{1,2})?")

Opener = Callable[[Path], AbstractContextManager[IO[bytes]]]


def as_sent(text: str) -> Any:
    """A cell of a text file, as the JSON value that a producer would send for it."""
    text = text.strip()
    return msgspec.json.decode(text) if _JSON_SCALAR.fullmatch(text) else text


class RowFile:
    """A table in any of the formats and containers, which are told apart by content. "-" is standard input.

    `on_note` is told once of each thing that was passed over or assumed. `opener` may show progress.
    """

    def __init__(
        self,
        path: Path,
        encoding: str | None = None,
        decimal: str | None = None,
        on_note: Callable[[str], None] = lambda _: None,
        opener: Opener = lambda path: path.open("rb"),
    ) -> None:
        if decimal not in (None, ".", ","):
            raise TideturnError("--decimal takes . or ,")
        self._path, self._encoding, self._decimal, self._opener = path, encoding, decimal, opener
        self._on_note, self._notes = on_note, set[str]()
        self._is_text = False
        self._surveyed: Iterator[Any] | None = None
        self.name = "standard input" if str(path) == "-" else path.name

    def survey(self, spec: Spec, known_fields: Collection[str] = ()) -> str | None:
        """The `time_format` that the file's own rows show, if the spec has none."""
        chunks, seen, times = self._chunks(spec, known_fields), [], FormatSurvey()
        for chunk in islice(chunks, _MAX_SURVEYED_CHUNKS):
            seen.append(chunk)
            if not spec.time or spec.time_format or times.add(self._column(chunk, spec.time)):
                break
        self._surveyed = chain(seen, chunks)
        return times.conclude()

    def batches(self, spec: Spec, known_fields: Collection[str] = ()) -> Iterator[Batch]:
        records, columns, messages = RecordReader(spec), ColumnReader(spec), MessageReader(spec)
        cells_of_text = ColumnReader(msgspec.structs.replace(spec, decimal="."))
        for chunk in self._surveyed or self._chunks(spec, known_fields):
            if isinstance(chunk, BadRecordError):
                yield records.read([chunk])
            elif isinstance(chunk, list):
                yield messages.read(chunk)
            else:
                with self._naming():
                    batch = _text_batch(chunk, spec, cells_of_text) if self._is_text else columns.read_arrow(chunk)
                yield batch

    def messages(self) -> Iterator[list[bytes]]:
        """JSON for each row. A row that is not one stays bad, for the worker to set aside."""
        for chunk in self._chunks(None, ()):
            if isinstance(chunk, BadRecordError):
                self._on_note(f"passed on as a bad record: {chunk}")
                yield [msgspec.json.encode(chunk.detail)]
            elif isinstance(chunk, list):
                yield chunk
            else:
                with self._naming():
                    values = list(map(_sent_values if self._is_text else json_values, chunk.columns))
                self._point_out_numbered_names(chunk.schema, values)
                yield json_messages(chunk.schema.names, values)

    def _point_out_numbered_names(self, schema: Any, values: list[list[Any]]) -> None:
        for name in sorted(declared_categories(schema)):
            if {int, float} & set(map(type, values[schema.names.index(name)])):
                self._note(
                    f"{name!r} holds names that JSON shows as numbers; as a feature, list it under `categorical`"
                )

    def _column(self, chunk: Any, name: str) -> list[Any]:
        if isinstance(chunk, list):
            return [field_of(record, name) for record in decode_all(chunk) if type(record) is dict]
        if isinstance(chunk, BadRecordError):
            return []
        with self._naming():
            tops = [top for top in chunk.schema.names if name == top or name.startswith(f"{top}.")]
            return [field_of({top: value}, name) for top in tops for value in json_values(chunk[top])]

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._on_note(text)

    @contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except (*DAMAGE, pa.ArrowException, ValueError, OverflowError, msgspec.DecodeError, TideturnError) as error:
            undecodable = isinstance(error, UnicodeError) or "invalid UTF8" in str(error)
            hint = ". Name the file's encoding with --encoding, such as cp1252 or utf-16" if undecodable else ""
            raise TideturnError(
                f"cannot read {self._path}: {getattr(error, 'strerror', None) or error}{hint}"
            ) from None

    def _chunks(self, spec: Spec | None, known_fields: Collection[str]) -> Iterator[Any]:
        """Lists of JSON lines, Arrow batches, and errors that stand for one row each."""
        wanted = None if spec is None else {*spec.named_fields, *known_fields}
        for chunk in self._raw_chunks(spec or Spec()):
            if isinstance(chunk, pa.RecordBatch):
                chunk = columnar.with_tidy_names(chunk, wanted or ())
                chunk = without_index(_respelled(chunk, spec, known_fields) if spec else chunk, wanted)
            yield chunk

    def _raw_chunks(self, spec: Spec) -> Iterator[Any]:
        with self._naming():
            parts = parts_of(self._path) if self._path.is_dir() else [self._path]
            if self._path.is_dir() and _starts_with(parts[0], columnar.PARQUET):
                yield from columnar.read_parquet_parts(self._path, parts)
                return
            for part in parts:
                with ExitStack() as stack:
                    source = sys.stdin.buffer if str(part) == "-" else stack.enter_context(self._opener(part))
                    yield from self._read(*unwrapped(source, stack), part, spec, stack)

    def _read(self, stream: Stream, is_workbook: bool, path: Path, spec: Spec, stack: ExitStack) -> Iterator[Any]:
        self._is_text, sample = False, stream.peek()
        if is_workbook:
            from tideturn.formats.workbooks import workbook_as_csv

            content = io.BytesIO(workbook_as_csv(stream, spec.target, self._note))
            return self._read_table(io.BufferedReader(content, SAMPLE_BYTES), spec, ",")
        if sample.startswith(columnar.PARQUET):
            return columnar.read_parquet(seekable(stream, stack))
        if sample.startswith(columnar.ARROW_FILE):
            return columnar.read_arrow(seekable(stream, stack), is_file=True)
        if sample.startswith(columnar.ARROW_STREAM):
            return columnar.read_arrow(stream, is_file=False)
        stream = self._in_utf8(stream)
        sample = stream.peek()
        if sample[:1000].count(b"\0") > len(sample[:1000]) // 20:
            raise UnicodeError("it is not UTF-8 text, nor a format that tideturn knows")
        first_lines = sample.removeprefix(codecs.BOM_UTF8).lstrip().splitlines()[:3]
        if JSON_ARRAY.match(sample):
            return read_json_array(stream)
        if INDENTED_JSON.match(sample):
            return read_json_lines(stream, is_indented=True)
        is_named_json = {".jsonl", ".ndjson", ".json"} & set(map(str.lower, path.suffixes))
        if is_named_json or (any(line.startswith(b"{") for line in first_lines) and not ARFF.match(sample)):
            return read_json_lines(stream)
        return self._read_table(stream, spec, None)

    def _read_table(self, stream: Stream, spec: Spec, delimiter: str | None) -> Iterator[Any]:
        from tideturn.formats.delimited import read_delimited

        self._is_text, sample = True, stream.peek()
        if ARFF.match(sample):
            rows, layout = open_arff(stream, self._note)
        else:
            rows, layout = (
                stream,
                find_layout(sample, spec.target, self._decimal or spec.decimal, delimiter, self._note),
            )
        target = (spec.target or "").lower()
        return read_delimited(rows, layout, lambda name: name.lower() == target or spec.is_feature(name), self._note)

    def _in_utf8(self, stream: Stream) -> Stream:
        if not self._encoding:
            return stream
        try:
            recoded = pa.transcoding_input_stream(pa.PythonFile(stream, "r"), self._encoding, "utf-8")
        except LookupError:
            raise TideturnError(f"unknown encoding {self._encoding!r}") from None
        return io.BufferedReader(recoded, SAMPLE_BYTES)


def _starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def _sent_values(column: Any) -> list[Any]:
    coded = column.dictionary_encode()
    distinct = list(map(as_sent, coded.dictionary.to_pylist()))
    return list(map(distinct.__getitem__, coded.indices.to_numpy().tolist()))


def _text_batch(chunk: Any, spec: Spec, reader: ColumnReader) -> Batch:
    columns = columns_of(chunk)
    labels, texts = columns.get(spec.target or ""), dict(columns)
    for name in filter(spec.is_feature, columns):
        with suppress(pa.ArrowInvalid):
            columns[name] = as_numbers(columns[name])
    batch = reader.read_columns(len(chunk), columns, labels)
    if labels is not None:
        batch.label_of = lambda row: as_sent(labels[row].as_py())
    batch.values_of = functools.cache(lambda name: _sent_values(texts[name]) if name in texts else [None] * len(chunk))
    batch.categorical = declared_categories(chunk.schema)
    return batch


def _respelled(chunk: Any, spec: Spec, known_fields: Collection[str]) -> Any:
    """Headings take the letter case of the fields that the options and the model already name."""
    names, wanted = chunk.schema.names, {*known_fields, *spec.named_fields}
    spellings = {name.lower(): name for name in (*known_fields, *spec.named_fields) if name not in names}
    names = [name if name in wanted else spellings.pop(name.lower(), name) for name in names]
    spec.check_columns(names, known_fields)
    return columnar.renamed(chunk, names)
