"""What one group keeps, how that is stored, and how a batch's groups become tables for kernels."""

import ast
import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import attrgetter
from typing import Any, Protocol

import cramjam
import msgspec
import numpy as np
import xxhash
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

from tideturn.errors import StateError
from tideturn.learners.base import Arrays, Shape

# The columns of a group's standing. LEAD is the shared model's recent loss on the group, less that of its own.
LEAD, N_COMPARED, N_SCORED, SERVED_LOSS = range(4)
NEW_STANDING = np.zeros(4)
ROWS_TO_PROVE = 20  # Until it has been compared on so many, a group's own model does not answer.
CODE_BITS = 32  # A group's `codes` are pairs: a feature and, in these bits, a code; then the key of its value.

_OBJECT_BYTES = 500  # What Python spends on a group's record, its name and its place in the cache.
_CHECKSUM_BYTES = 8


class Layout(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """What a group's learner is, and which of the schema's features it reads. Many groups have the same one."""

    learner: str
    columns: tuple[int, ...] = ()  # The schema's feature for each of the learner's.
    n_values: tuple[int, ...] = ()
    n_classes: int = 0

    @property
    def shape(self) -> Shape:
        return Shape(self.n_values, self.n_classes)


class OwnModel(Protocol):
    def reshape(self, shape: Shape) -> None: ...

    def state(self) -> Arrays: ...

    def restore(self, arrays: Arrays) -> None: ...


@dataclass(slots=True, eq=False, weakref_slot=True)
class Group:
    """Each `bytes` is a line of one of the tables that `gather` makes. An empty one has yet to be started."""

    layout: Layout
    generation: int = 0  # Of the stored record. See `GroupCache`.
    n_rollbacks: int = 0  # The pipeline's rollbacks that this record has been through.
    series: bytes = b""
    scalings: bytes = b""
    codes: bytes = b""
    classes: bytes = b""  # The schema's code for each of the learner's classes.
    standing: bytes = b""
    weights: bytes = b""  # The learner's state, unless `model` is newer.
    dated_series: bytes = b""  # It has no fixed length, so `dated_series.py` lays these out itself.
    # The rest is not stored.
    model: Any = None  # An `OwnModel`, for a learner whose state is of no fixed size.
    n_pieces: int = 0
    size: int = 0  # In memory. It is 0 for a group that is not in the cache.
    n_unmeasured: int = 0  # Rows since the size was found.

    @property
    def record_bytes(self) -> int:
        parts = self.series, self.scalings, self.codes, self.classes, self.standing, self.weights, self.dated_series
        return _OBJECT_BYTES + sum(map(len, parts))


_stored_fields = attrgetter(
    "layout",
    "generation",
    "n_rollbacks",
    "series",
    "scalings",
    "codes",
    "classes",
    "standing",
    "weights",
    "dated_series",
)
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[Layout, int, int, bytes, bytes, bytes, bytes, bytes, bytes, bytes]).decode


@functools.lru_cache(maxsize=4096)
def shared_layout(layout: Layout) -> Layout:
    """One object for all that are equal, which saves memory and makes them quick to compare."""
    return layout


def encode_group(group: Group) -> bytes:
    content = _encode(_stored_fields(group))
    return xxhash.xxh3_64_digest(content) + content


def decode_group(record: bytes) -> Group:
    content = memoryview(record)[_CHECKSUM_BYTES:]
    if xxhash.xxh3_64_digest(content) != record[:_CHECKSUM_BYTES]:
        raise StateError("a group's record does not match its checksum")
    fields = _decode(content)
    return Group(shared_layout(fields[0]), *fields[1:])


def pack_arrays(arrays: Arrays) -> bytes:
    """A model's state as `weights`. NumPy's own format would take ten times as long for arrays this small."""
    listed = {name: (_type_text(array.dtype), array.shape, array.tobytes()) for name, array in arrays.items()}
    return bytes(cramjam.zstd.compress(_encode(listed), level=1))


def unpack_arrays(weights: bytes) -> Arrays:
    listed = msgspec.msgpack.decode(cramjam.zstd.decompress(weights), type=dict[str, tuple[str, list[int], bytearray]])
    return {name: np.frombuffer(data, _type_of(text)).reshape(shape) for name, (text, shape, data) in listed.items()}


@functools.lru_cache(maxsize=256)
def _type_text(dtype: np.dtype[Any]) -> str:
    return repr(dtype_to_descr(dtype))


@functools.lru_cache(maxsize=256)
def _type_of(text: str) -> np.dtype[Any]:
    return descr_to_dtype(ast.literal_eval(text))


def as_line(arrays: Arrays) -> bytes:
    """The state of a learner of fixed size as `weights`, which is the form that its `run_each` takes."""
    return b"".join(array.tobytes() for array in arrays.values())


def from_line(weights: bytes, like: Arrays) -> Arrays:
    arrays, first = {}, 0
    for name, array in like.items():
        arrays[name] = np.frombuffer(weights, array.dtype, array.size, first).reshape(array.shape).copy()
        first += array.nbytes
    return arrays


def gather(
    groups: Sequence[Group], part: str, new: NDArray[Any], refit: Callable[[bytes], bytes] | None = None
) -> NDArray[Any]:
    """One part of each group, as a table whose lines are like `new`. `refit` converts a line of another size."""
    lines, blank = list(map(attrgetter(part), groups)), new.tobytes()
    if set(map(len, lines)) != {len(blank)}:
        lines = [line if len(line) == len(blank) else refit(line) if line and refit else blank for line in lines]
    return np.frombuffer(bytearray().join(lines), new.dtype).reshape(len(groups), *new.shape)


def scatter(groups: Sequence[Group], part: str, table: NDArray[Any]) -> None:
    """The reverse of `gather`."""
    lines = table.reshape(-1).view(f"V{table.nbytes // len(groups)}").tolist()
    deque(map(setattr, groups, repeat(part), lines), maxlen=0)
