"""What a session asks of any stage."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from tideturn.agents.kafka.transactions import Send
from tideturn.agents.monitoring.status import place_of
from tideturn.config import PipelineConfig
from tideturn.errors import StateError
from tideturn.pipeline.state import State
from tideturn.pipeline.tasks.base import Reading, Sample
from tideturn.stages.messages import LabelNotes, Rejection, RowNotes, by_joiner, encoded
from tideturn.topics import Progress, rejection_headers

log = logging.getLogger(__name__)

_HEADER_BYTES = 4096
_MAX_SAID = 100


class _Sized(msgspec.Struct):
    """Any message of an internal log, as far as it shows how many rows it holds."""

    offsets: list[int] = []
    times: list[float] = []


_decode_sized = msgspec.msgpack.Decoder(_Sized).decode


class Processor(ABC):
    has_state = True
    has_orders = False  # If so, `carry_out_orders` has work to do.
    main_output = ""  # The topic whose messages a replay must reproduce.
    max_rejected_bytes = 1_000_000
    poll_at = math.inf  # When to call `poll`, on the monotonic clock.

    def __init__(self, config: PipelineConfig, partition: int) -> None:
        self._config, self._topics, self._partition = config, config.topics, partition
        self._said: set[str] = set()

    @property
    def unsaved_bytes(self) -> int:
        """About how much the next checkpoint must put in the store, beyond what is there already."""
        return 0

    @abstractmethod
    async def process(self, records: Sequence[Any]) -> list[Send]: ...

    async def learn(self, lessons: Sequence[Any]) -> list[Send]:
        """Records of the second input, which only a model with late labels has."""
        raise NotImplementedError

    async def poll(self) -> list[Send]:
        """Messages that no input gave rise to, and that are never replayed."""
        return []

    def count_rows(self, records: Sequence[Any]) -> int:
        """In records of an internal log."""
        try:
            return sum(len(sized.offsets or sized.times) for sized in (_decode_sized(r.value) for r in records))
        except (msgspec.DecodeError, TypeError):
            return len(records)

    def fill_store(self, is_kept: bool) -> Iterator[None]:
        """The first part of a checkpoint, in short steps. One that `is_kept` can be rolled back to."""
        return iter(())

    def state(self) -> State:
        return State({}, {})

    def scored(self, progress: Progress) -> Progress:
        return progress

    def reading(self) -> Reading:
        return no_samples

    def carry_out_orders(self, offset: int) -> bool:
        """Those in the commit record that the processor was opened with, and any change of policy in the config.

        Returns whether a rollback can still go to the earlier checkpoints.
        """
        return True

    def give_warnings(self) -> None:  # noqa: B027
        """Called after each checkpoint."""

    def say_once(self, message: str, subject: str = "") -> None:
        if (subject or message) not in self._said and len(self._said) < _MAX_SAID:
            self._said.add(subject or message)
            log.warning(message, extra=place_of(self._config, self._partition))

    def _say_changed(self, keys: Sequence[str], offset: int) -> None:
        if keys:
            message = f"from offset {offset} on, the new {', '.join(keys)} of the config will hold; the model is kept"
            log.info(message, extra=place_of(self._config, self._partition))

    def _decoded(self, records: Sequence[Any], decoder: msgspec.msgpack.Decoder[Any], topic: str) -> Iterator[Any]:
        try:
            yield from (decoder.decode(record.value or b"") for record in records)
        except msgspec.DecodeError as error:
            raise StateError(f"{topic} holds a record that tideturn did not write ({error})") from None

    def _to_joiners(self, notes: RowNotes | LabelNotes, n_joiners: int) -> Iterator[Send]:
        for joiner, part in by_joiner(notes, n_joiners):
            yield Send.unkeyed(self._topics.join, joiner, encoded(part))

    def _rejections(self, source: str, rejections: Iterable[Rejection]) -> Iterable[Send]:
        for partition, offset, key, value, fault, position in rejections:
            room = max(0, self.max_rejected_bytes - _HEADER_BYTES - len(key or b""))
            size = len(value) if value and len(value) > room else None
            place = {"topic": source, "partition": partition, "offset": offset, "position": position}
            headers = rejection_headers(reason=fault.detail, code=fault.code, **place, truncated_from=size)
            self.say_once(f"offset {offset} went to {self._topics.rejected}, as will its like: {fault}", fault.code)
            yield Send(self._topics.rejected, partition, [key], [value and value[:room]], headers)


def no_samples() -> Iterator[Sample]:
    return iter(())
