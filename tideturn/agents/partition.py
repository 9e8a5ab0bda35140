"""Keeps one assigned partition running: opens sessions, feeds them an unbroken input, reopens after errors."""

import asyncio
import functools
import logging
import time
from collections import deque
from contextlib import AsyncExitStack, suppress
from typing import Any

from aiokafka import TopicPartition
from aiokafka import errors as kafka
from msgspec.structs import replace

from tideturn.agents.kafka.barrier import Offsets
from tideturn.agents.kafka.clients import offset_range, open_admin, open_reader
from tideturn.agents.kafka.fetches import ROWS_PER_FETCH, Fetch
from tideturn.agents.kafka.internals import database_of
from tideturn.agents.kafka.topic_ids import QUICKEST_REMAKE_SECONDS, TopicWatch
from tideturn.agents.kafka.transactions import first_commit, open_transactions, read_commit, refuse_lost_commits
from tideturn.agents.lessons import LessonFeed
from tideturn.agents.monitoring.status import PartitionStatus, place_of
from tideturn.agents.processors.opening import open_processor
from tideturn.agents.session import KAFKA_SECONDS, Session
from tideturn.agents.state.checkpoints import Changelog, Checkpoints
from tideturn.agents.state.store_log import StoreLog
from tideturn.agents.turns import give_way
from tideturn.errors import ConfigError, InputLostError, StateError, TideturnError
from tideturn.topics import Commit

log = logging.getLogger(__name__)

_COMPUTING_SECONDS = 1.0  # A closing partition gives up a step that takes longer than this. Its successor replays it.
_REOPEN_SECONDS = 2.0  # Over one heartbeat, so that a deposed worker finds out before it fences its successor.
_QUIET_SECONDS = 5.0
_MAX_WAITING_ROWS = ROWS_PER_FETCH
_LESSON_READER = {"auto_offset_reset": "none", "fetch_max_wait_ms": 500}
_HOPELESS = (
    kafka.MessageSizeTooLargeError,
    kafka.TopicAuthorizationFailedError,
    kafka.GroupAuthorizationFailedError,
    kafka.TransactionalIdAuthorizationFailed,
)


class Partition:
    def __init__(self, status: PartitionStatus, table: Any, watch: TopicWatch) -> None:
        config, number = status.config, status.number
        self.status, self._config, self._table, self._watch = status, config, table, watch
        self._log = logging.LoggerAdapter(log, place_of(config, number))
        self._consumer = table.app.consumer
        self._input = TopicPartition(config.topics.input, number)
        self._inbox: deque[Fetch] = deque()
        self._arrived, self._drained = asyncio.Event(), asyncio.Event()
        self._sought_at = float("inf")  # Fetches taken before this are from the wrong place.
        self._taken_at = 0.0  # When the latest fetch that was used had come.
        self._heard_at = time.monotonic()  # When input last came, or was last looked for.
        self._session: Session | None = None
        self._lessons: LessonFeed | None = None
        self._closing = False
        self.task = asyncio.create_task(self._run(), name=f"{config.title}[{number}]")

    async def deliver(self, fetch: Fetch) -> None:
        if fetch.taken_at < self._sought_at:
            return
        self._inbox.append(fetch)
        self._arrived.set()
        if sum(len(waiting.records) for waiting in self._inbox) >= _MAX_WAITING_ROWS:
            self._drained.clear()
            await self._drained.wait()

    async def close(self, seconds: float) -> None:
        """Commit and checkpoint if that can be done in time. Nothing is lost if it cannot."""
        self._closing = True
        self._arrived.set()
        if session := self._session:
            session.is_closing = True
        await asyncio.wait([self.task], timeout=_COMPUTING_SECONDS)
        if not (session and session.is_computing):
            await asyncio.wait([self.task], timeout=seconds)
        self.task.cancel()
        await asyncio.wait([self.task])

    async def _run(self) -> None:
        while not self._closing:
            try:
                await self._run_session()
            except _HOPELESS as error:
                raise TideturnError(f"the broker refused a request: {error!r}") from None
            except (kafka.KafkaError, kafka.IllegalOperation, OSError) as error:
                self.status.has_failed(error)
                self._log.warning("going back to the last commit after %r", error)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wait_for_closing(), _REOPEN_SECONDS)

    async def _wait_for_closing(self) -> None:
        while not self._closing:
            self._arrived.clear()
            await self._arrived.wait()

    async def _run_session(self) -> None:
        async with AsyncExitStack() as resources:
            resources.callback(self._discard_input)
            session = await self._open(resources)
            while not self._closing:
                await self._step(session)
            await session.close()

    async def _open(self, resources: AsyncExitStack) -> Session:
        config, number = self._config, self._input.partition
        checkpoints, store_log = Checkpoints(self._changelog()), None
        async with open_reader(config.broker) as reader:
            async with asyncio.timeout(KAFKA_SECONDS):
                await self._watch.confirm(time.monotonic())
                transactions = await resources.enter_async_context(
                    open_transactions(config.broker, config.topics, number)
                )
                commit = await read_commit(reader, config.topics, number)
                start, end = await offset_range(reader, self._input)
                if commit == first_commit(config.topics):
                    async with open_admin(config.broker) as admin:
                        await refuse_lost_commits(admin, config.topics, number)
            if commit.replay_from is None:
                commit = replace(commit, replay_from=start, committed_offset=start, gaps_below=end)
            commit, is_changelog_new = self._with_present_topics(commit)
            await checkpoints.open(commit, reader, is_changelog_new)
            if config.stage.has_store:
                store_log = StoreLog(config.topics.store, number, commit.epoch, self._table.app.conf.datadir)
                resources.callback(store_log.store.close)
                await store_log.recover(commit, reader, self.status.moved)
            load = functools.partial(checkpoints.load, reader=reader)
            store, offsets = (
                store_log.store if store_log else None,
                await resources.enter_async_context(Offsets(config.broker)),
            )
            processor = await open_processor(config, number, commit, load, store, offsets)
        cuts = []
        if config.role == "model" and config.routing.joins:
            reader = await resources.enter_async_context(open_reader(config.broker, **_LESSON_READER))
            self._lessons = LessonFeed(reader, TopicPartition(config.topics.lessons, number), self._arrived.set)
            resources.push_async_callback(self._lessons.stop)
            cuts = await self._lessons.start(commit)
        session = self._session = Session(self.status, commit, processor, transactions, checkpoints, store_log, cuts)
        await self._seek(session.position, needed_end=commit.committed_offset or 0)
        # A replay may have nothing but lessons to take, and then no fetch need come.
        await session.take(
            Fetch(number, session.position, session.position, [], time.monotonic(), end - session.position)
        )
        source = "a checkpoint" if commit.checkpoint else "a new model" if config.role == "model" else "no state"
        self._log.info("running from offset %d with %s", commit.committed_offset, source)
        return session

    def _changelog(self) -> Changelog:
        table, number = self._table, self._input.partition
        disk, send = functools.partial(database_of, table, number), functools.partial(table.send_changelog, number)
        return Changelog(TopicPartition(self._config.topics.changelog, number), disk, send, (table.data.offset_key,))

    def _with_present_topics(self, commit: Commit) -> tuple[Commit, bool]:
        """The commit with today's topic ids, if it is about the same input and store; and if the changelog is new."""
        topics, ids = self._config.topics, self._watch.ids
        replaced = {name for name, then in commit.topic_ids.items() if (ids.get(name) or then) != then}
        if commit.input != topics.input:
            problem = f"it is set up to read {topics.input!r}, but has been reading {commit.input!r}."
            if self._config.spec.entities or commit.input.endswith(".by-entity"):
                problem += (
                    " `entities` decide which model a row goes to. "
                    f"`tideturn reset CONFIG {self._config.name} --keep-model` keeps the models and goes on from here."
                )
            raise ConfigError(problem)
        if topics.input in replaced:
            raise InputLostError(f"{topics.input} was deleted and made again, so the offsets read are not its own.")
        if topics.store in replaced:
            raise StateError(f"{topics.store} was deleted")
        present = {name: ids[name] for name in (topics.input, topics.store, topics.changelog) if ids.get(name)}
        if topics.changelog in replaced:  # The session's first checkpoint fills it again, from the local disk.
            return replace(commit, topic_ids=present, history=()), True
        return replace(commit, topic_ids=present), False

    async def _step(self, session: Session) -> None:
        lessons_at = float("inf")
        if self._lessons and self._lessons.has_lessons:
            if time.monotonic() >= session.next_lessons_at:
                await session.take_lessons(self._lessons)
                await give_way()
            lessons_at = session.next_lessons_at
        if not self._inbox:
            self._drained.set()
            self._arrived.clear()
            wait = min(session.next_duty_at(), lessons_at, self._heard_at + _QUIET_SECONDS) - time.monotonic()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._arrived.wait(), 0 if self._closing else wait)
            if not self._inbox and time.monotonic() - self._heard_at >= _QUIET_SECONDS and not self._closing:
                async with asyncio.timeout(KAFKA_SECONDS):
                    await self._check_silence(session)
                self._heard_at = time.monotonic()
            if not self.status.lag:
                self.status.moved()
        elif self._inbox[0].first != session.position:
            await self._seek(session.position, needed_end=session.position)
        else:
            fetch = self._inbox.popleft()
            while self._inbox and self._inbox[0].first == fetch.end and len(fetch.records) < ROWS_PER_FETCH // 2:
                following = self._inbox.popleft()
                fetch.records += following.records
                fetch.end, fetch.n_behind, fetch.taken_at = following.end, following.n_behind, following.taken_at
                fetch.n_compacted += following.n_compacted
            self._drained.set()
            if fetch.taken_at - self._taken_at > QUICKEST_REMAKE_SECONDS:  # The records may be of another topic.
                await asyncio.wait_for(self._watch.confirm(fetch.taken_at), KAFKA_SECONDS)
            self._taken_at = fetch.taken_at
            await session.take(fetch)
            self._heard_at = time.monotonic()
        await session.do_duties()

    async def _check_silence(self, session: Session) -> None:
        # Faust can drop fetches, and aiokafka skips deleted records: if nothing follows, only this shows it.
        if await self._consumer.position(self._input) != session.position and not self._inbox:
            await self._seek(session.position, needed_end=session.position)
        if self.status.is_read:  # Input that is there but never comes makes the worker unhealthy.
            session.note_lag((await self._consumer.highwaters(self._input))[self._input])

    async def _seek(self, offset: int, needed_end: int) -> None:
        self._discard_input()
        async with asyncio.timeout(KAFKA_SECONDS), open_reader(self._config.broker) as reader:
            start, end = await offset_range(reader, self._input)
        if start > offset:
            deleted = f"offsets {offset} to {start - 1} of {self._input.topic} were deleted before use"
            raise InputLostError(f"{deleted}. Is the retention too short?")
        if end < needed_end:
            raise InputLostError(
                f"{self._input.topic} ends at offset {end}, but was read up to {needed_end}. Was it made again?"
            )
        # A fetch from the old place may still slip in; it will not fit, and brings us back here.
        self._sought_at = time.monotonic()
        await asyncio.wait_for(self._consumer.seek_wait({self._input: offset}), KAFKA_SECONDS)

    def _discard_input(self) -> None:
        self._sought_at = float("inf")
        self._inbox.clear()
        self._drained.set()
