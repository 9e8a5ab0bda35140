"""Looking at topics, and creating them."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from aiokafka.admin import NewPartitions, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import (
    InvalidConfigurationError,
    InvalidPartitionsError,
    InvalidRequestError,
    PolicyViolationError,
    TopicAlreadyExistsError,
    UnknownTopicOrPartitionError,
    for_code,
)

from tideturn.config import PipelineConfig
from tideturn.errors import TideturnError, unknown_name

_CREATE_SECONDS = 30
# Managed clusters forbid some settings. A topic works without these, so they are left out in turn.
_OPTIONAL_SETTINGS = ("segment.bytes", "max.message.bytes")
_REFUSED_SETTING = (PolicyViolationError, InvalidConfigurationError, InvalidRequestError)


async def describe_topics(admin: Any) -> dict[str, list[Any]]:
    """Each topic's partitions. All are listed, because asking for one by name may create it."""
    return {topic["topic"]: topic["partitions"] for topic in await admin.describe_topics()}


async def topic_sizes(admin: Any) -> dict[str, int]:
    return {name: len(partitions) for name, partitions in (await describe_topics(admin)).items()}


async def ensure_topics(admin: Any, settings: Mapping[str, dict[str, str]], n_partitions: int, n_replicas: int) -> None:
    """Create the topics that are missing and grow those with too few partitions. Others may be doing so too."""
    settings = dict(settings)
    async with asyncio.timeout(_CREATE_SECONDS):
        while True:
            existing = await describe_topics(admin)
            missing = [
                NewTopic(n, n_partitions, n_replicas, topic_configs=s) for n, s in settings.items() if n not in existing
            ]
            small = {n: NewPartitions(n_partitions) for n in settings if 0 < len(existing.get(n, ())) < n_partitions}
            if not missing and not small:
                return
            for name, code, *reason in (await admin.create_topics(missing)).topic_errors if missing else ():
                optional = [key for key in _OPTIONAL_SETTINGS if key in settings[name]]
                if for_code(code) in _REFUSED_SETTING and optional:
                    settings[name] = {key: value for key, value in settings[name].items() if key != optional[0]}
                elif code and code != TopicAlreadyExistsError.errno:
                    raise TideturnError(f"cannot create the topic {name}: {for_code(code).__name__} {reason}")
            if small:
                with suppress(InvalidPartitionsError):
                    await admin.create_partitions(small)
            await asyncio.sleep(0.1)


async def topic_settings(admin: Any, topic: str) -> dict[str, str]:
    for _ in range(50):
        (response,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
        code, reason, _, _, entries = response.resources[0]
        if code != UnknownTopicOrPartitionError.errno:  # A new topic takes a moment to reach every broker.
            break
        await asyncio.sleep(0.1)
    if code:
        raise for_code(code)(f"cannot read the settings of {topic}: {reason}")
    return {name: value for name, value, *_ in entries}


async def prepare_topics(admin: Any, config: PipelineConfig) -> int:
    """Make a stage's topics, and those that it writes to, match the sources. Returns its number of partitions."""
    existing, topics = await describe_topics(admin), config.topics
    sources = config.topology.sources
    for source in sources:
        if source not in existing:
            hint = unknown_name("topic", source, (name for name in existing if not name.startswith("__")))
            raise TideturnError(
                f"a topic to read does not exist, or no ACL allows it: {hint}\n"
                "Create it first, for example with `tideturn feed`."
            )
    sizes, n_replicas = await topic_sizes(admin), len(existing[sources[0]][0]["replicas"])
    await ensure_topics(admin, config.outputs(), max(sizes[source] for source in sources), n_replicas)
    for log in config.topology.logs(sizes):
        if log.may_grow or log.name not in sizes:
            await ensure_topics(admin, topics.logs(log.name), log.n_partitions, n_replicas)
    n_partitions, state = (await topic_sizes(admin))[topics.input], topics.state(config.stage.has_store)
    await ensure_topics(admin, state, n_partitions, n_replicas)
    if len(existing.get(topics.changelog, ())) > n_partitions:
        raise TideturnError(
            f"{topics.input} has fewer partitions than {topics.changelog}, so the input, the scope or the "
            "entities are not what this pipeline began with. Give the pipeline a new name."
        )
    for name in state:
        if (await topic_settings(admin, name))["cleanup.policy"] != "compact":
            raise TideturnError(f"the topic {name} needs cleanup.policy=compact, or retention will delete state")
    return n_partitions
