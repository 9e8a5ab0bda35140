"""Opening what a table comes in: a file, a folder of parts, a compressed stream, an archive or a workbook."""

import bz2
import gzip
import io
import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path, PurePath
from typing import Any

import pyarrow as pa

from tideturn.errors import TideturnError

SAMPLE_BYTES = 1 << 20
# What the libraries here raise for damaged content. bz2 raises a plain OSError.
DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, NotImplementedError)

_MAX_LAYERS = 3  # As in a zip of a gzipped file.
_MAX_WORKBOOK_BYTES = 2 << 30  # Once expanded. Unlike the other formats, a sheet is read whole.
_ZIP, _OLD_WORKBOOK = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda stream: pa.CompressedInputStream(stream, "zstd"),
    b"\x04\x22\x4d\x18": lambda stream: pa.CompressedInputStream(stream, "lz4"),
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}

Stream = io.BufferedReader


def parts_of(folder: Path) -> list[Path]:
    """Its data files, in order of name."""
    parts = sorted(path for path in folder.rglob("*") if path.is_file() and _is_data(path.relative_to(folder)))
    if not parts:
        raise TideturnError("the folder holds no files")
    return parts


def unwrapped(source: Any, stack: ExitStack) -> tuple[Stream, bool]:
    """The content without its compression or archive, and whether it is a workbook."""
    stream: Stream = io.BufferedReader(source, SAMPLE_BYTES)
    for _ in range(_MAX_LAYERS + 1):
        start = stream.peek()[:16]
        if decompress := next((each for magic, each in _DECOMPRESSORS.items() if start.startswith(magic)), None):
            stream = io.BufferedReader(decompress(stream), SAMPLE_BYTES)
        elif start.startswith(_ZIP):
            stream = seekable(stream, stack)
            archive = stack.enter_context(zipfile.ZipFile(stream))
            if _is_workbook(archive):
                stream.seek(0)
                return stream, True
            stream = io.BufferedReader(_only_member(archive), SAMPLE_BYTES)
        elif start.startswith(_OLD_WORKBOOK):
            return seekable(stream, stack), True
        else:
            return stream, False
    raise TideturnError(f"it is compressed more than {_MAX_LAYERS} times over")


def seekable(stream: Stream, stack: ExitStack) -> Stream:
    """For the formats that are read from their end. A pipe or a compressed stream is first copied to the disk."""
    if stream.seekable() and not isinstance(stream.raw, gzip.GzipFile | bz2.BZ2File | lzma.LZMAFile):
        return stream
    copy: Any = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, copy)
    copy.seek(0)
    return io.BufferedReader(copy, SAMPLE_BYTES)


def _is_data(path: PurePath) -> bool:
    """Spark and macOS leave files of their own beside the data, such as _SUCCESS and .DS_Store."""
    return not any(part.startswith((".", "_")) for part in path.parts)


def _is_workbook(archive: zipfile.ZipFile) -> bool:
    if not {"xl/workbook.xml", "xl/workbook.bin", "content.xml"} & set(archive.namelist()):
        return False
    if sum(entry.file_size for entry in archive.infolist()) > _MAX_WORKBOOK_BYTES:
        raise TideturnError(f"the workbook expands to over {_MAX_WORKBOOK_BYTES >> 30} GiB; save it as CSV")
    return True


def _only_member(archive: zipfile.ZipFile) -> Any:
    members = [entry for entry in archive.infolist() if not entry.is_dir() and _is_data(PurePath(entry.filename))]
    if len(members) != 1:
        names = ", ".join(repr(entry.filename) for entry in members[:5])
        raise TideturnError(f"the archive holds {len(members)} files ({names}); unpack it, and name one or its folder")
    if members[0].flag_bits & 1:
        raise TideturnError("the archive has a password; unpack it first")
    return archive.open(members[0])
