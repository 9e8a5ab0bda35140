"""What classification and regression share: the order of predicting, scoring, learning and watching."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from tideturn.learners.base import NO_MEMOS, UNLABELLED, Arrays, Floats, Ints, Shape, SupervisedLearner, resized
from tideturn.pipeline.changes.monitor import Monitor
from tideturn.pipeline.features.dated_series import NO_ROW
from tideturn.pipeline.features.rows import Rows, some_of
from tideturn.pipeline.groups.models import KeyedModels
from tideturn.pipeline.groups.records import Group
from tideturn.pipeline.models import FrozenModel, Model, SingleModel
from tideturn.pipeline.pending import (
    BASELINES,
    FLAG,
    LABEL,
    N_NOTES,
    ROW_NUMBER,
    TARGET,
    WEIGHT,
    Held,
    Pending,
    claims_of,
    tickets_for,
)
from tideturn.pipeline.state import prefixed, unprefixed
from tideturn.pipeline.tasks.base import Answers, Context, Event, Reading, Sample, Task, short_name
from tideturn.pipeline.weights import Weigher

MAX_FEATURES_SHOWN = 20  # As metrics.


class Supervised(Task):
    """A row is learned at once, or is held in `Pending` until its truth comes.

    That is `label_delay` rows later, or with the target of the row a `horizon` ahead, or with a late label.
    With a horizon that is a duration, that row may never come, and the forecast is then dropped.
    """

    event_kinds = ("shift", "drift", "sampling")
    learner: SupervisedLearner

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        assert context.store is not None
        spec = self.spec
        self.learner.reshape(Shape())
        self.schema.with_terms, self._weigher = self.learner.reads_terms, Weigher()
        self._pending, self._holds_rows = Pending(context.store), spec.holds_rows
        self._wait = 0 if spec.late_labels else spec.label_delay or spec.rows_ahead
        self._is_dated = bool(spec.seconds_ahead)
        self._monitor = Monitor(spec, self.schema)
        # Errors are known only once a label comes, but inputs are watched as soon as their row is predicted.
        self._input_monitor = Monitor(spec, self.schema) if spec.holds_rows else self._monitor
        self._assemble_model()

    @abstractmethod
    def _blank_outputs(self, n_rows: int) -> Floats:
        """[row, class or 1], holding what stands for no answer."""

    @abstractmethod
    def _answers(self, outputs: Floats) -> Any: ...

    @abstractmethod
    def _usual_answer(self) -> float:
        """What the baseline that ignores the order of rows would say now: the majority, or the mean."""

    @abstractmethod
    def _score(self, rows: Rows, answers: Any, baselines: Floats) -> None:
        """`baselines` is empty, or has each row's `_usual_answer` and latest target. NaN stands for today's."""

    @abstractmethod
    def _score_samples(self) -> Reading: ...

    def _flag(self, outputs: Floats, in_stream: bool) -> Any:
        """What `decide` needs besides the outputs, for each row; None if it needs nothing."""
        return None

    def _extended(self, model: Model) -> Model:
        """The model, with whatever the task adds to its answers."""
        return model

    def reshape(self, shape: Shape) -> None:
        super().reshape(shape)
        self.model.reshape(shape)
        self._monitor.reshape(shape)
        self._input_monitor.reshape(shape)
        self.one_answer = self._answers(self._blank_outputs(1))

    def set_frozen(self, frozen: bool) -> None:
        super().set_frozen(frozen)
        self._assemble_model()
        self.model.reshape(self.shape)

    def roll_back(self, earlier: Self) -> None:
        earlier.learner.names, self.learner = self.learner.names, earlier.learner
        self.label_age.make_stale()  # What the earlier learner takes for the latest labels are no longer that.
        self._assemble_model()
        self.model.reshape(self.shape)

    def adopt(self, keyed: Any, group: Group) -> None:
        self.learner.reshape(group.layout.shape)
        self.learner.restore(self.learner.state() | keyed.keyed.learner_of(group).state())
        self.reshape(self.schema.shape)

    def predict(self, rows: Rows, into: Any = None) -> Any:
        answers = self._answers(self._blank_outputs(len(rows.labels))) if into is None else into
        self.model.predict(rows, answers.outputs)
        answers.decide(self._flag(answers.outputs, False))
        return answers

    def process(self, rows: Rows, into: Any = None, answered: Any = None) -> tuple[Answers, list[Event]]:
        if self._holds_rows:
            return self._hold(rows, answered)
        answers = self._answers(self._blank_outputs(len(rows.labels))) if into is None else into
        self.model.test_then_train(self._weighed(rows), answers.outputs)
        answers = answers if answered is None else answered
        answers.decide(self._flag(answers.outputs, True))
        self._score(rows, answers, self._baselines(rows, np.nan) if rows.groups else NO_MEMOS)
        return answers, self._monitor.watch(rows, answers, self.model.changes())

    def learn_pending(self, truths: Rows, positions: Ints) -> list[Event]:
        """Late labels for the rows at these positions of their series. A row whose label is missing is forgotten."""
        places = claims_of(positions) if self._is_dated else positions - self.spec.rows_ahead
        found, held = self._take(tickets_for(places, truths.groups))
        labelled = np.flatnonzero(truths.labels[found] != UNLABELLED)
        if not len(labelled):
            return []
        if len(labelled) < len(truths.labels):
            truths, held = truths.take(found[labelled]), held.take(labelled)
        rows = _as_they_were(truths, held)
        self.model.test_then_train(self._weighed(rows), held.outputs.copy(), held.memos)
        events = self._judge(rows, held, np.arange(len(labelled)))
        return [(int(found[labelled[position]]), fields) for position, fields in events]

    def reading(self) -> Reading:
        # The list of features is only ever appended to.
        features, evidence, scores = self.schema.features, self._input_monitor.evidence(), self._score_samples()

        def spell_out() -> Iterator[Sample]:
            for feature in np.argsort(-evidence, kind="stable")[:MAX_FEATURES_SHOWN]:
                yield "feature_drift_ratio", (short_name(features[feature]),), evidence[feature]
            yield from scores()

        return spell_out

    def state(self) -> Arrays:
        arrays = prefixed("monitor", self._monitor.state()) | self.label_age.state() | self._weigher.state()
        if self._input_monitor is not self._monitor:
            arrays |= prefixed("inputs", self._input_monitor.state())
        return arrays | {"learner_shape": np.array([*self.learner.shape.n_values, self.learner.shape.n_classes])}

    def restore(self, arrays: Arrays, learner_arrays: Arrays, shape: Shape) -> None:
        *n_values, n_classes = arrays["learner_shape"].tolist()
        self.learner.reshape(Shape(tuple(n_values), n_classes))
        self.learner.restore(learner_arrays)
        self.label_age.restore(arrays)
        self._weigher.restore(arrays)
        watched = unprefixed("monitor", arrays)
        self._monitor.restore({name: array.copy() for name, array in watched.items()}, shape)
        if self._input_monitor is not self._monitor:
            self._input_monitor.restore(unprefixed("inputs", arrays) or watched, shape)

    def _assemble_model(self) -> None:
        single, groups = SingleModel(self.learner, self.schema.has_numeric_target, self.label_age), self._context.groups
        self.keyed = KeyedModels(self.spec, self.schema, groups, single) if groups else None
        self.model = self._extended(self.keyed or single)
        if self.frozen:
            self.model = FrozenModel(self.model, self.learner.shape.n_classes)

    def _weighed(self, rows: Rows) -> Rows:
        if (rows.weights is None and not self._weigher.is_in_use) or self.frozen:
            return rows
        return self._weigher.apply(rows, thinning=bool(self.keyed) or not self.learner.takes_weights)

    def _baselines(self, rows: Rows, usual: float) -> Floats:
        baselines = np.empty((len(rows.labels), 2))
        baselines[:, 0], baselines[:, 1] = usual, rows.latest
        return baselines

    def _hold(self, rows: Rows, answered: Any) -> tuple[Answers, list[Event]]:
        """Predict the rows and keep them. Unless labels come late, learn those whose wait they end."""
        assert rows.positions is not None
        answers, events = self._answers(self._blank_outputs(len(rows.labels))), []
        tickets, unlabelled = tickets_for(rows.positions, rows.groups), rows.unlabelled()
        flags = np.full(len(tickets), np.nan)
        origins: Any = rows.origins if self._is_dated else rows.positions - self._wait
        if self._wait:
            due = tickets_for(origins, rows.groups)
            for part in _independent_parts(tickets, due):
                found = self._exchange(rows.take(part), tickets[part], due[part], answers.outputs[part], flags[part])
                events += [(part.start + position, fields) for position, fields in found]
        else:
            memos = np.zeros((len(rows.labels), self.model.memo_width))
            self.model.test_then_train(unlabelled, answers.outputs, memos)
            if answered is not None:
                answers.outputs[:] = resized(answered.outputs, *answers.outputs.shape)
            self._keep(rows, tickets, answers.outputs, flags, memos, self._usual_answer())
            answers.tickets = tickets
            if self._is_dated:  # By the time that a row's label comes, its series may no longer know the row's origin.
                self._pending.move(*(tickets_for(each, rows.groups) for each in (origins, claims_of(rows.positions))))
        if self._is_dated and rows.expired is not None:
            which, _ = places = np.nonzero(rows.expired != NO_ROW)
            self._pending.drop(tickets_for(rows.expired[places], some_of(rows.groups, which)))
        answers.decide(flags)
        if self.spec.label_delay:  # The labels are at hand, so every row can be scored.
            self._score(rows, answers, NO_MEMOS)
        events += self._input_monitor.watch(unlabelled, answers, None)
        return answers, sorted(events, key=lambda event: event[0])

    def _exchange(
        self, arriving: Rows, tickets: list[bytes], due: list[bytes], outputs: Floats, flags: Floats
    ) -> list[Event]:
        """Predict each arriving row, and learn the one whose wait it ends, all in one call to the model."""
        found, held = self._take(due)
        old = _as_they_were(arriving.take(found), held)
        if self.spec.label_delay:
            old = old._replace(labels=held.notes[:, LABEL].astype(np.int64), targets=held.notes[:, TARGET].copy())
        # A forecast's target comes with the arriving row, so it is learned before that row's own forecast.
        turns = np.concatenate([2 * np.arange(len(tickets)), 2 * found + (-1 if self.spec.horizon else 1)])
        order = turns.argsort()
        places, said = order.argsort(), self._blank_outputs(len(turns))
        said[places[len(tickets) :]] = held.outputs
        memos = np.concatenate([np.zeros((len(tickets), held.memos.shape[1])), held.memos])[order]
        self.model.test_then_train(self._weighed(arriving.unlabelled().joined(old).take(order)), said, memos)
        new = places[: len(tickets)]
        outputs[:] = said[new]
        if self.spec.label_delay and (n_early := self._wait + 1 - arriving.first_number) > 0:
            # No label comes until after that many rows have been predicted, though the schema has seen some.
            outputs[:n_early] = self._blank_outputs(len(outputs[:n_early]))
        events = self._judge(old, held, places[len(tickets) :]) if len(found) else []
        self._keep(arriving, tickets, outputs, flags, memos[new], np.nan)
        return [(int(found[position]), fields) for position, fields in events]

    def _keep(
        self, rows: Rows, tickets: list[bytes], outputs: Floats, flags: Floats, memos: Floats, usual: float
    ) -> None:
        """Fills `flags`, which are kept so that a row is scored on the decision of its own time."""
        notes = np.empty((len(tickets), N_NOTES))
        if (flagged := self._flag(outputs, True)) is not None:
            flags[:] = flagged
        notes[:, FLAG] = flags
        notes[:, BASELINES], notes[:, LABEL], notes[:, TARGET] = self._baselines(rows, usual), rows.labels, rows.targets
        notes[:, ROW_NUMBER] = np.arange(rows.first_number, rows.first_number + len(tickets))
        notes[:, WEIGHT] = np.nan if rows.weights is None else rows.weights
        own = rows.features[:, :0] if rows.own_features is None else rows.own_features
        self._pending.put(tickets, Held(rows.features, own, outputs, memos, notes, rows.texts, rows.terms))

    def _take(self, tickets: Sequence[bytes]) -> tuple[Ints, Held]:
        """Which of the rows were waiting, and those rows at today's widths."""
        n_rows, n_features = len(tickets), len(self.shape.n_values)
        held = Held(
            np.full((n_rows, n_features), np.nan),
            np.full((n_rows, n_features if self.keyed else 0), np.nan),
            self._blank_outputs(n_rows),
            np.zeros((n_rows, self.model.memo_width)),
            np.full((n_rows, N_NOTES), np.nan),
            [] if self.learner.reads_text else None,
        )
        found, terms = self._pending.take(tickets, held)
        held = held._replace(terms=terms)
        return np.array(found, np.int64), held if len(found) == n_rows else held.take(slice(len(found)))

    def _judge(self, rows: Rows, held: Held, places: Ints) -> list[Event]:
        """Score what was said of rows that have just been learned, at these places in the model's latest call."""
        earlier = self._answers(held.outputs)
        earlier.decide(held.notes[:, FLAG])
        if not self.spec.label_delay:
            self._score(rows, earlier, np.ascontiguousarray(held.notes[:, BASELINES]))
        if noticed := self.model.changes():
            noticed = [change._replace(position=int(places.searchsorted(change.position))) for change in noticed]
        n_watched, events = self._monitor.n_rows, []
        for position, fields in self._monitor.watch(rows, earlier, noticed):
            if fields["kind"] != "sampling":
                # The monitor counts only the rows that it is given, which may be a small share of all.
                number = float(np.nan_to_num(held.notes[position, ROW_NUMBER], nan=n_watched + position))
                rows_ago = fields.pop("rows_ago") * max(1.0, number / (n_watched + position + 1))
                events.append((position, fields | {"began": max(0, round(number - rows_ago))}))
        return events


def _as_they_were(truths: Rows, held: Held) -> Rows:
    """The waiting rows, with these labels."""
    weights = None if np.isnan(held.notes[:, WEIGHT]).all() else held.notes[:, WEIGHT].copy()
    return truths._replace(
        features=held.features, own_features=held.own_features, texts=held.texts, terms=held.terms, weights=weights
    )


def _independent_parts(tickets: list[bytes], due: list[bytes]) -> Iterator[slice]:
    """Runs of rows of which none ends the wait of another in its run, whose memo would not yet be filled."""
    first, place_of = 0, dict(zip(tickets, range(len(tickets)), strict=True))
    for row, ticket in enumerate(due):
        if place_of.get(ticket, -1) >= first:
            yield slice(first, row)
            first = row
    yield slice(first, len(tickets))
