"""What classification and regression share: the order of predicting, scoring, learning and watching."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, cast

import msgspec
import numpy as np

from tideturn.learners.base import UNLABELLED, Arrays, Change, Floats, Shape, SupervisedLearner, resized
from tideturn.pipeline.changes.monitor import Monitor
from tideturn.pipeline.features.schema import Rows, Schema
from tideturn.pipeline.spec import Spec
from tideturn.pipeline.tasks.base import Answers, Event, Task

_widths_of = itemgetter(slice(3 * 8))  # Of a held row.


class Supervised(Task):
    """With a `label_delay` or a `horizon`, a row waits that many rows between being predicted and learned."""

    learner: SupervisedLearner

    def __init__(self, spec: Spec, schema: Schema, partition: int) -> None:
        super().__init__(spec, schema, partition)
        self.monitor = Monitor(spec, schema)
        self._wait = spec.label_delay or spec.horizon
        self._is_late = bool(self._wait) or spec.late_labels
        # A ring of the waiting rows, each with what was said of it at the time.
        self._waiting: Arrays = {
            "features": np.zeros((self._wait, 0)),
            "labels": np.full(self._wait, UNLABELLED),
            "targets": np.full(self._wait, np.nan),
            "outputs": np.zeros((self._wait, 0)),
            "memos": np.zeros((self._wait, 0)),
            "n_rows": np.zeros(1, np.int64),
        }
        self._waiting_texts: list[dict[str, str]] = [{}] * self._wait if self.learner.reads_text else []

    @abstractmethod
    def _blank_outputs(self, n_rows: int) -> Floats:
        """[row, class or 1], holding what stands for no answer."""

    @abstractmethod
    def _call_learner(self, rows: Rows, outputs: Floats, memos: Floats | None) -> None: ...

    @abstractmethod
    def _answers(self, outputs: Floats) -> Any: ...

    @abstractmethod
    def _score(self, rows: Rows, answers: Any) -> None: ...

    @property
    def is_all_kernels(self) -> bool:
        return self.learner.is_all_kernels and not self._is_late

    def reshape(self, shape: Shape) -> None:
        super().reshape(shape)
        self.monitor.reshape(shape)
        self.one_answer = self._answers(self._blank_outputs(1))
        if self._wait:
            waiting, added = self._waiting, len(shape.n_values) - self._waiting["features"].shape[1]
            waiting["features"] = np.pad(waiting["features"], ((0, 0), (0, added)), constant_values=np.nan)
            waiting["outputs"] = resized(waiting["outputs"], *self._blank_outputs(self._wait).shape)
            waiting["memos"] = resized(waiting["memos"], self._wait, self.learner.memo_width)

    def predict(self, rows: Rows, into: Any = None) -> Any:
        return self._test_then_train(rows, into, in_stream=False)

    def _run(self, rows: Rows, outputs: Floats, memos: Floats | None, in_stream: bool = True) -> None:
        if self.learner.leans_on_recent_labels:
            self.learner.label_ages = self.label_age.of_rows(rows.labels, in_stream)
        self.learner.texts = rows.texts or ()
        self._call_learner(rows, outputs, memos)

    def _test_then_train(self, rows: Rows, into: Any, in_stream: bool = True) -> Any:
        """Predict each row, and then learn it if it has a label."""
        answers = self._answers(self._blank_outputs(len(rows.labels))) if into is None else into
        is_late = self._is_late and not (rows.labels != UNLABELLED).any()
        memos = np.zeros((len(rows.labels), self.learner.memo_width)) if is_late else None
        self._run(rows, answers.outputs, memos, in_stream)
        answers.decide()
        return answers

    def learn(self, rows: Rows, into: Any = None, answered: Any = None) -> tuple[Answers, list[Event]]:
        if self._wait:
            return self._learn_late(rows)
        if self.spec.late_labels and not (rows.labels != UNLABELLED).any():
            return self._hold(rows, answered), []
        answers = self._test_then_train(rows, into)
        answers = answers if answered is None else answered
        self._score(rows, answers)
        return answers, self.monitor.watch(rows, answers, self._noticed(1))

    def judge(self, rows: Rows, into: Any = None, answered: Any = None) -> tuple[Answers, list[Event]]:
        unlabelled = _unlabelled(rows.features, rows.texts)
        if self.spec.late_labels:
            return self._hold(unlabelled, answered), []
        answers = self._test_then_train(unlabelled, into)
        answers = answers if answered is None else answered
        if self.spec.horizon:
            return answers, []
        self._score(rows, answers)
        return answers, self.monitor.watch(rows, answers, None)

    def teach(self, truths: Rows, held: Sequence[bytes], frozen: bool) -> list[Event]:
        """Score what was said of the held rows at the time, and learn them."""
        features = np.full((len(held), len(self.shape.n_values)), np.nan)
        outputs, memos, first = self._blank_outputs(len(held)), np.zeros((len(held), self.learner.memo_width)), 0
        texts: list[dict[str, str]] = []
        for header, group in groupby(held, key=_widths_of):
            widths, alike = list(map(int, np.frombuffer(header).tolist())), list(group)
            if self.learner.reads_text:
                size = 8 * (3 + sum(widths))
                texts += [msgspec.msgpack.decode(row[size:]) if row[size:] else {} for row in alike]
                alike = [row[:size] for row in alike]
            table, column = np.frombuffer(b"".join(alike)).reshape(-1, 3 + sum(widths)), 3
            for array, width in zip((features, outputs, memos), widths, strict=True):
                array[first : first + len(table), :width] = table[:, column : column + width]
                column += width
            first += len(table)
        rows, earlier = truths._replace(features=features, texts=texts), self._answers(outputs)
        earlier.decide()
        self._score(rows, earlier)
        if not frozen:
            self._run(rows, self._blank_outputs(len(held)), memos)
        return self.monitor.watch(rows, earlier, None if frozen else self._noticed(1))

    def _hold(self, rows: Rows, answered: Any) -> Answers:
        """A held row is its three widths, which grow with the shape, then its features, outputs, memo and texts."""
        answers: Any = self._answers(self._blank_outputs(len(rows.labels)))
        parts = rows.features, answers.outputs, np.zeros((len(rows.labels), self.learner.memo_width))
        self._run(rows, *parts[1:])
        answers.decide()
        if answered is not None:
            answers, parts = answered, (parts[0], answered.outputs, parts[2])
        widths = np.full((len(rows.labels), 3), [part.shape[1] for part in parts], np.float64)
        table = np.concatenate([widths, *parts], axis=1)
        answers.held = table.view(f"V{8 * table.shape[1]}").ravel().tolist()
        if rows.texts:
            answers.held = list(map(bytes.__add__, answers.held, map(msgspec.msgpack.encode, rows.texts)))
        return cast(Answers, answers)

    def state(self) -> Arrays:
        texts = {"waiting_texts": np.frombuffer(msgspec.msgpack.encode(self._waiting_texts), np.uint8)}
        parts = _prefixed("monitor", self.monitor.state()) | _prefixed("waiting", self._waiting)
        return parts | texts | self.label_age.state()

    def restore(self, arrays: Arrays) -> None:
        self.monitor.restore(_unprefixed("monitor", arrays))
        self._waiting = _unprefixed("waiting", arrays)
        self._waiting_texts = msgspec.msgpack.decode(arrays["waiting_texts"].tobytes()) or self._waiting_texts
        self.label_age.restore(arrays)

    def _noticed(self, calls_per_row: int) -> list[Change] | None:
        if not self.learner.notices_changes:
            return None
        changes = self.learner.changes(lambda: self.schema.names)
        return [change._replace(position=change.position // calls_per_row) for change in changes]

    def _learn_late(self, rows: Rows) -> tuple[Answers, list[Event]]:
        outputs, events, done = self._blank_outputs(len(rows.labels)), [], 0
        while done < len(outputs):
            slot = int(self._waiting["n_rows"][0]) % self._wait
            part = slice(done, min(len(outputs), done + self._wait - slot))
            arriving = Rows(
                rows.features[part], rows.labels[part], rows.targets[part], None, rows.texts and rows.texts[part]
            )
            events += [(done + row, fields) for row, fields in self._exchange(arriving, slot, outputs[part])]
            done = part.stop
        answers = self._answers(outputs)
        answers.decide()
        if not self.spec.horizon:
            self._score(rows, answers)
        return answers, events

    def _exchange(self, arriving: Rows, slot: int, outputs: Floats) -> list[Event]:
        """Predict each arriving row, and learn the waiting row whose place in the ring it takes."""
        n_rows, forecasting = len(outputs), bool(self.spec.horizon)
        held = {name: array[slot : slot + n_rows] for name, array in self._waiting.items()}
        # A forecast's target is in the row that now arrives, and is known before that row's own forecast.
        truth = arriving if forecasting else Rows(held["features"], held["labels"], held["targets"], None)
        due, late = Rows(held["features"], truth.labels, truth.targets, None), 0 if forecasting else 1
        if self._waiting["n_rows"][0] < self._wait:
            due = _unlabelled(held["features"])
        both = _unlabelled(np.repeat(arriving.features, 2, axis=0))
        both.features[late::2], both.labels[late::2], both.targets[late::2] = due[:3]
        if arriving.texts:
            texts = [each for each in arriving.texts for _ in range(2)]
            texts[late::2] = self._waiting_texts[slot : slot + n_rows]
            both, self._waiting_texts[slot : slot + n_rows] = both._replace(texts=texts), arriving.texts
        memos, said = np.repeat(held["memos"], 2, axis=0), self._blank_outputs(2 * n_rows)
        self._run(both, said, memos)
        outputs[:] = said[1 - late :: 2]
        events = []
        if self._waiting["n_rows"][0] >= self._wait:
            earlier = self._answers(held["outputs"])
            earlier.decide()
            if forecasting:
                self._score(due, earlier)
            events = self.monitor.watch(due, earlier, self._noticed(2))
        if not forecasting:
            # No label comes until after row `_wait` has been predicted, though the schema has seen some.
            early = outputs[: max(0, self._wait + 1 - int(self._waiting["n_rows"][0]))]
            early[:] = self._blank_outputs(len(early))
        held["features"][:], held["labels"][:], held["targets"][:] = arriving[:3]
        held["outputs"][:], held["memos"][:] = outputs, memos[1 - late :: 2]
        self._waiting["n_rows"] += n_rows
        return events


def _unlabelled(features: Floats, texts: list[dict[str, str]] | None = None) -> Rows:
    return Rows(features, np.full(len(features), UNLABELLED), np.full(len(features), np.nan), None, texts)


def _prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def _unprefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(f"{prefix}."): array for name, array in arrays.items() if name.startswith(f"{prefix}.")}
