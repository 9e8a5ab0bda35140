"""One model partition: parcels in, messages out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from tideturn.errors import BadRecordError
from tideturn.formats.bundles import arrow_answers, as_messages, json_answers, read_bundle
from tideturn.pipeline.core import Outcome, Pipeline
from tideturn.pipeline.input.batch import Batch
from tideturn.pipeline.input.columns import ColumnReader
from tideturn.pipeline.input.decoding import MessageReader
from tideturn.pipeline.messages import encode_lines, event_lines, prediction_messages
from tideturn.pipeline.spec import Spec, resolve
from tideturn.pipeline.state import State
from tideturn.pipeline.store import Store
from tideturn.pipeline.tasks.base import Totals
from tideturn.stages.fleet import Fleet, shared_spec
from tideturn.stages.messages import Parcel


class Rejection(NamedTuple):
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    fault: BadRecordError
    position: int | None = None  # In its bundle.


@dataclass
class Served:
    keys: list[bytes | None] = field(default_factory=list)
    predictions: list[bytes] = field(default_factory=list)
    changes: list[tuple[int, bytes | None, bytes]] = field(default_factory=list)  # Partition, key and message.
    clusters: list[tuple[str | None, bytes]] = field(default_factory=list)  # Group and message.
    rejected: list[Rejection] = field(default_factory=list)


class Server:
    """`store` is needed with `group_by` or late labels."""

    def __init__(self, spec: Spec, pipeline: Pipeline, store: Store | None, fleet_counts: Any = None) -> None:
        self.spec, self.pipeline, self._store = spec, pipeline, store
        self._messages, self._columns = MessageReader(spec), ColumnReader(spec)
        self._labels = ColumnReader(Spec(missing_values=spec.missing_values, decimal=spec.decimal))
        self.fleet = Fleet(spec, store, fleet_counts) if spec.group_by and store else None

    @classmethod
    def create(cls, options: dict[str, Any], partition: int, store: Store | None) -> Self:
        spec = resolve(options)
        return cls(spec, Pipeline(shared_spec(spec) if spec.group_by else spec, partition), store)

    @classmethod
    def restore(cls, state: State, options: dict[str, Any], store: Store | None) -> Self:
        if fleet := state.metadata.get("fleet"):
            spec = resolve(options, msgspec.convert(fleet["spec"], Spec))
            return cls(spec, Pipeline.restore(state, {}), store, fleet["counts"])
        pipeline = Pipeline.restore(state, options)
        return cls(pipeline.spec, pipeline, store)

    def state(self) -> State:
        """With a fleet, this also brings the store up to date."""
        state = self.pipeline.state()
        if self.fleet:
            self.fleet.save()
            state.metadata["fleet"] = {"spec": self.spec, "counts": self.fleet.counts}
        return state

    def totals(self) -> Totals:
        """With a fleet, the model's sum is that of the answers that were really given."""
        totals = self.pipeline.task.totals()
        if not self.fleet or not totals.sums:
            return totals
        scored, loss = self.fleet.counts["scored"], self.fleet.counts["loss"]
        served = {"model": loss if self.spec.task == "regression" else scored - loss}
        return Totals(scored, totals.sums | served) if not self.spec.horizon else Totals()

    def serve(self, parcel: Parcel) -> Served:
        served = Served()
        if parcel.values:
            batch = self._messages.read(parcel.values)
            # A bundle is first met as a message that is not one object.
            found = {row: read_bundle(parcel.values[row], self.spec.named_fields) for row in batch.unreadable}
            bundles = {row: bundle for row, bundle in found.items() if bundle is not None}
            first = 0
            for row, bundle in [*sorted(bundles.items()), (len(batch), None)]:
                if first < row:
                    self._serve_rows(
                        batch.take(range(first, row)) if bundles else batch, parcel, slice(first, row), served
                    )
                if bundle is not None:
                    self._serve_bundle(bundle, parcel, row, served)
                first = row + 1
        if parcel.lessons:
            self._teach(parcel, served)
        return served

    def _serve_rows(self, batch: Batch, parcel: Parcel, rows: slice, served: Served) -> None:
        offsets, keys = parcel.offsets[rows], parcel.keys[rows]
        outcome = self._hold(batch, parcel) if self.spec.late_labels else self.pipeline.process(batch)
        if self.fleet:
            messages = self.fleet.serve(batch, outcome, parcel.groups, parcel.partition, offsets, self.pipeline.frozen)
        else:
            messages = prediction_messages(batch, outcome, parcel.partition, offsets)
        served.predictions += encode_lines(messages).split(b"\n")[:-1]
        served.keys += chain.from_iterable(keys[first : first + len(run)] for first, run in outcome.answers)
        served.rejected += [
            Rejection(parcel.partition, offsets[r], keys[r], parcel.values[rows.start + r], f)
            for r, f in outcome.rejected
        ]
        _add_events(outcome, parcel.partition, offsets, keys, served)

    def _serve_bundle(self, bundle: Any, parcel: Parcel, row: int, served: Served) -> None:
        is_json, n_rows = isinstance(bundle, list), len(bundle)
        batch = self._messages.read(bundle) if is_json else self._columns.read_arrow(bundle)
        offset, key, outcome = parcel.offsets[row], parcel.keys[row], self.pipeline.process(batch)
        if is_json:
            messages = prediction_messages(batch, outcome, parcel.partition, [offset] * n_rows)
            for position in sorted(set(range(n_rows)) - set(outcome.answered_rows)) if outcome.rejected else ():
                messages.insert(position, None)
            answers = json_answers(messages)
        else:
            ids = bundle[self.spec.id] if self.spec.id in bundle.schema.names else None
            answers = arrow_answers(n_rows, [(first, run.columns()) for first, run in outcome.answers], ids)
        served.predictions += answers
        served.keys += [key] * len(answers)
        for position, fault in outcome.rejected:
            value = as_messages(bundle[position : position + 1])[0]
            served.rejected.append(Rejection(parcel.partition, offset, key, value, fault, position))
        _add_events(outcome, parcel.partition, [offset] * n_rows, [key] * n_rows, served)

    def _hold(self, batch: Batch, parcel: Parcel) -> Outcome:
        """Predict the rows and keep them. Even a label that came with its row comes again as a lesson."""
        assert self._store
        batch.labels = np.full(len(batch), np.nan)
        outcome = self.pipeline.process(batch)
        for first, answers in outcome.answers:
            pairs = zip(parcel.tickets[first:], answers.held, strict=False)
            held = {ticket.to_bytes(8): row for ticket, row in pairs if ticket is not None}
            for key in {ticket.to_bytes(8) for ticket in parcel.resent} & held.keys():
                self._store.put(key, held.pop(key))
            self._store.put_new(held)
        return outcome

    def _teach(self, parcel: Parcel, served: Served) -> None:
        assert self._store
        lessons, rows = [], []
        for lesson in parcel.lessons:
            if (held := self._store.take(lesson.ticket.to_bytes(8))) and lesson.label is not None:
                lessons.append(lesson)
                rows.append(held)
        labels = self._labels.read_columns(len(rows), {}, [lesson.label for lesson in lessons])
        outcome = self.pipeline.teach(labels, rows)
        for position, fields in outcome.changes:
            lesson = lessons[position]
            served.changes.append(
                (lesson.partition, None, event_lines([(0, fields)], lesson.partition, [lesson.offset])[:-1])
            )
        for position, fault in outcome.rejected:
            label = msgspec.json.encode({self.spec.target: lessons[position].label})
            served.rejected.append(Rejection(lessons[position].partition, lessons[position].offset, None, label, fault))


def fleet_report(spec: Spec, counts: dict[str, Any]) -> dict[str, Any]:
    """To go beside the shared model's report: it scores the answers that were really given."""
    report = {key: counts[key] for key in ("groups", "served_by_own", "changes")}
    if counts["scored"]:
        loss = counts["loss"] / counts["scored"]
        report |= {"served_mae": loss} if spec.task == "regression" else {"served_accuracy": 1 - loss}
    return report


def _add_events(outcome: Outcome, partition: int, offsets: Sequence[int], keys: Sequence[Any], served: Served) -> None:
    for event in outcome.changes:
        served.changes.append((partition, keys[event[0]], event_lines([event], partition, offsets)[:-1]))
    for event in outcome.clusters:
        served.clusters.append((event[1].get("group"), event_lines([event], partition, offsets)[:-1]))
