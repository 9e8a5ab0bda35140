"""Short-lived clients for looking at topics and creating them."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from itertools import count, repeat, takewhile
from pathlib import Path
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.abc import AbstractTokenProvider
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import (
    InvalidConfigurationError,
    InvalidPartitionsError,
    InvalidRequestError,
    KafkaError,
    NodeNotReadyError,
    PolicyViolationError,
    SaslAuthenticationFailed,
    TopicAlreadyExistsError,
    UnknownTopicOrPartitionError,
    UnsupportedSaslMechanismError,
    for_code,
)

from tideturn.config import PipelineConfig
from tideturn.errors import TideturnError, unknown_name
from tideturn.security import Broker

_CONNECT_SECONDS = 8
_CREATE_SECONDS = 30
# Managed clusters forbid some settings. A topic works without these, so they are left out in turn.
_OPTIONAL_SETTINGS = ("segment.bytes", "max.message.bytes")
_REFUSED_SETTING = (PolicyViolationError, InvalidConfigurationError, InvalidRequestError)


class UnreachableError(TideturnError, ConnectionError):
    """A command ends on this, but a running partition waits it out like any other lost connection."""


class TokenFile(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, path: str) -> None:
        self._path = Path(path)

    async def token(self) -> str:
        return self._path.read_text().strip()


def _credentials(broker: Broker) -> dict[str, Any]:
    security = broker.security
    return {
        "security_protocol": security.chosen_protocol,
        "ssl_context": broker.tls,
        "sasl_mechanism": security.mechanism or "PLAIN",
        "sasl_plain_username": security.username,
        "sasl_plain_password": security.read_password(),
        "sasl_oauth_token_provider": TokenFile(security.token_file) if security.token_file else None,
    }


@asynccontextmanager
async def open_admin(broker: Broker) -> AsyncIterator[Any]:
    admin = AIOKafkaAdminClient(bootstrap_servers=broker.addresses, **_credentials(broker))
    try:
        try:
            await asyncio.wait_for(admin.start(), _CONNECT_SECONDS)
        except NodeNotReadyError:
            raise  # One broker has answered, and another has not.
        except (KafkaError, OSError, ValueError):
            raise UnreachableError(await _why_unreachable(broker)) from None
        yield admin
    finally:
        await admin.close()


async def _why_unreachable(broker: Broker) -> str:
    """aiokafka only logs why a bootstrap failed, so connect once more to find out."""
    try:
        host, port, _ = collect_hosts(broker.addresses, randomize=False)[0]
        (await asyncio.wait_for(create_conn(host, port, **_credentials(broker)), 2)).close()
    except (SaslAuthenticationFailed, UnsupportedSaslMechanismError) as error:
        return f"the broker at {broker} refused the {broker.security.mechanism} login ({type(error).__name__})"
    except ssl.SSLError as error:
        return f"TLS with the broker at {broker} failed: {error}. Check [security]'s certificates."
    except KafkaError:
        return f"the broker at {broker} hung up on {broker.security.chosen_protocol}. Check [security]."
    except (OSError, ValueError):
        pass
    return f"cannot reach a Kafka broker at {broker}. Check the address, or start one with `tideturn broker`."


@asynccontextmanager
async def open_reader(broker: Broker) -> AsyncIterator[Any]:
    """A consumer outside any group, which sees only committed records."""
    reader = AIOKafkaConsumer(
        bootstrap_servers=broker.addresses,
        **_credentials(broker),
        isolation_level="read_committed",
        auto_offset_reset="earliest",
        enable_auto_commit=False,
        fetch_max_wait_ms=50,
    )
    try:
        await reader.start()
        yield reader
    finally:
        # Just after an assignment, aiokafka's fetcher swallows its cancellation and needs a second one.
        with suppress(TimeoutError):
            await asyncio.wait_for(reader.stop(), 2)


@asynccontextmanager
async def open_producer(broker: Broker, **options: Any) -> AsyncIterator[Any]:
    producer = AIOKafkaProducer(
        bootstrap_servers=broker.addresses, enable_idempotence=True, **_credentials(broker), **options
    )
    try:
        await producer.start()
        yield producer
    finally:
        # Stopping waits for pending sends, which never end if the broker is away.
        try:
            await asyncio.wait_for(producer.stop(), 2)
        except (KafkaError, TimeoutError):
            producer._sender.sender_task.cancel()
            await producer.client.close()


def fill_batch(
    batch: Any, keys: Iterable[bytes | None], values: Iterable[bytes | None], headers: Iterable[Any] = ()
) -> int:
    """Append messages until the batch is full, and return how many went in. An empty one takes any message."""
    # The batch's own `append` is a Python wrapper that takes longer than the compiled one inside it.
    now, offsets = repeat(int(time.time() * 1000)), count(batch._relative_offset)
    n_appended = len(
        list(takewhile(bool, map(batch._builder.append, offsets, now, keys, values, repeat(list(headers)))))
    )
    batch._relative_offset += n_appended
    return n_appended


async def offset_range(reader: Any, partition: TopicPartition) -> tuple[int, int]:
    """The first offset that is still there, and the one after the last that is committed."""
    first, end = await reader.beginning_offsets([partition]), await reader.end_offsets([partition])
    return first[partition], end[partition]


async def read_range(reader: Any, partition: TopicPartition, first: int, end: int) -> AsyncIterator[Any]:
    """The records from `first` to at least `end`."""
    if first >= end:
        return
    reader.assign([partition])
    reader.seek(partition, first)
    while await reader.position(partition) < end:
        # A fetch of transaction markers alone moves the position and returns nothing: so poll briefly.
        for record in (await reader.getmany(timeout_ms=20)).get(partition, ()):
            yield record


async def describe_topics(admin: Any) -> dict[str, list[Any]]:
    """Each topic's partitions. All are listed, because asking for one by name may create it."""
    return {topic["topic"]: topic["partitions"] for topic in await admin.describe_topics()}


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
    sources = [name for name in (config.running.input, config.routing.labels) if name]
    for source in sources:
        if source not in existing:
            hint = unknown_name("topic", source, (name for name in existing if not name.startswith("__")))
            raise TideturnError(
                f"a topic to read does not exist, or no ACL allows it: {hint}\n"
                "Create it first, for example with `tideturn feed`."
            )
    sizes, n_replicas = [len(existing[source]) for source in sources], len(existing[sources[0]][0]["replicas"])
    await ensure_topics(admin, topics.outputs(config.spec.task), max(sizes), n_replicas)
    if config.routing.joins:
        await ensure_topics(admin, topics.logs(topics.merged), 1, n_replicas)
    if config.is_routed:
        # A group's partition follows from their number, which therefore never changes.
        n_models = {"global": 1, "group": len(existing.get(topics.routed, ())) or sizes[0]}.get(
            config.routed_by, sizes[0]
        )
        await ensure_topics(admin, topics.logs(topics.routed), n_models, n_replicas)
    n_partitions, state = len((await describe_topics(admin))[topics.input]), topics.state(config.has_store)
    await ensure_topics(admin, state, n_partitions, n_replicas)
    if len(existing.get(topics.changelog, ())) > n_partitions:
        raise TideturnError(
            f"{topics.input} has fewer partitions than {topics.changelog}, so the input or the scope is not what "
            "this pipeline began with. Give the pipeline a new name."
        )
    for name in state:
        if (await topic_settings(admin, name))["cleanup.policy"] != "compact":
            raise TideturnError(f"the topic {name} needs cleanup.policy=compact, or retention will delete state")
    return n_partitions
