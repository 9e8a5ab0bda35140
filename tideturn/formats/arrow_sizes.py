"""How much memory an Arrow IPC stream asks for, read from its metadata.

pyarrow expands a compressed batch as it reads it, and has no limit on the result.
"""

import struct
from typing import Any

# Field numbers in Arrow's Message.fbs.
_HEADER, _DICTIONARY_DATA, _BUFFERS, _COMPRESSION = 2, 1, 2, 3


def expanded_bytes(stream: bytes) -> int:
    """Of the compressed buffers. ValueError if the metadata is damaged."""
    import pyarrow as pa

    try:
        return sum(map(_expanded_bytes_of, pa.ipc.MessageReader.open_stream(stream)))
    except struct.error as error:
        raise ValueError(str(error)) from None


def _expanded_bytes_of(message: Any) -> int:
    if message.type not in ("record batch", "dictionary"):
        return 0
    metadata = message.metadata.to_pybytes()
    batch = _child(metadata, struct.unpack_from("<I", metadata)[0], _HEADER)
    if batch and message.type == "dictionary":
        batch = _child(metadata, batch, _DICTIONARY_DATA)
    if not (batch and _child(metadata, batch, _COMPRESSION) and (buffers := _child(metadata, batch, _BUFFERS))):
        return 0
    (n_buffers,), body = struct.unpack_from("<I", metadata, buffers), memoryview(message.body or b"")
    places = struct.iter_unpack("<QQ", metadata[buffers + 4 : buffers + 4 + 16 * n_buffers])
    # Each buffer begins with its expanded size, or -1 if it was left as it was.
    return sum(max(size, struct.unpack_from("<q", body, start)[0]) for start, size in places if size)


def _child(metadata: bytes, table: int, field: int) -> int:
    """Where a FlatBuffers table's field points, or 0 if it is absent."""
    fields = table - struct.unpack_from("<i", metadata, table)[0]
    if 4 + 2 * field >= struct.unpack_from("<H", metadata, fields)[0]:
        return 0
    (place,) = struct.unpack_from("<H", metadata, fields + 4 + 2 * field)
    return int(place and table + place + struct.unpack_from("<I", metadata, table + place)[0])
