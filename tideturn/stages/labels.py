"""Reading late labels, from a topic of their own or from among the rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tideturn.errors import BadRecordError
from tideturn.formats.bundles import as_messages
from tideturn.formats.decoder import Decoded
from tideturn.learners.base import Floats, Ints
from tideturn.pipeline.features.encoding import MISSING, USABLE, check_labels
from tideturn.pipeline.features.fields import storable
from tideturn.pipeline.input.batch import Batch
from tideturn.pipeline.input.cells import may_be_rounded
from tideturn.pipeline.input.labels import MAX_LABEL_LENGTH, label_fault, missing_numbers
from tideturn.pipeline.input.names import as_names, unnamed
from tideturn.pipeline.spec import Spec
from tideturn.stages.messages import Label, LabelNotes, Rejection, Routing, join_keys


class LabelSpec(Spec, frozen=True):
    """How to read a label record, whose other fields are never features."""

    def is_feature(self, name: str) -> bool:
        return False


def label_spec(spec: Spec, routing: Routing) -> LabelSpec:
    spelling = {key: getattr(spec, key) for key in ("time", "time_format", "timezone", "decimal", "missing_values")}
    target = None if routing.label_value is not None else routing.label_field or spec.target
    return LabelSpec(task=spec.task, target=target, id=routing.label_id or spec.id, calendar=False, **spelling)


class JoinFields:
    """The id, time and label of each row of a batch, taken as the model would take them."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._times, self._missing_numbers = spec, spec.time_reader(), missing_numbers(spec)

    def ids(self, batch: Batch) -> list[bytes | None]:
        return join_keys(as_names(batch.values_of(self._spec.id or "")))

    def times(self, rows: Decoded) -> Floats:
        """By the `time` field or, with none, by Kafka's timestamps. A bad time makes a row unreadable."""
        batch, field = rows.batch, self._spec.time
        if batch.times is None:
            stamps = np.array(rows.records.timestamps or np.full(len(batch), np.nan)) / 1000
            batch.times = self._times.read_all(batch.values_of(field), batch.unreadable) if field else stamps
        return batch.times

    def labels(self, batch: Batch) -> tuple[list[Label | None], dict[int, BadRecordError]]:
        """None where a label is missing, or is at fault. The list is empty if all are missing."""
        found: Ints = np.empty(len(batch), np.int64)
        is_numeric = self._spec.task == "regression"
        check_labels(batch.labels, is_numeric, self._missing_numbers, found)
        if (found == MISSING).all():
            return [], {}
        labels: list[Any] = list(batch.values_of(self._spec.target or ""))
        # Most labels are short text or small numbers, and need no closer look.
        kinds, doubtful = set(map(type, labels)), set(np.flatnonzero(found != USABLE).tolist())
        if kinds == {str}:
            is_plain = max(map(len, labels)) <= MAX_LABEL_LENGTH
        else:
            is_plain = kinds <= {bool, float, int, type(None)} and not may_be_rounded(batch.labels)
        doubtful = doubtful if is_plain else set(range(len(labels)))
        faults = {}
        for row in doubtful:
            label, labels[row] = labels[row], None
            if found[row] == MISSING:
                continue
            if fault := label_fault(label, batch.labels[row], is_numeric and found[row] != USABLE):
                faults[row] = fault
            else:
                labels[row] = _sendable(label)
        return labels, faults


class LabelRouter:
    """For the records of a `labels` topic. It keeps no state."""

    def __init__(self, spec: Spec, routing: Routing) -> None:
        self.spec, self.routing, self._implied = label_spec(spec, routing), routing, routing.label_value
        self.fields = JoinFields(self.spec)

    def read(self, rows: Decoded) -> tuple[LabelNotes, list[Rejection]]:
        batch = rows.batch
        ids, times = self.fields.ids(batch), self.fields.times(rows).tolist()
        labels, faults = ([self._implied] * len(batch), {}) if self._implied is not None else self.fields.labels(batch)
        labels, faults = labels or [None] * len(batch), faults | batch.unreadable
        for row in range(len(batch)) if None in labels or None in ids else ():
            if labels[row] is None:
                faults.setdefault(row, BadRecordError("missing_label", f"the label record has no {self.spec.target!r}"))
            elif ids[row] is None:
                faults.setdefault(row, unnamed(self.spec.id, "missing_id"))
        rejections = [rejection_of(rows, row, faults[row]) for row in sorted(faults)]
        kept = [row for row in range(len(batch)) if row not in faults] if faults else None
        return LabelNotes(*(picked(column, kept) for column in (ids, times, labels))), rejections


def picked(column: Sequence[Any], rows: Sequence[int] | None) -> Any:
    """The whole column if `rows` is None, or if it is empty."""
    return column if rows is None or not column else list(map(column.__getitem__, rows))


def rejection_of(rows: Decoded, row: int, fault: BadRecordError) -> Rejection:
    records = rows.records
    key, value = (records.keys[row], records.values[row]) if records.values else (None, None)
    if rows.bundle is None:
        return Rejection(records.partition, records.offsets[row], key, value, fault)
    return Rejection(
        records.partition, records.offsets[row], key, as_messages(rows.bundle[row : row + 1])[0], fault, row
    )


def _sendable(label: Any) -> Label:
    """A whole number that is too long for MessagePack is the same label as text."""
    value: Label = storable(label)
    return str(value) if type(value) is int and abs(value) >> 63 else value
