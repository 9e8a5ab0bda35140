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

from tideturn.agents.kafka.clients import offset_range, open_admin, open_reader, prepare_topics
from tideturn.agents.kafka.topic_ids import read_topic_ids
from tideturn.agents.kafka.transactions import first_commit, open_transactions, read_commit
from tideturn.config import PipelineConfig
from tideturn.errors import ConfigError, StateError, TideturnError
from tideturn.pipeline.input.times import seconds_in
from tideturn.topics import Commit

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


@asynccontextmanager
async def _holding(stages: list[PipelineConfig], *, even_unreadable: bool = False) -> AsyncIterator[list[_Held]]:
    async with asyncio.timeout(_PATIENCE_SECONDS), AsyncExitStack() as stack:
        admin = await stack.enter_async_context(open_admin(stages[0].broker))
        reader = await stack.enter_async_context(open_reader(stages[0].broker))
        places = [(stage, p) for stage in stages for p in range(await prepare_topics(admin, stage))]
        writers = [await stack.enter_async_context(open_transactions(*place)) for place in places]
        held, ids = [], await read_topic_ids(admin, [stage.topics.input for stage in stages])
        for stage, partition in places:
            commit = first_commit(stage.topics, int(time.time()))  # An epoch that cannot have been used.
            with suppress(StateError) if even_unreadable else nullcontext():
                commit = await read_commit(reader, stage.topics, partition)
            offsets = await offset_range(reader, TopicPartition(stage.topics.input, partition))
            held.append(_Held(stage, partition, commit, *offsets, ids.get(stage.topics.input)))
        yield held
        await asyncio.gather(*(writer.commit(h.commit, show_lag=True) for writer, h in zip(writers, held, strict=True)))


async def reset_pipeline(config: PipelineConfig, *, keep_model: bool, rewind: bool) -> int:
    """Returns the number of models."""
    async with _holding(config.stages(), even_unreadable=rewind) as partitions:
        for held in partitions:
            old, topics = held.commit, held.stage.topics
            fresh = first_commit(topics, old.epoch + 1)
            is_same_input = old.input == topics.input and old.topic_ids.get(old.input) in (None, held.input_id)
            can_go_on = is_same_input and old.watermark is not None and old.watermark <= held.end
            position = max(held.start, old.watermark or 0) if can_go_on else held.start
            if rewind:
                # The routers will write the internal logs anew.
                position = held.end if topics.input in (topics.merged, topics.routed) else held.start
            elif keep_model or held.stage.role != "model":
                if held.stage.has_store and can_go_on and (old.replay_from or 0) >= held.start:
                    continue  # Nothing is lost here, and skipping its replay would lose waiting rows.
                kept_ids = {name: topic_id for name, topic_id in old.topic_ids.items() if name != old.input}
                fresh = replace(old, input=topics.input, rows=0, digest="", topic_ids=kept_ids)
            held.commit = replace(fresh, replay_from=position, watermark=position, gaps_below=held.end)
    return sum(held.stage.role == "model" for held in partitions)


async def set_frozen(config: PipelineConfig, frozen: bool) -> None:
    async with _holding([config]) as partitions:
        for held in partitions:
            held.commit = replace(held.commit, freeze=frozen)


async def roll_back(config: PipelineConfig, before: str) -> list[str]:
    """Returns a line about each partition."""
    if config.spec.group_by or config.spec.task == "clustering":
        raise ConfigError("a rollback cannot go with `group_by` or clustering")
    try:
        moment = datetime.datetime.fromisoformat(before).timestamp()
    except ValueError:
        moment = time.time() - seconds_in(before)
    lines = []
    async with _holding([config]) as partitions:
        for held in partitions:
            history = held.commit.history
            kept = next((kept for kept in history if kept.time <= moment), None)
            if kept is None:
                times = ", ".join(_shown(kept.time) for kept in history) or "none"
                raise TideturnError(f"partition {held.partition} has no checkpoint that early. It has kept: {times}")
            held.commit = replace(held.commit, roll_back_to=kept)
            lines.append(f"Partition {held.partition} goes back to {_shown(kept.time)}, at offset {kept.offset}.")
    return lines


def _shown(moment: float) -> str:
    return datetime.datetime.fromtimestamp(moment).astimezone().isoformat(timespec="seconds")
