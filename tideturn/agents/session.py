"""One opening of a partition: recover the model, replay in silence, then publish and commit."""

import time
from bisect import bisect_left
from operator import attrgetter
from typing import Any

import xxhash
from msgspec.structs import replace

from tideturn.agents.kafka.internals import Fetch
from tideturn.agents.kafka.transactions import Send, Transactions
from tideturn.agents.monitoring.model_metrics import no_samples
from tideturn.agents.monitoring.progress import with_change, with_rejection
from tideturn.agents.monitoring.status import PartitionStatus
from tideturn.agents.processors import Processor
from tideturn.agents.state.checkpoints import Checkpoints
from tideturn.agents.state.store_log import StoreLog
from tideturn.errors import TideturnError
from tideturn.formats.avro import RegistryUnavailableError
from tideturn.pipeline.state import state_bytes
from tideturn.topics import Commit, Kept

_COMMIT_SECONDS = 0.025
_COMMIT_SECONDS_BEHIND = 0.5
# An idle partition commits too: that is how it learns that it was reset, or fenced.
_COMMIT_SECONDS_IDLE = 10.0
_ROWS_BEHIND = 5000
_SHOW_LAG_SECONDS = 1.0
_CHECKPOINT_BYTES_PER_SECOND = 1e6  # A large model is saved less often, to spare the broker.
_KEPT_CHECKPOINTS = 5

_offset = attrgetter("offset")


class InputLostError(TideturnError):
    """Records that the model needs are no longer in the input topic."""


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
    ) -> None:
        assert commit.replay_from is not None and commit.watermark is not None
        self._status, self._config, self._processor = status, status.config, processor
        self._transactions, self._checkpoints, self._store_log = transactions, checkpoints, store_log
        self._commit, self._watermark = commit, commit.watermark
        self.position = commit.replay_from  # The next input offset.
        self._rows, self._digest = 0, xxhash.xxh3_64()  # Since the checkpoint.
        self._committed_at = self._lag_shown_at = self._checkpointed_at = time.monotonic()
        self._lag_shown_for: int | None = None
        self._has_orders = commit.freeze is not None or commit.roll_back_to is not None
        self._must_checkpoint = processor.has_state and (not checkpoints.is_in_kafka or self._has_orders)
        self._behind, self._progress = False, commit.progress
        if not self.replaying:
            self._show()

    @property
    def replaying(self) -> bool:
        return self.position < self._watermark

    async def take(self, fetch: Fetch) -> None:
        """Process a fetch that starts at `position`."""
        records, self._behind = fetch.records, fetch.n_behind > _ROWS_BEHIND
        self._status.lag = max(0, fetch.n_behind) + fetch.end - fetch.first
        self._check_compaction(fetch)
        if self.replaying:
            n_replayed = bisect_left(records, self._watermark, key=_offset)
            await self._process(records[:n_replayed], True, publish=False)
            records, self.position = records[n_replayed:], min(fetch.end, self._watermark)
            if self.replaying:
                self._status.moved(fetch.n_behind)
                return
            self._check_replay()
            self._show()
        if self._has_orders:
            await self._commit_outputs(checkpoint=True)
        try:
            await self._process(records, fetch.n_behind > 0, publish=True)
        except RegistryUnavailableError:
            await self._commit_outputs(checkpoint=self._must_checkpoint)
            raise
        self.position = fetch.end
        self._status.moved(fetch.n_behind)
        self._status.took(records)

    def next_duty_at(self) -> float:
        """When `do_duties` next has work, on the monotonic clock."""
        if self.replaying:
            return float("inf")
        if self.position > self._watermark:
            pause = _COMMIT_SECONDS_BEHIND if self._behind else _COMMIT_SECONDS
        else:
            pause = _COMMIT_SECONDS_IDLE if self._lag_shown_for == self.position else _SHOW_LAG_SECONDS
        return min(self._committed_at + pause, self._next_checkpoint_at())

    async def do_duties(self) -> None:
        now = time.monotonic()
        if now >= self.next_duty_at():
            await self._commit_outputs(checkpoint=now >= self._next_checkpoint_at())

    async def close(self) -> None:
        """Checkpoint at the watermark, so that the next owner has nothing to replay."""
        if not self.replaying and (self.position != self._commit.replay_from or self._must_checkpoint):
            await self._commit_outputs(checkpoint=self._processor.has_state)

    def _next_checkpoint_at(self) -> float:
        if self._must_checkpoint or (self._store_log and self._store_log.store.is_full):
            return 0.0
        if self.position == self._commit.replay_from or not self._processor.has_state:
            return float("inf")
        throttle = self._checkpoints.bytes_written / _CHECKPOINT_BYTES_PER_SECOND
        return self._checkpointed_at + max(self._config.running.checkpoint_interval, throttle)

    async def _process(self, records: list[Any], has_more: bool, *, publish: bool) -> None:
        sends = await self._processor.process(records, has_more)
        self._rows += len(records)
        for send in sends:
            if send.topic == self._processor.main_output:
                self._digest.update(b"".join(send.values))  # type: ignore[arg-type]
            if publish:
                self._count(send)
                await self._transactions.write(send)

    def _count(self, send: Send) -> None:
        if send.topic == self._config.topics.rejected:
            self._progress = with_rejection(self._progress, dict(send.headers)["code"].decode())
        elif send.topic == self._config.topics.changes:
            self._progress, features = with_change(self._progress, send.values[0] or b"")
            self._status.name_features(features)

    def _show(self) -> None:
        """Only at the watermark, where the processor's counts are those of the committed output."""
        status = self._status
        status.unsaved = self._rows
        status.show(self._processor.scored(self._progress), self._processor.reading() if status.is_read else no_samples)

    def _check_compaction(self, fetch: Fetch) -> None:
        if fetch.n_compacted:
            topic, span = self._config.topics.input, f"from offset {fetch.first} to {fetch.end - 1}"
            if fetch.first >= self._commit.gaps_below:
                raise InputLostError(f"{topic} was compacted before use: {span}, {fetch.n_compacted} records are gone.")
            self._processor.say_once(f"{topic} has been compacted, so only the records that remain are learned")

    def _check_replay(self) -> None:
        if self._rows != self._commit.rows:
            raise InputLostError(
                f"the model had learned {self._commit.rows} records since its checkpoint, but the input now has "
                f"{self._rows} there (it was compacted or replaced)."
            )
        if self._digest.hexdigest() != self._commit.digest:
            self._must_checkpoint = True
            self._processor.say_once("replay gave other predictions than were published: has the build or CPU changed?")

    async def _commit_outputs(self, *, checkpoint: bool) -> None:
        self._committed_at = now = time.monotonic()
        commit = replace(self._commit, watermark=self.position)
        if checkpoint:
            commit = await self._write_checkpoint(commit)
        if checkpoint or not self._processor.has_state:
            commit, self._rows, self._digest = replace(commit, replay_from=self.position), 0, xxhash.xxh3_64()
        progress = replace(self._processor.scored(self._progress), lag=self._status.lag)
        commit = replace(commit, rows=self._rows, digest=self._digest.hexdigest(), progress=progress)
        show_lag = checkpoint or now - self._lag_shown_at >= _SHOW_LAG_SECONDS
        await self._transactions.commit(commit, show_lag=show_lag)
        self._status.has_committed(is_progress=self.position > self._watermark or not self._status.lag)
        self._commit, self._watermark = commit, self.position
        if show_lag:
            if checkpoint or self._lag_shown_for != self.position:
                self._show()
            self._lag_shown_at, self._lag_shown_for = now, self.position
        if checkpoint:
            if self._store_log:
                self._store_log.confirm(commit)
            await self._checkpoints.confirm()
            self._checkpointed_at, self._must_checkpoint, self._has_orders = time.monotonic(), False, False
            self._processor.give_warnings()

    async def _write_checkpoint(self, commit: Commit) -> Commit:
        if self._has_orders:
            self._processor.carry_out_orders()
        history, now = commit.history, time.time()
        is_kept = not history or now - history[0].time >= self._config.running.history_interval
        history = history[: _KEPT_CHECKPOINTS - is_kept]
        state = self._processor.state()
        self._progress = replace(self._progress, checkpointed_at=now, state_bytes=state_bytes(state))
        keys = await self._checkpoints.write(state, history)
        if self._store_log:
            await self._store_log.write_changes(self._transactions)
        history = (Kept(keys, now, self.position), *history) if is_kept else history
        return replace(commit, checkpoint=keys, history=history, freeze=None, roll_back_to=None)
