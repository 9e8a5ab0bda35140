"""Clients that are set up for the config's cluster, and close when they should."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.abc import AbstractTokenProvider
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import (
    KafkaError,
    NodeNotReadyError,
    SaslAuthenticationFailed,
    UnsupportedSaslMechanismError,
)

from tideturn.errors import TideturnError
from tideturn.security import Broker

_CONNECT_SECONDS = 8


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
async def open_reader(broker: Broker, **options: Any) -> AsyncIterator[Any]:
    """Unless the options say otherwise, a consumer outside any group, which sees only committed records."""
    usual = {"isolation_level": "read_committed", "auto_offset_reset": "earliest", "fetch_max_wait_ms": 50}
    reader = AIOKafkaConsumer(
        bootstrap_servers=broker.addresses, **_credentials(broker), enable_auto_commit=False, **usual | options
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
            from tideturn.agents.kafka.internals import abandon_sends

            abandon_sends(producer)
            await producer.client.close()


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
