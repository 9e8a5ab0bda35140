"""The pipeline that the worker, the commands and the Python classes all run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from tideturn.errors import BadRecordError, StateError, TideturnError
from tideturn.pipeline.features.schema import Rows, Schema
from tideturn.pipeline.features.transforms import Transforms
from tideturn.pipeline.input.batch import Batch
from tideturn.pipeline.input.records import RecordReader
from tideturn.pipeline.migration import migrated
from tideturn.pipeline.spec import Spec, resolve
from tideturn.pipeline.state import FORMAT_VERSION, State, state_bytes
from tideturn.pipeline.tasks.base import Answers, Event, Task
from tideturn.pipeline.tasks.classification import Classification
from tideturn.pipeline.tasks.clustering.task import Clustering
from tideturn.pipeline.tasks.regression import Regression
from tideturn.pipeline.tasks.supervised import Supervised

_TASKS: dict[str, type[Task]] = {"classification": Classification, "regression": Regression, "clustering": Clustering}
_WARM_UP_ROWS = 3000  # Enough for learners that wait for a first sample.


@dataclass(slots=True)
class Outcome:
    """What came of a batch. Rows are positions in the batch."""

    answers: list[tuple[int, Answers]]  # Runs of accepted rows, each with its first row.
    rejected: list[tuple[int, BadRecordError]]  # One whose label alone was at fault has an answer too.
    changes: list[Event]
    clusters: list[Event]  # The clusters after each offline step.

    @property
    def answered_rows(self) -> list[int]:
        return [row for first, answers in self.answers for row in range(first, first + len(answers))]


class Pipeline:
    """A model and all that surrounds it. Its state is a pure function of the records that it processed."""

    def __init__(self, spec: Spec, partition: int = 0) -> None:
        self.spec = spec
        self.schema = Schema(spec)
        self._transforms = Transforms(spec, self.schema)
        self.task = _TASKS[spec.task](spec, self.schema, partition)
        self.task.reshape(self.schema.shape)
        self.rows = 0  # Rejected ones included.
        self.changes = 0
        self.frozen = False  # If so it is still scored, but its learner learns nothing.
        self.rejections: dict[str, int] = {}

    def process(self, batch: Batch, *, learning: bool = True, strict: bool = False) -> Outcome:
        """Predict each row and then learn it; unless `learning`, change nothing.

        A bad row is set aside and counted or, if `strict`, ends the batch uncounted.
        """
        outcome = Outcome([], [], [], [])
        row = 0
        for stop in (*sorted(batch.unreadable), len(batch.labels)):
            while row < stop and not (strict and outcome.rejected):
                row = self._advance(batch, row, stop, learning, strict, outcome)
            if stop in batch.unreadable and not (strict and outcome.rejected):
                outcome.rejected.append((stop, batch.unreadable[stop]))
                row += 1
        if learning:
            self._count(outcome, row, strict)
        return outcome

    def process_one(self, batch: Batch, learning: bool) -> tuple[Any, Sequence[Event]] | None:
        """`process` for one plain row, without its bookkeeping for many. The answer is valid until the next call.

        None, with nothing changed, if the row is bad or brings something new.
        """
        task = self.task
        if task.learner.reads_text or (rows := self.schema.encode_one(batch, learning)) is None:
            return None
        if self._transforms.active:
            self._transforms.apply(rows, learning)
        if not learning:
            return task.predict(rows, task.one_answer), ()
        answers, events = self._learn(rows, task.one_answer)
        if events:
            self._count(outcome := Outcome([], [], events, []), 0, strict=True)
            events = outcome.changes
        self.rows += 1
        return answers, events

    def teach(self, labels: Batch, held: Sequence[bytes]) -> Outcome:
        """Learn rows that were held when they were predicted, from a batch of nothing but their labels."""
        assert isinstance(self.task, Supervised)
        outcome, row = Outcome([], [], [], []), 0
        while row < len(held):
            truths, flags = self.schema.encode(labels, row, len(held), learning=True)
            if n_rows := len(truths.labels):
                events = self.task.teach(truths, held[row : row + n_rows], self.frozen)
                outcome.changes += [(row + position, fields) for position, fields in events]
                row += n_rows
            if flags and (fault := self.schema.refuse_label(labels, row, flags)):
                outcome.rejected.append((row, fault))
                row += 1
            elif flags:
                self._admit(labels, row, flags)
        self._count(outcome, 0, strict=False)
        for _, fields in outcome.changes:
            fields["row"] = self.rows - 1
        return outcome

    def report(self, **query: Any) -> dict[str, Any]:
        """Counts and scores since the first row."""
        return {
            "task": self.spec.task,
            "learner": self.spec.learner,
            "frozen": self.frozen,
            "rows": self.rows,
            "rejected": sum(self.rejections.values()),
            "rejected_by_reason": dict(sorted(self.rejections.items())),
            "changes": self.changes,
            **self.task.report(**query),
        }

    def describe(self, **query: Any) -> dict[str, Any]:
        """The report, the type that each field has been given, and the model in the user's words."""
        categories = self.schema.categories
        fields = [
            {"name": name, "type": "categorical" if name in categories else "numeric"}
            | ({"values": len(categories[name])} if name in categories else {})
            for name in self.schema.features
        ]
        return self.report(**query) | {
            "state_bytes": state_bytes(self.state()),
            "settings": self.spec.settings,
            "fields": fields,
            "warnings": self.warnings(),
            "model": self.task.describe(),
        }

    def target_problem(self) -> str | None:
        """A sign that the pipeline was pointed at the wrong field."""
        return self.task.target_problem() if self.rows > sum(self.rejections.values()) else None

    def warnings(self) -> list[str]:
        return self.schema.warnings() + self.task.warnings()

    def state(self) -> State:
        words, schema_arrays = self.schema.state()
        counts = {"rows": self.rows, "changes": self.changes, "rejections": self.rejections, "frozen": self.frozen}
        arrays = {
            "schema": schema_arrays,
            "transforms": self._transforms.state(),
            "task": self.task.state(),
            "learner": self.task.learner.state(),
        }
        return State({"format_version": FORMAT_VERSION, "spec": self.spec, "schema": words, **counts}, arrays)

    @classmethod
    def restore(cls, state: State, options: dict[str, Any], exempt: Sequence[str] = ()) -> Self:
        """The pipeline that was saved. `options` may repeat its spec but not contradict it."""
        try:
            return cls._restore(*migrated(state), options, exempt)
        except TideturnError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, MemoryError) as error:
            raise StateError(f"its parts do not fit together ({error!r})") from error

    @classmethod
    def _restore(cls, metadata: Any, arrays: Any, options: dict[str, Any], exempt: Sequence[str]) -> Self:
        pipeline = cls(resolve(options, msgspec.convert(metadata["spec"], Spec), exempt))
        pipeline.rows, pipeline.changes, pipeline.rejections = (
            metadata["rows"],
            metadata["changes"],
            metadata["rejections"],
        )
        pipeline.frozen = metadata["frozen"]
        pipeline.schema.restore(metadata["schema"], arrays["schema"])
        pipeline._transforms.restore(arrays["transforms"])
        pipeline.task.reshape(pipeline.schema.shape)
        pipeline.task.restore(arrays["task"])
        pipeline.task.learner.restore(arrays["learner"])
        return pipeline

    @property
    def _learn(self) -> Callable[..., tuple[Answers, list[Event]]]:
        return self.task.judge if self.frozen else self.task.learn

    def _admit(self, batch: Batch, row: int, flags: int) -> None:
        if (replaced := self.schema.admit(batch, row, flags)) is not None:
            self.task.replace_class(replaced)
        if (shape := self.schema.shape) != self.task.shape:
            self.task.reshape(shape)

    def _encode(self, batch: Batch, first: int, stop: int, learning: bool) -> tuple[Rows, int]:
        rows, flags = self.schema.encode(batch, first, stop, learning)
        if self._transforms.active:
            self._transforms.apply(rows, learning)
        if self.task.learner.reads_text:
            rows = rows._replace(texts=[self.schema.texts_of(batch, first + i) for i in range(len(rows.labels))])
        return rows, flags

    def _advance(self, batch: Batch, row: int, stop: int, learning: bool, strict: bool, outcome: Outcome) -> int:
        """Take a run of plain rows, and the row that ended it. Returns the next row."""
        rows, flags = self._encode(batch, row, stop, learning)
        if len(rows.labels):
            answers, events = self._learn(rows) if learning else (self.task.predict(rows), ())
            outcome.answers.append((row, answers))
            for position, fields in events:
                outcome.changes.append((row + position, fields))
            row += len(rows.labels)
        if not flags:
            return row
        if fault := self.schema.fault(batch, row, flags):
            outcome.rejected.append((row, fault))
        elif fault := self.schema.refuse_label(batch, row, flags):
            outcome.rejected.append((row, fault))
            if not strict:
                self._answer_without_label(batch, row, outcome)
        else:
            self._learn_novel_row(batch, row, flags, outcome)
        return row + 1

    def _answer_without_label(self, batch: Batch, row: int, outcome: Outcome) -> None:
        alone, result = batch.take([row]), Outcome([], [], [], [])
        alone.labels[0] = math.nan
        self._advance(alone, 0, 1, True, False, result)
        outcome.answers += [(row, answers) for _, answers in result.answers]
        outcome.changes += [(row, fields) for _, fields in result.changes]

    def _learn_novel_row(self, batch: Batch, row: int, flags: int, outcome: Outcome) -> None:
        # It is answered before its news is admitted, or a new class would show in its own prediction.
        rows, _ = self._encode(batch, row, row + 1, learning=False)
        answers = self.task.predict(rows)
        self._admit(batch, row, flags)
        rows, _ = self._encode(batch, row, row + 1, learning=True)
        answers, events = self._learn(rows, answered=answers)
        outcome.answers.append((row, answers))
        outcome.changes += [(row, fields) for _, fields in events]

    def _count(self, outcome: Outcome, n_rows: int, strict: bool) -> None:
        for row, fields in outcome.changes:
            fields["row"] = self.rows + row
            if "rows_ago" in fields:
                fields["began"] = fields["row"] - fields.pop("rows_ago")
        if outcome.changes:
            outcome.clusters = [event for event in outcome.changes if "kind" not in event[1]]
            outcome.changes = [event for event in outcome.changes if "kind" in event[1]]
        self.changes += len(outcome.changes)
        self.rows += n_rows
        for _, fault in outcome.rejected:
            if strict:
                self.rows -= 1
            else:
                self.rejections[fault.code] = self.rejections.get(fault.code, 0) + 1


def warm_up(options: dict[str, Any]) -> None:
    """Compile, or load from the cache, the kernels that a pipeline with these options will run."""
    chosen: dict[str, Any] = {key: options[key] for key in ("task", "learner") if key in options}
    if ":" in chosen.get("learner", ""):  # A user's learner may need its own fields. This readies all around it.
        chosen["learner"] = "kmeans" if chosen.get("task") == "clustering" else "linear"
    pipeline = Pipeline(resolve(chosen))
    records = [{"number": float(row % 7), "category": "ab"[row % 2]} for row in range(_WARM_UP_ROWS)]
    labels = [(row + (row > _WARM_UP_ROWS * 0.8)) % 2 for row in range(_WARM_UP_ROWS)]  # With a change to explain.
    pipeline.process(RecordReader(pipeline.spec).read(records, labels))
