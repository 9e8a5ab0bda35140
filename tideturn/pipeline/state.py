"""The one stored form of a pipeline: a manifest over immutable segments, each named by its checksum.

A model file is a zip of them, and a checkpoint is the same in a table. Nothing is pickled.
"""

import io
import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from tideturn.errors import StateError
from tideturn.learners.base import Arrays

FORMAT_VERSION = 2
SEGMENT_BYTES = 256 * 1024  # Well under Kafka's default limit on a message.

_MANIFEST_ENTRY = "manifest.json"
_MAX_MANIFEST_BYTES = 64 << 20
_MAX_SEGMENTS = 32_768  # 8 GiB, twice the largest cap on a learner.


class State(NamedTuple):
    metadata: dict[str, Any]  # Anything that JSON can hold.
    arrays: dict[str, Arrays]  # By owner and name.


class _Version(msgspec.Struct):
    format_version: int


class Manifest(_Version):
    """The segments, by checksum, of the metadata' JSON and of each array in NumPy's .npy format."""

    metadata: list[str] = msgspec.field(name="facts")
    arrays: dict[str, dict[str, list[str]]]


def checksum(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def pack(state: State) -> tuple[bytes, dict[str, bytes]]:
    """The manifest, and the segments by checksum."""
    segments: dict[str, bytes] = {}

    def cut(content: bytes, header_size: int = 0) -> list[str]:
        # A large array's header stands alone, so that appending rows leaves the earlier segments as they were.
        first = header_size if len(content) > SEGMENT_BYTES and header_size else SEGMENT_BYTES
        pieces = [
            content[:first],
            *(content[i : i + SEGMENT_BYTES] for i in range(first, len(content), SEGMENT_BYTES)),
        ]
        names = list(map(checksum, pieces))
        segments.update(zip(names, pieces, strict=True))
        return names

    def cut_array(array: Any) -> list[str]:
        buffer = io.BytesIO()
        np.save(buffer, array, allow_pickle=False)
        return cut(buffer.getvalue(), buffer.tell() - array.nbytes)

    arrays = {owner: {name: cut_array(a) for name, a in owned.items()} for owner, owned in state.arrays.items()}
    metadata = cut(msgspec.json.encode(state.metadata, order="deterministic"))
    return msgspec.json.encode(Manifest(FORMAT_VERSION, metadata, arrays)), segments


def unpack(manifest_json: bytes, read_segment: Callable[[str], bytes]) -> State:
    def join(names: list[str]) -> bytes:
        pieces = list(map(read_segment, names))
        if list(map(checksum, pieces)) != names:
            raise StateError("a segment does not match its checksum")
        return b"".join(pieces)

    try:
        version = msgspec.json.decode(manifest_json, type=_Version).format_version
        if not 1 <= version <= FORMAT_VERSION:
            raise StateError(f"it has format version {version}, which needs a newer tideturn")
        manifest = msgspec.json.decode(manifest_json, type=Manifest)
        n_segments = len(manifest.metadata) + sum(len(s) for owned in manifest.arrays.values() for s in owned.values())
        if n_segments > _MAX_SEGMENTS:  # One segment can be named any number of times.
            raise StateError(f"it has {n_segments:,} segments, and the limit is {_MAX_SEGMENTS:,}")
        arrays = {
            owner: {name: np.load(io.BytesIO(join(names)), allow_pickle=False) for name, names in owned.items()}
            for owner, owned in manifest.arrays.items()
        }
        return State(msgspec.json.decode(join(manifest.metadata)), arrays)
    except MemoryError:
        raise StateError("it asks for more memory than there is") from None
    # NumPy reads an array's header as Python source.
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, SyntaxError, tokenize.TokenError) as error:
        raise StateError(f"it is damaged ({error})") from None


def state_bytes(state: State) -> int:
    arrays = sum(array.nbytes for owned in state.arrays.values() for array in owned.values())
    return arrays + len(msgspec.json.encode(state.metadata))


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def unprefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(f"{prefix}."): array for name, array in arrays.items() if name.startswith(f"{prefix}.")}


def write_model_file(state: State, path: Path) -> None:
    """Replace the file in one step, so that a crash leaves the old model whole."""
    manifest, segments = pack(state)
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with draft.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                for name, content in {_MANIFEST_ENTRY: manifest, **segments}.items():
                    archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def read_model_file(path: Path) -> State:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                for entry in archive.infolist():
                    if entry.file_size > (_MAX_MANIFEST_BYTES if entry.filename == _MANIFEST_ENTRY else SEGMENT_BYTES):
                        raise StateError("it holds an entry too large to be a segment")
                return unpack(archive.read(_MANIFEST_ENTRY), archive.read)
        # zipfile reports damage in many ways, according to the byte that was hit.
        except (
            StateError,
            zipfile.BadZipFile,
            zlib.error,
            LookupError,
            OSError,
            EOFError,
            RuntimeError,
            ValueError,
        ) as error:
            raise StateError(f"cannot read {path} as a tideturn model: {error}") from None
