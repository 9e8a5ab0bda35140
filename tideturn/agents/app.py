"""One stage of a pipeline as one Faust app, with its own group, table and transactional ids."""

import asyncio
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import faust
import faust.auth
import mode
from aiokafka.errors import KafkaError

from tideturn.agents.kafka.admin import prepare_topics
from tideturn.agents.kafka.clients import TokenFile, open_admin, open_producer
from tideturn.agents.kafka.fetches import Fetch
from tideturn.agents.kafka.internals import BulkTransport, FetchSchema, refresh_metadata
from tideturn.agents.kafka.topic_ids import TopicWatch
from tideturn.agents.kafka.transactions import refuse_taken_name
from tideturn.agents.monitoring.status import PartitionStatus, StageStatus
from tideturn.agents.partition import Partition
from tideturn.agents.state.checkpoints import CLOSING_KEY, CLOSING_VALUE
from tideturn.config import PipelineConfig
from tideturn.errors import TideturnError
from tideturn.security import Broker

_PREPARE_SECONDS = 90
_CLOSE_SECONDS = 20
_STALL_SECONDS = 180
_ROCKSDB = {
    "driver": "rocksdict",
    "write_buffer_size": 4 << 20,
    "max_write_buffer_number": 2,
    "block_cache_size": 1 << 20,
}


class FaustFailedError(Exception):
    """Faust has crashed, or is stuck outside its group. A new app may do better."""


async def prepare_stage(config: PipelineConfig) -> None:
    """A broker that has just died stays in the cluster's metadata for a while, and may be the one asked."""
    deadline = time.monotonic() + _PREPARE_SECONDS
    while True:
        try:
            return await _prepare_stage(config)
        except (KafkaError, TimeoutError) as error:
            if not getattr(error, "retriable", True) or time.monotonic() > deadline:
                raise TideturnError(f"a request to Kafka failed: {error!r}") from None
            await asyncio.sleep(0.5)


async def _prepare_stage(config: PipelineConfig) -> None:
    async with open_admin(config.broker) as admin:
        await refuse_taken_name(admin, config)
        n_partitions = await prepare_topics(admin, config)
    # A crash may have left a deletion as the changelog's last record.
    async with open_producer(config.broker) as producer:
        changelog = config.topics.changelog
        await asyncio.gather(
            *[await producer.send(changelog, CLOSING_VALUE, CLOSING_KEY, p) for p in range(n_partitions)]
        )


class PipelineApp:
    """Faust provides membership, the agent, the table and its recovery. Offsets and outputs are ours."""

    def __init__(self, status: StageStatus, data_dir: Path, watch: TopicWatch) -> None:
        config = self.config = status.config
        self._status, self._watch = status, watch
        self._partitions: dict[int, Partition] = {}
        self._closing: list[Partition] = []
        app = self._app = _new_faust_app(config, data_dir)
        raw: dict[str, Any] = {
            "key_type": bytes,
            "value_type": bytes,
            "key_serializer": "raw",
            "value_serializer": "raw",
        }
        changelog = app.topic(config.topics.changelog, acks=False, allow_empty=True, maxsize=16, **raw)
        self._table = app.Table(
            "models",
            changelog_topic=changelog,
            recovery_buffer_size=8,
            options=dict(_ROCKSDB),
            key_type=bytes,
            value_type=bytes,
        )
        source = app.topic(config.topics.input, acks=False, schema=FetchSchema(**raw))
        app.agent(source, name="learn")(self._learn)
        app.on_partitions_revoked.connect(self._on_revoked)

    async def run(self) -> None:
        """Run until cancelled, or until a partition or Faust fails."""
        starting = asyncio.create_task(self._app.start())
        try:
            await self._supervise(starting)
        finally:
            self._status.failing_since = self._status.failing_since or time.monotonic()
            await self._close_partitions()
            stopping = asyncio.create_task(self._app.stop())
            await asyncio.wait([stopping], timeout=_CLOSE_SECONDS)
            starting.cancel()

    async def _learn(self, stream: AsyncIterator[Fetch]) -> None:
        async for fetch in stream:
            if partition := self._partitions.get(fetch.partition):
                await partition.deliver(fetch)

    async def _supervise(self, starting: asyncio.Task[None]) -> None:
        app, progress, progressed_at = self._app, None, time.monotonic()
        while True:
            for partition in self._partitions.values():
                if partition.task.done() and not partition.task.cancelled():
                    partition.task.result()
            if app.crashed or (starting.done() and (starting.cancelled() or starting.exception())):
                raise FaustFailedError(f"Faust has crashed: {app.crash_reason or starting!r}")
            ready = starting.done() and not app.rebalancing and app.consumer.flow_active
            if ready:
                await self._open_partitions()
                self._status.failing_since = None
            # After some group errors aiokafka never rejoins, and Faust does not notice.
            recovered = sum(offset or 0 for offset in app.tables.recovery.active_offsets.values())
            if ready or recovered != progress:
                progress, progressed_at = recovered, time.monotonic()
            elif time.monotonic() - progressed_at > _STALL_SECONDS:
                raise FaustFailedError(f"a rebalance has made no progress for {_STALL_SECONDS} s")
            self._status.is_assigned, self._status.checked_at = ready, progressed_at
            await asyncio.sleep(0.5 if ready else 0.05)

    async def _open_partitions(self) -> None:
        # A rebalance can end before a revoked partition has closed, and it holds its store's lock until then.
        self._closing = [partition for partition in self._closing if not partition.task.done()]
        if self._closing:
            return
        topics, assignment = self.config.topics, self._app.consumer.assignment()
        inputs, changelogs = (
            {tp.partition for tp in assignment if tp.topic == t} for t in (topics.input, topics.changelog)
        )
        for number in (inputs & changelogs) - self._partitions.keys():
            self._partitions[number] = Partition(
                PartitionStatus(self.config, number, self._status.is_read), self._table, self._watch
            )
        self._status.partitions = [partition.status for partition in self._partitions.values()]
        if inputs - changelogs:
            # The input has gained partitions. Growing the changelog brings a rebalance that pairs them up.
            await prepare_stage(self.config)
            await refresh_metadata(self._app)

    async def _on_revoked(self, *_: Any, **__: Any) -> None:
        await self._close_partitions()

    async def _close_partitions(self) -> None:
        closing, self._partitions = self._partitions, {}
        self._closing += closing.values()
        self._status.partitions, self._status.is_assigned = [], False
        await asyncio.gather(*(partition.close(_CLOSE_SECONDS) for partition in closing.values()))


def _new_faust_app(config: PipelineConfig, data_dir: Path) -> Any:
    app = faust.App(
        config.topics.group,
        broker=[f"kafka://{address}" for address in config.broker.addresses],
        broker_credentials=_faust_credentials(config.broker),
        store="rocksdb://",
        datadir=data_dir / config.topics.group.removeprefix("tideturn."),
        env={},  # Otherwise variables such as BROKER_URL and APP_VERSION would override these arguments.
        web_enabled=False,
        topic_allow_declare=False,
        topic_disable_leader=True,
        table_standby_replicas=0,
        # Segments carry their own checksums, so a disk from another time or cluster does no harm.
        recovery_consistency_check=False,
        agent_supervisor=mode.CrashingSupervisor,
        broker_session_timeout=config.session_timeout,
        broker_heartbeat_interval=1.0,
        consumer_metadata_max_age_ms=15_000,
        stream_wait_empty=False,
        # Both count fetches, not records.
        stream_buffer_maxsize=4,
        broker_max_poll_records=4,
        loop=asyncio.get_running_loop(),
    )
    app.transport = BulkTransport(app.conf.broker_consumer, app)
    return app


def _faust_credentials(broker: Broker) -> Any:
    security = broker.security
    if security.token_file:
        return faust.auth.OAuthCredentials(oauth_cb=TokenFile(security.token_file), ssl_context=broker.tls)
    if security.mechanism:
        login = {"username": security.username, "password": security.read_password(), "mechanism": security.mechanism}
        return faust.SASLCredentials(**login, ssl_context=broker.tls)
    return faust.SSLCredentials(broker.tls) if broker.tls else None
