"""What passes between the models and the joiners. Internal topics carry these as MessagePack."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np
import xxhash
from msgspec import Meta

from tideturn.errors import BadRecordError, ConfigError
from tideturn.pipeline.input.times import seconds_in

Label = bool | int | float | str
Message = TypeVar("Message", bound=msgspec.Struct)

DEFAULT_WAIT = "30d"
_MAX_MESSAGE_BYTES = 900_000  # Under Kafka's default limit.
_encode = msgspec.msgpack.Encoder().encode


class Routing(msgspec.Struct, frozen=True, kw_only=True):
    """The pipeline keys that decide where rows and labels go."""

    scope: Literal["partition", "global"] | None = None  # None is "partition", unless `entities` need more.
    labels: str | None = None
    label_wait: str | None = None
    label_id: str | None = None
    label_field: str | None = None
    label_value: Label | None = None
    default_label: Label | None = None
    max_waiting: Annotated[int, Meta(ge=1)] = 100_000_000

    @property
    def joins(self) -> bool:
        return bool(self.labels or self.label_wait)

    @property
    def wait_seconds(self) -> float:
        return seconds_in(self.label_wait or DEFAULT_WAIT)


def check_routing(routing: Routing, given: Collection[str]) -> None:
    """Refuse those of the `given` keys that would have no effect."""
    for key in sorted({*given} - {"scope"}) if not routing.joins else ():
        raise ConfigError(f"`{key}` needs `labels` or `label_wait`")
    for key in sorted({"label_id", "label_field", "label_value"}.intersection(given)) if not routing.labels else ():
        raise ConfigError(f"`{key}` describes the records of a `labels` topic, and there is none")
    seconds_in(routing.label_wait or DEFAULT_WAIT)


class RowNotes(msgspec.Struct, tag="rows"):
    """From a model to a joiner: rows of one source partition that now wait. Each list has an item for each row."""

    owner: int  # The model's partition.
    epoch: int  # How often the model had been reset.
    partition: int
    ids: list[bytes | None]  # As `join_keys` gives them.
    times: list[float]  # NaN where a row has none.
    references: list[bytes]  # What the model wants back with each label.
    labels: list[Label | None] = []  # Those that came with their rows, if any did.


class LabelNotes(msgspec.Struct, tag="labels"):
    ids: list[bytes]
    times: list[float]
    labels: list[Label]
    from_input: bool = False


class Sweep(msgspec.Struct, tag="sweep"):
    """From a joiner to itself: the waits that began within these spans of time are over.

    It is sent only once all that was in Kafka when those waits ran out has been read.
    """

    of_labels: bool  # Whether it is for labels that wait for their rows, rather than for rows.
    spans: tuple[tuple[float, float], ...]
    n_arrived: int  # It is for none that came after so many.


JoinRecord = RowNotes | LabelNotes | Sweep


class Lessons(msgspec.Struct):
    """From a joiner to a model: rows whose wait has ended, each with its label, or None if it is to be forgotten."""

    epoch: int
    references: list[bytes]
    labels: list[Label | None]


class Rejection(NamedTuple):
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    fault: BadRecordError
    position: int | None = None  # In its bundle.


def join_keys(ids: Sequence[str | None]) -> list[Any]:
    """Ids as a joiner's store has them."""
    return [name and f"={name}".encode() for name in ids]


def by_joiner(notes: Message, n_joiners: int) -> Iterator[tuple[int, Message]]:
    """The notes, dealt out by id."""
    ids = notes.ids  # type: ignore[attr-defined]
    if n_joiners == 1 and ids:
        yield 0, notes
    elif ids:
        digests = map(xxhash.xxh3_64_intdigest, [key or b"" for key in ids])
        joiners = np.fromiter(digests, np.uint64, len(ids)) % n_joiners
        for joiner in np.unique(joiners).tolist():
            yield joiner, _some_of(notes, np.flatnonzero(joiners == joiner).tolist())


def encoded(message: msgspec.Struct, most_rows: float = math.inf) -> list[bytes]:
    """One record or, if that would be too large, several. The message's lists each have an item for each row."""
    whole, n_rows = _encode(message), max(map(len, _lists_of(message).values()), default=0)
    if (len(whole) <= _MAX_MESSAGE_BYTES and n_rows <= most_rows) or n_rows < 2:
        return [whole]
    halves = range(n_rows // 2), range(n_rows // 2, n_rows)
    return [part for half in halves for part in encoded(_some_of(message, half), most_rows)]


def _lists_of(message: msgspec.Struct) -> dict[str, list[Any]]:
    return {name: value for name, value in msgspec.structs.asdict(message).items() if type(value) is list and value}


def _some_of(message: Message, rows: Sequence[int]) -> Message:
    lists = {name: list(map(items.__getitem__, rows)) for name, items in _lists_of(message).items()}
    return msgspec.structs.replace(message, **lists)
