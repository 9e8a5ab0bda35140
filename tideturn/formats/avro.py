"""Avro records, as a Confluent-style schema registry frames them, to JSON."""

import decimal
import io
import json
from collections.abc import Sequence
from typing import Any

import aiohttp
import fastavro
from yarl import URL

from tideturn.errors import BadRecordError
from tideturn.formats.decoder import Record
from tideturn.pipeline.input.decoding import MAX_RECORD_BYTES

_HEADER_BYTES = 5  # A zero, and the schema's id.
_NO_SUCH_SCHEMA = 40403  # The registry's own error code. Any other 404 is a wrong address.
_MAX_SCHEMAS = 1000


class RegistryUnavailableError(ConnectionError):
    """The records may well be good, so the partition waits."""


class AvroDecoder:
    """Each record is read with the schema that wrote it, so fields may come and go as they do in JSON."""

    def __init__(self, address: str) -> None:
        self._address = URL(address)
        self._schemas: dict[int, Any] = {}

    async def to_json(self, records: Sequence[Any]) -> tuple[list[Record], list[tuple[Any, BadRecordError]]]:
        """A record that is JSON already, as labels often are, passes as it is."""
        if len(self._schemas) > _MAX_SCHEMAS:
            self._schemas.clear()
        converted, rejected, unknown = [], [], set()
        for record in records:
            value = record.value
            if value and value[0] == 0 and _HEADER_BYTES <= len(value) <= MAX_RECORD_BYTES:
                schema_id = int.from_bytes(value[1:_HEADER_BYTES])
                if schema_id not in self._schemas and schema_id not in unknown:
                    await self._fetch(schema_id)
                try:
                    row = fastavro.schemaless_reader(io.BytesIO(value[_HEADER_BYTES:]), self._schemas[schema_id], None)
                    value = json.dumps(row, default=_plain).encode()
                # fastavro raises whatever its reader happens to hit in a damaged record.
                except Exception as error:
                    if schema_id not in self._schemas:
                        unknown.add(schema_id)
                    cause = "the registry has no such Avro schema" if schema_id in unknown else type(error).__name__
                    rejected.append(
                        (record, BadRecordError("invalid_avro", f"not Avro of schema {schema_id}: {cause}"))
                    )
                    continue
            converted.append(Record(record.offset, record.timestamp, record.key, value))
        return converted, rejected

    async def _fetch(self, schema_id: int) -> None:
        answer = await self._get("schemas", "ids", str(schema_id))
        if answer and answer.get("schemaType", "AVRO") == "AVRO":
            self._schemas[schema_id] = await self._parse(answer, {})

    async def _parse(self, answer: dict[str, Any], named: dict[str, Any]) -> Any:
        """`named` gathers the types that other subjects define."""
        for reference in answer.get("references", ()):
            if reference["name"] not in named:
                await self._parse(
                    await self._get("subjects", reference["subject"], "versions", str(reference["version"])), named
                )
        return fastavro.parse_schema(json.loads(answer["schema"]), named)

    async def _get(self, *path: str) -> Any:
        shown = self._address.with_user(None)
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10)) as session,
                session.get(self._address.joinpath(*path)) as response,
            ):
                answer = await response.json(content_type=None) if response.status in (200, 404) else None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise RegistryUnavailableError(f"the schema registry at {shown} gave {type(error).__name__}") from None
        if isinstance(answer, dict) and response.status == 404 and answer.get("error_code") == _NO_SUCH_SCHEMA:
            return None
        if response.status != 200 or not isinstance(answer, dict) or "schema" not in answer:
            raise RegistryUnavailableError(f"the schema registry at {shown} answered with status {response.status}")
        return answer


def _plain(value: Any) -> Any:
    return (
        float(value) if isinstance(value, decimal.Decimal) else value.hex() if isinstance(value, bytes) else str(value)
    )
