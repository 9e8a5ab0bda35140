"""A running pipeline's models, rebuilt from Kafka without disturbing the workers."""

from typing import Any

from aiokafka import TopicPartition

from tideturn.agents.kafka.clients import describe_topics, offset_range, open_admin, open_reader, read_range
from tideturn.agents.kafka.transactions import read_commit
from tideturn.agents.processors import ModelProcessor
from tideturn.agents.state.checkpoints import read_checkpoint
from tideturn.agents.state.store_log import epoch_prefix
from tideturn.config import PipelineConfig
from tideturn.errors import TideturnError
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.state import State
from tideturn.stages.fleet import load_member, partition_of_group
from tideturn.stages.model import Server, fleet_report
from tideturn.topics import Commit

_RECORDS_PER_BATCH = 500


async def peek(
    config: PipelineConfig, only: int | None, group: str | None
) -> tuple[dict[int, Pipeline], dict[str, Any]]:
    """The models by partition, and counts that concern the whole pipeline."""
    if group is not None and not config.spec.group_by:
        raise TideturnError(f"{config.name} has no `group_by`")
    async with open_admin(config.broker) as admin:
        n_partitions = len((await describe_topics(admin)).get(config.topics.commits, ()))
    only = partition_of_group(group, n_partitions) if group is not None and n_partitions else only
    pipelines: dict[int, Pipeline] = {}
    counts: dict[str, Any] = {} if group is None else {"group": group}
    async with open_reader(config.broker) as reader:
        for partition in (p for p in range(n_partitions) if only in (None, p)):
            commit, state = await _checkpoint(reader, config, partition)
            if state and group is not None:
                pipelines[partition] = await _member(reader, config, partition, commit, group)
            elif state:
                pipelines[partition] = await _caught_up(reader, config, partition, commit, state)
                if fleet := state.metadata.get("fleet"):
                    counts.setdefault("fleets", []).append(
                        {"partition": partition} | fleet_report(config.spec, fleet["counts"])
                    )
        if pipelines and config.routing.joins and (state := (await _checkpoint(reader, config.stages()[-2], 0))[1]):
            counts["labels"] = state.metadata["counts"]
    if not pipelines:
        where = "" if only is None else f" on partition {only}"
        raise TideturnError(f"{config.name} has no model{where} yet: has a worker run it?")
    return pipelines, counts


async def _checkpoint(reader: Any, stage: PipelineConfig, partition: int) -> tuple[Commit, State | None]:
    commit, changelog = (
        await read_commit(reader, stage.topics, partition),
        TopicPartition(stage.topics.changelog, partition),
    )
    return commit, await read_checkpoint(commit.checkpoint, {}, reader, changelog) if commit.checkpoint else None


async def _caught_up(reader: Any, config: PipelineConfig, partition: int, commit: Commit, state: State) -> Pipeline:
    """As of the last commit. It stays at its checkpoint if a replay would need the store, or input that is gone."""
    pipeline, source = Pipeline.restore(state, {}), TopicPartition(commit.input, partition)
    first, watermark = commit.replay_from or 0, commit.watermark or 0
    start, end = await offset_range(reader, source)
    if not config.has_store and start <= first and watermark <= end:
        processor, records = ModelProcessor(config, partition, Server(pipeline.spec, pipeline, None)), []
        async for record in read_range(reader, source, first, watermark):
            if record.offset < watermark:
                records.append(record)
            if len(records) == _RECORDS_PER_BATCH:
                await processor.process(records, True)
                records = []
        await processor.process(records, False)
    return pipeline


async def _member(reader: Any, config: PipelineConfig, partition: int, commit: Commit, group: str) -> Pipeline:
    log, ending, pieces = TopicPartition(config.topics.store, partition), f"/{group}".encode(), {}
    async for record in read_range(reader, log, *await offset_range(reader, log)):
        if record.key.endswith(ending):
            pieces[record.key] = record.value
    if member := load_member(lambda key: pieces.get(epoch_prefix(commit.epoch) + key), group):
        return member.pipeline
    raise TideturnError(f"{config.name} has no group {group!r} as of its last checkpoint")
