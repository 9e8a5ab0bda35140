"""What passes from one stage to the next. Internal topics carry these as MessagePack."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

Label = bool | int | float | str


class Routing(msgspec.Struct, frozen=True, kw_only=True):
    """The pipeline keys that decide where rows and labels go."""

    scope: Literal["partition", "global"] = "partition"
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


class Lesson(msgspec.Struct, array_like=True, gc=False):
    """The end of a row's wait."""

    ticket: int
    label: Label | None  # None to forget the row.
    partition: int  # The row's own place in the input.
    offset: int


class Parcel(msgspec.Struct):
    """Rows of one input partition for one model, and then lessons."""

    partition: int
    offsets: list[int] = []
    keys: list[bytes | None] = []
    values: list[bytes | None] = []
    groups: list[str] = []  # With `group_by`.
    tickets: list[int | None] = []  # With late labels: what a lesson will call each row.
    resent: list[int] = []  # Tickets whose rows replace ones that are waiting.
    lessons: list[Lesson] = []


class Entry(msgspec.Struct, array_like=True, gc=False):
    """A source record as the joiner sees it: a row if it has a `value`, a label if it has a `label`, or both."""

    id: str | None
    time: float
    offset: int
    key: bytes | None
    value: bytes | None
    label: Label | None
    is_timed: bool = True  # If not, its time is a guess and moves no clock.


class Arrival(msgspec.Struct):
    """Records of one source partition, with all that the joiner needs to treat them the same way in a replay."""

    from_labels: bool
    partition: int
    n_partitions: int
    behind: bool  # Whether that partition had more to read.
    owner: int  # The model partition for its rows.
    routing: Routing
    entries: list[Entry]


def as_text(value: Any) -> str | None:
    """An id or a group. 17, 17.0 and "17" are the same one."""
    if type(value) is float:
        return None if value != value else str(int(value)) if value.is_integer() else repr(value)
    if type(value) is str:
        return value.strip().encode(errors="replace").decode() or None
    return str(value).lower() if type(value) in (int, bool) else None
