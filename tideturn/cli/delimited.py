"""CSV and its relatives, as spreadsheets really save them."""

import csv
import io
import re
import statistics
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tideturn.errors import BadRecordError, TideturnError, quoted

_DELIMITERS = [",", ";", "\t", "|"]
_SAMPLE_LINES = 60
_SNIFFED_CHARACTERS = 8000
_BLOCK_BYTES = 1 << 20  # Also the longest row.

_GROUP_MARK = "[. \u00a0\u202f]"  # Beside a decimal comma.
_GROUP = _GROUP_MARK + r"\d{3}"
# Numbers with separators, by decimal mark. "1,234" fits both; "1.234" is left to mean what it says.
_GROUPED = {
    ".": r"^\s*[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?\s*$",
    ",": r"^\s*[+-]?([1-9]\d{0,2}(" + _GROUP + r")+|\d+),\d+([eE][+-]?\d+)?\s*$",
}
_GROUPED_WHOLE = r"^\s*[+-]?[1-9]\d{0,2}(" + _GROUP + r")+\s*$"


@dataclass(frozen=True)
class Layout:
    delimiter: str
    n_skipped: int  # Lines up to the end of the header.
    names: list[str]  # Empty for a column with no heading.
    decimal: str | None  # None while nothing has shown it.
    quote: str = '"'
    is_arff: bool = False  # If so, there are comments and backslash escapes.


def find_layout(sample: bytes, target: str | None, decimal: str | None) -> Layout:
    """The header is the first line that names the target, or else the first that is as full as most."""
    lines = io.StringIO(sample.decode("utf-8-sig", errors="replace"), newline="").readlines()
    lines = lines[:-1][:_SAMPLE_LINES] if len(lines) > _SAMPLE_LINES else lines
    body = "".join(line for line in lines[len(lines) // 3 :] if line.strip())
    body = body[: body.find("\n", _SNIFFED_CHARACTERS) + 1 or None]
    delimiter = _delimiter(body)
    reader = csv.reader(lines, delimiter=delimiter)
    try:
        rows = [([cell.strip() for cell in row], reader.line_num) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise TideturnError(f"line {reader.line_num} is not CSV: {error}") from None
    if not rows:
        raise TideturnError("the file is empty")
    filled = [sum(map(bool, cells)) for cells, _ in rows]
    full = [i for i, n_cells in enumerate(filled) if n_cells >= statistics.median_low(filled)]
    named = [i for i in range(full[0] + 1) if target and target.lower() in map(str.lower, rows[i][0])]
    header = named[-1] if named else full[0]
    (names, n_skipped), data = rows[header], [cells for cells, _ in rows[header + 1 :]]
    if repeated := [name for name, n in Counter(filter(None, names)).items() if n > 1]:
        raise TideturnError(f"two columns are named {quoted(repeated[0])}")
    # Either the header or the rows may end in spare delimiters.
    named_width = max(i for i, name in enumerate(names) if name) + 1
    width = max(statistics.mode(map(len, data)) if data else 0, named_width)
    if any(any(cells[len(names) :]) for cells in data if len(cells) == width):
        raise TideturnError(f"the header on line {n_skipped} has {len(names)} columns, but most rows have {width}")
    decimal = decimal or _decimal_mark([cell for cells in data for cell in cells], delimiter)
    return Layout(delimiter, n_skipped, (names + [""] * width)[:width], decimal)


def _delimiter(body: str) -> str:
    candidates = [delimiter for delimiter in _DELIMITERS if delimiter in body]
    if len(candidates) > 1:
        import clevercsv  # It takes a fifth of a second to import.

        dialect = clevercsv.Detector().detect(body, delimiters=candidates, method="consistency")
        candidates = [dialect.delimiter] if dialect and dialect.delimiter else []
    return candidates[0] if candidates else ","


def _decimal_mark(cells: list[str], delimiter: str) -> str | None:
    point, comma = ({cell for cell in cells if re.match(_GROUPED[mark], cell)} for mark in ".,")
    dotted = {cell for cell in cells if re.fullmatch(r"[+-]?\d*\.\d+", cell)}
    # "1.234" is a thousand only in a file whose other numbers, and whose delimiter, leave no doubt.
    if point - comma or any(delimiter == "," or not re.match(_GROUPED_WHOLE, cell) for cell in dotted):
        return None if comma - point else "."
    return "," if comma - point or (comma and delimiter == ";") else None


def read_delimited(stream: IO[bytes], layout: Layout, is_used: Callable[[str], bool]) -> Iterator[Any]:
    """Arrow batches of text, and a BadRecordError for each row with the wrong number of cells."""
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
            delimiter=layout.delimiter,
            quote_char=layout.quote,
            escape_char=layout.is_arff and "\\",
            newlines_in_values=not layout.is_arff,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string())),
    )
    line = layout.n_skipped + 1
    for batch in chain(batches, [None]):
        while ragged and ragged[0].number - line <= (len(batch) if batch else 0):
            row = ragged.popleft()
            if batch:
                yield _tidied(batch[: row.number - line], layout, is_used)
                batch = batch[row.number - line :]
            line = row.number + 1
            if row.text.strip(f' \t"\x1a{layout.delimiter}') and not (layout.is_arff and row.text.lstrip()[:1] == "%"):
                detail = f"line {row.number} has {row.actual_columns} cells, not {row.expected_columns}"
                yield BadRecordError("ragged_row", detail)
        if batch:
            yield _tidied(batch, layout, is_used)
            line += len(batch)


def _tidied(batch: Any, layout: Layout, is_used: Callable[[str], bool]) -> Any:
    """Without empty rows, repeats of the header and unnamed columns, and with numbers spelled plainly."""
    columns = {name: column for name, column in zip(layout.names, batch.columns, strict=True) if name}
    if layout.is_arff:
        columns = _without_comments(columns)
    blank = header = True
    for name, column in columns.items():
        cells = pc.utf8_trim_whitespace(column)
        blank, header = pc.and_(blank, pc.equal(cells, "")), pc.and_(header, pc.equal(cells, name))
        if not pc.any(junk := pc.or_(blank, header)).as_py():
            break
    else:
        columns = {name: column.filter(pc.invert(junk)) for name, column in columns.items()}
    return pa.record_batch({n: _plain_numbers(n, c, layout.decimal) if is_used(n) else c for n, c in columns.items()})


def _without_comments(columns: dict[str, Any]) -> dict[str, Any]:
    if pc.any(comment := pc.starts_with(pc.ascii_ltrim_whitespace(next(iter(columns.values()))), "%")).as_py():
        return {name: column.filter(pc.invert(comment)) for name, column in columns.items()}
    return columns


def _plain_numbers(name: str, column: Any, decimal: str | None) -> Any:
    text = column.buffers()[2]
    if decimal != "," and (text is None or b"," not in text.to_pybytes()):
        return column
    point, comma = (pc.match_substring_regex(column, _GROUPED[mark]) for mark in ".,")
    if decimal == ",":
        comma = pc.or_(comma, pc.match_substring_regex(column, _GROUPED_WHOLE))
    elif decimal == ".":
        comma = pc.and_(comma, False)
    elif pc.any(both := pc.and_(point, comma)).as_py():
        raise TideturnError(
            f"in column {quoted(name)}, {column.filter(both)[0].as_py()} could be a whole number or a fraction: "
            "give the decimal mark with --decimal . or --decimal ,"
        )
    with_point = pc.replace_substring(pc.replace_substring_regex(column, _GROUP_MARK, ""), ",", ".")
    return pc.if_else(comma, with_point, pc.if_else(point, pc.replace_substring(column, ",", ""), column))
