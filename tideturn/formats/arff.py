"""ARFF, as Weka, MOA and OpenML write it. Its rows are respelled as CSV, and then read as such."""

import io
import re
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from tideturn.errors import TideturnError, quoted
from tideturn.formats.layout import Layout

ARFF = re.compile(rb"(\xef\xbb\xbf)?(\s*+%[^\r\n]*+)*+\s*+@relation", re.IGNORECASE)

_QUOTED = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)
_TOKEN = re.compile(rf"{_QUOTED}|[,{{}}]|%.*|[^\s,{{}}]+")
_NOT_CSV = re.compile(r"""['"%{ \t]""")
_ESCAPES = {"n": " ", "r": " ", "t": "\t"}
_DATE_TOKEN = re.compile(r"'[^']*'|([A-Za-z])\1*|.")
# The letters of Java's SimpleDateFormat, in which ARFF declares how its dates are written.
_DIRECTIVES = {
    letters: directive
    for directive, spellings in {
        "%Y": "yyyy", "%y": "yy", "%m": "M MM", "%b": "MMM", "%B": "MMMM", "%d": "d dd", "%a": "E EEE", "%A": "EEEE",
        "%H": "H HH", "%I": "h hh", "%p": "a", "%M": "m mm", "%S": "s ss", "%f": "SSS", "%z": "Z X XX XXX",
    }.items()
    for letters in spellings.split()
}  # fmt: skip
_MAX_LINE = 16 << 20
_MAX_HEADER_LINES = 1_000_000
_BLOCK_CHARACTERS = 1 << 18


class _Attribute(NamedTuple):
    is_nominal: bool
    when_omitted: str  # Its value in a sparse row that leaves it out.
    date_pattern: str | None = None


def open_arff(stream: IO[bytes], note: Callable[[str], None]) -> tuple[IO[bytes], Layout]:
    """The file as CSV with the same line numbers."""
    text = io.TextIOWrapper(stream, "utf-8-sig")
    attributes, n_lines = _read_header(text)
    blocks = _csv_blocks(text, n_lines, list(attributes.values()), note)
    nominal = frozenset(name for name, attribute in attributes.items() if attribute.is_nominal)
    patterns = {name: attribute.date_pattern for name, attribute in attributes.items() if attribute.date_pattern}
    return io.BufferedReader(_BlockStream(blocks)), Layout(",", n_lines, list(attributes), ".", nominal, patterns)


def _read_header(text: IO[str]) -> tuple[dict[str, _Attribute], int]:
    attributes: dict[str, _Attribute] = {}
    for number in range(1, _MAX_HEADER_LINES):
        if not (line := text.readline(_MAX_LINE)):
            break
        if line.lstrip().lower().startswith("@data") and attributes:
            return attributes, number
        if found := _ATTRIBUTE.match(line.strip()):
            name, kind = _unquoted(found[1]), found[2].lower()
            if name in attributes:
                raise TideturnError(f"two attributes are named {quoted(name)}")
            if kind.startswith("relational"):
                raise TideturnError(f"the attribute {quoted(name)} is relational, and only flat ARFF is read")
            if kind.startswith("{"):
                attributes[name] = _Attribute(True, "".join(map(_unquoted, _TOKEN.findall(found[2])[1:2])))
            elif kind.startswith("date"):
                attributes[name] = _Attribute(False, "", _date_pattern(found[2][len("date") :]))
            else:
                attributes[name] = _Attribute(kind.startswith("string"), "" if kind.startswith("str") else "0")
    raise TideturnError("it is ARFF, but has no @data line after its attributes")


def _date_pattern(declared: str) -> str | None:
    """The pattern for `strptime`. There is none for ISO 8601, for a time with no year, or for letters that it lacks."""
    declared = "".join(map(_unquoted, _TOKEN.findall(declared)[:1]))
    if declared.startswith("yyyy-MM-dd") or "yy" not in declared:
        return None
    parts = []
    for found in _DATE_TOKEN.finditer(declared):
        if found[1] and found[0] not in _DIRECTIVES:
            return None
        parts.append(_DIRECTIVES[found[0]] if found[1] else (found[0].strip("'") or "'").replace("%", "%%"))
    return "".join(parts)


def _csv_blocks(
    text: IO[str], n_header_lines: int, attributes: list[_Attribute], note: Callable[[str], None]
) -> Iterator[bytes]:
    yield b"\n" * n_header_lines
    while block := text.read(_BLOCK_CHARACTERS) + text.readline(_MAX_LINE):
        if _NOT_CSV.search(block):
            lines = block.removesuffix("\n").split("\n")
            block = "".join(_csv_line(_values(line, attributes, note)) for line in lines)
        yield f"{block.removesuffix(chr(10))}\n".replace(",\n", "\n").encode()  # MOA ends each row with a comma.


def _values(line: str, attributes: list[_Attribute], note: Callable[[str], None]) -> list[str]:
    tokens = [token for token in _TOKEN.findall(line) if token[0] != "%"]
    if len(tokens) > 3 and (tokens[-3], tokens[-1]) == ("{", "}"):
        note("the rows have weights, which are not used")
        tokens = tokens[:-3]
    if tokens[-1:] == [","]:
        tokens.pop()
    words = [_unquoted(token) for token in tokens if token not in (",", "{", "}")]
    if tokens[:1] == ["{"]:
        return _dense(words, attributes)
    if tokens.count(",") + 1 != len(attributes) or len(words) == len(attributes):
        return words  # Spaces separate values as commas do.
    values: list[list[str]] = [[]]  # Not strictly ARFF, but common: an empty cell, or words that are not in quotes.
    for token in tokens:
        if token == ",":
            values.append([])
        else:
            values[-1].append(_unquoted(token))
    return list(map(" ".join, values))


def _dense(pairs: list[str], attributes: list[_Attribute]) -> list[str]:
    """A sparse row in full. One that makes no sense gets a cell too many, so that it is set aside."""
    values = [attribute.when_omitted for attribute in attributes]
    try:
        for index, value in zip(pairs[::2], pairs[1::2], strict=True):
            values[int(index) if index.isdigit() else len(values)] = value
    except (ValueError, IndexError):
        values.append(" ".join(pairs))
    return values


def _unquoted(token: str) -> str:
    if len(token) < 2 or token[0] not in "'\"" or token[-1] != token[0]:
        return token
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), token[1:-1])


def _csv_line(values: list[str]) -> str:
    return ",".join('"{}"'.format(value.replace('"', '""')) for value in values) + "\n"


class _BlockStream(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
