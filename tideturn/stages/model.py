"""One partition of the model stage: rows and lessons in; predictions, events and notes for the joiners out."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tideturn.formats.bundles import arrow_answers, json_answers
from tideturn.formats.decoder import Decoded
from tideturn.pipeline.core import Outcome, Pipeline
from tideturn.pipeline.input.cells import is_nothing
from tideturn.pipeline.input.columns import ColumnReader
from tideturn.pipeline.input.decoding import decode_all
from tideturn.pipeline.messages import encode_lines, event_message, prediction_messages
from tideturn.pipeline.spec import Spec
from tideturn.stages.labels import JoinFields, picked, rejection_of
from tideturn.stages.messages import LabelNotes, Lessons, Rejection, RowNotes

# What a joiner is given for each row, and gives back with its label: its place and number, and then its ticket.
PLACE = np.dtype([("partition", "<i4"), ("offset", "<i8"), ("row", "<i8")])
_place_in, _ticket_in = itemgetter(slice(PLACE.itemsize)), itemgetter(slice(PLACE.itemsize, None))


class Change(NamedTuple):
    key: bytes | None
    message: dict[str, Any]


@dataclass
class StageOutput:
    rows: Decoded | None = None  # Those that `outcome` is about.
    outcome: Outcome = field(default_factory=Outcome)
    changes: list[Change] = field(default_factory=list)
    clusters: list[dict[str, Any]] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    notes: list[RowNotes | LabelNotes] = field(default_factory=list)

    def messages(self, id_field: str | None) -> list[Any]:
        """The prediction for each row that was answered. They are made only on demand, since that takes time."""
        if not self.rows:
            return []
        batch, records, _ = self.rows
        ids = batch.values_of(id_field) if id_field else None
        return prediction_messages(self.outcome, ids, records.partition, records.offsets)

    def predictions(self, id_field: str | None) -> tuple[list[bytes | None], list[bytes]]:
        """The same as the keys and values of records. A bundle is answered in kind."""
        if not self.rows:
            return [], []
        (batch, records, bundle), runs = self.rows, self.outcome.answers
        if bundle is None:
            keys = list(chain.from_iterable(records.keys[first : first + len(run)] for first, run in runs))
            return keys, encode_lines(self.messages(id_field)).split(b"\n")[:-1]
        if isinstance(bundle, list):
            answered = dict(zip(self.outcome.answered_rows, self.messages(id_field), strict=True))
            answers = json_answers(list(map(answered.get, range(len(batch)))))
        else:
            ids = bundle[id_field] if id_field in bundle.schema.names else None
            answers = arrow_answers(len(batch), [(first, run.columns()) for first, run in runs], ids)
        return records.keys[:1] * len(answers), answers


Steps = Generator[None, None, StageOutput]


class ModelStage:
    def __init__(self, pipeline: Pipeline, partition: int = 0, epoch: int = 0, lost_rows: Sequence[Any] = ()) -> None:
        """`lost_rows` are spans of rows that were predicted and then lost with the input. Others have their tickets."""
        spec = pipeline.spec
        self.pipeline, self._partition, self._epoch = pipeline, partition, epoch
        self._fields = JoinFields(spec)
        self._are_roles = set(spec.roles).issuperset
        self._labels = ColumnReader(Spec(missing_values=spec.missing_values, decimal=spec.decimal))
        self.n_with_id = self.n_without_id = 0  # Of the rows that were to wait for a label, since this was made.
        self._lost_rows = lost_rows

    def process(self, rows: Decoded) -> Steps:
        if self.pipeline.spec.late_labels:
            return (yield from self._predict_and_note(rows))
        return output_of(rows, (yield from self.pipeline.process_in_steps(rows.batch)))

    def learn(self, lessons: Lessons) -> Steps:
        output = StageOutput()
        references, labels = lessons.references, lessons.labels
        places = np.frombuffer(b"".join(map(_place_in, references)), PLACE)
        for first, stop in self._lost_rows:
            kept = np.flatnonzero((places["row"] < first) | (places["row"] >= stop)).tolist()
            places, references, labels = places[kept], picked(references, kept), picked(labels, kept)
        outcome = yield from self._learn(list(map(_ticket_in, references)), labels)
        for row, fields in outcome.changes:
            output.changes.append(Change(None, event_message(fields, *places[row].item()[:2])))
        for row, fault in outcome.rejected:
            label = msgspec.json.encode({self.pipeline.spec.target: labels[row]})
            partition, offset, _ = places[row].item()
            output.rejected.append(Rejection(partition, offset, None, label, fault))
        return output

    def id_problem(self) -> str | None:
        if not self.n_without_id:
            return None
        which = "some rows have no id" if self.n_with_id else "no row has had an id"
        return f"{which} in the field {self.pipeline.spec.id!r}, so no late label can find them, and they teach nothing"

    def _learn(self, tickets: list[bytes], labels: list[Any]) -> Generator[None, None, Outcome]:
        return self.pipeline.learn_pending(tickets, self._labels.read_columns(len(labels), {}, labels))

    def _predict_and_note(self, rows: Decoded) -> Steps:
        """Even a label that came with its row goes by way of the joiner, so that it takes its turn among the others."""
        times, ids = self._fields.times(rows).tolist(), self._fields.ids(rows.batch)
        labels, notes = self._fields.labels(rows.batch)[0], list[RowNotes | LabelNotes]()
        if labels and (only_labels := self._only_labels(rows, ids, labels)):
            notes.append(
                LabelNotes(picked(ids, only_labels), picked(times, only_labels), picked(labels, only_labels), True)
            )
            others = sorted(set(range(len(ids))).difference(only_labels))
            rows, ids, times, labels = rows.take(others), *(picked(column, others) for column in (ids, times, labels))
        first_number = self.pipeline.rows
        outcome = yield from self.pipeline.process_in_steps(rows.batch)
        for row, _ in outcome.rejected if labels else ():
            labels[row] = None
        tickets = [ticket for _, answers in outcome.answers for ticket in answers.tickets or ()]
        waiting = outcome.answered_rows
        if None in ids:
            can_be_taught = [bool(ids[row] or (labels and labels[row] is not None)) for row in waiting]
            hopeless = [ticket for ticket, can in zip(tickets, can_be_taught, strict=True) if not can]
            yield from self._learn(hopeless, [None] * len(hopeless))
            tickets, waiting = list(compress(tickets, can_be_taught)), list(compress(waiting, can_be_taught))
            self.n_without_id += len(hopeless)
        self.n_with_id += len(tickets)
        which = None if len(waiting) == len(ids) else waiting
        places = np.empty(len(waiting), PLACE)
        places["partition"], places["offset"] = rows.records.partition, picked(rows.records.offsets, which)
        places["row"] = np.add(waiting, first_number)
        references = list(map(bytes.__add__, places.view(f"V{PLACE.itemsize}").tolist(), tickets))
        ids, times, labels = (picked(column, which) for column in (ids, times, labels))
        output = output_of(rows, outcome)
        output.notes = [
            RowNotes(self._partition, self._epoch, rows.records.partition, ids, times, references, labels),
            *notes,
        ]
        return output

    def _only_labels(self, rows: Decoded, ids: list[Any], labels: list[Any]) -> list[int]:
        """The records that have an id, a label and no feature but their group. In a table, features are empty."""
        spec, batch, values = self.pipeline.spec, rows.batch, rows.records.values
        labelled = [row for row, label in enumerate(labels) if label is not None and ids[row]]
        candidates = [row for row in labelled if row not in batch.unreadable]
        if values:
            records = zip(candidates, decode_all(picked(values, candidates)), strict=True)
            return [row for row, record in records if self._are_roles(record) or not _has_feature(spec, record)]
        return [row for row in candidates if not _has_value(spec, batch.features_of(row))]


def _has_feature(spec: Spec, record: dict[str, Any], prefix: str = "") -> bool:
    for key, value in record.items():
        if spec.is_feature(name := prefix + key) and name != spec.group_by:
            holds_a_role = type(value) is dict and any(role.startswith(f"{name}.") for role in spec.nested_names)
            if not holds_a_role or _has_feature(spec, value, f"{name}."):
                return True
    return False


def _has_value(spec: Spec, features: dict[str, Any]) -> bool:
    given = (
        value for name, value in features.items() if name != spec.group_by and not name.startswith(f"{spec.time}:")
    )
    return any(not is_nothing(value) and value == value and value != "" for value in given)


def output_of(rows: Decoded, outcome: Outcome) -> StageOutput:
    records, output = rows.records, StageOutput(rows, outcome)
    for row, fields in outcome.changes:
        message = event_message(fields, records.partition, records.offsets[row])
        output.changes.append(Change(records.keys[row] if records.keys else None, message))
    output.clusters = [event_message(fields, records.partition, records.offsets[r]) for r, fields in outcome.clusters]
    output.rejected = [rejection_of(rows, row, fault) for row, fault in outcome.rejected]
    return output
