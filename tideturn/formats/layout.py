"""Finding the table in the first lines of a CSV file, as spreadsheets really save it."""

import csv
import io
import re
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

from tideturn.errors import TideturnError, quoted
from tideturn.pipeline.input.spellings import PLACEHOLDERS, plain_text, readings

_DELIMITERS = [",", ";", "\t", "|"]
_SAMPLE_LINES = 60
_SNIFFED_CHARACTERS = 8000
SAVED_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?")  # What pandas calls a column with no heading that it has read.
_NAME_OF_A_DATE = re.compile(r"date|time|day|(^|_)(at|on|ts)$", re.IGNORECASE)
_SERIAL_DATES = (25_569, 55_153)  # From 1970 to 2050.

Row = list[str]


@dataclass(frozen=True)
class Layout:
    delimiter: str
    n_skipped: int  # Lines before the first row.
    names: list[str]  # Empty for a column with no heading.
    decimal: str | None  # None while nothing has shown it.
    nominal: frozenset[str] = frozenset()  # The columns that the file declares to hold names.
    date_patterns: dict[str, str] = field(default_factory=dict)  # Those that it declares, for `strptime`.


def find_layout(
    sample: bytes, target: str | None, decimal: str | None, delimiter: str | None, note: Callable[[str], None]
) -> Layout:
    """The header is the first line that names the target, or else the first that is as full as most."""
    lines = io.StringIO(sample.decode("utf-8-sig", errors="replace"), newline="").readlines()
    lines = lines[:-1][:_SAMPLE_LINES] if len(lines) > _SAMPLE_LINES else lines
    delimiter = delimiter or _delimiter(lines)
    rows, ends = _rows(lines, delimiter)
    filled = [sum(map(bool, cells)) for cells in rows]
    full = [i for i, n_cells in enumerate(filled) if n_cells >= statistics.median_low(filled)]
    named = [i for i in range(full[0] + 1) if target and target.lower() in map(str.lower, rows[i])]
    header = named[-1] if named else full[0]
    names, n_skipped, data = rows[header], ends[header], rows[header + 1 :]
    if not named and _is_a_row(names, data):
        note(f"line {n_skipped} is a row and not a header, so the columns are named by position, from 0")
        first = next(i for i in range(header + 1) if all(len(row) == len(names) for row in rows[i : header + 1]))
        names, n_skipped, data = list(map(str, range(len(names)))), [0, *ends][first], rows[first:]
    elif data and _holds_units(data[0], data[1:]):
        n_skipped, data = ends[header + 1], data[1:]
        note(f"line {n_skipped} holds units and no values, so it is passed over")
    names = _fitted([name * (not SAVED_INDEX.fullmatch(name)) for name in names], data, ends[header])
    for name, cells in zip(names, zip(*data, strict=False), strict=False):
        if _NAME_OF_A_DATE.search(name) and all(map(_is_serial_date, cells)):
            note(f"{quoted(name)} looks like a spreadsheet's serial dates; as a feature, it is read as numbers")
    return Layout(delimiter, n_skipped, names, decimal or _decimal_mark(data, delimiter))


def _delimiter(lines: list[str]) -> str:
    body = "".join(line for line in lines[len(lines) // 3 :] if line.strip())
    body = body[: body.find("\n", _SNIFFED_CHARACTERS) + 1 or None]
    candidates = [delimiter for delimiter in _DELIMITERS if delimiter in body]
    if len(candidates) > 1:
        import clevercsv  # It takes a fifth of a second to import.

        dialect = clevercsv.Detector().detect(body, delimiters=candidates, method="consistency")
        candidates = [dialect.delimiter] if dialect and dialect.delimiter else []
    return candidates[0] if candidates else ","


def _rows(lines: list[str], delimiter: str) -> tuple[list[Row], list[int]]:
    """The rows that are not empty, and the number of each one's last line."""
    reader = csv.reader(lines, delimiter=delimiter)
    try:
        rows = [([cell.strip() for cell in row], reader.line_num) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise TideturnError(f"line {reader.line_num} is not CSV: {error}") from None
    if not rows:
        raise TideturnError("the file is empty")
    return [cells for cells, _ in rows], [end for _, end in rows]


def _is_number(cell: str) -> bool:
    return bool(readings(plain_text(cell)))


def _is_serial_date(cell: str) -> bool:
    return any(_SERIAL_DATES[0] <= number <= _SERIAL_DATES[1] for number in readings(cell).values())


def _columns(data: list[Row], width: int) -> list[list[str]]:
    """The values that are there, by column."""
    return [[row[i] for row in data if row[i:] and row[i].lower() not in PLACEHOLDERS] for i in range(width)]


def _is_a_row(header: Row, data: list[Row]) -> bool:
    """Whether the line has numbers just where the rows do. Rising ones, such as years or positions, are headings."""
    columns = _columns([row for row in data if row != header], len(header))
    pairs = [(cell, column) for cell, column in zip(header, columns, strict=True) if cell and column]
    numbers = [cell for cell, column in pairs if all(map(_is_number, column))]
    if not numbers:
        return len(pairs) > 1 and all(cell in column for cell, column in pairs)
    is_counting = all(map(str.isdecimal, numbers)) and all(int(b) - int(a) == 1 for a, b in pairwise(numbers))
    return all(map(_is_number, numbers)) and not (is_counting and len(numbers) > 1)


def _holds_units(row: Row, data: list[Row]) -> bool:
    """Whether the line has no digit of a value, none of the rows' names, and something above a column of numbers."""
    pairs = list(zip(row, _columns(data, len(row)), strict=True))
    if any(cell[:1].isdigit() or _is_number(cell) or cell in column for cell, column in pairs):
        return False
    return any(cell and len(column) > 2 and all(map(_is_number, column)) for cell, column in pairs)


def _fitted(names: Row, data: list[Row], line: int) -> Row:
    """A name for each cell of a usual row. Either the header or the rows may end in spare delimiters."""
    if repeated := [name for name, n in Counter(filter(None, names)).items() if n > 1]:
        raise TideturnError(f"two columns are named {quoted(repeated[0])}")
    named_width = max((i + 1 for i, name in enumerate(names) if name), default=0)
    width = max(statistics.mode(map(len, data)) if data else 0, named_width)
    if any(any(cells[len(names) :]) for cells in data if len(cells) == width):
        raise TideturnError(f"the header on line {line} has {len(names)} columns, but most rows have {width}")
    return (names + [""] * width)[:width]


def _decimal_mark(data: list[Row], delimiter: str) -> str | None:
    found = [(cell, readings(plain_text(cell))) for cells in data for cell in cells]
    point, comma = (any(each.keys() == {mark} for _, each in found) for mark in ".,")
    doubtful = [cell for cell, each in found if len(set(each.values())) > 1]
    # "1.234" is a thousand only in a file whose other numbers, and whose delimiter, leave no doubt.
    if point or (delimiter == "," and any("." in cell for cell in doubtful)):
        return None if comma else "."
    return "," if comma or (delimiter == ";" and any("," in cell for cell in doubtful)) else None
