"""A running pipeline's models, rebuilt from Kafka without disturbing the workers."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any

from aiokafka import TopicPartition

from tideturn.agents.kafka.admin import topic_sizes
from tideturn.agents.kafka.clients import offset_range, open_admin, open_reader, read_range
from tideturn.agents.kafka.transactions import read_commit
from tideturn.agents.processors.model import ModelProcessor
from tideturn.agents.state.checkpoints import read_checkpoint
from tideturn.agents.state.store_log import epoch_prefix
from tideturn.config import PipelineConfig
from tideturn.errors import TideturnError
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.groups.cache import group_of_entry, partition_of
from tideturn.pipeline.groups.export import pipeline_of_group, scores_of_group
from tideturn.pipeline.state import State
from tideturn.pipeline.store import Store
from tideturn.topics import Commit

_RECORDS_PER_BATCH = 500


async def read_models(
    config: PipelineConfig, only: int | None, group: str | None, with_groups: bool = False
) -> tuple[dict[int, Pipeline], dict[str, Any]]:
    """The models by partition, and counts that concern the whole pipeline. Groups' records come only on request."""
    if group is not None and not config.spec.group_by:
        raise TideturnError(f"{config.name} has no `group_by`")
    async with open_admin(config.broker) as admin:
        sizes = await topic_sizes(admin)
    n_partitions = sizes.get(config.topics.commits, 0)
    only = partition_of(group, n_partitions) if group is not None and n_partitions else only
    pipelines: dict[int, Pipeline] = {}
    counts: dict[str, Any] = {}
    async with open_reader(config.broker) as reader:
        for partition in (p for p in range(n_partitions) if only in (None, p)):
            commit, state = await _checkpoint(reader, config, partition)
            if not state:
                continue
            if group is not None or (with_groups and config.spec.group_by):
                store = await _read_store(reader, config, partition, commit, lambda name: group in (None, name))
                pipelines[partition] = Pipeline.restore(state, {}, store=store)
            else:
                pipelines[partition] = await _caught_up(reader, config, partition, commit, state)
            if group is not None:
                counts = {"group": group, "group_scores": scores_of_group(pipelines[partition], group)}
                pipelines[partition] = pipeline_of_group(pipelines[partition], group)
            elif config.spec.group_by:
                report = pipelines[partition].report()
                served = {
                    key: report[key] for key in report if key.startswith("served_") or key in ("groups", "changes")
                }
                counts.setdefault("fleets", []).append({"partition": partition} | served)
        for stage in (stage for stage in config.stages() if stage.role == "joiner" and pipelines):
            joined: Counter[str] = Counter()
            for partition in range(sizes.get(stage.topics.commits, 0)):
                if state := (await _checkpoint(reader, stage, partition))[1]:
                    joined.update(state.metadata["counts"])
            counts |= {"labels": dict(joined)} if joined else {}
    if not pipelines:
        where = "" if only is None else f" on partition {only}"
        raise TideturnError(f"{config.name} has no model{where} yet: has a worker run it?")
    return pipelines, counts


async def _checkpoint(reader: Any, stage: PipelineConfig, partition: int) -> tuple[Commit, State | None]:
    commit = await read_commit(reader, stage.topics, partition)
    changelog = TopicPartition(stage.topics.changelog, partition)
    return commit, await read_checkpoint(commit.checkpoint, {}, reader, changelog) if commit.checkpoint else None


async def _caught_up(reader: Any, config: PipelineConfig, partition: int, commit: Commit, state: State) -> Pipeline:
    """As of the last commit. It stays at its checkpoint if a replay would need the store, or input that is gone."""
    if config.stage.has_store or commit.input != config.topics.input:
        return Pipeline.restore(state, {})
    # The stored model is shown as it is, whatever the config now says.
    processor = ModelProcessor(dataclasses.replace(config, options={}), partition, commit, state)
    source, first, stop = TopicPartition(commit.input, partition), commit.replay_from or 0, commit.committed_offset or 0
    start, end = await offset_range(reader, source)
    if start <= first and stop <= end:
        records = []
        async for record in read_range(reader, source, first, stop):
            if record.offset < stop:
                records.append(record)
            if len(records) == _RECORDS_PER_BATCH:
                await processor.process(records)
                records = []
        await processor.process(records)
    return processor.pipeline


async def _read_store(
    reader: Any, config: PipelineConfig, partition: int, commit: Commit, is_wanted: Callable[[str], bool]
) -> Store:
    log, prefix, store = TopicPartition(config.topics.store, partition), epoch_prefix(commit.epoch), Store()
    async for record in read_range(reader, log, *await offset_range(reader, log)):
        if record.key.startswith(prefix) and is_wanted(group_of_entry(key := record.key.removeprefix(prefix))):
            store.take(key) if record.value is None else store.put(key, record.value)
    return store
