"""The rows of a CSV file, as Arrow batches of text."""

import datetime
import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tideturn.errors import BadRecordError, TideturnError, quoted
from tideturn.formats.layout import Layout
from tideturn.pipeline.input.arrow import NOMINAL
from tideturn.pipeline.input.spellings import is_in_doubt, plain_text, spelled_number

_BLOCK_BYTES = 1 << 20  # Also the longest row.
_TOTALS = [
    spelled + end
    for word in ("total", "totals", "grand total", "sum")
    for spelled in (word, word.upper(), word.title(), word.capitalize())
    for end in ("", ":")
]


def read_delimited(
    stream: IO[bytes], layout: Layout, is_used: Callable[[str], bool], note: Callable[[str], None]
) -> Iterator[Any]:
    """Arrow batches of text with a decimal point, and a BadRecordError for each row with too few or many cells."""
    fields = [(name, NOMINAL if name in layout.nominal else None) for name in layout.names if name]
    schema = pa.schema([pa.field(name, pa.string(), metadata=metadata) for name, metadata in fields])
    for part in _without_totals(_parts(stream, layout), note):
        if not isinstance(part, BadRecordError):
            dated = map(_with_iso_dates, part.columns, map(layout.date_patterns.get, schema.names))
            columns = zip(schema.names, dated, strict=True)
            plain = [_with_point(name, column, layout.decimal) if is_used(name) else column for name, column in columns]
            part = pa.record_batch(plain, schema)
        yield part


def _parts(stream: IO[bytes], layout: Layout) -> Iterator[Any]:
    ragged: deque[Any] = deque()

    def set_aside(row: Any) -> str:
        ragged.append(row)
        return "skip"

    positions = [str(position) for position in range(len(layout.names))]
    batches = pyarrow.csv.open_csv(
        stream,
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=_BLOCK_BYTES, skip_rows=layout.n_skipped, column_names=positions
        ),
        pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string())),
    )
    line = layout.n_skipped + 1
    for batch in chain(batches, [None]):
        while ragged and ragged[0].number - line <= (len(batch) if batch else 0):
            row = ragged.popleft()
            if batch:
                yield _tidied(batch[: row.number - line], layout)
                batch = batch[row.number - line :]
            line = row.number + 1
            if row.text.strip(f' \t"\x1a{layout.delimiter}'):
                detail = f"line {row.number} has {row.actual_columns} cells, not {row.expected_columns}"
                yield BadRecordError("ragged_row", detail)
        if batch:
            yield _tidied(batch, layout)
            line += len(batch)


def _tidied(batch: Any, layout: Layout) -> Any:
    """Without empty rows, repeats of the header and unnamed columns."""
    columns = {name: column for name, column in zip(layout.names, batch.columns, strict=True) if name}
    blank = header = True
    for name, column in columns.items():
        cells = pc.utf8_trim_whitespace(column)
        blank, header = pc.and_(blank, pc.equal(cells, "")), pc.and_(header, pc.equal(cells, name))
        if not pc.any(junk := pc.or_(blank, header)).as_py():
            return pa.record_batch(columns)
    return pa.record_batch(columns).filter(pc.invert(junk))


def _without_totals(parts: Iterator[Any], note: Callable[[str], None]) -> Iterator[Any]:
    """A last row that begins with "Total" is the sum of the others, unless that is a value which they have too."""
    words, n_seen, held = pa.array(_TOTALS), 0, None
    for part in parts:
        is_rows = not isinstance(part, BadRecordError)
        if is_rows and not len(part):
            continue
        if held is not None:
            yield held
            held = None
        if is_rows and n_seen < 2:
            is_total = pc.is_in(part.column(0), words)
            n_seen += is_total.true_count
            if n_seen == 1 and is_total[-1].as_py():
                part, held = part[:-1], part[-1:]
        yield part
    if held is not None:
        note(f"the last row begins with {quoted(held.column(0)[0].as_py())}, so it is passed over")


def _with_iso_dates(column: Any, pattern: str | None) -> Any:
    """A date such as 03/04/05 has one meaning only by its file's pattern, so it is respelled before it leaves."""
    if pattern is None:
        return column
    coded = column.dictionary_encode()
    dates = [_iso_date(cell, pattern) for cell in coded.dictionary.to_pylist()]
    return pa.array(dates, pa.string()).take(coded.indices)


def _iso_date(cell: str, pattern: str) -> str:
    try:
        return datetime.datetime.strptime(cell.strip(), pattern).isoformat()
    except (ValueError, re.error):
        return cell  # It is missing, or is judged like any other spelling of a time.


def _with_point(name: str, column: Any, decimal: str | None) -> Any:
    """The column with its numbers respelled, so that they mean the same away from their file."""
    text = b"" if (buffer := column.buffers()[2]) is None else buffer.to_pybytes()
    if b"," not in text and not (decimal == "," and b"." in text):
        return column
    coded = column.dictionary_encode()
    respelled = [_respelled(name, cell, decimal) for cell in coded.dictionary.to_pylist()]
    return pa.array(respelled, pa.string()).take(coded.indices)


def _respelled(name: str, cell: str, decimal: str | None) -> str:
    text = plain_text(cell)
    if (number := spelled_number(text, decimal)) is None:
        if is_in_doubt(text):
            raise TideturnError(
                f"in column {quoted(name)}, {text} could be a whole number or a fraction: "
                "give the decimal mark with --decimal . or --decimal ,"
            )
        return cell
    with suppress(ValueError):
        if not math.isfinite(number) or float(text) == number:
            return cell  # It may be a code such as 007, or a number with more digits than a float holds.
    return repr(number).removesuffix(".0")
