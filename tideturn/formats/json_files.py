"""JSON Lines and JSON arrays, as lists of messages."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

import msgspec

from tideturn.errors import TideturnError
from tideturn.pipeline.input.decoding import MAX_RECORD_BYTES

JSON_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*\{")
INDENTED_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*\{ *[\r\n]+[ \t]+"')

_CHUNK_BYTES = 1 << 19
_ROWS_PER_CHUNK = 2000
_MAX_ARRAY_BYTES = 256 << 20  # Unlike JSON Lines, an array is read whole.


def read_json_array(stream: IO[bytes]) -> Iterator[list[bytes]]:
    content = stream.read(_MAX_ARRAY_BYTES + 4).removeprefix(codecs.BOM_UTF8)
    if len(content) > _MAX_ARRAY_BYTES:
        raise TideturnError(f"a JSON array of over {_MAX_ARRAY_BYTES >> 20} MiB is too large; save it as JSON Lines")
    rows = msgspec.json.decode(content, type=list[msgspec.Raw])
    return (list(map(bytes, rows[first : first + _ROWS_PER_CHUNK])) for first in range(0, len(rows), _ROWS_PER_CHUNK))


def read_json_lines(stream: IO[bytes], is_indented: bool = False) -> Iterator[list[bytes]]:
    """Indented objects, as `jq` prints them, take several lines each."""
    messages, size = [], 0
    for line in _joined_objects(_lines(stream)) if is_indented else _lines(stream):
        size += len(line)
        if message := line.strip():
            messages.append(message)
        if size >= _CHUNK_BYTES:
            yield messages
            messages, size = [], 0
    yield messages


def _lines(stream: IO[bytes]) -> Iterator[bytes]:
    """A line that is too long for a record is cut, but stays too long."""
    # Latin-1 gives back each byte as it was. The text layer is there only to know every kind of line end.
    text = io.TextIOWrapper(stream, "latin-1")
    while line := text.readline(MAX_RECORD_BYTES + 2):
        if len(line) > MAX_RECORD_BYTES:
            rest = line
            while rest and not rest.endswith("\n"):
                rest = text.readline(_CHUNK_BYTES)
        yield line.encode("latin-1").removeprefix(codecs.BOM_UTF8)


def _joined_objects(lines: Iterator[bytes]) -> Iterator[bytes]:
    """Each object starts with a brace in the first column, so a damaged one does not take the next with it."""
    joined = bytearray()
    for line in lines:
        if line.startswith(b"{"):
            yield bytes(joined)
            joined.clear()
        if len(joined) <= MAX_RECORD_BYTES:
            joined += line.strip() + b" "
    yield bytes(joined)
