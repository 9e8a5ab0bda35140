"""What each kind of stage does with its records, as messages to send."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec

from tideturn.agents.kafka.clients import describe_topics, open_admin, topic_settings
from tideturn.agents.kafka.transactions import Send
from tideturn.agents.monitoring.model_metrics import no_samples, read_joiner, read_model
from tideturn.agents.monitoring.progress import with_scores
from tideturn.agents.monitoring.status import Reading, place_of
from tideturn.config import PipelineConfig
from tideturn.errors import ConfigError, StateError
from tideturn.formats.avro import AvroDecoder
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.spec import FREE_ON_LOADING
from tideturn.pipeline.state import State, read_model_file
from tideturn.pipeline.store import Store
from tideturn.stages.joiner import Joiner
from tideturn.stages.messages import Arrival, Parcel
from tideturn.stages.model import Rejection, Server
from tideturn.stages.router import Router
from tideturn.topics import Commit, Progress, rejection_headers

log = logging.getLogger(__name__)

_HEADER_BYTES = 4096
_LESSONS_PER_PARCEL = 2000
_MAX_SAID = 100
_offset, _key, _value = attrgetter("offset"), attrgetter("key"), attrgetter("value")
_encode = msgspec.msgpack.Encoder().encode


class Processor(ABC):
    has_state = True
    main_output = ""  # The topic whose messages a replay must reproduce.
    max_rejected_bytes = 1_000_000

    def __init__(self, config: PipelineConfig, partition: int) -> None:
        self._config, self._topics, self._partition = config, config.topics, partition
        self._said: set[str] = set()

    @abstractmethod
    async def process(self, records: Sequence[Any], has_more: bool) -> list[Send]: ...

    def state(self) -> State:
        return State({}, {})

    def scored(self, progress: Progress) -> Progress:
        return progress

    def reading(self) -> Reading:
        return no_samples

    def carry_out_orders(self) -> None:  # noqa: B027
        """Those in the commit record that the processor was opened with."""

    def give_warnings(self) -> None:  # noqa: B027
        """Called after each checkpoint."""

    def say_once(self, message: str, subject: str = "") -> None:
        if (subject or message) not in self._said and len(self._said) < _MAX_SAID:
            self._said.add(subject or message)
            log.warning(message, extra=place_of(self._config, self._partition))

    def _decoded(self, records: Sequence[Any], kind: type) -> list[Any]:
        try:
            return [msgspec.msgpack.decode(record.value or b"", type=kind) for record in records]
        except msgspec.DecodeError as error:
            raise StateError(f"{self._topics.input} holds a record that tideturn did not write ({error})") from None

    def _rejections(self, source: str, rejections: Iterable[Rejection]) -> Iterable[Send]:
        for partition, offset, key, value, fault, position in rejections:
            room = max(0, self.max_rejected_bytes - _HEADER_BYTES - len(key or b""))
            size = len(value) if value and len(value) > room else None
            place = {"topic": source, "partition": partition, "offset": offset, "position": position}
            headers = rejection_headers(reason=fault.detail, code=fault.code, **place, truncated_from=size)
            self.say_once(f"offset {offset} went to {self._topics.rejected}, as will its like: {fault}", fault.code)
            yield Send(self._topics.rejected, partition, [key], [value and value[:room]], headers)


class ModelProcessor(Processor):
    def __init__(
        self,
        config: PipelineConfig,
        partition: int,
        server: Server,
        freeze: bool | None = None,
        earlier: State | None = None,
    ) -> None:
        super().__init__(config, partition)
        self.server, self._freeze, self._earlier = server, freeze, earlier
        self.main_output = self._topics.predictions

    async def process(self, records: Sequence[Any], has_more: bool) -> list[Send]:
        if self._config.is_routed:
            parcels = self._decoded(records, Parcel)
        else:
            parcels = [Parcel(self._partition, *(list(map(part, records)) for part in (_offset, _key, _value)))]
        topics, sends = self._topics, []
        for parcel in parcels:
            served = self.server.serve(parcel)
            sends.append(Send(topics.predictions, parcel.partition, served.keys, served.predictions))
            sends += [Send(topics.changes, partition, [key], [message]) for partition, key, message in served.changes]
            for group, message in served.clusters:
                sends.append(
                    Send(topics.clusters, self._partition, [(group or str(self._partition)).encode()], [message])
                )
            sends += self._rejections(self._config.running.input, served.rejected)
        return sends

    def state(self) -> State:
        return self.server.state()

    def scored(self, progress: Progress) -> Progress:
        return with_scores(progress, self.server)

    def reading(self) -> Reading:
        return read_model(self.server)

    def carry_out_orders(self) -> None:
        pipeline = self.server.pipeline
        if self._earlier:
            earlier = Pipeline.restore(self._earlier, {}).task.learner
            pipeline.task.learner, earlier.names = earlier, pipeline.task.learner.names
            # Fields and classes are only ever appended, so the earlier learner can grow to today's.
            pipeline.task.learner.reshape(pipeline.task.shape)
        pipeline.frozen = pipeline.frozen if self._freeze is None else self._freeze

    def give_warnings(self) -> None:
        pipeline = self.server.pipeline
        problem = None if pipeline.spec.late_labels else pipeline.target_problem()
        for warning in filter(None, [problem, *pipeline.warnings()]):
            self.say_once(warning, warning[:60])


class RouterProcessor(Processor):
    has_state = False

    def __init__(self, config: PipelineConfig, partition: int, sizes: dict[str, int]) -> None:
        super().__init__(config, partition)
        n_partitions, n_models = sizes[self._topics.input], sizes[self._topics.routed]
        self._router = Router(config.spec, config.routing, config.role == "labels", partition, n_partitions, n_models)
        self._avro = AvroDecoder(config.running.schema_registry) if config.running.schema_registry else None

    async def process(self, records: Sequence[Any], has_more: bool) -> list[Send]:
        records, undecodable = await self._avro.to_json(records) if self._avro else (records, [])
        routed, unroutable = self._router.route(records, has_more)
        topic = self._topics.merged if self._config.routing.joins else self._topics.routed
        rejections = [
            Rejection(self._partition, r.offset, r.key, r.value, fault) for r, fault in undecodable + unroutable
        ]
        sends = [Send(topic, partition, [None], [_encode(item)]) for partition, item in routed]
        return [*sends, *self._rejections(self._topics.input, sorted(rejections, key=_offset))]


class JoinerProcessor(Processor):
    def __init__(self, config: PipelineConfig, joiner: Joiner) -> None:
        super().__init__(config, 0)
        self._joiner, self.main_output = joiner, self._topics.routed

    async def process(self, records: Sequence[Any], has_more: bool) -> list[Send]:
        sends = []
        for arrival in self._decoded(records, Arrival):
            for owner, parcel in self._joiner.join(arrival).items():
                lessons, step = parcel.lessons, _LESSONS_PER_PARCEL  # Any number of waits can end at once.
                parcel.lessons = lessons[:step]
                rest = [
                    Parcel(parcel.partition, lessons=lessons[i : i + step]) for i in range(step, len(lessons), step)
                ]
                sends.append(
                    Send(self.main_output, owner, [None] * (1 + len(rest)), list(map(_encode, [parcel, *rest])))
                )
        return sends

    def state(self) -> State:
        return State(self._joiner.metadata(), {})

    def reading(self) -> Reading:
        return read_joiner(self._joiner)


async def open_processor(
    config: PipelineConfig,
    partition: int,
    commit: Commit,
    load: Callable[[Sequence[str]], Awaitable[State]],
    store: Store | None,
) -> Processor:
    state = await load(commit.checkpoint) if commit.checkpoint else None
    processor: Processor
    async with open_admin(config.broker) as admin:
        if config.role == "model":
            earlier = await load(commit.roll_back_to.checkpoint) if commit.roll_back_to else None
            processor = ModelProcessor(
                config, partition, _open_server(config, partition, state, store), commit.freeze, earlier
            )
        elif store:
            processor = JoinerProcessor(config, Joiner(store, state.metadata if state else None))
        else:
            sizes = {name: len(partitions) for name, partitions in (await describe_topics(admin)).items()}
            processor = RouterProcessor(config, partition, sizes)
        processor.max_rejected_bytes = int((await topic_settings(admin, config.topics.rejected))["max.message.bytes"])
    return processor


def _open_server(config: PipelineConfig, partition: int, state: State | None, store: Store | None) -> Server:
    if state:
        return Server.restore(state, config.options, store)
    if not config.running.start_from:
        return Server.create(config.options, partition, store)
    try:
        trained = read_model_file(Path(config.running.start_from))
    except OSError as error:
        raise ConfigError(f"cannot read start_from: {error}.") from None
    pipeline = Pipeline.restore(trained, config.options, FREE_ON_LOADING)
    return Server(pipeline.spec, pipeline, store)
