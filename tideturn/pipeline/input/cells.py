"""One float64 for any value: a number is itself, missing is NaN, and text is a NaN that holds its hash.

With that, a batch of mixed values is a single array, and one kernel can type it in row order.
"""

import datetime
import enum
import math
import numbers
import re
import struct
import uuid
from collections.abc import Callable, Collection
from decimal import Decimal
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tideturn.errors import BadRecordError, quoted
from tideturn.pipeline.input.spellings import ALSO_NAMES, PLACEHOLDERS, is_in_doubt, plain_text, spelled_number

# The top 16 bits of a quiet NaN that no arithmetic produces; the other 48 are the hash.
TEXT_TAG = 0x7FFD
MARKER_TAG = 0x7FFE  # Text that is missing, except in a class label or a categorical field.
TAG_SHIFT = 48
# The end of the hash of text that would be a number, if only its decimal mark were known.
DOUBT_MASK, DOUBT_BITS = (1 << 26) - 1, 0x2D0B7ED
NESTED_TYPES = (dict, list, tuple, np.ndarray)
LARGEST_EXACT = 2**53  # Up to here, every whole number has a float of its own.

_HASHED_BITS = (1 << 20) - 1
_WHOLE_NUMBER = re.compile(r"[+-]?\d{16,300}")
_NOTHING_TYPES = ("NoneType", "NAType", "NaTType", "MaskedConstant")  # By name, so that pandas need not be imported.
_MAX_REMEMBERED = 50_000
_MAX_REMEMBERED_LENGTH = 100


def bits_of(cell: float) -> int:
    bits: int = struct.unpack("q", struct.pack("d", cell))[0]
    return bits


def _from_bits(bits: int) -> float:
    cell: float = struct.unpack("d", struct.pack("q", bits))[0]
    return cell


def tagged(tag: int, text: str) -> float:
    digest = xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
    return _from_bits(tag << TAG_SHIFT | digest >> (64 - TAG_SHIFT))


# A boolean makes a new field categorical, as text does. Otherwise it is the same value as 1 or 0.
TRUE_BITS, FALSE_BITS = bits_of(tagged(TEXT_TAG, "true")), bits_of(tagged(TEXT_TAG, "false"))


def is_nothing(value: object) -> bool:
    return type(value).__name__ in _NOTHING_TYPES


def is_text(cell: float) -> bool:
    return bits_of(cell) >> TAG_SHIFT == TEXT_TAG


def is_missing(cell: float) -> bool:
    """As a class label."""
    return cell != cell and bits_of(cell) >> TAG_SHIFT not in (TEXT_TAG, MARKER_TAG)


def whole_number_cell(number: int) -> float:
    """A number too long for a float gets its hash in the last 20 bits, so that two such ids stay two names.

    As a quantity it is then off by less than a billionth.
    """
    cell = float(number)
    if cell == number:
        return cell
    return _from_bits(bits_of(cell) & ~_HASHED_BITS | xxhash.xxh3_64_intdigest(b"%d" % number) & _HASHED_BITS)


def may_be_rounded(cells: NDArray[Any]) -> bool:
    """Whether an array that was converted in bulk may hold a number that needed `whole_number_cell`."""
    return bool(cells.size) and bool(
        np.fmax.reduce(cells, axis=None) >= LARGEST_EXACT or np.fmin.reduce(cells, axis=None) <= -LARGEST_EXACT
    )


def packed(numbers: list[float]) -> NDArray[np.float64]:
    """`np.array(numbers)`, in half the time."""
    cells = np.empty(len(numbers))
    try:
        struct.pack_into(f"{len(numbers)}d", cells.data, 0, *numbers)
    except struct.error:
        raise OverflowError("an integer is too large to be a number") from None
    return cells


def as_json_value(value: Any) -> Any:
    """The text or number that stands for a value of a type that JSON lacks."""
    if isinstance(value, np.timedelta64):
        return float(value / np.timedelta64(1, "s"))
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, bytes | bytearray | memoryview):
        try:
            return str(value, "utf-8")
        except UnicodeDecodeError:
            return f"0x{value.hex()}"  # The prefix keeps it from spelling a number.
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == value.to_integral_value() else float(value)
    if isinstance(value, enum.Enum):
        return value.value
    return str(value)


class _TextCells(dict[str, float]):
    def __init__(self, missing_values: Collection[str], decimal: str | None) -> None:
        self._missing = {marker.lower() for marker in missing_values if marker not in ALSO_NAMES}
        self._decimal = decimal

    def __missing__(self, text: str) -> float:
        word = plain_text(text)
        lower = word.lower()
        if lower in self._missing:
            cell = math.nan
        elif lower in PLACEHOLDERS:
            cell = tagged(MARKER_TAG, word)
        elif (number := spelled_number(word, self._decimal)) is not None:
            is_long = abs(number) >= LARGEST_EXACT and _WHOLE_NUMBER.fullmatch(word)
            cell = whole_number_cell(int(word)) if is_long else number
        elif is_in_doubt(word):
            cell = _from_bits(bits_of(tagged(TEXT_TAG, word)) & ~DOUBT_MASK | DOUBT_BITS)
        else:
            cell = tagged(TEXT_TAG, lower if lower in ("true", "false") else word)
        if len(self) >= _MAX_REMEMBERED:
            self.clear()
        if len(text) <= _MAX_REMEMBERED_LENGTH:
            self[text] = cell
        return cell


class NestedValue(Exception):
    """An object or array stands where a single value was expected."""


def _nested(_: object) -> float:
    raise NestedValue


def _unsupported(value: object) -> float:
    raise BadRecordError("unsupported_value", f"{quoted(value)} is not a number, text or a boolean")


_CONVERTED_TYPES = (
    *(bytes, bytearray, memoryview, Decimal, enum.Enum, uuid.UUID),
    *(datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64),
)


class CellMakers(dict[type, Callable[[Any], float]]):
    """For each type of value, the function that makes its cell."""

    def __init__(self, missing_values: Collection[str], decimal: str | None = None) -> None:
        self._text_cell = _TextCells(missing_values, decimal).__getitem__

    def cell(self, value: Any) -> float:
        return self[type(value)](value)

    def label_cell(self, value: Any) -> float:
        """What cannot be a label is infinite, which no task learns. The rest of its row is still of use."""
        try:
            return self[type(value)](value)
        except (NestedValue, OverflowError, BadRecordError):
            return math.inf

    def cells(self, values: list[Any]) -> NDArray[np.float64]:
        kinds = set(map(type, values))
        if kinds <= {float, int}:
            cells = packed(values)
            if int not in kinds or not may_be_rounded(cells):
                return cells
        return packed(list(map(self[kinds.pop()] if len(kinds) == 1 else self.cell, values)))

    def __missing__(self, kind: type) -> Callable[[Any], float]:
        maker: Callable[[Any], float]
        if issubclass(kind, str):
            maker = self._text_cell
        elif kind.__name__ in _NOTHING_TYPES:
            maker = lambda _: math.nan  # noqa: E731
        elif issubclass(kind, bool | np.bool_):
            maker = lambda value: self._text_cell(str(value))  # noqa: E731
        elif issubclass(kind, _CONVERTED_TYPES) or kind.__name__ in ("Period", "Interval"):
            maker = lambda value: self.cell(as_json_value(value))  # noqa: E731
        elif issubclass(kind, int):
            maker = whole_number_cell
        elif issubclass(kind, numbers.Integral):
            maker = lambda value: whole_number_cell(int(value))  # noqa: E731
        elif issubclass(kind, numbers.Real):
            maker = float
        else:
            maker = _nested if issubclass(kind, NESTED_TYPES) else _unsupported
        self[kind] = maker
        return maker
