"""Kafka records as decoders take them."""

from typing import NamedTuple


class Record(NamedTuple):
    offset: int
    timestamp: int  # Milliseconds.
    key: bytes | None
    value: bytes | None
