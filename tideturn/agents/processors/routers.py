"""The two stages that keep no state: the router of the input, and that of the labels."""

from collections.abc import Sequence
from typing import Any

from tideturn.agents.kafka.transactions import Send
from tideturn.agents.processors.base import Processor
from tideturn.config import PipelineConfig
from tideturn.formats.avro import AvroDecoder
from tideturn.formats.decoder import JsonDecoder, Records
from tideturn.stages.labels import LabelRouter
from tideturn.stages.messages import Rejection, encoded
from tideturn.stages.router import Router


class _SourceProcessor(Processor):
    has_state = False

    def __init__(self, config: PipelineConfig, partition: int, sizes: dict[str, int]) -> None:
        super().__init__(config, partition)
        self._sizes, self._avro = sizes, AvroDecoder(address) if (address := config.running.schema_registry) else None

    async def _as_json(self, records: Sequence[Any]) -> tuple[Records, list[Rejection]]:
        records, undecodable = await self._avro.to_json(records) if self._avro else (records, [])
        rejections = [Rejection(self._partition, r.offset, r.key, r.value, fault) for r, fault in undecodable]
        return Records.of(self._partition, records, self._config.routing.joins), rejections


class RouterProcessor(_SourceProcessor):
    def __init__(self, config: PipelineConfig, partition: int, sizes: dict[str, int]) -> None:
        super().__init__(config, partition, sizes)
        self._router = Router(config.spec, config.routing_field, sizes[self._topics.routed])

    async def process(self, records: Sequence[Any]) -> list[Send]:
        readable, rejections = await self._as_json(records)
        sends = [Send.unkeyed(self._topics.routed, owner, encoded(run)) for owner, run in self._router.route(readable)]
        return [*sends, *self._rejections(self._topics.input, rejections)]


class LabelsProcessor(_SourceProcessor):
    def __init__(self, config: PipelineConfig, partition: int, sizes: dict[str, int]) -> None:
        super().__init__(config, partition, sizes)
        self._router = LabelRouter(config.spec, config.routing)
        self._decoder = JsonDecoder(self._router.spec, keep_bundles=False)

    async def process(self, records: Sequence[Any]) -> list[Send]:
        readable, rejections = await self._as_json(records)
        sends: list[Send] = []
        for rows in self._decoder.decode(readable):
            notes, rejected = self._router.read(rows)
            sends += self._to_joiners(notes, self._sizes[self._topics.join])
            rejections += rejected
        return [*sends, *self._rejections(self._topics.input, sorted(rejections, key=lambda each: each.offset))]
