"""One opening of a partition: recover the model, replay in silence, then publish and commit."""

import asyncio
import math
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import xxhash
from msgspec.structs import replace

from tideturn.agents.kafka.fetches import Fetch
from tideturn.agents.kafka.transactions import Send, Transactions
from tideturn.agents.lessons import Cut, LessonFeed, size_of
from tideturn.agents.monitoring.progress import with_change, with_rejection
from tideturn.agents.monitoring.status import PartitionStatus
from tideturn.agents.processors.base import Processor, no_samples
from tideturn.agents.state.checkpoints import Checkpoints
from tideturn.agents.state.store_log import StoreLog
from tideturn.agents.turns import give_way
from tideturn.errors import InputLostError
from tideturn.formats.avro import RegistryUnavailableError
from tideturn.pipeline.groups.cache import KEPT_GENERATIONS
from tideturn.pipeline.pace import Pace
from tideturn.pipeline.state import FORMAT_VERSION, state_bytes
from tideturn.topics import Commit, Kept

KAFKA_SECONDS = 60  # For any one request, since aiokafka retries some for ever.

_COMMIT_SECONDS = 0.025
_COMMIT_SECONDS_BEHIND = 0.5
_COMMIT_SECONDS_JOINING = 0.15  # The sooner a label is back, the fewer rows are predicted without it, and stored.
# An idle partition commits too: that is how it learns that it was reset, or fenced.
_COMMIT_SECONDS_IDLE = 10.0
_ROWS_BEHIND = 5000
_SHOW_LAG_SECONDS = 1.0
_SLICE_SECONDS = 0.25  # A fetch is taken in slices, between which the partition commits and can close.
# Each taking of lessons adds a cut to every commit record until the next checkpoint, so they grow rarer meanwhile.
_LESSON_SECONDS, _CUTS_PER_DOUBLING = 0.1, 20
_FIRST_LESSON_BYTES = 10_000
# Large state is saved less often, to spare the broker. What only a store holds takes longer to replay, for its size.
_CHECKPOINT_BYTES_PER_SECOND, _STORE_BYTES_PER_SECOND = 1e6, 4e6
_LARGEST_CLOSING_BYTES = 20e6  # With more to save, closing leaves the work to a replay.

_offset = attrgetter("offset")


class Session:
    """After any error the session is thrown away whole, and the commit record says where to go on."""

    def __init__(
        self,
        status: PartitionStatus,
        commit: Commit,
        processor: Processor,
        transactions: Transactions,
        checkpoints: Checkpoints,
        store_log: StoreLog | None,
        cuts: Sequence[Cut] = (),
    ) -> None:
        """`cuts` are the lessons that a replay must take, which are those that the commit record lists."""
        assert commit.replay_from is not None and commit.committed_offset is not None
        self._status, self._config, self._processor = status, status.config, processor
        self._transactions, self._checkpoints, self._store_log = transactions, checkpoints, store_log
        self.commit, self._committed_offset = commit, commit.committed_offset
        self.position = commit.replay_from  # The next input offset.
        self.is_closing = self.is_computing = False
        self._cuts, self._cuts_to_replay = commit.cuts if cuts else (), deque(cuts)
        self._rows, self._digest = 0, xxhash.xxh3_64()  # Since the checkpoint.
        self._committed_at = self._checkpointed_at = time.monotonic()
        self._lag_shown_at = self._learned_at = float("-inf")
        self._lag_shown_for: int | None = None
        self._must_checkpoint = processor.has_state and (not checkpoints.is_in_kafka or processor.has_orders)
        self._behind, self._rows_per_offset, self._progress = False, 1.0, commit.progress
        self._pace = Pace(_SLICE_SECONDS, 1 if self._config.stage.has_internal_input else 256)
        self._lesson_pace = Pace(_SLICE_SECONDS, _FIRST_LESSON_BYTES)
        if not self.replaying:
            self._show()

    @property
    def replaying(self) -> bool:
        return self.position < self._committed_offset or bool(self._cuts_to_replay)

    @property
    def next_lessons_at(self) -> float:
        """On the monotonic clock."""
        pause = _LESSON_SECONDS * (1 + len(self._cuts) / _CUTS_PER_DOUBLING)
        return float("inf") if self.replaying else self._learned_at + pause

    def note_lag(self, end: int) -> None:
        """The input ends here. An internal log's offsets are taken to hold as many rows as its latest ones did."""
        self._status.lag = math.ceil(max(0, end - self.position) * self._rows_per_offset)

    async def take(self, fetch: Fetch) -> None:
        """Process a fetch that starts at `position`. If the session is closing, a part of it may be left."""
        records, end = fetch.records, fetch.end + fetch.n_behind
        if records and self._config.stage.has_internal_input:
            self._rows_per_offset = max(1, self._processor.count_rows(records)) / (fetch.end - fetch.first)
        self._behind = fetch.n_behind * self._rows_per_offset > _ROWS_BEHIND
        self.note_lag(end)
        self._check_compaction(fetch)
        if self.replaying:
            records = await self._replay(records, fetch.end, end)
            if self.replaying:
                return
            self._check_replay()
            self._show()
        if self._processor.has_orders:
            await self.checkpoint()
        try:
            await self._process(records, fetch.end, end)
        except RegistryUnavailableError:
            await self._commit_outputs(checkpoint=self._must_checkpoint)
            raise

    async def take_lessons(self, feed: LessonFeed) -> None:
        """A slice of those that have come. If more are left, they are due at once."""
        if self._processor.has_orders:
            await self.checkpoint()
        (records, end), began = feed.take(self._lesson_pace.size), time.monotonic()
        is_behind = feed.has_lessons
        await self._publish(await self._computed(self._processor.learn(records)))
        self._lesson_pace.note(size_of(records), time.monotonic() - began)
        self._cuts = (*(cut for cut in self._cuts if cut[0] != self.position), (self.position, end))
        self._learned_at = float("-inf") if is_behind else time.monotonic()
        self._status.moved()

    def next_duty_at(self) -> float:
        """When `do_duties` next has work, on the monotonic clock."""
        return float("inf") if self.replaying else min(self._next_commit_at(), self._processor.poll_at)

    async def do_duties(self) -> None:
        now, sends = time.monotonic(), []
        if now < self.next_duty_at():
            return
        if now >= self._processor.poll_at and not self._processor.has_orders:
            async with asyncio.timeout(KAFKA_SECONDS):
                sends = await self._processor.poll()
            await self._publish(sends)
        if sends or now >= self._next_commit_at():
            await self._commit_outputs(checkpoint=now >= self._next_checkpoint_at())

    async def checkpoint(self) -> None:
        await self._commit_outputs(checkpoint=True)

    async def close(self) -> None:
        """Commit and, if that is quick, checkpoint, so that the next owner has nothing to replay."""
        if not self.replaying and (self._has_unsaved_input or self._must_checkpoint):
            is_quick = self._processor.unsaved_bytes < _LARGEST_CLOSING_BYTES
            await self._commit_outputs(checkpoint=self._processor.has_state and is_quick)

    @property
    def _has_unsaved_input(self) -> bool:
        return self.position != self.commit.replay_from or bool(self._cuts)

    def _next_commit_at(self) -> float:
        if self.position > self._committed_offset or self._cuts != self.commit.cuts:
            behind = _COMMIT_SECONDS_JOINING if self._config.routing.joins else _COMMIT_SECONDS_BEHIND
            pause = behind if self._behind else _COMMIT_SECONDS
        else:
            pause = _COMMIT_SECONDS_IDLE if self._lag_shown_for == self.position else _SHOW_LAG_SECONDS
        return min(self._committed_at + pause, self._next_checkpoint_at())

    def _next_checkpoint_at(self) -> float:
        unsaved = self._processor.unsaved_bytes
        # A checkpoint saves all the groups that have changed, so with many of those the store may get fuller first.
        if self._must_checkpoint or (self._store_log and self._store_log.store.is_full_for(unsaved // 4)):
            return 0.0
        if not self._has_unsaved_input or not self._processor.has_state:
            return float("inf")
        throttle = self._checkpoints.bytes_written / _CHECKPOINT_BYTES_PER_SECOND + unsaved / _STORE_BYTES_PER_SECOND
        return self._checkpointed_at + max(self._config.running.checkpoint_interval, throttle)

    async def _replay(self, records: list[Any], fetch_end: int, end: int) -> list[Any]:
        """Returns the records that lie past the committed offset."""
        while self.replaying:
            stop = self._cuts_to_replay[0][0] if self._cuts_to_replay else self._committed_offset
            n_replayed = bisect_left(records, stop, key=_offset)
            await self._process(records[:n_replayed], min(fetch_end, stop), end)
            records = records[n_replayed:]
            if self.position < stop:
                break
            if self._cuts_to_replay:
                for record in self._cuts_to_replay[0][1]:
                    await self._computed(self._processor.learn([record]))
                    self._status.moved()
                self._cuts_to_replay.popleft()
        return records

    async def _process(self, records: list[Any], stop: int, end: int) -> None:
        """Records that end at the offset `stop`, of an input that ends at `end`."""
        is_silent, first = self.replaying, 0
        while first < len(records):
            part, began = records[first : first + self._pace.size], time.monotonic()
            sends = await self._computed(self._processor.process(part))
            self._pace.note(len(part), time.monotonic() - began)
            self._rows, first = self._rows + len(part), first + len(part)
            for send in sends:
                if send.topic == self._processor.main_output:
                    self._digest.update(b"".join(send.values))  # type: ignore[arg-type]
            if not is_silent:
                await self._publish(sends)
                self._status.took(part)
            if first < len(records):
                self._move_to(records[first].offset, end)
                if self.is_closing:
                    return
                await give_way()
                await self.do_duties()
        self._move_to(stop, end)

    def _move_to(self, position: int, end: int) -> None:
        self.position = position
        self.note_lag(end)
        self._status.moved()

    async def _computed(self, work: Any) -> list[Send]:
        self.is_computing = True
        sends: list[Send] = await work
        self.is_computing = False
        return sends

    async def _publish(self, sends: list[Send]) -> None:
        async with asyncio.timeout(KAFKA_SECONDS):
            for send in sends:
                if send.topic == self._config.topics.rejected:
                    self._progress = with_rejection(self._progress, dict(send.headers)["code"].decode())
                elif send.topic == self._config.topics.changes:
                    self._progress, features = with_change(self._progress, send.values[0] or b"")
                    self._status.name_features(features)
                await self._transactions.write(send)

    def _show(self) -> None:
        """Only at the committed offset, where the processor's counts are those of the committed output."""
        status = self._status
        status.unsaved = self._rows
        status.show(self._processor.scored(self._progress), self._processor.reading() if status.is_read else no_samples)

    def _check_compaction(self, fetch: Fetch) -> None:
        if fetch.n_compacted:
            topic, span = self._config.topics.input, f"from offset {fetch.first} to {fetch.end - 1}"
            if fetch.first >= self.commit.gaps_below:
                raise InputLostError(f"{topic} was compacted before use: {span}, {fetch.n_compacted} records are gone.")
            self._processor.say_once(f"{topic} has been compacted, so only the records that remain are learned")

    def _check_replay(self) -> None:
        if self._rows != self.commit.rows:
            raise InputLostError(
                f"the model had learned {self.commit.rows} records since its checkpoint, but the input now has "
                f"{self._rows} there (it was compacted or replaced)."
            )
        if self.commit.rows and self._digest.hexdigest() != self.commit.digest:
            self._must_checkpoint = True
            self._processor.say_once("replay gave other predictions than were published: has the build or CPU changed?")

    async def _commit_outputs(self, *, checkpoint: bool) -> None:
        self._committed_at = now = time.monotonic()
        commit, has_new_cuts = replace(self.commit, committed_offset=self.position), self._cuts != self.commit.cuts
        if checkpoint:
            commit = await self._write_checkpoint(commit)
        if checkpoint or not self._processor.has_state:
            lessons_from = self._cuts[-1][1] if self._cuts else commit.lessons_from
            commit = replace(commit, replay_from=self.position, lessons_from=lessons_from)
            self._rows, self._digest, self._cuts = 0, xxhash.xxh3_64(), ()
        progress = replace(self._processor.scored(self._progress), lag=self._status.lag)
        commit = replace(commit, rows=self._rows, digest=self._digest.hexdigest(), cuts=self._cuts, progress=progress)
        # The group's first offset past 0 also serves to tell, later, that commit records have been deleted.
        is_first = self.position > 0 and not self._lag_shown_for
        show_lag = checkpoint or is_first or now - self._lag_shown_at >= _SHOW_LAG_SECONDS
        async with asyncio.timeout(KAFKA_SECONDS):
            await self._transactions.commit(commit, show_lag=show_lag)
        self._status.has_committed(is_progress=self.position > self._committed_offset or not self._status.lag)
        self.commit, self._committed_offset = commit, self.position
        if show_lag:
            self._show()
            self._lag_shown_at, self._lag_shown_for = now, self.position
        elif has_new_cuts:
            self._lag_shown_for = -1  # So that the scores are shown within a second, even if no more input comes.
        if checkpoint:
            if self._store_log:
                await self._store_log.confirm(commit)
            async with asyncio.timeout(KAFKA_SECONDS):
                await self._checkpoints.confirm()
            self._checkpointed_at, self._must_checkpoint = time.monotonic(), False
            self._processor.give_warnings()

    async def _write_checkpoint(self, commit: Commit) -> Commit:
        processor, history, now = self._processor, commit.history, time.time()
        if processor.has_orders:
            await self._fill_store(is_kept=False)
            history = history if processor.carry_out_orders(self.position) else ()
        is_kept = not history or now - history[0].time >= self._config.running.history_interval
        history = history[: KEPT_GENERATIONS - is_kept]
        await self._fill_store(is_kept)
        state = processor.state()
        self._progress = replace(self._progress, checkpointed_at=now, state_bytes=state_bytes(state))
        async with asyncio.timeout(KAFKA_SECONDS):
            keys = await self._checkpoints.write(state, history)
            if self._store_log:
                await self._store_log.write_changes(self._transactions)
        history = (Kept(keys, now, self.position, FORMAT_VERSION), *history) if is_kept else history
        return replace(
            commit, checkpoint=keys, history=history, freeze=None, roll_back_to=None, forget_rows_before=None
        )

    async def _fill_store(self, is_kept: bool) -> None:
        self.is_computing = True
        for _ in self._processor.fill_store(is_kept):
            await give_way()
            if self._store_log and self._store_log.store.is_full:
                async with asyncio.timeout(KAFKA_SECONDS):
                    await self._store_log.write_early(self._transactions)
        self.is_computing = False
