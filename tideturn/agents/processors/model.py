"""The model stage in a worker."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tideturn.agents.kafka.transactions import Send
from tideturn.agents.processors.base import Processor
from tideturn.agents.turns import in_turns
from tideturn.config import PipelineConfig
from tideturn.errors import ConfigError
from tideturn.formats.decoder import Decoder, JsonDecoder, Records
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.groups.cache import partition_of
from tideturn.pipeline.messages import encode_lines
from tideturn.pipeline.spec import FREE_ON_LOADING, changed_keys, resolve
from tideturn.pipeline.state import State, read_model_file
from tideturn.pipeline.store import Store
from tideturn.pipeline.tasks.base import Reading, Sample
from tideturn.stages.messages import Lessons
from tideturn.stages.model import ModelStage, StageOutput
from tideturn.topics import Commit, Progress

_RECORDS, _LESSONS = msgspec.msgpack.Decoder(Records), msgspec.msgpack.Decoder(Lessons)


class ModelProcessor(Processor):
    """It replays under the policy that is stored, and takes on the config's only as an order."""

    def __init__(
        self,
        config: PipelineConfig,
        partition: int,
        commit: Commit,
        state: State | None,
        store: Store | None = None,
        sizes: dict[str, int] | None = None,
        earlier: State | None = None,
    ) -> None:
        """`sizes` are the topics' numbers of partitions. `earlier` is the state that a rollback is to go to."""
        super().__init__(config, partition)
        self.main_output, self._commit, self._store, self._earlier = self._topics.predictions, commit, store, earlier
        self._sizes = sizes or {}
        pipeline = Pipeline.restore(state, {}, store=store) if state else self._first_pipeline()
        self._lost_rows = [tuple(span) for span in state.metadata.get("lost_rows", [])] if state else []
        self._adopt(pipeline)
        wanted = resolve(config.options, pipeline.spec)
        if wanted.entities != config.spec.entities and config.routing.scope is None:
            raise ConfigError(
                f"its model has entities = {wanted.entities}, which the config leaves out. They decide which model a "
                "row goes to, so list them, or set `entities = []`."
            )
        self._changed = changed_keys(pipeline.spec, wanted)
        # After `reset --keep-model` there is nothing to replay, though more rows had been predicted.
        self._has_lost_rows = not commit.rows and bool(state) and pipeline.rows < commit.progress.rows
        self.has_orders = bool(self._changed or earlier or self._has_lost_rows) or commit.freeze is not None

    @property
    def pipeline(self) -> Pipeline:
        return self.stage.pipeline

    @property
    def unsaved_bytes(self) -> int:
        return self.pipeline.groups.unsaved_bytes if self.pipeline.groups else 0

    async def process(self, records: Sequence[Any]) -> list[Send]:
        if self._config.stage.has_internal_input:
            runs = list(self._decoded(records, _RECORDS, self._topics.input))
        else:
            runs = [Records.of(self._partition, records, self._config.routing.joins and not self.pipeline.spec.time)]
        sends: list[Send] = []
        for rows in (rows for run in _merged(runs) for rows in self._decoder.decode(run)):
            sends += self._sends(await in_turns(self.stage.process(rows)))
        if problem := self.stage.id_problem():
            self.say_once(problem, "id")
        return sends

    async def learn(self, lessons: Sequence[Any]) -> list[Send]:
        merged = Lessons(self._commit.epoch, [], [])
        for each in self._decoded(lessons, _LESSONS, self._topics.lessons):
            if each.epoch == merged.epoch:  # Any other is for a model that has since been reset.
                merged.references += each.references
                merged.labels += each.labels
        return self._sends(await in_turns(self.stage.learn(merged)))

    def fill_store(self, is_kept: bool) -> Iterator[None]:
        yield from self.pipeline.save_groups()
        if self.pipeline.groups and is_kept:
            self.pipeline.groups.counts.generation += 1

    def state(self) -> State:
        state = self.pipeline.state()
        return state._replace(metadata=state.metadata | {"lost_rows": self._lost_rows}) if self._lost_rows else state

    def scored(self, progress: Progress) -> Progress:
        task = self.pipeline.task
        return replace(progress, rows=self.pipeline.rows, **task.totals()._asdict(), classes=task.commonest_classes())

    def reading(self) -> Reading:
        pipeline, of_task = self.pipeline, self.pipeline.task.reading()
        samples: list[Sample] = [("frozen", (), pipeline.task.frozen)]
        samples += [("groups", (), pipeline.groups.counts.groups)] if pipeline.groups else []
        return lambda: iter([*samples, *of_task()])

    def carry_out_orders(self, offset: int) -> bool:
        """An earlier learner would read the old column of a field whose type or rule has changed, and be blind."""
        features = list(self.pipeline.schema.features)
        if self._has_lost_rows:
            self._lost_rows.append((self.pipeline.rows, self._commit.progress.rows))
            self.pipeline.rows = self._commit.progress.rows
        if self._changed:
            self._adopt(Pipeline.restore(self.pipeline.state(), self._config.options, store=self._store))
            self._say_changed(self._changed, offset)
        if self._earlier:
            self.pipeline.roll_back(self._earlier)
        if self._commit.freeze is not None:
            self.pipeline.task.set_frozen(self._commit.freeze)
        self.has_orders, self._earlier = False, None
        return self.pipeline.schema.features[: len(features)] == features

    def give_warnings(self) -> None:
        problem = None if self.pipeline.spec.late_labels else self.pipeline.target_problem()
        for warning in filter(None, [problem, *self.pipeline.warnings()]):
            self.say_once(warning, warning[:60])

    def _adopt(self, pipeline: Pipeline) -> None:
        self.stage = ModelStage(pipeline, self._partition, self._commit.epoch, self._lost_rows)
        keeps_bundles = not (self._config.stage.has_internal_input or pipeline.spec.late_labels)
        self._decoder: Decoder = JsonDecoder(pipeline.spec, keeps_bundles)

    def _first_pipeline(self) -> Pipeline:
        config, partition = self._config, self._partition
        if not config.running.start_from:
            return Pipeline(resolve(config.options), partition, self._store)
        try:
            trained = read_model_file(Path(config.running.start_from))
        except OSError as error:
            raise ConfigError(f"cannot read start_from: {error}.") from None

        def owns(group: str) -> bool:
            return partition_of(group, self._sizes[self._topics.input]) == partition

        pipeline = Pipeline.restore(trained, config.options, FREE_ON_LOADING, self._store, owns)
        pipeline.task.move_to(partition)
        return pipeline

    def _sends(self, output: StageOutput) -> list[Send]:
        topics, sends = self._topics, []
        if output.rows:
            sends.append(
                Send(topics.predictions, output.rows.records.partition, *output.predictions(self.pipeline.spec.id))
            )
        for key, message in output.changes:
            sends.append(Send(topics.changes, message["partition"], [key], [encode_lines([message])[:-1]]))
        for message in output.clusters:
            key = message.get("group", str(self._partition)).encode()
            sends.append(Send(topics.clusters, self._partition, [key], [encode_lines([message])[:-1]]))
        for notes in output.notes if topics.join in self._sizes else ():
            sends += self._to_joiners(notes, self._sizes[topics.join])
        return [*sends, *self._rejections(self._config.running.input, output.rejected)]


def _merged(runs: list[Records]) -> Iterator[Records]:
    """Neighbours from one source partition as one, since a batch has a cost of its own."""
    for _, alike in groupby(runs, key=lambda run: (run.partition, bool(run.timestamps))):
        first, *rest = alike
        for run in rest:
            first.offsets += run.offsets
            first.keys += run.keys
            first.values += run.values
            first.timestamps += run.timestamps
        yield first
