"""The pipeline that the worker, the commands and the Python classes all run."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import msgspec

from tideturn.errors import BadRecordError, StateError, TideturnError
from tideturn.pipeline.features.entities import entity_keys
from tideturn.pipeline.features.fields import describe_fields, stored_shape
from tideturn.pipeline.features.rows import Rows, Use, some_of
from tideturn.pipeline.features.schema import Schema
from tideturn.pipeline.features.transforms import Transforms
from tideturn.pipeline.groups.cache import GroupCache, GroupCounts, group_of_entry, is_first_piece
from tideturn.pipeline.groups.features import GroupTransforms
from tideturn.pipeline.input.batch import Batch
from tideturn.pipeline.input.names import as_names, unnamed
from tideturn.pipeline.migration.pipelines import migrated
from tideturn.pipeline.pace import Pace, finished
from tideturn.pipeline.pending import TICKET_PREFIX, group_in, positions_in
from tideturn.pipeline.spec import Spec, resolve
from tideturn.pipeline.state import FORMAT_VERSION, State, state_bytes
from tideturn.pipeline.store import Store, entries_as_arrays, entries_in
from tideturn.pipeline.tasks.base import Answers, Context, Event, Listing
from tideturn.pipeline.tasks.registry import task_type
from tideturn.pipeline.tasks.supervised import Supervised
from tideturn.pipeline.weights import WEIGHER_STATE, read_weights

_STEP_SECONDS, _FIRST_STEP_ROWS = 0.05, 64


@dataclass(slots=True)
class Outcome:
    """What came of a batch. Rows are positions in the batch."""

    answers: list[tuple[int, Answers]] = field(default_factory=list)  # Runs of accepted rows, each with its first.
    # A row whose label alone was at fault has an answer too.
    rejected: list[tuple[int, BadRecordError]] = field(default_factory=list)
    changes: list[Event] = field(default_factory=list)
    clusters: list[Event] = field(default_factory=list)  # The clusters after each offline step.
    groups: list[Any] | None = None  # Each row's, with `group_by`.

    @property
    def answered_rows(self) -> list[int]:
        return [row for first, answers in self.answers for row in range(first, first + len(answers))]


Steps = Generator[None, None, Outcome]  # Work that pauses now and then, so that a worker can do something else.


class Pipeline:
    """A model and all that surrounds it. Its state is a pure function of the records that it processed."""

    def __init__(
        self, spec: Spec, partition: int = 0, store: Store | None = None, schema: Schema | None = None
    ) -> None:
        """With no `store`, pending rows and groups' models are kept in memory. `schema` is for `restore`."""
        self.spec, self.store, self.schema = spec, store or Store(), schema or Schema(spec)
        self.groups = groups = GroupCache(spec, self.schema, self.store) if spec.group_by else None
        self.transforms = GroupTransforms(spec, self.schema, groups) if groups else Transforms(spec, self.schema)
        self.task = task_type(spec)(Context(spec, self.schema, partition, self.store, groups))
        if schema is None:
            self.transforms.follow({})
            self.task.reshape(self.schema.shape)
        self.rows = 0  # Rejected ones included.
        self.changes = 0
        self.rejections: dict[str, int] = {}
        self._pace, self._makers = Pace(_STEP_SECONDS, _FIRST_STEP_ROWS), spec.cell_makers()

    @property
    def stream_use(self) -> Use:
        return Use.FROZEN if self.task.frozen else Use.LEARN

    def predict(self, batch: Batch) -> Outcome:
        """Answer the rows as far as the first bad one, and change nothing."""
        return finished(self._steps(batch, Use.QUERY, True))

    def process(self, batch: Batch, *, strict: bool = False) -> Outcome:
        """Predict each row and then learn it. A bad row is set aside and counted or, if `strict`, ends the batch."""
        return finished(self._steps(batch, self.stream_use, strict))

    def process_in_steps(self, batch: Batch) -> Steps:
        return self._steps(batch, self.stream_use, False)

    def learn_pending(self, tickets: Sequence[bytes], labels: Batch) -> Steps:
        """End the waits of rows, given a batch of nothing but their labels. A row whose label is missing is dropped."""
        assert isinstance(self.task, Supervised)
        outcome, row, positions = Outcome(), 0, positions_in(tickets)
        groups = list(map(group_in, tickets)) if self.groups else None
        while row < len(tickets):
            began, first = time.perf_counter(), row
            truths, flags = self.schema.encode(labels, row, min(len(tickets), row + self._pace.size), self.stream_use)
            if n_rows := len(truths.labels):
                truths = truths._replace(groups=groups and groups[row : row + n_rows])
                self.transforms.fill_in(truths, positions[row : row + n_rows])
                events = self.task.learn_pending(truths, positions[row : row + n_rows])
                outcome.changes += [(row + position, fields | {"row": self.rows - 1}) for position, fields in events]
                row += n_rows
            if flags and (fault := self.schema.refuse_label(labels, row, flags, self.stream_use)):
                outcome.rejected.append((row, fault))
                labels.labels[row] = math.nan
            elif flags:
                self._admit(labels, row, flags)
            self._pace.note(row - first, time.perf_counter() - began)
            yield
        self._count(outcome)
        return outcome

    def number_events(self, outcome: Outcome, n_uncounted: int = 0) -> None:
        """Give the events of rows that have yet to be counted their rows' numbers, and count the outcome."""
        for row, fields in outcome.changes:
            fields["row"] = self.rows + row
            if "rows_ago" in fields:
                fields["began"] = fields["row"] - fields.pop("rows_ago")
        if outcome.changes:
            outcome.clusters = [event for event in outcome.changes if isinstance(event[1], Listing)]
            outcome.changes = [event for event in outcome.changes if not isinstance(event[1], Listing)]
        self._count(outcome, n_uncounted)

    def roll_back(self, state: State) -> None:
        """Go back to what an earlier state of this pipeline had learned. Counts, scores and lags stay as they are."""
        earlier = Pipeline.restore(state, {})
        for code in self.schema.roll_back(earlier.schema):
            self.task.replace_class(code)
        self.transforms.roll_back(earlier.transforms)
        self.task.roll_back(earlier.task)
        if self.groups and earlier.groups:
            self.groups.roll_back(earlier.groups.counts)

    def report(self, **query: Any) -> dict[str, Any]:
        """Counts and scores since the first row."""
        report = {
            "task": self.spec.task,
            "learner": self.spec.learner,
            "frozen": self.task.frozen,
            "rows": self.rows,
            "rejected": sum(self.rejections.values()),
            "rejected_by_reason": dict(sorted(self.rejections.items())),
            "changes": self.changes,
            **self.task.report(**query),
        }
        if self.groups:
            report |= {"groups": self.groups.counts.groups, "served_by_own": self.groups.counts.served_by_own}
            report |= {f"served_{score}": report[score] for score in filter(None, [self.task.headline])}
        return report

    def describe(self, **query: Any) -> dict[str, Any]:
        """The report, the type that each field has been given, and the model in the user's words."""
        return self.report(**query) | {
            "state_bytes": state_bytes(self.state()),
            "settings": self.spec.settings,
            "fields": describe_fields(self.schema.names),
            "warnings": self.warnings(),
            "model": self.task.describe(),
        }

    def target_problem(self) -> str | None:
        """A sign that the pipeline was pointed at the wrong field."""
        return self.task.target_problem() if self.rows > sum(self.rejections.values()) else None

    def warnings(self) -> list[str]:
        return self.schema.warnings() + self.transforms.warnings() + self.task.warnings()

    def save_groups(self) -> Iterator[None]:
        """Bring the store up to date, with a pause after each record. `state` does what is left of this."""
        return self.groups.save_changes() if self.groups else iter(())

    def state(self) -> State:
        """Without the entries of a store that is on disk."""
        deque(self.save_groups(), maxlen=0)
        words, schema_arrays = self.schema.state()
        counts = {"rows": self.rows, "changes": self.changes, "rejections": self.rejections, "frozen": self.task.frozen}
        arrays = {
            "schema": schema_arrays,
            "transforms": self.transforms.state(),
            "task": self.task.state(),
            "learner": self.task.learner.state(),
            "store": self.store.state(),
        }
        groups = {"groups": self.groups.counts} if self.groups else {}
        return State({"format_version": FORMAT_VERSION, "spec": self.spec, "schema": words, **counts, **groups}, arrays)

    def whole_state(self) -> State:
        """For a model file. Earlier versions of groups stay behind, as do rows that wait for labels from a topic."""
        state, entries = self.state(), list[tuple[bytes, bytes]]()
        if self.groups:
            entries += self.groups.records([key for key, _ in self.store.items()])
            state.metadata["groups"] = msgspec.structs.replace(self.groups.counts, generation=0, rollbacks=[])
        if not self.spec.late_labels:
            entries += (entry for entry in self.store.items() if entry[0].startswith(TICKET_PREFIX))
        return State(state.metadata, state.arrays | {"store": entries_as_arrays(entries)})

    @classmethod
    def restore(
        cls,
        state: State,
        options: dict[str, Any],
        exempt: Sequence[str] = (),
        store: Store | None = None,
        owns: Callable[[str], bool] | None = None,
    ) -> Self:
        """The pipeline that was saved, under the policy in `options`. They may not contradict its identity.

        The state's entries go into the `store`. If `owns` is given, only those of the groups that it accepts do.
        """
        try:
            return cls._restore(*migrated(state), options, exempt, store or Store(), owns)
        except TideturnError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, MemoryError) as error:
            raise StateError(f"its parts do not fit together ({error!r})") from error

    @classmethod
    def _restore(
        cls, metadata: Any, arrays: Any, options: dict[str, Any], exempt: Sequence[str], store: Store, owns: Any
    ) -> Self:
        stored = msgspec.convert(metadata["spec"], Spec)
        spec = resolve(options, stored, exempt)
        schema = Schema(spec)
        schema.restore(metadata["schema"], arrays["schema"], stored)
        pipeline = cls(spec, 0, store, schema)
        pipeline.rows, pipeline.changes = metadata["rows"], metadata["changes"]
        pipeline.rejections = dict(metadata["rejections"])
        pipeline.transforms.restore(arrays["transforms"])
        task_arrays = dict(arrays["task"])
        if spec.weight != stored.weight:  # The old field's usual weight says nothing of the new one's.
            task_arrays.pop(WEIGHER_STATE, None)
        pipeline.task.restore(task_arrays, arrays["learner"], stored_shape(metadata["schema"]))
        pipeline.task.shape = schema.shape
        pipeline.task.set_frozen(metadata["frozen"])
        pipeline.task.reshape(schema.shape)
        entries = entries_in(arrays["store"])
        if pipeline.groups:
            pipeline.groups.counts = msgspec.convert(msgspec.to_builtins(metadata["groups"]), GroupCounts)
            if owns:
                entries = [(key, value) for key, value in entries if owns(group_of_entry(key))]
                pipeline.groups.counts.groups = sum(is_first_piece(key) for key, _ in entries)
        for key, value in entries:
            store.put(key, value)
        return pipeline

    def _steps(self, batch: Batch, use: Use, strict: bool) -> Steps:
        outcome, row = Outcome(groups=self._groups_of(batch)), 0
        if self.spec.weight and use is not Use.QUERY:
            weights = read_weights(batch.values_of(self.spec.weight), self.spec, self._makers, batch.unreadable)
            # The caller's batch keeps its own weights, since it may go on to another pipeline.
            batch = replace(batch, weights=weights if batch.weights is None else weights * batch.weights)
        batch.entities = entity_keys(self.spec, batch) if self.spec.entities else None
        for stop in (*sorted(batch.unreadable), len(batch.labels)):
            while row < stop and not (strict and outcome.rejected):
                began, first = time.perf_counter(), row
                row = self._advance(batch, row, min(stop, row + self._pace.size), use, strict, outcome)
                self._pace.note(row - first, time.perf_counter() - began)
                yield
            if stop in batch.unreadable and not (strict and outcome.rejected):
                outcome.rejected.append((stop, batch.unreadable[stop]))
                row += 1
        if use is not Use.QUERY:
            n_uncounted = len(outcome.rejected) if strict else 0
            self.number_events(outcome, n_uncounted)
            self.rows += row - n_uncounted
        return outcome

    def _groups_of(self, batch: Batch) -> list[str | None] | None:
        if not (name := self.spec.group_by):
            return None
        groups = as_names(batch.values_of(name))
        for row in (row for row, group in enumerate(groups) if group is None) if None in groups else ():
            batch.unreadable.setdefault(row, unnamed(name, "missing_group"))
        return groups

    def _admit(self, batch: Batch, row: int, flags: int) -> None:
        if (replaced := self.schema.admit(batch, row, flags)) is not None:
            self.task.replace_class(replaced)
        if self.transforms.has_new_columns:
            self.transforms.follow(batch.features_of(row))
        if (shape := self.schema.shape) != self.task.shape:
            self.task.reshape(shape)

    def _encode(self, batch: Batch, first: int, stop: int, use: Use, outcome: Outcome) -> tuple[Rows, int]:
        rows, flags = self.schema.encode(batch, first, stop, use)
        if (n_rows := len(rows.labels)) and self.transforms.active:
            groups = outcome.groups and outcome.groups[first : first + n_rows]
            entities = some_of(batch.entities, slice(first, first + n_rows))
            rows = rows._replace(first_number=self.rows + first, groups=groups, entities=entities)
            rows = self.transforms.apply(rows, use)
        if self.task.learner.reads_text:
            rows = rows._replace(texts=[self.schema.texts_of(batch, first + i) for i in range(n_rows)])
        return rows, flags

    def _advance(self, batch: Batch, row: int, stop: int, use: Use, strict: bool, outcome: Outcome) -> int:
        """Take a run of plain rows, and the row that ended it. Returns the next row."""
        rows, flags = self._encode(batch, row, stop, use, outcome)
        if len(rows.labels):
            answers, events = (self.task.predict(rows), []) if use is Use.QUERY else self.task.process(rows)
            outcome.answers.append((row, answers))
            outcome.changes += [(row + position, fields) for position, fields in events]
            row += len(rows.labels)
        if not flags:
            return row
        if fault := self.schema.fault(batch, row, flags):
            outcome.rejected.append((row, fault))
        elif fault := self.schema.refuse_label(batch, row, flags, use):
            outcome.rejected.append((row, fault))
            if not strict:  # The row itself is sound, so it is answered.
                label, batch.labels[row] = batch.labels[row], math.nan
                self._advance(batch, row, row + 1, use, False, outcome)
                batch.labels[row] = label
        else:
            self._process_novel_row(batch, row, flags, use, outcome)
        return row + 1

    def _process_novel_row(self, batch: Batch, row: int, flags: int, use: Use, outcome: Outcome) -> None:
        """Predict before adding the row's new field, category or class, or the class would show in its own answer."""
        answers = self.task.predict(self._encode(batch, row, row + 1, Use.QUERY, outcome)[0])
        self._admit(batch, row, flags)
        answers, events = self.task.process(self._encode(batch, row, row + 1, use, outcome)[0], answered=answers)
        outcome.answers.append((row, answers))
        outcome.changes += [(row, fields) for _, fields in events]

    def _count(self, outcome: Outcome, n_uncounted: int = 0) -> None:
        self.changes += len(outcome.changes)
        for _, fields in outcome.changes if self.groups else ():
            fields.setdefault("group", None)  # The monitor watches all groups' rows together.
        for _, fault in outcome.rejected[n_uncounted:]:
            self.rejections[fault.code] = self.rejections.get(fault.code, 0) + 1
