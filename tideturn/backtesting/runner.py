"""The one way in which files and tables are run through a pipeline's stages."""

import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tideturn.backtesting.history import History
from tideturn.backtesting.timeline import LabelFeed, Timeline
from tideturn.errors import ConfigError, TideturnError, unknown_name
from tideturn.formats.decoder import Decoded, Records
from tideturn.learners.registry import learner_type
from tideturn.pipeline.core import Pipeline
from tideturn.pipeline.input.batch import Batch
from tideturn.pipeline.pace import finished
from tideturn.pipeline.spec import FREE_ON_LOADING, Spec, resolve
from tideturn.pipeline.state import State, state_bytes
from tideturn.pipeline.store import DiskStore
from tideturn.stages.joiner import WAITS_PER_SWEEP, Joiner
from tideturn.stages.labels import JoinFields, LabelRouter
from tideturn.stages.messages import JoinRecord, Rejection, Routing
from tideturn.stages.model import PLACE, ModelStage, StageOutput

# Late labels are let in between steps of rows. A step is a small part of the labels' delay, within these bounds. With
# lags it can be a single row, since the very next row may need the label.
_SHORTEST_STEP, _LONGEST_STEP, _STEPS_PER_DELAY = 25, 250, 16


class Source(Protocol):
    """A file or a table."""

    def survey(self, spec: Spec, known_fields: Collection[str] = ()) -> str | None:
        """The `time_format` that its own rows show, if the spec has none."""

    def batches(self, spec: Spec, known_fields: Collection[str] = ()) -> Iterator[Batch]: ...


class _Run:
    """One pipeline's stages."""

    def __init__(self, pipeline: Pipeline, joiner: Joiner | None) -> None:
        self.stage, self.joiner, self.delay = ModelStage(pipeline), joiner, 0
        self._wall_time = time.time()

    def process(self, rows: Decoded) -> Iterator[StageOutput]:
        yield (output := finished(self.stage.process(rows)))
        for notes in output.notes:
            yield from self.join(notes)

    def join(self, record: JoinRecord) -> Iterator[StageOutput]:
        assert self.joiner
        for _, lessons in self.joiner.join(record, self._wall_time):
            latest = np.frombuffer(lessons.references[-1], PLACE, 1)["row"][0]
            self.delay = self.stage.pipeline.rows - int(latest)
            yield finished(self.stage.learn(lessons))

    def sweep(self, until: float) -> Iterator[StageOutput]:
        """End the waits that ran out before this time, up to which all labels have been let in."""
        assert self.joiner
        for of_labels in (False, True):
            sweep, n_due = self.joiner.due(of_labels)
            last = until - self.joiner.routing.wait_seconds
            sweep.spans = tuple((since, min(end, last)) for since, end in sweep.spans)
            for _ in range(-(-n_due // WAITS_PER_SWEEP)):
                yield from self.join(sweep)


class Backtest(ExitStack):
    """A pipeline for each learner, all fed in one pass. In a comparison, each takes those settings that it has."""

    def __init__(
        self,
        rows: Source,
        options: dict[str, Any],
        routing: Routing,
        learners: Sequence[str] = (),
        trained: State | None = None,
    ) -> None:
        super().__init__()
        self._rows, self._routing, self._stores = rows, routing, list[DiskStore]()
        choices = _options_for_each(options | {"late_labels": routing.joins}, learners)
        first = Pipeline.restore(trained, choices[0], FREE_ON_LOADING) if trained else Pipeline(resolve(choices[0]))
        if first.spec.target is None and first.task.needs_target:
            raise ConfigError("name the column that holds the label with --target")
        if routing.joins and not first.spec.time:
            raise ConfigError("a backtest of late labels needs a time in every row and label: name it with --time")
        self._known_fields = list(first.schema.features)
        shown = {"time_format": found} if (found := rows.survey(first.spec, self._known_fields)) else {}
        self.pipelines = []
        for each in choices:
            store = self._new_store() if first.spec.needs_store else None
            self.pipelines.append(
                Pipeline.restore(trained, each | shown, FREE_ON_LOADING, store)
                if trained
                else Pipeline(resolve(each | shown), 0, store)
            )
        self._runs = [_Run(p, Joiner(self._new_store(), routing) if routing.joins else None) for p in self.pipelines]
        self.histories: list[History] = []
        self.first_row = first.rows
        self._n_answered = 0
        self._first_fault = ""
        self._has_empty_labels = False

    def run(self, labels: Source | None = None, with_history: bool = False) -> Iterator[StageOutput | list[Rejection]]:
        """All that the first pipeline puts out, and the records among the `labels` that are set aside."""
        spec = self.pipelines[0].spec
        self.histories = [History(each, each.task.totals()) for each in self.pipelines if with_history]
        feed = LabelFeed(LabelRouter(spec, self._routing), labels) if labels else None
        fields, timeline, done = JoinFields(spec), Timeline(), self.first_row
        for batch in self._rows.batches(spec, self._known_fields):
            rows = Decoded(batch, Records(0, list(range(done, done + len(batch)))))
            times = timeline.settled(fields.times(rows)) if feed else None
            done, first = done + len(batch), 0
            while first < len(batch):
                stop = min(len(batch), first + self._step(len(batch)))
                if feed and times is not None:
                    yield from self._let_in(feed, times[first])
                    next_label_at = int(times.searchsorted(feed.next_time))
                    stop = max(stop, min(next_label_at, first + _LONGEST_STEP))
                if self.histories:
                    stop = min(stop, first + max(1, self.histories[0].rows_until_due))
                yield from self._sweep(feed)
                yield from self._process(rows if stop - first == len(batch) else rows.take(range(first, stop)))
                first = stop
        if feed:
            yield from self._let_in(feed, np.inf)
            self._has_empty_labels = not feed.n_read
        yield from self._sweep(feed)

    def reports(self, **query: Any) -> list[dict[str, Any]]:
        """One for each pipeline, once all has run. It raises if the backtest has shown nothing."""
        if not self._n_answered:
            fault = self._first_fault
            raise TideturnError(f"every row was rejected: {fault}" if fault else "the file has no rows")
        if problem := self._problem():
            raise TideturnError(problem)
        return [
            pipeline.report(**query)
            | {"state_bytes": state_bytes(pipeline.state())}
            | ({"labels": run.joiner.counts} if run.joiner else {})
            for pipeline, run in zip(self.pipelines, self._runs, strict=True)
        ]

    def warnings(self) -> list[str]:
        run = self._runs[0]
        found = [run.stage.id_problem(), run.joiner.eviction_warning() if run.joiner else None]
        return [*self.pipelines[0].warnings(), *filter(None, found)]

    def _problem(self) -> str | None:
        run = self._runs[0]
        if not run.joiner:
            return run.stage.pipeline.target_problem()
        if run.stage.pipeline.task.labelled or run.joiner.counts["evicted"]:
            return None
        if self._has_empty_labels:
            return "the labels file has no rows"
        return (not run.stage.n_with_id and run.stage.id_problem()) or f"no label joined its row: {run.joiner.counts}"

    def _step(self, n_rows: int) -> int:
        if not self._routing.joins:
            return n_rows
        delay = self._runs[0].delay
        shortest = min(1 + delay // 4, _SHORTEST_STEP) if self.pipelines[0].spec.lags else _SHORTEST_STEP
        return min(max(delay // _STEPS_PER_DELAY, shortest), _LONGEST_STEP)

    def _let_in(self, feed: LabelFeed, until: float) -> Iterator[StageOutput | list[Rejection]]:
        for notes, rejections in feed.take_until(until):
            yield rejections
            yield from self._from_each(_Run.join, notes) if notes.ids else ()

    def _sweep(self, feed: LabelFeed | None) -> Iterator[StageOutput]:
        if self._routing.joins:
            yield from self._from_each(_Run.sweep, feed.until if feed else np.inf)

    def _process(self, rows: Decoded) -> Iterator[StageOutput]:
        yield from self._from_each(_Run.process, rows)
        for store in self._stores:
            if store.is_full:
                store.flush()

    def _from_each(self, action: Any, *arguments: Any) -> Iterator[StageOutput]:
        for run in self._runs:
            for output in action(run, *arguments):
                if run is self._runs[0]:
                    self._note(output)
                    yield output
        for history in self.histories:
            history.note(history.pipeline.task.totals())

    def _note(self, output: StageOutput) -> None:
        self._n_answered += sum(len(answers) for _, answers in output.outcome.answers)
        for rejection in output.rejected:
            if rejection.fault.code == "continuous_target":
                raise TideturnError(rejection.fault.detail)
            self._first_fault = self._first_fault or str(rejection.fault)

    def _new_store(self) -> DiskStore:
        folder = self.enter_context(tempfile.TemporaryDirectory(prefix="tideturn-"))
        self._stores.append(self.enter_context(closing(DiskStore(Path(folder)))))
        return self._stores[-1]


def _options_for_each(options: dict[str, Any], learners: Sequence[str]) -> list[dict[str, Any]]:
    if len(learners) < 2:
        return [options | ({"learner": learners[0]} if learners else {})]
    settings = options.get("settings", {})
    defaults = [resolve(options | {"learner": name, "settings": {}}) for name in learners]
    keys = [learner_type(spec.task, spec.learner).settings_type.__struct_fields__ for spec in defaults]
    known = dict.fromkeys(key for each in keys for key in each)
    for key in settings.keys() - known.keys():
        raise unknown_name("setting", key, known)
    own = [{key: settings[key] for key in settings if key in each} for each in keys]
    return [options | {"learner": name, "settings": chosen} for name, chosen in zip(learners, own, strict=True)]
