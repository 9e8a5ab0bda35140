"""The joiner stage in a worker, and the care that it takes before it ends any wait.

A wait that has run out by the rows' time may still have its partner unread in Kafka. So the joiner notes where the
partner's topics end, waits until the stages before it have committed past those ends, and only then appends a `Sweep`
to its own log. All that they forwarded lies before the sweep there, and the sweep is replayed like any other record.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from tideturn.agents.kafka.barrier import Barrier, Offsets
from tideturn.agents.kafka.transactions import Send
from tideturn.agents.processors.base import Processor
from tideturn.agents.turns import give_way
from tideturn.config import PipelineConfig
from tideturn.pipeline.state import State
from tideturn.pipeline.store import Store
from tideturn.pipeline.tasks.base import Reading, Sample
from tideturn.stages.joiner import OUTCOMES, WAITS_PER_SWEEP, Joiner
from tideturn.stages.messages import JoinRecord, RowNotes, Sweep, encoded
from tideturn.topics import Commit

_POLL_SECONDS = 0.5
# A sweep asks several things of the broker, so it waits until it would end waits this much later than the last did,
_WAIT_SHARE_PER_SWEEP = 0.001
_LONGEST_SECONDS_PER_SWEEP = 10.0  # or for so long.
_MOST_SWEEPS_AT_ONCE = 100
_LESSONS_PER_RECORD = 2000  # A model commits only between two records.
_RECORD = msgspec.msgpack.Decoder(JoinRecord)


@dataclass
class _Sweeper:
    of_labels: bool
    planned: tuple[Sweep, Barrier] | None = None
    planned_at: float = -math.inf
    until: float = -math.inf  # Of the latest sweep.


class JoinerProcessor(Processor):
    def __init__(
        self,
        config: PipelineConfig,
        partition: int,
        commit: Commit,
        state: State | None,
        store: Store,
        sizes: dict[str, int],
        offsets: Offsets,
    ) -> None:
        super().__init__(config, partition)
        self.main_output, self._offsets, self._forget_before = self._topics.lessons, offsets, commit.forget_rows_before
        self._joiner = joiner = Joiner(store, config.routing, sizes[self._topics.join], state)
        stored, given = map(msgspec.structs.asdict, (joiner.routing, config.routing))
        self._changed = [key for key in given if given[key] != stored[key]]
        self.has_orders = bool(self._changed) or self._forget_before is not None
        self._sweepers, self.poll_at = (_Sweeper(False), _Sweeper(True)), 0.0
        self._latest_row_at = time.monotonic()

    async def process(self, records: Sequence[Any]) -> list[Send]:
        sends = []
        for record, message in zip(records, self._decoded(records, _RECORD, self._topics.input), strict=True):
            for owner, lessons in self._joiner.join(message, record.timestamp / 1000):
                sends.append(Send.unkeyed(self._topics.lessons, owner, encoded(lessons, _LESSONS_PER_RECORD)))
            if isinstance(message, RowNotes):
                self._latest_row_at = time.monotonic()
            await give_way()
        return sends

    async def poll(self) -> list[Send]:
        sweeps: list[bytes] = []
        for sweeper in self._sweepers:
            if sweeper.planned and await sweeper.planned[1].is_passed():
                sweeps += self._confirmed(sweeper.planned[0])
                sweeper.planned = None
            elif not sweeper.planned:
                await self._plan(sweeper)
        self.poll_at = time.monotonic() + _POLL_SECONDS
        return [Send.unkeyed(self._topics.input, self._partition, sweeps)] if sweeps else []

    def state(self) -> State:
        return self._joiner.state()

    def reading(self) -> Reading:
        joiner = self._joiner
        samples: list[Sample] = [
            ("waiting_rows", (), joiner.counts["waiting"]),
            ("waiting_age_seconds", (), joiner.waited_seconds),
            ("early_labels", (), joiner.tallies.early_labels),
            *(("join_outcomes", (outcome,), joiner.counts[outcome]) for outcome in OUTCOMES),
        ]
        return samples.__iter__

    def carry_out_orders(self, offset: int) -> bool:
        self._joiner.routing, self.has_orders = self._config.routing, False
        self._say_changed(self._changed, offset)
        if self._forget_before is not None:
            self._joiner.forget_rows(self._forget_before)
        return True

    def give_warnings(self) -> None:
        if warning := self._joiner.eviction_warning():
            self.say_once(warning)

    def _due(self, of_labels: bool) -> tuple[Sweep, int]:
        """Kafka's timestamps are the wall clock's, so with those time goes on passing while no row comes."""
        idle = 0.0 if self._config.spec.time else time.monotonic() - self._latest_row_at
        return self._joiner.due(of_labels, max(0.0, min(idle, time.time() - self._joiner.clock.now)))

    async def _plan(self, sweeper: _Sweeper) -> None:
        (sweep, n_due), now, topology = self._due(sweeper.of_labels), time.monotonic(), self._config.topology
        until = max(until for _, until in sweep.spans)
        has_moved = until - sweeper.until >= _WAIT_SHARE_PER_SWEEP * self._joiner.routing.wait_seconds
        is_urgent = has_moved or n_due > WAITS_PER_SWEEP
        if not n_due or not (is_urgent or now - sweeper.planned_at >= _LONGEST_SECONDS_PER_SWEEP):
            return
        stages = [] if sweeper.of_labels or not topology.labels else [topology.stages["labels"]]
        if not stages or self._joiner.tallies.has_labels_on_input:
            stages += topology.way_of_rows()
        sweeper.planned = sweep, await Barrier.set_up(self._offsets, [stage.topics for stage in stages])
        sweeper.planned_at, sweeper.until = now, until

    def _confirmed(self, planned: Sweep) -> list[bytes]:
        """If the clock has meanwhile turned out to have been misled, the sweep goes only as far as it does now."""
        present, n_due = self._due(planned.of_labels)
        untils = dict(present.spans)
        spans = tuple((since, min(until, untils[since])) for since, until in planned.spans if since in untils)
        n_sweeps = min(-(-n_due // WAITS_PER_SWEEP), _MOST_SWEEPS_AT_ONCE)
        return encoded(Sweep(planned.of_labels, spans, planned.n_arrived)) * n_sweeps
