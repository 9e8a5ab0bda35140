"""What a worker's event loop tells the thread that serves metrics and health."""

import bisect
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tideturn.config import PipelineConfig
from tideturn.pipeline.tasks.base import Reading
from tideturn.topics import Progress

STUCK_SECONDS = 90.0
FAILING_SECONDS = 30.0  # Longer than a broker's failover takes.
LATENCY_BOUNDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0, 3600.0)
_LATENCY_SAMPLES = 8  # Of a fetch. Each stands for its neighbours.
_NAMED_SECONDS = 60.0
_MAX_NAMED = 100


def place_of(config: PipelineConfig, partition: int) -> dict[str, Any]:
    """The extra fields of a log record."""
    return {"pipeline": config.name, "stage": config.role, "partition": partition}


class PartitionStatus:
    """It outlives the partition's sessions, so each field is replaced whole."""

    def __init__(self, config: PipelineConfig, number: int, is_read: bool) -> None:
        self.config, self.number = config, number
        self.is_read = is_read  # If not, no time is spent on readings.
        self.committed: tuple[Progress, Reading] | None = None  # None until recovery is over.
        self.lag = self.unsaved = 0
        self.recovery_seconds = 0.0
        self.moved_at = time.monotonic()  # When it last took input, saw that there is none, or got on with recovering.
        self.failure: tuple[float, str] | None = None  # Since when no attempt has got further, and the latest error.
        self.latencies: tuple[list[int], float] = [0] * (len(LATENCY_BOUNDS) + 1), 0.0
        self.named: dict[str, tuple[float, int]] = {}  # Fields in change events: when, and in which place.
        self._uncommitted: list[tuple[float, int]] = []
        self._opened_at: float | None = time.monotonic()

    def has_failed(self, error: Exception) -> None:
        self.committed, self._uncommitted = None, []
        self._opened_at = self._opened_at or time.monotonic()
        # The error's text stays in the log, since the endpoint has no login.
        self.failure = self.failure[0] if self.failure else time.monotonic(), type(error).__name__

    def moved(self, lag: int | None = None) -> None:
        self.moved_at, self.lag = time.monotonic(), self.lag if lag is None else max(0, lag)

    def show(self, progress: Progress, reading: Reading) -> None:
        if self._opened_at:
            self.recovery_seconds, self._opened_at = time.monotonic() - self._opened_at, None
        self.committed = progress, reading

    def took(self, records: Sequence[Any]) -> None:
        if self.is_read:
            step = len(records) // _LATENCY_SAMPLES + 1
            self._uncommitted += [
                (records[first].timestamp / 1000, min(step, len(records) - first))
                for first in range(0, len(records), step)
            ]

    def has_committed(self, is_progress: bool) -> None:
        """A commit is progress if it covers new input, or if there is none."""
        if is_progress:
            self.failure = None
        if self._uncommitted:
            counts, total, now = list(self.latencies[0]), self.latencies[1], time.time()
            for sent_at, n_records in self._uncommitted:
                seconds = max(0.0, now - sent_at)
                counts[bisect.bisect_left(LATENCY_BOUNDS, seconds)] += n_records
                total += seconds * n_records
            self.latencies, self._uncommitted = (counts, total), []

    def name_features(self, features: list[str]) -> None:
        named = self.named | {name: (time.monotonic(), place) for place, name in enumerate(features)}
        self.named = dict(sorted(named.items(), key=lambda item: -item[1][0])[:_MAX_NAMED])

    def lately_named(self) -> dict[str, int]:
        return {name: place for name, (at, place) in self.named.items() if time.monotonic() - at < _NAMED_SECONDS}


@dataclass
class StageStatus:
    config: PipelineConfig
    is_read: bool
    partitions: list[PartitionStatus] = field(default_factory=list)
    is_assigned: bool = False  # Faust has started, and no rebalance is under way.
    has_stopped: bool = False
    checked_at: float | None = None  # When this stage was last seen to be in its group, or on its way there.
    failing_since: float | None = None  # While Faust is being started again.

    def why_unhealthy(self) -> Iterator[str]:
        now, title = time.monotonic(), self.config.title
        if self.has_stopped:
            yield f"{title} has stopped; the log says why"
        elif self.failing_since and now - self.failing_since > FAILING_SECONDS:
            yield f"{title} has been starting again for {now - self.failing_since:.0f} s; the log says why"
        elif self.checked_at and now - self.checked_at > STUCK_SECONDS:
            yield f"{title} has been blocked for {now - self.checked_at:.0f} s"
        for partition in self.partitions:
            if (failure := partition.failure) and now - failure[0] > FAILING_SECONDS:
                yield f"{title}[{partition.number}] has been failing for {now - failure[0]:.0f} s with {failure[1]}"
            elif now - partition.moved_at > STUCK_SECONDS:
                yield f"{title}[{partition.number}] has taken no input for {now - partition.moved_at:.0f} s"

    def why_unready(self) -> Iterator[str]:
        yield from self.why_unhealthy()
        if not self.is_assigned and not self.has_stopped:
            yield f"{self.config.title} is starting or rebalancing"
        yield from (f"{self.config.title}[{p.number}] is recovering" for p in self.partitions if not p.committed)
