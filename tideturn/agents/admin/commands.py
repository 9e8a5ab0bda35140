"""Changing a pipeline from outside, by writing commit records as its owner.

A running worker is fenced by this, and reopens from the new records.
"""

import asyncio
import datetime
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass

from aiokafka import TopicPartition
from msgspec.structs import replace

from tideturn.agents.kafka.admin import prepare_topics, topic_sizes
from tideturn.agents.kafka.clients import offset_range, open_admin, open_reader, read_range
from tideturn.agents.kafka.topic_ids import read_topic_ids
from tideturn.agents.kafka.transactions import first_commit, open_transactions, read_commit
from tideturn.agents.upgrade import forgo_upgrade, upgrade
from tideturn.config import PipelineConfig
from tideturn.errors import StateError, TideturnError
from tideturn.pipeline.input.times import seconds_in
from tideturn.topics import Commit, Topics

_PATIENCE_SECONDS = 300


@dataclass
class _Held:
    """A fenced partition. Its `commit` is written back."""

    stage: PipelineConfig
    partition: int
    commit: Commit
    start: int = 0  # Of its input.
    end: int = 0
    input_id: str | None = None
    can_replay: bool = True


@asynccontextmanager
async def _holding(stages: list[PipelineConfig], *, even_unreadable: bool = False) -> AsyncIterator[list[_Held]]:
    async with asyncio.timeout(_PATIENCE_SECONDS), AsyncExitStack() as stack:
        admin = await stack.enter_async_context(open_admin(stages[0].broker))
        reader = await stack.enter_async_context(open_reader(stages[0].broker))
        places = [(stage, p) for stage in stages for p in range(await prepare_topics(admin, stage))]
        writers = [
            await stack.enter_async_context(open_transactions(stage.broker, stage.topics, p)) for stage, p in places
        ]
        held, ids = [], await read_topic_ids(admin, [stage.topics.input for stage in stages])
        for stage, partition in places:
            commit = first_commit(stage.topics, int(time.time()))  # An epoch that cannot have been used.
            with suppress(StateError) if even_unreadable else nullcontext():
                commit = await read_commit(reader, stage.topics, partition)
            offsets = await offset_range(reader, TopicPartition(stage.topics.input, partition))
            held.append(_Held(stage, partition, commit, *offsets, ids.get(stage.topics.input)))
            if commit.lessons_from is not None and stage.routing.joins:
                start, end = await offset_range(reader, TopicPartition(stage.topics.lessons, partition))
                held[-1].can_replay = start <= commit.lessons_from <= end
        yield held
        await asyncio.gather(*(writer.commit(h.commit, show_lag=True) for writer, h in zip(writers, held, strict=True)))


async def reset_pipeline(config: PipelineConfig, *, keep_model: bool, rewind: bool) -> int:
    """Returns the number of models."""
    if not rewind:
        async with open_admin(config.broker) as admin:
            for stage in config.stages():
                await prepare_topics(admin, stage)
    await (forgo_upgrade(config) if rewind else upgrade(config))
    async with _holding(config.stages(), even_unreadable=rewind) as partitions:
        models = [held for held in partitions if held.stage.role == "model"]
        epoch = 1 + max(held.commit.epoch for held in partitions)
        if not rewind and models[0].commit.input != config.topics.input:
            await _hand_over_input(config, partitions)
        for held in partitions:
            held.commit = _after_reset(held, epoch, keep_model, rewind)
    return len(models)


def _after_reset(held: _Held, epoch: int, keep_model: bool, rewind: bool) -> Commit:
    old, stage = held.commit, held.stage.stage
    fresh = first_commit(stage.topics, epoch)
    is_same_input = old.input == stage.topics.input and old.topic_ids.get(old.input) in (None, held.input_id)
    can_go_on = is_same_input and old.committed_offset is not None and old.committed_offset <= held.end
    position = max(held.start, old.committed_offset or 0) if can_go_on else held.start
    if rewind:
        position = held.end if stage.has_internal_input else held.start  # The stages before will write it all anew.
    elif keep_model or stage.role != "model":
        if stage.role == "joiner" and not keep_model:
            old = replace(old, forget_rows_before=epoch)
        if stage.has_store and can_go_on and (old.replay_from or 0) >= held.start and held.can_replay:
            return old  # Nothing is lost here, and skipping its replay would lose waiting rows.
        kept_ids = {name: topic_id for name, topic_id in old.topic_ids.items() if name != old.input}
        fresh = replace(
            old, input=stage.topics.input, rows=0, digest="", topic_ids=kept_ids, cuts=(), lessons_from=None
        )
    return replace(fresh, replay_from=position, committed_offset=position, gaps_below=held.end)


async def _hand_over_input(config: PipelineConfig, partitions: list[_Held]) -> None:
    """A router has come or gone, so whichever stage now reads the input goes on from where the predictions end."""
    source, models = config.running.input, [held for held in partitions if held.stage.role == "model"]
    if (old_input := models[0].commit.input) == source:
        positions = [held.commit for held in models]
    elif old_input.startswith(f"tideturn.{config.name}.by-"):
        async with open_admin(config.broker) as admin, open_reader(config.broker) as reader:
            router, sizes = Topics.of(config.name, source, "router"), await topic_sizes(admin)
            positions = [await read_commit(reader, router, number) for number in range(sizes[router.commits])]
            for held in models[: sizes.get(old_input, 0)]:
                place = TopicPartition(old_input, held.partition)
                end = (await offset_range(reader, place))[1]
                async for _ in read_range(reader, place, held.commit.committed_offset or 0, end):
                    raise TideturnError(
                        f"{old_input} holds rows that are yet to be predicted: let the old config catch up"
                    )
    else:
        return  # It has moved to another topic, which it reads from the start.
    for held in partitions:
        if held.stage.topics.input == source and held.partition < len(positions):
            position = positions[held.partition].committed_offset
        elif held.stage.role == "model":
            position = held.end  # What a router has put there meanwhile, it will send again.
        else:
            continue
        held.commit = replace(held.commit, input=held.stage.topics.input, committed_offset=position, topic_ids={})
        held.can_replay = False


async def set_frozen(config: PipelineConfig, frozen: bool) -> None:
    async with _holding([config]) as partitions:
        for held in partitions:
            held.commit = replace(held.commit, freeze=frozen)


async def roll_back(config: PipelineConfig, before: str) -> list[str]:
    """Returns a line about each partition."""
    try:
        moment = datetime.datetime.fromisoformat(before).timestamp()
    except ValueError:
        moment = time.time() - seconds_in(before)
    lines = []
    async with _holding([config]) as partitions:
        for held in partitions:
            history = [kept for kept in held.commit.history if kept.format_version > 1 or not config.spec.group_by]
            kept = next((kept for kept in history if kept.time <= moment), None)
            if kept is None:
                times = ", ".join(_shown(kept.time) for kept in history) or "none"
                raise TideturnError(f"partition {held.partition} has no checkpoint that early. It has kept: {times}")
            held.commit = replace(held.commit, roll_back_to=kept)
            lines.append(f"Partition {held.partition} goes back to {_shown(kept.time)}, at offset {kept.offset}.")
    return lines


def _shown(moment: float) -> str:
    return datetime.datetime.fromtimestamp(moment).astimezone().isoformat(timespec="seconds")
