"""What a partition is given of its input."""

from dataclasses import dataclass
from typing import Any

ROWS_PER_FETCH = 2000


@dataclass(slots=True)
class Fetch:
    """All committed records of a partition from offset `first` up to `end`. There may be none."""

    partition: int
    first: int
    end: int
    records: list[Any]  # Each has `offset`, `timestamp`, `key` and `value`.
    taken_at: float
    n_behind: int  # Offsets that the broker had beyond `end`.
    n_compacted: int = 0  # Offsets that held neither a record, an aborted record nor a transaction's marker.

    def __repr__(self) -> str:
        return f"Fetch({self.partition}, {self.first}, {self.end})"  # Users' data stays out of logs.
