"""Noticing that a topic has been deleted, or deleted and made again.

A new topic's offsets start from 0, so once it has grown they show nothing. Only its id (KIP-516) differs.
"""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from aiokafka.errors import KafkaError, UnknownTopicOrPartitionError
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Int64, Schema, TaggedFields

from tideturn.agents.kafka.clients import open_admin
from tideturn.agents.kafka.internals import send_request
from tideturn.config import PipelineConfig
from tideturn.errors import TideturnError

QUICKEST_REMAKE_SECONDS = 0.1  # No topic is deleted, made again and filled in less.

_POLL_SECONDS = 1.0
_ANSWER_SECONDS = 3.0
_SPREADING_SECONDS = 2.5  # One broker may not yet have heard of a topic that is new.

_TEXT, _TAGS, _NUMBERS = CompactString("utf-8"), ("tags", TaggedFields), CompactArray(Int32)
_ID = (("id_high", Int64), ("id_low", Int64))
_PARTITION = (("error_code", Int16), *((name, Int32) for name in ("index", "leader", "leader_epoch")))
_PARTITIONS = CompactArray(*_PARTITION, *((name, _NUMBERS) for name in ("replicas", "in_sync", "offline")), _TAGS)


class _MetadataResponse(Response):  # type: ignore[misc]
    """Version 11 of Kafka's Metadata API, which Kafka has had since 2.8. aiokafka stops at 5, which has no ids."""

    API_KEY, API_VERSION = 3, 11
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", CompactArray(("node_id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT), _TAGS)),
        ("cluster_id", _TEXT),
        ("controller_id", Int32),
        (
            "topics",
            CompactArray(
                *(("error_code", Int16), ("name", _TEXT), *_ID, ("is_internal", Boolean)),
                *(("partitions", _PARTITIONS), ("authorized_operations", Int32), _TAGS),
            ),
        ),
        _TAGS,
    )


class _MetadataStruct(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, FLEXIBLE_VERSION, RESPONSE_TYPE = 3, 11, True, _MetadataResponse
    SCHEMA = Schema(
        ("topics", CompactArray(*_ID, ("name", _TEXT), _TAGS)),
        ("allow_auto_topic_creation", Boolean),
        ("include_authorized_operations", Boolean),
        _TAGS,
    )


class _MetadataRequest(Request[_MetadataStruct]):  # type: ignore[misc]
    API_KEY = 3

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def build(self, kind: type[_MetadataStruct]) -> _MetadataStruct:
        return kind([(0, 0, name, {}) for name in self._names], False, False, {})


async def read_topic_ids(admin: Any, names: Collection[str]) -> dict[str, str | None]:
    """None for a topic that does not exist. The id is empty on a cluster that has none."""
    try:
        response = await send_request(admin, _MetadataRequest(names))
    except NotImplementedError:  # The broker is too old to have ids.
        existing = await admin.list_topics()
        return {name: "" if name in existing else None for name in names}
    ids: dict[str, str | None] = {}
    for error_code, name, high, low, *_ in response.topics:
        if error_code == UnknownTopicOrPartitionError.errno:
            ids[name] = None
        elif not error_code:
            ids[name] = f"{high % 2**64:016x}{low % 2**64:016x}" if high or low else ""
    return ids


class TopicLostError(TideturnError):
    """A topic was deleted while the pipeline ran."""


class TopicWatch:
    """Polls the ids of all the topics of one pipeline."""

    def __init__(self, config: PipelineConfig) -> None:
        self._broker, self._names = config.broker, config.topic_names()
        self.ids: dict[str, str] = {}
        self._inputs = [stage.topics.input for stage in config.stages()]
        self._missing_since: dict[str, float] = {}
        self._confirmed_at = self._all_due_at = float("-inf")
        self._is_wanted, self._has_polled = asyncio.Event(), asyncio.Event()

    async def confirm(self, moment: float) -> None:
        """Wait until the topics are known to have been the same at a moment, on the monotonic clock."""
        while self._confirmed_at < moment - QUICKEST_REMAKE_SECONDS:
            self._has_polled.clear()
            self._is_wanted.set()
            await self._has_polled.wait()

    async def run(self) -> None:
        """Until cancelled, or until a topic is lost."""
        while True:
            with suppress(KafkaError, OSError):  # The partitions say so if the cluster is away.
                async with open_admin(self._broker) as admin:
                    while True:
                        await self._poll(admin)
            await asyncio.sleep(QUICKEST_REMAKE_SECONDS)

    async def _poll(self, admin: Any) -> None:
        """Once a second for all topics, and in between for the inputs, if a partition is waiting for that."""
        self._is_wanted.clear()
        asked_at, names = time.monotonic(), self._inputs
        if asked_at >= self._all_due_at:
            names, self._all_due_at = self._names, asked_at + _POLL_SECONDS
        self._compare(await asyncio.wait_for(read_topic_ids(admin, names), _ANSWER_SECONDS), asked_at)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_wanted.wait(), self._all_due_at - time.monotonic())
        await asyncio.sleep(asked_at + QUICKEST_REMAKE_SECONDS - time.monotonic())

    def _compare(self, ids: dict[str, str | None], asked_at: float) -> None:
        for name, topic_id in ids.items():
            if topic_id is None:
                if asked_at - self._missing_since.setdefault(name, asked_at) > _SPREADING_SECONDS:
                    raise TopicLostError(f"the topic {name} was deleted")
            elif self.ids.setdefault(name, topic_id) != topic_id:
                raise TopicLostError(f"the topic {name} was deleted and made again")
            else:
                self._missing_since.pop(name, None)
        if not self._missing_since:
            self._confirmed_at = asked_at
            self._has_polled.set()
