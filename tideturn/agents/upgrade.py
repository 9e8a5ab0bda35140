"""Carrying a late-label pipeline over from format 1, once, before its stages start.

In format 1, routers sent whole rows and labels to `merged`. One joiner gave each row a numbered ticket, and sent rows
and lessons on to the models' log. So there are two steps, each of which can be broken off and taken up again:

1. All that the old joiner knew, and all that it had yet to read, is written to the new logs.
2. Each model reads its old log to the end, and then takes over the input from where its router had got to.

Other pipelines need none of this, since their topics are the same as before.
"""

import asyncio
import functools
import logging
import math
import tempfile
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, closing
from dataclasses import replace as dataclass_replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from aiokafka import TopicPartition
from aiokafka.errors import KafkaError
from msgspec.structs import replace

from tideturn.agents.kafka.admin import topic_sizes
from tideturn.agents.kafka.barrier import Offsets
from tideturn.agents.kafka.clients import offset_range, open_admin, open_producer, open_reader, read_range
from tideturn.agents.kafka.fetches import Fetch
from tideturn.agents.kafka.transactions import Send, first_commit, open_transactions, read_commit, read_last_record
from tideturn.agents.monitoring.status import PartitionStatus
from tideturn.agents.processors.model import ModelProcessor
from tideturn.agents.processors.opening import open_processor
from tideturn.agents.session import Session
from tideturn.agents.state.checkpoints import Changelog, Checkpoints, read_checkpoint
from tideturn.agents.state.store_log import StoreLog
from tideturn.agents.turns import give_way, in_turns
from tideturn.config import PipelineConfig
from tideturn.errors import InputLostError
from tideturn.formats.decoder import Records
from tideturn.pipeline.features.series import COUNT
from tideturn.pipeline.pending import tickets_for
from tideturn.pipeline.state import FORMAT_VERSION
from tideturn.pipeline.store import Store
from tideturn.stages.joiner import Joiner
from tideturn.stages.messages import Label, LabelNotes, Lessons, RowNotes, by_joiner, encoded, join_keys
from tideturn.stages.model import PLACE, output_of
from tideturn.topics import Commit, Topics

log = logging.getLogger(__name__)

_SENDS_PER_COMMIT = 200
_RECORDS_PER_FETCH = 20
_FIRST_POSITION = 1 << 40  # New tickets are numbered from here, above all old ones.
_NEVER = 1e18


class _Progress(Commit, frozen=True, kw_only=True):
    """The old joiner's commit record, in which the upgrade notes how far it has got."""

    n_sent: int = 0
    is_exported: bool = False
    is_upgraded: bool = False


class _Waiter(msgspec.Struct, array_like=True):
    ticket: int | None  # None for a label that came before its row.
    label: Label | None
    owner: int = 0
    partition: int = 0
    offset: int = 0


class _Entry(msgspec.Struct, array_like=True):
    id: str | None
    time: float
    offset: int
    key: bytes | None
    value: bytes | None  # None for a label.
    label: Label | None
    is_timed: bool = True


class _Arrival(msgspec.Struct):
    from_labels: bool
    partition: int
    owner: int
    entries: list[_Entry]


class _Parcel(Records):
    tickets: list[int | None] = []  # noqa: RUF012
    lessons: list[tuple[int, Label | None, int, int]] = []  # noqa: RUF012  # Ticket, label, partition and offset.


_Known = tuple[str | None, float, _Waiter]  # With its id, and the time at which its wait began.
_decode_parcel = msgspec.msgpack.Decoder(_Parcel).decode


def _old_joiner(config: PipelineConfig) -> Topics:
    group = f"tideturn.{config.name}.joiner"
    own = {name: f"{group}.{name}" for name in ("commits", "changelog", "store")}
    return dataclass_replace(config.topics, input=f"tideturn.{config.name}.merged", group=group, **own)


async def upgrade(config: PipelineConfig) -> None:
    """Of several workers that start together, the one that Kafka assigns the old log to does the work."""
    old = _old_joiner(config)
    if not config.routing.joins or await _is_upgraded(config, old):
        return
    log.info("%s is being upgraded from the topics of tideturn 0.2", config.name, extra={"pipeline": config.name})
    options = {"group_id": f"tideturn.{config.name}.upgrade", "max_poll_interval_ms": 2**31 - 1}
    async with open_reader(config.broker, **options) as member:
        member.subscribe([old.commits])
        while not await _is_upgraded(config, old):
            try:
                await (_upgrade(config, old) if member.assignment() else asyncio.sleep(0.5))
            except (KafkaError, TimeoutError) as error:  # Another worker may have taken over.
                log.warning("going back to the last commit after %r", error, extra={"pipeline": config.name})
                await asyncio.sleep(2)


async def forgo_upgrade(config: PipelineConfig) -> None:
    """For a pipeline that starts afresh."""
    if config.routing.joins and not await _is_upgraded(config, old := _old_joiner(config)):
        async with open_transactions(config.broker, old, 0) as transactions:
            done = _Progress(format_version=FORMAT_VERSION, input=old.input, is_upgraded=True)
            await transactions.commit(done, show_lag=False)


async def _is_upgraded(config: PipelineConfig, old: Topics) -> bool:
    async with open_admin(config.broker) as admin:
        if old.commits not in await topic_sizes(admin):
            return True
    async with open_reader(config.broker) as reader:
        return (await _progress(reader, old)).is_upgraded


async def _progress(reader: Any, old: Topics) -> _Progress:
    record = await read_last_record(reader, old, 0) or msgspec.json.encode(first_commit(old))
    return replace(msgspec.json.decode(record, type=_Progress), format_version=FORMAT_VERSION)


async def _upgrade(config: PipelineConfig, old: Topics) -> None:
    async with AsyncExitStack() as stack:
        reader = await stack.enter_async_context(open_reader(config.broker))
        sizes = await topic_sizes(await stack.enter_async_context(open_admin(config.broker)))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tideturn-")))
        transactions = await stack.enter_async_context(open_transactions(config.broker, old, 0))
        progress = await _progress(reader, old)
        if not progress.is_exported:
            # This ends any transaction that a router left open, behind which records would be hidden.
            for topics in (Topics.of(config.name, "", role) for role in ("router", "labels")):
                for partition in range(sizes.get(topics.commits, 0)):
                    async with open_transactions(config.broker, topics, partition):
                        pass
            n_sent = 0
            async for send in _Export(config, old, progress, reader, sizes).sends(folder):
                if (n_sent := n_sent + 1) > progress.n_sent:
                    await transactions.write(send)
                    if n_sent % _SENDS_PER_COMMIT == 0:
                        await transactions.commit(replace(progress, n_sent=n_sent), show_lag=False)
            await transactions.commit(progress := replace(progress, is_exported=True), show_lag=False)
        for partition in range(sizes[config.topics.routed]):
            await _drain_model(config, partition, reader, folder)
        await transactions.commit(replace(progress, is_upgraded=True), show_lag=False)


class _Export:
    """It gives the same messages each time, so that those which have been sent can be skipped by their count."""

    def __init__(self, config: PipelineConfig, old: Topics, commit: Commit, reader: Any, sizes: dict[str, int]) -> None:
        self._config, self._old, self._commit, self._reader, self._sizes = config, old, commit, reader, sizes
        self._owners = range(sizes[config.topics.routed])
        self._epochs: list[int] = []
        self._n_labelled = 0

    async def sends(self, folder: Path) -> AsyncIterator[Send]:
        reader, commit, changelog = self._reader, self._commit, TopicPartition(self._old.changelog, 0)
        self._epochs = [(await read_commit(reader, self._config.topics, owner)).epoch for owner in self._owners]
        state = (await read_checkpoint(commit.checkpoint, {}, reader, changelog)).metadata if commit.checkpoint else {}
        store_log = StoreLog(self._old.store, 0, commit.epoch, folder / "joiner")
        with closing(store_log.store) as store:
            await store_log.recover(commit, reader, lambda: None)
            for name in ("early", "rows") if state else ():
                for page in _pages(store, name, state[name]):
                    for send in self._notes(self._known_in(page, store, is_early=name == "early")):
                        yield send
                    await give_way()
        if state:
            await self._carry_counts(state["counts"])
        tickets = await self._tickets_since(state.get("next_ticket", 0))
        merged = TopicPartition(self._old.input, 0)
        start, end = await offset_range(reader, merged)
        first = start if commit.replay_from is None else commit.replay_from
        if first < start:
            raise InputLostError(f"records of {merged.topic} were deleted before use.")
        async for record in read_range(reader, merged, first, end):
            arrival = msgspec.msgpack.decode(record.value, type=_Arrival)
            for send in self._passed_on(arrival, tickets if record.offset < (commit.committed_offset or 0) else None):
                yield send

    def _known_in(self, page: list[Any], store: Store, is_early: bool) -> Iterator[_Known]:
        for (name, start), stored in zip(page, store.get_many(join_keys([name for name, _ in page])), strict=True):
            if stored and ((waiter := msgspec.msgpack.decode(stored, type=_Waiter)).ticket is None) == is_early:
                self._n_labelled += not is_early and waiter.label is not None
                yield name, start if abs(start) < _NEVER else math.nan, waiter

    def _passed_on(self, arrival: _Arrival, tickets: dict[tuple[int, int], list[int]] | None) -> Iterator[Send]:
        """`tickets` is None if the old joiner had not read it. A label that it had taught is harmless a second time."""
        known: list[_Known] = []
        rows = Records(arrival.partition)
        for entry in arrival.entries:
            time, place = entry.time if entry.is_timed else math.nan, (arrival.partition, entry.offset)
            if entry.value is None:
                known.append((entry.id, time, _Waiter(None, entry.label)))
            elif tickets is None:
                parts = entry.offset, entry.key, entry.value, round(entry.time * 1000)
                for column, part in zip((rows.offsets, rows.keys, rows.values, rows.timestamps), parts, strict=True):
                    column.append(part)  # type: ignore[attr-defined]
            elif tickets.get(place):
                known.append((entry.id, time, _Waiter(tickets[place].pop(0), entry.label, arrival.owner, *place)))
        yield from self._notes(known)
        if rows.offsets:
            yield Send.unkeyed(self._config.topics.routed, arrival.owner, encoded(rows))

    def _notes(self, known: Iterable[_Known]) -> Iterator[Send]:
        lanes: dict[tuple[int, int] | None, list[_Known]] = {}
        for each in known:
            lanes.setdefault(None if each[2].ticket is None else (each[2].owner, each[2].partition), []).append(each)
        for lane, members in lanes.items():
            names, times, waiters = map(list, zip(*members, strict=True))
            labels: list[Any] = [waiter.label for waiter in waiters]
            notes: RowNotes | LabelNotes = LabelNotes(join_keys(names), times, labels)
            if lane:
                references = [_reference(waiter.ticket, waiter.partition, waiter.offset) for waiter in waiters]
                notes = RowNotes(lane[0], self._epochs[lane[0]], lane[1], join_keys(names), times, references, labels)
            for joiner, part in by_joiner(notes, self._sizes[self._config.topics.join]):
                yield Send.unkeyed(self._config.topics.join, joiner, encoded(part))

    async def _tickets_since(self, first_ticket: int) -> dict[tuple[int, int], list[int]]:
        """By partition and offset, those that the old joiner gave out after its checkpoint."""
        tickets: dict[int, tuple[int, int]] = {}
        for owner in self._owners if self._commit.replay_from != self._commit.committed_offset else ():
            place = TopicPartition(self._config.topics.routed, owner)
            start, end = await offset_range(self._reader, place)
            span, has_earlier_ticket, first = 64, False, end
            while first > start and not has_earlier_ticket:
                first, span = max(start, end - span), span * 8
                async for record in read_range(self._reader, place, first, end):
                    parcel = _decode_parcel(record.value)
                    given = [pair for pair in zip(parcel.tickets, parcel.offsets, strict=False) if pair[0] is not None]
                    # A row that was sent again had its first ticket once more, so one old ticket shows nothing.
                    has_earlier_ticket |= len(given) > 1 and all(pair[0] < first_ticket for pair in given)  # type: ignore[operator]
                    for ticket, offset in given:
                        if ticket is not None and ticket >= first_ticket:
                            tickets[ticket] = min(
                                tickets.get(ticket, (parcel.partition, offset)), (parcel.partition, offset)
                            )
        by_place: dict[tuple[int, int], list[int]] = {}
        for ticket in sorted(tickets):
            by_place.setdefault(tickets[ticket], []).append(ticket)
        return by_place

    async def _carry_counts(self, counts: dict[str, int]) -> None:
        """They go into a first checkpoint of the first new joiner, but for the rows that it will count again."""
        config = dataclass_replace(self._config, role="joiner")
        joiner = Joiner(Store(), config.routing)
        joiner.counts = counts | {"waiting": 0, "joined": counts["joined"] - self._n_labelled}
        async with (
            open_transactions(config.broker, config.topics, 0) as transactions,
            open_producer(config.broker) as producer,
        ):
            keys = await Checkpoints(_changelog(producer, config, 0)).write(joiner.state(), ())
            await transactions.commit(replace(first_commit(config.topics), checkpoint=keys), show_lag=False)


def _pages(store: Store, name: str, queue: dict[str, Any]) -> Iterator[list[Any]]:
    yield queue["head"][::-1]
    for number in range(*queue["pages"]):
        yield msgspec.msgpack.decode(store.get(b"%b%d" % (name.encode(), number)) or b"")
    yield queue["tail"]


def _reference(ticket: int, partition: int, offset: int) -> bytes:
    return np.array((partition, offset, -1), PLACE).tobytes() + tickets_for(np.array([ticket]), None)[0]


def _changelog(producer: Any, config: PipelineConfig, partition: int) -> Changelog:
    place, disk = TopicPartition(config.topics.changelog, partition), dict[bytes, bytes]()
    return Changelog(place, lambda: disk, lambda key, value: producer.send_and_wait(place.topic, value, key, partition))


class _OldLogProcessor(ModelProcessor):
    async def process(self, records: Sequence[Any]) -> list[Send]:
        series, sends = self.pipeline.transforms.state()["series"], []
        series[COUNT] = max(series[COUNT], _FIRST_POSITION)
        for record in records:
            parcel = _decode_parcel(record.value)
            sends += await (self._hold(parcel) if parcel.tickets else super().process([record]))
            references = [_reference(ticket, *place) for ticket, _, *place in parcel.lessons]
            lessons = Lessons(self._commit.epoch, references, [lesson[1] for lesson in parcel.lessons])
            sends += self._sends(await in_turns(self.stage.learn(lessons)))
        return sends

    async def _hold(self, parcel: _Parcel) -> list[Send]:
        """The joiners have been told of these rows under their old tickets."""
        (rows,), store = self._decoder.decode(parcel), self.pipeline.store
        rows.batch.labels[:] = math.nan
        outcome = await in_turns(self.pipeline.process_in_steps(rows.batch))
        held = store.take_many([ticket for _, answers in outcome.answers for ticket in answers.tickets or ()])
        for row, value in zip(outcome.answered_rows, held, strict=True):
            if (ticket := parcel.tickets[row]) is not None and value:
                store.take(ticket.to_bytes(8))
                store.put(tickets_for(np.array([ticket]), None)[0], value)
        return self._sends(output_of(rows, outcome))


async def _drain_model(config: PipelineConfig, partition: int, reader: Any, folder: Path) -> None:
    draining = dataclass_replace(config, running=replace(config.running, format="avro"))  # Which reads the old log.
    topics, place = draining.topics, TopicPartition(draining.topics.input, partition)
    async with AsyncExitStack() as stack:
        transactions = await stack.enter_async_context(open_transactions(config.broker, topics, partition))
        commit = await read_commit(reader, topics, partition)
        if commit.input != topics.input:
            return
        start, end = await offset_range(reader, place)
        commit = (
            commit if commit.replay_from is not None else replace(commit, replay_from=start, committed_offset=start)
        )
        if (commit.replay_from or 0) < start:
            raise InputLostError(f"records of {place.topic} were deleted before use.")
        checkpoints = Checkpoints(
            _changelog(await stack.enter_async_context(open_producer(config.broker)), config, partition)
        )
        await checkpoints.open(commit, reader, False)
        store_log = StoreLog(topics.store, partition, commit.epoch, folder)
        stack.callback(store_log.store.close)
        await store_log.recover(commit, reader, lambda: None)
        load, offsets = functools.partial(checkpoints.load, reader=reader), Offsets(config.broker)
        processor = await open_processor(draining, partition, commit, load, store_log.store, offsets, _OldLogProcessor)
        await processor.process([])
        session = Session(
            PartitionStatus(draining, partition, False), commit, processor, transactions, checkpoints, store_log
        )
        records: list[Any] = []
        async for record in read_range(reader, place, session.position, end):
            if len(records) == _RECORDS_PER_FETCH:
                await _give(session, records, record.offset, end)
                records = []
            records.append(record)
        await _give(session, records, max(end, session.position), end)
        await session.checkpoint()
        if config.topics.input != topics.input:
            routed = await read_commit(reader, Topics.of(config.name, config.topics.input, "router"), partition)
            position = routed.committed_offset
            position = (
                (await offset_range(reader, TopicPartition(config.topics.input, partition)))[0]
                if position is None
                else position
            )
            commit = replace(session.commit, input=config.topics.input, replay_from=position, committed_offset=position)
            await transactions.commit(commit, show_lag=False)


async def _give(session: Session, records: list[Any], stop: int, end: int) -> None:
    await session.take(Fetch(0, session.position, stop, records, time.monotonic(), end - stop))
    await session.do_duties()
